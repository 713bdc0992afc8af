"""Remove small levels from the covariances of estimates and from the sensitivities of baseline hazards.

With N an orthonormal basis of the private directions (see `data.privacy.small_groups`) and P = I - N N', a covariance
matrix V becomes P V P, with its diagonal restored. That keeps each standard error, and every comparison between
ordinary rows.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag
lazy from scipy.sparse import csr_array

from outlast.data.privacy.small_groups import SmallGroups, orthonormalize
from outlast.data.step_function import EventTimes
from outlast.inference.baseline import Baseline
from outlast.inference.estimates import Estimates
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.parameters import Parameters
from outlast.inference.privacy.moments import project_to_ordinary_rows
from outlast.inference.results import Part, RegressionResult
from outlast.numerics.arrays import Index, Matrix, Vector

TOLERANCE = 1e-9


def redact_part(part: Part, columns: FittedColumns, groups: SmallGroups, detaches_intercepts: bool) -> Part:
    """Redact each covariance of `part`. With `detaches_intercepts`, an intercept keeps only its variance."""

    def redact_estimates(estimates: Estimates, indices: Index) -> Estimates:
        if not estimates.has_covariance:
            return estimates
        basis = _build_private_basis(columns, groups, indices)
        if detaches_intercepts:
            basis = block_diag(np.eye(estimates.intercept_count), basis)
        elif estimates.intercept_count:
            intercept_row = -groups.anchor[_get_sources(columns, indices)] @ basis
            basis = orthonormalize(np.vstack([*[intercept_row] * estimates.intercept_count, basis]))
        if not basis.size:
            return estimates
        return replace(
            estimates,
            sampling_covariance=_project_covariance(estimates.sampling_covariance, basis),
            redacted_directions=basis,
        )

    tested, smooth = part.tested, part.smooth
    return replace(
        part,
        estimates=redact_estimates(part.estimates, part.indices),
        mle=redact_estimates(part.mle, part.indices),
        tested=tested and replace(tested, estimates=redact_estimates(tested.estimates, part.indices[tested.positions])),
        smooth=smooth and replace(smooth, tested=redact_estimates(smooth.tested, part.indices)),
    )


def redact_uncertainty(result: RegressionResult, groups: SmallGroups, centre: Vector) -> Parameters:
    """Return `result.parameters`, for columns that are measured from `centre`, without the private directions.

    Ordinary rows keep their curves' intervals, and approximately so with effects by period. Predictor k must have
    baseline k, except that the last may instead have the intercept `nuisance[0]`.
    """
    columns = result.columns
    ordinary_centre = project_to_ordinary_rows(centre, groups)
    parameters = _shift_centre(result.parameters, result, ordinary_centre - columns.centre)
    basis = _build_private_basis(columns, groups, columns.indices)
    if basis.size:
        basis = block_diag(*[basis] * len(parameters.coef), np.zeros((len(parameters.nuisance), 0)))
        baselines = tuple(
            _marginalize_baseline(baseline, grid, parameters.covariance, basis)
            for grid, baseline in zip(parameters.grids, parameters.baselines, strict=True)
        )
        parameters = replace(
            parameters, covariance=_project_covariance(parameters.covariance, basis), baselines=baselines
        )
    return _shift_centre(parameters, result, centre - ordinary_centre)


def _get_sources(columns: FittedColumns, indices: Index) -> Index:
    """Return the design column behind each of `indices`, which index `columns.names`."""
    return indices if columns.periods is None else columns.periods.source[indices]


def _build_private_basis(columns: FittedColumns, groups: SmallGroups, indices: Index) -> Matrix:
    """Return the private directions that lie within the fitted columns `indices`, as those columns by directions."""
    sources = _get_sources(columns, indices)
    directions = groups.directions
    outside = np.delete(directions, sources, axis=0)
    if outside.any():
        eigenvalues, eigenvectors = np.linalg.eigh(outside.T @ outside)
        directions = directions @ eigenvectors[:, eigenvalues < TOLERANCE]
    combinations = directions[sources]
    if columns.periods is not None:
        combinations = np.hstack([combinations * active[:, None] for active in columns.periods.is_active[:, indices]])
    positions = np.flatnonzero(np.isin(sources, groups.columns))
    axes = np.equal.outer(np.arange(len(sources)), positions)
    return np.hstack([axes, orthonormalize(combinations)])


def _project_covariance(covariance: Matrix, basis: Matrix) -> Matrix:
    """Return P V P, plus the terms in the private directions that restore the diagonal and use nothing else of V."""
    directions = csr_array(basis)  # most are single columns, such as rare codes
    projector = (directions @ directions.T).toarray()
    projected = finite = np.where(np.isfinite(covariance), covariance, 0.0)
    for _ in range(2):  # the rounding error of one pass is a small multiple of what it removed
        projected = projected - directions @ (directions.T @ projected)
        projected -= projected @ directions @ directions.T
    shares = projector.diagonal()
    deficit = np.divide(finite.diagonal() - projected.diagonal(), 2 * shares, out=0 * shares, where=shares > TOLERANCE)
    projected += projector * (deficit[:, None] + deficit)
    np.fill_diagonal(projected, covariance.diagonal())
    return np.where(np.isnan(covariance), np.nan, projected)


def _marginalize_baseline(baseline: Baseline, grid: EventTimes, covariance: Matrix, basis: Matrix) -> Baseline:
    """Return a baseline with the same intervals that does not depend on the coefficients in the directions `basis`.

    The part of their error that the other parameters explain goes into `means`, and the rest into `variance`.
    """
    covariance = np.where(np.isfinite(covariance), covariance, 0.0)
    complement = np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]
    inner = complement.T @ covariance @ complement
    cross = complement.T @ covariance @ basis
    scale = np.sqrt(np.maximum(inner.diagonal(), 1e-300))[:, None]
    slopes = np.linalg.lstsq(inner / scale / scale.T, cross / scale)[0] / scale
    residual_covariance = basis.T @ covariance @ basis - cross.T @ slopes
    private_means = baseline.means @ basis
    means = baseline.means + private_means @ (complement @ slopes - basis).T
    variance = baseline.variance.copy()
    for span in grid.stratum_slices:
        gradient = np.cumsum(baseline.steps[span, None] * private_means[baseline.block_indices[span]], axis=0)
        variance[span] += np.diff(np.sum(gradient @ residual_covariance * gradient, axis=1), prepend=0.0)
    return replace(baseline, means=means, variance=variance)


def _shift_centre(parameters: Parameters, result: RegressionResult, shift: Vector) -> Parameters:
    """Return the uncertainty of `parameters` after `shift` is added to the centre of the design of `result`."""
    columns = result.columns
    active = np.ones((1, 1)) if columns.periods is None else columns.periods.is_active[:, columns.indices]
    period_shifts = active * shift[columns.source]
    covariance = parameters.covariance.copy()
    means = [baseline.means.copy() for baseline in parameters.baselines]
    for index, (grid, baseline) in enumerate(zip(parameters.grids, parameters.baselines, strict=True)):
        span = parameters.get_coefficient_slice(index)
        means[index][:, span] -= _compute_period_shares(baseline, grid, columns) @ period_shifts
    if len(parameters.coef) > len(parameters.baselines):
        span, intercept = parameters.get_coefficient_slice(len(parameters.baselines)), parameters.coef.size
        mean_shift = result.period_shares @ period_shifts
        covariance[intercept] += mean_shift @ covariance[span]
        covariance[:, intercept] += covariance[:, span] @ mean_shift
        for matrix in means:
            matrix[:, span] -= np.outer(matrix[:, intercept], mean_shift)
    pairs = zip(parameters.baselines, means, strict=True)
    baselines = tuple(replace(baseline, means=matrix) for baseline, matrix in pairs)
    return replace(parameters, covariance=covariance, baselines=baselines)


def _compute_period_shares(baseline: Baseline, grid: EventTimes, columns: FittedColumns) -> Matrix:
    """Return the share of each block's events that is in each period, as blocks by periods."""
    if columns.periods is None:
        return np.ones((1, 1))
    event_counts = np.zeros((len(baseline.means), len(columns.periods.is_active)))
    np.add.at(
        event_counts, (baseline.block_indices, np.searchsorted(columns.periods.cuts, grid.times)), baseline.event_counts
    )
    return event_counts / np.maximum(event_counts.sum(axis=1, keepdims=True), 1)
