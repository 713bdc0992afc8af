"""Aalen-Johansen, Gray's test, scores by cause, and the restricted mean."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol
from outlast import metrics, plots

ROWS = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 2), st.integers(0, 3)), min_size=2, max_size=14)


def build_competing_outcome(rows):
    time, cause, risk = np.array([*rows, (2, 1, 1), (3, 2, 2), (7, 0, 0)]).T
    return time, cause, risk, ol.Outcome.competing(time, cause)


@pytest.mark.parametrize("variant", ["", "weights", "entry"])
def test_aalen_johansen_equals_survfit_on_mgus2(variant, tmp_path):
    d = pd.read_csv(get_data_file("r_survival/mgus2.csv"))
    y = ol.Outcome.competing(
        np.where(d.pstat, d.ptime, d.futime) + d.age * 12 * (variant == "entry"),
        np.where(d.pstat, 1, 2 * d.death),
        entry=d.age * 12 if variant == "entry" else None,
    )
    weight = d.age / 70 if variant == "weights" else None
    pd.DataFrame({"t": y.time, "c": y.cause, "age": d.age}).to_csv(tmp_path / "d.csv")
    call = {"": "Surv(t, factor(c)) ~ 1, d", "weights": "Surv(t, factor(c)) ~ 1, d, weights = age / 70"}
    call["entry"] = "Surv(age * 12, t, factor(c)) ~ 1, d, id = X"
    times = [800, 900, 1000] if variant == "entry" else [1, 60, 240, 400]
    setup = f"s <- summary(survfit({call[variant]}), times = c({str(times)[1:-1]}))"
    r = evaluate_in_r(tmp_path / "d.csv", setup, p="s$pstate", se="s$std.err[, 2:3]", lower="s$lower[, 2:3]")
    table = ol.AalenJohansen().fit(y, sample_weight=weight).summary(times)
    assert_close(table[["survival", "incidence_1", "incidence_2"]].to_numpy().ravel(), r["p"])
    assert_close(table[["se_1", "se_2"]].to_numpy().ravel(), r["se"])
    assert_close(table[["ci_lower_1", "ci_lower_2"]].to_numpy().ravel(), np.nan_to_num(r["lower"]))


@pytest.mark.parametrize(
    ("file", "time", "cause", "group", "strata"),
    [("follic", "time", "status", "ch", None), ("bmt", "t2", "2 * d3 - d2", "group", "z3")],
)
def test_incidence_and_gray_equal_cuminc(file, time, cause, group, strata):
    path = get_data_file(f"competing/{file}.csv")
    d = pd.read_csv(path)
    y = ol.Outcome.competing(d[time], d.eval(cause))
    setup = f"library(cmprsk); attach(d); g <- cuminc({time}, {cause}, {group}, {strata or f'0 * {time}'})"
    times = np.quantile(y.time, [0.2, 0.5, 0.9]).round(1).tolist()
    r = evaluate_in_r(
        path, setup, test="g$Tests", est=f"timepoints(cuminc({time}, {cause}), c({str(times)[1:-1]}))$est"
    )
    assert_close(
        ol.gray_test(y, d[group], strata=strata and d[strata])[["statistic", "p", "df"]].values.ravel(), r["test"]
    )
    assert_close(np.ravel([ol.AalenJohansen().fit(y).cumulative_incidence(times, cause) for cause in (1, 2)]), r["est"])


@given(ROWS)
def test_incidences_and_survival_sum_to_one(rows):
    table = ol.AalenJohansen().fit(build_competing_outcome(rows)[3]).summary()
    assert_close(table[["survival", "incidence_1", "incidence_2"]].sum(axis=1), 1.0)


@given(ROWS)
def test_concordance_by_cause_counts_the_pairs(rows):
    time, cause, risk, y = build_competing_outcome(rows)
    later = (time > time[:, None]) | ((time == time[:, None]) & (cause != 1))
    earlier_competing, concordant = ~later & (cause == 2), (1 + np.sign(risk[:, None] - risk)) / 2
    censoring_survival = np.array(
        [np.mean(time >= t) / ol.KaplanMeier().fit(y.any_cause()).survival(t - 0.5)[0] for t in time]
    )
    for method, g in (("harrell", np.ones(len(y))), ("uno", censoring_survival)):
        weight = (cause == 1)[:, None] * (later / g[:, None] ** 2 + earlier_competing / np.outer(g, g))
        assert_close(metrics.concordance(y, risk, method, cause=1), np.sum(weight * concordant) / weight.sum())
        assert_close(
            metrics.concordance_summary(y, risk, method, cause=1).value, np.sum(weight * concordant) / weight.sum()
        )


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1, 2, np.inf]), st.integers(0, 3)), max_size=12))
def test_concordance_of_intervals_counts_the_pairs(rows):
    lower, width, risk = np.array([*rows, (0, 1, 1), (3, 1, 2)]).T
    upper = (lower + width)[:, None]
    comparable = (upper < lower) | ((upper == lower) & (width > 0))
    expected = np.sum(comparable * (1 + np.sign(risk[:, None] - risk)) / 2) / comparable.sum()
    assert_close(metrics.concordance(ol.Outcome.interval(lower, lower + width), risk), expected)


def test_scores_by_cause_adjust_for_censoring():
    """Cause 1 has the subdistribution hazard exp(x) h(t), so its true incidence has slope 1."""
    rng = np.random.default_rng(0)
    x, u, censoring_time = rng.standard_normal(20_000), rng.random(20_000), rng.uniform(0, 3, 20_000)
    level = (1 - u ** np.exp(-x)) / 0.4
    cause = np.where(level < 1, 1, 2)
    time = np.where(cause == 1, -np.log1p(-np.minimum(level, 1 - 1e-12)), rng.exponential(size=len(x)))
    y, is_case = (
        ol.Outcome.competing(np.minimum(time, censoring_time), cause * (time < censoring_time)),
        (cause == 1) & (time <= 1.5),
    )
    incidence = 1 - (1 - 0.4 * -np.expm1(-1.5)) ** np.exp(x)
    assert_close(metrics.brier(y, incidence, 1.5, cause=1), np.mean((is_case - incidence) ** 2), 0.02)
    assert_close(metrics.auc(y, x, 1.5, cause=1), metrics.auc(ol.Outcome(2.0 - is_case, is_case), x, 1.5), 0.01)
    assert_close(metrics.calibration(y, incidence, 1.5, cause=1)[["observed_expected", "slope"]], 1.0, 0.04)
    bins = metrics.calibration_curve(y, incidence, 1.5, cause=1, bins=4)
    top = ol.AalenJohansen().fit(y[x > np.quantile(x, 0.75)]).incidence_summary(1, 1.5).iloc[0]
    assert_close(bins["observed"][3], top["incidence"])
    assert_close(bins["ci_upper"][3] - bins["ci_lower"][3], 2 * 1.96 * top["se"], 0.01)
    with pytest.raises(ol.InputError, match="Say which cause"):
        metrics.brier(y, incidence, 1.5)
    with pytest.raises(ol.InputError, match="give that cause's cumulative incidence"):
        metrics.brier(y, np.c_[1 - incidence / 2, 1 - incidence], [1, 1.5], cause=1)


def test_restricted_means_equal_r():
    path = get_data_file("r_survival/veteran.csv")
    d = pd.read_csv(path)
    y, table = ol.Outcome(d.time, d.status), "summary(survfit({}), rmean = 300)$table"
    cox = table.format("coxph(Surv(time, status) ~ karno, d), newdata = d[1:3, ]") + "[, 'rmean']"
    r = evaluate_in_r(path, "", km=table.format("Surv(time, status) ~ 1, d") + "[c('rmean', 'se(rmean)')]", cox=cox)
    curve = ol.KaplanMeier().fit(y)
    assert_close([curve.restricted_mean(300), curve.restricted_mean_se(300)], r["km"])
    assert_close(ol.Cox(correction=None).fit(d[["karno"]], y).predict_restricted_mean(d[:3], 300), r["cox"])


def test_plots_draw_the_estimates():
    y, groups = ol.Outcome.competing([1, 2, 3, 4, 5], [1, 2, 0, 1, 0]), list("aaabb")
    ends = [line.get_ydata()[-1] for line in plots.incidence(y, groups, ax=Figure().subplots()).lines]
    assert_close(ends, [1 / 3, 1 / 3, 1 / 2, 0])
    ax = plots.turnbull(ol.Outcome.interval([0, 2], [1, 4]), ax=Figure().subplots())
    assert_close([box.get_bbox().bounds for box in ax.patches], [(0, 0.5, 1, 0.5), (2, 0, 2, 0.5)])
