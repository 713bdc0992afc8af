"""New outcomes for the bootstrap, with the study's own event times, ties and numbers at risk.

Time runs through the observed risk sets. Each event goes to a subject at risk with probability proportional to
exp(predictor), and each censoring to one at random. That is the partial likelihood itself, so no baseline hazard or
censoring distribution is needed. A subject who survives past their observed follow-up keeps their last covariates.
"""

import heapq
from dataclasses import replace

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.data.sample import Sample
from outlast.inference.covariates import Covariates
from outlast.inference.parameters import compute_risks
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled


class OutcomeSampler:
    """Simulates studies with the risk sets of one `sample`."""

    def __init__(self, sample: Sample, covariates: Covariates) -> None:
        sample, rows = sample.expand_frequencies()
        y = sample.outcome
        sets = RiskSets(y, sample.strata)
        units, is_final = _assign_units(sample, sets)
        self._event_counts = sets.event_counts
        self._censoring_counts = np.bincount(sets.last[is_final & ~sets.event], minlength=len(sets) + 1)
        # Every episode that a unit could reach, in the order of the risk set from which it applies.
        at_risk = np.flatnonzero(units >= 0)
        open_ended = replace(sample, y=y.replace(time=np.where(is_final, y.time.max(), y.time))).select_rows(at_risk)
        sources = at_risk[open_ended.episode_rows]
        entry = open_ended.episode_sample.outcome.entry
        entry = np.full(len(sources), -1.0) if entry is None else entry
        keys = sets.strata[sources] + 1j * entry * (1 + y.tolerance)  # complex numbers sort by stratum, then time
        starts = np.searchsorted(sets.stratum_codes + 1j * sets.times, keys, side="right")
        usable = np.flatnonzero(starts < sets.starts[sets.strata[sources] + 1])
        order = usable[np.lexsort((entry[usable], starts[usable]))]
        sources = sources[order]
        self._starts, self._units = starts[order], units[sources]
        self._X = covariates.select_rows(rows).select_rows(at_risk).build_matrix(open_ended)[order]
        self._sample = replace(sample.select_rows(sources), periods=None)
        self._subjects = sources if sample.subjects is None else sample.subjects[sources]
        by_unit = np.argsort(self._units, kind="stable")
        is_continued = self._units[by_unit[1:]] == self._units[by_unit[:-1]]
        self._stops = np.full(len(order), len(sets))
        self._stops[by_unit[:-1][is_continued]] = self._starts[by_unit[1:][is_continued]]

    def simulate_sample(self, coef: Vector, rng: np.random.Generator) -> tuple[Sample, Matrix]:
        """Return a study whose true coefficients are `coef`, and its centred columns."""
        eta = linalg.matvec(self._X, coef) + (0.0 if self._sample.offset is None else self._sample.offset)
        waiting_times = rng.exponential(size=len(eta)) / compute_risks(eta)
        counts = self._event_counts, self._censoring_counts
        exits, has_event = _simulate_exits(self._starts, self._units, waiting_times, *counts, rng.random(len(eta)))
        stops = np.minimum(self._stops, exits[self._units])
        rows = np.flatnonzero(stops > self._starts)
        y = self._sample.outcome.replace(
            time=stops[rows].astype(float),
            entry=self._starts[rows].astype(float),
            event=(has_event[self._units] & (stops == exits[self._units]))[rows],
            subject=self._subjects[rows],
        )
        X = self._X[rows]
        return replace(self._sample.select_rows(rows), y=y), X - X.mean(axis=0)


def _assign_units(sample: Sample, sets: RiskSets) -> tuple[Index, Mask]:
    """Return each row's unit, or -1 if it is never at risk, and a mask of the units' last rows.

    A unit is a run of one subject's rows, in one stratum, that ends at the first event if there is one.
    """
    rows = np.flatnonzero(sets.last > sets.first)
    subjects = rows if sample.subjects is None else sample.subjects[rows]
    order = np.lexsort((sample.outcome.time[rows], subjects))
    rows, subjects = rows[order], subjects[order]
    is_end = np.r_[(np.diff(subjects) != 0) | (np.diff(sets.strata[rows]) != 0), True] | sets.event[rows]
    units, is_final = np.full(len(sets.event), -1), np.zeros(len(sets.event), dtype=bool)
    units[rows], is_final[rows] = np.cumsum(is_end) - is_end, is_end
    return units, is_final


@compiled
def _simulate_exits(
    starts: Index, units: Index, waiting_times: Vector, event_counts: Index, censoring_counts: Index, uniforms: Vector
) -> tuple[Index, Mask]:
    """Return, for each unit, the number of risk sets up to its exit and whether that exit is an event.

    From risk set `starts[row]`, a row schedules its unit's event after `waiting_times[row]`, replacing any earlier
    schedule. Each event goes to the unit scheduled first, and `uniforms` select the censored units.
    """
    unit_count = units.max() + 1
    exits, has_event = np.zeros(unit_count, np.intp), np.zeros(unit_count, np.bool_)
    current_rows = np.full(unit_count, -1)
    at_risk, positions = np.zeros(unit_count, np.intp), np.zeros(unit_count, np.intp)  # each the other's inverse
    heap = [(np.inf, -1)]
    now = 0.0
    at_risk_count = row = draw_count = 0
    for k in range(len(event_counts)):
        if at_risk_count == 0:
            now = 0.0
        while row < len(starts) and starts[row] == k:
            unit = units[row]
            if exits[unit] == 0:
                if current_rows[unit] < 0:
                    positions[unit], at_risk[at_risk_count] = at_risk_count, unit
                    at_risk_count += 1
                current_rows[unit] = row
                heapq.heappush(heap, (now + waiting_times[row], row))
            row += 1
        for rank in range(min(event_counts[k] + censoring_counts[k + 1], at_risk_count)):
            if rank < event_counts[k]:
                while exits[units[heap[0][1]]] > 0 or current_rows[units[heap[0][1]]] != heap[0][1]:
                    heapq.heappop(heap)
                now, unit = heap[0][0], units[heap[0][1]]
            else:
                unit = at_risk[int(uniforms[draw_count] * at_risk_count)]
                draw_count += 1
            exits[unit], has_event[unit] = k + 1, rank < event_counts[k]
            at_risk_count -= 1
            last = at_risk[at_risk_count]
            at_risk[positions[unit]], positions[last] = last, positions[unit]
    return exits, has_event
