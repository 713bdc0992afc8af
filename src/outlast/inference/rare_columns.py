"""Detect a design in which too many covariates are rare for maximum likelihood to suit it.

The estimate of a code that few patients with an event have is mostly noise, or infinite. A few such codes are
stabilised one by one. Among hundreds, a prior that is estimated from them all gives more exact tests, and sooner.
"""

import numpy as np

from outlast.inference.likelihood import Likelihood
from outlast.numerics import linalg
from outlast.numerics.sparse_matrix import SparseMatrix

MAX_RARE_COLUMNS = 500
MIN_CARRIER_EVENTS = 10
MAX_STANDARDISED_MEAN = 0.35  # measured from the minimum; that of an indicator that a tenth of the rows have is 0.33


def has_many_rare_columns(likelihood: Likelihood) -> bool:
    """A rare column is mostly at its minimum, and above it for few events. A category's levels are not counted."""
    covariates = likelihood.covariates
    if likelihood.width <= MAX_RARE_COLUMNS or not likelihood.supports_sparse or likelihood.is_exact:
        return False
    if not isinstance(X := likelihood.X, np.ndarray | SparseMatrix) or not X.size or covariates.roughness:
        return False
    minima = X.min(axis=0)
    is_candidate = X.mean(axis=0) - minima < MAX_STANDARDISED_MEAN * np.sqrt(covariates.variance)
    is_candidate &= np.bincount(covariates.terms)[covariates.terms] == 1
    if np.count_nonzero(is_candidate) <= MAX_RARE_COLUMNS:
        return False
    excess = X[likelihood.event_rows] - minima
    counts = np.full(len(excess), likelihood.event_count / len(excess))  # rows can repeat a patient, or pool several
    totals, squares = linalg.rmatvec(excess, counts), linalg.sum_squares(excess, counts)
    is_rare = totals**2 < MIN_CARRIER_EVENTS * (squares + 1e-9 * covariates.variance)  # Kish's effective number
    return bool(np.count_nonzero(is_candidate & is_rare) > MAX_RARE_COLUMNS)
