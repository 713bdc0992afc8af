"""The likelihood of effects that are splines in time.

Every estimate, standard error and test comes from `TimeSplineLikelihood`, which expands no row. The size of the
overfitting, the shrinkage of predictions and the draws of missing values need a linear predictor for each row. They
come from the same coefficients with the splines held constant over about a dozen periods, in `SteppedLikelihood`.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from outlast.data.outcome import has_intervals
from outlast.data.sample import Sample
from outlast.data.time_spline import STEP_COUNT, TimeSpline
from outlast.errors import InputError, format_list
from outlast.families.cox import CoxPoint
from outlast.families.time_spline_cox import TimeSplineFamily, TimeSplineMatrix
from outlast.inference.baseline import Baseline, smooth_steps
from outlast.inference.bias.inflation import Bias
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset
from outlast.inference.design import require_factor
from outlast.inference.estimates import Estimates
from outlast.inference.parameters import Parameters
from outlast.inference.pipeline import fit_regression, select_estimable_columns
from outlast.inference.results import RegressionResult
from outlast.inference.skew import compute_loss_skew
from outlast.inference.stabilisation import StabilisedFit
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.numerics.solvers import evaluate_state, minimize_newton

OBSTACLE = "time_splines"
MIN_SHARE = 0.3  # of the exact information on any combination of coefficients, which the steps must retain
REFINEMENT = 3  # the factor on the number of steps, if they do not
MAX_REFINED_CELLS = 100_000_000
MAX_KNOT_SE = 5.0  # of a log hazard ratio at a knot, for a level or a standard deviation, under the null model
MAX_KNOT_EFFECT = 15.0  # likewise, of its estimate


@dataclass
class TimeSplineLikelihood(CoxLikelihood):
    """The exact partial likelihood, for maximum likelihood only. `sample` has no periods."""

    _: KW_ONLY
    spline: TimeSpline

    @cached_property
    def X(self) -> Matrix:
        return cast(Matrix, TimeSplineMatrix(np.asarray(self.covariates.centred), self.spline, self.covariates.indices))

    def build_family(self, episodes: Sample) -> TimeSplineFamily:
        return TimeSplineFamily(episodes.build_risk_sets(), self.spline, self.efron, episodes.offset)

    def needs_penalty(self, allows_penalty: bool) -> bool:
        if super().needs_penalty(True):
            raise InputError(
                f"time_splines takes no penalty, and {self.width:,} coefficients are too many for these rows without "
                "one. Use fewer covariates or time_knots, or periods."
            )
        return False

    def find_replica_obstacle(self, covariates_per_event: float) -> str:
        return OBSTACLE

    def evaluate_at(self, coef: Vector) -> CoxPoint:
        return self.family.evaluate(linalg.matvec(self.X, coef))

    def approximate_by_steps(self) -> SteppedLikelihood:
        """Use as many steps as keep most of the information. A level with few subjects at risk can need many."""
        step_count, null = STEP_COUNT, self.design.null
        while True:
            sample = replace(self.sample, periods=self.spline.approximate_by_steps(self.sample.outcome, step_count)[0])
            stepped = SteppedLikelihood(sample, self.covariates, self.efron, spline=self.spline)
            stepped.exact = self
            if (
                null.factor is None
                or _compute_retained_information(stepped.design.null.factor, null.factor) > MIN_SHARE
            ):
                return stepped
            if step_count > self.event_count or REFINEMENT * stepped.X.size > MAX_REFINED_CELLS:
                raise InputError(
                    "A term of time_splines varies among too few of the subjects at risk for so many knots. Merge its "
                    "rare levels, or use fewer time_knots, or periods."
                )
            step_count *= REFINEMENT


@dataclass
class SteppedLikelihood(CoxLikelihood):
    """Its fits are on the periods of `sample`, and what it reports is converted to that of `exact`."""

    _: KW_ONLY
    spline: TimeSpline

    @cached_property
    def exact(self) -> TimeSplineLikelihood:
        return TimeSplineLikelihood(replace(self.sample, periods=None), self.covariates, self.efron, spline=self.spline)

    def needs_penalty(self, allows_penalty: bool) -> bool:
        return False

    def find_estimable_columns(self, is_penalised: bool) -> Mask:
        return self.exact.find_estimable_columns(is_penalised)

    def find_replica_obstacle(self, covariates_per_event: float) -> str:
        return OBSTACLE

    @property
    def mle_estimates(self) -> tuple[Estimates, ...]:
        return self.exact.mle_estimates

    @property
    def mle_parameters(self) -> Parameters:
        return self.exact.mle_parameters

    @property
    def log_likelihood(self) -> float:
        return self.exact.log_likelihood

    @property
    def has_finite_mle(self) -> bool:
        return self.exact.has_finite_mle and not self.mle.estimates.is_infinite.any()

    def select_reported_fit(self, is_corrected: bool) -> StabilisedFit:
        if is_corrected and self.is_stabilised:
            return self._exact_stabilised
        return self.exact.select_reported_fit(is_corrected=False)

    @cached_property
    def _exact_stabilised(self) -> StabilisedFit:
        """The exact fit under the stabilising penalties, which are quadratic in the coefficients."""
        fit, design = self.stabilised, self.exact.design
        objective = replace(design.build_objective(), ridge=fit.objective.ridge)
        if fit.objective.predictor_penalty is not None:
            gram = linalg.compute_gram(fit.objective.X, fit.objective.predictor_penalty)
            objective.quadratic = gram if objective.quadratic is None else gram + objective.quadratic
        start = evaluate_state(objective, np.zeros(self.width))
        factor = require_factor(linalg.cholesky(objective.compute_hessian(start.point)))
        minimum = minimize_newton(objective, start, factor)
        return StabilisedFit(design, design.family.weight, objective, minimum, divergence=fit.divergence)

    def estimate_coefficients(self, bias: Bias | None, uses_wald: bool) -> tuple[Estimates, ...]:
        if bias is None:
            return self.exact.estimate_coefficients(None, uses_wald)
        (stepped,), (inflation,) = super().estimate_coefficients(bias, uses_wald), bias.inflations
        fit = self.select_reported_fit(is_corrected=True)
        covariance = fit.compute_raw_covariance()[0] * (inflation.dispersion / inflation.kappa**2)
        is_infinite = self.mle_estimates[0].is_infinite & (not self.is_stabilised)
        skew = compute_loss_skew(fit.design, fit.objective, fit.coef, fit.inverse_hessian) * inflation.kappa
        coef = fit.coef / inflation.kappa
        return (replace(stepped, coef=coef, sampling_covariance=covariance, skew=skew, is_infinite=is_infinite),)

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        """The exact Breslow estimate gets the factors by which the correction changes that of the steps."""
        if bias is None:
            return self.exact.estimate_parameters(None, estimates)
        parameters = super().estimate_parameters(bias, estimates)
        breslow = Baseline.from_point(self.exact.family, self.exact.X, self.exact.evaluate_at(estimates[0].coef))
        stepped = parameters.baselines[0]
        factors = breslow.steps / self._compute_breslow_steps(self.stabilised.coef / bias.inflations[0].kappa)
        baseline = replace(breslow, steps=stepped.steps * factors, variance=stepped.variance * factors**2)
        return replace(parameters, baselines=(baseline,))

    def fit_predictor(self, coef: Matrix, scores: Sequence[Matrix], parameters: Parameters) -> Parameters:
        predictor = super().fit_predictor(coef, scores, parameters)
        if not coef.any():
            return predictor
        factors = self.exact.evaluate_at(coef[0]).hazard / self._compute_breslow_steps(coef[0])
        return predictor.with_steps([smooth_steps(predictor.baselines[0].steps * factors, self.family.sets)])

    def _compute_breslow_steps(self, coef: Vector) -> Vector:
        return self.family.evaluate(linalg.matvec(self.X, coef)).hazard


def fit_time_splines(dataset: Dataset, config: FitConfig, ties: str) -> RegressionResult:
    """Fit a `dataset` whose sample has a `TimeSpline`."""
    sample, spline = dataset.sample, dataset.sample.periods
    assert isinstance(spline, TimeSpline)
    if has_intervals(sample.y):
        raise InputError("time_splines needs exact or right-censored times, not intervals.")
    if ties == "exact":
        raise InputError("time_splines needs ties='efron' or 'breslow', not 'exact'.")
    if config.requests_penalty or config.blocks is not None:
        raise InputError("time_splines takes no penalty, alpha or blocks; leave those out, or use periods.")
    exact = TimeSplineLikelihood(replace(sample, periods=None), dataset.covariates, ties == "efron", spline=spline)
    exact = select_estimable_columns(exact, dataset, config)[0]
    is_imputed = not dataset.is_complete and config.missing == "impute"
    if config.correction is None:
        return fit_regression([exact.approximate_by_steps() if is_imputed else exact], dataset, config)
    # Where a level has few subjects or events, its spline is unbounded, and distorts the correction and all curves.
    design = exact.design
    units = np.sqrt(np.where(dataset.design.is_binary[spline.source[exact.covariates.indices]], 1.0, design.variance))
    null_se = np.sqrt(linalg.invert_cholesky(require_factor(design.null.factor)).diagonal() * design.event_weight)
    _require_determined_knots(exact, null_se * units < MAX_KNOT_SE)
    likelihood: CoxLikelihood = exact
    if is_imputed or _needs_correction(exact, config):
        likelihood = exact.approximate_by_steps()
    coef = likelihood.select_reported_fit(is_corrected=likelihood is not exact).coef
    _require_determined_knots(exact, np.abs(coef) * units < MAX_KNOT_EFFECT)
    return fit_regression([likelihood], dataset, config)


def _require_determined_knots(exact: TimeSplineLikelihood, is_determined: Mask) -> None:
    """Raise InputError if a spline has a coefficient that was left out, or is not marked among the fitted ones."""
    spline, indices = exact.spline, exact.covariates.indices
    is_rejected = ~spline.is_active.all(axis=0) & np.isin(spline.source, spline.source[indices])
    is_rejected[indices[is_determined]] = False
    if names := [spline.names[index] for index in np.flatnonzero(is_rejected)]:
        raise InputError(
            f"There is almost no information on {format_list(names)}: too few of the events or of the subjects at risk "
            "then differ in it. Merge rare levels, give time_knots as 'auto' or as other times, or use periods."
        )


def _compute_retained_information(factor: Matrix | None, exact_factor: Matrix) -> float:
    """Return the least ratio of two informations in any direction, from their Cholesky factors."""
    return 0.0 if factor is None else float(np.linalg.svdvals(np.linalg.solve(exact_factor, factor))[-1] ** 2)


def _needs_correction(exact: TimeSplineLikelihood, config: FitConfig) -> bool:
    is_negligible = exact.expected_bias < exact.negligible_bias["bootstrap"] and exact.has_finite_mle
    return config.correction != "auto" or not is_negligible
