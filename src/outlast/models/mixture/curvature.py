"""The inverse Hessian of a mixture's loss in its parameters and its baseline's log steps, by finite differences.

The gradient is differenced along each parameter, and along a subspace of the steps. Outside that subspace the Hessian
is taken to be the identity, as it is in the solver's coordinates if the latent variable is observed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from outlast.inference.joint_likelihood import invert_regularised
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Matrix, Vector

DIFFERENCE_STEP = 1e-5
MAX_REUSED_VARIANCE = 1e3  # beyond it a parameter is barely identified, and its variance changes quickly
MAX_REUSED_DISTANCE = 3.0  # in standard errors of any parameter
MAX_ERROR_CHANGE = 0.08  # relative, in any standard error, times the root of the tables that share a curvature


@dataclass(frozen=True)
class Curvature:
    """The inverse Hessian at `point`, in the solver's coordinates.

    Attributes:
        is_fixed: Marks the parameters that are on a bound.
        covariance: Of the parameters, with the steps profiled out.
        response: Minus the derivatives of the profiled steps in the parameters.
        basis: Orthonormal rows that span the subspace of the steps.
        excess: The steps' covariance in that subspace, given the parameters, less the identity.
        remaining_uses: How many further imputed tables can take this curvature for their own.
    """

    point: Vector
    is_fixed: Mask
    covariance: Matrix
    response: Matrix
    basis: Matrix
    excess: Matrix
    remaining_uses: int = 0

    @classmethod
    def from_differences(
        cls,
        compute_gradient: Callable[[Vector], Vector],
        point: Vector,
        is_fixed: Mask,
        build_basis: Callable[[Matrix], Matrix],
    ) -> Self:
        """`build_basis` takes the steps' first-order response to each parameter."""
        size, gradient = len(is_fixed), compute_gradient(point)

        def differentiate_gradient(span: slice, direction: Vector) -> Vector:
            moved = point.copy()
            moved[span] += DIFFERENCE_STEP * direction
            return (compute_gradient(moved) - gradient) / DIFFERENCE_STEP

        rows = np.array([differentiate_gradient(slice(size), axis) for axis in np.eye(size)])
        rows[is_fixed] = rows[:, :size][:, is_fixed] = 0.0
        cross = rows[:, size:]
        basis = build_basis(cross)
        reduced = basis @ np.array([differentiate_gradient(slice(size, None), axis)[size:] for axis in basis]).T
        reduced_inverse = invert_regularised((reduced + reduced.T) / 2, np.ones(len(basis)))
        response = basis.T @ (reduced_inverse @ (basis @ cross.T))
        profile = rows[:, :size] - cross @ response + np.diag(1.0 * is_fixed)
        covariance = invert_regularised((profile + profile.T) / 2, np.ones(size))
        return cls(point, is_fixed, covariance, response, basis, reduced_inverse - np.eye(len(basis)))

    @property
    def is_well_conditioned(self) -> bool:
        return max(self.covariance.max(), self.excess.max()) < MAX_REUSED_VARIANCE

    def allow_reuse(self, previous: Self, max_table_count: int) -> Self:
        """Serve as many tables as the change since `previous` allows, so that pooled errors keep to about 1%."""
        change = np.abs(np.log(self.covariance.diagonal() / previous.covariance.diagonal())).max() / 2
        table_count = np.clip((MAX_ERROR_CHANGE / max(change, 1e-9)) ** 2, 1, max_table_count)
        return replace(self, remaining_uses=int(table_count) - 1)

    def holds_at(self, point: Vector, is_fixed: Mask) -> bool:
        """Return whether the maximum `point` of a similar table is near enough to share this curvature."""
        distances = np.abs(point - self.point)[: len(is_fixed)] / np.sqrt(self.covariance.diagonal())
        return bool(distances.max() < MAX_REUSED_DISTANCE and (is_fixed == self.is_fixed).all())

    def solve(self, gradient: Vector) -> Vector:
        """Return the inverse Hessian times `gradient`."""
        size = len(self.covariance)
        steps = gradient[size:]
        move = self.covariance @ (gradient[:size] - linalg.rmatvec(self.response, steps))
        within_basis = linalg.rmatvec(self.basis, self.excess @ linalg.matvec(self.basis, steps))
        return np.concatenate((move, steps + within_basis - linalg.matvec(self.response, move)))

    def compute_step_variance(self, errors: Vector, spans: list[slice]) -> Vector:
        """Return each step's increment to the variance of the cumulative hazard, given the parameters.

        `errors` are the steps' standard errors if the latent variable is observed, and `spans` the strata's steps.
        """
        variance = errors**2
        for span in spans:
            totals = np.cumsum(errors[span, None] * self.basis.T[span], axis=0)
            variance[span] += np.diff(np.sum(totals @ self.excess * totals, axis=1), prepend=0.0)
        return variance
