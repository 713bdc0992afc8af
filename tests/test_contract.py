"""The behaviour common to all estimators, with default options.

Fits that use random numbers (imputation, the bootstrap, folds, training) must satisfy the same invariances.
There are two exceptions: the codes of a sparse matrix get their initial weights by index, and above 40,000 rows the
imputer for prediction is fitted, for speed, on evenly spaced rows.
"""

import copy
import inspect
import pickle
import subprocess
import sys
import warnings
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from support import NEW_SUBJECT, assert_close, fit_table_a

import outlast as ol
from outlast.inference.joint_likelihood import JointLikelihood
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.models.glm.base import GlmRegression
from outlast.models.registry import MODELS

COVARIATES = ["age", "treated", "lab", "stage"]
GLM_OUTCOMES = ("binary", "number", "grade", "visits")
TIMES = np.array([0.6, 0.0, 0.2, 1.2])

# Fewer iterations save time, and affect no property tested here.
SHORT_TRAINING = {"max_epochs": 2, "members": 2}
FEW_IMPUTATIONS = {"imputations": 5}


@pytest.fixture(autouse=True)
def short_bootstraps(monkeypatch):
    for likelihood_type, pilot_count in ((ProfileLikelihood, 4), (JointLikelihood, 3)):
        budget = likelihood_type.simulation_budget._replace(pilot_replicates=pilot_count, replicate_range=(6, 6))
        monkeypatch.setattr(likelihood_type, "simulation_budget", budget)


@dataclass(frozen=True)
class Case:
    """`outcome` names a column of `build_study()`, and `roles` are the columns of design variables passed to `fit`."""

    estimator: BaseEstimator
    outcome: str = "time"
    roles: dict = field(default_factory=dict)
    covariates: tuple = tuple(COVARIATES)


GENES = (*COVARIATES, *(f"gene{j}" for j in range(170)))
CASES = {
    "Cox": Case(ol.Cox()),
    "Cox in strata and clusters": Case(ol.Cox(**FEW_IMPUTATIONS), roles={"strata": "site", "cluster": "family"}),
    "Cox on intervals": Case(ol.Cox(**FEW_IMPUTATIONS), "interval"),
    "Cox on more covariates than rows": Case(ol.Cox(), covariates=GENES),
    "Cox ridge": Case(ol.Cox(penalty="ridge")),
    "Cox lasso": Case(ol.Cox(penalty="lasso")),
    "Logistic": Case(ol.Logistic(**FEW_IMPUTATIONS), "binary"),
    "Logistic in clusters": Case(ol.Logistic(**FEW_IMPUTATIONS), "binary", {"cluster": "family"}),
    "Logistic lasso": Case(ol.Logistic(penalty="lasso"), "binary"),
    "Linear": Case(ol.Linear(), "number"),
    "Linear elastic net": Case(ol.Linear(penalty="elasticnet"), "number"),
    "Ordinal": Case(ol.Ordinal(**FEW_IMPUTATIONS), "grade"),
    "Ordinal ridge": Case(ol.Ordinal(penalty="ridge"), "grade"),
    "Poisson": Case(ol.Poisson(**FEW_IMPUTATIONS), "visits"),
    "Poisson with an offset": Case(ol.Poisson(**FEW_IMPUTATIONS), "visits", {"offset": "log_exposure"}),
    "Poisson lasso": Case(ol.Poisson(penalty="lasso"), "visits"),
    "CauseSpecificCox": Case(ol.CauseSpecificCox(**FEW_IMPUTATIONS), "competing"),
    "CauseSpecificCox on more covariates than rows": Case(ol.CauseSpecificCox(), "competing", covariates=GENES),
    "FineGray": Case(ol.FineGray(**FEW_IMPUTATIONS), "competing"),
    "Parametric": Case(ol.Parametric(**FEW_IMPUTATIONS)),
    "Parametric spline on intervals": Case(ol.Parametric("spline", **FEW_IMPUTATIONS), "interval"),
    "LatentClassCox": Case(ol.LatentClassCox(max_classes=2, n_starts=3, **FEW_IMPUTATIONS), "mixed"),
    "FrailtyCox": Case(ol.FrailtyCox(**FEW_IMPUTATIONS), roles={"cluster": "family"}),
    "CureCox": Case(ol.CureCox(**FEW_IMPUTATIONS), "cured"),
    "KaplanMeier": Case(ol.KaplanMeier()),
    "AalenJohansen": Case(ol.AalenJohansen(), "competing"),
    "Turnbull": Case(ol.Turnbull(), "interval"),
    "DeepSurvival": Case(ol.DeepSurvival(**SHORT_TRAINING)),
    "LatentSurvival": Case(ol.LatentSurvival(**SHORT_TRAINING)),
}
COUPLING_MODELS = {"Ising": ol.Ising(), "Potts": ol.Potts()}


