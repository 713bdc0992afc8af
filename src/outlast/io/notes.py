"""Notes on a fit, as records. Code reads `Note.code` and `Note.values`; only output reads the text.

Declare a template beside the code that emits the note:

>>> ROWS_DROPPED = NoteTemplate("rows_dropped", "Dropped {row_count:count row} with missing values in {names:2}.")
>>> note = ROWS_DROPPED(row_count=1200, names=["age", "sex", "stage"])
>>> note.code, note.values["row_count"]
('rows_dropped', 1200)
>>> print(note)
Dropped 1,200 rows with missing values in 'age', 'sex' and 1 more.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from string import Formatter

import numpy as np

from outlast.errors import PACKAGE_DIRECTORY, OutlastWarning, format_count, format_list

type NoteValue = str | float | int | bool | tuple[str, ...]
type NoteArgument = str | float | np.generic | Iterable[str]


@dataclass(frozen=True)
class Note:
    """A statement about a fit. It stores its rendered `text`, so a loaded note needs no template.

    `is_warning` marks a note that `emit_warnings` also raises as an `OutlastWarning`.
    """

    code: str
    values: frozendict[str, NoteValue]
    text: str
    is_warning: bool = False

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class NoteTemplate:
    """A factory for the notes with one `code`.

    `template` is a `str.format` string with two more field formats. `{n:count row}` and `{n:count stratum/strata}` use
    `format_count`. A sequence of strings uses `format_list`, and its format, as in `{names:30}`, is `max_items`.
    """

    code: str
    template: str
    is_warning: bool = False

    def __call__(self, **arguments: NoteArgument) -> Note:
        values = frozendict({name: _to_note_value(argument) for name, argument in arguments.items()})
        return Note(self.code, values, _NoteFormatter().vformat(self.template, (), values), self.is_warning)


def emit_warnings(notes: Iterable[Note]) -> None:
    """Raise an `OutlastWarning` for each note with `is_warning`, attributed to the first caller outside the package."""
    for note in notes:
        if note.is_warning:
            warnings.warn(note.text, OutlastWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))


class _NoteFormatter(Formatter):
    def format_field(self, value: NoteValue, format_spec: str) -> str:
        if isinstance(value, tuple):
            return format_list(value, int(format_spec)) if format_spec else format_list(value)
        if format_spec.startswith("count "):
            return format_count(float(value), *format_spec.removeprefix("count ").split("/"))
        return format(value, format_spec)


def _to_note_value(argument: NoteArgument) -> NoteValue:
    if isinstance(argument, np.generic):
        return argument.item()
    return argument if isinstance(argument, str | float | int) else tuple(map(str, argument))
