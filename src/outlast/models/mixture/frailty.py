"""The `FrailtyCox` estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from outlast.data.encoding import Frame
from outlast.data.outcome import as_outcome
from outlast.errors import InputError, check_option
from outlast.inference.config import ColumnSelection, Correction, FitConfig, Imputations, Missing, Penalty, RandomState
from outlast.inference.dataset import Dataset
from outlast.inference.pipeline import fit_regression
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import NoteTemplate
from outlast.io.parsing import columns
from outlast.models.mixture.frailty_distributions import INTEGRATORS, FrailtyIntegral
from outlast.models.mixture.frailty_likelihood import MAX_VARIANCE, FrailtyLikelihood, FrailtyName, get_variance
from outlast.models.regression.distribution import RegressionDistribution
from outlast.models.regression.survival import SurvivalRegression, Ties
from outlast.numerics.arrays import Index, Matrix, Vector, are_integers
from outlast.numerics.parallel import Jobs
lazy from outlast.models.regression.equation.response import ResponseFormulas

MIN_CLUSTERS = 10

SHARED_FRAILTY = NoteTemplate("shared_frailty", "Each {unit} has a {distribution} frailty.")
FRAILTY_TEST = NoteTemplate("frailty_test", "Against no frailty, the likelihood ratio gives p = {p:.2g}.")
UNINFORMATIVE_CLUSTERS = NoteTemplate(
    "uninformative_clusters",
    "These clusters say little about the frailty's variance; do not rely on its interval.",
    is_warning=True,
)


@dataclass(frozen=True)
class FrailtyDistribution(RegressionDistribution):
    """The curves of rows from new clusters. The one component has a frailty of 1."""

    frailty: FrailtyName = "gamma"

    def integrate_frailty(self, events: Index | Vector, hazard: Vector) -> FrailtyIntegral:
        return INTEGRATORS[self.frailty](get_variance(self.parameters), events, hazard)

    def mix_hazards(self, hazards: Matrix) -> Matrix:
        conditional = np.minimum(hazards[0].ravel(), 1e100)
        log_survival = self.integrate_frailty(np.zeros(len(conditional), np.intp), conditional).log_likelihood
        return np.maximum(-log_survival * (conditional > 0), 0.0).reshape(hazards[0].shape)


class FrailtyCox(SurvivalRegression[FrailtyDistribution]):
    """Cox regression with a random effect that the rows of a cluster share.

    A row of cluster c has the hazard Z_c h0(t) exp(x @ coef + offset). Call `fit(X, y, cluster=...)`; by default the
    clusters are the outcome's subjects. Hazard ratios compare rows of one cluster, and predicted curves are those of a
    row from a new cluster.

    Parameters
    ----------
    distribution : {"gamma", "lognormal"}, default="gamma"
        A gamma frailty has mean 1, and the logarithm of a log-normal one has mean 0.
    correction, ties
        As in `Cox`. The correction is a bootstrap.
    method : {"ml", "reml"}, default="ml"
        "ml" maximises the marginal likelihood, as R's `coxph` does for a gamma frailty. "reml" is the approximation
        that `coxph` uses for a log-normal one.
    robust : bool, optional
        Whether standard errors are sandwich estimates over the clusters, and weights are sampling weights. By default
        they are if the weights are not integers. Otherwise a weight repeats its row within the cluster, as in R.
    penalty, alpha, l1_ratio, unpenalized
        As in `Cox`, with `alpha="auto"` tuned by cross-validation. A penalised fit has no standard errors.
        There is no "spike-slab", so "auto" uses ridge where a penalty is needed.
    formula, categorical, reference, periods, missing, imputations, auxiliary, random_state
        The covariates and their imputation, as in `Cox`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The log hazard ratios within a cluster.
    frailty_variance_ : float
        The variance of a gamma frailty, or of a log-normal one's logarithm.
    coef_covariance_, overfitting_, shrinkage_, alpha_, path_, log_likelihood_, notes_
        As in `Cox`.

    Examples
    --------
    >>> import outlast as ol
    >>> from outlast.simulate.extended import frailty_study
    >>> X, y, ward = frailty_study(200, 4, [0.5], variance=1.0)
    >>> model = ol.FrailtyCox().fit(X, y, cluster=ward)
    >>> 0.7 < model.frailty_variance_ < 1.3
    True
    """

    title = "Cox regression with shared frailty"
    wording = FrailtyLikelihood.wording
    supports_recalibration = False
    distribution_type = FrailtyDistribution

    distribution: FrailtyName
    ties: Ties
    method: Literal["ml", "reml"]

    def __init__(
        self,
        distribution: FrailtyName = "gamma",
        correction: Correction = "auto",
        ties: Ties = "efron",
        *,
        method: Literal["ml", "reml"] = "ml",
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
        periods: Mapping[str, ArrayLike] | None = None,
        robust: bool | None = None,
        random_state: RandomState = 0,
        n_jobs: Jobs = -1,
    ) -> None:
        self._set_options(locals())

    @property
    def frailty_variance_(self) -> float:
        """That of a gamma frailty, or of a log-normal one's logarithm. `parameter_summary()` has its interval."""
        return float(self.parameter_summary()["estimate"].iloc[0])

    def describe_model(self) -> str:
        frailty = "gamma" if self._get_fitted_option("distribution") == "gamma" else "log-normal"
        method = "maximum likelihood" if self._get_fitted_option("method") == "ml" else "REML"
        return f"a Cox model with a shared {frailty} frailty, by {method}, with {self._describe_ties()}"

    def predict_frailty(
        self, X: TableLike, y: ArrayLike, cluster: ArrayLike = None, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> pd.Series:
        """Return each cluster's posterior mean frailty, given these rows, each counted once.

        The model stores no frailties, since a cluster can be a patient.
        """
        distribution = self._build_distribution(X, strata, offset).with_parameters(self.model_.parameters)
        outcome, fitted_name = as_outcome(y, len(distribution)), self.model_.roles.cluster_name
        name = fitted_name or "cluster"
        if cluster is None:
            cluster = outcome.subject if fitted_name is None and outcome.subject is not None else name
        codes, levels = columns.encode_groups(Frame(X).resolve_column(cluster, "cluster"), name, len(outcome))
        hazard = distribution.compute_component_hazards(outcome.time[:, None])[0, :, 0]
        if outcome.entry is not None:
            hazard -= distribution.compute_component_hazards(outcome.entry[:, None])[0, :, 0]
        events = np.bincount(codes[outcome.event], minlength=len(levels))
        frailties = distribution.integrate_frailty(events, np.bincount(codes, hazard)).posterior_mean
        return pd.Series(frailties, index=pd.Index(levels, name=name), name="frailty")

    def _check_options(self) -> None:
        check_option("ties", self.ties, ("efron", "breslow"))
        check_option("distribution", self.distribution, tuple(INTEGRATORS))
        check_option("method", self.method, ("ml", "reml") if self.distribution == "lognormal" else ("ml",))

    def _build_likelihoods(self, dataset: Dataset) -> list[FrailtyLikelihood]:
        options = (self.ties == "efron", self.distribution, self.method == "reml")
        return [FrailtyLikelihood(dataset.sample, dataset.covariates, *options)]

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        sample = dataset.sample
        if sample.clusters is None and sample.outcome.subject is None:
            raise InputError("FrailtyCox needs to know which rows share a frailty: pass cluster= (--cluster COLUMN).")
        if config.robust is None:  # the frailty models the dependence within clusters
            sample = replace(sample, robust=sample.weights is not None and not are_integers(sample.weights))
            dataset = replace(dataset, sample=sample)
        (likelihood,) = self._build_likelihoods(dataset)
        result = fit_regression([likelihood], dataset, config)
        statistics = {"floor": likelihood.variance_floor}
        notes = [
            SHARED_FRAILTY(unit="subject" if sample.clusters is None else "cluster", distribution=self.distribution)
        ]
        part, has_sampling_weights = result.parts[0], sample.robust and sample.weights is not None
        if dataset.is_complete and self.method == "ml" and part.mle.has_covariance and not has_sampling_weights:
            fitted = likelihood.select_columns(np.isin(likelihood.covariates.indices, part.indices))
            ratio = 2 * (result.log_likelihood - fitted.build_cox_likelihood().log_likelihood)
            statistics["p"] = float(chdtrc(1, ratio) / 2) if ratio > 1e-6 else 1.0  # under the null, half are zero
            notes.append(FRAILTY_TEST(p=statistics["p"]))
        has_single_rows = len(likelihood.cluster_weights) == len(sample)
        if (
            likelihood.cluster_count < MIN_CLUSTERS
            or has_single_rows
            or get_variance(result.parameters) > 0.99 * MAX_VARIANCE
        ):
            notes.append(UNINFORMATIVE_CLUSTERS())
        return replace(result, notes=(*notes, *result.notes), statistics=frozendict(statistics))

    def _create_distribution(
        self, designs: Sequence[Matrix], strata: ArrayLike, offset: Vector | None
    ) -> FrailtyDistribution:
        return replace(
            super()._create_distribution(designs, strata, offset), frailty=self._get_fitted_option("distribution")
        )

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        if self._get_fitted_option("distribution") != "gamma":
            raise InputError(
                "With a log-normal frailty, survival is an integral that has no closed form. Use "
                "distribution='gamma', or share the model's file, from save."
            )
        formulas, variance = super()._build_response_formulas(times), get_variance(self.model_.predictor)
        if variance == 0:
            return formulas
        return replace(formulas, predictions={"survival": f"np.exp(-np.log1p({variance!r} * H[0]) / {variance!r})"})

    def _convert_auxiliary(self, limits: Matrix) -> dict[str, Vector]:
        return {"frailty variance": np.maximum(np.exp(limits[0]) - self.model_.statistics["floor"], 0.0).round(12)}
