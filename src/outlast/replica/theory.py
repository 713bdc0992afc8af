"""The predictions of the replica theory for a hypothetical study."""

import numpy as np
from scipy.special import erfcinv
lazy from scipy.optimize import brentq

from outlast.errors import ConvergenceError, InputError, check_number
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Vector
from outlast.replica.equations import OutcomeDistribution, Solution, solve_by_continuation, solve_equations
from outlast.replica.order_parameters import MAX_SIGNAL, MIN_SIGNAL
from outlast.replica.scenarios import build_scenario
from outlast.replica.spectrum import Spectrum

_MIN_ETA = 1e-9


def solve(
    family: str = "cox",
    zeta: float = 0.25,
    signal: float = 1.0,
    eta: float = 0.0,
    spectrum: ArrayLike | None = None,
    censoring: float = 0.0,
    *,
    epsilon: float = 0.0,
    **outcome: object,
) -> Solution:
    """Predict the inflation `kappa` and the noise `v` of a fit.

    Parameters
    ----------
    family : {"cox", "logistic", "linear", "ordinal"}
        The regression model.
    zeta : float
        Covariates per patient, p / N.
    signal : float
        The standard deviation of the true linear predictor.
    eta : float
        The strength of the ridge penalty eta p |beta|^2 on the summed loss.
    spectrum : array-like, optional
        The eigenvalues of the covariates' correlation matrix. They matter only under a ridge penalty.
    censoring : float
        For Cox, the fraction of patients who are censored, all at one time.
    epsilon : float
        The strength of the penalty (epsilon / 2) sum(xi^2) on the fitted predictor. The default fit uses zeta / 2.
    **outcome
        For Cox, `baseline`: "free", or "power" for k times the true one to the power rho. For logistic, the true
        `intercept` (0) or the `prevalence`. For linear, the true `noise` (1), and `assumed_noise` to fix the one in the
        loss, which is otherwise fitted. For ordinal, `classes` (3), a number of equally frequent classes or their
        proportions, and `link` ("loglog").

    Returns
    -------
    Solution

    Raises
    ------
    ConvergenceError
        If the equations have no solution, as when the likelihood has no maximum.

    Examples
    --------
    >>> import outlast as ol
    >>> round(ol.replica.solve("cox", zeta=0.25, signal=1.0, censoring=0.5).kappa, 2)
    1.3
    """
    zeta = check_number("zeta", zeta, 0)
    eigenvalues = _parse_spectrum(spectrum)
    eta = check_number("eta", eta, 0, include_low=True)
    epsilon = check_number("epsilon", epsilon, 0, include_low=True)
    distribution = build_scenario(family, signal, 380, censoring=censoring, **outcome)
    max_zeta = 1.0 if eta or epsilon else critical_zeta(family, signal, censoring, **outcome)
    if eta == 0 and zeta >= max_zeta * (1 - 1e-6):
        raise ConvergenceError(
            f"At zeta = {zeta:g} the likelihood has no maximum: it has one only below zeta = {max_zeta:.3g}. Add a "
            "penalty with eta > 0."
        )
    try:
        solution = solve_by_continuation(
            distribution, zeta, epsilon=epsilon, eta=eta, spectrum=eigenvalues, tolerance=1e-6
        )
    except ConvergenceError:
        if family == "linear":
            reason = "the fit interpolates the data, so its noise level is zero unless assumed_noise fixes it"
        elif eta == 0:
            reason = f"the coefficients diverge, since the likelihood has no maximum from zeta = {max_zeta:.3g} on"
        else:
            reason = "the outcomes are separable, and the penalty is too weak to bound the coefficients"
        raise ConvergenceError(f"No solution at zeta = {zeta:g}, eta = {eta:g}: {reason}. Raise eta.") from None
    return distribution.add_nuisance_fields(solution)


def critical_zeta(family: str = "cox", signal: float = 1.0, censoring: float = 0.0, **outcome: object) -> float:
    """Return the number of covariates per patient from which the maximum-likelihood estimate does not exist.

    Parameters
    ----------
    family, signal, censoring, **outcome
        As in `solve`.
    """
    distribution = build_scenario(family, signal, 32, censoring=censoring, **outcome)
    return 1.0 if family == "cox" and censoring == 0 else distribution.compute_critical_zeta()


