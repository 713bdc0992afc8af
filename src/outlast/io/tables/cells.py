"""Parsing of text cells as missing values, booleans and numbers, where the reading is unambiguous."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from outlast.io.parsing import columns
from outlast.io.parsing.missing_codes import MissingDeclaration

_INTEGER_WITH_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0+$")
_THOUSANDS_SEPARATORS = frozendict({",": ".", ".": ","})  # by decimal mark
_NUMBER_PATTERNS = frozendict(
    (mark, re.compile(rf"[-+]?(?=[.,]?\d)(\d+|[1-9]\d{{0,2}}([{separator}\s]\d{{3}})+)?([{mark}]\d+)?([eE][-+]?\d+)?"))
    for mark, separator in _THOUSANDS_SEPARATORS.items()
)


def parse_cells(
    table: pd.DataFrame, text: Collection[str], decimal: str | None, declaration: MissingDeclaration, notes: list[str]
) -> pd.DataFrame:
    """Infer the types of the object columns of `table`, except those in `text`, and apply the missing-value codes."""
    table = declaration.apply(table, notes)  # a code such as "unknown" would prevent parsing as numbers
    names = columns.NameIndex(list(table.columns))
    text_names = {table.columns[index] for name in text if (index := names.find(name)) is not None}
    parsed = {}
    candidate_marks = {}
    for name, dtype in table.dtypes.items():
        if dtype.kind == "O" and not isinstance(dtype, pd.CategoricalDtype):
            parsed[name] = _parse_column(table[name], name in text_names, decimal)
            if name not in text_names and (marks := _find_decimal_marks(parsed[name])):
                candidate_marks[name] = marks
    table = table.assign(**parsed)
    if candidate_marks:
        table = table.assign(**_parse_localized_numbers(table, candidate_marks, decimal))
    return declaration.apply(table, notes)  # a code written as "99,9" matches only after parsing


def _parse_column(column: pd.Series, keep_text: bool, decimal: str | None) -> pd.Series:
    codes, distinct = pd.factorize(column.astype(object))
    cells = [cell.strip() if isinstance(cell, str) else cell for cell in distinct]
    cells = [None if columns.is_missing_marker(cell) else cell for cell in cells] + [None]  # code -1 is missing
    words = {str(cell).lower() for cell in cells if cell is not None}
    values = np.array(cells, dtype=object)
    if keep_text:
        labels = (None if cell is None else columns.format_label(cell) for cell in cells)
        values[:] = [label and _INTEGER_WITH_ZERO_FRACTION.sub(r"\1", label) for label in labels]
    elif words and words <= {"true", "false"}:
        values[:] = [None if cell is None else str(cell).lower() == "true" for cell in cells]
    elif decimal != "," or not any(isinstance(cell, str) and "." in cell for cell in cells):
        numbers, is_text = columns.parse_numbers(values)
        values = values if is_text.any() else numbers
    return pd.Series(values[codes], index=column.index, dtype=values.dtype)


def _find_decimal_marks(column: pd.Series) -> set[str]:
    """Return the decimal marks under which every string in `column` is a number."""
    strings = [cell for cell in column.dropna().unique() if isinstance(cell, str)] if column.dtype == object else []
    return {mark for mark, pattern in _NUMBER_PATTERNS.items() if strings and all(map(pattern.fullmatch, strings))}


def _parse_localized_numbers(
    table: pd.DataFrame, candidate_marks: dict[str, set[str]], decimal: str | None
) -> dict[str, pd.Series]:
    """A cell such as 1,5 determines the whole table's decimal mark. Without one, a cell such as 1,500 stays text."""
    if decimal is None:
        certain_marks = {mark for marks in candidate_marks.values() if len(marks) == 1 for mark in marks}
        if (table.select_dtypes("float") % 1 > 0).any(axis=None):
            certain_marks.add(".")
        decimal = certain_marks.pop() if len(certain_marks) == 1 else None
    if decimal is None:  # thousands separated by spaces parse equally under either mark
        names = [name for name in candidate_marks if not table[name].astype(str).str.contains("[.,]").any()]
    else:
        names = [name for name, marks in candidate_marks.items() if decimal in marks]
    separator = _THOUSANDS_SEPARATORS[decimal or "."]

    def normalize_number(cell: object) -> object:
        return "".join(cell.split()).replace(separator, "").replace(",", ".") if isinstance(cell, str) else cell

    return {
        name: pd.Series(columns.read_numbers(table[name].map(normalize_number), name), index=table.index)
        for name in names
    }
