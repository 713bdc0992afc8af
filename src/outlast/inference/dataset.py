"""Read the arguments of `fit` into validated arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.encoding import Encoder, Frame, fit_encoder
from outlast.data.encoding.notes import build_presence_notes
from outlast.data.encoding.on_disk import DiskFrame
from outlast.data.encoding.sparse_design import is_sparse_design
from outlast.data.encoding.sparse_values import SparseValues
from outlast.data.encoding.variables import count_missing
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.leakage import reject_outcome_as_covariate, reject_target_as_covariate
from outlast.data.outcome import Outcome, OutcomeColumns
from outlast.data.periods import Periods
from outlast.data.privacy.small_groups import SmallGroups, find_small_groups
from outlast.data.roles import ColumnRoles
from outlast.data.sample import Sample
from outlast.data.target import Target, compute_response_fingerprint
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError, format_count, format_list
from outlast.inference.config import FitConfig
from outlast.inference.covariates import CentredDesign, Covariates, centre_design, centre_sparse_design
from outlast.inference.memory_estimates import require_design_memory
from outlast.inference.roughness import build_roughness, select_roughness
from outlast.io.input_types import ArrayLike
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask, Matrix, RowSelection, Vector, are_integers
from outlast.numerics.grouping import argsort_by_group, factorize_integers, invert_permutation

type RoleArguments = Mapping[str, ArrayLike]
"""`strata`, `sample_weight`, `cluster` and `offset`: each None, a column, or the name of a column of X."""

MAX_IMPUTED_SPARSE_CELLS = 20_000_000
AUXILIARY_COLUMNS = NoteTemplate("auxiliary_columns", "Auxiliary columns for the imputation: {names:30}.")
SUBJECT_CONSTANTS = NoteTemplate(
    "subject_constants", "Constant within subjects, and copied to each subject's empty cells: {names:30}."
)
ZERO_WEIGHTS = NoteTemplate("zero_weights", "Left out for a weight of zero: {rows}.")
MISSING_OUTCOMES = NoteTemplate("missing_outcomes", "Left out for a missing outcome: {rows}.")
INCOMPLETE_ROWS = NoteTemplate(
    "incomplete_rows", "Left out for a missing value in {names}: {rows}. That leaves {row_count:count row}."
)
GROUP_COUNTS = NoteTemplate("group_counts", "The rows fall into {counts}.")


class Response(NamedTuple):
    """The outcome of every row of the user's table. `target` is its coding, if it is not a survival outcome."""

    y: Outcome | Vector
    missing_mask: Mask | None
    target: Target | None = None


@dataclass(frozen=True)
class Dataset:
    """The rows to fit. Row i of `values` and `auxiliary`, in the user's order, is row `positions[i]` of `sample`.

    Attributes:
        values: The covariates as numbers and level codes, with NaN where missing.
        auxiliary: The design of the columns that inform only the imputation.
        is_sparse: Whether the design is a `SparseMatrix`. Only then can `values` be `SparseValues`.
    """

    sample: Sample
    positions: Index
    encoder: Encoder
    values: Matrix
    is_complete: bool
    auxiliary: Matrix | None
    roles: ColumnRoles
    target: Target | None
    notes: tuple[Note, ...]
    is_sparse: bool

    @cached_property
    def design(self) -> CentredDesign:
        centre = centre_sparse_design if self.is_sparse else centre_design
        design = centre(self.encoder, self.values, self.is_complete, self.positions, self.sample.weights)
        return design.compact_in_place() if self.sample.periods is None and self.encoder.intercept else design

    @cached_property
    def covariates(self) -> Covariates:
        """The columns that vary and are not known to be redundant."""
        design, periods = self.design, self.sample.periods
        sources = np.arange(len(design.centre)) if periods is None else periods.source
        indices = np.flatnonzero(design.is_usable[sources])
        sources = sources[indices]
        return Covariates(
            centred=design.matrix,
            indices=indices,
            variance=design.variance[sources],
            max_deviation=design.max_deviation[sources],
            terms=np.searchsorted(self.encoder.term_bounds, sources, side="right") - 1,
            centre=None if self.encoder.intercept else design.centre,
            stored_columns=design.stored_columns,
            roughness=select_roughness(build_roughness(self.encoder, periods), indices),
        )

    @cached_property
    def small_groups(self) -> SmallGroups:
        sample = self.sample
        rows = self.positions if len(self.positions) else slice(None)
        times = None if sample.strata is None else sample.outcome.time
        subjects, clusters, strata, times = (
            None if column is None else column[rows]
            for column in (sample.subjects, sample.clusters, sample.strata, times)
        )
        return find_small_groups(self.encoder, self.values, subjects, clusters, strata, times)

    @property
    def knot_rows(self) -> Mask:
        """Marks the rows whose times can set knots, which a model file holds: those outside small strata.

        If those have no event, it marks every row.
        """
        sample = self.sample
        if sample.strata is not None:
            is_ordinary = ~np.isin(sample.strata, self.small_groups.strata)
            if sample.outcome.event[is_ordinary].any():
                return is_ordinary
        return np.ones(len(sample), dtype=bool)


