"""The records of formats 1 to 3, as `schemas/format-3.json` freezes them. Formats 1 and 2 have a subset of the keys.

A key's type there is "array", "float", "json" or the name of another record. It also stands for null or a list of that
type, and "array" and "float" for a mapping too. The root record has the name of the file tag. The default of an array
is the shape of an empty one.
"""

import copy
import json
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import numpy as np

from outlast.io.model_files.records import Record, SchemaError, check_keys

type RecordMigration = Callable[[Record], Record]
type RecordMigrations = frozendict[str, RecordMigration]

_SCHEMA = frozendict(json.loads(files("outlast.io.model_files").joinpath("schemas", "format-3.json").read_bytes()))


def rename_keys(**new_keys: str) -> RecordMigration:
    """Return a migration that renames each keyword to its value."""
    return lambda record: {new_keys.get(key, key): value for key, value in record.items()}


def migrate_note(text: str, code: str = "text") -> Record:
    """Return the record of a note that format 3 stored as `text` alone."""
    return {"code": code, "values": {}, "text": text, "is_warning": False}


def migrate_notes(migrate: RecordMigration) -> RecordMigration:
    """Return `migrate`, extended to convert each text under the key "notes" to a record."""
    return lambda record: migrate(record) | {"notes": list(map(migrate_note, record["notes"]))}


def transform_records(record_name: str, value: Any, transform: Callable[[str, Record], Record]) -> Any:
    """Return `value` with `transform(record_name, record)` applied to every record in it, innermost first."""
    if value is None or record_name not in _SCHEMA:
        return value
    if isinstance(value, list):
        return [transform_records(record_name, item, transform) for item in value]
    if not isinstance(value, dict):
        raise SchemaError(f"{record_name!r} has an invalid value of type {type(value).__name__}")
    types = _SCHEMA[record_name]["types"]
    check_keys(_SCHEMA[record_name]["defaults"] | value, types, record_name)
    return transform(record_name, {key: transform_records(types[key], item, transform) for key, item in value.items()})


def add_defaults(record_name: str, record: Record) -> Record:
    record = dict(record)
    for key, default in _SCHEMA[record_name]["defaults"].items():
        if key in record:
            continue
        match _SCHEMA[record_name]["types"][key]:
            case "array" if default is not None:
                record[key] = np.zeros(default)
            case "float":
                record[key] = _map_leaves(float, default)
            case _:
                record[key] = copy.deepcopy(default)
    return record


def resolve_references(kind: str, content: Record, arrays: Mapping[str, object]) -> Record:
    """Replace array names by `arrays`, and "nan" and "inf" by floats. Only the schema tells these from text."""
    converters = {"array": arrays.__getitem__, "float": float}

    def resolve_record(record_name: str, record: Record) -> Record:
        types = _SCHEMA[record_name]["types"]
        return {key: _map_leaves(converters.get(types[key]), value) for key, value in record.items()}

    return transform_records(kind, content, resolve_record)


def _map_leaves(convert: Callable[[Any], object] | None, value: object) -> object:
    if convert is None or value is None:
        return value
    if isinstance(value, list):
        return [_map_leaves(convert, item) for item in value]
    if isinstance(value, dict):
        return {key: _map_leaves(convert, item) for key, item in value.items()}
    return convert(value)
