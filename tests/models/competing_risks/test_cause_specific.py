"""Cause-specific Cox regression."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol
from outlast.simulate.extended import competing_study


@pytest.mark.parametrize("strata", [None, "sex"])
def test_cause_specific_cox_equals_multistate_coxph_on_mgus2(strata):
    path = get_data_file("r_survival/mgus2.csv")
    table = pd.read_csv(path)
    y = ol.Outcome.competing(
        np.where(table.pstat, table.ptime, table.futime), np.where(table.pstat, 1, 2 * table.death)
    )
    setup = f"""d$t <- with(d, ifelse(pstat, ptime, futime)); d$c <- with(d, factor(ifelse(pstat, 1, 2 * death)))
    f <- coxph(Surv(t, c) ~ age + {"strata(sex)" if strata else "sex"}, d, id = id, robust = FALSE, ties = "breslow")
    s <- survfit(f, newdata = data.frame(age = d$age[1]{"" if strata else ", sex = 'F'"}))
    rows <- findInterval(c(12, 120), s$time[1:c(s$strata, length(s$time))[1]])"""
    expected = evaluate_in_r(
        path, setup, coef="coef(f)", se="sqrt(diag(vcov(f)))", states="matrix(s$pstate, ncol = 3)[rows, 2:3]"
    )
    model = ol.CauseSpecificCox("breslow", correction=None).fit(table[["age", "sex"]], y, strata=strata)
    assert_close(model.coef_.ravel(), expected["coef"])
    assert_close(model.summary()["se"], expected["se"])
    incidences = [model.predict_cumulative_incidence(table[:1], [12, 120], cause)[0] for cause in (1, 2)]
    assert_close(np.transpose(incidences).ravel(), expected["states"], 1e-4)


def test_each_cause_is_corrected_as_cox_corrects_it():
    X, y = competing_study(300, np.random.default_rng(0).normal(0, 0.2, (2, 30)))
    model = ol.CauseSpecificCox().fit(X, y)
    for row, cause in enumerate(model.causes_):
        cox = ol.Cox().fit(X, y.for_cause(cause))
        assert_close(model.summary(part=cause), cox.summary())
        assert_close(model.coef_[row], cox.coef_)
        assert model.overfitting_by_part_[f"cause {cause}"].method == "replica"
    single_cause = ol.CauseSpecificCox().fit(X, ol.Outcome.competing(y.time, y.event))
    cox = ol.Cox().fit(X, y.any_cause())
    assert_close(
        single_cause.predict_survival_interval(X[:4], [0.1, 0.5]),
        cox.predict_survival_interval(X[:4], [0.1, 0.5]),
        1e-3,
    )


def test_a_single_penalised_cause_has_the_intervals_of_cox():
    X, y = competing_study(200, [[0.8, 0, 0]])
    single_cause = ol.CauseSpecificCox(penalty="ridge").fit(X, y)
    cox = ol.Cox(penalty="ridge").fit(X, y.any_cause())
    assert_close(
        single_cause.predict_survival_interval(X[:4], [0.1, 0.5]),
        cox.predict_survival_interval(X[:4], [0.1, 0.5]),
        1e-3,
    )


def test_imputation_uses_the_cause():
    """Values are mostly missing for one cause, which misleads a fit to the complete rows."""
    X, y = competing_study(2000, [[-0.6, 0.3], [0.6, 0.0]])
    complete = ol.CauseSpecificCox().fit(X, y).coef_
    X[(y.cause == 2) & (np.arange(len(X)) % 3 > 0), 0] = np.nan
    imputed, dropped = (
        ol.CauseSpecificCox(missing=method, imputations=5).fit(X, y).coef_ for method in ("impute", "drop")
    )
    assert np.abs(imputed - complete).sum() < np.abs(dropped - complete).sum() / 2


def test_bad_input():
    X, y = competing_study(60, [[0.5], [0.0]])
    for action, message in [
        (lambda: ol.CauseSpecificCox().fit(X[y.cause < 2], y[y.cause < 2]), "cause '2' in 'cause' has no events"),
        (lambda: ol.CauseSpecificCox().fit(X, y.any_cause()), "Outcome.competing"),
        (lambda: ol.Parametric().fit(X, y), "for_cause"),
        (lambda: ol.CauseSpecificCox().fit(X, y).predict_cumulative_incidence(X, 1), "Say which cause"),
    ]:
        with pytest.raises(ol.InputError, match=message):
            action()
