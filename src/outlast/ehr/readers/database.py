"""Finds tables in a database. A user's names are matched here against the database's own list, and never enter SQL."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from outlast.ehr.engines.base import Engine, TableName
from outlast.ehr.readers.tables import Schema, Table, match_columns
from outlast.errors import InputError, format_list


class Database(Protocol):
    """`table_names` has every table and view that the user can see."""

    table_names: list[TableName]

    def begin_snapshot(self, names: Collection[TableName]) -> None:
        """Fix the state in which the tables `names` are read, if the database can."""

    def open_table(self, name: TableName, schema: Schema, concept_alias: str | None = None) -> Table:
        """Rows may be omitted if their field `concept_alias` is not a concept of any table opened before."""


@dataclass
class EngineDatabase:
    """A DuckDB file or a Spark catalog, whose tables the engine reads directly."""

    engine: Engine
    table_names: list[TableName]

    def begin_snapshot(self, names: Collection[TableName]) -> None:
        """A DuckDB file is locked while it is attached, and Spark has no transactions."""

    def open_table(self, name: TableName, schema: Schema, concept_alias: str | None = None) -> Table:
        return match_columns(name.table, self.engine.read_table(name), schema)


def select_schema(names: list[TableName], schema: str, option: str = "schema") -> list[TableName]:
    """Return those of `names` in `schema`, which is the value of the argument `option`."""
    schemas = sorted({name.schema for name in names})
    matches = [schema] if schema in schemas else [name for name in schemas if name.casefold() == str(schema).casefold()]
    if len(matches) != 1:
        raise InputError(
            f"The database has no schema {schema!r} with tables that you may read; give {option}= "
            f"(--{option.replace('_', '-')}) one of: {format_list(schemas) or 'none'}."
        )
    return [name for name in names if name.schema == matches[0]]


def find_table(names: list[TableName], table: str, option: str = "schema") -> TableName | None:
    """Return the entry of `names` called `table` or SCHEMA.TABLE. If several match, the error refers to `option`."""
    matches = [name for name in names if table.casefold() in (name.table.casefold(), str(name).casefold())]
    if len({name.schema for name in matches}) == 1:  # letter case decides only between the tables of one schema
        matches = [name for name in matches if table in (name.table, str(name))] or matches
    if len(matches) > 1:
        raise InputError(
            f"The table {table!r} could be any of {format_list(map(str, matches))}; choose a schema with {option}= "
            f"(--{option.replace('_', '-')})."
        )
    return matches[0] if matches else None


def require_table(names: list[TableName], table: str) -> TableName:
    if (name := find_table(names, table)) is None:
        raise InputError(f"The database has no table {table!r}; its tables are {describe_tables(names)}.")
    return name


def describe_tables(names: list[TableName]) -> str:
    return format_list(sorted(map(str, names)), max_items=12) or "none"
