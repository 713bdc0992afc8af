"""JAX's persistent compilation cache, in the directory that OUTLAST_CACHE names. The command line sets a default.

Rows, weights and rates reach every compiled function as arguments, so the programs hold shapes and no data.
"""

import hashlib
import os
import platform
import time
import warnings
from contextlib import suppress
from pathlib import Path

import jax

MAX_CACHE_BYTES = 200_000_000
MAX_AGE_SECONDS = 30 * 86_400
MIN_COMPILE_SECONDS = 0.05


def enable_compilation_cache() -> None:
    """Do nothing if the user has configured JAX's cache, or if the directory is not writable and private."""
    settings = jax.config.values
    root = os.environ.get("OUTLAST_CACHE")
    if not root or settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    # Machines that share a home directory must not run each other's machine code.
    directory = Path(root, "jax-" + hashlib.sha256(_read_cpu_features().encode()).hexdigest()[:12])
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (_is_private(directory) and os.access(directory, os.W_OK)):
            return
        _prune_cache(directory)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
        # A truncated entry or a full disk only costs a compilation.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _read_cpu_features() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())
    return platform.node()


def _is_private(directory: Path) -> bool:
    """Cache entries are executed, so only the current user may have access to `directory`."""
    status = directory.lstat()
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o077)


def _prune_cache(directory: Path) -> None:
    """Delete the oldest entries, since JAX neither limits the total size nor replaces a corrupt entry."""
    total_bytes = 0
    with suppress(FileNotFoundError):  # another process is pruning too
        entries = [(file.stat(), file) for file in directory.glob("*-cache")]
        for status, file in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total_bytes += status.st_size
            if total_bytes > MAX_CACHE_BYTES or time.time() - status.st_mtime > MAX_AGE_SECONDS:
                file.unlink()
