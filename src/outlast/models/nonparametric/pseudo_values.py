"""Pseudo-values of the Kaplan-Meier and Aalen-Johansen estimators, by the infinitesimal jackknife."""

import warnings

import numpy as np

from outlast.data import step_function
from outlast.data.outcome import Outcome, as_outcome, get_cause_number
from outlast.data.risk_sets.state_influence import compute_state_influence
from outlast.data.risk_sets.state_sets import StateSets
from outlast.data.state_parsing import get_state_code
from outlast.data.transitions import convert_to_states
from outlast.errors import PACKAGE_DIRECTORY, InputError, OutlastWarning, check_option, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.nonparametric.state_start import reject_times_before, resolve_start
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.grouping import argsort_by_group, factorize_integers


def compute_pseudo_values(
    y: ArrayLike, times: ArrayLike, *, estimand: str = "probability", cause: object = None, state: object = None,
    groups: ArrayLike | None = None, sample_weight: ArrayLike | None = None,
) -> Matrix:  # fmt: skip
    """Return pseudo-values as subjects by `times`, with the subjects in order of their first appearance in `y`.

    A subject's pseudo-value is the estimate plus n times its derivative in that subject's weight, as in R's `pseudo`.
    It stands in for the subject's possibly censored outcome in a regression with robust standard errors, provided that
    censoring does not depend on the covariates.

    Parameters
    ----------
    y : Outcome
        One type of event, competing risks, or a multi-state outcome.
    times : array-like
        The times of the probabilities, or the horizons of the restricted means.
    estimand : {"probability", "restricted_mean"}, default="probability"
        The probability of a state, or the mean time in it. By default the state is being free of any event, which gives
        survival and the restricted mean survival time (RMST).
    cause : str or int, optional
        With competing risks, the cause whose cumulative incidence, or time lost, is estimated.
    state : str or int, optional
        The state of a multi-state outcome, for which it is required.
    groups : array-like, optional
        Each row's group. Each group has its own curve, so that censoring may differ between groups.
    sample_weight : array-like, optional
        Each row's weight, constant within a subject. Then n is the total weight, and the regression needs the weights.

    Examples
    --------
    >>> import outlast as ol
    >>> ol.compute_pseudo_values(ol.Outcome([1, 2, 3, 4], [1, 0, 1, 1]), [3.5])[1:].round(2).tolist()
    [[0.5], [-0.25], [1.25]]
    """
    check_option("estimand", estimand, ("probability", "restricted_mean"))
    outcome = as_outcome(y, competing=True, multistate=True)
    is_single_risk = not (outcome.states or outcome.causes)
    if not len(outcome) or (is_single_risk and outcome.is_recurrent):
        raise InputError("Pseudo-values need at least one row, and at most one event for each subject.")
    code = _resolve_state(outcome, cause, state)
    times = step_function.check_times(times)
    start_time = None
    if estimand == "restricted_mean":
        start_time = 0.0 if is_single_risk else resolve_start(outcome, None, None, False).time
        reject_times_before(times, start_time, "times")

    subjects, first_rows = _number_subjects(outcome)
    weight = np.ones(len(outcome)) if sample_weight is None else columns.read_weights(sample_weight, len(outcome))
    group_name = columns.get_name(groups, "groups")
    codes, levels = np.zeros(len(outcome), np.intp), [""]
    if groups is not None:
        codes, levels = columns.encode_groups(groups, group_name, len(outcome))
    for name, values in ((columns.get_name(sample_weight, "sample_weight"), weight), (group_name, codes)):
        remedy = "a subject has one pseudo-value, so give all of its rows the same value"
        columns.reject_rows(values != values[first_rows][subjects], name, "changes within a subject", remedy)
    _warn_of_delayed_entry(outcome, len(first_rows))

    result = np.zeros((len(first_rows), len(times)))
    order, outcome = argsort_by_group(outcome.time, codes), convert_to_states(outcome)
    for level, rows in zip(levels, np.split(order, np.cumsum(np.bincount(codes))[:-1]), strict=True):
        location = "" if groups is None else f" in the group {level!r} of {group_name!r}"
        if not weight[rows].any():
            raise InputError(f"No row has a weight above zero{location}.")
        states = StateSets(outcome[rows], weight[rows])
        _require_follow_up(states, times, location)
        row_subjects, members = factorize_integers(subjects[rows])
        total_weight = weight[first_rows[members]].sum()
        for index, time in enumerate(times):
            estimate, influence = compute_state_influence(states, code, time, start_time)
            result[members, index] = estimate + total_weight * np.bincount(row_subjects, influence)
    return result


def _resolve_state(y: Outcome, cause: object, state: object) -> int:
    """Return the code of the state to estimate, among those of `convert_to_states(y)`."""
    if y.states:
        if state is None or cause is not None:
            raise InputError(f"A multi-state outcome needs state=, and no cause=: one of {format_list(y.states, 20)}.")
        return get_state_code(y.states, state)
    if state is not None:
        raise InputError("state= needs Outcome.from_transitions; for competing risks, use cause=.")
    return 0 if cause is None else get_cause_number(y.causes, cause)


def _number_subjects(y: Outcome) -> tuple[Index, Index]:
    """Return each row's subject, numbered in order of first appearance, and the first row of each subject."""
    if y.subject is None:
        return np.arange(len(y)), np.arange(len(y))
    first_rows = np.full(y.subject.max() + 1, len(y))
    np.minimum.at(first_rows, y.subject, np.arange(len(y)))
    is_first = first_rows[y.subject] == np.arange(len(y))
    return (np.cumsum(is_first) - 1)[first_rows[y.subject]], np.flatnonzero(is_first)


def _require_follow_up(states: StateSets, times: Vector, location: str) -> None:
    """Raise for a time at which the curves are unknown. They are known for ever once all subjects are absorbed."""
    last_time = states.y.time[states.sets.weight > 0].max()
    is_absorbed = states.probabilities[-1, np.unique(states.from_state)].sum() < 1e-12
    if not np.isfinite(times).all() or (
        times.max(initial=0) > last_time * (1 + states.y.tolerance) and not is_absorbed
    ):
        raise InputError(
            f"times has {times.max():g}, but follow-up{location} ends at {last_time:g}; choose times up to that."
        )


def _warn_of_delayed_entry(y: Outcome, subject_count: int) -> None:
    if y.entry is None:
        return
    if late_count := subject_count - np.count_nonzero(y.entry <= y.entry.min() * (1 + y.tolerance)):
        message = (
            f"{late_count:,} of {subject_count:,} subjects enter late. Their pseudo-values are not unbiased for their "
            "outcomes, so a regression on them is biased; use it only on the subjects who are followed from the start."
        )
        warnings.warn(message, OutlastWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
