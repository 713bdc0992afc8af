"""Tells local paths, URIs of remote file systems and URLs of databases apart."""

import os
import re
from pathlib import Path

from outlast.ehr.engines import Engine
from outlast.ehr.engines.remote import AnyPath, RemotePath
from outlast.errors import InputError
from outlast.io.files import has_password

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.:-]+)://", re.IGNORECASE)
_POSTGRESQL_SCHEME = re.compile(r"(jdbc:)?postgres(ql)?(\+\w+)?")  # JDBC and SQLAlchemy extend the scheme
_DUCKDB_SUFFIXES = (".duckdb", ".db", ".ddb")


def is_location(value: object) -> bool:
    return isinstance(value, str | os.PathLike | RemotePath)


def get_scheme(location: object) -> str:
    """Return the scheme of a URL in lower case, or "" for anything else."""
    scheme = match[1].lower() if isinstance(location, str) and (match := _SCHEME.match(location)) else ""
    return "postgresql" if _POSTGRESQL_SCHEME.fullmatch(scheme) else scheme


def is_database(location: object) -> bool:
    """Whether `location` is a PostgreSQL server, a Spark catalog or a DuckDB file."""
    if scheme := get_scheme(location):
        return scheme in ("postgresql", "catalog")
    if not isinstance(location, str | os.PathLike):
        return False
    return Path(location).suffix.lower() in _DUCKDB_SUFFIXES and not os.path.isdir(location)


def resolve_location(engine: Engine, location: object) -> AnyPath:
    """Return the existing file or directory at `location`. An error never quotes a password in it."""
    if isinstance(location, RemotePath):
        return location
    if not isinstance(location, str | os.PathLike):
        raise InputError(f"The location of the records must be a path or a URL, not a {type(location).__name__}.")
    text = os.fspath(location)
    scheme = get_scheme(location)
    if scheme in ("postgresql", "catalog"):
        raise InputError(
            f"A {scheme}:// URL must be the only location given to read_omop or read_events. Name its tables with "
            "tables= and subjects= (--table, --subjects)."
        )
    if has_password(text):
        raise InputError(
            "The location of the records has a password, but is not a string that starts with postgresql://. "
            "The credentials of a remote file system belong in Hadoop's configuration."
        )
    if scheme:
        return engine.open_uri(text.strip())
    Path(text).stat()  # raises FileNotFoundError
    return Path(text)
