"""Coefficients with their uncertainty, and the tests and intervals that follow.

The Wald test assumes a quadratic loss, which fails for a covariate with few carriers or a long tail. So each
coefficient has a skew gamma: at a distance t from the estimate, the likelihood-ratio statistic is

    (t / se)^2 shape(gamma t),      shape(u) = 2 (e^u - 1 - u) / u^2,

which is exact for a rare exposure. The p-value and the interval come from this one curve, so they always agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit

from outlast.data.privacy.small_groups import KEEP_PRIVATE_REMEDY, MIN_SUBJECTS
from outlast.errors import InputError
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.numerics.implicit_matrix import ImplicitMatrix

MAX_FINITE_VARIANCE = 1e6  # of an intercept
_U_GRID = np.sinh(np.linspace(-9.0, 5.0, 2800))  # excludes zero, where the formula is 0/0
_SIGNED_ROOT = np.sign(_U_GRID) * np.sqrt(2 * (np.expm1(_U_GRID) - _U_GRID))  # u sqrt(shape(u)), which increases with u
_LOG_SHAPE = 2 * np.log(_SIGNED_ROOT / _U_GRID)


@dataclass(frozen=True)
class Estimates:
    """Coefficients and their sampling distribution.

    Attributes:
        sampling_covariance: The covariance if kappa were known.
        kappa_variance: var(kappa) / kappa^2, an uncertainty that scales every coefficient together.
        skew: Gamma, or zero for the Wald statistic.
        df: Degrees of freedom of each t statistic; infinite for the normal distribution.
        is_infinite: Coefficients with no finite estimate. `coef` holds the solver's last iterate.
        redacted_directions: The directions, one per column, in which a default file holds only the variances.
        intercept_count: The number of leading entries that are intercepts, which `kappa_variance` does not scale.
    """

    coef: Vector
    sampling_covariance: Matrix
    kappa_variance: float
    skew: Vector
    df: Vector
    is_infinite: Mask
    redacted_directions: Matrix | None = None
    intercept_count: int = 0

    @property
    def has_covariance(self) -> bool:
        """False for a penalised fit, whose `sampling_covariance` is empty."""
        return self.sampling_covariance.size > 0 or not len(self.coef)

    @property
    def covariance(self) -> Matrix:
        return self.sampling_covariance + self.kappa_variance * np.outer(self._scaled_coef, self._scaled_coef)

    @property
    def se(self) -> Vector:
        return np.sqrt(self._sampling_se**2 + self.kappa_variance * self._scaled_coef**2)

    @property
    def z(self) -> Vector:
        """The Wald statistics for a coefficient of zero."""
        return self.coef / self._sampling_se

    @property
    def p(self) -> Vector:
        """The p-values for a coefficient of zero, which do not depend on the error in kappa."""
        skew_factor = np.exp(np.interp(-self.skew * self.coef, _U_GRID, _LOG_SHAPE) / 2)
        return 2 * stdtr(self.df, -np.abs(self.z) * np.where(self.skew == 0, 1.0, skew_factor))

    @property
    def p_adjusted(self) -> Vector:
        return adjust_false_discovery(self.p)

    def compute_limits(self, level: float) -> tuple[Vector, Vector]:
        """Return the lower and upper confidence limits at `level`."""
        critical = stdtrit(self.df, (1 + level) / 2)
        limits = []
        for side in (-1, 1):
            distance = critical * self._sampling_se
            skew_factor = np.interp(side * self.skew * distance, _SIGNED_ROOT, _U_GRID / _SIGNED_ROOT)
            distance *= np.where(self.skew == 0, 1.0, skew_factor)
            kappa_term = critical**2 * self.kappa_variance * (self.coef + side * distance) ** 2
            kappa_term[: self.intercept_count] = 0.0
            limits.append(self.coef + side * np.sqrt(distance**2 + kappa_term))
        return limits[0], limits[1]

    def divide_by(self, factor: float) -> Estimates:
        return replace(
            self,
            coef=self.coef / factor,
            sampling_covariance=self.sampling_covariance / factor**2,
            skew=self.skew * factor,
        )

    def require_covariance(self, weights: Matrix | None = None) -> None:
        """Raise InputError if the covariance of these combinations, or of all coefficients, was withheld."""
        if self.redacted_directions is None:
            return
        if weights is None or np.abs(weights @ self.redacted_directions).max() > 1e-9 * np.abs(weights).max():
            raise InputError(
                f"This needs the covariance of a level with fewer than {MIN_SUBJECTS} subjects, which the model's file "
                f"left out; {KEEP_PRIVATE_REMEDY}."
            )

    def combine(self, weights: Matrix) -> Estimates:
        """Return a linear combination for each row of `weights`. A multiple of one coefficient keeps its skew."""
        is_used = weights != 0
        if np.count_nonzero(is_used) > 1:
            self.require_covariance(weights)
        skew = np.where(is_used.sum(axis=1) == 1, weights @ self.skew / np.sum(weights**2, axis=1), 0.0)
        df = np.where(is_used, self.df, np.inf).min(axis=1)
        if is_used[:, : self.intercept_count].any():
            sampling, kappa_variance = weights @ self.covariance @ weights.T, 0.0
        else:
            sampling, kappa_variance = weights @ self.sampling_covariance @ weights.T, self.kappa_variance
        return Estimates(weights @ self.coef, sampling, kappa_variance, skew, df, is_used @ self.is_infinite)

    def prepend_intercepts(self, values: Vector, jacobian: Matrix, covariance: Matrix, df: float = np.inf) -> Estimates:
        """Return these coefficients after the intercepts `values`.

        `jacobian` has the intercepts' derivatives in parameters whose `covariance` starts with these coefficients.
        `df` is used if there are no coefficients to take the degrees of freedom from.
        """
        count = len(values)
        sampling = self.sampling_covariance
        infinite = np.full(count, 2 * self.is_infinite.sum() > len(self.is_infinite))
        if self.has_covariance and covariance.size:
            cross = jacobian @ covariance
            variance = cross @ jacobian.T
            cross = cross[:, : len(self.coef)]
            sampling = np.concatenate([np.concatenate(row, axis=1) for row in ((variance, cross), (cross.T, sampling))])
            if self.is_infinite.any():  # the intercept diverges too, unless zero is a typical value of that column
                infinite |= variance.diagonal() > MAX_FINITE_VARIANCE
        return replace(
            self,
            coef=np.append(values, self.coef),
            sampling_covariance=sampling,
            skew=np.append(np.zeros(count), self.skew),
            df=np.append(np.full(count, np.median(self.df) if len(self.df) else df), self.df),
            is_infinite=np.append(infinite, self.is_infinite),
            intercept_count=count,
        )

    @property
    def _scaled_coef(self) -> Vector:
        return np.append(np.zeros(self.intercept_count), self.coef[self.intercept_count :])

    @property
    def _sampling_se(self) -> Vector:
        variance = self.sampling_covariance.diagonal()
        return np.sqrt(np.where(self.is_infinite | ~(variance > 0), np.nan, variance))


def build_wald_estimates(coef: Vector, covariance: Matrix | None = None, infinite: Mask | None = None) -> Estimates:
    """Without `covariance`, the estimates have no standard errors."""
    covariance = np.zeros((0, 0)) if covariance is None else covariance
    infinite = np.zeros(len(coef), dtype=bool) if infinite is None else infinite
    return Estimates(coef, covariance, 0.0, np.zeros(len(coef)), np.full(len(coef), np.inf), infinite)


def compute_sandwich(influence: Matrix) -> tuple[Matrix, Vector]:
    """Return the covariance from each group's `influence`, and Satterthwaite's degrees of freedom for it."""
    concentrations: list[Vector] = []
    is_influential: Mask | bool = False

    def measure_block(block: Matrix) -> None:
        nonlocal is_influential
        shares = block**2
        concentrations.append(linalg.sum_squares(shares / np.maximum(shares.sum(axis=0), 1e-300)))
        is_influential = is_influential | block.any(axis=1)

    if isinstance(influence, ImplicitMatrix):
        covariance = influence.compute_gram(visit_block=measure_block)
    else:
        covariance = linalg.compute_gram(influence)
        measure_block(influence)
    max_df = max(int(np.count_nonzero(is_influential)) - 1, 1)
    return covariance, np.clip(3 / np.maximum(np.concatenate(concentrations), 1e-300), 1, max_df)


def adjust_false_discovery(p: Vector, test_count: int | None = None) -> Vector:
    """Return the Benjamini-Hochberg adjustment of the p-values that are not NaN. `test_count` defaults to theirs."""
    descending = np.argsort(p)[: np.count_nonzero(~np.isnan(p))][::-1]
    adjusted = p.copy()
    bounds = p[descending] * (test_count or len(descending)) / np.arange(len(descending), 0, -1)
    adjusted[descending] = np.minimum.accumulate(np.minimum(bounds, 1.0))
    return adjusted


def compute_inflation_factor(p: Vector) -> float:
    """Return the median chi-square statistic of the p-values that are not NaN, divided by its null value."""
    known = p[~np.isnan(p)]
    return float(chdtri(1, np.median(known)) / chdtri(1, 0.5)) if len(known) else np.nan


def solve_skew(distance: Vector, ratio: Vector) -> Vector:
    """Return the gamma with shape(gamma * distance) = `ratio`, the true increase in loss over the quadratic one."""
    return np.interp(np.log(np.maximum(ratio, 1e-300)), _LOG_SHAPE, _U_GRID) / distance


def compute_missing_information(parts: Sequence[Estimates]) -> Vector:
    """Return the share of each pooled variance that is between the imputed data sets."""
    between = (1 + 1 / len(parts)) * np.var([part.coef for part in parts], axis=0, ddof=1)
    within = np.mean([part.sampling_covariance.diagonal() for part in parts], axis=0)
    return between / np.maximum(within + between, 1e-300)


def pool_estimates(parts: Sequence[Estimates]) -> Estimates:
    """Pool the estimates of imputed data sets by Rubin's rules."""
    count = len(parts)
    coefs = np.array([part.coef for part in parts])
    if not parts[0].has_covariance:
        return replace(parts[0], coef=coefs.mean(axis=0))
    between = (1 + 1 / count) * np.atleast_2d(np.cov(coefs, rowvar=False))
    total = sum(part.sampling_covariance for part in parts) / count + between
    missing_fraction = compute_missing_information(parts)
    mean_inverse_df = np.mean([1 / part.df for part in parts], axis=0)
    inverse_df = missing_fraction**2 / (count - 1) + (1 - missing_fraction) ** 2 * mean_inverse_df
    return Estimates(
        coefs.mean(axis=0),
        total,
        float(np.mean([part.kappa_variance for part in parts])),
        np.mean([part.skew for part in parts], axis=0) * (1 - missing_fraction),
        1 / np.maximum(inverse_df, 1e-12),
        np.any([part.is_infinite for part in parts], axis=0),
    )
