"""Gray's test that groups have the same cumulative incidence of a cause.

Let a group have Y at risk, event-free survival S and incidence F just before an event time. Y / S (`uncensored`)
estimates how many would be under follow-up without any event, and Y (1 - F) / S is the subdistribution risk set. The
score compares each group's events with its fraction of that risk set. The covariance sums, over groups and times, the
squared influence of one more event: directly, and through F and S on every later term.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from outlast.data.outcome import Outcome, as_competing_outcome, get_cause_number
from outlast.data.risk_sets import RiskSets
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.nonparametric.log_rank import compute_chi_square, read_groups
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import argsort_by_group

MAX_GROUPS = 100


def gray_test(y: object, groups: ArrayLike, cause: object = None, strata: ArrayLike | None = None) -> pd.DataFrame:
    """Test whether groups have the same cumulative incidence, as R's `cmprsk::cuminc` does.

    Parameters
    ----------
    y : Outcome
        A competing-risks outcome without delayed entry.
    groups : array-like
        The group of each row.
    cause : label, optional
        The cause to test. By default every cause is tested.
    strata : array-like, optional
        The stratum of each row. Groups are compared within strata.

    Returns
    -------
    DataFrame
        The chi-square `statistic`, `df` and `p` of each cause.

    Examples
    --------
    >>> import outlast as ol
    >>> y = ol.Outcome.competing([1, 2, 3, 4, 5, 6], [1, 2, 1, 2, 1, 0])
    >>> ol.gray_test(y, ["a", "b"] * 3)["df"].tolist()
    [1, 1]
    """
    outcome = as_competing_outcome(y)
    name, codes, levels = read_groups(groups, len(outcome), MAX_GROUPS)
    outcome.require_events()
    group_count = len(levels)
    stratum = None if strata is None else columns.read_group_codes(strata, "strata", len(outcome))
    _require_follow_up_from_zero(outcome, codes if stratum is None else stratum * group_count + codes)
    sets = RiskSets(outcome, stratum)
    spans = [slice(start, stop) for start, stop in pairwise(sets.starts) if stop > start]

    def count_events(is_event: Mask) -> Matrix:
        cells = (codes * len(sets) + sets.last - 1)[is_event]
        return np.bincount(cells, None, group_count * len(sets)).reshape(group_count, -1).T.astype(float)

    at_risk, all_events = sets.count_at_risk(codes, group_count), count_events(outcome.event)
    rows = {}
    for number in range(1, len(outcome.causes) + 1) if cause is None else [get_cause_number(outcome.causes, cause)]:
        events = count_events(np.asarray(outcome.cause == number))
        counts = at_risk, events, all_events - events
        by_stratum = [_compute_score(*(np.asfortranarray(table[span]) for table in counts)) for span in spans]
        score, covariance = (np.sum(terms, axis=0) for terms in zip(*by_stratum, strict=True))
        statistic, df = compute_chi_square(score, covariance, name)
        rows[outcome.causes[number - 1]] = {"statistic": statistic, "df": df, "p": float(chdtrc(df, statistic))}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("cause")


def _require_follow_up_from_zero(y: Outcome, codes: Index) -> None:
    """Each row must start at zero, or where a row of the same subject and group `codes` stops."""
    if y.entry is None:
        return
    is_late = y.entry > 0
    if y.subject is not None:
        order = argsort_by_group(y.time, y.subject)
        earlier, later = order[:-1], order[1:]
        is_same = (y.subject[earlier] == y.subject[later]) & (codes[earlier] == codes[later])
        is_late[later] &= ~is_same | (y.entry[later] > y.time[earlier] * (1 + y.tolerance))
    remedy = "Gray's test needs everyone followed from time zero in one group, so use logrank on y.for_cause(label)"
    columns.reject_rows(is_late, y.source.entry or "entry", "is delayed", remedy)


def _compute_score(at_risk: Matrix, events: Matrix, competing: Matrix) -> tuple[Vector, Matrix]:
    """Return one stratum's score and its covariance, from counts as event times by groups."""
    survival = np.cumprod(1 - _divide(events + competing, at_risk), axis=0)
    previous = np.ones_like(survival)
    previous[1:] = survival[:-1]
    uncensored = _divide(at_risk, previous)
    steps = _divide(previous * events, at_risk)
    risk_set = uncensored * (1 - np.cumsum(steps, axis=0) + steps)
    total_events, total_uncensored = events.sum(axis=1), uncensored.sum(axis=1)
    score = events.sum(axis=0) - _divide(total_events, risk_set.sum(axis=1)) @ risk_set

    pooled_steps = total_events / total_uncensored
    pooled_complement = 1 - np.cumsum(pooled_steps)
    hazard = _divide(pooled_steps, pooled_complement + pooled_steps)
    fractions = uncensored / total_uncensored[:, None]
    covariance = np.zeros((len(score), len(score)))
    for k in range(len(score)):
        direct = uncensored[:, k, None] * -fractions
        direct[:, k] += uncensored[:, k]
        cumulative = np.cumsum(direct * hazard[:, None], axis=0)
        indirect = cumulative[-1] - cumulative
        leverage = _divide(pooled_complement, survival[:, k])[:, None]
        event_ties = 1 - _divide(np.maximum(total_events - 1, 0), total_uncensored * previous[:, k] - 1)
        competing_ties = 1 - _divide(competing[:, k] - 1, at_risk[:, k] - 1)
        for influence, variance in (
            (direct + (1 - leverage) * indirect, event_ties * _divide(pooled_steps, uncensored[:, k])),
            (leverage * indirect, competing_ties * _divide(competing[:, k], uncensored[:, k] ** 2)),
        ):
            covariance += np.einsum("gt,ht->gh", influence.T * variance, influence.T)
    return score, covariance


def _divide(numerator: Matrix, denominator: Matrix) -> Matrix:
    """Divide, with a result of zero where the risk set in `denominator` is empty."""
    return numerator / np.where(np.abs(denominator) > 1e-12, denominator, np.inf)
