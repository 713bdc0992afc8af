"""Assign rows to cross-validation folds. `assign_group_folds` is the one splitter; the other functions adapt it."""

from collections.abc import Sequence

import numpy as np

from outlast.data.ordering import compute_ranks
from outlast.errors import InputError, format_count
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

type RandomState = int | np.random.Generator | None

MAX_FOLD_COUNT = 100  # of `split_weights`, whose result has a row per fold


def assign_group_folds(
    keys: Sequence[Index | Mask | Vector], fold_count: int, rng: np.random.Generator, *, cyclic: bool = False
) -> Index:
    """Return each group's fold, balanced on `keys`, which have one value per group. The last key is the primary one.

    The groups are sorted by `keys`, and each run of `fold_count` groups gets a random permutation of the folds. With
    `cyclic`, every run gets them in the same order, so neighbouring groups, as in a small stratum, never share a fold.
    """
    positions = np.lexsort(keys).argsort()
    if cyclic:
        return positions % fold_count
    run_count = -(-len(positions) // fold_count)
    return rng.permuted(np.tile(np.arange(fold_count), (run_count, 1)), axis=1).ravel()[positions]


def draw_tie_breakers(groups: Index, order: Index, rng: np.random.Generator) -> Vector:
    """Return a random key for each group, drawn in the canonical row `order` and not in the table's."""
    first_positions = np.unique(groups[order], return_index=True)[1]
    return rng.random(len(first_positions))[compute_ranks(first_positions)]


def assign_folds(
    scores: Vector, order: Index, groups: Index | None, max_fold_count: int, rng: np.random.Generator
) -> Index:
    """Return each row's fold. A group stays in one fold, and folds are balanced on the groups' total `scores`."""
    codes = np.arange(len(scores)) if groups is None else np.unique(groups, return_inverse=True)[1]
    totals = np.bincount(codes, scores)
    keys = draw_tie_breakers(codes, order, rng), compute_ranks(totals)
    return assign_group_folds(keys, min(max_fold_count, len(totals)), rng)[codes]


def split_weights(
    y: Vector, weights: Vector, groups: Index | None, are_counts: bool, fold_count: int, random_state: RandomState = 0
) -> Matrix:
    """Return each row's held-out weight, as folds by rows. Without `groups`, the folds are balanced on `y`.

    If the `weights` `are_counts` of patients, and there are no `groups`, a row's patients are spread over the folds.
    """
    rng = np.random.default_rng(random_state)
    patients = weights if are_counts else 1.0 * (weights > 0)
    unit_count = patients.sum() if groups is None else len(np.unique(groups[weights > 0]))
    if not (isinstance(fold_count, int | np.integer) and 2 <= fold_count <= min(unit_count, MAX_FOLD_COUNT)):
        raise InputError(
            f"folds must be from 2 to {MAX_FOLD_COUNT}, and there are only {format_count(unit_count, 'patient')} or "
            "clusters."
        )
    folds = np.arange(fold_count)[:, None]
    if groups is not None:
        group_folds = assign_group_folds([rng.permutation(groups.max() + 1)], fold_count, rng, cyclic=True)
        return weights * (group_folds[groups] == folds)
    # The cyclic assignment of single patients, counted for each row without expanding it.
    order = np.lexsort((rng.random(len(y)), y))
    ends = np.cumsum(patients[order]) + folds
    held_out = np.empty((fold_count, len(y)))
    held_out[:, order] = ends // fold_count - (ends - patients[order]) // fold_count
    return held_out if are_counts else held_out * weights
