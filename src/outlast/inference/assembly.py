"""Assemble the fits of a model's likelihoods into its `RegressionResult`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from outlast.data.encoding.notes import build_missing_values_note
from outlast.data.encoding.variables import count_missing
from outlast.data.outcome import Outcome
from outlast.data.sample import Sample
from outlast.data.time_spline import TimeSpline
from outlast.inference import notes
from outlast.inference.clear_effects import compute_retained_share
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset
from outlast.inference.fitted_columns import FittedColumns
from outlast.inference.likelihood import Inference
from outlast.inference.parameters import Parameters, stack_parameters
from outlast.inference.results import Counts, Part, PredictorKind, RegressionResult
from outlast.inference.unpenalised import LikelihoodFit
from outlast.io.notes import Note
from outlast.numerics.arrays import Index, Vector


def assemble_result(
    fits: Sequence[LikelihoodFit], dataset: Dataset, columns: FittedColumns, config: FitConfig
) -> RegressionResult:
    positions = [np.searchsorted(columns.indices, fit.likelihood.covariates.indices) for fit in fits]
    reports, predictors = [], []
    parts: list[Part] = []
    for fit, fit_positions in zip(fits, positions, strict=True):
        inference = fit.inference
        if config.correction is not None:
            inference = replace(inference, parameters=fit.likelihood.anonymize(inference.parameters))
        predictors.append(_build_predictor(fit, inference.parameters))
        centre = columns.centre[columns.source[fit_positions]]
        reports.append(fit.likelihood.report(inference, centre, dataset.roles.offset_centre))
        parts += _build_parts(fit, reports[-1])
    likelihood, sample = fits[0].likelihood, fits[0].likelihood.sample
    counts = Counts(
        rows=len(sample),
        patients=sample.patient_count,
        event_rows=sum(
            len(fit.likelihood.sample.episode_sample.row_weights[fit.likelihood.event_rows]) for fit in fits
        ),
        patient_events=sum(fit.likelihood.event_count for fit in fits),
        incomplete_rows=0 if dataset.is_complete else int(np.count_nonzero(count_missing(dataset.values).row_mask)),
        imputations=fits[0].imputation_count,
    )
    return RegressionResult(
        columns=columns,
        roles=dataset.roles,
        target=dataset.target,
        parts=tuple(parts),
        auxiliary=reports[0].auxiliary,
        parameters=stack_parameters([report.parameters for report in reports], positions, len(columns.indices)),
        predictor=stack_parameters(predictors, positions, len(columns.indices)),
        score_model=_build_score_model(fits),
        period_shares=_compute_period_shares(dataset.sample),
        typical_times=compute_typical_times(dataset.sample, len(parts)),
        log_likelihood=sum(report.log_likelihood for report in reports),
        null_log_likelihood=sum(fit.likelihood.null_log_likelihood for fit in fits),
        robust=likelihood.is_robust,
        counts=counts,
        notes=(*dataset.notes, *_describe_fit(fits[0], parts, dataset, columns, config)),
        statistics=frozendict(),
    )


def _build_parts(fit: LikelihoodFit, report: Inference) -> Iterator[Part]:
    likelihood, scale = fit.likelihood, fit.likelihood.outcome_scale
    for index, label in enumerate(likelihood.labels):
        overfitting, shrinkage, alpha = report.overfitting[index], 1.0, fit.alpha
        predictor_kind: PredictorKind = "fit"
        if fit.calibrations:
            calibration, kappa = fit.calibrations[index], fit.inference.overfitting[index].stabilised_kappa
            shrinkage = calibration.rescaling * (1.0 if np.isnan(kappa) else kappa)
            predictor_kind = calibration.kind
            if alpha is None and calibration.alpha is not None:  # an unpenalised fit predicts with a penalised one
                alpha, predictor_kind = calibration.alpha, "ridge" if predictor_kind == "fit" else predictor_kind
            if calibration.slope == 0:  # predictions hold clear effects alone, if any
                overfitting = replace(overfitting, detectable=False)
                coef = fit.inference.estimates[index].coef
                shrinkage = compute_retained_share(calibration.coef, coef, likelihood.covariates.variance)
        path = fit.paths[index] if fit.paths else None
        yield Part(
            label=label,
            indices=likelihood.covariates.indices,
            estimates=report.estimates[index],
            mle=report.mle[index],
            tested=report.tested,
            overfitting=overfitting,
            shrinkage=shrinkage,
            alpha=None if alpha is None else scale * alpha,
            path=path and replace(path, alphas=scale * path.alphas, coefs=scale * path.coefs),
            event_count=likelihood.event_count,
            posterior=report.posterior,
            predictor_kind=predictor_kind,
            missing_information=fit.missing_information[index] if fit.missing_information else np.zeros(0),
            smooth=report.smooth,
        )


def _build_predictor(fit: LikelihoodFit, parameters: Parameters) -> Parameters:
    if fit.calibrations:
        coef = np.array([calibration.coef for calibration in fit.calibrations])
        parameters = fit.likelihood.fit_predictor(coef, fit.scores, fit.inference.parameters)
    return parameters.rescale(fit.likelihood.outcome_scale).drop_uncertainty()


def _build_score_model(fits: Sequence[LikelihoodFit]) -> Parameters | None:
    if not all(fit.alpha is not None and fit.scores for fit in fits):
        return None
    blocks = [block for fit in fits if (block := fit.likelihood.fit_score_model(fit.scores[0])) is not None]
    return stack_parameters(blocks, list(np.arange(len(blocks))[:, None]), len(blocks)) if blocks else None


def _compute_period_shares(sample: Sample) -> Vector:
    if isinstance(sample.periods, TimeSpline):
        return sample.periods.compute_basis(sample.outcome.time[sample.outcome.event]).mean(axis=0)
    if sample.periods is None or sample.episodes is None:
        return np.ones(1)
    event_periods = sample.episodes.periods[sample.episodes.sample.outcome.event]
    return np.bincount(event_periods, minlength=len(sample.periods.is_active)) / len(event_periods)


def compute_typical_times(sample: Sample, predictor_count: int) -> Vector:
    y = sample.y
    if not isinstance(y, Outcome) or (predictor_count == 1 and y.cause is None):
        return np.zeros(0)
    return np.quantile(y.time[y.event], np.linspace(0.05, 0.95, 10))


def _describe_reference_separation(
    dataset: Dataset, columns: FittedColumns, infinite: Index
) -> tuple[list[Note], Index]:
    """Return a note for each category whose reference level separates the outcomes, and the rest of `infinite`."""
    encoder, y, found = dataset.encoder, dataset.sample.y, []
    is_on_disk = not len(dataset.positions)  # its values are no longer readable
    if columns.periods is not None or len(infinite) < 2 or is_on_disk:
        return [], infinite
    for term in encoder.computed_terms.values():
        factor, span = term.factors[0], encoder.term_columns[term.name]
        levels, is_in_term = factor.get_levels(encoder.variables), np.isin(infinite, span)
        if len(term.factors) > 1 or levels is None or factor.all_levels or is_in_term.sum() <= max(len(span) / 2, 1):
            continue
        rows = dataset.positions[dataset.values[:, factor.sources[0]] == 0]
        if isinstance(y, Outcome):
            is_separated, outcome = not y.event[rows].any(), "is censored"
        else:
            is_separated, outcome = len(np.unique(y[rows])) == 1, "has the same outcome"
        if is_separated:
            names = [columns.names[index] for index in infinite[is_in_term]]
            found.append(notes.REFERENCE_SEPARATION(names=names, level=levels[0], term=term.name, outcome=outcome))
            infinite = infinite[~is_in_term]
    return found, infinite


def _describe_fit(
    fit: LikelihoodFit, parts: Sequence[Part], dataset: Dataset, columns: FittedColumns, config: FitConfig
) -> Iterator[Note]:
    sample, names = fit.likelihood.sample, columns.names
    if sample.frequencies is not None:
        yield notes.FREQUENCY_WEIGHTS(patient_count=sample.patient_count)
    if len(columns.indices) < len(names):
        omitted = np.delete(np.array(names, object), columns.indices)
        # Values that are measured together have equal indicators, and omitting the copies loses nothing.
        are_indicators = bool(dataset.encoder.fill_values) and all(name.endswith(" missing") for name in omitted)
        yield replace(notes.NOT_ESTIMABLE(names=omitted), is_warning=not are_indicators)
    if not dataset.is_complete:
        yield build_missing_values_note(dataset.encoder, dataset.values, _describe_imputation(fit, dataset, config))
        if dataset.is_sparse and config.missing == "impute":
            yield notes.SINGLE_IMPUTATION()
    for part in parts:
        infinite = part.indices[part.mle.is_infinite[part.mle.intercept_count :]]
        part_notes, infinite = _describe_reference_separation(dataset, columns, infinite)
        infinite_names = [names[index] for index in infinite]
        is_corrected = part.overfitting.method != "none"
        part_notes += notes.describe_separation(infinite_names, len(names), is_corrected, dataset.encoder.intercept)
        if len(part.indices) < len(columns.indices):
            part_notes.append(
                notes.NOT_ESTIMABLE(names=[names[index] for index in np.setdiff1d(columns.indices, part.indices)])
            )
        for note in part_notes:
            values = note.values | {"part": part.label}
            yield replace(note, values=values, text=f"For {part.label}: {note}") if part.label else note
    if config.covariance is not None and fit.alpha is None and not config.only_to_predict:
        yield notes.UNUSED_COVARIANCE()


def _describe_imputation(fit: LikelihoodFit, dataset: Dataset, config: FitConfig) -> str:
    if fit.imputation_count:
        pooling = "the fits pooled by Rubin's rules"
        if fit.alpha is not None:
            pooling = "the tables stacked for one fit" if config.selects_columns else "the fits averaged"
        return f"imputed {fit.imputation_count} times using the outcome, and {pooling}"
    if dataset.encoder.fill_values:
        return "set to the mean or the reference level, and marked by a term of their own"
    return "imputed once, from the other covariates"
