"""The manual's NumPy functions, applied to an exported equation, give the model's predictions."""

import ast
import json
import re

import numpy as np
import pandas as pd
import pytest
from breast_cancer import load_cohorts
from scipy import special
from support import ROOT

import outlast as ol
from outlast.errors import InputError, PrivacyWarning
from outlast.families.time_distributions import DISTRIBUTIONS

TIMES = [0.15, 0.7, 1.4, 30.0]
COVARIATES = "age + log(marker) + stage"
FORMULAS = [
    "ns(age, 4) + stage * arm + log(marker + 1, base = 2)",
    "bs(marker, df = 7) + bs(age, degree = 1, knots = c(55, 65)) + factor(grade)",
    "ns(log(marker), 3) * stage + poly(age, 3) + scale(nodes)",
    "ns(age, 2):ns(marker, 2) + poly(nodes, 2, raw = TRUE) + center(age) + stage:arm",
    "ns(nodes, 5) + bs(age, knots = c(58, 58, 64, 64, 64, 64)) + ns(marker, knots = 1, Boundary.knots = c(0.5, 3))",
    "I(age > 60):stage + I((age > 50) + (nodes > 1)) + pmin(nodes, 3, age) + I(-age^2 / 100) + sqrt(abs(age - 70))",
    "ifelse(stage == 'II', marker, 0) + I(stage %in% c('I', 'III') & !(age < 55) | nodes != 0) + smoker:age",
    "`it's \"odd\"` + relevel(stage, 'III') + round(age / 10) + {marker + 1}",
    "1",
]


@pytest.fixture(scope="module")
def manual():
    """The functions that docs/equation.md defines."""
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/equation.md").read_text(), re.DOTALL | re.M))
    functions = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
    namespace = {"np": np, "special": special}
    exec(compile(ast.Module(functions), "equation.md", "exec"), namespace)
    return namespace


def simulate_patients(row_count, seed=0, missing_share=0.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.normal(60, 10, row_count),
            "marker": rng.lognormal(0, 1.3, row_count),
            "nodes": rng.poisson(3, row_count) * rng.integers(0, 2, row_count) * 1.0,
            "stage": rng.choice(["I", "II", "III"], row_count),
            "arm": rng.choice(["it's", "b]"], row_count),
            "grade": rng.integers(1, 4, row_count),
            "smoker": rng.random(row_count) < 0.4,
            'it\'s "odd"': rng.normal(size=row_count),
            "site": rng.choice(["north", "south"], row_count),
            "exposure": rng.normal(1, 0.3, row_count),
        }
    )
    eta = (table.age - 60) / 15 + 0.4 * np.log(table.marker) + 0.6 * (table.stage == "III") + 0.1 * table.nodes
    time, censoring = rng.exponential(np.exp(-eta)), rng.uniform(0.5, 4, row_count)
    table = table.assign(time=np.minimum(time, censoring), event=time < censoring, count=rng.poisson(np.exp(eta / 2)))
    table["cause"] = table.event * rng.integers(1, 3, row_count)
    for name in ("age", "marker", "stage"):
        table[name] = table[name].mask(rng.random(row_count) < missing_share)
    return table


TRAINING, NEW = simulate_patients(400), simulate_patients(30, 1)
NEW.loc[:1, ["age", "marker"]] = [[20, 0.004], [99, 90]]  # beyond every knot
INCOMPLETE = simulate_patients(30, 2, 0.3)
Y, COMPETING = ol.Outcome(TRAINING.time, TRAINING.event), ol.Outcome.competing(TRAINING.time, TRAINING.cause)


def compute_predictors(manual, equation, table):
    x = {name: table[name].to_numpy(float) for name in filter(None, [equation["offset"]])}
    x |= {
        item["name"]: np.array(table[item["name"]], str if item["levels"] else float) for item in equation["variables"]
    }
    if any(table[item["name"]].isna().any() and item["if_missing"] is None for item in equation["variables"]):
        return manual["impute_predictors"](equation, x, len(table))
    return [manual["add_terms"](predictor, x) + np.zeros(len(table)) for predictor in equation["predictors"]]


