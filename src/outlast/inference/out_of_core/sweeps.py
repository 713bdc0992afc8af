"""Passes over the partitions, which evaluate the Cox family on one partition at a time.

Rows that are at risk in all of a partition's sets matter there only through their total risk and risk-weighted mean.
So one pooled row represents them, and the partition's loss, gradient and hazards are exactly those of the whole study.
A sweep from the last partition to the first accumulates that pool. An oversized partition, having one set, pools its
own rows too, with the events in a second pooled row.

The information and the scores also need each row's own x. A pooled row's exposure is that of each of its members,
and is applied to them in the partition where they are stored.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outlast import progress
from outlast.families import CoxFamily, CoxPoint
from outlast.families.base import MAX_ETA
from outlast.inference.out_of_core.buckets import DiskBuckets
from outlast.inference.out_of_core.partitions import (
    AT_RISK_EARLIER,
    ENTRY_RECORD,
    RECORD_DTYPE,
    PartitionRiskSets,
    Records,
    RiskSetPartitions,
)
from outlast.io.scratch import ScratchSpace
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.grouping import sum_by_group

type Predictor = Callable[[Matrix, Index], Vector]  # from some rows' covariates and indices to their eta

POOL_COUNT = 2  # the rows at risk throughout the partition, and an oversized partition's events
_COUNT, _WEIGHT, _RISK, _SUMS = range(4)  # a pool's number of rows, total weight, total risk and sum of risk * x


class SweepResult(NamedTuple):
    """By partition and pool, `pools` has the totals and `exposure` each member's cumulative baseline hazard."""

    predictor: Predictor
    loss: float
    gradient: Vector
    pools: Matrix
    exposure: Matrix


class PartitionHazards(NamedTuple):
    """The baseline's steps in the risk sets `sets`, with the results of `CoxFamily.compute_hazard_sensitivity`."""

    sets: slice
    steps: Vector
    variance: Vector
    means: Matrix
    weight_at_risk: Vector


class Chunk:
    """Some of a partition's rows. `padded` is `X` followed by `POOL_COUNT` rows for the pools."""

    def __init__(self, padded: Matrix, records: Records, predictor: Predictor) -> None:
        self.padded, self.X = padded, padded[:-POOL_COUNT]
        self.records = records
        eta = predictor(self.X, records["row"]) + records["offset"] if len(records) else np.zeros(0)
        self.eta = np.clip(eta, -MAX_ETA, MAX_ETA)
        self.is_at_risk = records["last"] > records["first"]
        self.risk = records["weight"] * np.exp(self.eta) * self.is_at_risk
        self.event, self.link = records["event"].copy(), records["link"].copy()

    @property
    def event_weight(self) -> Vector:
        return self.event * self.records["weight"]

    def pool_rows(self, mask: Mask) -> Vector:
        """Return the totals of a pool of the rows in `mask`."""
        if not mask.any():
            return np.zeros(_SUMS + self.X.shape[1])
        mask = mask & self.is_at_risk
        risk = self.risk * mask
        weight = self.records["weight"].sum(where=mask)
        return np.r_[np.count_nonzero(mask), weight, risk.sum(), linalg.rmatvec(self.X, risk)]


