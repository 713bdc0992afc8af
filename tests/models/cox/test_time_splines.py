"""Cox effects that are splines in time."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import assert_close, evaluate_in_r

import outlast as ol
from outlast.cli import main
from outlast.errors import InputError
from outlast.numerics.curve_interpolation import CurveInterpolator

KNOTS = [0.5, 2.0, 5.0, 12.0]
# The cardinal basis of `KNOTS`, from R's own natural splines.
R_SETUP = """
knots <- c(0.5, 2, 5, 12)
full <- function(t) cbind(1, ns(t, knots = knots[2:3], Boundary.knots = knots[c(1, 4)]))
B <- function(t) full(t) %*% solve(full(knots))
vary <- function(x, t, ...) x * B(t)
"""


def simulate_table(row_count=250, seed=0, has_ties=True):
    """The log hazard ratio of x is 1 up to time 2, and 0 after it."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count))
    exposure, early_risk = 5 * rng.exponential(size=row_count) * np.exp(-0.5 * z), np.exp(x)
    time = np.where(exposure < 2 * early_risk, exposure / early_risk, 2 + exposure - 2 * early_risk)
    censoring = rng.uniform(2, 30, row_count)
    table = pd.DataFrame({"x": x, "z": z, "time": np.minimum(time, censoring), "event": 1 * (time < censoring)})
    if has_ties:
        table["time"] = np.ceil(4 * table["time"]) / 4
    return table.assign(
        entry=np.floor(4 * table["time"] * rng.uniform(size=row_count) * (rng.uniform(size=row_count) < 0.4)) / 4,
        weight=rng.uniform(0.5, 2, row_count),
        site=rng.integers(3, size=row_count),
        family=rng.integers(60, size=row_count),
        shift=rng.normal(0, 0.3, row_count),
    )


def fit_table(table, entry=None, fit=None, **options):
    y = ol.Outcome(table["time"], table["event"], entry=entry)
    defaults = {"correction": None, "formula": "x + z", "time_splines": ["x"], "time_knots": KNOTS}
    return ol.Cox(**defaults | options).fit(table, y, **(fit or {})), y


def split_at_events(table):
    """Return a row for each subject and event time at which it is at risk, with the columns of the splines."""
    model = fit_table(table)[0]
    times = np.unique(table["time"][table["event"] == 1])
    rows, sets = np.nonzero(table["time"].to_numpy()[:, None] >= times)
    basis = model.model_.columns.periods.compute_basis(times)
    X = np.column_stack([table["x"].to_numpy()[rows, None] * basis[sets], table["z"].to_numpy()[rows]])
    event = (table["event"].to_numpy()[rows] == 1) & (table["time"].to_numpy()[rows] == times[sets])
    return X, ol.Outcome(times[sets], event, entry=np.r_[0, times][sets]), rows, basis


def test_fits_equal_coxph_with_a_time_transform(tmp_path):
    table = simulate_table()
    table.to_csv(tmp_path / "table.csv", index=False)
    # With delayed entry in strata, R's tt() differs from R's own fit to split rows, which is then the reference.
    setup = f"""{R_SETUP}
    efron <- coxph(Surv(time, event) ~ tt(x) + z, d, tt = vary)
    breslow <- coxph(Surv(time, event) ~ tt(x) + z + strata(site), d, tt = vary, ties = "breslow")
    s <- survSplit(Surv(entry, time, event) ~ ., d, cut = unique(d$time))
    weighted <- coxph(Surv(entry, time, event) ~ I(x * B(time)) + z + strata(site) + offset(shift), s,
                      weights = weight, cluster = family)
    """
    names = ("efron", "breslow", "weighted")
    expected = evaluate_in_r(
        tmp_path / "table.csv", setup, **{n: f"c(coef({n}), vcov({n}), {n}$loglik)" for n in names}
    )
    roles = {"strata": "site", "sample_weight": "weight", "cluster": "family", "offset": "shift"}
    models = (
        fit_table(table)[0],
        fit_table(table, None, {"strata": "site"}, ties="breslow")[0],
        fit_table(table, table["entry"], roles)[0],
    )
    for name, model in zip(names, models, strict=True):
        actual = [*model.coef_, *model.coef_covariance_.ravel(), model.null_log_likelihood_, model.log_likelihood_]
        assert_close(actual, expected[name])
    assert list(models[0].summary().index) == [f"x at time {knot:g}" for knot in KNOTS] + ["z"]


