"""A result table that prints its notes."""

import html
from collections.abc import Iterable

import pandas as pd

MAX_WRAPPED_COLUMNS = 8  # up to which a narrow terminal wraps a table; pandas would omit its middle columns


class NotedFrame(pd.DataFrame):
    """A data frame that prints the strings in `attrs["notes"]` below itself."""

    def __repr__(self) -> str:
        max_columns = MAX_WRAPPED_COLUMNS if self.shape[1] <= MAX_WRAPPED_COLUMNS else pd.options.display.max_columns
        with pd.option_context("display.max_columns", max_columns):
            return "\n".join((super().__repr__(), "", *self.attrs.get("notes", ())))

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.attrs.get("notes", ()))
        return (super()._repr_html_() or "") + notes


def attach_notes(table: pd.DataFrame, notes: Iterable[object], level: float | None = None) -> NotedFrame:
    """Return `table` with `notes`, which are strings or `Note` records, as text in `attrs["notes"]`.

    `level` is that of its confidence intervals, which `write_table` prints in their header.
    """
    result = NotedFrame(table)
    result.attrs["notes"] = tuple(map(str, notes))
    if level is not None:
        result.attrs["level"] = float(level)
    return result
