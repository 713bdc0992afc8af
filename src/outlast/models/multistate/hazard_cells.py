"""The baseline hazards of all transitions, on one grid of times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outlast.data.ordering import compute_ranks
from outlast.data.step_function import EventTimes
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_TIME_CELLS = 30_000  # beyond it, small neighbouring steps are merged
MAX_MERGED_HAZARD = 1e-3  # of the steps in one cell. The error of merging them is of the order of its square


class HazardCells(NamedTuple):
    """At `times[j]`, the baseline hazard of transition k steps by `increments[j, k]`."""

    times: Vector
    increments: Matrix
    tolerance: float

    def count_steps(self, times: Vector | float) -> Index:
        """Return the number of steps up to and including each of `times`."""
        return np.searchsorted(self.times, np.multiply(times, 1 + self.tolerance), side="right")


def tabulate_hazards(
    grids: Sequence[EventTimes], steps: Sequence[Vector], stratum: int, start: float, ends: Vector
) -> HazardCells:
    """Return the steps of one stratum after `start` and up to the last of `ends`.

    If there are very many, small neighbouring steps are merged, except across one of `ends`.
    """
    spans, tolerance = [grid.stratum_slices[stratum] for grid in grids], grids[0].tolerance
    times = np.concatenate([grid.times[span] for grid, span in zip(grids, spans, strict=True)])
    sizes = np.concatenate([values[span] for values, span in zip(steps, spans, strict=True)])
    transitions = np.repeat(np.arange(len(grids)), [span.stop - span.start for span in spans])
    is_inside = (times > start * (1 + tolerance)) & (times <= ends.max(initial=start) * (1 + tolerance))
    times, sizes, transitions = times[is_inside], sizes[is_inside], transitions[is_inside]
    if not len(times):
        return HazardCells(times, np.zeros((0, len(grids))), tolerance)
    cells = compute_ranks(times, None if tolerance else 0.0)
    cell_times = np.empty(cells.max() + 1)
    cell_times[cells] = times
    if len(cell_times) > MAX_TIME_CELLS:
        del times
        merged, cell_times = _merge_cells(cell_times, np.bincount(cells, sizes), np.sort(ends) * (1 + tolerance))
        cells = merged[cells]
    increments = np.bincount(cells * len(grids) + transitions, sizes, len(cell_times) * len(grids))
    return HazardCells(cell_times, increments.reshape(-1, len(grids)), tolerance)


def _merge_cells(times: Vector, totals: Vector, boundaries: Vector) -> tuple[Index, Vector]:
    """Return the merged cell of each step of size `totals`, and each merged cell's mean time."""
    totals += 1e-300
    merged = assign_cells(np.maximum(totals / MAX_MERGED_HAZARD, MAX_TIME_CELLS / len(totals)))
    merged += np.searchsorted(boundaries, times)
    merged = np.append(0, np.diff(merged) > 0).cumsum()
    mean_times = np.bincount(merged, totals * times) / np.bincount(merged, totals)
    return merged, np.where(np.bincount(merged) == 1, np.bincount(merged, times), mean_times)


def assign_cells(sizes: Vector) -> Index:
    """Return consecutive codes for runs of `sizes` that total about 1. A size of 1 or more is a run by itself."""
    levels = np.floor(np.minimum(sizes, 1.0).cumsum())
    is_large = sizes >= 1
    return np.append(0, (np.diff(levels) > 0) | is_large[1:] | is_large[:-1]).cumsum()
