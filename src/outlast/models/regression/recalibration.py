"""Recalibration: refit a regression's baseline, and optionally the slope of its linear predictors, on new patients.

The new rows get the model's own likelihood, with the linear predictor as its only covariate. That covariate's
coefficient is fixed at 1 or estimated.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.outcome import Outcome
from outlast.data.privacy.small_groups import MIN_SUBJECTS
from outlast.errors import InputError, format_count, format_list
from outlast.families import Family
from outlast.inference.assembly import compute_typical_times
from outlast.inference.config import FitConfig
from outlast.inference.covariates import Covariates
from outlast.inference.dataset import Dataset, Response, RoleArguments, read_dataset
from outlast.inference.likelihood import Likelihood
from outlast.inference.parameters import Parameters, stack_parameters
from outlast.inference.privacy.groups import infer_small_groups
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.inference.results import Recalibration, RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns
from outlast.models.covariate_estimator import CovariateEstimator
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.grouping import invert_permutation

type ScoreLikelihood = ProfileLikelihood[Family]

MIN_EVENTS = 25  # with fewer, the standard error of the baseline exceeds 20% of it
ROLES = ("strata", "sample_weight", "cluster", "offset")
_Z_95 = 1.959963984540054

RECALIBRATED = NoteTemplate(
    "recalibrated",
    "Predictions were recalibrated on {rows} from another population, with {changes}. The summary is still that of "
    "the original fit.",
)
FEW_EVENTS = NoteTemplate(
    "few_recalibration_events",
    "The recalibration rests on {count:count event}{part}. With so few, its noise can outweigh the miscalibration that "
    "it removes.",
    is_warning=True,
)
UNCERTAIN_SLOPE = NoteTemplate(
    "uncertain_recalibration_slope",
    "The recalibration slope{part} is not clearly above zero, so these rows do not show that the model ranks this "
    "population's patients correctly.",
    is_warning=True,
)
_NOTE_CODES = frozenset(template.code for template in (RECALIBRATED, FEW_EVENTS, UNCERTAIN_SLOPE))


class NewRows(NamedTuple):
    """A `dataset` without covariates, and the linear predictors of its sample, as periods by parts by rows."""

    dataset: Dataset
    eta: Matrix


class _RecalibratedPart(NamedTuple):
    """`parameters` and `score_model` have the recalibrated linear predictor as their only covariate."""

    slope: float
    slope_se: float
    parameters: Parameters
    score_model: Parameters | None


def resolve_arguments(
    model: CovariateEstimator[RegressionResult], X: TableLike, y: ArrayLike, slope: object, roles: RoleArguments
) -> tuple[TableLike, ArrayLike, dict[str, ArrayLike]]:
    """Validate the arguments of `recalibrate`. Return a table, its outcome, and the roles that it has."""
    if unknown := roles.keys() - set(ROLES):
        raise InputError(f"recalibrate has no argument {min(unknown)!r}; it takes slope, {format_list(ROLES)}.")
    if not isinstance(slope, bool | np.bool_):
        raise InputError(f"slope must be True or False, not {slope!r}.")
    if isinstance(X, Cohort) != (y is None):
        raise InputError("recalibrate takes covariates and an outcome, or a cohort alone.")
    defaults: RoleArguments = {}
    if isinstance(X, Cohort):
        model.check_scored_cohort(X)
        cohort = X.for_fitting
        X, y, defaults = model.covariates(cohort), cohort.y, cohort.roles
    elif isinstance(y, Outcome) and y.subject is not None and len(y) == Frame(X).row_count:
        X = fill_subject_constants(Frame(X), y)[0].drop_columns([])
    sources = defaults, model.get_role_columns(X), roles
    resolved = {role: column for source in sources for role, column in source.items() if column is not None}
    for role in ("strata", "offset"):
        if (name := model.model_.roles.names.get(role)) is None and role in resolved:
            raise InputError(f"The model was fitted without {role}, so leave out {role}=.")
        if name is not None and role not in resolved:
            raise InputError(f"The model needs {name!r} for each row: include that column, or pass {role}=.")
    return X, y, resolved


def read_new_rows(
    result: RegressionResult, frame: Frame, response: Response, roles: RoleArguments, robust: bool | None
) -> NewRows:
    _require_same_causes(result, response)
    designs = result.columns.expand_periods(result.columns.read_centred(frame))
    dataset = read_dataset(frame, response, roles, FitConfig(correction=None, formula="1", robust=robust))
    _require_enough_subjects(dataset)
    is_used = np.ones(frame.row_count, dtype=bool) if response.missing_mask is None else ~response.missing_mask
    if "sample_weight" in roles:
        is_used &= columns.read_weights(frame.resolve_column(roles["sample_weight"], "sample_weight"), len(is_used)) > 0
    rows = np.flatnonzero(is_used)[invert_permutation(dataset.positions)]
    sample = dataset.sample
    if sample.offset is not None:  # predictions centre it as the original fit did
        sample = replace(sample, offset=sample.offset + dataset.roles.offset_centre - result.roles.offset_centre)
    if not result.predictor.baselines and sample.strata is not None:
        dataset, strata = _match_strata(result, dataset)
        sample = replace(sample, strata=strata)
    eta = np.array([result.predictor.compute_predictors(design) for design in designs])
    return NewRows(replace(dataset, sample=sample), eta[..., rows])


def recalibrate_result(
    result: RegressionResult, rows: NewRows, likelihoods: Sequence[Likelihood], fits_slope: bool, smooths_steps: bool
) -> RegressionResult:
    """Return `result` with a new predictor. `likelihoods` are those of `rows.dataset`, one for each part."""
    scored = [_build_score_likelihood(item, result, rows.eta[:, index]) for index, item in enumerate(likelihoods)]
    if fits_slope and not any(map(_has_varying_score, scored)):
        raise InputError("The model gives these rows the same linear predictor, so it has no slope; use slope=False.")
    parts = [_recalibrate_part(likelihood, fits_slope, smooths_steps) for likelihood in scored]
    slopes = np.array([part.slope for part in parts])
    positions = list(np.arange(len(parts))[:, None])
    predictor = stack_parameters([part.parameters for part in parts], positions, len(parts))
    predictor = replace(predictor, coef=slopes[:, None] * result.predictor.coef)
    score_models = [part.score_model for part in parts if part.score_model is not None]
    dataset = rows.dataset
    recalibration = Recalibration(slopes, np.array([part.slope_se for part in parts]), dataset.roles.fingerprint)
    recalibrated = replace(
        result,
        roles=replace(result.roles, last_time=dataset.roles.last_time),
        predictor=predictor,
        score_model=stack_parameters(score_models, positions, len(parts)) if score_models else None,
        typical_times=compute_typical_times(dataset.sample, len(parts)),
        notes=(*result.notes, *_describe_recalibration(result, recalibration, dataset, scored, fits_slope)),
        recalibration=recalibration,
    )
    if not predictor.baselines:
        return recalibrated
    # Step baselines belong to the new strata. The original ones, and their uncertainty, go with the original patients.
    groups = result.columns.small_groups
    if groups is None and dataset.sample.strata is not None:
        groups = infer_small_groups(result)
    return replace(
        recalibrated,
        columns=replace(result.columns, small_groups=groups and replace(groups, strata=groups.strata[:0])),
        roles=replace(recalibrated.roles, strata_levels=dataset.roles.strata_levels, has_withheld_strata=False),
        parameters=predictor,
    )


def tabulate_slopes(result: RegressionResult) -> pd.DataFrame | None:
    """Return the slope of each part, with its 95% confidence interval, or None if `result` was not recalibrated."""
    if result.recalibration is None:
        return None
    slopes, se = result.recalibration.slopes, result.recalibration.slope_se
    table = {"slope": slopes, "se": se, "ci_lower": slopes - _Z_95 * se, "ci_upper": slopes + _Z_95 * se}
    return pd.DataFrame(table, index=pd.Index([part.label for part in result.parts], name="part"))


def list_notes(result: RegressionResult) -> list[str]:
    return [str(note) for note in result.notes if note.code in _NOTE_CODES]


def _require_same_causes(result: RegressionResult, response: Response) -> None:
    if isinstance(response.y, Outcome) and response.y.causes != (expected := result.roles.outcome.causes):
        raise InputError(
            f"The model's causes are {format_list(expected)}, but those of y are {format_list(response.y.causes)}. "
            "Label and order them alike."
        )


def _require_enough_subjects(dataset: Dataset) -> None:
    """A baseline of fewer subjects would be useless, and would identify them."""
    groups = dataset.small_groups
    if groups.subject_count < MIN_SUBJECTS:
        raise InputError(f"Recalibration needs at least {MIN_SUBJECTS} subjects, and there are {groups.subject_count}.")
    if len(groups.strata):
        levels = format_list(dataset.roles.strata_levels[code] for code in groups.strata)
        raise InputError(
            f"Recalibration needs at least {MIN_SUBJECTS} subjects in each stratum of {dataset.roles.strata_name!r}, "
            f"and these have fewer: {levels}. Merge them with others, or leave out their rows."
        )


def _match_strata(result: RegressionResult, dataset: Dataset) -> tuple[Dataset, Vector]:
    """Recode the strata as the model's, whose summary has parameters for each."""
    levels, new_levels = result.roles.strata_levels, dataset.roles.strata_levels
    codes = [columns.NameIndex(levels).find(level) for level in new_levels]
    if set(codes) != set(range(len(levels))):
        raise InputError(
            f"A parametric model is recalibrated in its own strata of {result.roles.strata_name!r}, which are "
            f"{format_list(levels)}, but these rows have {format_list(new_levels)}. For other strata, use Cox."
        )
    return replace(dataset, roles=replace(dataset.roles, strata_levels=levels)), np.array(codes)[dataset.sample.strata]


