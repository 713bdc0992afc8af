"""Ridge, lasso and elastic-net fits of a `JointLikelihood`.

L-BFGS-B minimises the penalised profile loss, with the nuisance parameters and baselines refitted at each step. By the
envelope theorem, its gradient is that of the rows' losses at the refitted values. A lasso coefficient is the difference
of two non-negative variables. `alpha` is glmnet's lambda on standardised columns, and is shared by all predictors.

Cross-validation scores `alpha` by the profile likelihood of the whole sample at the left-out predictors. The slope of
the outcome on those predictors then calibrates predictions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from outlast import progress
from outlast.errors import ConvergenceError, InputError, format_count
from outlast.inference.bias.subsampling import encode_units
from outlast.inference.calibration import SLOPE_RIDGE, Calibration, compute_joint_signal, shrink_slope
from outlast.inference.config import FitConfig
from outlast.inference.estimates import build_wald_estimates
from outlast.inference.joint_likelihood import JointFit, JointLikelihood
from outlast.inference.lasso.record import PenaltyPath
from outlast.inference.leave_out import clip_left_out
from outlast.inference.likelihood import Inference, Likelihood, PosteriorDraw
from outlast.inference.multiple_imputation.penalised import count_predictor_tables
from outlast.inference.multiple_imputation.pool import Round, TablePool
from outlast.inference.multiple_imputation.schedule import ImputationSchedule
from outlast.inference.parameters import Parameters, pool_parameters
from outlast.inference.penalised import UNCORRECTED_RIDGE
from outlast.inference.results import Overfitting
from outlast.inference.unpenalised import LikelihoodFit
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

FINE_TOLERANCE, COARSE_TOLERANCE = 1e-5, 0.05  # of the gradient, in units of about one standard error
MAX_ITERATIONS = 1000
DIFFERENCE_STEP = 1e-5
RIDGE_SIGNALS = np.geomspace(0.1, 6.4, 13)  # prior standard deviations of the predictor
LASSO_FRACTIONS = np.geomspace(1, 1e-3, 28)  # of the smallest alpha that selects nothing
MAX_WORSE_ALPHAS = 3  # after the best one, before the search stops
MIN_LASSO_GAIN = 3.0  # in left-out log-likelihood, for anything to be selected
MAX_UNPENALISED_EFFECT = 15.0  # over the range of a column. No finite maximum has more


class CoefficientPenalty(NamedTuple):
    """Adds sum(l1 |coef| + l2 coef^2 / 2) to the loss, and fixes a coefficient at zero unless it `is_active`."""

    l1: Vector | float
    l2: Vector | float
    is_active: Mask


def compute_profile_gradient(likelihood: JointLikelihood, parameters: Parameters) -> Matrix:
    """Return the gradient of the weighted loss in `parameters.coef`."""
    eta = parameters.compute_predictors(likelihood.X) + likelihood.offsets
    compute_losses, rows = likelihood.bind_moved_losses(parameters), np.arange(eta.shape[1])
    changes = [
        compute_losses(eta, rows, eta + step) - compute_losses(eta, rows, eta - step)
        for step in DIFFERENCE_STEP / 2 * np.eye(len(eta))[:, :, None]
    ]
    return np.array([linalg.rmatvec(likelihood.X, likelihood.weights * change) for change in changes]) / DIFFERENCE_STEP


def minimize_penalised(
    tables: Sequence[JointLikelihood], penalty: CoefficientPenalty, start: JointFit | None, is_precise: bool = False
) -> JointFit:
    """Minimise the mean profile loss of `tables`, which differ only in imputed values, plus `penalty`."""
    first, unit = tables[0], tables[0].event_weight
    shape = (len(first.labels), first.width)
    is_active = np.broadcast_to(penalty.is_active, shape)
    l1, l2, mean_squares = (
        np.broadcast_to(values, shape)[is_active]
        for values in (penalty.l1 / unit, penalty.l2 / unit, np.average(first.X**2, 0, first.weights))
    )
    scale = np.sqrt(mean_squares * first.effective_event_count / shape[0] + l2 + 1e-100)
    is_split, size = l1 > 0, len(scale)
    costs = np.append(l1 / scale, (l1 / scale)[is_split])
    fits = [start] * len(tables)

    def refit_tables(point: Vector) -> list[JointFit]:
        values, coef = point[:size].copy(), np.zeros(shape)
        values[is_split] -= point[size:]
        coef[is_active] = values / scale
        refits = [
            table.fit_nuisance(
                Parameters(coef).compute_predictors(table.X), fit.parameters if fit else None, is_precise
            )
            for table, fit in zip(tables, fits, strict=True)
        ]
        fits[:] = refits = [replace(fit, parameters=replace(fit.parameters, coef=coef)) for fit in refits]
        return refits

    def evaluate(point: Vector) -> tuple[float, Vector]:
        refits = refit_tables(point)
        values = refits[0].parameters.coef[is_active]
        gradients = map(compute_profile_gradient, tables, (fit.parameters for fit in refits), strict=True)
        gradient = (np.mean(list(gradients), axis=0)[is_active] / unit + l2 * values) / scale
        loss = l2 @ values**2 / 2 - np.mean([fit.log_likelihood + fit.log_prior for fit in refits]) / unit
        return float(loss + costs @ point), np.append(gradient, -gradient[is_split]) + costs

    values = np.zeros(size) if start is None else scale * start.parameters.coef[is_active]
    point = np.append(np.where(is_split, np.maximum(values, 0.0), values), np.maximum(-values, 0.0)[is_split])
    if size:
        bounds = scipy.optimize.Bounds(np.where(costs > 0, 0.0, -np.inf))
        tolerance = FINE_TOLERANCE if is_precise else COARSE_TOLERANCE
        options = {"gtol": tolerance, "ftol": 0.0, "maxiter": MAX_ITERATIONS}
        solution = scipy.optimize.minimize(evaluate, point, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        if is_precise and solution.nit >= MAX_ITERATIONS:
            raise ConvergenceError(f"The penalised fit did not converge in {MAX_ITERATIONS} iterations; raise alpha.")
        point = solution.x
    refits = refit_tables(point)
    parameters = pool_parameters([fit.parameters for fit in refits])
    parameters = replace(parameters, coef=refits[0].parameters.coef)  # a mean of equal numbers has rounding error
    return replace(
        refits[0], parameters=parameters, log_likelihood=float(np.mean([fit.log_likelihood for fit in refits]))
    )


class _PathPoint(NamedTuple):
    """The fit at one alpha. `left_out` and its `log_likelihood` are NaN without cross-validation."""

    alpha: float
    fit: JointFit
    left_out: Matrix
    log_likelihood: float


@dataclass(frozen=True)
class JointPenalisedProblem:
    """`tables` are one likelihood on each completed table, and `is_free` marks the unpenalised columns."""

    tables: Sequence[JointLikelihood]
    is_free: Mask
    config: FitConfig

    def __post_init__(self) -> None:
        config, likelihood = self.config, self.tables[0]
        if config.alpha == "unbiased" or config.covariance is not None or config.correction in ("replica", "bootstrap"):
            raise InputError(
                f"A penalised fit cannot be corrected with {likelihood.replica_obstacle}; use correction='auto', and "
                "leave out covariance and alpha='unbiased'."
            )
        if self.is_free.all():
            raise InputError("Every covariate is unpenalised, so there is nothing to penalise; use penalty=None.")
        if self.is_free.any() and not likelihood.select_columns(self.is_free).find_estimable_columns(False).all():
            raise InputError("Unpenalised covariates must not be combinations of each other; leave fewer unpenalised.")

    @property
    def l1_ratio(self) -> float:
        return {"lasso": 1.0, "elasticnet": self.config.l1_ratio}.get(str(self.config.penalty), 0.0)

    def build_penalty(self, likelihood: JointLikelihood, alpha: float) -> CoefficientPenalty:
        """An infinite `alpha` fits only the unpenalised columns."""
        if alpha == np.inf:
            return CoefficientPenalty(0.0, 0.0, self.is_free)
        # glmnet scales its penalty factors to add up to the number of columns.
        strengths = alpha * likelihood.weights.sum() * ~self.is_free / np.mean(~self.is_free)
        l1, l2 = self.l1_ratio * np.sqrt(self._variance), (1 - self.l1_ratio) * self._variance
        return CoefficientPenalty(strengths * l1, strengths * l2, np.ones(likelihood.width, dtype=bool))

    def choose_alpha(self) -> float:
        return self._trace_path(False)[1].alpha if isinstance(self.config.alpha, str) else float(self.config.alpha)

    def fit(self) -> LikelihoodFit:
        likelihood, is_calibrated = self.tables[0], self.config.correction is not None
        path, best = self._trace_path(is_calibrated)
        fit = minimize_penalised(self.tables, self.build_penalty(likelihood, best.alpha), best.fit, is_precise=True)
        parameters = fit.parameters
        estimates = tuple(map(build_wald_estimates, parameters.coef))
        overfitting = tuple(
            Overfitting("none", likelihood.zeta, np.nan, np.nan, np.nan, True, np.nan, self._describe_fit(coef))
            for coef in parameters.coef
        )
        auxiliary = likelihood.estimate_auxiliary(parameters, None)
        inference = Inference(estimates, estimates, parameters, parameters, overfitting, fit.log_likelihood, auxiliary)
        fitted = best._replace(fit=fit)
        paths = self._record_paths([fitted if point is best else point for point in path[1:]])
        result = LikelihoodFit(likelihood, inference, alpha=best.alpha, paths=paths)
        if not is_calibrated:
            return result
        calibrations, scores = self._calibrate(fitted, min(likelihood.width, len(likelihood.X)))
        if self.is_free.any() and not all(calibration.slope for calibration in calibrations):
            # A predictor without detectable signal uses the unpenalised columns alone.
            reduced, reduced_scores = self._calibrate(path[0], int(self.is_free.sum()))
            for index, calibration in enumerate(calibrations):
                if not calibration.slope:
                    calibrations[index] = replace(calibration, coef=reduced[index].coef)
                    scores[index] = reduced_scores[index]
        return replace(result, calibrations=tuple(calibrations), scores=(scores,))

    @cached_property
    def _variance(self) -> Vector:
        """Of each column. Where values are missing, `Covariates.variance` understates it."""
        likelihood = self.tables[0]
        if likelihood.sample.periods is not None:
            return likelihood.covariates.variance
        return np.average((likelihood.X - np.average(likelihood.X, 0, likelihood.weights)) ** 2, 0, likelihood.weights)

    def _list_alphas(self, null_fit: JointFit) -> Vector:
        likelihood, unit_penalty = self.tables[0], self.build_penalty(self.tables[0], 1.0)
        if not isinstance(self.config.alpha, str):
            return np.array([self.config.alpha])
        if not self.l1_ratio:
            return (
                likelihood.event_weight
                * np.sum(~self.is_free)
                / RIDGE_SIGNALS**2
                / np.max(unit_penalty.l2 / self._variance)
            )
        null_penalty = self.build_penalty(likelihood, np.inf)
        null_fit = minimize_penalised(self.tables, null_penalty, null_fit, is_precise=True)
        gradients = [compute_profile_gradient(table, null_fit.parameters) for table in self.tables]
        ratios = np.abs(np.mean(gradients, axis=0))[:, ~self.is_free] / np.asarray(unit_penalty.l1)[~self.is_free]
        return 1.01 * max(float(ratios.max()), 1e-12) * LASSO_FRACTIONS

    def _iterate_path(self, is_cross_validated: bool) -> Iterator[_PathPoint]:
        """Yield the fit of the unpenalised columns, and then one for each alpha, from the largest down."""
        first = self.tables[0]
        fit = minimize_penalised(self.tables, self.build_penalty(first, np.inf), None)
        if (np.abs(fit.parameters.coef) * np.ptp(first.X, axis=0) > MAX_UNPENALISED_EFFECT).any():
            raise ConvergenceError("An unpenalised covariate separates the outcomes; leave fewer unpenalised.")
        splits = list(self._split_folds()) if is_cross_validated else []
        fold_fits = [fit] * len(splits)
        for alpha in [np.inf, *self._list_alphas(fit).tolist()]:
            fit = minimize_penalised(self.tables, self.build_penalty(first, alpha), fit)
            left_out, log_likelihood = np.full((len(first.labels), len(first.X)), np.nan), np.nan
            for index, (training, is_held_out, X) in enumerate(splits):
                fold_fits[index] = minimize_penalised([training], self.build_penalty(training, alpha), fold_fits[index])
                left_out[:, is_held_out] = fold_fits[index].parameters.compute_predictors(X)
            if splits:
                left_out = clip_left_out(left_out, fit.parameters.compute_predictors(first.X))
                log_likelihood = first.fit_nuisance(left_out, fit.parameters).log_likelihood / first.event_weight
            yield _PathPoint(alpha, fit, left_out, log_likelihood)

    def _split_folds(self) -> Iterator[tuple[JointLikelihood, Mask, Matrix]]:
        """Yield each fold's training likelihood, held-out episodes and their columns. Folds cycle over tables."""
        folds = self.tables[0].assign_folds(np.random.default_rng(self.config.random_state))
        for fold in np.unique(folds):
            table, is_held_out = self.tables[fold % len(self.tables)], folds == fold
            episodes = table.sample.episode_sample
            if not episodes.outcome.event[~is_held_out].any():
                raise InputError(
                    "A penalised fit is scored on left-out patients, but one patient or cluster has every event. More "
                    "are needed."
                )
            yield table.with_data(episodes, table.X).select_rows(~is_held_out), is_held_out, table.X[is_held_out]

    def _trace_path(self, needs_left_out: bool) -> tuple[list[_PathPoint], _PathPoint]:
        """Return `_iterate_path` until the left-out likelihood has peaked, and the best after the first."""
        path: list[_PathPoint] = []
        best = 1
        points = self._iterate_path(needs_left_out or isinstance(self.config.alpha, str))
        for index, point in enumerate(progress.track_items(points, "Cross-validating the penalty")):
            path.append(point)
            if index > best and point.log_likelihood > path[best].log_likelihood:
                best = index
            elif index - best >= MAX_WORSE_ALPHAS and point.log_likelihood < path[best].log_likelihood - 1:
                break
        if self.l1_ratio and path[best].log_likelihood - path[0].log_likelihood < MIN_LASSO_GAIN:
            best = 1
        return path, path[best]

    def _record_paths(self, points: Sequence[_PathPoint]) -> tuple[PenaltyPath, ...]:
        if not self.config.selects_columns:
            return ()
        alphas, scores = np.array([(point.alpha, point.log_likelihood) for point in points]).T
        return tuple(
            PenaltyPath(alphas, np.flatnonzero(coefs.any(axis=0)), coefs[:, coefs.any(axis=0)], scores - scores[0])
            for coefs in np.stack([point.fit.parameters.coef for point in points], axis=1)
        )

    def _calibrate(self, point: _PathPoint, dimensions: int) -> tuple[list[Calibration], Matrix]:
        """Return each predictor's calibration, and the left-out predictors scaled by it."""
        likelihood, coef = self.tables[0], point.fit.parameters.coef
        on_scores = likelihood.with_data(likelihood.sample.episode_sample, np.ascontiguousarray(point.left_out.T))
        ridge = CoefficientPenalty(0.0, SLOPE_RIDGE * likelihood.event_weight, np.diag(coef.any(axis=1)))
        fit = minimize_penalised([on_scores], ridge, None)
        slopes, calibrations = fit.parameters.coef.diagonal(), []
        for index, slope in enumerate(slopes):
            other_slopes = np.where(np.arange(len(slopes)) == index, 0.0, slopes)
            reduced = likelihood.fit_nuisance(other_slopes[:, None] * point.left_out, fit.parameters)
            gain = max(fit.log_likelihood - reduced.log_likelihood, 0.0) / likelihood.event_weight if slope > 0 else 0.0
            joint_signal = compute_joint_signal(gain, dimensions)
            factor = shrink_slope(float(slope), joint_signal)
            calibrations.append(
                Calibration(factor * coef[index], None, factor, factor, joint_signal, gain, point.alpha)
            )
        return calibrations, np.array([[calibration.slope] for calibration in calibrations]) * point.left_out

    def _describe_fit(self, coef: Vector) -> str:
        if not self.config.selects_columns:
            return UNCORRECTED_RIDGE
        return (
            f"It selected {np.count_nonzero(coef[~self.is_free]):,} of "
            f"{format_count(np.sum(~self.is_free), 'penalised covariate')}, with alpha "
            f"{'chosen by cross-validation' if isinstance(self.config.alpha, str) else 'as given'}. There are no "
            "p-values or intervals: the usual ones are wrong for covariates that were selected on the same data."
        )


