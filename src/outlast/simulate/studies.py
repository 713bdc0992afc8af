"""Tables of covariates and outcomes, sampled from known models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtr

from outlast.data.outcome import Outcome
from outlast.errors import check_option
from outlast.numerics.arrays import Matrix, Vector

type Seed = int | np.random.Generator
_EARLY_LOG_TIME = np.log(6.0)
_PEAK_LOG_SD = 0.3


@dataclass(frozen=True)
class SimulatedStudy:
    """Covariates, outcome and true coefficients. The true cumulative hazard is t * exp(X @ coef)."""

    X: Matrix
    y: Outcome
    coef: Vector


def cox_study(
    rows: int = 400,
    covariates: int = 100,
    *,
    signal: float = 1.0,
    censoring: float = 0.4,
    effects: int | None = None,
    random_state: Seed = 0,
) -> SimulatedStudy:
    """Simulate a Cox model with independent standard normal covariates.

    Parameters
    ----------
    rows, covariates : int
        The shape of `X`.
    signal : float
        The standard deviation of the true linear predictor.
    censoring : float
        The expected fraction of censored rows.
    effects : int, optional
        The number of leading covariates with a nonzero coefficient. By default half of them.
    random_state : int or numpy.random.Generator
        The seed.

    Examples
    --------
    >>> cox_study(200, 5).X.shape
    (200, 5)
    """
    rng = np.random.default_rng(random_state)
    X, coef = _sample_covariates(rng, rows, covariates, signal, effects)
    return SimulatedStudy(X, cox_outcome(X @ coef, censoring, rng), coef)


@dataclass(frozen=True)
class RegressionStudy:
    """Covariates `X`, outcomes `y`, and the true coefficients `coef`."""

    X: Matrix
    y: Vector
    coef: Vector


def regression_study(
    family: str = "logistic",
    rows: int = 400,
    covariates: int = 100,
    *,
    signal: float = 1.0,
    effects: int | None = None,
    random_state: Seed = 0,
) -> RegressionStudy:
    """Simulate a "logistic", "linear" or "ordinal" `family`, with the other parameters of `cox_study`."""
    rng = np.random.default_rng(random_state)
    X, coef = _sample_covariates(rng, rows, covariates, signal, effects)
    return RegressionStudy(X, regression_outcome(family, X @ coef, random_state=rng), coef)


def regression_outcome(
    family: str,
    predictor: Vector,
    *,
    thresholds: Sequence[float] = (-0.5, 0.5, 1.5),
    link: str = "loglog",
    random_state: Seed = 0,
) -> Vector:
    """Sample an outcome for each value of a linear predictor.

    Parameters
    ----------
    family : {"logistic", "linear", "ordinal"}
        The outcome is 0 or 1; the predictor plus standard normal noise; or a class from 0 up.
    predictor : ndarray
        The linear predictor, which for "logistic" is the log odds.
    thresholds : sequence of float
        For "ordinal", P(class <= c) = F(thresholds[c] - predictor).
    link : {"logit", "cloglog", "loglog"}
        For "ordinal", the inverse of F.
    random_state : int or numpy.random.Generator
        The seed.
    """
    check_option("family", family, ("logistic", "linear", "ordinal"))
    check_option("link", link, ("logit", "cloglog", "loglog"))
    rng = np.random.default_rng(random_state)
    rows = len(predictor)
    if family == "linear":
        return predictor + rng.standard_normal(rows)
    if family == "logistic" or link == "logit":
        noise = rng.logistic(size=rows)
    else:
        noise = rng.gumbel(size=rows) * (1 if link == "loglog" else -1)
    return np.searchsorted([0.0] if family == "logistic" else thresholds, predictor + noise)


def _sample_covariates(
    rng: np.random.Generator, rows: int, covariates: int, signal: float, effects: int | None
) -> tuple[Matrix, Vector]:
    X = rng.standard_normal((rows, covariates))
    coef = np.zeros(covariates)
    count = (covariates + 1) // 2 if effects is None else effects
    coef[:count] = rng.standard_normal(count)
    return X, coef * (signal / np.linalg.norm(coef))


def cox_outcome(log_hazard: Vector, censoring: float, random_state: Seed = 0) -> Outcome:
    """Sample exponential event times, with uniform censoring of the expected fraction `censoring` of them."""
    rng = np.random.default_rng(random_state)
    hazard = np.exp(log_hazard)
    time = rng.exponential(1 / hazard)
    if censoring == 0:
        return Outcome(time, np.ones(len(time), dtype=bool))

    def compute_excess_censoring(log_end: float) -> float:
        exposure = hazard * np.exp(log_end)
        return float(np.mean(-np.expm1(-exposure) / exposure)) - censoring

    return censor_uniformly(time, np.exp(brentq(compute_excess_censoring, -60, 60)), rng)


def censor_uniformly(time: Vector, follow_up: float, rng: np.random.Generator) -> Outcome:
    censoring_time = rng.uniform(0, follow_up, len(time))
    return Outcome(np.minimum(time, censoring_time), time <= censoring_time)


@dataclass(frozen=True)
class TwoPeakedStudy:
    """A lognormal mixture of early and late events. Covariate 0 sets their odds, and covariate 1 the late time."""

    X: Matrix
    y: Outcome

    @classmethod
    def draw(cls, rows: int, random_state: Seed = 0) -> TwoPeakedStudy:
        """Sample a study with `rows` rows and four covariates."""
        rng = np.random.default_rng(random_state)
        X = rng.standard_normal((rows, 4))
        early, late = _compute_peak_parameters(X)
        time = np.exp(
            np.where(rng.random(rows) < early, _EARLY_LOG_TIME, late) + _PEAK_LOG_SD * rng.standard_normal(rows)
        )
        return cls(X, censor_uniformly(time, 150, rng))

    def log_likelihood(self) -> Vector:
        """Return each row's log-likelihood under the true model, with event times rounded up to integers."""
        early, late = _compute_peak_parameters(self.X)

        def compute_survival(time: Vector) -> Vector:
            log_time = np.log(np.maximum(time, 1e-300))
            return early * ndtr((_EARLY_LOG_TIME - log_time) / _PEAK_LOG_SD) + (1 - early) * ndtr(
                (late - log_time) / _PEAK_LOG_SD
            )

        end = np.ceil(self.y.time)
        return np.log(
            np.where(self.y.event, compute_survival(end - 1) - compute_survival(end), compute_survival(self.y.time))
        )


def _compute_peak_parameters(X: Matrix) -> tuple[Vector, Vector]:
    """Return the probability of the early peak, and the log time of the late peak."""
    return expit(X[:, 0]), np.log(40.0) + 0.15 * X[:, 1]


def informative_gaps(rows: int, random_state: Seed = 0) -> tuple[Matrix, Outcome]:
    """Simulate covariates that are missing not at random, and return them with the outcome.

    An unobserved illness raises both the hazard and the probability that six of the eight covariates are measured.
    """
    rng = np.random.default_rng(random_state)
    X = rng.standard_normal((rows, 8)) + rng.standard_normal((rows, 1))
    illness = rng.standard_normal(rows)
    y = cox_outcome(0.3 * (X[:, 0] - X[:, 1] + X[:, 4]) + illness, 0.4, rng)
    X[:, 2:][rng.random((rows, 6)) > expit(1.5 * illness - 0.5)[:, None]] = np.nan
    return X, y
