"""The loss of a parametric survival model, with its derivatives in `gamma` and `eta`.

The loss is a sum of functions of linear forms in `gamma`. The forms are stored in six blocks, each sorted by stratum:

    exact       z at an exact event time
    survival    z at a censoring time and, with a negative weight, at a delayed entry
    lower       z at the lower bound of an interval
    upper       z at its upper bound
    width       the difference of those two, which carries their mixed derivative
    rate        the derivative of z in log time: at each exact time, and at a spline's guard points

The first four are endpoints, and include `eta`. Each form has one score and one curvature, so that one kernel sums the
gradient and the Hessian under any censoring.

No form is linear in a distribution's shape. Its row of the basis is zero, and its derivatives are added afterwards,
from central differences of each form's loss and score.
"""

import copy
from typing import NamedTuple, Self

import numpy as np

from outlast.data.outcome import Outcome
from outlast.families.distributions import compute_interval_terms
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled

GUARD_COUNT = 50  # points between the boundary knots, at which a barrier keeps a spline's hazard positive
GUARD_WEIGHT = 2e-4  # of each, in events
MAX_ENTRY_Z = 250.0  # z is clipped a little further out, where a row's entry and exit would cancel
SHAPE_STEP = 2e-4  # of the central differences, which are then accurate to about seven digits


class FormTerms(NamedTuple):
    """The loss, and its two derivatives in each of the forms' `values`.

    `log_likelihoods` are unweighted, and follow the exact, survival and lower forms.
    """

    values: Vector
    loss: float
    scores: Vector
    curvatures: Vector
    log_likelihoods: Vector


class ShapeDerivatives(NamedTuple):
    """For each form, the first two derivatives of its loss in the shape, and the derivative of its score."""

    first: Vector
    second: Vector
    mixed: Vector


class Evaluation(NamedTuple):
    """The loss at `gamma`, with its `gradient` and `hessian` there.

    `values`, `scores` and `curvatures` have each form's value and the loss's two derivatives in it. `basis` has the
    forms' derivatives in their stratum's parameters.
    """

    gamma: Vector
    loss: float
    gradient: Vector
    hessian: Matrix
    values: Vector
    scores: Vector
    curvatures: Vector
    basis: Matrix
    shape_derivatives: ShapeDerivatives | None = None


def find_exact_rows(y: Outcome) -> Mask:
    return y.event if y.lower is None else y.event & (y.lower >= y.time)


