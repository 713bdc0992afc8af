"""What the partial likelihoods of Cox and of Fine and Gray share: one baseline hazard in each stratum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from outlast.data.step_function import EventTimes
from outlast.families import CoxFamily, CoxPoint
from outlast.inference.baseline import Baseline, smooth_steps
from outlast.inference.bias.inflation import NoisyPredictor
from outlast.inference.parameters import Parameters
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.solvers import Minimum


@dataclass
class PartialLikelihood[F: CoxFamily](ProfileLikelihood[F]):
    """A subclass gives `build_family`, `estimate_parameters` and `simulate_study`."""

    @property
    def grid(self) -> EventTimes:
        sets = self.family.sets
        return EventTimes(sets.times, sets.starts, self.sample.outcome.tolerance)

    @property
    def max_width(self) -> int:
        sets = self.family.sets
        return int(np.count_nonzero(sets.last > sets.first) - np.count_nonzero(sets.is_stratum_start[:-1]))

    @property
    def mean_leverage(self) -> float:
        """However strong the signal, each event is informative. Only sampling weights can concentrate that."""
        return super().mean_leverage / 2 if self.sample.robust and self.sample.weights is not None else 0.0

    def estimate_penalised_parameters(self, coef: Vector, predictor: NoisyPredictor | None) -> Parameters:
        steps = self.family.evaluate(linalg.matvec(self.X, coef)).hazard
        return self._build_parameters(coef, Baseline.from_steps(steps))

    def anonymize(self, parameters: Parameters) -> Parameters:
        baseline = parameters.baselines[0].anonymize(self.grid, self.family.sets)
        return replace(
            parameters, baselines=(replace(baseline, variance=baseline.variance * self.step_variance_factor),)
        )

    @property
    def step_variance_factor(self) -> float:
        """The steps' variance takes each weight for a count of patients, which in a robust fit it is not."""
        if not self.sample.robust:
            return 1.0
        weights = self.family.weight[self.event_rows]
        return float(np.sum(weights**2) / weights.sum())

    def fit_predictor(self, coef: Matrix, scores: Sequence[Matrix], parameters: Parameters) -> Parameters:
        """The baseline is Breslow's on the left-out predictor or, without any signal, the Kaplan-Meier curve."""
        family = self.family
        if not coef.any() and family.offset is None:
            steps = family.sets.compute_product_limit()[0]
        else:
            steps = smooth_steps(np.mean([family.evaluate(table[0]).hazard for table in scores], axis=0), family.sets)
        return self._build_parameters(coef[0], Baseline.from_steps(steps))

    def fit_score_model(self, scores: Matrix) -> Parameters:
        column, point = np.ascontiguousarray(scores.T), self.family.evaluate(scores[0])
        information = self.family.compute_information(column, point)[0, 0] / self.design.score_weight
        # Each patient's score comes from the others' outcomes, so every pair enters the slope twice, not once.
        variance = np.array([[2 / information if information > 0 else 0.0]])
        return self.anonymize(self._build_parameters(np.ones(1), self._build_baseline(column, point), variance))

    def compute_attenuation(self) -> float:
        """Return the mean cumulative hazard at an event."""
        return float((self.stabilised.minimum.point.curvature / self.family.weight)[self.event_rows].mean())

    def _build_parameters(self, coef: Vector, baseline: Baseline, covariance: Matrix | None = None) -> Parameters:
        parameters = Parameters(coef[None], grids=(self.grid,), baselines=(baseline,))
        return parameters if covariance is None else replace(parameters, covariance=covariance)

    def _compute_baseline(self, minimum: Minimum, X: Matrix) -> Baseline:
        """Return Breslow's baseline at `self.X` = 0, from a `minimum` for `X`, which may be centred differently."""
        point = minimum.point if X is self.X else self.family.evaluate(linalg.matvec(self.X, minimum.coef))
        return self._build_baseline(self.X, point)

    def _build_baseline(self, X: Matrix, point: CoxPoint) -> Baseline:
        return Baseline.from_point(self.family, X, point)
