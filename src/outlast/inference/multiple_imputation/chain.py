"""The imputation chain: alternate between drawing the missing values and drawing the coefficients.

Each missing value is drawn from its covariate model times the outcome's likelihood, so the imputations are compatible
with the model being fitted (Bartlett et al., 2015). After burn-in the chain splits into several, each with its own
random numbers, which run in parallel.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outlast import progress
from outlast.data.encoding import Encoder
from outlast.data.imputation.chain import GibbsImputer, ImputationContext, ImputerState
from outlast.data.ordering import compute_column_order
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset
from outlast.inference.likelihood import Likelihood, PosteriorDraw
from outlast.inference.multiple_imputation.pool import Round, TablePool
from outlast.inference.multiple_imputation.schedule import ImputationSchedule
from outlast.inference.unpenalised import LikelihoodFit
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.tasks import map_tasks

type Pools = Sequence[TablePool[Any]]


def fit_imputed(
    dataset: Dataset, likelihoods: Sequence[Likelihood], pools: Pools, config: FitConfig
) -> list[LikelihoodFit]:
    """Impute tables for all `likelihoods` together, until each of their `pools` has enough."""
    root = _start_chain(dataset, likelihoods, pools, config)
    schedule = root.schedule
    with progress.track_task("Imputing"):
        root.add_table(-schedule.burn_in)
        for index in range(-schedule.burn_in, 0):
            root.run_sweep(index)
            root.add_table(index + 1)
        chain_count = schedule.chain_count if all(pool.allows_several_chains for pool in pools) else 1
        states: list[ImputerState | None] = [None] * chain_count
        chains = np.zeros(0, np.intp)
        while (count := max(pool.count_required_tables(schedule, chains) for pool in pools)) > len(chains):
            seeds = root.imputer.rng.integers(2**63, size=chain_count)
            batches = np.array_split(np.arange(len(chains), count), min(chain_count, count - len(chains)))
            segments = [_Segment(*fields) for fields in zip(states, batches, seeds, strict=False)]
            run_segment = partial(_run_segment, replace(root, pools=[pool.create_branch() for pool in pools]))
            for number, (state, branches) in enumerate(map_tasks(run_segment, segments)):
                states[number] = state
                chains = np.append(chains, np.full(len(batches[number]), number))
                for pool, branch in zip(pools, branches, strict=True):
                    pool.merge_branch(branch)
    return [pool.pool_tables(likelihood) for pool, likelihood in zip(pools, root.likelihoods, strict=True)]


@dataclass
class _Chain:
    """The present table of a chain, as the values of `imputer` and, after `add_table`, as `likelihoods`."""

    encoder: Encoder
    centre: Vector
    schedule: ImputationSchedule
    column_orders: list[Index]
    imputer: GibbsImputer
    likelihoods: Sequence[Likelihood]
    pools: Pools

    def add_table(self, index: int, table_index: int | None = None) -> None:
        centred = np.subtract(self.encoder.build_design(self.imputer.values), self.centre, order="C")
        previous = self.likelihoods
        self.likelihoods = [likelihood.with_imputed_design(centred) for likelihood in previous]
        rounds = self._build_rounds(index, table_index)
        for pool, likelihood, earlier, current in zip(self.pools, self.likelihoods, previous, rounds, strict=True):
            pool.add_table(likelihood, earlier, current)

    def run_sweep(self, index: int) -> None:
        """Draw the coefficients given the table of round `index`, and then the next table."""
        fits = zip(self.pools, self.likelihoods, self._build_rounds(index, None), strict=True)
        draws = [pool.draw_posterior(likelihood, current) for pool, likelihood, current in fits]
        self.imputer.run_sweep(
            _OutcomeLoss(self.encoder, self.imputer, self.likelihoods, draws),
            self.schedule.select_variables(self.imputer.observed_fractions, index),
        )

    def _build_rounds(self, index: int, table_index: int | None) -> list[Round]:
        return [Round(index, table_index, self.schedule, order, self.imputer.rng) for order in self.column_orders]


class _Segment(NamedTuple):
    """Consecutive tables of one chain. It continues from `state` or, if that is None, from the end of burn-in."""

    state: ImputerState | None
    table_indices: Index
    seed: int


def _start_chain(dataset: Dataset, likelihoods: Sequence[Likelihood], pools: Pools, config: FitConfig) -> _Chain:
    first = likelihoods[0]
    order = dataset.sample.compute_canonical_order(
        first.X if dataset.sample.periods is None else first.covariates.centred
    )
    likelihoods = [likelihood.select_rows(order) for likelihood in likelihoods]
    sample, rows = dataset.sample.select_rows(order), dataset.positions.argsort()[order]
    auxiliary = None if dataset.auxiliary is None else dataset.auxiliary[rows]
    context = ImputationContext(sample.y, sample.strata, sample.weights, sample.offset, auxiliary)
    rng = np.random.default_rng(config.random_state)
    imputer = GibbsImputer(dataset.values[rows], dataset.encoder.variables, context, rng)
    fractions = imputer.observed_fractions
    table_cost = sum(likelihood.table_cost for likelihood in likelihoods)
    schedule = ImputationSchedule(config.imputations, table_cost, fractions.min(initial=1.0), len(fractions))
    column_orders = [compute_column_order(likelihood.X) for likelihood in likelihoods]
    return _Chain(dataset.encoder, dataset.design.centre, schedule, column_orders, imputer, likelihoods, pools)


def _run_segment(root: _Chain, segment: _Segment) -> tuple[ImputerState, Pools]:
    """Return the state after `segment`, and a branch of each pool with its tables. `root` does not change."""
    # A likelihood can hold a starting point that each fit updates. Its design is never written to.
    shared = [array for likelihood in root.likelihoods for array in (likelihood.X, likelihood.covariates.centred)]
    chain = replace(
        root,
        imputer=root.imputer.create_branch(segment.state, np.random.default_rng(segment.seed)),
        likelihoods=copy.deepcopy(root.likelihoods, {id(array): array for array in shared}),
        pools=[pool.create_branch() for pool in root.pools],
    )
    if segment.state is None:
        chain.run_sweep(0)
    for table_index in segment.table_indices.tolist():
        for index in range(1, root.schedule.thinning + 1):
            chain.add_table(index, table_index if index == root.schedule.thinning else None)
            chain.run_sweep(index)
    return chain.imputer.get_state(), chain.pools


class _OutcomeLoss:
    """Computes each row's loss under proposed covariate values, at fixed coefficients and nuisance parameters."""

    def __init__(
        self, encoder: Encoder, imputer: GibbsImputer, likelihoods: Sequence[Likelihood], draws: Sequence[PosteriorDraw]
    ) -> None:
        self._encoder = encoder
        self._imputer = imputer
        self._episodes = likelihoods[0].sample.episodes
        self._draws = draws
        predictors = [
            (likelihood, coef) for likelihood, draw in zip(likelihoods, draws, strict=True) for coef in draw.coef
        ]
        self._eta = np.array([linalg.matvec(likelihood.X, coef) for likelihood, coef in predictors])
        # Predictors by periods by the encoder's columns.
        self._effects = np.array([_compute_effects(likelihood, coef) for likelihood, coef in predictors])

    def __call__(self, variable: int, rows: Index, candidates: Matrix) -> tuple[Matrix, Callable[[Index], None]]:
        effects = self._effects.reshape(-1, self._effects.shape[2])
        shifts = self._encoder.compute_shifts(self._imputer.values, rows, variable, candidates, effects)
        shifts = shifts.reshape(*candidates.shape, *self._effects.shape[:2])
        episodes, owners = rows, None
        if self._episodes is None:
            shifts = shifts[..., 0]
        else:
            episodes = np.flatnonzero(np.isin(self._episodes.rows, rows))
            owners = np.searchsorted(rows, self._episodes.rows[episodes])
            shifts = shifts[:, owners, :, self._episodes.periods[episodes]].swapaxes(0, 1)
        proposals = np.add(self._eta.take(episodes, axis=1), shifts.swapaxes(1, 2), order="C")
        losses, start = np.zeros((len(candidates), len(episodes))), 0
        for draw in self._draws:
            span = slice(start, start := start + len(draw.coef))
            losses += draw.compute_losses(self._eta[span], episodes, proposals[:, span])
        if self._encoder.formula is not None:  # a term can be undefined at a candidate
            losses[np.isnan(proposals).any(axis=1)] = np.inf
        if owners is not None:
            losses = sum_by_group(losses.T, owners, len(rows)).T

        def accept_candidates(accepted: Index) -> None:
            _copy_accepted(proposals, accepted if owners is None else accepted[owners], episodes, self._eta)

        return losses, accept_candidates


@compiled
def _copy_accepted(proposals: Matrix, accepted: Index, episodes: Index, eta: Matrix) -> None:
    for predictor in range(len(eta)):
        for index, episode in enumerate(episodes):
            eta[predictor, episode] = proposals[accepted[index], predictor, index]


def _compute_effects(likelihood: Likelihood, coef: Matrix) -> Matrix:
    """Return the coefficients of the encoder's columns in each period."""
    periods, covariates = likelihood.sample.periods, likelihood.covariates
    effects = np.zeros((1 if periods is None else len(periods.is_active), covariates.centred.shape[1]))
    if periods is None:
        effects[0, covariates.indices] = coef
    else:
        np.add.at(effects.T, periods.source[covariates.indices], (periods.is_active[:, covariates.indices] * coef).T)
    return effects
