"""The score scan of `screen`, against R, exact tail probabilities and simulated null variants."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from scipy import sparse, stats
from support import assert_close, evaluate_in_r
from typer.testing import CliRunner

import outlast as ol
from outlast.cli import app
from outlast.inference.saddlepoint import compute_count_p
from outlast.inference.screening import methods, scan
from outlast.io.tables import parquet
from outlast.io.tables.genotypes import BedFile
from outlast.simulate.studies import cox_outcome

SAMPLE_COUNT = 603  # not a multiple of the 4 samples in a byte
FREQUENCIES = [0.01, 0.015, 0.99, 0.1, 0.3, 0.5, 0.8, 0.3]
NAMES = [f"rs{j}_A" for j in range(len(FREQUENCIES))]
ADJUST = ["age", "arm"]
NUMBERS = ["coef", "se", "ci_lower", "p", "rows", "score", "score_variance"]


def write_genotypes(path, genotypes, ids):
    count = genotypes.shape[1]
    properties = {"sid": [f"rs{j}" for j in range(count)], "allele_1": ["A"] * count, "allele_2": ["G"] * count}
    to_bed(path, genotypes, properties | {"iid": ids, "chromosome": ["1"] * count, "bp_position": range(count)})
    return ol.read_plink(path)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return a directory and the joined table. The clinical rows are a shuffled subset of the samples."""
    directory, rng = tmp_path_factory.mktemp("scan"), np.random.default_rng(0)
    ids = np.array([f"p{i}" for i in range(SAMPLE_COUNT)])
    genotypes = rng.binomial(2, FREQUENCIES, (SAMPLE_COUNT, len(NAMES))).astype(float)
    age = rng.normal(size=SAMPLE_COUNT) + genotypes[:, 4]
    time = np.ceil(12 * rng.exponential(np.exp(-0.4 * age - 0.6 * genotypes[:, 7])))
    genotypes[:, 1:5][rng.random((SAMPLE_COUNT, 4)) < 0.015] = np.nan
    columns = {"id": ids, "age": age, "time": time, "entry": np.floor(time * rng.random(SAMPLE_COUNT) ** 3)}
    columns |= {"event": rng.random(SAMPLE_COUNT) < 0.7, "height": age + rng.normal(size=SAMPLE_COUNT)}
    columns |= {name: rng.choice(list("abc"), SAMPLE_COUNT) for name in ("arm", "site")}
    clinical = pd.DataFrame(columns).sample(550, random_state=1)
    clinical.to_csv(directory / "clinical.csv", index=False)
    markers = write_genotypes(directory / "snps.bed", genotypes, ids)
    markers.to_pandas().astype("Int8").rename_axis("id").reset_index().to_parquet(directory / "snps.parquet")
    with pytest.warns(ol.OutlastWarning, match="53 sample ids"):
        table = ol.join_samples(clinical, markers, id_column="id")
    table.to_pandas().to_csv(directory / "joined.csv")
    return directory, table


def run_cox_scan(table, **options):
    y = ol.Outcome(table["time"], table["event"], entry=table["entry"])
    return ol.screen(table[[*ADJUST, "site", *NAMES]], y, adjust=ADJUST, strata="site", method="score", **options)


