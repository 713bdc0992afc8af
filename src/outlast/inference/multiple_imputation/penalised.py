"""Penalised fits of imputed tables.

Tables are imputed under a tuned ridge posterior, which exists where the likelihood has no maximum. Ridge fits are
averaged, and their tested coefficients pooled by Rubin's rules. A mean of lasso fits would keep every column that any
of them selects, so the lasso is fitted once, to the stacked tables.
"""

from dataclasses import replace

import numpy as np

from outlast.data.ordering import sample_normal
from outlast.families import Family
from outlast.inference.estimates import pool_estimates
from outlast.inference.likelihood import Likelihood, PosteriorDraw
from outlast.inference.multiple_imputation.pool import Round, TablePool
from outlast.inference.multiple_imputation.pooling import collect_tested, pool_calibrations, pool_inferences
from outlast.inference.multiple_imputation.schedule import ImputationSchedule
from outlast.inference.penalised import PenalisedProblem
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.inference.ridge.fitting import Ridge
from outlast.inference.unpenalised import LikelihoodFit
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Vector

PREDICTOR_TABLE_COUNT = 10  # tables behind the predictor and, by default, behind coefficients that have no tests


def count_predictor_tables(schedule: ImputationSchedule) -> int:
    return PREDICTOR_TABLE_COUNT if schedule.requested == "auto" else schedule.max_count


class PenalisedPool(TablePool[PenalisedProblem | LikelihoodFit]):
    """A table is a problem if a lasso will be fitted to all of them, and otherwise a fit."""

    def __init__(self, problem: PenalisedProblem) -> None:
        super().__init__()
        self._problem = problem
        self._variance: Vector | None = None
        self._alpha: float | None = None

    def add_table(self, likelihood: Likelihood, previous: Likelihood, current: Round) -> None:
        assert isinstance(likelihood, ProfileLikelihood)
        if self._variance is None:  # conditional means understate the variance, by which the penalty is scaled
            weights = likelihood.family.weight
            self._variance = np.average((likelihood.X - np.average(likelihood.X, 0, weights)) ** 2, 0, weights)
        if current.table_index is None:
            return
        problem = replace(self._problem, likelihood=self._scale_likelihood(likelihood))
        if problem.config.selects_columns:
            self.tables.append(problem)
        else:  # only the first table's likelihood is kept
            fit = problem.fit()
            self.tables.append(replace(fit, likelihood=self._problem.likelihood) if current.table_index else fit)

    def count_required_tables(self, schedule: ImputationSchedule, chains: Index) -> int:
        inferences = [table.inference for table in self.tables if isinstance(table, LikelihoodFit)]
        if inferences and (tested := collect_tested(inferences)) is not None:
            return schedule.count_required_tables(chains, tested[1])
        return count_predictor_tables(schedule)

    def draw_posterior(self, likelihood: Likelihood, current: Round) -> PosteriorDraw:
        likelihood = self._scale_likelihood(likelihood)
        design = likelihood.design
        fit = Ridge(design, self._problem.mask.unpenalised).fit(None if current.index < 0 else self._alpha)
        self._alpha = fit.alpha
        dispersion = 2 * design.family.evaluate(fit.left_out).loss / design.row_count if likelihood.is_exact else 1.0
        covariance = dispersion * linalg.invert_cholesky(fit.minimum.cholesky_factor)
        return likelihood.build_draw(
            fit.coef + sample_normal(covariance, current.column_order, current.rng), dispersion
        )

    def pool_tables(self, likelihood: Likelihood) -> LikelihoodFit:
        fits = [table for table in self.tables if isinstance(table, LikelihoodFit)] or self._fit_stacked_lasso()
        inferences, leading = [fit.inference for fit in fits], fits[:PREDICTOR_TABLE_COUNT]
        estimates = pool_estimates([inference.estimates[0] for inference in inferences])
        mle = pool_estimates([inference.mle[0] for inference in inferences])
        return replace(
            fits[0],
            inference=pool_inferences(inferences, (estimates,), (mle,)),
            calibrations=tuple(map(pool_calibrations, zip(*(fit.calibrations for fit in leading), strict=True))),
            scores=tuple(scores for fit in leading for scores in fit.scores),
            alpha=float(np.median([fit.alpha for fit in leading if fit.alpha is not None])),
            imputation_count=len(fits),
        )

    def _scale_likelihood(self, likelihood: Likelihood) -> ProfileLikelihood[Family]:
        """Return `likelihood` with the variances that all tables share."""
        assert isinstance(likelihood, ProfileLikelihood)
        assert self._variance is not None
        return replace(likelihood, covariates=replace(likelihood.covariates, variance=self._variance))

    def _fit_stacked_lasso(self) -> list[LikelihoodFit]:
        """The copies of a row form one group, so that cross-validation leaves them out together."""
        tables = [table for table in self.tables if isinstance(table, PenalisedProblem)]
        likelihood = tables[0].likelihood
        design = likelihood.design
        sources = np.tile(np.arange(len(design.X)), len(tables))

        def build_fold_family(rows: Index | slice) -> Family:
            return likelihood.build_family(likelihood.sample.episode_sample.select_rows(sources[rows]))

        stacked = replace(
            design,
            family=build_fold_family(slice(None)),
            X=np.concatenate([table.likelihood.design.X for table in tables]),
            groups=sources if design.groups is None else design.groups[sources],
            frequencies=None if design.frequencies is None else design.frequencies[sources],
        )
        lasso = tables[0].fit_lasso(stacked, build_fold_family)
        path = replace(lasso.path, gains=lasso.path.gains / len(tables))
        columns = zip(tables, np.split(lasso.fitted, len(tables)), np.split(lasso.left_out, len(tables)), strict=True)
        return [
            replace(
                table.summarize_uncorrected(replace(lasso, fitted=fitted, left_out=left_out), lasso.note), paths=(path,)
            )
            for table, fitted, left_out in columns
        ]
