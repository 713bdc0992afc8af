"""The fit of the adjusters alone, as the arrays from which any column's score test follows.

With the residuals r and the Hessian H of the loss in the linear predictor, a column g has the score g'r and the
information g'Hg - |g'HA|^2, where the columns of A span the adjusters and A'HA = I. H is diagonal, except that for Cox
each risk set subtracts a quadratic form in two sums of risk * g: `total` over its rows, and `tied` over its events.
"""

from typing import NamedTuple

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.inference.screening.fits import MAX_ETA, AdjusterFit
from outlast.inference.screening.inputs import ScreeningData
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

MIN_EIGENVALUE = 1e-11  # of the adjusters' information, relative to the largest


class RiskTerms(NamedTuple):
    """The risk sets' part of the Hessian. For other families than Cox there are no sets.

    Attributes:
        risk: Each row's relative hazard; zero if it is never at risk.
        set_weights: For each set, the (a, b, c) of Efron's a total^2 - 2 b total tied + c tied^2.
        entry_rows: The rows with delayed entry, latest first. The first entry_stops[k] of them enter after set k.
    """

    risk: Vector
    event: Vector
    first: Index
    last: Index
    is_stratum_start: Mask
    set_weights: Matrix
    entry_rows: Index
    entry_stops: Index


class NullModel(NamedTuple):
    """One entry per row, except in the strata's two fields. The rows are sorted by their last risk set, latest first.

    Attributes:
        order: The index of each row in the table.
        loadings: The residuals, followed by the columns of HA.
        weight: The diagonal part of H: the variance of the row's response.
        basis: A, centred within each stratum.
        probability: The fitted probability for logistic regression, and otherwise zero.
        stratum_weight: The total weight of each stratum.
        stratum_probability: The weighted mean of `probability` in each stratum.
    """

    order: Index
    loadings: Matrix
    weight: Vector
    basis: Matrix
    probability: Vector
    strata: Index
    stratum_weight: Vector
    stratum_probability: Vector
    risk_terms: RiskTerms


def build_null_model(data: ScreeningData, fit: AdjusterFit) -> NullModel:
    Z, strata = data.adjusters, data.strata.astype(np.intp)
    gradient, weight, _, coef, _ = fit
    risk = np.exp(np.clip(Z @ coef, -MAX_ETA, MAX_ETA)) * (data.outcome.last > data.outcome.first)
    set_weights = np.zeros((0, 3)) if data.risk_sets is None else _compute_set_weights(data.risk_sets, risk)
    HZ = weight[:, None] * Z
    if data.risk_sets is not None and Z.size:
        HZ -= _multiply_by_risk_terms(data.risk_sets, risk, set_weights, Z)
    eigenvalues, eigenvectors = np.linalg.eigh(Z.T @ HZ)
    is_estimable = eigenvalues > MIN_EIGENVALUE * eigenvalues.max(initial=1.0)
    whitening = eigenvectors[:, is_estimable] / np.sqrt(eigenvalues[is_estimable])
    basis, HA = Z @ whitening, HZ @ whitening
    residuals = HA @ (basis.T @ gradient) - gradient  # removes the score that the solver's tolerance leaves
    stratum_weight = np.maximum(np.bincount(strata, weight), 1e-300)
    if basis.size:
        basis -= (sum_by_group(weight[:, None] * basis, strata, len(stratum_weight)) / stratum_weight[:, None])[strata]
    probability = np.clip(gradient + data.outcome.y, 0.0, 1 - 1e-12) * (data.family == "logistic")
    stratum_probability = np.bincount(strata, weight * probability) / stratum_weight
    order, (event, first, last, _) = np.argsort(-data.outcome.last, kind="stable"), data.outcome
    loadings = np.column_stack([residuals, HA])
    loadings, weight, risk, event, first, last = _interleave_rows(order, loadings, weight, risk, event, first, last)
    entry_rows = np.flatnonzero((last > first) & ~data.outcome.is_stratum_start[first])
    entry_rows = entry_rows[np.argsort(-first[entry_rows], kind="stable")]
    entry_stops = np.searchsorted(-first[entry_rows], -np.arange(len(set_weights)))
    terms = RiskTerms(risk, event, first, last, data.outcome.is_stratum_start, set_weights, entry_rows, entry_stops)
    basis, probability, strata = (array.take(order, axis=0) for array in (basis, probability, strata))
    return NullModel(order, loadings, weight, basis, probability, strata, stratum_weight, stratum_probability, terms)


def _interleave_rows(order: Index, *arrays: Matrix) -> list[Matrix]:
    """Return each of `arrays` in `order`, as a field of one record array, so that a carrier's values are adjacent."""
    records = np.empty(len(order), [("", array.dtype, array.shape[1:]) for array in arrays])
    fields = [records[f"f{index}"] for index in range(len(arrays))]
    for field, array in zip(fields, arrays, strict=True):
        field[:] = array.take(order, axis=0)
    return fields


def _compute_set_weights(sets: RiskSets, risk: Vector) -> Matrix:
    counts, tied = sets.event_counts, sets.sum_events(risk)
    total = np.maximum(sets.sum_at_risk(risk), tied)
    indices = np.repeat(np.arange(len(sets)), counts)  # one for each event
    fraction = (np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]) / counts[indices]
    squared_increment = (total[indices] - fraction * tied[indices]) ** -2.0
    return np.column_stack([np.bincount(indices, squared_increment * fraction**power) for power in range(3)])


def _multiply_by_risk_terms(sets: RiskSets, risk: Vector, set_weights: Matrix, Z: Matrix) -> Matrix:
    """Return the product of `Z` and the matrix that the risk sets subtract from H."""
    weighted = risk[:, None] * Z
    total, tied = sets.sum_at_risk(weighted), sets.sum_events(weighted)
    a, b, c = set_weights.T[:, :, None]
    product = sets.sum_while_at_risk(a * total - b * tied)
    product[sets.event] -= (b * total - c * tied)[sets.last[sets.event] - 1]
    return risk[:, None] * product
