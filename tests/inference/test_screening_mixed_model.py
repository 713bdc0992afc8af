"""Screening with a mixed model, on simulated families and against generalised least squares."""

import json
import time

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from scipy.optimize import minimize_scalar
from support import assert_close

import outlast as ol
from outlast.inference.screening import methods
from outlast.numerics import memory
from outlast.simulate.studies import cox_outcome

FAMILIES = ["cox", "logistic", "linear"]


def simulate_genotypes(rng, row_count, width, family_count=1, linkage=0.0):
    """Each family has its own allele frequencies. An allele repeats the previous one with probability `linkage`."""
    frequencies = rng.beta(1.5, 2.5, (family_count, width)) * 0.9 + 0.05
    alleles = rng.random((2, row_count, width)) < frequencies[np.arange(row_count) % family_count]
    for j in range(1, width):
        alleles[..., j] = np.where(rng.random((2, row_count)) < linkage, alleles[..., j - 1], alleles[..., j])
    return alleles.sum(axis=0).astype(float)


def simulate_outcome(family, eta, rng):
    eta = eta - eta.mean()
    if family == "cox":
        return cox_outcome(eta, 0.3, rng)
    return eta + rng.logistic(size=len(eta)) > 0.5 if family == "logistic" else eta + rng.normal(size=len(eta))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("row_count", "width"), [(400, 500), (700, 200)])
