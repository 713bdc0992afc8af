"""The summaries of a row's history, against a reference implementation and values worked by hand."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_records import CHD, CODES, build_cohort_from_table, generate_records, write_meds, write_omop

import outlast as ol
from outlast import ehr
from outlast.data.cohort.history_selection import find_plausible_range
from outlast.ehr.engines import duckdb

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
TABLE = generate_records(60)
DAY = pd.Timedelta(days=1)
MONTH = 30.4375  # days


def read_all_columns(cohort, vocabulary=None):
    X = cohort.covariates(vocabulary)
    return X.to_frame(X.names)


def summarize_values(elapsed, values, span, window):
    """Return the count, minimum, maximum, mean and slope per `window`. All times are in days."""
    times = elapsed.mean() - elapsed
    slope = window * (times * values).sum() / ((times**2).sum() + (0.1 * span) ** 2) if len(values) > 1 else 0.0
    return len(values), values.min(), values.max(), values.mean(), slope


def compute_expected_row(events, index_time, window, window_days):
    """Return one row's summaries by name, from its subject's distinct records."""
    past = events.assign(elapsed=(index_time + DAY - pd.Timedelta(seconds=1) - events["time"]) / DAY)
    past = past[(past["elapsed"] >= 0) & ~past["code"].str.startswith("MEDS_")]
    span = past["elapsed"].max()
    row = {"time since first record": span / MONTH}
    for code in CODES[:2]:
        measured = past[(past["code"] == code) & past["numeric_value"].notna()]
        elapsed, values = measured["elapsed"], measured["numeric_value"].astype(float)
        row |= {code: values[elapsed == elapsed.min()].mean(), f"{code} (time since)": elapsed.min() / MONTH}
        row |= {f"{code} (first)": values[elapsed == elapsed.max()].mean(), f"{code} (sd)": values.std()}
        for suffix, length in (("", span), (f", last {window}", window_days)):
            is_inside = elapsed <= length
            slope = "slope" if suffix else f"slope per {window}"
            names = (f"{code} ({name}{suffix})" for name in ("count", "minimum", "maximum", "mean", slope))
            row |= zip(names, summarize_values(elapsed[is_inside], values[is_inside], length, window_days), strict=True)
    for code in CODES[2:]:
        elapsed = past["elapsed"][past["code"] == code].drop_duplicates()
        recency = np.exp(-4 * elapsed.min() / window_days)
        row |= {
            code: float(len(elapsed) > 0),
            f"{code} (time since)": elapsed.min() / MONTH,
            f"{code} (count)": len(elapsed),
            f"{code} (count, last {window})": (elapsed < window_days).sum(),
            f"{code} (recency, last {window})": recency if recency >= 0.02 else 0.0,
            f"{code} (repeats)": 1 - 1 / max(len(elapsed), 1),
        }
    return row


def test_summaries_equal_the_reference_implementation(tmp_path):
    cohort = ehr.patient_months(ehr.read_meds(write_meds(TABLE, tmp_path)), min_interactions=2)
    history = cohort.vocabulary.history
    events = dict(list(TABLE.drop_duplicates().groupby("subject_id")))
    rows = cohort.rows[::3]
    expected = pd.DataFrame(
        [
            compute_expected_row(events[row.subject_id], row.index_time, history.window, history.window_seconds / 86400)
            for row in rows.itertuples()
        ],
        rows.index,
    )
    assert expected.shape[0] > 50
    actual = read_all_columns(cohort).loc[rows.index]
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, rtol=1e-5, atol=1e-6)
    assert (actual["BLOOD//A"] + actual["BLOOD//O"] == 1).all()  # a static fact is in every row
    assert "BLOOD//A (count)" not in actual
    wide = cohort.features.pivot(index=["subject_id", "period"], columns="code", values="value")
    np.testing.assert_array_equal(wide[list(CODES[:2])], read_all_columns(cohort)[list(CODES[:2])])


@settings(max_examples=8)
@given(
    st.integers(0, 10**6), st.sampled_from([{}, {"landmark": "first"}, {"landmark": "2011-06-30"}, {"period": "week"}])
)
def test_no_later_record_changes_any_summary(seed, options):
    table, other = (generate_records(25, seed + offset, 0.3) for offset in (0, 1))
    cutoff = pd.Timestamp("2011-07-31 23:59:59")
    table, other = (events.assign(end=events["time"] + 200 * DAY) for events in (table, other))
    changed = pd.concat([table[~(table["time"] > cutoff)], other[other["time"] > cutoff].iloc[: seed % 500]])
    changed.loc[changed["end"] > cutoff, "end"] += 50 * DAY  # when a current drug will end is not known yet
    death = table[:1].assign(subject_id=1, time=cutoff, code="MEDS_DEATH")
    options = options | {"min_interactions": 1, "outcome": [*CHD, "death"], "min_count": 2}
    cohorts = [build_cohort_from_table(pd.concat([version, death]), options) for version in (table, changed)]
    past_rows = [
        read_all_columns(cohort, cohorts[0].vocabulary)[cohort.rows["index_time"] <= cutoff].reset_index(drop=True)
        for cohort in cohorts
    ]
    assert any("recency" in name for name in past_rows[0])
    pd.testing.assert_frame_equal(*past_rows, check_exact=True)


def test_order_and_partitions_change_no_summary(tmp_path, monkeypatch):
    expected = ehr.patient_months(ehr.read_meds(write_meds(TABLE, tmp_path / "sorted")))
    monkeypatch.setattr(duckdb, "PARTITION_ROWS", 300)
    records = ehr.read_meds(
        write_meds(pd.concat([TABLE, TABLE[:99]]).sample(frac=1, random_state=0), tmp_path / "shuffled", 4)
    )
    actual = ehr.patient_months(records)
    assert len(records.parts) > 2
    assert actual.vocabulary == expected.vocabulary
    pd.testing.assert_frame_equal(read_all_columns(actual), read_all_columns(expected), check_exact=True)


def test_each_record_is_stored_once():
    cohort = build_cohort_from_table(TABLE, {"period": "week", "min_interactions": 1})
    stored = pd.read_parquet(cohort.path / "history")
    assert len(stored) < len(TABLE)
    assert not stored.duplicated().any()


def build_landmark_cohort(events, **options):
    """Thirty subjects with the same `events`, as (days, code, value, end), and their outcome on day 100."""
    rows = [(subject, *event) for subject in range(30) for event in (*events, (100, "MI", None, None))]
    table = pd.DataFrame(rows, columns=["id", "days", "code", "value", "end"])
    return build_cohort_from_table(table, {"outcome": "MI", "landmark": 0, "time_unit": "days"} | options)


def test_a_drug_counts_until_its_end():
    events = [(-90, "current", None, 30), (-90, "stopped", None, -10), (-90, "single", None, None)]
    row = read_all_columns(build_landmark_cohort(events)).iloc[0]
    assert [row[f"{code} (time since)"] for code in ("current", "stopped", "single")] == [0, 10, 90]
    assert [row[f"{code} (count)"] for code in ("current", "stopped", "single")] == [1, 1, 1]


def test_a_diagnosis_counts_for_its_icd_category():
    events = [
        (-90, "E11.9", None, None),
        (-20, "E11.65", None, None),
        (-5, "E11.2 V", None, None),
        (-1, "I10", None, None),
    ]
    cohort = build_landmark_cohort(events)
    row = read_all_columns(cohort).iloc[0]
    assert row[["icd10:E11", "icd10:E11 (count)", "icd10:E11 (time since)"]].tolist() == [1, 2, 20]
    assert cohort.vocabulary.history.groups == ("icd10:E11",)  # a parent of one code would only repeat it
    assert "icd10:E11" not in cohort.table()
    other_site = build_landmark_cohort([(-7, "E11.40", None, None)])
    assert read_all_columns(other_site, cohort.vocabulary).at[0, "icd10:E11 (time since)"] == 7


def test_meds_parent_codes_are_followed_to_the_top(tmp_path):
    (write_meds(TABLE, tmp_path) / "metadata").mkdir()
    parents = {CODES[2]: ["ATC/C10"], CODES[4]: ["ATC/C"], "ATC/C10": ["ATC/C"], "ATC/C": ["ATC/C10"]}
    codes = pd.DataFrame({"code": list(parents), "description": "", "parent_codes": list(parents.values())})
    codes.to_parquet(tmp_path / "metadata" / "codes.parquet")
    table = read_all_columns(ehr.patient_months(ehr.read_meds(tmp_path), min_interactions=1))
    assert table["parent:ATC/C"].tolist() == table[[CODES[2], CODES[4]]].max(axis=1).tolist()
    assert table["parent:ATC/C"].sum() > table[CODES[2]].sum()


def test_omop_ancestors_are_kept_for_records_without_the_table(tmp_path):
    write_omop(TABLE, tmp_path)
    without_table = ehr.patient_months(ehr.read_omop(tmp_path), min_interactions=1)
    ancestors = pd.DataFrame({"ancestor_concept_id": [7, 7], "descendant_concept_id": [105, 106]})
    ancestors.to_csv(tmp_path / "concept_ancestor.csv", index=False)
    cohort = ehr.patient_months(ehr.read_omop(tmp_path), min_interactions=1)
    table = read_all_columns(cohort)
    assert table["concept:7"].tolist() == table[["CONDITION//105", "PROCEDURE//106"]].max(axis=1).tolist()
    pd.testing.assert_frame_equal(read_all_columns(without_table, cohort.vocabulary), table)


def generate_stays(count, seed):
    """Every stay has the same mean pressure. Its trend sets the hazard, and its pH is noise."""
    rng = np.random.default_rng(seed)
    trend, hours = rng.choice([-1, 1], count), np.arange(2, 48, 4)
    ids = np.repeat(np.arange(count), len(hours))
    pressures = 100 + np.outer(trend, hours - hours.mean()).ravel() + rng.normal(0, 5, len(ids))
    vitals = [
        pd.DataFrame({"id": ids, "hours": np.tile(hours, count), "code": code, "value": values})
        for code, values in (("pressure", pressures), ("pH", rng.normal(7.4, 0.05, len(ids)).round(2)))
    ]
    deaths = pd.DataFrame({"id": range(count), "hours": 49 + rng.exponential(300 * np.exp(trend)), "code": "died"})
    return pd.concat([*vitals, deaths], ignore_index=True), trend


STAY_OPTIONS = {"outcome": "died", "landmark": "48 hours", "end": "30 days", "time_unit": "hours"}


@pytest.mark.parametrize("estimator", [ol.Cox(), ol.DeepSurvival(members=2, max_epochs=10)])
def test_a_falling_pressure_has_a_higher_risk_than_a_rising_one(estimator):
    events, trend = generate_stays(300, 0)
    cohort = build_cohort_from_table(events, STAY_OPTIONS)
    assert cohort.vocabulary.history.window == "12 hours"
    assert list(cohort.table()) == ["pH", "pressure", "pH (slope per 12 hours)", "pressure (slope per 12 hours)"]
    model = estimator.fit(cohort)
    risk = model.predict(cohort)
    assert np.quantile(risk[trend < 0], 0.05) > np.quantile(risk[trend > 0], 0.95)
    if isinstance(model, ol.DeepSurvival):  # all summaries of a code are one covariate
        explanation = model.explain_prediction(cohort)
        assert list(explanation) == ["pH", "pressure", "time since first record"]
        np.testing.assert_allclose(explanation.to_numpy().sum(axis=1), risk - explanation.attrs["constant"], atol=1e-6)
        assert model.permutation_importance(cohort, repeats=1).index[0] == "pressure"


def test_an_implausible_value_changes_no_summary():
    events = generate_stays(100, 1)[0]
    errors = pd.DataFrame({"id": [3, 4], "hours": 47, "code": ["pH", "pressure"], "value": [735, 0]})
    clean, dirty = (build_cohort_from_table(table, STAY_OPTIONS) for table in (events, pd.concat([events, errors])))
    pd.testing.assert_frame_equal(read_all_columns(dirty), read_all_columns(clean))
    other_unit = build_cohort_from_table(events.assign(value=events["value"] * 100), STAY_OPTIONS)
    with pytest.warns(ol.OutlastWarning, match="1,200 of the 1,200 values of 'pH'.* Check their unit"):
        other_unit.covariates(clean.vocabulary)


@pytest.mark.parametrize("seed", range(5))
def test_real_tails_are_plausible(seed):
    rng = np.random.default_rng(seed)
    for sample_values in (
        lambda size: rng.lognormal(0, 1.5, size),
        lambda size: rng.normal(140, 3, size),
        lambda size: rng.normal(0, 3, size),
        lambda size: rng.lognormal(0, 2, size) * (rng.random(size) < 0.3),
        lambda size: np.minimum(rng.poisson(8, size), 10.0),
    ):
        low, high = find_plausible_range(sample_values(200))
        values = sample_values(20_000)
        assert np.mean((values < low) | (values > high)) < 2e-4


def test_a_model_keeps_the_rows_that_it_was_fitted_on():
    monthly, with_history = (build_cohort_from_table(TABLE, {"lookback": lookback}) for lookback in ("month", None))
    model = ol.Cox(correction=None, formula="age").fit(monthly)
    with pytest.raises(ol.InputError, match="lookback 'month'"):
        model.predict(with_history)
    with pytest.raises(ol.InputError, match="differ in lookback"):
        with_history.covariates(monthly.vocabulary)


@pytest.mark.parametrize(
    ("cohort_options", "options", "has_indicators"),
    [
        ({}, {"formula": "`LAB//a`"}, True),
        ({"landmark": "first"}, {}, True),
        ({"landmark": "first"}, {"imputations": 5}, False),
        ({"landmark": "first"}, {"formula": "`LAB//a`"}, False),
    ],
)
def test_a_regression_marks_values_that_were_never_measured(cohort_options, options, has_indicators, tmp_path):
    cohort = build_cohort_from_table(TABLE, cohort_options | {"min_interactions": 1})
    model = ol.Cox(correction=None, **options).fit(cohort)
    assert any(name.endswith("missing") for name in model.summary().index) == has_indicators
    model.save(tmp_path / "model", keep_private=True)
    np.testing.assert_allclose(ol.load(tmp_path / "model").predict(cohort), model.predict(cohort))


def test_a_usual_value_that_new_records_lack_is_named():
    events = generate_stays(100, 1)[0]
    model = ol.Cox(correction=None).fit(build_cohort_from_table(events, STAY_OPTIONS))
    notes = ehr.predict(model, ehr.read_events(events.query("id == 1 and code == 'pH'"))).attrs["notes"]
    assert "No value is recorded of 'pressure'" in " ".join(notes)


def test_the_command_fits_a_competing_cohort_by_default(run_cli):
    build_cohort_from_table(TABLE, {"competing_death": True, "landmark": "first", "out": "competing"})
    assert run_cli("fit", "competing", "--formula", "age", "--out", "m.outlast").status == 0
    assert isinstance(ol.load("m.outlast"), ol.CauseSpecificCox)
