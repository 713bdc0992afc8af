"""Synthetic health records in each format, and a reference implementation of the default cohort."""

from collections import defaultdict

import numpy as np
import pandas as pd

import outlast as ol

CHD = ("DIAGNOSIS//ICD//9//41071", "DIAGNOSIS//ICD//10//I214")
CODES = ("LAB//a", "LAB//b", "MEDICATION//o'brien", "DIAGNOSIS//ICD//9//4019", "PROCEDURE//ICD//9//4131")


def generate_records(subjects=40, seed=0, case_fraction=0.5):
    """Return MEDS columns, with ids beyond 2**53, children, deaths and duplicate records."""
    rng = np.random.default_rng(seed)
    rows = []
    for subject in -(2**62) + 7 * np.arange(subjects):
        start = pd.Timestamp("2010-01-01") + pd.Timedelta(days=int(rng.integers(700)))
        rows.append((subject, None, f"GENDER//{rng.choice(['F', 'M'])}", None))
        rows.append((subject, None, f"BLOOD//{rng.choice(['A', 'O'])}", None))
        rows.append((subject, start - pd.Timedelta(days=int(rng.uniform(15, 60) * 365)), "MEDS_BIRTH", None))
        for hours in rng.integers(0, 24 * 900, rng.integers(1, 25)):
            for code in rng.choice(CODES, rng.integers(1, 4)):
                value = float(rng.integers(20)) / 4 if "LAB" in code and rng.random() < 0.8 else None
                rows.append((subject, start + pd.Timedelta(hours=int(hours)), str(code), value))
        for code, probability in ((str(rng.choice(CHD)), case_fraction), ("MEDS_DEATH", 0.25)):
            if rng.random() < probability:
                rows.append((subject, start + pd.Timedelta(days=int(rng.integers(1000))), code, None))
    table = pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value"])
    return table.astype({"time": "datetime64[us]", "numeric_value": "float32"})


def write_meds(table, directory, shards=2):
    (directory / "data" / "deep").mkdir(parents=True)
    for k, part in table.groupby(pd.factorize(table["subject_id"])[0] % shards):
        part.to_parquet(directory / "data" / "deep" / f"{k}.parquet", index=False)
    return directory


def write_omop(table, directory, **csv_options):
    """The same records as CSV files. Each subject is observed throughout."""
    directory.mkdir(exist_ok=True)
    table = table.rename(columns={"subject_id": "person_id"})
    birth, sex, death = (
        table[table["code"].str.startswith(code_prefix)] for code_prefix in ("MEDS_BIRTH", "GENDER", "MEDS_DEATH")
    )
    person = birth[["person_id"]].assign(
        year_of_birth=birth["time"].dt.year,
        month_of_birth=birth["time"].dt.month,
        day_of_birth=birth["time"].dt.day,
        gender_concept_id=np.where(sex["code"] == "GENDER//M", 8507, 8532),
    )
    tables = {"person": person, "death": death[["person_id"]].assign(death_date=death["time"].dt.normalize())}
    tables["observation_period"] = person[["person_id"]].assign(
        observation_period_start_date=pd.Timestamp("2010-01-01"), observation_period_end_date=pd.Timestamp("2014-06-30")
    )
    for name, prefix, date, code_prefix in (
        ("condition_occurrence", "condition", "condition_start", "DIAGNOSIS"),
        ("procedure_occurrence", "procedure", "procedure", "PROCEDURE"),
        ("measurement", "measurement", "measurement", "LAB"),
    ):
        events = table[table["code"].str.startswith(code_prefix)]
        tables[name] = events[["person_id"]].assign(
            **{
                f"{date}_date": events["time"].dt.normalize(),
                f"{prefix}_concept_id": events["code"].map({code: 100 + j for j, code in enumerate((*CHD, *CODES))}),
                f"{prefix}_source_value": events["code"].str.rpartition("/")[2] + "  ",
                "value_as_number": events["numeric_value"],
            }
        )
    for name, content in tables.items():
        content.to_csv(directory / f"{name}.csv", index=False, **csv_options)
    return tables


def compute_expected_cohort(table, window=1, end=None, competing=False):
    """Return the rows and features of the default cohort, by a loop over patients and months."""
    rows, features = [], []
    for subject, events in table.drop_duplicates().groupby("subject_id"):
        days = {
            code: events["time"][events["code"].isin(np.atleast_1d(code))].min()
            for code in ("MEDS_BIRTH", "MEDS_DEATH", CHD)
        }
        birth, death, onset = (day.normalize() if day is not pd.NaT else pd.Timestamp.max for day in days.values())
        dated = events[events["time"].notna() & ~events["code"].str.startswith("MEDS_")]
        months = dated["time"].dt.to_period("M")
        last = pd.Timestamp(end) if end else death if death < pd.Timestamp.max else dated["time"].max().normalize()
        means = {month: part.groupby("code")["numeric_value"].mean() for month, part in dated.groupby(months)}
        for month in means:
            index = month.end_time.normalize()
            is_adult = index >= birth + pd.DateOffset(years=18)
            interactions = dated["time"][months <= month].dt.date.nunique()
            if not is_adult or interactions < 5 or min(death, onset) <= index or (end and last < index):
                continue
            stop = max(min(last, death), index)
            period = month.ordinal
            event = 1 if onset <= stop else 2 if competing and death <= stop else 0
            rows.append((subject, period, index, (min(stop, onset) - index).days / 30.4375, event))
            values = defaultdict(lambda: np.nan)
            for past in (past for past in means if month - window < past <= month):
                for code, value in means[past].items():
                    values[code] = values[code] if np.isnan(value) else value
            values |= dict.fromkeys(events["code"][events["code"].str.startswith("BLOOD")], np.nan)
            features += [(subject, period, code, value) for code, value in sorted(values.items())]
    return (
        pd.DataFrame(rows, columns=["subject_id", "period", "index_time", "time", "event"]),
        pd.DataFrame(features, columns=["subject_id", "period", "code", "value"]),
    )


def assert_cohorts_equal(actual, expected):
    for name in ("rows", "features", "subjects"):
        pd.testing.assert_frame_equal(
            getattr(actual, name), getattr(expected, name), check_exact=True, check_dtype=False
        )
    assert actual.vocabulary == expected.vocabulary
    tables = (X.to_frame(X.names) for X in (actual.covariates(), expected.covariates()))
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def build_cohort_from_table(table, options=None, **reader_options):
    return ol.ehr.patient_months(ol.ehr.read_events(table, **reader_options), **options or {})
