"""The posterior in the space of the rows, for designs with about as many columns as rows, or more.

With site precisions T, the pseudo-outcomes shift / precision have covariance K + T^-1, where K is the prior covariance
of the linear predictor without slab effects. P is the inverse of that, and `residual` is P times the pseudo-outcomes
less the slab effects. Intercepts and unpenalised columns U enter K with a variance too large to shrink them. Z denotes
the standardised, penalised columns. It is kept in single precision, which halves the memory and the time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

from outlast.errors import ConvergenceError
from outlast.families import LinearFamily, Point
from outlast.families.intercept import can_be_overdispersed
from outlast.inference.design import Design
from outlast.inference.ridge.fitting import RidgeFit
from outlast.inference.spike_slab.prior import FLAT_VARIANCE, SIGNAL_PRIOR_POWER, Prior
from outlast.inference.spike_slab.rows import FamilyBuilder, RowSites
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.sparse_matrix import SparseMatrix

CHUNK_WIDTH = 2048  # columns processed at a time
SITE_TOLERANCE = 0.03  # of the relative change in the rows' total precision
MAX_ROW_REDUCTION = 0.7  # the share of a row's entry of P that the slab effects' uncertainty can remove
INITIAL_FRAILTY = 0.1  # the variance of a count's own random effect, without which the background absorbs it
MIN_NOISE_SHARE = 1e-4  # of a numeric outcome's variance


@dataclass(frozen=True)
class _SparseTranspose:
    """Stands for Z' in single precision, and makes only the requested rows of it dense."""

    Z: SparseMatrix

    def __len__(self) -> int:
        return self.Z.shape[1]

    def __getitem__(self, columns: Index | slice) -> Matrix:
        return self.Z[:, columns].T.astype(np.float32, order="C")


