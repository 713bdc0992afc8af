"""Hypotheses about the shape of a linear predictor, as linear constraints on its coefficients.

A hypothesis says that the contribution D b of some fitted columns lies in the span of simpler functions A. It holds
if and only if (I - P_A) D b = 0, so its constraints are the row space of that residual, evaluated on `Probes`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from outlast.data.encoding.probes import Probes
from outlast.data.encoding.terms import multiply_columns
from outlast.inference.fitted_columns import FittedColumns
from outlast.numerics.arrays import Index, Matrix, Vector

PROBES_PER_COLUMN = 25  # a level or a cell is then missed with a probability of about exp(-25)
RANK_TOLERANCE = 1e-8  # on columns of unit norm


class Constraint(NamedTuple):
    """`weights @ coef[indices] = 0`, or `coef[indices] = 0` without `weights`. `indices` are those of column names."""

    indices: Index
    weights: Matrix | None = None

    @property
    def df(self) -> int:
        return len(self.indices if self.weights is None else self.weights)

    def expand_weights(self, indices: Index) -> Matrix:
        """Return the weights on the columns `indices`, which include this constraint's."""
        selection = 1.0 * (self.indices[:, None] == indices)
        return selection if self.weights is None else self.weights @ selection


def select_term_indices(columns: FittedColumns, term_names: Iterable[str]) -> Index:
    """Return the indices in `columns.names` of the terms' fitted columns."""
    return columns.indices[np.concatenate([np.zeros(0, np.intp), *(columns.terms[name] for name in term_names)])]


def evaluate_terms(columns: FittedColumns, term_names: Sequence[str], probes: Probes, times: Vector) -> Matrix:
    """Return the columns of `select_term_indices` on the probes, each of which is at one of `times`."""
    encoder, blocks = columns.encoder, [np.zeros((probes.row_count, 0))]
    for name in term_names:
        if (term := encoder.terms_by_name.get(name)) is None:  # a missing indicator
            block = probes.draw_numbers(name)[:, None]
        else:
            block = multiply_columns([probes.build_columns(encoder, factor) for factor in term.factors])
        positions = columns.terms[name]
        block = block[:, columns.source[positions] - encoder.term_columns[name].start]
        if (periods := columns.periods) is not None:
            block = block * periods.is_active[np.searchsorted(periods.cuts, times)][:, columns.indices[positions]]
        blocks.append(block)
    return np.hstack(blocks)


def assign_periods(cuts: Vector, row_count: int) -> tuple[Vector, Matrix]:
    """Return a time for each probe, and the indicator of its period."""
    periods = np.arange(row_count) % (len(cuts) + 1)
    return np.append(cuts, np.inf)[periods], np.eye(len(cuts) + 1)[periods]


def compute_residuals(design: Matrix, allowed: Matrix) -> tuple[Matrix, Vector]:
    """Return the columns of `design` at unit norm, less their projections on those of `allowed`, and their norms."""
    norms = _compute_norms(design)
    basis, singular_values, _ = np.linalg.svd(allowed / _compute_norms(allowed), full_matrices=False)
    basis = basis[:, singular_values > RANK_TOLERANCE / 1000]
    scaled = design / norms
    return scaled - basis @ (basis.T @ scaled), norms


def derive_constraint(indices: Index, design: Matrix, allowed: Matrix) -> Constraint:
    """Return the constraint under which `design @ coef[indices]` is in the span of the columns of `allowed`."""
    residuals, norms = compute_residuals(design, allowed)
    is_used = np.linalg.norm(residuals, axis=0) > RANK_TOLERANCE
    _, singular_values, directions = np.linalg.svd(residuals[:, is_used], full_matrices=False)
    weights = directions[singular_values > RANK_TOLERANCE] * norms[is_used]
    return Constraint(indices[is_used], None if len(weights) == is_used.sum() else weights)


def _compute_norms(matrix: Matrix) -> Vector:
    return np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)
