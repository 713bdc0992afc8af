"""Columns that hold one value or none, such as a flag that is 1 or empty. Their presence is the covariate."""

from collections.abc import Sequence

import numpy as np

from outlast.data.encoding.sparse_values import SparseValues
from outlast.data.encoding.variables import Variable
from outlast.numerics.arrays import Matrix, Vector

ABSENT_LEVEL = "(absent)"
_MIN_ROW_COUNT = 2  # both with and without the value
_NEGATIVE_LEVELS = frozenset({"0", "false", "n", "no"})


def is_presence_column(column: Vector, variable: Variable) -> bool:
    """Whether `column` is a flag. One that is only ever 0 or "no" is instead a constant with missing values."""
    observed = column[~np.isnan(column)]
    if min(len(observed), len(column) - len(observed)) < _MIN_ROW_COUNT or observed.min() < observed.max():
        return False
    if variable.levels is None:
        return bool(observed[0] != 0)
    return len(variable.levels) == 1 and variable.levels[0].lower() not in _NEGATIVE_LEVELS


def encode_presence_columns(
    variables: Sequence[Variable], values: Matrix, indices: Sequence[int]
) -> tuple[tuple[Variable, ...], Matrix]:
    """Replace NaN by 0 in the columns at `indices`. For a category, 0 is the new reference level ABSENT_LEVEL."""
    if indices and isinstance(values, np.ndarray | SparseValues):
        values = values.copy()  # it may share memory with the user's table
    encoded = list(variables)
    for j in indices:
        if (levels := variables[j].levels) is None:
            values[:, j] = np.nan_to_num(values[:, j])
        else:
            values[:, j] = 1.0 * ~np.isnan(values[:, j])
            encoded[j] = variables[j]._replace(levels=(ABSENT_LEVEL, *levels))
    return tuple(encoded), values
