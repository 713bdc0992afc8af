"""Tables as registries, statistical packages and spreadsheets export them. Reference values are from R's survival."""

import datetime
import io
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter
from support import assert_close, build_table_b

import outlast as ol

AGE_COEF = 0.06638355
GRADE = ["High", "Low", "High", "High", "Low", "High", "Low", "High", "Low", "Low", "High", "Low", "Low", "Low"]
ODS_ERROR_CELL = (
    "<table:table-cell table:formula='of:=1/0' office:value-type='string' office:string-value='' "
    "calcext:value-type='error'><text:p>#DIV/0!</text:p></table:table-cell>"
)
OUTCOME_OPTIONS = ["--time", "time", "--event", "event"]


def fit_cox(table, covariates=("age",), **options):
    return ol.Cox(correction=None, **options).fit(table[list(covariates)], ol.Outcome(table["time"], table["event"]))


@pytest.mark.parametrize("name", ["CNSR", "OS_CNSR", "censored", "isCensored", "pfs.cens", "oscens", "CENSFL", "alive"])
def test_censoring_indicator_needs_event_value(name):
    table = build_table_b()
    indicator = (1 - table["event"]).rename(name)
    with pytest.raises(ol.InputError, match=f"{name}.*event_value"):
        ol.Outcome(table["time"], indicator)
    with pytest.raises(ol.InputError, match="censored_value"):
        ol.Outcome.competing(table["time"], indicator)
    y = ol.Outcome(table["time"], indicator, event_value=0)
    assert_close(ol.Cox(correction=None).fit(table[["age"]], y).coef_, [AGE_COEF])


@pytest.mark.parametrize("name", ["census_death", "uncensored", "status", "licensed"])
def test_other_event_names_are_accepted(name):
    assert ol.Outcome([1, 2, 3], pd.Series([1, 1, 0], name=name)).event.tolist() == [True, True, False]


@pytest.mark.parametrize("source", ["file", "frame", "categorical"])
@pytest.mark.parametrize("marker", ["[Not Available]", "'--"])
def test_missing_marker_is_no_level(tmp_path, source, marker):
    table = build_table_b().assign(grade=GRADE)
    table.loc[[1, 5, 9], "grade"] = marker
    if source == "file":
        table.to_csv(tmp_path / "b.csv", index=False)
        table = ol.read_table(tmp_path / "b.csv")
    elif source == "categorical":
        table = table.astype({"grade": "category"})
    model = fit_cox(table, ["age", "grade"], missing="drop")
    assert model.n_rows_ == 11
    assert_close(model.coef_, [0.07294553, -1.467371])


@pytest.mark.parametrize("text", ["<5", "< 5", "≤5", "BLQ", "under 5", "neg", "trace", "unknown"])
def test_detection_limit_is_refused_as_the_majority(text):
    values = [48, text, 12, text, 20, text, text, 12, text, text, 20, text, text, text]
    table = build_table_b().assign(crp=list(map(str, values)))
    with pytest.raises(ol.InputError, match="'crp' should hold numbers.*row 2.*categorical"):
        fit_cox(table, ["crp"])


@pytest.mark.parametrize("levels", [["<65", ">=65"], ["0", "1-3", ">3"]])
def test_bands_are_categories(levels):
    table = build_table_b().assign(band=np.resize(levels, 14))
    assert len(fit_cox(table, ["band"]).coef_) == len(levels) - 1


@pytest.mark.parametrize("expect", [(), ("time", "age")])
def test_comment_lines_above_the_header_are_skipped(tmp_path, expect):
    comments = (
        "#Patient\tTime\tOS Status\tAge\n#Identifier, unique\tMonths; from diagnosis, to death\tStatus\tAge, in years\n"
        "#STRING\tNUMBER\tSTRING\tNUMBER\n#1\t1\t1\t1\n"
    )
    rows = build_table_b().rename(columns=str.upper).rename(index="P{}".format).rename_axis("PATIENT_ID")
    (tmp_path / "clinical.txt").write_text(comments + rows.to_csv(sep="\t"))
    table = ol.read_table(tmp_path / "clinical.txt", expect=expect)
    assert list(table) == ["PATIENT_ID", "TIME", "EVENT", "AGE"]
    assert_close(fit_cox(table.rename(columns=str.lower)).coef_, [AGE_COEF])


@pytest.mark.parametrize(
    "content", ["#id,age\nA,71\nB,58\n", "#exported,today\n#id,age\nA,71\nB,58\n", "#id,age\n#1,71\nB,58\n"]
)
def test_header_may_begin_with_a_hash(tmp_path, content):
    (tmp_path / "t.csv").write_text(content)
    assert ol.read_table(tmp_path / "t.csv")["age"].tolist() == [71, 58]


