"""Parse and validate a multi-state outcome, which has a row for each interval that a subject spends in a state.

An error lists the rows of the first invalid subject, counted from 1, and never the subject's id.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.notes import NoteTemplate, emit_warnings
from outlast.io.parsing import columns, missing_codes
from outlast.numerics.arrays import Index, Mask, Vector
from outlast.numerics.grouping import argsort_by_group, is_sorted_by_group

MAX_STATES = 50
NO_TRANSITION = -1
_DEATH_NAME = re.compile(r"\b(?<!not )(?<!non )(?<!no )(?<!near )(death|dead|died|deceased)\b(?! free)")
_MAX_CONTINUING_SHARE = 0.02  # follow-up that continues after so few entries to a state is probably an error
_NEARLY_ABSORBING = NoteTemplate(
    "nearly_absorbing_state",
    "Follow-up ends at {ending_count:,} of {entry_count:,} entries to the state {state!r}, but continues in {rows}. "
    "If the state is absorbing, correct those rows; if it is not, list the absorbing states in absorbing_states=.",
    is_warning=True,
)


class StateSpace(NamedTuple):
    """The labels of the states. Subjects start in `initial_state`, or in the states of the column `initial_column`."""

    states: tuple[str, ...]
    absorbing_states: tuple[str, ...]
    initial_state: str | None
    initial_column: str | None


@dataclass(frozen=True)
class Histories:
    """The rows of each subject in order of time.

    `previous` is the index of the subject's preceding row, and `is_first` marks the rows that have none.
    """

    subject: Index
    order: Index
    previous: Index
    is_first: Mask

    @property
    def is_last(self) -> Mask:
        """The mask of each subject's last row."""
        is_last = np.ones(len(self.order), dtype=bool)
        is_last[self.previous[~self.is_first]] = False
        return is_last

    def reject_rows(self, is_invalid: Mask, problem: str, remedy: str, with_previous: bool = True) -> None:
        """Raise if any row `is_invalid`, and name the first such row, the one before it, and all of its subject's."""
        if not is_invalid.any():
            return
        row = int(is_invalid.argmax())
        has_pair = with_previous and not self.is_first[row]
        location = f"rows {self.previous[row] + 1} and {row + 1}" if has_pair else f"row {row + 1}"
        subject_rows = self.order[self.subject[self.order] == self.subject[row]] + 1
        message = f"{problem} in {location} (the subject's rows, by time: {format_list(subject_rows.tolist(), 12)})"
        if other_count := len(np.unique(self.subject[is_invalid])) - 1:
            message += f", and in {format_count(other_count, 'other subject')}"
        raise InputError(f"{message}; {remedy}.")

    def fill_forward(self, values: np.ndarray, is_known: Mask) -> np.ndarray:
        """Return, for each row, `values` at the subject's latest row that `is_known` or `is_first`."""
        positions = np.arange(len(values)) * (is_known | self.is_first)[self.order]
        result = np.empty_like(values)
        result[self.order] = values[self.order[np.maximum.accumulate(positions)]]
        return result


def link_histories(subject: Index, stop: Vector) -> Histories:
    """Order the rows by `subject` and then by `stop`."""
    order = np.arange(len(stop)) if is_sorted_by_group(stop, subject) else argsort_by_group(stop, subject)
    previous = np.empty_like(order)
    previous[order] = np.roll(order, 1)
    is_first = subject[previous] != subject
    is_first[order[:1]] = True
    return Histories(subject, order, previous, is_first)


def check_intervals(histories: Histories, start: Vector, stop: Vector, tolerance: float, subject_name: str) -> None:
    """Raise unless each subject's intervals have positive lengths, and each starts where the previous one stops."""
    previous_stop = np.where(histories.is_first, np.nan, stop[histories.previous])
    subject = f"A subject in {subject_name!r}"
    remedy = (
        "a subject has one state at a time, so remove a duplicate row; for two events on one date, keep the one that "
        "ends follow-up, or move the earlier one back by a fraction of a day"
    )
    histories.reject_rows(stop <= previous_stop * (1 + tolerance), f"{subject} has two values at one time", remedy)
    remedy = "a row is at risk only after its start, so correct the times or remove the row"
    is_empty = stop <= start * (1 + tolerance)
    histories.reject_rows(is_empty, f"{subject} has a start at or after its stop", remedy, with_previous=False)
    remedy = "start each row at the stop of the one before"
    histories.reject_rows(start * (1 + tolerance) < previous_stop, f"{subject} has overlapping intervals", remedy)
    remedy = f"its state during the gap is unknown, so {remedy}, or end its follow-up at the gap"
    histories.reject_rows(start > previous_stop * (1 + tolerance), f"{subject} has a gap in its history", remedy)


