"""Matrices with genes as rows, as they are distributed, and their join to a clinical table."""

import gzip

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import outlast as ol

SAMPLES = ["001", "002", "010", "1.10"]
GENES = ["TP53", "BRCA1", "NKX2-1"]
VALUES = np.arange(12).reshape(3, 4) + 0.5
EXPECTED = pd.DataFrame(VALUES.T, pd.Index(SAMPLES, name="sample"), GENES)


def format_matrix(header, prefixes=GENES, separator="\t", suffix=""):
    rows = [separator.join([prefix, *map(str, row)]) + suffix for prefix, row in zip(prefixes, VALUES, strict=True)]
    return "\n".join([header + separator.join(SAMPLES), *rows]) + "\n"


def read_text(directory, content, **options):
    (directory / "m.txt").write_text(content)
    return ol.read_table(directory / "m.txt", transpose=True, **options)


TEXT_FORMS = {
    "named": format_matrix("gene\t"),
    "empty first cell": format_matrix(",", separator=","),
    "absent first cell": format_matrix(""),
    "write.table": format_matrix("", [f'"{gene}"' for gene in GENES], " ").replace(
        " ".join(SAMPLES), " ".join(f'"{sample}"' for sample in SAMPLES)
    ),
    "row numbers": format_matrix('"",gene,', [f"{index},{gene}" for index, gene in enumerate(GENES, 1)], ","),
    "cBioPortal": format_matrix("Hugo_Symbol\tEntrez_Gene_Id\t", [f"{gene}\t{len(gene)}" for gene in GENES]),
    "GCT": format_matrix("#1.2\n3\t4\nName\tDescription\t", [f"{gene}\tna" for gene in GENES]),
    "GCT 1.3": format_matrix("#1.3\n3\t4\t1\t1\nid\tscore\t", [f"{gene}\t1" for gene in GENES]).replace(
        "\nTP53", "\ndose\tna\t1\t2\t3\t4\nTP53"
    ),
    "featureCounts": format_matrix(
        "# Program:featureCounts v2.0; Command:x\nGeneid\tChr\tStart\tEnd\tStrand\tLength\t",
        [f"{gene}\t1\t5\t90\t+\t86" for gene in GENES],
    ),
    "trailing text": format_matrix("id\t", suffix="\tkinase, putative").replace("1.10\n", "1.10\tremark\n"),
    "decimal commas": format_matrix("gene;", separator=";").replace(".5", ",5"),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_forms_give_the_clean_matrix(tmp_path, form):
    pd.testing.assert_frame_equal(read_text(tmp_path, TEXT_FORMS[form]), EXPECTED)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("m.tsv.gz", lambda table, file: file.write_bytes(gzip.compress(table.to_csv(sep="\t").encode()))),
        ("m.parquet", lambda table, file: table.to_parquet(file)),
        ("m.xlsx", lambda table, file: table.to_excel(file, engine="xlsxwriter")),
        ("m.dta", lambda table, file: table.to_stata(file)),
        ("m.sav", lambda table, file: pyreadstat.write_sav(table.reset_index(), file)),
        ("m.xpt", lambda table, file: pyreadstat.write_xport(table.reset_index(), file)),
    ],
)
def test_every_format_and_a_data_frame_give_the_clean_matrix(tmp_path, name, write):
    expected = EXPECTED.set_axis(pd.Index(list("abcd"), name="sample"))
    matrix = expected.T.rename_axis(columns=None)
    write(matrix, tmp_path / name)
    for source in (tmp_path / name, matrix):
        pd.testing.assert_frame_equal(ol.read_table(source, transpose=True), expected)


def test_repeated_and_empty_symbols_keep_their_rows(tmp_path):
    rows = ["A\t1", "A\t2", "\t3", "B\t4", "B\t4", "\t", "1-Mar\t6"]
    lines = [f"{row}\t{index}\t[Not Available]" for index, row in enumerate(rows)]
    table = read_text(tmp_path, "\n".join(["Hugo_Symbol\tEntrez_Gene_Id\ts1\ts2", *lines]))
    assert table.columns.tolist() == ["A|1", "A|2", "3", "B|4|1", "B|4|2", "row 6", "1-Mar"]
    np.testing.assert_array_equal(table, [np.arange(7), np.full(7, np.nan)])
    assert table.attrs["unnamed"] == ["row 6"]
    assert any("dates: '1-Mar'" in note for note in table.attrs["notes"])


def test_text_row_becomes_a_text_column(tmp_path):
    table = read_text(tmp_path, "id,a,b\nsex,F,M\nTP53,1.5,2\nKRAS,3,NA\n")
    assert table["sex"].tolist() == ["F", "M"]
    np.testing.assert_array_equal(table[["TP53", "KRAS"]], [[1.5, 3], [2, np.nan]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gene,a,b,a\nTP53,1,2,3\n", "1 repeated sample id: 'a'"),
        ("gene,a,,c\nTP53,1,2,3\n", "Column 3 .* no sample id"),
        ("a,b\n1.5,2\n2.5,3\n", "not the names of the rows"),
        ("gene,score,kind,a\nTP53,1,kinase,3\nKRAS,2,other,4\n", "'kind' holds text .* follows 'score'"),
        ("gene,a,b\nTP53,1,2,\nKRAS,3,4,\n", "stray separator"),
        ("gene,description\nTP53,x\n", "no column of samples"),
    ],
)
def test_ambiguous_matrix_is_rejected(tmp_path, content, message):
    with pytest.raises(ol.InputError, match=message):
        read_text(tmp_path, content)


