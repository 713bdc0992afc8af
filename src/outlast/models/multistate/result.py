"""The result of a multi-state regression, as plain data. A model file holds these records."""

from dataclasses import dataclass, field
from typing import Literal

from outlast.inference.results import RegressionResult
from outlast.numerics.arrays import Index, Mask, Vector

type Clock = Literal["forward", "reset"]


@dataclass(frozen=True)
class Transitions:
    """Transition k, which is part k of the result, leads from the state `sources[k]` to the state `targets[k]`.

    Attributes:
        is_excluded: Transitions by the design's columns: those that the option `restricted` leaves out.
        initial_probabilities: The distribution of the states at the start of follow-up.
        starts_at_origin: Marks the states in which a subject's first stay began at time zero, however late its entry.
        uses_scores: Marks the transitions whose uncertainty is in `score_model`, in order, and not in `parameters`.
    """

    sources: Index
    targets: Index
    clock: Clock
    is_excluded: Mask
    initial_probabilities: Vector
    starts_at_origin: Mask
    uses_scores: Mask


@dataclass(frozen=True)
class MultiStateResult(RegressionResult):
    """A coefficient that transitions share is repeated in each of their parts, with a correlation of 1."""

    transitions: Transitions = field(kw_only=True)
