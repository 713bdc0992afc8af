"""The end of follow-up at each level of the covariates that could be a treatment."""

from collections.abc import Mapping

import numpy as np

from outlast.data.encoding.sparse_values import SparseValues
from outlast.inference.dataset import Dataset

MAX_VARIABLES = 1000
MIN_SHARE = 0.05  # of the rows, for a sparse column to count as a possible treatment

type LevelFollowUp = Mapping[tuple[int, float], float]
"""From a variable's index and a level's code or value to the last time at which a row at that level was observed."""


def compute_level_follow_up(dataset: Dataset) -> LevelFollowUp:
    """Return the follow-up of each level of the categorical and binary variables, unless the table is very wide."""
    encoder = dataset.encoder
    if not 0 < len(encoder.variables) <= MAX_VARIABLES:
        return {}
    first_columns = encoder.term_bounds[: len(encoder.plain_variables)]
    binary = set(encoder.plain_variables[np.isin(first_columns, np.flatnonzero(dataset.design.is_binary))].tolist())
    indices = [j for j, variable in enumerate(encoder.variables) if variable.levels is not None or j in binary]
    if isinstance(values := dataset.values, SparseValues):
        is_common = np.bincount(values.entries.indices, minlength=values.entries.shape[1]) >= MIN_SHARE * len(values)
        indices = np.setdiff1d(indices, values.sparse_variables[~is_common]).tolist()
    if not indices:
        return {}
    times = dataset.sample.outcome.time[dataset.positions]
    follow_up: dict[tuple[int, float], float] = {}
    for index in indices:
        column = dataset.values[:, index]
        lowest = float(np.fmin.reduce(column))
        last_times = np.zeros(len(encoder.variables[index].levels or (0, 1)) + 1)  # the last is for missing values
        np.maximum.at(last_times, np.nan_to_num(column - lowest, nan=-1).astype(np.intp), times)
        follow_up |= {(index, lowest + code): time for code, time in enumerate(last_times[:-1].tolist())}
    return follow_up
