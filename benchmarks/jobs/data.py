"""Data that the jobs share."""

from typing import NamedTuple

import numpy as np
import pandas as pd

import outlast as ol

SIZES = (1000, 30_000, 300_000)
MEDIUM_SIZES = (1000, 5000, 50_000)
SMALL_SIZES = (1000, 3000, 30_000)
PREDICTION_SIZES = (1000, 10_000, 100_000)
COEF = np.tile([0.3, -0.3], 5)


class Study(NamedTuple):
    """Plain arrays, with `event` as 0 and 1. A timed call includes `to_outcome`, which validates them."""

    X: np.ndarray
    time: np.ndarray
    event: np.ndarray

    def to_outcome(self, **options):
        return ol.Outcome(self.time, self.event, **options)

    def to_table(self, **columns):
        return to_frame(self.X, t=self.time, e=self.event, **columns)


def simulate_study(row_count, width=15):
    study = ol.simulate.cox_study(row_count, width, random_state=row_count + width)
    return Study(study.X, study.y.time, study.y.event.astype(np.int32))


def simulate_alignment(row_count, site_count=30):
    """Return sequences that descend from 20 founders."""
    rng = np.random.default_rng(0)
    founders = rng.integers(21, size=(20, site_count))[rng.integers(20, size=row_count)]
    codes = np.where(rng.random(founders.shape) < 0.4, rng.integers(21, size=founders.shape), founders)
    return ["".join(row) for row in np.array(list("-ACDEFGHIKLMNPQRSTVWY"))[codes]]


def to_frame(X, **columns):
    return pd.DataFrame(X).add_prefix("x").assign(**columns)


def compute_event_quantiles(time, event, count=100):
    return np.quantile(time[event > 0], np.linspace(0.02, 0.9, count))
