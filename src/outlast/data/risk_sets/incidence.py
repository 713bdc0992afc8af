"""The Aalen-Johansen cumulative incidence at one time, with its infinitesimal-jackknife variance over rows."""

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.risk_sets.state_influence import compute_state_influence
from outlast.data.risk_sets.state_sets import StateSets
from outlast.data.transitions import convert_to_states
from outlast.numerics.arrays import Mask, Vector


def estimate_incidence(y: Outcome, is_cause: Mask, weight: Vector, time: float) -> tuple[float, float]:
    """Return the incidence of the events marked by `is_cause`, and its variance under sampling weights."""
    if not len(y):
        return 0.0, 0.0
    two_causes = y.replace(cause=y.event * np.where(is_cause, 1, 2), source=y.source._replace(causes=("1", "2")))
    incidence, influence = compute_state_influence(StateSets(convert_to_states(two_causes), weight), 1, time)
    return incidence, float(np.sum((weight * influence) ** 2))
