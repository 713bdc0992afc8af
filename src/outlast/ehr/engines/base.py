"""The interface of an engine. Users' text reaches it only as data: in a file, a registered table, or an argument."""

import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from outlast.ehr.engines.remote import AnyPath, RemotePath
from outlast.errors import InputError, format_count
from outlast.io.tables.delimited import TextLayout

type ColumnType = Literal["text", "integer", "number", "time", "boolean", "unsupported", "absent"]


class Source(NamedTuple):
    """A view whose columns are called c0, c1, ..., with their original `names` and their `types`."""

    view: str
    names: list[str]
    types: list[ColumnType]


class TableName(NamedTuple):
    """A table or view, spelt as its database lists it."""

    catalog: str
    schema: str
    table: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.table}" if self.schema else self.table


class Engine(ABC):
    """Runs SQL. It generates the name of every view and table that it creates, and returns that name."""

    timestamp_type: str  # the SQL type of a timestamp without a time zone

    def __init__(self) -> None:
        self._counter = count()
        self._names: list[str] = []
        self._directory = Path(tempfile.mkdtemp(prefix="outlast-"))
        weakref.finalize(self, shutil.rmtree, self._directory, ignore_errors=True)

    def make_scratch_path(self, suffix: str = "") -> Path:
        """Return an unused path in a private directory, which is deleted with the engine."""
        return self._directory / f"scratch{next(self._counter)}{suffix}"

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Translate errors, and drop on exit the tables that are created inside."""
        initial_count = len(self._names)
        try:
            with self.translate_errors():
                yield
        finally:
            while len(self._names) > initial_count:
                self._drop_table(self._names.pop())

    def fetch_row(self, query: str) -> dict[str, Any]:
        return self.fetch_table(query).to_pylist()[0]

    def fetch_column(self, query: str) -> list[Any]:
        return self.fetch_table(query).column(0).to_pylist()

    def count_rows(self, source: str, condition: str = "true") -> int:
        return self.fetch_column(f"SELECT count(*) FROM {source} WHERE {condition}")[0]

    def create_lookup(self, table: Mapping[str, Iterable[object]], **types: pa.DataType) -> str:
        """Create a table of the columns of `table` that `types` names."""
        source = self.register_table(pa.table({name: pa.array(list(table[name]), types[name]) for name in types}))
        columns = ", ".join(f"c{index} AS {name}" for index, name in enumerate(types))
        return self.create_table(f"SELECT {columns} FROM {source.view}")

    def create_checkpoint(self, query: str) -> str:
        """Create a table that later queries read without planning `query` again."""
        return self.create_table(query)

    def group_shards(self, files: Sequence[AnyPath], subject_column: str) -> list[list[AnyPath]]:
        """Return groups of Parquet `files` that share no subject, if the engine benefits from smaller inputs."""
        return [list(files)]

    def partition_by_subject(self, query: str, materialize: bool = True) -> list[str]:
        """Return views that partition the rows of `query`. Pass `materialize=False` if it is cheap to rerun."""
        return [self.create_table(query) if materialize else self.create_view(query)]

    @abstractmethod
    def translate_errors(self) -> AbstractContextManager[None]:
        """Convert the engine's exceptions to an `InputError` that quotes no record."""

    @abstractmethod
    def create_view(self, query: str) -> str: ...

    @abstractmethod
    def create_table(self, query: str) -> str:
        """Create a view that is computed only once."""

    @abstractmethod
    def fetch_table(self, query: str) -> pa.Table:
        """Return the result in memory. Use this only for aggregates, never for the records."""

    @abstractmethod
    def write_parquet(self, query: str, directory: Path) -> None:
        """Append the result to `directory` as Parquet files."""

    @abstractmethod
    def register_table(self, table: pa.Table) -> Source: ...

    @abstractmethod
    def read_parquet(self, files: Sequence[AnyPath]) -> Source: ...

    @abstractmethod
    def read_text(self, file: AnyPath, layout: TextLayout, column_indices: Sequence[int], quote: str) -> str:
        """Return a view of some columns of a delimited file, as text, without empty rows. `quote` may be empty."""

    @abstractmethod
    def open_uri(self, uri: str) -> RemotePath:
        """List the file or directory at `uri` on a remote file system."""

    @abstractmethod
    def attach_file(self, file: AnyPath) -> list[TableName]:
        """Open a DuckDB file, and return its tables."""

    @abstractmethod
    def list_catalog_tables(self, catalog: str) -> list[TableName]:
        """Return the tables of a Spark catalog, or of the current one if `catalog` is empty."""

    @abstractmethod
    def read_table(self, name: TableName) -> Source:
        """Open a table that `attach_file` or `list_catalog_tables` returned."""

    @abstractmethod
    def _drop_table(self, name: str) -> None: ...

    def _generate_name(self) -> str:
        self._names.append(f"outlast{next(self._counter)}")
        return self._names[-1]

    def _reject_merged_rows(self, file: AnyPath, layout: TextLayout, view: str) -> None:
        """Raise if an unbalanced quote has merged several rows into one cell. `view` has all columns of `file`."""
        width = len(layout.leading_rows[-1])
        separator = f"chr({ord(layout.separator)})"
        is_merged = " OR ".join(
            f"(instr(c{j}, chr(10)) > 0 AND length(c{j}) - length(replace(c{j}, {separator}, '')) >= {width - 1})"
            for j in range(width)
        )
        if row_count := self.count_rows(view, is_merged):
            raise InputError(
                f"{file.name!r} has {format_count(row_count, 'row')} with a quoted cell that contains the rows "
                "below it. Close or remove the quote that opens that cell."
            )
