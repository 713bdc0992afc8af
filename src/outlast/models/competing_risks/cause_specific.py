"""Cox regression for the hazard of each competing cause."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from outlast.errors import InputError, check_option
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
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.competing_risks.base import CompetingRisksRegression
from outlast.models.competing_risks.distribution import IncidenceDistribution
from outlast.models.cox.likelihood import CoxLikelihood, record_step_variance_factor
from outlast.models.regression.survival import Ties
from outlast.numerics.parallel import Jobs


class CauseSpecificCox(CompetingRisksRegression[IncidenceDistribution]):
    """Cox regression for each cause, with the others as censoring, and the cumulative incidences that follow.

    Cause r has the hazard h_r(t) exp(x @ coef[r] + offset). Each cause has its own correction for overfitting and its
    own penalty. Missing values are imputed once for all causes.

    Parameters
    ----------
    ties, periods
        As in `Cox`.
    correction, penalty, alpha, l1_ratio, covariance, unpenalized, randomized, blocks
        The correction and the penalty, as in `Cox`.
    formula, categorical, reference, missing, imputations, auxiliary, robust, random_state
        The covariates, their imputation and the standard errors, as in `Cox`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    causes_ : tuple of str
        The labels of the causes.
    coef_ : ndarray of shape (n_causes, n_coefficients)
        The log cause-specific hazard ratios.
    parts_ : tuple of str
        The values of `part` in `summary`, `test` and `contrast`.
    coef_covariance_, overfitting_by_part_, shrinkage_, alpha_, path_, credible_sets_, priors_
        As in `Cox`, with an entry for each cause.

    Examples
    --------
    >>> import outlast as ol
    >>> y = ol.Outcome.competing([2, 3, 5, 7, 8, 9, 11, 12], [1, 2, 1, 0, 2, 1, 2, 0])
    >>> model = ol.CauseSpecificCox(correction=None).fit({"arm": [1, 0, 0, 1, 1, 1, 0, 0]}, y)
    >>> model.summary().index.tolist()
    ['cause 1: arm', 'cause 2: arm']
    """

    title = "Cause-specific Cox regression"
    distribution_type = IncidenceDistribution

    ties: Ties

    def __init__(
        self,
        ties: Ties = "efron",
        correction: Correction = "auto",
        penalty: Penalty = "auto",
        alpha: Alpha = "auto",
        *,
        l1_ratio: float = 0.5,
        formula: str | None = None,
        missing: Missing = "impute",
        covariance: TableLike = None,
        unpenalized: ColumnSelection = None,
        random_state: RandomState = 0,
        periods: Mapping[str, ArrayLike] | None = None,
        randomized: ColumnSelection = None,
        blocks: Blocks = None,
        imputations: Imputations = "auto",
        auxiliary: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        reference: Mapping[str, object] | None = None,
        robust: bool | None = None,
        n_jobs: Jobs = -1,
    ) -> None:
        self._set_options(locals())

    def describe_model(self) -> str:
        return f"a Cox proportional hazards model for each cause-specific hazard, with {self._describe_ties()}"

    def _check_options(self) -> None:
        check_option("ties", self.ties, ("efron", "breslow"))

    def _build_likelihoods(self, dataset: Dataset) -> list[CoxLikelihood]:
        labels = [f"cause {cause}" for cause in dataset.sample.outcome.causes]
        return build_cause_likelihoods(dataset, labels, self.ties == "efron")

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        return record_step_variance_factor(super()._fit_dataset(dataset, config), dataset.sample, config)


def build_cause_likelihoods(dataset: Dataset, labels: Sequence[str], efron: bool) -> list[CoxLikelihood]:
    """Return Cox's likelihood for each cause of the outcome, or for its only event."""
    likelihoods = []
    for label, outcome in zip(labels, dataset.sample.outcome.split_by_cause(), strict=True):
        try:
            outcome.require_events()
        except InputError as error:
            raise InputError(f"For {label}: {error}") from error
        likelihoods.append(CoxLikelihood(replace(dataset.sample, y=outcome), dataset.covariates, efron, label))
    return likelihoods