def _build_score_likelihood(likelihood: Likelihood, result: RegressionResult, eta: Matrix) -> ScoreLikelihood:
    """Return `likelihood` on episodes, with the linear predictor `eta`, periods by rows, as its only column."""
    assert isinstance(likelihood, ProfileLikelihood)
    sample = replace(likelihood.sample, periods=result.columns.periods)
    scores = eta[0 if sample.episodes is None else sample.episodes.periods, sample.episode_rows]
    scores = scores / likelihood.outcome_scale
    if sample.episodes is not None:
        sample = replace(sample.episode_sample, clusters=sample.groups)
    return _replace_scores(replace(likelihood, sample=sample), scores)


def _replace_scores(likelihood: ScoreLikelihood, scores: Vector) -> ScoreLikelihood:
    X, first = np.ascontiguousarray(scores[:, None]), np.zeros(1, np.intp)
    return replace(likelihood, covariates=Covariates(X, first, X.var(axis=0), np.abs(X - X.mean()).max(axis=0), first))


def _has_varying_score(likelihood: ScoreLikelihood) -> bool:
    """Whether the linear predictor differs among the rows that the likelihood compares."""
    return bool(np.ptp(likelihood.X) > 1e-10) and bool(likelihood.find_estimable_columns(False).all())


def _recalibrate_part(likelihood: ScoreLikelihood, fits_slope: bool, smooths_steps: bool) -> _RecalibratedPart:
    slope, se = 1.0, np.nan
    if fits_slope and _has_varying_score(likelihood):
        estimates = likelihood.mle.estimates
        if estimates.is_infinite.any():
            raise InputError(
                f"The slope{_name_part(likelihood)} has no finite estimate, since the linear predictor separates these "
                "rows' outcomes. Use more rows, or slope=False."
            )
        slope, se = float(estimates.coef[0]), float(np.sqrt(estimates.sampling_covariance[0, 0]))
        likelihood = _replace_scores(likelihood, slope * likelihood.X[:, 0])
    parameters = likelihood.estimate_penalised_parameters(np.ones(1), None)
    if smooths_steps:
        parameters = likelihood.anonymize(parameters)
    score_model = likelihood.fit_score_model(likelihood.X.T)
    if score_model is not None:
        score_model = _set_slope_variance(score_model, np.nan_to_num(se / slope) ** 2)
    return _RecalibratedPart(slope, se, parameters.rescale(likelihood.outcome_scale).drop_uncertainty(), score_model)


