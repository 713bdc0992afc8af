"""The base class of regressions for times to an event."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.imputation.subjects import carry_values_forward
from outlast.data.outcome import Outcome, as_outcome
from outlast.data.privacy.small_groups import KEEP_PRIVATE_REMEDY, MIN_SUBJECTS
from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError
from outlast.inference.config import SELECTING_PENALTIES, FitConfig
from outlast.inference.dataset import Dataset, Response, RoleArguments
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.notes import emit_warnings
from outlast.io.parsing import columns
from outlast.metrics.ranking import concordance
from outlast.models.missing_outcomes import apply_missing_option, skip_missing_outcomes
from outlast.models.prediction import SurvivalPredictionMixin
from outlast.models.regression.distribution import RegressionDistribution, compute_period_predictors
from outlast.models.regression.estimator import Regression
from outlast.models.regression.follow_up import LevelFollowUp, compute_level_follow_up
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
lazy from outlast.models.effect_table import Horizons, LevelEstimates, build_effect_table
lazy from outlast.models.regression.counterfactuals import read_treatment
lazy from outlast.models.regression.equation.response import ResponseFormulas, build_step_baselines
lazy from outlast.models.regression.population_means import CurveFunction
lazy from outlast.models.regression.standardization import (
    NO_STANDARD_ERRORS,
    Population,
    describe_standardization,
    get_degrees_of_freedom,
    standardize_curves,
)

MAX_IMPUTED_COHORT_WIDTH = 200

type Ties = Literal["efron", "breslow"]
type OutcomeFeature = Literal["delayed entry", "intervals", "competing risks"]


class SurvivalRegression[Distribution: RegressionDistribution](Regression, SurvivalPredictionMixin):
    """Attributes:
    distribution_type: What `_build_distribution` returns.
    outcome_features: What an `Outcome` may have, beyond right censoring.
    """

    distribution_type: type[Distribution]
    outcome_features: ClassVar[frozenset[OutcomeFeature]] = frozenset({"delayed entry"})

    periods: Mapping[str, ArrayLike] | None
    _level_follow_up: LevelFollowUp = frozendict()  # not saved, since it describes the longest-followed patients

    def fit(
        self,
        X: TableLike,
        y: ArrayLike = None,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        cluster: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : table or Cohort
            The covariates.
        y : Outcome
            The times and events. A cohort brings its own.
        strata, sample_weight, cluster, offset : array-like or str, optional
            Each is a column of values, or the name of a column of `X`, which is then not a covariate.
            `strata` can be several, as a list of names or a table: each combination of values is then a stratum.
        """
        return self._fit(X, y, {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset})

    @property
    def n_events_(self) -> int:
        return self.model_.counts.event_rows

    def predict(self, X: TableLike, strata: ArrayLike = None, offset: ArrayLike = None) -> Vector:
        """Return a risk score; higher means an earlier event.

        It is the calibrated linear predictor or, where there are several, the mean risk over the follow-up.
        """
        if len(self.parts_) > 1:
            return self._compute_mean_risk(self._build_distribution(X, strata, offset))
        distribution = self._build_distribution(X, strata, offset, needs_baseline=False)
        return np.einsum("ki,k->i", distribution.add_offset(distribution.eta)[:, 0], self.model_.period_shares)

    def explain_prediction(self, X: TableLike, strata: ArrayLike = None, offset: ArrayLike = None) -> pd.DataFrame:
        """Return each covariate's contribution to `predict`, relative to the average training patient.

        The result is rows by covariates, and a row sums to its risk score less `attrs["constant"]`. An offset has a
        column too, as do strata if the score depends on them.
        """
        if len(self.parts_) > 1:
            return self._explain_risk(X, strata, offset, self._compute_mean_risk)
        distribution = self._build_distribution(X, strata, offset, needs_baseline=False)
        return self._explain_linear_predictor(X, distribution.add_offset(np.zeros(len(distribution))), 0.0, "risk")

    def predict_survival_function(
        self,
        X: TableLike,
        times: ArrayLike,
        given: ArrayLike = None,
        strata: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Matrix:
        """Return subjects by times. `given` conditions on survival to a time, or to one time for each subject."""
        return self._build_distribution(X, strata, offset).predict_survival(times, given)

    def predict_quantile(
        self, X: TableLike, q: float = 0.5, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> Vector:
        """Return the time by which the share `q` has had the event; infinity where the curve never gets there."""
        return self._build_distribution(X, strata, offset).predict_quantiles(q)

    def predict_survival_path(
        self, X: TableLike, start: ArrayLike, times: ArrayLike, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> Vector:
        """Return one subject's curve when row i of `X` holds from `start[i]` on, given survival to `start[0]`."""
        return self._build_distribution(carry_values_forward(X, self._encoder), strata, offset).predict_path(
            start, times
        )

    def predict_restricted_mean(
        self, X: TableLike, until: float, strata: ArrayLike = None, offset: ArrayLike = None
    ) -> Vector:
        """Return each subject's restricted mean survival time, up to `until`."""
        return self._build_distribution(X, strata, offset).predict_restricted_mean(until)

    def predict_survival_interval(
        self,
        X: TableLike,
        times: ArrayLike,
        level: float = 0.95,
        strata: ArrayLike = None,
        offset: ArrayLike = None,
        scale: Literal["log", "log-log"] | None = None,
    ) -> tuple[Matrix, Matrix]:
        """Return confidence limits for each subject's true curve, allowing for any covariates that are missing.

        `scale` is by default "log-log", or "log" for an uncorrected `Cox`, as in R. Under a penalty the limits are for
        the survival of all patients with that subject's risk score.
        """
        model, times = self.model_, step_function.check_times(times)
        calibrated, eta_covariance = self._build_distribution(X, strata, offset), None
        if model.score_model is not None:
            scores = [np.ascontiguousarray(eta.T) for eta in calibrated.eta]
            estimated = replace(calibrated, designs=scores).with_parameters(model.score_model)
        else:
            model.columns.require_intervals(Frame(self.covariates(X)))
            if not model.parameters.has_covariance:
                raise InputError(f"This needs a fit without a penalty. {self.overfitting_.assumptions}")
            estimated, eta_covariance = (
                calibrated.with_parameters(model.parameters),
                self._compute_imputation_covariance(X),
            )
        hazard, variance = estimated.compute_hazard_variance(times, eta_covariance)
        lower, upper = step_function.compute_survival_limits(hazard, variance, level, scale or self._interval_scale)
        if scale is None and eta_covariance is not None:  # R has no limits for an incomplete row
            rows = eta_covariance.any(axis=(1, 2))
            lower[rows], upper[rows] = step_function.compute_survival_limits(
                hazard[rows], variance[rows], level, "log-log"
            )
        # The limits surround the unbiased curve. The calibrated one is shrunk, and must not fall outside them.
        survival = calibrated.compute_survival(times)
        return np.minimum(lower, survival, out=lower), np.maximum(upper, survival, out=upper)

    def standardize_survival(
        self,
        X: TableLike,
        treatment: str | int,
        times: ArrayLike = (),
        rmst_horizon: float | None = None,
        *,
        level: float = 0.95,
        values: ArrayLike = None,
        cause: object = None,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        cluster: ArrayLike = None,
        offset: ArrayLike = None,
        fixed_covariates: bool = False,
    ) -> pd.DataFrame:
        """Compare the mean curves of the rows of `X`, with `treatment` set to each of its levels in turn.

        This is regression standardisation, or the g-formula. It uses the corrected coefficients of `summary()`, and
        not the shrunk ones of predictions.

        Parameters
        ----------
        X : table or Cohort
            The population, with one row for each subject. It is usually the training table.
        treatment : str or int
            A column of the model, by name or position.
        times, rmst_horizon, level, cause
            As in `compare_groups`.
        values : list, optional
            The levels or numbers to compare, the reference first. By default, all the treatment's levels.
        strata, sample_weight, cluster, offset : array-like or str, optional
            By default, the columns of `X` that have the names seen at fitting.
        fixed_covariates : bool, default=False
            If true, standard errors are for these very rows. By default they are for the population that was sampled.

        Returns
        -------
        DataFrame
            The table of `compare_groups`.
        """
        if self.model_.recalibration is not None:
            raise InputError(
                "standardize_survival needs the original fit; a recalibrated model is only for prediction."
            )
        model, horizons = self.model_, Horizons.from_arguments(times, rmst_horizon)
        frame = Frame(self.covariates(X))
        table_values = self._encoder.read_values(frame)
        contrast = read_treatment(model, treatment, table_values, values)
        if not model.parameters.has_covariance or self.penalty_ is not None:
            raise InputError(
                f"standardize_survival needs unbiased coefficients, and this fit has a {self.penalty_} penalty. Fit "
                "fewer covariates without one, or use compare_groups for a randomised treatment."
            )
        model.columns.require_intervals(frame)
        is_used = np.ones(frame.row_count, dtype=bool)
        if self._fitted_options["missing"] == "drop":
            is_used = ~np.isnan(table_values).any(axis=1)
        roles = {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset}
        population = Population.from_frame(model, frame, table_values, is_used, roles)
        notes = describe_standardization(model, population, is_used, contrast, horizons, self._level_follow_up)
        cause, compute_curves = self._select_curves(cause)
        means, covariance = standardize_curves(
            model, self._create_distribution, compute_curves, population, contrast, horizons, fixed_covariates
        )
        if np.isnan(df := get_degrees_of_freedom(model, contrast)):
            notes.append(NO_STANDARD_ERRORS(name=contrast.name))
            covariance[:] = np.nan
        estimates = LevelEstimates(contrast.labels, means, covariance, cause is not None, df)
        table = build_effect_table(horizons, estimates, level, "log-log")
        emit_warnings(notes)
        return attach_notes(table, [*notes, *(self._describe_survival() if cause is None else [])], level)

    def prediction_table(self, X: TableLike, times: ArrayLike = ()) -> pd.DataFrame:
        """Return what `outlast predict` writes: `risk`, `median`, `survival_T` and any `incidence_CAUSE_T`.

        A row in a stratum that the model's file lacks has no curve. Its `median` is NaN, and `times` is an error.
        """
        roles = self.model_.roles
        if not roles.has_withheld_strata or len(step_function.check_times(times)):
            return super().prediction_table(X, times)
        frame = Frame(self.covariates(X))
        codes = roles.read_strata(frame, None, frame.row_count, needs_baseline=False)
        has_curve = np.asarray(codes) < len(roles.strata_levels)
        table = pd.DataFrame({"risk": self.predict(X), "median": np.nan})
        if has_curve.any():
            table.loc[has_curve, "median"] = self.predict_quantile(frame.drop_columns([])[has_curve])
        if not has_curve.all():
            table.attrs["notes"] = [
                f"There is no median in {columns.format_rows(~has_curve)}, whose stratum the model's file lacks. If it "
                f"had fewer than {MIN_SUBJECTS} subjects, {KEEP_PRIVATE_REMEDY}."
            ]
        return table

    def prediction_notes(self, X: TableLike, times: ArrayLike = ()) -> list[str]:
        """Return what a reader of predictions for these rows and times should know."""
        return super().prediction_notes(X) + self._describe_times(times)

    @skip_missing_outcomes
    def score(
        self,
        X: TableLike,
        y: ArrayLike = None,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> float:
        """Return Harrell's concordance (C-index) for the first event, within strata."""
        X, y = self._prepare_scoring(X, y)
        model, frame = self.model_, Frame(X)
        outcome = as_outcome(y, frame.row_count, intervals=True, competing=True).any_cause()
        codes = model.roles.read_strata(frame, strata, frame.row_count, needs_baseline=False)
        weights = frame.resolve_column(sample_weight, "sample_weight")
        if len(self.parts_) > 1:
            return concordance(outcome, self.predict(X, strata, offset=offset), strata=codes, sample_weight=weights)
        weights = np.ones(len(outcome)) if weights is None else columns.read_weights(weights, len(outcome))
        # A level can have been lost to the fit with the rows of weight zero.
        with nullcontext() if weights.all() else columns.allow_unseen_levels():
            distribution = self._build_distribution(X, strata, offset, needs_baseline=False)
        coef = model.predictor.coef[0]
        eta = np.array([[linalg.matvec_keeping_ties(design, coef)] for design in distribution.designs])
        risks = distribution.add_offset(eta)[:, 0]
        if (steps := model.columns.periods) is None:
            return concordance(outcome, risks[0], strata=codes, sample_weight=weights)
        if isinstance(steps, TimeSpline):
            outcome.require_events()
            steps, basis = steps.approximate_by_steps(outcome)
            risks = np.einsum("pk,ki->pi", basis, risks)
        outcome, rows, periods = steps.split_outcome(outcome)
        return concordance(
            outcome, risks[periods, rows], strata=None if codes is None else codes[rows], sample_weight=weights[rows]
        )

    @property
    def _interval_scale(self) -> str:
        return "log-log"

    def _select_curves(self, cause: object) -> tuple[object, CurveFunction]:
        """Return the cause that the argument `cause` stands for, and the function that gives its curves."""
        if cause is not None:
            raise InputError(f"{type(self).__name__} has no causes; leave out cause=, or use CauseSpecificCox.")
        return None, lambda distribution, times: distribution.compute_survival(times)

    def _describe_survival(self) -> list[str]:
        """Return what survival means, if there are competing causes."""
        return []

    def _compute_mean_risk(self, distribution: Distribution) -> Vector:
        return 1 - distribution.compute_survival(self.model_.typical_times).mean(axis=1)

    def _explain_risk(
        self, X: TableLike, strata: ArrayLike, offset: ArrayLike, compute_risk: Callable[[Distribution], Vector]
    ) -> pd.DataFrame:
        """Explain a risk within each row's stratum. The constant is the reference patient's mean over the strata."""
        model, distribution = self.model_, self._build_distribution(X, strata, offset)
        decomposition = self._decompose_predictors(X)
        contributions, reference_risks = decomposition.split_function(
            lambda eta, shift: compute_risk(replace(distribution, eta=eta, offset=shift)),
            np.zeros(len(distribution)) if distribution.offset is None else distribution.offset,
        )
        codes = np.arange(max(len(model.roles.strata_levels), 1))
        eta = np.repeat(decomposition.reference[..., None], len(codes), axis=2)
        constant = compute_risk(replace(distribution, eta=eta, offset=None, strata=codes)).mean()
        by_role = {"offset": contributions[:, -1], "strata": reference_risks - constant}
        return self._build_explanation(X, contributions[:, :-1], by_role, constant, "risk")

    def _describe_ties(self) -> str:
        ties = self._get_fitted_option("ties")
        return (
            "the exact conditional likelihood for ties" if ties == "exact" else f"{ties.capitalize()}'s method for ties"
        )

    def _describe_times(self, times: ArrayLike) -> list[str]:
        return step_function.describe_extrapolation(times, self.last_time_)

    def _read_outcome(self, y: ArrayLike, row_count: int) -> Outcome:
        """Return `y` as an outcome that has only this model's `outcome_features`."""
        features = self.outcome_features
        outcome = as_outcome(y, row_count, intervals="intervals" in features, competing="competing risks" in features)
        if "delayed entry" in features or outcome.entry is None:
            return outcome
        if outcome.entry.any():
            raise InputError(
                f"{type(self).__name__} needs follow-up from time zero; with delayed entry, use Cox or Parametric."
            )
        return outcome.replace(entry=None)

    def _read_response(self, y: ArrayLike, row_count: int) -> Response:
        outcome = self._read_outcome(y, row_count)
        return Response(outcome, outcome.missing_mask)

    def _read_dataset(self, frame: Frame, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> Dataset:
        dataset = super()._read_dataset(frame, y, roles, config)
        self._level_follow_up = compute_level_follow_up(dataset)
        return dataset

    def _fit_table(self, X: TableLike, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> None:
        self._level_follow_up = {}
        if (cohort := self._resolve_cohort(X, y)) is not None:
            X, y = self._get_cohort_table(cohort), cohort.y
            roles = {**cohort.roles, **{role: column for role, column in roles.items() if column is not None}}
            if _marks_unmeasured_values(cohort, config, X.shape[1]):
                config = replace(config, missing="indicator")
        self._fit_outcome(X, apply_missing_option(y, config.missing), roles, config)
        self._fitted_options["missing"] = config.missing  # so that refits and reports follow

    def _fit_outcome(self, X: TableLike, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> None:
        super()._fit_table(X, y, roles, config)

    def _get_cohort_table(self, cohort: Cohort) -> TableLike:
        return cohort.covariates() if self.formula else cohort.select_covariates(self.penalty in SELECTING_PENALTIES)

    def _build_distribution(
        self, X: TableLike, strata: ArrayLike = None, offset: ArrayLike = None, needs_baseline: bool = True
    ) -> Distribution:
        """Without `needs_baseline` the result has only its linear predictors, and `X` needs no strata."""
        model, frame, codes = self.model_, Frame(self.covariates(X)), None
        if needs_baseline or strata is not None:
            codes = model.roles.read_strata(frame, strata, frame.row_count, needs_baseline)
        designs = model.columns.expand_periods(model.columns.read_centred(frame))
        return self._create_distribution(designs, codes, model.roles.read_offset(frame, offset))

    def _create_distribution(self, designs: Sequence[Matrix], strata: ArrayLike, offset: Vector | None) -> Distribution:
        predictor, periods = self.model_.predictor, self.model_.columns.periods
        cuts = np.zeros(0) if periods is None else periods.cuts
        return self.distribution_type(
            predictor, designs, cuts, strata, offset, compute_period_predictors(predictor, designs)
        )

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        baselines = list(build_step_baselines(self._create_reference_distribution(), self._list_strata()))
        notes = tuple(self._describe_times(() if times is None else times))
        return ResponseFormulas({"survival": "np.exp(-H[0])"}, baselines=baselines, notes=notes)

    def _create_reference_distribution(self) -> Distribution:
        fitted = self.model_.columns
        return self._create_distribution(fitted.expand_periods(np.zeros((1, len(fitted.centre)))), None, None)

    def _list_strata(self) -> Sequence[str | None]:
        """Return the labels of the strata that have curves. The one stratum of an unstratified model is None."""
        roles = self.model_.roles
        return [None] if roles.strata_name is None else roles.strata_levels

    def _validate_model(self) -> None:
        super()._validate_model()
        model = self.model_
        stratum_count = max(len(model.roles.strata_levels), 1)
        for parameters in (model.parameters, model.predictor):
            for grid, baseline in zip(parameters.grids, parameters.baselines, strict=True):
                if baseline.steps.shape != grid.times.shape or len(grid.starts) != stratum_count + 1:
                    raise ValueError("a baseline hazard does not match its times")
        designs = model.columns.expand_periods(np.zeros((1, len(model.columns.centre))))
        distribution = self._create_distribution(designs, np.array([stratum_count - 1]), None)
        times = np.nan_to_num([self.last_time_ / 2], nan=1.0)
        if np.isnan(distribution.compute_survival(times)).any():
            raise ValueError("the curves are not numbers")
        if model.score_model is not None:
            scores = [np.zeros((1, len(model.parts)))] * len(designs)
            replace(distribution, designs=scores).with_parameters(model.score_model).compute_hazard_variance(
                times, None
            )
        elif model.parameters.has_covariance:
            distribution.with_parameters(model.parameters).compute_hazard_variance(times, None)


def _marks_unmeasured_values(cohort: Cohort, config: FitConfig, width: int) -> bool:
    """Return whether a cohort's missing values get indicators in place of the default imputation.

    A number that a whole history lacks was never measured, which is informative. Imputation suits a few chosen
    covariates and one row per patient; it would give each of a patient's rows another value.
    """
    is_default = config.missing == "impute" and config.imputations == "auto" and config.auxiliary is None
    if config.formula:
        return is_default and cohort.has_history and cohort.roles["cluster"] is not None
    return is_default and (cohort.has_history or width > MAX_IMPUTED_COHORT_WIDTH)
