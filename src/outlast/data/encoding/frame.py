"""One interface to users' tables: pandas, Polars, Arrow, NumPy, SciPy sparse, PLINK, or a dictionary of columns."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
lazy from scipy import sparse

from outlast.data.encoding.sparse_records import SparseRecords
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing.columns import JOIN_SEPARATOR, NameIndex, join_groupings, normalize_column
from outlast.io.parsing.missing_codes import ATTRS_KEY, MissingDeclaration, get_declared_codes
from outlast.io.tables.frames import convert_to_pandas
from outlast.io.tables.genotypes import GenotypeTable
from outlast.io.tables.parquet import ParquetTable
from outlast.io.tables.sample_ids import get_sample_index, require_same_samples
from outlast.numerics.arrays import CompressedMatrix, Mask, Matrix
from outlast.numerics.memory import require_dense_memory


class Frame:
    """A read-only table of named columns. Those of an array are called x0, x1, ..., and `has_names` is false."""

    def __init__(self, X: TableLike) -> None:
        self._data = data = _convert_table(X)
        self.row_count, width = data.shape
        self.has_names = True
        if isinstance(data, SparseRecords):
            self.names = data.names
        elif isinstance(data, pd.DataFrame | GenotypeTable) and not data.columns.equals(pd.RangeIndex(width)):
            self.names = tuple(map(str, data.columns.tolist()))
            if len(set(self.names)) < width:
                duplicates = [name for name, count in Counter(self.names).items() if count > 1]
                raise InputError(f"More than one column is called {format_list(duplicates)}; give each its own name.")
        else:
            self.has_names = False
            self.names = _build_default_names(width)

    @property
    def declaration(self) -> MissingDeclaration | None:
        """The table's `missing_values`. None for an array or a cohort, which are not checked for codes."""
        if isinstance(self._data, ParquetTable):
            return self._data.declaration
        is_named_table = self.has_names and isinstance(self._data, pd.DataFrame | GenotypeTable)
        return MissingDeclaration.from_attrs(self._data) if is_named_table else None

    @property
    def variants(self) -> pd.DataFrame | None:
        """For a table with PLINK genotypes, their chromosomes, positions and alleles by column name."""
        return self._data.variants if isinstance(self._data, GenotypeTable) else None

    def match_alleles(self, names: Collection[str]) -> Frame:
        """Return a frame whose genotypes count the alleles in the column names `names`. Other tables are unchanged."""
        return Frame(self._data.match_alleles(names)) if isinstance(self._data, GenotypeTable) else self

    def require_same_samples(self, **columns: ArrayLike) -> None:
        """Raise if the table and one of `columns`, by argument name, are both indexed by sample id and differ."""
        for name, column in columns.items():
            require_same_samples(get_sample_index(self._data), get_sample_index(column), name)

    def get_index(self, name: str, purpose: str = "") -> int:
        """Return the index of the column `name`, or raise. `purpose` follows the name in the message."""
        return NameIndex(self.names).require(name, purpose)

    def get_column(self, index: int) -> ArrayLike:
        """Return a column with its original type."""
        if isinstance(self._data, pd.DataFrame):
            return normalize_column(self._data.iloc[:, index])
        if isinstance(self._data, GenotypeTable):
            return normalize_column(self._data.read_column(index))
        return self._data[:, index] if isinstance(self._data, np.ndarray) else self.to_matrix([index])[:, 0]

    def resolve_column(self, column: ArrayLike | str | None, role: str) -> ArrayLike:
        """Return the column that an argument names, or else the argument. Several `strata` are joined into one."""
        indices = self.get_role_indices(column, role)
        if len(indices) > 1:
            return join_groupings({self.names[index]: self.get_column(index) for index in indices})
        if indices:
            return self.get_column(indices[0])
        return join_groupings(column) if role == "strata" else column

    def get_role_indices(self, column: ArrayLike | str | None, role: str) -> list[int]:
        """Return the indices of the columns that an argument names, if it names any. Only `strata` can name several."""
        if isinstance(column, str):
            return (role == "strata" and self.find_joined_indices(column)) or [self.get_index(column, f" for {role}")]
        if not isinstance(column, list | tuple) or not all(isinstance(name, str) for name in column):
            return []
        lookup = NameIndex(self.names)
        # A list with an item for each row is a column of labels, unless it is a list of distinct names.
        is_named = [lookup.find(name) is not None for name in set(column)]
        if not any(is_named) or (len(column) == self.row_count and sum(is_named) < len(column)):
            return []
        if len(column) > 1 and role != "strata":
            raise InputError(f"{role} takes one column; to use several, join their values into one.")
        return list(dict.fromkeys(lookup.require(name, f" for {role}") for name in column))

    def find_joined_indices(self, name: str) -> list[int]:
        """Return the index of the column `name`, or those of the columns that it joins. Empty if one is absent."""
        lookup = NameIndex(self.names)
        if (index := lookup.find(name)) is not None:
            return [index]
        indices = [index for part in name.split(JOIN_SEPARATOR) if (index := lookup.find(part)) is not None]
        return indices if len(indices) == name.count(JOIN_SEPARATOR) + 1 else []

    def drop_columns(self, indices: Collection[int]) -> TableLike:
        """Return the underlying table without the columns at `indices`, with column names if any is dropped."""
        if not indices:
            return self._data
        remaining = [index for index in range(len(self.names)) if index not in indices]
        if isinstance(self._data, GenotypeTable):
            return self._data.select_columns(remaining)
        if isinstance(self._data, SparseRecords):
            return self._data.select_names([self.names[index] for index in remaining])
        if not isinstance(self._data, pd.DataFrame | np.ndarray):
            return SparseRecords.from_codes(self._data[:, remaining], [self.names[index] for index in remaining])
        table = self._data if isinstance(self._data, pd.DataFrame) else pd.DataFrame(self._data)
        return table.set_axis(self.names, axis=1).iloc[:, remaining]

    def find_numeric_columns(self) -> list[bool]:
        """Return, for each column, whether it has a NumPy numeric type and so needs no parsing."""
        if not isinstance(self._data, pd.DataFrame | GenotypeTable):
            return [isinstance(self._data, SparseRecords) or self._data.dtype.kind in "fiub"] * len(self.names)
        dtypes = self._data.list_dtypes() if isinstance(self._data, GenotypeTable) else self._data.dtypes.tolist()
        return [isinstance(dtype, np.dtype | pd.SparseDtype) and dtype.kind in "fiub" for dtype in dtypes]

    def find_sparse_columns(self) -> Mask:
        """Mark the numeric columns that store only their nonzero values, and have no missing one."""
        data = self._data
        if isinstance(data, SparseRecords):
            return np.arange(len(self.names)) >= data.numbers.shape[1]
        if isinstance(data, pd.DataFrame):
            is_sparse = np.array([_is_zero_filled(dtype) for dtype in data.dtypes.tolist()], dtype=bool)
            for index in np.flatnonzero(is_sparse).tolist():
                is_sparse[index] = not np.isnan(data.iloc[:, index].array.sp_values).any()
            return is_sparse
        is_sparse = np.full(len(self.names), hasattr(data, "indptr") and data.dtype.kind in "fiub")
        if is_sparse.any() and np.isnan(data.data.sum()):
            is_sparse[data.indices[np.isnan(data.data)]] = False
        return is_sparse

    def to_csr(self, indices: Sequence[int]) -> CompressedMatrix:
        """Return some of `find_sparse_columns` in canonical format. It may share memory with the user's table."""
        if isinstance(self._data, SparseRecords):
            matrix = self._data.select_codes(indices).tocsr()
        elif isinstance(self._data, pd.DataFrame):
            arrays = [self._data.iloc[:, index].array for index in indices]
            rows = np.concatenate([array.sp_index.indices for array in arrays])
            pointers = np.cumsum([0, *(array.npoints for array in arrays)])
            pointers = pointers.astype(sparse.get_index_dtype(maxval=len(rows)))
            data = np.concatenate([array.sp_values for array in arrays], dtype=float)
            matrix = sparse.csc_array((data, rows, pointers), (self.row_count, len(arrays)))
        else:
            matrix = self._data if list(indices) == list(range(len(self.names))) else self._data[:, list(indices)]
        matrix = sparse.csr_array(matrix, dtype=float if matrix.dtype.char in "eg" else None)
        if not matrix.has_canonical_format:
            matrix = matrix.astype(float)
            matrix.sum_duplicates()
        return matrix

    def to_matrix(self, indices: Sequence[int]) -> Matrix:
        """Return numeric columns as a matrix. It may share memory with the user's table, so never write to it."""
        if isinstance(self._data, SparseRecords):
            return self._data.to_matrix(indices)
        if isinstance(self._data, GenotypeTable):
            return self._data.read_block(np.asarray(indices, np.intp))
        is_whole_table = len(indices) == len(self.names) and list(indices) == list(range(len(self.names)))
        if isinstance(self._data, pd.DataFrame):
            is_run = len(indices) > 0 and list(indices) == list(range(indices[0], indices[0] + len(indices)))
            selection = slice(indices[0], indices[-1] + 1) if is_run else list(indices)  # a slice is not copied
            return (self._data if is_whole_table else self._data.iloc[:, selection]).to_numpy(dtype=float)
        block = self._data if is_whole_table else self._data[:, list(indices)]
        if not isinstance(block, np.ndarray) or block.dtype != float:
            require_dense_memory(*block.shape)
        return np.asarray(block if isinstance(block, np.ndarray) else block.toarray(), dtype=float)


