"""Groups, confidence bands and the table of numbers at risk, for plots of nonparametric curves."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from outlast.data.outcome import Outcome
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.nonparametric.kaplan_meier import resolve_robust
from outlast.numerics.arrays import Mask, Vector
from outlast.plots import style

MAX_STEPS = 1000  # more are invisible, and enlarge the file


class Group(NamedTuple):
    level: str
    y: Outcome
    weights: Vector
    robust: bool
    rows: Mask


def split_groups(y: Outcome, groups: ArrayLike, sample_weight: ArrayLike, robust: bool | None) -> list[Group]:
    """Split the rows with positive weight by group. The default of `robust` is resolved once, from all rows."""
    weights = np.ones(len(y)) if sample_weight is None else columns.read_weights(sample_weight, len(y))
    robust = resolve_robust(robust, y, weights)
    name = columns.get_name(groups, "groups")
    codes, levels = np.zeros(len(y), np.intp), ["All"]
    if groups is not None:
        codes, levels = columns.encode_groups(groups, name, len(y))
    if len(levels) > style.MAX_CURVES:
        raise InputError(f"{name!r} has {len(levels):,} groups, and a plot can show {style.MAX_CURVES}; merge some.")
    masks = {level: (codes == code) & (weights > 0) for code, level in enumerate(levels)}
    return [Group(level, y[mask], weights[mask], robust, mask) for level, mask in masks.items() if mask.any()]


def downsample_times(times: Vector) -> Vector:
    """Return at most `MAX_STEPS` of the sorted `times`: half evenly spaced in rank, and half in time."""
    if len(times) <= MAX_STEPS:
        return times
    by_rank = np.linspace(0, len(times) - 1, MAX_STEPS // 2).astype(int)
    by_time = np.searchsorted(times, np.linspace(times[0], times[-1], MAX_STEPS // 2))
    return times[np.union1d(by_rank, by_time)]


def draw_step_band(ax: Axes, table: pd.DataFrame, estimate_column: str, colour: str) -> None:
    """Shade the confidence band of a summary table. Where the limits are NaN, the band has no width."""
    lower, upper = (table[name].fillna(table[estimate_column]) for name in ("ci_lower", "ci_upper"))
    ax.fill_between(table.index, lower, upper, step="post", color=colour, **style.BAND)


def set_time_axis(ax: Axes, y: Outcome, groups: list[Group]) -> None:
    """Set round ticks, and tabulate the numbers at risk in any `groups` under them."""
    start = 0.0 if y.entry is None else y.entry.min()
    end = max(y.time.max(), 1e-12)
    ticks = MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]).tick_values(start, end)
    ticks = [tick for tick in ticks if start - 0.05 * (end - start) <= tick <= end]
    ax.set_xticks(ticks)
    ax.set(xlim=(min([start, *ticks]), end + 0.02 * (end - start)))
    for index, group in enumerate(groups):
        counts = {tick: group.weights[_find_rows_at_risk(group.y, tick, start)].sum() for tick in ticks}
        _draw_table_row(ax, index + 1, group.level, counts, style.get_line_style(index)["color"])
    if groups:
        _draw_table_row(ax, 0, "At risk", {}, "black")


def _draw_table_row(ax: Axes, row: int, label: str, counts: dict[float, float], colour: str) -> None:
    """Draw a row of the at-risk table. Offsets are in points, so its size does not depend on the figure's."""
    y_offset = -44 - 13 * row
    text: style.ArtistProperties = {
        "textcoords": "offset points",
        "annotation_clip": False,
        "fontsize": "small",
        "va": "center",
    }
    heading: style.ArtistProperties = text | {"ha": "right", "color": colour, "weight": "normal" if row else "bold"}
    ax.annotate(style.escape_label(label, 22), (0, 0), (-26, y_offset), "axes fraction", **heading)
    for tick, count in counts.items():
        ax.annotate(f"{count:,.0f}", (tick, 0), (0, y_offset), ax.get_xaxis_transform(), ha="center", **text)


def _find_rows_at_risk(y: Outcome, time: float, start: float) -> Mask:
    """A row is at risk on (entry, time], so adjacent start-stop rows count once. At `start`, its entrants count."""
    has_entered = True if y.entry is None else (y.entry < time) | ((y.entry == time) & (time == start))
    return (y.time >= time) & has_entered
