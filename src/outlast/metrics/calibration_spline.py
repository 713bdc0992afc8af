"""The smooth calibration curve, and the indices that summarise its distance from the diagonal.

The outcome is regressed on a restricted cubic spline of the predicted risk r, with follow-up censored at the horizon:

    link(observed risk) = level + spline(link(r)) @ coef

The link is log(-log(1 - r)) for Cox's model or, with competing risks, Fine and Gray's. It is the logit for a binary
outcome. `level` is then the intercept, and otherwise the log cumulative baseline hazard at the horizon.
"""

from collections.abc import Hashable
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from outlast.data import step_function
from outlast.data.encoding.bases import expand_basis
from outlast.data.risk_sets import RiskSets
from outlast.errors import InputError, check_integer
from outlast.families import CoxFamily, CoxPoint, Family, InterceptPoint, LogisticFamily, links
from outlast.families.fine_gray import FineGrayFamily
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.metrics.calibration_scores import fit_calibration_slope
from outlast.metrics.single_horizon import HorizonRows
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

INDEX_NAMES = ("ici", "e50", "e90")
MIN_EVENTS = 5
_OUTER_KNOT_QUANTILES = frozendict({3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025})  # by the number of knots, as in rms
_MIN_RISK = 1e-10  # keeps the link finite at predictions of 0 and 1
_GRID_SIZE = 200
_DRAW_COUNT = 1000


class SmoothCalibration(NamedTuple):
    """The result of `smooth_calibration`.

    Attributes
    ----------
    indices : DataFrame
        The `value`, `se`, `ci_lower` and `ci_upper` of `ici`, `e50` and `e90`: the mean, the median and the 90th
        percentile over the patients of the absolute difference between the observed and the predicted risk.
    curve : DataFrame
        The `observed` risk with its pointwise `ci_lower` and `ci_upper`, on a grid of `predicted` risks.
    """

    indices: pd.DataFrame
    curve: pd.DataFrame


class _LevelEstimate(NamedTuple):
    """The level at known coefficients. It moves with them by -`sensitivity`, and with each row by its `influence`."""

    value: float
    variance: float
    sensitivity: Vector
    influence: Vector


