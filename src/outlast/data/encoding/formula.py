"""Turn a formula such as "age + ns(bili, 3) + sex * treatment" into terms that are coded as in R's `model.matrix`."""

import ast
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from outlast.data.encoding import bases
from outlast.data.encoding.expressions import LEVEL_TEST, SUPPORTED_SYNTAX, evaluate_expression, is_logical
from outlast.data.encoding.syntax import FactorSyntax, get_column_name, get_function_name, parse_formula
from outlast.data.encoding.terms import Factor, Term
from outlast.data.encoding.variables import Variable
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Matrix

# The arguments that each function takes after its column, in R's order.
CATEGORY_ARGUMENTS = frozendict({"C": (), "factor": (), "as.factor": (), "relevel": ("ref",)})


@dataclass
class _UnfittedFactor:
    """A parsed factor whose basis and coding are not yet fitted.

    Attributes
    ----------
    numeric_sources
        The variables that `factor.expression` or `factor.basis` needs to be numbers.
    level_tests
        The (variable, level) pairs that the expression compares.
    options
        The arguments of the basis.
    """

    factor: Factor
    numeric_sources: list[int] = field(default_factory=list)
    level_tests: list[tuple[int, str]] = field(default_factory=list)
    options: dict[str, object] = field(default_factory=dict)


class Formula:
    """A parsed formula.

    Attributes
    ----------
    column_indices
        The indices of the table's columns that it uses.
    categorical
        The indices of those inside `factor()`.
    references
        The reference level of each column inside `relevel()`.
    intercept
        False after `- 1` or `0 +`, if `optional_intercept`. Otherwise a baseline or thresholds replace
        the intercept, and the formula cannot remove it.
    """

    def __init__(
        self, text: str, names: Sequence[str], covariates: Sequence[int], optional_intercept: bool = False
    ) -> None:
        syntax = parse_formula(text, [names[index] for index in covariates])
        self._names = columns.NameIndex(names)
        self._sources: dict[int, int] = {}
        self.categorical: set[int] = set()
        self.references: dict[int, object] = {}
        self.intercept = syntax.intercept or not optional_intercept
        self._terms = [[self._bind_factor(factor) for factor in term] for term in syntax.terms]
        self.column_indices = list(self._sources)

    def fit_terms(
        self, variables: Sequence[Variable], values: Matrix, get_column: Callable[[int], ArrayLike]
    ) -> tuple[Term, ...]:
        """Fit the bases and the coding. `get_column(index)` returns a column with its original type."""

        def mark_logical(factor: Factor) -> Factor:
            if factor.expression is not None or factor.basis is not None or factor.get_levels(variables) is not None:
                return factor
            column = get_column(self.column_indices[factor.sources[0]])
            return factor._replace(logical=pd.api.types.infer_dtype(column) == "boolean")

        terms = []
        earlier_terms: list[set[str]] = [set()]
        constant_is_spanned = self.intercept
        for term in self._terms:
            names = {unfitted.factor.name for unfitted in term}
            factors = []
            for unfitted in term:
                factor = _fit_factor(unfitted, variables, values)
                # A category loses its reference level if the term without it is already in the model.
                all_levels = not any(names - {factor.name} <= earlier for earlier in earlier_terms)
                if all_levels or not constant_is_spanned:
                    factor = mark_logical(factor)
                # Without an intercept, the first category keeps every level.
                if not constant_is_spanned and (factor.logical or factor.get_levels(variables) is not None):
                    all_levels = constant_is_spanned = True
                factors.append(factor._replace(all_levels=all_levels))
            terms.append(Term(tuple(factors)))
            earlier_terms.append(names)
        return tuple(terms)

    def _bind_factor(self, syntax: FactorSyntax) -> _UnfittedFactor:
        text, node = syntax
        basis = get_function_name(node)
        options: dict[str, object] = {}
        if isinstance(node, ast.Call) and node.args and basis in bases.ARGUMENTS:
            options = _read_options(node, bases.ARGUMENTS[basis], text)
            node = node.args[0]
        else:
            basis = None
            node = self._declare_category(node, text)
        if (name := get_column_name(node)) is not None:
            source = self._get_source(name)
            label = text if basis else self._names.names[self._names.require(name)]
            return _UnfittedFactor(Factor(label, (source,), basis=basis), [source] if basis else [], options=options)
        binder = _ColumnBinder(self._get_source)
        with np.errstate(all="ignore"):
            stored = binder.visit(copy.deepcopy(node))
            try:
                evaluate_expression(stored, lambda _: np.ones(1), lambda *_: 0)
            except InputError:  # it quotes the tree, in which the columns are now numbered
                raise InputError(f"{text!r} is not allowed in a formula. {SUPPORTED_SYNTAX}") from None
        if not binder.sources:
            raise InputError(f"The formula term {text!r} must name a column.")
        sources = tuple(dict.fromkeys(binder.sources))
        factor = Factor(text, sources, ast.unparse(stored), basis, logical=basis is None and is_logical(node))
        return _UnfittedFactor(factor, binder.numeric_sources, binder.level_tests, options)

    def _declare_category(self, node: ast.expr, text: str) -> ast.expr:
        """Record the effect of any calls such as `relevel(factor(x), "b")`, and return the expression inside them."""
        function = get_function_name(node)
        if not (isinstance(node, ast.Call) and node.args and function in CATEGORY_ARGUMENTS):
            return node
        options = _read_options(node, CATEGORY_ARGUMENTS[function], text)
        argument = self._declare_category(node.args[0], text)
        if (name := get_column_name(argument)) is not None:
            index = self._names.require(name, ", which the formula uses")
            self.categorical.add(index)
            if "ref" in options and self.references.setdefault(index, options["ref"]) != options["ref"]:
                raise InputError(f"The formula gives {name!r} two reference levels; use one.")
        elif options or not is_logical(argument):
            raise InputError(f"The formula term {text!r} must name a column.")
        return argument

    def _get_source(self, name: str) -> int:
        """Return a column's index among the variables, adding it if it is new."""
        return self._sources.setdefault(self._names.require(name, ", which the formula uses"), len(self._sources))


