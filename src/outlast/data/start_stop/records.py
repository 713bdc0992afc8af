"""Read long tables into the sorted records of each variable and of each kind of event."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.outcome_parsing import read_events
from outlast.data.start_stop.subjects import FollowUpColumns, Subjects
from outlast.data.start_stop.tables import ColumnNames, Table, convert_table, format_option, has_dates, list_inputs
from outlast.data.start_stop.timeline import Timeline
from outlast.errors import InputError, format_count, format_list
from outlast.io.input_types import TableLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask, RowSelection, Vector
from outlast.numerics.grouping import argsort_by_group, is_sorted_by_group

CONFLICT_RULES = ("error", "first", "last", "mean")
MAX_NAMES = 1000  # in a column of names; more suggest another column
# A complete column of event times is taken to include censoring times if this many equal the end of follow-up.
_MIN_TIES_WITH_END, _MIN_SHARE_TIED_WITH_END = 3, 0.03
_MIN_ROWS_FOR_INDICATOR = 10


class LongTable(NamedTuple):
    """A table of records. Without a column of `names`, each of `values` is a variable, or all rows are one event.

    `label` is the name of that event. `omitted` has the columns that are not used. With `status`, only the rows in
    which that column is true are events.
    """

    table: Table
    subject: str
    time: str
    names: str | None = None
    values: tuple[str, ...] = ()
    label: str = "event"
    omitted: tuple[str, ...] = ()
    status: str | None = None


@dataclass(frozen=True)
class Records:
    """The records of one variable or event, in the order of a `Timeline`, with at most one at each time.

    Attributes:
        rows: The index of each in the table called `title`.
        values: Floats or objects; None for events.
        omitted_counts: The numbers of records that were left out, by reason.
        dtype: The type of a categorical column.
        declared_codes: The missing-value codes of the column of values.
    """

    name: str
    title: str
    points: Timeline
    rows: Index
    values: np.ndarray | None
    omitted_counts: frozendict[str, int]
    dtype: pd.CategoricalDtype | None = None
    declared_codes: tuple[str, ...] = ()

    def select(self, indices: RowSelection) -> Records:
        values = None if self.values is None else self.values[indices]
        return replace(self, points=self.points.select(indices), rows=self.rows[indices], values=values)


def describe_measurement_table(
    table: Table, follow_up: FollowUpColumns, subject: ColumnNames, time: ColumnNames, variable: str | None,
    value: str | None,
) -> LongTable:  # fmt: skip
    """Find the columns of a table of measurements. Copies of the outcome's columns are not measurements."""
    keys = table.require_column("subject", subject), table.require_column("measurement_time", time)
    others = Table(table.frame.drop(columns=list(keys)), table.title)
    lookup = columns.NameIndex(list(others.frame.columns))
    value_name = others.find_column("value", None) if value is None or lookup.find(value) is None else value
    if variable is not None and lookup.find(variable) is not None:
        names: str | None = others.require_column("variable", variable)
    elif value_name is not None and any(
        dtype.kind == "O" for dtype in others.frame.dtypes.drop(value_name, errors="ignore")
    ):
        names = others.require_column("variable", None)
    else:
        names = None if value_name is None else others.find_column("variable", None)
    if names is not None:
        pair = (names, others.require_column("value", value_name))
        return LongTable(table, *keys, names, pair[1:], omitted=tuple(others.frame.columns.difference(pair)))
    reserved = set(map(columns.normalize_name, follow_up.names))
    omitted = tuple(name for name in others.frame.columns if columns.normalize_name(name) in reserved)
    if not (values := tuple(name for name in others.frame.columns if name not in omitted)):
        raise InputError(f"{table.title} has no column of values beside {format_list(keys)}; pass events as events=.")
    return LongTable(table, *keys, values=values, omitted=omitted)


def describe_event_tables(
    events: TableLike, subjects: Table, follow_up: FollowUpColumns, subject: ColumnNames, time: ColumnNames,
    name: ColumnNames, default_label: str,
) -> list[LongTable]:  # fmt: skip
    """Find the columns of the tables of events. A mapping names each event's table, or its columns in `subjects`."""

    def find_keys(table: Table) -> tuple[Table, str, str]:
        return table, table.require_column("subject", subject), table.require_column("event_time", time)

    result = []
    for title, item in list_inputs(events, "events"):
        if not isinstance(item, Mapping) or follow_up.subject in item:  # a dictionary of columns is a table
            table = convert_table(item, title)
            result.append(LongTable(*find_keys(table), table.find_column("event_name", name), label=default_label))
            continue
        for key, source in item.items():
            label = columns.format_label(key)
            if not isinstance(source, str | list | tuple):
                result.append(LongTable(*find_keys(convert_table(source, f"{title}[{label!r}]")), label=label))
                continue
            for column in [source] if isinstance(source, str) or _is_pair(source) else source:
                time_name, status = list(column) if _is_pair(column) else (column, None)
                time_name = subjects.require_column("events", str(time_name))
                status = None if status is None else subjects.require_column("events", str(status))
                result.append(LongTable(subjects, follow_up.subject, time_name, label=label, status=status))
    return result


