"""Scores of predicted curves: against R, against their definitions, and against known truth."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r, fit_table_a, get_data_file

import outlast as ol
from outlast import metrics


def test_brier_on_table_a(table_a):
    times = [14, 1, 15, 8, 16]
    survival = fit_table_a(table_a).predict_survival_function(table_a, times)
    with pytest.warns(ol.OutlastWarning, match="at 16.*from 0 to 15"):
        scores = metrics.brier(ol.Outcome(table_a.time, table_a.event), survival, times)
    # At 15 the events contribute 0.05087794. The row censored then has the weight of Kaplan-Meier's survival.
    at_end = 0.05087794 + 0.1561749 * (1 - survival[table_a.time.argmax(), 2]) ** 2
    assert_close(scores, [0.1146083, 0, at_end, 0.1773618, np.nan])
    with pytest.warns(ol.OutlastWarning):
        integrated = metrics.integrated_brier(ol.Outcome(table_a.time, table_a.event), survival, times)
    assert_close(integrated, (7 * 0.1773618 / 2 + 6 * (0.1773618 + 0.1146083) / 2 + (0.1146083 + at_end) / 2) / 14)


def test_brier_when_everyone_has_had_the_event():
    assert_close(metrics.brier(ol.Outcome([2, 4, 6], [1, 1, 1]), [0.1, 0.2, 0.4], 6), [0.07])


@pytest.mark.parametrize(
    ("file", "outcome", "risk"),
    [
        ("table_a", "time event", "x"),
        ("r_survival/lung.csv", "time status", "age"),
        ("r_survival/rotterdam.csv", "dtime death", "nodes"),
    ],
)
@pytest.mark.parametrize("weighted", [0, 1])
def test_equal_to_r(file, outcome, risk, weighted):
    table = pd.read_csv(get_data_file(file))
    time, event = outcome.split()
    y = ol.Outcome(table[time], table[event], event_value=table[event].max())
    horizon = np.quantile(y.time[y.event], 0.6, method="inverted_cdf")
    r = evaluate_in_r(
        get_data_file(file),
        f"t0 <- {horizon}; u <- 1 + {weighted} * seq_len(nrow(d)) %% 3 / 2\n"
        f"y <- Surv(d${time}, d${event}); x <- c(scale(d${risk}))\n"
        "S <- exp(-exp(x / 2) / 2); w <- rttright(y ~ 1, weights = u, times = t0); late <- y[, 1] > t0\n"
        "pairs <- outer(w[!late], w[late]); cut <- Surv(pmin(y[, 1], t0), y[, 2] * !late)",
        brier="sum(w * (late - S)^2) / sum(w)",
        auc="sum(pairs * (sign(outer(x[!late], x[late], '-')) + 1) / 2) / sum(pairs)",
        observed="1 - summary(survfit(y ~ 1, weights = u), times = t0)$surv",
        expected="weighted.mean(1 - S, u)",
        slope="coef(coxph(cut ~ log(-log(S)), weights = u))",
    )
    x = ((table[risk] - table[risk].mean()) / table[risk].std()).to_numpy()
    survival = np.exp(-np.exp(x / 2) / 2)
    weight = 1 + weighted * (np.arange(1, len(x) + 1) % 3) / 2
    assert_close(metrics.brier(y, survival, horizon, sample_weight=weight), r["brier"], 1e-6)
    assert_close(metrics.auc(y, x, horizon, sample_weight=weight), r["auc"], 1e-6)
    assert_close(
        metrics.auc(y, np.c_[x, -x], [horizon, horizon], sample_weight=weight), [*r["auc"], *(1 - r["auc"])], 1e-6
    )
    result = metrics.calibration(y, survival, horizon, sample_weight=weight).iloc[0]
    assert_close(result, [*r["observed"], *r["expected"], *(r["observed"] / r["expected"]), *r["slope"]], 1e-6)


def test_the_calibration_curve_equals_r():
    file = get_data_file("r_survival/rotterdam.csv")
    r = evaluate_in_r(
        file,
        "g <- cut(d$age, c(0, quantile(d$age, 1:3 / 4), 200))\n"
        "k <- survfit(Surv(dtime, death) ~ g, d, conf.type = 'log-log')\n"
        "s <- summary(k, times = 2000)",
        table="cbind(s$n, tapply(d$age / 100, g, mean), 1 - s$surv, 1 - s$upper, 1 - s$lower)",
    )
    table = pd.read_csv(file)
    assert_close(
        metrics.calibration_curve(ol.Outcome(table.dtime, table.death), 1 - table.age / 100, 2000, bins=4),
        r["table"].reshape(4, 5),
        1e-6,
    )


def test_log_likelihood_by_hand():
    """Events in the first and second cell, a censoring midway through the second, a survivor, a delayed entry."""
    y = ol.Outcome([1, 3, 3, 9, 4], [1, 1, 0, 1, 1], entry=[0, 0, 0, 0, 3])
    probabilities = [0.2, 0.6, 0.4, 0.2, (0.4 - 0.2) / 0.4]
    assert_close(metrics.log_likelihood(y, np.tile([0.2, 0.8], (5, 1)), [4, 2]), np.mean(np.log(probabilities)), 1e-12)


def test_d_calibration_by_hand():
    """Events at survival 0.9 and 0.3; a censoring at 0.8, of which 5/8 lies below one half."""
    result = metrics.d_calibration(ol.Outcome([1, 1, 1], [1, 1, 0]), [0.9, 0.3, 0.8], 1, bins=2)
    assert_close(result.shares, [1.625 / 3, 1.375 / 3])
    assert_close(result.statistic, 2 * 0.125**2 / 1.5)


@pytest.mark.parametrize("design", ["delayed entry", "censoring by stratum"])
def test_scores_estimate_those_of_the_uncensored_population(design):
    rng = np.random.default_rng(0)
    times = np.array([0.4, 1.0])
    x, site = rng.standard_normal(60_000), rng.integers(2, size=60_000)
    hazard = np.exp(x + site)
    time = rng.exponential(1 / hazard)
    survival = np.exp(-hazard[:, None] * times)
    population = ol.Outcome(time, time > 0)
    follow_up = rng.exponential(2 + 0 * x if design == "delayed entry" else 4 - 3.3 * site)
    entry = np.maximum(rng.uniform(-0.5, 1, len(x)), 0) * (design == "delayed entry")
    is_observed = time > entry
    strata = site if design == "censoring by stratum" else None
    y = ol.Outcome(
        np.minimum(time, entry + follow_up)[is_observed],
        (time < entry + follow_up)[is_observed],
        entry=entry[is_observed] if entry.any() else None,
    )
    for metric, scores in ((metrics.brier, survival), (metrics.auc, hazard)):
        np.testing.assert_allclose(
            metric(y, scores[is_observed], times, strata=strata), metric(population, scores, times), atol=0.004
        )
    if strata is None:
        result = metrics.calibration(y, survival[is_observed], times)
        np.testing.assert_allclose(result[["observed_expected", "slope"]], 1, atol=0.02)
        assert_close(
            metrics.concordance(y, hazard[is_observed], "uno", until=1),
            metrics.concordance(population, hazard, until=1),
            0.005,
        )


def test_the_true_curves_score_best():
    study = ol.simulate.cox_study(5000, 3)
    times = np.linspace(0.02, 2, 40)
    true, extreme = (np.exp(-np.exp(scale * study.X @ study.coef)[:, None] * times) for scale in (1, 1.5))
    assert metrics.log_likelihood(study.y, true, times) > metrics.log_likelihood(study.y, extreme, times)
    assert (
        metrics.d_calibration(study.y, extreme, times).p < 1e-6 < 0.05 < metrics.d_calibration(study.y, true, times).p
    )
    assert metrics.calibration(study.y, extreme[:, 20], times[20])["slope"].item() == pytest.approx(1 / 1.5, abs=0.04)


@pytest.mark.parametrize(
    "metric", [metrics.brier, metrics.calibration, metrics.log_likelihood, metrics.time_dependent_concordance]
)
@pytest.mark.parametrize(
    ("survival", "message"),
    [
        ([[0.5, 0.4], [1.2, 0.3]], r"outside \[0, 1\] in row 2"),
        ([[0.5, np.nan], [0.9, 0.3]], "missing in row 1"),
        ([[0.5], [0.9]], "a column for each of the 2 times"),
        ([[0.5, 0.4]], "outcome has 2 rows"),
    ],
)
def test_invalid_curves_raise_input_error(metric, survival, message):
    with pytest.raises(ol.InputError, match=message):
        metric(ol.Outcome([1, 3], [1, 0]), survival, [1, 2])


def test_calibration_curve_beyond_follow_up_warns(table_a):
    with pytest.warns(ol.OutlastWarning, match="No observed risk at 20 in 2 of 2 bins"):
        assert (
            metrics.calibration_curve(ol.Outcome(table_a.time, table_a.event), table_a.id / 9, 20, bins=2)["observed"]
            .isna()
            .all()
        )


def test_duplicated_rows_do_not_narrow_clustered_calibration_intervals():
    study = ol.simulate.cox_study(600, 2)
    survival = np.exp(-0.5 * np.exp(study.X @ study.coef))
    copies = np.repeat(np.arange(600), 9)

    def compute_mean_width(rows, **groups):
        table = metrics.calibration_curve(study.y[rows], survival[rows], 0.5, bins=4, **groups)
        return np.mean(table["ci_upper"] - table["ci_lower"])

    assert compute_mean_width(copies) == pytest.approx(compute_mean_width(slice(None)) / 3, rel=0.05)
    assert compute_mean_width(copies, groups=copies) == pytest.approx(compute_mean_width(slice(None)), rel=0.15)
