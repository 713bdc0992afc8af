"""Unpenalised fits of imputed tables.

Every table contributes its coefficients. The other parameters and the predictor cost more and need fewer tables, so
they come from the first `MIN_IMPUTATIONS`, at which a fit that is only for prediction stops.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from outlast.inference.bias.inflation import Bias
from outlast.inference.calibration import Calibration, compute_left_out_scores
from outlast.inference.config import FitConfig
from outlast.inference.estimates import Estimates, compute_missing_information, pool_estimates
from outlast.inference.likelihood import CorrectionChoice, Inference, Likelihood, PosteriorDraw
from outlast.inference.multiple_imputation.pool import Round, TablePool
from outlast.inference.multiple_imputation.pooling import (
    compact_inference,
    compute_imputation_shrinkage,
    match_baseline_to_pool,
    pool_calibrations,
    pool_inferences,
)
from outlast.inference.multiple_imputation.schedule import MAX_SHARED_BIAS, MIN_IMPUTATIONS, ImputationSchedule
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.unpenalised import LikelihoodFit
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix

CALIBRATED_TABLE_COUNT = 5  # evenly spaced among the leading tables
PENALTY_LEVELS = 4  # tables whose stabilising penalty rounds to the same level share a measurement of the bias


class _PredictorTable(NamedTuple):
    """What a leading table adds to the predictor. `change_gram` is of its difference from the chain's previous one."""

    attenuation: float
    change_gram: Matrix
    calibrations: tuple[Calibration, ...] = ()
    scores: Matrix | None = None


class _Table(NamedTuple):
    estimates: tuple[Estimates, ...]
    mle: tuple[Estimates, ...]
    inference: Inference | None = None
    predictor: _PredictorTable | None = None


