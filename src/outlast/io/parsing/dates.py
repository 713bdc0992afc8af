"""Convert columns of dates to durations. The order of day and month is stated or proved by a date, never guessed."""

import datetime
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.errors import InputError, check_option
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Mask, Vector

SECONDS_PER_DAY = 86_400
SECONDS_PER_YEAR = 31_557_600
SECONDS_PER_UNIT = frozendict(
    second=1, minute=60, hour=3600, day=SECONDS_PER_DAY, week=7 * SECONDS_PER_DAY, month=SECONDS_PER_YEAR // 12,
    quarter=SECONDS_PER_YEAR // 4, year=SECONDS_PER_YEAR,
)  # fmt: skip
DURATION_PATTERN = re.compile(rf"\s*(-?\d{{1,9}}(?:\.\d+)?)?\s*({'|'.join(SECONDS_PER_UNIT)})s?\s*", re.IGNORECASE)
_MIN_TIMESTAMP = -170 * SECONDS_PER_YEAR  # 1800
_MAX_TIMESTAMP = 530 * SECONDS_PER_YEAR  # 2500; a later date, such as 9999-12-31, is a placeholder
_TIME_OF_DAY = r"[ T:,]+(\d{1,2}:\d\d.*)$"
_UNAMBIGUOUS_FORMATS = ("%Y-%m-%d", "%d-%b-%Y", "%d%b%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y")
_FORMAT_BY_DAY_FIRST = frozendict({True: "%d-%m-%Y", False: "%m-%d-%Y"})
_DATE_PATTERN = re.compile(r"\d{1,4}([-/.])\w{1,9}\1\d{2,4}\b|\d{1,2} ?[a-zA-Z]{3,9} ?\d{4}")

# A column's seconds since 1970 for each value of `day_first`, with NaN where that order gives no date.
type _Timestamps = dict[bool, Vector]


class AmbiguousDateError(InputError):
    """Every date is valid both with the day first and with the month first."""


class DateColumns(NamedTuple):
    """The names of the date columns that bound follow-up, the time unit, and `day_first` if the user stated it."""

    start: str
    end: str
    unit: str
    day_first: bool | None = None


def get_unit_seconds(unit: str) -> int:
    """Return the length of `unit`, which may be singular or plural."""
    key = str(unit).lower().removesuffix("s")
    if key not in SECONDS_PER_UNIT:
        units = ", ".join(f"{name}s" for name in SECONDS_PER_UNIT)
        raise InputError(f"A unit of time must be one of {units}, not {unit!r}.")
    return SECONDS_PER_UNIT[key]


def try_parse_duration(text: object) -> int | None:
    """Return the seconds in text such as "30 days", or None if it is not a duration."""
    match = DURATION_PATTERN.fullmatch(text) if isinstance(text, str) else None
    return None if match is None else round(float(match[1] or 1) * SECONDS_PER_UNIT[match[2].lower()])


def parse_date_columns(dates: Sequence[pd.Series], day_first: bool | None) -> tuple[list[Vector], bool]:
    """Return each column as seconds since 1970, with NaN where a date is missing, and the `day_first` of them all."""
    check_option("day_first", day_first, (None, True, False))
    timestamps = [_parse_dates(column) for column in dates]
    if day_first is None:
        day_first = _infer_day_first(dates, timestamps)
    for column, seconds in zip(dates, timestamps, strict=True):
        _reject_invalid_dates(column, seconds, day_first)
    return [seconds[day_first] for seconds in timestamps], day_first


def compute_durations(dates: Sequence[pd.Series], unit: str, day_first: bool | None) -> list[pd.Series]:
    """Return the time from `dates[0]` to each later column, in `unit`, with NaN where a date is missing."""
    timestamps = parse_date_columns(dates, day_first)[0]
    durations = []
    for column, seconds in zip(dates[1:], timestamps[1:], strict=True):
        elapsed = seconds - timestamps[0]
        columns.reject_rows(elapsed < 0, column.name, f"is before {dates[0].name!r}", "correct the dates")
        durations.append(pd.Series(elapsed / get_unit_seconds(unit), name=column.name))
    return durations


def find_missing_dates(column: pd.Series) -> Mask:
    return column.isna().to_numpy() if column.dtype.kind == "M" else columns.encode_levels(column, column.name)[0] < 0


def parse_timestamps(column: pd.Series) -> pd.Series:
    """Return a column of dates, or of their text, as timestamps."""
    (seconds,) = parse_date_columns([column], None)[0]
    return pd.Series(pd.to_datetime(seconds, unit="s"), name=column.name)


