"""The keys that format 7 added for multi-state outcomes."""

from typing import Any

import numpy as np

from outlast.io.model_files.records import Record

_OUTCOME_KEYS = frozenset({"time", "event", "event_values", "censored_values", "repeats_patients"})


def add_state_keys(value: Any) -> Any:
    """Return `value` with an empty `state_space` in each record of an outcome's columns, at any depth."""
    if isinstance(value, list):
        return list(map(add_state_keys, value))
    if not isinstance(value, dict):
        return value
    if value.keys() >= _OUTCOME_KEYS and isinstance(value["repeats_patients"], bool):
        return {"state_space": None} | value
    return {key: add_state_keys(item) for key, item in value.items()}


def convert_incidence_table(content: Record) -> Record:
    """Return an `AalenJohansen` of competing risks with the curves of its states, "entry" and then the causes."""
    life_table = dict(content["fitted"])
    steps, variance_steps = life_table.pop("incidence_steps"), life_table.pop("incidence_variance_steps")
    cause_count = steps.shape[1]

    def accumulate(steps: np.ndarray) -> np.ndarray:
        return np.concatenate((np.zeros((1, *steps.shape[1:])), np.cumsum(steps, axis=0)))

    survival = np.exp(-accumulate(life_table["steps"]))
    curves = {
        "grid": life_table["grid"],
        "start_time": 0.0,
        "sources": np.zeros(cause_count, np.intp),
        "targets": np.arange(1, cause_count + 1),
        "increments": steps / np.maximum(survival[:-1, None], 1e-300),
        "probabilities": np.column_stack((survival, np.minimum(accumulate(steps), 1.0))),
        "variances": np.column_stack(
            (survival**2 * accumulate(life_table["variance_steps"]), accumulate(variance_steps))
        ),
        "area_moments": None,
    }
    fitted = {key: life_table[key] for key in ("outcome", "last_time", "subject_count")}
    fitted |= {"curves": curves, "life_table": life_table, "small_states": [], "notes": []}
    options = {"start_time": None, "start_state": None, "landmark": False} | content["options"]
    return content | {"options": options, "fitted": fitted}
