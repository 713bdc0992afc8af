"""Keep a clear effect in predictions that shrink all coefficients uniformly.

One real effect among many null covariates can leave the covariates as a whole without detectable signal. Uniform
shrinkage would then remove that effect too. So the predictor also gets the posterior mean of a single further effect:
with probability 1/2, one term has a coefficient that the shrunk fit misses, normal with variance `PRIOR_VARIANCE` in
squared standard errors.
"""

import numpy as np
from scipy.special import logsumexp

from outlast.inference.divergence import interpolate_share
from outlast.numerics.arrays import Index, Matrix, Vector

PRIOR_VARIANCE = 9.0
# With more signal than this in the covariates as a whole, as a squared z statistic, uniform shrinkage keeps effects.
JOINT_SIGNAL_RANGE = (25.0, 4.0)
MAX_CLEAR_P = 0.1  # predictions ignore the covariates only if they have no joint signal and no p-value is below this


def compute_clear_effects(remainder: Vector, precision: Matrix, terms: Index | None, joint_signal: float) -> Vector:
    """Return what to add to the coefficients of a shrunk predictor.

    Args:
        remainder: The unshrunk coefficients less the predictor's.
        precision: The inverse of their covariance.
        terms: The term of each coefficient. Terms are equally likely to have the effect, whatever their size.
        joint_signal: The squared z statistic of the covariates as a whole.
    """
    share = interpolate_share(joint_signal, *JOINT_SIGNAL_RANGE)
    information = np.maximum(precision.diagonal(), 1e-300)
    effect = np.einsum("ij,j->i", precision, remainder) / information
    retained = PRIOR_VARIANCE / (1 + PRIOR_VARIANCE)
    codes = np.arange(len(effect)) if terms is None else np.unique(terms, return_inverse=True)[1]
    prior = 1 / (np.bincount(codes)[codes] * (codes.max() + 1))
    log_odds = np.log(prior) + (retained * effect**2 * information - np.log1p(PRIOR_VARIANCE)) / 2
    return share * retained * effect * np.exp(log_odds - logsumexp(np.append(log_odds, 0.0)))


def compute_retained_share(predictor_coef: Vector, coef: Vector, variance: Vector) -> float:
    """Return the size of `predictor_coef` over that of `coef`, for columns with this `variance`."""
    return float(np.sqrt(predictor_coef**2 @ variance / max(coef**2 @ variance, 1e-300)))
