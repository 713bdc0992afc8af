"""The forest plot of a treatment's effect in subgroups."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from outlast.errors import InputError
from outlast.io.formatting import get_ratio_column
from outlast.io.journal_numbers import format_estimate, format_interval_label, format_journal_p
from outlast.io.parsing import columns
from outlast.plots import style
from outlast.plots.forest_axes import COLUMN_GAP, EffectAxis, draw_text_column, measure_text

type _Row = tuple[str, Mapping[Hashable, Any]]

_INDENT = "\N{EM SPACE}"  # SVG would collapse ordinary spaces


def subgroup_forest(table: pd.DataFrame, arm: object = None, *, ax: Axes | None = None) -> Axes:
    """Plot a treatment's effect in each subgroup, with the counts by arm and the tests of interaction.

    A dashed line marks the effect in all patients.

    Parameters
    ----------
    table
        The result of `estimate_subgroup_effects`.
    arm
        The arm to compare with the reference, if there are more than two.
    """
    if not (isinstance(table, pd.DataFrame) and "reference" in table.attrs and "p_interaction" in table):
        raise InputError("subgroup_forest takes the table that estimate_subgroup_effects returns.")
    arms = list(table["arm"].unique())
    index = columns.NameIndex(arms).find(columns.format_label(arms[0] if arm is None and len(arms) == 1 else arm))
    if index is None:
        raise InputError(f"arm must be one of {', '.join(map(repr, arms))}, not {arm!r}.")
    ratio = get_ratio_column(table)
    estimate_column = ratio or "coef"
    labels, rows = zip(*_iterate_rows(table[table["arm"] == arms[index]]), strict=True)
    shown = np.array([[row.get(name, np.nan) for row in rows] for name in (estimate_column, "ci_lower", "ci_upper")])
    with np.errstate(divide="ignore"):
        values = np.log(shown) if ratio else shown

    ax = style.prepare_axes(ax, 8.4, compute_subgroup_height(table))
    axis = EffectAxis.from_values(values, bool(ratio))
    titles = [table.attrs["titles"][name] for name in (arms[index], table.attrs["reference"])]
    arm_name, reference = (style.escape_label(title, 18) for title in titles)
    effect_label = table.attrs["labels"][estimate_column]
    axis.apply(ax, f"{effect_label}, {' vs '.join(style.escape_label(title, 26) for title in titles)}")
    if table.index[0][1] == "" and np.isfinite(shown[0, 0]):
        ax.axvline(shown[0, 0], color=style.COLOURS[0], linestyle="--", linewidth=0.7)
    axis.draw_intervals(ax, np.arange(len(rows), dtype=float), values, style.COLOURS[0])

    cells = [
        format_estimate(*triple, is_ratio=bool(ratio)) if "patients" in row else ""
        for row, triple in zip(rows, shown.T, strict=True)
    ]
    header = f"{effect_label}\n({format_interval_label(table.attrs.get('level'))})"
    offset = draw_text_column(ax, header, cells, COLUMN_GAP)
    draw_text_column(ax, "P for\ninteraction", [row.get("test", "") for row in rows], offset)
    offset = -COLUMN_GAP
    for name, prefix in ((reference, "reference_"), (arm_name, "")):
        unit = "events/n" if "events" in table else "n"
        offset = draw_text_column(ax, f"{name}\n{unit}", [_format_counts(row, prefix) for row in rows], offset)
    style.set_row_labels(ax, labels)
    headings = [label for label in labels if not label.startswith(_INDENT)]
    ax.tick_params(axis="y", pad=measure_text(labels, headings) - offset)
    for tick, label in zip(ax.get_yticklabels(), labels, strict=True):
        tick.set(ha="left", weight="bold" if label in headings else "normal")
    return ax


def compute_subgroup_height(table: pd.DataFrame) -> float:
    """Return the height in inches of the plot of one arm."""
    pairs = set(table.index)
    return 1.1 + 0.21 * (len(pairs) + len({subgroup for subgroup, level in pairs if level}))


def _iterate_rows(table: pd.DataFrame) -> Iterator[_Row]:
    """Yield each row's label and values. A heading has only the text of its `test`."""
    for subgroup, block in table.groupby("subgroup", sort=False):
        records = block.reset_index().to_dict("records")
        if not records[0]["level"]:
            yield style.escape_label(subgroup, 26), records[0]
            continue
        test = format_journal_p(records[0]["p_interaction"])
        if not math.isnan(trend := records[0].get("p_trend", math.nan)):
            records[0]["test"] = f"trend {format_journal_p(trend)}"
        yield style.escape_label(subgroup, 26), {"test": test}
        yield from ((_INDENT + style.escape_label(record["level"], 24), record) for record in records)


def _format_counts(row: Mapping[Hashable, Any], prefix: str) -> str:
    return "/".join(f"{row[prefix + name]:,}" for name in ("events", "patients") if name in row)
