"""Corrections for columns that are rare indicators or have outliers.

A few rows carry such a column's score. The normal approximation of the likelihood then overstates its evidence, both in
a test and in the choice of which columns have an effect.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri, softmax

from outlast.inference.saddlepoint import compute_saddlepoint_p, tabulate_cumulants
from outlast.inference.spike_slab.posterior import FINAL_SWEEP_COUNT, GaussianModel, Posterior, sample_posterior
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.sparse_matrix import split_long_rows

MAX_UNBINNED_ROWS = 5000
BINS_PER_OCTAVE, OCTAVE_COUNT = 12, 14
MIN_KURTOSIS = 5.0  # of a column; with less, its score is near enough to normal
MIN_REFINED_Z = 1.5
MAX_REFINED_Z = 8.0
MIN_PROFILED_PROBABILITY = 0.05  # of a slab effect
# A discount on a milder column, or on a clear effect, would only pass the effect to a correlated column.
MIN_DISCOUNTED_KURTOSIS = 20.0
DISCOUNT_Z_RANGE = (3.5, 5.0)
MAX_DISCOUNT_ROUNDS = 3  # one outlying patient can have many columns, which take the effect in turn


def list_probable_long_tails(posterior: Posterior, min_kurtosis: float = MIN_KURTOSIS) -> Index:
    """Return the positions, among the candidates, of long-tailed columns that may well have a slab effect."""
    probable = np.flatnonzero(posterior.inclusion_probability[posterior.candidates] > MIN_PROFILED_PROBABILITY)
    if not len(probable):
        return probable
    return probable[
        _find_long_tails(posterior.model.compute_score_terms(posterior.candidates[probable])[0], min_kurtosis)
    ]


def discount_long_tails(posterior: Posterior) -> Posterior:
    """Sample again, with each long-tailed column's odds of an effect reduced by the evidence that was overstated."""
    candidates, model = posterior.candidates, posterior.model
    discounts, is_checked = np.zeros(len(candidates)), np.zeros(len(candidates), dtype=bool)
    for _ in range(MAX_DISCOUNT_ROUNDS):
        positions = list_probable_long_tails(posterior, MIN_DISCOUNTED_KURTOSIS)
        if not len(positions := positions[~is_checked[positions]]):
            break
        is_checked[positions] = True
        mean, variance = (values[positions] for values in posterior.present_moments)
        z = mean / np.sqrt(variance)
        profiles = [
            profile_effect(posterior, *effect) for effect in zip(candidates[positions], mean, variance, strict=True)
        ]
        true_z = np.minimum(refine_tails(model, z, candidates[positions]), [profile[2] for profile in profiles])
        discounts[positions] = np.maximum(z**2 - true_z**2, 0.0) / 2 * np.interp(true_z, DISCOUNT_Z_RANGE, (1.0, 0.0))
        model.condition(posterior.variance, candidates, is_exact=False)
        arguments = posterior.prior, posterior.variance, candidates, posterior.state
        sampled = sample_posterior(model, *arguments, FINAL_SWEEP_COUNT, discounts)
        posterior = replace(sampled, is_converged=posterior.is_converged, iteration_count=posterior.iteration_count)
    return posterior


def _find_long_tails(X: Matrix, min_kurtosis: float = MIN_KURTOSIS) -> Mask:
    """Mark the centred columns of `X` that are rare indicators, or have outliers."""
    squares = X * X
    return len(X) * np.einsum("ij,ij->j", squares, squares) > min_kurtosis * squares.sum(axis=0) ** 2


def profile_effect(posterior: Posterior, column: int, mean: float, variance: float) -> tuple[float, float, float]:
    """Return the mean, variance and likelihood-ratio z of a cavity, under the true likelihood along its column.

    A large effect moves a few rows of a long-tailed column far, to where the normal approximation does not hold.
    """
    grid = np.append(mean + np.sqrt(variance) * np.linspace(-6.0, 6.0, 25), 0.0)
    log_likelihood = posterior.model.compute_expansion_errors(column, grid - posterior.mean[column])
    log_likelihood -= (grid - mean) ** 2 / (2 * variance)
    weights = softmax(log_likelihood[:-1])
    centre = min(
        float(weights @ grid[:-1]), mean, key=abs
    )  # the likelihood can keep rising, if no carrier has an event
    z = float(np.sqrt(2 * (log_likelihood.max() - log_likelihood[-1])))
    return centre, max(float(weights @ (grid[:-1] - centre) ** 2), variance / 2), z


def refine_tails(model: GaussianModel, z: Vector, columns: Index) -> Vector:
    """Return the |z| of `columns`, with the residuals' own distribution in place of the normal for long-tailed ones."""
    refined, positions = np.abs(z), np.flatnonzero(np.abs(z) > MIN_REFINED_Z)
    cumulants = None
    for block in split_long_rows(len(positions), len(model.design.X)):
        chunk = positions[block]
        X, residuals, curvature = model.compute_score_terms(columns[chunk])
        if not (is_refined := _find_long_tails(X)).any():
            continue
        if cumulants is None:
            cumulants = tabulate_cumulants((residuals - residuals.mean()) / max(residuals.std(), 1e-300))
        chunk, X = chunk[is_refined], X[:, is_refined] / np.linalg.norm(X[:, is_refined], axis=0)
        # Resampled residuals have the mean curvature, which an outlier's own, depending on its outcome, need not have.
        resampled_z = z[chunk] * np.sqrt(np.einsum("ij,ij,i->j", X, X, curvature) / curvature.mean())
        capped = np.clip(resampled_z, -MAX_REFINED_Z, MAX_REFINED_Z)
        values, counts = _bin_entries(X) if len(X) > MAX_UNBINNED_ROWS else (X, 1.0)
        p = compute_saddlepoint_p(values, capped, cumulants, counts)
        refined[chunk] = np.minimum(refined[chunk], -ndtri(np.maximum(p, 1e-300) / 2) * resampled_z / capped)
    return refined


def _bin_entries(X: Matrix) -> tuple[Matrix, Matrix]:
    """Return a value and a count for each bin of a unit-norm column's entries, with their sums of squares and cubes."""
    squares, level_count, width = X * X, BINS_PER_OCTAVE * OCTAVE_COUNT, X.shape[1]
    levels = np.clip(np.log2(squares + 1e-300) * (-BINS_PER_OCTAVE / 2), 0, level_count - 1).astype(np.intp)
    bins = ((2 * levels + (X < 0)) * width + np.arange(width)).ravel()
    total_squares, total_cubes = (
        np.bincount(bins, powers.ravel(), 2 * level_count * width).reshape(-1, width)
        for powers in (squares, squares * X)
    )
    values = total_cubes / np.maximum(total_squares, 1e-300)
    return values, total_squares / np.maximum(values**2, 1e-300)
