"""The `Cox` estimator."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome, has_intervals, remove_exact_intervals
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError, check_option
from outlast.inference import summary
from outlast.inference.config import (
    SELECTING_PENALTIES,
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
from outlast.inference.dataset import Dataset, Response, RoleArguments
from outlast.inference.results import RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.tables.parquet import ParquetTable
from outlast.models.cox.likelihood import CoxLikelihood, record_step_variance_factor
from outlast.models.cox.out_of_core import CohortTable, fit_out_of_core, select_large_cohort
from outlast.models.regression.distribution import ProportionalHazardsDistribution, RegressionDistribution
from outlast.models.regression.survival import SurvivalRegression, Ties
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.parallel import Jobs, limit_workers
lazy from outlast.inference.time_effects import build_time_grid, compute_time_weights
lazy from outlast.models.cox.diagnostics import Diagnostics, read_diagnostics
lazy from outlast.models.cox.exact_likelihood import fit_exact_ties, has_tied_events
lazy from outlast.models.cox.interval_fitting import fit_interval_censored
lazy from outlast.models.cox.time_spline_distribution import TimeSplineDistribution
lazy from outlast.models.cox.time_spline_likelihood import fit_time_splines
lazy from outlast.models.regression.equation.response import ResponseFormulas


class Cox(SurvivalRegression[RegressionDistribution]):
    """Cox proportional hazards regression, corrected for overfitting by default.

    The hazard is h(t | x) = h0(t) exp(x @ coef + offset), with a nonparametric baseline h0 in each stratum.

    Parameters
    ----------
    ties : {"efron", "breslow", "exact"}, default="efron"
        The likelihood of tied event times. "exact" is the conditional logistic one, for matched sets with several
        cases. With ties, it takes no weights, clusters or penalty.
    correction : {"auto", "replica", "bootstrap"} or None, default="auto"
        The correction for overfitting. None gives maximum likelihood, equal to R's `coxph`.
    penalty : {"auto", "spike-slab", "ridge", "lasso", "elasticnet"} or None, default="auto"
        "auto" uses none while the data allow, and otherwise "spike-slab", which tests every coefficient. With `alpha`,
        `covariance` or interval-censored times, it uses ridge instead.
    alpha : {"auto", "unbiased"} or float, default="auto"
        The penalty's size. "auto" tunes it for prediction, "unbiased" picks the ridge whose slope on the true
        coefficients is 1, and a number is glmnet's lambda.
    l1_ratio : float, default=0.5
        The elastic net's share of lasso.
    formula : str, optional
        The covariates, as in "age + ns(bili, 3) + sex * arm". By default, every column of `X`. `s(bili)` is a
        penalised spline, whose smoothness the data choose.
    missing : {"impute", "indicator", "drop"}, default="impute"
        Multiple imputation, missing-value indicators, or a complete-case analysis.
    covariance : array-like or DataFrame, optional
        The covariates' population covariance. With it, a ridge fit tests every coefficient.
    unpenalized : list of str, optional
        Columns or terms that no penalty shrinks, such as a treatment.
    random_state : int, Generator or None, default=0
        Seeds the imputation and the bootstrap.
    randomized : list of str, optional
        Unpenalised columns that were assigned at random, whose intervals can then be narrower.
    blocks : dict, optional
        Groups of columns that each get their own spike-and-slab prior, as in {"clinical": ["age"], "rna": "ENSG*"}: by
        name, by position or by shell-style pattern. The remaining columns form the block "other".
    imputations : "auto" or int, default="auto"
        How many imputed tables to pool. "auto" adds tables until the Monte Carlo error is small.
    auxiliary : list of str, optional
        Columns of `X` that inform the imputation and are not covariates.
    categorical : list of str, optional
        Columns to treat as categories although they hold numbers.
    reference : dict, optional
        The reference level of a category, as in {"stage": "I"}. By default, the first.
    periods : dict, optional
        Times at which a term's effect may change, as in {"karno": [90, 180]}.
    time_splines : list of str, optional
        Terms whose effects are natural cubic splines in time. Their coefficients are the effects at the knots.
    time_knots : int, list of float or "auto", optional
        The number of knots, by default 4, at quantiles of the event times; or their times. "auto" gives 8 knots, and a
        roughness penalty whose strength the data choose.
    robust : bool, optional
        Whether standard errors are sandwich estimates. By default they are, as in R, with clusters, weights that are
        not integers, or recurrent events.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    coef_ : ndarray of shape (n_coefficients,)
        The log hazard ratios, in the order of `summary()`.
    coef_covariance_ : ndarray of shape (n_coefficients, n_coefficients)
        Their covariance.
    overfitting_ : Overfitting
        The correction that ran, and the inflation that it removed.
    shrinkage_ : float
        The factor on `coef_` that would calibrate predictions.
    penalty_, alpha_, path_
        The penalty of `coef_`, the size of the one behind predictions, and a lasso's path.
    credible_sets_, priors_ : DataFrame
        Of a spike-and-slab fit: the groups of covariates that hold one effect, and the prior of each block.
    blocks_ : Series
        The block of each coefficient.
    effective_df_ : Series
        The effective degrees of freedom of each penalised spline.
    log_likelihood_, null_log_likelihood_ : float
        The log partial likelihood before any correction, and without covariates.
    n_rows_, n_events_ : int
        The size of the study.
    notes_ : tuple of str
        What was done, left out or imputed.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(400, 40)
    >>> model = ol.Cox().fit(study.X, study.y)
    >>> model.overfitting_.method
    'replica'
    >>> model.predict_survival_function(study.X[:3], [0.5, 1.0]).shape
    (3, 2)
    """

    title = "Cox regression"
    distribution_type = ProportionalHazardsDistribution
    outcome_features = frozenset({"delayed entry", "intervals"})

    supports_out_of_core = True

    ties: Ties | Literal["exact"]
    time_splines: str | Sequence[str] | None
    time_knots: ArrayLike

    def __init__(
        self,
        ties: Ties | Literal["exact"] = "efron",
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
        randomized: ColumnSelection = None,
        blocks: Blocks = None,
        imputations: Imputations = "auto",
        auxiliary: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        reference: Mapping[str, object] | None = None,
        periods: Mapping[str, ArrayLike] | None = None,
        time_splines: str | Sequence[str] | None = None,
        time_knots: ArrayLike = None,
        robust: bool | None = None,
        n_jobs: Jobs = -1,
    ) -> None:
        self._set_options(locals())

    @property
    def has_exact_ties_(self) -> bool:
        """Whether the fit had tied events, and used their exact likelihood."""
        return any(note.code == "exact_ties" for note in self.model_.notes)

    def describe_model(self) -> str:
        if any(note.code == "interval_censoring" for note in self.model_.notes):
            return "a Cox proportional hazards model for interval-censored times, with a nonparametric baseline hazard"
        return f"a Cox proportional hazards model, with {self._describe_ties()}"

    def get_theory_setting(self) -> dict[str, Any]:
        return {"family": "cox", "censoring": float(np.clip(1 - self.n_events_ / self.n_rows_, 0, 0.995))}

    def baseline_cumulative_hazard(self, times: ArrayLike, strata: ArrayLike = None) -> Matrix:
        """Return it at the covariates' means. A stratified model takes one stratum, or a list for one row each."""
        parameters, times = self.model_.parameters, step_function.check_times(times)
        codes = self.model_.roles.read_strata(None, strata, int(np.size(strata)))
        grid, steps = parameters.grids[0], parameters.baselines[0].steps
        rows = [grid.sum_steps(steps, times, code) for code in ([0] if codes is None else codes)]
        return np.array(rows) if np.ndim(strata) else rows[0]

    def estimate_time_effect(
        self, effect: str | Mapping[str, float], times: ArrayLike = None, *, level: float = 0.95
    ) -> pd.DataFrame:
        """Return a hazard ratio over time, from the coefficients of `summary`. See `time_splines` and `periods`.

        Parameters
        ----------
        effect : str or dict
            A numeric covariate, or a level such as "arm=B". A mapping such as {"age": 10} gives a multiple or a sum.
        times : array-like, optional
            By default, a grid from the first event to the 95th percentile of the distinct event times.
        level : float, default=0.95
            The confidence level of the pointwise intervals.

        Returns
        -------
        DataFrame
            Indexed by time: `hazard_ratio`, `ci_lower` and `ci_upper`.
        """
        model, event_times = self.model_, self.model_.parameters.grids[0].times
        step_function.check_fraction(level, "level")
        times = build_time_grid(event_times) if times is None else step_function.check_times(times)
        if not np.isfinite(times).all():
            raise InputError("times must be finite.")
        weights = compute_time_weights(model.columns, effect, times)
        statistics = summary.compute_combination_statistics(model.parts[0], weights, self.get_ratio(), level)
        table = pd.DataFrame(statistics, pd.Index(times, name="time"))[["hazard_ratio", "ci_lower", "ci_upper"]]
        notes = []
        if (times > event_times.max()).any():
            notes.append(f"The last event was at {event_times.max():g}. Later effects are extrapolated.")
        if table["ci_lower"].isna().any():
            notes.append("A row without an interval has coefficients that are not estimable, infinite, or penalised.")
        return attach_notes(table, notes, level)

    def recalibrate(self, X: TableLike, y: ArrayLike = None, slope: bool = False, **roles: ArrayLike) -> Self:
        self._reject_time_splines("be recalibrated; fit it to the new rows")
        return super().recalibrate(X, y, slope, **roles)

    def residuals(
        self,
        X: TableLike,
        y: ArrayLike,
        kind: str = "martingale",
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Matrix | pd.DataFrame:
        """Return residuals of the maximum-likelihood fit, as in R.

        "martingale" and "deviance" give a vector and "score" a matrix, in the order of the rows. "schoenfeld" and
        "scaled_schoenfeld" give a data frame with a row for each event, indexed by its time.
        """
        return self._read_diagnostics(X, y, strata, sample_weight, offset).compute_residuals(kind)

    def test_proportional_hazards(
        self,
        X: TableLike,
        y: ArrayLike,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        offset: ArrayLike = None,
        transform: str = "km",
    ) -> pd.DataFrame:
        """Return R's `cox.zph`: a row for each term and one for all. A term that fails can use `time_splines`.

        `p` allows for overfitting unless `correction` is None; `p_uncorrected` is R's. The terms of `time_splines` are
        tested by `test_terms` instead.
        """
        if not self.columns_used_:
            raise InputError("The model has no covariates, so there are no hazard ratios to test.")
        self._require_unpenalised()
        with limit_workers(self.n_jobs):
            return self._read_diagnostics(X, y, strata, sample_weight, offset).test_proportional_hazards(transform)

    def test_linearity(
        self,
        X: TableLike,
        y: ArrayLike,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> pd.DataFrame:
        """Return the same table for adding each numeric covariate's square. For one that fails, use a spline."""
        self._require_unpenalised()
        with limit_workers(self.n_jobs):
            return self._read_diagnostics(X, y, strata, sample_weight, offset).test_linearity()

    @property
    def _interval_scale(self) -> str:
        return "log" if self.overfitting_.method == "none" and self.model_.score_model is None else "log-log"

    def _check_options(self) -> None:
        check_option("ties", self.ties, ("efron", "breslow", "exact"))

    def _read_outcome(self, y: ArrayLike, row_count: int) -> Outcome:
        return remove_exact_intervals(super()._read_outcome(y, row_count))

    def _read_new_response(self, y: ArrayLike, row_count: int) -> Response:
        response = super()._read_new_response(y, row_count)
        if has_intervals(response.y):
            raise InputError("Cox is recalibrated on exact or right-censored times. For intervals, use Parametric.")
        return response

    def _build_likelihoods(self, dataset: Dataset) -> list[CoxLikelihood]:
        return [CoxLikelihood(dataset.sample, dataset.covariates, self.ties == "efron")]

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        if isinstance(dataset.sample.periods, TimeSpline):
            return record_step_variance_factor(fit_time_splines(dataset, config, self.ties), dataset.sample, config)
        if has_intervals(dataset.sample.y):
            return fit_interval_censored(dataset, config)
        if self.ties == "exact" and has_tied_events(dataset.sample):
            return fit_exact_ties(dataset, config)
        return record_step_variance_factor(super()._fit_dataset(dataset, config), dataset.sample, config)

    def _get_cohort_table(self, cohort: Cohort) -> TableLike:
        return select_large_cohort(
            cohort, self.formula, self.penalty in SELECTING_PENALTIES
        ) or super()._get_cohort_table(cohort)

    def _fit_outcome(self, X: TableLike, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> None:
        if isinstance(X, ParquetTable | CohortTable):
            response, efron = self._read_response(y, X.shape[0]), self.ties == "efron"
            if self.ties != "exact" and (result := fit_out_of_core(X, response, roles, config, efron)) is not None:
                self.model_ = result
                return
            X = X.to_pandas() if isinstance(X, ParquetTable) else X.load()
        super()._fit_outcome(X, y, roles, config)

    def _create_distribution(
        self, designs: Sequence[Matrix], strata: ArrayLike, offset: Vector | None
    ) -> RegressionDistribution:
        distribution, spline = super()._create_distribution(designs, strata, offset), self.model_.columns.periods
        if isinstance(spline, TimeSpline):
            return TimeSplineDistribution(**vars(distribution), spline=spline)
        return distribution

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        self._reject_time_splines("be written as an equation; share its file, from save")
        return super()._build_response_formulas(times)

    def _reject_time_splines(self, action: str) -> None:
        if isinstance(self.model_.columns.periods, TimeSpline):
            raise InputError(f"A model with time_splines cannot {action}, or use periods.")

    def _require_unpenalised(self) -> None:
        if self.penalty_ is not None:
            raise InputError(f"This needs a fit without a penalty. {self.overfitting_.assumptions}")

    def _read_diagnostics(
        self, X: TableLike, y: ArrayLike, strata: ArrayLike, sample_weight: ArrayLike, offset: ArrayLike
    ) -> Diagnostics:
        """Read the rows that a fit would use, with its weights."""
        if has_intervals(y):
            raise InputError(
                "Residuals and tests of the assumptions need exact or right-censored times, not intervals."
            )
        if self.has_exact_ties_:
            raise InputError("Residuals and tests of the assumptions need ties='efron' or 'breslow', not 'exact'.")
        frame, options = Frame(self.covariates(X)), self._fitted_options
        roles = {
            "strata": strata,
            "sample_weight": self.model_.roles.read_weights(frame, sample_weight),
            "offset": offset,
        }
        config = FitConfig(correction=options["correction"], missing=options["missing"])
        return read_diagnostics(
            self.model_, frame, remove_exact_intervals(y), roles, config, options["ties"] == "efron"
        )
