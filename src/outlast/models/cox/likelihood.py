"""Cox's partial likelihood, with its baseline hazard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from outlast.data.sample import Sample
from outlast.families import CoxFamily
from outlast.inference.baseline import Baseline
from outlast.inference.bias.inflation import Bias, NoisyPredictor
from outlast.inference.config import FitConfig
from outlast.inference.estimates import Estimates
from outlast.inference.parameters import Parameters
from outlast.inference.results import RegressionResult
from outlast.models.cox.baseline import estimate_true_baseline
from outlast.models.cox.outcome_sampler import OutcomeSampler
from outlast.models.cox.partial_likelihood import PartialLikelihood
from outlast.numerics.arrays import Vector


@dataclass
class CoxLikelihood(PartialLikelihood[CoxFamily]):
    """`label` names the cause, if this is one factor of a larger likelihood."""

    efron: bool = True
    label: str = ""

    def build_family(self, episodes: Sample) -> CoxFamily:
        return CoxFamily(episodes.build_risk_sets(), self.efron, episodes.offset)

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,)

    def simulate_study(self, truth: Parameters, rng: np.random.Generator) -> Self:
        return self.with_data(*self._outcome_sampler.simulate_sample(truth.coef[0], rng))

    @cached_property
    def _outcome_sampler(self) -> OutcomeSampler:
        ordered = self.select_rows(self.canonical_order)
        return OutcomeSampler(ordered.sample, ordered.covariates)

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        if bias is not None:
            baseline = estimate_true_baseline(self.family, self.X, self.estimate_true_predictor(bias.inflations[0]))
        else:
            baseline = self._compute_baseline(self.mle.minimum, self.design.X)
        return self._build_parameters(estimates[0].coef, baseline, estimates[0].covariance)

    def estimate_penalised_parameters(self, coef: Vector, predictor: NoisyPredictor | None) -> Parameters:
        if predictor is None:
            return super().estimate_penalised_parameters(coef, None)
        steps = estimate_true_baseline(self.family, np.zeros((len(self.X), 1)), predictor).steps
        return self._build_parameters(coef, Baseline.from_steps(steps))


def record_step_variance_factor(result: RegressionResult, sample: Sample, config: FitConfig) -> RegressionResult:
    """Record the factor on the baselines' variance that sampling weights call for, if the fit did not apply it.

    An uncorrected fit keeps the variance of R's `survfit`, which takes each weight for a count of patients.
    """
    if config.correction is not None or not sample.robust or sample.weights is None:
        return result
    weights = sample.weights[sample.outcome.event]
    factor = float(np.sum(weights**2) / weights.sum())
    return replace(result, statistics=result.statistics | frozendict(step_variance_factor=factor))
