"""The default predictor: the posterior mean, calibrated, and averaged with other fits that predict better."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from outlast.inference.calibration import Calibration, LeaveOutFit, SlopePrior, calibrate_fit
from outlast.inference.design import Design
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.ridge.fitting import Ridge, RidgeFit
from outlast.inference.spike_slab.fitting import SpikeSlabFit, encode_blocks
from outlast.inference.spike_slab.posterior import Posterior, fit_posterior
from outlast.inference.spike_slab.primal import PrimalModel
from outlast.inference.spike_slab.prior import Prior
from outlast.inference.stabilisation import StabilisedFit
from outlast.numerics.arrays import Matrix, RowSelection, Vector
from outlast.numerics.disk_matrix import DiskMatrix
from outlast.numerics.solvers import Minimum
from outlast.numerics.sparse_matrix import SparseMatrix

MIN_RIDGE_COVARIATES_PER_EVENT = 0.01  # with fewer, ridge has nothing to gain
# In left-out log-likelihood: the lead at which another fit gets as much weight as the posterior mean. With many columns
# that mean's own left-out likelihood is optimistic, since the prior was estimated from the same rows.
RIDGE_HANDICAP = (3.0, -0.5)  # at each end of `COVARIATES_PER_EVENT_RANGE`
RESCALED_HANDICAP = 5.0
COVARIATES_PER_EVENT_RANGE = (0.0, 1.0)
SLOPE_FACTOR = (1.0, 0.8)  # on its expected calibration slope, for the same reason; ridge gets the square root
SLOPE_SD = (0.1, 0.3)  # of the prior on a calibration slope, likewise
TEMPERATURE = (1.0, 2.0)  # divides the differences, likewise; they are noisy, and equal weights often predict best
MIN_SHARE = (0.05, 0.3)  # of the predictor that is kept without any joint signal, likewise
JOINT_SIGNAL_RANGE = (2.0, 8.0)  # of z^2, over which that share rises to 1
CLEAR_EVIDENCE_RANGE = (0.1, 0.5)  # of a column's Bayes factor over its block's size
MIN_WEIGHT = 0.02
MIN_EFFECTIVE_VARIANCE_SHARE = 0.05
MIN_CLEAR_Z = 3.0


def fit_narrow_predictor(
    stabilised: StabilisedFit, mask: PenaltyMask, base: LeaveOutFit | None, rescaled: Calibration
) -> Calibration:
    """Return the predictor of a design that has the unpenalised fit `stabilised`, which `rescaled` calibrates.

    `base` is the fit of the unpenalised columns alone.
    """
    design, unpenalised = (
        _discount_outliers(_scale_by_active_rows(stabilised.design), stabilised.minimum),
        mask.unpenalised,
    )
    ridge, pilot = None, stabilised.minimum
    if design.covariates_per_event >= MIN_RIDGE_COVARIATES_PER_EVENT and np.count_nonzero(~unpenalised) > 1:
        ridge = Ridge(design, unpenalised).fit()
        pilot = ridge.minimum if ridge.minimum.coef.shape == pilot.coef.shape else pilot
    dispersion = design.estimate_dispersion(stabilised.left_out if ridge is None else ridge.left_out)
    model = PrimalModel(design, unpenalised, dispersion, pilot.coef, pilot.point)
    is_clear = stabilised.coef**2 > MIN_CLEAR_Z**2 * dispersion * stabilised.inverse_hessian.diagonal()
    effects = (is_clear * stabilised.coef * np.sqrt(design.variance))[~unpenalised]
    prior = Prior.build(encode_blocks(mask.blocks, unpenalised), float(np.abs(effects).max()))
    fit = SpikeSlabFit(design, unpenalised, fit_posterior(model, prior, effects))
    calibration = calibrate_posterior(fit, ridge, base, [(rescaled, RESCALED_HANDICAP)])
    return replace(calibration, rescaling=rescaled.rescaling)


def calibrate_posterior(
    fit: SpikeSlabFit,
    ridge: RidgeFit | None,
    base: LeaveOutFit | None,
    others: Sequence[tuple[Calibration, float]] = (),
) -> Calibration:
    """Average the calibrated `fit` with `ridge` and with `others`, each of which comes with its handicap."""
    design = fit.design
    attenuation = fit.posterior.model.estimate_attenuation(design.family.evaluate(fit.left_out))
    slope_factor, slope_sd, ridge_handicap, temperature, min_share = (
        float(np.interp(design.covariates_per_event, COVARIATES_PER_EVENT_RANGE, ends))
        for ends in (SLOPE_FACTOR, SLOPE_SD, RIDGE_HANDICAP, TEMPERATURE, MIN_SHARE)
    )
    members = [
        (calibrate_fit(design, fit, base=base, slope_prior=SlopePrior(slope_factor * attenuation, slope_sd)), 0.0),
        *others,
    ]
    if ridge is not None:
        members.append(
            (
                calibrate_fit(design, ridge, base=base, slope_prior=SlopePrior(slope_factor**0.5, slope_sd)),
                ridge_handicap,
            )
        )
    weights = softmax([(member.gain - handicap) / temperature for member, handicap in members])
    weights = np.maximum(weights - MIN_WEIGHT, 0.0)
    weights /= weights.sum()
    calibrations = [member for member, _ in members]
    coef = weights @ np.array([member.coef for member in calibrations])
    move = weights @ np.array([member.left_out_move for member in calibrations])
    # The prior expects some signal. Where the data show none, only clear effects keep their size.
    joint_signal = max(member.joint_signal for member in calibrations)
    share = float(np.interp(joint_signal, JOINT_SIGNAL_RANGE, (min_share, 1.0)))
    clarity = np.ones(len(coef))
    clarity[~fit.unpenalised] = _measure_clarity(fit.posterior)
    return replace(
        calibrations[0],
        coef=coef * (share + (1 - share) * clarity),
        left_out_move=share * move,
        slope=max(member.slope for member in calibrations),
        alpha=None if ridge is None else ridge.alpha,
        kind="spike-slab",
    )


def _measure_clarity(posterior: Posterior) -> Vector:
    """Return, from 0 to 1, how clearly each column has an effect, allowing for the number of columns in its block."""
    prior, probability = posterior.prior, np.minimum(posterior.inclusion_probability, 1 - 1e-9)
    null_probability = prior.probabilities[:, 0]
    evidence = probability / (1 - probability) * (null_probability / (1 - null_probability) / prior.sizes)[prior.blocks]
    return np.interp(evidence, CLEAR_EVIDENCE_RANGE, (0.0, 1.0))


def _discount_outliers(design: Design, minimum: Minimum) -> Design:
    """Return `design`, with the variance that the fit at `minimum` sees for any column that outliers dominate."""
    variance = np.sum(minimum.cholesky_factor**2, axis=1) / minimum.point.curvature.sum()
    if not (is_dominated := variance < MIN_EFFECTIVE_VARIANCE_SHARE * design.variance).any():
        return design
    scaled = copy.copy(design)
    scaled.variance = np.where(is_dominated, variance, design.variance)
    return scaled


def _scale_by_active_rows(design: Design) -> Design:
    """Return `design` with column statistics from its active rows. One in no risk set must not scale a prior."""
    if (is_active := design.is_active) is None:
        return design
    weights = np.array([design.family.weight, design.family.weight * is_active])
    shares = weights / weights.sum(axis=1, keepdims=True)
    means, squares = np.zeros((2, 2, design.width))
    low, high = np.full(design.width, np.inf), np.full(design.width, -np.inf)
    blocks: Iterable[tuple[RowSelection, Matrix]] = (
        design.X if isinstance(design.X, DiskMatrix) else [(slice(None), design.X)]
    )
    if isinstance(X := design.X, SparseMatrix):
        means, squares = X.rmatmul(shares), np.array([X.sum_squares(row) for row in shares])
        active, blocks = X[is_active], []
        low, high = active.min(axis=0), active.max(axis=0)
    for rows, block in blocks:
        means += np.einsum("ki,ij->kj", shares[:, rows], block)
        squares += np.einsum("ki,ij,ij->kj", shares[:, rows], block, block)
        low = np.minimum(low, block.min(axis=0, where=is_active[rows, None], initial=np.inf))
        high = np.maximum(high, block.max(axis=0, where=is_active[rows, None], initial=-np.inf))
    variance, active_variance = squares - means**2
    scaled = copy.copy(design)
    scaled.variance = design.variance * active_variance / variance
    scaled.max_deviation = np.maximum(high - means[1], means[1] - low)
    return scaled