@pytest.mark.parametrize("has_ties", [True, False])
def test_results_equal_those_of_rows_split_at_every_event(has_ties):
    table = simulate_table(120, 1, has_ties)
    model, y = fit_table(table)
    X, episodes, rows, basis = split_at_events(table)
    split = ol.Cox(correction=None).fit(X, episodes)
    assert_close(model.coef_, split.coef_, 1e-6)
    martingale = np.bincount(rows, split.residuals(X, episodes), len(table))
    np.testing.assert_allclose(model.residuals(table, y), martingale, atol=1e-6)
    np.testing.assert_allclose(
        model.residuals(table, y, "schoenfeld"), split.residuals(X, episodes, "schoenfeld"), atol=1e-6
    )

    times, new = np.unique(episodes.time), pd.DataFrame({"x": [1.5, -1.0], "z": [0.3, 0.0]})
    curves = model.predict_survival_function(new, times)
    for curve, (x, z) in zip(curves, new.to_numpy(), strict=True):
        path = np.column_stack([x * basis, np.full(len(times), z)])
        assert_close(curve, split.predict_survival_path(path, np.r_[0, times[:-1]], times), 1e-6)
    assert_close(model.predict_quantile(new), times[np.argmax(curves <= 0.5, axis=1)])
    given = model.predict_survival_function(new, times[-5:], given=times[[3, 9]])
    assert_close(given, curves[:, -5:] / curves[[0, 1], [3, 9]][:, None])


def test_survival_limits_equal_survfit_along_the_covariate_path():
    """From survival 3.8: `survfit(fit, path, id = id)`, where `fit` is `coxph` on rows split at every time, with the
    columns x * B(time), and `path` has a row for each of those times, with 1.5 * B(time) and z = 0.3."""
    hazard, se = 1.2353989, 0.2656781
    model = fit_table(simulate_table(150, 2))[0]
    limits = model.predict_survival_interval(pd.DataFrame({"x": [1.5], "z": [0.3]}), [1])
    assert_close(np.ravel(limits), np.exp(-hazard + np.array([-1.959964, 1.959964]) * se), 2e-5)


@pytest.mark.parametrize("steepness", [0.1, 3.0, 30.0])
def test_interpolation_has_ten_digits(steepness):
    rng, spline = np.random.default_rng(0), fit_table(simulate_table(80))[0].model_.columns.periods
    times, coefs = rng.uniform(0, 15, 400), steepness * rng.normal(size=(20, 4))
    interpolator = CurveInterpolator(times, spline.knots, spline.compute_basis)
    counts = interpolator.count_pieces(coefs, np.zeros(20, np.intp), np.full(20, interpolator.interval_count))
    pieces, weights, node_basis = interpolator.build_rule(counts)
    actual = np.einsum("tm,tim->it", weights, np.exp(coefs @ node_basis[pieces]))
    np.testing.assert_allclose(actual, np.exp(coefs @ spline.compute_basis(times).T), rtol=1e-10)


def test_splitting_rows_and_counting_them_change_nothing():
    table = simulate_table(150, 3)
    model = fit_table(table, time_knots=None)[0]
    halves = pd.concat(
        [table.assign(entry=0.0, time=table["time"] / 3, event=0), table.assign(entry=table["time"] / 3)]
    )
    assert_close(fit_table(halves, halves["entry"], time_knots=None)[0].coef_, model.coef_, 1e-6)
    counts = np.random.default_rng(0).integers(1, 4, len(table))
    repeated = fit_table(table.loc[table.index.repeat(counts)], time_knots=None, ties="breslow")[0]
    counted = fit_table(table, None, {"sample_weight": counts}, time_knots=None, ties="breslow")[0]
    assert_close(counted.summary()[["coef", "se"]], repeated.summary()[["coef", "se"]], 1e-6)


def test_memory_is_proportional_to_the_rows():
    table = simulate_table(20_000, 4, has_ties=False)
    fit_table(table[:200])
    tracemalloc.start()
    fit_table(table, correction="auto")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * len(table)  # rows split at every event would need about 400,000 bytes each


def test_hazard_ratio_over_time_and_test_of_a_constant_effect():
    table = simulate_table(1500, 5, has_ties=False)
    model, y = fit_table(table, time_splines=["x", "z"])
    effect = model.estimate_time_effect("x", KNOTS)
    assert_close(effect, model.summary().iloc[:4][list(effect.columns)])
    assert effect["ci_lower"][0.5] < np.e < effect["ci_upper"][0.5]
    assert effect["ci_lower"][12.0] < 1 < effect["ci_upper"][12.0]
    assert_close(model.estimate_time_effect({"x": 2}, [3.0]), model.estimate_time_effect("x", [3.0]) ** 2)
    assert_close(model.estimate_partial_effect(table, "x", [1], 0, time=3), model.estimate_time_effect("x", [3.0]))
    tests = model.test_terms()
    assert tests["p"]["x (time-varying)"] < 1e-10 < 0.01 < tests["p"]["z (time-varying)"]
    assert tests["df"]["x (time-varying)"] == 3
    constant = ol.Cox(correction=None, formula="x + z").fit(table, y)
    assert ol.compare_nested_models(constant, model)["df"] == 6
    assert model.score(table, y) > constant.score(table, y)
    assert list(fit_table(table)[0].test_proportional_hazards(table, y).index) == ["z", "GLOBAL"]