def assert_reproduces(manual, model, *tables, times=TIMES, **options):
    """Compare every prediction of the equation, after a round trip through JSON, with `prediction_table`."""
    exported = model.export_equation(**options)
    equation = json.loads(json.dumps(exported, allow_nan=False))
    assert equation == exported
    assert "np." not in str(exported)
    for table in tables:
        for stratum, rows in table.groupby(equation["strata"]) if equation["strata"] else [(None, table)]:
            lps = compute_predictors(manual, equation, rows)
            expected = model.prediction_table(rows, times if equation["time"] else ())
            actual = {} if equation["time"] else manual["predict"](equation, lps)
            for t in times if equation["time"] else ():
                by_name = manual["predict"](equation, lps, t, stratum)
                if equation["incidence"]:
                    names = (f"incidence_{cause}" for cause in equation["incidence"]["causes"])
                    by_name |= zip(names, manual["predict_incidences"](equation, lps, t, stratum), strict=True)
                actual |= {name if name == "cured" else f"{name}_{t:g}": values for name, values in by_name.items()}
            if isinstance(model, ol.Ordinal):
                probabilities = np.diff(list(actual.values()), axis=0, prepend=0, append=1)
                actual = dict(zip(expected.filter(like="probability"), probabilities, strict=True))
            if len(lps) == 1 and "risk" in expected:
                actual["risk"] = lps[0]
            assert set(expected) - set(actual) <= {"risk", "median", "class", "log_odds", "cured"}
            np.testing.assert_allclose(pd.DataFrame(actual), expected[list(actual)], rtol=1e-11, atol=1e-8)


@pytest.mark.parametrize("formula", FORMULAS, ids=range(len(FORMULAS)))
def test_every_kind_of_term(manual, formula):
    model = ol.Cox(formula=formula, penalty=None if formula == "1" else "ridge").fit(TRAINING, Y)
    assert_reproduces(manual, model, NEW, INCOMPLETE, keep_private=True)


@pytest.mark.filterwarnings("ignore:Not estimable")
@pytest.mark.parametrize("formula", FORMULAS[:3] + FORMULAS[5:7], ids=range(5))
def test_missing_indicators(manual, formula):
    table = simulate_patients(400, missing_share=0.1)
    model = ol.Cox(formula=formula, missing="indicator", correction=None).fit(table, Y)
    assert_reproduces(manual, model, NEW, INCOMPLETE, keep_private=True)
    assert "If stage is missing, use I." in str(model.export_equation(keep_private=True)) or "stage" not in formula


SURVIVAL_MODELS = {
    "cox": (ol.Cox(), Y),
    "cox periods": (ol.Cox(periods={"age": [0.3, 1]}), Y),
    "lasso": (ol.Cox(penalty="lasso"), Y),
    "fine-gray": (ol.FineGray(cause=2, periods={"stage": [0.5]}), COMPETING),
    "cause-specific": (ol.CauseSpecificCox(periods={"age": [0.5]}), COMPETING),
    "latent classes": (ol.LatentClassCox(2, correction=None, n_starts=1), Y),
    "competing latent classes": (ol.LatentClassCox(2, correction=None, n_starts=1), COMPETING),
    "cure": (ol.CureCox(correction=None), Y),
    "weibull periods": (ol.Parametric(periods={"age": [0.5]}, correction=None), Y),
} | {name: (ol.Parametric(name), Y) for name in DISTRIBUTIONS}


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
@pytest.mark.parametrize("roles", [{}, {"strata": "site", "offset": "exposure"}], ids=["plain", "roles"])
@pytest.mark.parametrize("name", SURVIVAL_MODELS)
def test_survival_models(manual, name, roles):
    estimator, y = SURVIVAL_MODELS[name]
    model = estimator.set_params(formula=COVARIATES).fit(TRAINING, y, **roles)
    assert_reproduces(manual, model, INCOMPLETE if roles else NEW)


@pytest.mark.parametrize(
    ("estimator", "outcome"),
    [
        (ol.Logistic(event_value=False), "event"),
        (ol.Linear(), "time"),
        (ol.Poisson(), "count"),
        *((ol.Ordinal(link), "cause") for link in ("logit", "loglog", "cloglog")),
    ],
)
def test_models_without_event_times(manual, estimator, outcome):
    model = estimator.set_params(formula=FORMULAS[0]).fit(TRAINING, TRAINING[outcome], offset="exposure")
    assert_reproduces(manual, model, NEW, INCOMPLETE)
    with pytest.raises(InputError, match="leave out the times"):
        model.export_equation([1])


def test_models_without_an_intercept_and_interval_censoring(manual):
    formula = "0 + stage + smoker:age"
    assert_reproduces(manual, ol.Logistic(formula=formula).fit(TRAINING, TRAINING.event, offset="exposure"), NEW)
    assert_reproduces(manual, ol.Parametric(formula=formula).fit(TRAINING, Y), NEW)
    lower = np.floor(TRAINING.time * 3) / 3
    y = ol.Outcome.interval(lower, np.where(TRAINING.event, lower + 1 / 3, np.inf))
    assert_reproduces(manual, ol.Cox(formula=COVARIATES, correction=None).fit(TRAINING, y), NEW)


