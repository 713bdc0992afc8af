"""Cox fits, from the user's arrays or frame to coefficients, covariance and baseline."""

from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd

import outlast as ol

from ..comparison import Comparison, IsolatedPeer, Job, PythonPeer, RPeer
from ..isolated import survival_jobs
from .data import (
    MEDIUM_SIZES,
    SIZES,
    Study,
    simulate_study,
    to_frame,
)

LONG_SIZES = ((500, 10), (50_000, 20), (500_000, 20))
WIDE_SIZES = ((400, 100), (1000, 200), (3000, 600))
R_ARGUMENTS = {"strata": " + strata(strata_)", "weights": ", weights = weights_", "cluster": ", cluster = cluster_"}


def build_fit(study, outlast_X=None, correction=None, entry=None, subject=None, **roles):
    """`outlast_X` replaces `study.X` for outlast. `roles` are `strata`, `sample_weight` and `cluster`."""
    columns = {"weights" if role == "sample_weight" else role: column for role, column in roles.items()}
    columns |= {} if entry is None else {"entry": entry}
    X = study.X if outlast_X is None else outlast_X
    table = study.to_table(**{f"{role}_": column for role, column in columns.items()})
    response = "Surv(t, e)" if entry is None else "Surv(entry_, t, e)"
    r_arguments = "".join(text for role, text in R_ARGUMENTS.items() if role in columns)
    keywords = {role if role == "strata" else f"{role}_col": f"{role}_" for role in columns}
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_cox_fit, *study, columns),
        "R survival": RPeer(f"coef(coxph({response} ~ X{r_arguments}))"),
        "lifelines": PythonPeer("lifelines", lambda peer: peer.CoxPHFitter().fit(table, "t", "e", **keywords).params_),
    }

    def fit_cox():
        return ol.Cox(correction=correction).fit(X, study.to_outcome(entry=entry, subject=subject), **roles).coef_

    return Comparison(fit_cox, peers, table, None if correction else 1e-4)


def build_right_censored(row_count, width=15, **options):
    return build_fit(simulate_study(row_count, width), **options)


def build_ties(row_count):
    X, time, event = simulate_study(row_count)
    return build_fit(Study(X, np.searchsorted(np.quantile(time, np.linspace(0, 1, 13)), time) + 1.0, event))


def build_strata(row_count, **options):
    strata = np.arange(row_count, dtype=np.int32) % min(1000, row_count // 20)
    return build_fit(simulate_study(row_count), strata=strata, **options)


def build_start_stop(row_count, **options):
    """Four rows per subject, with one time-varying covariate."""
    X, time, event = (values.repeat(4, axis=0) for values in simulate_study(row_count // 4))
    subject, period = np.divmod(np.arange(row_count), 4)
    X[:, 0] += np.random.default_rng(0).normal(size=row_count)
    study = Study(X, time * (period + 1) / 4, (event * (period == 3)).astype(np.int32))
    return build_fit(study, entry=time * period / 4, subject=subject, **options)


def build_clusters(row_count, **options):
    weights = np.random.default_rng(0).uniform(0.5, 2, row_count)
    cluster = np.arange(row_count, dtype=np.int32) // 5
    return build_fit(simulate_study(row_count), sample_weight=weights, cluster=cluster, **options)


def build_converted(convert, row_count):
    X, time, event = simulate_study(row_count)
    converted = convert(X)
    return build_fit(Study(np.asarray(converted, dtype=float), time, event), converted)


def build_categories(row_count):
    """Two text columns, of 60 levels and of 20, beside five numbers. Every peer encodes them itself."""
    study = simulate_study(row_count, 5)
    rng = np.random.default_rng(0)
    codes = {"site": rng.integers(60, size=row_count), "drug": rng.integers(20, size=row_count)}
    X = to_frame(study.X, **{name: [f"{name}{code:02}" for code in column] for name, column in codes.items()})
    table = X.assign(t=study.time, e=study.event)
    columns = {name: column.to_numpy() for name, column in table.items()}
    as_text = "site <- sprintf('s%02d', site); drug <- sprintf('d%02d', drug)"

    def fit_with_lifelines(lifelines):
        return lifelines.CoxPHFitter().fit(pd.get_dummies(table, drop_first=True), "t", "e").params_

    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_cox_formula_fit, "Surv(t, e) ~ .", columns),
        "R survival": RPeer("coef(coxph(Surv(t, e) ~ X + site + drug))", prepare=as_text),
        "lifelines": PythonPeer("lifelines", fit_with_lifelines),
    }
    return Comparison(lambda: ol.Cox(correction=None).fit(X, study.to_outcome()).coef_, peers, study.to_table(**codes))


def build_missing(row_count, correction=None):
    """30% of all cells. The peer also imputes 20 times, from the event and the Nelson-Aalen hazard.

    That attenuates effects, so the two are not expected to agree.
    """
    study = simulate_study(row_count, 10)
    study.X[np.random.default_rng(0).random(study.X.shape) < 0.3] = np.nan
    peers = {"scikit-learn and survival": IsolatedPeer("survival", survival_jobs.prepare_imputed_cox_fit, *study)}
    return Comparison(lambda: ol.Cox(correction=correction).fit(study.X, study.to_outcome()).coef_, peers, None, None)


JOBS = [
    Job("ML", build_right_censored, LONG_SIZES, (2, 2, 5)),
    Job("ML, wide", build_right_censored, WIDE_SIZES, (2, 2, 15), "N p² + p³"),
    Job("Corrected", partial(build_right_censored, correction="auto"), LONG_SIZES, (None, None, 4)),
    Job("Corrected, wide", partial(build_right_censored, correction="auto"), WIDE_SIZES, (None, None, 4), "N p² + p³"),
    Job("Twelve distinct times", build_ties, SIZES),
    Job("Up to 1,000 strata", build_strata, SIZES),
    Job("Up to 1,000 strata, corrected", partial(build_strata, correction="auto"), SIZES, None),
    Job("Start-stop rows", build_start_stop, SIZES),
    Job("Start-stop rows, corrected", partial(build_start_stop, correction="auto"), SIZES, None),
    Job("Weights and clusters", build_clusters, SIZES),
    Job("Weights and clusters, corrected", partial(build_clusters, correction="auto"), SIZES, None),
    Job("Text with 80 levels", build_categories, (2000, 10_000, 100_000)),
    Job("30% missing", build_missing, MEDIUM_SIZES),
    Job("30% missing, corrected", partial(build_missing, correction="auto"), MEDIUM_SIZES),
    Job("float32", partial(build_converted, lambda X: X.astype(np.float32)), SIZES),
    Job("Column-major array", partial(build_converted, np.asfortranarray), SIZES),
    Job("pandas frame", partial(build_converted, to_frame), SIZES),
    Job("Polars frame", partial(build_converted, lambda X: import_module("polars").from_numpy(X)), SIZES),
]
