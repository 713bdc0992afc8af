"""Derive the schema of the model file from the code. Run this file to rewrite the checked-in copy."""

import json
from collections import deque
from collections.abc import Mapping
from enum import Enum
from importlib.resources import files
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Union

import equinox as eqx
import numpy as np

from outlast.data.cohort import CohortSpecification
from outlast.io.model_files import FORMAT_VERSION
from outlast.io.model_files.records import TAG_KEY, is_record_type, list_fields, resolve_annotation
from outlast.models.loading import get_option_keys
from outlast.models.registry import MODELS

SCHEMA_PATH = Path(str(files("outlast.io.model_files")), "schemas", f"format-{FORMAT_VERSION}.json")
SCALAR_NAMES = {bool: "bool", int: "int", float: "float", str: "str", NoneType: "null", np.ndarray: "array"}


class SchemaBuilder:
    """Names each record by the first path at which a breadth-first search meets it, so class names play no part."""

    def __init__(self):
        self.record_names = {}
        self.queue = deque()

    def describe_type(self, annotation, path):
        origin, arguments = resolve_annotation(annotation)
        if origin in SCALAR_NAMES:
            return SCALAR_NAMES[origin]
        if origin in (Any, object):
            return "json"
        if is_record_type(origin):
            if origin not in self.record_names:
                self.record_names[origin] = f"{path}:{origin.file_tag}" if hasattr(origin, "file_tag") else path
                self.queue.append(origin)
            return f"<{self.record_names[origin]}>"
        if origin is Literal:
            return " | ".join(sorted(map(repr, arguments)))
        if isinstance(origin, type) and issubclass(origin, Enum):
            return " | ".join(sorted(repr(member.value) for member in origin))
        if origin is Union:
            records = [member for member, _ in map(resolve_annotation, arguments) if is_record_type(member)]
            tags = {getattr(record, "file_tag", None) for record in records}
            if len(tags) < len(records):
                raise TypeError(f"Each record in the union at {path} needs a distinct file_tag.")
            return " | ".join(sorted(self.describe_type(member, path) for member in arguments))
        if origin is tuple and arguments[-1] is Ellipsis:
            return f"list[{self.describe_type(arguments[0], path)}]"
        if origin in (tuple, dict, frozendict, Mapping):
            items = ", ".join(self.describe_type(item, f"{path}.{index}") for index, item in enumerate(arguments))
            return f"tuple[{items}]" if origin is tuple else f"map[{items}]"
        raise TypeError(f"A model file cannot hold {annotation}, the type of {path}.")

    def describe_records(self):
        records = {}
        while self.queue:
            record_type = self.queue.popleft()
            name = self.record_names[record_type]
            fields = sorted(list_fields(record_type), key=lambda field: field.key)
            records[name] = {field.key: self.describe_type(field.annotation, f"{name}.{field.key}") for field in fields}
            if len(records[name]) < len(fields):
                raise TypeError(f"Two fields of {record_type.__name__} have the same file key.")
            if hasattr(record_type, "file_tag"):
                records[name][TAG_KEY] = repr(record_type.file_tag)
        return records


def list_network_keys(module_type=eqx.Module):
    """Return the keys of the non-static fields of each of outlast's Equinox modules. Weight keys are made of these."""
    keys = set()
    for subclass in module_type.__subclasses__():
        keys |= list_network_keys(subclass)
        if subclass.__module__.startswith("outlast."):
            static = {name for name, field in subclass.__dataclass_fields__.items() if field.metadata.get("static")}
            keys.add(" ".join(sorted(field.key for field in list_fields(subclass) if field.attribute not in static)))
    return keys - {""}


def build_schema():
    builder = SchemaBuilder()
    estimators = {}
    for tag in sorted(MODELS):
        estimator_type = MODELS[tag].import_class()
        estimators[tag] = {
            "options": " ".join(sorted(get_option_keys(estimator_type).values())),
            "fitted": builder.describe_type(estimator_type.model_type, tag),
            "recipe": builder.describe_type(CohortSpecification | None, "recipe"),
        }
    return {"estimators": estimators, "records": builder.describe_records(), "networks": sorted(list_network_keys())}


def format_schema():
    return json.dumps(build_schema(), indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    SCHEMA_PATH.write_text(format_schema())
