"""Predicted risks at one horizon, beside their outcomes. A binary outcome is a follow-up without censoring."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.risk_sets import RiskSets
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.metrics.horizons import CensoringWeights
from outlast.metrics.inputs import get_case_mask, read_binary_predictions, read_outcome, read_survival_table
from outlast.numerics.arrays import Mask, Vector


@dataclass(frozen=True)
class HorizonRows:
    """Attributes
    ----------
    sets
        The risk sets of the first event of any cause.
    risk
        Each row's predicted probability of the event by `time`.
    is_case
        Marks the rows with the event of interest by `time`.
    population
        The fraction of the population that each row represents. It allows for delayed entry.
    """

    y: Outcome
    sets: RiskSets
    risk: Vector
    time: float
    is_case: Mask
    population: Vector
    is_binary: bool

    @classmethod
    def from_arguments(
        cls, y: ArrayLike, predicted: ArrayLike, time: float | None, cause: Hashable, sample_weight: ArrayLike
    ) -> Self:
        """Validate a metric's arguments. Without `time`, `y` is binary and `predicted` is the probability of a 1."""
        is_binary = time is None
        if is_binary:
            y, predicted, time = read_binary_predictions(y, predicted, cause)
        table, times = read_survival_table(predicted, time, cause)
        if len(times) != 1:
            raise InputError(f"time must be one number, not {len(times)}.")
        outcome, sets = read_outcome(y, len(table), None, sample_weight, cause)
        weights = CensoringWeights.from_outcome(outcome, sets, times)
        if not weights.is_estimable[0]:
            raise InputError(
                f"Nobody is still followed at time {times[0]:g}; follow-up ends at {outcome.time.max():g}. Choose "
                "another time."
            )
        is_truncated = outcome.entry is not None and outcome.entry.any()
        population = weights.compute_row_masses(0) if is_truncated else sets.weight / sets.weight.sum()
        is_case = get_case_mask(outcome, cause) & sets.event & (weights.stop == 0)
        risk = np.maximum(1 - table[:, 0], 0.0)
        return cls(outcome, sets, risk, float(times[0]), is_case, population, is_binary)
