"""Result tables as text, for the terminal and the report alike."""

import math
from typing import NamedTuple

import pandas as pd

from outlast.data.outcome import Outcome
from outlast.errors import format_list
from outlast.io.formatting import (
    format_fixed,
    format_interval,
    format_number,
    format_p_value,
    get_metric_label,
    get_ratio_column,
)
lazy from outlast.evaluation.result import format_subgroups

_MAX_MEMBERS = 12  # named for one credible set


class TextTable(NamedTuple):
    """A table whose cells are already formatted."""

    header: list[str]
    rows: list[list[str]]


def tabulate_effects(summary: pd.DataFrame, corrected: bool, ratio_label: str = "") -> TextTable:
    """Format a regression's summary, with the uncorrected estimates too if it is `corrected`.

    `ratio_label` replaces the header of the ratio's column.
    """
    ratio = get_ratio_column(summary)
    cells = {
        "term": list(map(str, summary.index)),
        "coef": [format_number(coef) or "not estimable" for coef in summary["coef"]],
        "se": list(map(format_number, summary["se"])),
        ratio_label or ratio.replace("_", " "): list(map(format_number, summary.get(ratio, ()))),
        "95% interval": list(map(format_interval, summary["ci_lower"], summary["ci_upper"], strict=True)),
        "p": list(map(format_p_value, summary["p"])),
        "p adjusted": list(map(format_p_value, summary["p_adjusted"])),
    }
    has_posterior = "inclusion_probability" in summary
    if has_posterior:
        cells["inclusion"] = list(map(format_fixed, summary["inclusion_probability"]))
        cells["set"] = ["" if pd.isna(number) else str(number) for number in summary["credible_set"]]
    is_least_squares = not ratio and (summary["se"] / summary["se_uncorrected"] - 1).abs().max() < 1e-9
    if corrected and not (is_least_squares or has_posterior):
        has_mle = summary["p_uncorrected"].notna().any() or summary["coef_uncorrected"].abs().eq(math.inf).any()
        cells["ML coef" if has_mle else "ridge coef"] = list(map(format_number, summary["coef_uncorrected"]))
        cells["ML p"] = list(map(format_p_value, summary["p_uncorrected"]))
    return _build_table(cells)


def tabulate_credible_sets(sets: pd.DataFrame) -> TextTable:
    """Format rows of one part's `credible_sets_`."""
    cells = {
        "set": list(map(str, sets.index)),
        "members": [format_list(members, _MAX_MEMBERS, quote=False) for members in sets["members"]],
        "inclusion": list(map(format_fixed, sets["inclusion_probability"])),
        "p": list(map(format_p_value, sets["p"])),
        "p adjusted": list(map(format_p_value, sets["p_adjusted"])),
    }
    return _build_table(cells)


def tabulate_priors(priors: pd.DataFrame) -> TextTable:
    """Format one part's `priors_`."""
    rows = [
        [str(row.Index), f"{row.column_count:,}", f"{row.expected_effect_count:,.1f}", format_number(row.background_sd)]
        for row in priors.itertuples()
    ]
    return TextTable(["block", "covariates", "expected large effects", "SD of the background"], rows)


def tabulate_parameters(summary: pd.DataFrame) -> list[TextTable]:
    """Format a `parameter_summary`. The result is empty if the model has no parameters beside its coefficients."""
    rows = [
        [str(row.Index), format_number(row.estimate), format_interval(row.ci_lower, row.ci_upper)]
        for row in summary.itertuples()
    ]
    return [TextTable(["parameter", "estimate", "95% interval"], rows)] if rows else []


def tabulate_attrition(table: pd.DataFrame) -> TextTable:
    rows = [
        [row.step, f"{row.subjects:,}", f"{row.rows:,}", f"{row.set_aside:,}" if row.set_aside else ""]
        for row in table.itertuples()
    ]
    return TextTable(["step", "subjects", "rows", "set aside"], rows)


def tabulate_scores(table: pd.DataFrame) -> TextTable:
    """Format a table that has a row per model and a column per metric."""
    scores = {get_metric_label(metric): list(map(format_fixed, column)) for metric, column in table.items()}
    return _build_table({"model": list(map(str, table.index)), **scores})


def tabulate_importance(table: pd.DataFrame) -> TextTable:
    rows = [[str(name), *(f"{value:z.4f}" for value in row)] for name, row in table.iterrows()]
    return TextTable(["covariate", "from its value", "from its missingness", "total", "se"], rows)


def tabulate_evaluation(table: pd.DataFrame) -> TextTable:
    cells = {
        "metric": list(map(get_metric_label, table.index)),
        "value": [format_fixed(value) or "none" for value in table["value"]],
        "se": list(map(format_fixed, table["se"])),
        "95% interval": [format_interval(row.ci_lower, row.ci_upper, format_fixed) for row in table.itertuples()],
        "cross-validated": list(map(format_fixed, table.get("cross_validated", ()))),
    }
    return _build_table(cells)


def tabulate_subgroup_scores(subgroups: pd.DataFrame | None) -> list[TextTable]:
    return [TextTable(list(table), table.to_numpy().tolist()) for table in format_subgroups(subgroups)]


def tabulate_comparison(table: pd.DataFrame) -> tuple[TextTable, TextTable]:
    """Return each model's scores, and the other models' differences from the reference model."""
    others = table[table.index != table.attrs["reference"]]
    scores = {"model": list(map(str, table.index))}
    differences = {f"difference from {table.attrs['reference']}": list(map(str, others.index))}
    for metric in table.columns[~table.columns.str.contains("_se$|_difference")]:
        label = get_metric_label(metric)
        if f"{metric}_se" not in table:
            scores[label] = list(map(format_fixed, table[metric]))
            continue
        scores[f"{label} (se)"] = list(map(_format_estimate, table[metric], table[f"{metric}_se"], strict=True))
        estimates = (others[f"{metric}_difference{suffix}"] for suffix in ("", "_lower", "_upper"))
        differences[f"{label} (95% interval)"] = list(map(_format_difference, *estimates, strict=True))
    return _build_table(scores), _build_table(differences)


def _format_estimate(value: float, se: float) -> str:
    return format_fixed(value) if math.isnan(se) else f"{format_fixed(value)} ({format_fixed(se)})"


def _format_difference(value: float, lower: float, upper: float) -> str:
    interval = format_interval(lower, upper, format_fixed)
    return f"{value:+z.3f} ({interval})" if interval else format_fixed(value)


def _build_table(cells_by_column: dict[str, list[str]]) -> TextTable:
    """Assemble the columns that have any non-empty cell."""
    columns = {header: cells for header, cells in cells_by_column.items() if any(cells)}
    return TextTable(list(columns), list(map(list, zip(*columns.values(), strict=True))))


def tabulate_transition_counts(y: Outcome) -> TextTable:
    counts = y.count_transitions()
    rows = [[str(state), *(f"{count:,}" for count in row)] for state, row in counts.iterrows()]
    return TextTable(["from", *(f"to {name}" for name in counts.columns[:-1]), str(counts.columns[-1])], rows)
