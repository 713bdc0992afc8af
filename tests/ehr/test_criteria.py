"""Each kind of criterion, against SQL written from its definition, and the rule that no row depends on its future."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from support import get_data_file

from outlast import ehr
from outlast.ehr import Criterion

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
ORIGIN = pd.Timestamp("2010-01-01")
CODES = ("ICD10//I19", "ICD10//I20.0", "ICD10//I23", "ICD10//I25.9", "ICD10//I26", "hba1c", "hba1c", "visit")
IS_IN_RANGE = "substr(code, 8, 3) BETWEEN 'I20' AND 'I25'"
# Each kind has a criterion, a condition on one record, a count, a gap and a window. Durations are in days.
KINDS = {
    "code": (Criterion("icd10:I23"), "code = 'ICD10//I23'", 1, 0, None),
    "range": (Criterion("icd10:I20-I25"), IS_IN_RANGE, 1, 0, None),
    "count": (Criterion("icd10:I20-I25", min_count=3), IS_IN_RANGE, 3, 0, None),
    "gap": (Criterion("icd10:I20-I25", min_count=3, min_gap="10 days"), IS_IN_RANGE, 3, 10, None),
    "above": (Criterion("hba1c", value_above=7.1), "code = 'hba1c' AND value > 7.1", 1, 0, None),
    "between": (
        Criterion("hba1c", 2, value_above=6.8, value_below=7.2), "code = 'hba1c' AND value > 6.8 AND value < 7.2", 2, 0,
        None,
    ),
    "window": (Criterion("icd10:I20-I25", 2, "3 days", within="12 days"), IS_IN_RANGE, 2, 3, 12),
    "recent": (Criterion("icd10:I23", within="20 days"), "code = 'ICD10//I23'", 1, 0, 20),
}  # fmt: skip


def generate_events(seed, subject_count=60):
    """Return events over 100 days, on a grid of half days so that ties with every bound are frequent."""
    rng = np.random.default_rng(seed)
    count = 16 * subject_count
    events = pd.DataFrame({
        "id": rng.integers(subject_count, size=count), "day": rng.integers(200, size=count) / 2,
        "code": rng.choice(CODES, count), "value": rng.integers(67, 75, count) / 10,
    })  # fmt: skip
    events["value"] = events["value"].where((events["code"] == "hba1c") & (rng.random(count) < 0.9))
    markers = [
        pd.DataFrame({"id": range(subject_count), "day": rng.integers(*days, subject_count) / 2, "code": code})
        for code, days in (("visit", (0, 1)), ("drug", (40, 160)), ("stroke", (160, 260)))
    ]
    return pd.concat([events, events[:50], *markers], ignore_index=True)


def read_dated_events(events):
    return ehr.read_events(events.assign(time=ORIGIN + pd.to_timedelta(events["day"], "D")).drop(columns="day"))


def to_days(times, origin=ORIGIN):
    return (times - origin) / pd.Timedelta(days=1)


def query_sequences(events, condition, count, gap, window):
    """Return (id, first, last) of every sequence of `count` matching records, by a self-join in SQLite."""
    joins = "".join(
        f" JOIN hits h{k} ON h{k}.id = h0.id AND h{k}.day > h{k - 1}.day AND h{k}.day - h{k - 1}.day >= {gap}"
        for k in range(1, count)
    )
    last = f"h{count - 1}.day"
    query = (
        f"WITH hits AS (SELECT id, day FROM events WHERE {condition}) SELECT h0.id, h0.day AS first, {last} AS last "
        f"FROM hits h0{joins}" + ("" if window is None else f" WHERE {last} - h0.day <= {window}")
    )
    with closing(sqlite3.connect(":memory:")) as connection:
        events.to_sql("events", connection, index=False)
        return pd.read_sql(query, connection)


def find_matching_ids(sequences, index_days, window):
    """Return the ids with a sequence that lies in the window up to their index."""
    index = sequences["id"].map(index_days)
    is_inside = (sequences["last"] <= index) & (sequences["first"] >= index - (window or np.inf))
    return set(sequences["id"][is_inside])


EVENTS = generate_events(0)


@pytest.fixture(scope="module")
def records():
    return read_dated_events(EVENTS)


@pytest.mark.parametrize("kind", KINDS)
def test_each_role_of_a_criterion_equals_independent_sql(records, kind):
    criterion, *definition = KINDS[kind]
    sequences = query_sequences(EVENTS, *definition)
    onsets = sequences.groupby("id")["last"].min()
    drug, stroke = (EVENTS[EVENTS["code"] == code].set_index("id")["day"] for code in ("drug", "stroke"))
    options = {"end": "2011-01-01", "min_age": 0}

    rows = ehr.build_cohort(records, "stroke", criterion, **options).rows.set_index("subject_id")
    assert to_days(rows["index_time"]).to_dict() == onsets[onsets < stroke[onsets.index]].to_dict()

    matching_ids = find_matching_ids(sequences, drug, definition[-1])
    assert 2 < len(matching_ids) < 58
    for option, expected in (("include", matching_ids), ("exclude", set(drug.index) - matching_ids)):
        cohort = ehr.build_cohort(records, "stroke", "drug", **{option: [criterion]}, **options)
        assert set(cohort.rows["subject_id"]) == expected
        assert cohort.attrition.iloc[-2, 1:].tolist() == [len(expected), len(expected), 60 - len(expected)]

    rows = ehr.build_cohort(records, criterion, "drug", **options).rows.set_index("subject_id")
    waits = (onsets - drug).dropna()
    assert set(rows.index) == set(drug.index) - set(waits.index[waits <= 0])
    assert rows["time"][rows["event"] == 1].to_dict() == waits[waits > 0].to_dict()


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_no_later_record_changes_a_row(kind, seed):
    """Each subject's records after a cutoff, which is often their index time itself, are replaced with others."""
    criterion = KINDS[kind][0]
    events, other = generate_events(seed, 40), generate_events(seed + 1, 40)
    other = pd.concat([other, other[:10].assign(code="MEDS_DEATH")]).assign(day=lambda table: table["day"] + 0.01)
    cutoffs = events[events["code"] == "drug"].set_index("id")["day"]
    changed = pd.concat([
        events[events["day"] <= events["id"].map(cutoffs)], other[other["day"] > other["id"].map(cutoffs)],
    ])  # fmt: skip
    index_table = pd.concat([cutoffs, cutoffs - 10]).map(lambda day: ORIGIN + pd.Timedelta(days=day))
    index_table = index_table.rename("prediction_time").reset_index()
    definitions = [
        {"outcome": "stroke", "index": criterion, "washout": "2 days", "split_dates": ["2010-01-20", "2010-02-05"]},
        {"outcome": "stroke", "index": index_table, "include": [criterion], "min_interactions": 3},
        {"outcome": "stroke", "index": "drug", "exclude": [criterion], "split_dates": "2010-02-20"},
        {"outcome": criterion, "index": index_table, "competing": ["death", "icd10:I26"], "horizon": "30 days"},
    ]
    sources = [read_dated_events(version) for version in (events, changed)]
    for definition in definitions:
        versions = []
        for source in sources:
            cohort = ehr.build_cohort(source, **definition, min_age=0)
            rows = cohort.rows[to_days(cohort.rows["index_time"]) <= cohort.rows["subject_id"].map(cutoffs)]
            versions.append(rows.drop(columns=["time", "event"]).merge(cohort.features, how="left"))
        assert len(versions[0]) > 0
        pd.testing.assert_frame_equal(*versions, check_exact=True)


