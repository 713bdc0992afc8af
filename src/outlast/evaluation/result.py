"""The table that `evaluate` returns, and its subgroups as text."""

from collections.abc import Iterable, Sequence
from itertools import compress

import pandas as pd

from outlast.evaluation.risk_scores import RiskPredictions
from outlast.evaluation.subgroups import HORIZON_METRICS, OVERALL
from outlast.io.formatting import format_fixed
from outlast.io.noted_frame import NotedFrame

_LABELS = frozendict(
    brier="Brier", log_likelihood="log-likelihood", calibration_slope="slope", r_squared="R squared", rmse="RMSE"
)


class Evaluation(NotedFrame):
    """One row per metric. It prints its subgroups and notes below itself.

    Attributes
    ----------
    subgroups : pandas.DataFrame or None
        The scores by subgroup and beside the baseline, indexed by `by`, `level` and `metric`.
    codes, shifts : pandas.DataFrame or None
        For a cohort: whether the model knows each code, and the numeric codes whose values have shifted.
    predictions : sequence of RiskPredictions
        What was scored at each horizon, or for a binary outcome: `y`, `predicted` and `time`, as the plots take them.
    """

    _metadata = ["subgroups", "codes", "shifts", "predictions"]  # noqa: RUF012, as pandas declares it
    subgroups: pd.DataFrame | None = None
    codes: pd.DataFrame | None = None
    shifts: pd.DataFrame | None = None
    predictions: Sequence[RiskPredictions] = ()

    def __repr__(self) -> str:
        tables = [
            table.set_index("subgroup").rename_axis(None).to_string() for table in format_subgroups(self.subgroups)
        ]
        return "\n\n".join([pd.DataFrame.__repr__(self), *tables, "\n".join(self.attrs.get("notes", ()))])

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(table.to_html(index=False) for table in format_subgroups(self.subgroups))


def build_evaluation(table: pd.DataFrame, notes: Iterable[object], subgroups: pd.DataFrame | None) -> Evaluation:
    result = Evaluation(table)
    result.attrs = table.attrs | {"notes": tuple(map(str, notes))}
    result.subgroups = subgroups
    if subgroups is not None:
        result.attrs["notes"] += (describe_subgroups(subgroups),)
    return result


def describe_subgroups(table: pd.DataFrame) -> str:
    text = f"Intervals in parentheses are {table.attrs['level'] * 100:g}%, from resampling whole patients or groups."
    if "events" in table:
        text = f"A subgroup's events are its patients with the outcome. {text}"
    if table.index.get_level_values("metric").str.startswith("observed_expected").any():
        text += " O/E is observed over expected risk; it and the calibration slope are ideally 1."
    return text


def format_subgroups(table: pd.DataFrame | None) -> list[pd.DataFrame]:
    """Return tables of text, with a row per subgroup: one of counts and discrimination, and one for each horizon.

    A metric that cannot be estimated shows its reason.
    """
    if table is None:
        return []
    by_metric = {metric: rows.droplevel("metric") for metric, rows in table.groupby(level="metric", sort=False)}
    first_metric, first = next(iter(by_metric.items()))
    label = table.attrs.get("baseline", "baseline")
    names = {"subgroup": [by if by == level == OVERALL else f"{by}: {level}" for by, level in first.index]}
    cells = names | {name: list(map("{:,}".format, first[name])) for name in ("patients", "events") if name in first}
    cells[_get_label(first_metric)] = _format_estimates(first, 3)
    if "baseline" in first:
        cells[label] = list(map(format_fixed, first["baseline"]))
        limits = first[["difference", "difference_lower", "difference_upper"]].itertuples(index=False)
        cells[f"gain over {label}"] = [_format_estimate(value, low, high, 3, "+") for value, low, high in limits]
    tables = [cells]
    horizons = [metric.removeprefix("auc_") for metric in by_metric if metric.startswith("auc_")]
    for horizon in horizons:
        auc, _, *calibration = (by_metric[f"{metric}_{horizon}"] for metric in HORIZON_METRICS)
        cells = dict(names)
        for name, rows in zip(("AUC", "O/E", "slope"), (auc, *calibration), strict=True):
            estimates = _format_estimates(rows, 2)
            if rows is not auc:  # a reason that the whole row shares is given once
                is_repeated = (rows["reason"] != "") & (rows["reason"] == auc["reason"])
                estimates = ["" if skip else text for text, skip in zip(estimates, is_repeated, strict=True)]
            cells[f"{name} at {horizon}"] = estimates
            if "baseline" in rows:
                cells[f"{label} {name}"] = ["" if pd.isna(value) else f"{value:z.2f}" for value in rows["baseline"]]
        # A subgroup that has no concordance has its reason in the first table.
        is_shown = (first["reason"] == "") | (auc["reason"] == "")
        tables += [{name: list(compress(column, is_shown)) for name, column in cells.items()}] if is_shown.any() else []
    if not horizons and len(by_metric) > 1:
        others = list(by_metric.items())[1:]
        tables.append(names | {_get_label(metric): _format_estimates(rows, 2) for metric, rows in others})
    return list(map(pd.DataFrame, tables))


def _get_label(metric: str) -> str:
    return _LABELS.get(metric, metric.replace("_", " "))


def _format_estimates(rows: pd.DataFrame, decimals: int) -> list[str]:
    return [
        row.reason or _format_estimate(row.value, row.ci_lower, row.ci_upper, decimals) for row in rows.itertuples()
    ]


def _format_estimate(value: float, lower: float, upper: float, decimals: int, sign: str = "") -> str:
    if pd.isna(value):
        return ""
    text = f"{value:{sign}z.{decimals}f}"
    return text if pd.isna(lower) else f"{text} ({lower:z.{decimals}f} to {upper:z.{decimals}f})"
