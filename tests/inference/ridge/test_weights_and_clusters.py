"""The ridge correction with frequency weights, sampling weights, clusters, start-stop rows and periods."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import outlast as ol
from benchmarks.ridge_designs import TREATMENT_EFFECT, fit_study, measure_study, simulate_study


def get_results(model):
    """Return the treatment's estimate and standard error, kappa, and the p-value of the joint test."""
    overfitting = model.overfitting_
    assert overfitting.method == "replica"
    return np.r_[model.summary().loc["x0", ["coef", "se"]], overfitting.kappa, overfitting.p_any_signal].astype(float)


@pytest.mark.parametrize("model_name", ["Cox", "Logistic", "Linear"])
@pytest.mark.parametrize("width", [40, 300])
def test_frequency_weights_match_repeated_rows(model_name, width):
    """They differ by terms of order 1/N in the leave-one-out step."""
    rng = np.random.default_rng(0)
    X, y, _, _ = simulate_study(model_name, "independent", width, 1.0, rng, row_count=100)
    y = X[:, 1] + rng.standard_normal(100) if model_name == "Linear" else y
    counts = rng.integers(1, 4, 100)
    rows = np.repeat(np.arange(100), counts)
    options = {"ties": "breslow"} if model_name == "Cox" else {}
    weighted, repeated = (getattr(ol, model_name)(alpha=2.0, randomized=[0], **options) for _ in range(2))
    weighted.fit(X, y, sample_weight=counts)
    repeated.fit(X[rows], y[rows])
    np.testing.assert_allclose(get_results(weighted), get_results(repeated), rtol=0.01)


@pytest.mark.parametrize("design", ["case-cohort", "clusters"])
def test_results_do_not_depend_on_row_order_or_weight_scale(design):
    rng = np.random.default_rng(1)
    study = simulate_study("Cox", design, 60, 1.0, rng)
    order = rng.permutation(len(study.X))
    options = {name: 7 * values[order] for name, values in study.fit_options.items()}
    permuted = study._replace(X=study.X[order], y=study.y[order], fit_options=options)
    expected = get_results(fit_study("Cox", study, alpha=0.5))
    np.testing.assert_allclose(get_results(fit_study("Cox", permuted, alpha=0.5)), expected, rtol=2e-3)


@pytest.mark.parametrize("model_name", ["Cox", "Logistic"])
def test_a_cluster_of_copies_counts_as_one_patient(model_name):
    study = simulate_study(model_name, "independent", 250, 1.5, np.random.default_rng(2), row_count=150)
    rows = np.repeat(np.arange(150), 3)
    copies = study._replace(X=study.X[rows], y=study.y[rows], fit_options={"cluster": rows})
    options = {"alpha": 1.0} | ({"ties": "breslow"} if model_name == "Cox" else {})
    expected = get_results(fit_study(model_name, study, robust=True, **options))
    np.testing.assert_allclose(get_results(fit_study(model_name, copies, **options)), expected, rtol=0.05)


def test_each_period_of_a_randomised_effect_is_tested():
    study = simulate_study("Cox", "independent", 100, 1.0, np.random.default_rng(4))
    table = fit_study("Cox", study, periods={"x0": [0.3]}).summary().dropna(subset="p")
    assert len(table) == 2
    assert (np.abs(table["coef"] - TREATMENT_EFFECT) < 3 * table["se"]).all()


@pytest.mark.parametrize(
    ("model_name", "design"), [*product(("Cox", "Logistic"), ("case-cohort", "cluster trial")), ("Cox", "start-stop")]
)
def test_estimates_and_tests_are_valid_in_simulation(model_name, design):
    means = pd.DataFrame([measure_study(model_name, design, 100, seed) for seed in range(20)]).mean()
    assert means["slope"] == pytest.approx(1, abs=0.15)
    assert means["coverage"] >= 0.85
    assert means["false signal"] <= 0.15


def test_a_known_covariance_tests_cluster_level_and_row_level_covariates():
    rejections = []
    for seed in range(12):
        rng, clusters = np.random.default_rng(seed), np.arange(200) // 4
        X = np.hstack([rng.standard_normal((50, 100))[clusters], rng.standard_normal((200, 100))])
        y = X[:, 0] + 1.5 * rng.standard_normal(50)[clusters] + rng.logistic(size=200) > 0
        model = ol.Logistic(covariance=np.eye(200)).fit(X, y, cluster=clusters)
        is_rejected = model.summary()["p"].to_numpy()[1:] < 0.05
        rejections.append([is_rejected[1:100].mean(), is_rejected[100:].mean()])
    np.testing.assert_allclose(np.mean(rejections, axis=0), 0.045, atol=0.02)


def test_the_unbiased_penalty_has_a_kappa_of_one_under_sampling_weights():
    study = simulate_study("Cox", "sampling weights", 60, 1.0, np.random.default_rng(5))
    assert fit_study("Cox", study, alpha="unbiased").overfitting_.kappa == pytest.approx(1, abs=0.03)


def test_a_requested_bootstrap_uses_the_ridge_correction_and_says_so():
    study = simulate_study("Cox", "clusters", 60, 1.0, np.random.default_rng(6))
    model = fit_study("Cox", study, correction="bootstrap")
    np.testing.assert_array_equal(get_results(model), get_results(fit_study("Cox", study)))
    assert "Ridge has no bootstrap" in " ".join(model.notes_)


def test_too_few_clusters_leave_the_fit_uncorrected():
    study = simulate_study("Cox", "clusters", 60, 1.0, np.random.default_rng(7), row_count=60)
    model = fit_study("Cox", study)
    assert model.summary()["p"].isna().all()
    assert "fewer than 20 independent patients or clusters" in " ".join(model.notes_)
    with pytest.raises(ol.InputError, match="fewer than 20"):
        fit_study("Cox", study, correction="replica")


def test_the_noise_of_a_linear_fit_does_not_depend_on_the_scale_of_sampling_weights():
    rng = np.random.default_rng(8)
    X = rng.standard_normal((200, 80))
    y = X[:, :25].sum(axis=1) / 5 + 2 * rng.standard_normal(200)
    model = ol.Linear(penalty="ridge").fit(X, y, sample_weight=30 * rng.lognormal(0, 0.3, 200))
    assert model.noise_ == pytest.approx(2, rel=0.15)


def test_a_family_without_a_replica_distribution_is_uncorrected():
    study = simulate_study("Cox", "clusters", 60, 1.0, np.random.default_rng(9))
    y = ol.Outcome.competing(study.y.time, study.y.event * np.resize([1, 1, 2], 200))
    model = ol.FineGray(cause=1, penalty="ridge").fit(study.X, y, **study.fit_options)
    assert "does not hold with a subdistribution hazard" in " ".join(model.notes_)


def test_a_wide_fit_of_start_stop_rows_is_uncorrected():
    model = fit_study("Cox", simulate_study("Cox", "start-stop", 150, 1.0, np.random.default_rng(10)))
    assert model.summary()["p"].isna().all()
    assert "fewer than two patients per penalised covariate" in " ".join(model.notes_)
