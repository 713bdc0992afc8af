"""Time one peer's lasso path. Run as a script, since the peers need environments of their own.

The directory contains `study` (raw doubles: outcome, event, then the standardised covariates by column) and `alphas`.
The path is written to `coefs` there, alpha by alpha, and the median seconds to standard output.
"""

import sys
import time
from pathlib import Path

import numpy as np


def build_adelie_job(family, X, y, event, alphas, tolerance):
    import adelie

    def fit_path():
        if family == "cox":
            glm = adelie.glm.cox(np.zeros(len(y)), y, event, tie_method="breslow")
        else:
            glm = {"logistic": adelie.glm.binomial, "linear": adelie.glm.gaussian}[family](y)
        options = {"tol": tolerance, "irls_tol": tolerance, "early_exit": False, "max_iters": 10**8}
        fit = adelie.grpnet(X, glm, lmda_path=alphas, intercept=family != "cox", progress_bar=False, **options)
        return fit.betas

    return fit_path


def build_sksurv_job(family, X, y, event, alphas, tolerance):
    from sksurv.linear_model import CoxnetSurvivalAnalysis
    from sksurv.util import Surv

    outcome = Surv.from_arrays(event > 0, y)
    return lambda: CoxnetSurvivalAnalysis(alphas=alphas, l1_ratio=1.0, tol=tolerance).fit(X, outcome).coef_.T


def main(peer, family, directory, row_count, tolerance, repeat_count):
    data = np.fromfile(Path(directory, "study")).reshape(-1, int(row_count))
    build_job = {"adelie": build_adelie_job, "scikit-survival": build_sksurv_job}[peer]
    fit_path = build_job(family, data[2:].T, data[0], data[1], np.fromfile(Path(directory, "alphas")), float(tolerance))
    seconds = []
    while len(seconds) < int(repeat_count) and sum(seconds) < 1:
        start = time.perf_counter()
        coefs = fit_path()
        seconds.append(time.perf_counter() - start)
    np.ascontiguousarray(coefs.toarray() if hasattr(coefs, "toarray") else coefs).tofile(Path(directory, "coefs"))
    print(np.median(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
