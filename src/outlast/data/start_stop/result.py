"""The table that `build_start_stop_rows` returns, and its notes."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pandas as pd

from outlast.data.outcome import Outcome
from outlast.data.start_stop.covariates import Covariate
from outlast.data.start_stop.outcomes import CENSORED_LABEL, INITIAL_STATE, OutcomeEvents
from outlast.data.start_stop.records import Records
from outlast.data.start_stop.subjects import Subjects
from outlast.data.start_stop.timeline import Timeline
from outlast.errors import format_list
from outlast.io.noted_frame import NotedFrame
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns

START, STOP, EVENT, INITIAL_STATE_COLUMN = "start", "stop", "event", "initial_state"
POSITIONS = ("before_entry", "at_entry", "within", "at_end", "after_end")

_SIZE = NoteTemplate("row_counts", "{row_count:count row} for {subject_count:count subject}. Events: {events}.")
_NO_FOLLOW_UP = NoteTemplate("no_follow_up", "Left out for having no follow-up: {rows} of {title}.", is_warning=True)
_PREVALENT = NoteTemplate(
    "prevalent_subjects", "Left out for a terminal event at or before entry: {rows} of {title}.", is_warning=True
)
_MOVED_EVENTS = NoteTemplate("moved_events", "Moved back by tie_gap: {count:count event}.")
# By column of `record_counts`.
_RECORD_NOTES = frozendict(
    unknown_subject=NoteTemplate(
        "unknown_subjects", "Left out for an id that the subjects' table lacks: {counts}.", is_warning=True
    ),
    missing_time=NoteTemplate("missing_times", "Left out for having no time: {counts}.", is_warning=True),
    duplicate=NoteTemplate("duplicate_records", "Exact duplicates, which count once: {counts}."),
    conflicting=NoteTemplate("conflicting_records", "Merged with another value at the same time: {counts}."),
)
_EARLY_COVARIATES = NoteTemplate("early_records", "Before entry, and carried into follow-up: {counts}.")
_LATE_COVARIATES = NoteTemplate("late_records", "At or after the end of follow-up, and so not used: {counts}.")
_EARLY_OUTCOMES = NoteTemplate("early_outcomes", "Outcomes at or before entry, which end no row: {counts}.")
_LATE_OUTCOMES = NoteTemplate("late_outcomes", "Outcomes after the end of follow-up, which end no row: {counts}.")
_UNUSED_RECORDS = NoteTemplate(
    "no_usable_records",
    "No record of {names} comes before the end of follow-up. Check that all tables share a time zero and a unit.",
    is_warning=True,
)
_MISSING_VALUES = NoteTemplate(
    "missing_values",
    "No measurement applies, as before the first or after an expiry, in these shares of the time at risk: {shares}. "
    "Regressions impute the empty cells. If no measurement means a known value, such as a dose of 0, pass fill_value= "
    "(--fill-value).",
)
_LAGGED_BASELINE = NoteTemplate(
    "lagged_baseline",
    "The lag also delays measurements at or before entry. To use those at once, as R's tmerge does, pass "
    "lag_baseline=False (--no-lag-baseline).",
)


class StartStopRows(NotedFrame):
    """A data frame with a row for each interval (start, stop], which prints its notes.

    Its first columns are the subject's id, `start`, `stop` and `event`. A frame derived from it, as by selecting rows,
    is a plain data frame.

    Attributes
    ----------
    record_counts : DataFrame
        For each variable and event, the number of records `before_entry`, `at_entry`, `within` follow-up, `at_end`
        and `after_end`, after any lag; and of those with an `unknown_subject` or a `missing_time`, or merged as
        `duplicate` or `conflicting`. Each record is counted once.
    outcome_type : {"single", "competing", "states"}
        Whether `event` holds one kind of event, several that all end follow-up, or several of which some do not.
    """

    _metadata: ClassVar[list[str]] = ["record_counts", "outcome_type"]
    record_counts: pd.DataFrame
    outcome_type: str

    def split_outcome(self, event: object = None) -> tuple[pd.DataFrame, Outcome]:
        """Return the covariates and the outcome, which are the arguments of an estimator's `fit`.

        Parameters
        ----------
        event : scalar or list, optional
            The values of the column `event` that count as the event, with all others as censoring. By default,
            several kinds of event give `Outcome.competing` or `Outcome.from_transitions`, as `outcome_type` says.
        """
        subject = self.iloc[:, 0]
        keys = [subject.name, START, STOP, EVENT]
        times = {"entry": self[START], "subject": subject}
        has_initial_states = self.outcome_type == "states" and INITIAL_STATE_COLUMN in self
        X = self.drop(columns=[*keys, INITIAL_STATE_COLUMN] if has_initial_states else keys)
        if event is not None or self.outcome_type == "single":
            return X, Outcome(self[STOP], self[EVENT], event_value=event, **times)
        if self.outcome_type == "competing":
            causes = [label for label in columns.encode_levels(self[EVENT], EVENT)[1] if label not in self._censoring]
            return X, Outcome.competing(self[STOP], self[EVENT], censored_value=self._censoring, causes=causes, **times)
        initial_state = self[INITIAL_STATE_COLUMN] if has_initial_states else INITIAL_STATE
        censored_value = CENSORED_LABEL if (self[EVENT] == CENSORED_LABEL).any() else None
        return X, Outcome.from_transitions(subject, self[START], self[STOP], self[EVENT], censored_value, initial_state)

    @property
    def _censoring(self) -> list[str]:
        return [CENSORED_LABEL if columns.is_categorical(self[EVENT]) else "0"]


def count_records(
    covariates: list[Covariate], outcome_records: list[Records], subjects: Subjects, events: OutcomeEvents
) -> pd.DataFrame:
    """Return the `record_counts` of `StartStopRows`."""
    entry, end, tolerance = subjects.entry, events.end, subjects.tolerance

    def count_positions(role: str, records: Records, points: Timeline) -> dict[str, object]:
        margin = tolerance[points.subject]
        since_entry, since_end = points.time - entry[points.subject], points.time - end[points.subject]
        is_after_entry = since_entry > margin
        masks = (since_entry >= -margin, is_after_entry, is_after_entry & (since_end >= -margin), since_end > margin)
        counts = -np.diff([len(margin), *map(np.count_nonzero, masks), 0])
        return {"role": role, **dict(zip(POSITIONS, counts.tolist(), strict=True)), **records.omitted_counts}

    roles = {"value": "measurement", "indicator": "exposure", "count": "count"}
    rows = [count_positions(roles[item.kind], item.records, item.effective) for item in covariates]
    rows += [count_positions("outcome", records, records.points) for records in outcome_records]
    names = pd.Index([item.name for item in covariates] + [records.name for records in outcome_records], name="name")
    return pd.DataFrame(rows, names, ["role", *POSITIONS, *_RECORD_NOTES])


def build_notes(
    rows: StartStopRows, covariates: list[Covariate], subjects: Subjects, events: OutcomeEvents
) -> Iterator[Note]:
    """Yield the notes on what the rows hold, and on what they leave out."""
    is_at_risk = events.end > subjects.entry + subjects.tolerance
    event_counts = pd.Series(np.bincount(events.kind, minlength=len(events.labels)), events.labels)
    yield _SIZE(row_count=len(rows), subject_count=is_at_risk.sum(), events=_format_counts(event_counts))
    for template, mask in ((_NO_FOLLOW_UP, ~is_at_risk & ~events.is_prevalent), (_PREVALENT, events.is_prevalent)):
        if mask.any():
            yield template(rows=columns.format_rows(mask), title=subjects.table.title)
    if events.moved_count:
        yield _MOVED_EVENTS(count=events.moved_count)

    table = rows.record_counts
    outcomes, others = table[table["role"] == "outcome"], table[table["role"] != "outcome"]
    for template, counts in (
        *((template, table[name]) for name, template in _RECORD_NOTES.items()),
        (_EARLY_COVARIATES, others["before_entry"]),
        (_LATE_COVARIATES, others["at_end"] + others["after_end"]),
        (_EARLY_OUTCOMES, outcomes["before_entry"] + outcomes["at_entry"]),
        (_LATE_OUTCOMES, outcomes["after_end"]),
    ):
        if counts.any():
            yield template(counts=_format_counts(counts[counts > 0]))
    is_unused = (table["after_end"] > 0) & (table["after_end"] == table[list(POSITIONS)].sum(axis=1))
    if is_unused.any():
        yield _UNUSED_RECORDS(names=table.index[is_unused])

    duration = (rows[STOP] - rows[START]).to_numpy()
    missing_times = {item.name: duration[rows[item.name].isna().to_numpy()].sum() for item in covariates}
    if shares := [f"{name} ({time / duration.sum():.2%})" for name, time in missing_times.items() if time]:
        yield _MISSING_VALUES(shares=format_list(shares, 20, quote=False))
    if any(item.lag and item.lag_baseline and missing_times[item.name] for item in covariates):
        yield _LAGGED_BASELINE()


def _format_counts(counts: pd.Series) -> str:
    return format_list((f"{name} ({count:,})" for name, count in counts.items()), 20, quote=False)
