"""Transpose a matrix that has features, such as genes, as rows and samples as columns."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.parsing import columns, missing_codes
from outlast.io.parsing.missing_codes import ATTRS_KEY, CHECKED, NO_CODES, MissingDeclaration
from outlast.io.tables.cells import parse_cells
from outlast.io.tables.sample_ids import format_ids, reject_repeated_ids
from outlast.numerics.arrays import Mask, Matrix

# Headers of columns that describe a feature. Any other is recognised only if it holds text.
_ANNOTATION_HEADER = re.compile(
    r"(entrez|ensembl|hugo|hgnc|ncbi|refseq|gene|transcript|probe|probeset|feature|locus)"
    r"( ?(gene|id|symbol|name|type|length))*|entrezid|symbol|name|description|cytoband"
    r"|chr|chrom|chromosome|start|end|strand|position|pos|width|(effective )?length|gc( content)?"
)
_SPREADSHEET_DATE = r"\d{1,2}-(?:Mar|Sep|Oct|Dec|Feb|Apr|Nov)|\d{4}-\d\d-\d\d(?: 00:00:00)?"
_MIN_DISTINCT_ID_SHARE = 0.9


def transpose_matrix(
    cells: pd.DataFrame, source: str, decimal: str | None, declaration: MissingDeclaration, notes: list[str]
) -> pd.DataFrame:
    """Return `cells`, whose first column names the features, with a row for each sample and indexed by sample id.

    `source` names the matrix in messages. Missing-value codes are detected in the matrix as a whole: among thousands
    of count columns, some would look as if they had a code by chance. The result's `attrs` say so.
    """
    headers = format_ids(cells.columns)
    is_kept = (headers != "") | cells.notna().any().to_numpy()
    headers, cells = headers[is_kept], cells.iloc[:, is_kept]
    general = MissingDeclaration(tuple(entry for entry in declaration.entries if not entry.rpartition("=")[0]))
    is_annotation = np.array([bool(_ANNOTATION_HEADER.fullmatch(_normalize_header(name))) for name in headers])
    is_annotation[0] = True
    candidates = cells.iloc[:, ~is_annotation]
    candidates = candidates.set_axis([f"column {j + 1}" for j in np.flatnonzero(~is_annotation)], axis=1)
    candidates = parse_cells(candidates, (), decimal, general, [])
    values, is_text = _parse_values(candidates)
    is_sample = ~_find_text_columns(values, is_text)
    is_annotation[~is_annotation] = ~is_sample
    _check_layout(headers, is_annotation, source)
    if not is_sample.all():
        candidates, values, is_text = candidates.iloc[:, is_sample], values[is_sample], is_text[is_sample]

    annotations = cells.iloc[:, is_annotation].set_axis(headers[is_annotation], axis=1)
    names, unnamed = _build_feature_names(annotations, source, notes)
    index = headers[~is_annotation].rename("sample")
    table = pd.DataFrame(values, index, names, copy=False)
    if (has_text := is_text.any(axis=0)).any():
        text_rows = candidates[has_text].astype(object).T.set_axis(index).set_axis(names[has_text], axis=1)
        parsed = parse_cells(text_rows, (), decimal, general, notes)
        table = pd.concat([table.loc[:, ~has_text], parsed], axis=1)[names]
    declaration.require_columns(names.tolist())
    specific = MissingDeclaration(tuple(entry for entry in declaration.entries if entry not in general.entries))
    table = specific.apply(table, notes)
    if NO_CODES not in general.entries:
        missing_codes.reject_codes_in_matrix(table.select_dtypes("number"), source, declaration)
    table.attrs = {"notes": notes, "unnamed": unnamed, "codes": {}, ATTRS_KEY: [*declaration.entries, CHECKED]}
    return table


def _normalize_header(name: str) -> str:
    return columns.normalize_name(name.lstrip("#").replace(".", " "))


def _parse_values(cells: pd.DataFrame) -> tuple[Matrix, Mask]:
    """Return the transpose of `cells` as numbers, and the mask of the cells that are text instead."""
    values = np.empty(cells.shape[::-1])
    is_text = np.zeros(values.shape, dtype=bool)
    for j, (_, column) in enumerate(cells.items()):
        if column.dtype.kind in "fiub":
            values[j] = column.to_numpy(float, na_value=np.nan)
        else:
            values[j], is_text[j] = columns.parse_numbers(column)
    return values, is_text


def _find_text_columns(values: Matrix, is_text: Mask) -> Mask:
    """Mark the columns of the file that are mostly text for the features that have numbers in other columns."""
    is_number = ~np.isnan(values)
    is_numeric_feature = is_number.any(axis=0)
    return (is_text & is_numeric_feature).sum(axis=1) > is_number.sum(axis=1)


def _check_layout(headers: pd.Index, is_annotation: Mask, source: str) -> None:
    samples = np.flatnonzero(~is_annotation)
    if not len(samples):
        raise InputError(
            f"{source} has no column of samples, only {format_list(headers)}. A matrix has a header of sample ids, and "
            "then a row for each feature."
        )
    if len(interior := np.setdiff1d(np.arange(samples[0], samples[-1]), samples)):
        raise InputError(
            f"In {source}, {headers[interior[0]]!r} holds text or annotation, but follows {headers[samples[0]]!r}, "
            "which holds numbers as a sample does. Remove the columns that are not samples. If the rows are samples "
            "already, read the file without transposing it (--join)."
        )
    if len(blank := samples[headers[samples] == ""]):
        raise InputError(f"Column {blank[0] + 1} of {source} has no sample id in the header; add it.")
    reject_repeated_ids(headers[samples], source, "Keep one column for each sample.")


def _build_feature_names(annotations: pd.DataFrame, source: str, notes: list[str]) -> tuple[pd.Index, list[str]]:
    """Return a unique name for each row, and those of the names that replace an empty id.

    The first column holds the ids. Where one is empty or repeated, the second column completes it.
    """
    if annotations.shape[1] > 1 and _holds_row_numbers(annotations.iloc[:, 0]):
        annotations = annotations.iloc[:, 1:]
    ids, *other_ids = (_read_ids(column) for _, column in annotations.iloc[:, :2].items())
    header, *other_headers = annotations.columns
    if not _ANNOTATION_HEADER.fullmatch(_normalize_header(header)) and _holds_measurements(ids):
        raise InputError(
            f"The first column of {source}, {header!r}, holds values such as {ids.iloc[0]!r} and not the names of the "
            "rows. Add a first column with the name of each feature."
        )
    if other_headers:
        notes.append(f"Read as annotation, and not as samples: {format_list(other_headers)}.")
    if (is_date := ids.str.fullmatch(_SPREADSHEET_DATE)).any():
        notes.append(f"A spreadsheet may have turned these gene symbols into dates: {format_list(ids[is_date])}.")
    names = ids
    if (is_repeated := ids.duplicated(keep=False) & (ids != "")).any():
        repeated = ids[is_repeated].unique()
        notes.append(f"Every row was kept, with a suffix, for {format_count(len(repeated), 'repeated name')}: "
                     f"{format_list(repeated)}.")  # fmt: skip
    for second_ids in other_ids:
        names = names.mask(is_repeated & (second_ids != ""), ids + "|" + second_ids)
        if (is_replaced := (ids == "") & (second_ids != "")).any():
            names = names.mask(is_replaced, second_ids)
            notes.append(f"Named by {other_headers[0]!r} instead: {format_count(is_replaced.sum(), 'row')}.")
    is_unnamed = names == ""
    names = names.mask(is_unnamed, "row " + (names.index + 1).astype(str))
    while names.duplicated().any():
        is_shared = names.duplicated(keep=False)
        names = names.mask(is_shared, names + "|" + (names.groupby(names).cumcount() + 1).astype(str))
    return pd.Index(names, dtype=str), names[is_unnamed].tolist()


def _read_ids(column: pd.Series) -> pd.Series:
    ids = pd.Series(format_ids(column))
    return ids.mask(ids.str.lower().isin(columns.MISSING_MARKERS), "")


def _holds_row_numbers(column: pd.Series) -> bool:
    """Whether `column` is the unnamed index that R and pandas write by default, perhaps of a subset of rows."""
    return column.name == "" and bool(_read_ids(column).str.isdecimal().all())


def _holds_measurements(ids: Sequence[str]) -> bool:
    """Numeric ids, such as Entrez's, are nearly all distinct and are integers. So are few columns of measurements."""
    numbers, is_text = columns.parse_numbers(ids)
    numbers = numbers[np.isfinite(numbers)]
    has_repeats = len(np.unique(numbers)) < _MIN_DISTINCT_ID_SHARE * len(numbers)
    return not is_text.any() and bool(has_repeats or (numbers % 1).any())