def select_cases(predicate):
    return [name for name, case in CASES.items() if predicate(case.estimator)]


SURVIVAL = select_cases(lambda model: not isinstance(model, GlmRegression))
WITH_COVARIATES = select_cases(lambda model: not isinstance(model, ol.KaplanMeier))
NETWORKS = select_cases(lambda model: isinstance(model, ol.DeepSurvival | ol.LatentSurvival))
REGRESSIONS = [name for name in WITH_COVARIATES if name not in NETWORKS]


def is_penalised(model):
    return model.penalty_ is not None


def test_cases_cover_every_registered_and_public_estimator():
    public = [getattr(ol, name) for name in ol.__all__]
    estimators = {item for item in public if inspect.isclass(item) and hasattr(item, "fit")}
    others = {
        *map(type, COUPLING_MODELS.values()),
        ol.MeanCumulativeCount,
        ol.MultiStateCox,
    }  # these have no survival curve to predict
    assert estimators == {type(case.estimator) for case in CASES.values()} | others
    assert estimators == {spec.import_class() for spec in MODELS.values()}


@dataclass(frozen=True)
class Study:
    """A table, and how to read it: the model's columns, whether rows have weights, and the units."""

    case: Case
    table: pd.DataFrame
    columns: tuple
    weighted: bool = False
    time_unit: float = 1.0
    units: dict = field(default_factory=dict)

    def with_values(self, **columns):
        return replace(self, table=self.table.assign(**columns))

    def with_covariates(self, **covariates):
        return replace(self.with_values(**covariates), columns=(*self.columns, *covariates))

    def with_cell(self, column, value):
        return self.with_values(**{column: self.table[column].mask(np.arange(len(self.table)) == 3, value)})

    @property
    def X(self):
        return self.table[[*self.columns, *self.case.roles.values()]]

    @property
    def y(self):
        table, outcome = self.table, self.case.outcome
        if outcome in GLM_OUTCOMES:
            return table[outcome]
        if outcome == "interval":
            return ol.Outcome.interval(table.time, table.upper.where(table.event > 0))
        return (ol.Outcome.competing if outcome == "competing" else ol.Outcome)(table.time, table.event)

    def fit(self, X=None, y=None):
        roles = self.case.roles | ({"sample_weight": self.table.weight} if self.weighted else {})
        return clone(self.case.estimator).fit(self.X if X is None else X, self.y if y is None else y, **roles)


