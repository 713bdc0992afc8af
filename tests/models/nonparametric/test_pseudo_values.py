"""Pseudo-values against R, uncensored outcomes and numerical derivatives."""

import numpy as np
import pandas as pd
import pytest
from histories import build_state_outcome, simulate_histories, split_rows
from support import evaluate_in_r

import outlast as ol

pytestmark = pytest.mark.filterwarnings("ignore:.* subjects enter late")
TIMES = [3.0, 6.5]
R_TYPES = {"probability": "pstate", "restricted_mean": "auc"}


def simulate_rows(delayed_entry):
    """Return tied competing risks, with weights that average 1 as R's pseudo-values need."""
    rng = np.random.default_rng(0)
    time, weight = rng.integers(1, 10, 80), rng.uniform(0.3, 3, 80)
    entry = np.floor(time * rng.random(80)) * (rng.random(80) < 0.4) * delayed_entry
    columns = {"entry": entry, "time": time, "cause": rng.integers(0, 3, 80), "weight": weight / weight.mean()}
    return pd.DataFrame(columns | {"id": range(80), "arm": np.arange(80) % 2})


@pytest.mark.parametrize("delayed_entry", [False, True])
@pytest.mark.parametrize("estimand", R_TYPES)
def test_survival_and_incidence_equal_r_with_ties_and_weights(tmp_path, estimand, delayed_entry):
    rows = simulate_rows(delayed_entry)
    rows.to_csv(tmp_path / "rows.csv")
    call = "pseudo(survfit(Surv(entry, time, {}) ~ {}, d, id = id{}), c(3, 6.5), type = '{}', collapse = FALSE)"
    weights, kind = ", weights = weight", R_TYPES[estimand]
    r = evaluate_in_r(
        tmp_path / "rows.csv", "", survival=call.format("cause > 0", 1, weights, kind),
        incidence=call.format("factor(cause)", 1, weights, kind) + "[, , 3]",
    )  # fmt: skip
    y = ol.Outcome.competing(rows["time"], rows["cause"], entry=rows["entry"])
    options = {"estimand": estimand, "sample_weight": rows["weight"]}
    for outcome, cause, name in ((y.any_cause(), None, "survival"), (y, None, "survival"), (y, 2, "incidence")):
        actual = ol.compute_pseudo_values(outcome, TIMES, cause=cause, **options)
        np.testing.assert_allclose(actual.ravel(), r[name], atol=1e-9)


@pytest.mark.parametrize("estimand", R_TYPES)
@pytest.mark.parametrize("ties", [False, True])
def test_states_equal_r(tmp_path, estimand, ties):
    rows = simulate_histories(80, ties=ties, ill_share=0).sort_values(["id", "start"])
    if ties:  # with ties and recovery, R's values are not the derivatives of its estimate, so censor at recovery
        rows = rows[rows.groupby("id").cumcount() < 2].replace({"to": {"well": "censored"}})
    rows.to_csv(tmp_path / "rows.csv")
    setup = """states <- c("well", "ill", "dead"); d$to <- factor(d$to, c("censored", states))
    f <- suppressWarnings(survfit(Surv(start, stop, to) ~ 1, d, id = id, istate = factor(state, states)))"""
    r = evaluate_in_r(tmp_path / "rows.csv", setup, ill=f"pseudo(f, c(3, 6.5), type = '{R_TYPES[estimand]}')[, , 2]")
    actual = ol.compute_pseudo_values(build_state_outcome(rows), TIMES, state="ill", estimand=estimand)
    np.testing.assert_allclose(actual.ravel(), r["ill"], atol=1e-9)


def test_tied_states_follow_the_derivative_in_order_of_first_appearance():
    rows = simulate_histories(30)
    y, subjects = build_state_outcome(rows), rows.drop_duplicates("id")

    def estimate(weight):
        return ol.AalenJohansen().fit(y, sample_weight=weight).predict_state_probabilities(TIMES)["ill"].to_numpy()

    changes = [1e-5 * (rows["id"] == subject) for subject in subjects["id"]]
    slopes = np.array([estimate(rows["weight"] + h) - estimate(rows["weight"] - h) for h in changes]) / 2e-5
    expected = estimate(rows["weight"]) + subjects["weight"].sum() * slopes
    for table in (rows, split_rows(rows)):
        actual = ol.compute_pseudo_values(build_state_outcome(table), TIMES, state="ill", sample_weight=table["weight"])
        np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_without_censoring_they_are_the_outcomes_whatever_the_weights():
    rows = simulate_rows(delayed_entry=False)
    y, time = ol.Outcome(rows["time"], np.ones(80)), rows[["time"]].to_numpy()
    options = {"sample_weight": 7 * rows["weight"], "groups": rows["arm"]}
    np.testing.assert_allclose(ol.compute_pseudo_values(y, [3, 20], **options), time > [3, 20], atol=1e-12)
    actual = ol.compute_pseudo_values(y, [3, 20], estimand="restricted_mean", **options)
    np.testing.assert_allclose(actual, np.minimum(time, [3, 20]), atol=1e-12)


def test_regression_on_groups_gives_the_difference_in_restricted_means():
    rows = simulate_rows(delayed_entry=False)
    y, weight = ol.Outcome(rows["time"], rows["cause"] > 0), rows["weight"]
    pseudo = ol.compute_pseudo_values(y, 7, estimand="restricted_mean", groups=rows["arm"], sample_weight=weight)
    model = ol.Linear(correction=None, robust=True).fit(rows[["arm"]], pseudo[:, 0], sample_weight=weight)
    expected = ol.compare_groups(y, rows["arm"], rmst_horizon=7, sample_weight=weight).set_index("estimand")
    actual = model.summary().loc["arm", ["coef", "se"]].to_numpy(float)
    np.testing.assert_allclose(actual, expected.loc["rmst_difference", ["estimate", "se"]].to_numpy(float), rtol=0.02)


def test_delayed_entry_warns():
    with pytest.warns(ol.OutlastWarning, match="1 of 3 subjects enter late"):
        ol.compute_pseudo_values(ol.Outcome([2, 3, 4], [1, 1, 0], entry=[0, 0, 1]), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs state="),
        ({"state": "sick"}, "unknown state 'sick'"),
        ({"state": "ill", "times": 99}, "times has 99, but follow-up ends at"),
        ({"state": "ill", "estimand": "rmst"}, "estimand must be one of"),
        ({"state": "ill", "groups": [0, 1, 1]}, "'groups' changes within a subject in row 2"),
        ({"state": "ill", "sample_weight": [1, 2, 1]}, "'sample_weight' changes within a subject in row 2"),
        ({"state": "ill", "groups": ["a", "a", "b"], "times": 7}, "in the group 'b' of 'groups' ends at 6"),
    ],
)
def test_invalid_arguments(options, message):
    y = ol.Outcome.from_transitions([1, 1, 2], [0, 4, 0], [4, 9, 6], ["ill", "dead", "censored"])
    with pytest.raises(ol.InputError, match=message):
        ol.compute_pseudo_values(y, **{"times": 5} | options)
