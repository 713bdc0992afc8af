"""Cox regression with a spline in time, and with penalised splines. OUTLAST_SPLINE_ROWS sets the middle size."""

import os

import numpy as np

import outlast as ol

from ..comparison import Comparison, IsolatedPeer, Job, RPeer
from ..isolated import spline_jobs, survival_jobs
from .data import simulate_study, to_frame

ROW_COUNT = int(os.environ.get("OUTLAST_SPLINE_ROWS", 30_000))
SIZES = (ROW_COUNT // 10, ROW_COUNT, 10 * ROW_COUNT)
WIDTH = 6
VISIT_COUNT = 40
MAX_EXPANDED_ROWS = 4_000_000  # the peers make a row for each subject in each risk set, and then need gigabytes


def write_terms(*leading):
    return " + ".join([*leading, *(f"x{index}" for index in range(len(leading), WIDTH))])


def build_time_spline(row_count, variant):
    """The effect of x0 is 1 until the median event time, and 0 after it."""
    X, time, event = simulate_study(row_count, WIDTH)
    change, factor = np.median(time[event > 0]), np.exp(X[:, 0])
    time = np.where(time < change * factor, time / factor, time + change * (1 - factor))
    if variant == "tied":
        time = np.ceil(VISIT_COUNT * np.minimum(time / np.quantile(time, 0.95), 1))
    table, y = to_frame(X, t=time, e=event), ol.Outcome(time, event)

    def fit_model():
        return ol.Cox(formula=write_terms(), time_splines=["x0"], correction=None).fit(table, y)

    times, peers = np.unique(time[event > 0]), {}
    if np.searchsorted(times, time, side="right").sum() <= MAX_EXPANDED_ROWS:
        spline, formula = fit_model().model_.columns.periods, f"Surv(t, e) ~ {write_terms('tt(x0)')}"
        columns = {name: column.to_numpy() for name, column in table.items()}
        basis = f"""k <- c({", ".join(map(str, spline.knots))})
        full <- function(t) cbind(1, splines::ns(t, knots = k[2:3], Boundary.knots = k[c(1, 4)]))
        vary <- function(x, t, ...) {{u <- unique(t); x * (full(u) %*% solve(full(k)))[match(t, u), ]}}"""
        arguments = formula, columns, times, spline.compute_basis(times)
        peers = {
            "R survival": RPeer(f"coef(coxph({formula}, d, tt = vary))", prepare=basis),
            "survival": IsolatedPeer("survival", spline_jobs.prepare_time_transform, *arguments),
        }
    return Comparison(lambda: fit_model().coef_, peers, table, 1e-5)


def build_penalised_splines(row_count, variant):
    """The peers have another basis, and choose the smoothness by AIC, so the estimates differ."""
    X, time, event = simulate_study(row_count, WIDTH)
    time = time * np.exp(-0.5 * np.sin(2 * X[:, 0]))
    table, y = to_frame(X, t=time, e=event), ol.Outcome(time, event)
    option, peer_option = (", df=4", "df = 4") if variant == "4 df" else ("", "df = 0")
    formula = "Surv(t, e) ~ " + write_terms(*(f"pspline(x{index}, {peer_option})" for index in range(2)))
    columns = {name: column.to_numpy() for name, column in table.items()}
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_cox_formula_fit, formula, columns),
        "R survival": RPeer(f"coef(coxph({formula}, d))"),
    }
    model = ol.Cox(formula=write_terms(f"s(x0{option})", f"s(x1{option})"))
    return Comparison(lambda: model.fit(table, y).coef_, peers, table, None)


JOBS = [
    Job("Spline in time", build_time_spline, tuple((size, "continuous") for size in SIZES)),
    Job(f"Spline in time, {VISIT_COUNT} distinct times", build_time_spline, tuple((size, "tied") for size in SIZES)),
    Job("Two penalised splines, fixed", build_penalised_splines, tuple((size, "4 df") for size in SIZES)),
    Job("Two penalised splines, chosen", build_penalised_splines, tuple((size, "auto") for size in SIZES)),
]