@pytest.mark.parametrize(
    ("suffix", "display_format", "number", "expected"),
    [
        ("dta", "%tdDD/NN/CCYY", 21975, datetime.date(2020, 3, 1)),
        ("dta", "%tm", 722, datetime.date(2020, 3, 1)),
        ("dta", "%tq", 241, datetime.date(2020, 4, 1)),
        ("dta", "%tw", 3121, datetime.date(2020, 1, 8)),
        ("dta", "%tcDDmonCCYY_HH:MM", 21975.5 * 86_400_000, pd.Timestamp("2020-03-01 12:00")),
        ("sav", "MOYR8", (21975 + 137_775) * 86_400, datetime.date(2020, 3, 1)),
        ("sav", "TIME8", 30 * 3600, pd.Timedelta(hours=30)),
        ("sav", "DTIME11", 30 * 3600, pd.Timedelta(hours=30)),
        ("xpt", "MONYY7", 21975, datetime.date(2020, 3, 1)),
        ("xpt", "TIME8", 30 * 3600, pd.Timedelta(hours=30)),
        ("xpt", "BEST12", 21975, 21975),
    ],
)
def test_display_formats_give_dates_and_durations(tmp_path, suffix, display_format, number, expected):
    write = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}[suffix]
    table = pd.DataFrame({"id": [1.0, 2.0], "exit": [number, np.nan]})
    write(table, tmp_path / f"t.{suffix}", variable_format={"exit": display_format})
    column = ol.read_table(tmp_path / f"t.{suffix}")["exit"]
    assert column[0] == expected
    assert pd.isna(column[1])


def test_command_counts_a_duration_in_days(run_cli):
    table = build_table_b()
    pyreadstat.write_sav(table.assign(time=table["time"] * 3600), "b.sav", variable_format={"time": "TIME8"})
    result = run_cli("fit", "b.sav", *OUTCOME_OPTIONS, "--correction", "none", "--out", "m.outlast")
    assert "counted in days" in result.out
    assert_close(ol.load("m.outlast").coef_, [AGE_COEF])
    assert_close(ol.load("m.outlast").last_time_, 66.5 / 24)


@pytest.mark.parametrize("estimator", [ol.Logistic, ol.Ordinal])
def test_declared_order_of_an_outcome_is_kept(estimator):
    table = build_table_b()
    y = pd.Series(pd.Categorical(GRADE, ["Low", "High"], ordered=True), name="grade")
    expected = estimator(correction=None).fit(table[["age"]], y).coef_
    assert expected[0] > 0
    enum = pl.Series("grade", GRADE, pl.Enum(["Low", "High"]))
    for column in (enum, enum.to_frame(), pa.array(y), y.to_frame(), y.astype(pd.ArrowDtype(pa.array(y).type))):
        assert_close(estimator(correction=None).fit(table[["age"]], column).coef_, expected)


def test_categorical_covariates_are_as_in_pandas(tmp_path):
    table = build_table_b()
    y = ol.Outcome(table["time"], table["event"])
    grade = pd.Categorical(GRADE, ["Low", "High"], ordered=True)
    X = pd.DataFrame({"grade": grade, "site": pd.Categorical(np.resize([1, 2, 3], 14))})
    expected = ol.Cox(correction=None).fit(X, y).summary()["coef"]
    assert list(expected.index) == ["grade=High", "site=2", "site=3"]
    file = tmp_path / "x.parquet"
    X.to_parquet(file)
    arrow = pa.table({name: pa.array(column) for name, column in X.items()})
    readers = (ol.read_table, pq.read_table, ol.scan_parquet, lambda path: ol.scan_parquet(path, chunk_rows=5))
    for source in (arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype), *(read(file) for read in readers)):
        pd.testing.assert_series_equal(ol.Cox(correction=None).fit(source, y).summary()["coef"], expected, rtol=1e-5)


@pytest.mark.parametrize("read", [ol.read_table, ol.scan_parquet])
def test_reference_level_does_not_depend_on_the_first_row(tmp_path, read):
    pl.DataFrame({"grade": pl.Series(GRADE[::-1], dtype=pl.Categorical)}).write_parquet(tmp_path / "x.parquet")
    assert list(read(tmp_path / "x.parquet")["grade"].cat.categories) == ["High", "Low"]


def write_workbook(file, edit):
    """Write table B in B3:D17, below a title that is merged across its columns."""
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        table = build_table_b()
        sheet.merge_range("B2:D2", "Table B")
        sheet.write_row("B3", table.columns)
        for index, row in enumerate(table.to_numpy()):
            sheet.write_row(3 + index, 1, row)
        edit(sheet, book.add_format())
    return file


