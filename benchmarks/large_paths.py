"""Lasso Cox fits of large sparse and dense tables, through the public interface, beside glmnet 5.

The Rscript on PATH needs glmnet 5. Times are CPU seconds, summed over threads, since glmnet uses one. Both
programs fit the penalties that glmnet chooses. `--only '^(?!1,000,000)'` leaves out the case that takes minutes.
"""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

import outlast as ol
from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily

from .reporting import format_duration, print_header, print_row
from .timing import measure_peak_bytes

ALPHA_COUNT = 50
MAX_REPEATED_ROWS = 100_000  # a larger fit runs once, and cv.glmnet's time is extrapolated from one fold
HELD_OUT_ROWS = 100_000
PEER_TIMEOUT = 3600
MAX_OBJECTIVE_EXCESS = 0.05  # in log-likelihood
MIN_RELATIVE_GAIN = 0.99


class Setting(NamedTuple):
    """Code j has a frequency proportional to (j + 5)^-`skew`. A share `paired` of the entries come in pairs of codes,
    and `burden` is the coefficient of variation of a patient's expected number of codes."""

    row_count: int
    width: int
    density: float
    skew: float = 0.0
    paired: float = 0.0
    burden: float = 0.0
    event_rate: float = 0.3
    effect_count: int = 50
    distinct_times: int | None = None


SETTINGS = {
    "100,000 x 5,000, uniform": Setting(100_000, 5000, 0.004, event_rate=0.5, effect_count=100),
    "100,000 x 5,000, Zipf, ties": Setting(100_000, 5000, 0.004, 1.1, 0.0, 0.4, 0.2, 200, 1000),
    "100,000 x 5,000, Zipf, paired, 5% events": Setting(100_000, 5000, 0.004, 0.8, 0.4, 0.7, 0.05),
    "1,000,000 x 20,000, Zipf, ties": Setting(1_000_000, 20_000, 0.002, 0.8, 0.2, 0.4, 0.15, 300, 3650),
}
DENSE_NAME = "50,000 x 100, dense"


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    result: object


def run(options, checker):
    print_header("Study", "Job", "outlast", "glmnet", "Times faster", "Accuracy (glmnet's)", "Memory (limit)")
    warm_up()
    for name, setting in options.select_items(SETTINGS):
        X, y = simulate_codes(setting._replace(row_count=setting.row_count + HELD_OUT_ROWS), options.seed)
        training, held_out = slice(setting.row_count), slice(setting.row_count, None)
        X, y, test = X[training], y[training], (X[held_out], y[held_out])
        with tempfile.TemporaryDirectory() as directory:
            write_study(X, y, Path(directory))
            compare_paths(name, X, y, directory, checker)
            compare_tuned_fits(name, X, y, test, directory, checker)
    if options.is_selected(DENSE_NAME):
        study = ol.simulate.cox_study(50_000, 100, random_state=options.seed)
        with tempfile.TemporaryDirectory() as directory:
            write_study(study.X, study.y, Path(directory))
            peer_seconds = min(run_glmnet("path", directory, 100)[0] for _ in range(3))
        seconds = measure_fit(fit_tuned, study.X, study.y).seconds
        print_row(DENSE_NAME, "tuned, against a path", *format_times(seconds, peer_seconds, 1, checker), "", "")


def compare_paths(name, X, y, directory, checker):
    """The accuracy is the largest excess of the objective over the better fit's, and the largest KKT violation."""
    peer_seconds, alphas, peer_coefs = run_glmnet("path", directory, ALPHA_COUNT)
    fit_path = partial(ol.Cox(penalty="lasso", ties="breslow").fit_path, alphas=alphas)
    measurement = measure_fit(fit_path, X, y)
    coefs = measurement.result.reindex(columns=[f"x{j}" for j in range(X.shape[1])], fill_value=0.0).to_numpy()
    objectives, violations = np.swapaxes([evaluate_path(X, y, alphas, path) for path in (coefs, peer_coefs)], 0, 1)
    excess, violation = (objectives - objectives.min(axis=0)).max(axis=1), violations.max(axis=1)
    accuracy = f"objective +{excess[0]:.1g} (+{excess[1]:.1g}), KKT {violation[0]:.0e} ({violation[1]:.0e})"
    print_row(
        name,
        f"path of {len(alphas)}",
        *format_times(measurement.seconds, peer_seconds, 2, checker),
        checker.check(accuracy, excess[0] < max(excess[1], MAX_OBJECTIVE_EXCESS)),
        format_memory(measurement, X, checker),
    )
    print_scaling(name, "path", fit_path, X, y, measurement, checker)


def compare_tuned_fits(name, X, y, test, directory, checker):
    """The accuracy is the partial log-likelihood that the coefficients gain on new patients."""
    measurement = measure_fit(fit_tuned, X, y)
    gain = compute_gain(*test, measurement.result.coef_)
    if len(y) <= MAX_REPEATED_ROWS:
        job, (peer_seconds, _, peer_coefs) = "tuned", run_glmnet("tuned", directory)
        peer_gain = compute_gain(*test, peer_coefs[0])
        accuracy = checker.check(f"held-out gain {gain:,.0f} ({peer_gain:,.0f})", gain > MIN_RELATIVE_GAIN * peer_gain)
    else:
        job, peer_seconds = "tuned; glmnet's is 11 times one fold's fit", 11 * run_glmnet("fold", directory)[0]
        accuracy = f"held-out gain {gain:,.0f}"
    times = format_times(measurement.seconds, peer_seconds, 10, checker)
    print_row(name, job, *times, accuracy, format_memory(measurement, X, checker))
    print_scaling(name, "tuned", fit_tuned, X, y, measurement, checker)


