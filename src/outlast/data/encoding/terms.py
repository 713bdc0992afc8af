"""The terms of a model, and the columns of the design matrix that each generates."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from outlast.data.encoding import bases
from outlast.data.encoding.expressions import evaluate_expression
from outlast.data.encoding.syntax import parse_expression
from outlast.data.encoding.variables import Variable
from outlast.io.parsing import columns
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.numerics.memory import require_dense_memory


class Factor(NamedTuple):
    """One operand of an interaction, or a whole main effect.

    Attributes
    ----------
    sources
        The indices of the variables that it reads.
    expression
        Arithmetic on those variables, each written as its index in quotes; None for the variable itself.
    basis, parameters
        The name of a spline or other expansion, if any, and its fitted parameters.
    all_levels
        Whether a category has a column for its reference level too.
    logical
        Whether it is true or false. With `all_levels` it then has a column for each, as in R.
    """

    name: str
    sources: tuple[int, ...]
    expression: str | None = None
    basis: str | None = None
    parameters: tuple[float, ...] = ()
    all_levels: bool = False
    logical: bool = False

    def evaluate_argument(self, values: Matrix, variables: Sequence[Variable]) -> Vector:
        """Return the factor's value in each row, before any basis expansion or dummy coding."""
        if self.expression is None:
            return values[:, self.sources[0]]

        def get_code(source: str, level: str) -> int:
            levels = variables[int(source)].levels or ()
            return levels.index(level) if level in levels else -1

        with np.errstate(all="ignore"):
            return evaluate_expression(parse_expression(self.expression), lambda name: values[:, int(name)], get_code)

    def get_levels(self, variables: Sequence[Variable]) -> tuple[str, ...] | None:
        """Return the levels by which it is coded, or None if it is coded as a number."""
        if self.logical and self.all_levels:
            return ("False", "True")
        return variables[self.sources[0]].levels if self.expression is None else None

    def build_columns(self, values: Matrix, variables: Sequence[Variable]) -> Matrix:
        return self.expand_argument(self.evaluate_argument(values, variables), variables)

    def expand_argument(self, x: Vector, variables: Sequence[Variable]) -> Matrix:
        if (levels := self.get_levels(variables)) is None:
            return x[:, None] if self.basis is None else bases.expand_basis(self.basis, x, self.parameters)
        if self.logical:  # a mean that fills a missing logical value is a probability of being true
            return np.column_stack([1 - x, x])
        require_dense_memory(len(x), len(levels), f"merge the rare levels of {self.name!r}")
        return np.where(np.isnan(x[:, None]), np.nan, x[:, None] == np.array(self._get_coded_levels(levels)))

    def get_labels(self, variables: Sequence[Variable]) -> list[str]:
        if (levels := self.get_levels(variables)) is not None:
            return [f"{self.name}={levels[code]}" for code in self._get_coded_levels(levels)]
        count = 1 if self.basis is None else bases.count_columns(self.basis, self.parameters)
        return [self.name] if count == 1 else [f"{self.name}[{index + 1}]" for index in range(count)]

    def _get_coded_levels(self, levels: tuple[str, ...]) -> range:
        """Return the codes that have a column. A single level keeps its own, so that it is reported as constant."""
        return range(0 if self.all_levels or len(levels) == 1 else 1, len(levels))


class Term(NamedTuple):
    """A main effect, or an interaction of several `factors`."""

    factors: tuple[Factor, ...]

    @property
    def name(self) -> str:
        return ":".join(factor.name for factor in self.factors)

    @property
    def sources(self) -> list[int]:
        return sorted({source for factor in self.factors for source in factor.sources})

    def find_plain_variable(self, variables: Sequence[Variable]) -> int:
        """Return the index of the numeric variable that is this term's only column, or -1 if there is none."""
        factor = self.factors[0]
        is_plain = len(self.factors) == 1 and factor.expression is None and factor.basis is None
        return factor.sources[0] if is_plain and factor.get_levels(variables) is None else -1

    def build_columns(self, values: Matrix, variables: Sequence[Variable]) -> Matrix:
        return multiply_columns([factor.build_columns(values, variables) for factor in self.factors])

    def get_labels(self, variables: Sequence[Variable]) -> list[str]:
        choices = [factor.get_labels(variables) for factor in reversed(self.factors)]
        return [":".join(reversed(choice)) for choice in product(*choices)]

    def find_undefined_rows(self, values: Matrix, block: Matrix) -> Mask:
        """Mark the rows in which the term's columns, `block`, are not finite although no value is missing."""
        is_missing = np.any([np.isnan(values[:, source]) for source in self.sources], axis=0)
        return np.asarray(~np.isfinite(block).all(axis=1) & ~is_missing)

    def reject_undefined_rows(self, is_undefined: Mask) -> None:
        columns.reject_rows(is_undefined, self.name, "is infinite or undefined", "correct the value or the formula")


def multiply_columns(blocks: Sequence[Matrix]) -> Matrix:
    """Return every product of one column from each block. As in R, the first block varies fastest."""
    result = blocks[0]
    for block in blocks[1:]:
        result = (block[:, :, None] * result[:, None, :]).reshape(len(block), block.shape[1] * result.shape[1])
    return result
