"""Aalen-Johansen state probabilities and mean times, against R, numerical derivatives and their invariances."""

import numpy as np
import pandas as pd
import pytest
from histories import STATES, build_state_outcome, simulate_histories, split_rows
from matplotlib.figure import Figure
from support import evaluate_in_r

import outlast as ol
from outlast.data.risk_sets.state_influence import compute_state_influence
from outlast.data.risk_sets.state_sets import StateSets

TIMES = [2.7, 5.0, 8.0]
R_SETUP = """
d <- d[order(d$id, d$start), ]; states <- c("well", "ill", "dead"); times <- c(2.7, 5, 8)
d$to <- factor(d$to, c("censored", states)); d$state <- factor(d$state, states)
fit_curves <- function(...) suppressWarnings(
    survfit(Surv(start, stop, to) ~ 1, d, id = id, istate = state, weights = weight, ...))
f <- fit_curves(); s <- summary(f, times); later <- summary(fit_curves(start.time = 2.1, p0 = c(0, 1, 0)), times)
"""


def assert_equal(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), rtol=0, atol=tolerance)


def fit_rows(rows, **options):
    return ol.AalenJohansen(**options).fit(build_state_outcome(rows), sample_weight=rows["weight"])


def collect_estimates(curve):
    return np.vstack([curve.state_summary(TIMES), curve.time_in_states_summary(8)])


@pytest.mark.parametrize(("ties", "ill_share"), [(True, 0.0), (False, 0.0), (True, 0.3)])
def test_equals_r_with_weights_and_delayed_entry(tmp_path, ties, ill_share):
    rows = simulate_histories(150, ties=ties, ill_share=ill_share)
    rows.to_csv(tmp_path / "rows.csv")
    r = evaluate_in_r(
        tmp_path / "rows.csv", R_SETUP, p="t(s$pstate)", se="t(s$std.err)", lower="t(s$lower)",
        later="t(cbind(later$pstate, later$std.err))", mean='summary(f, rmean = 8)$table[, "rmean"]',
    )  # fmt: skip
    curve = fit_rows(rows)
    summary = curve.state_summary(TIMES)
    assert_equal(summary["probability"], r["p"])
    assert_equal(curve.predict_time_in_states(8), r["mean"])
    if not ill_share:  # with an estimated initial distribution, the errors of survival 3.5 differ from those of 3.8
        assert_equal(summary[["se", "ci_lower"]].T, [r["se"], r["lower"]])
    later = fit_rows(rows, start_time=2.1, start_state="ill").state_summary(TIMES)
    assert_equal(later[["probability", "se"]].T, r["later"])


def test_errors_with_several_initial_states_equal_r_3_8():
    """survfit(Surv(start, stop, to) ~ 1, id = id, istate = state)$std.auc, whose origin is the first transition."""
    to_state = ["ill", "dead", "ill", "censored", "dead", "dead"]
    initial = ["well", "ill", "well", "well", "ill", "well"]
    start = [1 - 1e-7] * 4 + [2.5, 1 - 1e-7]
    y = ol.Outcome.from_transitions(range(6), start, [1, 2, 3, 4, 5, 6], to_state, initial_state=initial)
    se = ol.AalenJohansen().fit(y).time_in_states_summary(6)["se"]
    assert_equal(se[STATES], [1.003992, 0.334664, 0.8197561], 1e-6)


@pytest.mark.filterwarnings("ignore:Few subjects are at risk")
@pytest.mark.parametrize(
    "options",
    [{}, {"start_time": 2}, *({"start_time": 2, "start_state": "ill", "landmark": flag} for flag in (False, True))],
)
@pytest.mark.parametrize("ties", [True, False])
def test_errors_are_the_derivatives_in_each_subjects_weight(options, ties):
    rows = simulate_histories(30, seed=1, ties=ties)
    y = build_state_outcome(rows)

    def estimate(subject, change):
        weight = rows["weight"] * (1 + change * (rows["id"] == subject))
        curve = ol.AalenJohansen(**options).fit(y, sample_weight=weight)
        return np.r_[curve.predict_state_probabilities(TIMES).to_numpy().T.ravel(), curve.predict_time_in_states(8)]

    influence = [(estimate(subject, 1e-5) - estimate(subject, -1e-5)) / 2e-5 for subject in range(30)]
    assert_equal(collect_estimates(fit_rows(rows, **options))[:, 1], np.linalg.norm(influence, axis=0), 1e-8)


