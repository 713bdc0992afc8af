"""Screening of genotypes with and without the mixed model, on related mice and on unrelated samples."""

import time

import numpy as np
import pandas as pd

import outlast as ol
from outlast.simulate.studies import cox_outcome

from . import covariates
from .options import DATA_DIRECTORY
from .reporting import format_duration, print_header, print_row

FAMILIES = ("cox", "logistic", "linear")
CAUSAL_SHARE, FIRST_NULL_SHARE = 4000 / 10_346, 6000 / 10_346  # of the markers; in mice, no chromosome has both kinds
LARGE_EFFECT = 0.2  # per standard deviation
# The design, the number of causal markers, the family, and the default number of studies.
SETTINGS = {
    f"{design}, {causal_count} causal, {family}": (design, causal_count, family, study_count)
    for design, study_count in (("mice", 3), ("unrelated", 10))
    for causal_count in (0, 5, 30, 300)
    for family in FAMILIES
}


def draw_genotypes(design, rng):
    if design == "mice":
        return covariates.read_table("mice/mice_snps.csv.gz").to_numpy(float)
    return rng.binomial(2, rng.uniform(0.01, 0.5, 1000), (500, 1000)).astype(float)


def simulate_study(X, causal_count, family, rng):
    """Return an outcome whose linear predictor has unit variance unless it is zero, and the standardised effects."""
    causal = rng.choice(round(CAUSAL_SHARE * X.shape[1]), causal_count, replace=False)
    Z, coef = X[:, causal] - X[:, causal].mean(axis=0), np.zeros(X.shape[1])
    Z /= np.maximum(Z.std(axis=0), 1e-9)
    coef[causal] = rng.normal(size=causal_count)
    coef /= (Z @ coef[causal]).std() or 1.0
    eta = Z @ coef[causal]
    if family == "cox":
        return cox_outcome(eta, 0.4, rng), coef
    return (eta + rng.logistic(size=len(X)) > 1 if family == "logistic" else eta + rng.normal(size=len(X))), coef


def score_screen(X, y, coef, mixed_model):
    start = time.perf_counter()
    table = ol.screen(X, y, mixed_model=mixed_model)
    seconds = time.perf_counter() - start
    null, is_large = table.iloc[round(FIRST_NULL_SHARE * len(table)) :], np.abs(coef) > LARGE_EFFECT
    return {
        "false_5": (null["p"] < 0.05).mean(),
        "false_01": (null["p"] < 0.001).mean(),
        "null_discoveries": null["discovery"].sum(),
        "discoveries": table["discovery"].sum(),
        "large_found": table["discovery"][is_large].sum(),
        "large": is_large.sum(),
        "inflation": table.attrs["inflation_factor"],
        "seconds": seconds,
    }


def print_scores(name, scores, checker):
    """Without `checker`, the row has no targets."""
    mean, error = scores.mean(), scores.sem().fillna(0.0)
    rates = []
    for column, digits, band in (("false_5", 1, (0.03, 0.06)), ("false_01", 2, (0.0, 0.002))):
        text = f"{mean[column]:.{digits}%} ±{100 * error[column]:.{digits}f}"
        rates.append(checker.check_band(text, mean[column], error[column], band) if checker else text)
    print_row(
        name,
        "default" if checker else "plain",
        *rates,
        f"{mean['null_discoveries']:.1f} of {mean['discoveries']:.0f}",
        f"{scores['large_found'].sum()} of {scores['large'].sum()}",
        f"{mean['inflation']:.2f}",
        format_duration(scores["seconds"].median()),
    )


def run(options, checker):
    titles = "false 5%", "false 0.1%", "null discoveries", "large effects found", "inflation factor", "time"
    print_header("setting", "screen", *titles)
    for name, (design, causal_count, family, study_count) in options.select_items(SETTINGS):
        if design == "mice" and not DATA_DIRECTORY.exists():
            continue
        rng = np.random.default_rng([options.seed, causal_count, FAMILIES.index(family)])
        default_scores, plain_scores = [], []
        for _ in range(options.study_count or study_count):
            X = draw_genotypes(design, rng)
            y, coef = simulate_study(X, causal_count, family, rng)
            default_scores.append(score_screen(X, y, coef, "auto"))
            plain_scores.append(score_screen(X, y, coef, False))
        print_scores(name, pd.DataFrame(default_scores), checker)
        print_scores("", pd.DataFrame(plain_scores), None)
