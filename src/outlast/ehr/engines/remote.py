"""Paths on a file system that only the engine can reach, such as HDFS or S3."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

type AnyPath = Path | RemotePath


@dataclass(frozen=True, order=True)
class RemotePath:
    """The part of `pathlib.Path` that the readers use, answered from one listing of the file system.

    `root` is the scheme and authority of the URI. `file_sizes` has every listed file. `download` returns a local copy
    of a file or, if its second argument is true, of as much as describes the columns.
    """

    root: str
    path: PurePosixPath
    file_sizes: Mapping[PurePosixPath, int] = field(compare=False, repr=False)
    download: Callable[[RemotePath, bool], Path] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.root}{self.path}"

    def __truediv__(self, name: str | PurePosixPath) -> RemotePath:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def exists(self) -> bool:
        return self.path in self.file_sizes or self.is_dir()

    def is_dir(self) -> bool:
        return any(self.path in file.parents for file in self.file_sizes)


def list_files(directory: AnyPath) -> list[PurePosixPath]:
    """Return the path of each file below `directory`, relative to it."""
    if isinstance(directory, RemotePath):
        return [file.relative_to(directory.path) for file in directory.file_sizes if directory.path in file.parents]
    parents = directory.walk(follow_symlinks=True)
    return [get_relative_path(parent / name, directory) for parent, _, names in parents for name in names]


def get_relative_path(file: AnyPath, directory: AnyPath) -> PurePosixPath:
    file_path, directory_path = (path.path if isinstance(path, RemotePath) else path for path in (file, directory))
    return PurePosixPath(file_path.relative_to(directory_path))


def get_file_size(file: AnyPath) -> int:
    return file.file_sizes[file.path] if isinstance(file, RemotePath) else file.stat().st_size


def get_local_file(file: AnyPath, header_only: bool = False) -> Path:
    """Return `file` if it is local, or else a copy. With `header_only` the copy need only describe the columns."""
    return file.download(file, header_only) if isinstance(file, RemotePath) else file
