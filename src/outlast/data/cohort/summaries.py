"""What a row knows of each code's past, and the kernels that compute it from one subject's sorted records.

A record's key is its code's index times 2**32 plus its position: its time, on a scale of seconds on which the subject's
last row is at `LAST_POSITION`. A static fact has position zero, and counts as if it came with the first dated record.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from outlast.numerics.arrays import Index, Matrix, Vector, compiled

LAST_POSITION = 2**32 - 1  # 136 years after the first
SLOPE_SPREAD = 0.1  # of the time span; values that are closer together than this show little of a trend
RECENCY_TIME = 0.25  # of the recent window; the time constant of `RECENCY`
MIN_RECENCY = 0.02


class Summary(IntEnum):
    """Those before `EVER` apply to values. `TIME_SINCE`, both counts and the last three apply to codes."""

    LAST, TIME_SINCE, FIRST, SD, COUNT, MINIMUM, MAXIMUM, MEAN, SLOPE = range(9)
    RECENT_COUNT, RECENT_MINIMUM, RECENT_MAXIMUM, RECENT_MEAN, RECENT_SLOPE = range(9, 14)
    EVER, RECENCY, REPEATS = range(14, 17)


VALUE_SUMMARIES = tuple(Summary)[1 : Summary.EVER]
DENSE_CODE_SUMMARIES = (Summary.TIME_SINCE, Summary.COUNT, Summary.RECENT_COUNT)
SPARSE_CODE_SUMMARIES = (Summary.RECENCY, Summary.REPEATS)
SLOPE_SUMMARIES = (Summary.SLOPE, Summary.RECENT_SLOPE)
NEVER_MISSING = (Summary.COUNT, Summary.RECENT_COUNT, *SLOPE_SUMMARIES)  # zero without records
LEVEL_SUMMARIES = tuple(item for item in Summary if item.name.endswith(("LAST", "FIRST", "MINIMUM", "MAXIMUM", "MEAN")))
# Plain integers, for the kernels.
_LAST, _TIME_SINCE, _FIRST, _SD, _COUNT = map(int, tuple(Summary)[: Summary.MINIMUM])
_RECENT_COUNT, _EVER = int(Summary.RECENT_COUNT), int(Summary.EVER)
_MAX_DECAY = -np.log(MIN_RECENCY)


class History(NamedTuple):
    """Records sorted by subject and key. The value of a code's record is its duration in seconds.

    Codes with an index below `number_count` have values. `window` and `unit` are in seconds.
    """

    offsets: Index
    keys: Index
    values: Vector
    first_positions: Index  # of each subject's first dated record
    number_count: int
    window: int
    unit: int


@compiled
def fill_dense_rows(history: History, subjects: Index, positions: Index, columns: Index, result: Matrix) -> None:
    """Write summaries into `result`. `columns` is codes by summaries, with -1 for those that are not needed."""
    offsets, keys, values, first_positions, number_count, window, unit = history
    summaries = np.empty(_EVER)
    is_needed = np.array([row.max() >= 0 for row in columns])
    for row, subject in enumerate(subjects):
        position, following, end = positions[row], offsets[subject], offsets[subject + 1]
        first = min(first_positions[subject], position)
        while following < end and keys[following] >> 32 < len(columns):
            start, code = following, keys[following] >> 32
            stop, following = _find_run(keys, start, end, position)
            if stop == start or not is_needed[code]:
                continue
            recent = stop
            while recent > start and max(keys[recent - 1] & LAST_POSITION, first) > position - window:
                recent -= 1
            if code < number_count:
                last = max(keys[stop - 1] & LAST_POSITION, first)
                summaries[_FIRST] = _average_ties(keys, values, start, stop, 1)
                summaries[_LAST] = _average_ties(keys, values, stop - 1, start - 1, -1)
                past = _summarize_values(keys, values, start, stop, first, position - first, window)
                latest = _summarize_values(keys, values, recent, stop, first, window, window)
                summaries[_SD] = past[-1]
                for index in range(_RECENT_COUNT - _COUNT):
                    summaries[_COUNT + index], summaries[_RECENT_COUNT + index] = past[index], latest[index]
            else:
                summaries[_RECENT_COUNT] = _summarize_code(keys, values, recent, stop, first)[0]
                summaries[_COUNT], last = _summarize_code(keys, values, start, stop, first)
            summaries[_TIME_SINCE] = max(position - last, 0) / unit
            for summary in range(_EVER):
                if columns[code, summary] >= 0:
                    result[row, columns[code, summary]] = np.float32(summaries[summary])


@compiled
def fill_sparse_rows(
    history: History, subjects: Index, positions: Index, columns: Index, scale: Vector, indptr: Index, indices: Index,
    data: Vector,
) -> None:  # fmt: skip
    """Write a CSR matrix of the codes' summaries, times `scale`. Entries past the end of `data` are only counted."""
    offsets, keys, values, first_positions, number_count, window, _ = history
    entry_count = 0
    for row, subject in enumerate(subjects):
        position, following, end = positions[row], offsets[subject], offsets[subject + 1]
        following += np.searchsorted(keys[following:end], number_count << 32)
        while following < end:
            start, code = following, keys[following] >> 32
            stop, following = _find_run(keys, start, end, position)
            if stop == start:
                continue
            count, last = _summarize_code(keys, values, start, stop, min(first_positions[subject], position))
            decay = max(position - last, 0) / (RECENCY_TIME * window)
            entries = 1.0, np.exp(-decay) if decay <= _MAX_DECAY else 0.0, 1 - 1 / count
            for index in range(len(entries)):
                column = columns[code, _EVER + index]
                if column >= 0 and entries[index] * scale[column] > 0:
                    if entry_count < len(data):
                        indices[entry_count], data[entry_count] = column, entries[index] * scale[column]
                    entry_count += 1
        indptr[row + 1] = entry_count


