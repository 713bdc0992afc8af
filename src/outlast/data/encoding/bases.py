"""Basis expansions of a numeric column. Each has a few fitted parameters, and equals R's function of its name.

`s` spans the same curves as mgcv's `s(x, bs="cr")`. Its first column is a straight line, and the others are the
components of `decompose_roughness`, which a regression penalises.
"""

from collections.abc import Mapping

import numpy as np
lazy from scipy.interpolate import BSpline

from outlast.data.encoding.natural_splines import decompose_roughness, interpolate_knot_values
from outlast.errors import InputError, check_integer, check_number
from outlast.numerics.arrays import Matrix, Vector

# The arguments that each basis takes after its column, in R's order.
ARGUMENTS = frozendict(
    ns=("df", "knots", "intercept", "Boundary.knots"), bs=("df", "knots", "degree", "intercept", "Boundary.knots"),
    poly=("degree", "raw"), center=(), scale=("center", "scale"), s=("k", "df"),
)  # fmt: skip
# The stored name of each spline, and its degree. Its parameters are its knots, with the boundary knots first and last.
SPLINE_DEGREES = frozendict(bs1=1, bs2=2, bs=3, bs4=4, bs5=5, ns=3, s=3)
PENALISED = "s"  # its knots follow one more parameter: its fixed degrees of freedom, or 0
NATURAL_SPLINES = ("ns", PENALISED)
_PENALISED_KNOT_COUNT = 10
_MAX_COLUMNS = 50

type Parameters = tuple[float, ...]


def fit_basis(basis: str, x: Vector, options: Mapping[str, object], term: str) -> tuple[str, Parameters]:
    """Return the stored name and the parameters of `basis`, fitted to the finite values `x`. Errors name `term`."""
    if len(np.unique(x)) < 2:
        raise InputError(f"{term!r} needs a column that varies; remove the term.")
    if basis in ("center", "scale"):
        return basis, _fit_scaling(x, options.get("center", True), options.get("scale", basis == "scale"), term)
    if basis == "poly":
        degree = _check_size(options.get("degree", 2), 1, term)
        return ("raw_poly", (float(degree),)) if options.get("raw") else (basis, _fit_polynomials(x, degree, term))
    if basis == PENALISED:
        return basis, _fit_penalised_spline(x, options, term)
    if options.get("intercept"):
        raise InputError(f"{term!r} cannot take intercept=TRUE; the model's intercept or baseline has that role.")
    if basis == "ns":
        return basis, _fit_knots(x, _check_size(options.get("df", 3), 1, term) - 1, options, term)
    degree = check_integer(f"The degree of {term!r}", options.get("degree", 3), 1, 5)
    df = _check_size(options.get("df", degree if "degree" in options else 4), degree, term)
    return "bs" if degree == 3 else f"bs{degree}", _fit_knots(x, df - degree, options, term)


def count_columns(basis: str, parameters: Parameters) -> int:
    if basis in NATURAL_SPLINES:
        return len(get_breakpoints(basis, parameters)) - 1
    if basis in SPLINE_DEGREES:
        return len(parameters) + SPLINE_DEGREES[basis] - 2
    if basis == "raw_poly":
        return min(int(parameters[0]), _MAX_COLUMNS)
    return len(parameters) // 2 if basis == "poly" else 1


def get_breakpoints(basis: str, parameters: Parameters) -> Parameters:
    """Return a spline's knots, or the mean of a polynomial's argument and 1.5 standard deviations to each side.

    The other bases have none, since their coefficients can be read as they are.
    """
    if basis == "poly":  # the first step of the recurrence centres the argument and divides by its standard deviation
        return tuple(parameters[1] + distance * parameters[2] for distance in (-1.5, 0.0, 1.5))
    if basis == PENALISED:
        return parameters[1:]
    return parameters if basis in SPLINE_DEGREES else ()


def get_fixed_df(parameters: Parameters) -> float:
    """Return the effective degrees of freedom of a penalised spline, or 0 if the data are to choose them."""
    return parameters[0]


def expand_basis(basis: str, x: Vector, parameters: Parameters) -> Matrix:
    if basis in ("center", "scale"):
        return ((x - parameters[0]) / parameters[1])[:, None]
    if basis == "poly":
        return _evaluate_polynomials(x, parameters)
    if basis == "raw_poly":
        return x[:, None] ** np.arange(1, count_columns(basis, parameters) + 1)
    if basis == PENALISED:
        knots = np.array(parameters[1:])
        line = (knots - knots[0]) / (knots[-1] - knots[0])
        return interpolate_knot_values(x, knots, np.column_stack([line, decompose_roughness(parameters[1:])[0]]))
    spline = _build_spline(np.array(parameters), SPLINE_DEGREES[basis])
    if basis != "ns":
        return spline(x)
    # A natural spline has no curvature at its boundary knots, and is linear beyond them.
    low, high = parameters[0], parameters[-1]
    clipped = np.clip(x, low, high)
    null_space = np.linalg.qr(spline([low, high], 2).T, mode="complete")[0][:, 2:]
    return (spline(clipped) + (x - clipped)[:, None] * spline(clipped, 1)) @ null_space


