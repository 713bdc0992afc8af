"""The scaled Brier score, smooth calibration, net benefit and Uno's concordance, against R and hand values."""

import numpy as np
import pandas as pd
import pytest
from breast_cancer import FORMULA, evaluate_on_cohorts, load_cohorts
from scipy.special import expit
from support import assert_close

import outlast as ol
from outlast.errors import InputError, OutlastWarning

R_RISK = f"""
fit <- coxph(Surv(time, event) ~ {FORMULA}, r)
risk <- 1 - c(summary(survfit(fit, g, se.fit = FALSE), times = 5)$surv)
"""
R_FIXED_RISK = "risk <- 0.9 * plogis(-1.2 + 0.5 * log(r$nodes + 1) + 0.01 * r$age)\n"
R_SPLINE = """
expand <- function(x, k) ns(x, knots = k[-c(1, length(k))], Boundary.knots = range(k))
summarize_errors <- function(e) c(mean(e), quantile(e, c(0.5, 0.9)))
grid <- seq(min(risk), max(risk), length.out = 200)[c(1, 60, 200)]
"""
GRID_ROWS = [0, 59, 199]


@pytest.fixture(scope="module")
def external():
    """The outcome of gbsg, and its survival at 2 and 5 years by a model of rotterdam."""
    rotterdam, gbsg = load_cohorts()
    model = ol.Cox(correction=None, formula=FORMULA).fit(rotterdam, ol.Outcome(rotterdam.time, rotterdam.event))
    return ol.Outcome(gbsg.time, gbsg.event), model.predict_survival_function(gbsg, [2, 5])


@pytest.fixture(scope="module")
def fixed():
    """Rotterdam, and the risks of R_FIXED_RISK."""
    table = load_cohorts()[0]
    return table, 0.9 * expit(-1.2 + 0.5 * np.log(table.nodes + 1) + 0.01 * table.age).to_numpy()


def simulate_predictions(rng, row_count):
    """Return an outcome, and its true survival at time 1."""
    hazard = 0.4 * np.exp(0.8 * rng.normal(size=row_count))
    time, censoring = rng.exponential(1 / hazard), rng.uniform(0.2, 3, row_count)
    return ol.Outcome(np.minimum(time, censoring), time < censoring), np.exp(-hazard)


def test_scaled_brier_equals_risk_regression(external, fixed):
    """Score(list(risk), Hist(time, event) ~ 1, data, times, summary = "ipa"); with cause = 1; with event ~ 1."""
    assert_close(ol.metrics.scaled_brier(*external, [2, 5]), [0.100003798111, 0.133289514982])
    assert_close(ol.metrics.scaled_brier(external[0], external[1][:, ::-1], [5, 2]), [0.133289514982, 0.100003798111])
    table, risk = fixed
    competing = ol.Outcome.competing(table.time, table.cause)
    assert_close(ol.metrics.scaled_brier(competing, risk, 5, cause=1), [0.0920684799779])
    assert_close(ol.metrics.scaled_brier(table.event, risk), -0.0317602143052)


def test_scaled_brier_is_zero_for_kaplan_meier_and_nan_before_any_event(table_a):
    y = ol.Outcome(table_a.time, table_a.event, entry=table_a.entry)
    survival = np.tile(ol.KaplanMeier().fit(y).survival([0.01, 7.5]), (len(y), 1))
    with pytest.warns(OutlastWarning, match="No scaled Brier score at 0.01"):
        scores = ol.metrics.scaled_brier(y, survival, [0.01, 7.5])
    assert np.isnan(scores[0])
    assert scores[1] == pytest.approx(0, abs=1e-12)


def test_uno_concordance_at_a_horizon_equals_r(external):
    setup = R_RISK + 'uno <- concordance(Surv(time, event) ~ risk, g, reverse = TRUE, timewt = "n/G2", ymax = 5)'
    expected = evaluate_on_cohorts(setup, result="c(uno$concordance, sqrt(uno$var))")["result"]
    y, survival = external
    assert_close(ol.metrics.concordance_summary(y, -survival[:, 1].round(12), "uno", until=5)[:2], expected)