@compiled
def _find_run(keys: Index, start: int, end: int, position: int) -> tuple[int, int]:
    """Return where the records of one code pass `position`, and where the next code begins."""
    base = keys[start] & ~LAST_POSITION
    stop = following = start
    while following < end and keys[following] <= base + LAST_POSITION:
        stop += keys[following] <= base + position
        following += 1
    return stop, following


@compiled
def _summarize_code(keys: Index, durations: Vector, start: int, stop: int, first: int) -> tuple[int, int]:
    """Return the number of distinct times from `start` to `stop`, and the position at which the last record ends."""
    count, last, previous = 0, first, -1
    for index in range(start, stop):
        last = max(last, (keys[index] & LAST_POSITION) + int(durations[index]))
        count += keys[index] != previous
        previous = keys[index]
    return count, last


@compiled
def _average_ties(keys: Index, values: Vector, start: int, stop: int, step: int) -> float:
    """Return the mean of the value at `start` and of its neighbours with the same time."""
    index, total = start, 0.0
    while index != stop and keys[index] == keys[start]:
        total += values[index]
        index += step
    return total / abs(index - start)


@compiled
def _summarize_values(
    keys: Index, values: Vector, start: int, stop: int, first: int, span: int, window: int
) -> tuple[float, float, float, float, float, float]:
    """Return the count, minimum, maximum, mean, slope and SD of the values from `start` to `stop`.

    The slope is per `window`.
    """
    count = stop - start
    low = high = mean = sd = np.nan
    slope = 0.0
    if count:
        origin, level = max(keys[start] & LAST_POSITION, first), np.float64(values[start])
        low = high = level
        sum_t = sum_x = sum_tt = sum_tx = sum_xx = 0.0
        for index in range(start + 1, stop):
            value = np.float64(values[index])
            t, x = float(max(keys[index] & LAST_POSITION, first) - origin), value - level
            low, high = min(low, value), max(high, value)
            sum_t, sum_x = sum_t + t, sum_x + x
            sum_tt, sum_tx, sum_xx = sum_tt + t * t, sum_tx + t * x, sum_xx + x * x
        mean = level + sum_x / count
        if count > 1:
            sd = np.sqrt(max(sum_xx - sum_x**2 / count, 0.0) / (count - 1))
            variation = sum_tt - sum_t**2 / count + (SLOPE_SPREAD * span) ** 2
            slope = window * (sum_tx - sum_t * sum_x / count) / max(variation, 1.0)
    return float(count), low, high, mean, slope, sd
