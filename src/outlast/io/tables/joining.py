"""`join_samples`: a clinical table and matrices or genotypes, matched by sample id."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.input_types import TableLike
from outlast.io.notes import Note, NoteTemplate, emit_warnings
from outlast.io.parsing.columns import FILL_REMEDY, NameIndex, reject_rows
from outlast.io.parsing.missing_codes import ATTRS_KEY, MissingDeclaration, SharedStrings
from outlast.io.tables import sample_ids
from outlast.io.tables.frames import convert_to_pandas
from outlast.io.tables.genotypes import GenotypeTable
from outlast.io.tables.parquet import ParquetTable
from outlast.numerics.arrays import Index

type Table = pd.DataFrame | GenotypeTable

UNMATCHED_IDS = NoteTemplate(
    "unmatched_ids", "Left out: {count:count sample id} in {present!r} but not in {absent!r} ({ids:10}).", True
)
_UNNAMED_COLUMNS = NoteTemplate("unnamed_columns", "Left out of {table!r} for having no name: {names}.")
_SUFFIXED_COLUMNS = NoteTemplate(
    "suffixed_columns", "{table!r} shares names with another table, so {count:count column} got a suffix: {names:3}."
)


class _Source(NamedTuple):
    """A table without its id column. `ids` are those of its rows, as text."""

    name: str
    table: Table
    ids: pd.Index


def join_samples(
    clinical: TableLike,
    tables: TableLike | Mapping[str, TableLike],
    *,
    id_column: str | None = None,
    allow_repeats: bool = False,
) -> Table:
    """Join matrices or genotypes to a clinical table by sample id.

    Parameters
    ----------
    clinical : table
        A row for each sample, usually with the outcome.
    tables : table or dict of str to table
        Tables with a row for each sample, such as those from `read_table(path, transpose=True)`, `read_plink`
        and `scan_parquet`.
    id_column : str, optional
        The column of sample ids. A table without that column must be indexed by sample id.
    allow_repeats : bool, default False
        Whether `clinical` may have several rows for a sample, as start-stop data has.

    Returns
    -------
    pandas.DataFrame or GenotypeTable
        The samples that every table has, in the order of `clinical` and indexed by id. An `OutlastWarning` counts and
        names the others. Genotypes and large Parquet tables stay on disk. `attrs["blocks"]` maps each name in `tables`
        to its columns. Where two of `tables` share column names, all their columns get the table's name as a suffix, as
        in "TP53_rna".

    Raises
    ------
    InputError
        If an id is missing or repeated, if the tables spell an id differently, or if they share no id.

    Examples
    --------
    >>> import outlast as ol, pandas as pd
    >>> clinical = pd.DataFrame({"patient": ["b", "a"], "age": [61, 48]})
    >>> rna = pd.DataFrame({"TP53": [0.5, 2.5]}, index=["a", "b"])
    >>> ol.join_samples(clinical, rna, id_column="patient").loc["b"].to_dict()
    {'age': 61.0, 'TP53': 2.5}
    """
    if clinical is None:
        raise InputError("clinical must be a table with sample ids, not None.")
    named_tables = tables if isinstance(tables, Mapping) else {"matrix": tables}
    joined, notes = join_tables(clinical, named_tables, id_column, allow_repeats)
    joined.attrs["notes"] += map(str, notes)
    emit_warnings(notes)
    return joined


def join_tables(
    clinical: TableLike,
    tables: Mapping[str, TableLike],
    id_column: str | None,
    allow_repeats: bool = False,
    clinical_name: str = "clinical",
    keep_id_column: bool = False,
) -> tuple[Table, list[Note]]:
    """Return the result of `join_samples`, and its notes, without emitting warnings.

    If `clinical` is None, the first of `tables` determines the order of the rows.
    """
    notes: list[Note] = []
    others = [_read_source(str(name), table, id_column, notes) for name, table in tables.items()]
    if clinical is None:
        first = others[0]._replace(table=pd.DataFrame(index=others[0].ids))
    else:
        first = _read_source(clinical_name, clinical, id_column, notes, True, keep_id_column)
    if not allow_repeats:
        remedy = "Keep one row for each sample or, for start-stop rows, pass allow_repeats=True (--subject)."
        sample_ids.reject_repeated_ids(first.ids, repr(first.name), remedy)
    is_shared = np.ones(len(first.ids), dtype=bool)
    for source in others:
        sample_ids.reject_repeated_ids(source.ids, repr(source.name), "Keep one row for each sample.")
        notes += _compare_ids(first, source)
        is_shared &= first.ids.isin(source.ids)
    if not is_shared.any():
        raise InputError(f"No sample id is in all of {format_list(tables)}; join fewer tables.")
    ids = first.ids[is_shared]
    rows = [np.flatnonzero(is_shared), *(source.ids.get_indexer(ids) for source in others)]
    names = _build_column_names(first, others, notes)
    sources = (first, *others)
    parts = [_select_rows(source.table, rows[k], names[k], ids) for k, source in enumerate(sources)]
    is_lazy = any(isinstance(part, GenotypeTable) for part in parts)
    joined = GenotypeTable.concatenate(parts) if is_lazy else pd.concat(parts, axis=1)
    joined.attrs.update(
        notes=[
            *first.table.attrs.get("notes", ()),
            *(f"In {source.name!r}: {note}" for source in others for note in source.table.attrs.get("notes", ())),
        ],
        codes=first.table.attrs.get("codes", {}),
        blocks={source.name: SharedStrings(block) for source, block in zip(others, names[1:], strict=True)},
    )
    if any(ATTRS_KEY in source.table.attrs for source in sources):
        joined.attrs[ATTRS_KEY] = _merge_declarations(sources, names)
    return joined, notes


def _read_source(
    name: str,
    data: TableLike,
    id_column: str | None,
    notes: list[Note],
    is_clinical: bool = False,
    keep_id_column: bool = False,
) -> _Source:
    if isinstance(data, ParquetTable):
        data = GenotypeTable.from_parquet(data) if data.stays_on_disk else data.to_pandas()
    table = data if isinstance(data, GenotypeTable) else convert_to_pandas(data)
    if table is None:
        raise InputError(f"{name!r} must be a table with sample ids, not {type(data).__name__}; see read_table.")
    names = NameIndex(list(map(str, table.columns.tolist())))
    unnamed = [column for column in table.attrs.get("unnamed", ()) if column in table.columns]
    labels = sample_ids.get_sample_index(table)
    index = None if id_column is None else names.find(id_column)
    if index is None and labels is None and table.columns[0] in unnamed:  # row names, as R writes them
        _reject_row_numbers(table[table.columns[0]], name)
        index = 0
    dropped = unnamed
    if index is not None:
        labels = pd.Index(table[table.columns[index]])
        unnamed = [column for column in unnamed if column != labels.name]
        dropped = unnamed if keep_id_column else [labels.name, *unnamed]
    elif labels is None or (is_clinical and id_column not in (None, labels.name)):
        if id_column is not None:
            names.require(id_column, f" of sample ids in {name!r}")
        raise InputError(
            f"{name!r} is not indexed by sample id, and rows are never joined by position. Name its column of ids "
            "with id_column= (--id)."
        )
    ids = sample_ids.format_ids(labels).rename(labels.name)
    reject_rows(ids == "", name, "has no sample id", FILL_REMEDY)
    if unnamed:
        notes.append(_UNNAMED_COLUMNS(table=name, names=unnamed))
    return _Source(name, table.drop(columns=dropped) if dropped else table, ids)


def _reject_row_numbers(column: pd.Series, name: str) -> None:
    if sample_ids.format_ids(column).str.fullmatch(r"0|[1-9]\d*").all():
        raise InputError(
            f"The first column of {name!r} has no name and may hold row numbers, and rows are never joined by "
            "position. Name its column of sample ids with id_column= (--id)."
        )


def _compare_ids(first: _Source, second: _Source) -> list[Note]:
    """Return notes on the ids that only one table has. Raise if they share none, or spell one in two ways."""
    only_first = first.ids.difference(second.ids, sort=False).tolist()
    only_second = second.ids.difference(first.ids, sort=False).tolist()
    cause = sample_ids.describe_altered_ids(only_first, only_second)
    if cause is None and len(only_second) == len(second.ids):
        cause = sample_ids.describe_extended_ids(only_first, only_second) or "Check the column of ids."
        if first.ids.isin(sample_ids.format_ids(second.table.columns)).any():
            cause = (
                f"The ids name the columns of {second.name!r}. Read a file with samples as columns with transpose=True "
                "(--matrix), and one with samples as rows without it (--join)."
            )
    if cause is not None:
        raise InputError(
            f"Only {first.name!r} has {format_count(len(only_first), 'sample id')} ({format_list(only_first, 3)}), and "
            f"only {second.name!r} has {len(only_second):,} ({format_list(only_second, 3)}). {cause}"
        )
    return [
        UNMATCHED_IDS(count=len(ids), present=present.name, absent=absent.name, ids=ids)
        for ids, present, absent in ((only_first, first, second), (only_second, second, first))
        if ids
    ]


def _build_column_names(first: _Source, others: Sequence[_Source], notes: list[Note]) -> list[list[str]]:
    """Return each table's names in the result. The clinical columns keep theirs."""
    result = [list(map(str, source.table.columns.tolist())) for source in (first, *others)]
    counts = Counter(name for names in result[1:] for name in set(names))
    clinical_names = set(result[0])
    for source, names in zip(others, result[1:], strict=True):
        shares_features = any(counts[name] > 1 for name in names)
        indices = [j for j, name in enumerate(names) if shares_features or name in clinical_names]
        for j in indices:
            names[j] += f"_{source.name}"
        if indices:
            notes.append(_SUFFIXED_COLUMNS(table=source.name, count=len(indices), names=[names[j] for j in indices]))
    return result


def _select_rows(table: Table, rows: Index, names: list[str], ids: pd.Index) -> Table:
    selection = table.select_rows(rows) if isinstance(table, GenotypeTable) else table.take(rows)
    selection = selection.set_axis(ids).set_axis(pd.Index(names, dtype=str), axis=1)
    if isinstance(selection, pd.DataFrame):
        selection.attrs = {}
    return selection


def _merge_declarations(sources: Sequence[_Source], names: Sequence[list[str]]) -> SharedStrings:
    """Declare each table's missing-value codes for its own columns only."""
    entries = []
    for source, new_names in zip(sources, names, strict=True):
        declaration = MissingDeclaration.from_attrs(source.table)
        for name, new_name in zip(source.table.columns.tolist(), new_names, strict=True):
            entries += [f"{new_name}={code}" for code in declaration.get_codes(str(name))]
    return SharedStrings(entries)
