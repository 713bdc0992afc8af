"""How many imputations to pool, and how many rounds of the chain separate them.

With m imputations and a fraction gamma of missing information, a pooled z statistic has the Monte Carlo variance

    tau (gamma / m + z^2 gamma^2 / (2 (m - 1))),

from its estimate and its standard error; tau is the chain's autocorrelation time. `imputations="auto"` adds tables
until this error is small for every coefficient, and also small beside the distance from z to the 5% critical value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from outlast.inference.estimates import Estimates, pool_estimates
from outlast.numerics.arrays import Index, Mask, Vector

MIN_IMPUTATIONS = 20
MAX_IMPUTATIONS = 500
MAX_IMPUTED_CELLS = 8_000_000  # over all tables, which lowers the maximum for a large design
MAX_EXTENDED_CELLS = 20_000_000  # likewise, while an error exceeds LARGE_Z_ERROR
MAX_VARIABLE_UPDATES = 10_000  # over all rounds, which lowers the maximum where many variables are incomplete
MIN_IMPUTATION_LIMIT = 50  # the maximum is never lower than this
CHECK_INTERVAL = 10  # tables between checks of the precision, times the number of full fifties so far
CHAIN_COUNTS = (4, 8, 16)  # none depends on the number of cores, and each divides evenly among most machines
MIN_TABLES_PER_CHAIN = 10  # for more chains than the fewest
CRITICAL_Z = float(ndtri(0.975))
MAX_Z_ERROR = 0.15
LARGE_Z_ERROR = 0.25  # with a coefficient's own autocorrelation, whose estimate is too noisy for a lower limit
MIN_Z_ERROR = 0.03  # no smaller error is required, however near z is to the critical value
ERRORS_TO_CRITICAL_Z = 4.0
MAX_THINNING = 20
MAX_BURN_IN = 125
SWEEP_MARGIN = 2  # for variables that mix more slowly because they are correlated and missing together
MAX_SHARED_BIAS = 0.05  # |kappa - 1| up to which one measurement of the overfitting serves every table


@dataclass(frozen=True)
class ImputationSchedule:
    """`requested` is the `imputations` option, and `cell_count` the total `table_cost` of the likelihoods."""

    requested: int | str
    cell_count: int
    min_observed_fraction: float
    incomplete_variable_count: int

    @property
    def thinning(self) -> int:
        """Rounds per table. The chain's autocorrelation decays at about the rate at which values are observed."""
        return int(_count_sweeps(self.min_observed_fraction))

    @property
    def burn_in(self) -> int:
        """Sweeps that all chains share. With `thinning` more, under 1% of the starting bias is left in a table."""
        return int(np.ceil(min(5 / self.min_observed_fraction, MAX_BURN_IN))) + 1 - self.thinning

    @property
    def chain_count(self) -> int:
        requested = 0 if isinstance(self.requested, str) else self.requested
        return max(
            (count for count in CHAIN_COUNTS if count * MIN_TABLES_PER_CHAIN <= requested), default=CHAIN_COUNTS[0]
        )

    @property
    def max_count(self) -> int:
        return self._compute_max_count(MAX_IMPUTED_CELLS) if isinstance(self.requested, str) else int(self.requested)

    def select_variables(self, observed_fractions: Vector, index: int) -> Mask:
        """Mark the variables that the sweep after round `index` updates.

        A well-observed variable does not need every sweep. It gets a multiple of those that it would get if it were the
        least complete, evenly spaced, with one just before each table.
        """
        counts = np.minimum(SWEEP_MARGIN * _count_sweeps(observed_fractions), self.thinning)
        return (index + 1) * counts // self.thinning > index * counts // self.thinning

    def count_required_tables(self, chains: Index, *series: Sequence[Estimates]) -> int:
        """Return the number of tables at which to check again, which is the present number if they are enough.

        Each of `series` holds one linear predictor's estimates from every table so far, and `chains` their chains.
        """
        count = len(chains)
        if not isinstance(self.requested, str):
            return self.max_count
        if count < MIN_IMPUTATIONS:
            return MIN_IMPUTATIONS
        errors = [_measure_z_errors(tables, chains) for tables in series if tables[0].has_covariance]
        if any(error.is_large for error in errors):
            max_count = self._compute_max_count(MAX_EXTENDED_CELLS)
        else:
            max_count = count if all(error.is_within_tolerance for error in errors) else self.max_count
        return max(min(count + CHECK_INTERVAL * max(count // 50, 1), max_count), count)

    def _compute_max_count(self, max_cells: int) -> int:
        update_limit = MAX_VARIABLE_UPDATES // (self.thinning * max(self.incomplete_variable_count, 1))
        return int(np.clip(min(max_cells // self.cell_count, update_limit), MIN_IMPUTATION_LIMIT, MAX_IMPUTATIONS))


class _ZErrors(NamedTuple):
    """Whether every z statistic's Monte Carlo error is within its tolerance, and whether any exceeds LARGE_Z_ERROR."""

    is_within_tolerance: bool
    is_large: bool


def _count_sweeps(observed_fraction: Vector | float) -> Index:
    """Return about the number of sweeps t at which the autocorrelation (1 - `observed_fraction`)^t is below 0.45."""
    return np.clip(np.ceil(0.8 / observed_fraction - 0.25), 1, MAX_THINNING).astype(np.intp)


def _measure_z_errors(tables: Sequence[Estimates], chains: Index) -> _ZErrors:
    count = len(tables)
    pooled = pool_estimates(tables)
    p = pooled.p
    is_tested = ~np.isnan(p)
    z = -ndtri(p[is_tested] / 2)
    deviations = (np.array([table.coef for table in tables]) - pooled.coef)[:, is_tested]
    deviations /= np.sqrt(pooled.sampling_covariance.diagonal()[is_tested])
    gamma = np.sum(deviations**2, axis=0) / (count - 1)
    order = np.argsort(chains, kind="stable")
    autocovariance = (deviations[order[1:]] * deviations[order[:-1]])[np.diff(chains[order]) == 0].mean(axis=0)
    variance = gamma / count + (CRITICAL_Z * gamma) ** 2 / (2 * (count - 1))  # at the critical value
    error = np.sqrt(variance * _compute_autocorrelation_time(autocovariance.sum(), gamma.sum()))
    own_error = np.sqrt(variance * _compute_autocorrelation_time(autocovariance, gamma))
    tolerance = np.clip(np.abs(z - CRITICAL_Z) / ERRORS_TO_CRITICAL_Z, MIN_Z_ERROR, MAX_Z_ERROR)
    return _ZErrors(bool((error <= tolerance).all()), bool((own_error > LARGE_Z_ERROR).any()))


def _compute_autocorrelation_time(autocovariance: Vector, variance: Vector) -> Vector:
    """Return that of an AR(1) series with this `autocovariance` at lag 1."""
    correlation = np.clip(autocovariance / (variance + 1e-300), 0.0, 0.9)
    return (1 + correlation) / (1 - correlation)
