"""Views that parse stored columns into ids, text, numbers, and times in whole seconds.

All tables of a data set are profiled first, so that they share one id type, decimal mark and date order.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from outlast.ehr.engines import Engine
from outlast.ehr.readers import casts, dates
from outlast.ehr.readers.missing_values import MissingMarkers
from outlast.ehr.readers.profiling import TableProfile, infer_day_first, infer_decimal_mark
from outlast.ehr.readers.tables import Column, Table
from outlast.errors import InputError, check_option, format_count
from outlast.io.parsing.columns import MISSING_WORDS

MAX_NUMERIC_TIME = 4e11  # seconds; about 12,700 years
MIN_DATE = -3_786_825_600  # 1850
MAX_DATE = 16_725_225_600  # 2500; a date outside this range, such as 9999-12-31, is a placeholder for null
_MISSING_WORDS_SQL = ", ".join(f"'{word}'" for word in sorted(MISSING_WORDS))


def create_typed_views(
    engine: Engine,
    tables: Sequence[Table],
    missing: MissingMarkers,
    day_first: bool | None = None,
    decimal: str | None = None,
    units: Sequence[int | None] = (),
) -> list[str]:
    """Return a view of each table, with a column for each alias and `ALIAS_unparsed` for each number and time.

    `day_first` and `decimal` are inferred if they are None. `units` has the seconds in each table's unit of time, or
    None for dates, which is the default.
    """
    check_option("decimal", decimal, (None, ".", ","))
    missing.check_columns(column.name for table in tables for column in table.columns.values())
    profiles = [
        TableProfile(engine, _clean_text(engine, table, missing), unit)
        for table, unit in zip(tables, units or [None] * len(tables), strict=True)
    ]
    totals = sum((profile.totals for profile in profiles), Counter[str]())
    day_first = infer_day_first(profiles, totals) if day_first is None else day_first
    default_mark = decimal or infer_decimal_mark(profiles, totals)
    views = []
    for profile in profiles:
        # A table that another program exported may have a different decimal mark.
        mark = "," if decimal is None and profile.totals["decimal_comma"] > profile.totals["point"] else default_mark
        allow_grouping = not totals["decimal_comma" if mark == "." else "decimal_point"]  # unless both marks occur
        parser = _TableParser(engine, profile, missing, day_first, mark, allow_grouping, totals["text_id"] > 0)
        views.append(engine.create_view(parser.build_query()))
    return views


def _clean_text(engine: Engine, table: Table, missing: MissingMarkers) -> Table:
    """Trim each text column, and replace NA and the declared markers with null."""
    expressions = []
    for alias, column in table.columns.items():
        cell = column.sql
        if column.dtype == "text":
            cell = f"trim(CAST({cell} AS STRING))"
            if column.field.role == "code":  # where "Na" is sodium
                cell = f"nullif({cell}, '')"
            else:
                cell = f"CASE WHEN length({cell}) > 4 OR lower({cell}) NOT IN ({_MISSING_WORDS_SQL}) THEN {cell} END"
            is_value = column.field.role in ("number", "result") or column.field.strict
            cell = missing.select_column(column.name).mask_texts(cell, with_conventional=is_value)
        expressions.append(f"{cell} AS raw_{alias}")
    columns = {alias: column._replace(sql=f"raw_{alias}") for alias, column in table.columns.items()}
    view = engine.create_view(f"SELECT {', '.join(expressions)} FROM {table.view}")
    return replace(table, view=view, columns=columns)


@dataclass(frozen=True)
class _TableParser:
    engine: Engine
    profile: TableProfile
    missing: MissingMarkers
    day_first: bool
    decimal: str
    allow_grouping: bool
    has_text_ids: bool

    def build_query(self) -> str:
        inner, outer = ["*"], []
        for alias, column in self.profile.table.columns.items():
            missing = self.missing.select_column(column.name)
            if column.field.role in ("number", "time"):
                inner.append(f"{self._parse_quantity(alias, column)} AS parsed_{alias}")
                outer += self._select_valid_quantity(alias, column, missing)
            else:
                outer.append(f"{self._parse_label(column, missing)} AS {alias}")
        return f"SELECT {', '.join(outer)} FROM (SELECT {', '.join(inner)} FROM {self.profile.table.view})"

    def _parse_label(self, column: Column, missing: MissingMarkers) -> str:
        text = casts.cast_to_text(column)
        match column.field.role:
            case "id":
                return casts.cast_to_text_id(column) if self.has_text_ids else casts.cast_to_integer_id(column)
            case "concept" if column.dtype == "text":
                return casts.normalize_concept_id(text)
            case "result" if missing.numbers:
                number = casts.cast_to_number(column, self.decimal, self.allow_grouping)
                return f"CASE WHEN NOT {missing.match_numbers(number)} THEN {text} END"
        return text

    def _parse_quantity(self, alias: str, column: Column) -> str:
        """Return SQL for a number, or for a date in seconds. Raise if too many cells cannot be parsed."""
        counts = self.profile.counts[alias]
        is_date = column.field.role == "time" and self.profile.unit is None
        if not is_date:
            allow_grouping = self.allow_grouping and (self.decimal == "," or counts["separator"] > 0)
            parsed = casts.cast_to_number(column, self.decimal, allow_grouping)
        elif column.dtype == "time":
            parsed = f"unix_seconds(CAST({column.sql} AS TIMESTAMP))"
        else:
            format_names = [name for name in dates.DATE_FORMATS if counts[name]]
            parsed = dates.parse_date(casts.cast_to_text(column), format_names, self.day_first)
        is_parsed_time = column.field.role == "time" and column.dtype != "time" and not column.field.lenient
        if column.dtype != "absent" and (column.field.strict or is_parsed_time):
            self._reject_unparsed(alias, f"({parsed} IS NULL AND {casts.is_present(column)})", is_date)
        return parsed

    def _select_valid_quantity(self, alias: str, column: Column, missing: MissingMarkers) -> list[str]:
        """Return SQL for `alias`, which is null if out of range or declared missing, and for `ALIAS_unparsed`."""
        parsed = f"parsed_{alias}"
        unit = self.profile.unit
        is_marker = missing.match_numbers(parsed)
        if column.field.role == "number":
            value = f"CASE WHEN abs({parsed}) < 1e38 THEN {parsed} END"
        elif unit is None:
            value = f"CASE WHEN {parsed} BETWEEN {MIN_DATE} AND {MAX_DATE} THEN {parsed} END"
            is_marker = missing.match_dates(parsed)
        else:
            seconds = f"CAST(round({parsed} * {unit}) AS BIGINT)"
            value = f"CASE WHEN abs({parsed}) < {MAX_NUMERIC_TIME / unit} THEN {seconds} END"
            is_marker = is_marker if column.field.strict else "false"  # an event may well occur on day 999
        is_unparsed = f"({value} IS NULL AND {casts.is_present(column)} AND NOT {is_marker})"
        return [f"CASE WHEN NOT {is_marker} THEN {value} END AS {alias}", f"{is_unparsed} AS {alias}_unparsed"]

    def _reject_unparsed(self, alias: str, is_unparsed: str, is_date: bool) -> None:
        """Tolerate 5% of unparsable event times, or one among several rows. A strict field tolerates none."""
        table = self.profile.table
        column = table.columns[alias]
        unparsed_count, row_count, example = self.engine.fetch_row(
            f"SELECT count(CASE WHEN {is_unparsed} THEN 1 END) AS unparsed_count, count(*) AS row_count, "
            f"min(CASE WHEN {is_unparsed} THEN {casts.cast_to_text(column)} END) AS example FROM {table.view}"
        ).values()
        if unparsed_count > (0 if column.field.strict or row_count == 1 else max(row_count / 20, 1)):
            remedy = "write them as 2020-01-31" if is_date else "correct them"
            if is_date and column.field.option and str(example).lstrip("-").replace(".", "").isdigit():
                remedy = "if times are numbers, give their unit, as in unit='days' (--unit days)"
            raise InputError(
                f"{table.describe_column(alias)} should hold {'dates' if is_date else 'numbers'}, but "
                f"{format_count(unparsed_count, 'row')} cannot be read, such as {str(example)[:30]!r}; {remedy}."
            )
