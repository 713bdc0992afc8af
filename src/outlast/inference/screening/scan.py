"""A score scan: one null fit, score tests in blocks of columns, a saddlepoint in the tail, and refits of the top hits.

Only the results grow with the number of columns. The blocks do not depend on the number of threads.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from outlast import progress
from outlast.inference.saddlepoint import compute_count_p, compute_saddlepoint_p
from outlast.inference.screening.columns import (
    ColumnBlock,
    Moments,
    SampleMap,
    build_sample_map,
    wrap_genotypes,
    wrap_values,
)
from outlast.inference.screening.inputs import ScreeningData
from outlast.inference.screening.null_model import build_null_model
from outlast.inference.screening.p_values import NullChecks
from outlast.inference.screening.results import TermResults, fit_and_test_terms
from outlast.inference.screening.scores import TILE_WIDTH, Scores, compute_scores
from outlast.inference.screening.tails import group_score_terms
from outlast.inference.screening.terms import TermReader
from outlast.io.tables.genotypes import BedColumns, GenotypeTable
from outlast.numerics.arrays import Index, Vector
from outlast.numerics.parallel import map_in_parallel

MIN_SADDLEPOINT_Z = 2.0  # below it, the normal approximation is used
MAX_NORMAL_ERROR = 0.01  # relative, of a p-value; likewise
MIN_CARRIER_EVENTS = 10  # expected under the null, for an estimate without a refit
MAX_APPROXIMATE_EFFECT = 0.25  # per standard deviation, likewise
MAX_DENSE_CELLS = 1 << 23  # of a block, at 8 bytes each
MAX_PACKED_CELLS = 1 << 26  # of a block, at 2 bits each
MIN_BLOCK_WIDTH, MAX_BLOCK_WIDTH = 16, 2048


class ScanDetails(NamedTuple):
    """One entry per term, for the outcome in `ScreeningData`. A term of several columns has only `is_refitted`.

    Attributes:
        carrier_events: The information over the squared skew. For a rare variant, its carriers' expected events.
    """

    score: Vector
    score_variance: Vector
    mean: Vector
    carrier_events: Vector
    is_refitted: Vector


class ScoreScan:
    """Tests the columns `data.screened`. `names`, `results`, `details` and `notes` are complete after `run`."""

    def __init__(self, data: ScreeningData, reader: TermReader, checks: NullChecks) -> None:
        self._data, self._reader, self._checks = data, reader, checks
        self._null = build_null_model(data, checks.fit)
        self._row_map = build_sample_map(self._null.order, data.row_count)
        self._residual_squares = float(np.sum(checks.fit.gradient**2))
        residuals = checks.fit.gradient / checks.fit.gradient.std()
        self._residual_skewness, self._residual_kurtosis = abs(np.mean(residuals**3)), np.mean(residuals**4)
        self._probability = float(np.average(self._null.stratum_probability, weights=self._null.stratum_weight))
        self.names = [reader.frame.names[index] for index in data.screened.tolist()]
        self.results = TermResults(*np.full((len(TermResults._fields), len(self.names)), np.nan))
        self.details = ScanDetails(*np.full((len(ScanDetails._fields), len(self.names)), np.nan))
        self.details.is_refitted[:] = False
        self.notes: list[str] = []

    def run(self) -> None:
        blocks = list(self._list_blocks())
        with progress.track_task("Scanning", len(self.names)) as task:

            def test_block(block: tuple[Callable[[Index], list[str]], Index]) -> list[str]:
                test_terms, positions = block
                notes = test_terms(positions)
                task.completed += len(positions)
                return notes

            self.notes = [note for notes in map_in_parallel(test_block, blocks) for note in notes]

    def refit_top_terms(self, count: int) -> None:
        """Replace the estimates of the terms with the `count` smallest p-values by those of full fits.

        `p` stays, since the likelihood-ratio test is conservative for a rare variant.
        """
        top = np.argsort(self.results.p, kind="stable")[: min(count, np.count_nonzero(~np.isnan(self.results.p)))]
        top = np.sort(top[self.details.is_refitted[top] == 0])
        for positions in progress.track_items(self._split_dense(top), "Refitting the top hits"):
            terms = self._reader.read_terms(self._data.screened[positions].tolist())
            refits = fit_and_test_terms(self._data, terms, self._checks)[0]
            is_estimable = ~np.isnan(refits.p)  # it may be collinear in the rows where it is not missing
            coef, p = np.where(is_estimable, refits.coef, np.nan), self.results.p[positions]
            _store_fields(self.results, positions, refits._replace(coef=coef, p=p, df=np.ones(len(p))))
            self.details.is_refitted[positions] = is_estimable

    def _list_blocks(self) -> Iterator[tuple[Callable[[Index], list[str]], Index]]:
        """Yield each block's positions among the terms, after the function that tests them and returns notes."""
        screened, table = self._data.screened, self._reader.frame.drop_columns([])
        is_dense = np.ones(len(screened), dtype=bool)
        if isinstance(table, GenotypeTable):
            is_numeric = ~np.isin(screened, list(self._reader.category_indices))
            for columns in table.locate_variants(screened):
                file = columns.file
                sample_map = build_sample_map(file.rows[self._null.order], file.sample_count)
                test_terms = partial(self._test_genotypes, columns, sample_map)
                positions = np.flatnonzero(is_numeric & (columns.offsets >= 0))
                is_dense[positions] = False
                width = np.clip(MAX_PACKED_CELLS // file.sample_count, TILE_WIDTH, MAX_BLOCK_WIDTH)
                yield from ((test_terms, part) for part in _split_positions(positions, width))
        yield from ((self._test_values, part) for part in self._split_dense(np.flatnonzero(is_dense)))

    def _split_dense(self, positions: Index) -> list[Index]:
        width = np.clip(MAX_DENSE_CELLS // self._data.row_count, MIN_BLOCK_WIDTH, MAX_BLOCK_WIDTH)
        return _split_positions(positions, width)

    def _test_genotypes(self, columns: BedColumns, sample_map: SampleMap, positions: Index) -> list[str]:
        self._test_columns(positions, *wrap_genotypes(columns.file.read_words(columns.offsets[positions]), sample_map))
        swapped = positions[columns.is_swapped[positions]]
        self.results.coef[swapped] *= -1
        self.details.score[swapped] *= -1
        self.details.mean[swapped] = 2 - self.details.mean[swapped]
        return []

    def _test_values(self, positions: Index) -> list[str]:
        terms = self._reader.read_terms(self._data.screened[positions].tolist())
        for position, name in zip(positions.tolist(), terms.names, strict=True):
            self.names[position] = name
        is_single = terms.widths == 1
        X = terms.X if is_single.all() else terms.X[:, terms.spans[is_single, 0]]
        self._test_columns(positions[is_single], *wrap_values(X, self._row_map))
        if not is_single.all():  # a joint score test has no correction for a rare level
            categories = terms._replace(spans=terms.spans[~is_single])
            results = fit_and_test_terms(self._data, categories, self._checks)[0]
            _store_fields(self.results, positions[~is_single], results)
            self.details.is_refitted[positions[~is_single]] = ~np.isnan(results.p)
        return terms.notes

    def _test_columns(self, positions: Index, block: ColumnBlock, moments: Moments) -> None:
        scores = compute_scores(self._null, block, moments)
        score, information, _ = scores
        df = np.where(np.isnan(information), np.nan, 1.0)
        residual_df = np.full(len(df), self._data.row_count - self._checks.fit.rank - 1.0)
        skew = moments.third_moment / np.maximum(moments.variance, 1e-300)
        carrier_events = information / np.maximum(skew**2, 1e-100)
        if self._data.family == "linear":
            residual_df[residual_df < 1] = np.nan
            dispersion = np.maximum((self._residual_squares - score**2 / information) / residual_df, 1e-300)
            coef, se = score / information, np.sqrt(dispersion / information)
            p = fdtrc(1, residual_df, (coef / se) ** 2)
            null_dispersion = self._residual_squares / self._data.row_count
        else:
            null_dispersion = self._checks.inflation
            coef, variance = _approximate_fits(score, information, skew * (1 - 2 * self._probability))
            is_accurate = (carrier_events >= MIN_CARRIER_EVENTS) & (np.abs(skew * score / information) < 1)
            is_accurate &= coef**2 * moments.variance <= MAX_APPROXIMATE_EFFECT**2
            coef, se = np.where(is_accurate, [coef, np.sqrt(variance * null_dispersion)], np.nan)
            p = chdtrc(1, score**2 / information / null_dispersion)
        self._refine_tail(block, moments, scores, score / np.sqrt(information * null_dispersion), p)
        sd = np.sqrt(moments.variance)
        _store_fields(self.results, positions, (coef, se, p, p, sd, df, residual_df, moments.row_count))
        mean = np.where(moments.row_count > 0, moments.mean, np.nan)
        _store_fields(self.details, positions, (score * df, information * null_dispersion, mean, carrier_events, 0.0))

    def _refine_tail(self, block: ColumnBlock, moments: Moments, scores: Scores, z: Vector, p: Vector) -> None:
        """Replace `p` by the saddlepoint approximation where the standardised score `z` is not nearly normal."""
        cumulants = self._checks.cumulants
        if self._data.family == "linear" and cumulants is None:
            return
        # The leading terms of the Edgeworth series give the normal p-value's relative error.
        kurtosis = moments.fourth_moment / np.maximum(moments.variance, 1e-300) / scores.information
        if cumulants is None:  # kurtosis bounds the squared skewness, whose first-order term cancels between the tails
            error = kurtosis * (z**6 / 72 + z**4 / 24)
        else:
            error = np.sqrt(kurtosis) * self._residual_skewness * np.abs(z) ** 3 / 6
            error += kurtosis * self._residual_kurtosis * z**4 / 24
        for j in np.flatnonzero((np.abs(z) > MIN_SADDLEPOINT_Z) & (error > MAX_NORMAL_ERROR)).tolist():
            x, weight, probability = group_score_terms(
                self._null, block, j, scores.projection[j], scores.information[j]
            )
            if cumulants is None:
                p[j] = compute_count_p(x, weight, probability, z[j])
            else:
                p[j] = compute_saddlepoint_p(x[:, None], z[j : j + 1], cumulants, weight[:, None])[0]


def _approximate_fits(score: Vector, information: Vector, skew: Vector) -> tuple[Vector, Vector]:
    """Return the estimate and its variance if the information grows as exp(skew * coef), as for a rare exposure."""
    step = score / information
    growth = np.maximum(skew * step, -1 + 1e-9)
    factor = np.divide(np.log1p(growth), growth, out=np.ones(len(step)), where=growth != 0)
    return step * factor, 1 / (information * (1 + growth))


def _split_positions(positions: Index, max_width: int) -> list[Index]:
    width = max_width - max_width % (TILE_WIDTH if max_width >= TILE_WIDTH else MIN_BLOCK_WIDTH)
    return [positions[start : start + width] for start in range(0, len(positions), width)]


def _store_fields(target: tuple[Vector, ...], positions: Index, fields: tuple[Vector | float, ...]) -> None:
    for destination, values in zip(target, fields, strict=True):
        destination[positions] = values
