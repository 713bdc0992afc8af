import json

import numpy as np
import pytest
import typer
from scipy.special import ndtri
from typer.testing import CliRunner

import outlast as ol
from outlast.cli.plan import plan


def test_one_weak_covariate_needs_schoenfelds_number_of_events():
    events = (ndtri(0.975) + ndtri(0.9)) ** 2 / (0.1**2 * 0.3 * 0.7 * (1 - 0.2))
    planned = ol.replica.plan(1, 0.1, signal=0.05, censoring=0.6, exposed=0.3, explained=0.2, power=0.9)
    assert planned.expected.events == pytest.approx(events, rel=0.005)


def test_hazard_ratio_compares_equal_arms_and_is_stated():
    planned = ol.replica.plan(hazard_ratio=0.7, censoring=0.5, power=0.9)
    assert planned.expected.events == pytest.approx(4 * (ndtri(0.975) + ndtri(0.9)) ** 2 / np.log(0.7) ** 2, rel=0.01)
    assert planned.patients == ol.replica.plan(1, np.log(0.7), exposed=0.5, censoring=0.5, power=0.9).patients
    assert "a hazard ratio of 0.7 " in repr(planned)
    assert "a hazard ratio of 2.01 " in repr(ol.replica.plan(1, 0.7, exposed=0.5))


@pytest.mark.parametrize(("ratio", "margin"), [(None, 1.3), (0.9, 1.2), (1.05, 1.3), (None, 0.8)])
def test_non_inferiority_needs_schoenfelds_events_for_the_distance_to_the_margin(ratio, margin):
    events = 4 * (ndtri(0.975) + ndtri(0.8)) ** 2 / np.log(margin / (ratio or 1)) ** 2
    assert ol.replica.plan(hazard_ratio=ratio, margin=margin).expected.events == pytest.approx(events, rel=0.01)


@pytest.mark.parametrize(
    ("accrual", "follow_up", "dropout"), [(24, 12, 0.01), (24, 0, 0), (1e-6, 30, 0.05), (5, 900, 0), (1, 0.2, 0)]
)
def test_events_follow_the_formula_for_uniform_accrual_and_exponential_dropout(accrual, follow_up, dropout):
    rates = np.log(2) / 12 * np.array([1, 0.7])
    total = rates - np.log(1 - dropout)
    probabilities = rates / total * (1 + np.exp(-total * follow_up) * np.expm1(-total * accrual) / (total * accrual))
    expected = ol.replica.plan(
        hazard_ratio=0.7, exposed=0.6, median_survival=12, accrual=accrual, follow_up=follow_up, dropout=dropout
    ).expected
    assert expected.events / expected.patients == pytest.approx(probabilities @ [0.4, 0.6], rel=1e-4)


def test_a_small_arm_with_the_lower_hazard_needs_more_than_schoenfelds_events():
    """With rare events, a fraction q = 0.6 / 2.6 of them is in the treated third, and each gives q (1 - q)."""

    def compute_information(exposed):
        q = 0.6 * exposed / (0.6 * exposed + 1 - exposed)
        return q * (1 - q)

    equal, few, many = (
        ol.replica.plan(hazard_ratio=0.6, exposed=exposed, censoring=0.99).expected.events
        for exposed in (1 / 2, 1 / 3, 2 / 3)
    )
    assert few / equal == pytest.approx(compute_information(1 / 2) / compute_information(1 / 3), rel=0.005)
    assert many / equal == pytest.approx(9 / 8, rel=0.005)


def test_command_plans_a_trial(run_cli):
    schedule = ["--median-survival", 12, "--accrual", 24, "--follow-up", 12, "--dropout", 0.01]
    result = json.loads(run_cli("plan", "--hazard-ratio", 0.9, "--margin", 1.2, *schedule, "--json").out)
    expected = ol.replica.plan(hazard_ratio=0.9, margin=1.2, median_survival=12, accrual=24, follow_up=12, dropout=0.01)
    assert result["patients"] == expected.patients
    assert "concordance" not in run_cli("plan", "--hazard-ratio", 0.7).out
    assert "--covariates" in run_cli("plan", "--effect", 0.7).err


