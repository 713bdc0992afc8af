"""The `Logistic` and `Ordinal` estimators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import ClassifierTags, Tags
lazy from sklearn.metrics import accuracy_score

from outlast.data.encoding import Frame
from outlast.data.target import Target, build_binary_target, build_ordinal_target
from outlast.errors import check_option, format_list
from outlast.families import links
from outlast.inference.config import (
    Alpha,
    Blocks,
    ColumnSelection,
    Correction,
    Imputations,
    Missing,
    Penalty,
    RandomState,
)
from outlast.inference.dataset import Dataset
from outlast.inference.summary import Ratio
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.class_likelihood import LogisticLikelihood, OrdinalLikelihood
from outlast.models.glm.scores import ScoredRows, compute_class_scores
from outlast.models.missing_outcomes import skip_missing_outcomes
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.parallel import Jobs
lazy from outlast.models.regression.equation.response import ResponseFormulas

type Link = Literal["loglog", "cloglog", "logit"]

RATIO_MEANINGS = frozendict(
    loglog="Hazard ratios count the classes from the top down, so one above 1 means higher classes.",
    cloglog="Hazard ratios are exp(-coef) and count from the bottom up, so one above 1 means lower classes.",
)
CDF_TEMPLATES = frozendict(
    logit="1 / (1 + np.exp(-{}))", cloglog="1 - np.exp(-np.exp({}))", loglog="np.exp(-np.exp(-{}))"
)


class Classifier(GlmRegression):
    """A model of P(class <= c) = F(threshold[c] - linear predictor)."""

    @property
    def classes_(self) -> NDArray[Any]:
        """The classes, sorted as scikit-learn requires. `ordered_classes_` has the model's own order."""
        return np.sort(self.ordered_classes_)

    @property
    def ordered_classes_(self) -> NDArray[Any]:
        """The classes from lowest to highest. For two classes, the event is the second."""
        return self.target_.classes

    @property
    def class_proportions_(self) -> Vector:
        """The weighted share of each of `ordered_classes_` in the training rows."""
        return self.model_.parameters.constants

    def predict_proba(self, X: TableLike, offset: ArrayLike = None) -> Matrix:
        """Return calibrated probabilities, as rows by `classes_`."""
        probabilities = self.compute_response(self.compute_predictor(X, offset))
        order = self.ordered_classes_.argsort()
        return probabilities if (np.diff(order) > 0).all() else probabilities[:, order]

    def predict(self, X: TableLike, offset: ArrayLike = None) -> NDArray[Any]:
        """Return the most probable class."""
        return self.ordered_classes_[self.compute_response(self.compute_predictor(X, offset)).argmax(axis=1)]

    @skip_missing_outcomes
    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None) -> float:
        """Return the accuracy, as in scikit-learn. The last two arguments are each a column, or the name of one."""
        return accuracy_score(y, self.predict(X, offset), sample_weight=self._read_weights(Frame(X), sample_weight))

    def compute_response(self, eta: Vector) -> Matrix:
        return links.compute_class_probabilities(self._fitted_link, self._predictor_thresholds, eta)

    def compute_scores(self, rows: ScoredRows) -> dict[str, float]:
        return compute_class_scores(rows, self._fitted_link)

    def __sklearn_tags__(self) -> Tags:
        return replace(super().__sklearn_tags__(), estimator_type="classifier", classifier_tags=ClassifierTags())

    @property
    def _fitted_link(self) -> str:
        return "logit"

    @property
    def _predictor_thresholds(self) -> Vector:
        return self.model_.predictor.nuisance