def test_family_structure_does_not_cause_false_positives(family, row_count, width):
    rng = np.random.default_rng(0)
    rates, unadjusted_factors = [], []
    for _ in range(6):
        X = simulate_genotypes(rng, row_count, width, family_count=8)
        causal = X[:, 1 : width // 3] @ rng.normal(size=width // 3 - 1)
        table = ol.screen(X, simulate_outcome(family, 1.5 * causal / causal.std(), rng))
        rates.append((table["p"][width // 2 :] < 0.05).mean())
        unadjusted_factors.append(table.attrs["unadjusted_inflation_factor"])
    assert table.attrs["mixed_model"]
    assert np.mean(unadjusted_factors) > 1.5
    assert 0.02 < np.mean(rates) < 0.065


def test_an_environment_shared_by_families_does_not_cause_false_positives():
    rng = np.random.default_rng(0)
    X = simulate_genotypes(rng, 240, 4000, family_count=8)
    table = ol.screen(X, simulate_outcome("cox", np.arange(240) % 8 / 2, rng))
    assert table.attrs["unadjusted_inflation_factor"] > 2
    assert table.attrs["inflation_factor"] == pytest.approx(1, abs=0.12)
    assert not table["discovery"].any()


@pytest.mark.parametrize(("row_count", "width"), [(300, 400), (500, 150)])
def test_linear_model_matches_generalised_least_squares(row_count, width):
    """The reference maximises the restricted likelihood, and omits each tested marker from the kinship."""
    rng = np.random.default_rng(1)
    X, age = simulate_genotypes(rng, row_count, width, family_count=10), rng.normal(size=row_count)
    y = 50 + 10 * (X @ rng.normal(0, 0.08, width) + 0.8 * X[:, 0] + 3 * age + rng.normal(size=row_count))
    table = ol.screen(np.column_stack([X, age]), y, adjust=f"x{width}")
    Z, U = (X - X.mean(axis=0)) / X.std(axis=0), np.column_stack([np.ones(row_count), age])
    contrasts = np.linalg.svd(U)[0][:, 2:].T
    Z, X, y = contrasts @ Z, contrasts @ X, contrasts @ y
    values, vectors = np.linalg.eigh(Z @ Z.T)

    def estimate_noise(log_ratio):
        return np.mean((vectors.T @ y) ** 2 / (1 + np.exp(log_ratio) * values))

    log_ratio = minimize_scalar(
        lambda t: np.log(estimate_noise(t)) + np.log1p(np.exp(t) * values).mean(), bounds=(-12, 0)
    ).x
    for j in range(5):
        others = np.delete(Z, j, axis=1)
        weights = np.linalg.solve(np.eye(len(y)) + np.exp(log_ratio) * others @ others.T, X[:, j])
        se = np.sqrt(estimate_noise(log_ratio) / (weights @ X[:, j]))
        assert table["coef"].iloc[j] == pytest.approx(weights @ y / (weights @ X[:, j]), abs=0.1 * se)
        assert table["se"].iloc[j] == pytest.approx(se, rel=0.03)


@pytest.mark.parametrize("family", FAMILIES)
def test_unrelated_samples_agree_with_the_plain_screen(family):
    """The columns x0 and x1, a rare variant, have large effects. x2 has missing values, and x3 has three levels."""
    rng = np.random.default_rng(2)
    X = simulate_genotypes(rng, 400, 500)
    X[:, 1] = rng.random(400) < 0.05
    y = simulate_outcome(family, 0.6 * X[:, 0] + 1.5 * X[:, 1] + 0.5 * (X[:, 3] == 1), rng)
    X[:40, 2], X[:, 4] = np.nan, 2
    mixed, plain = (ol.screen(X, y, categorical=["x3"], mixed_model=value) for value in ("auto", False))
    assert mixed.columns.equals(plain.columns)
    pd.testing.assert_frame_equal(mixed[["df", "rows"]], plain[["df", "rows"]])
    assert np.log(mixed["p"]).corr(np.log(plain["p"])) > 0.95
    assert (np.abs(mixed["coef"] - plain["coef"]) / plain["se"])[:3].max() < 0.6
    assert_close(mixed["se"][:3], plain["se"][:3], 0.15)
    assert np.log(mixed["p"]["x3"]) == pytest.approx(np.log(plain["p"]["x3"]), rel=0.25)
    assert np.isnan([mixed["coef"]["x3"], mixed["p"]["x4"]]).all()
    null_value = float(family != "linear")
    excludes_null = (mixed["ci_lower"] > null_value) | (mixed["ci_upper"] < null_value)
    assert (excludes_null == (mixed["p"] < 0.05)).drop("x3").all()
    assert "Tested with their mean where they are missing" in " ".join(mixed.attrs["notes"])


def test_rare_variants_of_early_events_are_not_discovered():
    """The score test alone gives p < 0.0001 over ten times too often here."""
    rng = np.random.default_rng(0)
    X = rng.binomial(2, rng.uniform(0.01, 0.5, 1000), (50, 1000))
    tables = [ol.screen(X, cox_outcome(np.zeros(50), 0.3, rng)) for _ in range(30)]
    assert np.mean([table["p"] < 1e-4 for table in tables]) < 3e-4
    assert 0.04 < np.mean([table["p"] < 0.05 for table in tables]) < 0.06


def test_linked_neighbours_do_not_absorb_an_effect():
    """In shuffled columns the neighbours cannot be found, and stay in the kinship."""
    rng = np.random.default_rng(3)
    X = pd.DataFrame(simulate_genotypes(rng, 300, 600, linkage=0.93)).add_prefix("snp")
    y = simulate_outcome("linear", X["snp300"].to_numpy(), rng)
    plain, ordered = (ol.screen(X, y, mixed_model=value)["se"]["snp300"] for value in (False, True))
    shuffled = ol.screen(X.sample(frac=1, axis=1, random_state=0), y)["se"]["snp300"]
    assert ordered < 1.15 * plain < shuffled


@pytest.mark.parametrize("width", [110, 500])
def test_start_stop_rows_give_the_result_of_whole_rows(width):
    rng = np.random.default_rng(4)
    X, strata = simulate_genotypes(rng, 150, width, family_count=5), np.arange(150) % 2
    y = simulate_outcome("cox", X[:, 0] + 2 * strata + np.arange(150) % 5 / 3, rng)
    entry, middle, subject = y.time * rng.random(150) / 4, y.time / 2, np.tile(np.arange(150), 2)
    whole = ol.screen(X, ol.Outcome(y.time, y.event, entry=entry), strata=strata)
    event = np.append(np.zeros(150, bool), y.event)
    episodes = ol.Outcome(np.append(middle, y.time), event, entry=np.append(entry, middle), subject=subject)
    split = ol.screen(X[subject], episodes, strata=strata[subject])
    assert split["p"].idxmin() == whole["p"].idxmin() == "x0"
    assert (np.abs(split["coef"] - whole["coef"]) / whole["se"]).mean() < 0.15
    assert (split["se"] / whole["se"]).mean() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("width", [1, 20, 300])
def test_redundant_and_separating_adjusters_are_accepted(width):
    rng = np.random.default_rng(5)
    X = pd.DataFrame(simulate_genotypes(rng, 200, width)).add_prefix("snp")
    y = simulate_outcome("cox", X["snp0"].to_numpy(), rng)
    age, site = rng.normal(size=200), np.arange(200) % 2
    adjusters = {"age": age, "months": 12 * age, "site": site, "rare": ~y.event & (np.arange(200) < 20)}
    mixed, plain = (
        ol.screen(X.assign(**adjusters), y, adjust=list(adjusters), strata=site, mixed_model=value)
        for value in (True, False)
    )
    assert mixed["coef"]["snp0"] == pytest.approx(plain["coef"]["snp0"], rel=0.15)
    assert mixed["p"].notna().all()


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda X, rng: X, True),
        (lambda X, rng: np.where(rng.random(X.shape) < 0.05, np.nan, X), True),
        (lambda X, rng: np.clip(X + rng.normal(0, 0.15, X.shape), 0, 2), True),
        (lambda X, rng: np.column_stack([X, rng.normal(60, 10, (len(X), 3))]), True),
        (lambda X, rng: X[:, :12], False),
        (lambda X, rng: X > 0, False),
        (lambda X, rng: rng.uniform(0, 2, X.shape), False),
        (lambda X, rng: rng.poisson(1.0, X.shape), False),
    ],
    ids=["counts", "missing", "dosages", "with clinical", "few ordinal", "indicators", "uniform", "larger counts"],
)
def test_auto_uses_the_mixed_model_only_for_genotypes(transform, expected):
    rng = np.random.default_rng(6)
    table = ol.screen(transform(simulate_genotypes(rng, 80, 150), rng), rng.normal(size=80))
    assert table.attrs["mixed_model"] is expected
    assert any("inflation factor" in note for note in table.attrs["notes"])


def test_inflation_without_the_mixed_model_names_the_remedy():
    rng = np.random.default_rng(7)
    X = simulate_genotypes(rng, 200, 400, family_count=4)
    noise = rng.normal(size=200)
    confounded, null = (ol.screen(X, y, mixed_model=False) for y in (noise + np.arange(200) % 4, noise))
    median_t = (confounded["coef"] / confounded["se"]).abs().median()
    assert confounded.attrs["inflation_factor"] == pytest.approx(median_t**2 / 0.4549, rel=0.05)
    assert "mixed_model=True" in " ".join(confounded.attrs["notes"])
    assert "mixed_model=True" not in " ".join(null.attrs["notes"])


def test_too_many_rows_are_refused_or_noted(monkeypatch):
    start = time.perf_counter()
    with pytest.raises(ol.InputError, match="at most 10,000 rows, .* and there are 1,000,000 rows"):
        ol.screen(np.broadcast_to(1.0, (10**6, 10**4)), np.zeros(10**6), mixed_model=True)
    assert time.perf_counter() - start < 5
    monkeypatch.setattr(methods, "MAX_MIXED_MODEL_ROWS", 50)
    monkeypatch.setattr(methods, "MAX_MIXED_MODEL_CELLS", 1000)
    rng = np.random.default_rng(8)
    table = ol.screen(simulate_genotypes(rng, 80, 150), rng.normal(size=80))
    assert not table.attrs["mixed_model"]
    assert "at most 50 rows" in " ".join(table.attrs["notes"])


@pytest.mark.parametrize(
    ("limits", "plain_method"),
    [
        (["MAX_IN_MEMORY_CELLS"], "score"),
        (["MAX_MIXED_MODEL_ROWS", "MIN_SCAN_CELLS"], "score"),
        (["MAX_MIXED_MODEL_ROWS"], "likelihood-ratio"),
    ],
)
def test_a_large_table_gets_the_mixed_model_if_its_plain_tests_are_inflated(monkeypatch, limits, plain_method):
    rng = np.random.default_rng(9)
    X = simulate_genotypes(rng, 600, 200, family_count=8)
    y = simulate_outcome("cox", 0.4 * (np.arange(600) % 8), rng)
    expected = ol.screen(X, y)
    for name in limits:
        monkeypatch.setattr(methods, name, 100)
    table = ol.screen(X, y)
    assert table.attrs["mixed_model"]
    assert_close(table["p"], expected["p"])
    unrelated = ol.screen(simulate_genotypes(rng, 600, 200), y)
    assert (unrelated.attrs["method"], unrelated.attrs["mixed_model"]) == (plain_method, False)
    assert not ol.screen(X, y, method="score").attrs["mixed_model"]
    assert not ol.screen(X, y, mixed_model=False).attrs["mixed_model"]


def test_a_mixed_model_that_exceeds_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**9)
    with pytest.raises(ol.InputError, match=r"5,000 rows by 20,000 columns needs about 1\.6 GB .* fewer variants"):
        ol.screen(np.broadcast_to(1.0, (5000, 20_000)), np.arange(5000.0), mixed_model=True)


