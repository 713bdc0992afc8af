"""Opens a table of records in an engine, and finds the columns that a reader needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
import pyarrow as pa

from outlast.data.cohort.storage import MANIFEST_NAME
from outlast.data.encoding import Frame
from outlast.ehr.engines.base import ColumnType, Engine, Source
from outlast.ehr.engines.remote import AnyPath, get_local_file, list_files
from outlast.ehr.readers.locations import is_location, resolve_location
from outlast.errors import InputError, format_list
from outlast.io.decompression import iter_text_chunks
from outlast.io.parsing.columns import NameIndex, format_label, normalize_name
from outlast.io.tables.delimited import TextLayout, detect_text_layout
from outlast.io.tables.layout import TOTAL_LABELS
from outlast.io.tables.parquet import PARQUET_SUFFIXES
from outlast.io.tables.reading import BINARY_SUFFIXES, TABLE_SUFFIXES, read_cells

# A "concept" is an integer read as text, and a "result" is a measured value read as text.
type Role = Literal["id", "code", "text", "number", "time", "concept", "result"]
type Schema = Mapping[str, Field]  # the keys become SQL aliases


class Field(NamedTuple):
    """A column to find, under the first of `names` that the table has."""

    role: Role
    names: Sequence[str]
    required: bool = True
    strict: bool = False  # whether a single unparsable cell is an error
    option: str = ""  # the argument with which a user can name another column
    lenient: bool = False  # whether the column may hold other data, which is then read as null


END_TIME = Field(
    "time",
    ("end", "end_time", "end_datetime", "end_date", "stop", "stop_time", "stop_datetime", "stop_date"),
    required=False,
    lenient=True,
)


class Column(NamedTuple):
    """The column that matched `field`. If the table has none, `dtype` is "absent" and `sql` is null."""

    field: Field
    name: str
    sql: str
    dtype: ColumnType


@dataclass(frozen=True)
class Table:
    name: str
    view: str
    columns: dict[str, Column]
    unused_names: list[str]
    notes: Sequence[str] = ()

    def has_column(self, alias: str) -> bool:
        return self.columns[alias].dtype != "absent"

    def describe_column(self, alias: str) -> str:
        return f"{self.columns[alias].name!r} in {self.name!r}"


def list_table_files(directory: AnyPath) -> list[AnyPath]:
    """Search `directory` recursively, skipping hidden files, lock files, metadata files and stored cohorts."""
    files = sorted(list_files(directory))
    cohorts = [file.parent for file in files if file.name == MANIFEST_NAME and len(file.parts) > 1]
    return [
        directory / file
        for file in files
        if file.name.lower().endswith(TABLE_SUFFIXES)
        and not any(map(file.is_relative_to, cohorts))
        and not any(part.startswith((".", "_", "~$")) for part in file.parts)
    ]


def is_parquet(file: AnyPath) -> bool:
    return file.suffix.lower() in PARQUET_SUFFIXES


def open_tables(
    engine: Engine, data: object, schema: Schema, encoding: str, name: str = "", sheet: str | None = None
) -> list[Table]:
    """Open a file, a directory, a list of files or a data frame. Parquet files form one table."""
    if is_location(data):
        path = resolve_location(engine, data)
        name = name or path.name
        data = list_table_files(path) if path.is_dir() else [path]
        if not data:
            raise InputError(f"{str(path)!r} holds no CSV, TSV, Excel, Parquet, SAS, Stata or SPSS file.")
    if not isinstance(data, list):
        return [match_columns(name or "the data frame", engine.register_table(_to_arrow(data)), schema)]
    tables = [_open_file(engine, file, schema, encoding, sheet) for file in data if not is_parquet(file)]
    if shards := list(filter(is_parquet, data)):
        tables.append(match_columns(name or shards[0].name, engine.read_parquet(shards), schema))
    return tables


def match_columns(table_name: str, source: Source, schema: Schema) -> Table:
    """Find each field of `schema` in `source`, ignoring letter case and punctuation."""
    lookup = NameIndex(source.names)
    columns = {}
    for alias, field in schema.items():
        name = next((name for name in field.names if normalize_name(name) in map(normalize_name, source.names)), None)
        index = None if name is None else lookup.find(name)
        is_unusable = field.lenient and (index is None or source.types[index] in ("unsupported", "boolean"))
        if is_unusable or (name is None and not field.required):
            columns[alias] = Column(field, "", "CAST(NULL AS STRING)", "absent")
            continue
        if name is None:
            remedy = f" Name it with {field.option}= (--{field.option.replace('_', '-')})." if field.option else ""
            available = format_list(source.names, max_items=12)
            raise InputError(f"{table_name!r} has no column {field.names[0]!r}; its columns are {available}.{remedy}")
        if index is None or source.names.count(source.names[index]) > 1:
            raise InputError(f"{table_name!r} has more than one column called {name!r}; give each a unique name.")
        if source.types[index] == "unsupported":
            raise InputError(f"{name!r} in {table_name!r} holds lists or durations; store text, numbers or dates.")
        columns[alias] = Column(field, source.names[index], f"c{index}", source.types[index])
    used_names = {column.name for column in columns.values()}
    return Table(table_name, source.view, columns, [name for name in source.names if name and name not in used_names])


def _open_file(engine: Engine, file: AnyPath, schema: Schema, encoding: str, sheet: str | None) -> Table:
    expected_names = [name for field in schema.values() for name in field.names]
    if file.suffix.lower() in BINARY_SUFFIXES:
        text_names = {name for field in schema.values() if field.role in ("code", "text") for name in field.names}
        frame = read_cells(
            get_local_file(file), expected_names, (), set(expected_names) - text_names, sheet, encoding=encoding
        )
        notes = [f"{file.name!r}: {note}" for note in frame.attrs["notes"]]
        return replace(match_columns(file.name, engine.register_table(_to_arrow(frame)), schema), notes=notes)
    first_lines = get_local_file(file, header_only=True)
    athena_layout = _detect_athena_layout(first_lines, encoding)
    layout = athena_layout or detect_text_layout(first_lines, expected_names, encoding)
    header = [name.strip() for name in layout.leading_rows[-1]]
    table = match_columns(file.name, Source("", header, ["text"] * len(header)), schema)
    indices = sorted({0, *(int(column.sql[1:]) for column in table.columns.values() if column.dtype != "absent")})
    view = engine.read_text(file, layout, indices, quote="" if athena_layout else '"')
    return _drop_totals_row(engine, replace(table, view=view))


def _detect_athena_layout(file: Path, encoding: str) -> TextLayout | None:
    """Return the layout of a vocabulary table from OHDSI's Athena, which separates with tabs and never quotes."""
    header = next(iter_text_chunks(file, encoding), "").partition("\n")[0].split("\t")
    is_athena = {"concept_id", "concept_code"} <= {name.lower() for name in header}
    return TextLayout("\t", [header], 1, encoding) if is_athena else None


