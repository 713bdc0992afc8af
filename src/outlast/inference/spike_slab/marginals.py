"""An estimate, a standard error and a test for each coefficient, from its cavity.

The test of column j is a score test at a coefficient of zero, with the other coefficients averaged over their posterior
given that. By Louis's identity, its score is the mean of the conditional scores, and its information is the mean
conditional information less their variance. So a column is not significant if a duplicate could take its effect.
"""

from typing import NamedTuple

import numpy as np

from outlast.inference.spike_slab.long_tails import list_probable_long_tails, profile_effect, refine_tails
from outlast.inference.spike_slab.posterior import Posterior, compute_cavities
from outlast.numerics import linalg
from outlast.numerics.arrays import Vector

CHUNK_WIDTH = 4096
# Of the information. Between two modes the variance is far above its mean over studies, and would inflate the tail.
MAX_SCORE_VARIANCE_SHARE = 0.12
AGREEMENT_RANGE = (2.6, 4.0)  # of |z|, over which the standard error stops being tied to the test


class Marginals(NamedTuple):
    """`z` is the test's unsigned statistic. `present_z` is that of an effect that no other column takes over."""

    coef: Vector
    se: Vector
    z: Vector
    present_z: Vector


def compute_marginals(posterior: Posterior, variance_ratios: Vector | None, scale_variance: float) -> Marginals:
    """`variance_ratios` multiply the variances. `scale_variance` is a squared relative error of all effects."""
    samples, candidates, variance = posterior.samples, posterior.candidates, posterior.variance
    score, (information, score_variance) = posterior.model.score.copy(), _compute_conditional_moments(posterior)
    score[candidates], squared_score, information[candidates] = (samples.absent[:, 1:] / samples.absent[:, :1]).T
    score_variance[candidates] = squared_score - score[candidates] ** 2
    information -= np.clip(score_variance, 0.0, MAX_SCORE_VARIANCE_SHARE * information)
    coef, coef_variance = compute_cavities(score, information, variance)
    z = coef / np.sqrt(coef_variance)

    # The estimate is a mixture of the cavities with and without a slab effect in the column.
    present_coef, present_variance = posterior.present_moments
    share, present_z = posterior.inclusion_probability[candidates], np.abs(z)
    present_z[candidates] = np.abs(samples.present_z) / samples.present[:, 0]
    for index in list_probable_long_tails(posterior):
        column = candidates[index]
        profile = profile_effect(posterior, column, present_coef[index], present_variance[index])
        present_coef[index], present_variance[index], present_z[column] = profile
        z[column] = min(abs(z[column]), present_z[column])
    difference = present_coef - coef[candidates]
    coef[candidates] += share * difference
    coef_variance[candidates] += share * (present_variance - coef_variance[candidates] + (1 - share) * difference**2)

    ratios = 1.0 if variance_ratios is None else np.sqrt(variance_ratios)
    se = np.sqrt(coef_variance) * ratios
    z = np.minimum(np.abs(z) / ratios, np.abs(coef) / se)
    if variance_ratios is None:  # a sandwich already follows the column's own outliers
        z = refine_tails(posterior.model, np.copysign(z, coef), np.arange(len(z)))
    # Where the test decides significance, the interval is widened or narrowed to agree with it.
    tied_se = np.where(np.abs(coef) > se, np.abs(coef) / np.maximum(z, 1.0), se)
    free_se = np.sqrt(se**2 + scale_variance * coef**2)
    se = tied_se + np.interp(z, AGREEMENT_RANGE, (0.0, 1.0)) * (free_se - tied_se)
    return Marginals(coef, se, z, present_z / ratios)


def _compute_conditional_moments(posterior: Posterior) -> tuple[Vector, Vector]:
    """Return the mean of each column's information, and the variance of its score, over the candidates' components."""
    model, samples = posterior.model, posterior.samples
    reductions = np.zeros((2, len(model.score)))
    for start in range(0, len(model.score) if len(posterior.candidates) else 0, CHUNK_WIDTH):
        chunk = slice(start, start + CHUNK_WIDTH)
        cross = model.compute_gram(posterior.candidates, chunk).astype(float)
        for reduction, covariance in zip(reductions, (samples.conditional_covariance, samples.covariance), strict=True):
            reduction[chunk] = np.einsum("ij,ij->i", linalg.matmul(cross, covariance), cross)
    return np.maximum(model.information - reductions[0], 1e-4 * model.information), reductions[1] - reductions[0]
