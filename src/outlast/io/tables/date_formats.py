"""Dates and durations in SAS, Stata and SPSS files, which store a number and a display format."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from outlast.io.parsing.columns import reject_rows
from outlast.numerics.arrays import Vector

_MILLISECONDS_PER_DAY = 86_400_000
_MIN_DATE, _MAX_DATE = np.array(["0001-01-01", "9999-12-31"], dtype="datetime64[ms]")


class DateEncoding(NamedTuple):
    """A number counts `step`s from `origin`. A step is in milliseconds, unless `scale` is months or weeks."""

    scale: Literal["date", "datetime", "duration", "months", "weeks"]
    step: int
    origin: str = "1960-01-01"


type DateEncodings = tuple[tuple[str, DateEncoding], ...]

_SAS_DATES = (
    r"DATE|DAY|DOWNAME|JULDAY|JULIAN|MINGUO|NENGO|HDATE|HEBDATE|MON(NAME|TH|YY)|QTRR?|YEAR|YYMON|WEEK[UVW]|WEEKDAY"
    r"|(WEEK|WORD)DAT[EX]|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(B|E|IS)8601DA|NLDATE[A-Z]*"
    r"|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_DATETIMES = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(B|E|IS)8601(D[NTXZ]|LX)|NLDATM[A-Z]*|[A-Z]{3}DFDT"
)
_SAS_DURATIONS = r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(B|E|IS)8601(T[MXZ]|LZ)|NLTIM(E|AP)"
_WIDTH = r"[\d.]*"
SAS_ENCODINGS: DateEncodings = (
    (f"({_SAS_DATES}){_WIDTH}", DateEncoding("date", _MILLISECONDS_PER_DAY)),
    (f"({_SAS_DATETIMES}){_WIDTH}", DateEncoding("datetime", 1000)),
    (f"({_SAS_DURATIONS}){_WIDTH}", DateEncoding("duration", 1000)),
)
SPSS_ENCODINGS: DateEncodings = (
    (f"([AEJS]?DATE|MOYR|QYR|WKYR){_WIDTH}", DateEncoding("date", 1000, "1582-10-14")),
    (f"(DATETIME|YMDHMS){_WIDTH}", DateEncoding("datetime", 1000, "1582-10-14")),
    (f"[DM]?TIME{_WIDTH}", DateEncoding("duration", 1000)),
)
STATA_ENCODINGS: DateEncodings = (
    ("%-?t?d.*", DateEncoding("date", _MILLISECONDS_PER_DAY)),
    ("%-?tc[HhMmSs:.]+", DateEncoding("duration", 1)),
    ("%-?tc.*", DateEncoding("datetime", 1)),
    ("%-?tw.*", DateEncoding("weeks", 1)),
    ("%-?tm.*", DateEncoding("months", 1)),
    ("%-?tq.*", DateEncoding("months", 3)),
    ("%-?th.*", DateEncoding("months", 6)),
)


def convert_dates(table: pd.DataFrame, formats: dict[str, str | None], encodings: DateEncodings) -> pd.DataFrame:
    """Convert each numeric column by the first of `encodings` whose pattern matches its display format."""
    for name, display_format in formats.items():
        matches = [encoding for pattern, encoding in encodings if re.fullmatch(pattern, display_format or "", re.I)]
        if matches and not pd.api.types.is_string_dtype(table[name]):
            table[name] = _decode_dates(table[name].to_numpy(float, na_value=np.nan), matches[0], name)
    return table


def _decode_dates(numbers: Vector, encoding: DateEncoding, name: str) -> np.ndarray:
    origin = np.datetime64(encoding.origin, "ms")
    with np.errstate(invalid="ignore", over="ignore"):
        if encoding.scale == "months":
            timestamps = origin.astype("datetime64[M]") + (numbers * encoding.step).astype("timedelta64[M]")
        elif encoding.scale == "weeks":  # Stata's years have 52 weeks, and the first starts on 1 January
            years, weeks = np.divmod(numbers, 52)
            timestamps = origin.astype("datetime64[Y]") + years.astype("timedelta64[Y]")
            timestamps = timestamps + (7 * weeks).astype("timedelta64[D]")
        else:
            timestamps = origin + np.round(numbers * encoding.step).astype("timedelta64[ms]")
    timestamps = timestamps.astype("datetime64[ms]")
    is_valid = np.isnan(numbers) | ((timestamps >= _MIN_DATE) & (timestamps <= _MAX_DATE))
    reject_rows(~is_valid, name, "has a date outside the years 1 to 9999", "correct it or declare it missing")
    if encoding.scale == "duration":
        return timestamps - origin
    return timestamps if encoding.scale == "datetime" else timestamps.astype("datetime64[D]").astype(object)
