"""Regression standardisation (the g-formula): mean curves of one population under each level of a treatment.

The covariance has three independent terms: that of the model's parameters, that of its baselines' steps, and the
sampling variance of the population's covariates.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from outlast.data.encoding import Frame
from outlast.errors import InputError
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns
from outlast.models.effect_table import Horizons
from outlast.models.regression.counterfactuals import ImputedPopulation, Treatment
from outlast.models.regression.distribution import RegressionDistribution
from outlast.models.regression.follow_up import LevelFollowUp
from outlast.models.regression.population_means import (
    CurveFunction,
    CurveSummary,
    compute_population_mean,
    remove_predictor_noise,
)
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, are_integers
from outlast.numerics.grouping import sum_by_group

POPULATION = NoteTemplate(
    "standardized", "Standardised over {row_count:count row}. Contrasts are with {name} = {reference}."
)
DROPPED_ROWS = NoteTemplate("standardized_complete_rows", "Left out for a missing value, as in the fit: {rows}.")
IMPUTED_ROWS = NoteTemplate(
    "standardized_imputed_rows", "Curves are averaged over imputed covariates in {row_count:count row}."
)
PAST_FOLLOW_UP = NoteTemplate(
    "past_follow_up",
    "{excess} is past the follow-up of {group}, which ends at {last_time:g}. After that, the model extrapolates.",
    is_warning=True,
)
REPEATED_SUBJECTS = NoteTemplate(
    "repeated_subjects",
    "X has as many rows as the training table, where subjects have several, so some subjects count more than once. "
    "Pass one row for each subject, with the covariates at the start of follow-up.",
    is_warning=True,
)
NO_STANDARD_ERRORS = NoteTemplate(
    "no_standard_errors",
    "The model gives no standard error for the effect of {name!r}, so these estimates have none; see its notes_.",
    is_warning=True,
)

type DistributionFactory = Callable[[Sequence[Matrix], Index | None, Vector | None], RegressionDistribution]


@dataclass(frozen=True)
class Population:
    """The rows over which curves are averaged.

    Attributes:
        values: The covariates as numbers and level codes, with NaN where missing.
        has_frequency_weights: Whether `weights` count patients.
    """

    values: Matrix
    weights: Vector
    strata: Index | None
    clusters: Index | None
    offset: Vector | None
    has_frequency_weights: bool

    @classmethod
    def from_frame(
        cls, model: RegressionResult, frame: Frame, values: Matrix, is_used: Mask, arguments: Mapping[str, ArrayLike]
    ) -> Self:
        """Read the rows that `is_used` marks. A role that is None in `arguments` is the fit's column of that name."""
        roles, row_count = model.roles, frame.row_count
        weights = frame.resolve_column(roles.read_weights(frame, arguments["sample_weight"]), "sample_weight")
        weights = np.ones(row_count) if weights is None else columns.read_weights(weights, row_count)
        cluster = arguments["cluster"]
        if cluster is None and roles.cluster_name in frame.names:
            cluster = roles.cluster_name
        cluster = frame.resolve_column(cluster, "cluster")
        clusters = None if cluster is None else columns.read_group_codes(cluster, "cluster", row_count)
        strata = roles.read_strata(frame, arguments["strata"], row_count)
        offset = roles.read_offset(frame, arguments["offset"])
        rows = np.flatnonzero(is_used & (weights > 0))
        if not len(rows):
            raise InputError("X has no rows to average over, or none with a weight above zero.")
        strata, clusters, offset = (None if column is None else column[rows] for column in (strata, clusters, offset))
        are_counts = clusters is None and are_integers(weights) and not model.robust
        return cls(values[rows], weights[rows], strata, clusters, offset, are_counts)

    def compute_sampling_covariance(self, deviations: np.ndarray) -> np.ndarray:
        """Return outputs by levels by levels, from the rows' `deviations` from the mean: levels by rows by outputs."""
        scale = np.sqrt(self.weights) if self.has_frequency_weights else self.weights
        influence = deviations * (scale / self.weights.sum())[:, None]
        if self.clusters is not None:
            influence = np.array([sum_by_group(table, self.clusters, self.clusters.max() + 1) for table in influence])
        return np.einsum("kit,mit->tkm", influence, influence)


