"""Records as MEDS, the OMOP CDM and real ETLs write them, with each cohort worked by hand."""

import json
from io import StringIO

import pandas as pd
import pytest

import outlast as ol
from outlast import ehr

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
CONCEPTS = """concept_id,concept_name,vocabulary_id,concept_code
4329847,Myocardial infarction,SNOMED,22298006
11,Akuter Myokardinfarkt,ICD10GM,I21.9
12,Acute myocardial infarction,Read,G30..00
13,Acute myocardial infarction,ICD10CM,I21.9
14,Bone marrow transplant,ICD9Proc,41.05
15,Infarction,SNOMED,123456789
"""
CONDITIONS = "person_id,condition_start_date,condition_concept_id,condition_source_value,condition_source_concept_id"


def write_omop(directory, person_count, period_end="2015-12-31", **tables):
    """Everyone is a man born in 1950, seen on 2010-01-01 at 08:00, and observed from then to `period_end`."""
    ids = range(1, person_count + 1)
    defaults = {
        "person": "person_id,year_of_birth,gender_concept_id\n" + "".join(f"{k},1950,8507\n" for k in ids),
        "observation_period": "person_id,observation_period_start_date,observation_period_end_date\n"
        + "".join(f"{k},2010-01-01,{period_end}\n" for k in ids),
        "visit_occurrence": "person_id,visit_start_date,visit_start_datetime,visit_concept_id\n"
        + "".join(f"{k},2010-01-01,2010-01-01 08:00:00,9201\n" for k in ids),
    }
    for name, text in (defaults | tables).items():
        (directory / f"{name}.csv").write_text(text, encoding="utf-8")
    return directory


def write_meds(directory, rows, shard="0", columns=()):
    table = pd.DataFrame(rows, columns=["subject_id", "time", "code", *columns])
    file = directory / "data" / f"{shard}.parquet"
    file.parent.mkdir(parents=True, exist_ok=True)
    table.assign(time=pd.to_datetime(table["time"], format="ISO8601")).to_parquet(file)
    (directory / "metadata").mkdir(exist_ok=True)
    return directory


def build_cohort(records, outcome="chd", landmark="2011-01-01", **options):
    return ehr.patient_months(records, outcome, landmark=landmark, time_unit="days", **options)


def get_column(cohort, name):
    return cohort.rows.set_index("subject_id")[name].to_dict()


def get_features(cohort, subject):
    features = cohort.features.query("subject_id == @subject and not code.str.startswith('VISIT')")
    return {code: None if pd.isna(value) else value for code, value in features[["code", "value"]].to_numpy()}


def test_facts_dated_at_birth_start_no_observation(tmp_path):
    rows = []
    for subject, sex, first_seen in ((1, "MIMIC_IV_Gender/M", "2018"), (2, "Gender/F", "2011")):
        rows += [(subject, "1950-01-01", code) for code in ("MEDS_BIRTH", sex, "Race/5", "EYE_COLOUR//BROWN")]
        rows += [(subject, f"{first_seen}-03-01 10:00", "LAB//a"), (subject, "2019-01-01", "ICD10CM/I21.9")]
    rows += [(2, "2011-03-01 10:00", "Race/5"), (2, None, "DONOR_SEX//M")]
    rows += [(3, "2018-06-01", "MEDS_BIRTH"), (3, "2018-06-01", "HOSPITAL_ADMISSION"), (3, "2018-09-01", "LAB//a")]
    records = ehr.read_meds(write_meds(tmp_path, rows))
    cohort = build_cohort(records, landmark="2012-01-01", lookback="12 months")
    assert cohort.subjects.set_index("subject_id").at[1, "reason"] == "not under observation"
    assert cohort.features["code"].tolist() == ["DONOR_SEX//M", "LAB//a", "Race/5"]
    cohort = build_cohort(records, landmark="48 hours", min_age=0)
    assert cohort.rows["index_time"].astype(str).tolist() == [
        "2018-03-03 10:00:00", "2011-03-03 10:00:00", "2018-06-03 00:00:00",
    ]  # fmt: skip
    assert cohort.rows["male"].tolist()[:2] == [1, 0]
    assert get_features(cohort, 1) == dict.fromkeys(["EYE_COLOUR//BROWN", "LAB//a", "Race/5"])


