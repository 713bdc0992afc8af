"""`evaluate` and `compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from outlast import metrics, progress
from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome
from outlast.data.splitting import RandomState
from outlast.errors import InputError, format_list
from outlast.evaluation import response
from outlast.evaluation.baseline import Baseline, add_baseline
from outlast.evaluation.cross_validation import DEFAULT_FOLD_COUNT, Validation
from outlast.evaluation.estimators import build_null_models, fit_clone_on_cohort, unwrap_estimator
from outlast.evaluation.evaluation_set import Cause, EvaluationSet, describe_scored_rows
from outlast.evaluation.groupings import By, Groupings, read_cohort_groupings, read_table_groupings
from outlast.evaluation.result import Evaluation, build_evaluation
from outlast.evaluation.risk_scores import RiskPredictions, summarize_risks
from outlast.evaluation.scores import EvaluationTimes, build_comparison
from outlast.evaluation.subgroups import score_survival_subgroups, tabulate_subgroups
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import Note, NoteTemplate, emit_warnings
from outlast.metrics.decision_curves import check_thresholds
from outlast.models.base import is_fitted, with_fitted_options
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.scores import ScoredRows
from outlast.models.missing_outcomes import skip_missing_outcomes
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Index, Vector
from outlast.numerics.parallel import Jobs, apply_n_jobs

_TRAINING_DATA = NoteTemplate(
    "training_data",
    "These are the patients that the model was fitted on, so the values flatter it.{remedy}",
    is_warning=True,
)
_RECALIBRATION_DATA = NoteTemplate(
    "recalibration_data",
    "The model was recalibrated on these patients, so they flatter its calibration.",
    is_warning=True,
)
_SCORE_WARNING = NoteTemplate("score_warning", "{message}", is_warning=True)


@apply_n_jobs
@skip_missing_outcomes
def evaluate(
    model: BaseEstimator,
    X: TableLike | Cohort,
    y: ArrayLike | None = None,
    times: ArrayLike | None = None,
    *,
    thresholds: ArrayLike | None = None,
    by: By = None,
    baseline: Baseline = "auto",
    cause: Cause = None,
    groups: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    level: float = 0.95,
    n_jobs: Jobs = -1,
) -> Evaluation:
    """Score a fitted model on new patients, or cross-validate an estimator that is not fitted.

    Parameters
    ----------
    model
        An estimator, or a pipeline or search that ends in a survival estimator. A model whose outcome is not a time
        to an event gets the metrics of its `scores` method, and a binary one the scores of absolute risk too.
    X, y
        Covariates and outcome. `X` may be a cohort, without `y`; its held-out patients are then scored.
    times
        The horizons of the Brier score, AUC, Uno's concordance and calibration. By default, near the quartiles of the
        event times.
    thresholds
        Risks, such as 0.2, from which patients would be treated. The net benefit is given at each.
    by
        What defines the subgroups: a name or a list of names, of columns of `X` or of a cohort's codes; or a column or
        data frame of values. "age=40,60" gives cut points. For a cohort the default is "sex", "age" and the calendar
        "period", and `[]` means none.
    baseline
        A second model to score on the same rows: "cox", an estimator, or None. "auto" means "cox" for a cohort. One
        that is not fitted is fitted on the cohort's training patients, or else cross-validated.
    cause
        The competing cause to score. By default, the model's first.
    groups
        Patients or centres whose rows are correlated. Subjects and clusters always count as groups.
    strata, sample_weight, cluster, offset
        Columns, or names of columns of `X`. By default, the columns of `X` that the model was fitted with.
    level
        The confidence level.
    n_jobs
        The number of cores to use; -1 is all. The result does not depend on it.

    Returns
    -------
    pandas.DataFrame
        One row per metric, with `value`, `se`, `ci_lower` and `ci_upper`. On the model's own training data there is
        a warning, and a further column `cross_validated`. Its attribute `subgroups` has the scores by subgroup and
        beside the baseline. For a cohort, `codes` says which codes the model knows, and `shifts` which values have
        another distribution than in training.
    """
    fitted = is_fitted(model)
    if fitted:
        model = with_fitted_options(model)
    roles = {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset}
    roles = {role: column for role, column in roles.items() if column is not None}
    cuts = np.zeros(0) if thresholds is None else pd.unique(check_thresholds(thresholds))
    if isinstance(model, GlmRegression):
        _reject_survival_arguments(model, times=times, cause=cause, strata=strata)
        _reject_survival_arguments(model, baseline=None if baseline == "auto" else baseline)
        return _evaluate_response(model, X, y, by, groups, roles, cuts, level)
    name = type(model).__name__
    cohort = X if isinstance(X, Cohort) else None
    if cohort is not None:
        _reject_table_arguments(y, groups, *roles.values())
        model = model if fitted else fit_clone_on_cohort(model, cohort)
        data = EvaluationSet.from_cohort(cohort, model, _resolve_cause(model, cause))
        specification = getattr(model, "recipe_", None)
        groupings = read_cohort_groupings(by, cohort.for_scoring, specification and specification.vocabulary)
        validation = Validation.from_fitted(
            {name: model}, data, EvaluationTimes.from_data(data, times), describe_scored_rows(cohort)
        )
        table, notes = _summarize_model(validation, cuts, level)
    elif fitted:
        groupings = read_table_groupings(by, X)
        validation, table, notes = _evaluate_fitted(model, X, y, times, cause, groups, roles, cuts, level)
    else:
        groupings = read_table_groupings(by, X)
        data = EvaluationSet.from_table(X, y, groups, _resolve_cause(model, cause), **roles)
        validation = Validation.cross_validate({name: model}, data, EvaluationTimes.from_data(data, times))
        table, notes = _summarize_model(validation, cuts, level)

    compared = add_baseline(replace(validation, notes=notes), baseline, model, cohort)
    subgroups = _score_subgroups(compared, groupings, times is None, level)
    table.attrs["level"] = level
    result = build_evaluation(table, compared.notes, subgroups)
    result.predictions = RiskPredictions.from_validation(validation, name)
    if cohort is not None and specification is not None:
        result.codes, result.shifts, transfer_notes = model.compare_with_training(cohort.for_scoring)
        emit_warnings(transfer_notes)
        result.attrs["notes"] += tuple(map(str, transfer_notes))
    return result


@apply_n_jobs
@skip_missing_outcomes
def compare(
    estimators: Mapping[str, BaseEstimator],
    X: TableLike | Cohort,
    y: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    *,
    cause: Cause = None,
    folds: int = DEFAULT_FOLD_COUNT,
    time: float | None = None,
    reference: str | None = None,
    strata: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    level: float = 0.95,
    random_state: RandomState = 0,
    n_jobs: Jobs = -1,
) -> pd.DataFrame:
    """Cross-validate estimators on the same folds, beside a model without covariates such as Kaplan-Meier.

    Parameters
    ----------
    estimators
        Survival estimators, or pipelines or searches that end in one, by name. They may instead all be regressions
        of an outcome that is one column.
    X, y
        Covariates and outcome. `X` may be a cohort, without `y`; each estimator is then fitted once, and scored on
        the held-out patients.
    groups
        Patients or centres whose rows stay in one fold. Subjects and clusters always do.
    cause
        The competing cause to score. By default, the first.
    folds
        The number of folds.
    time
        The horizon of the calibration metrics. By default, near the median event time.
    reference
        The estimator that differences are taken from. By default, the first.
    strata, sample_weight, cluster, offset
        Columns, or names of columns of `X`.
    level
        The confidence level.
    random_state
        The seed of the fold assignment.
    n_jobs
        The number of cores to use; -1 is all. The result does not depend on it.

    Returns
    -------
    pandas.DataFrame
        One row per model. Each metric but those of calibration has a standard error, and a difference from
        `reference` with its paired confidence interval.
    """
    if not isinstance(estimators, Mapping) or not estimators:
        raise InputError('compare takes estimators by name, as in {"cox": outlast.Cox()}.')
    regressions = [model for model in estimators.values() if isinstance(model, GlmRegression)]
    if regressions:
        null_models = {response.NULL_MODEL_NAME: response.build_null_model(regressions[0])}
    else:
        null_models = build_null_models(X.y if isinstance(X, Cohort) else y)
    models = {**estimators, **null_models, **estimators}  # the null model comes last, unless its name is taken
    if reference is None:
        reference = next(iter(models))
    if reference not in models:
        raise InputError(f"The reference must be one of {format_list(models)}, not {reference!r}.")
    roles = {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset}
    roles = {role: column for role, column in roles.items() if column is not None}
    if regressions:
        if others := [name for name, model in estimators.items() if not isinstance(model, GlmRegression)]:
            raise InputError(f"{format_list(others)} must be a regression of one outcome column, as the others are.")
        _reject_survival_arguments(regressions[0], time=time, cause=cause, strata=strata)
        table = _read_response_data(X, y, groups, roles)
        validations, note = response.cross_validate_estimators(models, table, folds, random_state)
        scores = {name: validation.scores for name, validation in validations.items()}
        compared = [metric for metric in scores[reference].values.index if metric != "calibration_slope"]
        notes = note, f"Differences are from {reference!r}."
        return build_comparison(scores, reference, level, compared, {"calibration_slope": "calibration_slope"}, notes)
    if isinstance(X, Cohort):
        _reject_table_arguments(y, groups, *roles.values())
        items = progress.track_items(models.items(), "Comparing")
        models = {name: fit_clone_on_cohort(model, X) for name, model in items}
        data = EvaluationSet.from_cohort(X, None, cause)
        times = EvaluationTimes.from_data(data, time).select_middle_horizon()
        validation = Validation.from_fitted(models, data, times, describe_scored_rows(X))
    else:
        data = EvaluationSet.from_table(X, y, groups, cause, **roles)
        times = EvaluationTimes.from_data(data, time).select_middle_horizon()
        validation = Validation.cross_validate(models, data, times, folds, random_state)
    return validation.compare_models(reference, level)


def _summarize_model(validation: Validation, thresholds: Vector, level: float) -> tuple[pd.DataFrame, list[str]]:
    """Return the scores of the only model in `validation`, and all notes."""
    table, score_notes, risk_notes = _score_model(validation, thresholds, level)
    return table, [*validation.notes, *score_notes, *risk_notes]


def _score_model(
    validation: Validation, thresholds: Vector, level: float
) -> tuple[pd.DataFrame, Sequence[str], list[str]]:
    """Return the scores of the only model in `validation`, their warnings, and the notes on its scores of risk."""
    (name,) = validation.predictions
    scores = validation.score_model(name)
    risk_table, risk_notes = summarize_risks(RiskPredictions.from_validation(validation, name), thresholds, level)
    return pd.concat([scores.summarize(level), risk_table]), scores.notes, risk_notes


def _score_response(
    table: pd.DataFrame, rows: ScoredRows, groups: Index | None, thresholds: Vector, level: float
) -> tuple[pd.DataFrame, list[str]]:
    """Return `table` with the scores of risk, if `rows` have a binary outcome, and the notes on those."""
    risk_table, notes = summarize_risks(RiskPredictions.from_scored_rows(rows, groups), thresholds, level)
    return pd.concat([table, risk_table]), notes


def _warn_of_recalibration_rows(model: BaseEstimator, y: ArrayLike) -> list[Note]:
    return [_RECALIBRATION_DATA()] if isinstance(model, Regression) and model.was_recalibrated_on(y) else []


def _score_subgroups(
    validation: Validation, groupings: Groupings, has_default_times: bool, level: float
) -> pd.DataFrame | None:
    """Return None if there is no subgroup and no baseline. Of the default horizons, only the middle one is scored."""
    if not groupings and len(validation.predictions) == 1:
        return None
    return score_survival_subgroups(
        validation.select_middle_horizon() if has_default_times else validation, groupings, level
    )


def _evaluate_fitted(
    model: BaseEstimator,
    X: TableLike,
    y: ArrayLike,
    horizons: ArrayLike | None,
    cause: Cause,
    groups: ArrayLike | None,
    roles: dict[str, ArrayLike],
    thresholds: Vector,
    level: float,
) -> tuple[Validation, pd.DataFrame, list[str]]:
    final, final_X = unwrap_estimator(model, X)
    if hasattr(final, "get_role_columns"):
        roles = final.get_role_columns(final_X) | roles
    if isinstance(groups, str):  # the column stays in X, since the model may use it as a covariate
        groups = Frame(X).resolve_column(groups, "groups")
    data = EvaluationSet.from_table(X, y, groups, _resolve_cause(final, cause), **roles)
    times = EvaluationTimes.from_data(data, horizons)
    name = type(model).__name__
    validation = Validation.from_fitted({name: model}, data, times)
    # This raises for a missing risk score or no comparable pairs, where `score_model` would return NaN.
    metrics.concordance(data.y, validation.predictions[name].risk, cause=data.cause)
    table, score_notes, risk_notes = _score_model(validation, thresholds, level)
    notes = [*_warn_of_recalibration_rows(final, data.y), *(_SCORE_WARNING(message=text) for text in score_notes)]
    if hasattr(final, "was_fitted_on") and final.was_fitted_on(data.y, data.X if final is model else None):
        if final is model:
            data = replace(data, X=model.select_training_columns(data.X))
        notes[:0] = _add_cross_validated_column(
            table,
            lambda: _score_model(Validation.cross_validate({name: model}, data, times), thresholds, level)[0]["value"],
        )
    emit_warnings(notes)
    return validation, table, [*map(str, notes), *validation.notes, *risk_notes]


def _evaluate_response(
    model: GlmRegression,
    X: TableLike,
    y: ArrayLike,
    by: By,
    groups: ArrayLike | None,
    roles: dict[str, ArrayLike],
    thresholds: Vector,
    level: float,
) -> Evaluation:
    if is_fitted(model):
        data = response.ResponseData(X, y, model.get_role_columns(X) | roles, groups)
        validation = response.score_fitted_model(model, data)
        fold_notes: list[str] = []
    else:
        data = _read_response_data(X, y, groups, roles)
        validations, *fold_notes = response.cross_validate_estimators({"": model}, data, DEFAULT_FOLD_COUNT, 0)
        validation = validations[""]
    table, risk_notes = _score_response(
        validation.scores.summarize(level), validation.rows, validation.groups, thresholds, level
    )
    table.attrs["level"] = level
    groupings = read_table_groupings(by, X)
    subgroups = tabulate_subgroups(groupings, len(y), validation.score_subgroup, level) if groupings else None
    notes = _warn_of_recalibration_rows(model, y) if is_fitted(model) else []
    if is_fitted(model) and model.was_fitted_on(y, X):
        fit_roles = {role: column for role, column in roles.items() if role in model.model_.roles.names}

        def cross_validate() -> pd.Series:
            rows = model.predict_out_of_fold(X, y, DEFAULT_FOLD_COUNT, **fit_roles)
            scores = pd.DataFrame({"value": model.compute_scores(rows)})
            return _score_response(scores, rows, None, thresholds, level)[0]["value"]

        notes += _add_cross_validated_column(table, cross_validate)
    emit_warnings(notes)
    result = build_evaluation(table, [*fold_notes, *notes, *risk_notes], subgroups)
    result.predictions = RiskPredictions.from_scored_rows(validation.rows, validation.groups)
    return result


def _add_cross_validated_column(table: pd.DataFrame, cross_validate: Callable[[], pd.Series]) -> list[Note]:
    """Add the column to scores on the training data, and return the warnings to emit."""
    try:
        table["cross_validated"] = cross_validate()
    except InputError as error:
        return [_TRAINING_DATA(remedy=""), _SCORE_WARNING(message=str(error))]
    return [_TRAINING_DATA(remedy=" The column cross_validated shows what to expect on new patients.")]


def _resolve_cause(model: BaseEstimator, cause: Cause) -> Cause:
    if cause is not None:
        return cause
    return next(iter(getattr(model, "causes_", ())), None) if is_fitted(model) else getattr(model, "cause", None)


def _reject_table_arguments(*arguments: object) -> None:
    if any(argument is not None for argument in arguments):
        raise InputError("A cohort has its own outcome and groups; pass it alone, and pass any times by keyword.")


def _read_response_data(
    X: TableLike, y: ArrayLike, groups: ArrayLike | None, roles: dict[str, ArrayLike]
) -> response.ResponseData:
    """Prepare for cross-validation. A column that `groups` names is removed from `X`."""
    if isinstance(X, Cohort) or isinstance(y, Outcome | None):
        raise InputError("This regression takes a table X and one outcome column y, not a survival outcome.")
    frame = Frame(X)
    roles = {role: frame.resolve_column(column, role) for role, column in roles.items()}
    indices = [frame.get_index(groups, " for groups")] if isinstance(groups, str) else []
    return response.ResponseData(frame.drop_columns(indices), y, roles, frame.resolve_column(groups, "groups"))


def _reject_survival_arguments(model: GlmRegression, **arguments: object) -> None:
    if names := [name for name, value in arguments.items() if value is not None]:
        raise InputError(f"{model.title} predicts no survival curve, so leave out {names[0]}.")
