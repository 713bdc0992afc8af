"""Parquet files and directories: read whole, or left on disk until a column or chunk is requested."""

import copy
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.dataset as ds
lazy import pyarrow.parquet as pq

from outlast.errors import InputError, format_count, format_list
from outlast.io.files import PathLike
from outlast.io.parsing.columns import NameIndex
from outlast.io.parsing.missing_codes import ATTRS_KEY, MissingDeclaration, MissingValues, match_codes
from outlast.io.tables.cells import parse_cells
from outlast.io.tables.frames import (
    find_categorical_fields,
    has_category_order,
    move_index_to_columns,
    restore_categoricals,
)
from outlast.io.tables.layout import build_column_names, check_shape
from outlast.numerics.arrays import Matrix
from outlast.numerics.memory import get_memory_limit

PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_IN_MEMORY_CELLS = 40_000_000
_MIN_BYTES_PER_ROW = 40  # that an out-of-core fit keeps in memory
_CHUNK_CELLS = 1 << 22
_MAX_OPEN_FILES = 8  # for each thread


def scan_parquet(
    path: PathLike,
    *,
    chunk_rows: int | None = None,
    scratch: PathLike | None = None,
    text: Collection[str] = (),
    decimal: str | None = None,
    missing_values: MissingValues = None,
) -> ParquetTable:
    """Open a Parquet file, or a directory of them, without reading its rows. `Cox` fits a large table in chunks.

    Parameters
    ----------
    path : str or os.PathLike
        The file or directory. Hive partitions, such as `site=north`, become columns.
    chunk_rows : int, optional
        Fit in chunks of this many rows, however small the table is, and never load it whole.
    scratch : str or os.PathLike, optional
        The directory for a fit's scratch files. By default, the system's temporary directory.
    text : collection of str
        Columns to keep as text, such as identifiers with leading zeros.
    decimal : {".", ","}, optional
        The decimal mark of numbers that are stored as text.
    missing_values : list, dict or "none", optional
        As in `read_table`. A fit rejects undeclared codes in the columns that it uses.

    Returns
    -------
    ParquetTable
        It has `columns`, `shape`, `drop`, `chunks` and `to_pandas`, and is indexed by a name or a list of names.
    """
    if chunk_rows is not None and not (isinstance(chunk_rows, int | np.integer) and chunk_rows > 0):
        raise InputError(f"chunk_rows must be a whole number above zero, not {chunk_rows!r}.")
    if scratch is not None and not Path(scratch).is_dir():
        raise InputError(f"scratch must be an existing directory, and {str(scratch)!r} is not.")
    return ParquetTable(Path(path), chunk_rows, scratch, text, decimal, MissingDeclaration.parse(missing_values))


class _FileReaders(threading.local):
    """Each thread's open files. With 100,000 columns, opening a file takes far longer than reading a few of them."""

    def __init__(self) -> None:
        self._files: dict[str, pq.ParquetFile] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def open_file(self, fragment: ds.ParquetFileFragment) -> pq.ParquetFile:
        file = self._files.get(fragment.path) or pq.ParquetFile(fragment.path, metadata=fragment.metadata)
        if len(self._files) < _MAX_OPEN_FILES:
            self._files[fragment.path] = file
        return file


