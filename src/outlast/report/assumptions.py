"""The section with tests of proportional hazards and linearity."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from outlast import plots
from outlast.errors import InputError, format_count, format_list
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.inference.estimates import adjust_false_discovery
from outlast.inference.spline_contrasts import is_spline
from outlast.inference.time_effects import list_time_spline_terms
from outlast.io.formatting import format_p_value
from outlast.models.competing_risks.cause_specific import CauseSpecificCox
from outlast.models.cox.estimator import Cox
from outlast.report.blocks import Block, Section, render_image
from outlast.report.tables import TextTable

_TITLE = "Checks of the assumptions"
_MAX_TABLE_ROWS = 10
_COX_REMEDY = "time_splines= (--time-spline) lets it change smoothly, and periods= (--periods) in steps"
_CAUSE_REMEDY = "periods= (--periods) lets it change"
_MAX_TESTED_WIDTH = 500


def build_assumptions_section(
    model: Cox, data: EvaluationSet, treatment_terms: Sequence[str] = (), time_remedy: str = _COX_REMEDY
) -> Section:
    """The `treatment_terms` are shown whatever their p-values."""
    if model.penalty_ is not None:
        return Section(_TITLE, ["A penalised fit has no tests of its assumptions; judge it by its calibration."])
    if len(model.coef_) > _MAX_TESTED_WIDTH:
        reason = f"With over {_MAX_TESTED_WIDTH:,} coefficients, these tests take too long for a report"
        return Section(_TITLE, [f"{reason}; run test_proportional_hazards and test_linearity for them."])
    if model.has_exact_ties_:
        return Section(
            _TITLE, ["A fit with exact ties has no tests of its assumptions; for those, refit with Efron's."]
        )
    roles = data.select_roles(model.residuals)
    blocks: list[Block] = []
    if changing_terms := list_time_spline_terms(model.model_.columns):
        blocks.append(f"The hazard ratios of {format_list(changing_terms)} change with time, and are not checked here.")
    if any(len(names) for term, names in model.term_columns_.items() if term not in changing_terms):
        blocks += _check_proportional_hazards(model, data, treatment_terms, time_remedy)
    try:
        tests = model.test_linearity(data.X, data.y, **roles)
    except InputError:  # there is no numeric covariate
        return Section(_TITLE, blocks)
    blocks += _summarize_tests("Linearity", tests, "Consider a spline, as in the formula term s(x) or ns(x, 3).")
    return Section(_TITLE, blocks)


def _check_proportional_hazards(
    model: Cox, data: EvaluationSet, treatment_terms: Sequence[str], remedy: str
) -> list[Block]:
    roles = data.select_roles(model.residuals)
    tests = model.test_proportional_hazards(data.X, data.y, **roles)
    remedy = f"Each such hazard ratio is an average over time; {remedy}."
    blocks = _summarize_tests("Proportional hazards", tests, remedy, treatment_terms)
    images = []
    # The residuals of one basis column mean nothing alone.
    splines = [term.name for term in model.model_.columns.encoder.formula or () if any(map(is_spline, term.factors))]
    for term in _select_terms(
        tests.iloc[:-1].drop(index=splines, errors="ignore").dropna(), 4 if len(tests) > 4 else 2, treatment_terms
    ).index:
        column = next(name for name in model.rank_coefficients(len(model.coef_)) if name in model.term_columns_[term])
        draw = partial(plots.schoenfeld, model, data.X, data.y, column, points=False, **roles)
        images.append(render_image(draw, f"{column}: smoothed scaled Schoenfeld residuals, with a 95% band.", 2.7))
    return [*blocks, images[:2], images[2:]]


def build_cause_sections(model: CauseSpecificCox, data: EvaluationSet, treatment_terms: Sequence[str]) -> list[Section]:
    """Return a section for each cause, from a `Cox` fit in which the other causes are censored."""
    sections = []
    for cause in model.causes_:
        cause_data = replace(data, y=data.y.for_cause(cause))
        cox = Cox(**model.get_params()).fit(model.select_training_columns(data.X), cause_data.y, **data.roles)
        blocks = build_assumptions_section(cox, cause_data, treatment_terms, _CAUSE_REMEDY).blocks
        sections.append(Section(f"{_TITLE}, cause {cause}", blocks))
    return sections


def _select_terms(tests: pd.DataFrame, count: int, first_terms: Sequence[str]) -> pd.DataFrame:
    """Return `count` rows: those of `first_terms`, and then those with the smallest p-values."""
    is_first = tests.index.isin(first_terms)
    return pd.concat([tests[is_first], tests[~is_first].nsmallest(count, "p")]).head(count)


def _summarize_tests(assumption: str, tests: pd.DataFrame, remedy: str, first_terms: Sequence[str] = ()) -> list[Block]:
    """Return a paragraph and a table. `tests` has one row per term, and then the global test."""
    terms = tests.iloc[:-1].assign(p_adjusted=lambda table: adjust_false_discovery(table["p"].to_numpy()))
    rejected = terms[terms["p_adjusted"] < 0.05].sort_values("p").index
    global_p = format_p_value(tests["p"].iloc[-1]) or "unknown"
    sentences = [f"{assumption}: over {format_count(len(terms), 'term')}, p = {global_p}."]
    if len(rejected):
        sentences.append(f"There is evidence against it for {format_list(rejected)}. {remedy}")
    else:
        sentences.append("No single term stands out.")
    sentences += tests.attrs["notes"]
    smallest = _select_terms(terms, _MAX_TABLE_ROWS, first_terms)
    if len(smallest) < len(terms):
        sentences.append(
            f"The table has {'the treatment and the' if first_terms else f'the {len(smallest)}'} smallest p-values."
        )
    rows = [
        [str(row.Index), f"{row.statistic:.2f}", str(row.df), format_p_value(row.p), format_p_value(row.p_adjusted)]
        for row in smallest.itertuples()
    ]
    return [" ".join(sentences), TextTable(["term", "chi-square", "df", "p", "p adjusted"], rows)]
