"""The baseline hazard of a maximum-likelihood fit on disk. There can be a step for every row, so copies are avoided."""

from itertools import pairwise, starmap

import numpy as np

from outlast.data.step_function import EventTimes
from outlast.inference.baseline import Baseline, assign_averaging_blocks, assign_smoothing_blocks, redistribute_steps
from outlast.inference.out_of_core.sweeps import Sweeper, SweepResult
from outlast.numerics.grouping import sum_by_group


def compute_disk_baseline(sweeper: Sweeper, sweep: SweepResult, grid: EventTimes, is_smoothed: bool) -> Baseline:
    """Return the baseline as `Baseline.average_means` would or, if `is_smoothed`, as `Baseline.anonymize` would."""
    partitions, event_counts = sweeper.partitions, sweeper.partitions.event_counts
    runs = assign_smoothing_blocks(grid.starts, event_counts).astype(np.int32) if is_smoothed else None
    blocks, shares = assign_averaging_blocks(grid, event_counts)
    blocks = blocks.astype(np.int32)
    steps, variance, weight_at_risk = (np.empty(len(event_counts)) for _ in range(3))
    means = np.zeros((len(shares), len(sweeper.columns)))
    for part in sweeper.iterate_hazards(sweep):
        sets = part.sets
        steps[sets], variance[sets], weight_at_risk[sets] = part.steps, part.variance, part.weight_at_risk
        indices, codes = np.unique(blocks[sets], return_inverse=True)
        means[indices] += sum_by_group(part.means, codes, len(indices), event_counts[sets] * shares[blocks[sets]])
    if runs is not None:
        starts = np.unique(runs.searchsorted(runs[:: partitions.chunk_rows]))  # so that no run is split
        for sets in starmap(slice, pairwise([*starts, len(event_counts)])):
            for values, power in ((steps, 1), (variance, 2)):
                null_steps = partitions.event_weight[sets] / weight_at_risk[sets] ** power
                values[sets] = redistribute_steps(values[sets], runs[sets] - runs[sets.start], null_steps)
    return Baseline(steps, variance, means, blocks, event_counts)
