"""The mean cumulative count of recurrent events, and its infinitesimal-jackknife variance.

In risk set k, let n be the weight at risk, d that of the counted events, and D that of the terminal events. With S the
Kaplan-Meier curve of the terminal event just before k, the mean count m rises by S d / n.

A unit's influence on m(t) is A(t) - m(t) B(t). B is its influence on -log(S): each row of weight w adds
w (terminal - D / n) / (n - D) in each of its sets. A adds w S (counted - d / n) / n, and each increment of B times m at
its own time. While a unit's weight at risk W is constant, A and B are offsets less W times drifts that all units share.
So the sums of products of the offsets and W, which change only at the ends of rows, give the variance at every time.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outlast.data.risk_sets.sets import RiskSets
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled


@dataclass(frozen=True)
class CountSteps:
    """The estimate in each of `sets`, whose events are the rows that are `is_counted` or `is_terminal`."""

    sets: RiskSets
    is_counted: Mask
    is_terminal: Mask

    @cached_property
    def counted_weight(self) -> Vector:
        return self.sets.sum_events(self.sets.weight * self.is_counted)

    @cached_property
    def terminal_weight(self) -> Vector:
        return self.sets.sum_events(self.sets.weight * self.is_terminal)

    @cached_property
    def terminal_jump(self) -> Vector:
        """1 / (n - D), or zero where no one survives."""
        return compute_terminal_jumps(self.sets.weight_at_risk, self.terminal_weight)

    @cached_property
    def survival_before(self) -> Vector:
        return compute_survival_before(self.sets, self.terminal_weight, self.terminal_jump)

    @cached_property
    def steps(self) -> Vector:
        """The increments of the mean count."""
        return self.survival_before * self.counted_weight / self.sets.weight_at_risk

    def compute_variance(self, units: Index) -> Vector:
        """Return the variance of the mean count after each set. `sets` must have one stratum."""
        sets, mean = self.sets, np.r_[0.0, np.cumsum(self.steps)]
        counted_jump, terminal_jump, drift = self._build_increments(mean[1:])
        total_drift = np.cumsum(drift, axis=0)
        changes = np.zeros((len(mean), 6))
        _add_product_changes(
            _order_endpoints(sets, units), units, sets.first, sets.last, sets.weight, self.is_counted,
            self.is_terminal, counted_jump, terminal_jump, total_drift, changes,
        )  # fmt: skip
        aa, ab, bb, aw, bw, ww = np.cumsum(changes, axis=0).T
        shared = total_drift[:, 0] - mean * total_drift[:, 1]
        variance = aa - mean * (2 * ab - mean * bb) - shared * (2 * (aw - mean * bw) - shared * ww)
        return np.maximum(variance[1:], 0.0)

    def compute_influence(self, set_count: int) -> Vector:
        """Return each row's weighted influence on the mean count after the first `set_count` sets."""
        sets, mean = self.sets, np.r_[0.0, np.cumsum(self.steps)]
        counted_jump, terminal_jump, drift = self._build_increments(mean[1:])
        slopes, is_included = np.array([1.0, -mean[set_count]]), np.arange(len(mean)) <= set_count
        total_drift = np.cumsum(is_included * (drift @ slopes))
        jumps = self.is_counted * counted_jump[sets.last] + self.is_terminal * (terminal_jump @ slopes)[sets.last]
        return sets.weight * (jumps * is_included[sets.last] - total_drift[sets.last] + total_drift[sets.first])

    def _build_increments(self, mean: Vector) -> tuple[Vector, Matrix, Matrix]:
        """Return a counted event's jump in A, a terminal event's in A and B, and their drifts; after a row of zeros."""
        at_risk = self.sets.weight_at_risk
        counted_jump = np.r_[0.0, self.survival_before / at_risk]
        terminal_jump = np.zeros((len(counted_jump), 2))
        terminal_jump[1:, 0], terminal_jump[1:, 1] = self.terminal_jump * mean, self.terminal_jump
        drift = terminal_jump * np.r_[0.0, self.terminal_weight / at_risk][:, None]
        drift[1:, 0] += self.steps / at_risk
        return counted_jump, terminal_jump, drift


def compute_terminal_jumps(at_risk: Matrix, terminal_weight: Matrix) -> Matrix:
    """Return the reciprocal of the weight that survives each set, or zero where none does."""
    surviving = at_risk - terminal_weight
    return np.divide(1.0, surviving, out=np.zeros_like(surviving), where=surviving > 1e-10 * at_risk)


def compute_survival_before(sets: RiskSets, terminal_weight: Matrix, terminal_jump: Matrix) -> Matrix:
    """Return the Kaplan-Meier curve of the terminal event just before each set, for one group or a column for each."""
    is_exhausted = (terminal_weight > 0) & (terminal_jump == 0)
    steps = np.log1p(terminal_weight * terminal_jump) + 1000.0 * is_exhausted  # exp(-1000) is exactly zero
    return np.exp(steps - sets.accumulate_steps(steps))


def _order_endpoints(sets: RiskSets, units: Index) -> Index:
    """Sort the rows' entries and exits by unit and then by set. Row i enters at index 2i, and exits at 2i + 1."""
    unit_steps = np.diff(units)
    if ((unit_steps > 0) | ((unit_steps == 0) & (sets.first[1:] >= sets.last[:-1]))).all():
        return np.arange(2 * len(units))
    return (units[:, None] * (len(sets) + 1) + np.column_stack((sets.first, sets.last))).argsort(axis=None)


@compiled
def _add_product_changes(
    order: Index, units: Index, first: Index, last: Index, weight: Vector, is_counted: Mask, is_terminal: Mask,
    counted_jump: Vector, terminal_jump: Matrix, total_drift: Matrix, changes: Matrix,
) -> None:  # fmt: skip
    """Add to `changes[k]` the change after k sets in each unit's products of its offsets a and b, and its W."""
    unit = -1
    a = b = w = 0.0
    for endpoint in order:
        row, is_exit = endpoint // 2, endpoint % 2
        if units[row] != unit:
            unit = units[row]
            a = b = w = 0.0
        k = last[row] if is_exit else first[row]
        dw = -weight[row] if is_exit else weight[row]
        counted, terminal = is_exit * is_counted[row] * weight[row], is_exit * is_terminal[row] * weight[row]
        da = dw * total_drift[k, 0] + counted * counted_jump[k] + terminal * terminal_jump[k, 0]
        db = dw * total_drift[k, 1] + terminal * terminal_jump[k, 1]
        changes[k, 0] += da * (2 * a + da)
        changes[k, 1] += da * b + db * (a + da)
        changes[k, 2] += db * (2 * b + db)
        changes[k, 3] += da * w + dw * (a + da)
        changes[k, 4] += db * w + dw * (b + db)
        changes[k, 5] += dw * (2 * w + dw)
        a, b, w = a + da, b + db, w + dw
