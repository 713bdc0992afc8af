import io
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import SUPPORT_LEAKY_COLUMNS, TABLE_A, TABLE_A_COEF, assert_close, get_data_file

FIT_A = ["fit", TABLE_A, "--time", "time", "--event", "event", "--formula", "x + group"]


def parse_coefficients(result):
    assert result.status == 0, result.err
    return [row["coef"] for row in json.loads(result.out)["summary"]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], TABLE_A_COEF),
        (["--entry", "entry"], [0.7750926, 0.7195599, 0.5543615]),
        (["--weights", "weight", "--cluster", "id"], [0.7097862, 0.9367706, 0.4684110]),
        (["--ties", "breslow"], [0.8658490, 0.5740376, 0.4061486]),
        (["--reference", "group=c"], [TABLE_A_COEF[0], -TABLE_A_COEF[2], TABLE_A_COEF[1] - TABLE_A_COEF[2]]),
        (["--strata", "stratum"], [0.9976049, 0.8590207, 0.6433508]),
    ],
)
def test_fit_options_reach_the_model(run_cli, options, expected):
    assert_close(parse_coefficients(run_cli(*FIT_A, "--correction", "none", "--json", *options)), expected)


def test_fit_then_predict(run_cli):
    assert (
        run_cli(
            *FIT_A, "--strata", "stratum", "--correction", "none", "--out", "m.outlast", "--summary", "s.xlsx"
        ).status
        == 0
    )
    Path("new.csv").write_text("Stratum;who;group;x\ns2;007;b;0,5\ns1;=cmd;a;-1\ns1;9;b;\n")
    result = run_cli("predict", "m.outlast", "new.csv", "--times", "8,2.5,99", "--id", "who")
    table = pd.read_csv(io.StringIO(result.out))
    assert list(table) == ["who", "risk", "median", "survival_8", "survival_2.5", "survival_99"]
    assert table["who"].tolist() == ["007", "'=cmd", "9"]
    assert_close(table["survival_8"][:2], [0.4260442, 0.8559172])
    assert "filled in from the others in row 3" in result.err
    assert "Follow-up ended at 15" in result.err
    assert run_cli("predict", "m.outlast", "new.csv", "--times", "8", "--out", "p.parquet").out == ""
    assert_close(pd.read_parquet("p.parquet")["survival_8"], table["survival_8"], 1e-12)
    assert_close(
        [row["risk"] for row in json.loads(run_cli("predict", "m.outlast", "new.csv", "--json").out)],
        table["risk"],
        1e-12,
    )


def test_the_demo_writes_a_table_that_gives_its_result(run_cli, monkeypatch):
    output = run_cli("demo", "--json")
    assert "Cox regression of a simulated study" in Path("outlast-demo.html").read_text(encoding="utf-8")
    monkeypatch.setattr("outlast.write_report", lambda *_, **__: None)  # the slow part, and just the same again
    assert run_cli("demo").out.count(" ML ") >= 2
    assert_close(
        parse_coefficients(run_cli("fit", "outlast-demo.csv", "--time", "months", "--event", "died", "--json")),
        parse_coefficients(output),
        1e-9,
    )
    metrics = json.loads(output.out)
    assert abs(metrics["corrected"]["slope"] - 1) < abs(metrics["textbook"]["slope"] - 1)


def test_a_column_of_row_numbers_is_not_fitted(run_cli, table_a):
    table_a[["time", "event", "x", "group"]].to_csv("t.csv")
    result = run_cli("fit", "t.csv", "--time", "time", "--event", "event", "--correction", "none", "--json")
    assert_close(parse_coefficients(result), TABLE_A_COEF)
    assert "no name in the header" in result.out


