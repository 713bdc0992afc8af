"""`Parametric` against R's `survreg`, values worked by hand, and simulations with known truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize
from scipy.stats import false_discovery_control
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol
from outlast.simulate import cox_study

DISTRIBUTIONS = ["exponential", "weibull", "lognormal", "loglogistic"]
R_INTERVAL = "Surv(ifelse({0} == 0, NA, {0}), ifelse(is.finite({1}), {1}, NA), type = 'interval2')"
R_CONTROL = "control = survreg.control(rel.tolerance = 1e-13)"
DATASETS = {
    "r_survival/lung.csv": ("Surv(time, status)", "age + sex"),
    "interval/bcdeter.csv": (R_INTERVAL.format("lower", "upper"), "treat"),
    "interval/miceData.csv": (R_INTERVAL.format("l", "u"), "grp"),
    "interval/IR_diabetes.csv": (R_INTERVAL.format("left", "right"), "gender"),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("file", DATASETS)
def test_fit_equals_survreg(file, distribution):
    table, (r_outcome, formula) = pd.read_csv(get_data_file(file)), DATASETS[file]
    if "lung" in file:
        y = ol.Outcome(table.time, table.status, event_value=2)
    else:
        y = ol.Outcome.interval(table.iloc[:, 0], table.iloc[:, 1])
    expected = evaluate_in_r(
        get_data_file(file),
        f"f <- survreg({r_outcome} ~ {formula}, d, dist = '{distribution}', {R_CONTROL})",
        coef="coef(f)",
        se="sqrt(diag(vcov(f)))[seq_along(coef(f))]",
        scalars="c(f$scale, f$loglik[2], AIC(f))",
        null_log_likelihood="f$loglik[1]",
        quantile="predict(f, d[1, ], 'quantile', p = 0.3)",
    )
    model = ol.Parametric(distribution, correction=None, formula=formula).fit(table, y)
    assert_close(model.summary()["coef"], expected["coef"])
    assert_close(model.summary()["se"], expected["se"])
    assert_close([model.scale_, model.log_likelihood_, model.aic_], expected["scalars"])
    assert_close(model.null_log_likelihood_, expected["null_log_likelihood"])
    quantile = model.predict_quantile(table[:1], 0.3)
    assert_close(quantile, expected["quantile"])
    assert_close(model.predict_survival_function(table[:1], quantile), 0.7)


def test_weights_and_clusters_equal_survreg():
    path = get_data_file("r_survival/rats.csv")
    table, call = pd.read_csv(path), "vcov(survreg(Surv(time, status) ~ rx, d, {}))[2, 2]"
    expected = evaluate_in_r(
        path, "", sample_weight=call.format("weights = 1 + litter %% 3"), cluster=call.format("cluster = litter")
    )
    y = ol.Outcome(table.time, table.status)
    for role, column in {"sample_weight": 1 + table.litter % 3, "cluster": table.litter}.items():
        model = ol.Parametric(correction=None).fit(table[["rx"]], y, **{role: column})
        assert_close(model.coef_covariance_[0], expected[role])


@pytest.mark.parametrize("distribution", ["lognormal", "loglogistic", "spline"])
def test_splitting_rows_at_a_delayed_entry_changes_nothing(distribution):
    study = cox_study(150, 2)
    X, y, rows = study.X, study.y, np.tile(np.arange(150), 2)
    cuts = y.time / 3
    split_y = ol.Outcome(np.r_[cuts, y.time], np.r_[0 * y.event, y.event], entry=np.r_[0 * cuts, cuts], subject=rows)
    expected = ol.Parametric(distribution, None).fit(X, y).summary()
    assert_close(ol.Parametric(distribution, None).fit(X[rows], split_y).summary(), expected)


def test_spline_follows_a_hazard_with_two_peaks():
    rng = np.random.default_rng(0)
    X, grid = rng.standard_normal((4000, 1)), np.linspace(0, 40, 4001)
    cumulative_hazard = integrate.cumulative_trapezoid(0.3 + 0.25 * np.cos(2 * grid) * (grid < 4), grid, initial=0)
    time = np.interp(rng.exponential(np.exp(-0.7 * X[:, 0])), cumulative_hazard, grid)
    y, times = ol.Outcome(np.minimum(time, 4), time < 4), np.array([0.5, 1.0, 2.0, 3.0])
    spline, cox = ol.Parametric("spline", df=7).fit(X, y), ol.Cox().fit(X, y)
    assert_close(spline.coef_, cox.coef_, 0.01)
    assert_close(spline.predict_survival_function([[0.0]], times), cox.predict_survival_function([[0.0]], times), 0.02)
    assert spline.aic_ < ol.Parametric().fit(X, y).aic_ - 100


def test_exponential_by_hand():
    """Each group's rate is its events over its time, and the restricted mean is (1 - exp(-rate t)) / rate."""
    model = ol.Parametric("exponential", None).fit([[0], [0], [1], [1]], ol.Outcome([1, 3, 2, 6], [1, 1, 1, 0]))
    assert_close([model.intercept_, *model.coef_, *model.hazard_ratios()["hazard_ratio"]], [np.log(2), np.log(4), 0.25])
    assert_close(model.predict_restricted_mean([[0], [1]], 4), [2 * (1 - np.exp(-2)), 8 * (1 - np.exp(-0.5))], 1e-8)
    lower = optimize.brentq(lambda s: np.log(-np.log(s)) - np.log(0.5) - 1.959964 / np.sqrt(2), 1e-9, 1 - 1e-9)
    assert_close(model.predict_survival_interval([[0]], 1)[0], lower, 1e-3)


