"""Look up a term or coefficient by any spelling that a formula accepts."""

from collections.abc import Iterator
from itertools import permutations

from outlast.data.encoding.formula import CATEGORY_ARGUMENTS
from outlast.data.encoding.syntax import FactorSyntax, get_column_name, get_function_name, parse_formula
from outlast.errors import InputError
from outlast.io.parsing import columns

_MAX_PERMUTED_FACTORS = 6


class TermNameIndex(columns.NameIndex):
    """Also matches "ns(age,3)" to "ns(age, 3)", "b:a" to "a:b", and "factor(stage)" to "stage"."""

    def find(self, name: str) -> int | None:
        if (index := super().find(name)) is not None:
            return index
        compact_names = columns.NameIndex([_normalize_spelling(term) for term in self.names])
        matches = (compact_names.find(_normalize_spelling(spelling)) for spelling in _list_spellings(name))
        return next((index for index in matches if index is not None), None)


def _normalize_spelling(name: str) -> str:
    return "".join(name.split()).replace("**", "^")


def _list_spellings(name: str) -> Iterator[str]:
    yield name
    try:
        terms = parse_formula(name, ()).terms
    except InputError:
        return
    if len(terms) == 1 and len(terms[0]) <= _MAX_PERMUTED_FACTORS:
        yield from map(":".join, permutations(map(_get_factor_name, terms[0])))


def _get_factor_name(factor: FactorSyntax) -> str:
    node = factor.node
    while get_function_name(node) in CATEGORY_ARGUMENTS and (arguments := getattr(node, "args", None)):
        node = arguments[0]
    return get_column_name(node) or factor.text