def read_dataset(frame: Frame, response: Response, role_arguments: RoleArguments, config: FitConfig) -> Dataset:
    """Validate and encode a table. The rows of a `DiskFrame` keep their order, and `positions` is then empty."""
    outcome = response.y if isinstance(response.y, Outcome) else None
    frame.require_same_samples(y=outcome, **role_arguments)
    filled_names: list[str] = []
    if config.missing != "drop":
        frame, filled_names = fill_subject_constants(frame, outcome)
    role_columns, role_indices = _resolve_roles(frame, role_arguments)
    names = {role: columns.get_name(column, role) for role, column in role_columns.items()}
    auxiliary_indices = _find_auxiliary_indices(config.auxiliary, frame)
    encoder, values, is_complete = fit_encoder(
        frame,
        config.formula,
        config.categorical,
        config.reference,
        role_indices | auxiliary_indices,
        allow_empty=True,
        optional_intercept=config.has_optional_intercept,
        detect_presence=True,
        allow_sparse=True,
    )
    notes = [*build_presence_notes(encoder)]
    auxiliary = None
    if auxiliary_indices and not is_complete and config.missing == "impute":
        auxiliary = _read_auxiliary(frame, auxiliary_indices, encoder, outcome, config)
    if auxiliary is not None:
        notes.append(AUXILIARY_COLUMNS(names=[frame.names[index] for index in sorted(auxiliary_indices)]))
    if filled_names:
        notes.append(SUBJECT_CONSTANTS(names=filled_names))
    sample, strata_levels = _read_sample(response.y, role_columns, names)

    dropped_values = values if config.missing == "drop" and not is_complete else None
    is_used = _find_used_rows(sample, response.missing_mask, dropped_values, encoder, notes)
    if is_used is not None:
        encoder, values = encoder.restrict_to_rows(values, is_used)
        is_complete = is_complete or not count_missing(values).counts.any()
        auxiliary = None if auxiliary is None else auxiliary[is_used]
        sample = sample.select_rows(is_used)
        if sample.strata is not None:
            present_codes, strata = np.unique(sample.strata, return_inverse=True)
            sample = replace(sample, strata=strata)
            strata_levels = tuple(strata_levels[code] for code in present_codes)
    if not is_complete and config.missing == "indicator":
        encoder = encoder.add_missing_indicators(values)
    _check_sample(sample, response.target, encoder, values, names)
    is_sparse = _is_sparse(encoder, values, is_complete, config)
    if not (is_sparse or isinstance(frame, DiskFrame)):
        require_design_memory(len(values), len(encoder.column_names), is_complete, config)
        values = np.asarray(values)

    offset_centre = float(sample.offset.mean()) if sample.offset is not None and encoder.intercept else 0.0
    sample = replace(
        sample,
        weights=None if sample.weights is None or (sample.weights == 1).all() else sample.weights,
        offset=None if sample.offset is None else sample.offset - offset_centre,
        periods=_read_periods(config, encoder, sample),
        robust=_is_robust(sample, config),
    )
    roles = _build_roles(response, sample, names, strata_levels, offset_centre)
    coding_notes = [] if outcome is None else sample.outcome.build_coding_notes()
    all_notes = (*coding_notes, *notes, *_describe_groups(sample))

    positions = np.arange(0 if isinstance(frame, DiskFrame) else len(sample))
    if outcome is not None and len(positions):  # sorted rows keep the sums over risk sets in cache
        order = argsort_by_group(sample.outcome.time, sample.strata)
        sample, positions = sample.select_rows(order), invert_permutation(order)
    return Dataset(
        sample, positions, encoder, values, is_complete, auxiliary, roles, response.target, all_notes, is_sparse
    )


