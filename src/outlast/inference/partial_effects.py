"""The change in a linear predictor when one covariate moves from a reference value, as weights on the coefficients."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.encoding.variables import Variable
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError, check_number, format_list
from outlast.inference.fitted_columns import FittedColumns
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Matrix, Vector

GRID_SIZE = 100
GRID_QUANTILES = (0.01, 0.99)
MAX_DISCRETE_VALUES = 10  # a numeric covariate with no more distinct values than this is shown at each


class EffectGrid(NamedTuple):
    """The `values` and the `reference` of a covariate, as numbers or level codes, and as users write them."""

    values: Vector
    reference: float
    labels: pd.Index
    reference_label: str | float
    notes: list[str]


def build_effect_grid(variable: Variable, observed: Vector, values: ArrayLike, reference: object) -> EffectGrid:
    """Validate `values` and `reference`, or choose them from the `observed` column, which can have missing values."""
    name, levels, _ = variable
    if values is not None and not len(values := np.atleast_1d(np.asarray(values, dtype=object))):
        raise InputError(f"values is empty; give values of {name!r}, or leave it out.")
    if levels is not None:
        codes = np.arange(len(levels)) if values is None else np.array([_find_level(variable, v) for v in values])
        code = 0 if reference is None else _find_level(variable, reference)
        return EffectGrid(1.0 * codes, code, pd.Index([levels[index] for index in codes], name=name), levels[code], [])
    observed = observed[~np.isnan(observed)]
    if not len(observed) and (values is None or reference is None):
        raise InputError(f"X has no value of {name!r}; pass both values= and reference=.")
    distinct = np.unique(observed)
    if values is not None:
        grid = columns.read_finite_numbers(values, "values", len(values))
    elif len(distinct) <= MAX_DISCRETE_VALUES:
        grid = distinct
    else:
        low, high = np.quantile(observed, GRID_QUANTILES)
        grid = np.unique(np.linspace(low, high, GRID_SIZE))
    if reference is None:
        reference = distinct[0] if len(distinct) == 2 else np.quantile(observed, 0.5, method="lower")
    reference = check_number("reference", reference, -np.inf)
    notes = []
    if len(distinct) > 1 and (min(grid.min(), reference) < distinct[0] or max(grid.max(), reference) > distinct[-1]):
        notes.append(f"In X, {name} runs from {distinct[0]:g} to {distinct[-1]:g}. Effects beyond are extrapolated.")
    return EffectGrid(grid, reference, pd.Index(grid, name=name), reference, notes)


def _find_level(variable: Variable, value: object) -> int:
    levels = variable.levels or ()
    if (code := columns.NameIndex(levels).find(columns.format_label(value))) is None:
        raise InputError(f"{variable.name!r} has no level {value!r}; its levels are {format_list(levels)}.")
    return code


def list_modifiers(fitted: FittedColumns, variable: int) -> list[int]:
    """Return the other variables of the terms that read `variable`."""
    terms = fitted.encoder.formula or ()
    return sorted({source for term in terms if variable in term.sources for source in term.sources} - {variable})


def compute_effect_weights(fitted: FittedColumns, table: Matrix, variable: int, grid: EffectGrid) -> Matrix:
    """Return the change in each design column at each value of `grid`, averaged over the rows of `table`."""
    encoder, modifiers = fitted.encoder, list_modifiers(fitted, variable)
    patterns, counts = np.zeros((1, 0)), np.ones(1, np.intp)
    if modifiers:
        known = table[:, modifiers][~np.isnan(table[:, modifiers]).any(axis=1)]
        if not len(known):
            names = format_list(encoder.variables[index].name for index in modifiers)
            raise InputError(f"The effect depends on {names}, and no row of X has all of those.")
        patterns, counts = np.unique(known, axis=0, return_counts=True)
    rows = np.empty((len(patterns), len(encoder.variables)), order="F")  # only the terms' own columns are read
    rows[:, modifiers] = patterns
    terms = [term for term in encoder.terms if variable in term.sources]
    means = np.zeros((len(grid.values) + 1, len(encoder.column_names)))
    for mean, value in zip(means, [grid.reference, *grid.values.tolist()], strict=True):
        rows[:, variable] = value
        for term in terms:
            if not np.isfinite(block := term.build_columns(rows, encoder.variables)).all():
                raise InputError(
                    f"{term.name!r} is infinite or undefined where {encoder.variables[variable].name!r} is {value:g}; "
                    "choose other values."
                )
            mean[encoder.term_columns[term.name]] = counts @ block / counts.sum()
    return means[1:] - means[0]


def select_period(fitted: FittedColumns, weights: Matrix, time: float | None, name: str) -> Matrix:
    """Return `weights` on `fitted.names`, at `time`. That is required only if they involve an effect by period."""
    if (periods := fitted.periods) is None:
        return weights
    if time is None and not periods.is_active[:, weights.any(axis=0)[periods.source]].all():
        if isinstance(periods, TimeSpline):
            raise InputError(f"The effect of {name!r} changes with time; pass time= to choose one.")
        cuts = format_list((f"{cut:g}" for cut in periods.cuts), quote=False)
        raise InputError(f"The effect of {name!r} can change at the times {cuts}; pass time= to choose a period.")
    times = step_function.check_times(0.0 if time is None else time, "time")
    if len(times) != 1:
        raise InputError(f"time must be one number, not {len(times)}.")
    return weights[:, periods.source] * periods.compute_activity(times)
