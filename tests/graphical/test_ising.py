import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import outlast as ol
from outlast.graphical import sampling


def build_spin_glass(sites, spread=0.7, density=1.0, field=0.3, seed=0):
    """The couplings at a site have a root sum of squares of about `spread`. Below 1, the spins stay disordered."""
    rng = np.random.default_rng(seed)
    J = np.triu(rng.normal(size=(sites, sites)) * (rng.random((sites, sites)) < density), 1)
    return ol.Ising.from_parameters((J + J.T) * spread / np.sqrt(sites * density), field * rng.normal(size=sites))


def compute_log_probability(model, spins):
    states = np.array(list(itertools.product([-1, 1], repeat=spins.shape[1])))
    exponents = [s @ model.fields_ + np.einsum("ni,ij,nj->n", s, model.couplings_, s) / 2 for s in (spins, states)]
    return exponents[0] - logsumexp(exponents[1])


def compute_moments(model):
    states = np.array(list(itertools.product([-1, 1], repeat=len(model.fields_))))
    mass = np.exp(compute_log_probability(model, states))
    return mass @ states, (states.T * mass) @ states


def test_two_spins_have_a_quarter_of_their_log_odds_ratio():
    spins = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [40, 10, 20, 30], axis=0)
    for method in ("exact", "pseudo"):
        assert ol.Ising(1e4, method).fit(spins).couplings_[0, 1] == pytest.approx(np.log(40 * 30 / 200) / 4, abs=1e-3)


def test_the_exact_fit_has_the_samples_moments_once_the_prior_is_wide():
    spins = build_spin_glass(10).sample(1000)
    errors = []
    for width in (1, 30, 1e4):
        means, products = compute_moments(ol.Ising(prior_width=width).fit(spins))
        errors.append(max(np.abs(means - spins.mean(0)).max(), np.abs(products - spins.T @ spins / 1000).max()))
    assert errors[0] > 1e-3 > errors[1] > 1e-6 > errors[2]


def test_the_prior_is_scaled_by_the_number_of_couplings():
    """At the maximum, N (sample moment - model's moment) = J q / width^2, with q = 15."""
    spins = build_spin_glass(6).sample(200)
    model = ol.Ising(prior_width=0.5).fit(spins)
    np.testing.assert_allclose(
        spins.T @ spins - 200 * compute_moments(model)[1], model.couplings_ * 15 / 0.25, atol=1e-4
    )


def test_the_pseudo_likelihood_fit_is_its_maximum():
    """70 sites are two tiles, and 900 samples two blocks."""
    spins = build_spin_glass(70).sample(900, 20)
    upper = np.triu_indices(70, 1)

    def compute_objective(theta):
        J = np.zeros((70, 70))
        J[upper] = theta[70:]
        margin = 2 * spins * (theta[:70] + spins @ (J + J.T))
        residuals = -spins / (1 + np.exp(margin))
        precision = len(upper[0]) / 25
        gradient = spins.T @ residuals
        loss = np.logaddexp(0, -margin).sum() / 2 + precision * theta[70:] @ theta[70:] / 2
        return loss, np.r_[residuals.sum(0), (gradient + gradient.T)[upper] + precision * theta[70:]]

    optimum = minimize(compute_objective, np.zeros(70 + len(upper[0])), jac=True, method="L-BFGS-B", tol=1e-13).x
    model = ol.Ising(prior_width=5).fit(spins)
    np.testing.assert_allclose(np.r_[model.fields_, model.couplings_[upper]], optimum, atol=5e-4)


def test_pseudo_likelihood_approaches_the_exact_fit():
    spins = build_spin_glass(10).sample(20_000, 20)
    fits = [[ol.Ising(100, method).fit(spins[:n]).couplings_ for method in ("exact", "pseudo")] for n in (200, 20_000)]
    small_error, large_error = (np.abs(exact - pseudo).max() for exact, pseudo in fits)
    assert large_error < min(small_error / 4, 20_000**-0.5)  # the second is a coupling's own standard error


def test_the_sampler_matches_exact_moments():
    truth = build_spin_glass(6, spread=1.0)
    spins = truth.sample(20_000, 30)
    means, products = compute_moments(truth)
    np.testing.assert_allclose(spins.mean(0), means, atol=0.025)
    np.testing.assert_allclose(spins.T @ spins / len(spins), products, atol=0.025)
    assert (truth.sample(100) == truth.sample(100)).all()


def test_correction_removes_the_inflation_and_controls_the_false_discovery_rate():
    truth = build_spin_glass(100, spread=0.55, density=0.08, field=0.0)
    model = ol.Ising().fit(truth.sample(500))
    J = truth.couplings_[np.triu_indices(100, 1)]
    table = model.summary()
    assert table["coupling"] @ J / (J @ J) == pytest.approx(1, abs=0.06)
    assert table["coupling_uncorrected"] @ J / (J @ J) > 1.2
    assert 0.04 < (table["p"][J == 0] < 0.05).mean() < 0.06
    assert np.std((table["coupling"] - J) / table["se"]) == pytest.approx(1, abs=0.05)
    discoveries = pd.Series(J, table.index)[model.edges(0.1).index]
    assert len(discoveries) > 50
    assert (discoveries == 0).mean() < 0.17


