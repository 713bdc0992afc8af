"""Plots for validating a model on new patients: smooth calibration, decision curves, and scores over time."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from outlast import metrics
from outlast.data.outcome import as_outcome
from outlast.data.step_function import check_times
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.metrics.decision_curves import check_thresholds
from outlast.metrics.single_horizon import HorizonRows
from outlast.numerics.arrays import Vector
from outlast.plots import style

_SHOWN_QUANTILES = (0.005, 0.995)  # of predicted risk. Beyond them, a calibration curve rests on a few rows
_HISTOGRAM_BINS = 60
_HISTOGRAM_HEIGHT = 0.09  # of the axes
_THRESHOLD_COUNT = 80
_MAX_THRESHOLD_QUANTILE = 0.975  # of predicted risk
_SCORE_LABELS = frozendict(
    uno_concordance="Uno's concordance", auc="AUC", scaled_brier="Scaled Brier score", brier="Brier score",
    ici="Integrated calibration index", e50="E50", e90="E90", calibration_slope="Calibration slope",
    observed_expected="Observed/expected",
)  # fmt: skip
_REFERENCE_VALUES = frozendict(uno_concordance=0.5, auc=0.5, calibration_slope=1.0, observed_expected=1.0)


def smooth_calibration(
    y: ArrayLike,
    predicted: ArrayLike,
    time: float | None = None,
    *,
    cause: str | int | None = None,
    knots: int = 3,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the smooth calibration curve with its 95% confidence band, above a histogram of the predicted risks.

    The curve covers the central 99% of the predictions.

    Parameters
    ----------
    y, predicted, time, cause, knots, sample_weight, groups
        As in `metrics.smooth_calibration`, for patients that the model was not fitted on.
    """
    indices, curve = metrics.smooth_calibration(
        y, predicted, time, cause=cause, knots=knots, sample_weight=sample_weight, groups=groups
    )
    rows = HorizonRows.from_arguments(y, predicted, time, cause, sample_weight)
    low, high = np.quantile(rows.risk, _SHOWN_QUANTILES, weights=rows.population, method="inverted_cdf")
    grid = np.linspace(low, high, 200)
    observed, lower, upper = (
        np.interp(grid, curve["predicted"], curve[name]) for name in ("observed", "ci_lower", "ci_upper")
    )
    extent = max(high, observed.max())
    limit = min(1.05 * np.clip(upper.max(), extent, 1.5 * extent), 1.0)
    ax = style.prepare_axes(ax, 4.6, 4.6)
    (diagonal,) = ax.plot([0, limit], [0, limit], color=style.GREY, linestyle="--", linewidth=1)
    if low < high:
        band = ax.fill_between(grid, lower, upper, color=style.COLOURS[0], alpha=0.22, linewidth=0)
        handle = (band, *ax.plot(grid, observed, color=style.COLOURS[0]))
    else:  # every row has the same prediction
        handle = (ax.vlines(low, lower[0], upper[0]), *ax.plot(low, observed[0], "o", color=style.COLOURS[0]))
    masses, edges = np.histogram(rows.risk, _HISTOGRAM_BINS, (0, limit), weights=rows.population)
    ax.stairs(_HISTOGRAM_HEIGHT * limit * masses / masses.max(), edges, fill=True, color=style.GREY, alpha=0.45)
    lines = (f"{name.upper()} {value:.3f}" for name, value in indices["value"].items())
    ax.text(0.04, 0.97, "\n".join(lines), transform=ax.transAxes, va="top", fontsize="small")
    style.add_legend(ax, [handle, diagonal], ["Smooth, 95% band", "Ideal"])
    x_label = f"Predicted {_describe_risk(y, time, cause)}"
    ax.set(xlim=(0, limit), ylim=(0, limit), xlabel=x_label, ylabel="Observed risk")
    style.set_percent_ticks(ax.xaxis, ax.yaxis)
    return ax


