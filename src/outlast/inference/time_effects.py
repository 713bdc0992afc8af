"""An effect as a function of time, as weights on the coefficients."""

from collections.abc import Mapping

import numpy as np

from outlast.data.encoding.term_names import TermNameIndex
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError, check_number, format_list
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.spline_contrasts import is_spline
from outlast.numerics.arrays import Matrix, Vector

GRID_SIZE = 100
LAST_QUANTILE = 0.95  # of the distinct event times, where the default grid ends


def build_time_grid(event_times: Vector) -> Vector:
    return np.unique(np.linspace(event_times.min(), np.quantile(event_times, LAST_QUANTILE), GRID_SIZE))


def list_time_spline_terms(fitted: FittedColumns) -> list[str]:
    if not isinstance(spline := fitted.periods, TimeSpline):
        return []
    changing = set(spline.source[~spline.is_active.all(axis=0)].tolist())
    return [name for name, span in fitted.encoder.term_columns.items() if span.start in changing]


def list_changing_effects(fitted: FittedColumns) -> list[str]:
    """Return the design's columns whose effects change with time, except basis columns, which mean nothing alone."""
    if (periods := fitted.periods) is None:
        return []
    encoder, is_changing = fitted.encoder, ~periods.is_active[:, fitted.indices].all(axis=0)
    splines = [term.name for term in encoder.formula or () if any(map(is_spline, term.factors))]
    basis_columns = [column for name in splines for column in encoder.term_columns[name]]
    return [encoder.column_names[column] for column in np.setdiff1d(fitted.source[is_changing], basis_columns)]


def compute_time_weights(fitted: FittedColumns, effect: str | Mapping[str, float], times: Vector) -> Matrix:
    """Return times by `fitted.names`. `effect` names a column of the design, or maps some to their weights."""
    encoder = fitted.encoder
    spans = encoder.term_columns | {name: range(index, index + 1) for index, name in enumerate(encoder.column_names)}
    lookup, weights = TermNameIndex(list(spans)), np.zeros(len(encoder.column_names))
    for name, weight in (effect if isinstance(effect, Mapping) else {effect: 1.0}).items():
        span = spans[lookup.names[lookup.require(str(name), " among the model's terms")]]
        if len(span) > 1:
            raise InputError(
                f"{name!r} has several columns: {format_list(encoder.column_names[index] for index in span)}. Name one "
                "of them or, for a spline, use estimate_partial_effect with time=."
            )
        weights[span] += check_number(f"The weight of {name!r}", weight, -np.inf)
    if fitted.periods is None:
        return np.tile(weights, (len(times), 1))
    return weights[fitted.periods.source] * fitted.periods.compute_activity(times)
