"""The columns of a study that are not covariates: the outcome, strata, weights, clusters and offset."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from scipy.sparse import coo_array, csgraph

from outlast.data.encoding import Frame
from outlast.data.outcome import OutcomeColumns
from outlast.data.privacy.small_groups import KEEP_PRIVATE_REMEDY, MIN_SUBJECTS
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Vector


@dataclass(frozen=True)
class ColumnRoles:
    """What a fitted model records of the columns other than covariates, to find them again when it predicts or scores.

    Each `read_` method takes the user's argument, which is a column, a column's name, or None for the column of `frame`
    that has the name seen at fitting.

    Attributes
    ----------
    fingerprint, table_fingerprint
        Totals that identify the training outcome, and the training table with its covariates. The latter may be empty.
    has_withheld_strata
        Whether a default model file omitted small strata from `strata_levels`.
    """

    outcome: OutcomeColumns
    fingerprint: tuple[float, ...]
    last_time: float
    strata_name: str | None = None
    strata_levels: tuple[str, ...] = ()
    offset_name: str | None = None
    offset_centre: float = 0.0
    weight_name: str | None = None
    cluster_name: str | None = None
    table_fingerprint: tuple[float, ...] = ()
    has_withheld_strata: bool = False

    @property
    def names(self) -> dict[str, str]:
        """The column name for each argument that `fit` received."""
        arguments = ("strata", "offset", "sample_weight", "cluster")
        names = (self.strata_name, self.offset_name, self.weight_name, self.cluster_name)
        return {argument: name for argument, name in zip(arguments, names, strict=True) if name}

    @property
    def strata_columns(self) -> tuple[str, ...]:
        """The names of the columns whose combinations of values are the strata."""
        return () if self.strata_name is None else tuple(self.strata_name.split(columns.JOIN_SEPARATOR))

    def read_strata(
        self, frame: Frame | None, strata: ArrayLike | None, row_count: int, needs_baseline: bool = True
    ) -> Index | None:
        """Return stratum codes. Without `needs_baseline` they only group rows, and may include withheld strata."""
        name = self.strata_name
        column = _resolve_argument(frame, strata, name, "strata")
        if name is None:
            return None
        column = np.full(row_count, column) if np.ndim(column) == 0 else column
        levels = self.strata_levels
        if len(self.strata_columns) > 1:
            column = _match_joined_labels(column, name, levels, row_count)
        if self.has_withheld_strata:
            lookup = columns.NameIndex(levels)
            labels = columns.encode_levels(column, name, row_count)[1]
            levels += tuple(label for label in labels if lookup.find(label) is None)
        codes = columns.encode_known_levels(column, name, levels, row_count)
        if needs_baseline:
            reason = f"strata with fewer than {MIN_SUBJECTS} subjects were left out of it"
            remedy = f"{reason}; for their curves, {KEEP_PRIVATE_REMEDY}"
            is_withheld = codes >= len(self.strata_levels)
            columns.reject_rows(is_withheld, name, "has a stratum that the model's file lacks", remedy)
        columns.reject_rows(codes < 0, name, "is missing", "a curve needs its stratum")
        return codes

    def read_weights(self, frame: Frame, weights: ArrayLike | None) -> ArrayLike | None:
        """Return the column of weights, not yet validated."""
        if self.weight_name is None:
            return weights
        return _resolve_argument(frame, weights, self.weight_name, "sample_weight")

    def read_offset(self, frame: Frame, offset: ArrayLike | None) -> Vector | None:
        """Return the offset, centred as at fitting."""
        column = _resolve_argument(frame, offset, self.offset_name, "offset")
        if self.offset_name is None:
            return None
        column = np.full(frame.row_count, column) if np.ndim(column) == 0 else column
        return columns.read_offsets(column, self.offset_name, frame.row_count) - self.offset_centre


def merge_groupings(groupings: list[Index | None], row_count: int) -> Index:
    """Return codes for the connected components of the rows, two of which are linked by a shared code in a grouping."""
    codings = [codes for codes in groupings if codes is not None]
    if not codings:
        return np.arange(row_count)
    if len(codings) == 1:  # the usual case, and ten times faster on three million rows
        return pd.factorize(codings[0])[0]
    first_rows = [first[inverse] for _, first, inverse in (np.unique(codes, True, True) for codes in codings)]
    edges = np.tile(np.arange(row_count), len(codings)), np.concatenate(first_rows)
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(row_count, row_count))
    return csgraph.connected_components(graph)[1].astype(np.intp)


def _resolve_argument(frame: Frame | None, value: ArrayLike | None, fitted_name: str | None, keyword: str) -> ArrayLike:
    if fitted_name is None:
        if value is not None:
            raise InputError(f"The model was fitted without {keyword}, so leave out {keyword}=.")
        return None
    name = fitted_name if value is None else value
    if frame is not None and isinstance(name, str) and frame.find_joined_indices(name):
        return frame.resolve_column(name, keyword)
    if value is None:
        raise InputError(f"The model needs {fitted_name!r} for each row: include that column, or pass {keyword}=.")
    if keyword != "strata" or isinstance(value, str):
        return value
    return columns.join_groupings(value) if frame is None else frame.resolve_column(value, keyword)


def _match_joined_labels(column: ArrayLike, name: str, levels: tuple[str, ...], row_count: int) -> ArrayLike:
    """Spell each label of joined strata as the level whose parts are equal to its own, as 1.0 is to 1."""

    def normalize_parts(label: str) -> tuple[str, ...]:
        return tuple(map(columns.normalize_name, label.split(columns.JOIN_SEPARATOR)))

    spellings, known = {normalize_parts(level): level for level in levels}, set(levels)
    codes, labels = columns.encode_levels(column, name, row_count)
    matched = [label if label in known else spellings.get(normalize_parts(label), label) for label in labels]
    return np.array([*matched, None], dtype=object)[codes]
