"""Risk sets, numbered by stratum and then by time.

There is one set per distinct event time in a stratum. Row i is at risk in the sets first[i] <= k < last[i], and if it
has an event, that is in set last[i] - 1. So a sum over every set is one scatter and one cumulative sum, and rows stay
in their input order. At a tied time, events come before censorings and entries.
"""

from functools import cached_property

import numpy as np

from outlast.data.outcome import Outcome
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.exponential import log1p
from outlast.numerics.grouping import argsort_by_group, is_sorted_by_group, sum_by_group


class RiskSets:
    """The risk sets of an outcome. The sums take a vector or a matrix, and return the same.

    Attributes
    ----------
    event, weight, strata, first, last
        One element per row. A row of zero weight has no event.
    times, event_counts, event_weight
        For each set, its time, and the number and total weight of the rows with an event in it.
    starts
        Stratum s has the sets starts[s] <= k < starts[s + 1].
    is_stratum_start
        Whether each set is the first of its stratum, with one more true element at the end.
    """

    def __init__(self, y: Outcome, strata: Index | None = None, weight: Vector | None = None) -> None:
        row_count = len(y)
        self.event = y.event if weight is None else y.event & (weight > 0)
        self.weight = np.ones(row_count) if weight is None else weight
        self.strata = np.zeros(row_count, dtype=np.intp) if strata is None else strata
        endpoints = y.time if y.entry is None else np.concatenate((y.time, y.entry))
        inputs: list[np.ndarray] = [endpoints, self.event * self.weight, self.strata]
        if y.entry is None and is_sorted_by_group(endpoints, self.strata):
            order = np.arange(row_count)
        else:
            order = argsort_by_group(endpoints, strata)
            inputs = [array.take(order, mode="wrap") for array in inputs]  # so that the kernel reads sequentially
        capacity = np.count_nonzero(self.event) + 1
        self.first, self.last = np.zeros((2, row_count), np.intp)
        self.starts = np.zeros(2 if strata is None else strata.max() + 2, dtype=np.intp)
        times, event_weight = np.zeros((2, capacity))
        event_counts = np.zeros(capacity, np.intp)
        outputs = self.first, self.last, self.starts, times, event_counts, event_weight
        set_count = _assign_sets(inputs[0], inputs[1], inputs[2], order, y.tolerance, *outputs)
        self.times = times[:set_count]
        self.event_counts = event_counts[:set_count]
        self.event_weight = event_weight[:set_count]
        self.is_stratum_start = np.zeros(set_count + 1, dtype=bool)
        self.is_stratum_start[self.starts] = True

    def __len__(self) -> int:
        return len(self.times)

    @property
    def stratum_codes(self) -> Index:
        """The stratum of each set."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    @cached_property
    def stratum_weight(self) -> Vector:
        """The total weight of each stratum's rows."""
        count = len(self.starts) - 1
        return self.weight.sum(keepdims=True) if count == 1 else sum_by_group(self.weight, self.strata, count)

    @cached_property
    def weight_at_risk(self) -> Vector:
        """The total weight at risk in each set."""
        return np.maximum(self.sum_at_risk(self.weight), self.event_weight)

    @cached_property
    def _cumulative_indices(self) -> tuple[Index, Index]:
        """Each row's indices at entry and at exit into per-stratum cumulative sums that have a leading zero."""
        is_ever_at_risk = self.last > self.first
        return self.first * (is_ever_at_risk & ~self.is_stratum_start[self.first]), self.last * is_ever_at_risk

    def compute_product_limit(self) -> tuple[Vector, Vector]:
        """Return the Kaplan-Meier steps in -log(survival), which stay finite, and Greenwood's steps in its variance."""
        steps, variance = np.empty((2, len(self)))
        _fill_product_limit(self.event_weight, self.weight_at_risk, steps, variance)
        return steps, variance

    def compute_mass_per_weight(self) -> Vector:
        """Return each set's probability mass per unit of weight at risk: S(t-) / `weight_at_risk`."""
        steps = self.compute_product_limit()[0]
        return np.exp(steps - self.accumulate_steps(steps)) / self.weight_at_risk

    def sum_at_risk(self, values: Matrix) -> Matrix:
        """For each set, sum `values` over the rows at risk."""
        matrix = np.ascontiguousarray(values, dtype=float).reshape(len(values), -1)
        sums = np.zeros((len(self), matrix.shape[1]))
        add_rows_at_risk(matrix, np.ones(len(matrix)), self.first, self.last, self.is_stratum_start, sums)
        return sums if values.ndim == 2 else sums[:, 0]

    def count_at_risk(self, codes: Index, group_count: int) -> Matrix:
        """For each set and each group in `codes`, count the rows at risk."""
        size = (len(self) + 1) * group_count
        entries, exits = (np.bincount(bound * group_count + codes, None, size) for bound in (self.first, self.last))
        return np.cumsum((entries - exits).reshape(-1, group_count)[:-1], axis=0, dtype=float)

    def sum_events(self, values: Matrix) -> Matrix:
        """For each set, sum `values` over the rows with an event in it."""
        return sum_by_group(values[self.event], self.last[self.event] - 1, len(self))

    def sum_while_at_risk(self, steps: Matrix) -> Matrix:
        """For each row, sum the per-set `steps` over the sets in which it is at risk."""
        totals = np.concatenate((np.zeros((1, *steps.shape[1:])), self.accumulate_steps(steps)))
        at_entry, at_exit = self._cumulative_indices
        return totals.take(at_exit, axis=0) - totals.take(at_entry, axis=0)

    def accumulate_steps(self, steps: Matrix) -> Matrix:
        """Return the cumulative sums of the per-set `steps` within each stratum."""
        totals = np.array(steps if steps.ndim == 2 else steps[:, None], dtype=float, order="C")
        _accumulate_in_place(totals, self.is_stratum_start)
        return totals.reshape(steps.shape)


