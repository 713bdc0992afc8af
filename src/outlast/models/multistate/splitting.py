"""Split the fit of a group of transitions into a fit for each, in which a shared coefficient is repeated."""

from dataclasses import replace

import numpy as np

from outlast.inference.estimates import Estimates
from outlast.inference.lasso.record import PenaltyPath
from outlast.inference.parameters import Parameters
from outlast.inference.results import SparsePosterior, TestedSubset
from outlast.inference.unpenalised import LikelihoodFit
from outlast.models.multistate.likelihood import TransitionLikelihood
from outlast.numerics.arrays import Mask


def split_fit(fit: LikelihoodFit) -> list[LikelihoodFit]:
    """Return a fit for each member of `fit.likelihood`. The first has the log-likelihood of them all."""
    likelihood = fit.likelihood
    assert isinstance(likelihood, TransitionLikelihood)
    if len(likelihood.members) == 1:
        return [fit]
    fits = []
    for position, mask in enumerate(likelihood.covariates.is_active):
        member, inference, rows = likelihood.select_member(position), fit.inference, likelihood.row_members == position
        is_member_step = likelihood.family.sets.stratum_codes // likelihood.covariates.stratum_count == position
        inference = replace(
            inference,
            estimates=(_select_estimates(inference.estimates[0], mask),),
            mle=(_select_estimates(inference.mle[0], mask),),
            parameters=replace(_select_parameters(inference.parameters, mask, is_member_step), grids=(member.grid,)),
            mle_parameters=Parameters(inference.mle_parameters.coef[:, mask]),
            log_likelihood=0.0 if position else inference.log_likelihood,
            tested=inference.tested and _select_tested(inference.tested, mask),
            posterior=inference.posterior and _select_posterior(inference.posterior, mask),
        )
        member_fit = replace(
            fit,
            likelihood=member,
            inference=inference,
            calibrations=tuple(replace(item, coef=item.coef[mask], left_out_move=None) for item in fit.calibrations),
            scores=tuple(np.ascontiguousarray(scores[:, rows]) for scores in fit.scores),
            paths=tuple(_select_path(path, mask) for path in fit.paths),
            missing_information=tuple(fractions[mask] for fractions in fit.missing_information),
        )
        fits.append(member_fit)
    return fits


def _select_estimates(estimates: Estimates, mask: Mask) -> Estimates:
    covariance = estimates.sampling_covariance
    return replace(
        estimates,
        coef=estimates.coef[mask],
        sampling_covariance=covariance[np.ix_(mask, mask)] if covariance.size else covariance,
        skew=estimates.skew[mask],
        df=estimates.df[mask],
        is_infinite=estimates.is_infinite[mask],
    )


def _select_parameters(parameters: Parameters, mask: Mask, is_member_step: Mask) -> Parameters:
    baseline, covariance = parameters.baselines[0].select_steps(np.flatnonzero(is_member_step)), parameters.covariance
    if covariance.size:
        baseline, covariance = replace(baseline, means=baseline.means[:, mask]), covariance[np.ix_(mask, mask)]
    return Parameters(parameters.coef[:, mask], covariance=covariance, baselines=(baseline,))


def _select_tested(tested: TestedSubset, mask: Mask) -> TestedSubset | None:
    is_kept = mask[tested.positions]
    positions = (mask.cumsum() - 1)[tested.positions[is_kept]]
    return TestedSubset(positions, _select_estimates(tested.estimates, is_kept)) if is_kept.any() else None


def _select_posterior(posterior: SparsePosterior, mask: Mask) -> SparsePosterior:
    codes = posterior.credible_sets[mask]
    kept_sets = np.unique(codes[codes >= 0])
    return replace(
        posterior,
        se=posterior.se[mask],
        p=posterior.p[mask],
        inclusion_probability=posterior.inclusion_probability[mask],
        credible_sets=np.where(codes >= 0, np.searchsorted(kept_sets, codes), -1),
        set_p=posterior.set_p[kept_sets],
    )


def _select_path(path: PenaltyPath, mask: Mask) -> PenaltyPath:
    is_kept = mask[path.columns]
    return replace(path, columns=(mask.cumsum() - 1)[path.columns[is_kept]], coefs=path.coefs[:, is_kept])
