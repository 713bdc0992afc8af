"""Cox regression with a shared frailty."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol
from outlast.models.mixture.frailty_distributions import INTEGRATORS
from outlast.simulate.extended import class_study, frailty_study


def build_table(cluster_count=40, size=5):
    """Return a study with tied times and a column for every role, and its outcome."""
    X, y, ward = frailty_study(cluster_count, size, [0.6, -0.4], variance=0.8)
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "time": np.ceil(20 * y.time) / 20, "event": 1 * y.event})
    table = table.assign(ward=ward, site=rng.integers(3, size=len(y)), shift=rng.normal(0, 0.4, len(y)))
    table["count"] = rng.integers(1, 4, len(y))
    table["entry"] = table["time"] * rng.uniform(0, 0.7, len(y))
    return table, ol.Outcome(table["time"], table["event"])


@pytest.mark.parametrize(("file", "formula", "cluster"), [("kidney", "age + sex", "id"), ("rats", "rx", "litter")])
@pytest.mark.parametrize(
    ("distribution", "method", "r_options"),
    [("gamma", "ml", "'gamma'"), ("lognormal", "reml", "'gaussian'"), ("gamma", "ml", "sparse = FALSE, eps = 1e-9")],
)
def test_estimates_equal_coxph(file, formula, cluster, distribution, method, r_options):
    path, width = get_data_file(f"r_survival/{file}.csv"), formula.count("+") + 1
    expected = evaluate_in_r(
        path,
        f"f <- coxph(Surv(time, status) ~ {formula} + frailty({cluster}, {r_options}), d)",
        estimates=f"c(coef(f)[1:{width}], f$history[[1]]$theta)",
        se=f"sqrt(diag(vcov(f)))[1:{width}]",
    )
    table = pd.read_csv(path)
    model = ol.FrailtyCox(distribution, None, method=method, formula=formula)
    model.fit(table, ol.Outcome(table["time"], table["status"]), cluster=cluster)
    is_dense = "sparse" in r_options  # R's default Hessian is sparse, which moves its standard errors
    assert_close([*model.coef_, model.frailty_variance_], expected["estimates"], 2e-3 if is_dense else 1e-2)
    if is_dense:
        assert_close(model.summary()["se"], expected["se"], 2e-3)


def test_strata_offset_and_delayed_entry_equal_coxph(tmp_path):
    table, _ = build_table()
    table.to_csv(tmp_path / "d.csv")
    terms = "a + b + strata(site) + offset(shift) + frailty(ward, sparse = FALSE, eps = 1e-9)"
    expected = evaluate_in_r(
        tmp_path / "d.csv",
        f"f <- coxph(Surv(entry, time, event) ~ {terms}, d, outer.max = 50)",
        values="c(coef(f)[1:2], sqrt(diag(vcov(f)))[1:2], f$history[[1]]$theta)",
    )
    y = ol.Outcome(table["time"], table["event"], entry=table["entry"])
    model = ol.FrailtyCox(correction=None, formula="a + b").fit(table, y, strata="site", cluster="ward", offset="shift")
    assert_close([*model.coef_, *model.summary()["se"], model.frailty_variance_], expected["values"], 2e-3)


@pytest.mark.parametrize("scale", [1.0, 0.7])
def test_weights_equal_coxph_at_the_same_variance(tmp_path, scale):
    """R's criterion for the variance counts events without their weights, so the variance is given to it."""
    table, y = build_table()
    table["count"] *= scale
    table.to_csv(tmp_path / "d.csv")
    model = ol.FrailtyCox(correction=None, formula="a + b", robust=False)
    model.fit(table, y, strata="site", sample_weight="count", cluster="ward", offset="shift")
    terms = f"a + b + strata(site) + offset(shift) + frailty(ward, sparse = FALSE, theta = {model.frailty_variance_})"
    expected = evaluate_in_r(
        tmp_path / "d.csv",
        f"f <- coxph(Surv(time, event) ~ {terms}, d, weights = count, robust = FALSE)",
        values="c(coef(f)[1:2], sqrt(diag(vcov(f)))[1:2])",
    )
    assert_close([*model.coef_, *model.summary()["se"]], expected["values"], 1e-3)


def test_periods_equal_coxph_on_split_rows(tmp_path):
    table, y = build_table()
    table.to_csv(tmp_path / "d.csv")
    setup = """e <- survSplit(Surv(time, event) ~ ., d, cut = 0.5, episode = "k")
    f <- coxph(Surv(tstart, time, event) ~ I(a * (k == 1)) + I(a * (k == 2)) + b
               + frailty(ward, sparse = FALSE, eps = 1e-9), e, outer.max = 50)"""
    expected = evaluate_in_r(
        tmp_path / "d.csv", setup, values="c(coef(f)[1:3], sqrt(diag(vcov(f)))[1:3], f$history[[1]]$theta)"
    )
    model = ol.FrailtyCox(correction=None, formula="a + b", periods={"a": [0.5]}).fit(table, y, cluster="ward")
    assert_close([*model.coef_, *model.summary()["se"], model.frailty_variance_], expected["values"], 2e-3)
    breslow = ol.FrailtyCox("gamma", None, "breslow", formula="a + b", periods={"a": [0.5]}).fit(
        table, y, cluster="ward"
    )
    assert_close(breslow.predict_frailty(table, y).mean(), 1.0)  # the score equation of the baseline's level
    with pytest.warns(ol.OutlastWarning, match="Not estimable.*a after 99"):
        corrected = ol.FrailtyCox(formula="a + b", periods={"a": [0.5, 99]}).fit(table, y, cluster="ward")
    assert_close(np.delete(corrected.coef_, 2), model.coef_, 0.1)


def test_sampling_weights_do_not_depend_on_their_scale_and_weight_whole_clusters():
    table, y = build_table()
    counts = 1 + table["ward"] % 3
    model, rescaled = (
        ol.FrailtyCox(correction=None, ties="breslow", formula="a + b").fit(table, y, None, factor * counts, "ward")
        for factor in (0.01, 100.5)
    )
    assert_close(rescaled.summary(), model.summary(), 1e-3)
    assert_close(rescaled.parameter_summary(), model.parameter_summary(), 1e-3)
    copies = pd.concat(
        [table[counts > index].assign(ward=lambda d, index=index: d.ward + 100 * index) for index in range(3)]
    )
    repeated = ol.FrailtyCox(correction=None, ties="breslow", formula="a + b")
    repeated.fit(copies, ol.Outcome(copies["time"], copies["event"]), cluster="ward")
    assert_close([*model.coef_, model.frailty_variance_], [*repeated.coef_, repeated.frailty_variance_], 1e-4)
    assert "Standard errors are robust (sandwich)." in model.notes_
    assert not any("likelihood ratio" in note for note in model.notes_)


def test_robust_standard_errors_agree_with_the_jackknife_over_clusters():
    table, y = build_table(80, 4)
    weights = np.random.default_rng(2).uniform(0.5, 3, len(table))

    def fit_rows(rows):
        model = ol.FrailtyCox(correction=None, formula="a + b")
        return model.fit(table[rows], y[rows], sample_weight=weights[rows], cluster="ward")

    jackknife = np.array([fit_rows((table["ward"] != ward).to_numpy()).coef_ for ward in range(80)])
    assert_close(fit_rows(weights > 0).summary()["se"], np.sqrt(79) * jackknife.std(axis=0), 0.1)


@pytest.mark.parametrize("variance", [1e-7, 0.015, 0.3, 2.0])
@pytest.mark.parametrize("name", ["gamma", "lognormal"])
@pytest.mark.parametrize("events", [np.array([0, 3]), np.array([0.4, 2.5])])
def test_integrals_equal_numerical_integration(name, variance, events):
    frailty = stats.gamma(1 / variance, scale=variance) if name == "gamma" else stats.lognorm(variance**0.5)
    hazard, scores = np.array([0.7, 2.0]), np.linspace(-7, 7, 2001)
    z = np.where(scores < 0, frailty.ppf(stats.norm.cdf(scores)), frailty.isf(stats.norm.sf(scores)))[:, None]
    density = z**events * np.exp(-z * hazard) * stats.norm.pdf(scores)[:, None]
    value, mean, gradient = INTEGRATORS[name](variance, events, hazard)
    assert_close([np.exp(value), np.exp(value) * mean], integrate.trapezoid([density, density * z], scores, axis=1))
    moved_value = INTEGRATORS[name](variance + 1e-6, events, hazard).log_likelihood
    np.testing.assert_allclose(gradient, (moved_value - value) / 1e-6, atol=1e-5)


def test_curves_are_those_of_a_new_cluster():
    X, y, cluster = frailty_study(400, 4, [0.5], variance=1.0)
    model = ol.FrailtyCox().fit(X, y, cluster=cluster)
    assert_close(model.predict_survival_function([[0.0]], [0.5, 2])[0], [1 / 1.5, 1 / 3], 0.08)
    assert_close(model.predict_frailty(X, y, cluster).mean(), 1.0, 1e-3)
    with pytest.raises(ol.InputError, match="pass cluster="):
        ol.FrailtyCox().fit(X, y)


def test_the_interval_of_an_absent_frailty_reaches_zero():
    model = ol.FrailtyCox().fit(*class_study(300, [0.5], random_state=1)[:2], cluster=np.arange(300) // 3)
    assert model.parameter_summary()["ci_lower"].iloc[0] == 0 < model.parameter_summary()["ci_upper"].iloc[0]


def test_a_fit_for_prediction_predicts_as_the_full_fit():
    X, y, ward = frailty_study(30, 5, [0.8, -0.5, 0, 0, 0])
    full, short = ol.FrailtyCox().fit(X, y, cluster=ward), ol.FrailtyCox().fit_for_prediction(X, y, cluster=ward)
    assert full.overfitting_.method == "bootstrap"
    assert full.shrinkage_ < 0.97
    np.testing.assert_allclose(*(model.predict_survival_function(X, [0.5, 1]) for model in (short, full)), atol=0.02)
