"""For each regression, outcomes drawn from its own model, and the calibration slope of its predictions.

Each `draw_` function returns the outcome, a mask of the cases, and the outcome on which risk scores are calibrated.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtri

import outlast as ol

from .settings import apply_censoring

INFINITE_TIME = 1e300  # of an event that a competing one prevents


def draw_cox(eta, uniform, event_rate, rng):
    """Censoring is uniform, on a range that leaves about `event_rate` events."""
    time = -np.log(uniform) * np.exp(-eta.clip(-200, 200))
    fraction = rng.uniform(0, 1, len(time))
    y = apply_censoring(time, fraction * np.quantile(np.minimum(time, 1e200) / fraction, event_rate))
    return y, y.event, y


def draw_intervals(eta, uniform, event_rate, rng):
    """Each event is known to lie between two visits, the second twice as late as the first."""
    y = draw_cox(eta, uniform, event_rate, rng)[0]
    phase = rng.random(len(eta))
    lower = 2 ** (np.floor(np.log2(y.time) - phase) + phase)
    return ol.Outcome.interval(np.where(y.event, lower, y.time), np.where(y.event, 2 * lower, np.inf)), y.event, y


def draw_cause_specific(eta, uniform, event_rate, rng):
    """Half of the rows that would be censored have a second cause, on which no covariate acts."""
    y = draw_cox(eta, uniform, event_rate, rng)[0]
    cause = np.where(y.event, 1, 2 * (rng.random(len(eta)) < 0.5))
    return ol.Outcome.competing(y.time, cause), y.event, y


def draw_fine_gray(eta, uniform, event_rate, rng):
    """The incidence of cause 1 is 1 - (1 - 0.7 (1 - exp(-t)))^exp(eta). Other rows have cause 2."""
    incidence = -np.expm1(np.log(uniform) * np.exp(-eta.clip(-200, 200))) / 0.7
    has_cause = incidence < 1
    cause_time = np.where(has_cause, -np.log1p(-np.where(has_cause, incidence, 0)), INFINITE_TIME)
    fraction = rng.uniform(0, 1, len(eta))
    censoring_time = fraction * np.quantile(cause_time / fraction.clip(1e-6), min(event_rate, 0.7 * has_cause.mean()))
    time = np.where(has_cause, cause_time, rng.exponential(np.median(censoring_time) * 2, len(eta)))
    cause = (time <= censoring_time) * np.where(has_cause, 1, 2)
    subdistribution = ol.Outcome(np.minimum(cause_time, censoring_time), cause == 1)
    return ol.Outcome.competing(np.minimum(time, censoring_time), cause), cause == 1, subdistribution


def draw_logistic(eta, uniform, event_rate, rng):
    intercept = brentq(lambda shift: expit(eta + shift).mean() - min(event_rate, 0.4), -500, 500)
    y = 1 * (uniform < expit(eta + intercept))
    return y, y == 1, y


def draw_ordinal(eta, uniform, event_rate, rng):
    """Three classes under the default link. The upper two share the event rate equally."""
    latent = eta - np.log(-np.log(uniform))
    y = np.searchsorted(np.quantile(latent, [1 - event_rate, 1 - event_rate / 2]), latent)
    return y, y > 0, 1 * (y > 0)  # pooled studies can share one threshold, but not two


def draw_linear(eta, uniform, event_rate, rng):
    y = eta + ndtri(uniform)
    return y, y > np.quantile(y, 1 - event_rate), y


@dataclass(frozen=True)
class Family:
    """`sign` turns a coefficient of the linear predictor into the one that the summary shows."""

    estimator: Callable
    draw_outcome: Callable
    sign: float = 1.0
    is_survival: bool = True
    max_studies: int = 1000  # lower for a slow fit

    def compute_slope(self, risks, outcomes):
        """Return the calibration slope of all the studies' risk scores, and its standard error."""
        study = np.repeat(np.arange(len(risks)), [len(risk) for risk in risks])
        if self.is_survival:
            y = ol.Outcome(np.concatenate([y.time for y in outcomes]), np.concatenate([y.event for y in outcomes]))
            model = ol.Cox(correction=None).fit(np.concatenate(risks)[:, None], y, strata=study, cluster=study)
        else:
            # Each study's scores are shifted by the intercept that is best for a slope of 1.
            shifts = [self._compute_shift(risk, y) for risk, y in zip(risks, outcomes, strict=True)]
            risk = np.concatenate(risks) + np.array(shifts)[study]
            model = self.estimator(correction=None).fit(risk[:, None], np.concatenate(outcomes), cluster=study)
        return tuple(model.summary().iloc[-1][["coef", "se"]])

    def _compute_shift(self, risk, y):
        if self.draw_outcome is draw_linear:
            return np.mean(y - risk)
        link = expit if self.draw_outcome is draw_logistic else lambda eta: -np.expm1(-np.exp(eta.clip(max=50)))
        return brentq(lambda shift: link(risk + shift).mean() - np.mean(y > 0), -1000, 1000)


FAMILIES = {
    "Cox": Family(ol.Cox, draw_cox),
    "Logistic": Family(ol.Logistic, draw_logistic, is_survival=False),
    "Ordinal": Family(ol.Ordinal, draw_ordinal, is_survival=False),
    "Linear": Family(ol.Linear, draw_linear, is_survival=False),
    "Weibull": Family(ol.Parametric, draw_cox, sign=-1.0),
    "Fine-Gray": Family(ol.FineGray, draw_fine_gray),
    "Cause-specific": Family(ol.CauseSpecificCox, draw_cause_specific),
    "Interval Cox": Family(ol.Cox, draw_intervals, max_studies=40),
}