def test_criteria_apply_to_each_month_of_patient_months(records):
    criterion, *definition = KINDS["window"]
    options = {"min_interactions": 1, "min_age": 0, "end": "2011-01-01"}
    every_row = ehr.patient_months(records, "stroke", **options).rows
    sequences = query_sequences(EVENTS, *definition).merge(every_row, left_on="id", right_on="subject_id")
    index = to_days(sequences["index_time"])
    is_inside = (sequences["last"] // 1 <= index) & (sequences["first"] // 1 >= index - 12)
    expected = sequences[is_inside][every_row.columns].drop_duplicates().sort_values(["subject_id", "period"])
    actual = ehr.patient_months(records, "stroke", include=criterion, **options).rows
    assert 10 < len(actual) < len(every_row) / 2
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True))


def test_nafld_equals_independent_sql():
    files = [get_data_file(f"nafld/{name}") for name in ("nafld1.csv", "nafld2.csv.gz", "nafld3.csv")]
    people, tests, diagnoses = map(pd.read_csv, files)
    records = ehr.read_events(files[1:], subjects=files[0], followed_until="futime", died="status", covariates=["bmi"])
    events = pd.concat([tests.rename(columns={"test": "code"}), diagnoses.rename(columns={"event": "code"})])
    events = events[events["code"].isin(["diabetes", "hdl", "sbp", "MI"])].rename(columns={"days": "day"})
    events = events[["id", "day", "code", "value"]]
    people = people.set_index("id")
    cohort = ehr.build_cohort(
        records, Criterion("hdl", 2, "90 days", value_below=35), "diabetes", "365 days",
        include=[Criterion("bmi", value_above=25), "female"],
        exclude=[Criterion("sbp", value_above=150, within="2 years")],
    )  # fmt: skip
    index = events[events["code"] == "diabetes"].groupby("id")["day"].min()
    people = people.loc[index.index]
    onsets = query_sequences(events, "code = 'hdl' AND value < 35", 2, 90, None).groupby("id")["last"].min()
    onsets = onsets.reindex(index.index)
    hypertensive = find_matching_ids(query_sequences(events, "code = 'sbp' AND value > 150", 1, 0, None), index, 730.5)
    is_observed = (index >= 365) & (
        (index < people["futime"]) | ((index == people["futime"]) & (people["status"] == 0))
    )
    is_row = is_observed & (people["bmi"] > 25) & (people["male"] == 0) & ~(onsets <= index)
    is_row &= ~index.index.isin(hypertensive)
    rows = cohort.rows.set_index("subject_id")
    assert len(rows) > 100
    assert rows["index_time"].to_dict() == index[is_row].to_dict()
    assert rows["event"].to_dict() == (onsets <= people["futime"])[is_row].to_dict()
    assert rows["time"].to_dict() == (np.fmin(onsets, people["futime"]) - index)[is_row].to_dict()


