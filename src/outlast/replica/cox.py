"""Cox regression in the replica equations.

Time is measured by the marginal cumulative hazard H, which removes the baseline and puts all strata on one axis. The
outcome has its empirical distribution: rows are pooled into cells of similar entry, exit and event indicator delta, so
censoring, ties and left truncation need no model. Bayes' rule gives the true predictor S y of a cell,

    p(y | cell) ~ normal(y) exp(delta S y - L* e^(S y)),   where L* solves E exp(-L* e^(S y)) = exp(-H) at its exit.

The fitted baseline is piecewise linear in L*, so a cell has a fitted exposure A and the loss A e^xi - delta xi, and

    xi = h' + tau' delta - W(tau' A exp(h' + tau' delta)),   h' = h / (1 + eps tau),  tau' = tau / (1 + eps tau),

where W is Lambert's function. The nuisance parameters are the baseline's log slopes, which solve Breslow's equation.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from outlast.families import CoxFamily
from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled
from outlast.replica.dispatch import build_distribution_factory
from outlast.replica.equations import DistributionFactory, Moments, Solution
from outlast.replica.existence import minimize_squared_distance
from outlast.replica.quadrature import HERMITE_NODES, HERMITE_WEIGHTS, compute_log_wright_omega

_ENTRY_GROUP_COUNT = 6
_MAX_EM_STEPS = 200
_EM_TOLERANCE = 1e-5
_TABLE_NODES = np.arange(-1.0, 191.0)


@dataclass(frozen=True)
class FollowUpCells:
    """Cells of rows on the axis H, each with its `fraction` of the rows and the `bin` of its exit.

    `edges` are those of the bins, within which the fitted baseline is linear.
    """

    entry: Vector
    exit: Vector
    event: Vector
    fraction: Vector
    bin: Index
    edges: Vector

    @classmethod
    def from_rows(cls, entry: Vector, exit: Vector, event: Mask, weight: Vector, bin_count: int) -> Self:
        """Pool rows whose `entry` and `exit` are on the axis H."""
        inner_edges = _choose_inner_edges(exit[event], bin_count)
        # Cell 0 has the rows that exit before the first event, and so have no exposure.
        cell = np.where(exit > entry, 2 * np.searchsorted(inner_edges, exit) + event + 1, 0)
        if entry.any():
            log_fraction = np.log(np.maximum(exit - entry, 1e-300) / np.maximum(exit, 1e-300))
            quantiles = np.quantile(log_fraction, np.arange(1, _ENTRY_GROUP_COUNT) / _ENTRY_GROUP_COUNT)
            cell = cell * _ENTRY_GROUP_COUNT + np.searchsorted(quantiles, log_fraction)
        mass = np.bincount(cell, weight)
        is_used = mass > 0
        entries, exits, events = (np.bincount(cell, weight * x)[is_used] / mass[is_used] for x in (entry, exit, event))
        edges = np.r_[0.0, inner_edges, exit.max()]
        return cls(entries, exits, events, mass[is_used] / mass.sum(), np.searchsorted(inner_edges, exits), edges)

    @classmethod
    def from_family(cls, family: CoxFamily) -> Self:
        """Pool the rows of `family`, with H from its null model."""
        sets = family.sets
        null = family.evaluate(np.zeros(len(sets.event)))
        cumulative_hazard = np.r_[0.0, sets.accumulate_steps(null.hazard)]
        entry_hazard = np.where(sets.is_stratum_start[sets.first], 0.0, cumulative_hazard[sets.first])
        entry = entry_hazard * null.risk / sets.weight
        exit = entry + null.curvature / sets.weight
        rows = sets.last > sets.first
        return cls.from_rows(entry[rows], exit[rows], sets.event[rows], sets.weight[rows], bin_count=48)

    @classmethod
    def from_censoring(cls, censored_fraction: float, bin_count: int) -> Self:
        """Describe an infinite study with administrative censoring of `censored_fraction` at one time."""
        end = -np.log(max(censored_fraction, 1e-7))
        log_odds = np.linspace(np.log(1e-5 * (1 - censored_fraction)), np.log(np.expm1(end)), 4800)
        edges = np.r_[0.0, np.logaddexp(0, log_odds)]
        exit = np.r_[(edges[1:] + edges[:-1]) / 2, end]
        weight = np.r_[-np.diff(np.exp(-edges)), np.exp(-end)]
        return cls.from_rows(np.zeros(len(exit)), exit, exit < end, weight, bin_count)


def _choose_inner_edges(event_hazards: Vector, bin_count: int) -> Vector:
    """Return bin edges that are evenly spaced in the logit of survival, merged so that every bin has an event."""
    distinct = np.unique(event_hazards)
    logit = distinct + np.log(-np.expm1(-distinct))
    starts = np.unique(np.searchsorted(logit, np.linspace(logit[0], logit[-1], bin_count + 1)[1:-1]))
    starts = starts[(starts > 0) & (starts < len(distinct))]
    return (distinct[starts - 1] + distinct[starts]) / 2


class CoxDistribution:
    """`mass` is the joint probability of each cell and each node of the grid `y`.

    Under left truncation, `signal` is that of the rows that enter, which differs from `population_signal`.
    """

    def __init__(self, cells: FollowUpCells, population_signal: float) -> None:
        self.cells = cells
        # The grid is even because, at a strong signal, p(y | cell) is too narrow for Gauss-Hermite nodes.
        y = np.linspace(-5.6, 5.6, 57 if population_signal < 5 else 115)
        self._bin_events = np.bincount(cells.bin, cells.fraction * cells.event, len(cells.edges) - 1)
        self.curvature = self.event_fraction = float(self._bin_events.sum())
        self.mass = self._infer_masses(population_signal, y)
        marginal = self.mass.sum(axis=0)
        y -= marginal @ y
        scale = np.sqrt(marginal @ y**2)
        self.y = y / scale
        self.signal = float(population_signal * scale)

        risk = np.exp(self.signal * self.y)
        self.nuisance = self._fit_baseline(self.mass @ risk)
        # The score is zero in an infinite study. Subtracting it in a finite one makes kappa exactly 1 at zeta = 0.
        expected = self._compute_exposure(self.nuisance) @ self.mass @ (risk * self.y)
        self._true_score = cells.event @ self.mass @ self.y - expected
        self._true_loss = self._compute_loss(self.nuisance, self.signal * self.mass @ self.y)

    def _infer_masses(self, signal: float, y: Vector) -> Matrix:
        """Prepare the baseline, and return `mass` for rows that were at risk, unobserved, before their entry."""
        entry, exit, edges = compute_true_baseline(signal, y, self.cells.entry, self.cells.exit, self.cells.edges)
        self._prepare_baseline(entry, exit, edges)
        return self._compute_masses(signal, y, exit)

    def _compute_masses(self, signal: float, y: Vector, exposure: Vector) -> Matrix:
        """Return `mass` by Bayes' rule, for cells that have survived the true baseline hazard `exposure`."""
        log_mass = self.cells.event[:, None] * signal * y - exposure[:, None] * np.exp(signal * y) - y**2 / 2
        mass = np.exp(log_mass - log_mass.max(axis=1, keepdims=True))
        return mass * (self.cells.fraction / mass.sum(axis=1))[:, None]

    def compute_moments(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> Moments:
        (squared_shift, aligned_shift, leverage), risk_sums, _ = self._integrate(w, v, tau, epsilon, nuisance)
        nuisance = self._update_baseline(risk_sums, nuisance)
        return Moments(squared_shift, aligned_shift - tau * self._true_score, leverage, nuisance)

    def compute_excess_loss(self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector) -> float:
        return self._compute_loss(nuisance, self._integrate(w, v, tau, epsilon, nuisance)[2]) - self._true_loss

    def add_nuisance_fields(self, solution: Solution) -> Solution:
        fitted_hazard = np.cumsum(np.diff(self._edges) * np.exp(solution.nuisance))
        return replace(solution, baseline=(self._edges[1:], fitted_hazard))

    def compute_critical_zeta(self) -> float:
        design = self._build_cutpoint_design()
        has_event = self.cells.event > 0
        return minimize_squared_distance(self.y, (self.mass[has_event], design[has_event]), (self.mass, design))

    def compute_pair_masses(self) -> Matrix:
        rank = 2 * self.cells.bin - self.cells.event  # within a bin, events precede censorings
        return self.mass.T @ (self.cells.event[:, None] * (1 + np.sign(rank - rank[:, None])) / 2) @ self.mass

    # The next six methods define the form of the fitted baseline. `risk_sums` is each cell's sum of e^xi.

    def _prepare_baseline(self, entry: Vector, exit: Vector, edges: Vector) -> None:
        self._edges = edges
        self._overlap = np.maximum(np.minimum(exit[:, None], edges[1:]) - np.maximum(entry[:, None], edges[:-1]), 0)

    def _fit_baseline(self, risk_sums: Vector) -> Vector:
        return np.log(self._bin_events / np.maximum(risk_sums @ self._overlap, 1e-300))

    def _update_baseline(self, risk_sums: Vector, nuisance: Vector) -> Vector:
        return self._fit_baseline(risk_sums)

    def _compute_exposure(self, nuisance: Vector) -> Vector:
        return self._overlap @ np.exp(nuisance)

    def _sum_log_hazards(self, nuisance: Vector) -> float:
        return float(self._bin_events @ nuisance)

    def _build_cutpoint_design(self) -> Matrix:
        """In a fit with no finite maximum, the predictor at an event does not increase with time."""
        bins = self.cells.bin
        return np.column_stack([np.ones(len(bins)), bins[:, None] <= np.arange(len(self._bin_events) - 1)])

    def _compute_loss(self, nuisance: Vector, predictor_sums: Vector) -> float:
        """Omit the expected events, which equal the observed events at any fitted baseline."""
        return -self._sum_log_hazards(nuisance) - float(self.cells.event @ predictor_sums)

    def _integrate(
        self, w: float, v: float, tau: float, epsilon: float, nuisance: Vector
    ) -> tuple[tuple[float, float, float], Vector, Vector]:
        """Return the three expectations of `Moments`, and each cell's sums of e^xi and of xi."""
        exposure = np.maximum(self._compute_exposure(nuisance), 1e-100)
        shrink = 1 / (1 + epsilon * tau)
        step = tau * shrink
        # A mean over z depends on the cell and y only through the log of W's argument, so it is tabulated in that.
        low = -16 - 3 * shrink * v + min(np.log(step), 0.0)
        high = np.log(step * exposure.max()) + step + shrink * abs(w) * np.abs(self.y).max() + 1
        spacing = max(high - low, 8.0) / (len(_TABLE_NODES) - 3)
        omega = np.exp(compute_log_wright_omega(low + spacing * _TABLE_NODES[:, None] + shrink * v * HERMITE_NODES))
        table = (np.array([omega, omega**2, omega * HERMITE_NODES, omega / (1 + omega)]) @ HERMITE_WEIGHTS).T.copy()
        offsets = np.log(step * exposure) + step * self.cells.event - low
        sums = np.zeros((2, len(exposure)))
        moments = _sum_cells(w, v, step, shrink, table, spacing, offsets, self.cells.event, self.mass, self.y, sums)
        return moments, sums[0] / (step * exposure), sums[1]


class InflowCoxDistribution(CoxDistribution):
    """Rows that were not at risk before their entry, as when they enter a state by a transition.

    Their predictor is then normal at entry, and not selected by survival. The true baseline has no closed form, so EM
    finds it: Bayes' rule and Breslow's equation in turn.
    """

    def _infer_masses(self, signal: float, y: Vector) -> Matrix:
        self._prepare_baseline(self.cells.entry, self.cells.exit, self.cells.edges)
        log_slopes = np.zeros(len(self._bin_events))
        for _ in range(_MAX_EM_STEPS):
            mass = self._compute_masses(signal, y, self._compute_exposure(log_slopes))
            previous, log_slopes = log_slopes, self._fit_baseline(mass @ np.exp(signal * y))
            if np.abs(log_slopes - previous).max() < _EM_TOLERANCE:
                break
        return mass


@build_distribution_factory.register
def _build_cox_factory(family: CoxFamily) -> DistributionFactory:
    return partial(CoxDistribution, FollowUpCells.from_family(family))


def compute_true_baseline(signal: float, y: Vector, *marginal_hazards: Vector) -> list[Vector]:
    """Return L* at each array of H, by inverse interpolation in a table of log H against log L*."""
    y_weight = np.exp(-(y**2) / 2) / np.exp(-(y**2) / 2).sum()
    log_baseline = np.linspace(-25 - 5 * signal, 4 + 5.6 * signal, 500)
    log_survival = np.outer(-np.exp(log_baseline), np.exp(signal * y))
    hazard = -np.log(np.maximum(np.exp(log_survival) @ y_weight, 1e-300))
    is_small = hazard < 0.01  # where a survival close to 1 has lost its precision
    hazard[is_small] = -np.log1p(np.expm1(log_survival[is_small]) @ y_weight)
    log_marginal = np.log(hazard)
    return [
        marginal * np.exp(np.interp(np.log(np.maximum(marginal, 1e-300)), log_marginal, log_baseline - log_marginal))
        for marginal in marginal_hazards
    ]


@compiled
def _sum_cells(
    w: float, v: float, step: float, shrink: float, table: Matrix, spacing: float, offsets: Vector, event: Vector,
    mass: Matrix, y: Vector, sums: Matrix,
) -> tuple[float, float, float]:  # fmt: skip
    """Return the three expectations of `Moments`, and add each cell's sums of W and of xi to `sums`.

    `table` has the means over z of W, W^2, z W and W / (1 + W), and is read by cubic interpolation.
    """
    decay = 1 - shrink
    squared_shift = aligned_shift = leverage = 0.0
    for cell in range(len(event)):
        for n in range(len(y)):
            weight = mass[cell, n]
            if weight < 1e-14:
                continue
            position = (offsets[cell] + shrink * w * y[n]) / spacing
            if not position >= 0:  # below the table, W(x) = x
                k = 0
                a, b, c, d = 0.0, np.exp(position * spacing), 0.0, 0.0
            else:
                k = int(position) if position < len(table) - 4 else len(table) - 4
                t = position - k
                a, b = -t * (t - 1) * (t - 2) / 6, (t + 1) * (t - 1) * (t - 2) / 2
                c, d = -(t + 1) * t * (t - 2) / 2, (t + 1) * t * (t - 1) / 6
            mean = a * table[k, 0] + b * table[k + 1, 0] + c * table[k + 2, 0] + d * table[k + 3, 0]
            square = a * table[k, 1] + b * table[k + 1, 1] + c * table[k + 2, 1] + d * table[k + 3, 1]
            z_product = a * table[k, 2] + b * table[k + 1, 2] + c * table[k + 2, 2] + d * table[k + 3, 2]
            slope = a * table[k, 3] + b * table[k + 1, 3] + c * table[k + 2, 3] + d * table[k + 3, 3]
            drift = step * event[cell] - decay * w * y[n]  # xi - h = drift - decay v z - W
            squared_shift += weight * (drift * (drift - 2 * mean) + decay * v * (decay * v + 2 * z_product) + square)
            aligned_shift += weight * y[n] * (drift - mean)
            leverage += weight * (decay + shrink * slope)
            sums[0, cell] += weight * mean
            sums[1, cell] += weight * (w * y[n] + drift - mean)
    return squared_shift, aligned_shift, leverage
