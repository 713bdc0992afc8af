"""`DeepSurvival()` beside its peers on public data. Five folds, by row number."""

import warnings
from importlib.util import find_spec

import numpy as np
import pandas as pd

import outlast as ol

from . import deep_peers, isolated
from .isolated.deep import predict_with_forest, predict_with_pycox
from .options import DATA_DIRECTORY
from .real_data import SUPPORT_DROPPED
from .reporting import print_header, print_row

# file, time, event, its value, columns dropped, and the target concordance and Brier score
DATA_SETS = {
    "support2": ("support2/support2.csv.gz", "d.time", "death", 1, SUPPORT_DROPPED, (0.740, 0.137)),
    "nhanes1": ("nhanes1/nhanes1.csv", "time", "event", 1, "", (0.828, 0.096)),
    "metabric": ("metabric/metabric.csv", "time", "event", 1, "", (0.656, 0.163)),
    "gbsg": ("gbsg/gbsg.csv", "time", "event", 1, "", (0.684, 0.157)),
    "pbc": ("r_survival/pbc.csv", "time", "status", 2, "id", None),
    "lung": ("r_survival/lung.csv", "time", "status", 2, "inst", None),
    "nki70": ("nki70/nki70.csv", "time", "event", 1, "pid", None),
}
PEERS = {
    "XGBoost": (find_spec, "xgboost", deep_peers.predict_with_xgboost),
    "forest": (isolated.is_installed, "sksurv", deep_peers.wrap_isolated(predict_with_forest)),
    "pycox": (isolated.is_installed, "pycox", deep_peers.wrap_isolated(predict_with_pycox)),
}


def load_data_set(name):
    file, time, event, value, dropped, _ = DATA_SETS[name]
    table = pd.read_csv(DATA_DIRECTORY / file)
    return table.drop(columns=[time, event, *dropped.split()]), ol.Outcome(table[time], table[event], event_value=value)


def wrap_estimator(estimator):
    def fit(train, y, test, times):
        return estimator.fit(train, y).predict(test), estimator.predict_survival_function(test, times)

    return fit


def cross_validate(fit, X, y):
    fold = np.arange(len(y)) % 5
    times = np.quantile(y.time[y.event], np.arange(1, 10) / 10)
    scores = []
    for k in range(5):
        risk, survival = fit(X[fold != k], y[fold != k], X[fold == k], times)
        test_y = y[fold == k]
        scores.append((ol.metrics.concordance(test_y, risk), np.nanmean(ol.metrics.brier(test_y, survival, times))))
    return np.mean(scores, axis=0)


def run(options, checker):
    warnings.simplefilter("ignore", ol.OutlastWarning)  # of redundant columns, in every fold
    peers = {name: fit for name, (is_installed, package, fit) in PEERS.items() if is_installed(package)}
    print_header("data", "DeepSurvival", "target", "ridge Cox", *peers)
    for name, (*_, target) in options.select_items(DATA_SETS) if DATA_DIRECTORY.exists() else ():
        X, y = load_data_set(name)
        scores = [cross_validate(wrap_estimator(model), X, y) for model in (ol.DeepSurvival(), ol.Cox(penalty="ridge"))]
        scores += [cross_validate(fit, deep_peers.to_numeric_matrix(X), y) for fit in peers.values()]
        cells = [f"{concordance:.4f} / {brier:.4f}" for concordance, brier in scores]
        if target:
            cells[0] = checker.check(cells[0], scores[0][0] >= target[0] and scores[0][1] <= target[1])
        cells.insert(1, f"{target[0]:.3f} / {target[1]:.3f}" if target else "")
        print_row(name, *cells)
