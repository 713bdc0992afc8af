"""Two causes with constant hazards, which one covariate moves in opposite directions."""

import numpy as np
import pytest

import outlast as ol

TIMES = np.array([0.0, 0.2, 0.6, 1.2])


def simulate_study(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 2))
    hazards = np.exp(np.c_[0.8 * X[:, 0], -0.8 * X[:, 0] - 0.5])
    times = np.c_[rng.uniform(0, 3, row_count), rng.exponential(1 / hazards)]
    return X, ol.Outcome.competing(times.min(axis=1), times.argmin(axis=1)), hazards


@pytest.mark.parametrize("estimator", [ol.DeepSurvival, ol.LatentSurvival])
def test_incidences_match_true_values(estimator, tmp_path):
    X, y, _ = simulate_study(2500, 0)
    new_X, new_y, hazards = simulate_study(1000, 1)
    estimator(members=2, hidden=(16,), bins=8, max_epochs=25).fit(X, y).save(tmp_path / "model")
    model = ol.load(tmp_path / "model")
    total = hazards.sum(axis=1, keepdims=True)
    incidences = [model.predict_cumulative_incidence(new_X, TIMES, cause) for cause in (1, 2)]
    for k in range(2):
        assert np.abs(incidences[k] - hazards[:, [k]] / total * -np.expm1(-total * TIMES)).mean() < 0.025
    np.testing.assert_allclose(sum(incidences) + model.predict_survival_function(new_X, TIMES), 1, atol=1e-5)
    assert list(model.prediction_table(new_X, [1]))[-2:] == ["incidence_1_1", "incidence_2_1"]
    assert ol.evaluate(model, new_X, new_y, cause=2).at["concordance", "value"] > 0.7

    # A row's likelihood is the increment of its cause's incidence over its cell.
    is_cause = new_y.cause == 2
    cells = np.ceil(new_y.time[is_cause] / 0.5).astype(int)
    increments = np.diff(model.predict_cumulative_incidence(new_X[is_cause], 0.5 * np.arange(7), 2))
    np.testing.assert_allclose(
        np.exp(model.log_likelihood(new_X[is_cause], new_y[is_cause], 0.5)),
        increments[np.arange(is_cause.sum()), cells - 1],
        atol=1e-4,
    )


def test_other_heads_reject_competing_risks():
    with pytest.raises(ol.InputError, match="need likelihood='categorical'"):
        ol.DeepSurvival("weibull").fit(*simulate_study(50, 0)[:2])
