"""Cox's partial likelihood.

A risk set has total risk S0 = sum of weight * exp(eta), of which D0 belongs to its d tied events, whose weights sum to
W. Efron's method counts the set d times, with denominators S0 - f D0 for f = 0, 1/d, ... and weight W/d each;
Breslow's has f = 0. With S1 and D1 the corresponding sums of risk * x, the information is

    sum over rows of expected * x x'  -  sum over sets and f of (W/d) m m',   m = (S1 - f D1) / (S0 - f D0).

A matrix named `sums` has one row of S1 for each set, followed by one row of D1 for each set with tied events.
`tied_row[k]` is the index of set k's row of D1, or 0 if it has none.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from outlast.data.risk_sets.sets import RiskSets, accumulate_backwards, add_rows_at_risk
from outlast.families.base import MAX_ETA, Point, compute_effective_size
from outlast.numerics import linalg
from outlast.numerics.arrays import CompressedMatrix, Index, Mask, Matrix, RowSelection, Vector, compiled
from outlast.numerics.exponential import exp
from outlast.numerics.implicit_matrix import ImplicitMatrix
from outlast.numerics.memory import require_dense_memory
from outlast.numerics.sparse_matrix import SparseMatrix, build_indicators, split_wide_columns


@dataclass(slots=True)
class CoxPoint(Point):
    """`curvature` is each row's weighted expected number of events, and `risk` its weight * exp(eta + offset).

    `set_values` has a column per risk set and the rows S0, D0, `hazard`, `tie_adjustment` and the cumulative hazard.
    """

    risk: Vector
    set_values: Matrix
    cached_moments: Matrix | None = None
    cached_means: tuple[Matrix, Matrix] | None = None  # X and its scaled means, valid for one reuse

    @property
    def hazard(self) -> Vector:
        """The increment of the baseline cumulative hazard at each risk set."""
        return self.set_values[2]

    @property
    def tie_adjustment(self) -> Vector:
        """The part of `hazard` to which, under Efron's method, the set's events are not exposed."""
        return self.set_values[3]


class CoxFamily:
    """Implements `Family` with the baseline hazard of each stratum profiled out."""

    def __init__(self, sets: RiskSets, efron: bool = True, offset: Vector | None = None) -> None:
        self.sets = sets
        self.efron = efron
        self.offset = offset
        self.weight = sets.weight
        self._denominator_counts = sets.event_counts if efron else np.minimum(sets.event_counts, 1)
        tied_sets = (self._denominator_counts > 1).nonzero()[0]
        self._tied_set_count = len(tied_sets)
        self._tied_row = np.zeros(len(sets), np.intp)
        self._tied_row[tied_sets] = np.arange(len(sets), len(sets) + len(tied_sets))
        self._layout = (sets.event, sets.first, sets.last, sets.is_stratum_start, sets.event_weight)

    @property
    def effective_size(self) -> float:
        return compute_effective_size(self.weight[self.sets.event])

    @property
    def informative_rows(self) -> Mask:
        return self.sets.event

    def evaluate(self, eta: Vector) -> CoxPoint:
        predictor = eta if self.offset is None else eta + self.offset
        row_values, set_values = np.empty((3, len(eta))), np.empty((5, len(self._tied_row)))
        loss = evaluate_partial_likelihood(
            predictor, self.weight, *self._layout, self._denominator_counts, row_values, set_values
        )
        return CoxPoint(eta, loss, row_values[0], row_values[1], row_values[2], set_values)

    def compute_information(self, X: Matrix, point: CoxPoint, extra: Vector | None = None) -> Matrix:
        curvature = point.curvature if extra is None else point.curvature + extra
        if isinstance(X, SparseMatrix):
            return self._subtract_mean_products(X, point, X.compute_gram(curvature))
        means = self._compute_scaled_means(X, point)
        point.cached_means = X, means
        return linalg.compute_gram(X, curvature) - linalg.compute_gram(means)

    def compute_hessian_diagonal(self, point: CoxPoint) -> Vector:
        a, b, c = self._get_moments(point)
        absorbed = self.sets.sum_while_at_risk(a)
        absorbed[self.sets.event] -= (2 * b - c)[self.sets.last[self.sets.event] - 1]
        return np.clip(point.curvature - point.risk**2 * absorbed, 0, point.curvature)

    def centre_columns(self, X: Matrix, weights: Vector) -> Matrix:
        weights = self.compute_centring_weights(weights)
        stratum_count = len(self.sets.starts) - 1
        if stratum_count == 1:
            return X - linalg.rmatvec(X, weights)
        if isinstance(X, SparseMatrix):
            return X.centre_within_groups(self.sets.strata, stratum_count, weights)
        centred = np.empty(X.shape)
        _centre_within_strata(X, self.sets.strata, weights, np.zeros((stratum_count, X.shape[1])), centred)
        return centred

    def compute_centring_weights(self, weights: Vector) -> Vector:
        return weights / np.maximum(np.bincount(self.sets.strata, weights), 1e-300)[self.sets.strata]

    def compute_row_losses(self, point: CoxPoint, rows: RowSelection, eta: Vector) -> Vector:
        change = np.minimum(eta - point.eta[rows], MAX_ETA)
        return point.curvature[rows] * np.exp(change) - self.weight[rows] * self.sets.event[rows] * change

    def compute_score_residuals(self, X: Matrix, point: CoxPoint) -> Matrix:
        if isinstance(X, SparseMatrix):
            apply = partial(self.compute_score_residuals, point=point)
            return ImplicitMatrix(X, apply, partial(self._apply_transposed_residuals, point=point))
        sets = self.sets
        sums = self._sum_risk_sets(X, point)
        means, residuals = np.empty(sums.shape), np.empty(X.shape)
        layout = (sets.is_stratum_start, self._tied_row)
        _accumulate_means(self._get_moments(point), point.set_values, sets.event_weight, *layout, sums, means)
        row_values = (point.risk, point.gradient, self.weight, sets.event, sets.first, sets.last)
        _fill_residuals(X, *row_values, *layout, sums, means, residuals)
        return residuals

    def compute_risk_set_means(self, X: Matrix, point: CoxPoint) -> Matrix:
        """Return the risk-weighted mean of `X` in each set, averaged over its denominators."""
        sums = self._sum_risk_sets(X, point)
        totals = point.hazard[:, None] * sums[: len(self.sets)] - point.tie_adjustment[:, None] * sums[self._tied_row]
        return totals / self.sets.event_weight[:, None]

    def compute_hazard_sensitivity(self, X: Matrix, point: CoxPoint) -> tuple[Vector, Matrix]:
        """Return the variance of each baseline increment, and minus the gradient of its log in the coefficients."""
        variance = self._get_moments(point)[0]
        means = self._compute_scaled_means(X, point)[: len(self.sets)]
        means *= (np.sqrt(variance) / point.hazard)[:, None]
        return variance, means

    def compute_time_weighted_score(self, X: Matrix, point: CoxPoint, factor: Vector) -> Vector:
        """Return the score with each set's contribution multiplied by its entry of `factor`."""
        observed = self.weight * self.sets.event * factor[self.sets.last - 1]
        return linalg.rmatvec(X, observed - self._compute_expected_events(point, factor))

    def compute_time_weighted_information(self, X: Matrix, point: CoxPoint, factors: list[Vector]) -> list[Matrix]:
        """Return the information with each set's contribution multiplied by each of the non-negative `factors`."""
        means = self._compute_scaled_means(X, point)
        return [
            linalg.compute_gram(X, self._compute_expected_events(point, factor))
            - linalg.compute_gram(means, np.append(factor, factor[self._tied_row > 0]))
            for factor in factors
        ]

    def _get_moments(self, point: CoxPoint) -> Matrix:
        """Return each set's sums a, b and c of (W/d) f^n / (S0 - f D0)^2, for n = 0, 1 and 2."""
        if point.cached_moments is None:
            point.cached_moments = np.empty((3, len(self._tied_row)))
            _fill_moments(point.set_values, self._denominator_counts, self.sets.event_weight, point.cached_moments)
        return point.cached_moments

    def _compute_expected_events(self, point: CoxPoint, factor: Vector) -> Vector:
        exposure = self.sets.sum_while_at_risk(factor * point.hazard)
        if self._tied_set_count:
            exposure = exposure - self.sets.event * (factor * point.tie_adjustment)[self.sets.last - 1]
        return point.risk * exposure

    def _compute_scaled_means(self, X: Matrix, point: CoxPoint) -> Matrix:
        """Return a matrix with the shape of `sums` whose Gram matrix is the sum of (W/d) m m'."""
        cached, point.cached_means = point.cached_means, None
        if cached is not None and cached[0] is X:
            return cached[1]
        means = self._sum_risk_sets(X, point)
        _scale_sums(self._get_moments(point), self._tied_row, means)
        return means

    def _sum_risk_sets(self, X: Matrix, point: CoxPoint) -> Matrix:
        if not isinstance(X, SparseMatrix):
            return self._sum_dense_risk_sets(X, point)
        shape = len(self._tied_row) + self._tied_set_count, X.shape[1]
        require_dense_memory(*shape, "round the event times, so that fewer are distinct")
        sums, increments = np.empty(shape), X.combine_rows(self._build_scatter(point))
        for columns in split_wide_columns(*increments.shape):
            sums[:, columns] = self._accumulate(increments[:, columns])
        return sums

    # For sparse columns, `sums` is `_accumulate(_build_scatter(point) @ X)`, and only the second factor is stored.

    def _build_scatter(self, point: CoxPoint) -> CompressedMatrix:
        """Return the map from the rows to each set's increment of S1 over the next set's, and to each D1."""
        sets, count = self.sets, len(self._tied_row) + self._tied_set_count
        exit_sets, risk = np.maximum(sets.last - 1, 0), point.risk * (sets.last > sets.first)
        tied_rows = self._tied_row[exit_sets]
        exits = build_indicators(exit_sets, count, risk)
        entries = build_indicators(np.maximum(sets.first - 1, 0), count, risk * ~sets.is_stratum_start[sets.first])
        return (exits - entries + build_indicators(tied_rows, count, risk * (sets.event & (tied_rows > 0)))).T

    def _accumulate(self, increments: Matrix) -> Matrix:
        sums = increments.copy()
        accumulate_backwards(sums, self.sets.is_stratum_start)
        return sums

    def _accumulate_transposed(self, sums: Matrix) -> Matrix:
        return np.concatenate((self.sets.accumulate_steps(sums[: len(self.sets)]), sums[len(self.sets) :]))

    def _weight_sums(self, sums: Matrix, point: CoxPoint) -> Matrix:
        """Return each set's S1 and D1 multiplied by [[a, -b], [-b, c]]."""
        (a, b, c), tied = self._get_moments(point)[:, :, None], np.flatnonzero(self._tied_row)
        totals, event_totals = sums[: len(a)], sums[len(a) :]
        weighted = np.concatenate((a * totals, c[tied] * event_totals - b[tied] * totals[tied]))
        weighted[tied] -= b[tied] * event_totals
        return weighted

    def _subtract_mean_products(self, X: SparseMatrix, point: CoxPoint, gram: Matrix) -> Matrix:
        """Subtract the sum of (W/d) m m' from `gram`, in time proportional to the entries of `X` times its width."""
        increments = X.combine_rows(self._build_scatter(point))
        for columns in split_wide_columns(*increments.shape):
            weighted = self._weight_sums(self._accumulate(increments[:, columns]), point)
            gram[columns] -= increments.rmatmul(self._accumulate_transposed(weighted).T)
        return linalg.copy_upper_to_lower(gram)

    def _apply_transposed_residuals(self, values: Matrix, point: CoxPoint) -> Matrix:
        """Multiply `values` by the transpose of the linear map from a column to its score residuals."""
        sets, tied = self.sets, self._tied_row > 0
        weighted = self._weight_sums(self._sum_dense_risk_sets(values, point), point)
        event_means = sets.sum_events(self.weight[:, None] * values) / sets.event_weight[:, None]
        weighted[: len(sets)] -= point.hazard[:, None] * event_means
        weighted[len(sets) :] += point.tie_adjustment[tied, None] * event_means[tied]
        return self._spread_sums(weighted, point) - point.gradient[:, None] * values

    def _spread_sums(self, sums: Matrix, point: CoxPoint) -> Matrix:
        """Multiply `sums` by the transpose of the linear map `_sum_risk_sets`."""
        return self._build_scatter(point).T @ self._accumulate_transposed(sums)

    def _sum_dense_risk_sets(self, X: Matrix, point: CoxPoint) -> Matrix:
        sums = np.zeros((len(self._tied_row) + self._tied_set_count, X.shape[1]))
        add_rows_at_risk(X, point.risk, self.sets.first, self.sets.last, self.sets.is_stratum_start, sums)
        if self._tied_set_count:
            _add_tied_rows(X, point.risk, self.sets.event, self.sets.last, self._tied_row, sums)
        return sums


