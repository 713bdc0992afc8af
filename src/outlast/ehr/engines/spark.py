"""Spark, on one machine or a cluster. Executors read the records, and the driver writes the cohort."""

import codecs
import math
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from operator import and_
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as classic_functions
lazy from pyspark.sql.connect import functions as connect_functions

from outlast.ehr.engines.base import ColumnType, Engine, Source, TableName
from outlast.ehr.engines.remote import AnyPath, RemotePath, get_file_size, get_local_file
from outlast.errors import InputError, format_count, redact_passwords
from outlast.io.tables.delimited import TextLayout
from outlast.io.tables.parquet import PARQUET_SUFFIXES

MAX_MULTILINE_BYTES = 1 << 28  # a larger text file is read in parallel, so its cells cannot contain line breaks
TRANSFER_ROWS = 2_000_000  # the approximate number of rows that the driver holds while it writes a table
_BUCKET_COUNT = 1 << 16
_HEADER_LINES = 2000
_FOOTER_BYTES = 16 << 20
_NANOS_AS_LONG = "spark.sql.legacy.parquet.nanosAsLong"
_URI = re.compile(r"(?P<root>[^:/]+:(?://[^/]*)?)(?P<path>.*)", re.DOTALL)
_SESSION_CONFIG = frozendict({
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "false",
    "spark.sql.csv.parser.columnPruning.enabled": "false",  # pruning hides rows with a wrong number of cells
    "spark.sql.legacy.javaCharsets": "true",  # otherwise only Unicode, ASCII and Latin-1 are read
    _NANOS_AS_LONG: "true",
    "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
    "spark.sql.parquet.int96RebaseModeInRead": "CORRECTED",
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
})  # fmt: skip
_TYPE_PATTERNS: frozendict[ColumnType, str] = frozendict({
    "integer": "(tiny|small|big)?int$", "number": r"float|double|decimal.\d+,[1-9]", "time": "date|timestamp",
    "boolean": "boolean|void", "unsupported": "array|map|struct|interval", "text": "",
})  # fmt: skip


