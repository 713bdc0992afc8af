"""The `Parametric` estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.outcome import Outcome
from outlast.errors import InputError, check_integer, check_option
from outlast.families.distributions import EXTREME_VALUE
from outlast.families.parametric_baseline import ParametricBaseline
from outlast.families.time_distributions import DISTRIBUTIONS, TimeDistribution
from outlast.inference import summary
from outlast.inference.config import (
    Alpha,
    Blocks,
    ColumnSelection,
    Correction,
    FitConfig,
    Imputations,
    Missing,
    Penalty,
    RandomState,
)
from outlast.inference.dataset import Dataset
from outlast.inference.pipeline import fit_regression
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import NoteTemplate
from outlast.io.parsing import columns
from outlast.models.parametric.baseline import build_baseline, choose_shape_penalty, drop_strata
from outlast.models.parametric.distribution import ParametricDistribution
from outlast.models.parametric.likelihood import ParametricLikelihood
from outlast.models.parametric.time_ratios import get_slope
from outlast.models.regression.distribution import compute_period_predictors
from outlast.models.regression.survival import SurvivalRegression
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.parallel import Jobs
lazy from outlast.models.parametric.equation import write_cumulative_hazard
lazy from outlast.models.regression.equation.response import ResponseFormulas

type DistributionName = Literal["weibull", "exponential", "lognormal", "loglogistic", "gengamma", "gompertz", "spline"]

SHAPE_PRIOR = NoteTemplate(
    "shape_prior",
    "With so many coefficients for each event, Q is poorly determined, so it was fitted with a normal prior of mean 0 "
    "and standard deviation {sd:.2g}. The uncorrected estimates and the log-likelihood are those of that fit.",
)


class Parametric(SurvivalRegression[ParametricDistribution]):
    """Parametric survival regression, for exact, right-, left- and interval-censored times.

    The accelerated failure time (AFT) model is log T = intercept + x @ coef + offset + scale * W, as in R's `survreg`,
    so a positive coefficient means a later event. The spline model is Royston and Parmar's flexible parametric model,
    log H(t | x) = s(log t) + x @ coef + offset, whose coefficients are log hazard ratios. So are those of the Gompertz
    model, whose hazard is rate * exp(shape * t + x @ coef + offset).

    With `strata`, each stratum has its own scale or, for the exponential, its own intercept or, for the spline and the
    Gompertz, its own baseline hazard.

    Parameters
    ----------
    distribution : {"weibull", "exponential", "lognormal", "loglogistic", "gengamma", "gompertz", "spline"}
        The distribution of the event time; by default the Weibull. "gengamma" is the generalised gamma.
    correction : {"auto", "replica", "bootstrap"} or None, default="auto"
        The correction for overfitting. None gives maximum likelihood, equal to R's `survreg` and `flexsurvreg`.
    df : int, default=3
        The spline's degrees of freedom. Its knots are at evenly spaced quantiles of the log event times.
    penalty : {"auto", "spike-slab", "ridge", "lasso", "elasticnet"} or None, default="auto"
        "auto" uses none while the data allow, and otherwise "spike-slab". A penalty acts on `coef_ / scale_`.
    alpha, l1_ratio, unpenalized, randomized, covariance, blocks
        The options of the penalty, as in `Cox`. `alpha="unbiased"` and the tests of a ridge fit need the Weibull.
    formula, missing, imputations, auxiliary, categorical, reference, periods, robust, random_state
        As in `Cox`. In an AFT model, `- 1` in a formula removes the intercept.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The log time ratios or, for the spline and the Gompertz, the log hazard ratios.
    coef_covariance_ : ndarray of shape (n_coefficients, n_coefficients)
        Their covariance.
    intercept_ : float
        The location of log time where every covariate and the offset are zero.
    scale_, shape_ : float
        The scale of log time, and its reciprocal. For the generalised gamma `shape_` is Q, and for the Gompertz it is
        the slope of the log hazard in time. A parameter of each stratum is a Series, indexed by stratum.
    rate_ : float
        The Gompertz hazard at time zero, where every covariate and the offset are zero.
    aic_ : float
        Akaike's information criterion.
    log_likelihood_, null_log_likelihood_ : float
        The log-likelihood before any correction, and without covariates.
    overfitting_, shrinkage_, penalty_, alpha_, path_, credible_sets_, priors_, n_rows_, n_events_, notes_
        As in `Cox`.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(300, 5)
    >>> model = ol.Parametric("weibull").fit(study.X, study.y)
    >>> list(model.parameter_summary().index)
    ['scale', 'shape']
    >>> model.predict_quantile(study.X[:3], 0.5).shape
    (3,)
    """

    title = "Parametric regression"
    wording = ParametricLikelihood.wording
    distribution_type = ParametricDistribution
    outcome_features = frozenset({"delayed entry", "intervals"})

    distribution: DistributionName
    df: int

    def __init__(
        self,
        distribution: DistributionName = "weibull",
        correction: Correction = "auto",
        *,
        df: int = 3,
        penalty: Penalty = "auto",
        alpha: Alpha = "auto",
        l1_ratio: float = 0.5,
        unpenalized: ColumnSelection = None,
        randomized: ColumnSelection = None,
        blocks: Blocks = None,
        covariance: TableLike = None,
        formula: str | None = None,
        missing: Missing = "impute",
        imputations: Imputations = "auto",
        auxiliary: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        reference: Mapping[str, object] | None = None,
        periods: Mapping[str, ArrayLike] | None = None,
        robust: bool | None = None,
        random_state: RandomState = 0,
        n_jobs: Jobs = -1,
    ) -> None:
        self._set_options(locals())

    @property
    def intercept_(self) -> float | pd.Series:
        """The location of log time where every covariate is zero; 0 if the formula removed it."""
        self._require_feature(not self._distribution.is_hazard_scale, "an intercept")
        if self._baseline.has_stratum_levels:
            return self._select_by_stratum(self.model_.auxiliary.coef)
        return float(self.model_.parts[0].estimates.coef[0]) if self._encoder.intercept else 0.0

    @property
    def scale_(self) -> float | pd.Series:
        """The scale of log time, as in `survreg`."""
        self._require_feature(not self._distribution.is_hazard_scale, "a scale")
        return self._select_by_stratum(np.exp(-self.model_.auxiliary.coef)) if self._distribution.has_scale else 1.0

    @property
    def shape_(self) -> float | pd.Series:
        """The generalised gamma's Q, the Gompertz shape, or else the reciprocal of the scale."""
        self._require_feature(not self._distribution.is_spline, "a scale or shape")
        if self._distribution.transform is not None:
            return self._select_by_stratum(self.model_.auxiliary.coef[::2])
        return 1 / self.scale_ if self._distribution.shape is None else float(self.model_.auxiliary.coef[-1])

    @property
    def rate_(self) -> float | pd.Series:
        """The Gompertz hazard at time zero, where every covariate is zero."""
        self._require_feature(self._distribution.transform is not None, "a rate")
        return self._select_by_stratum(np.exp(self.model_.auxiliary.coef[1::2]))

    @property
    def intercept_is_optional(self) -> bool:
        return not any(name == self.distribution and record.is_hazard_scale for name, record in DISTRIBUTIONS.items())

    def get_ratio(self, part: int = 0) -> summary.Ratio:
        return summary.Ratio("hazard_ratio" if self._distribution.is_hazard_scale else "time_ratio")

    def describe_model(self) -> str:
        if self._distribution.is_spline:
            df = self._get_fitted_option("df")
            return f"a proportional hazards model whose log cumulative hazard is a spline with {df} df"
        if self._distribution.is_hazard_scale:
            return f"a proportional hazards model with the {self._distribution.label} distribution"
        return f"an accelerated failure time model with the {self._distribution.label} distribution"

    def get_special_cases(self) -> Mapping[str, Mapping[int, float]]:
        """A prior would bias the test of a shape. The exponential has strata and offsets of its own kind."""
        model, cases = self.model_, self._distribution.special_cases
        if any(note.code == SHAPE_PRIOR.code for note in model.notes):
            return {}
        is_unlike = model.roles.strata_name or (model.roles.offset_name and self._distribution.is_hazard_scale)
        return {name: values for name, values in cases.items() if not (is_unlike and name == "exponential")}

    def hazard_ratios(self, level: float = 0.95) -> pd.DataFrame:
        """Return the effects as hazard ratios, for the distributions whose hazards are proportional."""
        self._require_feature(self._distribution.standard == EXTREME_VALUE, "hazard ratios")
        model, baseline = self.model_, self._baseline
        if baseline.has_stratum_scales:
            raise InputError(
                "With a scale for each stratum, the hazard ratios differ between strata. See summary() for the time "
                "ratios, or use distribution='spline'."
            )
        part = model.parts[0]
        infinite = part.estimates.is_infinite[part.estimates.intercept_count :]
        estimates = replace(model.parameters.get_estimates(0), is_infinite=infinite)
        factor = 1.0 if self._distribution.is_hazard_scale else -1 / get_slope(baseline, model.parameters)
        tested = part.tested and replace(part.tested, estimates=part.tested.estimates.divide_by(factor))
        posterior = part.posterior and part.posterior.divide_by(factor)
        part = replace(part, estimates=estimates, mle=estimates, tested=tested, posterior=posterior)
        table = summary.build_part_summary(part, model.columns.names, summary.Ratio("hazard_ratio"), level)
        return table.loc[:, :"coef_uncorrected"].iloc[:, :-1]

    @property
    def _distribution(self) -> TimeDistribution:
        return DISTRIBUTIONS[self._get_fitted_option("distribution")]

    @property
    def _baseline(self) -> ParametricBaseline:
        roles = self.model_.roles
        stratum_count = 0 if roles.strata_name is None else max(len(roles.strata_levels), 1)
        return ParametricBaseline(self._distribution, self.model_.parameters.constants, stratum_count)

    def _select_by_stratum(self, values: Vector) -> float | pd.Series:
        """Return the leading `values`, one for each stratum, or without strata the first."""
        roles = self.model_.roles
        if roles.strata_name is None:
            return float(values[0])
        return pd.Series(values[: len(roles.strata_levels)], pd.Index(roles.strata_levels, name=roles.strata_name))

    def _require_feature(self, is_present: bool, feature: str) -> None:
        if not is_present:
            name = self._get_fitted_option("distribution")
            raise InputError(f"The {name} distribution does not have {feature}; see summary().")

    def _check_options(self) -> None:
        check_option("distribution", self.distribution, tuple(DISTRIBUTIONS))
        check_integer("df", self.df, 2, 20)

    def _read_outcome(self, y: ArrayLike, row_count: int) -> Outcome:
        outcome = super()._read_outcome(y, row_count)
        remedy = "that has probability zero here, so give it as an interval from 0 to when it could first be seen"
        columns.reject_rows(outcome.event & (outcome.time == 0), outcome.source.time, "is zero at an event", remedy)
        return outcome

    def _build_likelihoods(self, dataset: Dataset) -> list[ParametricLikelihood]:
        baseline = build_baseline(dataset, DISTRIBUTIONS[self.distribution], self.df)
        return [ParametricLikelihood(dataset.sample, dataset.covariates, baseline)]

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        (likelihood,) = self._build_likelihoods(dataset)
        baseline = likelihood.baseline
        if baseline.distribution.shape is not None and (config.correction is not None or config.requests_penalty):
            penalty = choose_shape_penalty(baseline.distribution, likelihood.width, likelihood.event_count)
            likelihood = replace(likelihood, baseline=replace(baseline, shape_penalty=penalty))
        with np.errstate(over="ignore", invalid="ignore"):  # times without spread send the shape to infinity
            result = fit_regression([likelihood], dataset, config)
        if (part := result.parts[0]).path is not None and not baseline.distribution.is_hazard_scale:
            result = replace(result, parts=(replace(part, path=likelihood.convert_path(part)),))
        if precision := likelihood.baseline.shape_penalty:
            result = replace(result, notes=(*result.notes, SHAPE_PRIOR(sd=precision**-0.5)))
        if dataset.sample.strata is None:
            return result
        # A model file can omit strata, so their parameters are counted here.
        count = len(part.indices) + likelihood.family.free_parameter_count
        return replace(result, statistics=frozendict(parameter_count=float(count)))

    def _create_distribution(
        self, designs: Sequence[Matrix], strata: ArrayLike, offset: Vector | None
    ) -> ParametricDistribution:
        predictor, periods = self.model_.predictor, self.model_.columns.periods
        cuts = np.zeros(0) if periods is None else periods.cuts
        eta = compute_period_predictors(predictor, designs)
        baseline = replace(self._baseline, constants=predictor.constants)  # recalibration chooses its own
        return ParametricDistribution(predictor, designs, cuts, strata, offset, eta, baseline)

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        distribution = self._create_reference_distribution()
        baseline, gamma = distribution.baseline, distribution.gamma
        formulas = super()._build_response_formulas(times)
        notes = formulas.notes
        if self.get_ratio().name == "time_ratio":
            notes = ("A higher lp means an earlier event: its coefficients are not the log time ratios.", *notes)
        return replace(
            formulas,
            offset_coefficients=baseline.convert_offset(gamma, np.ones(1)),
            baselines=[
                {"stratum": stratum, "part": 0, "expression": write_cumulative_hazard(baseline, gamma, code)}
                for code, stratum in enumerate(self._list_strata())
            ],
            notes=notes,
        )

    def _convert_auxiliary(self, limits: Matrix) -> dict[str, Vector]:
        roles = self.model_.roles
        rows: dict[str, Vector] = {}
        suffixes = [f" ({level})" for level in roles.strata_levels] if roles.strata_name else [""]
        distribution = self._distribution
        for index, suffix in enumerate(suffixes if len(limits) else ()):  # a spline has no rows
            if distribution.transform is not None:
                rows |= {f"shape{suffix}": limits[2 * index], f"rate{suffix}": np.exp(limits[2 * index + 1])}
            elif not distribution.has_scale:
                rows[f"intercept{suffix}"] = limits[index]
            else:
                rows[f"scale{suffix}"] = np.exp(-limits[index])
                if distribution.shape is None:
                    rows[f"shape{suffix}"] = np.exp(limits[index])
        if distribution.has_scale and distribution.shape is not None:
            rows[distribution.shape.name] = limits[-1]
        return rows

    def _describe_overfitting(self) -> list[str]:
        paragraphs = [f"Distribution: {self._get_fitted_option('distribution')}.", *super()._describe_overfitting()]
        if self._distribution.has_scale and self.penalty_ is not None:
            paragraphs.append("The penalty acts on the coefficients divided by the scale.")
        elif self._distribution.has_scale and self.overfitting_.method != "none":
            paragraphs.append(
                "Overfitting inflates the coefficients divided by the scale. The scale comes out too small by about "
                "the same factor, so the correction widens the time ratios' intervals but hardly moves them."
            )
        return paragraphs + self._describe_plateau()

    def _describe_plateau(self) -> list[str]:
        shapes = self.model_.predictor.nuisance[self._baseline.shape_indices]
        if self._distribution.transform is None or not (shapes < 0).any():
            return []
        return [
            "With a negative Gompertz shape, the hazard falls to zero and survival levels off, so some patients never "
            "have the event. Quantiles beyond that plateau are infinite, and a restricted mean grows without bound."
        ]

    def _describe_times(self, times: ArrayLike) -> list[str]:
        if not (step_function.check_times(times) > self.last_time_).any():
            return self._describe_plateau()
        note = f"Follow-up ended at {self.last_time_:g}; after that, curves rest on the distribution alone."
        return [note, *self._describe_plateau()]

    def _redact_model(self) -> RegressionResult:
        redacted = super()._redact_model()
        if redacted.roles.strata_levels == self.model_.roles.strata_levels:
            return redacted
        return drop_strata(
            redacted, self._baseline, np.isin(self.model_.roles.strata_levels, redacted.roles.strata_levels)
        )