@compiled
def _centre_within_strata(X: Matrix, strata: Index, weights: Vector, means: Matrix, centred: Matrix) -> None:
    for i in range(len(X)):
        stratum, weight = strata[i], weights[i]
        for j in range(X.shape[1]):
            means[stratum, j] += weight * X[i, j]
    for i in range(len(X)):
        stratum = strata[i]
        for j in range(X.shape[1]):
            centred[i, j] = X[i, j] - means[stratum, j]


@compiled
def evaluate_partial_likelihood(
    eta: Vector, weight: Vector, event: Mask, first: Index, last: Index, is_stratum_start: Mask,
    event_weight: Vector, denominator_counts: Index, row_values: Matrix, set_values: Matrix,
) -> float:  # fmt: skip
    """Fill `row_values` and `set_values`, and return the loss. Row i is at risk in the sets first[i] <= k < last[i]."""
    gradient, expected, risk = row_values[0], row_values[1], row_values[2]
    total_risk, event_risk = set_values[0], set_values[1]
    hazard, tie_adjustment, cumulative_hazard = set_values[2], set_values[3], set_values[4]
    for k in range(len(hazard)):
        total_risk[k] = event_risk[k] = 0.0
    loss = 0.0
    for i in range(len(eta)):
        clipped = min(max(eta[i], -MAX_ETA), MAX_ETA)
        risk[i] = weight[i] * exp(clipped)
        loss -= event[i] * weight[i] * clipped
    for i in range(len(eta)):
        if last[i] > first[i]:
            total_risk[last[i] - 1] += risk[i]
            event_risk[last[i] - 1] += event[i] * risk[i]
            if not is_stratum_start[first[i]]:
                total_risk[first[i] - 1] -= risk[i]
    running_risk = running_hazard = 0.0
    for k in range(len(hazard) - 1, -1, -1):
        running_risk += total_risk[k]
        total_risk[k] = max(running_risk, event_risk[k])  # subtracting delayed entries can round below event_risk
        if is_stratum_start[k]:
            running_risk = 0.0
    product = 1.0  # of denominators with weight 1, which share one logarithm
    for k in range(len(hazard)):
        fraction = 1.0 if denominator_counts[k] == 1 else 1 / denominator_counts[k]
        term_weight = event_weight[k] * fraction
        increment = adjustment = 0.0
        for tie in range(denominator_counts[k]):
            denominator = total_risk[k] - tie * fraction * event_risk[k]
            term = term_weight / denominator
            increment += term
            adjustment += tie * fraction * term
            if term_weight == 1.0 and 1e-150 < product < 1e150:
                product *= denominator
            else:
                loss += term_weight * np.log(denominator) + np.log(product)
                product = 1.0
        running_hazard = increment + (0.0 if is_stratum_start[k] else running_hazard)
        hazard[k], tie_adjustment[k], cumulative_hazard[k] = increment, adjustment, running_hazard
    for i in range(len(eta)):
        exposure = 0.0
        if last[i] > first[i]:
            exposure = cumulative_hazard[last[i] - 1] - event[i] * tie_adjustment[last[i] - 1]
            if not is_stratum_start[first[i]]:
                exposure -= cumulative_hazard[first[i] - 1]
        expected[i] = risk[i] * exposure
        gradient[i] = expected[i] - event[i] * weight[i]
    return loss + np.log(product)


