"""The base class of regressions whose outcome is one column."""

import warnings
from abc import abstractmethod
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from outlast.data.encoding import Frame
from outlast.data.encoding.variables import count_missing
from outlast.data.splitting import RandomState, split_weights
from outlast.data.target import Target, compute_response_fingerprint
from outlast.errors import InputError, OutlastWarning
from outlast.inference.dataset import Response, RoleArguments
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.models.base import with_fitted_options
from outlast.models.glm.scores import ScoredRows
from outlast.models.missing_outcomes import fill_missing_targets, skip_missing_outcomes
from outlast.models.regression.estimator import Regression
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.parallel import limit_workers
from outlast.numerics.tasks import map_tasks


class GlmRegression(Regression):
    """A subclass gives `_build_target`, `_build_likelihoods`, `compute_response`, `compute_scores` and `_tabulate`."""

    @abstractmethod
    def _build_target(self, y: ArrayLike, row_count: int) -> Target: ...

    @abstractmethod
    def compute_response(self, eta: Vector) -> Matrix:
        """Return the mean, or rows by class probabilities, at the linear predictors `eta` without their intercept."""

    @abstractmethod
    def compute_scores(self, rows: ScoredRows) -> dict[str, float]:
        """Return measures of discrimination and calibration."""

    @abstractmethod
    def _tabulate(self, eta: Vector) -> dict[str, Vector]:
        """Return the columns of `prediction_table`. `explain_prediction` explains the first."""

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        cluster: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : table
            The covariates.
        y : array-like
            The outcome.
        sample_weight, cluster, offset : array-like or str, optional
            Each is a column of values, or the name of a column of `X`, which is then not a covariate.
        """
        return self._fit(X, y, {"sample_weight": sample_weight, "cluster": cluster, "offset": offset})

    @property
    def target_(self) -> Target:
        """The coding of the outcome."""
        assert self.model_.target is not None
        return self.model_.target

    @property
    def outcome_name_(self) -> str:
        return self.target_.name

    def format_totals(self, X: TableLike, y: ArrayLike, roles: RoleArguments) -> dict[str, str]:
        """Return totals by label, if they describe the outcome better than its mean and standard deviation."""
        return {}

    def prediction_table(self, X: TableLike, times: ArrayLike = ()) -> pd.DataFrame:
        """Return what `outlast predict` writes. `times` must be empty."""
        if np.size(times):
            raise InputError(f"{self.title} predicts no survival curve, so leave out the times.")
        return pd.DataFrame(self._tabulate(self.compute_predictor(X)))

    def explain_prediction(self, X: TableLike, offset: ArrayLike = None) -> pd.DataFrame:
        """Return each covariate's contribution to a prediction, relative to the average training patient.

        The result is rows by covariates, with a column for any offset. A row sums to the column `attrs["quantity"]` of
        `prediction_table`, less `attrs["constant"]`. That is `predict` for `Linear`, the event's log odds for
        `Logistic`, and the linear predictor for `Ordinal`.
        """
        quantity, intercept = next(iter(self._tabulate(np.zeros(1)).items()))
        return self._explain_linear_predictor(X, self._read_offset(Frame(X), offset), intercept[0], quantity)

    @skip_missing_outcomes
    def scores(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None
    ) -> pd.Series:
        """Return measures of discrimination and calibration on a table, by name."""
        rows = self.predict_scored_rows(X, y, sample_weight, offset)
        return pd.Series(self.compute_scores(rows.select_rows(rows.weights > 0)), name="value")

    @skip_missing_outcomes
    def cross_validated_scores(self, X: TableLike, y: ArrayLike, folds: int = 5, **roles: ArrayLike) -> pd.Series:
        """Return the same measures, with each row predicted by a refit without it. `roles` are as in `fit`."""
        return pd.Series(self.compute_scores(self.predict_out_of_fold(X, y, folds, **roles)), name="cross_validated")

    def predict_out_of_fold(self, X: TableLike, y: ArrayLike, folds: int, **roles: ArrayLike) -> ScoredRows:
        """Predict each row by a refit without its fold."""
        role_columns = self.resolve_roles(X, **roles)
        held_out = self.split_rows(X, y, role_columns, folds)
        return self.predict_held_out(with_fitted_options(self), X, y, role_columns, held_out)

    def split_rows(
        self,
        X: TableLike,
        y: ArrayLike,
        roles: RoleArguments,
        fold_count: int,
        groups: Index | None = None,
        random_state: RandomState = 0,
    ) -> Matrix:
        """Return held-out weights, as folds by rows. `roles` are from `resolve_roles`; `groups` default to clusters."""
        frame = Frame(X)
        weights = self._zero_dropped_rows(X, self._read_weights(frame, roles.get("sample_weight")))
        if groups is None and "cluster" in roles:
            groups = columns.encode_groups(roles["cluster"], "cluster", frame.row_count)[0]
        are_counts = "sample_weight" in roles and self.model_.counts.patients != self.n_rows_
        values = self.target_.read_values(y, frame.row_count)
        return split_weights(values, weights, groups, are_counts, fold_count, random_state)

    def predict_held_out(
        self, template: Self, X: TableLike, y: ArrayLike, roles: RoleArguments, held_out_weights: Matrix
    ) -> ScoredRows:
        """Predict each fold of `split_rows` by a clone of `template` fitted without it."""
        frame = Frame(self.select_training_columns(X))
        table, values = frame.drop_columns([]), self.target_.read_values(y, frame.row_count)
        sample_weight, weights = roles.get("sample_weight"), held_out_weights.sum(axis=0)
        offset = self._read_offset(Frame(X), roles.get("offset"))

        def predict_fold(held_out: Vector) -> tuple[np.ndarray, ...]:
            training_weights = pd.Series(weights - held_out, name=getattr(sample_weight, "name", None))
            # A rare level can be absent, constant or separating in one fold without being so in the data.
            with warnings.catch_warnings(action="ignore", category=OutlastWarning), columns.allow_unseen_levels():
                fitted = clone(template).fit_for_prediction(table, y, **{**roles, "sample_weight": training_weights})
                eta = fitted.compute_predictor(table, roles.get("offset"))[held_out > 0]
            rows = held_out > 0
            return values[rows], eta, fitted.compute_response(eta), held_out[rows], offset[rows]

        with limit_workers(template.n_jobs):
            folds = map_tasks(predict_fold, held_out_weights, "Cross-validating")
        return ScoredRows(*map(np.concatenate, zip(*folds, strict=True)))

    def resolve_roles(self, X: TableLike, **arguments: ArrayLike) -> dict[str, ArrayLike]:
        """Return the weights, clusters and offset of the fit as columns: from `arguments`, or from `X` by name."""
        frame, names, role_columns = Frame(X), self.model_.roles.names, self.get_role_columns(X)
        for role, column in arguments.items():
            if column is None:
                continue
            if role not in names:
                raise InputError(f"The model was fitted without {role}, so leave out {role}=.")
            role_columns[role] = frame.resolve_column(column, role)
        if missing_roles := names.keys() - role_columns.keys():
            role = min(missing_roles)
            raise InputError(f"The model was fitted with {names[role]!r}: include that column, or pass {role}=.")
        return role_columns

    def compute_predictor(self, X: TableLike, offset: ArrayLike = None) -> Vector:
        """Return the calibrated linear predictor, less its value at the means of the covariates and the offset."""
        model, frame = self.model_, Frame(X)
        design = model.columns.expand_periods(model.columns.read_centred(frame))[0]
        return linalg.matvec_keeping_ties(design, model.predictor.coef[0]) + self._read_offset(frame, offset)

    def predict_scored_rows(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike, offset: ArrayLike
    ) -> ScoredRows:
        frame = Frame(X)
        weights, eta = self._read_weights(frame, sample_weight), self.compute_predictor(X, offset)
        return ScoredRows(
            self.target_.read_values(y, frame.row_count),
            eta,
            self.compute_response(eta),
            weights,
            self._read_offset(frame, offset),
        )

    @property
    def _intercepts(self) -> Vector:
        """Where every covariate is zero. A model without an intercept has the value 0."""
        estimates = self.model_.parts[0].estimates
        return estimates.coef[: estimates.intercept_count].copy() if estimates.intercept_count else np.zeros(1)

    def _read_response(self, y: ArrayLike, row_count: int) -> Response:
        if not row_count:
            raise InputError("There is nothing to fit: 0 rows.")
        filled, missing_mask = fill_missing_targets(y, self.missing)
        target = self._build_target(filled, row_count)
        return Response(target.read_values(filled, row_count), missing_mask, target)

    def _read_new_response(self, y: ArrayLike, row_count: int) -> Response:
        filled, missing_mask = fill_missing_targets(y, self.missing)
        target = self.target_
        values = target.read_values(filled, row_count)
        if not len(target.classes):  # numbers need no coding, and a model can restrict their range
            return self._read_response(y, row_count)
        if absent := [label for code, label in enumerate(target.labels) if code not in values]:
            raise InputError(f"Recalibration needs every class of {target.name!r}, and no row has {absent[0]!r}.")
        return Response(values, missing_mask, target)

    def _read_offset(self, frame: Frame, offset: ArrayLike) -> Vector:
        values = self.model_.roles.read_offset(frame, offset)
        return np.zeros(frame.row_count) if values is None else values

    def _read_weights(self, frame: Frame, sample_weight: ArrayLike) -> Vector:
        weights = frame.resolve_column(sample_weight, "sample_weight")
        weights = np.ones(frame.row_count) if weights is None else columns.read_weights(weights, frame.row_count)
        if not weights.any():
            raise InputError("There is nothing to score: no row has a weight above zero.")
        return weights

    def _zero_dropped_rows(self, X: TableLike, weights: Vector) -> Vector:
        """Return `weights` with zeros in the rows that `missing="drop"` omits from a fit."""
        if self._get_fitted_option("missing") == "drop":
            return weights * ~count_missing(self.read_values(X, allow_sparse=True)).row_mask
        return weights

    def _list_outcome_columns(self, y: ArrayLike) -> list[Vector]:
        return [self.target_.read_values(y, len(np.asarray(y)))]

    def _matches_outcome(self, y: ArrayLike) -> bool:
        fingerprint = compute_response_fingerprint(self.target_.read_values(y, len(np.asarray(y))))
        return bool(
            np.allclose(fingerprint, self.model_.roles.fingerprint, rtol=1e-10, atol=1e-10 * fingerprint[2] ** 0.5)
        )

    def _validate_model(self) -> None:
        super()._validate_model()
        intercepts = self.model_.predictor.nuisance
        if intercepts.shape != (max(len(self.target_.classes) - 1, 1),) or not np.isfinite(intercepts).all():
            raise ValueError("the intercepts do not match the outcome")