def test_scores_and_refits_match_r(study):
    """Efron's ties, strata, delayed entry and missing genotypes, for rare and common variants."""
    directory, table = study
    setup = """d$event <- d$event == "True"; names <- grep("^rs", names(d), value = TRUE)
        impute <- function(v) { d$g <- ifelse(is.na(d[[v]]), mean(d[[v]], na.rm = TRUE), d[[v]]); d }
        cox <- Surv(entry, time, event) ~ age + arm + strata(site); start <- c(coef(coxph(cox, d)), 0)
        test_cox <- function(v) coxph(update(cox, ~ . + g), impute(v), init = start, iter.max = 0)$score
        fit_cox <- function(v) tail(coef(summary(coxph(update(cox, paste("~ . +", v)), d))), 1)[c(1, 3)]
        test_glm <- function(v) anova(glm(event ~ age + arm + g, binomial, impute(v), epsilon = 1e-14), test = "Rao")
        fit_lm <- function(v) coef(summary(lm(height ~ age + arm + g, impute(v))))["g", c(1, 2, 4)]"""
    expected = evaluate_in_r(
        directory / "joined.csv",
        setup,
        cox="sapply(names, test_cox)",
        refits="t(sapply(names, fit_cox))",
        logistic="sapply(names, function(v) tail(test_glm(v)$Rao, 1))",
        linear="t(sapply(names, fit_lm))",
    )
    cox = run_cox_scan(table)
    assert_close(cox["score"] ** 2 / cox["score_variance"], expected["cox"])
    assert_close(cox[["coef", "se"]], expected["refits"].reshape(-1, 2))
    assert cox["refitted"].all()
    assert_close(cox["allele_frequency"], table[NAMES].to_pandas().mean() / 2)
    X, options = table[[*ADJUST, *NAMES]], {"adjust": ADJUST, "method": "score", "refit": 0}
    logistic = ol.screen(X, table["event"], **options)
    assert_close(logistic["score"] ** 2 / logistic["score_variance"], expected["logistic"], 1e-4)
    linear = ol.screen(X, table["height"], **options)
    assert_close(linear[["coef", "se", "p"]], expected["linear"].reshape(-1, 3))


@pytest.mark.filterwarnings("ignore::outlast.OutlastWarning")
def test_every_source_and_block_size_gives_the_same_table(study, monkeypatch):
    directory, table = study
    monkeypatch.setattr(scan, "MIN_SADDLEPOINT_Z", 0.5)
    expected = run_cox_scan(table, refit=2)[NUMBERS]
    table.to_pandas().reset_index(drop=True).to_parquet(directory / "joined.parquet", row_group_size=200)
    markers = ol.scan_parquet(directory / "snps.parquet", chunk_rows=100)
    joined = ol.join_samples(pd.read_csv(directory / "clinical.csv"), markers, id_column="id")
    for name in ("MAX_DENSE_CELLS", "MIN_BLOCK_WIDTH", "MAX_BLOCK_WIDTH"):
        monkeypatch.setattr(scan, name, 3)
    for source in (table, table.to_pandas(), joined, ol.scan_parquet(directory / "joined.parquet", chunk_rows=100)):
        result = run_cox_scan(source, refit=2, n_jobs=2)
        assert_close(result[NUMBERS].fillna(0), expected.fillna(0), 1e-3)
        pd.testing.assert_frame_equal(result, run_cox_scan(source, refit=2, n_jobs=1), check_exact=True)


def test_a_partitioned_parquet_directory_with_missing_value_codes_is_scanned(study, tmp_path):
    table = study[1][["height", *NAMES]].to_pandas().reset_index(drop=True)
    table["batch"] = np.arange(len(table)) // 200
    table.fillna(-9).to_parquet(tmp_path, partition_cols=["batch"], index=False)
    source = pickle.loads(pickle.dumps(ol.scan_parquet(tmp_path, chunk_rows=100, missing_values=[-9])))
    result, expected = (
        ol.screen(X.drop(columns="height"), X["height"], adjust="batch", method="score", refit=2)
        for X in (source, table)
    )
    assert_close(result[NUMBERS], expected[NUMBERS])


def test_splitting_follow_up_into_rows_changes_nothing(study):
    table = study[1][[*ADJUST, "time", "event", NAMES[0], *NAMES[5:]]]
    time, event = table["time"].to_numpy(), table["event"].to_numpy()
    expected = ol.screen(table.drop(["time", "event"]), ol.Outcome(time, event), adjust=ADJUST, method="score")
    split = np.flatnonzero(time > 2)
    rows = np.r_[np.arange(len(time)), split]
    entry, stop = np.r_[2.0 * (time > 2), 0 * split], np.r_[time, 0 * split + 2]
    y = ol.Outcome(stop, np.r_[event, split < 0], entry=entry, subject=rows)
    result = ol.screen(table.drop(["time", "event"])[rows], y, adjust=ADJUST, method="score")
    assert_close(result[["score", "score_variance", "coef"]], expected[["score", "score_variance", "coef"]])
    assert (result["rows"] == len(rows)).all()