@pytest.mark.parametrize("value", ["yes", None, 0.5])
def test_invalid_mixed_model_is_refused(value):
    with pytest.raises(ol.InputError, match="mixed_model must be True, False or 'auto'"):
        ol.screen(np.eye(5), np.arange(5), mixed_model=value)


@pytest.fixture
def clinical(tmp_path):
    """Write 200 linked variants on two chromosomes as `snps`, and the returned table as clinical.csv."""
    rng = np.random.default_rng(9)
    X, ids = simulate_genotypes(rng, 120, 200, linkage=0.8), [f"s{i}" for i in range(120)]
    properties = {
        "iid": ids,
        "sid": [f"rs{j}" for j in range(200)],
        "chromosome": ["1"] * 100 + ["X"] * 100,
        "bp_position": np.arange(200) % 100 + 1,
        "allele_1": ["A"] * 200,
        "allele_2": ["G"] * 200,
    }
    to_bed(tmp_path / "snps.bed", X, properties)
    table = pd.DataFrame({"y": X[:, 150] + rng.normal(size=120), "age": rng.normal(size=120)}, pd.Index(ids, name="id"))
    table.to_csv(tmp_path / "clinical.csv")
    return table


def test_plink_variants_are_located_in_any_column_order(tmp_path, clinical):
    genotypes = ol.read_plink(tmp_path / "snps")
    table = ol.screen(ol.join_samples(clinical[["age"]], genotypes), clinical["y"])
    assert table.loc["rs150_A", ["chromosome", "position", "discovery"]].tolist() == ["X", 51, True]
    assert table.loc["age", ["chromosome", "position"]].isna().all()
    assert [label.get_text() for label in ol.plots.manhattan(table).get_xticklabels()] == ["1", "X", "other"]
    names = ["rs0_A", *np.random.default_rng(0).permutation(genotypes.columns[1:]).tolist()]
    ordered, shuffled = (ol.screen(X, clinical["y"]) for X in (genotypes, genotypes.select_columns(names)))
    assert_close(shuffled["p"][ordered.index], ordered["p"])
    few = ol.screen(genotypes.select_columns(names[:5]), clinical["y"])
    assert "fewer than 50 variants" in " ".join(few.attrs["notes"])


@pytest.mark.parametrize(
    ("flags", "expected"), [((), True), (("--mixed-model",), True), (("--no-mixed-model",), False)]
)
def test_command_matches_the_function(tmp_path, clinical, run_cli, flags, expected):
    arguments = tmp_path / "clinical.csv", "--id", "id", "--genotypes", tmp_path / "snps", "--outcome", "y"
    record = json.loads(run_cli("screen", *arguments, "--json", *flags).out)
    X = ol.join_samples(clinical[["age"]], ol.read_plink(tmp_path / "snps"))
    table = ol.screen(X, clinical["y"], mixed_model=expected)
    assert record["mixed_model"] is expected
    assert record["inflation_factor"] == pytest.approx(table.attrs["inflation_factor"])
    assert [row["position"] for row in record["summary"][:3]] == [None, 1, 2]
    assert ("in a mixed model" in run_cli("screen", *arguments, *flags).out) is expected
