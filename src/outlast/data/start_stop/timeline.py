"""Points in time, sorted by subject and then by time, and the linear-time merges that turn them into rows.

Two times of a subject are equal if they differ by at most that subject's `tolerance`.
"""

from typing import NamedTuple

import numpy as np

from outlast.numerics.arrays import Index, RowSelection, Vector, compiled


class Timeline(NamedTuple):
    subject: Index
    time: Vector

    def select(self, indices: RowSelection) -> Timeline:
        return Timeline(self.subject[indices], self.time[indices])

    def shift(self, duration: float) -> Timeline:
        return Timeline(self.subject, self.time + duration)


def insert_starts(starts: Timeline, cuts: Timeline, end: Vector, tolerance: Vector) -> Timeline:
    """Return the row `starts`, with each of `cuts` that lies strictly inside a row. Follow-up stops at `end`."""
    capacity = len(starts.time) + len(cuts.time)
    subject, time = np.empty(capacity, np.intp), np.empty(capacity)
    count = _merge_starts(starts.subject, starts.time, cuts.subject, cuts.time, end, tolerance, subject, time)
    return Timeline(subject[:count], time[:count])


def find_latest(points: Timeline, queries: Timeline, tolerance: Vector) -> Index:
    """Return, for each of `queries`, the index of its subject's last point at or before it, or -1 if there is none."""
    indices = np.empty(len(queries.time), np.intp)
    _fill_latest(points.subject, points.time, queries.subject, queries.time, tolerance, indices)
    return indices


@compiled
def _merge_starts(
    start_subject: Index, start_time: Vector, cut_subject: Index, cut_time: Vector, end: Vector, tolerance: Vector,
    merged_subject: Index, merged_time: Vector,
) -> int:  # fmt: skip
    count = cut = 0
    for row in range(len(start_time)):
        subject = start_subject[row]
        is_last = row + 1 == len(start_time) or start_subject[row + 1] != subject
        limit = (end[subject] if is_last else start_time[row + 1]) - tolerance[subject]
        merged_subject[count] = subject
        merged_time[count] = start_time[row]
        count += 1
        while cut < len(cut_time) and cut_subject[cut] < subject:
            cut += 1
        while cut < len(cut_time) and cut_subject[cut] == subject and cut_time[cut] < limit:
            if cut_time[cut] > merged_time[count - 1] + tolerance[subject]:
                merged_subject[count] = subject
                merged_time[count] = cut_time[cut]
                count += 1
            cut += 1
    return count


@compiled
def _fill_latest(
    point_subject: Index, point_time: Vector, query_subject: Index, query_time: Vector, tolerance: Vector,
    indices: Index,
) -> None:  # fmt: skip
    point = 0
    for query in range(len(query_time)):
        subject = query_subject[query]
        limit = query_time[query] + tolerance[subject]
        while point < len(point_time) and (
            point_subject[point] < subject or (point_subject[point] == subject and point_time[point] <= limit)
        ):
            point += 1
        indices[query] = point - 1 if point and point_subject[point - 1] == subject else -1