def starts_with_date(column: ArrayLike) -> bool:
    values = np.asarray(column)
    if not len(values) or values.dtype.kind not in "MOU":
        return False
    return isinstance(values[0], datetime.date | np.datetime64) or bool(_DATE_PATTERN.match(str(values[0])))


def reject_dates(column: ArrayLike, name: str) -> None:
    """Raise if a column that should hold durations starts with a date."""
    if starts_with_date(columns.to_1d_array(column, name)):
        raise InputError(
            f"{name!r} holds dates, and not lengths of time. Give the dates on which follow-up starts and ends to "
            "Outcome.from_dates (--start and --end), or convert it to plain numbers, such as days."
        )


def _parse_dates(column: pd.Series) -> _Timestamps:
    if column.dtype.kind == "M":
        return dict.fromkeys(_FORMAT_BY_DAY_FIRST, _to_seconds(column, None))
    codes, distinct = pd.factorize(column)
    text = pd.Series([*map(columns.format_label, distinct), ""], dtype=object)
    time_of_day = _to_seconds("1970-01-01 " + text.str.extract(_TIME_OF_DAY)[0].fillna("0:00"), "mixed")
    day = text.str.replace(_TIME_OF_DAY, "", regex=True).str.replace(r"[-/., ]+", "-", regex=True)
    day = day.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True)
    unambiguous = np.fmax.reduce([_to_seconds(day, date_format) for date_format in _UNAMBIGUOUS_FORMATS])
    return {
        day_first: (np.fmax(unambiguous, _to_seconds(day, date_format)) + time_of_day)[codes]
        for day_first, date_format in _FORMAT_BY_DAY_FIRST.items()
    }


def _to_seconds(column: pd.Series, date_format: str | None) -> Vector:
    datetimes = pd.to_datetime(column, format=date_format, errors="coerce", utc=True).to_numpy("datetime64[ms]")
    seconds = (datetimes - np.datetime64(0, "ms")) / np.timedelta64(1, "s")
    return np.where((seconds >= _MIN_TIMESTAMP) & (seconds <= _MAX_TIMESTAMP), seconds, np.nan)


def _infer_day_first(dates: Sequence[pd.Series], timestamps: Sequence[_Timestamps]) -> bool:
    """Infer the order of all the columns from any date, such as 25/03/2020, that is valid in only one order."""
    by_day, by_month = (np.concatenate([seconds[order] for seconds in timestamps]) for order in (True, False))
    needs_day_first = np.isfinite(by_day) & np.isnan(by_month)
    needs_month_first = np.isnan(by_day) & np.isfinite(by_month)
    is_ambiguous = np.abs(by_day - by_month) > 0

    def format_example(mask: Mask) -> str:
        offsets = np.cumsum([0, *map(len, dates)])
        index = int(np.searchsorted(offsets, mask.argmax(), side="right")) - 1
        row = int(mask.argmax() - offsets[index])
        return f"{dates[index].name!r} has {str(dates[index].iloc[row])[:40]!r} in row {row + 1}"

    if needs_day_first.any() and needs_month_first.any():
        raise InputError(
            f"{format_example(needs_day_first)}, with the day first, but {format_example(needs_month_first)}, with the "
            "month first; write all dates in one way."
        )
    if is_ambiguous.any() and not (needs_day_first | needs_month_first).any():
        raise AmbiguousDateError(
            f"{format_example(is_ambiguous)}, and no date settles whether the day or the month comes first; say which "
            "with day_first=True or False (--day-first or --month-first)."
        )
    return bool(needs_day_first.any())


def _reject_invalid_dates(column: pd.Series, timestamps: _Timestamps, day_first: bool) -> None:
    is_invalid = np.isnan(timestamps[day_first])
    if is_invalid.any():
        is_invalid &= ~find_missing_dates(column)
    if not is_invalid.any():
        return
    example = columns.format_label(column.iloc[is_invalid.argmax()])[:40]
    remedy = "write dates between 1800 and 2500 as 2020-01-31, with four digits in the year"
    if np.isfinite(timestamps[not day_first][is_invalid.argmax()]):
        remedy = f"the {'day' if day_first else 'month'} was said to come first"
    elif columns.FORMATTED_NUMBER.fullmatch(example) and not _DATE_PATTERN.match(example):
        remedy = "format it as dates or, if it is a length of time, give it as the time or the entry (--time, --entry)"
    columns.reject_rows(is_invalid, column.name, f"should hold dates but has {example!r}", remedy)
