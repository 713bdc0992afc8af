"""Recognise genotypes, and measure how far along the genome they are correlated."""

import numpy as np
import pandas as pd

from outlast.inference.screening.inputs import ScreeningData
from outlast.inference.screening.terms import TermReader
from outlast.numerics.arrays import Index, Matrix

MIN_VARIANTS = 50  # of a PLINK table; fewer cannot measure relatedness
MIN_GENOTYPE_COLUMNS = 100  # of any other table; fewer could be ordinal scores
MIN_SAMPLED_COLUMNS, MAX_SAMPLED_COLUMNS = 20, 1000
MAX_SAMPLED_CELLS = 10_000_000
MIN_BOUNDED_SHARE = 0.9  # of the columns, with all values from 0 to 2
MIN_HOMOZYGOUS_SHARE = 0.2  # of the columns, with a value near 2; rare variants have none, like indicators
MAX_DOSAGE_ERROR = 0.25
MIN_NEAR_INTEGER_SHARE = 2 / 3  # of the values; for uniform ones it is 1 / 2
LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
MAX_LAG_SHARE = 0.05  # of the columns, so that most of them stay in the kinship
MIN_LINKAGE_RATIO = 2.0  # of the mean squared correlation of linked columns to that of distant ones


def has_genotypes(data: ScreeningData, reader: TermReader) -> bool:
    """Return whether the screened terms include many PLINK variants, or are nearly all allele counts or dosages."""
    if data.variants is not None and data.variants["chromosome"].count() >= MIN_VARIANTS:
        return True
    if len(data.screened) < MIN_GENOTYPE_COLUMNS:
        return False
    positions = _sample_indices(len(data.screened), max(MAX_SAMPLED_CELLS // data.row_count, MIN_SAMPLED_COLUMNS))
    terms = reader.read_terms(data.screened[positions].tolist())
    X = terms.X[:, terms.spans[:, 1] - 1]
    maximum = np.fmax.reduce(X)
    is_bounded = ~((np.fmin.reduce(X) < 0) | (maximum > 2))
    is_homozygous = is_bounded & (maximum >= 2 - MAX_DOSAGE_ERROR)
    if is_bounded.mean() < MIN_BOUNDED_SHARE or is_homozygous.mean() < MIN_HOMOZYGOUS_SHARE:
        return False
    values = X[~np.isnan(X) & is_bounded]
    return bool(np.mean(np.abs(values - values.round()) <= MAX_DOSAGE_ERROR) >= MIN_NEAR_INTEGER_SHARE)


def order_by_position(data: ScreeningData) -> Index:
    """Return the terms' indices, with any PLINK variants sorted by position. Other terms keep their index."""
    order = np.arange(len(data.screened))
    if data.variants is not None:
        chromosomes = pd.factorize(data.variants["chromosome"])[0]
        indices = np.flatnonzero(chromosomes >= 0)
        order[indices] = indices[np.lexsort((data.variants["position"].to_numpy(float)[indices], chromosomes[indices]))]
    return order


def estimate_linkage_range(X: Matrix, columns: Index) -> int:
    """Return the greatest lag within `columns` up to which they are much more correlated than distant ones are.

    `X` is standardised. The result is 0 if the order of `columns` is unrelated to their correlation.
    """
    lags = [lag for lag in LAGS if lag <= MAX_LAG_SHARE * len(columns)]
    indices = _sample_indices(len(columns))
    sampled = X.take(columns[indices], axis=1)

    def compute_mean_square(lag: int) -> float:
        shifted = X.take(columns.take(indices + lag, mode="wrap"), axis=1)
        return float(np.mean(np.einsum("ij,ij->j", sampled, shifted) ** 2))

    background = np.mean([compute_mean_square(len(columns) * tenths // 10) for tenths in (3, 4, 5)])
    linkage_range = 0
    for lag in lags:
        if compute_mean_square(lag) < MIN_LINKAGE_RATIO * background:
            break
        linkage_range = lag
    return linkage_range


def _sample_indices(count: int, max_count: int = MAX_SAMPLED_COLUMNS) -> Index:
    """Return evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count, MAX_SAMPLED_COLUMNS)).round().astype(np.intp)
