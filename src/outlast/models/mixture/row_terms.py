"""Compiled log-likelihood terms of each row, and their derivatives, for the cure and latent class models."""

import numpy as np

from outlast.models.nonparametric.turnbull import TERMINAL_HAZARD_STEP
from outlast.numerics.arrays import Mask, Matrix, Vector, compiled
from outlast.numerics.exponential import exp, log1p

MAX_EXPONENT = 100.0  # predictors and log steps are clipped here, so that products of their exponentials are finite


def clip_exponents(values: Matrix) -> Matrix:
    """Clip `values` in place, in a third of the time of `np.clip` for a short array."""
    return np.minimum(np.maximum(values, -MAX_EXPONENT, out=values), MAX_EXPONENT, out=values)


def exponentiate(values: Matrix) -> Matrix:
    """Return the exponentials of `values`, clipped at `MAX_EXPONENT`."""
    result = np.empty(values.shape)
    _fill_exponentials(values.ravel(), result.ravel())
    return result


def compute_cure_terms(
    eta: Matrix, intercept: float, exposure: Vector, event: Mask, is_in_tail: Mask, weights: Vector
) -> Matrix:
    """Return four weighted rows: the log-likelihood, its gradient in each predictor, and the expected risk.

    The predictors are the latency's log hazard and, with `intercept`, the log odds of cure.
    """
    terms = np.empty((4, len(exposure)))
    _fill_cure_terms(eta[0], eta[1] + intercept, exposure, 1.0 * event, 1.0 * is_in_tail, 1.0 * weights, terms)
    return terms


def compute_class_terms(
    eta: Matrix, exposure: Matrix, log_priors: Matrix, events: Matrix, weights: Vector
) -> tuple[Vector, Matrix, Matrix, Matrix]:
    """Return the weighted log-likelihood, class memberships, gradient in `eta`, and memberships times risks.

    `eta` and `exposure` have a row for each cause in each class. `log_priors` has each class's log share, plus its log
    factor on the baseline hazard at the row's event. `events` has a row for each cause.
    """
    maximum, total, memberships = np.full(len(weights), -np.inf), np.zeros(len(weights)), log_priors.copy()
    gradient, risks = np.empty(eta.shape), np.empty(eta.shape)
    _fill_class_terms(eta, exposure, events, 1.0 * weights, maximum, total, memberships, gradient, risks)
    return maximum, memberships, gradient, risks


@compiled
def _clip_exponent(value: float) -> float:
    return min(max(value, -MAX_EXPONENT), MAX_EXPONENT)


@compiled
def _fill_exponentials(values: Vector, result: Vector) -> None:
    for i in range(len(values)):
        result[i] = exp(_clip_exponent(values[i]))


@compiled
def _fill_cure_terms(
    latency: Vector, log_odds: Vector, exposure: Vector, event: Vector, is_in_tail: Vector, weights: Vector,
    terms: Matrix,
) -> None:  # fmt: skip
    """Each loop is short, so that the compiler vectorises it."""
    log_likelihood, latency_gradient, cure_gradient, risks = terms[0], terms[1], terms[2], terms[3]
    _fill_exponentials(latency, risks)
    for i in range(len(risks)):
        if_uncured = event[i] * _clip_exponent(latency[i]) - risks[i] * exposure[i]
        latency_gradient[i] = -TERMINAL_HAZARD_STEP if is_in_tail[i] else if_uncured
    for i in range(len(risks)):
        odds = exp(-abs(log_odds[i]))
        log_likelihood[i] = -max(log_odds[i], 0.0) - log1p(odds)  # the log prior of being uncured
        cure_gradient[i] = (odds if log_odds[i] > 0 else 1.0) / (1 + odds)
    for i in range(len(risks)):
        if_uncured = latency_gradient[i]
        excess = -np.inf if event[i] else log_odds[i] - if_uncured  # the posterior log odds of cure
        odds = exp(-abs(excess))
        log_likelihood[i] += (log_odds[i] if excess > 0 else if_uncured) + log1p(odds)
        latency_gradient[i] = (odds if excess > 0 else 1.0) / (1 + odds)
    for i in range(len(risks)):
        posterior = latency_gradient[i]
        log_likelihood[i] *= weights[i]
        cure_gradient[i] = weights[i] * (cure_gradient[i] - posterior)
        risks[i] *= weights[i] * posterior
        latency_gradient[i] = weights[i] * event[i] - risks[i] * exposure[i]


@compiled
def _fill_class_terms(
    eta: Matrix, exposure: Matrix, events: Matrix, weights: Vector,
    maximum: Vector, total: Vector, memberships: Matrix, gradient: Matrix, risks: Matrix,
) -> None:  # fmt: skip
    """`memberships` starts as the log priors, and `maximum` ends as the log-likelihood."""
    row_count, cause_count = len(weights), len(events)
    for k in range(len(eta)):
        log_joint, event = memberships[k // cause_count], events[k % cause_count]
        _fill_exponentials(eta[k], risks[k])
        for i in range(row_count):
            log_joint[i] += event[i] * _clip_exponent(eta[k, i]) - risks[k, i] * exposure[k, i]
    for k in range(len(memberships)):
        for i in range(row_count):
            maximum[i] = max(maximum[i], memberships[k, i])
    for k in range(len(memberships)):
        for i in range(row_count):
            memberships[k, i] = exp(memberships[k, i] - maximum[i])
            total[i] += memberships[k, i]
    for i in range(row_count):
        maximum[i] = weights[i] * (maximum[i] + log1p(total[i] - 1))
        total[i] = weights[i] / total[i]
    for k in range(len(memberships)):
        for i in range(row_count):
            memberships[k, i] *= total[i]
    for k in range(len(eta)):
        membership, event = memberships[k // cause_count], events[k % cause_count]
        for i in range(row_count):
            risks[k, i] *= membership[i]
            gradient[k, i] = membership[i] * event[i] - risks[k, i] * exposure[k, i]
