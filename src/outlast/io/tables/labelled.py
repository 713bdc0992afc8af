"""SAS, Stata and SPSS files, whose numbers may have value labels. All their missing-value types become NaN."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd
lazy import pyreadstat

from outlast.errors import InputError, format_list
from outlast.io.parsing.columns import NameIndex, format_label
from outlast.io.parsing.missing_codes import MissingDeclaration
from outlast.io.tables.date_formats import SAS_ENCODINGS, SPSS_ENCODINGS, STATA_ENCODINGS, convert_dates
from outlast.io.tables.layout import check_shape

# By suffix: the format's name, its reader in pyreadstat, and its date encodings.
LABELLED_FORMATS = frozendict(
    {
        ".sas7bdat": ("SAS", "read_sas7bdat", SAS_ENCODINGS),
        ".xpt": ("SAS transport", "read_xport", SAS_ENCODINGS),
        ".dta": ("Stata", "read_dta", STATA_ENCODINGS),
        ".sav": ("SPSS", "read_sav", SPSS_ENCODINGS),
        ".zsav": ("SPSS", "read_sav", SPSS_ENCODINGS),
    }
)

type ValueLabels = Mapping[float, str]


def read_labelled(
    file: Path,
    text: Collection[str],
    codes: Collection[str],
    encoding: str,
    declaration: MissingDeclaration,
    notes: list[str],
) -> tuple[pd.DataFrame, dict[str, dict[str, float]]]:
    """Return the table, and the number for each level of the columns that became categorical.

    A column becomes categorical if all its values have labels or it is in `text`, unless it is in `codes`.
    """
    table, labels = _read_values(file, encoding, declaration, notes)
    names = NameIndex(list(table.columns))
    text_indices = set(map(names.find, text))
    code_indices = set(map(names.find, codes))
    level_codes = {}
    partly_labelled = []
    for index, name in enumerate(table.columns):
        if name not in labels or index in code_indices or table[name].isna().all():
            continue
        column = table[name].infer_objects()
        values = sorted(column.dropna().unique().tolist())
        labelled = [value for value in values if value in labels[name]]
        if column.dtype.kind not in "iuf" or not labelled:
            continue
        if labelled == values or index in text_indices:
            levels = _format_levels(values, labels[name])
            table[name] = pd.Categorical(column, values, ordered=True).rename_categories(levels)
            level_codes[name] = dict(zip(levels, values, strict=True))
        else:
            partly_labelled.append(f"{name} ({format_label(labelled[0])} = {format_label(labels[name][labelled[0]])})")
    if partly_labelled:
        notes.append(f"Read as numbers, since only some values have labels: {format_list(partly_labelled)}.")
    return table, level_codes


def _read_values(
    file: Path, encoding: str, declaration: MissingDeclaration, notes: list[str]
) -> tuple[pd.DataFrame, dict[str, ValueLabels]]:
    format_name, reader_name, date_encodings = LABELLED_FORMATS[file.suffix.lower()]
    reader = getattr(pyreadstat, reader_name)
    explicit_encoding = None if encoding == "utf-8" else encoding  # most files declare theirs
    file.open("rb").close()  # report a permission error as such, and not as damage
    try:
        metadata = reader(file, metadataonly=True, encoding=explicit_encoding)[1]
        row_count = metadata.number_rows or 0
        check_shape(file.name, row_count, metadata.number_columns or 0)
        # pyreadstat's date conversion misses most display formats.
        table, metadata = reader(file, encoding=explicit_encoding, disable_datetime_conversion=True)
    except InputError:
        raise
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ArithmeticError, LookupError, ValueError) as error:
        raise InputError(
            f"{file.name!r} cannot be read as a {format_name} file ({str(error)[:100]}). Save it again or, if it is "
            "old and has accents, name its encoding, as in --encoding cp1252."
        ) from error
    if len(table) < row_count:
        raise InputError(f"{file.name!r} has only {len(table):,} of its {row_count:,} rows; copy it again.")
    table = declaration.apply(table, notes)  # while labelled values and dates are still numbers
    return convert_dates(table, metadata.original_variable_types, date_encodings), metadata.variable_value_labels


def _format_levels(values: list[float], labels: ValueLabels) -> list[str]:
    """Return the label of each value, with the value appended where several share a label."""
    levels = {value: format_label(labels.get(value) or value) for value in values}
    counts = Counter(levels.values())
    return [level if counts[level] == 1 else f"{level} ({format_label(value)})" for value, level in levels.items()]
