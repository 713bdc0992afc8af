"""Every command gives the clean file's result for each variant of the file's format."""

import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import outlast as ol

_RNG = np.random.default_rng(0)
STUDY = pd.DataFrame(
    {
        "days": _RNG.integers(1, 900, 40),
        "died": _RNG.integers(2, size=40),
        "durée": _RNG.normal(5, size=40).round(2),
        "blood_pressure": np.where(np.arange(40) % 9 == 2, np.nan, _RNG.normal(130, 9, 40).round(1)),
        "site": _RNG.choice(["Genève", "Łódź"], 40),
    }
)
EVENTS = pd.DataFrame(
    {
        "id": np.repeat([1, 2, 3, 4], 3),
        "date": pd.date_range("2015-01-20", periods=12, freq="40D").date,
        "code": ["Na", "Hämoglobin", "MI", *["Na", "Hämoglobin", "Na"] * 3],
        "value": [1140.5, 13.25, np.nan, *np.arange(9) * 250.25 + 1],
    }
)


def build_csv_writer(transform=lambda content: content, **options):
    return lambda table, file: file.write_bytes(transform(table.to_csv(index=False, **options)).encode())


def build_recoding_writer(yes, no):
    return lambda table, file: build_csv_writer()(table.replace({"died": {1: yes, 0: no}}), file)


WRITERS = {
    "european.csv": build_csv_writer(sep=";", decimal=","),
    "tabs.txt": build_csv_writer(sep="\t"),
    "windows.csv": build_csv_writer(lambda content: "\ufeff" + content, lineterminator="\r\n"),
    "mixed-ends.csv": build_csv_writer(lambda content: content.replace("\n", "\r\n", 5)),
    "empty-rows.csv": build_csv_writer(lambda content: content.replace("\n", "\n\n", 3) + ",,,\n\n"),
    "title.csv": build_csv_writer(lambda content: "Trial 7, final export\n\n" + content),
    "total.csv": build_csv_writer(lambda content: content + "Total" + ",7" * content.partition("\n")[0].count(",")),
    "names.csv": lambda table, file: build_csv_writer()(
        table.rename(columns=lambda n: f" {n.upper().replace('_', ' ')}"), file
    ),
    "na.csv": build_csv_writer(na_rep="NA"),
    "dot.csv": build_csv_writer(na_rep="."),
    "null.csv": build_csv_writer(na_rep="NULL"),
    "yes.csv": build_recoding_writer("Yes", "No"),
    "true.csv": build_recoding_writer("TRUE", "FALSE"),
    "book.xlsx": lambda table, file: table.to_excel(file, index=False, startrow=2, engine="xlsxwriter"),
    "stata.dta": lambda table, file: table.to_stata(file, write_index=False, version=118),
    "spss.sav": lambda table, file: pyreadstat.write_sav(table, file),
    "sas.xpt": lambda table, file: pyreadstat.write_xport(table.rename(columns={"durée": "duree"}), file),
}
OUTCOME = ["--time", "days", "--event", "died"]
UNCORRECTED = ["--missing", "indicator", "--correction", "none"]


def run_for_numbers(run_cli, *arguments):
    result = run_cli(*arguments, "--json")
    assert result.status == 0, result.err
    output = json.loads(result.out)
    return pd.DataFrame(output["summary"] if isinstance(output, dict) else output).select_dtypes("number").to_numpy()


def test_every_command_reads_every_format(run_cli, tmp_path):
    def iter_commands(file):
        yield "fit", file, *OUTCOME, *UNCORRECTED
        yield "screen", file, *OUTCOME
        yield "predict", "m", file, "--times", 300
        yield "evaluate", "m", file, "--times", 300
        if file in ("clean.csv", "european.csv", "spss.sav"):  # it is slow, and reads as fit does
            yield "compare", file, *OUTCOME, "--missing", "indicator", "--model", "textbook", "--folds", 2

    STUDY.to_csv("clean.csv", index=False)
    STUDY[:30].drop(columns="durée").to_csv("first.csv", index=False)  # SAS has no accents in names
    run_cli("fit", "first.csv", *OUTCOME, *UNCORRECTED, "--out", "m")
    expected = {command[0]: run_for_numbers(run_cli, *command) for command in iter_commands("clean.csv")}
    for name, write in WRITERS.items():
        write(STUDY, tmp_path / name)
        for command in iter_commands(name):
            np.testing.assert_allclose(
                run_for_numbers(run_cli, *command), expected[command[0]], rtol=1e-9, err_msg=name
            )


