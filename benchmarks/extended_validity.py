"""Bias and coverage of the competing-risks, parametric, interval-censored, frailty, cure and latent-class models."""

from functools import partial

import numpy as np
from scipy.special import expit, ndtri

import outlast as ol
from outlast.simulate import extended as simulate

from . import simulation
from .covariates import draw_log_normal, draw_zero_inflated
from .reporting import print_header, print_row
from .settings import apply_censoring

COVERAGE_BAND = (0.93, 0.97)
RATIO_BAND = (0.95, 1.05)  # of the mean estimate over the truth
DETECTION_BAND = (0.9, 1.0)
COEF = np.array([0.7, -0.4])

# Every `measure_` and `simulate_` function returns {metric: (value, band)}. A band of None means no target.


def measure_coefficients(summary, truth):
    summary = summary[~summary.index.str.endswith("intercept")]
    metrics = simulation.compute_metrics(truth, summary["coef"], summary["p"], *simulation.compute_log_limits(summary))
    bands = simulation.BANDS if (truth == 0).any() else {"slope": simulation.BANDS["slope"], "coverage": COVERAGE_BAND}
    metrics = {name: (value, bands[name]) for name, value in metrics.items() if name in bands}
    return metrics | {"ML slope": (summary["coef_uncorrected"] @ truth / (truth @ truth), None)}


def measure_parameter(model, name, truth):
    estimate, lower, upper = model.parameter_summary().loc[name]
    return {
        f"{name}, over truth": (estimate / truth, RATIO_BAND),
        f"{name}, coverage": (lower <= truth <= upper, COVERAGE_BAND),
    }


def measure_curve(model, width, time, truth):
    lower, upper = model.predict_survival_interval(np.zeros((1, width)), time)
    return {"curve coverage": (lower.item() <= truth <= upper.item(), None)}


def draw_coefficients(width, rng):
    """Return a unit vector whose second half is zero."""
    coef = rng.standard_normal(width) * (np.arange(width) < width / 2)
    return coef / np.linalg.norm(coef)


def simulate_cause_specific(rng):
    truth = np.array([draw_coefficients(100, rng), draw_coefficients(100, rng)[::-1]])
    model = ol.CauseSpecificCox().fit(*simulate.competing_study(400, truth, random_state=rng))
    return measure_coefficients(model.summary(), truth.ravel())


def simulate_fine_gray(rng):
    truth = draw_coefficients(40, rng)
    model = ol.FineGray().fit(*simulate.subdistribution_study(400, truth, random_state=rng))
    return measure_coefficients(model.summary(), truth)


def simulate_weibull(rng):
    study = ol.simulate.cox_study(400, 100, censoring=0.4, random_state=rng)
    model = ol.Parametric().fit(study.X, study.y)
    slope = {"hazard ratios' slope": (model.hazard_ratios()["coef"] @ study.coef, simulation.BANDS["slope"])}
    return measure_coefficients(model.summary(), -study.coef) | slope | measure_parameter(model, "shape", 1.0)


def simulate_log_normal(rng):
    truth = draw_coefficients(50, rng)
    X = rng.standard_normal((200, 50))
    y = apply_censoring(np.exp(X @ truth + ndtri(rng.random(200))), rng.uniform(0, 5, 200))
    model = ol.Parametric("lognormal").fit(X, y)
    return measure_coefficients(model.summary(), truth) | measure_parameter(model, "scale", 1.0)


def simulate_spline(rng):
    study = ol.simulate.cox_study(200, 50, censoring=0.3, random_state=rng)
    model = ol.Parametric("spline").fit(study.X, study.y)
    test_X = rng.standard_normal((2000, 50))
    test_y = ol.simulate.cox_outcome(test_X @ study.coef, 0.3, rng)
    calibration = ol.metrics.calibration(test_y, model.predict_survival_function(test_X, 0.5), 0.5).iloc[0]
    ratio = {"observed over expected risk": (calibration["observed_expected"], (0.9, 1.1))}
    return measure_coefficients(model.summary(), study.coef) | ratio | measure_curve(model, 50, 0.7, np.exp(-0.7))


def simulate_intervals(visit_count, rng):
    model = ol.Cox().fit(*simulate.visited_study(500, COEF, visit_count, random_state=rng))
    return measure_coefficients(model.summary(), COEF) | measure_curve(model, 2, 0.7, np.exp(-0.7))


def simulate_frailty(distribution, cluster_count, cluster_size, rng):
    X, y, cluster = simulate.frailty_study(cluster_count, cluster_size, COEF, 0.5, distribution, random_state=rng)
    model = ol.FrailtyCox(distribution).fit(X, y, cluster=cluster)
    return measure_coefficients(model.summary(), COEF) | measure_parameter(model, "frailty variance", 0.5)


