"""The time and state from which Aalen-Johansen curves start, and the notes on what that choice assumes."""

from dataclasses import dataclass

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.risk_sets.state_sets import StateSets
from outlast.data.state_parsing import get_state_code
from outlast.data.transitions import convert_to_states, get_state_codes
from outlast.errors import InputError, check_number, check_option
from outlast.io.input_types import ArrayLike
from outlast.io.notes import Note, NoteTemplate
from outlast.numerics.arrays import Index, Mask, Vector

_MAX_SUBJECT_MASS = 0.1  # probability that one subject of a sparse risk set may carry without a warning
_SPARSE_RATIO = 10  # a risk set is sparse if a later one of its state is this many times as large
_MARKOV = NoteTemplate(
    "markov_start",
    "Conditional on the state {state!r} at time {time:g}, with hazards from all subjects. This assumes that the "
    "hazards do not depend on a subject's history (Markov); landmark=True does not.",
)
_LANDMARK = NoteTemplate(
    "landmark_start", "Landmark estimate from the {count:count subject} {condition} at time {time:g}."
)
_OBSERVED_START = NoteTemplate("observed_start", "Conditional on being under observation at time {time:g}.")
_DELAYED_ENTRY = NoteTemplate(
    "markov_entry", "With delayed entry, the estimates assume that late entrants have the same hazards as the others."
)
_SPARSE_RISK_SET = NoteTemplate(
    "sparse_risk_set",
    "Few subjects are at risk in the state {state!r} before others enter, so a single transition moves {mass:.0%} of "
    "the probability and the standard errors are unreliable. Choose a later start_time.",
    is_warning=True,
)


@dataclass(frozen=True)
class Start:
    """The curves start at `time`, in the state with the code `state` or, if that is None, in the observed states.

    `is_explicit` says that the user chose `time`, so that follow-up up to it is left out.
    """

    time: float
    state: int | None
    is_explicit: bool
    is_landmark: bool

    def select_rows(self, y: Outcome, weight: Vector | None) -> Index:
        """Return the indices of the rows to fit, in order of time, which helps the cache in later passes."""
        is_included = None if weight is None else weight > 0
        if self.is_explicit or self.state is not None:
            is_positive = np.ones(len(y), dtype=bool) if is_included is None else is_included
            is_included = is_positive & self._find_conditioned_rows(convert_to_states(y), is_positive)
        order = y.time.argsort()
        return order if is_included is None else order[is_included[order]]

    def build_sets(self, y: Outcome, weight: Vector | None) -> StateSets:
        """Return the risk sets of the rows that `select_rows` chose."""
        initial_rows = self._find_rows_at_start(y) if self.is_explicit else None
        return StateSets(convert_to_states(y), weight, self.state, initial_rows)

    def build_notes(self, states: StateSets) -> list[Note]:
        """Return the notes on the assumptions of the curves. `states` is the result of `build_sets`."""
        y, notes = states.y, []
        has_history = len(y.states) - len(y.absorbing_states) > 1
        if self.is_landmark:
            condition = "under observation" if self.state is None else f"in the state {y.states[self.state]!r}"
            return [_LANDMARK(count=y.n_subjects, condition=condition, time=self.time)]
        if self.state is not None and has_history:
            notes.append(_MARKOV(state=y.states[self.state], time=self.time))
        elif self.is_explicit:
            notes.append(_OBSERVED_START(time=self.time))
        if np.count_nonzero(self._find_rows_at_start(y)) < y.n_subjects:
            notes += [_DELAYED_ENTRY(), *_describe_sparse_risk_sets(states)]
        return notes

    def _find_rows_at_start(self, y: Outcome) -> Mask:
        """Return the rows that are under observation just after `time`."""
        limit = self.time * (1 + y.tolerance)
        return y.time > limit if y.entry is None else (y.time > limit) & (y.entry <= limit)

    def _find_conditioned_rows(self, y: Outcome, is_positive: Mask) -> Mask:
        """Return the rows that end after `time`; for a landmark, only those of the subjects in `state` then."""
        is_later = y.time > self.time * (1 + y.tolerance) if self.is_explicit else np.ones(len(y), dtype=bool)
        is_starter = is_positive & (self._find_rows_at_start(y) if self.is_landmark or self.state is None else is_later)
        location = ""
        if self.state is not None:
            is_starter &= get_state_codes(y)[0] == self.state
            location = f" in the state {y.states[self.state]!r}"
        if not is_starter.any():
            remedy = "choose another start_time" if self.state is None else "choose another start_time or start_state"
            raise InputError(f"No subject is under observation{location} just after time {self.time:g}; {remedy}.")
        if not self.is_landmark:
            return is_later
        return is_starter if y.subject is None else is_later & np.isin(y.subject, y.subject[is_starter])


def resolve_start(y: Outcome, start_time: float | None, start_state: object, landmark: bool) -> Start:
    """Validate the options of `AalenJohansen` that have these names."""
    check_option("landmark", landmark, (False, True))
    state = None if start_state is None else get_state_code(convert_to_states(y).states, start_state, "start_state")
    if start_time is not None:
        return Start(check_number("start_time", start_time, 0, include_low=True), state, True, bool(landmark))
    if landmark:
        raise InputError("landmark=True needs a start_time, at which the subjects are selected.")
    return Start(0.0 if y.entry is None else float(y.entry.min()), state, False, False)


def reject_times_before(times: ArrayLike, start_time: float, name: str) -> None:
    if np.any(np.less(times, start_time)):
        raise InputError(
            f"{name} must not be before the start time, {start_time:g}, but has {np.min(times):g}. Times are on the "
            "outcome's scale, and do not count from the start time."
        )


def _describe_sparse_risk_sets(states: StateSets) -> list[Note]:
    """Return a warning if a transition in a risk set that later grows has a large share of the probability."""
    if not len(states):
        return []
    rows = np.flatnonzero(states.row_transitions >= 0)
    steps, from_state = states.sets.last[rows] - 1, states.from_state[rows]
    cells = steps, states.source_indices[from_state]
    later_maxima = np.maximum.accumulate(states.at_risk[::-1], axis=0)[::-1]
    masses = states.probabilities[steps, from_state] * states.sets.weight[rows] / states.at_risk[cells]
    masses *= later_maxima[cells] >= _SPARSE_RATIO * states.at_risk[cells]
    if masses.max() < _MAX_SUBJECT_MASS:
        return []
    return [_SPARSE_RISK_SET(state=states.y.states[from_state[masses.argmax()]], mass=masses.max())]
