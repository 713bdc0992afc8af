"""Compare a planned allocation with the memory that the machine, a container or a job scheduler leaves free."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from outlast.errors import InputError

MIN_CHECKED_BYTES = 100_000_000
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROC_ROOT = Path("/proc")


def require_memory(byte_count: float, task: str, remedy: str) -> None:
    """Raise InputError if `byte_count` more bytes are not available. `task` is the subject of the message."""
    if byte_count >= MIN_CHECKED_BYTES and byte_count > (available := get_available_memory()):
        raise InputError(
            f"{task} needs about {_format_bytes(byte_count)} of memory, and {_format_bytes(available)} is available; "
            f"{remedy}."
        )


def require_dense_memory(row_count: int, column_count: int, remedy: str = "use fewer rows at a time") -> None:
    """Raise InputError if a float64 array of this shape does not fit."""
    if (byte_count := 8 * row_count * column_count) >= MIN_CHECKED_BYTES:
        require_memory(byte_count, f"A dense table of {row_count:,} rows by {column_count:,} columns", remedy)


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or a control group's lower limit. Without `os.sysconf`, assume 16 GB."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 << 30
    return min([physical, *(limit for limit, _ in _iterate_cgroup_memory())])


def get_available_memory() -> int:
    """Return the bytes that can still be allocated without swapping. Outside Linux, that is `get_memory_limit()`."""
    free = [get_memory_limit(), *(limit - used for limit, used in _iterate_cgroup_memory())]
    with suppress(OSError, ValueError):
        free.append(1024 * _read_counter(_PROC_ROOT / "meminfo", "MemAvailable:"))
    return max(min(free), 0)


def _iterate_cgroup_memory() -> Iterator[tuple[int, int]]:
    """Yield the limit and the anonymous memory of each control group that contains this process, in v1 and v2."""
    lines: list[str] = []
    with suppress(OSError):
        lines = (_PROC_ROOT / "self" / "cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_name, counter = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        relative = Path(group.lstrip("/"))
        for directory in (_CGROUP_ROOT / controllers / path for path in (relative, *relative.parents)):
            with suppress(OSError, ValueError):  # a container sees its own group as the root, and "max" is no limit
                yield int((directory / limit_name).read_text()), _read_counter(directory / "memory.stat", counter)


def _read_counter(file: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(match[1] if match else "")


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.0f} MB"
