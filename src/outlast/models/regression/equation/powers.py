"""Rewrite a basis expansion in powers and truncated powers, which a reader can evaluate without B-splines.

A spline is its polynomial on one interval, plus a multiple of max(x - knot, 0)^degree for each knot to the right of
that interval, and of max(knot - x, 0)^degree for each to the left. A repeated knot needs lower powers too.
"""

import numpy as np
from numpy.polynomial import polynomial
from scipy.special import comb

from outlast.data.encoding import bases
from outlast.models.regression.equation.expressions import Expression, subtract_number
from outlast.numerics.arrays import Matrix, Vector

type Product = tuple[Expression, ...]
"""The empty product is the constant 1."""

# Starting from the first interval gives the familiar form. With skewed knots its terms are large and cancel.
MAX_CANCELLATION = 300.0


def expand_in_powers(basis: str, parameters: bases.Parameters, x: Expression) -> tuple[list[Product], Matrix]:
    """Return functions of `x`, and the matrix, as functions by columns, that combines them into the basis."""
    if basis in ("center", "scale"):
        return [(), (x,)], np.array([[-parameters[0]], [1.0]]) / parameters[1]
    degree = bases.count_columns(basis, parameters)
    if basis == "raw_poly":
        return [_write_power(x, 0.0, power) for power in range(1, degree + 1)], np.eye(degree)
    if basis == "poly":
        centre, spread = parameters[1:3]
        coefficients = _interpolate_piece(basis, parameters, degree, centre - 2 * spread, centre + 2 * spread, centre)
        return [_write_power(x, centre, power) for power in range(degree + 1)], coefficients
    piece_count = len(set(bases.get_breakpoints(basis, parameters))) + (1 if basis in bases.NATURAL_SPLINES else -1)
    candidates = [_expand_spline(basis, parameters, x, start) for start in range(piece_count)]
    products, matrix, _ = min(candidates, key=lambda candidate: max(candidate[2], MAX_CANCELLATION))
    return products, matrix


def _expand_spline(
    basis: str, parameters: bases.Parameters, x: Expression, start: int
) -> tuple[list[Product], Matrix, float]:
    """Expand about the piece with the index `start`. Also return the largest size of a term between the knots."""
    degree, is_natural = bases.SPLINE_DEGREES[basis], basis in bases.NATURAL_SPLINES
    knots, multiplicities = np.unique(bases.get_breakpoints(basis, parameters), return_counts=True)
    multiplicities[[0, -1]] = 1
    low, high = knots[0], knots[-1]
    edges = np.r_[2 * low - high, knots, 2 * high - low] if is_natural else knots
    if not is_natural:  # the outer pieces continue beyond the boundary knots
        multiplicities = multiplicities[1:-1]

    def get_degree(piece: int) -> int:
        return 1 if is_natural and piece in (0, len(edges) - 2) else degree

    def expand_piece(piece: int, origin: float) -> Matrix:
        coefficients = _interpolate_piece(basis, parameters, get_degree(piece), edges[piece], edges[piece + 1], origin)
        return np.pad(coefficients, ((0, degree - get_degree(piece)), (0, 0)))

    origin = 0.0 if get_degree(start) == 1 else edges[start]
    powers = range(get_degree(start) + 1)
    products = [_write_power(x, origin, power) for power in powers]
    rows = list(expand_piece(start, origin)[: len(powers)])
    sizes = [(high - low) ** power for power in powers]
    for piece, (knot, multiplicity) in enumerate(zip(edges[1:-1], multiplicities, strict=True), 1):
        jumps, is_right = expand_piece(piece, knot) - expand_piece(piece - 1, knot), piece > start
        for power in range(max(degree - multiplicity + 1, 0), degree + 1):
            products.append((_write_truncated_power(x, float(knot), power, is_right),))
            rows.append(jumps[power] if is_right else -((-1) ** power) * jumps[power])
            sizes.append((high - knot if is_right else knot - low) ** power)
    return products, np.array(rows), float(np.max(np.abs(rows).max(axis=1) * sizes))


def _interpolate_piece(
    basis: str, parameters: bases.Parameters, degree: int, low: float, high: float, origin: float
) -> Matrix:
    """Return the basis from `low` to `high` as coefficients of (x - origin)^k, with a row for each k."""
    nodes: Vector = np.polynomial.chebyshev.chebpts1(degree + 1)
    middle, radius, powers = (low + high) / 2, (high - low) / 2, np.arange(degree + 1)
    values = bases.expand_basis(basis, middle + radius * nodes, parameters)
    about_middle = np.linalg.solve(polynomial.polyvander(nodes, degree), values) / radius ** powers[:, None]
    return comb(powers, powers[:, None]) * (origin - middle) ** np.maximum(powers - powers[:, None], 0) @ about_middle


def _write_power(x: Expression, origin: float, power: int) -> Product:
    if power == 0:
        return ()
    base = x if origin == 0 else Expression(*(f"({part})" for part in subtract_number(x, origin)))
    return (_raise_to_power(base, power),)


def _write_truncated_power(x: Expression, knot: float, power: int, is_right: bool) -> Expression:
    if power == 0:
        test = ">=" if is_right else "<"
        return Expression(f"({x.code} {test} {knot!r})", f"[{x.text} {test} {knot:.7g}]")
    code, text = subtract_number(x, knot) if is_right else (f"{knot!r} - {x.code}", f"{knot:.7g} - {x.text}")
    return _raise_to_power(Expression(f"np.maximum({code}, 0)", f"max({text}, 0)"), power)


def _raise_to_power(base: Expression, power: int) -> Expression:
    return base if power == 1 else Expression(f"{base.code} ** {power}", f"{base.text}^{power}")