def _is_sparse(encoder: Encoder, values: Matrix, is_complete: bool, config: FitConfig) -> bool:
    """Multiple imputation needs a dense design, which only a large sparse table is refused."""
    if config.has_time_splines or not (config.allows_sparse and is_sparse_design(encoder, values)):
        return False
    if is_complete or config.missing != "impute":
        return True
    return isinstance(values, SparseValues) and len(values) * len(encoder.column_names) > MAX_IMPUTED_SPARSE_CELLS


def _resolve_roles(frame: Frame, arguments: RoleArguments) -> tuple[dict[str, ArrayLike], set[int]]:
    """Return the column of each role that has one, and the indices in `frame` of those columns."""
    role_columns, indices = {}, set()
    for role, column in arguments.items():
        if column is None:
            continue
        indices.update(frame.get_role_indices(column, role))
        role_columns[role] = column = frame.resolve_column(column, role)
        # A column with a role is not a covariate, however it was passed, unless the formula names it.
        name = columns.get_name(column, role)
        parts = [name] if name in frame.names else name.split(columns.JOIN_SEPARATOR)
        indices.update(frame.names.index(part) for part in parts if part in frame.names)
    return role_columns, indices


def _read_sample(
    y: Outcome | Vector, role_columns: RoleArguments, names: Mapping[str, str]
) -> tuple[Sample, tuple[str, ...]]:
    """Return the sample of all rows, and the labels of its strata."""
    weights = strata = clusters = offset = None
    levels: tuple[str, ...] = ()
    if "sample_weight" in names:
        weights = columns.read_weights(role_columns["sample_weight"], len(y))
    if "strata" in names:
        strata, labels = columns.encode_groups(role_columns["strata"], names["strata"], len(y))
        remedy = "spell them alike, or give different strata different names"
        columns.reject_spelling_variants(strata, labels, names["strata"], remedy)
        levels = tuple(labels)
    if "cluster" in names:
        clusters = columns.read_group_codes(role_columns["cluster"], "cluster", len(y))
    if "offset" in names:
        offset = columns.read_offsets(role_columns["offset"], names["offset"], len(y))
    return Sample(y, weights, strata, clusters, offset), levels


def _find_auxiliary_indices(auxiliary: ArrayLike, frame: Frame) -> set[int]:
    if auxiliary is None:
        return set()
    if isinstance(auxiliary, pd.DataFrame) or not np.iterable(auxiliary):
        raise InputError(f"auxiliary must be a list of column names in X, not a {type(auxiliary).__name__}.")
    names = [auxiliary] if isinstance(auxiliary, str) else auxiliary
    return {frame.get_index(str(name), " for auxiliary") for name in names}


def _read_auxiliary(
    frame: Frame, indices: set[int], covariate_encoder: Encoder, outcome: Outcome | None, config: FitConfig
) -> Matrix | None:
    """Return the design of the auxiliary columns, except those that the formula makes covariates."""
    indices = indices - {frame.get_index(variable.name) for variable in covariate_encoder.variables}
    if not indices or isinstance(frame, DiskFrame):  # a table on disk is read again in memory to be imputed
        return None
    excluded = set(range(len(frame.names))) - indices
    encoder, values, _ = fit_encoder(frame, None, config.categorical, None, excluded, detect_presence=True)
    if outcome is not None:
        reject_outcome_as_covariate(encoder, values, outcome)
    return encoder.build_design(values)


