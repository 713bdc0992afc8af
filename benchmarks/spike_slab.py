"""The default Cox fit with at least as many covariates as patients: its tests, and its predictions beside others.

Outcomes are simulated on independent and on real covariates. --only is matched against "design p/N effects".
"""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd

import outlast as ol
from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily
from outlast.metrics.calibration_scores import fit_calibration_slope

from .options import DATA_DIRECTORY
from .reporting import print_header, print_row
from .simulation import compute_log_limits, run_studies

FILES = {"dlbcl": "dlbcl/dlbcl.csv.gz", "nsbcd": "nsbcd/nsbcd.csv", "mice": "mice/mice_snps.csv.gz"}
# Patients and covariates
SHAPES = {
    "independent": ((300, 300), (200, 6000)),
    "dlbcl": ((180, 900), (180, 5400)),
    "nsbcd": ((90, 90), (90, 540)),
    "mice": ((300, 600), (200, 6000)),
}
EFFECTS = (0, 5, 30, 300, "aligned")
SIGNAL = 1.2
CENSORING_RATE = 0.45  # censors about a third
NEW_ROW_COUNT = 600
PEER_STUDY_COUNT = 50  # the studies in which predictions are compared
TEST_BANDS = {
    "false 5%": (0.03, 0.06),
    "false 0.1%": (0.0, 0.002),
    "false discoveries": (0.0, 0.05),
    "coverage": (0.92, 0.97),
    "coverage of effects": (0.92, 0.97),
}


@cache
def read_covariates(design):
    table = pd.read_csv(DATA_DIRECTORY / FILES[design])
    return table.drop(columns=["pid", "time", "event"], errors="ignore").to_numpy(np.float32)


def draw_covariates(design, row_count, width, rng):
    """Return standardised rows, of which those after `row_count` are new patients. Markers keep their neighbours."""
    if design == "independent":
        return rng.standard_normal((row_count + NEW_ROW_COUNT, width))
    X = read_covariates(design)
    columns = rng.integers(X.shape[1] - width + 1) + np.arange(width)
    if design != "mice":
        columns = rng.permutation(X.shape[1])[:width]
    X = X[np.ix_(rng.permutation(len(X))[: row_count + NEW_ROW_COUNT], columns)].astype(float)
    X = X[:, X[:row_count].std(axis=0) > 0]
    return (X - X.mean(axis=0)) / X.std(axis=0)


