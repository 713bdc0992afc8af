"""A fit in chunks equals the fit in memory, which other tests compare with R."""

import json
import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import NEW_SUBJECT, NEW_SUBJECT_SURVIVAL, NEW_SUBJECT_TIMES, TABLE_A_COEF, TABLE_A_SE, assert_close

import outlast as ol
from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.io.tables import parquet
from outlast.models.cox import out_of_core


def simulate_patients(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"age": rng.normal(60, 10, row_count), "dose": rng.lognormal(size=row_count).astype("float32")}
    )
    table["arm"] = rng.choice(["placebo", " low", "high"], row_count, p=[0.6, 0.37, 0.03])
    table["time"] = rng.exponential(np.exp(-0.04 * (table["age"] - 60) + 0.5 * (table["arm"] == " low")))
    return table.assign(
        event=rng.random(row_count) < 0.7,
        days=np.ceil(table["time"] * 30),
        years=np.minimum(np.ceil(table["time"] * 2), 4),
        entry=np.minimum(table["time"], 4) * rng.random(row_count) * (rng.random(row_count) < 0.7),
        site=rng.choice(["north", "south", "east"], row_count),
        pair=rng.integers(row_count // 3, size=row_count),
        weight=rng.uniform(0.5, 2, row_count) * (rng.random(row_count) < 0.95),
        copies=rng.integers(1, 4, row_count),
        shift=rng.normal(3, 0.3, row_count),
        incomplete=np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
    )


def fit_both_ways(
    directory, table, chunk_rows=37, time="time", columns=("age", "dose", "arm"), outcome=(), fit=(), **options
):
    """Return the fit in memory, the fit in chunks, and `table`."""
    path = directory / "table.parquet"
    table.to_parquet(path, row_group_size=250)
    fit = dict(fit)
    models = []
    for X in (ol.read_table(path), ol.scan_parquet(path, chunk_rows=chunk_rows)):
        y = ol.Outcome(X[time], X["event"], **{role: X[name] for role, name in dict(outcome).items()})
        models.append(ol.Cox(**options).fit(X[[*columns, *fit.values()]], y, **fit))
    return *models, table


def assert_same_fit(in_memory, chunked, table, tolerance=2e-6):
    pd.testing.assert_frame_equal(chunked.summary(), in_memory.summary(), rtol=20 * tolerance, atol=tolerance)
    assert chunked.notes_ == in_memory.notes_
    assert chunked.model_.counts == in_memory.model_.counts
    assert chunked.model_.roles == replace(in_memory.model_.roles, table_fingerprint=())  # that would need a pass
    X = table.iloc[:40].assign(age=lambda part: part["age"].mask(part.index < 3))

    def collect_results(model):
        baseline = model._redact_model().parameters.baselines[0]
        overfitting = model.overfitting_
        return (
            *(model.coef_covariance_, model.log_likelihood_, model.null_log_likelihood_, model.shrinkage_),
            *(overfitting.kappa, overfitting.signal, overfitting.zeta),
            *(baseline.steps, baseline.variance, baseline.means),
            model.predict_survival_function(X, [0.1, 0.5, 1, 3, 20]),
        )

    for actual, expected in zip(collect_results(chunked), collect_results(in_memory), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("chunk_rows", [1, 3, 100])
def test_table_a_equals_r(table_a, tmp_path, chunk_rows):
    _, model, _ = fit_both_ways(tmp_path, table_a, chunk_rows, columns=("x", "group"), correction=None)
    assert_close(model.coef_, TABLE_A_COEF)
    assert_close(model.summary()["se"], TABLE_A_SE)
    assert_close(model.predict_survival_function(NEW_SUBJECT, NEW_SUBJECT_TIMES)[0], NEW_SUBJECT_SURVIVAL)


MLE_CASES = {
    "plain": {},
    "ties": {"time": "days"},
    "ties larger than a chunk": {"time": "years"},
    "breslow": {"time": "years", "ties": "breslow"},
    "strata and offset": {"time": "days", "fit": {"strata": "site", "offset": "shift"}},
    "small strata": {"fit": {"strata": "pair"}},
    "frequency weights": {"time": "years", "fit": {"sample_weight": "copies"}},
    "sampling weights": {"time": "days", "fit": {"sample_weight": "weight"}},
    "entry": {"outcome": {"entry": "entry"}, "robust": True},
    "all at once": {
        "time": "years",
        "chunk_rows": 23,
        "outcome": {"entry": "entry"},
        "fit": {"strata": "site", "sample_weight": "weight", "cluster": "pair", "offset": "shift"},
    },
    "formula": {"formula": "ns(age, 3) + log(dose) * arm + poly(dose, 2)", "reference": {"arm": "placebo"}},
    "missing indicator": {"columns": ("age", "incomplete", "arm"), "missing": "indicator"},
    "missing dropped": {"columns": ("age", "incomplete", "arm"), "missing": "drop", "fit": {"strata": "site"}},
}


@pytest.mark.parametrize("case", MLE_CASES)
def test_maximum_likelihood_fit(tmp_path, case):
    assert_same_fit(*fit_both_ways(tmp_path, simulate_patients(), **MLE_CASES[case], correction=None))


@pytest.mark.parametrize("seed", range(6))
def test_start_stop_rows_in_any_chunks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = simulate_patients(120, seed).assign(subject=np.arange(120) // 3, step=rng.integers(1, 2 + 3 * seed, 120))
    table["stop"] = table.groupby("subject")["step"].cumsum()
    table = table.assign(start=table["stop"] - table["step"]).sample(frac=1, random_state=seed, ignore_index=True)
    roles = {"outcome": {"entry": "start", "subject": "subject"}, "fit": {"strata": "site"} if seed % 2 else {}}
    assert_same_fit(
        *fit_both_ways(tmp_path, table, rng.integers(4, 30), "stop", ("age", "dose"), **roles, correction=None)
    )


@pytest.mark.parametrize(
    ("row_count", "method", "case"),
    [
        (8000, "none", {"time": "days"}),
        (2000, "none", {"fit": {"sample_weight": "weight", "cluster": "pair"}}),
        (900, "replica", {}),
        (
            900,
            "replica",
            {"time": "years", "outcome": {"entry": "entry"}, "fit": {"strata": "site", "offset": "shift"}},
        ),
        (150, "replica", {"penalty": None}),
    ],
)
def test_default_correction(tmp_path, row_count, method, case):
    in_memory, chunked, table = fit_both_ways(tmp_path, simulate_patients(row_count), row_count // 7, **case)
    assert chunked.overfitting_.method == method
    assert chunked.model_.parts[0].estimates.skew.any()
    assert_same_fit(in_memory, chunked, table)
    chunked.save(tmp_path / "model")
    for model in (chunked, ol.load(tmp_path / "model")):
        assert_close(
            model.predict_survival_interval(table[:5], [0.5, 2]),
            in_memory.predict_survival_interval(table[:5], [0.5, 2]),
        )


def test_redundant_and_separating_columns(tmp_path):
    table = simulate_patients().assign(
        constant=0.1, duplicate=lambda t: 2 * t["age"], empty=np.nan, north=lambda t: t["site"] == "north"
    )
    table["censored"] = ~table["event"] & (table.index < 60)
    columns = ("age", "constant", "duplicate", "empty", "north", "censored", "dose")
    with pytest.warns(ol.OutlastWarning):
        in_memory, chunked, _ = fit_both_ways(
            tmp_path, table, columns=columns, fit={"strata": "site"}, missing="indicator", correction=None
        )
    assert chunked.notes_ == in_memory.notes_
    assert "'constant', 'duplicate', 'empty', 'north'" in " ".join(chunked.notes_)
    assert "'censored' separates" in " ".join(chunked.notes_)
    assert_close(chunked.coef_[[0, 6]], in_memory.coef_[[0, 6]])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"columns": ["age", "incomplete"]}, "'incomplete'.*missing='indicator'"),
        ({"penalty": "lasso"}, "leave out penalty"),
        ({"periods": {"age": [1]}}, "start-stop rows"),
        ({"robust": True}, "bootstrap.*correction=None"),
        ({}, "ridge.*penalty=None"),
    ],
)
def test_in_memory_options_load_the_table_or_raise(tmp_path, monkeypatch, options, remedy):
    table = simulate_patients(150)
    options = {"imputations": 5} | options
    columns = options.pop("columns", ["age", "dose"])
    y = ol.Outcome(table["time"], table["event"])
    table[columns].to_parquet(path := tmp_path / "table.parquet")
    with pytest.raises(ol.InputError, match=f"chunk_rows forbids.*{remedy}|{remedy}"):
        ol.Cox(**options).fit(ol.scan_parquet(path, chunk_rows=50), y)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_CELLS", 10)
    assert_close(ol.Cox(**options).fit(ol.scan_parquet(path), y).coef_, ol.Cox(**options).fit(table[columns], y).coef_)
    monkeypatch.setattr(parquet, "get_memory_limit", lambda: 7000)
    with pytest.raises(ol.InputError, match="300 cells are too many"):
        ol.Cox(**options).fit(ol.scan_parquet(path), y)


