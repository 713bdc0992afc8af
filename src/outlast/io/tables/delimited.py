"""Delimited text files. CleverCSV detects the separator, and Arrow parses the rows."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.csv as arrow_csv
lazy from clevercsv import Sniffer

from outlast.errors import InputError, format_count
from outlast.io.decompression import iter_text_chunks, read_text
from outlast.io.parsing.columns import MISSING_WORDS, NameIndex, parse_numbers, reject_rows
from outlast.io.tables.layout import MAX_HEADER_ROW, MAX_TABLE_BYTES, check_shape, find_header_row

_EMPTY_ROW = r"\n[ ,;\t|]*(?=\n)"
_BLANK_LINE = r"\n *(?=\n)"
# The version and shape of a GCT file. Version 1.3 also counts its annotation columns and rows.
_GCT_PREAMBLE = re.compile(r"#1\.[23]\s*\n\d+\t\d+(?:\t(?P<columns>\d+)\t(?P<rows>\d+))?\s*\n")
_NULL_VALUES = (*MISSING_WORDS, *map(str.upper, MISSING_WORDS), "NaN")


class TextLayout(NamedTuple):
    """`leading_rows` are the rows up to and including the header, which occupy `leading_line_count` lines."""

    separator: str
    leading_rows: list[list[str]]
    leading_line_count: int
    encoding: str


def detect_text_layout(file: Path, expect: Collection[str], encoding: str) -> TextLayout:
    """Return the layout from the start of `file`, so that a query engine can read a file of any size."""
    content = next(iter_text_chunks(file, encoding), "")
    separator, rows, header_end = _parse_leading_rows(content, file.name, expect, 0, [])
    return TextLayout(separator, rows, content.count("\n", 0, header_end - 1) + 1, encoding)


def read_delimited(
    file: Path,
    encoding: str,
    expect: Collection[str],
    text: Collection[str],
    decimal: str | None,
    keep_empty: bool,
    notes: list[str],
    has_row_names: bool = False,
) -> pd.DataFrame:
    """With `has_row_names` the first column is text, and the file may be as R's `write.table` writes it by default."""
    content = read_text(file, encoding, MAX_TABLE_BYTES)
    if gct := _GCT_PREAMBLE.match(content) if has_row_names else None:
        content = content[gct.end() :]
    data_end = len(content.rstrip(" ,;\t|\n"))
    content = content[:data_end] + content[data_end:].partition("\n")[0]
    content, empty_row_count = re.subn(_BLANK_LINE if keep_empty else _EMPTY_ROW, "", f"\n{content}\n")
    content = content[1:]
    separator, rows, header_end = _parse_leading_rows(content, file.name, expect, empty_row_count, notes, has_row_names)
    header = rows[-1]
    if has_row_names and _lacks_first_header_cell(content, header_end, separator, len(header)):
        header = ["", *header]
    line_count = content.count("\n", header_end)
    check_shape(file.name, line_count, len(header))
    if not line_count:
        return pd.DataFrame(columns=header)
    invalid_rows = []

    def record_invalid_row(row: arrow_csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "error"

    names = NameIndex([cell.strip() for cell in header])
    text_indices = [*map(names.find, text), *([0] if has_row_names else [])]
    try:
        table = arrow_csv.read_csv(
            io.BytesIO(content[header_end:].encode()),
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(len(header)))), use_threads=False, block_size=1 << 24
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=record_invalid_row
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(map(str, text_indices), "string"),
                null_values=_NULL_VALUES,
                strings_can_be_null=True,
                decimal_point=decimal or ".",
            ),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise InputError(f"{file.name!r} cannot be read as a table; save it again as CSV.") from error
        raise InputError(
            f"Row {invalid_rows[0].number} of {file.name!r} has {format_count(invalid_rows[0].actual_columns, 'cell')}"
            f", but the header has {len(header)}. Look there for a stray separator or quote, or text that is not data."
        ) from None
    table = table.to_pandas().set_axis(header, axis=1)
    if len(table) < line_count:
        _reject_unclosed_quotes(table, separator)
    if gct and gct["rows"]:
        notes.append(f"Skipped the annotation of a GCT file: {gct['columns']} of its columns and {gct['rows']} rows.")
        table = table.iloc[int(gct["rows"]) :, [0, *range(1 + int(gct["columns"]), len(header))]]
    return table


