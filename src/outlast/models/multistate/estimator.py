"""The `MultiStateCox` estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd

from outlast.data import step_function
from outlast.data.cohort import Cohort
from outlast.data.encoding import Frame
from outlast.data.outcome import Outcome
from outlast.data.transitions import as_multistate_outcome, extract_transition, get_state_codes
from outlast.errors import InputError, check_option, format_list
from outlast.inference.config import (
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
from outlast.inference.parameters import compute_risks
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.metrics.ranking import concordance
from outlast.models.contributions import tabulate_explanation
from outlast.models.missing_outcomes import apply_missing_option, skip_missing_outcomes
from outlast.models.multistate import rows
from outlast.models.multistate.fitting import fit_transitions
from outlast.models.multistate.likelihood import TransitionLikelihood, build_transition_likelihoods
from outlast.models.multistate.prediction import Start, TransitionHazards, read_start
from outlast.models.multistate.result import Clock, MultiStateResult
from outlast.models.multistate.structure import (
    Restricted,
    Shared,
    TransitionNames,
    TransitionStructure,
    format_transition,
    parse_transitions,
)
from outlast.models.regression.estimator import Regression
from outlast.models.regression.survival import Ties
from outlast.numerics.arrays import Index, Matrix, Vector
from outlast.numerics.parallel import Jobs, limit_workers
lazy from outlast.models.multistate.contrasts import compute_joint_contrast
lazy from outlast.models.multistate.intervals import HazardEstimates


class MultiStateCox(Regression):
    """Cox regression for each transition between states, and the state probabilities that follow.

    Transition k has the hazard h_k(t) exp(x @ coef[k] + offset) among those in its source state. Each transition, or
    each group that shares coefficients, has its own correction for overfitting and its own penalty. Missing values are
    imputed once for all transitions. A transition is written "FROM -> TO", in which * stands for any state.

    Parameters
    ----------
    ties : {"efron", "breslow"}, default="efron"
        As in `Cox`.
    correction, penalty, alpha, l1_ratio, unpenalized, randomized, blocks
        The correction and the penalty, as in `Cox`.
    clock : {"forward", "reset"}, default="forward"
        Whether t is the time since the origin (a Markov model), or since entering the current state (semi-Markov).
    shared : str, list or dict, optional
        Transitions with the same coefficients, as in "* -> death" or ["entry -> death", "relapse -> death"], or a list
        of such lists. A dictionary shares only some terms, as in {"age": "* -> death"}; its key * is all terms.
    restricted : dict, optional
        Terms that affect only some transitions, as in {"relapse_site": "relapse -> *"}.
    transitions : str or list, optional
        The possible transitions. Any other in the data is an error. By default, those in the data.
    formula, categorical, reference, missing, imputations, auxiliary, random_state
        The covariates and their imputation, as in `Cox`.
    robust : bool, optional
        Whether standard errors are sandwich estimates, by subject or cluster. By default they are with clusters, with
        weights that are not integers, if a subject repeats a transition and, as in R, with `correction=None`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.

    Attributes
    ----------
    states_ : tuple of str
        The labels of the states.
    transitions_ : tuple of (str, str)
        The source and target of each transition that has events.
    coef_ : ndarray of shape (n_transitions, n_coefficients)
        The log hazard ratios. A shared coefficient is repeated, and an excluded one is zero.
    parts_ : tuple of str
        The transitions' labels, such as "transition entry -> relapse". `part` also takes "entry -> relapse".
    coef_covariance_, overfitting_by_part_, shrinkage_, alpha_, path_, credible_sets_, priors_
        As in `Cox`, with an entry for each transition.

    Examples
    --------
    >>> import outlast as ol
    >>> X, y = ol.simulate.illness_death_study(300, [[0.5, 0.0], [0.0, 0.5], [0.3, 0.3]])
    >>> model = ol.MultiStateCox().fit(X, y)
    >>> model.states_
    ('entry', 'ill', 'dead')
    >>> model.predict_state_probabilities(X[:4], [0.5, 1.0]).shape
    (4, 2, 3)
    """

    title = "Multi-state Cox regression"
    model_type = MultiStateResult
    outcome_features = frozenset({"delayed entry", "competing risks"})
    _unsaved_options = ()

    ties: Ties
    clock: Clock
    shared: Shared
    restricted: Restricted
    transitions: TransitionNames | None

    def __init__(
        self,
        ties: Ties = "efron",
        correction: Correction = "auto",
        penalty: Penalty = "auto",
        alpha: Alpha = "auto",
        *,
        clock: Clock = "forward",
        shared: Shared = None,
        restricted: Restricted = None,
        transitions: TransitionNames | None = None,
        l1_ratio: float = 0.5,
        formula: str | None = None,
        missing: Missing = "impute",
        unpenalized: ColumnSelection = None,
        random_state: RandomState = 0,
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
        X : table
            The covariates, with a row for each row of `y`.
        y : Outcome
            From `Outcome.from_transitions` or `Outcome.competing`.
        strata, sample_weight, cluster, offset : array-like or str, optional
            As in `Cox.fit`. They apply to every transition.
        """
        return self._fit(X, y, {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset})

    @property
    def states_(self) -> tuple[str, ...]:
        assert self.outcome_columns_.state_space is not None
        return self.outcome_columns_.state_space.states

    @property
    def transitions_(self) -> tuple[tuple[str, str], ...]:
        transitions, states = self._result.transitions, self.states_
        return tuple((states[k], states[m]) for k, m in zip(transitions.sources, transitions.targets, strict=True))

    @property
    def n_events_(self) -> int:
        return self.model_.counts.event_rows

    def describe_model(self) -> str:
        is_markov = self._get_fitted_option("clock") == "forward"
        kind, origin = ("Markov", "the origin") if is_markov else ("semi-Markov", "entry to the current state")
        return (
            f"a {kind} multi-state model, with a Cox proportional hazards model for each transition, time measured "
            f"from {origin}, and {self._get_fitted_option('ties').capitalize()}'s method for ties"
        )

    def get_part_index(self, part: object) -> int:
        """Return the index of a transition, given by its label, as "FROM -> TO", or as a pair of states."""
        name = " -> ".join(map(columns.format_label, part)) if isinstance(part, tuple) else part
        if isinstance(name, str) and name not in self.parts_:
            transitions = self._result.transitions
            is_selected = parse_transitions(name, self.states_, "part")[1][transitions.sources, transitions.targets]
            name = self.parts_[is_selected.argmax()] if is_selected.any() else name
        return super().get_part_index(name)

    def list_excluded_columns(self, part: object) -> list[str]:
        """Return the names of the columns that `restricted` leaves out of the transition `part`."""
        is_excluded = self._result.transitions.is_excluded[self.get_part_index(part)]
        return [self.model_.columns.names[index] for index in np.flatnonzero(is_excluded)]

    def contrast(self, weights: ArrayLike, level: float = 0.95, part: object = None) -> pd.Series:
        """Estimate a linear combination of one transition's coefficients, as in `Cox`, or of several transitions'.

        For the latter, leave out `part`, and write `weights` as {"entry -> dead: age": -1, "ill -> dead: age": 1}.
        """
        if part is not None or len(self.parts_) == 1 or not isinstance(weights, Mapping | pd.Series):
            return super().contrast(weights, level, part)
        weights_by_part: dict[int, dict[str, float]] = {}
        for name, weight in weights.items():
            transition, separator, term = str(name).partition(": ")
            if not separator:
                raise InputError(
                    f"Pass part=, or write {name!r} with its transition, as in '{self.parts_[0]}: {name}'."
                )
            weights_by_part.setdefault(self.get_part_index(transition), {})[term] = weight
        if len(weights_by_part) == 1:
            ((index, terms),) = weights_by_part.items()
            return super().contrast(terms, level, self.parts_[index])
        return compute_joint_contrast(self._result, weights_by_part, level)

    # Predictions

    def predict(self, X: TableLike, offset: ArrayLike = None) -> Matrix:
        """Return the calibrated linear predictors, as rows by `transitions_`. Higher means an earlier transition."""
        frame = Frame(self.covariates(X))
        return self._compute_predictors(self._read_design(frame), self.model_.roles.read_offset(frame, offset))

    def predict_state_probabilities(
        self,
        X: TableLike,
        times: ArrayLike,
        start_time: float | None = None,
        start_state: ArrayLike = None,
        *,
        state_entry_time: float | None = None,
        strata: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Matrix:
        """Return the probability of each state, as subjects by `times` by `states_`.

        Parameters
        ----------
        X : table
            One row for each subject. Its covariates hold throughout.
        times : array-like
            Times since the origin, from `start_time` on.
        start_time : float, optional
            The time at which the subjects are in `start_state`; by default the origin.
        start_state : scalar or array-like, optional
            One state, or one for each row. By default, the state or the mix of states in which the study started.
        state_entry_time : float, optional
            With `clock="reset"`, when the subjects entered `start_state`. By default it is zero for the initial state,
            and `start_time` for any other.
        strata, offset : array-like or str, optional
            By default, the columns of `X` that have the names seen at fitting.
        """
        hazards, times = (
            self._build_hazards(Frame(self.covariates(X)), strata, offset),
            step_function.check_times(times),
        )
        start = self._read_start(len(hazards.risks), times, start_time, start_state, state_entry_time)
        with limit_workers(self.n_jobs):
            return hazards.compute_occupancy(start, times)

    def predict_time_in_states(
        self,
        X: TableLike,
        until: float,
        start_time: float | None = None,
        start_state: ArrayLike = None,
        *,
        state_entry_time: float | None = None,
        strata: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Matrix:
        """Return the restricted mean time in each state from `start_time` to `until`, as subjects by `states_`.

        The other arguments are those of `predict_state_probabilities`.
        """
        hazards = self._build_hazards(Frame(self.covariates(X)), strata, offset)
        times = np.array([step_function.check_until(until)])
        start = self._read_start(len(hazards.risks), times, start_time, start_state, state_entry_time)
        with limit_workers(self.n_jobs):
            return hazards.compute_occupancy(start, times, returns_areas=True)[:, 0]

    def predict_state_interval(
        self,
        X: TableLike,
        times: ArrayLike,
        start_time: float | None = None,
        start_state: ArrayLike = None,
        *,
        level: float = 0.95,
        state_entry_time: float | None = None,
        strata: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> tuple[Matrix, Matrix]:
        """Return lower and upper confidence limits for each subject's true state probabilities.

        The other arguments and the shapes are those of `predict_state_probabilities`. The limits allow for missing
        covariates. For a penalised transition, they concern all patients with that subject's risk score.
        """
        result, frame, times = self._result, Frame(self.covariates(X)), step_function.check_times(times)
        level = step_function.check_fraction(level, "level")
        if result.transitions.uses_scores.any() and result.score_model is None:
            raise InputError("A penalised fit has intervals only if it is calibrated; use correction='auto'.")
        if not result.transitions.uses_scores.all():
            result.columns.require_intervals(frame)
        calibrated = self._build_hazards(frame, strata, offset)
        start = self._read_start(frame.row_count, times, start_time, start_state, state_entry_time)
        design, shift = self._read_design(frame), result.roles.read_offset(frame, offset)
        imputed = self._compute_imputation_covariance(X)
        with limit_workers(self.n_jobs):
            estimates = HazardEstimates.from_result(result, design, shift, calibrated.strata, imputed)
            lower, upper = estimates.compute_limits(start, times, level)
            # The limits surround the unbiased probabilities. The calibrated ones must not fall outside them.
            probabilities = calibrated.compute_occupancy(start, times)
        return np.minimum(lower, probabilities), np.maximum(upper, probabilities)

    def prediction_table(
        self, X: TableLike, times: ArrayLike = (), *, intervals: bool = False, **start: ArrayLike
    ) -> pd.DataFrame:
        """Return what `outlast predict` writes: `risk_FROM_to_TO`, `probability_STATE_T` and `time_in_STATE_T`.

        `intervals` adds `ci_lower_STATE_T` and `ci_upper_STATE_T`. `start` has `start_time`, `start_state` or
        `state_entry_time`, as in `predict_state_probabilities`.
        """
        times = step_function.check_times(times)
        table = dict(zip((f"risk_{name}" for name in self._list_column_labels()), self.predict(X).T, strict=True))
        curves = {"probability": self.predict_state_probabilities(X, times, **start)}
        if len(times):
            if intervals:
                curves["ci_lower"], curves["ci_upper"] = self.predict_state_interval(X, times, **start)
            curves["time_in"] = np.stack([self.predict_time_in_states(X, time, **start) for time in times], axis=1)
        for name, values in curves.items():
            for index, state in np.ndindex(values.shape[1:]):
                table[f"{name}_{self.states_[state]}_{columns.format_label(times[index])}"] = values[:, index, state]
        return pd.DataFrame(table)

    def prediction_notes(self, X: TableLike, times: ArrayLike = ()) -> list[str]:
        """Return what a reader of predictions for these rows and times should know."""
        sentences = super().prediction_notes(X)
        if (step_function.check_times(times) > self.last_time_).any():
            sentences.append(f"Follow-up ended at {self.last_time_:g}, so later probabilities are extrapolated.")
        if np.count_nonzero(self._result.transitions.initial_probabilities) > 1:
            sentences.append(
                "The study's subjects started in several states. Without start_state= (--start-state), predictions "
                "start from that mix."
            )
        return sentences

    def explain_prediction(self, X: TableLike, part: object = None, offset: ArrayLike = None) -> pd.DataFrame:
        """Return each covariate's contribution to the column of `predict` for the transition `part`.

        The result is rows by covariates, and a row sums to its linear predictor less `attrs["constant"]`.
        """
        index, decomposition = self.get_part_index(part), self._decompose_predictors(X)
        contributions = decomposition.split_predictor(decomposition.coefs[0, index])
        by_role = {"offset": self.model_.roles.read_offset(Frame(X), offset)}
        return self._build_explanation(X, contributions, by_role, decomposition.reference[0, index], "risk")

    def explanation_table(self, X: TableLike) -> pd.DataFrame:
        """Return the columns that `outlast predict --explain` adds to `prediction_table`, for every transition."""
        tables = [
            tabulate_explanation(self.explain_prediction(X, part), lists_largest=False).add_suffix(f"_{label}")
            for part, label in zip(self.parts_, self._list_column_labels(), strict=True)
        ]
        return pd.concat(tables, axis=1)

    @skip_missing_outcomes
    def score(
        self,
        X: TableLike,
        y: ArrayLike = None,
        strata: ArrayLike = None,
        sample_weight: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> float:
        """Return Harrell's concordance (C-index) over the pairs within each transition and stratum, as R does.

        To cross-validate it, split the rows by subject, as scikit-learn's `GroupKFold` does.
        """
        X, y = self._prepare_scoring(X, y)
        frame = Frame(X)
        outcome, eta = as_multistate_outcome(y, frame.row_count), self.predict(X, offset)
        if self._result.transitions.clock == "reset":
            outcome = rows.convert_to_durations(outcome)
        lookup = columns.NameIndex(outcome.states)
        pairs = [(lookup.find(source), lookup.find(target)) for source, target in self.transitions_]
        known = {k: (pair[0], pair[1]) for k, pair in enumerate(pairs) if pair[0] is not None and pair[1] is not None}
        if not known:
            raise InputError(f"y has none of the model's transitions; its states are {format_list(outcome.states)}.")
        selections, outcomes = zip(*(extract_transition(outcome, *pair) for pair in known.values()), strict=True)
        indices, transitions = np.concatenate(selections), np.repeat(list(known), list(map(len, selections)))
        stacked = outcomes[0].replace(
            time=outcome.time[indices],
            entry=None if outcome.entry is None else outcome.entry[indices],
            event=np.concatenate([part.event for part in outcomes]),
            subject=None,
        )
        codes = self.model_.roles.read_strata(frame, strata, frame.row_count, needs_baseline=False)
        weights = frame.resolve_column(sample_weight, "sample_weight")
        return concordance(
            stacked,
            eta[indices, transitions],
            strata=transitions if codes is None else transitions + len(pairs) * codes[indices],
            sample_weight=None if weights is None else columns.read_weights(weights, len(outcome))[indices],
        )

    def recalibrate(self, X: TableLike, y: ArrayLike = None, slope: bool = False, **roles: ArrayLike) -> Self:
        """Raise InputError: a multi-state model cannot be recalibrated."""
        raise InputError("MultiStateCox cannot be recalibrated. Fit it to the new rows.")

    # Fitting

    def _check_options(self) -> None:
        check_option("ties", self.ties, ("efron", "breslow"))
        check_option("clock", self.clock, ("forward", "reset"))

    def _read_response(self, y: ArrayLike, row_count: int) -> Response:
        outcome = as_multistate_outcome(y, row_count)
        return Response(outcome, outcome.missing_mask)

    def _fit_table(self, X: TableLike, y: ArrayLike, roles: RoleArguments, config: FitConfig) -> None:
        if isinstance(X, Cohort):
            raise InputError("MultiStateCox takes a table and Outcome.from_transitions, not a cohort.")
        self._resolve_cohort(X, y)
        X = Frame(X).to_matrix(range(X.shape[1])) if hasattr(X, "tocsr") else Frame(X).drop_columns(())
        frame = Frame(X)
        outcome = self._read_response(apply_missing_option(y, config.missing), frame.row_count).y
        assert isinstance(outcome, Outcome)
        dataset, row_count = rows.read_merged_dataset(frame, outcome, roles, replace(config, allows_sparse=False))
        if config.robust is None:
            robust = rows.is_robust_by_default(dataset.sample, config)
            dataset = replace(dataset, sample=replace(dataset.sample, robust=robust))
        structure = self._build_structure(dataset)
        structure.reject_disallowed(outcome)
        for variable, state in rows.find_late_variables(frame, outcome, dataset.encoder):
            structure.reject_late_variable(variable, state)
        likelihoods = self._build_likelihoods(dataset, outcome)
        result = fit_transitions(likelihoods, dataset, structure, outcome, self.clock, config)
        self._store_model(replace(result, counts=replace(result.counts, rows=row_count)), X, outcome)

    def _build_structure(self, dataset: Dataset) -> TransitionStructure:
        y = dataset.sample.outcome
        return TransitionStructure(y, dataset.encoder, self.transitions, self.shared, self.restricted)

    def _build_likelihoods(self, dataset: Dataset, all_rows: Outcome | None = None) -> list[TransitionLikelihood]:
        """`all_rows` is the outcome before any row was left out or merged."""
        y, origins = dataset.sample.outcome, None
        if self.clock == "reset":
            origins = rows.look_up_clock_origins(y, y if all_rows is None else all_rows)
        structure, follows_r = self._build_structure(dataset), self.correction is None
        return build_transition_likelihoods(dataset, structure, origins, self.ties == "efron", follows_r)

    def _matches_outcome(self, y: ArrayLike) -> bool:
        outcome = as_multistate_outcome(y)
        return super()._matches_outcome(outcome.replace(source=outcome.source._replace(state_space=None)))

    def _list_outcome_columns(self, y: ArrayLike) -> list[Vector]:
        outcome = as_multistate_outcome(y)
        return [outcome.time, get_state_codes(outcome)[1].astype(float)]

    def _validate_model(self) -> None:
        super()._validate_model()
        result = self._result
        transitions, state_count = result.transitions, len(self.states_)
        codes = np.array([transitions.sources, transitions.targets])
        if codes.shape != (2, len(result.parts)) or codes.min() < 0 or codes.max() >= state_count:
            raise ValueError("the transitions do not match the parts or the states")
        if [f"transition {format_transition(self.states_, *pair)}" for pair in codes.T] != list(self.parts_):
            raise ValueError("the transitions do not match their labels")
        design, strata = np.zeros((1, len(result.columns.indices))), np.array([len(result.roles.strata_levels[1:])])
        times = np.nan_to_num([self.last_time_ / 2], nan=1.0)
        start = self._read_start(1, times, None, None, None)
        if np.isnan(self._create_hazards(design, None, strata).compute_occupancy(start, times)).any():
            raise ValueError("the state probabilities are not numbers")

    # Reading new rows

    @property
    def _result(self) -> MultiStateResult:
        assert isinstance(self.model_, MultiStateResult)
        return self.model_

    def _list_column_labels(self) -> list[str]:
        return [f"{source}_to_{target}" for source, target in self.transitions_]

    def _read_design(self, frame: Frame) -> Matrix:
        fitted = self.model_.columns
        return np.asarray(fitted.expand_periods(fitted.read_centred(frame))[0])

    def _compute_predictors(self, design: Matrix, offset: Vector | None) -> Matrix:
        eta = self.model_.predictor.compute_predictors(design)
        return (eta if offset is None else eta + offset).T

    def _build_hazards(self, frame: Frame, strata: ArrayLike, offset: ArrayLike) -> TransitionHazards:
        roles = self.model_.roles
        codes = roles.read_strata(frame, strata, frame.row_count)
        codes = np.zeros(frame.row_count, np.intp) if codes is None else codes
        return self._create_hazards(self._read_design(frame), roles.read_offset(frame, offset), codes)

    def _create_hazards(self, design: Matrix, offset: Vector | None, strata: Index) -> TransitionHazards:
        predictor, risks = self.model_.predictor, compute_risks(self._compute_predictors(design, offset))
        steps = [baseline.steps for baseline in predictor.baselines]
        return TransitionHazards(self._result.transitions, predictor.grids, steps, risks, strata)

    def _read_start(
        self, row_count: int, times: Vector, time: float | None, state: ArrayLike, entry_time: float | None
    ) -> Start:
        return read_start(self._result.transitions, self.states_, row_count, times, time, state, entry_time)
