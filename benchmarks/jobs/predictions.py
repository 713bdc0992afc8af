"""Predictions and diagnostics of a fitted model. The size is the number of subjects, and curves are at 100 times."""

import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

import outlast as ol
from outlast.simulate import extended as simulate

from ..comparison import Comparison, IsolatedPeer, Job, PythonPeer, RPeer
from ..isolated import survival_jobs
from ..isolated.jobs import prepare_comprisk_prediction
from .data import COEF, PREDICTION_SIZES, SIZES, compute_event_quantiles, simulate_study, to_frame

STUDY = simulate_study(2000, 10)
TIMES = compute_event_quantiles(STUDY.time, STUDY.event)
MAX_SLOW_PEER_ROWS = 10_000  # for peers that hold every subject at every event time


@cache
def fit_model(name):
    if name == "frailty":
        X, y, cluster = simulate.frailty_study(400, 5, COEF)
        return ol.FrailtyCox(correction=None).fit(X, y, cluster=cluster)
    estimator, data = {
        "cox": (ol.Cox, (STUDY.X, STUDY.to_outcome())),
        "weibull": (ol.Parametric, (STUDY.X, STUDY.to_outcome())),
        "logistic": (ol.Logistic, (STUDY.X, STUDY.event)),
        "ordinal": (ol.Ordinal, (STUDY.X, np.digitize(STUDY.time, TIMES[[30, 60]]))),
        "linear": (ol.Linear, (STUDY.X, np.log(STUDY.time))),
        "cause-specific": (ol.CauseSpecificCox, simulate.competing_study(2000, [COEF, -COEF])),
        "cure": (ol.CureCox, simulate.cure_study(2000, COEF, COEF)),
        "classes": (partial(ol.LatentClassCox, 2), simulate.class_study(2000, [COEF, -COEF])),
    }[name]
    return estimator(correction=None).fit(*data[:2])


def prepare_prediction(row_count, name="cox"):
    """Return a fitted model, and test covariates as an array and as a data frame."""
    X = simulate_study(row_count, 10).X
    return fit_model(name), X, to_frame(X)


def create_survival_peer(query, *arguments):
    return IsolatedPeer("survival", survival_jobs.prepare_cox_query, *STUDY, query, *arguments)


def create_lifelines_peers(predict, fitter="CoxPHFitter"):
    peer = PythonPeer("lifelines", predict, lambda module: getattr(module, fitter)().fit(STUDY.to_table(), "t", "e"))
    return {"lifelines": peer}


def predict_lifelines_curves(table, fit):
    return fit.predict_survival_function(table, TIMES).to_numpy().T


def build_risk(row_count):
    model, X, table = prepare_prediction(row_count)
    peers = {"survival": create_survival_peer(survival_jobs.predict_risk, X)}
    peers |= create_lifelines_peers(lambda fit: fit.predict_log_partial_hazard(table))
    return Comparison(lambda: model.predict(X), peers)


def build_curves(row_count):
    """The tolerance allows for lifelines' interpolation."""
    model, X, table = prepare_prediction(row_count)
    peers = {"survival": create_survival_peer(survival_jobs.predict_curves, X, TIMES)}
    peers |= create_lifelines_peers(partial(predict_lifelines_curves, table))
    return Comparison(lambda: model.predict_survival_function(X, TIMES), peers, tolerance=2e-3)


def build_intervals(row_count):
    model, X, _ = prepare_prediction(row_count)
    peer = create_survival_peer(survival_jobs.predict_lower_limits, X, TIMES)
    peers = {"survival": peer} if row_count <= MAX_SLOW_PEER_ROWS else {}
    return Comparison(lambda: model.predict_survival_interval(X, TIMES)[0], peers)


def build_medians(row_count):
    model, X, table = prepare_prediction(row_count)
    peers = create_lifelines_peers(lambda fit: np.minimum(fit.predict_median(table), TIMES[-1]))
    peers = peers if row_count <= MAX_SLOW_PEER_ROWS else {}
    return Comparison(lambda: np.minimum(model.predict_quantile(X), TIMES[-1]), peers, tolerance=0.01)


def build_restricted_means(row_count):
    """The peer's curve is integrated by the trapezium rule."""
    model, X, table = prepare_prediction(row_count)
    peers = create_lifelines_peers(lambda fit: fit.predict_expectation(table))
    peers = peers if row_count <= MAX_SLOW_PEER_ROWS else {}
    return Comparison(lambda: model.predict_restricted_mean(X, STUDY.time.max()), peers, tolerance=0.02)


def build_path(row_count):
    model, X, _ = prepare_prediction(row_count)
    return Comparison(lambda: model.predict_survival_path(X, np.linspace(0, TIMES[-1], row_count), TIMES))


