"""The marginal likelihood of Cox's model with a shared frailty. Its one nuisance parameter is the frailty's variance.

Cluster c contributes W_c log E[Z^D exp(-Z A)], where D and A sum its events and cumulative hazards with the weights
w / W_c. W_c is 1 where weights repeat rows within a cluster, as in R. Sampling weights must not make a cluster look
larger than it is, so there W_c = sum(w^2) / sum(w), which leaves the cluster its effective size.
"""

from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import scipy

from outlast.data.outcome import Outcome
from outlast.errors import InputError
from outlast.families import CoxFamily
from outlast.inference.bias.inflation import Bias
from outlast.inference.censoring import apply_censoring, sample_event_times
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.inference.joint_likelihood import JointFit, MovedLosses
from outlast.inference.notes import Wording
from outlast.inference.parameters import Parameters, compute_risks
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.models.mixture.frailty_distributions import INTEGRATORS, FrailtyIntegral, maximize_lognormal
from outlast.models.mixture.likelihood import MixtureLikelihood, MixtureTerms, NuisanceSpecification
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

type FrailtyName = Literal["gamma", "lognormal"]

MAX_VARIANCE = 50.0
MIN_REML_VARIANCE = 1e-4
MAX_REML_CLUSTERS, MAX_REML_CELLS = 2000, 50_000_000
MAX_DENSE_CLUSTERS = 5  # with more, R keeps only the diagonal of the frailties' Hessian


def get_variance(parameters: Parameters) -> float:
    """Return the frailty's variance. Removing a bias can take the stored one below zero."""
    return float(np.clip(parameters.nuisance[0], 0.0, MAX_VARIANCE))


