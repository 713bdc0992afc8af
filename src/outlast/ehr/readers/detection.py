"""Detection of the format of health records."""

import inspect
from collections.abc import Callable

from outlast.ehr.engines import Engine, open_engine
from outlast.ehr.readers.locations import is_database, is_location, resolve_location
from outlast.ehr.readers.long_table import read_events
from outlast.ehr.readers.meds import read_meds
from outlast.ehr.readers.omop import find_omop_files, read_omop
from outlast.ehr.records import Records
from outlast.errors import InputError, check_option

_READERS: frozendict[str, Callable[..., Records]] = frozendict(meds=read_meds, omop=read_omop, events=read_events)


def read_records(path: object, engine: object = "duckdb", format: str | None = None, **options: object) -> Records:
    """Read health records with `read_meds`, `read_omop` or `read_events`.

    Parameters
    ----------
    path : path-like, data frame or list
        Anything that one of those readers takes.
    engine : str or SparkSession
        "duckdb", "spark", a Spark master's URL, or a session.
    format : {"meds", "omop", "events"}, optional
        By default it is detected from the directory layout. A database is OMOP unless `tables` is given.
    **options
        Passed to the reader.
    """
    check_option("format", format, (None, *_READERS))
    path = path[0] if isinstance(path, list | tuple) and len(path) == 1 else path
    backend = open_engine(engine)
    if is_location(path) and not is_database(path):
        path = resolve_location(backend, path)  # a remote directory is listed only once
    format = format or detect_format(backend, path, "tables" in options)
    if unknown := options.keys() - inspect.signature(_READERS[format]).parameters.keys():
        raise InputError(f"The option {min(unknown)!r} does not apply to {format.upper()} records; remove it.")
    return _READERS[format](path, backend, **options)


def detect_format(engine: Engine, source: object, has_table_names: bool = False) -> str:
    if is_database(source):
        return "events" if has_table_names else "omop"
    if not (is_location(source) and (path := resolve_location(engine, source)).is_dir()):
        return "events"
    if find_omop_files(path).keys() - {"death", "measurement", "observation"}:  # long tables have those names too
        return "omop"
    return "meds" if (path / "data").is_dir() or (path / "metadata").is_dir() else "events"
