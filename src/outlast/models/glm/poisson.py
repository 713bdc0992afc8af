"""Poisson regression: log(mean) = intercept + x @ coef + offset, where the offset is log person-time.

The family's loss is half the deviance, the weighted sum of y log(y / mean) - (y - mean). It differs from the negative
log-likelihood by a constant, and keeps its precision when the counts are large.

In the replica equations, a row with offset o has a count k with the true log mean b* + o + S y, and the loss
exp(b + o + xi) - k xi. The nuisance parameter b is the intercept of the centred predictor. The offset is taken to be
independent of y. Then

    tau' exp(b + o + xi) = W(tau' exp(b + o + h' + tau' k)),   h' = h / (1 + eps tau),  tau' = tau / (1 + eps tau),

where W is Lambert's function. The expectations are sums over cells of (o, y, k), and a Gauss-Hermite rule in z. The
number of cells is bounded, whatever the mean count.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import gammaln, softmax, xlogy
from sklearn.utils import RegressorTags, Tags
lazy from scipy.optimize import brentq

from outlast.data.encoding import Frame
from outlast.data.sample import Sample
from outlast.data.target import Target, build_numeric_target
from outlast.errors import ConvergenceError
from outlast.families.base import MAX_ETA
from outlast.families.intercept import InterceptFamily, InterceptPoint
from outlast.families.no_intercept import NoInterceptFamily
from outlast.inference.bias.inflation import Bias, NoisyPredictor
from outlast.inference.config import (
    Alpha,
    Blocks,
    ColumnSelection,
    Correction,
    FitConfig,
    Imputations,
    Missing,
    Penalty,
    RandomState,
)
from outlast.inference.dataset import Dataset, Response, RoleArguments
from outlast.inference.likelihood import CorrectionChoice, Inference
from outlast.inference.notes import Wording
from outlast.inference.parameters import Parameters
from outlast.inference.pipeline import fit_regression, select_estimable_columns
from outlast.inference.results import CorrectionMethod, RegressionResult
from outlast.inference.summary import Ratio
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import NoteTemplate
from outlast.io.parsing import columns
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.likelihood import GlmLikelihood
from outlast.models.glm.scores import ScoredRows, compute_calibration_slope
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, RowSelection, Vector, are_integers
from outlast.numerics.parallel import Jobs
from outlast.replica.dispatch import build_distribution_factory
from outlast.replica.equations import DistributionFactory, Moments
from outlast.replica.quadrature import HERMITE_NODES, HERMITE_WEIGHTS, compute_log_wright_omega, get_normal_grid
lazy from outlast.models.regression.equation.response import ResponseFormulas

MAX_DISPERSION_Z = 2.0  # of the score test, beyond which the default standard errors are robust
MIN_RESIDUAL_DF = 10  # for a sandwich, or a calibration on left-out rows
MAX_TABLE_ROWS = 100  # up to which rows that pool events are too few to measure overfitting with
MIN_TABLE_EVENTS_PER_COVARIATE = 5
MAX_OFFSET_DEVIATION = 30.0  # from the mean offset: a factor of 1e13 in person-time
MAX_LOG_TIME_SD = 3.0  # above it, offsets that are all positive are probably not logarithms
OVERDISPERSED = NoteTemplate(
    "overdispersed",
    "The counts vary more than Poisson counts would (score test, z = {z:.1f}), so standard errors do not assume that "
    "distribution.",
)
POOR_FIT = NoteTemplate(
    "poor_fit",
    "The counts vary more than Poisson counts would (score test, z = {z:.1f}), and there are too few rows to allow for "
    "that. The intervals may be too narrow; check for a missing term or interaction.",
    is_warning=True,
)
OFFSET_NOT_LOGARITHM = NoteTemplate(
    "offset_not_logarithm",
    "The offset {name!r} is never negative and has a standard deviation of {sd:.1f}. If it is person-time, the fit is "
    "wrong: give its logarithm.",
    is_warning=True,
)
_MAX_OFFSET_NODES = 8
_MAX_OFFSET_RANGE = 20.0  # a smaller offset, relative to the largest, gives a negligible mean and is clipped
_MAX_ENUMERATED_MEAN = 20.0  # above this mean, the counts are a sublattice of the integers
_COUNT_NODES = np.arange(-20.0, 31.0)  # in lattice steps from the mean; covers every count at an enumerated mean
_MIN_CELL_MASS = 1e-10
_NO_OFFSETS = np.zeros(1), np.ones(1)


class PoissonFamily(InterceptFamily):
    """`y` holds non-negative counts, of which at least one is positive and has a positive weight."""

    is_collapsible = True

    def __init__(self, y: Vector, weight: Vector | None = None, offset: Vector | None = None) -> None:
        super().__init__(np.asarray(y, dtype=float), weight, offset)
        self._reference = np.where(self.y > 0, self.y, 1.0)  # means are computed as multiples of this
        self._log_reference = np.log(self._reference)

    @property
    def informative_rows(self) -> RowSelection:
        return self.y > 0

    @property
    def saturated_log_likelihood(self) -> float:
        """The log-likelihood at mean = y. That of a fit is this minus its loss."""
        return linalg.dot(self.weight, self.y * (self._log_reference - 1) - gammaln(self.y + 1))

    def evaluate(self, eta: Vector) -> InterceptPoint:
        predictor = np.clip(self.add_offset(eta), -MAX_ETA, MAX_ETA)
        intercept = self._solve_intercept(predictor)
        mean, losses = self._compute_means_and_losses(predictor + intercept, slice(None))
        loss = linalg.dot(self.weight, losses)
        return InterceptPoint(eta, loss, self.weight * (mean - self.y), self.weight * mean, np.array([intercept]))

    def compute_row_losses(self, point: InterceptPoint, rows: RowSelection, eta: Vector) -> Vector:
        predictor = np.clip(self.add_offset(eta, rows), -MAX_ETA, MAX_ETA)
        return self.weight[rows] * self._compute_means_and_losses(predictor + point.intercepts[0], rows)[1]

    def _solve_intercept(self, predictor: Vector) -> float:
        """Return the intercept at which the fitted and the observed total counts are equal."""
        return float(np.log(linalg.dot(self.weight, self.y) / linalg.dot(self.weight, np.exp(predictor))))

    def _compute_means_and_losses(self, log_mean: Vector, rows: RowSelection) -> tuple[Vector, Vector]:
        log_ratio = log_mean - self._log_reference[rows]
        mean = self._reference[rows] * np.exp(log_ratio)
        return mean, mean - self.y[rows] - self.y[rows] * log_ratio


class NoInterceptPoissonFamily(NoInterceptFamily, PoissonFamily):
    """The log mean is `eta` plus the offset."""


class PoissonDistribution:
    """Counts with the true `intercept`. `offsets` is a pair of values and probabilities."""

    def __init__(self, intercept: float, signal: float, offsets: tuple[Vector, Vector] = _NO_OFFSETS) -> None:
        self.signal = signal
        self.nuisance = np.array([intercept])
        offset, offset_mass = offsets
        y, y_mass = get_normal_grid(25 + 2 * int(4 * signal))
        counts, count_mass = _build_count_quadrature(intercept + offset[:, None] + signal * y)
        mass = np.outer(offset_mass, y_mass)[..., None] * count_mass
        self.mean_log_count = float(np.sum(mass * np.log1p(counts)))
        self.curvature = float(np.expm1(self.mean_log_count))  # a typical value: the mean is dominated by its tail
        cells = np.nonzero(mass > _MIN_CELL_MASS)
        self._offset, self._y, self._count = offset[cells[0], None], y[cells[1], None], counts[cells][:, None]
        self._mass = np.outer(mass[cells] / mass[cells].sum(), HERMITE_WEIGHTS)

    @classmethod
    def from_mean_log_count(cls, mean_log_count: float, offsets: tuple[Vector, Vector], signal: float) -> Self:
        """Return the distribution with E log(1 + k) = `mean_log_count`.

        The mean count would not do: at a strong signal it depends on a tail of y that a sample does not reach.
        """

        def compute_error(intercept: float) -> float:
            return np.log(cls(intercept, signal, offsets).mean_log_count / mean_log_count)

        centre = np.log(np.expm1(mean_log_count))
        low, high = centre - offsets[0].max() - 6 * signal - 1, centre - offsets[0].min() + 3 * signal + 3
        return cls(brentq(compute_error, low, high, xtol=1e-4), signal, offsets)

    def compute_moments(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> Moments:
        h, xi, slope = self._solve_proximal(w, v, tau, epsilon, nuisance)
        shift = xi - h
        # The intercept's score E (k - mean) is E (shift + epsilon tau xi) / tau, which has no heavy tail in y.
        newton_step = self._average(shift + epsilon * tau * xi) / ((1 + epsilon * tau) * self._average(slope))
        leverage = (epsilon * tau + self._average(slope)) / (1 + epsilon * tau)
        nuisance = nuisance + np.clip(newton_step, -1, 1)
        return Moments(self._average(shift**2), self._average(self._y * shift), leverage, nuisance)

    def compute_excess_loss(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> float:
        xi = self._solve_proximal(w, v, tau, epsilon, nuisance)[1]
        true_predictor = self.nuisance[0] + self.signal * self._y
        error = nuisance[0] + xi - true_predictor
        return float(self._average(np.exp(true_predictor + self._offset) * np.expm1(error) - self._count * error))

    def _solve_proximal(
        self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector
    ) -> tuple[Matrix, Matrix, Matrix]:
        """Return h, xi and W / (1 + W), as cells by nodes of z."""
        shrink = 1 / (1 + epsilon * tau)
        h = w * self._y + v * HERMITE_NODES
        log_scale = np.log(shrink * tau) + nuisance[0] + self._offset
        log_omega = compute_log_wright_omega(log_scale + shrink * (h + tau * self._count))
        return h, log_omega - log_scale, 1 / (1 + np.exp(np.minimum(-log_omega, 700)))

    def _average(self, values: Matrix) -> float:
        return np.einsum("ij,ij->", self._mass, values)


@build_distribution_factory.register
def _build_poisson_factory(family: PoissonFamily) -> DistributionFactory:
    offsets = _NO_OFFSETS if family.offset is None else build_offset_quadrature(family.offset, family.weight)
    mean_log_count = float(np.average(np.log1p(family.y), weights=family.weight))
    return partial(PoissonDistribution.from_mean_log_count, mean_log_count, offsets)


def build_offset_quadrature(offset: Vector, weight: Vector) -> tuple[Vector, Vector]:
    """Return the Gauss rule of the weighted empirical distribution of `offset`, by the Lanczos recurrence.

    With n nodes it matches the first 2n - 1 moments. It is exact if `offset` has no more distinct values than that n.
    """
    offset, weight = offset[weight > 0], weight[weight > 0]
    centre = offset.max()
    offset = np.maximum(offset - centre, -_MAX_OFFSET_RANGE)
    jacobi = np.zeros((_MAX_OFFSET_NODES + 1, _MAX_OFFSET_NODES))
    previous, current = np.zeros(len(offset)), np.sqrt(weight / weight.sum())
    for n in range(_MAX_OFFSET_NODES):
        jacobi[n, n] = np.sum(offset * current**2)
        residual = (offset - jacobi[n, n]) * current - jacobi[n, n - 1] * previous
        jacobi[n + 1, n] = np.sqrt(np.sum(residual**2))
        if jacobi[n + 1, n] < 1e-4:
            break
        previous, current = current, residual / jacobi[n + 1, n]
    nodes, vectors = np.linalg.eigh(jacobi[: n + 1, : n + 1])
    return centre + nodes, vectors[0] ** 2


def _build_count_quadrature(log_mean: Matrix) -> tuple[Matrix, Matrix]:
    """Return counts and their probabilities at each `log_mean`, along a new last axis.

    On a lattice with a spacing of 0.8 standard deviations, the trapezoid rule has an error near exp(-2 pi^2 / 0.64).
    """
    mean = np.exp(log_mean)[..., None]
    spacing = np.where(mean > _MAX_ENUMERATED_MEAN, np.floor(0.8 * np.sqrt(mean)), 1.0)
    counts = np.round(mean) + spacing * _COUNT_NODES
    log_mass = np.where(counts >= 0, counts * log_mean[..., None] - gammaln(np.abs(counts) + 1), -np.inf)
    return np.maximum(counts, 0), softmax(log_mass, axis=-1)


@dataclass
class PoissonLikelihood(GlmLikelihood[PoissonFamily]):
    wording = Wording(
        premise="Poisson counts whose log mean is linear in the covariates, with person-time unrelated to them",
        event_nouns=("row with events", "rows with events"),
        corrected="The coefficients, intervals, p-values and intercept are corrected for overfitting by {method}.",
        null_prediction="the overall rate",
        row_noun="observation",  # a row can pool many patients
        fixed_terms="offset",
    )

    is_overdispersed: bool = False  # unlike `Sample.robust`, this leaves frequency weights their meaning

    @property
    def is_robust(self) -> bool:
        return self.sample.robust or self.is_overdispersed

    @cached_property
    def total_count(self) -> float:
        return linalg.dot(self.family.weight, self.family.y) / self.design.event_weight

    @property
    def is_rate_table(self) -> bool:
        """Whether a few rows each pool several events, so that the events and not the rows limit the precision."""
        min_count = max(2 * self.event_count, MIN_TABLE_EVENTS_PER_COVARIATE * self.width)
        return self.sample.patient_count <= MAX_TABLE_ROWS and self.total_count >= min_count and not self.is_robust

    def needs_penalty(self, allows_penalty: bool) -> bool:
        return super().needs_penalty(allows_penalty) and not (self.is_rate_table and self.width <= self.max_width)

    @property
    def automatic_choice(self) -> CorrectionChoice | None:
        if not (self.is_rate_table and self.has_finite_mle):
            return None
        # Predictions need a shrinkage factor of about 1 - p / chi-square.
        is_weak = 2 * (self.log_likelihood - super().null_log_likelihood) < 10 * self.width
        reason = f"The rows pool {self.total_count:,.0f} events, which are enough for maximum likelihood."
        return CorrectionChoice("none", reason, is_weak and self.max_width - self.width >= MIN_RESIDUAL_DF)

    def estimate_bias(self, method: CorrectionMethod, random_state: RandomState, only_to_predict: bool = False) -> Bias:
        """Limit the dispersion to what overfitting can cause, which depends on the events and not on their rows."""
        bias = super().estimate_bias(method, random_state, only_to_predict)
        if self.is_robust or self.penalty_share:
            return bias
        inflation, max_dispersion = bias.inflations[0], max(1 - self.width / self.total_count, 0.01) ** -2
        dispersion, df = min(inflation.dispersion, max_dispersion), max(inflation.df, 8 / (max_dispersion - 1) ** 2)
        return replace(bias, inflations=(replace(inflation, dispersion=dispersion, df=df),))

    def build_family(self, episodes: Sample) -> PoissonFamily:
        family_type = PoissonFamily if self.has_intercept else NoInterceptPoissonFamily
        return family_type(episodes.response, episodes.weights, episodes.offset)

    @property
    def null_log_likelihood(self) -> float:
        return self.family.saturated_log_likelihood + super().null_log_likelihood

    def solve_true_intercepts(self, predictor: NoisyPredictor) -> Vector:
        means, spread = predictor.compute_posterior()
        return self.family.evaluate(means + spread**2 / 2).intercepts

    def simulate_study(self, truth: Parameters, rng: np.random.Generator) -> Self:
        template = self._simulation_template
        means = template.family.evaluate(truth.compute_predictors(template.X)[0]).curvature / template.family.weight
        if not (counts := rng.poisson(means)).any():
            raise ConvergenceError("A simulated study has no events.")
        return replace(template, sample=replace(template.sample, y=1.0 * counts))

    def report(self, inference: Inference, centre: Vector, offset_centre: float) -> Inference:
        log_likelihood = self.family.saturated_log_likelihood + inference.log_likelihood
        return super().report(replace(inference, log_likelihood=log_likelihood), centre, offset_centre)

    def compute_dispersion_z(self) -> float:
        """Return Dean's (1992) score statistic, adjusted for leverage. It is standard normal for Poisson counts."""
        family, minimum = self.family, self.mle.minimum
        curvature = minimum.point.curvature
        means, leverages = curvature / family.weight, family.compute_centring_weights(curvature) / family.weight
        if self.width:
            leverages += means * linalg.compute_leverages(
                family.centre_columns(self.X, curvature), minimum.cholesky_factor
            )
        excess = linalg.dot(family.weight, (family.y - means) ** 2 - family.y + leverages * means)
        return excess / (2 * linalg.dot(family.weight, means**2)) ** 0.5


