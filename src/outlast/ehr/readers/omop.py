"""The OMOP Common Data Model, 5.3 and 5.4.

A record's code is its domain and standard concept, such as CONDITION//201826, followed for a measurement by its unit
concept. An unmapped record uses its source value, as in CONDITION//SOURCE//25000. A source unit, a text result and a
diagnosis status are packed into the code; see `outlast.ehr.codes`.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from outlast.ehr import diagnoses
from outlast.ehr.codes import pack_code, pack_fields, select_result
from outlast.ehr.engines import Engine, open_engine
from outlast.ehr.engines.base import TableName
from outlast.ehr.engines.remote import AnyPath, get_relative_path
from outlast.ehr.readers.casts import parse_number
from outlast.ehr.readers.connections import open_database, reject_database_options
from outlast.ehr.readers.database import find_table, select_schema
from outlast.ehr.readers.locations import is_database, resolve_location
from outlast.ehr.readers.missing_values import MissingMarkers
from outlast.ehr.readers.parsing import create_typed_views
from outlast.ehr.readers.tables import Field, Role, Schema, Table, list_table_files, open_tables
from outlast.ehr.records import Records, create_exposures, select_events, select_people, select_spans
from outlast.ehr.sql import build_case, build_union
from outlast.errors import InputError, format_list
from outlast.io.files import PathLike

type TableOpener = Callable[[str, Schema], list[Table]]

# Each event table's domain, and the prefix of its date columns.
_EVENT_TABLES = frozendict(
    condition_occurrence=("condition", "condition_start"),
    drug_exposure=("drug", "drug_exposure_start"),
    procedure_occurrence=("procedure", "procedure"),
    device_exposure=("device", "device_exposure_start"),
    measurement=("measurement", "measurement"),
    observation=("observation", "observation"),
    visit_occurrence=("visit", "visit_start"),
)
_EXPOSURE_TABLES = ("drug_exposure", "device_exposure")
# Each vocabulary table, and its field that holds the concepts of the tables before it.
_VOCABULARY_TABLES = frozendict(concept_ancestor="descendant", concept="concept")
_OPERATORS = frozendict({"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="})
_CONDITION_STATUSES = frozendict({
    "32899": diagnoses.UNCONFIRMED,  # preliminary diagnosis
    "4033240": diagnoses.UNCONFIRMED,  # the same, before CDM 5.3
    "32892": diagnoses.UNCONFIRMED,  # condition to be diagnosed by procedure
    "4188893": diagnoses.HISTORY,  # history of
    "1340204": diagnoses.HISTORY,  # history of event
})  # fmt: skip
# A source value outside the condition table is a diagnosis only if no local, DRG or HCPCS code could match it.
_UNAMBIGUOUS_ICD = "^(([A-Z][0-9][0-9]|[0-9][0-9][0-9]|E[0-9][0-9][0-9])[.][0-9]|[A-Z][0-9][0-9][0-9]?$)"
_MAX_DAYS_SUPPLY = 36_525
_PERSON_ID = frozendict(subject_id=Field("id", ("person_id",)))


def _make_optional(role: Role, name: str, strict: bool = False) -> Field:
    return Field(role, (name,), required=False, strict=strict)


def _build_event_schema(table_name: str) -> Schema:
    domain, date_prefix = _EVENT_TABLES[table_name]
    end_schema = {
        "end_day": Field("time", (f"{table_name}_end_date",), required=False, lenient=True),
        "end_exact_time": Field("time", (f"{table_name}_end_datetime",), required=False, lenient=True),
        "days_supply": _make_optional("number", "days_supply"),
    }
    return _PERSON_ID | {
        **(end_schema if table_name in _EXPOSURE_TABLES else {}),
        "day": Field("time", (f"{date_prefix}_date", f"{date_prefix}_datetime")),
        "exact_time": _make_optional("time", f"{date_prefix}_datetime"),
        "concept": Field("concept", (f"{domain}_concept_id",)),
        "source_value": _make_optional("text", f"{domain}_source_value"),
        "source_concept": _make_optional("concept", f"{domain}_source_concept_id"),
        "status": _make_optional("concept", "condition_status_concept_id"),
        "value": _make_optional("number", "value_as_number"),
        "unit": _make_optional("concept", "unit_concept_id"),
        "source_unit": _make_optional("text", "unit_source_value"),
        "operator": _make_optional("concept", "operator_concept_id"),
        "value_concept": _make_optional("concept", "value_as_concept_id"),
        "number_text": _make_optional("result", "value_as_number"),
        "string_value": _make_optional("result", "value_as_string"),
        "source_result": _make_optional("result", "value_source_value"),
    }


_SCHEMAS: frozendict[str, Schema] = frozendict(
    person=_PERSON_ID | {
        "year": Field("number", ("year_of_birth",), strict=True),
        "month": _make_optional("number", "month_of_birth", strict=True),
        "day": _make_optional("number", "day_of_birth", strict=True),
        "exact_time": _make_optional("time", "birth_datetime"),
        "gender": Field("concept", ("gender_concept_id",)),
    },
    observation_period=_PERSON_ID | {
        "start_date": Field("time", ("observation_period_start_date",), strict=True),
        "end_date": Field("time", ("observation_period_end_date",), strict=True),
    },
    death=_PERSON_ID | {
        "day": Field("time", ("death_date", "death_datetime"), strict=True),
        "exact_time": _make_optional("time", "death_datetime"),
        "concept": _make_optional("concept", "cause_concept_id"),
        "source_value": _make_optional("text", "cause_source_value"),
        "source_concept": _make_optional("concept", "cause_source_concept_id"),
    },
    concept={
        "concept": Field("concept", ("concept_id",)),
        "name": _make_optional("text", "concept_name"),
        "vocabulary": Field("text", ("vocabulary_id",)),
        "concept_code": Field("text", ("concept_code",)),
    },
    concept_ancestor={
        "ancestor": Field("concept", ("ancestor_concept_id",)),
        "descendant": Field("concept", ("descendant_concept_id",)),
    },
    **{table_name: _build_event_schema(table_name) for table_name in _EVENT_TABLES},
)  # fmt: skip


def read_omop(
    path: PathLike,
    engine: object = "duckdb",
    *,
    schema: str | None = None,
    vocabulary_schema: str | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing_values: object = (),
) -> Records:
    """Read the tables of an OMOP Common Data Model.

    Parameters
    ----------
    path : path-like
        A directory that has a file or a subdirectory for each table, a DuckDB file, or a postgresql:// URL. With
        Spark, also the URI of a directory, or "catalog://" for the tables of the session's catalog.
    engine : str or SparkSession
        "duckdb", "spark", a Spark master's URL, or a session.
    schema : str, optional
        The database schema with the clinical tables. By default the only one that has `person`.
    vocabulary_schema : str, optional
        The schema with `concept` and `concept_ancestor`. By default `schema`, or else the only one that has `concept`
        and no `person`.
    day_first : bool, optional
        Whether 01/02/2020 is in February. By default it is inferred from the other dates.
    decimal : {".", ","}, optional
        The decimal mark. By default it is inferred.
    encoding : str
        The encoding of text files.
    missing_values : list or dict
        Numbers and texts that mean a missing value, such as ["999", "not done"].
    """
    backend = open_engine(engine)
    markers = MissingMarkers.parse(missing_values)
    with backend.translate_errors():
        directory = None if is_database(path) else resolve_location(backend, path)
        if directory is not None and directory.is_dir():
            reject_database_options(schema=schema, vocabulary_schema=vocabulary_schema)
            groups = _open_files(backend, directory, encoding)
            open_table: TableOpener = partial(_open_further_files, backend, directory, encoding)
        else:
            groups, open_table = _open_database_tables(backend, path, schema, vocabulary_schema)
        tables = [table for group in groups.values() for table in group]
        typed_views = iter(create_typed_views(backend, tables, markers, day_first, decimal))
        views = {
            name: backend.create_view(build_union([f"SELECT * FROM {next(typed_views)}" for _ in group]))
            for name, group in groups.items()
        }
        packed = {name: _create_packed_events(backend, name, views) for name in _EVENT_TABLES if name in views}
        events = build_union([select_events(view, source="source") for view in packed.values()])
        records = Records(backend, backend.partition_by_subject(events), backend.create_view(_select_persons(views)))
        with_end = [packed[name] for name in _EXPOSURE_TABLES if name in packed]
        records.exposures = create_exposures(backend, with_end, source="source")
        records.ancestors = views.get("concept_ancestor")
        if view := views.get("observation_period"):
            records.spans = backend.create_view(select_spans(view, "start_date", "end_date", "end_date IS NULL"))
        if "death" in views:
            records.death_causes = backend.create_table(_select_death_causes(views))
        if view := views.get("concept"):
            records.concepts = view
            records.descriptions = backend.create_view(f"SELECT concept AS code, name AS description FROM {view}")
    records.open_table = open_table
    records.reading = {"format": "omop", **markers.to_options()}
    records.notes += [note for table in tables for note in table.notes]
    if absent := [name for name in ("observation_period", "death", *_EVENT_TABLES) if name not in groups]:
        records.notes.append(f"Absent tables: {', '.join(absent)}.")
    return records


def find_omop_files(directory: AnyPath, table_names: Collection[str] = _SCHEMAS) -> dict[str, list[AnyPath]]:
    """Return the files of each table. A file, or the subdirectory that holds it, is named after its table."""
    files: dict[str, list[AnyPath]] = {}
    entries: dict[str, str] = {}
    for file in list_table_files(directory):
        entry = get_relative_path(file, directory).parts[0]
        name = entry.lower().split(".")[0]
        if name in table_names:
            if entries.setdefault(name, entry) != entry:
                raise InputError(f"{str(directory)!r} has both {entries[name]!r} and {entry!r}; keep one of them.")
            files.setdefault(name, []).append(file)
    return files


def _open_files(engine: Engine, directory: AnyPath, encoding: str) -> dict[str, list[Table]]:
    files = find_omop_files(directory)
    _require_tables(files, repr(str(directory)))
    return {name: open_tables(engine, paths, _SCHEMAS[name], encoding, name) for name, paths in files.items()}


def _open_further_files(engine: Engine, directory: AnyPath, encoding: str, name: str, fields: Schema) -> list[Table]:
    return open_tables(engine, find_omop_files(directory, [name]).get(name, []), fields, encoding, name)


def _open_database_tables(
    engine: Engine, location: object, schema: str | None, vocabulary_schema: str | None
) -> tuple[dict[str, list[Table]], TableOpener]:
    """Return the tables and `Records.open_table`, which is a closure so that its repr does not show `location`."""

    def open_further_table(table: str, fields: Schema) -> list[Table]:
        with open_database(engine, location) as database:
            clinical = select_schema(database.table_names, names["person"].schema)
            if (name := find_table(clinical, table) or find_table(database.table_names, table)) is None:
                return []
            database.begin_snapshot([name])
            return [replace(database.open_table(name, fields), name=str(name))]

    with open_database(engine, location) as database:
        names = _find_database_tables(database.table_names, schema, vocabulary_schema)
        database.begin_snapshot(names.values())
        tables = {
            key: [database.open_table(name, _SCHEMAS[key], _VOCABULARY_TABLES.get(key))] for key, name in names.items()
        }
    return tables, open_further_table


def _find_database_tables(
    all_names: list[TableName], schema: str | None, vocabulary_schema: str | None
) -> dict[str, TableName]:
    """Return the clinical tables, which are all in one schema, and then the vocabulary tables."""
    if schema is None and (person := find_table(all_names, "person")):
        schema = person.schema
    clinical = all_names if schema is None else select_schema(all_names, schema)
    names = {key: name for key in _SCHEMAS if key not in _VOCABULARY_TABLES and (name := find_table(clinical, key))}
    _require_tables(names, "The database" if schema is None else f"The schema {schema!r}")
    vocabulary = clinical
    if vocabulary_schema is not None:
        vocabulary = select_schema(all_names, vocabulary_schema, "vocabulary_schema")
        if not any(find_table(vocabulary, key) for key in _VOCABULARY_TABLES):
            raise InputError(f"The schema {vocabulary_schema!r} has no table 'concept'; correct vocabulary_schema=.")
    elif find_table(clinical, "concept") is None:
        cdm_schemas = {name.schema for name in all_names if name.table.lower() == "person"} - {names["person"].schema}
        vocabulary = [name for name in all_names if name.schema not in cdm_schemas]
    return names | {
        key: name for key in _VOCABULARY_TABLES if (name := find_table(vocabulary, key, "vocabulary_schema"))
    }


def _require_tables(table_names: Collection[str], container: str) -> None:
    if "person" not in table_names or _EVENT_TABLES.keys().isdisjoint(table_names):
        events = f"of events, such as {format_list(_EVENT_TABLES, max_items=2)}"
        required = events if "person" in table_names else "'person'"
        raise InputError(
            f"{container} has no table {required}; its OMOP tables are {format_list(table_names) or 'none'}."
        )


def _create_packed_events(engine: Engine, table_name: str, views: dict[str, str]) -> str:
    domain = _EVENT_TABLES[table_name][0].upper()
    view, source = _join_source_codes(views, table_name)
    suffix = "CASE WHEN value IS NOT NULL THEN '//' || nullif(unit, '0') ELSE '//=' || nullif(value_concept, '0') END"
    code = f"'{domain}//' || coalesce(nullif(concept, '0'), 'SOURCE//' || source_value) || coalesce({suffix}, '')"
    columns = f"subject_id, {_select_time()} AS time, {code} AS code, {source} AS source, value, value_unparsed"
    columns += f", {_select_end_time() if table_name in _EXPOSURE_TABLES else 'NULL'} AS end_time"
    details = {}
    is_unparsed = "value_unparsed"
    if domain == "CONDITION":
        details["status"] = build_case("status", _CONDITION_STATUSES)
    elif domain in ("MEASUREMENT", "OBSERVATION"):
        columns += f", {_select_text_result()} AS result"
        # The code already has the unit concept of a numeric value, but not that of a text result.
        unit = "CASE WHEN value IS NULL THEN coalesce(nullif(unit, '0'), source_unit) "
        unit += "WHEN nullif(unit, '0') IS NULL THEN source_unit END"
        details = {"modifier": f"CASE WHEN value IS NOT NULL OR result IS NOT NULL THEN {unit} END", "result": "result"}
        is_unparsed += " AND result IS NULL"
    return engine.create_view(f"""
        SELECT subject_id, time, end_time, {pack_code("code", **details)} AS code, source, value,
            {is_unparsed} AS value_unparsed
        FROM (SELECT {columns}, status, unit, source_unit FROM {view})""")


def _select_time(day: str = "day", exact_time: str = "exact_time") -> str:
    """The date is the required column, so the datetime is used only if it falls on that date."""
    return f"CASE WHEN {day} IS NULL OR {exact_time} - {day} BETWEEN 0 AND 86399 THEN {exact_time} ELSE {day} END"


def _select_end_time() -> str:
    """By the CDM's convention the end date is the last day of supply: the start date plus `days_supply` less one."""
    supply_end = f"{_select_time()} + (CAST(ceil(days_supply) AS BIGINT) - 1) * 86400"
    supply_end = f"CASE WHEN days_supply BETWEEN 1 AND {_MAX_DAYS_SUPPLY} THEN {supply_end} END"
    return f"coalesce({_select_time('end_day', 'end_exact_time')}, {supply_end})"