def test_errors_count_rows_in_the_whole_table_and_leave_no_file(tmp_path):
    table = simulate_patients()
    table.loc[[400, 590], "dose"] = 0
    table.loc[500, "shift"] = np.inf
    table.to_parquet(tmp_path / "table.parquet")
    (scratch := tmp_path / "scratch").mkdir()
    X = ol.scan_parquet(tmp_path / "table.parquet", chunk_rows=37, scratch=scratch)
    y = ol.Outcome(table["time"], table["event"])
    for formula, message in {
        "log(dose)": r"undefined in 2 rows \(first: row 401\)",
        "shift": "'shift' is infinite in row 501",
        "time": "is the follow-up time",
    }.items():
        with pytest.raises(ol.InputError, match=message) as raised:  # its traceback keeps the fit's objects alive
            ol.Cox(formula=formula).fit(X, y)
        assert raised.traceback
        assert not os.listdir(scratch)
        if os.path.isdir("/proc/self/fd"):
            open_paths = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
            assert not any(str(scratch) in name for name in open_paths)


def test_unwritable_scratch_directory(tmp_path, monkeypatch):
    table = simulate_patients(150)
    table[["age", "dose"]].to_parquet(path := tmp_path / "table.parquet")
    y = ol.Outcome(table["time"], table["event"])
    model = ol.Cox(correction=None)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_CELLS", 10)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert model.fit(ol.scan_parquet(path), y).n_rows_ == 150  # in memory
    with pytest.raises(ol.InputError, match="Scratch files cannot be written.*scratch="):
        model.fit(ol.scan_parquet(path, chunk_rows=50), y)


