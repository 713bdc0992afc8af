"""`outlast rows`, and the fit of its output."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import outlast as ol


@pytest.fixture
def tables(tmp_path):
    rng = np.random.default_rng(0)
    ids = np.array([f"{number:03}" for number in range(60)])
    end = rng.integers(20, 90, 60)
    subjects = pd.DataFrame({"id": ids, "futime": end, "status": rng.integers(2, size=60), "name": "x"})
    subjects["operated"] = np.where(rng.random(60) < 0.5, rng.integers(1, 19, 60), np.nan)
    visits = pd.DataFrame({"id": ids.repeat(3), "day": [0, 15, 40] * 60, "marker": rng.normal(size=180).round(2)})
    infections = pd.DataFrame({"id": ids[:20], "day": end[:20] - 3})
    tables = {"subjects": subjects, "visits": visits, "infections": infections}
    for name, table in tables.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    return tables


def test_rows_equal_the_library_and_the_printed_command_fits_them(run_cli, tables):
    options = "--events infection=infections.csv --count infection --event-column surgery=operated --exposure surgery"
    result = run_cli(*f"rows subjects.csv visits.csv {options} --lag surgery=2 --drop name --out rows.csv".split())
    assert result.status == 0, result.err
    events = {"infection": tables["infections"], "surgery": "operated"}
    subjects = tables["subjects"].drop(columns="name")
    expected = ol.build_start_stop_rows(
        subjects, tables["visits"], events, counts="infection", exposures="surgery", lag={"surgery": 2}
    )
    pd.testing.assert_frame_equal(pd.read_csv("rows.csv", dtype={"id": str}), pd.DataFrame(expected), check_dtype=False)
    fit = run_cli(*shlex.split(result.out.splitlines()[-1])[1:], "--json")
    assert_close([row["coef"] for row in json.loads(fit.out)["summary"]], ol.Cox().fit(*expected.split_outcome()).coef_)


def test_event_column_with_a_status(run_cli, tables):
    subjects = tables["subjects"]
    subjects = subjects.assign(had_surgery=subjects["operated"].notna(), operated=subjects["operated"].fillna(1))
    subjects.to_csv("paired.csv", index=False)
    for file, names in (("subjects", "operated"), ("paired", "operated,had_surgery")):
        run_cli(*f"rows {file}.csv --event-column surgery={names} --outcome surgery --out {file}_rows.csv".split())
    pd.testing.assert_frame_equal(pd.read_csv("paired_rows.csv"), pd.read_csv("subjects_rows.csv"))


def test_json_and_summary_have_the_counts(run_cli, tables):
    result = run_cli("rows", "subjects.csv", "visits.csv", "--out", "rows.parquet", "--summary", "counts.csv", "--json")
    (counts,) = json.loads(result.out)["summary"]
    assert counts["after_end"] == (tables["subjects"]["futime"] < 40).sum() == pd.read_csv("counts.csv")["after_end"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("visits.csv --out visits.csv", "would overwrite"),
        ("visits.csv --out rows.docx", "--out takes"),
        ("visits.csv --out rows.csv --lag 1 --lag marker=2", "--lag takes"),
        ("visits.csv --out rows.csv --measurement-time week", "visits.csv has no column 'week'"),
        ("--out rows.csv --events infections.csv", "--exposure"),
    ],
)
@pytest.mark.usefixtures("tables")
def test_invalid_options(run_cli, arguments, message):
    result = run_cli("rows", "subjects.csv", *arguments.split())
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("options", "title"),
    [
        ("--terminal infection", "Cause-specific"),
        ("--outcome infection", "Multi-state"),
        ("--outcome infection --event-column infection=operated", "Cox"),
    ],
)
@pytest.mark.usefixtures("tables")
def test_printed_command_suits_several_kinds_of_outcome(run_cli, options, title):
    arguments = f"rows subjects.csv visits.csv --events infection=infections.csv {options} --drop name --out rows.csv"
    command = shlex.split(run_cli(*arguments.split()).out.splitlines()[-1])[1:]
    fit = run_cli(*command, "--correction", "none", "--formula", "marker")
    assert fit.out.startswith(title), fit.err
