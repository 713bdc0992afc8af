"""A study plan as curves against the sample size."""

import numpy as np
from matplotlib.axes import Axes

from outlast.plots import style
from outlast.replica.planning import Plan

_GRID_SIZE = 24


def plan(planned: Plan, *, ax: Axes | None = None) -> Axes:
    """Plot power, concordance, and the uncorrected fit's calibration and bias, against the number of patients.

    Parameters
    ----------
    planned
        The result of `replica.plan`.
    """
    size = planned.patients
    sizes = [size, *planned.needed.values()]
    low = max(min(sizes) / 3, planned.study.min_patients)
    high = 3 * max(sizes)
    table = planned.table(sorted({size, *np.geomspace(low, high, _GRID_SIZE).round().astype(int).tolist()}))
    curves = {
        "Power, corrected test": table["power"],
        "Concordance, new patients": table["concordance"],
        "Uncorrected calibration slope": table["calibration"],
        "True / uncorrected effect": 1 / table["kappa"].replace(np.inf, np.nan),
    }
    ax = style.prepare_axes(ax, 6.4, 4.4)
    lines = {}
    for index, (label, values) in enumerate(curves.items()):
        if values.notna().any() and (planned.describes_predictions or index == 0):
            (lines[label],) = ax.plot(table.index, values, **style.get_line_style(index))
            ax.plot(size, values[size], "o", color=style.COLOURS[index], markersize=5, clip_on=False)
    for name, target in planned.targets.items():
        colour = style.COLOURS[0 if name == "power" else 2]
        ax.plot([low, planned.needed[name]], [target, target], color=colour, linestyle=":", linewidth=1)
    ax.axvline(size, color=style.GREY, linestyle="--", linewidth=0.9)
    ax.annotate(f" {size:,} patients", (size, 0.02), fontsize="small")
    ax.set(xscale="log", xlim=(low, high), ylim=(0, 1.02), xlabel="Patients")
    style.set_log_ticks(ax, (1, 2, 3, 5, 7) if high < 15 * low else (1, 2, 5) if high < 300 * low else (1,), ",.0f")
    ax.grid(axis="y", color="#e6e6e6", linewidth=0.6)
    style.add_legend(ax, list(lines.values()), list(lines))
    return ax
