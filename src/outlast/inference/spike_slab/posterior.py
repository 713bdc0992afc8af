"""The posterior under the spike-and-slab prior, and the iteration that finds it.

A few *candidate* columns hold nearly all the probability of a slab effect, and their components are sampled. Every
other coefficient gets a normal prior that shrinks it as much. A coefficient's *cavity* is its posterior without its
own prior: an estimate that is adjusted for all other columns, and not shrunk.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import softmax

from outlast.families import Point
from outlast.inference.design import Design
from outlast.inference.spike_slab.prior import Prior
from outlast.inference.spike_slab.sampling import Samples, sample_effects
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector

MAX_CANDIDATES = 150
MIN_CANDIDATE_PROBABILITY = 0.003
MIN_SWAPPED_CHI_SQUARE = 4.0  # of an effect whose rivals become candidates
MIN_ITERATIONS = 6
MAX_ITERATIONS = 60
EXACT_ITERATIONS = (3, 9, 21)  # those that recompute every column's information, besides the first and the last
SWEEP_COUNT = 20  # in each iteration
FINAL_SWEEP_COUNT = 400
TOLERANCE = 0.02  # of the change in a block's signal, relative to that plus the model's unit
MAX_GAIN = 30.0
MAX_MOVE = 1.0  # of a log background variance


class GaussianModel(Protocol):
    """A normal approximation of the likelihood, with the unpenalised parameters integrated out.

    The penalised coefficients are standardised and have independent normal priors. `score` and `information` are the
    first and the negative second derivative of the log marginal likelihood in each prior's mean.
    """

    design: Design
    score: Vector
    information: Vector

    @property
    def unit(self) -> float:
        """The variance of the linear predictor that counts as a moderate signal."""

    def condition(self, variance: Vector, candidates: Index, is_exact: bool) -> None:
        """Set each prior's `variance`, which outside `candidates` is constant in a block, and remove slab effects.

        Unless `is_exact`, `information` can be approximate.
        """

    def compute_gram(self, columns: Index, others: Index | slice) -> Matrix:
        """Return the information between `others`, in rows, and `columns`. For the candidates, pass them twice."""

    def add_effects(self, candidates: Index, mean: Vector, covariance: Matrix) -> float | Vector:
        """Update `score` for slab effects with this posterior. Return the share of `information` that remains."""

    def update_likelihood(self, prior: Prior) -> bool:
        """Improve the approximation at the present posterior, and return whether it was already adequate."""

    def estimate_unpenalised(self) -> tuple[Vector, Matrix]:
        """Return the posterior mean and covariance of the unpenalised, standardised coefficients."""

    def compute_left_out_move(self, fitted: Vector) -> Vector:
        """Return how each row's predictor `fitted` changes without its patient or cluster."""

    def estimate_attenuation(self, left_out: Point) -> float:
        """Return the expected slope of the outcome on the left-out predictor, which unexplained risk keeps below 1."""

    def compute_sandwich_ratios(self) -> Vector:
        """Return each column's sandwich variance over its model-based one, unpenalised columns included."""

    def compute_score_terms(self, columns: Index) -> tuple[Matrix, Vector, Vector]:
        """Return the centred `columns`, and the rows' residuals and curvatures, from which a score test is summed."""

    def compute_expansion_errors(self, column: int, changes: Vector) -> Vector:
        """Return the log-likelihood less its approximation, up to a constant, at `changes` in one coefficient."""


