"""The Aalen-Johansen estimator of state probabilities, of which cumulative incidence is a special case."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from outlast.data import step_function
from outlast.data.outcome import Outcome, OutcomeColumns, as_competing_outcome, get_cause_number
from outlast.data.privacy.small_groups import MIN_SUBJECTS
from outlast.data.state_parsing import StateSpace, get_state_code
from outlast.data.transitions import as_states_or_causes, build_competing_states, get_state_codes
from outlast.errors import InputError, check_number, format_list
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.notes import Note, emit_warnings
from outlast.models.nonparametric import state_curves, state_start
from outlast.models.nonparametric.kaplan_meier import (
    KaplanMeier,
    LifeTable,
    build_life_table,
    count_rows,
    resolve_robust,
)
from outlast.models.prediction import CompetingRisksMixin
from outlast.numerics.arrays import Matrix, Vector


@dataclass(frozen=True)
class StateTable:
    """`life_table` is that of the first event, for competing risks only. `small_states` identify their subjects."""

    curves: state_curves.StateCurves
    life_table: LifeTable | None
    outcome: OutcomeColumns
    last_time: float
    subject_count: float
    small_states: tuple[str, ...]
    notes: tuple[Note, ...]


@dataclass(repr=False, eq=False)
class AalenJohansen(KaplanMeier[StateTable], CompetingRisksMixin):
    """The Aalen-Johansen estimator of state probabilities and of cumulative incidence, equal to R's `survfit`.

    At each time t of a transition, p(t) = p(t-) (I + dA(t)), where dA[j, k] is the share of those at risk in state j
    who move to k. Competing risks have the state "entry" and an absorbing state for each cause, whose probability is
    its cumulative incidence. Only for them do the methods of `KaplanMeier` apply, to the first event of any cause.

    Parameters
    ----------
    scale : {"log", "log-log"}, default="log"
        The transformation of a probability on which confidence intervals are symmetric.
    robust : bool, optional
        Whether weights are sampling weights rather than frequencies. The default is true for a multi-state outcome, as
        in R, and otherwise as in `KaplanMeier`. Variances are the infinitesimal jackknife over subjects in either case.
    start_time : float, optional
        Start the curves just after this time, from the states of the subjects then under observation.
    start_state : str, optional
        Start the curves in this state.
    landmark : bool, default=False
        Whether to use only the subjects who are in `start_state` at `start_time`. Otherwise all subjects give the
        hazards, which assumes that these depend on the current state and time alone (the Markov assumption).

    Attributes
    ----------
    states_ : tuple of str
        The labels of the states.
    transitions_ : tuple of (str, str)
        The observed transitions.
    causes_ : tuple of str
        The labels of the causes, or of the absorbing states.
    start_time_ : float
        `start_time` or, by default, the earliest entry.
    last_time_ : float
        The longest follow-up time.
    notes_ : list of str
        What the estimates assume, and any warning.

    References
    ----------
    Aalen and Johansen (1978). An empirical transition matrix for non-homogeneous Markov chains based on censored
    observations. Scandinavian Journal of Statistics 5, 141-150.

    Examples
    --------
    >>> import outlast as ol
    >>> y = ol.Outcome.competing([1, 2, 3, 4, 5], [1, 2, 0, 1, 0])
    >>> ol.AalenJohansen().fit(y).cumulative_incidence([1, 4], cause=1).round(3).tolist()
    [0.2, 0.5]
    >>> y = ol.Outcome.from_transitions([1, 1, 2], [0, 4, 0], [4, 9, 6], ["relapse", "death", "censored"])
    >>> ol.AalenJohansen().fit(y).predict_state_probabilities(5).loc[5].to_dict()
    {'entry': 0.5, 'relapse': 0.5, 'death': 0.0}
    """

    model_type = StateTable

    _: KW_ONLY
    start_time: float | None = None
    start_state: str | int | None = None
    landmark: bool = False

    @property
    def states_(self) -> tuple[str, ...]:
        return self._state_space.states

    @property
    def transitions_(self) -> tuple[tuple[str, str], ...]:
        pairs = zip(self.model_.curves.sources, self.model_.curves.targets, strict=True)
        return tuple((self.states_[source], self.states_[target]) for source, target in pairs)

    @property
    def causes_(self) -> tuple[str, ...]:
        return self._state_space.absorbing_states

    @property
    def start_time_(self) -> float:
        return self.model_.curves.start_time

    @property
    def last_time_(self) -> float:
        return self.model_.last_time

    @property
    def outcome_columns_(self) -> OutcomeColumns:
        return self.model_.outcome

    @property
    def notes_(self) -> list[str]:
        return list(map(str, self.model_.notes))

    def predict_state_probabilities(
        self, times: ArrayLike, start_time: float | None = None, start_state: object = None
    ) -> pd.DataFrame:
        """Return the probability of being in each state, as a data frame of times by states.

        `start_time` and `start_state` condition on being in that state then, under the Markov assumption. For their
        standard errors, or a landmark estimate, pass them to the constructor instead.
        """
        start, state = self._resolve_start(start_time, start_state)
        times = self._check_times(times, start_time)
        probabilities = self.model_.curves.compute_probabilities(times, start, state)
        return pd.DataFrame(probabilities, pd.Index(times, name="time"), pd.Index(self.states_, name="state"))

    def predict_time_in_states(
        self, until: float, start_time: float | None = None, start_state: object = None
    ) -> pd.Series:
        """Return the restricted mean time in each state, from the start to `until`.

        `start_time` and `start_state` are as in `predict_state_probabilities`.
        """
        start, state = self._resolve_start(start_time, start_state)
        until = step_function.check_until(until)
        state_start.reject_times_before(until, start, "until")
        mean_times = self.model_.curves.compute_mean_times(until, start, state)
        return pd.Series(mean_times, pd.Index(self.states_, name="state"), name="mean_time")

    def state_summary(self, times: ArrayLike | None = None, level: float = 0.95) -> pd.DataFrame:
        """Return each state's probability, standard error and confidence limits, at `times` or every transition."""
        times = self.model_.curves.grid.times if times is None else self._check_times(times)
        estimates = self._estimate_probabilities(times, slice(None), level)
        index = pd.MultiIndex.from_product([self.states_, times], names=["state", "time"])
        table = pd.DataFrame({name: values.T.ravel() for name, values in estimates.items()}, index)
        return attach_notes(table, self.notes_ + self.prediction_notes(None, times), level)

    def time_in_states_summary(self, until: float, level: float = 0.95) -> pd.DataFrame:
        """Return `predict_time_in_states` with standard errors and Wald confidence limits."""
        mean_times = self.predict_time_in_states(until)
        until = step_function.check_until(until)
        se = np.sqrt(self.model_.curves.compute_mean_time_variances(until))
        margin = ndtri((1 + step_function.check_fraction(level, "level")) / 2) * se
        lower, upper = np.clip([mean_times - margin, mean_times + margin], 0.0, until - self.start_time_)
        table = mean_times.to_frame().assign(se=se, ci_lower=lower, ci_upper=upper)
        period = f"Mean time in each state between {self.start_time_:g} and {until:g}."
        return attach_notes(table, [period, *self.notes_, *self.prediction_notes(None, until)], level)

    def cumulative_incidence(self, times: ArrayLike, cause: object) -> Vector:
        """Return the probability of having had `cause`, or of having reached that absorbing state, by each time."""
        curves = self.model_.curves
        return curves.probabilities[curves.count_steps(self._check_times(times)), self._get_cause_state(cause)]

    def predict_cumulative_incidence(self, X: TableLike, times: ArrayLike, cause: object = None) -> Matrix:
        """Return `cumulative_incidence` once for each row of `X`, or once if `X` is None."""
        return np.tile(self.cumulative_incidence(times, cause), (count_rows(X), 1))

    def incidence_summary(self, cause: object, times: ArrayLike | None = None, level: float = 0.95) -> pd.DataFrame:
        """Return the incidence of `cause` with its standard error and confidence limits, at `times` or every event."""
        times = self.model_.curves.grid.times if times is None else self._check_times(times)
        estimates = self._estimate_probabilities(times, self._get_cause_state(cause), level)
        incidence = estimates.pop("probability")
        table = pd.DataFrame({"incidence": incidence} | estimates, index=pd.Index(times, name="time"))
        table.loc[incidence > 1 - 1e-12, ["se", "ci_lower", "ci_upper"]] = np.nan  # as for survival that reaches zero
        return table

    def summary(self, times: ArrayLike | None = None, level: float = 0.95) -> pd.DataFrame:
        """Return the summary of event-free survival, then each cause's `incidence_summary` with suffix _CAUSE.

        For a multi-state outcome, return `state_summary`.
        """
        if self.model_.life_table is None:
            return self.state_summary(times, level)
        tables = [self.incidence_summary(cause, times, level).add_suffix(f"_{cause}") for cause in self.causes_]
        return pd.concat([super().summary(times, level), *tables], axis=1)

    def score(self, X: TableLike, y: Outcome) -> float:
        return super().score(X, as_competing_outcome(y).any_cause())

    @property
    def _state_space(self) -> StateSpace:
        return self.model_.outcome.state_space or build_competing_states(self.model_.outcome.causes)

    @property
    def _life_table(self) -> LifeTable:
        if self.model_.life_table is None:
            raise InputError(
                "A multi-state fit has no single survival curve. Use predict_state_probabilities or "
                "predict_time_in_states, or fit KaplanMeier to an Outcome of one event."
            )
        return self.model_.life_table

    def _read_outcome(self, y: object) -> Outcome:
        outcome = as_states_or_causes(y)
        if outcome.cause is not None:
            outcome.require_events()
        return outcome

    def _estimate_table(self, y: Outcome, weight: Vector | None) -> StateTable:
        robust = resolve_robust(True if y.states and self.robust is None else self.robust, y, weight)
        start = state_start.resolve_start(y, self.start_time, self.start_state, self.landmark)
        rows = start.select_rows(y, weight)
        y, weight = y[rows], None if weight is None else weight[rows]
        states = start.build_sets(y, weight)
        life_table = build_life_table(y, states.sets, robust) if y.causes else None
        notes = [*y.build_coding_notes(), *start.build_notes(states)] if y.states or start.is_explicit else []
        emit_warnings(notes)
        return StateTable(
            state_curves.estimate_curves(states, start.time, not robust), life_table, y.source, float(y.time[-1]),
            y.n_subjects, _find_small_states(y), tuple(notes),
        )  # fmt: skip

    def _resolve_start(self, start_time: float | None, start_state: object) -> tuple[float, int | None]:
        """Return the time and the code of the state to condition on. None stands for the fitted curves."""
        if start_time is None and start_state is None:
            return self.start_time_, None
        time = self.start_time_
        if start_time is not None:
            time = check_number("start_time", start_time, 0, include_low=True)
            self._check_times(time, name="start_time")
        if start_state is None:
            transient_states = [state for state in self.states_ if state not in self.causes_]
            if len(transient_states) != 1:
                raise InputError(f"start_time needs a start_state: one of {format_list(transient_states, 20)}.")
            start_state = transient_states[0]
        return time, get_state_code(self.states_, start_state, "start_state")

    def _check_times(self, times: ArrayLike, start_time: float | None = None, name: str = "times") -> Vector:
        """Return `times`, which must not precede `start_time` or the option of that name."""
        times = step_function.check_times(times, name)
        start_time = self._get_fitted_option("start_time") if start_time is None else start_time
        state_start.reject_times_before(times, start_time or 0.0, name)
        return times

    def _get_cause_state(self, cause: object) -> int:
        if self.model_.outcome.causes:
            return get_cause_number(self.causes_, cause)
        code = get_state_code(self.states_, cause, "cause")
        if self.states_[code] not in self.causes_:
            raise InputError(f"The state {self.states_[code]!r} is not absorbing; use predict_state_probabilities.")
        return code

    def _estimate_probabilities(self, times: Vector, states: int | slice, level: float) -> dict[str, Matrix]:
        curves = self.model_.curves
        steps = curves.count_steps(times)
        probability, variance = curves.probabilities[steps, states], np.maximum(curves.variances[steps, states], 0)
        clipped = np.maximum(probability, 1e-100)
        scale = self._get_fitted_option("scale")
        limits = step_function.compute_survival_limits(-np.log(clipped), variance / clipped**2, level, scale)
        lower, upper = np.where(probability > 0, limits, 0.0)
        return {"probability": probability, "se": np.sqrt(variance), "ci_lower": lower, "ci_upper": upper}

    def _redact_model(self) -> StateTable:
        if small_states := self.model_.small_states:
            raise InputError(
                f"Fewer than {MIN_SUBJECTS} subjects are followed in {format_list(small_states)}, so the file would "
                "show their histories. Merge states or, to save it for private use, pass keep_private=True."
            )
        return self.model_

    def _build_preview(self) -> pd.DataFrame:
        if self.model_.life_table is not None:
            return super()._build_preview()
        times = np.linspace(self.start_time_, self.last_time_, 6)
        return attach_notes(self.predict_state_probabilities(times), self.notes_)

    def _validate_model(self) -> None:
        self.summary()
        self.predict_time_in_states(self.last_time_, start_state=self.states_[0])
        if self.model_.curves.area_moments is not None:
            self.time_in_states_summary(self.last_time_)


def _find_small_states(y: Outcome) -> tuple[str, ...]:
    """Return the states whose times of entry and exit belong to so few subjects that they could be paired."""
    if not y.states or y.subject is None:
        return ()
    is_followed = np.zeros((len(y.states), y.subject.max() + 1), dtype=bool)
    is_followed[get_state_codes(y)[0], y.subject] = True
    counts = np.count_nonzero(is_followed, axis=1)
    return tuple(state for state, count in zip(y.states, counts, strict=True) if 0 < count < MIN_SUBJECTS)
