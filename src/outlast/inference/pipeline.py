"""The regression pipeline: choose columns, impute, fit, correct, pool and calibrate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from outlast.data.outcome import Outcome
from outlast.errors import InputError, format_list
from outlast.inference.assembly import assemble_result
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.joint_likelihood import JointLikelihood
from outlast.inference.joint_penalised import JointPenalisedPool, JointPenalisedProblem
from outlast.inference.likelihood import CorrectionChoice, Likelihood
from outlast.inference.memory_estimates import require_solver_memory
from outlast.inference.method_selection import choose_correction
from outlast.inference.multiple_imputation.chain import Pools, fit_imputed
from outlast.inference.multiple_imputation.penalised import PenalisedPool
from outlast.inference.multiple_imputation.pool import TablePool
from outlast.inference.multiple_imputation.unpenalised import UnpenalisedPool
from outlast.inference.penalised import PenalisedProblem
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.inference.rare_columns import has_many_rare_columns
from outlast.inference.results import RegressionResult
from outlast.inference.roughness import list_penalised_terms
from outlast.inference.spike_slab_problem import SpikeSlabProblem
from outlast.inference.unpenalised import LikelihoodFit, fit_unpenalised
from outlast.numerics.solvers.threads import limit_blas_threads

# Below this number of rows times columns, the correction's many small matrix products are faster on one BLAS thread.
MAX_SINGLE_THREAD_CELLS = 1_000_000
NO_COVARIATES = "There are no coefficients to correct for overfitting."
NO_INTERCEPT = "The formula removes the intercept, and the overfitting correction applies only to models that have one."

type ImputationStep = Callable[[Dataset, Sequence[Likelihood], Pools, FitConfig], list[LikelihoodFit]]
type AssemblyStep = Callable[[Sequence[LikelihoodFit], Dataset, FittedColumns, FitConfig], RegressionResult]


def fit_regression(
    likelihoods: Sequence[Likelihood],
    dataset: Dataset,
    config: FitConfig,
    uncorrected_reason: str | None = None,
    *,
    impute: ImputationStep = fit_imputed,
    assemble: AssemblyStep = assemble_result,
) -> RegressionResult:
    """Fit a model whose likelihood is the product of `likelihoods`, such as one for each cause.

    Each has its own correction, and they share the imputations. With `uncorrected_reason`, no correction runs.
    A model without covariates or without an intercept is never corrected, and reports that reason instead.
    Likelihoods whose rows are not those of `dataset` need their own `impute` and `assemble`.
    """
    config = config.restrict_to_encoder(dataset.encoder)
    if config.path_grid is not None and not (config.selects_columns and isinstance(likelihoods[0], ProfileLikelihood)):
        raise InputError(
            "fit_path needs covariates, and is not for a mixture, a frailty or interval-censored Cox. For those, use "
            "fit and then path_."
        )
    if not dataset.encoder.variables:
        uncorrected_reason = NO_COVARIATES
    elif not dataset.encoder.intercept:
        uncorrected_reason = NO_INTERCEPT
    width = max(likelihood.width for likelihood in likelihoods)
    require_solver_memory(len(dataset.sample), width, len(likelihoods), config)
    selections = [select_estimable_columns(likelihood, dataset, config) for likelihood in likelihoods]
    design = dataset.design
    columns = FittedColumns(
        encoder=dataset.encoder,
        centre=design.centre,
        imputer=design.imputer,
        periods=dataset.sample.periods,
        indices=reduce(np.union1d, (likelihood.covariates.indices for likelihood, _ in selections)),
        small_groups=dataset.small_groups,
        is_binary=design.is_binary,
    )
    has_small_products = (
        config.correction is not None and len(dataset.sample) * len(columns.indices) < MAX_SINGLE_THREAD_CELLS
    )
    # The factors of one model all have the same class.
    is_joint = not isinstance(likelihoods[0], ProfileLikelihood)
    with limit_blas_threads(len(columns.indices)) if has_small_products or is_joint else nullcontext():
        fits = _fit_likelihoods(selections, dataset, columns, config, uncorrected_reason, impute)
        return assemble(fits, dataset, columns, config)


def select_estimable_columns[L: Likelihood](likelihood: L, dataset: Dataset, config: FitConfig) -> tuple[L, bool]:
    """Return `likelihood` without the columns that it cannot estimate, and whether it needs a penalty."""
    if not dataset.encoder.column_names:
        return likelihood, False
    with _label_errors(likelihood):
        is_penalised = config.requests_penalty or likelihood.needs_penalty(config.penalty is not None)
        is_penalised = is_penalised or (config.uses_spike_slab and has_many_rare_columns(likelihood))
        _check_penalised_splines(likelihood, dataset, is_penalised)
        if not (likelihood.width and (is_estimable := likelihood.find_estimable_columns(is_penalised)).any()):
            rows = "the rows at risk of an event" if isinstance(dataset.sample.y, Outcome) else "the rows"
            names = format_list(dataset.encoder.column_names)
            raise InputError(f"Nothing can be fitted: {names} never differ among {rows}.")
    return likelihood if is_estimable.all() else likelihood.select_columns(is_estimable), is_penalised


def _check_penalised_splines(likelihood: Likelihood, dataset: Dataset, is_penalised: bool) -> None:
    names = [term.name for term in list_penalised_terms(dataset.encoder)]
    if dataset.sample.periods is None:  # a term can be excluded from one factor of the likelihood
        spans, indices = dataset.encoder.term_columns, likelihood.covariates.indices
        names = [name for name in names if np.isin(spans[name], indices).any()]
    if not names:
        return
    if is_penalised:
        raise InputError(
            f"{format_list(names)} cannot go with a penalty on the other coefficients, which was requested or which "
            f"{likelihood.width:,} columns need. Use ns() in place of s(), or fewer columns and no penalty."
        )
    if not (isinstance(likelihood, ProfileLikelihood) and likelihood.covariates.roughness):
        raise InputError(f"This model cannot fit the penalised spline {format_list(names)}; use ns() in place of s().")


def _fit_likelihoods(
    selections: Sequence[tuple[Likelihood, bool]],
    dataset: Dataset,
    columns: FittedColumns,
    config: FitConfig,
    uncorrected_reason: str | None,
    impute: ImputationStep,
) -> list[LikelihoodFit]:
    """Fit each of `selections`, the (likelihood, is_penalised) pairs from `select_estimable_columns`."""
    # Multiple imputation is skipped for a penalised fit with at least half as many columns as rows. Missing values then
    # keep the conditional means that the design already holds.
    is_too_wide = any(
        is_penalised and 2 * likelihood.width >= len(dataset.sample) for likelihood, is_penalised in selections
    )
    is_imputed = not dataset.is_complete and config.missing == "impute" and not (is_too_wide or dataset.is_sparse)
    fits: list[LikelihoodFit] = []
    pools: list[TablePool[Any]] = []
    for likelihood, is_penalised in selections:
        likelihood_columns = (
            columns
            if np.array_equal(likelihood.covariates.indices, columns.indices)
            else replace(columns, indices=likelihood.covariates.indices)
        )
        mask = PenaltyMask.from_config(config, likelihood_columns)
        with _label_errors(likelihood):
            if is_penalised and isinstance(likelihood, JointLikelihood):
                joint_problem = JointPenalisedProblem([likelihood], mask.unpenalised, config)
                if is_imputed:
                    pools.append(JointPenalisedPool(joint_problem))
                else:
                    fits.append(joint_problem.fit())
                continue
            if is_penalised:
                assert isinstance(likelihood, ProfileLikelihood)
                problem_type = SpikeSlabProblem if config.uses_spike_slab else PenalisedProblem
                problem = problem_type(likelihood, likelihood_columns.fitted_names, mask, config)
                problem.check_unpenalised_columns()
                if is_imputed:
                    pools.append(PenalisedPool(problem))
                else:
                    fits.append(problem.fit())
                continue
            if uncorrected_reason is None:
                choice = choose_correction(likelihood, config.correction)
            else:
                choice = CorrectionChoice("none", uncorrected_reason, is_calibrated=False)
            if is_imputed:
                pools.append(UnpenalisedPool(choice, mask, config))
            else:
                fits.append(fit_unpenalised(likelihood, choice, mask, config))
    return impute(dataset, [likelihood for likelihood, _ in selections], pools, config) if is_imputed else fits


@contextmanager
def _label_errors(likelihood: Likelihood) -> Iterator[None]:
    """Name the linear predictor, such as a cause, in an error about one factor of the likelihood."""
    try:
        yield
    except InputError as error:
        if len(likelihood.labels) == 1 and likelihood.labels[0]:
            raise InputError(f"For {likelihood.labels[0]}: {error}") from error
        raise
