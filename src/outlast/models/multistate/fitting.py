"""Fit the transitions' likelihoods on the regression pipeline, and assemble a result with a part for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from outlast.data.outcome import Outcome
from outlast.data.step_function import EventTimes
from outlast.inference import notes
from outlast.inference.assembly import assemble_result
from outlast.inference.baseline import Baseline
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.likelihood import CorrectionChoice
from outlast.inference.parameters import Parameters, stack_parameters
from outlast.inference.pipeline import NO_COVARIATES, fit_regression
from outlast.inference.results import RegressionResult
from outlast.inference.unpenalised import LikelihoodFit
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns
from outlast.models.multistate import rows
from outlast.models.multistate.imputation import fit_imputed_transitions
from outlast.models.multistate.likelihood import TransitionLikelihood
from outlast.models.multistate.result import Clock, MultiStateResult, Transitions
from outlast.models.multistate.splitting import split_fit
from outlast.models.multistate.structure import EXCLUDED, TransitionStructure

MIN_SUBJECTS_AT_RISK = 10  # for a transition to get coefficients, unless the fit is uncorrected
MAX_MIXED_COEFFICIENTS = 3000  # in the joint covariance of a model that has both penalised and unpenalised transitions
MIN_RELIABLE_EVENTS = 10

BASELINE_ONLY = NoteTemplate(
    "baseline_only",
    "For {part}: with {event_count:count event} among {subject_count:count subject}, no coefficient can be estimated, "
    "so every patient gets the same hazard. To borrow coefficients from another transition, use shared= (--shared); "
    "to fit fewer, use restricted= (--restricted).",
    is_warning=True,
)
FEW_EVENTS = NoteTemplate(
    "few_events",
    "For {part}: {event_count:count event} say little about {coefficient_count:count coefficient}. Consider shared= "
    "(--shared) or restricted= (--restricted).",
)
UNKNOWN_ORIGINS = NoteTemplate(
    "unknown_clock_origins",
    "In {rows}, the subject was first seen after time zero, in a state entered at an unknown time. The clock starts "
    "when the subject was first seen.",
    is_warning=True,
)


def fit_transitions(
    likelihoods: Sequence[TransitionLikelihood],
    dataset: Dataset,
    structure: TransitionStructure,
    all_rows: Outcome,
    clock: Clock,
    config: FitConfig,
) -> MultiStateResult:
    """Fit the rows of `dataset`. `all_rows` is the user's outcome, before any row was left out or merged."""
    is_fitted = [_supports_coefficients(likelihood, config) for likelihood in likelihoods]
    if not any(is_fitted):  # the pipeline fits a model without covariates, and explains any other
        is_fitted = [likelihood.width > 0 for likelihood in likelihoods]
        is_fitted = is_fitted if any(is_fitted) else [True] * len(likelihoods)
    pairs = list(zip(likelihoods, is_fitted, strict=True))
    transitions = Transitions(
        *structure.pairs,
        clock=clock,
        is_excluded=structure.owners == EXCLUDED,
        initial_probabilities=rows.compute_initial_probabilities(dataset.sample),
        starts_at_origin=rows.find_origin_states(all_rows),
        uses_scores=np.zeros(len(structure.names), dtype=bool),
    )
    assembler = _Assembler(structure, transitions, [likelihood for likelihood, flag in pairs if not flag])
    fitted = [likelihood for likelihood, flag in pairs if flag]
    result = fit_regression(fitted, dataset, config, impute=fit_imputed_transitions, assemble=assembler.assemble_fits)
    assert isinstance(result, MultiStateResult)
    added = list(structure.build_notes(all_rows))
    if clock == "reset" and (is_unknown := rows.compute_clock_origins(all_rows)[1]).any():
        added.append(UNKNOWN_ORIGINS(rows=columns.format_rows(is_unknown)))
    return replace(result, notes=(*result.notes, *added))


