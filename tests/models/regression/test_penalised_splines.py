"""The formula term s(x), in every regression that has a `Family`."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r

import outlast as ol
from outlast.errors import InputError

FORMULA = "s(x) + z"
GRID = np.linspace(-1.5, 1.5, 7)


def simulate_table(row_count=400, seed=0, curve=lambda x: np.sin(2 * x)):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-2, 2, row_count), rng.normal(size=row_count)
    eta = curve(x) + 0.5 * z
    time, censoring = rng.exponential(size=row_count) * np.exp(-eta), rng.exponential(3, row_count)
    latent = eta + rng.logistic(size=row_count)
    outcomes = {
        "time": np.minimum(time, censoring),
        "event": 1 * (time < censoring),
        "cause": (time < censoring) * rng.choice([1, 2], row_count, p=[0.7, 0.3]),
        "binary": 1 * (latent > 0),
        "grade": np.digitize(latent, [-1, 1]),
        "number": 10 * (eta + rng.normal(size=row_count)),
        "count": rng.poisson(np.exp(eta)),
    }
    return pd.DataFrame({"x": x, "z": z, "arm": rng.choice(["A", "B"], row_count)} | outcomes)


def fit_model(name, table, fit=None, **options):
    y = ol.Outcome(table["time"], table["event"])
    if name in ("CauseSpecificCox", "FineGray"):
        y = ol.Outcome.competing(table["time"], table["cause"])
    elif column := {"Logistic": "binary", "Ordinal": "grade", "Linear": "number", "Poisson": "count"}.get(name):
        y = table[column]
    return getattr(ol, name)(**{"formula": FORMULA} | options).fit(table[["x", "z", "arm"]], y, **(fit or {}))


def estimate_curve(model, table, **options):
    """Return the linear predictor against x = 0 on `GRID`, with its limits."""
    effect = model.estimate_partial_effect(table, "x", GRID, 0, **options)
    return (effect if "difference" in effect else np.log(effect)).to_numpy().T


def test_fixed_smoothness_equals_a_ridge_fit_in_r(tmp_path):
    """R integrates the squared second derivative of its own basis, and solves for the penalty with 4 df."""
    table = simulate_table(250)
    table.to_csv(tmp_path / "table.csv", index=False)
    setup = """
    knots <- quantile(unique(d$x), 0:9 / 9)
    basis <- function(x) ns(x, knots = knots[2:9], Boundary.knots = knots[c(1, 10)])
    nodes <- rep(knots[-10], each = 2) + rep(diff(knots), each = 2) * (1 + c(-1, 1) / sqrt(3)) / 2
    second <- (basis(nodes + 0.01) - 2 * basis(nodes) + basis(nodes - 0.01)) * sqrt(rep(diff(knots), each = 2))
    e <- eigen(crossprod(second), symmetric = TRUE)
    components <- function(x) basis(x) %*% t(t(e$vectors[, 1:8]) / sqrt(e$values[1:8] / e$values[8]))
    Z <- components(d$x)
    fit_at <- function(s) coxph(Surv(time, event) ~ x + z + ridge(Z, theta = s, scale = FALSE), d, eps = 1e-11)
    count_df <- function(s) 9 - s * sum(diag(fit_at(s)$var)[3:10])
    fit <- fit_at(exp(uniroot(function(u) count_df(exp(u)) - 4, c(-8, 8), tol = 1e-9)$root))
    grid <- seq(-1.5, 1.5, 0.5)
    W <- cbind(grid, 0, sweep(components(grid), 2, components(0)))
    """
    expressions = {"curve": "W %*% coef(fit)", "se": "sqrt(diag(W %*% fit$var %*% t(W)))"}
    expected = evaluate_in_r(tmp_path / "table.csv", setup, z="c(coef(fit)[2], sqrt(fit$var[2, 2]))", **expressions)
    model = fit_model("Cox", table, formula="s(x, df=4) + z", correction=None)
    curve, _, upper = estimate_curve(model, table)
    assert_close(model.effective_df_, [4])
    assert_close(curve, expected["curve"])
    assert_close((upper - curve) / 1.959964, expected["se"])
    assert_close(model.summary().loc["z", ["coef", "se"]], expected["z"])


@pytest.mark.parametrize(
    ("name", "effective_df", "coef", "tolerance"),
    [
        ("Linear", 5.9214411, 4.9217131, 1e-5),
        ("Logistic", 4.9506120, 0.5583632, 0.01),
        ("Poisson", 6.2947879, 0.4415961, 0.01),
        ("Cox", 5.9301265, 0.5403588, 0.01),
    ],
)
def test_chosen_smoothness_is_that_of_mgcv(name, effective_df, coef, tolerance):
    """From `gam(y ~ s(x, bs = "cr") + z, family, method = "REML")` in mgcv 1.9, on `simulate_table()`.

    Outside least squares, mgcv also differentiates the information in the penalty, which moves its optimum slightly.
    """
    model = fit_model(name, simulate_table(), correction=None)
    assert_close([model.effective_df_["s(x)"], model.summary()["coef"]["z"]], [effective_df, coef], tolerance)


@pytest.mark.parametrize(
    "name", ["Cox", "CauseSpecificCox", "FineGray", "Parametric", "Logistic", "Ordinal", "Linear", "Poisson"]
)
def test_every_family_finds_the_curve_and_can_be_saved(name, tmp_path):
    table = simulate_table(600, 1)
    model = fit_model(name, table)
    part = model.parts_[0] or None
    curve = estimate_curve(model, table, part=part)[0]
    assert abs(np.corrcoef(curve, np.sin(2 * GRID))[0, 1]) > 0.9
    assert 3 < model.effective_df_.iloc[0] < 8.5
    tests = model.test_terms(part)
    assert list(tests["df"][["x", "x (nonlinear)"]]) == [4, 3]
    assert tests["p"]["x (nonlinear)"] < 1e-3
    assert_close(model.test("s(x)", part), tests.loc["x"])
    assert any("Effective degrees of freedom" in note for note in model.notes_)
    model.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    pd.testing.assert_frame_equal(loaded.test_terms(), model.test_terms())
    pd.testing.assert_frame_equal(loaded.prediction_table(table[:5]), model.prediction_table(table[:5]))


def test_straight_line_is_recovered_and_its_test_has_the_right_size():
    models = [fit_model("Cox", simulate_table(200, seed, lambda x: x / 2), correction=None) for seed in range(100)]
    assert np.median([model.effective_df_.iloc[0] for model in models]) < 1.05
    p = np.array([model.test_terms()["p"]["x (nonlinear)"] for model in models])
    assert np.mean(p < 0.05) <= 0.11
    assert 0.37 < np.mean(p < 0.5) < 0.63


def test_fit_does_not_depend_on_units_or_on_how_rows_are_counted():
    table = simulate_table(200, 2)
    model = fit_model("Logistic", table, correction=None)
    rescaled = fit_model("Logistic", table.assign(x=1e4 * table["x"] + 1e6), correction=None)
    assert_close(rescaled.test_terms(), model.test_terms(), 1e-4)
    doubled = fit_model("Logistic", pd.concat([table, table]), correction=None)
    counted = fit_model("Logistic", table, {"sample_weight": np.full(200, 2)}, correction=None)
    assert_close(counted.effective_df_, doubled.effective_df_, 1e-4)
    weights = np.random.default_rng(0).uniform(0.5, 2, 200)
    small, large = (fit_model("Cox", table, {"sample_weight": scale * weights}) for scale in (1, 1000))
    assert_close(large.effective_df_, small.effective_df_, 1e-3)
    assert_close(large.test_terms()["statistic"], small.test_terms()["statistic"], 1e-3)


def test_copies_within_a_cluster_add_no_degrees_of_freedom():
    table = simulate_table(300, 3)
    copies = table.loc[table.index.repeat(8)]
    clustered = fit_model("Logistic", copies, {"cluster": copies.index.to_numpy()}, correction=None)
    assert_close(clustered.effective_df_, fit_model("Logistic", table, correction=None).effective_df_, 0.05)


def test_other_terms_are_corrected():
    slopes = []
    for seed in range(6):
        study = ol.simulate.cox_study(300, 60, random_state=seed)
        model = ol.Cox(formula=" + ".join([*(f"x{j}" for j in range(58)), "s(x58) + s(x59)"])).fit(study.X, study.y)
        truth = study.coef[:58]
        slopes.append(truth @ model.summary()[["coef", "coef_uncorrected"]][:58].to_numpy() / (truth @ truth))
    corrected, uncorrected = np.mean(slopes, axis=0)
    assert uncorrected > 1.2
    assert corrected == pytest.approx(1, abs=0.1)
    assert model.overfitting_.zeta == pytest.approx((58 + model.effective_df_.sum()) / 300)


def test_imputation_keeps_the_curve():
    table = simulate_table(300, 4)
    table.loc[::5, "x"] = np.nan
    model = fit_model("Cox", table, imputations=5)
    assert np.corrcoef(estimate_curve(model, table)[0], np.sin(2 * GRID))[0, 1] > 0.9
    assert model.test_terms()["p"]["x (nonlinear)"] < 1e-3


def test_interaction_nested_models_and_aic():
    table = simulate_table(400, 5)
    line, curve, both = (fit_model("Cox", table, formula=f, correction=None) for f in ("x + z", FORMULA, "s(x) * arm"))
    assert list(both.effective_df_.index) == ["s(x)", "s(x):arm"]
    assert both.test_terms()["df"]["x:arm"] == 4
    comparison = ol.compare_nested_models(line, curve)
    assert comparison.name == "Wald"
    assert_close(comparison[["statistic", "df", "p"]], curve.test_terms().loc["x (nonlinear)"])
    assert_close(curve.aic_, 2 * (1 + curve.effective_df_.sum() - curve.log_likelihood_))


def test_each_transition_has_the_curve_of_its_own_cox_model():
    table = simulate_table(400, 8)
    y = ol.Outcome.from_transitions(table.index, np.zeros(400), table["time"], table["cause"], censored_value=0)
    model = ol.MultiStateCox(formula=FORMULA, correction=None, robust=False).fit(table, y)
    expected = fit_model("CauseSpecificCox", table, correction=None)
    assert_close([*model.effective_df_, model.aic_], [*expected.effective_df_, expected.aic_], 1e-4)
    assert_close(model.test_terms()["statistic"], expected.test_terms()["statistic"], 1e-4)
    with pytest.raises(InputError, match="shared coefficients"):
        ol.MultiStateCox(formula=FORMULA, shared=["entry -> 1", "entry -> 2"]).fit(table, y)


def test_equation_reproduces_the_predictions():
    table = simulate_table(300, 6)
    model, new = fit_model("Linear", table), pd.DataFrame({"x": [-5.0, -1.2, 0.3, 1.9, 4.0], "z": 0.5})
    (predictor,) = model.export_equation()["predictors"]
    terms = [term["coefficient"] * eval(term["expression"], {"np": np, "x": new}) for term in predictor["terms"]]
    assert_close(predictor["constant"] + sum(terms), model.predict(new), 1e-8)


def test_separating_covariate_leaves_the_curve_estimable():
    table = simulate_table(300, 7)
    table.loc[table.index < 12, ["arm", "binary"]] = ["C", 0]
    with pytest.warns(UserWarning, match="arm=C"):
        model = fit_model("Logistic", table, formula="s(x) + z + arm")
    assert np.isfinite(model.summary()["se"]).all()
    assert model.test_terms()["p"]["x (nonlinear)"] < 0.01


def test_curve_that_separates_the_outcomes_has_no_test():
    table = simulate_table(300).eval("binary = abs(x) > 1")
    with pytest.warns(UserWarning, match="separate the outcomes"):
        model = fit_model("Logistic", table, formula="s(x)")
    assert model.test_terms()["p"].isna().all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Cox", {"penalty": "lasso"}, "cannot go with a penalty"),
        ("CureCox", {}, "cannot fit the penalised spline"),
        ("Cox", {"formula": "s(x):s(z)"}, "two penalised splines"),
        ("Cox", {"formula": "s(x, df=9)"}, "must be below 9"),
        ("Cox", {"formula": "s(x, k=2)"}, "k in"),
        ("Cox", {"formula": "s(x > 0)"}, "3 distinct values"),
        ("Cox", {"formula": "s(arm)"}, "needs numbers"),
    ],
)
def test_unsupported_combinations_are_errors(name, options, message):
    with pytest.raises(InputError, match=message):
        fit_model(name, simulate_table(150), **options)
