"""The rows of a population with the treatment set to each of its levels, and their missing covariates imputed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import lstsq

from outlast.data.ordering import compute_row_order
from outlast.errors import InputError, format_list
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.effect_table import MAX_LEVELS
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_DEFAULT_VALUES = 10  # of a numeric treatment whose values are taken from the table
MAX_DRAW_PAIRS = 10  # of antithetic imputations of a row
TARGET_DRAW_COUNT = 2000  # over all incomplete rows


class Treatment(NamedTuple):
    """A variable of the encoder, and the values to which it is set: numbers or level codes, the reference first.

    Attributes:
        design_columns: The columns of the encoder's design that depend on it.
    """

    name: str
    variable: int
    design_columns: Index
    values: Vector
    labels: list[str]


def read_treatment(model: RegressionResult, name: object, table_values: Matrix, requested: ArrayLike) -> Treatment:
    """Find the column `name` in the model. `requested` are the user's values, or None for all levels."""
    fitted, encoder = model.columns, model.columns.encoder
    if not isinstance(name, str | int | np.integer):
        raise InputError(f"treatment must be the name of one column, not a {type(name).__name__}.")
    name = str(name) if isinstance(name, str) or not 0 <= name < len(encoder.table_names) else encoder.table_names[name]
    if columns.NameIndex(model.roles.strata_columns).find(name) is not None:
        raise InputError(
            f"The treatment {name!r} is a stratum of the model, so it has no coefficient. Fit it as a covariate, with "
            "periods= if its effect changes over time, or use compare_groups for an unadjusted comparison."
        )
    names = [variable.name for variable in encoder.variables]
    if (variable := columns.NameIndex(names).find(name)) is None:
        raise InputError(f"The treatment {name!r} is not in the model, whose covariates are {format_list(names)}.")
    name, levels, _ = encoder.variables[variable]
    terms = [encoder.term_columns[term.name] for term in encoder.terms if variable in term.sources]
    design_columns = np.array([column for term in terms for column in term], np.intp)
    if not np.isin(design_columns, fitted.source).any():
        raise InputError(f"The effect of the treatment {name!r} could not be estimated; see the model's notes_.")
    if levels is not None:
        codes = np.arange(len(levels)) if requested is None else _read_levels(requested, name, levels)
        values, labels = codes.astype(float), [levels[code] for code in codes]
    else:
        if requested is None:
            values = _find_numeric_levels(fitted, variable, table_values[:, variable])
        else:
            values = columns.read_finite_numbers(np.atleast_1d(requested), "values")
        labels = [columns.format_label(value) for value in values]
    if not 2 <= len(set(labels)) == len(labels) <= MAX_LEVELS:
        raise InputError(f"values must list from 2 to {MAX_LEVELS} distinct values of {name!r}, the reference first.")
    return Treatment(name, variable, design_columns, values, labels)


def _read_levels(requested: ArrayLike, name: str, levels: Sequence[str]) -> Index:
    codes = columns.encode_known_levels(np.atleast_1d(np.array(requested, dtype=object)), name, levels)
    if (codes < 0).any():
        raise InputError(f"values has a missing value; the levels of {name!r} are {format_list(levels)}.")
    return codes


def _find_numeric_levels(fitted: FittedColumns, variable: int, column: Vector) -> Vector:
    """Return the distinct values of `column`, or both values of a binary variable if it has only one of them."""
    encoder, distinct = fitted.encoder, np.unique(column[~np.isnan(column)])
    if 2 <= len(distinct) <= MAX_DEFAULT_VALUES:
        return distinct
    main_effect = encoder.term_bounds[:-1][np.flatnonzero(encoder.plain_variables == variable)]
    if len(distinct) == 1 and fitted.is_binary[main_effect].any():
        return np.sort(distinct[0] + np.array([0.0, np.sign(fitted.centre[main_effect[0]] - distinct[0])]))
    raise InputError(
        f"The treatment {encoder.variables[variable].name!r} is numeric, with {len(distinct):,} distinct values in X. "
        "Pass those to compare as values=[reference, other]."
    )


@dataclass(frozen=True)
class ImputedPopulation:
    """A table in which each incomplete row is repeated, with a draw of its missing design columns in each copy.

    The draws are given the row's observed treatment, which can carry information about its confounders.

    Attributes:
        values: The table's values, with NaN where missing.
        rows: The table's row behind each row of `centred`.
        shares: The share of its row's weight that each copy has.
    """

    fitted: FittedColumns
    values: Matrix
    centred: Matrix
    rows: Index
    shares: Vector

    @classmethod
    def from_values(cls, fitted: FittedColumns, values: Matrix) -> Self:
        centred = fitted.encoder.build_design(values) - fitted.centre
        missing_mask, rows = np.isnan(centred), np.arange(len(values))
        is_incomplete = missing_mask.any(axis=1)
        if not is_incomplete.any():
            return cls(fitted, values, centred, rows, np.ones(len(rows)))
        fitted.imputer.impute_in_place(centred)
        incomplete = rows[is_incomplete][compute_row_order(values[is_incomplete])]
        pair_count = int(np.clip(TARGET_DRAW_COUNT // len(incomplete), 1, MAX_DRAW_PAIRS))
        errors = fitted.imputer.sample_errors(missing_mask[incomplete], pair_count, np.random.default_rng(0))
        draws = (centred[incomplete] + np.concatenate([errors, -errors])).reshape(-1, centred.shape[1])
        rows = np.concatenate([rows[~is_incomplete], np.tile(incomplete, 2 * pair_count)])
        shares = np.where(is_incomplete[rows], 0.5 / pair_count, 1.0)
        return cls(fitted, values, np.concatenate([centred[~is_incomplete], draws]), rows, shares)

    def build_designs(self, treatment: Treatment, value: float) -> list[Matrix]:
        """Return the fitted columns in each period, with `treatment` set to `value` in every row."""
        fitted, values = self.fitted, self.values.copy()
        values[:, treatment.variable] = value
        design = (fitted.encoder.build_design(values) - fitted.centre)[self.rows]
        missing_mask = np.isnan(design)
        np.copyto(design, self.centred, where=missing_mask)
        # At a fixed treatment, its interaction with an incomplete covariate is linear in that covariate's own columns.
        is_candidate = missing_mask.any(axis=0)
        targets = treatment.design_columns[is_candidate[treatment.design_columns]]
        is_candidate[targets] = False
        for target in targets:
            is_observed = ~missing_mask[:, target]
            sources = is_candidate & ~missing_mask[is_observed].any(axis=0)
            basis = np.column_stack([np.ones(len(design)), design[:, sources]])
            if is_observed.any():
                coef = lstsq(basis[is_observed], design[is_observed, target])[0]
                design[~is_observed, target] = linalg.matvec(basis[~is_observed], coef)
        return fitted.expand_periods(design)