def _supports_coefficients(likelihood: TransitionLikelihood, config: FitConfig) -> bool:
    if not likelihood.width:
        return False
    if config.correction is not None and likelihood.sample.patient_count < MIN_SUBJECTS_AT_RISK:
        return False
    is_penalised = config.requests_penalty or likelihood.needs_penalty(True)
    width = int(likelihood.find_estimable_columns(is_penalised).sum())
    # So few events are nearly always separated, and the corrected intervals then exclude zero far too often.
    has_few_events = likelihood.event_count <= min(width, MIN_RELIABLE_EVENTS - 1)
    return width > 0 and (is_penalised or config.correction is None or not has_few_events)


@dataclass(frozen=True)
class _Assembler:
    """`baseline_only` are the likelihoods that the pipeline does not get, since they have no coefficients."""

    structure: TransitionStructure
    transitions: Transitions
    baseline_only: Sequence[TransitionLikelihood]

    def assemble_fits(
        self, fits: Sequence[LikelihoodFit], dataset: Dataset, fitted: FittedColumns, config: FitConfig
    ) -> MultiStateResult:
        """An `AssemblyStep`."""
        fitted = replace(fitted, indices=np.unique(fitted.indices))
        groups = [*fits, *(_fit_baseline(likelihood, fits[0].imputation_count) for likelihood in self.baseline_only)]
        members = sorted((member for fit in groups for member in split_fit(fit)), key=_get_first_member)
        uses_scores = np.array([fit.alpha is not None for fit in members])
        is_too_wide = len(members) * len(fitted.indices) > MAX_MIXED_COEFFICIENTS
        uses_scores |= uses_scores.any() and is_too_wide
        if not uses_scores.all():
            members = [_clear_uncertainty(fit) if flag else fit for fit, flag in zip(members, uses_scores, strict=True)]
        if config.correction is None:
            members = list(map(_scale_step_variance, members))
        result = assemble_result(members, dataset, fitted, config)
        if result.parameters.covariance.size:
            for fit in groups:
                _fill_shared_covariance(result.parameters, fit, fitted)
        stratum_count = max(len(dataset.roles.strata_levels), 1)
        score_model = None
        if uses_scores.any() and config.correction is not None:
            score_model = _pad_strata(_fit_score_model([members[k] for k in uses_scores.nonzero()[0]]), stratum_count)
        coefficient_count = float(sum(fit.likelihood.width for fit in groups))
        statistics = {"coefficient_count": coefficient_count}
        for smooth in (part.smooth for part in result.parts if part.smooth is not None):
            coefficient_count -= float(np.sum(smooth.column_counts - smooth.effective_df))
        result = replace(
            result,
            parameters=_pad_strata(result.parameters, stratum_count),
            predictor=_pad_strata(result.predictor, stratum_count),
            score_model=score_model,
            counts=replace(result.counts, patients=dataset.sample.patient_count),
            notes=tuple(self._revise_notes(result, groups, dataset)),
            statistics=frozendict(statistics, parameter_count=coefficient_count),
        )
        return MultiStateResult(**vars(result), transitions=replace(self.transitions, uses_scores=uses_scores))

    def _revise_notes(
        self, result: RegressionResult, groups: Sequence[LikelihoodFit], dataset: Dataset
    ) -> Iterator[Note]:
        """The pipeline's notes take every column to be meant for every part, and the first part to have every row."""
        for note in result.notes:
            if note.code == notes.FREQUENCY_WEIGHTS.code:
                yield notes.FREQUENCY_WEIGHTS(patient_count=dataset.sample.patient_count)
            elif note.code != notes.NOT_ESTIMABLE.code:
                yield note
        names = result.columns.names
        unusable = np.delete(np.arange(len(names)), dataset.covariates.indices)
        if len(unusable):
            yield notes.NOT_ESTIMABLE(names=[names[index] for index in unusable])
        fits = {_get_first_member(fit): fit.likelihood for fit in groups}
        for group in self.structure.list_groups():
            likelihood = fits[group.members[0]]
            sizes: dict[str, str | int] = {"part": likelihood.labels[0], "event_count": likelihood.event_count}
            if not likelihood.width:
                if len(np.setdiff1d(group.columns, unusable)):
                    yield BASELINE_ONLY(**sizes, subject_count=likelihood.sample.patient_count)
                continue
            if likelihood.event_count < MIN_RELIABLE_EVENTS:
                yield FEW_EVENTS(**sizes, coefficient_count=likelihood.width)
            for member, is_active in zip(group.members, group.is_active, strict=True):
                part = result.parts[member]
                if len(omitted := np.setdiff1d(group.columns[is_active], np.append(part.indices, unusable))):
                    note = notes.NOT_ESTIMABLE(names=[names[index] for index in omitted])
                    yield replace(note, values=note.values | {"part": part.label}, text=f"For {part.label}: {note}")


