"""The mean cumulative count of recurrent events."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from outlast.data import step_function
from outlast.data.outcome import OutcomeColumns
from outlast.data.recurrent_events import RecurrentEvents, read_recurrent_events
from outlast.data.risk_sets import RiskSets
from outlast.data.risk_sets.mean_count import CountSteps
from outlast.errors import check_option
from outlast.io.input_types import ArrayLike
from outlast.io.noted_frame import attach_notes
from outlast.io.notes import Note, NoteTemplate, emit_warnings
from outlast.models.base import Estimator
from outlast.numerics.arrays import Matrix, Vector

SCALES = ("log", "linear")
_NO_SURVIVORS = NoteTemplate(
    "no_survivors",
    "Everyone at risk has the terminal event before later subjects enter, so the events of those subjects add nothing "
    "to the mean count. Start follow-up at a later time, when more subjects are at risk.",
    is_warning=True,
)


@dataclass(frozen=True)
class CountTable:
    """One entry for each time of a counted event. `steps` and `variance_steps` are increments."""

    grid: step_function.EventTimes
    at_risk: Vector
    events: Vector
    steps: Vector
    variance_steps: Vector
    last_time: float
    outcome: OutcomeColumns
    subject_count: int
    notes: tuple[Note, ...]


@dataclass(repr=False, eq=False)
class MeanCumulativeCount(Estimator[CountTable]):
    """The mean number of recurrent events per subject by each time (the mean cumulative function).

    It is the sum over event times t_j <= t of S(t_j-) d_j / n_j, with d_j events among n_j subjects at risk. S is the
    Kaplan-Meier curve of a terminal event such as death, which makes this the Ghosh-Lin estimator. Without one, S is 1
    and this is the cumulative hazard of R's `survfit` with `id`. The variance is the infinitesimal jackknife over
    subjects, so a subject's events may be dependent.

    Parameters
    ----------
    scale : {"log", "linear"}, default="log"
        The transformation of the mean count on which confidence intervals are symmetric.

    Attributes
    ----------
    last_time_ : float
        The longest follow-up time.
    notes_ : list of str
        Which events were counted, and which were terminal.

    References
    ----------
    Ghosh and Lin (2000). Nonparametric analysis of recurrent events and death. Biometrics 56, 554-562.

    Examples
    --------
    >>> import outlast as ol
    >>> y = ol.Outcome([2, 5, 6, 4], [1, 1, 0, 0], entry=[0, 2, 5, 0], subject=["A", "A", "A", "B"])
    >>> ol.MeanCumulativeCount().fit(y).mean_count([2, 5]).tolist()
    [0.5, 1.5]
    >>> ol.MeanCumulativeCount().fit(y, terminal=[0, 0, 0, 1]).mean_count([2, 5]).tolist()
    [0.5, 1.0]
    """

    model_type: ClassVar[type] = CountTable

    scale: Literal["log", "linear"] = "log"

    def fit(
        self, X: object, y: object = None, sample_weight: ArrayLike | None = None, *, event: ArrayLike | None = None,
        terminal: ArrayLike | None = None, cluster: ArrayLike | None = None,
    ) -> Self:  # fmt: skip
        """Estimate the curve. Call as `fit(y)`, or as `fit(X, y)`, in which `X` is ignored.

        Parameters
        ----------
        y : Outcome
            Start-stop rows with their `subject`. Several kinds of event come from `Outcome.competing` or
            `Outcome.from_transitions`.
        sample_weight : array-like, optional
            Sampling weights, which may change from one row of a subject to the next.
        event : scalar or list, optional
            Of several kinds of event, those to count. By default, all that are not `terminal`.
        terminal : scalar, list or array-like, optional
            Of several kinds of event, those after which there can be no more, such as "death". Of two kinds, the
            default is the one that always ends follow-up. If `y` has one kind, a column of 0 and 1.
        cluster : array-like, optional
            A label that dependent rows share, if that is not the `subject` of `y`.
        """
        check_option("scale", self.scale, SCALES)
        self.model_ = build_count_table(
            read_recurrent_events(X if y is None else y, event, terminal, sample_weight, cluster)
        )
        return self

    @property
    def last_time_(self) -> float:
        return self.model_.last_time

    @property
    def notes_(self) -> list[str]:
        return list(map(str, self.model_.notes))

    @property
    def outcome_columns_(self) -> OutcomeColumns:
        return self.model_.outcome

    def mean_count(self, times: ArrayLike) -> Vector:
        """Return the mean number of events per subject up to and including each time."""
        return self.model_.grid.sum_steps(self.model_.steps, step_function.check_times(times))

    def summary(self, times: ArrayLike | None = None, level: float = 0.95) -> pd.DataFrame:
        """Return the mean count with its standard error and confidence interval: at `times`, or at every event."""
        table = self.model_
        counts = {"at_risk": table.at_risk, "events": table.events} if times is None else {}
        times = table.grid.times if times is None else step_function.check_times(times)
        mean = self.mean_count(times)
        se = np.sqrt(np.maximum(table.grid.sum_steps(table.variance_steps, times), 0.0))
        lower, upper = compute_count_limits(mean, se, level, self._get_fitted_option("scale"))
        estimates = {"mean_count": mean, "se": se, "ci_lower": lower, "ci_upper": upper}
        notes = [*table.notes, *step_function.describe_extrapolation(times, table.last_time)]
        return attach_notes(pd.DataFrame(counts | estimates, index=pd.Index(times, name="time")), notes, level)

    def _build_preview(self) -> pd.DataFrame:
        return self.summary(np.linspace(0, self.last_time_, 9)[1:])

    def _validate_model(self) -> None:
        self.summary()


def estimate_count_steps(data: RecurrentEvents) -> CountSteps:
    return CountSteps(RiskSets(data.y, weight=data.weight), data.is_counted, data.is_terminal)


def build_count_table(data: RecurrentEvents) -> CountTable:
    """Estimate the curve. The times of terminal events are not kept, since the curve is constant at them."""
    estimate = estimate_count_steps(data)
    sets, is_step = estimate.sets, estimate.counted_weight > 0
    grid = step_function.EventTimes(sets.times[is_step], np.array([0, is_step.sum()]), data.y.tolerance)
    notes = (data.note, _NO_SURVIVORS()) if (estimate.survival_before[is_step] == 0).any() else (data.note,)
    emit_warnings(notes)
    return CountTable(
        grid, sets.weight_at_risk[is_step], estimate.counted_weight[is_step], estimate.steps[is_step],
        np.diff(estimate.compute_variance(data.units)[is_step], prepend=0.0), float(data.y.time[data.weight > 0].max()),
        data.y.source, data.count_subjects(), notes,
    )  # fmt: skip


def compute_count_limits(mean: Matrix, se: Matrix, level: float, scale: str) -> tuple[Matrix, Matrix]:
    """Return confidence limits that are symmetric in `mean` ("linear") or in its logarithm ("log")."""
    margin = ndtri((1 + step_function.check_fraction(level, "level")) / 2) * se
    if scale == "linear":
        return np.maximum(mean - margin, 0.0), mean + margin
    factor = np.exp(np.divide(margin, mean, out=np.zeros_like(mean), where=mean > 0))
    return mean / factor, mean * factor
