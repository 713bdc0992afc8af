"""PLINK filesets: their values, names and lazy selection, and the estimators that take them."""

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from sklearn.model_selection import cross_val_score

import outlast as ol
from outlast.io.tables.genotypes import BedFile

SAMPLE_IDS = [f"{index:03d}" for index in range(60)]
VARIANT_IDS = [f"rs{index}" for index in range(90)]
_RNG = np.random.default_rng(0)
COUNTS = _RNG.binomial(2, 0.3, (60, 90)).astype(float)
OUTCOME = ol.Outcome(_RNG.exponential(np.exp(-COUNTS[:, 0])), _RNG.random(60) < 0.8)
COUNTS[_RNG.random(COUNTS.shape) < 0.03] = np.nan


def write_fileset(directory, counts=COUNTS, name="study.qc", **properties):
    row_count, width = counts.shape
    defaults = {
        "iid": SAMPLE_IDS[:row_count],
        "sid": VARIANT_IDS[:width],
        "chromosome": ["1"] * (width - 1) + ["X"],
        "bp_position": 100 * np.arange(1, width + 1),
        "allele_1": ["A"] * width,
        "allele_2": ["G"] * width,
    }
    to_bed(directory / f"{name}.bed", counts.copy(), defaults | properties)
    return ol.read_plink(directory / name)


def test_counts_follow_the_bed_specification(tmp_path):
    # From the low bits: 00 is two copies of A1, 01 is missing, 10 is one copy and 11 is none.
    (tmp_path / "a.bed").write_bytes(bytes([0x6C, 0x1B, 0x01, 0b11_10_01_00]))
    (tmp_path / "a.bim").write_text("2 rs7 0 1e+05 T C\n")
    (tmp_path / "a.fam").write_text("".join(f"f {name} 0 0 1 -9\n" for name in ("007", "NA", "c", "d")))
    table = ol.read_plink(tmp_path / "a.bed")
    np.testing.assert_array_equal(table["rs7_T"], [2, np.nan, 1, 0])
    assert table.index.tolist() == ["007", "NA", "c", "d"]
    assert table.variants.loc["rs7_T"].tolist() == ["rs7", "2", 100_000, "T", "C"]


def test_selection_reads_no_genotypes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(BedFile, "read_counts")
        table = write_fileset(tmp_path)
        subset = table[np.arange(60) % 2 == 1][["rs5_A", "rs2", "rs9"]].drop("rs9").select_rows(["005", "001"])
        on_x = table[:10, table.variants["chromosome"] == "X"]
    np.testing.assert_array_equal(subset, COUNTS[[5, 1]][:, [5, 2]])
    np.testing.assert_array_equal(on_x.to_pandas(), COUNTS[:10, -1:])
    np.testing.assert_array_equal(table.read_block(slice(3, 8)), COUNTS[:, 3:8])
    assert subset.variants["position"].tolist() == [600, 300]


def test_repeated_and_missing_ids_get_unique_names(tmp_path):
    table = write_fileset(
        tmp_path, COUNTS[:2, :5], sid=[".", "rs1", "rs1", "rs1", "rs2"], bp_position=[1, 2, 2, 2, 3],
        allele_1=list("GAAAA"), allele_2=list("AGTTG"), fid=["f", "g"], iid=["1", "1"],
    )  # fmt: skip
    assert table.columns.tolist() == ["1:1:A:G_G", "1:2:A:G_A", "1:2:A:T_A", "1:2:A:T.2_A", "rs2_A"]
    assert table.index.tolist() == ["f_1", "g_1"]
    assert "4 variants" in table.attrs["notes"][0]


def test_fit_and_screen_equal_those_of_the_data_frame(tmp_path):
    table = write_fileset(tmp_path)
    frame = pd.DataFrame(COUNTS, columns=table.columns)
    actual, expected = (ol.Cox(penalty="ridge", correction=None).fit(X, OUTCOME) for X in (table, frame))
    np.testing.assert_allclose(actual.predict(table), expected.predict(frame), atol=1e-9)
    np.testing.assert_allclose(*(ol.screen(X, OUTCOME)["rows"] for X in (table, frame)))


def test_joined_table_is_cross_validated_like_its_data_frame(tmp_path):
    clinical = pd.DataFrame({"time": OUTCOME.time, "event": OUTCOME.event, "sex": ["F", "M"] * 30}, SAMPLE_IDS)
    table = ol.join_samples(clinical.iloc[::-1], write_fileset(tmp_path))
    X, y = table.drop(columns=["time", "event"]), ol.Outcome(table["time"], table["event"])
    np.testing.assert_array_equal(X.drop("sex"), COUNTS[::-1])
    estimator = ol.Cox(penalty="ridge", alpha=1.0, correction=None)
    np.testing.assert_allclose(*(cross_val_score(estimator, data, y, cv=2) for data in (X, X.to_pandas())))


def test_start_stop_rows_repeat_their_genotypes(tmp_path):
    clinical = pd.DataFrame({"id": ["002", "000", "002"], "stop": [1, 2, 3]})
    genotypes = write_fileset(tmp_path)[:3:2]
    for data in (genotypes, genotypes.to_pandas()):
        table = ol.join_samples(clinical, data, id_column="id", allow_repeats=True)
        np.testing.assert_array_equal(table, np.c_[[1, 2, 3], COUNTS[[2, 0, 2]]])


def test_prediction_counts_the_alleles_of_the_fit(tmp_path):
    counts = COUNTS.copy()
    counts[:5, 1] = 0
    table = write_fileset(tmp_path, counts)
    model = ol.Cox(penalty="ridge", alpha=1.0, correction=None).fit(table, OUTCOME)
    is_swapped = np.arange(90) % 3 == 0
    first_alleles = np.where(is_swapped, "G", "A")
    first_alleles[1] = "0"  # monomorphic in the new samples
    new_counts = np.where(is_swapped, 2 - counts, counts)[:5]
    swapped = write_fileset(tmp_path, new_counts, "b", allele_1=first_alleles, allele_2=np.where(is_swapped, "A", "G"))
    np.testing.assert_allclose(model.predict(swapped), model.predict(table)[:5], atol=1e-12)
    other_strand = write_fileset(tmp_path, counts, "c", allele_1=["T"] * 90, allele_2=["C"] * 90)
    with pytest.raises(ol.InputError, match="no column 'rs0_A'"):
        model.predict(other_strand)


def test_missing_genotypes_of_a_monomorphic_variant_are_not_a_covariate(tmp_path):
    counts = np.nan_to_num(COUNTS[:, :3])
    counts[:, 2] = np.where(np.arange(60) < 8, np.nan, 2)
    assert np.isnan(ol.screen(write_fileset(tmp_path, counts), OUTCOME)["p"].iloc[2])


@pytest.mark.parametrize(
    ("suffix", "transform", "message"),
    [
        ("bed", lambda content: content[:-1], "truncated"),
        ("bed", lambda content: b"chr1\t" + content, "not a variant-major"),
        ("bim", lambda content: content.partition(b"\n")[2], "89 variants"),
        ("bim", lambda content: content.replace(b"\t300\t", b"\t"), "fewer than 6 fields in row 3"),
        ("fam", lambda content: b"", "cannot be read"),
    ],
)
def test_damaged_fileset_is_rejected(tmp_path, suffix, transform, message):
    write_fileset(tmp_path)
    file = tmp_path / f"study.qc.{suffix}"
    file.write_bytes(transform(file.read_bytes()))
    with pytest.raises(ol.InputError, match=message):
        ol.read_plink(file)
