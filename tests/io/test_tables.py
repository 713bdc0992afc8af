"""Reading and writing tables: delimiters, number formats, workbooks, and unreadable files."""

import gzip

import pandas as pd
import pytest
from support import TABLE_A

import outlast as ol
from outlast.io.tables import write_table

CSV_TEXT = TABLE_A.read_text()
LINES = CSV_TEXT.splitlines()
DECIMAL_COMMA_TEXT = CSV_TEXT.replace(",", ";").replace(".", ",")


def write_and_read(tmp_path, content, name="t.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ol.read_table(tmp_path / name, **options)


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT.replace(",", "\t"),
        CSV_TEXT.replace(",", "|"),
        CSV_TEXT.replace(",", ", "),
        DECIMAL_COMMA_TEXT,
        "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", ",\n"),
        "Trial 7, final export\n\n" + CSV_TEXT,
        "Trial 7;;;;;;;\n" + DECIMAL_COMMA_TEXT + ";;;;;;;\n",
        "\n".join([*LINES[:4], "", "  ", ",,,,,,,", *LINES[4:]]),
        CSV_TEXT.replace("-", "\N{MINUS SIGN}"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in LINES),
    ],
)
@pytest.mark.parametrize("expect", [(), ("Time", "event")])
def test_text_variants_give_the_same_table(table_a, tmp_path, content, expect):
    pd.testing.assert_frame_equal(write_and_read(tmp_path, content, expect=expect), table_a, check_dtype=False)


@pytest.mark.parametrize("name", ["t.csv", "t.TSV", "t.csv.gz", "t.xlsx", "t.parquet"])
def test_written_table_round_trips(table_a, tmp_path, name):
    table_a.loc[2, ["x", "group"]] = None
    write_table(table_a, tmp_path / name)
    restored = ol.read_table(tmp_path / name)
    assert restored.isna().equals(table_a.isna())
    pd.testing.assert_frame_equal(restored.dropna(), table_a.dropna(), check_dtype=False)


def test_missing_values_booleans_and_identifiers(tmp_path):
    table = write_and_read(
        tmp_path, "id,x,flag,word\n007,NA,TRUE,None\n008,.,false,Null \n009,2, True,b\n", text=["ID"]
    )
    assert table.fillna(-1).to_dict("list") == {
        "id": ["007", "008", "009"],
        "x": [-1, -1, 2],
        "flag": [True, False, True],
        "word": ["None", -1, "b"],
    }


def test_unnamed_columns_are_numbered_or_dropped_if_empty(tmp_path):
    table = write_and_read(tmp_path, ",column 3,,x\n1,2,,3\n")
    assert table.to_dict("list") == {"column 1": [1], "column 3": [2], "x": [3]}
    assert table.attrs["unnamed"] == ["column 1"]


def test_signs_and_codes_are_not_parsed_as_numbers(tmp_path):
    table = write_and_read(tmp_path, "receptor,allele\n+,E2\n-,e4\n")
    assert table.to_dict("list") == {"receptor": ["+", "-"], "allele": ["E2", "e4"]}
    assert write_and_read(tmp_path, "surgery,x\nTotal,1\nPartial,2\nTotal,3\n")["x"].tolist() == [1, 2, 3]


def test_ambiguous_comma_needs_the_decimal_option(tmp_path):
    content = "a;b\n1,500;1\n2,250;2\n"
    assert write_and_read(tmp_path, content)["a"].tolist() == ["1,500", "2,250"]
    assert write_and_read(tmp_path, content, decimal=",")["a"].tolist() == [1.5, 2.25]
    assert write_and_read(tmp_path, content, decimal=".")["a"].tolist() == [1500, 2250]
    assert write_and_read(tmp_path, "a\n1,5\n2,25\n", expect=["a"])["a"].tolist() == [1.5, 2.25]
    mixed = "a;b;c\n1,5;1.200;2\N{NO-BREAK SPACE}500\n"
    assert write_and_read(tmp_path, mixed).iloc[0].tolist() == ["1,5", 1.2, 2500]
    assert write_and_read(tmp_path, mixed, decimal=",").iloc[0].tolist() == [1.5, 1200, 2500]


def test_workbook_with_a_title_and_several_sheets(table_a, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as book:
        pd.DataFrame({"Read me": ["first"]}).to_excel(book, sheet_name="about", index=False)
        table_a.to_excel(book, sheet_name="data", index=False, startrow=2)
        book.sheets["data"].write(0, 0, "Trial 7")
    for options in ({"expect": ["time"]}, {"sheet": "data"}):
        pd.testing.assert_frame_equal(ol.read_table(tmp_path / "t.xlsx", **options), table_a, check_dtype=False)
    with pytest.raises(ol.InputError, match="'about', 'data'.*--sheet"):
        ol.read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        (LINES[0], "t.csv", "no rows"),
        ("\n".join([*LINES[:3], "1,2,3", *LINES[3:]]), "t.csv", "Row 3 .* has 3 cells, but the header has 8"),
        ("\n".join([*LINES[:3], LINES[3] + ",9"]), "t.csv", "Row 3 .* has 9 cells"),
        (CSV_TEXT.replace("1.5,s2", '1.5,"s2'), "t.csv", "quote"),
        ("x,x\n1,2\n", "t.csv", "more than one column called 'x'"),
        ("x,y\n\xe9,2\n".encode("cp1252"), "t.csv", "--encoding"),
        (gzip.compress(CSV_TEXT.encode())[:50], "t.csv.gz", "gzip"),
        (CSV_TEXT.replace("s2", "\0"), "t.csv", "zero byte in line 3"),
        (CSV_TEXT, "t.xlsx", "workbook"),
        (CSV_TEXT, "t.parquet", "Parquet"),
    ],
)
def test_unreadable_file_error_names_the_cause(tmp_path, content, name, message):
    with pytest.raises(ol.InputError, match=message):
        write_and_read(tmp_path, content, name)


def test_text_never_becomes_a_formula(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "@cell", "-3", "-a"], "number": [-1.0, 2, 3, 4]})
    write_table(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == [
        "'=name,number",
        "'=1+1,-1.0",
        "'@cell,2.0",
        "-3,3.0",
        "'-a,4.0",
    ]
    write_table(table, tmp_path / "t.xlsx")
    assert ol.read_table(tmp_path / "t.xlsx")["=name"].tolist() == table["=name"].tolist()