@dataclass(frozen=True)
class Sweeper:
    """The likelihood of the `columns` of `partitions`."""

    partitions: RiskSetPartitions
    columns: Index

    def evaluate(self, predictor: Predictor) -> SweepResult:
        partitions, width = self.partitions, len(self.columns)
        pools = np.zeros((len(partitions), POOL_COUNT, _SUMS + width))
        exposure = np.zeros((len(partitions), POOL_COUNT))
        loss, gradient = 0.0, np.zeros(width)
        carried = np.zeros(_SUMS + width)  # the rows of later partitions that are at risk in this one
        for index in self._track_partitions(step=-1):
            chunk, pooled_chunks = self._read_partition(index, predictor)
            entering = chunk.pool_rows(chunk.link == ENTRY_RECORD)
            continuing = chunk.pool_rows(chunk.link == AT_RISK_EARLIER)
            pools[index, 0] = _subtract_pool(carried, entering)
            for pooled in pooled_chunks:
                entering += pooled.pool_rows(pooled.link == ENTRY_RECORD)
                continuing += pooled.pool_rows(pooled.link == AT_RISK_EARLIER)
                pools[index, 0] += pooled.pool_rows(~pooled.event & (pooled.link != ENTRY_RECORD))
                pools[index, 1] += pooled.pool_rows(pooled.event)
                loss -= linalg.dot(pooled.event_weight, pooled.eta)
                gradient -= linalg.rmatvec(pooled.X, pooled.event_weight)
            _, point = self._evaluate_partition(index, chunk, pools[index])
            point.gradient[-POOL_COUNT:] = point.curvature[-POOL_COUNT:]  # the pooled events were counted above
            loss += point.loss
            gradient += linalg.rmatvec(chunk.padded, point.gradient)
            exposure[index] = _divide_by_pool_risk(point.curvature[:, None], point)[:, 0]
            has_stratum_start = partitions.is_stratum_start[partitions.get_set_slice(index)].any()
            carried = continuing if has_stratum_start else continuing + _subtract_pool(carried, entering)
        return SweepResult(predictor, loss, gradient, pools, exposure)

    def compute_information(self, sweep: SweepResult) -> Matrix:
        information = np.zeros((len(self.columns), len(self.columns)))
        for index, family, point, chunk, pooled_chunks in self._iterate_partitions(sweep):
            curvature = chunk.risk * self._sum_pool_rates(index, chunk, sweep.exposure[:, :, None])[:, 0]
            extra = np.r_[curvature, -point.curvature[-POOL_COUNT:]]
            information += family.compute_information(chunk.padded, point, extra)
            for pooled in pooled_chunks:
                curvature = pooled.risk * self._sum_pool_rates(index, pooled, sweep.exposure[:, :, None])[:, 0]
                information += linalg.compute_gram(pooled.X, curvature)
        return information

    def compute_score_gram(self, sweep: SweepResult, groups: Index | None, row_count: int) -> Matrix:
        """Return the middle of the sandwich: the Gram matrix of the scores of `groups`, or else of the rows."""
        width, size = len(self.columns), self.partitions.chunk_rows
        gram = np.zeros((width, width))
        if groups is None and self.partitions.record_count == row_count:
            return sum((linalg.compute_gram(scores) for _, scores in self._iterate_scores(sweep)), gram)
        # There can be as many groups as rows, so their scores are sorted on disk too.
        row_counts = np.full(-(-row_count // size), size) if groups is None else np.bincount(groups // size)
        with ScratchSpace(self.partitions.scratch.directory) as scratch:
            buckets = DiskBuckets[np.intp](2 * row_counts, width, np.intp, scratch)
            for rows, scores in self._iterate_scores(sweep):
                bucket_indices, codes = np.divmod(rows if groups is None else groups[rows], size)
                buckets.append_rows(bucket_indices, scores, codes)
            for bucket in range(len(row_counts)):
                sums = (sum_by_group(scores, codes, size) for scores, codes in buckets.read_chunks(bucket, size))
                gram += linalg.compute_gram(sum(sums, np.zeros((size, width))))
        return gram

    def iterate_hazards(self, sweep: SweepResult) -> Iterator[PartitionHazards]:
        for index, family, point, chunk, _ in self._iterate_partitions(sweep):
            weight = family.sets.sum_at_risk(np.r_[chunk.records["weight"], sweep.pools[index, :, _WEIGHT]])
            weight = np.maximum(weight, family.sets.event_weight)
            variance, means = family.compute_hazard_sensitivity(chunk.padded, point)
            yield PartitionHazards(self.partitions.get_set_slice(index), point.hazard, variance, means, weight)

    def iterate_blocks(self) -> Iterator[tuple[Index, Matrix]]:
        """Yield row indices and their covariates, with every row of the study once."""
        for index in self._track_partitions():
            for X, records in self.partitions.read_chunks(index):
                is_main = records["link"] != ENTRY_RECORD
                if is_main.any():
                    yield records["row"][is_main], self._select_columns(X if is_main.all() else X[is_main])

    def _iterate_scores(self, sweep: SweepResult) -> Iterator[tuple[Index, Matrix]]:
        """Yield row indices and their score residuals. Those of a row with two records come in two parts."""
        # For each pool, its exposure and then its drift: a member's score is risk * (drift - exposure * x).
        rates = np.zeros((len(self.partitions), POOL_COUNT, 1 + len(self.columns)))

        def compute_pool_scores(index: int, chunk: Chunk) -> Matrix:
            totals = self._sum_pool_rates(index, chunk, rates)
            return chunk.risk[:, None] * (totals[:, 1:] - totals[:, :1] * chunk.X)

        for index, family, point, chunk, pooled_chunks in self._iterate_partitions(sweep):
            scores = family.compute_score_residuals(chunk.padded, point)
            exposure, pool_means = sweep.exposure[index, :, None], chunk.padded[-POOL_COUNT:]
            rates[index] = np.c_[exposure, _divide_by_pool_risk(scores, point) + exposure * pool_means]
            if not self.partitions.is_oversized(index):
                yield chunk.records["row"], scores[:-POOL_COUNT] + compute_pool_scores(index, chunk)
                continue
            mean = family.compute_risk_set_means(chunk.padded, point)[0]
            rates[index, 1, 1:] -= pool_means[1] - mean
            for pooled in pooled_chunks:
                event_scores = pooled.event_weight[:, None] * (pooled.X - mean)
                yield pooled.records["row"], compute_pool_scores(index, pooled) + event_scores

    def _sum_pool_rates(self, index: int, chunk: Chunk, rates: Matrix) -> Matrix:
        """Return, for each row of `chunk`, the sum of `rates` over the partitions and pools of which it is a member."""
        suffix_sums = np.zeros((index + 1, rates.shape[2]))
        suffix_sums[:-1] = np.cumsum(rates[:index, 0][::-1], axis=0)[::-1]
        totals = suffix_sums[chunk.records["pooled_from"]]
        return totals + rates[index][chunk.event.astype(np.intp)] if self.partitions.is_oversized(index) else totals

    def _iterate_partitions(
        self, sweep: SweepResult
    ) -> Iterator[tuple[int, CoxFamily, CoxPoint, Chunk, Iterator[Chunk]]]:
        """Evaluate the partitions from first to last, with the pools of `sweep`."""
        for index in self._track_partitions():
            chunk, pooled_chunks = self._read_partition(index, sweep.predictor)
            yield index, *self._evaluate_partition(index, chunk, sweep.pools[index]), chunk, pooled_chunks

    def _read_partition(self, index: int, predictor: Predictor) -> tuple[Chunk, Iterator[Chunk]]:
        """Return the rows that the family gets individually, and those to be pooled. One of the two is empty."""
        stored = self.partitions.read_chunks(index, POOL_COUNT)
        chunks = (Chunk(self._select_columns(X), records, predictor) for X, records in stored)
        if self.partitions.is_oversized(index):
            return Chunk(np.empty((POOL_COUNT, len(self.columns))), np.empty(0, RECORD_DTYPE), predictor), chunks
        return next(chunks), iter(())

    def _evaluate_partition(self, index: int, chunk: Chunk, pools: Matrix) -> tuple[CoxFamily, CoxPoint]:
        """Return the partition's family and its point. The means of `pools` are written to `chunk.padded`."""
        partitions, records, risk = self.partitions, chunk.records, pools[:, _RISK]
        is_stratum_start = partitions.is_stratum_start[partitions.get_set_slice(index)]
        is_oversized = partitions.is_oversized(index)
        chunk.padded[-POOL_COUNT:] = pools[:, _SUMS:] / np.where(risk > 0, risk, 1.0)[:, None]
        last_stratum_start = int(np.flatnonzero(is_stratum_start).max(initial=0))
        first = np.concatenate((records["first"], (last_stratum_start, 0)), dtype=np.intp)
        last = np.concatenate((records["last"], (len(is_stratum_start), int(is_oversized))), dtype=np.intp)
        event, weight = np.r_[chunk.event, False, is_oversized], np.r_[records["weight"], risk]
        family = CoxFamily(PartitionRiskSets(partitions, index, first, last, event, weight), partitions.efron)
        return family, family.evaluate(np.r_[chunk.eta, np.zeros(POOL_COUNT)])

    def _select_columns(self, X: Matrix) -> Matrix:
        return X if len(self.columns) == X.shape[1] else X.take(self.columns, axis=1)

    def _track_partitions(self, step: int = 1) -> Iterator[int]:
        return progress.track_items(range(len(self.partitions))[::step], "Fitting: a pass over the rows")


def _subtract_pool(pool: Vector, removed: Vector) -> Vector:
    """Return `pool` less `removed`, without the rounding error that would remain in an empty pool."""
    difference = pool - removed
    if difference[_COUNT] == 0:
        difference[_WEIGHT:] = 0
    elif difference[_RISK] <= 0:
        difference[_RISK:] = 0
    return difference


def _divide_by_pool_risk(values: Matrix, point: CoxPoint) -> Matrix:
    """Return the pools' rows of `values` per unit of risk."""
    risk = point.risk[-POOL_COUNT:, None]
    return values[-POOL_COUNT:] / np.where(risk > 0, risk, 1.0)
