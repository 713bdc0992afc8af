"""Cox families whose design matrix is on disk."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from outlast.families import CoxFamily, CoxPoint, Point
from outlast.inference.out_of_core.sweeps import Sweeper, SweepResult
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.disk_matrix import DiskMatrix
from outlast.numerics.grouping import sum_by_group


@dataclass(slots=True)
class SweepPoint(Point):
    sweep: SweepResult


@dataclass(frozen=True)
class ColumnFamily:
    """The whole study as a family with one row for each column, so that maximum likelihood needs no vector by row.

    Its design is the diagonal matrix of `max_deviation`: a row's predictor is its column's largest contribution to any
    patient's.
    """

    sweeper: Sweeper
    weight: Vector
    effective_size: float
    groups: Index | None
    max_deviation: Vector

    def evaluate(self, eta: Vector) -> SweepPoint:
        coef = eta / self.max_deviation
        sweep = self.sweeper.evaluate(lambda X, _: linalg.matvec(X, coef))
        total_curvature = self.sweeper.partitions.event_weight.sum(keepdims=True)
        return SweepPoint(eta, sweep.loss, sweep.gradient / self.max_deviation, total_curvature, sweep)

    def compute_information(self, X: Matrix, point: SweepPoint, extra: Vector | None = None) -> Matrix:
        return self.sweeper.compute_information(point.sweep)

    def compute_score_residuals(self, X: Matrix, point: SweepPoint) -> Matrix:
        """Return a few rows with the same Gram matrix as the scores of the study's groups."""
        gram = self.sweeper.compute_score_gram(point.sweep, self.groups, len(self.weight))
        scale = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
        eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(scale, scale))
        return np.ascontiguousarray((eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T * scale)


class DiskCoxFamily(CoxFamily):
    """A `CoxFamily` that also accepts the study's `DiskMatrix`, with any centring, for a design matrix."""

    def __init__(self, family: CoxFamily, sweeper: Sweeper) -> None:
        super().__init__(family.sets, family.efron, family.offset)
        self._sweeper = sweeper

    def compute_information(self, X: Matrix | DiskMatrix, point: CoxPoint, extra: Vector | None = None) -> Matrix:
        if not isinstance(X, DiskMatrix):
            return super().compute_information(X, point, extra)
        # Centring within strata does not change the information.
        information = self._sweeper.compute_information(self._run_sweep(point))
        return information if extra is None else information + linalg.compute_gram(X, extra)

    def centre_columns(self, X: Matrix | DiskMatrix, weights: Vector) -> Matrix | DiskMatrix:  # type: ignore[override]
        if not isinstance(X, DiskMatrix):
            return super().centre_columns(X, weights)
        strata, shares = self.sets.strata, self.compute_centring_weights(weights)
        means = np.zeros((len(self.sets.starts) - 1, X.shape[1]))
        for rows, block in X:
            means += sum_by_group(block, strata[rows], len(means), shares[rows])

        def iterate_centred_blocks() -> Iterator[tuple[Index, Matrix]]:
            return ((rows, block - means[strata[rows]]) for rows, block in X)

        return DiskMatrix(X.shape, iterate_centred_blocks)

    def compute_hazard_sensitivity(self, X: Matrix | DiskMatrix, point: CoxPoint) -> tuple[Vector, Matrix]:
        if not isinstance(X, DiskMatrix):
            return super().compute_hazard_sensitivity(X, point)
        parts = list(self._sweeper.iterate_hazards(self._run_sweep(point)))
        return np.concatenate([part.variance for part in parts]), np.concatenate([part.means for part in parts])

    def _run_sweep(self, point: CoxPoint) -> SweepResult:
        return self._sweeper.evaluate(lambda _, rows: point.eta[rows])
