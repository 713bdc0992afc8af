"""`DeepSurvival()` on many weak columns: summaries of PhysioNet's stays, and support2 with added noise."""

import warnings
from functools import cache
from importlib.util import find_spec

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

import outlast as ol

from .deep_accuracy import cross_validate, load_data_set, wrap_estimator
from .options import DATA_DIRECTORY
from .reporting import print_header, print_row

DESCRIPTORS = ("Age", "Gender", "Height", "ICUType", "Weight")
# The first minute of each window of the 48 hours, and its statistics
WINDOWS = {
    0: ("first", "last", "min", "max", "mean", "std", "count"),
    24 * 60: ("min", "max", "mean"),
    36 * 60: ("min", "max", "mean"),
}
FOLLOW_UP_DAYS = 30
NOISE_COLUMN_COUNT = 400


@cache
def load_physionet():
    """Return the 488 columns, death by day 30, and whether each stay ended in death."""
    directory = DATA_DIRECTORY / "physionet2012"
    stays = pd.read_csv(directory / "outcomes.csv", index_col="RecordID")
    records = pd.read_csv(directory / "set_a_long.csv.gz").query("Value != -1")
    is_descriptor = (records["minutes"] == 0) & records["Parameter"].isin(DESCRIPTORS)
    tables = [
        records[is_descriptor].groupby(["RecordID", "Parameter"])["Value"].first().unstack(),
        stays[["SAPS-I", "SOFA"]].replace(-1, np.nan),
    ]
    for start, statistics in WINDOWS.items():
        window = records[~is_descriptor & (records["minutes"] >= start)]
        table = window.groupby(["RecordID", "Parameter"])["Value"].agg(statistics).unstack()
        tables.append(table.set_axis([f"{name} {statistic} from {start}" for statistic, name in table], axis=1))
    X = pd.concat(tables, axis=1).reindex(stays.index).reset_index(drop=True)
    X = X.fillna({name: 0 for name in X if " count " in name})
    days = stays["Survival"].where(stays["Survival"] >= 0, np.inf).to_numpy()
    y = ol.Outcome(np.minimum(days, FOLLOW_UP_DAYS), days <= FOLLOW_UP_DAYS)
    return X, y, stays["In-hospital_death"].to_numpy()


def predict_with_outlast(train, y, test):
    return ol.DeepSurvival().fit(train, y).predict(test)


def predict_with_lightgbm(train, y, test):
    from lightgbm import LGBMClassifier

    options = {"colsample_bytree": 0.2, "subsample": 0.7, "subsample_freq": 1, "random_state": 0, "verbose": -1}
    model = LGBMClassifier(n_estimators=500, num_leaves=12, learning_rate=0.02, **options)
    return model.fit(train.to_numpy(), y.event).predict(test.to_numpy(), raw_score=True)


def score_physionet(predict):
    """Return AUROC and AUPRC for in-hospital death, as means over five folds by row number."""
    X, y, is_death = load_physionet()
    scores = []
    for is_test in np.arange(len(X)) % 5 == np.arange(5)[:, None]:
        risk = predict(X[~is_test], y[~is_test], X[is_test])
        scores.append([score(is_death[is_test], risk) for score in (roc_auc_score, average_precision_score)])
    return np.mean(scores, axis=0)


def run(options, checker):
    if not DATA_DIRECTORY.exists():
        print("Skipped: set OUTLAST_DATA to the data directory.")
        return
    warnings.simplefilter("ignore", ol.OutlastWarning)
    if options.is_selected("physionet"):
        print_header("PhysioNet, 488 columns", "AUROC", "AUPRC")
        peer = score_physionet(predict_with_lightgbm) if find_spec("lightgbm") else None
        scores = score_physionet(predict_with_outlast)
        targets = np.maximum((0.865, 0.53), 0.0 if peer is None else peer)
        cells = (checker.check(f"{score:.4f}", score >= target) for score, target in zip(scores, targets, strict=True))
        print_row("DeepSurvival", *cells)
        if peer is not None:
            print_row("LightGBM", *(f"{score:.4f}" for score in peer))
    if options.is_selected("support2"):
        X, y = load_data_set("support2")
        noise = np.random.default_rng(options.seed).standard_normal((len(X), NOISE_COLUMN_COUNT))
        tables = X, X.join(pd.DataFrame(noise).add_prefix("noise"))
        plain, noisy = (cross_validate(wrap_estimator(ol.DeepSurvival()), table, y)[0] for table in tables)
        print()
        print_header("support2", "Concordance")
        print_row("as it is", f"{plain:.4f}")
        print_row(f"with {NOISE_COLUMN_COUNT} noise columns", checker.check(f"{noisy:.4f}", plain - noisy < 0.005))
