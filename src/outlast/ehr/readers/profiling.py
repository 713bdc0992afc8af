"""Counts the formats that cells use, and infers from them the decimal mark and the order of day and month."""

from collections import Counter
from collections.abc import Sequence

from outlast.ehr.engines import Engine
from outlast.ehr.readers import casts
from outlast.ehr.readers.dates import build_date_conditions
from outlast.ehr.readers.tables import Table
from outlast.errors import InputError


class TableProfile:
    """The number of cells that match each named pattern, by column in `counts`, and over all columns in `totals`.

    `unit` is None if the table's times are dates.
    """

    def __init__(self, engine: Engine, table: Table, unit: int | None) -> None:
        self.table = table
        self.unit = unit
        conditions = {alias: self._build_conditions(alias) for alias in table.columns}
        aggregates = [
            f"count(CASE WHEN {condition} THEN 1 END) AS {alias}_{name}"
            for alias in conditions
            for name, condition in conditions[alias].items()
        ]
        row = engine.fetch_row(f"SELECT {', '.join(aggregates)} FROM {table.view}") if aggregates else {}
        self.counts = {
            alias: Counter({name: row[f"{alias}_{name}"] for name in conditions[alias]}) for alias in conditions
        }
        self.totals = sum(self.counts.values(), Counter[str]())
        if self.totals["rounded_id"]:
            raise InputError(
                f"{_find_column([self], 'rounded_id')} has ids that were rounded by being stored as floating-point "
                "numbers, so patients may be merged; export them again as integers or text."
            )

    def _build_conditions(self, alias: str) -> dict[str, str]:
        column = self.table.columns[alias]
        text = casts.cast_to_text(column)
        role = column.field.role
        if role == "id" and column.dtype not in ("integer", "absent"):
            is_rounded = {
                "number": f"abs({column.sql}) >= {2**53}",
                "text": f"{text} LIKE '_.%E+__' OR {text} LIKE '-_.%E+__'",
            }
            digits = f"coalesce(CAST({casts.cast_to_integer_id(column)} AS STRING), '')"
            is_text = f"{digits} <> {casts.cast_to_text_id(column)}"
            return {"rounded_id": is_rounded.get(column.dtype, "false"), "text_id": is_text}
        if role == "time" and self.unit is None and column.dtype not in ("time", "absent"):
            return build_date_conditions(text)
        return _build_number_conditions(text) if role in ("number", "time") and column.dtype == "text" else {}


def infer_day_first(profiles: Sequence[TableProfile], totals: Counter[str]) -> bool:
    if totals["year_last"] and bool(totals["day_first"]) == bool(totals["month_first"]):
        raise InputError(
            f"{_find_column(profiles, 'year_last')} has dates such as 01/02/2020, and no other date determines "
            "whether the day comes first; pass day_first=True or False (--day-first or --month-first)."
        )
    return bool(totals["day_first"])


def infer_decimal_mark(profiles: Sequence[TableProfile], totals: Counter[str]) -> str:
    is_ambiguous = {name: totals[name] and not totals[f"decimal_{name}"] for name in ("comma", "point")}
    if (is_ambiguous["comma"] and not totals["decimal_point"]) or (is_ambiguous["point"] and totals["comma"]):
        raise InputError(
            f"{_find_column(profiles, 'comma')} has ambiguous numbers such as 1,234 or 1.234; give the decimal mark "
            "with decimal= (--decimal , or --decimal .)."
        )
    return "," if totals["decimal_comma"] > totals["decimal_point"] else "."


def _build_number_conditions(text: str) -> dict[str, str]:
    """In a "comma" number the last mark is a comma. In a "decimal_comma" one it cannot be a thousands separator."""
    conditions = {"separator": " OR ".join(f"{text} LIKE '%{mark}%'" for mark in casts.GROUP_SEPARATORS["."])}
    for name, mark in (("comma", ","), ("point", ".")):
        pattern = f"'^[-+]?[0-9{casts.GROUP_SEPARATORS[mark]}]*[{mark}][0-9]+([eE][-+]?[0-9]+)?$'"
        conditions[name] = f"{text} LIKE '%{mark}%' AND regexp_like({text}, {pattern})"
        is_ambiguous = f"{text} LIKE '%{mark}___' AND regexp_like({text}, '^[-+]?[1-9][0-9]?[0-9]?[{mark}]...$')"
        conditions[f"decimal_{name}"] = f"{conditions[name]} AND NOT ({is_ambiguous})"
    return conditions


def _find_column(profiles: Sequence[TableProfile], pattern_name: str) -> str:
    """Describe the first column with a cell that matches `pattern_name`."""
    return next(
        profile.table.describe_column(alias)
        for profile in profiles
        for alias, counts in profile.counts.items()
        if counts[pattern_name]
    )