def print_scaling(name, job, fit, X, y, measurement, checker):
    if len(y) > MAX_REPEATED_ROWS:
        rows = slice(len(y) // 10)
        tenth = measure_fit(fit, X[rows], y[rows])
        time_ratio, memory_ratio = measurement.seconds / tenth.seconds, measurement.peak_bytes / tenth.peak_bytes
        time_cell = checker.check(f"{time_ratio:.1f}x", time_ratio <= 13)
        memory_cell = checker.check(f"{memory_ratio:.1f}x", memory_ratio <= 11)
        print_row(name, f"{job}, over a tenth of the rows", time_cell, "", "", "", memory_cell)


def simulate_codes(setting, seed):
    """Return a CSR array of indicators, and an outcome. Frequent codes are more likely to have an effect."""
    rng = np.random.default_rng(seed)
    row_count, width = setting.row_count, setting.width
    frequencies = (np.arange(width) + 5.0) ** -setting.skew
    burden = rng.gamma(setting.burden**-2, setting.burden**2, row_count) if setting.burden else np.ones(row_count)
    counts = rng.poisson(burden * width * setting.density)
    codes = rng.choice(width, counts.sum(), p=frequencies / frequencies.sum()).astype(np.int32)
    followers = 2 * np.flatnonzero(rng.random(len(codes) // 2) < setting.paired) + 1
    codes[followers] = codes[followers - 1] ^ 1
    X = sparse.csr_array((np.ones(len(codes)), codes, np.r_[0, counts.cumsum()].astype(np.int32)), (row_count, width))
    X.sum_duplicates()
    X.data[:] = 1.0
    coef = np.zeros(width)
    causal = rng.choice(width, setting.effect_count, replace=False, p=frequencies**0.5 / np.sum(frequencies**0.5))
    coef[causal] = rng.normal(0, 0.4, len(causal))
    event_time, censoring_time = rng.exponential(size=(2, row_count))
    event_time *= np.exp(-(X @ coef))
    censoring_time *= np.quantile(event_time / censoring_time, setting.event_rate)
    times = np.minimum(event_time, censoring_time)
    if setting.distinct_times:
        times = np.ceil(times / np.quantile(times, 0.99) * setting.distinct_times)
    return X, ol.Outcome(times, event_time <= censoring_time)


def fit_tuned(X, y):
    return ol.Cox(penalty="lasso").fit(X, y)


def warm_up():
    fit_tuned(*simulate_codes(Setting(20_000, 500, 0.01), 0))


def measure_fit(fit, X, y):
    """Measure the memory in the first run. A small fit's time is the least of three runs."""
    runs = []

    def run_fit():
        start = time.process_time()
        result = fit(X, y)
        runs.append((time.process_time() - start, result))

    peak_bytes = measure_peak_bytes(run_fit)
    for _ in range(2 if len(y) <= MAX_REPEATED_ROWS else 0):
        run_fit()
    return Measurement(min(seconds for seconds, _ in runs), peak_bytes, runs[0][1])


def write_study(X, y, directory):
    np.concatenate([y.time, y.event]).tofile(directory / "outcome")
    if not sparse.issparse(X):
        X.T.tofile(directory / "data")
        return
    columns = X.tocsc()
    columns.data.tofile(directory / "data")
    for name in ("indices", "indptr"):
        getattr(columns, name).astype(np.int32).tofile(directory / name)


def run_glmnet(job, directory, alpha_count=0):
    """Return the CPU seconds, the penalties, and the coefficients as penalties by columns."""
    script = Path(__file__).with_suffix(".R")
    command = ["Rscript", script, job, directory, str(alpha_count)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=PEER_TIMEOUT).stdout
    alphas = np.fromfile(Path(directory, "alphas"))
    return float(output), alphas, np.fromfile(Path(directory, "coefs")).reshape(len(alphas), -1)


def evaluate_path(X, y, alphas, coefs):
    """Return the objective at each alpha, as a sum over the rows, and the largest violation of its KKT conditions."""
    family, means = CoxFamily(RiskSets(y), efron=False), X.mean(axis=0)
    scale = np.sqrt(np.maximum(means * (1 - means), 1e-300))
    objectives, violations = [], []
    for alpha, coef in zip(alphas, coefs, strict=True):
        point = family.evaluate(X @ coef)
        slopes = X.T @ point.gradient / (scale * len(y))
        objectives.append(point.loss + len(y) * alpha * np.abs(coef) @ scale)
        violations.append(np.where(coef == 0, np.abs(slopes) - alpha, np.abs(slopes + alpha * np.sign(coef))).max())
    return objectives, violations


def compute_gain(X, y, coef):
    family = CoxFamily(RiskSets(y))
    return family.evaluate(np.zeros(len(y))).loss - family.evaluate(X @ coef).loss


def format_times(seconds, peer_seconds, target, checker):
    ratio = peer_seconds / seconds
    return format_duration(seconds), format_duration(peer_seconds), checker.check(f"{ratio:.1f}", ratio >= target)


def format_memory(measurement, X, checker):
    limit = 4 * (X.data.nbytes + X.indices.nbytes + X.indptr.nbytes) + 500e6
    return checker.check(f"{measurement.peak_bytes / 1e6:,.0f} MB ({limit / 1e6:,.0f})", measurement.peak_bytes < limit)