class Spark(Engine):
    timestamp_type = "TIMESTAMP_NTZ"

    def __init__(self, session: SparkSession | str) -> None:
        super().__init__()
        with self.translate_errors():
            self._session = _clone_session(_start_session(session) if isinstance(session, str) else session)
        # PySpark chooses between these by a global flag, which a session from `builder.create` does not set.
        self._functions = classic_functions if isinstance(self._session, SparkSession) else connect_functions
        self._written_views: dict[AnyPath, str] = {}  # the cached content of each file, until the build ends
        self._scope_depth = 0
        for name, value in _SESSION_CONFIG.items():
            self._session.conf.set(name, value)

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        self._scope_depth += 1
        try:
            with super().open_scope():
                yield
        finally:
            self._scope_depth -= 1
            while self._written_views and not self._scope_depth:
                with self.translate_errors():
                    self._drop_table(self._written_views.popitem()[1])

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (PySparkException, Py4JJavaError) as error:
            message = str(getattr(error, "java_exception", error)).splitlines()[0]
            raise InputError(f"A Spark job failed. {message[:400]}") from error

    def create_view(self, query: str) -> str:
        return self._register_frame(self._session.sql(query))

    def create_table(self, query: str) -> str:
        if self._scope_depth:  # within a build, planning a cached table's lineage again costs more than its rows
            return self.create_checkpoint(query)
        return self._register_frame(self._session.sql(query).persist())

    def create_checkpoint(self, query: str) -> str:
        frame = self._session.sql(query)
        # Without the new attribute ids from toDF, Spark fails on some joins of a checkpoint with its own source.
        frame = frame.toDF(*frame.columns).localCheckpoint()
        if not isinstance(self._session, SparkSession):  # Spark Connect binds it to the active session, not the clone
            frame._session = frame._plan._spark_session = self._session
        return self._register_frame(frame)

    def fetch_table(self, query: str) -> pa.Table:
        return self._session.sql(query).toArrow()

    def write_parquet(self, query: str, directory: Path) -> None:
        """Fetch the rows in slices, since the executors may have no access to `directory`."""
        frame = self._session.sql(query)
        bucket = f"pmod(xxhash64({_quote_name(frame.columns[0])}), {_BUCKET_COUNT}) AS outlast_bucket"
        # A filter on the sorted column skips most of the cache.
        frame = frame.selectExpr("*", bucket).sortWithinPartitions("outlast_bucket").persist()
        directory.mkdir(exist_ok=True)
        file = directory / f"part-{len(list(directory.iterdir())):05}.parquet"
        frame.createOrReplaceTempView(view := f"outlast_written{next(self._counter)}")
        self._written_views[file] = view
        step = math.ceil(_BUCKET_COUNT / max(math.ceil(frame.count() / TRANSFER_ROWS), 1))
        with ExitStack() as stack:
            writer = None
            for start in range(0, _BUCKET_COUNT, step):
                is_in_slice = f"outlast_bucket BETWEEN {start} AND {start + step - 1}"
                table = frame.where(is_in_slice).drop("outlast_bucket").toArrow()
                writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table)

    def register_table(self, table: pa.Table) -> Source:
        frame = self._session.createDataFrame(table)
        return self._create_source(frame, frame.columns)

    def read_parquet(self, files: Sequence[AnyPath]) -> Source:
        if all(file in self._written_views for file in files):  # the executors may be unable to read these files
            queries = [f"SELECT * EXCEPT (outlast_bucket) FROM {self._written_views[file]}" for file in files]
            frame = self._session.sql(" UNION ALL ".join(queries))
            return self._create_source(frame, frame.columns)
        frame = self._session.read.option("mergeSchema", True).parquet(*map(_to_uri, files))
        in_nanoseconds = self._find_nanosecond_columns(min(files, key=get_file_size))
        names = frame.columns
        frame = _rename_by_position(frame)
        for name, (column, dtype) in zip(names, frame.dtypes, strict=True):
            if name in in_nanoseconds and dtype == "bigint":
                frame = frame.withColumn(column, self._functions.expr(f"timestamp_micros({column} div 1000)"))
        return self._create_source(frame, names)

    def read_text(self, file: AnyPath, layout: TextLayout, column_indices: Sequence[int], quote: str) -> str:
        sf = self._functions
        columns = [f"c{index}" for index in range(len(layout.leading_rows[-1]))]
        is_multiline = bool(quote) and get_file_size(file) < MAX_MULTILINE_BYTES
        frame = self._session.read.csv(
            _to_uri(file), ", ".join(f"{name} STRING" for name in (*columns, "malformed")), layout.separator,
            _to_java_charset(layout.encoding), quote=quote, escape='"', columnNameOfCorruptRecord="malformed",
            multiLine=is_multiline,
        )  # fmt: skip
        if is_multiline:
            self._reject_merged_rows(file, layout, self._register_frame(frame))
        trimmed = [sf.regexp_replace(sf.coalesce(name, sf.lit("")), '^[\\s\ufeff"]+|[\\s"]+$', "") for name in columns]
        # Spark cannot skip lines, so the header, the rows above it and empty rows are filtered out by content.
        for row in {tuple(row) for row in layout.leading_rows} | {()}:
            cells = [cell.strip().strip('"') for cell in (*row, *[""] * len(columns))]
            frame = frame.where(~reduce(and_, (column == cell for column, cell in zip(trimmed, cells, strict=False))))
        is_malformed = sf.col("malformed").isNotNull().alias("malformed")
        frame = frame.select(*(columns[index] for index in column_indices), is_malformed).persist()
        if row_count := frame.where("malformed").count():
            raise InputError(
                f"{file.name!r} has {format_count(row_count, 'row')} without the header's {len(columns)} cells. "
                "The default engine locates a stray separator or quote, and reads mixed line endings."
            )
        return self._register_frame(frame)

    def open_uri(self, uri: str) -> RemotePath:
        root, path = _split_uri(uri)
        location = RemotePath(root, path, {}, self._download_file)
        with self.translate_errors():
            reader = self._session.read.format("binaryFile").option("recursiveFileLookup", True)
            files = reader.load(_to_uri(location)).select("path", "length").collect()
        location = replace(location, file_sizes={_split_uri(name)[1]: size for name, size in files})
        if not location.exists():
            raise InputError(f"{uri!r} holds no files; check the URI.")
        return location

    def attach_file(self, file: AnyPath) -> list[TableName]:
        raise InputError(f"Spark cannot read {file.name!r}; use the default engine, or export its tables as Parquet.")

    def list_catalog_tables(self, catalog: str) -> list[TableName]:
        """Temporary views are in the schema ""."""
        if redact_passwords(f"catalog://{catalog}") != f"catalog://{catalog}":
            raise InputError("catalog:// takes only the name of a catalog; configure its credentials in Spark.")
        if catalog:
            self._session.catalog.setCurrentCatalog(catalog)
        catalog = self._session.catalog.currentCatalog()
        names = set()
        for (schema,) in self._session.sql("SHOW NAMESPACES").collect():  # each is quoted by Spark if it needs to be
            for row in self._session.sql(f"SHOW TABLES IN {_quote_name(catalog)}.{schema}").collect():
                name = TableName(catalog, schema.strip("`").replace("``", "`"), row.tableName)
                names.add(name._replace(catalog="", schema="") if row.isTemporary else name)
        return sorted(names)

    def read_table(self, name: TableName) -> Source:
        frame = self._session.table(_quote_name(*name))
        return self._create_source(frame, frame.columns)

    def _find_nanosecond_columns(self, file: AnyPath) -> set[str]:
        """Spark reads a timestamp in nanoseconds as an integer, so only the file's footer identifies one."""
        if isinstance(file, RemotePath):  # Spark must read the whole file to return its footer
            self._session.conf.set(_NANOS_AS_LONG, "false")
            try:
                _ = self._session.read.parquet(_to_uri(file)).schema
                return set()
            except AnalysisException:
                pass
            finally:
                self._session.conf.set(_NANOS_AS_LONG, "true")
        schema = pq.read_schema(get_local_file(file, header_only=True))
        return {field.name for field in schema if getattr(field.type, "unit", "") == "ns"}

    def _download_file(self, file: RemotePath, header_only: bool) -> Path:
        """With `header_only`, copy only the footer of a Parquet file, or the first lines of a text file."""
        (directory := self.make_scratch_path()).mkdir()
        target = directory / file.name
        with self.translate_errors():
            if header_only and file.suffix.lower() not in PARQUET_SUFFIXES:
                lines = self._session.read.text(_to_uri(file), lineSep="\n").where("_metadata.file_block_start = 0")
                rows = lines.selectExpr("CAST(value AS BINARY)").take(_HEADER_LINES)
                content = b"\n".join(row[0] for row in rows)
                target = target.with_suffix("") if file.suffix.lower() == ".gz" else target  # Spark decompresses it
            else:
                start = max(get_file_size(file) - _FOOTER_BYTES, 0) if header_only else 0
                frame = self._session.read.format("binaryFile").load(_to_uri(file))
                content = frame.selectExpr(f"substr(content, {start + 1})").first()[0]
        target.write_bytes(content)
        return target

    def _create_source(self, frame: DataFrame, names: list[str]) -> Source:
        types = [_classify_type(dtype) for _, dtype in frame.dtypes]
        return Source(self._register_frame(_rename_by_position(frame)), names, types)

    def _register_frame(self, frame: DataFrame) -> str:
        frame.createOrReplaceTempView(name := self._generate_name())
        return name

    def _drop_table(self, name: str) -> None:
        self._session.catalog.dropTempView(name)


