"""The plot of a hazard ratio over time."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.models.cox.estimator import Cox
from outlast.plots import style
from outlast.plots.partial_effects import draw_rug, set_ratio_axis


def time_effect(
    model: Cox,
    effect: str | Mapping[str, float],
    times: ArrayLike = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot a hazard ratio over time, with its pointwise confidence band. Marks show quantiles of the event times.

    Parameters
    ----------
    model
        A fitted `Cox`, usually with `time_splines`.
    effect, times, level
        As in `Cox.estimate_time_effect`.
    """
    if not isinstance(model, Cox):
        raise InputError(f"time_effect needs a Cox model, not {type(model).__name__}.")
    table = model.estimate_time_effect(effect, times, level=level).sort_index()
    if len(table) < 2:
        raise InputError("A curve needs at least two times; leave out times for the default grid.")
    x, (estimate, lower, upper) = table.index.to_numpy(), table.to_numpy().T
    ax = style.prepare_axes(ax)
    ax.axhline(1.0, color=style.GREY, linewidth=0.8)
    ax.fill_between(x, lower, upper, color=style.COLOURS[0], **style.BAND)
    ax.plot(x, estimate, color=style.COLOURS[0])
    draw_rug(ax, model.model_.parameters.grids[0].times, x)
    set_ratio_axis(ax, np.append(estimate, 1.0), np.append(lower, upper))
    name = effect if isinstance(effect, str) else ", ".join(f"{key} {weight:+g}" for key, weight in effect.items())
    interval = f" ({100 * level:g}% CI)" if np.isfinite(lower).any() else ""
    time_name = style.get_outcome_columns(model).time
    ax.set(xlabel=style.escape_label(time_name), ylabel=f"Hazard ratio{interval}", title=style.escape_label(name))
    return ax
