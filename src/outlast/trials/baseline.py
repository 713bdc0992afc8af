"""The table of baseline characteristics.

For two groups with means m1 and m2 and covariances S1 and S2, the standardised mean difference is

    sqrt((m1 - m2)' S^-1 (m1 - m2)),   S = (S1 + S2) / 2.

For a category, the means are the proportions of its levels and the covariances are multinomial.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from outlast.data.encoding import Frame
from outlast.data.encoding.encoder import fit_encoder
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.parsing import columns
from outlast.numerics.arrays import Mask, Matrix, Vector

MAX_ARMS = 20
SPELLING_REMEDY = "spell them alike or, if they are two groups, give them distinct names"
_ALL = "All"
_STATISTICS = ("count", "fraction", "mean", "sd", "median", "lower_quartile", "upper_quartile", "missing", "smd")


def describe_covariates(
    X: TableLike,
    by: ArrayLike | str | None = None,
    *,
    categorical: Sequence[str] | None = None,
    reference: Mapping[str, object] | None = None,
    sample_weight: ArrayLike | str | None = None,
    formatted: bool = True,
) -> pd.DataFrame:
    """Describe each column of a table, in each group and overall, as the first table of a paper does.

    Parameters
    ----------
    X : table
        One row for each patient. Columns are typed as in `fit`, except that one with two values is a category.
    by : str or array-like, optional
        The groups, such as the arms of a trial.
    categorical, reference
        As in `Cox`. A reference level is listed first.
    sample_weight : str or array-like, optional
        Counts of patients or, if any is fractional, sampling or inverse-probability weights.
    formatted : bool, default=True
        Whether the cells are text, such as "61.2 (9.8)". Otherwise they are unrounded numbers.

    Returns
    -------
    DataFrame
        Indexed by `covariate` and `level`, with a column for each group. A number has its mean (SD) and its median
        (quartiles), and a category the count (percentage) of each level among the observed values. `smd` is the
        absolute standardised mean difference; of more than two groups, the largest between any two.

        Without `formatted`, there is a row for each `covariate`, `level` and `group`, with the columns `count`,
        `fraction`, `mean`, `sd`, `median`, `lower_quartile`, `upper_quartile`, `missing` and `smd`.

    Examples
    --------
    >>> import outlast as ol
    >>> X = {"arm": ["a", "a", "a", "b", "b", "b"], "age": [50, 60, 70, 55, 65, 75]}
    >>> ol.describe_covariates(X, by="arm").to_numpy()[0].tolist()
    ['60.0 (10.0)', '65.0 (10.0)', '62.5 (9.4)', 0.5]
    """
    frame = Frame(X)
    excluded = {
        frame.get_index(column, f" for {role}")
        for role, column in (("by", by), ("sample_weight", sample_weight))
        if isinstance(column, str)
    }
    frame.require_same_samples(by=by, sample_weight=sample_weight)
    weights = np.ones(frame.row_count)
    if sample_weight is not None:
        weights = columns.read_weights(frame.resolve_column(sample_weight, "sample_weight"), frame.row_count)
    encoder, values, _ = fit_encoder(frame, None, categorical, reference, excluded, detect_presence=True)
    by_name = by if isinstance(by, str) else columns.get_name(by, "group")
    masks = {} if by is None else _split_groups(frame, by, by_name, reference or {}, weights > 0)
    group_count = len(masks)
    masks[f"{_ALL} groups" if _ALL in masks else _ALL] = weights > 0

    records = [
        record
        for variable, column in zip(encoder.variables, values.T, strict=True)
        for record in _describe_variable(variable.name, variable.levels, column, weights, masks, group_count)
    ]
    table = pd.DataFrame(records, columns=["covariate", "level", "group", *_STATISTICS])
    notes = ["Percentages are of the patients in whom the covariate was recorded."] if table["missing"].any() else []
    if group_count > 1:
        scope = ", at its largest between any two groups" if group_count > 2 else ""
        notes.append(f"SMD is the absolute standardised mean difference{scope}.")
    if sample_weight is not None:
        notes.append("Every count and statistic is weighted.")
    if not formatted:
        return attach_notes(table, notes)
    *groups, overall = masks
    titles = [*format_arm_titles(by_name, groups), overall]
    headers = {
        group: f"{title} (n = {weights[masks[group]].sum():,.0f})" for group, title in zip(masks, titles, strict=True)
    }
    result = attach_notes(_format_table(table, headers, group_count > 1), notes)
    result.attrs["labels"] = {"covariate": "Characteristic"}
    return result


def format_arm_titles(name: str, labels: Sequence[str]) -> list[str]:
    """Return `labels`, prefixed with the column's `name` if they are numbers or booleans, which say nothing alone."""
    is_bare = columns.are_boolean_labels(labels) or not columns.parse_numbers(labels)[1].any()
    return [f"{name}={label}" if is_bare else label for label in labels]


def _split_groups(
    frame: Frame, by: ArrayLike, name: str, reference: Mapping[str, object], is_used: Mask
) -> dict[str, Mask]:
    codes, levels = columns.encode_groups(frame.resolve_column(by, "by"), name, frame.row_count)
    if len(levels) > MAX_ARMS:
        raise InputError(f"{name!r} has {len(levels):,} groups, and the limit is {MAX_ARMS}; merge some.")
    columns.reject_spelling_variants(codes, levels, name, SPELLING_REMEDY)
    first = columns.NameIndex(levels).find(columns.format_label(reference.get(name, levels[0])))
    masks = {levels[code]: (codes == code) & is_used for code in (first or 0, *range(len(levels)))}
    return {level: mask for level, mask in masks.items() if mask.any()}