def test_directory_of_files(tmp_path):
    table = simulate_patients()[["age", "arm", "copies", "site"]].sort_values("site", kind="stable", ignore_index=True)
    table.to_parquet(directory := tmp_path / "parts", partition_cols=["site"])
    (directory / "_SUCCESS").touch()
    first = parquet.list_parquet_files(directory)[0]
    pd.read_parquet(first).astype({"copies": "int8"}).to_parquet(first)
    X = ol.scan_parquet(directory, chunk_rows=64)
    table = table.assign(arm=table["arm"].str.strip())
    for actual in (X.to_pandas(), pd.concat(X.chunks(), ignore_index=True)):
        pd.testing.assert_frame_equal(actual, table, check_dtype=False)
    pd.read_parquet(first).drop(columns="age").to_parquet(first)
    with pytest.raises(ol.InputError, match="has 'age'; every file"):
        ol.scan_parquet(directory)
    first.write_bytes(b"not a table")
    with pytest.raises(ol.InputError, match="cannot be read as Parquet"):
        ol.scan_parquet(directory)


@pytest.mark.parametrize(
    ("formula", "lookback"),
    [(None, "month"), ("age + male", "month"), ("age + `LAB//ldl` + `VITAL//systolic (count)` + `icd9:001`", None)],
)
def test_large_cohort(tmp_path, monkeypatch, formula, lookback):
    ol.simulate.hospital(tmp_path / "records", 400)
    cohort = ol.ehr.patient_months(ol.ehr.read_meds(tmp_path / "records"), outcome="chd", lookback=lookback)
    monkeypatch.setattr("outlast.data.encoding.sparse_records.MAX_DEFAULT_COLUMNS", 8)
    options = {"formula": formula, "missing": "indicator", "correction": None}
    in_memory = ol.Cox(**options).fit(cohort)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_CELLS", 10)
    monkeypatch.setattr(out_of_core, "MAX_TABLE_CELLS", 10)
    monkeypatch.setattr("outlast.data.encoding.on_disk._MAX_DENSE_CELLS", 2000)
    chunked = ol.Cox(**options).fit(cohort)
    pd.testing.assert_frame_equal(chunked.summary(), in_memory.summary(), rtol=1e-4)
    assert_close(chunked.score(cohort), in_memory.score(cohort))
    with pytest.raises(ol.InputError, match="To fit it in chunks"):
        ol.Cox(**options, penalty="ridge").fit(cohort)


def test_the_command_takes_a_large_file_or_directory_in_chunks(run_cli, tmp_path, monkeypatch):
    table = simulate_patients(1500)[["days", "event", "age", "arm", "site", "pair", "dose"]]
    table.to_parquet(tmp_path / "single.parquet")
    table.to_parquet(tmp_path / "parts", partition_cols=["site"])
    roles = ("--time", "days", "--event", "event", "--strata", "site", "--cluster", "pair", "--drop", "dose", "--json")

    def run_fit(*arguments):
        result = run_cli("fit", *arguments, *roles)
        assert result.status == 0, result.err
        return pd.DataFrame(json.loads(result.out)["summary"])

    expected = run_fit("single.parquet")
    pd.testing.assert_frame_equal(run_fit("parts"), expected, rtol=1e-4)
    monkeypatch.setattr(parquet, "get_memory_limit", lambda: 80_000)  # so that nothing can load it
    for source in ("single.parquet", "parts"):
        pd.testing.assert_frame_equal(run_fit(source, "--out", "model"), expected, rtol=1e-4)
    assert run_cli("predict", "model", "single.parquet", "--times", "30").status == 0
    assert "To fit it in chunks" in run_cli("fit", "parts", *roles, "--penalty", "ridge").err


def test_the_imputer_is_trained_on_the_same_rows_of_a_long_stratified_table(tmp_path, monkeypatch):
    monkeypatch.setattr(ConditionalMeanImputer, "get_row_stride", staticmethod(lambda count, _: max(1, count // 200)))
    in_memory, chunked, _ = fit_both_ways(tmp_path, simulate_patients(), fit={"strata": "site"}, correction=None)
    assert_close(
        chunked.model_.columns.imputer.covariance_or_factor, in_memory.model_.columns.imputer.covariance_or_factor, 1e-9
    )
