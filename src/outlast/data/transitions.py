"""The transitions of a multi-state outcome, of which competing risks are the case with one non-absorbing state."""

import numpy as np

from outlast.data.outcome import Outcome, as_outcome
from outlast.data.state_parsing import StateSpace, link_histories
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Index, Vector


def as_multistate_outcome(y: ArrayLike, row_count: int | None = None) -> Outcome:
    """Validate a multi-state outcome, or convert competing risks to one."""
    return convert_to_states(as_states_or_causes(y, row_count))


def as_states_or_causes(y: ArrayLike, row_count: int | None = None) -> Outcome:
    """Validate an outcome that must have states or competing causes."""
    outcome = as_outcome(y, row_count, competing=True, multistate=True)
    if not outcome.states and outcome.cause is None:
        raise InputError(
            "This needs states or competing risks: give it Outcome.from_transitions(subject, start, stop, to_state), "
            "or Outcome.competing(time, cause), with 0 for censoring."
        )
    return outcome


def convert_to_states(y: Outcome) -> Outcome:
    """Return a valid outcome as a multi-state one. A single type of event leads to the state "event"."""
    if y.states:
        return y
    source = y.source._replace(causes=(), state_space=build_competing_states(y.causes or ("event",)))
    to_state = 2 * y.event - 1 if y.cause is None else y.cause - ~y.event  # censoring becomes -1
    return y.replace(from_state=np.zeros(len(y), np.intp), to_state=to_state, cause=None, source=source)


def build_competing_states(causes: tuple[str, ...]) -> StateSpace:
    """Return the states of competing risks: "entry", and then an absorbing state for each of `causes`."""
    initial_state = "entry"
    while initial_state in causes:
        initial_state = f"({initial_state})"
    return StateSpace((initial_state, *causes), causes, initial_state, None)


def get_state_codes(y: Outcome) -> tuple[Index, Index]:
    """Return `from_state` and `to_state` of a multi-state outcome."""
    assert y.from_state is not None
    assert y.to_state is not None
    return y.from_state, y.to_state


def list_transitions(y: Outcome) -> tuple[Index, Index]:
    """Return the source and target states of the observed transitions, sorted by source and then by target."""
    from_state, to_state = get_state_codes(y)
    width = len(y.states) + 1  # column 0 counts the rows without a transition
    counts = np.bincount(from_state * width + (to_state + 1) * y.event, minlength=(width - 1) * width)
    sources, targets = np.nonzero(counts.reshape(-1, width)[:, 1:])
    return sources.copy(), targets.copy()


def extract_transition(y: Outcome, source: int, target: int) -> tuple[Index, Outcome]:
    """Return the indices of the rows in the state `source`, and their single-risk outcome of moving to `target`."""
    from_state, to_state = get_state_codes(y)
    rows = np.flatnonzero(from_state == source)
    columns = y.source._replace(event_values=(y.states[target],), censored_values=(), state_space=None)
    without_states = y.replace(from_state=None, to_state=None, repeats_state=None, source=columns)
    return rows, without_states[rows].replace(event=to_state[rows] == target)


def compute_state_entry_times(y: Outcome) -> Vector:
    """Return when each row's subject entered its `from_state`, or the subject's first start if that came later."""
    start = np.zeros(len(y)) if y.entry is None else y.entry
    if y.subject is None:
        return start
    histories = link_histories(y.subject, y.time)
    from_state = get_state_codes(y)[0]
    return histories.fill_forward(start, y.event[histories.previous] | (from_state != from_state[histories.previous]))
