"""The base class of estimators with covariates: reading tables and cohorts as the fit read them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from outlast.data.cohort import Cohort, CohortSpecification, check_compatibility
from outlast.data.cohort.transfer import Transfer, assess_transfer, build_specification
from outlast.data.encoding import Encoder, Frame
from outlast.data.encoding.fingerprint import compute_fingerprint, match_fingerprints
from outlast.data.encoding.variables import apply_saved_codes
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.outcome import OutcomeColumns, as_outcome
from outlast.data.roles import ColumnRoles
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.models.base import Estimator
from outlast.models.contributions import tabulate_explanation
from outlast.models.missing_outcomes import skip_missing_outcomes
from outlast.numerics.arrays import Matrix, Vector


class ModelWithRoles(Protocol):
    @property
    def roles(self) -> ColumnRoles: ...


class CovariateEstimator[Model: ModelWithRoles](Estimator[Model]):
    """`title` names the model in a heading. With `supports_out_of_core`, `fit` can read a table in chunks."""

    title: ClassVar[str]
    supports_out_of_core: ClassVar[bool] = False

    @property
    def recipe_(self) -> CohortSpecification | None:
        """How its rows are made from health records, if the model was fitted on a cohort."""
        return self._specification

    @property
    def columns_used_(self) -> tuple[str, ...]:
        """The columns of a table from which the covariates are made."""
        return tuple(variable.name for variable in self._encoder.variables)

    @property
    def outcome_columns_(self) -> OutcomeColumns:
        """The names of the columns that the outcome came from."""
        return self.model_.roles.outcome

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training table."""
        return len(self._encoder.table_names)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The names of those columns. As in scikit-learn, a model fitted on an array has no such attribute."""
        if not self._encoder.has_names:
            raise AttributeError("feature_names_in_ is defined only after a fit on a table with column names.")
        return np.array(self._encoder.table_names, dtype=object)

    @property
    def label_columns_(self) -> tuple[str, ...]:
        """The columns whose values are names of levels or strata, which a file's reader should keep as text."""
        roles = self.model_.roles
        categories = (variable.name for variable in self._encoder.variables if variable.levels is not None)
        names = filter(None, [roles.strata_name, *roles.strata_columns, roles.cluster_name])
        return (*categories, *dict.fromkeys(names))

    @property
    def last_time_(self) -> float:
        """The end of the longest follow-up."""
        return self.model_.roles.last_time

    def covariates(self, X: TableLike) -> TableLike:
        """Return a cohort's rows in this model's vocabulary. Any other table is returned as it is."""
        if not isinstance(X, Cohort):
            return X
        if self._specification is None:
            raise InputError("This model was fitted on a table, not on a cohort; give it a table of the same columns.")
        self._specification.check_row_settings(X.settings)
        return X.covariates(self._specification.vocabulary)

    def read_values(self, X: TableLike, allow_sparse: bool = False) -> Matrix:
        """Return the covariates of a table as numbers and level codes, with NaN where one is missing.

        With `allow_sparse`, a sparse table gives an object whose `[:, j]` is an array, and which takes no more memory.
        """
        return self._encoder.read_values(Frame(self.covariates(X)), allow_sparse)

    def format_values(self, X: TableLike) -> dict[str, str]:
        """Return the first row's value of each covariate as text, by name."""
        first_row = np.asarray(self.read_values(X, allow_sparse=True)[:1])[0]
        return {
            name: format_value(value if levels is None or np.isnan(value) else levels[int(value)])
            for (name, levels, _), value in zip(self._encoder.variables, first_row, strict=True)
        }

    def explain_prediction(self, X: TableLike) -> pd.DataFrame:
        """Return each covariate's contribution to each row's prediction, as rows by covariates."""
        raise NotImplementedError

    def explanation_table(self, X: TableLike) -> pd.DataFrame:
        """Return the columns that `outlast predict --explain` adds to `prediction_table`."""
        return tabulate_explanation(self.explain_prediction(X))

    def check_scored_cohort(self, cohort: Cohort) -> None:
        """Reject a cohort whose outcome, split or codes differ from those that the model was fitted with."""
        if self._specification is not None:
            check_compatibility(self._specification, cohort, self._list_used_codes())

    def compare_with_training(self, cohort: Cohort) -> Transfer:
        """Return which codes in the rows of `cohort` this model knows, and which of its inputs have shifted values."""
        if self._specification is None:
            raise InputError("This model was fitted on a table, so it has no training records to compare with.")
        self._specification.check_row_settings(cohort.settings)
        return assess_transfer(self._specification, cohort, self._list_used_codes())

    def get_role_columns(self, X: TableLike) -> dict[str, ArrayLike]:
        """Return the strata, weights, clusters and offset of the fit, where `X` has columns of their names."""
        if not (names := self.model_.roles.names):
            return {}
        frame = Frame(X)
        return {
            role: frame.resolve_column(name, role) for role, name in names.items() if frame.find_joined_indices(name)
        }

    def select_training_columns(self, X: TableLike) -> TableLike:
        """Return `X` without any column that the training table lacked, so that a refit is the same model."""
        frame, encoder = Frame(X).match_alleles(self._encoder.table_names), self._encoder
        if not (frame.has_names and encoder.has_names):
            return X
        names = columns.NameIndex(frame.names)
        table = frame.drop_columns(set(range(len(frame.names))) - {names.find(name) for name in encoder.table_names})
        return apply_saved_codes(table, encoder.variables) if isinstance(table, pd.DataFrame) else table

    def was_fitted_on(self, y: ArrayLike, X: TableLike = None) -> bool:
        """Return whether these are the rows of the fit, in any order. Without `X`, only the outcome is compared."""
        if not self._matches_outcome(y):
            return False
        expected = self.model_.roles.table_fingerprint
        return X is None or not expected or match_fingerprints(self._compute_fingerprint(X, y), expected)

    @property
    def _encoder(self) -> Encoder:
        raise NotImplementedError

    def _list_used_codes(self) -> Sequence[str]:
        """Return the names, in a cohort's vocabulary, that predictions depend on."""
        return self.columns_used_

    def _matches_outcome(self, y: ArrayLike) -> bool:
        fingerprint = as_outcome(y, intervals=True, competing=True).compute_fingerprint()
        expected = np.array(self.model_.roles.fingerprint)
        is_withheld = np.isnan(expected)  # by a default file with small strata
        return bool(np.all(is_withheld | np.isclose(fingerprint, expected, rtol=1e-10, atol=0)))

    def _store_model(self, model: Model, X: TableLike, y: ArrayLike) -> None:
        """Set `model_`, with the fingerprint of the table that it was fitted on."""
        self.model_ = model
        if self._specification is None:
            roles = replace(model.roles, table_fingerprint=self._compute_fingerprint(X, y))
            self._fitted_model = replace(model, roles=roles)  # type: ignore[type-var]

    @skip_missing_outcomes
    def _compute_fingerprint(self, X: TableLike, y: ArrayLike) -> tuple[float, ...]:
        return compute_fingerprint(self._encoder, Frame(X), self._list_outcome_columns(y))

    def _list_outcome_columns(self, y: ArrayLike) -> list[Vector]:
        outcome = as_outcome(y, intervals=True, competing=True)
        outcome_columns = [outcome.time, outcome.event if outcome.cause is None else outcome.cause]
        if outcome.lower is not None and (widths := (outcome.time - outcome.lower) * outcome.event).any():
            outcome_columns.append(widths)
        return outcome_columns

    def _resolve_cohort(self, X: TableLike, y: ArrayLike) -> Cohort | None:
        """Return the training part of `X` if it is a cohort, and record its specification."""
        if isinstance(X, Cohort) and y is not None:
            raise InputError("fit takes covariates and an outcome, or a cohort alone.")
        if not isinstance(X, Cohort) and y is None:
            raise InputError(
                "fit requires y to be passed, but the target y is None. It takes covariates and an outcome, or a "
                "cohort alone."
            )
        self._specification = build_specification(X) if isinstance(X, Cohort) else None
        return X.for_fitting if isinstance(X, Cohort) else None

    def _prepare_scoring(self, X: TableLike, y: ArrayLike) -> tuple[TableLike, ArrayLike]:
        """A cohort without an outcome stands for its held-out patients."""
        if isinstance(X, Cohort) and y is None:
            self.check_scored_cohort(X)
            X, y = X.for_scoring, X.for_scoring.y
        X = self.covariates(X)
        if getattr(y, "subject", None) is not None and self._fitted_options.get("missing") != "drop":
            frame, filled_names = fill_subject_constants(Frame(X), y)
            if filled_names:
                X = frame.drop_columns([])
        return X, y


def format_value(value: object) -> str:
    """Return a covariate's value as short text."""
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return "missing"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
