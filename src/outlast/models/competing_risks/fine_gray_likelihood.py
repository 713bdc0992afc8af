"""Fine and Gray's partial likelihood, with its baseline subdistribution hazard."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from outlast.data.sample import Sample
from outlast.families import Point
from outlast.families.cox import CoxPoint
from outlast.families.fine_gray import FineGrayFamily
from outlast.inference.baseline import Baseline
from outlast.inference.bias.inflation import Bias
from outlast.inference.design import Design
from outlast.inference.estimates import Estimates
from outlast.inference.notes import Wording
from outlast.inference.parameters import Parameters, compute_risks
from outlast.models.competing_risks.fine_gray_sample import StudySampler, SubdistributionSample
from outlast.models.cox.partial_likelihood import PartialLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

MAX_CLUSTERED_STRATUM_SIZE = 50


@dataclass
class FineGrayLikelihood(PartialLikelihood[FineGrayFamily]):
    """With `pools_strata`, all strata share one distribution of censoring and entry."""

    wording = Wording("proportional subdistribution hazards", null_prediction="the Aalen-Johansen curve")
    relative_table_cost = 2
    negligible_bias = frozendict(bootstrap=0.005)  # below Cox's, which has the replica theory for the range between

    sample: SubdistributionSample
    efron: bool = False
    pools_strata: bool = False

    def build_family(self, episodes: Sample) -> FineGrayFamily:
        assert isinstance(episodes, SubdistributionSample)
        return FineGrayFamily(
            episodes.outcome,
            episodes.has_cause,
            episodes.weights,
            self.efron,
            episodes.offset,
            strata=episodes.strata,
            periods=episodes.period_indices,
            pools_strata=self.pools_strata,
        )

    @property
    def is_robust(self) -> bool:
        """The estimated weights make this a pseudo-likelihood, whose information is not the variance of its score."""
        return True

    @property
    def clusters_by_stratum(self) -> bool:
        """Whether the sandwich sums over strata. One over rows would miss about 1 / `stratum_size` of the variance."""
        sample = self.sample
        if sample.strata is None or sample.clusters is not None:
            return False
        return sample.stratum_size < min(int(sample.strata.max()) + 1, MAX_CLUSTERED_STRATUM_SIZE)

    @cached_property
    def design(self) -> Design:
        design, sample = super().design, self.sample
        return _SandwichDesign(
            **{field.name: getattr(design, field.name) for field in fields(design)},
            strata=sample.episode_sample.strata if self.clusters_by_stratum else None,
            has_fractional_counts=not sample.robust and sample.weights is not None and sample.frequencies is None,
        )

    @property
    def max_width(self) -> int:
        sets = self.family.sets
        return super().max_width + int(np.count_nonzero((sets.last == sets.first)[sets.competing_rows]))

    @property
    def step_variance_factor(self) -> float:
        """`_build_baseline` applies the factor, so that uncorrected fits have it too."""
        return 1.0

    def find_replica_obstacle(self, covariates_per_event: float) -> str:
        return "a subdistribution hazard"

    def extract_parameters(self, family: FineGrayFamily, coef: Vector, point: Point) -> Parameters:
        """Bias is measured at each stratum's own means, `design.X` = 0, whatever the centring behind `point`."""
        assert isinstance(point, CoxPoint)
        starts = family.sets.starts
        rows = family.sets.event_rows.take(starts[:-1], mode="clip")
        factors = compute_risks(point.eta[rows] - self.design.X[rows] @ coef).repeat(starts[1:] - starts[:-1])
        return self._build_parameters(coef, Baseline.from_steps(point.hazard * factors))

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        if bias is None:
            baseline = self._compute_baseline(self.mle.minimum, self.design.X)
        else:
            fit = self.stabilised
            fitted = self._build_parameters(fit.coef, self._compute_baseline(fit.minimum, fit.objective.X))
            baseline = self._move_origin(self.remove_bias(self._move_origin(fitted, 1), bias), -1).baselines[0]
        return self._build_parameters(estimates[0].coef, baseline, estimates[0].covariance)

    def simulate_study(self, truth: Parameters, rng: np.random.Generator) -> Self:
        sample, covariates = self._study_sampler.simulate_sample(self._move_origin(truth, -1), rng)
        sample.outcome.for_cause(sample.outcome.causes[sample.cause - 1]).require_events()
        return replace(self, sample=sample, covariates=covariates)

    def _build_baseline(self, X: Matrix, point: CoxPoint) -> Baseline:
        baseline = super()._build_baseline(X, point)
        return replace(baseline, variance=baseline.variance * super().step_variance_factor)

    def _move_origin(self, parameters: Parameters, sign: Literal[1, -1]) -> Parameters:
        """Convert a baseline at `X` = 0 to one at `design.X` = 0 or, if `sign` is -1, back."""
        if self.design.X is self.X:
            return parameters
        rows, baseline = self.family.sets.event_rows, parameters.baselines[0]
        factors = compute_risks(linalg.matvec(self.X[rows] - self.design.X[rows], sign * parameters.coef[0]))
        variance = baseline.variance * factors**2 if len(baseline.variance) else baseline.variance
        return replace(parameters, baselines=(replace(baseline, steps=baseline.steps * factors, variance=variance),))

    @cached_property
    def _study_sampler(self) -> StudySampler:
        ordered = self.select_rows(self.canonical_order)
        return StudySampler(ordered.sample, ordered.covariates)


@dataclass
class _SandwichDesign(Design):
    """Attributes:
    strata: If given, they are the sandwich's independent units.
    has_fractional_counts: Whether weights count patients although they are not integers, as robust=False declares.
    """

    strata: Index | None = None
    has_fractional_counts: bool = False

    def sum_scores(self, scores: Matrix) -> Matrix:
        if self.strata is not None:
            return sum_by_group(scores, self.strata, self.strata.max() + 1)
        if self.has_fractional_counts:
            scores = linalg.scale_rows(scores, self.family.weight**-0.5)
        return super().sum_scores(scores)