class _ColumnBinder(ast.NodeTransformer):
    """Rewrites an expression to its stored form, which names each column by its index among the variables."""

    def __init__(self, get_source: Callable[[str], int]) -> None:
        self._get_source = get_source
        self.sources: list[int] = []
        self.numeric_sources: list[int] = []
        self.level_tests: list[tuple[int, str]] = []

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and (name := get_column_name(node)) is not None:
            reference = self._bind_column(name)
            self.numeric_sources.append(self.sources[-1])
            return reference
        match node:
            case ast.Compare(left=ast.Name() as column, ops=[ast.In()], comparators=[ast.Call(args=[_, *_]) as vector]):
                if get_function_name(vector) == "c":
                    tests = [self.visit(ast.Compare(column, [ast.Eq()], [value])) for value in vector.args]
                    return tests[0] if len(tests) == 1 else ast.BoolOp(ast.Or(), tests)
            case (
                ast.Compare(left=ast.Name() as column, ops=[operator], comparators=[ast.Constant(value=str(level))])
                | ast.Compare(left=ast.Constant(value=str(level)), ops=[operator], comparators=[ast.Name() as column])
            ) if isinstance(operator, ast.Eq | ast.NotEq):
                reference = self._bind_column(str(get_column_name(column)))
                self.level_tests.append((self.sources[-1], level))
                test = ast.Call(ast.Name(LEVEL_TEST), [reference, ast.Constant(level)], [])
                return test if isinstance(operator, ast.Eq) else ast.UnaryOp(ast.Not(), test)
            case ast.Call(func=ast.Name() as function) if get_function_name(node) != LEVEL_TEST:
                return ast.Call(function, [*map(self.visit, node.args)], [*map(self.visit, node.keywords)])
        if isinstance(node, ast.Call):
            return ast.Constant(None)  # which `evaluate_expression` rejects
        return self.generic_visit(node)

    def _bind_column(self, name: str) -> ast.Constant:
        self.sources.append(self._get_source(name))
        return ast.Constant(str(self.sources[-1]))


def _fit_factor(unfitted: _UnfittedFactor, variables: Sequence[Variable], values: Matrix) -> Factor:
    factor = unfitted.factor
    for source in unfitted.numeric_sources:
        if variables[source].levels is not None:
            raise InputError(f"{factor.name!r} needs numbers, but {variables[source].name!r} is a category.")
    for source, level in unfitted.level_tests:
        name, levels, _ = variables[source]
        if levels is None:
            raise InputError(f"{factor.name!r} compares the numeric column {name!r} with text; remove the quotes.")
        if level not in levels and not columns.unseen_levels_allowed.get():
            raise InputError(f"{name!r} has no level {level!r}; its levels are {format_list(levels)}.")
    if factor.basis is None:
        return factor
    x = factor.evaluate_argument(values, variables)
    basis, parameters = bases.fit_basis(factor.basis, x[np.isfinite(x)], unfitted.options, factor.name)
    return factor._replace(basis=basis, parameters=parameters)


def _read_options(call: ast.Call, allowed: Sequence[str], text: str) -> dict[str, object]:
    nodes = dict(zip(allowed, call.args[1:], strict=False))
    nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    if len(call.args) > len(allowed) + 1 or not set(nodes) <= set(allowed):
        signature = ", ".join(("a column", *allowed))
        raise InputError(f"{text!r} takes only {signature}. Set a reference level with reference= (--reference).")
    try:
        options = {name: _read_literal(node) for name, node in nodes.items()}
    except ValueError, TypeError:
        raise InputError(f"The options of {text!r} must be plain numbers, or lists such as c(2, 5).") from None
    return {name: value for name, value in options.items() if value is not None}


def _read_literal(node: ast.expr) -> object:
    match node:
        case ast.Call(args=items, keywords=[]) if get_function_name(node) == "c":
            return [_read_literal(item) for item in items]
        case ast.Name(id="T" | "F" | "NULL" as name):
            return {"T": True, "F": False, "NULL": None}[name]
    return ast.literal_eval(node)
