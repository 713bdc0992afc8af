"""Count concordant pairs in O(N log N), by a sweep over time with a segment tree of weights by rank.

The sweep is ordered by the key 3 k + action. The actions of risk set k are its events (0), the censorings after it (1),
and the entries before the next set (2).

In a tree, node 1 has the total weight, node n the sum of nodes 2n and 2n + 1, and the leaves the weight of each rank.
All paths have the same length so, unlike in a Fenwick tree, the loops have no unpredictable branches.
"""

from functools import partial

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.numerics.parallel import run_concurrently

_EVENT, _ENTRY = 0, 2


def count_pairs(sets: RiskSets, rank: Index, set_weight: Vector, row_counts: Matrix | None = None) -> Vector:
    """Return the weighted numbers of concordant, discordant and tied pairs.

    `row_counts` receives, per unit of each row's weight, its concordant pairs (ties count half) and all its pairs.
    """
    at_risk = np.flatnonzero(sets.last > sets.first)
    delayed = at_risk[~sets.is_stratum_start[sets.first[at_risk]]]
    keys = np.concatenate((3 * sets.last[at_risk] - 2 - sets.event[at_risk], 3 * sets.first[delayed] - 1))
    order = _argsort_by_counting(keys, 3 * len(sets))
    rows, keys = np.concatenate((at_risk, delayed))[order], keys[order]
    del order, at_risk, delayed  # lowers the peak memory
    depth = int(rank.max(initial=0)).bit_length()
    actions = (keys, rank[rows], sets.weight[rows], set_weight, sets.is_stratum_start, depth)
    if row_counts is None:
        return _scan_backward(*actions, np.zeros((2, 0)))
    as_event, as_control = np.zeros((2, 2, len(rows)))
    tasks = partial(_scan_backward, *actions, as_event), partial(_scan_forward, *actions, as_control)
    counts, _ = run_concurrently(len(rows), *tasks)
    for m in range(2):
        row_counts[m] = np.bincount(rows, as_event[m] + as_control[m], row_counts.shape[1])
    return counts


@compiled
def _argsort_by_counting(keys: Index, key_count: int) -> Index:
    positions = np.zeros(key_count + 1, np.int32)
    order = np.empty(len(keys), np.int32)
    for key in keys:
        positions[key + 1] += 1
    for key in range(key_count):
        positions[key + 1] += positions[key]
    for i, key in enumerate(keys):
        order[positions[key]] = i
        positions[key] += 1
    return order


@compiled
def _add_weight(tree: Vector, depth: int, rank: int, weight: float) -> None:
    leaf = np.uintp((1 << depth) + rank)
    for level in range(np.uintp(depth + 1)):
        tree[leaf >> level] += weight


@compiled
def _split_weight(tree: Vector, depth: int, rank: int) -> tuple[float, float, float]:
    """Return the total weight below, at and above `rank`."""
    leaf = np.uintp((1 << depth) + rank)
    below = 0.0
    for level in range(np.uintp(depth)):
        node = leaf >> level
        below += tree[(node - np.uintp(1)) * (node & np.uintp(1))]  # a right child's sibling, or the empty node 0
    return below, tree[leaf], tree[1] - below - tree[leaf]


@compiled
def _clear_tree(tree: Vector, depth: int, ranks: Index) -> None:
    """Zero a tree to which only `ranks` were added, in time proportional to their number."""
    for rank in ranks:
        for level in range(depth + 1):
            tree[((1 << depth) + rank) >> level] = 0.0


@compiled
def _scan_backward(
    keys: Index, rank: Index, weight: Vector, set_weight: Vector, is_stratum_start: Mask, depth: int, row_counts: Matrix
) -> Vector:
    """Keep the rows at risk in a tree, and compare each event with them. `row_counts` may be empty."""
    tree = np.zeros(2 << depth)
    counts = np.zeros(3)
    stop = stratum_stop = len(keys)
    while stop > 0:
        start = stop - 1
        while start > 0 and keys[start - 1] == keys[start]:
            start -= 1
        k, action = divmod(keys[start], 3)
        if action == _EVENT and set_weight[k] > 0:
            for i in range(start, stop):
                below, tied, above = _split_weight(tree, depth, rank[i])
                scale = weight[i] * set_weight[k]
                counts[0] += scale * below
                counts[1] += scale * above
                counts[2] += scale * tied
                if row_counts.size:
                    row_counts[0, i], row_counts[1, i] = set_weight[k] * (below + tied / 2), set_weight[k] * tree[1]
        for i in range(start, stop):
            _add_weight(tree, depth, rank[i], -weight[i] if action == _ENTRY else weight[i])
        if action == _EVENT and is_stratum_start[k] and start > 0:
            _clear_tree(tree, depth, rank[start:stratum_stop])
            stratum_stop = start
        stop = start
    return counts


@compiled
def _scan_forward(
    keys: Index, rank: Index, weight: Vector, set_weight: Vector, is_stratum_start: Mask, depth: int, row_counts: Matrix
) -> None:
    """Keep the past events in a tree. A row's pairs as a control are those at its exit minus those at its entry."""
    tree = np.zeros(2 << depth)
    start = stratum_start = 0
    while start < len(keys):
        stop = start + 1
        while stop < len(keys) and keys[stop] == keys[start]:
            stop += 1
        k, action = divmod(keys[start], 3)
        if action == _EVENT and is_stratum_start[k]:
            _clear_tree(tree, depth, rank[stratum_start:start])
            stratum_start = start
        sign = -1.0 if action == _ENTRY else 1.0
        for i in range(start, stop):
            _, tied, above = _split_weight(tree, depth, rank[i])
            row_counts[0, i] += sign * (above + tied / 2)
            row_counts[1, i] += sign * tree[1]
        if action == _EVENT:
            for i in range(start, stop):
                _add_weight(tree, depth, rank[i], weight[i] * set_weight[k])
        start = stop
