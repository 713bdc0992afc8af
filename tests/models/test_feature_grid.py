"""Every regression crossed with every feature that it takes: against R where R has the model, and by identities."""

import inspect
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import evaluate_in_r

import outlast as ol
from outlast.models.registry import MODELS
from outlast.models.regression.estimator import Regression

ROW_COUNT = 240
CUT = 0.6
PERIODS = {"x1": [CUT]}
ROLES = {"strata": "site", "sample_weight": "weight", "cluster": "family", "offset": "shift"}
REGRESSIONS = {
    spec.name: spec.import_class() for spec in MODELS.values() if issubclass(spec.import_class(), Regression)
}
RESPONSES = {"Linear": "level", "Logistic": "is_case", "Ordinal": "grade", "Poisson": "visits"}
COMPETING_MODELS = {"CauseSpecificCox", "FineGray", "MultiStateCox"}


def build_table():
    """Return a study with an outcome for each model and a column for each role."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["x0", "x1"])
    family = np.arange(ROW_COUNT) // 4
    shift = rng.normal(0, 0.3, ROW_COUNT)
    predictor = 0.8 * table.x0 - 0.5 * table.x1 + shift + rng.normal(0, 0.7, ROW_COUNT)[family]
    entry = rng.choice([0, 0, 0.05, 0.2], ROW_COUNT)
    event_time = np.where(rng.random(ROW_COUNT) < 0.15, np.inf, entry + rng.exponential(np.exp(-predictor)))
    censoring_time = 0.3 + rng.exponential(12, ROW_COUNT)
    return table.assign(
        time=np.minimum(event_time, censoring_time),
        cause=(event_time < censoring_time) * rng.choice([1, 1, 2], ROW_COUNT),
        entry=entry,
        level=predictor + rng.normal(size=ROW_COUNT),
        is_case=rng.binomial(1, expit(predictor)),
        grade=np.digitize(predictor + rng.logistic(size=ROW_COUNT), [-1, 0.5]),
        visits=rng.poisson(np.exp(predictor)),
        site=family % 2,
        weight=rng.integers(1, 4, ROW_COUNT),
        family=family,
        shift=shift,
    )


TABLE = build_table()


def list_features(name):
    """Return the features that the model offers, apart from penalties. A frailty model always has clusters."""
    estimator_type = REGRESSIONS[name]
    features = [role for role in ROLES if role in inspect.signature(estimator_type.fit).parameters]
    if "delayed entry" in getattr(estimator_type, "outcome_features", ()):
        features.append("entry")
    if "periods" in inspect.signature(estimator_type).parameters:
        features.append("periods")
    return features


def list_models(feature):
    if feature == "penalty":
        return [name for name, model in REGRESSIONS.items() if "penalty" in inspect.signature(model).parameters]
    return [name for name in REGRESSIONS if feature in list_features(name)]


def build_outcome(name, table, has_entry):
    if name in RESPONSES:
        return table[RESPONSES[name]]
    roles = {"entry": table.entry if has_entry else None, "subject": table.get("subject")}
    if name in COMPETING_MODELS:
        return ol.Outcome.competing(table.time, table.cause, **roles)
    return ol.Outcome(table.time, table.cause > 0, **roles)


def fit_model(name, features, table=TABLE, **options):
    """Fit by maximum likelihood with `features`, unless `options` say otherwise."""
    defaults = {"correction": None, "formula": "x0 + x1"}
    if "periods" in features:
        defaults["periods"] = PERIODS
    if name == "LatentClassCox":
        defaults["n_classes"] = 1
    if "ties" in inspect.signature(REGRESSIONS[name]).parameters:
        defaults["ties"] = "breslow"
    if name == "FrailtyCox":
        features = {*features, "cluster"}
    roles = {role: table[column] for role, column in ROLES.items() if role in features}
    return REGRESSIONS[name](**defaults | options).fit(table, build_outcome(name, table, "entry" in features), **roles)


def get_estimates(model):
    return model.summary()[["coef", "se"]].to_numpy()


assert_close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)


def list_subsets(features):
    return [subset for size in range(len(features) + 1) for subset in combinations(features, size)]


def write_terms(features, covariates="x0 + x1"):
    terms = {"strata": "strata(site)", "offset": "offset(shift)"}
    return " + ".join([covariates, *(term for feature, term in terms.items() if feature in features)])


def write_arguments(features):
    arguments = {"sample_weight": "weights = weight", "cluster": "cluster = family"}
    return "".join(f", {argument}" for feature, argument in arguments.items() if feature in features)


def write_coxph(features, event="cause > 0"):
    """Return R code for the coefficients and standard errors of `coxph`. Periods split the rows at `CUT`."""
    data = f"transform(d, event = {event}, start = {'entry' if 'entry' in features else 0})"
    covariates = "x0 + x1"
    if "periods" in features:
        data = f"survSplit(Surv(start, time, event) ~ ., {data}, cut = {CUT}, episode = 'period')"
        covariates = "x0 + I(x1 * (period == min(period))) + I(x1 * (period > min(period)))"
    formula = f"Surv(start, time, event) ~ {write_terms(features, covariates)}"
    return f"estimates(coxph({formula}, {data}, ties = 'breslow'{write_arguments(features)}))"


def write_cause_specific(features):
    return f"rbind({write_coxph(features, 'cause == 1')}, {write_coxph(features, 'cause == 2')})"


def write_survreg(features):
    """`survreg`'s sandwich leaves the weights out of the scores, so R gets repeated rows in place of weights."""
    data = "d[rep(seq_len(nrow(d)), d$weight), ]" if "sample_weight" in features else "d"
    arguments = write_arguments({*features} - {"sample_weight"})
    return f"estimates(survreg(Surv(time, cause > 0) ~ {write_terms(features)}, {data}{arguments}))"