@compiled
def _fill_moments(set_values: Matrix, denominator_counts: Index, event_weight: Vector, moments: Matrix) -> None:
    for k in range(len(denominator_counts)):
        a = b = c = 0.0
        fraction = 1 / denominator_counts[k]
        for tie in range(denominator_counts[k]):
            f = tie * fraction
            denominator = set_values[0, k] - f * set_values[1, k]
            term = event_weight[k] * fraction / (denominator * denominator)
            a, b, c = a + term, b + term * f, c + term * f * f
        moments[0, k], moments[1, k], moments[2, k] = a, b, c


@compiled
def _add_tied_rows(X: Matrix, risk: Vector, event: Mask, last: Index, tied_row: Index, sums: Matrix) -> None:
    for i in range(len(X)):
        if event[i] and tied_row[last[i] - 1]:
            target = tied_row[last[i] - 1]
            row_risk = risk[i]
            for j in range(X.shape[1]):
                sums[target, j] += row_risk * X[i, j]


@compiled
def _scale_sums(moments: Matrix, tied_row: Index, sums: Matrix) -> None:
    """Multiply each set's S1 and D1 by the Cholesky factor of [[a, -b], [-b, c]]."""
    for k in range(len(tied_row)):
        tied = tied_row[k]
        if tied:
            slope = moments[1, k] / moments[0, k]
            tied_scale = np.sqrt(max(moments[2, k] - slope * moments[1, k], 0.0))
            for j in range(sums.shape[1]):
                sums[k, j] -= slope * sums[tied, j]
                sums[tied, j] *= tied_scale
        scale = np.sqrt(moments[0, k])
        for j in range(sums.shape[1]):
            sums[k, j] *= scale