def _is_pair(source: object) -> bool:
    """Return whether `source` is a tuple of a time column and a status column."""
    return isinstance(source, tuple) and len(source) == 2


def read_measurements(tables: list[LongTable], subjects: Subjects, conflicts: str) -> dict[str, Records]:
    """Return the records of each variable. An empty cell is not a record."""
    variables: dict[str, Records] = {}
    for long_table in tables:
        for records in _iterate_variables(long_table, subjects):
            if records.name in variables:
                raise InputError(
                    f"{records.name!r} is in both {variables[records.name].title} and {records.title}; put its values "
                    "in one table, or rename one."
                )
            variables[records.name] = _merge_ties(records, subjects.tolerance, conflicts)
    return variables


def read_event_records(tables: list[LongTable], subjects: Subjects) -> dict[str, Records]:
    """Return the records of each kind of event, from all tables."""
    parts: dict[str, list[Records]] = {}
    for long_table in tables:
        table, points = long_table.table, _read_points(long_table, subjects)
        is_record = np.ones(len(points.time), dtype=bool)
        if table is subjects.table:
            is_record = _find_occurrences(long_table, points.time, subjects)
        for name, rows in _group_rows(long_table, _sort_points(points), is_record):
            parts.setdefault(name, []).append(_select_records(name, table.title, points, rows, None))
    return {name: _merge_ties(_concatenate_events(items), subjects.tolerance) for name, items in parts.items()}


def _find_occurrences(long_table: LongTable, times: Vector, subjects: Subjects) -> Mask:
    """Mark the subjects who had the event: those with a true status or, without that column, those with a time."""
    label, time_name, has_time = long_table.label, long_table.time, ~np.isnan(times)
    if long_table.status is not None:
        column = long_table.table.get_column(long_table.status)
        levels = columns.encode_levels(column, str(column.name))[1]
        if not (set(levels) <= {"0", "1"} or columns.are_boolean_labels(levels)):
            raise InputError(
                f"{long_table.status!r} is the status of {label!r}, so it must be 0/1, true/false or yes/no, but has "
                f"{format_list(levels)}. Recode it or, if it holds times, give the columns as a list and not a tuple."
            )
        is_event, is_missing, _ = read_events(column, str(column.name), len(times), ())
        columns.reject_rows(is_missing & has_time, str(column.name), "is missing", columns.FILL_REMEDY)
        return is_event & ~is_missing
    syntax = f"events={{{label!r}: (TIME, STATUS)}} (--event-column {label}=TIME,STATUS)"
    if has_time.sum() >= _MIN_ROWS_FOR_INDICATOR and set(np.unique(times[has_time])) == {0, 1}:
        raise InputError(f"{time_name!r} has only 0 and 1, so it is a status and not a time; write {syntax}.")
    tie_count = np.count_nonzero(np.abs(times - subjects.end) <= subjects.tolerance)
    if has_time.all() and tie_count >= max(_MIN_TIES_WITH_END, _MIN_SHARE_TIED_WITH_END * len(times)):
        raise InputError(
            f"{time_name!r} has a time for every subject, and {tie_count:,} equal the end of follow-up, so some seem "
            f"to be censoring times. Name the column that says who had {label!r}, as in {syntax}, or leave the "
            "others' cells empty."
        )
    return has_time


def read_values(column: pd.Series) -> tuple[np.ndarray, Mask]:
    """Return a column as floats if it is numeric and otherwise as objects, and the mask of its non-missing cells."""
    if column.dtype.kind in "biuf":
        numbers = column.to_numpy(float, na_value=np.nan)
        return numbers, ~np.isnan(numbers)
    codes, distinct = pd.factorize(column)
    is_present = np.array([*(not columns.is_missing_marker(value) for value in distinct), False])[codes]
    return np.where(is_present, column.to_numpy(object), np.nan), is_present


def _iterate_variables(long_table: LongTable, subjects: Subjects) -> Iterator[Records]:
    table, points = long_table.table, _read_points(long_table, subjects)
    order = _sort_points(points)
    for column_name in long_table.values:
        column = table.frame[column_name]
        values, is_present = read_values(column)
        dtype = column.dtype if long_table.names is None and columns.is_categorical(column) else None
        for name, rows in _group_rows(long_table._replace(label=column_name), order, is_present):
            selected = values[rows]
            if long_table.names is not None and selected.dtype == object:  # another variable may hold the only text
                numbers, is_text = columns.parse_numbers(selected)
                selected = selected if is_text.any() else numbers
            codes = table.check_missing_codes(column_name, selected, rows)
            yield replace(_select_records(name, table.title, points, rows, selected), dtype=dtype, declared_codes=codes)


def _read_points(long_table: LongTable, subjects: Subjects) -> Timeline:
    """Return the subject and time of each row, unsorted. An unknown subject is -1."""
    subject = subjects.match_ids(long_table.table, long_table.subject)
    times = subjects.clock.read_times(long_table.table, long_table.time, subject)
    column = long_table.table.get_column(long_table.time)
    is_undated = subjects.clock.origin is not None and not has_dates(column)
    if is_undated and subjects.end.max() < np.fmin.reduce(times, initial=np.inf) < np.inf:
        raise InputError(
            f"{column.name!r} holds numbers, and as {subjects.clock.unit} since {subjects.columns.start!r} all are "
            "after every subject's follow-up. If they are a spreadsheet's serial dates, format them as dates."
        )
    return Timeline(subject, times)


