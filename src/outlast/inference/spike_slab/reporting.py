"""Convert a spike-and-slab fit to the estimates, tests and measures of overfitting that a result holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from outlast.families.intercept import InterceptFamily
from outlast.inference.bias.inflation import NoisyPredictor
from outlast.inference.results import BlockPrior, SparsePosterior
from outlast.inference.spike_slab.credible_sets import find_credible_sets
from outlast.inference.spike_slab.fitting import SpikeSlabFit
from outlast.inference.spike_slab.marginals import compute_marginals
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector

SCALE_ERROR = 0.08  # the relative error of the effects' scale at p >= N, where the unexplained risk is poorly measured
ROBUST_SCALE_ERROR = 0.12


class Coefficients(NamedTuple):
    """Unshrunk estimates of all columns, with their tests. `covariance` is that of the unpenalised ones."""

    coef: Vector
    posterior: SparsePosterior
    covariance: Matrix
    scale_variance: float


class Shrinkage(NamedTuple):
    """The posterior mean as `Overfitting` describes a fit, and the true predictor that it estimates."""

    kappa: float
    v: float
    signal: float
    predictor: NoisyPredictor


def estimate_coefficients(fit: SpikeSlabFit, block_names: Sequence[str], is_robust: bool, df: float) -> Coefficients:
    """With `is_robust`, variances are sandwich estimates. Tests and intervals have `df` degrees of freedom."""
    posterior, unpenalised, sd = fit.posterior, fit.unpenalised, np.sqrt(fit.design.variance)
    penalised = np.flatnonzero(~unpenalised)
    ratios = posterior.model.compute_sandwich_ratios() if is_robust else np.ones(len(sd))
    scale_variance = _estimate_scale_variance(fit)
    marginals = compute_marginals(posterior, ratios[penalised] if is_robust else None, scale_variance)
    coef, (se, p, inclusion) = fit.coef.copy(), np.full((3, len(sd)), np.nan)
    coef[penalised], se[penalised] = marginals.coef / sd[penalised], marginals.se / sd[penalised]
    p[penalised], inclusion[penalised] = 2 * stdtr(df, -marginals.z), posterior.inclusion_probability
    # Outside the candidates, a long-tailed column's evidence has not been discounted.
    is_pooled = np.ones(len(penalised), dtype=bool)
    is_pooled[posterior.candidates] = False
    memberships = posterior.prior.compute_memberships(marginals.z * marginals.se, marginals.se**2)
    inclusion[penalised[is_pooled]] = np.minimum(inclusion[penalised], 1 - memberships[:, 0])[is_pooled]
    sets, codes = find_credible_sets(posterior), np.full(len(sd), -1)
    for code, members in enumerate(sets):
        codes[penalised[members]] = code
    set_p = np.array([min(2 * len(members) * stdtr(df, -marginals.present_z[members[0]]), 1.0) for members in sets])
    priors = describe_priors(fit, block_names)
    covariance = np.zeros((0, 0))
    if unpenalised.any():
        scale = np.sqrt(ratios[unpenalised]) / sd[unpenalised]
        covariance = posterior.model.estimate_unpenalised()[1] * np.outer(scale, scale)
    return Coefficients(coef, SparsePosterior(se, p, inclusion, codes, set_p, df, priors), covariance, scale_variance)


def describe_priors(fit: SpikeSlabFit, block_names: Sequence[str]) -> tuple[BlockPrior, ...]:
    prior = fit.posterior.prior
    counts = np.bincount(prior.blocks, fit.posterior.inclusion_probability)
    return tuple(
        BlockPrior(name, int(size), float(signal**0.5), float(count))
        for name, size, signal, count in zip(block_names, prior.sizes, prior.signals, counts, strict=True)
    )


def measure_shrinkage(fit: SpikeSlabFit, X: Matrix) -> Shrinkage:
    """`X` is the design before the family centred it.

    The expected product of a posterior mean with the truth is its own square. So its slope on the truth is the share of
    the signal's variance that it explains.
    """
    design, posterior = fit.design, fit.posterior
    known = design.X[:, fit.unpenalised] @ fit.coef[fit.unpenalised]
    explained = float(np.cov(fit.left_out - known, aweights=design.family.weight, ddof=0))
    samples, slab_variance = posterior.samples, 0.0
    if len(posterior.candidates):
        columns = np.flatnonzero(~fit.unpenalised)[posterior.candidates]
        Z = design.X[:, columns] / np.sqrt(design.variance[columns])
        gram = linalg.compute_gram(np.ascontiguousarray(Z), design.family.weight / design.family.weight.sum())
        slab_variance = float(np.sum(gram * (samples.covariance + np.outer(samples.mean, samples.mean))))
    total = max(float(posterior.variance.sum()) + slab_variance, explained, 1e-12)
    kappa = max(explained / total, 1e-6)
    v = (kappa * (1 - kappa) * total) ** 0.5
    exact = linalg.matvec(X, fit.coef) - fit.fitted + known
    return Shrinkage(kappa, v, total**0.5, NoisyPredictor(exact, (fit.left_out - known) / kappa, total**0.5, v / kappa))


def _estimate_scale_variance(fit: SpikeSlabFit) -> float:
    """Return the squared relative error that all effects share. The background and the nuisance parameters cause it."""
    if isinstance(family := fit.design.family, InterceptFamily) and family.is_collapsible:
        return 0.0
    return (ROBUST_SCALE_ERROR if fit.design.robust else SCALE_ERROR) ** 2 * min(fit.design.zeta, 1.0)
