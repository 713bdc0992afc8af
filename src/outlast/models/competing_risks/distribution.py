"""Cumulative incidence from a hazard for each cause."""

from collections.abc import Iterable

import numpy as np

from outlast.models.regression.distribution import RegressionDistribution
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.exponential import exp
from outlast.numerics.parallel import map_row_blocks

MAX_TIME_CELLS = 4000  # beyond it, neighbouring event times are merged
BATCH_SIZE = 256  # rows that are advanced through time together


class IncidenceDistribution(RegressionDistribution):
    """Each component has a baseline hazard and a linear predictor for every cause."""

    @property
    def component_shares(self) -> Vector:
        return np.ones(1)

    def compute_survival(self, times: Vector) -> Matrix:
        return _mix_curves(self.component_shares, self.iterate_component_survivals(times))

    def list_integration_times(self, stratum: int) -> Vector:
        """Return the ends of the cells over which incidence is summed: the event times, or a subset if many."""
        jumps = np.unique(np.concatenate([grid.times[grid.stratum_slices[stratum]] for grid in self.parameters.grids]))
        return jumps[:: len(jumps) // MAX_TIME_CELLS + 1]

    def compute_incidence(self, times: Vector, cause: int, shares: Vector | None = None) -> Matrix:
        """Return rows by times. `shares` replaces `component_shares`."""
        grids, shares = self.parameters.grids, self.component_shares if shares is None else shares
        if len(grids) == 1:  # nothing competes
            return _mix_curves(shares, self.iterate_component_survivals(times, complement=True))
        incidence, period_count = np.zeros((len(self), len(times))), len(self.eta)
        risks = [self.compute_component_risks(component) for component in range(len(shares))]
        for stratum, rows in self.iterate_strata():
            jumps = self.list_integration_times(stratum)
            edges, positions = np.unique(np.r_[times, jumps[jumps < times.max(initial=0.0)]], return_inverse=True)
            outputs, output_of_time = np.unique(positions[: len(times)], return_inverse=True)
            for share, steps, component_risks in zip(shares, self.list_component_steps(), risks, strict=True):
                cells = np.diff(self.compute_component_totals(steps, edges, stratum).T, axis=0, prepend=0.0)
                for term in range(cause * period_count, (cause + 1) * period_count):
                    curves = _compute_incidences(np.ascontiguousarray(cells), component_risks[:, rows], term, outputs)
                    incidence[rows] += share * curves[output_of_time].T
        return incidence


def _mix_curves(shares: Vector, tables: Iterable[Matrix]) -> Matrix:
    if len(shares) == 1:
        return next(iter(tables))
    return np.minimum(sum(share * table for share, table in zip(shares / shares.sum(), tables, strict=True)), 1.0)


def _compute_incidences(cells: Matrix, risks: Matrix, term: int, outputs: Index) -> Matrix:
    """Return the cells `outputs` by rows, from baseline hazards as cells by terms, and `risks` as terms by rows."""
    incidence = np.empty((len(outputs), risks.shape[1]))

    def fill_block(rows: slice) -> None:
        for start in range(rows.start, rows.stop, BATCH_SIZE):
            batch = slice(start, min(start + BATCH_SIZE, rows.stop))
            incidence[:, batch] = _accumulate_incidence(cells, risks[:, batch].copy(), term, outputs)

    map_row_blocks(fill_block, risks.shape[1], cells.size)
    return incidence


@compiled
def _accumulate_incidence(cells: Matrix, risks: Matrix, term: int, outputs: Index) -> Matrix:
    """In each cell, survival falls by the factor exp(-hazard), divided among the terms in proportion to hazard."""
    row_count, cell = risks.shape[1], 0
    result, survival, incidence = np.empty((len(outputs), row_count)), np.ones(row_count), np.zeros(row_count)
    for j in range(len(outputs)):
        hazard = result[j]  # used as a buffer
        while cell <= outputs[j]:
            hazard[:] = 1e-300
            for k in range(cells.shape[1]):
                step = cells[cell, k]
                for i in range(row_count):
                    hazard[i] += risks[k, i] * step
            step, term_risks = cells[cell, term], risks[term]
            for i in range(row_count):
                fall = survival[i] * (1 - exp(-hazard[i]))
                survival[i] -= fall
                incidence[i] += fall * (term_risks[i] * step / hazard[i])
            cell += 1
        for i in range(row_count):
            result[j, i] = incidence[i]
    return result
