"""Measure a fit's bias by a parametric bootstrap, where neither the replica equations nor subsampling apply.

Simulating from the fitted coefficients would overstate the signal. So each linear predictor is rescaled to the signal
at which refits are as large as the real fit. Two pilot runs find that signal, and a final run measures the bias there.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from outlast.errors import ConvergenceError, OutlastError
from outlast.inference.bias.inflation import LOG_HAZARD_RANGE, Bias, Inflation, compute_log_hazards
from outlast.inference.parameters import Parameters
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.tasks import map_tasks

MIN_SIMULATED_SIGNAL = 0.4  # below it, kappa hardly changes and is hard to measure
PILOT_SIGNAL_RATIO = 1.4
DRIFT_RANGE = (-0.8, 0.2)  # of d log(kappa) / d log(signal)


class SimulationBudget(NamedTuple):
    """The final run has `total_coefficients` / p replicates, within `replicate_range`.

    The first `max_covariances` of them also compute their covariance.
    """

    pilot_replicates: int
    total_coefficients: int
    replicate_range: tuple[int, int]
    max_covariances: int
    max_signal: float


@dataclass(frozen=True)
class ParametricBootstrap:
    """The simulation of one fit.

    Attributes:
        coef: The fitted coefficients, as predictors by columns.
        directions: The true coefficients are multiples of these.
        gram: The covariance of the columns.
        build_truth: Returns the parameters to simulate from, given coefficients and the bias measured so far.
        refit: Simulates one study and fits it. Its last argument says whether the covariance is needed.
        prior_bias: For an unpenalised fit, the prior mean and standard deviation of kappa - 1. None under a penalty.
        df: The degrees of freedom of the dispersion.
    """

    coef: Matrix
    directions: Matrix
    gram: Matrix
    knots: Vector
    build_truth: Callable[[Matrix, Bias | None], Parameters]
    refit: Callable[[Parameters, np.random.Generator, bool], Parameters]
    budget: SimulationBudget
    prior_bias: float | None
    zeta: float
    df: float

    def estimate_bias(self, rng: np.random.Generator, only_pilots: bool = False) -> Bias:
        """The pilots give no dispersion, but their kappa is precise enough for predictions."""
        budget, fitted_variances = self.budget, self._compute_variances(self.coef)
        pilot_seed, final_seed = rng.integers(2**63, size=2)
        start = np.clip(np.sqrt(fitted_variances), MIN_SIMULATED_SIGNAL, budget.max_signal)
        # The pilots share their random numbers, so that their difference is precise.
        run, stronger = (
            self._run_replicates(signals, None, budget.pilot_replicates, 0, pilot_seed)
            for signals in (start, start * PILOT_SIGNAL_RATIO)
        )
        drifts = np.clip(np.log(stronger.kappas / run.kappas) / np.log(PILOT_SIGNAL_RATIO), *DRIFT_RANGE)

        def match_signals(nearby: _Run) -> Vector:
            sizes = np.sqrt(np.maximum(fitted_variances - nearby.noise, 0.0))
            return nearby.signals * (sizes / (nearby.kappas * nearby.signals)) ** (1 / (1 + drifts))

        if not only_pilots:
            replicate_count = int(np.clip(budget.total_coefficients / self.coef.size, *budget.replicate_range))
            signals = np.clip(match_signals(run), MIN_SIMULATED_SIGNAL, budget.max_signal)
            pilot_bias = self._build_bias(run, run.kappas, drifts)
            run = self._run_replicates(signals, pilot_bias, replicate_count, budget.max_covariances, final_seed)
        kappas = run.kappas * np.clip(match_signals(run) / run.signals, 0.8, 1.25) ** drifts
        if self.prior_bias is not None:  # only a penalty shrinks effects; less is an artefact of the baseline
            kappas = np.maximum(kappas, 1.0)
        return self._build_bias(run, kappas, drifts)

    def _build_bias(self, run: _Run, kappas: Vector, drifts: Vector) -> Bias:
        signals = np.sqrt(np.maximum(self._compute_variances(self.coef) - run.noise, 0.0)) / kappas
        noise = np.sqrt(run.noise / max(1 - self.zeta, 0.05))
        rows = np.column_stack([kappas, 1 + drifts, run.dispersions, np.full(len(kappas), self.df), signals, noise])
        return Bias(tuple(Inflation(*row) for row in rows.tolist()), run.nuisance, run.log_hazards)

    def _run_replicates(
        self, signals: Vector, bias: Bias | None, replicate_count: int, covariance_count: int, seed: int
    ) -> _Run:
        has_direction = self._compute_variances(self.directions)[:, None] > 1e-12
        directions = np.where(has_direction, self.directions, self.gram.diagonal() ** -0.5)
        truth = self.build_truth(directions * (signals / np.sqrt(self._compute_variances(directions)))[:, None], bias)

        def run_replicate(replicate: tuple[int, np.random.SeedSequence]) -> tuple[Parameters, Vector | None] | None:
            index, sequence = replicate
            with suppress(OutlastError):  # a small study can be drawn without events
                refit = self.refit(truth, np.random.default_rng(sequence), index < covariance_count)
                variances = refit.covariance.diagonal()[: self.coef.size].copy() if index < covariance_count else None
                return refit.drop_uncertainty(), variances
            return None

        replicates = enumerate(np.random.SeedSequence(seed).spawn(replicate_count))
        results = [result for result in map_tasks(run_replicate, replicates, "Bootstrapping") if result]
        refits = [refit for refit, _ in results]
        nominal_variances = [variances for _, variances in results if variances is not None]
        if len(refits) < replicate_count / 2:
            raise ConvergenceError(
                f"Only {len(refits)} of {replicate_count} simulated studies could be fitted, so overfitting cannot be "
                "measured. Use fewer covariates, or correction=None."
            )
        coefs = _clip_divergent_refits(np.array([refit.coef for refit in refits]))
        kappas = self._estimate_kappas(np.sum(coefs @ self.gram * truth.coef, axis=2) / signals**2)
        noise = np.maximum(self._compute_variances(coefs - kappas[:, None] * truth.coef).mean(axis=0), 1e-12)
        run = _Run(signals, kappas, noise, np.ones(len(kappas)), *self._compute_nuisance_bias(refits, truth))
        if not nominal_variances:
            return run
        return replace(
            run, dispersions=self._estimate_dispersions(coefs, np.reshape(nominal_variances, (-1, *self.coef.shape)))
        )

    def _compute_variances(self, coef: Matrix) -> Vector:
        return np.sum(coef @ self.gram * coef, axis=-1)

    def _estimate_kappas(self, slopes: Matrix) -> Vector:
        """Return the mean of the replicates' `slopes`, shrunk towards any prior."""
        if self.prior_bias is None:
            return np.maximum(slopes.mean(axis=0), 0.05)
        weight = self.prior_bias**2 / (self.prior_bias**2 + np.var(slopes, axis=0, ddof=1) / len(slopes))
        return np.maximum(weight * slopes.mean(axis=0) + (1 - weight) * (1 + self.prior_bias), 0.3)

    def _estimate_dispersions(self, coefs: Matrix, nominal_variances: Matrix) -> Vector:
        variances = np.var(coefs, axis=0, ddof=1)
        if self.prior_bias is None:
            return np.mean(variances / nominal_variances.mean(axis=0), axis=1)
        # Without a penalty it is at least 1, and is shrunk to 1 as far as simulation error could explain it.
        excess = np.median(variances / np.median(nominal_variances, axis=0), axis=1) - 1
        return 1 + np.maximum(excess, 0.0) ** 3 / (excess**2 + 2 / (len(coefs) * coefs.shape[2]))

    def _compute_nuisance_bias(self, refits: list[Parameters], truth: Parameters) -> tuple[Vector, Matrix]:
        """Return `Bias.nuisance` and `Bias.log_hazards`. The latter is a median, since some curves reach zero."""
        ordered = np.sort([compute_log_hazards(refit, self.knots) for refit in refits], axis=0)
        middle = ordered[[(len(refits) - 1) // 2, len(refits) // 2]]  # either can stand for zero or infinity
        levels, true_levels = middle.mean(axis=0), compute_log_hazards(truth, self.knots)
        is_undefined = np.isin(middle, LOG_HAZARD_RANGE).any(axis=0) | np.isin(true_levels, LOG_HAZARD_RANGE)
        nuisance = np.mean([refit.nuisance for refit in refits], axis=0) - truth.nuisance
        return nuisance, np.where(is_undefined, np.nan, levels - true_levels)


@dataclass(frozen=True)
class _Run:
    """Measurements at given true `signals`. `noise` is the variance of a refitted predictor that is not signal."""

    signals: Vector
    kappas: Vector
    noise: Vector
    dispersions: Vector
    nuisance: Vector
    log_hazards: Matrix


def _clip_divergent_refits(coefs: Matrix) -> Matrix:
    """Limit the refits in which a coefficient diverged, as it does when a rare level is drawn without events."""
    lower, median, upper = np.quantile(coefs, [0.25, 0.5, 0.75], axis=0)
    return np.clip(coefs, median - 3 * (upper - lower), median + 3 * (upper - lower))
