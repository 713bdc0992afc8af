"""Synthetic rows on which the terms of one or more models are compared as functions.

A fitted model holds no patient rows. Whether a spline spans a straight line, or one coding of a category another, is
therefore decided on probes: random rows that cover every level and every interval between knots.
"""

import ast
from collections.abc import Mapping, Sequence

import numpy as np

from outlast.data.encoding import bases
from outlast.data.encoding.encoder import Encoder
from outlast.data.encoding.expressions import LEVEL_TEST
from outlast.data.encoding.syntax import get_function_name, parse_expression
from outlast.data.encoding.terms import Factor
from outlast.io.parsing import columns
from outlast.numerics.arrays import Matrix, Vector

_DEFAULT_RANGE = (0.5, 5.0)  # where logarithms and roots are defined
_ANALYTIC_FUNCTIONS = frozenset({"I", "as.numeric", "cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt"})


class Probes:
    """Random values of the arguments of factors. An expression such as `log(x)` is an argument of its own.

    Args:
        factors: Every factor that will be evaluated, with its encoder.
        ranges: A typical range of some variables, by name. With it, an expression is computed from its variables where
            that is safe, so that `I(x^2)` is found to lie in `poly(x, 3)`.
    """

    def __init__(
        self,
        factors: Sequence[tuple[Encoder, Factor]],
        row_count: int,
        ranges: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self.row_count = row_count
        self._rng = np.random.default_rng(0)
        self._ranges = ranges
        self._numbers: dict[str, Vector] = {}
        self._breakpoints: dict[str, list[float]] = {}
        levels: dict[str, dict[str, None]] = {}
        for encoder, factor in factors:
            if factor.basis is not None and (breakpoints := bases.get_breakpoints(factor.basis, factor.parameters)):
                self._breakpoints.setdefault(_get_argument_key(encoder, factor), []).extend(breakpoints)
            for variable in (encoder.variables[source] for source in factor.sources):
                if variable.levels is not None:
                    levels.setdefault(variable.name, {}).update(dict.fromkeys(variable.levels))
        self._labels = {
            name: self._rng.choice(np.array(list(known), object), row_count) for name, known in levels.items()
        }

    def draw_numbers(self, key: str) -> Vector:
        """Return the values of the numeric argument `key`, which are the same at every call."""
        if key not in self._numbers:
            breakpoints = np.unique(self._breakpoints.get(key) or (self._ranges or {}).get(key, _DEFAULT_RANGE))
            shares = self._rng.uniform(size=self.row_count)
            self._numbers[key] = np.interp(shares, np.linspace(0, 1, len(breakpoints)), breakpoints)
        return self._numbers[key]

    def build_columns(self, encoder: Encoder, factor: Factor) -> Matrix:
        return factor.expand_argument(self._evaluate_argument(encoder, factor), encoder.variables)

    def _evaluate_argument(self, encoder: Encoder, factor: Factor) -> Vector:
        if factor.expression is None:
            return self._draw_variable(encoder, factor.sources[0])
        key = _get_argument_key(encoder, factor)
        is_discrete = all(encoder.variables[source].name in self._labels for source in factor.sources)
        # Only an analytic function is determined by its values on whatever range the probes happen to cover.
        if (
            self._ranges is not None
            and key not in self._breakpoints
            and (is_discrete or _is_analytic(factor.expression))
        ):
            values = np.zeros((self.row_count, max(factor.sources) + 1))
            for source in factor.sources:
                values[:, source] = self._draw_variable(encoder, source)
            if np.isfinite(argument := factor.evaluate_argument(values, encoder.variables)).all():
                return argument
        return self.draw_numbers(key)

    def _draw_variable(self, encoder: Encoder, source: int) -> Vector:
        """Return numbers or level codes. A category that another encoder reads as numbers gives it those."""
        name, levels, _ = encoder.variables[source]
        if name not in self._labels:
            return self.draw_numbers(name)
        if levels is None:
            numbers = columns.parse_numbers(self._labels[name])[0]
            return numbers if np.isfinite(numbers).all() else self.draw_numbers(name)
        codes = {level: code for code, level in enumerate(levels)}
        return np.array([codes.get(label, 0) for label in self._labels[name]], float)


def _get_argument_key(encoder: Encoder, factor: Factor) -> str:
    """Return the argument with its variables by name, so that it is the same for every encoder."""
    if factor.expression is None:
        return encoder.variables[factor.sources[0]].name
    tree = parse_expression(factor.expression)
    levels = {node.args[1] for node in ast.walk(tree) if isinstance(node, ast.Call) and _calls(node, {LEVEL_TEST})}
    parts = [
        encoder.variables[int(node.value)].name
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in levels
        else getattr(node, "value", getattr(node, "id", type(node).__name__))
        for node in ast.walk(tree)
        if not isinstance(node, ast.keyword)
    ]
    return repr(parts)


def _is_analytic(expression: str) -> bool:
    return not any(
        isinstance(node, ast.Compare | ast.BoolOp | ast.Not)
        or (isinstance(node, ast.Call) and not _calls(node, _ANALYTIC_FUNCTIONS))
        for node in ast.walk(parse_expression(expression))
    )


def _calls(node: ast.Call, function_names: frozenset[str] | set[str]) -> bool:
    return get_function_name(node) in function_names
