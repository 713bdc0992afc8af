"""Everything about the rows of a regression except their covariates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from outlast.data.ordering import compute_row_order, get_outcome_keys
from outlast.data.outcome import Outcome
from outlast.data.periods import Periods
from outlast.data.risk_sets import RiskSets
from outlast.errors import InputError
from outlast.numerics.arrays import Index, Matrix, RowSelection, Vector, are_integers
from outlast.numerics.grouping import factorize_integers

MAX_EXPANDED_ROWS = 5_000_000


class Episodes(NamedTuple):
    """A sample split at the cut points of its `periods`. Episode i is in `periods[i]` of the row `rows[i]`."""

    sample: Sample
    rows: Index
    periods: Index


@dataclass(frozen=True, eq=False)
class Sample:
    """The outcome and the design variables of each row.

    Attributes:
        y: A survival outcome, class codes or a numeric response.
        weights: None if every weight is 1.
        offset: Added to the linear predictor.
        periods: Cut points at which effects change. The likelihood then has one row for each episode.
        robust: Whether covariances are sandwich estimates over `groups`.
        has_precision_weights: Whether `weights` are inverse variances, as in R's `lm`, even if they are integers.
    """

    y: Outcome | Vector
    weights: Vector | None = None
    strata: Index | None = None
    clusters: Index | None = None
    offset: Vector | None = None
    periods: Periods | None = None
    robust: bool = False
    has_precision_weights: bool = False

    def __len__(self) -> int:
        return len(self.y)

    @property
    def outcome(self) -> Outcome:
        """`y` of a survival model."""
        assert isinstance(self.y, Outcome)
        return self.y

    @property
    def response(self) -> Vector:
        """`y` of a model without event times."""
        assert not isinstance(self.y, Outcome)
        return self.y

    @cached_property
    def row_weights(self) -> Vector:
        return np.ones(len(self)) if self.weights is None else self.weights

    @cached_property
    def frequencies(self) -> Vector | None:
        """The weights, if they are counts of patients."""
        if self.weights is None or self.robust or self.has_precision_weights:
            return None
        return self.weights if are_integers(self.weights) else None

    @cached_property
    def subjects(self) -> Index | None:
        """Consecutive subject codes, if any subject has more than one row."""
        if not isinstance(self.y, Outcome) or self.y.subject is None:
            return None
        codes, distinct = factorize_integers(self.y.subject)
        return codes if len(distinct) < len(codes) else None

    @cached_property
    def episodes(self) -> Episodes | None:
        if self.periods is None:
            return None
        y, rows, periods = self.periods.split_outcome(self.outcome)
        return Episodes(replace(self.select_rows(rows), y=y, periods=None), rows, periods)

    @property
    def episode_sample(self) -> Sample:
        """The rows of the likelihood: the episodes or, without `periods`, this sample."""
        return self if self.episodes is None else self.episodes.sample

    @property
    def episode_rows(self) -> Index | slice:
        """The row that each row of `episode_sample` comes from."""
        return slice(None) if self.episodes is None else self.episodes.rows

    @cached_property
    def groups(self) -> Index | None:
        """For each row of `episode_sample`, a code shared by dependent rows. None if all rows are independent."""
        codes = self.subjects if self.clusters is None else factorize_integers(self.clusters)[0]
        if codes is None:
            return None if self.episodes is None else self.episodes.rows
        return codes[self.episode_rows]

    @cached_property
    def patient_count(self) -> float:
        """The N of p / N: subjects, with frequency weights counted."""
        if self.frequencies is None:
            return self.limit_to_patients(len(self) if self.subjects is None else int(self.subjects.max()) + 1)
        first_rows = slice(None) if self.subjects is None else np.unique(self.subjects, return_index=True)[1]
        return float(self.frequencies[first_rows].sum())

    def limit_to_patients(self, count: float, rows: RowSelection = slice(None)) -> float:
        """Return `count`, or the number of patients in `rows` if that is smaller and rows repeat patients.

        In a cohort of patient-months, every row of a patient ends in the same event.
        """
        if isinstance(self.y, Outcome) and self.y.source.repeats_patients and self.clusters is not None:
            return float(min(count, len(np.unique(self.clusters[rows]))))
        return float(count)

    def select_rows(self, rows: RowSelection) -> Self:
        return replace(
            self,
            y=self.y[rows],
            weights=None if self.weights is None else self.weights[rows],
            strata=None if self.strata is None else self.strata[rows],
            clusters=None if self.clusters is None else self.clusters[rows],
            offset=None if self.offset is None else self.offset[rows],
        )

    def scale_weights(self, factors: Vector) -> Self:
        return replace(self, weights=self.row_weights * factors)

    def expand_frequencies(self) -> tuple[Self, Index | slice]:
        """Return a sample with one row for each patient that `frequencies` counts, and the row that each copies."""
        if self.frequencies is None:
            return self, slice(None)
        counts = self.frequencies.astype(np.intp)
        if counts.sum() > MAX_EXPANDED_ROWS:
            raise InputError(
                f"Integer weights are counts of patients, and these add up to {counts.sum():,}; the bootstrap's limit "
                f"is {MAX_EXPANDED_ROWS:,}. If they are sampling weights, set robust=True (--robust)."
            )
        rows = np.repeat(np.arange(len(counts)), counts)
        expanded = replace(self.select_rows(rows), weights=None)
        if self.subjects is not None:
            copy_indices = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
            subjects = self.subjects[rows] * counts.max() + copy_indices
            expanded = replace(expanded, y=expanded.outcome.replace(subject=subjects))
        return expanded, rows

    def build_risk_sets(self) -> RiskSets:
        return RiskSets(self.outcome, self.strata, self.weights)

    def compute_canonical_order(self, X: Matrix) -> Index:
        """Return an order of the rows that depends only on their values. Random numbers are assigned in it."""
        keys = get_outcome_keys(self.y) if isinstance(self.y, Outcome) else (self.y,)
        return compute_row_order(X, *keys, self.strata, self.weights, self.offset, self.clusters)
