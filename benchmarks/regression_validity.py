"""The validity bands for logistic, ordinal, linear and Poisson regression."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import outlast as ol
from outlast.simulate import regression_outcome

from . import covariates, simulation
from .options import DATA_DIRECTORY
from .reporting import print_header, print_row
from .settings import TEST_ROW_COUNT

ROW_COUNT = 400
THRESHOLDS = (-0.5, 0.5, 1.5)
BANDS = simulation.BANDS | {"exp(intercept)": (0.9, 1.1), "coverage, intercept": (0.935, 0.965)}
# Multiple imputation is allowed to be conservative.
IMPUTED_BANDS = {
    metric: (0 if "false" in metric else low, 1 if "coverage" in metric else high)
    for metric, (low, high) in BANDS.items()
}


@dataclass(frozen=True)
class Setting:
    family: str = "logistic"
    width: int = 120
    signal: float = 1.5
    intercept: float = 0.0
    link: str = "loglog"
    draw_covariates: Callable = covariates.draw_normal
    is_weighted: bool = False
    missing_fraction: float = 0.0
    dispersion: float = 0.0  # a count's variance is mean + dispersion * mean^2

    def build_estimator(self, **options):
        if self.family == "ordinal":
            return ol.Ordinal(self.link, **options)
        return getattr(ol, self.family.title())(**options)

    def draw_outcome(self, predictor, rng):
        """Return the outcome and the offset, which for counts is log person-time and is otherwise None."""
        if self.family != "poisson":
            y = regression_outcome(self.family, predictor, thresholds=THRESHOLDS, link=self.link, random_state=rng)
            return y, None
        offset = np.log(rng.uniform(0.2, 2, len(predictor)))
        frailty = rng.gamma(1 / self.dispersion, self.dispersion, len(predictor)) if self.dispersion else 1
        return rng.poisson(frailty * np.exp(predictor + offset)), offset


SETTINGS = {
    "logistic, p = 120": Setting(),
    "logistic, p = 20": Setting(width=20),
    "logistic, separable, signal 4": Setting(signal=4),
    "logistic, 20% events, p = 80": Setting(width=80, intercept=-1.9),
    "logistic, 12% events, separable": Setting(intercept=-2.7),
    "logistic, correlated": Setting(draw_covariates=covariates.draw_correlated),
    "logistic, binary": Setting(draw_covariates=covariates.draw_binary),
    "logistic, mice design": Setting(draw_covariates=covariates.draw_mice),
    "logistic, weights, p = 40": Setting(width=40, is_weighted=True),
    "logistic, 20% missing, p = 20": Setting(width=20, missing_fraction=0.2),
    "ordinal loglog, p = 120": Setting("ordinal", signal=1),
    "ordinal cloglog, p = 60": Setting("ordinal", 60, signal=1, link="cloglog"),
    "ordinal logit, p = 120": Setting("ordinal", link="logit"),
    "ordinal, separable, signal 5": Setting("ordinal", signal=5),
    "linear, p = 120": Setting("linear", signal=1),
    "linear, weights, p = 120": Setting("linear", signal=1, is_weighted=True),
    "Poisson, p = 120": Setting("poisson", signal=1),
    "Poisson, low rate, p = 40": Setting("poisson", 40, signal=1, intercept=-2),
    "Poisson, overdispersed, p = 40": Setting("poisson", 40, signal=1, dispersion=0.5),
}


def run_study(name, index, seed=0):
    """Return the metrics, and the test rows' linear predictor, outcome and offset."""
    setting = SETTINGS[name]
    rng = np.random.default_rng([zlib.crc32(name.encode()), index, seed])
    X = setting.draw_covariates(rng, ROW_COUNT + TEST_ROW_COUNT, setting.width)
    truth = rng.standard_normal(setting.width) * rng.permutation(np.arange(setting.width) % 2)
    truth *= setting.signal / (X @ truth).std()
    y, offset = setting.draw_outcome(X @ truth + setting.intercept, rng)
    training_offset, test_offset = (None, None) if offset is None else np.split(offset, [ROW_COUNT])
    observed = np.where(rng.random(X.shape) < setting.missing_fraction, np.nan, X)[:ROW_COUNT]
    weights = rng.lognormal(0, 0.5, ROW_COUNT) if setting.is_weighted else None
    model = setting.build_estimator().fit(observed, y[:ROW_COUNT], weights, offset=training_offset)
    intercept = model.summary().iloc[0]
    summary = model.summary().iloc[-setting.width :]
    if setting.family == "linear":
        lower, upper = summary["ci_lower"], summary["ci_upper"]
    else:
        lower, upper = simulation.compute_log_limits(summary)
    if setting.link == "cloglog":  # the hazard ratio is exp(-coef)
        lower, upper = -upper, -lower
    error = intercept["coef"] - (THRESHOLDS[0] if setting.family == "ordinal" else setting.intercept)
    metrics = simulation.compute_metrics(truth, summary["coef"], summary["p"], lower, upper)
    metrics |= {"intercept error": error, "coverage, intercept": abs(error) < 1.96 * intercept["se"]}
    metrics["separable"] = np.isinf(summary["coef_uncorrected"]).all()
    if offset is None:
        return metrics, model.prediction_table(X[ROW_COUNT:]).iloc[:, 0].to_numpy(), y[ROW_COUNT:], None
    return metrics, np.log(model.predict(X[ROW_COUNT:], test_offset)) - test_offset, y[ROW_COUNT:], test_offset


def estimate_calibration(setting, predictors, outcomes, offsets):
    """Return the pooled calibration slope and its standard error, with each study a cluster."""
    y = np.concatenate(outcomes)
    offset = None if offsets[0] is None else np.concatenate(offsets)
    model = setting.build_estimator(correction=None)
    model.fit(np.concatenate(predictors)[:, None], y, cluster=np.arange(len(y)) // TEST_ROW_COUNT, offset=offset)
    return tuple(model.summary().iloc[-1][["coef", "se"]])


def run(options, checker):
    print_header("setting", *BANDS, "separable")
    for name, setting in options.select_items(SETTINGS):
        if setting.draw_covariates is covariates.draw_mice and not DATA_DIRECTORY.exists():
            continue
        study_count = options.study_count or 300
        if setting.missing_fraction:  # multiple imputation is slow
            study_count = max(study_count // 5, 2)
        metrics, *test_data = zip(*simulation.run_studies(run_study, study_count, options.seed, name), strict=True)
        estimates = simulation.summarize_metrics(metrics)
        bias, error = estimates["intercept error"]
        estimates |= {"exp(intercept)": (np.exp(bias), error), "calibration": estimate_calibration(setting, *test_data)}
        cells = simulation.check_estimates(estimates, IMPUTED_BANDS if setting.missing_fraction else BANDS, checker)
        print_row(name, *cells, f"{estimates['separable'][0]:.0%}")