class ParametricTerms:
    """The forms of one sample. `guard_weight` is the weight of each guard point."""

    def __init__(
        self,
        baseline: ParametricBaseline,
        y: Outcome,
        weight: Vector,
        strata: Index | None,
        offset: Vector | None,
        guard_weight: float,
    ) -> None:
        self.baseline = baseline
        self.row_count = len(y)
        is_exact = find_exact_rows(y)
        entry = np.zeros(len(y)) if y.entry is None else y.entry
        masks = (is_exact, ~y.event & (y.time > 0), entry > 0, y.event & ~is_exact)
        order = np.arange(len(y)) if strata is None else np.argsort(strata, kind="stable")
        exact, censored, delayed, interval = (order[mask[order]] for mask in masks)
        rows = np.concatenate((exact, censored, delayed, interval, interval))
        lower = y.time if y.lower is None else y.lower
        times = np.concatenate((y.time[exact], y.time[censored], entry[delayed], lower[interval], y.time[interval]))
        log_times = np.log(np.where(times > 0, times, 1.0))
        self._exact_count = len(exact)
        self._interval_count = len(interval)
        self._endpoint_count = len(rows)
        self._exact_log_times = log_times[: len(exact)]

        u, shift = log_times - baseline.constants[0], np.where(times > 0, 0.0, -np.inf)
        if offset is not None and baseline.distribution.is_hazard_scale:
            shift += offset[rows]
        elif offset is not None:
            u -= offset[rows]
        if baseline.distribution.transform is not None:
            self._endpoint_log_times = u
        elif baseline.has_fixed_slope:
            shift += u
        endpoints = baseline.compute_basis(u)
        upper_start = len(rows) - len(interval)
        widths = endpoints[:, upper_start:] - endpoints[:, upper_start - len(interval) : upper_start]
        rate_rows = exact[:0] if baseline.has_fixed_slope else exact
        guards = np.linspace(baseline.knots[0], baseline.knots[-1], GUARD_COUNT) if len(baseline.knots) else np.zeros(0)
        stratum_count = len(baseline.parameter_indices)
        rate_points = np.concatenate((u[: len(rate_rows)], *[guards] * stratum_count))

        self._basis = np.concatenate((endpoints, widths, baseline.compute_basis(rate_points, derivative=True)), axis=1)
        if baseline.distribution.shape is not None:
            self._basis = np.vstack([self._basis, np.zeros(self._basis.shape[1])])
        self._shift = np.concatenate((shift, np.zeros(len(interval) + len(rate_points))))
        self._rows = np.concatenate((rows, interval, rate_rows))  # guards belong to no row
        self._entry_span = slice(len(exact) + len(censored), len(exact) + len(censored) + len(delayed))
        self._event_weight = guard_weight / GUARD_WEIGHT
        self._weight = np.full(len(self._shift), guard_weight)
        self._set_row_weights(weight)
        # Runs of forms in one stratum.
        self._starts, self._indices = np.array([0, len(self._weight)]), baseline.parameter_indices
        if strata is not None:
            self._strata = np.append(strata[self._rows], np.repeat(np.arange(stratum_count), len(guards)))
            self._starts = np.flatnonzero(np.diff(self._strata, prepend=-1, append=-1))
            self._indices = baseline.parameter_indices[self._strata[self._starts[:-1]]]

    def with_weights(self, weight: Vector) -> Self:
        """Return the same forms under other row weights."""
        reweighted = copy.copy(self)
        reweighted._set_row_weights(weight)
        return reweighted

    def evaluate(self, gamma: Vector, eta: Vector) -> Evaluation:
        """The loss is infinite, with invalid derivatives, at a negative hazard or an entry past `MAX_ENTRY_Z`."""
        basis, endpoint_rows = self._basis, self._rows[: self._endpoint_count]
        values = _compute_values(basis, self._shift, self._starts, self._indices, gamma, endpoint_rows, eta)
        if self.baseline.has_stratum_scales:
            factors = self._compute_factors(gamma)
            values *= factors
            basis = np.vstack([basis * factors, np.where(np.isfinite(values), values, 0.0)])
        shape_derivatives = None
        if self.baseline.distribution.shape is None:
            forms = self._evaluate_forms(values, None)
        else:
            forms, shape_derivatives = self._differentiate_in_shape(values, gamma[self.baseline.shape_indices])
        values, loss, scores, curvatures, _ = forms
        gradient, hessian, run_gradients = _sum_derivatives(
            basis, scores, curvatures, self._starts, self._indices, len(gamma)
        )
        if self.baseline.has_stratum_scales:  # the derivative in log(r) of any form, or of its gradient, is itself
            run_gradients[:, -1] /= 2
            second_order = np.zeros(hessian.shape)
            np.add.at(second_order, (self._indices, self._indices[:, -1:]), run_gradients)
            hessian += second_order + second_order.T
        if shape_derivatives is not None:
            loss += self._add_shape_derivatives(shape_derivatives, basis, gamma, gradient, hessian)
        entries = values[self._entry_span]
        is_valid = loss < np.inf and (not len(entries) or entries.max() < MAX_ENTRY_Z)
        loss = loss + self._log_jacobian if is_valid else np.inf
        return Evaluation(gamma, loss, gradient, hessian, values, scores, curvatures, basis, shape_derivatives)

    def compute_row_derivatives(self, evaluation: Evaluation) -> tuple[Vector, Vector, Matrix]:
        """Return the first and second derivatives in `eta`, and the mixed ones as a stratum's parameters by rows."""
        scores, curvatures = evaluation.scores, evaluation.curvatures
        rows = self._rows[: self._endpoint_count]
        gradient, curvature, cross = _sum_by_row(evaluation.basis, scores, curvatures, rows, self.row_count)
        if (derivatives := evaluation.shape_derivatives) is not None:
            cross[self.baseline.basis_size] = np.bincount(rows, derivatives.mixed[: len(rows)], self.row_count)
        if not self.baseline.has_stratum_scales:
            return gradient, curvature, cross
        factors = np.ones(self.row_count)
        factors[rows] = self._compute_factors(evaluation.gamma)[: len(rows)]
        cross[-1] += gradient
        return factors * gradient, factors**2 * curvature, factors * cross

    def compute_row_scores(self, evaluation: Evaluation) -> Matrix:
        """Return each row's derivatives of the log-likelihood, as a stratum's parameters by rows."""
        count = len(self._rows)
        products = -evaluation.basis[:, :count] * evaluation.scores[:count]
        if evaluation.shape_derivatives is not None:
            products[self.baseline.basis_size] = -evaluation.shape_derivatives.first[:count]
        return np.array([np.bincount(self._rows, product, self.row_count) for product in products])

    def compute_guard_loss(self, evaluation: Evaluation) -> float:
        """Return the part of the loss that is not the negative log-likelihood."""
        guards = slice(len(self._rows), None)
        penalty = self._compute_shape_penalty(evaluation.gamma[np.unique(self.baseline.shape_indices)])[0]
        return penalty - float(self._weight[guards] @ np.log(evaluation.values[guards]))

    def _evaluate_forms(self, values: Vector, shapes: Vector | None) -> FormTerms:
        """`values` lack any transform of log time. `shapes` has one for each stratum."""
        distribution, exact_count = self.baseline.distribution, self._exact_count
        standard_shape, log_rates = None, None
        if shapes is not None and distribution.transform is not None:
            u = self._endpoint_log_times
            transformed, log_rates = distribution.transform.apply(u, self._expand_by_form(shapes)[: len(u)])
            values = np.concatenate((values[: len(u)] + transformed, values[len(u) :]))
        elif shapes is not None:
            standard_shape = float(shapes[0])
        upper_start = self._endpoint_count - self._interval_count
        upper = values[:upper_start].copy()
        upper[exact_count:] = np.inf
        upper[upper_start - self._interval_count :] = values[upper_start : self._endpoint_count]
        terms = compute_interval_terms(distribution.standard, values[:upper_start], upper, exact_count, standard_shape)
        if log_rates is not None:
            terms.log_likelihood[:exact_count] += log_rates[:exact_count]
        loss, scores, curvatures = _combine_terms(*terms, values, self._weight, self._interval_count)
        return FormTerms(values, loss, scores, curvatures, terms.log_likelihood)

    def _differentiate_in_shape(self, values: Vector, shapes: Vector) -> tuple[FormTerms, ShapeDerivatives]:
        """A form depends on one stratum's shape, so all the shapes can move at once."""
        steps = np.full(len(shapes), SHAPE_STEP)
        below, middle, above = (self._evaluate_forms(values, shapes + side * steps) for side in (-1, 0, 1))
        steps, count = self._expand_by_form(steps), len(middle.log_likelihoods)
        first, second = np.zeros((2, len(values)))
        with np.errstate(invalid="ignore"):  # where the loss is infinite
            first[:count] = (below.log_likelihoods - above.log_likelihoods) / 2
            second[:count] = 2 * middle.log_likelihoods - below.log_likelihoods - above.log_likelihoods
            mixed = (above.scores - below.scores) / (2 * steps)
            return middle, ShapeDerivatives(self._weight * first / steps, self._weight * second / steps**2, mixed)

    def _add_shape_derivatives(
        self, derivatives: ShapeDerivatives, basis: Matrix, gamma: Vector, gradient: Vector, hessian: Matrix
    ) -> float:
        """Update `gradient` and `hessian` in place. Return the shape's penalty, or infinity if a term is not finite."""
        starts = self._starts[:-1]
        if not all(np.isfinite(terms).all() for terms in derivatives):
            return np.inf
        indices = self._indices[:, self.baseline.basis_size]
        cross = np.add.reduceat(basis * derivatives.mixed, starts, axis=1).T
        np.add.at(gradient, indices, np.add.reduceat(derivatives.first, starts))
        np.add.at(hessian, (indices, indices), np.add.reduceat(derivatives.second, starts))
        np.add.at(hessian, (indices[:, None], self._indices), cross)
        np.add.at(hessian, (self._indices, indices[:, None]), cross)
        indices = np.unique(indices)
        loss, slopes, curvatures = self._compute_shape_penalty(gamma[indices])
        gradient[indices] += slopes
        hessian[indices, indices] += curvatures
        return loss

    def _compute_shape_penalty(self, shapes: Vector) -> tuple[float, Vector, Vector]:
        """Return the loss of any prior and of the cubic barrier, with its first two derivatives."""
        shape, precision, weight = self.baseline.distribution.shape, self.baseline.shape_penalty, self._event_weight
        excess = np.maximum(np.abs(shapes) - (np.inf if shape is None else shape.limit), 0.0)
        return (
            weight * float(np.sum(precision * shapes**2 / 2 + excess**3)),
            weight * (precision * shapes + 3 * excess**2 * np.sign(shapes)),
            weight * (precision + 6 * excess),
        )

    def _expand_by_form(self, by_stratum: Vector) -> Vector:
        return np.full(len(self._weight), by_stratum[0]) if len(by_stratum) == 1 else by_stratum[self._strata]

    def _set_row_weights(self, weight: Vector) -> None:
        self._weight = np.concatenate((weight[self._rows], self._weight[len(self._rows) :]))
        self._weight[self._entry_span] *= -1
        self._log_jacobian = float(np.einsum("i,i->", self._weight[: self._exact_count], self._exact_log_times))

    def _compute_factors(self, gamma: Vector) -> Vector:
        return np.exp(gamma[self.baseline.block_size :])[self._strata]


