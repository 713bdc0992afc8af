"""`MultiStateCox`: agreement with R and with single-event fits, its options, and its invariances."""

import numpy as np
import pandas as pd
import pytest
from histories import build_state_outcome, simulate_histories, split_rows
from sklearn.model_selection import GroupKFold, cross_val_score
from support import TABLE_A, assert_close, evaluate_in_r

import outlast as ol
from outlast.data.transitions import extract_transition
from outlast.replica.cox import CoxDistribution, FollowUpCells, InflowCoxDistribution
from outlast.simulate.extended import competing_study

COEF = np.array([[0.7, 0.0, -0.4], [0.0, 0.5, 0.3], [0.3, 0.5, 0.0]])
TIMES = [0.4, 1.2]


def simulate_study(subject_count=200, **options):
    X, y = ol.simulate.illness_death_study(subject_count, COEF, **options)
    return pd.DataFrame(X, columns=list("abc")), y


def add_covariates(rows):
    values = np.random.default_rng(0).normal(size=(rows["id"].max() + 1, 2))[rows["id"]]
    return rows.assign(a=values[:, 0], b=values[:, 1])


def get_note_texts(model, code):
    return " ".join(note.text for note in model.model_.notes if note.code == code)


R_SETUP = """
m <- transform(mgus2[1:400, ], onset = ptime - 0.5 * (pstat == 1 & ptime == futime))
g <- tmerge(m[c("id", "age", "sex")], m, id = id, death = event(futime, death), pcm = event(onset, pstat))
g <- with(g, data.frame(id, a = age, b = 1 * (sex == "M"), stop = tstop, to = pmax(pcm, 2 * death),
    start = ifelse(tstart == 0 & id %% 3 == 0, floor(0.3 * tstop), tstart), w = 0.5 + (id %% 7) / 4))
m <- transform(myeloid[1:100, ], crtime = crtime - (!is.na(txtime) & crtime == txtime))
h <- tmerge(m[c("id", "trt", "sex")], m, id = id, death = event(futime, death), cr = event(crtime), sct = event(txtime))
h <- with(h, data.frame(id, a = 1 * (trt == "B"), b = 1 * (sex == "m"), stop = tstop,
    to = pmax(cr, 2 * sct, 3 * death), start = tstart, w = 1 + id %% 2))
all <- Surv(start, stop, factor(to)) ~ a + b
shared <- list(Surv(start, stop, factor(to)) ~ 1, 1:2 ~ a + b, 1:3 + 2:3 ~ a / common, 1:3 ~ b)
collect <- function(fit, d, times) {
    coef <- coef(fit, matrix = TRUE)
    se <- c(0, sqrt(diag(vcov(fit))))[fit$cmap + 1]
    columns <- order(colnames(coef))
    curves <- summary(survfit(fit, d[c(1, 40), c("a", "b")]), times = times)$pstate
    c(coef[c("a", "b"), columns], array(se, dim(coef), dimnames(coef))[c("a", "b"), columns], fit$loglik[2],
      fit$concordance[6], aperm(curves, c(3, 1, 2)))
}
fit_efron <- function(formula, d) {  # in version 3.5, any value of `ties` selects Breslow's method
    fit <- eval(bquote(coxph(.(formula), .(d), id = id, weights = w)))
    if (fit$method == "efron") fit else eval(bquote(coxph(.(formula), .(d), id = id, weights = w, ties = "efron")))
}
"""
R_CASES = {
    "efron": ("g", "fit_efron(all, g)", {}),
    "breslow": ("g", "coxph(all, g, id = id, weights = w, ties = 'breslow')", {"ties": "breslow"}),
    "shared": ("g", "fit_efron(shared, g)", {"shared": {"a": "* -> 2"}, "restricted": {"b": "entry -> *"}}),
    "myeloid": ("h", "fit_efron(all, h)", {}),
}