class UnpenalisedPool(TablePool[_Table]):
    def __init__(self, choice: CorrectionChoice, mask: PenaltyMask, config: FitConfig) -> None:
        super().__init__()
        self._choice = choice
        self._mask = mask
        self._config = config
        self._is_corrected = choice.method != "none"
        self._bias: Bias | None = None
        self._mean_biases: frozendict[int, tuple[Bias, int]] = frozendict()  # with their counts, by penalty level
        self._measurements: list[tuple[int, Bias]] = []  # of this branch, with their levels
        self._previous_design: Matrix | None = None

    @property
    def allows_several_chains(self) -> bool:
        """Near separation the penalty varies between tables, and every chain would bootstrap each level again."""
        return self._choice.method != "bootstrap" or not any(self._mean_biases)

    def create_branch(self) -> Self:
        branch = super().create_branch()
        branch._measurements = []
        return branch

    def merge_branch(self, branch: Self) -> None:
        super().merge_branch(branch)
        for level, bias in branch._measurements:
            self._add_measurement(level, bias)
        self._previous_design = None  # the first batch has all the leading tables

    def add_table(self, likelihood: Likelihood, previous: Likelihood, current: Round) -> None:
        schedule, table_index = current.schedule, current.table_index
        if current.index % schedule.thinning and current.index > -schedule.burn_in:
            likelihood.approximate_fit(previous, self._bias is not None)
        # Until the bias is measured, draws use a rough kappa. A joint model's bootstrap is too slow to run twice.
        if self._is_corrected and current.index >= (-schedule.thinning if likelihood.has_leave_one_out else 0):
            self._update_bias(likelihood, current)
        if current.index == 0:
            self._previous_design = likelihood.X
        if table_index is None:
            return
        leading_count, uses_wald = min(MIN_IMPUTATIONS, schedule.max_count), self._config.correction is None
        if table_index >= leading_count:
            self.tables.append(
                _Table(likelihood.estimate_coefficients(self._bias, uses_wald), likelihood.mle_estimates)
            )
            return
        is_calibrated = table_index % (leading_count // CALIBRATED_TABLE_COUNT) == 0
        predictor = self._measure_predictor(likelihood, is_calibrated, current) if self._is_corrected else None
        inference = compact_inference(likelihood.infer(self._bias, self._choice, uses_wald))
        self.tables.append(_Table(inference.estimates, likelihood.mle_estimates, inference, predictor))

    def draw_posterior(self, likelihood: Likelihood, current: Round) -> PosteriorDraw:
        return likelihood.draw_posterior(self._bias, current.column_order, current.rng)

    def count_required_tables(self, schedule: ImputationSchedule, chains: Index) -> int:
        if self._config.only_to_predict and self._is_corrected:
            return min(MIN_IMPUTATIONS, schedule.max_count)
        return schedule.count_required_tables(chains, *zip(*(table.estimates for table in self.tables), strict=True))

    def pool_tables(self, likelihood: Likelihood) -> LikelihoodFit:
        series = list(zip(*(table.estimates for table in self.tables), strict=True))
        estimates = tuple(map(pool_estimates, series))
        mle = tuple(map(pool_estimates, zip(*(table.mle for table in self.tables), strict=True)))
        inferences = [table.inference for table in self.tables if table.inference is not None]
        build_fit = partial(
            LikelihoodFit,
            likelihood,
            imputation_count=len(self.tables),
            missing_information=tuple(map(compute_missing_information, series)),
        )
        if not self._is_corrected:
            return build_fit(pool_inferences(inferences, estimates, mle))
        predictors = [table.predictor for table in self.tables if table.predictor is not None]
        calibrated = [index for index, predictor in enumerate(predictors) if predictor.calibrations]
        leading, gram = [tables[: len(inferences)] for tables in series], likelihood.compute_gram()
        inflations = [_compute_imputation_inflation(tables, predictors) for tables in leading]
        estimates = tuple(pooled.divide_by(inflation) for pooled, inflation in zip(estimates, inflations, strict=True))
        inference = pool_inferences(inferences, estimates, mle)
        if len(inference.parameters.baselines) == len(leading) == 1 and not len(inference.parameters.nuisance):
            inference = replace(inference, parameters=match_baseline_to_pool(inference.parameters, leading[0], gram))
        overfitting, calibrations, factors = [], [], []
        for index, (tables, inflation) in enumerate(zip(leading, inflations, strict=True)):
            measured = inference.overfitting[index]
            overfitting.append(
                replace(
                    measured,
                    kappa=measured.kappa * inflation,
                    v=measured.v * inflation,
                    signal=measured.signal / inflation,
                    stabilised_kappa=measured.stabilised_kappa * inflation,
                )
            )
            factors.append(compute_imputation_shrinkage(tables, gram) / inflation)
            calibration = pool_calibrations(
                [predictors[table].calibrations[index] for table in calibrated], factors[-1]
            )
            # The tables that were not calibrated enter as a control variate.
            coefs = np.array([table.coef for table in tables])
            difference = coefs.mean(axis=0) - coefs[calibrated].mean(axis=0)
            coef = calibration.coef + calibration.rescaling * measured.stabilised_kappa * difference
            coef = np.where(self._mask.unpenalised, coef / factors[-1], coef)
            calibrations.append(replace(calibration, coef=coef))
        return build_fit(
            replace(inference, overfitting=tuple(overfitting)),
            tuple(calibrations),
            tuple(np.array(factors)[:, None] * table.scores for table in predictors if table.scores is not None),
        )

    def _update_bias(self, likelihood: Likelihood, current: Round) -> None:
        """Measure the bias of this table, or reuse the mean of earlier measurements under a similar penalty."""
        level = round(PENALTY_LEVELS * likelihood.penalty_share)
        self._bias = self._mean_biases[level][0] if level in self._mean_biases else None
        if self._bias is None or self._is_bias_stale(likelihood, self._bias, current):
            self._bias = likelihood.estimate_bias(self._choice.method, current.rng, self._config.only_to_predict)
            self._measurements.append((level, self._bias))
            self._add_measurement(level, self._bias)

    def _add_measurement(self, level: int, bias: Bias) -> None:
        mean, count = self._mean_biases.get(level, (bias, 0))
        self._mean_biases |= {level: (mean.interpolate(bias, 1 / (count + 1)) if count else bias, count + 1)}

    def _is_bias_stale(self, likelihood: Likelihood, bias: Bias, current: Round) -> bool:
        if likelihood.is_exact:  # it holds the table's residual variance, and costs nothing
            return True
        if np.abs(bias.kappas - 1).max() <= MAX_SHARED_BIAS:
            return False
        if self._choice.method == "replica":
            return current.table_index is not None and current.table_index < MIN_IMPUTATIONS
        return current.index == 0

    def _measure_predictor(self, likelihood: Likelihood, is_calibrated: bool, current: Round) -> _PredictorTable:
        weights = likelihood.sample.episode_sample.row_weights
        change_gram = linalg.compute_gram(likelihood.X - self._previous_design, weights / weights.sum())
        self._previous_design = likelihood.X
        attenuation = likelihood.compute_attenuation()
        if not is_calibrated:
            return _PredictorTable(attenuation, change_gram)
        calibrations = likelihood.calibrate(self._bias, self._mask, self._config.penalty is not None, current.rng)
        return _PredictorTable(
            attenuation, change_gram, calibrations, compute_left_out_scores(calibrations, likelihood.X)
        )


def _compute_imputation_inflation(tables: tuple[Estimates, ...], predictors: list[_PredictorTable]) -> float:
    """Return the overfitting that no single completed table shows.

    The unknown part of the predictor is a frailty. One of variance s attenuates effects by 1 + a s, where a is
    `Likelihood.compute_attenuation`, and imputation undoes that. But it takes s = coef' U coef, with U the covariance
    of the unknown part of a row, and the coefficients' noise adds trace(U cov) to this.
    """
    pooled, attenuation = pool_estimates(tables), float(np.mean([table.attenuation for table in predictors]))
    unknown_covariance = np.mean([table.change_gram for table in predictors], axis=0) / 2
    assumed = float(pooled.coef @ unknown_covariance @ pooled.coef)
    actual = max(assumed - float(np.sum(unknown_covariance * pooled.sampling_covariance)), 0.0)
    return (1 + attenuation * assumed) / (1 + attenuation * actual)
