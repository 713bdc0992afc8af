"""The metrics, on one risk per row or on curves at 100 times; and `evaluate` and `compare`."""

from functools import partial

import numpy as np

import outlast as ol
from outlast import metrics

from ..comparison import Comparison, IsolatedPeer, Job, RPeer
from ..isolated import survival_jobs
from ..isolated.jobs import prepare_sksurv_metric
from .data import MEDIUM_SIZES, PREDICTION_SIZES, SIZES, compute_event_quantiles, simulate_study, to_frame


def simulate_risks(row_count):
    """Return the outcome, its times and events as plain arrays, and the true risks."""
    study = ol.simulate.cox_study(row_count, 2, random_state=row_count)
    return study.y, (study.y.time, study.y.event.astype(np.int32)), study.X @ study.coef


def compute_true_curves(y, risk):
    """Return the survival curves and their times."""
    times = compute_event_quantiles(y.time, y.event)
    return np.exp(-np.exp(risk)[:, None] * times), times


def create_sksurv_peers(name, result_index, y, *arguments):
    outcome = np.rec.fromarrays([y.event, y.time], names="e,t")
    return {"scikit-survival": IsolatedPeer("sksurv", prepare_sksurv_metric, name, result_index, outcome, *arguments)}


def build_concordance(row_count, method="harrell"):
    """With its standard error."""
    y, arrays, risk = simulate_risks(row_count)
    weighting = "n" if method == "harrell" else "n/G2"
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_concordance, *arrays, risk, weighting),
        "R survival": RPeer(f"concordancefit(Surv(t, e), X, timewt = '{weighting}', reverse = TRUE)$concordance"),
    }
    table = to_frame(risk, t=y.time, e=y.event)
    return Comparison(lambda: metrics.concordance_summary(y, risk, method).value, peers, table)


def build_brier(row_count):
    y, arrays, risk = simulate_risks(row_count)
    survival, times = compute_true_curves(y, risk)
    incidence = np.ascontiguousarray(1 - survival.T)
    peers = create_sksurv_peers("brier_score", 1, y, survival, times)
    peers["survival"] = IsolatedPeer("survival", survival_jobs.prepare_brier_score, *arrays, times, incidence)
    return Comparison(lambda: metrics.brier(y, survival, times), peers)


def build_auc(row_count, is_time_dependent=False):
    y, arrays, risk = simulate_risks(row_count)
    survival, times = compute_true_curves(y, risk)
    risk = 1 - survival if is_time_dependent else risk
    peers = create_sksurv_peers("cumulative_dynamic_auc", 0, y, risk, times)
    if not is_time_dependent:
        peers["survival"] = IsolatedPeer("survival", survival_jobs.prepare_auc, *arrays, risk, times)
    return Comparison(lambda: metrics.auc(y, risk, times), peers)


def build_curve_metric(metric, row_count, sksurv_name=None):
    y, _, risk = simulate_risks(row_count)
    survival, times = compute_true_curves(y, risk)
    peers = create_sksurv_peers(sksurv_name, None, y, survival, times) if sksurv_name else {}
    return Comparison(lambda: metric(y, survival, times), peers)


def compute_calibration_curve(y, survival, times):
    return metrics.calibration_curve(y, survival[:, 50], times[50])


def build_evaluate(row_count):
    X, time, event = simulate_study(2 * row_count)
    y = ol.Outcome(time, event)
    model = ol.Cox().fit(X[:row_count], y[:row_count])
    return Comparison(lambda: ol.evaluate(model, X[row_count:], y[row_count:]))


def build_compare(row_count):
    study = simulate_study(row_count)
    models = {"corrected": ol.Cox(), "ML": ol.Cox(correction=None)}
    return Comparison(lambda: ol.compare(models, study.X, study.to_outcome()))


build_integrated_brier = partial(build_curve_metric, metrics.integrated_brier, sksurv_name="integrated_brier_score")
JOBS = [
    Job("Harrell's concordance", build_concordance, SIZES, 5),
    Job("Uno's concordance", partial(build_concordance, method="uno"), SIZES, 5),
    Job("Brier score", build_brier, PREDICTION_SIZES, 5),
    Job("Integrated Brier score", build_integrated_brier, PREDICTION_SIZES, 5),
    Job("AUC, one risk per row", build_auc, PREDICTION_SIZES, 5),
    Job("AUC, a risk per time", partial(build_auc, is_time_dependent=True), PREDICTION_SIZES, 5),
    Job(
        "Time-dependent concordance", partial(build_curve_metric, metrics.time_dependent_concordance), PREDICTION_SIZES
    ),
    Job("Calibration", partial(build_curve_metric, metrics.calibration), PREDICTION_SIZES),
    Job("Calibration curve", partial(build_curve_metric, compute_calibration_curve), PREDICTION_SIZES),
    Job("D-calibration", partial(build_curve_metric, metrics.d_calibration), PREDICTION_SIZES),
    Job("Log-likelihood", partial(build_curve_metric, metrics.log_likelihood), PREDICTION_SIZES),
    Job("`evaluate`", build_evaluate, MEDIUM_SIZES),
    Job("`compare`, two Cox fits", build_compare, MEDIUM_SIZES),
]
