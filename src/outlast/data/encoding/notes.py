"""Notes on how a table's missing values were treated."""

import numpy as np

from outlast.data.encoding.encoder import Encoder
from outlast.data.encoding.variables import count_missing
from outlast.errors import format_list
from outlast.io.notes import Note, NoteTemplate
from outlast.numerics.arrays import Matrix

_MAX_NAMES = 30
_PRESENCE_COLUMNS = NoteTemplate(
    "presence_columns",
    "In {names:30}, every cell has the same value or is empty, so an empty cell was read as absent (0).",
)
_MISSING_VALUES = NoteTemplate(
    "missing_values", "Missing values in {row_count:count row} were {treatment}: {counts}. No row was dropped."
)


def build_presence_notes(encoder: Encoder) -> list[Note]:
    """Return a note that names the columns encoded as present or absent, if there are any."""
    return [_PRESENCE_COLUMNS(names=[encoder.variables[j].name for j in encoder.presence])] if encoder.presence else []


def build_missing_values_note(encoder: Encoder, values: Matrix, treatment: str) -> Note:
    """Return a note that counts each variable's missing values. `treatment` is a participle, such as "imputed"."""
    row_mask, counts = count_missing(values)
    items = [f"{encoder.variables[j].name} ({counts[j]:,})" for j in np.argsort(-counts, kind="stable") if counts[j]]
    text = format_list(items, _MAX_NAMES, quote=False)
    return _MISSING_VALUES(row_count=row_mask.sum(), treatment=treatment, counts=text)
