"""Summaries of values, and the detection of a shift."""

import numpy as np
import pytest

from outlast.data.cohort.distributions import has_shifted, summarize_values, tabulate_shifts

SAMPLERS = {
    "hdl": lambda rng, size: np.round(50 * np.exp(0.3 * rng.normal(size=size))),
    "ph": lambda rng, size: rng.normal(7.4, 0.05, size).round(2),
    "crp": lambda rng, size: np.exp(1 + 1.5 * rng.normal(size=size)),
    "base_excess": lambda rng, size: rng.normal(0, 4, size),
    "mostly_zero": lambda rng, size: rng.exponential(30, size) * (rng.random(size) < 0.2),
    "score": lambda rng, size: 15.0 - rng.poisson(0.7, size),
    "constant": lambda rng, size: np.full(size, 98.6),
}


def draw_values(rng, size):
    return {code: sample(rng, size) for code, sample in SAMPLERS.items()}


def test_a_summary_is_coarse_and_omits_extremes_and_rare_codes():
    values = np.linspace(1000.123, 2000.123, 1234)
    summaries = summarize_values({"common": values, "rare": values[:49]})
    assert summaries == {"common": (1100, 1500, 1900, 1000)}
    values[:100], values[-100:] = -1e6, 1e6
    assert summarize_values({"common": values}) == summaries


@pytest.mark.parametrize("training_size", [50, 2000])
@pytest.mark.parametrize("size", [1, 3, 30, 3000])
def test_the_same_distribution_raises_no_alarm(training_size, size):
    rng = np.random.default_rng(size)
    for _ in range(25):
        assert tabulate_shifts(summarize_values(draw_values(rng, training_size)), draw_values(rng, size)).empty


@pytest.mark.parametrize(
    ("code", "size", "transform"),
    [
        ("hdl", 1, lambda values: values / 38.67),
        ("hdl", 30, lambda values: values * 2.2),
        ("hdl", 500, lambda values: np.where(np.arange(500) % 3, values, values / 38.67)),
        ("ph", 500, lambda values: values + 0.05),
        ("crp", 100, lambda values: values / 10),
        ("constant", 30, lambda values: (values - 32) / 1.8),
    ],
)
def test_another_unit_or_a_large_shift_is_detected(code, size, transform):
    rng = np.random.default_rng(0)
    assert has_shifted(summarize_values(draw_values(rng, 1000))[code], transform(SAMPLERS[code](rng, size)), 100)


def test_a_small_shift_or_one_outlier_is_not_reported():
    rng = np.random.default_rng(0)
    summary = summarize_values(draw_values(rng, 20_000))["hdl"]
    assert not has_shifted(summary, 1.05 * SAMPLERS["hdl"](rng, 20_000), 1)
    assert not has_shifted(summary, np.r_[SAMPLERS["hdl"](rng, 10), 5000], 1)
