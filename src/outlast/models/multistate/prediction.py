"""State probabilities and mean times in the states, from the transitions' hazards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outlast.data.state_parsing import get_state_code
from outlast.data.step_function import EventTimes, check_times
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.multistate.hazard_cells import HazardCells, tabulate_hazards
from outlast.models.multistate.result import Transitions
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.product_integral import compute_product_integral
lazy from outlast.models.multistate.semi_markov import RenewalEquations

BEFORE_ZERO = -1.0  # as the start of a prediction, it includes the transitions at time zero


class Start(NamedTuple):
    """Where predictions start.

    Attributes:
        time: Transitions after it count.
        probabilities: Rows by states.
        durations: How long a subject has been in each state, if that is its state and the clock restarts.
    """

    time: float
    probabilities: Matrix
    durations: Vector

    @property
    def origin(self) -> float:
        """The time from which horizons and areas are measured."""
        return max(self.time, 0.0)


def read_start(
    transitions: Transitions,
    states: Sequence[str],
    row_count: int,
    times: Vector,
    start_time: float | None,
    start_state: ArrayLike,
    state_entry_time: float | None,
) -> Start:
    """Validate the arguments of the same names in `MultiStateCox.predict_state_probabilities`."""
    time = 0.0 if start_time is None else _read_time(start_time, "start_time")
    if (times < time).any() or not np.isfinite(times).all():
        raise InputError(f"The times must be finite, and none can be before start_time = {time:g}.")
    probabilities = np.tile(transitions.initial_probabilities, (row_count, 1))
    if start_state is not None:
        column = np.full(row_count, start_state) if np.ndim(start_state) == 0 else start_state
        codes, labels = columns.encode_levels(column, "start_state", row_count)
        columns.reject_rows(codes < 0, "start_state", "is missing", "give each row a state")
        indices = [get_state_code(states, label, "start_state") for label in labels]
        probabilities = np.eye(len(states))[np.array(indices, np.intp)[codes]]
    if state_entry_time is not None:
        if transitions.clock == "forward":
            raise InputError("state_entry_time goes with clock='reset'; this model's hazards do not depend on it.")
        if (duration := time - _read_time(state_entry_time, "state_entry_time")) < 0:
            raise InputError(f"state_entry_time cannot be after start_time = {time:g}.")
        durations = np.full(len(states), duration)
    else:
        durations = time * (transitions.starts_at_origin & (transitions.clock == "reset"))
    return Start(BEFORE_ZERO if start_time is None else time, probabilities, durations)


def _read_time(value: float, name: str) -> float:
    times = check_times(value, name)
    if len(times) != 1 or not np.isfinite(times[0]):
        raise InputError(f"{name} must be one finite time. For subjects with different times, predict each in turn.")
    return float(times[0])


@dataclass(frozen=True)
class TransitionHazards:
    """In row i, transition k has the hazard `steps[k]` times `risks[i, k]`, at the times of `grids[k]`."""

    transitions: Transitions
    grids: Sequence[EventTimes]
    steps: Sequence[Vector]
    risks: Matrix
    strata: Index

    def iterate_groups(self, start: Start) -> Iterator[tuple[int, float, Index]]:
        """Yield each stratum and duration at the start that occur together, with their rows."""
        durations = start.durations[start.probabilities.argmax(axis=1)]
        for stratum in np.unique(self.strata).tolist():
            is_in_stratum = self.strata == stratum
            for duration in np.unique(durations[is_in_stratum]).tolist():
                yield stratum, duration, np.flatnonzero(is_in_stratum & (durations == duration))

    def compute_occupancy(self, start: Start, times: Vector, returns_areas: bool = False) -> Matrix:
        """Return rows by `times` by states: probabilities or, with `returns_areas`, their integrals from the start."""
        distinct, positions = np.unique(times, return_inverse=True)
        result = np.empty((len(self.risks), len(distinct), start.probabilities.shape[1]))
        for stratum, duration, rows in self.iterate_groups(start) if len(times) else ():
            if self.transitions.clock == "forward":
                result[rows] = self._solve_markov(stratum, rows, start, distinct, returns_areas)
            else:
                equations = self._build_equations(stratum, duration, distinct - start.origin, returns_areas)
                result[rows] = equations.solve(self.risks[rows], start.probabilities[rows])
        return result if np.array_equal(distinct, times) else result[:, positions]

    def tabulate(self, stratum: int, start: float, ends: Vector) -> HazardCells:
        return tabulate_hazards(self.grids, self.steps, stratum, start, ends)

    def _solve_markov(self, stratum: int, rows: Index, start: Start, times: Vector, returns_areas: bool) -> Matrix:
        cells = self.tabulate(stratum, start.time, times)
        increments, counts, durations = cells.increments, cells.count_steps(times), None
        if returns_areas:  # each of `times` becomes a step of size zero
            increments = np.insert(increments, counts, 0.0, axis=0)
            durations = np.diff(np.insert(cells.times, counts, times), prepend=start.origin)
            counts = counts + np.arange(1, len(times) + 1)
        states = self.transitions.sources, self.transitions.targets
        return compute_product_integral(
            increments, *states, start.probabilities[rows], counts,
            risks=self.risks[rows], exponential=True, durations=durations,
        )  # fmt: skip

    def _build_equations(
        self, stratum: int, duration: float, horizons: Vector, returns_areas: bool
    ) -> RenewalEquations:
        first = later = self.tabulate(stratum, BEFORE_ZERO, horizons)
        if duration > 0:
            first = self.tabulate(stratum, duration, horizons + duration)
            first = first._replace(times=first.times - duration)
        transitions, state_count = self.transitions, len(self.transitions.initial_probabilities)
        return RenewalEquations(
            first, later, transitions.sources, transitions.targets, state_count, horizons, returns_areas
        )
