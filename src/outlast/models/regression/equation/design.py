"""The columns of a design matrix, and any linear combination of them, as sums of explicit terms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from outlast.data.encoding.terms import Factor, Term
from outlast.inference.fitted_columns import FittedColumns
from outlast.models.regression.equation.expressions import NEVER, ExpressionWriter, join_tests
from outlast.models.regression.equation.powers import Product, expand_in_powers
from outlast.numerics.arrays import Matrix, Vector

type Record = dict[str, Any]
"""A JSON object."""


class ExpandedTerm(NamedTuple):
    """The term's columns are its `products` times `matrix`. `missing_test` marks the rows that impute them."""

    products: list[Product]
    matrix: Matrix
    missing_test: str


@dataclass(frozen=True)
class ExplicitDesign:
    columns: FittedColumns

    @cached_property
    def writer(self) -> ExpressionWriter:
        return ExpressionWriter(self.columns.encoder)

    @cached_property
    def terms(self) -> list[ExpandedTerm]:
        """The encoder's terms, and then its missing indicators."""
        encoder = self.columns.encoder
        indicators = (self.writer.write_empty_test(variable) for variable, _ in encoder.fill_values)
        return [
            *map(self._expand_term, encoder.terms),
            *(ExpandedTerm([(indicator,)], np.ones((1, 1)), NEVER) for indicator in indicators),
        ]

    def combine_columns(self, coef: Vector) -> Iterator[tuple[Product, float]]:
        """Yield the weighted products whose sum is (design - centre) @ `coef`."""
        yield (), -float(self.columns.centre @ coef)
        for term, start in zip(self.terms, self.columns.encoder.term_bounds.tolist(), strict=False):
            weights = term.matrix @ coef[start : start + term.matrix.shape[1]]
            yield from zip(term.products, weights.tolist(), strict=True)

    def describe_imputation(self) -> Record:
        """Return the design's columns, with the normal distribution from which missing ones are imputed."""
        sums = (
            {"is_missing": term.missing_test} | build_sum(zip(term.products, weights, strict=True))
            for term in self.terms
            for weights in term.matrix.T.tolist()
        )
        items = zip(self.columns.encoder.column_names, self.columns.centre.tolist(), sums, strict=True)
        record: Record = {"columns": [{"name": name, "mean": mean} | column for name, mean, column in items]}
        imputer = self.columns.imputer
        if imputer.is_full_rank:
            return record | {"covariance": imputer.compute_covariance().tolist()}
        loadings, residual_variances = imputer.compute_factor_model()
        return record | {"loadings": loadings.tolist(), "residual_variances": residual_variances.tolist()}

    def _expand_term(self, term: Term) -> ExpandedTerm:
        products, matrix = self._expand_factor(term.factors[0])
        for other_products, other_matrix in map(self._expand_factor, term.factors[1:]):  # the first varies fastest
            products = [product + other for other in other_products for product in products]
            matrix = np.kron(other_matrix, matrix)
        return ExpandedTerm(products, matrix, join_tests(list(map(self.writer.write_missing_test, term.factors))))

    def _expand_factor(self, factor: Factor) -> tuple[list[Product], Matrix]:
        variables = self.columns.encoder.variables
        if (levels := factor.get_levels(variables)) is not None and not factor.logical:
            coded = levels[-len(factor.get_labels(variables)) :]
            return [(self.writer.write_level_test(factor.sources[0], level),) for level in coded], np.eye(len(coded))
        argument = self.writer.write_argument(factor)
        if factor.basis is not None:
            return expand_in_powers(factor.basis, factor.parameters, argument)
        if levels is not None:  # a column for false, and one for true
            return [(), (argument,)], np.array([[1.0, 0.0], [-1.0, 1.0]])
        return [(argument,)], np.ones((1, 1))


def build_sum(weighted_products: Iterable[tuple[Product, float]]) -> Record:
    """Return a `constant` and `terms`. Equal products are merged, and those without weight are left out."""
    weights: dict[Product, float] = {}
    first_orders: dict[Product, Product] = {}
    for product, weight in weighted_products:
        key = first_orders.setdefault(tuple(sorted(product)), product)
        weights[key] = weights.get(key, 0.0) + weight
    constant = weights.pop((), 0.0)
    terms = [
        {
            "name": " * ".join(factor.text for factor in product),
            "expression": " * ".join(factor.code for factor in product),
            "coefficient": weight,
        }
        for product, weight in weights.items()
        if weight
    ]
    return {"constant": constant, "terms": terms}
