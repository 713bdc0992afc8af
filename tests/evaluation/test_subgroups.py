"""`evaluate` by subgroup, on tables."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import outlast as ol
from outlast.evaluation.groupings import read_table_groupings

RNG = np.random.default_rng(0)
ROW_COUNT = 600
TABLE = pd.DataFrame({"x": RNG.normal(size=ROW_COUNT), "site": np.tile(["a", "b"], ROW_COUNT // 2)})
# Only at site a does x predict.
TIME = RNG.exponential(np.exp(-1.5 * TABLE["x"] * (TABLE["site"] == "a")))
Y = ol.Outcome(np.minimum(TIME, 2), TIME < 2)
X = TABLE[["x"]]


@pytest.fixture(scope="module")
def model():
    study = np.random.default_rng(1).normal(size=200)
    times = np.random.default_rng(2).exponential(np.exp(-study))
    return ol.Cox(correction=None).fit(pd.DataFrame({"x": study}), ol.Outcome(times, np.ones(200)))


def test_a_subgroup_has_the_scores_of_its_rows_alone(model):
    result = ol.evaluate(model, TABLE, Y, [0.5], by="site")
    pd.testing.assert_frame_equal(pd.DataFrame(result), pd.DataFrame(ol.evaluate(model, TABLE, Y, [0.5])))
    mask = (TABLE["site"] == "b").to_numpy()
    rows = result.subgroups.loc["site", "b"]
    np.testing.assert_allclose(rows[list(result)], ol.evaluate(model, TABLE[mask], Y[mask], [0.5]).loc[rows.index])
    assert rows.at["concordance", "ci_upper"] < result.subgroups.at[("site", "a", "concordance"), "ci_lower"]
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).subgroups, result.subgroups)
    assert len(pd.concat([result, result])) == 2 * len(result)


def test_a_subgroup_that_cannot_be_estimated_says_why(model):
    labels = np.select([np.arange(ROW_COUNT) < 6, Y.time < 0.3], ["tiny", "early"], "other").astype(object)
    labels[-1] = None
    result = ol.evaluate(model, X, Y, [0.5], by=pd.Series(labels, name="kind"))
    table = result.subgroups.loc["kind"]
    assert list(table.index.unique("level")) == ["early", "other", "tiny", "missing"]
    assert (table.loc["tiny", "patients"] == 6).all()
    assert table.at[("tiny", "concordance"), "reason"] == "under 10 events"
    assert table.loc["early", "reason"].tolist() == ["", *["follow-up too short"] * 4]
    assert (table["value"].isna() == (table["reason"] != "")).all()
    assert "follow-up too short" in repr(result)


def test_repeated_rows_of_a_patient_do_not_narrow_the_intervals(model):
    rows = np.arange(ROW_COUNT).repeat(3)
    once = ol.evaluate(model, TABLE, Y, [0.5], by="site").subgroups
    y = Y[rows].replace(source=Y.source._replace(repeats_patients=True))
    repeated = ol.evaluate(model, TABLE.iloc[rows], y, [0.5], by="site", groups=rows).subgroups
    np.testing.assert_allclose(repeated[["patients", "events", "se"]], once[["patients", "events", "se"]], rtol=0.02)


def test_a_site_that_is_also_the_group_has_intervals(model):
    table = ol.evaluate(model, TABLE, Y, [0.5], by="site", groups="site").subgroups
    assert (table.loc["site", "se"] > 0).all()


def test_start_stop_rows_take_the_subjects_first_subgroup(model):
    half = Y.time / 2
    y = ol.Outcome(
        np.r_[half, Y.time], np.r_[0 * Y.event, Y.event], entry=np.r_[0 * half, half],
        subject=np.tile(np.arange(ROW_COUNT), 2),
    )  # fmt: skip
    table = ol.evaluate(model, pd.concat([TABLE, TABLE.assign(site="c")]), y, [0.5], by="site").subgroups
    expected = ol.evaluate(model, TABLE, Y, [0.5], by="site").subgroups
    pd.testing.assert_frame_equal(table[["patients", "value"]], expected[["patients", "value"]])


def test_cross_validation_pairs_a_baseline_on_the_same_folds():
    table = ol.evaluate(ol.Cox(correction=None), X, Y, by=TABLE["site"], baseline=ol.Cox(correction=None)).subgroups
    assert (table[["difference", "difference_lower", "difference_upper"]] == 0).all(axis=None)


def test_competing_risks_count_the_scored_cause():
    causes = np.where(Y.event, 1 + (np.arange(ROW_COUNT) % 3 == 0), 0)
    y = ol.Outcome.competing(Y.time, causes)
    table = ol.evaluate(ol.CauseSpecificCox(), X, y, [0.5], by=TABLE["site"], cause=2, baseline="cox").subgroups
    assert table.at[("site", "a", "concordance"), "events"] == (causes[::2] == 2).sum()
    assert table["baseline"].notna().all()


def test_rows_without_an_outcome_leave_their_subgroups():
    y = ol.Outcome(np.where(np.arange(ROW_COUNT) < 20, np.nan, Y.time), Y.event)
    table = ol.evaluate(ol.Cox(missing="drop"), X, y, by=TABLE["site"]).subgroups
    assert table.at[("site", "a", "concordance"), "rows"] == 290


@pytest.mark.parametrize("is_fitted", [True, False])
def test_a_logistic_regression_is_scored_by_subgroup(is_fitted):
    y = (TIME < 0.5).astype(int)
    estimator = ol.Logistic(correction=None).fit(X[:101], y[:101]) if is_fitted else ol.Logistic()
    result = ol.evaluate(estimator, X, y, by=pd.DataFrame({"site": TABLE["site"], "first": TABLE.index < 5}))
    concordance = result.subgroups.xs("concordance", level="metric")
    assert concordance.at[("site", "a"), "ci_lower"] > concordance.at[("site", "b"), "ci_upper"]
    assert concordance.at[("first", "True"), "reason"] == "under 10 in a class"
    assert "site: a" in repr(result)


@pytest.mark.parametrize(
    ("by", "values", "expected"),
    [
        ("age", np.arange(45, 85), {"18 to <50": 5, "50 to <65": 15, "65 to <80": 15, "80 or more": 5}),
        ("v", np.arange(40), {"<9": 9, "9 to <19": 10, "19 to <29": 10, "29 or more": 11}),
        ("v", np.r_[np.zeros(80), 1:21], {"<1": 80, "1 or more": 20}),
        ("v=0.7", np.float32([0.6, 0.7, np.nan]), {"<0.7": 1, "0.7 or more": 1, "missing": 1}),
        ("v=each", np.arange(12), dict.fromkeys(map(str, range(12)), 1)),
        ("v", ["31/12/2019", "01/02/2020", None], {"2019": 1, "2020": 1, "missing": 1}),
        ("v", pd.to_datetime(["2020-03-31", "2020-04-01"]), {"2020 Q1": 1, "2020 Q2": 1}),
        ("v=2012", pd.date_range("2010", periods=6, freq="YS"), {"2010 to 2011": 2, "2012 to 2015": 4}),
    ],
)
def test_levels_of_numbers_and_dates(by, values, expected):
    (levels,) = read_table_groupings(by, pd.DataFrame({by.partition("=")[0]: values})).values()
    assert list(levels.value_counts().items()) == list(expected.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "ward"}, "no column 'ward' for by"),
        ({"by": "x=low"}, "cut points of 'x'"),
        ({"by": "site=1"}, "'site' is not a number"),
        ({"by": "x=each"}, "600 levels"),
        ({"by": np.arange(5)}, "5 values, but there are 600 rows"),
        ({"by": {"site": TABLE["site"]}}, "takes a name"),
        ({"baseline": "weibull"}, "baseline must be"),
    ],
)
def test_invalid_options_are_named(model, options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.evaluate(model, TABLE, Y, **options)


def test_the_command_line_groups_a_table(run_cli, tmp_path):
    TABLE.assign(time=Y.time, event=Y.event).to_csv(tmp_path / "new.csv", index=False)
    ol.Cox().fit(X[:100], Y[:100]).save(tmp_path / "cox.outlast")
    run = run_cli("evaluate", "cox.outlast", "new.csv", "--by", "site", "--baseline", "cox.outlast", "--json")
    assert run.status == 0
    rows = pd.DataFrame(json.loads(run.out)["subgroups"])
    assert set(rows["level"]) == {"all", "a", "b"}
    assert (rows["difference"] == 0).all()