@pytest.mark.parametrize(("knots", "shares"), [(3, "c(0.1, 0.5, 0.9)"), (5, "c(0.05, 0.275, 0.5, 0.725, 0.95)")])
def test_smooth_calibration_equals_coxph_on_a_spline(external, knots, shares):
    setup = f"""{R_RISK}{R_SPLINE}
    x <- log(-log(1 - risk)); k <- quantile(x, {shares})
    smooth <- coxph(Surv(pmin(g$time, 5), g$event * (g$time <= 5)) ~ expand(x, k))
    at <- function(x) summary(survfit(smooth, data.frame(x = x), conf.type = "log-log"), times = 5)
    band <- at(log(-log(1 - grid)))
    """
    expected = evaluate_on_cohorts(
        setup,
        indices="summarize_errors(abs(1 - c(at(x)$surv) - risk))",
        curve="cbind(grid, 1 - c(band$surv), 1 - c(band$upper), 1 - c(band$lower))",
    )
    indices, curve = ol.metrics.smooth_calibration(external[0], external[1][:, 1], 5, knots=knots)
    assert_close(indices["value"], expected["indices"])
    assert_close(curve.iloc[GRID_ROWS].to_numpy().ravel(), expected["curve"])
    if knots == 3:  # rms: survest(cph(Surv(time, event) ~ rcs(x, 3), surv = TRUE), times = 5)
        assert_close(indices["value"], [0.0525428372349, 0.0589537027221, 0.0831388948073])


def test_binary_smooth_calibration_equals_glm_on_a_spline(fixed):
    setup = f"""{R_FIXED_RISK}{R_SPLINE}
    x <- qlogis(risk); k <- quantile(x, c(0.1, 0.5, 0.9))
    smooth <- glm(r$event ~ expand(x, k), binomial, control = list(epsilon = 1e-13))
    band <- predict(smooth, data.frame(x = qlogis(grid)), se.fit = TRUE)
    """
    expected = evaluate_on_cohorts(
        setup,
        indices="summarize_errors(abs(fitted(smooth) - risk))",
        curve="cbind(grid, plogis(band$fit + qnorm(0.975) * outer(band$se.fit, c(0, -1, 1))))",
    )
    indices, curve = ol.metrics.smooth_calibration(fixed[0].event, fixed[1])
    assert_close(indices["value"], expected["indices"])
    assert_close(curve.iloc[GRID_ROWS].to_numpy().ravel(), expected["curve"])


def test_competing_smooth_calibration_equals_finegray(fixed):
    setup = f"""{R_FIXED_RISK}{R_SPLINE}
    r$x <- log(-log(1 - risk)); k <- quantile(r$x, c(0.1, 0.5, 0.9))
    rows <- finegray(Surv(pmin(time, 5), factor(cause * (time <= 5))) ~ x, r, etype = "1")
    smooth <- coxph(Surv(fgstart, fgstop, fgstatus) ~ expand(x, k), rows, weights = fgwt)
    observed <- 1 - c(summary(survfit(smooth, r["x"], se.fit = FALSE), times = 5, extend = TRUE)$surv)
    """
    expected = evaluate_on_cohorts(setup, indices="summarize_errors(abs(observed - risk))")["indices"]
    table, risk = fixed
    indices, _ = ol.metrics.smooth_calibration(ol.Outcome.competing(table.time, table.cause), risk, 5, cause=1)
    assert_close(indices["value"], expected)


@pytest.mark.parametrize("kind", ["survival", "competing", "binary"])
def test_clustered_band_is_that_of_the_distinct_patients(fixed, kind):
    """Copies of a patient add no information, and a sandwich is close to the model's variance."""
    table, risk = fixed

    def compute_widths(rows, **options):
        part = table.iloc[rows]
        arguments = {
            "survival": (ol.Outcome(part.time, part.event), 1 - risk[rows], 5),
            "competing": (ol.Outcome.competing(part.time, part.cause), risk[rows], 5),
            "binary": (part.event, risk[rows]),
        }
        curve = ol.metrics.smooth_calibration(*arguments[kind], cause=1 if kind == "competing" else None, **options)[1]
        return (curve.ci_upper - curve.ci_lower).iloc[[20, 60, 120]].to_numpy()

    rows = np.arange(len(table))
    assert_close(compute_widths(rows.repeat(3), groups=rows.repeat(3)), compute_widths(rows), 0.1)


def test_weights_act_as_repeated_rows_and_their_scale_is_ignored():
    rng = np.random.default_rng(1)
    y, survival = simulate_predictions(rng, 1500)
    weights = rng.integers(0, 4, len(y))
    rows = np.arange(len(y)).repeat(weights)
    pd.testing.assert_frame_equal(
        ol.metrics.net_benefit(y, survival, 1, sample_weight=weights),
        ol.metrics.net_benefit(y[rows], survival[rows], 1),
    )
    weighted, scaled = (
        ol.metrics.smooth_calibration(y, survival**2, 1, sample_weight=w) for w in (weights, weights / 7)
    )
    assert_close(scaled.curve, weighted.curve)
    repeated = ol.metrics.smooth_calibration(y[rows], survival[rows] ** 2, 1)
    assert_close(weighted.indices["value"], repeated.indices["value"], 0.02)