def simulate_cure(rng):
    model = ol.CureCox().fit(*simulate.cure_study(500, COEF / 2, [0, 1], follow_up=40, random_state=rng))
    metrics = {"identified": (model.cure_identified_, None)}
    if model.cure_identified_:
        cured_fraction = expit(-0.5 + ndtri(np.arange(0.5, 10_000) / 10_000)).mean()
        metrics |= measure_parameter(model, "cured fraction", cured_fraction)
        metrics |= measure_curve(model, 2, 1.0, expit(-0.5) + (1 - expit(-0.5)) * np.exp(-1))
        metrics |= measure_coefficients(model.summary().drop("cure: x0"), np.r_[COEF / 2, 1])
    return metrics


def draw_skewed_covariates(row_count, rng):
    return np.column_stack([draw_log_normal(rng, row_count, 1), draw_zero_inflated(rng, row_count, 1)])


def simulate_skewed_frailty(rng):
    X = draw_skewed_covariates(150, rng)
    cluster = np.arange(150) // 5
    y = ol.simulate.cox_outcome(X @ -COEF + np.log(rng.gamma(2, 0.5, 30))[cluster], 0.4, rng)
    return measure_coefficients(ol.FrailtyCox().fit(X, y, cluster=cluster).summary(), -COEF)


def simulate_skewed_cure(rng):
    X = draw_skewed_covariates(250, rng)
    censoring_time = rng.uniform(0, 60, 250)
    time = np.where(rng.random(250) < 0.4, np.inf, rng.exponential(np.exp(X @ COEF / 4)))
    model = ol.CureCox().fit(X, apply_censoring(time, censoring_time))
    return measure_coefficients(model.summary().iloc[:2], -COEF / 4)


def simulate_no_cure(rng):
    model = ol.CureCox(correction=None).fit(*simulate.class_study(500, COEF / 2, follow_up=3, random_state=rng)[:2])
    return {"reported as too short": (not model.cure_identified_, DETECTION_BAND)}


def simulate_two_classes(rng):
    truth = np.array([COEF, -COEF]) / np.linalg.norm(COEF)
    model = ol.LatentClassCox().fit(*simulate.class_study(1000, truth, random_state=rng)[:2])
    is_recovered = model.n_classes_ == 2 and (model.coef_ @ truth[0]).prod() < 0
    metrics = {"both found": (is_recovered, DETECTION_BAND)}
    if is_recovered:
        metrics |= measure_coefficients(model.summary(), truth.ravel() * np.sign(model.coef_[0] @ truth[0]))
    return metrics


def simulate_one_class(rng):
    model = ol.LatentClassCox().fit(*simulate.class_study(1000, COEF, random_state=rng)[:2])
    return {"one chosen": (model.n_classes_ == 1, DETECTION_BAND)}


# The simulation, and the number of studies, which --studies can only lower.
SETTINGS = {
    "Cause-specific, N = 400, p = 100": (simulate_cause_specific, 100),
    "Fine-Gray, N = 400, p = 40": (simulate_fine_gray, 100),
    "Weibull, N = 400, p = 100": (simulate_weibull, 200),
    "Log-normal, N = 200, p = 50": (simulate_log_normal, 100),
    "Spline, N = 200, p = 50": (simulate_spline, 100),
    "Intervals, 4 visits, N = 500": (partial(simulate_intervals, 4), 100),
    "Intervals, 1 visit, N = 500": (partial(simulate_intervals, 1), 100),
    "Gamma frailty, 100 clusters of 5": (partial(simulate_frailty, "gamma", 100, 5), 500),
    "Gamma frailty, 40 pairs": (partial(simulate_frailty, "gamma", 40, 2), 100),
    "Log-normal frailty, 100 clusters of 5": (partial(simulate_frailty, "lognormal", 100, 5), 500),
    "Cure, N = 500": (simulate_cure, 500),
    "Gamma frailty, 30 clusters of 5, skewed covariates": (simulate_skewed_frailty, 100),
    "Cure, N = 250, skewed covariates": (simulate_skewed_cure, 100),
    "No cure, short follow-up": (simulate_no_cure, 200),
    "Two opposite classes, N = 1,000": (simulate_two_classes, 100),
    "One class, N = 1,000": (simulate_one_class, 100),
}


def run_study(name, index, seed):
    return SETTINGS[name][0](np.random.default_rng([1, index, seed]))


def run(options, checker):
    print_header("Setting", "Studies", "Metrics")
    for name, (_, max_study_count) in options.select_items(SETTINGS):
        study_count = min(max_study_count, options.study_count or max_study_count)
        studies = simulation.run_studies(run_study, study_count, options.seed, name)
        bands = {metric: band for study in studies for metric, (_, band) in study.items()}
        values = [{metric: value for metric, (value, _) in study.items()} for study in studies]
        cells = []
        for metric, (mean, error) in simulation.summarize_metrics(values).items():
            text = f"{metric} {mean:.3f} ± {error:.3f}"
            cells.append(checker.check_band(text, mean, error, bands[metric]) if bands[metric] else text)
        print_row(name, study_count, "; ".join(cells))
