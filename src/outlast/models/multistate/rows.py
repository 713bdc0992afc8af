"""Prepare the rows of a multi-state fit: merge those that were split for no reason, and find each row's clock."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from outlast.data.encoding import Encoder, Frame
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.outcome import Outcome
from outlast.data.sample import Sample
from outlast.data.state_parsing import Histories, link_histories
from outlast.data.transitions import compute_state_entry_times, get_state_codes
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset, Response, RoleArguments, read_dataset
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.missing_outcomes import take_rows
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, are_integers


def read_merged_dataset(frame: Frame, y: Outcome, roles: RoleArguments, config: FitConfig) -> tuple[Dataset, int]:
    """Return the dataset in which a subject's consecutive rows are one, if nothing that the fit uses changes between.

    Knots, imputation and the correction all count rows, so they would otherwise depend on where rows were split. The
    second result is the number of rows before merging. Errors and notes refer to those rows.
    """
    dataset = _read_dense_dataset(frame, y, roles, config)
    row_count = len(dataset.sample)
    if y.subject is None or y.entry is None:
        return dataset, row_count
    histories = link_histories(y.subject, y.time)
    later = np.flatnonzero(_find_continuations(y, histories))
    if not len(later):
        return dataset, row_count
    if config.missing != "drop":
        frame = fill_subject_constants(frame, y)[0]
    role_columns = {role: frame.resolve_column(column, role) for role, column in roles.items() if column is not None}
    later = later[_find_equal_rows(frame, dataset, role_columns, config, later, histories.previous[later])]
    if not len(later):
        return dataset, row_count
    is_start, is_end = np.ones((2, len(y)), dtype=bool)
    is_start[later] = is_end[histories.previous[later]] = False
    rows = np.flatnonzero(is_end)
    merged_y = y.replace(entry=histories.fill_forward(y.entry, is_start))[rows]
    merged_roles = {
        role: roles[role] if frame.get_role_indices(roles[role], role) else _take_column(column, rows)
        for role, column in role_columns.items()
    }
    merged_frame = Frame(take_rows(frame.drop_columns(()), rows))
    merged = _read_dense_dataset(merged_frame, merged_y, merged_roles, config)
    merged_roles_record = replace(dataset.roles, offset_centre=merged.roles.offset_centre)
    return replace(merged, roles=merged_roles_record, notes=dataset.notes), row_count


def _read_dense_dataset(frame: Frame, y: Outcome, roles: RoleArguments, config: FitConfig) -> Dataset:
    dataset = read_dataset(frame, Response(y, y.missing_mask), roles, config)
    return replace(dataset, values=np.asarray(dataset.values), is_sparse=False) if dataset.is_sparse else dataset


def _find_continuations(y: Outcome, histories: Histories) -> Mask:
    """Mark the rows that start where the subject's previous row stops, without a transition."""
    assert y.entry is not None
    from_state, previous = get_state_codes(y)[0], histories.previous
    is_adjacent = y.entry <= y.time[previous] * (1 + y.tolerance)
    return ~histories.is_first & ~y.event[previous] & (from_state == from_state[previous]) & is_adjacent


def _find_equal_rows(
    frame: Frame, dataset: Dataset, role_columns: Mapping[str, ArrayLike], config: FitConfig, rows: Index, others: Index
) -> Mask:
    """Mark the `rows` whose covariates, auxiliary columns and roles are those of `others`."""
    values = _read_values(frame, dataset.encoder)
    first, second = values[rows], values[others]
    is_equal = ((first == second) | (np.isnan(first) & np.isnan(second))).all(axis=1)
    names = [config.auxiliary] if isinstance(config.auxiliary, str) else config.auxiliary
    auxiliary = [frame.get_column(frame.get_index(str(name))) for name in (() if names is None else names)]
    for column in (*role_columns.values(), *auxiliary):
        codes = pd.factorize(columns.to_1d_array(column, "column"))[0]
        is_equal &= codes[rows] == codes[others]
    return is_equal


def _take_column(column: ArrayLike, rows: Index) -> ArrayLike:
    if isinstance(column, pd.Series):
        return column.iloc[rows]
    name = columns.get_name(column, "")
    return pd.Series(columns.to_1d_array(column, name)[rows], name=name or None)


