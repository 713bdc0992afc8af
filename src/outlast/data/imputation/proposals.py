"""Proposals for the missing values of one variable, from its distribution given the other covariates.

A number comes from predictive mean matching. The outcome's likelihood chooses among the donors, so a pool of k donors
biases coefficients towards zero by O(1 / k); hence each row has 2 n^(2/3) of them. So wide a pool would blur the
relation to the other covariates, so a donor's value is shifted by the difference in predicted means. The shift acts on
normal scores and is mapped back to an observed value, which preserves the range, the skew and any point masses.

A category comes from linear discriminant analysis.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.grouping import sum_by_group

_TABLE_SIZE = 1024
_MAX_SCORE = 7.0
# Linear interpolation in these tables is several times faster than ndtri and ndtr, and accurate to 1e-5.
_TAIL_SCORES = np.maximum(ndtri((np.arange(_TABLE_SIZE + 2) / _TABLE_SIZE) ** 4 / 2), -_MAX_SCORE)
_QUANTILES = ndtr(_MAX_SCORE * (2 * np.arange(_TABLE_SIZE + 2) / _TABLE_SIZE - 1))


class IncompleteVariable:
    """A variable's missing rows. Rows that share a code in `groups`, such as a subject's, are one unit with one value.

    Attributes
    ----------
    rows
        The indices of the missing rows.
    unit
        The unit of each of `rows`.
    recipients
        The first row of each unit with a missing value.
    donors
        The first row of every unit, observed or imputed.
    distinct
        The distinct observed values, sorted. The code of a value is its index among them.
    observed_codes
        The codes of the observed values of `donors`, sorted.
    """

    def __init__(self, column: Vector, groups: Index) -> None:
        missing = np.isnan(column)
        self.rows = np.flatnonzero(missing)
        _, first, self.unit = np.unique(groups[self.rows], return_index=True, return_inverse=True)
        self.has_shared_values = not np.array_equal(self.unit, np.arange(len(self.rows)))
        self.recipients = self.rows[first]
        self.donors = np.sort(np.unique(groups, return_index=True)[1])
        self.distinct, counts = np.unique(column[self.donors][~missing[self.donors]], return_counts=True)
        self.observed_codes = np.repeat(np.arange(len(counts)), counts)
        self._recipient_indices = np.searchsorted(self.donors, self.recipients)
        self._donor_codes = np.searchsorted(self.distinct, column[self.donors])
        self._cumulative = np.append(0, np.cumsum(counts)) / counts.sum()
        # The mean of a standard normal variable over each distinct value's range of quantiles.
        density = np.exp(-(ndtri(self._cumulative) ** 2) / 2) / np.sqrt(2 * np.pi)
        self._scores = -np.diff(density) / np.diff(self._cumulative)
        self._score_variance = float(np.diff(self._cumulative) @ self._scores**2)

    def decode_rows(self, codes: Index) -> np.ndarray:
        """Return the values of `rows`, from `codes` whose last axis is over the recipients."""
        return self.distinct.take(codes.take(self.unit, axis=-1) if self.has_shared_values else codes)

    def sample_donors(self, candidates: Index, predicted: Vector, weight: Vector, rng: np.random.Generator) -> None:
        """Fill `candidates` by predictive mean matching. Its first row keeps the recipients' present codes."""
        codes = self._complete_codes(candidates[0])
        if len(self.donors) < len(weight):
            weight, predicted = weight[self.donors], predicted[self.donors]
        predicted = predicted - linalg.dot(weight, predicted) / weight.sum()
        weighted = weight * predicted
        # Ties attenuate the slope of the scores by their variance, as in a polyserial correlation.
        slope = linalg.dot(weighted, self._scores.take(codes)) / self._score_variance
        predicted_score = predicted * (slope / (linalg.dot(weighted, predicted) + 1e-12))

        order = _argsort_rounded(predicted + 1e-9 * rng.random(len(codes)))  # breaks ties anew in each sweep
        quantiles, shifts = rng.random(candidates[1:].shape), np.empty(candidates[1:].shape)
        cumulative, indices = np.empty(len(codes) + 1), np.empty((2, len(codes) + 1), np.intp)
        _draw_donors(
            order, weight, codes, predicted_score, self._recipient_indices, int(len(codes) ** (2 / 3)),
            self._cumulative, cumulative, indices[0], indices[1], quantiles, shifts,
        )  # fmt: skip
        _shift_quantiles(quantiles.ravel(), shifts.ravel(), self.observed_codes, candidates[1:].ravel())

    def sample_levels(self, candidates: Index, predicted: Matrix, weight: Vector, rng: np.random.Generator) -> None:
        """Fill `candidates` likewise, by linear discriminant analysis on the columns of `predicted`."""
        codes, level_count = self._complete_codes(candidates[0]), len(self.distinct)
        predicted = predicted[self.donors]
        weight = weight[self.donors] / weight[self.donors].sum()
        prior = np.bincount(codes, weight, level_count) + 1e-300
        means = sum_by_group(predicted, codes, level_count, weight) / prior[:, None]
        within = linalg.compute_gram(predicted - means[codes], weight)
        within.flat[:: len(within) + 1] += 1e-6 * within.trace() + 1e-12
        slopes = np.linalg.solve(within, means.T)
        log_odds = predicted[self._recipient_indices] @ slopes - np.sum(means.T * slopes, axis=0) / 2 + np.log(prior)
        for row in candidates[1:]:
            row[:] = np.argmax(log_odds + rng.gumbel(size=log_odds.shape), axis=1)

    def _complete_codes(self, recipient_codes: Index) -> Index:
        """Return the code of every donor."""
        codes = self._donor_codes.copy()
        codes[self._recipient_indices] = recipient_codes
        return codes


