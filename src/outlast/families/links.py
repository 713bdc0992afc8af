"""The links of the ordinal model P(class <= c) = F(threshold[c] - predictor), named as in R's `polr`.

The loss of a class is -log(F(upper) - F(lower)), where `lower` and `upper` are its two thresholds minus the predictor.
It is computed without that subtraction, which would cancel to zero in the tails.

The six class terms are the loss, its first derivatives in `lower` and `upper`, its second derivatives in `lower` and
`upper`, and its mixed derivative. `class_sums` has their sums within each class, as terms by classes.
"""

import numpy as np
from scipy.special import expit

from outlast.numerics.arrays import Matrix, Vector, compiled
from outlast.numerics.exponential import exp

LINKS = ("logit", "cloglog", "loglog")
_LOGIT, _CLOGLOG, _LOGLOG = range(3)  # indices in LINKS, for compiled functions
_REFLECTED_LINKS = frozendict(logit="logit", cloglog="loglog", loglog="cloglog")  # the links of 1 - F(-x)
_MAX_EXPONENT = 150.0  # squared exponentials are finite up to this


def compute_cdf(link: str, x: Matrix) -> Matrix:
    """Return F(x)."""
    if link == "logit":
        return expit(x)
    if link == "cloglog":
        return -np.expm1(-np.exp(np.minimum(x, _MAX_EXPONENT)))
    return np.exp(-np.exp(np.minimum(-x, _MAX_EXPONENT)))


def compute_quantiles(link: str, probabilities: Vector) -> Vector:
    """Return the inverse of F at `probabilities`."""
    if link == "logit":
        return np.log(probabilities) - np.log1p(-probabilities)
    return np.log(-np.log1p(-probabilities)) if link == "cloglog" else -np.log(-np.log(probabilities))


def compute_class_probabilities(link: str, thresholds: Vector, predictor: Matrix) -> Matrix:
    """Return the class probabilities along a new last axis, each computed from the nearer tail."""
    if link == "logit" and len(thresholds) == 1:
        return _compute_binary_probabilities((thresholds[0] - predictor).ravel()).reshape(*predictor.shape, 2)
    lower_tail = compute_cdf(link, thresholds - predictor[..., None])
    upper_tail = compute_cdf(_REFLECTED_LINKS[link], predictor[..., None] - thresholds)
    from_lower = np.diff(lower_tail, prepend=0.0, append=1.0)
    from_upper = -np.diff(upper_tail, prepend=1.0, append=0.0)
    return np.where(np.cumsum(from_lower, axis=-1) < 0.5 + from_lower / 2, from_lower, from_upper)


def solve_thresholds(link: str, proportions: Vector, predictors: Vector, weights: Vector) -> Vector:
    """Return the thresholds at which rows with `predictors` and `weights` have the class `proportions` on average."""
    target = np.cumsum(proportions)[:-1]
    weights = weights / weights.sum()
    null_thresholds = compute_quantiles(link, target)
    low, high = null_thresholds + predictors.min(), null_thresholds + predictors.max()
    thresholds = null_thresholds + weights @ predictors
    for _ in range(100):  # bracketed Newton steps, with a finite-difference slope
        cdf, shifted_cdf = (weights @ compute_cdf(link, thresholds + step - predictors[:, None]) for step in (0, 1e-6))
        low, high = np.where(cdf < target, thresholds, low), np.where(cdf < target, high, thresholds)
        trial = thresholds - 1e-6 * (cdf - target) / np.maximum(shifted_cdf - cdf, 1e-300)
        previous, thresholds = thresholds, np.where((trial >= low) & (trial <= high), trial, (low + high) / 2)
        if np.abs(thresholds - previous).max() < 1e-9:
            break
    return thresholds


@compiled
def _compute_binary_probabilities(log_odds: Vector) -> Matrix:
    probabilities = np.empty((len(log_odds), 2))
    for i in range(len(log_odds)):
        odds = exp(min(log_odds[i], 700.0))
        probabilities[i, 0], probabilities[i, 1] = odds / (1 + odds), 1 / (1 + odds)
    return probabilities


@compiled
def compute_class_terms(link: int, lower: float, upper: float) -> tuple[float, float, float, float, float, float]:
    """Return the six class terms. `link` is an index in LINKS."""
    if link == _LOGIT:
        lower_odds, upper_odds = np.exp(min(lower, _MAX_EXPONENT)), np.exp(min(-upper, _MAX_EXPONENT))
        below, above = lower_odds / (1 + lower_odds), upper_odds / (1 + upper_odds)
        k = 1 / np.expm1(upper - lower)
        loss = np.log1p(lower_odds) + np.log1p(upper_odds) + np.log1p(k)
        cross = k * (1 + k)
        return loss, below + k, -above - k, below / (1 + lower_odds) + cross, above / (1 + upper_odds) + cross, -cross
    if link == _LOGLOG:
        lower, upper = -upper, -lower
    if lower == -np.inf:
        lower_hazard = 0.0
        increment = np.exp(min(max(upper, -_MAX_EXPONENT), _MAX_EXPONENT))
    else:
        lower_hazard = np.exp(min(max(lower, -_MAX_EXPONENT), _MAX_EXPONENT))
        increment = lower_hazard * np.expm1(min(upper - lower, 2 * _MAX_EXPONENT + 10))
    upper_hazard = lower_hazard + increment
    k = 1 / np.expm1(increment)
    loss = lower_hazard + np.log1p(k)
    d_lower, d_upper = lower_hazard + k * lower_hazard, -k * upper_hazard
    d2_lower = d_lower + k * lower_hazard * d_lower
    d2_upper = d_upper - d_upper * (upper_hazard + k * upper_hazard)
    if link == _LOGLOG:
        return loss, -d_upper, -d_lower, d2_upper, d2_lower, d_upper * d_lower
    return loss, d_lower, d_upper, d2_lower, d2_upper, d_upper * d_lower


@compiled
def pad_thresholds(thresholds: Vector) -> Vector:
    """Return the class boundaries: minus infinity, `thresholds`, and infinity."""
    edges = np.full(len(thresholds) + 2, np.inf)
    edges[0] = -np.inf
    for c in range(len(thresholds)):
        edges[c + 1] = thresholds[c]
    return edges


@compiled
def _compute_damped_diagonal(class_sums: Matrix) -> Vector:
    diagonal = class_sums[4, :-1] + class_sums[3, 1:]
    return diagonal + (1e-14 * diagonal.max() + 1e-200)


def compute_threshold_hessian(class_sums: Matrix) -> Matrix:
    """Return the tridiagonal Hessian of the loss in the thresholds."""
    cross = class_sums[5, 1:-1]
    return np.diag(_compute_damped_diagonal(class_sums)) + np.diag(cross, 1) + np.diag(cross, -1)


@compiled
def compute_threshold_step(class_sums: Matrix) -> Vector:
    """Return the Newton step of the thresholds, by tridiagonal elimination."""
    diagonal, cross = _compute_damped_diagonal(class_sums), class_sums[5]
    step = -class_sums[2, :-1] - class_sums[1, 1:]
    for c in range(1, len(step)):
        diagonal[c] -= cross[c] ** 2 / diagonal[c - 1]
        step[c] -= cross[c] * step[c - 1] / diagonal[c - 1]
    step[-1] /= diagonal[-1]
    for c in range(len(step) - 2, -1, -1):
        step[c] = (step[c] - cross[c + 1] * step[c + 1]) / diagonal[c]
    return step
