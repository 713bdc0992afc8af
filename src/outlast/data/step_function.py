"""Right-continuous step functions of time, and the computations and argument checks that survival curves share."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from outlast.errors import InputError, check_number, check_option
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Index, Matrix, Vector

_LEVEL_TOLERANCE = 1e-8  # a curve within this relative distance of a level is at that level


@dataclass(frozen=True)
class EventTimes:
    """The jump times of one step function per stratum. The methods take the jump sizes, `steps`, in the same order.

    Attributes
    ----------
    times, starts
        Stratum s jumps at `times[starts[s]:starts[s + 1]]`.
    tolerance
        The relative distance within which a query time equals a jump time.
    """

    times: Vector
    starts: Index
    tolerance: float

    @cached_property
    def stratum_slices(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise(self.starts)]

    def sum_steps(self, steps: Matrix, times: Vector, stratum: int = 0) -> Matrix:
        """Return the sum of a vector or matrix of `steps` up to and including each of `times`."""
        span = self.stratum_slices[stratum]
        totals = np.concatenate((np.zeros((1, *steps.shape[1:])), np.cumsum(steps[span], axis=0)))
        return totals[np.searchsorted(self.times[span], times * (1 + self.tolerance), side="right")]

    def find_crossing_times(self, steps: Vector, levels: Vector, stratum: int = 0) -> Vector:
        """Return when the sum of `steps` reaches each level, or infinity. A plateau gives its midpoint, as in R."""
        span = self.stratum_slices[stratum]
        totals = np.cumsum(steps[span])
        times = np.append(self.times[span], np.inf)
        reached = times[np.searchsorted(totals, levels * (1 - _LEVEL_TOLERANCE))]
        exceeded = times[np.searchsorted(totals, levels * (1 + _LEVEL_TOLERANCE))]
        return np.where(np.isinf(exceeded), reached, (reached + exceeded) / 2)


def compute_survival_limits(hazard: Matrix, variance: Matrix, level: float, scale: str) -> tuple[Matrix, Matrix]:
    """Return confidence limits for exp(-hazard), symmetric in `hazard` ("log") or in its logarithm ("log-log")."""
    check_option("scale", scale, ("log", "log-log"))
    margin = ndtri((1 + check_fraction(level, "level")) / 2) * np.sqrt(np.maximum(variance, 0))
    if scale == "log":
        return np.exp(-hazard - margin), np.exp(-np.maximum(hazard - margin, 0))
    factor = np.exp(np.minimum(margin / np.maximum(hazard, 1e-300), 100))
    return np.exp(-hazard * factor), np.exp(-hazard / factor)


def check_times(times: ArrayLike, name: str = "times") -> Vector:
    """Return the argument `name` as a vector of non-negative times."""
    try:
        values = np.atleast_1d(np.asarray(times, dtype=float))
    except TypeError, ValueError:
        raise InputError(f"{name} must be a number or a list of numbers.") from None
    if values.ndim != 1 or not (values >= 0).all():
        raise InputError(f"{name} must be a number or a list of numbers, none of them negative or missing.")
    return values


def check_until(until: ArrayLike) -> float:
    """Return the horizon of a restricted mean as a number."""
    values = check_times(until, "until")
    if len(values) != 1 or not np.isfinite(values[0]):
        raise InputError("until must be one finite time.")
    return float(values[0])


def check_given_times(given: ArrayLike, row_count: int) -> Vector:
    """Return the argument `given`, the time that survival is conditioned on, for each row."""
    values = check_times(given, "given")
    if len(values) not in (1, row_count):
        raise InputError(f"given must be one time, or one for each of the {row_count:,} rows.")
    return np.broadcast_to(values, row_count)


def check_path_starts(start: ArrayLike, row_count: int) -> Vector:
    """Return the argument `start`, the time from which each row of a covariate path applies."""
    values = check_times(start, "start")
    if len(values) != row_count or not row_count or (np.diff(values) <= 0).any():
        raise InputError("start must hold one time for each row of X, in increasing order.")
    return values


def check_fraction(value: float, name: str) -> float:
    """Return `value`, which must lie strictly between 0 and 1."""
    return check_number(name, value, 0, 1)


def describe_extrapolation(times: ArrayLike, last_time: float) -> list[str]:
    """Return a note if any of `times` is after the end of follow-up."""
    is_extrapolated = (check_times(times) > last_time).any()
    return [f"Follow-up ended at {last_time:g}; after that, curves keep their last value."] if is_extrapolated else []
