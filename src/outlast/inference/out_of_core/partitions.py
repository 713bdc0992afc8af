"""The rows of a study on disk, in partitions of consecutive risk sets.

A row is stored in the partition of its last risk set. A row with delayed entry in an earlier partition has a second
record there, and is at risk throughout the partitions between. A partition has at most `chunk_rows` records, except
that a risk set cannot be split: one with more records is an oversized partition by itself.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily
from outlast.inference.out_of_core.buckets import DiskBuckets
from outlast.io.scratch import ScratchSpace
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

type Records = NDArray[np.void]

ENTRY_RECORD = -1  # the second record of a row with delayed entry
AT_RISK_EARLIER = 1  # the main record of a row that is at risk in earlier partitions too
RECORD_DTYPE = np.dtype(
    [
        ("row", np.int64),
        ("weight", float),
        ("offset", float),
        ("first", np.int32),  # the row is at risk in the sets first <= k < last, numbered within the partition
        ("last", np.int32),
        ("pooled_from", np.int32),  # it is at risk throughout the partitions from this one to the one before its own
        ("event", bool),
        ("link", np.int8),  # ENTRY_RECORD, AT_RISK_EARLIER or 0
    ]
)


class RiskSetPartitions:
    """Partition b has the risk sets edges[b] <= k < edges[b + 1]. Memory use grows with the sets, not with the rows."""

    def __init__(self, family: CoxFamily, width: int, chunk_rows: int, scratch: ScratchSpace) -> None:
        self.efron = family.efron
        self.chunk_rows = chunk_rows
        self.scratch = scratch
        self.is_stratum_start = family.sets.is_stratum_start
        self.event_counts, self.event_weight = family.sets.event_counts, family.sets.event_weight
        self.edges, capacities = _compute_edges(family.sets, chunk_rows)
        self._buckets = DiskBuckets[np.void](capacities, width, RECORD_DTYPE, scratch)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def get_set_slice(self, partition: int) -> slice:
        return slice(*self.edges[partition : partition + 2].tolist())

    def is_oversized(self, partition: int) -> bool:
        return bool(self._buckets.counts[partition] > self.chunk_rows)

    @property
    def record_count(self) -> int:
        return int(self._buckets.counts.sum())

    def write_rows(self, family: CoxFamily, rows: slice, X: Matrix) -> None:
        """Store the `rows` of `family`, whose covariates are `X`."""
        sets, edges = family.sets, self.edges
        first, last = sets.first[rows], sets.last[rows]
        exits = edges.searchsorted(np.maximum(last - 1, 0), side="right") - 1
        entries = np.minimum(edges.searchsorted(first, side="right") - 1, exits)
        is_delayed = (entries < exits) & ~sets.is_stratum_start[first]
        records = np.empty(len(X), RECORD_DTYPE)
        records["row"] = np.arange(rows.start, rows.stop)
        records["weight"], records["event"] = sets.weight[rows], sets.event[rows]
        records["offset"] = 0.0 if family.offset is None else family.offset[rows]
        records["first"], records["last"] = np.maximum(first - edges[exits], 0), last - edges[exits]
        records["pooled_from"] = entries + is_delayed
        records["link"] = np.where(entries < exits, AT_RISK_EARLIER, 0)
        self._buckets.append_rows(exits, X, records)
        records, entries, first = records[is_delayed], entries[is_delayed], first[is_delayed]
        records["first"], records["last"] = first - edges[entries], edges[entries + 1] - edges[entries]
        records["pooled_from"] = entries
        records["link"] = ENTRY_RECORD
        records["event"] = False
        self._buckets.append_rows(entries, X[is_delayed], records)

    def read_chunks(self, partition: int, padding: int = 0) -> Iterator[tuple[Matrix, Records]]:
        return self._buckets.read_chunks(partition, self.chunk_rows, padding)


class PartitionRiskSets(RiskSets):
    """The risk sets of one `partition`, for rows whose `first` and `last` sets are already known."""

    def __init__(
        self, partitions: RiskSetPartitions, partition: int, first: Index, last: Index, event: Mask, weight: Vector
    ) -> None:
        sets = partitions.get_set_slice(partition)
        self.first, self.last, self.event, self.weight = first, last, event, weight
        self.event_counts, self.event_weight = partitions.event_counts[sets], partitions.event_weight[sets]
        self.is_stratum_start = np.r_[True, partitions.is_stratum_start[sets][1:], True]
        self.starts = np.flatnonzero(self.is_stratum_start)

    def __len__(self) -> int:
        return len(self.event_counts)


def _compute_edges(sets: RiskSets, chunk_rows: int) -> tuple[Index, Index]:
    """Return the edges of the partitions, and an upper bound on each one's number of records."""
    offsets = np.bincount(sets.last, minlength=len(sets) + 1)  # once summed, the number of records before each set
    offsets[1] += offsets[0]  # rows that exit before the first event are stored with the first set
    offsets[0] = 0
    offsets[1:] += np.bincount(sets.first[~sets.is_stratum_start[sets.first]], minlength=len(sets))
    np.cumsum(offsets, out=offsets)
    edges = [0]
    while edges[-1] < len(sets):
        edges.append(max(int(offsets.searchsorted(offsets[edges[-1]] + chunk_rows, side="right")) - 1, edges[-1] + 1))
    return np.array(edges), np.diff(offsets[edges])
