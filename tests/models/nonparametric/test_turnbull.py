"""Turnbull's curve for interval-censored times."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([0, 1, 2, 4, np.inf])), min_size=1, max_size=15))
def test_the_curve_satisfies_the_optimality_conditions(rows):
    """The log-likelihood is concave, so it is at its maximum if no point could gain from more mass."""
    lower, width = np.array(rows).T
    upper, points = lower + width, np.arange(0.0, 11.5, 0.5)[:, None]
    curve = ol.Turnbull().fit(ol.Outcome.interval(lower, upper))
    is_closed = np.isfinite(upper) & ((width == 0) | (lower == 0))
    before = np.where(is_closed & (lower == 0), 1.0, curve.survival(np.maximum(lower - 1e-6 * is_closed, 0)))
    probabilities = before - np.where(np.isfinite(upper), curve.survival(upper), 0.0)
    is_inside = ((lower < points) | (is_closed & (lower == points))) & (points <= upper)
    assert (is_inside @ (1 / probabilities)).max() < len(rows) * (1 + 1e-4)
    np.testing.assert_allclose(curve.log_likelihood_, np.log(probabilities).sum(), atol=1e-4)


def test_exact_times_give_kaplan_meier(table_a):
    y, times = ol.Outcome(table_a["time"], table_a["event"]), [0, 2, 5, 7.5, 9]
    assert_close(ol.Turnbull("log").fit(y).summary(times), ol.KaplanMeier().fit(y).summary(times))


def test_current_status_data_give_isotonic_regression(tmp_path):
    table = pd.read_csv(get_data_file("interval/miceData.csv"))
    y = ol.Outcome.interval(table["l"], table["u"])
    shares = pd.Series(y.event).groupby(y.time).agg(["mean", "size"])
    ol.Turnbull().fit(y).save(tmp_path / "curve")
    incidence = 1 - ol.load(tmp_path / "curve").survival(shares.index)
    assert_close(incidence, optimize.isotonic_regression(shares["mean"], weights=shares["size"]).x)


def test_the_curve_is_near_survfit():
    """R stops its iteration early, so it is the less exact of the two."""
    path = get_data_file("interval/IR_diabetes.csv")
    table, curve = pd.read_csv(path), "survfit(Surv(left, right, type = 'interval2') ~ 1, d)"
    expected = evaluate_in_r(path, "", curve=f"summary({curve}, times = c(10, 15, 20, 30))$surv")
    y = ol.Outcome.interval(table["left"], table["right"])
    assert_close(ol.Turnbull().fit(y).survival([10, 15, 20, 30]), expected["curve"], 1e-3)


def test_delayed_entry_is_rejected():
    with pytest.raises(ol.InputError, match="delayed entry; use Parametric"):
        ol.Turnbull().fit(ol.Outcome.interval([1, 2], [3, 4], entry=[0, 1]))
