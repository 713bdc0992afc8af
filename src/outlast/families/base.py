"""The interface between a regression family and the solver, the correction, leave-one-out and imputation."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, RowSelection, Vector
from outlast.numerics.sparse_matrix import SparseMatrix

MAX_ETA = 300.0  # linear predictors are clipped to this magnitude, so that exp(eta) squared is finite


@dataclass(slots=True)
class Point:
    """A family's weighted, summed loss at the linear predictor `eta`, with its derivatives in `eta`.

    `curvature` is the second derivative with the nuisance parameters (an intercept, a baseline hazard) fixed. It
    bounds the profile Hessian, which is not diagonal: standard errors use `Family.compute_information`.
    """

    eta: Vector
    loss: float
    gradient: Vector
    curvature: Vector


class Family[FamilyPoint: Point = Any](Protocol):
    """A negative log-likelihood with its nuisance parameters profiled out, and so invariant to a shift of `eta`."""

    @property
    def weight(self) -> Vector:
        """The weight of each row."""

    @property
    def effective_size(self) -> float:
        """Kish's effective number of `informative_rows`, to compare with the number of covariates."""

    @property
    def informative_rows(self) -> RowSelection:
        """The rows that limit the information: the events, or the minority classes."""

    def evaluate(self, eta: Vector) -> FamilyPoint:
        """Return the profile loss and its derivatives at `eta`, to which the family adds its offset."""

    def compute_information(self, X: Matrix, point: FamilyPoint, extra: Vector | None = None) -> Matrix:
        """Return the profile Hessian in the coefficients of `X`, plus X' diag(extra) X."""

    def compute_hessian_diagonal(self, point: FamilyPoint) -> Vector:
        """Return the diagonal of the profile Hessian in `eta`."""

    def centre_columns(self, X: Matrix, weights: Vector) -> Matrix:
        """Return `X` minus the weighted column means that the nuisance parameters absorb."""

    def compute_centring_weights(self, weights: Vector) -> Vector:
        """Return each row's normalised weight in the mean that `centre_columns` subtracts from that row."""

    def compute_score_residuals(self, X: Matrix, point: FamilyPoint) -> Matrix:
        """Return each row's weighted contribution to the score, for sandwich covariances."""

    def compute_row_losses(self, point: FamilyPoint, rows: RowSelection, eta: Vector) -> Vector:
        """Return the losses of `rows` at their predictors `eta`, with the nuisance parameters fixed at `point`."""


def compute_profile_scores(X: Matrix, gradient: Vector, nuisance_scores: Matrix, sensitivity: Matrix) -> Matrix:
    """Return the score residuals of independent rows, less the part that the nuisance parameters absorb."""
    if isinstance(X, SparseMatrix):
        return X.scale_rows(-gradient).subtract_product(nuisance_scores, sensitivity)
    return -gradient[:, None] * X - linalg.matmul(nuisance_scores, sensitivity)


def compute_effective_size(weight: Vector) -> float:
    """Return Kish's effective sample size."""
    return float(weight.sum() ** 2 / np.square(weight).sum())
