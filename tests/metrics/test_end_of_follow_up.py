"""Scores at the end of administrative follow-up, and summaries of deep models' curves beyond it."""

import json

import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_close

import outlast as ol


def build_study(is_competing=False):
    """Follow-up is cut at time 5, with random censoring before that."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.standard_normal(300), "site": rng.integers(2, size=300)})
    event_time = rng.exponential(8 * np.exp(-X.x))
    end = np.minimum(rng.exponential(20, 300), 5.0)
    status = (event_time <= end) * (rng.integers(1, 3, 300) if is_competing else 1)
    return X, (ol.Outcome.competing if is_competing else ol.Outcome)(np.minimum(event_time, end), status)


def test_scores_at_the_last_time_by_hand():
    """Kaplan-Meier gives the events at 1 and 5 the masses 1/5 and 4/15, and each row censored at 5 has 4/15."""
    y = ol.Outcome([1, 2, 5, 5, 5], [1, 0, 1, 0, 0])
    survival = np.array([0.2, 0.5, 0.7, 0.6, 0.9])
    assert_close(ol.metrics.brier(y, survival, 5), 0.2**2 / 5 + 4 / 15 * (0.7**2 + 0.4**2 + 0.1**2))
    assert_close(ol.metrics.auc(y, 1 - survival, 5), (1 / 5 + 4 / 15 / 2) / (7 / 15))
    assert_close(ol.metrics.calibration(y, survival, 5)["observed"], 7 / 15)
    with pytest.warns(ol.OutlastWarning, match="No Brier score at 5.1"):
        assert np.isnan(ol.metrics.brier(y, survival, 5.1))


@pytest.mark.parametrize("is_competing", [False, True])
@pytest.mark.parametrize("metric", ["brier", "integrated_brier", "auc", "calibration"])
def test_a_metric_at_the_last_time_equals_that_just_before(metric, is_competing):
    X, y = build_study(is_competing)
    risk = -np.expm1(-np.outer(np.exp(X.x) / 8, [2, 5]))
    predicted = risk if is_competing or metric == "auc" else 1 - risk
    options = {"cause": 1 if is_competing else None, "strata": X.site, "sample_weight": 1.5 + X.site}
    at_end, before = (getattr(ol.metrics, metric)(y, predicted, [2, last], **options) for last in (5, 5 - 1e-6))
    assert np.isfinite(np.asarray(at_end)).all()
    assert_close(at_end, np.asarray(before))


def test_evaluate_and_compare_score_the_last_time():
    X, y = build_study()
    model = ol.Cox(correction=None).fit(X[:100], y[:100])
    at_end, before = (ol.evaluate(model, X[100:], y[100:], times=[last]) for last in (5, 5 - 1e-6))
    assert at_end.notna().all(axis=None)
    assert_close(at_end, before.to_numpy())
    table = ol.compare({"cox": ol.Cox(correction=None)}, X, y, time=5, folds=2)
    assert table.loc["cox", ["calibration_slope", "observed_expected"]].tolist() == pytest.approx([1, 1], abs=0.25)


def test_the_command_line_scores_the_last_time(run_cli):
    X, y = build_study()
    table = X.assign(time=y.time, event=y.event.astype(int))
    table[100:].to_csv("test.csv", index=False)
    training = table[:100]
    ol.Cox(correction=None).fit(X[:100], ol.Outcome(training.time, training.event)).save("model")
    result = run_cli("evaluate", "model", "test.csv", "--times", "5", "--json")
    scores = {row["metric"]: row["value"] for row in json.loads(result.out)["summary"]}
    assert 0.6 < scores["auc_5"] < 0.95


def test_a_calibration_bin_in_which_everyone_had_an_event_is_observed():
    y = ol.Outcome.competing([1, 2, 3, 4, 5, 5], [1, 2, 1, 1, 0, 0])
    table = ol.metrics.calibration_curve(y, [0.7] * 3 + [0.2] * 3, 5, cause=1, bins=2)
    assert_close(table["observed"], [1 / 3, 2 / 3])
    table = ol.metrics.calibration_curve(y.any_cause(), [0.3] * 3 + [0.8] * 3, 5, bins=2)
    assert_close(table["observed"], [1 / 3, 1])
    assert table["ci_lower"].isna().tolist() == [False, True]


def test_a_calibration_bin_has_the_sandwich_interval_with_sampling_weights():
    _, y = build_study()
    weight = np.where(y.event, 1.0, 12.5)
    row = ol.metrics.calibration_curve(y, np.full(300, 0.9), 5, bins=1, sample_weight=weight).iloc[0]
    expected = ol.KaplanMeier("log-log").fit(y, sample_weight=weight).summary([5]).iloc[0]
    assert_close(1 - row[["observed", "ci_upper", "ci_lower"]], expected[["survival", "ci_lower", "ci_upper"]])


@pytest.mark.parametrize("name", ["deep-format-1", "latent-format-1"])
def test_deep_quantiles_and_means_are_not_extrapolated(name):
    model = ol.load(ROOT / "tests" / "fixtures" / f"{name}.outlast")
    X = pd.read_csv(ROOT / "tests" / "fixtures" / "cox-format-1.csv")
    end = model.last_time_
    last_survival = model.predict_survival_function(X, end)[:, 0]
    q = 1 - (last_survival.min() + last_survival.max()) / 2
    quantiles = model.predict_quantile(X, q)
    np.testing.assert_array_equal(np.isinf(quantiles), last_survival > 1 - q)
    assert 0 < quantiles.min() <= end
    gain = model.predict_restricted_mean(X, 3 * end) - model.predict_restricted_mean(X, end)
    assert_close(gain, 2 * end * last_survival)
