"""The validity bands for the generalised gamma and Gompertz models, beside maximum likelihood."""

import numpy as np

import outlast as ol

from . import simulation
from .reporting import print_header, print_row

BANDS = {metric: simulation.BANDS[metric] for metric in ("slope", "false 5%", "coverage")}
# The distribution, its true shape, and the numbers of rows and covariates.
SETTINGS = {
    "Gompertz, shape 0.5, p/N = 0.25": ("gompertz", 0.5, 200, 50),
    "Gompertz, shape -0.5, p/N = 0.25": ("gompertz", -0.5, 200, 50),
    "generalised gamma, Q = -0.5, p/N = 0.1": ("gengamma", -0.5, 400, 40),
    "generalised gamma, Q = 0.5, p/N = 0.25": ("gengamma", 0.5, 200, 50),
}


def simulate_times(rng, distribution, shape, eta):
    if distribution == "gengamma":
        return np.exp(eta + np.log(shape**2 * rng.gamma(shape**-2, size=len(eta))) / shape)
    with np.errstate(divide="ignore"):  # beyond a plateau, the time is infinite
        return np.log1p(np.maximum(shape * rng.exponential(np.exp(-eta)), -1.0)) / shape


def run_study(name, index, seed):
    """Return the metrics of the default fit and of maximum likelihood; None for one that has no finite estimate."""
    distribution, shape, row_count, width = SETTINGS[name]
    rng = np.random.default_rng([seed, index])
    X, truth = rng.standard_normal((row_count, width)), np.repeat([(2 / width) ** 0.5, 0.0], width // 2)
    time, censoring = simulate_times(rng, distribution, shape, X @ truth), rng.uniform(0, 6, row_count)
    y, results = ol.Outcome(np.minimum(time, censoring), time < censoring), []
    for correction in ("auto", None):
        try:
            model = ol.Parametric(distribution, correction).fit(X, y)
        except ol.ConvergenceError:
            model = None
        if model is None or not np.isfinite((summary := model.summary().iloc[-width:])["coef"]).all():
            results.append(None)
            continue
        limits = simulation.compute_log_limits(summary)
        metrics = simulation.compute_metrics(truth, summary["coef"].to_numpy(), summary["p"].to_numpy(), *limits)
        estimate, lower, upper = model.parameter_summary().loc["Q" if distribution == "gengamma" else "shape"]
        results.append(metrics | {"shape": estimate, "shape coverage": lower < shape < upper})
    return results


def run(options, checker):
    print_header("setting", "fit", *BANDS, "mean shape", "its coverage", "no maximum")
    for name, _ in options.select_items(SETTINGS):
        studies = list(simulation.run_studies(run_study, options.study_count or 50, options.seed, name))
        for index, label in enumerate(("default", "ML")):
            fits = [study[index] for study in studies]
            if not (estimates := simulation.summarize_metrics(fits)):
                print_row("", label, *[""] * (len(BANDS) + 2), len(fits))
                continue
            cells = [simulation.format_estimate(metric, *estimates[metric]) for metric in BANDS]
            if label == "default":
                cells = simulation.check_estimates(estimates, BANDS, checker)
            shape = f"{estimates['shape'][0]:.2f}", f"{estimates['shape coverage'][0]:.0%}"
            print_row("" if index else name, label, *cells, *shape, fits.count(None))
