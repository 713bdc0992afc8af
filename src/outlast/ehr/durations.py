"""Durations and time points in options, such as "48 hours" or "2020-12-31", as whole seconds."""

import re

import pandas as pd

from outlast.errors import InputError
from outlast.io.parsing.dates import DURATION_PATTERN, try_parse_duration


def parse_duration(text: object, option: str, allow_zero: bool = False) -> int:
    """Return the seconds in a positive duration such as "month". `option` names it in the error."""
    if (seconds := try_parse_duration(text)) is None or seconds < (0 if allow_zero else 1):
        raise InputError(f"{option} must be a length of time, such as '6 months' or '48 hours', not {text!r}.")
    return seconds


def parse_window(text: object, option: str) -> int:
    """Return the seconds in a window that ends at the index."""
    if (seconds := try_parse_duration(text)) is not None and seconds >= 0:
        return seconds
    problem = "is not a length of time" if seconds is None else "reaches past the index"
    raise InputError(
        f"{option}={text!r} {problem}. The window looks back, since nothing recorded past the index may decide a row; "
        "give its length, as in '365 days'. To limit follow-up, use horizon."
    )


def get_duration_unit(text: str) -> str:
    """Return "hours" for "6 hours". Text that is not a duration is returned unchanged."""
    match = DURATION_PATTERN.fullmatch(text)
    return f"{match[2].lower()}s" if match else text


def parse_time(value: str | float, option: str, unit: int | None) -> int:
    """Parse a date if `unit` is None. Otherwise parse a number of `unit` seconds, or a duration since time zero."""
    try:
        if unit is not None:
            return seconds if (seconds := try_parse_duration(value)) is not None else round(float(value) * unit)
        if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value):
            return int(pd.Timestamp(value).tz_localize(None).to_datetime64().astype("datetime64[s]").astype("int64"))
    except ValueError, OverflowError:
        pass
    expected = "a date such as '2020-12-31'" if unit is None else "a number, or a length of time such as '30 days'"
    raise InputError(f"For these records {option} must be {expected}, not {value!r}.")
