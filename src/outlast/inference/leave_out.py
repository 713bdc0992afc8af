"""Approximate leave-one-out predictors, without refitting.

One Newton step away from row i gives h = xi + g q / (s - c q / s), with g and c the row's gradient and curvature and
q = x' H^-1 x. Since the family's nuisance parameters adapt too, x is centred with c as weights, and s is the other
rows' share in that centre. For a group of rows, q becomes a matrix.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from outlast.families import CoxPoint, Family, OrdinalFamily, Point
from outlast.families.ordinal import OrdinalPoint
from outlast.families.parametric import ParametricFamily
from outlast.families.penalties import PenalisedLoss
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.solvers import Minimum
from outlast.numerics.sparse_matrix import SparseMatrix, split_long_rows

MIN_DENOMINATOR = 1e-3  # it is zero for a row that alone determines a coefficient
# Above this variance of the predictor, the risk sets or classes lie far apart, so one centre no longer suits all rows.
MIN_DETRENDED_VARIANCE = 9.0
MAX_LEFT_OUT_MOVE = 4.0  # unless the upper quartile of the moves is above a quarter of that


class RowDerivatives(NamedTuple):
    """Each row's predictor, the loss's derivatives in it, and the row's share in the centre."""

    eta: Vector
    gradient: Vector
    curvature: Vector
    centre_shares: Vector


def compute_leave_out_predictor(
    objective: PenalisedLoss, minimum: Minimum, groups: Index | None, frequencies: Vector | None = None
) -> Vector:
    """Return each row's predictor from a fit without its group, or without one of its `frequencies` patients."""
    family, point = objective.family, minimum.point
    gradient, curvature = objective.compute_row_gradient(point), objective.compute_row_curvature(point)
    centred = family.centre_columns(objective.X, curvature)
    is_detrended = isinstance(centred, np.ndarray | SparseMatrix) and _has_large_variance(point.eta, curvature)
    if is_detrended and (trends := _compute_trends(family, point)) is not None:
        centred = _remove_trends(centred, family.centre_columns(trends, curvature), curvature)
    rows = RowDerivatives(point.eta, gradient, curvature, family.compute_centring_weights(curvature))
    return clip_left_out(compute_left_out(centred, minimum.cholesky_factor, rows, groups, frequencies), point.eta)


def compute_left_out(
    centred: Matrix, factor: Matrix, derivatives: RowDerivatives, groups: Index | None, frequencies: Vector | None
) -> Vector:
    """Return the unclipped left-out predictor, from the Hessian's Cholesky `factor`. `centred` is overwritten."""
    eta, gradient, curvature, centre_shares = derivatives
    if groups is not None:
        return eta + _compute_group_moves(centred, factor, gradient, curvature, groups)
    leverage = linalg.compute_leverages(centred, factor)
    fraction = 1.0 if frequencies is None else 1 / frequencies
    other_shares = np.maximum(1 - fraction * centre_shares, MIN_DENOMINATOR)
    denominator = other_shares - fraction * curvature / other_shares * leverage
    return eta + fraction * gradient * leverage / np.maximum(denominator, MIN_DENOMINATOR)


def _has_large_variance(eta: Vector, curvature: Vector) -> bool:
    shares = curvature / max(float(curvature.sum()), 1e-300)
    return linalg.dot(shares, (eta - linalg.dot(shares, eta)) ** 2) > MIN_DETRENDED_VARIANCE


def _compute_trends(family: Family, point: Point) -> Matrix | None:
    """Return columns, besides a constant, whose effect a baseline hazard or several thresholds can absorb."""
    if isinstance(point, CoxPoint):
        return np.log(np.maximum(point.curvature / point.risk, 1e-300))[:, None]
    if isinstance(family, ParametricFamily) and not family.baseline.has_fixed_slope:
        return family.log_times[:, None]
    if isinstance(family, OrdinalFamily) and isinstance(point, OrdinalPoint) and len(point.intercepts) > 1:
        cross_derivatives = family.compute_cross_derivatives(point)[:, 1:]
        return np.clip(cross_derivatives / np.maximum(point.curvature, 1e-300)[:, None], -2, 2)
    return None


def _remove_trends(centred: Matrix, trends: Matrix, curvature: Vector) -> Matrix:
    """Return `centred` less its regression on the centred `trends`, with `curvature` as weights."""
    weighted = np.ascontiguousarray(trends.T * curvature)
    slopes = np.linalg.lstsq(linalg.matmul(weighted, trends), linalg.matmul(weighted, centred), rcond=1e-10)[0]
    if isinstance(centred, SparseMatrix):
        return centred.subtract_product(trends, slopes)
    return centred - linalg.matmul(trends, slopes)


def clip_left_out(left_out: Matrix, fitted: Matrix) -> Matrix:
    """Bound each row's move. That of an outlier, or of a level's only event, could dominate a fit to the result."""
    moves = left_out - fitted
    if np.abs(moves).max() <= MAX_LEFT_OUT_MOVE:
        return left_out
    bound = max(MAX_LEFT_OUT_MOVE, 4 * float(np.quantile(np.abs(moves), 0.75)))
    return fitted + np.clip(moves, -bound, bound)


def iterate_group_rows(groups: Index, width: int) -> Iterator[Index]:
    """Yield the rows of equally large groups, as groups by rows, in batches whose `width` columns can be dense."""
    sizes = np.bincount(groups)[groups]
    order = np.lexsort((groups, sizes))
    for size in np.unique(sizes):
        rows = order[sizes[order] == size].reshape(-1, size)
        yield from (rows[batch] for batch in split_long_rows(len(rows), size * width))


def _compute_group_moves(centred: Matrix, factor: Matrix, gradient: Vector, curvature: Vector, groups: Index) -> Vector:
    """Return the change in each row's predictor without its group. Groups of one size are solved as a batch."""
    width, moves = centred.shape[1], np.empty(len(groups))
    is_sparse = isinstance(centred, SparseMatrix)
    inverse, whitened = (
        (linalg.invert_cholesky(factor), centred) if is_sparse else (None, linalg.whiten_rows(centred, factor))
    )
    for rows in iterate_group_rows(groups, width):
        size, selected = rows.shape[1], whitened[rows.ravel()]
        blocks = responses = np.asarray(selected).reshape(*rows.shape, width)
        if inverse is not None:  # so that responses @ blocks.mT is x' H^-1 x, without a dense product
            responses = linalg.matmul(selected, inverse).reshape(blocks.shape)
        g, c = gradient[rows][:, :, None], (1 - MIN_DENOMINATOR) * curvature[rows][:, :, None]
        if size <= width:
            q = responses @ blocks.mT
            move = q @ np.linalg.solve(np.eye(size) - c * q, g)
        else:
            move = responses @ np.linalg.solve(np.eye(width) - blocks.mT @ (c * responses), blocks.mT @ g)
        moves[rows] = move[:, :, 0]
    return moves
