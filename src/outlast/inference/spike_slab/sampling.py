"""Gibbs sampling of which candidate columns have an effect from a slab.

Near-duplicate columns make the posterior multimodal, so no normal approximation describes it. The coefficients are
integrated out, and the state is each column's component. Besides the usual update of one column, a *swap* offers an
effect to every other column, which lets it pass between duplicates in one step.

The random numbers are fixed, and addressed by sweep and column. So a fit is reproducible, and two chains on nearly
equal data couple.
"""

from typing import NamedTuple

import numpy as np

from outlast.numerics.arrays import Index, Matrix, Vector, compiled

MIN_WEIGHT = 1e-100  # in place of a probability that underflows


class Samples(NamedTuple):
    """Averages over a chain. `mean` and `covariance` are those of the slabs' part of the coefficients.

    Attributes:
        conditional_covariance: The part of `covariance` that remains when the components are known.
        memberships: Each column's probability of each component.
        states: Each column's component after each sweep.
        swaps: In row j, the probability that j has an effect and that a swap gives it to each column.
        absent: Given no slab effect in j: the total weight, and weighted sums of score, its square and information.
        present: Given a slab effect in j: the same for the estimate, its square and its variance.
        present_z: The sum of the estimate over its standard error, with those weights.
    """

    mean: Vector
    covariance: Matrix
    conditional_covariance: Matrix
    memberships: Matrix
    states: Index
    swaps: Matrix
    absent: Matrix
    present: Matrix
    present_z: Vector


def sample_effects(
    gram: Matrix, score: Vector, slab_variances: Vector, log_odds: Matrix, start: Index, sweep_count: int
) -> Samples:
    """Run a chain from the components `start`. `gram` and `score` are those without any slab effect.

    `slab_variances` starts with the zero of component 0, and `log_odds` has each column's prior odds against that.
    """
    size = len(score)
    samples = Samples(
        np.zeros(size),
        np.zeros((size, size)),
        np.zeros((size, size)),
        np.zeros(log_odds.shape),
        np.zeros((sweep_count, size), np.intp),
        np.zeros((size, size)),
        np.zeros((size, 4)),
        np.zeros((size, 4)),
        np.zeros(size),
    )
    uniforms = np.random.default_rng(0).random((sweep_count, 3, size))
    orders = uniforms[:, 2].argsort(axis=1)
    workspace = np.empty((3, max(size, len(slab_variances))))
    _run_chain(gram.copy(), score.copy(), slab_variances, log_odds, start.copy(), uniforms, orders, workspace, *samples)
    for total in (samples.mean, samples.covariance, samples.conditional_covariance, samples.memberships, samples.swaps):
        total /= sweep_count
    covariance = samples.covariance - np.outer(samples.mean, samples.mean) + samples.conditional_covariance
    return samples._replace(covariance=covariance)


@compiled
def _run_chain(
    gram: Matrix, score: Vector, variances: Vector, log_odds: Matrix, state: Index, uniforms: Matrix, orders: Index,
    workspace: Matrix, mean: Vector, mean_products: Matrix, conditional_covariance: Matrix, memberships: Matrix,
    states: Index, swaps: Matrix, absent: Matrix, present: Matrix, present_z: Vector,
) -> None:  # fmt: skip
    size, column, weights = len(score), workspace[0], workspace[1]
    for j in range(size):
        if state[j]:
            _change_variance(gram, score, j, variances[state[j]], column)
    for sweep in range(len(states)):
        for j in range(size):
            rest = max(1 - variances[state[j]] * gram[j, j], 1e-14)
            null_score, information = score[j] / rest, max(gram[j, j] / rest, 1e-12)
            for k in range(len(variances)):
                weights[k] = log_odds[j, k] + null_score**2 * variances[k] / (2 + 2 * variances[k] * information)
                column[k] = 1 + variances[k] * information
            component = _draw_index(weights, column, len(variances), uniforms[sweep, 0, j])
            for k in range(len(variances)):
                memberships[j, k] += weights[k]
            _add_moments(absent[j], max(weights[0], MIN_WEIGHT), null_score, information)
            _add_moments(present[j], max(1 - weights[0], MIN_WEIGHT), null_score / information, 1 / information)
            present_z[j] += max(1 - weights[0], MIN_WEIGHT) * null_score / np.sqrt(information)
            if component != state[j]:
                _change_variance(gram, score, j, variances[component] - variances[state[j]], column)
                state[j] = component
        for j in range(size):
            states[sweep, j] = state[j]
        for j in orders[sweep]:
            if states[sweep, j]:
                _swap_effect(
                    gram, score, variances, log_odds, state, j, uniforms[sweep, 1, j], workspace, swaps, absent
                )
        for j in range(size):
            states[sweep, j] = state[j]
            if state[j]:
                variance = variances[state[j]]
                mean[j] += variance * score[j]
                conditional_covariance[j, j] += variance
                for other in range(size):
                    product = variance * variances[state[other]]
                    mean_products[j, other] += product * score[j] * score[other]
                    conditional_covariance[j, other] -= product * gram[j, other]


