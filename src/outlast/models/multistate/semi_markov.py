"""State probabilities when the clock restarts at each transition, from the Markov renewal equations.

Let F_k(d) be the probability that a stay ends by the duration d through transition k, and E_s the measure of the times
at which state s is entered. The expected number of transitions k by time t is

    C_k(t) = (that of the first stay) + sum over u of E_source(k)(u) F_k(t - u),

and a state's probability is its initial one plus its transitions in, less those out. The entries that end the first
stay have their exact times. Later entries are convolutions, which are computed on a lattice: exactly if all times are
multiples of one unit, such as a day, and otherwise by dividing each time's mass between its two nearest points.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outlast.models.multistate.hazard_cells import HazardCells
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.parallel import map_row_blocks

LATTICE_SIZE = 2000
MAX_EXACT_LATTICE_SIZE = 4000
BATCH_CELLS = 200_000  # of rows by transitions by steps


@dataclass(frozen=True)
class RenewalEquations:
    """The equations for one stratum.

    Attributes:
        first: The hazards of the first stay, whose times are counted from the start of the prediction.
        later: The hazards of later stays, by duration.
        horizons: The times of the results, also counted from the start of the prediction.
        returns_areas: Whether the results are mean times in the states, and not probabilities.
    """

    first: HazardCells
    later: HazardCells
    sources: Index
    targets: Index
    state_count: int
    horizons: Vector
    returns_areas: bool

    def solve(self, risks: Matrix, initial: Matrix) -> Matrix:
        """Return rows by horizons by states. `risks` is rows by transitions, and `initial` rows by states."""
        result = np.empty((len(risks), len(self.horizons), self.state_count))
        cell_count = len(self.sources) * (len(self.first.times) + len(self.later.times) + len(self._lattice) + 1)
        batch_size = max(BATCH_CELLS // cell_count, 16)

        def fill_block(rows: slice) -> None:
            for start in range(rows.start, rows.stop, batch_size):
                batch = slice(start, min(start + batch_size, rows.stop))
                result[batch] = self._solve_batch(risks[batch].T, initial[batch].T).transpose(2, 0, 1)

        map_row_blocks(fill_block, len(risks), cell_count * max(len(self.horizons), 10))
        return result

    def _solve_batch(self, risks: Matrix, initial: Matrix) -> Matrix:
        """Return horizons by states by rows. Every array here has the rows as its last axis."""
        first_exits = self._compute_exits(self.first, risks) * initial[self.sources, None]
        exits = self._compute_exits(self.later, risks)
        first_entries = np.tensordot(np.equal.outer(np.arange(self.state_count), self.targets), first_exits, 1)
        entries = [(self.first.times, first_entries)]
        if len(self._lattice):
            entries.append((self._lattice, self._compute_later_entries(first_entries, exits)))
        counts = np.zeros((len(self.horizons), *risks.shape))
        for k, source in enumerate(self.sources):
            counts[:, k] = self._sum_masses(self.first, self._accumulate(self.first, first_exits[k]), self.horizons)
            if source not in self.targets:
                continue
            totals = self._accumulate(self.later, exits[k])
            for j, horizon in enumerate(self.horizons):
                for times, masses in entries:
                    count = np.searchsorted(times, horizon)
                    slack = horizon * self.later.tolerance  # the rounding error of the difference
                    ended = self._sum_masses(self.later, totals, horizon - times[:count] + slack)
                    counts[j, k] += np.einsum("ui,ui->i", masses[source, :count], ended)
        scales = self.horizons[:, None, None] if self.returns_areas else np.ones((len(self.horizons), 1, 1))
        states = np.arange(self.state_count)[:, None]
        result = np.maximum(scales * initial + (1.0 * (states == self.targets) - (states == self.sources)) @ counts, 0)
        return result * (scales / np.maximum(result.sum(axis=1, keepdims=True), 1e-300))

    def _compute_exits(self, cells: HazardCells, risks: Matrix) -> Matrix:
        """Return transitions by steps by rows: the probability that a stay ends at that step, by that transition."""
        exits = cells.increments.T[:, :, None] * risks[:, None]
        for source in np.unique(self.sources):
            is_exit = self.sources == source
            hazard = exits[is_exit].sum(axis=0) + 1e-300
            before = np.concatenate([np.zeros((1, hazard.shape[1])), hazard[:-1].cumsum(axis=0)])[: len(hazard)]
            exits[is_exit] *= np.exp(-before) * -np.expm1(-hazard) / hazard
        return exits

    def _accumulate(self, cells: HazardCells, masses: Matrix) -> list[Matrix]:
        """Return the cumulative sums of `masses` and, for areas, of their products with time. Each starts at zero."""
        terms = [masses, masses * cells.times[:, None]] if self.returns_areas else [masses]
        return [np.concatenate([np.zeros((1, term.shape[1])), term.cumsum(axis=0)]) for term in terms]

    def _sum_masses(self, cells: HazardCells, totals: list[Matrix], times: Vector) -> Matrix:
        """Return the mass up to each of `times` or, for areas, its integral over time."""
        counts = cells.count_steps(times)
        return totals[0][counts] * times[:, None] - totals[1][counts] if self.returns_areas else totals[0][counts]

    @cached_property
    def _lattice(self) -> Vector:
        """The times of later entries. It is empty unless a second transition can lead to a state that can be left."""
        is_intermediate = np.isin(self.sources, self.targets) & np.isin(self.targets, self.sources)
        end = self.horizons.max(initial=0.0)
        if not (is_intermediate.any() and len(self.first.times) and len(self.later.times)):
            return np.zeros(0)
        times = np.unique(np.r_[0.0, self.first.times, self.later.times])
        spacings = np.diff(times)
        min_spacing = spacings[spacings > 1e-7 * end].min(initial=end)
        for divisor in range(1, int(MAX_EXACT_LATTICE_SIZE * min_spacing / end) + 1):
            unit = times[-1] / max(round(times[-1] * divisor / min_spacing), 1)
            if np.abs(times / unit - np.rint(times / unit)).max() < 1e-6:
                return unit * np.arange(int(end / unit) + 2)
        return end / LATTICE_SIZE * np.arange(LATTICE_SIZE + 2)

    def _bin_masses(self, times: Vector, masses: Matrix) -> Matrix:
        """Move `masses`, as series by `times` by rows, to the lattice, keeping their mean time."""
        size, positions = len(self._lattice), times / self._lattice[1]
        lower = np.minimum(positions.astype(np.intp), size - 2)
        shares = np.clip(positions - lower, 0.0, 1.0)
        binned = [sum_by_group(m, lower, size, 1 - shares) + sum_by_group(m, lower + 1, size, shares) for m in masses]
        return np.array(binned)

    def _compute_later_entries(self, first_entries: Matrix, exits: Matrix) -> Matrix:
        """Return the entries after the second and later stays, as states by lattice points by rows."""
        used = np.flatnonzero(np.isin(self.sources, self.targets) & np.isin(self.targets, self.sources))
        sources, targets = self.sources[used], self.targets[used]
        first, kernels = (
            np.ascontiguousarray(self._bin_masses(cells.times, masses).transpose(2, 0, 1))
            for cells, masses in ((self.first, first_entries), (self.later, exits[used]))
        )
        # A stay that is shorter than the lattice's spacing can end at the point where it began.
        immediate = np.zeros((len(first), self.state_count, self.state_count))
        immediate[:, targets, sources] = kernels[:, :, 0]
        entries = first.copy()
        _convolve_entries(entries, kernels, np.linalg.inv(np.eye(self.state_count) - immediate), sources, targets)
        return (entries - first).transpose(1, 2, 0)


@compiled
def _convolve_entries(entries: Matrix, kernels: Matrix, closures: Matrix, sources: Index, targets: Index) -> None:
    """Add to each row's `entries`, as states by lattice points, all the entries that follow from them."""
    state_count, size = entries.shape[1], entries.shape[2]
    arrivals = np.empty(state_count)
    for i in range(len(entries)):
        for point in range(size):
            for state in range(state_count):
                arrivals[state] = 0.0
                for other in range(state_count):
                    arrivals[state] += closures[i, state, other] * entries[i, other, point]
            for state in range(state_count):
                entries[i, state, point] = arrivals[state]
            for k in range(len(sources)):
                mass, future, kernel = arrivals[sources[k]], entries[i, targets[k], point + 1 :], kernels[i, k, 1:]
                if mass != 0:
                    for lag in range(len(future)):
                        future[lag] += mass * kernel[lag]
