"""Fit one likelihood on one complete table, with a penalty, and test the coefficients that allow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from outlast.data.sample import Sample
from outlast.errors import ConvergenceError, InputError, format_list
from outlast.families import Family
from outlast.inference.calibration import Calibration, LeaveOutFit, calibrate_fit
from outlast.inference.clear_effects import MAX_CLEAR_P, compute_clear_effects
from outlast.inference.config import FitConfig
from outlast.inference.design import Design
from outlast.inference.estimates import build_wald_estimates
from outlast.inference.lasso.fitting import LassoFit, fit_lasso, fit_untuned_path
from outlast.inference.likelihood import Inference
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.profile_likelihood import ProfileLikelihood
from outlast.inference.results import Overfitting, TestedSubset
from outlast.inference.ridge.correction import RidgeTheory
from outlast.inference.ridge.fitting import Ridge, RidgeFit
from outlast.inference.ridge.units import MIN_UNITS, ModelBasedUnits, SandwichUnits
from outlast.inference.unpenalised import LikelihoodFit, build_fit
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

CONFOUNDING_LEVEL = 0.005  # of each of two tests, so an independent column loses its p-value in about 1% of studies
UNCORRECTED_RIDGE = (
    "Ridge shrinks the coefficients towards zero, so they have no standard errors, intervals or p-values."
)
UNKNOWN_COVARIANCE = (
    "Penalised coefficients are right only on average, since each mixes in its correlated neighbours, and have no "
    "standard errors or p-values. Those need the population's covariance=; screen() tests one at a time."
)
KNOWN_COVARIANCE = "Coefficients, intervals and p-values rest on the covariance that was given being the population's."
RANDOMISED = "The test of {} rests on its having been randomised."
ORTHOGONALISED = (
    "The effect of {}, unpenalised, is orthogonalised against confounding by the other covariates. If it was "
    "randomised, name it in randomized= for a narrower interval."
)
CONFOUNDED = (
    "The penalised covariates predict {} too well for that confounding to be removed, so no p-value or interval is "
    "given for it. A covariance= that covers it too would allow one."
)


class UnpenalisedTests(NamedTuple):
    """The estimates of the fitted columns `indices`, and `sentences` on what they assume and on any column left out."""

    indices: Index
    coef: Vector
    covariance: Matrix
    sentences: list[str]


@dataclass(frozen=True)
class PenalisedProblem:
    """A likelihood with the options of its penalty. `names` are those of its fitted columns."""

    likelihood: ProfileLikelihood[Family]
    names: Sequence[str]
    mask: PenaltyMask
    config: FitConfig

    @property
    def alpha(self) -> float | None:
        """The requested penalty on the scale of the fit, or None to tune it."""
        alpha = self.config.alpha
        return None if isinstance(alpha, str) else float(alpha) / self.likelihood.outcome_scale

    def check_unpenalised_columns(self) -> None:
        unpenalised = self.mask.unpenalised
        if not unpenalised.any():
            return
        if unpenalised.all() or unpenalised.sum() > self.likelihood.max_width // 2:
            raise InputError(
                f"{unpenalised.sum():,} unpenalised covariates leave no penalised column or too few rows; use fewer."
            )
        is_estimable = self.likelihood.select_columns(unpenalised).find_estimable_columns(is_penalised=False)
        if not is_estimable.all():
            names = format_list(self.names[index] for index in np.flatnonzero(unpenalised)[~is_estimable])
            raise InputError(f"Unpenalised covariates must not be combinations of each other; leave out {names}.")

    def fit(self) -> LikelihoodFit:
        if not self.config.selects_columns:
            return self._fit_ridge()
        likelihood = self.likelihood
        lasso = self.fit_lasso(likelihood.design, self.build_row_family)
        return replace(self.summarize_uncorrected(lasso, lasso.note), paths=(lasso.path,))

    def build_row_family(self, rows: Index) -> Family:
        return self.likelihood.build_family(self.likelihood.sample.episode_sample.select_rows(rows))

    def fit_lasso(self, design: Design, build_fold_family: Callable[[Index], Family]) -> LassoFit:
        l1_ratio = 1.0 if self.config.penalty == "lasso" else self.config.l1_ratio
        if (grid := self.config.path_grid) is not None:
            if grid.values is not None:
                grid = replace(grid, values=grid.values / self.likelihood.outcome_scale)
            return fit_untuned_path(design, l1_ratio, grid, self.mask.unpenalised)
        return fit_lasso(
            design, build_fold_family, l1_ratio, self.alpha, self.mask.unpenalised, self.config.random_state
        )

    def summarize_uncorrected(self, fit: RidgeFit | LassoFit, assumptions: str) -> LikelihoodFit:
        calibrations = () if self.config.correction is None else (self._calibrate(fit),)
        inference = self.infer_uncorrected(fit, assumptions)
        return replace(build_fit(self.likelihood, inference, calibrations), alpha=fit.alpha)

    def infer_uncorrected(self, fit: LeaveOutFit, assumptions: str) -> Inference:
        likelihood, estimates = self.likelihood, (build_wald_estimates(fit.coef),)
        parameters = likelihood.estimate_penalised_parameters(fit.coef, None)
        overfitting = Overfitting("none", likelihood.zeta, np.nan, np.nan, np.nan, True, np.nan, assumptions)
        log_likelihood = -likelihood.family.evaluate(fit.fitted).loss
        auxiliary = likelihood.estimate_auxiliary(parameters, None)
        return Inference(estimates, estimates, parameters, parameters, (overfitting,), log_likelihood, auxiliary)

    def solve_theory(self, fit: RidgeFit, units: ModelBasedUnits) -> RidgeTheory | None:
        """Return the replica theory of `fit`, or None if it does not apply or has no solution."""
        if self._find_obstacle(units):
            return None
        try:
            return RidgeTheory(units, fit, self.likelihood.distribution_factory)
        except ConvergenceError:
            return None

    def _fit_ridge(self) -> LikelihoodFit:
        likelihood, config = self.likelihood, self.config
        ridge = Ridge(likelihood.design, self.mask.unpenalised)
        if config.alpha != "unbiased" and (config.correction is None or config.only_to_predict):
            return self.summarize_uncorrected(ridge.fit(self.alpha), UNCORRECTED_RIDGE)
        units = self.build_units(ridge)
        if obstacle := self._find_obstacle(units):
            if config.correction in ("replica", "bootstrap") or config.alpha == "unbiased":
                raise InputError(f"The ridge theory does not hold with {obstacle}; leave correction and alpha 'auto'.")
            reason = f"The theory that would correct them does not hold with {obstacle}."
            return self.summarize_uncorrected(ridge.fit(self.alpha), f"{UNCORRECTED_RIDGE} {reason}")
        if config.alpha == "unbiased" and likelihood.is_exact:
            raise InputError("Every ridge shrinks a linear fit; for an unbiased one, use penalty=None or covariance=.")
        fit = ridge.fit(self.alpha)
        if config.alpha == "unbiased":
            fit = ridge.fit(RidgeTheory(units, fit, likelihood.distribution_factory).solve_unbiased_alpha())
        if config.correction is None or config.only_to_predict:
            return self.summarize_uncorrected(fit, UNCORRECTED_RIDGE)
        if (theory := self.solve_theory(fit, units)) is None:
            reason = "This penalty is too weak for the theory to correct them."
            return self.summarize_uncorrected(fit, f"{UNCORRECTED_RIDGE} {reason}")
        return self._summarize_corrected(theory)

    def build_units(self, ridge: Ridge) -> ModelBasedUnits:
        sample, design = self.likelihood.sample, ridge.design
        strata = sample.episode_sample.strata
        strata = np.zeros(len(design.X), np.intp) if strata is None else strata
        if not design.robust and design.groups is None and (sample.weights is None or design.frequencies is not None):
            return ModelBasedUnits(ridge, strata)
        return SandwichUnits(ridge, strata, self.likelihood.canonical_order.argsort()[sample.episode_rows])

    def _find_obstacle(self, units: ModelBasedUnits) -> str | None:
        """`units` accounts for weights and dependent rows, so the likelihood is checked without them."""
        if isinstance(units, SandwichUnits) and units.effective_count < MIN_UNITS:
            return f"an effective sample of fewer than {MIN_UNITS} independent patients or clusters"
        sample = self.likelihood.sample
        has_episodes = sample.subjects is not None or sample.periods is not None
        if has_episodes and 2 * units.ridge.penalised_count > sample.patient_count:  # kappa is then underestimated
            return "start-stop rows or effects by period, and fewer than two patients per penalised covariate"
        y = sample.y if sample.subjects is None else sample.outcome.replace(subject=None)
        return replace(self.likelihood, sample=Sample(y, strata=sample.strata)).find_replica_obstacle(0.0)

    def _calibrate(self, fit: RidgeFit | LassoFit) -> Calibration:
        base = self.likelihood.fit_unpenalised_columns(self.mask.unpenalised)
        return calibrate_fit(self.likelihood.design, fit, fit.alpha, base)

    def _summarize_corrected(self, theory: RidgeTheory) -> LikelihoodFit:
        likelihood, fit = self.likelihood, theory.fit
        coef, tested, sentences = self._test_coefficients(theory)
        opening = (
            f"By replica theory its coefficients are {theory.kappa:.2g} times the true ones, which has been undone."
        )
        if self.config.correction == "bootstrap":
            opening += " Ridge has no bootstrap, so this correction was used instead."
        overfitting = Overfitting(
            method="replica",
            zeta=likelihood.zeta,
            kappa=theory.kappa,
            v=theory.v,
            signal=theory.signal,
            detectable=True,
            stabilised_kappa=theory.kappa,
            assumptions=" ".join([opening, *sentences]),
            p_any_signal=self.test_any_signal(theory.units),
        )
        parameters = likelihood.estimate_penalised_parameters(coef, theory.estimate_true_predictor(likelihood.X))
        inference = Inference(
            estimates=(build_wald_estimates(coef),),
            mle=(build_wald_estimates(fit.coef),),
            parameters=parameters,
            mle_parameters=likelihood.estimate_penalised_parameters(fit.coef, None),
            overfitting=(overfitting,),
            log_likelihood=-fit.minimum.point.loss,
            auxiliary=likelihood.estimate_auxiliary(parameters, None),
            tested=tested,
        )
        calibration = self._calibrate(fit)
        if tested is not None and not calibration.coef.any() and (tested.estimates.p < MAX_CLEAR_P).any():
            effects = np.zeros(len(coef))
            precision = np.diag(1 / tested.estimates.sampling_covariance.diagonal())
            effects[tested.positions] = compute_clear_effects(tested.estimates.coef, precision, None, 0.0)
            calibration = replace(calibration, coef=effects)
        return replace(build_fit(likelihood, inference, (calibration,)), alpha=fit.alpha)

    def _test_coefficients(self, theory: RidgeTheory) -> tuple[Vector, TestedSubset | None, list[str]]:
        """Return the corrected coefficients, the subset that has standard errors, and the assumptions of both."""
        unpenalised, known = self.mask.unpenalised, self.mask.known
        coef = theory.coef
        blocks: list[tuple[Index, Matrix]] = []
        sentences = [UNKNOWN_COVARIANCE if known is None else KNOWN_COVARIANCE]
        if known is not None:
            coef[known.indices], sampling = theory.debias_coefficients(known)
            blocks.append((known.indices, sampling))
        if unpenalised.any() and (known is None or len(known.indices) < len(coef)):
            tests = self.test_unpenalised(theory, unpenalised)
            coef[unpenalised] = theory.estimate_unpenalised(~self.mask.randomised[unpenalised])[0]
            blocks += [(tests.indices, tests.covariance)] if len(tests.indices) else []
            sentences += tests.sentences
        if not blocks:
            return coef, None, sentences
        indices = np.concatenate([block_indices for block_indices, _ in blocks])
        estimates = replace(
            build_wald_estimates(coef[indices], block_diag(*(sampling for _, sampling in blocks))),
            kappa_variance=theory.kappa_variance,
            df=theory.units.compute_test_df(indices),
        )
        return coef, TestedSubset(indices, estimates), sentences

    def test_unpenalised(self, theory: RidgeTheory, is_requested: Mask) -> UnpenalisedTests:
        """Test those unpenalised columns in `is_requested` whose confounding can be removed."""
        unpenalised = self.mask.unpenalised
        indices, is_observational = np.flatnonzero(unpenalised), ~self.mask.randomised[unpenalised]
        confounding_p = theory.units.compute_confounding_p(theory.penalised_part)
        is_testable = ~is_observational | (confounding_p >= CONFOUNDING_LEVEL)
        coef, covariance = theory.estimate_unpenalised(is_observational)
        masks = np.array([~is_observational, is_observational & is_testable, ~is_testable]) & is_requested[unpenalised]
        sentences = [
            template.format(format_list([self.names[index] for index in indices[mask]]))
            for template, mask in zip((RANDOMISED, ORTHOGONALISED, CONFOUNDED), masks, strict=True)
            if mask.any()
        ]
        is_tested = is_testable & is_requested[unpenalised]
        return UnpenalisedTests(
            indices[is_tested], coef[is_tested], covariance[np.ix_(is_tested, is_tested)], sentences
        )

    def test_any_signal(self, units: ModelBasedUnits) -> float:
        """Return the p-value of the score test of the penalised covariates, at the fit that has only the others."""
        likelihood, mask = self.likelihood, self.mask.unpenalised
        point = likelihood.select_columns(mask).mle.minimum.point if mask.any() else likelihood.design.null_point
        return units.compute_joint_p(point.gradient)
