"""The probability of each state of a multi-state outcome over time: observed, or predicted by a model."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator

from outlast.data.outcome import OutcomeColumns
from outlast.data.outcome_parsing import format_labels
from outlast.data.state_parsing import get_state_code
from outlast.data.step_function import check_times
from outlast.data.transitions import as_multistate_outcome
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.nonparametric import AalenJohansen
from outlast.numerics.arrays import Matrix, Vector
from outlast.plots import style
from outlast.plots.step_curves import downsample_times, draw_step_band, set_time_axis, split_groups

_HATCHES = ("", "//", "..", "xx")  # for the states after each cycle of colours


def state_probabilities(
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    states: ArrayLike | None = None,
    stacked: bool = False,
    sample_weight: ArrayLike | None = None,
    interval: bool = True,
    at_risk: bool = False,
    ax: Axes | None = None,
    **options: object,
) -> Axes:
    """Plot Aalen-Johansen state probabilities. With `groups`, colour shows the group and line style the state.

    Parameters
    ----------
    y
        A multi-state outcome, or one with competing causes.
    states
        The states to plot, in order. By default, all.
    stacked
        Fill an area for each state, each on top of the one before, without groups or confidence bands.
    groups, sample_weight, interval, at_risk
        As in `kaplan_meier`. The subjects at risk are those under observation, in any state.
    **options
        `start_time`, `start_state`, `landmark` and `robust` of `AalenJohansen`.
    """
    outcome = as_multistate_outcome(y)
    labels = _select_states(outcome.states, states)
    subsets = split_groups(outcome, groups, sample_weight, robust=True)
    if groups is not None and stacked:
        raise InputError("A stacked plot shows one group; pass y[rows] and an ax= for each.")
    if groups is not None and len(labels) > 1 and (len(subsets) > len(style.COLOURS) or len(labels) > 4):
        raise InputError("These are too many groups and states for one plot; choose some with states=.")
    if at_risk and options.get("landmark"):
        raise InputError("at_risk counts all subjects, so it cannot be combined with landmark=True.")
    curves = [AalenJohansen("log-log").set_params(**options).fit(g.y, sample_weight=g.weights) for g in subsets]
    ax = style.prepare_axes(ax, height=4.2 + 0.2 * len(subsets) if at_risk else 4.2)
    lines, legend_labels = [], []
    for group_index, (group, curve) in enumerate(zip(subsets, curves, strict=True)):
        times = np.r_[curve.start_time_, downsample_times(curve.model_.curves.grid.times), curve.last_time_]
        if stacked:
            _draw_stack(ax, times, curve.predict_state_probabilities(times)[labels].to_numpy(), labels)
            continue
        summary = curve.state_summary(times)
        for state_index, label in enumerate(labels):
            index = state_index if groups is None else group_index + state_index * len(style.COLOURS)
            table, line_style = summary.xs(label), style.get_line_style(index)
            lines += ax.step(times, table["probability"], where="post", **line_style)
            if interval:
                draw_step_band(ax, table, "probability", line_style["color"])
            parts = [group.level] if groups is not None else []
            legend_labels.append(", ".join(parts if parts and len(labels) == 1 else [*parts, label]))
    if lines:
        style.add_legend(ax, lines, legend_labels)
    if at_risk:
        set_time_axis(ax, outcome, subsets)
    return _set_labels(ax, outcome.source, labels)


def predicted_states(
    model: BaseEstimator,
    X: TableLike,
    times: ArrayLike | None = None,
    *,
    start_time: float | None = None,
    states: ArrayLike | None = None,
    stacked: bool = False,
    ax: Axes | None = None,
    **options: ArrayLike,
) -> Axes:
    """Plot the predicted probability of each state, averaged over the rows of `X`.

    Parameters
    ----------
    model
        A fitted `MultiStateCox`.
    times
        By default, from the start to the end of follow-up.
    states, stacked
        As in `state_probabilities`.
    start_time, **options
        As in the model's `predict_state_probabilities`.
    """
    if isinstance(model, AalenJohansen) or not hasattr(model, "predict_state_probabilities"):
        raise InputError("predicted_states needs a fitted MultiStateCox; without covariates, use state_probabilities.")
    labels = _select_states(model.states_, states)
    grid = np.linspace(start_time or 0, model.last_time_, 400) if times is None else np.sort(check_times(times))
    means = model.predict_state_probabilities(X, grid, start_time, **options).mean(axis=0)
    means = means[:, [model.states_.index(label) for label in labels]]
    ax = style.prepare_axes(ax)
    if stacked:
        _draw_stack(ax, grid, means, labels)
    else:
        lines = [ax.step(grid, mean, where="post", **style.get_line_style(k))[0] for k, mean in enumerate(means.T)]
        style.add_legend(ax, lines, labels)
    return _set_labels(ax, style.get_outcome_columns(model), labels)


def _select_states(all_states: Sequence[str], states: ArrayLike | None) -> list[str]:
    labels = [all_states[get_state_code(all_states, label, "states")] for label in format_labels(states)]
    labels = labels or list(all_states)
    if len(labels) > style.MAX_CURVES:
        raise InputError(f"A plot can show {style.MAX_CURVES} states, not {len(labels)}; choose some with states=.")
    return labels


def _draw_stack(ax: Axes, times: Vector, probabilities: Matrix, labels: list[str]) -> None:
    colours = [style.get_line_style(index)["color"] for index in range(len(labels))]
    hatches = [_HATCHES[index // len(style.COLOURS)] for index in range(len(labels))]
    areas = ax.stackplot(times, probabilities.T, colors=colours, hatch=hatches, step="post", alpha=0.8, linewidth=0)
    style.add_legend(ax, areas, labels)


def _set_labels(ax: Axes, columns: OutcomeColumns, labels: list[str]) -> Axes:
    """Label the axes. A column of stop times is named for its role, and not for the unit of time."""
    style.set_incidence_labels(ax, columns._replace(time="time") if columns.time == "stop" else columns)
    ax.set_ylabel(f"Probability of {style.escape_label(labels[0], 24)}" if len(labels) == 1 else "State probability")
    return ax
