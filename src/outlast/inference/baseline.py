"""Breslow's baseline hazard (Efron's under ties), and its aggregation over blocks of events for privacy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.data.step_function import EventTimes
from outlast.families import CoxFamily, CoxPoint
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

EVENTS_PER_BLOCK = 10
MAX_AVERAGING_BLOCKS = 200  # in each stratum
MIN_AVERAGED_EVENTS = 5  # in a stratum that has means of its own


@dataclass(frozen=True)
class Baseline:
    """Steps of the cumulative hazard at the covariates' means, with the terms of a curve's confidence interval.

    Step k has a variance of its own, and its logarithm moves with the coefficients by -means[block_indices[k]].
    """

    steps: Vector
    variance: Vector
    means: Matrix
    block_indices: Index
    event_counts: Index

    @classmethod
    def from_steps(cls, steps: Vector) -> Baseline:
        """Return a baseline without uncertainty."""
        return cls(steps, np.zeros(0), np.zeros((0, 0)), np.zeros(0, np.intp), np.zeros(0, np.intp))

    @classmethod
    def from_point(cls, family: CoxFamily, X: Matrix, point: CoxPoint) -> Baseline:
        variance, means = family.compute_hazard_sensitivity(X, point)
        return cls(point.hazard, variance, means, np.arange(len(point.hazard)), family.sets.event_counts)

    def select_steps(self, indices: Index) -> Baseline:
        """Return the steps at `indices`. Fields that are empty, as in a baseline without uncertainty, stay empty."""
        variance, blocks, event_counts = (
            field[indices] if len(field) else field for field in (self.variance, self.block_indices, self.event_counts)
        )
        used_blocks, blocks = np.unique(blocks, return_inverse=True)
        means = self.means[used_blocks] if len(self.means) else self.means
        return Baseline(self.steps[indices], variance, means, blocks, event_counts)

    def average_means(self, grid: EventTimes) -> Baseline:
        """Average the means over blocks of events.

        The means of neighbouring risk sets differ by one patient, so together they reveal every row.
        """
        if len(self.means) < len(self.steps):
            return self
        blocks, shares = assign_averaging_blocks(grid, self.event_counts)
        means = sum_by_group(self.means, blocks, len(shares), self.event_counts * shares[blocks])
        return replace(self, means=means, block_indices=blocks)

    def anonymize(self, grid: EventTimes, sets: RiskSets) -> Baseline:
        """Return a baseline from which no single patient's risk or covariates can be recovered."""
        steps = smooth_steps(self.steps, sets)
        if not len(self.variance):
            return replace(self, steps=steps)
        return replace(self.average_means(grid), steps=steps, variance=smooth_steps(self.variance, sets, power=2))


def assign_averaging_blocks(grid: EventTimes, event_counts: Index) -> tuple[Index, Vector]:
    """Return each step's block, and the weight of one event in each block's mean.

    With equal weights for the steps, one patient could dominate a mean.
    """
    blocks, stratum_totals = _assign_blocks(grid.starts, event_counts, MAX_AVERAGING_BLOCKS)
    # Strata too small to average over share a block, and get the overall mean, which is zero.
    is_small = np.repeat(stratum_totals < MIN_AVERAGED_EVENTS, np.diff(grid.starts))
    if not is_small.any():
        return blocks, 1 / np.bincount(blocks, event_counts)
    blocks = np.unique(np.where(is_small, -1, blocks), return_inverse=True)[1]
    return blocks, np.append(0.0, 1 / np.bincount(blocks, event_counts)[1:])


def smooth_steps(steps: Vector, sets: RiskSets, power: int = 1) -> Vector:
    """Return `steps` with the same total in each block of events, distributed as if all risks were equal.

    Neighbouring steps of Breslow's estimator differ by one patient's risk, which can reveal their covariates.
    """
    return redistribute_steps(
        steps, assign_smoothing_blocks(sets.starts, sets.event_counts), sets.event_weight / sets.weight_at_risk**power
    )


def assign_smoothing_blocks(stratum_starts: Index, event_counts: Index) -> Index:
    """Return each step's block for smoothing. The number of blocks is not limited."""
    return _assign_blocks(stratum_starts, event_counts, np.iinfo(np.intp).max)[0]


def redistribute_steps(steps: Vector, blocks: Index, null_steps: Vector) -> Vector:
    """Return `null_steps`, scaled to the total of `steps` in each of `blocks`."""
    return null_steps * (np.bincount(blocks, steps) / np.maximum(np.bincount(blocks, null_steps), 1e-300))[blocks]


def _assign_blocks(stratum_starts: Index, event_counts: Index, max_blocks: int) -> tuple[Index, Index]:
    """Return each step's block and each stratum's number of events.

    A block is a run of steps with about `EVENTS_PER_BLOCK` events, or more if a stratum would exceed `max_blocks`.
    """
    lengths = stratum_starts[1:] - stratum_starts[:-1]
    indices = np.zeros(len(event_counts) + 1, event_counts.dtype)
    event_counts.cumsum(out=indices[1:])
    offsets = indices[stratum_starts]
    totals = (offsets[1:] - offsets[:-1]).astype(np.intp)
    sizes = np.maximum(EVENTS_PER_BLOCK, totals // max_blocks)
    indices = indices[:-1]  # becomes the block within the stratum, in place, as there can be tens of millions
    indices -= offsets[:-1].repeat(lengths)
    indices //= sizes.repeat(lengths)
    np.minimum(indices, np.maximum(totals // sizes - 1, 0).repeat(lengths), out=indices)
    is_start = np.zeros(len(event_counts) + 1, dtype=bool)
    is_start[1:-1] = indices[1:] != indices[:-1]
    is_start[stratum_starts] = stratum_starts > 0
    del indices
    return is_start[:-1].cumsum(), totals


def average_baselines(parts: Sequence[Baseline]) -> Baseline:
    """Average over imputed data sets. The variance between them is mostly the coefficients', so it is not added."""
    fields = ("steps", "variance", "means")
    return replace(parts[0], **{name: np.mean([getattr(part, name) for part in parts], axis=0) for name in fields})
