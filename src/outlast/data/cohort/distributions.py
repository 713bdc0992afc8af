"""Coarse summaries of the values of numeric codes, and tests of whether other patients' values agree with them.

Every patient contributes one row, their last, so the values of a code are independent.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from scipy import stats

from outlast.data.cohort.vocabulary import Vocabulary
from outlast.data.encoding.sparse_records import SparseRecords
from outlast.numerics.arrays import Index, Vector

MIN_PATIENTS = 50  # five patients then lie beyond each outer quantile
MAX_SAMPLED_PATIENTS = 20_000
MIN_EXCESS = 0.2  # the fraction of values that must cross a quantile; a normal mean moves half an SD for that
FALSE_ALARM_RATE = 0.001  # over all codes together
_PROBABILITIES = np.array([0.1, 0.5, 0.9])


class ValueSummary(NamedTuple):
    """The rounded 10th, 50th and 90th percentiles of a code's values, and their count rounded down to one digit."""

    low: float
    median: float
    high: float
    patient_count: int

    @property
    def quantiles(self) -> Vector:
        return np.array([self.low, self.median, self.high])


def get_covariate_names(vocabulary: Vocabulary) -> dict[str, str]:
    """Return the name of each code's covariate: its last value if it is numeric, and otherwise its presence."""
    indices = np.unique(vocabulary.base_indices)[::-1]  # numbers come first, and so win
    return {code: vocabulary.names[index] for index in indices if (code := vocabulary.sources[index]) is not None}


def read_last_values(X: SparseRecords, groups: Index, vocabulary: Vocabulary) -> dict[str, Vector]:
    """Return each numeric code's observed values in the patients' last rows. `groups` numbers the sorted patients."""
    last_rows = np.flatnonzero(np.diff(groups, append=-1))
    if len(last_rows) > MAX_SAMPLED_PATIENTS:
        last_rows = np.sort(np.random.default_rng(0).choice(last_rows, MAX_SAMPLED_PATIENTS, replace=False))
    names = get_covariate_names(vocabulary)
    matrix = X[last_rows].to_frame([names[code] for code in vocabulary.numbers]).to_numpy(float)
    return {code: column[np.isfinite(column)] for code, column in zip(vocabulary.numbers, matrix.T, strict=True)}


def summarize_values(values_by_code: Mapping[str, Vector]) -> dict[str, ValueSummary]:
    """Summarise each code that has values from at least `MIN_PATIENTS` patients."""
    summaries = {}
    for code, values in values_by_code.items():
        if len(values) >= MIN_PATIENTS:
            low, median, high = round_quantiles(values)
            unit = 10 ** (len(str(len(values))) - 1)
            summaries[code] = ValueSummary(low, median, high, len(values) // unit * unit)
    return summaries


def round_quantiles(values: Vector) -> list[float]:
    """Return the three quantiles, each rounded to a power of ten that is at most a quarter of its gap."""
    quantiles = np.quantile(values, _PROBABILITIES, method="inverted_cdf")
    decimals = -np.floor(np.log10(_compute_gaps(quantiles) / 4))
    return [round(float(quantile), int(count)) for quantile, count in zip(quantiles, decimals, strict=True)]


def has_shifted(summary: ValueSummary, values: Vector, code_count: int) -> bool:
    """Return whether `values` are not from the distribution in `summary`, when `code_count` codes are tested."""
    if not len(values):
        return False
    lower, upper = _compute_fences(summary)
    if np.mean((values != 0) & ((values < lower) | (values > upper))) > 0.5:
        return True
    # The number of new values beyond a quantile of the training sample is beta-binomial, for any distribution.
    tolerance = _compute_gaps(summary.quantiles) / 6  # bounds the rounding error
    counts = np.r_[
        (values[:, None] < summary.quantiles - tolerance).sum(axis=0),
        (values[:, None] > summary.quantiles + tolerance).sum(axis=0),
    ]
    expected = np.r_[_PROBABILITIES, 1 - _PROBABILITIES]
    is_large = counts / len(values) - expected >= MIN_EXCESS
    if not is_large.any():
        return False
    ranks = expected * summary.patient_count + 1
    p_values = stats.betabinom.sf(counts - 1, len(values), ranks, summary.patient_count + 1 - ranks)
    return bool((p_values[is_large] < FALSE_ALARM_RATE / (len(counts) * code_count)).any())


def tabulate_shifts(summaries: Mapping[str, ValueSummary], values_by_code: Mapping[str, Vector]) -> pd.DataFrame:
    """Return the codes of `values_by_code` whose values have shifted, with their quantiles in training and now."""
    tested = {code: values for code, values in values_by_code.items() if code in summaries and len(values)}
    rows = {
        code: [len(values), *summaries[code].quantiles, *round_quantiles(values)]
        for code, values in tested.items()
        if has_shifted(summaries[code], values, len(tested))
    }
    columns = ["patients", "training_p10", "training_median", "training_p90", "p10", "median", "p90"]
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="code", dtype=str), columns, dtype=float)
    return table.astype({"patients": int})


def _compute_gaps(quantiles: Vector) -> Vector:
    """Return each quantile's distance to the nearest different one or, if all are equal, 4% of their size."""
    distances = np.abs(quantiles[:, None] - quantiles)
    gaps = np.where(distances > 0, distances, np.inf).min(axis=1)
    return gaps if np.isfinite(gaps).all() else np.maximum(0.04 * np.abs(quantiles), 1e-9)


def _compute_fences(summary: ValueSummary) -> tuple[float, float]:
    """Return the limits beyond which even one patient's value suggests another unit.

    For a log-normal variable they are over six SDs from the median, and a further factor of two. A variable that is
    often zero, or nearly constant, has tails that its quantiles do not predict, and so no limits.
    """
    low, _, high, _ = summary
    if low == high or low == 0:
        return -np.inf, np.inf
    if low < 0:
        return low - 10 * (high - low), high + 10 * (high - low)
    factor = 2 * (high / low) ** 2
    return low / factor, high * factor
