"""The tests of a fitted regression or of `screen`, in the one form that the association plots draw."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.step_function import check_fraction
from outlast.errors import InputError, format_list
from outlast.inference.estimates import compute_inflation_factor
from outlast.io.formatting import get_ratio_column
from outlast.io.parsing.columns import format_label
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Index, Mask, Vector

type Source = Regression | pd.DataFrame

UNMAPPED = "other"
_POSITION_COLUMNS = ["chromosome", "position"]
_NAMED_CHROMOSOMES = ("X", "Y", "XY", "M", "MT")
_CHROMOSOME_GAP = 0.006  # as a share of the genome's length
_MIN_CHROMOSOME_WIDTH = 0.004  # likewise


class CredibleSet(NamedTuple):
    """`rows` are the members' positions in `Associations.table`, the most probable first."""

    rows: Index
    p: float
    p_adjusted: float


class Associations(NamedTuple):
    """The covariates that have a p-value.

    Attributes:
        table: Has the columns "effect" (per standard deviation), "p", "p_adjusted", "block" and "column", the
            position among all covariates; and any "chromosome" and "position".
        effect_label: What "effect" measures.
    """

    table: pd.DataFrame
    effect_label: str
    inflation_factor: float
    credible_sets: tuple[CredibleSet, ...] = ()

    def compute_threshold(self, q: float) -> float:
        """Return the p-value up to which a test is a discovery at the false discovery rate `q`."""
        q = check_fraction(q, "q")
        is_single = np.ones(len(self.table), dtype=bool)
        for credible_set in self.credible_sets:
            is_single[credible_set.rows] = False
        set_tests = np.reshape([(item.p, item.p_adjusted) for item in self.credible_sets], (-1, 2))
        p, adjusted = np.vstack([self.table.loc[is_single, ["p", "p_adjusted"]], set_tests]).T
        threshold = q * max(int(np.count_nonzero(adjusted <= q)), 1) / len(self.table)
        # In a table from which rows were removed, that formula can contradict p_adjusted.
        return float(np.clip(threshold, p[adjusted <= q].max(initial=0.0), p[adjusted > q].min(initial=1.0)))


class GenomeAxis(NamedTuple):
    """`x`, `codes` (into `labels`) and `is_mapped` describe each covariate, and `centres` each chromosome."""

    x: Vector
    codes: Index
    is_mapped: Mask
    labels: list[str]
    centres: Vector


def read_associations(source: Source, part: str | int | None) -> Associations:
    if isinstance(source, Regression):
        return _read_model(source, part)
    if not (isinstance(source, pd.DataFrame) and {"coef_per_sd", "p", "p_adjusted"} <= set(source.columns)):
        raise InputError(
            f"This plot takes a fitted regression or the table from screen(), not this {type(source).__name__}."
        )
    if part is not None:
        raise InputError("The table from screen() has no parts; leave out part=.")
    table = source[["p", "p_adjusted", *source.columns.intersection(_POSITION_COLUMNS)]]
    table = table.assign(effect=source["coef_per_sd"], block="", column=np.arange(len(table))).dropna(subset="p")
    if table.empty:
        raise InputError("The table has no p-values to plot.")
    ratio = get_ratio_column(source).replace("_", " ")
    inflation_factor = source.attrs.get("inflation_factor") or compute_inflation_factor(table["p"].to_numpy())
    return Associations(table, f"Log {ratio}" if ratio else "Coefficient", inflation_factor)


