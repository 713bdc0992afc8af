"""Start-stop rows from long tables, and the mean cumulative count of recurrent events."""

import numpy as np
import pandas as pd

import outlast as ol

from ..comparison import Comparison, IsolatedPeer, Job, RPeer
from ..isolated import recurrent_jobs

SIZES = (3000, 30_000, 300_000)
ROWS_PER_SUBJECT = 5
QUERY_TIME = 400


def simulate_histories(row_count, variable_count=0):
    """Return start-stop rows in days. Each has a measurement at its start, and most end in a recurrent event."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": np.sort(rng.integers(row_count // ROWS_PER_SUBJECT, size=row_count))})
    stop = pd.Series(rng.integers(1, 365, row_count)).groupby(rows["id"]).cumsum()
    is_last = rows["id"] != rows["id"].shift(-1)
    rows = rows.assign(start=1.0 * stop.groupby(rows["id"]).shift(fill_value=0), stop=1.0 * stop, status=1 * ~is_last)
    rows = rows.assign(died=1 * (is_last & (rng.random(row_count) < 0.4)), arm=rows["id"] % 2)
    return rows.assign(**{f"x{j}": rng.normal(10, 1, row_count) for j in range(variable_count)})


def list_columns(table):
    return {name: column.to_numpy() for name, column in table.items()}


def build_rows(row_count, variable_count):
    table = simulate_histories(row_count, variable_count)
    names = [f"x{j}" for j in range(variable_count)]
    subjects = table.groupby("id", as_index=False).last()[["id", "stop", "died", "arm"]]
    subjects.columns = ["id", "futime", "status", "arm"]
    visits = table[["id", "start", *names]].rename(columns={"start": "day"})
    arguments = list_columns(subjects), list_columns(visits), names
    peers = {
        "survival": IsolatedPeer("survival", recurrent_jobs.prepare_tmerge, *arguments),
        "R survival": RPeer(
            f"""rows <- tmerge(base, base, id = id, death = event(stop, died))
            rows <- tmerge(rows, d, id = id, {", ".join(f"{name} = tdc(start, {name})" for name in names)})
            c(nrow(rows), colSums(rows[colnames(X)]))""",
            prepare='base <- d[!duplicated(id, fromLast = TRUE), c("id", "stop", "died", "arm")]',
        ),
    }

    def merge_tables():
        rows = ol.build_start_stop_rows(subjects, visits)
        return [len(rows), *(rows[name].sum() for name in names)]

    return Comparison(merge_tables, peers, table)


def build_outcome(columns):
    return ol.Outcome(columns["stop"], columns["status"], entry=columns["start"], subject=columns["id"])


def build_mean_count(row_count, variant="recurrent only"):
    """The peers have no terminal event, so they do less work in that variant."""
    table = simulate_histories(row_count)
    columns = list_columns(table)
    terminal = columns["died"] if variant == "with deaths" else None
    arguments = *(columns[name] for name in ("id", "start", "stop", "status")), QUERY_TIME
    peers = {
        "survival": IsolatedPeer("survival", recurrent_jobs.prepare_mean_count, *arguments),
        "R survival": RPeer(
            f"""k <- survfit(Surv(start, stop, status) ~ 1, id = id)
            cbind(k$cumhaz, k$std.chaz)[findInterval({QUERY_TIME}, k$time), ]"""
        ),
    }

    def estimate_count():
        curve = ol.MeanCumulativeCount().fit(build_outcome(columns), terminal=terminal)
        return curve.summary([QUERY_TIME]).to_numpy()[0, :2]

    return Comparison(estimate_count, peers, table, 1e-4 if terminal is None else None)


def build_count_test(row_count):
    table = simulate_histories(row_count)
    columns = list_columns(table)
    peers = {
        "survival": IsolatedPeer("survival", recurrent_jobs.prepare_robust_score_test, columns),
        "R survival": RPeer('coxph(Surv(start, stop, status) ~ arm, cluster = id, ties = "breslow", iter = 0)$rscore'),
    }
    return Comparison(lambda: ol.compare_mean_counts(build_outcome(columns), columns["arm"]).statistic, peers, table)


JOBS = [
    Job("Start-stop rows, one variable", build_rows, tuple((size, 1) for size in SIZES), (None, 2, 2)),
    Job("Start-stop rows, eight variables", build_rows, tuple((size, 8) for size in SIZES), (None, 2, 2)),
    Job("Mean count", build_mean_count, SIZES, (None, 2, 2)),
    Job("Mean count with deaths", build_mean_count, tuple((size, "with deaths") for size in SIZES), (None, 2, 2)),
    Job("Test of mean counts", build_count_test, SIZES, (None, 2, 2)),
]
