"""The section on predictive performance."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator, clone

from outlast import plots
from outlast.data.cohort import Cohort
from outlast.errors import OutlastError, format_count
from outlast.evaluation.baseline import MODEL_LABEL, add_baseline
from outlast.evaluation.cross_validation import DEFAULT_FOLD_COUNT, Validation, predict_out_of_fold
from outlast.evaluation.estimators import build_null_models, fit_clone_on_cohort, predict_rows
from outlast.evaluation.evaluation_set import EvaluationSet, describe_scored_rows
from outlast.evaluation.groupings import read_cohort_groupings
from outlast.evaluation.response import ResponseData
from outlast.evaluation.result import describe_subgroups
from outlast.evaluation.risk_scores import RiskPredictions, summarize_risks
from outlast.evaluation.scores import EvaluationTimes
from outlast.evaluation.subgroups import OVERALL, score_survival_subgroups
from outlast.io.formatting import format_fixed, format_interval
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing.columns import format_label
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.classifiers import Classifier
from outlast.models.regression.estimator import Regression
from outlast.report.blocks import Block, FittedModel, Image, Section, render_image
from outlast.report.overview import choose_row_noun, has_sampling_weights
from outlast.report.tables import tabulate_comparison, tabulate_evaluation, tabulate_scores, tabulate_subgroup_scores

MLE_LABEL = "maximum likelihood"
MAX_CAUSES = 3  # each is scored separately
_MIN_HELD_OUT_CASES = 20  # with fewer held-out patients who have the outcome, cross-validation is more precise
_NOT_VALIDATED = "The model could not be cross-validated."
_CALIBRATION_CAPTION = "Left-out {}s in bins of {}, with 95% intervals. Calibrated points lie on the diagonal."
_SMOOTH_CAPTION = "Calibration in left-out {}s, above a histogram of their predicted risks."
_DECISION_CAPTION = (
    "Net benefit of treating those whose risk reaches a threshold. A useful model is above both other lines."
)
_RISK_EXPLANATION = (
    "For this model, the scaled Brier score is 0 if it does no better than the average risk, and 1 if it is perfect. "
    "The integrated calibration index (ICI), E50 and E90 are the mean, median and 90th percentile of the distance "
    "between predicted and observed risk."
)


class Performance(NamedTuple):
    """`fold_count` is 0 if there was no cross-validation. `headline` is a sentence for the top of the page."""

    blocks: list[Block]
    fold_count: int = 0
    row_noun: str = "patient"
    headline: str = ""

    @property
    def section(self) -> Section:
        return Section(f"Performance on left-out {self.row_noun}s", self.blocks)


def cross_validate_survival(
    model: FittedModel,
    data: EvaluationSet,
    alternatives: Mapping[str, BaseEstimator],
    causes: Sequence[str | None] = (),
) -> Performance:
    """Compare `model` with `alternatives` and a null model, for each of `causes` or else for `data.cause`."""
    estimators = {MODEL_LABEL: model, **alternatives, **build_null_models(data.y)}
    blocks: list[Block] = []
    times = {}
    for cause in causes or [data.cause]:
        try:
            times[cause] = EvaluationTimes.from_data(replace(data, cause=cause)).select_middle_horizon()
        except OutlastError as error:
            blocks.append(f"{_NOT_VALIDATED} {error}")
    try:
        validations = Validation.cross_validate_causes(estimators, data, times) if times else []
    except OutlastError as error:
        return Performance([*blocks, f"{_NOT_VALIDATED} {error}"])
    scores = [block for validation in validations for block in _build_survival_blocks(validation)]
    return Performance([*scores, *blocks], DEFAULT_FOLD_COUNT if validations else 0)


def uses_held_out_patients(cohort: Cohort) -> bool:
    """Whether `cohort` has enough held-out patients to score a model. Otherwise it is cross-validated."""
    test = cohort.for_scoring
    return test is not cohort and len(np.unique(test.groups[test.rows["event"] == 1])) >= _MIN_HELD_OUT_CASES


def read_fitted_rows(model: FittedModel, train: Cohort, cause: str | None = None) -> EvaluationSet:
    """Return the rows of `train` as a table on which a clone of `model` can be fitted."""
    X = model.covariates(train)
    if not isinstance(model, Regression):
        return EvaluationSet.from_table(X, train.y, train.groups, cause)
    roles = {role: column for role, column in train.roles.items() if column is not None}
    return EvaluationSet.from_table(X.to_frame(model.columns_used_), train.y, train.groups, cause, **roles)


def assess_cohort_model(model: FittedModel, cohort: Cohort) -> Performance:
    """Compare `model` with Cox and a null model, overall and by subgroup. Further causes get only overall scores."""
    unit = cohort.settings["time_unit"]
    is_held_out = uses_held_out_patients(cohort)
    causes = getattr(model, "causes_", ())[: MAX_CAUSES if isinstance(model, Regression) else 1]
    blocks: list[Block] = []
    headline = ""
    fold_count = 0
    for index, cause in enumerate(causes or [None]):
        if index:
            blocks.append(f"The following scores and plots are for the competing cause {cause!r}, not the outcome.")
        try:
            validation, scored = _validate_on_cohort(model, cohort, cause)
            if not index:
                validation = add_baseline(validation, "auto", model, scored)
            # A cause's risk score depends on all the horizons, and must be that of `evaluate`.
            validation = validation.select_middle_horizon()
            blocks += _build_survival_blocks(_add_null_models(validation, scored), unit)
        except OutlastError as error:
            blocks.append(f"The model could not be {'scored' if is_held_out else 'cross-validated'}. {error}")
            continue
        fold_count = 0 if is_held_out else DEFAULT_FOLD_COUNT
        if not index:
            subgroups = score_survival_subgroups(validation, read_cohort_groupings(None, scored.for_scoring), 0.95)
            headline = _summarize_scores(
                subgroups, validation, unit, "on the held-out" if is_held_out else "by cross-validation on"
            )
            blocks += [f"By subgroup, with time in {unit}. {describe_subgroups(subgroups)}"]
            blocks += tabulate_subgroup_scores(subgroups)
    return Performance(blocks, fold_count, headline=headline)


def cross_validate_response(
    model: GlmRegression, X: TableLike, y: ArrayLike, roles: dict[str, ArrayLike]
) -> Performance:
    row_noun = choose_row_noun(model, None)
    models = {MODEL_LABEL: model}
    if model.penalty_ is None and model.overfitting_.method != "none":
        models[MLE_LABEL] = clone(model).set_params(correction=None)
    try:
        held_out = model.split_rows(X, y, roles, DEFAULT_FOLD_COUNT)
        rows = {name: model.predict_held_out(other, X, y, roles, held_out) for name, other in models.items()}
    except OutlastError as error:
        return Performance([f"{_NOT_VALIDATED} {error}"], row_noun=row_noun)
    scores = pd.DataFrame({name: model.compute_scores(predictions) for name, predictions in rows.items()}).T
    explanation = (
        f"From {DEFAULT_FOLD_COUNT}-fold cross-validation. A calibration slope below 1 means predictions that are too "
        "extreme."
    )
    blocks: list[Block] = [explanation, tabulate_scores(scores)]
    groups = ResponseData(X, y, roles, None).read_groups()
    row_indices = np.nonzero(held_out)[1]
    for risks in RiskPredictions.from_scored_rows(
        rows[MODEL_LABEL], row_indices if groups is None else groups[row_indices]
    ):
        blocks += _build_risk_blocks(risks, row_noun)
        if blocks[-1]:  # it has a calibration plot
            return Performance(blocks, DEFAULT_FOLD_COUNT, row_noun)
    observed = rows[MODEL_LABEL].y
    predicted = rows[MODEL_LABEL].predicted
    axis_label = model.outcome_name_
    if isinstance(model, Classifier):
        labels = model.target_.labels
        cut = 1 + int(np.abs(np.cumsum(model.class_proportions_)[:-1] - 0.5).argmin())  # the most balanced dichotomy
        observed = (observed >= cut).astype(float)
        predicted = predicted[:, cut:].sum(axis=1)
        axis_label = f"proportion with {axis_label} {'=' if cut == len(labels) - 1 else 'at least'} {labels[cut]}"
    robust = has_sampling_weights(model)
    draw = partial(
        plots.agreement, observed, predicted, axis_label, sample_weight=rows[MODEL_LABEL].weights, robust=robust
    )
    image = render_image(draw, _CALIBRATION_CAPTION.format(row_noun, "their prediction"), 3.6)
    return Performance([*blocks, [image]], DEFAULT_FOLD_COUNT, row_noun)


def _validate_on_cohort(model: FittedModel, cohort: Cohort, cause: str | None) -> tuple[Validation, Cohort]:
    """Return the predictions of `model`, and the cohort whose `for_scoring` has their rows."""
    if uses_held_out_patients(cohort):
        data = EvaluationSet.from_cohort(cohort, model, cause)
        times = EvaluationTimes.from_data(data)
        return Validation.from_fitted({MODEL_LABEL: model}, data, times, describe_scored_rows(cohort)), cohort
    train = cohort.for_fitting
    data = read_fitted_rows(model, train, cause)
    validation = Validation.cross_validate({MODEL_LABEL: model}, data, EvaluationTimes.from_data(data))
    note = f"Fewer than {_MIN_HELD_OUT_CASES} held-out patients have the outcome, so the fitted patients are scored."
    return replace(validation, notes=[note, *validation.notes, f"Time is in {cohort.settings['time_unit']}."]), train


def _add_null_models(validation: Validation, cohort: Cohort) -> Validation:
    data, times = validation.data, validation.times.grid
    predictions = {
        name: predict_out_of_fold({name: null}, data, validation.folds, times)[name]
        if cohort.for_scoring is cohort
        else predict_rows(fit_clone_on_cohort(null, cohort), data, times)
        for name, null in build_null_models(data.y).items()
    }
    return replace(validation, predictions=validation.predictions | predictions)


def _summarize_scores(subgroups: pd.DataFrame, validation: Validation, unit: str, source: str) -> str:
    """Return the overall concordance and calibration as a sentence, or "" if they cannot be estimated."""
    scores = subgroups.loc[OVERALL, OVERALL]
    concordance = scores.loc["concordance"]
    if concordance["reason"]:
        return ""

    def format_score(row: pd.Series) -> str:
        interval = format_interval(row["ci_lower"], row["ci_upper"], format_fixed)
        return format_fixed(row["value"]) + (interval and f" (95% interval {interval})")

    patients = format_count(concordance["patients"], "patient")
    text = f"Performance: {source} {patients}, {concordance['events']:,} with the outcome, the concordance is "
    text += format_score(concordance)
    if "baseline" in scores:
        text += f", against {format_fixed(concordance['baseline'])} for Cox on the most frequent covariates"
    horizon = format_label(validation.times.horizons[0])
    ratio = scores.loc[f"observed_expected_{horizon}"]
    if not ratio["reason"]:
        text += f". Observed over predicted risk by {horizon} {unit} is {format_score(ratio)}"
    return f"{text}."


def _set_x_label(draw: Callable[..., object], label: str, ax: Axes) -> None:
    draw(ax=ax)
    ax.set_xlabel(label)


def _build_survival_blocks(validation: Validation, unit: str = "") -> list[Block]:
    data = validation.data
    table = validation.compare_models(MODEL_LABEL)
    notes = " ".join(table.attrs["notes"])
    if not (horizons := RiskPredictions.from_validation(validation, MODEL_LABEL)):
        return [notes, *tabulate_comparison(table)]
    has_slope = table.filter(like="calibration_slope").notna().any(axis=None)
    explanation = (
        f"Higher concordance {'is' if data.cause else 'and log-likelihood are'} better, as is a lower Brier score. "
        f"{'The calibration slope and observed/expected are' if has_slope else 'Observed/expected is'} ideally 1."
    )
    return [notes, explanation, *tabulate_comparison(table), *_build_risk_blocks(horizons[0], "patient", unit)]


def _build_risk_blocks(predictions: RiskPredictions, row_noun: str, unit: str = "") -> list[Block]:
    """Return this model's scores of absolute risk, its calibration curve and its decision curve."""
    table, notes = summarize_risks([predictions], np.zeros(0), 0.95)
    assert table is not None

    def render(plot: Callable[..., Axes], quantity: str, caption: str, **options: object) -> Image:
        draw: Callable[..., object] = partial(predictions.apply, plot, **options)
        if unit:
            draw = partial(_set_x_label, draw, f"{quantity} by {predictions.time:g} {unit}")
        return render_image(draw, caption, 3.6)

    if not notes:
        images = [
            render(
                plots.smooth_calibration,
                "Predicted risk",
                _SMOOTH_CAPTION.format(row_noun),
                groups=predictions.clusters,
            ),
            render(plots.decision_curve, "Threshold risk", _DECISION_CAPTION),
        ]
    elif predictions.time is not None:  # too few events for a smooth curve
        caption = _CALIBRATION_CAPTION.format(row_noun, "predicted risk")
        images = [render(plots.calibration, "Predicted risk", caption, groups=predictions.clusters)]
    else:
        images = []
    return [" ".join([_RISK_EXPLANATION, *notes]), tabulate_evaluation(table), images]
