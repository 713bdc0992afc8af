"""The likelihood of a mixture of Cox models, each with a hazard for every cause.

In class l, cause r has the hazard h_r(t) exp(shape_lr @ basis(t) + x @ coef_lr), with a nonparametric h_r in each
stratum. The basis has a level, a trend and a curvature in the rank of t among the event times, so a class has its own
baseline at the cost of three parameters. Nonparametric ones would be unidentified, and leave BIC nothing to count.

`Parameters.nuisance` has the classes' log shares and then their shapes, both as Helmert contrasts over the classes.
`Parameters.constants` has quantiles of the event times.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
from scipy.linalg import helmert
from scipy.special import logit

from outlast.data.ordering import compute_column_order, merge_near_ties, sample_normal
from outlast.data.outcome import Outcome
from outlast.data.sample import Sample
from outlast.inference.bias.inflation import Bias
from outlast.inference.censoring import apply_censoring, sample_event_times
from outlast.inference.estimates import Estimates
from outlast.inference.joint_likelihood import MovedLosses
from outlast.inference.parameters import Parameters, compute_risks
from outlast.models.mixture.likelihood import (
    COARSE_TOLERANCE,
    MAX_ITERATIONS,
    WEAK_PRIOR_PRECISION,
    MixtureFit,
    MixtureLikelihood,
    MixtureSolver,
    MixtureTerms,
    NuisanceSpecification,
)
from outlast.models.mixture.row_terms import compute_class_terms, exponentiate
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.tasks import map_tasks

BASIS_SIZE = 3
QUANTILE_COUNT = 21
SCREENING_ITERATIONS = 40  # from each random start
FINISHED_START_COUNT = 3

_get_contrasts = cache(helmert)


def compute_event_quantiles(sample: Sample) -> Vector:
    """Return the distinct values of evenly spaced quantiles of the event times, with frequency weights counted."""
    y = merge_near_ties(sample.outcome)
    times, inverse = np.unique(y.time[y.event], return_inverse=True)
    totals = np.cumsum(np.bincount(inverse, None if sample.frequencies is None else sample.frequencies[y.event]))
    ranks = np.linspace(0, 1, QUANTILE_COUNT) * (totals[-1] - 1)
    lower, upper = times[np.searchsorted(totals, [np.floor(ranks), np.ceil(ranks)], side="right")]
    return np.unique(lower + ranks % 1 * (upper - lower))


def evaluate_basis(times: Vector, quantiles: Vector) -> Matrix:
    """Return the first three Legendre polynomials, by `times`."""
    ranks = np.interp(times, quantiles, np.linspace(-1, 1, len(quantiles)))
    return np.array([np.ones(len(ranks)), 3**0.5 * ranks, 5**0.5 * (3 * ranks**2 - 1) / 2])


def unpack_nuisance(nuisance: Vector, cause_count: int) -> tuple[Vector, Matrix]:
    """Return the log shares, and the shapes as classes by causes by basis."""
    contrast_count = len(nuisance) // (1 + cause_count * BASIS_SIZE)
    contrasts = _get_contrasts(contrast_count + 1)
    shapes = contrasts.T @ nuisance[contrast_count:].reshape(contrast_count, cause_count * BASIS_SIZE)
    log_weights = nuisance[:contrast_count] @ contrasts
    return log_weights - np.logaddexp.reduce(log_weights), shapes.reshape(-1, cause_count, BASIS_SIZE)


def unpack_classes(parameters: Parameters) -> tuple[Vector, Matrix]:
    return unpack_nuisance(parameters.nuisance, len(parameters.grids))


def list_class_steps(parameters: Parameters) -> list[list[Vector]]:
    """Return, for each class, the steps of each cause's baseline."""
    common = [baseline.steps for baseline in parameters.baselines]
    if not len(parameters.nuisance):
        return [common]
    bases = [evaluate_basis(grid.times, parameters.constants) for grid in parameters.grids]
    return [
        [steps * compute_risks(shape @ basis) for steps, shape, basis in zip(common, shapes, bases, strict=True)]
        for shapes in unpack_classes(parameters)[1]
    ]


def sort_classes(parameters: Parameters) -> Parameters:
    """Return the start of another fit, with the largest class first."""
    log_shares, shapes = unpack_classes(parameters)
    order, contrasts = np.argsort(-log_shares, kind="stable"), _get_contrasts(len(log_shares))
    nuisance = np.r_[contrasts @ log_shares[order], (contrasts @ shapes[order].reshape(len(order), -1)).ravel()]
    coef = parameters.coef.reshape(len(order), -1)[order].reshape(parameters.coef.shape)
    return replace(parameters, coef=coef, nuisance=nuisance)


