"""Effects that change smoothly over follow-up, as natural cubic splines in time.

A spline's coefficients are its values at the knots. Their basis functions sum to 1 at every time, so a row's linear
predictor at any time is an interpolation of its predictors at the knots. The knots take the place of periods wherever
a model needs only that finite set of predictors.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from typing import ClassVar, Never, Self

import numpy as np

from outlast.data import step_function
from outlast.data.encoding import Encoder
from outlast.data.encoding.natural_splines import interpolate_knot_values
from outlast.data.outcome import Outcome
from outlast.data.periods import Periods, find_term
from outlast.errors import InputError, check_integer, check_option, format_count
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.grouping import sum_by_group

DEFAULT_KNOT_COUNT = 4
PENALISED_KNOT_COUNT = 8
MAX_KNOT_COUNT = 20
OUTER_QUANTILE = 0.05  # of the event times, at the first knot
STEP_COUNT = 10  # of a step function that approximates the spline, before it is also cut at the knots


@dataclass(frozen=True)
class TimeSpline(Periods):
    """`is_active[k]` marks the columns that make up the predictor at `knots[k]`. `cuts` lie between the knots."""

    file_tag: ClassVar[str] = "TimeSpline"

    knots: Vector
    is_penalised: bool

    @classmethod
    def from_options(
        cls, names: str | Iterable[str], knots: ArrayLike, encoder: Encoder, y: Outcome, weights: Vector | None
    ) -> Self:
        """Validate the options `time_splines` and `time_knots`, for the rows of `y`."""
        if isinstance(names, dict) or not np.iterable(names):
            raise InputError("time_splines must be a list of terms, as in ['age']. Set the knots with time_knots.")
        terms = {
            find_term(str(name), encoder, "time_splines") for name in ([names] if isinstance(names, str) else names)
        }
        times = _read_knots(knots, y.time[y.event], None if weights is None else weights[y.event])
        if len(times) > (time_count := len(np.unique(y.time[y.event]))) or len(times) < 2:
            raise InputError(
                f"The events fall at {format_count(time_count, 'distinct time')}, too few or too unevenly for a spline "
                f"in time with {max(len(times), 2)} knots. Use fewer time_knots, or periods."
            )
        source, masks, labels = [], [], []
        for term, span in encoder.term_columns.items():
            for column, knot in product(span, times.tolist() if term in terms else [None]):
                source.append(column)
                masks.append(np.ones(len(times), dtype=bool) if knot is None else times == knot)
                labels.append(encoder.column_names[column] + ("" if knot is None else f" at time {knot:.12g}"))
        cuts = (times[:-1] + times[1:]) / 2
        return cls(cuts, np.array(source), np.column_stack(masks), tuple(labels), times, isinstance(knots, str))

    def compute_basis(self, times: Vector) -> Matrix:
        """Return the weight of each knot's predictor at each of `times`."""
        return interpolate_knot_values(times, self.knots, np.eye(len(self.knots)))

    def compute_activity(self, times: Vector) -> Matrix:
        return self.compute_basis(times) @ self.is_active

    def split_outcome(self, y: Outcome) -> Never:
        raise InputError("This needs effects that are constant between given times; use periods, not time_splines.")

    def approximate_by_steps(self, y: Outcome, step_count: int = STEP_COUNT) -> tuple[Periods, Matrix]:
        """Return periods with about equal numbers of the events of `y`, and the mean basis over each one's events.

        In these periods `is_active` holds weights, so they are only for fitting and are never saved.
        """
        times = np.sort(y.time[y.event])
        before_knots = times[np.maximum(np.searchsorted(times, self.knots, side="right") - 1, 0)]
        cuts = np.union1d(times[len(times) * np.arange(1, step_count) // step_count], before_knots)
        cuts = cuts[cuts < times[-1]]
        periods = np.searchsorted(cuts, times)
        basis = sum_by_group(self.compute_basis(times), periods, len(cuts) + 1) / np.bincount(periods)[:, None]
        weights: Matrix = basis @ self.is_active
        return Periods(cuts, self.source, weights, self.names), basis


def _read_knots(knots: ArrayLike, event_times: Vector, weights: Vector | None) -> Vector:
    if isinstance(knots, str):
        check_option("time_knots", knots, ("auto",))
        return _choose_knots(PENALISED_KNOT_COUNT, event_times, weights)
    if knots is None or isinstance(knots, Integral) or np.ndim(knots) == 0:
        count = check_integer("time_knots", DEFAULT_KNOT_COUNT if knots is None else knots, 2, MAX_KNOT_COUNT)
        return _choose_knots(count, event_times, weights)
    times = np.unique(step_function.check_times(knots, "time_knots"))
    if not (2 <= len(times) <= MAX_KNOT_COUNT and np.isfinite(times[-1])):
        raise InputError(
            f"time_knots must be a number of knots, 'auto', or 2 to {MAX_KNOT_COUNT} different finite times."
        )
    if len(times) > 2 and (times[1] <= event_times.min() or times[-2] >= event_times.max()):
        raise InputError(
            f"All but the first and last of time_knots must lie between the event times {event_times.min():g} and "
            f"{event_times.max():g}."
        )
    return times


def _choose_knots(count: int, event_times: Vector, weights: Vector | None) -> Vector:
    """Return evenly spaced quantiles of `event_times`, each rounded by a small part of the gap to its neighbours."""
    shares = np.linspace(OUTER_QUANTILE, 1 - OUTER_QUANTILE, count) + 1e-9  # off the ties of a cumulative weight
    knots = np.unique(np.quantile(event_times, shares, weights=weights, method="inverted_cdf"))
    if len(knots) < 2:
        return knots
    gaps = np.diff(knots)
    digits = -np.floor(np.log10(np.minimum(np.append(gaps[0], gaps), np.append(gaps, gaps[-1])) / 10))
    return np.array([round(knot, int(count)) for knot, count in zip(knots.tolist(), digits, strict=True)])
