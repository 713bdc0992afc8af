import numpy as np
import pytest

from outlast.numerics import grouping


@pytest.mark.parametrize("max_code", [5, 70_000, 10**12])
def test_codes_and_orders_equal_numpy(max_code):
    rng = np.random.default_rng(0)
    codes = rng.integers(max_code, size=50)[rng.integers(50, size=20_000)]
    times = rng.random(20_000)
    distinct, inverse = np.unique(codes, return_inverse=True)
    assert [array.tolist() for array in grouping.factorize_integers(codes)] == [inverse.tolist(), distinct.tolist()]
    order = grouping.argsort_by_group(times, codes)
    assert (order == np.lexsort((times, codes))).all()
    assert grouping.is_sorted_by_group(times[order], codes[order])
    assert not grouping.is_sorted_by_group(np.sort(times), codes)
