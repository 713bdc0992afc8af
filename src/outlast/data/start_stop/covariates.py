"""Time-varying covariates: when each changes, and its value in each row."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from outlast.data.start_stop.records import Records, read_values
from outlast.data.start_stop.subjects import Subjects
from outlast.data.start_stop.timeline import Timeline, find_latest
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask


@dataclass(frozen=True)
class Covariate:
    """A record at time t applies on (t + lag, t + lag + expiry].

    The column `name` holds the latest value of `records`, whether any of them applies, or how many do.
    """

    name: str
    kind: Literal["value", "indicator", "count"]
    records: Records
    subjects: Subjects
    lag: float
    expiry: float
    lag_baseline: bool
    fill_value: object = None

    @cached_property
    def effective(self) -> Timeline:
        """When each record takes effect."""
        points = self.records.points
        if self.lag_baseline or not self.lag:
            return points.shift(self.lag)
        is_later = points.time > (self.subjects.entry + self.subjects.tolerance)[points.subject]
        return Timeline(points.subject, points.time + self.lag * is_later)

    @cached_property
    def baseline(self) -> tuple[np.ndarray, Mask] | None:
        """The subjects' own values, which apply from entry to the first record, and the mask of those present."""
        frame = self.subjects.table.frame
        return read_values(frame[self.name]) if self.kind == "value" and self.name in frame else None

    def list_cuts(self) -> list[Timeline]:
        """Return the times at which a record takes effect or, unless a later one has replaced it, expires."""
        if np.isinf(self.expiry):
            return [self.effective]
        subject, time = expiries = self.effective.shift(self.expiry)
        if self.kind != "count":
            is_last = np.diff(subject, append=-1) != 0
            expiries = expiries.select(is_last | (time < np.roll(self.effective.time, -1)))
        if self.baseline is None:
            return [self.effective, expiries]
        baseline_expiries = Timeline(np.arange(len(self.subjects)), self.subjects.entry + self.expiry)
        is_unreplaced = self._find_latest(self.effective, baseline_expiries) < 0
        return [self.effective, expiries, baseline_expiries.select(is_unreplaced & self.baseline[1])]

    def compute_column(self, starts: Timeline) -> np.ndarray | pd.Categorical:
        """Return the value in each row. It depends only on the records at or before the row's start."""
        latest = self._find_latest(self.effective, starts)
        expired = -1 if np.isinf(self.expiry) else self._find_latest(self.effective.shift(self.expiry), starts)
        if self.kind == "count":
            record_counts = np.bincount(self.effective.subject, minlength=len(self.subjects))
            before_first = (np.cumsum(record_counts) - record_counts - 1)[starts.subject]
            return np.maximum(latest, before_first) - np.maximum(expired, before_first)
        is_current = latest > expired
        if self.records.values is None:
            return is_current.astype(np.intp)
        column = np.append(self.records.values, np.nan)[np.where(is_current, latest, -1)]
        if self.baseline is not None:
            limit = (self.subjects.entry + self.expiry - self.subjects.tolerance)[starts.subject]
            column = np.where((latest < 0) & (starts.time < limit), self.baseline[0][starts.subject], column)
        if self.fill_value is not None:
            number = columns.parse_numbers([self.fill_value])[0][0]
            is_numeric = column.dtype != object and not np.isnan(number)
            column = np.where(pd.isna(column), number if is_numeric else np.array(self.fill_value, object), column)
        return column if self.records.dtype is None else _restore_categories(column, self.records.dtype)

    def _find_latest(self, points: Timeline, queries: Timeline) -> Index:
        return find_latest(points, queries, self.subjects.tolerance)


def _restore_categories(column: np.ndarray, dtype: pd.CategoricalDtype) -> pd.Categorical:
    """A value that only the subjects' table or `fill_value` has becomes a leading category."""
    added = pd.Index(pd.unique(column)).dropna().difference(dtype.categories, sort=False)
    return pd.Categorical(column, [*added, *dtype.categories], dtype.ordered)