def find_late_variables(frame: Frame, y: Outcome, encoder: Encoder) -> Iterator[tuple[int, int]]:
    """Yield each (variable, state) such that no subject has a value by the end of a row in that state, but some later.

    An example is the site of a relapse, which is empty before the relapse.
    """
    if y.subject is None or (is_observed := ~np.isnan(_read_values(frame, encoder))).all():
        return
    histories, from_state = link_histories(y.subject, y.time), get_state_codes(y)[0]
    for variable in np.flatnonzero(~is_observed.all(axis=0)).tolist():
        mask = is_observed[:, variable]
        is_ever_observed = np.bincount(y.subject, mask)[y.subject] > 0
        for state in np.setdiff1d(from_state[is_ever_observed], from_state[histories.fill_forward(mask, mask)]):
            yield variable, int(state)


def _read_values(frame: Frame, encoder: Encoder) -> Matrix:
    with columns.allow_unseen_levels():  # a level may occur only in rows that the fit leaves out
        return np.asarray(encoder.read_values(frame))


def is_robust_by_default(sample: Sample, config: FitConfig) -> bool:
    """An uncorrected fit follows R, whose multi-state errors are always robust.

    Otherwise the likelihood factorises over transitions, so one subject's different transitions need no sandwich.
    """
    if config.correction is None or sample.clusters is not None:
        return True
    if sample.weights is not None and not are_integers(sample.weights):
        return True
    y, (from_state, to_state) = sample.outcome, get_state_codes(sample.outcome)
    if y.subject is None:
        return False
    events = ((y.subject * len(y.states) + from_state) * len(y.states) + to_state)[y.event]
    return len(pd.unique(events)) < len(events)


def find_origin_states(y: Outcome) -> Mask:
    """Mark the states that subjects occupy from time zero: the only initial state, and any that is never entered."""
    assert y.source.state_space is not None
    is_entered = np.bincount(get_state_codes(y)[1][y.event], minlength=len(y.states)) > 0
    return ~is_entered | (np.array(y.states, dtype=object) == y.source.state_space.initial_state)


def compute_clock_origins(y: Outcome) -> tuple[Vector, Mask]:
    """Return when each row's stay in its state began, and a mask of the rows where only a later time is known."""
    if y.subject is None or y.entry is None:
        return np.zeros(len(y)), np.zeros(len(y), dtype=bool)
    origins = compute_state_entry_times(y)
    first_entries = np.full(y.subject.max() + 1, np.inf)
    np.minimum.at(first_entries, y.subject, y.entry)
    is_first_stay = origins == first_entries[y.subject]
    is_from_zero = is_first_stay & find_origin_states(y)[get_state_codes(y)[0]]
    return np.where(is_from_zero, 0.0, origins), is_first_stay & ~is_from_zero & (origins > 0)


def convert_to_durations(y: Outcome) -> Outcome:
    """Return `y` with its times counted from the start of each stay."""
    origins = compute_clock_origins(y)[0]
    return y if y.entry is None else y.replace(entry=np.maximum(y.entry - origins, 0.0), time=y.time - origins)


def look_up_clock_origins(y: Outcome, all_rows: Outcome) -> Vector:
    """Return the origins of the rows `y`, which are some of `all_rows` or merged runs of them.

    A row that the fit leaves out, as for a missing value, can hold the start of a stay.
    """
    if y.subject is None or all_rows.subject is None:
        return np.zeros(len(y))
    keys = all_rows.subject + 1j * all_rows.time  # complex numbers sort by subject, then time
    order = link_histories(all_rows.subject, all_rows.time).order
    return compute_clock_origins(all_rows)[0][order[np.searchsorted(keys[order], y.subject + 1j * y.time)]]


def compute_initial_probabilities(sample: Sample) -> Vector:
    """Return the weighted distribution of states among the rows at risk of the first transition, as R does."""
    y = sample.outcome
    first_time = y.time[y.event].min()
    is_at_risk = y.time >= first_time if y.entry is None else (y.time >= first_time) & (y.entry < first_time)
    totals = np.bincount(get_state_codes(y)[0][is_at_risk], sample.row_weights[is_at_risk], len(y.states))
    return totals / totals.sum()
