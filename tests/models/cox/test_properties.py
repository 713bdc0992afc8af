"""Properties of `Cox` on generated data. Those of all estimators are in tests/test_contract.py."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.base import clone
from support import assert_close

import outlast as ol
from outlast.simulate import cox_study

seeds = st.integers(0, 10**6)
pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")


@given(seeds, st.integers(3, 40), st.integers(1, 30), st.sampled_from([0, 0.5, 0.9]), st.sampled_from([0.01, 1, 8]))
@example(1, 3, 22, 0.5, 0.01)  # the only event is the last time
def test_small_degenerate_studies_give_valid_curves(seed, row_count, column_count, censoring, signal):
    study = cox_study(row_count, column_count, signal=signal, censoring=censoring, random_state=seed)
    try:
        model = ol.Cox().fit(study.X, study.y)
    except ol.InputError:
        assert not (study.y.event & (study.y.time < study.y.time.max())).any()  # no comparable pair
        return
    times = np.r_[0, np.sort(study.y.time), np.inf]
    curves = model.predict_survival_function(study.X, times)
    assert np.isfinite(model.coef_).all()
    assert (curves[:, 0] == 1).all()
    assert (np.diff(curves) <= 0).all()
    assert (curves >= 0).all()


@pytest.mark.parametrize("options", [{}, {"correction": None}, {"penalty": "ridge"}])
def test_path_curve_is_product_of_conditional_curves(options):
    study = cox_study(60, 3, signal=1.5)
    model = ol.Cox(**options).fit(study.X, study.y)
    first, second = model.predict_survival_function(study.X[:2], [0.2, 0.5])
    assert_close(
        model.predict_survival_path(study.X[[0, 0, 1]], [0, 0.1, 0.2], [0.5]), first[0] * second[1] / second[0], 1e-9
    )


def test_penalised_interval_covers_survival_given_risk_score():
    """The predictor is normal, so its distribution given a score is known, and can be averaged over."""
    covered, z = [], norm.ppf(np.arange(0.5, 200) / 200)
    for seed in range(40):
        study = cox_study(205, 100, signal=1.2, random_state=seed)
        model, X = ol.Cox(penalty="ridge").fit(study.X[:200], study.y[:200]), study.X[200:]
        direction = model.coef_ / np.linalg.norm(model.coef_)
        projection = study.coef @ direction
        eta = projection * (X @ direction)[:, None] + np.sqrt(study.coef @ study.coef - projection**2) * z
        truth = np.exp(-0.5 * np.exp(eta)).mean(axis=1, keepdims=True)
        lower, upper = model.predict_survival_interval(X, 0.5)
        covered.append((lower < truth) & (truth < upper))
    assert 0.85 < np.mean(covered) < 0.99


def test_fit_is_determined_by_random_state():
    study = cox_study(60, 3)
    X = np.where(np.arange(180).reshape(60, 3) % 7, study.X, np.nan)
    first = ol.Cox().fit(X, study.y)
    assert (clone(first).fit(X, study.y).coef_ == first.coef_).all()
    assert (ol.Cox(random_state=1).fit(X, study.y).coef_ != first.coef_).all()


@pytest.mark.parametrize(
    "options", [{"ties": "average"}, {"correction": "yes"}, {"alpha": -1}, {"alpha": 1, "penalty": None}]
)
def test_invalid_option_raises(options):
    study = cox_study(20, 2)
    with pytest.raises(ol.InputError, match=next(iter(options))):
        ol.Cox(**options).fit(study.X, study.y)
