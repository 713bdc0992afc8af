"""The estimates and tests of terms, in the one form that every method of screening returns."""

from typing import NamedTuple

import numpy as np

from outlast import progress
from outlast.inference.screening.fits import TermFits, fit_terms
from outlast.inference.screening.inputs import ScreeningData
from outlast.inference.screening.p_values import NullChecks, run_tests
from outlast.inference.screening.terms import Terms
from outlast.numerics.arrays import Vector

TERMS_PER_BLOCK = 2000  # between updates of the progress line


class TermResults(NamedTuple):
    """One entry per term. `coef` and `se` are for the outcome in `ScreeningData`, and NaN for several levels.

    Attributes:
        interval_p: The p-value with which the confidence interval agrees. For a refitted term it is the refit's.
        df: The number of coefficients tested, or NaN if there are none.
    """

    coef: Vector
    se: Vector
    p: Vector
    interval_p: Vector
    column_sd: Vector
    df: Vector
    residual_df: Vector
    row_count: Vector


def fit_and_test_terms(data: ScreeningData, terms: Terms, checks: NullChecks) -> tuple[TermResults, TermFits]:
    """Fit a regression for each term, on the rows where it is not missing."""
    X = np.ascontiguousarray(terms.X)
    blocks = progress.track_items(np.array_split(terms.spans, 1 + len(terms.spans) // TERMS_PER_BLOCK), "Screening")
    rows = [fit_terms(data.family, data.outcome, data.adjusters, checks.fit, X, spans) for spans in blocks]
    fits = TermFits(*np.vstack(rows).T)
    fits = fits._replace(df=np.where(fits.df > 0, fits.df, np.nan))
    p, dispersion = run_tests(data, terms, fits, checks)
    coef = np.where(terms.widths == 1, fits.coef, np.nan)
    se, residual_df = np.sqrt(fits.variance * dispersion), fits.row_count - fits.adjuster_rank - 1
    return TermResults(coef, se, p, p, fits.column_sd, fits.df, residual_df, fits.row_count), fits
