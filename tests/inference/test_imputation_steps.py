"""The parts of an imputation round that trade exactness for speed."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import ndtr, ndtri

from outlast.data.imputation import proposals
from outlast.inference.estimates import build_wald_estimates
from outlast.inference.multiple_imputation.schedule import ImputationSchedule


def test_variables_are_updated_in_proportion_to_their_missingness():
    fractions = np.array([0.05, 0.3, 0.98])
    schedule = ImputationSchedule("auto", 1000, 0.05, len(fractions))
    sweeps = np.array([schedule.select_variables(fractions, index) for index in range(schedule.thinning)])
    assert sweeps.sum(axis=0).tolist() == [16, 6, 2]
    assert sweeps[-1].all()


@pytest.mark.parametrize("fraction", [0.05, 0.3, 0.65, 0.99])
def test_burn_in_removes_the_starting_values(fraction):
    schedule = ImputationSchedule("auto", 1000, fraction, 1)
    assert (1 - fraction) ** (schedule.burn_in + schedule.thinning) < 0.01
    assert schedule.burn_in > schedule.thinning  # the bias is first measured `thinning` rounds before its end


def test_shifted_quantiles_match_the_normal_distribution():
    rng, size = np.random.default_rng(0), 1_000_000
    quantiles, shifts = np.r_[0.0, 1.0, rng.random(10_000)], rng.normal(size=10_002)
    expected, codes = ndtr(ndtri(quantiles) + shifts), np.empty(len(shifts), np.intp)
    proposals._shift_quantiles(quantiles, shifts, np.arange(size), codes)
    np.testing.assert_allclose(codes / size, expected, atol=2e-5)


def test_rounded_argsort_matches_argsort():
    values = np.random.default_rng(1).normal(size=1000)
    np.testing.assert_array_equal(proposals._argsort_rounded(values), values.argsort())


def test_donors_are_drawn_in_proportion_to_their_weights():
    """The recipient has the middle rank of five, and its radius of two covers every donor."""
    variable = proposals.IncompleteVariable(np.array([0.0, 1.0, np.nan, 2.0, 3.0]), np.arange(5))
    weight, candidates = np.array([0.5, 0.01, 0.09, 0.1, 0.3]), np.ones((20_001, 1), np.intp)
    variable.sample_donors(
        candidates, 1e-8 * np.array([-9.0, -3.0, 0.0, 3.0, 9.0]) / 3, weight, np.random.default_rng(2)
    )
    shares = np.bincount(candidates[1:, 0]) / 20_000
    np.testing.assert_allclose(shares, [0.5, 0.1, 0.1, 0.3], atol=0.015)


@pytest.mark.parametrize(("correlation", "expected_count"), [(0.0, 80), (0.85, 90)])
def test_one_slowly_mixing_coefficient_raises_the_maximum_number_of_tables(correlation, expected_count):
    schedule = ImputationSchedule("auto", 100_000, 0.4, 10)
    assert schedule.max_count == 80
    coefs = np.random.default_rng(0).normal(size=(80, 30))
    coefs[:, 0] = 2 * lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], coefs[:, 0])
    tables = [build_wald_estimates(coef, np.eye(30)) for coef in coefs]
    assert schedule.count_required_tables(np.arange(80) // 20, tables) == expected_count