@cache
def build_study(name, has_missing=True):
    """Times tie heavily, and `lab` and `stage` have missing values."""
    case, rng = CASES[name], np.random.default_rng(0)
    rows = 480 if case.outcome == "mixed" else 160
    age, lab, frailty = *rng.standard_normal((2, rows)), np.repeat(rng.normal(0, 0.6, rows // 4), 4)
    treated, stage = rng.integers(2, size=rows), rng.integers(3, size=rows)
    eta = 0.8 * age - 0.7 * treated + 0.5 * lab + 0.3 * stage + frailty
    if case.outcome == "mixed":
        eta = np.where(rng.random(rows) < 0.6, 2, -2) * age
    time, end = rng.exponential(np.exp(-eta)), rng.uniform(0.5, 5, rows)
    if case.outcome == "cured":
        time, end = np.where(rng.logistic(size=rows) < -0.4 - 0.5 * eta, np.inf, time), 40 * end
    observed_time, noisy = np.ceil(np.minimum(time, end) * 50) / 50, eta + rng.logistic(size=rows)
    event = (time <= end) * (1 + (case.outcome == "competing") * (rng.random(rows) < 0.3))
    visit = np.floor(observed_time * 4) / 4
    table = pd.DataFrame(rng.standard_normal((rows, 170)) + age[:, None] / 2).add_prefix("gene")
    table = table.assign(
        age=60 + 10 * age, treated=treated, lab=lab, stage=np.array(["I", "II", "III"])[stage],
        site=rng.choice(["north", "south"], rows), family=np.arange(rows) // 4, weight=1.0,
        time=visit if case.outcome == "interval" else observed_time, upper=visit + 0.25, event=event,
        binary=noisy > 0, number=noisy, grade=np.digitize(noisy, [-1, 1]),
    )  # fmt: skip
    table["log_exposure"] = rng.normal(0, 0.3, rows)
    table["visits"] = rng.poisson(np.exp(eta / 2 + table.log_exposure))
    if has_missing:
        table.loc[::11, "lab"] = table.loc[5::29, "stage"] = np.nan
    return Study(case, table, case.covariates)


@cache
def fit_case(name):
    return build_study(name).fit()


def collect_results(model, study, rows=None):
    """Return the predictions for `rows` and, without `rows`, the coefficient table, in the original units."""
    X, results = study.X.loc[range(40) if rows is None else rows], {}
    table = model.prediction_table(X, TIMES * study.time_unit if hasattr(model, "predict_quantile") else ())
    for j, (name, column) in enumerate(table.items()):
        has_time_unit = name == "median" or (name == "risk" and hasattr(model, "horizon_"))
        results[f"column {j}, {name.partition('_')[0]}"] = column.to_numpy(float) / (
            study.time_unit if has_time_unit else 1
        )
    if hasattr(model, "predict_survival_interval"):
        results["interval"] = np.hstack(model.predict_survival_interval(X, TIMES * study.time_unit))
    if hasattr(model, "coef_") and rows is None:
        summary = model.summary().sort_index()
        terms = summary.index.str.rpartition(": ").get_level_values(2)
        summary = summary[terms.str.partition("=").get_level_values(0).isin(study.case.covariates)]
        units = [study.units.get(term.rpartition(": ")[2], 1) for term in summary.index]
        results |= {"coef": summary.coef.to_numpy() * units, "se": summary.se.to_numpy() * units, "p": summary.p}
    return results


def list_differences(results, expected, tolerance):
    assert list(results) == list(expected)
    return [name for name in results if not np.allclose(results[name], expected[name], tolerance, tolerance, True)]


# Transforms that must not change a fit


def shuffle_rows(study):
    """The rows keep their labels, which are then not 0, 1, 2, ..."""
    return replace(study, table=study.table.sample(frac=1, random_state=1))


def reverse_columns(study):
    return replace(study, columns=study.columns[::-1])


def rescale_covariates(study):
    table, units = study.table, {"age": 1e8, "lab": 1e-6, "treated": 3}
    return replace(
        study.with_values(age=table.age * 1e8, lab=(table.lab + 1e4) * 1e-6, treated=table.treated * 3 + 1), units=units
    )


def rescale_times(study):
    return replace(study.with_values(time=study.table.time * 1e-9, upper=study.table.upper * 1e-9), time_unit=1e-9)


def perturb_ties(study):
    return study.with_values(time=study.table.time * (1 + 2e-16 * (study.table.index % 5 - 2)))


def add_zero_weight_rows(study):
    extra = study.table.loc[range(6)].assign(
        weight=0.0, age=lambda t: 3 * t.age, time=lambda t: 99 * t.time, stage="IV"
    )
    extra = extra.assign(upper=99 * extra.upper).set_axis(range(-6, 0))
    return replace(study, table=pd.concat([extra, study.table]), weighted=True)


TRANSFORMS = [shuffle_rows, reverse_columns, rescale_covariates, rescale_times, perturb_ties, add_zero_weight_rows]


def apply_transforms(study, transforms=TRANSFORMS):
    for transform in transforms:
        study = transform(study)
    return study


@pytest.mark.parametrize("name", CASES)
def test_fit_is_invariant_to_data_representation(name):
    """The tolerance is 1e-4 because solvers stop at a tolerance, and networks train in single precision."""
    expected = collect_results(fit_case(name), build_study(name))

    def list_changes(transforms):
        other = apply_transforms(build_study(name), transforms)
        return list_differences(collect_results(other.fit(), other), expected, 1e-4)

    assert not list_changes(TRANSFORMS), ", ".join(
        transform.__name__ for transform in TRANSFORMS if list_changes([transform])
    )


@pytest.mark.parametrize("name", CASES)
def test_fit_does_not_mutate_inputs(name):
    """Any write to these arrays raises. It is an array of numbers that is used without a copy."""
    study, estimator = build_study(name), clone(CASES[name].estimator)
    if name in NETWORKS:  # the same layout of columns as before needs no new compilation
        estimator.set_params(categorical=["x3"])
    options, table = estimator.get_params(), study.table.assign(stage=study.table.stage.str.len())
    X, weight, y = table[list(study.columns)].to_numpy(float, copy=True), np.ones(len(table)), study.y
    y = y.to_numpy(copy=True) if isinstance(y, pd.Series) else y
    for array in (X, weight, *([y] if isinstance(y, np.ndarray) else vars(y).values())):
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    roles = {role: table[column] for role, column in study.case.roles.items()}
    roles |= {"sample_weight": weight}
    before = pickle.dumps((X, y, roles))
    estimator.fit(X, y, **roles).predict(X, **{role: roles[role] for role in roles.keys() & {"offset"}})
    assert pickle.dumps((X, y, roles)) == before
    assert estimator.get_params() == options


@pytest.mark.parametrize("name", CASES)
def test_prediction_is_independent_of_batch(name):
    model, study = fit_case(name), build_study(name)
    batch = collect_results(model, study, range(40))
    for rows in ([11], [7], [30, 5, 20], []):
        assert not list_differences(
            collect_results(model, study, rows), {key: part[rows] for key, part in batch.items()}, 1e-6
        )
    expected = model.prediction_table(study.X.loc[[7]])
    for row in (study.X.loc[7], study.X.loc[7].to_dict(), study.X.loc[[7]].assign(other="z").iloc[:, ::-1]):
        pd.testing.assert_frame_equal(model.prediction_table(row), expected)


@pytest.mark.parametrize("name", WITH_COVARIATES)
def test_contributions_sum_to_prediction_in_any_batch_and_after_saving(name, tmp_path):
    model, X = fit_case(name), build_study(name).X[:40]
    table = model.explain_prediction(X)
    assert list(table)[: len(CASES[name].covariates)] == list(CASES[name].covariates)
    expected = model.prediction_table(X)[table.attrs["quantity"]]
    assert_close(table.sum(axis=1) + table.attrs["constant"], expected, 1e-10)
    model.save(tmp_path / "model.outlast")
    assert_close(ol.load(tmp_path / "model.outlast").explain_prediction(X[11:12]), table[11:12])


@pytest.mark.parametrize("name", CASES)
def test_saved_pickled_and_copied_models_are_the_same(name, tmp_path):
    model, study = fit_case(name), build_study(name)
    model.save(tmp_path / "model")
    for restored in (ol.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (type(restored), restored.get_params()) == (type(model), model.get_params())
        assert not list_differences(collect_results(restored, study), collect_results(model, study), 1e-12)
        assert repr(restored.summary()) == repr(model.summary())
        assert "<table" in restored._repr_html_()
        assert name not in WITH_COVARIATES or restored.was_fitted_on(study.y[::-1])
        if hasattr(model, "parameter_summary"):
            pd.testing.assert_frame_equal(restored.parameter_summary(), model.parameter_summary())
    with pytest.raises(NotFittedError):
        clone(model).predict(study.X)


def test_models_load_in_new_process(table_a, tmp_path):
    models = {
        name: (fit_case(name), build_study(name).X[:3]) for name in CASES if name != "LatentSurvival"
    }  # slow to compile
    models |= {
        "table A": (fit_table_a(table_a), NEW_SUBJECT),
        "table A in strata": (fit_table_a(table_a, fit={"strata": table_a.stratum}), NEW_SUBJECT.assign(stratum="s2")),
    }
    for name, (model, X) in models.items():
        model.save(tmp_path / f"{name}.outlast")
        X.to_csv(tmp_path / f"{name}.csv")
    code = """import sys, outlast, pandas
for name in sys.argv[1:]:
    table = outlast.load(f"{name}.outlast").prediction_table(pandas.read_csv(f"{name}.csv"))
    print(*table.to_numpy(float).ravel())"""
    process = subprocess.run([sys.executable, "-c", code, *models], cwd=tmp_path, capture_output=True, check=True)
    for (model, X), line in zip(models.values(), process.stdout.splitlines(), strict=True):
        assert_close(line.split(), model.prediction_table(X).to_numpy(float).ravel())


@pytest.mark.parametrize("name", SURVIVAL)
def test_survival_predictions_are_consistent(name):
    model, X, y = fit_case(name), build_study(name).X, build_study(name).y
    tolerance = 1e-4 if name in NETWORKS else 1e-9
    survival, (lower, upper) = model.predict_survival_function(X, TIMES), model.predict_survival_interval(X, TIMES)
    assert survival.shape == (len(X), 4)
    assert (np.diff(survival[:, np.argsort(TIMES)]) <= 0).all()
    assert ((lower >= 0) & (lower <= survival) & (survival <= upper) & (upper <= 1)).all()
    assert (
        0 < np.median(upper - lower, axis=0)[0] < (1 if name in NETWORKS else 0.4)
    )  # two members give a wide interval
    assert (np.subtract(*model.predict_survival_interval(X, TIMES, level=0.5)) >= lower - upper).all()
    conditional = model.predict_survival_function(X, [0.1, 1.2], given=0.2)
    assert_close(conditional * survival[:, [2]], survival[:, [2, 3]], tolerance)
    assert_close(model.predict_survival_path(X.iloc[[1, 1]], [0, 0.3], TIMES), survival[1], tolerance)
    with pytest.raises(ol.InputError, match="start must hold one time for each row"):
        model.predict_survival_path(X[:2], [0.3, 0], TIMES)
    time = model.predict_quantile(X[1:2], 0.21)[0]
    before, after = model.predict_survival_function(X[1:2], [time * 0.999, time * 1.001])[0]
    assert before > 0.79 > after
    grid = np.linspace(0, 1, 4001)
    assert_close(
        model.predict_restricted_mean(X[:3], 1), np.trapezoid(model.predict_survival_function(X[:3], grid), grid), 2e-3
    )
    if y.causes:
        incidences = [model.predict_cumulative_incidence(X, TIMES, cause) for cause in model.causes_]
        assert_close(survival + sum(incidences), 1.0, tolerance)
    risk = model.predict(X)
    assert risk.shape == (len(X),)
    cause = {"cause": 1} if name == "FineGray" else {}
    expected = ol.metrics.concordance(y if cause else y.any_cause(), risk, strata=X.get("site"), **cause)
    assert_close(model.score(X, y), expected)
    if name in WITH_COVARIATES:
        assert np.corrcoef(risk, survival[:, 0])[0, 1] < 0
        assert expected > 0.55
    assert model.get_params().get("random_state", 0) == 0


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_reports_imputation_and_has_consistent_tests(name):
    model, X = fit_case(name), build_study(name).X
    assert "lab (" in " ".join(model.notes_)
    assert "Missing covariates" in " ".join(model.prediction_notes(X))
    if not is_penalised(model):
        assert "were imputed" in " ".join(model.notes_)
        part = {"part": model.parts_[0] or None} if hasattr(model, "parts_") else {}
        row = model.summary(**part).loc["age"]
        assert_close(model.contrast({"age": 1}, **part)["se"], row["se"])
        assert model.test("age", **part)["p"] == pytest.approx(row["p"], abs=0.005)


@pytest.mark.parametrize("name", WITH_COVARIATES)
def test_predict_error_names_invalid_row(name):
    model, study = fit_case(name), build_study(name)
    with pytest.raises(ol.InputError, match="no column 'age'"):
        model.predict(study.X.drop(columns="age"))
    with pytest.raises(ol.InputError, match="'age' is infinite in row 4"):
        model.predict(study.with_cell("age", np.inf).X)
    unknown, message = study.with_cell("stage", "IV").X, "'stage' has the unknown level 'IV' in row 4.*'I', 'II', 'III'"
    if name in NETWORKS:
        with pytest.warns(ol.OutlastWarning, match=f"{message}.*treated as missing"):
            assert_close(model.predict(unknown), model.predict(study.with_cell("stage", np.nan).X))
    else:
        with pytest.raises(ol.InputError, match=message):
            model.predict(unknown)


@pytest.mark.parametrize("name", CASES)
def test_fit_error_names_invalid_row(name):
    study = replace(build_study(name), weighted=True)
    cells = [("weight", -1, "negative"), ("weight", np.nan, "missing")]
    if name in WITH_COVARIATES:
        cells += [("age", -np.inf, "infinite")]
    if name in SURVIVAL:
        cells += [("time", -2, "negative"), ("time", np.nan, "missing"), ("time", np.inf, "infinite")]
    else:
        cells += [(study.case.outcome, np.nan, "missing")]
    if study.case.outcome == "interval":  # a missing lower end is left censoring
        cells.remove(("time", np.nan, "missing"))
    for column, value, problem in cells:
        with pytest.raises(ol.InputError, match=f"'{column}' is {problem} in row 4"):
            study.with_cell(column, value).fit()
    if name in WITH_COVARIATES:
        with pytest.raises(ol.InputError, match="159"):
            study.fit(X=study.X[:159])


@pytest.mark.parametrize("name", CASES)
def test_no_events(name):
    study = build_study(name).with_values(event=0, binary=False, number=1.0, grade=1, visits=0)
    if name in ("KaplanMeier", "Turnbull"):  # the estimate is a constant curve
        assert (study.fit().survival(TIMES) == 1).all()
        return
    column = "upper" if study.case.outcome == "interval" else "event"
    expected = f"'{column}' holds no events" if name in SURVIVAL else f"'{study.case.outcome}'"
    with pytest.raises(ol.InputError, match=expected):
        study.fit()


def fit_recording_warnings(study):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ol.OutlastWarning)
        return study.fit(), " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_constant_and_collinear_columns_are_reported_and_ignored(name):
    """The table is complete, so this also tests the transforms on fits that impute nothing."""
    study = build_study(name, has_missing=False)
    other, baseline = apply_transforms(study), study.fit()
    has_penalty = is_penalised(baseline)  # a penalty splits the effect between collinear columns
    other = other.with_covariates(k=0.1, **{} if has_penalty else {"twice": 2 * other.table.age + 1})
    model, message = fit_recording_warnings(other)
    assert "Not estimable" in message
    assert ("'k'" if has_penalty else "'k', 'twice'") in message
    assert model.summary().filter(regex="(^|: )(k|twice)$", axis=0).isna().all(axis=None)
    assert not list_differences(collect_results(model, other), collect_results(baseline, study), 1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_train_on_constant_and_collinear_columns(name):
    """Networks have no coefficients that could be inestimable."""
    for lab in (0.1, 2 * build_study(name).table.age + 1):
        study = build_study(name).with_values(lab=lab)
        assert study.fit().score(study.X, study.y) > 0.6


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].outcome != "number"])
def test_separation_and_an_event_at_time_zero(name):
    study = build_study(name, has_missing=False)
    if name in SURVIVAL and study.case.outcome != "interval":
        at_zero = study.with_cell("time", 0).with_cell("event", 1)
        if name == "Parametric":
            with pytest.raises(ol.InputError, match="'time' is zero at an event in row 4"):
                at_zero.fit()
        else:
            study = at_zero
    study = study.with_values(treated=1 * (study.table.event == 0 if name in SURVIVAL else study.y == study.y.min()))
    model, message = fit_recording_warnings(study)
    assert not np.isnan(model.prediction_table(study.X).to_numpy(float)).any()
    if hasattr(model, "coef_"):
        assert np.isfinite(model.coef_).all()
        assert is_penalised(model) or ("'treated'" in message and "separate" in message)
    if name in SURVIVAL and study.table.time[3] == 0 and study.case.outcome != "interval":
        assert 0.9 < model.predict_survival_function(study.X, 0.001).mean() < 1
        curve = model.predict_survival_function(study.X[3:4], [0, 1])[0]
        assert_close(model.predict_survival_path(study.X[3:4], [0], [0, 1]), curve)