def test_codes_are_detected_in_the_whole_matrix_and_kept_by_the_model():
    rng = np.random.default_rng(0)
    counts = pd.DataFrame(rng.poisson(np.geomspace(0.3, 30, 40)[:, None], (40, 30))).add_prefix("g", axis=0)
    counts.iloc[0, :2] = 9  # a code if this gene were the only column
    y = ol.Outcome(rng.exponential(size=30), np.ones(30))
    estimator = ol.Cox(penalty="ridge", alpha=1.0, correction=None)
    assert estimator.fit(ol.read_table(counts, transpose=True), y).n_rows_ == 30
    counts.iloc[5, 3:5] = -999
    with pytest.raises(ol.InputError, match="-999 for 'g5' in sample '3'"):
        ol.read_table(counts, transpose=True)
    X = ol.read_table(counts, transpose=True, missing_values=[-999])
    assert X["g5"].isna().sum() == 2
    estimator.fit(X, y)
    assert estimator.predict(ol.read_table(counts[[3]], transpose=True)) == pytest.approx(estimator.predict(X)[3])


def test_join_matches_ids_and_names_the_others():
    clinical = pd.DataFrame({"patient": ["010", "999", "001"], "age": [50, 60, 70], "TP53": [0, 1, 0]})
    with pytest.warns(ol.OutlastWarning) as caught:
        table = ol.join_samples(clinical, {"rna": EXPECTED}, id_column="patient")
    assert table.index.tolist() == ["010", "001"]
    assert table.columns.tolist() == ["age", "TP53", "TP53_rna", "BRCA1", "NKX2-1"]
    np.testing.assert_array_equal(table[list(table.attrs["blocks"]["rna"])], VALUES.T[[2, 0]])
    assert [str(warning.message) for warning in caught] == [
        "Left out: 1 sample id in 'clinical' but not in 'rna' ('999').",
        "Left out: 2 sample ids in 'rna' but not in 'clinical' ('002', '1.10').",
    ]


def test_join_separates_shared_genes_and_missing_value_codes():
    clinical = ol.read_table({"id": SAMPLES, "age": [2.5, 50, 60, 70]}, missing_values=[2.5])
    table = ol.join_samples(clinical, {"rna": EXPECTED, "cna": -EXPECTED.iloc[::-1, :1]}, id_column="id")
    assert table.attrs["blocks"] == {"rna": ("TP53_rna", "BRCA1_rna", "NKX2-1_rna"), "cna": ("TP53_cna",)}
    assert table["TP53_cna"].equals(-table["TP53_rna"])
    assert table.attrs["missing_values"] == ("age=2.5",)


@pytest.mark.parametrize(
    ("clinical_ids", "matrix_ids", "message"),
    [
        (["TCGA-01", "b"], ["TCGA.01", "b"], "check.names = FALSE"),
        (["123", "b"], ["X123", "b"], "check.names = FALSE"),
        ([7, 100], ["007", "100"], "leading zeros"),
        (["s_1", "b"], ["S-1", "b"], "letter case or punctuation"),
        (["TCGA-AB-1", "TCGA-AB-2"], ["TCGA.AB.1.01", "TCGA.AB.2.01"], "barcode"),
        (["a", "b"], ["c", "d"], r"2 sample ids \('a', 'b'\).* 2 \('c', 'd'\)"),
        (["TP53", "b"], ["c", "d"], "transpose=True"),
        (["a", "a"], ["a", "b"], "'clinical' has 1 repeated sample id: 'a'"),
        (["a", "b"], ["b", "b"], "'matrix' has 1 repeated sample id: 'b'"),
        (["a", None], ["a", "b"], "no sample id in row 2"),
        ([0, 1], None, "no column 'id'"),
    ],
)
def test_join_names_the_cause_of_a_mismatch(clinical_ids, matrix_ids, message):
    with pytest.raises(ol.InputError, match=message):
        ol.join_samples(pd.DataFrame({"id": clinical_ids}), pd.DataFrame({"TP53": [1, 2]}, matrix_ids), id_column="id")


def test_join_never_uses_row_numbers():
    with pytest.raises(ol.InputError, match="never joined by position"):
        ol.join_samples(pd.DataFrame({"age": [1, 2]}), pd.DataFrame({"TP53": [1, 2]}, ["0", "1"]))


def test_fit_rejects_an_outcome_indexed_in_another_order():
    study = ol.simulate.cox_study(30, 2)
    ids = [f"s{index}" for index in range(30)]
    X = pd.DataFrame(np.asarray(study.X), ids)
    clinical = pd.DataFrame({"time": study.y.time, "event": study.y.event, "site": np.arange(30) % 2}, ids).iloc[::-1]
    y = ol.Outcome(clinical["time"], clinical["event"])
    estimator = ol.Cox(correction=None)
    with pytest.raises(ol.InputError, match="'s0' in X and 's29' in y. They have the same ids in another order"):
        estimator.fit(X, y)
    with pytest.raises(ol.InputError, match="in strata"):
        estimator.fit(X, y[::-1], strata=clinical["site"])
    np.testing.assert_allclose(estimator.fit(X, y[::-1]).coef_, ol.Cox(correction=None).fit(study.X, study.y).coef_)
