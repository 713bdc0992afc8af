"""The eigenvalues of the covariates' correlation matrix, and their estimation from a sample.

Sample eigenvalues are far more dispersed than the population's, and with p > N most are zero. The Marchenko-Pastur
equation relates the two. With m(x) the mean of 1 / (k + x) over the n eigenvalues k of the Gram matrix X X' / n,

    (1 - x m) n / p = < a m / (1 + a m) >

for every x > 0, where <.> is the mean over the population eigenvalues a. This is linear in their weights. It does not
identify single eigenvalues, but it identifies smooth means of this form, which are all that the replica equations use.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy.optimize import nnls

from outlast.numerics.arrays import Vector

_ATOM_COUNT = 80  # candidate population eigenvalues a
_EQUATION_COUNT = 40  # values of x


@dataclass(frozen=True)
class Spectrum:
    """Eigenvalues, with the fraction of the covariates (`shares`) and of the signal variance (`signal`) at each.

    An infinite eigenvalue represents unpenalised covariates.
    """

    values: Vector
    shares: Vector
    signal: Vector

    @classmethod
    def from_eigenvalues(cls, values: Vector, weights: Vector | None = None) -> Self:
        """Assume isotropic true coefficients, so that the signal variance is proportional to the eigenvalue."""
        weights = np.ones(len(values)) if weights is None else weights
        return cls(values, weights / weights.sum(), weights * values / (weights @ values))

    def add_unpenalised(self, covariate_fraction: float, signal_fraction: float) -> Spectrum:
        """Return a spectrum in which unpenalised covariates have these fractions of the totals."""
        return Spectrum(
            np.r_[self.values, np.inf],
            np.r_[(1 - covariate_fraction) * self.shares, covariate_fraction],
            np.r_[(1 - signal_fraction) * self.signal, signal_fraction],
        )

    def compute_resolvent_moments(self, eta: float, g: float) -> Vector:
        """Return the means of r and r^2, for r = a / (2 eta + g a), weighted by `shares` and then by `signal`."""
        r = 1 / (2 * eta / self.values + g)
        return np.array([self.shares @ r, self.shares @ r**2, self.signal @ r, self.signal @ r**2])


IDENTITY_SPECTRUM = Spectrum.from_eigenvalues(np.ones(1))


def estimate_population_spectrum(gram_eigenvalues: Vector, df: int, covariate_count: int) -> Spectrum:
    """Fit the Marchenko-Pastur equation by non-negative least squares.

    `gram_eigenvalues` are those of X'X or X X', and may omit zeros. `df` is the row count minus the means subtracted.
    """
    largest = np.sort(np.maximum(gram_eigenvalues, 0))[::-1][:df]
    k = np.pad(largest / df, (0, df - len(largest)))
    mean = k.sum() / covariate_count
    atoms = np.geomspace(1e-3 * mean, max(k[0], 2 * mean), _ATOM_COUNT)
    x = np.geomspace(0.02 * k.mean(), 30 * k[0], _EQUATION_COUNT)[:, None]
    m = np.mean(1 / (k + x), axis=1, keepdims=True)
    observed = np.mean(k / (k + x), axis=1, keepdims=True) * df / covariate_count
    # The last two equations fix the mean eigenvalue and the total weight.
    system = np.vstack([atoms * m / (1 + atoms * m) / observed, 10 * atoms / mean, np.ones(_ATOM_COUNT)])
    scale = np.linalg.norm(system, axis=0)
    weights = nnls(system / scale, np.r_[np.ones(_EQUATION_COUNT), 10.0, 1.0], maxiter=100 * _ATOM_COUNT)[0] / scale
    return Spectrum.from_eigenvalues(atoms[weights > 0], weights[weights > 0])
