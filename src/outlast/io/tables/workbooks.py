"""Excel and OpenDocument workbooks, read with calamine."""

import io
import zipfile
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast
lazy from xml.etree import ElementTree

import pandas as pd
lazy from python_calamine import CalamineError, CalamineWorkbook, CellError
lazy from xlsxwriter.utility import xl_rowcol_to_cell

from outlast.errors import InputError, format_list
from outlast.io.decompression import ZIP_ERRORS, check_archive
from outlast.io.parsing.columns import format_label, is_missing_marker
from outlast.io.parsing.missing_codes import MissingDeclaration
from outlast.io.tables.layout import (
    MAX_HEADER_ROW,
    MAX_TABLE_BYTES,
    TOTAL_LABELS,
    count_expected_names,
    find_header_row,
)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ODF_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
type CellRange = tuple[tuple[int, int], tuple[int, int]]


class Sheet(NamedTuple):
    """`origin` is the (row, column) of the first cell of `rows`. `merged` holds the corners of each merged range."""

    rows: list[list[object]]
    origin: tuple[int, int]
    merged: list[CellRange]

    def format_address(self, row: int, column: int) -> str:
        """Return the A1 reference of `rows[row][column]`."""
        return str(xl_rowcol_to_cell(row + self.origin[0], column + self.origin[1]))

    def iter_nonempty_rows(self) -> Iterator[int]:
        return (
            index for index, row in enumerate(self.rows) if row.count("") < len(row) and any(map(format_label, row))
        )


def read_workbook(
    file: Path, expect: Collection[str], sheet_name: str | None, declaration: MissingDeclaration, notes: list[str]
) -> pd.DataFrame:
    """Read the sheet `sheet_name`, or else the non-empty sheet with the most names in `expect`."""
    sheets = _load_sheets(file, sheet_name)
    match_counts = {}
    for name, sheet in sheets.items():
        if indices := list(islice(sheet.iter_nonempty_rows(), MAX_HEADER_ROW)):
            match_counts[name] = max(count_expected_names(sheet.rows[index], expect) for index in indices)
    if not match_counts:
        raise InputError(f"{file.name!r} is empty.")
    candidates = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(candidates) > 1:
        raise InputError(f"{file.name!r} has the sheets {format_list(candidates)}; choose one with sheet= (--sheet).")
    sheet = sheets[candidates[0]]
    indices = list(sheet.iter_nonempty_rows())
    rows = [sheet.rows[index] for index in indices]
    header_index = find_header_row(rows[:MAX_HEADER_ROW], expect, len(sheet.rows) - len(rows), notes)
    table_rows = indices[header_index:]
    if format_label(rows[-1][0]).lower() in TOTAL_LABELS and len(table_rows) > 1:
        table_rows.pop()
    _reject_merged_cells(sheet, table_rows, file.name)
    _resolve_error_cells(sheet, table_rows, declaration, file.name)
    table = pd.DataFrame(rows[header_index + 1 :], columns=list(map(format_label, rows[header_index])), dtype=object)
    return table.mask(table == "").infer_objects()


def _reject_merged_cells(sheet: Sheet, table_rows: list[int], file_name: str) -> None:
    """Only the first cell of a merged range holds its value, so the others would be read as missing."""
    ranges = []
    for corners in sorted(sheet.merged):
        (top, left), (bottom, right) = ((row - sheet.origin[0], column - sheet.origin[1]) for row, column in corners)
        if bottom < table_rows[0] or not (0 <= top <= table_rows[-1] and 0 <= left < len(sheet.rows[top])):
            continue
        cells = [cell for row in sheet.rows[top : bottom + 1] for cell in row[left : right + 1]]
        if cells[0] != "" and "" in cells:
            ranges.append(f"{sheet.format_address(top, left)}:{sheet.format_address(bottom, right)}")
    if ranges:
        raise InputError(
            f"{file_name!r} has merged cells in its table, at {format_list(ranges)}. Unmerge them, and fill in each."
        )


