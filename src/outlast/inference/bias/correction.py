"""The inflation of a stabilised fit, by replica theory or from refits, and the corrected estimates."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from outlast.inference.bias.inflation import Inflation
from outlast.inference.bias.subsampling import SubsamplingMeasurement
from outlast.inference.estimates import Estimates
from outlast.inference.skew import compute_loss_skew
from outlast.inference.stabilisation import StabilisedFit
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.replica.equations import OutcomeDistribution, Solution
from outlast.replica.order_parameters import OrderParameters, estimate_order_parameters, solve_signal

# Covariates per event at which the measured dispersion has a weight of one half. Far below it, that dispersion measures
# misspecification and not overfitting, and standard errors should be those of maximum likelihood.
HALF_WEIGHT_COVARIATES_PER_EVENT = 0.02
MAX_ZETA = 0.995
MAX_LOG_SIGNAL_SE = 0.4  # up to which an expansion in log(signal) holds


def estimate_fit_order_parameters(
    fit: StabilisedFit, row_shares: Vector | None = None
) -> tuple[OrderParameters, float]:
    """Return the order parameters of `fit`, and zeta, over the rows on which its loss depends.

    A row counts as its frequency weight, or as its entry in `row_shares`. Without a sandwich covariance, a subject's
    rows are summed.
    """
    design, objective, point = fit.design, fit.objective, fit.minimum.point
    rows = slice(None) if design.is_active is None else design.is_active
    gradient, curvature = objective.compute_row_gradient(point)[rows], objective.compute_row_curvature(point)[rows]
    counts = design.frequencies if row_shares is None else row_shares
    counts = None if counts is None else counts[rows]
    if design.groups is not None and not design.robust:
        subjects = design.groups[rows]
        sizes = np.bincount(subjects)
        if np.count_nonzero(sizes) > 2 * design.width:
            gradient, curvature = (np.bincount(subjects, values)[sizes > 0] for values in (gradient, curvature))
            counts = None if counts is None else np.bincount(subjects, counts)[sizes > 0] / sizes[sizes > 0]
    zeta = min(design.effective_width / (len(gradient) if counts is None else counts.sum()), MAX_ZETA)
    return estimate_order_parameters(fit.predictor_variance, gradient, curvature, zeta, counts), zeta


def _compute_within_stratum_shares(fit: StabilisedFit) -> Vector | None:
    """Return the share of each row that its stratum's baseline does not absorb, or None if no adjustment applies."""
    design = fit.design
    if design.frequencies is not None or design.groups is not None:
        return None
    absorbed = design.family.compute_centring_weights(fit.objective.compute_row_curvature(fit.minimum.point))
    return np.maximum(1 - absorbed, 0.05) if absorbed.sum() > 1.5 else None  # they sum to 1 in each stratum


def _compute_model_dispersion(fit: StabilisedFit, order: OrderParameters, zeta: float) -> tuple[float, float]:
    """Return the true covariance over the inverse Hessian, and the degrees of freedom of that ratio.

    The measured ratio also reflects any misspecification, so it is limited to what overfitting can explain.
    """
    covariates_per_event = fit.design.covariates_per_event
    weight = covariates_per_event / (covariates_per_event + HALF_WEIGHT_COVARIATES_PER_EVENT)
    dispersion = 1 + weight * (order.v2 / order.tau - 1)
    if not fit.predictor_penalty:
        max_dispersion = max(1 - max(covariates_per_event, 0.6 * order.leverage), 0.01) ** -2
        dispersion = float(np.clip(dispersion, 1.0, max_dispersion))
    return dispersion, max(fit.design.effective_width * (1 / zeta - 1), 1.0) / weight**2


def solve_replica_equations(
    fit: StabilisedFit, build_distribution: Callable[[float], OutcomeDistribution]
) -> tuple[Inflation, Solution]:
    """Return the inflation of `fit`, and the solution of the replica equations at the signal that explains it."""
    order, zeta = estimate_fit_order_parameters(fit)
    initial_kappa = order.approximate_kappa if fit.predictor_penalty < fit.design.max_predictor_penalty else 1.0
    solution, elasticity = solve_signal(
        build_distribution, order.w2, zeta, fit.predictor_penalty, initial_kappa=initial_kappa
    )
    dispersion, df = _compute_model_dispersion(fit, order, zeta)
    signal = float(np.sqrt(max(order.w2, 0.0)) / solution.kappa)
    return Inflation(solution.kappa, elasticity, dispersion, df, signal, float(np.sqrt(order.v2))), solution


