"""The sections that describe the data: the cohort, the outcome and the covariates."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from outlast import plots
from outlast.data.cohort import Cohort
from outlast.data.outcome import Outcome
from outlast.errors import format_count, format_list
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.classifiers import Classifier
from outlast.models.nonparametric import KaplanMeier
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Vector
from outlast.plots.style import format_time_label
from outlast.report.blocks import FittedModel, Image, Section, render_image
from outlast.report.tables import TextTable, tabulate_attrition

_MAX_LEVELS = 8  # listed for one covariate
_MAX_STRATUM_CURVES = 6


def build_cohort_section(cohort: Cohort, notes: Sequence[str]) -> Section:
    first_rows = np.unique(cohort.groups, return_index=True)[1]
    caption = "Kaplan-Meier estimate from each patient's first row, with its 95% band."
    if cohort.y.causes:
        caption += " It is of survival free of both the outcome and the competing events."
    y = cohort.y[first_rows].any_cause()
    y = y.replace(source=y.source._replace(time=format_time_label(cohort.settings["time_unit"])))
    image = render_image(partial(plots.kaplan_meier, y), caption, 3.6, is_wide=True)
    return Section("Cohort", [tabulate_attrition(cohort.attrition), *cohort.notes, *notes, [image]])


def build_survival_section(model: FittedModel, data: EvaluationSet, rows_read: int, notes: Sequence[str]) -> Section:
    first_rows, subject_y = data.subjects
    y = subject_y.any_cause()
    cells = {"rows read": f"{rows_read:,}"}
    if y.lower is None:
        cells["rows used"] = f"{model.n_rows_:,}"
        # Counted from the outcome, since a model of one cause does not count the other causes' events.
        events = {f"cause {cause}": data.y.cause == code for code, cause in enumerate(data.y.causes, 1)}
        cells |= _count_rows((events or {"events": data.y.event}) | {"rows censored": ~data.y.event})
        reversed_y = y.replace(time=y.time - (0.0 if y.entry is None else y.entry), event=~y.event, entry=None)
        weights = data.weights[first_rows]
        cells["median time to any cause" if events else "median survival"] = _format_median(y, weights)
        has_delayed_entry = y.entry is not None and y.entry.any()
        cells["median follow-up from entry" if has_delayed_entry else "median follow-up"] = _format_median(
            reversed_y, weights
        )
    else:
        masks = {
            "exact": (y.lower == y.time) & y.event,
            "in an interval": (y.lower < y.time) & (y.lower > 0),
            "left-censored": (y.lower == 0) & (y.time > 0),
            "right-censored": ~y.event,
        }
        cells |= _count_rows(masks)
    images = []
    if model.recipe_ is None:  # a cohort's own section has its curve, from one row per patient
        images.append(_render_observed_curves(data, robust=has_sampling_weights(model) or None))
    return Section("Data", [_tabulate_row(cells), *collect_data_notes(model, notes), images])


def build_response_section(
    model: GlmRegression,
    X: TableLike,
    y: ArrayLike,
    roles: Mapping[str, ArrayLike],
    rows_read: int,
    notes: Sequence[str],
) -> Section:
    target = model.target_
    cells = {"rows read": f"{rows_read:,}", "rows used": f"{model.n_rows_:,}"}
    tables = []
    if isinstance(model, Classifier):
        rows = [[label, f"{value:.1%}"] for label, value in zip(target.labels, model.class_proportions_, strict=True)]
        tables.append(TextTable([target.name, "proportion"], rows))
    elif totals := model.format_totals(X, y, roles):
        cells |= totals
    else:
        values = target.read_values(y, len(y))
        statistics: dict[str, float] = {"mean outcome": values.mean(), "its SD": values.std(ddof=1)}
        statistics["SD about the line"] = getattr(model, "noise_", np.nan)
        cells |= {name: f"{value:.4g}" for name, value in statistics.items() if np.isfinite(value)}
    return Section("Data", [_tabulate_row(cells), *tables, *collect_data_notes(model, notes)])


def build_covariates_section(
    model: FittedModel, X: TableLike, names: Collection[str] | None = None, are_first_rows: bool = False
) -> Section:
    """With `names`, describe only those covariates. `are_first_rows` says that `X` has each subject's first row."""
    values = model.read_values(X, allow_sparse=True)
    rows = []
    for index, variable in enumerate(model._encoder.variables):
        if names is not None and variable.name not in names:
            continue
        column = values[:, index]
        is_missing = np.isnan(column)
        missing = f"{is_missing.sum():,} ({is_missing.mean():.1%})" if is_missing.any() else "0"
        rows.append([variable.name, _describe_distribution(column[~is_missing], variable.levels), missing])
    weighting = ", each counted once whatever its weight" if model.model_.roles.weight_name else ""
    scope, noun = ("At entry, in all", "subject") if are_first_rows else ("In all", "row")
    introduction = f"{scope} {format_count(len(values), noun)} with an outcome{weighting}."
    if len(rows) < values.shape[1]:
        introduction += f" The table has the {len(rows):,} of {values.shape[1]:,} covariates that are in the results."
    return Section("Covariates", [introduction, TextTable(["covariate", "values", "missing"], rows)])