def _argsort_rounded(values: Vector) -> Index:
    """Return `values.argsort()`, in half the time: each index replaces the last bits of its value, which is sorted."""
    mask = (1 << len(values).bit_length()) - 1
    keys = (values.view(np.int64) & ~mask | np.arange(len(values))).view(np.float64)
    keys.sort()
    return keys.view(np.int64) & mask


@compiled
def _draw_donors(
    order: Index, weight: Vector, codes: Index, predicted_score: Vector, recipients: Index, radius: int,
    code_quantiles: Vector, cumulative: Vector, ranks: Index, guide: Index, quantiles: Matrix, shifts: Matrix,
) -> None:  # fmt: skip
    """Draw donors by `weight`, from within `radius` ranks of each recipient in `order`.

    Each uniform number in `quantiles` selects a donor, and its remainder becomes a quantile of that donor's value.
    `shifts` gets the difference in `predicted_score`. `cumulative`, `ranks` and `guide` are workspace: a search among
    the cumulative weights starts from the `guide` entry of an equal-width bin, so it takes constant time.
    """
    count = len(order)
    cumulative[0] = 0.0
    for rank in range(count):
        ranks[order[rank]] = rank
        cumulative[rank + 1] = cumulative[rank] + weight[order[rank]]
    bins_per_weight = count / cumulative[count]
    guide[:] = 0
    for rank in range(1, count):
        guide[min(int(cumulative[rank] * bins_per_weight) + 1, count)] = rank
    for index in range(1, count):
        guide[index] = max(guide[index], guide[index - 1])
    one = np.uintp(1)  # unsigned indices need no wraparound check
    for unit, recipient in enumerate(recipients):
        first, last = max(ranks[recipient] - radius, 0), np.uintp(min(ranks[recipient] + radius, count - 1))
        start, width = cumulative[first], cumulative[last + one] - cumulative[first]
        for proposal in range(len(quantiles)):
            target = start + quantiles[proposal, unit] * width
            position = np.uintp(guide[np.uintp(min(int(target * bins_per_weight), count - 1))])
            for _ in range(3):  # most searches end without a branch
                position += np.uintp((position < last) & (cumulative[position + one] <= target))
            while cumulative[position + one] <= target and position < last:
                position += one
            donor = np.uintp(order[position])
            share = min((target - cumulative[position]) / max(weight[donor], 1e-300), 1.0)
            code = np.uintp(codes[donor])
            quantiles[proposal, unit] = (1 - share) * code_quantiles[code] + share * code_quantiles[code + one]
            shifts[proposal, unit] = predicted_score[recipient] - predicted_score[donor]


@compiled
def _shift_quantiles(quantiles: Vector, shifts: Vector, observed_codes: Index, codes: Index) -> None:
    """Fill `codes` with the entries of `observed_codes` at the quantiles ndtr(ndtri(`quantiles`) + `shifts`)."""
    for i in range(len(codes)):
        root = np.sqrt(np.sqrt(max(2 * min(quantiles[i], 1 - quantiles[i]), 0.0)))
        score = np.copysign(_interpolate(_TAIL_SCORES, root), quantiles[i] - 0.5) + shifts[i]
        quantiles[i] = (score + _MAX_SCORE) / (2 * _MAX_SCORE)
    for i in range(len(codes)):
        position = np.uintp(_interpolate(_QUANTILES, quantiles[i]) * len(observed_codes))
        codes[i] = observed_codes[min(position, np.uintp(len(observed_codes) - 1))]


@compiled
def _interpolate(table: Vector, share: float) -> float:
    """Return the value of `table` at `share` of its range, which is clipped to 0 to 1."""
    position = min(share, 1.0) * _TABLE_SIZE if share > 0 else 0.0
    index = np.uint32(position)
    return table[index] + (position - index) * (table[index + np.uint32(1)] - table[index])
