"""Choose the correction of an unpenalised fit."""

from outlast.errors import InputError
from outlast.inference.config import Correction
from outlast.inference.likelihood import CorrectionChoice, Likelihood
from outlast.inference.results import CorrectionMethod

REPLICA_ASSUMPTIONS = "Independent patients, {premise}, and no few patients who dominate the covariates."
SIMULATION_ASSUMPTIONS = "It takes {premise}, and weights and any censoring that do not depend on the outcome."
SUBSAMPLING_ASSUMPTIONS = "It resamples the study's own patients or clusters, which it takes to be independent."


def choose_correction(likelihood: Likelihood, correction: Correction) -> CorrectionChoice:
    if correction is None:
        return CorrectionChoice("none", "No correction was asked for.", is_calibrated=False)
    if correction == "auto" and (choice := likelihood.automatic_choice):
        return choice
    method = _choose_method(likelihood, correction)
    if correction == "auto":
        if likelihood.expected_bias < likelihood.negligible_bias[method] and likelihood.has_finite_mle:
            ratio = f"{1 / likelihood.covariates_per_event:,.0f} {likelihood.wording.event_nouns[1]} per covariate"
            return CorrectionChoice("none", f"With {ratio}, overfitting is negligible.", is_calibrated=False)
        if method == "bootstrap" and (reason := likelihood.bootstrap_skip_reason):
            return CorrectionChoice("none", reason, is_calibrated=True)
    if method == "replica":
        assumptions = REPLICA_ASSUMPTIONS
    else:
        assumptions = SIMULATION_ASSUMPTIONS if likelihood.simulation_share else SUBSAMPLING_ASSUMPTIONS
    return CorrectionChoice(method, assumptions.format(premise=likelihood.wording.premise), is_calibrated=True)


def _choose_method(likelihood: Likelihood, correction: Correction) -> CorrectionMethod:
    if likelihood.is_exact:
        return "replica"
    obstacle = likelihood.replica_obstacle
    if correction == "replica" and obstacle:
        raise InputError(f"The replica correction does not hold with {obstacle}; use correction='auto' or 'bootstrap'.")
    if correction == "bootstrap" or obstacle:
        return "bootstrap"
    if correction == "replica" or likelihood.expected_bias < likelihood.negligible_bias["bootstrap"]:
        return "replica"
    return "replica" if likelihood.suits_replica else "bootstrap"
