"""Weighted samples, and the reweighting that stops a cluster of similar sequences from counting many times."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from outlast import progress
from outlast.graphical.parameters import Codes
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.parallel import map_in_parallel

BLOCK_SIZE = 2048  # sequences


@dataclass(frozen=True)
class WeightedSamples:
    codes: Codes
    weight: Vector
    letter_count: int

    @property
    def site_count(self) -> int:
        return self.codes.shape[1]

    @cached_property
    def total_weight(self) -> float:
        return float(self.weight.sum())

    @cached_property
    def frequencies(self) -> Matrix:
        """Sites by letters."""
        counts = [np.bincount(column, self.weight, self.letter_count) for column in self.codes.T]
        return np.array(counts) / self.total_weight

    @property
    def independent_fields(self) -> Matrix:
        """The fields of a model without couplings, with a pseudocount of one half for each letter."""
        log_frequencies = np.log(self.frequencies + 0.5 / self.total_weight)
        return log_frequencies - log_frequencies.mean(axis=1, keepdims=True)

    @property
    def varying_sites(self) -> Index:
        return np.flatnonzero(np.count_nonzero(self.frequencies, axis=1) > 1)


def merge_duplicates(codes: Codes, letter_count: int) -> WeightedSamples:
    """Return the distinct samples, weighted by their counts."""
    rows = np.ascontiguousarray(codes).view(np.dtype((np.void, codes.shape[1]))).ravel()
    _, indices, counts = np.unique(rows, return_index=True, return_counts=True)
    return WeightedSamples(codes[indices], counts.astype(float), letter_count)


def reweight_by_identity(samples: WeightedSamples, identity: float) -> WeightedSamples:
    """Divide each weight by the total weight of the sequences that match at a fraction `identity` of the sites."""
    padding = -samples.site_count % 4  # sites are compared four at a time, and all sequences match on the padding
    by_site = np.ascontiguousarray(np.pad(samples.codes.T, ((0, padding), (0, 0))))
    min_matches = int(np.ceil(identity * samples.site_count - 1e-9)) + padding
    starts = np.arange(0, len(samples.codes), BLOCK_SIZE)
    totals = np.zeros(len(samples.codes))
    for chunk in progress.track_items(np.array_split(starts, 1 + len(starts) // 16), "Weighing similar sequences"):
        totals += sum(map_in_parallel(partial(_sum_neighbour_weights, by_site, samples.weight, min_matches), chunk))
    return WeightedSamples(samples.codes, samples.weight / totals, samples.letter_count)


@compiled
def _sum_neighbour_weights(by_site: Codes, weight: Vector, min_matches: int, start: int) -> Vector:
    """Return each sequence's total weight of neighbours, over pairs whose first member is in block `start`."""
    totals = np.zeros(len(weight))
    matches = np.empty(BLOCK_SIZE, np.uint16)
    for m in range(start, len(weight)):
        stop = min(start + BLOCK_SIZE, m)
        matches[:] = 0
        for i in range(0, len(by_site), 4):
            a, b, c, d = by_site[i, start:], by_site[i + 1, start:], by_site[i + 2, start:], by_site[i + 3, start:]
            a_m, b_m, c_m, d_m = by_site[i : i + 4, m]
            for n in range(stop - start):
                matches[n] += np.uint8((a[n] == a_m) + (b[n] == b_m) + (c[n] == c_m) + (d[n] == d_m))
        for n in range(start, stop):
            if matches[n - start] >= min_matches:
                totals[m] += weight[n]
                totals[n] += weight[m]
        if m < start + BLOCK_SIZE:
            totals[m] += weight[m]
    return totals
