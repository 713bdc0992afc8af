"""Find the constraint that reduces one model's linear predictor to that of another."""

from dataclasses import replace

import numpy as np

from outlast.data.encoding.probes import Probes
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError, format_list
from outlast.inference.constraints import (
    PROBES_PER_COLUMN,
    RANK_TOLERANCE,
    Constraint,
    assign_periods,
    compute_residuals,
    derive_constraint,
    evaluate_terms,
    select_term_indices,
)
from outlast.inference.fitted_columns import FittedColumns


def derive_nesting_constraint(reduced: FittedColumns, full: FittedColumns) -> Constraint:
    """Return the constraint on the coefficients of `full`. Raise InputError if `reduced` is not nested in it."""
    if reduced.encoder.intercept != full.encoder.intercept:
        raise InputError("Only one of the two formulas removes the intercept; write '- 1' in both or in neither.")
    if reduced.periods is not None and full.periods is not None:
        knots = [p.knots if isinstance(p, TimeSpline) else np.zeros(0) for p in (reduced.periods, full.periods)]
        if not np.array_equal(knots[0], knots[1]):
            raise InputError("Two models with effects that change with time need the same time_knots; or compare aic_.")
    reduced_names, full_names = _list_related_terms(reduced, full)
    pairs = ((reduced, reduced_names), (full, full_names))
    factors = [
        (columns.encoder, factor)
        for columns, names in pairs
        for name in names
        if name in columns.encoder.terms_by_name
        for factor in columns.encoder.terms_by_name[name].factors
    ]
    cuts = np.union1d(*(np.zeros(0) if columns.periods is None else columns.periods.cuts for columns, _ in pairs))
    width = sum(len(columns.encoder.term_columns[name]) + 1 for columns, names in pairs for name in names)
    probes = Probes(
        factors, PROBES_PER_COLUMN * (width + 1) * (len(cuts) + 1), _find_ranges(reduced) | _find_ranges(full)
    )
    times, indicators = assign_periods(cuts, probes.row_count)
    constants = indicators * full.encoder.intercept
    reduced_design = evaluate_terms(reduced, reduced_names, probes, times)

    every_column = replace(full, indices=np.arange(len(full.names)))
    span = np.hstack([constants, evaluate_terms(every_column, full_names, probes, times)])
    is_outside = np.linalg.norm(compute_residuals(reduced_design, span)[0], axis=0) > RANK_TOLERANCE
    if is_outside.any():
        outside = set(select_term_indices(reduced, reduced_names)[is_outside].tolist())
        names = [name for name in reduced_names if outside.intersection(select_term_indices(reduced, [name]).tolist())]
        raise InputError(
            f"The models are not nested: the full model cannot represent {format_list(names)} of the reduced one. Give "
            "the smaller model first, and write shared terms and knots alike. Compare other models by aic_."
        )
    # A term that is unrelated to the reduced model has no part in its span.
    related = select_term_indices(full, full_names)
    constraint = derive_constraint(
        related, evaluate_terms(full, full_names, probes, times), np.hstack([constants, reduced_design])
    )
    added = select_term_indices(full, _list_added_terms(reduced, full, full_names))
    indices = np.append(constraint.indices, added)
    weights = None
    if constraint.weights is not None:
        weights = np.vstack([constraint.expand_weights(indices), Constraint(added).expand_weights(indices)])
    constraint = Constraint(indices, weights)
    if constraint.df != len(full.indices) - len(reduced.indices):
        raise InputError(
            "The two models left out different columns as not estimable, so they cannot be compared. Remove the "
            "redundant columns that their notes name."
        )
    return constraint


def _list_related_terms(reduced: FittedColumns, full: FittedColumns) -> tuple[list[str], list[str]]:
    """Return the terms of each model that need probes.

    Those are the terms that share a variable with one that only `reduced` has, or that only `full` has but whose
    variables `reduced` reads. A wide model has few.
    """
    reduced_variables = set().union(*(_get_variables(reduced, name) for name in reduced.terms))
    differing: set[str] = set()
    for name in reduced.terms:
        if _describe_term(reduced, name) != _describe_term(full, name):
            differing |= _get_variables(reduced, name)
    for name in full.terms.keys() - reduced.terms.keys():
        if not reduced_variables.isdisjoint(variables := _get_variables(full, name)):
            differing |= variables
    reduced_names, full_names = (
        [name for name in columns.terms if not differing.isdisjoint(_get_variables(columns, name))]
        for columns in (reduced, full)
    )
    return reduced_names, full_names


def _list_added_terms(reduced: FittedColumns, full: FittedColumns, related_names: list[str]) -> list[str]:
    return [name for name in full.terms if name not in reduced.terms and name not in related_names]


def _get_variables(columns: FittedColumns, term_name: str) -> set[str]:
    encoder = columns.encoder
    term = encoder.terms_by_name.get(term_name)
    return {term_name} if term is None else {encoder.variables[source].name for source in term.sources}


def _describe_term(columns: FittedColumns, name: str) -> object:
    """Return a value that is equal for two models if they have the term with the same fitted columns."""
    if name not in columns.terms:
        return None
    term = columns.encoder.terms_by_name.get(name)
    parameters = term and [factor.parameters for factor in term.factors]
    return parameters, [columns.fitted_names[position] for position in columns.terms[name]]


def _find_ranges(columns: FittedColumns) -> dict[str, tuple[float, float]]:
    """Return the mean plus or minus one standard deviation of each variable that is a column of the design.

    The range of a variable with a positive mean is positive, so that its logarithm is defined.
    """
    encoder, ranges = columns.encoder, {}
    for variable, column in zip(encoder.plain_variables.tolist(), encoder.term_bounds.tolist(), strict=False):
        mean, spread = float(columns.centre[column]), float(columns.imputer.variance[column]) ** 0.5
        if variable >= 0 and spread > 0:
            lower = max(mean - spread, mean / 10) if mean > 0 else mean - spread
            ranges[encoder.variables[variable].name] = (lower, mean + spread)
    return ranges
