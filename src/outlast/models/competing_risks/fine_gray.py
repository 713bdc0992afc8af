"""Fine and Gray's regression for the cumulative incidence of one cause."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from outlast.data.outcome import get_cause_number
from outlast.data.risk_sets.subdistribution import GeskusWeights
from outlast.errors import InputError, check_option
from outlast.inference.config import Blocks, ColumnSelection, FitConfig, Imputations, Missing, Penalty, RandomState
from outlast.inference.dataset import Dataset
from outlast.inference.pipeline import fit_regression
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import Note, NoteTemplate
from outlast.models.competing_risks.base import CompetingRisksRegression
from outlast.models.competing_risks.distribution import IncidenceDistribution
from outlast.models.competing_risks.fine_gray_likelihood import FineGrayLikelihood
from outlast.models.competing_risks.fine_gray_sample import SubdistributionSample
from outlast.models.regression.distribution import ProportionalHazardsDistribution
from outlast.models.regression.survival import SurvivalRegression, Ties
from outlast.numerics.arrays import Vector
from outlast.numerics.parallel import Jobs

MAX_TIED_SHARE = 0.02  # of a risk set that ties with a typical event. Breslow's rule attenuates effects by half this
MIN_STRATUM_SIZE = 20  # of a typical subject's stratum, for it to have its own censoring distribution
MIN_TRUNCATED_STRATUM_SIZE = 50  # with delayed entry, where a stratum's early risk sets are much smaller than it
MIN_EFFECTIVE_SIZE = 100  # a median risk set with this effective sample size never gets the warning on weights
MIN_EFFECTIVE_SIZE_RATIO = 0.2  # of a risk set with its weighted competing rows, to the same set without them
SUGGESTED_RISK_SET_SHARE = 0.25  # of the peak number at risk, at the entry time that the warning suggests

SUBDISTRIBUTION = NoteTemplate("subdistribution", "Hazard ratios are those of the subdistribution of cause {cause}.")
HEAVY_TIES = NoteTemplate(
    "heavy_ties", "Many events are tied, so Efron's rule was used; R's crr uses Breslow's, which flattens effects."
)
POOLED_CENSORING = NoteTemplate(
    "pooled_censoring",
    "The strata are small, so they share one distribution of censoring and entry. R's finegray estimates one in "
    "each, which then biases the effects.",
)
CLUSTERED_STRATA = NoteTemplate("clustered_strata", "The strata are many and small, so each counts as a cluster.")
TRUNCATION_WEIGHTS = NoteTemplate(
    "truncation_weights", "Geskus's weights for delayed entry assume that entry times do not depend on the covariates."
)
CARRIED_FORWARD = NoteTemplate(
    "carried_forward",
    "After a competing event a subject keeps their last covariates, as in R's finegray. The effect of a time-varying "
    "covariate then does not translate into a cumulative incidence; CauseSpecificCox has no such limit.",
)
EXHAUSTED_RISK_SET = NoteTemplate(
    "exhausted_risk_set",
    "Everyone at risk had an event before later subjects entered, so the weights for delayed entry are unreliable. "
    "Start follow-up at a later time, by raising the earliest entry times, or merge small strata.",
    is_warning=True,
)
EXTREME_WEIGHTS = NoteTemplate(
    "extreme_weights",
    "A few subjects had a competing event when very few had entered. Their large weights can distort the estimates: "
    "the median risk set has an effective sample size of {effective_size:.0f}, against {own_size:.0f} without the "
    "competing events. Start follow-up later, at about {entry_time:g}: raise earlier entry times to that, and drop "
    "the rows that end by then.",
    is_warning=True,
)


class SubdistributionDistribution(ProportionalHazardsDistribution, IncidenceDistribution):
    """The cumulative incidence is one minus a proportional-hazards curve."""


class FineGray(CompetingRisksRegression[SubdistributionDistribution]):
    """Fine-Gray regression: proportional subdistribution hazards for one competing cause.

    The cumulative incidence is F(t | x) = 1 - exp(-H0(t) exp(x @ coef + offset)), with a nonparametric H0 in each
    stratum. Predicted survival is 1 - F, which includes the subjects who had another cause first. Standard errors are
    always sandwich estimates, and allow for the estimation of the censoring weights.

    Parameters
    ----------
    cause : scalar, default=1
        The label of the cause of interest.
    correction : {"auto", "bootstrap"} or None, default="auto"
        The correction for overfitting. None gives the estimates of R's `cmprsk::crr` or, with strata, delayed entry or
        `periods`, of `survival::finegray` and `coxph`.
    ties : {"auto", "efron", "breslow"}, default="auto"
        "auto" is Breslow's method, as in `crr`, unless there is a `correction` and ties are heavy enough to attenuate
        the effects by about 1%.
    penalty, l1_ratio, unpenalized, blocks
        As in `Cox`. Under ridge, lasso or elastic net, coefficients have no standard errors.
    alpha : "auto" or float, default="auto"
        The penalty's size. "auto" tunes it for prediction, and a number is glmnet's lambda.
    formula, categorical, reference, periods, missing, imputations, auxiliary, random_state
        The covariates and their imputation, as in `Cox`.
    robust : bool, optional
        Whether `sample_weight` holds sampling weights, not counts of patients. By default it does with clusters or
        weights that are not integers.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    causes_ : tuple of str
        The label of the cause of interest, alone.
    coef_ : ndarray of shape (n_coefficients,)
        The log subdistribution hazard ratios, in the order of `summary()`.
    coef_covariance_, overfitting_, shrinkage_, penalty_, alpha_, path_, log_likelihood_, notes_
        As in `Cox`.
    credible_sets_, priors_ : DataFrame
        Of a spike-and-slab fit, as in `Cox`.
    n_rows_, n_events_ : int
        The numbers of rows, and of events of the cause of interest.

    Examples
    --------
    >>> import outlast as ol
    >>> y = ol.Outcome.competing([2, 3, 5, 7, 8, 9, 11, 12], [1, 2, 1, 0, 2, 1, 2, 0])
    >>> model = ol.FineGray(cause=1, correction=None).fit({"arm": [1, 0, 0, 1, 1, 1, 0, 0]}, y)
    >>> model.causes_, model.n_events_
    (('1',), 3)
    >>> model.predict_cumulative_incidence({"arm": [0, 1]}, [5, 10]).shape
    (2, 2)
    """

    title = "Fine-Gray regression"
    wording = FineGrayLikelihood.wording
    distribution_type = SubdistributionDistribution

    cause: object
    ties: Ties | Literal["auto"]

    def __init__(
        self,
        cause: object = 1,
        correction: Literal["auto", "bootstrap"] | None = "auto",
        ties: Ties | Literal["auto"] = "auto",
        *,
        penalty: Penalty = "auto",
        alpha: Literal["auto"] | float = "auto",
        l1_ratio: float = 0.5,
        unpenalized: ColumnSelection = None,
        blocks: Blocks = None,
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
    def causes_(self) -> tuple[str, ...]:
        """The label of the cause that was modelled, alone."""
        return (self.outcome_columns_.causes[int(self.model_.statistics["cause"]) - 1],)

    def describe_ratio(self, part: int = 0) -> str:
        return "subdistribution hazard ratio"

    def describe_model(self) -> str:
        ties = "Efron" if self.model_.statistics.get("efron") else "Breslow"
        return (
            f"Fine and Gray's model for the subdistribution hazard of the cause {self.causes_[0]!r}, with {ties}'s "
            "method for ties"
        )

    def predict(  # type: ignore[override]
        self, X: TableLike, strata: ArrayLike = None, cause: object = None, offset: ArrayLike = None
    ) -> Vector:
        """Return the calibrated linear predictor; higher means a higher incidence."""
        self._get_cause_index(cause)
        return SurvivalRegression.predict(self, X, strata, offset)

    def explain_prediction(  # type: ignore[override]
        self, X: TableLike, strata: ArrayLike = None, cause: object = None, offset: ArrayLike = None
    ) -> pd.DataFrame:
        """Return rows by covariates. A row sums to `predict`, the linear predictor, less `attrs["constant"]`."""
        self._get_cause_index(cause)
        return SurvivalRegression.explain_prediction(self, X, strata, offset)

    def score(  # type: ignore[override]
        self,
        X: TableLike,
        y: ArrayLike = None,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        cause: object = None,
        offset: ArrayLike = None,
    ) -> float:
        """Return Wolbers' concordance for the cause, within strata."""
        return super().score(X, y, strata, sample_weight, self.causes_[0] if cause is None else cause, offset)

    def _check_options(self) -> None:
        check_option("ties", self.ties, ("auto", "efron", "breslow"))

    def _build_likelihoods(self, dataset: Dataset) -> list[FineGrayLikelihood]:
        y = dataset.sample.outcome
        sample = SubdistributionSample.from_sample(dataset.sample, get_cause_number(y.causes, self.cause))
        likelihood = FineGrayLikelihood(sample, dataset.covariates, self.ties == "efron")
        if self.correction is None:
            return [likelihood]
        if sample.stratum_size < (MIN_TRUNCATED_STRATUM_SIZE if sample.has_delayed_entry else MIN_STRATUM_SIZE):
            likelihood = replace(likelihood, pools_strata=True)
        if self.ties == "auto" and _has_heavy_ties(likelihood):
            likelihood = replace(likelihood, efron=True)
        return [likelihood]

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        (likelihood,) = self._build_likelihoods(dataset)
        result, episodes = fit_regression([likelihood], dataset, config), likelihood.sample.episodes
        if episodes is not None:  # the pipeline counts the events of all causes
            counts = np.bincount(episodes.periods[likelihood.event_rows], minlength=len(result.period_shares))
            result = replace(result, period_shares=counts / counts.sum())
        statistics = frozendict(cause=float(likelihood.sample.cause), efron=float(likelihood.efron))
        return replace(result, notes=(*self._describe_likelihood(likelihood), *result.notes), statistics=statistics)

    def _describe_likelihood(self, likelihood: FineGrayLikelihood) -> Iterator[Note]:
        sample = likelihood.sample
        y = sample.outcome
        yield SUBDISTRIBUTION(cause=y.causes[sample.cause - 1])
        if likelihood.efron and self.ties == "auto":
            yield HEAVY_TIES()
        if likelihood.pools_strata:
            yield POOLED_CENSORING()
        if likelihood.clusters_by_stratum:
            yield CLUSTERED_STRATA()
        if sample.subjects is not None:
            yield CARRIED_FORWARD()
        if sample.has_delayed_entry:
            yield TRUNCATION_WEIGHTS()
            yield from _check_truncation_weights(likelihood)

    def _get_cause_index(self, cause: object) -> int:
        if (
            cause is not None
            and get_cause_number(self.outcome_columns_.causes, cause) != self.model_.statistics["cause"]
        ):
            raise InputError(
                f"This model is of cause {self.causes_[0]!r} alone. Fit FineGray(cause={cause!r}), or use "
                "CauseSpecificCox for every cause at once."
            )
        return 0

    def _describe_survival(self) -> list[str]:
        return [f"Survival is the chance of not having had cause {self.causes_[0]}, whatever else has happened."]

    def _describe_times(self, times: ArrayLike) -> list[str]:
        return [*self._describe_survival(), *super()._describe_times(times)]


