"""Long tables of (subject, time, code, value)."""

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from outlast.ehr.codes import UNIT_COLUMNS, pack_code, select_result
from outlast.ehr.engines import Engine, open_engine
from outlast.ehr.engines.remote import AnyPath
from outlast.ehr.readers.connections import open_database, reject_database_options
from outlast.ehr.readers.database import describe_tables, require_table, select_schema
from outlast.ehr.readers.locations import is_database, is_location, resolve_location
from outlast.ehr.readers.missing_values import MissingMarkers
from outlast.ehr.readers.parsing import create_typed_views
from outlast.ehr.readers.subject_table import attach_subject_table, build_subject_schema
from outlast.ehr.readers.tables import END_TIME, Field, Role, Schema, Table, list_table_files, open_tables
from outlast.ehr.records import Records, create_exposures, select_events
from outlast.ehr.sql import build_union
from outlast.errors import InputError, format_list
from outlast.io.parsing.columns import normalize_name
from outlast.io.parsing.dates import SECONDS_PER_UNIT, get_unit_seconds
from outlast.io.tables.reading import TABLE_SUFFIXES

type ColumnNames = str | Sequence[str] | None
_DEFAULT_NAMES = frozendict(
    subject=("subject_id", "patient_id", "person_id", "subject", "patient", "recordid", "id"),
    time=("time", "timestamp", "datetime", "date", *(f"{unit}s" for unit in SECONDS_PER_UNIT)),
    code=("code", "event", "test", "parameter", "variable"),
    value=("value", "numeric_value"),
)


def read_events(
    path: object,
    engine: object = "duckdb",
    *,
    tables: str | Sequence[str] | None = None,
    schema: str | None = None,
    subject: ColumnNames = None,
    time: ColumnNames = None,
    code: ColumnNames = None,
    value: ColumnNames = None,
    description: ColumnNames = None,
    unit: str | None = None,
    subjects: object = None,
    birth: str | None = None,
    age: str | None = None,
    sex: str | None = None,
    followed_from: str | None = None,
    followed_until: str | None = None,
    death: str | None = None,
    died: str | None = None,
    covariates: Sequence[str] = (),
    subjects_unit: str | None = None,
    require_outcomes: bool = True,
    missing_values: object = (),
    missing: object = (),
    day_first: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    subjects_sheet: str | None = None,
) -> Records:
    """Read long tables of subject, time, code and optional value.

    Parameters
    ----------
    path : path-like, data frame or list
        A file, a directory of files, a data frame, or a list of those; with Spark, a path may be a URI. Or a database:
        a postgresql:// URL, a DuckDB file, or "catalog://" for the tables of the Spark session's catalog.
    engine : str or SparkSession
        "duckdb", "spark", a Spark master's URL, or a session.
    tables : str or list of str, optional
        In a database, the tables or views of events, as TABLE or SCHEMA.TABLE.
    schema : str, optional
        The database schema of `tables` and `subjects`. By default any, if their names are unique.
    subject, time, code, value : str or list of str, optional
        The column names, if they are not conventional ones. A list gives alternatives, for several tables.
    description : str or list of str, optional
        A column with each code in words, for covariates' names and explanations. A text of only one subject is ignored.
    unit : str, optional
        The unit of numeric times, such as "days". A time column that is named after a unit needs none.
    subjects : path-like, data frame or str, optional
        A table with one row per subject, which may be in the database. The options from `birth` to
        `subjects_unit` refer to it.
    birth, age, sex : str, optional
        Column names. The age is in years at `followed_from`, or at time zero.
    followed_from, followed_until : str, optional
        The columns with the observation period. With numeric times it starts at zero by default.
    death, died : str, optional
        The column with the time of death, empty for the living; or with whether follow-up ended in death.
    covariates : list of str
        Further columns to use. Their values must have been known at the start of follow-up.
    subjects_unit : str, optional
        The unit of this table's numeric times, if it differs from `unit`.
    require_outcomes : bool, default=True
        If False, as for new patients, the columns `followed_until`, `death` and `died` may be absent.
    missing_values : list or dict
        Numbers and texts that mean a missing value, such as [-1, "not done"].
    missing : list or dict
        An alias of `missing_values`.
    day_first : bool, optional
        Whether 01/02/2020 is in February. By default it is inferred from the other dates.
    decimal : {".", ","}, optional
        The decimal mark. By default it is inferred.
    encoding : str
        The encoding of text files.
    sheet, subjects_sheet : str, optional
        The sheets of a workbook, if several have the required columns.
    """
    markers = MissingMarkers.parse(missing_values, missing)
    covariates = [covariates] if isinstance(covariates, str) else list(covariates)
    subject_columns = {
        "birth": birth, "age": age, "sex": sex, "followed_from": followed_from, "followed_until": followed_until,
        "death": death, "died": died,
    }  # fmt: skip
    if subjects is None and (covariates or any(subject_columns.values())):
        raise InputError("Name the table with a row for each subject too, with subjects= (--subjects).")
    event_schema = {
        "time": _build_field("time", "time", time),
        "code": _build_field("code", "code", code),
        "value": _build_field("number", "value", value),
        "subject_id": _build_field("id", "subject", subject),
        "result": _build_field("result", "value", value),
        "description": Field("text", [description] if isinstance(description, str) else description or (), False),
        "value_unit": Field("text", UNIT_COLUMNS, required=False),
        "end_time": END_TIME,
    }
    subject_schema = {"subject_id": event_schema["subject_id"]} | build_subject_schema(
        subject_columns, covariates, require_outcomes
    )
    backend = open_engine(engine)
    with backend.translate_errors():
        subject_tables: list[Table] = []
        if is_database(path):
            event_tables, subject_tables = _open_database_tables(
                backend, path, schema, tables, event_schema, subjects, subject_schema
            )
        else:
            reject_database_options(tables=tables, schema=schema)
            inputs = _expand_inputs(backend, path, subjects)
            event_tables = [
                table for data in inputs for table in open_tables(backend, data, event_schema, encoding, sheet=sheet)
            ]
        for alias, name in (("value", value), ("description", description)):
            if name is not None and not any(table.has_column(alias) for table in event_tables):
                raise InputError(
                    f"No table has the column {name!r}; the others are {format_list(event_tables[0].unused_names)}."
                )
        units = [_resolve_time_unit(table, unit) for table in event_tables]
        if None in units and any(units):
            raise InputError("Some tables have dates, and others numeric times; convert them to one type.")
        if subjects is not None:
            subject_tables = subject_tables or open_tables(
                backend, subjects, subject_schema, encoding, sheet=subjects_sheet
            )
            if len(subject_tables) > 1:
                raise InputError("subjects must be one table.")
            units.append(get_unit_seconds(subjects_unit) if subjects_unit and units[0] else units[0])
        all_tables = event_tables + subject_tables
        views = create_typed_views(backend, all_tables, markers, day_first, decimal, units)
        packed = list(map(_select_packed_events, event_tables, views, strict=False))
        parts = backend.partition_by_subject(build_union(list(map(select_events, packed))))
        records = Records(backend, parts, unit=units[0], notes=[note for table in all_tables for note in table.notes])
        if description is not None:  # a text of one subject may be a clinical note, which must not enter a model
            texts = build_union([f"SELECT subject_id, code, description FROM {view}" for view in views[: len(packed)]])
            records.descriptions = backend.create_table(
                f"SELECT code, description FROM ({texts}) GROUP BY 1, 2 HAVING min(subject_id) <> max(subject_id)"
            )
        with_end = [query for table, query in zip(event_tables, packed, strict=True) if table.has_column("end_time")]
        records.exposures = create_exposures(backend, with_end)
        if subjects is not None:
            attach_subject_table(records, subject_tables[0], views[-1], len(covariates))
    options = {
        "format": "events", "subject": subject, "time": time, "code": code, "value": value, **subject_columns,
        "covariates": covariates, "unit": unit, "subjects_unit": subjects_unit, **markers.to_options(),
    }  # fmt: skip
    records.reading = {name: option for name, option in options.items() if option}
    return records


