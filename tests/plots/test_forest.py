import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support import assert_close, fit_table_a
from trial_data import build_outcome, simulate_trial

import outlast as ol
from outlast.plots.forest_axes import EffectAxis


def get_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_rows_print_the_ratio_and_its_interval_and_show_the_reference(table_a):
    """From R's coefficients and standard errors, in `support`."""
    ax = ol.plots.forest(fit_table_a(table_a), ax=Figure().subplots())
    assert [text.get_text() for text in ax.texts] == [
        "Hazard ratio\n(95% CI)", "2.44 (1.01 to 5.92)", "reference", "1.95 (0.35 to 10.85)", "1.49 (0.29 to 7.61)",
    ]  # fmt: skip


@pytest.mark.parametrize("terms", [None, ["ns(age, 3)"], ["ns(age, 3)[2]"]])
def test_a_spline_is_drawn_as_contrasts(terms):
    table = simulate_trial()
    model = ol.Cox(formula="ns(age, 3)", correction=None).fit(table, build_outcome(table))
    ax = ol.plots.forest(model, terms, per_sd=True, ax=Figure().subplots())
    values, references = np.array([label.split()[1::2] for label in get_labels(ax)], float).T
    expected = model.estimate_partial_effect(table, "age", values=values, reference=references[0])
    assert_close(next(line for line in ax.lines if line.get_marker() == "o").get_xdata(), expected["hazard_ratio"])


def test_an_effect_curve_has_a_tick_below_one():
    table = simulate_trial()
    model = ol.Cox(formula="age", correction=None).fit(table, build_outcome(table))
    values = np.log([0.7, 1.0, 2.4]) / model.coef_[0]
    ax = ol.plots.partial_effect(model, table, "age", values, reference=0, ax=Figure().subplots())
    low, high = ax.get_ylim()
    assert {0.6, 1.0, 2.0} <= {round(tick, 9) for tick in ax.get_yticks() if low <= tick <= high}


@given(st.floats(-9, 9), st.floats(-4, 0), st.booleans())
def test_ticks_lie_on_both_sides_of_no_effect(centre, log_scale, is_ratio):
    values = 10**log_scale * (centre + np.array([-0.5, 0.5]))
    axis = EffectAxis.from_values(values, is_ratio)
    ticks = np.log(axis.ticks) if is_ratio else axis.ticks
    assert axis.low < ticks[0] < -1e-12 < 1e-12 < ticks[-1] < axis.high
    assert np.abs(ticks).min() < 1e-12
    assert len(set(map("{:g}".format, axis.ticks))) == len(ticks) <= 7


def test_subgroup_rows_have_counts_estimates_and_tests():
    table = simulate_trial()
    result = ol.estimate_subgroup_effects(ol.Cox(formula="arm"), table, build_outcome(table), "arm", ["sex"])
    ax = ol.plots.subgroup_forest(result, ax=Figure().subplots())
    assert list(map(str.strip, get_labels(ax))) == ["All patients", "sex", "f", "m"]
    assert_close(next(line for line in ax.lines if line.get_marker() == "o").get_xdata(), result["hazard_ratio"])
    women = table.query("sex == 'f' and arm == 'b'")
    expected = {f"{women['event'].sum()}/{len(women)}", f"{result['p_interaction'].iloc[1]:.2f}"}
    assert expected <= {text.get_text() for text in ax.texts}
    assert ax.get_xlabel() == "Hazard ratio, b vs a"
