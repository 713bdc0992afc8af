import gzip
import itertools
import json
from functools import cache

import numpy as np
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from support import get_data_file
from typer.testing import CliRunner

import outlast as ol
from outlast.cli.contacts import contacts
from outlast.graphical import read_alignment
from outlast.graphical.parameters import Parameters
from outlast.graphical.samples import merge_duplicates, reweight_by_identity
from outlast.plots.contacts import contact_map

PLANTED = {(1, 9), (2, 30), (5, 12), (20, 27)}


@cache
def simulate_family():
    """A family of 30 nucleotides, in which four pairs prefer to be complementary."""
    rng = np.random.default_rng(0)
    J = np.zeros((30, 30, 4, 4))
    for i, j in PLANTED:
        J[i - 1, j - 1] = J[j - 1, i - 1] = 1.5 * np.eye(4)[::-1]
    return ol.Potts.from_parameters(J, rng.normal(size=(30, 4)) / 2, "ACGU").sample(1000, 20)


def test_the_top_pairs_of_a_protein_family_are_in_contact():
    model = ol.Potts().fit(read_alignment(get_data_file("pfam/PF00014_mgap6.fasta.gz")))
    distance = {(i, j): d for i, j, _, d in np.loadtxt(get_data_file("pfam/PF00014_struct.dat"))}
    top = model.contacts().head(53)
    assert np.mean([distance[pair] < 8 for pair in zip(top["site"], top["other"], strict=True)]) >= 0.9
    assert model.couplings_.shape == (53, 53, 21, 21)


def test_planted_pairs_come_first_and_survive_saving(tmp_path):
    model = ol.Potts().fit(simulate_family())
    assert model.alphabet_ == "-ACGU"
    assert {(i, j) for i, j, _ in model.contacts().head(4).to_numpy()} == PLANTED
    model.save(tmp_path / "m.outlast")
    loaded = ol.load(tmp_path / "m.outlast")
    np.testing.assert_array_equal(loaded.contact_scores(), model.contact_scores())
    assert loaded.sample(3) == model.sample(3)


def test_the_fit_makes_the_pseudo_likelihoods_gradient_vanish():
    """Computed densely, from the public couplings and fields."""
    model = ol.Potts(prior_width=60, identity=None).fit(simulate_family())
    X = np.array([[[letter == a for a in model.alphabet_] for letter in row] for row in simulate_family()], dtype=float)
    odds = np.exp(model.fields_ + np.einsum("ijab,njb->nia", model.couplings_, X, optimize=True))

    def compute_gradient(mean):
        half = np.einsum("nia,njb->ijab", mean - X, X - X.mean(0), optimize=True) / 2
        return (half + half.transpose(1, 0, 3, 2))[np.triu_indices(30, 1)]

    residual = (
        compute_gradient(odds / odds.sum(2, keepdims=True))
        + 435 * 25 / 60**2 * model.couplings_[np.triu_indices(30, 1)]
    )
    assert np.linalg.norm(residual) < 0.02 * np.linalg.norm(compute_gradient(X.mean(0)))


def test_the_exact_fit_and_the_sampler_have_the_samples_pair_frequencies():
    rows = [row[0] + row[8] + row[3] for row in simulate_family()]
    model = ol.Potts(1e4, None, "ACGU").fit(rows)
    assert model.method_ == "exact"
    samples = model.sample(30_000, 10)
    for start in map("".join, itertools.product("ACGU", repeat=2)):
        expected, actual = (np.mean([row.startswith(start) for row in sequences]) for sequences in (rows, samples))
        assert actual == pytest.approx(expected, abs=0.008)


def test_overfitting_is_exact_on_a_small_system_and_estimated_on_a_large_one():
    small, large = (ol.Potts.from_parameters(np.zeros((n, n, 3, 3)), alphabet="ABC") for n in (4, 12))
    curve = small.overfitting_curve([0.04], [100], repeats=15)
    assert curve["E"][0] == pytest.approx(-0.02, abs=3 * curve["se"][0])
    measures = large.overfitting(large.sample(1440, 1), 100)  # 288 free parameters
    assert 0 < measures["se"] < 0.01
    assert measures["E"] == pytest.approx(-0.1, abs=0.03)


