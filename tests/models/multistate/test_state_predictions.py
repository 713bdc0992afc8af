"""The state probabilities of `MultiStateCox`, their areas and their intervals."""

import numpy as np
import pandas as pd
import pytest
from histories import build_state_outcome, simulate_histories
from support import assert_close

import outlast as ol
from outlast.models.multistate import hazard_cells


def fit_recovery_model(clock, ties):
    rows = simulate_histories(150, ties=ties, delayed_entry=False)
    X = pd.DataFrame({"a": np.random.default_rng(0).normal(size=150)[rows["id"]] + rows["state"].eq("ill")})
    return ol.MultiStateCox(correction=None, clock=clock).fit(X, build_state_outcome(rows)), X[:2]


def sample_states(model, X, state, duration, horizon, path_count=100_000):
    """Return the shares of simulated semi-Markov paths in each state, for the first row of `X`."""
    rng, fitted, transitions = np.random.default_rng(0), model.model_.predictor, model.model_.transitions
    times = np.unique(np.concatenate([grid.times for grid in fitted.grids]))
    totals = np.array([grid.sum_steps(b.steps, times) for grid, b in zip(fitted.grids, fitted.baselines, strict=True)])
    hazards = np.diff(totals, prepend=0.0) * np.exp(model.predict(X)[0])[:, None]
    states, clocks, is_active = np.full(path_count, state), np.full(path_count, -duration), np.ones(path_count, bool)
    while is_active.any():
        for source in range(len(model.states_)):
            paths, exits = np.flatnonzero(is_active & (states == source)), transitions.sources == source
            steps = hazards[exits] * (times > duration)
            index = np.searchsorted(steps.sum(axis=0).cumsum(), rng.exponential(size=len(paths)))
            ends = clocks[paths] + np.append(times, np.inf)[index]
            is_active[paths] = has_moved = ends <= horizon + 1e-9
            shares = steps[:, index[has_moved]].cumsum(axis=0)
            if has_moved.any():
                choices = (shares < rng.random(has_moved.sum()) * shares[-1]).sum(axis=0)
                states[paths[has_moved]], clocks[paths] = transitions.targets[exits][choices], ends
                duration = 0.0
    return np.bincount(states, minlength=len(model.states_)) / path_count


@pytest.mark.parametrize("ties", [True, False])
@pytest.mark.parametrize("duration", [0.0, 1.5])
def test_semi_markov_probabilities_equal_those_of_simulated_paths(ties, duration):
    model, X = fit_recovery_model("reset", ties)
    actual = model.predict_state_probabilities(X, [9], 2, "ill", state_entry_time=2 - duration)[0, 0]
    np.testing.assert_allclose(actual, sample_states(model, X, 1, duration, 7), atol=0.005)


@pytest.mark.parametrize("clock", ["forward", "reset"])
def test_time_in_states_is_the_area_under_the_probabilities(clock):
    model, X = fit_recovery_model(clock, ties=True)
    start = {"start_time": 1, "start_state": ["ill", "well"]}
    curves = model.predict_state_probabilities(X, np.arange(1.25, 8, 0.5), **start)  # constant between multiples of 0.5
    assert_close(model.predict_time_in_states(X, 8, **start), curves.sum(axis=1) / 2, 1e-6)
    assert_close(model.predict_state_probabilities(X, [1], **start)[:, 0], [[0, 1, 0], [1, 0, 0]])
    assert model.predict_state_probabilities(X[:0], [1, 2]).shape == (0, 2, 3)


def test_markov_probabilities_satisfy_the_chapman_kolmogorov_equation():
    model, X = fit_recovery_model("forward", ties=True)
    later, earlier = model.predict_state_probabilities(X[:1], [7, 3])[0]
    onward = model.predict_state_probabilities(X.iloc[[0, 0, 0]], [7], 3, model.states_)[:, 0]
    assert_close(earlier @ onward, later, 1e-10)


@pytest.mark.parametrize("clock", ["forward", "reset"])
def test_merging_many_steps_keeps_the_probabilities(clock, monkeypatch):
    X, y = ol.simulate.illness_death_study(12_000, [[0.5], [0.2], [0.3]], clock=clock)
    model = ol.MultiStateCox(correction=None, clock=clock).fit(X, y)
    exact = model.predict_state_probabilities(X[:3], [0.3, 3])
    monkeypatch.setattr(hazard_cells, "MAX_TIME_CELLS", 6000)
    assert 0 < np.abs(model.predict_state_probabilities(X[:3], [0.3, 3]) - exact).max() < 1e-5


@pytest.mark.parametrize("clock", ["forward", "reset"])
def test_interval_of_one_transition_is_the_log_log_interval(clock):
    study = ol.simulate.cox_study(300, 5)
    X = study.X[:5].copy()
    X[0, 0] = np.nan
    y = ol.Outcome.competing(study.y.time, 1 * study.y.event)
    model = ol.MultiStateCox(correction=None, robust=False, clock=clock).fit(study.X, y)
    expected = ol.Cox(correction=None).fit(study.X, study.y).predict_survival_interval(X, [0.3, 1], scale="log-log")
    np.testing.assert_allclose(np.array(model.predict_state_interval(X, [0.3, 1]))[..., 0], expected, atol=0.01)


@pytest.mark.parametrize("clock", ["forward", "reset"])
def test_interval_has_the_width_of_the_sampling_distribution(clock):
    options, start = {"clock": clock, "shared": "* -> dead"}, {"start_time": 0.3}
    estimates, widths = [], []
    for seed in range(60):
        X, y = ol.simulate.illness_death_study(300, [[0.5], [0.3], [0.3]], clock=clock, random_state=seed)
        model = ol.MultiStateCox(correction=None, **options).fit(X, y)
        estimates.append(model.predict_state_probabilities([[1.0]], [1], **start))
        widths.append(-np.subtract(*model.predict_state_interval([[1.0]], [1], **start)))
    assert_close(np.mean(widths, axis=0), 2 * 1.96 * np.std(estimates, axis=0, ddof=1), 0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start_time": 5}, "before start_time = 5"),
        ({"start_time": [1, 2]}, "one finite time"),
        ({"start_state": "cured"}, "unknown state 'cured'"),
        ({"state_entry_time": 0}, "goes with clock='reset'"),
    ],
)
def test_invalid_start(arguments, message):
    model, X = fit_recovery_model("forward", ties=True)
    with pytest.raises(ol.InputError, match=message):
        model.predict_state_probabilities(X, [3], **arguments)
