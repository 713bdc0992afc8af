"""PostgreSQL through ADBC. The needed columns are streamed to scratch Parquet files, from one read-only snapshot.

Every identifier in a query comes from the server's catalog, quoted by the server. Values are bound as parameters.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from adbc_driver_postgresql import dbapi

from outlast import progress
from outlast.ehr.engines.base import ColumnType, Engine, Source, TableName
from outlast.ehr.readers.postgresql_url import SECRET_PARAMETERS, format_connection_string, parse_url
from outlast.ehr.readers.tables import Schema, Table, match_columns
from outlast.errors import InputError, format_list

_TABLES_QUERY = """
    SELECT CAST(nspname AS text) AS schema, CAST(relname AS text) AS name, CAST(c.oid AS bigint) AS oid,
        format('%I.%I', nspname, relname) AS sql,
        relkind IN ('r', 'p', 'v') AND has_table_privilege(c.oid, 'SELECT') AS is_lockable
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND has_schema_privilege(n.oid, 'USAGE')
        AND nspname !~ '^(pg_|information_schema$)'"""
_COLUMNS_QUERY = """
    SELECT CAST(attname AS text) AS name, quote_ident(attname) AS sql, CAST(base.typname AS text) AS type_name,
        base.typcategory IN ('A', 'C', 'R', 'T') AS is_unsupported,
        has_column_privilege(attrelid, attnum, 'SELECT') AS is_readable
    FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
        JOIN pg_catalog.pg_type base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
    WHERE attrelid = CAST(CAST($1 AS bigint) AS oid) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
# A bound parameter would make the driver buffer the result, so the list is passed in a setting of the transaction.
_SET_CONCEPTS = "SELECT length(set_config('outlast.concepts', $1, true))"
_CONCEPTS = "(SELECT unnest(CAST(current_setting('outlast.concepts') AS bigint[])))"
_INTEGER_TYPES = ("int2", "int4", "int8")
_NATIVE_TYPES = (*_INTEGER_TYPES, "float4", "float8", "bool")


