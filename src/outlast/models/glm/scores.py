"""How well predictions of classes or numbers agree with the outcomes."""

from typing import NamedTuple

import numpy as np

from outlast.data.outcome import Outcome
from outlast.families import Family, LinearFamily, OrdinalFamily
from outlast.metrics.calibration_scores import fit_calibration_slope
from outlast.metrics.ranking import concordance
from outlast.numerics.arrays import Mask, Matrix, Vector


class ScoredRows(NamedTuple):
    """The outcome `y`, the centred linear predictor `eta`, and the `predicted` mean or class probabilities.

    `offset` is the part of `eta` that is the offset.
    """

    y: Vector
    eta: Vector
    predicted: Matrix
    weights: Vector
    offset: Vector

    def select_rows(self, mask: Mask) -> ScoredRows:
        """Return the rows of `mask` that have any weight."""
        return ScoredRows(*(column[mask & (self.weights > 0)] for column in self))


def compute_class_scores(rows: ScoredRows, link: str) -> dict[str, float]:
    """The Brier score is the mean over the cuts between classes, which for two classes is the usual one."""
    y, eta, probabilities, weights, _ = rows
    is_below = y[:, None] <= np.arange(probabilities.shape[1] - 1)
    by_row = {
        "brier": np.mean((is_below - probabilities.cumsum(axis=1)[:, :-1]) ** 2, axis=1),
        "log_likelihood": np.log(np.maximum(probabilities[np.arange(len(y)), y], 1e-300)),
        "accuracy": probabilities.argmax(axis=1) == y,
    }
    means = {name: float(np.average(values, weights=weights)) for name, values in by_row.items()}
    if y.min() == y.max():
        return {"concordance": np.nan, **means, "calibration_slope": np.nan}
    family = OrdinalFamily(np.unique(y, return_inverse=True)[1], weights, link=link)
    c_index = concordance(Outcome(y.max() - y + 1.0, np.ones(len(y), dtype=bool)), eta, sample_weight=weights)
    return {"concordance": c_index, **means, "calibration_slope": compute_calibration_slope(family, eta)}


def compute_numeric_scores(rows: ScoredRows) -> dict[str, float]:
    y, eta, means, weights, _ = rows
    squared_error = float(np.average((y - means) ** 2, weights=weights))
    variance = float(np.average((y - np.average(y, weights=weights)) ** 2, weights=weights))
    if variance == 0:
        return {"r_squared": np.nan, "rmse": squared_error**0.5, "calibration_slope": np.nan}
    slope = compute_calibration_slope(LinearFamily(y / variance**0.5, weights), eta / variance**0.5)
    return {"r_squared": 1 - squared_error / variance, "rmse": squared_error**0.5, "calibration_slope": slope}


def compute_calibration_slope(family: Family, eta: Vector) -> float:
    minimum = fit_calibration_slope(family, eta)
    return np.nan if minimum is None or minimum.divergent_direction is not None else float(minimum.coef[0])