def write_glm(response, family, features):
    weights = ", weights = weight" if "sample_weight" in features else ""
    fit = f"glm({response} ~ {write_terms(features)}, {family}, d{weights}, epsilon = 1e-12)"
    return f"{'sandwich' if 'cluster' in features else 'estimates'}({fit})"


def write_polr(features):
    options = f"method = 'loglog', Hess = TRUE, control = list(reltol = 1e-14){write_arguments(features)}"
    return f"estimates(MASS::polr(factor(grade) ~ {write_terms(features)}, d, {options}))"


R_FUNCTIONS = """
select <- function(fit, covariance) {
    columns <- grep("x[01]", names(coef(fit)))
    cbind(coef(fit)[columns], sqrt(diag(covariance))[columns])
}
estimates <- function(fit) select(fit, vcov(fit))
sandwich <- function(fit) {
    scores <- rowsum(model.matrix(fit) * residuals(fit, "working") * weights(fit, "working"), d$family)
    select(fit, crossprod(scores %*% summary(fit)$cov.unscaled))
}
"""
# The function that writes a model's R code, and the features that R's function lacks.
R_MODELS = {
    "Cox": (write_coxph, ()),
    "CauseSpecificCox": (write_cause_specific, ()),
    "Parametric": (write_survreg, ("entry", "periods")),
    "Linear": (partial(write_glm, "level", "gaussian"), ()),
    "Logistic": (partial(write_glm, "is_case", "binomial"), ()),
    "Poisson": (partial(write_glm, "visits", "poisson"), ()),
    "Ordinal": (write_polr, ("cluster",)),
}


@pytest.mark.parametrize("name", R_MODELS)
def test_every_combination_of_features_equals_r(name, tmp_path):
    write_code, unsupported = R_MODELS[name]
    subsets = list_subsets([feature for feature in list_features(name) if feature not in unsupported])
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    expressions = {" + ".join(features): write_code(features) for features in subsets}
    results = evaluate_in_r(tmp_path / "table.csv", R_FUNCTIONS, **expressions)
    for features, (label, expected) in zip(subsets, results.items(), strict=True):
        summary = fit_model(name, features).summary()
        slopes = summary.loc[["x0" in str(term) or "x1" in str(term) for term in summary.index], ["coef", "se"]]
        np.testing.assert_allclose(slopes.to_numpy().ravel(), expected, 1e-4, err_msg=label)


# Each identity holds for one feature while all of the model's other features are in use.


@pytest.mark.parametrize("name", list_models("sample_weight"))
def test_integer_weights_equal_repeated_rows(name):
    features = set(list_features(name))
    repeated = fit_model(name, features - {"sample_weight"}, TABLE.loc[TABLE.index.repeat(TABLE.weight)])
    assert_close(get_estimates(fit_model(name, features)), get_estimates(repeated))


