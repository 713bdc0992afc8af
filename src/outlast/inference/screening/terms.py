"""Read any columns of the screened table as terms, so that a table on disk is never in memory whole."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.encoding import Encoder, Frame, fit_encoder
from outlast.data.encoding.notes import build_presence_notes
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.leakage import reject_outcome_as_covariate, reject_target_as_covariate
from outlast.data.outcome import Outcome
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.io.parsing.missing_codes import mark_values_as_real
from outlast.io.tables.genotypes import GenotypeTable
from outlast.numerics.arrays import Index, Matrix


class Terms(NamedTuple):
    """One term for each column that was read. Term t has the columns spans[t, 0] <= j < spans[t, 1] of `X`."""

    names: list[str]
    X: Matrix
    spans: Index
    notes: list[str]

    @property
    def widths(self) -> Index:
        return self.spans[:, 1] - self.spans[:, 0]


class TermReader:
    """Encodes and checks columns of `frame` as a regression does. `y` is the outcome, which must not be among them."""

    def __init__(
        self, frame: Frame, y: ArrayLike, categorical: Sequence[str] | None, reference: Mapping[str, object] | None
    ) -> None:
        self.frame, self._y = frame, y
        names = [] if categorical is None else [categorical] if isinstance(categorical, str) else categorical
        self._categorical = {frame.get_index(str(name), " to treat as a category") for name in names}
        self._references = {
            frame.get_index(name, " to take a reference from"): level for name, level in (reference or {}).items()
        }
        self.category_indices = self._categorical | set(self._references)

    def select_columns(self, indices: Sequence[int]) -> Frame:
        """Return the columns at `indices`, with each subject's constant values copied to its empty cells."""
        table = self.frame.drop_columns([])
        names = [self.frame.names[index] for index in indices]
        if isinstance(table, GenotypeTable):
            table = table.select_columns(indices)
        elif isinstance(table, pd.DataFrame):
            table = table.iloc[:, list(indices)].set_axis(names, axis=1)
        else:
            values = table[:, indices] if isinstance(table, np.ndarray) else self.frame.to_matrix(indices)
            table = pd.DataFrame(values, columns=names, copy=False)
        if self.frame.declaration is None:
            mark_values_as_real(table)
        return fill_subject_constants(Frame(table), self._y)[0]

    def read_terms(self, indices: Sequence[int]) -> Terms:
        """`indices` are in increasing order."""
        all_names, selected = self.frame.names, set(indices)
        if 2 * len(indices) > len(all_names):  # a selection would copy most of the table
            frame, excluded = fill_subject_constants(self.frame, self._y)[0], set(range(len(all_names))) - selected
        else:
            frame, excluded = self.select_columns(indices), set()
        categorical = [all_names[index] for index in self._categorical & selected]
        reference = {all_names[index]: level for index, level in self._references.items() if index in selected}
        encoder, values, _ = fit_encoder(frame, None, categorical, reference, excluded, detect_presence=True)
        if isinstance(self._y, Outcome):
            reject_outcome_as_covariate(encoder, values, self._y)
        elif any(variable.name == columns.get_name(self._y, "") for variable in encoder.variables):
            codes = pd.factorize(np.ravel(self._y))[0]
            reject_target_as_covariate(encoder, values, columns.get_name(self._y, ""), codes)
        names, spans = _list_terms(encoder)
        return Terms(names, encoder.build_design(values), spans, list(map(str, build_presence_notes(encoder))))


def _list_terms(encoder: Encoder) -> tuple[list[str], Index]:
    """Return the terms' names and column ranges. A term of one column takes its name, which includes any level."""
    if encoder.is_identity:
        return list(encoder.column_names), np.arange(len(encoder.variables))[:, None] + np.arange(2)
    spans = encoder.term_columns
    names = [encoder.column_names[span.start] if len(span) == 1 else name for name, span in spans.items()]
    return names, np.array([(span.start, span.stop) for span in spans.values()], dtype=np.intp)
