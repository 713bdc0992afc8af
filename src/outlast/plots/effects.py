"""Plots of effect sizes: forest plots, permutation importance and regularisation paths."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from outlast.data.encoding.term_names import TermNameIndex
from outlast.errors import InputError
from outlast.inference.spline_contrasts import iterate_contrast_rows
from outlast.io.journal_numbers import format_estimate
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Mask
from outlast.plots import style
from outlast.plots.forest_axes import COLUMN_GAP, EffectAxis, draw_text_column


def forest(
    model: Regression,
    terms: Sequence[str] | None = None,
    *,
    most: int = 30,
    per_sd: bool = False,
    part: str | int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a regression's ratios or coefficients with 95% confidence intervals, corrected beside uncorrected.

    Each row prints its estimate and interval. A category shows its reference level, and a spline is shown as contrasts
    between values of its covariate, as in `summarize_effects`.

    Parameters
    ----------
    model
        A fitted regression.
    terms
        The terms or coefficients to show. By default all or, if there are more, the `most` with the smallest p-values.
    per_sd
        Show numeric covariates per standard deviation, so that those on different scales can be compared.
    part
        The linear predictor, such as a cause, of a model that has several.
    """
    if not isinstance(model, Regression):
        raise InputError(
            f"{type(model).__name__} has no coefficients; draw any permutation_importance with plots.importance."
        )
    part_index = model.get_part_index(part)
    table, is_reference = _select_rows(model, terms, most, part)
    units = model.units_.reindex(table.index, fill_value=1.0).to_numpy() if per_sd else np.ones(len(table))
    ratio, sign = model.get_ratio(part_index)
    limits = table[["ci_lower", "ci_upper"]].to_numpy(float).T
    with np.errstate(divide="ignore"):
        series = [(sign * table["coef"], *(np.log(limits) if ratio else limits))]
    margin = style.Z_95 * table["se_uncorrected"]
    if model.model_.parts[part_index].overfitting.method != "none" and ratio and margin.notna().any():
        uncorrected = sign * table["coef_uncorrected"]
        series.append((uncorrected, uncorrected - margin, uncorrected + margin))
    values = np.array(series) * units  # series by (estimate, lower, upper) by terms, on the scale of the coefficients

    ax = style.prepare_axes(ax, 7.6, compute_forest_height(len(table)))
    axis, effect_label = EffectAxis.from_values(values, bool(ratio)), model.describe_ratio(part_index).capitalize()
    axis.apply(ax, effect_label)
    rows = np.arange(len(table), dtype=float)
    markers = [
        axis.draw_intervals(ax, rows + 0.3 * (index - (len(values) - 1) / 2), triples, colour, index > 0)
        for index, (triples, colour) in enumerate(zip(values, (style.COLOURS[0], style.GREY), strict=False))
    ]
    ax.plot(axis.convert(np.zeros(is_reference.sum())), rows[is_reference], "s", color=style.COLOURS[0], markersize=3)
    suffixes = ["" if unit == 1 else f" (per {unit:.3g})" for unit in units]
    style.set_row_labels(
        ax, (style.escape_label(name) + suffix for name, suffix in zip(table.index, suffixes, strict=True))
    )
    with np.errstate(over="ignore"):
        cells = [
            "reference" if is_blank else format_estimate(*triple, is_ratio=bool(ratio))
            for is_blank, triple in zip(is_reference, axis.convert(values[0]).T, strict=True)
        ]
    header = effect_label if np.isnan(limits).all() else f"{effect_label}\n(95% CI)"
    draw_text_column(ax, header, cells, COLUMN_GAP)
    if len(markers) > 1:
        style.add_legend(ax, markers, ["Corrected", "Maximum likelihood"])
    return ax


def count_forest_rows(model: Regression, terms: Sequence[str], part: str | int | None = None) -> int:
    """Return the number of rows that `forest` draws for `terms`, with those of the reference levels."""
    return len(_select_rows(model, terms, len(terms), part)[0])


