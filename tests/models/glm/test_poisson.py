import numpy as np
import pandas as pd
import pytest
from support import evaluate_in_r

import outlast as ol


def simulate_counts(row_count, width, seed, signal=0.7, overdispersion=0.0):
    rng = np.random.default_rng(seed)
    X, coef = rng.normal(size=(row_count, width)), signal * rng.choice([-1, 1], width) / width**0.5
    offset = np.log(rng.uniform(0.2, 3, row_count))
    means = np.exp(X @ coef + offset - 0.5)
    if overdispersion:
        means *= rng.gamma(1 / overdispersion, overdispersion, row_count)
    return X, rng.poisson(means), offset, coef


@pytest.fixture
def rates():
    X, counts, offset, _ = simulate_counts(120, 2, seed=1)
    rng = np.random.default_rng(2)
    columns = {"a": X[:, 0], "b": X[:, 1], "site": rng.choice(["x", "y", "z"], 120)}
    return pd.DataFrame(columns | {"events": counts, "log_time": offset, "w": rng.integers(1, 4, 120)})


@pytest.mark.parametrize("formula", ["a + b + site", "a + b - 1", "1"])
def test_maximum_likelihood_equals_glm(rates, tmp_path, formula):
    rates.to_csv(tmp_path / "rates.csv", index=False)
    setup = f"f <- glm(events ~ {formula}, poisson, d, w, offset = log_time, control = list(epsilon = 1e-14))"
    expected = evaluate_in_r(
        tmp_path / "rates.csv", setup, coef="coef(f)", se="sqrt(diag(vcov(f)))", fitted="fitted(f)", loglik="logLik(f)"
    )
    model = ol.Poisson(correction=None, formula=formula).fit(rates, rates.events, sample_weight="w", offset="log_time")
    np.testing.assert_allclose(model.summary()["coef"], expected["coef"], atol=1e-7)
    np.testing.assert_allclose(model.summary()["se"], expected["se"], rtol=1e-6)
    np.testing.assert_allclose(model.predict(rates), expected["fitted"], rtol=1e-6)
    np.testing.assert_allclose(model.log_likelihood_, expected["loglik"])


def test_lasso_equals_glmnet(tmp_path):
    X, counts, offset, _ = simulate_counts(80, 12, seed=3)
    pd.DataFrame(np.c_[counts, offset, X]).to_csv(tmp_path / "wide.csv", index=False)
    setup = "f <- glmnet::glmnet(as.matrix(d[-(1:2)]), d[[1]], 'poisson', offset = d[[2]], lambda = 0.1, thresh=1e-14)"
    expected = evaluate_in_r(tmp_path / "wide.csv", setup, coef="as.numeric(coef(f))")["coef"]
    model = ol.Poisson(penalty="lasso", alpha=0.1).fit(X, counts, offset=offset)
    np.testing.assert_allclose([model.intercept_, *model.coef_], expected, atol=1e-5)


@pytest.mark.parametrize(("width", "overdispersion"), [(60, 0.0), (20, 1.5)])
def test_default_intervals_cover_and_predictions_are_calibrated(width, overdispersion):
    covered, slopes = [], []
    for seed in range(20):
        X, counts, offset, coef = simulate_counts(2400, width, seed, overdispersion=overdispersion)
        model = ol.Poisson().fit(X[:400], counts[:400], offset=offset[:400])
        limits = np.log(model.summary().iloc[1:][["ci_lower", "ci_upper"]].to_numpy())
        covered.append(np.mean((limits[:, 0] < coef) & (coef < limits[:, 1])))
        slopes.append(model.scores(X[400:], counts[400:], offset=offset[400:])["calibration_slope"])
    assert 0.92 < np.mean(covered) < 0.975
    assert np.mean(slopes) == pytest.approx(1, abs=0.12)
    assert ("vary more than Poisson" in " ".join(model.notes_)) == bool(overdispersion)


def test_imputation_recovers_the_effects_of_complete_data():
    X, counts, offset, _ = simulate_counts(1500, 3, seed=4)
    complete = ol.Poisson().fit(X, counts, offset=offset)
    X[np.random.default_rng(0).random(1500) < np.where(counts > 0, 0.5, 0.1), 0] = np.nan
    imputed = ol.Poisson().fit(X, counts, offset=offset)
    assert imputed.model_.counts.imputations >= 20
    np.testing.assert_allclose(imputed.coef_, complete.coef_, atol=0.06)


