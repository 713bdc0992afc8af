"""Maximum likelihood for models in which a latent variable multiplies a nonparametric baseline hazard.

With the latent variable integrated out, the log-likelihood is sum(weight * log(step)) over the baseline's steps, plus
`MixtureTerms`. L-BFGS maximises it over every parameter and step at once, each scaled by the information that it would
have if the latent variable were observed.

Standard errors need the `Curvature`. Its subspace of the steps has their first-order response to each parameter,
which is exact in Cox's model, and the levels of about two dozen time segments.
"""

from abc import abstractmethod
from collections import deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from outlast.data.risk_sets import RiskSets
from outlast.data.risk_sets.hazard_steps import HazardSteps
from outlast.data.step_function import EventTimes
from outlast.errors import ConvergenceError, InputError, format_count
from outlast.inference.baseline import Baseline
from outlast.inference.divergence import find_divergent_coefficients
from outlast.inference.joint_likelihood import JointFit, JointLikelihood
from outlast.inference.parameters import Parameters
from outlast.models.mixture.curvature import DIFFERENCE_STEP, Curvature
from outlast.models.mixture.row_terms import clip_exponents, exponentiate
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.solvers.lbfgs import Preconditioner, iterate_lbfgs

# Of the squared distance to the maximum, in standard errors: for a fit, for one imputed table, and for a refit.
FINE_TOLERANCE, TABLE_TOLERANCE, COARSE_TOLERANCE = 1e-12, 1e-6, 1e-3
HISTORY_SIZE = 8
PRECONDITIONER_RANGE = (0.3, 30.0)  # of its eigenvalues
# Where a likelihood is unbounded, as with a tiny class that has huge effects, a normal prior with this precision on the
# effects per standard deviation, and on the nuisance parameters, keeps the fit finite.
WEAK_PRIOR_PRECISION = 3.0**-2
MAX_ITERATIONS = 3000
SEGMENT_RANGE = (3, 24)  # cut points in each stratum's follow-up
MAX_SEGMENTED_STRATA = 100  # further strata share the directions of these
MAX_FINITE_PREDICTOR = 15.0  # a median absolute predictor that no finite maximum has


class MixtureTerms(NamedTuple):
    """A model's weighted log-likelihood terms for each episode, and the gradients of their sum.

    `exposures` has, for each baseline, minus the gradient in its steps.
    """

    log_likelihood: Vector
    eta_gradient: Matrix
    nuisance_gradient: Vector
    exposures: list[Vector]


class NuisanceSpecification(NamedTuple):
    """The nuisance parameters' initial values, approximate information, bounds, and normal prior."""

    start: Vector
    information: Vector
    bounds: tuple[float, float] = (-np.inf, np.inf)
    prior_precision: float = 0.0


@dataclass(frozen=True)
class MixtureFit(JointFit):
    curvature: Curvature | None = None


@dataclass
class MixtureLikelihood(JointLikelihood):
    """A subclass gives `compute_terms` and `describe_nuisance`, and what `JointLikelihood` needs except `maximize`.

    Attributes:
        previous_curvature: That of the previous table's fit. It preconditions this one, and can stand for its own.
    """

    efron: bool
    previous_curvature: Curvature | None = field(default=None, init=False)

    @abstractmethod
    def compute_terms(self, eta: Matrix, nuisance: Vector, steps: list[Vector]) -> MixtureTerms:
        """`eta` includes the offsets, and `steps` has those of each of `hazard_steps`."""

    @abstractmethod
    def describe_nuisance(self, start: Parameters | None) -> NuisanceSpecification: ...

    @property
    def coef_prior_precision(self) -> float:
        """Of a normal prior on the effects per standard deviation."""
        return 0.0

    @property
    def constants(self) -> Vector:
        return np.zeros(0)

    @cached_property
    def hazard_steps(self) -> list[HazardSteps]:
        """The baseline of each cause."""
        episodes = self.sample.episode_sample
        outcomes = episodes.outcome.split_by_cause()
        return [HazardSteps(RiskSets(y, episodes.strata, episodes.weights), self.efron) for y in outcomes]

    @cached_property
    def grids(self) -> tuple[EventTimes, ...]:
        tolerance = self.sample.outcome.tolerance
        return tuple(EventTimes(layout.sets.times, layout.sets.starts, tolerance) for layout in self.hazard_steps)

    def maximize(self, start: Parameters | None, penalty: float = 0.0, with_covariance: bool = True) -> JointFit:
        solver = MixtureSolver(self, start, penalty)
        nearby = None if penalty else self.previous_curvature
        tolerance = COARSE_TOLERANCE if not with_covariance else TABLE_TOLERANCE if nearby else FINE_TOLERANCE
        precondition = nearby.solve if nearby else solver.build_preconditioner(start)
        point = solver.minimize(solver.build_start(start, nearby), tolerance, precondition=precondition)
        if not with_covariance:
            return solver.build_fit(point)
        return solver.build_fit(point, solver.compute_curvature(point, nearby))

    def with_imputed_design(self, centred: Matrix) -> Self:
        following = super().with_imputed_design(centred)
        if isinstance(fit := vars(self).get("mle"), MixtureFit) and fit.curvature and fit.curvature.is_well_conditioned:
            following.previous_curvature = fit.curvature
        return following

    def expand_steps(self, parameters: Parameters) -> list[Vector]:
        """Return the steps of `parameters`, fitted to this sample, divided equally among tied events."""
        return [
            (baseline.steps / layout.sets.event_weight)[layout.set_indices] * layout.weight
            for layout, baseline in zip(self.hazard_steps, parameters.baselines, strict=True)
        ]

    def anonymize(self, parameters: Parameters) -> Parameters:
        triples = zip(parameters.baselines, self.grids, self.hazard_steps, strict=True)
        baselines = tuple(baseline.anonymize(grid, layout.sets) for baseline, grid, layout in triples)
        return replace(parameters, baselines=baselines)