def test_frailty_has_a_closed_form_only_if_it_is_gamma(manual):
    clusters = TRAINING.nodes.rank(method="first") // 20
    model = ol.FrailtyCox(formula=COVARIATES, correction=None).fit(TRAINING, Y, cluster=clusters)
    assert "log1p" in str(model.export_equation())
    assert_reproduces(manual, model, NEW)
    with pytest.raises(InputError, match="no closed form"):
        model.set_params(distribution="lognormal").fit(TRAINING, Y, cluster=clusters).export_equation()


def test_wide_model_with_a_flag_and_missing_values(manual):
    study = ol.simulate.cox_study(80, 120)
    table = pd.DataFrame(study.X).add_prefix("gene ").assign(flag=np.where(study.X[:, 0] > 0, "yes", None))
    model = ol.Cox().fit(table, study.y)
    assert "covariance" not in model.export_equation()["missing"]
    assert_reproduces(manual, model, table[:10], table[:10].mask(np.eye(10, 121, dtype=bool)))


@pytest.mark.filterwarnings("ignore:Not estimable")  # knots that coincide with the lowest value
def test_skewed_splines_of_rotterdam_predict_gbsg(manual):
    rotterdam, gbsg = load_cohorts()
    model = ol.Cox(formula="ns(age, 3) + size + grade + ns(nodes, 4) + bs(pgr, df = 8) + hormon")
    model.fit(rotterdam, ol.Outcome(rotterdam.time, rotterdam.event))
    assert_reproduces(manual, model, gbsg, rotterdam, times=[2, 5])


def test_printed_text_reproduces_the_risk_score_and_baseline():
    model = ol.Cox(formula="ns(age, 3) + bs(marker, 5) + stage").fit(TRAINING, Y)
    text = str(model.export_equation([1]))
    formula = re.search(r"lp = (.*?)\n\n", text, re.DOTALL)[1].replace("^", "**")
    formula = re.sub(r"\[stage = (\w+)\]", r"(stage == '\1')", " ".join(formula.split()))
    lp = np.array([eval(formula, row) for row in TRAINING.to_dict("records")])
    baseline = float(re.search(r"^  1 +\S+ +(\S+)$", text, re.M)[1])
    np.testing.assert_allclose(baseline ** np.exp(lp), model.predict_survival_function(TRAINING, [1])[:, 0], atol=1e-4)


def test_small_groups_are_withheld_as_in_a_model_file(manual, tmp_path):
    table = TRAINING.copy()
    table.loc[:1, "site"], table.loc[2, "stage"] = "island", "IV"
    model = ol.Cox(formula=COVARIATES).fit(table, Y, strata="site")
    with pytest.warns(PrivacyWarning):
        model.save(tmp_path / "model.outlast")
    with pytest.warns(PrivacyWarning, match="leaves out the strata"):
        equation = model.export_equation()
    with pytest.warns(PrivacyWarning):
        assert_reproduces(manual, model, table[2:40])
    assert "island" not in json.dumps(equation)
    assert not {*table.time[:2]} & {time for baseline in equation["baselines"] for time in baseline["times"]}
    loaded = ol.load(tmp_path / "model.outlast")
    assert loaded.export_equation() == equation
    assert_reproduces(manual, loaded, INCOMPLETE)
    assert_reproduces(manual, model, table[:40], INCOMPLETE, keep_private=True)
    with pytest.raises(InputError, match="fewer than 5 subjects"):
        ol.Linear().fit([[1], [2], [4], [3]], [1, 3, 2, 5]).export_equation()


@pytest.mark.parametrize("name", ["cox periods", "cause-specific", "fine-gray", "spline", "lognormal"])
def test_recalibrated_models(manual, name):
    estimator, y = SURVIVAL_MODELS[name]
    model = estimator.set_params(formula=COVARIATES).fit(TRAINING[:200], y[:200], strata="site", offset="exposure")
    recalibrated = model.recalibrate(TRAINING[200:], y[200:], slope=True)
    assert "recalibrated on 200 rows" in str(recalibrated.export_equation())
    assert_reproduces(manual, recalibrated, NEW, INCOMPLETE)


def test_a_deep_model_has_no_equation_or_recalibration():
    model = ol.load(ROOT / "tests/fixtures/format-5/deep-flow.outlast")
    with pytest.raises(InputError, match="no closed-form equation"):
        model.export_equation()
    with pytest.raises(InputError, match="cannot be recalibrated"):
        model.recalibrate(TRAINING, Y)