def _check_truncation_weights(likelihood: FineGrayLikelihood) -> Iterator[Note]:
    """Yield a warning if the early risk sets are too small for Geskus's weights."""
    sets = likelihood.family.sets
    assert isinstance(sets.observation, GeskusWeights)
    if sets.observation.is_exhausted:
        yield EXHAUSTED_RISK_SET()
        return
    sizes = sets.compute_effective_sizes(likelihood.sample.episode_sample.frequencies)
    effective_size, own_size = np.median(sizes, axis=1)
    if effective_size < min(MIN_EFFECTIVE_SIZE, MIN_EFFECTIVE_SIZE_RATIO * own_size):
        dominant_row = sets.competing_rows[sets.sum_after_competing(1 / sets.weight_at_risk).argmax()]
        entry_time = sets.observation.find_filling_time(dominant_row, SUGGESTED_RISK_SET_SHARE)
        yield EXTREME_WEIGHTS(effective_size=effective_size, own_size=own_size, entry_time=entry_time)


def _has_heavy_ties(likelihood: FineGrayLikelihood) -> bool:
    sets = likelihood.family.sets
    tied_shares = (sets.event_counts - 1) / sets.sum_at_risk(np.ones(len(sets.weight)))
    return bool(np.average(tied_shares, weights=sets.event_counts) > MAX_TIED_SHARE)