class MixtureSolver:
    """Its `point` holds whitened coefficients, nuisance parameters and log steps, each multiplied by `scale`."""

    def __init__(self, likelihood: MixtureLikelihood, start: Parameters | None, penalty: float = 0.0) -> None:
        self.likelihood = likelihood
        self.nuisance = likelihood.describe_nuisance(start)
        self.predictor_count = len(likelihood.labels)
        self.coef_count = self.predictor_count * likelihood.width
        self.size = self.coef_count + len(self.nuisance.start)
        self.step_weights = np.concatenate([steps.weight for steps in likelihood.hazard_steps])
        self._baseline_bounds = np.cumsum([0, *map(len, likelihood.hazard_steps)]).tolist()
        self._has_offsets = bool(likelihood.offsets.any())
        self.whitening, coef_penalties = self._build_coordinates(penalty)
        self.Z = np.ascontiguousarray(linalg.matmul(likelihood.X, self.whitening))
        self.penalties = np.r_[coef_penalties, np.full(len(self.nuisance.start), self.nuisance.prior_precision)]
        coef_information = np.full(self.coef_count, likelihood.effective_event_count / self.predictor_count)
        information = np.r_[coef_information, self.nuisance.information] + self.penalties
        self.scale = np.sqrt(np.r_[information, self.step_weights / likelihood.event_weight])

    def build_start(self, parameters: Parameters | None, nearby: Curvature | None = None) -> Vector:
        """Return the point of `parameters`, with the steps of `nearby` or else from three iterations of EM."""
        likelihood, coef = self.likelihood, np.zeros(self.coef_count)
        if parameters is not None:
            coef = np.linalg.solve(self.whitening, parameters.coef.T).T.ravel()
        values = np.concatenate((coef, likelihood.describe_nuisance(parameters).start)) * self.scale[: self.size]
        if nearby is not None:
            steps = nearby.point[self.size :] - nearby.response @ (values - nearby.point[: self.size])
            return np.concatenate((values, steps))
        at_risk = np.concatenate([steps.sum_exposed(likelihood.weights) for steps in likelihood.hazard_steps])
        point = np.concatenate((values, self.scale[self.size :] * np.log(self.step_weights / at_risk)))
        for _ in range(3):
            exposures = np.maximum(np.concatenate(self._compute_terms(point)[0].exposures), 1e-100)
            point[self.size :] = self.scale[self.size :] * np.log(self.step_weights / exposures)
        return point

    def build_preconditioner(self, start: Parameters | None) -> Preconditioner:
        """Use the covariance of `start`, if it has one, for the parameters, and the identity for the steps."""
        if start is None or start.covariance.shape != (self.size, self.size):
            return np.copy
        inverse_transform = np.linalg.inv(self._transform)
        variances, axes = np.linalg.eigh(inverse_transform @ start.covariance @ inverse_transform.T)
        covariance = axes * np.clip(variances, *PRECONDITIONER_RANGE) @ axes.T
        return lambda gradient: np.concatenate((covariance @ gradient[: self.size], gradient[self.size :]))

    def minimize(
        self,
        point: Vector,
        tolerance: float,
        max_iterations: int = MAX_ITERATIONS,
        precondition: Preconditioner = np.copy,
    ) -> Vector:
        limits = self._build_limits() if np.isfinite(self.nuisance.bounds).any() else None
        points = iterate_lbfgs(self.evaluate, point, precondition, tolerance, HISTORY_SIZE, limits)
        return deque(islice(points, max_iterations + 1), maxlen=1).pop()

    def evaluate(self, point: Vector) -> tuple[float, Vector]:
        """Return the penalised loss and its gradient."""
        terms, log_steps, steps = self._compute_terms(point)
        values, unit = (point / self.scale)[: self.size], self.likelihood.event_weight
        coef_gradients = [linalg.rmatvec(self.Z, row) for row in terms.eta_gradient]
        step_gradient = self.step_weights - steps * np.concatenate(terms.exposures)
        gradient = np.concatenate((*coef_gradients, terms.nuisance_gradient, step_gradient)) / -unit
        gradient[: self.size] += self.penalties * values
        log_likelihood = terms.log_likelihood.sum() + linalg.dot(self.step_weights, log_steps)
        return float(self.penalties @ values**2 / 2 - log_likelihood / unit), gradient / self.scale

    def build_fit(self, point: Vector, curvature: Curvature | None = None) -> MixtureFit:
        """The fit has a covariance if `curvature` is given."""
        likelihood = self.likelihood
        terms, log_steps, steps = self._compute_terms(point)
        # On the scale of Cox's partial likelihood.
        log_likelihood = terms.log_likelihood.sum() + self.step_weights @ (log_steps - np.log(self.step_weights) + 1)
        transform = self._transform
        values = transform @ point[: self.size]
        coef = values[: self.coef_count].reshape(self.predictor_count, -1)
        infinite = np.zeros(coef.shape, dtype=bool)
        covariance = inverse_hessian = np.zeros((0, 0))
        means, variance = np.zeros((len(steps), 0)), np.zeros(len(steps))

        def compute_influence() -> Matrix:
            return self._compute_scores(point, response) @ inverse @ transform.T

        if curvature is not None:
            inverse, response = curvature.covariance, curvature.response
            variance = curvature.compute_step_variance(steps / self.scale[self.size :], self._list_stratum_spans())
            covariance = inverse_hessian = transform @ inverse @ transform.T
            infinite = find_divergent_coefficients(coef, inverse_hessian, likelihood.X)
            infinite |= self._find_divergent_predictors(point, coef)[:, None]
            if likelihood.is_robust:
                covariance = likelihood.compute_sandwich(compute_influence())
            means = response / self.scale[self.size :, None] @ np.linalg.inv(transform)
        baselines = self._build_baselines(steps, variance, means)
        nuisance = values[self.coef_count :]
        parameters = Parameters(coef, nuisance, covariance, likelihood.grids, baselines, likelihood.constants)
        log_prior = -likelihood.event_weight * float(self.penalties @ (point / self.scale)[: self.size] ** 2) / 2
        return MixtureFit(
            parameters, float(log_likelihood), infinite, inverse_hessian, compute_influence, log_prior, curvature
        )

    @cached_property
    def _transform(self) -> Matrix:
        """From a point's parameters to `Parameters.values`."""
        blocks = np.eye(self.size)
        blocks[: self.coef_count, : self.coef_count] = np.kron(np.eye(self.predictor_count), self.whitening)
        return blocks / self.scale[: self.size]

    def _build_coordinates(self, penalty: float) -> tuple[Matrix, Vector]:
        """Return the map from the solver's coefficients to the columns', and the quadratic penalty on the former.

        The map is a symmetric root, so that a curvature shared between tables does not depend on the columns' order.
        """
        likelihood = self.likelihood
        gram = likelihood.compute_gram()
        if linalg.cholesky(gram) is None:
            raise InputError("The covariates are too nearly collinear to fit; remove some.")
        scales = np.sqrt(gram.diagonal())
        variances, axes = np.linalg.eigh(gram / np.outer(scales, scales))
        whitening = axes / np.sqrt(np.maximum(variances, 1e-16)) @ axes.T / scales[:, None]
        precision = penalty * likelihood.weights.sum() / likelihood.event_weight + likelihood.coef_prior_precision
        return whitening, np.full(self.coef_count, precision)

    def _build_limits(self) -> Matrix:
        """Return the lower and upper bounds of a point."""
        limits, span = np.full((2, len(self.scale)), np.inf) * [[-1], [1]], slice(self.coef_count, self.size)
        limits[:, span] = np.outer(self.nuisance.bounds, self.scale[span])
        return limits

    def _find_active_bounds(self, point: Vector) -> Mask:
        lower, upper = self._build_limits()
        return (point <= lower + 1e-10 * self.scale) | (point >= upper - 1e-10 * self.scale)

    def _compute_terms(self, point: Vector) -> tuple[MixtureTerms, Vector, Vector]:
        """Return the terms, the log steps and the steps."""
        values = point / self.scale
        coef, nuisance = values[: self.coef_count], values[self.coef_count : self.size]
        eta = np.array([linalg.matvec(self.Z, row) for row in coef.reshape(self.predictor_count, -1)])
        if self._has_offsets:
            eta += self.likelihood.offsets
        log_steps = clip_exponents(values[self.size :])
        steps = exponentiate(log_steps)
        terms = self.likelihood.compute_terms(clip_exponents(eta), nuisance, self._split_baselines(steps))
        return terms, log_steps, steps

    def _split_baselines(self, values: Matrix) -> list[Matrix]:
        return [values[start:stop] for start, stop in pairwise(self._baseline_bounds)]

    def _build_baselines(self, steps: Vector, variance: Vector, means: Matrix) -> tuple[Baseline, ...]:
        """Merge the steps of tied events."""
        baselines = []
        for layout, (start, stop) in zip(self.likelihood.hazard_steps, pairwise(self._baseline_bounds), strict=True):
            sets, totals = layout.sets, layout.sum_by_set(steps[start:stop])
            set_means = (
                sum_by_group(means[start:stop], layout.set_indices, len(sets), steps[start:stop]) / totals[:, None]
            )
            set_variance = layout.sum_by_set(variance[start:stop])
            baselines.append(Baseline(totals, set_variance, set_means, np.arange(len(sets)), sets.event_counts))
        return tuple(baselines)

    def _find_divergent_predictors(self, point: Vector, coef: Matrix) -> Mask:
        """Raises ConvergenceError if the solver stopped early, and no divergent predictor explains that."""
        likelihood = self.likelihood
        sizes = np.array([np.median(np.abs(linalg.matvec(likelihood.X, row))) for row in coef])
        is_divergent = sizes > MAX_FINITE_PREDICTOR
        if not (is_divergent.any() or np.abs(self.evaluate(point)[1][~self._find_active_bounds(point)]).max() < 0.01):
            raise ConvergenceError(
                f"The fit did not converge ({format_count(self.size, 'parameter')}, "
                f"{format_count(likelihood.event_count, 'event')}). Use fewer covariates, or a simpler model."
            )
        return is_divergent

    def compute_curvature(self, point: Vector, nearby: Curvature | None = None) -> Curvature:
        """Return the curvature at `point`, or the previous table's `nearby` if that can stand for it."""
        is_fixed = self._find_active_bounds(point)[: self.size]
        if nearby is not None and nearby.remaining_uses and nearby.holds_at(point, is_fixed):
            return replace(nearby, remaining_uses=nearby.remaining_uses - 1)
        curvature = Curvature.from_differences(lambda at: self.evaluate(at)[1], point, is_fixed, self._build_step_basis)
        return curvature if nearby is None else curvature.allow_reuse(nearby, self.likelihood.tables_per_hessian)

    def _list_stratum_spans(self) -> list[slice]:
        """Return the steps of each baseline in each stratum that has any."""
        bounds = [
            start + np.searchsorted(layout.set_indices, layout.sets.starts)
            for layout, start in zip(self.likelihood.hazard_steps, self._baseline_bounds, strict=False)
        ]
        return [slice(start, stop) for start, stop in pairwise(np.unique(np.concatenate(bounds)).tolist())]

    def _build_step_basis(self, first_order: Matrix) -> Matrix:
        """Return orthonormal rows. Segments are shorter at the ends of follow-up, where steps are least precise."""
        spans, segments = self._list_stratum_spans(), np.zeros(len(self.step_weights), np.intp)
        cut_count = int(np.clip(MAX_SEGMENTED_STRATA // len(spans), *SEGMENT_RANGE))
        for index, span in enumerate(spans):
            length = span.stop - span.start
            cuts = np.round(length * expit(np.linspace(-1, 1, cut_count) * np.log(length + 1)))
            first_segment = index % MAX_SEGMENTED_STRATA * (cut_count + 1)
            segments[span] = first_segment + np.searchsorted(cuts, np.arange(length), side="right")
        rows = np.r_[first_order, self.scale[self.size :] * (segments == np.unique(segments)[:, None])]
        rows /= np.maximum(np.linalg.norm(rows, axis=1), 1e-4)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T)
        is_independent = eigenvalues > 1e-8
        return (eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])).T @ rows

    def _compute_scores(self, point: Vector, response: Matrix) -> Matrix:
        """Return each episode's efficient score for each parameter. It is zero for a parameter on its bound."""
        likelihood = self.likelihood

        def compute_log_likelihoods(moved: Vector) -> Vector:
            terms, log_steps, _ = self._compute_terms(moved)
            pairs = zip(likelihood.hazard_steps, self._split_baselines(log_steps), strict=True)
            at_event = sum(layout.average_at_event(values) for layout, values in pairs)
            return (terms.log_likelihood + likelihood.weights * at_event) / likelihood.event_weight

        at_point = compute_log_likelihoods(point)
        directions = np.r_[np.diag(1.0 * ~self._find_active_bounds(point)[: self.size]), -response].T
        moved = [compute_log_likelihoods(point + DIFFERENCE_STEP * direction) for direction in directions]
        return (np.column_stack(moved) - at_point[:, None]) / DIFFERENCE_STEP
