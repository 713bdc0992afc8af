"""Every command gives the same result for files joined by sample id as for one table."""

import json

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed

import outlast as ol

OUTCOME = ("--time", "OS_MONTHS", "--event", "OS_STATUS", "--event-value", "1:DECEASED")
JOINS = ("--id", "PATIENT_ID", "--matrix", "rna.tsv", "--join", "labs.txt", "--genotypes", "snps")
TEXTBOOK = ("--correction", "none")


@pytest.fixture(autouse=True)
def write_files(tmp_path):
    rng = np.random.default_rng(0)
    ids = pd.Index([f"{index:03d}" for index in range(60)], name="PATIENT_ID")
    status = rng.choice(["0:LIVING", "1:DECEASED"], 60, p=[0.2, 0.8])
    clinical = pd.DataFrame({"OS_MONTHS": rng.exponential(9, 60), "OS_STATUS": status}, ids)
    clinical["SEX"] = rng.choice(["F", "M"], 60)
    rna = pd.DataFrame(rng.normal(size=(60, 2)), ids, ["TP53", "KRAS"]).round(3)
    labs = pd.DataFrame({"albumin": rng.normal(40, 4, 60).round(1)}, ids)
    snps = pd.DataFrame(rng.binomial(2, 0.4, (60, 2)), ids, ["rs1_A", "rs2_A"], dtype=float)
    pd.concat([clinical, rna, labs, snps], axis=1).iloc[1:-1].to_csv(tmp_path / "whole.csv")
    comments = "#Patient Identifier\tSurvival, months\tStatus\tSex\n#STRING\tNUMBER\tSTRING\tSTRING\n#1\t1\t1\t1\n"
    (tmp_path / "clinical.txt").write_text(comments + clinical.iloc[1:].to_csv(sep="\t"))
    rna.iloc[-2::-1].T.to_csv(tmp_path / "rna.tsv", sep="\t")
    labs.sample(frac=1, random_state=0).to_csv(tmp_path / "labs.txt", sep="\t", index_label=False)
    properties = {"iid": ids[::-1].tolist(), "sid": ["rs1", "rs2"], "allele_1": ["A", "A"], "allele_2": ["G", "G"]}
    to_bed(tmp_path / "snps.bed", snps.to_numpy()[::-1].copy(), properties)


def read_numbers(result):
    assert result.status == 0, result.err
    content = json.loads(result.out)
    return pd.DataFrame(content["summary"] if isinstance(content, dict) else content)


@pytest.mark.parametrize(
    "command", [("fit", *TEXTBOOK), ("screen", "--adjust", "SEX"), ("compare", "--model", "textbook", "--folds", 2)]
)
def test_commands_match_one_table(run_cli, command):
    joined = run_cli(*command, "clinical.txt", *OUTCOME, *JOINS, "--json")
    expected = read_numbers(run_cli(*command, "whole.csv", *OUTCOME, "--id", "PATIENT_ID", "--json"))
    pd.testing.assert_frame_equal(read_numbers(joined)[expected.columns], expected)
    assert "1 sample id in 'clinical.txt' but not in 'rna' ('059')" in joined.err
    assert "Joined by id: 58 samples" in joined.out


def test_saved_model_predicts_and_is_scored_on_joined_files(run_cli, tmp_path):
    fitted = run_cli("fit", "clinical.txt", *OUTCOME, *JOINS, *TEXTBOOK, "--out", "m.outlast", "--report", "r.html")
    assert fitted.status == 0, fitted.err
    assert "&#39;059" not in (tmp_path / "r.html").read_text()
    for command in ("predict", "evaluate"):
        actual = read_numbers(run_cli(command, "m.outlast", "clinical.txt", *JOINS, "--json"))
        expected = read_numbers(run_cli(command, "m.outlast", "whole.csv", "--id", "PATIENT_ID", "--json"))
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--drop", "KRAS"), {"rna": ["TP53"], "labs": ["albumin"], "snps": ["rs1_A", "rs2_A"]}),
        (("--auxiliary", "albumin", "--formula", ". - rs1_A - KRAS"), {"rna": ["TP53"], "snps": ["rs2_A"]}),
        (("--block", "markers=rs*"), {"markers": ["rs*"]}),
        (("--penalty", "ridge"), None),
    ],
)
def test_each_joined_file_is_a_block(run_cli, arguments, expected):
    result = run_cli("fit", "clinical.txt", *OUTCOME, *JOINS, *TEXTBOOK, *arguments, "--out", "m.outlast")
    assert result.status == 0, result.err
    assert ol.load("m.outlast").blocks == expected


def test_prediction_needs_no_clinical_file(run_cli):
    run_cli("fit", "clinical.txt", *OUTCOME, *JOINS[:4], "--drop", "SEX", *TEXTBOOK, "--out", "m.outlast")
    actual = read_numbers(run_cli("predict", "m.outlast", *JOINS[2:4], "--json")).set_index("sample")
    expected = read_numbers(run_cli("predict", "m.outlast", "whole.csv", *JOINS[:2], "--json")).set_index("PATIENT_ID")
    np.testing.assert_allclose(actual.loc[expected.index, "risk"], expected["risk"])


def test_id_column_can_have_a_role(run_cli):
    table = read_numbers(
        run_cli("fit", "clinical.txt", *OUTCOME, *JOINS, *TEXTBOOK, "--subject", "patient_id", "--json")
    )
    assert table["term"].tolist() == ["SEX=M", "TP53", "KRAS", "albumin", "rs1_A", "rs2_A"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--matrix", "rna.tsv"), "never joined by position"),
        ((*JOINS, "--summary", "rna.tsv"), "would overwrite"),
        ((*JOINS, "--matrix", "rna.tsv"), "Two joined files are called 'rna'"),
        ((*JOINS, "--missing-value", "albumen=999"), "no column 'albumen'"),
        (("--id", "PATIENT_ID", "--join", "rna.tsv"), "--matrix"),
    ],
)
def test_bad_join_is_rejected(run_cli, arguments, message):
    result = run_cli("fit", "clinical.txt", *OUTCOME, *arguments)
    assert result.status == 2
    assert message in result.err
