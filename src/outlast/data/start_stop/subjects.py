"""The table of subjects: their ids, their follow-up, and the event that ends it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.outcome import TIME_TOLERANCE
from outlast.data.outcome_parsing import read_causes, read_events
from outlast.data.start_stop.tables import Clock, ColumnNames, Table, format_option, has_dates
from outlast.errors import InputError, format_list
from outlast.io.parsing import columns, dates
from outlast.io.tables.sample_ids import describe_altered_ids, format_ids
from outlast.numerics.arrays import Index, Vector


class FollowUpColumns(NamedTuple):
    """The columns of the subjects' table that are not covariates. `end` holds durations or, if `is_dated`, dates."""

    subject: str
    end: str
    is_dated: bool
    start: str | None
    entry: str | None
    event: str | None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.subject, self.start, self.entry, self.end, self.event) if name is not None]


@dataclass(frozen=True, eq=False)
class Subjects:
    """Subject i is row i of `table`, and is followed on (entry[i], end[i]]."""

    table: Table
    columns: FollowUpColumns
    clock: Clock
    entry: Vector
    end: Vector

    def __len__(self) -> int:
        return len(self.end)

    @cached_property
    def tolerance(self) -> Vector:
        """The distance within which each subject's times are equal. `Outcome` accepts any longer row."""
        return TIME_TOLERANCE * self.end

    @cached_property
    def ids(self) -> pd.Index:
        """The ids as numbers or, if they are not numeric, as text."""
        column = self.table.frame[self.columns.subject]
        return pd.Index(column) if column.dtype.kind in "iuf" else format_ids(column.tolist())

    def match_ids(self, table: Table, name: str) -> Index:
        """Return the subject of each row of `table`, by its column `name`, or -1 for an unknown id."""
        column = table.get_column(name)
        codes, distinct = _factorize_ids(column)
        known = self.ids
        if not (known.dtype.kind in "iuf" and distinct.dtype.kind in "iuf"):
            known, distinct = format_ids(known.tolist()), format_ids(distinct.tolist())
        indices = known.get_indexer(distinct)
        if (indices < 0).any():
            unused = np.setdiff1d(np.arange(len(self)), indices)
            hint = describe_altered_ids(format_ids(distinct[indices < 0]).tolist(), format_ids(known[unused]).tolist())
            if hint or (indices < 0).all():
                raise InputError(
                    f"{name!r} in {table.title} has ids that {self.table.title} lacks, in "
                    f"{columns.format_rows(indices[codes] < 0)}. {hint or 'None matches; is it the right column?'}"
                )
        return indices[codes]


def find_follow_up_columns(
    table: Table, subject: ColumnNames, time: str | None, start: str | None, end: str | None, entry: str | None,
    event: str | None,
) -> FollowUpColumns:  # fmt: skip
    """Resolve the options that name columns of the subjects' table."""
    if time is not None and end is not None:
        raise InputError("Give time= (--time) for the length of follow-up or end= (--end) for its last date, not both.")
    start_name = table.find_column("start", start)
    if start is None and start_name is not None and not has_dates(table.frame[start_name]):
        start_name = None
    end_name = None if time is not None or (end is None and start_name is None) else table.find_column("end", end)
    if end_name is not None and start_name is None:
        raise InputError(f"end= (--end) holds dates, and needs the date of time zero in {format_option('start')}.")
    result = FollowUpColumns(
        table.require_column("subject", subject),
        end_name or table.require_column("time", time),
        end_name is not None,
        start_name,
        table.find_column("entry", entry),
        table.find_column("event", event),
    )
    roles = result._replace(start=None).names
    if repeated := [name for name in roles if roles.count(name) > 1]:
        raise InputError(f"{repeated[0]!r} in {table.title} is named for two roles; each needs its own column.")
    return result


