"""Simulate event times from a fitted baseline, and censor them as the observed study was censored."""

import numpy as np

from outlast.data.outcome import TIME_TOLERANCE, Outcome
from outlast.data.risk_sets.hazard_steps import build_censoring_sets
from outlast.data.step_function import EventTimes
from outlast.numerics.arrays import Index, Mask, Vector


def apply_censoring(y: Outcome, time: Vector, rng: np.random.Generator, cause: Index | None = None) -> Outcome:
    """Return what a study like `y` would record of events at `time`, which is infinite for no event.

    A censored row keeps its censoring time. That of a row with an event is drawn from the reverse Kaplan-Meier curve,
    conditional on exceeding the observed time.
    """
    sets = build_censoring_sets(y)
    hazard = np.r_[0.0, np.cumsum(sets.compute_product_limit()[0])]
    levels = hazard[np.searchsorted(sets.times, y.time)] + rng.exponential(size=len(y))
    end = np.where(y.event, np.r_[sets.times, y.time.max()][np.searchsorted(hazard[1:], levels)], y.time)
    if y.lower is not None:
        return _apply_interval_censoring(y, y.lower, time, end, rng)
    event = time <= end
    return y.replace(time=np.minimum(time, end), event=event, cause=None if cause is None else cause * event)


def _apply_interval_censoring(
    y: Outcome, lower: Vector, time: Vector, end: Vector, rng: np.random.Generator
) -> Outcome:
    """Visits are spaced as the row's two were, or else as another row's. With current status data there is only one."""
    entry, widths = 0.0 if y.entry is None else y.entry, y.time - lower
    has_two_visits: Mask = y.event & (lower > entry)
    if has_two_visits.any():
        spacing = np.where(has_two_visits, widths, rng.choice(widths[has_two_visits], len(y)))
        spacing = np.where(y.event, np.maximum(spacing, widths), spacing)
    else:
        spacing = 2 * y.time
        end = y.time
    event = time <= end
    time = np.minimum(time, end)
    visit = y.time + spacing * np.ceil((time - y.time) / np.where(spacing > 0, spacing, 1.0) - TIME_TOLERANCE)
    visit = np.where(spacing > 0, visit, time)
    previous_visit = np.maximum((visit - spacing) * (visit > spacing * (1 + TIME_TOLERANCE)), entry)
    return y.replace(
        time=np.where(event, np.minimum(visit, end), end), lower=np.where(event, previous_visit, end), event=event
    )


def sample_event_times(
    grid: EventTimes, steps: Vector, risk: Vector, y: Outcome, rng: np.random.Generator, strata: Index | None = None
) -> Vector:
    """Return times after entry under the hazard `risk` * `steps`, each step spread over the time since the previous."""
    levels, times = rng.exponential(size=len(risk)) / risk, np.full(len(risk), np.inf)
    for stratum, span in enumerate(grid.stratum_slices):
        rows = slice(None) if strata is None else strata == stratum
        knots, totals = np.r_[0.0, grid.times[span]], np.r_[0.0, np.cumsum(steps[span])]
        at_entry = 0.0 if y.entry is None else np.interp(y.entry[rows], knots, totals)
        times[rows] = np.interp(at_entry + levels[rows], totals, knots, right=np.inf)
    return times if y.entry is None else np.maximum(times, y.entry * (1 + 1e-6) + 1e-300)
