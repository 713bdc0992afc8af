"""Remove small levels from the means and covariances of the design's columns.

Those of the ordinary columns are rounded, because the coefficients' covariance gives the same sums without the small
levels' subjects, and the difference between the two would be those subjects' rows.
"""

from dataclasses import replace

import numpy as np

from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.data.privacy.small_groups import MIN_SUBJECTS, SmallGroups
from outlast.inference.fitted_columns import FittedColumns
from outlast.numerics.arrays import Mask, Matrix, Vector

PRIVATE_STEP_SCALE = 1e-7  # of the centre's movement in a private direction, relative to an ordinary column


def clear_sparse_variables(columns: FittedColumns, groups: SmallGroups) -> FittedColumns:
    """Set the mean of each sparse variable to zero, which changes nothing for rows in which it is missing."""
    encoder = columns.encoder
    centre = columns.centre.copy()
    fill_values = dict(encoder.fill_values)
    for variable in groups.sparse_variables:
        terms = [term for term in encoder.terms if variable in term.sources]
        if len(terms) == 1:
            column = encoder.term_columns[terms[0].name].start
            centre[column] -= fill_values.get(variable, centre[column])
            if variable in fill_values:
                fill_values[variable] = 0.0
    return replace(columns, centre=centre, encoder=replace(encoder, fill_values=tuple(fill_values.items())))


def redact_moments(columns: FittedColumns, groups: SmallGroups, coefs: Matrix, subject_count: float) -> FittedColumns:
    """Redact the centre and the imputer. The linear predictor of each row of `coefs` does not change."""
    # The rounding error is then under a third of the sampling error, and far above any one row's contribution.
    step = min(1 / np.sqrt(subject_count), 0.25)
    imputer = _redact_imputer(columns.imputer, groups, step)
    centre = _redact_centre(columns, groups, np.sqrt(imputer.variance), step, coefs)
    return replace(columns, centre=centre, imputer=imputer)


def project_to_ordinary_rows(row: Vector, groups: SmallGroups) -> Vector:
    """Return the nearest design row that equals the ordinary rows in every private direction."""
    return groups.anchor + _remove_private_directions(row - groups.anchor, groups)


def _remove_private_directions(values: Matrix, groups: SmallGroups) -> Matrix:
    """Project a vector, or a matrix with a row for each design column, onto the other directions."""
    projected = values - groups.directions @ (groups.directions.T @ values)
    projected[groups.columns] = 0.0
    return projected


def _round_to_step(values: Matrix, step: float | Vector) -> Matrix:
    return np.round(values / step) * step


def _redact_imputer(imputer: ConditionalMeanImputer, groups: SmallGroups, step: float) -> ConditionalMeanImputer:
    projected = _remove_private_directions(imputer.covariance_or_factor, groups)
    is_full_rank = projected.shape[1] == len(imputer.variance)
    if is_full_rank:
        projected = _remove_private_directions(projected.T, groups)
    variance = projected.diagonal() if is_full_rank else imputer.variance
    is_varying = variance > 1e-12 * imputer.variance
    is_varying[groups.columns] = False
    scale = np.sqrt(np.where(is_varying, variance, 1.0))
    # A private column gets the variance of a one-subject indicator, whatever its own.
    rounded_scale = np.where(is_varying, np.exp(_round_to_step(np.log(scale), step / 2)), step)
    if is_full_rank:
        correlation = _round_correlation(projected / np.outer(scale, scale), is_varying, step)
        covariance = correlation * np.outer(rounded_scale, rounded_scale)
        return replace(imputer, covariance_or_factor=covariance, variance=covariance.diagonal().copy())
    # A component that a private direction follows this closely is carried by a few subjects, and is their rows.
    factor = imputer.covariance_or_factor
    private_loadings = np.vstack([factor[groups.columns], groups.directions.T @ factor])
    private_variance = np.r_[variance[groups.columns], np.full(groups.directions.shape[1], step**2)]
    is_shared = (MIN_SUBJECTS * private_loadings**2 <= private_variance[:, None]).all(axis=0)
    factor = _round_to_step(projected[:, is_shared] / scale[:, None], step) * (rounded_scale * is_varying)[:, None]
    return replace(imputer, covariance_or_factor=factor, variance=rounded_scale**2)


def _round_correlation(correlation: Matrix, is_varying: Mask, step: float) -> Matrix:
    """Round the entries between varying columns, set the others to zero, and keep the matrix positive semidefinite."""
    mask = np.outer(is_varying, is_varying)
    rounded = _round_to_step(correlation, step) * mask
    np.fill_diagonal(rounded, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(rounded)
    if eigenvalues[0] < 0:
        rounded = (eigenvectors * np.maximum(eigenvalues, 0.0)) @ eigenvectors.T * mask
        rounded[~is_varying, ~is_varying] = 1.0
    return rounded


def _redact_centre(columns: FittedColumns, groups: SmallGroups, scale: Vector, step: float, coefs: Matrix) -> Vector:
    """Return the rounded centre of the ordinary rows, moved as little as possible to restore each linear predictor."""
    rounded = _round_to_step(project_to_ordinary_rows(columns.centre, groups), step * scale)
    centre = project_to_ordinary_rows(rounded, groups)
    activity = [1.0] if columns.periods is None else columns.periods.is_active[:, columns.indices]
    effects = np.array(
        [np.bincount(columns.source, coef * active, len(centre)) for coef in coefs for active in activity]
    ).T
    ordinary_effects = _remove_private_directions(effects, groups)
    jacobian = np.vstack([scale[:, None] * ordinary_effects, PRIVATE_STEP_SCALE * (effects - ordinary_effects)]).T
    for _ in range(3):  # iterative refinement, since the two blocks differ so much in scale
        ordinary, private = np.linalg.lstsq(jacobian, (columns.centre - centre) @ effects, 1e-12)[0].reshape(2, -1)
        centre += _remove_private_directions(scale * ordinary, groups)
        centre += PRIVATE_STEP_SCALE * (private - _remove_private_directions(private, groups))
    return centre
