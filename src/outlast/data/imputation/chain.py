"""A Markov chain over the missing values, compatible with the regression that will be fitted.

The joint model is p(x | z) f(y | x, z) p(a | x, z, y), for an incomplete covariate x, the other covariates z, the
outcome y and auxiliary columns a. Each x gets a proposal from `proposals`, which the regression's own likelihood f
accepts or rejects (Metropolis-Hastings), so interactions and splines are respected.

An auxiliary column may predict the outcome by itself, so a proposal conditioned on it would use y twice. With
a = b x + c z + d g(y) + noise, the column a - d g(y) is independent of y given x and z; proposals condition on that.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from outlast.data.encoding.variables import Variable
from outlast.data.imputation.conditional_mean import compute_shrunk_precision
from outlast.data.imputation.proposals import IncompleteVariable
from outlast.data.imputation.redundancy import is_nearly_empty
from outlast.data.imputation.subjects import find_previous_values, find_subject_values
from outlast.data.ordering import compute_column_order, compute_ranks
from outlast.data.outcome import Outcome
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled

MAX_STRATUM_INDICATORS = 30
PROPOSALS_PER_SWEEP = 3

# Takes a variable, row indices and candidate values (candidates by rows), of which the first are the current ones.
# Returns the loss of each, up to a constant for each row, and a callback that takes each row's accepted index.
type CandidateLosses = Callable[[int, Index, Matrix], tuple[Matrix, Callable[[Index], None]]]


@dataclass(frozen=True)
class ImputationContext:
    """The columns, other than the covariates, that the chain uses. Rows are in canonical order.

    Attributes
    ----------
    outcome
        A survival outcome, class codes (integers) or a numeric response (floats).
    weight
        Row weights, with which the covariates' distribution is estimated.
    auxiliary
        Numeric or indicator columns, with NaN where missing.
    """

    outcome: Outcome | Vector
    strata: Index | None
    weight: Vector | None
    offset: Vector | None
    auxiliary: Matrix | None

    @property
    def subject(self) -> Index | None:
        return self.outcome.subject if isinstance(self.outcome, Outcome) else None

    def build_predictors(self) -> Matrix:
        """Return the entry times, the offset and indicators of the largest strata."""
        entry = self.outcome.entry if isinstance(self.outcome, Outcome) else None
        blocks = [np.empty((len(self.outcome), 0)), *(column for column in (entry, self.offset) if column is not None)]
        if self.strata is not None:
            by_size = np.argsort(-np.bincount(self.strata), kind="stable")
            blocks.append(self.strata[:, None] == by_size[1 : MAX_STRATUM_INDICATORS + 1])
        return np.column_stack(blocks)

    def build_outcome_features(self) -> Matrix:
        """Return g(y): the response, class indicators, or event indicators and scores of the time's rank."""
        y = self.outcome
        if not isinstance(y, Outcome):
            return y[:, None] if y.dtype.kind == "f" else 1.0 * (y[:, None] == np.unique(y)[1:])
        cause = y.event if y.cause is None else y.cause
        events = cause[:, None] == np.unique(cause[y.event])
        time_rank = compute_ranks(y.time)
        counts = np.bincount(time_rank)
        quantile = ((np.cumsum(counts) - counts / 2) / len(y))[time_rank]
        normal_score = ndtri(quantile)
        return np.column_stack([events, events * normal_score[:, None], normal_score, -np.log1p(-quantile)])


class ImputerState(NamedTuple):
    """What changes along a chain: the `codes` of each incomplete variable's recipients, and the auxiliary columns."""

    codes: list[Index]
    auxiliary: Matrix


