"""The concordance index (C-index): Harrell's, Uno's, and Antolini's for curves that cross.

An event is compared with every row of its stratum that is at risk and has no event at that time. So a censoring at the
time of an event is comparable, two events at one time are not, and a tie in risk counts one half.
"""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from outlast.data import step_function
from outlast.data.outcome import Outcome
from outlast.data.risk_sets import RiskSets
from outlast.errors import InputError, check_option
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.metrics.inputs import get_case_mask, read_outcome, read_survival_curves, reject_start_stop_rows
from outlast.metrics.pair_counts import count_pairs
from outlast.numerics.arrays import Index, Vector
from outlast.numerics.grouping import sum_by_group
from outlast.numerics.parallel import run_concurrently


class Concordance(NamedTuple):
    """The result of `concordance_summary`.

    Attributes
    ----------
    value, se : float
        The C-index and its standard error.
    concordant, discordant, tied : float
        The numbers of pairs or, with weights, the sums of their weights.
    """

    value: float
    se: float
    concordant: float
    discordant: float
    tied: float


class _Comparisons(NamedTuple):
    """Comparable pairs as risk sets. `source_rows` maps their rows to the user's rows, unless they are the same."""

    sets: RiskSets
    rank: Index
    set_weight: Vector
    source_rows: Index | None


def concordance(
    y: ArrayLike, risk: ArrayLike, method: str = "harrell", *, cause: Hashable = None, until: float | None = None,
    strata: ArrayLike = None, sample_weight: ArrayLike = None,
) -> float:  # fmt: skip
    """Return the C-index: the fraction of comparable pairs in which the higher `risk` has the earlier event.

    Parameters
    ----------
    y : Outcome or structured array
        With interval censoring, a pair is comparable if one row's interval ends by the start of the other's.
    risk : array-like of shape (n_rows,)
        Risk scores, higher for an earlier event.
    method : {"harrell", "uno"}
        "harrell" weights pairs equally. "uno" weights an event at T by 1 / G(T-)^2, where G is the survival function
        of censoring, so that the result does not depend on the censoring distribution.
    cause : hashable, optional
        With competing risks, the cause of interest. A row with a competing event never has an event of this cause, so
        it is also compared with later events (Wolbers' index).
    until : float, optional
        Use only the events up to this time.
    strata : array-like of shape (n_rows,), optional
        Groups within which pairs are formed.
    sample_weight : array-like of shape (n_rows,), optional
        Row weights.

    Examples
    --------
    >>> import outlast as ol
    >>> ol.metrics.concordance(ol.Outcome([1, 2, 3], [1, 1, 0]), [3, 2, 1])
    1.0
    """
    comparisons = _build_comparisons(y, risk, method, cause, until, strata, sample_weight)[1]
    return _compute_index(np.sum([count_pairs(part.sets, part.rank, part.set_weight) for part in comparisons], axis=0))


def concordance_summary(
    y: ArrayLike, risk: ArrayLike, method: str = "harrell", *, cause: Hashable = None, until: float | None = None,
    strata: ArrayLike = None, sample_weight: ArrayLike = None,
) -> Concordance:  # fmt: skip
    """Return the C-index with its pair counts and, as in R, its infinitesimal jackknife standard error over subjects.

    Parameters
    ----------
    y, risk, method, cause, until, strata, sample_weight
        As in `concordance`.
    """
    outcome, comparisons = _build_comparisons(y, risk, method, cause, until, strata, sample_weight)
    counts, row_counts = np.zeros(3), np.zeros((2, len(outcome)))
    for sets, rank, set_weight, source_rows in comparisons:
        part_counts = np.empty((2, len(rank)))
        counts += count_pairs(sets, rank, set_weight, part_counts)
        if source_rows is None:
            row_counts += part_counts * sets.weight
        else:
            row_counts += sum_by_group(part_counts.T, source_rows, len(outcome), sets.weight).T
    value = _compute_index(counts)
    influence = (row_counts[0] - value * row_counts[1]) / counts.sum()
    if outcome.subject is not None:
        influence = np.bincount(outcome.subject, influence)
    return Concordance(value, float(np.sqrt(np.sum(influence**2))), *counts.tolist())