@dataclass
class FrailtyLikelihood(MixtureLikelihood):
    """The clusters are the sample's or, if it has none, its subjects.

    Attributes:
        fixed_variance: If set, the variance is not estimated.
        resampling_factors: The factors of `reweight` in the sample's weights. They weight whole clusters.
    """

    wording = Wording(
        corrected="The coefficients, intervals, p-values, frailty variance and baseline are corrected for overfitting "
        "by {method}."
    )

    distribution: FrailtyName
    uses_reml: bool
    fixed_variance: float | None = field(default=None, kw_only=True)
    resampling_factors: Vector | None = field(default=None, kw_only=True)

    @property
    def replica_obstacle(self) -> str:
        return "a frailty"

    # The clusters

    @cached_property
    def _cluster_layout(self) -> tuple[Index, Index]:
        """The first episode of each cluster, and the cluster of each episode."""
        episodes = self.sample.episode_sample
        labels = episodes.outcome.subject if episodes.clusters is None else episodes.clusters
        return np.unique(np.asarray(labels), return_index=True, return_inverse=True)[1:]

    @property
    def cluster_codes(self) -> Index:
        return self._cluster_layout[1]

    @cached_property
    def cluster_weights(self) -> Vector:
        """W_c. A subject cannot be repeated within itself, so its weight always counts subjects."""
        first_rows, codes = self._cluster_layout
        if self.sample.robust or self.sample.clusters is None:
            return np.bincount(codes, self.weights**2) / np.bincount(codes, self.weights)
        return np.ones(len(first_rows)) if self.resampling_factors is None else self.resampling_factors[first_rows]

    @cached_property
    def cluster_count(self) -> float:
        """With frequency weights counted."""
        return len(self.cluster_weights) if self.sample.robust else float(self.cluster_weights.sum())

    @cached_property
    def cluster_events(self) -> Index | Vector:
        event, codes = self.sample.episode_sample.outcome.event, self.cluster_codes
        if self.sample.weights is None:
            return np.bincount(codes[event], minlength=len(self.cluster_weights))
        return self._sum_by_cluster(self._event_weights)

    @cached_property
    def variance_floor(self) -> float:
        """Clusters per event. The variance's standard error is about proportional to the variance plus this."""
        return self.cluster_count / self.effective_event_count

    @cached_property
    def _event_weights(self) -> Vector:
        return self.weights * self.sample.episode_sample.outcome.event

    def _sum_by_cluster(self, weighted_values: Vector) -> Vector:
        return np.bincount(self.cluster_codes, weighted_values) / self.cluster_weights

    def reweight(self, factors: Vector) -> Self:
        return replace(super().reweight(factors), resampling_factors=factors)

    def build_cox_likelihood(self) -> CoxLikelihood:
        """Return the model without the frailty."""
        return CoxLikelihood(self.sample, self.covariates, self.efron)

    def find_estimable_columns(self, is_penalised: bool) -> Mask:
        if is_penalised and self.uses_reml:
            raise InputError("A penalty, which this many covariates need or the options request, needs method='ml'.")
        if self.sample.periods is None:
            return super().find_estimable_columns(is_penalised)
        is_estimable = self.build_cox_likelihood().find_estimable_columns(is_penalised)  # a period can lack events
        if not is_penalised:
            self.check_event_count(int(is_estimable.sum()))
        return is_estimable

    # The likelihood

    def describe_nuisance(self, start: Parameters | None) -> NuisanceSpecification:
        variance = self.fixed_variance or (0.5 if start is None else get_variance(start))
        information = self.cluster_count / 2 / (variance + self.variance_floor) ** 2
        bounds = (variance, variance) if self.fixed_variance else (0.0, MAX_VARIANCE)
        return NuisanceSpecification(np.array([variance]), np.array([information]), bounds)

    def compute_terms(self, eta: Matrix, nuisance: Vector, steps: list[Vector]) -> MixtureTerms:
        """A cluster's integral is assigned to its first episode."""
        layout, (first_rows, codes) = self.hazard_steps[0], self._cluster_layout
        risks = self.weights * np.exp(eta[0])
        expected = risks * layout.compute_exposure(steps[0])
        integral = self._integrate(max(nuisance[0], 0.0), self.cluster_events, self._sum_by_cluster(expected))
        frailties, log_likelihood = integral.posterior_mean[codes], self._event_weights * eta[0]
        log_likelihood[first_rows] += self.cluster_weights * integral.log_likelihood
        return MixtureTerms(
            log_likelihood,
            (self._event_weights - frailties * expected)[None],
            np.array([linalg.dot(self.cluster_weights, integral.variance_gradient)]),
            [layout.sum_exposed(frailties * risks)],
        )

    def bind_moved_losses(self, parameters: Parameters) -> MovedLosses:
        """For one patient, where a weight counts several."""
        codes, variance, event = self.cluster_codes, get_variance(parameters), self.sample.episode_sample.outcome.event
        exposure = self.hazard_steps[0].compute_exposure(self.expand_steps(parameters)[0])
        shares = np.minimum(self.weights / self.cluster_weights[codes], 1.0)

        def compute_losses(eta: Matrix, rows: Index, moved_eta: Matrix) -> Vector:
            risks, clusters = compute_risks(eta[0]), codes[rows]
            hazard = self._sum_by_cluster(self.weights * risks * exposure)[clusters]
            hazard += shares[rows] * (compute_risks(moved_eta[0]) - risks[rows]) * exposure[rows]
            integral = self._integrate(variance, self.cluster_events[clusters], np.maximum(hazard, 0.0))
            return -integral.log_likelihood / shares[rows] - event[rows] * moved_eta[0]

        return compute_losses

    def _integrate(self, variance: float, events: Index | Vector, hazard: Vector) -> FrailtyIntegral:
        return (maximize_lognormal if self.uses_reml else INTEGRATORS[self.distribution])(variance, events, hazard)

    def simulate_outcome(self, truth: Parameters, eta: Matrix, rng: np.random.Generator) -> Outcome:
        variance, count = max(get_variance(truth), 1e-9), len(self.cluster_weights)
        if self.distribution == "gamma":
            frailties = rng.gamma(1 / variance, variance, count)
        else:
            frailties = rng.lognormal(0, variance**0.5, count)
        risks = compute_risks(eta + self.offsets)[0] * np.maximum(frailties, 1e-100)[self.cluster_codes]
        y, strata = self.sample.outcome, self.sample.strata
        return apply_censoring(
            y, sample_event_times(truth.grids[0], truth.baselines[0].steps, risks, y, rng, strata), rng
        )

    # REML

    def maximize(self, start: Parameters | None, penalty: float = 0.0, with_covariance: bool = True) -> JointFit:
        if not self.uses_reml or self.fixed_variance:
            return super().maximize(start, penalty, with_covariance)
        cluster_count = len(self.cluster_weights)
        if cluster_count > MAX_REML_CLUSTERS or cluster_count * len(self.X) > MAX_REML_CELLS:
            raise InputError(f"method='reml' is for up to {MAX_REML_CLUSTERS:,} small clusters; use method='ml'.")
        fixed = copy(self)  # with the cached layout and offsets

        def compute_excess(log_variance: float) -> float:
            fixed.fixed_variance = float(np.exp(log_variance))
            parameters = fixed.maximize(start, penalty, with_covariance=False).parameters
            return fixed._update_reml_variance(parameters, penalty) / fixed.fixed_variance - 1

        lower, upper = np.log([MIN_REML_VARIANCE, MAX_VARIANCE])
        if compute_excess(lower) <= 0:
            root = lower
        elif compute_excess(upper) >= 0:
            root = upper
        else:
            root = scipy.optimize.brentq(compute_excess, lower, upper, xtol=1e-3)
        fixed.fixed_variance = float(np.exp(root))
        return fixed.maximize(start, penalty, with_covariance)

    def _update_reml_variance(self, parameters: Parameters, penalty: float) -> float:
        """Return the mean of the log frailties' squares plus their posterior variances."""
        layout, codes, weights = self.hazard_steps[0], self.cluster_codes, self.cluster_weights
        eta, variance, count = (
            (parameters.compute_predictors(self.X) + self.offsets)[0],
            parameters.nuisance[0],
            len(weights),
        )
        hazard = self._sum_by_cluster(
            self.weights * np.exp(eta) * layout.compute_exposure(self.expand_steps(parameters)[0])
        )
        effects = np.log(self._integrate(variance, self.cluster_events, hazard).posterior_mean)
        family, design = CoxFamily(layout.sets, self.efron), np.c_[codes[:, None] == np.arange(count), self.X]
        hessian = family.compute_information(design, family.evaluate(eta + effects[codes]))
        if count > MAX_DENSE_CLUSTERS:
            hessian[:count, :count] *= np.eye(count)
        hessian[:count, :count] += np.diag(weights / variance)
        hessian[count:, count:] += penalty * linalg.compute_gram(self.X, self.weights)
        return float(np.average(effects**2 + weights * np.linalg.inv(hessian).diagonal()[:count], weights=weights))

    # Estimates

    @cached_property
    def mle_parameters(self) -> Parameters:
        """R's model-based covariance takes the frailty's variance as known."""
        parameters = self.mle.parameters
        if self.is_robust:
            return parameters
        cross = parameters.covariance[-1]
        return replace(parameters, covariance=parameters.covariance - np.outer(cross, cross) / cross[-1])

    def estimate_auxiliary(self, parameters: Parameters, bias: Bias | None) -> Estimates:
        """Return the logarithm of the variance plus `variance_floor`."""
        estimate = np.log([get_variance(parameters) + self.variance_floor])
        if not parameters.has_covariance:
            return build_wald_estimates(estimate)
        fitted_variance = get_variance(parameters if bias is None else self.stabilised_parameters)
        if self.uses_reml or not 1e-9 <= fitted_variance < MAX_VARIANCE - 1e-9:
            # There is no Hessian for it. If each cluster's effect were observed, this would be 2 / clusters.
            return build_wald_estimates(estimate, np.array([[6 / self.cluster_count]]))
        return build_wald_estimates(
            estimate, parameters.covariance[-1:, -1:] / (fitted_variance + self.variance_floor) ** 2
        )
