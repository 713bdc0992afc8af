"""A subgroup variable: its levels, and the factors of a formula that code them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outlast.data.encoding import Frame
from outlast.data.encoding.encoder import fit_encoder
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Index, Mask, Vector

type Subgroups = str | Sequence[str] | Mapping[str, ArrayLike | None]

MAX_LEVELS = 30
MAX_DISCRETE_VALUES = 5  # a number with more distinct values is cut into intervals
_AT_LEAST = "\N{GREATER-THAN OR EQUAL TO}"


class Grouping(NamedTuple):
    """`codes` index `labels` for each row, with -1 for a missing value.

    Attributes:
        cuts: The lower limits of the intervals after the first, if the variable is a number that was cut.
        is_categorical: Whether a model must treat it as a category.
    """

    name: str
    labels: list[str]
    codes: Index
    cuts: tuple[float, ...] = ()
    is_categorical: bool = False

    @property
    def factors(self) -> list[str]:
        return [f"I({quote_name(self.name)} >= {cut!r})" for cut in self.cuts] or [quote_name(self.name)]


def quote_name(name: str) -> str:
    """Return a column's name as a formula spells it."""
    if "`" in name:
        raise InputError(f"A formula cannot name the column {name!r}; rename it without the backtick.")
    return f"`{name}`"


def normalize_subgroups(subgroups: Subgroups) -> Mapping[str, ArrayLike | None]:
    """Return the cut points, or None, by column name."""
    requested = [subgroups] if isinstance(subgroups, str) else subgroups
    cuts_by_name = requested if isinstance(requested, Mapping) else dict.fromkeys(requested)
    if not all(isinstance(name, str) for name in cuts_by_name):
        raise InputError("subgroups must be names of columns of X, or a dictionary from names to cut points.")
    return cuts_by_name


def read_groupings(model: Regression, frame: Frame, subgroups: Subgroups, is_used: Mask) -> list[Grouping]:
    """Read the columns `subgroups` with the options of `model`. The levels and the median are those of `is_used`."""
    with columns.allow_unseen_levels():  # of rows that the fit left out
        return [
            _read_grouping(model, frame, frame.get_index(name, " for subgroups"), cuts, is_used)
            for name, cuts in normalize_subgroups(subgroups).items()
        ]


def _read_grouping(model: Regression, frame: Frame, index: int, cuts: ArrayLike | None, is_used: Mask) -> Grouping:
    name, encoder = frame.names[index], model.model_.columns.encoder
    if name in model.columns_used_:
        position = model.columns_used_.index(name)
        levels, x = encoder.variables[position].levels, encoder.read_values(frame)[:, position]
        factors = [factor for term in encoder.formula or () for factor in term.factors if position in factor.sources]
        needs_numbers = any(factor.expression or factor.basis for factor in factors)
    else:
        column_encoder, values, _ = fit_encoder(
            frame, quote_name(name), model.categorical, model.reference, detect_presence=True
        )
        levels, x, needs_numbers = column_encoder.variables[0].levels, values[:, 0], False
    x = np.where(is_used, x, np.nan)
    distinct = np.unique(x[~np.isnan(x)])
    if len(distinct) < 2:
        raise InputError(f"The subgroup variable {name!r} has fewer than two values; leave it out.")
    if levels is not None and cuts is not None:
        raise InputError(f"The subgroup variable {name!r} is a category, so it takes no cut points.")
    if levels is None and (cuts is not None or len(distinct) > (2 if needs_numbers else MAX_DISCRETE_VALUES)):
        limits = _choose_cuts(name, x[~np.isnan(x)], cuts)
        inner = (f"{low:g} to < {high:g}" for low, high in pairwise(limits))
        labels = [f"< {limits[0]:g}", *inner, f"{_AT_LEAST} {limits[-1]:g}"]
        grouping = Grouping(name, labels, np.searchsorted(limits, x, "right"), tuple(limits.tolist()))
    else:
        labels = [columns.format_label(value) if levels is None else levels[int(value)] for value in distinct]
        grouping = Grouping(name, labels, np.searchsorted(distinct, x), is_categorical=len(distinct) > 2)
    if len(labels) > MAX_LEVELS:
        raise InputError(f"The subgroup variable {name!r} has {len(labels):,} levels, and the limit is {MAX_LEVELS}.")
    return grouping._replace(codes=np.where(np.isnan(x), -1, grouping.codes))


def _choose_cuts(name: str, x: Vector, cuts: ArrayLike | None) -> Vector:
    """Return the user's cut points or else the median, or the next value if no value is below the median."""
    if cuts is None:
        median = max(float(np.median(x)), float(x[x > x.min()].min()))
        rounded = float(f"{median:.4g}")
        return np.array([rounded if x.min() < rounded <= x.max() else median])
    limits = np.unique(columns.read_finite_numbers(np.atleast_1d(cuts), f"the cut points of {name}"))
    if not (len(limits) and np.bincount(np.searchsorted(limits, x, "right"), minlength=len(limits) + 1).all()):
        raise InputError(
            f"The cut points of {name!r} must leave patients in every interval; its values run from {x.min():g} to "
            f"{x.max():g}."
        )
    return limits
