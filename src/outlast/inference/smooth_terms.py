"""What a fit reports on its penalised splines: their effective degrees of freedom, and the estimates behind tests.

A Wald test of penalised coefficients would depend on a strength that the same data chose. So tests use the fit that is
one Newton step away, in which each curve's straight line and its smoothest components have no penalty. A hypothesis is
tested on those alone, with whole degrees of freedom.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outlast.inference.estimates import Estimates, build_wald_estimates, pool_estimates
from outlast.inference.mle import compute_influence
from outlast.inference.results import SmoothTerms
from outlast.inference.stabilisation import StabilisedFit
from outlast.numerics import linalg

MIN_RIDGE = 1e-9  # relative to the information, so that tested components that are collinear have a large variance


def summarize_smooth_terms(fit: StabilisedFit, estimates: Estimates, mle: Estimates, dispersion: float) -> SmoothTerms:
    """`estimates` are the reported ones of `fit`, whose raw covariance is too small by the factor `dispersion`."""
    design, point = fit.design, fit.minimum.point
    smoothing = design.smoothing
    assert smoothing is not None
    assert fit.objective.quadratic is not None
    released = smoothing.release_tested_components()
    removed = smoothing.penalty - released.penalty
    ridge = MIN_RIDGE * design.null.information.diagonal()
    objective = replace(fit.objective, quadratic=fit.objective.quadratic - removed + np.diag(ridge))
    hessian = objective.compute_hessian(point)
    scale = np.sqrt(np.outer(hessian.diagonal(), hessian.diagonal()))
    inverse = covariance = np.linalg.pinv(hessian / scale, hermitian=True) / scale
    if design.robust:
        covariance = linalg.compute_gram(compute_influence(objective, point, inverse, design))
        covariance += released.compute_added_covariance(inverse)
    coef = fit.coef + inverse @ (removed @ fit.coef)
    is_penalised = np.vstack([term.root for term in smoothing.terms]).any(axis=0)
    # Where a curve itself separates the outcomes, a Wald statistic is near zero, so there is no test.
    is_infinite = estimates.is_infinite | (mle.is_infinite & is_penalised & (not fit.predictor_penalty))
    tested = replace(build_wald_estimates(coef, dispersion * covariance, is_infinite), df=estimates.df)
    untested = np.vstack([term.root for term in released.terms])
    column_counts = np.array([np.count_nonzero(term.columns) for term in smoothing.terms])
    return SmoothTerms(
        names=tuple(term.name for term in smoothing.terms),
        column_counts=column_counts,
        effective_df=column_counts - smoothing.removed_df,
        is_penalised=is_penalised,
        untested_directions=untested / np.linalg.norm(untested, axis=1, keepdims=True),
        tested=tested,
    )


def pool_smooth_terms(tables: Sequence[SmoothTerms | None]) -> SmoothTerms | None:
    """Pool over imputed tables, each of which has its own smoothness."""
    if not (fitted := [table for table in tables if table is not None]):
        return None
    effective_df = np.mean([table.effective_df for table in fitted], axis=0)
    return replace(fitted[0], effective_df=effective_df, tested=pool_estimates([table.tested for table in fitted]))
