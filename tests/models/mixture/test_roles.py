"""Identities that strata, weights and offsets must satisfy in every model with a joint likelihood."""

from functools import partial

import numpy as np
import pytest
from support import assert_close

import outlast as ol
from outlast.simulate import extended as simulate

ROW_COUNT = 300
TIMES = [0.3, 1.0]
STUDIES = {
    "gamma frailty": (ol.FrailtyCox, partial(simulate.frailty_study, 60, 5, [0.6, -0.4])),
    "log-normal frailty": (partial(ol.FrailtyCox, "lognormal"), partial(simulate.frailty_study, 60, 5, [0.6, -0.4])),
    "cure": (ol.CureCox, partial(simulate.cure_study, ROW_COUNT, [0.6, -0.4], [0, 1], follow_up=60)),
    "classes": (
        partial(ol.LatentClassCox, 2),
        partial(simulate.class_study, ROW_COUNT, [[2, 1], [-2, -1]], [0.7, 0.3]),
    ),
    "intervals": (ol.Cox, partial(simulate.visited_study, ROW_COUNT, [0.6, -0.4])),
}


class Study:
    def __init__(self, name):
        self.estimator, simulate_study = STUDIES[name]
        self.X, self.y, *groups = simulate_study()
        self.cluster = groups[0] if "frailty" in name else None
        # The prior on the classes' coefficients makes some identities approximate.
        self.tolerance = 0.03 if name == "classes" else 1e-3

    def fit(self, rows=slice(None), cluster_shift=0, correction=None, **roles):
        cluster = None if self.cluster is None else self.cluster[rows] + cluster_shift
        model = self.estimator(correction=correction, ties="breslow")
        return model.fit(self.X[rows], self.y[rows], cluster=cluster, **roles)


@pytest.fixture(params=STUDIES)
def study(request):
    return Study(request.param)


def test_frequency_weights_equal_repeated_rows(study):
    counts = 1 + np.arange(ROW_COUNT) % 3
    weighted, repeated = study.fit(sample_weight=counts), study.fit(np.repeat(np.arange(ROW_COUNT), counts))
    assert_close(weighted.summary()[["coef", "se"]], repeated.summary()[["coef", "se"]], 1e-3)
    assert_close(weighted.parameter_summary(), repeated.parameter_summary().to_numpy(float), 1e-3)
    assert_close(*(model.predict_survival_interval(study.X[:3], TIMES) for model in (weighted, repeated)), 1e-2)


def test_an_offset_shifts_the_coefficient_of_its_column(study):
    plain, shifted = study.fit(), study.fit(offset=1 + 0.3 * study.X[:, 0])
    assert_close(shifted.coef_ + np.array([0.3, 0]), plain.coef_, study.tolerance)
    curves = shifted.predict_survival_function(study.X[:3], TIMES, offset=1 + 0.3 * study.X[:3, 0])
    np.testing.assert_allclose(curves, plain.predict_survival_function(study.X[:3], TIMES), atol=study.tolerance / 3)


def test_one_stratum_equals_none(study):
    assert_close(study.fit(strata=np.zeros(ROW_COUNT)).summary(), study.fit().summary())


def test_two_identical_strata_halve_the_variance(study):
    strata = np.repeat([0, 1], ROW_COUNT)
    single, double = study.fit(), study.fit(np.tile(np.arange(ROW_COUNT), 2), 1000 * strata, strata=strata)
    assert_close(double.summary()["coef"], single.summary()["coef"], study.tolerance)
    assert_close(double.summary()["se"] * 2**0.5, single.summary()["se"], 2 * study.tolerance)
    curves = double.predict_survival_function(study.X[:2], TIMES, strata=[0, 1])
    np.testing.assert_allclose(curves, single.predict_survival_function(study.X[:2], TIMES), atol=study.tolerance / 3)


@pytest.mark.parametrize("weights", [None, 0.5 + np.arange(ROW_COUNT) % 4], ids=["simulation", "subsampling"])
def test_a_corrected_fit_takes_every_role_in_any_row_order(study, weights, tmp_path):
    roles = {"strata": np.arange(ROW_COUNT) % 2, "offset": 0.2 * np.sin(np.arange(ROW_COUNT)), "sample_weight": weights}
    model = study.fit(correction="bootstrap", **roles)
    assert model.overfitting_.is_subsampled == (weights is not None)
    assert_close(model.coef_, study.fit(**roles).coef_, 0.2)
    order = np.random.default_rng(0).permutation(ROW_COUNT)
    shuffled_roles = {role: None if column is None else column[order] for role, column in roles.items()}
    assert_close(study.fit(order, correction="bootstrap", **shuffled_roles).summary(), model.summary(), 1e-4)
    model.save(tmp_path / "model")
    new_roles = {"strata": [0, 1], "offset": [0.1, -0.1]}
    models = (model, ol.load(tmp_path / "model"))
    assert_close(*(fitted.predict_survival_interval(study.X[:2], TIMES, **new_roles) for fitted in models))
