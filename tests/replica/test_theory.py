import numpy as np
import pytest
from scipy.optimize import linprog, minimize

import outlast as ol
from outlast.replica.spectrum import Spectrum, estimate_population_spectrum


@pytest.mark.parametrize(
    ("zeta", "signal", "settings", "expected"),
    [
        (0.1, 0.5, {}, (1.090, 0.379, 0.122)),
        (0.25, 0.5, {}, (1.250, 0.792, 0.419)),
        (0.4, 0.5, {}, (1.465, 1.367, 0.960)),
        (0.25, 1, {}, (1.223, 0.780, 0.417)),
        (0.5, 1, {}, (1.608, 1.913, 1.584)),
        (0.25, 1, {"censoring": 0.5}, (1.300, 1.171, 0.887)),
        (0.25, 1, {"censoring": 0.5, "epsilon": 0.125}, (0.828, 0.715, 0.587)),
        (0.5, 1, {"eta": 0.025}, (1.371, 1.506, 1.290)),
        (2, 1, {"eta": 0.025}, (1.119, 2.703, 10.968)),
        (0.5, 1, {"eta": 0.025, "spectrum": [0.2, 1.8]}, (1.330, 1.261, 1.073)),
        (2, 1, {"eta": 0.025, "spectrum": [0.2, 1.8]}, (1.388, 2.717, 7.581)),
    ],
)
def test_cox_reference_values(zeta, signal, settings, expected):
    solution = ol.replica.solve("cox", zeta, signal, **settings)
    assert (solution.kappa, solution.v, solution.u2) == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("signal", [0.05, 1, 4])
def test_small_zeta_gives_classical_asymptotics(signal):
    """Kappa is 1, and the training log-likelihood exceeds the true model's by 1/2 per covariate."""
    solution = ol.replica.solve("cox", 0.005, signal, censoring=0.3)
    assert solution.kappa == pytest.approx(1, abs=0.007)
    assert solution.overfitting == pytest.approx(-0.0025, rel=0.05)


@pytest.mark.parametrize(("zeta", "censoring"), [(1.2, 0), (0.7, 0.5)])
def test_no_maximum_is_an_error(zeta, censoring):
    with pytest.raises(ol.ConvergenceError, match="no maximum"):
        ol.replica.solve("cox", zeta, 1.0, censoring=censoring)


@pytest.mark.parametrize(
    ("family", "zeta", "signal", "settings", "expected"),
    [
        ("cox", 0.25, 0.5, {"baseline": "power"}, {"kappa": 1.191, "v": 0.762, "u2": 0.415, "k": 1.087, "rho": 1.191}),
        ("cox", 0.5, 3, {"baseline": "power"}, {"kappa": 1.537, "v": 1.858, "u2": 1.566, "k": 1.279, "rho": 1.537}),
        ("logistic", 0.1, 5**0.5, {}, {"kappa": 1.168, "v": 1.058, "u2": 0.961}),
        ("logistic", 0.2, 5**0.5, {}, {"kappa": 1.499, "v": 2.122, "u2": 3.027}),
        ("logistic", 0.2, 5**0.5, {"intercept": 1}, {"kappa": 1.557, "v": 2.305, "u2": 3.446, "intercept": 1.559}),
        ("linear", 0.36, 2, {}, {"kappa": 1, "v": 0.75, "u2": 0.36, "noise": 0.8, "overfitting": np.log(0.8)}),
    ],
)
def test_reference_values_of_other_distributions(family, zeta, signal, settings, expected):
    solution = ol.replica.solve(family, zeta, signal, **settings)
    assert {name: getattr(solution, name) for name in expected} == pytest.approx(expected, rel=0.003)


def test_extreme_value_links_are_reflections_of_each_other():
    loglog, cloglog = (
        ol.replica.solve("ordinal", 0.2, 1.5, link=link, classes=proportions)
        for link, proportions in (("loglog", [0.3, 0.7]), ("cloglog", [0.7, 0.3]))
    )
    assert (loglog.kappa, loglog.v, loglog.thresholds[0]) == pytest.approx(
        (cloglog.kappa, cloglog.v, -cloglog.thresholds[0])
    )