def standardize_curves(
    model: RegressionResult,
    create_distribution: DistributionFactory,
    compute_curves: CurveFunction,
    population: Population,
    treatment: Treatment,
    horizons: Horizons,
    fixed_covariates: bool,
) -> tuple[Matrix, np.ndarray]:
    """Return the means as outputs by levels, and their covariance as outputs by levels by levels."""
    parameters, imputed = model.parameters, ImputedPopulation.from_values(model.columns, population.values)
    strata, offset = (None if role is None else role[imputed.rows] for role in (population.strata, population.offset))
    weights = population.weights[imputed.rows] * imputed.shares / population.weights.sum()
    is_corrected = any(part.overfitting.method != "none" for part in model.parts)
    means = []
    for value in treatment.values:
        distribution = create_distribution(imputed.build_designs(treatment, value), strata, offset)
        distribution = distribution.with_parameters(parameters)
        if is_corrected:
            distribution = remove_predictor_noise(distribution, weights)
        summary = CurveSummary.from_distribution(distribution, compute_curves, horizons)
        means.append(compute_population_mean(distribution, weights, summary))
    estimates = np.array([np.einsum("i,it->t", weights, mean.row_values) for mean in means])
    gradients = np.array([mean.gradient for mean in means])
    covariance = np.einsum("kit,mit->tkm", gradients, parameters.covariance @ gradients)
    for index, baseline in enumerate(parameters.baselines):
        gradients = np.array([mean.step_gradients[index] for mean in means])
        variance = baseline.variance * model.statistics.get("step_variance_factor", 1.0)
        covariance += np.einsum("kit,mit->tkm", gradients, variance[:, None] * gradients)
    if not fixed_covariates:
        row_count = len(population.weights)
        by_row = np.array([sum_by_group(mean.row_values, imputed.rows, row_count, imputed.shares) for mean in means])
        covariance += population.compute_sampling_covariance(by_row - estimates[:, None])
    return estimates.T, covariance


def describe_standardization(
    model: RegressionResult,
    population: Population,
    is_used: Mask,
    treatment: Treatment,
    horizons: Horizons,
    follow_up: LevelFollowUp,
) -> list[Note]:
    """Return the table's notes. Raise InputError for a horizon at which the baseline hazard is unknown."""
    name, last_time = treatment.name, model.roles.last_time
    notes = [POPULATION(row_count=len(population.weights), name=name, reference=treatment.labels[0])]
    if not is_used.all():
        notes.append(DROPPED_ROWS(rows=columns.format_rows(~is_used)))
    if not model.columns.encoder.fill_values and (count := np.isnan(population.values).any(axis=1).sum()):
        notes.append(IMPUTED_ROWS(row_count=count))
    if model.roles.outcome.subject is not None and model.counts.patients < model.counts.rows == is_used.sum():
        notes.append(REPEATED_SUBJECTS())
    if excess := horizons.describe_excess(last_time):
        if model.parameters.grids:
            raise InputError(
                f"{excess} is past the follow-up of every level of {name!r}, which ends at {last_time:g}; choose a "
                "time up to that, or extrapolate with Parametric."
            )
        return [*notes, PAST_FOLLOW_UP(excess=excess, group=f"every level of {name!r}", last_time=last_time)]
    for value, label in zip(treatment.values, treatment.labels, strict=True):
        last_time = follow_up.get((treatment.variable, value), np.inf)
        if excess := horizons.describe_excess(last_time):
            notes.append(PAST_FOLLOW_UP(excess=excess, group=f"{name} = {label}", last_time=last_time))
    return notes


def get_degrees_of_freedom(model: RegressionResult, treatment: Treatment) -> float:
    """Return the fewest degrees of freedom among the treatment's coefficients; NaN if one has no standard error."""
    fitted, df = model.columns, np.inf
    indices = fitted.indices[np.isin(fitted.source, treatment.design_columns)]
    for part in model.parts:
        estimates = part.estimates
        positions = estimates.intercept_count + np.flatnonzero(np.isin(part.indices, indices))
        df = np.where(np.isnan(estimates.se), np.nan, estimates.df)[positions].min(initial=df)
    return float(df)
