"""SQL that parses dates stored as text. A time of day is read as written, and any time zone is ignored."""

from collections.abc import Collection

_END = "(?:$|[ t:,])"
# The pattern of each format, and the numbers of its groups for the year, the month and the day.
DATE_FORMATS = frozendict(
    year_first=(f"^([0-9]{{4}})[-/.]([0-9]{{1,2}})[-/.]([0-9]{{1,2}}){_END}", (1, 2, 3)),
    compact=(f"^([12][0-9]{{3}})([0-9]{{2}})([0-9]{{2}})(?:[.]0$|{_END})", (1, 2, 3)),
    day_name=(f"^([0-9]{{1,2}})[-/. ]*([a-z]{{3}})[a-z]*[-/., ]*([0-9]{{4}}){_END}", (3, 2, 1)),
    name_day=(f"^([a-z]{{3}})[a-z]*[-/. ]*([0-9]{{1,2}})[-/., ]+([0-9]{{4}}){_END}", (3, 1, 2)),
    year_last=(f"^([0-9]{{1,2}})[-/.] ?([0-9]{{1,2}})[-/.] ?([0-9]{{4}}){_END}", (3, 2, 1)),
)
_MONTH_NAMES = "..jan.feb.mar.apr.may.jun.jul.aug.sep.oct.nov.dec"
_TIME_OF_DAY = "[ t:]([0-9]{1,2}):([0-9]{2}):?([0-9]{0,2})"


def build_date_conditions(text: str) -> dict[str, str]:
    """Return an SQL condition on `text` for each of `DATE_FORMATS`, and for "day_first" and "month_first"."""
    conditions = {name: f"regexp_like(lower({text}), '{pattern}')" for name, (pattern, _) in DATE_FORMATS.items()}
    pattern = DATE_FORMATS["year_last"][0]
    for name, group in (("day_first", 1), ("month_first", 2)):
        conditions[name] = f"TRY_CAST(regexp_extract(lower({text}), '{pattern}', {group}) AS INT) > 12"
    return {name: f"NOT {_is_iso(text)} AND {condition}" for name, condition in conditions.items()}


def parse_date(text: str, format_names: Collection[str], day_first: bool) -> str:
    """Return SQL for the seconds since 1970, or null. It tries ISO 8601, and then `format_names`."""
    lowered = f"lower({text})"
    cases = []
    for name in format_names:
        pattern, groups = DATE_FORMATS[name]
        groups = (3, 1, 2) if name == "year_last" and not day_first else groups
        year, month, day = (f"regexp_extract({lowered}, '{pattern}', {group})" for group in groups)
        if name in ("day_name", "name_day"):
            month = f"CAST(CAST((instr('{_MONTH_NAMES}', {month}) + 1) / 4 AS INT) AS STRING)"
        cases.append(f"WHEN regexp_like({lowered}, '{pattern}') THEN {year} || '-' || {month} || '-' || {day}")
    iso_case = f"WHEN {_is_iso(text)} THEN unix_seconds(TRY_CAST(substr({text}, 1, 19) AS TIMESTAMP))"
    if not cases:
        return f"CASE {iso_case} END"
    hour, minute, second = (
        f"coalesce(TRY_CAST(regexp_extract({lowered}, '{_TIME_OF_DAY}', {group}) AS INT), 0)" for group in (1, 2, 3)
    )
    hour = f"CASE right({lowered}, 2) WHEN 'am' THEN {hour} % 12 WHEN 'pm' THEN {hour} % 12 + 12 ELSE {hour} END"
    midnight = f"unix_seconds(TRY_CAST(CASE {' '.join(cases)} END AS TIMESTAMP))"
    return f"CASE {iso_case} ELSE {midnight} + 3600 * {hour} + 60 * {minute} + {second} END"


def _is_iso(text: str) -> str:
    return f"({text} LIKE '____-__-__' OR ({text} LIKE '____-__-_____:__:__%' AND upper(right({text}, 1)) <> 'M'))"