def _get_first_member(fit: LikelihoodFit) -> int:
    assert isinstance(fit.likelihood, TransitionLikelihood)
    return int(fit.likelihood.members[0])


def _fit_baseline(likelihood: TransitionLikelihood, imputation_count: int) -> LikelihoodFit:
    likelihood = likelihood.select_columns(np.zeros(likelihood.width, dtype=bool))
    inference = likelihood.infer(None, CorrectionChoice("none", NO_COVARIATES, is_calibrated=False), uses_wald=True)
    return LikelihoodFit(likelihood, inference, imputation_count=imputation_count)


def _replace_parameters(fit: LikelihoodFit, parameters: Parameters) -> LikelihoodFit:
    return replace(fit, inference=replace(fit.inference, parameters=parameters))


def _clear_uncertainty(fit: LikelihoodFit) -> LikelihoodFit:
    """Give a penalised fit a covariance of zero. Without any, the other transitions would lose theirs."""
    parameters, width = fit.inference.parameters, fit.likelihood.width
    assert isinstance(fit.likelihood, TransitionLikelihood)
    steps, event_counts = parameters.baselines[0].steps, fit.likelihood.family.sets.event_counts
    baseline = Baseline(steps, np.zeros(len(steps)), np.zeros((1, width)), np.zeros(len(steps), np.intp), event_counts)
    return _replace_parameters(fit, replace(parameters, covariance=np.zeros((width, width)), baselines=(baseline,)))


def _scale_step_variance(fit: LikelihoodFit) -> LikelihoodFit:
    """Allow for sampling weights in an uncorrected baseline's variance, as `anonymize` does in a corrected one."""
    assert isinstance(fit.likelihood, TransitionLikelihood)
    parameters = fit.inference.parameters
    variance = parameters.baselines[0].variance * fit.likelihood.step_variance_factor
    return _replace_parameters(
        fit, replace(parameters, baselines=(replace(parameters.baselines[0], variance=variance),))
    )


def _fill_shared_covariance(parameters: Parameters, fit: LikelihoodFit, fitted: FittedColumns) -> None:
    """Write the covariances between the members of the group `fit` into the stacked `parameters`."""
    likelihood = fit.likelihood
    assert isinstance(likelihood, TransitionLikelihood)
    if len(likelihood.members) > 1 and fit.alpha is None:
        positions, active = np.nonzero(likelihood.covariates.is_active)
        targets = np.searchsorted(fitted.indices, likelihood.covariates.indices[active])
        targets += likelihood.members[positions] * len(fitted.indices)
        parameters.covariance[np.ix_(targets, targets)] = fit.inference.parameters.covariance[np.ix_(active, active)]


def _fit_score_model(fits: Sequence[LikelihoodFit]) -> Parameters:
    blocks = []
    for fit in fits:
        assert isinstance(fit.likelihood, TransitionLikelihood)
        scores = fit.scores[0] if fit.scores else fit.inference.parameters.compute_predictors(fit.likelihood.X)
        blocks.append(fit.likelihood.fit_score_model(scores))
    return stack_parameters(blocks, list(np.arange(len(blocks))[:, None]), len(blocks))


def _pad_strata(parameters: Parameters, stratum_count: int) -> Parameters:
    """Give each grid all the strata. A transition's own grid ends at the last stratum that is at risk of it."""

    def pad_grid(grid: EventTimes) -> EventTimes:
        return replace(grid, starts=np.pad(grid.starts, (0, stratum_count + 1 - len(grid.starts)), mode="edge"))

    return replace(parameters, grids=tuple(map(pad_grid, parameters.grids)))
