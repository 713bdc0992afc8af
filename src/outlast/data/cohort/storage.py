"""The cohort directory. The manifest is written last and lists every other file, so a partial cohort never opens."""

import json
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NotRequired, TypedDict

from outlast.data.cohort.settings import CohortSettings, Options
from outlast.errors import InputError, format_list
from outlast.io.files import PathLike, write_directory_atomically
from outlast.io.version import __version__

FORMAT_VERSION = 3
MANIFEST_NAME = "cohort.json"
VOCABULARY_NAME = "vocabulary.parquet"
PARENTS_NAME = "parents.parquet"
OUTCOMES_NAME = "outcomes.list"  # marks a directory with a cohort for each outcome that it lists
MAX_MANIFEST_BYTES = 64 << 20
_CONTENT_TYPES = frozendict(settings=dict, reading=dict, counts=dict, attrition=list, notes=list, files=dict)


class Manifest(TypedDict):
    """The content of cohort.json, without its header and checksum. The keys are part of the format."""

    settings: Options
    reading: Options
    counts: dict[str, int]
    attrition: Sequence[tuple[str, int, int, int]]
    notes: Sequence[str]
    files: NotRequired[dict[str, int]]  # the size of each Parquet file; added by `write_manifest`


def is_cohort(directory: Path) -> bool:
    return (directory / MANIFEST_NAME).is_file()


def read_manifest(directory: Path) -> Manifest:
    """Verify a cohort directory, and return its manifest."""
    directory.stat()  # raises FileNotFoundError
    if not is_cohort(directory):
        if names := [str(path.parent) for path in sorted(directory.glob(f"[!.]*/{MANIFEST_NAME}"))]:
            raise InputError(f"{str(directory)!r} is a directory of cohorts; select one of {format_list(names)}.")
        raise InputError(f"{str(directory)!r} is not a cohort: it has no {MANIFEST_NAME}. Run `outlast cohort`.")
    if (directory / MANIFEST_NAME).stat().st_size > MAX_MANIFEST_BYTES:
        raise build_corruption_error(directory)
    try:
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        is_newer = manifest["format"] == "outlast cohort" and manifest["format_version"] > FORMAT_VERSION
        is_valid = not is_newer and _has_valid_content(manifest)
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise build_corruption_error(directory) from error
    if is_newer:
        raise InputError(f"{str(directory)!r} was written by a newer release of outlast; upgrade it.")
    if not is_valid or manifest["files"] != _get_file_sizes(directory):
        raise build_corruption_error(directory)
    # Cohorts from before 0.3.0 have no checksum.
    if "checksum" in manifest and manifest.pop("checksum") != _compute_checksum(directory, manifest):
        raise build_corruption_error(directory)
    return manifest


def write_manifest(directory: Path, content: Manifest) -> None:
    header = {"format": "outlast cohort", "format_version": FORMAT_VERSION, "written_by": __version__}
    # The checksum covers the manifest as it will be parsed.
    manifest = json.loads(json.dumps({**header, **content, "files": _get_file_sizes(directory)}))
    manifest["checksum"] = _compute_checksum(directory, manifest)
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1))


def build_corruption_error(directory: Path) -> InputError:
    return InputError(f"The cohort {str(directory)!r} is incomplete or has been changed; copy it again, or rebuild it.")


def write_atomically(target: PathLike) -> AbstractContextManager[Path]:
    """Yield a staging directory that replaces `target` on success."""
    return write_directory_atomically(target, _contains_only_cohorts)


def copy_cohort(source: Path, target: PathLike) -> None:
    with write_atomically(target) as staging_directory:
        for name in (*_get_file_sizes(source), MANIFEST_NAME):
            (staging_directory / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, staging_directory / name)


class TemporaryLocation:
    """A path for a cohort, which is deleted when this object is garbage-collected."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="outlast-"), "cohort")
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)


def _has_valid_content(manifest: Options) -> bool:
    CohortSettings.from_dict(manifest["settings"])
    has_counts = all(type(manifest["counts"][key]) is int for key in ("subjects", "rows", "events"))
    return has_counts and all(isinstance(manifest[key], expected) for key, expected in _CONTENT_TYPES.items())


def _get_file_sizes(directory: Path) -> dict[str, int]:
    tables = ("rows", "features", "history", "subjects", VOCABULARY_NAME, PARENTS_NAME)
    files = [file for name in tables for file in (*directory.glob(f"{name}/[!.]*.parquet"), directory / name)]
    return {file.relative_to(directory).as_posix(): file.stat().st_size for file in sorted(files) if file.is_file()}


def _compute_checksum(directory: Path, manifest: Options) -> int:
    """Return the CRC-32 of `manifest` and its files. Parquet alone would read a changed byte as another value."""
    checksum = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    for name in sorted(manifest["files"]):
        with (directory / name).open("rb") as stream:
            while block := stream.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def _contains_only_cohorts(directory: Path) -> bool:
    """Whether `directory` is one cohort, or the result of a build with several outcomes."""
    if not (directory / OUTCOMES_NAME).is_file():
        return _contains_only_cohort(directory)
    entries = [entry for entry in directory.iterdir() if entry.name not in (OUTCOMES_NAME, ".DS_Store")]
    names = (directory / OUTCOMES_NAME).read_text("utf-8").splitlines()
    return all(entry.name in names and _contains_only_cohort(entry) for entry in entries)


def _contains_only_cohort(directory: Path) -> bool:
    files = {file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file()}
    return MANIFEST_NAME in files and files <= {MANIFEST_NAME, ".DS_Store", *_get_file_sizes(directory)}
