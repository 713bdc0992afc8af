"""Simulated models and cohorts that are stored with their answers, using the public interface only.

When a release raises a format's version, add its fixtures, and never regenerate older ones:

    python tests/io/stored_answers.py tests/fixtures/format-N tests/fixtures/cohort-format-M

The cohort is simulated only if its directory does not exist.
"""

import inspect
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import outlast as ol
from outlast.models.deep import boosting, deep_survival

ROW_COUNT = 64
TIMES = [0.4, 0.9]
NEW_ROWS = pd.DataFrame(
    {"a": [-1, 0.5, np.nan], "b": [0.3, -0.2, 1], "g": list("xyx"), "site": list("sts"), "exposure": [0, 0.2, -0.1]}
)
METHOD_NAMES = (
    "summary",
    "parameter_summary",
    "predict",
    "predict_proba",
    "predict_survival_function",
    "predict_survival_interval",
    "predict_quantile",
    "predict_cumulative_incidence",
    "predict_cure_probability",
    "predict_state_probabilities",
    "predict_state_interval",
    "predict_class_probabilities",
    "baseline_cumulative_hazard",
    "contact_scores",
)
ATTRIBUTE_NAMES = (
    "coef_",
    "coef_covariance_",
    "log_likelihood_",
    "shrinkage_",
    "path_",
    "n_rows_",
    "fields_",
    "credible_sets_",
    "priors_",
)


def compute_answers(model, X):
    """Return the flattened numbers from each method and attribute, or None where the model refuses to give them."""
    arguments = {"X": X, "times": TIMES}
    if getattr(model, "causes_", ()):
        arguments["cause"] = model.causes_[0]
    answers = {}
    for name in (*METHOD_NAMES, *ATTRIBUTE_NAMES):
        try:
            result = getattr(model, name)
            if callable(result):
                parameters = inspect.signature(result).parameters
                result = result(**{key: value for key, value in arguments.items() if key in parameters})
        except AttributeError:
            continue
        except ol.InputError:
            answers[name] = None
            continue
        if isinstance(result, pd.DataFrame) and name != "path_":
            answers |= {f"{name}.{key}": list_numbers(column) for key, column in result.select_dtypes("number").items()}
        else:
            answers[name] = list_numbers(result)
    return answers


