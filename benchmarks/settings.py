"""The simulated studies of the Cox validity tables. Each setting differs from the first in one respect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

import outlast as ol
from outlast.simulate import cox_outcome

from . import covariates
from .options import DATA_DIRECTORY

TEST_ROW_COUNT = 300


class Sample(NamedTuple):
    """`roles` are further keyword arguments of `fit`."""

    X: np.ndarray
    y: ol.Outcome
    roles: Mapping = frozendict()


def apply_censoring(time, censoring_time, **options):
    return ol.Outcome(np.minimum(time, censoring_time), time <= censoring_time, **options)


def draw_right_censored(rng, X, coef, censoring):
    return Sample(X, cox_outcome(X @ coef, censoring, rng))


def draw_tied_times(rng, X, coef, censoring):
    y = cox_outcome(X @ coef, censoring, rng)
    visits = np.quantile(y.time, np.arange(1, 11) / 10)
    return Sample(X, ol.Outcome(visits[np.searchsorted(visits, y.time)], y.event))


def draw_stratified(stratum_count, rng, X, coef, censoring):
    strata = np.arange(len(X)) % stratum_count
    y = cox_outcome(X @ coef + np.linspace(-1, 1, stratum_count)[strata], censoring, rng)
    return Sample(X, y, {"strata": strata})


def draw_left_truncated(rng, X, coef, censoring):
    """About a third of the population has the event before its entry time, and is not observed."""
    population = covariates.draw_normal(rng, 4 * len(X), X.shape[1])
    time = rng.exponential(np.exp(-population @ coef))
    entry = rng.uniform(0, 0.7, len(population))
    rows = np.flatnonzero(time > entry)[: len(X)]
    y = apply_censoring(time[rows], entry[rows] + rng.uniform(0, 3, len(X)), entry=entry[rows])
    return Sample(population[rows], y)


def draw_missing_at_random(rng, X, coef, censoring):
    return Sample(np.where(rng.random(X.shape) < 0.2, np.nan, X), cox_outcome(X @ coef, censoring, rng))


def draw_missing_by_outcome(rng, X, coef, censoring):
    y = cox_outcome(X @ coef, censoring, rng)
    return Sample(np.where(rng.random(X.shape) < np.where(y.event, 0.27, 0.1)[:, None], np.nan, X), y)


def draw_censored_by_risk(rng, X, coef, censoring):
    time = rng.exponential(np.exp(-X @ coef))
    return Sample(X, apply_censoring(time, rng.exponential(1.5 * np.exp(-X @ coef / 2 - X[:, -1] / 2))))


def draw_weighted(rng, X, coef, censoring):
    return Sample(X, cox_outcome(X @ coef, censoring, rng), {"sample_weight": rng.lognormal(0, 0.5, len(X))})


def draw_clustered(rng, X, coef, censoring):
    """Clusters of four share half the variance of the covariates and of the latent noise. The marginal model holds."""
    cluster = np.arange(len(X)) // 4
    X = (X + rng.standard_normal(X.shape)[cluster]) / np.sqrt(2)
    noise = (rng.standard_normal(len(X)) + rng.standard_normal(len(X))[cluster]) / np.sqrt(2)
    y = apply_censoring(-log_ndtr(noise) * np.exp(-X @ coef), rng.uniform(0, 2.8, len(X)))
    return Sample(X, y, {"cluster": cluster})


def draw_start_stop(rng, X, coef, censoring):
    """Every covariate changes at up to three visits."""
    censoring_time = rng.uniform(0, 2.5, len(X))
    subject = np.arange(len(X))
    periods = []
    for start, end in ((0, 0.2), (0.2, 0.5), (0.5, 1), (1, np.inf)):
        time = start + rng.exponential(np.exp(-X @ coef))
        periods.append((X, np.full(len(X), start), time, np.minimum(censoring_time[subject], end), subject))
        is_at_risk = np.minimum(time, censoring_time[subject]) > end
        X = 0.8 * X[is_at_risk] + 0.6 * covariates.draw_normal(rng, is_at_risk.sum(), X.shape[1])
        subject = subject[is_at_risk]
    X, entry, time, stop, subject = map(np.concatenate, zip(*periods, strict=True))
    return Sample(X, apply_censoring(time, stop, entry=entry, subject=subject))


@dataclass(frozen=True)
class Setting:
    row_count: int = 400
    width: int = 100
    censoring: float = 0.4
    signal: float = 1.0
    equal_effect_count: int | None = None  # by default, half of the coefficients are normal
    draw_covariates: Callable = covariates.draw_normal
    draw_sample: Callable = draw_right_censored

    @property
    def is_available(self):
        return self.draw_covariates not in (covariates.draw_nki70, covariates.draw_mice) or DATA_DIRECTORY.exists()

    def draw_study(self, rng):
        """Return the true coefficients, a training sample, and a test sample with complete covariates."""
        X = self.draw_covariates(rng, self.row_count + TEST_ROW_COUNT, self.width)
        count = self.equal_effect_count or self.width // 2
        effects = rng.choice([-1.0, 1.0], count) if self.equal_effect_count else rng.standard_normal(count)
        coef = np.zeros(self.width)
        coef[rng.choice(self.width, count, replace=False)] = effects
        coef *= self.signal / (X @ coef).std()
        training = self.draw_sample(rng, X[: self.row_count], coef, self.censoring)
        draw_test = draw_left_truncated if self.draw_sample is draw_left_truncated else draw_right_censored
        return coef, training, draw_test(rng, X[self.row_count :], coef, self.censoring)


SETTINGS = {
    "N = 400, p = 100": Setting(),
    "p = 10": Setting(width=10),
    "p = 40": Setting(width=40),
    "p = 200": Setting(width=200),
    "no censoring": Setting(censoring=0),
    "85% censoring, p = 40": Setting(width=40, censoring=0.85),
    "signal 0.5": Setting(signal=0.5),
    "signal 2": Setting(signal=2),
    "three large effects": Setting(equal_effect_count=3),
    "correlated": Setting(draw_covariates=covariates.draw_correlated),
    "binary": Setting(draw_covariates=covariates.draw_binary),
    "heavy tails": Setting(draw_covariates=covariates.draw_heavy_tailed),
    "nki70 design": Setting(144, 70, draw_covariates=covariates.draw_nki70),
    "mice design": Setting(draw_covariates=covariates.draw_mice),
    "ten distinct times": Setting(draw_sample=draw_tied_times),
    "three strata": Setting(draw_sample=partial(draw_stratified, 3)),
    "delayed entry": Setting(draw_sample=draw_left_truncated),
    "20% missing, p = 40": Setting(width=40, draw_sample=draw_missing_at_random),
}

HARDER_SETTINGS = {
    "p = 320": Setting(width=320),
    "rare binary, N = 300, p = 10": Setting(300, 10, draw_covariates=covariates.draw_rare_binary),
    "log-normal, p = 40": Setting(width=40, draw_covariates=covariates.draw_log_normal),
    "censoring follows risk": Setting(draw_sample=draw_censored_by_risk),
    "15 strata": Setting(draw_sample=partial(draw_stratified, 15)),
    "matched pairs, p = 20": Setting(width=20, draw_sample=partial(draw_stratified, 200)),
    "missing by outcome, correlated, p = 20": Setting(
        width=20, draw_covariates=covariates.draw_correlated, draw_sample=draw_missing_by_outcome
    ),
    "sampling weights, p = 60": Setting(width=60, draw_sample=draw_weighted),
    "clusters, p = 40": Setting(width=40, draw_sample=draw_clustered),
    "start-stop rows, p = 60": Setting(width=60, draw_sample=draw_start_stop),
}
