import math
import re

import docx
import markdown
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TABLE_A, fit_table_a

import outlast as ol
from outlast.io.journal_numbers import format_estimate, format_journal_p
from outlast.io.tables.journal import format_journal_table

MARKUP = [r"50% a_b & \emph{c} #1 $x$", "[18, 65) <b>|</b> *y*", "two\nlines\x01"]


def read_word_table(path, index=0):
    return [[cell.text for cell in row.cells] for row in docx.Document(path).tables[index].rows]


@pytest.mark.parametrize(
    ("values", "is_ratio", "expected"),
    [
        ((0.7071, 0.5678, 0.8805), True, "0.71 (0.57 to 0.88)"),
        ((1.0031, 1.0012, 1.005), True, "1.003 (1.001 to 1.005)"),
        ((0.04, 0.00123, math.inf), True, "0.04 (0.0012 to \N{INFINITY})"),
        ((45.26, -0.001, 90.52), False, "45.3 (0.0 to 90.5)"),
        ((3e-9, 1e-9, 5e-9), False, "3e-09 (1e-09 to 5e-09)"),
        ((0.0, math.nan, math.nan), True, "not estimable"),
        ((1.0, math.nan, math.nan), True, "1.00"),
    ],
)
def test_estimates_are_rounded(values, is_ratio, expected):
    assert format_estimate(*values, is_ratio=is_ratio) == expected


@given(st.floats(-1e4, 1e4), st.floats(1e-5, 1e4))
def test_rounded_limits_stay_distinct(value, margin):
    _, lower, upper = map(float, re.findall(r"-?\d[\d.e+-]*", format_estimate(value, value - margin, value + margin)))
    assert upper - lower == pytest.approx(2 * margin, rel=0.4)


def test_p_values_are_rounded():
    values = [0.0004, 0.0042, 0.0496, 0.03, 0.234, 0.999, math.nan]
    assert list(map(format_journal_p, values)) == ["<0.001", "0.004", "0.050", "0.03", "0.23", ">0.99", ""]


def test_word_has_a_summary_as_a_journal_prints_it(table_a, tmp_path):
    """In R, x has the hazard ratio 2.44, with limits exp(0.8920 -+ 1.6449 * 0.4521) at 90%."""
    model = fit_table_a(table_a)
    ol.write_table(model.summary(level=0.9), tmp_path / "t.docx", caption="Table 2")
    header, first, *_ = read_word_table(tmp_path / "t.docx")
    assert header == ["Term", "Hazard ratio (90% CI)", "P", "Adjusted P"]
    assert first[:3] == ["x", "2.44 (1.16 to 5.13)", "0.048"]
    assert [paragraph.text for paragraph in docx.Document(tmp_path / "t.docx").paragraphs][:2] == [
        "Table 2",
        model.notes_[0],
    ]


def test_users_text_stays_text(tmp_path):
    table = pd.DataFrame({MARKUP[0]: MARKUP})
    table.attrs["notes"] = ["# not a heading"]
    for suffix in ("docx", "tex", "md"):
        ol.write_table(table, tmp_path / f"t.{suffix}", caption=MARKUP[1])
    plain = [MARKUP[0], *MARKUP[:2], "two lines "]
    assert [cell for (cell,) in read_word_table(tmp_path / "t.docx")] == plain
    latex = (tmp_path / "t.tex").read_text()
    assert r"50\% a\_b \& \textbackslash{}emph\{c\} \#1 \$x\$" in latex
    assert r"\caption{{[}18, 65) \ensuremath{<}b\ensuremath{>}\textbar{}" in latex
    page = markdown.markdown((tmp_path / "t.md").read_text(), extensions=["tables"])
    assert set(re.findall(r"<(\w+)", page)) == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert ">[18, 65) &lt;b&gt;|&lt;/b&gt; *y*</td>" in page


def test_each_estimate_gets_the_interval_of_its_row():
    table = pd.DataFrame(
        {
            "coef": [0.0, 0.7, 2.0, np.nan],
            "odds_ratio": [1.0, None, None, None],
            "hazard_ratio": [None, 2.0, None, None],
        }
    ).assign(ci_lower=[0.5, 1.0, 1.0, None], ci_upper=[2.0, 4.0, 3.0, None])
    formatted = format_journal_table(table)
    assert formatted.header == ["Coefficient (CI)", "Odds ratio (CI)", "Hazard ratio (CI)"]
    assert formatted.rows == [
        ["", "1.00 (0.50 to 2.00)", ""],
        ["", "", "2.00 (1.00 to 4.00)"],
        ["2.00 (1.00 to 3.00)", "", ""],
        ["", "not estimable", ""],
    ]


def test_scores_have_their_names_and_standard_errors():
    scores = pd.DataFrame(
        [[0.7, 0.02, 0.0, 0.0, 0.0], [0.65, 0.03, -0.05, -0.09, -0.01]],
        pd.Index(["my_cox", "other"], name="model"),
        ["auc", "auc_se", "auc_difference", "auc_difference_lower", "auc_difference_upper"],
    )
    formatted = format_journal_table(scores)
    assert formatted.header[:2] == ["Model", "AUC (SE)"]
    assert formatted.rows == [["my_cox", "0.700 (0.020)", ""], ["other", "0.650 (0.030)", "-0.050 (-0.090 to -0.010)"]]
    metrics = pd.DataFrame({"value": [0.2]}, pd.Index(["brier_0.5"], name="metric"))
    assert format_journal_table(metrics).rows == [["Brier score at 0.5", "0.200"]]


def test_comparisons_series_and_empty_tables_share_one_document(table_a, tmp_path):
    y, model = ol.Outcome(table_a.time, table_a.event), fit_table_a(table_a)
    tables = {
        "Groups": ol.compare_groups(y, table_a.group, [5], 6),
        "Test": model.test("group"),
        "Empty": model.summary().iloc[:0],
        "Long": pd.DataFrame({"p": np.geomspace(1e-9, 1, 60)}),
    }
    for suffix in ("docx", "tex", "md"):
        ol.write_table(tables, tmp_path / f"t.{suffix}")
    assert read_word_table(tmp_path / "t.docx")[0] == ["Estimand", "Level", "Time", "Estimate (95% CI)", "P"]
    assert read_word_table(tmp_path / "t.docx", 3)[1] == ["1.0e-09"]
    assert (tmp_path / "t.tex").read_text().count(r"\begin{longtable}") == 1
    with pytest.raises(ol.InputError, match="holds one table"):
        ol.write_table(tables, tmp_path / "t.csv")


def test_data_files_keep_the_index_and_every_digit(table_a, tmp_path):
    summary = fit_table_a(table_a).summary()
    ol.write_table(summary, tmp_path / "t.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "t.csv", index_col="term"), pd.DataFrame(summary))


def test_command_writes_a_spline_as_contrasts(run_cli, tmp_path):
    assert (
        run_cli(
            "fit", TABLE_A, "--time", "time", "--event", "event", "--formula", "ns(x, 2)", "--summary", "t.docx"
        ).status
        == 0
    )
    assert all(" vs " in row[0] for row in read_word_table(tmp_path / "t.docx")[1:])


def test_command_writes_the_summary_as_markdown(run_cli, tmp_path):
    arguments = ["--time", "time", "--event", "event", "--formula", "x + group", "--correction", "none"]
    assert run_cli("fit", TABLE_A, *arguments, "--summary", "t.md").status == 0
    assert re.search(
        r"Hazard ratio \(95% CI\).*\| x +\| +2.44 \(1.01 to 5.92\)", (tmp_path / "t.md").read_text(), re.DOTALL
    )
