"""Notes on a fit: what was left out or imputed, how much overfitting there was, and what was done about it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from outlast.errors import format_count, format_list
from outlast.inference.estimates import Estimates
from outlast.inference.results import Overfitting, Part
from outlast.io.notes import Note, NoteTemplate

MIN_SKEW = 1e-3  # per standard error. Less is rounding error, as for least squares, whose loss is a parabola
PENALTY_PHRASES = frozendict(ridge="a ridge", lasso="a lasso", elasticnet="an elastic-net")
MAX_DF_SHARE = 0.9  # of a penalised spline's columns, above which its knots probably limit the curve
MAX_NAMED_SETS = 3
MAX_NAMED_MEMBERS = 5
INCLUSION_PROBABILITY = (
    "inclusion_probability is the posterior probability that a covariate has an effect of its own, beyond the small "
    "ones that the prior allows every covariate."
)


class Wording(NamedTuple):
    """The terms in which a model's notes differ.

    Attributes:
        premise: What the model assumes.
        event_nouns: The singular and plural name of the rows that limit what can be estimated.
        corrected: A sentence on what the correction changes, with the field `method`.
        null_prediction: What is predicted without covariates.
        no_inflation: What is said where kappa is at most 1.
        row_noun: What one row of the data is.
        fixed_terms: The terms that predictions keep when they ignore the covariates.
    """

    premise: str = "proportional hazards"
    event_nouns: tuple[str, str] = ("event", "events")
    corrected: str = "The coefficients, intervals, p-values and baseline are corrected for overfitting by {method}."
    null_prediction: str = "the Kaplan-Meier curve"
    no_inflation: str = "maximum likelihood does not overstate effects"
    row_noun: str = "patient"
    fixed_terms: str = "strata or offset"


SURVIVAL_WORDING = Wording()

FREQUENCY_WEIGHTS = NoteTemplate(
    "frequency_weights",
    "The weights are whole numbers, and were taken as counts of {patient_count:count patient}. If they are sampling "
    "weights, set robust=True (--robust).",
)
NOT_ESTIMABLE = NoteTemplate(
    "not_estimable",
    "Not estimable and left out, being constant, nearly empty or a combination of others: {names:30}.",
    is_warning=True,
)
UNUSED_COVARIANCE = NoteTemplate(
    "unused_covariance", "The covariance was not used, since a fit without a penalty does not need it."
)
SINGLE_IMPUTATION = NoteTemplate(
    "single_imputation",
    "This sparse table is too large for multiple imputation, so any standard errors treat the imputed values as known. "
    "The alternatives are missing='indicator' and missing='drop'.",
    is_warning=True,
)
NO_SIGNAL = NoteTemplate(
    "no_signal",
    "Taken together the covariates show no detectable signal, so predictions ignore them: apart from any "
    "{fixed_terms}, every {row_noun} gets {null_prediction}.",
)
NO_SIGNAL_IN_PART = NoteTemplate(
    "no_signal", "Taken together the covariates show no detectable signal here, so predictions ignore them."
)
CLEAR_EFFECTS_ONLY = NoteTemplate(
    "clear_effects_only",
    "Taken together the covariates show no detectable signal, so predictions keep only a part of the clearest effects.",
)
REFERENCE_SEPARATION = NoteTemplate(
    "separation",
    "Every row of {level!r}, the reference level of {term!r}, {outcome}, so the maximum-likelihood estimates of the "
    "other levels are infinite, and their tests all share that level's error. Name a level with many events in "
    "reference (--reference).",
    is_warning=True,
)
_JOINT_SEPARATION = "Together the covariates separate the outcomes, so the maximum-likelihood fit is infinite."


def describe_separation(names: Sequence[str], width: int, is_corrected: bool, has_intercept: bool = True) -> list[Note]:
    """`names` are the coefficients, among `width`, whose maximum-likelihood estimate is infinite."""
    if not names:
        return []
    remedy = "the default, correction='auto'," if has_intercept else "a model with an intercept, by default,"
    if len(names) > max(width / 2, 5):
        if is_corrected:
            return [NoteTemplate("separation", _JOINT_SEPARATION)(names=names)]
        template = (
            f"{_JOINT_SEPARATION} That affects {{names}}. {remedy[0].upper()}{remedy[1:]} gives finite estimates."
        )
    else:
        template = "{names} separate the outcomes, so their maximum-likelihood estimates are infinite. "
        if len(names) == 1:
            template = "{names} separates the outcomes, so its maximum-likelihood estimate is infinite. "
        if is_corrected:
            template += "The corrected estimate is finite: trust its sign more than its size."
        else:
            template += f"No p-value is shown for that; {remedy} gives a finite one."
    return [NoteTemplate("separation", template, is_warning=True)(names=names)]


def has_profile_intervals(estimates: Estimates) -> bool:
    """Return whether any interval follows the approximate profile likelihood, and so differs from Wald's."""
    return estimates.has_covariance and bool((np.abs(estimates.skew * estimates.se) > MIN_SKEW).any())


