"""Tests that allow for related samples: every screened column has a random effect, with one normal prior for all.

That is a mixed model whose kinship matrix is the standardised columns' Gram matrix. It is fitted once. A term is then
tested with the random effects of its *window* removed: its own, and those of the neighbours that it is linked to.
Left in, they would absorb its effect and widen its interval, which is called proximal contamination.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth, pinvh
from scipy.special import chdtrc, ndtri

from outlast import progress
from outlast.data.column_blocks import split_columns
from outlast.errors import format_count
from outlast.families import CoxFamily, Family, LinearFamily, LogisticFamily
from outlast.inference.design import Design, require_factor
from outlast.inference.screening.fits import TermFits, fit_adjusters
from outlast.inference.screening.genotypes import estimate_linkage_range, order_by_position
from outlast.inference.screening.inputs import ScreeningData
from outlast.inference.screening.terms import Terms
from outlast.inference.spike_slab.fitting import fit_spike_slab
from outlast.inference.spike_slab.marginals import compute_marginals
from outlast.inference.spike_slab.posterior import Posterior
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector

MIN_CORRECTED_Z = 0.5  # below it, a Newton step is accurate and its relative error is noise


class MixedTests(NamedTuple):
    """One entry per term. `coef` and `se` are those of its last column, for the outcome in `ScreeningData`."""

    coef: Vector
    se: Vector
    p: Vector
    notes: list[str]


def run_mixed_model_tests(data: ScreeningData, screened: Terms, fits: TermFits, plain_p: Vector) -> MixedTests:
    """Test the terms that have a `plain_p`. That and `fits` are the results without random effects."""
    order = order_by_position(data)
    terms = order[~np.isnan(plain_p[order])]
    widths = screened.widths[terms]
    bounds = np.append(0, np.cumsum(widths))  # terms[t] has the penalised columns bounds[t] <= j < bounds[t + 1]
    last = bounds[1:] - 1
    columns = np.repeat(screened.spans[terms, 0] - bounds[:-1], widths) + np.arange(bounds[-1])
    family, outcome_sd = _build_family(data)
    design, sd = _build_design(data, screened, family, columns)
    posterior = _fit_random_effects(design, len(columns), data.strata)
    linkage_range = estimate_linkage_range(design.X, last)
    score, information, joint_statistics = _compute_window_scores(posterior, bounds, linkage_range)

    model = copy(posterior.model)
    model.score, model.information = score, information
    z = compute_marginals(replace(posterior, model=model, variance=np.zeros(len(score))), None, 0.0).z
    z, scale = z[last], (outcome_sd / (sd * information))[last]
    coef, se = score[last] * scale, np.sqrt(information[last]) * scale
    fits, plain_p = TermFits(*(field[terms] for field in fits)), plain_p[terms]
    if data.family != "linear":
        null_step, null_se = (values[last] / sd[last] for values in _take_null_steps(data, design, len(columns)))
        step = posterior.model.score[last] * scale
        shift, se_factor, z_factor = _correct_steps(step, null_step, null_se, fits, plain_p)
        coef, se, z = coef + shift, se * se_factor, np.minimum(z, np.abs(coef) / se * z_factor)
    # A joint score test has no correction for a rare level, so a category must also pass the plain test.
    p = np.where(widths > 1, np.maximum(chdtrc(fits.df, joint_statistics), plain_p), chdtrc(1, z**2))
    results = np.full((3, len(screened.names)), np.nan)
    results[:, terms] = coef, se, p
    return MixedTests(results[0], results[1], results[2], list(_describe_fit(posterior, len(terms), linkage_range)))


def _build_family(data: ScreeningData) -> tuple[Family, float]:
    """Return the family, and the divisor of a numeric outcome: the prior expects residuals of unit variance."""
    if data.risk_sets is not None:
        return CoxFamily(data.risk_sets), 1.0
    if data.family == "logistic":
        return LogisticFamily(data.outcome.y), 1.0
    residuals = -fit_adjusters("linear", data.outcome, data.adjusters).gradient
    return LinearFamily(residuals / residuals.std()), float(residuals.std())


def _build_design(data: ScreeningData, screened: Terms, family: Family, columns: Index) -> tuple[Design, Vector]:
    """Return the standardised `columns` of `screened.X` followed by the estimable adjusters, and the former's sd.

    A missing value is replaced by its column's mean.
    """

    def wrap_matrix(X: Matrix) -> Design:
        max_deviation = np.maximum(X.max(axis=0), -X.min(axis=0))
        return Design(family, X, np.ones(X.shape[1]), max_deviation, None, False, data.patient_count, len(X))

    adjusters = data.adjusters[:, np.ptp(data.adjusters, axis=0) > 0]
    if adjusters.size:
        adjusters = family.centre_columns(np.ascontiguousarray(adjusters), family.weight)
        adjusters = adjusters[:, wrap_matrix(adjusters).find_estimable_columns()]
    X, sd = np.empty((data.row_count, len(columns) + adjusters.shape[1])), np.empty(len(columns))
    X[:, len(columns) :] = adjusters
    for block in split_columns(len(X), len(columns)):
        values = screened.X.take(columns[block], axis=1)
        values = np.nan_to_num(values - np.nanmean(values, axis=0), copy=False)
        sd[block] = np.maximum(values.std(axis=0), 1e-150)
        X[:, block] = family.centre_columns(values / sd[block], family.weight)
    return wrap_matrix(X), sd


def _fit_random_effects(design: Design, penalised_count: int, strata: Index) -> Posterior:
    """Fit a normal prior to the first `penalised_count` columns."""
    unpenalised, blocks = np.arange(design.width) >= penalised_count, np.zeros(design.width, np.intp)
    return fit_spike_slab(design, strata, unpenalised, blocks, has_slabs=False).posterior


def _compute_window_scores(posterior: Posterior, bounds: Index, linkage_range: int) -> tuple[Vector, Vector, Vector]:
    """Return each column's score and information without its window's random effects, and each category's statistic.

    By Woodbury's identity, removing a prior variance v from columns with the information G multiplies both their score
    and G by (I - v G)^-1. Consecutive terms share a window, which extends `linkage_range` terms beyond them.
    """
    model, variance, term_count = posterior.model, float(posterior.variance[0]), len(bounds) - 1
    factors = 1 / np.maximum(1 - variance * model.information, 1e-9)
    score, information, statistics = model.score * factors, model.information * factors, np.zeros(term_count)
    is_category = np.diff(bounds) > 1
    starts = np.arange(0, term_count, linkage_range) if linkage_range else np.flatnonzero(is_category)
    for start in progress.track_items(starts.tolist(), "Testing with the mixed model"):
        stop = min(start + max(linkage_range, 1), term_count)
        offset, end = bounds[max(start - linkage_range, 0)], bounds[min(stop + linkage_range, term_count)]
        gram = model.compute_gram(np.arange(offset, end), slice(offset, end)).astype(float)
        inverse = linalg.invert_cholesky(require_factor(linalg.cholesky(np.eye(len(gram)) - variance * gram)))
        tested = slice(bounds[start], bounds[stop])
        rows = slice(tested.start - offset, tested.stop - offset)
        tested_gram = inverse[rows] @ gram[:, rows]
        score[tested], information[tested] = inverse[rows] @ model.score[offset:end], tested_gram.diagonal()
        for term in start + np.flatnonzero(is_category[start:stop]):
            levels = slice(bounds[term] - tested.start, bounds[term + 1] - tested.start)
            level_scores = score[tested][levels]
            statistics[term] = level_scores @ pinvh(tested_gram[levels, levels], rtol=1e-5) @ level_scores
    return score, np.maximum(information, 1e-12), statistics


def _take_null_steps(data: ScreeningData, design: Design, penalised_count: int) -> tuple[Vector, Vector]:
    """Return each penalised column's Newton step from the adjusters' fit without random effects, and its se."""
    gradient, curvature, *_ = fit_adjusters(data.family, data.outcome, data.adjusters)

    def build_weighted_columns(block: slice) -> Matrix:
        centred = design.family.centre_columns(np.ascontiguousarray(design.X[:, block]), curvature)
        return centred * np.sqrt(curvature)[:, None]

    basis = np.zeros((len(gradient), 0))
    if design.width > penalised_count:
        basis = orth(build_weighted_columns(slice(penalised_count, None)))
    information = np.empty(penalised_count)
    for block in split_columns(len(gradient), penalised_count):
        X = build_weighted_columns(block)
        information[block] = np.maximum(np.sum(X**2, axis=0) - np.sum((basis.T @ X) ** 2, axis=0), 1e-12)
    return -linalg.rmatvec(design.X, gradient)[:penalised_count] / information, information**-0.5


def _correct_steps(
    step: Vector, null_step: Vector, null_se: Vector, fits: TermFits, plain_p: Vector
) -> tuple[Vector, Vector, Vector]:
    """Return what to add to an estimate that ends a Newton `step`, and factors for its se and its score statistic.

    One step misses a large effect, and the score test overstates it, most of all for a rare variant. Those errors are
    known without random effects, where `null_step` and `null_se` approximate `fits` and `plain_p`. They are
    interpolated for a shorter `step`.
    """
    mask = null_step * np.sign(fits.coef) > MIN_CORRECTED_Z * null_se
    fraction, (coef_ratio, se_ratio, z_ratio) = np.zeros(len(step)), np.ones((3, len(step)))
    fraction[mask] = np.clip(step[mask] / null_step[mask], 0.0, 1.0)
    np.divide(-ndtri(plain_p / 2) * null_se, np.abs(null_step), out=z_ratio, where=mask)
    mask &= np.isfinite(fits.coef)
    np.divide(fits.coef, null_step, out=coef_ratio, where=mask)
    np.divide(np.sqrt(fits.variance), null_se, out=se_ratio, where=mask)
    shift = np.where(np.isinf(fits.coef), fits.coef, step * (coef_ratio**fraction - 1))
    return shift, se_ratio**fraction, np.minimum(z_ratio, 1.0) ** fraction


def _describe_fit(posterior: Posterior, term_count: int, linkage_range: int) -> Iterator[str]:
    neighbours = f" and at least {format_count(linkage_range, 'neighbour')} on each side" if linkage_range else ""
    yield (
        "A mixed model allows for related samples and population structure, with a kinship from the "
        f"{format_count(term_count, 'covariate')} tested. Each test omits from it the covariate itself{neighbours}."
    )
    if not posterior.is_converged:
        yield "The mixed model's variance did not converge, so its p-values are approximate."
