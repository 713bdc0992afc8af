"""The distributions of a parametric survival model, each as one record.

A record names the standard distribution of z, and any `Shape` parameter in which the model is not linear.
`parametric_terms` differentiates in that numerically, so a new distribution needs no derivatives and no fitter.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outlast.families.distributions import EXTREME_VALUE, LOG_GAMMA, LOGISTIC, NORMAL
from outlast.numerics.arrays import Matrix

_MAX_LOG_TIME = 300.0


class TimeTransform(NamedTuple):
    """An increasing map of u, the centred log time, for a distribution without a scale. At shape 0 it is the identity.

    Attributes:
        apply: From (u, shape) to the new u, and the logarithm of its derivative.
        invert: From (new u, shape) to u, which is infinite where the map never gets that far.
    """

    apply: Callable[[Matrix, Matrix], tuple[Matrix, Matrix]]
    invert: Callable[[Matrix, Matrix], Matrix]


class Shape(NamedTuple):
    """The parameter of a `transform` or, without one, of the standard distribution. Fitting starts it at 0.

    Attributes:
        limit: The magnitude beyond which a barrier holds it, since the likelihood can keep rising towards infinity.
        penalty: The precision, for each coefficient, of a normal prior at 0 that stabilises a fit of many covariates.
    """

    name: str
    limit: float = np.inf
    penalty: float = 0.0
    transform: TimeTransform | None = None


class TimeDistribution(NamedTuple):
    """Attributes:
    standard: The distribution of z, as a code from `distributions`.
    is_hazard_scale: Whether coefficients and offsets are on the log hazard, and not on log time.
    special_cases: For each distribution that this one contains, its values of `Parameters.nuisance`, by index.
    """

    label: str
    standard: int
    has_scale: bool = True
    is_spline: bool = False
    is_hazard_scale: bool = False
    shape: Shape | None = None
    special_cases: frozendict[str, dict[int, float]] = frozendict()

    @property
    def transform(self) -> TimeTransform | None:
        return None if self.shape is None else self.shape.transform


def _apply_gompertz(u: Matrix, shape: Matrix) -> tuple[Matrix, Matrix]:
    """Map t = exp(u) to (exp(shape t) - 1) / shape, which is bounded if `shape` is negative."""
    u = np.clip(u, -_MAX_LOG_TIME, _MAX_LOG_TIME)
    time, size = np.exp(u), np.maximum(np.abs(shape), 1e-100)
    bounded = np.log(-np.expm1(-size * time) / size)
    return bounded + np.maximum(shape * time, 0.0), u - bounded + np.minimum(shape * time, 0.0)


def _invert_gompertz(u: Matrix, shape: Matrix) -> Matrix:
    shape = np.where(shape == 0, 1e-100, shape)
    with np.errstate(divide="ignore"):
        return np.log(np.log1p(np.maximum(shape * np.exp(np.clip(u, -_MAX_LOG_TIME, _MAX_LOG_TIME)), -1.0)) / shape)


DISTRIBUTIONS = frozendict(
    exponential=TimeDistribution("exponential", EXTREME_VALUE, has_scale=False),
    weibull=TimeDistribution("Weibull", EXTREME_VALUE, special_cases=frozendict(exponential={1: 0.0})),
    lognormal=TimeDistribution("log-normal", NORMAL),
    loglogistic=TimeDistribution("log-logistic", LOGISTIC),
    gengamma=TimeDistribution(
        "generalised gamma",
        LOG_GAMMA,
        shape=Shape("Q", limit=5.0, penalty=0.25),
        special_cases=frozendict(lognormal={2: 0.0}, weibull={2: 1.0}, exponential={1: 0.0, 2: 1.0}),
    ),
    gompertz=TimeDistribution(
        "Gompertz",
        EXTREME_VALUE,
        has_scale=False,
        is_hazard_scale=True,
        shape=Shape("shape", limit=100.0, transform=TimeTransform(_apply_gompertz, _invert_gompertz)),
        special_cases=frozendict(exponential={1: 0.0}),
    ),
    spline=TimeDistribution("spline", EXTREME_VALUE, has_scale=False, is_spline=True, is_hazard_scale=True),
)
