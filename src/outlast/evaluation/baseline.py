"""The option `baseline` of `evaluate`: a second model, scored on the same rows."""

import warnings
from dataclasses import replace
from typing import Literal

import numpy as np
from sklearn.base import BaseEstimator

from outlast.data.cohort import Cohort, open_cohort
from outlast.errors import InputError, OutlastError, OutlastWarning
from outlast.evaluation.cross_validation import (
    DEFAULT_FOLD_COUNT,
    Validation,
    assign_survival_folds,
    predict_out_of_fold,
)
from outlast.evaluation.estimators import Predictions, fit_clone, fit_clone_on_rows, predict_rows
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.evaluation.scores import UNSCORED
from outlast.models.base import is_fitted
from outlast.models.covariate_estimator import CovariateEstimator
from outlast.models.cox.estimator import Cox
from outlast.numerics.arrays import Index
lazy from outlast.models.competing_risks.cause_specific import CauseSpecificCox

type Baseline = BaseEstimator | Literal["auto", "cox"] | None

MAX_FITTED_ROWS = 200_000  # of the default baseline, to bound its time and memory
MODEL_LABEL = "this model"
COX_LABEL = "Cox"
BASELINE_LABEL = "baseline"


def add_baseline(validation: Validation, baseline: Baseline, model: BaseEstimator, cohort: Cohort | None) -> Validation:
    """Return `validation` with the predictions of `baseline` after those of `model`, and a note on how it was fitted.

    `validation` holds a table's rows, or those of `cohort.for_scoring`. "auto" means "cox" for a cohort. If that fails,
    there is only a note.
    """
    if not (baseline is None or isinstance(baseline, BaseEstimator) or baseline in ("auto", "cox")):
        raise InputError(f"baseline must be 'auto', 'cox', None or an estimator, not {baseline!r}.")
    if baseline is None or (baseline == "auto" and cohort is None):
        return validation
    label = COX_LABEL if isinstance(baseline, str) else BASELINE_LABEL
    estimator = baseline
    if isinstance(baseline, str):
        # Multiple imputation of a cohort's sparse measurements takes minutes, and indicators take seconds.
        missing: Literal["impute", "indicator"] = "impute" if cohort is None else "indicator"
        estimator = (Cox if validation.data.cause is None else CauseSpecificCox)(missing=missing)
    training = None if cohort is None else _select_training_rows(cohort)
    if baseline == "auto" and cohort is not None and _is_same_fit(model, estimator, training or cohort):
        return validation
    try:
        predictions, source = _predict_baseline(estimator, validation, cohort, training, label == COX_LABEL)
    except OutlastError as error:
        if baseline != "auto":
            raise
        return replace(validation, notes=[*validation.notes, f"{label} could not be fitted for comparison. {error}"])
    name = getattr(estimator, "title", type(estimator).__name__)
    if label == COX_LABEL and cohort is not None:
        name += " on the most frequent covariates, with indicators of missing values"
    note = f"{label!r} is a second model ({name}). It was {source}, and scored on the same rows."
    (model_predictions,) = validation.predictions.values()
    both = {MODEL_LABEL: model_predictions, label: predictions}  # the model's own name may equal `label`
    return replace(validation, predictions=both, notes=[*validation.notes, note])


def _select_training_rows(cohort: Cohort) -> Cohort | None:
    """Return the training and tuning rows that are not scored, or None if the training rows are scored."""
    scored = cohort.for_scoring.split_names
    if cohort.for_scoring is not cohort:
        return cohort.for_fitting
    if "train" in scored:
        return None
    return open_cohort(cohort.path).split(*(name for name in ("train", "tuning") if name not in scored))


def _is_same_fit(model: BaseEstimator, estimator: BaseEstimator, cohort: Cohort) -> bool:
    """Whether `model` is `estimator`, with the same options, fitted on `cohort`."""
    if type(model) is not type(estimator):
        return False
    first, second = (repr(each.get_params() | {"n_jobs": None}) for each in (model, estimator))
    return first == second and model.was_fitted_on(cohort.y)


def _predict_baseline(
    estimator: BaseEstimator, validation: Validation, cohort: Cohort | None, training: Cohort | None, is_default: bool
) -> tuple[Predictions, str]:
    """Return out-of-sample predictions for the rows of `validation`, and a phrase on the fit that gave them."""
    data, times = validation.data, validation.times.grid
    if is_fitted(estimator):
        data = data if cohort is None else EvaluationSet.from_cohort(cohort, estimator, data.cause)
        return predict_rows(estimator, data, times), "fitted beforehand"
    if cohort is not None and training is not None:
        if not isinstance(estimator, CovariateEstimator):
            raise InputError(f"{type(estimator).__name__} does not take a cohort, so it cannot be the baseline.")
        with warnings.catch_warnings(action="ignore", category=OutlastWarning):
            is_sampled = is_default and len(training) > MAX_FITTED_ROWS
            if is_sampled:
                rows = np.sort(np.random.default_rng(0).choice(len(training), MAX_FITTED_ROWS, replace=False))
                fitted = fit_clone(estimator, _read_table(training, data.cause, rows))
            else:
                fitted = fit_clone_on_rows(estimator, training)
            X = cohort.for_scoring.covariates(training.vocabulary)
            predictions = predict_rows(fitted, replace(data, X=X), times)
        source = f"this cohort's {' and '.join(training.split_names)} patients"
        return predictions, f"fitted on {f'{MAX_FITTED_ROWS:,} random rows of ' if is_sampled else ''}{source}"
    if cohort is not None:
        data = _read_table(cohort, data.cause, np.arange(len(cohort)))
    has_folds = len(np.unique(validation.folds)) > 1
    folds = validation.folds if has_folds else assign_survival_folds(data, DEFAULT_FOLD_COUNT, 0)
    if (folds == UNSCORED).any() and not has_folds:
        raise InputError("The baseline cannot be cross-validated, since a stratum lies within one fold; fit it first.")
    predictions = predict_out_of_fold({BASELINE_LABEL: estimator}, data, folds, times)[BASELINE_LABEL]
    return predictions, "cross-validated on these patients"


def _read_table(cohort: Cohort, cause: str | None, rows: Index) -> EvaluationSet:
    """Return some rows of the covariates that a regression on `cohort` uses."""
    table = cohort.select_covariates()[rows]
    roles = {role: column[rows] for role, column in cohort.roles.items() if column is not None}
    return EvaluationSet.from_table(table, cohort.y[rows], cohort.groups[rows], cause, **roles)