def _resolve_error_cells(sheet: Sheet, table_rows: list[int], declaration: MissingDeclaration, file_name: str) -> None:
    """Replace each formula error by its text if that denotes a missing value, and reject any other."""
    header = sheet.rows[table_rows[0]]
    errors = {}
    for row in table_rows:
        cells = sheet.rows[row]
        if CellError not in map(type, cells):
            continue
        for column, cell in enumerate(cells):
            if isinstance(cell, CellError):
                cells[column] = cell.value
                codes = map(str.casefold, declaration.get_codes(format_label(header[column])))
                if not (is_missing_marker(cell.value) or cell.value.casefold() in codes):
                    errors[sheet.format_address(row, column)] = cell.value
    if errors:
        values = list(dict.fromkeys(errors.values()))
        raise InputError(
            f"{file_name!r} has the formula error {format_list(values)} at {format_list(errors)}. Correct those cells "
            f"or, to read them as missing, pass missing_values={values!r} (--missing-value {values[0]!r})."
        )


def _find_ods_merged_ranges(content: bytes) -> dict[str, list[CellRange]]:
    """Return the merged ranges of each sheet in an OpenDocument content.xml, which calamine does not report."""
    ranges: dict[str, list[CellRange]] = {}
    if b"covered-table-cell" not in content:
        return ranges

    def get_count(element: ElementTree.Element, attribute: str) -> int:
        return int(text) if (text := element.get(f"{_ODF_TABLE}number-{attribute}", "")).isdecimal() else 1

    row = 0
    sheet_ranges: list[CellRange] = []
    for _, element in ElementTree.iterparse(io.BytesIO(content)):
        if element.tag == f"{_ODF_TABLE}table-row":
            column = 0
            for cell in element:
                end = row + get_count(cell, "rows-spanned") - 1, column + get_count(cell, "columns-spanned") - 1
                if end != (row, column):
                    sheet_ranges.append(((row, column), end))
                column += get_count(cell, "columns-repeated")
            row += get_count(element, "rows-repeated")
            element.clear()
        elif element.tag == f"{_ODF_TABLE}table":
            ranges[element.get(f"{_ODF_TABLE}name", "")] = sheet_ranges
            row = 0
            sheet_ranges = []
    return ranges


def _load_sheet(book: CalamineWorkbook, name: str, ods_ranges: dict[str, list[CellRange]] | None) -> Sheet:
    sheet = book.get_sheet_by_name(name, load_merged_cells=ods_ranges is None)
    merged = (sheet.merged_cell_ranges or []) if ods_ranges is None else ods_ranges.get(name, [])
    return Sheet(cast("list[list[object]]", sheet.to_python(preserve_errors=True)), sheet.start or (0, 0), merged)


def _load_sheets(file: Path, sheet_name: str | None) -> dict[str, Sheet]:
    ods_ranges = None
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                check_archive(file.name, archive, MAX_TABLE_BYTES, file.stat().st_size)
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("an entry does not match its size or CRC")
                if "content.xml" in archive.namelist():
                    ods_ranges = _find_ods_merged_ranges(archive.read("content.xml"))
        with file.open("rb") as stream:
            book = CalamineWorkbook.from_filelike(stream)
            if sheet_name is not None and sheet_name not in book.sheet_names:
                raise InputError(
                    f"{file.name!r} has no sheet {sheet_name!r}; its sheets are {format_list(book.sheet_names)}."
                )
            names = book.sheet_names if sheet_name is None else [sheet_name]
            return {name: _load_sheet(book, name, ods_ranges) for name in names}
    except PermissionError:
        raise
    except (CalamineError, ElementTree.ParseError, OSError, *ZIP_ERRORS) as error:
        remedy = "save it again, without a password"
        if "limit" in str(error):  # calamine has no exception type for its cell limit
            remedy = "a sheet exceeds the limit of 100 million cells, so delete any that lie far from the table"
        raise InputError(f"{file.name!r} cannot be read as a workbook; {remedy}.") from error
