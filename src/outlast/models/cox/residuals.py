"""Residuals, as R's `residuals.coxph` gives them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import xlogy

from outlast.errors import check_option
from outlast.families import CoxFamily, CoxPoint
from outlast.families.time_spline_cox import TimeSplineFamily
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

RESIDUAL_TYPES = ("martingale", "deviance", "score", "schoenfeld", "scaled_schoenfeld")


def compute_residuals(
    residual_type: str, likelihood: CoxLikelihood, coef: Vector, names: Sequence[str], table_rows: Index
) -> Matrix | pd.DataFrame:
    """Return residuals by row of the sample or, for Schoenfeld's, by event. `table_rows` orders tied events."""
    check_option("kind", residual_type, RESIDUAL_TYPES)
    family, X, sample = likelihood.family, likelihood.X, likelihood.sample
    point = family.evaluate(linalg.matvec(X, coef))
    if residual_type in ("schoenfeld", "scaled_schoenfeld"):
        times, residuals = _compute_schoenfeld(family, X, point, table_rows[sample.episode_rows])
        if residual_type == "scaled_schoenfeld":
            information = family.compute_information(X, point)  # singular if the likelihood has no maximum
            scale = np.sqrt(np.maximum(information.diagonal(), 1e-300))
            inverse = np.linalg.pinv(information / scale / scale[:, None])
            residuals = coef + len(residuals) * (residuals / scale) @ inverse / scale
        return pd.DataFrame(residuals, index=pd.Index(times, name="time"), columns=list(names))
    if residual_type == "score":
        residuals = np.asarray(family.compute_score_residuals(X, point))
    else:  # under a spline in time, the gradient has an entry for each knot
        residuals = -point.gradient.reshape(len(family.weight), -1).sum(axis=1)
    if sample.weights is not None:
        residuals = (residuals.T / family.weight).T
    if sample.episodes is not None:
        residuals = sum_by_group(residuals, sample.episodes.rows, len(sample.y))
    if residual_type != "deviance":
        return residuals
    event = sample.outcome.event
    return np.sign(residuals) * np.sqrt(np.maximum(-2 * (residuals + xlogy(event, event - residuals)), 0))


def _compute_schoenfeld(family: CoxFamily, X: Matrix, point: CoxPoint, table_rows: Index) -> tuple[Vector, Matrix]:
    """Return the time and the residuals of each event, in order of stratum and time."""
    sets = family.sets
    events = np.flatnonzero(sets.event)
    events = events[np.lexsort((table_rows[events], sets.last[events]))]
    set_indices = sets.last[events] - 1
    observed = family.build_event_rows(X, events) if isinstance(family, TimeSplineFamily) else X[events]
    return sets.times[set_indices], np.asarray(observed) - family.compute_risk_set_means(X, point)[set_indices]
