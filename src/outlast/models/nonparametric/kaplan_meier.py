"""The Kaplan-Meier estimator, with Greenwood's variance or the infinitesimal jackknife."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome, OutcomeColumns, as_outcome
from outlast.data.risk_sets import RiskSets
from outlast.data.risk_sets.influence import compute_influence_steps
from outlast.errors import InputError, OutlastWarning, check_option
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.metrics import concordance
from outlast.models.base import Estimator
from outlast.models.prediction import SurvivalDistribution, SurvivalPredictionMixin
from outlast.numerics.arrays import Matrix, Vector, are_integers


@dataclass(frozen=True)
class LifeTable:
    """One entry per event time. `steps` are increments of -log survival, and `variance_steps` of its variance.

    With a robust variance, `area_steps` has the increments of UZ and ZZ, as defined in `risk_sets.influence`.
    """

    grid: step_function.EventTimes
    at_risk: Vector
    events: Vector
    steps: Vector
    variance_steps: Vector
    last_time: float
    outcome: OutcomeColumns
    _: KW_ONLY
    area_steps: Matrix | None = None
    subject_count: float = np.inf  # not recorded before format 3


@dataclass(repr=False, eq=False)
class KaplanMeier[Table = LifeTable](Estimator[Table], SurvivalPredictionMixin):
    """The Kaplan-Meier (product-limit) estimator of a survival curve, equal to R's `survfit`.

    S(t) is the product over event times t_j <= t of (1 - d_j / n_j), with d_j events among n_j subjects at risk.
    Delayed entry (left truncation) and start-stop rows are supported.

    Parameters
    ----------
    scale : {"log", "log-log"}, default="log"
        The transformation of survival on which confidence intervals are symmetric.
    robust : bool, optional
        If true, the variance is the infinitesimal jackknife over subjects, and weights are sampling weights. If false,
        it is Greenwood's, and weights are frequencies. As in R, the default is true if a weight is not a whole number
        or a subject has several events.

    Attributes
    ----------
    median_ : float
        The median survival time, or infinity if the curve does not reach one half.
    last_time_ : float
        The longest follow-up time.

    References
    ----------
    Kaplan and Meier (1958). Nonparametric estimation from incomplete observations. JASA 53, 457-481.

    Examples
    --------
    >>> import outlast as ol
    >>> curve = ol.KaplanMeier().fit(ol.Outcome([1, 2, 3, 4], [1, 0, 1, 1]))
    >>> curve.survival([1, 3]).round(3).tolist()
    [0.75, 0.375]
    >>> curve.median_
    3.0
    """

    model_type: ClassVar[type] = LifeTable
    columns_used_ = label_columns_ = ()

    scale: Literal["log", "log-log"] = "log"
    _: KW_ONLY
    robust: bool | None = None

    def fit(self, X: object, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the curve. Call as `fit(y)`, or as `fit(X, y)`, in which `X` is ignored."""
        check_option("scale", self.scale, ("log", "log-log"))
        outcome = self._read_outcome(X if y is None else y)
        weight = None if sample_weight is None else columns.read_weights(sample_weight, len(outcome))
        if not len(outcome) or (weight is not None and not weight.any()):
            raise InputError("The outcome has no rows, or none with a weight above zero.")
        self.model_ = self._estimate_table(outcome, weight)
        return self

    @property
    def median_(self) -> float:
        return self.quantile(0.5)

    @property
    def outcome_columns_(self) -> OutcomeColumns:
        return self._life_table.outcome

    @property
    def last_time_(self) -> float:
        return self._life_table.last_time

    def survival(self, times: ArrayLike) -> Vector:
        """Return the survival probability at each time."""
        return self.predict_survival_function(None, times)[0]

    def summary(self, times: ArrayLike | None = None, level: float = 0.95) -> pd.DataFrame:
        """Return survival with its standard error and confidence interval: at `times`, or as a life table.

        Where the curve has reached zero, the standard error and the limits are NaN.
        """
        table = self._life_table
        counts = {"at_risk": table.at_risk, "events": table.events} if times is None else {}
        times = table.grid.times if times is None else step_function.check_times(times)
        survival = self.survival(times)
        lower, upper = self.predict_survival_interval(None, times, level)
        se = np.where(survival > 0, survival * np.sqrt(self._sum_steps(table.variance_steps, None, times)[0]), np.nan)
        estimates = {"survival": survival, "se": se, "ci_lower": lower[0], "ci_upper": upper[0]}
        return pd.DataFrame(counts | estimates, index=pd.Index(times, name="time"))

    def quantile(self, q: float = 0.5) -> float:
        """Return the `q` quantile of the event time, or infinity if the curve does not reach it."""
        table = self._life_table
        hazard = -np.log1p(-step_function.check_fraction(q, "q"))
        time = float(table.grid.find_crossing_times(table.steps, np.array([hazard]))[0])
        ends_at_quantile = np.isclose(table.steps.sum(), hazard, rtol=1e-8, atol=0)
        return (time + table.last_time) / 2 if ends_at_quantile else time

    def quantile_interval(self, q: float = 0.5, level: float = 0.95) -> tuple[float, float]:
        """Return the confidence interval of `quantile`: the times at which the curve's limits first reach 1 - q."""
        limits = self.summary(level=level).query("survival > 0")[["ci_lower", "ci_upper"]]
        is_reached = limits <= 1 - step_function.check_fraction(q, "q")
        lower, upper = (float(column.idxmax()) if column.any() else np.inf for _, column in is_reached.items())
        return min(lower, self.quantile(q)), upper

    def restricted_mean(self, until: float) -> float:
        """Return the restricted mean survival time (RMST) up to `until`."""
        return float(self.predict_restricted_mean(None, until)[0])

    def restricted_mean_se(self, until: float) -> float:
        """Return the standard error of `restricted_mean`, which is robust if the curve's is."""
        table = self._life_table
        until = step_function.check_until(until)
        times = np.minimum(table.grid.times, until)
        areas = self.survival(times) * np.diff(times, append=until)
        if table.area_steps is None:
            if self._get_fitted_option("robust") is None and not are_integers(table.events):
                message = "This model file has no sandwich variance for its restricted mean; refit to get it."
                warnings.warn(message, OutlastWarning, stacklevel=2)
            return float(np.sqrt(np.cumsum(areas[::-1])[::-1] ** 2 @ table.variance_steps))
        area = times.min(initial=until) + areas.sum()
        uu = table.grid.sum_steps(table.variance_steps, np.array(until))
        uz, zz = table.grid.sum_steps(table.area_steps, np.array(until))
        return float(np.sqrt(max(area * (area * uu - 2 * uz) + zz, 0.0)))

    def predict(self, X: TableLike) -> Vector:
        """Return a risk score of zero for every row."""
        return np.zeros(len(self.predict_quantile(X)))

    def predict_survival_interval(self, X: TableLike, times: ArrayLike, level: float = 0.95) -> tuple[Matrix, Matrix]:
        """Return the lower and upper confidence limits, which are NaN where the curve has reached zero."""
        lower, upper = self._compute_limits(X, step_function.check_times(times), level)
        is_zero = self.survival(times) == 0
        return np.where(is_zero, np.nan, lower), np.where(is_zero, np.nan, upper)

    def predict_survival_path(self, X: TableLike, start: ArrayLike, times: ArrayLike) -> Vector:
        """Return the curve given survival to `start[0]`. `X` can be None."""
        return super().predict_survival_path(np.zeros(np.size(start)) if X is None else X, start, times)

    def prediction_notes(self, X: TableLike, times: ArrayLike = ()) -> list[str]:
        return step_function.describe_extrapolation(times, self.last_time_)

    def score(self, X: TableLike, y: Outcome) -> float:
        return concordance(y, self.predict(X))

    @property
    def _life_table(self) -> LifeTable:
        return cast(LifeTable, self.model_)

    def _build_distribution(self, X: TableLike) -> SharedCurve:
        return SharedCurve(self, count_rows(X))

    def _read_outcome(self, y: object) -> Outcome:
        return as_outcome(y)

    def _estimate_table(self, y: Outcome, weight: Vector | None) -> Table:
        return cast(Table, build_life_table(y, RiskSets(y, weight=weight), resolve_robust(self.robust, y, weight)))

    def _compute_limits(self, X: TableLike, times: Vector, level: float) -> tuple[Matrix, Matrix]:
        hazard = self._sum_steps(self._life_table.steps, X, times)
        variance = self._sum_steps(self._life_table.variance_steps, X, times)
        return step_function.compute_survival_limits(hazard, variance, level, self._get_fitted_option("scale"))

    def _sum_steps(self, steps: Vector, X: TableLike, times: Vector) -> Matrix:
        """Return the sum of `steps` up to `times`, once for each row of `X`."""
        return np.tile(self._accumulate(steps, times), (count_rows(X), 1))

    def _accumulate(self, steps: Vector, times: Vector) -> Vector:
        return self._life_table.grid.sum_steps(steps, times)

    def _build_preview(self) -> pd.DataFrame:
        table = self.summary()
        return table.iloc[np.unique(np.linspace(0, len(table) - 1, min(len(table), 8)).astype(int))]

    def _validate_model(self) -> None:
        self.summary()


