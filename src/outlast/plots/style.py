"""Colours, axes, legends and labels that the plots share."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter
from sklearn.base import BaseEstimator
lazy from matplotlib import pyplot

from outlast.data.outcome import OutcomeColumns

type ArtistProperties = dict[str, Any]
"""Keyword arguments of a Matplotlib drawing method."""

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe-Ito, colour-blind safe
_RISK_COLOURS = ("#56B4E9", "#8856A7", "#7F0000")  # darker with risk, so ordered in any colour vision
GREY = "#8a8a8a"
BAND: ArtistProperties = {"alpha": 0.15, "linewidth": 0}
Z_95 = 1.959963984540054  # the 0.975 quantile of the standard normal distribution
_DESCRIBED_CODE = re.compile(r" \[[^][]*//[^][]*\]")
_LINE_STYLES = ("-", "--", ":", "-.")
MAX_CURVES = len(COLOURS) * len(_LINE_STYLES)


def prepare_axes(ax: Axes | None, width: float = 6.4, height: float = 4.2) -> Axes:
    """Return `ax`, or the axes of a new figure of this size in inches, without top and right spines."""
    if ax is None:
        ax = pyplot.figure(figsize=(width, height), layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_line_style(index: int) -> ArtistProperties:
    """Return the properties of curve `index`. Colours cycle first, and then line styles."""
    cycle, colour_index = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour_index], "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


def list_risk_colours(count: int) -> list[str]:
    """Return `count` colours, from low to high risk."""
    colour_map = LinearSegmentedColormap.from_list("risk", _RISK_COLOURS)
    return [to_hex(colour_map(position)) for position in np.linspace(0, 1, count)]


def set_log_ticks(ax: Axes, multiples: Sequence[float], format_spec: str = "g") -> None:
    """Put ticks at `multiples` of each power of ten on a logarithmic x axis, labelled without exponents."""
    ax.xaxis.set_major_locator(LogLocator(subs=multiples, numticks=12))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format(value, format_spec)))


def set_percent_ticks(*axes: Axis) -> None:
    """Put a few ticks on each axis of probabilities, whose limits are already set, and label them as percentages."""
    for axis in axes:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(PercentFormatter(1.0, decimals=0 if axis.get_view_interval()[1] > 0.05 else None))


def set_row_labels(ax: Axes, labels: Iterable[str]) -> None:
    """Label rows 0, 1, ... from the top down."""
    labels = list(labels)
    ax.set_yticks(range(len(labels)), labels, fontsize="small")
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def escape_label(text: object, max_length: int = 40) -> str:
    """Return `text` on one line, with its middle elided beyond `max_length`, and with mathtext disabled."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())
    if len(line) > max_length:  # of "DESCRIPTION [CODE]", the description is the part to keep
        line = _DESCRIBED_CODE.sub("", line)
    if len(line) > max_length:
        line = f"{line[: max_length // 2]}\N{HORIZONTAL ELLIPSIS}{line[1 - max_length // 2 :]}"
    return line.replace("$", r"\$")


def add_legend(
    ax: Axes, handles: Sequence[Artist | tuple[Artist, ...]], labels: Sequence[str], columns: int = 3
) -> None:
    """Add a legend above the axes, where it covers no data."""
    labels = [f" {escape_label(label, 30)}" for label in labels]  # Matplotlib hides a label that starts with "_"
    if max(map(len, labels)) > 18:
        columns = min(columns, 2)
    ax.legend(
        handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, borderaxespad=0.2,
        handletextpad=0.3, columnspacing=1.2, fontsize="small",
    )  # fmt: skip


def format_cause(cause: str) -> str:
    return f"cause {cause}" if cause.isdecimal() else cause


def format_time_label(unit: str) -> str:
    return f"Time ({unit})"


def get_outcome_columns(model: BaseEstimator) -> OutcomeColumns:
    """Return the names for a model's axes. For a model fitted on a cohort, that of time has the cohort's unit."""
    if (specification := getattr(model, "recipe_", None)) is None:
        return model.outcome_columns_
    return model.outcome_columns_._replace(time=format_time_label(specification.settings["time_unit"]))


def set_survival_labels(ax: Axes, columns: OutcomeColumns) -> Axes:
    # In an interval outcome, `columns.time` names an end of the interval.
    ax.set(ylim=(0, 1.02), xlabel="time" if columns.interval else escape_label(columns.time), ylabel="Survival")
    ax.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    return ax


def set_incidence_labels(ax: Axes, columns: OutcomeColumns, cause: str | None = None) -> Axes:
    y_max = min(1.02, 1.08 * max(ax.dataLim.y1, 0.05))
    ax.margins(x=0)
    suffix = "" if cause is None else f" of {escape_label(format_cause(cause), 24)}"
    set_survival_labels(ax, columns).set(ylim=(0, y_max), ylabel=f"Cumulative incidence{suffix}")
    ax.locator_params(axis="y", steps=[1, 2, 5, 10], nbins=5)
    return ax
