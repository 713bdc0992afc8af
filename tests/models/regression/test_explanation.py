from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import assert_close

import outlast as ol
from outlast.models.regression import explanation
from outlast.simulate import cox_outcome

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    age, lab, noise = rng.standard_normal((3, 500))
    treated, stage = rng.integers(2, size=500), rng.choice(3, 500, p=[0.5, 0.3, 0.2])
    X = pd.DataFrame({"age": 60 + 10 * age, "lab": lab, "treated": treated, "noise": noise}, index=np.arange(500)[::-1])
    X["stage"] = np.array(["I", "II", "III"])[stage]
    return X, cox_outcome(0.6 * age + 0.3 * lab**2 - 0.5 * treated * (1 + age) + 0.4 * stage, 0.3, rng)


def add_missing_values(X):
    return X.assign(lab=X.lab.mask(X.index % 5 == 0), stage=X.stage.mask(X.index % 7 == 0))


def assert_rows_sum_to(table, expected):
    np.testing.assert_allclose(table.sum(axis=1) + table.attrs["constant"], expected, rtol=1e-11, atol=1e-11)


def test_main_effects_are_centred_terms(study):
    X, y = study
    model = ol.Cox(correction=None).fit(X, y)
    table, coef = model.explain_prediction(X), model.summary()["coef"]
    stage_effects = X.stage.map({"I": 0, "II": coef["stage=II"], "III": coef["stage=III"]})
    assert list(table) == list(X)
    assert table.index.equals(X.index)
    assert table.attrs == {"constant": 0, "quantity": "risk"}
    assert_close(table.age, coef["age"] * (X.age - X.age.mean()))
    assert_close(table.stage, stage_effects - stage_effects.mean())


def test_spline_and_missing_indicator_belong_to_their_covariate(study):
    X, y = add_missing_values(study[0]), study[1]
    model = ol.Cox(formula="ns(lab, 3) + log(age) + stage", missing="indicator", correction=None).fit(X, y)
    table = model.explain_prediction(X)
    assert sorted(table) == ["age", "lab", "stage"]
    assert not any("filled in" in note for note in model.prediction_notes(X))
    assert_close(table.mean(), np.zeros(3))
    for name, value in {"lab": np.nan, "age": 50, "stage": "I"}.items():
        changed = X.assign(**{name: value})
        difference = table - model.explain_prediction(changed)
        assert_close(difference.pop(name), model.predict(X) - model.predict(changed))
        assert (difference == 0).all(axis=None)


def test_interactions_get_shapley_values(study):
    X, y = study[0][["age", "lab", "treated"]], study[1]
    model = ol.Cox(formula="age * lab * treated", correction=None).fit(X, y)
    expected = pd.DataFrame(0.0, X.index, X.columns)
    for order in permutations(X):
        rows = X.assign(**X.mean())
        for name in order:
            before, rows[name] = model.predict(rows), X[name]
            expected[name] += (model.predict(rows) - before) / 6
    table = model.explain_prediction(X)
    assert_close(table[list(X)], expected)
    assert_close(table.attrs["constant"], model.predict(X.mean().to_frame().T)[0])


@pytest.mark.parametrize("formula", ["stage + stage:age", "age + age:stage + stage", "relevel(stage, 'III') * age"])
def test_interaction_does_not_depend_on_coding_or_origin(study, formula):
    X, y = study
    expected = ol.Cox(formula="age * stage", correction=None).fit(X, y).explain_prediction(X)
    shifted = X.assign(age=X.age - 75)
    table = ol.Cox(formula=formula, correction=None).fit(shifted, y).explain_prediction(shifted)
    assert_close(table[list(expected)], expected)


@pytest.mark.parametrize("missing", ["impute", "indicator"])
@pytest.mark.parametrize(
    "formula", ["stage * ns(lab, 2) * treated", "age:lab + stage:treated", "I(lab / age) + I(age > 60):stage + lab"]
)
def test_incomplete_interactions_sum_to_prediction(study, formula, missing):
    X, y = add_missing_values(study[0]), study[1]
    model = ol.Cox(formula=formula, missing=missing, imputations=5, correction=None).fit(X, y)
    assert_rows_sum_to(model.explain_prediction(X), model.predict(X))


def test_unselected_and_constant_covariates_get_zero(study):
    X, y = add_missing_values(study[0]).assign(constant=3.0), study[1]
    for model in (ol.Cox(penalty="lasso", alpha=0.1).fit(X, y), ol.Poisson(penalty="lasso", alpha=0.1).fit(X, y.event)):
        table = model.explain_prediction(X)
        assert (table[["noise", "constant"]] == 0).all(axis=None)


@pytest.mark.parametrize(("model", "sign"), [(ol.Cox(periods={"age": [0.5]}), 1), (ol.Parametric("lognormal"), -1)])
def test_periods_and_offset(study, model, sign):
    X, y = study
    model.set_params(correction=None).fit(X, y, offset="noise")
    table = model.explain_prediction(X)
    assert_rows_sum_to(table, model.predict(X))
    assert_close(table.noise.corr(X.noise), sign)
    assert model.explain_prediction(X[:0]).shape == (0, 5)


@pytest.mark.parametrize("cause", [None, 2])
def test_causes_strata_and_offset(study, monkeypatch, cause):
    X, y = study[0].assign(noise=study[0].noise / 4), study[1]
    y = ol.Outcome.competing(y.time, y.event * (1 + (X.lab > 0)))
    model = ol.CauseSpecificCox(formula="age * treated + lab", correction=None)
    model.fit(X, y, strata="stage", offset="noise")
    table = model.explain_prediction(X, cause=cause)
    assert list(table)[3:] == ["noise", "stage"]
    assert_rows_sum_to(table, model.predict(X, cause=cause))
    assert_close(table.stage.groupby(X.stage).mean().sum(), 0)
    monkeypatch.setattr(explanation, "spread_remainder", lambda contributions, totals: contributions)
    assert_close(model.explain_prediction(X, cause=cause), table, 2e-3)


def test_poisson_splits_expected_count_in_proportion_to_terms(study):
    X = study[0][["age", "lab", "noise"]]
    counts = np.random.default_rng(0).poisson(np.exp(X.age / 30 + X.lab / 2 + X.noise))
    model = ol.Poisson(correction=None).fit(X, counts, offset="noise")
    terms, table = (X - X.mean()) * [*model.coef_, 1], model.explain_prediction(X)
    assert_close(table.attrs["constant"], model.predict(X.mean().to_frame().T)[0])
    assert_close(table, terms.mul((model.predict(X) - table.attrs["constant"]) / terms.sum(axis=1), axis=0))


def test_logistic_explains_log_odds_of_event(study):
    X, y = study
    model = ol.Logistic(event_value="dead", correction=None).fit(X, np.where(y.event, "dead", "living"))
    probability = model.predict_proba(X)[:, 0]
    assert_rows_sum_to(model.explain_prediction(X), np.log(probability / (1 - probability)))


def test_sparse_matrix_and_redacted_file(study, tmp_path):
    X, y = study
    matrix = sparse.csr_array(np.c_[X.lab, X.treated, X.index < 3])
    model = ol.Cox(correction=None).fit(matrix, y)
    with pytest.warns(ol.PrivacyWarning):
        model.save(tmp_path / "model.outlast")
    table = ol.load(tmp_path / "model.outlast").explain_prediction(matrix)
    assert list(table) == ["x0", "x1", "x2"]
    assert_rows_sum_to(table, model.predict(matrix))