class GibbsImputer:
    """The state of the chain: the completed `values`, whose rows should be in the order of `compute_row_order`."""

    def __init__(
        self, values: Matrix, variables: Sequence[Variable], context: ImputationContext, rng: np.random.Generator
    ) -> None:
        self.values = np.array(values, order="F")
        self.variables = variables
        self.rng = rng
        self._weight = 1.0 if context.weight is None else context.weight
        self._incomplete: dict[int, IncompleteVariable] = {}
        self._codes: dict[int, Index] = {}  # of the recipients of each incomplete variable
        self._histories: list[Matrix] = []
        order = compute_column_order(values)
        for j in order[np.isnan(values).any(axis=0)[order]]:
            self._initialize_variable(int(j), context.subject)

        blocks = [self._encode(j, self.values[:, j]) for j in range(len(variables))]
        ends = np.cumsum([block.shape[1] for block in blocks])
        self._spans = [slice(end - block.shape[1], end) for block, end in zip(blocks, ends, strict=True)]
        auxiliary = np.empty((len(values), 0)) if context.auxiliary is None else context.auxiliary
        auxiliary = auxiliary[:, compute_column_order(auxiliary)]
        self._auxiliary_missing = np.isnan(auxiliary)
        self._outcome_features = _standardize_columns(context.build_outcome_features())[0] if auxiliary.size else None
        predictors = np.hstack([*blocks, context.build_predictors(), *self._histories, auxiliary])
        self._predictors, self._centre, self._scale = _standardize_columns(predictors)
        self._auxiliary_start = predictors.shape[1] - auxiliary.shape[1]

    @property
    def observed_fractions(self) -> Vector:
        """Of each variable that is imputed."""
        return 1 - np.array([len(variable.rows) for variable in self._incomplete.values()]) / len(self.values)

    def get_state(self) -> ImputerState:
        return ImputerState(list(self._codes.values()), self._predictors[:, self._auxiliary_start :].copy())

    def create_branch(self, state: ImputerState | None, rng: np.random.Generator) -> Self:
        """Return an independent imputer in `state`, or else in the state of this one."""
        branch = copy.copy(self)
        branch.rng = rng
        branch.values = self.values.copy(order="F")
        branch._predictors = self._predictors.copy()
        branch._codes = self._codes.copy()
        if state is not None:
            branch._predictors[:, self._auxiliary_start :] = state.auxiliary
            for j, codes in zip(self._incomplete, state.codes, strict=True):
                branch._set_codes(j, codes)
        return branch

    def run_sweep(self, compute_losses: CandidateLosses, is_updated: Mask) -> None:
        """Draw the parameters of the covariate model, then the values of the variables marked in `is_updated`."""
        weight = self.rng.exponential(size=len(self.values)) * self._weight  # the Bayesian bootstrap
        weight /= weight.sum()
        if self._outcome_features is not None:
            self._remove_outcome_from_auxiliary(self._outcome_features, weight)
        precision = compute_shrunk_precision(_compute_covariance(self._predictors, weight), len(weight) // 2)
        self._impute_auxiliary(precision, weight)
        for j, variable in compress(self._incomplete.items(), is_updated):
            span = self._spans[j]
            candidates = np.empty((1 + PROPOSALS_PER_SWEEP, len(variable.recipients)), np.intp)
            candidates[0] = self._codes[j]
            if span.stop - span.start == 1:
                variable.sample_donors(candidates, self._predict_column(precision, span.start), weight, self.rng)
            else:
                slopes = -np.linalg.solve(precision[span, span], precision[span])
                slopes[:, span] = 0.0
                variable.sample_levels(candidates, linalg.matmul(self._predictors, slopes.T), weight, self.rng)
            self._update_variable(j, candidates, compute_losses)

    def _update_variable(self, j: int, candidates: Index, compute_losses: CandidateLosses) -> None:
        """Accept or reject in turn the rows of `candidates`, which are codes, after the first."""
        variable = self._incomplete[j]
        losses, accept = compute_losses(j, variable.rows, variable.decode_rows(candidates))
        if variable.has_shared_values:
            losses = np.array([np.bincount(variable.unit, row_losses) for row_losses in losses])
        accepted, codes = np.empty((2, candidates.shape[1]), np.intp)
        thresholds = self.rng.standard_exponential((PROPOSALS_PER_SWEEP, len(codes)))
        _accept_candidates(np.ascontiguousarray(losses), thresholds, candidates, accepted, codes)
        accept(accepted[variable.unit])
        self._set_codes(j, codes)

    def _set_codes(self, j: int, codes: Index) -> None:
        variable, span = self._incomplete[j], self._spans[j]
        self._codes[j] = codes
        self.values[:, j][variable.rows] = column = variable.decode_rows(codes)
        standardized = (self._encode(j, column) - self._centre[span]) / self._scale[span]
        for index, source in enumerate(standardized.T, span.start):
            self._predictors[:, index][variable.rows] = source

    def _initialize_variable(self, j: int, subject: Index | None) -> None:
        """Group the variable's missing rows into units that share a value, and fill them with observed values."""
        column = self.values[:, j]
        groups = np.arange(len(column))
        if subject is not None:
            if (subject_values := find_subject_values(column, subject)) is not None:
                column[:] = subject_values
                groups = subject
            else:
                previous = find_previous_values(column, subject)
                self._histories += [self._encode(j, previous), np.isnan(previous)[:, None]]
        observed_count = np.count_nonzero(~np.isnan(column))
        if not observed_count:
            column[:] = 1.0
        if observed_count in (0, len(column)):
            return
        variable = IncompleteVariable(column, groups)
        codes = self.rng.choice(variable.observed_codes, len(variable.recipients))
        column[variable.rows] = variable.decode_rows(codes)
        if len(variable.distinct) > 1 and not is_nearly_empty(observed_count, len(column)):
            self._incomplete[j] = variable
            self._codes[j] = codes

    def _encode(self, j: int, column: Vector) -> Matrix:
        levels = self.variables[j].levels
        return column[:, None] if levels is None else 1.0 * (column[:, None] == np.arange(1, len(levels)))

    def _predict_column(self, precision: Matrix, index: int) -> Vector:
        """Return the linear prediction of one predictor from the others, up to a constant."""
        slopes = -precision[index] / precision[index, index]
        slopes[index] = 0.0
        return linalg.matvec(self._predictors, slopes)

    def _remove_outcome_from_auxiliary(self, features: Matrix, weight: Vector) -> None:
        start = self._auxiliary_start
        end = features.shape[1] + start
        covariance = _compute_covariance(np.hstack([features, self._predictors]), weight)
        slopes = np.linalg.solve(covariance[:end, :end] + 1e-6 * np.eye(end), covariance[:end, end:])
        self._predictors[:, start:] -= features @ slopes[: features.shape[1]]

    def _impute_auxiliary(self, precision: Matrix, weight: Vector) -> None:
        """Draw each missing auxiliary value from a normal regression on the other predictors."""
        for index, missing in enumerate(self._auxiliary_missing.T, self._auxiliary_start):
            if missing.any():
                predicted = self._predict_column(precision, index)
                residual = self._predictors[:, index] - predicted
                mean = linalg.dot(weight, residual)
                deviation = np.sqrt(linalg.dot(weight, (residual - mean) ** 2))
                self._predictors[missing, index] = self.rng.normal(predicted[missing] + mean, deviation)


@compiled
def _accept_candidates(losses: Matrix, thresholds: Matrix, candidates: Index, accepted: Index, codes: Index) -> None:
    """Run each unit's Metropolis-Hastings steps, and fill in the index and the code of its final candidate."""
    for unit in range(len(codes)):
        current, loss = 0, losses[0, unit]
        for index in range(1, len(losses)):
            is_accepted = losses[index, unit] < loss + thresholds[index - 1, unit]
            current = index if is_accepted else current
            loss = losses[index, unit] if is_accepted else loss
        accepted[unit] = current
        codes[unit] = candidates[current, unit]


def _standardize_columns(columns: Matrix) -> tuple[Matrix, Vector, Vector]:
    """Return the standardized columns with zero for NaN, their means and their standard deviations."""
    observed = ~np.isnan(columns)
    counts = np.maximum(observed.sum(axis=0), 1)
    centre = np.nansum(columns, axis=0) / counts
    centred = np.ascontiguousarray(np.where(observed, columns - centre, 0.0))
    scale = np.sqrt(np.einsum("ij,ij->j", centred, centred) / counts)
    scale[scale <= 1e-13 * np.abs(centre)] = np.inf  # a constant column becomes zero
    centred /= scale
    return centred, centre, scale


def _compute_covariance(columns: Matrix, weight: Vector) -> Matrix:
    """Return the covariance of `columns` under the row weights `weight`, which must sum to 1."""
    means = linalg.rmatvec(columns, weight)
    return linalg.compute_gram(columns, weight) - np.outer(means, means)
