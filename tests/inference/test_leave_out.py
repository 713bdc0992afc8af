"""The approximate leave-out predictor, against refitting."""

import numpy as np
import pytest

import outlast as ol
from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily
from outlast.inference.design import Design
from outlast.inference.ridge.fitting import Ridge


@pytest.mark.parametrize("group_size", [1, 3, 25])
def test_the_left_out_predictor_is_close_to_refitting(group_size):
    study = ol.simulate.cox_study(150, 20)
    X = (study.X - study.X.mean(axis=0)) / study.X.std(axis=0)
    groups = np.arange(150) // group_size

    def fit_rows(rows, groups=None):
        count = len(X[rows])
        family = CoxFamily(RiskSets(study.y[rows]))
        design = Design(family, X[rows], np.ones(20), np.ones(20), groups, False, count, count)
        return Ridge(design).fit(15 / count)

    full_fit = fit_rows(slice(None), None if group_size == 1 else groups)
    refitted = np.concatenate([X[groups == group] @ fit_rows(groups != group).coef for group in np.unique(groups)])
    assert np.std(full_fit.left_out - refitted) < 0.3 * np.std(X @ full_fit.coef - refitted)
