"""A fitted model with its training data, and refits of it with further terms."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.encoding.term_names import TermNameIndex
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.outcome import Outcome, as_outcome
from outlast.errors import InputError, OutlastWarning
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.models.base import with_fitted_options
from outlast.models.glm.base import GlmRegression
from outlast.models.glm.classifiers import Logistic
from outlast.models.glm.poisson import Poisson
from outlast.models.missing_outcomes import take_rows
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Mask, Matrix, Vector
from outlast.trials.contrasts import Arms
from outlast.trials.groupings import quote_name


@dataclass(frozen=True)
class TrialFit:
    """`roles` are the columns that `fit` took by keyword. `y` has no missing value."""

    model: Regression
    X: TableLike
    y: ArrayLike
    roles: dict[str, ArrayLike]
    treatment: str

    @classmethod
    def from_estimator(
        cls, estimator: Regression, X: TableLike, y: ArrayLike, treatment: str, **arguments: ArrayLike
    ) -> Self:
        """Fit a copy of `estimator`, unless it is already fitted on these data. `arguments` are roles, or None."""
        if not isinstance(estimator, Regression):
            raise InputError(f"A treatment's effect needs a regression, such as Cox, not {type(estimator).__name__}.")
        if hasattr(estimator, "predict_class_survival"):
            raise InputError("Latent classes are not the same from one refit to the next; use a model such as Cox.")
        if hasattr(estimator, "predict_state_probabilities"):
            raise InputError(
                "A trial's analysis needs one event or competing risks. With MultiStateCox, read the arm's row in "
                "summary(), or compare predict_state_probabilities between the arms."
            )
        if isinstance(X, Cohort):
            raise InputError("A treatment's effect needs a table with a column of arms; use cohort.table().")
        model, frame = with_fitted_options(estimator), Frame(X)
        roles = {role: column for role, column in arguments.items() if column is not None}
        if unexpected := roles.keys() - inspect.signature(clone(model).fit).parameters.keys():
            raise InputError(f"{type(model).__name__} takes no {min(unexpected)}; leave it out.")
        if not isinstance(model, GlmRegression):
            y = as_outcome(y, frame.row_count, intervals=True, competing=True)
            frame = frame if model.missing == "drop" else fill_subject_constants(frame, y)[0]
        table = frame.drop_columns([])
        if not hasattr(model, "model_"):
            return cls(clone(model).fit(table, y, **roles), table, y, roles, treatment)
        fitted_roles = model.model_.roles.names
        roles = model.get_role_columns(table) | roles
        for role, name in fitted_roles.items():
            if role not in roles:
                raise InputError(f"The model was fitted with {name!r}: include that column, or pass {role}=.")
        if roles.keys() != fitted_roles.keys() or not model.was_fitted_on(y, table):
            model = clone(model).fit(model.select_training_columns(table), y, **roles)
        return cls(model, table, y, roles, treatment)

    @cached_property
    def values(self) -> Matrix:
        with columns.allow_unseen_levels():  # of rows that the fit left out
            return self.model.read_values(self.X)

    @cached_property
    def weights(self) -> Vector:
        frame = Frame(self.X)
        column = frame.resolve_column(self.roles.get("sample_weight"), "sample_weight")
        return np.ones(frame.row_count) if column is None else columns.read_weights(column, frame.row_count)

    @cached_property
    def is_used(self) -> Mask:
        """Marks the rows that were fitted."""
        is_dropped = np.isnan(self.values).any(axis=1) if self.model.missing == "drop" else False
        return np.asarray((self.weights > 0) & np.logical_not(is_dropped))

    @cached_property
    def arms(self) -> Arms:
        arms = Arms.from_model(self.model, self.values, self.treatment)
        remedy = "fill it in, or leave such rows out with missing='drop' (--missing drop)"
        columns.reject_rows(self.is_used & (arms.codes < 0), arms.name, "is missing", remedy)
        return arms

    def count_patients(self, rows: Mask) -> float:
        """Start-stop rows count once for each subject. Sampling weights do not count."""
        indices = np.flatnonzero(rows & self.is_used)
        if isinstance(self.y, Outcome) and self.y.subject is not None:
            indices = indices[np.unique(self.y.subject[indices], return_index=True)[1]]
        return float(self.frequencies[indices].sum())

    def count_row_events(self, part: object) -> Vector | None:
        """Return the events of `part` in each row, or None if the outcome has none to count."""
        model, y = self.model, self.y
        if isinstance(y, Outcome):
            causes = getattr(model, "causes_", ())
            return self.frequencies * (y.for_cause(causes[model.get_part_index(part)]) if causes else y).event
        if isinstance(model, Logistic | Poisson):
            return self.frequencies * model.target_.read_values(y, len(self.weights))
        return None

    def require_events(self, arm: int, part: object) -> None:
        """Raise InputError if the arm with index `arm` or the reference arm has no events of `part`."""
        events = self.count_row_events(part)
        for code in (0, arm):
            if events is not None and not events[self.arms.codes == code].any():
                raise InputError(f"{self.arms.name} = {self.arms.labels[code]} has no events.")

    @cached_property
    def frequencies(self) -> Vector:
        """The number of patients for which each row stands."""
        return self.is_used * (1.0 if self.model.model_.robust else self.weights)

    def select_rows(self, rows: Mask) -> Self:
        """Return the same model with a part of its data."""
        if rows.all():
            return self
        indices = np.flatnonzero(rows)
        roles = {
            role: take_rows(column, indices) if np.ndim(column) and len(column) == len(rows) else column
            for role, column in self.roles.items()
        }
        return replace(self, X=take_rows(self.X, indices), y=take_rows(self.y, indices), roles=roles)

    @cached_property
    def treatment_terms(self) -> list[str]:
        index = self.model.columns_used_.index(self.arms.name)
        return [term.name for term in self.model.model_.columns.encoder.terms if index in term.sources]

    @property
    def treatment_periods(self) -> list[str]:
        """The entries of the option `periods` or `time_splines` that involve the treatment."""
        lookup, options = TermNameIndex(self.treatment_terms), self.model.get_params()
        terms = [*(options.get("periods") or ()), *map(str, list_selection(options.get("time_splines")))]
        return [term for term in terms if lookup.find(term) is not None]

    def exempt_treatment(self) -> Self:
        """Return a fit in which no penalty shrinks the treatment."""
        options = self.model.get_params()
        names = [*list_selection(options.get("unpenalized")), *list_selection(options.get("randomized"))]
        return self if self.model.penalty_ is None or self.arms.name in names else self.add_terms([])

    def add_terms(self, terms: Sequence[str], **options: object) -> Self:
        """Refit with `terms` added to the formula. No penalty applies to them, or to the treatment."""
        encoder, parameters = self.model.model_.columns.encoder, self.model.get_params()
        lookup = TermNameIndex(list(encoder.term_columns))
        new_terms = [term for term in terms if lookup.find(term) is None]
        extra_names = sorted(set(Frame(self.X).names) - set(encoder.table_names))
        if new_terms or extra_names:
            base = self.model.formula or " - ".join([".", *map(quote_name, extra_names)])
            options["formula"] = " + ".join([base, *new_terms])
        if "unpenalized" in parameters:
            options["unpenalized"] = [*list_selection(parameters["unpenalized"]), *self.treatment_terms, *terms]
        return self.refit_model(**options)

    def refit_model(self, **options: object) -> Self:
        """Refit with `options`. The warnings are in the new model's notes."""
        model = clone(self.model).set_params(**options)
        with warnings.catch_warnings(action="ignore", category=OutlastWarning), columns.allow_unseen_levels():
            return replace(self, model=model.fit(self.X, self.y, **self.roles))


def list_selection(selection: ArrayLike) -> list[object]:
    """Return an option such as `unpenalized`, which can be None or one column, as a list."""
    return [] if selection is None else list(pd.Index([selection] if np.ndim(selection) == 0 else selection, object))