def build_diagnostic(diagnose, row_count, r_call=None, prepare_peer=None, peer_arguments=()):
    """The peers store the training rows in the fit. outlast does not, so `diagnose(model, X, y)` takes them."""
    study = simulate_study(row_count)
    y = study.to_outcome()
    model = ol.Cox(correction=None).fit(study.X, y)
    peers = {}
    if r_call:
        peers["survival"] = IsolatedPeer("survival", prepare_peer, *study, *peer_arguments)
        peers["R survival"] = RPeer(r_call, prepare="f <- coxph(Surv(t, e) ~ X, x = TRUE)")
    return Comparison(lambda: diagnose(model, study.X, y), peers, study.to_table())


def build_score_residuals(row_count):
    peer = "t(residuals(f, 'score'))", survival_jobs.prepare_cox_query, [survival_jobs.compute_score_residuals]
    return build_diagnostic(lambda model, X, y: model.residuals(X, y, "score"), row_count, *peer)


def build_proportional_hazards_test(row_count):
    peer = "cox.zph(f)$table['GLOBAL', 1]", survival_jobs.prepare_proportional_hazards_test
    return build_diagnostic(
        lambda model, X, y: model.test_proportional_hazards(X, y)["statistic"].iloc[-1], row_count, *peer
    )


def build_round_trip(row_count):
    study = simulate_study(row_count)
    model = ol.Cox().fit(study.X, study.to_outcome())

    def save_and_load():
        with tempfile.TemporaryDirectory() as directory:
            model.save(Path(directory, "model.outlast"))
            return ol.load(Path(directory, "model.outlast")).summary()

    return Comparison(save_and_load)


def build_weibull_curves(row_count):
    model, X, table = prepare_prediction(row_count, "weibull")
    peers = create_lifelines_peers(partial(predict_lifelines_curves, table), "WeibullAFTFitter")
    return Comparison(lambda: model.predict_survival_function(X, TIMES), peers, tolerance=1e-3)


def build_fine_gray_incidence(row_count):
    X, y = simulate.subdistribution_study(2000, COEF)
    model = ol.FineGray(correction=None).fit(X, y)
    test_X = simulate_study(row_count, 10).X
    peer = IsolatedPeer("comprisk", prepare_comprisk_prediction, X, y.time, y.cause, test_X, TIMES)
    return Comparison(lambda: model.predict_cumulative_incidence(test_X, TIMES, 1), {"comprisk": peer}, tolerance=1e-3)


def build_probabilities(row_count):
    model, X, _ = prepare_prediction(row_count, "logistic")

    def fit_peer(linear_model):
        return linear_model.LogisticRegression(C=1e9, tol=1e-8).fit(STUDY.X, STUDY.event)

    peers = {"scikit-learn": PythonPeer("sklearn.linear_model", lambda fit: fit.predict_proba(X), fit_peer)}
    return Comparison(lambda: model.predict_proba(X), peers)


def create_job(title, name, method, *arguments, sizes=PREDICTION_SIZES):
    """Return a job without peers, which calls `method` of the model `name`."""

    def build_comparison(row_count):
        model, X, _ = prepare_prediction(row_count, name)
        return Comparison(partial(getattr(model, method), X, *arguments))

    return Job(title, build_comparison, sizes)


JOBS = [
    Job("Cox risk scores", build_risk, PREDICTION_SIZES),
    Job("Cox curves", build_curves, PREDICTION_SIZES, (2, 2, 5)),
    Job("Cox curves' intervals", build_intervals, PREDICTION_SIZES),
    Job("Cox medians", build_medians, PREDICTION_SIZES),
    Job("Cox restricted means", build_restricted_means, PREDICTION_SIZES),
    Job("Cox curve along a path", build_path, (10, 1000, 10_000)),
    Job("Score residuals", build_score_residuals, SIZES),
    Job("Test of proportional hazards", build_proportional_hazards_test, SIZES),
    Job("Test of linearity", partial(build_diagnostic, lambda model, X, y: model.test_linearity(X, y)), SIZES),
    Job("Save, load and summarise", build_round_trip, SIZES),
    Job("Logistic probabilities", build_probabilities, PREDICTION_SIZES),
    create_job("Ordinal probabilities", "ordinal", "predict_proba"),
    create_job("Linear predictions", "linear", "predict"),
    Job("Weibull curves", build_weibull_curves, PREDICTION_SIZES),
    Job("Fine-Gray incidence", build_fine_gray_incidence, PREDICTION_SIZES),
    create_job("Cause-specific incidence", "cause-specific", "predict_cumulative_incidence", TIMES, 1),
    create_job("Cause-specific medians", "cause-specific", "predict_quantile"),
    create_job("Frailty curves", "frailty", "predict_survival_function", TIMES),
    create_job("Chance of cure", "cure", "predict_cure_probability"),
    create_job("Cure curves", "cure", "predict_survival_function", TIMES),
    create_job("Cure curves' intervals", "cure", "predict_survival_interval", TIMES, sizes=(100, 1000, 10_000)),
    create_job("Latent-class curves", "classes", "predict_survival_function", TIMES),
    create_job("Curves of each latent class", "classes", "predict_class_survival", TIMES),
    create_job("Latent-class medians", "classes", "predict_quantile"),
]
