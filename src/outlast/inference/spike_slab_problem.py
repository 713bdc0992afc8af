"""Fit one likelihood on one complete table under a spike-and-slab prior, and test every coefficient."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtr

from outlast.errors import format_list
from outlast.inference.estimates import build_wald_estimates
from outlast.inference.likelihood import Inference
from outlast.inference.penalised import RANDOMISED, PenalisedProblem
from outlast.inference.results import Overfitting, SparsePosterior, TestedSubset
from outlast.inference.ridge.fitting import Ridge, RidgeFit
from outlast.inference.ridge.units import MIN_UNITS, ModelBasedUnits, SandwichUnits
from outlast.inference.spike_slab.confounding import estimate_confounding, find_clinical_columns
from outlast.inference.spike_slab.fitting import SpikeSlabFit, fit_spike_slab
from outlast.inference.spike_slab.predictor import calibrate_posterior
from outlast.inference.spike_slab.reporting import (
    Coefficients,
    Shrinkage,
    describe_priors,
    estimate_coefficients,
    measure_shrinkage,
)
from outlast.inference.unpenalised import LikelihoodFit, build_fit
from outlast.numerics.arrays import Vector

MIN_EVENTS = 15
MIN_BIAS = 0.3  # in standard errors; less would widen an interval by under 5%
ASSUMPTION = (
    "Each coefficient is estimated without its own prior, so it is not shrunk and does not belong in a risk score. It "
    "is adjusted for the other covariates as far as their effects can be estimated. The tests assume that no covariate "
    "depends on the risk that the others carry, as a treatment chosen by prognosis does. Like a mixed model's, they "
    "then hold their level on average over the null covariates."
)
CONFOUNDED = (
    "The risk that the other covariates carry differs with {}, and is adjusted for only in part, so that interval and "
    "p-value allow for confounding by the rest."
)
UNTESTED = "The coefficients are posterior means, which are shrunk and have no standard errors, intervals or p-values."
WITHHELD = "No standard errors, intervals or p-values are given, since they would not hold with {}."
UNADJUSTED = (
    "No p-value or interval is given for {}, unpenalised, since confounding by the other covariates cannot be measured "
    "in this design. Name it in randomized= if it was randomised."
)


class SpikeSlabProblem(PenalisedProblem):
    """A tuned ridge fit is the starting point, a rival predictor, and the test of observational unpenalised columns."""

    def fit(self) -> LikelihoodFit:
        likelihood, mask = self.likelihood, self.mask
        ridge = Ridge(likelihood.design, mask.unpenalised)
        ridge_fit, units = ridge.fit(), self.build_units(ridge)
        fit = fit_spike_slab(
            likelihood.design,
            units.strata,
            mask.unpenalised,
            mask.blocks,
            ridge_fit,
            build_family=self.build_row_family,
        )
        if self.config.correction is None or self.config.only_to_predict:
            inference = self._summarize_untested(fit)
        else:
            inference = self._summarize_tested(fit, ridge_fit, units)
        if self.config.correction is None:
            return LikelihoodFit(likelihood, inference, alpha=ridge_fit.alpha)
        calibration = calibrate_posterior(fit, ridge_fit, likelihood.fit_unpenalised_columns(mask.unpenalised))
        return replace(build_fit(likelihood, inference, (calibration,)), alpha=ridge_fit.alpha)

    @property
    def _block_names(self) -> list[str]:
        """The blocks that have a penalised column."""
        return [self.mask.block_names[code] for code in np.unique(self.mask.blocks[~self.mask.unpenalised])]

    def _summarize_untested(self, fit: SpikeSlabFit) -> Inference:
        missing, inclusion = np.full((2, len(fit.coef)), np.nan)
        inclusion[~fit.unpenalised] = fit.posterior.inclusion_probability
        priors = describe_priors(fit, self._block_names)
        posterior = SparsePosterior(missing, missing, inclusion, np.full(len(missing), -1), np.zeros(0), np.inf, priors)
        return replace(self.infer_uncorrected(fit, UNTESTED), posterior=posterior)

    def _summarize_tested(self, fit: SpikeSlabFit, ridge_fit: RidgeFit, units: ModelBasedUnits) -> Inference:
        likelihood = self.likelihood
        is_robust = isinstance(units, SandwichUnits) and (likelihood.is_robust or not likelihood.is_exact)
        coefficients = estimate_coefficients(fit, self._block_names, is_robust, float(max(units.df, 1)))
        coef, tested, sentences = self._test_unpenalised(coefficients, ridge_fit, units)
        shrinkage = measure_shrinkage(fit, likelihood.X)
        posterior = self._allow_for_confounding(fit, coefficients, shrinkage, sentences)
        if obstacle := self._find_test_obstacle(fit, units):
            missing = np.full(len(coef), np.nan)
            posterior = replace(posterior, se=missing, p=missing, set_p=np.full(len(posterior.set_p), np.nan))
            tested, sentences = None, [WITHHELD.format(obstacle)]
        overfitting = Overfitting(
            method="cavity",
            zeta=likelihood.zeta,
            kappa=shrinkage.kappa,
            v=shrinkage.v,
            signal=shrinkage.signal,
            detectable=True,
            stabilised_kappa=shrinkage.kappa,
            assumptions=" ".join(sentences),
            p_any_signal=self.test_any_signal(units),
        )
        parameters = likelihood.estimate_penalised_parameters(coef, shrinkage.predictor)
        return replace(
            self.infer_uncorrected(fit, UNTESTED),
            estimates=(build_wald_estimates(coef),),
            parameters=parameters,
            overfitting=(overfitting,),
            auxiliary=likelihood.estimate_auxiliary(parameters, None),
            tested=tested,
            posterior=posterior,
        )

    def _allow_for_confounding(
        self, fit: SpikeSlabFit, coefficients: Coefficients, shrinkage: Shrinkage, sentences: list[str]
    ) -> SparsePosterior:
        """Return the tests with each possible bias added to the error, and append a note on that to `sentences`."""
        posterior = coefficients.posterior
        is_clinical = find_clinical_columns(fit, self.mask.blocks, self.mask.is_binary)
        biases = estimate_confounding(fit, is_clinical, (1 - shrinkage.kappa) * shrinkage.signal**2)
        if not (is_confounded := biases > MIN_BIAS * posterior.se).any():
            return posterior
        sentences.append(
            CONFOUNDED.format(format_list([self.names[j] for j in np.flatnonzero(is_confounded).tolist()]))
        )
        se = np.where(is_confounded, np.hypot(posterior.se, biases), posterior.se)
        p = np.where(is_confounded, np.maximum(posterior.p, 2 * ndtr(-np.abs(coefficients.coef) / se)), posterior.p)
        set_p = [
            max(set_p, p[members[0]]) if is_confounded[members[0]] else set_p
            for set_p, members in zip(posterior.set_p, posterior.list_set_members(), strict=True)
        ]
        return replace(posterior, se=se, p=p, set_p=np.array(set_p))

    def _test_unpenalised(
        self, coefficients: Coefficients, ridge_fit: RidgeFit, units: ModelBasedUnits
    ) -> tuple[Vector, TestedSubset | None, list[str]]:
        """Return all coefficients, the tests of the unpenalised ones, and the assumptions.

        An observational treatment can depend on the very risk that the other columns carry, which the prior does not
        allow for. So it gets the ridge theory's estimate, which is orthogonalised against that.
        """
        unpenalised, randomised = self.mask.unpenalised, self.mask.randomised
        coef, sentences = coefficients.coef.copy(), [ASSUMPTION]
        indices = np.flatnonzero(randomised)
        covariance = coefficients.covariance[np.ix_(randomised[unpenalised], randomised[unpenalised])]
        if len(indices):
            sentences.append(RANDOMISED.format(format_list([self.names[index] for index in indices.tolist()])))
        kappa_variance = coefficients.scale_variance
        if (is_observational := unpenalised & ~randomised).any():
            if (theory := self.solve_theory(ridge_fit, units)) is None:
                names = [self.names[index] for index in np.flatnonzero(is_observational).tolist()]
                sentences.append(UNADJUSTED.format(format_list(names)))
            else:
                orthogonal = self.test_unpenalised(theory, is_observational)
                coef[orthogonal.indices] = orthogonal.coef
                # Ridge measures the scale less well, which must not widen a randomised treatment's interval.
                kappa_variance = kappa_variance if len(indices) else theory.kappa_variance
                indices = np.append(indices, orthogonal.indices)
                covariance = block_diag(covariance, orthogonal.covariance)
                sentences += orthogonal.sentences
        if not len(indices):
            return coef, None, sentences
        estimates = build_wald_estimates(coef[indices], covariance)
        estimates = replace(estimates, kappa_variance=kappa_variance, df=units.compute_test_df(indices))
        return coef, TestedSubset(indices, estimates), sentences

    def _find_test_obstacle(self, fit: SpikeSlabFit, units: ModelBasedUnits) -> str | None:
        if isinstance(units, SandwichUnits) and units.effective_count < MIN_UNITS:
            return f"an effective sample of fewer than {MIN_UNITS} independent patients or clusters"
        if self.likelihood.event_count < MIN_EVENTS:
            return f"fewer than {MIN_EVENTS} {self.likelihood.wording.event_nouns[1]}"
        return None if fit.posterior.is_converged else "a fit that did not converge"
