"""An outcome as events and exposure in the time bins, for the steps of training that need no network."""

from dataclasses import dataclass

import numpy as np

from outlast.data.outcome import Outcome
from outlast.models.deep.timeline import Timeline
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector


@dataclass(frozen=True)
class HazardTable:
    """The outcome of one cause. `exposure` is rows by bins: the expected events of the population, times the weight."""

    exposure: Matrix
    events: Vector
    bins: Index

    def fit_baseline(self, scores: Vector, share: Vector) -> Vector:
        """Return each bin's hazard over the population's, given `scores`, with rows weighted by `share`."""
        observed = np.bincount(self.bins, share * self.events, self.exposure.shape[1])
        expected = linalg.rmatvec(self.exposure, share * np.exp(scores))
        overall = (observed.sum() + 0.5) / (expected.sum() + 0.5)
        return (observed + 1) / (expected + 1 / overall)

    def compute_loss(self, scores: Vector, share: Vector) -> float:
        factors = self.fit_baseline(scores, share)
        expected = linalg.matvec(self.exposure, factors) * np.exp(scores)
        return float(share @ (expected - self.events * (scores + np.log(factors)[self.bins])))

    def compute_residuals(self, share: Vector) -> Vector:
        """Return the martingale residuals without covariates, times `share`."""
        return share * (self.events - linalg.matvec(self.exposure, self.fit_baseline(np.zeros(len(share)), share)))


def build_hazard_tables(timeline: Timeline, y: Outcome, weight: Vector) -> list[HazardTable]:
    """Return a table for each cause. An event in an interval is placed at its midpoint."""
    targets, edges = timeline.build_targets(y), timeline.edges
    time = np.asarray(targets.lower, float)
    if targets.upper is not None:
        time = np.where(np.asarray(targets.upper) > 0, (time + np.asarray(targets.upper)) / 2, time)
    entry = np.zeros(len(y)) if targets.entry is None else np.asarray(targets.entry, float)
    durations = np.clip(time[:, None], edges[:-1], edges[1:]) - np.clip(entry[:, None], edges[:-1], edges[1:])
    bins = np.clip(np.searchsorted(edges, time) - 1, 0, len(edges) - 2)
    events = y.list_event_masks()
    hazards = np.exp(timeline.log_hazard).reshape(len(events), -1)
    return [
        HazardTable(weight[:, None] * durations * hazard, weight * is_event * (time <= edges[-1]), bins)
        for hazard, is_event in zip(hazards, events, strict=True)
    ]
