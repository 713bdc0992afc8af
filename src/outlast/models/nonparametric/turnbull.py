"""Turnbull's estimator of a survival curve from interval-censored times."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.outcome import Outcome, as_outcome
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.nonparametric.intervals import InnermostIntervals, IntervalFit
from outlast.models.nonparametric.kaplan_meier import KaplanMeier, LifeTable, resolve_robust
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.solvers.threads import limit_blas_threads

TERMINAL_HAZARD_STEP = 1000.0  # the increment of the cumulative hazard that takes survival to zero


@dataclass(frozen=True)
class IntervalTable(LifeTable):
    """One entry per interval with positive mass, from `lower` to the grid's time. The counts are expected values."""

    lower: Vector
    log_likelihood: float


@dataclass(repr=False, eq=False)
class Turnbull(KaplanMeier[IntervalTable]):
    """Turnbull's nonparametric maximum-likelihood estimator (NPMLE) for exact and interval-censored times.

    It maximises the product over subjects of S(lower_i) - S(upper_i). That determines the probability mass in each of
    `intervals_`, within which survival is interpolated linearly. Left and right censoring are special cases. With only
    exact and right-censored times, this is the Kaplan-Meier curve with its variance.

    Parameters
    ----------
    scale : {"log", "log-log"}, default="log-log"
        The transformation of survival on which confidence intervals are symmetric.
    robust : bool, optional
        Whether the variance is the sandwich, with weights as sampling weights. The default is as in `KaplanMeier`.

    Attributes
    ----------
    intervals_ : DataFrame
        The intervals with positive mass: `lower`, `upper`, `mass`, and the `survival` at `upper`.
    log_likelihood_ : float
        The maximised log-likelihood.
    median_ : float
        The median survival time, or infinity if the curve does not reach one half.
    last_time_ : float
        The longest follow-up time.

    References
    ----------
    Turnbull (1976). The empirical distribution function with arbitrarily grouped, censored and truncated data. Journal
    of the Royal Statistical Society B 38, 290-295.

    Examples
    --------
    >>> import outlast as ol
    >>> curve = ol.Turnbull().fit(ol.Outcome.interval([0, 1, 2, 2], [1, 2, 4, 4]))
    >>> curve.intervals_["mass"].round(3).tolist()
    [0.25, 0.25, 0.5]
    """

    model_type = IntervalTable

    scale: Literal["log", "log-log"] = "log-log"

    @property
    def intervals_(self) -> pd.DataFrame:
        table = self.model_
        survival = np.exp(-np.r_[0.0, np.cumsum(table.steps)])
        ends = {"lower": table.lower, "upper": table.grid.times}
        return pd.DataFrame(ends | {"mass": -np.diff(survival), "survival": survival[1:]})

    @property
    def log_likelihood_(self) -> float:
        return self.model_.log_likelihood

    def summary(self, times: ArrayLike | None = None, level: float = 0.95) -> pd.DataFrame:
        """Return survival with its standard error and confidence interval, at `times` or the end of each interval."""
        return super().summary(self.model_.grid.times if times is None else times, level)

    def quantile(self, q: float = 0.5) -> float:
        """Return the `q` quantile of the event time, or infinity if the curve does not reach it."""
        target = 1 - step_function.check_fraction(q, "q")
        intervals = self.intervals_
        reached = intervals[intervals["survival"] <= target * (1 + 1e-8)]
        if reached.empty:
            return np.inf
        lower, upper, mass, survival = reached.iloc[0]
        return float(upper - (upper - lower) * max(target - survival, 0.0) / mass)

    def restricted_mean_se(self, until: float) -> float:
        raise InputError("The restricted mean of a Turnbull curve has no standard error; use Parametric.")

    def _read_outcome(self, y: object) -> Outcome:
        return as_outcome(y, intervals=True)

    def _estimate_table(self, y: Outcome, weight: Vector | None) -> IntervalTable:
        y, weight = (y, np.ones(len(y))) if weight is None else (y[weight > 0], weight[weight > 0])
        intervals = InnermostIntervals(y, weight)
        with limit_blas_threads(0):
            fit = IntervalFit(intervals, np.zeros((len(y), 0)), np.zeros(0))
            variance = fit.compute_hazard_variance(resolve_robust(self.robust, y, weight))
        steps = np.where(intervals.is_free, intervals.compute_steps(fit.hazard), TERMINAL_HAZARD_STEP)
        has_mass = (steps > 1e-12) & np.isfinite(intervals.right)
        variance_steps = np.diff(variance[has_mass], prepend=0.0) * intervals.is_free[has_mass]
        survivors = weight.sum() * np.exp(-np.r_[0.0, np.cumsum(steps[has_mass])])
        grid = step_function.EventTimes(intervals.right[has_mass], np.array([0, has_mass.sum()]), y.tolerance)
        return IntervalTable(
            grid, survivors[:-1], -np.diff(survivors), steps[has_mass], variance_steps, float(y.time.max()), y.source,
            intervals.left[has_mass], fit.log_likelihood, subject_count=y.n_subjects,
        )  # fmt: skip

    def _compute_limits(self, X: TableLike, times: Vector, level: float) -> tuple[Matrix, Matrix]:
        """Inside an interval, the limits cover any location of its mass."""
        index = self._find_next_interval(times)
        start, stop = np.append(self.model_.lower, np.inf)[index], np.append(self.model_.grid.times, np.inf)[index]
        lower = super()._compute_limits(X, np.where(times > start, stop, times), level)[0]
        return lower, super()._compute_limits(X, np.where(times > start, start, times), level)[1]

    def _accumulate(self, steps: Vector, times: Vector) -> Vector:
        """Sum the completed steps, and the part of the next that corresponds to linear interpolation of survival."""
        table = self.model_
        index = self._find_next_interval(times)
        start, width = np.append(table.lower, 0.0)[index], np.append(table.grid.times - table.lower, 0.0)[index]
        elapsed = np.maximum(np.divide(times - start, width, out=np.zeros(len(index)), where=width > 0), 0.0)
        hazard_step = np.append(table.steps, 1.0)[index]
        step_fraction = -np.log1p(elapsed * np.expm1(-hazard_step)) / hazard_step
        return super()._accumulate(steps, times) + step_fraction * np.append(steps, 0.0)[index]

    def _find_next_interval(self, times: Vector) -> Index:
        return np.searchsorted(self.model_.grid.times, times * (1 + self.model_.grid.tolerance), side="right")
