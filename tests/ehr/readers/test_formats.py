from decimal import Decimal

import duckdb
import pandas as pd
import pytest
from support import get_data_file
from synthetic_records import (
    CHD,
    assert_cohorts_equal,
    build_cohort_from_table,
    generate_records,
    write_meds,
    write_omop,
)

import outlast as ol
from outlast import ehr
from outlast.ehr.transform.matching import CriterionMatcher

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
TABLE = generate_records(15)
BROAD_CHD = ["icd9:410,411,412,413,414", "icd10:I20,I21,I22,I23,I24,I25"]


def count_cases(records, outcome):
    return ehr.patient_months(records, outcome, 1).subjects["first_outcome_time"].notna().sum()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("mimic4_demo_meds", (100, 916_166, 9, 19, 40, 31)),
        ("mimic4_demo_omop", (100, 57_824, 9, 19, 40, 15)),
        ("omop_synpuf50", (50, 15_648, 12, 12, 27, 4)),
    ],
)
def test_counts_of_the_public_records(name, counts):
    records = ehr.read_records(get_data_file(name))
    cohort = ehr.patient_months(records, "chd")
    subjects = cohort.subjects
    case_counts = (
        count_cases(records, {"ICD-9": ["410.", 411, "413"]}),
        subjects["first_outcome_time"].count(),
        count_cases(records, BROAD_CHD),
    )
    assert (len(subjects), cohort.attrition["rows"][0], *case_counts, subjects["death_time"].count()) == counts


def test_synthea_has_no_icd_codes():
    records = ehr.read_omop(get_data_file("omop_synthea27nj"))
    with pytest.raises(ol.InputError, match="No record matches the outcome 'chd'.*SNOMED//"):
        ehr.patient_months(records, "chd")
    cohort = ehr.patient_months(records, 317576)
    assert (len(cohort.subjects), cohort.attrition["rows"][0], cohort.counts["events"]) == (28, 22_933, 2)
    assert count_cases(records, "snomed:53741008") == count_cases(records, "Coronary arteriosclerosis") == 2


def test_nafld_and_physionet():
    directory = get_data_file("nafld")
    records = ehr.read_events(directory, subjects=directory / "nafld1.csv", followed_until="futime", died="status")
    cohort = ehr.patient_months(records, ["MI", "ang/isc"], landmark=0)
    assert (len(cohort.subjects), cohort.subjects["death_time"].count()) == (17_549, 1364)
    assert (cohort.counts["events"], (~cohort.subjects["included"]).sum()) == (657, 1629)
    assert cohort.attrition["set_aside"][1] == 3817

    directory = get_data_file("physionet2012")
    records = ehr.read_events(
        directory, subjects=directory / "outcomes.csv", death="Survival", subjects_unit="days", missing=-1
    )
    cohort = ehr.patient_months(records, "death", landmark="48 hours", end="30 days", time_unit="days")
    days = pd.read_csv(directory / "outcomes.csv")["Survival"]
    assert (len(cohort.subjects), cohort.attrition["rows"][0]) == (4000, 1_753_980)
    assert (cohort.counts["events"], cohort.y.time.max()) == (days.between(3, 30).sum(), 28)
    assert "Na" in cohort.vocabulary.numbers


@pytest.mark.parametrize(
    ("code", "matches"),
    [
        *((code, True) for code in ("410.71", " 41071 ", "i21.4", "ICD9CM/410.71", "ICD-10-CM:I21", "DX_I214", "413")),
        *((code, False) for code in ("410429000", "41.31", "PROCEDURE//ICD//9//4131", "ICD9Proc/41.05", "LAB//41071")),
        *((code, False) for code in ("41163023154", "SNOMED/41071", "ICD10PCS/I21ZZZZ", "4141", "ICD10CM/410")),
    ],
)
def test_which_codes_match_chd(code, matches):
    records = ehr.read_events(pd.DataFrame({"id": [1, 2], "days": 1, "code": [code, CHD[0]]}))
    match = CriterionMatcher(records, records.codes, is_required=True).match_criterion({"codes": ["chd"]}, "outcome")
    assert len(match.codes) == 1 + matches


@pytest.fixture(scope="module")
def omop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("omop")
    tables = write_omop(TABLE, directory)
    return tables, ehr.patient_months(ehr.read_omop(directory))


def test_omop_agrees_with_meds(omop, tmp_path):
    table = TABLE[~TABLE["code"].str.startswith("MEDICATION")]
    meds = ehr.patient_months(ehr.read_meds(write_meds(table, tmp_path)), end="2014-06-30")
    pd.testing.assert_frame_equal(omop[1].rows, meds.rows)


def test_omop_as_parquet_or_a_database_in_upper_case(omop, tmp_path):
    directory = tmp_path / "it's [a] *folder*"
    (directory / "MEASUREMENT").mkdir(parents=True)
    with duckdb.connect(directory / "o'mop.duckdb") as database:
        database.execute('CREATE SCHEMA "c""dm"')
        for name, table in omop[0].items():
            table = table.rename(columns=str.upper)
            table.to_parquet(
                directory / ("MEASUREMENT/0.parquet" if name == "measurement" else f"{name.upper()}.parquet")
            )
            database.register("frame", table)
            database.execute(f'CREATE TABLE "c""dm".{name.upper()} AS FROM frame')
    for path in (directory, directory / "o'mop.duckdb"):
        assert_cohorts_equal(ehr.patient_months(ehr.read_records(path), out=directory / "o'ut [1]"), omop[1])