def time_dependent_concordance(
    y: ArrayLike, survival: TableLike, times: ArrayLike, *, strata: ArrayLike = None, sample_weight: ArrayLike = None
) -> float:
    """Return Antolini's C-index: a pair is concordant if the row with the earlier event has the lower survival then.

    Parameters
    ----------
    survival : array-like of shape (n_rows, n_times)
        Predicted survival probabilities, read at the last time not after the event, or else at the first time.
    times : array-like of shape (n_times,)
        The times of the columns of `survival`.
    y, strata, sample_weight
        As in `concordance`, with one row per subject.
    """
    table, times = read_survival_curves(survival, times)
    outcome, sets = read_outcome(y, len(table), strata, sample_weight)
    reject_start_stop_rows(outcome)
    column = np.maximum(np.searchsorted(times, sets.times * (1 + 2 * outcome.tolerance), side="right") - 1, 0)
    counts = np.zeros(3)
    for j in np.unique(column):
        counts += count_pairs(sets, _compute_dense_ranks(-table[:, j]), (column == j).astype(float))
    return _compute_index(counts)


def _build_comparisons(
    y: ArrayLike, risk: ArrayLike, method: str, cause: Hashable, until: float | None, strata: ArrayLike,
    sample_weight: ArrayLike,
) -> tuple[Outcome, list[_Comparisons]]:  # fmt: skip
    check_option("method", method, ("harrell", "uno"))
    scores = columns.read_finite_numbers(risk, "risk")
    lower = getattr(y, "lower", None)
    if lower is not None:
        y = y.replace(lower=None)
    tasks = partial(read_outcome, y, len(scores), strata, sample_weight, cause), partial(_compute_dense_ranks, scores)
    (outcome, sets), rank = run_concurrently(len(scores), *tasks)
    if lower is not None and (method == "uno" or outcome.entry is not None):
        raise InputError("With intervals, concordance is Harrell's, and needs everyone followed from time zero.")
    set_weight = censoring_weight = np.ones(len(sets))
    if method == "uno":
        censoring_weight = sets.stratum_weight[sets.stratum_codes] * sets.compute_mass_per_weight()  # 1 / G
    if until is not None:
        set_weight = set_weight * (sets.times <= step_function.check_times(until, "until")[0] * (1 + outcome.tolerance))
    if lower is None and cause is None:
        return outcome, [_Comparisons(sets, rank, set_weight * censoring_weight**2, None)]
    is_case = get_case_mask(outcome, cause) & sets.event
    cases = np.flatnonzero(is_case)

    def compare_cases(rows: Index, start: Index, stop: Index, weight: Vector, factor: Vector) -> _Comparisons:
        """Compare each case with `rows`, which are at risk in the sets start <= k < stop. Times are set numbers."""
        source_rows = np.r_[cases, rows]
        entry, time = np.r_[sets.last[cases] - 1, start], np.r_[sets.last[cases], np.maximum(stop, start + 0.5)]
        stacked = Outcome(time, np.arange(len(time)) < len(cases), entry=entry, exact_times=True)
        pair_sets = RiskSets(stacked, None, np.r_[sets.weight[cases], weight])
        return _Comparisons(pair_sets, rank[source_rows], factor[pair_sets.times.astype(np.intp) - 1], source_rows)

    stop = sets.last - is_case
    if lower is not None:
        keys = sets.strata + 1j * lower * (1 + outcome.tolerance)  # complex numbers sort by stratum, then by time
        stop = np.minimum(stop, np.searchsorted(sets.stratum_codes + 1j * sets.times, keys, side="right"))
    comparisons = [compare_cases(np.arange(len(rank)), sets.first, stop, sets.weight, set_weight * censoring_weight**2)]
    if (competing := np.flatnonzero(sets.event & ~is_case)).size:
        start, stop = sets.last[competing], sets.starts[sets.strata[competing] + 1]
        weight = sets.weight[competing] * censoring_weight[start - 1]
        comparisons.append(compare_cases(competing, start, stop, weight, set_weight * censoring_weight))
    return outcome, comparisons


def _compute_index(counts: Vector) -> float:
    if not counts.sum() > 0:
        raise InputError("There are no comparable pairs: no event happens while another row is still at risk.")
    return float((counts[0] + counts[2] / 2) / counts.sum())


def _compute_dense_ranks(scores: Vector) -> Index:
    order = scores.argsort()
    sorted_scores = scores[order]
    rank = np.empty(len(order), dtype=np.int32)
    rank[order] = np.cumsum(np.concatenate(([False], sorted_scores[1:] != sorted_scores[:-1])), dtype=np.int32)
    return rank
