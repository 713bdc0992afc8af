"""The selection of the codes that become covariates, and the columns that each gives."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast.data.cohort.summaries import DENSE_CODE_SUMMARIES, SPARSE_CODE_SUMMARIES, VALUE_SUMMARIES, Summary
from outlast.numerics.arrays import Index

MAX_NUMBERS = 256
MAX_CODES = 50_000
MAX_DESCRIPTION_LENGTH = 60
HISTORY_LENGTH = "time since first record"


@dataclass(frozen=True)
class HistoryVocabulary:
    """What the training subjects determine about the summaries of a row's history.

    Attributes
    ----------
    window, window_seconds
        The length of the recent past, as text such as "12 hours" and in seconds.
    series
        The numbers that are measured repeatedly, and so have more summaries than their last value.
    binary_numbers
        The numbers with at most two values, whose slope a regression does not get by default.
    dense_codes, timed_codes
        The codes with `DENSE_CODE_SUMMARIES`, and with `SPARSE_CODE_SUMMARIES`.
    limits
        The range of a number's plausible values. Others are ignored.
    parents
        The parents of each code, where both are in the vocabulary.
    groups
        The codes that are parents.
    """

    window: str
    window_seconds: int
    series: tuple[str, ...]
    binary_numbers: tuple[str, ...]
    dense_codes: tuple[str, ...]
    timed_codes: tuple[str, ...]
    limits: dict[str, tuple[float, float]]
    parents: dict[str, tuple[str, ...]]
    groups: tuple[str, ...]


class Columns(NamedTuple):
    """Each column's `Summary`, and its `source`: an index into the numbers and then codes, or -1 for a row's own."""

    source: Index
    summary: Index


@dataclass(frozen=True)
class Vocabulary:
    """The covariates of a cohort. Codes are in order of decreasing frequency.

    The columns are `row_columns`, `numbers`, their and the codes' dense summaries, `codes`, and sparse summaries.

    Attributes
    ----------
    row_columns : tuple of str
        Covariates that are columns of the table of rows, such as age.
    numbers : tuple of str
        Codes whose value is a covariate.
    codes : tuple of str
        Codes whose presence is a covariate. This includes any of `numbers` that often occur without a value.
    descriptions : dict
        The description of each code that has one.
    history : HistoryVocabulary or None
        None if the rows have a `lookback`, and so no summaries.
    """

    row_columns: tuple[str, ...]
    numbers: tuple[str, ...]
    codes: tuple[str, ...]
    descriptions: dict[str, str]
    history: HistoryVocabulary | None = None

    @classmethod
    def from_counts(cls, counts: pd.DataFrame, row_columns: tuple[str, ...], min_count: int) -> Vocabulary:
        """Select the codes in at least `min_count` training rows or subjects. `counts` is vocabulary.parquet."""
        min_count = max(min_count, 1)
        counts = counts.set_index("code")
        numbers = counts["with_value"][counts["with_value"] >= min_count].nlargest(MAX_NUMBERS).index
        totals = counts.iloc[:, 0]
        without_value = counts.get("without_value", totals - counts["with_value"])
        presence_counts = totals.mask(counts.index.isin(numbers), without_value)
        codes = presence_counts[presence_counts >= min_count].nlargest(MAX_CODES).index
        descriptions = counts["description"][numbers.union(codes)].str[:MAX_DESCRIPTION_LENGTH]
        return cls(row_columns, tuple(numbers), tuple(codes), descriptions[descriptions != ""].to_dict())

    def without_limits(self) -> Vocabulary:
        """Return the vocabulary with every value counted as plausible."""
        return self if self.history is None else replace(self, history=replace(self.history, limits={}))

    @cached_property
    def columns(self) -> Columns:
        number_indices = {code: index for index, code in enumerate(self.numbers)}
        code_indices = {code: index for index, code in enumerate(self.codes, len(self.numbers))}
        dense = [(-1, Summary.LAST)] * len(self.row_columns) + [(j, Summary.LAST) for j in number_indices.values()]
        sparse = [(j, Summary.EVER) for j in code_indices.values()]
        if (history := self.history) is not None:
            dense.append((-1, Summary.TIME_SINCE))
            dense += [(number_indices[code], summary) for code in history.series for summary in VALUE_SUMMARIES]
            dense += [(code_indices[code], summary) for code in history.dense_codes for summary in DENSE_CODE_SUMMARIES]
            sparse += [(code_indices[code], item) for code in history.timed_codes for item in SPARSE_CODE_SUMMARIES]
        return Columns(*np.array(dense + sparse, np.intp).reshape(-1, 2).T)

    @cached_property
    def dense_count(self) -> int:
        """The number of columns that can be missing, which come first."""
        return int(np.count_nonzero(self.columns.summary < Summary.EVER))

    @cached_property
    def base_indices(self) -> Index:
        """For each column, the column of its code's last value or presence. A row's own column is its own base."""
        source, summary = self.columns
        is_base = (source >= 0) & np.isin(summary, (Summary.LAST, Summary.EVER))
        return np.where(source < 0, np.arange(len(source)), np.append(np.flatnonzero(is_base), 0)[source])

    @cached_property
    def sources(self) -> tuple[str | None, ...]:
        """The code from which each column is made, or None for a row's own."""
        codes = (*self.numbers, *self.codes, None)
        return tuple(codes[index] for index in self.columns.source)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A unique name for each covariate, in column order."""
        names = dict.fromkeys(self.row_columns)
        for codes, suffix in ((self.numbers, " (value)"), (self.codes, " (no value)")):
            for code in codes:
                _add_name(names, f"{self.descriptions[code]} [{code}]" if code in self.descriptions else code, suffix)
        if self.history is None:
            return tuple(names)
        base_names = list(names)[len(self.row_columns) :]
        labels = [_describe_summary(summary, self.history.window) for summary in Summary]
        result = list(self.row_columns)
        for source, summary in np.transpose(self.columns)[len(result) :].tolist():
            if summary in (Summary.LAST, Summary.EVER):
                result.append(base_names[source])
            else:
                name = HISTORY_LENGTH if source < 0 else f"{base_names[source]} ({labels[summary]})"
                result.append(_add_name(names, name, " (summary)"))
        return tuple(result)


def _add_name(names: dict[str, None], name: str, suffix: str) -> str:
    while name in names:
        name += suffix
    names[name] = None
    return name


def _describe_summary(summary: Summary, window: str) -> str:
    label = f"slope per {window}" if summary == Summary.SLOPE else summary.name.lower().replace("_", " ")
    is_recent = label.startswith("recent ") or summary == Summary.RECENCY
    return f"{label.removeprefix('recent ')}, last {window}" if is_recent else label
