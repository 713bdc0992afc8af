"""Multiple imputation for likelihoods whose rows are copies of some of the table's rows.

The chain runs on the table, so each missing value is drawn once, under the product of all the transitions' likelihoods.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from outlast.data.ordering import compute_column_order
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset
from outlast.inference.likelihood import Likelihood, PosteriorDraw
from outlast.inference.multiple_imputation.chain import Pools, fit_imputed
from outlast.inference.multiple_imputation.pool import Round, TablePool
from outlast.inference.multiple_imputation.schedule import ImputationSchedule
from outlast.inference.unpenalised import LikelihoodFit
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.models.multistate.likelihood import TransitionLikelihood
from outlast.numerics.arrays import Index, Matrix
from outlast.numerics.grouping import invert_permutation


def fit_imputed_transitions(
    dataset: Dataset, likelihoods: Sequence[Likelihood], pools: Pools, config: FitConfig
) -> list[LikelihoodFit]:
    """An `ImputationStep` for `TransitionLikelihood`s."""
    table = CoxLikelihood(dataset.sample, dataset.covariates)  # never fitted: it carries each imputed table
    chain_rows = invert_permutation(table.canonical_order)
    adapters = []
    for likelihood, pool in zip(likelihoods, pools, strict=True):
        assert isinstance(likelihood, TransitionLikelihood)
        adapters.append(_TransitionPool(pool, likelihood, chain_rows))
    return fit_imputed(dataset, [table] * len(adapters), adapters, config)


class _TransitionPool(TablePool[None]):
    """Passes the rows at risk to `pool`. Row i of the dataset is the chain's row `chain_rows[i]`."""

    def __init__(self, pool: TablePool[Any], likelihood: TransitionLikelihood, chain_rows: Index) -> None:
        super().__init__()
        self._pool = pool
        self._likelihood = likelihood.select_rows(likelihood.canonical_order)
        self._rows = chain_rows[self._likelihood.table_rows]
        self._column_order = compute_column_order(self._likelihood.X)
        # For each member and each row of the chain, the likelihood's row, or -1 if it is not at risk.
        self._positions = np.full((len(likelihood.members), len(chain_rows)), -1)
        self._positions[self._likelihood.row_members, self._rows] = np.arange(len(self._rows))

    @property
    def allows_several_chains(self) -> bool:
        return self._pool.allows_several_chains

    def create_branch(self) -> Self:
        branch = super().create_branch()
        branch._pool = self._pool.create_branch()
        return branch

    def merge_branch(self, branch: Self) -> None:
        self._pool.merge_branch(branch._pool)

    def count_required_tables(self, schedule: ImputationSchedule, chains: Index) -> int:
        return self._pool.count_required_tables(schedule, chains)

    def add_table(self, likelihood: Likelihood, previous: Likelihood, current: Round) -> None:
        previous = self._likelihood
        self._likelihood = previous.with_imputed_design(likelihood.covariates.centred[self._rows])
        self._pool.add_table(self._likelihood, previous, replace(current, column_order=self._column_order))

    def draw_posterior(self, likelihood: Likelihood, current: Round) -> PosteriorDraw:
        """The result has a linear predictor for each member, over the table's columns and rows."""
        draw = self._pool.draw_posterior(self._likelihood, replace(current, column_order=self._column_order))
        table_columns = likelihood.covariates.indices
        covariates = self._likelihood.covariates
        members, active = np.nonzero(covariates.is_active)
        coef = np.zeros((len(self._positions), len(table_columns)))
        coef[members, np.searchsorted(table_columns, covariates.indices[active])] = draw.coef[0, active]

        def compute_losses(eta: Matrix, rows: Index, proposals: Matrix) -> Matrix:
            losses = np.zeros((len(proposals), len(rows)))
            stacked_eta = eta[self._likelihood.row_members, self._rows][None]
            for member, positions in enumerate(self._positions[:, rows]):
                if len(at_risk := np.flatnonzero(positions >= 0)):
                    member_proposals = proposals[:, member : member + 1, at_risk]
                    losses[:, at_risk] += draw.compute_losses(stacked_eta, positions[at_risk], member_proposals)
            return losses

        return PosteriorDraw(coef, compute_losses)

    def pool_tables(self, likelihood: Likelihood) -> LikelihoodFit:
        return self._pool.pool_tables(self._likelihood)
