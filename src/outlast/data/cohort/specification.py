"""The definition of a cohort's rows. A fitted model stores it, to build the same rows from new records."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import pandas as pd

from outlast.data.cohort.distributions import ValueSummary
from outlast.data.cohort.settings import CohortSettings, Options
from outlast.data.cohort.vocabulary import Vocabulary
from outlast.errors import InputError

HASH_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class SplitIdentity:
    """A fingerprint of the assignment of subjects to splits. It contains no subject id.

    Attributes
    ----------
    subjects : str
        A digest of the sorted subject ids.
    assignment : str
        A digest of their splits, in the same order.
    is_hashed : bool
        Whether the splits come from `CohortSettings.assign_split` rather than from the records.
    includes_held_out : bool
        Whether the held-out patients were fitted too.
    """

    subjects: str
    assignment: str
    is_hashed: bool
    includes_held_out: bool

    @classmethod
    def from_subjects(cls, table: pd.DataFrame, settings: CohortSettings, fitted: Collection[str]) -> SplitIdentity:
        """`table` has all subjects of a cohort, sorted by id, and `fitted` names the splits used for fitting."""
        ids, splits = (table[name].astype(str) for name in ("subject_id", "split"))
        is_hashed = list(splits[:HASH_SAMPLE_SIZE]) == list(map(settings.assign_split, ids[:HASH_SAMPLE_SIZE]))
        return cls(_compute_digest(ids), _compute_digest(splits), is_hashed, "held_out" in fitted)


@dataclass(frozen=True)
class CohortSpecification:
    """What a fitted model keeps of its training cohort.

    Attributes
    ----------
    reading : dict
        The arguments of `read_records`.
    settings : dict
        The result of `CohortSettings.to_dict`.
    vocabulary : Vocabulary
    split : SplitIdentity or None
        None in older model files.
    code_frequencies : dict
        The fraction of training rows with each frequent code. Empty in older model files.
    value_summaries : dict
        The coarse distribution of each numeric code that enough training patients have. Empty in older model files.
    """

    reading: Options
    settings: Options
    vocabulary: Vocabulary
    split: SplitIdentity | None = None
    code_frequencies: dict[str, float] = field(default_factory=dict)
    value_summaries: dict[str, ValueSummary] = field(default_factory=dict)

    def check_row_settings(self, settings: Options) -> None:
        """Raise `InputError` if another cohort's `settings` have a different period, lookback or time unit."""
        actual = _normalize_durations(CohortSettings.from_dict(settings))
        for name, expected in _normalize_durations(CohortSettings.from_dict(self.settings)).items():
            if expected != actual[name]:
                remedy = "without lookback" if expected == "history" else f"with {name}={expected!r}"
                raise InputError(
                    f"The model was fitted with {name} {expected!r}, and this cohort has {actual[name]!r}; rebuild it "
                    f"{remedy}."
                )


def _normalize_durations(settings: CohortSettings) -> dict[str, str]:
    durations = {"period": settings.period, "lookback": settings.effective_lookback, "time_unit": settings.time_unit}
    return {name: text.lower().removeprefix("1 ").removesuffix("s") for name, text in durations.items()}


def _compute_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()
