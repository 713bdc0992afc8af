"""Decide whether a Cox fit reads its table in chunks, and run it if so."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from outlast.data.cohort import Cohort
from outlast.data.encoding.on_disk import DiskFrame, DiskRecordsFrame, DiskValues
from outlast.data.encoding.sparse_records import MAX_CHUNKED_COLUMNS, MAX_TABLE_CELLS, SparseRecords
from outlast.data.encoding.variables import count_missing
from outlast.data.outcome import has_intervals
from outlast.errors import InputError, format_count, format_list
from outlast.families import CoxFamily
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset, Response, RoleArguments, read_dataset
from outlast.inference.method_selection import choose_correction
from outlast.inference.pipeline import fit_regression, select_estimable_columns
from outlast.inference.results import RegressionResult
from outlast.inference.roughness import list_penalised_terms
from outlast.inference.spike_slab.predictor import MIN_RIDGE_COVARIATES_PER_EVENT
from outlast.io.input_types import TableLike
from outlast.io.scratch import ScratchSpace, ScratchSpaceError
from outlast.io.tables.parquet import ParquetTable, is_large
from outlast.models.cox.likelihood import CoxLikelihood
lazy from outlast.data.encoding.formula import Formula
lazy from outlast.inference.out_of_core.baseline import compute_disk_baseline
lazy from outlast.inference.out_of_core.partitions import RECORD_DTYPE
lazy from outlast.inference.out_of_core.preparation import partition_dataset
lazy from outlast.models.cox.disk_likelihood import DiskCoxLikelihood, StreamingCoxLikelihood

CHUNK_CELLS = 1 << 21
MIN_CHUNK_ROWS = 2048
MAX_UNCORRECTED_BIAS = 0.05  # up to which a cohort too large for the bootstrap is fitted without it


class CohortTable(NamedTuple):
    """A cohort's covariates, left sparse, of which a fit may use `names`."""

    records: SparseRecords
    names: tuple[str, ...]
    formula: str | None

    @property
    def shape(self) -> tuple[int, int]:
        """The rows, and the columns that the fit reads."""
        if not self.formula:
            return len(self.records), len(self.names)
        return len(self.records), len(Formula(self.formula, self.names, range(len(self.names))).column_indices)

    def load(self) -> TableLike:
        return self.records if self.formula else self.records.select_names(self.names)


class NeedsMemoryError(Exception):
    """Its arguments are what cannot be done in chunks, and the remedy."""


def select_large_cohort(cohort: Cohort, formula: str | None, is_lasso: bool = False) -> CohortTable | None:
    """Return None if the cohort is small enough to fit in memory, as a dense or a sparse table."""
    records = cohort.covariates()
    names = (
        records.names if formula else tuple(records.select_frequent_names(*cohort.count_patients_and_cases(), is_lasso))
    )
    if not formula and len(names) > MAX_CHUNKED_COLUMNS:
        return None
    table = CohortTable(records, names, formula)
    return table if is_large(int(np.prod(table.shape))) else None


def fit_out_of_core(
    table: ParquetTable | CohortTable, response: Response, roles: RoleArguments, config: FitConfig, efron: bool
) -> RegressionResult | None:
    """Return None if the table should be fitted in memory: it is small, or this fit needs memory and can have it."""
    cell_count, chunk_rows, directory = int(np.prod(table.shape)), None, None
    if isinstance(table, CohortTable):
        fits_in_memory = cell_count <= MAX_TABLE_CELLS
    elif table.chunk_rows is None and not table.is_large:
        return None
    else:
        chunk_rows, directory = table.chunk_rows, table.scratch
        fits_in_memory = chunk_rows is None and table.fits_in_memory
    try:
        _check_options(config, response)
        with ScratchSpace(directory) as scratch:
            frame = (
                DiskRecordsFrame(table.records, table.names, scratch)
                if isinstance(table, CohortTable)
                else DiskFrame(table, scratch)
            )
            finish = _start_fit(
                read_dataset(frame, response, roles, config), config, efron, scratch, chunk_rows, fits_in_memory
            )
            return finish()
    except NeedsMemoryError as error:
        if not fits_in_memory:
            feature, remedy = error.args
            reason = "chunk_rows forbids that" if chunk_rows else f"{cell_count:,} cells are too many"
            raise InputError(
                f"{feature} needs the whole table in memory, and {reason}. To fit it in chunks, {remedy}."
            ) from None
    except ScratchSpaceError:
        if not fits_in_memory:
            raise
    return None


