"""The replica-symmetric order-parameter equations, for any family with one linear predictor.

A row's leave-one-out predictor is h = w y + v z, where y is its standardised true predictor and z is standard normal
noise. Its fitted predictor is the proximal point xi = argmin loss(xi) + epsilon xi^2 / 2 + (xi - h)^2 / (2 tau). With
zeta = p / N, a ridge penalty eta p |beta|^2, D = 2 eta + g a, and <.> the mean over the eigenvalues a of the
covariates' correlation matrix:

    zeta g tau = 1 - E d(xi)/dh
    tau        = <a / D>
    E y (xi - h) = zeta w tau (<a> / <a^2/D> - g)
    v^2        = w^2 (<a> <a^3/D^2> / <a^2/D>^2 - 1) + <a^2/D^2> E (xi - h)^2 / (zeta tau^2)

Source: A. C. C. Coolen, "Replica analysis of overfitting in survival analysis and other generalized linear models"
(2019), whose u^2 is tau here. The family enters only through an `OutcomeDistribution`, which computes the expectations.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Protocol

import numpy as np

from outlast.errors import ConvergenceError
from outlast.numerics.arrays import Vector
from outlast.numerics.solvers import find_fixed_point
from outlast.replica.spectrum import IDENTITY_SPECTRUM, Spectrum

type DistributionFactory = Callable[[float], OutcomeDistribution]  # takes the signal

_MAX_CONTINUATION_STEPS = 40
_MAX_ITERATIONS_PER_STEP = 250


class Moments(NamedTuple):
    """The expectations in the equations, and the nuisance parameters after one step towards their optimum."""

    squared_shift: float  # E (xi - h)^2
    aligned_shift: float  # E y (xi - h)
    leverage: float  # 1 - E d(xi)/dh
    nuisance: Vector


class OutcomeDistribution(Protocol):
    """The joint distribution of the true predictor and the outcome, at one signal."""

    @property
    def signal(self) -> float:
        """The standard deviation of the true predictor."""

    @property
    def nuisance(self) -> Vector:
        """The true nuisance parameters."""

    @property
    def curvature(self) -> float:
        """The mean or a typical curvature of the loss at the true parameters, for starting values."""

    def compute_moments(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> Moments:
        """Return the expectations at these order parameters and fitted nuisance parameters."""

    def compute_excess_loss(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> float:
        """Return the mean training loss of the fit minus that of the true model."""


@dataclass(frozen=True)
class Solution:
    """The order parameters of a fit, whose coefficients are `kappa` times the true ones plus noise.

    The attributes from `intercept` on are the fitted nuisance parameters, and are None where the family has none such.

    Attributes
    ----------
    kappa : float
        The inflation of the coefficients.
    w, v : float
        The standard deviations of the signal and of the noise in a new row's fitted predictor.
    u2 : float
        The shift of a row's predictor per unit of its score, when the row is added to the fit.
    signal : float
        The standard deviation of the true predictor.
    overfitting : float
        The training loss per row minus that of the true model; negative for an overfitted model.
    intercept : float or None
        For logistic regression.
    thresholds : tuple of float or None
        For ordinal and logistic regression.
    noise : float or None
        The fitted residual standard deviation of linear regression.
    k, rho : float or None
        With `baseline="power"`, the fitted cumulative hazard is `k` times the true one to the power `rho`.
    baseline : tuple of ndarray or None
        For Cox regression, the true cumulative hazard on a grid and the fitted one at the same times.
    """

    kappa: float
    w: float
    v: float
    u2: float
    signal: float
    overfitting: float
    nuisance: Vector = field(repr=False)
    g: float = field(default=np.nan, repr=False)
    intercept: float | None = None
    thresholds: tuple[float, ...] | None = None
    noise: float | None = None
    k: float | None = None
    rho: float | None = None
    baseline: tuple[Vector, Vector] | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        items = (f"{name}={np.round(value, 4).tolist()}" for name, value in values.items() if value is not None)
        return f"Solution({', '.join(items)})"


def solve_equations(
    distribution: OutcomeDistribution,
    zeta: float,
    *,
    epsilon: float = 0.0,
    eta: float = 0.0,
    spectrum: Spectrum | None = None,
    start: Solution | None = None,
    tolerance: float = 1e-7,
    max_iterations: int = 2000,
) -> Solution:
    """Iterate the equations on the state (kappa, log v, log tau, *nuisance), or raise `ConvergenceError`."""
    if spectrum is None or eta == 0:
        spectrum = IDENTITY_SPECTRUM
    g = np.nan

    def update_state(state: Vector) -> Vector:
        nonlocal g
        w, v, tau = state[0] * distribution.signal, np.exp(state[1]), np.exp(state[2])
        moments = distribution.compute_moments(w, v, tau, epsilon, state[3:])
        g = np.float64(moments.leverage) / (zeta * tau)
        mean, mean_square, signal_mean, signal_mean_square = spectrum.compute_resolvent_moments(eta, g)
        v2 = w**2 * (signal_mean_square / signal_mean**2 - 1) + mean_square * moments.squared_shift / (zeta * tau**2)
        kappa = (g * w + moments.aligned_shift / (zeta * tau)) * signal_mean / distribution.signal
        return np.concatenate(([kappa, np.log(max(v2, 1e-300)) / 2, np.log(mean)], moments.nuisance))

    if start is None:
        curvature = distribution.curvature + epsilon + 2 * eta * zeta
        kappa = distribution.curvature / curvature
        state = np.r_[kappa, np.log(zeta * kappa / curvature) / 2, np.log(zeta / curvature), distribution.nuisance]
    else:
        state = np.r_[start.kappa, np.log(start.v), np.log(start.u2), start.nuisance]
    state = find_fixed_point(update_state, state, tolerance, max_iterations)
    kappa, v, tau = float(state[0]), float(np.exp(state[1])), float(np.exp(state[2]))
    w = kappa * distribution.signal
    excess_loss = distribution.compute_excess_loss(w, v, tau, epsilon, state[3:])
    return Solution(kappa, w, v, tau, distribution.signal, excess_loss, state[3:], float(g))


def solve_by_continuation(
    distribution: OutcomeDistribution,
    zeta: float,
    *,
    epsilon: float = 0.0,
    eta: float = 0.0,
    spectrum: Spectrum | None = None,
    start: Solution | None = None,
    tolerance: float = 1e-7,
) -> Solution:
    """Solve at `zeta` directly or, if that fails as it can for a large inflation, in steps from a smaller zeta."""
    solved_zeta, trial_zeta = 0.0, zeta
    for _ in range(_MAX_CONTINUATION_STEPS):
        try:
            with np.errstate(all="ignore"):
                start = solve_equations(
                    distribution, trial_zeta, epsilon=epsilon, eta=eta, spectrum=spectrum, start=start,
                    tolerance=tolerance, max_iterations=_MAX_ITERATIONS_PER_STEP,
                )  # fmt: skip
        except ConvergenceError, np.linalg.LinAlgError:
            if trial_zeta - solved_zeta < 0.003 * trial_zeta:
                break
            start = start if solved_zeta else None
            trial_zeta = (solved_zeta + trial_zeta) / 2 if solved_zeta else trial_zeta / 3
            continue
        if trial_zeta == zeta:
            return start
        solved_zeta, trial_zeta = trial_zeta, min(trial_zeta + 1.5 * (trial_zeta - solved_zeta), zeta)
    raise ConvergenceError(
        f"The replica equations have no solution that can be reached beyond zeta = {solved_zeta:.3g}."
    )
