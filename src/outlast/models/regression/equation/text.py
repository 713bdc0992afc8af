"""An equation as plain text. It is written from the exported dictionary alone."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from outlast.errors import format_list
from outlast.io.formatting import capitalize_first
from outlast.models.regression.equation.design import Record

type EquationData = Mapping[str, Any]

LINE_WIDTH = 100
_FLOAT = re.compile(r"\d+\.\d+(?:e[-+]?\d+)?")
_SPECIAL_FUNCTIONS = frozendict(
    ndtr="Phi is the standard normal distribution function.",
    expm1="expm1(x) is exp(x) - 1.",
    log1p="log1p(x) is log(1 + x).",
    gammainc="gammainc and gammaincc are the regularised lower and upper incomplete gamma functions.",
)


def format_equation(equation: EquationData) -> str:
    sections = (
        _wrap_text(f"The prediction equation for {equation['outcome']}, from {equation['model']}."),
        _format_predictions(equation),
        *(_format_predictor(equation, predictor) for predictor in equation["predictors"]),
        _format_baselines(equation),
        [line for note in _describe_usage(equation) for line in _wrap_text(note)],
    )
    paragraphs = ("\n".join(map(_sanitize_line, lines)) for lines in sections)
    return "\n\n".join(filter(None, paragraphs))


def _format_predictions(equation: EquationData) -> Iterator[str]:
    argument = "" if equation["time"] is None else "(t)"
    for name, code in equation["predictions"].items():
        yield f"  {name}{argument} = {_format_code(equation, code)}"
    hazards = (
        (baseline["part"], baseline["expression"], None if "times" in baseline else baseline["stratum"])
        for baseline in equation["baselines"]
    )
    for part, code, stratum in dict.fromkeys(hazards):
        suffix = _get_suffix(equation, part)
        formula = re.sub(r"\blp\b", f"lp{suffix}", _format_code(equation, code)).replace("H0", f"H0{suffix}(t)")
        yield f"  H{suffix}(t) = {formula}" + ("" if stratum is None else f"   if {equation['strata']} = {stratum}")


def _format_predictor(equation: EquationData, predictor: Record) -> Iterator[str]:
    start, stop = predictor["start"], predictor["stop"]
    period = f"from t = {start:g} to {stop:g}" if stop is not None else f"after t = {start:g}" if start else ""
    if heading := ", ".join(filter(None, (predictor["label"], period))):
        yield f"{capitalize_first(heading)}:"
    name = f"  lp{_get_suffix(equation, predictor['part'])}"
    yield f"{name} = {predictor['constant']:z.7g}"
    for term in predictor["terms"]:
        sign = "-" if term["coefficient"] < 0 else "+"
        yield f"{' ' * len(name)} {sign} {abs(term['coefficient']):.7g} * {term['name']}"


def _format_baselines(equation: EquationData) -> Iterator[str]:
    times = equation["printed_times"]
    step_baselines = (baseline for baseline in equation["baselines"] if "times" in baseline)
    for stratum, baselines in groupby(step_baselines, lambda baseline: baseline["stratum"]):
        cells = {"t": [f"{time:g}" for time in times]}
        for baseline in baselines:
            hazards = np.r_[0.0, baseline["cumulative_hazard"]][np.searchsorted(baseline["times"], times, "right")]
            cells[f"H0{_get_suffix(equation, baseline['part'])}(t)"] = [f"{hazard:.7g}" for hazard in hazards]
        if len(cells) == 2:
            cells["exp(-H0(t))"] = [f"{survival:.7g}" for survival in np.exp(-hazards)]
        yield "Baseline:" if stratum is None else f"Baseline if {equation['strata']} = {stratum}:"
        for row in (cells, *zip(*cells.values(), strict=True)):
            yield "  " + "".join(cell.ljust(14) for cell in row).rstrip()


def _describe_usage(equation: EquationData) -> Iterator[str]:
    """Yield the sentences that define the symbols, the coding, and the handling of missing values."""
    if equation["time"] is not None:
        yield f"t is the time, {equation['time']}, and H is the cumulative hazard."
    codes = [*equation["predictions"].values(), *(baseline["expression"] for baseline in equation["baselines"])]
    yield from (meaning for name, meaning in _SPECIAL_FUNCTIONS.items() if any(name in code for code in codes))
    if any(predictor["start"] for predictor in equation["predictors"]):
        yield "Effects change over time, so H(t) is the sum of its increases in each period, with that period's lp."
    if equation["incidence"] is not None:
        yield (
            "The cumulative incidence of a cause by t is a sum over the event times up to t: the fall in survival at "
            "each, times that cause's share of the increase in H. With latent classes, average it over them. It needs "
            "the whole baselines, which are in the equation's data."
        )
    if not equation["variables"]:
        yield from equation["notes"]
        return
    yield "Covariates enter in their own units: the constant includes their centring. log is the natural logarithm."
    if any("[" in term["name"] for predictor in equation["predictors"] for term in predictor["terms"]):
        yield "A condition in square brackets is 1 if it holds and 0 if not."
    for variable in equation["variables"]:
        name, levels, fill_value = variable["name"], variable["levels"], variable["if_missing"]
        if levels:
            yield f"The levels of {name} are {format_list(levels, len(levels))}."
        if variable["missing_codes"]:
            yield f"In {name}, {format_list(variable['missing_codes'])} stands for a missing value."
        if fill_value is not None:
            yield f"If {name} is missing, use {fill_value if levels else format(fill_value, '.7g')}."
    if any(variable["if_missing"] is None for variable in equation["variables"]):
        yield (
            "If a covariate without a fixed substitute is missing, its terms are replaced by their mean given the "
            "others, under a multivariate normal distribution whose parameters are in the equation's data."
        )
    yield from equation["notes"]


def _format_code(equation: EquationData, code: str) -> str:
    """Return the code of a prediction or a hazard, which holds no user text, in mathematical notation."""
    text = _FLOAT.sub(lambda match: f"{float(match[0]):.7g}", code).replace(" ** ", "^")
    text = re.sub(r"\b(np|special)\.", "", text).replace("ndtr", "Phi").replace("maximum", "max")
    text = re.sub(r"\blp\[(\d+)\]", lambda match: f"lp{_get_suffix(equation, int(match[1]))}", text)
    return re.sub(r"\bH\[(\d+)\]", lambda match: f"H{_get_suffix(equation, int(match[1]))}(t)", text)


def _get_suffix(equation: EquationData, part: int) -> str:
    """Parts are numbered from 1 in the text, if there are several."""
    return f"_{part + 1}" if equation["predictors"][-1]["part"] else ""


def _wrap_text(text: str) -> list[str]:
    return textwrap.wrap(text, LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)


def _sanitize_line(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)