class DualModel:
    """A `GaussianModel`. It starts from the fit `pilot`, or else from the null model."""

    def __init__(
        self,
        design: Design,
        unpenalised: Mask,
        blocks: Index,
        strata: Index,
        pilot: RidgeFit | None,
        build_family: FamilyBuilder | None,
    ) -> None:
        self.design, self._blocks, self._unpenalised = design, blocks, unpenalised
        scale, penalised, row_count = design.variance**-0.5, np.flatnonzero(~unpenalised), len(design.X)
        self.U = design.X[:, unpenalised] * scale[unpenalised]
        self.Zt: Matrix | _SparseTranspose
        if isinstance(design.X, SparseMatrix):
            self.Zt = _SparseTranspose(design.X.take(penalised, axis=1).scale_columns(scale[penalised]))
        else:
            self.Zt = np.empty((len(penalised), row_count), np.float32)
        self._block_kernels = np.zeros((blocks.max() + 1, row_count, row_count))
        for chunk in self._iterate_chunks():
            if isinstance(self.Zt, np.ndarray):
                self.Zt[chunk] = (design.X.take(penalised[chunk], axis=1) * scale[penalised[chunk]]).T
            for block in np.unique(blocks[chunk]):
                self._block_kernels[block] += blas.ssyrk(1.0, self.Zt[chunk][blocks[chunk] == block].T)
        self._block_kernels += np.triu(self._block_kernels, 1).mT
        self._flat_kernel = FLAT_VARIANCE * (linalg.matmul(self.U, self.U.T) + (strata[:, None] == strata))
        self._counts = np.ones(row_count) if design.frequencies is None else design.frequencies
        self._units = np.arange(row_count) if design.groups is None else design.groups
        self._is_same_unit = self._units[:, None] == self._units
        self._unit_kernel = self._block_kernels.sum(axis=0) * self._is_same_unit
        self._frailty = INITIAL_FRAILTY if can_be_overdispersed(design.family) else 0.0
        self._has_noise_level = isinstance(design.family, LinearFamily)
        start = design.null_point if pilot is None else pilot.minimum.point
        left_out = start if pilot is None else design.family.evaluate(pilot.left_out)
        self._design_effect = self._estimate_design_effect(left_out.gradient)
        dispersion = design.weight_unit / 2 if self._has_noise_level else design.score_weight
        self.rows = RowSites.build(design.family, build_family, self._counts, dispersion * self._design_effect, start)

    @property
    def unit(self) -> float:
        return self.rows.dispersion / self.design.weight_unit / self._design_effect if self._has_noise_level else 1.0

    def condition(self, variance: Vector, candidates: Index, is_exact: bool) -> None:
        self._candidates = self.Zt[candidates].astype(float)
        self._kernel = self._build_kernel(variance, candidates)
        root = np.sqrt(self.rows.precision)
        scaled = (self._kernel + self._flat_kernel) * np.outer(root, root)
        scaled.flat[:: len(root) + 1] += 1 + self._frailty * self.rows.precision
        if (factor := linalg.cholesky(scaled)) is None:
            raise ConvergenceError("The spike-and-slab fit failed; rescale extreme weights, or use penalty='ridge'.")
        self.P = linalg.invert_cholesky(factor) * np.outer(root, root)
        self._projected = linalg.matmul(self._candidates, self.P)
        self._set_residual(linalg.matvec(self.P, self.rows.shift / self.rows.precision), candidates)
        self._traces = np.einsum("kij,ij->k", self._block_kernels, self.P)
        if is_exact:
            whitener = (lapack.dtrtri(factor, 1)[0] * root).astype(np.float32, order="F")
            whitened = (blas.strmm(1.0, whitener, self.Zt[chunk].T, lower=1) for chunk in self._iterate_chunks())
            information = np.concatenate([np.einsum("ij,ij->j", chunk, chunk) for chunk in whitened])
            self._relative_information = information / self._traces[self._blocks]
        self.information = self._relative_information * self._traces[self._blocks]

    def compute_gram(self, columns: Index, others: Index | slice) -> Matrix:
        if others is columns:
            gram = linalg.matmul(self._projected, self._candidates.T)
            return (gram + gram.T) / 2
        projected = linalg.matmul(self.Zt[columns].astype(float), self.P)
        if isinstance(self.Zt, _SparseTranspose):
            return self.Zt.Z.take(np.arange(len(self.Zt))[others], axis=1).rmatmul(projected).T
        return blas.sgemm(1.0, projected.T, self.Zt[others].T, trans_a=1).T

    def add_effects(self, candidates: Index, mean: Vector, covariance: Matrix) -> Vector:
        projected = self._projected
        self._effects = linalg.rmatvec(self._candidates, mean)
        self._set_residual(self.residual - linalg.rmatvec(projected, mean), candidates)
        reduction = linalg.matmul(np.ascontiguousarray(projected.T), linalg.matmul(covariance, projected))
        # Where a row decides between modes, the linear response to it overstates its influence.
        scale = np.sqrt(np.minimum(MAX_ROW_REDUCTION * self.P.diagonal() / np.maximum(reduction.diagonal(), 1e-200), 1))
        self._reduction, self._effect_covariance = reduction * np.outer(scale, scale), covariance
        shares = 1 - np.einsum("kij,ij->k", self._block_kernels, self._reduction) / self._traces
        return np.maximum(shares, 0.1)[self._blocks]

    def update_likelihood(self, prior: Prior) -> bool:
        previous_total = self.rows.precision.sum()
        if self._has_noise_level:
            self._update_noise(prior)
        else:
            self.rows.update(*self._compute_row_posterior())
            self._frailty *= linalg.dot(self.residual, self.residual) / np.trace(self.P - self._reduction)
        return bool(abs(np.log(self.rows.precision.sum() / previous_total)) < SITE_TOLERANCE)

    def estimate_unpenalised(self) -> tuple[Vector, Matrix]:
        U = np.ascontiguousarray(self.U.T)
        cross = linalg.matmul(U, self._projected.T)
        information = linalg.matmul(linalg.matmul(U, self.P), self.U) - cross @ self._effect_covariance @ cross.T
        covariance = FLAT_VARIANCE * (np.eye(len(U)) - FLAT_VARIANCE * information)
        return FLAT_VARIANCE * linalg.matvec(U, self.residual), (covariance + covariance.T) / 2

    def compute_left_out_move(self, fitted: Vector) -> Vector:
        """The intercepts' own move is omitted: it opposes each row's outcome, and would hide a signal."""
        kernel = self._kernel + FLAT_VARIANCE * linalg.matmul(self.U, self.U.T)
        response = linalg.matmul(kernel, self.P) + self._reduction * (1 / self.rows.precision + self._frailty)[:, None]
        errors = linalg.matvec(self._compute_error_covariance(), self.residual)
        return -linalg.matvec(response * self._is_same_unit, errors)

    def estimate_attenuation(self, left_out: Point) -> float:
        """`residual` is the true score, so its covariance with the model's score is that score's response to risk."""
        curvature = float(self.design.family.compute_hessian_diagonal(left_out).sum())
        response = -linalg.dot(left_out.gradient, self.residual / self._counts) * self._design_effect
        return float(np.clip(response / curvature, 0.3, 1.0))

    def compute_sandwich_ratios(self) -> Vector:
        """A column's score is its row of Z P times the units' left-out errors, whose covariance the model gives."""
        precision, covariance = self.P - self._reduction, self._compute_error_covariance()
        errors = linalg.matvec(covariance, self.residual)
        scale = np.sqrt(self._counts)

        def compute_ratios(columns: Matrix) -> Vector:
            weights = np.ascontiguousarray(linalg.matmul(columns.astype(float), precision).T) * scale[:, None]
            observed = np.sum(sum_by_group(weights, self._units, self._units.max() + 1, errors) ** 2, axis=0)
            return observed / np.einsum("ij,ij->j", linalg.matmul(covariance, weights), weights)

        ratios = np.empty(len(self._unpenalised))
        ratios[~self._unpenalised] = np.concatenate(
            [compute_ratios(self.Zt[chunk]) for chunk in self._iterate_chunks()]
        )
        ratios[self._unpenalised] = compute_ratios(np.ascontiguousarray(self.U.T)) if self.U.size else 1.0
        return ratios

    def compute_score_terms(self, columns: Index) -> tuple[Matrix, Vector, Vector]:
        X = self.design.family.centre_columns(self.Zt[columns].T.astype(float), self.P.diagonal())
        residual = self.residual + linalg.matvec(self.P, self._effects)  # a slab effect may have absorbed an outlier
        return X, residual, self.P.diagonal()

    def compute_expansion_errors(self, column: int, changes: Vector) -> Vector:
        (mean, variance), X = self._compute_row_posterior(), self.compute_score_terms(np.array([column]))[0]
        response = X[:, 0] * self.P.diagonal() / self.rows.precision
        return np.array([self.rows.compute_site_error(mean + change * response, variance) for change in changes])

    def _compute_row_posterior(self) -> tuple[Vector, Vector]:
        """Return the mean and variance of each row's predictor, intercepts included."""
        kernel, precision = self._kernel + self._flat_kernel, self.rows.precision
        kernel.flat[:: len(kernel) + 1] += self._frailty
        variance = (np.einsum("ij,ij->i", kernel, self.P) + self._reduction.diagonal() / precision) / precision
        return self._effects + linalg.matvec(kernel, self.residual), np.maximum(variance, 1e-10)

    def _iterate_chunks(self) -> Iterator[slice]:
        return (slice(start, start + CHUNK_WIDTH) for start in range(0, len(self.Zt), CHUNK_WIDTH))

    def _set_residual(self, residual: Vector, candidates: Index) -> None:
        self.residual = residual
        if isinstance(self.Zt, _SparseTranspose):
            self.score = self.Zt.Z.rmatvec(residual)
        else:
            self.score = blas.sgemv(1.0, self.Zt.T, residual, trans=1).astype(float)
        self.score[candidates] = linalg.matvec(self._candidates, residual)

    def _build_kernel(self, variance: Vector, candidates: Index) -> Matrix:
        shared = np.zeros(len(self._block_kernels))
        np.maximum.at(shared, self._blocks, variance)
        excess = variance[candidates] - shared[self._blocks[candidates]]
        kernel = np.einsum("k,kij->ij", shared, self._block_kernels)
        return kernel + linalg.matmul(np.ascontiguousarray(self._candidates.T * excess), self._candidates)

    def _compute_error_covariance(self) -> Matrix:
        """Return the map from `residual` to each unit's error in a fit without it, over the unit's count."""
        blocks = (self.P - self._reduction) * self._is_same_unit + np.diag((self._counts - 1) * self.rows.precision)
        if self.design.groups is None:
            return np.diag(1 / np.maximum(blocks.diagonal(), 1e-300))
        scale = np.sqrt(np.outer(self.rows.precision, self.rows.precision))
        return np.linalg.inv(blocks / scale + 1e-9 * np.eye(len(scale))) / scale

    def _estimate_design_effect(self, gradient: Vector) -> float:
        """Return the factor by which dependence within units inflates the variance of a typical column's score."""
        independent = linalg.dot(self._unit_kernel.diagonal(), gradient**2)
        return max(linalg.dot(gradient, linalg.matvec(self._unit_kernel, gradient)) / max(independent, 1e-300), 1.0)

    def _update_noise(self, prior: Prior) -> None:
        """Rescale the sites of a linear model, so that the units' scores vary as much as the model expects."""
        rows, root = self.rows, np.sqrt(self._counts)
        patients = self.P - self._reduction + np.diag((self._counts - 1) * rows.precision)
        observed = linalg.dot(self.residual / root, linalg.matvec(self._unit_kernel, self.residual / root))
        expected = np.sum(patients * self._unit_kernel / np.outer(root, root))
        df = float(np.sum(patients.diagonal() / rows.precision))
        penalties = prior.compute_signal_penalty(self.unit)
        ratio = (df * observed / expected + penalties.sum()) / (df + SIGNAL_PRIOR_POWER * len(penalties))
        rows.scale_dispersion(max(ratio, MIN_NOISE_SHARE / self.unit))
