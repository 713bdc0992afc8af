"""The results of a regression, and the predicted curves of any survival model."""

import math
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from outlast import plots
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.io import formatting
from outlast.io.input_types import TableLike
from outlast.models.regression.estimator import Regression
from outlast.plots.diagnostics import get_inflation_setting
from outlast.plots.effects import compute_forest_height, count_forest_rows
from outlast.report.associations import build_association_blocks, build_posterior_blocks
from outlast.report.blocks import Block, Image, Section, render_image
from outlast.report.tables import tabulate_effects, tabulate_parameters
from outlast.report.term_curves import build_term_blocks
from outlast.report.term_tables import replace_basis_rows

_MAX_FOREST_ROWS = 30
_MAX_TABLE_ROWS = 50  # a longer table goes to the appendix
_MAX_APPENDIX_ROWS = 200  # a longer one is left out
_MAX_AVERAGED_ROWS = 2000
_RISK_QUANTILES = frozendict({"low": 0.1, "middle": 0.5, "high risk": 0.9})


def is_wide(model: Regression) -> bool:
    """Return whether the page leads with its results, and shows only the top covariates."""
    max_width = _MAX_TABLE_ROWS if model.penalty_ == "spike-slab" else _MAX_APPENDIX_ROWS
    return len(model.model_.columns.names) > max_width


def list_top_variables(model: Regression) -> list[str]:
    """Return the table's columns that are behind the coefficients in the forest plots."""
    encoder, fitted = model.model_.columns.encoder, model.model_.columns
    sources = dict(zip(fitted.fitted_names, fitted.source.tolist(), strict=True))
    names = {name for label in model.parts_ for name in model.rank_coefficients(_MAX_FOREST_ROWS, label or None)}
    design_columns = sorted(sources[name] for name in names)
    if encoder.is_identity:
        return [encoder.column_names[column] for column in design_columns]
    terms = (term for term in encoder.terms if not set(encoder.term_columns[term.name]).isdisjoint(design_columns))
    return [encoder.variables[index].name for index in sorted({index for term in terms for index in term.sources})]


def build_results_sections(
    model: Regression,
    X: TableLike,
    data: EvaluationSet | None,
    positions: pd.DataFrame | None = None,
    has_predictions: bool = True,
) -> list[Section]:
    """Return the results and, if a table is too long for them, an appendix.

    `data` is None without event times. `positions` are those of `plots.manhattan`. Without `has_predictions`, the
    plots of overfitting and of predicted curves are left out.
    """
    blocks: list[Block] = []
    appendix: list[Block] = []
    for index, (label, overfitting) in enumerate(model.overfitting_by_part_.items()):
        part = label or None
        ratio_label = model.describe_ratio(index)
        summary = model.summary(part=part)
        is_corrected = overfitting.method != "none"
        is_covariate = summary.index.isin(model.units_.index)
        ranked_names = model.rank_coefficients(_MAX_FOREST_ROWS, part)
        effects = summary.loc[ranked_names] if is_wide(model) else summary[summary.index.isin(ranked_names)]
        if is_wide(model):
            blocks += build_association_blocks(model, model.model_.parts[index], positions)
        if len(effects):
            name = f"{ratio_label}s"
            if len(effects) == _MAX_FOREST_ROWS < is_covariate.sum():
                name = f"the {len(effects)} clearest of {is_covariate.sum():,} {name}"
            caption = formatting.capitalize_first(f"{label}: {name}" if label else name)
            caption += " with 95% intervals." if effects["p"].notna().any() else "."
            caption += " Numeric covariates are per standard deviation here, and per unit in the table."
            draw = partial(plots.forest, model, list(effects.index), per_sd=True, part=part)
            height = compute_forest_height(count_forest_rows(model, list(effects.index), part))
            blocks.append([render_image(draw, caption, height, is_wide=True)])
        if len(summary) > _MAX_TABLE_ROWS:
            remainder = "summary() (--summary)"
            if not is_wide(model):
                every_row = model.summarize_effects(part=part)
                appendix += [formatting.capitalize_first(label), tabulate_effects(every_row, is_corrected, ratio_label)]
                remainder = "the last section"
            is_intercept = ~is_covariate & summary["coef"].notna()
            summary = pd.concat([summary[is_intercept], effects])
            blocks.append(f"The table has the same covariates as the plot; {remainder} has them all.")
        if len(summary):
            blocks.append(tabulate_effects(replace_basis_rows(model, summary, part), is_corrected, ratio_label))
        blocks += build_term_blocks(model, X if data is None else data.X, part)
        blocks += build_posterior_blocks(model, model.model_.parts[index])
    if model.summarize_effects()["p_adjusted"].notna().any():
        blocks.append("Adjusted p-values control the false discovery rate.")
    blocks += tabulate_parameters(model.parameter_summary())
    if has_predictions:
        blocks.append(_render_model_images(model, data))
    return [Section("Results", blocks), *([Section("All coefficients", appendix)] if appendix else [])]


