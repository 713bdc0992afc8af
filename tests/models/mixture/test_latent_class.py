"""Mixtures of Cox models."""

import numpy as np
import pytest
from support import assert_close

import outlast as ol
from outlast.data.encoding import Frame
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Response, read_dataset
from outlast.models.mixture.latent_class_likelihood import LatentClassLikelihood
from outlast.simulate.extended import class_study, competing_study


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("roles", [{}, {"strata": np.arange(16) % 2, "offset": np.sin(np.arange(16))}])
def test_one_class_is_cox(table_a, robust, roles):
    X, y = table_a[["x", "group"]], ol.Outcome(table_a["time"], table_a["event"])
    assert_close(
        *(model.fit(X, y, **roles).summary() for model in (ol.LatentClassCox(1, robust=robust), ol.Cox(robust=robust)))
    )
    # That fit uses Cox's likelihood. The mixture's own must agree too.
    dataset = read_dataset(Frame(X), Response(y, None), roles, FitConfig(robust=robust))
    fit = LatentClassLikelihood(dataset.sample, dataset.covariates, True, 1, np.array([1.0, 9.0])).mle
    cox = ol.Cox(correction=None, robust=robust).fit(X, y, **roles)
    assert_close([*fit.parameters.coef[0], fit.log_likelihood], [*cox.coef_, cox.log_likelihood_], 1e-4)
    assert_close(fit.parameters.covariance, cox.coef_covariance_, 1e-3)


def test_opposite_classes_are_recovered():
    X, y, classes = class_study(1000, [[1.0, 0.5], [-1.0, -0.5]], shares=[0.6, 0.4])
    model = ol.LatentClassCox(n_starts=4).fit(X, y)
    np.testing.assert_allclose(model.coef_, [[1.0, 0.5], [-1.0, -0.5]], atol=0.3)
    np.testing.assert_allclose(model.predict_class_probabilities(X, y).mean(axis=0), model.class_shares_, atol=0.005)
    assert np.mean(model.predict_class_probabilities(X, y).argmax(axis=1) == classes) > 0.65
    assert model.selection_["bic"].idxmin() == 2


def test_a_single_class_is_not_split():
    assert ol.LatentClassCox(n_starts=4).fit(*class_study(1000, [1.0, 0.5])[:2]).n_classes_ == 1


def test_strata_with_different_baselines_are_not_taken_for_classes():
    X, y, _ = class_study(1000, [[1.0, 0.5], [-1.0, -0.5]], shares=[0.6, 0.4])
    strata = np.arange(1000) % 2
    y = y.replace(time=y.time * (1 + 4 * strata))
    model = ol.LatentClassCox(n_starts=4, correction=None).fit(X, y, strata)
    np.testing.assert_allclose(model.coef_, [[1.0, 0.5], [-1.0, -0.5]], atol=0.3)
    probabilities = model.predict_class_probabilities(X, y, strata)
    np.testing.assert_allclose(probabilities.mean(axis=0), model.class_shares_, atol=0.005)
    curves = np.einsum("l,lit->it", model.class_shares_, model.predict_class_survival(X[:4], [1.0], strata[:4]))
    assert_close(curves, model.predict_survival_function(X[:4], [1.0], strata=strata[:4]))


def test_unsupported_classes_raise_warnings_and_have_no_tests():
    with pytest.warns(ol.OutlastWarning) as caught:
        model = ol.LatentClassCox(3, n_starts=3).fit(*class_study(60, [1.0])[:2])
    messages = " ".join(str(warning.message) for warning in caught)
    assert "has emptied" in messages
    assert "may be noise" in messages
    assert model.summary()[["se", "p"]].isna().all(axis=None)


def test_classes_are_recovered_under_competing_risks():
    """In the two classes, the first covariate favours opposite causes."""
    X1, y1 = competing_study(500, [[2.0, 0], [-1.0, 0]], random_state=0)
    X2, y2 = competing_study(400, [[-1.0, 0], [2.0, 0]], random_state=1)
    X, y = np.r_[X1, X2], ol.Outcome.competing(np.r_[y1.time, y2.time], np.r_[y1.cause, y2.cause])
    X[::10, 1] = np.nan
    model, times = ol.LatentClassCox(2, n_starts=3, imputations=5).fit(X, y), [0.6, 0.0, 0.1]
    np.testing.assert_allclose(model.coef_[:, :, 0], [[2, -1], [-1, 2]], atol=0.4)
    class_incidence = sum(model.predict_class_incidence(X, times, cause) for cause in (1, 2))
    assert_close(model.predict_class_survival(X, times) + class_incidence, 1.0)
    incidence = sum(model.predict_cumulative_incidence(X, times, cause) for cause in (1, 2))
    assert_close(model.predict_survival_function(X, times) + incidence, 1.0)
    assert np.mean(model.predict_class_probabilities(X, y).argmax(axis=1) == (np.arange(len(y)) >= 500)) > 0.75
