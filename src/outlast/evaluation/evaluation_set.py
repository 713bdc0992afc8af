"""The rows on which models are scored."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
import pandas as pd

from outlast.data import ordering
from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.encoding.sparse_records import SparseRecords
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.outcome import Outcome, as_outcome, get_cause_number
from outlast.data.roles import merge_groupings
from outlast.errors import InputError, format_count
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.io.tables.genotypes import GenotypeTable
from outlast.models.covariate_estimator import CovariateEstimator
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.sparse_matrix import SparseMatrix

type Cause = str | int | None

# Five or more strata are matched sets if the median row's stratum has fewer rows than this.
_MIN_STRATUM_ROWS = 10
NO_STATES = (
    "A multi-state outcome cannot be evaluated or compared here. For a cross-validated C-index, use scikit-learn's "
    "cross_val_score(MultiStateCox(), X, y, groups=y.subject, cv=GroupKFold()) in Python."
)


class Subjects(NamedTuple):
    """Each subject's first row, and their follow-up from first entry to first event or last exit."""

    first_rows: Index
    y: Outcome


@dataclass(frozen=True)
class EvaluationSet:
    """Covariates in the user's format, a survival outcome, and the grouping of the rows.

    Attributes
    ----------
    roles
        The strata, sample_weight, cluster and offset that were passed, by keyword.
    groups
        Consecutive codes from 0. Rows with the same code are never split between folds.
    role_names
        The columns of `X` that were named as roles.
    rank_only_note
        If survival curves cannot be scored, a sentence with the reason.
    cause
        The cause to score, if the outcome has competing causes.
    """

    X: TableLike
    y: Outcome
    roles: dict[str, pd.Series]
    groups: Index
    role_names: tuple[str, ...] = ()
    rank_only_note: str = ""
    cause: str | None = None

    @classmethod
    def from_table(
        cls, X: TableLike, y: ArrayLike, groups: ArrayLike = None, cause: Cause = None, **roles: ArrayLike
    ) -> Self:
        """`groups` and `roles` are columns, or names of columns of `X`. A column named by `groups` is removed."""
        if getattr(y, "states", ()):
            raise InputError(NO_STATES)
        frame = Frame(X)
        outcome = as_outcome(y, frame.row_count, intervals=True, competing=True)
        frame = fill_subject_constants(frame, outcome)[0]
        outcome.any_cause().require_events()
        cause_label = None
        if outcome.causes or cause is not None:
            cause_label = outcome.causes[0 if cause is None else get_cause_number(outcome.causes, cause) - 1]
            outcome.for_cause(cause_label).require_events()

        indices, series, codes = {}, {}, {}
        for role, column in (roles | {"groups": groups}).items():
            indices[role] = frame.get_role_indices(column, role)
            if (column := frame.resolve_column(column, role)) is not None:
                name = columns.get_name(column, role)
                series[role] = pd.Series(columns.to_1d_array(column, name, frame.row_count), name=name)
                if role in ("groups", "cluster", "strata"):
                    codes[role] = columns.read_group_codes(series[role], name, frame.row_count)
        series.pop("groups", None)
        table = frame.drop_columns(indices.pop("groups"))

        groupings = [codes.get("groups"), codes.get("cluster"), outcome.subject]
        strata = codes.get("strata")
        note = ""
        if strata is not None and strata.max() >= 4 and np.median(np.bincount(strata)[strata]) < _MIN_STRATUM_ROWS:
            groupings.append(strata)
            note = "Only ranks are scored: the strata are matched sets, too small to have curves of their own."
        elif outcome.is_recurrent:
            note = "Only ranks are scored: with recurrent events, a model's curve is not that of the first event."
        role_names = tuple(frame.names[index] for named in indices.values() for index in named)
        return cls(table, outcome, series, merge_groupings(groupings, frame.row_count), role_names, note, cause_label)

    @classmethod
    def from_cohort(cls, cohort: Cohort, model: object, cause: Cause = None) -> Self:
        """Select the held-out patients, in the vocabulary of `model` if it has one."""
        rows = cohort.for_scoring
        if isinstance(model, CovariateEstimator):
            model.check_scored_cohort(cohort)
        if not rows.y.event.any():
            raise InputError(
                "None of the patients to be scored has the outcome. Hold out more of them, with splits= (--splits), or "
                "cross-validate on cohort.table()."
            )
        X = model.covariates(rows) if isinstance(model, CovariateEstimator) else rows.covariates(cohort.vocabulary)
        return cls.from_table(X, rows.y, rows.groups, cause)

    @cached_property
    def weights(self) -> Vector:
        column = self.roles.get("sample_weight")
        return np.ones(len(self.y)) if column is None else columns.read_weights(column, len(self.y))

    @cached_property
    def strata(self) -> Index:
        if "strata" not in self.roles:
            return np.zeros(len(self.y), np.intp)
        return columns.read_group_codes(self.roles["strata"], "strata", len(self.y))

    @cached_property
    def subjects(self) -> Subjects:
        y = self.y
        if y.subject is None or y.entry is None or y.n_subjects == len(y):
            return Subjects(np.arange(len(y)), y)
        by_time = np.lexsort((y.time, y.subject))
        by_ending = np.lexsort((np.where(y.event, y.time, -y.time), ~y.event, y.subject))
        starts = np.unique(y.subject[by_time], return_index=True)[1]
        first_rows = by_time[starts]
        return Subjects(first_rows, y[by_ending[starts]].replace(entry=y.entry[first_rows]))

    @property
    def has_start_stop_rows(self) -> bool:
        return len(self.subjects.y) < len(self.y)

    def select_rows(self, indices: Index) -> Self:
        return replace(
            self,
            X=self.X.iloc[indices] if isinstance(self.X, pd.DataFrame) else self.X[indices],
            y=self.y[indices],
            roles={role: column.iloc[indices] for role, column in self.roles.items()},
            groups=np.unique(self.groups[indices], return_inverse=True)[1],
        )

    def select_roles(self, method: Callable[..., object]) -> dict[str, pd.Series]:
        """Return the roles that are parameters of `method`."""
        parameters = inspect.signature(method).parameters
        return {role: column for role, column in self.roles.items() if role in parameters}

    def select_covariates(self, estimator: object) -> TableLike:
        """Return `X` for `estimator`. One that supports roles keeps their columns, for its formula and `score`."""
        if hasattr(getattr(estimator, "estimator", estimator), "get_role_columns"):
            return self.X
        frame = Frame(self.X)
        return frame.drop_columns([frame.get_index(name) for name in self.role_names])

    def compute_row_order(self) -> Index:
        """Return an order that depends only on the rows' contents. It accepts columns of any type."""
        frame = Frame(self.X)
        is_numeric = [] if isinstance(self.X, SparseRecords | GenotypeTable) else frame.find_numeric_columns()
        is_sparse = frame.find_sparse_columns()[: len(is_numeric)]
        numbers = np.zeros((frame.row_count, 0))
        if len(indices := np.flatnonzero(np.array(is_numeric, dtype=bool) & ~is_sparse)):
            numbers = frame.to_matrix(indices.tolist())
        texts = [np.asarray(frame.get_column(j), dtype=str) for j, numeric in enumerate(is_numeric) if not numeric]
        values = np.column_stack([np.where(np.isinf(numbers), np.nan, numbers), *map(ordering.compute_ranks, texts)])
        if is_sparse.any():
            entries = SparseMatrix.from_entries(frame.to_csr(np.flatnonzero(is_sparse).tolist()))
            values = cast(Matrix, entries.append_columns(np.nan_to_num(values)))
        return ordering.compute_row_order(values, *ordering.get_outcome_keys(self.y), self.strata, self.weights)


def describe_scored_rows(cohort: Cohort) -> str:
    """Return a note on the rows that `EvaluationSet.from_cohort` selects."""
    rows = cohort.for_scoring
    splits = [str(name) for name in rows.rows["split"].unique().sort_values()]
    note = (
        f"Scored on {format_count(len(rows), 'row')} of {format_count(rows.groups.max() + 1, 'patient')} "
        f"({', '.join(splits)}), with time in {cohort.settings['time_unit']}."
    )
    if splits != ["held_out"]:
        note += " The scores are optimistic for a model that was fitted on these patients."
    return note
