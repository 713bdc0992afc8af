"""Validate output paths before any work is done, and write tables and plots to them."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from outlast.errors import InputError, PrivacyWarning
lazy from outlast.io.files import resolve_path, write_file_atomically
lazy from outlast.io.tables.reading import TABLE_SUFFIXES
lazy from outlast.io.tables.writing import get_table_format, write_table


def check_outputs(inputs: Iterable[Path | None], table: Path | None, *others: Path | None) -> None:
    """Raise InputError if an output is not writable, or would overwrite an input or another output.

    `inputs` are files or directories. `table` is the output that is a table, and `others` are the remaining outputs.
    """
    input_paths = list(filter(None, inputs))
    output_keys = set[str]()
    for output in filter(None, (table, *others)):
        resolved = resolve_path(output)
        name = repr(str(output))
        key = str(resolved).casefold()  # Windows and macOS ignore case
        if any(_is_input_file(output, path) for path in input_paths):
            raise InputError(f"Writing {name} would overwrite a file that this command uses; choose another.")
        if key in output_keys:
            raise InputError(f"Writing {name} would overwrite another of this command's outputs; rename one.")
        if output is table and any(resolved.is_relative_to(resolve_path(path)) for path in input_paths):
            raise InputError(f"{name} would be read as part of the data in its directory; write it elsewhere.")
        if output.is_dir() or not resolved.parent.is_dir():
            raise InputError(f"{name} cannot be written: name a file in a directory that exists.")
        if not os.access(output if output.exists() else resolved.parent, os.W_OK):
            raise InputError(f"{name} cannot be written: the file or its directory is read-only.")
        if output is not table and output.name.lower().endswith(TABLE_SUFFIXES) and output.suffix.lower() != ".txt":
            raise InputError(f"{name} would not be a table; for the result table, use --summary.")
        output_keys.add(key)
    if table is not None:
        get_table_format(table)


def check_output_directory(inputs: Iterable[Path | None], directory: Path) -> None:
    if any(resolve_path(path).is_relative_to(resolve_path(directory)) for path in filter(None, inputs)):
        raise InputError(f"{str(directory)!r} holds the records; write the cohort somewhere else.")


def check_plot_format(path: Path | None, flag: str = "--plot") -> None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{flag} takes a file that ends in .png, .svg or .pdf, not {str(path)!r}.")


def write_summary(table: pd.DataFrame, path: Path | None) -> None:
    """Write `table` with its index as the first column, unless `path` is None. Its intervals are 95% intervals."""
    if path is not None:
        table = table.reset_index()
        table.attrs["level"] = 0.95
        write_table(table, path)


def write_plot(draw: Callable[..., object], path: Path, width: float, height: float) -> None:
    """Call `draw(ax=...)` on a new figure, whose `width` and `height` are in inches, and save it."""
    figure = Figure((width, height), layout="constrained")
    draw(ax=figure.subplots())
    with write_file_atomically(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=200)


@contextmanager
def collect_privacy_warnings() -> Iterator[list[str]]:
    """Yield a list that, after the block, has the messages of its privacy warnings."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always", category=PrivacyWarning) as caught:
        yield messages
    messages += (str(warning.message) for warning in caught)


def describe_outputs(**paths: Path | None) -> list[str]:
    return [f"Saved the {name} as {path}." for name, path in paths.items() if path]


def _is_input_file(output: Path, input_path: Path) -> bool:
    """Compare by inode, so links count. In an input directory, a model file or a report may be replaced."""
    if not (output.exists() and input_path.exists()):
        return False
    files = [Path(parent, name) for parent, _, names in os.walk(input_path, followlinks=True) for name in names]
    data_files = [file for file in files if file.suffix.lower() not in (".outlast", ".html") and file.exists()]
    return any(map(output.samefile, (input_path, *data_files)))