def test_negative_counts_are_rejected():
    with pytest.raises(ol.InputError, match="is negative in row"):
        ol.Poisson().fit([[0], [1], [2], [3]], [1, 0, -2, 4])


def test_a_small_rate_table_gets_maximum_likelihood():
    """The rate ratio is 2, and the standard error of its logarithm is sqrt(1 / 100 + 1 / 200)."""
    for correction in ("auto", None):
        model = ol.Poisson(correction).fit({"exposed": [0, 1]}, [100, 200], offset=np.log([1000, 1000]))
        np.testing.assert_allclose(model.summary().loc["exposed", ["coef", "se"]], [np.log(2), 0.015**0.5], rtol=1e-6)
        np.testing.assert_allclose(model.predict({"exposed": [0, 1]}, offset=0), [0.1, 0.2], rtol=1e-6)


@pytest.mark.parametrize("row_count", [30, 300])
def test_unequal_person_time_leaves_the_intercept_unbiased(row_count):
    totals, se_ratios = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.integers(0, 2, (row_count, 8))
        offset = rng.normal(X[:, 0] + X[:, 1], 1.5)
        means = np.exp(offset + X @ np.linspace(-0.6, 0.6, 8))
        counts = rng.poisson(300 * means / means.sum())
        model = ol.Poisson(robust=False).fit(X, counts, offset=offset)
        totals.append(np.exp(model.intercept_ + X @ model.coef_ + offset).sum() / counts.sum())
        se_ratios.append((model.summary()["se"] / model.summary()["se_uncorrected"]).mean())
    assert np.mean(totals) == pytest.approx(1, abs=0.025)
    assert np.mean(se_ratios) == pytest.approx(1, abs=0.05)


def test_rates_weighted_by_person_time_agree_with_an_offset():
    X, counts, offset, _ = simulate_counts(300, 3, seed=5)
    days = np.ceil(365 * np.exp(offset))
    expected = ol.Poisson().fit(X, counts, offset=np.log(days)).summary()
    actual = ol.Poisson().fit(X, counts / days, sample_weight=days).summary()
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_the_unit_of_a_rate_changes_only_the_intercept():
    X, counts, offset, _ = simulate_counts(300, 3, seed=5)
    per_year, per_day = (ol.Poisson().fit(X, counts / np.exp(offset) / unit) for unit in (1, 365))
    np.testing.assert_allclose(per_day.summary().iloc[1:, :2], per_year.summary().iloc[1:, :2], rtol=1e-3)
    np.testing.assert_allclose(365 * per_day.predict(X), per_year.predict(X), rtol=1e-3)


def test_the_bootstrap_allows_for_overdispersion_too():
    X, counts, offset, _ = simulate_counts(300, 3, seed=6, overdispersion=2.0)
    default, bootstrapped = (ol.Poisson(name).fit(X, counts, offset=offset) for name in ("auto", "bootstrap"))
    np.testing.assert_allclose(bootstrapped.summary()["se"], default.summary()["se"])
    assert "least squares" not in " ".join(default.notes_)


def test_a_poor_fit_to_a_few_rows_gives_a_warning():
    with pytest.warns(ol.OutlastWarning, match="too few rows"):
        ol.Poisson().fit({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, [100, 300, 300, 100])


def test_person_time_in_place_of_its_logarithm_is_detected():
    X, counts, offset, _ = simulate_counts(300, 2, seed=7)
    with pytest.raises(ol.InputError, match="logarithm of person-time"):
        ol.Poisson().fit(X, counts, offset=365 * np.exp(offset))
    with pytest.raises(ol.InputError, match="logarithm of person-time"):
        ol.Poisson().fit(X, counts, offset=offset).predict(X, offset=1000)
    with pytest.warns(ol.OutlastWarning, match="give its logarithm"):
        ol.Poisson(None).fit(X, counts, offset=5 * np.exp(offset))


def test_the_error_for_an_infinite_offset_names_zero_person_time():
    with pytest.raises(ol.InputError, match=r"infinite in row 2; an offset .* zero person-time"):
        ol.Poisson().fit({"x": [0, 1, 0, 1]}, [1, 0, 2, 3], offset=[0.0, -np.inf, 1.0, 1.0])


def test_the_note_on_no_signal_does_not_mention_strata():
    model = ol.Poisson().fit({"x": np.arange(120) % 2}, np.arange(120) // 2 % 3)
    assert "apart from any offset, every observation gets the overall rate" in " ".join(model.notes_)
