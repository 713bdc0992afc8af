"""Embedded DuckDB. It processes a few million records at a time, which is faster than a query that spills to disk."""

import glob
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from outlast.ehr.engines.base import ColumnType, Engine, Source, TableName
from outlast.ehr.engines.remote import AnyPath, RemotePath, get_local_file
from outlast.errors import InputError, format_count
from outlast.io.decompression import iter_text_chunks
from outlast.io.tables.delimited import TextLayout

PARTITION_ROWS = 3_000_000
_SPARK_MACROS = (
    "unix_seconds(t) AS (CAST(floor(epoch_us(t) / 1e6) AS BIGINT))",
    "timestamp_seconds(s) AS (make_timestamp(CAST(s AS BIGINT) * 1000000))",
    "unix_date(d) AS (d - DATE '1970-01-01')",
    "date_from_unix_date(n) AS (DATE '1970-01-01' + n)",
    "regexp_like(s, pattern) AS (regexp_matches(s, pattern))",
)


class DuckDB(Engine):
    timestamp_type = "TIMESTAMP"

    def __init__(self) -> None:
        super().__init__()
        self._connection = duckdb.connect(config={
            "temp_directory": str(self._directory / "spill"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        })  # fmt: skip
        weakref.finalize(self, self._connection.close)
        self._tables: set[str] = set()
        memory_mb = 2000 + 250 * int(self.fetch_column("SELECT current_setting('threads')")[0])
        self._connection.execute(f"SET memory_limit = '{memory_mb}MB'; SET enable_progress_bar = false")
        self._connection.execute("SET TimeZone = 'UTC'")
        for macro in _SPARK_MACROS:
            self._connection.execute(f"CREATE MACRO {macro}")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.OutOfMemoryException as error:
            raise InputError(
                "DuckDB ran out of memory or temporary disk space. Shorten lookback, point TMPDIR at a larger disk, "
                "or use Spark."
            ) from error
        except (duckdb.IOException, duckdb.InvalidInputException, duckdb.ConversionException) as error:
            raise InputError(f"A file could not be read or written. {str(error).splitlines()[0]}") from None
        except RuntimeError as error:
            if "interrupted" in str(error):  # DuckDB reports Ctrl-C only by this message, with no cause
                raise KeyboardInterrupt from None
            raise

    def create_view(self, query: str) -> str:
        self._connection.execute(f"CREATE VIEW {(name := self._generate_name())} AS {query}")
        return name

    def create_table(self, query: str) -> str:
        self._connection.execute(f"CREATE TABLE {(name := self._generate_name())} AS {query}")
        self._tables.add(name)
        return name

    def fetch_table(self, query: str) -> pa.Table:
        return pa.table(self._connection.sql(query))

    def write_parquet(self, query: str, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self._connection.sql(query).write_parquet(str(directory / f"part-{len(list(directory.iterdir())):05}.parquet"))

    def register_table(self, table: pa.Table) -> Source:
        return self._create_source(self._connection.from_arrow(table))

    def read_parquet(self, files: Sequence[AnyPath]) -> Source:
        return self._create_source(self._scan_parquet(files))

    def read_text(self, file: AnyPath, layout: TextLayout, column_indices: Sequence[int], quote: str) -> str:
        width = len(layout.leading_rows[-1])
        columns = ", ".join(f"c{index}" for index in column_indices)
        rejects = self._generate_name()
        utf8_file = self.make_scratch_path(".csv")
        try:
            line_count = _copy_as_utf8(get_local_file(file), layout.encoding, utf8_file)
            raw_view = self._register_relation(self._connection.read_csv(
                glob.escape(str(utf8_file)), columns={f"c{index}": "VARCHAR" for index in range(width)},
                auto_detect=False, header=False, skiprows=layout.leading_line_count, delimiter=layout.separator,
                quotechar=quote, escapechar=quote, hive_partitioning=False, store_rejects=True, rejects_table=rejects,
                rejects_scan=f"{rejects}_scan",
            ))  # fmt: skip
            view = self.create_table(f"SELECT {columns} FROM {raw_view} WHERE trim(concat({columns})) <> ''")
            if self.count_rows(view) < line_count - layout.leading_line_count:
                self._reject_merged_rows(file, layout, raw_view)
        except duckdb.InvalidInputException:
            raise InputError(f"{file.name!r} cannot be read as a table; look for an unclosed quote.") from None
        finally:
            utf8_file.unlink(missing_ok=True)
        first_line, row_count = self.fetch_row(
            f"SELECT min(line), count(DISTINCT line) FROM {rejects} WHERE regexp_matches(csv_line, '[^\\s,;|]')"
        ).values()
        if row_count:
            raise InputError(
                f"{file.name!r} has {format_count(row_count, 'row')} (first: line {first_line}) without the header's "
                f"{width} cells. Look there for a stray separator or quote, or a note that is not data."
            )
        return view

    def open_uri(self, uri: str) -> RemotePath:
        raise InputError(
            f"The default engine reads local files and postgresql:// URLs. For {uri.partition(':')[0]}://, use "
            "engine='spark' (--engine spark)."
        )

    def attach_file(self, file: AnyPath) -> list[TableName]:
        # ATTACH takes no parameters, so this is the only path that is quoted into SQL.
        self._connection.execute(f"ATTACH IF NOT EXISTS {_quote(str(file), "'")} AS records (TYPE duckdb, READ_ONLY)")
        query = "SELECT table_schema, table_name FROM information_schema.tables WHERE table_catalog = 'records'"
        return [TableName("records", *row) for row in self._connection.sql(query).fetchall()]

    def list_catalog_tables(self, catalog: str) -> list[TableName]:
        raise InputError("catalog:// is a Spark catalog; use engine='spark' (--engine spark), or a SparkSession.")

    def read_table(self, name: TableName) -> Source:
        return self._create_source(self._connection.sql(f"FROM {'.'.join(map(_quote, name))}"))

    def group_shards(self, files: Sequence[AnyPath], subject_column: str) -> list[list[AnyPath]]:
        with self.open_scope():
            shards = self._register_relation(self._scan_parquet(files, filename=True))
            pairs = f"SELECT DISTINCT filename, {_quote(subject_column)} AS subject FROM {shards}"
            if self.fetch_column(f"SELECT count(subject) > count(DISTINCT subject) FROM ({pairs})")[0]:
                return [list(files)]
        groups: list[list[AnyPath]] = []
        capacity = 0
        for file in files:
            row_count = pq.read_metadata(file).num_rows
            if row_count > capacity or not groups:
                groups.append([])
                capacity = PARTITION_ROWS
            groups[-1].append(file)
            capacity -= row_count
        return groups

    def partition_by_subject(self, query: str, materialize: bool = True) -> list[str]:
        row_count = self.count_rows(f"({query})")
        if row_count <= 2 * PARTITION_ROWS:
            return super().partition_by_subject(query, materialize)
        directory = self.make_scratch_path()
        query = f"SELECT *, hash(subject_id) % {row_count // PARTITION_ROWS} AS part FROM ({query})"
        self._connection.sql(query).write_parquet(str(directory), partition_by=["part"])
        parts = [sorted(part.iterdir()) for part in sorted(directory.iterdir())]
        return [self._register_relation(self._scan_parquet(files)) for files in parts]

    def _scan_parquet(self, files: Sequence[AnyPath], filename: bool = False) -> duckdb.DuckDBPyRelation:
        paths = [glob.escape(str(file)) for file in files]
        return self._connection.read_parquet(paths, union_by_name=True, hive_partitioning=False, filename=filename)

    def _register_relation(self, relation: duckdb.DuckDBPyRelation) -> str:
        relation.create_view(name := self._generate_name())
        return name

    def _create_source(self, relation: duckdb.DuckDBPyRelation) -> Source:
        columns = ", ".join(f"#{index + 1} AS c{index}" for index in range(len(relation.columns)))
        view = self.create_view(f"SELECT {columns} FROM {self._register_relation(relation)}")
        schema = self.fetch_table(f"SELECT * FROM {view} LIMIT 0").schema
        return Source(view, relation.columns, list(map(_classify_type, schema.types)))

    def _drop_table(self, name: str) -> None:
        if name in self._tables:
            self._connection.execute(f"DROP TABLE {name}")


def _copy_as_utf8(file: Path, encoding: str, target: Path) -> int:
    """Copy `file` as UTF-8 with uniform line endings, which DuckDB requires. Return the number of lines."""
    line_count = 0
    with target.open("w", encoding="utf-8", newline="") as stream:
        for chunk in iter_text_chunks(file, encoding):
            stream.write(chunk)
            line_count += chunk.count("\n")
    return line_count + (not chunk.endswith("\n"))


def _classify_type(dtype: pa.DataType) -> ColumnType:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    matches: dict[ColumnType, bool] = {
        "text": pa.types.is_uint64(dtype) or (pa.types.is_decimal(dtype) and dtype.scale == 0),  # may overflow BIGINT
        "integer": pa.types.is_integer(dtype),
        "number": pa.types.is_floating(dtype) or pa.types.is_decimal(dtype),
        "time": pa.types.is_timestamp(dtype) or pa.types.is_date(dtype),
        "boolean": pa.types.is_boolean(dtype) or pa.types.is_null(dtype),
        "unsupported": pa.types.is_nested(dtype) or pa.types.is_duration(dtype),
    }
    return next(filter(matches.get, matches), "text")


def _quote(text: str, quote: str = '"') -> str:
    return quote + text.replace(quote, 2 * quote) + quote
