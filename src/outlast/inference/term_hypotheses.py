"""The hypotheses of an analysis-of-variance table: each covariate's effect, its curvature and its interactions.

Each tests some terms against the simpler products of factors that it allows in their place. So the test of `age` in
`ns(age, 3) * sex` allows `sex`, and that of its nonlinear part allows `age * sex`.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outlast.data.encoding.probes import Probes
from outlast.data.encoding.terms import Factor, Term, multiply_columns
from outlast.inference.constraints import (
    PROBES_PER_COLUMN,
    Constraint,
    assign_periods,
    derive_constraint,
    evaluate_terms,
    select_term_indices,
)
from outlast.inference.fitted_columns import FittedColumns
from outlast.numerics.arrays import Matrix

type Product = tuple[Factor, ...]
"""Every product of some of these factors' columns, with the constant."""

ALL_NONLINEAR, ALL_INTERACTIONS, ALL_TERMS = "(all nonlinear)", "(all interactions)", "(all terms)"


@dataclass(frozen=True)
class TermHypotheses:
    columns: FittedColumns

    def __iter__(self) -> Iterator[tuple[str, Constraint]]:
        """Yield each row's label and constraint. A total is left out if it would repeat its only part."""
        encoder = self.columns.encoder
        nonlinear_count = 0
        for sources, label in self._groups.items():
            terms = [term for term in self._terms_by_source[min(sources)] if sources <= set(term.sources)]
            without = [_drop_source(term, source) for term in terms for source in sources]
            yield label, self._constrain_to_zero([term.name for term in terms], without)
            nonlinear = self._constrain_to_lines(terms, sources, without)
            nonlinear_count += len(sources) == 1 and nonlinear.df > 0
            parts = {"nonlinear": nonlinear}
            if higher := [term for term in terms if sources < set(term.sources)]:
                within = [tuple(f for f in term.factors if sources >= set(f.sources)) for term in higher]
                parts["interactions"] = self._derive([term.name for term in higher], [*without, *within])
            if self.columns.periods is not None:
                parts["time-varying"] = self._derive([term.name for term in terms], None)
            yield from ((f"{label} ({name})", constraint) for name, constraint in parts.items() if constraint.df)
        for name in list(encoder.term_columns)[len(encoder.terms) :]:  # missing indicators
            yield name, self._constrain_to_zero([name], [])
        if nonlinear_count > 1:
            yield ALL_NONLINEAR, self._constrain_to_lines(encoder.terms, range(len(encoder.variables)), [])
        interactions = [term for term in encoder.terms if len(term.factors) > 1 and len(term.sources) > 1]
        if len({tuple(term.sources) for term in interactions}) > 1:
            main_effects = [(factor,) for term in interactions for factor in term.factors]
            yield ALL_INTERACTIONS, self._derive([term.name for term in interactions], main_effects)
        if encoder.term_columns:
            yield ALL_TERMS, self._constrain_to_zero(list(encoder.term_columns), [])

    @cached_property
    def _groups(self) -> dict[frozenset[int], str]:
        """The label of each covariate and then of each interaction, by the variables that it reads."""
        encoder = self.columns.encoder
        groups: dict[frozenset[int], str] = {}
        for term in encoder.terms:
            for factor in term.factors:
                label = encoder.variables[factor.sources[0]].name if len(factor.sources) == 1 else factor.name
                groups.setdefault(frozenset(factor.sources), label)
        for term in encoder.terms:
            labels = dict.fromkeys(groups[frozenset(factor.sources)] for factor in term.factors)
            groups.setdefault(frozenset(term.sources), ":".join(labels))
        return groups

    @cached_property
    def _terms_by_source(self) -> dict[int, list[Term]]:
        terms: dict[int, list[Term]] = {}
        for term in self.columns.encoder.terms:
            for source in term.sources:
                terms.setdefault(source, []).append(term)
        return terms

    def _constrain_to_zero(self, names: Sequence[str], allowed: Sequence[Product]) -> Constraint:
        """Only a category that keeps its reference level can contribute anything that the hypothesis allows."""
        encoder = self.columns.encoder
        factors = (f for name in names if name in encoder.terms_by_name for f in encoder.terms_by_name[name].factors)
        if any(factor.all_levels and factor.get_levels(encoder.variables) for factor in factors):
            return self._derive(names, allowed)
        return Constraint(select_term_indices(self.columns, names))

    def _constrain_to_lines(
        self, terms: Sequence[Term], sources: Collection[int], allowed: Sequence[Product]
    ) -> Constraint:
        products = {
            term.name: tuple(self._linearise(f) if all(s in sources for s in f.sources) else f for f in term.factors)
            for term in terms
        }
        changed = [term.name for term in terms if products[term.name] != term.factors]
        return self._derive(changed, [*allowed, *(products[name] for name in changed)])

    def _linearise(self, factor: Factor) -> Factor:
        """Return the straight line in a numeric variable or, if the model has only a transform of it, in the first."""
        if len(factor.sources) > 1:
            return factor._replace(basis=None, parameters=())
        (source,) = factor.sources
        if self.columns.encoder.variables[source].levels is not None:
            return factor
        forms = [f for term in self._terms_by_source[source] for f in term.factors if f.sources == factor.sources]
        line = min(forms, key=lambda form: form.expression is not None)
        return (factor if line.expression == factor.expression else line)._replace(basis=None, parameters=())

    def _derive(self, names: Sequence[str], allowed: Sequence[Product] | None) -> Constraint:
        """`allowed` can differ between periods. None allows the terms themselves, if they are constant over time."""
        columns, encoder = self.columns, self.columns.encoder
        if not len(indices := select_term_indices(columns, names)):
            return Constraint(indices)
        tested = [encoder.terms_by_name[name].factors for name in names if name in encoder.terms_by_name]
        products = list(dict.fromkeys(tested if allowed is None else allowed))
        cuts = np.zeros(0) if columns.periods is None else columns.periods.cuts
        width = sum(math.prod(len(f.get_labels(encoder.variables)) + 1 for f in product) for product in tested)
        factors = [(encoder, factor) for product in tested for factor in product]
        probes = Probes(factors, PROBES_PER_COLUMN * (width + len(names)) * (len(cuts) + 1))
        times, indicators = assign_periods(cuts, probes.row_count)
        constant = np.ones((probes.row_count, 1))

        def build_span(product: Product) -> Matrix:
            blocks = [np.hstack([constant, probes.build_columns(encoder, factor)]) for factor in product]
            return multiply_columns([constant if allowed is None else indicators, *blocks])

        span = np.hstack([indicators, *map(build_span, products)])
        return derive_constraint(indices, evaluate_terms(columns, names, probes, times), span)


def _drop_source(term: Term, source: int) -> Product:
    return tuple(factor for factor in term.factors if source not in factor.sources)
