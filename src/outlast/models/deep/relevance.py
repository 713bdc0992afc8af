"""Scale down the inputs of a wide table that show no sign of an effect, so that they do not drown the others.

Each variable is tested alone, for a trend in its rank, a U shape and its missingness, or for its levels. The share of
variables with an effect is estimated from all the tests together. Where that share is large, little is scaled down.
"""

import numpy as np
from scipy.special import chdtrc, logsumexp, ndtri

from outlast.models.deep.preprocessing import FeatureLayout
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector

EFFECT_SIZES = np.array([0.0, 2.0, 3.0, 4.5, 7.0])  # the mean z of a variable; the first is for one without an effect
EM_STEPS = 100
MIN_SCALE = 0.01


def estimate_relevance(
    layout: FeatureLayout, features: Matrix, residuals: Matrix, subject: Index | None = None
) -> Matrix:
    """Return a scale from 0 to 1 for each member and variable.

    `residuals` are those of the model without covariates, as members by causes by rows, and zero in a member's fold.
    Those of one `subject` may be correlated.
    """
    ranks = features[:, layout.rank_start : layout.mask_start].astype(float)
    is_continuous = ~np.array(layout.is_binary, dtype=bool)
    is_observed = 1 - features[:, layout.mask_start :][:, : layout.numeric_count]
    squares = (ranks**2 - is_observed * (ranks**2).sum(axis=0) / np.maximum(is_observed.sum(axis=0), 1)) * is_continuous
    terms = np.hstack([features[:, layout.numeric_count :], squares])
    terms -= terms.mean(axis=0)
    variables = np.concatenate(
        [
            layout.variable_indices[layout.numeric_count :],
            np.arange(layout.variable_count),
            np.arange(len(is_continuous)),
        ]
    )
    flat = residuals.reshape(-1, len(terms))
    totals = flat if subject is None else np.array([np.bincount(subject, row) for row in flat])
    variances = np.outer(np.sum(totals**2, axis=1) / len(terms), np.sum(terms**2, axis=0))
    is_varying = variances > 1e-9
    statistics = np.where(is_varying, linalg.matmul(flat, terms) ** 2 / np.maximum(variances, 1e-9), 0.0)
    scales = []
    for parts in zip(
        *(values.reshape(*residuals.shape[:2], -1).sum(axis=1) for values in (statistics, is_varying)), strict=True
    ):
        statistic, df = (np.bincount(variables, values, layout.variable_count) for values in parts)
        p = np.clip(chdtrc(np.maximum(df, 1), statistic), 1e-20, 0.999)
        scales.append(np.maximum(_estimate_effect_probability(-ndtri(p)) ** 2, MIN_SCALE))
    return np.array(scales)


def _estimate_effect_probability(z: Vector) -> Vector:
    """Fit the shares of `EFFECT_SIZES` by EM, with one pseudo-variable of each."""
    log_densities = -((z[:, None] - EFFECT_SIZES) ** 2) / 2
    densities = np.exp(log_densities - logsumexp(log_densities, axis=1, keepdims=True))
    shares = np.ones(len(EFFECT_SIZES))
    for _ in range(EM_STEPS):
        memberships = densities * shares / (densities @ shares)[:, None]
        shares = memberships.sum(axis=0) + 1
    return 1 - memberships[:, 0]
