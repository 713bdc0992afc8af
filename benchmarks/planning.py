"""Compare the power, bias, calibration and concordance that `plan` predicts with those of simulated studies."""

import zlib

import numpy as np

import outlast as ol
from outlast.simulate import regression_outcome

from .reporting import print_header, print_row
from .settings import apply_censoring
from .simulation import run_studies

TEST_ROW_COUNT = 1500
PLANS = {
    "Cox, p = 100, 40% censored": {"covariates": 100, "effect": 0.3, "censoring": 0.4},
    "Cox, p = 10, 70% censored": {"covariates": 10, "effect": 0.4, "censoring": 0.7, "power": 0.9},
    "Cox, p = 30, 30% exposed": {"covariates": 30, "effect": 0.6, "censoring": 0.4, "exposed": 0.3},
    "logistic, p = 40, 30% events": {"covariates": 40, "effect": 0.45, "family": "logistic", "prevalence": 0.3},
    "linear, p = 30": {"covariates": 30, "effect": 0.3, "family": "linear"},
}
SCHEDULE = {"median_survival": 12, "accrual": 24, "follow_up": 12, "dropout": 0.01}
TRIALS = {
    "hazard ratio 0.7": {"hazard_ratio": 0.7},
    "hazard ratio 0.7, 10 covariates": {"hazard_ratio": 0.7, "covariates": 10},
    "hazard ratio 0.6, two thirds treated": {"hazard_ratio": 0.6, "exposed": 2 / 3},
    "hazard ratio 0.6, one third treated": {"hazard_ratio": 0.6, "exposed": 1 / 3},
    "non-inferiority, margin 1.4": {"margin": 1.4, "power": 0.9},
}


def simulate_data(settings, row_count, rng):
    """The tested covariate is the first, and the second carries the rest of a signal of 1."""
    X = rng.standard_normal((row_count, settings["covariates"]))
    exposed = settings.get("exposed")
    if exposed:
        X[:, 0] = (rng.random(row_count) < exposed) - exposed
    second_effect = np.sqrt(1 - settings["effect"] ** 2 * (exposed * (1 - exposed) if exposed else 1))
    risk = settings["effect"] * X[:, 0] + second_effect * X[:, 1]
    if "family" not in settings:
        time = rng.exponential(np.exp(-risk))
        return X, apply_censoring(time, np.quantile(time, 1 - settings["censoring"])), risk
    if settings["family"] == "linear":
        return X, regression_outcome("linear", risk, random_state=rng), risk
    latent = risk + rng.logistic(size=row_count)
    return X, latent > np.quantile(latent, 1 - settings["prevalence"]), risk


def run_study(name, row_count, index, seed):
    settings = PLANS[name]
    rng = np.random.default_rng([zlib.crc32(name.encode()), index, seed])
    estimator = {"cox": ol.Cox, "logistic": ol.Logistic, "linear": ol.Linear}[settings.get("family", "cox")]
    X, y, risk = simulate_data(settings, row_count, rng)
    table = estimator(penalty=None).fit(X, y).summary().iloc[-X.shape[1] :]
    results = [table["p"].iloc[0] < 0.05, np.nan, np.nan, np.nan]
    if index % 5 == 0 and np.isfinite(mle_coef := table["coef_uncorrected"].to_numpy()).all():
        X, y, risk = simulate_data(settings, TEST_ROW_COUNT, rng)
        ranked = y if isinstance(y, ol.Outcome) else ol.Outcome(1.0 + y.max() - y, np.ones(len(y), bool))
        mle_risk = X @ mle_coef
        slope = estimator(correction=None).fit(mle_risk[:, None], y).coef_[0]
        concordance = ol.metrics.concordance(ranked, X @ table["coef"].to_numpy())
        results[1:] = mle_risk @ risk / (risk @ risk), slope, concordance
    return results


def run_trial(name, row_count, index, seed):
    """Return whether the interval excludes the null ratio, and the number of events."""
    settings = TRIALS[name]
    rng = np.random.default_rng([zlib.crc32(name.encode()), index, seed])
    effect, exposed = np.log(settings.get("hazard_ratio", 1.0)), settings.get("exposed", 0.5)
    X = rng.standard_normal((row_count, settings.get("covariates", 1)))
    X[:, 0] = np.arange(row_count) < exposed * row_count
    other_signal = np.sqrt(1 - effect**2 * exposed * (1 - exposed)) if X.shape[1] > 1 else 0.0
    baseline = rng.exponential(np.exp(-effect * X[:, 0] - other_signal * X[:, -1]))
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)  # to a time scale on which the control arm is exponential
    survival = np.average(np.exp(-np.outer(baseline, np.exp(other_signal * nodes))), axis=1, weights=weights)
    time = -np.log2(survival) * SCHEDULE["median_survival"]
    end = SCHEDULE["follow_up"] + rng.uniform(0, SCHEDULE["accrual"], row_count)
    y = apply_censoring(time, np.minimum(end, rng.exponential(-1 / np.log1p(-SCHEDULE["dropout"]), row_count)))
    return [ol.Cox().fit(X, y).summary()["ci_upper"].iloc[0] < settings.get("margin", 1.0), y.event.sum()]


def format_power(checker, planned, power, study_count):
    error = np.sqrt(power * (1 - power) / study_count)
    return checker.check(f"{planned:.1%} / {power:.1%} ±{100 * error:.1f}", abs(power - planned) <= 0.03)


def run(options, checker):
    study_count = options.study_count or 1000
    print_header("study", "patients", "power", "ML slope", "ML calibration", "concordance")
    for name, settings in options.select_items(PLANS):
        planned = ol.replica.plan(**settings).expected
        studies = run_studies(run_study, study_count, options.seed, name, planned.patients)
        power, *means = np.nanmean(np.array(studies, float), axis=0)
        cells = [format_power(checker, planned.power, power, study_count)]
        expected = planned.kappa, planned.calibration, planned.concordance
        cells += [f"{theory:.3f} / {simulated:.3f}" for theory, simulated in zip(expected, means, strict=True)]
        print_row(name, planned.patients, *cells)
    print()
    print_header("trial", "patients", "power", "events")
    for name, settings in options.select_items(TRIALS):
        planned = ol.replica.plan(**settings, **SCHEDULE).expected
        power, events = np.mean(run_studies(run_trial, study_count, options.seed, name, planned.patients), axis=0)
        power_cell = format_power(checker, planned.power, power, study_count)
        print_row(name, planned.patients, power_cell, f"{planned.events:.1f} / {events:.1f}")
    print("\nEach cell is planned / simulated.")