def _sort_points(points: Timeline) -> Index:
    time, codes = np.nan_to_num(points.time, nan=np.inf), points.subject + 1
    return np.arange(len(time)) if is_sorted_by_group(time, codes) else argsort_by_group(time, codes)


def _group_rows(long_table: LongTable, order: Index, is_record: Mask) -> Iterator[tuple[str, Index]]:
    """Yield each name, and its rows that are `is_record` in the given `order`."""
    order = order[is_record[order]]
    if long_table.names is None:
        yield long_table.label, order
        return
    column = long_table.table.get_column(long_table.names)
    title = str(column.name)
    codes, levels = columns.encode_levels(column, title)
    columns.reject_rows((codes < 0) & is_record, title, "is missing", columns.FILL_REMEDY)
    if len(levels) > MAX_NAMES:
        raise InputError(
            f"{title!r} has {len(levels):,} names, and the limit is {MAX_NAMES:,}; keep only those needed."
        )
    columns.reject_spelling_variants(codes, levels, title, "spell each name in one way")
    keys = codes[order].astype(np.uint16)
    bounds = np.cumsum(np.bincount(keys, minlength=len(levels)))
    yield from zip(levels, np.split(order[keys.argsort(kind="stable")], bounds[:-1]), strict=False)


def _select_records(name: str, title: str, points: Timeline, rows: Index, values: np.ndarray | None) -> Records:
    """Return the records in `rows` that have a known subject and a time."""
    points = points.select(rows)
    is_unknown = points.subject < 0
    lacks_time = np.isnan(points.time) & ~is_unknown
    counts = frozendict(unknown_subject=int(is_unknown.sum()), missing_time=int(lacks_time.sum()))
    records = Records(name, title, points, rows, values, counts)
    return records.select(~(is_unknown | lacks_time)) if any(counts.values()) else records


def _concatenate_events(parts: list[Records]) -> Records:
    if len(parts) == 1:
        return parts[0]
    points = Timeline(*map(np.concatenate, zip(*(part.points for part in parts), strict=True)))
    counts = frozendict({key: sum(part.omitted_counts[key] for part in parts) for key in parts[0].omitted_counts})
    title = " or ".join(dict.fromkeys(part.title for part in parts))
    rows = np.concatenate([part.rows for part in parts])
    return Records(parts[0].name, title, points, rows, None, counts).select(_sort_points(points))


def _merge_ties(records: Records, tolerance: Vector, conflicts: str = "error") -> Records:
    """Keep one record at each time of a subject. The rule `conflicts` applies where the values differ."""
    subject, time = records.points
    is_repeat = np.zeros(len(time), dtype=bool)
    is_repeat[1:] = (subject[1:] == subject[:-1]) & (np.diff(time) <= tolerance[subject[1:]])
    if not is_repeat.any():
        return replace(records, omitted_counts=records.omitted_counts | {"duplicate": 0, "conflicting": 0})
    merged, conflict_count = records.select(~is_repeat), 0
    if records.values is not None:
        group = np.cumsum(~is_repeat) - 1
        codes = pd.factorize(records.values)[0] if records.values.dtype == object else records.values
        is_conflict = np.bincount(group, codes != codes[~is_repeat][group]) > 0
        if conflict_count := int(is_conflict[group[is_repeat]].sum()):
            merged = replace(merged, values=_resolve_conflicts(records, group, is_conflict, conflicts))
    counts = {"duplicate": int(is_repeat.sum()) - conflict_count, "conflicting": conflict_count}
    return replace(merged, omitted_counts=records.omitted_counts | counts)


def _resolve_conflicts(records: Records, group: Index, is_conflict: Mask, conflicts: str) -> np.ndarray:
    """Return one value for each `group` of tied records."""
    assert records.values is not None
    if conflicts == "error" or (conflicts == "mean" and records.values.dtype == object):
        rows = np.sort(records.rows[group == is_conflict.argmax()]) + 1
        others = f", and at {format_count(count, 'other time')}" if (count := is_conflict.sum() - 1) else ""
        rules = "'first' or 'last'" if records.values.dtype == object else "'first', 'last' or 'mean'"
        hint = f" If the table has a column of variable names, give it as {format_option('variable')}."
        raise InputError(
            f"{records.name!r} has two values at one time for one subject, in rows {format_list(rows.tolist(), 12)} of "
            f"{records.title}{others}; correct them, or set {format_option('conflicts')} to {rules}."
            + (hint if is_conflict.mean() > 0.5 and len(is_conflict) > 1 else "")
        )
    if conflicts == "mean":
        return pd.Series(records.values).groupby(group).mean().to_numpy()
    rows_by_group = pd.Series(records.rows).groupby(group)
    return records.values[(rows_by_group.idxmin() if conflicts == "first" else rows_by_group.idxmax()).to_numpy()]