def test_maximum_likelihood_equals_r_with_ties_weights_and_delayed_entry():
    calls = {name: f"collect({fit}, {table}, c(60, 200))" for name, (table, fit, _) in R_CASES.items()}
    results = evaluate_in_r(TABLE_A, R_SETUP, g="as.matrix(g)", h="as.matrix(h)", **calls)
    for name, (table, _, options) in R_CASES.items():
        rows = pd.DataFrame(results[table].reshape(-1, 7), columns=["id", "a", "b", "stop", "to", "start", "w"])
        states = ["entry", *range(1, int(rows["to"].max()) + 1)]
        y = ol.Outcome.from_transitions(rows["id"], rows["start"], rows["stop"], rows["to"], 0, states=states)
        model = ol.MultiStateCox(correction=None, **options).fit(rows[["a", "b"]], y, sample_weight=rows["w"])
        totals = model.log_likelihood_, model.score(rows, y, sample_weight=rows["w"])
        probabilities = model.predict_state_probabilities(rows.iloc[[0, 39]], [60, 200])
        actual = np.r_[model.coef_.ravel(), model.summary()["se"].fillna(0), totals, probabilities.ravel()]
        np.testing.assert_allclose(actual, results[name], rtol=1e-5, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("options", [{}, {"penalty": "lasso", "alpha": 0.02}, {"formula": "s(a, 5) + b"}])
def test_first_transition_equals_cox_on_its_rows(options):
    X, y = simulate_study(rates=(1, 0.5, 1e-9))
    rows, outcome = extract_transition(y, 0, 1)
    model = ol.MultiStateCox(**options).fit(X.iloc[rows], y[rows])
    assert_close(model.coef_[0], ol.Cox(**options).fit(X.iloc[rows], outcome).coef_, 1e-4)


def test_restarting_clock_equals_cox_on_durations():
    X, y = simulate_study(clock="reset")
    rows, outcome = extract_transition(y, 1, 2)
    expected = ol.Cox().fit(X.iloc[rows], ol.Outcome(outcome.time - outcome.entry, outcome.event)).summary()
    assert_close(ol.MultiStateCox(clock="reset").fit(X, y).summary(part=("ill", "dead")), expected, 1e-4)


def test_competing_risks_equal_cause_specific_cox():
    X, y = competing_study(200, COEF[:2])
    model, expected = ol.MultiStateCox().fit(X, y), ol.CauseSpecificCox().fit(X, y)
    assert_close(model.summary(), expected.summary())
    incidence = expected.predict_cumulative_incidence(X[:5], TIMES, 2)
    assert_close(model.predict_state_probabilities(X[:5], TIMES)[..., 2], incidence)


@pytest.mark.filterwarnings("ignore:.*entered at an unknown time")
@pytest.mark.parametrize("options", [{}, {"clock": "reset", "shared": {"a": "* -> dead"}}])
def test_splitting_and_shuffling_rows_changes_nothing(options):
    rows = add_covariates(simulate_histories(120)).assign(a=lambda table: table["a"].mask(table["id"] % 9 == 0))
    results = []
    for table in (rows, split_rows(rows).sample(frac=1, random_state=1)):
        model = ol.MultiStateCox(formula="a + ns(b, 2)", imputations=5, **options)
        model.fit(table, build_state_outcome(table), sample_weight="weight")
        assert model.n_rows_ == len(table)
        assert model.was_fitted_on(build_state_outcome(table), table)
        probabilities = model.predict_state_probabilities(rows[:4], [2, 6])
        assert_close(probabilities.sum(axis=2), 1.0, 1e-12)
        results.append(np.r_[model.summary().to_numpy(float).ravel(), probabilities.ravel()])
    assert_close(*results, 1e-4)


def test_rows_with_a_changed_covariate_are_not_merged():
    rows = split_rows(add_covariates(simulate_histories(80)))
    rows["a"] += rows.index >= len(rows) // 2
    y = build_state_outcome(rows)
    at_risk, outcome = extract_transition(y, 0, 1)
    expected = ol.Cox(correction=None, robust=True).fit(rows[["a", "b"]].iloc[at_risk], outcome).summary()
    assert_close(ol.MultiStateCox(correction=None).fit(rows[["a", "b"]], y).summary(part="well -> ill"), expected)


def test_imputation_uses_every_transition():
    """Half of `a` is missing, by the outcome. Imputing without the outcome would halve its effects."""
    coef = np.array([[1.0, 0.0], [0.0, 0.3], [-1.0, 0.0]])
    X, y = ol.simulate.illness_death_study(1000, coef)
    is_missing = np.random.default_rng(0).random(1000) < np.where(y.time[:1000] < 0.4, 0.7, 0.3)
    X[is_missing[y.subject], 0] = np.nan
    np.testing.assert_allclose(ol.MultiStateCox(imputations=8).fit(X, y).coef_, coef, atol=0.2)


def test_shared_coefficients_are_counted_once_and_can_be_tested():
    X, y = simulate_study()
    free, shared = ol.MultiStateCox().fit(X, y), ol.MultiStateCox(shared=["entry -> dead", "ill->dead"]).fit(X, y)
    assert_close(shared.summary(part="entry -> dead"), shared.summary(part="ill -> dead"))
    assert_close(shared.aic_ + 2 * shared.log_likelihood_, 12)
    weights = {"ill -> dead: a": 1, "transition entry -> dead: a": -1}
    contrast, rows = free.contrast(weights), free.summary().iloc[[6, 3]]
    assert_close(contrast[["coef", "se"]], [rows["coef"] @ [1, -1], np.hypot(*rows["se"])])
    with pytest.raises(ol.InputError, match="do not cancel"):
        shared.contrast(weights)
    with pytest.raises(ol.InputError, match="compared by aic_"):
        ol.compare_nested_models(shared, free)


@pytest.mark.parametrize("penalty", ["ridge", "lasso", "spike-slab"])
def test_penalised_groups_are_split_and_saved(penalty, tmp_path):
    X, y = simulate_study(100)
    options = {"shared": {"b": "* -> dead"}, "restricted": {"c": "entry -> *"}, "unpenalized": ["b"]}
    model = ol.MultiStateCox(penalty=penalty, **options).fit(X, y, strata=y.subject % 2 * (y.from_state == 0))
    assert model.coef_[1, 1] == model.coef_[2, 1] != 0 == model.coef_[2, 2]
    model.save(tmp_path / "model")
    limits = [fit.predict_state_interval(X[:2], TIMES, strata=[0, 1]) for fit in (model, ol.load(tmp_path / "model"))]
    assert_close(*limits)


def test_transition_without_events_is_reported():
    X, y = simulate_study(rates=(1, 0.5, 1e-9))
    with pytest.warns(ol.OutlastWarning, match="lack of events.*'ill -> dead'"):
        model = ol.MultiStateCox().fit(X, y)
    assert model.transitions_ == (("entry", "ill"), ("entry", "dead"))
    X, y = simulate_study(rates=(1, 1e-9, 1))
    assert "'entry -> dead'" in get_note_texts(ol.MultiStateCox().fit(X, y), "transitions_without_events")
    with pytest.warns(ol.OutlastWarning, match="'entry -> dead'"):
        ol.MultiStateCox(transitions=["entry -> ill", "entry -> dead", "ill -> dead"]).fit(X, y)


@pytest.mark.filterwarnings("ignore:.*no coefficient can be estimated")
@pytest.mark.parametrize("rates", [(1, 0.01, 1), (0.03, 1, 1), (0.1, 1, 1)])
def test_rare_transition_has_moderate_predictions(rates):
    """These have two events; a few subjects at risk; and fewer at risk than covariates."""
    X, y = ol.simulate.illness_death_study(200, np.pad(COEF, ((0, 0), (0, 22))), rates=rates, random_state=1)
    model = ol.MultiStateCox().fit(X, y)
    assert min(part.event_count for part in model.model_.parts) < 20
    assert np.isfinite(model.coef_).all()
    assert model.predict(X).std(axis=0).max() < 1.5
    assert np.isfinite(model.predict_state_interval(X[:3], TIMES)).all()


def test_transition_with_no_more_events_than_coefficients_gets_only_a_baseline():
    X, y = ol.simulate.illness_death_study(200, np.pad(COEF, ((0, 0), (0, 3))), rates=(1, 0.01, 1), random_state=1)
    with pytest.warns(ol.OutlastWarning, match="entry -> dead: .*no coefficient can be estimated"):
        model = ol.MultiStateCox().fit(X, y)
    assert model.coef_.any(axis=1).tolist() == [True, False, True]


def test_covariate_of_a_later_state_is_not_copied_to_earlier_rows():
    X, y = simulate_study()
    is_ill = y.from_state == y.states.index("ill")
    late = X.assign(c=X["c"].where(is_ill))
    with pytest.raises(ol.InputError, match=r"'c' is empty in every row in the state 'entry'.*'ill -> \*'"):
        ol.MultiStateCox().fit(late, y)
    with pytest.raises(ol.InputError, match="'a:c'"):
        ol.MultiStateCox(formula="a * c", restricted={"c": "ill -> *"}).fit(late, y)
    model = ol.MultiStateCox(correction=None, restricted={"c": "ill -> *"})
    assert_close(model.fit(late, y).coef_.copy(), model.fit(X, y).coef_)
    baseline = X.assign(c=X["c"].mask(is_ill))
    assert_close(model.fit(baseline, y).coef_.copy(), model.fit(X, y).coef_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clock": "back"}, "clock must be"),
        ({"shared": "entry -> dead"}, "two or more transitions"),
        ({"shared": "* -> gone"}, "not a transition.*'entry', 'ill', 'dead'"),
        ({"shared": {"z": "* -> dead"}}, "'z', which is not a term"),
        ({"restricted": ["a"]}, "must map a term"),
        ({"transitions": "* -> dead"}, "has the transition 'entry -> ill' in .*row"),
        ({"formula": "s(a)", "shared": "* -> dead"}, "cannot go with shared"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.MultiStateCox(**options).fit(*simulate_study())


def test_cross_validation_is_by_subject_or_refused():
    X, y = simulate_study()
    assert cross_val_score(ol.MultiStateCox(), X, y, groups=y.subject, cv=GroupKFold(3)).mean() > 0.6
    with pytest.raises(ol.InputError, match="GroupKFold"):
        ol.evaluate(ol.MultiStateCox(), X, y)
    with pytest.raises(ol.InputError, match="from_transitions"):
        ol.MultiStateCox().fit(X, ol.Outcome(y.time, y.event))


def test_replica_equations_for_inflow_reduce_to_the_usual_ones_without_late_entry():
    cells = FollowUpCells.from_censoring(0.3, 48)
    assert_close(InflowCoxDistribution(cells, 1.0).mass.sum(axis=0), CoxDistribution(cells, 1.0).mass.sum(axis=0), 0.05)


def test_a_trial_analysis_is_refused_with_a_remedy():
    X, y = ol.simulate.illness_death_study(50, COEF)
    with pytest.raises(ol.InputError, match="needs one event or competing risks"):
        ol.estimate_subgroup_effects(ol.MultiStateCox(), pd.DataFrame({"arm": X[:, 0] > 0}), y, "arm", ["arm"])
