"""Validate and encode the arguments of `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from outlast.data.encoding import Frame
from outlast.data.encoding.notes import build_missing_values_note
from outlast.data.encoding.sparse_records import LazyMatrix, SparseRecords
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.leakage import reject_outcome_as_covariate
from outlast.data.ordering import compute_row_order, get_outcome_keys, merge_near_ties
from outlast.data.outcome import Outcome, as_outcome
from outlast.data.roles import ColumnRoles, merge_groupings
from outlast.inference.dataset import ZERO_WEIGHTS
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns
from outlast.models.deep.column_selection import select_numbers
from outlast.models.deep.preprocessing import Covariates, Preprocessor, fit_cohort_preprocessor, infer_columns
from outlast.models.deep.redaction import mark_sparse_variables
from outlast.numerics.arrays import Index, Mask, Vector

_COHORT_INPUTS = NoteTemplate(
    "cohort_inputs",
    "The model reads {number_count:count number} and {code_count:count code}. Missing values are not imputed.",
)
_SPARSE_CODES = NoteTemplate("sparse_codes", "The sparse input has {code_count:count code} in use.")


@dataclass(frozen=True)
class TrainingData:
    """Rows with the same `subject` are held out together. `is_tuning` marks a cohort's tuning split."""

    preprocessor: Preprocessor
    X: Covariates
    y: Outcome
    weight: Vector
    subject: Index
    is_tuning: Mask
    roles: ColumnRoles
    notes: list[Note]

    @property
    def is_cohort(self) -> bool:
        return self.X.is_cohort

    @property
    def has_history(self) -> bool:
        return isinstance(self.X.values, LazyMatrix)

    @cached_property
    def rows_per_subject(self) -> float:
        """A cohort's rows of one subject share an outcome, so they carry little more than one row's information."""
        return len(self.y) / len(np.unique(self.subject)) if self.is_cohort else 1.0

    @cached_property
    def event_count(self) -> int:
        """The number of distinct events."""
        return len(np.unique(self.subject[self.y.event])) if self.is_cohort else int(self.y.event.sum())


def prepare_data(
    X: TableLike, y: object, groups: ArrayLike, sample_weight: ArrayLike, categorical: Sequence[str] | None,
    is_tuning: Mask | None,
) -> TrainingData:  # fmt: skip
    frame = None if sparse.issparse(X) or isinstance(X, SparseRecords) else Frame(X)
    outcome = as_outcome(y, np.shape(X)[0] if frame is None else frame.row_count, intervals=True, competing=True)
    if frame is not None:
        frame.require_same_samples(y=y, groups=groups, sample_weight=sample_weight)
        groups = frame.resolve_column(groups, "groups")
        sample_weight = frame.resolve_column(sample_weight, "sample_weight")
    group_name = group_codes = weight_name = None
    weight = np.ones(len(outcome))
    if groups is not None:
        group_name = columns.get_name(groups, "groups")
        group_codes = columns.encode_groups(groups, group_name, len(outcome))[0]
    if sample_weight is not None:
        weight_name = columns.get_name(sample_weight, "sample_weight")
        weight = columns.read_weights(sample_weight, len(outcome))
    outcome[weight > 0].require_events()
    last_time = float(outcome.time[weight > 0].max())
    roles = ColumnRoles(
        outcome.source, outcome.compute_fingerprint(), last_time, weight_name=weight_name, cluster_name=group_name
    )
    if is_tuning is None or is_tuning.all():
        is_tuning = np.zeros(len(outcome), bool)

    if isinstance(X, SparseRecords):  # a cohort's rows are already in a canonical order
        subject = merge_groupings([group_codes, outcome.subject], len(outcome))
        indices = None
        if X.number_order is not None:
            indices = select_numbers(X.numbers, X.number_order, outcome, subject, np.flatnonzero(~is_tuning))
        preprocessor = fit_cohort_preprocessor(X, subject, ~is_tuning, indices)
        covariates = preprocessor.read_covariates(X)
        notes = _describe_inputs(preprocessor, covariates, outcome, weight)
    else:
        exclude = []
        if frame is not None:
            exclude = [index for index, name in enumerate(frame.names) if name in (group_name, weight_name)]
            X = fill_subject_constants(frame, outcome)[0].drop_columns([])
        preprocessor, covariates = infer_columns(X, categorical, exclude)
        reject_outcome_as_covariate(preprocessor.encoder, covariates.dense_values, outcome)
        notes = _describe_inputs(preprocessor, covariates, outcome, weight)
        preprocessor, covariates, rows = _sort_and_scale(preprocessor, covariates, outcome, weight, group_codes)
        outcome, weight, is_tuning = merge_near_ties(outcome[rows]), weight[rows], is_tuning[rows]
        subject = merge_groupings([None if group_codes is None else group_codes[rows], outcome.subject], len(rows))
    preprocessor = mark_sparse_variables(preprocessor, covariates, subject, np.flatnonzero(~is_tuning))
    return TrainingData(preprocessor, covariates, outcome, weight / weight.mean(), subject, is_tuning, roles, notes)


def _sort_and_scale(
    preprocessor: Preprocessor, X: Covariates, y: Outcome, weight: Vector, groups: Index | None
) -> tuple[Preprocessor, Covariates, Index]:
    """Sort the rows of positive weight by content, which makes the fit order-invariant, and fit the scaling."""
    rows = np.flatnonzero(weight > 0)
    encoder, values = preprocessor.encoder, X.dense_values
    if len(rows) < len(weight):
        encoder, values = encoder.restrict_to_rows(values, weight > 0)
    code_hash = None if X.codes is None else X.codes @ np.cos(np.arange(X.codes.shape[1]))
    keys = (None if key is None else key[rows] for key in (*get_outcome_keys(y), weight, groups, code_hash))
    order = compute_row_order(values, *keys)
    preprocessor, values = replace(preprocessor, encoder=encoder).sort_variables(values[order])
    rows = rows[order]
    return preprocessor.fit_scaling(values), Covariates(values, None if X.codes is None else X.codes[rows]), rows


def _describe_inputs(preprocessor: Preprocessor, X: Covariates, y: Outcome, weight: Vector) -> list[Note]:
    notes = y.build_coding_notes()
    if not weight.all():
        notes.append(ZERO_WEIGHTS(rows=columns.format_rows(weight == 0)))
    if X.is_cohort:
        return [*notes, _COHORT_INPUTS(number_count=X.values.shape[1], code_count=len(preprocessor.code_scale))]
    if np.isnan(X.dense_values).any():
        treatment = "given to the model as missing, not imputed"
        notes.append(build_missing_values_note(preprocessor.encoder, X.dense_values, treatment))
    if code_count := np.count_nonzero(preprocessor.code_scale):
        notes.append(_SPARSE_CODES(code_count=code_count))
    return notes