def _is_zero_filled(dtype: object) -> bool:
    return (
        isinstance(dtype, pd.SparseDtype)
        and dtype.kind in "fiub"
        and pd.notna(dtype.fill_value)
        and not dtype.fill_value
    )


@lru_cache(maxsize=8)
def _build_default_names(width: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(width))


def _join_columns(columns: dict[object, ArrayLike]) -> pd.DataFrame:
    if all(np.ndim(column) == 0 for column in columns.values()):
        return pd.DataFrame([columns])
    table = pd.DataFrame({name: normalize_column(column) for name, column in columns.items()})
    if entries := [f"{name}={code}" for name, column in columns.items() for code in get_declared_codes(column)]:
        table.attrs[ATTRS_KEY] = entries
    return table


def _convert_table(X: TableLike) -> TableLike:
    """Return `X` as a data frame, a two-dimensional array, a CSR matrix, `SparseRecords` or a `GenotypeTable`."""
    if isinstance(X, pd.DataFrame | SparseRecords | GenotypeTable) or (type(X) is np.ndarray and X.ndim == 2):
        return X
    if isinstance(X, ParquetTable):
        return X.to_pandas()
    if isinstance(X, pd.Series):
        is_one_row = not isinstance(X.name, str) and X.index.inferred_type == "string"
        return X.to_frame().T.infer_objects() if is_one_row else X.to_frame()
    if hasattr(X, "toarray"):  # before the test for dict, of which the DOK format is a subclass
        return X.tocsr()
    if isinstance(X, dict):
        return _join_columns(X)
    if isinstance(X, list | tuple):
        return pd.DataFrame(X)
    if isinstance(X, np.ma.MaskedArray):
        return _convert_table(np.where(np.ma.getmaskarray(X), np.nan, X.data))
    if (table := convert_to_pandas(X)) is not None:
        return table
    array = np.asarray(X)
    if array.dtype.names:
        return pd.DataFrame(array)
    if array.ndim != 2:
        raise InputError(
            f"X must be a table of rows by covariates, but has shape {array.shape}. Reshape your data with X[:, None] "
            "for one covariate, or X[None] for one row."
        )
    return array