def _describe_variable(
    name: str, levels: Sequence[str] | None, x: Vector, weights: Vector, masks: Mapping[str, Mask], group_count: int
) -> Iterator[dict[str, object]]:
    """Yield a record for each level and group. The first `group_count` of `masks` are compared."""
    is_observed = ~np.isnan(x)
    distinct = np.unique(x[is_observed]) if levels is None else np.arange(len(levels))
    if levels is None and 0 < len(distinct) <= 2:
        levels = list(map(columns.format_label, distinct))
    has_counts = bool((weights % 1 == 0).all())
    statistics: dict[str, list[dict[str, object]]] = {}
    moments = []
    for group, mask in masks.items():
        observed, w = x[mask & is_observed], weights[mask & is_observed]
        if levels is None:
            summary = _summarize_numbers(observed, w if has_counts or not len(w) else w / w.mean())
            statistics[group] = [{"level": "", "count": w.sum(), **summary}]
            moments.append((np.array([summary["mean"]]), np.array([[summary["sd"] ** 2]])))
        else:
            counts = np.bincount(np.searchsorted(distinct, observed), w, len(levels))
            fractions = counts / (w.sum() or np.nan)
            statistics[group] = [
                {"level": level, "count": count, "fraction": fraction}
                for level, count, fraction in zip(levels, counts, fractions, strict=True)
            ]
            moments.append((fractions, np.diag(fractions) - np.outer(fractions, fractions)))
    differences = [_standardize_difference(*one, *other) for one, other in combinations(moments[:group_count], 2)]
    smd = np.fmax.reduce(differences, initial=np.nan)
    for group, mask in masks.items():
        shared = {"covariate": name, "group": group, "missing": weights[mask & ~is_observed].sum(), "smd": smd}
        yield from (shared | record for record in statistics[group])


def _summarize_numbers(x: Vector, counts: Vector) -> dict[str, float]:
    """Return the statistics of `x` with each value repeated `counts` times. Quantiles interpolate linearly."""
    if not len(x):
        return {"mean": math.nan, "sd": math.nan}
    total = counts.sum()
    mean = counts @ x / total
    sd = math.sqrt(counts @ (x - mean) ** 2 / (total - 1)) if total > 1 else math.nan
    order = np.argsort(x)
    fractions, ranks = np.modf((total - 1) * np.array([0.25, 0.5, 0.75]))
    below, above = x[order][np.searchsorted(np.cumsum(counts[order]), [ranks, ranks + 1], "right").clip(max=len(x) - 1)]
    lower, median, upper = below + fractions * (above - below)
    return {"mean": mean, "sd": sd, "median": median, "lower_quartile": lower, "upper_quartile": upper}


def _standardize_difference(mean: Vector, covariance: Matrix, other_mean: Vector, other_covariance: Matrix) -> float:
    difference, pooled = mean - other_mean, (covariance + other_covariance) / 2
    if np.isnan(pooled).any():
        return math.nan
    solution = np.linalg.lstsq(pooled, difference, rcond=1e-12)[0]
    if np.abs(pooled @ solution - difference).max() > 1e-6 * np.abs(difference).max() + 1e-12:
        return math.inf  # the groups do not overlap
    return math.sqrt(max(difference @ solution, 0.0))


def _format_table(table: pd.DataFrame, headers: Mapping[str, str], has_smd: bool) -> pd.DataFrame:
    blocks = {}
    for covariate, records in table.groupby("covariate", sort=False):
        block = pd.DataFrame({
            headers[group]: dict(_format_cells(rows, records))
            for group, rows in records.groupby("group", sort=False)
        })  # fmt: skip
        if has_smd:
            block["smd"] = pd.Series({block.index[0]: records["smd"].iloc[0]})
        blocks[covariate] = block
    return pd.concat(blocks, names=["covariate", "level"])


def _format_cells(rows: pd.DataFrame, all_groups: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each cell of one covariate in one group."""
    first = rows.iloc[0]
    if first["level"]:
        for level, count, fraction in rows[["level", "count", "fraction"]].itertuples(index=False):
            yield level, f"{count:,.0f}" if math.isnan(fraction) else f"{count:,.0f} ({fraction:.1%})"
    else:
        # One decimal, or enough for two significant digits of the overall SD.
        spread = all_groups["sd"].iloc[-1]
        decimals = max(1 - math.floor(math.log10(spread)), int(spread < 100)) if spread > 0 else 1
        mean, sd, median, lower, upper = (
            "-" if math.isnan(value) else f"{value:z.{decimals}f}" for value in first["mean":"upper_quartile"]
        )
        yield "mean (SD)", f"{mean} ({sd})" if first["count"] else ""
        yield "median (quartiles)", f"{median} ({lower} to {upper})" if first["count"] else ""
    if all_groups["missing"].any():
        is_level = (rows["level"] == "missing").any()
        yield "not recorded" if is_level else "missing", f"{first['missing']:,.0f}"