def smooth_calibration(
    y: ArrayLike, predicted: ArrayLike, time: float | None = None, *, cause: Hashable = None, knots: int = 3,
    level: float = 0.95, sample_weight: ArrayLike = None, groups: ArrayLike = None,
) -> SmoothCalibration:  # fmt: skip
    """Return the smooth calibration curve with its band, the integrated calibration index (ICI), E50 and E90.

    Parameters
    ----------
    y : Outcome, structured array, or array-like of 0 and 1
        One row per subject.
    predicted : array-like of shape (n_rows,)
        Predicted survival probabilities at `time` or, with `cause`, that cause's cumulative incidence. For a binary
        outcome, the probability of a 1.
    time : float, optional
        The horizon. Leave it out for a binary outcome.
    cause : hashable, optional
        With competing risks, the cause of interest.
    knots : int
        The number of the spline's knots, from 3 to 7.
    level : float
        The confidence level.
    sample_weight : array-like of shape (n_rows,), optional
        Sampling weights.
    groups : array-like of shape (n_rows,), optional
        Clusters of dependent rows, such as one patient's, for which the confidence intervals are adjusted.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(600, 3)
    >>> model = ol.Cox().fit(study.X[:300], study.y[:300])
    >>> survival = model.predict_survival_function(study.X[300:], [0.5])
    >>> ol.metrics.smooth_calibration(study.y[300:], survival, 0.5).indices.index.tolist()
    ['ici', 'e50', 'e90']
    """
    rows = HorizonRows.from_arguments(y, predicted, time, cause, sample_weight)
    level = step_function.check_fraction(level, "level")
    is_used, link = rows.sets.weight > 0, "logit" if rows.is_binary else "cloglog"
    if (count := min(rows.is_case.sum(), np.sum(is_used & ~rows.is_case))) < MIN_EVENTS:
        horizon = "" if rows.is_binary else f" by time {rows.time:g}"
        raise InputError(
            f"A smooth calibration curve needs {MIN_EVENTS} rows with the event{horizon} and {MIN_EVENTS} without, and "
            f"one of those counts is {count}."
        )
    codes = None if groups is None else columns.read_group_codes(groups, "groups", len(is_used))
    scores = _apply_link(link, rows.risk)
    knot_values = _choose_knots(scores[is_used], check_integer("knots", knots, 3, 7))
    basis = _expand_spline(scores, knot_values)
    centre = np.average(basis, axis=0, weights=rows.sets.weight)
    estimate, covariance, df = _fit_curve(rows, basis - centre, cause, codes)
    critical_value = stdtrit(df, (1 + level) / 2)

    def build_design(risk: Vector) -> Matrix:
        return np.column_stack([np.ones(len(risk)), _expand_spline(_apply_link(link, risk), knot_values) - centre])

    grid = np.unique(np.linspace(rows.risk[is_used].min(), rows.risk[is_used].max(), _GRID_SIZE))
    design = build_design(grid)
    margin = critical_value * np.sqrt(np.maximum(np.sum(design @ covariance * design, axis=1), 0.0))
    observed, lower, upper = links.compute_cdf(link, design @ estimate + np.array([[0], [-1], [1]]) * margin)
    curve = pd.DataFrame({"predicted": grid, "observed": observed, "ci_lower": lower, "ci_upper": upper})

    errors = np.abs(links.compute_cdf(link, estimate[0] + (basis - centre) @ estimate[1:]) - rows.risk)
    values = np.r_[rows.population @ errors, _compute_quantiles(errors, rows.population, np.array([0.5, 0.9]))]
    typical_risks = _compute_quantiles(rows.risk, rows.population, (np.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE)
    design = build_design(typical_risks)
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal(estimate, covariance, _DRAW_COUNT, check_valid="ignore", method="eigh")
    drawn_curves = links.compute_cdf(link, draws @ design.T)
    se = _summarize_errors(drawn_curves - typical_risks).std(axis=1)
    # An index is a distance, so noise biases it upwards near zero. The distance between the estimated curve and the
    # true one bounds the error of the ICI, by the triangle inequality. A quantile has no such bound, so its margin is
    # at least the ICI's and Wald's.
    noise = np.quantile(_summarize_errors(drawn_curves - links.compute_cdf(link, design @ estimate)), level, axis=1)
    margin = critical_value * np.maximum(np.maximum(noise, noise[0]) / ndtri((1 + level) / 2), se)
    indices = {
        "value": values,
        "se": se,
        "ci_lower": (values - margin).clip(0),
        "ci_upper": (values + margin).clip(0, 1),
    }
    return SmoothCalibration(pd.DataFrame(indices, index=pd.Index(INDEX_NAMES, name="metric")), curve)


def _apply_link(link: str, risk: Vector) -> Vector:
    return links.compute_quantiles(link, np.clip(risk, _MIN_RISK, 1 - _MIN_RISK))


def _choose_knots(scores: Vector, count: int) -> Vector:
    """Return quantiles of `scores` or, where ties would make knots coincide, of their distinct values."""
    if len(distinct := np.unique(scores.round(9))) <= count:
        return distinct
    shares = np.linspace(_OUTER_KNOT_QUANTILES[count], 1 - _OUTER_KNOT_QUANTILES[count], count)
    knots = np.quantile(scores, shares)
    return knots if (np.diff(knots) > 1e-9).all() else np.quantile(distinct, shares)


def _expand_spline(scores: Vector, knots: Vector) -> Matrix:
    """Two knots give a straight line, and one gives no column."""
    return expand_basis("ns", scores, tuple(knots)) if len(knots) > 1 else np.zeros((len(scores), 0))


def _fit_curve(rows: HorizonRows, X: Matrix, cause: Hashable, groups: Index | None) -> tuple[Vector, Matrix, float]:
    """Return the level and the coefficients of the centred `X`, their covariance, and its degrees of freedom."""
    weight = rows.sets.weight / rows.sets.weight.max()
    if rows.is_binary:
        family: Family = LogisticFamily(rows.is_case, weight)
    elif cause is None:
        family = CoxFamily(RiskSets(rows.y.replace(event=rows.is_case), None, weight))
    else:
        family = cast(Family, FineGrayFamily(rows.y, rows.is_case, weight, efron=True))
    if is_constant := not X.shape[1]:
        X = np.zeros((len(X), 1))
    fit = fit_calibration_slope(family, X, ridge=float(is_constant))
    if fit is None or fit.divergent_direction is not None:
        raise InputError(
            "A smooth calibration curve has no finite estimate: the predictions separate the rows with the event from "
            "those without. Use calibration_curve, which bins them."
        )
    level = _estimate_level(family, X, fit.point)
    inverse = linalg.invert_cholesky(fit.cholesky_factor)
    jacobian = np.eye(1 + X.shape[1])
    jacobian[0, 1:] = -level.sensitivity
    covariance, df = np.pad(inverse, (1, 0)), np.inf
    covariance[0, 0] = level.variance
    group_count = 0 if groups is None else len(np.unique(groups[weight > 0]))
    if group_count > 1 or not np.isin(weight, (0, 1)).all():
        influence = np.column_stack([level.influence, family.compute_score_residuals(X, fit.point) @ inverse])
        if groups is not None and group_count > 1:
            df = group_count - 1
            influence = sum_by_group(influence, groups, int(groups.max()) + 1) * np.sqrt(group_count / df)
        covariance = influence.T @ influence
    size = 1 if is_constant else len(jacobian)
    return np.r_[level.value, fit.coef][:size], (jacobian @ covariance @ jacobian.T)[:size, :size], df


def _estimate_level(family: Family, X: Matrix, point: CoxPoint | InterceptPoint) -> _LevelEstimate:
    if isinstance(point, InterceptPoint):
        variance = 1 / point.curvature.sum()
        return _LevelEstimate(point.intercepts[0], variance, variance * point.curvature @ X, -variance * point.gradient)
    assert isinstance(family, CoxFamily)
    sets, hazard = family.sets, point.hazard.sum()
    step_variances, means = family.compute_hazard_sensitivity(X, point)
    step_per_event = point.hazard / sets.event_weight
    exposure = sets.sum_while_at_risk(point.hazard * step_per_event)
    if isinstance(family, FineGrayFamily):
        exposure[family.sets.competing_rows] += family.sets.sum_after_competing(point.hazard * step_per_event)
    influence = sets.weight * sets.event * step_per_event[sets.last - 1] - point.risk * exposure
    return _LevelEstimate(
        np.log(hazard), step_variances.sum() / hazard**2, point.hazard @ means / hazard, influence / hazard
    )


def _compute_quantiles(values: Vector, weights: Vector, shares: Vector) -> Vector:
    """Return R's default quantiles if the positive `weights` are equal, and else those of the weighted distribution."""
    values, weights = values[weights > 0], weights[weights > 0]
    if np.ptp(weights) <= 1e-12 * weights[0]:
        return np.quantile(values, shares)
    return np.quantile(values, shares, weights=weights, method="inverted_cdf")


def _summarize_errors(errors: Matrix) -> Matrix:
    """Return the ICI, E50 and E90 of each row of `errors`, as indices by rows."""
    sizes = np.abs(errors)
    return np.vstack([sizes.mean(axis=1), np.quantile(sizes, [0.5, 0.9], axis=1)])
