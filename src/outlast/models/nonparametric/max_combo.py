"""The MaxCombo test: the largest of several Fleming-Harrington statistics, against their joint normal distribution."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr, ndtri
lazy from scipy.stats import qmc

from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.models.nonparametric.log_rank import compute_rank_scores
from outlast.numerics.arrays import Matrix

DEFAULT_EXPONENTS = ((0, 0), (0, 1), (1, 0), (1, 1))
LOG2_DIRECTION_COUNT = 17


@dataclass(frozen=True)
class MaxCombo:
    """The result of `maxcombo`.

    Attributes
    ----------
    statistic, p
        The largest absolute z, and its two-sided p-value, which allows for the selection.
    table
        Each test's `z` and unadjusted `p`, by rho and gamma. A negative z means fewer events in the second group.
    """

    statistic: float
    p: float
    table: pd.DataFrame

    def __repr__(self) -> str:
        return f"{self.table}\n\nMaxCombo: largest |z| {self.statistic:.4g}, p = {self.p:.3g}"


def maxcombo(
    y: object,
    groups: ArrayLike,
    strata: ArrayLike | None = None,
    *,
    exponents: Sequence[tuple[float, float]] = DEFAULT_EXPONENTS,
    sample_weight: ArrayLike = None,
    cluster: ArrayLike = None,
    robust: bool | None = None,
) -> MaxCombo:
    """Test whether two groups have the same survival curve, when a difference could be early, late or constant.

    Parameters
    ----------
    y, groups, strata, sample_weight, cluster, robust
        As in `logrank`.
    exponents : list of (rho, gamma), default=((0, 0), (0, 1), (1, 0), (1, 1))
        The Fleming-Harrington tests to combine.

    Returns
    -------
    MaxCombo
        The `statistic` and `p`, and a `table` of the separate tests.

    Examples
    --------
    >>> import outlast as ol
    >>> y = ol.Outcome([1, 2, 3, 4, 5, 6, 7, 8], [1, 1, 1, 1, 1, 1, 1, 0])
    >>> ol.maxcombo(y, list("aaababbb")).table.shape
    (4, 2)
    """
    shape = np.array(exponents, dtype=object).shape
    if len(shape) != 2 or shape[1] != 2 or not shape[0]:
        raise InputError(f"exponents must be a list of pairs (rho, gamma), not {exponents!r}.")
    result = compute_rank_scores(y, groups, strata, exponents, sample_weight, cluster, robust)
    name, group_count = result.row_counts.index.name, len(result.row_counts)
    if group_count != 2:
        raise InputError(f"MaxCombo compares two groups, and {name!r} has {group_count}; select two, or use logrank.")
    covariance = result.covariance[:, 1, :, 1]
    se = np.sqrt(np.maximum(covariance.diagonal(), 0.0))
    if not (is_defined := se > 1e-5).any():
        raise InputError(f"The groups of {name!r} are never at risk together when an event tells them apart.")
    z = np.divide(result.scores[:, 1], se, out=np.full(len(se), np.nan), where=is_defined)
    statistic, se = float(np.nanmax(np.abs(z))), se[is_defined]
    p = compute_maximum_tail(statistic, covariance[np.ix_(is_defined, is_defined)] / np.outer(se, se))
    index = pd.MultiIndex.from_tuples(list(map(tuple, exponents)), names=["rho", "gamma"])
    return MaxCombo(statistic, p, pd.DataFrame({"z": z, "p": 2 * ndtr(-np.abs(z))}, index))


def compute_maximum_tail(threshold: float, correlation: Matrix) -> float:
    """Return P(max |Z| > `threshold`) for standard normal Z, whose `correlation` can be singular.

    Z is a chi-distributed radius times a uniform direction. The radius is integrated exactly and the direction by a
    fixed quasi-Monte Carlo rule, so a small probability keeps its relative accuracy.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    is_positive = eigenvalues > 1e-10
    factor, rank = eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive]), int(is_positive.sum())
    normal = ndtri(qmc.Sobol(rank, rng=0).random_base2(LOG2_DIRECTION_COUNT).clip(1e-12))
    squared_reach = np.max((normal @ factor.T) ** 2, axis=1) / np.sum(normal**2, axis=1)
    single = 2 * ndtr(-threshold)
    return float(np.clip(chdtrc(rank, threshold**2 / squared_reach).mean(), single, min(len(factor) * single, 1.0)))
