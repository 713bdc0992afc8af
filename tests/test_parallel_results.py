"""Whatever resamples gives bit-identical results for any number of workers."""

import pickle
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from support import TABLE_A

import outlast as ol
from outlast.inference.bias.simulation import SimulationBudget
from outlast.inference.likelihood import Likelihood
from outlast.inference.multiple_imputation import schedule
from outlast.numerics import tasks
from outlast.numerics.workers import encode_message

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
ROW_COUNT = 150


def decode_message(message):
    return pickle.loads(message.header, buffers=[bytearray(buffer) for buffer in message.buffers])


class IsolatingScheduler:
    """Runs the tasks in reverse, each on its own unpickled copy of the function, as if each had a new worker."""

    descriptions: ClassVar[set[str]] = set()

    def __init__(self, run_task, items, worker_count, task):
        self.items = items
        self.descriptions.add(task.description)

    def run_tasks(self, message, max_process_count):
        results = [decode_message(message)(decode_message(encode_message(item))) for item in reversed(self.items)]
        return decode_message(encode_message(results[::-1]))


@pytest.fixture(autouse=True)
def isolate_tasks(monkeypatch):
    monkeypatch.setattr(tasks, "_Scheduler", IsolatingScheduler)
    monkeypatch.setattr(IsolatingScheduler, "descriptions", set())


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(3)
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "c"])
    X["arm"], X["stage"] = rng.choice(["control", "drug"], ROW_COUNT), rng.choice(list("xyz"), ROW_COUNT)
    time, end = rng.exponential(np.exp(-X.a - X.b / 2)), rng.exponential(2, ROW_COUNT)
    is_event = time < end
    outcomes = {
        "survival": ol.Outcome(np.minimum(time, end), is_event),
        "competing": ol.Outcome.competing(np.minimum(time, end), is_event * rng.integers(1, 3, ROW_COUNT)),
        "binary": is_event,
        "number": np.log(time),
    }
    incomplete = X.assign(a=X.a.mask(rng.random(ROW_COUNT) < 0.3), stage=X.stage.mask(rng.random(ROW_COUNT) < 0.1))
    return X, incomplete, outcomes


def assert_same_for_any_workers(compute, description):
    serial = compute(1)
    assert not IsolatingScheduler.descriptions
    pd.testing.assert_frame_equal(compute(3), serial, check_exact=True)
    assert description in IsolatingScheduler.descriptions


def summarize_fit(model, X):
    return pd.concat([model.summary(), pd.DataFrame({"prediction": model.predict(X)})])


@pytest.mark.parametrize(
    ("name", "options", "outcome"),
    [
        ("Cox", {"formula": "ns(a, 2) + b + stage", "auxiliary": ["c"]}, "survival"),
        ("Cox", {"penalty": "lasso"}, "survival"),
        ("Parametric", {}, "survival"),
        ("CauseSpecificCox", {"penalty": "ridge"}, "competing"),
        ("FineGray", {}, "competing"),
        ("Linear", {}, "number"),
        ("CureCox", {"correction": None, "formula": "a + b"}, "survival"),
    ],
)
def test_imputation(study, name, options, outcome):
    _, X, outcomes = study

    def fit_model(n_jobs):
        return summarize_fit(getattr(ol, name)(**options, imputations=6, n_jobs=n_jobs).fit(X, outcomes[outcome]), X)

    assert_same_for_any_workers(fit_model, "Fitting")


def test_imputation_continues_chains_between_checks(study, monkeypatch):
    monkeypatch.setattr(schedule, "_measure_z_errors", lambda tables, _: schedule._ZErrors(len(tables) > 20, False))
    _, X, outcomes = study

    def fit_model(n_jobs):
        model = ol.Linear(formula="a + b + stage", auxiliary=["c"], n_jobs=n_jobs).fit(X, outcomes["number"])
        assert "imputed 30 times" in " ".join(model.notes_)
        return model.summary()

    assert_same_for_any_workers(fit_model, "Fitting")


@pytest.mark.parametrize("simulation_share", [0.0, 1.0])
@pytest.mark.parametrize(("name", "outcome"), [("Cox", "survival"), ("Parametric", "survival"), ("Logistic", "binary")])
def test_bootstrap(study, monkeypatch, name, outcome, simulation_share):
    X, _, outcomes = study
    estimate_bias = Likelihood.estimate_bias

    def estimate_with_share(likelihood, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(type(likelihood), "simulation_share", simulation_share)
            patch.setattr(type(likelihood), "simulation_budget", SimulationBudget(4, 0, (8, 8), 8, 10.0))
            return estimate_bias(likelihood, *arguments)

    def fit_model(n_jobs):
        return summarize_fit(getattr(ol, name)(correction="bootstrap", n_jobs=n_jobs).fit(X, outcomes[outcome]), X)

    monkeypatch.setattr(Likelihood, "estimate_bias", estimate_with_share)
    assert_same_for_any_workers(fit_model, "Bootstrapping")


@pytest.mark.parametrize(("name", "outcome"), [("Cox", "survival"), ("Logistic", "binary")])
def test_cross_validation(study, name, outcome):
    X, _, outcomes = study
    models = {"all": getattr(ol, name)(), "one": getattr(ol, name)(formula="a")}
    assert_same_for_any_workers(
        lambda n_jobs: ol.compare(models, X, outcomes[outcome], folds=3, n_jobs=n_jobs), "Cross-validating"
    )


def test_estimator_limits_its_cross_validation(study):
    X, _, outcomes = study
    ol.evaluate(ol.Cox(n_jobs=1), X, outcomes["survival"], n_jobs=3)
    assert "Cross-validating" not in IsolatingScheduler.descriptions


def test_subgroup_refits(study):
    X, _, outcomes = study
    arguments = ol.Cox(), X, outcomes["survival"], "arm", ["stage", "b"]
    assert_same_for_any_workers(
        lambda n_jobs: ol.estimate_subgroup_effects(*arguments, n_jobs=n_jobs), "Fitting the subgroups"
    )


def test_model_file_has_no_worker_count(study, tmp_path):
    X, _, outcomes = study
    ol.Cox(n_jobs=3).fit(X, outcomes["survival"]).save(tmp_path / "model.outlast")
    assert ol.load(tmp_path / "model.outlast").n_jobs == -1


def test_jobs_option(run_cli):
    arguments = (
        "fit",
        TABLE_A,
        "--time",
        "time",
        "--event",
        "event",
        "--formula",
        "x",
        "--correction",
        "bootstrap",
        "--jobs",
    )
    serial = run_cli(*arguments, 1)
    assert serial.status == 0
    assert not IsolatingScheduler.descriptions
    assert run_cli(*arguments, 3) == serial
    assert "Bootstrapping" in IsolatingScheduler.descriptions
    assert "--jobs must be" in run_cli(*arguments, 0).err
