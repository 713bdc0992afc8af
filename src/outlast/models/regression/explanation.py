"""Each covariate's contribution to a regression's linear predictors, or to a function of them.

The reference patient has every factor of the formula at its training mean. A main effect then contributes its centred
columns times their coefficients, and an interaction is divided among its factors by their Shapley values.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np

from outlast.data.encoding import Frame
from outlast.data.encoding.terms import Factor, Term
from outlast.data.encoding.variables import Variable
from outlast.inference.fitted_columns import FittedColumns
from outlast.models.contributions import build_quadrature, spread_remainder
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.sparse_matrix import SparseMatrix, build_indicators

PATH_NODES = 8
MIN_SPARSE_VARIABLES = 100
DIFFERENCE_STEP = 1e-6  # of a linear predictor


class PredictorDecomposition:
    """Splits the centred linear predictors of the rows of `frame` by variable.

    Attributes:
        coefs: Periods by predictors by the encoder's design columns.
        reference: Periods by predictors, for the reference patient. They are zero without interactions.
    """

    def __init__(self, columns: FittedColumns, fitted_coef: Matrix, frame: Frame) -> None:
        self._columns, self._encoder, self._frame = columns, columns.encoder, frame
        self._centred = columns.read_centred(frame)
        is_active = [1.0] if columns.periods is None else columns.periods.is_active[:, columns.indices]
        self.coefs = np.array([
            [np.bincount(columns.source, coef * mask, len(columns.centre)) for coef in fitted_coef]
            for mask in is_active
        ])  # fmt: skip
        interactions = self._encoder.computed_terms.items()
        self._means = {j: list(map(self._find_mean, term.factors)) for j, term in interactions if len(term.factors) > 1}
        self._reference_row = np.zeros(len(columns.centre))
        for index, means in self._means.items():
            span = self._get_span(index)
            self._reference_row[span] = reduce(np.kron, reversed(means)) - columns.centre[span]
        self.reference = self.coefs @ self._reference_row

    def split_predictor(self, coef: Vector) -> Matrix:
        """Return rows by variables. A row sums to its design times `coef`, less the reference patient's.

        The result is a `SparseMatrix` for a sparse table of many variables.
        """
        encoder = self._encoder
        bounds, filled = encoder.term_bounds, [variable for variable, _ in encoder.fill_values]
        if isinstance(self._centred, SparseMatrix):
            terms = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
            if encoder.formula is None and len(encoder.variables) >= MIN_SPARSE_VARIABLES:
                variables = np.r_[np.arange(len(encoder.variables)), filled].astype(np.intp)[terms]
                return self._centred.combine_columns(build_indicators(variables, len(encoder.variables), coef))
            products = self._centred.combine_columns(build_indicators(terms, len(bounds) - 1, coef)).toarray()
            bounds = np.arange(len(bounds))
        else:
            products = self._centred * coef
        if encoder.is_identity:
            return products
        contributions = np.zeros((len(products), len(encoder.variables)))
        plain_terms = np.flatnonzero(encoder.plain_variables >= 0)
        contributions[:, encoder.plain_variables[plain_terms]] = products[:, bounds[plain_terms]]
        for column, variable in enumerate(filled, products.shape[1] - len(filled)):
            contributions[:, variable] += products[:, column]
        for index, term in encoder.computed_terms.items():
            total = products[:, bounds[index] : bounds[index + 1]].sum(axis=1)
            shares = [total] if len(term.factors) == 1 else self._split_interaction(index, coef, total)
            for factor, share in zip(term.factors, shares, strict=True):
                sources = sorted(set(factor.sources))
                contributions[:, sources] += share[:, None] / len(sources)
        return contributions

    def split_function(self, function: Callable[[Matrix, Vector], Vector], offset: Vector) -> tuple[Matrix, Vector]:
        """Integrate the gradient of `function(eta, offset)` along a line from the reference patient to each row.

        `eta` is periods by predictors by rows. Return the contributions, as rows by variables with a last column for
        the offset, and each row's value of `function` at the reference.
        """
        coefs = np.concatenate(self.coefs)

        def evaluate(point: Matrix) -> Vector:
            return function(point[:-1].reshape(*self.reference.shape, len(offset)), point[-1])

        start = np.outer(np.append(self.reference, 0.0), np.ones(len(offset)))
        end = np.vstack([*(linalg.matvec_keeping_ties(self._centred, coef) for coef in coefs), offset])
        slopes = np.zeros(start.shape)
        for node, weight in zip(*build_quadrature(PATH_NODES), strict=True):
            point = start + node * (end - start)
            value = evaluate(point)
            for index, step in enumerate(DIFFERENCE_STEP * np.eye(len(point))[: len(coefs) + offset.any()]):
                slopes[index] += weight * (evaluate(point + step[:, None]) - value) / DIFFERENCE_STEP
        by_variable = sum(
            slope[:, None] * np.asarray(self.split_predictor(coef))
            for slope, coef in zip(slopes[:-1], coefs, strict=True)
        )
        reference = evaluate(start)
        contributions = np.column_stack([by_variable, slopes[-1] * offset])
        return spread_remainder(contributions, evaluate(end) - reference), reference

    def _get_span(self, term_index: int) -> slice:
        return slice(*self._encoder.term_bounds[term_index : term_index + 2])

    def _split_interaction(self, index: int, coef: Vector, total: Vector) -> list[Vector]:
        """Return each factor's Shapley value, which for a product equals its integrated gradient."""
        factors, means, span = self._encoder.terms[index].factors, self._means[index], self._get_span(index)
        blocks = [factor.build_columns(self._filled_values, self._encoder.variables) for factor in factors]
        deviations = [np.nan_to_num(block - mean) for block, mean in zip(blocks, means, strict=True)]
        shares = np.zeros((len(factors), len(total)))
        for node, weight in zip(*build_quadrature((len(factors) + 1) // 2), strict=True):
            points = [mean + node * deviation for mean, deviation in zip(means, deviations, strict=True)]
            for j, deviation in enumerate(deviations):
                shares[j] += weight * _multiply_blocks([*points[:j], deviation, *points[j + 1 :]], coef[span])
        # The columns of an incomplete interaction are imputed whole. The missing factors share what that adds.
        is_missing = np.array([np.isnan(block).any(axis=1) for block in blocks])
        remainder = total - self._reference_row[span] @ coef[span] - shares.sum(axis=0)
        return list(shares + remainder * is_missing / np.maximum(is_missing.sum(axis=0), 1))

    @cached_property
    def _filled_values(self) -> Matrix:
        """The values, with the fill values of any missing indicators."""
        values = self._encoder.read_values(self._frame, allow_sparse=True).copy()
        for variable, fill_value in self._encoder.fill_values:
            if (is_missing := np.isnan(values[:, variable])).any():
                values[is_missing, variable] = fill_value
        return values

    def _find_mean(self, factor: Factor) -> Vector:
        """Return the training means of the columns of `factor`.

        They are known from its main effect, or from a term that crosses it with all levels of categories. Otherwise a
        category's levels count as equally frequent, and a number's origin is zero, as the formula implies.
        """
        variables = self._encoder.variables
        levels, width = factor.get_levels(variables), len(factor.get_labels(variables))
        for index, term in enumerate(self._encoder.terms):
            if (axis := _find_marginal_axis(term, factor, variables)) is not None:
                widths = [len(other.get_labels(variables)) for other in term.factors]
                centre = self._columns.centre[self._get_span(index)].reshape(widths, order="F")
                mean = np.moveaxis(centre, axis, 0).reshape(widths[axis], -1).sum(axis=1)
                return np.r_[1 - mean.sum(), mean][-width:]  # either coding may lack the reference level
        return np.full(width, 0.0 if levels is None else 1 / len(levels))


def _find_marginal_axis(term: Term, factor: Factor, variables: Sequence[Variable]) -> int | None:
    """Return the index of `factor` in `term`, if the columns of each other factor sum to 1."""
    names = [other.name for other in term.factors]
    is_marginal = all(
        other.all_levels and other.get_levels(variables) for other in term.factors if other.name != factor.name
    )
    return names.index(factor.name) if factor.name in names and is_marginal else None


def _multiply_blocks(blocks: Sequence[Matrix], coef: Vector) -> Vector:
    """Return the row-wise product of `blocks`, in which the first varies fastest, times `coef`."""
    result = np.broadcast_to(coef, (len(blocks[0]), len(coef)))
    for block in blocks:
        row_count, width = block.shape
        result = np.einsum("ikj,ij->ik", result.reshape(row_count, result.shape[1] // width, width), block)
    return result[:, 0]