def read_states(
    histories: Histories, to_state: ArrayLike, initial_state: ArrayLike, censored_labels: tuple[str, ...],
    declared_states: tuple[str, ...], absorbing_states: tuple[str, ...] | None,
) -> tuple[StateSpace, Index, Index]:  # fmt: skip
    """Return the states, and each row's state and destination as codes. Censoring is `NO_TRANSITION`."""
    name, row_count = columns.get_name(to_state, "to_state"), len(histories.order)
    end_codes, end_levels = _read_destinations(to_state, name, row_count, censored_labels, bool(declared_states))
    if np.ndim(initial_state):
        initial_label, initial_name = None, columns.get_name(initial_state, "initial_state")
        start_codes, start_levels = columns.encode_levels(initial_state, initial_name, row_count)
        columns.reject_rows(histories.is_first & (start_codes < 0), initial_name, "is missing", columns.FILL_REMEDY)
    elif initial_state is None:
        raise InputError("initial_state must be the label of a state, or a column with each subject's first state.")
    else:
        initial_label, initial_name = columns.format_label(initial_state), None
        start_codes, start_levels = np.zeros(row_count, np.intp), [initial_label]
    if censored := set(map(columns.normalize_name, start_levels)) & set(map(columns.normalize_name, censored_labels)):
        raise InputError(f"{format_list(censored)} is both an initial_state and the censored_value; rename one.")

    if not (states := declared_states):
        first_levels = [start_levels[code] for code in np.flatnonzero(np.bincount(start_codes[histories.is_first]))]
        destinations = end_levels
        if not (columns.is_categorical(columns.normalize_column(to_state)) or all(map(str.isdecimal, end_levels))):
            is_final = np.bincount(end_codes[~histories.is_last] + 1, minlength=len(end_levels) + 1)[1:] == 0
            destinations = [end_levels[code] for code in is_final.argsort(kind="stable")]
        states = tuple(dict.fromkeys([*first_levels, *destinations, *start_levels]))
    if len(states) > MAX_STATES:
        raise InputError(f"{name!r} has {len(states):,} states, and the limit is {MAX_STATES}. Is it the right column?")
    if len(set(map(columns.normalize_name, states))) < len(states):
        raise InputError(f"The states {format_list(states, 20)} repeat a name; spell each state once, and in one way.")

    destination = _recode_levels(end_codes, end_levels, states, name)
    given_state = _recode_levels(start_codes, start_levels, states, initial_name or "initial_state")
    entered_state = np.where(histories.is_first, given_state, destination[histories.previous])
    from_state = histories.fill_forward(entered_state, entered_state >= 0)
    if initial_name is not None:
        _check_given_states(histories, given_state, from_state, initial_name)
    absorbing_states = _resolve_absorbing_states(histories, states, absorbing_states, from_state, destination, name)
    return StateSpace(states, absorbing_states, initial_label, initial_name), from_state, destination


def tabulate_transitions(states: tuple[str, ...], from_state: Index, to_state: Index) -> pd.DataFrame:
    """Count the rows by `from_state` and `to_state`, with `NO_TRANSITION` last. States without any are omitted."""
    width = len(states) + 1
    counts = np.bincount(from_state * width + to_state % width, minlength=len(states) * width).reshape(-1, width)
    table = pd.DataFrame(counts, pd.Index(states, name="from"), pd.Index([*states, "censored"], name="to"))
    return table.loc[counts.any(axis=1), np.r_[counts.any(axis=0)[:-1], True]]


def get_state_code(states: Sequence[str], state: object, option: str = "state") -> int:
    """Return the index of the user's `state` in `states`. `option` names the argument in the error."""
    label = columns.format_label(state)
    if (code := columns.NameIndex(states).find(label)) is None:
        raise InputError(f"{option} has the unknown state {label!r}; the states are {format_list(states, 20)}.")
    return code