class ParquetTable:
    """A table on disk, from `scan_parquet`. Its cells are parsed as `read_table` parses them."""

    def __init__(
        self,
        path: Path,
        chunk_rows: int | None,
        scratch: PathLike | None,
        text: Collection[str],
        decimal: str | None,
        declaration: MissingDeclaration,
    ) -> None:
        self.path = path
        self.chunk_rows = chunk_rows
        self.scratch = scratch
        self.declaration = declaration
        self._readers = _FileReaders()
        self._text = text
        self._decimal = decimal
        path.stat()  # report a missing file as such, and not as invalid Parquet
        with _translate_read_errors(path):
            self._dataset = _open_dataset(path)
            self._row_count: int = self._dataset.count_rows()
            fields = _list_fields(self._dataset.schema)
            metadata = next(self._dataset.get_fragments()).metadata.metadata
            categorical_fields = find_categorical_fields(metadata)
        names, unnamed = build_column_names(dict(enumerate(fields)), path.name)
        self._fields = dict(zip(names, fields, strict=True))
        self._categorical_names = {name for name, field in self._fields.items() if field in categorical_fields}
        self._has_category_order = has_category_order(metadata)
        self.attrs: dict[str, object] = {"notes": [], "unnamed": unnamed, "codes": {}}
        declaration.require_columns(names)
        if not (self._row_count and fields):
            raise InputError(f"{path.name!r} has no rows of data.")
        if self._row_count > (max_rows := min(2**31 - 1, get_memory_limit() // _MIN_BYTES_PER_ROW)):
            raise InputError(
                f"{path.name!r} has {self._row_count:,} rows. Even a fit in chunks holds each row's outcome, so with "
                f"this machine's memory the limit is {max_rows:,}; use fewer rows."
            )

    def __len__(self) -> int:
        return self._row_count

    def __repr__(self) -> str:
        shape = f"{format_count(len(self), 'row')}, {format_count(len(self._fields), 'column')}"
        return f"ParquetTable({self.path.name!r}: {shape})"

    def __getitem__(self, names: str | Sequence[str]) -> pd.Series | Self:
        """Read the column of one name into memory, or select a list of names and stay on disk."""
        if isinstance(names, str):
            (name,) = self._resolve_names([names])
            with _translate_read_errors(self.path):
                return self._attach_declaration(self._read_column(name).rename(name))
        if not np.iterable(names) or not all(isinstance(name, str) for name in names):
            raise InputError("A table on disk is indexed by the names of its columns; for its rows, use to_pandas().")
        selection = copy.copy(self)
        selection._fields = {name: self._fields[name] for name in self._resolve_names(names)}
        return selection

    @property
    def columns(self) -> list[str]:
        return list(self._fields)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._fields)

    @property
    def is_large(self) -> bool:
        return is_large(len(self) * len(self._fields))

    @property
    def stays_on_disk(self) -> bool:
        """Whether a screen or a join reads the numeric columns only as they are used."""
        return self.is_large or self.chunk_rows is not None

    @property
    def fits_in_memory(self) -> bool:
        """Whether memory holds three float64 copies: the table, its centred copy, and a fit's working space."""
        return 3 * 8 * len(self) * len(self._fields) <= get_memory_limit()

    def drop(self, columns: str | Sequence[str]) -> Self:
        dropped = set(self._resolve_names([columns] if isinstance(columns, str) else columns))
        return self[[name for name in self._fields if name not in dropped]]

    def find_numeric_columns(self) -> list[bool]:
        """Return, for each column, whether it is stored as numbers or booleans and is not categorical."""
        types = {name: self._dataset.schema.field(field).type for name, field in self._fields.items()}
        predicates = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
        return [name not in self._categorical_names and any(test(types[name]) for test in predicates) for name in types]

    def find_stored_numbers(self) -> list[bool]:
        """Return, for each column, whether it is numeric and is stored in the files, unlike a Hive partition."""
        stored = set(next(self._dataset.get_fragments()).physical_schema.names)
        pairs = zip(self._fields.values(), self.find_numeric_columns(), strict=True)
        return [is_numeric and field in stored for field, is_numeric in pairs]

    def to_pandas(self) -> pd.DataFrame:
        if 8 * len(self) * len(self._fields) > get_memory_limit():
            raise InputError(
                f"{self.path.name!r} has {len(self):,} rows of {len(self._fields):,} columns, more than memory holds. "
                "Select fewer columns, or iterate over chunks()."
            )
        table = pd.DataFrame({name: self[name] for name in self._fields}, index=pd.RangeIndex(len(self)), copy=False)
        table.attrs = self.attrs
        return self._attach_declaration(table)

    def chunks(self) -> Iterator[pd.DataFrame]:
        """Yield the rows in order, as data frames of at most `chunk_rows` rows."""
        batch_size = self.chunk_rows or max(_CHUNK_CELLS // len(self._fields), 1)
        with _translate_read_errors(self.path):
            for batch in self._iter_batches(list(self._fields.values()), batch_size):
                chunk = batch.to_pandas(ignore_metadata=True).set_axis(self.columns, axis=1)
                yield self._attach_declaration(self._parse_cells(chunk))

    def read_numbers(self, names: Sequence[str]) -> Matrix:
        """Read `names`, which `find_stored_numbers` marks, as a column-major matrix with NaN where missing."""
        block, fields = np.empty((len(self), len(names)), order="F"), [self._fields[name] for name in names]
        start = 0
        with _translate_read_errors(self.path):
            for fragment in self._dataset.get_fragments():
                table = self._readers.open_file(fragment).read(fields, use_threads=False)
                for j, field in enumerate(fields):
                    block[start : start + len(table), j] = table[field].to_numpy()
                start += len(table)
        for j, name in enumerate(names):
            block[match_codes(block[:, j], self.declaration.get_codes(name)), j] = np.nan
        return block

    def _resolve_names(self, names: Sequence[str]) -> list[str]:
        if all(name in self._fields for name in names):
            return list(names)
        lookup = NameIndex(self.columns)
        return [lookup.names[lookup.require(name)] for name in names]

    def _read_column(self, name: str) -> pd.Series:
        field = self._dataset.schema.field(self._fields[name])
        arrays = (batch[0] for batch in self._iter_batches([field.name], 1 << 18))
        if pa.types.is_floating(field.type):  # copy batch by batch, because Arrow is slow to release memory
            values = np.empty(len(self), field.type.to_pandas_dtype())
            start = 0
            for array in arrays:
                values[start : start + len(array)] = array.to_numpy(zero_copy_only=False)
                start += len(array)
            column = self._parse_cells(pd.DataFrame({name: values}, copy=False))[name]
        elif pa.types.is_string(field.type) or pa.types.is_large_string(field.type):  # parse distinct strings only
            encoded = pa.chunked_array([array.dictionary_encode() for array in arrays]).to_pandas().cat
            values = self._parse_cells(pd.DataFrame({name: [*encoded.categories, None]}, dtype=object))[name].to_numpy()
            column = pd.Series(values[encoded.codes], dtype=values.dtype, copy=False)
        else:
            column = self._parse_cells(pa.chunked_array(list(arrays), field.type).to_pandas().to_frame(name))[name]
        pa.default_memory_pool().release_unused()
        return column

    def _iter_batches(self, fields: list[str], size: int) -> Iterator[pa.RecordBatch]:
        batches = self._dataset.to_batches(columns=fields, batch_size=size, batch_readahead=1, fragment_readahead=1)
        return filter(len, batches)

    def _parse_cells(self, table: pd.DataFrame) -> pd.DataFrame:
        table = restore_categoricals(table, self._categorical_names, self._has_category_order)
        return parse_cells(table, self._text, self._decimal, self.declaration, [])

    def _attach_declaration[Data: (pd.DataFrame, pd.Series)](self, data: Data) -> Data:
        data.attrs[ATTRS_KEY] = list(self.declaration.entries)
        return data


def read_parquet(path: Path, has_row_names: bool = False) -> pd.DataFrame:
    """Read a file or directory whole. A named pandas index becomes a column and, with `has_row_names`, any of text."""
    with _translate_read_errors(path):
        metadata = None
        if path.is_file():
            footer = pq.read_metadata(path)
            check_shape(path.name, footer.num_rows, footer.num_columns)
            metadata = footer.metadata
        table = pq.read_table(path).to_pandas()
        table = move_index_to_columns(table) if has_row_names else table.reset_index(drop=not any(table.index.names))
        return restore_categoricals(table, find_categorical_fields(metadata), has_category_order(metadata))


def is_large(cell_count: int) -> bool:
    """Return whether a fit in memory, at up to 50 bytes a cell, could need over 2 GB or about 40% of the memory."""
    return cell_count > min(MAX_IN_MEMORY_CELLS, get_memory_limit() / 128)


def list_parquet_files(directory: Path) -> list[Path]:
    """Return the files in order of path, except hidden ones, which have a leading dot or underscore in their path."""
    files = (
        file for file in sorted(directory.rglob("*")) if file.suffix.lower() in PARQUET_SUFFIXES and file.is_file()
    )
    return [file for file in files if not any(part[0] in "._" for part in file.relative_to(directory).parts)]


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError, PermissionError:
        raise
    except (pa.ArrowException, LookupError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path.name!r} cannot be read as Parquet; save it again.") from error


def _open_dataset(path: Path) -> ds.Dataset:
    if not path.is_dir():
        return ds.dataset(path, format="parquet")
    files = [str(file) for file in list_parquet_files(path)]
    if not files:
        raise InputError(f"The directory {str(path)!r} holds no .parquet files.")
    dataset = ds.dataset(files, format="parquet", partitioning="hive", partition_base_dir=str(path))
    # Arrow takes the schema from the first file, and would drop or fill with nulls any column that differs.
    schemas = [fragment.physical_schema for fragment in dataset.get_fragments()]
    for file, schema in zip(files, schemas, strict=True):
        if unshared := sorted(set(schema.names) ^ set(schemas[0].names)):
            raise InputError(
                f"Only one of {Path(files[0]).name!r} and {Path(file).name!r} has {format_list(unshared)}; every file "
                f"in {path.name!r} needs the same columns."
            )
    try:
        schema = pa.unify_schemas([dataset.schema, *schemas], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"The files in {path.name!r} differ in a column's type ({error}); use one type.") from None
    return ds.dataset(files, schema, format="parquet", partitioning=dataset.partitioning, partition_base_dir=str(path))


def _list_fields(schema: pa.Schema) -> list[str]:
    """Return the names of the fields, with a named pandas index first and an unnamed one left out."""
    index = [field for field in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(field, str)]
    named_index = [field for field in index if not field.startswith("__index_level_")]
    return named_index + [field for field in schema.names if field not in index]
