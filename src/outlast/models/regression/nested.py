"""The test of one regression against another that contains it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from outlast.errors import InputError, format_list
from outlast.inference import summary
from outlast.inference.constraints import Constraint
from outlast.inference.estimates import build_wald_estimates
from outlast.inference.joint_tests import (
    JointTest,
    JointTests,
    compute_wald_test,
    involves_penalised_spline,
    select_missing_information,
)
from outlast.inference.nesting import derive_nesting_constraint
from outlast.inference.results import RegressionResult
from outlast.models.base import with_fitted_options
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Vector

SHARED_OPTIONS = ("distribution", "link", "ties", "method")
SAME_ROWS_REMEDY = "Fit both to the same table and outcome"


def compare_nested_models(reduced: Regression, full: Regression) -> pd.Series:
    """Test whether `full` fits better than `reduced`, which is a special case of it on the same rows.

    This is the likelihood-ratio test where that is valid: for maximum likelihood on complete, independent rows.
    Otherwise it is Wald's test of the constraint that turns `full` into `reduced`, which carries the overfitting
    correction, the imputations and any sandwich covariance of `full`. For `Linear`, that is the usual F test.

    Parameters
    ----------
    reduced, full : fitted regressions of one class
        `reduced` can lack terms, or have simpler ones: a line for a spline, a trend for a category, or one effect for
        those of several periods. For `Parametric`, its distribution can be a special case of that of `full`.

    Returns
    -------
    Series
        The chi-square `statistic`, its `df`, `p`, `aic_reduced` and `aic_full`. Its name is "likelihood ratio" or
        "Wald".

    Raises
    ------
    InputError
        If the models were fitted on different rows, or are not nested.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(300, 2)
    >>> line = ol.Cox(formula="x0 + x1").fit(study.X, study.y)
    >>> curve = ol.Cox(formula="ns(x0, 3) + x1").fit(study.X, study.y)
    >>> int(ol.compare_nested_models(line, curve)["df"])
    2
    """
    fixed_nuisance = _check_same_model(reduced, full)
    _check_same_rows(reduced.model_, full.model_, has_same_baseline=not fixed_nuisance)
    result = full.model_
    constraints = [
        derive_nesting_constraint(
            replace(reduced.model_.columns, indices=reduced_part.indices), replace(result.columns, indices=part.indices)
        )
        for reduced_part, part in zip(reduced.model_.parts, result.parts, strict=True)
    ]
    if not (df := sum(constraint.df for constraint in constraints) + len(fixed_nuisance)):
        raise InputError("The two models are the same: the full model has no coefficient beyond the reduced one's.")
    if _has_valid_likelihood(result) and _is_maximum_likelihood(reduced):
        statistic = max(2 * (full.log_likelihood_ - reduced.log_likelihood_), 0.0)
        name, test = "likelihood ratio", JointTest(statistic, df, float(chdtrc(df, statistic)))
    elif len(constraints) == 1 and not fixed_nuisance:
        name, test = "Wald", JointTests(result, result.parts[0]).test_constraint(constraints[0])
    else:
        name, test = "Wald", _test_all_parameters(result, constraints, fixed_nuisance)
    if np.isnan(test.p):
        raise InputError(
            "There is no Wald test: a coefficient that the full model adds is infinite, or has no standard error. See "
            "its summary() and notes_."
        )
    return pd.Series(test._asdict() | {"aic_reduced": reduced.aic_, "aic_full": full.aic_}, name=name)


def _is_maximum_likelihood(model: Regression) -> bool:
    result = model.model_
    return model.penalty_ is None and not result.counts.imputations and all(p.smooth is None for p in result.parts)


def _has_valid_likelihood(result: RegressionResult) -> bool:
    """A mixture, which has no null likelihood, can have a prior or be fitted by REML."""
    is_plain_fit = all(
        part.overfitting.method == "none" and part.estimates.has_covariance and np.isinf(part.mle.df).all()
        for part in result.parts
    )
    is_plain_fit = is_plain_fit and all(part.smooth is None for part in result.parts)
    return is_plain_fit and not (result.robust or result.counts.imputations or np.isnan(result.null_log_likelihood))


def _test_all_parameters(
    result: RegressionResult, constraints: list[Constraint], fixed_nuisance: Mapping[int, float]
) -> JointTest:
    """Return one Wald test over the linear predictors and the values `fixed_nuisance`, with their joint covariance."""
    parameters = result.parameters
    if not parameters.has_covariance:
        raise InputError(
            "Different distributions, or models with several linear predictors, can be compared only without a penalty."
        )
    blocks, part_tests, fractions = [], [], []
    for index, (part, constraint) in enumerate(zip(result.parts, constraints, strict=True)):
        indices, estimates = summary.get_tested(part)
        rows = np.append(np.arange(-estimates.intercept_count, 0), indices)
        if not constraint.df:
            continue
        if involves_penalised_spline(part, constraint.indices):
            raise InputError("A penalised spline is tested in one part and one distribution at a time; use test_terms.")
        part_tests.append(estimates.combine(constraint.expand_weights(rows)))
        fractions.append(select_missing_information(part, constraint.indices))
        blocks.append(np.zeros((constraint.df, len(parameters.values))))
        blocks[-1][:, parameters.get_coefficient_slice(index)] = constraint.expand_weights(result.columns.indices)
    positions = parameters.coef.size + np.array(list(fixed_nuisance), np.intp)
    weights = np.vstack([*blocks, 1.0 * (positions[:, None] == np.arange(len(parameters.values)))])
    null_values = np.append(np.zeros(len(weights) - len(positions)), list(fixed_nuisance.values()))
    part_tests.append(build_wald_estimates(np.zeros(len(positions)), np.eye(len(positions))))
    tested = replace(
        build_wald_estimates(weights @ parameters.values - null_values, weights @ parameters.covariance @ weights.T),
        df=np.concatenate([test.df for test in part_tests]),
        is_infinite=np.concatenate([~np.isfinite(test.se) for test in part_tests]),
    )
    return compute_wald_test(tested, np.concatenate([[], *fractions]), result.counts.imputations)


def _check_same_model(reduced: Regression, full: Regression) -> Mapping[int, float]:
    """Return the values of the nuisance parameters at which `full` has the distribution of `reduced`."""
    for argument, model in (("reduced", reduced), ("full", full)):
        if not isinstance(model, Regression):
            raise InputError(f"{argument} must be a fitted regression, such as Cox, not {type(model).__name__}.")
    if type(reduced) is not type(full):
        raise InputError(f"The models are not nested: one is {type(reduced).__name__}, and one {type(full).__name__}.")
    options = [with_fitted_options(model).get_params() | {"parts_": model.parts_} for model in (reduced, full)]
    if any(model_options.get("shared") for model_options in options):
        raise InputError("Models with shared coefficients are compared by aic_, or by a contrast between transitions.")
    fixed_nuisance = full.get_special_cases().get(str(options[0].get("distribution")), {})
    for name in (*SHARED_OPTIONS, "clock", "parts_"):
        if options[0].get(name) != options[1].get(name) and not (name == "distribution" and fixed_nuisance):
            remedy = (
                "Give a special case first, or compare them by aic_"
                if name == "distribution"
                else "Fit both in the same way"
            )
            raise InputError(
                f"The models are not nested: {name} is {options[0][name]!r} in one and "
                f"{options[1][name]!r} in the other. {remedy}."
            )
    return fixed_nuisance


def _check_same_rows(reduced: RegressionResult, full: RegressionResult, has_same_baseline: bool) -> None:
    if reduced.counts.rows != full.counts.rows:
        raise InputError(
            f"The models were fitted on different rows: {reduced.counts.rows:,} for the reduced model and "
            f"{full.counts.rows:,} for the full one. {SAME_ROWS_REMEDY}. If missing='drop' left rows out, use "
            "missing='impute', or drop the same rows from both."
        )
    if reduced.counts.event_rows != full.counts.event_rows or _differ(
        reduced.roles.fingerprint, full.roles.fingerprint
    ):
        raise InputError(f"The models were fitted on different rows or outcomes. {SAME_ROWS_REMEDY}.")
    if roles := reduced.roles.names.keys() ^ full.roles.names.keys():
        raise InputError(f"Only one of the models was fitted with {format_list(sorted(roles))}; pass the same to both.")
    if has_same_baseline and _differ(reduced.null_log_likelihood, full.null_log_likelihood):
        raise InputError(
            "The models were fitted on different rows, or with different strata, weights, offsets or baselines: "
            f"without covariates, their log-likelihoods are {reduced.null_log_likelihood:.6g} and "
            f"{full.null_log_likelihood:.6g}. {SAME_ROWS_REMEDY}."
        )
    reduced_moments, full_moments = map(_get_covariate_moments, (reduced, full))
    if names := [
        name
        for name, (mean, spread) in reduced_moments.items()
        if name in full_moments and abs(mean - full_moments[name][0]) > 1e-6 * spread
    ]:
        raise InputError(
            f"The models have different rows, or different values of {format_list(names)}. {SAME_ROWS_REMEDY}."
        )


def _differ(first: float | tuple[float, ...], second: float | tuple[float, ...]) -> bool:
    """A NaN, which a mixture or a default file has for what it lacks, differs from nothing."""
    return bool(np.any(np.abs(np.subtract(first, second)) > 1e-7 * np.abs(second) + 1e-7))


def _get_covariate_moments(result: RegressionResult) -> dict[str, Vector]:
    """Return the mean and standard deviation of each design column without a basis, unless the file blurred them."""
    columns, encoder = result.columns, result.columns.encoder
    if columns.small_groups is not None and columns.small_groups.is_redacted:
        return {}
    moments = np.column_stack([columns.centre, np.sqrt(columns.imputer.variance)])
    return {
        encoder.column_names[column]: moments[column]
        for term in encoder.terms
        if not any(factor.basis for factor in term.factors)
        for column in encoder.term_columns[term.name]
        if moments[column, 1] > 0
    }
