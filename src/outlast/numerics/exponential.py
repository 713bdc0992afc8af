"""An exponential and a logarithm that the compiler can vectorise.

The C library's functions are scalar, as NumPy's are without AVX-512, and they dominate the cost of a likelihood or a
table of survival curves. These are several times faster, with the error of rounding the argument.
"""

import math

import numpy as np

from outlast.numerics.arrays import Index, Matrix, compiled
from outlast.numerics.parallel import map_row_blocks

_LOG_2 = math.log(2)
_MAX_EXPONENT = 708.0  # beyond this magnitude, exp returns zero or infinity
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / n for n in range(21, 0, -2))
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))


@compiled
def exp(x: float) -> float:
    """Return e^x, as 2^k times the Taylor series of the remainder x - k log(2)."""
    k = np.rint(x * (1 / _LOG_2)) if abs(x) <= _MAX_EXPONENT else 0.0
    remainder = x - k * _LOG_2
    total = 0.0
    for term in _EXP_SERIES:
        total = total * remainder + term
    total *= np.int64((np.int32(k) + 1023) << 52).view(np.float64)
    return 0.0 if x < -_MAX_EXPONENT else np.inf if x > _MAX_EXPONENT else total


@compiled
def log1p(x: float) -> float:
    """Return log(1 + x) for finite x >= 0, as k log(2) + 2 atanh((m - 1) / (m + 1)), where 1 + x = 2^k m."""
    bits = np.float64(1 + x).view(np.int64)
    k = np.int32((bits - _ROOT_HALF_BITS) >> 52)
    excess = x if k == 0 else np.int64(bits - (np.int64(k) << 52)).view(np.float64) - 1
    ratio = excess / (2 + excess)
    total = 0.0
    for term in _ATANH_SERIES:
        total = total * ratio * ratio + term
    return k * _LOG_2 + ratio * total


def fill_survival(table: Matrix, rows: Index, risk: Matrix, baselines: Matrix, complement: bool = False) -> None:
    """Set table[rows] to exp(-risk[rows] @ baselines) or, with `complement`, to one minus that."""
    risk, baselines = np.ascontiguousarray(risk), np.ascontiguousarray(baselines)
    map_row_blocks(lambda block: _fill_rows(table, rows[block], risk, baselines, complement), len(rows), table.shape[1])


@compiled
def _fill_rows(table: Matrix, rows: Index, risk: Matrix, baselines: Matrix, complement: bool) -> None:
    for i in rows:
        row = table[i]
        for t in range(len(row)):
            row[t] = -risk[i, 0] * baselines[0, t]
        for k in range(1, len(baselines)):
            for t in range(len(row)):
                row[t] -= risk[i, k] * baselines[k, t]
        for t in range(len(row)):
            row[t] = 1 - exp(row[t]) if complement else exp(row[t])