def unbiased_eta(
    family: str = "cox",
    zeta: float = 0.25,
    signal: float = 1.0,
    spectrum: ArrayLike | None = None,
    censoring: float = 0.0,
    **outcome: object,
) -> float:
    """Return the ridge penalty `eta` at which `kappa` is 1.

    Parameters
    ----------
    family, zeta, signal, spectrum, censoring, **outcome
        As in `solve`.
    """
    zeta = check_number("zeta", zeta, 0)
    eigenvalues = _parse_spectrum(spectrum)
    distribution = build_scenario(family, signal, 240, censoring=censoring, **outcome)
    if family != "linear":
        return solve_unbiased_eta(distribution, zeta, eigenvalues)
    if zeta >= 1:
        raise ConvergenceError("With more covariates than patients, every linear ridge fit has a slope below 1.")
    return 0.0


def solve_unbiased_eta(distribution: OutcomeDistribution, zeta: float, spectrum: Spectrum | None) -> float:
    """Bracket the eta with kappa = 1 in unit steps of log(eta), with warm starts, and refine it by Brent's method."""
    solution: Solution | None = None

    def compute_log_kappa(log_eta: float) -> float:
        nonlocal solution
        eta = float(np.exp(log_eta))
        solution = solve_by_continuation(distribution, zeta, eta=eta, spectrum=spectrum, start=solution)
        return float(np.log(solution.kappa))

    log_eta = np.log(0.15 * distribution.curvature / max(zeta, 1.0))
    try:
        step = -1.0 if compute_log_kappa(log_eta) < 0 else 1.0
        while compute_log_kappa(log_eta + step) * step > 0:
            log_eta += step
            if log_eta < np.log(_MIN_ETA):
                raise ConvergenceError
        return float(np.exp(brentq(compute_log_kappa, log_eta, log_eta + step, xtol=1e-4)))
    except ConvergenceError:
        raise ConvergenceError(
            f"At zeta = {zeta:.3g} and this signal, even the weakest ridge that can be solved has a slope below 1."
        ) from None


def critical_sample_size(p: float, effect: float, q: float = 0.05, censoring: float = 0.0) -> float:
    """Return the number of patients above which null covariates are unlikely to show a large effect.

    Parameters
    ----------
    p : float
        The number of independent null covariates, each fitted alone.
    effect : float
        A log hazard ratio per standard deviation.
    q : float
        The probability that any of the `p` estimates exceeds `effect` in magnitude.
    censoring : float
        The fraction of patients who are censored. The criterion is on the number of events.
    """
    p = check_number("p", p, 1, include_low=True)
    q = check_number("q", q, 0, 1)
    effect = check_number("effect", abs(effect) if isinstance(effect, int | float) else effect, 0)
    event_count = 2 * (erfcinv(-np.expm1(np.log1p(-q) / p)) / effect) ** 2
    return float(event_count / (1 - check_number("censoring", censoring, 0, 1, include_low=True)))


def compute_inflation_curve(
    signal: float, censoring: float = 0.0, max_kappa: float = 3.0, family: str = "cox", **outcome: object
) -> tuple[Vector, Vector]:
    """Return values of zeta from zero, and the maximum-likelihood kappa at each, until it exceeds `max_kappa`."""
    signal = float(np.clip(signal, MIN_SIGNAL, MAX_SIGNAL))
    distribution = build_scenario(family, signal, 80, censoring=censoring, **outcome)  # 80 bins are accurate to 1%
    max_zeta = critical_zeta(family, signal, censoring, **outcome)
    zetas, kappas = [0.0], [1.0]
    solution = None
    step = 0.03 * max_zeta
    while kappas[-1] < max_kappa and len(zetas) < 200 and zetas[-1] + step < max_zeta:
        try:
            with np.errstate(all="ignore"):
                solution = solve_equations(distribution, zetas[-1] + step, start=solution, tolerance=1e-4)
        except ConvergenceError:
            break
        zetas.append(zetas[-1] + step)
        kappas.append(solution.kappa)
        if kappas[-1] > 1.1 * kappas[-2]:
            step *= 0.7
    return np.array(zetas), np.array(kappas)


def _parse_spectrum(spectrum: ArrayLike | None) -> Spectrum | None:
    if spectrum is None:
        return None
    values = np.asarray(spectrum, dtype=float)
    if not (values.ndim <= 1 and values.size and np.isfinite(values).all() and (values > 0).all()):
        raise InputError("spectrum must be a list of positive eigenvalues.")
    return Spectrum.from_eigenvalues(values.ravel())
