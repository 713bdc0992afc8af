"""Kaplan-Meier, Aalen-Johansen, Turnbull and mean-count curves, by group."""

import numpy as np
from matplotlib.axes import Axes

from outlast.data.outcome import Outcome, as_competing_outcome, as_outcome, get_cause_number
from outlast.data.recurrent_events import read_recurrent_events
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.models.nonparametric import AalenJohansen, KaplanMeier, Turnbull
from outlast.models.nonparametric.mean_count import MeanCumulativeCount, build_count_table
from outlast.numerics.arrays import Vector
from outlast.plots import style
from outlast.plots.step_curves import MAX_STEPS, downsample_times, draw_step_band, set_time_axis, split_groups

_MAX_CENSORING_MARKS = 200


def kaplan_meier(
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    robust: bool | None = None,
    interval: bool = True,
    at_risk: bool = True,
    medians: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot a Kaplan-Meier curve for each group, with marks at censoring times.

    Parameters
    ----------
    y
        The outcome.
    groups
        Each row's group, with at most 28 levels.
    sample_weight, robust
        As in `KaplanMeier`.
    interval
        Shade the log-log 95% confidence band.
    at_risk
        Add a table of the numbers at risk.
    medians
        Mark each median that is reached with a dotted line.
    """
    outcome = as_outcome(y)
    subsets = split_groups(outcome, groups, sample_weight, robust)
    ax = style.prepare_axes(ax, height=4.2 + 0.2 * len(subsets) if at_risk else 4.2)
    start = 0.0 if outcome.entry is None else outcome.entry.min()
    censoring_times = [_find_censoring_times(group.y) for group in subsets]
    # Mark all groups or none, since a large group without marks would seem to have no censoring.
    has_marks = all(len(times) <= _MAX_CENSORING_MARKS for times in censoring_times)
    lines = []
    for index, (group, marks) in enumerate(zip(subsets, censoring_times, strict=True)):
        curve = KaplanMeier("log-log", robust=group.robust).fit(group.y, sample_weight=group.weights)
        line_style = style.get_line_style(index)
        colour = line_style["color"]
        times = np.r_[start, downsample_times(curve.model_.grid.times), group.y.time.max()]
        table = curve.summary(times)
        lines += ax.step(times, table["survival"], where="post", **line_style)
        if interval:
            draw_step_band(ax, table, "survival", colour)
        if has_marks:
            ax.plot(marks, curve.survival(marks), "|", color=colour, markersize=6)
        if medians and np.isfinite(median := curve.median_):
            ax.plot([start, median, median], [0.5, 0.5, 0.0], color=colour, linestyle=":", linewidth=0.9)
    if len(subsets) > 1:
        style.add_legend(ax, lines, [group.level for group in subsets])
    set_time_axis(ax, outcome, subsets if at_risk else [])
    return style.set_survival_labels(ax, outcome.source)


def incidence(
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    cause: str | int | None = None,
    sample_weight: ArrayLike | None = None,
    robust: bool | None = None,
    interval: bool = True,
    at_risk: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot Aalen-Johansen cumulative incidence. With `groups`, colour shows the group and line style the cause.

    Parameters
    ----------
    y
        An outcome with competing causes.
    cause
        The only cause to plot. By default, all.
    groups, sample_weight, robust, interval, at_risk
        As in `kaplan_meier`.
    """
    outcome = as_competing_outcome(y)
    causes = outcome.causes if cause is None else [outcome.causes[get_cause_number(outcome.causes, cause) - 1]]
    subsets = split_groups(outcome, groups, sample_weight, robust)
    if groups is not None and len(causes) > 1 and (len(subsets) > len(style.COLOURS) or len(causes) > 4):
        raise InputError("These are too many groups and causes for one plot; choose one with cause=.")
    ax = style.prepare_axes(ax)
    lines = []
    labels = []
    for group_index, group in enumerate(subsets):
        group_y = _drop_absent_causes(group.y)
        start = 0.0 if group_y.entry is None else group_y.entry.min()
        times = np.r_[start, downsample_times(np.unique(group_y.time[group_y.event])), group_y.time.max()]
        curve = AalenJohansen("log-log", robust=group.robust)
        if group_y.causes:
            curve.fit(group_y, sample_weight=group.weights)
        for cause_index, label in enumerate(causes):
            if groups is None:
                line_style = style.get_line_style(cause_index)
                labels.append(style.format_cause(label))
            else:
                line_style = style.get_line_style(group_index + cause_index * len(style.COLOURS))
                labels.append(f"{group.level}, {style.format_cause(label)}" if len(causes) > 1 else group.level)
            table = curve.incidence_summary(label, times) if label in group_y.causes else None
            lines += ax.step(times, 0 * times if table is None else table["incidence"], where="post", **line_style)
            if interval and table is not None:
                draw_step_band(ax, table, "incidence", line_style["color"])
    style.add_legend(ax, lines, labels)
    if at_risk:
        set_time_axis(ax, outcome, subsets)
    return style.set_incidence_labels(ax, outcome.source, None if cause is None else causes[0])


def turnbull(
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    robust: bool | None = None,
    interval: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot Turnbull's estimate for each group. A box marks an interval inside which the curve is not identified.

    Parameters
    ----------
    y
        An interval-censored outcome.
    groups, sample_weight, robust, interval
        As in `kaplan_meier`.
    """
    outcome = as_outcome(y, intervals=True)
    subsets = split_groups(outcome, groups, sample_weight, robust)
    ax = style.prepare_axes(ax)
    lines = []
    for index, group in enumerate(subsets):
        curve = Turnbull(robust=group.robust).fit(group.y, sample_weight=group.weights)
        line_style = style.get_line_style(index)
        colour = line_style["color"]
        intervals = curve.intervals_.assign(width=lambda table: table["upper"] - table["lower"])
        times = np.r_[0.0, intervals[["lower", "upper"]].to_numpy().ravel(), curve.last_time_]
        lines += ax.plot(times, np.repeat(np.r_[1.0, intervals["survival"]], 2), **line_style)
        boxes = intervals[intervals["width"] > curve.last_time_ / MAX_STEPS]
        geometry = (boxes[name] for name in ("lower", "mass", "width", "survival"))
        ax.bar(*geometry, align="edge", color=colour, alpha=0.3, linewidth=0)
        if interval:
            table = curve.summary(np.linspace(0, curve.last_time_, MAX_STEPS)).fillna(0.0)
            ax.fill_between(table.index, table["ci_lower"], table["ci_upper"], color=colour, **style.BAND)
    if len(subsets) > 1:
        style.add_legend(ax, lines, [group.level for group in subsets])
    ax.set_xlim(left=0)
    return style.set_survival_labels(ax, outcome.source)


def mean_count(
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    event: ArrayLike | None = None,
    terminal: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
    interval: bool = True,
    at_risk: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean cumulative count of recurrent events for each group.

    Parameters
    ----------
    y, event, terminal, sample_weight, cluster
        As in `MeanCumulativeCount.fit`.
    groups, at_risk
        As in `kaplan_meier`.
    interval
        Shade the pointwise 95% confidence band.
    """
    data = read_recurrent_events(y, event, terminal, sample_weight, cluster)
    subsets = split_groups(data.y, groups, data.weight, robust=True)
    ax = style.prepare_axes(ax, height=4.2 + 0.2 * len(subsets) if at_risk else 4.2)
    start = 0.0 if data.y.entry is None else data.y.entry.min()
    lines = []
    for index, group in enumerate(subsets):
        curve = MeanCumulativeCount()
        curve.model_ = build_count_table(data.select_rows(group.rows))
        line_style = style.get_line_style(index)
        table = curve.summary(np.r_[start, downsample_times(curve.model_.grid.times), curve.last_time_])
        lines += ax.step(table.index, table["mean_count"], where="post", **line_style)
        if interval:
            draw_step_band(ax, table, "mean_count", line_style["color"])
    if len(subsets) > 1:
        style.add_legend(ax, lines, [group.level for group in subsets])
    set_time_axis(ax, data.y, subsets if at_risk else [])
    time_name = data.y.source.time
    ax.set(xlabel="time" if time_name == "stop" else style.escape_label(time_name), ylabel="Mean events per subject")
    ax.set_ylim(bottom=0)
    return ax


def _drop_absent_causes(y: Outcome) -> Outcome:
    numbers, codes = np.unique(np.r_[0, np.asarray(y.cause)], return_inverse=True)
    causes = tuple(y.causes[number - 1] for number in numbers[1:])
    return y.replace(cause=codes[1:], source=y.source._replace(causes=causes))


def _find_censoring_times(y: Outcome) -> Vector:
    """Only the last start-stop row of a subject can end in censoring."""
    is_last = np.ones(len(y), dtype=bool)
    if y.subject is not None:
        order = np.lexsort((y.time, y.subject))
        is_last[order[:-1]] = np.diff(y.subject[order]) != 0
    return np.unique(y.time[is_last & ~y.event])
