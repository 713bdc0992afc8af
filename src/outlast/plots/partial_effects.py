"""The plot of one covariate's effect, as a curve with its confidence band."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing.columns import format_label
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Vector
from outlast.plots import style

_MAX_RUG_MARKS = 200
_MAX_BAND_FACTOR = 5.0  # by which the axis of ratios extends beyond the curve, to show its band


def partial_effect(
    model: Regression,
    X: TableLike,
    covariate: str,
    values: ArrayLike = None,
    reference: object = None,
    *,
    level: float = 0.95,
    part: str | int | None = None,
    time: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a covariate's ratio against a reference value, with its pointwise confidence band.

    A category or a binary covariate has a point and an interval for each level. Below a curve, marks show quantiles.

    Parameters
    ----------
    model
        A fitted regression.
    X, covariate, values, reference, level, part, time
        As in `estimate_partial_effect`.
    """
    if not isinstance(model, Regression):
        raise InputError(f"{type(model).__name__} has no coefficients, so it has no partial effect to draw.")
    table = model.estimate_partial_effect(X, covariate, values, reference, level=level, part=part, time=time)
    name, reference, part_index = str(table.index.name), table.attrs["reference"], model.get_part_index(part)
    is_ratio, colour = model.get_ratio(part_index).name is not None, style.COLOURS[0]
    is_category = isinstance(reference, str)
    table = table if is_category else table.sort_index()
    estimate, lower, upper = table.to_numpy().T
    null_value = float(is_ratio)

    ax = style.prepare_axes(ax)
    ax.axhline(null_value, color=style.GREY, linewidth=0.8)
    if is_category or len(table) <= 2:
        x = np.arange(len(table))
        ax.vlines(x, lower, upper, color=colour, linewidth=1.4)
        ax.plot(x, estimate, "o", color=colour, markersize=4.5)
        labels = [style.escape_label(format_label(label), 20) for label in table.index]
        ax.set_xticks(x, labels, rotation=90 * (len(x) > 6))
        ax.set_xlim(-0.5, len(x) - 0.5)
    else:
        x = table.index.to_numpy()
        ax.fill_between(x, lower, upper, color=colour, **style.BAND)
        ax.plot(x, estimate, color=colour)
        ax.plot(np.asarray(reference), null_value, "o", color=colour, markersize=4.5, mfc="white")
        draw_rug(ax, model.read_values(X, allow_sparse=True)[:, model.columns_used_.index(name)], x)
    if is_ratio:
        set_ratio_axis(ax, np.append(estimate, 1.0), np.append(lower, upper))
    label = model.describe_ratio(part_index).capitalize() if is_ratio else "Difference"
    against = style.escape_label(reference if is_category else f"{reference:g}", 20)
    interval = f" ({100 * level:g}% CI)" if np.isfinite(lower[estimate != null_value]).any() else ""
    ax.set(xlabel=style.escape_label(name), ylabel=f"{label} vs {against}{interval}")
    return ax


def draw_rug(ax: Axes, observed: Vector, x: Vector) -> None:
    """Mark quantiles of the `observed` values that lie under a curve at the sorted points `x`."""
    if len(observed := observed[(observed >= x[0]) & (observed <= x[-1])]):
        marks = np.quantile(observed, np.linspace(0, 1, min(len(observed), _MAX_RUG_MARKS)))
        ax.vlines(marks, 0, 0.025, color=style.GREY, linewidth=0.5, transform=ax.get_xaxis_transform())
    ax.margins(x=0.01)


def set_ratio_axis(ax: Axes, estimates: Vector, limits: Vector) -> None:
    """Make the y axis logarithmic, over `estimates` and as much of `limits` as leaves them legible."""
    estimates = np.clip(estimates[np.isfinite(estimates)], 1e-6, 1e6)
    low = max(np.fmin.reduce(np.append(limits, estimates)), estimates.min() / _MAX_BAND_FACTOR)
    high = min(np.fmax.reduce(np.append(limits, estimates)), estimates.max() * _MAX_BAND_FACTOR)
    span = np.log(high / low)
    padding = np.exp(0.06 * span + 1e-3)
    ax.set(yscale="log", ylim=(low / padding, high * padding))
    if span < 1.6:
        ticks = np.asarray(MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]).tick_values(*ax.get_ylim()))
        ticks = ticks[(ticks >= low / padding) & (ticks <= high * padding)]
        lowest_tenth = np.ceil(10 * low / padding) / 10  # equal steps leave the lower end of a log axis without ticks
        has_gap = np.log(ticks[0] / lowest_tenth) > span / 8
        ax.set_yticks(np.append(lowest_tenth, ticks) if has_gap else ticks)
    else:
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 6 else (1,), numticks=12))
    ax.yaxis.set_minor_locator(NullLocator())
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