def describe_inference(parts: Sequence[Part], is_robust: bool) -> list[str]:
    """Return how standard errors and tests were computed. A ridge or lasso fit has nothing to say."""
    sentences = [INCLUSION_PROBABILITY] if any(part.posterior for part in parts) else []
    if any(part.estimates.has_covariance for part in parts):
        sentences.append(f"Standard errors are {'robust (sandwich)' if is_robust else 'model-based'}.")
    if any(has_profile_intervals(part.estimates) for part in parts):
        sentences.append("Intervals and p-values follow an approximate profile likelihood, not Wald's statistic.")
    return [*sentences, *_describe_smooth_terms(parts)]


def _describe_smooth_terms(parts: Sequence[Part]) -> Iterator[str]:
    terms = [
        (f"{name} for {part.label}" if part.label else name, df, column_count)
        for part in parts
        if part.smooth is not None
        for name, df, column_count in zip(
            part.smooth.names, part.smooth.effective_df, part.smooth.column_counts, strict=True
        )
    ]
    if terms:
        sizes = ", ".join(f"{name} {df:.1f}" for name, df, _ in terms)
        yield f"Effective degrees of freedom of the penalised splines: {sizes}."
    if limited := [name for name, df, column_count in terms if df > MAX_DF_SHARE * column_count]:
        yield f"The knots may limit the shape of {format_list(limited)}; try more."


def describe_credible_sets(part: Part, names: Sequence[str]) -> list[str]:
    """Name the most significant credible sets that have several members. `names` has every column."""
    if part.posterior is None:
        return []
    sets = part.posterior.list_set_members()
    codes = [code for code in np.argsort(part.posterior.set_p, kind="stable") if len(sets[code]) > 1]
    if not codes:
        return []
    listings = [
        f"{format_list((names[index] for index in part.indices[sets[code]]), MAX_NAMED_MEMBERS)} (set {code + 1})"
        for code in codes[:MAX_NAMED_SETS]
    ]
    if len(codes) > MAX_NAMED_SETS:
        listings.append(f"and {format_count(len(codes) - MAX_NAMED_SETS, 'more set')}")
    return [
        f"The data cannot tell which member of a credible set has the effect: {'; '.join(listings)}. A member's "
        "own p-value allows for the others; credible_sets_ tests each set as one discovery."
    ]


def describe_lack_of_signal(part: Part, wording: Wording) -> list[Note]:
    if part.overfitting.detectable:
        return []
    if part.shrinkage != 0:
        return [CLEAR_EFFECTS_ONLY()]
    if part.label:
        return [NO_SIGNAL_IN_PART()]
    return [
        NO_SIGNAL(fixed_terms=wording.fixed_terms, row_noun=wording.row_noun, null_prediction=wording.null_prediction)
    ]


