"""The default Cox fit beside cv.glmnet on gene expression, in the same folds."""

import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import RepeatedStratifiedKFold

import outlast as ol
from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily

from .options import DATA_DIRECTORY
from .reporting import print_header, print_row

FOLD_COUNT = 5
# The file, and the number of repeats of the cross-validation. cv.glmnet takes minutes on dlbcl.
TABLES = {"nki70": ("nki70/nki70.csv", 2), "nsbcd": ("nsbcd/nsbcd.csv", 2), "dlbcl": ("dlbcl/dlbcl.csv.gz", 1)}


def predict_with_glmnet(X, y, splits):
    """Return every row's risk for each split, from the ridge and the lasso tuned on its training rows."""
    with tempfile.TemporaryDirectory() as directory:
        test_masks = [np.isin(np.arange(len(y)), test) for _, test in splits]
        np.vstack([y.time, y.event, test_masks, X.T]).tofile(Path(directory, "study"))
        script = Path(__file__).with_name("genomics.R")
        subprocess.run(["Rscript", script, directory, str(len(y)), str(len(splits))], check=True, capture_output=True)
        return np.fromfile(Path(directory, "risks")).reshape(2, len(splits), len(y))


def score_split(y, split, risk):
    """Return what the test rows add to the partial log-likelihood over the null model, and their concordance."""

    def compute_gain(rows):
        family = CoxFamily(RiskSets(y[rows]))
        return family.evaluate(0 * risk[rows]).loss - family.evaluate(risk[rows]).loss

    train, test = split
    return FOLD_COUNT * (compute_gain(slice(None)) - compute_gain(train)), ol.metrics.concordance(y[test], risk[test])


def cross_validate(file, repeat_count):
    """Return the scores by model (outlast, ridge, lasso), split and measure."""
    table = pd.read_csv(DATA_DIRECTORY / file)
    X = pd.get_dummies(table.drop(columns=["pid", "time", "event"]), drop_first=True).to_numpy(float)
    y = ol.Outcome(table["time"] + 1e-6, table["event"])  # glmnet rejects a time of zero
    splitter = RepeatedStratifiedKFold(n_splits=FOLD_COUNT, n_repeats=repeat_count, random_state=0)
    splits = list(splitter.split(X, y.event))
    with warnings.catch_warnings(action="ignore", category=ol.OutlastWarning):
        outlast_risks = [ol.Cox().fit(X[train], y[train]).predict(X) for train, _ in splits]
    model_risks = outlast_risks, *predict_with_glmnet(X, y, splits)
    return np.array([[score_split(y, *pair) for pair in zip(splits, risks, strict=True)] for risks in model_risks])


def run(options, checker):
    if not DATA_DIRECTORY.exists():
        print("Skipped: set OUTLAST_DATA to the data directory.")
        return
    print_header("data", "measure", "outlast", "cv.glmnet ridge", "cv.glmnet lasso", "less the better (se)")
    for name, (file, repeat_count) in options.select_items(TABLES):
        scores = cross_validate(file, repeat_count)
        for j, (measure, digits) in enumerate((("log-likelihood gain", 1), ("concordance", 3))):
            means = scores[:, :, j].mean(axis=1)
            differences = pd.Series(scores[0, :, j] - scores[1 + means[1:].argmax(), :, j])
            text = f"{differences.mean():+.{digits}f} ({differences.sem():.{digits}f})"
            cells = (f"{mean:.{digits}f}" for mean in means)
            print_row(name, measure, *cells, checker.check(text, differences.mean() >= 0))
