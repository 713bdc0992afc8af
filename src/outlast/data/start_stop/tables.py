"""Find the columns of the input tables, and read their ids and times."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from outlast.errors import InputError, format_list
from outlast.io.input_types import TableLike
from outlast.io.parsing import columns, dates, missing_codes
from outlast.io.tables.frames import convert_to_pandas, move_index_to_columns
from outlast.numerics.arrays import Index, RowSelection, Vector

type ColumnNames = str | Sequence[str] | None
"""The name of a column, or its alternative names in several tables. None selects `DEFAULT_NAMES`."""

# By option. Names are compared by `columns.normalize_name`.
DEFAULT_NAMES = frozendict[str, tuple[str, ...]](
    subject=("id", "subject", "subject_id", "patient", "patient_id", "person_id", "pid", "usubjid"),
    time=("time", "futime", "follow_up", "followup", "stop", "duration", "days", "months", "years"),
    start=("start", "start_date"),
    end=("end", "end_date"),
    entry=("entry",),
    event=("event", "status", "death", "died", "dead", "fustat"),
    measurement_time=("time", "day", "days", "week", "weeks", "month", "months", "year", "years", "date", "visit_date"),
    variable=("variable", "test", "name", "parameter", "paramcd", "measurement", "code"),
    value=("value", "result", "aval"),
    event_time=("time", "day", "days", "week", "weeks", "month", "months", "year", "years", "date", "event_date"),
    event_name=("event", "event_name", "event_type", "type", "name", "state", "to_state", "code"),
)
_MAX_PLAUSIBLE_LEAD = 99  # a record this long before time zero may have a missing-value code as its time
_COMPACT_DATE_RANGE = (18000101, 25001231)


@dataclass(frozen=True, eq=False)
class Table:
    """An input table, and its `title` in messages."""

    frame: pd.DataFrame
    title: str

    @classmethod
    def from_input(cls, data: TableLike, title: str) -> Self:
        frame = pd.DataFrame(data) if isinstance(data, dict) else convert_to_pandas(data)
        if frame is None:
            raise InputError(f"{title} must be a data frame, not {type(data).__name__}; read a file with read_table.")
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = move_index_to_columns(frame)
        frame = frame.rename(columns=str).reset_index(drop=True)
        if len(repeated := frame.columns[frame.columns.duplicated()]):
            raise InputError(f"{title} has more than one column called {repeated[0]!r}; rename or remove one.")
        return cls(frame.drop(columns=frame.attrs.get("unnamed", []), errors="ignore"), title)

    def find_column(self, option: str, names: ColumnNames) -> str | None:
        """Return the column that `option` names. If `names` is None and no default name is present, return None."""
        lookup = columns.NameIndex(list(self.frame.columns))
        candidates = DEFAULT_NAMES[option] if names is None else [names] if isinstance(names, str) else names
        matches = list(dict.fromkeys(lookup.names[i] for i in map(lookup.find, map(str, candidates)) if i is not None))
        if len(matches) > 1:
            raise InputError(
                f"{self.title} has the columns {format_list(matches)}; say which is {format_option(option)}."
            )
        if names is not None and not matches:
            raise InputError(
                f"{self.title} has no column {' or '.join(map(repr, candidates))} for {format_option(option)}; its "
                f"columns are {format_list(lookup.names, 12)}."
            )
        return matches[0] if matches else None

    def require_column(self, option: str, names: ColumnNames) -> str:
        if (name := self.find_column(option, names)) is None:
            raise InputError(
                f"Say which column of {self.title} is {format_option(option)}; its columns are "
                f"{format_list(self.frame.columns, 12)}."
            )
        return name

    def get_column(self, name: str) -> pd.Series:
        """Return a column, under a name that tells the tables apart in an error."""
        return self.frame[name].rename(f"{self.title}: {name}")

    def check_missing_codes(self, name: str, values: np.ndarray, rows: RowSelection) -> tuple[str, ...]:
        """Raise if `values`, from `rows` of the column `name`, seem to hold an undeclared missing-value code.

        Return the column's declaration for the start-stop rows. They are exempt from the check, since they repeat each
        value, which makes an outlier look like a code.
        """
        declaration = missing_codes.MissingDeclaration.from_attrs(self.frame)
        codes = declaration.get_codes(name)
        if values.dtype != object and missing_codes.DIRECTIVES.isdisjoint(codes):
            try:
                missing_codes.reject_undeclared_codes(values[:, None], [name], (), declaration)
            except InputError:  # raise it again, with the table's row numbers
                column = np.full((len(self.frame), 1), np.nan)
                column[rows, 0] = values
                missing_codes.reject_undeclared_codes(column, [name], (), declaration)
        return (*codes, missing_codes.NO_CODES)


@dataclass(frozen=True)
class Clock:
    """Converts columns to times since time zero. `origin` has each subject's date of time zero, in seconds."""

    unit: str | None
    origin: Vector | None = None
    day_first: bool | None = None

    def read_times(self, table: Table, name: str, subject: Index, is_date: bool = False) -> Vector:
        """Return the times in the column `name`, whose rows belong to `subject`, with NaN where missing."""
        column = table.get_column(name)
        if is_date or has_dates(column):
            if self.origin is None:
                raise InputError(
                    f"{name!r} in {table.title} holds dates. Name the subjects' date of time zero with start= "
                    "(--start), and the date on which follow-up ends with end= (--end)."
                )
            (seconds,) = dates.parse_date_columns([column], self.day_first)[0]
            return (seconds - self.origin[subject]) / self.get_unit_seconds(name)
        if column.dtype.kind == "m":
            return column.dt.total_seconds().to_numpy(float, na_value=np.nan) / self.get_unit_seconds(name)
        times = columns.read_numbers(column, str(column.name))
        columns.reject_rows(np.isinf(times), str(column.name), "is infinite", "correct it or remove the row")
        is_recent = (times < 0) & (times > -_MAX_PLAUSIBLE_LEAD)
        missing_codes.reject_codes_in_column(table.frame[name], np.where(is_recent, 0.0, times))
        return times

    def read_duration(self, value: object, option: str) -> float:
        """Return a number, or text such as "30 days", in the unit of the times."""
        if (seconds := dates.try_parse_duration(value)) is not None:
            return seconds / self.get_unit_seconds(f"{option}={value}")
        if isinstance(value, np.timedelta64 | datetime.timedelta):
            return pd.Timedelta(value).total_seconds() / self.get_unit_seconds(option)
        if np.isnan(number := columns.parse_numbers([value])[0][0]):
            raise InputError(f"{option} must be a number or a length of time such as '30 days', not {value!r}.")
        return float(number)

    def get_unit_seconds(self, name: str) -> int:
        if self.unit is None:
            raise InputError(f"{name!r} has a unit, so say which unit the times are in with unit= (--time-unit).")
        return dates.get_unit_seconds(self.unit)


