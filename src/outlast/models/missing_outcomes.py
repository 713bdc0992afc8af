"""Rows whose outcome is missing. An estimator with `missing="drop"` omits them, and any other raises an error."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import cast

import numpy as np
import pandas as pd

from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome
from outlast.errors import InputError
from outlast.inference.dataset import MISSING_OUTCOMES
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.io.tables.sample_ids import get_sample_index, require_same_samples
from outlast.models.base import is_pipeline, with_fitted_options
from outlast.numerics.arrays import Index, Mask

_DROP_REMEDY = "fill it in, or leave such rows out with missing='drop' (--missing drop)"
_ROW_ARGUMENTS = ("groups", "strata", "sample_weight", "cluster", "offset", "by")


def apply_missing_option(y: ArrayLike, missing: str) -> ArrayLike:
    """Return a survival outcome that `as_outcome` accepts, if `missing` allows its missing rows to be dropped."""
    if not isinstance(y, Outcome) or y.missing_mask is None:
        return y
    if missing != "drop":
        y.reject_missing(_DROP_REMEDY)
    _reject_all_missing(y.missing_mask, y.source.event)
    lacks_event = y.missing_by_column.get(y.source.event, np.zeros(len(y), dtype=bool))
    for description, rows in (("censored row", ~y.event & ~lacks_event), ("row with an event", y.event)):
        if y.lower is None and rows.sum() > 1 and y.missing_mask[rows].all():
            name = next(name for name, mask in y.missing_by_column.items() if mask[rows].any())
            raise InputError(
                f"{name!r} is missing in every {description}, so dropping those rows would bias the fit. Fill it in: "
                "follow-up ends at the event or, for a censored row, at the last contact."
            )
    return y.replace(allows_missing=True)


def fill_missing_targets(y: ArrayLike, missing: str) -> tuple[ArrayLike, Mask | None]:
    """Return a one-column `y` with each missing value replaced by an observed one, and the mask of those rows."""
    mask = _find_missing_rows(y)
    if mask is None or isinstance(y, Outcome):
        return y, None
    name = columns.get_name(y, "y")
    if missing != "drop":
        columns.reject_rows(mask, name, "is missing", _DROP_REMEDY)
    _reject_all_missing(mask, name)
    return take_rows(y, np.where(mask, mask.argmin(), np.arange(len(mask)))), mask


def skip_missing_outcomes[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function of (model, X, y, ...) so that it omits the rows that the model's `fit` would drop.

    It first checks that X and y are not indexed by different sample ids, which omitting rows would hide.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def call_on_observed_rows(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        arguments = bound.arguments
        y = arguments.get("y")
        require_same_samples(get_sample_index(arguments.get("X")), get_sample_index(y), "y")
        model = with_fitted_options(next(iter(arguments.values())))
        if not _has_drop_option(model) or (mask := _find_missing_rows(y)) is None:
            return function(*args, **kwargs)
        frame = Frame(arguments["X"])
        rows = np.flatnonzero(~mask)
        if frame.row_count != len(mask):
            raise InputError(f"The outcome has {len(mask):,} rows but the covariates have {frame.row_count:,}.")
        apply_missing_option(y, "drop")
        arguments.update(X=take_rows(frame.drop_columns([]), rows), y=take_rows(y, rows))
        for keywords in (arguments, arguments.get("roles", {})):
            for role in _ROW_ARGUMENTS:
                if role in keywords and np.ndim(keywords[role]) and len(keywords[role]) == len(mask):
                    keywords[role] = take_rows(keywords[role], rows)
        result = function(*bound.args, **bound.kwargs)
        if isinstance(result, pd.DataFrame) and "notes" in result.attrs:
            result.attrs["notes"] = (*result.attrs["notes"], str(MISSING_OUTCOMES(rows=columns.format_rows(mask))))
        return result

    return call_on_observed_rows


def _reject_all_missing(mask: Mask, name: str) -> None:
    if mask.all():
        raise InputError(f"Every row has a missing outcome; check the column {name!r}.")


def _has_drop_option(model: object) -> bool:
    """Whether a model, or any of several by name, has `missing="drop"`. It may be inside a pipeline or a search."""
    if isinstance(model, Mapping):
        return any(map(_has_drop_option, model.values()))
    if is_pipeline(model):
        return _has_drop_option(cast(Sequence[object], model)[-1])
    if hasattr(model, "estimator"):
        return _has_drop_option(model.estimator)
    return getattr(model, "missing", None) == "drop"


def _find_missing_rows(y: ArrayLike) -> Mask | None:
    if isinstance(y, Outcome):
        return y.missing_mask
    values = np.asarray(y)
    if not values.ndim or values.size != len(values) or values.dtype.kind not in "fOU":
        return None
    values = values.ravel()
    mask = np.isnan(values) if values.dtype.kind == "f" else columns.encode_levels(y, "y")[0] < 0
    return mask if mask.any() else None


def take_rows(data: TableLike, rows: Index) -> TableLike:
    if isinstance(data, pd.DataFrame | pd.Series):
        return data.iloc[rows]
    if isinstance(data, list | tuple):
        return np.array([data[row] for row in rows])
    return data[rows] if hasattr(data, "shape") else data.take(rows)