def list_numbers(values, max_count=24):
    """Return at most `max_count` evenly spaced elements, to ten significant digits."""
    numbers = np.ravel(np.asarray(values, float))
    return [float(f"{number:.10g}") for number in numbers[:: len(numbers) // max_count + 1]]


def get_new_rows(model, cohort_directory):
    if getattr(model, "recipe_", None) is None:
        return NEW_ROWS
    return ol.ehr.open_cohort(cohort_directory).split("held_out")


def simulate_cohort(directory):
    rng = np.random.default_rng(0)
    pressure = rng.normal(size=90)
    visits = pd.DataFrame({"id": np.arange(90).repeat(3), "days": np.tile([0, 40, 80], 90)})
    onset = 100 + rng.exponential(300 * np.exp(-0.7 * pressure)).round()
    events = [
        visits.assign(code="sbp", value=(pressure.repeat(3) + rng.normal(0, 0.3, len(visits))).round(2)),
        visits[visits["id"] % 3 == 0].assign(code="statin", end=lambda table: table["days"] + table["id"]),
        visits[rng.random(len(visits)) < 0.3].assign(code=lambda table: rng.choice(["E11.2", "E11.9"], len(table))),
        pd.DataFrame({"id": np.arange(90), "days": onset, "code": "MI"}),
    ]
    records = ol.ehr.read_events(pd.concat(events))
    options = {"min_interactions": 1, "min_age": 0, "end": 600, "landmark": 90, "time_unit": "years"}
    return ol.ehr.patient_months(records, "MI", **options, out=directory)


def share_equally(trainer, mixture, added, caution):
    return [part._replace(share=1 / (len(mixture) + 1)) for part in (added, *mixture)]


def iter_models(cohort):
    """Yield each fixture's name and fitted model. Those whose name ends in "private" are saved with keep_private."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["a", "b"]).assign(g=np.resize(list("xy"), ROW_COUNT))
    eta = (0.8 * X["a"] - 0.5 * X["b"]).to_numpy()
    onset = rng.exponential(np.exp(-eta))
    time = np.ceil(np.minimum(onset, 1.6) * 10) / 10
    event = onset < 1.6
    y = ol.Outcome(time, event)
    competing = ol.Outcome.competing(time, event * rng.integers(1, 3, ROW_COUNT))
    lower = np.floor((time - 0.05) * 3) / 3
    interval = ol.Outcome.interval(lower, np.where(event, lower + 1 / 3, np.inf))
    response = eta + rng.logistic(size=ROW_COUNT)
    grade = np.digitize(response, [-1, 1])
    incomplete = X.assign(a=X["a"].mask(X.index % 7 == 0))
    small_level = X.assign(g=["z", "z", *X["g"][2:]])
    site = pd.Series(rng.choice(list("st"), ROW_COUNT), name="site")
    small_site = site.mask(site.index.isin([5, 6]), "u")
    offset = pd.Series(rng.normal(0, 0.2, ROW_COUNT), name="exposure")
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    cluster = np.arange(ROW_COUNT) // 2

    yield "cox", ol.Cox().fit(X, y)
    yield "cox-uncorrected", ol.Cox(correction=None, ties="breslow").fit(X, y, strata=site, offset=offset)
    yield "cox-uncorrected-private", ol.Cox(correction=None).fit(X, ol.Outcome(time, event, entry=time / 4))
    yield "cox-imputed", ol.Cox(formula="ns(b, 2) + a * g", imputations=5).fit(incomplete, y)
    yield "cox-indicator", ol.Cox(missing="indicator", formula="a + I(b > 0)").fit(incomplete, y)
    yield "cox-clustered", ol.Cox().fit(X, y, cluster=cluster, sample_weight=weights)
    yield "cox-periods", ol.Cox(periods={"a": [0.5]}).fit(X, y)
    yield "cox-time-spline", ol.Cox(time_splines=["a"], time_knots=3).fit(X, y)
    yield "cox-smooth", ol.Cox(formula="s(a, k=5) + b + g").fit(X, y)
    yield "cox-ridge", ol.Cox(penalty="ridge").fit(X, y)
    yield "cox-randomized", ol.Cox(penalty="ridge", randomized=["g"]).fit(X, y)
    yield "cox-lasso", ol.Cox(penalty="lasso", imputations=5).fit(incomplete, y)
    yield "cox-interval", ol.Cox().fit(X[["a"]], interval)
    yield "cox-cohort", ol.Cox().fit(cohort)
    yield "cox-separated", ol.Cox(correction=None).fit(X.assign(g=np.where(event | (cluster % 2), "x", "y")), y)
    for suffix in ("redacted", "private"):
        yield f"cox-{suffix}", ol.Cox().fit(small_level, y, strata=small_site)
        yield f"logistic-{suffix}", ol.Logistic().fit(small_level, response > 0)
        yield f"cause-specific-{suffix}", ol.CauseSpecificCox().fit(small_level, competing, strata=small_site)
    yield "logistic-imputed", ol.Logistic(event_value=2, imputations=5).fit(incomplete, np.where(response > 0, 2, 1))
    yield "logistic-elastic-net", ol.Logistic(penalty="elasticnet").fit(X, response > 0)
    yield "linear", ol.Linear().fit(X, response, offset=offset)
    yield "linear-clustered", ol.Linear(formula="0 + g + a").fit(X, response, cluster=cluster)
    yield "ordinal", ol.Ordinal("logit").fit(X, grade)
    yield "ordinal-ridge", ol.Ordinal(penalty="ridge").fit(X, grade)
    yield "cause-specific-imputed", ol.CauseSpecificCox(imputations=5).fit(incomplete, competing)
    yield "cause-specific-ridge", ol.CauseSpecificCox(penalty="ridge").fit(X, competing)
    yield "fine-gray", ol.FineGray().fit(X, competing, cluster=cluster)
    yield "parametric-imputed", ol.Parametric(imputations=5).fit(incomplete, y)
    yield "parametric-redacted", ol.Parametric("lognormal").fit(small_level, interval)
    yield "parametric-spline", ol.Parametric("spline", correction=None).fit(X, y)
    yield "frailty", ol.FrailtyCox().fit(X, y, cluster=cluster)
    yield "frailty-lognormal", ol.FrailtyCox("lognormal", correction=None).fit(X, y, cluster=cluster)
    yield "cure", ol.CureCox().fit(X[["a"]], y)
    yield "latent-class", ol.LatentClassCox(n_classes=2, n_starts=2).fit(X[["a"]], y)
    yield "kaplan-meier", ol.KaplanMeier().fit(y, sample_weight=weights)
    yield "aalen-johansen", ol.AalenJohansen().fit(competing)
    states = ol.simulate.illness_death_study(ROW_COUNT, np.zeros((3, 1)))[1]
    yield "aalen-johansen-states", ol.AalenJohansen(start_time=0.2, start_state="entry").fit(states)
    yield "turnbull", ol.Turnbull().fit(interval)
    halves = ol.Outcome(
        np.r_[time / 2, time], np.r_[response > 0, event], entry=np.r_[0 * time, time / 2], subject=[*X.index] * 2
    )
    yield "mean-count", ol.MeanCumulativeCount().fit(halves, terminal=np.r_[0 * grade, grade == 2])
    spins = np.cumprod(rng.choice([1, -1], (ROW_COUNT, 4), p=[0.7, 0.3]), axis=1)
    yield "ising-redacted", ol.Ising().fit(np.c_[spins, np.where(cluster == 0, 1, -1)])
    yield "potts", ol.Potts().fit(["".join(row) for row in rng.choice(list("ACGU"), (ROW_COUNT, 3))])
    network = {"hidden": [3], "members": 2, "max_epochs": 2}
    yield "deep-flow", ol.DeepSurvival(likelihood="flow", **network).fit(incomplete, y)
    # These rows are too few and too narrow for trees, which would otherwise get no share.
    limits = {"MIN_WIDE_VARIABLES": 1, "MIN_WIDE_EVENTS": 1, "_add_component": share_equally}
    parameters = boosting.PARAMETERS | {"min_data_in_leaf": 3, "lambda_l2": 0.1}
    with mock.patch.multiple(deep_survival, **limits), mock.patch.object(boosting, "PARAMETERS", parameters):
        strong_y = ol.Outcome(time * np.where(X["b"].abs() > X["b"].abs().median(), 0.02, 1.0), event)
        yield "deep-trees", ol.DeepSurvival(bins=3, **network).fit(incomplete, strong_y)
    yield "deep-cohort", ol.DeepSurvival(bins=3, **network).fit(cohort)
    yield "deep-latent", ol.LatentSurvival(latent_size=2, latent_depth=2, bins=3, **network).fit(incomplete, competing)
    counts = np.floor(np.exp(response / 3))
    yield "poisson", ol.Poisson().fit(X, counts, offset=offset)
    yield "poisson-lasso-redacted", ol.Poisson(penalty="lasso", unpenalized=["g"]).fit(small_level, counts)
    yield "cause-specific-periods", ol.CauseSpecificCox(periods={"a": [0.5]}).fit(X, competing, offset=offset)
    yield "cause-specific-lasso", ol.CauseSpecificCox(penalty="lasso", alpha=0.02).fit(X, competing)
    yield "fine-gray-redacted", ol.FineGray().fit(small_level, competing, strata=small_site)
    yield "fine-gray-ridge", ol.FineGray(penalty="ridge").fit(X, competing)
    yield "parametric-ridge", ol.Parametric(penalty="ridge").fit(X, y)
    small_site_with_events = site.mask(site.index.isin(np.flatnonzero(event)[2:6]), "u")
    yield "parametric-strata-redacted", ol.Parametric().fit(small_level, y, strata=small_site_with_events)
    yield "parametric-spline-strata", ol.Parametric("spline", correction=None, df=2).fit(X, y, strata=site)
    yield "frailty-strata-redacted", ol.FrailtyCox(correction=None).fit(X, y, strata=small_site, cluster=cluster)
    yield "cure-ridge", ol.CureCox(penalty="ridge", alpha=0.1).fit(X, y)
    yield "cure-strata", ol.CureCox(correction=None).fit(X[["a"]], y, strata=site, offset=offset)
    yield "cox-spike-slab", ol.Cox(penalty="spike-slab", blocks={"numbers": ["a", "b"]}, randomized=["g"]).fit(X, y)
    yield "linear-spike-slab-redacted", ol.Linear(penalty="spike-slab").fit(small_level, response)
    yield "cause-specific-spike-slab", ol.CauseSpecificCox(penalty="spike-slab").fit(X, competing)
    yield "parametric-spike-slab", ol.Parametric(penalty="spike-slab", imputations=5).fit(incomplete, y)
    yield "parametric-gengamma", ol.Parametric("gengamma").fit(X, y)
    yield "parametric-gompertz", ol.Parametric("gompertz", correction=None).fit(X, y)
    stays, states = ol.simulate.illness_death_study(X[["a", "b"]].to_numpy(), [[0.8, 0], [0, 0.5], [0.4, 0.4]])
    stays = pd.DataFrame(stays, columns=["a", "b"])
    yield "multi-state", ol.MultiStateCox(shared={"b": "* -> dead"}).fit(stays, states)
    yield "multi-state-reset-ridge", ol.MultiStateCox(clock="reset", penalty="ridge").fit(stays, states)
    yield "cox-recalibrated", ol.Cox().fit(X, y).recalibrate(X, ol.Outcome(time / 1.5, event), slope=True)


def write_fixtures(model_directory, cohort_directory):
    cohort = ol.ehr.open_cohort(cohort_directory) if cohort_directory.exists() else simulate_cohort(cohort_directory)
    model_directory.mkdir()
    lines = []
    for name, fitted_model in iter_models(cohort):
        path = model_directory / f"{name}.outlast"
        fitted_model.save(path, keep_private=name.endswith("private"))
        model = ol.load(path)
        expected = {
            "options": model.get_params(),
            "notes": list(map(str, getattr(model, "notes_", ()))),
            "answers": compute_answers(model, get_new_rows(model, cohort_directory)),
        }
        lines.append(f'"{name}": {json.dumps(expected)}')
    (model_directory / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write_fixtures(*map(Path, sys.argv[1:]))
