"""The events and censoring that follow from a study's accrual, follow-up and dropout.

Patients enter uniformly over `accrual`, and the study ends `follow_up` after the last entry. So the probability of
still being observed at time t after entry is

    G(t) = (1 - dropout)^t min(1, (accrual + follow_up - t) / accrual),

and that of an observed event is the integral of G against -dS. The control arm's marginal survival S is exponential.
The other arm's follows from the hazard ratio, which is conditional on the other covariates.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from outlast.errors import InputError, check_number
from outlast.numerics.arrays import Vector
from outlast.replica.cox import FollowUpCells, compute_true_baseline

_GRID_SIZE = 4000
_MAX_HAZARD = 14.0  # a survival below 1e-6, after which nobody is followed
_NORMAL_GRID = np.linspace(-5.6, 5.6, 57)


@dataclass(frozen=True)
class Schedule:
    """Durations are in one unit of time, and `dropout` is the fraction of patients lost in each such unit."""

    median_survival: float
    accrual: float
    follow_up: float
    dropout: float

    @classmethod
    def from_options(
        cls, median_survival: float | None, accrual: float | None, follow_up: float | None, dropout: float | None
    ) -> Self | None:
        """Validate the arguments of `plan`, and return None if none of them was set."""
        if median_survival is None and accrual is None and follow_up is None and dropout is None:
            return None
        if median_survival is None or follow_up is None:
            raise InputError(
                "A schedule needs median_survival (--median-survival) and follow_up (--follow-up), in one unit of time."
            )
        accrual = check_number("accrual", 0.0 if accrual is None else accrual, 0, include_low=True)
        return cls(
            check_number("median_survival", median_survival, 0),
            accrual,
            check_number("follow_up", follow_up, 0, include_low=accrual > 0),
            check_number("dropout", 0.0 if dropout is None else dropout, 0, 1, include_low=True),
        )

    @property
    def duration(self) -> float:
        return self.accrual + self.follow_up

    def build_follow_up(self, effect: float, exposed: float, other_signal: float) -> ExpectedFollowUp:
        """Describe a study whose `exposed` fraction has the log hazard ratio `effect`.

        `other_signal` is the standard deviation of the other covariates' linear predictor.
        """
        rate = math.log(2) / self.median_survival
        dropout_rate = -math.log1p(-self.dropout)
        end = min(self.duration, _MAX_HAZARD / (rate * math.exp(min(effect, 0.0)) + dropout_rate))
        times = np.r_[0.0, np.geomspace(1e-5 * end, end, _GRID_SIZE)]
        times = np.union1d(times, [min(self.follow_up, end)])
        control = np.exp(-rate * times)
        baseline = rate * times
        if other_signal:
            (baseline,) = compute_true_baseline(other_signal, _NORMAL_GRID, baseline)
        conditional = np.exp(-np.outer(baseline, np.exp(effect + other_signal * _NORMAL_GRID)))
        treated = np.average(conditional, axis=1, weights=np.exp(-(_NORMAL_GRID**2) / 2))
        enrolled = np.minimum((self.duration - times) / self.accrual, 1.0) if self.accrual else np.ones(len(times))
        return ExpectedFollowUp(exposed, control, treated, np.exp(-dropout_rate * times), enrolled)


@dataclass(frozen=True)
class ExpectedFollowUp:
    """On a grid of times, each arm's survival, and the probabilities of no dropout and no administrative censoring."""

    exposed: float
    control: Vector
    treated: Vector
    retained: Vector
    enrolled: Vector

    @property
    def survival(self) -> Vector:
        return (1 - self.exposed) * self.control + self.exposed * self.treated

    @property
    def dropout_fraction(self) -> float:
        """The fraction of patients who drop out before their event and the end of the study."""
        return float(_compute_midpoints(self.survival * self.enrolled) @ -np.diff(self.retained))

    def compute_allocation_efficiency(self) -> float:
        """Return the information per event relative to equal arms, as a multiple of Schoenfeld's 4 p (1 - p).

        It is below 1 where the smaller arm also has the lower hazard, and so fewer than its share of the events.
        """
        observed = _compute_midpoints(self.retained * self.enrolled)
        arm_events = np.maximum(-np.diff([self.control, self.treated]), 0.0) * observed

        def compute_information(exposed: float) -> float:
            """Return the mean over the events of q (1 - q), where q is the treated arm's share at their time."""
            events = arm_events * [[1 - exposed], [exposed]]
            return float(np.sum(events.prod(axis=0) / np.maximum(events.sum(axis=0), 1e-300)) / events.sum())

        return compute_information(self.exposed) / compute_information(0.5) / (4 * self.exposed * (1 - self.exposed))

    def build_cells(self, bin_count: int) -> FollowUpCells:
        observed = self.retained * self.enrolled
        survival = _compute_midpoints(self.survival)
        events = _compute_midpoints(observed) * -np.diff(self.survival)
        weight = np.r_[events, survival * -np.diff(observed), self.survival[-1] * observed[-1]]
        exit = -np.log(np.maximum(np.r_[survival, survival, self.survival[-1]], math.exp(-_MAX_HAZARD)))
        has_event = np.arange(len(exit)) < len(events)
        rows = (weight > 0) & (exit > 0)
        return FollowUpCells.from_rows(np.zeros(rows.sum()), exit[rows], has_event[rows], weight[rows], bin_count)


def _compute_midpoints(values: Vector) -> Vector:
    return (values[1:] + values[:-1]) / 2
