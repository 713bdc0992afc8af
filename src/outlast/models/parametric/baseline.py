"""Choose the baseline of a study, check that the data identify it, and remove strata from it."""

from dataclasses import replace

import numpy as np

from outlast.data.ordering import merge_near_ties
from outlast.data.outcome import Outcome
from outlast.data.periods import Periods
from outlast.errors import InputError, format_count, format_list
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.families.time_distributions import TimeDistribution
from outlast.inference.dataset import Dataset
from outlast.inference.divergence import interpolate_share
from outlast.inference.parameters import Parameters
from outlast.inference.results import RegressionResult
from outlast.numerics.arrays import Mask, Vector

SHAPE_PENALTY_RANGE = (0.08, 0.12)  # of coefficients per event, over which the prior on a shape is phased in


def build_baseline(dataset: Dataset, distribution: TimeDistribution, df: int) -> ParametricBaseline:
    """`df` is used only by a spline, whose strata share their knots."""
    sample = dataset.sample
    y = merge_near_ties(sample.outcome) if distribution.is_spline else sample.outcome
    log_times = np.log((y.time if y.lower is None else (y.time + y.lower) / 2)[y.event])
    if sample.offset is not None and not distribution.is_hazard_scale:
        log_times -= sample.offset[y.event]
    centre = log_times.mean()
    knots = _choose_knots(log_times[dataset.knot_rows[y.event]], df) if distribution.is_spline else np.zeros(0)
    baseline = ParametricBaseline(distribution, np.r_[centre, knots - centre], len(dataset.roles.strata_levels))
    if sample.strata is not None:
        distinct = np.unique(np.column_stack([sample.strata[y.event], log_times]), axis=0)
        _check_strata(dataset, baseline, np.bincount(distinct[:, 0].astype(np.intp), minlength=baseline.stratum_count))
    if sample.periods is not None:
        _check_periods(sample.periods, sample.outcome, dataset.encoder.intercept)
    return baseline


def choose_shape_penalty(distribution: TimeDistribution, width: int, event_count: float) -> float:
    """Return `ParametricBaseline.shape_penalty` for a corrected or penalised fit of `width` coefficients.

    A density with a sharp edge can be aligned with as many events as there are coefficients, so with many of those the
    likelihood rises without bound in Q. The prior offsets that, and its own shrinkage is not corrected.
    """
    if distribution.shape is None:
        return 0.0
    share = interpolate_share(width / event_count, *SHAPE_PENALTY_RANGE)
    return distribution.shape.penalty * share * min(width, event_count)


def _choose_knots(log_times: Vector, df: int) -> Vector:
    """Return quantiles of `log_times` or, where ties would make knots coincide, of their distinct values."""
    shares, distinct = np.linspace(0, 1, df + 1), np.unique(log_times)
    if len(distinct) <= df:
        raise InputError(f"There are too few different event times for a spline with df={df}; lower it.")
    knots = np.quantile(log_times, shares)
    return knots if (np.diff(knots) > 0).all() else np.quantile(distinct, shares)


def _check_strata(dataset: Dataset, baseline: ParametricBaseline, event_time_counts: Vector) -> None:
    name, levels = dataset.roles.strata_name, dataset.roles.strata_levels
    if baseline.has_stratum_levels and not dataset.encoder.intercept:
        raise InputError(
            f"The exponential distribution has an intercept for each stratum of {name!r}; remove '- 1' or '0 +' from "
            "the formula."
        )
    min_count = baseline.block_size if baseline.has_stratum_levels else baseline.basis_size
    if len(sparse := np.flatnonzero(event_time_counts < min_count)):
        raise InputError(
            f"With the {baseline.distribution.label} distribution, each stratum of {name!r} needs at least "
            f"{format_count(min_count, 'distinct event time')}, and these have fewer: "
            f"{format_list(levels[index] for index in sparse)}. Merge them with others, or use Cox."
        )


def _check_periods(periods: Periods, y: Outcome, has_intercept: bool) -> None:
    if not has_intercept:
        raise InputError("periods needs a model with an intercept; remove '- 1' or '0 +' from the formula.")
    if y.lower is None:
        return
    for cut in periods.cuts:
        if count := np.count_nonzero(
            y.event & (y.lower * (1 + y.tolerance) < cut) & (cut * (1 + y.tolerance) < y.time)
        ):
            raise InputError(
                f"periods has a cut at {cut:g}, inside the censoring interval of {format_count(count, 'row')}. The "
                "period of each event must be known, so cut only at times when every subject was examined."
            )


def drop_strata(result: RegressionResult, baseline: ParametricBaseline, is_retained: Mask) -> RegressionResult:
    """Return `result` with only the parameters of the retained strata. If there are none, one of zeros remains."""
    indices = baseline.parameter_indices
    stratum_indices = indices[:, -1:] if baseline.has_stratum_scales else indices
    shared_count = int(stratum_indices.min())
    retained = np.append(np.arange(shared_count), stratum_indices[is_retained])
    padding = 0 if is_retained.any() else stratum_indices.shape[1]

    def select_parameters(parameters: Parameters) -> Parameters:
        covariance = parameters.covariance
        if parameters.has_covariance:
            positions = np.append(np.arange(parameters.coef.size), parameters.coef.size + retained)
            covariance = np.pad(covariance[np.ix_(positions, positions)], (0, padding))
        return replace(parameters, nuisance=np.pad(parameters.nuisance[retained], (0, padding)), covariance=covariance)

    auxiliary = result.auxiliary
    if len(auxiliary.coef):
        # Each stratum has the same number of entries, and a shared shape comes last.
        has_shared_shape = baseline.has_stratum_scales and baseline.distribution.shape is not None
        is_retained = np.repeat(is_retained, (len(auxiliary.coef) - has_shared_shape) // len(is_retained))
        is_retained = np.append(is_retained, np.ones(int(has_shared_shape), dtype=bool))
        fields = {name: getattr(auxiliary, name)[is_retained] for name in ("coef", "skew", "df", "is_infinite")}
        sampling = (
            auxiliary.sampling_covariance[np.ix_(is_retained, is_retained)]
            if auxiliary.sampling_covariance.size
            else np.zeros((0, 0))
        )
        auxiliary = replace(auxiliary, sampling_covariance=sampling, **fields)
    return replace(
        result,
        auxiliary=auxiliary,
        parameters=select_parameters(result.parameters),
        predictor=select_parameters(result.predictor),
        score_model=result.score_model and select_parameters(result.score_model),
    )