@dataclass(frozen=True)
class Posterior:
    """`model` is conditioned on `variance`, and has the effects of `samples`. Those and `gram` follow `candidates`."""

    model: GaussianModel
    prior: Prior
    variance: Vector
    candidates: Index
    gram: Matrix
    samples: Samples
    remaining_share: float | Vector
    is_converged: bool = True
    iteration_count: int = 0

    @property
    def mean(self) -> Vector:
        mean = self.variance * self.model.score
        mean[self.candidates] += self.samples.mean
        return mean

    @property
    def cavities(self) -> tuple[Vector, Vector]:
        """Approximate ones, which are meaningful only outside `candidates`."""
        return compute_cavities(self.model.score, self.model.information * self.remaining_share, self.variance)

    @cached_property
    def inclusion_probability(self) -> Vector:
        """Each column's probability of a slab effect. The swaps give duplicates equal shares of it."""
        probability = 1 - self.prior.compute_memberships(*self.cavities)[:, 0]
        probability[self.candidates] = np.minimum(self.samples.swaps.sum(axis=0), 1.0)
        return probability

    @property
    def present_moments(self) -> tuple[Vector, Vector]:
        """The mean and variance of each candidate's cavity, given that it has a slab effect."""
        mean, squared_mean, variance = (self.samples.present[:, 1:] / self.samples.present[:, :1]).T
        variance = np.maximum(variance - self.variance[self.candidates], 1e-9 * variance)
        return mean, variance + np.maximum(squared_mean - mean**2, 0.0)

    @property
    def state(self) -> Index:
        """Each column's component at the end of the chain."""
        state = np.zeros(len(self.variance), np.intp)
        state[self.candidates] = self.samples.states[-1]
        return state


class SecantSearch:
    """Lengthens fixed-point steps in the log background variances, which are nearly confounded with the noise."""

    def __init__(self, size: int) -> None:
        self._step, self._move = np.zeros((2, size))
        self._gain, self._max_move = np.full(size, 2.0), np.full(size, MAX_MOVE)

    def propose_move(self, step: Vector) -> Vector:
        """Return the move for this `step`. Each reversal halves the longest move, so that sampling noise dies out."""
        slope = np.divide(self._step - step, self._move, out=1 / self._gain, where=self._move != 0)
        self._gain = np.clip(1 / np.maximum(slope, 1 / MAX_GAIN), 0.5, 4 * self._gain)
        self._max_move[step * self._step < 0] /= 2
        self._step, self._move = step, np.clip(self._gain * step, -self._max_move, self._max_move)
        return self._move


def compute_cavities(score: Vector, information: Vector, variance: Vector) -> tuple[Vector, Vector]:
    """Return the mean and variance of the cavities of coefficients whose priors have this `variance`."""
    total = 1 / np.maximum(information, 1e-12)
    return score * total, np.maximum(total - variance, 1e-9 * total)


def fit_posterior(model: GaussianModel, prior: Prior, clear_effects: Vector | None) -> Posterior:
    """Iterate the prior, the candidates and the approximation of the likelihood until they settle.

    Columns with nonzero `clear_effects` start in a slab. The chain might not find a pair whose effects nearly cancel.
    """
    variance = prior.background[prior.blocks]
    state = np.zeros(len(variance), np.intp) if clear_effects is None else prior.assign_components(clear_effects)
    model.condition(variance, np.zeros(0, np.intp), is_exact=True)
    mean, cavity_variance = compute_cavities(model.score, model.information, variance)
    order = np.argsort(-(mean**2) / cavity_variance, kind="stable")
    candidates = _select_candidates(1 - prior.compute_memberships(mean, cavity_variance)[:, 0], state, order)
    search, is_settled = SecantSearch(len(prior.sizes)), False
    for iteration in range(MAX_ITERATIONS):
        model.condition(variance, candidates, is_exact=iteration in EXACT_ITERATIONS)
        posterior = sample_posterior(model, prior, variance, candidates, state, SWEEP_COUNT)
        memberships, step, excess = _compute_statistics(posterior)
        move = np.zeros(len(step))
        if iteration % 2:  # in between, the likelihood's approximation adapts to the last move
            move = search.propose_move(step)
            is_settled = bool((np.abs(move) * prior.signals < TOLERANCE * (model.unit + prior.signals)).all())
        state = posterior.state
        candidates = _select_candidates(_compute_importance(posterior, memberships), state, order)
        is_converged = model.update_likelihood(prior) and is_settled and iteration % 2 == 0
        prior = prior.update(move, memberships, max(iteration - MIN_ITERATIONS, 1) ** -0.5)
        variance = prior.pool_variances(excess, candidates)
        if is_converged and iteration >= MIN_ITERATIONS:
            break
    model.condition(variance, candidates, is_exact=True)
    posterior = sample_posterior(model, prior, variance, candidates, state, FINAL_SWEEP_COUNT)
    return replace(posterior, is_converged=is_converged, iteration_count=iteration + 1)


