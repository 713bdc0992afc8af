"""Type aliases for arrays, and the decorator for compiled kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

lazy from outlast.numerics.jit import compile_function

Vector = NDArray[Any]  # Vector and Matrix are float64, which NumPy's annotations do not preserve through arithmetic
Matrix = NDArray[Any]
Index = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]
type CompressedMatrix = Any  # a CSR or CSC array of SciPy
type RowSelection = Index | Mask | slice


def compiled[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile `function` with numba, cached on disk. Sums may be reordered; NaN and infinity follow IEEE 754."""
    return compile_function(function)


def are_integers(values: Vector) -> bool:
    """Return whether all `values` are integral."""
    return bool((values == values.round()).all())