@given(st.integers(0, 10**6), st.integers(2, 4), st.integers(2, 4))
def test_fixing_the_gauge_changes_no_probability(seed, sites, letters):
    rng = np.random.default_rng(seed)
    parameters = Parameters(
        rng.normal(size=(sites, letters)), rng.normal(size=(sites * (sites - 1) // 2, letters, letters))
    )
    fixed = parameters.to_zero_sum_gauge()
    np.testing.assert_allclose(fixed.enumerate_distribution()[1], parameters.enumerate_distribution()[1], atol=1e-12)
    assert max(np.abs(total).max() for total in (fixed.pairs.sum(1), fixed.pairs.sum(2), fixed.fields.sum(1))) < 1e-12


def test_scores_are_norms_less_their_average_product():
    """The norms are 4, 2 and 0, so the sites' means are 3, 2 and 1, and the mean of all is 2."""
    J = np.array([[0, 2, 1], [2, 0, 0], [1, 0, 0]])[:, :, None, None] * np.array([[1, -1], [-1, 1]])
    scores = ol.Potts.from_parameters(J, alphabet="AB").contact_scores()
    np.testing.assert_allclose(scores, [[0, 4 - 3, 2 - 1.5], [1, 0, 0 - 1], [0.5, -1, 0]])


def test_weights_are_one_over_the_number_of_neighbours():
    codes = np.random.default_rng(0).integers(2, size=(2600, 15), dtype=np.uint8)  # more than one block
    samples = reweight_by_identity(merge_duplicates(codes, 2), 0.8)
    matches = 15 - (samples.codes @ (1.0 - codes.T) + (1.0 - samples.codes) @ codes.T)
    np.testing.assert_allclose(samples.weight, (matches == 15).sum(1) / (matches >= 12).sum(1))


def test_copies_of_a_sequence_change_nothing():
    original, duplicated = (
        ol.Potts().fit([*simulate_family(), *[simulate_family()[0]] * copies]) for copies in (0, 500)
    )
    np.testing.assert_allclose(duplicated.contact_scores(), original.contact_scores(), atol=1e-4)


def test_constant_sites_and_unknown_residues_are_named():
    rows = ["A" + row for row in simulate_family()]
    with pytest.warns(ol.OutlastWarning, match="constant, and get no couplings: 1\\."):
        model = ol.Potts().fit([*rows, rows[0][:-2] + "NN"])
    assert not model.contact_scores()[0].any()
    assert "Counted as gaps: 2 unknown residues ('N')." in model.notes_
    np.testing.assert_array_equal(model.couplings_[0], 0)


STOCKHOLM = "# STOCKHOLM 1.0\n#=GF ID demo\none ACd\ntwo A-.\nsix GC.\n{}\none .EF\ntwo kEY\nsix .-F\n{}//\n"


@pytest.mark.parametrize(
    "text",
    [
        ">one\nAC\nEF\n>two\nA-EY\n\n>six\nGC-F",
        "\ufeff>one first\r\nacef\r\n>two\r\na-ey\r\n>six\r\ngc-f\r\n",
        ">one\nACd.EF\n>two\nA-.kEY\n>six\nGC..-F\n",
        "#A3M#\n>one\nACdddEF\n>two\nkA-EY\n>six\nGC-F\n",
        STOCKHOLM.format("", ""),
        STOCKHOLM.format("#=GC RF xx.\n", "#=GC RF .xx\n").replace("ACd", "ACD"),
    ],
)
def test_every_format_gives_the_match_columns(text, tmp_path):
    (tmp_path / "plain").write_bytes(text.encode())
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.encode()))
    assert read_alignment(tmp_path / "plain") == read_alignment(tmp_path / "a.gz") == ["ACEF", "A-EY", "GC-F"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b">a\nACD\n>b x\nACDE\n>c\nACDF\n>d\nAC\n", "Sequence 1 \\('a'\\) has 3 sites where others have 4"),
        (b"# STOCKHOLM 1.0\na ACD\nb ACD\nc AC\n//\n", "Sequence 3 \\('c'\\) has 2 sites"),
        (b"# STOCKHOLM 1.0\n//\n", "not a valid Stockholm"),
        (b"# STOCKHOLM 1.0\na AC\nb AD\n//\n" * 2, "several alignments"),
        (b"a,b\n1,2\n", "not an alignment"),
        (b"", "not an alignment"),
        (b">a\nACD\n", "has 1 sequence"),
        (gzip.compress(b">a\nACD\n" * 50)[:-9], "damaged gzip"),
    ],
)
def test_invalid_file_is_reported(content, message, tmp_path):
    file = tmp_path / ("bad.gz" if "gzip" in message else "bad")
    file.write_bytes(content)
    with pytest.raises(ol.InputError, match=message):
        read_alignment(file)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["ACD", "ACE", "AC"], {}, "Sequence 3 has 2 sites"),
        (["ACD", "A7E"], {}, "Sequence 2 has '7' at site 2"),
        (["ACD", None], {}, "Sequence 2 is of type NoneType"),
        ("family.fasta", {}, "read_alignment"),
        (["ACD", "ADE"], {"identity": 80}, "identity must be"),
        (["ACD", "ADE"], {"alphabet": "AAC"}, "alphabet must be"),
        (["ACD" * 400, "ADE" * 400], {}, "limit with 21 letters is 1,000"),
    ],
)
def test_invalid_sequence_is_named_in_error(rows, options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.Potts(**options).fit(rows)


def test_the_map_marks_which_top_pairs_are_known():
    known = np.zeros((30, 30), dtype=bool)
    known[0, 8] = known[1, 29] = known[3, 4] = True
    ax = contact_map(ol.Potts().fit(simulate_family()), 4, known=known)
    true_pairs, false_pairs = ({tuple(point) for point in layer.get_offsets().tolist()} for layer in ax.collections[1:])
    assert (true_pairs, false_pairs) == ({(1, 9), (2, 30)}, {(5, 12), (20, 27)})


def test_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.fasta").write_text("".join(f">s{n}\n{row}\n" for n, row in enumerate(simulate_family())))
    app = typer.Typer()
    app.command()(contacts)

    def run_command(*arguments):
        return CliRunner().invoke(app, ["f.fasta", *arguments], catch_exceptions=False).stdout

    lines = run_command("--out", "m.outlast", "--plot", "map.png", "--summary", "pairs.csv").splitlines()
    assert {tuple(map(int, line.split()[:2])) for line in lines[3:7]} == PLANTED
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert len(ol.read_table("pairs.csv")) == len(ol.load("m.outlast").contacts()) == 325
    assert [
        pair["other"] for pair in json.loads(run_command("--json", "--top", "1", "--separation", "20"))["contacts"]
    ] == [30]
    with pytest.raises(ol.InputError, match="would overwrite"):
        run_command("--out", "f.fasta")
