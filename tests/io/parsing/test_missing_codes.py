"""Numbers such as 999 that stand for a missing value."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from support import assert_close, get_data_file

import outlast as ol

OUTCOME_OPTIONS = ["--time", "time", "--event", "event"]


def build_study(code):
    """200 rows, of which every twentieth has `code` for its age. One follow-up time is a real 999."""
    rng = np.random.default_rng(0)
    age = rng.integers(20, 91, 200).astype(float)
    time = np.ceil(rng.exponential(400 * np.exp(-0.04 * (age - 55))))
    time[1] = 999
    age[::20] = code
    return pd.DataFrame({"time": time, "event": (rng.random(200) < 0.7).astype(int), "age": age})


def get_outcome(table):
    return ol.Outcome(table["time"], table["event"])


def fit_complete_rows(table):
    return ol.Cox(correction=None, missing="drop").fit(table[["age"]], get_outcome(table))


@pytest.mark.parametrize("code", [999, -99, 9999, -9, -1, 888, 999.9])
def test_undeclared_code_is_rejected_by_reader_and_fit(tmp_path, code):
    table = build_study(code)
    file = tmp_path / "study.csv"
    table.to_csv(file, index=False)
    message = f"'age' is {code} in 10 rows.*missing_values"
    with pytest.raises(ol.InputError, match=message):
        ol.read_table(file)
    with pytest.raises(ol.InputError, match=message):
        fit_complete_rows(table)
    expected = fit_complete_rows(build_study(np.nan)).coef_
    for source in (file, table, pl.from_pandas(table), table.astype("float32")):
        assert_close(fit_complete_rows(ol.read_table(source, missing_values={"age": [code]})).coef_, expected)


@pytest.mark.parametrize(
    "action",
    [
        lambda X, y: ol.Parametric().fit(X, y),
        lambda X, y: ol.Logistic().fit(X, y.event),
        lambda X, y: ol.Linear().fit(y.time[:, None], X["age"]),
        lambda X, y: ol.DeepSurvival().fit(X, y),
        lambda X, y: ol.screen(X, y),
        lambda X, y: ol.compare({"cox": ol.Cox()}, X, y),
        lambda X, y: ol.evaluate(fit_complete_rows(build_study(np.nan)), X, y),
        lambda X, y: ol.Cox().fit(pl.from_pandas(X), y),
        lambda X, y: ol.Outcome(X["age"], y.event),
    ],
)
def test_every_entry_point_rejects_an_undeclared_code(action):
    table = build_study(999)
    with pytest.raises(ol.InputError, match="'age' is 999 in 10 rows.*missing_values"):
        action(table[["age"]], get_outcome(table))


@pytest.mark.parametrize("declaration", ["none", ["none"], [], {"age": "none"}, ["999", "age=none", "time=none"]])
def test_none_declares_that_values_are_real(declaration):
    raw = build_study(999)
    table = ol.read_table(raw, missing_values=declaration)
    expected = ol.Cox(correction=None).fit(raw[["age"]].to_numpy(), get_outcome(raw))
    model = fit_complete_rows(table)
    assert_close(model.coef_, expected.coef_)
    assert_close(model.predict(raw), expected.predict(raw[["age"]].to_numpy()))
    assert not raw.attrs


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([0, 1] * 20 + [9] * 3, "9"),
        ([*range(1, 6)] * 8 + [98, 99, 99], "98 or 99"),
        ([*range(100, 1500, 7)] + [999] * 10, "999"),
        ([*range(20, 90), 999, 999, -99, -99], "-99 or 999"),
        ([*range(-24, 69), -99, -99], "-99"),
    ],
)
def test_other_codes_are_detected(values, code):
    with pytest.raises(ol.InputError, match=f"'v' is {code} in"):
        ol.read_table(pd.DataFrame({"v": values}))


@pytest.mark.parametrize(
    "values",
    [
        [*range(40, 76), 99, 99, 99],
        [*range(10)] * 5,
        [-1, 0, 1] * 10,
        [-1, 1] * 10,
        [1, 3, 9] * 10,
        [*range(1, 1000)] * 2,
        [*range(20, 90), 999],
    ],
)
def test_plausible_values_are_accepted(values):
    assert ol.read_table(pd.DataFrame({"v": values}))["v"].tolist() == values


def test_code_of_another_column_is_rejected_in_one_row():
    raw = build_study(999).assign(ecog=[999] + [0, 1, 2] * 66 + [1])
    with pytest.raises(ol.InputError, match="'ecog' is 999 in row 1"):
        ol.read_table(raw, missing_values={"age": [999]})
    assert ol.read_table(raw, missing_values={"age": [999], "ecog": [999]})["ecog"].max() == 2


@pytest.mark.parametrize("marker", ["--", "?", "-", "[Not Submitted]", "[Not Available]|[Not Available]"])
def test_placeholder_is_not_the_reference_level(marker):
    raw = build_study(50).assign(grade=["High", "Low", "Low", marker] * 50)
    y = get_outcome(raw)
    with pytest.raises(ol.InputError, match="'grade' is .* in 50 rows.*missing_values"):
        ol.Cox().fit(raw[["grade"]], y)
    for declaration, expected in ((marker, ["grade=Low"]), ("none", ["grade=High", "grade=Low"])):
        table = ol.read_table(raw, missing_values=declaration)
        assert list(ol.Cox(missing="drop").fit(table[["grade"]], y).summary().index) == expected


@pytest.mark.parametrize("levels", [["-", "+"], ["-", "1+", "2+", "--"], ["[0,5]", "(5,9]"], ["[a]", "[b]"]])
def test_signs_and_intervals_are_levels(levels):
    table = pd.DataFrame({"stain": np.resize(levels, 200)})
    assert len(ol.Cox().fit(table, get_outcome(build_study(50))).coef_) == len(levels) - 1


def test_public_tables():
    veteran = ol.read_table(get_data_file("r_survival/veteran.csv"))
    assert (veteran["time"].max(), veteran["karno"].max()) == (999, 99)
    with pytest.raises(ol.InputError, match="'Poverty index' is 999 in 390 rows"):
        ol.read_table(get_data_file("nhanes1/nhanes1.csv"))
    with pytest.raises(ol.InputError, match="'Red blood cells' is 77.7 or 88.8 in 2,313 rows"):
        ol.read_table(get_data_file("nhanes1/nhanes1.csv"), missing_values=["999"])


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "sav"])
def test_declared_codes_in_every_format(tmp_path, suffix):
    table = pd.DataFrame({"age": [61.5, 999, 70], "arm": ["a", "b", "Unknown"]})
    file = tmp_path / f"t.{suffix}"
    if suffix == "csv":
        table.to_csv(file, index=False, sep=";", decimal=",")
    elif suffix == "sav":
        pyreadstat.write_sav(table, file, variable_value_labels={"age": {999: "not asked"}})
    else:
        getattr(table, {"xlsx": "to_excel", "parquet": "to_parquet"}[suffix])(file, index=False)
    result = ol.read_table(file, missing_values=["999", "unknown"])
    assert_close(result["age"], [61.5, np.nan, 70])
    assert result["arm"].isna().tolist() == [False, False, True]
    assert "'age (1)'" in " ".join(result.attrs["notes"])
    with pytest.raises(ol.InputError, match="no column 'weight' for missing_values"):
        ol.read_table(file, missing_values={"weight": [999]})


@pytest.mark.parametrize("chunk_rows", [None, 50])
def test_table_on_disk(tmp_path, chunk_rows):
    table = build_study(999)
    file = tmp_path / "study.parquet"
    table.to_parquet(file)
    with pytest.raises(ol.InputError, match="'age' is 999"):
        fit_complete_rows(ol.scan_parquet(file, chunk_rows=chunk_rows))
    model = fit_complete_rows(ol.scan_parquet(file, chunk_rows=chunk_rows, missing_values={"age": [999]}))
    assert_close(model.coef_, fit_complete_rows(build_study(np.nan)).coef_)
    assert_close(model.predict({"age": [999]}), model.predict({"age": [np.nan]}))


@pytest.mark.parametrize("status", ["Unknown", 9])
def test_unknown_status_is_not_censored_by_default(status):
    table = pd.DataFrame({"time": [1, 2, 3], "status": [2, 1, status]})
    with pytest.raises(ol.InputError, match=f"'status' is '{status}' in row 3.*missing_values"):
        ol.Outcome(table["time"], table["status"], event_value=2)
    table = ol.read_table(table, missing_values="none")
    assert ol.Outcome(table["time"], table["status"], event_value=2).event.tolist() == [True, False, False]


@pytest.mark.parametrize("code", ["99", "Unknown"])
def test_unknown_status_is_not_a_competing_cause_by_default(code):
    raw = pd.DataFrame({"time": range(1, 13), "status": ["0", "1", "2", code] * 3})
    with pytest.raises(ol.InputError, match=f"'status' is '{code}' in 3 rows.*missing_values"):
        ol.Outcome.competing(raw["time"], raw["status"])
    assert ol.Outcome.competing(raw["time"], raw["status"], causes=["1", "2", code]).causes == ("1", "2", code)
    for declaration, expected in ((code, ("1", "2")), ("none", ("1", "2", code))):
        table = ol.read_table(raw, missing_values=declaration)
        assert ol.Outcome.competing(table["time"], table["status"]).causes == expected


def test_global_code_applies_to_the_time_column():
    table = ol.read_table(build_study(999), missing_values=["999"])
    with pytest.raises(ol.InputError, match="'time' is missing in row 2.*'time=none'"):
        ol.KaplanMeier().fit(get_outcome(table))
    assert ol.read_table(build_study(999), missing_values=["999", "time=none"]).isna().sum().tolist() == [0, 0, 10]


def test_saved_model_applies_the_codes_of_its_fit(run_cli):
    build_study(999).to_csv("coded.csv", index=False)
    options = [*OUTCOME_OPTIONS, "--correction", "none", "--missing", "drop", "--out", "m.outlast"]
    assert "--missing-value 'age=999'" in run_cli("fit", "coded.csv", *options).err
    assert run_cli("fit", "coded.csv", *options, "--missing-value", "age=999").status == 0
    build_study(999)[50:].to_csv("coded.csv", index=False)
    build_study(np.nan)[50:].to_csv("blank.csv", index=False)
    for command in ("predict", "evaluate"):
        result = run_cli(command, "m.outlast", "coded.csv", "--json")
        assert json.loads(result.out) == json.loads(run_cli(command, "m.outlast", "blank.csv", "--json").out)
    pd.DataFrame({"id": [999, 2], "age": [999, -9]}).to_csv("new.csv", index=False)
    result = run_cli("predict", "m.outlast", "new.csv", "--id", "id", "--missing-value", "-9", "--missing-value", "999")
    predictions = pd.read_csv(io.StringIO(result.out))
    assert predictions["id"].tolist() == [999, 2]
    assert_close(predictions["risk"], [0, 0])


@pytest.mark.parametrize("command", [["screen"], ["compare", "--model", "cox", "--missing", "drop"]])
def test_commands_take_codes_and_ignore_unused_columns(run_cli, command):
    build_study(999).assign(unused=build_study(-99)["age"]).to_csv("coded.csv", index=False)
    build_study(np.nan).assign(unused=0).to_csv("blank.csv", index=False)
    options = [*command[1:], *OUTCOME_OPTIONS, "--drop", "unused", "--json"]
    assert "missing_values" in run_cli(command[0], "coded.csv", *options).err
    result = run_cli(command[0], "coded.csv", *options, "--missing-value", "age=999")
    assert json.loads(result.out)["summary"] == json.loads(run_cli(command[0], "blank.csv", *options).out)["summary"]