@compiled
def _swap_effect(
    gram: Matrix, score: Vector, variances: Vector, log_odds: Matrix, state: Index, j: int, uniform: float,
    workspace: Matrix, swaps: Matrix, absent: Matrix,
) -> None:  # fmt: skip
    """Draw the column that holds the effect now in column `j`, among `j` and those without an effect."""
    size, component, variance = len(score), state[j], variances[state[j]]
    totals, weights, scores = workspace[0], workspace[1], workspace[2]
    rest = max(1 - variance * gram[j, j], 1e-14)
    for other in range(size):
        factor = variance * gram[j, other] / rest
        scores[other] = score[other] + factor * score[j]
        totals[other] = 1 + variance * max(gram[other, other] + factor * gram[j, other], 0.0)
        weights[other] = log_odds[other, component] + scores[other] ** 2 * variance / (2 * totals[other])
        if state[other] and other != j:
            weights[other] = -1e300
    target = _draw_index(weights, totals, size, uniform)
    for other in range(size):
        swaps[j, other] += weights[other]
        if other != j and weights[other] > 0:
            cross = gram[j, other] / rest
            factor = variance * cross / totals[other]
            information = max(gram[j, j] / rest - factor * cross, 1e-12)
            _add_moments(absent[j], weights[other], scores[j] - factor * scores[other], information)
    if target != j:
        _change_variance(gram, score, target, variance, totals)
        _change_variance(gram, score, j, -variance, totals)
        state[j], state[target] = 0, component


@compiled
def _draw_index(weights: Vector, totals: Vector, size: int, uniform: float) -> int:
    """Overwrite `weights[:size]` with probabilities in proportion to exp(weights) / sqrt(totals), and draw one."""
    largest = -np.inf
    for index in range(size):
        largest = max(largest, weights[index])
    total = 0.0
    for index in range(size):
        exponent = weights[index] - largest
        weights[index] = np.exp(exponent) / np.sqrt(totals[index]) if exponent > -200 else 0.0
        total += weights[index]
    drawn = 0
    for index in range(size):
        weights[index] /= total
        if uniform >= 0 and weights[index] > 0:
            drawn = index
        uniform -= weights[index]
    return drawn


@compiled
def _change_variance(gram: Matrix, score: Vector, j: int, change: float, column: Vector) -> None:
    """Update `gram` and `score` for a `change` in the prior variance of column `j`."""
    size = len(score)
    factor = change / max(1 + change * gram[j, j], 1e-14)
    move = factor * score[j]
    for a in range(size):
        column[a] = gram[j, a]
    for a in range(size):
        score[a] -= move * column[a]
        scaled = factor * column[a]
        for b in range(size):
            gram[a, b] -= scaled * column[b]


@compiled
def _add_moments(sums: Vector, weight: float, value: float, other: float) -> None:
    sums[0] += weight
    sums[1] += weight * value
    sums[2] += weight * value * value
    sums[3] += weight * other
