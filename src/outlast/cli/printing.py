"""Print tables, notes and JSON."""

import json
import math
import sys
import textwrap
from collections.abc import Iterable, Sequence

_LINE_WIDTH = 110


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print the first column left-aligned, and the others right-aligned."""
    lines = [[_sanitize_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)]).rstrip())


def print_notes(notes: Iterable[str]) -> None:
    wrapper = textwrap.TextWrapper(_LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    print()
    for note in notes:
        print(wrapper.fill(_sanitize_text(note)))


def print_to_stderr(messages: Iterable[str]) -> None:
    for message in messages:
        print(_sanitize_text(message), file=sys.stderr)


def print_json(result: object) -> None:
    """Print `result` with null for NaN and infinity, which JSON lacks."""
    print(json.dumps(_replace_non_finite(result), indent=2, allow_nan=False, default=str))


def _sanitize_text(text: object) -> str:
    """Replace line breaks and terminal control characters by spaces."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def _replace_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
