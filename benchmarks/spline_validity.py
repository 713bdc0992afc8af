"""The coverage of curves and the size of tests, for penalised splines and splines in time. All fits are the default."""

import numpy as np
import pandas as pd
from scipy.special import expit

import outlast as ol

from . import simulation
from .reporting import print_header, print_row

ROW_COUNT = 400
GRID = np.array([-1.8, -1.4, -1.0, -0.6, -0.2, 0.2, 0.6, 1.0, 1.4, 1.8])
CURVES = {"sine": lambda x: 0.6 * np.sin(2 * x), "slight": lambda x: 0.3 * x + 0.1 * x**2, "line": lambda x: 0.3 * x}
TIMES = np.array([0.05, 0.15, 0.3, 0.5, 0.8, 1.2])
# The estimator, the number of other covariates, the share of values missing, and the default number of studies.
SMOOTH_SETTINGS = {
    "s(): Cox": (ol.Cox, 4, 0.0, 400),
    "s(): Cox, p/N = 0.25": (ol.Cox, 92, 0.0, 200),
    "s(): Cox, 20% missing": (ol.Cox, 4, 0.2, 50),
    "s(): logistic": (ol.Logistic, 4, 0.0, 300),
    "s(): linear": (ol.Linear, 4, 0.0, 300),
}
TIME_SETTINGS = {
    "time: 4 knots": (None, 4, 0.0, 300),
    "time: 4 knots, p/N = 0.25": (None, 92, 0.0, 100),
    "time: 4 knots, 20% missing": (None, 4, 0.2, 50),
    "time: auto": ("auto", 4, 0.0, 200),
}


def simulate_others(rng, count):
    """Return linear covariates, their coefficients and their predictor, which has a standard deviation of 0.8."""
    X = pd.DataFrame(rng.standard_normal((ROW_COUNT, count))).add_prefix("x")
    coef = np.resize([1.0, 0.0], count) * 0.8 / (count / 2) ** 0.5
    return X, coef, X.to_numpy() @ coef


def censor_times(rng, times):
    censoring = np.minimum(rng.exponential(3, ROW_COUNT), 2.0)
    return ol.Outcome(np.minimum(times, censoring), times < censoring)


def measure_others(model, names, coef):
    summary = model.summary().loc[names]
    limits = summary[["ci_lower", "ci_upper"]]
    lower, upper = (np.log(limits) if model.get_ratio().name else limits).to_numpy().T
    return [summary["coef"] @ coef / (coef @ coef), np.mean((lower <= coef) & (coef <= upper))]


def measure_coverage(table, truth):
    limits = table[["ci_lower", "ci_upper"]]
    lower, upper = (limits if "difference" in table else np.log(limits)).to_numpy().T
    return np.mean((lower <= truth) & (truth <= upper))


def run_smooth_study(name, index, seed):
    estimator, count, missing_share, _ = SMOOTH_SETTINGS[name]
    rng = np.random.default_rng([seed, index])
    X, coef, eta = simulate_others(rng, count)
    names = list(X)
    for column in [*CURVES, "null"]:
        X[column] = rng.uniform(-2, 2, ROW_COUNT)
    eta = eta + sum(curve(X[column].to_numpy()) for column, curve in CURVES.items())
    y = censor_times(rng, rng.exponential(np.exp(-eta)))
    if estimator is not ol.Cox:
        y = rng.random(ROW_COUNT) < expit(eta) if estimator is ol.Logistic else eta + rng.standard_normal(ROW_COUNT)
    for column in ("sine", "line"):
        X[column] = X[column].mask(rng.random(ROW_COUNT) < missing_share)
    formula = " + ".join([*names, *(f"s({column})" for column in [*CURVES, "null"])])
    model = estimator(formula=formula, imputations=10).fit(X, y)
    coverages = [
        measure_coverage(model.estimate_partial_effect(X, column, GRID, 0), curve(GRID))
        for column, curve in CURVES.items()
    ]
    rejections = model.test_terms()["p"][["null", "line (nonlinear)", "sine (nonlinear)"]] < 0.05
    return [*coverages, *rejections, *measure_others(model, names, coef)]


def compute_log_ratio(times):
    return np.exp(-2 * times)


def run_time_study(name, index, seed):
    """The effect of `waning` is `compute_log_ratio`, and that of `constant` is 0.4."""
    knots, count, missing_share, _ = TIME_SETTINGS[name]
    rng = np.random.default_rng([seed, index])
    X, coef, eta = simulate_others(rng, count)
    names, (waning, constant) = list(X), rng.standard_normal((2, ROW_COUNT))
    edges = np.linspace(0, 2.1, 421)
    log_hazards = (eta + 0.4 * constant)[:, None] + np.outer(waning, compute_log_ratio((edges[1:] + edges[:-1]) / 2))
    hazards = np.cumsum(np.exp(log_hazards) * np.diff(edges), axis=1)
    y = censor_times(rng, np.array([np.interp(rng.exponential(), np.r_[0, row], edges) for row in hazards]))
    X = X.assign(waning=np.where(rng.random(ROW_COUNT) < missing_share, np.nan, waning), constant=constant)
    model = ol.Cox(time_splines=["waning", "constant"], time_knots=knots, imputations=10).fit(X, y)
    coverages = [
        measure_coverage(model.estimate_time_effect("waning", TIMES), compute_log_ratio(TIMES)),
        measure_coverage(model.estimate_time_effect("constant", TIMES), 0.4),
    ]
    rejections = model.test_terms()["p"][["constant (time-varying)", "waning (time-varying)"]] < 0.05
    return [*coverages, *rejections, *measure_others(model, names, coef)]


def print_table(options, checker, settings, run_study, bands):
    """`bands` has each column's target, or None. The intervals of a penalised curve may be conservative."""
    print_header("setting", *bands)
    for name, (*_, default_count) in options.select_items(settings):
        count = options.study_count or default_count
        studies = np.array(simulation.run_studies(run_study, count, options.seed, name), dtype=float)
        means, errors = studies.mean(axis=0), studies.std(axis=0) / count**0.5
        errors = np.where(errors > 0, errors, (0.05 * 0.95 / count) ** 0.5)  # no study, or every study, rejected
        cells = (
            f"{mean:.3f}" if band is None else checker.check_band(f"{mean:.3f}", mean, error, band)
            for mean, error, band in zip(means, errors, bands.values(), strict=True)
        )
        print_row(f"{name}, {count} studies", *cells)
    print()


def run(options, checker):
    coverage, size = (0.93, 1.0), simulation.BANDS["false 5%"]
    others = {"others' slope": simulation.BANDS["slope"], "others' coverage": simulation.BANDS["coverage"]}
    tests = {"size, no effect": size, "size, linear": size, "power, sine": None}
    curves = {f"coverage, {name}": coverage for name in CURVES}
    print_table(options, checker, SMOOTH_SETTINGS, run_smooth_study, curves | tests | others)
    curves = {"coverage, waning": coverage, "coverage, constant": coverage}
    tests = {"size, constant": size, "power, waning": None}
    print_table(options, checker, TIME_SETTINGS, run_time_study, curves | tests | others)
