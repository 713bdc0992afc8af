"""Assemble the equation of a fitted regression."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from outlast.data.privacy.small_groups import MIN_SUBJECTS
from outlast.errors import format_list
from outlast.inference.results import RegressionResult
from outlast.io.parsing.missing_codes import DIRECTIVES
from outlast.models.regression import recalibration
from outlast.models.regression.equation.design import ExplicitDesign, Record, build_sum
from outlast.models.regression.equation.expressions import Expression
from outlast.models.regression.equation.powers import Product
from outlast.models.regression.equation.response import ResponseFormulas
from outlast.models.regression.equation.text import format_equation
from outlast.numerics.arrays import Vector

MAX_PRINTED_TIMES = 8


class Equation(dict[str, Any]):
    """The result of `export_equation`: a dictionary that `json.dumps` accepts, and that prints as text for a paper."""

    def __repr__(self) -> str:
        return format_equation(self)


def build_equation(
    result: RegressionResult, response: ResponseFormulas, description: str, times: Vector | None
) -> Equation:
    """`description` names the model. The text gives a step baseline at `times`, or by default at round ones."""
    columns, roles = result.columns, result.roles
    design = ExplicitDesign(columns)
    cuts = [] if columns.periods is None else columns.periods.cuts.tolist()
    is_active = np.ones((1, len(columns.names))) if columns.periods is None else columns.periods.is_active
    intercepts, offset_coefficients = (
        np.broadcast_to(values, len(result.parts)).tolist()
        for values in (response.intercepts, response.offset_coefficients)
    )
    predictors, imputed_predictors = [], []
    for index, part in enumerate(result.parts):
        fixed: list[tuple[Product, float]] = [((), intercepts[index])]
        if (name := roles.offset_name) is not None:
            weight = offset_coefficients[index]
            fixed += [((Expression(f"x[{name!r}]", name),), weight), ((), -weight * roles.offset_centre)]
        for start, stop, mask in zip([0.0, *cuts], [*cuts, None], is_active[:, columns.indices], strict=True):
            coef = np.bincount(columns.source, result.predictor.coef[index] * mask, len(columns.centre)).astype(float)
            heading = {"part": index, "label": part.label, "start": start, "stop": stop}
            predictors.append(heading | build_sum([*design.combine_columns(coef), *fixed]))
            imputed_predictors.append(build_sum(fixed) | {"coefficients": coef.tolist()})
    has_steps = any("times" in baseline for baseline in response.baselines)
    if times is None:
        times = _choose_round_times(roles.last_time) if has_steps else np.zeros(0)
    return Equation(
        model=description,
        outcome=roles.outcome.event if result.target is None else result.target.name,
        time=None if result.target is not None else _describe_time(result),
        variables=list(_describe_variables(design)),
        offset=roles.offset_name,
        strata=roles.strata_name,
        predictors=predictors,
        baselines=list(response.baselines),
        predictions=dict(response.predictions),
        incidence=response.incidence,
        missing=design.describe_imputation() | {"predictors": imputed_predictors},
        printed_times=times.tolist(),
        notes=[
            *_describe_shrinkage(result),
            *response.notes,
            *recalibration.list_notes(result),
            *describe_equation_omissions(result),
        ],
    )


def describe_equation_omissions(result: RegressionResult) -> Iterator[str]:
    """Yield a sentence on each way in which the equation of a redacted `result` differs from the fitted model."""
    groups, small = result.columns.small_groups, f"fewer than {MIN_SUBJECTS} subjects"
    if result.roles.has_withheld_strata:
        yield f"The equation leaves out the strata with {small}."
    if groups is None or not groups.is_redacted:
        return
    if groups.has_levels:
        yield (
            f"Some levels have {small}, so the means and covariances for missing values are rounded. That slightly "
            "changes the predictions of incomplete rows. Such a level's coefficient reflects its patients' outcomes; "
            "merge it with another before publishing."
        )
    if groups.sparse_variables:
        names = format_list(result.columns.encoder.variables[index].name for index in groups.sparse_variables)
        yield f"The equation does not apply to a row with a value of {names}, which {small} had."


def _describe_shrinkage(result: RegressionResult) -> Iterator[str]:
    if any(part.shrinkage != 1 or part.alpha is not None or part.predictor_kind != "fit" for part in result.parts):
        yield (
            "These are the coefficients that predictions use, which are shrunk against overfitting. Take effects and "
            "their intervals from the model's summary."
        )


def _describe_time(result: RegressionResult) -> str:
    outcome = result.roles.outcome
    if outcome.calendar is not None:
        return f"in {outcome.calendar.unit} since {outcome.calendar.start!r}"
    return f"in the units of the column {outcome.time!r}"


def _describe_variables(design: ExplicitDesign) -> Iterator[Record]:
    for index, (name, levels, missing_codes) in enumerate(design.columns.encoder.variables):
        fill_value = design.writer.fill_values.get(index)
        yield {
            "name": name,
            "levels": levels and list(levels),
            "missing_codes": [code for code in missing_codes if code not in DIRECTIVES],
            "if_missing": levels[0] if levels and fill_value is not None else fill_value,
        }


def _choose_round_times(last_time: float) -> Vector:
    """Return the multiples, up to `last_time`, of 1, 2 or 5 times a power of ten."""
    if not last_time > 0:
        return np.zeros(1)
    steps = np.array([1, 2, 5, 10]) * 10.0 ** np.floor(np.log10(last_time / MAX_PRINTED_TIMES))
    step = steps[last_time / steps < MAX_PRINTED_TIMES + 1][0]
    return step * np.arange(1, last_time // step + 1)
