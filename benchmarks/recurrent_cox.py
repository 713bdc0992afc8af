"""The default `Cox` in the manual's recurrent-event recipes, when subjects have an unobserved gamma frailty.

Under a frailty, the Andersen-Gill model estimates the true log rate ratios. The Prentice-Williams-Peterson models
estimate effects given the number of earlier events, which are smaller. Their target is the fit of one very large study.
"""

import warnings

import numpy as np
import pandas as pd

import outlast as ol

from .reporting import print_header, print_row

SETTINGS = {"200 subjects, 2 covariates": (200, 2), "120 subjects, 24 covariates": (120, 24)}
RECIPES = ("Andersen-Gill", "PWP total time", "PWP gap time")
EFFECTS = np.array([0.5, -0.4])
FRAILTY_VARIANCE = 0.7
MAX_STRATUM = 3
LIMIT_SUBJECT_COUNT = 150_000


def simulate_rows(subject_count, covariate_count, rng):
    """Return start-stop rows with about two events for each subject. Only the first two covariates have an effect."""
    X = pd.DataFrame(rng.normal(size=(subject_count, covariate_count))).add_prefix("x")
    X["x0"] = 2.0 * (X["x0"] > 0) - 1
    end = rng.uniform(1, 2, subject_count)
    frailty = rng.gamma(1 / FRAILTY_VARIANCE, FRAILTY_VARIANCE, subject_count)
    ids = np.repeat(np.arange(subject_count), rng.poisson(frailty * end * np.exp(X.iloc[:, :2] @ EFFECTS)))
    events = pd.DataFrame({"id": ids, "time": end[ids] * rng.random(len(ids))})
    subjects = X.assign(id=np.arange(subject_count), time=end)
    return ol.build_start_stop_rows(subjects, events=events, outcomes="infection", counts="infection")


def fit_recipe(recipe, rows, **options):
    X, y = rows.split_outcome()
    earlier_count = X.pop("infection_count")
    if recipe == "Andersen-Gill":
        return ol.Cox(**options).fit(X, y)
    strata = earlier_count.clip(upper=MAX_STRATUM)
    if recipe == "PWP total time":
        return ol.Cox(**options).fit(X, y, strata=strata)
    gap_y = ol.Outcome(rows["stop"] - rows["start"], rows["event"])
    return ol.Cox(**options).fit(X, gap_y, strata=strata, cluster=rows["id"])


def score_fit(model, target):
    """Return the slope of the estimates on the targets, and the coverage of the effects and of the null covariates."""
    table = model.summary()
    target = np.pad(target, (0, len(table) - len(target)))
    is_covered = np.abs(np.log(table[["ci_lower", "ci_upper"]]).mean(axis=1) - target) <= (
        np.log(table["ci_upper"] / table["ci_lower"]) / 2
    )
    return table["coef"] @ target / (target @ target), is_covered[:2].mean(), is_covered[2:].mean()


def run(options, checker):
    warnings.simplefilter("ignore", ol.OutlastWarning)
    rng = np.random.default_rng(options.seed)
    large_study = simulate_rows(LIMIT_SUBJECT_COUNT, 2, rng)
    print_header("Setting", "Recipe", "Fit", "Slope", "Coverage of effects", "Coverage of nulls")
    for recipe in RECIPES:
        target = EFFECTS
        if recipe != "Andersen-Gill":
            target = fit_recipe(recipe, large_study, correction=None, robust=False).coef_
        for name, size in options.select_items(SETTINGS):
            studies = [simulate_rows(*size, rng) for _ in range(options.study_count or 300)]
            for correction in ("auto", None):
                scores = [score_fit(fit_recipe(recipe, rows, correction=correction), target) for rows in studies]
                scores = pd.DataFrame(scores)
                cells = []
                for mean, error, band in zip(
                    scores.mean(), scores.sem(), [(0.97, 1.03), (0.93, 0.97), (0.93, 0.97)], strict=True
                ):
                    text = "" if np.isnan(mean) else f"{mean:.3f} ±{error:.3f}"
                    cells.append(checker.check_band(text, mean, error, band) if text and correction else text)
                print_row(name, recipe, "default" if correction else "uncorrected", *cells)