def test_merged_cells_are_named(tmp_path):
    file = write_workbook(tmp_path / "b.xlsx", lambda sheet, style: sheet.merge_range("D5:D7", 58, style))
    with pytest.raises(ol.InputError, match="merged cells.*'D5:D7'"):
        ol.read_table(file)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("<table:table-cell {} table:number-rows-spanned='2'/>", "<table:covered-table-cell/>"), "merged.*'B3:B4'"),
        (("<table:table-cell {}/>", ODS_ERROR_CELL), "#DIV/0!"),
    ],
)
def test_opendocument_cells_are_named(tmp_path, cells, message):
    number = "office:value-type='float' office:value='7'"
    header = [
        f"<table:table-cell office:value-type='string'><text:p>{name}</text:p></table:table-cell>" for name in "ab"
    ]
    rows = [
        "<table:table-cell/>",
        "".join(header),
        *(f"<table:table-cell {number}/>{cell.format(number)}" for cell in cells),
    ]
    prefixes = " ".join(
        f"xmlns:{name}='urn:oasis:names:tc:opendocument:xmlns:{name}:1.0'" for name in ("office", "table", "text")
    )
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {prefixes} xmlns:calcext='urn:calcext'><office:body><office:spreadsheet>"
            f"<table:table table:name='S'>{body}</table:table></office:spreadsheet></office:body>"
            "</office:document-content>",
        )
    with pytest.raises(ol.InputError, match=message):
        ol.read_table(tmp_path / "t.ods")


def test_formula_errors_are_named(tmp_path):
    def add_errors(sheet, style):
        sheet.write_formula("D6", "=1/0", style, "#DIV/0!")
        sheet.write_formula("D8", "=NA()", style, "#N/A")

    file = write_workbook(tmp_path / "b.xlsx", add_errors)
    with pytest.raises(ol.InputError, match="'#DIV/0!' at 'D6'\\..*missing_values"):
        ol.read_table(file)
    ages = ol.read_table(file, missing_values=["#DIV/0!"])["age"]
    assert_close(ages[:6], [71, 58, np.nan, 80, np.nan, 74])


def test_formula_error_in_a_text_file_is_no_level():
    table = pd.read_csv(io.StringIO(build_table_b().assign(grade=["#REF!", *GRADE[1:]]).to_csv()))
    with pytest.raises(ol.InputError, match="'grade' has the formula error '#REF!' in row 1"):
        fit_cox(table, ["grade"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (">ss_dssp\nCHHE\n>ss_pred x\nCHHC\n>ss_conf\n9876\n>a\nACDE\n>b\nAkC-E\n", ["ACDE", "AC-E"]),
        (">a\nA.DE\n>b\nAC.E\n>c\n.CDE\n", ["A.DE", "AC.E", ".CDE"]),
        (">a\nAk.CD\n>b\nA.mC-\n", ["ACD", "AC-"]),
        (">a\nAkCD\n>b\nACmD\n", ["ACD", "ACD"]),
    ],
)
def test_alignment_annotations_and_dots(tmp_path, content, expected):
    (tmp_path / "family.a3m").write_text(content)
    assert ol.graphical.read_alignment(tmp_path / "family.a3m") == expected


@pytest.mark.parametrize("missing_bound", [np.nan, -np.inf])
def test_missing_lower_end_is_left_censoring(missing_bound):
    y = ol.Outcome.interval([missing_bound, 2, 4, missing_bound, 6, 3, 8, 5], [3, 5, np.nan, 6, 9, 3, np.nan, 7])
    model = ol.Parametric(correction=None).fit(pd.DataFrame({"x": [1, 1, 0, 1, 0, 1, 0, 0]}), y)
    assert_close(model.summary()["coef"], [2.083182, -1.015700])


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
@pytest.mark.parametrize("first_times", [(0, 3e-17), (3e-17, 6e-17), (-3e-17, 0)])
def test_times_that_are_zero_up_to_rounding_are_tied(first_times, unit):
    table = build_table_b()
    expected = fit_cox(table.assign(time=[0, 0, *table["time"][2:]])).coef_
    assert_close(fit_cox(table.assign(time=np.r_[first_times, table["time"][2:]] * unit)).coef_, expected, 1e-10)


def test_small_times_that_are_real_stay_distinct():
    times = [0, *np.logspace(-20, 20, 41)]
    assert ol.Outcome(times, np.ones(42)).time.tolist() == times
    assert ol.Outcome([0, 3e-17, 5], [1, 1, 1], exact_times=True).time[1] == 3e-17
