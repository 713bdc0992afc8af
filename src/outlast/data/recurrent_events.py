"""Read an outcome as recurrent events, with or without a terminal event."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from outlast.data.outcome import Outcome, as_outcome
from outlast.data.outcome_parsing import format_labels, read_events
from outlast.data.state_parsing import get_state_code, link_histories
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask, RowSelection, Vector

_EVENT_ROLES = NoteTemplate("recurrent_event_roles", "Counted: {counted}. Terminal, with no events after: {terminal}.")
_NO_TERMINAL_EVENT = NoteTemplate(
    "no_terminal_event", "There is no terminal event, so the count is that of a subject who stays at risk."
)


@dataclass(frozen=True)
class RecurrentEvents:
    """The rows of a study of recurrent events. A row can be both `is_counted` and `is_terminal`.

    Attributes:
        y: The intervals. Its `event` marks the rows that are either.
        units: Codes of the independent units, which are subjects or clusters.
    """

    y: Outcome
    is_counted: Mask
    is_terminal: Mask
    weight: Vector
    units: Index
    note: Note

    def select_rows(self, rows: RowSelection) -> Self:
        arrays = {name: getattr(self, name)[rows] for name in ("y", "is_counted", "is_terminal", "weight", "units")}
        return replace(self, **arrays)

    def count_subjects(self) -> int:
        """Return the number of subjects with a weight above zero or, if `y` has none, that of such units."""
        codes = self.units if self.y.subject is None else self.y.subject
        return int(np.count_nonzero(np.bincount(codes, self.weight)))


def read_recurrent_events(
    y: object, event: ArrayLike, terminal: ArrayLike, sample_weight: ArrayLike, cluster: ArrayLike
) -> RecurrentEvents:
    """Validate the arguments of `MeanCumulativeCount.fit`."""
    kinds, labels = _get_event_kinds(y)
    # Without its causes, since follow-up continues after some of them.
    outcome = as_outcome(y.any_cause() if isinstance(y, Outcome) else y, multistate=True)
    weight = np.ones(len(outcome)) if sample_weight is None else columns.read_weights(sample_weight, len(outcome))
    if not weight.any():
        raise InputError("The outcome has no rows, or none with a weight above zero.")
    units = outcome.subject if cluster is None else columns.read_group_codes(cluster, "cluster", len(outcome))
    if units is None and outcome.entry is not None:
        raise InputError(
            "The rows of one subject are dependent, so the standard errors need each row's subject: pass subject= to "
            "Outcome, or cluster= here."
        )
    if outcome.entry is None and units is not None and np.bincount(units).max() > 1:
        raise InputError(
            "y has no entry times, so every row of a cluster would be at risk from time zero. Start each row at the "
            "subject's previous event with entry=, as build_start_stop_rows does."
        )
    if cluster is not None and not np.any(units):
        raise InputError("cluster has one value; clustered errors need several clusters, and ideally dozens.")

    if kinds is not None:
        terminal_labels = _infer_terminal_labels(outcome, kinds, labels) if terminal is None else terminal
        terminal_codes = [get_state_code(labels, label, "terminal") for label in format_labels(terminal_labels)]
        counted_codes = [get_state_code(labels, label, "event") for label in format_labels(event)]
        if event is None:
            counted_codes = [code for code in np.unique(kinds[kinds >= 0]) if code not in terminal_codes]
        if not counted_codes:
            raise InputError(f"No event is left to count; name one of {format_list(labels)} in event=.")
        is_counted, is_terminal = np.isin(kinds, counted_codes), np.isin(kinds, terminal_codes)
        names = [[labels[code] for code in codes] for codes in (counted_codes, terminal_codes)]
    elif event is not None or (terminal is not None and np.ndim(terminal) == 0):
        raise InputError(
            "y has one kind of event, so leave out event=, and give terminal= as a column of 0 and 1. For labels, "
            "build y with Outcome.competing(stop, status, entry=start, subject=id)."
        )
    else:
        is_counted, is_terminal = outcome.event, np.zeros(len(outcome), dtype=bool)
        names = [[outcome.source.event], [] if terminal is None else [columns.get_name(terminal, "terminal")]]
        if terminal is not None:
            is_terminal, is_missing, _ = read_events(terminal, names[1][0], len(outcome), ())
            columns.reject_rows(is_missing, names[1][0], "is missing", columns.FILL_REMEDY)
    if outcome.subject is not None and is_terminal.any():
        histories = link_histories(outcome.subject, outcome.time)
        problem = f"A subject has follow-up after the terminal event {format_list(names[1])}"
        remedy = "mark only the row that ends in it, and remove any later rows"
        histories.reject_rows(is_terminal[histories.previous] & ~histories.is_first, problem, remedy)

    note = _EVENT_ROLES(counted=names[0], terminal=names[1]) if names[1] else _NO_TERMINAL_EVENT()
    units = np.arange(len(outcome)) if units is None else units
    return RecurrentEvents(
        outcome.replace(event=is_counted | is_terminal), is_counted, is_terminal, weight, units, note
    )


def _get_event_kinds(y: object) -> tuple[Index | None, tuple[str, ...]]:
    """Return each row's index into the labels of the causes or states, with -1 for censoring; and those labels."""
    if not isinstance(y, Outcome):
        return None, ()
    if y.from_state is not None and y.to_state is not None:
        return y.to_state if y.repeats_state is None else np.where(y.repeats_state, y.from_state, y.to_state), y.states
    return None if y.cause is None else y.cause - 1, y.causes


def _infer_terminal_labels(y: Outcome, kinds: Index, labels: tuple[str, ...]) -> list[str]:
    """Return no label for one kind of event. Of two kinds, return the one that always ends follow-up."""
    observed = np.unique(kinds[kinds >= 0])
    if len(observed) < 2:
        return []
    if y.subject is not None and len(observed) == 2:
        final_codes = np.setdiff1d(observed, kinds[~link_histories(y.subject, y.time).is_last])
        if len(final_codes) == 1:
            return [labels[final_codes[0]]]
    raise InputError(
        f"The outcome has the events {format_list(labels[code] for code in observed)}. Say which preclude "
        "further events, as death does, in terminal=; pass terminal=[] if none does. The others are counted, or "
        "those in event=."
    )
