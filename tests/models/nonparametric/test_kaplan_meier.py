"""The Kaplan-Meier curve and the log-rank test, against R and hand calculations."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol


@pytest.mark.parametrize(
    ("scale", "lower", "upper", "median"),
    [
        ("log", [0.5503085, 0.2914584, 0.03057331], [0.9961129, 0.8569309, 0.7977741], (6, np.inf)),
        ("log-log", [0.4463921, 0.2210847, 0.01145876], [0.8940252, 0.7270287, 0.4623404], (5, 13)),
    ],
)
def test_kaplan_meier_on_table_a(table_a, scale, lower, upper, median):
    curve = ol.KaplanMeier(scale).fit(ol.Outcome(table_a.time, table_a.event))
    expected = [[0.7403846, 0.4997596, 0.1561749], [0.1120762, 0.1374951, 0.1299502], lower, upper]
    assert_close(curve.summary([5, 8, 13]).T, expected)
    assert (curve.median_, curve.quantile_interval()) == (8, median)


@pytest.mark.parametrize(
    ("events", "median"), [([1, 0, 0, 0], np.inf), ([1, 1, 1, 1], 2.5), ([1, 1, 0, 0], 3), ([0] * 4, np.inf)]
)
def test_median_by_hand(events, median):
    assert ol.KaplanMeier().fit(ol.Outcome([1, 2, 3, 4], events)).median_ == median


def test_conditional_survival_by_hand():
    curve = ol.KaplanMeier().fit(ol.Outcome([1, 2, 3, 4], [1, 1, 1, 1]))
    assert_close(curve.predict_survival_function([[], []], [3, 1, 4], given=[1, 2]), [[1 / 3, 1, 0], [1 / 2, 1, 0]])


@pytest.mark.parametrize("factor", [1, 2])
def test_weights_and_entry_equal_r(table_a, factor):
    r = evaluate_in_r(
        get_data_file("table_a"),
        f"k <- {factor}\n"
        "s <- summary(survfit(Surv(entry, time, event) ~ 1, d, weights = k * weight, id = 1:16, robust = k == 1))",
        table="cbind(s$n.risk, s$n.event, s$surv, s$std.err)",
    )
    curve = ol.KaplanMeier().fit(
        ol.Outcome(table_a.time, table_a.event, entry=table_a.entry), sample_weight=factor * table_a.weight
    )
    assert_close(curve.summary().iloc[:, :4], r["table"].reshape(-1, 4), 1e-9)


def test_log_rank_on_table_a(table_a):
    y = ol.Outcome(table_a.time, table_a.event)
    unstratified, stratified = ol.logrank(y, table_a.group), ol.logrank(y, table_a.group, strata=table_a.stratum)
    assert_close([unstratified.statistic, unstratified.df, unstratified.p], [0.07342594, 2, 0.9639528])
    assert_close([stratified.statistic, stratified.p], [0.1790440, 0.9143682])
    with pytest.raises(ol.InputError, match="from 2 to"):
        ol.logrank(y, ["one"] * 16)


def test_log_rank_equals_r():
    file = get_data_file("r_survival/veteran.csv")
    r = evaluate_in_r(file, "s <- survdiff(Surv(time, status) ~ celltype, d)", statistic="s$chisq", expected="s$exp")
    table = pd.read_csv(file)
    result = ol.logrank(ol.Outcome(table.time, table.status), table.celltype)
    assert_close([result.statistic, *result.table["expected"]], [*r["statistic"], *r["expected"]], 1e-9)
