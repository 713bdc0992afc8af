"""Metrics of discrimination and calibration. They take arrays, so they can score any library's predictions.

`risk` has one score per row, higher for an earlier event. `survival` is rows by `times`. With competing risks, pass
`cause`, and that cause's cumulative incidence as `survival`. A metric with the argument `predicted` also takes a
binary outcome: pass its 0/1 values, the probability of a 1, and no time.
"""

from outlast.metrics.calibration_scores import calibration, calibration_curve, d_calibration
from outlast.metrics.calibration_spline import SmoothCalibration, smooth_calibration
from outlast.metrics.decision_curves import net_benefit
from outlast.metrics.horizons import auc, brier, integrated_brier, scaled_brier
from outlast.metrics.likelihood import log_likelihood
from outlast.metrics.ranking import Concordance, concordance, concordance_summary, time_dependent_concordance

__all__ = [
    "Concordance",
    "SmoothCalibration",
    "auc",
    "brier",
    "calibration",
    "calibration_curve",
    "concordance",
    "concordance_summary",
    "d_calibration",
    "integrated_brier",
    "log_likelihood",
    "net_benefit",
    "scaled_brier",
    "smooth_calibration",
    "time_dependent_concordance",
]
