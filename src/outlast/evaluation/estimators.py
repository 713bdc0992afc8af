"""Fit and query any survival estimator: outlast's, another library's, or a pipeline or search that ends in one."""

import inspect
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from outlast.data.cohort import Cohort
from outlast.errors import InputError
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.base import is_pipeline
from outlast.models.covariate_estimator import CovariateEstimator
from outlast.models.nonparametric import AalenJohansen, KaplanMeier, Turnbull
from outlast.numerics.arrays import Matrix, Vector


@dataclass(frozen=True)
class Predictions:
    """A risk score per row, and `curves`, rows by times, of survival or of one cause's cumulative incidence."""

    risk: Vector
    curves: Matrix


def build_null_models(y: ArrayLike) -> dict[str, BaseEstimator]:
    """Return the estimator without covariates that suits `y`, by name. The result is empty if there is none."""
    if getattr(y, "lower", None) is not None:
        return {"Turnbull": Turnbull()} if y.entry is None else {}
    return {"Aalen-Johansen": AalenJohansen()} if getattr(y, "causes", ()) else {"Kaplan-Meier": KaplanMeier()}


def fit_clone(original: BaseEstimator, data: EvaluationSet) -> BaseEstimator:
    """Fit a clone of `original`, passing the roles and groups that its final estimator accepts."""
    estimator = clone(original)
    if "checkpoint" in estimator.get_params(deep=False):  # the file belongs to the fit on all rows
        estimator.set_params(checkpoint=None)
    final = estimator
    prefix = ""
    while is_pipeline(final) or hasattr(final, "param_grid") or hasattr(final, "param_distributions"):
        if is_pipeline(final):
            step_name, final = final.steps[-1]
            prefix += f"{step_name}__"
        else:
            final = final.estimator
    roles = data.select_roles(final.fit)
    if "groups" in inspect.signature(final.fit).parameters:
        roles["groups"] = pd.Series(data.groups, name=getattr(data.roles.get("cluster"), "name", None))
    fit = getattr(estimator, "fit_for_prediction", estimator.fit)
    model = fit(data.select_covariates(estimator), data.y, **{prefix + role: column for role, column in roles.items()})
    if np.isnan(getattr(model, "best_score_", 0.0)):
        raise InputError("The search could score no candidate. It finds strata only as a named column of X.")
    return model


def fit_clone_on_cohort(original: BaseEstimator, cohort: Cohort) -> BaseEstimator:
    if cohort.for_fitting is cohort:
        raise InputError("Give the whole cohort, not a split: some patients are fitted on, and others scored.")
    if isinstance(original, KaplanMeier):
        return clone(original).fit(cohort.for_fitting.y)
    if not isinstance(original, CovariateEstimator):
        raise InputError(f"{type(original).__name__} does not take a cohort; give it cohort.table() and cohort.y.")
    return fit_clone_on_rows(original, cohort)


def fit_clone_on_rows(original: BaseEstimator, cohort: Cohort) -> BaseEstimator:
    """Fit a clone of `original` on `cohort.for_fitting`."""
    estimator = clone(original)
    return getattr(estimator, "fit_for_prediction", estimator.fit)(cohort)


def predict_rows(model: BaseEstimator, data: EvaluationSet, times: Vector) -> Predictions:
    model, X = unwrap_estimator(model, data.select_covariates(model))
    if not hasattr(model, "predict_survival_function"):
        raise InputError(f"{type(model).__name__} has no predict_survival_function(X, times); use outlast.metrics.")
    if data.cause is not None:
        if not getattr(model, "causes_", ()):
            raise InputError("The model is for a single risk; score it on y.for_cause(label) or y.any_cause().")
        method = model.predict_cumulative_incidence
        incidence = method(X, times, data.cause, **data.select_roles(method))
        return Predictions(incidence[:, np.unique(times, return_index=True)[1]].mean(axis=1), incidence)
    risk_roles = data.select_roles(model.predict)
    risk_roles.pop("strata", None)
    risk = model.predict(X, **risk_roles)
    if data.rank_only_note:
        return Predictions(risk, np.full((len(risk), len(times)), np.nan))
    method = model.predict_survival_function
    return Predictions(risk, method(X, times, **data.select_roles(method)))


def unwrap_estimator(model: BaseEstimator, X: TableLike) -> tuple[BaseEstimator, TableLike]:
    """Return the final estimator of a fitted search or pipeline, and `X` as transformed by the steps before it."""
    if hasattr(model, "best_estimator_"):
        return unwrap_estimator(model.best_estimator_, X)
    if is_pipeline(model):
        return unwrap_estimator(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    return model, X