def test_errors_stay_accurate_when_a_state_empties_hundreds_of_times():
    """Short stays in "ill" make the product of the steps singular again and again, while long stays span them."""
    rng = np.random.default_rng(0)
    stop = rng.exponential(np.resize([30, 0.05], (100, 30))).cumsum(axis=1)
    start = np.column_stack([np.zeros(100), stop[:, :-1]])
    to_state = np.resize(["ill", "entry"], (100, 30))
    y = ol.Outcome.from_transitions(np.repeat(np.arange(100), 30), start.ravel(), stop.ravel(), to_state.ravel(), None)
    curve, states = ol.AalenJohansen().fit(y), StateSets(y)
    mean_time, influence = compute_state_influence(states, 1, 400.0, 0.0)
    expected = [mean_time, np.linalg.norm(np.bincount(y.subject, influence))]
    np.testing.assert_allclose(curve.time_in_states_summary(400).loc["ill", ["mean_time", "se"]], expected, rtol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_probabilities_sum_to_one_and_splitting_rows_changes_nothing(seed):
    rows = simulate_histories(60, seed, ties=seed % 2)
    options = [{}, {"start_time": 1.2}, {"start_time": 1.2, "start_state": "well", "landmark": True}][seed % 3]
    curve = fit_rows(rows, **options)
    assert_equal(curve.predict_state_probabilities(np.linspace(1.2, 20)).sum(axis=1), np.ones(50))
    assert curve.predict_time_in_states(9).sum() == pytest.approx(9 - curve.start_time_)
    assert_equal(collect_estimates(fit_rows(split_rows(rows, seed), **options)), collect_estimates(curve))


def test_counts_equal_repeated_subjects_and_zero_weights_equal_omitted_ones():
    rows = simulate_histories(60).assign(weight=lambda table: table["id"] % 3)
    repeated = pd.concat([rows[rows["weight"] > 0], rows[rows["weight"] > 1].assign(id=rows["id"] + 100)])
    assert_equal(
        collect_estimates(fit_rows(rows, robust=False)), collect_estimates(fit_rows(repeated.assign(weight=1)))
    )


def test_competing_risks_are_a_special_case():
    rng = np.random.default_rng(0)
    time, cause = rng.integers(1, 12, 80), rng.integers(0, 3, 80)
    competing = ol.AalenJohansen().fit(ol.Outcome.competing(time, cause))
    multistate = ol.AalenJohansen().fit(ol.Outcome.from_transitions(range(80), 0 * time, time, cause, 0))
    assert_equal(collect_estimates(competing), collect_estimates(multistate))
    assert_equal(multistate.incidence_summary(2, TIMES), competing.incidence_summary(2, TIMES))
    expected = [competing.restricted_mean(8), competing.restricted_mean_se(8)]
    assert_equal(competing.time_in_states_summary(8).loc["entry", ["mean_time", "se"]], expected)
    later = ol.AalenJohansen(start_time=2).fit(ol.Outcome.competing(time, cause))
    assert_equal(later.survival(TIMES), competing.survival(TIMES) / competing.survival(2))
    assert_equal(later.predict_state_probabilities(TIMES), competing.predict_state_probabilities(TIMES, start_time=2))


def test_markov_and_landmark_estimates_by_hand():
    """Subjects 0 and 1 are ill at time 2, and 0 dies at 4. Subject 2 falls ill at 3, so only Markov counts it."""
    to_state = ["ill", "dead", "ill", "censored", "ill", "censored"]
    y = ol.Outcome.from_transitions([0, 0, 1, 1, 2, 2], [0, 1, 0, 2, 0, 3], [1, 4, 2, 6, 3, 6], to_state)
    curve = ol.AalenJohansen().fit(y)
    assert_equal(curve.predict_state_probabilities([2, 5], 2, "ill"), [[0, 1, 0], [0, 2 / 3, 1 / 3]])
    assert_equal(curve.predict_time_in_states(5, 2, "ill"), [0, 2 + 2 / 3, 1 / 3])
    landmark = ol.AalenJohansen(start_time=2, start_state="ill", landmark=True).fit(y)
    assert_equal(landmark.predict_state_probabilities(5), [0, 0.5, 0.5])
    assert landmark.notes_ == ["Landmark estimate from the 2 subjects in the state 'ill' at time 2."]
    assert curve.transitions_ == (("entry", "ill"), ("ill", "dead"))


def test_subjects_without_transitions_stay_in_their_states():
    y = ol.Outcome.from_transitions(range(4), [0] * 4, [1, 2, 3, 4], ["censored"] * 4, initial_state=list("abbb"))
    assert_equal(
        ol.AalenJohansen().fit(y).state_summary(2)[["probability", "se"]].T, [0.25, 0.75, *[0.75**0.5 / 4] * 2]
    )


def test_an_early_transition_among_few_subjects_warns():
    start = np.r_[0, np.full(40, 2.0)]
    y = ol.Outcome.from_transitions(range(41), start, start + np.arange(1, 42), ["dead"] * 41, None)
    with pytest.warns(ol.OutlastWarning, match="single transition moves 100% .* later start_time"):
        ol.AalenJohansen().fit(y)
    assert ol.AalenJohansen(start_time=2).fit(y).cumulative_incidence(4, "dead") == pytest.approx(1 / 40)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: fit_rows(rows).survival(1), "no single survival curve"),
        (lambda rows: fit_rows(rows).cumulative_incidence(1, "ill"), "'ill' is not absorbing"),
        (lambda rows: fit_rows(rows).predict_state_probabilities(5, start_time=2), "needs a start_state"),
        (lambda rows: fit_rows(rows).predict_state_probabilities(1, 2, "ill"), "times must not be before"),
        (lambda rows: fit_rows(rows, start_time=2).state_summary(1), "times must not be before"),
        (lambda rows: fit_rows(rows, start_time=2).predict_time_in_states(1), "until must not be before"),
        (lambda rows: fit_rows(rows, start_time=2).predict_time_in_states(5, 1, "ill"), "start_time must not be"),
        (lambda rows: fit_rows(rows, start_time=99), "No subject is under observation just after time 99"),
        (lambda rows: fit_rows(rows, start_state="dead"), "No subject .* in the state 'dead'"),
        (lambda rows: fit_rows(rows, start_state="sick"), "start_state has the unknown state 'sick'"),
        (lambda rows: fit_rows(rows, landmark=True), "needs a start_time"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises(ol.InputError, match=message):
        call(simulate_histories(40))


def test_saved_curves_keep_their_answers_and_no_ids(tmp_path):
    rows = simulate_histories(60).assign(id=lambda table: "patient" + table["id"].astype(str))
    curve = fit_rows(rows, start_time=1, start_state="ill")
    curve.save(tmp_path / "model")
    loaded = ol.load(tmp_path / "model")
    assert_equal(collect_estimates(loaded), collect_estimates(curve), 0)
    assert_equal(loaded.predict_state_probabilities(5, 3, "well"), curve.predict_state_probabilities(5, 3, "well"), 0)
    assert (loaded.states_, loaded.notes_) == (tuple(STATES), curve.notes_)
    assert "Markov" in loaded._repr_html_()
    assert b"patient1" not in (tmp_path / "model").read_bytes()


def test_a_state_of_few_subjects_is_saved_only_for_private_use(tmp_path):
    to_state = ["ill", *["dead"] * 10]
    curve = ol.AalenJohansen().fit(
        ol.Outcome.from_transitions([0, *range(10)], [0, 1, *[0] * 9], range(1, 12), to_state, None)
    )
    with pytest.raises(ol.InputError, match="Fewer than 5 subjects are followed in 'ill'"):
        curve.save(tmp_path / "model")
    curve.save(tmp_path / "model", keep_private=True)


def test_plots_draw_each_groups_estimate():
    rows = simulate_histories(80)
    y, is_odd = build_state_outcome(rows), (rows["id"] % 2 == 1).to_numpy()
    ax = ol.plots.state_probabilities(y, is_odd, states="ill", start_time=1, at_risk=True, ax=Figure().subplots())
    times, drawn = ax.lines[1].get_data()
    assert_equal(drawn, ol.AalenJohansen(start_time=1).fit(y[is_odd]).predict_state_probabilities(times)["ill"])
    ax = ol.plots.state_probabilities(y, stacked=True, ax=Figure().subplots())
    assert [text.get_text().strip() for text in ax.get_legend().texts] == STATES
    with pytest.raises(ol.InputError, match="one group"):
        ol.plots.state_probabilities(y, is_odd, stacked=True)


def test_predicted_states_draws_the_mean_prediction():
    X, y = ol.simulate.illness_death_study(100, [[0.5], [0.0], [0.3]])
    model = ol.MultiStateCox(correction=None).fit(X, y)
    ax = ol.plots.predicted_states(model, X[:3], [1, 2], states="ill", ax=Figure().subplots())
    assert_equal(ax.lines[0].get_ydata(), model.predict_state_probabilities(X[:3], [1, 2])[:, :, 1].mean(axis=0))
