"""The likelihood of parametric survival regression.

`Parameters.coef` is on the scale of z, where a positive coefficient means an earlier event. `report` converts it to log
time ratios. `families.parametric_baseline` has the layout of `Parameters.nuisance` and `Parameters.constants`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import logsumexp
lazy from scipy.optimize import minimize

from outlast.data.ordering import sample_normal
from outlast.data.outcome import Outcome
from outlast.data.risk_sets import RiskSets
from outlast.data.sample import Sample
from outlast.errors import ConvergenceError, InputError, format_count
from outlast.families import CoxFamily, Point
from outlast.families.parametric import MAX_GAMMA, ParametricFamily, ParametricPoint
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.families.parametric_terms import find_exact_rows
from outlast.families.penalties import PenalisedLoss
from outlast.families.time_distributions import DISTRIBUTIONS
from outlast.inference.bias.correction import solve_replica_equations
from outlast.inference.bias.inflation import Bias, NoisyPredictor
from outlast.inference.bias.simulation import SimulationBudget
from outlast.inference.bias.subsampling import Refit
from outlast.inference.censoring import apply_censoring
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.inference.lasso.record import PenaltyPath
from outlast.inference.likelihood import Inference, PosteriorDraw
from outlast.inference.mle import MleFit, compute_influence
from outlast.inference.notes import Wording
from outlast.inference.parameters import Parameters, join_covariance
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.inference.results import Part
from outlast.models.parametric.time_ratios import convert_to_time_ratios
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.implicit_matrix import multiply_lazily
from outlast.numerics.solvers import Minimum
from outlast.replica.cox import FollowUpCells
from outlast.replica.order_parameters import MAX_SIGNAL
from outlast.replica.power_baseline import PowerBaselineDistribution

MAX_COVARIATES_PER_EVENT = 0.9  # for maximum likelihood. At 1 the events are fitted exactly, with a scale of zero
MAX_LEVEL_VARIANCE = 1e3  # at known coefficients
MIN_SLOPE = 1e-4
SPLINE_FLATTENING_RANGE = (0.2, 2.0)
QUADRATURE_NODES = np.linspace(-4.5, 4.5, 37)  # in standard deviations


@dataclass
class ParametricLikelihood(ProfileLikelihood[ParametricFamily]):
    wording = Wording(
        premise="a correctly specified distribution of the times", null_prediction="the same fitted curve"
    )
    relative_table_cost = 2
    negligible_bias = frozendict(replica=0.005, bootstrap=0.005)
    simulation_budget = SimulationBudget(12, 2000, (60, 100), 100, MAX_SIGNAL)

    baseline: ParametricBaseline

    def build_family(self, episodes: Sample) -> ParametricFamily:
        return ParametricFamily(
            self.baseline,
            episodes.outcome,
            episodes.row_weights,
            episodes.strata,
            episodes.offset,
            has_intercept=self.covariates.centre is None,
            event_weight=self._event_weight,
            template=vars(self).get("family"),
        )

    @cached_property
    def _event_weight(self) -> float:
        if not self.sample.robust:
            return 1.0
        episodes = self.sample.episode_sample
        weights = episodes.row_weights[episodes.outcome.event]
        return float(np.sum(weights**2) / weights.sum())

    # The data

    @property
    def max_width(self) -> int:
        return math.ceil(MAX_COVARIATES_PER_EVENT * min(self.event_count, self.sample.patient_count))

    def needs_penalty(self, allows_penalty: bool) -> bool:
        return super().needs_penalty(allows_penalty) and self.width > self.max_width

    def find_estimable_columns(self, is_penalised: bool) -> Mask:
        _require_finite_fit(self.design.null_point)
        return super().find_estimable_columns(is_penalised)

    # Fits

    @cached_property
    def mle(self) -> MleFit:
        fit = super().mle
        point, entry = fit.minimum.point, self.sample.outcome.entry
        _require_finite_fit(point)
        self._require_finite_shape(point.gamma)
        if entry is not None and entry.all() and point.covariance[0, 0] * self._event_weight > MAX_LEVEL_VARIANCE:
            raise ConvergenceError(
                f"With this delayed entry, the {self.baseline.distribution.label} likelihood has no maximum: it keeps "
                "rising as the distribution moves to before the entry times. Use another distribution, or Cox."
            )
        return fit

    @cached_property
    def mle_parameters(self) -> Parameters:
        return self._build_fit_parameters(self.mle_objective, self.mle.minimum, self.mle.estimates.sampling_covariance)

    @property
    def log_likelihood(self) -> float:
        return self._compute_log_likelihood(self.mle.minimum.point)

    @property
    def null_log_likelihood(self) -> float:
        return self._compute_log_likelihood(self.design.null_point)

    def extract_parameters(self, family: ParametricFamily, coef: Vector, point: Point) -> Parameters:
        """`point` can come from columns that were centred differently from `X`."""
        assert isinstance(point, ParametricPoint)
        return self._build_parameters(coef, family.extrapolate_gamma(point, linalg.matvec(self.X, coef)))

    def _compute_log_likelihood(self, point: Point) -> float:
        assert isinstance(point, ParametricPoint)
        return self.family.terms.compute_guard_loss(point.evaluation) - point.loss

    def _build_fit_parameters(self, objective: PenalisedLoss, minimum: Minimum, covariance: Matrix) -> Parameters:
        """Return the parameters at `minimum` with their joint covariance, given the coefficients' `covariance`."""
        family, point, design = self.family, minimum.point, self.design
        gamma_covariance, cross_covariance = point.covariance, None
        if design.robust:
            influence = linalg.matmul(design.sum_scores(family.compute_gamma_scores(point)), point.covariance)
            gamma_covariance = linalg.compute_gram(influence)
            inverse_hessian = linalg.invert_cholesky(minimum.cholesky_factor)
            cross_covariance = influence.T @ compute_influence(objective, point, inverse_hessian, design)
        joint = join_covariance(
            covariance, gamma_covariance, family.compute_sensitivity(self.X, point), cross_covariance
        )
        gamma = family.extrapolate_gamma(point, linalg.matvec(self.X, minimum.coef))
        return self._build_parameters(minimum.coef, gamma, joint)

    def _build_parameters(self, coef: Vector, gamma: Vector, covariance: Matrix | None = None) -> Parameters:
        """`covariance` is that of `coef` and `gamma`, and is overwritten."""
        nuisance, width = gamma.copy(), len(coef)
        if self.covariates.centre is not None:  # predictions are made from centred columns
            centre = self.covariates.centre[self.covariates.indices]
            nuisance[0] += centre @ coef
            if covariance is not None:
                covariance[width] += centre @ covariance[:width]
                covariance[:, width] += covariance[:, :width] @ centre
        if self.baseline.distribution.has_scale:
            if gamma[1] < MIN_SLOPE:
                raise InputError(
                    "Rows seen later have had the event no more often, so no survival distribution fits them."
                )
            nuisance[1] = np.log(gamma[1])
            if covariance is not None:
                covariance[width + 1] /= gamma[1]
                covariance[:, width + 1] /= gamma[1]
        parameters = Parameters(coef[None], nuisance, constants=self.baseline.constants)
        return parameters if covariance is None else replace(parameters, covariance=covariance)

    # The choice of a correction

    @property
    def mean_leverage(self) -> float:
        """However strong the signal, each event is informative. Only sampling weights can concentrate that."""
        return super().mean_leverage / 2 if self.sample.robust and self.sample.weights is not None else 0.0

    def find_replica_obstacle(self, covariates_per_event: float) -> str | None:
        y, distribution = self.sample.outcome, self.baseline.distribution
        if distribution != DISTRIBUTIONS["weibull"]:
            return f"the {distribution.label} distribution"
        if (y.event & ~find_exact_rows(y)).any():
            return "interval censoring"
        if self.sample.strata is not None:
            return "a scale for each stratum"
        return super().find_replica_obstacle(covariates_per_event)

    @property
    def bootstrap_skip_reason(self) -> None:
        """The scale can be biased by much of its standard error where the coefficients are not."""
        return None

    # Bias

    @cached_property
    def distribution_factory(self) -> Callable[[float], PowerBaselineDistribution]:
        """A fitted Weibull baseline is a power of the true one, for which the replica equations are exact."""
        y, offset = self.sample.outcome, self.sample.offset
        if offset is not None:
            factors = np.exp(-offset)
            y = y.replace(time=y.time * factors, entry=None if y.entry is None else y.entry * factors)
        return partial(PowerBaselineDistribution, FollowUpCells.from_family(CoxFamily(RiskSets(y))))

    def estimate_replica_bias(self) -> Bias:
        inflation, solution = solve_replica_equations(self.stabilised, self.distribution_factory)
        return Bias((inflation,), solution.nuisance - self.distribution_factory(solution.signal).nuisance)

    def refit_reweighted(self, factors: Vector) -> Refit:
        """Measure the coefficients and the slope alike, so that their common inflation cancels in a time ratio.

        The linear move is that of all the parameters together, since profiling `gamma` again would put part of the
        bias into it. The slope's change is relative, as kappa is, and not logarithmic.
        """
        parameters = super().refit_reweighted(factors).parameters
        if self.baseline.distribution.has_scale:
            nuisance, fitted = parameters.nuisance, self.stabilised_parameters.nuisance[1]
            nuisance[1] = fitted + np.expm1(nuisance[1] - fitted)
        return Refit(parameters, linalg.rmatvec(self._row_influence, factors - 1)[None])

    @cached_property
    def _row_influence(self) -> Matrix:
        fit = self.stabilised
        return multiply_lazily(
            self.family.compute_score_residuals(fit.objective.X, fit.minimum.point), fit.inverse_hessian
        )

    def _subsample(self) -> Bias:
        """Convert the slope's bias from a share of the fitted slope to a difference of logarithms."""
        bias = super()._subsample()
        if self.baseline.distribution.has_scale:
            bias.nuisance[1] = -np.log(max(1 - bias.nuisance[1], 0.3))
        return bias

    def remove_bias(self, parameters: Parameters, bias: Bias) -> Parameters:
        """A spline is only shifted and flattened, as a Weibull baseline is, so that it keeps increasing."""
        corrected, baseline = super().remove_bias(parameters, bias), self.baseline
        if not baseline.distribution.is_spline:
            return corrected
        basis = baseline.compute_basis(np.quantile(baseline.knots, [0.25, 0.5, 0.75]))
        nuisance = parameters.nuisance.copy()
        for indices in baseline.parameter_indices:
            fitted, target = nuisance[indices] @ basis, corrected.nuisance[indices] @ basis
            factor = np.clip((target[2] - target[0]) / (fitted[2] - fitted[0]), *SPLINE_FLATTENING_RANGE)
            nuisance[indices] *= factor
            nuisance[indices[0]] += target[1] - factor * fitted[1]
        return replace(corrected, nuisance=nuisance)

    def simulate_outcome(self, truth: Parameters, eta: Matrix, rng: np.random.Generator) -> Outcome:
        sample, baseline = self.sample, self.baseline
        y, gamma = sample.outcome, baseline.convert_to_gamma(truth.nuisance)
        predictor = eta[0] if sample.offset is None else eta[0] + baseline.convert_offset(gamma, sample.offset)
        hazard = rng.exponential(size=len(y))
        if y.entry is not None:
            entry = np.maximum(y.entry, 0.0)  # a first episode's entry can be negative
            y = y.replace(entry=entry)
            hazard += baseline.compute_cumulative_hazard(gamma, entry, predictor, sample.strata)
        times = baseline.invert_cumulative_hazard(gamma, hazard, predictor, sample.strata)
        return apply_censoring(y, times, rng)

    # Estimates

    def estimate_parameters(self, bias: Bias | None, estimates: Sequence[Estimates]) -> Parameters:
        if bias is None:
            return self.mle_parameters
        parameters = self.remove_bias(self._stabilised_with_covariance, bias)
        # An error in kappa rescales the coefficients and the slope together, and so leaves time ratios unchanged.
        direction = np.append(parameters.coef, np.zeros(len(parameters.nuisance)))
        if self.baseline.distribution.has_scale:
            direction[self.width + 1] = 1.0
        added_covariance = estimates[0].kappa_variance * np.outer(direction, direction)
        return replace(parameters, covariance=parameters.covariance + added_covariance)

    @cached_property
    def _stabilised_with_covariance(self) -> Parameters:
        fit = self.stabilised
        return self._build_fit_parameters(fit.objective, fit.minimum, fit.compute_raw_covariance()[0])

    def estimate_penalised_parameters(self, coef: Vector, predictor: NoisyPredictor | None) -> Parameters:
        if predictor is None:
            return self._build_parameters(coef, self.family.evaluate(linalg.matvec(self.X, coef)).gamma)
        return self._build_parameters(coef, self._solve_true_gamma(predictor))

    def _solve_true_gamma(self, predictor: NoisyPredictor) -> Vector:
        """Maximise the Weibull likelihood, integrated over what is unknown of each row's true predictor."""
        family, (means, spread) = self.family, predictor.compute_posterior()
        rows = np.tile(np.arange(len(means)), len(QUADRATURE_NODES))
        eta = (means + spread * QUADRATURE_NODES[:, None]).ravel()
        log_weights = -(QUADRATURE_NODES[:, None] ** 2) / 2
        event_count = np.count_nonzero(family.y.event)

        def compute_loss(nuisance: Vector) -> float:
            losses = family.compute_unweighted_losses(self.baseline.convert_to_gamma(nuisance), rows, eta)
            log_likelihoods = logsumexp(log_weights - losses.reshape(len(log_weights), -1), axis=0)
            return float(-log_likelihoods.sum() / event_count - nuisance[1])

        level, slope = family.evaluate(means).gamma
        return self.baseline.convert_to_gamma(minimize(compute_loss, [level, np.log(slope)], method="BFGS").x)

    def estimate_auxiliary(self, parameters: Parameters, bias: Bias | None) -> Estimates:
        """Return the log shape of each stratum and then any Q, if the distribution has a scale."""
        baseline = self.baseline
        if not baseline.distribution.has_scale:
            return super().estimate_auxiliary(parameters, bias)
        weights = np.zeros((len(baseline.parameter_indices), baseline.parameter_count))
        weights[:, 1] = 1.0
        np.put_along_axis(weights, baseline.parameter_indices[:, baseline.block_size :], 1.0, axis=1)
        weights = np.vstack([weights, np.eye(baseline.parameter_count)[baseline.shape_indices[:1]]])
        return _combine_parameters(parameters, np.pad(weights, ((0, 0), (self.width, 0))))

    def _estimate_shapes_and_rates(self, parameters: Parameters, centre: Vector, offset_centre: float) -> Estimates:
        """Return each stratum's shape per unit of time, and its log hazard at time zero with every covariate zero."""
        baseline, log_time_unit = self.baseline, self.baseline.constants[0]
        identity = np.eye(baseline.parameter_count, self.width + baseline.parameter_count, self.width)
        shapes = identity[baseline.shape_indices] * np.exp(-log_time_unit)
        levels = identity[baseline.parameter_indices[:, 0]] + baseline.has_stratum_levels * identity[0]
        levels[:, : self.width] = -centre
        estimates = _combine_parameters(parameters, np.stack([shapes, levels], axis=1).reshape(2 * len(shapes), -1))
        return replace(estimates, coef=estimates.coef - np.tile([0.0, log_time_unit + offset_centre], len(shapes)))

    def report(self, inference: Inference, centre: Vector, offset_centre: float) -> Inference:
        distribution = self.baseline.distribution
        if distribution.is_spline:
            return inference
        if (periods := self.sample.periods) is not None:  # the intercept is that of the first period
            centre = centre * periods.is_active[0, self.covariates.indices]
        if distribution.transform is not None:
            return replace(
                inference, auxiliary=self._estimate_shapes_and_rates(inference.parameters, centre, offset_centre)
            )
        is_stabilised = inference.overfitting[0].is_stabilised
        stabilised = self.stabilised_parameters if is_stabilised else inference.mle_parameters
        return convert_to_time_ratios(
            inference, stabilised, self.baseline, centre if self.covariates.centre is None else None, offset_centre
        )

    def _require_finite_shape(self, gamma: Vector) -> None:
        distribution, shapes = self.baseline.distribution, gamma[self.baseline.shape_indices]
        if (shape := distribution.shape) is not None and np.abs(shapes).max() > shape.limit:
            raise ConvergenceError(
                f"The {distribution.label} likelihood has no maximum: it keeps rising as {shape.name} diverges "
                f"({format_count(self.event_count, 'event')}, {format_count(self.width, 'coefficient')}). Use fewer "
                "covariates, or another distribution."
            )

    def convert_path(self, part: Part) -> PenaltyPath:
        """Return the path of `part` as log time ratios, each at the scale that is fitted with its coefficients."""
        path = part.path
        assert path is not None
        slopes = np.ones(len(path.coefs))
        if self.baseline.distribution.has_scale:
            X = self.select_columns(np.isin(self.covariates.indices, part.indices[path.columns])).X
            X = np.ascontiguousarray(X[:, path.columns.argsort().argsort()])
            slopes = np.array([self.family.evaluate(linalg.matvec(X, coef)).gamma[1] for coef in path.coefs])
        return replace(path, coefs=0.0 - path.coefs / slopes[:, None])

    # Prediction

    def fit_predictor(self, coef: Matrix, scores: Sequence[Matrix], parameters: Parameters) -> Parameters:
        gamma = np.mean([self.family.evaluate(table[0]).gamma for table in scores], axis=0)
        return self._build_parameters(coef[0], gamma)

    def fit_score_model(self, scores: Matrix) -> Parameters:
        family, column = self.family, np.ascontiguousarray(scores.T)
        point, score_weight = family.evaluate(scores[0]), self.design.score_weight
        information = family.compute_information(column, point)[0, 0] / score_weight
        # Each patient's score comes from the others' outcomes, so every pair enters the slope twice, not once.
        variance = np.array([[2 / information if information > 0 else 0.0]])
        sensitivity = family.compute_sensitivity(column, point)
        covariance = join_covariance(variance, score_weight * point.covariance, sensitivity)
        return self._build_parameters(np.ones(1), point.gamma, covariance)

    # Imputation

    def draw_posterior(self, bias: Bias | None, column_order: Index, rng: np.random.Generator) -> PosteriorDraw:
        """Draw the baseline's parameters with the coefficients. Those that diverge keep their estimates."""
        parameters = self.mle_parameters if bias is None else self.remove_bias(self._stabilised_with_covariance, bias)
        values, covariance = parameters.values, parameters.covariance
        errors = sample_normal(covariance, np.r_[column_order, self.width : len(values)], rng)
        if bias is None and not self.has_finite_mle:
            errors[np.sqrt(np.abs(covariance.diagonal())) >= 1e3 * np.abs(values)] = 0.0
        drawn = parameters.with_values(values + errors)
        coef, gamma = drawn.coef[0], self.baseline.convert_to_gamma(drawn.nuisance)
        if self.covariates.centre is not None:
            gamma[0] -= self.covariates.centre[self.covariates.indices] @ coef
        if self.family.terms.evaluate(gamma, linalg.matvec(self.X, coef)).loss == np.inf:  # a spline that decreases
            return self.build_draw(coef, 1.0)

        def compute_losses(eta: Matrix, rows: Index, proposals: Matrix) -> Matrix:
            losses = self.family.compute_unweighted_losses(gamma, np.tile(rows, len(proposals)), proposals.ravel())
            return losses.reshape(len(proposals), -1)

        return PosteriorDraw(drawn.coef, compute_losses)


def _combine_parameters(parameters: Parameters, weights: Matrix) -> Estimates:
    covariance = weights @ parameters.covariance @ weights.T if parameters.has_covariance else None
    return build_wald_estimates(weights @ parameters.values, covariance)


def _require_finite_fit(point: Point) -> None:
    assert isinstance(point, ParametricPoint)
    if point.loss == np.inf or np.linalg.norm(point.gamma) > MAX_GAMMA:
        raise ConvergenceError("The event times are too few, or too nearly alike, to fit this distribution to them.")