def _start_session(master: str) -> SparkSession:
    builder = SparkSession.builder.appName("outlast").config("spark.ui.showConsoleProgress", "false")
    if master.startswith("sc://"):
        builder = SparkSession.builder.remote(master)
    elif master.lower() != "spark":
        builder = builder.master(master)
    if "SPARK_CONF_DIR" not in os.environ and (master.lower() == "spark" or master.startswith("local")):
        builder = builder.config("spark.driver.memory", "3g").config("spark.ui.enabled", "false")
        builder = builder.config("spark.log.level", "ERROR")
    try:
        return builder.getOrCreate()
    except ImportError as error:
        raise InputError('Spark Connect needs its client libraries. Run: pip install "pyspark[connect]"') from error
    except (PySparkException, Py4JJavaError) as error:
        address = redact_passwords(repr(master))
        cause = error if address == repr(master) else None
    raise InputError(f"Spark did not start at {address}. It needs Java 17 or newer, and a master.") from cause


def _clone_session(session: SparkSession) -> SparkSession:
    """A clone has the user's catalogs, credentials and views, and changes to it do not affect them."""
    if isinstance(session, SparkSession):  # only Spark Connect's Python class has the method
        return SparkSession(session.sparkContext, session._jsparkSession.cloneSession())
    _ = session.version  # the server creates a session on its first request
    return session.cloneSession()


def _quote_name(*parts: str) -> str:
    return ".".join(f"`{part.replace('`', '``')}`" for part in parts if part)


def _rename_by_position(frame: DataFrame) -> DataFrame:
    return frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))


def _classify_type(dtype: str) -> ColumnType:
    return next(column_type for column_type, pattern in _TYPE_PATTERNS.items() if re.match(pattern, dtype))


def _to_java_charset(encoding: str) -> str:
    """Java accepts Python's canonical names, such as cp1252 and iso8859-1, apart from these differences."""
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    return name.replace("-le", "le").replace("-be", "be").replace("mac-", "mac")


def _split_uri(uri: str) -> tuple[str, PurePosixPath]:
    """Return the scheme with any authority, and the path. Hadoop does not percent-encode a path."""
    match = _URI.fullmatch(uri)
    assert match is not None
    return match["root"], PurePosixPath(posixpath.normpath(f"/{match['path'].lstrip('/')}"))


def _to_uri(file: AnyPath) -> str:
    """Escape the characters that Hadoop would expand as a glob."""
    root, path = (file.root, file.path) if isinstance(file, RemotePath) else ("file://", file.resolve())
    return root + re.sub(r"([][{}*?\\])", r"\\\1", str(path))
