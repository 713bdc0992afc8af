"""Risk sets for the subdistribution hazard of one cause.

A row with a competing event at T remains in every later set, at time t, with the weight w(t) / w(T), where w is
proportional to the probability of being under observation. That weight is a set factor times a row factor, so the
competing rows add one cumulative sum to each total, and the cost is linear in the number of rows.
"""

from functools import cached_property

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.risk_sets.hazard_steps import build_censoring_sets, compute_censoring_survival
from outlast.data.risk_sets.sets import RiskSets, accumulate_backwards
from outlast.numerics.arrays import CompressedMatrix, Index, Mask, Matrix, Vector, compiled
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.sparse_matrix import build_indicators


class SubdistributionSets(RiskSets):
    """The inherited sums cover only the rows' own follow-up, and `sum_competing` adds the time after it.

    Parameters
    ----------
    y, event
        `event` marks the events of the cause of interest; the other events of `y` are competing events.
    periods
        The period of each row, at whose end it leaves the risk sets. A row with a competing event needs a copy for each
        later period, with `entry` equal to `time`.
    pools_strata
        Whether all strata share one estimate of w.

    Attributes
    ----------
    competing_rows
        The rows that are in some set after their competing event.
    event_rows
        For each set, one of the rows with an event in it.
    """

    def __init__(
        self, y: Outcome, event: Mask, weight: Vector | None = None, strata: Index | None = None,
        periods: Index | None = None, pools_strata: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(y.replace(event=event), strata, weight)
        self.event_rows = np.empty(len(self), np.intp)
        self.event_rows[self.last[self.event] - 1] = np.flatnonzero(self.event)
        # A segment is the sets of one period in one stratum.
        row_segments = self.strata if periods is None else self.strata * (periods.max() + 1) + periods
        set_segments = row_segments[self.event_rows]
        padded_segments = np.concatenate(([-1], set_segments, [-1]))
        rows = np.flatnonzero(y.event & ~event & (self.weight > 0))
        first_sets = np.maximum(self.last[rows], np.searchsorted(set_segments, row_segments[rows]))
        is_in_a_set = padded_segments[first_sets + 1] == row_segments[rows]
        self.competing_rows = rows[is_in_a_set]
        self._segments = (first_sets[is_in_a_set], padded_segments[1:] != padded_segments[:-1])
        self.observation: CensoringWeights | GeskusWeights
        if y.entry is None and len(self.starts) == 2:
            self.observation = CensoringWeights(y, weight)
        else:
            self.observation = GeskusWeights(y, self.weight, None if pools_strata else strata)
        weights = self.observation.compute_weights(np.concatenate((self.event_rows, self.competing_rows)))
        self._set_factors = weights[: len(self)]
        self._row_factors = 1 / weights[len(self) :]

    @cached_property
    def weight_at_risk(self) -> Vector:
        """With it, `compute_product_limit` gives the Aalen-Johansen estimate of the cumulative incidence."""
        competing_weight = self.sum_competing(self.weight[self.competing_rows])
        return np.maximum(self.sum_at_risk(self.weight), self.event_weight) + competing_weight

    def sum_competing(self, values: Matrix) -> Matrix:
        """For each set, sum `values` * w(t) / w(T) over the rows with an earlier competing event.

        `values` has an element or a row for each of `competing_rows`.
        """
        matrix = values if values.ndim == 2 else values[:, None]
        sums = _sum_earlier_rows(matrix, self._row_factors, self._set_factors, *self._segments)
        return sums if values.ndim == 2 else sums[:, 0]

    def sum_after_competing(self, steps: Matrix, squared: bool = False) -> Matrix:
        """For each of `competing_rows`, sum `steps` times w(t) / w(T), or its square, over its later sets."""
        matrix = steps if steps.ndim == 2 else steps[:, None]
        factors = (self._row_factors**2, self._set_factors**2) if squared else (self._row_factors, self._set_factors)
        sums = _sum_later_sets(matrix, *factors, *self._segments)
        return sums if steps.ndim == 2 else sums[:, 0]

    def build_competing_scatter(self, values: Vector) -> CompressedMatrix:
        """Return the sparse map from the rows to the increments of `sum_competing`, with `values` as row weights."""
        first_sets, factors = np.zeros(len(values), np.intp), np.zeros(len(values))
        first_sets[self.competing_rows], factors[self.competing_rows] = self._segments[0], self._row_factors
        return build_indicators(first_sets, len(self), factors * values).T

    def accumulate_competing(self, increments: Matrix, is_transposed: bool = False) -> Matrix:
        """Apply the linear map from those increments to `sum_competing`, or its transpose."""
        accumulate = _sum_later_sets if is_transposed else _sum_earlier_rows
        return accumulate(increments, np.ones(len(self)), self._set_factors, np.arange(len(self)), self._segments[1])

    def compute_effective_sizes(self, frequencies: Vector | None) -> tuple[Vector, Vector]:
        """Return Kish's effective sample size of each set, with and without its rows that had a competing event."""
        squares = self.weight**2 if frequencies is None else self.weight**2 / frequencies
        own_squares = self.sum_at_risk(squares)
        factors = (self._row_factors**2, self._set_factors**2)
        competing_squares = _sum_earlier_rows(squares[self.competing_rows, None], *factors, *self._segments)[:, 0]
        own_sizes = self.sum_at_risk(self.weight) ** 2 / own_squares
        return self.weight_at_risk**2 / (own_squares + competing_squares), own_sizes


class CensoringWeights:
    """w(t) = G(t-), the reverse Kaplan-Meier curve of one stratum without delayed entry, as in R's `cmprsk::crr`."""

    def __init__(self, y: Outcome, weight: Vector | None) -> None:
        self._y = y
        self._sets = build_censoring_sets(y, weight)

    def compute_weights(self, rows: Index) -> Vector:
        """Return w at the times of `rows`, which end in an event of any cause."""
        return compute_censoring_survival(self._sets, self._y.time[rows], self._y.tolerance)

    def compute_influence(self, rows: Index, slopes: Matrix) -> Matrix:
        """Return each row's influence on a statistic whose derivatives in log w, at the times of `rows`, are `slopes`.

        The statistic depends only on ratios of w, so `slopes` sum to zero.
        """
        sets = self._sets
        earlier_slopes = np.cumsum(sum_by_group(slopes, sets.last[rows], len(sets) + 1)[:-1], axis=0)
        jumps = earlier_slopes / sets.weight_at_risk[:, None]
        return _integrate_martingales(sets, jumps, jumps * (sets.event_weight / sets.weight_at_risk)[:, None])

    def apply_transposed_influence(self, rows: Index, values: Matrix) -> Matrix:
        """Multiply `values`, which has a row for each row of the study, by the transpose of `compute_influence`."""
        sets = self._sets
        jumps, drift = _integrate_transposed(sets, values)
        steps = (jumps + drift * (sets.event_weight / sets.weight_at_risk)[:, None]) / sets.weight_at_risk[:, None]
        return np.cumsum(np.vstack([np.zeros((1, values.shape[1])), steps[::-1]]), axis=0)[::-1][sets.last[rows]]


class GeskusWeights:
    """w(t) = R(t) / S(t-): the weight at risk, over the Kaplan-Meier curve of the first event of any cause.

    This equals the product of the product-limit curves of censoring and of entry, which R's `survival::finegray` uses,
    and needs no record of which rows belong to one subject. It differs from `CensoringWeights` in that an event
    precedes a censoring at the same time.

    Attributes
    ----------
    is_exhausted
        Whether S reached zero before later rows entered. Nelson and Aalen's step then replaces the infinite one.
    """

    def __init__(self, y: Outcome, weight: Vector, strata: Index | None) -> None:
        sets = self._sets = RiskSets(y, strata, weight if y.entry is None else weight * (y.entry < y.time))
        steps, self._drift = sets.compute_product_limit()
        is_infinite = self._drift == 0
        self.is_exhausted = bool((is_infinite & ~sets.is_stratum_start[1:]).any())
        steps[is_infinite] = 1.0
        self._weights = sets.weight_at_risk * np.exp(sets.accumulate_steps(steps) - steps)

    def compute_weights(self, rows: Index) -> Vector:
        """See `CensoringWeights`."""
        return self._weights[self._sets.last[rows] - 1]

    def find_filling_time(self, row: int, share: float) -> float:
        """Return the first event time, from that of `row` on, at which R is `share` of its stratum's later peak."""
        sets = self._sets
        start = sets.last[row] - 1
        stop = start + 1 + sets.is_stratum_start[start + 1 :].argmax()
        at_risk = sets.weight_at_risk[start:stop]
        return float(sets.times[start + np.argmax(at_risk >= share * at_risk.max())])

    def compute_influence(self, rows: Index, slopes: Matrix) -> Matrix:
        """See `CensoringWeights`."""
        sets = self._sets
        set_slopes = sum_by_group(slopes, sets.last[rows] - 1, len(sets))
        drift = -sets.accumulate_steps(set_slopes) * self._drift[:, None]
        jumps = drift * (sets.weight_at_risk / sets.event_weight)[:, None]
        return _integrate_martingales(sets, jumps, drift - set_slopes / sets.weight_at_risk[:, None])

    def apply_transposed_influence(self, rows: Index, values: Matrix) -> Matrix:
        """See `CensoringWeights`."""
        sets = self._sets
        jumps, drift = _integrate_transposed(sets, values)
        totals = -(drift + jumps * (sets.weight_at_risk / sets.event_weight)[:, None]) * self._drift[:, None]
        accumulate_backwards(totals, sets.is_stratum_start)
        return (totals - drift / sets.weight_at_risk[:, None])[sets.last[rows] - 1]


def _integrate_transposed(sets: RiskSets, values: Matrix) -> tuple[Matrix, Matrix]:
    """Return the gradients of sum(values * _integrate_martingales(sets, jumps, drift)) in `jumps` and in `drift`."""
    weighted = values * sets.weight[:, None]
    if not len(sets):
        return weighted[:0], weighted[:0]
    return sets.sum_events(weighted), -sets.sum_at_risk(weighted)


def _integrate_martingales(sets: RiskSets, jumps: Matrix, drift: Matrix) -> Matrix:
    """Return each row's weight times the jump at its event, less the `drift` of the sets in which it is at risk."""
    totals = -sets.sum_while_at_risk(drift)
    totals[sets.event] += jumps[sets.last[sets.event] - 1]
    return totals * sets.weight[:, None]


@compiled
def _sum_earlier_rows(
    values: Matrix, row_factors: Vector, set_factors: Vector, first_sets: Index, is_segment_start: Mask
) -> Matrix:
    sums = np.zeros((len(set_factors), values.shape[1]))
    for i in range(len(values)):
        for j in range(values.shape[1]):
            sums[first_sets[i], j] += row_factors[i] * values[i, j]
    totals = np.zeros(values.shape[1])
    for k in range(len(sums)):
        for j in range(len(totals)):
            totals[j] = sums[k, j] + (0.0 if is_segment_start[k] else totals[j])
            sums[k, j] = totals[j] * set_factors[k]
    return sums


@compiled
def _sum_later_sets(
    steps: Matrix, row_factors: Vector, set_factors: Vector, first_sets: Index, is_segment_start: Mask
) -> Matrix:
    totals = np.zeros((len(steps) + 1, steps.shape[1]))
    for k in range(len(steps) - 1, -1, -1):
        for j in range(steps.shape[1]):
            totals[k, j] = set_factors[k] * steps[k, j] + (0.0 if is_segment_start[k + 1] else totals[k + 1, j])
    sums = np.empty((len(first_sets), steps.shape[1]))
    for i in range(len(sums)):
        for j in range(steps.shape[1]):
            sums[i, j] = row_factors[i] * totals[first_sets[i], j]
    return sums
