"""The results, performance and methods of a model without coefficients."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from outlast import plots
from outlast.data.cohort import Cohort
from outlast.errors import OutlastError
from outlast.evaluation.cross_validation import assign_survival_folds
from outlast.evaluation.estimators import fit_clone
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.models.cox.estimator import Cox
from outlast.plots.effects import compute_forest_height
from outlast.report import methods
from outlast.report.blocks import Block, Image, Section, render_image
from outlast.report.cohort import ROW_WEIGHTING
from outlast.report.performance import Performance, cross_validate_survival, read_fitted_rows, uses_held_out_patients
from outlast.report.results import render_incidence_curves, render_survival_curves
from outlast.report.tables import tabulate_importance
lazy from outlast.models.deep.estimator import DeepEstimator

_DISTRIBUTION_NAMES = frozendict(
    weibull="Weibull", exponential="exponential", lognormal="log-normal", loglogistic="log-logistic"
)
_MAX_COVARIATES = 25
_REFIT_SENTENCE = "Covariates were ranked by permutation importance on patients left out of a refit."


def build_table_sections(model: DeepEstimator, data: EvaluationSet, rows_read: int) -> list[Section]:
    alternatives = {} if sparse.issparse(data.X) or data.cause else {"Cox": Cox(categorical=model.categorical)}
    performance = cross_validate_survival(model, data, alternatives)
    design = [*methods.describe_design(model, data), *methods.describe_exclusions(model, rows_read)]
    size = methods.describe_study_size(model, data)
    paragraph = _build_methods_paragraph(model, size, design, _REFIT_SENTENCE, performance.fold_count)
    results = Section("Results", [_render_curves(model, data), *_measure_importance(model, data)])
    return [results, performance.section, Section("Methods", [paragraph])]


def build_cohort_sections(model: DeepEstimator, cohort: Cohort, performance: Performance) -> list[Section]:
    """Return the results and the methods."""
    train = cohort.for_fitting
    if not uses_held_out_patients(cohort):
        data = read_fitted_rows(model, train)
        importance = _measure_importance(model, data)
        assessment = _REFIT_SENTENCE
    else:
        data = EvaluationSet.from_cohort(cohort, model)
        importance = _build_importance_blocks(model.permutation_importance(cohort, repeats=1), "held-out patients")
        assessment = "Performance and permutation importance were measured on held-out patients."
    design = [ROW_WEIGHTING] if model.preset == "paper" and cohort.settings["weights"] is None else []
    paragraph = _build_methods_paragraph(model, train.size, design, assessment, performance.fold_count)
    results = Section("Results", [_render_curves(model, data), *importance])
    return [results, Section("Methods", [paragraph])]


def _render_curves(model: DeepEstimator, data: EvaluationSet) -> list[Image]:
    survival = render_survival_curves(model, data, show_spread=len(model.model_.member_shares) > 1)
    return [survival] if data.cause is None else [survival, render_incidence_curves(model, data)]


def _measure_importance(model: DeepEstimator, data: EvaluationSet) -> list[Block]:
    """Refit on three quarters of the patients, and permute the covariates of the rest."""
    try:
        is_test = assign_survival_folds(data, 4, 0) == 0
        test = data.select_rows(np.flatnonzero(is_test))
        table = fit_clone(model, data.select_rows(np.flatnonzero(~is_test))).permutation_importance(test.X, test.y)
    except OutlastError as error:
        return [f"The covariates' importance could not be measured. {error}"]
    return _build_importance_blocks(table, "a quarter of the patients and for a model refitted without them")


def _build_importance_blocks(table: pd.DataFrame, population: str) -> list[Block]:
    top = table.head(_MAX_COVARIATES)
    caption = f"What drives the risk, on {population}. Lines are 95% intervals."
    if len(top) < len(table):
        caption += f" These are the first {len(top)} of {len(table):,} covariates."
    image = render_image(partial(plots.importance, top), caption, compute_forest_height(len(top)) + 0.3, is_wide=True)
    return [[image], tabulate_importance(top)]


def _build_methods_paragraph(
    model: DeepEstimator, size: str, design: list[str], assessment: str, fold_count: int
) -> str:
    architecture = model.model_.ensembles[0].architecture
    if architecture.distribution in _DISTRIBUTION_NAMES:
        head = f"the {_DISTRIBUTION_NAMES[architecture.distribution]} distribution"
        if architecture.flow:
            head += " composed with invertible transformations of time"
    else:
        smoothed = {"softmax": "weights", "hazards": "hazards"}[architecture.distribution]
        head = f"a categorical distribution over {architecture.bins} bins of time"
        head += f", with a random-walk prior on their {smoothed}"
    inputs = "the covariates' values and missingness indicators"
    if architecture.latent_size:
        inputs = f"a latent vector of size {architecture.latent_size} that also generated the covariates"
    sentences = [
        f"We fitted a deep survival model (Miscouridou et al., 2018) to {size}.",
        f"The event time followed {head}, given {inputs}. Missing values were not imputed.",
    ]
    if any(ensemble.architecture.is_screened for ensemble in model.model_.ensembles):
        sentences.append("The networks' inputs were scaled by the evidence of a marginal association with the outcome.")
    if any(ensemble.architecture.tree_count for ensemble in model.model_.ensembles):
        sentences.append("Gradient-boosted trees were grown with LightGBM.")
    if model.causes_:
        sentences.append(f"Each of {len(model.causes_)} competing causes had its own hazard.")
    members = " and ".join(f"{row.Index} (weight {row.share:.2g})" for row in model.summary().itertuples())
    steps = "training stopped" if model.preset == "paper" else "training stopped and risks calibrated"
    averaging = f"Predictions averaged {members}, with {steps} on held-out patients."
    return " ".join([*sentences, *design, averaging, assessment, *methods.describe_validation(fold_count)])