def decision_curve(
    y: ArrayLike,
    predicted: ArrayLike | Mapping[str, ArrayLike],
    time: float | None = None,
    *,
    thresholds: ArrayLike | None = None,
    cause: str | int | None = None,
    sample_weight: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot net benefit against the threshold of risk for treatment, beside treating everyone and treating nobody.

    Parameters
    ----------
    predicted
        One model's predictions, as in `metrics.net_benefit`, or several models' by name.
    thresholds
        By default, a grid up to the 97.5th percentile of predicted risk.
    y, time, cause, sample_weight
        As in `metrics.net_benefit`, for patients that the models were not fitted on.
    """
    models = predicted if isinstance(predicted, Mapping) else {"Model": predicted}
    if not models:
        raise InputError("predicted has no models; pass their predictions by name, as in {'Cox': survival}.")
    if thresholds_start_at_zero := thresholds is None:
        risks = (HorizonRows.from_arguments(y, values, time, cause, sample_weight).risk for values in models.values())
        thresholds = _choose_thresholds(np.concatenate(list(risks)))
    grid = np.unique(check_thresholds(thresholds))
    tables = [
        metrics.net_benefit(y, values, time, thresholds=grid, cause=cause, sample_weight=sample_weight)
        for values in models.values()
    ]
    ax = style.prepare_axes(ax, 5.4, 4.2)
    lines = [
        ax.plot(grid, table["net_benefit"], zorder=3, **style.get_line_style(index))[0]
        for index, table in enumerate(tables)
    ]
    lines += ax.plot(grid, tables[0]["treat_all"], color=style.GREY, linestyle="--", linewidth=1.2)
    lines.append(ax.axhline(0, color="black", linestyle=":", linewidth=1.2))
    style.add_legend(ax, lines, [*map(str, models), "Treat all", "Treat none"], columns=3 if len(models) == 1 else 4)
    top = 1.08 * np.nanmax([table[["net_benefit", "treat_all", "true_positive"]].to_numpy() for table in tables])
    top = top if top > 0 else 0.05
    ax.margins(x=0)
    ax.set(ylim=(-0.15 * top, top), xlabel=f"Threshold {_describe_risk(y, time, cause)}", ylabel="Net benefit")
    if thresholds_start_at_zero:
        ax.set_xlim(left=0)
    style.set_percent_ticks(ax.xaxis)
    return ax


def scores_over_time(
    scores: pd.DataFrame | Mapping[str, pd.DataFrame], metric: str = "scaled_brier", *, ax: Axes | None = None
) -> Axes:
    """Plot a metric against the horizon, with its confidence intervals.

    Parameters
    ----------
    scores
        The table of `evaluate` with several `times`, or several models' tables by name.
    metric
        A metric that has a row for each time, such as "scaled_brier", "uno_concordance", "auc" or "ici".
    """
    tables = scores if isinstance(scores, Mapping) else {"": scores}
    if metric not in _SCORE_LABELS:
        raise InputError(f"metric must be one of {format_list(_SCORE_LABELS, 20)}, not {metric!r}.")
    selections = [_select_metric(table, metric) for table in tables.values()]
    ax = style.prepare_axes(ax, 5.2, 3.6)
    ax.axhline(_REFERENCE_VALUES.get(metric, 0.0), color=style.GREY, linewidth=0.8)
    lines = []
    for index, rows in enumerate(selections):
        lines += ax.plot(rows.index, rows["value"], marker="o", markersize=4, **style.get_line_style(index))
        ax.fill_between(rows.index, rows["ci_lower"], rows["ci_upper"], color=lines[-1].get_color(), **style.BAND)
        if len(rows) == 1:
            ax.vlines(rows.index, rows["ci_lower"], rows["ci_upper"], color=lines[-1].get_color())
    if isinstance(scores, Mapping):
        style.add_legend(ax, lines, list(map(str, tables)))
    ax.set(xlabel="Horizon", ylabel=_SCORE_LABELS[metric])
    return ax


def _select_metric(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the rows named `metric`_TIME, indexed by time."""
    times = pd.to_numeric(table.index.astype(str).str.extract(f"^{metric}_([^_]+)$", expand=False), errors="coerce")
    if times.isna().all():
        raise InputError(f"scores has no row of {metric!r} at a time; pass the table of evaluate for a survival model.")
    return table.set_axis(times)[times.notna()].sort_index()


def _choose_thresholds(risk: Vector) -> Vector:
    highest = float(np.clip(np.quantile(risk, _MAX_THRESHOLD_QUANTILE), 1e-4, 0.95))
    return np.linspace(0, highest, _THRESHOLD_COUNT + 1).clip(highest / 1000)


def _describe_risk(y: ArrayLike, time: float | None, cause: str | int | None) -> str:
    if time is None:
        return "risk"
    of_cause = "" if cause is None else f" of {style.escape_label(style.format_cause(str(cause)), 20)}"
    time_name = style.escape_label(as_outcome(y, competing=True).source.time, 20)
    return f"risk{of_cause} by {time_name} = {check_times(time)[0]:g}"