class Poisson(GlmRegression):
    """Poisson regression of counts or rates, corrected for overfitting by default.

    The log mean is intercept + x @ coef + offset. For rates, give the logarithm of each row's person-time as `offset`.
    With `correction=None` it equals R's `glm`.

    Parameters
    ----------
    correction, penalty, alpha, l1_ratio, covariance, unpenalized, randomized, blocks
        The correction and the penalty, as in `Cox`.
    formula, categorical, reference, missing, imputations, auxiliary, random_state
        The covariates and their imputation, as in `Cox`.
    robust : bool, optional
        Whether standard errors are sandwich estimates. By default they are as in `Cox`, and also where the counts are
        overdispersed or are not integers, unless `correction=None`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The log rate ratios.
    intercept_ : float
        The log mean where every covariate and the offset are zero.
    coef_covariance_, overfitting_, shrinkage_, penalty_, alpha_, path_, log_likelihood_, notes_
        As in `Cox`.
    credible_sets_, priors_ : DataFrame
        Of a spike-and-slab fit, as in `Cox`.

    Examples
    --------
    >>> import numpy as np
    >>> import outlast as ol
    >>> person_years = np.array([100, 200, 150, 150])
    >>> model = ol.Poisson(correction=None).fit({"exposed": [0, 0, 1, 1]}, [4, 6, 12, 8], offset=np.log(person_years))
    >>> round(float(model.summary().loc["exposed", "rate_ratio"]), 2)
    2.0
    """

    title = "Poisson regression"
    wording = PoissonLikelihood.wording
    intercept_is_optional = True
    robust: bool | None

    def __init__(
        self,
        correction: Correction = "auto",
        penalty: Penalty = "auto",
        alpha: Alpha = "auto",
        l1_ratio: float = 0.5,
        formula: str | None = None,
        missing: Missing = "impute",
        covariance: TableLike = None,
        unpenalized: ColumnSelection = None,
        random_state: RandomState = 0,
        *,
        randomized: ColumnSelection = None,
        blocks: Blocks = None,
        imputations: Imputations = "auto",
        auxiliary: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        reference: Mapping[str, object] | None = None,
        robust: bool | None = None,
        n_jobs: Jobs = -1,
    ) -> None:
        self._set_options(locals())

    @property
    def intercept_(self) -> float:
        """The log mean where every covariate and the offset are zero, to go with `coef_`."""
        return float(self._intercepts[0])

    def describe_model(self) -> str:
        return "a Poisson regression model with a log link"

    def get_ratio(self, part: int = 0) -> Ratio:
        return Ratio("rate_ratio")

    def predict(self, X: TableLike, offset: ArrayLike = None) -> Vector:
        """Return the calibrated expected count."""
        return self.compute_response(self.compute_predictor(X, offset))

    def explain_prediction(self, X: TableLike, offset: ArrayLike = None) -> pd.DataFrame:
        """Return rows by covariates and any offset. A row sums to its expected count, less `attrs["constant"]`."""
        decomposition = self._decompose_predictors(X)
        contributions, _ = decomposition.split_function(
            lambda eta, shift: self.compute_response(eta[0, 0] + shift), self._read_offset(Frame(X), offset)
        )
        constant = self.compute_response(decomposition.reference[0])[0]
        by_role = {"offset": contributions[:, -1]}
        return self._build_explanation(X, contributions[:, :-1], by_role, constant, "prediction")

    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None) -> float:
        """Return the share of the deviance explained, against one rate for all rows."""
        return float(self.scores(X, y, sample_weight, offset)["deviance_explained"])

    def compute_response(self, eta: Vector) -> Vector:
        return np.exp(np.minimum(eta + self.model_.predictor.nuisance[0], MAX_ETA))

    def compute_scores(self, rows: ScoredRows) -> dict[str, float]:
        y, weights = rows.y, rows.weights
        deviance = 2 * float(np.average(xlogy(y, y) - xlogy(y, rows.predicted) - y + rows.predicted, weights=weights))
        explained = slope = np.nan
        if y.min() < y.max():
            family = PoissonFamily(y, weights, rows.offset)
            explained = 1 - deviance * weights.sum() / (2 * family.evaluate(np.zeros(len(y))).loss)
            slope = compute_calibration_slope(family, rows.eta - rows.offset)
        return {"deviance_explained": float(explained), "mean_deviance": deviance, "calibration_slope": slope}

    def format_totals(self, X: TableLike, y: ArrayLike, roles: RoleArguments) -> dict[str, str]:
        """Return the weighted number of events in the fitted rows and, with an offset, their person-time and rate."""
        rows = self.predict_scored_rows(X, y, roles.get("sample_weight"), roles.get("offset"))
        weights = self._zero_dropped_rows(X, rows.weights)
        prefix = "weighted " if "sample_weight" in self.model_.roles.names else ""
        event_count = weights @ rows.y
        cells = {f"{prefix}events": f"{event_count:,.10g}"}
        if "offset" in self.model_.roles.names:
            person_time = weights @ np.exp(rows.offset + self.model_.roles.offset_centre)
            cells[f"{prefix}person-time"] = f"{person_time:,.7g}"
            cells["crude rate"] = f"{event_count / person_time:.4g}"
        return cells

    def __sklearn_tags__(self) -> Tags:
        tags = replace(super().__sklearn_tags__(), estimator_type="regressor", regressor_tags=RegressorTags())
        tags.target_tags.positive_only = True
        return tags

    def _tabulate(self, eta: Vector) -> dict[str, Vector]:
        return {"prediction": self.compute_response(eta)}

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        return ResponseFormulas({"prediction": "np.exp(lp[0])"}, self.model_.predictor.nuisance)

    def _build_target(self, y: ArrayLike, row_count: int) -> Target:
        return build_numeric_target(y)

    def _read_response(self, y: ArrayLike, row_count: int) -> Response:
        response = super()._read_response(y, row_count)
        is_negative = np.asarray(response.y) < 0
        columns.reject_rows(is_negative, columns.get_name(y, "y"), "is negative", "Poisson regression needs counts")
        return response

    def _build_likelihoods(self, dataset: Dataset) -> list[PoissonLikelihood]:
        return [PoissonLikelihood(dataset.sample, dataset.covariates)]

    def _read_offset(self, frame: Frame, offset: ArrayLike) -> Vector:
        return _check_log_times(super()._read_offset(frame, offset), self.model_.roles.offset_name)

    def _fit_table(self, X: TableLike, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> None:
        """The weights of rates are person-times, so they must not be read as frequency weights."""
        response = self._read_response(y, Frame(X).row_count)
        has_rates = config.correction is not None and not are_integers(np.nan_to_num(np.asarray(response.y)))
        super()._fit_table(X, y, roles, replace(config, robust=True) if has_rates else config)

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        """Check the offset, and use sandwich standard errors if the counts are overdispersed."""
        notes = []
        if (offset := dataset.sample.offset) is not None:
            roles = dataset.roles
            _check_log_times(offset - offset.mean(), roles.offset_name)
            if offset.min() + roles.offset_centre >= 0 and offset.std() > MAX_LOG_TIME_SD:
                notes.append(OFFSET_NOT_LOGARITHM(name=str(roles.offset_name), sd=offset.std()))
        if config.correction is not None and not are_integers(dataset.sample.response):
            dataset = replace(dataset, sample=_convert_rates(dataset.sample, self.robust))
        likelihood = self._build_likelihoods(dataset)[0]
        if self.robust is None and config.correction in ("auto", "bootstrap") and not dataset.sample.robust:
            likelihood, is_penalised = select_estimable_columns(likelihood, dataset, config)
            if not is_penalised and (z := likelihood.compute_dispersion_z()) > MAX_DISPERSION_Z:
                has_enough_rows = likelihood.max_width - likelihood.width >= MIN_RESIDUAL_DF
                likelihood = replace(likelihood, is_overdispersed=has_enough_rows)
                notes.append((OVERDISPERSED if has_enough_rows else POOR_FIT)(z=z))
        result = fit_regression([likelihood], dataset, config)
        return replace(result, notes=(*result.notes, *notes))


def _convert_rates(sample: Sample, robust: bool | None) -> Sample:
    """Return the counts and offsets whose likelihood is that of the weighted rates in `sample`."""
    exposure = sample.row_weights
    counts = sample.response * exposure
    if are_counts := np.allclose(counts, counts.round(), rtol=1e-9, atol=0):
        counts = counts.round()
    else:  # a sandwich does not depend on the unit, and in this one a positive value is at least about one event
        unit = min(float(np.median(counts[counts > 0])), 1.0)
        counts, exposure = counts / unit, exposure / unit
    if robust is None:
        robust = sample.clusters is not None or not are_counts
    offset = np.log(exposure) + (0.0 if sample.offset is None else sample.offset)
    return replace(sample, y=counts, weights=None, offset=offset, robust=robust)


def _check_log_times(centred_offset: Vector, name: str | None) -> Vector:
    remedy = "the offset must be the logarithm of person-time"
    columns.reject_rows(centred_offset > MAX_OFFSET_DEVIATION, str(name), "is too large", remedy)
    return centred_offset
