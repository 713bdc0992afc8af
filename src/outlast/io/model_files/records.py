"""The mapping between records (dataclasses and named tuples) and the plain data of a model file.

Decoding follows the annotations of the expected type, so a file supplies only data: it never names a class or a
function. A record must have exactly its declared keys; a field's default value is never used.

A field's key is its attribute name, unless its annotation has a `FileKey`. A record that shares a union with other
records declares `file_tag: ClassVar[str]`, which is stored under `TAG_KEY`.
"""

import dataclasses
import typing
from collections.abc import Collection, Mapping
from enum import Enum
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, Union

import numpy as np

TAG_KEY = "$tag"

# Any annotation object. Python has no static type for these.
type Annotation = Any
# A JSON object of a model file, with NumPy arrays in place of the references to them. It is user input.
type Record = dict[str, Any]


class SchemaError(ValueError):
    """A file's content has other keys or types than its format specifies."""


class FileKey(NamedTuple):
    """The key of a field or option whose name in code differs, as in `center: Annotated[Vector, FileKey("centre")]`."""

    key: str


class Field(NamedTuple):
    attribute: str
    key: str
    annotation: Annotation


@cache
def is_record_type(annotation: Annotation) -> bool:
    return dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields")


def get_file_key(name: str, annotation: Annotation) -> str:
    metadata = getattr(annotation, "__metadata__", ())
    return next((item.key for item in metadata if isinstance(item, FileKey)), name)


@cache
def list_fields(record_type: Annotation) -> tuple[Field, ...]:
    """Return the saved fields of `record_type`: all but those with `init=False`."""
    annotations = typing.get_type_hints(record_type, include_extras=True)
    if dataclasses.is_dataclass(record_type):
        annotations = {field.name: annotations[field.name] for field in dataclasses.fields(record_type) if field.init}
    return tuple(Field(name, get_file_key(name, annotation), annotation) for name, annotation in annotations.items())


@cache
def resolve_annotation(annotation: Annotation) -> tuple[Annotation, tuple[Annotation, ...]]:
    """Return the origin and arguments of `annotation`, with aliases expanded and nested unions flattened."""
    origin: Annotation = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return resolve_annotation(arguments[0])
    if isinstance(origin, TypeAliasType):
        return resolve_annotation(origin.__value__[arguments] if arguments else origin.__value__)
    if origin is Union:
        members: list[Annotation] = []
        for argument in arguments:
            inner_origin, inner_arguments = resolve_annotation(argument)
            members += inner_arguments if inner_origin is Union else [argument]
        return Union, tuple(members)
    return origin, arguments


def encode_record(record: object) -> Record:
    """Return the fields of `record` by file key. Nested records are left as they are."""
    record_type: type = type(record)
    content = {field.key: getattr(record, field.attribute) for field in list_fields(record_type)}
    tag = getattr(record, "file_tag", None)
    return content if tag is None else {TAG_KEY: tag} | content


def check_keys(record: Collection[str], expected_keys: Collection[str], location: str) -> None:
    if unknown := set(record).difference(expected_keys):
        raise SchemaError(f"{location!r} has the unknown key {min(unknown)[:40]!r}")
    if len(record) < len(expected_keys):
        raise SchemaError(f"{location!r} lacks the key {min(set(expected_keys).difference(record))!r}")


def decode_value(annotation: Annotation, value: Any, location: str = "model") -> Any:
    """Return `value` as an instance of `annotation`, or raise a `SchemaError` that names the key `location`."""
    if type(value) is annotation:
        return value
    origin, arguments = resolve_annotation(annotation)
    if origin is Union:
        if type(value) in arguments:  # so an int stays one in `float | int`
            return value
        members = [member for member in arguments if _is_instance(value, member)]
        return decode_value((members or arguments)[0], value, location)
    if not _is_instance(value, annotation):
        raise SchemaError(f"{location!r} has an invalid value of type {type(value).__name__}")
    if origin is float or (isinstance(origin, type) and issubclass(origin, Enum)):
        return origin(value)
    if is_record_type(origin):
        fields = list_fields(origin)
        tag_keys = [TAG_KEY] if hasattr(origin, "file_tag") else []
        check_keys(value, [field.key for field in fields] + tag_keys, location)
        return origin(**{name: decode_value(field_type, value[key], key) for name, key, field_type in fields})
    if origin is tuple:
        item_types = [arguments[0]] * len(value) if arguments[-1] is Ellipsis else arguments
        return tuple(decode_value(item_type, item, location) for item_type, item in zip(item_types, value, strict=True))
    if origin in (dict, frozendict, Mapping):
        key_type, item_type = arguments
        items = {decode_value(key_type, key, location): decode_value(item_type, value[key], location) for key in value}
        return items if origin is dict else frozendict(items)
    return value


def _is_instance(value: object, annotation: Annotation) -> bool:
    """Return whether the outermost level of `value` can be decoded as `annotation`."""
    origin, arguments = resolve_annotation(annotation)
    if origin in (bool, int, str, NoneType, np.ndarray):
        return isinstance(value, origin)
    if origin in (Any, object):
        return True
    if origin is float:
        return isinstance(value, int | float)
    if origin is Literal:
        return any(type(value) is type(option) and value == option for option in arguments)
    if origin is tuple:
        return isinstance(value, list | tuple) and (arguments[-1] is Ellipsis or len(value) == len(arguments))
    if origin in (dict, frozendict, Mapping):
        return isinstance(value, dict)
    if is_record_type(origin):
        return isinstance(value, dict) and value.get(TAG_KEY) == getattr(origin, "file_tag", None)
    if isinstance(origin, type) and issubclass(origin, Enum):
        return value in origin
    raise TypeError(f"A model file cannot hold a field of type {annotation}.")
