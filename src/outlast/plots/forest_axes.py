"""What forest plots share: the axis of effects, the intervals, and the columns of text beside them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from outlast.numerics.arrays import Matrix, Vector
from outlast.plots import style

COLUMN_GAP = 10.0  # points
_MAX_LOG_RATIO = np.log(1000.0)  # the widest that the axis gets
_MAX_TICKS = 7
_MIN_SIDE_SHARE = 0.12  # of the axis, on each side of no effect


@dataclass(frozen=True)
class EffectAxis:
    """The x axis. `low` and `high` are on the scale of the coefficients, and `ticks` on the scale that is shown."""

    is_ratio: bool
    low: float
    high: float
    ticks: Vector

    @classmethod
    def from_values(cls, values: np.ndarray, is_ratio: bool) -> Self:
        """Cover the finite `values`, and a tick on each side of no effect."""
        bound = _MAX_LOG_RATIO if is_ratio else np.inf
        finite = np.clip(values[np.isfinite(values)], -bound, bound)
        low, high = finite.min(initial=0.0), finite.max(initial=0.0)
        span = high - low or 1.0
        low, high = min(low, -_MIN_SIDE_SHARE * span), max(high, _MIN_SIDE_SHARE * span)
        for candidates in _list_tick_sets(low, high, is_ratio):
            positions = np.log(candidates) if is_ratio else candidates
            zero = int(np.abs(positions).argmin())
            if not 0 < zero < len(positions) - 1:
                continue
            limits = min(low, positions[zero - 1]), max(high, positions[zero + 1])
            is_shown = (positions >= limits[0]) & (positions <= limits[1])
            if is_shown.sum() <= _MAX_TICKS:
                break
        padding = 0.04 * (limits[1] - limits[0])
        return cls(is_ratio, limits[0] - padding, limits[1] + padding, candidates[is_shown])

    def convert(self, values: Vector | float) -> Vector:
        return np.asarray(np.exp(values) if self.is_ratio else values)

    def apply(self, ax: Axes, label: str) -> None:
        """Set the scale, the ticks and the `label`, and draw the line of no effect."""
        ax.set(xscale="log" if self.is_ratio else "linear", xlabel=label)
        ax.set_xticks(self.ticks, [f"{tick:zg}" for tick in self.ticks])
        ax.set_xlim(*self.convert(np.array([self.low, self.high])))
        ax.minorticks_off()
        ax.spines["left"].set_visible(False)
        ax.axvline(float(self.convert(0.0)), color=style.GREY, linewidth=0.8)

    def draw_intervals(self, ax: Axes, y: Vector, values: Matrix, colour: str, is_secondary: bool = False) -> Line2D:
        """`values` has the estimates, lower limits and upper limits. An arrow marks what is off the axis."""
        estimate, lower, upper = self.convert(np.clip(values, self.low, self.high))
        ax.hlines(y, lower, upper, color=colour, linewidth=1.0 if is_secondary else 1.4)
        is_inside = (values[0] > self.low) & (values[0] < self.high)
        size, fill = (3.5, "white") if is_secondary else (4.5, colour)
        (markers,) = ax.plot(estimate[is_inside], y[is_inside], "o", color=colour, markersize=size, mfc=fill)
        for arrow, edge, is_clipped in (("<", self.low, values <= self.low), (">", self.high, values >= self.high)):
            arrow_y = y[is_clipped.any(axis=0)]
            (arrows,) = ax.plot(np.full(len(arrow_y), self.convert(edge)), arrow_y, arrow, color=colour, markersize=4)
            arrows.set(clip_on=False, in_layout=False)
        return markers


def draw_text_column(ax: Axes, header: str, cells: Sequence[str], offset: float) -> float:
    """Draw `cells` in rows 0, 1, ..., and return the offset of the next column outwards.

    `offset` is in points from the right edge of the axes or, if it is negative, from the left edge.
    """
    width = measure_text(cells, header.splitlines())
    edge, centre = (1, offset + width / 2) if offset > 0 else (0, offset - width / 2)
    text: style.ArtistProperties = {"textcoords": "offset points", "fontsize": "small", "ha": "center"}
    ax.annotate(header, (edge, 1), (centre, 2), "axes fraction", va="bottom", weight="bold", **text)
    for row, cell in enumerate(cells):
        if cell:
            ax.annotate(cell, (edge, row), (centre, 0), ax.get_yaxis_transform(), va="center", **text)
    return offset + np.sign(offset) * (width + COLUMN_GAP)


def measure_text(lines: Sequence[str], bold_lines: Sequence[str] = ()) -> float:
    """Return the width in points of the longest line, at the size of a row's text."""
    with warnings.catch_warnings(action="ignore"):  # drawing warns of any missing glyph
        widths = [
            text_to_path.get_text_width_height_descent(line, FontProperties(size="small", weight=weight), False)[0]
            for group, weight in ((lines, "normal"), (bold_lines, "bold"))
            for line in set(group) - {""}
        ]
    return max(widths, default=0.0)


def _list_tick_sets(low: float, high: float, is_ratio: bool) -> list[Vector]:
    """Return sets of round values that include no effect and extend past both limits, from the densest."""
    if is_ratio and high - low > 1.0:
        decades = 10.0 ** np.arange(-4, 5)
        narrow = [np.array([0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5])] if high - low < 1.6 else []
        return [*narrow, *(np.outer(decades, multiples).ravel() for multiples in ([1, 2, 5], [1, 3], [1]))]
    start, stop = np.expm1([low, high]) if is_ratio else (low, high)
    tick_sets = []
    for count in (6, 4, 2):
        step = np.diff(MaxNLocator(count, steps=[1, 2, 5, 10]).tick_values(start, stop))[0]
        ticks = step * np.arange(np.floor(start / step) - 1, np.ceil(stop / step) + 2) + is_ratio
        tick_sets.append(ticks[ticks > 1e-9] if is_ratio else ticks)
    return tick_sets
