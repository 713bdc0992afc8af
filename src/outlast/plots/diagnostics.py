"""Diagnostic plots: calibration, proportional hazards and overfitting."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from outlast import metrics
from outlast.data.outcome import as_outcome
from outlast.data.step_function import check_times
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.models.cox.estimator import Cox
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Vector, are_integers
from outlast.plots import style
from outlast.plots.style import Z_95
from outlast.replica.theory import compute_inflation_curve

_MAX_KAPPA = 3.0  # the top of the overfitting plot


def calibration(
    y: ArrayLike,
    survival: ArrayLike,
    time: float,
    *,
    cause: str | int | None = None,
    bins: int | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot observed against predicted risk at `time`, with 95% confidence intervals.

    Parameters
    ----------
    y
        The outcome of patients that the model was not fitted on.
    survival
        Each row's predicted survival at `time` or, with `cause`, that cause's cumulative incidence.
    bins
        The number of bins. By default, 3 to 10 with about 20 events each.
    cause, sample_weight, groups
        As in `metrics.calibration_curve`.
    """
    outcome = as_outcome(y, competing=cause is not None)
    horizon = check_times(time)[0]
    is_case = (outcome if cause is None else outcome.for_cause(cause)).event & (outcome.time <= horizon)
    bins = bins or int(np.clip(is_case.sum() // 20, 3, 10))
    table = metrics.calibration_curve(
        outcome, survival, time, cause=cause, bins=bins, sample_weight=sample_weight, groups=groups
    ).dropna(subset="observed")
    ax = style.prepare_axes(ax, 4.6, 4.4)
    limit = min(1.08 * np.nanmax(table[["predicted", "observed", "ci_upper"]].to_numpy(), initial=0.01), 1.0)
    ax.plot([0, limit], [0, limit], color=style.GREY, linestyle="--", linewidth=1)
    ax.vlines(table["predicted"], table["ci_lower"], table["ci_upper"], color=style.COLOURS[0], linewidth=1)
    ax.plot(table["predicted"], table["observed"], "o", color=style.COLOURS[0], markersize=5, clip_on=False)
    x_label = f"Predicted risk by {style.escape_label(outcome.source.time, 20)} = {horizon:g}"
    ax.set(xlim=(0, limit), ylim=(0, limit), xlabel=x_label, ylabel="Observed risk")
    style.set_percent_ticks(ax.xaxis, ax.yaxis)
    return ax


def agreement(
    observed: ArrayLike,
    predicted: ArrayLike,
    name: str = "outcome",
    *,
    bins: int = 10,
    sample_weight: ArrayLike | None = None,
    robust: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean outcome, with its 95% confidence interval, in quantile bins of the prediction.

    Parameters
    ----------
    observed, predicted
        The outcome and its predicted mean. For a class, pass its 0/1 indicator and its probability.
    name
        The outcome's name, for the y axis.
    bins
        The maximum number of bins. Each has at least about 10 rows.
    robust
        Whether `sample_weight` holds sampling weights and not counts. By default, true unless all are integers.
    """
    y = columns.read_finite_numbers(observed, "observed")
    prediction = columns.read_finite_numbers(predicted, "predicted", len(y))
    weights = np.ones(len(y)) if sample_weight is None else columns.read_weights(sample_weight, len(y))
    y, prediction, weights = (values[weights > 0] for values in (y, prediction, weights))
    bin_count = max(min(bins, len(y) // 10), 1)
    edges = np.unique(np.quantile(prediction, np.arange(1, bin_count) / bin_count))
    bin_index = np.unique(np.searchsorted(edges, prediction), return_inverse=True)[1]
    size = total = np.bincount(bin_index, weights)
    x, mean, mean_square = (np.bincount(bin_index, weights * values) / total for values in (prediction, y, y**2))
    variance = np.bincount(bin_index, weights * (y - mean[bin_index]) ** 2) / total
    if not are_integers(weights) if robust is None else robust:
        # The size of a simple random sample with the same sandwich variance; Kish's where the outcome is constant.
        size = total**2 / np.bincount(bin_index, weights**2)
        sandwich = np.bincount(bin_index, (weights * (y - mean[bin_index])) ** 2) / total**2
        np.divide(variance, sandwich, out=size, where=variance > 1e-20 * mean_square)
    if np.isin(y, (0, 1)).all():  # Wilson's interval has positive width in a bin without events
        centre = (size * mean + Z_95**2 / 2) / (size + Z_95**2)
        margin = Z_95 * np.sqrt(size * mean * (1 - mean) + Z_95**2 / 4) / (size + Z_95**2)
    else:
        centre = mean
        margin = Z_95 * np.sqrt(variance / np.maximum(size - 1, 1))
    ax = style.prepare_axes(ax, 4.4, 4.0)
    limits = min(x.min(), (centre - margin).min()), max(x.max(), (centre + margin).max())
    ax.plot(limits, limits, color=style.GREY, linewidth=0.8)
    ax.vlines(x, centre - margin, centre + margin, color=style.COLOURS[0], linewidth=1.2)
    ax.plot(x, mean, "o", color=style.COLOURS[0], markersize=4.5)
    ax.set(xlabel="Predicted", ylabel=f"Observed {style.escape_label(name)}")
    return ax


def schoenfeld(
    model: Cox,
    X: TableLike,
    y: ArrayLike,
    term: str,
    *,
    points: bool = True,
    ax: Axes | None = None,
    **roles: ArrayLike,
) -> Axes:
    """Plot a coefficient over time, as a smooth of scaled Schoenfeld residuals with its 95% confidence band.

    Under proportional hazards the smooth is flat. The x axis is the rank of the event time.

    Parameters
    ----------
    model, X, y
        A fitted model and its training data.
    term
        A row of the model's summary.
    points
        Also plot the residuals.
    **roles
        `strata`, `sample_weight` and `offset`, as in `fit`.
    """
    table = pd.DataFrame(model.residuals(X, y, "scaled_schoenfeld", **roles)).sort_index()
    name = table.columns[columns.NameIndex(list(table.columns)).require(term, " among the coefficients")]
    times = table.index.to_numpy()
    residuals = table[name].to_numpy()
    if times[0] == times[-1]:
        raise InputError("Every event is at one time, so there is no change over time to show.")
    ranks = table.index.to_series().rank().to_numpy() / len(times)
    grid = np.linspace(ranks[0], ranks[-1], 80)
    smooth, se = _fit_cubic(ranks, residuals, grid)
    ax = style.prepare_axes(ax, 5.2, 3.6)
    if points:
        ax.plot(ranks, residuals, ".", color=style.GREY, markersize=3, alpha=0.5, rasterized=len(ranks) > 2000)
    ax.fill_between(grid, smooth - Z_95 * se, smooth + Z_95 * se, color=style.COLOURS[0], alpha=0.18, linewidth=0)
    lines = ax.plot(grid, smooth, color=style.COLOURS[0])
    lines.append(ax.axhline(residuals.mean(), color="black", linestyle="--", linewidth=1))
    ax.axhline(0, color=style.GREY, linewidth=0.6)
    style.add_legend(ax, lines, ["Over time", "Constant"])
    tick_times = np.unique([float(f"{time:.2g}") for time in np.quantile(times, [0.1, 0.3, 0.5, 0.7, 0.9])])
    tick_ranks = np.interp(tick_times, times, ranks)
    is_spaced = np.r_[True, np.diff(tick_ranks) > 0.1]
    ax.set_xticks(tick_ranks[is_spaced], [f"{time:g}" for time in tick_times[is_spaced]])
    ax.set_xlabel(style.escape_label(style.get_outcome_columns(model).time))
    ax.set_ylabel(f"Coefficient of\n{style.escape_label(name, 26)}")
    return ax


def overfitting(model: Regression, *, ax: Axes | None = None) -> Axes:
    """Plot replica theory's inflation factor kappa against p/N, at the model's signal and outcome, and mark the study.

    Parameters
    ----------
    model
        A fitted regression that replica theory covers.
    """
    estimate = model.overfitting_
    setting = get_inflation_setting(model)
    if setting is None:
        raise InputError(f"Replica theory gives no inflation of the coefficients for {type(model).__name__}.")
    zeta, kappa = compute_inflation_curve(estimate.signal if np.isfinite(estimate.signal) else 1.0, **setting)
    is_measured = estimate.method != "none" and model.penalty_ is None
    study_kappa = estimate.kappa if is_measured else np.interp(estimate.zeta, zeta, kappa, right=np.inf)
    ax = style.prepare_axes(ax, 5.2, 3.6)
    ax.axhline(1, color=style.GREY, linewidth=0.8)
    lines = ax.plot(zeta, kappa, color=style.COLOURS[0])
    if study_kappa <= _MAX_KAPPA:
        lines += ax.plot(estimate.zeta, study_kappa, "o", color=style.COLOURS[1], markersize=7, clip_on=False, zorder=3)
        label = "This study"
    else:
        lines.append(ax.axvline(estimate.zeta, color=style.COLOURS[1], linestyle="--"))
        label = "This study, off the scale"
    style.add_legend(ax, lines, ["Replica theory", label])
    if estimate.zeta > 4 * zeta[-1]:
        ax.set_xscale("symlog", linthresh=1.0)
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.set(xlim=(0, 1.15 * max(zeta[-1], estimate.zeta)), ylim=(0.9, _MAX_KAPPA + 0.05))
    ax.set(xlabel="Covariates per patient, p/N", ylabel="Uncorrected / true effect (\N{GREEK SMALL LETTER KAPPA})")
    return ax


def get_inflation_setting(model: Regression) -> dict[str, Any] | None:
    """Return the arguments of the inflation curve, or None if there is none. A linear model has no inflation."""
    return model.get_theory_setting() if isinstance(model, Regression) and model.get_ratio().name else None


def _fit_cubic(x: Vector, values: Vector, grid: Vector) -> tuple[Vector, Vector]:
    """Return a least-squares cubic on [0, 1] and its sandwich standard error at `grid`. Few `x` lower the degree."""
    degree = min(3, len(np.unique(x)) - 1)
    basis, grid_basis = (np.polynomial.legendre.legvander(2 * points - 1, degree) for points in (x, grid))
    pseudoinverse = np.linalg.pinv(basis)
    coef = pseudoinverse @ values
    covariance = (pseudoinverse * (values - basis @ coef) ** 2) @ pseudoinverse.T * len(x) / max(len(x) - degree - 1, 1)
    return grid_basis @ coef, np.sqrt(np.einsum("ij,jk,ik->i", grid_basis, covariance, grid_basis).clip(0))