def _drop_totals_row(engine: Engine, table: Table) -> Table:
    """Rows are unordered in an engine, so a footer is recognised as the only row whose first cell is "Total"."""
    if any(column.sql == "c0" and column.field.role in ("code", "text") for column in table.columns.values()):
        return table  # "Total" may be a real code
    is_total = f"coalesce(length(c0) < 16 AND lower(trim(c0)) IN {TOTAL_LABELS}, false)"
    if engine.count_rows(table.view, is_total) != 1:
        return table
    view = engine.create_view(f"SELECT * FROM {table.view} WHERE NOT {is_total}")
    return replace(table, view=view, notes=[f"{table.name!r}: Skipped a row of totals."])


def _to_arrow(data: object) -> pa.Table:
    frame = Frame(data)
    return pa.table({name: _to_arrow_array(pd.Series(frame.get_column(j))) for j, name in enumerate(frame.names)})


def _to_arrow_array(column: pd.Series) -> pa.Array:
    if column.dtype.kind not in "iufM":
        return pa.array(column.astype(object).map(format_label, na_action="ignore"), pa.string(), from_pandas=True)
    array = pa.array(column, from_pandas=True)
    if column.dtype.kind != "M":
        return array
    time_zone = array.type.tz if pa.types.is_timestamp(array.type) else None  # Arrow's date types have none
    return array.cast(pa.timestamp("us", time_zone), safe=False)