def build_clock(
    table: Table, names: FollowUpColumns, time_columns: Iterable[pd.Series], unit: str | None, day_first: bool | None
) -> Clock:
    """Return the clock of all tables. A date in any of `time_columns` can settle the order of day and month."""
    if names.start is None:
        if day_first is not None:
            raise InputError("day_first (--day-first, --month-first) goes with the dates in start= (--start).")
        if unit is not None:
            dates.get_unit_seconds(unit)
        return Clock(unit)
    start = table.get_column(names.start)
    others = [*(table.get_column(name) for name in (names.end, names.entry) if name is not None), *time_columns]
    seconds, day_first = dates.parse_date_columns([start, *filter(has_dates, others)], day_first)
    columns.reject_rows(np.isnan(seconds[0]), str(start.name), "has no date", columns.FILL_REMEDY)
    return Clock(unit or "days", seconds[0], day_first)


def read_subjects(table: Table, names: FollowUpColumns, clock: Clock) -> Subjects:
    """Validate the ids and the follow-up."""
    if table.frame.empty:
        raise InputError(f"{table.title} has no rows.")
    _factorize_ids(table.get_column(names.subject))
    rows = np.arange(len(table.frame))
    end = clock.read_times(table, names.end, rows, names.is_dated)
    entry = np.zeros(len(rows)) if names.entry is None else clock.read_times(table, names.entry, rows)
    for name, times in ((names.end, end), (names.entry, entry)):
        label = f"{table.title}: {name}"
        columns.reject_rows(np.isnan(times), label, "is missing", columns.FILL_REMEDY)
        columns.reject_rows(times < 0, label, "is before time zero", "correct it or remove the row")
    is_reversed = end * (1 + TIME_TOLERANCE) < entry
    columns.reject_rows(is_reversed, f"{table.title}: {names.end}", f"is before {names.entry!r}", "correct the times")
    subjects = Subjects(table, names, clock, entry, end)
    if (is_repeated := subjects.ids.duplicated(keep=False)).any():
        same_rows = np.flatnonzero(subjects.ids == subjects.ids[is_repeated.argmax()]) + 1
        raise InputError(
            f"{names.subject!r} in {table.title} has one subject in rows {format_list(same_rows.tolist(), 12)}. That "
            "table takes one row for each subject; values that change belong in the measurements."
        )
    return subjects


def read_final_events(
    subjects: Subjects, event_labels: tuple[str, ...], censored_labels: tuple[str, ...]
) -> tuple[Index, tuple[str, ...]]:
    """Return the number, from 1, of the event that ends each follow-up, or 0 for censoring; and the events' labels."""
    if (name := subjects.columns.event) is None:
        if event_labels or censored_labels:
            raise InputError(f"event_value and censored_value describe the column in {format_option('event')}.")
        return np.zeros(len(subjects), np.intp), ()
    if event_labels and censored_labels:
        raise InputError("Give event_value for one kind of event or censored_value for several causes, not both.")
    column = subjects.table.frame[name]
    levels = columns.encode_levels(column, name)[1]
    is_binary = set(levels) <= {"0", "1"} or columns.are_boolean_labels(levels)
    if censored_labels or not (event_labels or is_binary or "0" not in levels):
        numbers, labels = read_causes(column, name, len(subjects), censored_labels, ())
    else:
        is_event, is_missing, _ = read_events(column, name, len(subjects), event_labels)
        numbers = np.where(is_missing, -1, is_event)
        is_named = len(event_labels) == 1 and not (is_binary or event_labels[0].isdecimal())
        labels = event_labels if is_named else (name,)
    columns.reject_rows(numbers < 0, f"{subjects.table.title}: {name}", "is missing", columns.FILL_REMEDY)
    return numbers, labels


def _factorize_ids(column: pd.Series) -> tuple[Index, pd.Index]:
    codes, distinct = pd.factorize(column)
    is_missing = codes < 0
    if distinct.dtype.kind not in "iuf":
        is_missing |= np.array([*map(columns.is_missing_marker, distinct.tolist()), True])[codes]
    columns.reject_rows(is_missing, str(column.name), "is missing", columns.FILL_REMEDY)
    return codes, distinct
