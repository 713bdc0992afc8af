"""`outlast cohort --spec`, and scoring by the stored definition."""

import json
from pathlib import Path

import pandas as pd
import pytest
from synthetic_records import assert_cohorts_equal, generate_records, write_meds

from outlast import ehr
from outlast.ehr import Criterion

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
TABLE = generate_records(120)
SPEC = """
washout = "30 days"
split_dates = [2011-06-01, 2012-01-01]
min_age = 40
index = {codes = "LAB//a", value_above = 1, min_count = 2}
exclude = [{name = "recent b", codes = "LAB//b", value_above = 4, within = "30 days"}]

[outcome]
heart = {icd9 = ["410-414"], icd10 = ["I20-I25"]}
death = "death"
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_meds(TABLE, tmp_path_factory.mktemp("meds"))


def test_a_file_gives_the_cohort_of_the_same_arguments(run_cli, directory):
    Path("cohort.toml").write_text(SPEC, encoding="utf-8-sig", newline="\r\n")
    result = run_cli("cohort", directory, "--spec", "cohort.toml", "--min-age", 18, "--out", "study", "--json")
    expected = ehr.build_cohort(
        ehr.read_meds(directory), ["icd9:410-414", "icd10:I20-I25"], Criterion("LAB//a", 2, value_above=1), "30 days",
        exclude={"recent b": Criterion("LAB//b", value_above=4, within="30 days")},
        split_dates=("2011-06-01", "2012-01-01"),
    )  # fmt: skip
    assert_cohorts_equal(ehr.open_cohort("study/heart"), expected)
    assert list(json.loads(result.out)) == ["heart", "death"]
    assert "select one of 'study/death', 'study/heart'" in run_cli("fit", "study").err


def test_an_index_table_leads_to_predictions(run_cli, directory):
    labels = TABLE[TABLE["code"] == "LAB//a"].groupby("subject_id", as_index=False)["time"].min()
    Path("study").mkdir()
    labels.to_csv("study/labels.csv", index=False)
    Path("study/cohort.toml").write_text('outcome = "chd"\nindex = "labels.csv"')
    result = run_cli("cohort", directory, "--spec", "study/cohort.toml", "--horizon", "2 years", "--out", "cohort")
    assert "one row for each time in the index table" in result.out
    assert run_cli("fit", "cohort", "--formula", "age", "--out", "model").status == 0
    assert "with at= (--at)" in run_cli("predict", "model", directory).err
    assert run_cli("predict", "model", directory, "--at", "study/labels.csv", "--out", "risks.csv").status == 0
    risks = pd.read_csv("risks.csv")
    assert (len(risks), risks["reason"].isna().sum()) == (len(labels), len(ehr.open_cohort("cohort")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('outcome = "chd"\nwashuot = "1 year"', "'cohort.toml' has the unknown key 'washuot'. Did you mean 'washout'?"),
        ('outcome = "chd"\n[[include]]\ncodes = "chd"\ncount = 2', "unknown key 'count'"),
        ('outcome = "chd"\nindex = "LAB//a"\nperiod = "week"', "'period' does not apply to a cohort with an index"),
        ("outcome = chd", "'cohort.toml' is not TOML in UTF-8: Invalid value (at line 1"),
        ('index = "LAB//a"', "the key 'outcome'"),
        ('outcome = "chd"\nsplits = 0.8', "splits must be three fractions"),
        ('outcome = "chd"\ntime_unit = 5', "not 5"),
    ],
)
def test_an_invalid_file_is_named(run_cli, directory, text, message):
    Path("cohort.toml").write_text(text)
    result = run_cli("cohort", directory, "--spec", "cohort.toml", "--out", "cohort")
    assert result.status != 0
    assert message in " ".join(result.err.split())
