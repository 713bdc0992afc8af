"""Sentences of the methods paragraph on the coefficients, tests and predictions of each linear predictor."""

from collections.abc import Callable

from outlast.errors import format_count, format_list
from outlast.inference.notes import PENALTY_PHRASES, has_profile_intervals, name_predictor
from outlast.inference.results import Part
from outlast.models.regression.estimator import Regression

_CORRECTIONS = frozendict(
    replica="replica theory (Coolen, 2019)",
    bootstrap="a parametric bootstrap with rescaled signal",
    cavity="the cavity method, which estimates each coefficient without its own prior",
)
_ALPHA_RULES = frozendict[object, str](auto=", tuned on left-out {}s", unbiased=", chosen to remove the bias")


def describe_estimation(model: Regression, row_noun: str, has_predictions: bool = True) -> list[str]:
    return [
        *_describe_parts(model, lambda part: _describe_penalty(model, part, row_noun)),
        *_describe_parts(model, _describe_separation),
        *_describe_parts(model, lambda part: _describe_correction(model, part, row_noun)),
        *_describe_parts(model, _describe_intervals),
        *_describe_tests(model),
        *_describe_parts(model, lambda part: _describe_predictions(part, row_noun) if has_predictions else ""),
    ]


def _describe_parts(model: Regression, describe: Callable[[Part], str]) -> list[str]:
    """Return each distinct sentence once, prefixed with the labels of its parts unless it holds for all of them."""
    parts = model.model_.parts
    labels_by_sentence: dict[str, list[str]] = {}
    for part in parts:
        if sentence := describe(part):
            labels_by_sentence.setdefault(sentence, []).append(part.label)
    return [
        sentence if len(labels) == len(parts) else f"For {' and '.join(labels)}, {sentence[0].lower()}{sentence[1:]}"
        for sentence, labels in labels_by_sentence.items()
    ]


def _describe_penalty(model: Regression, part: Part, row_noun: str) -> str:
    if part.estimates.has_covariance:
        return ""
    options = model.get_params()
    if part.posterior is not None:
        names = [prior.name for prior in part.posterior.priors]
        scope = f" for each block ({format_list(names, quote=False)})" if len(names) > 1 else ""
        sentence = (
            "Coefficients of standardised covariates had a spike-and-slab prior, which allows a few large effects on a "
            f"background of small ones. Its parameters were estimated from the data{scope}."
        )
    else:
        penalty = PENALTY_PHRASES.get(model.penalty_ or "", PENALTY_PHRASES["ridge"])
        if model.penalty_ == "elasticnet":
            penalty += f" ({model.l1_ratio:g} lasso)"
        rule = _ALPHA_RULES.get(options.get("alpha", "auto"), "").format(row_noun)
        sentence = f"Coefficients had {penalty} penalty on standardised covariates (lambda = {part.alpha:.3g}{rule})."
    if options.get("unpenalized") is not None or options.get("randomized") is not None:
        sentence += " Prespecified covariates were left unpenalised."
    return sentence


def _describe_separation(part: Part) -> str:
    if not (count := part.mle.is_infinite[part.mle.intercept_count :].sum()):
        return ""
    coefficients = format_count(count, "coefficient")
    return f"The outcomes were separated, so {coefficients} had no finite maximum-likelihood estimate."


def _describe_correction(model: Regression, part: Part, row_noun: str) -> str:
    overfitting = part.overfitting
    if overfitting.method == "none":
        return ""
    method = "a subsampling bootstrap" if overfitting.is_subsampled else _CORRECTIONS[overfitting.method]
    if not part.estimates.has_covariance:
        return f"The shrinkage was undone by {method}."
    if model.get_ratio().name is None and overfitting.kappa == 1:  # the fit is unbiased, as least squares is
        return ""
    if model.model_.parameters.baselines:
        corrected = "estimates, standard errors and baseline hazard"
    elif part.estimates.intercept_count:
        corrected = "estimates, standard errors and intercepts"
    else:
        corrected = "estimates and standard errors"
    source = "a fit with a stabilising penalty" if overfitting.is_stabilised else "the maximum-likelihood fit"
    return (
        f"With {overfitting.zeta:.2g} coefficients per {row_noun}, the {corrected} were corrected for overfitting by "
        f"{method}, applied to {source}."
    )


def _describe_intervals(part: Part) -> str:
    if has_profile_intervals(part.estimates):
        return "Confidence intervals and p-values followed an approximate profile likelihood."
    return ""


def _describe_tests(model: Regression) -> list[str]:
    summary = model.summary()
    parts = model.model_.parts
    if summary["p"].isna().all():
        return []
    if any(part.estimates.has_covariance for part in parts):
        errors = f"Standard errors were {'robust (sandwich) estimates' if model.model_.robust else 'model-based'}."
    elif any(part.posterior for part in parts):
        errors = "Standard errors, confidence intervals and p-values came from the same method."
    elif model.get_params().get("covariance") is None:
        errors = "Standard errors came from the same theory."
    else:
        errors = "Standard errors came from the same theory, using the covariates' population covariance."
    if summary["p_adjusted"].isna().all():  # there is only an intercept
        return [errors]
    scope = ", within each linear predictor" if len(parts) > 1 else ""
    sentences = [errors, f"P-values were adjusted for false discoveries by the Benjamini-Hochberg method{scope}."]
    if any(part.posterior and len(part.posterior.set_p) for part in parts):
        sentences.append(
            "Covariates that shared one effect and could not be told apart formed a credible set, which counted as one "
            "discovery."
        )
    return sentences


def _describe_predictions(part: Part, row_noun: str) -> str:
    if not part.overfitting.detectable:
        use = "did not use them" if part.shrinkage == 0 else "kept only a part of the clearest effects"
        return f"Together the covariates showed no detectable signal, so predictions {use}."
    if part.predictor_kind != "fit" or not part.estimates.has_covariance:
        calibration = "" if part.shrinkage == 1 else f", calibrated on left-out {row_noun}s"
        return f"Predictions came from {name_predictor(part)}{calibration}."
    return "" if part.shrinkage == 1 else "Predictions came from coefficients that were shrunk to calibrate them."
