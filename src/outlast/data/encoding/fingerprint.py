"""A fingerprint that identifies the training rows, in any order and after rounding in a text file.

Totals of the outcome are not enough: two tables often have the same class counts. Each row gets an angle that mixes its
outcome with some of its covariates, and the fingerprint is the sum of the unit vectors at those angles. No row can be
recovered from it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outlast.data.encoding.encoder import Encoder
from outlast.data.encoding.frame import Frame
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Matrix

_MAX_VARIABLES = 6
_WEIGHTS = 1.5 + np.cos(np.arange(1, 2 * _MAX_VARIABLES))  # of the standardised columns; no two are in a simple ratio
_MAX_CELLS = 200_000  # a longer table uses fewer variables, so that a fit takes no longer
_TOLERANCE = 1e-3  # in units of sqrt(row_count), the typical distance between two independent samples


def compute_fingerprint(encoder: Encoder, frame: Frame, outcome_columns: Sequence[ArrayLike]) -> tuple[float, float]:
    """Return the fingerprint of the rows of `frame`, whose outcomes are the numeric `outcome_columns`."""
    variables = encoder.variables
    variable_count = min(_MAX_VARIABLES, max(_MAX_CELLS // max(frame.row_count, 1), 1))
    subset = replace(encoder, variables=variables[:: max(-(-len(variables) // variable_count), 1)], presence=())
    with columns.allow_unseen_levels():  # a level may occur only in rows that the fit left out
        values = subset.read_values(frame)
    deviations = _center_columns(np.array([*outcome_columns, *values.T], dtype=float))
    scale = math.sqrt(max(frame.row_count, 1))
    norms = np.sqrt(np.einsum("ij,ij->i", deviations, deviations))
    weights = _WEIGHTS[: len(norms)] * scale / np.where(norms > 0, norms, 1.0)
    angles = np.einsum("i,ij->j", weights, deviations).astype(np.float32)
    return float(np.cos(angles).sum(dtype=float)) / scale, float(np.sin(angles).sum(dtype=float)) / scale


def match_fingerprints(first: Sequence[float], second: Sequence[float]) -> bool:
    return bool(np.allclose(first, second, rtol=0, atol=_TOLERANCE))


def _center_columns(values: Matrix) -> Matrix:
    """Centre each row of a columns-by-rows array in place. A missing value, or a constant column, becomes zero."""
    values -= np.fmin.reduce(values, axis=1, keepdims=True, initial=np.inf)
    missing = np.isnan(values)
    values[missing] = 0.0
    values -= values.sum(axis=1, keepdims=True) / np.maximum((~missing).sum(axis=1, keepdims=True), 1)
    values[missing] = 0.0
    return values
