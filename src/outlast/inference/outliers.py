"""Outliers in the linear predictor, as a very skewed biomarker gives.

The likelihood tolerates them: such a row dominates its risk set or drops out of it. But they would dominate any sum of
squares, so the penalty, the measured signal and the calibration give them bounded influence.
"""

import numpy as np

from outlast.numerics.arrays import Mask, Vector

OUTLIER_DISTANCE = 5.0  # in robust standard deviations, and at least this on the predictor's own scale
MIN_TESTED_VARIANCE = 0.25  # of the predictor, below which its distribution does not matter
MAX_SKEWNESS = 0.5
MAX_EXCESS_KURTOSIS = 1.0


def clip_outliers(predictor: Vector, is_active: Mask | None = None) -> Vector:
    """Clip `predictor` to bounds that are set by the rows `is_active`, by default all."""
    centre, bound = _compute_robust_range(predictor, is_active)
    return np.clip(predictor, centre - bound, centre + bound)


def compute_outlier_weights(predictor: Vector, is_active: Mask | None = None) -> Vector | None:
    """Return weights that cap each row's squared deviation at the bound, or None if no row exceeds it."""
    centre, bound = _compute_robust_range(predictor, is_active)
    distance = np.abs(predictor - centre)
    return None if distance.max() <= bound else (bound / np.maximum(distance, bound)) ** 2


def is_far_from_normal(predictor: Vector, weight: Vector) -> bool:
    """Return whether a predictor is strong, and has more skewness or excess kurtosis than replica theory tolerates."""
    centred = predictor - np.average(predictor, weights=weight)
    variance, third, fourth = (float(np.average(centred**power, weights=weight)) for power in (2, 3, 4))
    if variance < MIN_TESTED_VARIANCE:
        return False
    se = (6 / np.count_nonzero(weight)) ** 0.5  # of a normal sample's skewness, and half that of its kurtosis
    is_skewed = abs(third) / variance**1.5 > MAX_SKEWNESS + 2 * se
    return bool(is_skewed or abs(fourth / variance**2 - 3) > MAX_EXCESS_KURTOSIS + 4 * se)


def _compute_robust_range(predictor: Vector, is_active: Mask | None) -> tuple[float, float]:
    """Return the median, and the distance from it at which outliers start."""
    values = np.sort(predictor if is_active is None else predictor[is_active])  # several times as fast as np.quantile
    positions, fractions = np.divmod(np.array([0.1, 0.5, 0.9]) * (len(values) - 1), 1)
    lower, upper = (values.take(positions.astype(np.intp) + offset, mode="clip") for offset in (0, 1))
    low, median, high = lower + fractions * (upper - lower)
    return float(median), OUTLIER_DISTANCE * max(float(high - low) / 2.563, 1.0)
