"""Temporary files for data that do not fit in memory."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from outlast.errors import InputError
from outlast.io.files import PathLike


class ScratchSpaceError(InputError):
    """The scratch directory is missing, read-only or full."""

    def __init__(self, directory: PathLike | None, reason: str | None) -> None:
        location = "the temporary directory" if directory is None else repr(str(directory))
        super().__init__(
            f"Scratch files cannot be written in {location} ({reason}). A fit in chunks needs about 20 bytes there for "
            "each cell; name a larger disk with scratch=, or with TMPDIR."
        )


class ScratchSpace(ExitStack):
    """Creates files in `directory`, and closes them on exit. They are unlinked, so a killed process leaves none."""

    def __init__(self, directory: PathLike | None = None) -> None:
        super().__init__()
        self.directory = directory

    def require_space(self, byte_count: int) -> None:
        """Raise now, and not after minutes of writing, if `byte_count` exceeds the free space."""
        with _translate_os_errors(self.directory):
            free = shutil.disk_usage(self.directory or tempfile.gettempdir()).free
        if byte_count > free:
            reason = f"{byte_count / 1e9:,.1f} GB are needed, and {free / 1e9:,.1f} are free"
            raise ScratchSpaceError(self.directory, reason)

    def create_file(self) -> ScratchFile:
        file = ScratchFile(self.directory)
        self.callback(file.close)
        return file


class ScratchFile:
    """A file of raw arrays at byte offsets. It is not memory-mapped, so it never counts as resident memory."""

    def __init__(self, directory: PathLike | None) -> None:
        self._directory = directory
        with _translate_os_errors(directory):
            self._stream = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (`ScratchSpace` closes it)

    def write(self, offset: int, array: np.ndarray) -> None:
        with _translate_os_errors(self._directory):
            self._stream.seek(offset)
            self._stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._stream.flush()

    def read_into(self, offset: int, array: np.ndarray) -> None:
        self._stream.seek(offset)
        self._stream.readinto(array.reshape(-1).view(np.uint8).data)

    def close(self) -> None:
        with suppress(OSError):  # flushing fails on a full disk, and the data are no longer needed
            self._stream.close()


@contextmanager
def _translate_os_errors(directory: PathLike | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ScratchSpaceError(directory, error.strerror) from error
