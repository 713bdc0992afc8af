import gzip
import importlib.util
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from support import skip_unavailable
from synthetic_records import assert_cohorts_equal, generate_records, write_meds, write_omop
lazy import pyspark
lazy from pyspark.sql import SparkSession
lazy from pyspark.sql.connect.session import SparkSession as ConnectSession

from outlast import ehr
from outlast.errors import InputError

# PySpark forks only to start Java, which is safe beside JAX's threads.
pytestmark = pytest.mark.filterwarnings(
    "ignore::outlast.errors.OutlastWarning", "ignore:os.fork", "ignore:PySpark does"
)
REMOTE_ROOT = "viewfs://test/mount"
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.sql.session.timeZone": "Asia/Tokyo",
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    # On so few rows, compiling, replanning and scheduling each query takes far longer than running it.
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.locality.wait": "0",
    "spark.driver.extraJavaOptions": JAVA_OPTIONS,
    "spark.executor.extraJavaOptions": JAVA_OPTIONS,
}


@contextmanager
def start_cluster(home, mounted_directory, monkeypatch):
    """Yield a classic and a Connect session of a cluster with two executor processes, on the loopback interface."""
    home.mkdir()
    for name in ("bin", "jars", "python"):  # the workers write into SPARK_HOME
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    monkeypatch.setenv("SPARK_HOME", str(home))
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = SETTINGS | {
        "spark.connect.grpc.binding.port": port,
        "spark.sql.warehouse.dir": str(home / "warehouse"),
        "spark.hadoop.fs.viewfs.mounttable.test.link./mount": mounted_directory.as_uri(),
    }
    with (
        SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings).getOrCreate() as classic,
        ConnectSession.builder.remote(f"sc://127.0.0.1:{port}").create() as connect,
    ):
        yield classic, connect


def assert_builds_equal(actual, expected):
    assert_cohorts_equal(actual, expected)
    pd.testing.assert_frame_equal(actual.attrition, expected.attrition)
    assert (actual.vocabulary, actual.notes) == (expected.vocabulary, expected.notes)


def fetch_events(records):
    events = records.engine.fetch_table(f"SELECT * FROM {records.parts[0]}").to_pandas()
    return events.sort_values(list(events), ignore_index=True)


def write_detailed_omop(directory):
    """Units, operators, statuses, a cause of death, a placeholder end and an unquoted vocabulary, in cp1252."""
    tables = {
        "person": "person_id,year_of_birth,gender_concept_id\n1,1950,8507.0\n2,1960,8532.0\n",
        "observation_period": "person_id,observation_period_start_date,observation_period_end_date\n"
        "1,2010-01-01,2010-03-01\n2,2010-01-01,2099-12-31\n",
        "measurement": "person_id,measurement_date,measurement_concept_id,value_as_number,unit_source_value,"
        "operator_concept_id,value_source_value\n1,2010-01-01,1,5,\N{MICRO SIGN}g,,\n1,2010-01-01,2,0.0001,,4171756,\n"
        "2,2010-01-01,3,,,,180/110\n2,2010-01-01,4,-9,,,it's lost\n",
        "condition_occurrence": "person_id,condition_start_date,condition_concept_id,condition_status_concept_id\n"
        "2,2010-02-01,4329847,32899\n",
        "death": "person_id,death_date,cause_source_concept_id\n1,2010-02-01,\n1,2010-03-01,13\n",
        "concept": 'concept_id\tconcept_name\tvocabulary_id\tconcept_code\n1\t"a\tx\t1\n13\tb\tICD10GM\tI21.9\n'
        '2\tc"\tx\t2\n',
    }
    directory.mkdir()
    for name, text in tables.items():
        (directory / f"{name}.csv").write_text(text, encoding="cp1252")


def check_remote_omop(directory, session):
    write_detailed_omop(directory / "details")
    file = directory / "details" / "person.csv"
    file.with_suffix(".csv.gz").write_bytes(gzip.compress(file.read_bytes()))
    file.unlink()
    actual, expected = (
        ehr.patient_months(
            ehr.read_records(f"{root}/details", engine, encoding="cp1252", missing_values=["-9", "it's lost"]),
            landmark="48 hours",
            lookback="all",
        )
        for root, engine in ((f"{REMOTE_ROOT}/{directory.name}", session), (directory, "duckdb"))
    )
    assert expected.rows["event"].tolist() == [1, 0]
    assert "MEASUREMENT//1//\N{MICRO SIGN}g" in set(expected.features["code"])
    assert_builds_equal(actual, expected)
    with pytest.raises(InputError, match="Path does not exist"):
        ehr.read_records(f"{REMOTE_ROOT}/absent", session)


