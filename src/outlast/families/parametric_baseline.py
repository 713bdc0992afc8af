"""The baseline of a parametric survival model: the map from time to a variable z with a standard distribution.

    z = basis(u) @ gamma + eta,    u = log(time) - constants[0]

With the basis (1, u) this is an accelerated failure time model, and with a natural cubic spline it is Royston and
Parmar's. `gamma[0]` is always a level, equivalent to a shift of `eta`. The layouts of `gamma` are:

    exponential                 level                                   the slope in u is 1
    with a scale                level, slope
    spline                      level, slope, a coefficient for each inner knot
    strata, with a scale        level, slope, log(r) for each stratum   z is multiplied by the stratum's r
    strata, without a scale     0, the unstratified layout for each stratum

A distribution's shape follows the basis coefficients: the generalised gamma has (level, slope, Q), and the Gompertz
(level, shape), where the shape transforms u. So strata share Q, and each has a Gompertz shape of its own.

`Parameters.nuisance` is `gamma`, except that a model with a scale stores the logarithm of its slope.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outlast.families.distributions import compute_cumulative_hazard, invert_cumulative_hazard
from outlast.families.time_distributions import TimeDistribution
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_LOG_TIME = 700.0
INVERSION_GRID_SIZE = 2000  # between the boundary knots


@dataclass(frozen=True, eq=False)
class ParametricBaseline:
    """`constants` has the centre of log time, then any knots as values of u. Without strata, `stratum_count` is 0.

    `shape_penalty` is the precision of a normal prior on the shape, during fitting.
    """

    distribution: TimeDistribution
    constants: Vector
    stratum_count: int = 0
    shape_penalty: float = 0.0

    @property
    def knots(self) -> Vector:
        return self.constants[1:]

    @property
    def basis_size(self) -> int:
        return len(self.knots) or 1 + self.distribution.has_scale

    @property
    def block_size(self) -> int:
        """The number of basis coefficients, and any shape."""
        return self.basis_size + (self.distribution.shape is not None)

    @property
    def has_fixed_slope(self) -> bool:
        return self.basis_size == 1

    @property
    def has_stratum_scales(self) -> bool:
        return self.stratum_count > 0 and self.distribution.has_scale

    @property
    def has_stratum_levels(self) -> bool:
        return self.stratum_count > 0 and not self.distribution.has_scale

    @cached_property
    def parameter_indices(self) -> Index:
        """For each stratum, the indices in `gamma` of its basis coefficients, any shape, and any log(r)."""
        count, size = max(self.stratum_count, 1), self.block_size
        if self.has_stratum_scales:
            return np.column_stack([np.tile(np.arange(size), (count, 1)), size + np.arange(count)])
        return self.has_stratum_levels + np.arange(count * size).reshape(count, size)

    @cached_property
    def parameter_count(self) -> int:
        return int(self.parameter_indices.max()) + 1

    @property
    def shape_indices(self) -> Index:
        """The index in `gamma` of each stratum's shape, if the distribution has one."""
        return self.parameter_indices[:, self.basis_size : self.block_size].ravel()

    def get_standard_shape(self, gamma: Vector) -> float | None:
        """Return the `shape` argument of the functions in `distributions`."""
        has_shape = self.distribution.shape is not None and self.distribution.transform is None
        return float(gamma[self.basis_size]) if has_shape else None

    def convert_to_gamma(self, nuisance: Vector) -> Vector:
        gamma = nuisance.copy()
        if self.distribution.has_scale:
            gamma[1] = np.exp(nuisance[1])
        return gamma

    def convert_offset(self, gamma: Vector, offset: Vector) -> Vector:
        """Return the shift of `eta` that is equivalent to `offset`, which is on the log hazard or on log time."""
        if self.distribution.is_hazard_scale:
            return offset
        return -offset if self.has_fixed_slope else -gamma[1] * offset

    def compute_basis(self, u: Matrix, derivative: bool = False) -> Matrix:
        """Return the basis functions, or their derivatives in `u`, along a new first axis."""
        basis = np.empty((self.basis_size, *u.shape))
        basis[0] = 0.0 if derivative else 1.0
        basis[1:2] = 1.0 if derivative else u
        if len(knots := self.knots.reshape(-1, *[1] * u.ndim)):
            excess = np.maximum(u - knots, 0.0)
            powers = excess * excess * (3.0 if derivative else excess)
            span = knots[-1] - knots[0]
            shares = (knots[1:-1] - knots[0]) / span
            basis[2:] = (powers[1:-1] - (1 - shares) * powers[0] - shares * powers[-1]) / span**2
        return basis

    def compute_cumulative_hazard(
        self, gamma: Vector, times: Matrix, eta: Matrix, strata: Index | None = None
    ) -> Matrix:
        z = self.compute_z(gamma, times, eta, strata)
        return compute_cumulative_hazard(self.distribution.standard, z, self.get_standard_shape(gamma))

    def invert_cumulative_hazard(
        self, gamma: Vector, hazards: Vector, eta: Vector, strata: Index | None = None
    ) -> Vector:
        """Return the time at which each row reaches its cumulative hazard; infinity if it levels off before."""
        z = invert_cumulative_hazard(self.distribution.standard, hazards, self.get_standard_shape(gamma))
        return self.invert_z(gamma, z, eta, strata)

    def compute_z(self, gamma: Vector, times: Matrix, eta: Matrix, strata: Index | None = None) -> Matrix:
        """`times`, `eta` and `strata` are broadcast together. At an infinite time, z is infinite or a plateau."""
        transform = self.distribution.transform
        is_finite = (times > 0) & ((times < np.inf) | (transform is not None))
        u = np.log(np.where(is_finite, times, 1.0)) - self.constants[0]
        if transform is not None:
            u = transform.apply(u, gamma[self.shape_indices[0 if strata is None else strata]])[0]
        z = self._evaluate_baseline(gamma, u, 0 if strata is None or not self.has_stratum_levels else strata)
        z = np.where(is_finite, z, np.where(times > 0, np.inf, -np.inf)) + eta
        return z * self._compute_factors(gamma, strata) if self.has_stratum_scales else z

    def invert_z(self, gamma: Vector, z: Vector, eta: Vector, strata: Index | None = None) -> Vector:
        """Return the time at which each row reaches its `z`. The baseline is linear in u beyond the knots."""
        targets = (z / self._compute_factors(gamma, strata) if self.has_stratum_scales else z) - eta
        inner = np.linspace(self.knots[0], self.knots[-1], INVERSION_GRID_SIZE) if len(self.knots) else np.zeros(1)
        grid = np.r_[inner[0] - MAX_LOG_TIME, inner, inner[-1] + MAX_LOG_TIME]
        groups = strata if strata is not None and self.has_stratum_levels else np.zeros(len(targets), np.intp)
        u = np.empty(len(targets))
        for group in np.flatnonzero(np.bincount(groups)):
            rows = groups == group
            u[rows] = np.interp(targets[rows], self._evaluate_baseline(gamma, grid, int(group)), grid)
        if (transform := self.distribution.transform) is not None:
            return np.exp(transform.invert(u, gamma[self.shape_indices[groups]]) + self.constants[0])
        return np.exp(np.clip(u + self.constants[0], -MAX_LOG_TIME, MAX_LOG_TIME))

    def _evaluate_baseline(self, gamma: Vector, u: Matrix, strata: Index | int) -> Matrix:
        coefficients = gamma[self.parameter_indices.T[: self.basis_size]]
        z = (u if self.has_fixed_slope else 0.0) + (gamma[0] if self.has_stratum_levels else 0.0)
        for values, function in zip(coefficients, self.compute_basis(u), strict=True):
            z = z + values[strata] * function
        return np.asarray(z)

    def _compute_factors(self, gamma: Vector, strata: Index | None) -> Vector:
        return np.exp(gamma[self.block_size :])[strata]