def _parse_leading_rows(
    content: str, file_name: str, expect: Collection[str], empty_row_count: int, notes: list[str],
    has_row_names: bool = False,
) -> tuple[str, list[list[str]], int]:  # fmt: skip
    """Return the separator, the rows up to and including the header, and the header's end offset in `content`."""
    if not content.strip():
        raise InputError(f"{file_name!r} is empty.")
    lines = [match[0] for match in islice(re.finditer(r".*\n|.+", content), 4 * MAX_HEADER_ROW)]  # cells can span lines
    start = sum(map(len, takewhile(lambda line: line.startswith("#"), lines[:-1])))  # comments have any punctuation
    sample = re.sub(_EMPTY_ROW, "", f"\n{content[start : start + 4000]}")[1:]
    separator = " " if has_row_names and _is_space_separated(sample) else _detect_separator(sample)
    check_shape(file_name, 1, max(line.count(separator) for line in lines) + 1)
    try:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows, line_numbers = zip(*((row, reader.line_num) for row in islice(reader, MAX_HEADER_ROW)), strict=True)
    except csv.Error as error:
        raise InputError(f"{file_name!r} cannot be read as a table; look for a quote that is never closed.") from error
    if has_row_names and _is_one_column_with_row_names(rows):
        return separator, [rows[0]], len(lines[0])
    header_index = find_header_row(rows, expect, empty_row_count, notes)
    if len(rows[header_index]) == 1:  # a single column has no separator, so a comma in it is a decimal mark
        separator = "\N{INFORMATION SEPARATOR ONE}"
    return separator, list(rows[: header_index + 1]), sum(map(len, lines[: line_numbers[header_index]]))


def _lacks_first_header_cell(content: str, header_end: int, separator: str, header_width: int) -> bool:
    """Whether the rows have one more cell than the header. An extra cell that is always empty is a stray separator."""
    lines = (match[0] for match in re.compile(r".*\n").finditer(content, header_end))
    rows = list(islice(csv.reader(lines, delimiter=separator), MAX_HEADER_ROW))
    return bool(rows) and len(rows[0]) == header_width + 1 and any(row[-1].strip() for row in rows if row)


def _is_one_column_with_row_names(rows: Sequence[list[str]]) -> bool:
    """Whether a header of one cell, which would otherwise be taken for a title, is followed by a name and a number."""
    has_shape = list(map(len, rows[:2])) == [1, 2] and not rows[0][0].startswith("#")
    return has_shape and not parse_numbers(rows[1][1:])[1].any()


def _is_space_separated(sample: str) -> bool:
    """Whether spaces are the only separators outside quotes. A bar in a row may be part of its name."""
    unquoted = re.sub(r'"[^"]*("|$)', "", sample)
    return " " in unquoted and not re.search(r"[\t,;]|^[^\n]*\|", unquoted)


def _detect_separator(sample: str) -> str:
    candidates = [separator for separator in "\t,;|" if separator in sample]
    if len(candidates) > 1 or candidates in ([";"], ["|"]):  # otherwise skip CleverCSV, which is slow to import
        dialect = Sniffer().sniff(sample, delimiters=candidates)
        if dialect and dialect.delimiter:
            return dialect.delimiter
    return "\t" if "\t" in candidates else ","


def _reject_unclosed_quotes(table: pd.DataFrame, separator: str) -> None:
    """After an unclosed quote, the parser reads whole rows as the text of one cell."""
    escaped = re.escape(separator)
    row_pattern = rf"\n(?:[^\n{escaped}]*{escaped}){{{table.shape[1] - 1}}}"
    for name, column in table.items():
        if column.dtype.kind == "O":
            contains_row = column.astype(str).str.contains(row_pattern, na=False).to_numpy(bool)
            reject_rows(contains_row, str(name), "extends into the rows below", "close the quote that opens there")
