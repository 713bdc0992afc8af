"""Families whose intercept is fixed at zero. Their covariates and offset must not be centred."""

import numpy as np
from scipy.special import expit

from outlast.families.intercept import InterceptFamily, InterceptPoint, LinearFamily, LogisticFamily
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector


class NoInterceptFamily(InterceptFamily):
    """Mixin for a zero intercept, which has no variance and absorbs no column mean."""

    def compute_intercept_covariance(self, point: InterceptPoint) -> Matrix:
        return np.zeros((1, 1))

    def compute_centring_weights(self, weights: Vector) -> Vector:
        return np.zeros(len(weights))

    def _solve_intercept(self, values: Vector) -> float:
        return 0.0


class NoInterceptLinearFamily(NoInterceptFamily, LinearFamily):
    """Least squares through the origin."""


class NoInterceptLogisticFamily(NoInterceptFamily, LogisticFamily):
    """The log odds of y = 1 are `eta`."""

    def evaluate(self, eta: Vector) -> InterceptPoint:
        sign = 1 - 2 * self.y
        margin = sign * self.add_offset(eta)  # the log odds of the class that was not observed
        weighted_error = self.weight * expit(margin)
        loss = linalg.dot(self.weight, np.logaddexp(0.0, margin))
        return InterceptPoint(eta, loss, sign * weighted_error, weighted_error * expit(-margin), np.zeros(1))
