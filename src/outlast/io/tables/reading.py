"""`read_table`. A reader for each format splits the file into cells; naming and type inference are common to all."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from outlast.errors import InputError, check_option
from outlast.io.decompression import check_size
from outlast.io.files import PathLike, reject_password
from outlast.io.input_types import TableLike
from outlast.io.parsing import missing_codes
from outlast.io.parsing.missing_codes import ATTRS_KEY, MissingDeclaration, MissingValues
from outlast.io.tables.cells import parse_cells
from outlast.io.tables.delimited import read_delimited
from outlast.io.tables.frames import convert_to_pandas, move_index_to_columns
from outlast.io.tables.labelled import LABELLED_FORMATS, read_labelled
from outlast.io.tables.layout import MAX_TABLE_BYTES, build_column_names, drop_total_row
from outlast.io.tables.matrices import transpose_matrix
from outlast.io.tables.parquet import PARQUET_SUFFIXES, read_parquet
from outlast.io.tables.workbooks import WORKBOOK_SUFFIXES, read_workbook

BINARY_SUFFIXES = (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, *LABELLED_FORMATS)  # any other suffix is read as text
TABLE_SUFFIXES = (*BINARY_SUFFIXES, ".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")


def read_table(
    path: PathLike | TableLike,
    *,
    missing_values: MissingValues = None,
    transpose: bool = False,
    expect: Collection[str] = (),
    text: Collection[str] = (),
    codes: Collection[str] = (),
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    keep_empty: bool = False,
) -> pd.DataFrame:
    """Read a CSV, TSV (either may be gzipped), Excel, Parquet, SAS, Stata or SPSS file.

    Parameters
    ----------
    path : str, os.PathLike or data frame
        The file, or a pandas, Polars or Arrow table, to which only `missing_values` and `transpose` are applied.
    missing_values : list, dict or "none", optional
        Missing-value codes: a list such as `["999", "unknown"]` for every column, or a dictionary such as
        `{"age": [999]}` for some. A number that looks like an undeclared code is an error; "none", alone or for a
        column, declares that the values are real. A model fitted to the table applies the same codes when it predicts.
    transpose : bool, default False
        The file has a row for each feature, such as a gene, and a column for each sample. Its first column names the
        features, and columns of annotation are left out. The result has a row for each sample, indexed by its id.
    expect : collection of str
        Expected column names, which identify the header row and the sheet of a workbook.
    text : collection of str
        Columns to keep as text, such as identifiers with leading zeros.
    codes : collection of str
        Columns of a Stata or SPSS file to read as their numbers, and not as their value labels.
    sheet : str, optional
        The sheet of a workbook that has several candidates.
    decimal : {".", ","}, optional
        The decimal mark, where numbers such as 1,234 are ambiguous. The other mark then separates thousands.
    encoding : str, default "utf-8"
        The encoding of a text file, or of an old SAS, Stata or SPSS file.
    keep_empty : bool, default False
        In a text file, read a row of empty cells between other rows as missing values.

    Returns
    -------
    pandas.DataFrame
        Empty rows, rows above the header and a final total are skipped, and listed in `attrs["notes"]`. A column
        without a name becomes "column N", and is listed in `attrs["unnamed"]`. A column whose values all have labels
        becomes categorical, with its numbers in `attrs["codes"]`. `attrs["missing_values"]` holds the declared codes.
    """
    if isinstance(path, str | os.PathLike):
        reject_password(path)
    if transpose:
        return read_matrix(path, missing_values, sheet, decimal, encoding)
    if isinstance(path, str | os.PathLike):
        table = load_table(Path(path), missing_values, expect, text, codes, sheet, decimal, encoding, keep_empty)
    else:
        table = apply_missing_values(path, missing_values)
    declaration = MissingDeclaration.from_attrs(table)
    numeric = table.select_dtypes("number", exclude="timedelta")
    names = list(map(str, numeric.columns))
    exempt = [
        index for index, name in enumerate(names) if missing_codes.DIRECTIVES.intersection(declaration.get_codes(name))
    ]
    missing_codes.reject_undeclared_codes(numeric.to_numpy(float, na_value=np.nan), names, exempt, declaration)
    return table


def load_table(
    file: Path,
    missing_values: MissingValues = None,
    expect: Collection[str] = (),
    text: Collection[str] = (),
    codes: Collection[str] = (),
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    keep_empty: bool = False,
    is_joined: bool = False,
) -> pd.DataFrame:
    """Read a file as `read_table` does, but leave the check for undeclared codes to the model that uses the columns.

    If the file `is_joined` to others, its header may lack the cell of a first column of ids, and `missing_values` may
    name columns of the others.
    """
    check_option("decimal", decimal, (None, ".", ","))
    declaration = MissingDeclaration.parse(missing_values)
    table = read_cells(file, expect, text, codes, sheet, decimal, encoding, keep_empty, declaration, is_joined)
    attrs = table.attrs
    table.attrs = {}  # pandas would deep-copy them for every column
    if not is_joined:
        declaration.require_columns(list(table.columns))
    elif table.columns[0] in attrs["unnamed"]:
        text = [*text, table.columns[0]]
    table = parse_cells(table, text, decimal, declaration, attrs["notes"])
    table.attrs = attrs | {ATTRS_KEY: list(declaration.entries)}
    return table


def read_matrix(
    data: PathLike | TableLike, missing_values: MissingValues, sheet: str | None, decimal: str | None, encoding: str
) -> pd.DataFrame:
    """Read a file or data frame that has samples as columns, and return its transpose."""
    check_option("decimal", decimal, (None, ".", ","))
    declaration = MissingDeclaration.parse(missing_values)
    notes: list[str] = []
    if isinstance(data, str | os.PathLike):
        source = repr(Path(data).name)
        cells = _split_cells(Path(data), (), (), (), sheet, decimal, encoding, False, declaration, True, notes)[0]
    else:
        source, cells = "the matrix", move_index_to_columns(_require_data_frame(data))
    if cells.empty:
        raise InputError(f"There are no rows of data in {source}.")
    cells.attrs = {}
    return transpose_matrix(cells, source, decimal, declaration, notes)


def _require_data_frame(data: TableLike) -> pd.DataFrame:
    table = pd.DataFrame(data) if isinstance(data, dict) else convert_to_pandas(data)
    if table is None:
        raise InputError(f"read_table takes the path of a file or a data frame, not {type(data).__name__}.")
    return table


def apply_missing_values(data: TableLike, missing_values: MissingValues) -> pd.DataFrame:
    """Return an in-memory table as a pandas data frame, with `missing_values` applied and stored in its `attrs`."""
    table = _require_data_frame(data)
    declaration = MissingDeclaration.parse(missing_values)
    declaration.require_columns(list(map(str, table.columns)))
    notes = list(table.attrs.get("notes", ()))
    result = declaration.apply(table, notes).copy(deep=False)
    entries = [*MissingDeclaration.from_attrs(table).entries, *declaration.entries]
    result.attrs = table.attrs | {"notes": notes, ATTRS_KEY: entries}
    return result


def read_cells(
    file: Path,
    expect: Collection[str],
    text: Collection[str],
    codes: Collection[str],
    sheet: str | None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    keep_empty: bool = False,
    declaration: MissingDeclaration = MissingDeclaration(),  # noqa: B008 (immutable)
    has_row_names: bool = False,
) -> pd.DataFrame:
    """Read a file and name its columns, without parsing its text cells."""
    notes: list[str] = []
    table, level_codes = _split_cells(
        file, expect, text, codes, sheet, decimal, encoding, keep_empty, declaration, has_row_names, notes
    )
    header = {j: cell for j, cell in enumerate(table.columns) if str(cell).strip() or table.iloc[:, j].notna().any()}
    names, unnamed = build_column_names(header, file.name)
    table = table.iloc[:, list(header)].set_axis(names, axis=1)
    if table.empty:
        raise InputError(f"{file.name!r} has no rows of data.")
    table.attrs = {"notes": notes, "unnamed": unnamed, "codes": level_codes}
    return table


def _split_cells(
    file: Path, expect: Collection[str], text: Collection[str], codes: Collection[str], sheet: str | None,
    decimal: str | None, encoding: str, keep_empty: bool, declaration: MissingDeclaration, has_row_names: bool,
    notes: list[str],
) -> tuple[pd.DataFrame, dict[str, dict[str, float]]]:  # fmt: skip
    """Return a file's cells under its header as written, and the numbers behind any labelled levels."""
    check_size(file.name, file.stat().st_size, MAX_TABLE_BYTES)
    suffix = file.suffix.lower()
    level_codes: dict[str, dict[str, float]] = {}
    if suffix in PARQUET_SUFFIXES:
        table = read_parquet(file, has_row_names)
    elif suffix in LABELLED_FORMATS:
        table, level_codes = read_labelled(file, text, codes, encoding, declaration, notes)
    elif suffix in WORKBOOK_SUFFIXES:
        table = drop_total_row(read_workbook(file, expect, sheet, declaration, notes), notes)
    else:
        table = read_delimited(file, encoding, expect, text, decimal, keep_empty, notes, has_row_names)
        table = drop_total_row(table, notes)
    return table, level_codes
