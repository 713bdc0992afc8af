"""Writing a table in the format of its file extension. No text cell can become a spreadsheet formula."""

import gzip
import io
import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from outlast.errors import InputError
from outlast.io.files import PathLike, write_file_atomically
lazy from outlast.io.tables.documents import render_latex, render_markdown, render_word
lazy from outlast.io.tables.journal import format_journal_table

DOCUMENT_SUFFIXES = (".docx", ".tex", ".md")
OUTPUT_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx", ".parquet", *DOCUMENT_SUFFIXES)
MAX_EXCEL_ROWS = 1_048_575
MAX_EXCEL_COLUMNS = 16_384
_FORMULA_PREFIX = re.compile(r"[=@\t\r]|[-+](?![\d.]+$)")


def get_table_format(path: PathLike) -> str:
    """Return the member of `OUTPUT_SUFFIXES` that `path` ends in."""
    for suffix in OUTPUT_SUFFIXES:
        if Path(path).name.lower().endswith(suffix):
            return suffix
    raise InputError(f"{Path(path).name!r} does not say which format to write; end it in {', '.join(OUTPUT_SUFFIXES)}.")


def write_table(
    table: pd.DataFrame | pd.Series | Mapping[str, pd.DataFrame], path: PathLike, *, caption: str = ""
) -> None:
    """Write a result table in the format that its file's extension names.

    Word (.docx), LaTeX (.tex) and Markdown (.md) get the table as a journal prints it: estimates are rounded and joined
    to their intervals, and the notes follow. CSV, TSV, Excel and Parquet get every column, unrounded.

    Parameters
    ----------
    table : DataFrame, Series, or dict of DataFrame
        An index is written unless it is unnamed and holds integers. A dictionary maps captions to the tables of one
        Word, LaTeX or Markdown document.
    path : path
        The file to write.
    caption : str, optional
        The title of a single table in a document.
    """
    suffix = get_table_format(path)
    tables = dict(table) if isinstance(table, Mapping) else {caption: table}
    frames = {title: _convert_to_frame(item) for title, item in tables.items()}
    if suffix in DOCUMENT_SUFFIXES:
        render = {".docx": render_word, ".tex": render_latex, ".md": render_markdown}[suffix]
        content = render([format_journal_table(frame, str(title)) for title, frame in frames.items()])
        with write_file_atomically(path) as stream:
            stream.write(content)
        return
    if len(frames) != 1:
        raise InputError(f"A {suffix} file holds one table; write {len(frames)} as {', '.join(DOCUMENT_SUFFIXES)}.")
    (frame,) = frames.values()
    frame = frame.reset_index() if any(frame.index.names) else frame.reset_index(drop=True)
    frame.attrs = {}
    _write_data_file(frame, path, suffix)


def _convert_to_frame(table: object) -> pd.DataFrame:
    """Return a data frame whose index is named if it is to be written. A series becomes one row."""
    if isinstance(table, pd.Series):
        table = table.to_frame().T.infer_objects()
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"write_table takes a data frame, such as a model's summary(), not {type(table).__name__}.")
    if any(table.index.names) or table.index.dtype.kind in "iu":
        return table
    return table.rename_axis(["row"] if table.index.nlevels == 1 else [f"row_{j}" for j in range(table.index.nlevels)])


def _write_data_file(table: pd.DataFrame, path: PathLike, suffix: str) -> None:
    if suffix == ".xlsx" and len(table) > MAX_EXCEL_ROWS:
        raise InputError(f"Excel holds {MAX_EXCEL_ROWS:,} rows, and there are {len(table):,}; write .csv or .parquet.")
    if suffix == ".xlsx" and (width := table.shape[1]) > MAX_EXCEL_COLUMNS:
        raise InputError(f"Excel holds {MAX_EXCEL_COLUMNS:,} columns, and there are {width:,}; write .csv or .parquet.")
    with write_file_atomically(path) as stream:
        if suffix == ".parquet":
            table.to_parquet(stream, index=False)
        elif suffix == ".xlsx":
            options = {"strings_to_formulas": False, "strings_to_urls": False, "in_memory": True}
            buffer = io.BytesIO()  # XlsxWriter would wrap the OSError of a full disk in its own exception
            table.to_excel(buffer, index=False, engine="xlsxwriter", engine_kwargs={"options": options})
            stream.write(buffer.getbuffer())
        else:
            content = format_csv(table, "\t" if ".tsv" in suffix else ",").encode()
            stream.write(gzip.compress(content) if suffix.endswith(".gz") else content)


def format_csv(table: pd.DataFrame, separator: str = ",") -> str:
    """Return `table` as text, with an apostrophe before each cell that a spreadsheet would evaluate as a formula."""
    escaped = table.apply(lambda column: column.map(_escape_formula) if column.dtype.kind == "O" else column)
    return escaped.rename(columns=_escape_formula).to_csv(index=False, sep=separator, lineterminator="\n")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell
