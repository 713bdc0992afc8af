"""Offsets, strata, periods and penalties in `Parametric`, alone and in combination."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_close, evaluate_in_r

import outlast as ol
from outlast.simulate import cox_study

SCALE_DISTRIBUTIONS = ["weibull", "lognormal", "loglogistic"]
ALL_DISTRIBUTIONS = ["exponential", *SCALE_DISTRIBUTIONS, "gengamma", "gompertz", "spline"]
R_RIGHT = "Surv(time, event)"
R_INTERVAL = "Surv(ifelse(lower == 0, NA, lower), ifelse(is.finite(upper), upper, NA), type = 'interval2')"
ROLES = {"strata": "site", "offset": "shift"}
TIMES = [0.5, 2.0, 6.0]


@pytest.fixture(scope="module")
def table():
    """A Weibull study with the log time ratios 0.5 and -0.3, an offset, and a scale for each site."""
    rng, row_count = np.random.default_rng(0), 300
    x, z, shift = rng.normal(1, 1, row_count), rng.integers(2, size=row_count), rng.normal(0.3, 0.4, row_count)
    site = rng.integers(3, size=row_count)
    time = np.exp(0.5 + 0.5 * x - 0.3 * z + shift) * rng.exponential(size=row_count) ** np.array([0.5, 0.8, 1.2])[site]
    censoring = rng.uniform(1, 15, row_count)
    time, event = np.minimum(time, censoring), time < censoring
    is_exact = rng.random(row_count) < 0.3
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "shift": shift,
            "site": np.array(["a", "b", "c"])[site],
            "time": time,
            "event": event.astype(int),
            "entry": time * rng.uniform(-0.5, 0.7, row_count).clip(0),
            "lower": np.where(event & ~is_exact, np.floor(time), time),
            "upper": np.where(event, np.where(is_exact, time, np.ceil(time)), np.inf),
            "count": rng.integers(1, 4, row_count),
            "family": np.arange(row_count) // 4,
        }
    )


@pytest.fixture(scope="module")
def table_file(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("parametric") / "table.csv"
    table.to_csv(path, index=False)
    return path


def build_outcome(table, censoring="right"):
    if censoring == "interval":
        return ol.Outcome.interval(table.lower, table.upper)
    return ol.Outcome(table.time, table.event, entry=table.entry if censoring == "entry" else None)


def fit_mle(distribution, table, y, formula="x + z", periods=None, **roles):
    return ol.Parametric(distribution, None, formula=formula, periods=periods).fit(table, y, **roles)


@pytest.mark.parametrize("distribution", SCALE_DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("censoring", "formula", "roles", "r_arguments"),
    [
        ("right", "x + z", {}, ""),
        ("right", "x + z - 1", {}, ""),
        ("right", "x + z + site", {"cluster": "family"}, ", cluster = family"),
        ("interval", "x + z", {"sample_weight": "count"}, ", weights = count"),
    ],
)
def test_strata_and_offset_equal_survreg(table, table_file, distribution, censoring, formula, roles, r_arguments):
    r_formula = f"{R_RIGHT if censoring == 'right' else R_INTERVAL} ~ {formula} + offset(shift) + strata(site)"
    expected = evaluate_in_r(
        table_file,
        f"f <- survreg({r_formula}, d, dist = '{distribution}', rel.tolerance = 1e-13{r_arguments})",
        coef="coef(f)",
        se="sqrt(diag(vcov(f)))[seq_along(coef(f))]",
        scale="f$scale",
        log_scale_se="tail(sqrt(diag(vcov(f))), 3)",
        likelihood="c(f$loglik[2], 2 * (nrow(f$var) - f$loglik[2]))",
        quantile="exp(f$linear.predictors + f$scale[factor(d$site)] * "
        "survreg.distributions[[survreg.distributions[[f$dist]]$dist]]$quantile(0.3))",
    )
    model = fit_mle(distribution, table, build_outcome(table, censoring), formula, **ROLES, **roles)
    assert_close(model.summary()["coef"], expected["coef"])
    assert_close(model.summary()["se"], expected["se"])
    assert_close(model.scale_[["a", "b", "c"]], expected["scale"])
    scales = model.parameter_summary().loc[["scale (a)", "scale (b)", "scale (c)"]]
    assert_close(np.log(scales.ci_upper / scales.estimate) / stats.norm.ppf(0.975), expected["log_scale_se"])
    assert_close([model.log_likelihood_, model.aic_], expected["likelihood"])
    assert_close(model.predict_quantile(table, 0.3), expected["quantile"])


def test_exponential_equals_poisson_regression_with_an_intercept_for_each_stratum(table, table_file):
    expected = evaluate_in_r(
        table_file,
        "f <- glm(event ~ 0 + site + x + z + offset(log(time - entry) - shift), poisson, d, count, epsilon = 1e-14)",
        coef="-coef(f)",
        se="sqrt(diag(vcov(f)))",
    )
    model = fit_mle("exponential", table, build_outcome(table, "entry"), sample_weight="count", **ROLES)
    intercepts = model.parameter_summary()
    assert_close([*model.intercept_, *model.coef_], expected["coef"])
    intercept_se = (intercepts.ci_upper - intercepts.estimate) / stats.norm.ppf(0.975)
    assert_close([*intercept_se, *model.summary()["se"]], expected["se"])
    assert_close(model.hazard_ratios()["coef"], -model.coef_)


@pytest.mark.parametrize("correction", [None, "auto"])
@pytest.mark.parametrize("distribution", ["exponential", "weibull", "lognormal"])
def test_offset_rescales_time(table, distribution, correction):
    factors, template = np.exp(-table["shift"]), ol.Parametric(distribution, correction, formula="x + z")
    rescaled_y = ol.Outcome(table.time * factors, table.event, entry=table.entry * factors)
    expected = template.fit(table, rescaled_y).summary()
    summary = template.fit(table, build_outcome(table, "entry"), offset="shift").summary()
    # The bootstrap's folds depend on the order of the times.
    is_resampled = template.overfitting_.method == "bootstrap"
    assert_close(summary[["coef", "se"]], expected[["coef", "se"]], 0.02 if is_resampled else 1e-5)


def test_spline_offset_is_on_the_log_hazard(table):
    y = build_outcome(table, "interval")
    full = fit_mle("spline", table, y, strata="site")
    table = table.assign(shift=full.coef_[1] * table.z)
    reduced = fit_mle("spline", table, y, "x", **ROLES)
    assert_close([*reduced.coef_, reduced.log_likelihood_], [full.coef_[0], full.log_likelihood_])
    assert_close(reduced.predict_survival_function(table, TIMES), full.predict_survival_function(table, TIMES))


def test_spline_has_a_baseline_for_each_stratum():
    rng = np.random.default_rng(1)
    X, strata = rng.standard_normal((6000, 1)), rng.integers(2, size=6000)
    shapes = np.array([0.7, 2.0])
    time = (rng.exponential(size=6000) * np.exp(-0.5 * X[:, 0] - strata)) ** (1 / shapes[strata])
    model = ol.Parametric("spline").fit(X, ol.Outcome(time, np.ones(6000)), strata=strata)
    assert_close(model.coef_, 0.5, 0.06)
    times = np.array([0.3, 0.6, 1.0])
    expected = np.exp(-np.exp([[0.0], [1.0]]) * times ** shapes[:, None])
    np.testing.assert_allclose(model.predict_survival_function([[0.0]] * 2, times, strata=[0, 1]), expected, atol=0.02)


@pytest.mark.parametrize("distribution", ALL_DISTRIBUTIONS)
def test_periods_equal_episodes_with_a_centred_interaction(table, distribution):
    cut = 2.0
    model = fit_mle(distribution, table, build_outcome(table), periods={"x": [cut]}, **ROLES)
    centred = table.x - table.x.mean()
    early = table.assign(
        entry=0.0, time=table.time.clip(upper=cut), event=table.event * (table.time <= cut), early=centred, late=0.0
    )
    late = table.assign(entry=cut, early=0.0, late=centred)[table.time > cut]
    episodes = pd.concat([early, late], ignore_index=True)
    expected = fit_mle(distribution, episodes, build_outcome(episodes, "entry"), "early + late + z", **ROLES)
    assert_close([*model.coef_, model.log_likelihood_], [*expected.coef_, expected.log_likelihood_])
    assert_close(model.coef_covariance_, expected.coef_covariance_)
    row = late.index[0]
    path = pd.concat([early.loc[[row]], late.loc[[row]]])
    assert_close(
        model.predict_survival_function(table.loc[[row]], TIMES)[0],
        expected.predict_survival_path(path, [0, cut], TIMES),
    )
    for share in (0.1, 0.8):
        quantiles = model.predict_quantile(table[:8], share)
        assert_close(model.predict_survival_function(table[:8], quantiles).diagonal(), 1 - share, 1e-4)


def test_periods_take_intervals_only_between_the_cuts(table):
    y = build_outcome(table, "interval")
    constant = fit_mle("weibull", table, y)
    by_period = fit_mle("weibull", table, y, periods={"x": [2]})
    assert 0 < by_period.log_likelihood_ - constant.log_likelihood_ < 5
    with pytest.raises(ol.InputError, match=r"cut at 2\.5, inside the censoring interval of \d+ rows"):
        fit_mle("weibull", table, y, periods={"x": [2.5]})


@pytest.mark.parametrize("options", [{}, {"penalty": "lasso", "alpha": 0.02}, {"penalty": "ridge", "alpha": 0.1}])
@pytest.mark.parametrize("distribution", ["exponential", *SCALE_DISTRIBUTIONS, "gompertz"])
def test_frequency_weights_equal_repeated_rows(table, distribution, options):
    template = ol.Parametric(distribution, None, formula="x + z", periods={"x": [2]}, **options)
    repeated = table.loc[table.index.repeat(table["count"])]
    expected = template.fit(repeated, build_outcome(repeated, "entry"), **ROLES).summary()
    expected_curves = template.predict_survival_function(table[:5], TIMES)
    model = template.fit(table, build_outcome(table, "entry"), sample_weight="count", **ROLES)
    assert_close(model.summary()[["coef", "se"]], expected[["coef", "se"]], 1e-4)
    assert_close(model.predict_survival_function(table[:5], TIMES), expected_curves, 1e-4)


@pytest.mark.parametrize(("penalty", "l1_ratio"), [("lasso", 1.0), ("elasticnet", 0.5), ("ridge", 0.0)])
@pytest.mark.parametrize("width", [20, 150])
def test_penalised_weibull_satisfies_the_kkt_conditions(penalty, l1_ratio, width):
    study, alpha = cox_study(120, width, censoring=0.3), 0.15
    X, y = study.X, study.y
    model = ol.Parametric(correction=None, penalty=penalty, alpha=alpha).fit(X, y)
    z = (np.log(y.time) - model.intercept_ - X @ model.coef_) / model.scale_
    residuals = y.event - np.exp(z)
    log_shape_score = np.mean(residuals * model.shape_ * np.log(y.time) + y.event)
    np.testing.assert_allclose([residuals.mean(), log_shape_score], 0, atol=1e-6)
    coef = -model.coef_ / model.scale_ * X.std(axis=0)
    scores = X.T @ residuals / len(X) / X.std(axis=0) - alpha * (1 - l1_ratio) * coef
    is_selected = coef != 0
    assert is_selected.any()
    np.testing.assert_allclose(scores[is_selected], alpha * l1_ratio * np.sign(coef[is_selected]), atol=1e-4)
    assert (np.abs(scores[~is_selected]) <= alpha * l1_ratio + 1e-4).all()
    assert_close(model.hazard_ratios()["coef"], -model.coef_ / model.scale_)
    assert np.isnan(model.aic_)


def test_lasso_path_holds_log_time_ratios():
    study = cox_study(200, 10)
    model = ol.Parametric("lognormal", penalty="lasso").fit(study.X, study.y)
    selected = model.path_.iloc[np.abs(model.path_.index - model.alpha_).argmin()]
    assert_close(selected, model.summary().loc[selected.index, "coef"])


def test_corrected_ridge_recovers_the_shape_and_an_unpenalised_time_ratio():
    shapes, effects, errors = [], [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = np.column_stack([rng.integers(2, size=300), rng.standard_normal((300, 300))])
        eta = X @ np.r_[0.6, rng.standard_normal(300) / 300**0.5]
        time = (rng.exponential(size=300) * np.exp(-eta)) ** 0.5  # the shape is 2
        model = ol.Parametric(penalty="ridge", randomized=["x0"]).fit(X, ol.Outcome(time.clip(max=1.5), time < 1.5))
        assert (model.penalty_, model.overfitting_.method) == ("ridge", "replica")
        shapes.append(model.shape_)
        effects.append(model.coef_[0])
        errors.append(model.summary().loc["x0", "se"])
    assert_close(np.median(shapes), 2.0, 0.15)
    assert abs(np.mean(effects) + 0.3) < 3 * np.mean(errors) / 12**0.5
    assert 0.5 < np.std(effects) / np.mean(errors) < 1.5


@pytest.mark.parametrize("penalty", ["auto", "ridge", "lasso"])
@pytest.mark.parametrize(
    ("distribution", "censoring"), [("loglogistic", "entry"), ("exponential", "right"), ("spline", "interval")]
)
def test_features_combine_and_survive_saving(table, distribution, censoring, penalty, tmp_path):
    y, roles = build_outcome(table, censoring), ROLES | {"cluster": "family", "sample_weight": "count"}
    options = {"formula": "x + z", "periods": {"z": [2]}}
    expected = ol.Parametric(distribution, None, **options).fit(table, y, **roles)
    incomplete = table.assign(x=table.x.where(table.index % 12 > 0))
    model = ol.Parametric(distribution, penalty=penalty, imputations=5, **options).fit(incomplete, y, **roles)
    assert (np.abs(model.coef_ - expected.coef_) < 2.5 * np.sqrt(expected.coef_covariance_.diagonal())).all()
    curves = model.predict_survival_function(table, TIMES)
    assert np.abs(curves - expected.predict_survival_function(table, TIMES)).mean() < 0.03
    model.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    assert_close(loaded.predict_survival_function(table, TIMES), curves, 1e-12)
    lower, upper = loaded.predict_survival_interval(table[:20], TIMES)
    assert ((lower <= curves[:20]) & (curves[:20] <= upper)).all()
    assert 0.02 < np.median(upper - lower) < 0.3


@pytest.mark.parametrize("distribution", ["weibull", "exponential", "spline"])
def test_model_file_omits_the_parameters_of_a_small_stratum(table, distribution, tmp_path):
    table = table.assign(site=table.site.where(~table.index.isin(table.index[table.event == 1][:4]), "ab"))
    model = fit_mle(distribution, table, build_outcome(table), strata="site")
    with pytest.warns(ol.PrivacyWarning):
        model.save(tmp_path / "model.outlast")
    loaded, rows = ol.load(tmp_path / "model.outlast"), table[table.site != "ab"]
    assert_close(loaded.predict_survival_function(rows, TIMES), model.predict_survival_function(rows, TIMES), 1e-12)
    assert_close(loaded.predict_survival_interval(rows, TIMES), model.predict_survival_interval(rows, TIMES), 1e-3)
    expected = model.parameter_summary()
    pd.testing.assert_frame_equal(
        loaded.parameter_summary(), expected.loc[["(ab)" not in name for name in expected.index]]
    )
    assert len(loaded.model_.parameters.nuisance) < len(model.model_.parameters.nuisance)
    assert loaded.aic_ == model.aic_


def test_undefined_combinations_are_rejected(table):
    y = build_outcome(table)
    with pytest.raises(ol.InputError, match="at least 2 distinct event times, and these have fewer: 'c'"):
        fit_mle("weibull", table, ol.Outcome(table.time, table.event * (table.site != "c")), strata="site")
    with pytest.raises(ol.InputError, match="an intercept for each stratum of 'site'"):
        fit_mle("exponential", table, y, "x - 1", strata="site")
    with pytest.raises(ol.InputError, match="periods needs a model with an intercept"):
        fit_mle("weibull", table, y, "x - 1", periods={"x": [2]})
    with pytest.raises(ol.InputError, match="hazard ratios differ between strata"):
        fit_mle("weibull", table, y, strata="site").hazard_ratios()


@pytest.mark.parametrize("penalty", ["auto", "ridge"])
def test_log_normal_notes_do_not_mention_hazard_ratios(penalty):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4))
    y = ol.Outcome(np.exp(X[:, 0] + rng.normal(size=60)), rng.random(60) < 0.8)
    notes = " ".join(ol.Parametric("lognormal", penalty=penalty).fit(X, y).notes_)
    assert "divided by the scale" in notes
    assert "hazard ratio" not in notes