def test_a_swapped_allele_changes_only_the_signs(study):
    table = study[1]
    swapped = table.match_alleles(["rs7_G"])[[*ADJUST, "rs7_G"]]
    first, second = (
        ol.screen(X, table["height"], adjust=ADJUST, method="score", refit=0).iloc[0]
        for X in (table[[*ADJUST, "rs7_A"]], swapped)
    )
    assert_close([-first["coef"], -first["score"], first["p"]], second[["coef", "score", "p"]].astype(float))
    assert_close(first["allele_frequency"] + second["allele_frequency"], 1)


@pytest.mark.parametrize("family", ["cox", "logistic"])
def test_estimates_without_a_refit_are_accurate_or_absent(family):
    rng = np.random.default_rng(1)
    X = rng.binomial(2, np.r_[0.3, 0.3, np.geomspace(0.001, 0.5, 60)], (3000, 62))
    eta = 0.9 * X[:, 0] + 0.7 * X[:, 1] - 2.5
    y = cox_outcome(eta, 0.8, rng) if family == "cox" else eta + rng.logistic(size=3000) > 0
    table, fitted = ol.screen(X, y, method="score", refit=1), ol.screen(X, y)
    assert list(table.index[table["refitted"]]) == ["x0"]
    assert_close(
        table.loc["x0", ["coef", "ci_lower"]].astype(float), fitted.loc["x0", ["coef", "ci_lower"]].astype(float)
    )
    assert table["coef"].iloc[1:10].isna().all()  # a large effect, and rare variants
    assert table["coef"].iloc[-25:].notna().all()
    assert ((table["coef"] - fitted["coef"]).abs() / fitted["se"]).max() < 0.05
    assert "With a p-value but no estimate" in repr(table)
    assert (table["p"] == ol.screen(sparse.csr_array(X), y, method="score", refit=30)["p"]).all()


@pytest.mark.parametrize(("distribution", "probability"), [(stats.poisson(0.4), 0.0), (stats.binom(30, 0.02), 0.02)])
def test_the_saddlepoint_lies_between_the_exact_tails_of_a_count(distribution, probability):
    """Without a continuity correction, it is P(X >= count) times (1 - exp(-tilt)) / tilt."""
    sd = distribution.std()
    for count in (3, 6, 12, 20):
        p = compute_count_p(
            np.array([1 / sd]), np.array([sd**2]), np.array([probability]), (count - distribution.mean()) / sd
        )
        assert distribution.sf(count) < p < distribution.sf(count - 1)
        tilt = np.log(count * (1 - probability) / (distribution.mean() - count * probability))
        assert p == pytest.approx(distribution.sf(count - 1) * -np.expm1(-tilt) / tilt, rel=0.1, abs=0)


@pytest.mark.parametrize("family", ["cox", "logistic", "linear"])
def test_rare_variants_that_depend_on_an_adjuster_hold_their_level(family, tmp_path):
    """The normal approximation would give p < 0.001 about ten times too often."""
    rng = np.random.default_rng(2)
    ids = [f"p{i}" for i in range(4000)]
    covariates = pd.DataFrame({"minority": np.arange(4000) < 800}, ids)
    carriers = rng.random((4000, 3000)) < np.where(covariates, 0.02, 0.002)
    X = ol.join_samples(covariates, write_genotypes(tmp_path / "rare.bed", carriers.astype(np.int8), ids))
    eta = 1.0 * covariates["minority"].to_numpy()
    draw_outcome = {
        "cox": lambda: cox_outcome(eta, 0.98, rng),
        "logistic": lambda: eta + rng.logistic(size=4000) > 4.2,
        "linear": lambda: eta + rng.lognormal(size=4000),
    }[family]
    tables = [ol.screen(X, draw_outcome(), adjust="minority", method="score", refit=0) for _ in range(15)]
    table = pd.concat(tables)
    assert 0.0005 < (table["p"] < 0.001).mean() < 0.0018
    assert (table["score"] ** 2 / table["score_variance"] > stats.chi2.isf(0.001, 1)).mean() > 0.004


