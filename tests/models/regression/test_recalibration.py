"""Recalibration from rotterdam to gbsg, against R."""

import numpy as np
import pandas as pd
import pytest
from breast_cancer import FORMULA, evaluate_on_cohorts, load_cohorts
from support import assert_close

import outlast as ol
from outlast.errors import InputError, OutlastWarning

TIMES = [1, 3, 5]


@pytest.fixture(scope="module")
def rotterdam():
    return load_cohorts()[0]


@pytest.fixture(scope="module")
def gbsg():
    table = load_cohorts()[1]
    return table.assign(cause=table.event * (1 + table.pgr % 2), weight=1 + table.age % 3 / 2)


R_COLUMNS = "g$cause <- g$event * (1 + g$pgr %% 2); g$weight <- 1 + g$age %% 3 / 2\n"


def get_outcome(table):
    return ol.Outcome(table.time, table.event)


def get_competing_outcome(table):
    return ol.Outcome.competing(table.time, table.cause)


@pytest.mark.parametrize("slope", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_cox_equals_coxph_on_the_linear_predictor(rotterdam, gbsg, slope, is_weighted):
    setup = f"""{R_COLUMNS}
    g$lp <- predict(coxph(Surv(time, event) ~ {FORMULA}, r), g)
    refit <- coxph(Surv(time, event) ~ lp, g, weights = {"weight" if is_weighted else "NULL"}, init = 1,
                   iter.max = {20 if slope else 0})
    """
    expected = evaluate_on_cohorts(
        setup,
        survival="t(summary(survfit(refit, g[1:5, ]), times = c(1, 3, 5))$surv)",
        slope="c(coef(refit), sqrt(vcov(refit)))",
    )
    model = ol.Cox(formula=FORMULA, correction=None).fit(rotterdam, get_outcome(rotterdam))
    recalibrated = model.recalibrate(gbsg, get_outcome(gbsg), slope, sample_weight="weight" if is_weighted else None)
    assert_close(recalibrated.predict_survival_function(gbsg[:5], TIMES).ravel(), expected["survival"])
    assert_close(recalibrated.recalibration_.iloc[0, :2], expected["slope"] if slope else [1, np.nan])
    assert_close(recalibrated.predict(gbsg), expected["slope"][0] * model.predict(gbsg))
    assert model.recalibration_ is None


@pytest.mark.parametrize("distribution", ["weibull", "lognormal"])
def test_parametric_equals_survreg_on_the_linear_predictor(rotterdam, gbsg, distribution):
    setup = f"""
    g$lp <- predict(survreg(Surv(time, event) ~ {FORMULA}, r, dist = "{distribution}"), g, type = "lp")
    refit <- survreg(Surv(time, event) ~ lp, g, dist = "{distribution}")
    """
    expected = evaluate_on_cohorts(setup, quantiles='predict(refit, g[1:5, ], type = "quantile", p = 0.3)')
    model = ol.Parametric(distribution, None, formula=FORMULA).fit(rotterdam, get_outcome(rotterdam))
    recalibrated = model.recalibrate(gbsg, get_outcome(gbsg), slope=True)
    assert_close(recalibrated.predict_quantile(gbsg[:5], 0.3), expected["quantiles"])
    pd.testing.assert_frame_equal(recalibrated.parameter_summary(), model.parameter_summary())


@pytest.mark.parametrize("slope", [False, True])
@pytest.mark.parametrize(
    ("estimator", "outcome", "family"),
    [(ol.Logistic, "event", "binomial"), (ol.Linear, "time", "gaussian"), (ol.Poisson, "event", "poisson")],
)
def test_glms_equal_glm_on_the_linear_predictor(rotterdam, gbsg, estimator, outcome, family, slope):
    setup = f"""
    fit <- glm({outcome} ~ {FORMULA} + offset(age / 50), {family}, r, control = list(epsilon = 1e-12))
    g$lp <- predict(fit, g) - g$age / 50
    refit <- glm({outcome} ~ {"lp" if slope else "offset(lp)"} + offset(age / 50), {family}, g, control = fit$control)
    """
    expected = evaluate_on_cohorts(setup, means="fitted(refit)", slope="tail(coef(summary(refit)), 1)[1:2]")
    model = estimator(correction=None, formula=FORMULA).fit(
        rotterdam, rotterdam[outcome], offset=rotterdam.age.to_numpy() / 50
    )
    gbsg = gbsg.assign(offset=gbsg.age / 50)
    recalibrated = model.recalibrate(gbsg, gbsg[outcome], slope)
    assert_close(recalibrated.prediction_table(gbsg).iloc[:, -1], expected["means"])
    if slope:
        assert_close(recalibrated.recalibration_.iloc[0, :2], expected["slope"])


def test_fine_gray_equals_crr_on_the_linear_predictor(rotterdam, gbsg):
    setup = f"""{R_COLUMNS}
    design <- function(table) model.matrix(~ {FORMULA}, table)[, -1]
    r <- r[seq(1, nrow(r), 4), ]
    lp <- design(g) %*% cmprsk::crr(r$time, r$cause, design(r), gtol = 1e-10, variance = FALSE)$coef
    refit <- cmprsk::crr(g$time, g$cause, lp, gtol = 1e-10)
    curves <- predict(refit, lp[1:5, , drop = FALSE])
    """
    expected = evaluate_on_cohorts(
        setup, incidence="curves[sum(curves[, 1] <= 5), -1]", slope="c(refit$coef, sqrt(refit$var))"
    )
    model = ol.FineGray(1, None, formula=FORMULA).fit(rotterdam[::4], get_competing_outcome(rotterdam[::4]))
    recalibrated = model.recalibrate(gbsg, get_competing_outcome(gbsg), slope=True)
    assert_close(recalibrated.predict_cumulative_incidence(gbsg[:5], [5])[:, 0], expected["incidence"])
    assert_close(recalibrated.recalibration_.iloc[0, :2], expected["slope"])


@pytest.mark.parametrize(
    "estimator",
    [
        ol.Cox(periods={"grade": [2]}),
        ol.CauseSpecificCox(periods={"age": [3]}),
        ol.FineGray(periods={"age": [3]}),
        ol.Parametric("spline", periods={"age": [3]}),
        ol.Parametric("exponential"),
        ol.Parametric("loglogistic"),
    ],
    ids=repr,
)
def test_maximum_likelihood_is_already_calibrated_on_its_own_rows(gbsg, estimator):
    y = get_competing_outcome(gbsg) if hasattr(estimator, "predict_cumulative_incidence") else get_outcome(gbsg)
    table = gbsg.assign(shift=gbsg.pgr / 1000, weight=gbsg.weight * (gbsg.index % 9 > 0), arm=gbsg.hormon)
    model = estimator.set_params(formula="age + grade + log(nodes)", correction=None)
    model.fit(table, y, strata="arm", offset="shift", sample_weight="weight")
    recalibrated = model.recalibrate(table[::-1], y[::-1], slope=True)
    assert_close(recalibrated.recalibration_["slope"], np.ones(len(model.parts_)))
    assert_close(recalibrated.predict_survival_function(table, TIMES), model.predict_survival_function(table, TIMES))


@pytest.mark.filterwarnings("ignore:The recalibration slope for cause 2")
@pytest.mark.parametrize(
    "estimator", [ol.Cox(), ol.CauseSpecificCox(), ol.Parametric("spline"), ol.Cox(penalty="lasso")], ids=repr
)
def test_default_model_is_calibrated_saved_and_says_so(rotterdam, gbsg, estimator, tmp_path):
    read = get_competing_outcome if isinstance(estimator, ol.CauseSpecificCox) else get_outcome
    model = estimator.set_params(formula=FORMULA).fit(rotterdam, read(rotterdam))
    recalibrated = model.recalibrate(gbsg, read(gbsg), slope=True)
    survival = recalibrated.predict_survival_function(gbsg, [5])
    expected_event_count = -np.log(recalibrated.predict_survival_function(gbsg, gbsg.time).diagonal()).sum()
    assert expected_event_count == pytest.approx(gbsg.event.sum(), 0.01)
    recalibrated.save(tmp_path / "model.outlast")
    loaded = ol.load(tmp_path / "model.outlast")
    assert_close(loaded.predict_survival_function(gbsg, [5]), survival, 1e-12)
    lower, upper = loaded.predict_survival_interval(gbsg, [5])
    assert ((lower < survival) & (survival < upper)).all()
    assert_close(loaded.summary()["coef"], model.summary()["coef"], 1e-12)
    assert loaded.last_time_ == gbsg.time.max()
    assert loaded.was_recalibrated_on(read(gbsg[::-1]))
    assert not loaded.was_recalibrated_on(read(rotterdam))
    for notes in (loaded.notes_, loaded.prediction_notes(gbsg)):
        assert any("recalibrated on 686 rows (299 events)" in note for note in notes)
    with pytest.raises(InputError, match="needs the original fit"):
        loaded.standardize_survival(gbsg, "hormon", [5])


def test_ordinal_keeps_its_coding(gbsg):
    labels = np.array(["low", "middle", "high"])[gbsg["size"].map("abc".index)]
    model = ol.Ordinal("logit", classes=["low", "middle", "high"], formula="log(nodes)").fit(gbsg[:300], labels[:300])
    recalibrated = model.recalibrate(gbsg[300:], labels[300:], slope=True)
    shares = pd.Series(labels[300:]).value_counts(normalize=True).sort_index()
    assert_close(recalibrated.predict_proba(gbsg[300:]).mean(axis=0), shares, 0.03)
    with pytest.raises(InputError, match="no row has 'high'"):
        model.recalibrate(gbsg[labels != "high"], labels[labels != "high"])


def test_cox_takes_new_strata_and_withholds_small_levels(rotterdam, gbsg, tmp_path):
    development = rotterdam.assign(site=np.where(rotterdam.index < 2, "island", "city"))
    development.loc[development.query("event == 1").index[:3], "size"] = "d"
    model = ol.Cox(formula=FORMULA).fit(development, get_outcome(rotterdam), strata="site")
    table = gbsg.assign(site=np.array(["x", "y", "z"])[gbsg.index % 3])
    recalibrated = model.recalibrate(table, get_outcome(gbsg))
    with pytest.warns(ol.PrivacyWarning, match="levels"):
        recalibrated.save(tmp_path / "model.outlast")
    rows = table[table.site == "y"]
    expected = model.recalibrate(rows, get_outcome(rows)).predict_survival_function(rows, TIMES)
    assert_close(ol.load(tmp_path / "model.outlast").predict_survival_function(rows, TIMES), expected, 1e-9)
    with pytest.raises(InputError, match="these have fewer: 'w'"):
        model.recalibrate(table.assign(site=table.site.mask(table.index < 3, "w")), get_outcome(gbsg))
    with pytest.raises(InputError, match="needs 'site'"):
        model.recalibrate(gbsg, get_outcome(gbsg))
    parametric = ol.Parametric(formula=FORMULA).fit(table, get_outcome(gbsg), strata="site")
    with pytest.raises(InputError, match="in its own strata"):
        parametric.recalibrate(rows, get_outcome(rows))


def test_invalid_input_is_rejected(gbsg):
    y = get_outcome(gbsg)
    model = ol.Cox(formula=FORMULA).fit(gbsg, y)
    cases = {
        "covariates and an outcome": lambda: model.recalibrate(gbsg),
        "True or False": lambda: model.recalibrate(gbsg, y, 0.8),
        "no argument 'weights'": lambda: model.recalibrate(gbsg, y, weights="weight"),
        "without strata": lambda: model.recalibrate(gbsg, y, strata="hormon"),
        "at least 5 subjects": lambda: model.recalibrate(gbsg[:4], y[:4]),
        "686": lambda: model.recalibrate(gbsg, y[:100]),
        "no events": lambda: model.recalibrate(gbsg, ol.Outcome(gbsg.time, 0 * gbsg.event)),
        "'nodes'": lambda: model.recalibrate(gbsg.drop(columns="nodes"), y),
        "use Parametric": lambda: model.recalibrate(gbsg, ol.Outcome.interval(gbsg.time, gbsg.time + 1)),
        "no slope": lambda: ol.Cox(formula="1").fit(gbsg, y).recalibrate(gbsg, y, True),
        "causes are": lambda: (
            ol.FineGray(formula="age")
            .fit(gbsg, get_competing_outcome(gbsg))
            .recalibrate(gbsg, ol.Outcome.competing(gbsg.time, gbsg.cause * 2))
        ),
        "is a mixture": lambda: ol.LatentClassCox(1, None, formula="age").fit(gbsg, y).recalibrate(gbsg, y),
    }
    for message, call in cases.items():
        with pytest.raises(InputError, match=message):
            call()
    with pytest.warns(OutlastWarning, match="not clearly above zero"):
        model.recalibrate(gbsg, y[np.random.default_rng(0).permutation(len(y))], slope=True)
    with pytest.warns(OutlastWarning, match="rests on"):
        model.recalibrate(gbsg[:30], y[:30])


def test_start_stop_rows_equal_one_row_per_subject(rotterdam, gbsg):
    model = ol.Cox(formula=FORMULA).fit(rotterdam, get_outcome(rotterdam))
    halves, zeros = gbsg.time / 2, np.zeros(len(gbsg))
    table, subjects = pd.concat([gbsg, gbsg], ignore_index=True), np.tile(gbsg.index, 2)
    y = ol.Outcome(np.r_[halves, gbsg.time], np.r_[zeros, gbsg.event], entry=np.r_[zeros, halves], subject=subjects)
    split, whole = model.recalibrate(table, y, True), model.recalibrate(gbsg, get_outcome(gbsg), True)
    assert_close(split.predict_survival_function(gbsg, TIMES), whole.predict_survival_function(gbsg, TIMES))
    scores = [ol.evaluate(model, *data, [5]).loc["ici_5"] for data in ((table, y), (gbsg, get_outcome(gbsg)))]
    assert_close(*scores)


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
def test_a_cohort_is_recalibrated_on_the_patients_that_are_not_held_out(tmp_path):
    ol.simulate.hospital(tmp_path / "records", 2000)
    records = ol.ehr.read_records(tmp_path / "records")
    cohort = ol.ehr.patient_months(records, "chd", landmark="2014-01-01", out=tmp_path / "cohort")
    model = ol.Cox(formula="age", correction=None).fit(cohort)
    recalibrated = model.recalibrate(cohort, slope=True)
    assert_close(recalibrated.recalibration_["slope"], [1])
    assert recalibrated.recipe_ is model.recipe_
    assert recalibrated.was_recalibrated_on(cohort.for_fitting.y)
