"""Partial effects, and the tables and plots that show a spline as contrasts."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, get_data_file
from veteran_models import RMS_FORMULA, VETERAN, fit_veteran, remove_values

import outlast as ol

LIMITS = ["hazard_ratio", "ci_lower", "ci_upper"]


@pytest.fixture(scope="module")
def veteran():
    return pd.read_csv(get_data_file(VETERAN))


def test_curve_matches_rms(veteran):
    """rms 8.1: contrast(fit, list(age = c(40, 50, 70), trt = 2), list(age = 60, trt = 2)), exponentiated."""
    model = fit_veteran(veteran, RMS_FORMULA)
    table = model.estimate_partial_effect(veteran[veteran["trt"] == 2], "age", values=[40, 50, 60, 70], reference=60)
    assert list(table.columns) == LIMITS
    expected = [
        [1.706108715, 0.8038648534, 3.6210153192],
        [0.503896350, 0.2735157126, 0.9283252107],
        [1, 1, 1],
        [1.101660699, 0.6259581645, 1.9388776495],
    ]
    assert_close(table, expected)


def test_effect_has_the_corrected_and_pooled_coefficients(veteran):
    table = remove_values(veteran, "karno")
    model = fit_veteran(table, "karno + celltype + age", correction="auto", imputations=10)
    summary = model.summary(level=0.9)[LIMITS]
    effect = model.estimate_partial_effect(table, "karno", [70], 60, level=0.9)
    assert_close(effect.iloc[0], summary.loc["karno"].to_numpy()[[0, 1, 2]] ** 10)
    assert_close(model.estimate_partial_effect(table, "celltype", level=0.9)[1:], summary[1:4])


def test_interaction_is_averaged_over_the_rows(veteran):
    model = fit_veteran(veteran, "trt * karno")
    expected = model.contrast({"trt": 1, "trt:karno": veteran["karno"].mean()})
    assert_close(model.estimate_partial_effect(veteran, "trt").loc[2], expected[LIMITS])


def test_ratio_is_that_of_the_family(veteran):
    cases = {
        "time_ratio": fit_veteran(veteran, "age", ol.Parametric),
        "odds_ratio": ol.Logistic(formula="age").fit(veteran, veteran["status"]),
        "hazard_ratio": ol.Ordinal(formula="age", link="cloglog").fit(veteran, veteran["karno"] // 30),
        "difference": ol.Linear(formula="age").fit(veteran, veteran["karno"]),
    }
    for name, model in cases.items():
        effect = model.estimate_partial_effect(veteran, "age", 61, 60)
        assert list(effect.columns) == [name, "ci_lower", "ci_upper"]
        assert_close(effect.iloc[0], model.summary().loc["age", [name.replace("difference", "coef"), *LIMITS[1:]]])


def test_effect_by_period_needs_a_time(veteran):
    model = fit_veteran(veteran, "karno + age", periods={"karno": [60]})
    for time, row in ((60, "karno in (0, 60]"), (61, "karno after 60")):
        assert_close(
            model.estimate_partial_effect(veteran, "karno", 51, 50, time=time).iloc[0], model.summary().loc[row, LIMITS]
        )
    assert len(model.estimate_partial_effect(veteran, "age")) == 100
    with pytest.raises(ol.InputError, match="times 60; pass time="):
        model.estimate_partial_effect(veteran, "karno")


def test_penalised_curve_has_no_band(veteran):
    effect = fit_veteran(veteran, "ns(karno, 3)", penalty="lasso").estimate_partial_effect(veteran, "karno", [5, 30])
    assert effect["hazard_ratio"].gt(1).all()
    assert effect["ci_lower"].isna().all()
    assert "extrapolated" in repr(effect)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("karno",), "'karno'"),
        (("celltype", ["tiny"]), "no level 'tiny'"),
        (("age", []), "values is empty"),
        (("age", [50, np.nan]), "values"),
        (("age", [50], "old"), "reference"),
        (("age", [-1]), r"'log\(age\)' is infinite or undefined where 'age' is -1"),
    ],
)
def test_bad_arguments_are_named(veteran, arguments, message):
    with pytest.raises(ol.InputError, match=message):
        fit_veteran(veteran, "log(age) + celltype").estimate_partial_effect(veteran, *arguments)


def test_spline_is_shown_as_contrasts(veteran):
    model = fit_veteran(veteran, "ns(age, 3) * factor(trt) + karno", correction="auto")
    table = model.summarize_effects()
    assert list(table.columns) == list(model.summary().columns)
    assert "ns(age, 3)[1]" in model.summary().index
    assert "[1]" not in model._repr_html_()
    control, treated = (veteran[veteran["trt"] == arm] for arm in (1, 2))
    curves = [model.estimate_partial_effect(rows, "age", 72, 60).iloc[0] for rows in (control, treated)]
    assert_close(table.loc["age 72 vs 60", LIMITS], curves[0])
    assert_close(table.loc["age 72 vs 60:trt=2", "hazard_ratio"], curves[1].iloc[0] / curves[0].iloc[0])
    at_reference = model.estimate_partial_effect(veteran.assign(age=60), "trt", [2]).iloc[0]
    assert_close(table.loc["trt=2 at age 60", LIMITS], at_reference)
    assert_close(table.loc["karno"], model.summary().loc["karno"])


def test_table_without_splines_is_the_summary(veteran):
    model = fit_veteran(veteran, "poly(age, 2, raw=TRUE) + scale(karno) * celltype")
    pd.testing.assert_frame_equal(model.summarize_effects(), model.summary())


def test_each_cause_has_its_contrasts(veteran):
    y = ol.Outcome.competing(veteran["time"], veteran["status"] * (1 + np.arange(len(veteran)) % 2))
    model = ol.CauseSpecificCox(formula="trt + bs(age)", correction=None).fit(veteran, y)
    table = model.summarize_effects()
    assert_close(table[table.index.str.startswith("cause 2: ")], model.summarize_effects(part=2))


def test_plot_draws_the_estimates(veteran):
    model = fit_veteran(veteran, "ns(age, 3) + celltype")
    for covariate, label in (("age", "62"), ("celltype", "adeno")):
        ax = ol.plots.partial_effect(model, veteran, covariate)
        assert_close(ax.lines[1].get_ydata(), model.estimate_partial_effect(veteran, covariate)["hazard_ratio"])
        assert (ax.get_yscale(), ax.get_ylabel()) == ("log", f"Hazard ratio vs {label} (95% CI)")


@pytest.mark.parametrize(
    "argument", ["diagtime", "log(diagtime)", "sqrt(diagtime - 1)", "1 / diagtime", "diagtime / 12"]
)
def test_contrasts_of_a_transform_are_in_whole_units_of_its_variable(veteran, argument):
    model = fit_veteran(veteran, f"ns({argument}, 3)")
    table = model.summarize_effects()
    values = np.array([label.removeprefix("diagtime ").split(" vs ") for label in table.index], int)
    assert len(values) >= 3
    assert_close(table[LIMITS], model.estimate_partial_effect(veteran, "diagtime", values[:, 0], values[0, 1]))


@pytest.mark.parametrize("argument", ["karno / age", "abs(age - 60)"])
def test_contrasts_of_an_argument_without_an_inverse_name_it(veteran, argument):
    assert fit_veteran(veteran, f"ns({argument}, 2)").summarize_effects().index.str.startswith(argument).all()
