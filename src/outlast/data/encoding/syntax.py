"""Parse R's formula syntax into terms and syntax trees. Nothing here evaluates user text.

formulaic expands the term operators (`+`, `*`, `:`, ...). It never sees a function call, because it would reformat the
call with Python's operator precedence and turn `I((x + 1)^2)` into `I(x + 1 ^ 2)`.
"""

import ast
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

lazy from formulaic import Formula
lazy from formulaic.errors import FormulaicError
lazy from formulaic.parser.types import Factor

from outlast.errors import InputError

MAX_FORMULA_LENGTH = 100_000
_HIGH_POWER = re.compile(r"\)\s*(\^|\*\*)\s*([5-9]|\d\d)")
_QUOTED = r"`[^`]*`|\"[^\"]*\"|'[^']*'"
_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*(?:::[\w.]+)?"
_NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_EXPRESSION_TOKEN = re.compile(rf"{_QUOTED}|(?P<number>{_NUMBER})L?|{_NAME}|%in%|&&?|\|\|?|\^|!(?!=)")
_BRACKET_TOKEN = re.compile(rf"{_QUOTED}|(?P<call>{_NAME}\s*\(|\{{)|{_NAME}|[()}}]")
_OPERATOR_TOKEN = re.compile(rf"{_QUOTED}|\*\*|(?<![\w.])(?:and|or|not|in|True|False)(?![\w.]) ?")
_PYTHON_SPELLINGS = frozendict({
    "^": "**", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "%in%": "in", "TRUE": "True",
    "FALSE": "False", "and": "and", "or": "or", "not": "not", "True": "True", "False": "False",
})  # fmt: skip
_R_SPELLINGS = frozendict({"and ": "& ", "or ": "| ", "not ": "!", "in ": "%in% ", "True": "TRUE", "False": "FALSE"})


class FactorSyntax(NamedTuple):
    """A factor of a term: its normalised text and its syntax tree."""

    text: str
    node: ast.expr


class FormulaSyntax(NamedTuple):
    """The terms of a formula, each a list of factors, and whether it has an intercept."""

    terms: list[list[FactorSyntax]]
    intercept: bool


def parse_formula(text: str, covariates: Sequence[str]) -> FormulaSyntax:
    """Expand a right-hand side into terms, in R's order. `covariates` are the columns that "." stands for."""
    limits = f"A formula is text of at most {MAX_FORMULA_LENGTH:,} characters, with powers of a bracket up to 4."
    if not isinstance(text, str) or len(text) > MAX_FORMULA_LENGTH:
        raise InputError(limits)
    outline, calls = _extract_calls(text.strip().removeprefix("~"))
    if _HIGH_POWER.search(outline):
        raise InputError(limits)
    if not outline.strip():
        raise InputError("The formula is empty; use '1' for a model with no covariates.")
    try:
        # A placeholder outcome makes "." stand for every covariate.
        parsed = Formula(f"` outcome` ~ {outline}", _context={"__formulaic_variables_available__": [*covariates]})
        terms = [term.factors for term in parsed.rhs if str(term) != "1"]
    except (FormulaicError, SyntaxError, RecursionError, AttributeError) as error:
        hint = "Give only the part after '~'." if "~" in outline else str(error).splitlines()[0]
        raise InputError(f"The formula {text!r} cannot be read. {hint}") from None

    def convert_factor(factor: Factor) -> FactorSyntax:
        if factor.eval_method.value != "lookup":
            return FactorSyntax(factor.expr, parse_expression(factor.expr))
        return calls.get(factor.expr) or FactorSyntax(factor.expr, ast.Name(f"`{factor.expr}`"))

    return FormulaSyntax([[convert_factor(factor) for factor in term] for term in terms], len(terms) < len(parsed.rhs))


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> ast.expr:
    """Parse with R's operator precedence. A `Name` keeps its dots and backticks. Never modify the cached tree."""
    names: dict[str, str] = {}

    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        if match["number"] or token[0] in "\"'":
            return match["number"] or token
        if token in _PYTHON_SPELLINGS:
            return f" {_PYTHON_SPELLINGS[token]} "
        placeholder = f"name{len(names)}"
        names[placeholder] = token
        return f" {placeholder} "

    try:
        tree = ast.parse(_EXPRESSION_TOKEN.sub(translate_token, text).strip(), mode="eval").body
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = names[node.id]
            elif isinstance(node, ast.keyword):
                node.arg = names[str(node.arg)]
    except SyntaxError, ValueError, RecursionError, MemoryError, KeyError:
        raise InputError(f"The formula term {text!r} cannot be read.") from None
    return tree


def format_expression(node: ast.expr, power: str = "^") -> str:
    """Format a tree in R's syntax with normalised spacing. `power` is the spelling of the exponentiation operator."""
    spellings = _R_SPELLINGS | {"**": power}
    try:
        return _OPERATOR_TOKEN.sub(lambda match: spellings.get(match[0], match[0]), ast.unparse(node))
    except RecursionError:
        raise InputError("A formula term is nested too deeply; compute it as a column instead.") from None


def get_column_name(node: ast.expr) -> str | None:
    """Return the column that a node names, or None."""
    match node:
        case ast.Name(id=name):
            return name[1:-1] if name.startswith("`") else name
        case ast.Constant(value=str(name)):
            return name
    return None


def get_function_name(node: ast.expr) -> str | None:
    """Return the function that a node calls, without a prefix such as `np.` or `splines::`, or None."""
    if not isinstance(node, ast.Call):
        return None
    return (get_column_name(node.func) or "").removeprefix("np.").rpartition("::")[2]


def _extract_calls(text: str) -> tuple[str, dict[str, FactorSyntax]]:
    """Replace each outermost call or `{...}` by a quoted placeholder. Equal calls share one."""
    placeholders: dict[str, str] = {}
    calls: dict[str, FactorSyntax] = {}
    pieces = []
    depth = start = end = 0
    for match in _BRACKET_TOKEN.finditer(text):
        if match["call"] and not depth:
            start = match.start()
        if match["call"] or (depth and match[0] == "("):
            depth += 1
        elif depth and match[0] in ")}":
            depth -= 1
            if depth:
                continue
            source = text[start : match.end()]
            if source.startswith("{") and source.endswith("}"):
                source = source[1:-1]
            node = parse_expression(source)
            call = FactorSyntax(format_expression(node, "**" if "**" in source else "^"), node)
            placeholder = placeholders.setdefault(call.text, f"<call {len(placeholders)}>")
            calls[placeholder] = call
            pieces.append(f"{text[end:start]}`{placeholder}`")
            end = match.end()
    if depth:
        raise InputError(f"The formula {text!r} cannot be read. A bracket in {text[start:]!r} is not closed.")
    return "".join(pieces) + text[end:], calls
