"""The exact conditional likelihood, against R and by enumeration."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r
from trial_data import build_outcome, simulate_trial

import outlast as ol
from benchmarks.matched_sets import simulate_matched_sets
from outlast.data.risk_sets import RiskSets
from outlast.families.exact_cox import ExactCoxFamily


@pytest.fixture
def tied_table():
    table = simulate_trial(150)
    return table.assign(time=np.ceil(table["time"] * 20) / 20, entry=np.floor(table["entry"] * 20) / 20)


@pytest.mark.parametrize("entry", [False, True])
def test_tied_survival_times_match_r(tied_table, entry, tmp_path):
    tied_table = tied_table[:40] if entry else tied_table  # with delayed entry, R enumerates the subsets
    tied_table.to_csv(file := tmp_path / "table.csv")
    response = "Surv(entry, time, event)" if entry else "Surv(time, event)"
    setup = f"f <- coxph({response} ~ arm + age + strata(sex) + offset(weight), d, ties = 'exact')"
    expected = evaluate_in_r(file, setup, coef="coef(f)", covariance="f$var", loglik="f$loglik")
    model = ol.Cox("exact", correction=None, formula="arm + age")
    model.fit(tied_table, build_outcome(tied_table, entry), strata="sex", offset="weight")
    assert_close(model.coef_, expected["coef"])
    assert_close(model.coef_covariance_.ravel(), expected["covariance"])
    assert_close([model.null_log_likelihood_, model.log_likelihood_], expected["loglik"])


def test_matched_sets_match_clogit(tmp_path):
    X, y, sets = simulate_matched_sets(np.array([0.8, -0.5]), 40, np.random.default_rng(0))
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "case": 1 * y.event, "set": sets}).to_csv(file := tmp_path / "sets.csv")
    expected = evaluate_in_r(file, "f <- clogit(case ~ a + b + strata(set), d)", coef="coef(f)", covariance="f$var")
    model = ol.Cox("exact", correction=None).fit(X, y, strata=sets)
    assert_close(model.coef_, expected["coef"])
    assert_close(model.coef_covariance_.ravel(), expected["covariance"])


def test_one_set_matches_enumeration_of_its_subsets():
    rng, event = np.random.default_rng(1), np.array([1, 0, 1, 0, 0, 1, 0])
    eta, family = 3 * rng.standard_normal(7), ExactCoxFamily(RiskSets(ol.Outcome(np.ones(7), event)))
    subsets = np.array([np.isin(np.arange(7), subset) for subset in combinations(range(7), 3)], dtype=float)
    odds = np.exp(subsets @ eta)
    covariance, point = np.cov(subsets.T, aweights=odds, ddof=0), family.evaluate(eta)
    assert_close(point.loss, np.log(odds.sum()) - event @ eta)
    assert_close(point.gradient, odds @ subsets / odds.sum() - event)
    assert_close(family.compute_information(np.eye(7), point), covariance)
    assert_close(family.compute_hessian_diagonal(point), covariance.diagonal())
    moved_losses = [family.evaluate(eta + step).loss - point.loss for step in np.eye(7)]
    assert_close(family.compute_row_losses(point, slice(None), eta + 1), moved_losses)
    draws = np.array([family.sample_events(eta, rng) for _ in range(2000)])
    assert (draws.sum(axis=1) == 3).all()
    np.testing.assert_allclose(draws.mean(axis=0), point.gradient + event, atol=0.04)


def test_default_corrects_matched_sets():
    coef, slopes = np.r_[np.full(10, 0.3), np.zeros(10)], []
    for seed in range(25):
        X, y, sets = simulate_matched_sets(coef, 40, np.random.default_rng(seed))
        summary = ol.Cox("exact").fit(X, y, strata=sets).summary()
        slopes.append(summary[["coef", "coef_uncorrected"]].T @ coef / (coef @ coef))
    default, mle = np.mean(slopes, axis=0)
    assert abs(default - 1) < 0.1
    assert mle > 1.12


def test_separated_and_incomplete_matched_sets_have_finite_estimates(tmp_path):
    rng = np.random.default_rng(0)
    X, y, sets = simulate_matched_sets(np.full(55, 0.6), 40, rng)
    model = ol.Cox("exact").fit(X, y, strata=sets)
    assert model.overfitting_.is_stabilised
    assert np.isfinite(model.summary()["se"]).all()
    X, y, sets = simulate_matched_sets(np.array([1.0, 0.0]), 80, rng)
    X[::6, 0] = np.nan
    model = ol.Cox("exact", imputations=5).fit(X, y, strata=sets)
    assert model.coef_[0] == pytest.approx(1, abs=0.4)
    model.save(tmp_path / "model.outlast")
    assert "exact conditional likelihood" in ol.load(tmp_path / "model.outlast").describe_model()


def test_without_ties_it_is_the_default_fit():
    table = simulate_trial(100)
    X, y = table[["arm", "age"]], build_outcome(table)
    assert_close(ol.Cox("exact").fit(X, y).coef_, ol.Cox().fit(X, y).coef_)


def test_report_omits_the_checks(tied_table, tmp_path):
    X, y = tied_table[["arm", "age", "site", "sex"]], build_outcome(tied_table)
    ol.write_report(ol.Cox("exact").fit(X, y, strata=["site", "sex"]), X, y, tmp_path / "report.html", treatment="arm")
    assert "no tests of its assumptions" in (tmp_path / "report.html").read_text()


def test_limits_are_named(tied_table):
    X, y = tied_table[["arm", "age"]], build_outcome(tied_table)
    model = ol.Cox("exact").fit(X, y)
    assert any("corrected only in more than 30 matched sets" in note for note in model.notes_)
    with pytest.raises(ol.InputError, match="need ties='efron'"):
        model.residuals(X, y)
    with pytest.raises(ol.InputError, match="takes no weights"):
        ol.Cox("exact").fit(X, y, sample_weight=tied_table["count"])
    with pytest.raises(ol.InputError, match="takes no penalty"):
        ol.Cox("exact", penalty="ridge").fit(X, y)
    with pytest.raises(ol.InputError, match="matched sets"):
        ol.Cox("exact", correction="bootstrap").fit(X, y)
