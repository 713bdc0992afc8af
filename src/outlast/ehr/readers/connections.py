"""Opens the database at a location."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from outlast.ehr.engines import Engine
from outlast.ehr.readers.database import Database, EngineDatabase
from outlast.ehr.readers.locations import get_scheme, resolve_location
from outlast.errors import InputError
lazy from outlast.ehr.readers.postgresql import PostgreSQL


@contextmanager
def open_database(engine: Engine, location: object) -> Iterator[Database]:
    """Tables that are opened inside remain readable after the exit, which closes any connection."""
    match get_scheme(location):
        case "postgresql":
            with closing(PostgreSQL(engine, str(location))) as database:
                yield database
        case "catalog":
            yield EngineDatabase(engine, engine.list_catalog_tables(str(location).partition("://")[2].strip("/")))
        case _:
            yield EngineDatabase(engine, engine.attach_file(resolve_location(engine, location)))


def reject_database_options(**options: object) -> None:
    """Raise if any of `options` is set, because the records are in files."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}= applies only to a database, and these records are not in one; remove it.")
