"""Score several models on the same rows, by cross-validation or on a cohort's held-out patients."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from outlast import progress
from outlast.data.splitting import RandomState, assign_group_folds, draw_tie_breakers
from outlast.errors import InputError, OutlastError, OutlastWarning, format_count, format_list
from outlast.evaluation.estimators import Predictions, fit_clone, predict_rows
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.evaluation.scores import UNSCORED, EvaluationTimes, Scores, build_comparison, score_survival
from outlast.io.parsing.columns import allow_unseen_levels, format_label, format_rows
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Index, Vector
from outlast.numerics.parallel import limit_workers
from outlast.numerics.tasks import map_tasks

DEFAULT_FOLD_COUNT = 5
_COMPARED_METRICS = ("concordance", "integrated_brier", "log_likelihood")


@dataclass(frozen=True)
class Validation:
    """Out-of-sample `predictions` of several models, by name. `notes` say how the rows were split and scored."""

    data: EvaluationSet
    times: EvaluationTimes
    folds: Index
    predictions: dict[str, Predictions]
    notes: list[str]

    @classmethod
    def from_fitted(
        cls, models: Mapping[str, BaseEstimator], data: EvaluationSet, times: EvaluationTimes, *notes: str
    ) -> Self:
        predictions = {name: predict_rows(model, data, times.grid) for name, model in models.items()}
        return cls(data, times, np.zeros(len(data.y), np.intp), predictions, [*notes, *_describe_scoring(data, times)])

    @classmethod
    def cross_validate(
        cls,
        estimators: Mapping[str, BaseEstimator],
        data: EvaluationSet,
        times: EvaluationTimes,
        fold_count: int = DEFAULT_FOLD_COUNT,
        random_state: RandomState = 0,
    ) -> Self:
        """Each fold fits a clone, so encoding, imputation and tuning never see its test rows."""
        return cls.cross_validate_causes(estimators, data, {data.cause: times}, fold_count, random_state)[0]

    @classmethod
    def cross_validate_causes(
        cls,
        estimators: Mapping[str, BaseEstimator],
        data: EvaluationSet,
        times: Mapping[str | None, EvaluationTimes],
        fold_count: int = DEFAULT_FOLD_COUNT,
        random_state: RandomState = 0,
    ) -> list[Self]:
        """Return a validation for each cause that is a key of `times`, all from the same fits."""
        folds = assign_survival_folds(data, fold_count, random_state)
        predictions = _predict_causes(estimators, data, folds, {cause: value.grid for cause, value in times.items()})
        validations = []
        for cause, cause_times in times.items():
            cause_data = replace(data, cause=cause)
            notes = [*_describe_folds(data, folds), *_describe_scoring(cause_data, cause_times)]
            validations.append(cls(cause_data, cause_times, folds, predictions[cause], notes))
        return validations

    def select_middle_horizon(self) -> Self:
        times = self.times.select_middle_horizon()
        horizons = self.times.horizons
        is_kept = np.r_[horizons == times.horizons[0], np.ones(len(times.span), dtype=bool)]
        predictions = {
            name: replace(value, curves=value.curves[:, is_kept]) for name, value in self.predictions.items()
        }
        return replace(self, times=times, predictions=predictions)

    def score_model(self, name: str, with_auc: bool = True) -> Scores:
        return score_survival(self.data, self.predictions[name], self.times, self.folds, with_auc)

    def compare_models(self, reference: str, level: float = 0.95) -> pd.DataFrame:
        """Return the table of `compare`, with calibration at the first horizon."""
        scores = {name: self.score_model(name, with_auc=False) for name in self.predictions}
        horizon = format_label(self.times.horizons[0])
        calibration = {metric: f"{metric}_{horizon}" for metric in ("calibration_slope", "observed_expected")}
        note = f"Differences are from {reference!r}."
        if not self.data.rank_only_note and self.data.y.lower is None:
            note += f" Calibration is at time {horizon}."
        notes = (*self.notes, note, *scores[reference].notes)
        return build_comparison(scores, reference, level, _COMPARED_METRICS, calibration, notes)


def assign_survival_folds(data: EvaluationSet, fold_count: int, random_state: RandomState) -> Index:
    """Assign whole groups to folds, balanced on strata and events.

    A stratum that lies in one fold has no baseline hazard when that fold is left out, so its groups are UNSCORED.
    """
    groups = data.groups
    strata = np.zeros_like(groups) if data.rank_only_note else data.strata  # ranks need no baseline
    first_rows = np.unique(groups, return_index=True)[1]
    has_event = np.bincount(groups, data.y.event) > 0
    if not isinstance(fold_count, int | np.integer) or not 2 <= fold_count <= len(first_rows) or has_event.sum() < 2:
        raise InputError(
            f"Cross-validation needs from 2 folds up to one per patient or group, and events in two groups; there are "
            f"{format_count(len(first_rows), 'group')}, {has_event.sum():,} with an event, and folds is {fold_count!r}."
        )
    rng = np.random.default_rng(random_state)
    keys = draw_tie_breakers(groups, data.compute_row_order(), rng), has_event, strata[first_rows]
    folds = assign_group_folds(keys, fold_count, rng, cyclic=True)[groups]
    folds_per_stratum = np.bincount(np.unique(strata * fold_count + folds) // fold_count)
    folds[np.isin(groups, groups[folds_per_stratum[strata] == 1])] = UNSCORED
    if (folds == UNSCORED).all():
        raise InputError("Every stratum lies within one group, so no left-out patient has a baseline hazard.")
    return folds


def predict_out_of_fold(
    estimators: Mapping[str, BaseEstimator], data: EvaluationSet, folds: Index, times: Vector
) -> dict[str, Predictions]:
    return _predict_causes(estimators, data, folds, {data.cause: times})[data.cause]


def _predict_causes(
    estimators: Mapping[str, BaseEstimator], data: EvaluationSet, folds: Index, times: Mapping[str | None, Vector]
) -> dict[str | None, dict[str, Predictions]]:
    """Only regressions run in parallel. Any other estimator may have threads, a device or a global random state."""
    fold_numbers = np.unique(folds[folds != UNSCORED]).tolist()
    regressions = {name: estimator for name, estimator in estimators.items() if isinstance(estimator, Regression)}
    parallel_jobs = list(product(regressions.items(), fold_numbers))
    serial_jobs = [job for job in product(estimators.items(), fold_numbers) if job[0][0] not in regressions]
    predict_fold = partial(_predict_fold, data, folds, times)
    with ExitStack() as limits:
        for regression in regressions.values():
            limits.enter_context(limit_workers(regression.n_jobs))
        fold_predictions = map_tasks(predict_fold, parallel_jobs, "Cross-validating")
    fold_predictions += map(predict_fold, progress.track_items(serial_jobs, "Cross-validating"))
    results = {
        cause: {name: Predictions(np.zeros(len(folds)), np.ones((len(folds), len(grid)))) for name in estimators}
        for cause, grid in times.items()
    }
    for ((name, _), fold), by_cause in zip(parallel_jobs + serial_jobs, fold_predictions, strict=True):
        for result, predictions in zip(results.values(), by_cause, strict=True):
            result[name].risk[folds == fold] = predictions.risk
            result[name].curves[folds == fold] = predictions.curves
    return results


def _predict_fold(
    data: EvaluationSet, folds: Index, times: Mapping[str | None, Vector], job: tuple[tuple[str, BaseEstimator], int]
) -> list[Predictions]:
    (name, estimator), fold = job
    train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
    # A rare level can be absent, constant or separating in one fold without being so in the whole table.
    with warnings.catch_warnings(action="ignore", category=OutlastWarning), allow_unseen_levels():
        try:
            model, held_out = fit_clone(estimator, data.select_rows(train)), data.select_rows(test)
            return [predict_rows(model, replace(held_out, cause=cause), grid) for cause, grid in times.items()]
        except OutlastError as error:
            fit_clone(estimator, data)  # for invalid data, this raises with the row number in the whole table
            raise type(error)(f"{name!r} failed in fold {fold + 1}: {error}") from error


def _describe_folds(data: EvaluationSet, folds: Index) -> list[str]:
    group_count = data.groups.max() + 1
    grouping = f", keeping each of {format_count(group_count, 'patient or group', 'patients or groups')} together"
    notes = [f"{folds.max() + 1}-fold cross-validation{grouping if group_count < len(folds) else ''}."]
    if (is_unscored := folds == UNSCORED).any():
        notes.append(f"Trained on but not scored, having a stratum that no other fold has: {format_rows(is_unscored)}.")
    return notes


def _describe_scoring(data: EvaluationSet, times: EvaluationTimes) -> list[str]:
    notes = [data.rank_only_note or f"Whole curves are scored from time {times.span[0]:.4g} to {times.span[-1]:.4g}."]
    if data.has_start_stop_rows and not data.rank_only_note:
        notes.append("Concordance uses every row; curves come from each subject's first.")
    if data.y.lower is not None:
        notes.append("With intervals, the scores are the log-likelihood and the concordance of ordered pairs.")
    if data.cause is not None:
        notes.append(f"The scores are for the cause {data.cause!r}; the causes are {format_list(data.y.causes)}.")
    if "strata" in data.roles:
        notes.append("Patients are compared only within strata.")
    if "sample_weight" in data.roles:
        notes.append(f"Rows are weighted by {data.roles['sample_weight'].name!r}.")
    return notes