def test_power_baseline_is_exact_for_censored_weibull_regression():
    rng = np.random.default_rng(0)
    row_count, column_count = 600, 120
    estimates = []
    for _ in range(12):
        X = rng.standard_normal((row_count, column_count))
        log_time = np.log(rng.exponential(size=row_count)) - X[:, 0]
        end = np.median(log_time)
        event = log_time < end
        Z = np.column_stack([np.minimum(log_time, end), np.ones(row_count), X])

        def evaluate_loss(theta, Z=Z, event=event):
            gradient = Z.T @ (np.exp(Z @ theta) - event) - np.eye(len(theta))[0] * event.sum() / theta[0]
            return np.exp(Z @ theta).sum() - event @ Z @ theta - event.sum() * np.log(theta[0]), gradient

        theta = minimize(
            evaluate_loss, np.eye(column_count + 2)[0], jac=True, bounds=[(0.1, 5)] + [(-5, 5)] * (column_count + 1)
        ).x
        estimates.append([theta[0], theta[2], np.linalg.norm(theta[3:])])
    theory = ol.replica.solve("cox", column_count / row_count, 1.0, censoring=0.5, baseline="power")
    assert np.mean(estimates, axis=0) == pytest.approx([theory.rho, theory.kappa, theory.v], rel=0.05)


@pytest.mark.parametrize(("zeta", "eta"), [(0.25, 0.151), (0.5, 0.113), (1, 0.068), (2, 0.031)])
def test_unbiased_eta_reference_values(zeta, eta):
    assert ol.replica.unbiased_eta("cox", zeta, 1.0) == pytest.approx(eta, rel=0.01)


def test_simulated_classes_become_separable_at_critical_zeta():
    assert ol.replica.critical_zeta("logistic", 0.001) == pytest.approx(0.5, abs=1e-4)  # Cover's count
    max_zeta = ol.replica.critical_zeta("logistic", 3.0, intercept=1.0)
    rng = np.random.default_rng(1)
    for factor, is_separable in ((0.75, False), (1.25, True)):
        X = np.column_stack([np.ones(400), rng.standard_normal((400, round(400 * factor * max_zeta)))])
        sign = np.sign(1 + 3 * X[:, 1] + rng.logistic(size=400))
        assert (
            linprog(np.zeros(X.shape[1]), -sign[:, None] * X, -np.ones(400), bounds=(None, None)).success
            == is_separable
        )


@pytest.mark.parametrize("settings", [{"censoring": 0.6}, {"family": "logistic"}, {"family": "ordinal", "classes": 4}])
def test_kappa_diverges_at_critical_zeta(settings):
    max_zeta = ol.replica.critical_zeta(**settings)
    assert (
        ol.replica.solve(zeta=0.97 * max_zeta, **settings).kappa
        > 2 * ol.replica.solve(zeta=0.7 * max_zeta, **settings).kappa
    )
    with pytest.raises(ol.ConvergenceError, match=f"only below zeta = {max_zeta:.3g}"):
        ol.replica.solve(zeta=1.01 * max_zeta, **settings)


@pytest.mark.parametrize("family", ["cox", "logistic", "ordinal"])
@pytest.mark.parametrize(("zeta", "signal"), [(0.001, 0.05), (0.001, 4), (50, 0.05), (50, 4)])
def test_ridge_is_solved_at_extreme_settings(family, zeta, signal):
    kappa = ol.replica.solve(family, zeta, signal, eta=0.025).kappa
    assert kappa == pytest.approx(1, abs=0.005) if zeta < 1 else 0 < kappa < 0.2


def test_population_spectrum_is_estimated_from_fewer_rows_than_columns():
    truth = np.repeat([0.2, 1.8], 300)
    X = np.random.default_rng(0).standard_normal((300, 600)) * np.sqrt(truth)
    spectrum = estimate_population_spectrum(np.linalg.eigvalsh(X @ X.T), 300, 600)
    assert spectrum.compute_resolvent_moments(0.3, 0.2) == pytest.approx(
        Spectrum.from_eigenvalues(truth).compute_resolvent_moments(0.3, 0.2), rel=0.02
    )


def test_critical_sample_size_controls_the_familywise_error():
    """One covariate needs (1.96 / effect)^2 events. Among many, the largest of their normal scores counts."""
    assert ol.replica.critical_sample_size(1, 0.1, censoring=0.5) == pytest.approx(2 * 19.59964**2, rel=1e-6)
    largest = np.abs(np.random.default_rng(0).standard_normal((4000, 200))).max(axis=1)
    assert np.mean(largest / np.sqrt(ol.replica.critical_sample_size(200, 0.3)) > 0.3) == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"family": "poisson"}, "family must be one of"),
        ({"zeta": 0}, "zeta must be a number above 0"),
        ({"signal": np.nan}, "signal must be"),
        ({"family": "logistic", "censoring": 0.3}, "censoring does not apply"),
        ({"family": "ordinal", "classes": 1}, "classes must be"),
        ({"eta": 0.1, "spectrum": [1, -1]}, "positive eigenvalues"),
    ],
)
def test_invalid_settings_raise_input_error(arguments, message):
    with pytest.raises(ol.InputError, match=message):
        ol.replica.solve(**arguments)