def test_sex_at_birth_is_the_sex(tmp_path):
    codes = enumerate(["SEX_AT_BIRTH//M", "Sex assigned at birth/Female"])
    rows = [(subject, None, code) for subject, code in codes]
    rows += [(subject, time, code) for subject in (0, 1) for time, code in (("2010", "LAB//a"), ("2012", "MI"))]
    assert get_column(build_cohort(ehr.read_meds(write_meds(tmp_path, rows)), "MI"), "male") == {0: 1, 1: 0}


def test_an_infarction_is_found_in_any_vocabulary_and_table(tmp_path):
    conditions = [
        "0,x,11", "0,I21.9 G,0", "0,I21.9+,0", "0,41071.0,0", "4329847,G30..00,12", "4329847,I21.9,13", "15,y,0",
        "314666,z,0", "4329847,I25.2,0",
    ]  # fmt: skip
    directory = write_omop(
        tmp_path,
        15,
        concept=CONCEPTS,
        concept_ancestor="ancestor_concept_id,descendant_concept_id\n4329847,15\n4329847,314666\n",
        condition_occurrence="\n".join([CONDITIONS, *(f"{k},2012-01-01,{c}" for k, c in enumerate(conditions, 1))]),
        observation="person_id,observation_date,observation_concept_id,observation_source_value,"
        "observation_source_concept_id\n10,2012-01-01,0,x,13\n11,2012-01-01,0,I21.9,0\n12,2012-01-01,0,410,0\n",
        procedure_occurrence="person_id,procedure_date,procedure_concept_id,procedure_source_value,"
        "procedure_source_concept_id\n12,2012-01-01,0,4105,14\n",
        death="person_id,death_date,cause_concept_id,cause_source_value\n13,2012-01-01,4329847,\n"
        "14,2012-01-01,0,I219\n15,2012-01-01,0,C34.9\n",
    )
    records = ehr.read_omop(directory)
    cohort = build_cohort(records, competing_death=True)
    assert cohort.rows["event"].tolist() == [1, 1, 1, 1, 1, 1, 1, 0, 0, 1, 1, 0, 1, 1, 2]
    assert set(cohort.rows.query("event > 0")["time"]) == {365}
    assert cohort.attrition["rows"][0] == 15 + 9 + 3 + 1
    assert build_cohort(records, "snomed:22298006").rows.query("event == 1")["subject_id"].tolist() == [5, 6, 9, 13]


def test_preliminary_and_past_diagnoses_are_not_incident(tmp_path):
    conditions = f"""{CONDITIONS},condition_status_concept_id
1,2010-06-01,4329847,I21.9,0,32899
1,2012-01-01,4329847,I21.9,0,32899
1,2013-01-01,4329847,I21.9,0,32893
2,2010-06-01,4329847,I21.9,0,4188893
3,2012-01-01,4329847,I21.9,0,4188893
4,2012-01-01,4329847,I21.9 V,11,0
4,2012-01-01,4329847,I21.9 A,11,0
5,2010-06-01,4329847,I21.9 Z,11,0
"""
    observations = """person_id,observation_date,observation_concept_id,observation_source_value,value_as_concept_id
6,2010-06-01,1340204,,4329847
7,2010-06-01,4167217,I21.9,4329847
7,2012-01-01,4167217,I21.9,4329847
"""
    write_omop(tmp_path, 7, concept=CONCEPTS, condition_occurrence=conditions, observation=observations)
    cohort = build_cohort(ehr.read_omop(tmp_path))
    assert get_column(cohort, "event") == {1: 1, 3: 0, 4: 0, 7: 0}
    assert get_column(cohort, "time") == {1: 731, 3: 365, 4: 1825, 7: 1825}
    assert set(cohort.subjects["reason"].dropna()) == {"already had the outcome"}
    assert get_features(cohort, 1) == {"CONDITION//4329847//UNCONFIRMED": None}


def test_a_date_without_a_time_covers_its_whole_day(tmp_path):
    write_omop(
        tmp_path,
        4,
        period_end="2010-01-10",
        death="person_id,death_date,death_datetime\n1,2010-01-10,2010-01-10 14:00:00\n"
        "2,2010-01-10,2010-01-10 03:00:00\n3,2010-01-08,\n4,2010-01-11,2010-01-11 03:00:00\n",
        condition_occurrence="person_id,condition_start_date,condition_start_datetime,condition_concept_id\n"
        "3,2010-01-08,2010-01-08 11:00:00,4329847\n2,2010-01-10,2010-01-10 09:00:00,4329847\n",
    )
    records = ehr.read_omop(tmp_path)
    deaths = build_cohort(records, "death", "48 hours", end="2010-01-10")
    assert deaths.rows["event"].tolist() == [1, 1, 1, 0]
    assert (24 * deaths.rows["time"]).tolist() == pytest.approx([174, 163, 123, 184], abs=1e-3)
    for landmark in ("48 hours", "2 days"):
        assert build_cohort(records, "chd", landmark, competing_death=True).rows["event"].tolist() == [2, 1, 1, 0]


