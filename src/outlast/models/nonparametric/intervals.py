"""The nonparametric maximum-likelihood baseline for interval-censored times, with or without covariates.

The cumulative hazard can increase only in the innermost intervals: those from some row's lower end to an upper end,
with no other end between. An exact time is such an interval of zero width. With phi the log cumulative hazard after
each, a row's likelihood is the probability that an extreme-value variable lies between eta + phi at its two ends. Its
logarithm is jointly concave in the coefficients and phi, under the constraint that phi is nondecreasing.

Two steps alternate. The convex minorant step, an isotonic regression, decides where phi increases. The Newton step
then updates the coefficients and the distinct levels of phi together.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy
from scipy import sparse

from outlast.data.outcome import Outcome
from outlast.errors import ConvergenceError, InputError
from outlast.families.distributions import EXTREME_VALUE, IntervalTerms, compute_interval_terms
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, RowSelection, Vector
from outlast.numerics.grouping import sum_by_group

TOLERANCE = 1e-10  # of the predicted gain in log-likelihood, per unit of weight
COARSE_TOLERANCE = 1e-2
MIN_PHI_STEP = 1e-11  # a smaller increase is rounding error
MAX_ITERATIONS = 500
MAX_MINORANT_STEPS = 6
MAX_BANDED_FLOPS = 3e8
MAX_EXACT_VARIANCES = 400  # the variances of further levels are interpolated


class InnermostIntervals:
    """Interval k runs from left[k] to right[k], and stratum s has the intervals starts[s] <= k < starts[s + 1].

    Row i contains the intervals from first[i] to high[i], inclusive. low[i] is the preceding one in its stratum, or
    len(self) if there is none. `is_free` is false for each stratum's last interval, after which phi is infinite;
    `spans` has the other intervals of each stratum. `initial_mass` spreads each row's weight evenly over its intervals.
    """

    def __init__(self, y: Outcome, weight: Vector, strata: Index | None = None) -> None:
        if y.entry is not None and y.entry.any():
            raise InputError(
                "A free baseline cannot be fitted to intervals with delayed entry; use Parametric('spline')."
            )
        lower = y.time if y.lower is None else y.lower
        times, inverse = np.unique(np.r_[lower, np.where(y.event, y.time, np.inf)], return_inverse=True)
        is_distinct = np.r_[True, times[1:] > times[:-1] * (1 + y.tolerance)]
        times = times[is_distinct]
        lower_rank, upper_rank = (np.cumsum(is_distinct) - 1)[inverse].reshape(2, -1)
        stratum = np.zeros(len(y), np.intp) if strata is None else strata
        # Keys sort by stratum, by time, and then as closed lower end (0), upper end (1), open lower end (2).
        is_closed = y.event & ((lower_rank == upper_rank) | (lower == 0))
        lower_key = 3 * (lower_rank + stratum * len(times)) + 2 * ~is_closed
        upper_key = 3 * (upper_rank + stratum * len(times)) + 1
        keys = np.unique(np.r_[lower_key, upper_key])
        stops = np.flatnonzero((keys[1:] % 3 == 1) & (keys[:-1] % 3 != 1)) + 1
        self.left, self.right = (times[keys[index] // 3 % len(times)] for index in (stops - 1, stops))
        self.starts = np.searchsorted(keys[stops] // 3 // len(times), np.arange(stratum.max() + 2))
        self.first = np.searchsorted(keys[stops], lower_key)
        self.high = np.searchsorted(keys[stops], upper_key, side="right") - 1
        self.low = np.where(self.first > self.starts[stratum], self.first - 1, len(stops))
        self.weight = weight
        self.spans = [slice(start, stop - 1) for start, stop in pairwise(self.starts) if stop > start + 1]
        self.is_free = ~np.isin(np.arange(len(stops)), self.starts - 1)
        mass = weight / (self.high + 1 - self.first)
        mass_changes = np.bincount(self.first, mass, len(stops) + 1) - np.bincount(self.high + 1, mass)
        self.initial_mass = np.cumsum(mass_changes)[:-1]

    def __len__(self) -> int:
        return len(self.left)

    def compute_initial_phi(self) -> Vector:
        """Return phi for `initial_mass`. An extra last entry, -inf, is phi before a stratum's first interval."""
        phi = np.append(np.full(len(self), np.inf), -np.inf)
        for span in self.spans:
            mass = np.maximum(self.initial_mass[span.start : span.stop + 1], 1e-9 * self.weight.mean())
            phi[span] = np.log(-np.log1p(-np.cumsum(mass[:-1]) / mass.sum()))
        return phi

    def compute_phi(self, steps: Vector) -> Vector:
        """Return phi for the increments `steps` of the cumulative hazard."""
        phi = np.append(np.full(len(self), np.inf), -np.inf)
        for span in self.spans:
            phi[span] = np.log(np.maximum(np.cumsum(steps[span]), 1e-300))
        return phi

    def compute_steps(self, totals: Vector | Matrix) -> Vector | Matrix:
        """Return the differences of cumulative `totals` along the first axis, restarting in each stratum."""
        steps = np.diff(totals, axis=0, prepend=0.0)
        starts = self.starts[:-1][np.diff(self.starts) > 0]
        steps[starts] = totals[starts]
        return steps

    def compute_terms(self, eta: Vector, phi: Vector, rows: RowSelection = slice(None)) -> IntervalTerms:
        """Return the log-likelihood of `rows`, whose predictors are `eta`, and its derivatives in the two ends."""
        return compute_interval_terms(EXTREME_VALUE, eta + phi[self.low[rows]], eta + phi[self.high[rows]])

    def sum_by_interval(self, at_low: Vector, at_high: Vector) -> Vector:
        """Return, for each entry of phi, the weighted sum of the values of the row ends that refer to it."""
        size = len(self) + 1
        return np.bincount(self.low, self.weight * at_low, size) + np.bincount(self.high, self.weight * at_high, size)


