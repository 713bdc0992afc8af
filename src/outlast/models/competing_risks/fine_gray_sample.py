"""The rows of a Fine-Gray regression, and simulated studies like them."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from outlast.data.risk_sets import RiskSets
from outlast.data.sample import Episodes, Sample
from outlast.inference.censoring import apply_censoring, sample_event_times
from outlast.inference.covariates import Covariates
from outlast.inference.parameters import Parameters, compute_risks
from outlast.numerics.arrays import Index, Mask, RowSelection, Vector

MAX_TRUNCATION_DRAWS = 20  # after which a subject whose competing event keeps preceding entry is censored


@dataclass(frozen=True, eq=False)
class SubdistributionSample(Sample):
    """A sample whose rows with an event other than `cause` have an episode in every later period too.

    Such an episode has the competing event, and no follow-up: its entry equals its time.

    Attributes:
        cause: The number of the cause of interest.
        period_indices: In an `episode_sample`, the period of each row.
    """

    cause: int = 1
    period_indices: Index | None = None

    @classmethod
    def from_sample(cls, sample: Sample, cause: int) -> Self:
        values = {field.name: getattr(sample, field.name) for field in fields(Sample)}
        y = sample.outcome
        if y.entry is not None and not y.entry.any():
            values["y"] = y.replace(entry=None)
        return cls(**values, cause=cause)

    @property
    def has_cause(self) -> Mask:
        """The rows that end in the cause of interest."""
        return self.outcome.event & (np.asarray(self.outcome.cause) == self.cause)

    @property
    def has_delayed_entry(self) -> bool:
        y = self.outcome
        return y.entry is not None and bool(np.count_nonzero(y.entry == 0) < y.n_subjects)

    @cached_property
    def stratum_size(self) -> float:
        """The mean over patients of the number of patients in their stratum. It is infinite with one stratum."""
        if self.strata is None or not self.strata.any():
            return np.inf
        sizes = np.bincount(self.strata, self.frequencies)
        return float(sizes @ sizes / sizes.sum() ** 2 * self.patient_count)

    @cached_property
    def episodes(self) -> Episodes | None:
        if self.periods is None:
            return None
        y = self.outcome
        is_competing = y.event & ~self.has_cause
        extended, rows, periods = self.periods.split_outcome(y.replace(time=np.where(is_competing, np.inf, y.time)))
        assert extended.entry is not None
        time = y.time[rows]
        is_over = is_competing[rows] & (time <= extended.time * (1 + y.tolerance))
        pieces = extended.replace(
            entry=np.where(time <= extended.entry * (1 + y.tolerance), time, extended.entry),
            time=np.where(is_over, time, extended.time),
            event=extended.event | is_over,
        )
        return Episodes(replace(self.select_rows(rows), y=pieces, periods=None, period_indices=periods), rows, periods)

    def select_rows(self, rows: RowSelection) -> Self:
        selected = super().select_rows(rows)
        return selected if self.period_indices is None else replace(selected, period_indices=self.period_indices[rows])


class StudySampler:
    """Simulates outcomes for the subjects of `sample`, who keep their entry times and their last covariates.

    A subject who never has the cause has a competing event as often, and as early, as in the study.
    """

    def __init__(self, sample: SubdistributionSample, covariates: Covariates) -> None:
        sample, rows = sample.expand_frequencies()
        y = sample.outcome
        self._covariates = covariates.select_rows(rows)
        self._subjects = np.arange(len(y)) if sample.subjects is None else sample.subjects
        by_subject = np.lexsort((y.time, self._subjects))
        final_rows = by_subject[np.diff(self._subjects[by_subject], append=-1) != 0]
        self._entry = np.full(len(y), -1.0) if y.entry is None else y.entry
        self._subject_entry = self._entry[by_subject[np.diff(self._subjects[by_subject], prepend=-1) != 0]]
        self._subject_outcome = y[final_rows].replace(entry=None if y.entry is None else self._subject_entry)
        time = y.time.copy()
        time[final_rows] = np.inf
        self._open_ended = replace(sample, y=y.replace(time=time, event=np.zeros(len(y), dtype=bool)))
        self._X = self._covariates.build_matrix(self._open_ended)
        sets, is_competing = RiskSets(y, weight=sample.weights), y.event & ~sample.has_cause
        mass = sets.weight * sets.compute_mass_per_weight()[sets.last - 1] * y.event
        self._competing_times = np.append(y.time[is_competing], np.inf)
        chances = np.append(mass[is_competing], max(1 - mass.sum(), 1e-12))
        self._competing_chances = chances / chances.sum()

    def simulate_sample(self, truth: Parameters, rng: np.random.Generator) -> tuple[SubdistributionSample, Covariates]:
        """Return a study whose true parameters are `truth`. All its competing events have one cause."""
        sample, episodes = self._open_ended, self._open_ended.episode_sample
        risk = compute_risks(
            truth.compute_predictors(self._X)[0] + (0.0 if episodes.offset is None else episodes.offset)
        )
        time, is_competing = np.full(len(self._subject_entry), np.inf), np.ones(len(self._subject_entry), dtype=bool)
        is_pending = is_competing.copy()
        for _ in range(MAX_TRUNCATION_DRAWS):
            cause_time = self._sample_cause_times(truth, risk, rng)
            competing_time = rng.choice(self._competing_times, len(time), p=self._competing_chances)
            drawn_time = np.where(np.isinf(cause_time), competing_time, cause_time)
            is_accepted = is_pending & (drawn_time > self._subject_entry * (1 + sample.outcome.tolerance))
            time[is_accepted] = drawn_time[is_accepted]
            is_competing[is_accepted] = np.isinf(cause_time[is_accepted])
            is_pending &= ~is_accepted
            if not is_pending.any():
                break
        observed = apply_censoring(self._subject_outcome, time, rng, sample.cause + is_competing)[self._subjects]
        is_final = observed.time <= sample.outcome.time * (1 + observed.tolerance)
        y = sample.outcome.replace(
            time=np.where(is_final, observed.time, sample.outcome.time),
            event=observed.event & is_final,
            cause=np.asarray(observed.cause) * is_final,
        )
        rows = np.flatnonzero(observed.time > self._entry * (1 + y.tolerance))
        return replace(sample, y=y).select_rows(rows), self._covariates.select_rows(rows)

    def _sample_cause_times(self, truth: Parameters, risk: Vector, rng: np.random.Generator) -> Vector:
        """Return each subject's time of the cause, given none before entry. It is infinite if it never comes."""
        episodes = self._open_ended.episode_sample
        y = episodes.outcome
        times = sample_event_times(truth.grids[0], truth.baselines[0].steps, risk, y, rng, episodes.strata)
        first_times = np.full(len(self._subject_entry), np.inf)
        owners = self._subjects[self._open_ended.episode_rows]
        np.minimum.at(first_times, owners, np.where(times <= y.time, times, np.inf))
        return first_times
