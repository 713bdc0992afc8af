"""The replica correction of a ridge fit, at any p / N.

With D = 2 eta + g a and r = a / D, the fit along an eigenvector of the covariates' correlation matrix is

    r (c truth + noise of variance f / (a p)),

where f and g are computed from the units' gradients and curvatures. So the left-out predictor has the variance

    (c S)^2 <r^2>_signal + f <r^2>,

which gives the squared drive (c S)^2; the replica equations then split that into c and the signal S. An unpenalised
covariate is the case a = infinity, with slope c / g. Adding A^-1 times the penalty's gradient gives every covariate
that slope, if their covariance A is known.

That variance is noisy where a few components dominate, as in gene expression, and c S saturates as S grows. Solving
for S can therefore diverge, so S has a wide prior and its posterior mode is used.

For independent patients the equations also predict f and g. For weighted or dependent rows they do not, so only the
equation for c is solved, at the observed f and g.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, softmax, xlogy
lazy from scipy.interpolate import PchipInterpolator

from outlast.errors import ConvergenceError
from outlast.families import LinearFamily, Point
from outlast.inference.bias.inflation import NoisyPredictor
from outlast.inference.outliers import clip_outliers
from outlast.inference.penalty_mask import KnownCovariance
from outlast.inference.ridge.fitting import RidgeFit
from outlast.inference.ridge.units import ModelBasedUnits, SandwichUnits
from outlast.numerics import linalg
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.numerics.implicit_matrix import multiply_lazily
from outlast.numerics.solvers import find_fixed_point
from outlast.replica.equations import DistributionFactory, OutcomeDistribution, solve_by_continuation
from outlast.replica.order_parameters import MIN_SIGNAL
from outlast.replica.spectrum import Spectrum
from outlast.replica.theory import solve_unbiased_eta

SIGNAL_PRIOR_SCALE = 3.0  # of a half-normal distribution; a hazard ratio of 20 per standard deviation of risk
MAX_LOG_LIKELIHOOD_DROP = 10.0  # beyond which stronger signals are not solved
SIGNAL_KNOTS = (MIN_SIGNAL, 0.5, 1.0, 1.8, 3.2, 5.5, 9.0)
TOLERANCE = 1e-4
MAX_UNBIASED_REFITS = 12


@dataclass
class RidgeTheory:
    """The order parameters of `fit`, and the corrected estimates that follow from them.

    Attributes:
        kappa: The slope of the penalised coefficients on the true ones; `unpenalised_kappa` is that of the others.
        kappa_variance: The posterior variance of log(kappa).
        penalised_part: The penalised columns' part of the left-out predictor, centred.
        v: The standard deviation of the noise in that part.
    """

    units: ModelBasedUnits
    fit: RidgeFit
    build_distribution: DistributionFactory

    def __post_init__(self) -> None:
        units, fit = self.units, self.fit
        self.ridge, self.design = units.ridge, units.design
        unpenalised, family = self.ridge.unpenalised, self.design.family
        self.eta = fit.strength / (2 * self.design.width)
        self._unpenalised_share = float(unpenalised.mean())
        self._full_spectrum = units.spectrum.add_unpenalised(self._unpenalised_share, 0.0)
        self.f = units.sum_squared_scores(fit.minimum.point.gradient) / self.design.width
        self.g = self._solve_g()
        self._moments = units.spectrum.compute_resolvent_moments(self.eta, self.g)

        self._unpenalised_part = self.design.X[:, unpenalised] @ fit.coef[unpenalised]
        left_out = clip_outliers(units.compute_penalised_left_out(fit))
        self.penalised_part = family.centre_columns(left_out[:, None], family.weight)[:, 0]
        self._variance = float(units.weights @ self.penalised_part**2) / units.row_df
        unpenalised_variance = float(np.average(self._unpenalised_part**2, weights=units.weights))
        self._unpenalised_drive = max(self.g**2 * unpenalised_variance - self.f * self._unpenalised_share, 0.0)

        signals, drives, log_kappas = self._tabulate_signals()
        log_posterior = self._compute_log_likelihood(drives) - (signals / SIGNAL_PRIOR_SCALE) ** 2 / 2
        mode = log_posterior.argmax()
        self.unpenalised_kappa = float(np.exp(log_kappas[mode]))
        self.kappa_variance = float(softmax(log_posterior) @ (log_kappas - log_kappas[mode]) ** 2)
        self.kappa = float(self.unpenalised_kappa * self.g * self._moments[2])
        self.signal = float(signals[mode])
        self._penalised_signal = self.signal * max(1 - self._unpenalised_drive / max(drives[mode], 1e-300), 0.0) ** 0.5
        self.v = float(max(self._variance - (self.kappa * self._penalised_signal) ** 2, 0.05 * self._variance) ** 0.5)

    @property
    def coef(self) -> Vector:
        return self.fit.coef / np.where(self.ridge.unpenalised, self.unpenalised_kappa, self.kappa)

    def estimate_true_predictor(self, X: Matrix) -> NoisyPredictor:
        """`X` is the design before the family centred it."""
        exact = linalg.matvec(X, self.coef) - (self.fit.fitted - self._unpenalised_part) / self.kappa
        return NoisyPredictor(exact, self.penalised_part / self.kappa, self._penalised_signal, self.v / self.kappa)

    def estimate_unpenalised(self, is_observational: Mask) -> tuple[Vector, Matrix]:
        """Return the unpenalised coefficients and their covariance, with the observational ones orthogonalised.

        Ridge adjusts for only part of the risk, and attributes the remainder to any column that is correlated with it.
        The remainder is a known multiple of the left-out predictor, whose slope on the column is subtracted.
        """
        ridge, units, point = self.ridge, self.units, self.fit.minimum.point
        inverse = ridge.compute_unpenalised_inverse(self.fit)[:, ridge.penalty_factors == 0]
        multiple = is_observational * 2 * self.eta / self.g * self._moments[0] / self._moments[2]
        projection = units.compute_projection()
        slopes = projection @ self.penalised_part
        if isinstance(units, SandwichUnits):
            columns = np.ascontiguousarray(self.design.X[:, ridge.unpenalised])
            scores = self.design.family.compute_score_residuals(columns, point)
            covariance = units.compute_sandwich(scores @ inverse - multiple * (projection * self.penalised_part).T)
        else:
            cross_term = float(point.gradient @ self.penalised_part) / (self.design.width * self.g)
            excess = np.outer(multiple, multiple) * self._variance + np.add.outer(multiple, multiple) * cross_term
            covariance = inverse * self.f / self.g + excess * (projection / units.counts @ projection.T)
        coef = self.fit.coef[ridge.unpenalised] - multiple * slopes
        return coef / self.unpenalised_kappa, covariance / self.unpenalised_kappa**2

    def debias_coefficients(self, known: KnownCovariance) -> tuple[Vector, Matrix]:
        """Return unbiased estimates of the coefficients that `known` covers, and their covariance."""
        design, fit, units = self.design, self.fit, self.units
        information = design.width * self.g
        penalty_gradient = (fit.strength * design.variance * ~self.ridge.unpenalised * fit.coef)[known.indices]
        coef = fit.coef[known.indices] + linalg.solve_cholesky(known.factor, penalty_gradient) / information
        precision = linalg.invert_cholesky(known.factor)
        covariance = precision * (self.f * design.width)
        if isinstance(units, SandwichUnits):  # covariates differ in their correlation within a unit, and with weights
            scores = design.family.compute_score_residuals(design.X.take(known.indices, axis=1), fit.minimum.point)
            variances = linalg.sum_squares(multiply_lazily(design.sum_scores(scores), precision))
            variances *= units.small_sample_factor
            scale = np.sqrt(variances / precision.diagonal())
            covariance = precision * np.outer(scale, scale)
        return coef / self.unpenalised_kappa, covariance / (information * self.unpenalised_kappa) ** 2

    def solve_unbiased_alpha(self) -> float:
        """Return the alpha at which kappa is 1. For `SandwichUnits`, refit until the observed f and g give that."""
        design, unit_weight = self.design, self._compute_design_effect()
        zeta = design.width * unit_weight / float(design.family.weight.sum())
        eta = solve_unbiased_eta(self.build_distribution(max(self.signal, MIN_SIGNAL)), zeta, self._full_spectrum)
        alpha = 2 * eta * unit_weight * design.width / self.ridge.strength_per_alpha
        if not isinstance(self.units, SandwichUnits):
            return alpha
        low, high = 0.0, np.inf
        for _ in range(MAX_UNBIASED_REFITS):
            kappa = RidgeTheory(self.units, self.ridge.fit(alpha), self.build_distribution).kappa
            if abs(kappa - 1) < 0.02 or high < 1.02 * low:
                return alpha
            low, high = (alpha, high) if kappa > 1 else (low, alpha)
            alpha = float(np.clip(np.sqrt(low * high) if low else 0.0, alpha / 2, alpha * 2))
        raise ConvergenceError(
            "No ridge penalty gives these weighted or dependent rows a slope of 1; use alpha='auto'."
        )

    def _solve_g(self) -> float:
        """Solve p g = sum of m / (1 + <r> m) over the curvature modes m, by bisection in log(g)."""
        modes, multiplicities = self.units.compute_curvature_modes(self.fit.minimum.point)
        terms = multiplicities * modes / self.design.width
        low, high = np.log(1e-12 * terms.sum()), np.log(terms.sum())
        for _ in range(45):
            g = np.exp((low + high) / 2)
            if np.sum(terms / (1 + self._full_spectrum.compute_resolvent_moments(self.eta, g)[0] * modes)) > g:
                low = np.log(g)
            else:
                high = np.log(g)
        return float(g)

    def _tabulate_signals(self) -> tuple[Vector, Vector, Vector]:
        """Return a grid of signals, with the theory's (c S)^2 and log(c / g) at each."""
        penalised_drive = max(self._variance - self.f * self._moments[1], 0.0) / self._moments[3]
        signal_share = self._unpenalised_drive / max(self._unpenalised_drive + penalised_drive, 1e-300)
        spectrum = self.units.spectrum.add_unpenalised(self._unpenalised_share, signal_share)
        knots = (MIN_SIGNAL, 1.0) if isinstance(self.design.family, LinearFamily) else SIGNAL_KNOTS
        solve = self._solve_observed if isinstance(self.units, SandwichUnits) else self._solve_predicted
        rows, log_likelihoods = [], []
        for knot, (signal, c, g) in zip(knots, solve(knots, spectrum), strict=False):
            rows.append([knot, signal / knot, np.log(c), np.log(c / g)])
            log_likelihoods.append(self._compute_log_likelihood(np.array([(signal * c) ** 2]))[0])
            if len(rows) > 2 and log_likelihoods[-1] < max(log_likelihoods) - MAX_LOG_LIKELIHOOD_DROP:
                break
        if len(rows) < len(knots) and (len(rows) < 3 or log_likelihoods[-1] == max(log_likelihoods)):
            raise ConvergenceError("The replica equations have no solution at the most likely signal.")
        table = np.array(rows)
        grid = np.linspace(0, table[-1, 0], 601)
        selection_factor, log_c, log_kappa = PchipInterpolator(table[:, 0], table[:, 1:])(grid).T
        return grid * selection_factor, (grid * selection_factor * np.exp(log_c)) ** 2, log_kappa

    def _solve_predicted(self, knots: Sequence[float], spectrum: Spectrum) -> Iterator[tuple[float, float, float]]:
        """Yield S, c and g at each of `knots`, from all the replica equations."""
        solution, zeta = None, self.design.zeta
        for distribution in map(self.build_distribution, knots):
            solution = solve_by_continuation(
                distribution, zeta, start=solution, eta=self.eta, spectrum=spectrum, tolerance=TOLERANCE
            )
            signal_mean = spectrum.compute_resolvent_moments(self.eta, solution.g)[2]
            yield solution.signal, solution.kappa / signal_mean, solution.g

    def _solve_observed(self, knots: Sequence[float], spectrum: Spectrum) -> Iterator[tuple[float, float, float]]:
        """Yield S, c and g at `knots` from the equation for c at the observed f and g, while it is solvable."""
        tau, mean_square, signal_mean, signal_mean_square = spectrum.compute_resolvent_moments(self.eta, self.g)
        weight_factor = self._compute_weight_factor(tau)
        row_tau = tau * self._compute_design_effect()

        def solve_c(distribution: OutcomeDistribution) -> float:
            def update_state(state: Vector) -> Vector:
                """The state is log(c / g), followed by the nuisance parameters."""
                drive = np.exp(state[0]) * self.g * distribution.signal
                w = drive * signal_mean
                v = np.sqrt(max(drive**2 * signal_mean_square - w**2, 0.0) + self.f * mean_square)
                moments = distribution.compute_moments(w, v, row_tau, 0.0, state[1:])
                kappa = weight_factor * (w + moments.aligned_shift / np.float64(moments.leverage)) / distribution.signal
                return np.r_[np.log(kappa), moments.nuisance]

            with np.errstate(all="ignore"):
                state = find_fixed_point(update_state, np.r_[0.0, distribution.nuisance], TOLERANCE, 500)
            return float(np.exp(state[0])) * self.g

        for knot in knots:
            distribution = self.build_distribution(knot)
            try:
                c = solve_c(distribution)
            except ConvergenceError:  # a strong signal can be inconsistent with the observed f and g
                return
            yield distribution.signal, c, self.g

    def _compute_design_effect(self) -> float:
        """Return the common weight that would give independent rows the observed f."""
        if not isinstance(self.units, SandwichUnits):
            return 1.0
        gradient = self.fit.minimum.point.gradient
        return self.f * self.design.width / float(gradient @ (gradient / self.design.family.weight))

    def _compute_weight_factor(self, tau: float) -> float:
        """Return c / g with the rows' own weights, over c / g if every row had the same influence on its predictor.

        The equations assume the latter, but a heavier row is overfitted more. That matters if weights depend on the
        outcome, as in a case-cohort study. By the score identity, c is the sum of fitted times true residuals; in this
        ratio, the null model's residuals replace the true ones.
        """
        family, point = self.design.family, self.fit.minimum.point
        weights = family.weight / self.units.counts
        if isinstance(family, LinearFamily) or np.ptp(weights) == 0:
            return 1.0
        null_residuals = self.design.null_point.gradient / family.weight

        def compute_ratio(point: Point, row_tau: Vector) -> float:
            return float(point.gradient @ null_residuals / np.sum(point.curvature / (1 + row_tau * point.curvature)))

        squares = point.gradient**2 / family.weight
        actual_tau, common_tau = tau / self.units.counts, tau * np.average(weights, weights=squares) / family.weight
        left_out = point.eta + actual_tau * point.gradient

        def update_predictor(eta: Vector) -> Vector:
            trial = family.evaluate(eta)
            step = (eta - left_out + common_tau * trial.gradient) / (1 + common_tau * trial.curvature)
            return eta - np.clip(step, -1, 1)

        proximal = family.evaluate(find_fixed_point(update_predictor, point.eta, TOLERANCE))
        return compute_ratio(point, actual_tau) / compute_ratio(proximal, common_tau)

    def _compute_log_likelihood(self, drives: Vector) -> Vector:
        """Treat the left-out variance, a sum of squares over the eigenvectors, as a scaled chi-square variable."""
        spectrum, penalised = self.units.spectrum, np.maximum(drives - self._unpenalised_drive, 0.0)[:, None]
        terms = penalised * spectrum.signal + self.f * (1 - self._unpenalised_share) * spectrum.shares
        terms /= (2 * self.eta / spectrum.values + self.g) ** 2
        mean = terms.sum(axis=1)
        vector_counts = np.maximum(self.ridge.penalised_count * spectrum.shares, 0.5)
        shape = 0.5 / (np.sum(terms**2 / vector_counts, axis=1) / mean**2 + 1 / self.units.df)
        # The unpenalised columns' drive is measured far more precisely, and the total cannot be much smaller.
        deficit = np.maximum(np.sqrt(self._unpenalised_drive) - np.sqrt(drives), 0.0) ** 2 * self.design.width / self.f
        ratio = shape * self._variance / mean
        return xlogy(shape, ratio + 1e-300) - ratio - gammaln(shape) - deficit / 2
