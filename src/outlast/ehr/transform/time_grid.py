"""The division of time into periods, as SQL over whole seconds.

A period is the interval (end of the previous period, own end], and a row's follow-up starts at its period's end. Dates
are rounded down to whole days, unless the period or the landmark is finer than a day, or the rows start at an index.
"""

from dataclasses import dataclass

from outlast.data.cohort import CohortSettings
from outlast.ehr.durations import get_duration_unit, parse_duration, parse_time
from outlast.errors import InputError
from outlast.io.parsing.dates import SECONDS_PER_DAY, SECONDS_PER_UNIT, try_parse_duration

INFINITY = 2**62  # seconds; a time after every other
_FIRST_SUNDAY = 3 * SECONDS_PER_DAY  # of 1970
_SUB_DAY_UNITS = ("seconds", "minutes", "hours")


@dataclass(frozen=True)
class TimeGrid:
    """Its methods take and return SQL expressions."""

    unit: int | None  # `Records.unit`
    resolution: int  # times are rounded down to a multiple of this
    period_seconds: int
    period_months: int  # the calendar months in a period, or 0 if every period lasts `period_seconds`
    anchor: str  # SQL for the end of period 0, which may refer to a subject's `first_record`
    end: int | None  # the end of follow-up that the user stated
    history_seconds: int  # from the start of each subject's own records to the landmark, or 0 if that is not fixed
    is_date_only: bool = False  # whether every record and index time is known to be at midnight

    @classmethod
    def from_settings(cls, settings: CohortSettings, unit: int | None, has_index_dates: bool = False) -> TimeGrid:
        """With `has_index_dates`, each time in the index table means the whole of its day."""
        length = parse_duration(settings.period, "period")
        has_dates = unit is None
        is_finer_than_day = length < SECONDS_PER_DAY
        months = 0
        origin = ""
        history_seconds = 0
        if settings.index is not None:
            offset = 0
            is_finer_than_day = not has_index_dates  # rounding would add the rest of the day to a row's history
        elif settings.landmark is None or not settings.has_fixed_landmark:
            offset = _FIRST_SUNDAY if has_dates else 0
            months = length // SECONDS_PER_UNIT["month"] if has_dates and length % SECONDS_PER_UNIT["month"] == 0 else 0
        elif has_dates and (delay := try_parse_duration(settings.landmark)) is not None:
            offset = delay
            origin = "first_record + "
            history_seconds = delay
            is_finer_than_day |= bool(delay) and get_duration_unit(str(settings.landmark)) in _SUB_DAY_UNITS
        else:
            offset = parse_time(settings.landmark, "landmark", unit)
            history_seconds = 0 if has_dates else offset
            is_finer_than_day |= offset % SECONDS_PER_DAY != 0
        resolution = SECONDS_PER_DAY if has_dates and not is_finer_than_day else 1
        end = None if settings.end is None else parse_time(settings.end, "end", unit) // resolution * resolution
        return cls(
            unit, resolution, length, months, f"{origin}{offset // resolution * resolution}", end, history_seconds
        )

    @property
    def has_time_of_day(self) -> bool:
        return self.unit is None and self.resolution == 1 and not self.is_date_only

    def parse_split_dates(self, settings: CohortSettings) -> list[int]:
        times = [parse_time(date, "split_dates", self.unit) for date in settings.split_dates or ()]
        times = [time // self.resolution * self.resolution for time in times]
        if times != sorted(set(times)):
            raise InputError(f"split_dates must be in increasing order, not {settings.split_dates}.")
        return times

    def round_down(self, time: str) -> str:
        return (
            time if self.resolution == 1 else f"CAST(floor({time} / {SECONDS_PER_DAY}) AS BIGINT) * {SECONDS_PER_DAY}"
        )

    def extend_to_day_end(self, end: str) -> str:
        """An end of follow-up that has no time of day includes the whole of that day."""
        if not self.has_time_of_day:
            return end
        return (
            f"(CAST({end} AS BIGINT) + CASE WHEN {end} % {SECONDS_PER_DAY} = 0 THEN {SECONDS_PER_DAY - 1} ELSE 0 END)"
        )

    def to_day(self, time: str) -> str:
        return f"{'floor' if self.unit is None else 'ceil'}({time} / {SECONDS_PER_DAY})"

    def to_period(self, time: str) -> str:
        """`time` must be rounded, and its table must have the column `anchor`."""
        if not self.period_months:
            return f"CAST(ceil(({time} - anchor) / {self.period_seconds}) AS BIGINT)"
        date = f"date_from_unix_date(CAST({time} / {SECONDS_PER_DAY} AS INT))"
        return f"CAST(floor((12 * (year({date}) - 1970) + month({date}) - 1) / {self.period_months}) AS BIGINT)"

    def to_period_end(self, period: str) -> str:
        if not self.period_months:
            return self.round_down(f"(anchor + {period} * {self.period_seconds})")
        next_month = f"(({period} + 1) * {self.period_months} + 12 * 1970)"
        first_day = f"make_date(CAST(floor({next_month} / 12) AS INT), CAST({next_month} % 12 + 1 AS INT), 1)"
        return f"(CAST(unix_date({first_day}) AS BIGINT) - 1) * {SECONDS_PER_DAY}"

    def to_record_time(self, time: str, timestamp_type: str) -> str:
        """Convert seconds back to a timestamp, or to a number in the records' unit."""
        return f"CAST(timestamp_seconds({time}) AS {timestamp_type})" if self.unit is None else f"{time} / {self.unit}"
