"""Building the cohort, beside the same job written by hand in DuckDB's SQL and in pandas."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

lazy import duckdb
lazy import pandas as pd

lazy import outlast as ol

from . import hospital
from .reporting import print_header, print_row

CHD = "^DIAGNOSIS//ICD//(9//41[013]|10//I2[0124])"
REFERENCE_SQL = f"""
CREATE TABLE person AS SELECT subject_id,
    min(time::DATE) FILTER (code = 'MEDS_BIRTH') AS birth, min(time::DATE) FILTER (code = 'MEDS_DEATH') AS death,
    min(time::DATE) FILTER (regexp_matches(code, '{CHD}')) AS onset, max(time::DATE) AS last,
    bool_or(code = 'GENDER//M') AS male
FROM events GROUP BY ALL;
CREATE TABLE months AS SELECT subject_id, month, (month - birth) / 365.25 AS age, male,
    greatest(least(onset, last) - month, 0) / 30.4375 AS time, onset IS NOT NULL AS event
FROM (
    SELECT subject_id, last_day(day) AS month,
        sum(count(*)) OVER (PARTITION BY subject_id ORDER BY month) AS interactions
    FROM (SELECT DISTINCT subject_id, time::DATE AS day FROM events WHERE time IS NOT NULL AND code NOT LIKE 'MEDS%')
    GROUP BY 1, 2
) JOIN person USING (subject_id)
WHERE interactions >= 5 AND month - birth >= 6574 AND coalesce(least(onset, death) > month, true);
COPY months TO 'rows.parquet';
COPY (
    SELECT subject_id, month, code, avg(numeric_value)::FLOAT AS value
    FROM (SELECT DISTINCT *, last_day(time::DATE) AS month FROM events SEMI JOIN months m
        ON m.subject_id = events.subject_id AND m.month = last_day(events.time::DATE)) GROUP BY ALL
) TO 'features.parquet';
COPY (SELECT code, count(*) FROM 'features.parquet' GROUP BY ALL) TO 'vocabulary.parquet';
SELECT count(*) FROM months
"""


def build_with_outlast(records):
    return ol.ehr.patient_months(ol.ehr.read_meds(records), lookback="month", out="cohort").counts["rows"]


def build_with_sql(records):
    database = duckdb.connect(config={"memory_limit": "3GB", "preserve_insertion_order": False})
    database.execute("SET enable_progress_bar = false")
    database.read_parquet(f"{records}/data/*.parquet").create_view("events")
    return database.execute(REFERENCE_SQL).fetchone()[0]


def build_with_pandas(records):
    """Process one shard at a time, because all of them exceed memory."""
    total = 0
    counts = []
    for k, shard in enumerate(Path(records, "data").iterdir()):
        events = pd.read_parquet(shard).drop_duplicates()
        events["day"] = events["time"].dt.normalize()
        code = events["code"]
        masks = {"birth": code == "MEDS_BIRTH", "death": code == "MEDS_DEATH", "onset": code.str.match(CHD)}
        person = events.groupby("subject_id")["day"].max().to_frame("last")
        person = person.assign(
            **{name: events[mask].groupby("subject_id")["day"].min() for name, mask in masks.items()}
        )
        person["male"] = person.index.isin(events["subject_id"][code == "GENDER//M"])
        dated = events[events["day"].notna() & ~masks["birth"] & ~masks["death"]]
        dated = dated.assign(month=dated["day"] + pd.offsets.MonthEnd(0))
        interactions = dated.groupby(["subject_id", "month"])["day"].nunique().groupby("subject_id").cumsum()
        rows = interactions[interactions >= 5].reset_index().join(person, on="subject_id")
        rows["age"] = (rows["month"] - rows["birth"]).dt.days / 365.25
        rows = rows[(rows["age"] >= 6574 / 365.25) & ~(rows[["onset", "death"]].min(axis=1) <= rows["month"])]
        rows["time"] = (rows[["onset", "last"]].min(axis=1) - rows["month"]).dt.days.clip(lower=0) / 30.4375
        rows.assign(event=rows["onset"].notna()).to_parquet(f"rows{k}.parquet")
        included = dated.merge(rows[["subject_id", "month"]])
        features = included.groupby(["subject_id", "month", "code"], as_index=False)["numeric_value"].mean()
        features.to_parquet(f"features{k}.parquet")
        counts.append(features["code"].value_counts())
        total += len(rows)
    pd.concat(counts).groupby(level=0).sum().to_frame().to_parquet("vocabulary.parquet")
    return total


def measure_job(job, records):
    """Return the wall time of a subprocess in seconds, its peak memory in GB, and its row count."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        command = [sys.executable, "-m", __name__, job, str(records.resolve()), directory]
        peak, rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        return time.perf_counter() - start, int(peak) / 2**20, int(rows)


def run(options, checker):
    durations = []
    print_header("patients", "rows", "outlast", "memory", "SQL by hand", "pandas")
    for patients in (hospital.PATIENT_COUNT // 10, hospital.PATIENT_COUNT):
        (seconds, peak, rows), sql, pandas = (
            measure_job(job, hospital.write_records(patients)) for job in ("outlast", "sql", "pandas")
        )
        assert rows == sql[2] == pandas[2], (rows, sql, pandas)
        durations.append(seconds)
        cells = [checker.check(f"{peak:.1f} GB", peak < 4), checker.check(f"{sql[0]:.1f} s", seconds <= 1.5 * sql[0])]
        cells.append(checker.check(f"{pandas[0]:.1f} s", 5 * seconds <= pandas[0]))
        print_row(f"{patients:,}", f"{rows:,}", f"{seconds:.1f} s", *cells)
    ratio = durations[1] / durations[0]
    print(f"\nTen times the patients take {checker.check(f'{ratio:.1f}', ratio <= 13)} times as long.")


if __name__ == "__main__":
    os.chdir(sys.argv[3])
    row_count = globals()[f"build_with_{sys.argv[1]}"](sys.argv[2])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, row_count)