def _set_slope_variance(score_model: Parameters, variance: float) -> Parameters:
    """Replace the first parameter's variance, keeping the distribution of the others given its value."""
    column = score_model.covariance[0]
    if not column[0] > 0:
        return score_model
    change = (variance - column[0]) * np.outer(column, column) / column[0] ** 2
    return replace(score_model, covariance=score_model.covariance + change)


def _describe_recalibration(
    result: RegressionResult,
    recalibration: Recalibration,
    dataset: Dataset,
    likelihoods: Sequence[Likelihood],
    fits_slope: bool,
) -> list[Note]:
    rows = format_count(len(dataset.sample), "row")
    if result.target is None:
        rows += f" ({format_count(sum(likelihood.event_count for likelihood in likelihoods), 'event')})"
    changes = "a new baseline" if result.target is None else "a new intercept"
    warnings, slopes = [], []
    for likelihood, slope, se in zip(likelihoods, recalibration.slopes, recalibration.slope_se, strict=True):
        part = _name_part(likelihood)
        has_events = result.target is None or len(result.target.classes)
        if has_events and likelihood.event_count < MIN_EVENTS:
            warnings.append(FEW_EVENTS(count=likelihood.event_count, part=part))
        if not np.isnan(se):
            slopes.append(f"{slope:.2f}{part} (95% interval {slope - _Z_95 * se:.2f} to {slope + _Z_95 * se:.2f})")
        if slope < _Z_95 * se:
            warnings.append(UNCERTAIN_SLOPE(part=part))
    changes += f" and a slope of {', '.join(slopes)}" if fits_slope else " and the same coefficients"
    return [RECALIBRATED(rows=rows, changes=changes), *warnings]


def _name_part(likelihood: Likelihood) -> str:
    return f" for {likelihood.labels[0]}" if likelihood.labels[0] else ""