@dataclass
class LatentClassLikelihood(MixtureLikelihood):
    class_count: int
    quantiles: Vector

    @cached_property
    def labels(self) -> tuple[str, ...]:
        suffixes = [f", cause {cause}" for cause in self.sample.outcome.causes] or [""]
        return tuple(f"class {index + 1}{suffix}" for index in range(self.class_count) for suffix in suffixes)

    @property
    def replica_obstacle(self) -> str:
        return "several latent classes"

    @property
    def coef_prior_precision(self) -> float:
        return WEAK_PRIOR_PRECISION if self.class_count > 1 else 0.0

    @property
    def constants(self) -> Vector:
        return self.quantiles

    @cached_property
    def _step_bases(self) -> list[Matrix]:
        return [evaluate_basis(layout.sets.times[layout.set_indices], self.quantiles) for layout in self.hazard_steps]

    @cached_property
    def _event_bases(self) -> Matrix:
        """The basis for each cause in turn, by rows; zero where the row has no event of that cause."""
        basis = evaluate_basis(self.sample.outcome.time, self.quantiles)
        return np.vstack([basis * event for event in self._events])

    @cached_property
    def _events(self) -> Matrix:
        return np.array([layout.sets.event for layout in self.hazard_steps], dtype=float)

    def describe_nuisance(self, start: Parameters | None) -> NuisanceSpecification:
        count = (self.class_count - 1) * (1 + len(self.hazard_steps) * BASIS_SIZE)
        return NuisanceSpecification(
            np.zeros(count) if start is None else start.nuisance,
            np.full(count, self.effective_event_count / len(self.labels) / 2),
            prior_precision=WEAK_PRIOR_PRECISION,
        )

    def compute_terms(self, eta: Matrix, nuisance: Vector, steps: list[Vector]) -> MixtureTerms:
        layouts, contrasts = self.hazard_steps, _get_contrasts(self.class_count)
        log_shares, shapes = unpack_nuisance(nuisance, len(layouts))
        factors, exposure, log_priors = self._compute_class_baselines(log_shares, shapes, steps)
        log_likelihood, memberships, eta_gradient, risks = compute_class_terms(
            eta, exposure, log_priors, self._events, self.weights
        )
        shape_gradient = (memberships @ self._event_bases.T).reshape(shapes.shape)
        exposures = []
        for cause, layout in enumerate(layouts):
            by_class = factors[cause] * [layout.sum_exposed(row) for row in risks[cause :: len(layouts)]]
            exposures.append(by_class.sum(axis=0))
            shape_gradient[:, cause] -= (by_class * steps[cause]) @ self._step_bases[cause].T
        totals = memberships.sum(axis=1)
        share_gradient = contrasts @ (totals - totals.sum() * np.exp(log_shares))
        nuisance_gradient = np.append(share_gradient, contrasts @ shape_gradient.reshape(self.class_count, -1))
        return MixtureTerms(log_likelihood, eta_gradient, nuisance_gradient, exposures)

    def bind_moved_losses(self, parameters: Parameters) -> MovedLosses:
        baselines = self._compute_class_baselines(*unpack_classes(parameters), self.expand_steps(parameters))

        def compute_losses(_: Matrix, rows: Index, eta: Matrix) -> Vector:
            exposure, log_priors, events = (matrix.take(rows, axis=1) for matrix in (*baselines[1:], self._events))
            return -compute_class_terms(np.ascontiguousarray(eta), exposure, log_priors, events, np.ones(len(rows)))[0]

        return compute_losses

    def _compute_class_baselines(
        self, log_shares: Vector, shapes: Matrix, steps: list[Vector]
    ) -> tuple[list[Matrix], Matrix, Matrix]:
        """Return each cause's factors on its steps by class, and `exposure` and `log_priors` for the rows' terms."""
        factors = [exponentiate(shapes[:, cause] @ basis) for cause, basis in enumerate(self._step_bases)]
        exposure = [
            layout.compute_exposure(steps[cause] * factors[cause][index])
            for index in range(self.class_count)
            for cause, layout in enumerate(self.hazard_steps)
        ]
        log_priors = log_shares[:, None] + shapes.reshape(self.class_count, -1) @ self._event_bases
        return factors, np.array(exposure), log_priors

    def maximize_from_random_starts(
        self, one_class: Parameters, start_count: int, rng: np.random.Generator
    ) -> MixtureFit:
        """Scatter the classes about the fit `one_class`, iterate briefly from each start, and finish the best few."""
        solver, starts = MixtureSolver(self, None), []
        order, covariance = compute_column_order(self.X), solver.whitening @ solver.whitening.T / self.width
        for _ in range(start_count):
            scatter = [sample_normal(covariance, order, rng) for _ in self.labels]
            coef = np.tile(one_class.coef, (self.class_count, 1)) + scatter
            starts.append(solver.build_start(Parameters(coef, 0.5 * rng.standard_normal(len(solver.nuisance.start)))))

        def minimize_all(points: list[Vector], max_iterations: int) -> list[Vector]:
            """Return the results, best first."""
            minimize = partial(solver.minimize, tolerance=COARSE_TOLERANCE, max_iterations=max_iterations)
            points = map_tasks(minimize, points, f"Trying {self.class_count} classes")
            return sorted(points, key=lambda point: solver.evaluate(point)[0])

        point = minimize_all(minimize_all(starts, SCREENING_ITERATIONS)[:FINISHED_START_COUNT], MAX_ITERATIONS)[0]
        fit = solver.build_fit(point)
        return replace(fit, parameters=sort_classes(fit.parameters))

    def simulate_outcome(self, truth: Parameters, eta: Matrix, rng: np.random.Generator) -> Outcome:
        y, strata, risks = self.sample.outcome, self.sample.strata, iter(compute_risks(eta + self.offsets))
        class_times = [
            [sample_event_times(*pair, next(risks), y, rng, strata) for pair in zip(truth.grids, steps, strict=True)]
            for steps in list_class_steps(truth)
        ]
        classes = rng.choice(self.class_count, len(y), p=np.exp(unpack_classes(truth)[0]))
        times: Matrix = np.array(class_times)[classes, :, np.arange(len(y))]
        return apply_censoring(y, times.min(axis=1), rng, None if y.cause is None else 1 + times.argmin(axis=1))

    def estimate_auxiliary(self, parameters: Parameters, bias: Bias | None) -> Estimates:
        """Return the log odds of each class's share."""
        return parameters.estimate_function(lambda at: logit(np.exp(unpack_classes(at)[0])))
