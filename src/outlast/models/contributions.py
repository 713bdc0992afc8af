"""What all explanations share: the quadrature along a path from a reference patient, and the resulting tables."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
lazy from scipy import sparse

from outlast.io.input_types import TableLike
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.memory import require_dense_memory
from outlast.numerics.sparse_matrix import SparseMatrix

LISTED_COVARIATES = 10  # for each row, where codes are too many for a column each


def build_quadrature(node_count: int) -> tuple[Vector, Vector]:
    """Return the nodes and weights of the Gauss-Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return (nodes + 1) / 2, weights / 2


def spread_remainder(contributions: Matrix | sparse.csr_array, totals: Vector) -> Matrix | sparse.csr_array:
    """Return `contributions` with row sums of `totals`. Each entry moves in proportion to its size, so zeros stay."""
    sizes = abs(contributions)
    total_sizes = sizes.sum(axis=1)
    rates = np.divide(totals - contributions.sum(axis=1), total_sizes, out=np.zeros(len(totals)), where=total_sizes > 0)
    return contributions + sizes * rates[:, None]


def build_explanation(
    contributions: Matrix | SparseMatrix | sparse.csr_array,
    names: Sequence[str],
    X: TableLike,
    constant: float,
    quantity: str,
) -> pd.DataFrame:
    """Return the result of `explain_prediction(X)`, whose rows sum to `quantity` less `constant`."""
    if isinstance(contributions, np.ndarray):
        table = pd.DataFrame(contributions + 0.0, columns=list(names), copy=False)  # the addition turns -0.0 into 0.0
    elif isinstance(contributions, SparseMatrix):
        table = pd.DataFrame(dict(enumerate(_iterate_sparse_columns(contributions)))).set_axis(list(names), axis=1)
    else:
        table = pd.DataFrame.sparse.from_spmatrix(contributions, columns=list(names))
    if isinstance(X, pd.DataFrame):
        table.index = X.index
    table.attrs.update(constant=float(constant), quantity=quantity)
    return table


def _iterate_sparse_columns(matrix: SparseMatrix) -> Iterator[pd.arrays.SparseArray]:
    """Yield each column, with the contribution of an absent code as the fill value. All rows have the same offsets."""
    offsets = matrix.offsets.T @ matrix.loadings[:1].toarray()[0]
    for (_, column), offset in zip(pd.DataFrame.sparse.from_spmatrix(matrix.stored).items(), offsets, strict=True):
        yield column.array - offset


def tabulate_explanation(explanation: pd.DataFrame, lists_largest: bool = True) -> pd.DataFrame:
    """Return `constant` and a column for each covariate or, if `explanation` is sparse, each row's largest entries."""
    if lists_largest and explanation.shape[1] and isinstance(explanation.dtypes.iloc[0], pd.SparseDtype):
        table = _tabulate_largest(sparse.csr_array(explanation.sparse.to_coo()), list(explanation.columns))
    else:
        require_dense_memory(*explanation.shape)
        table = pd.DataFrame(
            explanation.to_numpy(float), columns=[f"contribution_{name}" for name in explanation.columns]
        )
    table.insert(0, "constant", explanation.attrs["constant"])
    return table


def _tabulate_largest(contributions: sparse.csr_array, names: Sequence[str]) -> pd.DataFrame:
    """Return `covariate_K` and `contribution_K` by decreasing size, and the sum of the rest, `contribution_other`."""
    row_count = contributions.shape[0]
    rows = np.repeat(np.arange(row_count), np.diff(contributions.indptr))
    order = np.lexsort((-np.abs(contributions.data), rows))
    ranks = np.arange(len(rows)) - contributions.indptr[rows]
    values, labels = contributions.data[order], np.array(names, dtype=object)[contributions.indices[order]]
    table = {}
    for rank in range(LISTED_COVARIATES):
        is_selected = ranks == rank
        table[f"covariate_{rank + 1}"] = pd.Series(labels[is_selected], rows[is_selected])
        table[f"contribution_{rank + 1}"] = np.bincount(rows, values * is_selected, row_count)
    table["contribution_other"] = np.bincount(rows, values * (ranks >= LISTED_COVARIATES), row_count)
    return pd.DataFrame(table, pd.RangeIndex(row_count))
