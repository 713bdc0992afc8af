"""Lasso paths beside glmnet, adelie and scikit-survival.

adelie runs with the Python that ADELIE_PYTHON names, and scikit-survival with PEER_PYTHON's. A peer's tolerance is
tightened until its path is within `MAX_ERROR` of the exact one, or until it takes four times as long as outlast.
"""

import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.families import CoxFamily, LinearFamily, LogisticFamily
from outlast.inference.design import Design
from outlast.inference.lasso.fitting import compute_lasso_path
from outlast.numerics import linalg
from outlast.simulate import cox_study

from . import isolated
from .covariates import standardize_columns
from .reporting import format_duration, print_header, print_row
from .timing import time_median

MAX_ERROR = 1e-3
SHAPES = ((400, 5000), (3000, 600))
BENCHMARK_DIRECTORY = Path(__file__).parent
PEERS = {
    "glmnet": ["Rscript", BENCHMARK_DIRECTORY / "path_peers.R"],
    "adelie": [os.environ.get("ADELIE_PYTHON", sys.executable), BENCHMARK_DIRECTORY / "path_peers.py"],
    "scikit-survival": [isolated.get_peer_python(), BENCHMARK_DIRECTORY / "path_peers.py"],
}


def run(options, checker):
    print_header("Path of 100 penalties", "outlast", *PEERS, "Times faster")
    for family, (row_count, width) in product(("cox", "logistic", "linear"), SHAPES):
        if options.is_selected(name := f"{family}, {row_count:,} x {width:,}"):
            print_row(name, *compare_paths(family, row_count, width, checker))


def compare_paths(family, row_count, width, checker):
    """Return a table row's cells, each with a time and, in brackets, the largest error in any coefficient."""
    study = cox_study(row_count, width, effects=20, signal=1.5)
    latent = study.X @ study.coef + np.random.default_rng(1).logistic(size=row_count)
    y = {"cox": study.y.time, "logistic": 1.0 * (latent > 0), "linear": latent}[family]
    X = standardize_columns(study.X)

    def fit_path(**options):
        centred, _, variance, max_deviation = linalg.centre_columns(X, np.arange(row_count))
        family_type = {"logistic": LogisticFamily, "linear": LinearFamily}.get(family)
        loss = family_type(y) if family_type else CoxFamily(RiskSets(study.y), efron=False)
        design = Design(loss, centred, variance, max_deviation, None, False, row_count, row_count)
        return compute_lasso_path(design, **options)

    exact = fit_path(tolerance=1e-8)
    seconds, path = time_median(fit_path, 3)
    error = np.abs(path.to_dense(width) - exact.to_dense(width)).max()
    cells = [checker.check(f"{format_duration(seconds)} ({error:.0e})", error < MAX_ERROR)]
    fastest = np.inf
    with tempfile.TemporaryDirectory() as directory:
        np.vstack([y, study.y.event, X.T]).tofile(Path(directory, "study"))
        exact.alphas.tofile(Path(directory, "alphas"))
        for peer, command in PEERS.items():
            if peer == "scikit-survival" and (family != "cox" or not isolated.is_installed("sksurv")):
                cells.append("")
                continue
            for tolerance in 10.0 ** -np.arange(6 if peer == "adelie" else 7, 15):
                arguments = [*command, peer, family, directory, str(row_count), str(tolerance), "3"]
                peer_seconds = float(subprocess.run(arguments, capture_output=True, text=True, check=True).stdout)
                coefs = np.fromfile(Path(directory, "coefs")).reshape(-1, width)  # a peer may end its path early
                error = np.abs(coefs - exact.to_dense(width)[: len(coefs)]).max()
                if error < MAX_ERROR or peer_seconds > 4 * seconds:
                    break
            cells.append(f"{'' if error < MAX_ERROR else 'over '}{format_duration(peer_seconds)} ({error:.0e})")
            fastest = min(fastest, peer_seconds)
    return *cells, checker.check(f"{fastest / seconds:.1f}", fastest > 2 * seconds)
