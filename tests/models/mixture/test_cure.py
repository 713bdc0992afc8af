"""The mixture cure model."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, evaluate_in_r

import outlast as ol
from outlast.models.mixture.likelihood import MixtureSolver
from outlast.simulate.extended import cure_study


@pytest.mark.parametrize("has_roles", [False, True])
def test_without_early_censoring_the_model_splits_into_logistic_and_cox(tmp_path, has_roles):
    """If everyone is followed beyond the last event, who is cured is known."""
    X, y = cure_study(300, [0.5, 0], [0, 1], follow_up=1e9)
    y = y.replace(time=np.where(y.event, np.ceil(5 * y.time), 1000.0))
    rows = has_roles * np.arange(300)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "s": rows % 2, "w": 1 + rows % 3, "o": np.sin(rows)})
    table.assign(t=y.time, e=1 * y.event).to_csv(tmp_path / "d.csv")
    setup = """f <- coxph(Surv(t, e) ~ a + b + strata(s) + offset(o), d[d$e == 1, ], weights = w)
    g <- glm(1 - e ~ a + b, binomial, d, weights = w, epsilon = 1e-14)"""
    expected = evaluate_in_r(
        tmp_path / "d.csv", setup, coef="c(coef(f), coef(g))", var="c(diag(vcov(f)), diag(vcov(g)))"
    )
    roles = {"strata": "s", "sample_weight": "w", "offset": "o"} if has_roles else {}
    model = ol.CureCox(correction=None, formula="a + b").fit(table, y, **roles)
    assert_close(model.summary()["coef"], expected["coef"], 1e-4)
    assert_close(model.summary()["se"] ** 2, expected["var"], 1e-3)
    share = 1 - np.average(y.event, weights=table["w"])
    assert_close(model.cured_fraction_, share)
    assert_close(
        np.diff(model.cured_fraction_interval()), 2 * 1.96 * np.sqrt(share * (1 - share) / table["w"].sum()), 0.02
    )
    assert_close(model.predict_survival_function(table, 2000)[:, 0], model.predict_cure_probability(table[["a", "b"]]))


def test_short_follow_up_gives_no_cured_fraction():
    with pytest.warns(ol.OutlastWarning, match="too short to identify a cure"):
        model = ol.CureCox().fit(*cure_study(400, [0.5], [0.5], follow_up=1.5))
    assert not model.cure_identified_
    assert np.isnan([model.cured_fraction_, *model.summary(part="cure")["p"]]).all()
    assert np.isnan(model.predict_cure_probability([[0]])).all()
    assert model.cured_fraction_interval()[0] == 0


@pytest.mark.parametrize(("stratum_count", "tolerance"), [(1, 1e-3), (20, 1e-2)])
def test_the_reduced_hessian_equals_the_full_one(monkeypatch, stratum_count, tolerance):
    X, y = cure_study(300, [0.5], [1.0], follow_up=20, random_state=1)
    strata = np.arange(300) % stratum_count
    reduced = ol.CureCox(correction=None).fit(X, y, strata)
    monkeypatch.setattr(MixtureSolver, "_build_step_basis", lambda self, _: np.eye(len(self.step_weights)))
    full = ol.CureCox(correction=None).fit(X, y, strata)
    assert_close(reduced.summary()["se"], full.summary()["se"], tolerance)
    limits = [model.predict_survival_interval(X[:3], [0.3, 2], strata=strata[:3]) for model in (reduced, full)]
    assert_close(*limits, 1e-2)


def test_delayed_entry_is_rejected():
    X, y = cure_study(50, [0.5], [1.0])
    with pytest.raises(ol.InputError, match="follow-up from time zero"):
        ol.CureCox().fit(X, ol.Outcome(y.time, y.event, entry=y.time / 2))
