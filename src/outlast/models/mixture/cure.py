"""The `CureCox` estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from outlast.data.encoding import Frame
from outlast.errors import check_option
from outlast.inference.config import ColumnSelection, Correction, FitConfig, Imputations, Missing, Penalty, RandomState
from outlast.inference.dataset import Dataset
from outlast.inference.joint_likelihood import remove_standard_errors
from outlast.inference.pipeline import fit_regression
from outlast.inference.results import RegressionResult
from outlast.inference.summary import Ratio
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import NoteTemplate
from outlast.models.mixture.cure_likelihood import CureLikelihood, check_follow_up, is_after_last_event
from outlast.models.nonparametric.turnbull import TERMINAL_HAZARD_STEP
from outlast.models.regression.distribution import RegressionDistribution
from outlast.models.regression.survival import SurvivalRegression, Ties
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.parallel import Jobs
lazy from outlast.models.regression.equation.response import ResponseFormulas

CURE_PARTS = NoteTemplate(
    "cure_parts", "Odds ratios are those of being cured. The latency's hazard ratios hold among those who are not."
)
STRATIFIED_LATENCY = NoteTemplate(
    "stratified_latency",
    "Each stratum has its own baseline hazard among the uncured. The odds of cure are not stratified.",
)
UNIDENTIFIED_PLATEAU = (
    "Follow-up was too short to identify a cure, so a level stretch at the end of a curve is not one."
)


class CureDistribution(RegressionDistribution):
    """The one component is the uncured."""

    @property
    def cure_log_odds(self) -> Vector:
        return self.parameters.nuisance[0] + self.eta[0, 1]

    def compute_period_hazards(self, eta: Matrix, times: Matrix) -> Matrix:
        is_in_tail = is_after_last_event(self.parameters.grids[0], times)
        return super().compute_period_hazards(eta, times) + TERMINAL_HAZARD_STEP * is_in_tail

    def mix_hazards(self, hazards: Matrix) -> Matrix:
        log_odds = self.cure_log_odds[:, None]
        return np.maximum(np.logaddexp(log_odds, 0.0) - np.logaddexp(log_odds, -hazards[0]), 0.0)

    def compute_survival(self, times: Vector) -> Matrix:
        cured, is_in_tail = expit(self.cure_log_odds[:, None]), is_after_last_event(self.parameters.grids[0], times)
        return cured + next(self.iterate_component_survivals(times)) * ~is_in_tail * (1 - cured)


class CureCox(SurvivalRegression[CureDistribution]):
    """The mixture cure model: logistic regression for never having the event, and Cox's model for the uncured.

    Survival is p + (1 - p) exp(-H0(t) exp(x @ coef + offset)), with logit(p) = intercept + x @ cure_coef. Strata have
    their own H0. Rows followed beyond the last event count as cured, so the fit checks that events have died out.

    Parameters
    ----------
    ties, correction
        As in `Cox`. The correction is a bootstrap.
    penalty, alpha, l1_ratio, unpenalized
        As in `Cox`, with `alpha="auto"` tuned by cross-validation. A penalised fit has no standard errors.
        There is no "spike-slab", so "auto" uses ridge where a penalty is needed.
    formula, categorical, reference, missing, imputations, auxiliary, robust, random_state
        The covariates of both parts, their imputation and the standard errors, as in `Cox`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The part "latency": log hazard ratios among the uncured.
    cure_coef_ : ndarray of shape (n_coefficients,)
        The part "cure": log odds ratios of cure.
    cure_identified_ : bool
        Whether follow-up is long enough to identify a cure.
    cured_fraction_ : float
        The mean probability of cure.
    coef_covariance_, overfitting_by_part_, shrinkage_, alpha_, path_, log_likelihood_, notes_
        As in `Cox`.

    Examples
    --------
    >>> import outlast as ol
    >>> from outlast.simulate.extended import cure_study
    >>> model = ol.CureCox().fit(*cure_study(500, [0.5], [1.0]))
    >>> model.parts_, model.cure_identified_
    (('latency', 'cure'), True)
    """

    title = "Mixture cure Cox regression"
    supports_recalibration = False
    distribution_type = CureDistribution
    outcome_features = frozenset()

    ties: Ties

    def __init__(
        self,
        ties: Ties = "efron",
        correction: Correction = "auto",
        *,
        penalty: Penalty = "auto",
        alpha: Literal["auto"] | float = "auto",
        l1_ratio: float = 0.5,
        unpenalized: ColumnSelection = None,
        formula: str | None = None,
        missing: Missing = "impute",
        imputations: Imputations = "auto",
        auxiliary: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        reference: Mapping[str, object] | None = None,
        robust: bool | None = None,
        random_state: RandomState = 0,
        n_jobs: Jobs = -1,
    ) -> None:
        self._set_options(locals())

    @property
    def coef_(self) -> Vector:
        return self._stack_coefficients()[0]

    @property
    def coef_covariance_(self) -> Matrix:
        return super().coef_covariance_[0]

    @property
    def cure_coef_(self) -> Vector:
        return self._stack_coefficients()[1]

    @property
    def cure_identified_(self) -> bool:
        """False if follow-up is too short to tell the cured from those whose event is still to come."""
        return bool(self.model_.statistics["identified"])

    @property
    def cured_fraction_(self) -> float:
        """The share cured, among patients like those fitted; NaN if follow-up is too short."""
        return float(self.parameter_summary()["estimate"].iloc[0])

    def cured_fraction_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the confidence limits of `cured_fraction_`. If follow-up is too short, the lower one is zero."""
        _, lower, upper = self.parameter_summary(level).iloc[0]
        return float(lower), float(upper)

    def predict_cure_probability(self, X: TableLike) -> Vector:
        """Return each subject's probability of never having the event; NaN if follow-up was too short."""
        columns, predictor = self.model_.columns, self.model_.predictor
        (design,) = columns.expand_periods(columns.read_centred(Frame(self.covariates(X))))
        probabilities = expit(predictor.nuisance[0] + predictor.compute_predictors(design)[1])
        return probabilities if self.cure_identified_ else np.full(len(design), np.nan)

    def prediction_table(self, X: TableLike, times: ArrayLike = ()) -> pd.DataFrame:
        """Return the columns of `Cox.prediction_table`, and `cured`."""
        return super().prediction_table(X, times).assign(cured=self.predict_cure_probability(X))

    def get_ratio(self, part: int = 0) -> Ratio:
        return Ratio(("hazard_ratio", "odds_ratio")[part])

    def describe_model(self) -> str:
        phrase = f"a mixture cure model, logistic for being cured and Cox's for the rest, with {self._describe_ties()}"
        return (
            phrase if self.cure_identified_ else f"{phrase} and a weak normal prior, since the cure was not identified"
        )

    def _check_options(self) -> None:
        check_option("ties", self.ties, ("efron", "breslow"))

    def _build_likelihoods(self, dataset: Dataset, is_identified: bool = True) -> list[CureLikelihood]:
        return [CureLikelihood(dataset.sample, dataset.covariates, self.ties == "efron", is_identified)]

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        warning = check_follow_up(dataset.sample)
        reason = "A cure that is not identified cannot be corrected." if warning and config.correction else None
        result = fit_regression(self._build_likelihoods(dataset, warning is None), dataset, config, reason)
        (latency, cure), notes = result.parts, [CURE_PARTS()]
        if dataset.sample.strata is not None:
            notes.append(STRATIFIED_LATENCY())
        if warning is not None:
            cure = remove_standard_errors(cure)
            notes.insert(0, warning)
        statistics = frozendict(identified=float(warning is None))
        return replace(result, parts=(latency, cure), notes=(*notes, *result.notes), statistics=statistics)

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        predictor = self.model_.predictor
        last_event_time = float(predictor.grids[0].times.max(initial=0.0))
        predictions = {
            "survival": f"(np.exp(lp[1]) + (t <= {last_event_time!r}) * np.exp(-H[0])) / (1 + np.exp(lp[1]))"
        }
        if self.cure_identified_:
            predictions["cured"] = "1 / (1 + np.exp(-lp[1]))"
        return replace(
            super()._build_response_formulas(times),
            predictions=predictions,
            intercepts=np.array([0.0, predictor.nuisance[0]]),
            offset_coefficients=np.array([1.0, 0.0]),
        )

    def _convert_auxiliary(self, limits: Matrix) -> dict[str, Vector]:
        fractions = expit(limits[0])
        if not self.cure_identified_:
            fractions = np.array([np.nan, 0.0, np.nan_to_num(fractions[2], nan=1.0)])
        return {"cured fraction": fractions}

    def _describe_times(self, times: ArrayLike) -> list[str]:
        notes = super()._describe_times(times)
        return notes if self.cure_identified_ else [UNIDENTIFIED_PLATEAU, *notes]