@compiled
def _accumulate_means(
    moments: Matrix, set_values: Matrix, event_weight: Vector, is_stratum_start: Mask, tied_row: Index, sums: Matrix,
    means: Matrix,
) -> None:  # fmt: skip
    """Overwrite S1 in `sums` with the cumulative sum of hazard * m within each stratum.

    `means` receives each set's mean and, in the rows of D1, the tie adjustment of hazard * m.
    """
    for k in range(len(tied_row)):
        a, b, c = moments[0, k], moments[1, k], moments[2, k]
        hazard, adjustment = set_values[2, k] / event_weight[k], set_values[3, k] / event_weight[k]
        tied = tied_row[k]
        for j in range(sums.shape[1]):
            s1, d1 = sums[k, j], sums[tied, j] if tied else 0.0
            means[k, j] = hazard * s1 - adjustment * d1
            sums[k, j] = a * s1 - b * d1 + (0.0 if is_stratum_start[k] else sums[k - 1, j])
            if tied:
                means[tied, j] = b * s1 - c * d1


@compiled
def _fill_residuals(
    X: Matrix, risk: Vector, gradient: Vector, weight: Vector, event: Mask, first: Index, last: Index,
    is_stratum_start: Mask, tied_row: Index, cumulative: Matrix, means: Matrix, residuals: Matrix,
) -> None:  # fmt: skip
    """Fill the score residuals from the results of `_accumulate_means`. The inner loop has no branches."""
    for i in range(len(X)):
        exit_set, entry_set = max(last[i] - 1, 0), max(first[i] - 1, 0)
        tied = tied_row[exit_set]
        exit_risk = risk[i] * (last[i] > first[i])
        entry_risk, tied_risk = exit_risk * (not is_stratum_start[first[i]]), exit_risk * (event[i] and tied > 0)
        event_weight, row_gradient = event[i] * weight[i], gradient[i]
        for j in range(X.shape[1]):
            expected = exit_risk * cumulative[exit_set, j] - entry_risk * cumulative[entry_set, j]
            expected -= tied_risk * means[tied, j]
            residuals[i, j] = expected - event_weight * means[exit_set, j] - row_gradient * X[i, j]
