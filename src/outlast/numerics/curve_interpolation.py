"""Interpolate exp(f(t)) for many piecewise cubic curves f at once, so that sums over curves and times separate.

The curves are combinations of one basis. Each interval between its breakpoints is cut into equal pieces, and on each
piece exp(f) is interpolated at 16 Chebyshev nodes. With f = c0 + c1 T1 + c2 T2 + c3 T3 on a piece, the bound from the
Bernstein ellipse of parameter 8 gives a relative error below 1e-10 if

    5.07 |c1| + 33.01 |c2| + 257.01 |c3| <= 8.7.

The number of pieces is chosen to meet that for every curve, so it depends on the curves' steepness and not on their
number or on the number of times.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector, compiled

NODE_COUNT = 16
_NODES = chebyshev.chebpts1(NODE_COUNT)
_CUBIC_NODES = chebyshev.chebpts1(4)
_ERROR_WEIGHTS = np.array([5.07, 33.01, 257.01]) / 8.7
_PIECE_COUNTS = np.unique(np.round(2 ** np.arange(0, 40, 0.5)))  # few, so that a rule is often reused


class InterpolationRule(NamedTuple):
    """exp(coef @ basis(times[k])) = weights[k] @ exp(coef @ node_basis[pieces[k]]). Every piece has a time."""

    pieces: Index
    weights: Matrix
    node_basis: Matrix


class CurveInterpolator:
    """Builds the rules for some `times`. `compute_basis` is cubic between consecutive `breakpoints`.

    Attributes:
        intervals: The interval between breakpoints of each of `times`.
    """

    def __init__(self, times: Vector, breakpoints: Vector, compute_basis: Callable[[Vector], Matrix]) -> None:
        low, high = times.min(), times.max()
        edges = np.r_[low, breakpoints[(breakpoints > low) & (breakpoints < high)], high if high > low else low + 1]
        self._starts, self._widths, self._compute_basis = edges[:-1], np.diff(edges), compute_basis
        self.intervals = np.searchsorted(edges[1:-1], times)
        self._shares = (times - self._starts[self.intervals]) / self._widths[self.intervals]
        values = self._evaluate_basis(self._starts, self._widths, _CUBIC_NODES)
        self._coefficients = np.ascontiguousarray(
            (np.linalg.inv(chebyshev.chebvander(_CUBIC_NODES, 3)) @ values)[:, 1:]
        )
        self._cached: tuple[Index, InterpolationRule] | None = None

    @property
    def interval_count(self) -> int:
        return len(self._starts)

    def count_pieces(self, coefs: Matrix, first: Index, last: Index) -> Index:
        """Return the pieces that each interval needs. Curve i is used in the intervals first[i] <= j < last[i]."""
        sizes = np.zeros((self.interval_count, 3))
        _find_largest_coefficients(coefs, first, last, self._coefficients, sizes)
        # These bound the derivatives, and a piece's coefficient of degree d falls as the d-th power of their number.
        bounds = sizes @ np.array([[1, 0, 0], [4, 1, 0], [9, 6, 1]]) * _ERROR_WEIGHTS
        errors = bounds @ _PIECE_COUNTS ** -np.arange(1, 4)[:, None]
        return _PIECE_COUNTS[np.count_nonzero(errors[:, :-1] > 1, axis=1)].astype(np.intp)

    def build_rule(self, piece_counts: Index) -> InterpolationRule:
        if self._cached is not None and np.array_equal(self._cached[0], piece_counts):
            return self._cached[1]
        counts = piece_counts[self.intervals]
        positions = self._shares * counts
        within = np.minimum(positions.astype(np.intp), counts - 1)
        codes = (piece_counts.cumsum() - piece_counts)[self.intervals] + within
        _, first_times, pieces = np.unique(codes, return_index=True, return_inverse=True)
        intervals = self.intervals[first_times]
        widths = self._widths[intervals] / piece_counts[intervals]
        node_basis = self._evaluate_basis(self._starts[intervals] + within[first_times] * widths, widths, _NODES)
        polynomials = np.empty((len(positions), NODE_COUNT))
        _fill_chebyshev(2 * (positions - within) - 1, polynomials)
        weights = linalg.matmul(polynomials, np.linalg.inv(chebyshev.chebvander(_NODES, NODE_COUNT - 1)))
        rule = InterpolationRule(pieces, weights, np.ascontiguousarray(node_basis.swapaxes(1, 2)))
        self._cached = piece_counts, rule
        return rule

    def _evaluate_basis(self, starts: Vector, widths: Vector, nodes: Vector) -> Matrix:
        """Return intervals by `nodes` by basis functions. `nodes` are on the scale from -1 to 1."""
        times = starts[:, None] + widths[:, None] * (nodes + 1) / 2
        return self._compute_basis(times.ravel()).reshape(*times.shape, -1)


@compiled
def _find_largest_coefficients(
    coefs: Matrix, first: Index, last: Index, chebyshev_basis: Matrix, sizes: Matrix
) -> None:
    for i in range(len(coefs)):
        for interval in range(first[i], last[i]):
            linear = quadratic = cubic = 0.0
            for k in range(coefs.shape[1]):
                linear += coefs[i, k] * chebyshev_basis[interval, 0, k]
                quadratic += coefs[i, k] * chebyshev_basis[interval, 1, k]
                cubic += coefs[i, k] * chebyshev_basis[interval, 2, k]
            sizes[interval, 0] = max(sizes[interval, 0], abs(linear))
            sizes[interval, 1] = max(sizes[interval, 1], abs(quadratic))
            sizes[interval, 2] = max(sizes[interval, 2], abs(cubic))


@compiled
def _fill_chebyshev(x: Vector, polynomials: Matrix) -> None:
    for i in range(len(x)):
        previous, current = x[i], 1.0
        for degree in range(NODE_COUNT):
            polynomials[i, degree] = current
            previous, current = current, 2 * x[i] * current - previous