def choose_row_noun(model: FittedModel, data: EvaluationSet | None) -> str:
    """Return "patient" if what the fit counted is known to be patients, and otherwise "observation"."""
    # A cluster can be a hospital of patients, or a patient with two eyes.
    are_patients = "cluster" not in (model.model_.roles.names if data is None else data.roles)
    if data is not None:
        are_patients = are_patients or data.y.subject is not None or data.y.source.repeats_patients
    if not are_patients:
        return "observation"
    return model.wording.row_noun if isinstance(model, Regression) else "patient"


def has_sampling_weights(model: FittedModel) -> bool:
    """Whether a regression treated its weights as sampling weights, and not as counts of patients."""
    return isinstance(model, Regression) and model.model_.roles.weight_name is not None and model.model_.robust


def collect_data_notes(model: FittedModel, caller_notes: Sequence[str]) -> list[str]:
    notes = [*map(str, model.model_.notes), *caller_notes]
    used = {*model.columns_used_, *model.model_.roles.names.values(), *model.model_.roles.strata_columns}
    if model.recipe_ is None and (unused := [name for name in model._encoder.table_names if name not in used]):
        notes.append(f"Not in the formula: {format_list(unused, max_items=40)}.")
    return notes or ["No row or column was left out, and no value is missing."]


def _render_observed_curves(data: EvaluationSet, robust: bool | None) -> Image:
    first_rows, y = data.subjects
    weights = data.weights[first_rows]
    if y.lower is not None:
        caption = "Turnbull's estimate. Inside a box, the data do not identify the curve."
        return render_image(partial(plots.turnbull, y, sample_weight=weights, robust=robust), caption, is_wide=True)
    caveat = " The bands do not allow for the clusters." if "cluster" in data.roles and y.subject is None else ""
    if data.cause is not None:
        caption = f"Aalen-Johansen estimates of each cause's incidence, with 95% bands.{caveat}"
        return render_image(partial(plots.incidence, y, sample_weight=weights, robust=robust), caption, is_wide=True)
    strata = data.roles.get("strata")
    groups = strata.iloc[first_rows] if strata is not None and strata.nunique() <= _MAX_STRATUM_CURVES else None
    caption = f"Kaplan-Meier estimate with its 95% band{'' if groups is None else f', by {groups.name}'}.{caveat}"
    draw = partial(plots.kaplan_meier, y, groups, sample_weight=weights, robust=robust)
    return render_image(draw, caption, 3.4 + 0.22 * (1 if groups is None else groups.nunique()), is_wide=True)


def _count_rows(masks: Mapping[str, ArrayLike]) -> dict[str, str]:
    return {name: f"{mask.sum():,}" for name, mask in masks.items()}


def _format_median(y: Outcome, weights: Vector) -> str:
    median = KaplanMeier().fit(y, sample_weight=weights).median_
    return "not reached" if np.isinf(median) else f"{median:.4g}"


def _tabulate_row(cells: dict[str, str]) -> TextTable:
    return TextTable(list(cells), [list(cells.values())])


def _describe_distribution(values: Vector, levels: tuple[str, ...] | None) -> str:
    if not len(values):
        return "none"
    if levels is not None:
        counts = np.bincount(values.astype(int), minlength=len(levels))
        items = [f"{level}{'' if code else ' (reference)'}: {counts[code]:,}" for code, level in enumerate(levels)]
        if len(items) > _MAX_LEVELS:
            items[_MAX_LEVELS:] = [f"and {len(items) - _MAX_LEVELS} more"]
        return "; ".join(items)
    if np.isin(values, (values.min(), values.max())).all():
        pairs = zip(*np.unique(values, return_counts=True), strict=True)
        return "; ".join(f"{value:.4g}: {count:,} ({count / len(values):.1%})" for value, count in pairs)
    lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75])
    return f"median {median:.4g}, quartiles {lower:.4g} to {upper:.4g}"
