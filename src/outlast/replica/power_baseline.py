"""Cox regression with a fitted baseline k L*^rho, a power of the true one.

For Cox regression this is an approximation. For Weibull regression it is exact, with or without censoring: the fitted
shape is rho times the true one, and the log hazard ratios are kappa times the true ones.
"""

from dataclasses import replace

import numpy as np

from outlast.numerics.arrays import Matrix, Vector
from outlast.replica.cox import CoxDistribution
from outlast.replica.equations import Solution


class PowerBaselineDistribution(CoxDistribution):
    """The nuisance parameters are the log baseline at the geometric mean of L* over events, and log(rho)."""

    def add_nuisance_fields(self, solution: Solution) -> Solution:
        """`k` and `rho` are relative to the fit at the true predictor, which cancels the cells' rounding."""
        rho = float(np.exp(solution.nuisance[1] - self.nuisance[1]))
        return replace(solution, k=float(np.exp(solution.nuisance[0] - rho * self.nuisance[0])), rho=rho)

    def _prepare_baseline(self, entry: Vector, exit: Vector, edges: Vector) -> None:
        log_times = np.log(np.maximum([entry, exit], 1e-300))
        events = self.cells.fraction * self.cells.event
        self._log_times = log_times - events @ log_times[1] / events.sum()
        signs = np.array([-1.0 * (entry > 0), exit > 0])
        self._signed_powers = signs * self._log_times ** np.arange(3)[:, None, None]

    def _fit_baseline(self, risk_sums: Vector) -> Vector:
        nuisance = np.zeros(2)
        for _ in range(50):
            previous, nuisance = nuisance, self._update_baseline(risk_sums, nuisance)
            if np.abs(nuisance - previous).max() < 1e-10:
                break
        return nuisance

    def _update_baseline(self, risk_sums: Vector, nuisance: Vector) -> Vector:
        """Take one Newton step in log(rho), and profile out k."""
        rho = np.exp(nuisance[1])
        total, first, second = self._compute_unit_exposures(rho) @ risk_sums
        mean, variance = first / total, second / total - (first / total) ** 2
        log_rho = nuisance[1] + np.clip((1 - rho * mean) / max(1 + rho**2 * variance, 0.1), -1, 1)
        expected = risk_sums @ self._compute_unit_exposures(np.exp(log_rho))[0]
        return np.array([np.log(self.event_fraction / expected), log_rho])

    def _compute_exposure(self, nuisance: Vector) -> Vector:
        return np.exp(nuisance[0]) * self._compute_unit_exposures(np.exp(nuisance[1]))[0]

    def _sum_log_hazards(self, nuisance: Vector) -> float:
        return float(self.event_fraction * nuisance.sum())

    def _build_cutpoint_design(self) -> Matrix:
        return np.column_stack([np.ones(len(self.cells.event)), -self._log_times[1] / max(self.signal, 1.0)])

    def _compute_unit_exposures(self, rho: float) -> Matrix:
        """Return each cell's exposure at k = 1, and its first two derivatives in `rho`, as three rows."""
        return (self._signed_powers * np.exp(np.minimum(rho * self._log_times, 600))).sum(axis=1)
