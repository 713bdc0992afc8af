"""Exception and warning classes, checks of scalar options, and formatting for messages."""

import math
import os
import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import SupportsFloat

PACKAGE_DIRECTORY = os.path.dirname(__file__)  # a warning is attributed to the first caller outside it


class OutlastError(ValueError):
    """Base class of the errors that the user can correct. The message gives the remedy."""


class InputError(OutlastError):
    """The data or an option is invalid."""


class ModelFileError(OutlastError):
    """A model file is damaged, is not a model, or comes from a newer release."""


class ConvergenceError(OutlastError):
    """An iterative solver did not converge."""


class OutlastWarning(UserWarning):
    """A result was computed, but part of it needs attention."""


class PrivacyWarning(UserWarning):
    """A default model file omits a small level or stratum. The fit itself is unaffected."""


def format_list(items: Iterable[object], max_items: int = 8, *, quote: bool = True) -> str:
    """Join the first `max_items` items with commas, and count the rest."""
    texts = list(map(repr if quote else str, items))
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def format_count(count: SupportsFloat, noun: str, plural: str | None = None) -> str:
    """Format `count` with the singular or plural noun, as in "1,200 rows"."""
    return f"{float(count):,.0f} {noun if float(count) == 1 else plural or noun + 's'}"


def redact_passwords(text: str) -> str:
    """Replace with *** the password or token of any URL or connection string in `text`."""
    text = re.sub(r"(?i)(password|token|secret)=.*", r"\1=***", text)
    return re.sub(r"(\w\w:/+)[^\s:/]*:(?!\d+/).*@", r"\1***@", text)  # digits and a slash after ":" are a port


def check_option(name: str, value: object, allowed: tuple[object, ...]) -> None:
    """Raise unless `value` is one of `allowed`."""
    if value not in allowed:
        raise InputError(f"{name} must be one of {format_list(allowed, max_items=20)}, not {value!r}.")


def check_integer(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int, if it is an integer from `low` to `high` inclusive."""
    if isinstance(value, bool) or not (isinstance(value, Integral) and low <= int(value) <= high):
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return int(value)


def check_number(
    name: str,
    value: object,
    low: float,
    high: float = math.inf,
    *,
    include_low: bool = False,
    include_high: bool = False,
) -> float:
    """Return `value` as a float, if it is finite and between `low` and `high`."""
    number = float(value) if isinstance(value, Real) else math.nan
    is_on_bound = (include_low and number == low) or (include_high and number == high)
    if math.isfinite(number) and (low < number < high or is_on_bound):
        return number
    bounds = []
    if math.isfinite(low):
        bounds.append(f" {'of at least' if include_low else 'above'} {low:g}")
    if math.isfinite(high):
        bounds.append(f" {'at most' if include_high else 'below'} {high:,g}")
    raise InputError(f"{name} must be a number{' and'.join(bounds)}, not {value!r}.")