@dataclass(frozen=True)
class SharedCurve(SurvivalDistribution):
    """One fitted curve for all of `row_count` rows."""

    curve: KaplanMeier[Any]
    row_count: int

    def __len__(self) -> int:
        return self.row_count

    @property
    def jump_times(self) -> Vector:
        return self.curve._life_table.grid.times

    def compute_cumulative_hazard(self, times: Matrix) -> Matrix:
        hazards = self.curve._accumulate(self.curve._life_table.steps, times.ravel()).reshape(times.shape)
        return hazards + np.zeros((self.row_count, 1))

    def predict_quantiles(self, q: float) -> Vector:
        return np.full(self.row_count, self.curve.quantile(q))

    def predict_restricted_mean(self, until: float) -> Vector:
        if self.row_count == 1:
            return super().predict_restricted_mean(until)
        return np.repeat(SharedCurve(self.curve, 1).predict_restricted_mean(until), self.row_count)


def resolve_robust(robust: bool | None, y: Outcome, weight: Vector | None) -> bool:
    """Return `robust`, or by default whether there are sampling weights or recurrent events."""
    check_option("robust", robust, (None, True, False))
    if robust is not None:
        return bool(robust)
    return (weight is not None and not are_integers(weight)) or y.is_recurrent


def build_life_table(y: Outcome, sets: RiskSets, robust: bool) -> LifeTable:
    steps, variance_steps = sets.compute_product_limit()
    area_steps = None
    if robust:
        variance_steps, area_steps = compute_influence_steps(sets, y.subject)
    grid = step_function.EventTimes(sets.times, sets.starts, y.tolerance)
    included = y if sets.weight.all() else y[sets.weight > 0]
    return LifeTable(
        grid, sets.weight_at_risk, sets.event_weight, steps, variance_steps, float(included.time.max()), y.source,
        area_steps=area_steps, subject_count=included.n_subjects,
    )  # fmt: skip


def count_rows(X: TableLike) -> int:
    if isinstance(X, dict | pd.Series):  # either may be a single subject
        return Frame(X).row_count
    return 1 if X is None else int(X.shape[0] if hasattr(X, "shape") else len(X))
