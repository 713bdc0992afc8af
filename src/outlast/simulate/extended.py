"""Simulated studies with competing risks, interval censoring, latent classes, frailty or a is_cured fraction.

Covariates are independent and standard normal. Every true baseline hazard is 1, and censoring times are uniform
from 0 to `follow_up`. Each function returns the covariate matrix and the outcome.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from outlast.data.outcome import Outcome
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Index, Matrix
from outlast.simulate.studies import Seed, censor_uniformly


def competing_study(
    rows: int, coef: ArrayLike, follow_up: float = 3.0, random_state: Seed = 0
) -> tuple[Matrix, Outcome]:
    """Simulate proportional cause-specific hazards. `coef` has a row of log hazard ratios for each cause."""
    rng, X, eta = _sample_covariates(rows, coef, random_state)
    times = rng.exponential(np.exp(-eta))
    y = censor_uniformly(times.min(axis=1), follow_up, rng)
    return X, Outcome.competing(y.time, y.event * (1 + times.argmin(axis=1)))


def subdistribution_study(
    rows: int, coef: ArrayLike, follow_up: float = 5.0, random_state: Seed = 0
) -> tuple[Matrix, Outcome]:
    """Cause 1 follows Fine and Gray's model, with the incidence 1 - (1 - 0.5 (1 - exp(-t))) ^ exp(x @ coef)."""
    rng, X, eta = _sample_covariates(rows, coef, random_state)
    quantile = -np.expm1(-rng.exponential(np.exp(-eta[:, 0]))) / 0.5
    is_first_cause = quantile < 1
    y = censor_uniformly(
        np.where(is_first_cause, -np.log1p(-quantile * is_first_cause), rng.exponential(size=rows)), follow_up, rng
    )
    return X, Outcome.competing(y.time, y.event * (2 - is_first_cause))


def visited_study(
    rows: int, coef: ArrayLike, visits: int = 4, follow_up: float = 2.5, random_state: Seed = 0
) -> tuple[Matrix, Outcome]:
    """Simulate interval censoring by `visits` examinations at random times. One visit gives current status data."""
    rng, X, eta = _sample_covariates(rows, coef, random_state)
    visit_times = rng.uniform(0, follow_up, (rows, visits))
    is_before = visit_times < rng.exponential(np.exp(-eta))
    left = np.where(is_before, visit_times, 0).max(axis=1)
    return X, Outcome.interval(left, np.where(is_before, np.inf, visit_times).min(axis=1))


def class_study(
    rows: int, coef: ArrayLike, shares: Sequence[float] | None = None, follow_up: float = 5.0, random_state: Seed = 0
) -> tuple[Matrix, Outcome, Index]:
    """Simulate latent classes, and also return each row's class.

    `coef` has a row for each class, and `shares` has the class probabilities, which are equal by default.
    """
    rng, X, eta = _sample_covariates(rows, coef, random_state)
    classes = rng.choice(eta.shape[1], rows, p=shares)
    return X, censor_uniformly(rng.exponential(np.exp(-eta[np.arange(rows), classes])), follow_up, rng), classes


def frailty_study(
    clusters: int,
    size: int,
    coef: ArrayLike,
    variance: float = 0.5,
    distribution: str = "gamma",
    follow_up: float = 5.0,
    random_state: Seed = 0,
) -> tuple[Matrix, Outcome, Index]:
    """Simulate a shared frailty in `clusters` groups of `size` rows, and also return each row's cluster.

    `variance` is that of a "gamma" frailty with mean 1, or of the logarithm of a "lognormal" one.
    """
    rng, X, eta = _sample_covariates(clusters * size, coef, random_state)
    cluster = np.repeat(np.arange(clusters), size)
    if distribution == "gamma":
        frailty = rng.gamma(1 / variance, variance, clusters)
    else:
        frailty = rng.lognormal(0, variance**0.5, clusters)
    return X, censor_uniformly(rng.exponential(np.exp(-eta[:, 0]) / frailty[cluster]), follow_up, rng), cluster


def cure_study(
    rows: int,
    coef: ArrayLike,
    cure_coef: ArrayLike,
    cure_intercept: float = -0.5,
    follow_up: float = 30.0,
    random_state: Seed = 0,
) -> tuple[Matrix, Outcome]:
    """Simulate a mixture cure model.

    The log odds of cure are `cure_intercept + x @ cure_coef`, and `coef` has the log hazard ratios of the uncured.
    """
    rng, X, eta = _sample_covariates(rows, [coef, cure_coef], random_state)
    is_cured = rng.random(rows) < expit(cure_intercept + eta[:, 1])
    return X, censor_uniformly(np.where(is_cured, np.inf, rng.exponential(np.exp(-eta[:, 0]))), follow_up, rng)


def _sample_covariates(rows: int, coef: ArrayLike, random_state: Seed) -> tuple[np.random.Generator, Matrix, Matrix]:
    rng = np.random.default_rng(random_state)
    effects = np.atleast_2d(coef)
    X = rng.standard_normal((rows, effects.shape[1]))
    return rng, X, X @ effects.T
