"""The extent of a table within a file: its size limits, its header row and names, and any trailing total."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.parsing.columns import format_label, is_missing_marker, normalize_name, parse_numbers

MAX_TABLE_BYTES = 4 << 30
MAX_CELLS = 500_000_000
MAX_COLUMNS = 1_000_000
MAX_HEADER_ROW = 50
TOTAL_LABELS = tuple(word + colon for word in ("total", "totals", "grand total", "sum") for colon in ("", ":"))

type Row = Sequence[object]


def check_shape(file_name: str, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise InputError(
            f"{file_name!r} has {format_count(row_count, 'row')} and {format_count(column_count, 'column')}. The "
            f"limits are {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells; use fewer rows or columns."
        )


def find_header_row(rows: Sequence[Row], expect: Collection[str], empty_row_count: int, notes: list[str]) -> int:
    """Return the index of the row with the most names in `expect`, and add a note on the rows skipped.

    Ties go to the first row that has over half as many non-empty cells as the fullest row.
    """
    start = _count_comment_rows(rows)
    cell_counts = [sum(bool(format_label(cell)) for cell in row) for row in rows[start:]]
    scores = [
        (count_expected_names(row, expect), cell_count > max(cell_counts) / 2)
        for row, cell_count in zip(rows[start:], cell_counts, strict=True)
    ]
    header_index = start + scores.index(max(scores))
    skipped = [f"{format_count(header_index, 'row')} above the header"] if header_index else []
    if empty_row_count:
        skipped.append(format_count(empty_row_count, "empty row"))
    if skipped:
        notes.append(f"Skipped {' and '.join(skipped)}.")
    return header_index


def _count_comment_rows(rows: Sequence[Row]) -> int:
    """Count the leading rows that begin with "#", except the last if it is the header, as in "#id,time"."""
    count = next((index for index, row in enumerate(rows) if not (row and format_label(row[0]).startswith("#"))), 0)
    if not count:
        return 0
    is_text = parse_numbers([cell for cell in rows[count] if not is_missing_marker(cell)])[1].all()
    if is_text and (count > 1 or _has_numbers(rows[count + 1 :])):
        return count
    return 0 if _has_numbers(rows[:count]) else count - 1  # rows with numbers are data, with identifiers such as #1


def _has_numbers(rows: Sequence[Row]) -> bool:
    return any((parse_numbers(row)[0] >= 0).any() for row in rows)


def count_expected_names(row: Row, expect: Collection[str]) -> int:
    if not expect:
        return 0
    return len(set(map(normalize_name, expect)) & {normalize_name(cell) for cell in row if isinstance(cell, str)})


def build_column_names(header: Mapping[int, object], file_name: str) -> tuple[list[str], list[str]]:
    """Return names for the header's cells by column index, and those of the names that replace an empty cell."""
    labels = [" ".join(str(cell).split()) for cell in header.values()]
    names = [label or f"column {index + 1}" for index, label in zip(header, labels, strict=True)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{file_name!r} has more than one column called {format_list(duplicates)}; give each a unique name."
        )
    return names, [name for name, label in zip(names, labels, strict=True) if not label]


def drop_total_row(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Drop the last row if its first cell is in `TOTAL_LABELS`, unless another row has the same first cell."""
    label = table.iat[-1, 0] if len(table) else None
    if not (isinstance(label, str) and label.strip().lower() in TOTAL_LABELS) or (table.iloc[:-1, 0] == label).any():
        return table
    notes.append(f"Skipped the last row, which begins with {label.strip()!r}.")
    return table.iloc[:-1].infer_objects()
