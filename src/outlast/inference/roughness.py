"""The roughness penalties of a model's smooth terms, before their strengths are chosen."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from outlast.data.encoding import Encoder, bases
from outlast.data.encoding.natural_splines import decompose_roughness
from outlast.data.encoding.terms import Term, multiply_columns
from outlast.data.periods import Periods
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError
from outlast.numerics.arrays import Index, Mask, Matrix

TESTED_COMPONENTS = 3  # of each curve beyond its straight line: the smoothest, which tests leave unpenalised


class Roughness(NamedTuple):
    """One term's penalty, `strength * |root @ coef|^2 / 2`.

    Attributes:
        columns: Marks the term's columns.
        root: A row for each penalised component of the term's curves. The rows are orthogonal.
        is_tested: Marks the rows among the first `TESTED_COMPONENTS` of their curve.
        fixed_df: The effective degrees of freedom of those components together, or 0 if the data choose them.
    """

    name: str
    columns: Mask
    root: Matrix
    is_tested: Mask
    fixed_df: float = 0.0

    def select_columns(self, selection: Mask | Index) -> Self:
        root = self.root[:, selection]
        rows = root.any(axis=1)
        return self._replace(columns=self.columns[selection], root=root[rows], is_tested=self.is_tested[rows])


def select_roughness(terms: tuple[Roughness, ...], selection: Mask | Index) -> tuple[Roughness, ...]:
    """Return the penalties of some columns, without the terms that are left with no penalised component."""
    return tuple(selected for term in terms if len((selected := term.select_columns(selection)).root))


def list_penalised_terms(encoder: Encoder) -> list[Term]:
    return [term for term in encoder.formula or () if any(f.basis == bases.PENALISED for f in term.factors)]


def build_roughness(encoder: Encoder, periods: Periods | None) -> tuple[Roughness, ...]:
    """Return the penalties over all the columns of `encoder`, or of its expansion by `periods`."""
    sources = np.arange(encoder.term_bounds[-1]) if periods is None else periods.source
    terms = tuple(_build_term_roughness(encoder, term, sources) for term in list_penalised_terms(encoder))
    if not isinstance(periods, TimeSpline):
        return terms
    for term in terms:
        if not periods.is_active[:, term.columns].all():
            raise InputError(f"time_splines cannot name the penalised spline {term.name!r}; use ns() for it.")
    return (*terms, *_iterate_time_roughness(encoder, periods)) if periods.is_penalised else terms


def _build_term_roughness(encoder: Encoder, term: Term, sources: Index) -> Roughness:
    """An interaction has a curve for each column of its other factors, and the curves share one strength."""
    splines = [factor for factor in term.factors if factor.basis == bases.PENALISED]
    if len(splines) > 1:
        raise InputError(f"The term {term.name!r} multiplies two penalised splines; use ns() for one of them.")
    (spline,) = splines
    blocks = [np.ones((1, len(factor.get_labels(encoder.variables))), np.intp) for factor in term.factors]
    blocks[term.factors.index(spline)] = np.arange(bases.count_columns(bases.PENALISED, spline.parameters))[None]
    span = encoder.term_columns[term.name]
    orders = np.zeros(encoder.term_bounds[-1], np.intp)  # 0 for the straight line, and outside the term
    orders[span] = multiply_columns(blocks)[0]
    orders = orders[sources]
    penalised = np.flatnonzero(orders)
    roots = decompose_roughness(bases.get_breakpoints(bases.PENALISED, spline.parameters))[1]
    root = np.zeros((len(penalised), len(sources)))
    root[np.arange(len(penalised)), penalised] = roots[orders[penalised] - 1]
    fixed_df = max(bases.get_fixed_df(spline.parameters) - 1, 0.0) * np.count_nonzero(orders == 1)
    return Roughness(term.name, np.isin(sources, span), root, orders[penalised] <= TESTED_COMPONENTS, fixed_df)


def _iterate_time_roughness(encoder: Encoder, spline: TimeSpline) -> Iterator[Roughness]:
    """Roughness is measured with the knots evenly spaced, so that a long tail of follow-up is no more flexible."""
    if (knot_count := len(spline.knots)) < 3:
        return
    components, roots = decompose_roughness(tuple(map(float, range(knot_count))))
    curve_root = (components * roots).T @ spline.is_active
    for name, span in encoder.term_columns.items():
        columns = np.isin(spline.source, span)
        if not spline.is_active[:, columns].all():
            root = np.vstack([curve_root * (spline.source == source) for source in span])
            is_tested = np.tile(np.arange(len(roots)) < TESTED_COMPONENTS, len(span))
            yield Roughness(f"{name} over time", columns, root, is_tested)
