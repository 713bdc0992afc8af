"""Default fits and predictions of the deep models. Their training is timed beside pycox's in `deep_speed`."""

from functools import cache, partial

import outlast as ol

from .. import deep_peers
from ..comparison import Comparison, IsolatedPeer, Job, PythonPeer
from ..isolated.jobs import prepare_pycox_fit
from .data import MEDIUM_SIZES, SMALL_SIZES, compute_event_quantiles, simulate_study


def build_fit(name, row_count):
    """A whole default fit, which is an ensemble, against one early-stopped model of each peer."""
    X, time, event = simulate_study(row_count)
    y = ol.Outcome(time, event)
    times = compute_event_quantiles(time, event, 5)
    peers = {
        "XGBoost": PythonPeer("xgboost", lambda _: deep_peers.predict_with_xgboost(X, y, X[:5], times)[0]),
        "pycox": IsolatedPeer("pycox", prepare_pycox_fit, X, y.time, y.event, times),
    }
    peers = peers if name == "DeepSurvival" else {}
    return Comparison(lambda: getattr(ol, name)().fit(X, y), peers, tolerance=None)


@cache
def fit_model(name):
    return build_fit(name, 1000).run_outlast()


def create_job(title, name, method, sizes=MEDIUM_SIZES):
    def build_comparison(row_count):
        X, time, event = simulate_study(row_count)
        arguments = [compute_event_quantiles(time, event)] if method.startswith("predict_survival") else []
        return Comparison(partial(getattr(fit_model(name), method), X, *arguments))

    return Job(title, build_comparison, sizes)


JOBS = [
    Job("`DeepSurvival` fit", partial(build_fit, "DeepSurvival"), SMALL_SIZES, complexity="N per epoch"),
    create_job("`DeepSurvival` curves", "DeepSurvival", "predict_survival_function"),
    create_job("`DeepSurvival` intervals", "DeepSurvival", "predict_survival_interval"),
    create_job("`DeepSurvival` medians", "DeepSurvival", "predict_quantile"),
    Job("`LatentSurvival` fit", partial(build_fit, "LatentSurvival"), (300, 1000, 10_000), complexity="N per epoch"),
    create_job("`LatentSurvival` curves", "LatentSurvival", "predict_survival_function", (100, 1000, 10_000)),
    create_job("`LatentSurvival.impute`", "LatentSurvival", "impute", (100, 1000, 10_000)),
    create_job("`LatentSurvival.transform`", "LatentSurvival", "transform"),
]