def convert_subsampled(fit: StabilisedFit, measured: SubsamplingMeasurement) -> Inflation:
    """Return the inflation of `fit`, from refits that left the shrinkage by its penalty unchanged."""
    order, zeta = estimate_fit_order_parameters(fit)
    kappa = measured.kappa
    if (penalty := fit.objective.predictor_penalty) is not None:
        squared_norm = float(np.sum(linalg.matvec(fit.minimum.cholesky_factor.T, fit.coef) ** 2))
        kappa *= max(1 - linalg.dot(penalty * fit.fitted, fit.fitted) / max(squared_norm, 1e-300), 0.1)
    if fit.design.robust:
        dispersion, df = measured.dispersion, np.inf
        noise = order.tau * dispersion * measured.design_effect
    else:
        shares = _compute_within_stratum_shares(fit)
        within_strata = (order, zeta) if shares is None else estimate_fit_order_parameters(fit, shares)
        dispersion, df = _compute_model_dispersion(fit, *within_strata)
        noise = order.v2
    signal = float(np.sqrt(max(fit.predictor_variance - (1 - zeta) * noise, 0.0))) / kappa
    return Inflation(kappa, 1.0, dispersion, df, signal, float(np.sqrt(noise)))


def correct_estimates(fit: StabilisedFit, inflation: Inflation) -> Estimates:
    """Return the estimates of `fit` less its `inflation`.

    Kappa is estimated from the fit's own norm, so an error along the signal feeds back into it. With elasticity e, the
    penalty multiplies the variance of that error by e, and undoing the penalty by 1 / e^2. The variance that this adds,
    relative to the signal, is attributed to kappa.
    """
    covariance, df = fit.compute_raw_covariance()
    covariance = covariance * (inflation.dispersion / inflation.kappa**2)
    signal_variance = _compute_signal_variance(fit, covariance, inflation)
    return Estimates(
        coef=fit.coef / inflation.kappa,
        sampling_covariance=covariance,
        kappa_variance=max(1 / inflation.elasticity - 1, 0.0) * signal_variance,
        skew=compute_loss_skew(fit.design, fit.objective, fit.coef, fit.inverse_hessian) * inflation.kappa,
        df=np.minimum(df, inflation.df),
        is_infinite=np.zeros(len(df), dtype=bool),
    )


def _compute_signal_variance(fit: StabilisedFit, covariance: Matrix, inflation: Inflation) -> float:
    """Return the variance of the corrected predictor in its own direction, over the squared signal."""
    direction = linalg.rmatvec(fit.objective.X, fit.weight * fit.fitted) / fit.weight.sum()
    variance = float(direction @ linalg.matvec(covariance, direction)) / max(fit.predictor_variance, 1e-300)
    return variance / max(inflation.signal, 0.3) ** 2


def adjust_for_saturation(fit: StabilisedFit, inflation: Inflation) -> Inflation:
    """Adjust `inflation` for a classifier, whose norm saturates under separation about as S / sqrt(1 + (S / S_max)^2).

    Inverting that curve overstates the signal S on average, by 1.5 (1 - e) V, where e is the elasticity and V the
    variance of log(S). The curve is also flatter, and so the signal less certain, at its upper confidence limit.
    """
    elasticity = min(inflation.elasticity, 1.0)
    covariance = fit.compute_raw_covariance()[0] * (inflation.dispersion / inflation.kappa**2)
    variance = min(_compute_signal_variance(fit, covariance, inflation) / elasticity, MAX_LOG_SIGNAL_SE**2)
    factor = 1 + 1.5 * (1 - elasticity) * variance
    elasticity /= 1 + 2 * (1 - elasticity) * variance**0.5
    return replace(inflation, kappa=inflation.kappa * factor, signal=inflation.signal / factor, elasticity=elasticity)
