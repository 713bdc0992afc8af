"""Models with no covariates, with default options and with `correction=None`."""

import json

import numpy as np
import pandas as pd
import pytest
from support import assert_close, build_table_b, evaluate_in_r

import outlast as ol

TIMES = [10, 20, 40, 61]
with_each_correction = pytest.mark.parametrize("correction", ["auto", None])


@pytest.fixture(scope="module")
def table():
    table = build_table_b()
    return table.assign(o=table.age / 20, site=["a", "b"] * 7, grade=table.age // 15 - 3, id=np.arange(14) // 2)


@pytest.fixture(scope="module")
def table_file(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("null") / "table.csv"
    table.to_csv(path, index=False)
    return path


@pytest.fixture
def y(table):
    return ol.Outcome(table.time, table.event)


@pytest.fixture
def reload_model(tmp_path):
    def save_and_load(model):
        model.save(tmp_path / "model.outlast")
        return ol.load(tmp_path / "model.outlast")

    return save_and_load


@with_each_correction
def test_weibull_intercept_and_scale(table, y, correction, reload_model):
    model = reload_model(ol.Parametric(formula="1", correction=correction).fit(table, y))
    assert_close([model.intercept_, model.scale_], [3.831098, 0.7379295])
    assert list(model.summary().index) == ["intercept"]
    assert model.score(table, y) == 0.5


@pytest.mark.parametrize("distribution", ["exponential", "lognormal", "loglogistic"])
def test_parametric_equals_survreg(table, table_file, y, distribution):
    expected = evaluate_in_r(
        table_file, f'f <- survreg(Surv(time, event) ~ 1, d, dist = "{distribution}")', coef="coef(f)",
        se="sqrt(vcov(f)[1, 1])", aic="AIC(f)", median='predict(f, type = "quantile", p = 0.5)',
    )  # fmt: skip
    model = ol.Parametric(distribution).fit(table[[]], y)
    assert_close(model.summary().loc["intercept", ["coef", "se"]], [*expected["coef"], *expected["se"]])
    assert_close(model.aic_, expected["aic"])
    assert_close(model.predict_quantile(table), expected["median"])


@with_each_correction
def test_cox_baseline_and_limits_equal_survfit(table, table_file, y, correction, reload_model):
    expected = evaluate_in_r(
        table_file, "f <- coxph(Surv(time, event) ~ 1, d); s <- summary(survfit(f), times = c(10, 20, 40, 61))",
        survival="s$surv", lower="s$lower", loglik="f$loglik", residuals="residuals(f)",
    )  # fmt: skip
    model = reload_model(ol.Cox(formula="1", correction=correction).fit(table, y))
    assert_close(model.predict_survival_function(table[:1], TIMES)[0], expected["survival"])
    assert_close(model.predict_survival_interval(table[:1], TIMES)[0][0], expected["lower"])
    assert_close(model.log_likelihood_, expected["loglik"])
    assert_close(model.residuals(table, y), expected["residuals"])
    assert model.summary().empty
    with pytest.raises(ol.InputError, match="no covariates"):
        model.test_proportional_hazards(table, y)


@pytest.mark.parametrize("formula", ["1", None])
def test_offset_only_cox_has_the_baseline_of_coxph(table, table_file, y, formula):
    expected = evaluate_in_r(
        table_file, "f <- coxph(Surv(time, event) ~ offset(o), d)", loglik="f$loglik",
        hazard="sapply(c(10, 20, 40, 61), function(u) with(d, sum(sapply(time[event & time <= u], "
        "function(t) 1 / sum(exp(o[time >= t]))))))",
        concordance="concordance(Surv(time, event) ~ I(-o), d)$concordance",
    )  # fmt: skip
    model = ol.Cox(formula=formula, correction=None).fit(table[["o"]], y, offset="o")
    survival = np.exp(-np.outer(np.exp(table.o), expected["hazard"]))
    assert_close(model.predict_survival_function(table, TIMES), survival)
    assert_close(model.log_likelihood_, expected["loglik"])
    assert_close(model.score(table, y), expected["concordance"])
    # By default the steps are smoothed within blocks of events, which keeps their total.
    default = ol.Cox(formula=formula).fit(table[["o"]], y, offset="o")
    assert_close(default.predict_survival_function(table, TIMES[-1:]), survival[:, -1:])


def test_out_of_core_cox_equals_in_memory_fit(table, y, tmp_path):
    table.to_parquet(tmp_path / "table.parquet")
    options = {"strata": "site", "offset": "o"}
    model = ol.Cox(formula="1").fit(ol.scan_parquet(tmp_path / "table.parquet", chunk_rows=5), y, **options)
    expected = ol.Cox(formula="1").fit(table, y, **options)
    assert_close(model.predict_survival_function(table, TIMES), expected.predict_survival_function(table, TIMES))


@with_each_correction
@pytest.mark.parametrize("offset", [None, "o"])
@pytest.mark.parametrize(
    ("estimator", "column", "call"),
    [(ol.Logistic, "event", "glm(event ~ {}, binomial, d, epsilon = 1e-14)"), (ol.Linear, "time", "lm(time ~ {}, d)")],
)
def test_intercept_equals_r(table, table_file, estimator, column, call, offset, correction, reload_model):
    setup = "f <- " + call.format("offset(o)" if offset else "1")
    expected = evaluate_in_r(
        table_file, setup, row="coef(summary(f))[c(1, 2, 4)]", fitted="fitted(f)", loglik="logLik(f)"
    )
    model = reload_model(estimator(formula="1", correction=correction).fit(table, table[column], offset=offset))
    assert_close(model.summary().loc["intercept", ["coef", "se", "p"]], expected["row"])
    assert_close(model.prediction_table(table).iloc[:, -1], expected["fitted"])
    assert_close(model.log_likelihood_, expected["loglik"])


def test_ordinal_equals_polr(table, table_file):
    setup = "f <- MASS::polr(factor(grade) ~ 1, d, Hess = TRUE, control = list(reltol = 1e-16))"
    expected = evaluate_in_r(table_file, setup, thresholds="f$zeta", se="sqrt(diag(vcov(f)))")
    model = ol.Ordinal("logit", formula="1").fit(table, table.grade)
    assert_close(model.thresholds_, expected["thresholds"], 1e-4)
    assert_close(model.summary()["se"], expected["se"], 1e-4)
    assert_close(model.predict_proba(table[:1])[0], np.bincount(table.grade) / 14)


@pytest.fixture(scope="module")
def large_table():
    rng = np.random.default_rng(1)
    row_count = 400
    frailty = rng.gamma(2, 0.5, row_count // 5).repeat(5)
    time = rng.exponential(1 / frailty)
    return pd.DataFrame({"time": time, "cause": rng.integers(0, 3, row_count), "id": np.arange(row_count) // 5})


@pytest.mark.parametrize("estimator", [ol.CauseSpecificCox, ol.FineGray])
def test_incidence_is_close_to_aalen_johansen(large_table, estimator, reload_model):
    y = ol.Outcome.competing(large_table.time, large_table.cause)
    times = [0.2, 1, 2]
    model = reload_model(estimator(formula="1").fit(large_table, y))
    expected = ol.AalenJohansen().fit(y).predict_cumulative_incidence(large_table[:1], times, 1)
    assert_close(model.predict_cumulative_incidence(large_table[:1], times, 1), expected, 0.01)
    lower, upper = model.predict_survival_interval(large_table[:1], times)
    assert (lower < upper).all()


def test_frailty_variance_equals_coxph(large_table, tmp_path):
    large_table.to_csv(tmp_path / "table.csv", index=False)
    setup = "f <- coxph(Surv(time, cause > 0) ~ frailty(id, eps = 1e-10), d, outer.max = 50)"
    expected = evaluate_in_r(tmp_path / "table.csv", setup, variance="f$history[[1]]$theta")
    y = ol.Outcome(large_table.time, large_table.cause > 0)
    assert_close(
        ol.FrailtyCox(formula="1").fit(large_table, y, cluster="id").frailty_variance_, expected["variance"], 1e-3
    )


def test_cured_fraction_equals_proportion_censored_after_last_event(large_table):
    cured = large_table.cause == 0
    y = ol.Outcome(large_table.time.where(~cured, 1000), ~cured)
    assert_close(ol.CureCox(formula="1").fit(large_table, y).cured_fraction_, cured.mean(), 1e-3)


def test_interval_censored_cox_is_turnbulls_estimate(large_table):
    lower = np.floor(large_table.time.clip(upper=4))
    y = ol.Outcome.interval(lower, (lower + 1).where(lower < 4))
    survival = ol.Cox(formula="1").fit(large_table, y).predict_survival_function(large_table[:1], [4])
    assert_close(survival[0], [(lower == 4).mean()], 1e-4)


def test_latent_classes_need_covariates(table, y):
    with pytest.raises(ol.InputError, match="identified only by the effects of covariates"):
        ol.LatentClassCox(formula="1").fit(table, y)


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--time", "time", "--event", "event", "--offset", "o"), "0 covariates"),
        (("--time", "time", "--event", "event", "--model", "parametric"), "3.831"),
        (("--outcome", "event", "--model", "logistic"), "0.588"),
    ],
)
def test_command_line_fits_reports_predicts_and_evaluates(run_cli, table_file, tmp_path, arguments, expected):
    fit = run_cli("fit", table_file, *arguments, "--formula", "1", "--out", "model.outlast", "--report", "page.html")
    assert fit.status == 0, fit.err
    assert expected in fit.out
    assert expected in (tmp_path / "page.html").read_text()
    assert len(run_cli("predict", "model.outlast", table_file).out.splitlines()) == 15
    assert json.loads(run_cli("evaluate", "model.outlast", table_file, "--json").out)["summary"]
