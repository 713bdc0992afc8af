"""The Medical Event Data Standard, 0.3 and 0.4."""

import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from outlast.ehr.codes import UNIT_COLUMNS, pack_code, select_result
from outlast.ehr.engines import Engine, open_engine
from outlast.ehr.engines.remote import AnyPath, RemotePath, get_local_file
from outlast.ehr.readers.casts import parse_number
from outlast.ehr.readers.locations import resolve_location
from outlast.ehr.readers.meds_splits import assign_splits, group_shards_by_split
from outlast.ehr.readers.missing_values import MissingMarkers
from outlast.ehr.readers.parsing import create_typed_views
from outlast.ehr.readers.tables import END_TIME, Field, Schema, Table, is_parquet, list_table_files, match_columns
from outlast.ehr.records import Records, create_exposures, select_events
from outlast.errors import InputError, format_list
from outlast.io.files import PathLike

_SPLIT_FILE_NAMES = ("subject_splits.parquet", "patient_splits.parquet")
_SUBJECT_SCHEMA = frozendict(subject_id=Field("id", ("subject_id", "patient_id")))
_SPLIT_SCHEMA = _SUBJECT_SCHEMA | {"split": Field("text", ("split",))}
_EVENT_SCHEMA = _SUBJECT_SCHEMA | {
    "time": Field("time", ("time", "timestamp")),
    "code": Field("code", ("code",)),
    "number": Field("number", ("numeric_value", "numerical_value"), required=False),
    "text_value": Field("result", ("text_value",), required=False),
    "unit": Field("text", UNIT_COLUMNS, required=False),
    "end_time": END_TIME,
}


def read_meds(path: PathLike, engine: object = "duckdb", *, missing_values: object = ()) -> Records:
    """Read a MEDS data set.

    Parameters
    ----------
    path : path-like
        A directory with `data/**/*.parquet`, or with Spark its URI. Splits, descriptions and parent codes are read
        from `metadata/`.
    engine : str or SparkSession
        "duckdb", "spark", a Spark master's URL, or a session.
    missing_values : list or dict
        Numbers and texts that mean a missing value, such as ["999", "not done"].
    """
    markers = MissingMarkers.parse(missing_values)
    backend = open_engine(engine)
    directory = resolve_location(backend, path)
    metadata = directory / "metadata"
    shards = list(filter(is_parquet, list_table_files(directory / "data")))
    if not shards:
        raise InputError(f"{str(path)!r} is not a MEDS directory: it has no Parquet files under 'data'.")
    modifier_names = enumerate(_read_modifier_columns(metadata / "dataset.json"))
    modifiers = {f"modifier{index}": Field("code", (name,), required=False) for index, name in modifier_names}

    def open_shards(files: Sequence[AnyPath], schema: Schema, name: str = "data") -> Table:
        return match_columns(name, backend.read_parquet(files), schema)

    with backend.translate_errors():
        columns = open_shards(shards, _EVENT_SCHEMA).columns
        required_names = {column.name for column in columns.values() if column.field.required}
        for shard in shards:  # a column that only some shards have would be read as null in the others
            if absent := required_names.difference(_read_column_names(backend, shard)):
                raise InputError(f"{str(shard)!r} has no column {format_list(sorted(absent))}, unlike other shards.")
        groups = backend.group_shards(shards, columns["subject_id"].name)
        tables = [open_shards(group, _EVENT_SCHEMA | modifiers) for group in groups]
        split_shards = group_shards_by_split(shards, directory / "data")
        split_tables = [open_shards(files, _SUBJECT_SCHEMA) for files in split_shards.values()]
        split_file = next((metadata / name for name in _SPLIT_FILE_NAMES if (metadata / name).exists()), None)
        if split_file:
            split_tables.append(open_shards([split_file], _SPLIT_SCHEMA, split_file.name))
        views = create_typed_views(backend, tables + split_tables, markers)
        records = Records(backend, [], reading={"format": "meds", **markers.to_options()})
        with_end = []
        for table, view in zip(tables, views, strict=False):
            packed = _create_packed_events(backend, table, view, list(modifiers))
            query = select_events(packed, has_invalid_time="time_unparsed")
            records.parts += backend.partition_by_subject(query, materialize=False)
            if table.has_column("end_time"):
                with_end.append(packed)
        records.exposures = create_exposures(backend, with_end)
        shard_views = dict(zip(split_shards, views[len(tables) :], strict=False))
        records.people = assign_splits(backend, views[-1] if split_file else None, shard_views, records.notes)
        records.descriptions = _read_code_metadata(backend, metadata / "codes.parquet", "description", "description")
        records.parents = _read_code_metadata(backend, metadata / "codes.parquet", "parent_codes", "parent")
    return records


def _read_modifier_columns(file: AnyPath) -> list[str]:
    """Return `code_modifier_columns` of dataset.json: the columns that, by the standard, are part of a code."""
    if not file.exists():
        return []
    try:
        names = json.loads(get_local_file(file).read_bytes()).get("code_modifier_columns") or []
    except (AttributeError, RecursionError, ValueError) as error:
        raise InputError(f"{str(file)!r} is not a JSON object; correct it or remove it.") from error
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"code_modifier_columns in {str(file)!r} must be a list of column names, not {names!r}.")
    return names


def _create_packed_events(engine: Engine, table: Table, view: str, modifiers: Sequence[str]) -> str:
    """A number may be stored in `text_value` alone. A null time is valid, and marks a static fact."""
    number = parse_number("text_value")
    rows = f"SELECT *, coalesce(number, CASE WHEN abs({number}) < 1e38 THEN {number} END) AS value FROM {view}"
    # Null modifiers keep their separator, so that equal values in different columns give different codes.
    joined = " || '//' || ".join(f"coalesce({alias}, '')" for alias in modifiers)
    modifier = f"nullif(regexp_replace({joined}, '(//)+$', ''), '')" if modifiers else "NULL"
    unit = "CASE WHEN value IS NOT NULL THEN unit END" if table.has_column("unit") else "NULL"
    result = select_result("text_value", "value") if table.has_column("text_value") else "NULL"
    return engine.create_view(f"""
        SELECT subject_id, time, time_unparsed, end_time, {pack_code("code", modifier, unit, result)} AS code, value,
            number_unparsed OR (text_value IS NOT NULL AND value IS NULL AND {result} IS NULL) AS value_unparsed
        FROM ({rows})""")


def _read_code_metadata(engine: Engine, file: AnyPath, column: str, alias: str) -> str | None:
    """Return a view of (code, `alias`), with a row for each entry in `column` of codes.parquet, if it has one."""
    if not file.exists() or not {"code", column} <= set(_read_column_names(engine, file)):
        return None
    pairs = pq.read_table(get_local_file(file), columns=["code", column]).to_pandas()
    pairs = pairs.explode(column).dropna().astype(str)
    return engine.create_lookup(pairs.rename(columns={column: alias}), **dict.fromkeys(("code", alias), pa.string()))


def _read_column_names(engine: Engine, file: AnyPath) -> list[str]:
    if isinstance(file, RemotePath):
        return engine.read_parquet([file]).names
    try:
        return pq.read_schema(file).names
    except pa.ArrowException as error:
        raise InputError(f"{str(file)!r} cannot be read as Parquet; copy it again.") from error
