"""The outcome of a survival study: each row's interval at risk, and how it ended."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from outlast.data import state_parsing
from outlast.data.outcome_parsing import format_labels, read_causes, read_events, read_times
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns, dates, missing_codes
from outlast.io.tables.sample_ids import get_sample_index
from outlast.numerics.arrays import Index, Mask, Vector
from outlast.numerics.grouping import argsort_by_group, factorize_integers, is_sorted_by_group

TIME_TOLERANCE = 1.5e-8  # times within this relative distance differ only by floating-point rounding
_ROW_ATTRIBUTES = ("time", "event", "lower", "cause", "entry", "subject", "from_state", "to_state", "repeats_state")
_NO_CENSORING = NoteTemplate("no_censoring", "No row is censored: every value of {column} counts as a cause.")
_CENSORED_VALUES = NoteTemplate("censored_values", "Treated as censored: {column} = {labels}.")
_SELF_TRANSITIONS = NoteTemplate(
    "self_transitions",
    "{column} repeats the current state in {row_count:count row}, which is not a transition. To model repeated "
    "events, give each its own state.",
)


class OutcomeColumns(NamedTuple):
    """The names of an outcome's columns, and the options with which they were parsed.

    With competing risks, `event` names the column of causes. With `interval`, `time` and `event` name the two bounds.
    With a `calendar`, `time` is the unit of the durations between its dates.
    """

    time: str
    event: str
    entry: str | None
    subject: str | None
    event_values: tuple[str, ...]
    causes: tuple[str, ...] = ()
    censored_values: tuple[str, ...] = ()  # of competing risks and states only
    interval: bool = False
    calendar: dates.DateColumns | None = None
    missing_values: tuple[str, ...] = ()  # "COLUMN=CODE" for each code that was declared for these columns
    repeats_patients: bool = False  # each cluster is one patient, whose overlapping rows end in the same event
    state_space: state_parsing.StateSpace | None = None  # of a multi-state outcome, whose `event` names `to_state`


class Outcome:
    """The follow-up of each row, which is at risk on (entry, time].

    A row may lack its time, event or entry. An estimator with `missing="drop"` omits it, and any other raises an error.

    Parameters
    ----------
    time : array-like
        The time of the event or of censoring; zero or more.
    event : array-like
        1, true or yes for an event; 0, false or no for censoring. Any other coding needs `event_value`.
    entry : array-like, optional
        The time at which the row came under observation, for left truncation (delayed entry) and start-stop rows.
    subject : array-like, optional
        The subject of each row. A repeated subject means start-stop rows, which must not overlap.
    event_value : scalar or list, optional
        The values of `event` that mean an event. Every other value is censoring.
    exact_times : bool, default=False
        Whether to compare times exactly. By default, times that differ only by rounding are tied.

    Attributes
    ----------
    time : ndarray of float
        The end of each row's follow-up.
    event : ndarray of bool
        Whether each row ends in an event.
    entry : ndarray of float or None
        The entry times.
    subject : ndarray of int or None
        The subjects, as codes from 0.
    cause : ndarray of int or None
        For `Outcome.competing`, 0 for censoring and otherwise the number of the cause.
    lower : ndarray of float or None
        For `Outcome.interval`, the lower bounds.
    from_state, to_state : ndarray of int or None
        For `Outcome.from_transitions`, indices into `states`. `to_state` is -1 in a row without a transition.

    Examples
    --------
    >>> import outlast as ol
    >>> ol.Outcome([5, 8, 2], ["dead", "alive", "dead"], event_value="dead")
    Outcome(3 rows, 3 subjects, 2 events)
    >>> ol.Outcome([5, 8, 2], [0, 1, 1], entry=[0, 5, 1], subject=["A", "A", "B"])
    Outcome(3 rows, 2 subjects, 2 events)
    """

    lower: Vector | None = None
    cause: Index | None = None
    from_state: Index | None = None
    to_state: Index | None = None
    repeats_state: Mask | None = None  # the rows whose destination was their own state, if there are any
    sample_ids: pd.Index | None = None  # the index of the columns, if it holds ids, to compare with that of X
    missing_by_column: Mapping[str, Mask] = frozendict()  # only the columns that have missing values
    allows_missing = False  # set on the copy that an estimator with missing="drop" works with

    def __init__(
        self, time: ArrayLike, event: ArrayLike, *, entry: ArrayLike | None = None, subject: ArrayLike | None = None,
        event_value: ArrayLike | None = None, exact_times: bool = False,
    ) -> None:  # fmt: skip
        source = self.source = OutcomeColumns(
            columns.get_name(time, "time"),
            columns.get_name(event, "event"),
            None if entry is None else columns.get_name(entry, "entry"),
            None if subject is None else columns.get_name(subject, "subject"),
            format_labels(event_value),
            missing_values=_collect_declared_codes(time, event, entry),
        )
        self.sample_ids = get_sample_index(time)
        self.tolerance = 0.0 if exact_times else TIME_TOLERANCE
        self.time: Vector = read_times(time, source.time, None, self.tolerance)
        self._record_missing(source.time, np.isnan(self.time))
        self.event, lacks_event, self.censored_values = read_events(event, source.event, len(self), source.event_values)
        self._record_missing(source.event, lacks_event)
        self.entry: Vector | None = None if source.entry is None else self._read_entry(entry, source.entry)
        self.subject: Index | None = None if source.subject is None else self._read_subject(subject, source.subject)

    @classmethod
    def competing(
        cls, time: ArrayLike, cause: ArrayLike, *, entry: ArrayLike | None = None, subject: ArrayLike | None = None,
        censored_value: ArrayLike | None = None, causes: ArrayLike | None = None, exact_times: bool = False,
    ) -> Self:  # fmt: skip
        """Build a competing-risks outcome, in which follow-up ends at the first of several types of event.

        `.causes` then holds the labels of the K causes, `.cause` is 0 for censoring and otherwise counts from 1 to K,
        and `.event` is true for any cause. `time`, `entry`, `subject` and `exact_times` are as in `Outcome`.

        Parameters
        ----------
        cause : array-like
            0 for censoring, and otherwise the number or name of the cause.
        censored_value : scalar or list, optional
            The values of `cause` that mean censoring, instead of 0.
        causes : list, optional
            The causes in order, such as a fitted model's `causes_`. By default, those in the column.

        Examples
        --------
        >>> import outlast as ol
        >>> y = ol.Outcome.competing([5, 8, 2], ["relapse", "alive", "death"], censored_value="alive")
        >>> y.causes, y.cause.tolist()
        (('death', 'relapse'), [2, 0, 1])
        """
        name = columns.get_name(cause, "cause")
        row_count = len(columns.to_1d_array(time, columns.get_name(time, "time")))
        censored_labels = format_labels(censored_value)
        numbers, labels = read_causes(cause, name, row_count, censored_labels, format_labels(causes))
        y = cls(time, numbers > 0, entry=entry, subject=subject, exact_times=exact_times)
        y._record_missing(name, numbers < 0)
        codes = _collect_declared_codes(time, cause, entry)
        source = y.source._replace(event=name, causes=labels, censored_values=censored_labels, missing_values=codes)
        return y.replace(cause=np.maximum(numbers, 0), source=source, censored_values=censored_labels)

    @classmethod
    def from_transitions(
        cls, subject: ArrayLike, start: ArrayLike, stop: ArrayLike, to_state: ArrayLike,
        censored_value: ArrayLike | None = "censored", initial_state: ArrayLike = "entry", *,
        absorbing_states: ArrayLike | None = None, states: ArrayLike | None = None, exact_times: bool = False,
    ) -> Self:  # fmt: skip
        """Build a multi-state outcome, from a row for each interval (start, stop] that a subject spends in one state.

        Rows may be in any order. A subject may enter late, but its intervals must then follow on without a gap or an
        overlap. No value may be missing.

        Parameters
        ----------
        subject, start, stop : array-like
            The subject and the interval of each row.
        to_state : array-like
            The state entered at `stop`.
        censored_value : scalar, list or None, default="censored"
            The values of `to_state` that mean no transition, whether or not the subject has a later row.
        initial_state : scalar or array-like, default="entry"
            The state in which subjects start. A column holds either the subject's first state or, as R's `istate`
            does, each row's own state.
        absorbing_states : scalar or list, optional
            The states that end follow-up, so that a row in one is an error. By default, those that have no rows and
            those with a name such as "death"; a state that ends 98% or more of follow-up then gives a warning.
        states : list, optional
            All the states in order, such as a fitted model's `states_`. By default, those in the columns.
        exact_times : bool, default=False
            As in `Outcome`.

        Examples
        --------
        >>> import outlast as ol
        >>> y = ol.Outcome.from_transitions([1, 1, 2], [0, 4, 0], [4, 9, 6], ["relapse", "death", "censored"])
        >>> y.states, y.from_state.tolist(), y.to_state.tolist()
        (('entry', 'relapse', 'death'), [0, 1, 0], [1, 2, -1])
        """
        arguments = {"time": (stop, "stop"), "entry": (start, "start"), "subject": (subject, "subject")}
        names = {field: columns.get_name(*argument) for field, argument in arguments.items()}
        time = read_times(stop, names["time"], None, 0.0 if exact_times else TIME_TOLERANCE)
        y = cls(time, np.zeros(len(time), dtype=bool), exact_times=exact_times)
        entry = read_times(start, names["entry"], len(y), y.tolerance)
        for name, times in ((names["entry"], entry), (names["time"], y.time)):
            columns.reject_rows(np.isnan(times), name, "is missing", "fill it in, or remove the subject's later rows")
        histories = state_parsing.link_histories(columns.read_group_codes(subject, "subject", len(y)), y.time)
        state_parsing.check_intervals(histories, entry, y.time, y.tolerance, names["subject"])
        censored_labels = format_labels(censored_value)
        absorbing_labels = None if absorbing_states is None else format_labels(absorbing_states)
        state_space, from_state, destination = state_parsing.read_states(
            histories, to_state, initial_state, censored_labels, format_labels(states), absorbing_labels
        )
        source = OutcomeColumns(
            names["time"], columns.get_name(to_state, "to_state"), names["entry"], names["subject"], (),
            censored_values=censored_labels, missing_values=_collect_declared_codes(start, stop, to_state),
            state_space=state_space,
        )  # fmt: skip
        is_repeat = destination == from_state
        destination[is_repeat] = state_parsing.NO_TRANSITION
        return y.replace(
            event=destination >= 0, entry=entry, subject=histories.subject, from_state=from_state, to_state=destination,
            source=source, repeats_state=is_repeat if is_repeat.any() else None, sample_ids=get_sample_index(stop),
        )  # fmt: skip

    @classmethod
    def from_dates(
        cls, start: ArrayLike, end: ArrayLike, event: ArrayLike, *, entry: ArrayLike | None = None, unit: str = "days",
        day_first: bool | None = None, competing: bool = False, **options: Any,
    ) -> Self:  # fmt: skip
        """Build an outcome from columns of dates, which may be text.

        Parameters
        ----------
        start : array-like
            The date of time zero, such as that of diagnosis.
        end : array-like
            The date of the event or of censoring.
        event : array-like
            As in `Outcome` or, with `competing`, the `cause` of `Outcome.competing`.
        entry : array-like, optional
            The date on which the row came under observation, if that was after `start`.
        unit : str, default="days"
            The unit of the times: "days", "weeks", "months" (of 30.4375 days), "years", "hours", ...
        day_first : bool, optional
            Whether 01/02/2020 is 1 February. Needed if no date, such as 25/03/2020, determines the order.
        competing : bool, default=False
            Whether `event` holds competing causes.
        **options
            The other arguments of `Outcome`, or of `Outcome.competing`.

        Examples
        --------
        >>> import outlast as ol
        >>> ol.Outcome.from_dates(["25/01/2020"], ["04/02/2020"], ["yes"]).time.tolist()
        [10.0]
        """
        arguments = {"start": start, "end": end} | ({} if entry is None else {"entry": entry})
        row_count = len(columns.to_1d_array(start, "start"))
        series = []
        for role, column in arguments.items():
            name = columns.get_name(column, role)
            series.append(pd.Series(columns.to_1d_array(column, name, row_count), name=name))
        durations = list(map(missing_codes.mark_values_as_real, dates.compute_durations(series, unit, day_first)))
        constructor = cls.competing if competing else cls
        y = constructor(durations[0], event, entry=None if entry is None else durations[1], **options)
        calendar = dates.DateColumns(series[0].name, series[1].name, f"{unit.lower().removesuffix('s')}s", day_first)
        masks = {column.name: mask for column in series if (mask := dates.find_missing_dates(column)).any()}
        if y.source.event in y.missing_by_column:
            masks[y.source.event] = y.missing_by_column[y.source.event]
        codes = _collect_declared_codes(*arguments.values(), event)
        source = y.source._replace(time=calendar.unit, calendar=calendar, missing_values=codes)
        return y.replace(source=source, missing_by_column=masks, sample_ids=get_sample_index(end))

    @classmethod
    def interval(cls, lower: ArrayLike, upper: ArrayLike, *, entry: ArrayLike | None = None) -> Self:
        """Build an interval-censored outcome, whose events are known only to lie in (lower, upper].

        `.time` is then the upper bound where there is one, and `.event` says whether there is.

        Parameters
        ----------
        lower : array-like
            The lower bounds. Zero or missing means left censoring, and a value equal to `upper` an exact time.
        upper : array-like
            The upper bounds. Infinite or missing means right censoring.
        entry : array-like, optional
            As in `Outcome`.

        Examples
        --------
        >>> import outlast as ol
        >>> ol.Outcome.interval([0, 3, 6], [2, 5, None]).event.tolist()
        [True, True, False]
        """
        lower_name = columns.get_name(lower, "lower")
        upper_name = columns.get_name(upper, "upper")
        starts = read_times(lower, lower_name, None, TIME_TOLERANCE, allow_negative_infinity=True)
        ends = columns.read_numbers(upper, upper_name, len(starts))
        missing_codes.reject_codes_in_column(upper, ends)
        starts = np.where(np.isnan(starts) & np.isfinite(ends), 0.0, starts)
        starts = np.where(np.abs(ends - starts) <= TIME_TOLERANCE * starts, ends, starts)
        columns.reject_rows(ends < starts, upper_name, f"is below {lower_name!r}", "swap or correct them")
        y = cls(np.where(np.isfinite(ends), ends, starts), np.isfinite(ends), entry=entry)
        if y.entry is not None:
            starts = np.maximum(starts, y.entry)
        codes = _collect_declared_codes(lower, upper, entry)
        source = y.source._replace(time=lower_name, event=upper_name, interval=True, missing_values=codes)
        masks = {lower_name if name == "time" else name: mask for name, mask in y.missing_by_column.items()}
        return y.replace(lower=starts, source=source, missing_by_column=masks, sample_ids=get_sample_index(lower))

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: ArrayLike) -> Self:
        if isinstance(rows, int | np.integer):
            rows = [rows]
        arrays = {name: array[rows] for name in _ROW_ATTRIBUTES if (array := getattr(self, name)) is not None}
        if self.sample_ids is not None:  # an Index does not accept scikit-learn's `[rows, ...]`
            arrays["sample_ids"] = self.sample_ids.take(np.arange(len(self))[rows])
        masks = {name: mask[rows] for name, mask in self.missing_by_column.items() if mask[rows].any()}
        return self.replace(**arrays, missing_by_column=masks)

    def __repr__(self) -> str:
        events = f"transitions among {len(self.states)} states" if self.states else "events"
        return f"Outcome({len(self)} rows, {self.n_subjects} subjects, {int(self.event.sum())} {events})"

    @property
    def shape(self) -> tuple[int]:
        """The shape of a one-dimensional array, so that scikit-learn can split an outcome as one."""
        return (len(self),)

    @property
    def missing_mask(self) -> Mask | None:
        """The mask of rows that lack their time, event or entry; None if there is no such row."""
        return np.logical_or.reduce(list(self.missing_by_column.values())) if self.missing_by_column else None

    @property
    def n_subjects(self) -> int:
        """The number of distinct subjects; without `subject`, the number of rows."""
        return len(self) if self.subject is None else len(factorize_integers(self.subject)[1])

    @property
    def is_recurrent(self) -> bool:
        """Whether any subject has more than one event."""
        return self.subject is not None and bool(np.bincount(self.subject[self.event]).max(initial=0) > 1)

    @property
    def causes(self) -> tuple[str, ...]:
        """The labels of the competing causes; empty in any other outcome."""
        return self.source.causes

    @property
    def states(self) -> tuple[str, ...]:
        """The labels of the states of a multi-state outcome; empty in any other outcome."""
        return () if self.source.state_space is None else self.source.state_space.states

    @property
    def absorbing_states(self) -> tuple[str, ...]:
        """The labels of the states that end follow-up."""
        return () if self.source.state_space is None else self.source.state_space.absorbing_states

    def count_transitions(self) -> pd.DataFrame:
        """Return the number of transitions from each state (rows) to each (columns), as R's `survcheck` does.

        The last column counts the subjects whose follow-up ends in that state without a transition.
        """
        if self.from_state is None or self.to_state is None or self.subject is None:
            raise InputError("This outcome has no states; build one with Outcome.from_transitions.")
        is_counted = self.event | state_parsing.link_histories(self.subject, self.time).is_last
        return state_parsing.tabulate_transitions(self.states, self.from_state[is_counted], self.to_state[is_counted])

    def for_cause(self, label: object) -> Self:
        """Return the single-risk outcome of the cause `label`, in which the other causes count as censoring."""
        number = get_cause_number(self.causes, label)
        cause = self.causes[number - 1]
        censored_labels = (*(self.censored_values or ("0",)), *(other for other in self.causes if other != cause))
        return self._to_single_risk(np.asarray(self.cause) == number, (cause,)).replace(censored_values=censored_labels)

    def list_event_masks(self) -> list[Mask]:
        """Return the rows with an event of each cause, or one mask for a single event type."""
        return [np.asarray(self.cause) == index + 1 for index in range(len(self.causes))] or [self.event]

    def any_cause(self) -> Self:
        """Return the single-risk outcome of the first event, whatever its cause."""
        return self if self.cause is None else self._to_single_risk(self.event, self.causes)

    def split_by_cause(self) -> list[Self]:
        """Return the single-risk outcome of each cause; without competing causes, only this outcome."""
        return [self.for_cause(label) for label in self.causes] or [self]

    def replace(self, **attributes: object) -> Self:
        """Return a copy with some attributes replaced, without validating them."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **attributes)
        if copy.sample_ids is not None and len(copy.sample_ids) != len(copy):  # the rows were replaced
            copy.sample_ids = None
        return copy

    def build_coding_notes(self) -> list[Note]:
        """Return a note on which values were read as censoring, if the coding was not the standard one."""
        if self.repeats_state is not None and self.repeats_state.any():
            return [_SELF_TRANSITIONS(column=self.source.event, row_count=self.repeats_state.sum())]
        if self.cause is not None and self.event.all():
            return [_NO_CENSORING(column=self.source.event)]
        labels = ", ".join(self.censored_values)
        return [_CENSORED_VALUES(column=self.source.event, labels=labels)] if self.censored_values else []

    def compute_fingerprint(self) -> tuple[float, ...]:
        """Return totals over the complete rows that identify them in any order."""
        if (mask := self.missing_mask) is not None:
            return self[~mask].compute_fingerprint()
        return len(self), int(self.event.sum()), float(self.time.sum()), float((self.time * self.event).sum())

    def reject_missing(self, remedy: str = columns.FILL_REMEDY) -> None:
        """Raise if any row lacks its time, event or entry."""
        for name, mask in self.missing_by_column.items():
            if any(entry.startswith(f"{name}=") and entry != f"{name}=none" for entry in self.source.missing_values):
                remedy += f". If its missing-value code is real here, exempt the column with '{name}=none'"
            if self.source.calendar and name != self.source.event:
                hint = "for a censored row the end is the last day of follow-up"
                columns.reject_rows(mask, name, "has no date", f"{hint}, so {remedy}")
            columns.reject_rows(mask, name, "is missing", remedy)

    def require_events(self) -> None:
        """Raise unless there is at least one event of every cause."""
        if not self.event.any():
            raise InputError(
                f"{self.source.event!r} holds no events: every row from row 1 on is censored or left out. Check the "
                "column, and which value means an event."
            )
        for number, label in enumerate(self.causes, start=1):
            if number not in np.asarray(self.cause):
                raise InputError(
                    f"The cause {label!r} in {self.source.event!r} has no events. Leave it out of the causes, or "
                    "merge it with another."
                )

    def _to_single_risk(self, event: Mask, event_labels: tuple[str, ...]) -> Self:
        source = self.source._replace(event_values=event_labels, causes=(), censored_values=())
        return self.replace(event=event, cause=None, source=source)

    def _record_missing(self, name: str, mask: Mask) -> None:
        if mask.any():
            self.missing_by_column = {**self.missing_by_column, name: mask}

    def _read_entry(self, column: ArrayLike, name: str) -> Vector:
        entry = read_times(column, name, len(self), self.tolerance)
        self._record_missing(name, np.isnan(entry))
        is_empty = self.time <= entry * (1 + self.tolerance)
        remedy = "a row is at risk only after its entry, so correct the times or remove the row"
        columns.reject_rows(is_empty, name, f"is at or after {self.source.time!r}", remedy)
        return entry

    def _read_subject(self, column: ArrayLike, name: str) -> Index:
        codes = columns.read_group_codes(column, name, len(self))
        order = np.arange(len(self)) if is_sorted_by_group(self.time, codes) else argsort_by_group(self.time, codes)
        earlier, later = order[:-1], order[1:]
        later_entry = -np.inf if self.entry is None else self.entry[later] * (1 + self.tolerance)
        overlaps = np.zeros(len(self), dtype=bool)
        overlaps[later] = (codes[earlier] == codes[later]) & (later_entry < self.time[earlier])
        remedy = "give each row an entry at or after the end of the one before, or use a cluster for related rows"
        columns.reject_rows(overlaps, name, "has one subject at risk twice at the same time", remedy)
        return codes


