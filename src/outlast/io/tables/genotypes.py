"""A table whose genotype columns stay in PLINK or Parquet files until they are read."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
lazy from bed_reader import open_bed

from outlast.errors import InputError, format_count, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.parsing.columns import NameIndex
from outlast.io.parsing.missing_codes import ATTRS_KEY
from outlast.io.tables.parquet import ParquetTable
from outlast.numerics.arrays import Index, Mask, Matrix
from outlast.numerics.memory import get_memory_limit

IN_MEMORY = -1  # the source of a column that is not in a file
BED_HEADER = b"\x6c\x1b\x01"  # the magic number, and the flag for variant-major order
_VARIANT_FIELDS = ["id", "chromosome", "position", "counted_allele", "other_allele"]
_UNKNOWN_ALLELES = ("0", ".")  # what PLINK writes for the second allele of a monomorphic variant
_BLOCK_CELLS = 1 << 23


@dataclass(frozen=True, eq=False)
class BedFile:
    """A .bed file of `sample_count` samples. Row i of a table is its sample `rows[i]`."""

    path: Path
    sample_count: int
    variant_count: int
    rows: Index

    def read_counts(self, variant_indices: Index) -> Matrix:
        """Return the counts of the first allele, with NaN for a missing genotype."""
        with open_bed(self.path, self.sample_count, self.variant_count) as bed:
            return bed.read(np.s_[self.rows, variant_indices], dtype="float64")

    def read_words(self, variant_indices: Index) -> Matrix:
        """Return a row for each variant with the 2-bit codes of all the file's samples, padded to 64-bit words.

        The file is read and not memory-mapped, since mapped pages count towards a process's resident memory.
        """
        size = -(-self.sample_count // 4)
        codes = np.empty((len(variant_indices), size), np.uint8)
        starts = np.flatnonzero(np.diff(variant_indices, prepend=-2) != 1)  # of the runs of consecutive variants
        with self.path.open("rb") as stream:
            for start, run in zip(starts, np.split(codes, starts[1:]), strict=True):
                stream.seek(len(BED_HEADER) + size * int(variant_indices[start]))
                if stream.readinto(run.data) != run.size:
                    raise InputError(f"{self.path.name!r} was truncated after it was opened; open it again.")
        return (np.pad(codes, ((0, 0), (0, -size % 8))) if size % 8 else codes).view("<u8")


@dataclass(frozen=True, eq=False)
class ParquetFile:
    """The numeric columns `names` of a Parquet table. Row i of a `GenotypeTable` is its row `rows[i]`."""

    table: ParquetTable
    names: list[str]
    rows: Index

    def read_counts(self, column_indices: Index) -> Matrix:
        """Return the allele counts, dosages or other numbers, with NaN where missing."""
        distinct, inverse = np.unique(column_indices, return_inverse=True)
        block = self.table.read_numbers([self.names[index] for index in distinct.tolist()]).T
        if not np.array_equal(distinct, column_indices):
            block = block[inverse]
        return (block if np.array_equal(self.rows, np.arange(len(self.table))) else block.take(self.rows, axis=1)).T


class BedColumns(NamedTuple):
    """For some columns of a table, their `offsets` in `file`, or -1, and whether they count its second allele."""

    file: BedFile
    offsets: Index
    is_swapped: Mask


@dataclass(eq=False, repr=False)
class GenotypeTable:
    """Samples by variants, from `read_plink`. After `join_samples` it can have in-memory and Parquet columns too.

    `table[name]` reads one column. `table[names]`, `table[rows]` and `table[rows, columns]` return a `GenotypeTable`
    and read nothing. Rows are selected by indices, a mask or a slice, and columns by those or by names.
    """

    # `_layout` has a row for each column, indexed by its name: the `source`, which indexes `_files` or is IN_MEMORY,
    # the `offset` in that source, and for a variant `is_swapped`, its `key` and the columns of `variants`.
    _layout: pd.DataFrame
    _files: tuple[BedFile | ParquetFile, ...]
    _in_memory: pd.DataFrame
    attrs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_variants(cls, file: BedFile, variants: pd.DataFrame, sample_ids: pd.Index) -> Self:
        """`variants` has the public columns and `key`, a unique id."""
        layout = variants.assign(source=0, offset=np.arange(len(variants)), is_swapped=False)
        layout.index = pd.Index(variants["key"] + "_" + variants["counted_allele"], name=None)
        return cls(layout, (file,), pd.DataFrame(index=sample_ids))

    @classmethod
    def from_parquet(cls, table: ParquetTable) -> Self:
        """Leave the numeric columns of `table` on disk, and read the others."""
        names, is_numeric = pd.Index(table.columns), np.array(table.find_stored_numbers())
        layout = pd.DataFrame(None, names, ["key", *_VARIANT_FIELDS]).assign(
            source=np.where(is_numeric, 0, IN_MEMORY),
            offset=np.where(is_numeric, np.cumsum(is_numeric), np.cumsum(~is_numeric)) - 1,
            is_swapped=False,
            position=0,
        )
        file = ParquetFile(table, names[is_numeric].tolist(), np.arange(len(table)))
        in_memory = table[names[~is_numeric].tolist()].to_pandas()
        in_memory.attrs = {}
        return cls(layout, (file,), in_memory, table.attrs | {ATTRS_KEY: list(table.declaration.entries)})

    @classmethod
    def concatenate(cls, tables: Sequence[pd.DataFrame | GenotypeTable]) -> Self:
        """Put side by side the columns of `tables`, which have the same rows."""
        layouts = []
        frames: list[pd.DataFrame] = []
        files: tuple[BedFile | ParquetFile, ...] = ()
        for table in tables:
            if isinstance(table, pd.DataFrame):
                layout = pd.DataFrame({"source": IN_MEMORY, "offset": range(table.shape[1])}, table.columns)
                table = cls(layout.assign(is_swapped=False, position=0), (), table)
            layout = table._layout.copy()
            is_on_disk = layout["source"] != IN_MEMORY
            layout["source"] += len(files) * is_on_disk
            layout["offset"] += sum(frame.shape[1] for frame in frames) * ~is_on_disk
            layouts.append(layout)
            frames.append(table._in_memory)
            files += table._files
        return cls(pd.concat(layouts), files, pd.concat(frames, axis=1))

    def __len__(self) -> int:
        return len(self._in_memory)

    def __repr__(self) -> str:
        counts = [format_count(len(self), "sample"), format_count(len(self.variants), "variant")]
        if other_count := len(self._layout) - len(self.variants):
            counts.append(format_count(other_count, "other column"))
        return f"GenotypeTable({', '.join(counts)})"

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return self.to_pandas().to_numpy(dtype)

    def __getitem__(self, key: ArrayLike) -> pd.Series | Self:
        if isinstance(key, str):
            return self.read_column(self._find_columns([key])[0])
        if isinstance(key, tuple):
            rows, columns = key
            return self.select_rows(rows).select_columns(columns)
        return self.select_columns(key) if _holds_names(key) else self.select_rows(key)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._layout)

    @property
    def index(self) -> pd.Index:
        """The sample ids."""
        return self._in_memory.index

    @property
    def columns(self) -> pd.Index:
        """The column names. That of a variant is its id and its counted allele, as in "rs123_A"."""
        return self._layout.index

    @cached_property
    def variants(self) -> pd.DataFrame:
        """The `id`, `chromosome`, `position`, `counted_allele` and `other_allele` of each variant, by column name."""
        return self._layout.loc[self._layout["key"].notna(), _VARIANT_FIELDS].rename_axis("variant")

    def select_rows(self, rows: ArrayLike) -> Self:
        """Select samples by their ids, their indices, a mask or a slice."""
        if _holds_names(rows):
            ids = pd.Index(rows)
            if len(absent := ids.difference(self.index)):
                raise InputError(f"The genotypes lack {format_count(len(absent), 'sample id')}: {format_list(absent)}.")
            rows = self.index.get_indexer_for(ids)
        indices = np.atleast_1d(np.arange(len(self))[rows])
        files = tuple(replace(file, rows=file.rows[indices]) for file in self._files)
        return replace(self, _files=files, _in_memory=self._in_memory.iloc[indices])

    def select_columns(self, columns: ArrayLike) -> Self:
        """Select columns by their names or variant ids, their indices, a mask or a slice."""
        indices = self._find_columns(columns) if _holds_names(columns) else np.arange(self.shape[1])[columns]
        return replace(self, _layout=self._layout.iloc[np.atleast_1d(indices)])

    def drop(self, columns: str | Sequence[str]) -> Self:
        """Return the table without the named columns."""
        dropped = self._find_columns([columns] if isinstance(columns, str) else columns)
        return self.select_columns(np.delete(np.arange(self.shape[1]), dropped))

    def set_axis(self, labels: ArrayLike, axis: int = 0) -> Self:
        """Return the table with other sample ids or, with `axis=1`, other column names."""
        if axis == 1:
            return replace(self, _layout=self._layout.set_axis(labels))
        return replace(self, _in_memory=self._in_memory.set_axis(labels))

    def read_block(self, columns: Sequence[int] | Index | slice = slice(None)) -> Matrix:
        """Read the numeric columns at the indices `columns` as a column-major matrix, with NaN where missing."""
        sources, offsets, is_swapped = (array[columns] for array in self._locations)
        if 8 * len(self) * len(sources) > get_memory_limit():
            raise InputError(
                f"{len(self):,} samples by {len(sources):,} columns is more than memory holds; select fewer variants."
            )
        step = max(_BLOCK_CELLS // max(len(self), 1), 1)
        if 0 < len(sources) <= step and sources.min() == sources.max() != IN_MEMORY and not is_swapped.any():
            return self._files[sources[0]].read_counts(offsets)  # without a copy
        block = np.empty((len(self), len(sources)), order="F")
        for source in np.unique(sources).tolist():
            indices = np.flatnonzero(sources == source)
            for part in np.split(indices, range(step, len(indices), step)):
                if source == IN_MEMORY:
                    block[:, part] = self._in_memory.iloc[:, offsets[part]].to_numpy(float, na_value=np.nan)
                else:
                    block[:, part] = self._files[source].read_counts(offsets[part])
                swapped = part[is_swapped[part]]
                block[:, swapped] = 2 - block[:, swapped]
        return block

    def locate_variants(self, columns: Index) -> Iterator[BedColumns]:
        """Yield, for each .bed file, where in it the columns at the indices `columns` are."""
        sources, offsets, is_swapped = (array[columns] for array in self._locations)
        for source, file in enumerate(self._files):
            if isinstance(file, BedFile):
                yield BedColumns(file, np.where(sources == source, offsets, -1), is_swapped)

    def read_column(self, index: int) -> pd.Series:
        sources, offsets, _ = self._locations
        if sources[index] == IN_MEMORY:
            column = self._in_memory.iloc[:, offsets[index]].rename(self.columns[index])
        else:
            column = pd.Series(self.read_block([index])[:, 0], self.index, name=self.columns[index])
        column.attrs = self.attrs
        return column

    def to_pandas(self) -> pd.DataFrame:
        """Read every column."""
        sources, offsets, _ = self._locations
        variants, others = np.flatnonzero(sources != IN_MEMORY), np.flatnonzero(sources == IN_MEMORY)
        table = pd.DataFrame(self.read_block(variants), self.index, copy=False)
        if len(others):
            table = pd.concat([self._in_memory.iloc[:, offsets[others]], table], axis=1)
            table = table.iloc[:, np.argsort(np.r_[others, variants])]
        table = table.set_axis(self.columns, axis=1)
        table.attrs = self.attrs
        return table

    def list_dtypes(self) -> list[object]:
        sources, offsets, _ = self._locations
        dtypes = np.array([*self._in_memory.dtypes, np.dtype(float)], dtype=object)
        return dtypes[np.where(sources == IN_MEMORY, offsets, -1)].tolist()

    def match_alleles(self, names: Collection[str]) -> Self:
        """Return a table that counts the alleles in the column names `names`, wherever a variant has that allele."""
        absent = set(names).difference(self.columns.tolist())
        if not absent:
            return self
        layout = self._layout.copy()
        requested = pd.Series({key: allele for key, _, allele in (name.rpartition("_") for name in absent)})
        alleles = layout["key"].map(requested).mask(layout.index.isin(names))
        is_swapped = alleles == layout["other_allele"]
        is_matched = is_swapped | (alleles.notna() & layout["counted_allele"].isin(_UNKNOWN_ALLELES))
        if not is_matched.any():
            return self
        layout["is_swapped"] ^= is_swapped
        layout["other_allele"] = layout["other_allele"].mask(is_swapped, layout["counted_allele"])
        layout["counted_allele"] = layout["counted_allele"].mask(is_matched, alleles)
        layout.index = pd.Index(np.where(is_matched, layout["key"] + "_" + layout["counted_allele"], layout.index))
        return replace(self, _layout=layout)

    @cached_property
    def _locations(self) -> tuple[np.ndarray, ...]:
        return tuple(self._layout[name].to_numpy() for name in ("source", "offset", "is_swapped"))

    def _find_columns(self, names: Sequence[str]) -> list[int]:
        """Return the index of each column name or variant id."""
        lookup = NameIndex(self.columns.tolist())
        by_key = {key: index for index, key in enumerate(self._layout["key"].tolist())}
        return [by_key[name] if name in by_key and name not in self else lookup.require(name) for name in names]


def _holds_names(key: ArrayLike) -> bool:
    return bool(np.ndim(key) == 1 and pd.api.types.infer_dtype(key) == "string")