@compiled
def _compute_values(
    basis: Matrix, shift: Vector, starts: Index, indices: Index, gamma: Vector, endpoint_rows: Index, eta: Vector
) -> Vector:
    values = np.empty(len(shift))
    for i in range(len(shift)):
        values[i] = shift[i]
    for i in range(len(endpoint_rows)):
        values[i] += eta[np.uintp(endpoint_rows[i])]
    for run in range(len(starts) - 1):
        for k in range(len(basis)):
            coefficient = gamma[indices[run, k]]
            for i in range(np.uintp(starts[run]), np.uintp(starts[run + 1])):
                values[i] += coefficient * basis[k, i]
    return values


@compiled
def _combine_terms(
    log_likelihood: Vector,
    lower_score: Vector,
    upper_score: Vector,
    lower_curvature: Vector,
    cross_curvature: Vector,
    upper_curvature: Vector,
    values: Vector,
    weight: Vector,
    interval_count: int,
) -> tuple[float, Vector, Vector]:
    """Return the loss, and its first and second derivatives in each form, from the fields of `IntervalTerms`."""
    scores, curvatures = np.empty(len(values)), np.empty(len(values))
    loss, count = 0.0, len(log_likelihood)
    for i in range(count):
        loss -= weight[i] * log_likelihood[i]
        scores[i] = -weight[i] * (lower_score[i] + upper_score[i])
        curvatures[i] = weight[i] * (lower_curvature[i] + upper_curvature[i])
    for lower in range(count - interval_count, count):
        upper, width = lower + interval_count, lower + 2 * interval_count
        scores[lower] = -weight[lower] * lower_score[lower]
        scores[upper] = -weight[lower] * upper_score[lower]
        scores[width] = 0.0
        curvatures[lower] = weight[lower] * (lower_curvature[lower] + cross_curvature[lower])
        curvatures[upper] = weight[lower] * (upper_curvature[lower] + cross_curvature[lower])
        curvatures[width] = -weight[lower] * cross_curvature[lower]
    rate_start = np.uintp(count + 2 * interval_count)
    for i in range(rate_start, np.uintp(len(values))):
        inverse_rate = 1 / values[i]
        scores[i] = -weight[i] * inverse_rate
        curvatures[i] = weight[i] * inverse_rate * inverse_rate
    # Without knots, a stratum has one rate. Adding its logarithm once for each row would accumulate rounding error.
    rate, rate_weight = 1.0, 0.0
    for i in range(rate_start, np.uintp(len(values))):
        if values[i] != rate:
            loss -= rate_weight * np.log(rate)
            rate, rate_weight = values[i], 0.0
        rate_weight += weight[i]
    return loss - rate_weight * np.log(rate), scores, curvatures


