"""Assemble the sections, and write the page."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from sklearn.base import clone

from outlast import progress
from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.encoding.variables import count_missing
from outlast.data.outcome import remove_exact_intervals
from outlast.errors import InputError, OutlastWarning
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.io.files import PathLike, write_file_atomically
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing.columns import allow_unseen_levels
from outlast.io.version import __version__
from outlast.models.base import with_fitted_options
from outlast.models.competing_risks.cause_specific import CauseSpecificCox
from outlast.models.covariate_estimator import CovariateEstimator
from outlast.models.cox.estimator import Cox
from outlast.models.glm.base import GlmRegression
from outlast.models.missing_outcomes import skip_missing_outcomes
from outlast.models.multistate.estimator import MultiStateCox
from outlast.models.regression.estimator import Regression
from outlast.report import deep, overview
from outlast.report.assumptions import build_assumptions_section, build_cause_sections
from outlast.report.blocks import FittedModel, Section
from outlast.report.cohort import describe_cohort, summarize_question
from outlast.report.methods import build_methods_paragraph
from outlast.report.performance import (
    MAX_CAUSES,
    MLE_LABEL,
    Performance,
    assess_cohort_model,
    cross_validate_response,
    cross_validate_survival,
)
from outlast.report.results import build_results_sections, has_inflation_curve, is_wide, list_top_variables
from outlast.report.tables import TextTable
lazy from outlast.report.multistate import build_multistate_sections
lazy from outlast.report.trial import build_trial_sections, describe_trial_methods, summarize_trial
lazy from outlast.trials.analysis import TrialResults, analyze_trial
lazy from outlast.trials.groupings import Subgroups


def write_report(
    model: FittedModel,
    X: TableLike | Cohort,
    y: ArrayLike | None = None,
    path: PathLike | None = None,
    *,
    title: str | None = None,
    notes: Sequence[str] = (),
    treatment: str | None = None,
    subgroups: Subgroups | None = None,
    times: ArrayLike = None,
    rmst_horizon: float | None = None,
    strata: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> None:
    """Write one self-contained HTML page on a fitted model.

    Parameters
    ----------
    model
        A fitted model with covariates.
    X, y
        The data that it was fitted on. A cohort replaces both, as in `write_report(model, cohort, "page.html")`.
    path
        The file to write.
    title
        The page's heading. By default, the model's title.
    notes
        Sentences to add to the data summary, such as which columns were dropped beforehand.
    treatment
        The column of a trial's arms. The page is then a trial report, which has no cross-validation.
    subgroups, times, rmst_horizon
        With `treatment`, as in `analyze_trial`.
    strata, sample_weight, cluster, offset
        As passed to `fit`. Needed only where `X` has no column of the name seen at fitting.
    """
    if not isinstance(model, CovariateEstimator):
        raise InputError(f"A report is of a fitted model with covariates, not of {type(model).__name__}.")
    model = with_fitted_options(model)
    if isinstance(X, Cohort) and path is None:
        path = y
    if path is None:
        raise InputError("write_report needs the path of the page to write.")
    roles = {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset}
    roles = {role: column for role, column in roles.items() if column is not None}
    if treatment is None and not (subgroups is None and times is None and rmst_horizon is None):
        raise InputError("subgroups, times and rmst_horizon are for a trial report; name the arms with treatment=.")
    if treatment is not None:
        if not isinstance(model, Regression):
            raise InputError(f"A trial report needs a regression, such as Cox, not {type(model).__name__}.")
        if not isinstance(X, Cohort):
            _check_training_data(model, X, y)
        trial = analyze_trial(model, X, y, treatment, subgroups, times=times, rmst_horizon=rmst_horizon, **roles)
        write_trial_report(trial, path, title or f"Trial report: {trial.fit.arms.name}", notes, Frame(X).row_count)
        return
    with _prepare_rendering():
        if isinstance(X, Cohort):
            lead, sections = _build_cohort_page(model, X, notes)
        elif isinstance(model, MultiStateCox):
            _check_training_data(model, X, y)
            lead = _list_model_notes(model)
            sections = build_multistate_sections(model, X, y, roles, notes, Frame(X).row_count)
        else:
            lead = _list_model_notes(model)
            sections = _build_table_sections(model, X, y, roles, notes, Frame(X).row_count)
    _write_page(path, title or model.title, lead, sections)


def write_trial_report(trial: TrialResults, path: PathLike, title: str, notes: Sequence[str], rows_read: int) -> None:
    """`notes` are on the data, and `rows_read` includes the rows that the fit left out."""
    fit, model = trial.fit, trial.fit.model
    with _prepare_rendering():
        data = None if trial.patients.y is None else EvaluationSet.from_table(fit.X, fit.y, **fit.roles)
        checks = [] if data is None else _build_checks(model, data, fit.treatment_terms)
        if data is not None and isinstance(model, CauseSpecificCox):
            checks = build_cause_sections(model, data, fit.treatment_terms)
        results, *appendix = build_results_sections(model, fit.X, data, Frame(fit.X).variants, has_predictions=False)
        model_methods = build_methods_paragraph(model, data, rows_read, 0, bool(checks), has_predictions=False)
        sections = [
            *build_trial_sections(trial, [*map(str, model.model_.notes), *notes]),
            Section("The model", [*results.blocks, " ".join(_list_model_notes(model))]),
            *checks,
            Section("Methods", [describe_trial_methods(trial), model_methods]),
            *appendix,
        ]
    _write_page(path, title, summarize_trial(trial), sections)


@contextmanager
def _prepare_rendering() -> Iterator[None]:
    with (
        progress.track_task("Writing the report"),
        warnings.catch_warnings(action="ignore", category=OutlastWarning),  # the page has them as notes
        allow_unseen_levels(),
    ):
        yield


def _list_model_notes(model: FittedModel) -> list[str]:
    """Return the notes other than those on the data, which are in the first section."""
    data_notes = set(map(str, model.model_.notes))
    return [note for note in model.notes_ if note not in data_notes]


def _build_checks(model: Regression, data: EvaluationSet, treatment_terms: Sequence[str] = ()) -> list[Section]:
    if isinstance(model, Cox) and data.y.lower is None and model.columns_used_:
        return [build_assumptions_section(model, data, treatment_terms)]
    return []


def _write_page(path: PathLike, title: str, lead: Sequence[str], sections: Sequence[Section]) -> None:
    environment = Environment(
        loader=PackageLoader("outlast.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["table"] = lambda block: isinstance(block, TextTable)
    page = environment.get_template("page.html").render(title=title, lead=lead, sections=sections, version=__version__)
    with write_file_atomically(path) as stream:
        stream.write(page.encode(errors="replace"))


def _build_cohort_page(model: FittedModel, cohort: Cohort, notes: Sequence[str]) -> tuple[list[str], list[Section]]:
    """Return the opening paragraphs, on the question and the performance, and the sections."""
    train = cohort.for_fitting
    if model.recipe_ is None or not model.was_fitted_on(train.y):
        raise InputError("A report describes the cohort that the model was fitted on; for another, use evaluate.")
    performance = assess_cohort_model(model, cohort)
    if isinstance(model, Regression):
        X = model.covariates(train).to_frame(model.columns_used_)
        sections = _build_table_sections(model, X, train.y, train.roles, notes, len(train), performance)
        cohort_notes = []
    else:
        sections = deep.build_cohort_sections(model, cohort, performance)
        cohort_notes = [*map(str, model.model_.notes), *notes]
    introductions = {"Results": _list_model_notes(model), "Methods": [describe_cohort(cohort)]}
    sections = [
        Section(section.title, [*introductions.get(section.title, ()), *section.blocks])
        for section in sections
        if section.title != performance.section.title
    ]
    lead = [*summarize_question(cohort), *filter(None, [performance.headline])]
    return lead, [performance.section, overview.build_cohort_section(cohort, cohort_notes), *sections]


@skip_missing_outcomes
def _build_table_sections(
    model: FittedModel,
    X: TableLike,
    y: ArrayLike,
    roles: dict[str, ArrayLike],
    notes: Sequence[str],
    rows_read: int,
    performance: Performance | None = None,
) -> list[Section]:
    """`rows_read` includes the rows with a missing outcome, which the decorator removes from `X` and `y`.

    A survival regression is cross-validated unless its `performance` is passed.
    """
    data = None
    checks = []
    variants = Frame(X).variants
    if isinstance(model, GlmRegression):
        roles = model.resolve_roles(X, **roles)
        _check_training_data(model, X, y)
        outcome = overview.build_response_section(model, X, y, roles, rows_read, notes)
        performance = cross_validate_response(model, X, y, roles)
    else:
        all_rows = _read_training_set(model, X, y, roles)
        X = all_rows.X
        data = _select_fitted_rows(model, all_rows)
        outcome = overview.build_survival_section(model, data, rows_read, notes)
        if not isinstance(model, Regression):
            sections = deep.build_table_sections(model, data, rows_read)
            return [outcome, *sections, overview.build_covariates_section(model, X)]
        alternatives = {}
        if has_inflation_curve(model, data) and model.penalty_ is None and model.overfitting_.kappa > 1.01:
            alternatives[MLE_LABEL] = clone(model).set_params(correction=None)
        causes = getattr(model, "causes_", ())[:MAX_CAUSES]
        performance = performance or cross_validate_survival(model, data, alternatives, causes)
        checks = _build_checks(model, data)
    results, *appendix = build_results_sections(model, X, data, variants)
    methods = Section(
        "Methods", [build_methods_paragraph(model, data, rows_read, performance.fold_count, bool(checks))]
    )
    covariates = overview.build_covariates_section(model, X, set(list_top_variables(model)) if is_wide(model) else None)
    opening = [results, outcome] if is_wide(model) else [outcome, results]
    return [*opening, performance.section, *checks, methods, covariates, *appendix]


@skip_missing_outcomes
def _check_training_data(model: FittedModel, X: TableLike, y: ArrayLike) -> None:
    if not model.was_fitted_on(y, X):
        raise InputError("A report describes the data that the model was fitted on; for other data, use evaluate.")


def _read_training_set(model: FittedModel, X: TableLike, y: ArrayLike, roles: dict[str, ArrayLike]) -> EvaluationSet:
    data = EvaluationSet.from_table(X, remove_exact_intervals(y), **model.get_role_columns(X) | roles)
    for role, name in model.model_.roles.names.items():
        if role not in data.roles:
            raise InputError(f"The model was fitted with {name!r}: include that column, or pass {role}=.")
    _check_training_data(model, data.X, data.y)
    return replace(data, X=model.select_training_columns(data.X))


def _select_fitted_rows(model: FittedModel, data: EvaluationSet) -> EvaluationSet:
    is_fitted = data.weights > 0
    if getattr(model, "missing", None) == "drop":
        is_fitted &= ~count_missing(model.read_values(data.X, allow_sparse=True)).row_mask
    return data.select_rows(np.flatnonzero(is_fitted))
