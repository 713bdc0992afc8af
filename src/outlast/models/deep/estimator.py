"""The base class of `DeepSurvival` and `LatentSurvival`: options, fitting, prediction and explanation."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Literal, NoReturn, Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from outlast import progress
from outlast.data import step_function
from outlast.data.cohort import Cohort
from outlast.data.encoding import Encoder, Frame
from outlast.data.encoding.sparse_records import SparseRecords
from outlast.data.outcome import Outcome, as_outcome, get_cause_number
from outlast.errors import PACKAGE_DIRECTORY, InputError, OutlastWarning, check_number, format_count
from outlast.io.files import PathLike
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.parsing import columns
from outlast.metrics import concordance
from outlast.models.contributions import build_explanation
from outlast.models.covariate_estimator import CovariateEstimator
from outlast.models.deep import attribution, explanation, redaction
from outlast.models.deep.calibration import calibrate_components
from outlast.models.deep.config import (
    Auto,
    BaseDistribution,
    Bins,
    Likelihood,
    is_auto,
    resolve_config,
    validate_options,
)
from outlast.models.deep.distribution import DeepDistribution, make_nonincreasing
from outlast.models.deep.fitting import Component, Trainer
from outlast.models.deep.inputs import TrainingData, prepare_data
from outlast.models.deep.model import DeepModel
from outlast.models.deep.preprocessing import Covariates
from outlast.models.prediction import CompetingRisksMixin
from outlast.numerics.arrays import Matrix, Vector


@dataclass(repr=False, eq=False)
class DeepEstimator(CovariateEstimator[DeepModel], CompetingRisksMixin):
    """`DeepSurvival` documents the options. `_defaults` has a subclass's values for those left at "auto"."""

    model_type = DeepModel
    _defaults: ClassVar[Mapping[str, float]]

    likelihood: Likelihood = "categorical"
    _: KW_ONLY
    preset: Literal["paper"] | None = None
    bins: Bins = "auto"
    smoothness: float = 0.03
    flow: Sequence[str] | Auto = "auto"
    base: BaseDistribution = "weibull"
    hidden: Sequence[int] | Auto = "auto"
    members: int | Auto = "auto"
    dropout: float | Auto = "auto"
    masking: float | Auto = "auto"
    weight_decay: float | Auto = "auto"
    learning_rate: float | Auto = "auto"
    batch_size: int | Auto = "auto"
    max_epochs: int = 300
    patience: int | Auto = "auto"
    categorical: Sequence[str] | None = None
    checkpoint: PathLike | None = None
    random_state: int | np.random.Generator | None = 0

    def fit(self, X: TableLike, y: object = None, groups: ArrayLike = None, sample_weight: ArrayLike = None) -> Self:
        """Train the model.

        Parameters
        ----------
        X : data frame, array, SciPy sparse matrix or Cohort
            The covariates. A cohort takes no other argument.
        y : Outcome
            May have delayed entry, start-stop rows, interval censoring or competing risks.
        groups, sample_weight : array-like or str, optional
            Values, or the name of a column of `X`, which is then not a covariate. Rows that share a group or a
            subject are held out together.
        """
        validate_options(self.get_params())
        is_tuning = None
        with progress.track_task("Fitting"):
            if (cohort := self._resolve_cohort(X, y)) is not None:
                if groups is not None or sample_weight is not None:
                    raise InputError("A cohort brings its own groups and weights; give fit the cohort alone.")
                X, y, groups, sample_weight = cohort.covariates(), cohort.y, cohort.groups, cohort.sample_weight
                is_tuning = (cohort.rows["split"] == "tuning").to_numpy()
                if self.preset == "paper":
                    sample_weight = 1 / np.bincount(cohort.groups)[cohort.groups]
            data = prepare_data(X, y, groups, sample_weight, self.categorical, is_tuning)
            defaults = self._choose_defaults(data)
            config = resolve_config(self.get_params(), defaults, len(data.y), data.is_cohort, data.has_history)
            is_monthly = cohort is not None and cohort.settings["time_unit"] == "months"
            if is_monthly and is_auto(self.bins) and isinstance(config.bins, int):  # the paper's bins are months
                config = replace(config, bins=np.arange(min(config.bins, int(data.y.time.max()) + 1) + 1))
            trainer = Trainer(data, config)
            components = self._train_components(trainer)
            model = trainer.build_model(components if config.is_paper else calibrate_components(trainer, components))
            if model.preprocessor.layout.code_count:  # the encoder cannot fingerprint a sparse matrix's codes
                self.model_ = model
            else:
                self._store_model(model, X, y)
        return self

    @property
    def n_rows_(self) -> int:
        return self.model_.row_count

    @property
    def n_events_(self) -> int:
        return self.model_.event_count

    @property
    def causes_(self) -> tuple[str, ...]:
        """The labels of the competing causes; empty for a single event type."""
        return self.model_.roles.outcome.causes

    @property
    def horizon_(self) -> float:
        """The upper limit of the restricted mean on which `predict` is based."""
        return self.model_.timeline.horizon

    @property
    def notes_(self) -> tuple[str, ...]:
        shares = (
            f"{row.share:.0%} of each curve comes from {row.Index}, trained for "
            f"{format_count(row.epochs, 'round' if ensemble.architecture.tree_count else 'epoch')}."
            for row, ensemble in zip(self._tabulate_ensembles().itertuples(), self.model_.ensembles, strict=True)
        )
        quantity = "survival" if self._resolve_cause(None) is None else "time free of the outcome"
        definition = f"Risk scores are minus the mean {quantity} up to time {self.horizon_:.4g}."
        return *shares, definition, *map(str, self.model_.notes)

    def summary(self) -> pd.DataFrame:
        """Return each ensemble's `share` of the mixture, number of `weights`, and `epochs` to its best weights."""
        return attach_notes(self._tabulate_ensembles(), self.notes_)

    def predict(self, X: TableLike, cause: object = None) -> Vector:
        """Return minus the mean time free of the event, or of `cause`, up to `horizon_`. Higher means higher risk.

        For a cohort with death as a competing risk, `cause` defaults to the cohort's outcome.
        """
        return self._compute_risk(self._read_covariates(X), self._find_cause_index(cause))

    def explain_prediction(self, X: TableLike, cause: object = None) -> pd.DataFrame:
        """Return each covariate's contribution to `predict`, by its value and its missingness together.

        The result is rows by covariates, and a row sums to its risk score less `attrs["constant"]`, which is the score
        of a typical training patient. For a cohort or a sparse matrix its columns are sparse. All summaries of a
        code's history are one covariate.
        """
        X, cause_index, preprocessor = self.covariates(X), self._find_cause_index(cause), self.model_.preprocessor
        covariates = self._read_covariates(X)
        reference = attribution.build_reference_row(preprocessor, self._list_missing_in_reference())
        constant = self._compute_risk(reference, cause_index)[0]
        totals = self._compute_risk(covariates, cause_index) - constant
        contributions = attribution.compute_contributions(self.model_, covariates, reference, totals, cause_index)
        groups = self._group_inputs(X)
        return build_explanation(groups.sum_columns(contributions), groups.names, X, constant, "risk")

    def predict_cumulative_incidence(self, X: TableLike, times: ArrayLike, cause: object = None) -> Matrix:
        """Return the cumulative incidence of `cause`, as subjects by times. Survival and all incidences sum to 1."""
        times = step_function.check_times(times)
        cause_index = get_cause_number(self.causes_, cause) - 1
        log_survival = self.model_.compute_log_survival(self._read_covariates(X), times, cause_index)
        return -np.expm1(make_nonincreasing(log_survival, times))

    def predict_survival_interval(self, X: TableLike, times: ArrayLike, level: float = 0.95) -> tuple[Matrix, Matrix]:
        """Return lower and upper limits for each curve, from the spread across the ensemble.

        The members share most of their training data, so this is not a confidence interval.
        """
        covariates = self._read_covariates(X)
        times = step_function.check_times(times)
        shares = self.model_.member_shares
        if len(shares) < 2:
            raise InputError("The spread across an ensemble needs members=2 or more.")
        tail = (1 + step_function.check_fraction(level, "level")) / 2
        critical = stdtrit(len(shares) - 1, tail) / np.sqrt(1 - shares @ shares)
        lower, upper = np.empty((2, covariates.row_count, len(times)))
        for rows, members in self.model_.iterate_member_log_survival(covariates, times):
            log_survival = self.model_.average_members(members)
            log_hazards = np.log(np.maximum(-members, 1e-30))
            spread = np.sqrt(np.tensordot(shares, (log_hazards - np.tensordot(shares, log_hazards, 1)) ** 2, 1))
            margin = np.minimum(critical * spread, 50)
            lower[rows], upper[rows] = log_survival * np.exp(margin), log_survival * np.exp(-margin)
        # The upper limit is made monotone from the last time backwards, so that it still contains the curve.
        return np.exp(make_nonincreasing(lower, times)), np.exp(-make_nonincreasing(-upper, -times))

    def log_likelihood(self, X: TableLike, y: object = None, resolution: float = 1.0) -> Vector:
        """Return each row's log probability of its censoring, or of the cell of width `resolution` with its event."""
        resolution = check_number("resolution", resolution, 0)
        covariates = self._read_covariates(X)
        outcome = self._read_outcome(X.y if y is None and isinstance(X, Cohort) else y, covariates.row_count)
        return self.model_.compute_log_likelihood(covariates, self.model_.timeline.build_targets(outcome, resolution))

    def score(self, X: TableLike, y: object = None, sample_weight: ArrayLike = None, cause: object = None) -> float:
        """Return Harrell's C-index for the first event or, with `cause`, Wolbers' for that cause."""
        X, y = self._prepare_scoring(X, y)
        cause = self._resolve_cause(cause)
        y = as_outcome(y, intervals=True, competing=True).any_cause() if cause is None else y
        if isinstance(sample_weight, str):
            sample_weight = Frame(X).resolve_column(sample_weight, "sample_weight")
        return concordance(y, self.predict(X, cause), cause=cause, sample_weight=sample_weight)

    def prediction_notes(self, X: TableLike, times: ArrayLike = ()) -> list[str]:
        notes = self._describe_unseen_levels(X)
        if (step_function.check_times(times) > self.last_time_).any():
            notes.append(f"Follow-up ended at {self.last_time_:g}; later values are extrapolated.")
        return notes

    def export_equation(self, times: ArrayLike = None, *, keep_private: bool = False) -> NoReturn:
        """Raise InputError: only regressions have an equation."""
        raise InputError(f"{type(self).__name__} has no closed-form equation; share its file, from save, instead.")

    def recalibrate(self, X: TableLike, y: object = None, slope: bool = False, **roles: ArrayLike) -> NoReturn:
        """Raise InputError: only regressions can be recalibrated."""
        raise InputError(
            f"{type(self).__name__} cannot be recalibrated, since it has no separate baseline. Fit it to the new rows, "
            "or fit Cox there with this model's risk score as the covariate."
        )

    def read_values(self, X: TableLike, allow_sparse: bool = False) -> Matrix:
        return self._read_covariates(X).dense_values[:, self.model_.preprocessor.table_order]

    def permutation_importance(
        self, X: TableLike, y: object = None, repeats: int = 3, random_state: int | np.random.Generator | None = 0
    ) -> pd.DataFrame:
        """Return the decrease in mean log-likelihood from permuting each covariate. Use held-out subjects.

        `value` is the decrease from permuting the observed values, and `missingness` the further decrease from
        permuting which rows are observed. `se` is the standard error of their sum, `total`.
        """
        subject = X.for_scoring.groups if isinstance(X, Cohort) and y is None else None
        X, y = self._prepare_scoring(X, y)
        rng = np.random.default_rng(random_state)
        covariates = self._read_covariates(X)
        outcome = self._read_outcome(y, covariates.row_count)
        outcome = outcome if subject is None else outcome.replace(subject=subject)
        if isinstance(X, SparseRecords):
            rows = np.sort(rng.permutation(len(X))[: explanation.MAX_COHORT_ROWS])
            covariates, outcome = self._read_covariates(X[rows]), outcome[rows]
        groups = self._group_inputs(X)
        return explanation.compute_importance(self.model_, covariates.to_dense(), outcome, repeats, rng, groups)

    def covariate_effect(self, X: TableLike, name: str, values: ArrayLike, times: ArrayLike) -> pd.DataFrame:
        """Return the mean survival curve of `X` with covariate `name` set to each of `values`, as values by times."""
        X, times = self.covariates(X), step_function.check_times(times)
        covariates = self._read_covariates(X).to_dense()
        return explanation.compute_effect(self.model_, covariates, name, values, times, self._group_inputs(X))

    @property
    def _encoder(self) -> Encoder:
        encoder, order = self.model_.preprocessor.encoder, self.model_.preprocessor.table_order
        return replace(encoder, variables=tuple(encoder.variables[index] for index in order))

    def _find_cause_index(self, cause: object) -> int | None:
        cause = self._resolve_cause(cause)
        return None if cause is None else get_cause_number(self.causes_, cause) - 1

    def _compute_risk(self, covariates: Covariates, cause_index: int | None) -> Vector:
        origin = self.model_.timeline.origin
        times = origin + (self.horizon_ - origin) * np.linspace(0, 1, 32) ** 2  # denser where curves fall fastest
        survival = np.exp(self.model_.compute_log_survival(covariates, times, cause_index))
        return -origin - np.trapezoid(survival, times, axis=1)

    def _list_missing_in_reference(self) -> Sequence[int]:
        """Return the variables that the reference patient of an explanation lacks.

        For a file without `usually_missing`, they are a cohort's measurements, or none of a table's variables.
        """
        preprocessor = self.model_.preprocessor
        if preprocessor.usually_missing is not None or self._specification is None:
            return preprocessor.usually_missing or ()
        return preprocessor.table_order[len(self._specification.vocabulary.row_columns) :].tolist()

    def _group_inputs(self, X: TableLike) -> explanation.InputGroups:
        preprocessor = self.model_.preprocessor
        if self._specification is not None:
            return explanation.InputGroups.from_vocabulary(preprocessor, self._specification.vocabulary)
        return explanation.InputGroups.from_preprocessor(preprocessor, X.names if isinstance(X, SparseRecords) else ())

    def _build_distribution(self, X: TableLike) -> DeepDistribution:
        return DeepDistribution(self.model_, self._read_covariates(X))

    def _list_used_codes(self) -> Sequence[str]:
        """A deep model reads every code, although only its numbers are columns."""
        return () if self._specification is None else self._specification.vocabulary.names

    def _choose_defaults(self, data: TrainingData) -> Mapping[str, float]:
        return self._defaults

    def _train_components(self, trainer: Trainer) -> list[Component]:
        raise NotImplementedError

    def _read_covariates(self, X: TableLike) -> Covariates:
        X = self.covariates(X)
        if self._specification is not None and not isinstance(X, SparseRecords):
            raise InputError(
                "This model was fitted on a cohort; give it a cohort, or records with outlast.ehr.predict."
            )
        covariates = self.model_.preprocessor.read_covariates(X)
        messages = [] if columns.unseen_levels_allowed.get() else self._describe_unseen_levels(X)
        for message in messages + redaction.describe_ignored_values(self.model_.preprocessor, covariates):
            warnings.warn(message, OutlastWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
        return covariates

    def _read_outcome(self, y: object, row_count: int) -> Outcome:
        outcome = as_outcome(y, row_count, intervals=True, competing=bool(self.causes_))
        if outcome.cause is not None and outcome.causes != self.causes_:
            raise InputError(f"The outcome must have the model's causes; make it with causes={list(self.causes_)}.")
        return outcome

    def _describe_unseen_levels(self, X: TableLike) -> list[str]:
        if not self.label_columns_ or self.model_.preprocessor.layout.code_count:
            return []
        return [f"{problem} It is treated as missing." for problem in self._encoder.describe_unknown_levels(Frame(X))]

    def _tabulate_ensembles(self) -> pd.DataFrame:
        rows = []
        for ensemble in self.model_.ensembles:
            architecture = ensemble.architecture
            weight_count = sum(array.size for array in ensemble.weights.values())
            rows.append(
                (format_count(architecture.members, architecture.noun), ensemble.share, weight_count, ensemble.epochs)
            )
        return pd.DataFrame(rows, columns=["part", "share", "weights", "epochs"]).set_index("part")

    def _build_preview(self) -> pd.DataFrame:
        return self.summary()

    def _redact_model(self) -> DeepModel:
        return replace(self.model_, preprocessor=redaction.redact_preprocessor(self.model_.preprocessor))

    def _describe_omissions(self) -> list[str]:
        return redaction.describe_omissions(self.model_.preprocessor)

    def _validate_model(self) -> None:
        validate_options(self.get_params())
        model = self.model_
        log_survival = model.compute_log_survival(model.preprocessor.build_missing_row(), np.array([self.horizon_]))
        if not (np.isfinite(log_survival).all() and np.isclose(model.member_shares.sum(), 1)):
            raise ValueError("The weights give a non-finite survival curve, or the shares do not sum to 1.")