@compiled
def _sum_derivatives(
    basis: Matrix, scores: Vector, curvatures: Vector, starts: Index, indices: Index, size: int
) -> tuple[Vector, Matrix, Matrix]:
    """Return the gradient and the Hessian in `gamma`, and each run's part of the gradient."""
    gradient, hessian, run_gradients = np.zeros(size), np.zeros((size, size)), np.empty(indices.shape)
    for run in range(len(starts) - 1):
        start, stop = np.uintp(starts[run]), np.uintp(starts[run + 1])
        for k in range(len(basis)):
            total = 0.0
            for i in range(start, stop):
                total += scores[i] * basis[k, i]
            run_gradients[run, k] = total
            gradient[indices[run, k]] += total
            for m in range(k + 1):
                total = 0.0
                for i in range(start, stop):
                    total += curvatures[i] * basis[k, i] * basis[m, i]
                hessian[indices[run, k], indices[run, m]] += total
                hessian[indices[run, m], indices[run, k]] = hessian[indices[run, k], indices[run, m]]
    return gradient, hessian, run_gradients


@compiled
def _sum_by_row(
    basis: Matrix, scores: Vector, curvatures: Vector, rows: Index, row_count: int
) -> tuple[Vector, Vector, Matrix]:
    gradient, curvature, cross = np.zeros(row_count), np.zeros(row_count), np.zeros((len(basis), row_count))
    for i in range(len(rows)):
        gradient[np.uintp(rows[i])] += scores[i]
        curvature[np.uintp(rows[i])] += curvatures[i]
    for k in range(len(basis)):
        for i in range(len(rows)):
            cross[k, np.uintp(rows[i])] += curvatures[i] * basis[k, i]
    return gradient, curvature, cross
