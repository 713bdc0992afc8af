"""The default fit against known truth. These runs are short, so the tolerances are wider than the benchmark's."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from support import assert_close

import outlast as ol
from outlast.simulate import cox_outcome, cox_study


def compute_slope(estimate, truth):
    return np.asarray(estimate) @ truth / (truth @ truth)


def compute_coverage_mask(table, truth):
    return ((table["ci_lower"] < np.exp(truth)) & (np.exp(truth) < table["ci_upper"])).to_numpy()


def compute_calibration_slope(risks, outcomes):
    y = ol.Outcome(np.concatenate([y.time for y in outcomes]), np.concatenate([y.event for y in outcomes]))
    study = np.repeat(np.arange(len(risks)), len(risks[0]))
    return ol.Cox(correction=None).fit(np.concatenate(risks)[:, None], y, strata=study).coef_[0]


def test_default_is_unbiased_where_mle_is_inflated():
    metrics, risks, outcomes, times = [], [], [], np.array([0.15, 0.5, 1.0])
    for seed in range(120):
        study = cox_study(700, 100, random_state=seed)
        X, truth = study.X[:400], study.coef
        model = ol.Cox().fit(X, study.y[:400])
        table = model.summary()
        lower, upper = model.predict_survival_interval(study.X[400:], 0.5)
        curve = np.exp(-0.5 * np.exp(study.X[400:] @ truth))[:, None]
        metrics.append({
            "slope": compute_slope(model.coef_, truth),
            "false positive rate": np.mean(table["p"][truth == 0] < 0.05),
            "coverage": compute_coverage_mask(table, truth).mean(),
            "mle slope": compute_slope(table["coef_uncorrected"], truth),
            "mle false positive rate": np.mean(table["p_uncorrected"][truth == 0] < 0.05),
            "kappa": model.overfitting_.kappa,
            "signal": model.overfitting_.signal,
            "baseline": model.baseline_cumulative_hazard(times) / (times * np.exp(X.mean(axis=0) @ truth)),
            "curve coverage": np.mean((lower <= curve) & (curve <= upper)),
            "survival": np.mean(model.predict_survival_function(study.X[400:], 0.5) - curve),
        })  # fmt: skip
        risks.append(model.predict(study.X[400:]))
        outcomes.append(study.y[400:])
    mean = {name: np.mean([study_metrics[name] for study_metrics in metrics], axis=0) for name in metrics[0]}
    assert mean["slope"] == pytest.approx(1, abs=0.04)
    assert mean["false positive rate"] == pytest.approx(0.05, abs=0.012)
    assert mean["coverage"] == pytest.approx(0.95, abs=0.01)
    assert mean["mle slope"] > 1.25
    assert mean["mle false positive rate"] > 0.1
    assert mean["kappa"] == pytest.approx(mean["mle slope"], abs=0.05)
    assert mean["signal"] == pytest.approx(1, abs=0.05)
    assert mean["baseline"] == pytest.approx(np.ones(3), abs=0.07)
    assert mean["curve coverage"] == pytest.approx(0.95, abs=0.015)
    assert mean["survival"] == pytest.approx(0, abs=0.015)
    assert compute_calibration_slope(risks, outcomes) == pytest.approx(1, abs=0.1)


def test_large_effects_are_covered_although_kappa_is_uncertain():
    is_covered = []
    for seed in range(120):
        study = cox_study(200, 80, signal=2, effects=1, random_state=seed)
        is_covered.append(compute_coverage_mask(ol.Cox(penalty=None).fit(study.X, study.y).summary(), study.coef)[0])
    assert np.mean(is_covered) > 0.9


def test_rare_exposure_gets_the_likelihood_ratio_p_value():
    """Three carriers, all of whom die early. Wald's test is anticonservative."""
    rng = np.random.default_rng(0)
    y = cox_outcome(np.zeros(3000), 0, rng)
    x = np.isin(np.arange(3000), np.argsort(y.time)[[20, 60, 200]])[:, None]
    for correction in ("auto", "replica"):
        model = ol.Cox(correction=correction).fit(x, y)
        row = model.summary().iloc[0]
        ratio_z = np.sqrt(2 * (model.log_likelihood_ - model.null_log_likelihood_))
        assert -ndtri(row["p"] / 2) == pytest.approx(ratio_z, rel=0.02)
        assert row["p_uncorrected"] < row["p"] / 1000


