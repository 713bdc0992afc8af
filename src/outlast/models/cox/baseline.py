"""The baseline hazard of a Cox model, corrected for overfitting."""

from dataclasses import replace

import numpy as np

from outlast.families.cox import CoxFamily, CoxPoint
from outlast.inference.baseline import Baseline
from outlast.inference.bias.inflation import NoisyPredictor
from outlast.numerics.arrays import Matrix, Vector

SELECTION_PRIOR_ROWS = 10  # pseudo-observations that shrink the selection effect in a small risk set towards zero
MAX_EM_STEPS = 200
_NORMAL_GRID = np.linspace(-6, 6, 61)


def estimate_true_baseline(family: CoxFamily, X: Matrix, predictor: NoisyPredictor) -> Baseline:
    """Estimate the true baseline from a noisy estimate of each row's true `predictor`.

    Breslow's estimator needs each row's true risk, for which EM substitutes its mean given `predictor` and the row's
    outcome. This keeps the predictor's empirical distribution, and tends to Breslow's estimator as the noise vanishes.
    """
    sets = family.sets
    mean, sd = predictor.compute_posterior()
    # Tabulate E exp(u) and E u, for the error u of `mean`, given 0 or 1 events and the row's log exposure.
    exposure_grid = np.linspace(-12 - 3 * sd - sd**2, 6 + 4 * sd, 300)
    log_density = -np.exp(exposure_grid[:, None] + sd * _NORMAL_GRID) - _NORMAL_GRID**2 / 2
    risk_powers = np.exp(sd * _NORMAL_GRID) ** np.arange(3)[:, None, None]
    density = np.exp(log_density - log_density.max(axis=1, keepdims=True)) * risk_powers
    totals = density.sum(axis=2)
    log_mean_risk, mean_error = np.diff(np.log(totals), axis=0), sd * (density @ _NORMAL_GRID / totals)[:2]

    def interpolate_table(table: Matrix, point: CoxPoint) -> Vector:
        log_exposure = np.log(np.maximum(point.curvature / family.weight, 1e-300)) - (point.eta - mean)
        return np.where(sets.event, *(np.interp(log_exposure, exposure_grid, row) for row in table[::-1]))

    point = family.evaluate(mean)
    for _ in range(MAX_EM_STEPS):
        previous, point = point, family.evaluate(mean + interpolate_table(log_mean_risk, point))
        if np.abs(point.hazard / previous.hazard - 1).mean() < 1e-3:
            break
    # Entry and censoring can select on u too. The unbiased `predictor` measures that selection in each risk set.
    residuals = predictor.exact + predictor.noisy - mean - interpolate_table(mean_error, point)
    residuals = family.centre_columns(residuals[:, None], family.weight)[:, 0]
    prior_weight = SELECTION_PRIOR_ROWS * family.weight.mean()
    shift = sets.sum_at_risk(family.weight * residuals) / (sets.sum_at_risk(family.weight) + prior_weight)
    baseline = Baseline.from_point(family, X, point)
    return replace(baseline, steps=baseline.steps * np.exp(-shift), variance=baseline.variance * np.exp(-2 * shift))
