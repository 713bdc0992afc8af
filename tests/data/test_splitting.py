"""Folds are balanced, keep groups whole, and do not depend on the order of the rows."""

import numpy as np
import pytest

import outlast as ol
from outlast.data.splitting import assign_folds, assign_group_folds, split_weights


@pytest.mark.parametrize("cyclic", [False, True])
def test_each_fold_gets_an_equal_part_of_each_class(cyclic):
    rng = np.random.default_rng(0)
    classes = rng.permutation(np.repeat([0, 1, 2], [5, 10, 25]))
    folds = assign_group_folds([rng.random(40), classes], 5, rng, cyclic=cyclic)
    assert [np.bincount(classes[folds == fold]).tolist() for fold in range(5)] == [[1, 2, 5]] * 5


def test_cyclic_folds_separate_the_groups_of_every_small_stratum():
    strata = np.arange(200) // 2
    folds = assign_group_folds([strata], 5, np.random.default_rng(0), cyclic=True)
    assert (folds[::2] != folds[1::2]).all()


def test_groups_stay_whole_in_any_row_order():
    scores = np.arange(60) % 7 // 5 * 1.0
    groups = np.arange(60) // 3
    shuffle = np.random.default_rng(1).permutation(60)
    folds = assign_folds(scores, np.arange(60), groups, 4, np.random.default_rng(0))
    shuffled = assign_folds(scores[shuffle], shuffle.argsort(), 99 - groups[shuffle], 4, np.random.default_rng(0))
    assert not np.ptp(folds.reshape(20, 3), axis=1).any()
    assert shuffled.tolist() == folds[shuffle].tolist()


def test_the_patients_of_a_counted_row_are_spread_over_the_folds():
    held_out = split_weights(np.array([0, 0, 1]), np.array([10.0, 0.0, 7.0]), None, True, 5)
    assert held_out[:, :2].tolist() == [[2, 0]] * 5
    assert sorted(held_out[:, 2]) == [1, 1, 1, 2, 2]


def test_there_are_no_more_folds_than_groups():
    with pytest.raises(ol.InputError, match="only 3 patients or clusters"):
        split_weights(np.zeros(6), np.ones(6), np.arange(6) // 2, False, 4)
