"""P-values that are accurate far into the tail, which is where a screen of thousands of terms uses them."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtrc, fdtrc

from outlast.errors import InputError, format_count
from outlast.inference.saddlepoint import compute_saddlepoint_p, tabulate_cumulants
from outlast.inference.screening.fits import AdjusterFit, TermFits, fit_adjusters
from outlast.inference.screening.inputs import ScreeningData
from outlast.inference.screening.terms import Terms
from outlast.numerics.arrays import Matrix, Vector
from outlast.replica.order_parameters import estimate_order_parameters

MAX_UNCORRECTED_ADJUSTERS = 0.03  # per event
MAX_ADJUSTERS = 0.25  # per event
MAX_REFINED_P = 0.2  # a t test's p-value above this is not replaced by the saddlepoint approximation
MAX_BLOCK_CELLS = 2_000_000
_SADDLEPOINT_NOTE = (
    "The outcome is skewed or has long tails, so the t test would give too many false positives. The p-values use the "
    "residuals' own distribution instead, except for categories of three or more levels. A transformed outcome may "
    "give more power."
)


class TermTests(NamedTuple):
    """`dispersion` multiplies each fit's variance."""

    p: Vector
    dispersion: Vector | float


class NullChecks(NamedTuple):
    """What the fit of the adjusters implies for every test.

    Attributes:
        inflation: The factor by which overfitting inflates a Cox or logistic test statistic.
        cumulants: Those of the standardised linear residuals if they are clearly not normal, and otherwise None.
    """

    fit: AdjusterFit
    inflation: float
    cumulants: Matrix | None
    notes: list[str]


def check_null_fit(data: ScreeningData) -> NullChecks:
    """Fit the adjusters alone, and raise if they leave nothing to test."""
    fit = fit_adjusters(data.family, data.outcome, data.adjusters)
    if data.family != "linear":
        inflation = _estimate_inflation(data, fit)
        note = f"So many adjusters inflate each test statistic {inflation:.2f} times; that was corrected."
        return NullChecks(fit, inflation, None, [note] if inflation > 1.005 else [])
    if fit.gradient.std() < 1e-8:
        raise InputError("The covariates in adjust determine the outcome exactly, so nothing is left to test.")
    residuals = -fit.gradient / fit.gradient.std()
    skewness, excess_kurtosis = np.mean(residuals**3), max(np.mean(residuals**4) - 3, 0.0)
    if chdtrc(2, len(residuals) * (skewness**2 / 6 + excess_kurtosis**2 / 24)) > 0.01:  # Jarque-Bera, for long tails
        return NullChecks(fit, 1.0, None, [])
    return NullChecks(fit, 1.0, tabulate_cumulants(residuals), [_SADDLEPOINT_NOTE])


def run_tests(data: ScreeningData, terms: Terms, fits: TermFits, checks: NullChecks) -> TermTests:
    """Test Cox or logistic `fits` by the likelihood ratio, and linear ones by the F test or a saddlepoint test."""
    if data.family == "linear":
        return _run_least_squares_tests(data, terms, fits, checks)
    statistic = 2 * np.maximum(fits.null_loss - fits.loss, 0) / checks.inflation
    # An infinite estimate is the most extreme outcome there is, and the likelihood ratio is then its probability.
    p = np.where(np.isinf(fits.coef) & (fits.df == 1), np.exp(-statistic / 2), chdtrc(fits.df, statistic))
    return TermTests(p, checks.inflation)


def _estimate_inflation(data: ScreeningData, fit: AdjusterFit) -> float:
    gradient, curvature, rank, *_ = fit
    adjuster_count = rank if data.family == "cox" else rank - 1
    if adjuster_count > MAX_ADJUSTERS * data.event_count or (adjuster_count and np.abs(gradient).max() < 1e-4):
        raise InputError(
            f"Adjusting for {format_count(adjuster_count, 'coefficient')} leaves too little to test with "
            f"{format_count(data.event_count, 'event')}; adjust for at most one per 4 events, and none that determines "
            "the outcome."
        )
    if adjuster_count <= MAX_UNCORRECTED_ADJUSTERS * data.event_count:
        return 1.0
    order = estimate_order_parameters(0.0, gradient, curvature, adjuster_count / len(gradient))
    return max(order.v2 / order.tau, 1.0)


def _run_least_squares_tests(data: ScreeningData, terms: Terms, fits: TermFits, checks: NullChecks) -> TermTests:
    residual_df = fits.row_count - fits.adjuster_rank - fits.df
    residual_df = np.where(residual_df > 0, residual_df, np.nan)
    dispersion = np.maximum(2 * fits.loss / residual_df, 1e-300)
    p = fdtrc(fits.df, residual_df, 2 * np.maximum(fits.null_loss - fits.loss, 0) / fits.df / dispersion)
    if checks.cumulants is None:
        return TermTests(p, dispersion)
    basis, residuals = orth(data.adjusters), -checks.fit.gradient / checks.fit.gradient.std()
    refined = np.flatnonzero((p < MAX_REFINED_P) & (fits.df == 1))
    for block in np.array_split(refined, 1 + len(refined) * len(residuals) // MAX_BLOCK_CELLS) if len(refined) else ():
        X = terms.X[:, terms.spans[block, 1] - 1]
        X = np.nan_to_num(X - np.nanmean(X, axis=0))
        X -= basis @ (basis.T @ X)
        X /= np.linalg.norm(X, axis=0)
        p[block] = compute_saddlepoint_p(X, residuals @ X, checks.cumulants)
    return TermTests(p, dispersion)
