"""Convert an accelerated failure time model from the scale of z to the log time ratios of R's `survreg`."""

from dataclasses import replace

import numpy as np

from outlast.families.parametric_baseline import ParametricBaseline
from outlast.inference.estimates import Estimates, build_wald_estimates
from outlast.inference.likelihood import Inference
from outlast.inference.parameters import Parameters
from outlast.numerics import linalg
from outlast.numerics.arrays import Vector

SKEW_FADE_RANGE = (3.0, 5.0)  # of |z|, over which a skew that would strengthen the evidence is dropped


def get_slope(baseline: ParametricBaseline, parameters: Parameters) -> float:
    """Return the derivative of z in log time, by which the coefficients are minus the log time ratios."""
    return float(np.exp(parameters.nuisance[1])) if baseline.distribution.has_scale else 1.0


def convert_to_time_ratios(
    inference: Inference,
    stabilised: Parameters,
    baseline: ParametricBaseline,
    centre: Vector | None,
    offset_centre: float,
) -> Inference:
    """`stabilised` is the fit that was corrected. `centre` is that of the columns, or None without an intercept.

    An intercept for each stratum goes into `auxiliary`, and a single one leads the estimates.
    """
    origin = baseline.constants[0] - offset_centre
    estimates, intercepts = _convert_estimates(inference.estimates[0], inference.parameters, baseline, centre, origin)
    mle, _ = _convert_estimates(inference.mle[0], inference.mle_parameters, baseline, centre, origin)
    slope, mle_slope, stabilised_slope = (
        get_slope(baseline, parameters) for parameters in (inference.parameters, inference.mle_parameters, stabilised)
    )
    (overfitting,) = inference.overfitting
    if overfitting.method != "none":
        overfitting = replace(
            overfitting,
            kappa=overfitting.kappa * slope / mle_slope,
            v=overfitting.v * stabilised_slope / mle_slope,
            stabilised_kappa=overfitting.stabilised_kappa * slope / stabilised_slope,
        )
    tested = inference.tested
    return replace(
        inference,
        estimates=(estimates,),
        mle=(mle,),
        overfitting=(overfitting,),
        auxiliary=intercepts or inference.auxiliary,
        tested=tested and replace(tested, estimates=tested.estimates.divide_by(-slope)),
        posterior=inference.posterior and inference.posterior.divide_by(-slope),
    )


def _convert_estimates(
    estimates: Estimates, parameters: Parameters, baseline: ParametricBaseline, centre: Vector | None, origin: float
) -> tuple[Estimates, Estimates | None]:
    """Return the log time ratios after any single intercept, and the strata's intercepts if there are those."""
    slope, width = get_slope(baseline, parameters), len(estimates.coef)
    levels = baseline.parameter_indices[: None if baseline.has_stratum_levels else 1, 0]
    # Each ratio is -coef / slope, and each intercept is origin + (centre @ coef - level) / slope.
    coef = parameters.coef[0]
    values = np.append(-coef, (0.0 if centre is None else centre @ coef) - parameters.nuisance[levels]) / slope
    converted, covariance = estimates.divide_by(-slope), parameters.covariance
    if parameters.has_covariance:
        jacobian = np.zeros((width + len(levels), width + baseline.parameter_count))
        jacobian[np.arange(len(jacobian)), np.r_[:width, width + levels]] = -1 / slope
        jacobian[width:, :width] = 0.0 if centre is None else centre / slope
        if baseline.distribution.has_scale:
            jacobian[:, width + 1] = -values
        covariance = linalg.matmul(linalg.matmul(jacobian, covariance), jacobian.T)
        if baseline.distribution.has_scale:
            converted = _fade_skew(
                replace(converted, sampling_covariance=covariance[:width, :width], kappa_variance=0.0)
            )
    intercepts = origin + values[width:]
    if centre is None:
        return converted, None
    if baseline.has_stratum_levels:
        return converted, build_wald_estimates(intercepts, covariance[width:, width:])
    return converted.prepend_intercepts(intercepts, np.eye(1, width + 1, width), covariance), None


def _fade_skew(estimates: Estimates) -> Estimates:
    """Far from the estimate, the scale does not follow a time ratio linearly, and the skew would overstate the loss."""
    shares = np.interp(np.abs(estimates.coef / estimates.se), SKEW_FADE_RANGE, (1.0, 0.0))
    return replace(
        estimates, skew=estimates.skew * np.where(estimates.skew * estimates.coef < 0, np.nan_to_num(shares), 1.0)
    )
