"""The maximum a posteriori fit, by the exact likelihood or the pseudo-likelihood.

The prior is that of A. C. C. Coolen, "Replica analysis of overfitting in survival analysis and other generalized linear
models" (2019): the exponent is theta . omega(x) / sqrt(q), with q parameters theta of standard deviation `prior_width`.
Each coupling therefore has standard deviation prior_width / sqrt(q). Only the couplings count towards q.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from outlast.errors import InputError, check_option
from outlast.graphical.exact_likelihood import ExactLikelihood
from outlast.graphical.parameters import MAX_AUTO_EXACT_STATES, MAX_EXACT_STATES, Parameters
from outlast.graphical.pseudo_likelihood import PseudoLikelihood
from outlast.graphical.samples import WeightedSamples
from outlast.numerics.arrays import Vector
from outlast.numerics.solvers.lbfgs import minimize_lbfgs
from outlast.numerics.solvers.threads import limit_blas_threads

MAX_FIELDS = 21_000  # sites times letters: a protein of 1,000 sites, whose fit needs 17 GB
EXACT_TOLERANCE = 1e-7

type Method = Literal["auto", "exact", "pseudo"]


@dataclass(frozen=True)
class Prior:
    """`precision` is that of each entry of J_ij. The fields' prior is centred on the fields of independent sites."""

    precision: float
    field_precision: float

    def compute_coupling_loss(self, parameters: Parameters) -> float:
        return self.precision * float(np.square(parameters.pairs).sum(dtype=float)) / 2


def check_size(site_count: int, letter_count: int) -> None:
    if site_count * letter_count > MAX_FIELDS:
        raise InputError(
            f"There are {site_count:,} sites, and the limit with {letter_count} letters is "
            f"{MAX_FIELDS // letter_count:,}; fit one part, such as a domain, at a time."
        )


def fit_parameters(
    samples: WeightedSamples, prior: Prior, method: Method, tolerance: float
) -> tuple[Parameters, Method]:
    """Return the fit and the method used. A constant site is excluded, and gets no couplings.

    `tolerance` is the error allowed in a pseudo-likelihood fit, relative to a typical parameter's standard error.
    """
    sites = samples.varying_sites
    if len(sites) < 2:
        raise InputError(f"Couplings need two sites that vary, and {len(sites)} of the {samples.site_count:,} do.")
    check_option("method", method, ("auto", "exact", "pseudo"))
    state_count = samples.letter_count ** len(sites)
    if method == "auto":
        method = "exact" if state_count <= MAX_AUTO_EXACT_STATES else "pseudo"
    if method == "exact" and state_count > MAX_EXACT_STATES:
        raise InputError(
            f"The exact likelihood sums over {samples.letter_count}^{len(sites)} states, and the limit is "
            f"{MAX_EXACT_STATES:,}; use method='pseudo'."
        )
    varying = WeightedSamples(np.ascontiguousarray(samples.codes[:, sites]), samples.weight, samples.letter_count)
    parameters = _maximize_posterior(varying, prior, method == "exact", tolerance)
    return parameters.expand_sites(sites, samples.independent_fields), method


def _maximize_posterior(samples: WeightedSamples, prior: Prior, is_exact: bool, tolerance: float) -> Parameters:
    likelihood = ExactLikelihood(samples) if is_exact else PseudoLikelihood(samples)
    prior_mean = samples.independent_fields

    def unpack_vector(vector: Vector) -> Parameters:
        pairs = vector[prior_mean.size :].reshape(-1, samples.letter_count, samples.letter_count)
        return Parameters(vector[: prior_mean.size].reshape(prior_mean.shape), pairs)

    def compute_objective(vector: Vector) -> tuple[float, Vector]:
        flat_gradient = np.empty_like(vector)
        point, gradient = unpack_vector(vector), unpack_vector(flat_gradient)
        loss = likelihood.compute_loss(point, gradient) + prior.compute_coupling_loss(point)
        gradient.pairs[:] += prior.precision * point.pairs
        gradient.fields[:] += prior.field_precision * (point.fields - prior_mean)
        return loss + prior.field_precision * float(np.sum((point.fields - prior_mean) ** 2)) / 2, flat_gradient

    # Precondition by the Hessian's diagonal for independent sites. Centring decouples the fields from the couplings.
    variance = (samples.frequencies * (1 - samples.frequencies)).astype(likelihood.dtype)
    first, second = np.triu_indices(samples.site_count, 1)
    pair_curvature = samples.total_weight * variance[first, :, None] * variance[second, None, :]
    field_curvature = samples.total_weight * variance * (1.0 if is_exact else 0.5) + max(prior.field_precision, 1e-3)
    effective_df = float(np.sum(pair_curvature / (pair_curvature + prior.precision)))
    preconditioner = 1 / np.append(field_curvature, pair_curvature + prior.precision)
    del pair_curvature
    start = np.zeros_like(preconditioner)
    start[: prior_mean.size] = prior_mean.ravel()
    loss_tolerance = (EXACT_TOLERANCE if is_exact else tolerance) ** 2 * effective_df
    with limit_blas_threads(samples.letter_count):  # the pseudo-likelihood starts threads itself
        fit = unpack_vector(minimize_lbfgs(compute_objective, start, preconditioner, loss_tolerance))
    return Parameters(fit.fields - fit.compute_mean_field(samples.frequencies), fit.pairs).to_zero_sum_gauge()