def describe_overfitting(part: Part, wording: Wording, penalty: str | None) -> list[str]:
    """Return paragraphs on the overfitting of `part`. `penalty` is that of its coefficients, if they have one."""
    overfitting = part.overfitting
    counts = (
        f"{format_count(len(part.indices), 'covariate')} and {format_count(part.event_count, *wording.event_nouns)}"
    )
    size = f"{counts} (p/N = {overfitting.zeta:.2g})"
    if penalty is not None:
        if penalty == "spike-slab":
            usage = "a spike-and-slab prior was estimated from the data"
        else:
            usage = f"{PENALTY_PHRASES[penalty]} penalty was used (alpha = {part.alpha:.3g})"
        paragraphs = [f"With {size}, {usage}. {overfitting.assumptions}"]
        if not np.isnan(overfitting.p_any_signal):
            paragraphs.append(f"A joint test of all the penalised covariates gives p = {overfitting.p_any_signal:.2g}.")
        if part.shrinkage not in (0, 1):
            source = name_predictor(part)
            paragraphs.append(f"Predictions come from {source}, calibrated on left-out {wording.row_noun}s.")
    elif overfitting.method == "none":
        has_wald_tests = not has_profile_intervals(part.estimates)
        opening = "This is the maximum-likelihood fit" if has_wald_tests else "The coefficients are uncorrected"
        paragraphs = [f"{opening}, with {size}. {overfitting.assumptions}", *_describe_predictor(part, wording)]
    else:
        method = "replica theory" if overfitting.method == "replica" else "a bootstrap"
        sentences = [
            f"With {size}, {_describe_kappa(overfitting.kappa, wording)}.",
            wording.corrected.format(method=method),
        ]
        paragraphs = [" ".join(sentences + _describe_applied_factor(overfitting)), *_describe_predictor(part, wording)]
    return [*paragraphs, *map(str, describe_lack_of_signal(part, wording))]


def name_predictor(part: Part) -> str:
    """Return a noun phrase for the penalised fit that predictions come from."""
    if part.predictor_kind == "ridge":
        return "a ridge fit"
    if part.predictor_kind == "fit":
        return "the penalised fit" if part.posterior is None else "the posterior mean"
    prior = " under a spike-and-slab prior" if part.posterior is None else ""
    return (
        f"the posterior mean{prior}" if part.alpha is None else f"the posterior mean{prior}, averaged with a ridge fit"
    )


def _describe_predictor(part: Part, wording: Wording) -> list[str]:
    if not part.overfitting.detectable:
        return []
    if part.predictor_kind == "spike-slab":
        return [
            f"Predictions need smaller coefficients than these, and use {name_predictor(part)}, calibrated on left-out "
            f"{wording.row_noun}s."
        ]
    if part.predictor_kind == "ridge" and part.alpha is not None:
        return [
            f"Predictions need smaller coefficients than these, and use a ridge fit (alpha = {part.alpha:.2g}) that is "
            f"tuned and calibrated on left-out {wording.row_noun}s."
        ]
    if part.overfitting.method == "none" and part.shrinkage == 1:
        return []
    return [f"Predictions shrink the coefficients by a factor of {part.shrinkage:.2f}, so as to be calibrated."]


def _describe_applied_factor(overfitting: Overfitting) -> list[str]:
    kappa, stabilised_kappa = overfitting.kappa, overfitting.stabilised_kappa
    if kappa == stabilised_kappa == 1:
        return []
    if not overfitting.is_stabilised:
        return [f"The maximum-likelihood coefficients were divided by kappa = {kappa:.3f}."]
    if kappa == stabilised_kappa:
        return [f"Coefficients that diverge or nearly do were penalised, and all were divided by {kappa:.3f}."]
    return [f"The coefficients are those of a lightly penalised fit, divided by {stabilised_kappa:.3f}."]


def _describe_kappa(kappa: float, wording: Wording) -> str:
    if not np.isfinite(kappa):
        return "maximum likelihood overfits without bound"
    if kappa <= 1:
        return wording.no_inflation
    if kappa < 1.01:
        return "maximum likelihood overstates effects by less than 1%"
    if kappa < 2:
        return f"maximum likelihood overstates effects by about {kappa - 1:.0%}"
    return f"maximum likelihood makes effects about {kappa:.1f} times too large"