def test_interval_of_ici_covers_zero_for_true_risks():
    rng = np.random.default_rng(2)
    results = [ol.metrics.smooth_calibration(*simulate_predictions(rng, 400), 1) for _ in range(40)]
    assert sum(result.indices.loc["ici", "ci_lower"] == 0 for result in results) >= 35


def test_smooth_calibration_with_one_or_two_distinct_predictions():
    y = [1] * 6 + [0] * 14 + [1] * 10 + [0] * 10
    assert_close(ol.metrics.smooth_calibration(y, [0.1] * 40).indices["value"], [0.3] * 3)
    assert_close(ol.metrics.smooth_calibration(y, [0.2] * 20 + [0.8] * 20).indices["value"], [0.2, 0.2, 0.3])
    outcome, _ = simulate_predictions(np.random.default_rng(0), 300)
    curve = ol.metrics.smooth_calibration(outcome, np.full(300, 0.5), 1).curve
    assert_close(curve["observed"], 1 - ol.KaplanMeier().fit(outcome).survival([1]), 0.01)


@pytest.mark.parametrize("status", ["event", "cause"])
@pytest.mark.parametrize("has_entry", [False, True])
def test_net_benefit_equals_survfit_among_the_treated(fixed, status, has_entry):
    setup = f"""{R_FIXED_RISK}
    r$entry <- {int(has_entry)} * r$time * (r$age %% 3) / 4
    observe <- function(rows) {{
        curve <- survfit(Surv(entry, time, factor({status})) ~ 1, r[rows, ], id = which(rows), se.fit = FALSE)
        summary(curve, times = 5)$pstate[2]
    }}
    """
    expected = evaluate_on_cohorts(setup, risks="sapply(c(0, 0.5, 0.35), function(p) observe(risk >= p))")["risks"]
    table, risk = fixed
    y = ol.Outcome.competing(table.time, table.cause, entry=table.time * (table.age % 3) / 4 if has_entry else None)
    arguments = (y.any_cause(), 1 - risk) if status == "event" else (y, risk)
    curve = ol.metrics.net_benefit(*arguments, 5, thresholds=[0.5, 0.35], cause=1 if status == "cause" else None)
    odds = np.array([1, 0.35 / 0.65])
    assert_close(curve["treat_all"], expected[0] - odds * (1 - expected[0]))
    assert_close(curve["net_benefit"] / curve["treated"], expected[1:] - odds * (1 - expected[1:]))
    if not has_entry:
        assert_close(curve["treated"], [np.mean(risk >= 0.5), np.mean(risk >= 0.35)])


def test_net_benefit_by_hand():
    """At 0.3 the last three rows are treated. At 0.85 only a row that is censored early is, and at 0.95 none."""
    y = ol.Outcome([9, 9, 2, 1], [0, 0, 1, 0])
    curve = ol.metrics.net_benefit(y, 1 - np.array([0.1, 0.3, 0.6, 0.9]), 5, thresholds=[0.3, 0.85, 0.95])
    assert_close(curve["net_benefit"], [0.75 * (0.5 - 0.5 * 3 / 7), np.nan, 0])
    assert_close(curve["treated"], [0.75, 0.25, 0])


@pytest.mark.parametrize("metric", [ol.metrics.smooth_calibration, ol.metrics.net_benefit, ol.metrics.scaled_brier])
def test_invalid_binary_input_is_rejected(metric):
    with pytest.raises(InputError, match="needs the time"):
        metric(ol.Outcome([1, 2], [1, 0]), [0.5, 0.5])
    for y in (["yes", "no"], [1, 2], [1, np.nan], pd.array([True, None], dtype="boolean")):
        with pytest.raises(InputError, match="is not 0 or 1"):
            metric(y, [0.5, 0.5])
    with pytest.raises(InputError, match=r"outside \[0, 1\]"):
        metric([0, 1], [50, 20])


def test_invalid_horizons_thresholds_and_small_samples_are_rejected():
    y, survival = simulate_predictions(np.random.default_rng(0), 100)
    for metric in (ol.metrics.smooth_calibration, ol.metrics.net_benefit):
        with pytest.raises(InputError, match="Nobody is still followed at time 50"):
            metric(y, survival, 50)
    with pytest.raises(InputError, match="thresholds must be risks"):
        ol.metrics.net_benefit(y, survival, 1, thresholds=[20])
    with pytest.raises(InputError, match="needs 5 rows with the event by time 0.001"):
        ol.metrics.smooth_calibration(y, survival, 0.001)
    with pytest.raises(InputError, match="separate"):
        ol.metrics.smooth_calibration(np.arange(40) > 20, np.linspace(0.1, 0.9, 40))
