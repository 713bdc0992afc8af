"""Logistic, linear and ordinal regression: against R, against known truth, and on bad input."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.model_selection import cross_val_score
from support import assert_close, evaluate_in_r, get_data_file

import outlast as ol
from outlast.simulate import regression_study

MODELS = {"logistic": ol.Logistic, "linear": ol.Linear, "ordinal": ol.Ordinal}


@pytest.fixture
def table_and_path(tmp_path):
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"a": rng.normal(50, 10, 120), "g": rng.choice(["u", "v", "w"], 120)})
    table["off"], table["w"], table["site"] = rng.normal(1, 0.3, 120), rng.integers(1, 4, 120), np.arange(120) // 4
    table["number"] = 1000 * (0.06 * table["a"] + (table["g"] == "v") + rng.logistic(size=120))
    table["yes"] = (table["number"] > 3500).astype(int)
    table.to_csv(tmp_path / "mixed.csv", index=False)
    return table, tmp_path / "mixed.csv"


@pytest.mark.parametrize("roles", [{}, {"sample_weight": "w", "offset": "off"}])
def test_logistic_and_linear_equal_r(table_and_path, roles):
    table, path = table_and_path
    extra = ", weights = w, offset = off" if roles else ""
    setup = f"a <- glm(yes ~ a + g, binomial, d, epsilon = 1e-14{extra}); b <- lm(number ~ a + g, d{extra})"
    parts = {"table": "summary({})$coefficients[, -3]", "likelihood": "logLik({})", "fitted": "fitted({})"}
    expected = evaluate_in_r(
        path,
        setup,
        **{f"{name}_{fit_name}": code.format(fit_name) for fit_name in "ab" for name, code in parts.items()},
    )
    X = table[["a", "g", *roles.values()]]
    logistic = ol.Logistic(correction=None).fit(X, table["yes"], **roles)
    linear = ol.Linear(correction=None).fit(X, table["number"], **roles)
    for fit_name, model, fitted in (("a", logistic, logistic.predict_proba(X)[:, 1]), ("b", linear, linear.predict(X))):
        assert list(model.summary().index) == ["intercept", "a", "g=v", "g=w"]
        assert_close(model.summary()[["coef", "se", "p"]].to_numpy().ravel(), expected[f"table_{fit_name}"])
        assert_close(model.log_likelihood_, expected[f"likelihood_{fit_name}"][0])
        assert_close(fitted, expected[f"fitted_{fit_name}"])


def test_clustered_errors_equal_explicit_sandwich(table_and_path):
    table = table_and_path[0]
    model = ol.Logistic(correction=None).fit(table[["a", "off"]], table["yes"], cluster=table["site"])
    Z, probability = np.column_stack([np.ones(120), table[["a", "off"]]]), model.predict_proba(table)[:, 1]
    bread = np.linalg.inv(Z.T * probability * (1 - probability) @ Z)
    scores = (Z * (table["yes"].to_numpy() - probability)[:, None]).reshape(30, 4, 3).sum(axis=1)
    assert_close(model.summary()["se"], np.sqrt(np.diag(bread @ scores.T @ scores @ bread)))


def test_ordinal_equals_polr():
    path, order, links = get_data_file("ordinal/housing.csv"), ["Low", "Medium", "High"], ("loglog", "cloglog", "logit")
    setup = "d$Sat <- factor(d$Sat, c('Low', 'Medium', 'High'))" + "".join(
        f"; {link} <- MASS::polr(Sat ~ Infl + Type + Cont, d, Freq, method = '{link.replace('logit', 'logistic')}', "
        "Hess = TRUE, control = list(reltol = 1e-16))"
        for link in links
    )
    parts = {
        "coef": "c(f$zeta, coef(f))",
        "se": "sqrt(diag(vcov(f)))",
        "fit": "logLik(f)",
        "probabilities": "fitted(f)",
    }
    expected = evaluate_in_r(
        path, setup, **{link + name: f"{{f <- {link}; {code}}}" for link in links for name, code in parts.items()}
    )
    table = pd.read_csv(path)
    for link in links:
        model = ol.Ordinal(link, None, classes=order).fit(table[["Infl", "Type", "Cont"]], table["Sat"], table["Freq"])
        summary = model.summary()
        assert list(summary.index[:2]) == ["Low|Medium", "Medium|High"]
        np.testing.assert_allclose(summary["coef"], expected[link + "coef"], atol=1e-6)
        assert_close(summary["se"], np.roll(expected[link + "se"], 2))
        assert_close(model.log_likelihood_, expected[link + "fit"][0])
        assert_close(
            pd.DataFrame(model.predict_proba(table), columns=model.classes_)[order].values.ravel(),
            expected[link + "probabilities"],
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column_count", [8, 90])
def test_fit_is_invariant_to_row_order_units_and_class_labels(seed, column_count):
    study, rng = (
        regression_study("logistic", 70, column_count, signal=2, random_state=seed),
        np.random.default_rng(seed),
    )
    order, units = rng.permutation(70), rng.lognormal(0, 3, column_count)
    model = ol.Logistic().fit(study.X, study.y)
    mirrored = ol.Logistic().fit((study.X * units + units)[order], 1 - study.y[order])
    two_classes = ol.Ordinal("logit").fit(study.X, study.y)
    np.testing.assert_allclose([-mirrored.coef_ * units, two_classes.coef_], [model.coef_] * 2, rtol=5e-3, atol=1e-5)
    np.testing.assert_allclose(
        mirrored.predict_proba(study.X * units + units)[:, ::-1], model.predict_proba(study.X), atol=1e-3
    )


@pytest.mark.parametrize(("family", "signal"), [("logistic", 1.5), ("logistic", 3.5), ("ordinal", 1), ("linear", 1)])
def test_default_fit_is_unbiased_and_calibrated(family, signal):
    """At the stronger signal the classes are separable."""
    metrics, separable_count = [], 0
    for seed in range(25):
        study = regression_study(family, 1300, 90, signal=signal, random_state=seed)
        model = MODELS[family]().fit(study.X[:300], study.y[:300])
        table = model.summary().iloc[-90:]
        separable_count += np.isinf(table["coef_uncorrected"]).all()
        slope, false_positive_rate = model.coef_ @ study.coef / signal**2, np.mean(table["p"][study.coef == 0] < 0.05)
        metrics.append([slope, false_positive_rate, model.scores(study.X[300:], study.y[300:])["calibration_slope"]])
    slope, false_positive_rate, calibration = np.nanmean(metrics, axis=0)
    assert (separable_count > 12) == (signal > 3)
    assert slope == pytest.approx(1, abs=0.09)
    assert 0.03 < false_positive_rate < 0.07
    assert calibration == pytest.approx(1, abs=0.17)


def test_separated_ordered_classes_are_recognised():
    for seed in range(4):
        study = regression_study("ordinal", 200, 60, signal=6, random_state=seed)
        with pytest.warns(ol.OutlastWarning, match="the maximum-likelihood fit is infinite"):
            ol.Ordinal(correction=None).fit(study.X, study.y)


def test_frequency_weights_match_repeated_rows():
    study = regression_study("logistic", 150, 12, signal=1.5)
    counts = np.arange(150) % 3 + 1
    rows = np.repeat(np.arange(150), counts)
    weighted, repeated = ol.Logistic().fit(study.X, study.y, counts), ol.Logistic().fit(study.X[rows], study.y[rows])
    assert (weighted.overfitting_.method, repeated.overfitting_.method) == ("bootstrap", "replica")
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, rtol=0.04)
    np.testing.assert_allclose(weighted.predict_proba(study.X), repeated.predict_proba(study.X), atol=0.02)


@pytest.mark.parametrize("options", [{}, {"penalty": "ridge"}, {"penalty": "elasticnet"}])
def test_linear_fit_is_equivariant_to_outcome_units(options):
    study = regression_study("linear", 80, 10)
    unscaled, scaled = (ol.Linear(**options).fit(study.X, unit * study.y + 5 * unit) for unit in (1, 1e6))
    assert_close(scaled.summary()["coef"], 1e6 * unscaled.summary()["coef"])
    assert_close(scaled.predict(study.X), 1e6 * unscaled.predict(study.X))
    assert_close(scaled.alpha_, 1e6 * unscaled.alpha_)


@pytest.mark.parametrize("family", MODELS)
def test_imputation_does_not_attenuate_effect(family):
    study = regression_study(family, 1500, 3, signal=1.5, effects=1)
    X = study.X.copy()
    X[::2, 0] = np.nan
    complete, imputed = MODELS[family]().fit(study.X, study.y), MODELS[family](imputations=5).fit(X, study.y)
    assert imputed.coef_[0] == pytest.approx(complete.coef_[0], rel=0.1)
    assert imputed.summary().loc["x0", "se"] > complete.summary().loc["x0", "se"]


def test_classes_keep_their_type_and_work_in_scikit_learn():
    study = regression_study("logistic", 200, 3, signal=2)
    labels = np.where(study.y == 1, "case", "control")
    labelled = ol.Logistic(event_value="case").fit(study.X, labels)
    assert list(labelled.ordered_classes_) == ["control", "case"]
    assert "y = case" in labelled.notes_[0]
    boolean = ol.Logistic().fit(study.X, study.y == 1)
    assert_close(labelled.coef_, boolean.coef_)
    assert boolean.predict(study.X).dtype == bool
    assert cross_val_score(ol.Logistic(), study.X, study.y, cv=2, scoring="roc_auc").min() > 0.75


@pytest.mark.parametrize("family", MODELS)
def test_pure_noise_gets_nearly_flat_predictions(family):
    study = regression_study(family, 150, 20)
    model = MODELS[family]().fit(np.random.default_rng(5).standard_normal((150, 20)), study.y)
    assert "no detectable signal" in " ".join(model.notes_)
    assert model.prediction_table(study.X).iloc[:, 0].std() < 0.05


def test_separating_covariate_is_reported_and_finite():
    X, y = pd.DataFrame({"x": np.sin(np.arange(60.0)), "rare": np.arange(60) < 6}), (np.arange(60) % 2 == 0)
    with pytest.warns(ol.OutlastWarning, match="'rare' separates"):
        table = ol.Logistic().fit(X, y | X["rare"]).summary()
    assert np.isinf(table.loc["rare", "coef_uncorrected"])
    assert np.isfinite(table[["coef", "se", "p"]]).all(axis=None)
    assert np.isfinite(table.loc["intercept", "coef_uncorrected"])


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (ol.Logistic(), [1] * 6, "only one class, '1'"),
        (ol.Ordinal(), ["a"] * 6, "only one class"),
        (ol.Linear(), [2.5] * 6, "2.5 in every row"),
        (ol.Logistic(), [0, 1, 2, 0, 1, 2], "3 classes.*Ordinal"),
        (ol.Logistic(), [0, 1, np.nan, 0, 1, 1], "missing in row 3"),
        (ol.Logistic(event_value="dead"), [0, 1] * 3, "event_value is 'dead'"),
        (ol.Ordinal(), ["low", "high", "mid"] * 2, "order of .* cannot be guessed"),
        (ol.Ordinal(classes=["low", "high"]), ["low", "high", "mid"] * 2, "'mid', which classes does not list"),
        (ol.Ordinal("probit"), [0, 1] * 3, "link must be"),
        (ol.Linear(), [1, 2, "x", 4, 5, 6], "row 3"),
        (ol.Linear(), [1, 2, 3], "3 values, but there are 6 rows"),
        (ol.Linear(), pd.Series(np.arange(6.0), name="x"), "outcome itself"),
        (ol.Logistic(), ol.Outcome([1] * 6, [1] * 6), "use Cox"),
    ],
)
def test_invalid_outcome_raises(model, y, message):
    with pytest.raises(ol.InputError, match=message):
        model.fit(pd.DataFrame({"x": np.arange(6.0)}), y)


def test_cross_validated_scores_match_held_out_scores():
    study = regression_study("logistic", 3200, 40, signal=1.5)
    model = ol.Logistic(correction=None).fit(study.X[:200], study.y[:200])
    cross_validated, held_out = (
        model.cross_validated_scores(study.X[:200], study.y[:200]),
        model.scores(study.X[200:], study.y[200:]),
    )
    assert model.scores(study.X[:200], study.y[:200])["calibration_slope"] == pytest.approx(1)
    assert cross_validated["calibration_slope"] == pytest.approx(held_out["calibration_slope"], abs=0.2)
    assert cross_validated["concordance"] == pytest.approx(held_out["concordance"], abs=0.07)


@pytest.mark.parametrize(
    ("model", "outcome", "roles", "expected"),
    [
        (
            ol.Logistic(),
            "yes",
            {"offset": "off"},
            ["odds ratio", "maximum likelihood", "replica theory", "off as an offset"],
        ),
        (ol.Ordinal(penalty="lasso"), "grade", {"sample_weight": "w"}, ["log-log link", "lasso penalty", "The path"]),
        (ol.Linear(), "number", {"cluster": "site"}, ["R squared", "clustered by site", "SD about the line"]),
    ],
)
def test_report_describes_model(table_and_path, model, outcome, roles, expected, tmp_path):
    table = table_and_path[0].assign(grade=np.digitize(table_and_path[0]["number"], [2500, 4000]))
    X = table[["a", "g", *roles.values()]]
    ol.write_report(model.fit(X, table[outcome], **roles), X, table[outcome], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [text for text in [*expected, "calibration slope", "Covariates"] if text not in page] == []
    with pytest.raises(ol.InputError, match="fitted on"):
        ol.write_report(model, X[1:], table[outcome][1:], tmp_path / "page.html")


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
def test_single_strong_binary_covariate_is_unbiased():
    """Theory for a normal predictor leaves this effect some 80% too large."""
    estimates = []
    for rng in np.random.default_rng(0).spawn(30):
        X = rng.choice([-1.0, 1.0], (300, 60))
        estimates.append(ol.Logistic().fit(X, rng.random(300) < expit(2 * X[:, 0])).coef_[0])
    assert np.mean(estimates) == pytest.approx(2, rel=0.08)