def test_a_linear_plan_matches_the_formulas_of_least_squares():
    expected = ol.replica.plan(40, 0.2, family="linear", signal=2.0, patients=200).expected
    v2 = 40 / 160
    concordance = 0.5 + np.arcsin(4 / np.sqrt((4 + v2) * 5)) / np.pi
    assert (expected.se, expected.calibration, expected.concordance) == pytest.approx(
        (160**-0.5, 4 / (4 + v2), concordance), rel=1e-3
    )


def test_simulated_studies_match_the_plan():
    """Sixteen covariates share the signal, so each study tests the effect sixteen times."""
    planned = ol.replica.plan(60, 0.25, censoring=0.4).expected
    rng = np.random.default_rng(0)
    results = []
    for _ in range(40):
        X = rng.standard_normal((planned.patients + 1000, 60))
        time = rng.exponential(np.exp(-0.25 * X[:, :16].sum(axis=1)))
        end = np.quantile(time, 0.6)
        y = ol.Outcome(np.minimum(time, end), time <= end)
        train, test = slice(planned.patients), slice(planned.patients, None)
        table = ol.Cox(penalty=None).fit(X[train], y[train]).summary()
        risk = X[test] @ table["coef_uncorrected"].to_numpy()
        slope = ol.Cox(correction=None).fit(risk[:, None], y[test]).coef_[0]
        bias = table["coef_uncorrected"][:16].mean() / 0.25
        results.append([np.mean(table["p"][:16] < 0.05), bias, slope, ol.metrics.concordance(y[test], risk)])
    expected = planned.power, planned.kappa, planned.calibration, planned.concordance
    assert (np.abs(np.mean(results, axis=0) - expected) < [0.05, 0.07, 0.03, 0.01]).all()


@pytest.mark.parametrize("family", ["cox", "logistic", "ordinal", "linear"])
def test_the_plan_is_the_smallest_size_that_meets_both_targets(family):
    planned = ol.replica.plan(15, 0.3, power=0.85, calibration=0.8, family=family)
    for name, target in planned.targets.items():
        below, above = planned.table([planned.needed[name] - 1, planned.needed[name]])[name]
        assert below - 1e-6 < target <= above + 1e-4
    assert planned.patients == max(planned.needed.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariates": 0}, "covariates must be"),
        ({"effect": 1.5}, "give its logarithm"),
        ({"effect": None, "power": 0.8}, "needs an effect"),
        ({"power": 80}, "power must be .* below 1"),
        ({"censoring": 1}, "censoring must be"),
        ({"patients": 8}, "at least 16 patients"),
        ({"hazard_ratio": 0.7}, "one or the other"),
        ({"effect": None, "hazard_ratio": -0.3}, "hazard_ratio must be a number above 0"),
        ({"effect": None, "hazard_ratio": 1}, "other than zero"),
        ({"effect": None, "hazard_ratio": 0.7, "family": "logistic"}, "for the cox family"),
        ({"effect": None, "hazard_ratio": 1.4, "margin": 1.3}, "ratio of 1.4 is not within the margin of 1.3"),
        ({"margin": 1}, "superiority"),
        ({"accrual": 24}, "needs median_survival"),
        ({"median_survival": 12, "follow_up": 0}, "follow_up must be a number above 0"),
        ({"median_survival": 12, "follow_up": 6, "dropout": 5}, "dropout must be"),
        ({"median_survival": 12, "follow_up": 6, "censoring": 0.3}, "leave out censoring"),
        ({"effect": 1e-6}, "more than 100,000,000 patients"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(ol.InputError, match=message):
        ol.replica.plan(**{"covariates": 10, "effect": 0.3} | arguments)


def test_command_writes_text_plot_and_json(tmp_path):
    app = typer.Typer()
    app.command()(plan)
    arguments = ["--covariates", "100", "--censoring", "0.4", "--effect", "0.3"]
    size = ol.replica.plan(100, 0.3, censoring=0.4).patients
    assert f"{size} patients" in CliRunner().invoke(app, [*arguments, "--plot", str(tmp_path / "plan.svg")]).stdout
    assert "<svg" in (tmp_path / "plan.svg").read_text()
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["patients"] == size