def as_outcome(
    y: ArrayLike, row_count: int | None = None, intervals: bool = False, competing: bool = False,
    multistate: bool = False,
) -> Outcome:  # fmt: skip
    """Validate an `Outcome`, or convert a scikit-survival structured array of a Boolean field and a time.

    An interval-censored outcome is an error unless `intervals`, competing risks are unless `competing`, and states are
    unless `multistate`.
    """
    if not isinstance(y, Outcome):
        fields = getattr(getattr(y, "dtype", None), "names", None) or ()
        boolean_fields = [field for field in fields if y.dtype[field].kind == "b"]
        if len(fields) != 2 or len(boolean_fields) != 1:
            raise InputError("y must be outlast.Outcome(time, event) or a scikit-survival structured array.")
        y = Outcome(y[fields[1 - fields.index(boolean_fields[0])]], y[boolean_fields[0]])
    if not y.allows_missing:
        y.reject_missing()
    if y.states and not multistate:
        raise InputError(
            f"This does not take a multi-state outcome, and y has the states {format_list(y.states)}. Use "
            "MultiStateCox for regression or AalenJohansen for state probabilities, or build an Outcome of one event."
        )
    if y.lower is not None and not intervals:
        raise InputError(
            "This needs exact or right-censored times. Interval outcomes go with Turnbull, Cox, Parametric and the "
            "deep models."
        )
    if y.cause is not None and not competing:
        raise InputError(
            f"This takes one kind of event, but the outcome has the competing causes {format_list(y.causes)}. Use "
            "AalenJohansen, gray_test, CauseSpecificCox (--model cause-specific) or FineGray (--model fine-gray); or "
            "pass y.for_cause(label) to count the other causes as censoring, or y.any_cause() to count them all as "
            "the event."
        )
    if y.cause is not None and y.subject is not None and y.entry is not None:
        first_event_time = np.full(y.subject.max(initial=0) + 1, np.inf)
        np.minimum.at(first_event_time, y.subject[y.event], y.time[y.event])
        remedy = (
            "competing causes end follow-up, so remove the rows after each subject's first event, or pass "
            "y.for_cause(label) to analyse recurrent events"
        )
        is_after_event = y.time > first_event_time[y.subject]
        columns.reject_rows(is_after_event, y.source.subject or "subject", "has follow-up after an event", remedy)
    if row_count is not None and len(y) != row_count:
        raise InputError(f"The outcome has {len(y):,} rows but the covariates or scores have {row_count:,}.")
    return y