def _build_field(role: Role, option: str, names: ColumnNames) -> Field:
    names = [names] if isinstance(names, str) else list(names or _DEFAULT_NAMES[option])
    return Field(role, names, required=option != "value", option=option)


def _open_database_tables(
    engine: Engine, location: object, schema: str | None, tables: str | Sequence[str] | None, event_schema: Schema,
    subjects: object, subject_schema: Schema,
) -> tuple[list[Table], list[Table]]:  # fmt: skip
    """Return the tables of events, and that of subjects unless `subjects` is absent, a file or a data frame."""
    is_table_name = isinstance(subjects, str) and not ("/" in subjects or subjects.lower().endswith(TABLE_SUFFIXES))
    with open_database(engine, location) as database:
        names = database.table_names if schema is None else select_schema(database.table_names, schema)
        if not tables:
            raise InputError(f"Name the tables of events with tables= (--table), from: {describe_tables(names)}.")
        requested = [tables] if isinstance(tables, str) else tables
        event_names = list(dict.fromkeys(require_table(names, str(table)) for table in requested))
        subject_names = [require_table(names, str(subjects))] if is_table_name else []
        database.begin_snapshot([*event_names, *subject_names])
        return (
            [database.open_table(name, event_schema) for name in event_names],
            [database.open_table(name, subject_schema) for name in subject_names],
        )


def _expand_inputs(engine: Engine, path: object, subjects: object) -> list[object]:
    """Replace each directory with its files, which may differ in their columns. Omit the table of subjects."""
    subjects_file = _follow_links(resolve_location(engine, subjects)) if is_location(subjects) else None
    inputs: list[object] = []
    for data in path if isinstance(path, list | tuple) else [path]:
        if not is_location(data):
            inputs.append(data)
            continue
        location = resolve_location(engine, data)
        files = list_table_files(location) if location.is_dir() else []
        if any(fnmatch(file.name, "part-*.parquet") and file == location / file.name for file in files):
            files = []  # the parts of one table
        inputs += [file for file in files if _follow_links(file) != subjects_file] or [location]
    if not inputs:
        raise InputError("There is no table of events to read.")
    return inputs


def _follow_links(file: AnyPath) -> AnyPath:
    return file.resolve() if isinstance(file, Path) else file


def _resolve_time_unit(table: Table, unit: str | None) -> int | None:
    """Return the seconds in `unit` or in the unit that names the time column, or None for dates."""
    if table.columns["time"].dtype == "time":
        return None
    if unit:
        return get_unit_seconds(unit)
    name = normalize_name(table.columns["time"].name)
    return SECONDS_PER_UNIT.get(name[:-1]) if name.endswith("s") else None


def _select_packed_events(table: Table, view: str) -> str:
    unit = "CASE WHEN value IS NOT NULL THEN value_unit END" if table.has_column("value_unit") else "NULL"
    result = "NULL"
    if table.columns["value"].dtype in ("text", "boolean"):
        result = f"CASE WHEN value_unparsed THEN {select_result('result', 'value')} END"
    return (
        f"(SELECT subject_id, time, end_time, {pack_code('code', unit=unit, result=result)} AS code, value, "
        f"value_unparsed AND {result} IS NULL AS value_unparsed FROM {view})"
    )