def _read_model(model: Regression, part: str | int | None) -> Associations:
    index = model.get_part_index(part)
    fitted, (ratio, sign) = model.model_.parts[index], model.get_ratio(index)
    summary = model.summary(part=fitted.label or None).iloc[fitted.estimates.intercept_count :]
    columns = model.model_.columns
    sd = pd.Series(np.sqrt(columns.imputer.variance[columns.source]), columns.fitted_names)
    table = summary[["p", "p_adjusted"]].assign(
        effect=sign * summary["coef"] * sd, block=model.blocks_, column=np.arange(len(summary))
    )
    if (table := table.dropna(subset="p")).empty:
        raise InputError(f"This fit has no p-values to plot. {fitted.overfitting.assumptions}")
    credible_sets = []
    if fitted.posterior is not None and len(fitted.posterior.set_p):
        sets = model.credible_sets_.loc[fitted.label] if fitted.label else model.credible_sets_
        for members, p, p_adjusted in sets[["members", "p", "p_adjusted"]].dropna().itertuples(index=False):
            if ((rows := table.index.get_indexer(members)) >= 0).any():
                credible_sets.append(CredibleSet(rows[rows >= 0], p, p_adjusted))
    label = f"Log {model.describe_ratio(index)}" if ratio else "Coefficient"
    return Associations(table, label, compute_inflation_factor(table["p"].to_numpy()), tuple(credible_sets))


def build_genome_axis(table: pd.DataFrame, positions: pd.DataFrame | None) -> GenomeAxis | None:
    """Lay the chromosomes end to end, from `positions` or else from `table`. None if neither has any."""
    if positions is not None:
        table = _align_positions(positions, table.index)
    elif not set(_POSITION_COLUMNS) <= set(table.columns) or table["position"].isna().all():
        return None
    position = pd.to_numeric(table["position"], errors="coerce").to_numpy(float, na_value=np.nan)
    if (is_invalid := ~np.isfinite(position) & table["position"].notna().to_numpy()).any():
        raise InputError(f"position must be a number, and is not for {format_list(table.index[is_invalid])}.")
    raw_codes, raw_labels = pd.factorize(table["chromosome"].mask(np.isnan(position)))
    names = [re.sub(r"(?i)^chr(om(osome)?)?_?(?=.)", "", format_label(label)) for label in raw_labels]
    labels = sorted(set(names), key=_get_chromosome_key)
    codes = np.array([*map(labels.index, names), len(labels)])[raw_codes]
    bounds = pd.Series(position).groupby(codes).agg(["min", "max"]).to_numpy()[: len(labels)]
    lengths = bounds[:, 1] - bounds[:, 0]
    total = max(lengths.sum(), 1.0)
    offsets = position - np.append(bounds[:, 0], 0.0)[codes]
    if (is_unmapped := raw_codes < 0).any():  # such as clinical covariates, which follow in column order
        labels.append(UNMAPPED)
        lengths = np.append(lengths, total * max(is_unmapped.mean(), 0.02))
        offsets[is_unmapped] = np.linspace(0, lengths[-1], is_unmapped.sum() + 2)[1:-1]
    widths = np.maximum(lengths, _MIN_CHROMOSOME_WIDTH * total) + _CHROMOSOME_GAP * total
    centres = np.cumsum(widths) - widths / 2
    return GenomeAxis((centres - lengths / 2)[codes] + offsets, codes, ~is_unmapped, labels, centres)


def _align_positions(positions: pd.DataFrame, names: pd.Index) -> pd.DataFrame:
    if not (isinstance(positions, pd.DataFrame) and set(_POSITION_COLUMNS) <= set(positions.columns)):
        raise InputError("positions must be a data frame with the columns 'chromosome' and 'position'.")
    positions, names = positions.set_axis(positions.index.astype(str)), names.astype(str)
    positions = positions.loc[positions.index.isin(names), _POSITION_COLUMNS]
    if positions.empty:
        raise InputError(f"positions must be indexed by covariate name, and has none of {format_list(names)}.")
    if positions.index.has_duplicates:
        repeated = positions.index[positions.index.duplicated()].unique()
        raise InputError(f"positions has several rows for {format_list(repeated)}; keep one for each covariate.")
    return positions.reindex(names)


def _get_chromosome_key(label: str) -> tuple[int, int, str]:
    """Sort 1, 2, 2L, ..., 10, then X, Y and the mitochondrion, and then any other label."""
    if match := re.match(r"\d+", label):
        return 0, int(match[0]), label
    return (1, _NAMED_CHROMOSOMES.index(label.upper()), label) if label.upper() in _NAMED_CHROMOSOMES else (2, 0, label)