def test_matched_pairs_and_many_adjusters_hold_their_level():
    rng = np.random.default_rng(3)
    X = np.column_stack([rng.normal(size=(400, 30)), rng.random((400, 2000)) < 0.1])
    matched, adjusted = [], []
    for _ in range(10):
        y = cox_outcome(np.repeat(rng.normal(size=200), 2), 0.2, rng)
        matched.append(ol.screen(X[:, 30:], y, strata=np.arange(400) // 2, method="score", refit=0)["p"])
        y = X[:, :30].sum(axis=1) / 3 + rng.logistic(size=400) > 0
        adjusted.append(ol.screen(X, y, adjust=[f"x{j}" for j in range(30)], method="score", refit=0)["p"])
    for p in (np.array(matched), np.array(adjusted)):
        assert 0.006 < (p < 0.01).mean() < 0.013


def test_categories_flags_and_untestable_columns_are_read_as_in_full_fits(study):
    table = study[1].to_pandas()
    X = table[["age", "site", NAMES[5]]].assign(copy=3 * table["age"] + 1e4, constant=0.1, empty=np.nan)
    X["flag"] = np.where(table["height"] > 1, 1.0, np.nan)
    y = ol.Outcome(table["time"], table["event"])
    result, fitted = ol.screen(X, y, adjust="age", method="score", refit=0), ol.screen(X, y, adjust="age")
    assert list(result.index[result["p"].isna()]) == ["copy", "constant", "empty"]
    assert list(result.index[result["refitted"]]) == ["site"]
    assert_close(result["p"].dropna(), fitted["p"].dropna(), 0.05)
    assert result[["df", "rows"]].equals(fitted[["df", "rows"]])
    with pytest.raises(ol.InputError, match="'time' is the follow-up time"):
        ol.screen(table[["age", "time"]], y, method="score")
    with pytest.raises(ol.InputError, match="'height' is 999 in 5 rows"):
        ol.screen(X.assign(height=np.r_[[999] * 5, table["height"][5:]]), y, method="score")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "wald"}, "method must be one of"),
        ({"refit": -1}, "refit must be a whole number"),
        ({"method": "score", "mixed_model": True}, "has no mixed model"),
        ({"n_jobs": 0}, "n_jobs must be"),
    ],
)
def test_invalid_options_are_named(study, options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.screen(study[1][NAMES], study[1]["height"], **options)


def test_the_command_scans_large_files_without_loading_them(study, monkeypatch, tmp_path):
    directory, table = study
    expected = run_cox_scan(table, refit=0)
    for name in ("MIN_SCAN_TERMS", "MIN_SCAN_CELLS", "MAX_MIXED_MODEL_ROWS"):
        monkeypatch.setattr(methods, name, 5)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_CELLS", 100)
    monkeypatch.delattr("outlast.io.tables.reading.read_parquet")
    monkeypatch.delattr(BedFile, "read_counts")
    monkeypatch.chdir(directory)
    arguments = "screen clinical.csv --id id --time time --event event --entry entry --strata site --adjust age,arm"

    def run_command(*options):
        options = [*arguments.split(), "--drop", "height", "--refit", "0", *options]
        return CliRunner().invoke(app, options, catch_exceptions=False).stdout

    record = json.loads(run_command("--join", "snps.parquet", "--json"))
    assert record["method"] == "score"
    assert_close([row["p"] for row in record["summary"]], expected["p"], 1e-3)
    lines = run_command("--genotypes", "snps", "--no-mixed-model", "--plot", str(tmp_path / "plot.png")).splitlines()
    assert "a score scan" in lines[0]
    assert lines[2].endswith("refitted")
    assert lines[3].startswith("rs7_A")
    assert (tmp_path / "plot.png").exists()
