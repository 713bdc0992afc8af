"""Sums over risk sets of risks that change smoothly with time, in time proportional to rows plus sets.

Let A[k, i] be exp(eta_i(t_k)) if row i is at risk in set k, and otherwise 0. A *segment* is a run of one stratum's sets
within one piece of an `InterpolationRule`. There, A is the rule's weights times the rows' risks at its nodes, so one
sweep with a running sum for each node gives a product with A or with its transpose. A is never formed.
"""

from typing import NamedTuple, Self

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.families.base import MAX_ETA
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.curve_interpolation import NODE_COUNT, InterpolationRule
from outlast.numerics.exponential import exp


class RowsBySet(NamedTuple):
    """The rows that are ever at risk, sorted by a set index. Those of index k are rows[starts[k]:starts[k + 1]]."""

    rows: Index
    starts: Index

    @classmethod
    def from_indices(cls, indices: Index, sets: RiskSets) -> Self:
        rows = np.flatnonzero(sets.last > sets.first)
        counts = np.bincount(indices[rows], minlength=len(sets) + 1)
        return cls(rows[np.argsort(indices[rows], kind="stable")], np.r_[0, counts.cumsum()])


class VaryingRisks:
    """The matrix A. `eta` is rows by knots, and `entries` and `exits` sort by `sets.first` and `sets.last`."""

    def __init__(
        self, eta: Matrix, rule: InterpolationRule, sets: RiskSets, entries: RowsBySet, exits: RowsBySet
    ) -> None:
        is_start = sets.is_stratum_start.copy()
        is_start[1:-1] |= rule.pieces[1:] != rule.pieces[:-1]
        segment_starts = np.flatnonzero(is_start)
        stratum_stops = sets.starts[np.searchsorted(sets.starts, segment_starts[:-1], side="right")]
        self._shape = len(sets), len(eta)
        self._arguments = (eta, *rule, segment_starts, stratum_stops, sets.first, *entries, *exits)

    def sum_at_risk(self, values: Matrix) -> Matrix:
        """Return A @ values: for each set, the sum of risk * values over its rows."""
        sums = np.zeros((self._shape[0], values.shape[1]))
        workspace = np.empty((values.shape[1], NODE_COUNT)), np.empty(NODE_COUNT)
        _sum_at_risk(np.ascontiguousarray(values), sums, *workspace, *self._arguments)
        return sums

    def sum_while_at_risk(self, steps: Matrix) -> Matrix:
        """Return A.T @ steps: for each row, the sum of risk * steps over its sets."""
        sums = np.zeros((self._shape[1], steps.shape[1]))
        workspace = np.empty((steps.shape[1], NODE_COUNT)), np.empty(NODE_COUNT)
        _sum_while_at_risk(np.ascontiguousarray(steps), sums, *workspace, *self._arguments)
        return sums


@compiled
def _fill_node_risks(eta: Matrix, row: int, node_basis: Matrix, piece: int, risks: Vector) -> None:
    for m in range(len(risks)):
        risks[m] = 0.0
    for k in range(eta.shape[1]):
        value = eta[row, k]
        for m in range(len(risks)):
            risks[m] += value * node_basis[piece, k, m]
    for m in range(len(risks)):
        risks[m] = exp(min(max(risks[m], -MAX_ETA), MAX_ETA))


@compiled
def _add_outer(running: Matrix, values: Matrix, row: int, sign: float, node_values: Vector) -> None:
    for j in range(len(running)):
        value = sign * values[row, j]
        for m in range(NODE_COUNT):
            running[j, m] += value * node_values[m]


@compiled
def _add_product(sums: Matrix, row: int, sign: float, running: Matrix, node_values: Vector) -> None:
    for j in range(len(running)):
        total = 0.0
        for m in range(NODE_COUNT):
            total += running[j, m] * node_values[m]
        sums[row, j] += sign * total


@compiled
def _sum_at_risk(
    values: Matrix, sums: Matrix, running: Matrix, risks: Vector, eta: Matrix, pieces: Index, weights: Matrix,
    node_basis: Matrix, segment_starts: Index, stratum_stops: Index, first: Index, entry_rows: Index,
    entry_starts: Index, exit_rows: Index, exit_starts: Index,
) -> None:  # fmt: skip
    for segment in range(len(stratum_stops)):
        start, stop = segment_starts[segment], segment_starts[segment + 1]
        piece, position = pieces[start], exit_starts[stratum_stops[segment] + 1]
        running.fill(0.0)
        for k in range(stop - 1, start - 1, -1):
            while position > exit_starts[k + 1]:  # at first, also the rows that outlast the segment
                position -= 1
                row = exit_rows[position]
                if first[row] < stop:
                    _fill_node_risks(eta, row, node_basis, piece, risks)
                    _add_outer(running, values, row, 1.0, risks)
            _add_product(sums, k, 1.0, running, weights[k])
            for index in range(entry_starts[k], entry_starts[k + 1] if k > start else 0):
                _fill_node_risks(eta, entry_rows[index], node_basis, piece, risks)
                _add_outer(running, values, entry_rows[index], -1.0, risks)


@compiled
def _sum_while_at_risk(
    steps: Matrix, sums: Matrix, running: Matrix, risks: Vector, eta: Matrix, pieces: Index, weights: Matrix,
    node_basis: Matrix, segment_starts: Index, stratum_stops: Index, first: Index, entry_rows: Index,
    entry_starts: Index, exit_rows: Index, exit_starts: Index,
) -> None:  # fmt: skip
    for segment in range(len(stratum_stops)):
        start, stop = segment_starts[segment], segment_starts[segment + 1]
        piece = pieces[start]
        running.fill(0.0)
        for k in range(start, stop):
            for index in range(entry_starts[k], entry_starts[k + 1] if k > start else 0):
                _fill_node_risks(eta, entry_rows[index], node_basis, piece, risks)
                _add_product(sums, entry_rows[index], -1.0, running, risks)
            _add_outer(running, steps, k, 1.0, weights[k])
            last_exit = k + 1 if k + 1 < stop else stratum_stops[segment]  # at the end, the rows that outlast it too
            for index in range(exit_starts[k + 1], exit_starts[last_exit + 1]):
                row = exit_rows[index]
                if first[row] < stop:
                    _fill_node_risks(eta, row, node_basis, piece, risks)
                    _add_product(sums, row, 1.0, running, risks)
