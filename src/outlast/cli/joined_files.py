"""Read the files of --matrix, --join and --genotypes, and join them to the table."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from outlast.cli.options import FileOptions, JoinOptions
from outlast.errors import InputError, format_count
from outlast.io.parsing.columns import normalize_name
from outlast.io.parsing.missing_codes import NO_CODES, MissingDeclaration, exempt_identifiers
from outlast.io.tables.joining import UNMATCHED_IDS, Table, join_tables
from outlast.io.tables.parquet import PARQUET_SUFFIXES, ParquetTable, scan_parquet
from outlast.io.tables.plink import list_plink_files, read_plink
from outlast.io.tables.reading import load_table, read_matrix


class _JoinedFile(NamedTuple):
    """`option` is the field of `JoinOptions` that named the file, and `name` is that of its block."""

    option: str
    name: str
    path: Path


def list_joined_paths(joins: JoinOptions) -> list[Path]:
    return [
        path
        for file in _parse_files(joins)
        for path in (list_plink_files(file.path) if file.option == "genotypes" else [file.path])
    ]


def join_files(
    table: pd.DataFrame | None,
    table_name: str,
    joins: JoinOptions,
    options: FileOptions,
    notes: list[str],
    text: Collection[str],
    role_names: Iterable[str],
    allow_repeats: bool,
) -> Table:
    """Join the files to `table` or, if that is None, to each other.

    `notes` receives the number of samples joined. The ids of the others go only in the result's `attrs["notes"]`, so
    that they stay out of a report. The id column is kept only if it is among `role_names`.
    """
    files = _parse_files(joins)
    tables = {file.name: _read_file(file, joins.id, options, text) for file in files}
    scopes = [*(file.name for file in files if file.option == "matrix"), *(() if table is None else table.columns)]
    scopes += [name for file in files if file.option == "join" for name in tables[file.name].columns]
    MissingDeclaration.parse(options.missing_value).require_columns(scopes)
    has_id_role = joins.id is not None and normalize_name(joins.id) in map(normalize_name, role_names)
    joined, join_notes = join_tables(table, tables, joins.id, allow_repeats, table_name, has_id_role)
    joined.attrs["notes"] += map(str, join_notes)
    counts = [
        f"{note.values['count']:,} in {note.values['present']!r} but not in {note.values['absent']!r}"
        for note in join_notes
        if note.code == UNMATCHED_IDS.code
    ]
    omissions = f" Left out: {'; '.join(counts)}." if counts else ""
    notes.append(f"Joined by id: {format_count(joined.index.nunique(), 'sample')}.{omissions}")
    return joined


def _parse_files(joins: JoinOptions) -> list[_JoinedFile]:
    files: list[_JoinedFile] = []
    for option in ("matrix", "join", "genotypes"):
        for value in getattr(joins, option) or ():
            name, separator, path = value.partition("=")
            if not separator or Path(name).name != name or Path(value).exists():  # the "=" is part of a path
                path = value
                file = list_plink_files(value)[0] if option == "genotypes" else Path(value.removesuffix(".gz"))
                name = file.stem
            if not (name and path):
                raise InputError(f"--{option} takes FILE or NAME=FILE, not {value!r}.")
            if any(name == other.name for other in files):
                raise InputError(f"Two joined files are called {name!r}; name each, as in --{option} NAME={path}.")
            files.append(_JoinedFile(option, name, Path(path)))
    return files


def _read_file(
    file: _JoinedFile, id_column: str | None, options: FileOptions, text: Collection[str]
) -> Table | ParquetTable:
    if file.option == "genotypes":
        return read_plink(file.path)
    if file.option == "matrix":
        # A clinical code such as 999 or -1 can be a real count or copy number, so a matrix takes only its own codes.
        pairs = [entry.rpartition("=")[::2] for entry in options.missing_value or ()]
        codes = [code for scope, code in pairs if scope == file.name or (scope, code) == ("", NO_CODES)]
        return read_matrix(file.path, codes or None, None, options.decimal, options.encoding)
    identifiers = [id_column] if id_column else []
    missing_values = exempt_identifiers(options.missing_value, identifiers)
    if file.path.is_dir() or file.path.suffix.lower() in PARQUET_SUFFIXES:
        table = scan_parquet(file.path, text=[*text, *identifiers], decimal=options.decimal)
        if table.is_large or file.path.is_dir():
            table.declaration = MissingDeclaration.parse(missing_values)  # it may name other files' columns too
            return table
    return load_table(
        file.path,
        missing_values,
        identifiers,
        text,
        decimal=options.decimal,
        encoding=options.encoding,
        is_joined=True,
    )
