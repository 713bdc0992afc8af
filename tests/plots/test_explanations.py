import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import assert_close

import outlast as ol


@pytest.fixture(scope="module")
def study():
    simulated = ol.simulate.cox_study(200, 6)
    X = pd.DataFrame(simulated.X).add_prefix("x").rename(columns={"x0": "$cost$"})
    X["stage"] = np.where(X.x1 > 0.5, "late", "early")
    X.loc[3, ["$cost$", "x2", "x3"]] = [12345.6, np.nan, 0.123456]
    return ol.Cox(correction=None, missing="indicator").fit(X.drop(columns="x5"), simulated.y, offset=X.x5), X


def draw_bars(*arguments, **options):
    ax = ol.plots.explanation(*arguments, **options, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    return pd.Series([bar.get_width() for bar in ax.patches], [label.get_text() for label in ax.get_yticklabels()])


def test_bars_are_labelled_with_values_and_sorted(study):
    model, X = study
    bars, expected = draw_bars(model, X, 3, offset=np.arange(200.0)), model.explain_prediction(X, offset=3.0).loc[3]
    assert bars.abs().is_monotonic_decreasing
    labels = [r"\$cost\$ = 12346", "x2 = missing", "x3 = 0.1235", f"stage = {X.stage[3]}"]
    assert_close(bars[labels], expected[["$cost$", "x2", "x3", "stage"]])
    assert_close(bars.sum(), expected.sum())


def test_small_contributions_are_grouped(study):
    model, X = study
    bars = draw_bars(model, X, most=2)
    assert list(bars.index[2:]) == ["5 other covariates"]
    assert_close(bars.sum(), model.predict(X)[0])


def test_invalid_arguments(study):
    model, X = study
    with pytest.raises(ol.InputError, match=r"row must be .* 199"):
        ol.plots.explanation(model, X, 200)
    with pytest.raises(ol.InputError, match="no rows"):
        ol.plots.explanation(model, X[:0])
    with pytest.raises(ol.InputError, match="not KaplanMeier"):
        ol.plots.explanation(ol.KaplanMeier(), X)
