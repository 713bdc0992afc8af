"""Survival predictions, derived once from a model's cumulative hazard."""

from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Matrix, Vector

MAX_QUADRATURE_JUMPS = 5000
MAX_BLOCK_CELLS = 10_000_000  # of curves held at once


class SurvivalDistribution(ABC):
    """The predicted distribution of the event time of some rows.

    `times` is a matrix: one row for all subjects, or one column with a time for each.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def compute_cumulative_hazard(self, times: Matrix) -> Matrix:
        """Return rows by times."""

    @property
    def jump_times(self) -> Vector:
        """The sorted times at which a curve can step. It is empty if the curves are smooth."""
        return np.zeros(0)

    def compute_survival(self, times: Vector) -> Matrix:
        return np.exp(-self.compute_cumulative_hazard(times[None]))

    def compute_quantiles(self, hazard: float) -> Vector:
        """Return when each row's cumulative hazard reaches `hazard`. Smooth curves must override this."""
        jumps = self.jump_times
        times = np.r_[jumps, jumps[-1] * (1 + 1e-6), np.inf]  # a curve can step once more, just after the last event
        lower, upper = np.zeros(len(self), np.intp), np.full(len(self), len(times) - 1)
        while (lower < upper).any():
            middle = (lower + upper) // 2
            is_reached = self.compute_cumulative_hazard(times[middle, None])[:, 0] >= hazard * (1 - 1e-8)
            lower = np.where(is_reached, lower, np.minimum(middle + 1, upper))
            upper = np.where(is_reached, middle, upper)
        return times[upper]

    def compute_component_hazards(self, times: Matrix) -> Matrix:
        """Return components by rows by times, for a mixture whose hidden variable lasts for life."""
        return self.compute_cumulative_hazard(times)[None]

    def mix_path_hazards(self, hazards: Matrix) -> Matrix:
        """Return the cumulative hazard of the first row, from its components' `hazards`."""
        return hazards[0]

    def predict_survival(self, times: ArrayLike, given: ArrayLike = None) -> Matrix:
        """Return rows by times. `given` conditions on survival to a time, or to one time for each row."""
        times = step_function.check_times(times)
        if given is None:
            return self.compute_survival(times)
        starts = step_function.check_given_times(given, len(self))[:, None]
        log_survival = self.compute_cumulative_hazard(starts) - self.compute_cumulative_hazard(times[None])
        log_survival[(log_survival > 0) | (times <= starts)] = 0.0
        return np.exp(log_survival, out=log_survival)

    def predict_quantiles(self, q: float) -> Vector:
        return self.compute_quantiles(-np.log1p(-step_function.check_fraction(q, "q")))

    def predict_path(self, start: ArrayLike, times: ArrayLike) -> Vector:
        """Return one subject's curve when row i holds from `start[i]` on, given survival to `start[0]`."""
        starts, times = step_function.check_path_starts(start, len(self)), step_function.check_times(times)
        at_start = self.compute_component_hazards(starts[:, None]) * (starts > 0)[:, None]
        at_stop = self.compute_component_hazards(np.r_[starts[1:], times.max(initial=starts[-1])][:, None])
        at_times = self.compute_component_hazards(times[None])
        increments = np.maximum(np.minimum(at_times, at_stop) - at_start, 0.0)
        accrued = np.sum(increments, axis=1, keepdims=True, where=(times > starts[:, None]) | (starts[:, None] == 0))
        before = at_start[:, :1]
        return np.exp(self.mix_path_hazards(before) - self.mix_path_hazards(before + accrued))[0]

    def predict_restricted_mean(self, until: float) -> Vector:
        """Return the area under each curve up to `until`.

        Time is cut at the jumps, up to `MAX_QUADRATURE_JUMPS` of them, and each piece gets Gauss's two-point rule.
        """
        until = step_function.check_until(until)
        jumps = self.jump_times[self.jump_times < until]
        shares = np.r_[np.linspace(0, 1, 100), np.geomspace(1e-6, 1, 100)]
        edges = np.unique(np.r_[until * shares, jumps[:: len(jumps) // MAX_QUADRATURE_JUMPS + 1]])
        widths = np.repeat(np.diff(edges), 2) / 2
        points = np.repeat(edges[:-1], 2) + widths * np.tile([1 - 3**-0.5, 1 + 3**-0.5], len(edges) - 1)
        area, block_size = np.zeros(len(self)), max(MAX_BLOCK_CELLS // max(len(self), 1), 1)
        for start in range(0, len(points), block_size):
            area += self.compute_survival(points[start : start + block_size]) @ widths[start : start + block_size]
        return area


class SurvivalPredictionMixin(ABC):
    """The predictions of a survival estimator. One whose rows have strata or offsets adds those arguments."""

    @abstractmethod
    def predict(self, X: TableLike) -> Vector: ...

    @abstractmethod
    def _build_distribution(self, X: TableLike) -> SurvivalDistribution: ...

    def predict_survival_function(self, X: TableLike, times: ArrayLike, given: ArrayLike = None) -> Matrix:
        """Return subjects by times. `given` conditions on survival to a time, or to one time for each subject."""
        return self._build_distribution(X).predict_survival(times, given)

    def predict_quantile(self, X: TableLike, q: float = 0.5) -> Vector:
        """Return the time by which the share `q` has had the event; infinity where the curve never gets there."""
        return self._build_distribution(X).predict_quantiles(q)

    def predict_survival_path(self, X: TableLike, start: ArrayLike, times: ArrayLike) -> Vector:
        """Return one subject's curve when row i of `X` holds from `start[i]` on, given survival to `start[0]`."""
        return self._build_distribution(X).predict_path(start, times)

    def predict_restricted_mean(self, X: TableLike, until: float) -> Vector:
        """Return each subject's restricted mean survival time, up to `until`."""
        return self._build_distribution(X).predict_restricted_mean(until)

    def prediction_table(self, X: TableLike, times: ArrayLike = ()) -> pd.DataFrame:
        """Return what `outlast predict` writes: `risk`, `median`, `survival_T` and any `incidence_CAUSE_T`."""
        times = step_function.check_times(times)
        table = {"risk": self.predict(X), "median": self.predict_quantile(X)}
        curves = {"survival": self.predict_survival_function(X, times)} | self._predict_incidences(X, times)
        for name, values in curves.items():
            table |= {
                f"{name}_{columns.format_label(time)}": column for time, column in zip(times, values.T, strict=True)
            }
        return pd.DataFrame(table)

    def _predict_incidences(self, X: TableLike, times: Vector) -> dict[str, Matrix]:
        return {}


class CompetingRisksMixin(SurvivalPredictionMixin):
    @property
    @abstractmethod
    def causes_(self) -> tuple[str, ...]:
        """The labels of the causes whose incidence the model gives."""

    @abstractmethod
    def predict_cumulative_incidence(self, X: TableLike, times: ArrayLike, cause: object = None) -> Matrix: ...

    def _predict_incidences(self, X: TableLike, times: Vector) -> dict[str, Matrix]:
        return {f"incidence_{cause}": self.predict_cumulative_incidence(X, times, cause) for cause in self.causes_}

    def _resolve_cause(self, cause: object) -> object:
        """Return `cause`, or by default a cohort's outcome where death competes with it. None means any cause."""
        return "outcome" if cause is None and self.causes_ == ("outcome", "death") else cause
