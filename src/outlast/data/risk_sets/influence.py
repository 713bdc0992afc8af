"""The infinitesimal-jackknife (sandwich) variance of a Kaplan-Meier curve and of the area under it.

At event time k, with event weight d of n at risk, a row of weight w adds w (event * jump[k] - drift[k]) to its
subject's influence U on -log(survival), where jump = 1 / (n - d) and drift = jump d / n. The variance is the sum of U^2
over subjects. With M(t) the area under the curve up to t, the influence on that area is Z(t) - M(t) U(t), where Z sums
the same increments, each times M at its own time. So three sums over subjects give every variance: UU, UZ and ZZ.
"""

import numpy as np

from outlast.data.risk_sets.sets import RiskSets
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import argsort_by_group


def compute_influence_steps(sets: RiskSets, subject: Index | None) -> tuple[Vector, Matrix]:
    """Return the steps of UU, and those of UZ and ZZ as two columns. `sets` must have one stratum."""
    hazard_steps, drift = sets.compute_product_limit()
    jump = drift * sets.weight_at_risk / sets.event_weight
    survival_before = np.exp(-np.r_[0.0, np.cumsum(hazard_steps)][:-1])
    area = np.cumsum(survival_before * np.diff(sets.times, prepend=0.0))
    squared_weight = sets.weight**2
    squared_at_risk = sets.sum_at_risk(squared_weight)
    squared_events = sets.sum_events(squared_weight)

    def compute_cross_terms(factor: Vector) -> Vector:
        """Sum each subject's increment of U times its earlier increments, the latter scaled by `factor`."""
        total_drift = np.r_[0.0, np.cumsum(drift * factor)]
        offset = sets.weight * total_drift[sets.first]
        if subject is not None:
            row_jump = sets.event * np.r_[0.0, jump * factor][sets.last]
            row_influence = offset + sets.weight * (row_jump - total_drift[sets.last])
            offset += _sum_earlier_rows(row_influence, subject, sets)
        offset *= sets.weight
        event_sums = sets.sum_events(offset) - total_drift[:-1] * squared_events
        return jump * event_sums - drift * (sets.sum_at_risk(offset) - total_drift[:-1] * squared_at_risk)

    squares = drift**2 * squared_at_risk + jump * (jump - 2 * drift) * squared_events
    u_cross_terms = compute_cross_terms(np.ones(len(sets)))
    z_cross_terms = compute_cross_terms(area)
    uz_steps = area * (u_cross_terms + squares) + z_cross_terms
    zz_steps = area * (2 * z_cross_terms + area * squares)
    return 2 * u_cross_terms + squares, np.column_stack((uz_steps, zz_steps))


def _sum_earlier_rows(values: Vector, subject: Index, sets: RiskSets) -> Vector:
    """For each row, sum `values` over the earlier rows of its subject."""
    order = argsort_by_group(sets.first + sets.last, subject)
    totals = np.cumsum(values[order]) - values[order]
    is_first = np.r_[True, np.diff(subject[order]) != 0]
    result = np.empty(len(values))
    result[order] = totals - totals[is_first][np.cumsum(is_first) - 1]
    return result