@pytest.mark.parametrize("name", list_models("offset"))
def test_an_offset_shifts_only_the_coefficient_of_its_column(name):
    features = list_features(name)
    original = fit_model(name, features).summary()
    shifted = fit_model(name, features, TABLE.assign(shift=TABLE["shift"] + 0.3 * TABLE.x0)).summary()
    change = (original["coef"] - shifted["coef"]).to_numpy()
    is_shifted = ["x0" in str(term) and "cure" not in str(term) for term in original.index]
    np.testing.assert_allclose(change, 0.3 * np.array(is_shifted), atol=2e-3)
    assert_close(shifted["se"], original["se"], rtol=5e-3)


@pytest.mark.parametrize("name", list_models("strata"))
def test_two_identical_strata_halve_the_variance(name):
    features = set(list_features(name))
    doubled = pd.concat([TABLE.assign(site=0), TABLE.assign(site=1, family=TABLE.family + ROW_COUNT)])
    expected = get_estimates(fit_model(name, features - {"strata"})) * [1, 0.5**0.5]
    assert_close(get_estimates(fit_model(name, features, doubled)), expected, rtol=5e-3)


@pytest.mark.parametrize("name", [name for name in list_models("cluster") if name != "FrailtyCox"])
def test_copies_within_clusters_add_no_information(name):
    features = list_features(name)
    doubled = fit_model(name, features, pd.concat([TABLE, TABLE]))
    assert_close(get_estimates(doubled), get_estimates(fit_model(name, features)), rtol=5e-3)


@pytest.mark.parametrize("name", list_models("entry"))
def test_splitting_follow_up_changes_nothing(name):
    table = TABLE.assign(subject=TABLE.index)
    is_split = table.time > 0.25
    parts = [table[~is_split], table[is_split].assign(time=0.25, cause=0), table[is_split].assign(entry=0.25)]
    # By-period parametric models are defined at the mean of the rows, which splitting moves.
    features = [feature for feature in list_features(name) if (name, feature) != ("Parametric", "periods")]
    assert_close(get_estimates(fit_model(name, features, pd.concat(parts))), get_estimates(fit_model(name, features)))


@pytest.mark.parametrize("name", [name for name in list_models("periods") if name != "FineGray"])
def test_periods_equal_an_interaction_on_split_rows(name):
    """Fine-Gray is left out, because a subject with a competing event has no row in the later period."""
    features = set(list_features(name))
    centre = np.average(TABLE.x1, weights=TABLE.weight)
    table = TABLE.assign(subject=TABLE.index, x1=TABLE.x1 - centre, early=0.0, late=0.0)
    early = table.assign(time=table.time.clip(upper=CUT), cause=table.cause * (table.time <= CUT), early=table.x1)
    late = table[table.time > CUT].assign(entry=CUT, late=table.x1)
    expected = fit_model(name, features - {"periods"}, pd.concat([early, late]), formula="x0 + early + late")
    assert_close(get_estimates(fit_model(name, features, table)), get_estimates(expected))


@pytest.mark.parametrize("penalty", ["ridge", "lasso"])
@pytest.mark.parametrize("name", list_models("penalty"))
def test_a_penalty_spans_maximum_likelihood_and_the_null_model(name, penalty):
    fit_penalised = partial(fit_model, name, list_features(name), penalty=penalty)
    assert_close(fit_penalised(alpha=1e-7).coef_, fit_model(name, list_features(name)).coef_, atol=5e-3)
    assert_close(fit_penalised(alpha=1e6).coef_, 0, atol=1e-3)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_the_default_fit_takes_every_feature_and_missing_values(name, tmp_path):
    features = list_features(name)
    table = TABLE.assign(weight=TABLE.weight / 2, x0=TABLE.x0.mask(TABLE.index % 12 == 0))
    correction = inspect.signature(REGRESSIONS[name]).parameters["correction"].default
    model = fit_model(name, features, table, correction=correction, imputations=5)
    expected = get_estimates(fit_model(name, features, table.assign(x0=TABLE.x0), robust=True))
    actual = get_estimates(model)
    assert np.all(np.abs(actual[:, 0] - expected[:, 0]) < expected[:, 1])
    np.testing.assert_allclose(actual[:, 1], expected[:, 1], rtol=0.35)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(get_estimates(ol.load(tmp_path / "model")), actual)
