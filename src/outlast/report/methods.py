"""The methods paragraph, derived from the state of the fitted model."""

from collections.abc import Iterator

from outlast.data.outcome import has_intervals
from outlast.data.step_function import check_times
from outlast.data.time_spline import TimeSpline
from outlast.errors import format_count, format_list
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.inference.time_effects import list_time_spline_terms
from outlast.io.version import __version__
from outlast.models.competing_risks.fine_gray import TRUNCATION_WEIGHTS, FineGray
from outlast.models.glm.base import GlmRegression
from outlast.models.regression.estimator import Regression
from outlast.report.blocks import FittedModel
from outlast.report.estimation import describe_estimation
from outlast.report.overview import choose_row_noun
from outlast.report.term_tables import select_term_tests

_ROLE_SENTENCES = frozendict(
    strata="The baseline hazard was stratified by {}.",
    sample_weight="Rows were weighted by {}.",
    cluster="Rows were clustered by {}.",
    offset="The model included {} as an offset.",
)


def build_methods_paragraph(
    model: Regression,
    data: EvaluationSet | None,
    rows_read: int,
    fold_count: int,
    has_checks: bool = False,
    has_predictions: bool = True,
) -> str:
    """Describe a regression. `data` is None if its outcome is not a time to an event."""
    count = sum(len(part.indices) for part in model.model_.parts)  # too many if parts share coefficients
    coefficients = format_count(model.model_.statistics.get("coefficient_count", count), "coefficient")
    sentences = [f"We fitted {model.describe_model()}."]
    if isinstance(model, GlmRegression):
        sentences.append(f"The outcome was {model.outcome_name_!r}.")
    sentences += [
        f"We estimated {coefficients} from {describe_study_size(model, data)}.",
        *describe_design(model, data),
        *_describe_missing_values(model),
        *describe_exclusions(model, rows_read),
        *describe_estimation(model, choose_row_noun(model, data), has_predictions),
    ]
    if model.penalty_ is None and select_term_tests(model) is not None:
        sentences.append("Terms with several coefficients were tested jointly, by Wald tests.")
    if has_checks and model.penalty_ is None:
        sentences.append("Proportional hazards were assessed by score tests for interactions with time.")
    return " ".join([*sentences, *describe_validation(fold_count)])


def describe_study_size(model: FittedModel, data: EvaluationSet | None) -> str:
    """Count patients and events as the fit did, which includes frequency weights."""
    noun = choose_row_noun(model, data)
    if not isinstance(model, Regression):
        assert data is not None
        return f"{format_count(len(data.subjects.y), noun)} with {format_count(model.n_events_, 'event')}"
    counts = model.model_.counts
    size = format_count(counts.patients, noun)
    return size if data is None else f"{size} with {format_count(counts.patient_events, 'event')}"


def describe_design(model: FittedModel, data: EvaluationSet | None) -> list[str]:
    sentences = []
    if formula := getattr(model, "formula", None):
        sentences.append(f"The model formula was {formula}.")
    if data is not None:
        if has_intervals(data.y):
            sentences.append("Event times were known only to lie in intervals.")
        if data.y.is_recurrent:
            sentences.append("Follow-up was entered as start-stop intervals, and a patient could have several events.")
        elif data.has_start_stop_rows:
            sentences.append("Follow-up was entered as start-stop intervals.")
        elif data.y.entry is not None:
            sentences.append("Delayed entry was allowed for.")
        if isinstance(model, FineGray) and any(note.code == TRUNCATION_WEIGHTS.code for note in model.model_.notes):
            sentences.append(
                "Subjects with a competing event stayed in the risk sets with Geskus's (2011) weights for censoring "
                "and left truncation."
            )
    for term, times in (getattr(model, "periods", None) or {}).items():
        breaks = ", ".join(f"{time:g}" for time in check_times(times))
        sentences.append(f"The effect of {term} could change at time {breaks}.")
    if isinstance(model, Regression):
        sentences += _describe_splines(model)
    templates = dict(_ROLE_SENTENCES)
    if isinstance(model, Regression) and model.model_.counts.patients > model.n_rows_ and not model.model_.robust:
        templates["sample_weight"] = "Each row stood for the number of patients given by {}."
    names = model.model_.roles.names
    return sentences + [template.format(names[role]) for role, template in templates.items() if role in names]


def _describe_splines(model: Regression) -> Iterator[str]:
    fitted = model.model_.columns
    if isinstance(spline := fitted.periods, TimeSpline):
        terms, knots = " and ".join(list_time_spline_terms(fitted)), ", ".join(f"{knot:g}" for knot in spline.knots)
        yield f"The effect of {terms} was a natural cubic spline in time, with knots at {knots}."
    if len(model.effective_df_):
        yield (
            "Penalised splines had a roughness penalty, whose strength was chosen by restricted maximum likelihood "
            "unless the formula fixes their degrees of freedom."
        )


def describe_exclusions(model: FittedModel, rows_read: int) -> list[str]:
    if model.n_rows_ >= rows_read:
        return []
    reasons = ["a missing value"] if getattr(model, "missing", None) == "drop" else []
    if model.model_.roles.weight_name is not None or not reasons:
        reasons.append("a weight of zero")
    return [f"We excluded {format_count(rows_read - model.n_rows_, 'row')} with {' or '.join(reasons)}."]


def describe_validation(fold_count: int) -> list[str]:
    """Return the closing sentences. `fold_count` is 0 if there was no cross-validation."""
    validation = f"Predictive performance was estimated by {fold_count}-fold cross-validation of the whole procedure."
    software = f"Analyses used outlast {__version__}."
    return [validation, software] if fold_count else [software]


def _describe_missing_values(model: Regression) -> list[str]:
    counts = model.model_.counts
    encoder = model.model_.columns.encoder
    sentences = []
    if encoder.fill_values:
        sentences.append(
            "Missing values were set to the mean or the reference level, with an indicator for each covariate."
        )
    elif counts.imputations:
        methods = {
            None: "the results were pooled by Rubin's rules",
            "ridge": "the fits were averaged",
            "spike-slab": "the fits were pooled",
        }
        pooling = methods.get(model.penalty_, "the completed tables were stacked for one fit")
        sentences.append(
            f"Missing covariates were imputed {counts.imputations} times, compatibly with the model and assuming that "
            f"they were missing at random, and {pooling}."
        )
        if model.auxiliary is not None and len(model.auxiliary):
            names = [model.auxiliary] if isinstance(model.auxiliary, str) else model.auxiliary
            sentences.append(f"Imputation also used the auxiliary variables {format_list(names, max_items=40)}.")
    elif counts.incomplete_rows:
        sentences.append("Missing covariates were replaced by their linear prediction from the other covariates.")
    if encoder.presence:
        flags = format_list((encoder.variables[index].name for index in encoder.presence), max_items=40)
        sentences.append(f"An empty cell in {flags} was taken to mean absent.")
    return sentences
