"""The cumulative hazard of a parametric model, as NumPy source code in the time `t` and the linear predictor `lp`."""

import math

import numpy as np

from outlast.families.distributions import EXTREME_VALUE, LOGISTIC, NORMAL
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.models.regression.equation.response import write_sum
from outlast.numerics.arrays import Vector

_MIN_SHAPE = 1e-8  # at which the limit is as accurate as the formula
_HAZARDS_OF_Z = frozendict(
    {EXTREME_VALUE: "np.exp({z})", NORMAL: "-np.log(special.ndtr(-({z})))", LOGISTIC: "np.log(1 + np.exp({z}))"}
)


def write_cumulative_hazard(baseline: ParametricBaseline, gamma: Vector, stratum: int) -> str:
    """`families.parametric_baseline` has the layout of `gamma`."""
    values, centre = gamma[baseline.parameter_indices[stratum]], baseline.constants[0]
    level = values[0] + (gamma[0] if baseline.has_stratum_levels else 0.0)
    if baseline.distribution.transform is not None:
        shape = float(values[1]) or _MIN_SHAPE
        return f"np.exp({float(level)!r} + lp) * np.expm1({shape / math.exp(centre)!r} * t) / {shape!r}"
    slope = 1.0 if baseline.has_fixed_slope else values[1]
    terms = [(slope, "np.log(t)")]
    if len(knots := baseline.knots):
        span = knots[-1] - knots[0]
        inner, shares = values[2:] / span**2, (knots[1:-1] - knots[0]) / span
        for weight, knot in zip(np.r_[-inner @ (1 - shares), inner, -inner @ shares], knots + centre, strict=True):
            terms.append((weight, f"np.maximum(np.log(t / {float(np.exp(knot))!r}), 0) ** 3"))
    z = f"{write_sum(level - slope * centre, terms)} + lp"
    if baseline.has_stratum_scales:
        z = f"{float(np.exp(values[-1]))!r} * ({z})"
    if (q := baseline.get_standard_shape(gamma)) is None or abs(q) < _MIN_SHAPE:
        return _HAZARDS_OF_Z[baseline.distribution.standard if q is None else NORMAL].format(z=z)
    function = "gammaincc" if q > 0 else "gammainc"
    return f"-np.log(special.{function}({q**-2!r}, {q**-2!r} * np.exp({q!r} * ({z}))))"