def test_p_values_intervals_tests_and_contrasts_agree():
    study = cox_study(120, 30, signal=1.5)
    model = ol.Cox().fit(study.X, study.y)
    for level in (0.5, 0.8, 0.95):
        table = model.summary(level)
        assert (((table["ci_lower"] > 1) | (table["ci_upper"] < 1)) == (table["p"] < 1 - level)).all()
    columns = ["coef", "se", "ci_lower", "ci_upper", "p"]
    assert_close(model.contrast({"x3": 1})[columns], table.loc["x3", columns].to_numpy(), 1e-10)
    assert_close(model.test("x3")["p"], table["p"]["x3"], 1e-10)
    assert_close(np.sqrt(np.diag(model.coef_covariance_)), table["se"], 1e-10)


def test_pure_noise_is_reported_and_predicts_kaplan_meier():
    deviations, flat_count = [], 0
    for seed in range(20):
        study = cox_study(200, 4 if seed % 2 else 40, signal=1e-9, random_state=seed)
        model = ol.Cox().fit(study.X, study.y)
        if not model.overfitting_.detectable:
            assert "no detectable signal" in repr(model.summary())
            deviations.append(model.predict(study.X).std())
        if model.shrinkage_ == 0:
            flat_count += 1
            assert model.summary()["p"].min() > 0.05
            curve = ol.KaplanMeier().fit(study.y).survival([0.2, 1.0])
            assert_close(model.predict_survival_function(study.X[:2], [0.2, 1.0]), [curve, curve], 1e-10)
    assert len(deviations) >= 15
    assert np.mean(deviations) < 0.03
    assert flat_count >= 4


@pytest.mark.parametrize("correction", ["auto", "replica"])
def test_large_study_converges_to_mle(correction):
    """One strong binary covariate, far from the normal predictor of the theory, and censoring that follows it."""
    rng = np.random.default_rng(1)
    x = rng.random((50_000, 1)) < 0.3
    time, censoring_time = rng.exponential(np.exp(-2.5 * x[:, 0])), rng.exponential(np.exp(-1.0 * x[:, 0]))
    y = ol.Outcome(np.minimum(time, censoring_time), time < censoring_time)
    model, mle = ol.Cox(correction=correction).fit(x, y), ol.Cox(correction=None).fit(x, y)
    times = np.quantile(y.time[y.event], [0.2, 0.5, 0.8])
    assert_close(model.baseline_cumulative_hazard(times), mle.baseline_cumulative_hazard(times), 0.002)
    assert_close(model.summary()[["coef", "se"]], mle.summary()[["coef", "se"]].to_numpy(), 0.002)
    assert_close(
        model.predict_survival_function(x[:9], times[:2]), mle.predict_survival_function(x[:9], times[:2]), 0.005
    )
    assert model.overfitting_.method == {"auto": "none", "replica": "replica"}[correction]


def test_fit_exists_where_the_likelihood_has_no_maximum():
    study = cox_study(100, 80)
    model = ol.Cox().fit(study.X, study.y)
    assert np.isfinite(model.summary().iloc[:, :7]).all(axis=None)
    assert model.overfitting_.kappa == np.inf
    assert "the maximum-likelihood fit is infinite" in repr(model.summary())


def test_default_predicts_with_more_covariates_than_patients():
    risks, outcomes = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        factors = rng.standard_normal((450, 5))
        X = factors @ rng.standard_normal((5, 400)) + 4 * rng.standard_normal((450, 400))
        y = cox_outcome(factors[:, 0], 0.3, rng)
        model = ol.Cox().fit(X[:150], y[:150])
        assert model.score(X[150:], y[150:]) > 0.62
        risks.append(model.predict(X[150:]))
        outcomes.append(y[150:])
    assert compute_calibration_slope(risks, outcomes) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("design", ["weights", "counts", "clusters", "start-stop", "periods", "small strata"])
