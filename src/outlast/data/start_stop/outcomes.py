"""The events that end rows: those in the subjects' table, and the records that are outcomes."""

from dataclasses import dataclass

import numpy as np

from outlast.data.start_stop.records import Records
from outlast.data.start_stop.subjects import Subjects
from outlast.data.start_stop.timeline import Timeline, find_latest
from outlast.errors import InputError, format_count, format_list
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask, Vector

CENSORED_LABEL, INITIAL_STATE = "censored", "entry"


@dataclass(frozen=True)
class OutcomeEvents:
    """Event j is at `points[j]`, and its label is `labels[kind[j]]`.

    Attributes:
        end: Each subject's end of follow-up, at any terminal event. It is the entry of a subject who is never at risk.
        initial_kind: The last event of each subject at or before entry, or -1.
        is_prevalent: Marks the subjects with a terminal event at or before entry.
        moved_count: The number of tied events that were moved.
    """

    labels: tuple[str, ...]
    is_terminal: Mask
    points: Timeline
    kind: Index
    end: Vector
    initial_kind: Index
    is_prevalent: Mask
    moved_count: int


def collect_outcomes(
    subjects: Subjects, final_numbers: Index, final_labels: tuple[str, ...], outcomes: list[Records],
    terminal: list[Records], tie_gap: float | None,
) -> OutcomeEvents:  # fmt: skip
    """Merge the events, and end follow-up at the first `terminal` one. Ties are in the order of the arguments."""
    sources = [*outcomes, *terminal]
    if sources and len(final_labels) > 1:
        final_labels = tuple(f"{subjects.columns.event} {text}" if text.isdecimal() else text for text in final_labels)
    labels = tuple(dict.fromkeys([*(records.name for records in sources), *final_labels]))
    if CENSORED_LABEL in map(columns.normalize_name, labels):
        raise InputError(f"An outcome cannot be called {CENSORED_LABEL!r}; leave it out, or rename it.")
    is_terminal = np.arange(len(labels)) >= len(outcomes)
    has_final = np.flatnonzero(final_numbers)
    final_kinds = np.array([labels.index(label) for label in final_labels], np.intp)[final_numbers[has_final] - 1]
    is_instant = (final_numbers > 0) & (subjects.end <= subjects.entry + subjects.tolerance)
    remedy = "a subject is at risk only after entry, so add a fraction of a day to the time, or remove the row"
    columns.reject_rows(is_instant, f"{subjects.table.title}: {subjects.columns.end}", "has an event at entry", remedy)

    subject = np.concatenate([*(records.points.subject for records in sources), has_final])
    time = np.concatenate([*(records.points.time for records in sources), subjects.end[has_final]])
    kind = np.concatenate([*(np.full(len(records.rows), k) for k, records in enumerate(sources)), final_kinds])
    rows = np.concatenate([*(records.rows for records in sources), has_final])
    titles = [*(records.title for records in sources), subjects.table.title]
    source = np.repeat(np.arange(len(titles)), [*(len(records.rows) for records in sources), len(has_final)])
    order = (subject + 1j * time).argsort(kind="stable")  # merges the sorted sources
    order, is_tied = _order_ties(order, subject, time, kind, subjects.tolerance)

    moved_count = 0
    is_ambiguous = (
        is_tied & _find_observed_events(subjects, Timeline(subject[order], time[order]), is_terminal[kind[order]])[0]
    )
    if is_ambiguous.any() and tie_gap is not None:
        positions = np.arange(len(order))
        last_of_tie = np.minimum.accumulate(np.where(np.roll(is_ambiguous, -1), len(order), positions)[::-1])[::-1]
        time[order] -= tie_gap * (last_of_tie - positions)
        moved_count = int(is_ambiguous.sum())
        is_early = (time <= (subjects.entry + subjects.tolerance)[subject])[order] & (last_of_tie > positions)
        is_ambiguous = np.roll(is_early, 1) | _find_ties(subject[order], time[order], subjects.tolerance)
        is_ambiguous &= (last_of_tie > positions) | np.roll(last_of_tie > positions, 1)
    if is_ambiguous.any():
        pair = order[is_ambiguous.argmax() - 1 :][:2]
        first, second = (f"{labels[kind[j]]!r} in row {rows[j] + 1} of {titles[source[j]]}" for j in pair)
        others = f", and so do {format_count(count, 'other pair')}" if (count := is_ambiguous.sum() - 1) else ""
        problem, remedy = "at one time", "pass tie_gap= (--tie-gap), such as half a day, to move the first back"
        if tie_gap is not None:
            problem, remedy = f"too close to each other or to entry for tie_gap={tie_gap:g}", "use a smaller tie_gap"
        raise InputError(
            f"One subject has two outcomes {problem}: {first} and {second}{others}. A row ends in one event, so remove "
            f"one, or {remedy}. Tied outcomes are taken in the order {format_list(labels)}."
        )

    points, kind = Timeline(subject[order], time[order]), kind[order]
    is_observed, end = _find_observed_events(subjects, points, is_terminal[kind])
    latest = find_latest(points, Timeline(np.arange(len(subjects)), subjects.entry), subjects.tolerance)
    is_prevalent = (end <= subjects.entry + subjects.tolerance) & (subjects.end > subjects.entry + subjects.tolerance)
    return OutcomeEvents(
        labels, is_terminal, points.select(is_observed), kind[is_observed], np.maximum(end, subjects.entry),
        np.append(kind, -1)[latest], is_prevalent, moved_count,
    )  # fmt: skip


def _order_ties(order: Index, subject: Index, time: Vector, kind: Index, tolerance: Vector) -> tuple[Index, Mask]:
    """Sort tied events by `kind`, and drop those that repeat one. Also mark each that ties with the one before it."""
    is_tied = _find_ties(subject[order], time[order], tolerance)
    if not is_tied.any():
        return order, is_tied
    order = order[np.lexsort((kind[order], np.cumsum(~is_tied)))]
    is_distinct = ~is_tied | (kind[order] != np.roll(kind[order], 1))
    return order[is_distinct], is_tied[is_distinct]


def _find_ties(subject: Index, time: Vector, tolerance: Vector) -> Mask:
    """Mark each point that is not later than the one before it of the same subject."""
    return (np.diff(subject, prepend=-1) == 0) & (np.diff(time, prepend=0.0) <= tolerance[subject])


def _find_observed_events(subjects: Subjects, points: Timeline, is_terminal: Mask) -> tuple[Mask, Vector]:
    """Return the mask of `points` within follow-up, and each subject's end of it at the first terminal event."""
    end = subjects.end.copy()
    np.minimum.at(end, *points.select(is_terminal))
    is_after_entry = points.time > (subjects.entry + subjects.tolerance)[points.subject]
    return is_after_entry & (points.time <= (end + subjects.tolerance)[points.subject]), end
