"""`build_start_stop_rows`: read the tables, cut follow-up wherever a record applies, and fill in the rows."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from outlast.data.outcome_parsing import format_labels
from outlast.data.start_stop import records, result, tables
from outlast.data.start_stop.covariates import Covariate
from outlast.data.start_stop.outcomes import CENSORED_LABEL, INITIAL_STATE, OutcomeEvents, collect_outcomes
from outlast.data.start_stop.records import LongTable, Records
from outlast.data.start_stop.result import StartStopRows
from outlast.data.start_stop.subjects import (
    Subjects,
    build_clock,
    find_follow_up_columns,
    read_final_events,
    read_subjects,
)
from outlast.data.start_stop.tables import ColumnNames
from outlast.data.start_stop.timeline import Timeline, find_latest, insert_starts
from outlast.errors import InputError, check_number, check_option, format_list
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import Note, NoteTemplate, emit_warnings
from outlast.io.parsing import columns, missing_codes

type Duration = float | str
type EventNames = str | Sequence[str]

_MIN_ROWS_FOR_CORRELATION, _MAX_CORRELATION = 10, 0.9999
_FOLLOW_UP = NoteTemplate("follow_up_columns", "Follow-up is from {start} to {end!r}{unit}.")
_FIXED_COLUMNS = NoteTemplate("fixed_covariates", "Copied to every row, so they must be known at entry: {names:30}.")
_BASELINE_COLUMNS = NoteTemplate(
    "baseline_values", "The subjects' table gives the value until the first measurement of {names:30}."
)
_FOLLOW_UP_COPIES = NoteTemplate(
    "follow_up_copies", "{names} gives the end of follow-up, so it is not known at entry; drop it.", is_warning=True
)
_EVENT_COPIES = NoteTemplate(
    "event_copies",
    "Whether or when {event!r} occurs can be read from {names}. Drop any that is not known at entry, since it gives "
    "immortal-time bias.",
    is_warning=True,
)
_OMITTED_COLUMNS = NoteTemplate("omitted_columns", "Columns of {title} that are not measurements: {names}.")
_UNUSED_EVENTS = NoteTemplate("unused_events", "Events that were given no role, and are not used: {names:20}.")


def build_start_stop_rows(
    subjects: TableLike, measurements: TableLike | Sequence[TableLike] | None = None, events: TableLike | None = None,
    *, subject: ColumnNames = None, time: str | None = None, event: str | None = None,
    event_value: ArrayLike | None = None, censored_value: ArrayLike | None = None, entry: str | None = None,
    start: str | None = None, end: str | None = None, unit: str | None = None, day_first: bool | None = None,
    measurement_time: ColumnNames = None, variable: str | None = None, value: str | None = None,
    event_time: ColumnNames = None, event_name: ColumnNames = None, outcomes: EventNames = (),
    terminal: EventNames = (), exposures: EventNames = (), counts: EventNames = (),
    lag: Duration | Mapping[str, Duration] = 0, expiry: Duration | Mapping[str, Duration] | None = None,
    lag_baseline: bool = True, fill_value: object = None,
    conflicts: Literal["error", "first", "last", "mean"] = "error", tie_gap: Duration | None = None,
) -> StartStopRows:  # fmt: skip
    """Build start-stop rows for time-varying covariates, recurrent events and multi-state models, as R's `tmerge` does.

    A row covers (start, stop]. Its covariates come only from records at or before `start`, so no time is immortal. An
    option that names a column can be left out if the column has a usual name, such as "id", "time" or "status".

    Parameters
    ----------
    subjects : data frame
        One row for each subject. Columns without a role are copied to all of the subject's rows.
    measurements : data frame or list, optional
        Rows of a subject, a time, and either a column for each variable or a variable's name and its value. A value
        holds from its time until the next. An empty cell changes nothing.
    events : data frame, list or dict, optional
        Rows of a subject, a time and, if there are several kinds, the event's name. A dictionary maps each name to
        its own table, or to where `subjects` holds its times: a column that is empty if there was no event, a tuple of
        a time column and a 0/1 status column, or a list of these.
    subject : str or list, optional
        The column of ids, or its names in the different tables.
    time, event, entry : str, optional
        The columns of `subjects` with the end of follow-up, the event at that time, and any delayed entry.
    event_value, censored_value : scalar or list, optional
        The coding of `event`, as in `Outcome` or `Outcome.competing`.
    start, end : str, optional
        The columns of `subjects` with the date of time zero and, instead of `time`, the last date of follow-up. With
        `start`, any other time can be a date.
    unit : str, optional
        The unit of the times, such as "years". With dates, the default is "days".
    day_first : bool, optional
        As in `Outcome.from_dates`.
    measurement_time, event_time : str or list, optional
        The column of times in `measurements` and in `events`, or its names in several tables.
    variable, value : str, optional
        The columns of names and of values, in measurements that are such pairs.
    event_name : str or list, optional
        The column of names in `events`.
    outcomes : str or list, optional
        The events that end a row while follow-up continues: recurrent events, or entries to states. If no event has
        a role and `subjects` has no `event`, all are outcomes.
    terminal : str or list, optional
        The outcomes whose first occurrence ends follow-up.
    exposures : str or list, optional
        The events that give a covariate, which is 0 before the first occurrence and 1 after it.
    counts : str or list, optional
        The events that give a covariate NAME_count, the number of earlier occurrences.
    lag : float, str or dict, default=0
        The delay before a measurement or an exposure takes effect: a number, text such as "30 days", or a dictionary
        of these by column of the result.
    expiry : float, str or dict, optional
        How long a record holds once it has taken effect. By default, indefinitely.
    lag_baseline : bool, default=True
        Whether `lag` also delays the records at or before entry. R's `tmerge` does not delay them.
    fill_value : scalar or dict, optional
        The value where no measurement applies. By default the cell is empty.
    conflicts : {"error", "first", "last", "mean"}, default="error"
        The value of a variable that has different ones at one time. "first" and "last" refer to the table's order.
    tie_gap : float or str, optional
        Separate a subject's outcomes at one time by this much, moving back all but the last. They are taken in the
        order of `outcomes`, `terminal` and `event`. By default they are an error.

    Returns
    -------
    StartStopRows
        A data frame of the id, `start`, `stop`, `event` and the covariates. Its `split_outcome()` returns the
        arguments of `fit`, and its `record_counts` say where the records fell.

    Examples
    --------
    >>> import outlast as ol
    >>> subjects = {"id": [1, 2], "time": [30, 20], "status": [1, 0]}
    >>> visits = {"id": [1, 1, 2], "day": [0, 10, 0], "albumin": [3.9, 3.1, 4.2]}
    >>> print(ol.build_start_stop_rows(subjects, visits).to_string())
       id  start  stop  event  albumin
    0   1    0.0  10.0      0      3.9
    1   1   10.0  30.0      1      3.1
    2   2    0.0  20.0      0      4.2
    """
    check_option("conflicts", conflicts, records.CONFLICT_RULES)
    check_option("lag_baseline", lag_baseline, (True, False))
    roles = {"outcomes": outcomes, "terminal": terminal, "exposures": exposures, "counts": counts}
    role_labels = {role: format_labels(names) for role, names in roles.items()}
    named_events = {label for labels in role_labels.values() for label in labels}

    table = tables.convert_table(subjects, "subjects")
    names = find_follow_up_columns(table, subject, time, start, end, entry, event)
    measurement_tables = [
        records.describe_measurement_table(
            tables.convert_table(item, title), names, subject, measurement_time, variable, value
        )
        for title, item in tables.list_inputs(measurements, "measurements")
    ]
    if (variable or value) and not any(item.names for item in measurement_tables):
        raise InputError(f"No table of measurements has the columns variable={variable!r} and value={value!r}.")
    default_label = next(iter(named_events)) if len(named_events) == 1 else "event"
    event_tables = records.describe_event_tables(events, table, names, subject, event_time, event_name, default_label)
    time_columns = (item.table.get_column(item.time) for item in (*measurement_tables, *event_tables))
    cohort = read_subjects(table, names, build_clock(table, names, time_columns, unit, day_first))

    variables = records.read_measurements(measurement_tables, cohort, conflicts)
    event_records = records.read_event_records(event_tables, cohort)
    by_role = _assign_roles(role_labels, event_records, names.event)
    gap = None if tie_gap is None else check_number("tie_gap", cohort.clock.read_duration(tie_gap, "tie_gap"), 0)
    final_events = read_final_events(cohort, format_labels(event_value), format_labels(censored_value))
    outcome_events = collect_outcomes(cohort, *final_events, by_role["outcomes"], by_role["terminal"], gap)
    covariates = _build_covariates(cohort, variables, by_role, lag, expiry, lag_baseline, fill_value)

    event_columns = [name for item in event_tables if item.table is table for name in (item.time, item.status)]
    fixed_names = [name for name in table.frame.columns if name not in {*names.names, *event_columns, *variables}]
    rows = _assemble_rows(cohort, outcome_events, covariates, fixed_names)
    outcome_records = [*by_role["outcomes"], *by_role["terminal"]]
    rows.record_counts = result.count_records(covariates, outcome_records, cohort, outcome_events)
    notes = [*result.build_notes(rows, covariates, cohort, outcome_events)]
    notes[1:1] = _describe_columns(cohort, fixed_names, covariates, measurement_tables)
    for item in event_records.values():
        if copies := [name for name in fixed_names if _is_event_copy(table.frame[name], item, cohort)]:
            notes.append(_EVENT_COPIES(names=copies, event=item.name))
    if unused := event_records.keys() - {item.name for items in by_role.values() for item in items}:
        notes.append(_UNUSED_EVENTS(names=sorted(unused)))
    rows.attrs["notes"] = tuple(map(str, notes))
    emit_warnings(notes)
    return rows


def _assign_roles(
    role_labels: dict[str, tuple[str, ...]], events: dict[str, Records], event_column: str | None
) -> dict[str, list[Records]]:
    """Return the events of each role. One that is both in `outcomes` and in `terminal` is terminal."""
    if events and not any(role_labels.values()):
        if event_column is not None:
            raise InputError(
                f"Say what the events {format_list(events)} are: outcomes= (--outcome) if they end rows, terminal= "
                "(--terminal) if they end follow-up, or exposures= (--exposure) or counts= (--count) for covariates."
            )
        role_labels = role_labels | {"outcomes": tuple(events)}
    names = {
        role: list(dict.fromkeys(tables.require_name(list(events), label, role) for label in labels))
        for role, labels in role_labels.items()
    }
    names["outcomes"] = [name for name in names["outcomes"] if name not in names["terminal"]]
    if event_column is None and not (names["outcomes"] or names["terminal"]):
        raise InputError(
            "The rows need an outcome. Name the subjects' column of events with event= (--event), or some of the "
            "events with outcomes= (--outcome) or terminal= (--terminal)."
        )
    return {role: [events[name] for name in items] for role, items in names.items()}


def _build_covariates(
    subjects: Subjects, variables: dict[str, Records], by_role: dict[str, list[Records]], lag: object, expiry: object,
    lag_baseline: bool, fill_value: object,
) -> list[Covariate]:  # fmt: skip
    sources: list[tuple[str, Literal["value", "indicator", "count"], Records]] = []
    sources += [(item.name, "value", item) for item in variables.values()]
    sources += [(item.name, "indicator", item) for item in by_role["exposures"]]
    sources += [(f"{item.name}_count", "count", item) for item in by_role["counts"]]
    names = [name for name, _, _ in sources]
    lags, expiries = tables.resolve_by_name("lag", lag, names), tables.resolve_by_name("expiry", expiry, names)
    fill_values = tables.resolve_by_name("fill_value", fill_value, list(variables))

    def read_duration(option: str, setting: object, default: float) -> float:
        duration = default if setting is None else subjects.clock.read_duration(setting, option)
        return duration if duration == default else check_number(option, duration, 0, include_low=option == "lag")

    return [
        Covariate(
            name, kind, item, subjects, read_duration("lag", lags.get(name), 0.0),
            read_duration("expiry", expiries.get(name), np.inf), lag_baseline, fill_values.get(name),
        )
        for name, kind, item in sources
    ]  # fmt: skip


def _assemble_rows(
    subjects: Subjects, events: OutcomeEvents, covariates: list[Covariate], fixed_names: list[str]
) -> StartStopRows:
    tolerance, table = subjects.tolerance, subjects.table
    starts = Timeline(np.arange(len(subjects)), subjects.entry).select(events.end > subjects.entry + tolerance)
    if not len(starts.time):
        raise InputError(f"No subject in {table.title} has follow-up after entry; check the times.")
    for cuts in (events.points, *(cuts for covariate in covariates for cuts in covariate.list_cuts())):
        starts = insert_starts(starts, cuts, events.end, tolerance)
    stop = np.where(np.diff(starts.subject, append=-1) == 0, np.roll(starts.time, -1), events.end[starts.subject])
    numbers = np.zeros(len(stop), np.intp)
    ended_rows = find_latest(Timeline(starts.subject, stop), events.points, tolerance)
    numbers[ended_rows] = events.kind + 1

    outcome_type = "single" if len(events.labels) == 1 else "competing" if events.is_terminal.all() else "states"
    keys: dict[str, ArrayLike] = {result.START: starts.time, result.STOP: stop, result.EVENT: numbers}
    if outcome_type == "competing" and all(label.isdecimal() and int(label) for label in events.labels):
        keys[result.EVENT] = np.array([0, *map(int, events.labels)])[numbers]
    elif outcome_type != "single":
        keys[result.EVENT] = pd.Categorical.from_codes(numbers, [CENSORED_LABEL, *events.labels])
    if outcome_type == "states" and ((initial_kind := events.initial_kind[starts.subject]) >= 0).any():
        keys[result.INITIAL_STATE_COLUMN] = np.array([*events.labels, INITIAL_STATE], object)[initial_kind]

    id_name = subjects.columns.subject
    _reject_repeated_names([id_name, *keys], fixed_names, covariates, table.title)
    copied = {name: table.frame[name].array.take(starts.subject) for name in (id_name, *fixed_names)}
    varying = {covariate.name: covariate.compute_column(starts) for covariate in covariates}
    rows = StartStopRows({id_name: copied[id_name]} | keys | copied | varying, copy=False)
    rows.outcome_type = outcome_type
    codes: dict[str, tuple[str, ...]] = dict.fromkeys((*keys, *varying), (missing_codes.NO_CODES,))
    for name in fixed_names:
        values = table.frame[name]
        is_numeric = values.dtype.kind in "iuf"
        codes[name] = table.check_missing_codes(
            name, records.read_values(values)[0] if is_numeric else np.empty(0), slice(None)
        )
    codes |= {item.name: item.records.declared_codes for item in covariates if item.kind == "value"}
    rows.attrs[missing_codes.ATTRS_KEY] = [f"{name}={code}" for name, items in codes.items() for code in items]
    return rows


def _reject_repeated_names(keys: list[str], fixed_names: list[str], covariates: list[Covariate], title: str) -> None:
    sources = dict.fromkeys(map(columns.normalize_name, keys), "a column of the start-stop rows")
    for name, source in (
        *((name, f"a column of {title}") for name in fixed_names),
        *((item.name, f"a time-varying covariate from {item.records.title}") for item in covariates),
    ):
        if (other := sources.get(key := columns.normalize_name(name))) is not None:
            hint = " If it is the time of delayed entry, name it in entry= (--entry)." if key == result.START else ""
            raise InputError(f"{name!r} is the name of {other}, and of {source}; rename or remove one.{hint}")
        sources[key] = source


def _describe_columns(
    subjects: Subjects, fixed_names: list[str], covariates: list[Covariate], measurement_tables: list[LongTable]
) -> list[Note]:
    names = subjects.columns
    start = repr(names.entry or names.start) if names.entry or names.start else "time zero"
    unit = "" if names.start is None else f", in {subjects.clock.unit} since {names.start!r}"
    notes = [_FOLLOW_UP(start=start, end=names.end, unit=unit)]
    if fixed_names:
        notes.append(_FIXED_COLUMNS(names=fixed_names))
    if leaked_names := [name for name in fixed_names if _is_follow_up_time(subjects.table.frame[name], subjects)]:
        notes.append(_FOLLOW_UP_COPIES(names=leaked_names))
    if baseline_names := [item.name for item in covariates if item.baseline is not None]:
        notes.append(_BASELINE_COLUMNS(names=baseline_names))
    return notes + [
        _OMITTED_COLUMNS(title=item.table.title, names=item.omitted) for item in measurement_tables if item.omitted
    ]


def _is_event_copy(column: pd.Series, event: Records, subjects: Subjects) -> bool:
    """Return whether `column` holds the time of each subject's first `event`, or its values show who has one."""
    first = np.flatnonzero(np.diff(event.points.subject, prepend=-1))
    indices = event.points.subject[first]
    if min(len(indices), len(subjects) - len(indices)) < _MIN_ROWS_FOR_CORRELATION:
        return False
    times = event.points.time[first]
    if (
        column.dtype.kind in "iuf"
        and np.ptp(times)
        and (column.to_numpy(float, na_value=np.nan)[indices] == times).all()
    ):
        return True
    has_event = np.isin(np.arange(len(subjects)), indices)
    codes, levels = pd.factorize(column, use_na_sentinel=False)
    return len(levels) == 2 and np.array_equal(codes == codes[indices[0]], has_event)


def _is_follow_up_time(column: pd.Series, subjects: Subjects) -> bool:
    """Return whether `column` is the end of follow-up in some unit."""
    if column.dtype.kind not in "iuf" or len(subjects) < _MIN_ROWS_FOR_CORRELATION:
        return False
    with np.errstate(all="ignore"):
        return bool(np.corrcoef(column.to_numpy(float, na_value=np.nan), subjects.end)[0, 1] > _MAX_CORRELATION)
