"""The time axis of a model: its origin and unit, its bins, and the population hazard that training starts from."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from outlast.data import step_function
from outlast.data.outcome import Outcome
from outlast.errors import InputError
from outlast.models.deep.config import Bins
from outlast.models.deep.heads import Baseline
from outlast.models.deep.likelihood import Targets
from outlast.models.deep.trees import as_leaf
from outlast.numerics.arrays import Mask, Vector

MAX_BINS = 2000
HORIZON_QUANTILE = 0.85  # of the event times
MIN_COARSE_FRACTION = 0.02  # of the events, tied at one time
ZERO_TIME_WIDTH = 0.01  # of the interval for events at time zero, relative to the first positive time


@dataclass(frozen=True)
class Timeline:
    """Model time is (time - origin) / unit, with the earliest entry as origin and the median event time as unit.

    `edges` are in model time. `horizon`, the upper limit of the restricted mean, is in the user's time.
    """

    origin: float
    unit: float
    edges: Vector
    log_hazard: Vector
    horizon: float

    @property
    def baseline(self) -> Baseline:
        return Baseline(as_leaf(self.edges), as_leaf(self.log_hazard))

    def scale_times(self, times: Vector) -> Vector:
        return np.clip((times - self.origin) / self.unit, 0, 1e20)

    def build_targets(self, y: Outcome, resolution: float | None = None) -> Targets:
        """Encode `y` in model time. With a `resolution`, an exact event becomes the cell of that width around it."""
        y = _convert_coarse_times(y) if resolution is None else y
        lower, upper = y.time if y.lower is None else y.lower, y.time
        entry = np.zeros(len(y)) if y.entry is None else y.entry
        is_exact = y.event & (lower == upper)
        if resolution is not None:
            cell = np.maximum(np.ceil(y.time / resolution * (1 - y.tolerance)), 1)
            lower = np.maximum(np.where(is_exact, (cell - 1) * resolution, lower), entry)
            upper = np.where(is_exact, cell * resolution, upper)
            is_exact = np.zeros_like(is_exact)
        lower, upper, entry = map(self.scale_times, (lower, upper, entry))
        is_interval = y.event & ~is_exact
        return Targets(
            as_leaf(lower),
            as_leaf(is_exact) if is_exact.any() else None,
            as_leaf(np.where(is_interval, upper + 1e-30, -1)) if is_interval.any() else None,
            as_leaf(entry) if entry.any() else None,
            None if y.cause is None else as_leaf(y.cause, np.int32),
        )


def fit_timelines(y: Outcome, weights: Iterable[Vector], bins: Bins, is_uniform: bool) -> list[Timeline]:
    """Return a timeline for each vector of row `weights`. They differ only in `log_hazard`."""
    y = _convert_coarse_times(y)
    origin = 0.0 if y.entry is None else float(y.entry.min())
    time = (y.time if y.lower is None else (y.lower + y.time) / 2) - origin
    entry = None if y.entry is None else y.entry - origin
    event_times = y.time[y.event & (y.time > origin)] - origin
    event_times = event_times if len(event_times) else np.ones(1)
    unit = float(np.median(event_times))
    edges = _choose_edges(event_times, origin, max(y.time.max() - origin, unit), bins, is_uniform)
    horizon = origin + float(np.quantile(event_times, HORIZON_QUANTILE))
    events = y.list_event_masks()
    log_hazards = (
        np.concatenate([_estimate_log_hazard(time, event, entry, weight, edges, unit) for event in events])
        for weight in weights
    )
    return [Timeline(origin, unit, edges / unit, log_hazard, horizon) for log_hazard in log_hazards]


def _convert_coarse_times(y: Outcome) -> Outcome:
    """Make heavily tied events interval-censored since the previous distinct time.

    Treated as exact, they would make a continuous curve fall too late. Events at time zero get a short interval.
    """
    if y.lower is not None or not y.event.any():
        return y
    times, inverse = np.unique(y.time, return_inverse=True)
    counts = np.bincount(inverse, y.event)
    is_coarse = y.event & ((counts[inverse] >= max(MIN_COARSE_FRACTION * counts.sum(), 2)) | (y.time == 0))
    if not is_coarse.any():
        return y
    if times[0] == 0 and counts[0]:
        times[0] = ZERO_TIME_WIDTH * (times[1] if len(times) > 1 else 1.0)
    previous = np.maximum(np.r_[0.0, times[:-1]][inverse], 0.0 if y.entry is None else y.entry)
    return y.replace(lower=np.where(is_coarse, previous, times[inverse]), time=times[inverse])


def _estimate_log_hazard(
    time: Vector, event: Mask, entry: Vector | None, weight: Vector, edges: Vector, unit: float
) -> Vector:
    """Return each bin's log of events over person-time, shrunk by half an event towards the overall rate."""

    def sum_person_time(stops: Vector) -> Vector:
        """Return the weighted sum of min(stop, edge), for each edge."""
        index = np.searchsorted(edges, stops)
        completed = np.bincount(index, weight * stops, len(edges) + 1).cumsum()[:-1]
        return completed + edges * (weight.sum() - np.bincount(index, weight, len(edges) + 1).cumsum()[:-1])

    exposure = np.diff(sum_person_time(time) - (0.0 if entry is None else sum_person_time(entry))) / unit
    bin_index = np.clip(np.searchsorted(edges, time) - 1, 0, len(edges) - 2)
    event_counts = np.bincount(bin_index, weight * event * (time <= edges[-1]), len(edges) - 1)
    overall_rate = (event_counts.sum() + 0.5) / max(exposure.sum(), 1e-9)
    return np.log((event_counts + 0.5) / (np.maximum(exposure, 0) + 0.5 / overall_rate))


def _choose_edges(event_times: Vector, origin: float, last_time: float, bins: Bins, is_uniform: bool) -> Vector:
    """Return edges measured from `origin`, as `event_times` and `last_time` are. Edges in `bins` are not."""
    if isinstance(bins, str) and bins == "auto":
        bins = int(np.clip(8 * round(np.sqrt(len(event_times)) / 8), 8, 64))
    if not isinstance(bins, int | np.integer):
        edges = np.unique(np.r_[0.0, np.maximum(step_function.check_times(bins, "bins") - origin, 0)])
    elif is_uniform or bins < 1:
        edges = np.linspace(0, last_time, np.clip(bins, 0, MAX_BINS + 1) + 1)
    else:
        edges = _choose_quantile_edges(event_times, last_time, min(int(bins), MAX_BINS + 1))
    if not 2 <= len(edges) <= MAX_BINS + 1 or not np.isfinite(edges[-1]):
        raise InputError(f"bins must be 'auto', a number from 1 to {MAX_BINS:,}, or that many finite edges.")
    return edges


def _choose_quantile_edges(event_times: Vector, last_time: float, bin_count: int) -> Vector:
    """Put three quarters of the edges at quantiles of `event_times`. The others bisect the widest bins."""
    levels = np.linspace(0, 1, bin_count - bin_count // 4 + 1)[1:-1]
    edges = np.unique(np.r_[0.0, np.quantile(event_times, levels, method="inverted_cdf"), last_time])
    times = np.unique(event_times)
    while len(edges) <= bin_count:
        splittable_widths = np.diff(edges) * (np.diff(np.searchsorted(times, edges, side="right")) >= 6)
        if not splittable_widths.any():
            break
        widest = splittable_widths.argmax()
        inside = times[(times > edges[widest]) & (times <= edges[widest + 1])]
        edges = np.insert(edges, widest + 1, np.clip(edges[widest : widest + 2].mean(), inside[2], inside[-4]))
    return edges
