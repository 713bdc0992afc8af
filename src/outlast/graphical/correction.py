"""Bias-corrected couplings between spins, with their standard errors and tests.

Given the other spins, spin i is +1 with log odds 2 (h_i + sum of J_ij s_j). That is a logistic regression on all other
sites, so overfitting inflates it, and the replica correction applies. Each coupling is estimated twice, once from each
of its sites. The two errors are almost perfectly correlated, so the mean of the estimates is given the mean of their
standard errors, which is an upper bound.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from outlast import progress
from outlast.errors import ConvergenceError
from outlast.families import LogisticFamily
from outlast.inference.bias.correction import correct_estimates, solve_replica_equations
from outlast.inference.design import Design
from outlast.inference.estimates import Estimates
from outlast.inference.stabilisation import fit_with_predictor_penalty
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.replica.dispatch import build_distribution_factory
from outlast.replica.order_parameters import solve_signal

MIN_ELASTICITY = 0.5


class CouplingEstimates(NamedTuple):
    """An entry for each pair i < j; NaN where neither site's regression could estimate or test it."""

    coupling: Vector
    se: Vector
    p: Vector


class _SiteDesign(Design):
    @property
    def max_predictor_penalty(self) -> float:
        """The stabilising penalty, weaker than a regression's zeta / 2.

        The theory removes its effect assuming a normal predictor, which a spin with few neighbours does not have.
        """
        return self.zeta**2 / 4


def estimate_corrected_couplings(spins: Matrix, varying_sites: Index) -> CouplingEstimates:
    row_count, site_count = spins.shape
    centred, _, variance, max_deviation = linalg.centre_columns(spins, np.arange(row_count))

    def build_design(site: int, columns: Index) -> Design:
        family = LogisticFamily(spins[:, site] > 0)
        X = centred.take(columns, axis=1)
        return _SiteDesign(family, X, variance[columns], max_deviation[columns], None, False, row_count, row_count)

    by_site = np.full((3, site_count, site_count), np.nan)  # coupling, standard error and z statistic
    for site in progress.track_items(varying_sites, "Correcting each site"):
        others = varying_sites[varying_sites != site]
        design = build_design(site, others)
        if not (is_estimable := design.find_estimable_columns()).all():  # some spins are collinear
            design = build_design(site, others[is_estimable])
        try:
            estimates = _fit_corrected(design)
        except ConvergenceError:
            continue
        z = -np.sign(estimates.coef) * ndtri(np.maximum(estimates.p, 1e-300) / 2)
        by_site[:, site, others[is_estimable]] = estimates.coef / 2, estimates.se / 2, z
        if not is_estimable.all():
            by_site[0, site, others], is_aliased = _solve_min_norm(centred[:, others], is_estimable, estimates.coef / 2)
            by_site[1:, site, others[is_aliased]] = np.nan
    first, second = np.triu_indices(site_count, 1)
    by_pair = np.stack((by_site[:, first, second], by_site[:, second, first]), axis=1)
    is_finite = np.isfinite(by_pair)
    counts = np.where(is_finite.any(axis=1), is_finite.sum(axis=1), np.nan)
    coupling, se, z = np.where(is_finite, by_pair, 0.0).sum(axis=1) / counts
    return CouplingEstimates(coupling, se, 2 * ndtr(-np.abs(z)))


def fit_fields(spins: Matrix, couplings: Matrix, varying_sites: Index, fields: Vector) -> Vector:
    """Return `fields` with those of `varying_sites` refitted by maximum likelihood, given `couplings`."""
    fields = fields.copy()
    offsets = 2 * linalg.matmul(couplings, spins.T)
    for site in varying_sites:
        fields[site] = LogisticFamily(spins[:, site] > 0).evaluate(offsets[site]).intercepts[0] / 2
    return fields


def _solve_min_norm(X: Matrix, is_estimable: Mask, coef: Vector) -> tuple[Vector, Mask]:
    """Return the minimum-norm coefficients of all columns with the predictor of `coef`, and the aliased columns."""
    loadings = np.linalg.lstsq(X[:, is_estimable], X)[0]
    is_aliased = ~is_estimable
    is_aliased[is_estimable] = np.abs(loadings[:, ~is_estimable]).max(axis=1) > 1e-6
    return np.linalg.lstsq(loadings, coef)[0], is_aliased


def _fit_corrected(design: Design) -> Estimates:
    fit = fit_with_predictor_penalty(design)
    theory = build_distribution_factory(design.family)
    inflation = solve_replica_equations(fit, theory)[0]
    observed_variance = (inflation.signal * inflation.kappa) ** 2
    # Once the fit barely grows with the signal, its size is mostly noise, which the correction would magnify.
    while inflation.elasticity < MIN_ELASTICITY and inflation.signal > 1:
        max_signal = 0.85 * min(inflation.signal, 5.0)
        solution, elasticity = solve_signal(
            theory, observed_variance, design.zeta, design.max_predictor_penalty, max_signal=max_signal
        )
        inflation = replace(inflation, kappa=solution.kappa, elasticity=elasticity, signal=solution.signal)
    return correct_estimates(fit, inflation)