@pytest.mark.parametrize(
    ("file", "options", "expected"),
    [
        (
            "nki70/nki70.csv",
            "--time time --event event --drop pid",
            ["144 rows, 48 events", "replica theory", "fac_ER=Positive"],
        ),
        (
            "support2/support2.csv.gz",
            f"--time d.time --event death --drop {SUPPORT_LEAKY_COLUMNS}",
            ["9,105 rows", "adlp (5,641)", "'adls'"],
        ),
        (
            "r_survival/lung.csv",
            "--time time --event status --event-value 2",
            ["228 rows, 165 events", "censored: status = 1."],
        ),
        (
            "r_survival/pbc.csv",
            "--time time --event status --event-value 2 --drop id",
            ["418 rows, 161 events", "status = 0, 1."],
        ),
        (
            "r_survival/veteran.csv",
            "--time time --event status --periods karno=90",
            ["128 events", "karno after 90", "bootstrap"],
        ),
        ("nsbcd/nsbcd.csv", "--time time --event event --drop pid", ["spike-and-slab prior", "20 clearest"]),
    ],
)
def test_real_data_as_stored(run_cli, file, options, expected):
    result = run_cli("fit", get_data_file(file), *options.split())
    assert (result.status, result.err) == (0, "")
    for text in expected:
        assert text in " ".join(result.out.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "absent.csv", "--time", "t", "--event", "e"], "'absent.csv': No such file"),
        (["fit", TABLE_A, "--time", "months", "--event", "event"], "no column 'months' for --time"),
        (["fit", TABLE_A, "--time", "time", "--event", "id"], "--event-value"),
        (["fit", TABLE_A, "--time", "time"], "Missing option '--event'"),
        ([*FIT_A, "--out", TABLE_A], "would overwrite"),
        ([*FIT_A, "--out", "nowhere/m"], "directory that exists"),
        ([*FIT_A, "--reference", "group"], "COL=LEVEL"),
        ([*FIT_A, "--model", "forest"], "--model must be"),
        (["predict", TABLE_A, TABLE_A], "not an outlast model"),
        (["predict", "m", TABLE_A, "--times", "soon"], "--times takes"),
    ],
)
def test_an_error_is_one_line_and_status_2(run_cli, arguments, message):
    result = run_cli(*arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_help_loads_no_heavy_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "outlast", "--help"], capture_output=True, text=True, check=True
    )
    loaded = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"jax", "numpy", "numba", "pandas", "sklearn", "matplotlib"}


def test_labels_that_look_like_numbers_stay_apart(run_cli, table_a):
    table_a.assign(
        id=[f"{10**18}{i}" for i in table_a.id], group=table_a.group.map({"a": "01", "b": "1.1", "c": "1.10"})
    ).to_csv("t.csv", index=False)
    options = ["--cluster", "id", "--categorical", "group", "--correction", "none", "--json", "--out", "m"]
    result = run_cli("fit", "t.csv", *FIT_A[2:], *options)
    assert_close([row["se"] for row in json.loads(result.out)["summary"]], [0.2294443, 0.7299108, 0.8240116])
    Path("new.csv").write_text("x,group\n0,1\n,\n0,1.10\n")
    risk = [row["risk"] for row in json.loads(run_cli("predict", "m", "new.csv", "--json").out)]
    assert_close([len(risk), risk[2] - risk[0]], [3, TABLE_A_COEF[2]])


def test_evaluate_finds_the_outcome_as_it_was_fitted(run_cli, table_a):
    table_a.assign(event=table_a.event + 1).to_csv("t.csv", index=False)
    run_cli("fit", "t.csv", *FIT_A[2:], "--event-value", "2", "--correction", "none", "--out", "m")
    result = json.loads(run_cli("evaluate", "m", "t.csv", "--times", "8,16", "--json").out)
    values = {row["metric"]: row["value"] for row in result["summary"]}
    assert_close([values["concordance"], values["brier_8"]], [0.7160494, 0.1773618])
    assert values["brier_16"] is None
    output = run_cli("evaluate", "m", "t.csv", "--times", "8,16").out
    assert "cross-validated" in output
    assert "No Brier score at 16" in output


def test_compare(run_cli):
    arguments = [
        "compare",
        get_data_file("r_survival/veteran.csv"),
        "--time",
        "time",
        "--event",
        "status",
        "--strata",
        "trt",
    ]
    assert "difference from cox" in run_cli(*arguments, "--summary", "s.csv").out
    table = pd.read_csv("s.csv", index_col="model")
    assert list(table.index) == ["cox", "textbook", "ridge", "Kaplan-Meier"]
    assert table["concordance_difference_upper"]["Kaplan-Meier"] < -0.1


def test_a_deep_model_from_fit_to_report(run_cli):
    columns = [
        get_data_file("r_survival/pbc.csv"),
        "--time",
        "time",
        "--event",
        "status",
        "--event-value",
        "2",
        "--drop",
        "id",
    ]
    fitted = run_cli("fit", *columns, "--model", "deep", "--out", "m", "--report", "page.html")
    assert "Deep survival model: 418 rows, 161 events" in fitted.out
    page = Path("page.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("from its missingness", "not imputed", '<td class="text">Cox</td>'))
    assert len(run_cli("predict", "m", columns[0], "--times", "1000").out.splitlines()) == 419
    assert "cross-validated" in run_cli("evaluate", "m", columns[0]).out
    compared = json.loads(run_cli("compare", *columns, "--model", "deep", "--model", "cox", "--json").out)["summary"]
    assert compared[0]["concordance"] > 0.8
    assert "--formula does not go with" in run_cli("fit", *columns, "--model", "latent", "--formula", "age").err