def test_a_quote_hides_no_rows(tmp_path):
    concepts = 'concept_id,concept_name,vocabulary_id,concept_code\n1,"a b,x,1\n13,MI,ICD10CM,I21.9\n2,c 5",x,2\n'
    conditions = f"{CONDITIONS}\n1,2012-01-01,0,x,13\n"
    write_omop(tmp_path, 1, concept=concepts.replace(",", "\t"), condition_occurrence=conditions)
    assert get_column(build_cohort(ehr.read_omop(tmp_path)), "event") == {1: 1}
    (tmp_path / "events.csv").write_text('id,days,code\n1,1,"a\n2,1,b\n3,1,c"\n')
    with pytest.raises(ol.InputError, match="quoted cell that contains the rows below"):
        ehr.read_events(tmp_path / "events.csv")


def test_omop_units_operators_and_text_results_are_told_apart(tmp_path):
    measurements = """person_id,measurement_date,measurement_concept_id,value_as_number,unit_concept_id,\
unit_source_value,operator_concept_id,value_source_value
1,2010-06-01,1,90,0,mg/dL,,
1,2010-06-01,1,5,0,mmol/L,,
1,2010-06-01,2,60,8,,4172704,
1,2010-06-01,2,60,8,,4171756,
1,2010-06-01,2,40,8,,4172703,
1,2010-06-01,3,,,,,Detected
1,2010-06-01,4,999,,,,999
1,2010-06-01,5,,,,,not done
"""
    observations = """person_id,observation_date,observation_concept_id,value_as_string
1,2010-06-01,6,180/110
1,2010-06-01,7,Smoker
1,2010-06-01,8,2.5
"""
    write_omop(
        tmp_path, 1, measurement=measurements, observation=observations, death="person_id,death_date\n1,2012-01-01"
    )
    cohort = build_cohort(ehr.read_omop(tmp_path, missing_values=["999", "Not done"]), "death")
    assert get_features(cohort, 1) == {
        "MEASUREMENT//1//mg/dL": 90, "MEASUREMENT//1//mmol/L": 5, "MEASUREMENT//2//8//>60": None,
        "MEASUREMENT//2//8//<60": None, "MEASUREMENT//2//8": 40, "MEASUREMENT//3//=DETECTED": None,
        "MEASUREMENT//4": None, "MEASUREMENT//5": None, "OBSERVATION//6//first": 180, "OBSERVATION//6//second": 110,
        "OBSERVATION//7//=SMOKER": None, "OBSERVATION//8": 2.5,
    }  # fmt: skip
    assert cohort.attrition["rows"][0] == 12


RESULTS = """id,date,code,value,unit,site
1,2010-06-11,glucose,90,mg/dL,
1,2010-06-11,glucose,5,mmol/L,
1,2010-06-11,culture,POS,,
1,2010-06-12,culture,neg,,
1,2010-06-11,pressure,180/110,,
1,2010-06-12,pressure,160 / 100,,
1,2010-06-11,gfr,> 60.0,,
1,2010-06-11,pulse,70,/min,
1,2010-06-12,pulse,-99.0,/min,
1,2010-06-13,pulse,[Not Available],/min,
1,2010-06-14,pulse,it's pending,/min,
1,2010-06-11,temperature,37,,oral
1,2012-01-01,I21.9,,,
"""


@pytest.mark.parametrize("layout", ["meds", "events"])
def test_units_and_text_results_in_other_formats(tmp_path, run_cli, layout):
    expected = {
        "glucose//mg/dL": 90, "glucose//mmol/L": 5, "culture//=POS": None, "culture//=NEG": None,
        "pressure//first": 160, "pressure//second": 100, "gfr//>60": None, "pulse": 70,
    }  # fmt: skip
    if layout == "meds":
        rows = pd.read_csv(StringIO(RESULTS)).to_numpy().tolist()
        source = write_meds(tmp_path / "meds", rows, columns=["text_value", "unit", "site"])
        (source / "metadata" / "dataset.json").write_text(json.dumps({"code_modifier_columns": ["site"]}))
        expected["temperature//oral"] = 37
    else:
        source = tmp_path / "events.csv"
        source.write_text(RESULTS)
        expected["temperature"] = 37
    markers = ["--missing-value=-99", "--missing-value", "it's pending"]
    assert run_cli("cohort", source, "--outcome", "chd", "--landmark", "2011-01-01", *markers, "--out", "c").status == 0
    assert get_features(ehr.open_cohort("c"), 1) == expected