class _Iterate(NamedTuple):
    coef: Vector
    phi: Vector
    eta: Vector
    terms: IntervalTerms
    objective: float


class IntervalFit:
    """The maximum of the log-likelihood less predictor_penalty / 2 times the weighted sum of squares of X @ coef.

    The search starts at `coef` and, if it is given, at `phi`.

    Attributes
    ----------
    information
        The information matrix of the coefficients, with the baseline profiled out.
    hazard
        The cumulative hazard after each interval. It is stored as 0 after a stratum's last, where it is infinite.
    slopes
        Minus the derivative of the profiled phi in the coefficients, as intervals by coefficients.
    """

    def __init__(
        self, intervals: InnermostIntervals, X: Matrix, coef: Vector, offset: Vector | float = 0.0,
        predictor_penalty: float = 0.0, precise: bool = True, phi: Vector | None = None,
    ) -> None:  # fmt: skip
        self._intervals = intervals
        self._X = X
        self._offset = offset
        self._row_penalty = predictor_penalty * intervals.weight
        self._mean_weight = intervals.weight.mean()
        self._state = self._evaluate(coef, intervals.compute_initial_phi() if phi is None else phi)
        if not np.isfinite(self._state.objective):
            self._state = self._evaluate(np.zeros_like(coef), intervals.compute_initial_phi())
        tolerance = (TOLERANCE if precise else COARSE_TOLERANCE) * self._mean_weight
        for _ in range(MAX_ITERATIONS):
            previous = self._state.objective
            for step in range(MAX_MINORANT_STEPS):  # each leaves fewer levels for the Newton step
                if (gain := self._run_minorant_step()) < self._mean_weight and step:
                    break
            if gain + self._run_newton_step() < tolerance or self._state.objective <= previous:
                break
        else:
            raise ConvergenceError(
                f"The interval-censored fit did not converge in {MAX_ITERATIONS} iterations; use fewer covariates, or "
                "Parametric."
            )
        if precise:  # otherwise that of the last step will do
            self._update_information()
        self.coef = self._state.coef
        self.log_likelihood = float(intervals.weight @ self._state.terms.log_likelihood)
        self.hazard = np.exp(np.where(intervals.is_free, np.minimum(self._state.phi[:-1], 100.0), -np.inf))
        self.slopes = np.r_[self._level_slopes, np.zeros((1, X.shape[1]))][self._level[:-1]]

    def compute_hazard_variance(self, robust: bool = False) -> Vector:
        """Return the variance of `hazard`, conditional on the coefficients and on where the hazard increases.

        With `robust` it is the sandwich variance, for sampling weights.
        """
        if not (level_count := len(self._level_slopes)):
            return np.zeros_like(self.hazard)
        levels = np.unique(np.linspace(0, level_count - 1, min(level_count, MAX_EXACT_VARIANCES)).astype(np.intp))
        score_covariance = self._compute_score_covariance() if robust else None
        variances = []
        for block in np.array_split(levels, 1 + level_count * len(levels) // 2_000_000):
            inverse = self._solve(1.0 * (np.arange(level_count)[:, None] == block))
            if score_covariance is None:
                variances.append(inverse[block, np.arange(len(block))])
            else:
                variances.append(np.sum(inverse * (score_covariance @ inverse), axis=0))
        return self.hazard**2 * np.interp(self._level[:-1], levels, np.concatenate(variances))

    def compute_scores(self) -> Matrix:
        """Return each row's weighted efficient score for the coefficients."""
        intervals, terms = self._intervals, self._state.terms
        slopes = np.r_[self.slopes, np.zeros((1, self._X.shape[1]))]
        at_low = (intervals.weight * terms.lower_score)[:, None] * (self._X - slopes[intervals.low])
        return at_low + (intervals.weight * terms.upper_score)[:, None] * (self._X - slopes[intervals.high])

    def _compute_score_covariance(self) -> sparse.csc_array:
        """Return the sum of the outer products of the rows' weighted scores for the levels of phi."""
        intervals, terms = self._intervals, self._state.terms
        values = np.r_[intervals.weight * terms.lower_score, intervals.weight * terms.upper_score]
        indices = np.tile(np.arange(len(self._X)), 2), self._level[np.r_[intervals.low, intervals.high]]
        scores = sparse.csc_array((values, indices), shape=(len(self._X), len(self._level_slopes) + 1))[:, :-1]
        return scores.T @ scores

    def _evaluate(self, coef: Vector, phi: Vector) -> _Iterate:
        eta = linalg.matvec(self._X, coef)
        terms = self._intervals.compute_terms(eta + self._offset, phi)
        objective = float(np.sum(self._intervals.weight * terms.log_likelihood - self._row_penalty * eta**2 / 2))
        return _Iterate(coef, phi, eta, terms, objective)

    def _compute_curvature(self) -> Vector:
        terms = self._state.terms
        curvature = self._intervals.sum_by_interval(terms.lower_curvature, terms.upper_curvature)
        return np.maximum(curvature, 1e-12 * self._mean_weight)

    def _project_isotonic(self, phi: Vector, curvature: Vector) -> Vector:
        projected = self._state.phi.copy()
        for span in self._intervals.spans:
            projected[span] = scipy.optimize.isotonic_regression(phi[span], weights=curvature[span]).x
        return projected

    def _search_line(self, evaluate_step: Callable[[float], _Iterate]) -> None:
        for length in 0.5 ** np.arange(25):
            if (trial := evaluate_step(length)).objective >= self._state.objective:
                self._state = trial
                return

    def _run_minorant_step(self) -> float:
        """Update phi, and return the gain that the gradient predicts for the full step."""
        state = self._state
        curvature = self._compute_curvature()
        gradient = self._intervals.sum_by_interval(state.terms.lower_score, state.terms.upper_score)
        target = self._project_isotonic(state.phi + gradient / curvature, curvature)
        step = np.subtract(target, state.phi, out=np.zeros_like(gradient), where=np.isfinite(target))
        gain = float(np.sum(gradient * step))
        if gain > TOLERANCE * self._mean_weight / 10:
            self._search_line(lambda t: self._evaluate(state.coef, target if t == 1 else state.phi + t * step))
        return gain

    def _run_newton_step(self) -> float:
        """Update the coefficients and phi, and return the gain that the gradient predicts for the full step."""
        self._update_information()
        intervals, (coef, phi, eta, terms, _) = self._intervals, self._state
        curvature = self._compute_curvature()
        phi_gradient = intervals.sum_by_interval(terms.lower_score, terms.upper_score)
        level_gradient = np.bincount(self._level, phi_gradient, len(self._level_slopes) + 1)[:-1]
        eta_gradient = intervals.weight * (terms.lower_score + terms.upper_score) - self._row_penalty * eta
        coef_gradient = linalg.rmatvec(self._X, eta_gradient)
        scale = np.sqrt(np.maximum(self.information.diagonal(), 1e-300))
        matrix = self.information / np.outer(scale, scale) + 1e-10 * np.eye(len(scale))
        coef_step = np.linalg.solve(matrix, (coef_gradient - level_gradient @ self._level_slopes) / scale) / scale
        level_step = self._solve(level_gradient[:, None])[:, 0] - self._level_slopes @ coef_step
        phi_step = np.append(level_step, 0.0)[self._level]
        self._search_line(
            lambda t: self._evaluate(coef + t * coef_step, self._project_isotonic(phi + t * phi_step, curvature))
        )
        return float(level_gradient @ level_step + coef_gradient @ coef_step)

    def _update_information(self) -> None:
        """Number the distinct levels of phi, with infinite ones last, and profile them out of the information."""
        intervals, X = self._intervals, self._X
        low_low, low_high, high_high = (intervals.weight * term for term in self._state.terms[3:])
        is_finite = np.isfinite(self._state.phi)
        phi = np.where(is_finite, self._state.phi, 1e6)
        is_new_level = is_finite & (np.abs(phi - np.roll(phi, 1)) > MIN_PHI_STEP)
        count = int(is_new_level.sum())
        self._level = np.where(is_finite, np.cumsum(is_new_level) - 1, count)
        low, high = self._level[intervals.low], self._level[intervals.high]
        is_bounded = (low < count) & (high < count)
        diagonal = np.bincount(self._level, self._compute_curvature(), count + 1)[:-1]
        self._solve = _build_solver(diagonal * (1 + 1e-13), low[is_bounded], high[is_bounded], low_high[is_bounded])
        cross = np.zeros((count, 0))
        if X.shape[1]:
            cross = sum_by_group(X, low, count + 1, low_low + low_high)[:count]
            cross += sum_by_group(X, high, count + 1, high_high + low_high)[:count]
        self._level_slopes = self._solve(cross)
        coef_block = (X.T * (low_low + 2 * low_high + high_high + self._row_penalty)) @ X
        self.information = coef_block - cross.T @ self._level_slopes


def _build_solver(diagonal: Vector, low: Index, high: Index, values: Vector) -> Callable[[Matrix], Matrix]:
    """Return a solver for the symmetric matrix with this `diagonal`, and `values` summed at the entries (low, high)."""
    if not (size := len(diagonal)):
        return lambda columns: columns
    full_bandwidth = int((high - low).max(initial=0))
    bandwidth = full_bandwidth if size * full_bandwidth**2 < MAX_BANDED_FLOPS else 1
    is_in_band = high - low <= bandwidth
    cells = ((high - low) * size + low)[is_in_band]
    bands = sum_by_group(values[is_in_band], cells, (bandwidth + 1) * size).reshape(bandwidth + 1, size)
    bands[0] += diagonal
    factor = scipy.linalg.cholesky_banded(bands, lower=True, check_finite=False)

    def solve_banded(columns: Matrix) -> Matrix:
        return scipy.linalg.cho_solve_banded((factor, True), columns, check_finite=False) if columns.size else columns

    if bandwidth == full_bandwidth:
        return solve_banded
    # Many levels come from many exact times, which link adjacent levels, so the tridiagonal part preconditions well.
    upper = sparse.csr_array((values, (low, high)), shape=(size, size))
    matrix = upper + upper.T + sparse.diags_array(diagonal)
    preconditioner = sparse.linalg.LinearOperator((size, size), solve_banded, dtype=float)

    def solve_iteratively(columns: Matrix) -> Matrix:
        solutions = [sparse.linalg.cg(matrix, column, rtol=1e-8, M=preconditioner)[0] for column in columns.T]
        return np.reshape(solutions, (-1, size)).T

    return solve_iteratively
