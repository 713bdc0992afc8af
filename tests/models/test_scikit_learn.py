"""scikit-learn's estimator checks, and the estimators inside its pipelines and searches."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from support import assert_close

import outlast as ol
from outlast.models.registry import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")


class OutcomeAdapter:
    """The checks pass a numeric `y`. This mixin converts it to the `Outcome` that a survival estimator requires."""

    def fit(self, X, y, sample_weight=None):
        cluster = np.arange(len(np.asarray(y))) // 2 if isinstance(self, ol.FrailtyCox) and y is not None else None
        return super().fit(X, self.build_outcome(y), sample_weight=sample_weight, cluster=cluster)

    def score(self, X, y):
        return super().score(X, self.build_outcome(y))

    def build_outcome(self, y):
        if y is None:
            return None
        ranks = np.unique(np.asarray(y), return_inverse=True)[1].ravel()
        time = (1 + ranks) * np.random.default_rng(0).exponential(size=len(ranks))
        if "competing risks" in self.outcome_features:
            return ol.Outcome.competing(time, 1 + (np.arange(len(time)) % 3 == 2))
        return ol.Outcome(time, np.arange(len(time)) % 4 < 3)


class Cox(OutcomeAdapter, ol.Cox): ...


class Parametric(OutcomeAdapter, ol.Parametric): ...


class CauseSpecificCox(OutcomeAdapter, ol.CauseSpecificCox): ...


class FineGray(OutcomeAdapter, ol.FineGray): ...


class FrailtyCox(OutcomeAdapter, ol.FrailtyCox): ...


class CureCox(OutcomeAdapter, ol.CureCox): ...


class LatentClassCox(OutcomeAdapter, ol.LatentClassCox): ...


GLM_TYPES = [ol.Logistic, ol.Linear, ol.Ordinal, ol.Poisson]
# `correction=None` skips bootstraps, which take most of the time. test_contract.py tests the default options.
CHECKED_ESTIMATORS = [
    *(estimator_type(imputations=5) for estimator_type in GLM_TYPES),
    Cox(imputations=5),
    *(
        estimator_type(correction=None, imputations=5)
        for estimator_type in (Parametric, CauseSpecificCox, FineGray, FrailtyCox, CureCox)
    ),
    LatentClassCox(n_classes=1, n_starts=1, correction=None, imputations=5),
]
EXPECTED_FAILURES = {
    "check_n_features_in_after_fitting": "The error gives both column counts, but not in scikit-learn's words.",
    "check_complex_data": "Complex values are rejected, but not in scikit-learn's words.",
    "check_estimators_empty_data_messages": "A table without columns is valid: it gives the null model.",
    "check_sample_weight_equivalence_on_dense_data": (
        "With more columns than rows the penalty is tuned by leaving out rows, and repeated rows are left out singly."
    ),
    "check_sample_weight_equivalence_on_sparse_data": "As for dense data.",
}
GLM_FAILURES = {"check_supervised_y_2d": "A table of one column is a valid y, and raises no DataConversionWarning."}
ORDINAL_FAILURES = {"check_classifiers_classes": "Text labels have no order unless `classes` lists them."}


def get_expected_failures(estimator):
    if isinstance(estimator, OutcomeAdapter):
        return EXPECTED_FAILURES
    return EXPECTED_FAILURES | GLM_FAILURES | (ORDINAL_FAILURES if isinstance(estimator, ol.Ordinal) else {})


@estimator_checks.parametrize_with_checks(
    CHECKED_ESTIMATORS, expected_failed_checks=get_expected_failures, xfail_strict=True
)
def test_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("spec", MODELS.values(), ids=lambda spec: spec.name)
def test_constructor_checks(spec):
    """These need no fit, so they also apply to the networks and to the estimators whose `fit` takes no table."""
    for check in (
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_valid_tag_types,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
    ):
        check(spec.name, spec.import_class()())


@pytest.mark.parametrize("estimator_type", GLM_TYPES)
def test_integer_weights_equal_repeated_rows_at_fixed_penalty(estimator_type):
    estimator = estimator_type(correction=None, penalty="ridge", alpha=0.1)
    estimator_checks.check_sample_weight_equivalence_on_dense_data(estimator_type.__name__, estimator)


def test_options_are_in_repr_cloned_and_validated():
    model = ol.Cox(ties="breslow", categorical=["stage"])
    assert repr(model) == repr(clone(model)) == "Cox(categorical=['stage'], ties='breslow')"
    assert clone(model).categorical is not model.categorical
    with pytest.raises(ValueError, match="no option 'tie'"):
        model.set_params(tie="efron")
    assert [is_classifier(ol.Logistic()), is_regressor(ol.Linear()), is_classifier(ol.Cox())] == [True, True, False]


@pytest.fixture(params=[ol.Cox, ol.Parametric, *GLM_TYPES])
def problem(request):
    """An uncorrected estimator, a table, and an outcome of the type that it takes."""
    study = ol.simulate.cox_study(90, 2, signal=1.5)
    grade = np.digitize(study.y.time, np.quantile(study.y.time, [1 / 3, 2 / 3]))
    outcomes = {ol.Cox: study.y, ol.Parametric: study.y, ol.Logistic: grade > 0}
    X = pd.DataFrame(study.X * [10, 1] + [60, 0], columns=["age", "marker"])
    return request.param(correction=None), X, outcomes.get(request.param, grade)


def test_feature_names_are_recorded_only_for_named_columns(problem):
    estimator, X, y = problem
    assert not hasattr(estimator, "feature_names_in_")
    assert estimator.fit(X, y).feature_names_in_.tolist() == ["age", "marker"]
    assert not hasattr(estimator.fit(X.to_numpy(), y), "feature_names_in_")
    assert estimator.n_features_in_ == 2
    with pytest.raises(ol.InputError, match="X has 1 column, but the model was fitted on 2"):
        estimator.predict(X.to_numpy()[:, :1])


def test_pickled_pipeline_predicts_like_unscaled_fit(problem):
    estimator, X, y = problem
    pipeline = pickle.loads(pickle.dumps(make_pipeline(StandardScaler(), clone(estimator)).fit(X, y)))
    estimator.fit(X, y)
    assert_close(pipeline[-1].coef_, estimator.coef_ * X.std(ddof=0))
    assert_close(pipeline.predict(X), estimator.predict(X))
    assert_close(pipeline.score(X, y), estimator.score(X, y))


def test_grid_search_selects_informative_formula(problem):
    estimator, X, y = problem
    X = X.assign(noise=np.cos(np.arange(90)))
    search = GridSearchCV(estimator, {"formula": ["noise", "age + marker"]}, cv=KFold(3), error_score="raise")
    assert search.fit(X, y).best_params_ == {"formula": "age + marker"}
    assert_close(search.best_estimator_.coef_, estimator.fit(X[["age", "marker"]], y).coef_)


@pytest.mark.parametrize("requests", [{}, {"sample_weight": True}])
def test_weights_and_offset_are_routed_to_fit_and_score(problem, requests):
    estimator, X, y = problem
    rng = np.random.default_rng(0)
    metadata = {"sample_weight": rng.uniform(0.2, 3, 90), "offset": rng.normal(0, 0.3, 90)}
    with sklearn.config_context(enable_metadata_routing=True):
        estimator.set_fit_request(**requests)
        results = cross_validate(estimator, X, y, cv=KFold(3), params=metadata, return_estimator=True)
    expected = estimator.fit(X[30:], y[30:], **{name: column[30:] for name, column in metadata.items()})
    assert results["estimator"][0].coef_ == pytest.approx(expected.coef_)
    expected_score = expected.score(X[:30], y[:30], **{name: column[:30] for name, column in metadata.items()})
    assert results["test_score"][0] == pytest.approx(expected_score)