def test_missing_values_of_one_column_and_of_subjects():
    events = pd.DataFrame({"id": [1, 2], "days": 0, "code": ["999", "MI"], "value": [999, None]})
    subjects = pd.DataFrame({"id": [1, 2], "age": 50, "bmi": [999, 25], "until": 999})
    options = {"subjects": subjects, "covariates": ["bmi"], "followed_until": "until"}
    cohort = build_cohort(ehr.read_events(events, missing_values={"bmi": [999]}, **options), "MI", 0)
    assert get_features(cohort, 1) == {"999": 999}
    assert get_column(cohort, "time") == {1: 999}
    with pytest.raises(ol.InputError, match="'weight'.*missing_values"):
        ehr.read_events(events, missing_values=["weight=999"])


def test_concept_ids_written_as_floats(tmp_path):
    write_omop(
        tmp_path,
        2,
        person="person_id,year_of_birth,gender_concept_id\n1,1950.0,8507.0\n2,1950.0,8532.00\n",
        concept=CONCEPTS,
        condition_occurrence=f"{CONDITIONS}\n1,2012-01-01,0.0,x,13.0\n2,2010-06-01,1e+05,y,0.0\n2,2010-06-01,0.0,z,\n",
    )
    cohort = build_cohort(ehr.read_omop(tmp_path))
    assert cohort.rows[["male", "event"]].to_numpy().tolist() == [[1, 1], [0, 0]]
    assert set(get_features(cohort, 2)) == {"CONDITION//100000", "CONDITION//SOURCE//z"}


def test_meds_splits_come_from_the_split_file_or_else_the_directory(tmp_path):
    for subject, shard in enumerate(["train/0", "dev/0", "held_out/0", "held_out/1"]):
        write_meds(tmp_path, [(subject, "2010-01-01", "a"), (subject, "2012-01-01", "I21.9")], shard)
    assert build_cohort(ehr.read_meds(tmp_path)).rows["split"].tolist() == ["train", "tuning", "held_out", "held_out"]
    splits = pd.DataFrame({"subject_id": [0, 1, 2], "split": ["dev", "Test", "train"]})
    splits.to_parquet(tmp_path / "metadata" / "subject_splits.parquet")
    assert build_cohort(ehr.read_meds(tmp_path)).rows["split"].tolist() == ["tuning", "held_out", "train", "held_out"]


def test_placeholder_ends_and_repeated_deaths(tmp_path):
    ends = ["2099-12-31", "9999-12-31", "", "2099-12-31", "2013-01-01"]
    write_omop(
        tmp_path,
        5,
        observation_period="person_id,observation_period_start_date,observation_period_end_date\n"
        + "".join(f"{k},2010-01-01,{end}\n" for k, end in enumerate(ends, 1)),
        condition_occurrence=f"{CONDITIONS}\n1,2014-01-01,1,,\n2,2098-01-01,1,,\n",
        death="person_id,death_date\n4,2012-01-01\n4,2012-01-11\n",
    )
    records = ehr.read_omop(tmp_path)
    cohort = build_cohort(records, "death")
    assert cohort.rows["time"].tolist() == [1096, 1096, 1096, 375, 731]
    assert "follow-up ends with the data, on 2014-01-01" in " ".join(cohort.notes)
    assert build_cohort(records, "death", end="2015-01-01").rows["time"].tolist() == [1461, 1461, 1461, 375, 731]


def test_a_placeholder_in_a_table_of_subjects_ends_with_the_data():
    events = pd.DataFrame(
        {"id": [1, 2, 2], "date": ["2010-01-01", "2010-01-01", "2012-01-01"], "code": ["a", "a", "MI"]}
    )
    subjects = pd.DataFrame({"id": [1, 2], "until": "2099-12-31", "death": "2099-12-31"})
    cohort = build_cohort(ehr.read_events(events, subjects=subjects, followed_until="until", death="death"), "MI")
    assert cohort.rows[["time", "event"]].to_numpy().tolist() == [[365, 0], [365, 1]]
    assert cohort.subjects["death_time"].isna().all()
