"""The base class of every regression: its options, its fit and its fitted attributes."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from outlast import progress
from outlast.data.encoding import Encoder, Frame
from outlast.data.encoding.variables import count_missing
from outlast.data.privacy.small_groups import MIN_SUBJECTS, warn_of_omissions
from outlast.data.step_function import check_times
from outlast.errors import InputError, format_list
from outlast.inference import notes, summary
from outlast.inference.config import (
    Alpha,
    AlphaGrid,
    Blocks,
    ColumnSelection,
    Correction,
    FitConfig,
    Imputations,
    Missing,
    Penalty,
    RandomState,
)
from outlast.inference.dataset import Dataset, Response, RoleArguments, read_dataset
from outlast.inference.likelihood import Likelihood
from outlast.inference.penalty_mask import PenaltyMask
from outlast.inference.pipeline import fit_regression
from outlast.inference.privacy.groups import describe_omissions
from outlast.inference.results import Overfitting, Part, RegressionResult
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.notes import emit_warnings
from outlast.io.parsing import columns
from outlast.models.base import with_fitted_options
from outlast.models.contributions import build_explanation, tabulate_explanation
from outlast.models.missing_outcomes import apply_missing_option
from outlast.models.regression.coefficients import CoefficientTables
from outlast.models.regression.explanation import PredictorDecomposition
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.parallel import Jobs, limit_workers
from outlast.numerics.sparse_matrix import SparseMatrix
lazy from outlast.inference.privacy.result import redact_result
lazy from outlast.models.regression import recalibration
lazy from outlast.models.regression.equation.export import Equation, build_equation, describe_equation_omissions
lazy from outlast.models.regression.equation.response import ResponseFormulas

MAX_DISTANCE = 10  # of a new value from its column's mean, in standard deviations
MAX_EXTRAPOLATED_EFFECT = 2.0  # on the linear predictor
MAX_COVARIANCE_WIDTH = 20_000  # a matrix of 3.2 GB
CONFIG_FIELDS = frozenset(field.name for field in fields(FitConfig))


class Regression(CoefficientTables, ABC):
    """A model with one or more parts, each a linear predictor with coefficients of its own.

    A subclass declares its options in `__init__`. Those named as fields of `FitConfig` reach the pipeline.
    """

    model_type: ClassVar[type] = RegressionResult
    wording: ClassVar[notes.Wording] = notes.SURVIVAL_WORDING
    supports_recalibration: ClassVar[bool] = True
    _unsaved_options: ClassVar[tuple[str, ...]] = ("covariance",)

    correction: Correction
    penalty: Penalty
    alpha: Alpha
    l1_ratio: float
    covariance: TableLike
    unpenalized: ColumnSelection
    randomized: ColumnSelection
    blocks: Blocks
    formula: str | None
    categorical: Sequence[str] | None
    reference: Mapping[str, object] | None
    missing: Missing
    imputations: Imputations
    auxiliary: Sequence[str] | None
    robust: bool | None
    random_state: RandomState
    n_jobs: Jobs = -1

    # What a model defines

    @abstractmethod
    def _read_response(self, y: ArrayLike, row_count: int) -> Response: ...

    @abstractmethod
    def _build_likelihoods(self, dataset: Dataset) -> Sequence[Likelihood]:
        """Return the independent factors of the model's likelihood."""

    def _fit_dataset(self, dataset: Dataset, config: FitConfig) -> RegressionResult:
        return fit_regression(self._build_likelihoods(dataset), dataset, config)

    def _check_options(self) -> None:
        """Validate the options that are not in `FitConfig`."""

    @property
    def intercept_is_optional(self) -> bool:
        """Whether `- 1` in a formula removes an intercept. It cannot remove a baseline hazard or thresholds."""
        return False

    def describe_model(self) -> str:
        """Return a noun phrase for the fitted model, as the methods section of a paper would name it."""
        return f"a {self.title[0].lower()}{self.title[1:]} model"

    def get_theory_setting(self) -> dict[str, Any] | None:
        """Return the arguments of `replica.solve` that describe this model's outcome, if the theory has it."""
        return None

    def _count_parameters(self) -> float:
        """Return the number of estimated parameters. As in R, a nonparametric baseline hazard has none."""
        model = self.model_
        count: float = sum(len(part.indices) for part in model.parts) + len(model.parameters.nuisance)
        for smooth in (part.smooth for part in model.parts if part.smooth is not None):
            count -= float(np.sum(smooth.column_counts - smooth.effective_df))
        return model.statistics.get("parameter_count", count - (not self._encoder.intercept))

    # Fitting

    def fit_for_prediction(self, X: TableLike, y: ArrayLike = None, **roles: ArrayLike) -> Self:
        """Fit for cross-validation: the predictions of `fit`, sooner, with a summary that is not fully corrected."""
        return self._fit(X, y, roles, only_to_predict=True)

    def fit_path(
        self,
        X: TableLike,
        y: ArrayLike = None,
        alphas: int | ArrayLike = 100,
        min_ratio: float | None = None,
        **roles: ArrayLike,
    ) -> pd.DataFrame:
        """Return the lasso or elastic-net coefficients at each penalty, as in `path_`, without tuning.

        The estimator is not changed, and its `alpha` is not used.

        Parameters
        ----------
        X, y, **roles
            As in `fit`.
        alphas : int or array-like, default=100
            The penalties, or their number. The first is then the smallest at which nothing is selected.
        min_ratio : float, optional
            The last penalty over the first. As in glmnet, it is 0.0001, or 0.01 with more covariates than rows.
        """
        config = self._build_config()
        if not config.selects_columns:
            raise InputError(f"fit_path needs penalty='lasso' or 'elasticnet', not {config.penalty!r}.")
        if unknown := roles.keys() - list(inspect.signature(self.fit).parameters):  # type: ignore[attr-defined]
            raise TypeError(f"fit_path() got an unexpected keyword argument {min(unknown)!r}")
        config = replace(config, correction=None, path_grid=AlphaGrid.from_arguments(alphas, min_ratio))
        return copy(self)._fit_config(X, y, roles, config).path_

    def _build_config(self, only_to_predict: bool = False) -> FitConfig:
        self._check_options()
        options = {name: value for name, value in self._get_options().items() if name in CONFIG_FIELDS}
        if options.get("penalty") == "spike-slab" and "blocks" not in options:
            raise InputError(f"{type(self).__name__} does not take penalty='spike-slab'; use 'ridge' or 'lasso'.")
        return FitConfig(**options, has_optional_intercept=self.intercept_is_optional, only_to_predict=only_to_predict)

    def _fit(self, X: TableLike, y: ArrayLike, roles: RoleArguments, only_to_predict: bool = False) -> Self:
        return self._fit_config(X, y, roles, self._build_config(only_to_predict))

    def _fit_config(self, X: TableLike, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> Self:
        with limit_workers(self.n_jobs), progress.track_task("Fitting"):
            self._fit_table(X, y, roles, config)
        emit_warnings(self.model_.notes)
        return self

    def _fit_table(self, X: TableLike, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> None:
        X = Frame(X).drop_columns(())  # converted once, for the fit and the fingerprint
        frame = Frame(X)
        frame.require_same_samples(y=y)
        self._store_model(self._fit_dataset(self._read_dataset(frame, y, roles, config), config), X, y)

    def _read_dataset(self, frame: Frame, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> Dataset:
        return read_dataset(frame, self._read_response(y, frame.row_count), roles, config)

    # Fitted attributes. Where a model has labelled parts, those that belong to a part have an entry for each.

    @property
    def coef_(self) -> Vector:
        """In the order of `summary()`, with zero for a column that could not be estimated."""
        return self._unwrap(self._stack_coefficients())

    @property
    def coef_covariance_(self) -> Matrix:
        """The covariance of `coef_`, for at most 20,000 coefficients.

        Under a penalty, it is zero for a coefficient that has no standard error. A spike-and-slab fit estimates only
        the variances of penalised coefficients, and has zeros for their covariances.
        """
        width = len(self.model_.columns.names)
        if width > MAX_COVARIANCE_WIDTH:
            raise InputError(
                f"coef_covariance_ is limited to {MAX_COVARIANCE_WIDTH:,} coefficients, and this model has {width:,}. "
                "Use the standard errors in summary(), or test and contrast."
            )
        covariances = np.zeros((len(self.parts_), width, width))
        for covariance, part in zip(covariances, self.model_.parts, strict=True):
            if part.posterior is not None:
                covariance[part.indices, part.indices] = np.nan_to_num(part.posterior.se**2)
                if part.tested is None:
                    continue
            indices, estimates = summary.get_tested(part)
            count = estimates.intercept_count
            estimates.require_covariance(np.eye(len(estimates.coef))[count:])
            covariance[np.ix_(indices, indices)] = estimates.covariance[count:, count:]
        return self._unwrap(covariances)

    @property
    def overfitting_(self) -> Overfitting:
        """That of the most inflated part. `overfitting_by_part_` has them all."""
        return max(self.overfitting_by_part_.values(), key=lambda overfitting: overfitting.kappa)

    @property
    def overfitting_by_part_(self) -> dict[str, Overfitting]:
        return {part.label: part.overfitting for part in self.model_.parts}

    @property
    def shrinkage_(self) -> float | Vector:
        """The factor on `coef_` that would calibrate predictions."""
        factors = [part.shrinkage for part in self.model_.parts]
        return factors[0] if self.parts_ == ("",) else np.array(factors)

    @property
    def penalty_(self) -> str | None:
        """The penalty of the coefficients shown: None, "spike-slab", "ridge", "lasso" or "elasticnet"."""
        return next(filter(None, map(self._get_penalty, self.model_.parts)), None)

    @property
    def alpha_(self) -> float | tuple[float | None, ...] | None:
        """The penalty of the fit that predictions use, if they use one.

        Under a spike-and-slab prior, it is that of the tuned ridge fit with which predictions are averaged.
        """
        alphas = tuple(part.alpha for part in self.model_.parts)
        return alphas[0] if self.parts_ == ("",) else alphas

    @property
    def path_(self) -> pd.DataFrame:
        """The fits of a lasso or elastic net: a row for each alpha, and a column for each covariate ever selected."""
        names = self.model_.columns.names
        tables = {
            part.label: part.path.to_frame([names[index] for index in part.indices])
            for part in self.model_.parts
            if part.path
        }
        if not tables:
            raise AttributeError("Only a fit with penalty='lasso' or 'elasticnet' has a path_.")
        return tables[""] if self.parts_ == ("",) else pd.concat(tables, names=["part"]).fillna(0.0)

    @property
    def credible_sets_(self) -> pd.DataFrame:
        """The groups of covariates that each hold one effect, and that a spike-and-slab fit cannot tell apart.

        A row has a set's `members`, most probable first, their summed `inclusion_probability`, and the `p` and
        `p_adjusted` of the set as a whole. The index is the summary's `credible_set`.
        """
        names = self.model_.columns.names
        parts = [part for part in self.model_.parts if part.posterior]
        tables = {part.label: summary.build_credible_set_table(part, names) for part in parts}
        return self._join_posterior_tables(tables, "credible_sets_")

    @property
    def priors_(self) -> pd.DataFrame:
        """The prior that a spike-and-slab fit estimated for each block.

        A row has the block's `column_count`, the standard deviation `background_sd` of its dense contribution to the
        linear predictor, and the `expected_effect_count` of columns with an effect beyond that.
        """
        tables = {part.label: summary.build_prior_table(part.posterior) for part in self.model_.parts if part.posterior}
        return self._join_posterior_tables(tables, "priors_")

    @property
    def log_likelihood_(self) -> float:
        """Of the fit before any correction. With a nonparametric baseline, it is on the partial likelihood's scale."""
        return self.model_.log_likelihood

    @property
    def null_log_likelihood_(self) -> float:
        """The same without covariates. It is NaN for a mixture, which would need a fit of its own."""
        return self.model_.null_log_likelihood

    @property
    def aic_(self) -> float:
        """Akaike's criterion, for models of the same rows; lower is better. It is NaN under a penalty.

        With multiple imputation, `log_likelihood_` is a mean over tables that were imputed under this model. A
        coefficient with a fraction f of missing information then counts as 1 / (1 - f) parameters.
        """
        if self.penalty_ is not None:
            return np.nan
        fractions = np.concatenate([part.missing_information for part in self.model_.parts])
        return 2 * (self._count_parameters() + float(np.sum(fractions / (1 - fractions))) - self.log_likelihood_)

    @property
    def effective_df_(self) -> pd.Series:
        """The effective degrees of freedom of each penalised spline, by "TERM" or "PART: TERM". A line has 1."""
        values = {
            f"{part.label}: {name}" if part.label else name: df
            for part in self.model_.parts
            if part.smooth is not None
            for name, df in zip(part.smooth.names, part.smooth.effective_df, strict=True)
        }
        return pd.Series(values, dtype=float, name="effective_df").rename_axis("term")

    @property
    def n_rows_(self) -> int:
        return self.model_.counts.rows

    @property
    def units_(self) -> pd.Series:
        """A step by which effects can be compared: the column's standard deviation, or 1 if it is binary."""
        fitted = self.model_.columns
        variance = fitted.imputer.variance[fitted.source]
        units = np.where(fitted.is_binary[fitted.source] | (variance == 0), 1.0, np.sqrt(variance))
        return pd.Series(units, index=fitted.fitted_names)

    @property
    def blocks_(self) -> pd.Series:
        """The name of each estimable coefficient's block. Without the option `blocks`, it is "all"."""
        fitted = self.model_.columns
        mask = PenaltyMask.from_config(FitConfig(penalty="auto", blocks=self._fitted_options.get("blocks")), fitted)
        return pd.Series(np.array(mask.block_names, dtype=object)[mask.blocks], fitted.fitted_names, name="block")

    @property
    def term_columns_(self) -> dict[str, list[str]]:
        """The estimable coefficients of each term."""
        fitted = self.model_.columns
        return {term: [fitted.fitted_names[index] for index in positions] for term, positions in fitted.terms.items()}

    @property
    def notes_(self) -> tuple[str, ...]:
        """Plain sentences on the overfitting, the standard errors, and anything left out, imputed or in doubt."""
        model = self.model_
        inference = notes.describe_inference(model.parts, model.robust)
        return (*self._describe_overfitting(), *inference, *map(str, model.notes))

    # Predictions

    def prediction_notes(self, X: TableLike, times: ArrayLike = ()) -> list[str]:
        """Return what a reader of predictions for these rows and times should know."""
        sentences = [
            f"For {part.label}: {note}" if part.label else str(note)
            for part in self.model_.parts
            for note in notes.describe_lack_of_signal(part, self.wording)
        ]
        sentences += recalibration.list_notes(self.model_)
        values = self.read_values(X, allow_sparse=True)
        sentences += self._describe_extrapolation(values)
        with_indicator = [variable for variable, _ in self._encoder.fill_values]
        imputed = np.setdiff1d(np.flatnonzero(count_missing(values).counts), with_indicator)
        if (is_incomplete := np.isnan(values[:, imputed]).any(axis=1)).any():
            sentences.append(
                f"Missing covariates were filled in from the others in {columns.format_rows(is_incomplete)}."
            )
        return sentences

    def explanation_table(self, X: TableLike) -> pd.DataFrame:
        """Return the columns that `outlast predict --explain` adds to `prediction_table`: one for each covariate."""
        return tabulate_explanation(self.explain_prediction(X), lists_largest=False)

    def recalibrate(self, X: TableLike, y: ArrayLike = None, slope: bool = False, **roles: ArrayLike) -> Self:
        """Return a copy of the model whose predictions are recalibrated to the population of these rows.

        The copy has a new baseline hazard or intercept. Its summary is still that of the original fit.

        Parameters
        ----------
        X : table or Cohort
            The new population's covariates. Missing ones are imputed as for any prediction. Of a cohort, the patients
            that are not held out are used.
        y : Outcome or array-like
            Its outcome, in the same units and coding as at fitting.
        slope : bool, default=False
            Also multiply each linear predictor by its calibration slope in these rows.
        **roles : array-like or str
            `strata`, `sample_weight`, `cluster` and `offset`. By default, the columns of `X` that have the names seen
            at fitting. A nonparametric baseline can take new strata.
        """
        model = self._copy_with_model(self.model_)
        if not self.supports_recalibration:
            raise InputError(
                f"{type(self).__name__} cannot be recalibrated, since it is a mixture without one baseline. Fit it to "
                "the new rows, or recalibrate Cox or Parametric."
            )
        X, y, roles = recalibration.resolve_arguments(model, X, y, slope, roles)
        frame = Frame(X)
        response = model._read_new_response(y, frame.row_count)
        rows = recalibration.read_new_rows(self.model_, frame, response, roles, model.robust)
        likelihoods = model._build_likelihoods(rows.dataset)
        result = recalibration.recalibrate_result(self.model_, rows, likelihoods, slope, model.correction is not None)
        emit_warnings(result.notes[len(self.model_.notes) :])
        return self._copy_with_model(result)

    @property
    def recalibration_(self) -> pd.DataFrame | None:
        """Each part's `slope` in the last `recalibrate`, with `se` and a 95% interval. None if there was none."""
        return recalibration.tabulate_slopes(self.model_)

    def was_recalibrated_on(self, y: ArrayLike) -> bool:
        """Return whether `y` is the outcome of the last `recalibrate`, in any order."""
        if (record := self.model_.recalibration) is None:
            return False
        roles = replace(self.model_.roles, fingerprint=record.fingerprint)
        return self._copy_with_model(replace(self.model_, roles=roles))._matches_outcome(y)

    def _read_new_response(self, y: ArrayLike, row_count: int) -> Response:
        """Read the outcome of new rows, coded as at fitting."""
        return self._read_response(apply_missing_option(y, self.missing), row_count)

    def export_equation(self, times: ArrayLike = None, *, keep_private: bool = False) -> Equation:
        """Return everything needed to reproduce the model's predictions without outlast.

        The result is a dictionary that `json.dumps` accepts, and it prints as text for a paper. Its coefficients are
        the shrunk ones that predictions use. It holds no more about the patients than a default model file does.

        Parameters
        ----------
        times : array-like, optional
            The times at which the text gives a nonparametric baseline. The dictionary always has all of it.
        keep_private : bool, default=False
            Keep what concerns levels and strata with fewer than five subjects, as in `save`.
        """
        if not keep_private and self._count_subjects() < MIN_SUBJECTS:
            raise InputError(
                f"The model was fitted on fewer than {MIN_SUBJECTS} subjects, so its equation would identify them. To "
                "export it for private use, pass keep_private=True (--keep-private)."
            )
        if times is not None:
            if self.model_.target is not None:
                raise InputError(f"{self.title} predicts no survival curve, so leave out the times.")
            times = check_times(times)
        model = self._copy_with_model(self.model_ if keep_private else self._redact_model())
        if not keep_private and self._describe_omissions():
            warn_of_omissions(list(describe_equation_omissions(model.model_)), stacklevel=2)
        formulas = model._build_response_formulas(times)
        return build_equation(model.model_, formulas, model.describe_model(), times)

    def _build_response_formulas(self, times: Vector | None) -> ResponseFormulas:
        """Return the formulas that lead from the linear predictors to predictions, with notes on any `times`."""
        raise InputError(f"{type(self).__name__} has no closed-form equation; share its file, from save, instead.")

    def _copy_with_model(self, model: RegressionResult) -> Self:
        estimator = with_fitted_options(self)
        estimator.model_ = model
        return estimator

    def _explain_linear_predictor(
        self, X: TableLike, offset: Vector | None, intercept: float, quantity: str
    ) -> pd.DataFrame:
        """Explain `intercept` plus the centred linear predictor, averaged over the periods, plus `offset`."""
        decomposition, shares = self._decompose_predictors(X), self.model_.period_shares
        contributions = decomposition.split_predictor(shares @ decomposition.coefs[:, 0])
        constant = intercept + shares @ decomposition.reference[:, 0]
        return self._build_explanation(X, contributions, {"offset": offset}, constant, quantity)

    def _decompose_predictors(self, X: TableLike) -> PredictorDecomposition:
        return PredictorDecomposition(self.model_.columns, self.model_.predictor.coef, Frame(self.covariates(X)))

    def _build_explanation(
        self, X: TableLike, by_variable: Matrix, by_role: Mapping[str, Vector | None], constant: float, quantity: str
    ) -> pd.DataFrame:
        """Append the contributions `by_role` of the model's offset and strata, under their column names."""
        names, blocks = list(self.columns_used_), []
        for role, contribution in by_role.items():
            if (name := self.model_.roles.names.get(role)) and contribution is not None:
                names.append(f"{name} ({role})" if name in names else name)
                blocks.append(contribution[:, None])
        if isinstance(by_variable, SparseMatrix):
            contributions = by_variable.append_columns(np.hstack(blocks)) if blocks else by_variable
        else:
            contributions = np.hstack([by_variable, *blocks])
        return build_explanation(contributions, names, X, constant, quantity)

    def _describe_extrapolation(self, values: Matrix) -> list[str]:
        """Name the rows whose prediction is driven by a value far beyond those that were fitted."""
        fitted, coef = self.model_.columns, np.abs(self.model_.predictor.coef).max(axis=0)
        limits = np.maximum(
            MAX_DISTANCE * np.sqrt(fitted.imputer.variance[fitted.source]),
            MAX_EXTRAPOLATED_EFFECT / np.maximum(coef, 1e-300),
        )
        limits[fitted.is_binary[fitted.source]] = np.inf
        is_extreme_row, is_extreme_column = fitted.find_distant_values(values, limits)
        if not is_extreme_row.any():
            return []
        names = format_list(fitted.fitted_names[index] for index in np.flatnonzero(is_extreme_column).tolist())
        return [
            f"Predictions are extrapolated in {columns.format_rows(is_extreme_row)}, where {names} is "
            f"over {MAX_DISTANCE} standard deviations from its mean. Check it, or fit its logarithm."
        ]

    def _compute_imputation_covariance(self, X: TableLike) -> Matrix | None:
        """Return the covariance that each row's missing covariates give its predictors; None if all are complete."""
        fitted, values = self.model_.columns, self.read_values(X, allow_sparse=True)
        rows = np.flatnonzero(count_missing(values).row_mask)
        if not (len(rows) and (missing_mask := np.isnan(fitted.encoder.build_design(values[rows]))).any()):
            return None
        unit_designs = fitted.expand_periods(np.eye(missing_mask.shape[1]))
        effects = np.hstack([design @ self.model_.parameters.coef.T for design in unit_designs])
        covariances = np.zeros((len(values), effects.shape[1], effects.shape[1]))
        covariances[rows] = fitted.imputer.compute_error_covariance(missing_mask, effects)
        return covariances

    @property
    def _encoder(self) -> Encoder:
        return self.model_.columns.encoder

    def _unwrap(self, by_part: Matrix) -> Matrix:
        return by_part[0] if self.parts_ == ("",) else by_part

    def _stack_coefficients(self) -> Matrix:
        coef = np.zeros((len(self.parts_), len(self.model_.columns.names)))
        for row, part in zip(coef, self.model_.parts, strict=True):
            row[part.indices] = part.estimates.coef[part.estimates.intercept_count :]
        return coef

    def _join_posterior_tables(self, tables: Mapping[str, pd.DataFrame], attribute_name: str) -> pd.DataFrame:
        if not tables:
            raise AttributeError(f"Only a fit whose penalty_ is 'spike-slab' has {attribute_name}.")
        return tables[""] if self.parts_ == ("",) else pd.concat(tables, names=["part"])

    def _get_penalty(self, part: Part) -> str | None:
        if part.posterior is not None:
            return "spike-slab"
        if part.estimates.has_covariance:
            return None
        penalty = self._fitted_options.get("penalty")
        return penalty if penalty in notes.PENALTY_PHRASES else "ridge"

    def _describe_overfitting(self) -> list[str]:
        parts = self.model_.parts
        paragraphs = [
            notes.describe_overfitting(part, self.wording, self._get_penalty(part))
            + notes.describe_credible_sets(part, self.model_.columns.names)
            for part in parts
        ]
        if not parts[0].label or (len(parts) > 1 and all(sentences == paragraphs[0] for sentences in paragraphs)):
            return paragraphs[0]
        labels = (part.label[0].upper() + part.label[1:] for part in parts)
        return [f"{label}. {' '.join(sentences)}" for label, sentences in zip(labels, paragraphs, strict=True)]

    def _count_subjects(self) -> float:
        groups = self.model_.columns.small_groups
        return self.model_.counts.patients if groups is None else groups.subject_count

    def _redact_model(self) -> RegressionResult:
        return redact_result(self.model_)

    def _describe_omissions(self) -> list[str]:
        return describe_omissions(self.model_.columns)

    def _validate_model(self) -> None:
        self._build_config()
        self.summary()
        self.parameter_summary()
        model = self.model_
        centred = (
            model.columns.encoder.build_design(np.full((1, len(self.columns_used_)), np.nan)) - model.columns.centre
        )
        model.columns.imputer.impute_in_place(centred)
        eta = np.array([model.predictor.compute_predictors(X) for X in model.columns.expand_periods(centred)])
        if eta.shape != (len(model.period_shares), len(model.parts), 1) or not np.isfinite(eta).all():
            raise ValueError("the coefficients are not finite, or do not match the columns")
