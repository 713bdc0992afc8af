"""The interface between the imputation chain and the fits of one likelihood."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from outlast.inference.likelihood import Likelihood, PosteriorDraw
from outlast.inference.multiple_imputation.schedule import ImputationSchedule
from outlast.inference.unpenalised import LikelihoodFit
from outlast.numerics.arrays import Index


@dataclass(frozen=True)
class Round:
    """One round of a chain. `index` is positive after burn-in. `table_index` is None unless the table is pooled."""

    index: int
    table_index: int | None
    schedule: ImputationSchedule
    column_order: Index
    rng: np.random.Generator


class TablePool[Table](ABC):
    """Collects what is pooled from each imputed table. After burn-in, each chain adds its `tables` to a branch."""

    def __init__(self) -> None:
        self.tables: list[Table] = []

    @property
    def allows_several_chains(self) -> bool:
        return True

    def create_branch(self) -> Self:
        """Return a pool in the same state, without tables. Its other attributes are shared, so never mutate them."""
        branch = copy.copy(self)
        branch.tables = []
        return branch

    def merge_branch(self, branch: Self) -> None:
        self.tables += branch.tables

    @abstractmethod
    def add_table(self, likelihood: Likelihood, previous: Likelihood, current: Round) -> None:
        """Fit the table of one round, as far as it is needed. `previous` is the likelihood of an earlier round."""

    @abstractmethod
    def draw_posterior(self, likelihood: Likelihood, current: Round) -> PosteriorDraw:
        """Draw coefficients given `likelihood`, the table that was added last."""

    @abstractmethod
    def count_required_tables(self, schedule: ImputationSchedule, chains: Index) -> int:
        """Return how many tables are needed before the next call. `chains` has the chain of each table so far."""

    @abstractmethod
    def pool_tables(self, likelihood: Likelihood) -> LikelihoodFit:
        """Pool the tables. `likelihood` is that of the last round of burn-in."""
