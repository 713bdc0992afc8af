"""A simulated study for the tests of treatment effects."""

import numpy as np
import pandas as pd

import outlast as ol


def simulate_trial(row_count=300, seed=0):
    """Return a table in which older patients get arm b more often. `cause` splits the events into two causes."""
    rng = np.random.default_rng(seed)
    age, site = rng.standard_normal(row_count), rng.integers(3, size=row_count)
    is_treated = rng.random(row_count) < 1 / (1 + np.exp(-age))
    event_time = rng.exponential(np.exp(0.5 * is_treated - 0.7 * age - 0.2 * site))
    censoring_time = rng.uniform(0.2, 3, row_count)
    event, time = event_time <= censoring_time, np.minimum(event_time, censoring_time)
    return pd.DataFrame(
        {
            "time": time,
            "event": event.astype(int),
            "cause": event * rng.choice([1, 2], row_count, p=[0.7, 0.3]),
            "entry": time * rng.uniform(0, 0.5, row_count) * (rng.random(row_count) < 0.4),
            "arm": np.where(is_treated, "b", "a"),
            "age": age,
            "site": site,
            "sex": rng.choice(["f", "m"], row_count),
            "weight": rng.uniform(0.5, 3, row_count),
            "count": rng.integers(1, 4, row_count),
            "family": rng.integers(row_count // 4, size=row_count),
        }
    )


def build_outcome(table, entry=False, competing=False):
    entry_times = table["entry"] if entry else None
    if competing:
        return ol.Outcome.competing(table["time"], table["cause"], entry=entry_times)
    return ol.Outcome(table["time"], table["event"], entry=entry_times)


def get_rows(table, estimand, *names):
    """Return the columns `names` of the rows of `estimand`, each as a vector."""
    rows = table[table["estimand"] == estimand]
    return rows[names[0]].to_numpy() if len(names) == 1 else [rows[name].to_numpy() for name in names]
