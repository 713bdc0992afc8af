"""Arithmetic inside a formula, such as log(bili + 1).

A syntax tree is walked here. Nothing reaches `eval`, so neither a formula nor a model file can run code: all that
exists is column names, numbers, and the operators and functions below. A logical value is 0, 1, or NaN if missing.
"""

import ast
from collections.abc import Callable
from functools import reduce

import numpy as np

from outlast.data.encoding.syntax import format_expression, get_column_name, get_function_name
from outlast.errors import InputError
from outlast.numerics.arrays import Vector

LEVEL_TEST = "is_level"  # the stored form of `column == "level"` is is_level(column, "level")

UNARY_FUNCTIONS: frozendict[str, np.ufunc | Callable[[Vector], Vector]] = frozendict({
    "I": np.positive, "abs": np.abs, "as.numeric": np.positive, "as.integer": np.trunc, "ceiling": np.ceil,
    "cos": np.cos, "exp": np.exp, "floor": np.floor, "log": np.log, "log10": np.log10, "log1p": np.log1p,
    "log2": np.log2, "round": np.round, "sin": np.sin, "sqrt": np.sqrt,
})  # fmt: skip
REDUCTIONS: frozendict[str, np.ufunc] = frozendict(pmax=np.maximum, pmin=np.minimum)
_ARITHMETIC: frozendict[type, np.ufunc] = frozendict(
    {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power}
)
_COMPARISONS: frozendict[type, np.ufunc] = frozendict({
    ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
    ast.Eq: np.equal, ast.NotEq: np.not_equal,
})  # fmt: skip
SUPPORTED_SYNTAX = (
    f"Use column names, arithmetic, comparisons, the functions {', '.join([*UNARY_FUNCTIONS, *REDUCTIONS])} and "
    "ifelse, and outermost factor, relevel, ns, bs, s, poly, center or scale. Strata, clusters and offsets are "
    "arguments of the fit."
)


def is_logical(node: ast.expr) -> bool:
    """Whether R would give the expression the type logical, and so code it as a factor."""
    match node:
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.Call(args=[argument]) if get_function_name(node) == "I":
            return is_logical(argument)
    return False


def evaluate_expression(
    node: ast.expr, get_column: Callable[[str], Vector], get_code: Callable[[str, str], int]
) -> Vector:
    """Evaluate a tree. `get_column(name)` returns a column's values, and `get_code(name, level)` a level's code."""

    def evaluate(operand: ast.expr) -> Vector:
        return evaluate_expression(operand, get_column, get_code)

    if (name := get_column_name(node)) is not None:
        return get_column(name)
    function = get_function_name(node)
    match node:
        case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e300:
            return np.array(float(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate(operand)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _compare(np.equal, evaluate(operand), 0.0)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _ARITHMETIC:
            return _ARITHMETIC[type(operator)](evaluate(left), evaluate(right))
        case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in _COMPARISONS:
            return _compare(_COMPARISONS[type(test)], evaluate(left), evaluate(right))
        case ast.BoolOp(op=operator, values=operands):
            truths = [_compare(np.not_equal, evaluate(operand), 0.0) for operand in operands]
            return reduce(np.minimum if isinstance(operator, ast.And) else np.maximum, truths)
        case ast.Call(args=[argument], keywords=[]) if function in UNARY_FUNCTIONS:
            return UNARY_FUNCTIONS[function](evaluate(argument))
        case ast.Call(args=[_, _, *_] as arguments, keywords=[]) if function in REDUCTIONS:
            return reduce(REDUCTIONS[function], map(evaluate, arguments))
        case (
            ast.Call(args=[argument, base], keywords=[])
            | ast.Call(args=[argument], keywords=[ast.keyword(arg="base", value=base)])
        ) if function == "log":
            return np.log(evaluate(argument)) / np.log(evaluate(base))
        case ast.Call(args=[condition, if_true, if_false], keywords=[]) if function == "ifelse":
            truth = evaluate(condition)
            return np.where(np.isnan(truth), np.nan, np.where(truth, evaluate(if_true), evaluate(if_false)))
        case ast.Call(args=[ast.Constant(value=str(name)), ast.Constant(value=str(level))]) if function == LEVEL_TEST:
            return _compare(np.equal, get_column(name), get_code(name, level))
    raise InputError(f"{format_expression(node)!r} is not allowed in a formula. {SUPPORTED_SYNTAX}")


def _compare(comparison: np.ufunc, left: Vector, right: Vector | float) -> Vector:
    return np.where(np.isnan(left + right), np.nan, comparison(left, right))