@compiled
def _assign_sets(
    endpoints: Vector, row_event_weight: Vector, strata: Index, order: Index, tolerance: float,
    first: Index, last: Index, starts: Index, times: Vector, event_counts: Index, event_weight: Vector,
) -> int:  # fmt: skip
    """Fill the arrays from `first` on, in one pass by stratum and time, and return the number of sets.

    `order` indexes the exit times followed by any entry times, and the first three arguments are already in that order.
    """
    row_count = len(first)
    set_count = start = 0
    stratum = -1
    while start < len(order):
        while stratum < strata[start]:
            stratum += 1
            starts[stratum] = set_count
        time = endpoints[start]
        stop = start
        while stop < len(order) and not endpoints[stop] > time + abs(time) * tolerance and strata[stop] == stratum:
            weight = row_event_weight[stop] * (order[stop] < row_count)
            event_counts[set_count] += weight > 0
            event_weight[set_count] += weight
            stop += 1
        times[set_count] = time
        set_count += event_counts[set_count] > 0
        for tied in range(start, stop):
            index = order[tied]
            if index >= row_count:
                first[index - row_count] = set_count
            else:
                last[index] = set_count
                if len(order) == row_count:
                    first[index] = starts[stratum]
        start = stop
    starts[stratum + 1] = set_count
    return set_count


@compiled
def add_rows_at_risk(X: Matrix, risk: Vector, first: Index, last: Index, is_stratum_start: Mask, sums: Matrix) -> None:
    """Fill the leading rows of `sums`, which must be zero, with each set's total of risk * x."""
    column_count = X.shape[1]
    for i in range(len(X)):
        start, stop = first[i], last[i]
        row_risk = risk[i]
        if stop > start:
            for j in range(column_count):
                sums[stop - 1, j] += row_risk * X[i, j]
            if not is_stratum_start[start]:
                for j in range(column_count):
                    sums[start - 1, j] -= row_risk * X[i, j]
    accumulate_backwards(sums, is_stratum_start)


@compiled
def accumulate_backwards(sums: Matrix, is_stratum_start: Mask) -> None:
    """Add to each set's row of `sums` those of the later sets in its stratum."""
    for k in range(len(is_stratum_start) - 2, 0, -1):
        if not is_stratum_start[k]:
            for j in range(sums.shape[1]):
                sums[k - 1, j] += sums[k, j]


@compiled
def _fill_product_limit(event_weight: Vector, weight_at_risk: Vector, steps: Vector, variance: Vector) -> None:
    for k in range(len(event_weight)):
        surviving = weight_at_risk[k] - event_weight[k]
        odds = event_weight[k] / surviving if surviving > 1e-12 * weight_at_risk[k] else 0.0
        steps[k] = log1p(odds) if odds else 1000.0  # exp(-1000) is exactly zero
        variance[k] = odds / weight_at_risk[k]


@compiled
def _accumulate_in_place(steps: Matrix, is_stratum_start: Mask) -> None:
    for k in range(len(steps)):
        if not is_stratum_start[k]:
            for j in range(steps.shape[1]):
                steps[k, j] += steps[k - 1, j]
