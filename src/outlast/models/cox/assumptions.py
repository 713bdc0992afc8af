"""Score tests of proportional hazards and of linearity.

With many covariates per event their chi-square distributions are far too narrow: at p/N = 0.25, R's global test
rejects nearly every study whose hazards are proportional. So for a corrected model, the null distribution is estimated
from simulated studies in which the assumption holds.
"""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from outlast.data.risk_sets import RiskSets
from outlast.errors import ConvergenceError, check_option
from outlast.families import CoxFamily, CoxPoint
from outlast.inference.parameters import Parameters
from outlast.inference.stabilisation import fit_with_predictor_penalty
from outlast.io.noted_frame import attach_notes
from outlast.models.cox.likelihood import CoxLikelihood
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.sparse_matrix import SparseMatrix
from outlast.numerics.tasks import map_tasks

# Returns the score of some added columns and its covariance, from a family, the fitted columns and the fit's point.
type Scorer = Callable[[CoxFamily, Matrix, CoxPoint], tuple[Vector, Matrix]]

SIMULATION_COUNT = 60
_SIMULATION_NOTE = "P-values are calibrated by simulation, since overfitting and weights inflate these statistics."


def build_time_scorer(likelihood: CoxLikelihood, transform: str) -> Scorer:
    """Return a scorer that adds covariate * transform(time) for every covariate, as R's `cox.zph` does."""
    times = _transform_times(likelihood, transform)
    times = (times - times.min()) / max(np.ptp(times), 1e-300)
    powers = [times**power for power in range(3)]

    def compute_score(family: CoxFamily, X: Matrix, point: CoxPoint) -> tuple[Vector, Matrix]:
        scores = (family.compute_time_weighted_score(X, point, factor) for factor in powers[:2])
        return _compute_efficient_score(*scores, *family.compute_time_weighted_information(X, point, powers))

    return compute_score


def build_square_scorer(columns: Index) -> Scorer:
    """Return a scorer that adds the square of each of `columns`, clipped at three standard deviations."""

    def compute_score(family: CoxFamily, X: Matrix, point: CoxPoint) -> tuple[Vector, Matrix]:
        p = X.shape[1]
        squares = np.clip(X[:, columns] / X[:, columns].std(axis=0), -3, 3) ** 2
        X = X.append_columns(squares) if isinstance(X, SparseMatrix) else np.hstack([X, squares])
        score, hessian = -linalg.rmatvec(X, point.gradient), family.compute_information(X, point)
        return _compute_efficient_score(score[:p], score[p:], hessian[:p, :p], hessian[p:, :p], hessian[p:, p:])

    return compute_score


def run_score_tests(
    scorer: Scorer, terms: Mapping[str, Index], likelihood: CoxLikelihood, coef: Vector, true_coef: Vector | None
) -> pd.DataFrame:
    """Test each of `terms`, and all together. With `true_coef`, calibrate the p-values on studies simulated from it."""
    family, X = likelihood.family, likelihood.X
    terms = {name: columns for name, columns in terms.items() if len(columns)}
    groups = [*terms.values(), np.concatenate(list(terms.values()))]
    statistic, df = _compute_statistics(*scorer(family, X, family.evaluate(linalg.matvec(X, coef))), groups)
    p_uncorrected = p = np.where(df > 0, chdtrc(np.maximum(df, 1), statistic), np.nan)
    if true_coef is not None:

        def compute_study_statistics(rng: np.random.Generator | None) -> Vector:
            study = likelihood if rng is None else likelihood.simulate_study(Parameters(true_coef[None]), rng)
            fit = fit_with_predictor_penalty(study.design, true_coef)
            score, covariance = scorer(study.family, fit.objective.X, cast(CoxPoint, fit.minimum.point))
            return _compute_statistics(score, covariance, groups)[0]

        generators = [None, *np.random.default_rng(0).spawn(SIMULATION_COUNT)]  # the first is the observed study
        statistics = map_tasks(compute_study_statistics, generators, "Checking")
        p = _calibrate_p_values(statistics[0], np.array(statistics[1:]), df)
    columns = {"statistic": statistic, "df": df.astype(int), "p": p, "p_uncorrected": p_uncorrected}
    table = pd.DataFrame(columns, index=pd.Index([*terms, "GLOBAL"], name="term"))
    return attach_notes(table, () if true_coef is None else (_SIMULATION_NOTE,))


