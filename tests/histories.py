"""Simulated histories in a model with recovery: well <-> ill, and either to dead."""

import numpy as np
import pandas as pd

import outlast as ol

STATES = ["well", "ill", "dead"]
_RATES = np.array([[0.0, 0.25, 0.06], [0.3, 0.0, 0.2]])


def simulate_histories(subject_count, seed=0, *, ties=True, delayed_entry=True, ill_share=0.3):
    """Return shuffled rows with the columns id, start, stop, state (the row's own), to and weight."""
    rng = np.random.default_rng(seed)
    round_up = (lambda time: np.ceil(2 * time) / 2) if ties else float
    rows = []
    for subject in range(subject_count):
        time = round_up(rng.uniform(0, 4)) * (delayed_entry and rng.random() < 0.4)
        end, state, weight = time + round_up(rng.uniform(0, 14)), int(rng.random() < ill_share), rng.uniform(0.3, 3)
        while state < 2 and time < end:
            waits = rng.exponential(size=3) / np.maximum(_RATES[state], 1e-30)
            stop, target = time + round_up(waits.min()), int(waits.argmin())
            destination = STATES[target] if stop <= end else "censored"
            rows.append((subject, time, min(stop, end), STATES[state], destination, weight))
            time, state = stop, target
    table = pd.DataFrame(rows, columns=["id", "start", "stop", "state", "to", "weight"])
    return table.sample(frac=1, random_state=seed, ignore_index=True)


def build_state_outcome(rows):
    columns = (rows[name] for name in ("id", "start", "stop", "to"))
    return ol.Outcome.from_transitions(*columns, initial_state=rows["state"], states=STATES)


def split_rows(rows, seed=0):
    """Split each row in two at a random time."""
    cuts = np.random.default_rng(seed).uniform(rows["start"], rows["stop"])
    return pd.concat([rows.assign(stop=cuts, to="censored"), rows.assign(start=cuts)], ignore_index=True)