def test_overfitting_is_the_loss_of_the_fit_less_that_of_the_truth():
    truth = build_spin_glass(8)
    spins = truth.sample(100)
    fit = ol.Ising(prior_width=2).fit(spins)
    measures = truth.overfitting(spins, 2)
    excess = np.mean(compute_log_probability(truth, spins) - compute_log_probability(fit, spins))
    prior = 28 / 4 * np.sum(fit.couplings_**2 - truth.couplings_**2) / 4 / 100
    np.testing.assert_allclose(measures, [excess + prior, excess, 0], atol=1e-7)


def test_overfitting_tends_to_half_the_parameters_per_sample():
    """By Wilks's theorem. A narrow prior underfits instead."""
    curve = build_spin_glass(6).overfitting_curve([0.02], [0.05, 100], repeats=30)
    assert curve["samples"][0] == 1050
    assert curve["E"][1] == pytest.approx(-0.01, abs=3 * curve["se"][1])
    assert curve["E_likelihood"][0] > 0 > curve["E"][0]


def test_annealing_agrees_with_enumeration():
    start, end = (build_spin_glass(18, seed=seed).model_.parameters for seed in (0, 1))
    ratio, error = sampling.estimate_log_partition_ratio(start, end, np.random.default_rng(0))
    assert 0 < error < 0.06
    assert ratio == pytest.approx(end.enumerate_distribution()[2] - start.enumerate_distribution()[2], abs=3 * error)


def test_codings_agree_and_saving_round_trips(tmp_path):
    spins = build_spin_glass(5).sample(200)
    model = ol.Ising().fit(pd.DataFrame(spins > 0, columns=list("abcde")))
    np.testing.assert_array_equal(ol.Ising().fit(spins).couplings_, model.couplings_)
    model.save(tmp_path / "m.outlast")
    loaded = ol.load(tmp_path / "m.outlast")
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())
    assert (loaded.sample(5) == model.sample(5)).all()


def test_a_constant_site_is_named_and_changes_nothing():
    spins = build_spin_glass(5).sample(200)
    with pytest.warns(ol.OutlastWarning, match="constant, and get no couplings: 'x2'"):
        model = ol.Ising().fit(np.insert(spins, 2, 1, axis=1))
    assert not model.couplings_[2].any()
    np.testing.assert_allclose(np.delete(np.delete(model.couplings_, 2, 0), 2, 1), ol.Ising().fit(spins).couplings_)
    assert model.sample(200)[:, 2].mean() > 0.95


def test_duplicate_spins_are_coupled_and_the_rest_still_tested():
    spins = build_spin_glass(20).sample(300)
    model = ol.Ising().fit(np.c_[spins, spins[:, 0]])
    assert model.contact_scores().argmax() == 20
    assert model.summary().loc[("x1", "x2"), "p"] > 0


def test_too_few_samples_give_shrunk_couplings_and_no_tests():
    with pytest.warns(ol.OutlastWarning, match="too few to correct or test"):
        model = ol.Ising().fit(build_spin_glass(40, field=0.0).sample(30))
    assert model.summary()["p"].isna().all()
    with pytest.raises(ol.InputError, match="not tested"):
        model.edges()


@pytest.mark.parametrize(
    ("spins", "options", "message"),
    [
        ([[1, -1], [-1, 1], [1, 0]], {}, "'x1' is neither -1 nor 1, but 0, in row 3"),
        ([[1, 2], [2, 1]], {}, "'x0' is neither 0 nor 1"),
        ([[1, 0], [np.nan, 1]], {}, "'x0' is missing in row 2"),
        ([[1, 0], [1, 1]], {}, "two sites that vary"),
        ([[1, 0]], {}, "two samples"),
        (np.eye(30), {"method": "exact"}, "2\\^30 states"),
        (np.eye(3), {"prior_width": 0}, "prior_width"),
        (np.zeros((2, 11_000)), {}, "limit with 2 letters is 10,500"),
    ],
)
def test_invalid_input_is_named_in_error(spins, options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.Ising(**options).fit(spins)


def test_an_ordered_ferromagnet_keeps_its_mean_coupling():
    """Some spins never leave the majority, so only the sum of their couplings to a third can be known."""
    spins = ol.Ising.from_parameters(0.08 * (1 - np.eye(30))).sample(400)
    assert ol.Ising().fit(spins).summary()["coupling"].mean() == pytest.approx(0.08, abs=0.02)