def check_remote_meds(directory, session):
    table = generate_records(30).astype({"time": "datetime64[ns]"})
    table["text_value"] = table["code"].map({"LAB//a": "POS"})
    first_times = table.groupby("subject_id")["time"].transform("min")
    table["time"] = table["time"].mask(table["code"].str.startswith("GENDER"), first_times)
    table["end"] = (table["time"] + pd.Timedelta(days=90)).where(table["code"].str.startswith("MEDICATION"))
    meds = write_meds(table, directory / "meds")
    (meds / "data" / "deep" / "0.parquet").rename(meds / "data" / "train.parquet")
    (meds / "metadata").mkdir()
    codes = pd.DataFrame({"code": ["LAB//a", "LAB//b"], "description": ["A", "B"], "parent_codes": [["LOINC/1"]] * 2})
    codes.to_parquet(meds / "metadata" / "codes.parquet")
    actual, expected = (
        ehr.patient_months(ehr.read_records(f"{root}/meds", engine), weights="paper")
        for root, engine in ((f"{REMOTE_ROOT}/{directory.name}", session), (directory, "duckdb"))
    )
    assert len(expected) > 10
    assert_builds_equal(actual, expected)


def check_local_text_files(directory, session):
    options = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y", "encoding": "utf-8-sig"}
    write_omop(generate_records(30), directory / "omop", **options)
    for name in ("procedure_occurrence", "condition_occurrence", "death", "observation_period"):
        (directory / "omop" / f"{name}.csv").unlink()
    file = directory / "omop" / "measurement.csv"
    file.write_text(f"Exported in May\n\n{file.read_text('utf-8-sig')}")
    actual, expected = (fetch_events(ehr.read_omop(directory / "omop", engine)) for engine in (session, "duckdb"))
    pd.testing.assert_frame_equal(actual, expected)


def check_catalog(directory, session):
    tables = write_omop(generate_records(60), directory / "export")
    session.sql("CREATE DATABASE cdm")
    for name, table in tables.items():
        file = directory.parent / f"{name}.parquet"
        table.rename(columns=str.upper).to_parquet(file, index=False)
        session.catalog.createTable(f"cdm.{name}", f"{REMOTE_ROOT}/{file.name}", "parquet")
    actual, expected = (
        ehr.build_cohort(
            records,
            ehr.Criterion("icd9:410-414"),
            index=ehr.Criterion("concept:102", value_above=0.5, min_count=2, min_gap="10 days", within="2 years"),
            washout="30 days",
            include=[ehr.Criterion("prefix:MEASUREMENT", min_count=2, within="1 year")],
            exclude=[ehr.Criterion("concept:106", within="10 days")],
            horizon="2 years",
            split_dates=("2012-01-01", "2012-06-01"),
            competing_death=True,
        )
        for records in (ehr.read_omop("catalog://", session, schema="cdm"), ehr.read_omop(directory / "export"))
    )
    assert len(expected) > 10
    assert_builds_equal(actual, expected)


def check_definition(directory, session):
    """One build with every kind of criterion, an index table, competing events and calendar splits."""
    table = generate_records(60)
    meds = write_meds(table, directory / "defined")
    labels = table[table["code"] == "LAB//a"][["subject_id", "time"]].drop_duplicates()
    actual, expected = (
        ehr.build_cohort(
            ehr.read_meds(meds, engine), ehr.Criterion("LAB//b", 2, "30 days", value_above=3.5), labels, "30 days",
            include={"it's": ehr.Criterion(["icd9:400-405", "LAB//a"], 2, within="1 year")},
            exclude=[ehr.Criterion("LAB//a", value_below=0.25), "icd10:I20-I25"], competing=["death", "icd9:410"],
            split_dates=("2011-06-01", "2012-01-01"), min_interactions=2,
        )
        for engine in (session, "duckdb")
    )  # fmt: skip
    assert expected.rows["event"].nunique() == 4
    assert_builds_equal(actual, expected)


def test_spark_gives_the_same_cohorts(tmp_path, monkeypatch):
    """One test, since Spark takes long to start and each pytest worker would start its own."""
    if not (importlib.util.find_spec("pyspark") and importlib.util.find_spec("grpc") and shutil.which("java")):
        skip_unavailable("Spark, its Connect client or Java is not installed")
    monkeypatch.setattr("outlast.ehr.engines.spark.TRANSFER_ROWS", 500)
    directory = tmp_path / "mount" / "it's a [directory]"
    directory.mkdir(parents=True)
    with start_cluster(tmp_path / "home", directory.parent, monkeypatch) as (classic, connect):
        check_local_text_files(directory, classic)
        check_remote_omop(directory, classic)
        check_remote_meds(directory, connect)
        check_catalog(directory, connect)
        check_definition(directory, classic)
        assert len(classic.sparkContext._jsc.statusTracker().getExecutorInfos()) == 3  # including the driver
