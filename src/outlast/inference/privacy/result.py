"""Turn a fitted regression into what a default model file holds."""

from dataclasses import replace

import numpy as np

from outlast.data.privacy.small_groups import SmallGroups, warn_of_omissions
from outlast.inference.privacy.covariances import redact_part, redact_uncertainty
from outlast.inference.privacy.groups import describe_omissions, infer_small_groups
from outlast.inference.privacy.moments import clear_sparse_variables, redact_moments
from outlast.inference.privacy.strata import redact_strata
from outlast.inference.results import RegressionResult

ESTIMATED_SIZES = "Group sizes were estimated, since this model's older file does not record them."


def redact_result(result: RegressionResult) -> RegressionResult:
    """Return `result` without the means of single risk sets, and without summaries of small levels and strata."""
    groups = result.columns.small_groups
    if groups is None:
        groups = infer_small_groups(result)
        if omissions := describe_omissions(replace(result.columns, small_groups=groups)):
            warn_of_omissions([*omissions, ESTIMATED_SIZES], stacklevel=4)
    if groups.is_redacted:
        return result
    parameters = result.parameters
    pairs = zip(parameters.grids, parameters.baselines, strict=True)
    baselines = tuple(baseline.average_means(grid) for grid, baseline in pairs)
    result = replace(result, parameters=replace(parameters, baselines=baselines))
    if not (groups.has_levels or len(groups.strata)):
        return result
    if groups.has_levels:
        result = _redact_levels(result, groups)
    if len(groups.strata):
        result = redact_strata(result, groups)
    groups = replace(groups, strata=groups.strata[:0], is_redacted=True)
    return replace(result, columns=replace(result.columns, small_groups=groups))


def _redact_levels(result: RegressionResult, groups: SmallGroups) -> RegressionResult:
    result = replace(result, columns=clear_sparse_variables(result.columns, groups))
    parameters = result.parameters
    coefs = np.vstack([result.predictor.coef, parameters.coef])
    columns = redact_moments(result.columns, groups, coefs, min(result.counts.rows, result.counts.patients))
    # An intercept's covariance with the coefficients holds the columns' means, so it stays only if curves need it.
    parts = tuple(redact_part(part, columns, groups, not parameters.has_covariance) for part in result.parts)
    has_intercept = not parameters.baselines or result.parts[-1].estimates.intercept_count > 0
    if not parameters.covariance.size:
        parameters = parameters.drop_uncertainty()
    elif len(parameters.coef) == len(parameters.baselines) + has_intercept:
        parameters = redact_uncertainty(result, groups, columns.centre)
    else:  # classes that share a baseline have no parameter that can absorb a shift of their predictors
        parameters = parameters.drop_uncertainty()
        columns = replace(columns, has_intervals=False)
    return replace(result, columns=columns, parts=parts, parameters=parameters)