def _select_rows(
    model: Regression, terms: Sequence[str] | None, most: int, part: str | int | None
) -> tuple[pd.DataFrame, Mask]:
    """Return rows of `summarize_effects` with an empty row for each reference level, and the mask of those."""
    fitted = model.model_.columns
    table = model.summarize_effects(part=model.parts_[model.get_part_index(part)] or None).dropna(subset="coef")
    rows_by_name: dict[str, list[str]] = {}  # a basis coefficient stands for the contrasts that use it
    for contrast in iterate_contrast_rows(fitted):
        for column in contrast.weights:
            rows_by_name.setdefault(fitted.names[column], []).append(contrast.label)
    if terms is None:
        ranked = model.rank_coefficients(most, part)
        names = table.index[table.index.isin([row for name in ranked for row in rows_by_name.get(name, [name])])]
    else:
        for term, members in model.term_columns_.items():
            rows_by_name.setdefault(term, [row for name in members for row in rows_by_name.get(name, [name])])
        rows_by_name |= {name: [name] for name in table.index}
        lookup = TermNameIndex([name for name, rows in rows_by_name.items() if any(row in table.index for row in rows)])
        keys = [lookup.names[lookup.require(term, " among the estimates")] for term in terms]
        names = pd.Index([row for key in keys for row in rows_by_name[key] if row in table.index]).unique()
    references = _map_reference_levels(model)
    labels = pd.Index([label for name in names for label in (references.get(name, name), name)]).unique()
    return table[~table.index.duplicated()].reindex(labels), ~labels.isin(names)


def _map_reference_levels(model: Regression) -> dict[str, str]:
    """Return the label of the reference level for each coefficient of a category's main effect."""
    fitted = model.model_.columns
    references: dict[str, str] = {}
    for term in fitted.encoder.computed_terms.values():
        factor = term.factors[0]
        if len(term.factors) == 1 and not factor.all_levels and (levels := factor.get_levels(fitted.encoder.variables)):
            names = (fitted.fitted_names[index] for index in fitted.terms[term.name])
            references |= dict.fromkeys(names, f"{factor.name}={levels[0]}")
    return references


def importance(table: pd.DataFrame, *, most: int = 30, ax: Axes | None = None) -> Axes:
    """Plot permutation importance, split into value and missingness, with the total's 95% confidence interval.

    Parameters
    ----------
    table
        The result of `permutation_importance`.
    most
        The maximum number of covariates.
    """
    table = table.head(most)
    ax = style.prepare_axes(ax, 6.4, compute_forest_height(len(table)) + 0.3)
    y = np.arange(len(table))
    handles = [
        ax.barh(y - 0.19, table["value"], 0.36, color=style.COLOURS[0]),
        ax.barh(y + 0.19, table["missingness"], 0.36, color=style.COLOURS[1]),
        ax.errorbar(table["total"], y, xerr=style.Z_95 * table["se"], fmt="o", color="k", markersize=3, linewidth=0.8),
    ]
    ax.axvline(0, color=style.GREY, linewidth=0.8)
    style.set_row_labels(ax, map(style.escape_label, table.index))
    ax.locator_params(axis="x", nbins=6)
    ax.set_xlabel("Fall in log-likelihood per patient when shuffled")
    style.add_legend(ax, handles, ["Value", "Missingness", "Total"])
    return ax


def path(model: Regression, *, most: int = 6, part: str | int | None = None, ax: Axes | None = None) -> Axes:
    """Plot the coefficients per standard deviation against the penalty `alpha`.

    Parameters
    ----------
    model
        A regression fitted with a lasso or elastic net.
    most
        The number of coefficients to label, from the largest at the selected `alpha`.
    part
        The linear predictor, such as a cause, of a model that has several.
    """
    fitted = model.model_.parts[model.get_part_index(part)] if isinstance(model, Regression) else None
    if fitted is None or fitted.path is None or fitted.alpha is None:
        raise InputError("Only a fit with penalty='lasso' or 'elasticnet' has a path to draw.")
    table = model.path_.loc[fitted.label] if fitted.label else model.path_
    table = table * model.units_[table.columns]
    sizes = table.iloc[np.abs(table.index - fitted.alpha).argmin()].abs()
    labelled = sizes[sizes > 0].nlargest(most).index
    ax = style.prepare_axes(ax)
    ax.plot(table.index, table.drop(columns=labelled), color=style.GREY, linewidth=0.6, alpha=0.6)
    lines = [ax.plot(table.index, table[name], **style.get_line_style(index))[0] for index, name in enumerate(labelled)]
    lines.append(ax.axvline(fitted.alpha, color="black", linestyle="--", linewidth=0.9))
    ax.set(xscale="log", xlabel="alpha, from strong to weak", ylabel="Coefficient per standard deviation")
    ax.invert_xaxis()
    span = table.index[0] / table.index[-1]
    style.set_log_ticks(ax, (1, 1.5, 2, 3, 5, 7) if span < 15 else (1, 2, 5) if span < 300 else (1,))
    style.add_legend(ax, lines, [*labelled, "alpha used"], columns=4)
    return ax


def compute_forest_height(row_count: int) -> float:
    """Return the height in inches of a plot with one row per term."""
    return 1.1 + 0.24 * row_count
