"""`MultiStateCox` beside R's and PyPI's `survival`, on an illness-death study with 10 covariates.

The sizes are rows; `--studies N` replaces them with N / 10, N and 10 N. Peers are timed up to `MAX_PEER_ROWS` rows.
"""

import warnings
from functools import cache, partial

import numpy as np
import pandas as pd

import outlast as ol

from .comparison import Comparison, IsolatedPeer, Job, RPeer
from .isolated import state_jobs
from .reporting import print_header
from .speed import PEER_COLUMNS, run_job

WIDTH = 10
ROWS_PER_SUBJECT = 1.55
MAX_PEER_ROWS = 100_000
NEW_SUBJECT_COUNT = 100
TIMES = (0.5, 1.0, 2.0)
FORMULA = f"Surv(start, stop, to) ~ {' + '.join(f'x{j}' for j in range(WIDTH))}"
R_PREPARATION = "d$to <- factor(d$to, 0:2)"
# R 3.5 takes any value of `ties` for Breslow's method, so that is the one that all versions have.
R_FIT = f"coxph({FORMULA}, d, id = id, ties = 'breslow')"


@cache
def simulate_table(row_count):
    """Times are rounded up to a grid that is too fine for many ties, and too coarse for the peers to merge them."""
    coef = np.random.default_rng(0).normal(0, 0.2, (3, WIDTH))
    X, y = ol.simulate.illness_death_study(round(row_count / ROWS_PER_SUBJECT), coef)
    start, stop = np.ceil(y.entry * 1e6) / 1e6, np.ceil(y.time * 1e6 + y.from_state) / 1e6
    return pd.DataFrame(X).add_prefix("x").assign(id=y.subject, start=start, stop=stop, to=np.maximum(y.to_state, 0))


def fit_model(table, **options):
    y = ol.Outcome.from_transitions(table["id"], table["start"], table["stop"], table["to"], censored_value=0)
    return ol.MultiStateCox("breslow", **options).fit(table.iloc[:, :WIDTH], y)


def list_columns(table):
    return {name: column.to_numpy() for name, column in table.items()}


def build_fit(row_count, correction=None):
    table = simulate_table(row_count)
    peers = {
        "survival": IsolatedPeer("survival", state_jobs.prepare_cox_coefficients, list_columns(table), FORMULA),
        "R survival": RPeer(f"coef({R_FIT})", prepare=R_PREPARATION),
    }
    peers, tolerance = peers if row_count <= MAX_PEER_ROWS else {}, None if correction else 1e-5
    return Comparison(lambda: fit_model(table, correction=correction).coef_, peers, table, tolerance)


def build_prediction(row_count):
    table = simulate_table(row_count)
    model, arguments = fit_model(table, correction=None), (list_columns(table), FORMULA, NEW_SUBJECT_COUNT, TIMES)
    call = f"s <- survfit(fit, d[1:{NEW_SUBJECT_COUNT}, ]); "
    call += f"aperm(s$pstate[findInterval(c{TIMES}, s$time), , ], c(3, 1, 2))"
    peers = {
        "survival": IsolatedPeer("survival", state_jobs.prepare_cox_prediction, *arguments),
        "R survival": RPeer(call, prepare=f"{R_PREPARATION}; fit <- {R_FIT}"),
    }
    predict = partial(model.predict_state_probabilities, table[:NEW_SUBJECT_COUNT], TIMES)
    return Comparison(predict, peers if row_count <= MAX_PEER_ROWS else {}, table, 1e-5)


def run(options, checker):
    warnings.simplefilter("ignore")
    size = options.study_count or 30_000
    sizes, targets = (size // 10, size, 10 * size), (None, 2, 2)
    print_header("Job", "Size", "Time", "Memory", *PEER_COLUMNS, "Growth")
    for job in (
        Job("Maximum likelihood, robust errors", build_fit, sizes, targets),
        Job("Default fit", partial(build_fit, correction="auto"), sizes, targets),
        Job(f"State probabilities of {NEW_SUBJECT_COUNT} subjects", build_prediction, sizes, targets),
    ):
        if options.is_selected(job.title):
            run_job(job, checker)