def _build_spline(knots: Vector, degree: int) -> BSpline:
    """Return every B-spline but the first. An interior knot on a boundary adds one that is zero everywhere, as in R."""
    low, high = knots[0], knots[-1]
    interior = knots[(knots > low) & (knots < high)]
    selection = np.eye(len(interior) + degree + 1, len(knots) + degree - 1, np.count_nonzero(knots == low) - 1)
    return BSpline(np.r_[[low] * (degree + 1), interior, [high] * (degree + 1)], selection[:, 1:], degree)


def _check_size(size: object, minimum: int, term: str) -> int:
    return check_integer(f"The size of {term!r}", size, minimum, _MAX_COLUMNS)


def _fit_knots(x: Vector, interior_count: int, options: Mapping[str, object], term: str) -> Parameters:
    boundary = _read_knots(options.get("Boundary.knots", [x.min(), x.max()]), term)
    inside = x[(x >= boundary[0]) & (x <= boundary[1])] if len(boundary) == 2 else x[:0]
    if not len(inside) or boundary[0] == boundary[1]:
        raise InputError(f"Boundary.knots of {term!r} must be two different numbers with some values between them.")
    quantiles = np.quantile(inside, np.linspace(0, 1, interior_count + 2)[1:-1])
    knots = np.r_[boundary[0], _read_knots(options.get("knots", quantiles), term), boundary[1]]
    if (np.diff(knots) < 0).any():
        raise InputError(f"The knots of {term!r} must lie from {boundary[0]:g} to {boundary[1]:g}.")
    return tuple(knots.tolist())


def _fit_penalised_spline(x: Vector, options: Mapping[str, object], term: str) -> Parameters:
    distinct = np.unique(x)
    if len(distinct) < 3:
        raise InputError(f"{term!r} needs a column with at least 3 distinct values; enter it without s().")
    count = min(
        check_integer(f"k in {term!r}", options.get("k", _PENALISED_KNOT_COUNT), 3, _MAX_COLUMNS), len(distinct)
    )
    df = check_number(f"df in {term!r}", options["df"], 1) if "df" in options else 0.0
    if df >= count - 1:
        raise InputError(f"df in {term!r} must be below {count - 1}, since it has {count} knots; raise k, or use ns().")
    return df, *np.quantile(distinct, np.linspace(0, 1, count)).tolist()


def _read_knots(value: object, term: str) -> Vector:
    knots = np.atleast_1d(np.array(value, dtype=object))
    if len(knots) > _MAX_COLUMNS or not all(isinstance(knot, int | float) and abs(knot) < 1e300 for knot in knots):
        raise InputError(f"The knots of {term!r} must be at most {_MAX_COLUMNS} finite numbers.")
    return np.sort(knots.astype(float))


def _fit_scaling(x: Vector, center: object, scale: object, term: str) -> Parameters:
    """Return the centre and scale. Each argument is a number, or a flag for whether to estimate it."""
    if isinstance(center, bool):
        center = x.mean() if center else 0.0
    center = check_number(f"center in {term!r}", center, -np.inf)
    if isinstance(scale, bool):
        scale = np.sqrt(np.sum((x - center) ** 2) / (len(x) - 1)) if scale else 1.0
    return center, check_number(f"scale in {term!r}", scale, 0)


def _fit_polynomials(x: Vector, degree: int, term: str) -> Parameters:
    """Return the norm of the constant, and then a centre and a norm for each step of the three-term recurrence."""
    if len(np.unique(x)) <= degree:
        raise InputError(f"{term!r} needs more than {degree} distinct values; use a lower degree.")
    parameters: Parameters = (float(np.sqrt(len(x))),)
    previous = np.full(len(x), 1 / parameters[0])
    for _ in range(degree):
        centre = float(x @ previous**2)
        unscaled = _evaluate_polynomials(x, (*parameters, centre, 1.0))[:, -1]
        parameters = (*parameters, centre, float(np.linalg.norm(unscaled)))
        previous = unscaled / parameters[-1]
    return parameters


def _evaluate_polynomials(x: Vector, parameters: Parameters) -> Matrix:
    polynomials = [np.zeros(len(x)), np.full(len(x), 1 / parameters[0])]
    for previous_norm, centre, norm in zip(parameters[::2], parameters[1::2], parameters[2::2], strict=False):
        polynomials.append(((x - centre) * polynomials[-1] - previous_norm * polynomials[-2]) / norm)
    return np.column_stack(polynomials[2:])
