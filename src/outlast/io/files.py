"""Atomic writes: an interruption leaves the previous file or directory, or none."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from outlast.errors import InputError, redact_passwords

type PathLike = str | os.PathLike[str]


def resolve_path(path: PathLike) -> Path:
    """Resolve symbolic links. A loop of links is left for the operating system to reject when the path is opened."""
    return Path(os.path.realpath(path))


def has_password(path: PathLike) -> bool:
    """Whether `path` is not an existing file but a URL or connection string with a password."""
    text = os.fspath(path)
    return redact_passwords(text) != text and not os.path.exists(text)


def reject_password(path: PathLike) -> None:
    """Raise if `has_password`, since FileNotFoundError would quote the password."""
    if has_password(path):
        raise InputError(
            "path is a URL or connection string, not a local path. For a database, use ehr.read_omop or "
            "ehr.read_events, or export the table to a file."
        )


@contextmanager
def write_file_atomically(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a temporary file in the directory of `path`, then sync it and rename it to `path`."""
    target = resolve_path(path)
    if Path(path).exists() and not (target.is_file() or target.is_dir()):  # a device or pipe cannot be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    temporary = _make_temporary_path(target)
    try:
        with temporary.open("xb") as stream:
            if target.is_file():
                temporary.chmod(target.stat().st_mode & 0o777)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    except OSError as error:
        raise _replace_filename(error, path) from None
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: PathLike, can_replace: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yield a temporary directory, then rename it to `path`, which must be absent, empty, or pass `can_replace`."""
    target = resolve_path(path)
    if not target.parent.is_dir():
        raise InputError(f"{os.fspath(path)!r} cannot be written: its parent directory does not exist.")
    if target.exists() and not (target.is_dir() and (not any(target.iterdir()) or can_replace(target))):
        raise InputError(f"{os.fspath(path)!r} holds other files, which would be lost; name a new or empty directory.")
    if target == Path.cwd():
        raise InputError("The current directory cannot be replaced; name a directory inside it.")
    temporary = _make_temporary_path(target)
    backup = _make_temporary_path(target)
    try:
        temporary.mkdir()
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        yield temporary
        for file in filter(Path.is_file, temporary.rglob("*")):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if target.exists():
            target.rename(backup)
        temporary.rename(target)
    except OSError as error:
        if error.filename is None or temporary.name in str(error.filename):
            raise _replace_filename(error, path) from None
        raise
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
        for directory in (temporary, backup):
            shutil.rmtree(directory, ignore_errors=True)


def _replace_filename(error: OSError, path: PathLike) -> OSError:
    """Return `error` with the user's `path` in place of the temporary one."""
    return type(error)(error.errno, error.strerror or str(error), os.fspath(path))


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
