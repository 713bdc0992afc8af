"""An option that is changed after `fit` has no effect until the next fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from support import assert_close

import outlast as ol

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
TIMES = [0.2, 0.6]


class UnusableOption:
    """An option value that fails the test if it is compared, converted or saved."""

    def raise_error(self, *_):
        raise AssertionError("an option was read after the fit")

    __eq__ = __ne__ = __bool__ = __hash__ = __float__ = __index__ = __iter__ = __format__ = raise_error


def build_study():
    rng = np.random.default_rng(0)
    row_count = 90
    X = pd.DataFrame({"a": rng.normal(size=row_count), "b": rng.normal(size=row_count)})
    time = rng.exponential(np.exp(-X.a))
    cause = rng.integers(0, 3, row_count)
    outcomes = {
        "time": ol.Outcome(time, cause > 0),
        "competing": ol.Outcome.competing(time, cause),
        "interval": ol.Outcome.interval(np.floor(3 * time), np.floor(3 * time) + 1),
        "binary": time > 1,
        "grade": np.digitize(time, [0.4, 1.2]),
        "number": np.log(time),
    }
    return X, outcomes


X, OUTCOMES = build_study()
DEEP = {"max_epochs": 1, "members": 1, "hidden": (4,)}
ESTIMATORS = [
    (ol.Cox(correction=None), "time"),
    (ol.Cox(penalty="lasso", alpha=0.05), "time"),
    (ol.Logistic(), "binary"),
    (ol.Ordinal("cloglog"), "grade"),
    (ol.Linear(penalty="elasticnet"), "number"),
    (ol.Poisson(), "grade"),
    (ol.Parametric("spline", None), "time"),
    (ol.CauseSpecificCox(), "competing"),
    (ol.FineGray(correction=None), "competing"),
    (ol.FrailtyCox(correction=None), "time"),
    (ol.CureCox(correction=None), "time"),
    (ol.LatentClassCox(n_classes=1, n_starts=1, correction=None), "time"),
    (ol.KaplanMeier(), "time"),
    (ol.AalenJohansen(), "competing"),
    (ol.Turnbull(), "interval"),
    (ol.LatentSurvival(**DEEP), "time"),
]


def invalidate_options(model):
    """`n_jobs` is not a fitted option: it changes no result, and applies as it is when a model is used."""
    model.set_params(**{name: UnusableOption() for name in model.get_params() if name != "n_jobs"})


def collect_results(model, y, path):
    """Call every public property and each query that the model has, and save it."""
    queries = {
        "summary": (), "predict": (X,), "predict_proba": (X,), "prediction_table": (X,), "score": (X, y),
        "scores": (X, y), "cross_validated_scores": (X, y, 2), "residuals": (X, y), "get_theory_setting": (),
        "test_proportional_hazards": (X, y), "test_linearity": (X, y), "contrast": ({"a": 1},), "test": ("a",),
        "predict_survival_interval": (X, TIMES), "prediction_notes": (X,), "parameter_summary": (),
        "transform": (X,), "hazard_ratios": (),
    }  # fmt: skip
    results = {}
    for name in dir(type(model)):
        try:
            if name in queries:
                results[name] = getattr(model, name)(*queries[name])
            elif name.endswith("_") and not name.startswith("_"):
                results[name] = getattr(model, name, None)
        except ol.InputError as error:
            results[name] = str(error)
    model.save(path)
    return {name: repr(value) for name, value in results.items()} | {"file": path.read_bytes()}


@pytest.mark.parametrize(("estimator", "outcome"), ESTIMATORS, ids=repr)
def test_results_and_saved_file_do_not_read_the_options(estimator, outcome, tmp_path):
    y = OUTCOMES[outcome]
    roles = {"cluster": np.arange(len(X)) // 3} if isinstance(estimator, ol.FrailtyCox) else {}
    model = clone(estimator).fit(X, y, **roles)
    expected = collect_results(model, y, tmp_path / "model.outlast")
    invalidate_options(model)
    assert collect_results(model, y, tmp_path / "model.outlast") == expected


@pytest.mark.parametrize("estimator", [ol.Ising(), ol.Potts()], ids=repr)
def test_coupling_models_do_not_read_the_options(estimator, tmp_path):
    spins = np.random.default_rng(0).choice([-1, 1], (60, 4))
    samples = spins if isinstance(estimator, ol.Ising) else ["".join(row) for row in np.where(spins > 0, "A", "C")]
    model = clone(estimator).fit(samples)
    expected = model.overfitting(samples, 1.0)
    invalidate_options(model)
    assert_close(model.overfitting(samples, 1.0), expected)
    model.save(tmp_path / "model.outlast")
    assert ol.load(tmp_path / "model.outlast").get_params() == estimator.get_params()


def test_evaluation_and_report_describe_the_fitted_options(tmp_path):
    y = OUTCOMES["grade"]
    model = ol.Ordinal("cloglog", None).fit(X, y)
    expected = ol.evaluate(model, X, y)
    invalidate_options(model)
    pd.testing.assert_frame_equal(ol.evaluate(model, X, y), expected)
    ol.write_report(model, X, y, tmp_path / "page.html")
    assert "complementary log-log link" in (tmp_path / "page.html").read_text()


def test_new_option_applies_to_clones_and_to_the_next_fit():
    y = OUTCOMES["grade"]
    model = ol.Ordinal("loglog").fit(X, y)
    before = model.predict_proba(X)
    model.link = "logit"
    model = pickle.loads(pickle.dumps(model))
    assert_close(model.predict_proba(X), before)
    assert clone(model).link == "logit"
    assert_close(model.fit(X, y).predict_proba(X), ol.Ordinal("logit").fit(X, y).predict_proba(X))