def test_health_records_read_every_format(tmp_path):
    def read_rows(source):
        records = ol.ehr.read_events(source)
        query = f"SELECT subject_id, time, code, value FROM {records.parts[0]} ORDER BY time"
        return records.engine.fetch_table(query).to_pylist()

    expected = read_rows(EVENTS)
    assert (len(expected), expected[0]["code"], expected[0]["value"]) == (12, "Na", 1140.5)
    grouped = {
        "commas.csv": build_csv_writer(float_format="{:,.2f}".format),
        "points.csv": build_csv_writer(sep=";", float_format=lambda x: f"{x:_.2f}".replace(".", ",").replace("_", ".")),
    }
    for name, write in (WRITERS | grouped).items():
        if name not in ("yes.csv", "true.csv"):
            write(EVENTS.assign(date=pd.to_datetime(EVENTS["date"])) if "stata" in name else EVENTS, tmp_path / name)
            assert read_rows(tmp_path / name) == expected, name
    WRITERS["european.csv"](EVENTS[:3], tmp_path / "first.csv")
    assert read_rows([tmp_path / "first.csv", EVENTS[3:].astype(str)]) == expected


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_value_labels_and_declared_missing_values(run_cli, ending):
    missing_code = "a" if ending == "dta" else 999.0
    coded = STUDY.assign(site=np.where(STUDY["site"] == "Genève", 10, 20), status=2 - STUDY["died"])
    coded["blood_pressure"] = [missing_code if np.isnan(value) else value for value in STUDY["blood_pressure"]]
    labels = {"site": {10: "Genève", 20: "Łódź", 30: "unused"}, "blood_pressure": {missing_code: "refused"}}
    labels |= {"died": {0: "alive", 1: "dead"}, "status": {1: "yes", 2: "no"}, "days": {int(STUDY["days"][0]): "first"}}
    missing = {"missing_user_values" if ending == "dta" else "missing_ranges": {"blood_pressure": [missing_code]}}
    getattr(pyreadstat, f"write_{ending}")(coded, file := f"t.{ending}", variable_value_labels=labels, **missing)
    STUDY.to_csv("clean.csv", index=False)

    table = ol.read_table(file)
    assert table["site"].tolist() == STUDY["site"].tolist()
    assert table["blood_pressure"].equals(STUDY["blood_pressure"])
    assert table["days"].tolist() == STUDY["days"].tolist()
    assert "only some values have labels: 'days" in table.attrs["notes"][0]
    uncorrected = ["--missing", "drop", "--correction", "none", "--formula", "site + blood_pressure"]
    expected = run_for_numbers(run_cli, "fit", "clean.csv", *OUTCOME, *uncorrected)
    for event in (["died"], ["died", "--event-value", "dead"], ["status"], ["status", "--event-value", 1]):
        np.testing.assert_allclose(
            run_for_numbers(run_cli, "fit", file, "--time", "days", "--event", *event, *uncorrected), expected
        )
    per_code = run_for_numbers(run_cli, "fit", file, *OUTCOME, *uncorrected, "--codes", "site", "--out", "m")
    assert per_code[0, 0] == pytest.approx(expected[0, 0] / 10)
    assert len(run_for_numbers(run_cli, "predict", "m", file)) == 40
    odds = [
        run_for_numbers(run_cli, "fit", file, "--model", "logistic", "--outcome", name, *uncorrected)
        for name in ("died", "status")
    ]
    np.testing.assert_allclose(*odds)


def test_dates_for_follow_up(run_cli):
    start = pd.Series(pd.date_range("2015-01-01", periods=40, freq="MS")) + pd.Timedelta("2D")
    dated = STUDY.assign(first=start, last=start + pd.to_timedelta(STUDY["days"], "D")).drop(columns="days")
    STUDY.assign(days=STUDY["days"] / 7).to_csv("clean.csv", index=False)
    dated.to_csv("dated.csv", index=False, date_format="%d/%m/%Y")
    dated.to_stata("dated.dta", write_index=False, version=118, convert_dates={"first": "td", "last": "tc"})
    dated.to_excel("dated.xlsx", index=False, engine="xlsxwriter")
    dates = ["--start", "first", "--end", "last", "--event", "died", "--time-unit", "weeks"]
    for command, *options in (
        ["screen"],
        ["compare", "--missing", "indicator", "--model", "textbook", "--folds", 2],
        ["fit", *UNCORRECTED, "--out", "m"],
    ):
        expected = run_for_numbers(run_cli, command, "clean.csv", *OUTCOME, *options)
        np.testing.assert_allclose(run_for_numbers(run_cli, command, "dated.csv", *dates, *options), expected)
    dated[:30].to_csv("first.csv", index=False)
    run_cli("fit", "first.csv", *dates, *options)
    expected = run_for_numbers(run_cli, "evaluate", "m", "clean.csv", "--time", "days")
    for file in ("dated.csv", "dated.dta", "dated.xlsx"):
        np.testing.assert_allclose(run_for_numbers(run_cli, "evaluate", "m", file), expected)
    assert "counts time in weeks" in run_cli("evaluate", "m", "dated.csv", "--time-unit", "days").err
    assert "--start and --end" in run_cli("fit", "dated.csv", "--time", "last", "--event", "died").err

    dated.assign(last=dated["last"] + pd.offsets.MonthBegin()).to_csv(
        "unclear.csv", index=False, date_format="%d/%m/%Y"
    )
    assert "--day-first or --month-first" in run_cli("evaluate", "m", "unclear.csv").err
    assert run_cli("fit", "unclear.csv", *dates, *options, "--day-first").status == 0
    assert "the day comes first, as specified at fitting" in " ".join(
        run_cli("evaluate", "m", "unclear.csv").out.split()
    )

    pd.read_csv("clean.csv")[:30].to_csv("first.csv", index=False)
    run_cli("fit", "first.csv", *OUTCOME, *options)
    assert "--time-unit" in run_cli("evaluate", "m", "dated.csv", *dates[:4]).err
    np.testing.assert_allclose(run_for_numbers(run_cli, "evaluate", "m", "dated.csv", *dates), expected)
