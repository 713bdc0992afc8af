"""Each family against a direct implementation of its definition, and against finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize, minimize_scalar
from scipy.stats import gumbel_l, gumbel_r, logistic, poisson

import outlast as ol
from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily, LinearFamily, LogisticFamily, OrdinalFamily
from outlast.families.no_intercept import NoInterceptLinearFamily, NoInterceptLogisticFamily
from outlast.models.glm.poisson import NoInterceptPoissonFamily, PoissonFamily

ROW_COUNT = 14


def compute_reference_cox_loss(eta, y, strata, weight, efron):
    risk = weight * np.exp(eta)
    loss = -np.sum(weight * eta * y.event)
    for stratum, time in set(zip(strata[y.event], y.time[y.event], strict=True)):
        at_risk = (strata == stratum) & (y.entry < time) & (time <= y.time)
        events = at_risk & y.event & (y.time == time)
        for fraction in efron * np.arange(events.sum()) / events.sum():
            loss += weight[events].mean() * np.log(risk[at_risk].sum() - fraction * risk[events].sum())
    return loss


def check_derivatives(family, eta, rng):
    point = family.evaluate(eta)
    pairs = [(family.evaluate(eta + step), family.evaluate(eta - step)) for step in 1e-5 * np.eye(len(eta))]
    hessian = np.array([(upper.gradient - lower.gradient) / 2e-5 for upper, lower in pairs])
    np.testing.assert_allclose(point.gradient, [(upper.loss - lower.loss) / 2e-5 for upper, lower in pairs], atol=1e-6)
    np.testing.assert_allclose(family.compute_hessian_diagonal(point), np.diag(hessian), atol=1e-6)
    row_loss_change = family.compute_row_losses(point, slice(None), eta + 1e-5)
    row_loss_change -= family.compute_row_losses(point, slice(None), eta - 1e-5)
    np.testing.assert_allclose(point.gradient, row_loss_change / 2e-5, atol=1e-6)
    for column_count in (3, 40):  # narrow and wide matrices use different kernels
        X = rng.standard_normal((len(eta), column_count))
        np.testing.assert_allclose(family.compute_information(X, point), X.T @ hessian @ X, atol=1e-5)
        score = family.compute_score_residuals(X, point).sum(axis=0)
        np.testing.assert_allclose(score, -X.T @ point.gradient, atol=1e-9)


def check_finite(family, eta):
    point = family.evaluate(eta)
    assert np.isfinite([point.loss, *point.gradient, *point.curvature]).all()


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_cox_loss_and_derivatives(seed, efron, is_weighted):
    rng = np.random.default_rng(seed)
    entry = rng.integers(0, 4, ROW_COUNT)
    strata = rng.choice([0, 1, 3], ROW_COUNT)
    time = entry + rng.integers(1, 4, ROW_COUNT)
    y = ol.Outcome(time, (rng.random(ROW_COUNT) < 0.7) | (np.arange(ROW_COUNT) == 0), entry=entry)
    weight = rng.uniform(0.5, 2, ROW_COUNT) ** is_weighted
    eta = rng.standard_normal(ROW_COUNT)
    family = CoxFamily(RiskSets(y, strata, weight), efron)
    expected = compute_reference_cox_loss(eta, y, strata, weight, efron)
    np.testing.assert_allclose(family.evaluate(eta).loss, expected, atol=1e-10)
    check_derivatives(family, eta, rng)


@pytest.mark.parametrize("name", ["linear", "logistic", "logit", "cloglog", "loglog"])
@pytest.mark.parametrize("seed", range(3))
def test_intercept_family_loss_and_derivatives(name, seed):
    rng = np.random.default_rng(seed)
    weight = rng.uniform(0.5, 2, ROW_COUNT)
    eta, offset = 0.7 * rng.standard_normal((2, ROW_COUNT))
    y = np.arange(ROW_COUNT) % (2 if name == "logistic" else 4)
    cdf = {"cloglog": gumbel_l, "loglog": gumbel_r}.get(name, logistic).cdf

    def compute_loss(parameters):
        if name == "linear":
            return weight @ (y - eta - offset - parameters[0]) ** 2 / 2
        edges = np.r_[-np.inf, np.cumsum(np.r_[parameters[0], np.exp(parameters[1:])]), np.inf]
        return -weight @ np.log(cdf(edges[y + 1] - eta - offset) - cdf(edges[y] - eta - offset) + 1e-300)

    family_class = {"linear": LinearFamily, "logistic": LogisticFamily}.get(name)
    family = family_class(y, weight, offset) if family_class else OrdinalFamily(y, weight, offset, name)
    minimum = minimize(compute_loss, np.zeros(y.max()), method="Powell", tol=1e-10, bounds=[(-2.5, 2.5)] * y.max())
    assert family.evaluate(eta).loss == pytest.approx(minimum.fun, abs=1e-6)
    check_derivatives(family, eta, rng)
    check_finite(family, 80 * (y - 1.0))  # separates the classes
    check_finite(family, 80 * eta)


@pytest.mark.parametrize("mean_count", [0.5, 4, 50])
def test_poisson_loss_and_derivatives(mean_count):
    rng = np.random.default_rng(0)
    weight = rng.uniform(0.5, 2, ROW_COUNT)
    eta, offset = 0.7 * rng.standard_normal((2, ROW_COUNT))
    y = rng.poisson(mean_count * np.exp(eta + offset))
    family = PoissonFamily(y, weight, offset)
    point = family.evaluate(eta)
    minimum = minimize_scalar(lambda intercept: -weight @ poisson.logpmf(y, np.exp(intercept + eta + offset)))
    assert point.intercepts[0] == pytest.approx(minimum.x, abs=1e-6)
    assert point.loss - family.saturated_log_likelihood == pytest.approx(minimum.fun, abs=1e-8)
    check_derivatives(family, eta, rng)
    check_finite(family, 1000 * eta)


@pytest.mark.parametrize("family_class", [NoInterceptLinearFamily, NoInterceptLogisticFamily, NoInterceptPoissonFamily])
def test_no_intercept_family_derivatives(family_class):
    rng = np.random.default_rng(0)
    eta, offset = 0.7 * rng.standard_normal((2, ROW_COUNT))
    family = family_class(np.arange(ROW_COUNT) % 2, rng.uniform(0.5, 2, ROW_COUNT), offset)
    assert family.evaluate(eta).intercepts == [0]
    check_derivatives(family, eta, rng)
