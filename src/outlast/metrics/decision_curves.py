"""Decision curves: the net benefit of treating the patients whose predicted risk reaches a threshold.

    net benefit(p) = P(treated) * (F - (1 - F) * p / (1 - p))

F is the observed risk of the treated patients: Kaplan-Meier's or, with competing risks, Aalen-Johansen's. It is
estimated among them alone, so censoring may depend on whether a patient is treated.
"""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd

from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.metrics.single_horizon import HorizonRows
from outlast.numerics.arrays import Index, Vector

_DEFAULT_THRESHOLDS = np.arange(1, 100) / 100
_THRESHOLD_TOLERANCE = 1e-12  # so that a risk equal to a threshold reaches it after rounding


def net_benefit(
    y: ArrayLike, predicted: ArrayLike, time: float | None = None, *, thresholds: ArrayLike = None,
    cause: Hashable = None, sample_weight: ArrayLike = None,
) -> pd.DataFrame:  # fmt: skip
    """Return the decision curve: the net benefit of treating each patient whose risk is at least a threshold.

    Net benefit is true positives less false positives per patient, the latter weighted by the odds of the threshold.
    A model is useful where it exceeds both `treat_all` and zero, which is the net benefit of treating nobody.

    Parameters
    ----------
    y, predicted, time, cause, sample_weight
        As in `smooth_calibration`.
    thresholds : array-like, optional
        Risks above 0 and below 1. By default, 0.01, 0.02, ..., 0.99.

    Returns
    -------
    DataFrame
        One row per threshold, with `net_benefit`, `treat_all`, and the fractions of all patients who are `treated`,
        `true_positive` and `false_positive`. Where no treated patient is followed until `time`, their risk is unknown
        and the net benefit is NaN.

    Examples
    --------
    >>> import outlast as ol
    >>> curve = ol.metrics.net_benefit([0, 0, 1, 1], [0.1, 0.3, 0.4, 0.9], thresholds=[0.2])
    >>> curve.loc[0.2, ["net_benefit", "treat_all"]].round(4).tolist()
    [0.4375, 0.375]
    """
    rows = HorizonRows.from_arguments(y, predicted, time, cause, sample_weight)
    requested = _DEFAULT_THRESHOLDS if thresholds is None else check_thresholds(thresholds)
    cuts, positions = np.unique(requested, return_inverse=True)
    # Group k has the rows that reach exactly k of the thresholds.
    groups = np.searchsorted(cuts, rows.risk + _THRESHOLD_TOLERANCE, side="right")
    fractions = np.bincount(groups, rows.population, len(cuts) + 1)[::-1].cumsum()[::-1]
    risks = np.array(list(_iter_observed_risks(rows, groups, len(cuts) + 1)))[::-1]
    treated, odds = fractions[1:][positions], requested / (1 - requested)
    true_positive = np.where(treated > 0, treated * risks[1:][positions], 0.0)
    false_positive = treated - true_positive
    table = {
        "net_benefit": true_positive - odds * false_positive,
        "treat_all": risks[0] - odds * (1 - risks[0]),
        "treated": treated,
        "true_positive": true_positive,
        "false_positive": false_positive,
    }
    return pd.DataFrame(table, index=pd.Index(requested, name="threshold"))


def check_thresholds(thresholds: ArrayLike) -> Vector:
    """Return the argument `thresholds` as a vector of risks strictly between 0 and 1."""
    message = f"thresholds must be risks above 0 and below 1, such as 0.2 for 20%, not {thresholds!r}."
    try:
        values = np.atleast_1d(np.asarray(thresholds, dtype=float))
    except TypeError, ValueError:
        raise InputError(message) from None
    if values.ndim != 1 or not len(values) or not ((values > 0) & (values < 1)).all():
        raise InputError(message)
    return values


def _iter_observed_risks(rows: HorizonRows, groups: Index, group_count: int) -> Iterator[float]:
    """Yield the observed risk of the last group, then of the last two, and so on. The risk sets are built once."""
    y, sets = rows.y, rows.sets
    set_count = int(np.count_nonzero(sets.times <= rows.time * (1 + y.tolerance)))
    first, last = np.minimum(sets.first, set_count), np.minimum(sets.last, set_count)
    has_event = sets.event & (sets.last <= set_count)
    is_followed = (y.time >= rows.time * (1 - y.tolerance)) & (sets.weight > 0)
    if y.entry is not None:
        is_followed &= y.entry < rows.time
    entering, leaving, events, cases = np.zeros((4, set_count + 1))
    any_followed = False
    order = np.argsort(groups, kind="stable")
    for members in np.split(order, np.searchsorted(groups[order], np.arange(1, group_count)))[::-1]:
        weight, exits = sets.weight[members], last[members]
        np.add.at(entering, first[members], weight)
        np.add.at(leaving, exits, weight)
        np.add.at(events, exits, weight * has_event[members])
        np.add.at(cases, exits, weight * rows.is_case[members])
        any_followed |= bool(is_followed[members].any())
        at_risk = np.maximum(np.cumsum(entering - leaving)[:-1], np.maximum(events[1:], 1e-300))
        survival = np.cumprod(np.r_[1.0, 1 - events[1:] / at_risk])
        yield float(np.sum(survival[:-1] * cases[1:] / at_risk)) if any_followed or survival[-1] < 1e-9 else np.nan