def sample_posterior(
    model: GaussianModel,
    prior: Prior,
    variance: Vector,
    candidates: Index,
    state: Index,
    sweep_count: int,
    discounts: Vector | None = None,
) -> Posterior:
    """`model` is conditioned on `variance`. `discounts` are subtracted from the candidates' log odds of an effect."""
    gram = np.ascontiguousarray(model.compute_gram(candidates, candidates))
    log_odds = np.log(prior.probabilities / prior.probabilities[:, :1])[prior.blocks[candidates]]
    if discounts is not None:
        log_odds[:, 1:] -= discounts[:, None]
    slab_variances = np.append(0.0, prior.slab_variances)
    samples = sample_effects(gram, model.score[candidates], slab_variances, log_odds, state[candidates], sweep_count)
    remaining_share = model.add_effects(candidates, samples.mean, samples.covariance)
    return Posterior(model, prior, variance, candidates, gram, samples, remaining_share)


def _compute_statistics(posterior: Posterior) -> tuple[Matrix, Vector, Vector]:
    """Return each column's memberships, each block's step in its log background, and each column's excess variance."""
    model, prior, candidates, gram = posterior.model, posterior.prior, posterior.candidates, posterior.gram
    cavities = posterior.cavities
    memberships = prior.compute_memberships(*cavities)
    squared_score, information, excess = prior.compute_moments(*cavities, memberships)
    memberships[candidates] = posterior.samples.memberships
    squared_score[candidates] = model.score[candidates] ** 2
    information[candidates] = gram.diagonal() - np.sum(linalg.matmul(gram, posterior.samples.covariance) * gram, axis=1)
    return memberships, prior.compute_background_step(squared_score, information, model.unit), excess


def _compute_importance(posterior: Posterior, memberships: Matrix) -> Vector:
    """Return each column's probability of having a slab effect, or of taking over one that another column has."""
    importance, model, gram = 1 - memberships[:, 0], posterior.model, posterior.gram
    holders = np.flatnonzero(posterior.samples.states[-1])
    if len(posterior.candidates) == len(importance) or not len(holders):
        return importance
    variances = posterior.prior.slab_variances[posterior.samples.states[-1][holders] - 1]
    initial_score = model.score[posterior.candidates] + linalg.matvec(gram, posterior.samples.mean)
    effects = np.linalg.solve(gram[np.ix_(holders, holders)] + np.diag(1 / variances), initial_score[holders])
    is_clear = effects**2 * gram.diagonal()[holders] > MIN_SWAPPED_CHI_SQUARE
    if not is_clear.any():
        return importance
    cross = model.compute_gram(posterior.candidates[holders[is_clear]], slice(None)).T
    scores = model.score + cross * effects[is_clear, None]
    log_weights = scores**2 / (2 * (model.information + 1 / variances[is_clear, None]))
    return np.maximum(importance, softmax(log_weights, axis=1).max(axis=0))


def _select_candidates(importance: Vector, state: Index, order: Index) -> Index:
    """Return the most important columns in `order`, which makes the chain independent of the table's column order."""
    importance = (importance + (state > 0))[order]
    positions = np.flatnonzero(importance > MIN_CANDIDATE_PROBABILITY)
    return order[np.sort(positions[np.argsort(-importance[positions], kind="stable")[:MAX_CANDIDATES]])]