def test_synpuf_equals_independent_sql():
    directory = get_data_file("omop_synpuf50/person.csv").parent
    table = pd.read_csv(directory / "condition_occurrence.csv", dtype={"condition_source_value": str})
    events = pd.DataFrame({"id": table["person_id"], "code": table["condition_source_value"]})
    events["day"] = to_days(pd.to_datetime(table["condition_start_date"]))
    spans = pd.read_csv(directory / "observation_period.csv", index_col="person_id")
    first_day, last_day = (to_days(pd.to_datetime(spans[f"observation_period_{end}_date"])) for end in ("start", "end"))
    index = query_sequences(events, "code LIKE '250%'", 2, 30, None).groupby("id")["last"].min()
    onsets = (
        query_sequences(events, "substr(code, 1, 3) BETWEEN '410' AND '414'", 2, 0, None).groupby("id")["last"].min()
    )
    onsets, first_day, last_day = (column.reindex(index.index) for column in (onsets, first_day, last_day))
    is_row = (index - first_day >= 90) & (index <= last_day) & ~(onsets <= index)
    cohort = ehr.build_cohort(
        ehr.read_omop(directory), Criterion("icd9:410-414", 2), Criterion("icd9:250", 2, "30 days"), "90 days"
    )
    rows = cohort.rows.set_index("subject_id")
    assert len(rows) > 10
    assert to_days(rows["index_time"]).to_dict() == index[is_row].to_dict()
    assert rows["time"][rows["event"] == 1].to_dict() == (onsets - index)[is_row & (onsets <= last_day)].to_dict()


def test_mimic_equals_independent_sql():
    directory = get_data_file("mimic4_demo_meds/metadata/codes.parquet").parent.parent
    table = pd.concat(
        pd.read_parquet(file, columns=["subject_id", "time", "code", "numeric_value"])
        for file in (directory / "data").rglob("*.parquet")
    ).set_axis(["id", "time", "code", "value"], axis=1)
    table = table[table["code"].str.match("LAB//50912//|ICU_ADMISSION|DIAGNOSIS")]
    events = table.assign(day=to_days(table["time"])).drop(columns="time")
    records = ehr.read_meds(directory)
    creatinine = Criterion("prefix:LAB//50912//", 2, "6 hours", value_above=1.5, within="48 hours")
    cohorts = ehr.build_cohort(
        records, {"kidney": creatinine, "heart": ["icd9:410-414", "icd10:I20-I25"]}, "prefix:ICU_ADMISSION"
    )
    index = events[events["code"].str.startswith("ICU")].groupby("id")["day"].min()
    definitions = {
        "kidney": ("code LIKE 'LAB%' AND value > 1.5", 2, 0.25, 2),
        "heart": ("code GLOB 'DIAGNOSIS//ICD//9//41[0-4]*' OR code GLOB 'DIAGNOSIS//ICD//10//I2[0-5]*'", 1, 0, None),
    }
    for name, definition in definitions.items():
        waits = (query_sequences(events, *definition).groupby("id")["last"].min() - index).dropna()
        rows = cohorts[name].rows.set_index("subject_id")
        assert set(rows.index) == set(index.index) - set(waits.index[waits <= 0])
        assert (waits > 0).sum() > 10
        # A diagnosis at discharge, later on the day of a death, is dated at the death.
        assert rows["time"][rows["event"] == 1].to_dict() == pytest.approx(waits[waits > 0].to_dict(), abs=1)
