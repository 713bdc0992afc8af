"""A model's variables and formula arithmetic as NumPy source code, in which `x` maps each name to its column.

A numeric column holds floats, and a category holds its labels. Names and labels enter the code only as string literals.
"""

import ast
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from outlast.data.encoding import Encoder
from outlast.data.encoding.expressions import LEVEL_TEST, REDUCTIONS, UNARY_FUNCTIONS
from outlast.data.encoding.syntax import format_expression, get_column_name, get_function_name, parse_expression
from outlast.data.encoding.terms import Factor

_OPERATORS = frozendict({
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">",
    ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
})  # fmt: skip
NEVER = "False"


class Expression(NamedTuple):
    """A function of a row, as `code` and as `text` for a reader. Each can be an operand without more parentheses."""

    code: str
    text: str


@dataclass(frozen=True)
class ExpressionWriter:
    encoder: Encoder

    @cached_property
    def fill_values(self) -> dict[int, float]:
        """The value or level code that replaces an empty cell, for each variable that is not imputed."""
        return dict.fromkeys(self.encoder.presence, 0.0) | dict(self.encoder.fill_values)

    def write_argument(self, factor: Factor) -> Expression:
        """Return a numeric factor's value before any basis expansion."""
        if factor.expression is None:
            return Expression(self._write_number(factor.sources[0]), self.encoder.variables[factor.sources[0]].name)
        node = parse_expression(factor.name)
        if factor.basis is not None:
            assert isinstance(node, ast.Call)
            node = node.args[0]
        text = format_expression(node) if isinstance(node, ast.Call) else f"({format_expression(node)})"
        return Expression(self._translate(parse_expression(factor.expression)), text)

    def write_level_test(self, variable: int, level: str) -> Expression:
        name, levels, _ = self.encoder.variables[variable]
        assert levels is not None
        text = f"[{name} = {level if level.isalnum() else repr(level)}]"
        if variable in self.fill_values and level == levels[0]:  # which empty cells have too
            return Expression(f"(~np.isin(x[{name!r}], {list(levels[1:])!r}))", text)
        return Expression(f"(x[{name!r}] == {level!r})", text)

    def write_empty_test(self, variable: int) -> Expression:
        name, levels, _ = self.encoder.variables[variable]
        code = f"np.isnan(x[{name!r}])" if levels is None else f"(~np.isin(x[{name!r}], {list(levels)!r}))"
        return Expression(code, f"[{name} is missing]")

    def write_missing_test(self, factor: Factor) -> str:
        """Return code that marks the rows in which the factor must be imputed."""
        if factor.expression is None:
            return self._write_variable_missing_test(factor.sources[0])
        return self._translate_missing_test(parse_expression(factor.expression))

    def _write_number(self, variable: int) -> str:
        code = f"x[{self.encoder.variables[variable].name!r}]"
        return f"np.nan_to_num({code}, nan={self.fill_values[variable]!r})" if variable in self.fill_values else code

    def _write_variable_missing_test(self, variable: int) -> str:
        return NEVER if variable in self.fill_values else self.write_empty_test(variable).code

    def _translate(self, node: ast.expr) -> str:
        """Translate a stored tree, which `evaluate_expression` has accepted. Logical values are floats, as there."""
        if (name := get_column_name(node)) is not None:
            return self._write_number(int(name))
        function = get_function_name(node)
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return repr(float(number))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return f"(-{self._translate(operand)})"
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return f"(1.0 * ({self._translate(operand)} == 0))"
            case ast.BinOp(left=left, op=operator, right=right):
                return f"({self._translate(left)} {_OPERATORS[type(operator)]} {self._translate(right)})"
            case ast.Compare(left=left, ops=[test], comparators=[right]):
                return f"(1.0 * ({self._translate(left)} {_OPERATORS[type(test)]} {self._translate(right)}))"
            case ast.BoolOp(op=operator, values=operands):
                separator = " & " if isinstance(operator, ast.And) else " | "
                return f"(1.0 * ({separator.join(f'({self._translate(operand)} != 0)' for operand in operands)}))"
            case ast.Call(args=[ast.Constant(str(source)), ast.Constant(str(level))]) if function == LEVEL_TEST:
                return f"(1.0 * {self.write_level_test(int(source), level).code})"
        assert isinstance(node, ast.Call)
        assert function is not None
        arguments = [self._translate(item) for item in (*node.args, *(keyword.value for keyword in node.keywords))]
        if function == "ifelse":
            return f"np.where({', '.join(arguments)})"
        if function in REDUCTIONS:
            return reduce(lambda left, right: f"np.{REDUCTIONS[function].__name__}({left}, {right})", arguments)
        if len(arguments) == 2:
            return f"(np.log({arguments[0]}) / np.log({arguments[1]}))"
        numpy_name = UNARY_FUNCTIONS[function].__name__
        return arguments[0] if numpy_name == "positive" else f"np.{numpy_name}({arguments[0]})"

    def _translate_missing_test(self, node: ast.AST) -> str:
        """A missing operand makes the result missing, unless it is in the branch that `ifelse` does not take."""
        match node:
            case ast.Constant(value=str(source)):
                return self._write_variable_missing_test(int(source))
            case ast.Call(args=[source, _]) if get_function_name(node) == LEVEL_TEST:
                return self._translate_missing_test(source)
            case ast.Call(args=[condition, *branches]) if get_function_name(node) == "ifelse":
                if_true, if_false = map(self._translate_missing_test, branches)
                in_branch = f"np.where({self._translate(condition)}, {if_true}, {if_false})"
                return join_tests([self._translate_missing_test(condition), in_branch])
        return join_tests([self._translate_missing_test(child) for child in ast.iter_child_nodes(node)])


def join_tests(tests: list[str]) -> str:
    """Return code that is true where any of `tests` is."""
    return " | ".join(dict.fromkeys(test for test in tests if test != NEVER)) or NEVER


def subtract_number(operand: Expression, number: float) -> Expression:
    """Return the difference, without parentheses around it."""
    if number == 0:
        return operand
    sign = "-" if number > 0 else "+"
    return Expression(f"{operand.code} {sign} {abs(float(number))!r}", f"{operand.text} {sign} {abs(number):.7g}")
