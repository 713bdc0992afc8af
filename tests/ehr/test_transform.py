"""The transform, against a reference implementation and the rule that no row depends on its future."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_records import (
    CHD,
    CODES,
    assert_cohorts_equal,
    build_cohort_from_table,
    compute_expected_cohort,
    generate_records,
    write_meds,
)

import outlast as ol
from outlast import ehr
from outlast.ehr.engines import duckdb

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
TABLE = generate_records()


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return ehr.read_meds(write_meds(TABLE, tmp_path_factory.mktemp("meds")))


@pytest.mark.parametrize(
    ("options", "reference_options"),
    [
        ({"lookback": "month"}, {}),
        ({"lookback": "3 months", "end": "2012-06-15"}, {"window": 3, "end": "2012-06-15"}),
        ({"lookback": "all", "competing_death": True}, {"window": 99, "competing": True}),
    ],
)
def test_the_cohort_equals_the_reference_implementation(records, options, reference_options):
    cohort = ehr.patient_months(records, **options)
    rows, features = compute_expected_cohort(TABLE, **reference_options)
    assert len(rows) > 30
    pd.testing.assert_frame_equal(cohort.rows[rows.columns], rows, check_dtype=False)
    pd.testing.assert_frame_equal(cohort.features, features, check_dtype=False)
    assert set(cohort.subjects["subject_id"][cohort.subjects["included"]]) == set(rows["subject_id"])
    steps = cohort.attrition
    assert steps.iloc[0, 1:3].tolist() == [40, len(TABLE)]
    assert steps.iloc[-1, 1:3].tolist() == [rows["subject_id"].nunique(), len(rows)]
    assert steps.set_index("step").at["records set aside: exact duplicates", "set_aside"] == TABLE.duplicated().sum()


def test_covariates_are_the_features(records):
    cohort = ehr.patient_months(records, min_count=1, lookback="month")
    X = cohort.covariates()
    wide = cohort.features.pivot(index=["subject_id", "period"], columns="code", values="value")
    table = pd.DataFrame(X.to_matrix(range(X.shape[1])), columns=X.names)
    np.testing.assert_array_equal(table[["LAB//a", "LAB//b"]], wide[["LAB//a", "LAB//b"]])
    np.testing.assert_array_equal(table[["age", "male"]], cohort.rows[["age", "male"]])
    assert table[CODES[2]].sum() == (cohort.features["code"] == CODES[2]).sum()
    assert table["LAB//a (no value)"].sum() == cohort.features.query("code == 'LAB//a'")["value"].isna().sum()


@settings(max_examples=12)
@given(
    st.integers(0, 10**6),
    st.sampled_from([{}, {"lookback": "all"}, {"landmark": "first"}, {"landmark": "2011-06-30"}, {"period": "week"}]),
)
def test_the_future_changes_no_row(seed, options):
    table, other = (generate_records(12, seed + offset, 0.9) for offset in (0, 1))
    cutoff = pd.Timestamp("2011-07-31 23:59:59")
    later = [events["time"] > cutoff for events in (table, other)]
    changed = pd.concat([table[~later[0]], other[later[1]].iloc[: seed % 300]])
    # Records without any outcome are rejected, so both versions get a further subject who dies.
    death = table[:1].assign(subject_id=1, time=cutoff, code="MEDS_DEATH")
    past_rows = []
    for version in (pd.concat([table, death]), pd.concat([changed, death])):
        cohort = build_cohort_from_table(version, options | {"min_interactions": 1, "outcome": [*CHD, "death"]})
        rows = cohort.rows[cohort.rows["index_time"] <= cutoff].drop(columns=["time", "event"])
        past_rows.append(rows.merge(cohort.features, how="left"))
    pd.testing.assert_frame_equal(*past_rows, check_exact=True)


def test_a_split_is_independent_of_other_patients():
    table = generate_records(150)
    all_rows, part = (build_cohort_from_table(events).rows for events in (table, table[table["subject_id"] % 2 == 0]))
    assert pd.concat([all_rows, part]).groupby("subject_id")["split"].nunique().max() == 1
    fractions = all_rows.drop_duplicates("subject_id")["split"].value_counts(normalize=True)
    assert 0.7 < fractions["train"] < 0.9
    assert fractions.min() > 0.03


def test_the_vocabulary_comes_from_training_patients():
    rows = build_cohort_from_table(TABLE, {"splits": (0.5, 0.25, 0.25)}).rows
    marker_events = rows[["subject_id"]].assign(time=rows["index_time"], code="only in " + rows["split"].astype(str))
    codes = build_cohort_from_table(pd.concat([TABLE, marker_events]), {"splits": (0.5, 0.25, 0.25)}).vocabulary.codes
    assert [code for code in codes if "only" in code] == ["only in train"]


def test_an_outcome_that_ignores_the_past_cannot_be_predicted():
    rng = np.random.default_rng(0)
    count = 3000
    subject_ids = np.repeat(np.arange(count), rng.poisson(rng.gamma(4, 4, count)))
    visits = pd.DataFrame(
        {
            "id": subject_ids,
            "days": rng.integers(0, 2000, len(subject_ids)),
            "code": rng.choice(CODES, len(subject_ids)),
        }
    )
    onset = pd.DataFrame({"id": range(count), "days": rng.exponential(2000, count).round(), "code": "event"})
    after = onset.assign(days=onset["days"] + 1, code="treatment")  # would reveal the outcome if it leaked
    options = {"outcome": "event", "end": 2000, "splits": (0.5, 0, 0.5), "lookback": "all"}
    cohort = build_cohort_from_table(pd.concat([visits, onset, after]), options)
    assert ol.Cox(correction=None).fit(cohort).score(cohort) == pytest.approx(0.5, abs=0.02)
    assert "treatment" not in cohort.vocabulary.codes
    rate = cohort.y.event.sum() / cohort.y.time.sum()
    assert rate == pytest.approx(30.4375 / 2000, rel=0.08)
    weighted = build_cohort_from_table(pd.concat([visits, onset]), options | {"weights": "paper"})
    assert weighted.rows.groupby("subject_id")["weight"].sum().to_numpy() == pytest.approx(1)
    assert weighted.sample_weight @ weighted.y.event / (weighted.sample_weight @ weighted.y.time) > 1.2 * rate


def test_order_duplicates_and_partitions_change_nothing(records, tmp_path, monkeypatch):
    expected = ehr.patient_months(records)
    shuffled = pd.concat([TABLE, TABLE[:99]]).sample(frac=1, random_state=0)
    monkeypatch.setattr(duckdb, "PARTITION_ROWS", 300)
    by_subject = ehr.read_meds(write_meds(shuffled, tmp_path / "a", shards=4))
    (tmp_path / "b" / "data").mkdir(parents=True)
    for k in range(2):  # against the standard, a subject lies in both shards
        shuffled[k::2].to_parquet(tmp_path / "b" / "data" / f"{k}.parquet", index=False)
    for source in (by_subject, ehr.read_meds(tmp_path / "b")):
        assert len(source.parts) > 2
        assert_cohorts_equal(ehr.patient_months(source), expected)


def test_landmarks_and_follow_up_by_hand():
    events = pd.DataFrame(
        [(1, -40, "sbp", 120), (1, -2, "sbp", 130), (1, 0, "sbp", 150), (1, 1, "sbp", 999), (1, 400, "MI", None),
         (2, 0, "MI", None), (3, 900, "MI", None), (5, 60, "MI", None)],
        columns=["id", "days", "code", "value"],
    )  # fmt: skip
    subjects = pd.DataFrame({"id": [1, 2, 3, 4, 5], "age": [50, 50, 50, 50, 17], "until": 800, "dead": [0, 0, 0, 1, 0]})
    source = ehr.read_events(events, subjects=subjects, followed_until="until", died="dead")
    cohort = ehr.patient_months(source, "mi", landmark=0, time_unit="days", competing_death=True)
    assert cohort.rows[["subject_id", "time", "event"]].to_numpy().tolist() == [[1, 400, 1], [3, 800, 0], [4, 800, 2]]
    assert cohort.features[["code", "value"]].to_numpy().tolist() == [["sbp", 150]]
    assert cohort.subjects["reason"].dropna().tolist() == ["already had the outcome", "under 18 years old"]
    assert "For 1 subject the outcome is recorded only after" in " ".join(cohort.notes)
    short = ehr.patient_months(source, "MI", landmark="48 hours", horizon="100 days", time_unit="days", period="day")
    assert (short.rows["time"].tolist(), short.features["value"].tolist()) == ([100] * 3, [999])
    assert ehr.patient_months(source, "MI", 1).rows["period"].tolist() == [0, 1]  # none before follow-up began


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_interactions": 99}, "No row is left .* fewer than 99 interactions"),
        ({"period": "fortnight"}, "period must be a length of time"),
        ({"lookback": "45 days"}, "whole number of periods"),
        ({"end": 12}, "end must be a date"),
        ({"landmark": "1'); DROP"}, "landmark must be a date"),
        ({"min_age": "18"}, "min_age must be a number"),
        ({"splits": (0.5, 0.1, 0.1)}, "splits must be"),
        ({"outcome": "icd9:"}, "The outcome must be"),
        ({"outcome": "x' OR '1'='1"}, "No record matches .* spelt like 'DIAGNOSIS//ICD//"),
    ],
)
def test_invalid_options_are_rejected(records, options, message, tmp_path):
    with pytest.raises(ol.InputError, match=message):
        ehr.patient_months(records, **options, out=tmp_path / "cohort")
    assert not list(tmp_path.iterdir())
