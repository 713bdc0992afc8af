"""Chooses, from training subjects, the recent window, the codes that have summaries, and the plausible values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from outlast.data.cohort.history import RowHistories
from outlast.data.cohort.summaries import LAST_POSITION
from outlast.data.cohort.vocabulary import HistoryVocabulary, Vocabulary
from outlast.io.parsing.dates import SECONDS_PER_UNIT
from outlast.numerics.arrays import Mask, Vector

MAX_SAMPLED_SUBJECTS = 20_000
MAX_TIMED_CODES = 2000
MAX_DENSE_CODES = 48
MIN_DENSE_PREVALENCE = 0.01
WINDOW_FRACTION = 0.25  # of the median row's history
WINDOWS = frozendict({
    f"{count} {unit}s" if count > 1 else unit: count * SECONDS_PER_UNIT[unit]
    for count, unit in (
        (1, "hour"), (3, "hour"), (6, "hour"), (12, "hour"), (24, "hour"), (3, "day"), (7, "day"), (30, "day"),
        (90, "day"), (180, "day"), (1, "year"),
    )
})  # fmt: skip
MIN_LIMIT_SUBJECTS = 20  # with fewer, a number has no limits
MIN_LIMIT_SPREADS = 4  # from the median, in units of its distance to the 5th or 95th percentile
MAX_BAND_FRACTION = 5e-4  # of the values, in a band that counts as empty
MAX_SCORE_LEVELS = 20  # a number with so few values is a score, for which zero is plausible
LIMIT_LOG_RANGES = 3  # beyond those percentiles, in units of the logarithm of their ratio


def add_history(vocabulary: Vocabulary, sample: RowHistories, parents: pd.DataFrame, min_count: int) -> Vocabulary:
    """Return `vocabulary` with its `history`. `sample` has training rows, read without limits."""
    history, number_count = sample.history, len(vocabulary.numbers)
    sources = history.keys >> 32
    subject_count = len(history.first_positions)
    is_first = np.diff(sources, prepend=-1) != 0  # of a subject's records of a code
    is_first[history.offsets[:-1][np.diff(history.offsets) > 0]] = True
    first_keys, last_keys = history.keys[is_first], history.keys[np.roll(is_first, -1)]
    subject_counts, repeated_counts, dated_counts = (
        np.bincount(sources[is_first], weights, number_count + len(vocabulary.codes))
        for weights in (None, last_keys > first_keys, last_keys & LAST_POSITION > 0)
    )
    min_count = max(min_count, 1)
    timed = np.flatnonzero(dated_counts[number_count:] >= min_count)[:MAX_TIMED_CODES]
    dense = timed[dated_counts[number_count + timed] >= MIN_DENSE_PREVALENCE * subject_count][:MAX_DENSE_CODES]
    is_value = sources < number_count
    values_by_number = pd.Series(history.values[is_value]).groupby(sources[is_value])
    limits = {
        vocabulary.numbers[index]: find_plausible_range(values.to_numpy(float))
        for index, values in values_by_number
        if subject_counts[index] >= MIN_LIMIT_SUBJECTS
    }
    window = _choose_window(sample.positions - history.first_positions[sample.subjects])
    parents = parents[parents["parent"].isin(vocabulary.codes)]
    known_parents = parents[parents["code"].isin(vocabulary.codes)]
    return replace(
        vocabulary,
        history=HistoryVocabulary(
            window=window,
            window_seconds=WINDOWS[window],
            series=_select_codes(vocabulary.numbers, np.flatnonzero(repeated_counts[:number_count] >= min_count)),
            binary_numbers=_select_codes(vocabulary.numbers, values_by_number.nunique().loc[lambda n: n <= 2].index),
            dense_codes=_select_codes(vocabulary.codes, dense),
            timed_codes=_select_codes(vocabulary.codes, timed),
            limits={code: pair for code, pair in limits.items() if np.isfinite(pair).any()},
            parents=_group_parents(known_parents),
            groups=tuple(sorted(set(parents["parent"][parents["parent"] != parents["code"]]))),
        ),
    )


def find_plausible_range(values: Vector) -> tuple[float, float]:
    """Return limits that exclude only values far from the bulk, and separated from it by an empty band.

    A real tail, however long, is continuous, whereas a misplaced decimal point or a placeholder is isolated. The limits
    are rounded multiples of the spread, so they reveal no subject's extreme value.
    """
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95])
    if low == high:
        return -np.inf, np.inf
    spread = max(high - median, median - low)
    lower, upper = (median + sign * spread * _find_empty_band(sign * (values - median) / spread) for sign in (-1, 1))
    if low > 0:  # a small sample of a skewed quantity does not show its tail
        factor = (high / low) ** LIMIT_LOG_RANGES
        lower, upper = min(lower, low / factor), max(upper, high * factor)
        floor = low / 4
        if len(np.unique(values)) <= MAX_SCORE_LEVELS:
            lower = min(lower, 0.0)
        elif median > 2 * spread and _is_nearly_empty((values > 0) & (values < floor)):  # such as a pressure of zero
            lower = max(lower, floor)
    elif values.min() >= 0:  # often zero, and of no known scale otherwise
        upper = np.inf
    digits = 1 - int(np.floor(np.log10(spread)))
    return round(float(lower), digits), round(float(upper), digits)


def _find_empty_band(distances: Vector) -> float:
    """Return the first doubling of `MIN_LIMIT_SPREADS` that has almost none of `distances` in its upper half."""
    limit = float(MIN_LIMIT_SPREADS)
    while not _is_nearly_empty((distances > limit / 2) & (distances <= limit)):
        limit *= 2
    return limit


def _is_nearly_empty(is_in_band: Mask) -> bool:
    return bool(is_in_band.mean() <= MAX_BAND_FRACTION)


def _choose_window(history_lengths: Vector) -> str:
    lengths = history_lengths[history_lengths > 0]
    target = WINDOW_FRACTION * np.median(lengths) if len(lengths) else max(WINDOWS.values())
    return min(WINDOWS, key=lambda name: abs(np.log(WINDOWS[name] / target)))


def _select_codes(codes: Sequence[str], indices: Vector) -> tuple[str, ...]:
    return tuple(codes[index] for index in indices)


def _group_parents(pairs: pd.DataFrame) -> dict[str, tuple[str, ...]]:
    parents: dict[str, tuple[str, ...]] = {}
    for code, parent in zip(pairs["code"].tolist(), pairs["parent"].tolist(), strict=True):
        parents[code] = (*parents.get(code, ()), parent)
    return parents
