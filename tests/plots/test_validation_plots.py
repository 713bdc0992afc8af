import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import assert_close

import outlast as ol
from outlast.errors import InputError


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def predictions():
    study = ol.simulate.cox_study(400, 3)
    return study.y, ol.Cox(correction=None).fit(study.X, study.y).predict_survival_function(study.X, [0.5])[:, 0]


def test_smooth_calibration_draws_the_metric(predictions, ax):
    indices, curve = ol.metrics.smooth_calibration(*predictions, 0.5)
    predicted, observed = ol.plots.smooth_calibration(*predictions, 0.5, ax=ax).lines[1].get_data()
    assert_close(observed, np.interp(predicted, curve.predicted, curve.observed))
    assert f"ICI {indices.loc['ici', 'value']:.3f}" in ax.texts[0].get_text()
    assert ax.get_xlabel() == "Predicted risk by time = 0.5"


def test_constant_binary_predictions_are_one_point(ax):
    ol.plots.smooth_calibration([0, 1] * 10, [0.3] * 20, ax=ax)
    assert_close(np.ravel(ax.lines[1].get_data()), [0.3, 0.5])


def test_decision_curve_draws_each_model_and_both_defaults(predictions, ax):
    y, survival = predictions
    ol.plots.decision_curve(y, {"Cox": survival, "$ high": survival**2}, 0.5, ax=ax)
    thresholds, values = ax.lines[1].get_data()
    expected = ol.metrics.net_benefit(y, survival**2, 0.5, thresholds=thresholds)
    assert_close(values, expected["net_benefit"])
    assert_close(ax.lines[2].get_ydata(), expected["treat_all"])
    assert [text.get_text().strip() for text in ax.get_legend().texts] == ["Cox", r"\$ high", "Treat all", "Treat none"]


def test_scores_over_time_selects_the_rows_of_one_metric(ax):
    names = ["brier_2", "scaled_brier_10", "scaled_brier_2.5", "integrated_brier"]
    table = pd.DataFrame({"value": [1.0, 2, 3, 4], "ci_lower": 0.0, "ci_upper": 5.0}, index=names)
    assert_close(ol.plots.scores_over_time(table, ax=ax).lines[1].get_data(), [[2.5, 10], [3, 2]])
    with pytest.raises(InputError, match="no row of 'auc'"):
        ol.plots.scores_over_time(table, "auc", ax=ax)