def draw_coefficients(X, row_count, effects, rng):
    """Aligned effects are a third of the columns, with the signs and sizes of a mix of the top three components."""
    width = X.shape[1]
    coef = np.zeros(width)
    if effects == "aligned":
        vectors = np.linalg.eigh(X[:row_count] @ X[:row_count].T)[1][:, -3:]
        loadings = X[:row_count].T @ vectors
        columns = rng.choice(width, width // 3, replace=False)
        coef[columns] = (loadings / np.linalg.norm(loadings, axis=0) @ rng.standard_normal(3))[columns]
    else:
        coef[rng.choice(width, effects, replace=False)] = rng.choice([-1, 1], effects)
    return coef * SIGNAL / (X @ coef).std() if coef.any() else coef


def simulate_outcome(risk, rng):
    time, end = rng.exponential(np.exp(-risk)), rng.exponential(1 / CENSORING_RATE, len(risk))
    return ol.Outcome(np.minimum(time, end), time <= end)


def measure_tests(model, coef, summary, limits):
    """Return the metrics of `TEST_BANDS`. A credible set is one discovery, and is false if no member has an effect."""
    p, is_null = summary["p"].to_numpy(), coef == 0
    if np.isnan(p).all():
        return {"withheld": 1.0}
    is_covered = np.asarray((limits[0] <= coef) & (coef <= limits[1]))
    sets = model.credible_sets_
    if model.parts_ != ("",):  # `summary` is that of the first part
        sets = sets[sets.index.get_level_values(0) == model.parts_[0]]
    singles = summary.index[(summary["p_adjusted"] <= 0.05) & summary["credible_set"].isna()]
    discoveries = [*sets.loc[sets["p_adjusted"] <= 0.05, "members"], *([name] for name in singles)]
    is_false = [is_null[summary.index.get_indexer(list(members))].all() for members in discoveries]
    metrics = {
        "withheld": 0.0,
        "false 5%": np.mean(p[is_null] < 0.05),
        "false 0.1%": np.mean(p[is_null] < 0.001),
        "false discoveries": np.mean(is_false or [0]),
        "coverage": is_covered.mean(),
        "true discoveries": len(is_false) - sum(is_false),
    }
    return metrics | ({"coverage of effects": is_covered[~is_null].mean()} if coef.any() else {})


def measure_study(design, row_count, width, effects, index, seed):
    rng = np.random.default_rng([index, seed, width, EFFECTS.index(effects), list(SHAPES).index(design)])
    X = draw_covariates(design, row_count, width, rng)
    coef = draw_coefficients(X, row_count, effects, rng)
    X, new = X[:row_count], X[row_count:]
    y = simulate_outcome(X @ coef, rng)
    model = ol.Cox().fit(X, y)
    summary, risk = model.summary(), model.predict(new)
    metrics = measure_tests(model, coef, summary, compute_log_limits(summary)) | {"variance": risk.var()}
    if not coef.any():
        return metrics
    metrics["slope"] = measure_slope(risk, new @ coef, rng)
    if index >= PEER_STUDY_COUNT:
        return metrics
    peers = (ol.Cox(penalty=name, correction=None).fit_for_prediction(X, y) for name in ("ridge", "lasso"))
    for name, values in zip(("default", "ridge", "lasso"), (risk, *(new @ peer.coef_ for peer in peers)), strict=True):
        metrics[name] = np.corrcoef(values, new @ coef)[0, 1] if np.ptp(values) > 0 else 0.0
    return metrics


def measure_slope(risk, true_risk, rng):
    """Return the calibration slope on outcomes that are simulated repeatedly for the new patients."""
    rows = np.resize(np.arange(len(risk)), 5 * NEW_ROW_COUNT)
    return fit_calibration_slope(CoxFamily(RiskSets(simulate_outcome(true_risk[rows], rng))), risk[rows]).coef[0]


def check_tests(studies, checker):
    """Return a cell for each of `TEST_BANDS`."""
    cells = []
    for name, band in TEST_BANDS.items():
        values = studies[name].dropna() if name in studies else ()
        if len(values):
            text = f"{values.mean():.{2 if '0.1' in name else 1}%}"
            cells.append(checker.check_band(text, values.mean(), values.sem(), band))
        else:
            cells.append("")
    return cells


def check_predictions(studies, checker):
    """The slope is pooled over studies, by weighting each with the variance of its predictions."""
    if "default" not in studies:
        return ["", "", "", f"sd {studies['variance'].mean() ** 0.5:.2f}"]
    means = studies[["default", "ridge", "lasso"]].mean()
    difference = studies["default"] - studies[means[1:].idxmax()]
    slope = np.average(studies["slope"], weights=studies["variance"])
    error = np.linalg.norm((studies["slope"] - slope) * studies["variance"]) / studies["variance"].sum()
    return [
        checker.check_band(f"{means['default']:.3f}", difference.mean(), difference.sem(), (-0.01, 1.0)),
        *(f"{mean:.3f}" for mean in means[1:]),
        checker.check_band(f"{slope:.2f}", slope, error, (0.9, 1.1)),
    ]


def run(options, checker):
    titles = (name.capitalize() for name in TEST_BANDS)
    print_header("Design", "p/N", "Effects", "Withheld", *titles, "Found", "Correlation", "ridge", "lasso", "Slope")
    for design, shapes in SHAPES.items():
        for (row_count, width), effects in product(shapes, EFFECTS):
            name = f"{design} {width / row_count:g} {effects}"
            is_possible = (effects == "aligned" or effects < width) and (design not in FILES or DATA_DIRECTORY.exists())
            if not (is_possible and options.is_selected(name)):
                continue
            arguments = design, row_count, width, effects
            studies = pd.DataFrame(run_studies(measure_study, options.study_count or 100, options.seed, *arguments))
            cells = f"{studies['withheld'].mean():.0%}", *check_tests(studies, checker)
            found = f"{studies['true discoveries'].mean():.1f}"
            print_row(*name.split(), *cells, found, *check_predictions(studies, checker))
