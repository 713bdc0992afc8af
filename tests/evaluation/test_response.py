"""`compare` and `evaluate` for regressions whose outcome is one column."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import outlast as ol

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")


@pytest.mark.parametrize("estimator_type", [ol.Logistic, ol.Linear, ol.Ordinal])
def test_a_comparison_has_the_cross_validated_scores_of_each_model(estimator_type):
    study = ol.simulate.regression_study(estimator_type.__name__.lower(), 200, 3)
    table = ol.compare({"model": estimator_type(), "copy": estimator_type()}, study.X, study.y)
    expected = estimator_type().fit(study.X, study.y).cross_validated_scores(study.X, study.y)
    assert list(table.index) == ["model", "copy", "intercept only"]
    assert_close(table.loc["model", expected.index], expected, 1e-9)
    assert_close(ol.evaluate(estimator_type(), study.X, study.y)["value"][expected.index], expected, 1e-9)
    assert (table.loc["copy"].filter(like="difference") == 0).all()
    assert table.loc["intercept only", f"{expected.index[0]}_difference_upper"] < 0


def test_leave_one_out_errors_of_the_mean_by_hand():
    """Without row i the mean is (sum - y_i) / (n - 1), so each error is n / (n - 1) times the residual."""
    y = np.array([1.0, 4.0, 2.0, 8.0, 5.0, 7.0, 3.0, 9.0])
    table = ol.compare({"line": ol.Linear(correction=None)}, np.sin(np.arange(8))[:, None], y, folds=8)
    assert_close(table.loc["intercept only", "rmse"], 8 / 7 * y.std(), 1e-9)


def test_groups_stay_in_one_fold_and_are_not_covariates():
    """Every patient of pure noise is entered twice, so a fold that split a pair would show a signal."""
    rng = np.random.default_rng(0)
    patients = np.arange(160) // 2
    X = pd.DataFrame(rng.standard_normal((80, 40))[patients]).add_prefix("x")
    y = rng.standard_normal(80)[patients]
    estimators = {"model": ol.Linear(correction=None)}
    by_name = ol.compare(estimators, X.assign(id=patients), y, groups="id")
    assert_close(by_name["rmse"], ol.compare(estimators, X, y, groups=patients)["rmse"], 1e-12)
    assert by_name.loc["model", "rmse"] > 1.3 * ol.compare(estimators, X, y).loc["model", "rmse"]


def test_a_complete_case_model_is_scored_on_the_same_rows():
    study = ol.simulate.regression_study("linear", 120, 2)
    X = np.where(np.arange(120)[:, None] % 10 == [0, 99], np.nan, study.X)
    estimators = {"drop": ol.Linear(missing="drop"), "indicator": ol.Linear(missing="indicator")}
    reordered = ol.compare(dict(reversed(estimators.items())), X, study.y)
    assert_close(
        ol.compare(estimators, X, study.y)["rmse"], reordered.loc[[*estimators, "intercept only"], "rmse"], 1e-12
    )


@pytest.mark.parametrize(
    ("estimators", "options", "message"),
    [
        ({"linear": ol.Linear(), "cox": ol.Cox()}, {}, "'cox' must be a regression of one outcome column"),
        ({"linear": ol.Linear()}, {"time": 1.0}, "leave out time"),
        ({"linear": ol.Linear()}, {"folds": 1}, "folds must be from 2"),
    ],
)
def test_invalid_comparisons_are_rejected(estimators, options, message):
    study = ol.simulate.regression_study("linear", 30, 2)
    with pytest.raises(ol.InputError, match=message):
        ol.compare(estimators, study.X, study.y, **options)
