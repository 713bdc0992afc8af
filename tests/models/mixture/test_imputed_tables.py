"""The shortcuts that a mixture takes on imputed tables."""

import numpy as np
import pytest
from support import assert_close

import outlast as ol
from outlast.inference import joint_likelihood
from outlast.models.mixture.cure_likelihood import CureLikelihood
from outlast.models.mixture.latent_class_likelihood import LatentClassLikelihood
from outlast.simulate.extended import class_study, cure_study


def fit_incomplete_study(name):
    if name == "cure":
        estimator, (X, y) = ol.CureCox(), cure_study(600, [0.5, 0.2], [1.0, 0.0], follow_up=20)
    else:
        estimator, (X, y, _) = ol.LatentClassCox(2), class_study(600, [[1.5, 0.5], [-1.5, -0.5]])
    X = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    return estimator.set_params(correction=None, imputations=20).fit(X, y).summary()


@pytest.mark.parametrize("name", ["cure", "classes"])
def test_sharing_hessians_changes_the_estimates_only_by_monte_carlo_error(monkeypatch, name):
    shared = fit_incomplete_study(name)
    monkeypatch.setattr(joint_likelihood, "MAX_TABLES_PER_HESSIAN", 1)
    separate = fit_incomplete_study(name)
    assert name == "classes" or (shared["se"] != separate["se"]).any()  # the classes' Hessians vary too much to share
    assert (np.abs(shared["coef"] - separate["coef"]) < 0.5 * separate["se"]).all()  # 3 errors at 20 tables
    np.testing.assert_allclose(shared["se"], separate["se"], rtol=0.1)


@pytest.mark.parametrize(("name", "likelihood_type"), [("cure", CureLikelihood), ("classes", LatentClassLikelihood)])
def test_the_losses_of_selected_rows_are_those_of_the_whole_table(monkeypatch, name, likelihood_type):
    calls = []
    bind = likelihood_type.bind_moved_losses
    monkeypatch.setattr(
        likelihood_type, "bind_moved_losses", lambda *arguments: calls.append(arguments) or bind(*arguments)
    )
    fit_incomplete_study(name)
    likelihood, parameters = calls[-1]
    eta, rows = parameters.compute_predictors(likelihood.X) + 0.3, np.array([5, 2, 5, 400])
    terms = likelihood.compute_terms(eta, parameters.nuisance, likelihood.expand_steps(parameters))
    assert_close(bind(likelihood, parameters)(eta, rows, eta[:, rows]), -terms.log_likelihood[rows])
