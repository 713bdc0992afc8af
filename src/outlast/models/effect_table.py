"""The table of absolute effects that `compare_groups` and `standardize_survival` return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from outlast.data import step_function
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Matrix, Vector

MAX_LEVELS = 100
ROUNDING_TOLERANCE = 1e-12  # a mean of survival probabilities that are all 1 can differ from 1 by this much


@dataclass(frozen=True)
class Horizons:
    """The times of the probabilities, and the upper limit of the restricted mean if there is one."""

    times: Vector
    rmst: float | None

    @classmethod
    def from_arguments(cls, times: ArrayLike, rmst_horizon: float | None) -> Self:
        times = step_function.check_times(() if times is None else times)
        if not np.isfinite(times).all():
            raise InputError("times must be finite.")
        if rmst_horizon is None:
            if not len(times):
                raise InputError("Give times=[...] for survival at those times, rmst_horizon=, or both.")
            return cls(times, None)
        limits = step_function.check_times(rmst_horizon, "rmst_horizon")
        if len(limits) != 1 or not 0 < limits[0] < np.inf:
            raise InputError(f"rmst_horizon must be one finite time above zero, not {rmst_horizon!r}.")
        return cls(times, float(limits[0]))

    @property
    def output_times(self) -> Vector:
        """The time of each output: the probabilities, and then the restricted mean."""
        return self.times if self.rmst is None else np.append(self.times, self.rmst)

    def describe_excess(self, last_time: float) -> str | None:
        """Name the argument that exceeds `last_time` by more than rounding, if either does."""
        limit = last_time * (1 + 1e-9)
        if self.rmst is not None and self.rmst > limit:
            name = f"rmst_horizon={self.rmst:g}"  # it and `times` can each be the default of the other
            return f"The time {self.rmst:g} in times or {name}" if self.rmst in self.times else name
        return f"The time {self.times.max():g} in times" if (self.times > limit).any() else None


class LevelEstimates(NamedTuple):
    """Each level's probabilities and restricted mean. The first level is the reference.

    Attributes:
        values: Outputs by levels, in the order of `Horizons.output_times`.
        covariance: Outputs by levels by levels.
        is_incidence: Whether `values` come from a cumulative incidence, and not from survival.
        df: The degrees of freedom of the standard errors.
    """

    labels: Sequence[str]
    values: Matrix
    covariance: np.ndarray
    is_incidence: bool
    df: float = np.inf


@dataclass(frozen=True)
class EffectTabulator:
    """Builds the rows of one estimand from its values, as `times` by `labels`. The first label is the reference.

    Attributes:
        covariance: Of the values, as times by levels by levels.
        level, df: The level of the intervals, and the degrees of freedom of the standard errors.
    """

    times: Vector
    labels: Sequence[str]
    covariance: np.ndarray
    level: float
    df: float = np.inf

    @property
    def se(self) -> Matrix:
        return np.sqrt(np.maximum(np.einsum("tkk->tk", self.covariance), 0.0))

    @property
    def critical_value(self) -> float:
        return float(stdtrit(self.df, (1 + step_function.check_fraction(self.level, "level")) / 2))

    def tabulate_levels(self, estimand: str, values: Matrix, lower: Matrix, upper: Matrix) -> pd.DataFrame:
        return self._tabulate(estimand, values, self.se, lower, upper, np.full(values.shape, np.nan))

    def tabulate_differences(self, estimand: str, values: Matrix) -> pd.DataFrame:
        difference = values[:, 1:] - values[:, :1]
        return self._tabulate(estimand, difference, *self._compute_wald_statistics(difference, np.ones(values.shape)))

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def tabulate_ratios(self, estimand: str, values: Matrix) -> pd.DataFrame:
        ratio = values[:, 1:] / values[:, :1]
        log_se, log_lower, log_upper, p = self._compute_wald_statistics(np.log(ratio), 1 / values)
        return self._tabulate(estimand, ratio, ratio * log_se, np.exp(log_lower), np.exp(log_upper), p)

    def _tabulate(self, estimand: str, *statistics: Matrix) -> pd.DataFrame:
        times, names = self.times, self.labels[-statistics[0].shape[1] :]
        keys = {"estimand": estimand, "level": np.tile(names, len(times)), "time": np.repeat(times, len(names))}
        pairs = zip(("estimate", "se", "ci_lower", "ci_upper", "p"), statistics, strict=True)
        return pd.DataFrame(keys | {name: statistic.ravel() for name, statistic in pairs})

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def _compute_wald_statistics(self, contrast: Matrix, slopes: Matrix) -> tuple[Matrix, ...]:
        """`contrast` is f(level) - f(reference), and `slopes` the derivative of f at each level."""
        terms = (slopes * self.se) ** 2
        cross_terms = slopes[:, :1] * slopes[:, 1:] * self.covariance[:, 0, 1:]
        se = np.sqrt(np.maximum(terms[:, 1:] + terms[:, :1] - 2 * cross_terms, 0.0))
        p = np.where(se > 0, 2 * stdtr(self.df, -np.abs(contrast) / se), np.nan)
        return se, contrast - self.critical_value * se, contrast + self.critical_value * se, p


def build_effect_table(horizons: Horizons, estimates: LevelEstimates, level: float, scale: str) -> pd.DataFrame:
    """Return each level's estimates and its contrasts with the reference. `scale` is that of a probability's limits."""
    labels, values, covariance, is_incidence, df = estimates
    probability, area = ("incidence", "time_lost") if is_incidence else ("survival", "rmst")
    count = len(horizons.times)
    at_times = EffectTabulator(horizons.times, labels, covariance[:count], level, df)
    at_horizon = EffectTabulator(horizons.output_times[count:], labels, covariance[count:], level, df)
    probabilities, areas = values[:count], values[count:]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        clipped = np.clip(probabilities, 1e-100, 1.0)
        log_se = at_times.critical_value / stdtrit(np.inf, (1 + level) / 2) * at_times.se / clipped
        limits = step_function.compute_survival_limits(-np.log(clipped), log_se**2, level, scale)
    risk = probabilities if is_incidence else np.where(probabilities > 1 - ROUNDING_TOLERANCE, 0.0, 1 - probabilities)
    margin = at_horizon.critical_value * at_horizon.se
    tables = [
        at_times.tabulate_levels(probability, probabilities, *np.where(at_times.se == 0, probabilities, limits)),
        at_times.tabulate_differences(f"{probability}_difference", probabilities),
        at_times.tabulate_ratios("risk_ratio", risk),
        at_horizon.tabulate_levels(area, areas, areas - margin, areas + margin),
        at_horizon.tabulate_differences(f"{area}_difference", areas),
    ]
    return pd.concat([table for table in tables if len(table)], ignore_index=True)
