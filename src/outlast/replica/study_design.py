"""The power and expected predictive performance of a study of a given size.

In a fit of p covariates, a coefficient per standard deviation has the standard error v / (kappa sqrt(p)), which gives
the power of the corrected test. A new patient's maximum-likelihood predictor is w y + v z, which gives its calibration
slope and concordance. Covariates are assumed to be normal, and without a schedule all censoring is at one time.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtr, stdtrit

from outlast.errors import ConvergenceError, InputError, check_number, format_count
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.solvers import find_fixed_point
from outlast.replica.cox import CoxDistribution
from outlast.replica.equations import Solution, solve_by_continuation
from outlast.replica.scenarios import ScenarioDistribution, build_scenario
from outlast.replica.schedule import ExpectedFollowUp, Schedule
from outlast.replica.theory import critical_zeta

MAX_PATIENTS = 100_000_000
_MIN_EXCESS_PATIENTS = 6  # over the covariate count; with fewer, the default fit is a ridge fit
_SMALL_TAU = 1e-4  # so small that xi - h is tau times the row's score
_BIN_COUNT = 120


class ExpectedResults(NamedTuple):
    """The expected results of a study of one size.

    Attributes
    ----------
    patients : int
        The sample size.
    events : float
        The expected number of events or, for an ordinal outcome, of patients outside the most frequent class.
    power, se : float
        The power of the corrected test of the effect, and the corrected standard error.
    kappa : float
        The inflation of the maximum-likelihood coefficients; infinite where they do not exist.
    calibration : float
        Their calibration slope on new patients, ideally 1; NaN where they do not exist.
    concordance : float
        The C-index of the corrected coefficients on new patients.
    """

    patients: int
    events: float
    power: float
    se: float
    kappa: float
    calibration: float
    concordance: float


@dataclass(frozen=True)
class StudyDesign:
    """The assumptions of a plan. `spread` is the tested covariate's standard deviation, given the other covariates."""

    family: str
    covariates: int
    signal: float
    effect: float | None
    spread: float
    level: float
    outcome: dict[str, object]
    exposed: float | None = None
    margin: float | None = None
    schedule: Schedule | None = None

    @property
    def is_unadjusted_trial(self) -> bool:
        """Whether the only covariate is binary, so that nothing said of normal covariates' predictions applies."""
        return self.covariates == 1 and self.exposed is not None

    @property
    def null_effect(self) -> float:
        """The coefficient under the null hypothesis."""
        if self.margin is None:
            return 0.0
        return self.margin if self.family == "linear" else math.log(self.margin)

    @cached_property
    def follow_up(self) -> ExpectedFollowUp | None:
        return None if self.schedule is None else self._build_follow_up(self.schedule)

    @property
    def min_patients(self) -> int:
        return self.covariates + _MIN_EXCESS_PATIENTS

    def check_patients(self, patients: float) -> int:
        """Return the sample size `patients` as an integer, or raise `InputError`."""
        if check_number("patients", patients, 0, 4 * MAX_PATIENTS, include_high=True) < self.min_patients:
            raise InputError(
                f"{format_count(self.covariates, 'covariate')} need at least {self.min_patients:,} patients to be "
                f"tested one by one, not {patients:,}. With fewer, the fit is a ridge fit: see replica.solve with eta."
            )
        return round(patients)

    def compute_results(self, patients: int) -> ExpectedResults:
        corrected, mle = self._solve_corrected(patients), self._solve_mle(patients)
        return ExpectedResults(
            patients,
            patients * self._distribution.event_fraction,
            self.compute_power(patients),
            self._compute_se(corrected),
            np.inf if mle is None else mle.kappa,
            np.nan if mle is None else self._solve_calibration_slope(mle),
            self.compute_concordance(corrected.v / corrected.w),
        )

    def compute_power(self, patients: float) -> float:
        if self.effect is None:
            return np.nan
        df = patients - self.covariates - 1
        noncentrality = abs(self.effect - self.null_effect) / self._compute_se(self._solve_corrected(patients))
        critical = stdtrit(df, 1 - self.level / 2)
        other_tail = stdtr(df, -noncentrality - critical) if self.margin is None else 0.0
        return float(stdtr(df, noncentrality - critical) + other_tail)

    def compute_calibration(self, patients: float) -> float:
        """Return the calibration slope of the maximum-likelihood fit, or zero if that does not exist."""
        mle = self._solve_mle(patients)
        return 0.0 if mle is None else self._solve_calibration_slope(mle)

    def compute_concordance(self, noise: float) -> float:
        """Return the C-index of the predictor y + `noise` z."""
        y = self._distribution.y
        probabilities = ndtr((y[:, None] - y) / max(np.sqrt(2) * noise, 1e-9))
        return float(np.average(probabilities, weights=self._pair_masses))

    @cached_property
    def _distribution(self) -> ScenarioDistribution:
        distribution = build_scenario(self.family, self.signal, _BIN_COUNT, **self.outcome)  # validates the settings
        if self.follow_up is None:
            return distribution
        return CoxDistribution(self.follow_up.build_cells(_BIN_COUNT), self.signal)

    @cached_property
    def _critical_zeta(self) -> float:
        if self.follow_up is not None:
            return CoxDistribution(self.follow_up.build_cells(32), self.signal).compute_critical_zeta()
        return critical_zeta(self.family, self.signal, **self.outcome)  # type: ignore[arg-type]

    @cached_property
    def _pair_masses(self) -> Matrix:
        return self._distribution.compute_pair_masses()

    @cached_property
    def _allocation_efficiency(self) -> float:
        """At most 1, so that a plan never has fewer events than Schoenfeld's formula asks for."""
        if self.family != "cox" or self.exposed is None or self.effect is None:
            return 1.0
        end = -math.log(max(1 - self._distribution.event_fraction, 1e-6)) * math.exp(-self.exposed * self.effect)
        follow_up = self.follow_up or self._build_follow_up(Schedule(math.log(2), 0.0, end, 0.0))
        return min(follow_up.compute_allocation_efficiency(), 1.0)

    def _build_follow_up(self, schedule: Schedule) -> ExpectedFollowUp:
        exposed = self.exposed or 0.0
        effect = self.effect if self.effect and exposed else 0.0
        other_variance = 0.0 if self.is_unadjusted_trial else self.signal**2 - effect**2 * exposed * (1 - exposed)
        return schedule.build_follow_up(effect, exposed, math.sqrt(max(other_variance, 0.0)))

    def _solve_corrected(self, patients: float) -> Solution:
        zeta = self.covariates / patients
        epsilon = 0.0 if self.family == "linear" else zeta / 2
        return solve_by_continuation(self._distribution, zeta, epsilon=epsilon, tolerance=1e-6)

    def _solve_mle(self, patients: float) -> Solution | None:
        zeta = self.covariates / patients
        if zeta >= 0.97 * self._critical_zeta:
            return None
        try:
            return solve_by_continuation(self._distribution, zeta, tolerance=1e-6)
        except ConvergenceError:
            return None

    def _compute_se(self, fit: Solution) -> float:
        return fit.v / (fit.kappa * math.sqrt(self.covariates * self._allocation_efficiency) * self.spread)

    def _solve_calibration_slope(self, fit: Solution) -> float:
        """Return the factor on w y + v z at which new patients' score is zero, with refitted nuisance parameters."""

        def update_state(state: Vector) -> Vector:
            w, v = np.exp(state[0]) * fit.w, np.exp(state[0]) * fit.v
            moments = self._distribution.compute_moments(w, v, _SMALL_TAU, 0.0, state[1:])
            step = (w * moments.aligned_shift / moments.leverage - v**2) / (w**2 + v**2)
            return np.r_[state[0] + np.clip(step, -1, 1), moments.nuisance]

        log_slope = np.log(fit.w * fit.signal / (fit.w**2 + fit.v**2))
        return float(np.exp(find_fixed_point(update_state, np.r_[log_slope, self._distribution.nuisance], 1e-6)[0]))