def _select_text_result() -> str:
    """Return SQL for a comparison such as >60, or for the text of a result that has no number and no concept."""
    comparison = f"{build_case('operator', _OPERATORS)} || CAST(value AS STRING)"
    # An ETL keeps an invalid number only in value_source_value, so a number there is ignored.
    source_text = f"CASE WHEN {parse_number('source_result')} IS NULL THEN source_result END"
    text = f"coalesce(CASE WHEN value_unparsed THEN number_text END, string_value, {source_text})"
    is_uncoded = "value IS NOT NULL OR nullif(value_concept, '0') IS NULL"
    return f"coalesce({comparison}, CASE WHEN {is_uncoded} THEN {select_result(text, 'value')} END)"


def _select_death_causes(views: dict[str, str]) -> str:
    view, source = _join_source_codes(views, "death")
    cause = "coalesce(nullif(concept, '0'), 'SOURCE//' || coalesce(source_value, nullif(source_concept, '0')))"
    rows = f"""(
        SELECT subject_id, day AS time, 'CAUSE_OF_DEATH//' || {cause} AS code, {source} AS source, NULL AS value,
            false AS value_unparsed FROM {view})"""
    return select_events(rows, source="source", has_invalid_time="false")


def _join_source_codes(views: dict[str, str], table_name: str) -> tuple[str, str]:
    """Return a FROM clause for a table, and SQL for its rows' diagnoses as originally coded.

    The CDM stores a record in the table of its standard concept's domain, so any table may hold an ICD diagnosis.
    """
    view = views[table_name]
    has_only_diagnoses = table_name in ("condition_occurrence", "death")
    source = "CAST(NULL AS STRING)"
    if has_only_diagnoses:
        source = "'DIAGNOSIS//' || source_value"
    elif table_name in ("observation", "measurement"):
        source = f"CASE WHEN regexp_like(source_value, '{_UNAMBIGUOUS_ICD}') THEN 'DIAGNOSIS//' || source_value END"
    if "concept" in views and table_name != "visit_occurrence":
        is_icd = "regexp_like(vocabulary, '^(ICD(9|10)(CM|GM|CN)?|CIM10|KCD7)$')"
        is_local = "length(concept) > 9"  # from 2,000,000,000 up; only the source value identifies such a code
        is_diagnosis = f"concept <> '0' AND ({is_icd} OR NOT {is_local})" if has_only_diagnoses else is_icd
        view += f""" LEFT JOIN (
            SELECT concept AS source_concept, min(vocabulary || '//' || concept_code) AS source_code
            FROM {views["concept"]} WHERE {is_diagnosis} GROUP BY concept) USING (source_concept)"""
        source = f"coalesce(source_code, {source})"
    return view, f"coalesce({pack_fields(source, 'source_value')}, '')"


def _select_persons(views: dict[str, str]) -> str:
    """An unknown day or month of birth is imputed as the middle of the month or year."""
    day = "CASE WHEN day >= 1 AND month >= 1 THEN day WHEN month >= 1 THEN 15 ELSE 1 END"
    components = ("year", "CASE WHEN month >= 1 THEN month ELSE 7 END", day)
    date = " || '-' || ".join(f"CAST(TRY_CAST({component} AS INT) AS STRING)" for component in components)
    birth = f"coalesce(exact_time, CASE WHEN year > 1000 THEN unix_seconds(TRY_CAST({date} AS TIMESTAMP)) END)"
    queries = [
        select_people(views["person"], birth=birth, male="CASE gender WHEN '8507' THEN 1 WHEN '8532' THEN 0 END")
    ]
    if "death" in views:
        queries.append(select_people(views["death"], death=_select_time()))
    return build_union(queries)