def test_data_choose_the_smoothness():
    model = fit_table(simulate_table(1500, 5, has_ties=False), time_splines=["x", "z"], time_knots="auto")[0]
    assert model.effective_df_["x over time"] > 4 > 3 > model.effective_df_["z over time"]
    tests = model.test_terms()
    assert tests["p"]["x (time-varying)"] < 1e-10 < 0.01 < tests["p"]["z (time-varying)"]


def test_correction_removes_the_inflation():
    slopes = []
    for seed in range(4):
        study = ol.simulate.cox_study(300, 60, random_state=seed)
        model = ol.Cox(time_splines=["x0"]).fit(study.X, study.y)
        truth, summary = study.coef[1:], model.summary().iloc[4:]
        slopes.append(truth @ summary[["coef", "coef_uncorrected"]].to_numpy() / (truth @ truth))
    corrected, uncorrected = np.mean(slopes, axis=0)
    assert uncorrected > 1.2
    assert corrected == pytest.approx(1, abs=0.12)


def test_imputed_fit_is_near_the_complete_one_and_can_be_saved(tmp_path):
    table = simulate_table(300, 6)
    complete = fit_table(table, correction="auto")[0]
    table.loc[::6, "x"] = np.nan
    model = fit_table(table, correction="auto", imputations=5)[0]
    assert (np.abs(model.coef_ - complete.coef_) < model.summary()["se"]).all()
    model.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    assert_close(
        loaded.predict_survival_function(table[:8], [1, 5]), model.predict_survival_function(table[:8], [1, 5])
    )
    assert_close(
        loaded.predict_survival_interval(table[:8], [1, 5]), model.predict_survival_interval(table[:8], [1, 5])
    )
    assert_close(loaded.estimate_time_effect("x"), model.estimate_time_effect("x"))


def test_level_without_events_has_a_finite_corrected_effect():
    table = simulate_table(200, 7)
    table["x"] = 1.0 * (table.index % 10 == 0)
    table.loc[table["x"] == 1, "event"] = 0
    with pytest.warns(UserWarning, match="x at time"):
        model = fit_table(table, correction="auto")[0]
    assert np.isfinite(model.summary()[["coef", "se"]]).all(axis=None)
    assert np.isfinite(model.predict_survival_function(table[:3], [5])).all()


def test_level_that_leaves_before_the_last_knot_is_an_error():
    table = simulate_table(300, 7)
    table["x"] = 1.0 * ((table.index % 10 == 0) & (table["time"] < 2.6))
    with pytest.raises(InputError, match="almost no information on .*'x at time 12'"):
        fit_table(table, correction="auto")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_splines": ["w"]}, "not a term"),
        ({"time_splines": {"x": 3}}, "list of terms"),
        ({"time_splines": None}, "time_knots needs time_splines"),
        ({"time_knots": 1}, "time_knots"),
        ({"time_knots": [1.0]}, "different finite times"),
        ({"time_knots": [1, 100, 200]}, "between the event times"),
        ({"periods": {"z": [2]}}, "cannot go together"),
        ({"penalty": "ridge"}, "no penalty"),
        ({"ties": "exact"}, "ties='efron'"),
        ({"correction": "replica"}, "does not hold with time_splines"),
        ({"formula": "s(x)", "time_splines": ["s(x)"]}, "use ns"),
    ],
)
def test_unsupported_options_are_errors(options, message):
    with pytest.raises(InputError, match=message):
        fit_table(simulate_table(100), **options)


def test_unsupported_methods_are_errors():
    table = simulate_table(100)
    model, y = fit_table(table)
    with pytest.raises(InputError, match="equation"):
        model.export_equation()
    with pytest.raises(InputError, match="recalibrated"):
        model.recalibrate(table, y)
    with pytest.raises(InputError, match="pass time="):
        model.estimate_partial_effect(table, "x")
    with pytest.raises(InputError, match="same time_knots"):
        ol.compare_nested_models(fit_table(table, time_knots=[0.5, 12])[0], model)


def test_command_line_and_report(tmp_path):
    table = simulate_table(200, 8).assign(arm=np.resize(["A", "B"], 200))
    table.to_csv(tmp_path / "table.csv", index=False)
    arguments = ["fit", tmp_path / "table.csv", "--time", "time", "--event", "event", "--formula", "x + s(z) + arm"]
    arguments += ["--correction", "none", "--time-spline", "arm", "--time-knots", "0.5,2,12", "--treatment", "arm"]
    with pytest.raises(SystemExit) as status:
        main([*map(str, arguments), "--report", str(tmp_path / "report.html")])
    assert not status.value.code
    page = (tmp_path / "report.html").read_text()
    for text in ("Hazard ratio of arm=B over time", "knots at 0.5, 2, 12", "Adjusted, at 12", "--time-spline"):
        assert text in page


def test_plot_draws_the_table():
    model = fit_table(simulate_table(150))[0]
    curve = ol.plots.time_effect(model, "x", ax=Figure().subplots()).lines[-1]
    assert_close(curve.get_xydata(), model.estimate_time_effect("x").reset_index()[["time", "hazard_ratio"]])
