"""`notes_` describes the method that the fit used."""

import numpy as np
import pytest
from scipy.special import ndtri

import outlast as ol


@pytest.mark.parametrize(
    ("penalty", "name"), [("lasso", "a lasso"), ("elasticnet", "an elastic-net"), ("ridge", "a ridge")]
)
def test_cause_specific_notes_name_the_penalty(penalty, name):
    study = ol.simulate.cox_study(120, 3)
    y = ol.Outcome.competing(study.y.time, study.y.event * (1 + np.arange(120) % 2))
    model = ol.CauseSpecificCox(penalty=penalty, alpha=0.01).fit(study.X, y, cluster=np.arange(120) // 2)
    notes = " ".join(model.set_params(penalty=None).notes_)
    assert notes.count(f"{name} penalty was used (alpha = 0.01)") == 2
    assert "maximum-likelihood fit" not in notes
    assert "Standard errors are" not in notes
    with pytest.raises(ol.InputError, match="needs a fit without a penalty"):
        model.test("x0", part=1)


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
@pytest.mark.parametrize("is_separated", [False, True])
@pytest.mark.parametrize(
    ("estimator", "penalty_phrase"),
    [(ol.Cox, "diverge or nearly do were penalised"), (ol.Parametric, "those of a lightly penalised fit")],
)
def test_notes_distinguish_stabilised_fit_from_mle(estimator, penalty_phrase, is_separated):
    study = ol.simulate.cox_study(150, 5)
    X = np.c_[study.X, (study.X[:, 0] > 0) & (~study.y.event | (not is_separated))]
    notes = " ".join(estimator().fit(X, study.y).notes_)
    assert (penalty_phrase in notes) == is_separated
    assert ("maximum-likelihood coefficients were divided" in notes) != is_separated


def test_lasso_notes_report_stacked_imputations():
    study = ol.simulate.cox_study(100, 3)
    X = study.X.copy()
    X[::5, 0] = np.nan
    notes = " ".join(ol.Cox(penalty="lasso", alpha=0.01, imputations=5).fit(X, study.y).notes_)
    assert "imputed 5 times using the outcome, and the tables stacked for one fit" in notes


@pytest.mark.parametrize("correction", ["auto", None])
def test_notes_report_interval_method(correction):
    study = ol.simulate.cox_study(3000, 1)
    X = np.c_[study.X, np.arange(3000) < 30]
    model = ol.Cox(correction=correction).fit(X, study.y, sample_weight=np.linspace(0.5, 2, 3000))
    row = model.summary().iloc[1]
    is_wald = np.log(row["ci_upper"]) == pytest.approx(row["coef"] + ndtri(0.975) * row["se"], abs=1e-4)
    notes = " ".join(model.notes_)
    assert is_wald == (correction is None)
    assert ("This is the maximum-likelihood fit" in notes) == is_wald
    assert ("profile likelihood" in notes) != is_wald