class Logistic(Classifier):
    """Logistic regression, corrected for overfitting by default.

    The log odds of the event are intercept + x @ coef + offset. With `correction=None` it equals R's `glm`.

    Parameters
    ----------
    event_value : optional
        The class whose odds are modelled. By default it is the second: 1, True, the later in the alphabet, or the
        later in a Categorical's own order.
    correction, penalty, alpha, l1_ratio, covariance, unpenalized, randomized, blocks
        The correction and the penalty, as in `Cox`.
    formula, categorical, reference, missing, imputations, auxiliary, robust, random_state
        The covariates, their imputation and the standard errors, as in `Cox`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The log odds ratios.
    intercept_ : float
        The log odds where every covariate is zero.
    classes_, ordered_classes_ : ndarray of shape (2,)
        The classes in sorted order, and with the event second.
    coef_covariance_, overfitting_, shrinkage_, penalty_, alpha_, path_, log_likelihood_, notes_
        As in `Cox`.
    credible_sets_, priors_ : DataFrame
        Of a spike-and-slab fit, as in `Cox`.

    Examples
    --------
    >>> import outlast as ol
    >>> model = ol.Logistic(correction=None).fit([[0]] * 4 + [[1]] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    >>> model.summary()["odds_ratio"].round(2).tolist()
    [0.33, 9.0]
    """

    title = "Logistic regression"
    wording = LogisticLikelihood.wording
    intercept_is_optional = True

    event_value: object

    def __init__(
        self,
        correction: Correction = "auto",
        penalty: Penalty = "auto",
        alpha: Alpha = "auto",
        l1_ratio: float = 0.5,
        formula: str | None = None,
        missing: Missing = "impute",
        covariance: TableLike = None,
        unpenalized: ColumnSelection = None,
        random_state: RandomState = 0,
        *,
        event_value: object = None,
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

    @property
    def intercept_(self) -> float:
        """The log odds where every covariate is zero, to go with `coef_`."""
        return float(self._intercepts[0])

    @property
    def n_events_(self) -> int:
        """The rows in the class whose odds are modelled."""
        counts = self.model_.counts
        return counts.rows - counts.event_rows if self.class_proportions_.argmax() == 1 else counts.event_rows

    @property
    def notes_(self) -> tuple[str, ...]:
        name, labels = self.target_.name, self.target_.labels
        if labels in (("0", "1"), ("False", "True")):
            return super().notes_
        return (f"The odds are those of {name} = {labels[1]}, against {labels[0]}.", *super().notes_)

    def get_ratio(self, part: int = 0) -> Ratio:
        return Ratio("odds_ratio")

    def get_theory_setting(self) -> dict[str, Any]:
        return {"family": "logistic", "prevalence": float(self.class_proportions_[1])}

    def decision_function(self, X: TableLike, offset: ArrayLike = None) -> Vector:
        """Return the calibrated log odds of `classes_[1]`. `prediction_table` has those of the event."""
        log_odds = self.compute_predictor(X, offset) - self._predictor_thresholds[0]
        return log_odds if self.classes_[1] == self.ordered_classes_[1] else -log_odds

    def __sklearn_tags__(self) -> Tags:
        return replace(super().__sklearn_tags__(), classifier_tags=ClassifierTags(multi_class=False))

    @property
    def _predictor_thresholds(self) -> Vector:
        return -self.model_.predictor.nuisance

    def _tabulate(self, eta: Vector) -> dict[str, Vector]:
        return {"log_odds": eta - self._predictor_thresholds[0], "probability": self.compute_response(eta)[:, 1]}

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        note = f"The probability is that of {self.target_.name} = {self.target_.labels[1]}."
        return ResponseFormulas(
            {"probability": "1 / (1 + np.exp(-lp[0]))"}, self.model_.predictor.nuisance, notes=(note,)
        )

    def _build_target(self, y: ArrayLike, row_count: int) -> Target:
        return build_binary_target(y, row_count, self.event_value)

    def _build_likelihoods(self, dataset: Dataset) -> list[LogisticLikelihood]:
        return [LogisticLikelihood(dataset.sample, dataset.covariates)]


class Ordinal(Classifier):
    """Regression of ordered classes, corrected for overfitting by default.

    P(class <= c) = F(threshold[c] - x @ coef - offset), so a positive coefficient goes with higher classes. With
    `correction=None` it equals R's `polr`.

    Parameters
    ----------
    link : {"loglog", "cloglog", "logit"}, default="loglog"
        F, by its name in `polr`. "logit" gives proportional odds.
    classes : list, optional
        From lowest to highest. Needed for text, unless it is an ordered Categorical.
    correction, penalty, alpha, l1_ratio, covariance, unpenalized, randomized, blocks
        The correction and the penalty, as in `Cox`.
    formula, categorical, reference, missing, imputations, auxiliary, robust, random_state
        The covariates, their imputation and the standard errors, as in `Cox`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The effects on the scale of the link.
    thresholds_ : ndarray of shape (n_classes - 1,)
        The thresholds where every covariate is zero.
    classes_, ordered_classes_ : ndarray of shape (n_classes,)
        The classes in sorted order, and from lowest to highest.
    coef_covariance_, overfitting_, shrinkage_, penalty_, alpha_, path_, log_likelihood_, notes_
        As in `Cox`.
    credible_sets_, priors_ : DataFrame
        Of a spike-and-slab fit, as in `Cox`.

    Examples
    --------
    >>> import outlast as ol
    >>> grades = ["low", "low", "mid", "high", "low", "mid", "high", "high"]
    >>> model = ol.Ordinal("logit", classes=["low", "mid", "high"]).fit({"arm": [0] * 4 + [1] * 4}, grades)
    >>> model.summary().index.tolist()
    ['low|mid', 'mid|high', 'arm']
    """

    title = "Ordinal regression"
    wording = OrdinalLikelihood.wording

    link: Link
    classes: Sequence[object] | None

    def __init__(
        self,
        link: Link = "loglog",
        correction: Correction = "auto",
        penalty: Penalty = "auto",
        alpha: Alpha = "auto",
        l1_ratio: float = 0.5,
        formula: str | None = None,
        missing: Missing = "impute",
        covariance: TableLike = None,
        unpenalized: ColumnSelection = None,
        random_state: RandomState = 0,
        *,
        classes: Sequence[object] | None = None,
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

    @property
    def thresholds_(self) -> Vector:
        """Where every covariate is zero, to go with `coef_`."""
        return self._intercepts

    @property
    def notes_(self) -> tuple[str, ...]:
        meaning = RATIO_MEANINGS.get(self._fitted_link)
        return super().notes_ if meaning is None else (meaning, *super().notes_)

    def describe_model(self) -> str:
        names = {"logit": "logit (proportional odds)", "loglog": "log-log", "cloglog": "complementary log-log"}
        return f"an ordinal regression model with the {names[self._fitted_link]} link"

    def get_ratio(self, part: int = 0) -> Ratio:
        """Under "cloglog", -log P(class > c) = exp(threshold[c] - x @ coef), so the hazard ratio is exp(-coef)."""
        if self._fitted_link == "logit":
            return Ratio("odds_ratio")
        return Ratio("hazard_ratio", -1 if self._fitted_link == "cloglog" else 1)

    def get_theory_setting(self) -> dict[str, Any]:
        return {"family": "ordinal", "classes": self.class_proportions_.tolist(), "link": self._fitted_link}

    def summary(self, level: float = 0.95, part: object = None) -> pd.DataFrame:
        """Return the thresholds, named like `low|medium`, and then a row for each coefficient."""
        table = super().summary(level, part)
        # No hypothesis puts a threshold at zero, and its exponential is not a ratio.
        undefined = table.columns.get_indexer([self.get_ratio().name, "ci_lower", "ci_upper", "p", "p_uncorrected"])
        table.iloc[: len(self.thresholds_), undefined] = np.nan
        return table

    def predict_risk(self, X: TableLike, offset: ArrayLike = None) -> Vector:
        """Return the calibrated linear predictor, which is zero at the covariates' means and rises with the class."""
        return self.compute_predictor(X, offset)

    def __sklearn_tags__(self) -> Tags:
        """scikit-learn's benchmark for `poor_score` has three classes with no order."""
        return replace(super().__sklearn_tags__(), classifier_tags=ClassifierTags(poor_score=True))

    @property
    def _fitted_link(self) -> str:
        return self._get_fitted_option("link")

    def _tabulate(self, eta: Vector) -> dict[str, Vector]:
        probabilities = self.compute_response(eta)
        by_class = {
            f"probability_{label}": column for label, column in zip(self.target_.labels, probabilities.T, strict=True)
        }
        return {"risk": eta, "class": self.ordered_classes_[probabilities.argmax(axis=1)], **by_class}

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        template = CDF_TEMPLATES[self._fitted_link]
        cuts = zip(self.target_.labels, self._predictor_thresholds.tolist(), strict=False)
        predictions = {f"probability_up_to_{label}": template.format(f"({cut!r} - lp[0])") for label, cut in cuts}
        order = format_list(self.target_.labels, len(self.target_.labels))
        note = f"The classes are, in order, {order}. The probability of one is the difference of two cumulative ones."
        return ResponseFormulas(predictions, notes=(note,))

    def _check_options(self) -> None:
        check_option("link", self.link, links.LINKS)

    def _get_intercept_names(self) -> list[str]:
        return [f"{lower}|{upper}" for lower, upper in pairwise(self.target_.labels)]

    def _build_target(self, y: ArrayLike, row_count: int) -> Target:
        return build_ordinal_target(y, row_count, self.classes)

    def _build_likelihoods(self, dataset: Dataset) -> list[OrdinalLikelihood]:
        return [OrdinalLikelihood(dataset.sample, dataset.covariates, self.link)]