def has_dates(column: pd.Series) -> bool:
    """Return whether the first value of `column` is a date, or every value is one in the form 20200131."""
    if column.dtype.kind in "iuf":
        low, high = _COMPACT_DATE_RANGE
        return bool(column.notna().any() and low <= column.min() and column.max() <= high)
    first = next((value for value in column.dropna() if not columns.is_missing_marker(value)), None)
    return column.dtype.kind == "M" or dates.starts_with_date(np.array([first], dtype=object))


def list_inputs(data: TableLike | Sequence[TableLike] | None, argument: str) -> list[tuple[str, TableLike]]:
    """Return the title and the value of each item of an `argument` that is None, one item or a list."""
    items = data if isinstance(data, list | tuple) else [] if data is None else [data]
    return [(argument if len(items) == 1 else f"{argument}[{index}]", item) for index, item in enumerate(items)]


def convert_table(data: TableLike, title: str) -> Table:
    """Convert `data`, unless it is already a `Table` with a title of its own."""
    return data if isinstance(data, Table) else Table.from_input(data, title)


def resolve_by_name[Value](option: str, setting: Value | Mapping[str, Value], names: list[str]) -> dict[str, Value]:
    """Return the `setting` of each of `names`. A mapping sets only those that it lists."""
    if not isinstance(setting, Mapping):
        return dict.fromkeys(names, setting)
    return {require_name(names, name, option): value for name, value in setting.items()}


def require_name(names: list[str], name: object, option: str) -> str:
    """Return the member of `names` that the user's `name` matches."""
    if (index := columns.NameIndex(names).find(columns.format_label(name))) is None:
        raise InputError(f"{option} names {name!r}, which is not among {format_list(names, 20) or 'the inputs'}.")
    return names[index]


def format_option(option: str) -> str:
    return f"{option}= (--{option.replace('_', '-')})"