def test_weibull_correction_restores_the_shape_and_keeps_the_time_ratios():
    corrected, mle_shapes = [], []
    for seed in range(20):
        study = cox_study(240, 60, censoring=0.3, random_state=seed)  # the true shape is 1
        model = ol.Parametric().fit(study.X, study.y)
        mle = ol.Parametric(correction=None).fit(study.X, study.y)
        slopes = [coef @ study.coef for coef in (model.hazard_ratios()["coef"], -model.coef_, -mle.coef_)]
        corrected.append([model.shape_, *slopes])
        mle_shapes.append(mle.shape_)
    assert_close(np.mean(corrected, axis=0), 1.0, 0.06)
    assert np.mean(mle_shapes) > 1.15
    assert model.overfitting_.method == "replica"
    assert_close(model.overfitting_.kappa * model.coef_, mle.coef_)


@pytest.mark.parametrize("distribution", ["weibull", "lognormal"])
def test_bootstrap_keeps_a_precise_time_ratio(distribution):
    """The coefficient and the shape are inflated by several of the ratio's standard errors, which must cancel."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 1))
    y = ol.Outcome(np.exp(20 * X[:, 0] + rng.standard_normal(60)), np.ones(60))
    row = ol.Parametric(distribution, "bootstrap").fit(X, y).summary().loc["x0"]
    assert abs(row["coef"] - row["coef_uncorrected"]) < 0.3 * row["se"]


def test_delayed_entry_without_a_maximum_is_rejected():
    rng = np.random.default_rng(0)
    entry = np.exp(rng.uniform(0, 5, 200))
    time = entry * np.exp(rng.exponential(size=200) * (1 + np.log(entry)))  # the hazard falls faster than 1 / time
    with pytest.raises(ol.ConvergenceError, match="log-logistic likelihood has no maximum"):
        ol.Parametric("loglogistic").fit(rng.standard_normal((200, 1)), ol.Outcome(time, np.ones(200), entry=entry))


def test_invalid_input_is_rejected():
    with pytest.raises(ol.InputError, match="'time' is zero at an event in row 1"):
        ol.Parametric().fit([[0], [1], [2]], ol.Outcome([0, 1, 2], [1, 1, 1]))
    with pytest.raises(ol.InputError, match="distribution must be one of"):
        ol.Parametric("pareto").fit([[0], [1], [2]], ol.Outcome([3, 1, 2], [1, 1, 1]))


@pytest.mark.parametrize("options", [{}, {"formula": "1"}, {"correction": None}, {"penalty": "lasso"}])
def test_times_without_spread_are_rejected(options):
    with pytest.raises(ol.ConvergenceError, match="too nearly alike"):
        ol.Parametric(**options).fit(cox_study(30, 2).X, ol.Outcome(np.full(30, 2.0), np.ones(30)))


def test_separation_gives_a_warning_and_a_finite_corrected_estimate():
    study = cox_study(200, 1)
    with pytest.warns(ol.OutlastWarning, match="'x1' separates the outcomes"):
        model = ol.Parametric().fit(np.c_[study.X, ~study.y.event & (study.X[:, 0] < -1)], study.y)
    assert np.isinf(model.summary().loc["x1", "coef_uncorrected"])
    assert np.isfinite(model.summary()["coef"]).all()


def test_intercept_is_excluded_from_the_false_discovery_rate():
    study = cox_study(200, 6, signal=0.2)
    table = ol.Parametric().fit(study.X, ol.Outcome(365 * study.y.time, study.y.event)).summary()
    np.testing.assert_allclose(table["p_adjusted"], [np.nan, *false_discovery_control(table["p"].iloc[1:])])
