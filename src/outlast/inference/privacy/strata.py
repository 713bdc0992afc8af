"""Remove the labels, times and baseline hazards of small strata."""

from dataclasses import replace

import numpy as np

from outlast.data.privacy.small_groups import MIN_SUBJECTS, SmallGroups
from outlast.data.roles import ColumnRoles
from outlast.inference.parameters import Parameters
from outlast.inference.results import RegressionResult
from outlast.numerics.arrays import Index, Vector


def redact_strata(result: RegressionResult, groups: SmallGroups) -> RegressionResult:
    roles = _redact_roles(result.roles, groups)

    def redact_parameters(parameters: Parameters) -> Parameters:
        if not roles.strata_levels:  # no curve remains to need the knots, which are then the small strata's times
            parameters = replace(parameters, constants=np.arange(len(parameters.constants), dtype=float))
        return _drop_strata(parameters, groups.strata)

    parameters = redact_parameters(result.parameters)
    return replace(
        result,
        roles=roles,
        parameters=parameters,
        predictor=redact_parameters(result.predictor),
        score_model=result.score_model and redact_parameters(result.score_model),
        typical_times=_round_down_to_steps(result.typical_times, parameters),
    )


def _redact_roles(roles: ColumnRoles, groups: SmallGroups) -> ColumnRoles:
    """The fingerprint's sum of event times, less those that the file holds, would be that of the small strata."""
    row_count, event_count, time_sum, _, *other_totals = roles.fingerprint
    if row_count - event_count < MIN_SUBJECTS:
        time_sum = np.nan
    return replace(
        roles,
        strata_levels=tuple(np.delete(np.array(roles.strata_levels, object), groups.strata)),
        has_withheld_strata=True,
        last_time=groups.last_time,
        fingerprint=(row_count, event_count, time_sum, np.nan, *other_totals),
    )


def _drop_strata(parameters: Parameters, strata: Index) -> Parameters:
    """Each grid keeps at least one stratum, which may be empty."""
    grids = []
    baselines = []
    for grid, baseline in zip(parameters.grids, parameters.baselines, strict=True):
        lengths = np.diff(grid.starts)
        steps = np.flatnonzero(np.repeat(~np.isin(np.arange(len(lengths)), strata), lengths))
        lengths = np.delete(lengths, strata)
        starts = np.r_[0, np.cumsum(lengths) if len(lengths) else 0].astype(np.intp)
        grids.append(replace(grid, times=grid.times[steps], starts=starts))
        baselines.append(baseline.select_steps(steps))
    return replace(parameters, grids=tuple(grids), baselines=tuple(baselines))


def _round_down_to_steps(times: Vector, parameters: Parameters) -> Vector:
    """Replace each time by that of the last step up to it, where every remaining curve has the same value."""
    if not parameters.grids:
        return times
    step_times = np.unique(np.concatenate([[0.0], *(grid.times for grid in parameters.grids)]))
    return step_times[np.searchsorted(step_times, times * (1 + parameters.grids[0].tolerance), side="right") - 1]