def as_competing_outcome(y: ArrayLike, row_count: int | None = None) -> Outcome:
    """Validate an outcome that must have competing causes."""
    outcome = as_outcome(y, row_count, competing=True)
    if outcome.cause is None:
        raise InputError("This needs competing risks: give it Outcome.competing(time, cause), with 0 for censoring.")
    return outcome


def get_cause_number(causes: tuple[str, ...], cause: object) -> int:
    """Return the number, from 1, of the user's `cause` among the labels `causes`."""
    if not causes:
        raise InputError("There are no competing causes here, so leave out cause=; or use Outcome.competing.")
    if cause is None:
        raise InputError(f"Say which cause, as in cause={causes[0]!r}; the causes are {format_list(causes)}.")
    label = columns.format_label(cause)
    if (index := columns.NameIndex(causes).find(label)) is None:
        raise InputError(f"There are no events of the cause {label!r}; choose one of {format_list(causes)}.")
    return index + 1


def _collect_declared_codes(*series: ArrayLike) -> tuple[str, ...]:
    return tuple(f"{column.name}={code}" for column in series for code in missing_codes.get_declared_codes(column))


def has_intervals(y: object) -> bool:
    """Return whether `y` is an outcome with an event known only to lie between two different times."""
    return isinstance(y, Outcome) and y.lower is not None and bool((y.event & (y.lower < y.time)).any())


def remove_exact_intervals[T](y: T) -> T | Outcome:
    """Convert an outcome whose intervals are all exact or right-censored to a right-censored outcome."""
    return y.replace(lower=None) if isinstance(y, Outcome) and y.lower is not None and not has_intervals(y) else y