class PostgreSQL:
    """A `Database` on a server. It keeps neither the URL nor the connection after `close`."""

    def __init__(self, engine: Engine, url: str) -> None:
        parameters = parse_url(url)
        self._engine = engine
        self._secrets = [parameters[name] for name in SECRET_PARAMETERS if name in parameters]
        self._concepts: set[str] = set()
        self._connection = self._call_driver(
            "Could not connect to PostgreSQL",
            lambda: dbapi.connect(format_connection_string(parameters), autocommit=True),
        )
        try:
            self._tables = {TableName("", row["schema"], row["name"]): row for row in self._fetch_rows(_TABLES_QUERY)}
        except BaseException:
            self.close()
            raise
        self.table_names = list(self._tables)

    def close(self) -> None:
        self._connection.close()

    def begin_snapshot(self, names: Collection[TableName]) -> None:
        self._execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        # A table that is truncated and reloaded after the snapshot begins would appear empty, so the locks come first.
        if tables := [self._tables[name]["sql"] for name in names if self._tables[name]["is_lockable"]]:
            self._execute(f"LOCK TABLE {', '.join(tables)} IN ACCESS SHARE MODE")

    def open_table(self, name: TableName, schema: Schema, concept_alias: str | None = None) -> Table:
        all_columns = self._fetch_rows(_COLUMNS_QUERY, self._tables[name]["oid"])
        columns = [column for column in all_columns if column["is_readable"]]
        if not columns:
            raise InputError(f"You may not read the table {str(name)!r}; ask for the privilege SELECT on it.")
        table = match_columns(name.table, _describe_columns(columns), schema)
        selected: dict[str, dict[str, Any]] = {}
        roles: dict[str, set[str]] = {}
        for column in table.columns.values():
            if column.dtype != "absent":
                selected[column.name] = columns[int(column.sql[1:])]
                roles.setdefault(column.name, set()).add(column.field.role)
        casts = (f"{_cast_column(column, roles[key])} AS c{j}" for j, (key, column) in enumerate(selected.items()))
        query = f"SELECT {', '.join(casts)} FROM {self._tables[name]['sql']}"
        if concept_alias is not None:
            query += self._filter_concepts(selected[table.columns[concept_alias].name])
        file = self._engine.make_scratch_path(".parquet")
        concept_indices = [index for index, key in enumerate(selected) if "concept" in roles[key]]
        self._call_driver(
            f"Could not read {str(name)!r} from PostgreSQL", lambda: self._copy_rows(query, file, concept_indices)
        )
        source = self._engine.read_parquet([file])._replace(names=list(selected))
        notes = []
        if hidden_names := [column["name"] for column in all_columns if not column["is_readable"]]:
            notes.append(f"Not readable in {str(name)!r}, for lack of the privilege: {format_list(hidden_names)}.")
        return replace(match_columns(name.table, source, schema), unused_names=table.unused_names, notes=notes)

    def _filter_concepts(self, column: dict[str, Any]) -> str:
        """Return a WHERE clause for the concepts seen so far, or "" if they cannot be compared as integers."""
        are_integers = all(re.fullmatch(r"-?[0-9]{1,18}", concept) for concept in self._concepts)
        if not are_integers or column["type_name"] not in (*_INTEGER_TYPES, "numeric"):
            return ""
        self._fetch_rows(_SET_CONCEPTS, f"{{{','.join(self._concepts)}}}")
        return f" WHERE {column['sql']} IN {_CONCEPTS}"

    def _copy_rows(self, query: str, file: Path, concept_indices: Sequence[int]) -> None:
        """Write the result of `query` to `file` one batch at a time, and collect the concepts in it."""
        with self._connection.cursor() as cursor:
            batches = cursor.execute(query).fetch_record_batch()
            with pq.ParquetWriter(file, batches.schema) as writer:
                for batch in progress.track_items(batches, "Reading from PostgreSQL"):
                    writer.write_batch(batch)
                    for index in concept_indices:
                        self._concepts.update(batch[index].unique().drop_null().cast(pa.string()).to_pylist())

    def _execute(self, statement: str) -> None:
        def run_statement() -> None:
            with self._connection.cursor() as cursor:
                cursor.adbc_statement.set_sql_query(statement)
                cursor.adbc_statement.execute_update()

        self._call_driver("Could not start a transaction in PostgreSQL", run_statement)

    def _fetch_rows(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        def run_query() -> list[dict[str, Any]]:
            with self._connection.cursor() as cursor:
                return cursor.execute(query, parameters or None).fetch_arrow_table().to_pylist()

        return self._call_driver("Could not read from PostgreSQL", run_query)

    def _call_driver[Result](self, summary: str, function: Callable[[], Result]) -> Result:
        """Raise outside the handler, so that the driver's exception is not even the `__context__` of the error."""
        try:
            return function()
        except (dbapi.Error, pa.ArrowException, OSError) as error:
            reason = str(error)
        for secret in self._secrets:
            reason = reason.replace(secret, "***")
        raise InputError(f"{summary}: {_shorten_reason(reason)}")


def _describe_columns(columns: list[dict[str, Any]]) -> Source:
    """The types only tell which columns are unsupported. The engine classifies the others once they are copied."""
    types: list[ColumnType] = ["unsupported" if column["is_unsupported"] else "text" for column in columns]
    return Source("", [column["name"] for column in columns], types)


def _cast_column(column: dict[str, Any], roles: set[str]) -> str:
    """Return SQL that converts `column` to a type that Arrow and both engines represent alike."""
    cell = column["sql"]
    match column["type_name"]:
        case "numeric" if roles.isdisjoint({"number", "time"}):  # an id may have more digits than a double
            return f"CAST(trim_scale(nullif({cell}, 'NaN')) AS text)"
        case "numeric":  # a cast fails beyond the range of a double
            cases = f"WHEN abs({cell}) < 1e-300 THEN 0 WHEN abs({cell}) > 1e300 AND {cell} <> 'NaN' THEN 1e300"
            return f"CAST(CASE {cases} ELSE {cell} END AS float8)"
        case "date" | "timestamp" | "timestamptz" as type_name:
            cell = f"({cell} AT TIME ZONE 'UTC')" if type_name == "timestamptz" else cell
            is_placeholder = f"{cell} NOT BETWEEN '1000-01-01' AND '9999-12-31'"  # infinity would overflow
            return f"CAST(CASE WHEN {is_placeholder} THEN '9999-12-31' ELSE {cell} END AS timestamp)"
        case type_name:
            return cell if type_name in _NATIVE_TYPES else f"CAST({cell} AS text)"


def _shorten_reason(reason: str) -> str:
    """Return the first line of the driver's message, without its prefixes. Later lines may quote the query or rows."""
    first_line = reason.strip().partition("\n")[0]
    return re.sub(r"^.*\[libpq\][^:]*: (ERROR: +)?", "", first_line).rstrip(". ") + "."
