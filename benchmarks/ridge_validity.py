"""Ridge Cox with twice as many covariates as patients: its slope, its tests, and an unpenalised treatment.

A second table, from `ridge_designs`, covers weights and clusters.
"""

from functools import cache

import numpy as np
import pandas as pd

import outlast as ol
from outlast.simulate import cox_outcome

from . import covariates, ridge_designs
from .options import DATA_DIRECTORY
from .reporting import print_header, print_row
from .simulation import BANDS, run_studies

DESIGNS = ("independent", "correlated", "mice")
ROW_COUNT = 400
WIDTH = 800
CENSORING = 0.4
EFFECT = 0.5
# The effect of the true risk on treatment assignment, and the option that names the treatment.
TREATMENTS = {
    "declared randomised": (0.0, "randomized"),
    "randomised": (0.0, "unpenalized"),
    "weakly confounded": (0.4, "unpenalized"),
    "confounded": (1.0, "unpenalized"),
}


@cache
def build_population(design):
    """Return the covariance, and a function that samples covariates from a generator."""
    if design == "mice":
        snps = covariates.read_table("mice/mice_snps.csv.gz").to_numpy(float)
        snps = snps[:, np.sort(np.unique(snps, axis=1, return_index=True)[1])]
        snps = covariates.standardize_columns(snps[:, np.linspace(0, snps.shape[1] - 1, WIDTH).astype(int)])
        return snps.T @ snps / len(snps), lambda rng: snps[rng.choice(len(snps), ROW_COUNT, replace=False)]
    covariance = covariates.build_autoregressive_covariance(WIDTH) if design == "correlated" else np.eye(WIDTH)
    factor = np.linalg.cholesky(covariance)
    return covariance, lambda rng: rng.standard_normal((ROW_COUNT, WIDTH)) @ factor.T


def run_study(design, index, seed):
    rng = np.random.default_rng([index, len(design), seed])
    covariance, draw_covariates = build_population(design)
    X = draw_covariates(rng)
    true_coef = rng.standard_normal(WIDTH) * (rng.random(WIDTH) < 0.5)
    true_coef /= np.sqrt(true_coef @ covariance @ true_coef)
    risk = X @ true_coef
    y = cox_outcome(risk, CENSORING, rng)
    model = ol.Cox(covariance=covariance).fit(X, y)
    table = model.summary()
    true_ratio = np.exp(true_coef)
    median_time = np.quantile(y.time[y.event], 0.5)
    measurements = {
        "kappa": model.overfitting_.kappa,
        "slope": true_coef @ covariance @ table["coef_uncorrected"],
        "with covariance: false positives": np.mean(table["p"][true_coef == 0] < 0.05),
        "with covariance: coverage": np.mean((table["ci_lower"] <= true_ratio) & (true_ratio <= table["ci_upper"])),
        "baseline": model.baseline_cumulative_hazard([median_time])[0] / (median_time * np.exp(risk.mean())),
    }
    for name, (confounding, option) in TREATMENTS.items():
        treated = confounding * risk + rng.standard_normal(ROW_COUNT) > 0
        y = cox_outcome(risk + EFFECT * treated, CENSORING, rng)
        row = ol.Cox(penalty="ridge", **{option: [0]}).fit(np.column_stack([treated, X]), y).summary().iloc[0]
        is_covered = row["ci_lower"] <= np.exp(EFFECT) <= row["ci_upper"]
        is_withheld = np.isnan(row["p"])
        measurements[f"{name}: p withheld"] = is_withheld
        measurements[f"{name}: interval given and wrong"] = not (is_covered or is_withheld)
        measurements[f"{name}: coverage"] = np.nan if is_withheld else is_covered
        measurements[f"{name}: standard error"] = row["se"]
    return measurements


def summarize_design(studies, checker):
    """Return one column of the table, by row title."""

    def check_rate(name, band=(0, 1)):
        values = studies[name].dropna()
        mean, error = values.mean(), values.sem()
        text = f"{mean:.1%} ±{100 * error:.1f}"
        return {name: checker.check_band(text, mean, error, band) if len(values) >= 10 else ""}

    kappa, slope = studies[["kappa", "slope"]].mean(skipna=False)
    cells = {
        "true slope": f"{slope:.3f}",
        "kappa": checker.check(f"{kappa:.3f}", abs(kappa / slope - 1) < 0.1),
        "median baseline / truth": f"{np.median(studies['baseline']):.2f}",
    }
    cells |= check_rate("with covariance: false positives", BANDS["false 5%"])
    cells |= check_rate("with covariance: coverage", BANDS["coverage"])
    for name, (confounding, _) in TREATMENTS.items():
        cells |= check_rate(f"{name}: p withheld")
        if confounding:
            cells |= check_rate(f"{name}: interval given and wrong", (0, 0.065))
        else:
            cells |= check_rate(f"{name}: coverage", BANDS["coverage"])
            cells[f"{name}: standard error"] = f"{studies[f'{name}: standard error'].mean():.2f}"
    return cells


def run(options, checker):
    columns = {}
    for design in filter(options.is_selected, DESIGNS):
        if design != "mice" or DATA_DIRECTORY.exists():
            studies = run_studies(run_study, options.study_count or 150, options.seed, design)
            columns[design] = summarize_design(pd.DataFrame(studies, dtype=float), checker)
    print_header("", *columns)
    for row in pd.DataFrame(columns).itertuples():
        print_row(*row)
    print()
    ridge_designs.print_table(options, checker)
