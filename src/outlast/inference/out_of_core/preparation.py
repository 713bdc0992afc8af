"""From stored values to centred partitions, in two passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from outlast import progress
from outlast.data.encoding.on_disk import DiskValues
from outlast.data.imputation.conditional_mean import ConditionalMeanImputer
from outlast.errors import InputError
from outlast.families import CoxFamily
from outlast.inference.covariates import CentredDesign
from outlast.inference.dataset import Dataset
from outlast.inference.out_of_core.partitions import RiskSetPartitions
from outlast.io.scratch import ScratchSpace
from outlast.numerics.arrays import Matrix
from outlast.numerics.grouping import argsort_by_group


@dataclass(frozen=True)
class DiskDataset(Dataset):
    """A dataset whose centred rows are on disk, so that `design.matrix` has none."""

    column_summary: CentredDesign

    @cached_property
    def design(self) -> CentredDesign:
        return self.column_summary


def partition_dataset(
    dataset: Dataset, family: CoxFamily, chunk_rows: int, scratch: ScratchSpace
) -> tuple[DiskDataset, RiskSetPartitions]:
    """Centre the rows of a `dataset` whose `values` are on disk, and sort them by risk set."""
    sample, weights = dataset.sample, family.weight
    width = len(dataset.encoder.column_names)
    sums, weighted_sums = np.zeros((2, width))
    minima, maxima = np.full(width, np.inf), np.full(width, -np.inf)
    for rows, X in _iterate_designs(dataset, chunk_rows, "Centring the columns"):
        sums += X.sum(axis=0)
        weighted_sums += np.einsum("ij,i->j", X, weights[rows])
        minima, maxima = np.minimum(minima, X.min(axis=0)), np.maximum(maxima, X.max(axis=0))
    mean, centre = sums / len(sample), weighted_sums / weights.sum()
    # The rows on which a fit in memory would train its imputer.
    stride = ConditionalMeanImputer.get_row_stride(len(sample), width)
    training_rows = np.sort(argsort_by_group(sample.outcome.time, sample.strata)[::stride])
    partitions = RiskSetPartitions(family, width, chunk_rows, scratch)
    squares = np.zeros(width)
    training_blocks = []
    for rows, X in _iterate_designs(dataset, chunk_rows, "Sorting the rows"):
        centred = np.subtract(X, centre, order="C")
        squares += np.einsum("ij,ij,i->j", centred, centred, weights[rows])
        start, stop = training_rows.searchsorted((rows.start, rows.stop))
        training_blocks.append(centred[training_rows[start:stop] - rows.start])
        partitions.write_rows(family, rows, centred)
    variance = squares / weights.sum()
    summary = CentredDesign(
        matrix=np.zeros((0, width)),
        centre=centre,
        variance=variance,
        max_deviation=np.maximum(maxima - mean, mean - minima),
        imputer=ConditionalMeanImputer.fit(np.concatenate(training_blocks)),
        is_redundant=minima == maxima,
        is_binary=(maxima - minima == 1)
        & np.isclose(variance, (maxima - centre) * (centre - minima), rtol=1e-7, atol=0),
    )
    return DiskDataset(**vars(dataset), column_summary=summary), partitions


def _iterate_designs(dataset: Dataset, chunk_rows: int, description: str) -> Iterator[tuple[slice, Matrix]]:
    encoder, values = dataset.encoder, cast(DiskValues, dataset.values)
    with progress.track_task(description, len(values)) as task:
        for rows, chunk in values.iter_chunks(chunk_rows):
            try:
                X = encoder.build_design(chunk)
            except InputError:  # its row numbers are within this chunk, so raise it again for the whole table
                for term in encoder.terms:
                    parts = (part for _, part in values.iter_chunks(chunk_rows))
                    masks = [term.find_undefined_rows(p, term.build_columns(p, encoder.variables)) for p in parts]
                    term.reject_undefined_rows(np.concatenate(masks))
                raise
            # The only missing values left are in a column with no value at all, which is left out as a constant.
            yield rows, X if dataset.is_complete else np.nan_to_num(X, copy=False)
            task.completed = rows.stop