def test_interval_bounds_equal_up_to_rounding_are_exact_time():
    y = ol.Outcome.interval([1.1 - 0.6, 0.7 - 0.2], [0.5, 0.5])
    assert (y.lower == y.time).all()


@pytest.mark.parametrize("name", COUPLING_MODELS)
def test_coupling_models_are_equivariant_to_site_order(name, tmp_path):
    rng, estimator = np.random.default_rng(0), COUPLING_MODELS[name]
    state_count = 2 if name == "Ising" else 4
    codes = np.cumsum(rng.integers(state_count, size=(400, 18)) * (rng.random((400, 18)) < 0.8), axis=1) % state_count
    rows, sites = rng.permutation(400), rng.permutation(18)

    def build_samples(codes):
        return (
            pd.DataFrame(codes).add_prefix("s") if name == "Ising" else list(map("".join, np.array([*"ACGT"])[codes]))
        )

    samples = build_samples(codes)
    model = clone(estimator).fit(samples)
    assert np.array_equal(samples, build_samples(codes))
    other = clone(model).fit(build_samples(codes[rows][:, sites]))
    np.testing.assert_allclose(other.contact_scores(), model.contact_scores()[np.ix_(sites, sites)], atol=1e-4)
    if name == "Ising":  # the only one whose sites have names to be matched by
        small_model = clone(model).fit(samples.iloc[:, :4])
        assert_close(
            small_model.overfitting(samples.iloc[:, [2, 0, 3, 1]], 1.0),
            small_model.overfitting(samples.iloc[:, :4], 1.0),
        )
    model.save(tmp_path / "model")
    for restored in (ol.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert np.array_equal(restored.couplings_, model.couplings_)
        assert (restored.get_params(), restored.notes_) == (model.get_params(), model.notes_)
    with pytest.raises(NotFittedError):
        clone(model).contact_scores()
    codes[:, 2] = 1
    with pytest.warns(ol.OutlastWarning, match="constant"):
        assert not clone(model).fit(build_samples(codes)).contact_scores()[2].any()
