"""The report's curves of splines, and its joint tests."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np

from outlast import plots
from outlast.data.encoding import Frame
from outlast.data.time_spline import TimeSpline
from outlast.inference.partial_effects import list_modifiers
from outlast.inference.spline_contrasts import choose_points, list_splines
from outlast.inference.time_effects import list_changing_effects
from outlast.io import formatting
from outlast.io.input_types import TableLike
from outlast.models.cox.estimator import Cox
from outlast.models.regression.estimator import Regression
from outlast.report.blocks import Block, Image, render_image
from outlast.report.term_tables import select_term_tests, tabulate_term_tests

_MAX_CURVES = 12
_MAX_SUBGROUPS = 4  # of a covariate that interacts with a spline. With more, the curve is averaged over them


def build_term_blocks(model: Regression, X: TableLike, part: str | None) -> list[Block]:
    """Return one part's curves and tests. `X` has the training rows."""
    curves = chain(_iterate_time_curves(model), _iterate_curves(model, X, part))
    blocks: list[Block] = [list(islice(curves, _MAX_CURVES))]
    if (tests := select_term_tests(model, part)) is not None:
        blocks += [tabulate_term_tests(tests), tests.attrs["notes"][0]]
    return blocks


def _iterate_time_curves(model: Regression) -> Iterator[Image]:
    fitted = model.model_.columns
    if isinstance(model, Cox) and isinstance(fitted.periods, TimeSpline):
        for name in list_changing_effects(fitted):
            unit = "" if fitted.is_binary[fitted.encoder.column_names.index(name)] else ", per unit,"
            yield render_image(partial(plots.time_effect, model, name), f"Hazard ratio of {name}{unit} over time.")


def _iterate_curves(model: Regression, X: TableLike, part: str | None) -> Iterator[Image]:
    encoder, part_index = model.model_.columns.encoder, model.get_part_index(part)
    points = {
        spline.sources[0]: choose_points(encoder, spline)
        for spline in list_splines(encoder)
        if len(spline.sources) == 1
    }
    references = {variable: chosen.reference if chosen.is_variable else None for variable, chosen in points.items()}
    effect = model.describe_ratio(part_index) if model.get_ratio(part_index).name else "difference"
    for variable, reference in references.items():
        name = encoder.variables[variable].name
        terms = (term for term in encoder.terms if variable in term.sources)
        columns = {encoder.column_names[index] for term in terms for index in encoder.term_columns[term.name]}
        if columns <= set(model.list_excluded_columns(part)):
            continue
        for subgroup, rows in _iterate_subgroups(model, X, variable):
            for period, time in _iterate_periods(model, variable):
                draw = partial(plots.partial_effect, model, rows, name, reference=reference, part=part, time=time)
                caption = f"{part}: {effect}" if part else effect
                yield render_image(draw, f"{formatting.capitalize_first(caption)} by {name}{subgroup}{period}.")


def _iterate_subgroups(model: Regression, X: TableLike, variable: int) -> Iterator[tuple[str, TableLike]]:
    """Yield a phrase and the rows for each curve of `variable`."""
    if not (modifiers := list_modifiers(model.model_.columns, variable)):
        yield "", X
        return
    table, values = Frame(model.covariates(X)).drop_columns([]), model.read_values(X, allow_sparse=True)
    column = values[:, modifiers[0]]
    distinct = np.unique(column[~np.isnan(column) & ~np.isnan(values[:, variable])])
    if len(modifiers) > 1 or len(distinct) > _MAX_SUBGROUPS:
        yield f", averaged over {' and '.join(model.columns_used_[index] for index in modifiers)}", X
        return
    name = model.columns_used_[modifiers[0]]
    for value in distinct:
        rows = table[column == value]
        yield f", where {name} is {model.format_values(rows)[name]}", rows


def _iterate_periods(model: Regression, variable: int) -> Iterator[tuple[str, float | None]]:
    """Yield a phrase and a time for each period in which the effect of `variable` can differ."""
    fitted = model.model_.columns
    terms = [term.name for term in fitted.encoder.terms if variable in term.sources]
    design_columns = [column for term in terms for column in fitted.encoder.term_columns[term]]
    periods = fitted.periods
    if periods is None or (is_active := periods.is_active[:, np.isin(periods.source, design_columns)]).all():
        yield "", None
        return
    if isinstance(periods, TimeSpline):
        yield from ((f", at time {knot:g}", knot) for knot in periods.knots.tolist())
        return
    cuts = periods.cuts[(is_active[1:] != is_active[:-1]).any(axis=1)].tolist()
    for start, stop in pairwise([0.0, *cuts]):
        yield f", at times from {start:g} to {stop:g}", stop
    yield f", after time {cuts[-1]:g}", float(periods.cuts[-1]) * 2
