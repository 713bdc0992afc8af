"""`build_cohort`: index tables, washout, competing events, several outcomes, calendar splits and prediction."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from synthetic_records import CHD, assert_cohorts_equal, generate_records, write_meds, write_omop

import outlast as ol
from outlast import ehr
from outlast.data.cohort import CohortSettings, describe_question
from outlast.ehr import Criterion
from outlast.ehr.engines import duckdb

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
TABLE = generate_records(120)
DRUG = "MEDICATION//o'brien"
FIRST_TIMES = TABLE[TABLE["code"].str.startswith("LAB")].groupby("subject_id", as_index=False)["time"].min()
LABELS = pd.concat([FIRST_TIMES, FIRST_TIMES.assign(time=FIRST_TIMES["time"] + pd.Timedelta(days=90))])
LABELS = LABELS.rename(columns={"time": "prediction_time"})


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return ehr.read_meds(write_meds(TABLE, tmp_path_factory.mktemp("meds")))


def read_rows(rows, columns=("id", "days", "code"), **options):
    return ehr.read_events(pd.DataFrame(rows, columns=list(columns)), **options)


def list_rows(cohort, *columns):
    return cohort.rows[["subject_id", *columns]].to_numpy().tolist()


def test_washout_and_criteria_are_lines_of_the_attrition_table():
    events = [(subject, 400, "drug") for subject in range(1, 8)]
    events += [(2, 100, "drug"), (3, 400, "MI"), (4, 401, "MI"), (5, 35, "bleed"), (6, 34, "bleed"), (8, 5, "MI")]
    events += [(subject, 400, "af") for subject in range(1, 7)] + [(7, 401, "af")]
    people = pd.DataFrame({"id": range(1, 9), "since": [35, 0, 0, 0, 0, 0, 0, 0], "until": 1000})
    source = read_rows(events, subjects=people, followed_from="since", followed_until="until")
    exclude = {"it's a bleed": Criterion("bleed", within="365 days")}
    cohort = ehr.build_cohort(source, "MI", "drug", "365 days", ["af"], exclude, "500 days")
    assert list_rows(cohort, "index_time", "time", "event") == [[1, 400, 500, 0], [4, 400, 1, 1], [6, 400, 500, 0]]
    bleed = "with it's a bleed (bleed in the 365 days up to the index)"
    assert cohort.attrition[["step", "subjects"]].to_numpy().tolist()[1:] == [
        ["one row for the first record of drug", 7],
        ["rows left out: already had the outcome", 6],
        ["rows left out: observed for less than the washout of 365 days", 5],  # a later match is not a new index
        ["rows left out: without af", 4],
        [f"rows left out: {bleed}", 3],
        ["cohort", 3],
    ]
    assert cohort.subjects["reason"].iloc[[4, 7]].tolist() == [bleed, "no index event"]
    assert cohort.roles["cluster"] is None
    question = describe_question(CohortSettings.from_dict(cohort.settings), has_ages=False)
    assert str(question).startswith(
        "Population: patients observed for at least 365 days, with af, without it's a bleed"
    )


def test_a_threshold_applies_to_text_results_and_limits():
    results = ["9", "7", ">14", ">=7", ">7", "<20", "high", "150/95", "150/3"]
    events = [(subject, 1, "test", result) for subject, result in enumerate(results)]
    source = read_rows(events, ("id", "days", "code", "value"))
    for criterion, expected in (
        (Criterion("test", value_above=7), [0, 2, 4, 7, 8]),
        (Criterion("test", value_below=20), [0, 1, 5]),
        (Criterion("test//second", value_above=90), [7]),
    ):
        cohort = ehr.build_cohort(source, Criterion("test", 2), criterion, end=9)
        assert cohort.rows["subject_id"].tolist() == expected


def test_a_unit_selects_values_and_several_units_are_reported():
    events = [(1, 1, "glucose", 8, "mmol/L"), (2, 1, "glucose", 90, "mg/dL"), (1, 5, "MI", None, None)]
    columns = ("id", "days", "code", "value", "unit")
    with pytest.warns(ol.OutlastWarning, match="one threshold to the units 'mg/dL', 'mmol/L'"):
        ehr.build_cohort(read_rows(events, columns), "MI", Criterion("glucose", value_above=7), min_age=0)
    for rows in (events, events[::2]):
        cohort = ehr.build_cohort(read_rows(rows, columns), "MI", Criterion("glucose//mmol/L", value_above=7))
        assert cohort.rows["subject_id"].tolist() == [1]


def test_the_first_event_of_any_cause_ends_follow_up():
    events = [(subject, 10, "drug") for subject in range(1, 8)]
    events += [(1, 20, "MI"), (1, 30, "graft"), (2, 20, "graft"), (2, 30, "MI"), (3, 20, "MI"), (3, 20, "graft")]
    events += [(4, 25, "MEDS_DEATH"), (5, 5, "graft"), (6, 20, "dialysis"), (6, 40, "dialysis"), (7, 20, "dialysis")]
    competing = {"death": "death", "transplant": "graft", "dialysis": Criterion("dialysis", min_count=2)}
    cohort = ehr.build_cohort(read_rows(events), "MI", "drug", competing=competing, end=100)
    assert list_rows(cohort, "time", "event") == [
        [1, 10, 1],
        [2, 10, 3],
        [3, 10, 1],
        [4, 15, 2],
        [6, 30, 4],
        [7, 90, 0],
    ]
    assert cohort.y.source.causes == ("outcome", "death", "transplant", "dialysis")
    assert cohort.subjects["reason"][4] == "already had a competing event"


@pytest.mark.parametrize(
    ("build", "options"),
    [(ehr.build_cohort, {"index": DRUG}), (ehr.patient_months, {"lookback": "3 months", "split_dates": "2011-06-01"})],
)
def test_several_outcomes_equal_separate_builds(build, options, tmp_path, monkeypatch):
    monkeypatch.setattr(duckdb, "PARTITION_ROWS", 2000)
    source = ehr.read_meds(write_meds(TABLE, tmp_path / "meds"))
    assert len(source.parts) > 1
    outcomes = {"heart": {"icd9": ["410"], "icd10": ["I21"]}, "high a": Criterion("LAB//a", 2, value_above=3)}
    outcomes["death"] = "death"
    cohorts = build(source, outcomes, competing="death", out=tmp_path / "out", **options)
    for name, outcome in outcomes.items():
        expected = build(source, outcome, competing_death=name != "death", **options)
        assert_cohorts_equal(ehr.open_cohort(tmp_path / "out" / name), expected)
        pd.testing.assert_frame_equal(cohorts[name].attrition, expected.attrition)
        assert cohorts[name].vocabulary == expected.vocabulary
    with pytest.raises(ol.InputError, match=r"select one of .*death.*heart"):
        ehr.open_cohort(tmp_path / "out")
    build(source, {"heart": "chd"}, out=tmp_path / "out", **options)
    assert not (tmp_path / "out" / "death").exists()
    cohorts["heart"].save(tmp_path / "out" / "copy")
    with pytest.raises(ol.InputError, match="holds other files"):
        build(source, {"heart": "chd"}, out=tmp_path / "out", **options)


def test_calendar_splits_are_by_patient_and_censor_earlier_splits():
    events = pd.DataFrame(
        [(1, "2017-12-31", "visit"), (1, "2018-01-01", "MI"), (2, "2017-01-01", "visit"), (2, "2017-12-31", "MI"),
         (3, "2018-01-01", "visit"), (3, "2021-01-01", "MI"), (4, "2020-01-01", "visit"), (4, "2021-01-01", "MI"),
         (5, "2017-12-01", "visit"), (5, "2020-06-01", "visit")],
        columns=["id", "date", "code"],
    )  # fmt: skip
    index = events[events["code"] == "visit"].rename(columns={"date": "prediction_time"})
    options = {"split_dates": ("2018-01-01", "2020-01-01"), "end": "2022-01-01"}
    cohort = ehr.build_cohort(ehr.read_events(events), "MI", index, **options)
    assert list_rows(cohort, "split", "time", "event") == [
        [1, "train", 1, 0], [2, "train", 364, 1], [3, "tuning", 730, 0], [4, "held_out", 366, 1], [5, "train", 31, 0],
    ]  # fmt: skip
    assert cohort.subjects["split"].tolist() == cohort.rows["split"].tolist()
    assert cohort.attrition.iloc[-2].tolist() == ["rows left out: after the end of the patient's split", 5, 5, 1]
    with pytest.warns(ol.OutlastWarning, match="no patient is in 'held_out'"):
        ehr.build_cohort(ehr.read_events(events), "MI", index, split_dates="2021-01-01")


def test_no_record_from_the_split_date_on_changes_the_training_data(records, tmp_path):
    options = {"split_dates": "2011-09-01", "end": "2014-01-01", "min_interactions": 1}
    past_records = ehr.read_meds(write_meds(TABLE[~(TABLE["time"] >= "2011-09-01")], tmp_path))
    full, past = (ehr.patient_months(source, **options) for source in (records, past_records))
    pd.testing.assert_frame_equal(full.split("train").rows, past.rows)
    assert full.vocabulary == past.vocabulary
    assert full.rows.groupby("subject_id")["split"].nunique().max() == 1


def test_an_index_table_in_each_form_gives_one_cohort(records, tmp_path):
    expected = ehr.build_cohort(records, "chd", LABELS)
    assert len(expected) > expected.counts["subjects"] == len(set(expected.roles["cluster"]))
    assert expected.rows.merge(LABELS, left_on=["subject_id", "index_time"], right_on=list(LABELS)).shape[0] == len(
        expected
    )
    (tmp_path / "labels" / "train").mkdir(parents=True)
    for k in range(2):
        LABELS[k::2].assign(boolean_value=True).to_parquet(tmp_path / "labels" / "train" / f"{k}.parquet")
    pd.concat([LABELS, LABELS[:3]]).to_csv(tmp_path / "labels.csv", sep=";", index=False)
    for index in (str(tmp_path / "labels"), tmp_path / "labels.csv"):
        cohort = ehr.build_cohort(records, "chd", index)
        assert_cohorts_equal(cohort, expected)
    assert "Dropped 3 rows of the index table as duplicates." in cohort.notes


def test_a_time_is_exact_and_a_date_is_a_whole_day():
    events = pd.DataFrame({"id": 1, "code": ["a", "b", "MI"]})
    events["time"] = pd.to_datetime(["2019-01-01 00:00", "2020-01-01 09:00", "2020-01-03 12:00"])
    for column, codes, time in (("prediction_time", ["a"], 2.5), ("cohort_start_date", ["a", "b"], 2)):
        cohort = ehr.build_cohort(ehr.read_events(events), "MI", pd.DataFrame({"id": [1], column: ["2020-01-01"]}))
        assert (cohort.features["code"].tolist(), cohort.rows["time"].tolist()) == (codes, [time])


def test_an_index_table_may_have_arrow_dates(records):
    table = FIRST_TIMES.assign(date=FIRST_TIMES["time"].dt.date)[["subject_id", "date"]]
    actual = ehr.build_cohort(records, "chd", table.astype({"date": "date32[pyarrow]"}))
    assert_cohorts_equal(actual, ehr.build_cohort(records, "chd", table))


def test_an_omop_cohort_table_is_selected_by_its_definition(tmp_path):
    write_omop(TABLE, tmp_path)
    table = FIRST_TIMES.assign(cohort_start_date=FIRST_TIMES["time"].dt.date, cohort_definition_id=3)
    table.loc[1::2, "cohort_definition_id"] = 14
    table.drop(columns="time").to_csv(tmp_path / "cohort.csv", index=False)
    source = ehr.read_omop(tmp_path)
    expected = ehr.build_cohort(source, "chd", table[1::2][["subject_id", "cohort_start_date"]])
    assert_cohorts_equal(ehr.build_cohort(source, "chd", cohort_definition_id=14), expected)
    for definition_id in (None, 5):
        with pytest.raises(ol.InputError, match=r"definitions 3, 14; select one"):
            ehr.build_cohort(source, "chd", tmp_path / "cohort.csv", cohort_definition_id=definition_id)


def test_a_saved_model_scores_new_patients_by_the_same_rules(records, tmp_path):
    exclude = [Criterion("LAB//a", value_above=4, within="1 year")]
    cohort = ehr.build_cohort(records, "chd", Criterion(DRUG, 2), "30 days", exclude=exclude, split_dates="2012-01-01")
    ol.Cox(formula="age + male", correction=None).fit(cohort).save(tmp_path / "model")
    model = ol.load(tmp_path / "model")
    result = ehr.predict(model, records)
    assert result["reason"].fillna("").tolist() == cohort.subjects["reason"].fillna("").tolist()
    expected = ehr.predict(model, cohort)
    pd.testing.assert_frame_equal(result[result["reason"].isna()][expected.columns].reset_index(drop=True), expected)
    moved = ehr.predict(model, records, at="2011-06-01")
    counts = TABLE[(TABLE["code"] == DRUG) & (TABLE["time"] < "2011-06-02")].groupby("subject_id")["time"].nunique()
    assert set() < set(moved["subject_id"][moved["reason"].isna()]) <= set(counts.index[counts >= 2])
    other = ehr.build_cohort(records, Criterion("chd", 2), DRUG, split_dates="2012-01-01")
    with pytest.raises(ol.InputError, match="this cohort has outcome '2 records of chd'"):
        model.score(other)
    with pytest.raises(ol.InputError, match=r"split_dates=\('2012-01-01',\)"):
        model.score(ehr.build_cohort(records, "chd", DRUG, split_dates="2011-01-01"))


def test_an_index_table_is_not_stored_and_prediction_needs_a_new_one(records, tmp_path):
    cohort = ehr.build_cohort(records, "chd", LABELS)
    ol.Cox(formula="age + male", correction=None).fit(cohort).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        stored = b"".join(map(archive.read, archive.namelist())) + (cohort.path / "cohort.json").read_bytes()
    assert not any(str(subject).encode() in stored for subject in LABELS["subject_id"])
    assert json.loads((cohort.path / "cohort.json").read_text())["settings"]["index"] == "table"
    model = ol.load(tmp_path / "model")
    with pytest.raises(ol.InputError, match=r"Give the new patients' with at="):
        ehr.predict(model, records)
    result = ehr.predict(model, records, at=LABELS)
    assert len(result) == len(LABELS)  # an ineligible index time has its own reason
    assert result["risk"].dropna().tolist() == ehr.predict(model, cohort)["risk"].tolist()


@pytest.mark.parametrize("has_dates", [False, True])
def test_records_that_end_before_the_landmark_get_a_reason(has_dates):
    def read_stays(hours, **options):
        rng = np.random.default_rng(0)
        events = pd.DataFrame([(subject, hour) for subject, times in enumerate(hours) for hour in times])
        events = events.set_axis(["id", "hours"], axis=1).assign(code="pulse", value=rng.normal(80, 9, len(events)))
        events["code"] = events["code"].mask(events["hours"] > 60, "shock")
        if has_dates:
            events["time"] = pd.Timestamp("2020-01-01 08:00") + pd.to_timedelta(events.pop("hours"), "h")
        return ehr.read_events(events, **options)

    training = read_stays([[*range(50), 70 + subject] for subject in range(40)])
    model = ol.Cox(formula="pulse", correction=None).fit(ehr.patient_months(training, "shock", landmark="48 hours"))
    reason = "records end before the landmark of 48 hours"
    stays = [range(11), range(44), range(0, 48, 8), range(45), [0], [0, 55]]
    result = ehr.predict(model, read_stays(stays))
    assert result["reason"].fillna("").tolist() == [reason, reason, "", "", reason, ""]
    assert result["risk"].isna().tolist() == result["reason"].notna().tolist()
    assert ehr.predict(model, read_stays(stays[:1]))["reason"].tolist() == [reason]
    assert ehr.predict(model, read_stays(stays[:1]), at="10 hours")["risk"].notna().all()
    people = pd.DataFrame({"id": [0], "until": ["2020-01-05" if has_dates else 96]})
    assert ehr.predict(model, read_stays(stays[:1], subjects=people, followed_until="until"))["risk"].notna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index": None}, "needs index="),
        ({"index": "statin"}, "No record matches the index criterion 'statin'"),
        ({"include": ["LAB//a", "x'); DROP"]}, "No record matches the inclusion criterion .*DROP"),
        ({"exclude": "icd10:C00-C97"}, "No record matches the exclusion criterion 'icd10:C00-C97'"),
        ({"competing": "graft"}, "No record matches the competing event 'graft'"),
        ({"exclude": Criterion("LAB//a", value_above=48)}, "'LAB//a above 48'. Its values range from 0 to 4.75"),
        ({"outcome": Criterion(CHD, value_above=0)}, "Its codes have no numeric values"),
        ({"index": Criterion(DRUG, 99)}, "No subject .* index criterion .99 records of"),
        ({"include": Criterion(DRUG, 99)}, "No row is left .* without 99 records of"),
        ({"include": [{"codes": DRUG, "within": "-30 days"}]}, "within='-30 days' reaches past the index"),
        ({"include": [{"codes": DRUG, "within": ("-1 year", "30 days")}]}, "past the index"),
        ({"include": [{"codes": DRUG, "min_cuont": 2}]}, "unknown key 'min_cuont'"),
        ({"include": [{"codes": DRUG, "min_count": 3, "min_gap": "1 year", "within": "1 year"}]}, "cannot lie within"),
        ({"include": [{"codes": DRUG, "value_above": 5, "value_below": 4}]}, "both above 5 and below 4"),
        ({"washout": "-1 day"}, "washout='-1 day' reaches past the index"),
        ({"outcome": "icd10:I25-I20"}, "'icd10:I25-I20' must be a range .* increasing order"),
        ({"outcome": [Criterion("chd"), "death"]}, "Several outcomes need a name each"),
        ({"outcome": {"../up": "chd"}}, "name '../up' is that of a directory"),
        ({"competing": "chd"}, "cannot also be a competing event"),
        ({"split_dates": ("2012-01-01", "2011-01-01")}, "increasing order"),
        ({"split_dates": (2011, 2012)}, "split_dates must be a date"),
        ({"index": LABELS[:2].assign(subject_id=[7, 8])}, "2 unknown subjects, such as '7', '8'"),
        ({"index": LABELS[:2].assign(prediction_time=[None, "2011-01-01"])}, "'prediction_time' .* missing in 1 row"),
        ({"index": LABELS[["subject_id"]]}, "no column 'prediction_time'"),
        ({"index": "postgresql://user:secret@localhost/db"}, "^An index table in a database must be [^@]*$"),
        ({"index": None, "cohort_definition_id": 1}, "no OMOP table 'cohort'"),
        ({"cohort_definition_id": 1}, "is a criterion"),
    ],
)
def test_an_invalid_definition_is_named(records, options, message, tmp_path):
    with pytest.raises(ol.InputError, match=message):
        ehr.build_cohort(records, **{"outcome": "chd", "index": DRUG} | options, out=tmp_path / "cohort")
    assert not list(tmp_path.iterdir())
