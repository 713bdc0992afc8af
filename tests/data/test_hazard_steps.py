"""The steps of a baseline hazard."""

import numpy as np
import pytest

import outlast as ol
from outlast.data.risk_sets import RiskSets
from outlast.data.risk_sets.hazard_steps import HazardSteps


@pytest.mark.parametrize("efron", [False, True])
@pytest.mark.parametrize("has_entry", [False, True])
def test_strata_are_independent_whatever_their_scale(efron, has_entry):
    """The second stratum has no events, and the others' values differ by a factor of 1e60."""
    rng = np.random.default_rng(0)
    strata, time = rng.integers(4, size=120), rng.integers(1, 9, 120).astype(float)
    entry = np.floor(time * rng.random(120)) if has_entry else None
    y = ol.Outcome(time, (rng.random(120) < 0.6) & (strata != 1), entry=entry)
    scales = np.array([1e30, 1.0, 1e-30, 1e30])
    steps = HazardSteps(RiskSets(y, strata), efron)
    step_strata = steps.sets.stratum_codes[steps.set_indices]
    values, increments = rng.random(120) * scales[strata], rng.random(len(steps)) * scales[step_strata]
    for stratum in range(4):
        rows, span = strata == stratum, step_strata == stratum
        expected = HazardSteps(RiskSets(y[rows]), efron)
        np.testing.assert_allclose(steps.sum_exposed(values)[span], expected.sum_exposed(values[rows]))
        np.testing.assert_allclose(
            steps.compute_exposure(increments)[rows], expected.compute_exposure(increments[span])
        )
