import numpy as np
import pytest

from outlast.numerics.exponential import exp, fill_survival, log1p


def test_exp_and_log1p_equal_numpy():
    x = np.r_[np.random.default_rng(0).normal(size=500), np.linspace(-707, 707, 500)]
    assert (np.abs(np.array([exp(value) for value in x]) / np.exp(x) - 1) < 3e-16 * (2 + np.abs(x))).all()
    assert [log1p(value) for value in np.exp(x)] == pytest.approx(np.log1p(np.exp(x)), rel=1e-15, abs=0)
    assert [exp(0.0), exp(-1000.0), exp(-np.inf), exp(np.inf), log1p(0.0)] == [1, 0, 0, np.inf, 0]
    assert np.isnan(exp(np.nan))


@pytest.mark.usefixtures("three_threads")
def test_multithreaded_survival_table_equals_numpy():
    rng = np.random.default_rng(0)
    risk, baselines = rng.random((41, 2)), rng.random((2, 9))
    rows = np.arange(0, 41, 2)
    table = np.zeros((41, 9))
    fill_survival(table, rows, risk, baselines)
    assert table[rows] == pytest.approx(np.exp(-risk @ baselines)[rows], rel=1e-14)
    assert not table[1::2].any()
