"""Remove from a model file the mean and quantiles of numeric variables observed for fewer than five subjects."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from outlast.data.encoding.sparse_records import densify_numbers, select_columns
from outlast.data.privacy.small_groups import KEEP_PRIVATE_REMEDY, MIN_SUBJECTS, count_subjects, is_small_group
from outlast.errors import format_list
from outlast.models.deep.preprocessing import MAX_SCALING_ROWS, Covariates, Preprocessor, thin_rows
from outlast.numerics.arrays import Index


def mark_sparse_variables(preprocessor: Preprocessor, X: Covariates, subject: Index, rows: Index) -> Preprocessor:
    """Set `sparse_variables`. `rows` are the training rows of `X`."""
    rows = thin_rows(rows, MAX_SCALING_ROWS) if X.is_cohort else rows
    is_observed = ~np.isnan(densify_numbers(X.values[rows]))
    indices = []
    for index in preprocessor.feature_order[: preprocessor.layout.numeric_count].tolist():
        observed = rows[is_observed[:, index]]
        if is_small_group(count_subjects(np.zeros_like(observed), subject[observed], 1)[0]):
            indices.append(index)
    return replace(preprocessor, sparse_variables=tuple(indices))


def redact_preprocessor(preprocessor: Preprocessor) -> Preprocessor:
    """Zero the statistics of the sparse variables. A row in which they are missing keeps its features."""
    if preprocessor.is_redacted or not preprocessor.sparse_variables:
        return preprocessor
    arrays = {name: getattr(preprocessor, name).copy() for name in ("knots", "centre", "scale", "binary_values")}
    positions = np.flatnonzero(np.isin(preprocessor.feature_order, preprocessor.sparse_variables))
    for array in arrays.values():
        array[positions] = 0.0
    arrays["binary_values"][positions] = np.where(np.isnan(preprocessor.binary_values[positions]), np.nan, [0.0, 1.0])
    return replace(preprocessor, is_redacted=True, **arrays)


def describe_omissions(preprocessor: Preprocessor) -> list[str]:
    if preprocessor.is_redacted or not preprocessor.sparse_variables:
        return []
    return [
        f"The model file leaves out the values of numbers known for fewer than {MIN_SUBJECTS} subjects "
        f"({_format_names(preprocessor, preprocessor.sparse_variables)}), so the loaded model treats them as missing."
    ]


def describe_ignored_values(preprocessor: Preprocessor, X: Covariates) -> list[str]:
    """Return a warning message if `X` has values of a redacted variable."""
    if not preprocessor.is_redacted:
        return []
    block = densify_numbers(select_columns(X.values, np.array(preprocessor.sparse_variables, np.intp)))
    is_observed = ~np.isnan(block).all(axis=0)
    if not is_observed.any():
        return []
    names = _format_names(preprocessor, np.array(preprocessor.sparse_variables)[is_observed])
    return [
        f"Treated as missing, being known for fewer than {MIN_SUBJECTS} training subjects: {names}. To read such "
        f"values, {KEEP_PRIVATE_REMEDY}."
    ]


def _format_names(preprocessor: Preprocessor, indices: Iterable[int]) -> str:
    return format_list(preprocessor.encoder.variables[index].name for index in indices)
