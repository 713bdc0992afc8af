"""A table of index times: a data frame, a table file, MEDS label files, or an OMOP `cohort` table."""

import os
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from outlast.data.cohort.storage import is_cohort
from outlast.ehr.readers.locations import get_scheme, is_database, is_location
from outlast.ehr.readers.missing_values import MissingMarkers
from outlast.ehr.readers.parsing import create_typed_views
from outlast.ehr.readers.tables import Field, Table, list_table_files, open_tables
from outlast.ehr.records import Records
from outlast.ehr.sql import build_union
from outlast.errors import InputError, check_integer, format_count, format_list
from outlast.io.parsing.columns import normalize_name
from outlast.io.parsing.dates import SECONDS_PER_DAY
from outlast.io.tables.reading import TABLE_SUFFIXES

_DATE_NAMES = ("cohort_start_date", "index_date", "date")
_SCHEMA = frozendict(
    subject_id=Field("id", ("subject_id", "patient_id", "person_id", "subject", "patient", "recordid", "id")),
    time=Field("time", ("prediction_time", "index_time", *_DATE_NAMES, "time"), strict=True),
    definition=Field("concept", ("cohort_definition_id",), required=False),
)


class IndexTable(NamedTuple):
    view: str  # the distinct (subject_key, time), where `subject_key` is the subject's id as text
    name: str
    has_dates: bool  # whether each time means the whole of its day
    has_time_of_day: bool
    duplicate_count: int


def is_index_table(value: object, records: Records) -> bool:
    """Whether `value` is a table or its path. Text that is both a path and one of the codes means the code."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike) or hasattr(value, "columns")
    is_code = (records.codes["code"].str.casefold() == value.casefold()).any()
    return bool(value.strip()) and not is_code and (bool(get_scheme(value)) or is_table_path(Path(value)))


def is_table_path(path: Path) -> bool:
    """Whether `path` is named like a table file, or is a directory of table files other than a cohort."""
    if path.name.lower().endswith(TABLE_SUFFIXES):
        return True
    return os.path.isdir(path) and not is_cohort(path) and bool(list_table_files(path))


def read_index_table(
    records: Records, data: object, definition_id: int | None = None, day_first: bool | None = None
) -> IndexTable:
    """Open `data` in the engine of `records`, and keep the rows of `definition_id`.

    If `data` is a name that is not a path, open that table among the OMOP records. None means the table `cohort`.
    """
    engine = records.engine
    tables = _open_index_tables(records, data)
    name = tables[0].name
    if records.unit is not None and any(table.columns["time"].dtype == "time" for table in tables):
        raise InputError(f"{tables[0].describe_column('time')} has dates, and the records numeric times; give numbers.")
    views = create_typed_views(engine, tables, MissingMarkers.parse(()), day_first, units=[records.unit] * len(tables))
    view = engine.create_table(build_union([f"SELECT subject_id, time, definition FROM {view}" for view in views]))
    view = _select_definition(records, view, tables[0], definition_id)
    row_count, id_count, time_count, timed_count = engine.fetch_row(
        f"SELECT count(*) AS row_count, count(subject_id) AS id_count, count(time) AS time_count, "
        f"count(CASE WHEN time % {SECONDS_PER_DAY} <> 0 THEN 1 END) AS timed_count FROM {view}"
    ).values()
    if not row_count:
        raise InputError(f"The index table {name!r} has no rows.")
    for alias, count in (("subject_id", id_count), ("time", time_count)):
        if count < row_count:
            raise InputError(
                f"{tables[0].describe_column(alias)} is missing in {format_count(row_count - count, 'row')} of the "
                "index table; fill in or remove them."
            )
    has_date_column = normalize_name(tables[0].columns["time"].name) in map(normalize_name, _DATE_NAMES)
    view = engine.create_table(f"SELECT DISTINCT CAST(subject_id AS STRING) AS subject_key, time FROM {view}")
    duplicate_count = row_count - engine.count_rows(view)
    return IndexTable(view, name, has_date_column and not timed_count, timed_count > 0, duplicate_count)


def _open_index_tables(records: Records, data: object) -> list[Table]:
    if is_database(data):
        raise InputError("An index table in a database must be the records' own; give only cohort_definition_id=.")
    if is_index_table(data, records):
        return open_tables(records.engine, data, _SCHEMA, "utf-8", "" if is_location(data) else "index")
    name = "cohort" if data is None else str(data)
    if records.open_table is not None and (tables := records.open_table(name, _SCHEMA)):
        return tables
    if data is None:
        raise InputError("These records have no OMOP table 'cohort'; give the table as index= (--index).")
    raise InputError(
        f"cohort_definition_id selects rows of an index table, and these records have no table {name!r}. If index= "
        "(--index) is a criterion, remove cohort_definition_id."
    )


def _select_definition(records: Records, view: str, table: Table, definition_id: int | None) -> str:
    engine = records.engine
    if not table.has_column("definition"):
        if definition_id is not None:
            raise InputError(f"{table.name!r} has no column 'cohort_definition_id'; remove that option.")
        return view
    ids = engine.fetch_column(f"SELECT DISTINCT definition FROM {view} WHERE definition IS NOT NULL")
    ids.sort(key=lambda text: (len(text), text))
    if definition_id is None and len(ids) < 2:
        return view
    if not ids:
        raise InputError(
            f"{table.name!r} has no rows with a cohort_definition_id. Name another table with index= (--index), as in "
            "'results.cohort'."
        )
    if definition_id is None or str(check_integer("cohort_definition_id", definition_id, 0, 2**63)) not in ids:
        raise InputError(
            f"{table.name!r} has the cohort definitions {format_list(ids, quote=False)}; select one of them with "
            "cohort_definition_id= (--cohort-definition-id) or, for at= (--at), keep only its rows."
        )
    lookup = engine.create_lookup({"definition": [str(definition_id)]}, definition=pa.string())
    return engine.create_view(f"SELECT subject_id, time FROM {view} JOIN {lookup} USING (definition)")
