import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, evaluate_in_r, fit_table_a, get_data_file

import outlast as ol
from outlast.metrics import concordance, concordance_summary, time_dependent_concordance


def test_concordance_on_table_a(table_a):
    y = ol.Outcome(table_a.time, table_a.event)
    fitted = fit_table_a(table_a).predict(table_a)
    assert_close(
        [concordance(y, risk) for risk in (table_a.x, -table_a.x, np.sign(table_a.x), np.ones(16))],
        [0.6790123, 0.3209877, 0.6481481, 0.5],
    )
    assert concordance_summary(y, np.sign(table_a.x))[2:] == (32, 8, 41)
    assert_close(concordance_summary(y, fitted), [0.7160494, 0.07193767, 58, 23, 0])
    assert_close([concordance(y, fitted, "uno"), concordance(y, fitted, "uno", until=9)], [0.7189424, 0.7385520])


@pytest.mark.parametrize(
    ("file", "outcome", "risk", "strata"),
    [
        ("table_a", "time event", "x", "stratum"),
        ("r_survival/lung.csv", "time status", "age", "sex"),
        ("r_survival/rotterdam.csv", "dtime death", "nodes", "size"),
    ],
)
@pytest.mark.parametrize("method", ["harrell", "uno"])
def test_equal_to_r(file, outcome, risk, strata, method):
    table = pd.read_csv(get_data_file(file))
    time, event = outcome.split()
    y = ol.Outcome(table[time], table[event], event_value=table[event].max())
    until = table[time].median()
    weighting = {"harrell": "n", "uno": "n/G2"}[method]
    call = f"concordance(Surv({time}, {event}) ~ {risk}%s, reverse = TRUE, timewt = '{weighting}')"
    call = f"unlist({call}[c('concordance', 'var')])"
    r = evaluate_in_r(
        get_data_file(file),
        "d$w <- 1 + seq_len(nrow(d)) %% 3 / 2",
        plain=call % ", d",
        until=call % f", d, ymax = {until}",
        weighted=call % ", d, weights = w",
        stratified=call % f" + strata({strata}), d",
    )
    weight = 1 + np.arange(1, len(table) + 1) % 3 / 2
    options = {
        "plain": {},
        "until": {"until": until},
        "weighted": {"sample_weight": weight},
        "stratified": {"strata": table[strata]},
    }
    for name, arguments in options.items():
        result = concordance_summary(y, table[risk], method, **arguments)
        assert_close([result.value, result.se**2], r[name], 1e-6)


def test_start_stop_rows_equal_r():
    file = get_data_file("r_survival/cgd.csv")
    call = "concordance(Surv(tstart, tstop, status) ~ age, d, reverse = TRUE, cluster = id)"
    table = pd.read_csv(file)
    r = evaluate_in_r(file, "", result=f"unlist({call}[c('concordance', 'var')])")
    result = concordance_summary(ol.Outcome(table.tstop, table.status, entry=table.tstart, subject=table.id), table.age)
    assert_close([result.value, result.se**2], r["result"], 1e-6)


def test_counts_beyond_32_bits():
    i = np.arange(1, 200_001)
    time = 1 + i % 1000
    result = concordance_summary(ol.Outcome(time, i % 3 != 0), 100 * (i % 7) - time)
    assert result[2:] == (10811244728, 2508194388, 9649306)
    assert_close(result.value, 0.8114635)


@given(st.integers(0, 10**6))
def test_pairs_equal_their_definition(seed):
    rng = np.random.default_rng(seed)
    entry, strata, risk, weight = rng.integers(0, 4, (4, 60))
    time, event = entry + rng.integers(1, 5, 60), rng.random(60) < 0.7
    y = ol.Outcome(time, event, entry=entry)
    options = {"strata": strata, "sample_weight": weight}
    is_later = (time[None] > time[:, None]) | ((time[None] == time[:, None]) & ~event[None])
    pairs = (
        event[:, None]
        * is_later
        * (entry[None] < time[:, None])
        * (strata[None] == strata[:, None])
        * np.outer(weight, weight)
    )
    order = np.sign(risk[:, None] - risk[None])
    result = concordance_summary(y, risk, **options)
    assert list(result[2:]) == [np.sum(pairs * (order == sign)) for sign in (1, -1, 0)]
    influence = pairs * ((order + 1) / 2 - result.value)
    assert_close(result.se, np.linalg.norm(influence.sum(axis=0) + influence.sum(axis=1)) / pairs.sum(), 1e-9)

    curves = -np.sort(-rng.integers(0, 5, (60, 3)) / 4)
    at_event = curves[:, np.maximum(np.searchsorted([2, 4, 5], time, side="right") - 1, 0)].T  # event by row
    expected = np.sum(pairs * (np.sign(at_event - at_event.diagonal()[:, None]) + 1) / 2) / pairs.sum()
    assert_close(time_dependent_concordance(y, curves, [2, 4, 5], **options), expected, 1e-12)


@pytest.mark.parametrize(
    ("events", "risk", "message"),
    [
        ([0, 0, 1], [1, 2, 3], "no comparable pairs"),
        ([0, 0, 0], [1, 2, 3], "no comparable pairs"),
        ([1, 1, 1], [1, np.nan, 3], "'risk' is missing in row 2"),
        ([1, 1, 1], [1, 2], "outcome has 3 rows but.*have 2"),
    ],
)
def test_invalid_input_raises_input_error(events, risk, message):
    with pytest.raises(ol.InputError, match=message):
        concordance(ol.Outcome([1, 2, 3], events), risk)
