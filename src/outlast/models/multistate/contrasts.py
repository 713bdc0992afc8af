"""Linear combinations of the coefficients of several transitions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from outlast.data.encoding.term_names import TermNameIndex
from outlast.errors import InputError
from outlast.inference import summary
from outlast.inference.estimates import build_wald_estimates
from outlast.models.multistate.result import MultiStateResult


def compute_joint_contrast(
    result: MultiStateResult, weights_by_part: Mapping[int, Mapping[str, float]], level: float
) -> pd.Series:
    """Return Wald's estimate. Transitions that share no coefficient are independent, as their likelihoods are."""
    if result.roles.cluster_name is not None:
        raise InputError("With clusters, a contrast must be within one transition: the others' errors depend on its.")
    fitted, parameters, df = result.columns, result.parameters, np.inf
    lookup, vector = TermNameIndex(fitted.names), np.zeros(parameters.coef.shape)
    for index, weights in weights_by_part.items():
        part = result.parts[index]
        if result.transitions.uses_scores[index]:
            raise InputError(f"A contrast between transitions needs fits without a penalty, unlike {part.label}.")
        columns = np.array([lookup.require(name, " among the coefficients") for name in weights])
        summary.select_tests(part, columns, fitted.names)  # raises for a column without a standard error
        part.estimates.require_covariance(1.0 * (columns[:, None] == part.indices))
        np.add.at(vector[index], np.searchsorted(fitted.indices, columns), list(weights.values()))
        df = min(df, part.estimates.df[np.searchsorted(part.indices, columns)].min())
    used = np.flatnonzero(vector)
    factors, covariance = vector.ravel()[used], parameters.covariance[np.ix_(used, used)]
    if not (variance := factors @ covariance @ factors) > 1e-12 * (factors**2 @ covariance.diagonal()):
        raise InputError("A contrast needs finite weights that do not cancel, as those of a shared coefficient can.")
    estimates = build_wald_estimates(np.array([factors @ parameters.values[used]]), np.array([[variance]]))
    statistics = summary.compute_statistics(replace(estimates, df=np.array([df])), summary.Ratio("hazard_ratio"), level)
    return pd.Series({name: float(values[0]) for name, values in statistics.items()}, name="contrast")