def test_bootstrap_runs_where_the_theory_does_not_hold(design):
    """Each design here adds no information, or little, so the answer should be near the replica correction's."""
    study = cox_study(240, 48, signal=1.5, random_state=3)
    X, y, rows, roles, options = study.X, study.y, np.arange(240), {}, {}
    reference = ol.Cox().fit(X, y)
    if design == "weights":
        roles = {"sample_weight": 7.5 + 0.01 * (rows % 2)}
    elif design == "counts":
        roles = {"sample_weight": 1 + (rows == 0)}
    elif design == "clusters":
        roles = {"cluster": rows // 2}
    elif design == "small strata":
        roles = {"strata": rows % 6}
    elif design == "periods":
        options = {"periods": {"x47": [0.3]}}
    else:
        X = np.vstack([X, X])
        y = ol.Outcome(
            np.r_[y.time / 2, y.time],
            np.r_[0 * y.event, y.event],
            entry=np.r_[0 * y.time, y.time / 2],
            subject=np.r_[rows, rows],
        )
    model = ol.Cox(**options).fit(X, y, **roles)
    assert model.overfitting_.method == "bootstrap"
    assert compute_slope(model.coef_[:47], reference.coef_[:47]) == pytest.approx(1, abs=0.06)
    assert np.mean(model.summary()["se"][:47] / reference.summary()["se"][:47]) == pytest.approx(1.03, abs=0.12)
    assert model.shrinkage_ == pytest.approx(reference.shrinkage_, abs=0.1)
    with pytest.raises(ol.InputError, match="replica correction does not hold"):
        ol.Cox(correction="replica", **options).fit(X, y, **roles)


def test_strata_and_delayed_entry_use_replica_correction():
    slopes = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        study, strata = cox_study(500, 80, random_state=rng), np.arange(500) % 3
        time, entry = rng.exponential(np.exp(-study.X @ study.coef + strata - 1)), rng.uniform(0, 0.3, 500)
        is_observed = time > entry
        y = ol.Outcome(np.minimum(time, 1.5)[is_observed], (time < 1.5)[is_observed], entry=entry[is_observed])
        model = ol.Cox(penalty=None).fit(study.X[is_observed], y, strata=strata[is_observed])
        assert model.overfitting_.method == "replica"
        slopes.append(compute_slope(model.coef_, study.coef))
    assert np.mean(slopes) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("value", [100, 1e4])
def test_consistent_outlier_has_little_influence(value):
    study = cox_study(400, 10, effects=1)
    X = study.X.copy()
    X[study.y.time.argmin(), 0] = value * np.sign(study.coef[0])
    baseline, extreme = ol.Cox().fit(study.X, study.y), ol.Cox().fit(X, study.y)
    np.testing.assert_allclose(extreme.coef_, baseline.coef_, atol=0.02)
    np.testing.assert_allclose(*(m.predict_survival_function(study.X, 0.5) for m in (extreme, baseline)), atol=0.05)


def test_fit_is_invariant_to_scale_of_sampling_weights():
    study, weight = cox_study(150, 3), np.random.default_rng(0).uniform(0.5, 1.5, 150)
    small, large = (ol.Cox().fit(study.X, study.y, sample_weight=weight * scale) for scale in (0.01, 1000))
    assert_close(small.summary()["p"], large.summary()["p"], 1e-3)
    assert_close(
        small.predict_survival_interval(study.X[:3], 0.5), large.predict_survival_interval(study.X[:3], 0.5), 1e-3
    )


def test_proportional_hazards_test_has_nominal_size_with_many_covariates():
    tables = []
    for seed in range(25):
        study = cox_study(150, 36, random_state=seed)
        tables.append(ol.Cox().fit(study.X, study.y).test_proportional_hazards(study.X, study.y))
    rejected = pd.concat(tables)[["p", "p_uncorrected"]] < 0.05
    assert rejected.loc["GLOBAL", "p"].sum() <= 4 < 10 <= rejected.loc["GLOBAL", "p_uncorrected"].sum()
    assert rejected.drop(index="GLOBAL")["p"].mean() == pytest.approx(0.05, abs=0.02)


def test_linearity_test_detects_quadratic_effect():
    study = cox_study(300, 12)
    y = cox_outcome(study.X @ study.coef + 0.5 * study.X[:, 3] ** 2, 0.3)
    p = ol.Cox().fit(study.X, y).test_linearity(study.X, y)["p"].drop("GLOBAL")
    assert p["x3"] < 1e-5 < 1e-3 < p.drop("x3").min()
