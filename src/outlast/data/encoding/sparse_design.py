"""Decide whether a design is stored sparse, and build it so."""

import math
from collections.abc import Iterator

import numpy as np
lazy from scipy import sparse

from outlast.data.encoding.encoder import Encoder
from outlast.data.encoding.sparse_values import SparseValues
from outlast.data.encoding.terms import Term
from outlast.data.encoding.variables import count_missing, fill_lazily
from outlast.numerics.arrays import CompressedMatrix, Index, Matrix, Vector
from outlast.numerics.memory import require_memory

MIN_SPARSE_CELLS = 2_000_000
MIN_SPARSE_WIDTH = 100  # unless the dense design has over `MAX_NARROW_CELLS`
MAX_NARROW_CELLS = 100_000_000
MAX_DENSITY = 0.2
_BLOCK_CELLS = 4_000_000
_BYTES_PER_ENTRY = 40  # at the peak of building and centring


def is_sparse_design(encoder: Encoder, values: Matrix | SparseValues) -> bool:
    """Return whether the design is large and mostly zero, as that of a sparse table or of many levels is."""
    width = len(encoder.column_names)
    cell_count = len(values) * width
    if cell_count < MIN_SPARSE_CELLS or (width < MIN_SPARSE_WIDTH and cell_count <= MAX_NARROW_CELLS):
        return False
    if not isinstance(values, SparseValues) and (encoder.is_identity or not isinstance(values, np.ndarray)):
        return False
    return estimate_entry_count(encoder, values) <= MAX_DENSITY * cell_count


def estimate_entry_count(encoder: Encoder, values: Matrix | SparseValues) -> int:
    """Return an upper bound on the entries that `build_sparse_design` stores."""
    row_count, missing_counts = len(values), count_missing(values).counts
    counts = np.full(values.shape[1], row_count)
    total = 0
    if isinstance(values, SparseValues):
        counts[values.sparse_variables], total = 0, values.entries.nnz
    for j, _ in encoder.fill_values:
        counts[j] -= missing_counts[j]
        total += min(missing_counts[j], counts[j])
        missing_counts[j] = 0
    for index, term in encoder.computed_terms.items():
        numbers = [factor for factor in term.factors if factor.get_levels(encoder.variables) is None]
        total += row_count * math.prod(len(factor.get_labels(encoder.variables)) for factor in numbers)
        total += missing_counts[term.sources].sum() * (encoder.term_bounds[index + 1] - encoder.term_bounds[index])
    return int(total + counts[encoder.plain_variables[encoder.plain_variables >= 0]].sum())


def build_sparse_design(encoder: Encoder, values: Matrix | SparseValues) -> tuple[CompressedMatrix, Vector]:
    """Return a CSR array and a row `shift` whose sum is `encoder.build_design(values)`.

    The array may be `values.entries` itself. The shift makes a variable that is mostly missing and filled sparse too.
    """
    width = len(encoder.column_names)
    shift = np.zeros(width)
    if isinstance(values, SparseValues) and encoder.is_identity and not len(values.dense_variables):
        return values.entries, shift
    byte_count = _BYTES_PER_ENTRY * estimate_entry_count(encoder, values)
    require_memory(byte_count, f"A sparse design of {len(values):,} rows by {width:,} columns", "use fewer rows")
    terms = np.flatnonzero(encoder.plain_variables >= 0)
    variables, columns = encoder.plain_variables[terms], encoder.term_bounds[terms]
    is_stored, blocks, block_columns = np.zeros(len(terms), dtype=bool), [], []
    if isinstance(values, SparseValues):
        is_stored = values.positions[variables] >= 0
        positions = values.positions[variables[is_stored]]
        is_whole = np.array_equal(positions, np.arange(values.entries.shape[1]))
        blocks.append(values.entries if is_whole else values.entries[:, positions])
        block_columns.append(columns[is_stored])
    computed = list(_iterate_computed_blocks(encoder, values, variables[~is_stored], columns[~is_stored], shift))
    if computed:
        blocks.append(sparse.hstack([block for _, block in computed], "csc").tocsr())
        block_columns += [start + np.arange(block.shape[1]) for start, block in computed]
    design = sparse.hstack(blocks, "csr", float)
    design.indices = np.concatenate(block_columns).astype(design.indices.dtype)[design.indices]
    design.has_sorted_indices = False
    design.sort_indices()
    return design, shift


def _iterate_computed_blocks(
    encoder: Encoder, values: Matrix | SparseValues, variables: Index, columns: Index, shift: Vector
) -> Iterator[tuple[int, CompressedMatrix]]:
    """Yield the first design column and the CSC array of each dense plain variable, computed term and indicator."""
    filled, fill_values = fill_lazily(values, encoder.fill_values), dict(encoder.fill_values)
    for variable, column in zip(variables.tolist(), columns.tolist(), strict=True):
        shift[column] = fill_values.get(variable, 0.0)
        yield column, _compress_column(filled[:, variable] - shift[column])
    for index, term in encoder.computed_terms.items():
        start, stop = encoder.term_bounds[index : index + 2]
        yield start, _build_term(encoder, values, term, stop - start)
    for column, variable in enumerate(fill_values, len(shift) - len(fill_values)):
        is_missing = np.isnan(values[:, variable])
        shift[column] = is_missing.mean() > 0.5
        yield column, _compress_column(is_missing - shift[column])


def _compress_column(column: Vector) -> CompressedMatrix:
    rows = np.flatnonzero(column).astype(np.int32)
    return sparse.csc_array((column[rows], rows, np.array([0, len(rows)], np.int32)), (len(column), 1))


def _build_term(encoder: Encoder, values: Matrix | SparseValues, term: Term, width: int) -> CompressedMatrix:
    factor = term.factors[0]
    if len(term.factors) == 1 and not factor.logical and (levels := factor.get_levels(encoder.variables)) is not None:
        codes = fill_lazily(values, encoder.fill_values)[:, factor.sources[0]] - (len(levels) - width)
        rows, missing_rows = np.flatnonzero(codes >= 0), np.flatnonzero(np.isnan(codes))
        data = np.r_[np.ones(len(rows)), np.full(len(missing_rows) * width, np.nan)]
        columns = np.r_[codes[rows].astype(np.int32), np.tile(np.arange(width, dtype=np.int32), len(missing_rows))]
        rows = np.r_[rows, missing_rows.repeat(width)].astype(np.int32)
        return sparse.csc_array((data, (rows, columns)), (len(values), width))
    blocks, is_undefined, block_size = [], [], max(_BLOCK_CELLS // max(width, values.shape[1] // 100), 1)
    for start in range(0, len(values), block_size):
        filled = fill_lazily(values[start : start + block_size], encoder.fill_values)
        block = term.build_columns(filled, encoder.variables)
        is_undefined.append(term.find_undefined_rows(filled, block))
        blocks.append(sparse.csr_array(block))
    term.reject_undefined_rows(np.concatenate(is_undefined))
    return sparse.vstack(blocks, "csr").tocsc()
