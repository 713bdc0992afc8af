"""Estimates, intervals and p-values, rounded as journals print them."""

import math

NOT_ESTIMABLE = "not estimable"
_MAX_DECIMALS = 6
_MAX_FIXED = 1e6  # a larger number has an exponent


def format_journal_p(value: float) -> str:
    """Use two decimals, or three below 0.01 and wherever two would round to 0.05. NaN becomes an empty string."""
    if math.isnan(value):
        return ""
    if value < 0.001:
        return "<0.001"
    if value >= 0.995:
        return ">0.99"
    return f"{value:.3f}" if value < 0.01 or 0.045 <= value < 0.055 else f"{value:.2f}"


def format_p_statement(value: float) -> str:
    """Return "P = 0.03" or "P < 0.001", or an empty string for NaN."""
    text = format_journal_p(value)
    return text and (f"P {text[0]} {text[1:]}" if text[0] in "<>" else f"P = {text}")


def format_estimate(
    value: float,
    lower: float = math.nan,
    upper: float = math.nan,
    *,
    is_ratio: bool = False,
    min_decimals: int | None = None,
) -> str:
    """Return "0.71 (0.57 to 0.88)", with more decimals if the limits would otherwise be nearly equal."""
    if not math.isfinite(value) or (is_ratio and value == 0 and upper != 0):
        return NOT_ESTIMABLE
    width = upper - lower
    is_large = abs(value) >= 10 or 10 <= width < math.inf
    decimals = min_decimals or (1 if is_large and not is_ratio else 2)
    scale = width if 0 < width < math.inf else abs(value - is_ratio)
    if scale > 0:
        decimals = max(decimals, math.ceil(math.log10(3 / scale)))

    def format_value(number: float) -> str:
        if math.isinf(number):
            return "\N{INFINITY}" if number > 0 else "-\N{INFINITY}"
        if abs(number) >= _MAX_FIXED or (is_ratio and 0 < number < 0.01):
            return f"{number:.2g}"
        if decimals > _MAX_DECIMALS and not is_ratio:
            return f"{number:.3g}"
        return f"{number:z.{0 if abs(number) >= 1000 and scale >= 100 else min(decimals, _MAX_DECIMALS)}f}"

    if math.isnan(lower) or math.isnan(upper):
        return format_value(value)
    return f"{format_value(value)} ({format_value(lower)} to {format_value(upper)})"


def format_interval_label(level: float | None) -> str:
    return "CI" if level is None else f"{100 * level:g}% CI"
