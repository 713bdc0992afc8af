"""Permutation importance and partial dependence of a deep model, by covariate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from outlast import progress
from outlast.data.cohort import Vocabulary
from outlast.data.cohort.summaries import LEVEL_SUMMARIES, SLOPE_SUMMARIES, Summary
from outlast.data.outcome import Outcome
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns
from outlast.models.deep.model import DeepModel
from outlast.models.deep.preprocessing import Covariates, Preprocessor
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

MAX_PERMUTED_CODES = 100  # the most frequent
MAX_COHORT_ROWS = 10_000  # sampled at random


class InputGroups(NamedTuple):
    """The covariates as the user knows them. In a cohort, all summaries of one code are one covariate.

    `variables` and `codes` have the index in `names` of each of the encoder's variables and of each column of codes.
    """

    names: Sequence[str]
    variables: Index
    codes: Index
    summaries: Index  # of each variable

    @classmethod
    def from_preprocessor(cls, preprocessor: Preprocessor, names: Sequence[str] = ()) -> InputGroups:
        """For a table or a sparse matrix, or for a cohort's covariates with their `names`."""
        variables, codes = np.argsort(preprocessor.table_order), np.arange(preprocessor.layout.code_count)
        summaries = np.full(len(variables), Summary.LAST)
        if names:
            variables = preprocessor.dense_columns if len(preprocessor.dense_columns) else variables
            return cls(names, variables, len(names) - len(codes) + codes, summaries)
        if len(codes):
            return cls([f"x{index}" for index in codes], preprocessor.dense_columns[variables], codes, summaries)
        return cls(_list_variable_names(preprocessor, preprocessor.table_order), variables, codes, summaries)

    @classmethod
    def from_vocabulary(cls, preprocessor: Preprocessor, vocabulary: Vocabulary) -> InputGroups:
        _, variables, codes, _ = cls.from_preprocessor(preprocessor, vocabulary.names)
        bases, groups = np.unique(vocabulary.base_indices, return_inverse=True)
        names = [vocabulary.names[index] for index in bases]
        return cls(names, groups[variables], groups[codes], vocabulary.columns.summary[variables])

    def sum_columns(self, contributions: Matrix | sparse.csr_array) -> Matrix | sparse.csr_array:
        """Add up the columns of each covariate. `contributions` has the variables' and then the codes'."""
        groups = np.r_[self.variables, self.codes]
        entries = np.ones(len(groups)), (np.arange(len(groups)), groups)
        return contributions @ sparse.csr_array(entries, shape=(len(groups), len(self.names)))


def compute_importance(
    model: DeepModel, X: Covariates, y: Outcome, repeats: int, rng: np.random.Generator, groups: InputGroups
) -> pd.DataFrame:
    if not isinstance(repeats, int) or repeats < 1 or len(y) < 2:
        raise InputError("Shuffling needs two or more rows, and repeats of 1 or more.")
    targets = model.timeline.build_targets(y)
    subject = np.arange(len(y)) if y.subject is None else y.subject
    reference = model.compute_log_likelihood(X, targets)

    def compute_decrease(group: int, sources: list[Index]) -> Vector:
        tables = (_move_rows(X, groups.variables == group, groups.codes == group, source) for source in sources)
        return reference - np.mean([model.compute_log_likelihood(table, targets) for table in tables], axis=0)

    permuted = groups.variables.tolist()
    if X.codes is not None:
        counts = np.zeros(len(groups.names), np.intp)
        np.maximum.at(counts, groups.codes, np.bincount(X.codes.tocsr().indices, minlength=len(groups.codes)))
        permuted += [index for index in np.argsort(-counts, kind="stable")[:MAX_PERMUTED_CODES] if counts[index]]
    rows = []
    for group in progress.track_items(list(dict.fromkeys(permuted)), "Shuffling covariates"):
        levels = X.dense_values[:, (groups.variables == group) & np.isin(groups.summaries, LEVEL_SUMMARIES)]
        is_missing = np.isnan(levels).all(axis=1) & bool(levels.shape[1])
        sources = [_permute_observed(is_missing, rng) for _ in range(repeats)]
        total = value = compute_decrease(group, sources)
        if is_missing.any():
            total = compute_decrease(group, [_permute_missingness(source, is_missing, rng) for source in sources])
        se = np.linalg.norm(np.bincount(subject, total - total.mean())) / len(y)
        rows.append((groups.names[group], value.mean(), total.mean() - value.mean(), total.mean(), se))
    result = pd.DataFrame(rows, columns=["covariate", "value", "missingness", "total", "se"]).set_index("covariate")
    return result.sort_values("total", ascending=False, kind="stable")


def compute_effect(
    model: DeepModel, X: Covariates, name: str, values: ArrayLike, times: Vector, groups: InputGroups
) -> pd.DataFrame:
    """A cohort's number is set to the same value throughout each row's history."""
    is_level = np.isin(groups.summaries, LEVEL_SUMMARIES)
    candidates = np.unique(groups.variables[is_level])
    name_index = columns.NameIndex([groups.names[index] for index in candidates])
    group = candidates[name_index.require(name, " among the covariates")]
    is_level &= groups.variables == group
    labels = list(np.atleast_1d(np.array(values, dtype=object)))
    if (levels := model.preprocessor.encoder.variables[is_level.argmax()].levels) is None:
        encoded = columns.read_numbers(labels, name)
    else:
        codes = columns.encode_known_levels(pd.Series(labels, dtype=object), name, levels)
        encoded = np.where(codes < 0, np.nan, codes)
    if not X.row_count or np.isinf(encoded).any():
        raise InputError("An effect needs rows to average over, and finite values.")
    table = X.dense_values.copy()
    table[:, (groups.variables == group) & np.isin(groups.summaries, (*SLOPE_SUMMARIES, Summary.SD))] = 0.0
    mean_curves = []
    for value in encoded:
        table[:, is_level] = value
        mean_curves.append(np.exp(model.compute_log_survival(X._replace(values=table), times)).mean(axis=0))
    return pd.DataFrame(mean_curves, pd.Index(labels, name=groups.names[group]), pd.Index(times, name="time"))


def _list_variable_names(preprocessor: Preprocessor, indices: Index) -> list[str]:
    return [preprocessor.encoder.variables[index].name for index in indices]


def _permute_observed(is_missing: Mask, rng: np.random.Generator) -> Index:
    """Return the row from which each row takes its value."""
    sources = np.arange(len(is_missing))
    sources[~is_missing] = rng.permutation(sources[~is_missing])
    return sources


def _permute_missingness(sources: Index, was_missing: Mask, rng: np.random.Generator) -> Index:
    """Rows that stay observed keep their `sources`, so the comparison with those is paired."""
    is_missing = rng.permutation(was_missing)
    gaining, losing = was_missing & ~is_missing, is_missing & ~was_missing
    result = sources.copy()
    result[gaining], result[losing] = sources[losing], sources[gaining]
    return result


def _move_rows(X: Covariates, variables: Mask, codes: Mask, sources: Index) -> Covariates:
    """Give each row the `variables` and `codes` of its row in `sources`, which is a permutation."""
    values = X.dense_values.copy()
    values[:, variables] = values[:, variables][sources]
    if X.codes is None or not codes.any():
        return X._replace(values=values)
    entries = sparse.coo_array(X.codes)
    rows = np.where(codes[entries.col], np.argsort(sources)[entries.row], entries.row)
    return Covariates(values, sparse.csr_array((entries.data, (rows, entries.col)), shape=entries.shape))
