import pandas as pd
import pytest
from synthetic_records import write_meds

from outlast import ehr

DAY = 86_400


def fetch_durations(records):
    """Return (code, days) of each exposure that has a record with the same subject, time, code and source."""
    query = f"""
        SELECT code, (end_time - time) / {DAY} AS days
        FROM {records.exposures} JOIN {records.parts[0]} USING (subject_id, time, code, source) ORDER BY 1"""
    return [tuple(row.values()) for row in records.engine.fetch_table(query).to_pylist()]


def test_omop_end_date_takes_precedence_over_days_supply(tmp_path):
    tables = {
        "person": "person_id,year_of_birth,gender_concept_id\n1,1950,8507\n",
        "drug_exposure": "person_id,drug_concept_id,drug_exposure_start_date,drug_exposure_end_date,days_supply\n"
        "1,1,2010-01-01,2010-01-11,90\n1,2,2010-01-01,,30\n1,3,2010-01-01,2009-01-01,30\n1,4,2010-01-01,,\n"
        "1,5,2010-01-01,9999-12-31,1e30\n1,6,2010-01-01,2010-01-01,\n",
        "device_exposure": "person_id,device_concept_id,device_exposure_start_date,device_exposure_end_datetime\n"
        "1,7,2010-01-01,2010-01-02 12:00:00\n",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert fetch_durations(ehr.read_omop(tmp_path)) == [("DEVICE//7", 1.5), ("DRUG//1", 10), ("DRUG//2", 29)]


def test_meds_end_column(tmp_path):
    start = pd.Timestamp("2010-01-01")
    table = pd.DataFrame(
        {"subject_id": 1, "time": start, "code": ["a", "b"], "end": [start + pd.Timedelta("2D"), None]}
    )
    assert fetch_durations(ehr.read_meds(write_meds(table, tmp_path))) == [("a", 2)]


@pytest.mark.parametrize(("stop", "expected"), [([9, 3], [("a", 4)]), (["cured", "side effect"], [])])
def test_long_table_end_column_may_hold_other_data(stop, expected):
    table = pd.DataFrame({"id": 1, "days": 5, "code": ["a", "b"], "stop": stop})
    assert fetch_durations(ehr.read_events(table)) == expected
    assert ehr.read_events(table.drop(columns="stop")).exposures is None