def render_incidence_curves(model: BaseEstimator, data: EvaluationSet) -> Image:
    subset = _downsample_rows(data)
    roles = subset.select_roles(model.predict_cumulative_incidence)
    draw = partial(plots.predicted_incidence, model, subset.X, **roles)
    return render_image(draw, "Predicted cumulative incidence, averaged over the patients.")


def render_survival_curves(model: BaseEstimator, data: EvaluationSet, show_spread: bool = False) -> Image:
    """Plot the predicted curves of the subjects at `_RISK_QUANTILES`."""
    first_rows = data.subjects.first_rows
    predict_survival = model.predict_survival_function
    if data.cause is None:
        risk = model.predict(data.X, **data.select_roles(model.predict))[first_rows]
    else:  # the curves are of the first event of any cause, which `predict` does not rank
        risk = -predict_survival(data.X, np.median(data.y.time), **data.select_roles(predict_survival))[first_rows, 0]
    order = np.argsort(risk, kind="stable")
    subjects = order[[round(quantile * (len(order) - 1)) for quantile in _RISK_QUANTILES.values()]]
    # Quantiles with equal risk share a curve and a label.
    _, distinct, curve_indices = np.unique(risk[subjects], return_index=True, return_inverse=True)
    names = np.array(list(_RISK_QUANTILES))
    labels = [", ".join(names[curve_indices == index]).capitalize() for index in range(len(distinct))]
    subset = data.select_rows(first_rows[subjects[distinct]])
    roles = subset.select_roles(predict_survival)
    caption = "Predicted survival at the 10th, 50th and 90th percentiles of risk"
    if "strata" in roles:
        roles["strata"] = data.roles["strata"].mode().iloc[0]
        caption += ", in the largest stratum"
    if show_spread:
        caption += ", with the spread across the ensemble"
    draw = partial(plots.curves, model, subset.X, labels=labels, interval=show_spread, ordered=True, **roles)
    return render_image(draw, f"{caption}.")


def has_inflation_curve(model: Regression, data: EvaluationSet | None) -> bool:
    is_cavity = model.overfitting_.method == "cavity"  # no maximum-likelihood fit was made
    return not is_cavity and get_inflation_setting(model) is not None and (data is None or data.y.lower is None)


def _render_model_images(model: Regression, data: EvaluationSet | None) -> list[Image]:
    images = []
    if model.columns_used_ and has_inflation_curve(model, data):
        assumptions = "normal covariates" if data is None else "normal covariates and one censoring date"
        caption = f"How much maximum likelihood inflates effects. The curve is for {assumptions}."
        images.append(render_image(partial(plots.overfitting, model), caption))
    if data is not None:
        images.append((render_incidence_curves if data.cause else render_survival_curves)(model, data))
        if hasattr(model, "predict_class_survival"):
            draw = partial(plots.classes, model, _downsample_rows(data).X)
            images.append(render_image(draw, "Mean survival if every patient were in one class."))
    for part in model.model_.parts:
        if part.path is not None:
            caption = f"The path of the penalised coefficients{f' for {part.label}' if part.label else ''}."
            images.append(render_image(partial(plots.path, model, part=part.label or None), caption, 3.6, is_wide=True))
    return images


def _downsample_rows(data: EvaluationSet) -> EvaluationSet:
    return data.select_rows(np.arange(0, len(data.y), math.ceil(len(data.y) / _MAX_AVERAGED_ROWS)))