class JointPenalisedPool(TablePool[JointLikelihood]):
    """One fit minimises the tables' mean loss, so that a lasso selects the same columns in all."""

    def __init__(self, problem: JointPenalisedProblem) -> None:
        super().__init__()
        self._problem = problem
        self._alpha: float | None = None
        self._draw: JointFit | None = None

    def add_table(self, likelihood: Likelihood, previous: Likelihood, current: Round) -> None:
        assert isinstance(likelihood, JointLikelihood)
        if self._alpha is None:
            self._problem = replace(self._problem, tables=[likelihood])
            self._alpha = self._problem.choose_alpha()
        if current.table_index is not None:
            self.tables.append(likelihood)

    def count_required_tables(self, schedule: ImputationSchedule, chains: Index) -> int:
        return count_predictor_tables(schedule)

    def draw_posterior(self, likelihood: Likelihood, current: Round) -> PosteriorDraw:
        """Draw by the weighted likelihood bootstrap: refit with an exponential weight on each independent unit."""
        assert self._alpha is not None
        assert isinstance(likelihood, JointLikelihood)
        units = encode_units(np.arange(len(likelihood.X)), likelihood.sample.groups)
        frequencies = likelihood.sample.episode_sample.frequencies
        counts = np.ones(units.max() + 1)
        if frequencies is not None and likelihood.sample.clusters is None:
            counts[units] = frequencies
        reweighted = likelihood.reweight(current.rng.gamma(counts, 1 / counts)[units])
        self._draw = minimize_penalised([reweighted], self._problem.build_penalty(likelihood, self._alpha), self._draw)
        return likelihood.build_draw(self._draw.parameters)

    def pool_tables(self, likelihood: Likelihood) -> LikelihoodFit:
        return replace(replace(self._problem, tables=self.tables).fit(), imputation_count=len(self.tables))
