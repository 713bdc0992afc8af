"""The container of a model file: a zip of model.json and arrays.safetensors.

An array is named by its JSON Pointer (RFC 6901) within the model, and the JSON holds that name in its place.
"""

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Buffer, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from outlast.errors import InputError, ModelFileError
from outlast.io.decompression import ZIP_ERRORS, check_archive
from outlast.io.files import PathLike, write_file_atomically
from outlast.io.model_files.records import Record, SchemaError, check_keys, encode_record, is_record_type
from outlast.io.version import __version__
lazy from outlast.io.model_files.migrations import migrate_model
lazy from outlast.io.model_files.migrations.format3 import resolve_references

FORMAT_VERSION = 7
MAX_MODEL_BYTES = 8 << 30
_DOCUMENT_ENTRY = "model.json"
_ARRAYS_ENTRY = "arrays.safetensors"
_DOCUMENT_KEYS = ("format", "format_version", "written_by", "kind", "sha256", "model")
_FLOAT_KEY = "$float"  # JSON has no NaN or infinity

type Arrays = dict[str, NDArray[np.generic]]


class ModelFile(NamedTuple):
    """The file tag of an estimator, and its content in the current format."""

    kind: str
    content: Record


def write_model_file(path: PathLike, kind: str, content: Mapping[str, object]) -> None:
    """Write `content`, a tree of records, mappings, sequences, arrays and scalars, under the file tag `kind`."""
    arrays: Arrays = {}
    model = _encode_json(content, (), arrays)
    buffers = _encode_safetensors(arrays)
    document = {
        "format": "outlast",
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "kind": kind,
        "sha256": _compute_digest(model, *buffers),
        "model": model,
    }
    with write_file_atomically(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        # Entries have no timestamp, so equal models give equal bytes.
        archive.writestr(zipfile.ZipInfo(_DOCUMENT_ENTRY), json.dumps(document, allow_nan=False), zipfile.ZIP_DEFLATED)
        entry_info = zipfile.ZipInfo(_ARRAYS_ENTRY)
        entry_info.file_size = sum(map(len, buffers))
        with archive.open(entry_info, "w") as entry:
            for buffer in buffers:
                entry.write(buffer)


def read_model_file(path: PathLike) -> ModelFile:
    """Read a file, verify its checksum, and migrate its content to `FORMAT_VERSION`."""
    with open(path, "rb") as stream:
        try:
            size = os.fstat(stream.fileno()).st_size
            if not size:  # a device reports size 0, and reading it may never end
                raise build_damage_error(path)
            archive = zipfile.ZipFile(stream)
            check_archive(str(path), archive, MAX_MODEL_BYTES, size)
            return _read_archive(archive, path)
        except ModelFileError:
            raise
        except InputError as error:
            raise ModelFileError(str(error)) from None
        except (*ZIP_ERRORS, safetensors.SafetensorError, LookupError, OSError, TypeError, ValueError) as error:
            raise build_damage_error(path, error) from error


def build_damage_error(path: PathLike, cause: Exception | None = None) -> ModelFileError:
    detail = f" ({cause})" if isinstance(cause, SchemaError) else ""
    return ModelFileError(
        f"{str(path)!r} is damaged, or is not an outlast model{detail}; copy it again or refit the model."
    )


def _read_archive(archive: zipfile.ZipFile, path: PathLike) -> ModelFile:
    document = json.loads(_read_entry(archive, _DOCUMENT_ENTRY))
    format_version = document["format_version"]
    if document["format"] != "outlast" or format_version < 1:
        raise build_damage_error(path)
    if format_version > FORMAT_VERSION:
        raise ModelFileError(
            f"{str(path)!r} was saved by a newer release of outlast, in format version {format_version}; this one "
            f"reads up to {FORMAT_VERSION}. Upgrade outlast."
        )
    array_bytes = _read_entry(archive, _ARRAYS_ENTRY)
    digest = _compute_digest(document["model"], array_bytes)
    if format_version < 3:  # the checksum was added during format 2
        document.setdefault("sha256", digest)
    check_keys(document, _DOCUMENT_KEYS, _DOCUMENT_ENTRY)
    if document["sha256"] != digest:
        raise build_damage_error(path)
    kind = str(document["kind"])
    arrays = safetensors.numpy.load(array_bytes)
    if format_version <= 3:
        content = resolve_references(kind, document["model"], arrays)
    else:
        content = _decode_json(document["model"], arrays)
    if format_version < FORMAT_VERSION:
        content = migrate_model(kind, content, format_version)
    return ModelFile(kind, content)


def _read_entry(archive: zipfile.ZipFile, name: str) -> bytes:
    """Decompress no more than the entry's declared size."""
    with archive.open(name) as entry:
        return entry.read(archive.getinfo(name).file_size + 1)


def _compute_digest(model: object, *buffers: Buffer) -> str:
    """Unlike the zip's CRCs, this digest detects a file that was extracted, edited and compressed again."""
    digest = hashlib.sha256(json.dumps(model, sort_keys=True).encode())
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()


def _encode_json(value: object, path: tuple[str | int, ...], arrays: Arrays) -> object:
    """Return `value`, which lies at `path`, as JSON data, and move its arrays into `arrays`."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, np.ndarray):
        pointer = "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)
        arrays[pointer] = np.ascontiguousarray(value)
        return pointer
    value_type: type = type(value)
    if is_record_type(value_type):
        value = encode_record(value)
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, Enum):
        value = value.value
    if isinstance(value, Mapping):
        return {str(key): _encode_json(item, (*path, key), arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_json(item, (*path, index), arrays) for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_KEY: repr(value)}
    return value


def _decode_json(model: Record, arrays: Arrays) -> Record:
    """Invert `_encode_json`, except that records stay dictionaries."""
    content = _decode_floats(model)
    for pointer, array in arrays.items():
        item = content
        for token in pointer.split("/")[1:]:
            parent = item
            key = int(token) if isinstance(parent, list) else token.replace("~1", "/").replace("~0", "~")
            item = parent[key]
        if item != pointer:
            raise SchemaError(f"the array {pointer[:80]!r} has no reference")
        parent[key] = array
    return content


def _decode_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and _FLOAT_KEY in value:
        return float(value[_FLOAT_KEY])
    return {key: _decode_floats(item) for key, item in value.items()}


def _encode_safetensors(arrays: Arrays) -> list[bytes | memoryview]:
    """Return the header and views of the arrays' bytes. `safetensors.numpy.save` would copy a large model twice."""
    header = {}
    buffers = []
    offset = 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):  # keeps every array aligned
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (offset, offset + array.nbytes)}
        buffers.append(array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).view(np.uint8).data)
        offset += array.nbytes
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    return [len(header_bytes).to_bytes(8, "little") + header_bytes, *buffers]
