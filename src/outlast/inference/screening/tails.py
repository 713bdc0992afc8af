"""A column's score as a short sum of independent terms, for the saddlepoint approximation to its tail.

The score is the sum over rows of x * (response - mean), where x is the column less its projection on the adjusters.
Rows with nearly the same x and probability are merged into one term, as are each stratum's non-carriers. The variance
that merging loses becomes a normal term, so that the total is the exact information.
"""

import numpy as np

from outlast.inference.screening.columns import ColumnBlock, list_carriers
from outlast.inference.screening.null_model import NullModel
from outlast.numerics.arrays import Matrix, Vector, compiled

VALUE_BINS = 64
PROBABILITY_BINS = 16  # each one unit of log odds wide
NORMAL_TERM_SCALE = 1e-5  # of x; a sum of so many small terms is normal


@compiled
def group_score_terms(
    null: NullModel, block: ColumnBlock, column: int, projection: Vector, information: float
) -> Matrix:
    """Return three rows: each term's x, the variance of its response, and its probability.

    The terms are scaled to a total variance of 1.
    """
    weight, basis, probability, strata = null.weight, null.basis, null.probability, null.strata
    stratum_count = len(null.stratum_weight)
    rows, x = np.empty(len(weight), np.intp), np.empty(len(weight) + stratum_count)
    count = list_carriers(block, column, rows, x)
    stratum_means = np.zeros(stratum_count)
    for c in range(count):
        stratum_means[strata[rows[c]]] += weight[rows[c]] * x[c]
    stratum_means /= null.stratum_weight
    # Of weight * x, weight, and weight * probability, over each stratum's non-carriers.
    other_x, other_weight = np.zeros(stratum_count), null.stratum_weight.copy()
    other_probability = null.stratum_probability * null.stratum_weight
    for c in range(count):
        i, stratum = rows[c], strata[rows[c]]
        fitted = stratum_means[stratum]
        for a in range(len(projection)):
            fitted += basis[i, a] * projection[a]
        x[c] -= fitted
        other_x[stratum] -= weight[i] * x[c]
        other_weight[stratum] -= weight[i]
        other_probability[stratum] -= weight[i] * probability[i]
    for stratum in range(stratum_count):
        if other_weight[stratum] < 1e-9 * null.stratum_weight[stratum]:
            other_weight[stratum] = 0.0
        x[count + stratum] = other_x[stratum] / other_weight[stratum] if other_weight[stratum] else 0.0

    low, high = x[: count + stratum_count].min(), x[: count + stratum_count].max()
    bins_per_unit = (VALUE_BINS - 0.5) / max(high - low, 1e-300)
    sums = np.zeros((VALUE_BINS * PROBABILITY_BINS, 3))
    for c in range(count + stratum_count):
        term_weight = weight[rows[c]] if c < count else other_weight[c - count]
        if term_weight > 0:
            p = (
                probability[rows[c]]
                if c < count
                else min(max(other_probability[c - count] / term_weight, 0), 1 - 1e-12)
            )
            index = int((x[c] - low) * bins_per_unit) * PROBABILITY_BINS + _find_probability_bin(p)
            sums[index, 0] += term_weight * x[c]
            sums[index, 1] += term_weight
            sums[index, 2] += term_weight * p
    return _build_terms(sums, information, NORMAL_TERM_SCALE * max(high, -low))


@compiled
def _find_probability_bin(p: float) -> int:
    if p == 0:
        return 0
    return int(min(max(np.log(p / (1 - p)) + PROBABILITY_BINS / 2, 0.0), PROBABILITY_BINS - 1.0))


@compiled
def _build_terms(sums: Matrix, information: float, normal_x: float) -> Matrix:
    """Return the terms of the occupied bins of `sums`, followed by the normal term."""
    occupied = np.flatnonzero(sums[:, 1])
    terms, variance = np.zeros((3, len(occupied) + 1)), 0.0
    for t, index in enumerate(occupied):
        weight = sums[index, 1]
        terms[0, t], terms[1, t], terms[2, t] = sums[index, 0] / weight, weight, sums[index, 2] / weight
        variance += terms[0, t] ** 2 * weight
    terms[0, -1], terms[1, -1] = normal_x, max(information - variance, 1e-6 * information) / normal_x**2
    # The terms ignore the risk sets' means, and so can have more variance than the score.
    terms[0] /= np.sqrt(variance + normal_x**2 * terms[1, -1])
    return terms
