import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import NEW_SUBJECT, assert_close, fit_table_a

import outlast as ol


@pytest.fixture
def ax():
    return Figure().subplots()


def test_kaplan_meier_with_numbers_at_risk(table_a, ax):
    assert (
        ol.plots.kaplan_meier(ol.Outcome(table_a.time, table_a.event, entry=table_a.entry), table_a.stratum, ax=ax)
        is ax
    )
    counts = [int(text.get_text()) for text in ax.texts if text.get_text().isdigit()]
    assert counts == [
        (((part.entry < t) | (part.entry == 0)) & (t <= part.time)).sum()
        for _, part in table_a.groupby("stratum")
        for t in ax.get_xticks()
    ]
    first = table_a[table_a.stratum == "s1"]
    times, survival = ax.lines[0].get_data()
    assert_close(survival, ol.KaplanMeier().fit(ol.Outcome(first.time, first.event, entry=first.entry)).survival(times))


@pytest.mark.parametrize(("rows", "marked"), [(200, 2), (2000, 0)])
def test_censorings_are_marked_in_every_group_or_in_none(ax, rows, marked):
    ol.plots.kaplan_meier(ol.simulate.cox_study(rows, 1).y, np.arange(rows) < 40, ax=ax)
    assert sum(line.get_marker() == "|" for line in ax.lines) == marked


def test_forest_shows_both_fits(table_a, ax):
    model = fit_table_a(table_a, correction="auto")
    ol.plots.forest(model, ax=ax)
    dots = [line.get_xdata() for line in ax.lines if line.get_marker() == "o"]
    assert_close(dots, np.exp(model.summary()[["coef", "coef_uncorrected"]].T))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x", "group=a", "group=b", "group=c"]


def test_forest_of_a_model_with_an_intercept_or_several_parts(table_a):
    model = ol.Parametric(correction=None).fit(table_a[["x", "group"]], ol.Outcome(table_a.time, table_a.event))
    ax = ol.plots.forest(model, most=1, per_sd=True, ax=Figure().subplots())
    assert_close(ax.lines[1].get_xdata(), np.exp(model.coef_[0] * table_a.x.std(ddof=0)))
    assert ax.get_xlabel() == "Time ratio"

    y = ol.Outcome.competing(table_a.time, table_a.event * (1 + table_a.index % 2))
    model = ol.CauseSpecificCox(correction=None).fit(table_a[["x"]], y)
    assert_close(ol.plots.forest(model, part=2, ax=Figure().subplots()).lines[1].get_xdata(), np.exp(model.coef_[1]))
    with pytest.raises(ol.InputError, match="part must be one of"):
        ol.plots.forest(model)


def test_predicted_curves(table_a, ax):
    ol.plots.curves(fit_table_a(table_a), NEW_SUBJECT, [5, 8], interval=True, ax=ax)
    assert_close(ax.lines[0].get_ydata(), [0.6601640, 0.3021201])


def test_calibrated_points_lie_on_the_diagonal(ax):
    study = ol.simulate.cox_study(8000, 2)
    ol.plots.calibration(study.y, np.exp(-0.5 * np.exp(study.X @ study.coef)), 0.5, ax=ax)
    np.testing.assert_allclose(*ax.lines[-1].get_data(), atol=0.05)


def test_schoenfeld_shows_an_effect_that_fades(ax):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1500, 1))
    early = rng.exponential(np.exp(-x[:, 0]))
    y = ol.Outcome(np.where(early < 0.5, early, 0.5 + rng.exponential(size=1500)), early > 0)
    ol.plots.schoenfeld(ol.Cox().fit(x, y), x, y, "x0", points=False, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata()[[8, -12]], [1, 0], atol=0.3)


def test_the_study_lies_near_the_theorys_curve(ax):
    study = ol.simulate.cox_study(400, 100)
    model = ol.Cox().fit(study.X, study.y)
    _, curve, point = ol.plots.overfitting(model, ax=ax).lines
    assert_close(np.ravel(point.get_data()), [0.25, model.overfitting_.kappa])
    assert np.interp(0.25, *curve.get_data()) == pytest.approx(model.overfitting_.kappa, abs=0.04)


def test_dollar_signs_start_no_mathematics(table_a):
    groups = pd.Series(["$11-$25k^^", "_under $\\frac$"] * 8)
    ax = ol.plots.kaplan_meier(ol.Outcome(table_a.time, table_a.event), groups)
    ax.figure.canvas.draw()
    assert len(ax.get_legend().get_texts()) == 2
