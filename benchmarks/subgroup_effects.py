"""Bias and coverage of subgroup effects, and the size of the interaction test, beside maximum likelihood's."""

import numpy as np
import pandas as pd

import outlast as ol

from .reporting import print_header, print_row
from .settings import apply_censoring
from .simulation import BANDS, compute_log_limits, run_studies

ROW_COUNT = 300
EFFECTS = np.array([-0.7, -0.3])  # the log hazard ratios in the two subgroups
# The number of other covariates, and the fraction of patients whose subgroup is missing.
SETTINGS = {"p/N = 0.25": (72, 0.0), "p/N = 0.05, 20% of the subgroup missing": (12, 0.2)}


def run_study(name, index, seed):
    """Return both estimates, their coverage and the test of a null interaction, with and without the correction."""
    covariate_count, missing_fraction = SETTINGS[name]
    rng = np.random.default_rng([covariate_count, index, seed])
    X = pd.DataFrame(rng.standard_normal((ROW_COUNT, covariate_count))).add_prefix("x")
    risk = X.to_numpy().sum(axis=1) / np.sqrt(covariate_count)
    X = X.assign(**dict(zip(("arm", "marker", "null"), rng.integers(2, size=(3, ROW_COUNT)), strict=True)))
    time = rng.exponential(np.exp(-risk - EFFECTS[X["marker"]] * X["arm"] - 0.4 * X["marker"]))
    y = apply_censoring(time, np.quantile(time, 0.7))
    is_missing = rng.random(ROW_COUNT) < missing_fraction * np.where(X["x0"] > 0, 1.5, 0.5)
    X["marker"] = X["marker"].mask(is_missing)
    results = []
    for correction in ("auto", None):
        table = ol.estimate_subgroup_effects(ol.Cox(correction=correction), X, y, "arm", ["marker", "null"])
        lower, upper = compute_log_limits(table.loc["marker"])
        coverage = np.mean((lower <= EFFECTS) & (upper >= EFFECTS))
        results.append([*table.loc["marker", "coef"], coverage, table["p_interaction"].iloc[-1] < 0.05])
    return results


def run(options, checker):
    study_count = options.study_count or 500
    print_header("study", "fit", *(f"mean of {effect}" for effect in EFFECTS), "coverage", "false interactions at 5%")
    for name, _ in options.select_items(SETTINGS):
        studies = np.array(run_studies(run_study, study_count, options.seed, name), float)
        errors = studies.std(axis=0) / np.sqrt(study_count)
        for fit, means, error in zip(("default", "maximum likelihood"), studies.mean(axis=0), errors, strict=True):
            cells = [f"{mean:.3f} ±{se:.3f}" for mean, se in zip(means[:2], error, strict=False)]
            cells += [f"{mean:.1%} ±{100 * se:.1f}" for mean, se in zip(means[2:], error[2:], strict=True)]
            if fit == "default":
                cells[2] = checker.check(cells[2], BANDS["coverage"][0] <= means[2] <= BANDS["coverage"][1])
            print_row(name, fit, *cells)
