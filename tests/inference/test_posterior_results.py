"""The summary, tests and file of a spike-and-slab fit, from a posterior that is given by hand."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_close

import outlast as ol
from outlast.inference import assembly, pipeline, results
from outlast.inference.estimates import build_wald_estimates, compute_inflation_factor
from outlast.models.regression import estimator

NAMES = ["arm", "age", "g1", "g2", "g3", "g4", "g5", "g6"]
COEF = np.array([0.5, -0.2, 0.3, 0.4, 1.0, 0.1, 0.2, 0.05])
POSTERIOR = results.SparsePosterior(
    se=np.array([9, 9, 0.3, 0.3, 0.2, 0.1, np.nan, 0.5]),
    p=np.array([0.99, 0.99, 0.3, 0.2, 0.001, 0.04, np.nan, 0.95]),
    inclusion_probability=np.array([np.nan, np.nan, 0.4, 0.55, 0.99, 0.1, 0.01, 0.01]),
    credible_sets=np.array([-1, -1, 1, 1, 0, -1, -1, -1]),
    set_p=np.array([0.001, 0.0001]),
    df=20.0,
    priors=(results.BlockPrior("clinical", 2, 0.0, 0.0), results.BlockPrior("rna", 6, 0.3, 2.1)),
)
TESTED = results.TestedSubset(np.arange(2), build_wald_estimates(COEF[:2], np.array([[0.04, 0.01], [0.01, 0.04]])))
TESTED_P = 2 * stats.norm.sf([2.5, 1.0])


def attach_posterior(model, posterior=POSTERIOR, tested=TESTED):
    """Give the first part of a ridge fit `COEF` and `posterior`."""
    part, *others = model.model_.parts
    estimates = replace(part.estimates, coef=np.append(part.estimates.coef[: -len(COEF)], COEF))
    overfitting = replace(part.overfitting, method="cavity", assumptions="The assumption.")
    part = replace(part, estimates=estimates, overfitting=overfitting, tested=tested, posterior=posterior)
    model.model_ = replace(model.model_, parts=(part, *others))
    return model


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(120, 8)), columns=NAMES)
    return X, ol.Outcome(rng.exponential(np.exp(-X @ COEF)), np.ones(120, bool))


@pytest.fixture(scope="module")
def model(study):
    return attach_posterior(ol.Cox(penalty="ridge").fit(*study))


def test_summary_takes_tests_from_the_posterior_and_the_unpenalised_subset(model):
    table = model.summary(level=0.9)
    assert model.penalty_ == "spike-slab"
    assert list(table.loc[:, "p":"coef_uncorrected"])[1:-1] == ["p_adjusted", "inclusion_probability", "credible_set"]
    assert_close(table["p"][:6], [*TESTED_P, 0.3, 0.2, 0.001, 0.04])
    assert_close(table.loc["g3", "ci_upper"], np.exp(1 + 0.2 * stats.t.ppf(0.95, 20)))
    assert_close(table.loc["arm", "ci_upper"], np.exp(0.5 + 0.2 * stats.norm.ppf(0.95)))
    assert table.loc["g5", ["se", "ci_lower", "p", "p_adjusted"]].isna().all()
    assert table["credible_set"].dropna().to_dict() == {"g1": 2, "g2": 2, "g3": 1}


def test_a_credible_set_is_one_hypothesis_among_all_tested_columns(model):
    """Six hypotheses and seven tested columns, so the kth smallest p-value is multiplied by 7 / k."""
    sets = model.credible_sets_
    assert sets["members"].to_dict() == {1: ("g3",), 2: ("g2", "g1")}
    assert_close(sets[["inclusion_probability", "p", "p_adjusted"]], [[0.99, 0.001, 0.0035], [0.95, 0.0001, 0.0007]])


def test_summary_adjusts_p_values_by_column(model):
    table = model.summary().dropna(subset="p")
    assert_close(table["p_adjusted"], stats.false_discovery_control(table["p"]))


def test_joint_tests_use_wald_for_unpenalised_columns_and_otherwise_simes(model):
    statistic = COEF[:2] @ np.linalg.solve(TESTED.estimates.covariance, COEF[:2])
    assert_close(model.test(["arm", "age"]), [statistic, 2, stats.chi2.sf(statistic, 2)])
    assert_close(model.test("g3"), [25, 1, 0.001])
    assert_close(model.test(["g1", "g2"])["p"], 0.3)
    assert_close(model.test(["arm", "g4", "g6"])["p"], 3 * TESTED_P[0])
    with pytest.raises(ol.InputError, match=r"no p-value for 'g5'\. The assumption"):
        model.test(["g1", "g5"])


def test_contrasts_need_one_coefficient_or_unpenalised_ones(model):
    distance = 0.4 * stats.t.ppf(0.975, 20)
    assert_close(model.contrast({"g3": -2}), [-2, 0.4, *np.exp([-2, -2 - distance, -2 + distance]), 0.001])
    assert_close(model.contrast({"arm": 1, "age": -1})[["coef", "se"]], [0.7, 0.06**0.5])
    with pytest.raises(ol.InputError, match="only for unpenalised columns"):
        model.contrast({"arm": 1, "g1": -1})


def test_covariance_has_the_variances_and_a_size_limit(model, monkeypatch):
    assert_close(model.coef_covariance_.diagonal(), model.summary()["se"].fillna(0) ** 2)
    assert model.coef_covariance_[0, 1] == 0.01
    monkeypatch.setattr(estimator, "MAX_COVARIANCE_WIDTH", 7)
    with pytest.raises(ol.InputError, match="limited to 7 coefficients"):
        _ = model.coef_covariance_


def test_ranking_and_notes_show_credible_sets(model):
    assert model.rank_coefficients(4) == ["arm", "age", "g2", "g3"]
    notes = " ".join(model.notes_)
    assert "'g2', 'g1' (set 2)" in notes
    assert "'g3'" not in notes
    assert "inclusion_probability is" in notes


def test_file_keeps_the_posterior(model, study, tmp_path):
    model.save(tmp_path / "model")
    loaded = ol.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())
    assert loaded.priors_.loc["rna"].tolist() == [6, 0.3, 2.1]
    assert_close(
        loaded.predict_survival_interval(study[0][:2], [1]), model.predict_survival_interval(study[0][:2], [1])
    )


def test_intercepts_and_fits_without_sets_or_unpenalised_columns(study):
    posterior = replace(POSTERIOR, credible_sets=np.full(8, -1), set_p=np.zeros(0))
    model = attach_posterior(ol.Logistic(penalty="ridge").fit(study[0], study[1].time < 1), posterior, None)
    assert model.summary().loc["intercept", "se":"credible_set"].drop("odds_ratio").isna().all()
    assert model.summary().loc["g3", "p"] == model.test("g3")["p"] == model.contrast(np.eye(8)[4])["p"] == 0.001
    assert model.credible_sets_.empty


def test_only_some_parts_have_a_posterior(study):
    X, y = study
    model = ol.CauseSpecificCox(penalty="ridge").fit(X, ol.Outcome.competing(y.time, np.resize([1, 2], 120)))
    assert not hasattr(model, "credible_sets_")
    assert "credible_set" not in model.summary()
    attach_posterior(model)
    assert model.summary()["credible_set"].dropna().to_dict() == {"cause 1: g1": 2, "cause 1: g2": 2, "cause 1: g3": 1}
    assert model.credible_sets_.index.tolist() == [("cause 1", 1), ("cause 1", 2)]


def test_inflation_factor_is_the_ratio_of_median_chi_squares():
    statistics = 1.3 * stats.chi2.ppf(np.arange(1, 100) / 100, 1)
    assert_close(compute_inflation_factor(np.append(stats.chi2.sf(statistics, 1), np.nan)), 1.3)


@pytest.mark.parametrize("estimator_type", [ol.Linear, ol.Parametric])
def test_posterior_is_converted_to_the_scale_of_the_summary(study, monkeypatch, estimator_type):
    """On the scale of the fit, each standard error is half its coefficient, and the background equals the first."""

    def assemble_with_posterior(fits, *arguments):
        (fit,) = fits
        se = np.abs(fit.inference.estimates[0].coef) / 2
        posterior = replace(POSTERIOR, se=se, priors=(results.BlockPrior("all", 8, float(se[0]), 1.0),))
        return assembly.assemble_result(
            [replace(fit, inference=replace(fit.inference, posterior=posterior))], *arguments
        )

    monkeypatch.setitem(pipeline.fit_regression.__kwdefaults__, "assemble", assemble_with_posterior)
    X, y = study
    is_linear = estimator_type is ol.Linear
    model = estimator_type(penalty="ridge").fit(X, 50 * np.log(y.time) if is_linear else ol.Outcome(y.time**3, y.event))
    for table in [model.summary()[1:], *([] if is_linear else [model.hazard_ratios()])]:
        assert_close(table["se"], table["coef"].abs() / 2)
    assert_close(model.priors_["background_sd"], abs(model.coef_[0]) / 2)