def _transform_times(likelihood: CoxLikelihood, transform: str) -> Vector:
    """Return `transform` of the time of each risk set."""
    check_option("transform", transform, ("km", "rank", "identity", "log"))
    sample, sets = likelihood.sample, likelihood.family.sets
    times, y = sets.times, sample.outcome
    if transform == "identity":
        return times
    if transform == "log":
        return np.log(np.maximum(times, times[times > 0].min(initial=1.0) / 2))
    lower, upper = times * (1 - 2 * y.tolerance), times * (1 + y.tolerance)
    if transform == "rank":
        sorted_times = np.sort(y.time)
        return (np.searchsorted(sorted_times, lower) + np.searchsorted(sorted_times, upper, side="right")) / 2
    if sample.strata is not None or sample.weights is not None or sample.periods is not None:
        sets = RiskSets(y)  # the Kaplan-Meier estimate is pooled and unweighted
    return -np.expm1(-np.r_[0.0, np.cumsum(sets.compute_product_limit()[0])][np.searchsorted(sets.times, lower)])


def _compute_efficient_score(
    fitted_score: Vector, added_score: Vector, fitted_block: Matrix, cross_block: Matrix, added_block: Matrix
) -> tuple[Vector, Matrix]:
    """Return the added columns' standardised score and information, with the fitted columns projected out.

    The three blocks are those of the information matrix.
    """
    fitted_scale, added_scale = (1 / np.sqrt(np.maximum(b.diagonal(), 1e-300)) for b in (fitted_block, added_block))
    cross_block = np.ascontiguousarray(cross_block * np.outer(added_scale, fitted_scale))
    factor = linalg.cholesky(fitted_block * np.outer(fitted_scale, fitted_scale) + 1e-12 * np.eye(len(fitted_block)))
    if factor is None:
        raise ConvergenceError("The fitted columns are collinear in these rows, so the assumption cannot be tested.")
    projection = linalg.matvec(cross_block, linalg.solve_cholesky(factor, fitted_scale * fitted_score))
    explained = linalg.compute_gram(np.ascontiguousarray(linalg.whiten_rows(cross_block, factor).T))
    return added_scale * added_score - projection, added_block * np.outer(added_scale, added_scale) - explained


def _compute_statistics(score: Vector, covariance: Matrix, groups: list[Index]) -> Matrix:
    """Return a row of chi-square statistics and a row of degrees of freedom, without any collinear added columns."""
    results = []
    for columns in groups:
        if len(columns) == 1:  # the common case needs no factorisation
            variance = covariance[columns[0], columns[0]]
            results.append((score[columns[0]] ** 2 / variance, 1) if variance > 1e-9 else (0.0, 0))
            continue
        block = covariance[np.ix_(columns, columns)]
        mask = linalg.find_independent_columns(block, np.full(len(block), 10.0), linalg.cholesky(block))
        factor = linalg.cholesky(block[np.ix_(mask, mask)]) if mask.any() else None
        u = score[columns[mask]]
        results.append((0.0, 0) if factor is None else (linalg.dot(u, linalg.solve_cholesky(factor, u)), len(u)))
    return np.array(results).T


def _calibrate_p_values(observed: Vector, simulated: Matrix, df: Vector) -> Vector:
    """Fit scaled chi-square distributions: one scale for all terms, and the global test's own mean and variance."""
    means = np.maximum(simulated.mean(axis=0), 1e-300)
    total_df = max(df[:-1].sum(), 1)
    scale = means[:-1].sum() / total_df
    p = fdtrc(np.maximum(df, 1), len(simulated) * total_df, observed / (scale * np.maximum(df, 1)))
    if len(df) > 2:
        global_df = min(2 * means[-1] ** 2 / max(simulated[:, -1].var(ddof=1), 1e-300), max(df[-1], 1))
        p[-1] = fdtrc(global_df, len(simulated) * global_df, observed[-1] / means[-1])
    return np.where(df > 0, p, np.nan)