@pytest.mark.parametrize(
    "csv_options",
    [
        {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": "\t", "date_format": "%Y%m%d", "na_rep": "NULL"},
        {"date_format": "%m/%d/%Y %I:%M %p"},
        {"date_format": "%d%b%Y:%H:%M:%S", "quoting": 1},
    ],
)
def test_omop_in_other_csv_dialects(omop, tmp_path, csv_options):
    write_omop(TABLE, tmp_path, **csv_options)
    file = tmp_path / "measurement.csv"
    file.write_text(f"Exported in May\n\n{file.read_text('utf-8-sig')}\n \n")
    assert_cohorts_equal(ehr.patient_months(ehr.read_omop(tmp_path)), omop[1])


def test_other_encodings_and_types_of_id(tmp_path):
    table = TABLE.assign(code=TABLE["code"].str.replace("LAB", "L\N{LATIN CAPITAL LETTER A WITH DIAERESIS}B"))
    expected = build_cohort_from_table(table)
    for encoding in ("cp1252", "utf-16"):
        table.to_csv(tmp_path / "events.csv", index=False, encoding=encoding)
        assert_cohorts_equal(build_cohort_from_table(tmp_path / "events.csv", encoding=encoding), expected)
    placeholder = table[5:6].assign(time=pd.Timestamp("9999-12-31"))
    pd.concat([table, placeholder]).assign(subject_id=lambda frame: frame["subject_id"].map(Decimal)).to_parquet(
        tmp_path / "e.parquet"
    )
    assert_cohorts_equal(build_cohort_from_table(tmp_path / "e.parquet"), expected)


def test_descendants_and_observation_periods(omop, tmp_path):
    write_omop(TABLE, tmp_path)
    (tmp_path / "concept_ancestor.csv").write_text("ancestor_concept_id,descendant_concept_id\n7,100\n7,101\n8,105\n")
    assert_cohorts_equal(ehr.patient_months(ehr.read_omop(tmp_path), 7), omop[1])

    ends = [("2010-01-01", "2010-12-31"), ("2011-01-01", "2012-05-10"), ("2011-02-01", "2011-03-01")]
    periods = pd.DataFrame([*ends, ("2012-09-05", "2014-06-30")], columns=omop[0]["observation_period"].columns[1:])
    omop[0]["person"][["person_id"]].merge(periods, how="cross").to_csv(tmp_path / "observation_period.csv")
    rows = ehr.patient_months(ehr.read_omop(tmp_path)).rows
    all_rows = omop[1].rows
    expected = all_rows[~all_rows["index_time"].between("2012-05-11", "2012-09-04")].reset_index(drop=True)
    remaining_months = ((pd.Timestamp("2012-05-10") - expected["index_time"]).dt.days / 30.4375).where(
        lambda months: months >= 0
    )
    assert remaining_months.notna().sum() > 3
    assert rows["time"].tolist() == pytest.approx(expected["time"].clip(upper=remaining_months).tolist())
    assert rows["event"].tolist() == (expected["event"] * ~(remaining_months < expected["time"])).tolist()


def test_excluded_records_are_counted(tmp_path):
    lines = [f"P{patient:02},2020-0{month}-15,sbp,12{month}" for patient in range(9) for month in range(1, 8)]
    lines += [
        ",2020-01-01,sbp,1",
        "P01,2020-01-01,,1",
        "P01,soon,sbp,1",
        f"P01,2020-06-01,sbp,{'prose ' * 20}",
        lines[0],
    ]
    lines += ["P01,2020-06-02,sbp,NA", "P02,2021-01-01,MI,", "P03,,MI,"]
    (tmp_path / "events.csv").write_text("\n".join(["Patient ID,DATE,Code,Value", *lines]))
    cohort = build_cohort_from_table(tmp_path / "events.csv", {"outcome": "MI"})
    assert cohort.attrition["set_aside"].tolist()[:6] == [0, 1, 1, 2, 1, 1]
    assert cohort.features.query("subject_id == 'P01'")["value"].tolist() == [125, 126, 127]
    assert cohort.subjects.set_index("subject_id").at["P03", "reason"] == "already had the outcome"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("who,date,code\n1,2020-01-01,a", "no column 'subject_id'.*--subject"),
        ("id,date,code\n1,01/02/2020,a", "whether the day comes first"),
        ("id,date,code\n1,01/02/20,a\n1,13/02/20,a", "should hold dates.*'01/02/20'"),
        ("id,time,code\n1,12,a\n1,13,a", "give their unit"),
        ('id,days,code,value\n1,1,a,"1,234"', "decimal mark"),
        ("id,days,code\n3.58991E+18,1,a", "ids that were rounded"),
        ("id,days,code\n1,1,a\n1,2,a,b,c\n1,3,a", r"1 row \(first: line 3\)"),
        ("id,days,code,Code\n1,1,a,b".replace("code", "CODE"), "more than one column"),
        ("", "is empty"),
    ],
)
def test_invalid_tables_are_rejected(tmp_path, content, message):
    (tmp_path / "events.csv").write_text(content)
    with pytest.raises(ol.InputError, match=message):
        ehr.read_events(tmp_path / "events.csv")


def test_a_missing_table_or_column_is_named(tmp_path):
    tables = write_omop(TABLE, tmp_path)
    tables["death"].drop(columns="death_date").to_csv(tmp_path / "death.csv")
    with pytest.raises(ol.InputError, match="'death.csv' has no column 'death_date'"):
        ehr.read_omop(tmp_path)
    (tmp_path / "person.csv").unlink()
    with pytest.raises(ol.InputError, match="no table 'person'"):
        ehr.read_records(tmp_path)
    with pytest.raises(ol.InputError, match="no Parquet files under 'data'"):
        ehr.read_meds(tmp_path)
    with pytest.raises(ol.InputError, match="no column 'code'"):
        ehr.read_meds(write_meds(TABLE.drop(columns="code"), tmp_path))
