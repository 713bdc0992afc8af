"""The spike-and-slab fit through the estimators, on simulations with known truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import kstest

import outlast as ol
from tests.support import assert_close

ROW_COUNT, WIDTH = 150, 300


def simulate_outcome(risk, rng):
    time, end = rng.exponential(np.exp(-risk)), rng.exponential(2.5, len(risk))
    return ol.Outcome(np.minimum(time, end), time <= end)


def simulate_study(seed, effects=(0.8, -0.8, 0.8), row_count=ROW_COUNT, width=WIDTH):
    rng = np.random.default_rng(seed)
    X, coef = rng.standard_normal((row_count, width)), np.pad(effects, (0, width - len(effects)))
    return X, simulate_outcome(X @ coef, rng), coef, rng


def test_default_finds_the_effects_and_predicts_far_better_than_ridge():
    X, y, coef, _ = simulate_study(0)
    model = ol.Cox().fit(X, y)
    table = model.summary()
    assert (model.penalty_, model.overfitting_.method) == ("spike-slab", "cavity")
    assert table[["coef", "se", "ci_lower", "p", "p_adjusted", "inclusion_probability"]].notna().all(axis=None)
    assert list(table.index[table["p_adjusted"] < 0.01]) == ["x0", "x1", "x2"]
    assert sorted(model.credible_sets_["members"]) == [("x0",), ("x1",), ("x2",)]
    assert model.alpha_ > 0
    assert 0.5 < model.overfitting_.kappa <= 1
    assert "assume" in model.notes_[0]
    ridge = ol.Cox(penalty="ridge", correction=None).fit(X, y)
    assert np.corrcoef(model.predict(np.eye(WIDTH)), coef)[0, 1] > 0.95 > 0.6 > np.corrcoef(ridge.coef_, coef)[0, 1]


def test_pure_noise_gives_uniform_p_values_and_nearly_flat_predictions():
    p_values, spreads = [], []
    for seed in range(8):
        X, y, _, rng = simulate_study(seed, (0.0,))
        model = ol.Cox().fit(X, y)
        p_values += list(model.summary()["p"])
        spreads.append(model.predict(rng.standard_normal(X.shape)).std())
    assert kstest(p_values, "uniform").statistic < 0.03
    assert np.median(spreads) < 0.06


RESPONSES = {
    "Linear": lambda risk, rng: 10 * (risk + rng.standard_normal(len(risk))),
    "Logistic": lambda risk, rng: risk + rng.logistic(size=len(risk)) > 0,
    "Ordinal": lambda risk, rng: np.digitize(risk + rng.logistic(size=len(risk)), [-1.5, 0, 1.5]),
    "Poisson": lambda risk, rng: rng.poisson(np.exp(risk)),
    "Cox": simulate_outcome,
}


@pytest.mark.parametrize("name", RESPONSES)
def test_every_family_has_unbiased_effects_and_holds_its_level(name):
    slopes, false_positives = [], []
    for seed in range(5):
        X, _, coef, rng = simulate_study(seed, row_count=200)
        estimator = getattr(ol, name)(**({"link": "logit"} if name == "Ordinal" else {}))
        model = estimator.fit(X, RESPONSES[name](X @ coef, rng))
        slopes.append(model.coef_ @ coef / (coef @ coef) / (10 if name == "Linear" else 1))
        false_positives.append(np.mean(model.summary()["p"].iloc[3 - WIDTH :] < 0.05))
    assert np.mean(slopes) == pytest.approx(1.03, abs=0.17)
    assert 0.03 < np.mean(false_positives) < 0.065


def test_matched_pairs_are_not_attenuated():
    slopes = []
    for seed in range(6):
        X, y, coef, _ = simulate_study(seed, row_count=240)
        slopes.append(ol.Cox().fit(X, y, strata=np.arange(240) // 2).coef_ @ coef / (coef @ coef))
    assert np.mean(slopes) == pytest.approx(1, abs=0.2)


def test_duplicate_columns_share_one_effect_and_form_a_credible_set():
    X, y, _, _ = simulate_study(1)
    X[:, [10, 11]] = X[:, [0]]
    model = ol.Cox().fit(X, y)
    copies = model.summary().loc[["x0", "x10", "x11"]]
    np.testing.assert_allclose(copies["inclusion_probability"], 1 / 3, atol=0.06)
    assert (copies["p"] > 0.05).all()
    assert ((copies["ci_lower"] < 1) & (copies["ci_upper"] > np.exp(0.8))).all()
    (code,) = set(copies["credible_set"])
    assert sorted(model.credible_sets_.loc[code, "members"]) == ["x0", "x10", "x11"]
    assert model.credible_sets_.loc[code, "p_adjusted"] < 0.01
    assert "cannot tell" in " ".join(model.notes_)


def test_blocks_keep_genes_from_drowning_clinical_covariates():
    correlations = []
    for seed in range(4):
        X, y, coef, _ = simulate_study(seed, np.resize([0.25, -0.25], 10), width=2000)
        models = ol.Cox(blocks={"clinical": range(10)}).fit(X, y), ol.Cox().fit(X, y)
        correlations.append([np.corrcoef(model.predict(X), X @ coef)[0, 1] for model in models])
    with_blocks, without = np.mean(correlations, axis=0)
    assert with_blocks > max(0.75, without + 0.2)


def test_order_and_units_do_not_matter():
    X, y, _, rng = simulate_study(2)
    table = pd.DataFrame(X).add_prefix("g")
    rows = rng.permutation(ROW_COUNT)
    changed = (table * rng.choice([-3.0, 0.01], WIDTH) + 7).iloc[:, rng.permutation(WIDTH)]
    original, model = ol.Cox().fit(table, y), ol.Cox().fit(changed.iloc[rows], y[rows])
    np.testing.assert_allclose(model.summary()["p"][table.columns], original.summary()["p"], atol=0.02)
    np.testing.assert_allclose(model.predict(changed), original.predict(table), atol=0.05)


def test_frequency_weights_equal_repeated_rows():
    X, y, _, rng = simulate_study(3, row_count=100)
    counts = rng.integers(1, 3, 100)
    rows = np.repeat(np.arange(100), counts)
    weighted = ol.Cox(ties="breslow").fit(X, y, sample_weight=counts)
    repeated = ol.Cox(ties="breslow").fit(X[rows], y[rows])
    assert_close(weighted.summary()["se"], repeated.summary()["se"].to_numpy(), 0.1)
    assert np.corrcoef(weighted.coef_, repeated.coef_)[0, 1] > 0.99


def test_copies_within_clusters_add_no_evidence():
    X, y, _, _ = simulate_study(4, (0.0,))
    rows = np.repeat(np.arange(ROW_COUNT), 3)
    model = ol.Cox(penalty="spike-slab").fit(X[rows], y[rows], cluster=rows)
    assert np.mean(model.summary()["p"] < 0.05) < 0.08
    assert model.predict(X).std() < 0.3


def test_null_rare_mutations_hold_their_level_in_the_tail():
    p_values = []
    for seed in range(5):
        X, y, _, _ = simulate_study(seed, (0.0,), width=1000)
        is_carrier = X.argsort(axis=0) < 5
        p_values += list(ol.Cox().fit(1.0 * is_carrier, y).summary()["p"])
    assert np.mean(np.array(p_values) < 0.002) < 0.004


def test_too_few_clusters_withhold_the_tests():
    X, y, _, _ = simulate_study(5)
    model = ol.Cox().fit(X, y, cluster=np.arange(ROW_COUNT) % 8)
    assert model.summary()[["se", "p"]].isna().all(axis=None)
    assert "fewer than 20 independent" in model.notes_[0]


def test_imputed_tables_are_pooled():
    X, y, coef, rng = simulate_study(6, row_count=200, width=30)
    complete = ol.Cox(penalty="spike-slab").fit(X, y).summary()
    X[rng.random(200) < 0.4, 0] = np.nan
    model = ol.Cox(penalty="spike-slab").fit(X, y)
    table = model.summary()
    assert model.model_.counts.imputations >= 5
    assert table.loc["x0", "se"] > complete.loc["x0", "se"]
    assert (np.abs(table["coef"] - coef) < 3.5 * table["se"]).all()
    assert (table["p_adjusted"].iloc[:3] < 0.01).all()


def test_fit_for_prediction_and_a_saved_model_predict_the_same(tmp_path):
    X, y, _, _ = simulate_study(7)
    model = ol.Cox(randomized=[5]).fit(X, y)
    model.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())
    assert_close(ol.Cox(randomized=[5]).fit_for_prediction(X, y).predict(X), loaded.predict(X))


def test_other_corrections_select_ridge_or_are_refused():
    X, y, _, _ = simulate_study(8)
    assert {ol.Cox(correction=name).fit(X, y).penalty_ for name in ("replica", None)} == {"ridge"}
    with pytest.raises(ol.InputError, match="no replica correction"):
        ol.Cox(penalty="spike-slab", correction="replica").fit(X, y)


def test_trial_predictions_keep_the_treatment_effect():
    shares = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.arange(400) % 2, rng.standard_normal((400, 8))])
        y = simulate_outcome(np.log(0.65) * X[:, 0], rng)
        models = ol.Cox(), ol.Cox(randomized=[0]), ol.Cox(correction=None)
        shares.append(
            [np.diff(model.fit_for_prediction(X, y).predict(np.eye(9)[:1] * [[0], [1]]))[0] for model in models]
        )
    default, randomised, mle = np.mean(shares, axis=0)
    assert default / mle > 0.68
    assert randomised / mle == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("penalty", ["auto", None, "ridge", "lasso"])
def test_unpenalised_column_is_not_shrunk_among_noise(penalty):
    X, y, _, _ = simulate_study(9, (0.3,), row_count=200, width=30)
    model = ol.Cox(penalty=penalty, unpenalized=[0]).fit(X, y)
    alone = ol.Cox(correction=None).fit(X[:, :1], y).coef_[0]
    assert np.diff(model.predict(np.eye(30)[:1] * [[0], [1]]))[0] == pytest.approx(alone, rel=0.08)


def test_wide_ridge_is_tuned_to_a_strong_penalty_on_noise():
    spreads = []
    for seed in range(6):
        X, y, _, _ = simulate_study(seed, (0.0,), width=1500)
        spreads.append(np.linalg.norm(ol.Cox(penalty="ridge", correction=None).fit(X, y).coef_))
    assert np.mean(spreads) < 0.15


@pytest.mark.parametrize(("row_count", "width", "event_count"), [(100, 400, 3), (160, 100, 10)])
def test_noise_with_few_events_is_not_separated(row_count, width, event_count):
    for seed in range(6):
        X, y, _, rng = simulate_study(seed, (0.0,), row_count, width)
        y = ol.Outcome(y.time, rng.permutation(row_count) < event_count)
        assert np.linalg.norm(ol.Cox(penalty="ridge", correction=None).fit(X, y).coef_) < 1


def test_treatment_chosen_by_prognosis_gets_a_wider_interval():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 5)) @ rng.standard_normal((5, WIDTH)) / 4 + rng.standard_normal((200, WIDTH))
    risk = X @ rng.standard_normal(WIDTH)
    risk *= 1.5 / risk.std()
    table = pd.DataFrame(X).add_prefix("g").assign(arm=1.0 * (risk + 0.5 * rng.logistic(size=200) > 0))
    model = ol.Cox().fit(table, simulate_outcome(risk, rng))
    assert "differs with 'arm'" in model.notes_[0]
    assert model.summary().loc["arm", "p"] > 0.05


def test_one_outlier_is_no_evidence_of_an_effect():
    X, y, _, _ = simulate_study(0, (0.0,))
    X[np.argmin(np.where(y.event, y.time, np.inf)), 0] = 100.0
    row = ol.Cox().fit(X, y).summary().loc["x0"]
    assert row["p"] > 0.001
    assert row["inclusion_probability"] < 0.5


def test_prespecified_columns_rank_first_and_extrapolation_is_noted():
    X, y, _, _ = simulate_study(0)
    model = ol.Cox(randomized=[7]).fit(X, y)
    assert model.rank_coefficients(4)[0] == "x7"
    assert model.prediction_notes(X) == []
    X[3, 1] = 40.0
    assert "'x1' is over 10 standard deviations" in model.prediction_notes(X)[0]
