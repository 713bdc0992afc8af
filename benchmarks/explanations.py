"""`explain_prediction`: its agreement with the terms of a known additive log hazard, and its speed."""

import time

import numpy as np
import pandas as pd

import outlast as ol
from outlast.simulate import cox_outcome

from .reporting import format_duration, print_header, print_row

TRAINING_ROWS = 10_000
SPLINE_FORMULA = "ns(linear, 4) + ns(square, 4) + ns(sine, 4) + ns(hinge, 4) + ns(lab, 4) + stage + ns(noise, 4)"
MODELS = {
    "Cox with splines": lambda: ol.Cox(formula=SPLINE_FORMULA, missing="indicator"),
    "DeepSurvival": ol.DeepSurvival,
    "LatentSurvival": ol.LatentSurvival,
}


def run(options, checker):
    if options.is_selected("recovery"):
        _check_recovery(options, checker)
    if options.is_selected("speed"):
        _check_speed(options, checker)


def simulate_additive_study(row_count, seed):
    """Return X, y and the true terms. A missing `lab` lowers the risk, and `linear` is missing at random."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.standard_normal((row_count, 6)), columns=["linear", "square", "sine", "hinge", "lab", "noise"])
    stage = rng.choice(3, row_count, p=[0.5, 0.3, 0.2])
    X["stage"] = np.array(["I", "II", "III"])[stage]
    terms = pd.DataFrame({
        "linear": 0.5 * X["linear"],
        "square": 0.4 * np.minimum(X["square"] ** 2, 4),
        "sine": 0.6 * np.sin(1.5 * X["sine"]),
        "hinge": 0.8 * np.maximum(X["hinge"], 0),
        "lab": 0.4 * X["lab"],
        "stage": np.array([0, 0.4, 1.0])[stage],
    })  # fmt: skip
    is_untested = rng.random(row_count) < 0.4
    X.loc[is_untested, "lab"], terms.loc[is_untested, "lab"] = np.nan, -0.6
    y = cox_outcome(terms.sum(axis=1).to_numpy(), 0.3, rng)
    is_lost = rng.random(row_count) < 0.15
    X.loc[is_lost, "linear"], terms.loc[is_lost, "linear"] = np.nan, 0.0  # the term's mean, since no model can know it
    return X, y, terms


def _check_recovery(options, checker):
    seeds = options.seed + np.arange(options.study_count or 3)
    new_X, _, terms = simulate_additive_study(1000, options.seed + 1000)
    title = f"lowest correlation in {len(seeds)} studies"
    print_header(title, *terms.columns, "noise, relative size", "largest error of a sum")
    for name, build_model in MODELS.items():
        correlations, noise, errors = [], [], []
        for seed in seeds:
            model = build_model().fit(*simulate_additive_study(TRAINING_ROWS, seed)[:2])
            table = model.explain_prediction(new_X)
            correlations.append(terms.corrwith(table[terms.columns]))
            noise.append(table["noise"].std() / table[terms.columns].std().mean())
            errors.append(np.abs(table.sum(axis=1) + table.attrs["constant"] - model.predict(new_X)).max())
        cells = (checker.check(f"{value:.3f}", value > 0.95) for value in np.min(correlations, axis=0))
        print_row(name, *cells, f"{max(noise):.2f}", checker.check(f"{max(errors):.0e}", max(errors) < 1e-9))
    print()


def _check_speed(options, checker):
    """The columns are correlated and have an interaction, so that `DeepSurvival` keeps its networks."""
    print_header("1,000 patients", "columns", "parts", "first call", "later calls")
    for column_count in (20, 488):
        rng = np.random.default_rng(options.seed)
        factors = rng.standard_normal((4000, 5))
        X = factors[:, np.arange(column_count) % 5] + rng.standard_normal((4000, column_count))
        y = cox_outcome(factors[:, 0] * factors[:, 1] + factors[:, 2], 0.3, rng)
        X[:, ::4][rng.random(X[:, ::4].shape) < 0.3] = np.nan
        competing = ol.Outcome.competing(y.time, y.event * rng.integers(1, 3, len(y)))
        jobs = [
            (ol.Cox(correction=None, missing="indicator"), y, {}),
            (ol.CauseSpecificCox(correction=None, missing="indicator"), competing, {"cause": 1}),
            (ol.DeepSurvival(max_epochs=8), y, {}),
            (ol.LatentSurvival(max_epochs=1), y, {}),
        ]
        for model, outcome, arguments in jobs:
            model.fit(X, outcome)
            seconds = []
            for _ in range(4):
                start = time.perf_counter()
                model.explain_prediction(X[:1000], **arguments)
                seconds.append(time.perf_counter() - start)
            later = float(np.median(seconds[1:]))
            cells = format_duration(seconds[0]), checker.check(format_duration(later), later < 1)
            parts = ", ".join(model.summary().index) if hasattr(model, "horizon_") else ""
            print_row(type(model).__name__, column_count, parts, *cells)
