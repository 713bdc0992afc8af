"""The `LatentClassCox` estimator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from outlast.data import step_function
from outlast.data.outcome import as_outcome, get_cause_number
from outlast.errors import InputError, check_integer, check_option, format_count
from outlast.inference.config import Correction, FitConfig, Imputations, Missing, RandomState
from outlast.inference.dataset import Dataset
from outlast.inference.joint_likelihood import remove_standard_errors
from outlast.inference.pipeline import fit_regression, select_estimable_columns
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import Note, NoteTemplate
from outlast.models.competing_risks.base import CompetingRisksRegression
from outlast.models.competing_risks.cause_specific import build_cause_likelihoods
from outlast.models.mixture.latent_class_likelihood import (
    LatentClassLikelihood,
    compute_event_quantiles,
    unpack_classes,
)
from outlast.models.mixture.latent_class_selection import ClassSelection, LatentClassDistribution, select_class_count
from outlast.models.regression.survival import Ties
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.parallel import Jobs
from outlast.numerics.solvers.threads import limit_blas_threads

MAX_CLASSES = 10

_SELECTION = "Of 1 to {max_count} classes, BIC favours {best_count}; see selection_."
CLASS_SELECTION = NoteTemplate("class_selection", _SELECTION)
UNSUPPORTED_CLASSES = NoteTemplate(
    "unsupported_classes",
    f"{_SELECTION} These {{max_count}} may be noise, so no intervals or p-values are given; use fewer.",
    is_warning=True,
)
NO_SECOND_CLASS = NoteTemplate(
    "no_second_class", "There are too few events to try a second class, so the data do not say whether there is one."
)
EMPTY_CLASS = NoteTemplate(
    "empty_class", "Class {number} has emptied: too few events are left in it to estimate its effects.", is_warning=True
)
CLASSES_AS_MISFIT = NoteTemplate(
    "classes_as_misfit", "Classes can also stand in for a missing term or for hazards that are not proportional."
)
SEPARATION_UNDER_PRIOR = NoteTemplate(
    "separation",
    "Without the classes' weak prior, no finite estimate exists for {names}, since the outcomes are separated. Trust "
    "the sign more than the size.",
    is_warning=True,
)


class LatentClassCox(CompetingRisksRegression[LatentClassDistribution]):
    """A mixture of Cox models, for patients who fall into unobserved classes. The outcome can have competing causes.

    In class l, cause r has the hazard h_r(t) s_lr(t) exp(x @ coef[l, r] + offset), with a nonparametric h_r in each
    stratum and a smooth factor s_lr. The largest class is class 1, and a single class is `Cox`.

    Parameters
    ----------
    n_classes : int or "auto", default="auto"
        "auto" adds classes for as long as BIC falls, up to `max_classes`.
    correction, ties
        As in `Cox`. With several classes, the correction is a bootstrap.
    max_classes : int, default=5
        The most classes that "auto" tries.
    n_starts : int, default=10
        The number of random starts for each number of classes.
    formula, categorical, reference, missing, imputations, auxiliary, robust, random_state
        The covariates, their imputation and the standard errors, as in `Cox`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    n_classes_ : int
        The number of classes.
    class_shares_ : ndarray of shape (n_classes,)
        The probability of each class.
    coef_ : ndarray of shape (n_classes, n_coefficients) or (n_classes, n_causes, n_coefficients)
        The log hazard ratios.
    selection_ : DataFrame
        The log-likelihood, number of parameters and BIC of each number of classes that was tried.
    causes_, parts_, overfitting_by_part_, shrinkage_, notes_
        As in `CauseSpecificCox`.

    Examples
    --------
    >>> import outlast as ol
    >>> from outlast.simulate.extended import class_study
    >>> X, y, _ = class_study(600, [[1.2, 0.5], [-1.2, -0.5]])
    >>> ol.LatentClassCox(max_classes=3, n_starts=4).fit(X, y).coef_.shape
    (2, 2)
    """

    title = "Latent class Cox regression"
    supports_recalibration = False
    distribution_type = LatentClassDistribution
    outcome_features = frozenset({"competing risks"})
    requires_competing_risks = False

    n_classes: int | Literal["auto"]
    ties: Ties
    max_classes: int
    n_starts: int

    def __init__(
        self,
        n_classes: int | Literal["auto"] = "auto",
        correction: Correction = "auto",
        ties: Ties = "efron",
        *,
        max_classes: int = 5,
        n_starts: int = 10,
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
    def n_classes_(self) -> int:
        return len(self.class_shares_)

    @property
    def class_shares_(self) -> Vector:
        """`parameter_summary()` has their intervals."""
        return np.exp(unpack_classes(self.model_.parameters)[0])

    @property
    def coef_(self) -> Matrix:
        shape = (self.n_classes_, len(self.causes_), -1) if self.causes_ else (self.n_classes_, -1)
        return self._stack_coefficients().reshape(shape)

    @property
    def selection_(self) -> pd.DataFrame:
        """The log-likelihood, number of parameters and BIC of each number of classes that was tried."""
        table = pd.Series({tuple(key.split()): value for key, value in self.model_.statistics.items()}).unstack(0)
        table = table.set_axis(table.index.astype(int)).sort_index().rename_axis("n_classes")
        return table[["log_likelihood", "parameters", "bic"]].astype({"parameters": int})

    def describe_model(self) -> str:
        causes = f" for {format_count(len(self.causes_), 'competing cause')}" if self.causes_ else ""
        phrases = [
            f"a mixture of Cox models{causes} with {format_count(self.n_classes_, 'latent class', 'latent classes')}"
        ]
        if self._get_fitted_option("n_classes") == "auto":
            phrases.append("a number chosen by BIC")
        prior = " and a weak normal prior on each class's coefficients" if self.n_classes_ > 1 else ""
        return ", ".join([*phrases, f"with {self._describe_ties()}{prior}"])

    def predict_class_probabilities(
        self, X: TableLike, y: ArrayLike = None, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> Matrix:
        """Return subjects by classes. Only an outcome is informative, so without `y` each row has the shares."""
        if y is None:
            return np.tile(self.class_shares_, (len(self.read_values(X)), 1))
        distribution = self._build_distribution(X, strata, offset).with_parameters(self.model_.parameters)
        outcome = self._read_outcome(as_outcome(y, competing=bool(self.causes_)), len(distribution))
        if outcome.cause is not None:
            numbers = np.array([0, *(get_cause_number(self.causes_, label) for label in outcome.causes)])
            outcome = outcome.replace(cause=numbers[outcome.cause])
        elif self.causes_:
            raise InputError("The model was fitted to competing risks, so give it Outcome.competing(time, cause).")
        return distribution.compute_class_probabilities(outcome)

    def predict_class_survival(
        self, X: TableLike, times: ArrayLike, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> Matrix:
        """Return each subject's curve if they belong to each class, as classes by subjects by times."""
        distribution = self._build_distribution(X, strata, offset)
        return np.exp(-distribution.compute_component_hazards(step_function.check_times(times)[None]))

    def predict_class_incidence(
        self, X: TableLike, times: ArrayLike, cause: object = None, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> Matrix:
        """Return the cumulative incidence of `cause` in each class, as classes by subjects by times."""
        distribution, times = self._build_distribution(X, strata, offset), step_function.check_times(times)
        index = self._get_cause_index(cause)
        return np.array([distribution.compute_incidence(times, index, shares) for shares in np.eye(self.n_classes_)])

    def _check_options(self) -> None:
        check_option("ties", self.ties, ("efron", "breslow"))
        if self.n_classes != "auto":
            check_integer("n_classes, unless it is 'auto',", self.n_classes, 1, MAX_CLASSES)
        check_integer("max_classes", self.max_classes, 1, MAX_CLASSES)
        check_integer("n_starts", self.n_starts, 1, 1000)

    def _build_likelihoods(self, dataset: Dataset) -> list[LatentClassLikelihood]:
        """Return the mixture of one class, from which the selection starts."""
        quantiles = compute_event_quantiles(dataset.sample.select_rows(dataset.knot_rows))
        return [LatentClassLikelihood(dataset.sample, dataset.covariates, self.ties == "efron", 1, quantiles)]

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        if not dataset.encoder.column_names:
            raise InputError("Latent classes are identified only by the effects of covariates; add one, or use Cox.")
        one_class = select_estimable_columns(self._build_likelihoods(dataset)[0], dataset, config)[0]
        is_automatic = self.n_classes == "auto"
        with limit_blas_threads(one_class.width):
            selection = select_class_count(
                one_class.select_rows(one_class.canonical_order),
                self.max_classes if self.n_classes == "auto" else self.n_classes,
                is_automatic,
                self.n_starts,
                np.random.default_rng(config.random_state),
            )
        count = selection.best_count if is_automatic else len(selection.candidates)
        notes = list(self._describe_selection(selection, count))
        if count == 1:
            result = fit_regression(
                build_cause_likelihoods(dataset, one_class.labels, one_class.efron), dataset, config
            )
            return replace(result, notes=(*notes, *result.notes), statistics=selection.statistics)
        is_supported = count == selection.best_count
        reason = None if is_supported or not config.correction else "Classes that may be noise cannot be corrected."
        likelihood = replace(one_class, class_count=count, start=selection.candidates[count - 1].parameters)
        result = fit_regression([likelihood], dataset, config, reason)
        # The classes' prior keeps every coefficient finite, and so would hide a covariate that separates the outcomes.
        if (is_separating := one_class.mle.is_infinite.any(axis=0)).any():
            indices = one_class.covariates.indices[is_separating]
            notes.append(SEPARATION_UNDER_PRIOR(names=[result.columns.names[index] for index in indices]))
        if not is_supported:
            shares = replace(result.auxiliary, sampling_covariance=np.nan * result.auxiliary.sampling_covariance)
            result = replace(result, parts=tuple(map(remove_standard_errors, result.parts)), auxiliary=shares)
        return replace(result, notes=(*notes, *result.notes), statistics=selection.statistics)

    def _describe_selection(self, selection: ClassSelection, count: int) -> Iterator[Note]:
        if len(selection.candidates) > 1:
            template = CLASS_SELECTION if count == selection.best_count else UNSUPPORTED_CLASSES
            yield template(max_count=len(selection.candidates), best_count=selection.best_count)
        elif self.n_classes == "auto" and self.max_classes > 1:
            yield NO_SECOND_CLASS()
        if count > 1:
            yield from (EMPTY_CLASS(number=index + 1) for index in selection.candidates[count - 1].empty_classes)
            yield CLASSES_AS_MISFIT()

    def _convert_auxiliary(self, limits: Matrix) -> dict[str, Vector]:
        return {f"share of class {index + 1}": expit(row) for index, row in enumerate(limits)}
