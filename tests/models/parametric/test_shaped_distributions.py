"""The generalised gamma and Gompertz models.

Reference values are from flexsurv 2.3.2, as `flexsurvreg(..., control = list(reltol = 1e-16, ndeps = rep(1e-6, k)))`,
with times in years. Its own generalised gamma standard errors are noisy in the third digit, or worse near Q = 0, so
those here are from `optimHess` on its `dgengamma` and `pgengamma`, with steps of about 0.01 standard errors.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import assert_close, get_data_file

import outlast as ol
from outlast.families.distributions import LOG_GAMMA, compute_cumulative_hazard, invert_cumulative_hazard
from outlast.families.parametric import ParametricFamily
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.families.time_distributions import DISTRIBUTIONS

NAMES = ["gengamma", "gompertz"]
# In flexsurv's order: (mu, log sigma, Q) or (shape, log rate), and the coefficients. Then standard errors, and the AIC.
FLEXSURV = {
    ("gengamma", "right"): (
        [-3.6795588928, 0.0846693633, 0.2832149570, 0.0385956150, -0.1122176124],
        [0.4496317172, 0.0659588203, 0.2092745200, 0.0049357896, 0.1895123232],
        -59.670111886,
    ),
    ("gengamma", "entry"): (
        [-3.810486330, 0.202518810, 0.322822800, 0.037641133, -0.253338357],
        [0.4471510040, 0.0551967298, 0.2069315917, 0.0046208278, 0.1706730708],
        -243.68118758,
    ),
    ("gengamma", "interval"): (
        [-4.1606105324, -0.0487650510, -0.3860544846, 0.0414185619, -0.0974015716],
        None,
        574.30313245,
    ),
    ("gompertz", "right"): (
        [-0.1915055065, 3.0358709833, -0.0338606393, 0.1431639444],
        [0.22319952525, 0.37399856752, 0.00490688223, 0.17823536731],
        -51.644147672,
    ),
    ("gompertz", "entry"): (
        [-0.5321527266, 2.8573407943, -0.0280653804, 0.2802046842],
        [0.18224550432, 0.27295375747, 0.00334443734, 0.12476461607],
        -228.53294247,
    ),
    ("gompertz", "interval"): ([-0.2221908976, 3.0829482647, -0.0352519065, 0.1830284966], None, 586.68133129),
}


@pytest.fixture(scope="module")
def veteran():
    table = pd.read_csv(get_data_file("r_survival/veteran.csv"))
    return table.assign(years=table["time"] / 365.25)


def fit_model(name, table, formula="karno + trt", correction=None, fit=None, **options):
    model = ol.Parametric(name, correction, formula=formula, **options)
    return model.fit(table, ol.Outcome(table["years"], table["status"]), **(fit or {}))


def list_flexsurv_parameters(model):
    auxiliary, summary = model.model_.auxiliary, model.summary()
    if model.distribution == "gompertz":
        return np.r_[auxiliary.coef, summary["coef"]], np.r_[auxiliary.se, summary["se"]]
    coef, se = summary["coef"].to_numpy(), summary["se"].to_numpy()
    return np.r_[coef[0], np.log(model.scale_), model.shape_, coef[1:]], np.r_[se[0], auxiliary.se, se[1:]]


@pytest.mark.parametrize(("name", "censoring"), FLEXSURV)
def test_estimates_match_flexsurv(veteran, name, censoring):
    years, event, row_numbers = veteran["years"], veteran["status"] == 1, np.arange(1, len(veteran) + 1)
    y, weights = ol.Outcome(years, event), None
    if censoring == "entry":
        y, weights = ol.Outcome(years, event, entry=years * (row_numbers % 4) / 8), 1 + row_numbers % 3
    elif censoring == "interval":
        lower = years.mask(event, veteran["time"] // 30 * 30 / 365.25)
        y = ol.Outcome.interval(lower, np.where(event, lower + 30 / 365.25, np.inf))
    model = ol.Parametric(name, None, formula="karno + trt").fit(veteran, y, sample_weight=weights)
    (estimates, se), (expected, expected_se, aic) = list_flexsurv_parameters(model), FLEXSURV[name, censoring]
    assert_close([*estimates, model.aic_], [*expected, aic])
    if expected_se is not None:
        assert_close(se, expected_se)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gengamma", [0.949104945, 0.318851908, 12.2034732, 12.0191894, 9155.8638226]),
        ("gompertz", [0.907781725, 0.167544773, 11.0126844, 10.7625341, 9317.4375769]),
    ],
)
def test_extrapolation_matches_flexsurv(name, expected):
    """Survival at 2 and 20 years, the restricted mean to 20 years, the median and the AIC. Here Q is 0.04."""
    table = pd.read_csv(get_data_file("r_survival/rotterdam.csv"))
    model = fit_model(name, table.assign(years=table["dtime"] / 365.25, status=table["death"]), "hormon + nodes + age")
    row = pd.DataFrame({"hormon": [1], "nodes": [2], "age": [60]})
    curve = model.predict_survival_function(row, [2, 20])[0]
    assert_close([*curve, *model.predict_restricted_mean(row, 20), *model.predict_quantile(row), model.aic_], expected)


def test_strata_match_flexsurv(veteran):
    """In R, `karno + sigma(factor(trt))`, and `karno + factor(trt) + shape(factor(trt))`."""
    gamma, gompertz = (fit_model(name, veteran, "karno", fit={"strata": "trt"}) for name in NAMES)
    assert_close(np.log(gamma.scale_), np.cumsum([0.0803866227, 0.0124364619]))
    assert_close([gamma.shape_, *gamma.coef_, gamma.aic_], [0.2766964052, 0.0386285747, -59.328862247])
    assert_close(gompertz.shape_, np.cumsum([0.1847714577, -0.5061551062]))
    assert_close(np.log(gompertz.rate_), np.cumsum([3.0367587092, 0.3026635723]))
    assert_close([*gompertz.coef_, gompertz.aic_], [-0.0333483978, -50.645511285])
    assert list(gamma.parameter_summary().index) == ["scale (1)", "scale (2)", "Q"]


@pytest.mark.parametrize("shape", [-5.0, -0.3, -0.051, -0.049, 0.01, 0.049, 0.051, 0.21, 1.0, 5.0])
def test_log_gamma_matches_the_incomplete_gamma_function(shape):
    z = np.linspace(-6, 6, 121)
    hazard = compute_cumulative_hazard(LOG_GAMMA, z, shape)
    expected = (special.gammaincc if shape > 0 else special.gammainc)(shape**-2, shape**-2 * np.exp(shape * z))
    np.testing.assert_allclose(np.exp(-hazard), expected, rtol=1e-10, atol=1e-200)
    assert_close(invert_cumulative_hazard(LOG_GAMMA, hazard[hazard > 1e-9], shape) + 7, z[hazard > 1e-9] + 7, 1e-9)
    tails = compute_cumulative_hazard(LOG_GAMMA, np.r_[-np.inf, -200, -50, 50, np.inf], shape)
    assert tails[0] == 0
    assert (np.diff(tails) >= 0).all()


def test_log_gamma_is_normal_at_zero():
    z = np.linspace(-40, 40, 81)
    assert_close(compute_cumulative_hazard(LOG_GAMMA, z, 0.0), -special.log_ndtr(-z), 1e-9)


@pytest.mark.parametrize("stratum_count", [0, 2])
@pytest.mark.parametrize("name", NAMES)
def test_derivatives_under_every_kind_of_censoring(name, stratum_count):
    rng, row_count = np.random.default_rng(0), 80
    time, kind = rng.weibull(1.3, row_count) + 0.01, np.arange(row_count) % 5
    lower = time * np.select([kind == 1, kind == 2], [0.6, 0.0], 1.0)
    y = ol.Outcome.interval(lower, np.where(kind == 3, np.inf, time)).replace(entry=0.2 * ((lower > 0.2) & (kind == 4)))
    baseline = ParametricBaseline(DISTRIBUTIONS[name], np.zeros(1), stratum_count)
    strata = rng.integers(2, size=row_count) if stratum_count else None
    family = ParametricFamily(baseline, y, rng.uniform(0.5, 2, row_count), strata, rng.normal(0, 0.2, row_count))
    X, eta = rng.standard_normal((row_count, 2)), rng.normal(0, 0.2, row_count)
    point = family.evaluate(eta)
    assert np.abs(point.gamma[baseline.shape_indices]).max() < baseline.distribution.shape.limit
    pairs = [(family.evaluate(eta + 1e-3 * column), family.evaluate(eta - 1e-3 * column)) for column in X.T]
    assert_close(X.T @ point.gradient, [(above.loss - below.loss) / 2e-3 for above, below in pairs], 1e-4)
    hessian = [X.T @ (above.gradient - below.gradient) / 2e-3 for above, below in pairs]
    np.testing.assert_allclose(family.compute_information(X, point), hessian, rtol=1e-3, atol=1e-2)
    assert_close(family.compute_score_residuals(X, point).sum(axis=0), -X.T @ point.gradient, 1e-3)
    above, below = (family.compute_row_losses(point, slice(None), eta + step) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(point.gradient, (above - below) / 2e-5, atol=1e-6)


def test_negative_gompertz_shape_has_a_plateau(veteran):
    model = fit_model("gompertz", veteran, "karno")
    row = pd.DataFrame({"karno": [100]})
    plateau = np.exp(model.rate_ * np.exp(100 * model.coef_[0]) / model.shape_)
    assert_close(model.predict_survival_function(row, [1e4])[0], plateau)
    assert model.predict_quantile(row, 1 - plateau / 2)[0] == np.inf
    assert_close(model.predict_survival_function(row, model.predict_quantile(row, 1 - 2 * plateau)), 2 * plateau)
    assert_close(np.diff([model.predict_restricted_mean(row, until)[0] for until in (200, 300)]), 100 * plateau, 1e-3)
    assert "plateau" in " ".join(model.notes_)
    assert "plateau" in " ".join(model.prediction_notes(row))


def test_offset_is_on_the_scale_of_the_coefficients(veteran):
    for name in NAMES:
        plain, shifted = (fit_model(name, veteran, fit={"offset": o}) for o in (None, 0.01 * veteran["karno"].values))
        assert_close(shifted.coef_ + np.array([0.01, 0]), plain.coef_)
        assert_close(shifted.parameter_summary(), plain.parameter_summary(), 1e-4)


@pytest.mark.parametrize("options", [{}, {"penalty": "ridge"}, {"penalty": "lasso"}, {"robust": True}])
@pytest.mark.parametrize("name", NAMES)
def test_default_fit_is_saved_with_its_curves(veteran, name, options, tmp_path):
    table = veteran.assign(site=np.where(np.arange(len(veteran)) < 4, "small", veteran["trt"].astype(str)))
    table["age"] = table["age"].mask((np.arange(len(table)) % 7 == 0) & (not options))
    model = fit_model(name, table, "karno + age + celltype", "auto", {"strata": "site"}, imputations=5, **options)
    with pytest.warns(ol.PrivacyWarning):
        model.save(tmp_path / "model.outlast")
    loaded, rows, times = ol.load(tmp_path / "model.outlast"), table[4::30], [0.1, 0.5]
    curves, (lower, upper) = model.predict_survival_function(rows, times), model.predict_survival_interval(rows, times)
    assert ((lower <= curves) & (curves <= upper) & (lower < upper)).all()
    assert_close(loaded.predict_survival_interval(rows, times), (lower, upper), 1e-3)  # by forward differences
    retained = model.parameter_summary().filter(regex="^(?!.*small)", axis=0)
    pd.testing.assert_frame_equal(loaded.parameter_summary(), retained)


@pytest.mark.parametrize(
    ("reduced", "full", "df"),
    [
        ("exponential", "weibull", 1),
        ("exponential", "gompertz", 1),
        ("exponential", "gengamma", 2),
        ("weibull", "gengamma", 1),
        ("lognormal", "gengamma", 1),
    ],
)
def test_special_case_is_nested(veteran, reduced, full, df):
    models = [fit_model(name, veteran) for name in (reduced, full)]
    exact = ol.compare_nested_models(*models)
    assert (exact.name, exact["df"]) == ("likelihood ratio", df)
    assert_close(exact["statistic"], exact["aic_reduced"] - exact["aic_full"] + 2 * df)
    corrected = fit_model(full, veteran, correction="auto")
    wald, auxiliary = ol.compare_nested_models(models[0], corrected), corrected.model_.auxiliary
    assert (wald.name, wald["df"]) == ("Wald", df)
    if df == 1:
        index = -1 if full == "gengamma" else 0
        assert_close(wald["statistic"], ((auxiliary.coef[index] - (reduced == "weibull")) / auxiliary.se[index]) ** 2)
    with pytest.raises(ol.InputError, match="not nested: distribution is"):
        ol.compare_nested_models(*reversed(models))


def test_many_covariates_need_the_prior_on_q():
    study = ol.simulate.cox_study(120, 40)
    with pytest.raises(ol.ConvergenceError, match="no maximum: it keeps rising as Q diverges"):
        ol.Parametric("gengamma", None).fit(study.X, study.y)
    model = ol.Parametric("gengamma").fit(study.X, study.y)
    assert np.isfinite(model.summary()["se"]).all()
    assert "normal prior" in " ".join(model.notes_)


@pytest.mark.parametrize(("name", "times"), [("gompertz", [3, 1, 2]), ("gompertz", [2] * 3), ("gengamma", [2] * 3)])
def test_times_that_can_be_fitted_exactly_are_rejected(name, times):
    with pytest.raises(ol.ConvergenceError):
        ol.Parametric(name).fit([[2], [0], [1]], ol.Outcome(times, [1, 1, 1]))