def _read_destinations(
    column: ArrayLike, name: str, row_count: int, censored_labels: tuple[str, ...], has_declared_states: bool
) -> tuple[Index, list[str]]:
    """Return the codes and levels of the states in `column`, with `NO_TRANSITION` for `censored_labels`."""
    codes, levels = columns.encode_groups(column, name, row_count)
    columns.reject_spelling_variants(codes, levels, name, "spell each state in one way")
    is_censored = np.isin(list(map(columns.normalize_name, levels)), list(map(columns.normalize_name, censored_labels)))
    if not has_declared_states:
        if levels and censored_labels and not is_censored.any():
            raise InputError(
                f"{name!r} has the values {format_list(levels)}, and none is {format_list(censored_labels)}. Say which "
                "means that a row ends without a transition with censored_value= (--censored-value); if every row "
                "ends in one, pass censored_value=None."
            )
        missing_codes.reject_unknown_status(column, codes, levels, is_censored, "a transition")
    state_codes = np.where(is_censored, NO_TRANSITION, np.cumsum(~is_censored) - 1)
    return state_codes[codes], [levels[code] for code in np.flatnonzero(~is_censored)]


def _recode_levels(codes: Index, levels: list[str], states: tuple[str, ...], name: str) -> Index:
    """Convert `codes` of `levels` to codes of `states`. A code of -1 is kept."""
    state_codes = list(map(columns.NameIndex(states).find, levels))
    if None in state_codes:
        code = state_codes.index(None)
        remedy = f"the states are {format_list(states, 20)}"
        columns.reject_rows(codes == code, name, f"has the unknown state {levels[code]!r}", remedy)
    return np.array([*state_codes, -1], dtype=np.intp)[codes]


def _check_given_states(histories: Histories, given_state: Index, from_state: Index, name: str) -> None:
    """Raise unless the column `name` holds, wherever it is not missing, either each row's state or the first state."""
    is_given = given_state >= 0
    if (given_state != histories.fill_forward(given_state, histories.is_first))[is_given].any():
        problem = f"{name!r} differs from the state that the subject's earlier rows lead to"
        remedy = "correct it, or record the missing transition"
        histories.reject_rows(is_given & (given_state != from_state), problem, remedy)


def _resolve_absorbing_states(
    histories: Histories, states: tuple[str, ...], declared: tuple[str, ...] | None, from_state: Index,
    destination: Index, name: str,
) -> tuple[str, ...]:  # fmt: skip
    """Return the absorbing states, and raise if a row is in one.

    Without `declared`, a state is absorbing if no row is in it, or if its name means death.
    """
    if declared is None:
        is_absorbing = np.bincount(from_state, minlength=len(states)) == 0
        is_absorbing |= [bool(_DEATH_NAME.search(columns.normalize_name(state).replace("-", " "))) for state in states]
        remedy = "or, if follow-up can continue in it, list the absorbing states in absorbing_states="
    else:
        is_absorbing = np.isin(range(len(states)), [get_state_code(states, s, "absorbing_states") for s in declared])
        remedy = "or leave the state out of absorbing_states"
    if (is_invalid := is_absorbing[from_state]).any():
        code = from_state[is_invalid.argmax()]
        is_leaving = (destination[is_invalid.argmax()] != NO_TRANSITION) and destination[is_invalid.argmax()] != code
        problem = f"{name!r} has {'a transition out of' if is_leaving else 'follow-up in'} the absorbing state"
        remedy = f"remove the rows after that state is reached, {remedy}"
        histories.reject_rows(from_state == code, f"{problem} {states[code]!r}", remedy)
    if declared is None:
        _warn_of_nearly_absorbing_states(histories, states, from_state, destination)
    return tuple(states[code] for code in np.flatnonzero(is_absorbing))


def _warn_of_nearly_absorbing_states(
    histories: Histories, states: tuple[str, ...], from_state: Index, destination: Index
) -> None:
    entered_state = np.where(destination == from_state, NO_TRANSITION, destination)
    continued_state = np.where(histories.is_first, NO_TRANSITION, entered_state[histories.previous])
    entries, continued = (np.bincount(s + 1, minlength=len(states) + 1)[1:] for s in (entered_state, continued_state))
    emit_warnings(
        _NEARLY_ABSORBING(
            ending_count=entries[code] - continued[code], entry_count=entries[code], state=states[code],
            rows=columns.format_rows(continued_state == code),
        )
        for code in np.flatnonzero((continued > 0) & (continued <= _MAX_CONTINUING_SHARE * entries))
    )  # fmt: skip
