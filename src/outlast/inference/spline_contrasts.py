"""Restate the basis coefficients of splines as contrasts between values of their argument.

A basis coefficient means nothing alone. A row such as "age 70 vs 60" is the difference of the curve between two values,
and a term that interacts with the spline is stated at its reference value.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from outlast.data.encoding import Encoder, bases
from outlast.data.encoding.syntax import format_expression, parse_formula
from outlast.data.encoding.terms import Factor
from outlast.inference.fitted_columns import FittedColumns
from outlast.numerics.arrays import Matrix, Vector

MAX_CONTRASTS = 6  # for one spline
MIN_INTEGER_RANGE = 5  # beyond it, a variable whose extremes are integers is taken to be a count
MIN_RESOLUTION = 1e-6  # of the grid on which a transform is inverted. Further from zero, its steps are 0.2%


class SplinePoints(NamedTuple):
    """The `values` of `name` that are compared with `reference`, and the spline's basis at each.

    `name` is the spline's variable if `is_variable`, and otherwise its whole argument, such as "weight / height^2".
    """

    name: str
    is_variable: bool
    reference: float
    values: Vector
    reference_basis: Vector
    value_bases: Matrix


class ContrastRow(NamedTuple):
    """A combination of coefficients, with `weights` by column index, that takes the place of `column`."""

    column: int
    label: str
    weights: dict[int, float]


class _Column(NamedTuple):
    """A column as a product of basis columns, by spline, and of the labelled columns of other factors."""

    basis_columns: dict[Factor, int]
    other_labels: frozenset[str]
    period_suffix: str


def is_spline(factor: Factor) -> bool:
    """Return whether the factor is a spline or an orthogonal polynomial."""
    return factor.basis is not None and bool(bases.get_breakpoints(factor.basis, factor.parameters))


def list_splines(encoder: Encoder) -> list[Factor]:
    factors = (factor for term in encoder.formula or () for factor in term.factors if is_spline(factor))
    return list(dict.fromkeys(factor._replace(all_levels=False) for factor in factors))


def choose_points(encoder: Encoder, spline: Factor) -> SplinePoints:
    """Return round values near the inner knots and halfway to the boundaries. The reference is the middle one."""
    assert spline.basis is not None
    knots = np.unique(bases.get_breakpoints(spline.basis, spline.parameters))
    positions = np.arange(len(knots))
    middle, last = positions[-1] / 2, positions[-1]
    chosen = np.union1d(positions[1:-1], [0.5, last - 0.5] if last > 1 else [0.25, 0.75])
    if len(chosen := chosen[chosen != middle]) > MAX_CONTRASTS:
        chosen = np.linspace(0.5, last - 0.5, MAX_CONTRASTS)
    chosen = np.union1d(chosen, middle)
    points = np.interp(np.r_[0, chosen, last], positions, knots)

    def evaluate_argument(x: Vector) -> Vector:
        return spline.evaluate_argument(np.broadcast_to(x[:, None], (len(x), spline.sources[0] + 1)), encoder.variables)

    name, is_variable = encoder.variables[spline.sources[0]].name, spline.expression is None
    if (
        not is_variable
        and len(spline.sources) == 1
        and (inverted := _invert_function(evaluate_argument, points)) is not None
    ):
        points, is_variable = inverted, True
    if not is_variable:
        name = format_expression(parse_formula(spline.name, ()).terms[0][0].node.args[0])  # type: ignore[attr-defined]
    rounded = _round_inner_points(points)
    reference = rounded[chosen == middle]
    values = np.append(reference, np.setdiff1d(rounded, reference))
    basis = spline.expand_argument(evaluate_argument(values) if is_variable else values, encoder.variables)
    return SplinePoints(name, is_variable, float(values[0]), values[1:], basis[0], basis[1:])


def _invert_function(function: Callable[[Vector], Vector], targets: Vector) -> Vector | None:
    """Return where `function` takes each of `targets`, or None if it is not strictly monotone over them."""
    grid = MIN_RESOLUTION * np.sinh(np.arange(-20_000, 20_001) / 500)
    values = function(grid)
    # A function that is monotone only for positive arguments, as 1 / x is, has a pole at zero. x^2 has none.
    is_used = np.isfinite(values) & ((grid > 0) | np.isfinite(values[len(grid) // 2]))
    grid, values = grid[is_used], values[is_used]
    if len(values) < 2 or not (sign := np.sign(values[-1] - values[0])) or (sign * np.diff(values) < 0).any():
        return None
    inverted = np.interp(sign * targets, sign * values, grid)
    is_exact = np.abs(function(inverted) - targets) <= 1e-3 * np.ptp(targets)
    return inverted if is_exact[1:-1].all() else None  # an end can be at the edge of the function's domain


def _round_inner_points(points: Vector) -> Vector:
    """Round all but the two ends, by under a quarter of the gap to a neighbour, or to integers for a count."""
    gaps = np.abs(np.diff(points))
    digits = -np.floor(np.log10(np.minimum(gaps[:-1], gaps[1:]) / 2))
    if np.ptp(points) > MIN_INTEGER_RANGE and np.allclose(
        points[[0, -1]], points[[0, -1]].round(), rtol=1e-5, atol=5e-3
    ):
        digits = np.minimum(digits, 0)
    return np.array([round(x, int(count)) + 0.0 for x, count in zip(points[1:-1].tolist(), digits, strict=True)])


def iterate_contrast_rows(columns: FittedColumns) -> Iterator[ContrastRow]:
    """Yield the rows that replace each basis column, and each column that interacts with a spline."""
    encoder = columns.encoder
    points = {spline: choose_points(encoder, spline) for spline in list_splines(encoder)}
    groups: dict[tuple[frozenset[str], str], dict[int, _Column]] = {}
    for index, column in enumerate(_describe_columns(columns) if points else ()):
        groups.setdefault((column.other_labels, column.period_suffix), {})[index] = column
    for group in groups.values():
        first_indices = {tuple(column.basis_columns): index for index, column in reversed(group.items())}
        for splines, index in first_indices.items():
            members = {
                i: column.basis_columns for i, column in group.items() if column.basis_columns.keys() >= {*splines}
            }
            held = dict.fromkeys(spline for member in members.values() for spline in member if spline not in splines)
            if not (splines or held):
                continue
            conditions = ", ".join(f"{points[spline].name} {points[spline].reference:.12g}" for spline in held)
            for choice in product(*(range(len(points[spline].values)) for spline in splines)):
                rows, label = {spline: points[spline].reference_basis for spline in held}, columns.names[index]
                for spline, position in zip(splines, choice, strict=True):
                    name, _, reference, values, reference_basis, value_bases = points[spline]
                    rows[spline] = value_bases[position] - reference_basis
                    contrast = f"{name} {values[position]:.12g} vs {reference:.12g}"
                    label = label.replace(spline.get_labels(encoder.variables)[0], contrast, 1)
                weights = {i: math.prod(rows[s][k] for s, k in member.items()) for i, member in members.items()}
                yield ContrastRow(index, f"{label} at {conditions}" if held else label, weights)


def _describe_columns(columns: FittedColumns) -> Iterator[_Column]:
    """Yield a description of each of `columns.names`."""
    encoder, design_columns = columns.encoder, []
    for term in encoder.terms:
        factors = [factor._replace(all_levels=False) if is_spline(factor) else factor for factor in term.factors]
        choices = [list(enumerate(factor.get_labels(encoder.variables))) for factor in reversed(factors)]
        for choice in product(*choices):
            pairs = list(zip(factors, reversed(choice), strict=True))
            basis_columns = {factor: position for factor, (position, _) in pairs if is_spline(factor)}
            design_columns.append((basis_columns, frozenset(label for f, (_, label) in pairs if not is_spline(f))))
    design_columns += [({}, frozenset([name])) for name in encoder.column_names[len(design_columns) :]]
    sources = range(len(design_columns)) if columns.periods is None else columns.periods.source.tolist()
    for name, source in zip(columns.names, sources, strict=True):
        yield _Column(*design_columns[source], name.removeprefix(encoder.column_names[source]))