def _find_used_rows(
    sample: Sample, missing_outcomes: Mask | None, values: Matrix | None, encoder: Encoder, notes: list[Note]
) -> Mask | None:
    """Return the rows to fit, or None for all, and append to `notes`. Rows incomplete in `values` are dropped."""
    has_zero_weights = sample.weights is not None and not sample.weights.all()
    if not has_zero_weights and missing_outcomes is None and values is None:
        return None
    is_used = sample.row_weights > 0
    if has_zero_weights:
        if not is_used.any():
            raise InputError("Every row has a weight of zero, so there is nothing to fit.")
        notes.append(ZERO_WEIGHTS(rows=columns.format_rows(~is_used)))
    if missing_outcomes is not None:
        is_used &= ~missing_outcomes
        notes.append(MISSING_OUTCOMES(rows=columns.format_rows(missing_outcomes)))
    if values is not None and (is_incomplete := (missing := count_missing(values)).row_mask & is_used).any():
        is_used &= ~is_incomplete
        names = [encoder.variables[index].name for index in np.flatnonzero(missing.counts)]
        if not is_used.any():
            raise InputError(f"Every row has a missing value, in {format_list(names)}; use missing='impute'.")
        notes.append(INCOMPLETE_ROWS(names=names, rows=columns.format_rows(is_incomplete), row_count=is_used.sum()))
    return is_used


def _check_sample(
    sample: Sample, target: Target | None, encoder: Encoder, values: Matrix, names: Mapping[str, str]
) -> None:
    if len(sample) < 2:
        raise InputError(f"There is nothing to fit: n_samples = {len(sample)}, and a regression needs at least 2 rows.")
    if sample.clusters is not None and sample.clusters.min() == sample.clusters.max():
        raise InputError(f"{names['cluster']!r} has one cluster; clustered errors need several, and ideally dozens.")
    if target is None:
        sample.outcome.require_events()
        reject_outcome_as_covariate(encoder, values, sample.outcome)
    else:
        target.require_variation(sample.response)
        reject_target_as_covariate(encoder, values, target.name, sample.response)


def _read_periods(config: FitConfig, encoder: Encoder, sample: Sample) -> Periods | None:
    if config.time_splines is not None and config.has_time_splines:
        return TimeSpline.from_options(config.time_splines, config.time_knots, encoder, sample.outcome, sample.weights)
    return Periods.from_option(config.periods, encoder) if config.periods else None


def _is_robust(sample: Sample, config: FitConfig) -> bool:
    """By default, follow R's `coxph`: clusters, weights that are not integers, or recurrent events."""
    if config.robust is not None:
        return bool(config.robust)
    has_sampling_weights = sample.weights is not None and not are_integers(sample.weights)
    if isinstance(sample.y, Outcome):
        return sample.clusters is not None or has_sampling_weights or sample.y.is_recurrent
    # R's `glm` and `lm` are model-based under any weights.
    return sample.clusters is not None or (has_sampling_weights and config.correction is not None)


def _build_roles(
    response: Response, sample: Sample, names: Mapping[str, str], strata_levels: tuple[str, ...], offset_centre: float
) -> ColumnRoles:
    if isinstance(response.y, Outcome):
        source, fingerprint = response.y.source, response.y.compute_fingerprint()
        last_time = float(sample.outcome.time.max())
    else:
        assert response.target is not None
        observed_rows: RowSelection = slice(None) if response.missing_mask is None else ~response.missing_mask
        source = OutcomeColumns(response.target.name, response.target.name, None, None, ())
        fingerprint = compute_response_fingerprint(response.y[observed_rows])
        last_time = np.nan
    return ColumnRoles(
        source,
        fingerprint,
        last_time,
        strata_name=names.get("strata"),
        strata_levels=strata_levels,
        offset_name=names.get("offset"),
        offset_centre=offset_centre,
        weight_name=names.get("sample_weight"),
        cluster_name=names.get("cluster"),
    )


def _describe_groups(sample: Sample) -> list[Note]:
    groupings = (
        (sample.y.subject if isinstance(sample.y, Outcome) else None, "subject", "subjects"),
        (sample.strata, "stratum", "strata"),
        (sample.clusters, "cluster", "clusters"),
    )
    counts = [
        format_count(len(factorize_integers(codes)[1]), *nouns) for codes, *nouns in groupings if codes is not None
    ]
    return [GROUP_COUNTS(counts=" and ".join(counts))] if counts else []
