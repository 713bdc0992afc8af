"""Format numbers as text, for the terminal and the report alike. NaN becomes an empty string."""

import math
import re
from collections.abc import Callable

lazy import pandas as pd

_METRIC_LABELS = frozendict(
    uno_concordance="Uno's concordance", integrated_brier="integrated Brier", log_likelihood="log-likelihood",
    brier="Brier score", auc="AUC", r_squared="R squared", rmse="root mean squared error",
    calibration_slope="calibration slope", observed_expected="observed/expected", scaled_brier="scaled Brier score",
    ici="integrated calibration index", e50="E50", e90="E90",
)  # fmt: skip
_BENEFIT_METRIC = re.compile(r"(?P<name>net_benefit|treat_all)_(?P<threshold>[^_]+)(?:_(?P<time>.+))?")


def capitalize_first(label: str) -> str:
    """Capitalize the first letter and, unlike `str.capitalize`, leave the others unchanged."""
    return label[:1].upper() + label[1:]


def get_ratio_column(summary: pd.DataFrame) -> str:
    """Return the name of the column of exp(coef), or "" if there is none."""
    return next((name for name in summary.columns if name.endswith("_ratio")), "")


def get_metric_label(metric: str) -> str:
    """Return the label of a metric, which may end in a time, as "auc_365" does."""
    if match := _BENEFIT_METRIC.fullmatch(metric):
        label = "net benefit" if match["name"] == "net_benefit" else "net benefit of treating all"
        return f"{label}{f' at {match["time"]}' if match['time'] else ''}, threshold {match['threshold']}"
    name, _, time = metric.rpartition("_")
    if time == "difference":
        return f"{get_metric_label(name)} difference"
    return _METRIC_LABELS.get(metric) or (
        f"{_METRIC_LABELS[name]} at {time}" if name in _METRIC_LABELS else metric.replace("_", " ")
    )


def format_number(value: float) -> str:
    """Format `value` with three or four decimals, or in scientific notation if it is very small or large."""
    if math.isnan(value):
        return ""
    if 0.001 <= abs(value) < 1000 or value == 0:
        return f"{value:.4f}" if 0 < abs(value) < 0.1 else f"{value:.3f}"
    return f"{value:.1e}"


def format_fixed(value: float) -> str:
    return "" if math.isnan(value) else f"{value:z.3f}"


def format_p_value(value: float) -> str:
    if math.isnan(value):
        return ""
    return "<1e-300" if value < 1e-300 else format(value, ".4f" if value >= 1e-3 else ".1e")


def format_interval(lower: float, upper: float, formatter: Callable[[float], str] = format_number) -> str:
    return "" if math.isnan(lower) else f"{formatter(lower)} to {formatter(upper)}"
