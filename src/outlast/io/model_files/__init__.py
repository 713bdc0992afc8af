"""The model file: its container (`archive`), its typed records (`records`), and `migrations` from older formats."""

from outlast.io.model_files.archive import (
    FORMAT_VERSION,
    ModelFile,
    build_damage_error,
    read_model_file,
    write_model_file,
)
from outlast.io.model_files.records import FileKey, decode_value

__all__ = [
    "FORMAT_VERSION",
    "FileKey",
    "ModelFile",
    "build_damage_error",
    "decode_value",
    "read_model_file",
    "write_model_file",
]
