"""Covariate distributions. Each `draw_` function returns a matrix whose columns have mean 0 and variance 1."""

from functools import cache

import numpy as np
import pandas as pd

from .options import DATA_DIRECTORY


def draw_normal(rng, row_count, width):
    return rng.standard_normal((row_count, width))


def build_autoregressive_covariance(width):
    return 0.7 ** np.abs(np.subtract.outer(np.arange(width), np.arange(width)))


def draw_correlated(rng, row_count, width):
    return draw_normal(rng, row_count, width) @ np.linalg.cholesky(build_autoregressive_covariance(width)).T


def draw_binary(rng, row_count, width, prevalence_range=(0.1, 0.5)):
    prevalence = rng.uniform(*prevalence_range, width)
    return ((rng.random((row_count, width)) < prevalence) - prevalence) / np.sqrt(prevalence * (1 - prevalence))


def draw_rare_binary(rng, row_count, width):
    return draw_binary(rng, row_count, width, (0.02, 0.05))


def draw_heavy_tailed(rng, row_count, width):
    return rng.standard_t(3, (row_count, width)) / np.sqrt(3)


def draw_log_normal(rng, row_count, width):
    return (np.exp(draw_normal(rng, row_count, width)) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))


def draw_zero_inflated(rng, row_count, width):
    """Zero in 70% of rows and otherwise exponential, before standardisation."""
    return (rng.exponential(size=(row_count, width)) * (rng.random((row_count, width)) < 0.3) - 0.3) / np.sqrt(0.51)


@cache
def read_table(name):
    return pd.read_csv(DATA_DIRECTORY / name)


def standardize_columns(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


def draw_nki70(rng, row_count, width):
    """All 144 patients and 70 genes. Further rows repeat those patients."""
    return np.resize(standardize_columns(read_table("nki70/nki70.csv").iloc[:, -width:].to_numpy()), (row_count, width))


def draw_mice(rng, row_count, width):
    """Random animals, and SNPs spaced evenly along the genome."""
    snps = read_table("mice/mice_snps.csv.gz")
    step = snps.shape[1] // width
    X = snps.iloc[:, rng.integers(step) + step * np.arange(width)].to_numpy(float)
    return rng.permutation(standardize_columns(X))[:row_count]
