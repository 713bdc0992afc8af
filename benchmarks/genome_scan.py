"""`screen` at biobank scale: its speed and peak memory, its false positives, and its estimates without a refit.

OUTLAST_SCAN_SIZE=PEOPLExMARKERS sets the size, by default 100000x100000, for which a fileset takes 2.5 GB of disk.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import outlast as ol
from outlast.io.tables.genotypes import BED_HEADER

from .reporting import format_duration, print_header, print_row

PEOPLE, MARKERS = map(int, os.environ.get("OUTLAST_SCAN_SIZE", "100000x100000").split("x"))
ADJUSTERS = [f"z{j}" for j in range(10)]
CAUSAL_COUNT = 10
MISSING_SHARE = 0.01
FITTED_MARKERS = 200  # for the rate of a fit for each marker
MIN_SPEEDUP, MAX_GIGABYTES = 100, 2
LEVELS = (1e-3, 1e-5)
# The minor allele count, and whether the carriers have a higher risk, through the adjusters.
NULL_CLASSES = [(count, is_correlated) for count in (20, 50, 200) for is_correlated in (False, True)]


def draw_covariates(people, rng):
    """Return ten adjusters by sample id, of which z0 marks a minority of 10%, and their linear predictor."""
    Z = rng.normal(size=(people, len(ADJUSTERS)))
    Z[:, 0] = rng.random(people) < 0.1
    table = pd.DataFrame(Z, pd.Index([f"p{i}" for i in range(people)], name="id"), ADJUSTERS)
    return table, Z @ np.r_[1.0, 0.6, np.full(8, 0.15)]


def draw_outcome(eta, event_share, rng):
    """Return times and events, with a follow-up of 5 to 15 years."""
    event_time, follow_up = rng.exponential(np.exp(-eta)), rng.uniform(5, 15, len(eta))
    event_time /= np.quantile(event_time / follow_up, event_share)
    return np.minimum(event_time, follow_up), event_time < follow_up


def write_fileset(prefix, sample_ids, marker_count, blocks):
    """`blocks` yields arrays with a row of packed codes for each marker."""
    with Path(f"{prefix}.bed").open("wb") as stream:
        stream.write(BED_HEADER)
        for block in blocks:
            stream.write(block.data)
    Path(f"{prefix}.fam").write_text("".join(f"0 {name} 0 0 0 -9\n" for name in sample_ids))
    lines = (f"{1 + 22 * j // marker_count} rs{j} 0 {1000 * j} A G\n" for j in range(marker_count))
    Path(f"{prefix}.bim").write_text("".join(lines))


def draw_array_markers(people, marker_count, rng):
    """Yield markers of frequency 1% to 50%, with missing genotypes. Each byte is drawn whole, from a lookup table."""
    for start in range(0, marker_count, 20):
        f = rng.uniform(0.01, 0.5)
        shares = np.insert((1 - MISSING_SHARE) * np.array([f**2, 2 * f * (1 - f), (1 - f) ** 2]), 1, MISSING_SHARE)
        byte_shares = np.einsum("a,b,c,d->abcd", *[shares] * 4).ravel()
        lookup = np.searchsorted(np.cumsum(byte_shares), (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.uint8)
        yield lookup.take(rng.integers(1 << 16, size=(min(20, marker_count - start), -(-people // 4)), dtype=np.uint16))


def draw_rare_markers(covariates, marker_count, rng):
    """Yield equally many markers of each of NULL_CLASSES. A sample that is drawn twice is one heterozygous carrier."""
    people, per_class = len(covariates), marker_count // len(NULL_CLASSES)
    odds = np.exp(2.5 * covariates["z0"] + covariates["z1"]).to_numpy()
    for count, is_correlated in NULL_CLASSES:
        for start in range(0, per_class, 500):
            size = min(500, per_class - start)
            carriers = rng.choice(people, (size, count), p=odds / odds.sum() if is_correlated else None)
            codes = np.full((size, -(-people // 4)), 255, np.uint8)
            masks = (255 - (1 << 2 * (carriers % 4))).astype(np.uint8)
            np.bitwise_and.at(codes, (np.arange(size)[:, None], carriers // 4), masks)
            yield codes


def write_study(directory, people, marker_count, event_share, rng):
    """Write clinical.parquet, whose samples are in another order than those of the fileset `markers`."""
    directory.mkdir()
    covariates, eta = draw_covariates(people, rng)
    write_fileset(directory / "markers", covariates.index, marker_count, draw_array_markers(people, marker_count, rng))
    causal = ol.read_plink(directory / "markers").read_block(rng.choice(marker_count, CAUSAL_COUNT, replace=False))
    time, event = draw_outcome(eta + 0.2 * np.nan_to_num(causal).sum(axis=1), event_share, rng)
    clinical = covariates.assign(time=time, event=event).sample(frac=1, random_state=rng)
    clinical.reset_index().to_parquet(directory / "clinical.parquet", index=False)


def write_parquet_markers(directory, marker_count):
    genotypes = ol.read_plink(directory / "markers")[:, :marker_count]
    columns = {"id": pa.array(genotypes.index)}
    for start in range(0, marker_count, 100):
        block = genotypes.read_block(slice(start, start + 100))
        for name, column in zip(genotypes.columns[start : start + 100], block.T, strict=True):
            columns[name] = pa.array(np.nan_to_num(column).astype(np.int8), mask=np.isnan(column))
    pq.write_table(pa.table(columns), directory / "markers.parquet")


def run_command(directory, *options):
    """Return the wall-clock and CPU seconds of `outlast screen`, and its peak resident GB."""
    # Linux's high-water mark. That of `getrusage` would start from this process's own.
    report = "import atexit, sys; atexit.register(lambda: sys.stderr.write(open('/proc/self/status').read()))"
    command = [sys.executable, "-c", f"{report}; from outlast.cli import main; main()", "screen", "clinical.parquet"]
    command += ["--time", "time", "--event", "event", "--id", "id", "--adjust", ",".join(ADJUSTERS), *options]
    before = os.times()
    process = subprocess.run(command, capture_output=True, text=True, cwd=directory)
    after = os.times()
    assert process.returncode == 0, process.stderr
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return (
        after.elapsed - before.elapsed,
        cpu_seconds,
        1024 * int(re.search(r"VmHWM:\s*(\d+)", process.stderr)[1]) / 1e9,
    )


def read_study(directory, marker_count):
    clinical = pd.read_parquet(directory / "clinical.parquet")
    table = ol.join_samples(clinical, ol.read_plink(directory / "markers")[:, :marker_count], id_column="id")
    return table.drop(columns=["time", "event"]), ol.Outcome(table["time"], table["event"])


def print_speeds(root, checker, rng):
    """Whole commands, with their start-up, against a fit for each marker without it."""
    print_header("job", "time", "CPU time", "markers a second", "peak memory", "check")
    sizes = {"warm": (12_000, 2000), "small": (PEOPLE // 10, MARKERS), "full": (PEOPLE, MARKERS)}
    for name, (people, marker_count) in sizes.items():
        write_study(root / name, people, marker_count, 0.1, rng)
    run_command(root / "warm", "--genotypes", "markers")  # so that compilation is not timed
    X, y = read_study(root / "full", FITTED_MARKERS)
    before = os.times()
    ol.screen(X, y, adjust=ADJUSTERS, method="likelihood-ratio")
    seconds, cpu_seconds = os.times().elapsed - before.elapsed, os.times().user - before.user
    base_rate = FITTED_MARKERS / seconds

    def print_job(name, marker_count, seconds, cpu_seconds, peak, check):
        memory = "" if peak is None else checker.check(f"{peak:.2f} GB", peak < MAX_GIGABYTES)
        durations = map(format_duration, (seconds, cpu_seconds))
        print_row(name, *durations, f"{marker_count / seconds:,.0f}", memory, check)

    print_job(f"a fit for each marker, {PEOPLE:,} x {FITTED_MARKERS}", FITTED_MARKERS, seconds, cpu_seconds, None, "")
    full = run_command(root / "full", "--genotypes", "markers", "--summary", "hits.parquet")
    speedup = MARKERS / full[0] / base_rate
    check = checker.check(f"{speedup:.0f}x that rate", speedup >= MIN_SPEEDUP)
    print_job(f"PLINK, {PEOPLE:,} x {MARKERS:,}", MARKERS, *full, check)
    small = run_command(root / "small", "--genotypes", "markers", "--summary", "hits.parquet", "--method", "score")
    check = checker.check(f"ten times the people take {full[0] / small[0]:.1f}x", full[0] <= 13 * small[0])
    print_job(f"PLINK, {PEOPLE // 10:,} x {MARKERS:,}", MARKERS, *small, check)
    write_parquet_markers(root / "full", MARKERS // 50)
    parquet = run_command(root / "full", "--join", "markers.parquet", "--summary", "hits.parquet")
    print_job(f"Parquet, {PEOPLE:,} x {MARKERS // 50:,}", MARKERS // 50, *parquet, "")


def print_false_positives(root, checker, rng, study_count):
    """Each study draws a new outcome for the same markers. A refit never changes `p`, so there are none."""
    covariates, eta = draw_covariates(PEOPLE, rng)
    marker_count = MARKERS - MARKERS % len(NULL_CLASSES)
    write_fileset(root / "rare", covariates.index, marker_count, draw_rare_markers(covariates, marker_count, rng))
    X = ol.join_samples(covariates, ol.read_plink(root / "rare"))
    print_header("family", "minor allele count", "tests", *(f"p < {level:g}: count, ratio" for level in LEVELS))
    for family, count in (("cox", study_count), ("logistic", study_count // 4)):
        hits = np.zeros((count, len(NULL_CLASSES), len(LEVELS)))
        for study in range(count):
            time, event = draw_outcome(eta, 0.01, rng)
            y = ol.Outcome(time, event) if family == "cox" else event
            p = ol.screen(X, y, adjust=ADJUSTERS, method="score", refit=0)["p"].to_numpy()
            hits[study] = (p.reshape(len(NULL_CLASSES), -1, 1) < LEVELS).sum(axis=1)
        names = [f"{count}, carriers at high risk" if is_correlated else count for count, is_correlated in NULL_CLASSES]
        rows = [(name, hits[:, k], marker_count // len(names)) for k, name in enumerate(names)]
        for name, counts, test_count in [*rows, ("all", hits.sum(axis=1), marker_count)]:
            ratios = pd.DataFrame(counts / test_count / LEVELS)
            errors = np.fmax(ratios.sem(), (count * test_count * np.array(LEVELS)) ** -0.5)  # at least Poisson's
            cells = [
                checker.check_band(f"{total:,.0f}, {mean:.2f} ±{error:.2f}", mean, error, (0.5, 2))
                for total, mean, error in zip(counts.sum(axis=0), ratios.mean(), errors, strict=True)
            ]
            print_row(family, name, f"{count * test_count:,}", *cells)


def print_estimate_errors(root, rng):
    """Compare the estimates that a scan gives without a refit with the maximum-likelihood ones."""
    print_header("events", "markers with an estimate", "median error", "largest error", "largest error of se")
    for event_share in (0.01, 0.1):
        write_study(root / f"events{event_share}", PEOPLE // 5, 300, event_share, rng)
        X, y = read_study(root / f"events{event_share}", 300)
        scanned = ol.screen(X, y, adjust=ADJUSTERS, method="score", refit=0).dropna(subset="coef")
        fitted = ol.screen(X, y, adjust=ADJUSTERS, method="likelihood-ratio", mixed_model=False).loc[scanned.index]
        errors, se_errors = (scanned["coef"] - fitted["coef"]).abs() / fitted["se"], scanned["se"] / fitted["se"] - 1
        cells = f"{errors.median():.3f} se", f"{errors.max():.2f} se", f"{se_errors.abs().max():.1%}"
        print_row(f"{y.event.sum():,} of {len(y):,}", f"{len(scanned):,} of 300", *cells)


def run(options, checker):
    jobs = {
        "speed": lambda root, rng: print_speeds(root, checker, rng),
        "false positives": lambda root, rng: print_false_positives(root, checker, rng, options.study_count or 80),
        "estimates": print_estimate_errors,
    }
    for _, job in options.select_items(jobs):
        with tempfile.TemporaryDirectory() as directory:
            job(Path(directory), np.random.default_rng(options.seed))
        print()