def _start_fit(
    dataset: Dataset,
    config: FitConfig,
    efron: bool,
    scratch: ScratchSpace,
    chunk_rows: int | None,
    fits_in_memory: bool,
) -> Callable[[], RegressionResult]:
    """Fit the coefficients. The function returned adds any baseline that is missing, and refers to no vector by row."""
    sample, width = dataset.sample, len(dataset.encoder.column_names)
    if not width:  # there is nothing to read in chunks
        dataset = replace(dataset, values=np.zeros((len(sample), 0)), positions=np.arange(len(sample)))
        result = fit_regression([CoxLikelihood(sample, dataset.covariates, efron)], dataset, config)
        return lambda: result
    _check_missing_values(dataset, config)
    if list_penalised_terms(dataset.encoder):
        raise NeedsMemoryError("A penalised spline", "use ns() in place of s()")
    scratch.require_space(len(sample) * (8 * width + RECORD_DTYPE.itemsize))
    family = CoxFamily(sample.build_risk_sets(), efron, sample.offset)
    dataset, partitions = partition_dataset(
        dataset, family, chunk_rows or max(CHUNK_CELLS // width, MIN_CHUNK_ROWS), scratch
    )
    if dataset.is_complete:  # otherwise a note counts the missing values
        _ = dataset.small_groups  # cached, as their last reader
        cast(DiskValues, dataset.values).close()
    likelihood = StreamingCoxLikelihood(sample, dataset.covariates, efron, partitions=partitions, row_family=family)
    likelihood, is_penalised = select_estimable_columns(likelihood, dataset, config)
    if is_penalised:
        raise NeedsMemoryError(
            f"With {format_count(width, 'covariate')} for so few rows, the penalised fit", "use fewer"
        )
    method, reason = choose_correction(likelihood, config.correction).method, None
    is_mild = likelihood.covariates_per_event < MAX_UNCORRECTED_BIAS and likelihood.has_finite_mle
    if method == "bootstrap" and is_mild and sample.outcome.source.repeats_patients and not fits_in_memory:
        bias = likelihood.covariates_per_event
        method, reason = (
            "none",
            f"The cohort is too large to bootstrap, and overfitting inflates effects by about {bias:.0%}.",
        )
    if method != "none":
        _check_correction(likelihood, method, config)
        corrected = DiskCoxLikelihood(sample, likelihood.covariates, efron, partitions=partitions, row_family=family)
        result = fit_regression([corrected], dataset, config)
        return lambda: result
    result = fit_regression([likelihood], dataset, config, reason)
    sweeper, sweep, variance_factor = (
        likelihood.sweeper,
        likelihood.mle.minimum.point.sweep,
        likelihood.step_variance_factor,
    )

    def add_baseline() -> RegressionResult:
        baseline = compute_disk_baseline(sweeper, sweep, result.parameters.grids[0], config.correction is not None)
        if config.correction is not None:
            baseline.variance[:] *= variance_factor
        parameters = replace(result.parameters, baselines=(baseline,))
        return replace(result, parameters=parameters, predictor=parameters.drop_uncertainty())

    return add_baseline


def _check_options(config: FitConfig, response: Response) -> None:
    if has_intervals(response.y):
        raise NeedsMemoryError("A fit to intervals", "give each event one time, such as the middle of its interval")
    if config.requests_penalty:
        raise NeedsMemoryError("A penalty", "leave out penalty and alpha")
    if config.periods:
        raise NeedsMemoryError("A fit with periods", "split the rows at those times, as start-stop rows")
    if config.has_time_splines:
        raise NeedsMemoryError("A fit with time_splines", "split the rows at a few times, as start-stop rows")
    if config.correction == "bootstrap":
        raise NeedsMemoryError("The bootstrap", "use correction='auto' or None (--correction none)")


def _check_missing_values(dataset: Dataset, config: FitConfig) -> None:
    if not dataset.is_complete and config.missing == "impute":
        names = [
            dataset.encoder.variables[index].name for index in np.flatnonzero(count_missing(dataset.values).counts)
        ]
        raise NeedsMemoryError(
            f"Imputing the missing values of {format_list(names)}",
            "mark them with missing='indicator' (--missing indicator), or leave out their rows with missing='drop'",
        )


def _check_correction(likelihood: CoxLikelihood, method: str, config: FitConfig) -> None:
    """The correction is chosen as in memory. Raise NeedsMemoryError if it cannot be carried out in chunks."""
    ratio = f"With {format_count(1 / likelihood.covariates_per_event, 'event')} per covariate"
    if method == "bootstrap":
        cause = ratio if likelihood.has_finite_mle else "As a covariate separates the outcomes"
        raise NeedsMemoryError(
            f"{cause}, the correction is due. Here that is the bootstrap, which",
            "use fewer covariates, or take the maximum-likelihood fit with correction=None (--correction none)",
        )
    if (
        config.penalty is not None
        and likelihood.covariates_per_event >= MIN_RIDGE_COVARIATES_PER_EVENT
        and likelihood.width > 1
    ):
        raise NeedsMemoryError(
            f"{ratio}, predictions may gain from a ridge fit, which",
            "use penalty=None (--penalty none): the coefficients stay corrected, and predictions calibrated",
        )
