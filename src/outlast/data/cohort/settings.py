"""The options that define a cohort's rows, as cohort.json and model files store them."""

import hashlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

from outlast.errors import InputError

# Version 2 distinguishes units, text results and diagnosis statuses, and keeps demographics that are dated at birth.
# Version 3 gives a row its history, unless it has a lookback.
TRANSFORM_VERSION = 3

type Options = dict[str, Any]  # keyword arguments as JSON stores them

# The keys of the settings in cohort.json and in model files, in the order of the fields of `CohortSettings`. They are
# part of both formats, and do not change when a field is renamed.
SETTING_KEYS = (
    "outcome", "min_interactions", "min_age", "period", "lookback", "landmark", "end", "horizon", "time_unit",
    "competing_death", "weights", "splits", "min_count", "random_state", "transform_version",
    "outcome_options", "index", "washout", "include", "exclude", "competing", "split_dates",
)  # fmt: skip
INDEX_TABLE = "table"  # the stored `index` for a table, whose subjects and times are patient data


@dataclass(frozen=True)
class CohortSettings:
    """The options of `patient_months` and `build_cohort`. Properties resolve those that depend on another option.

    A criterion is stored as the result of `Criterion.to_dict`, with an optional `name`. The outcome's `codes` are in
    `outcome`, and its other keys in `outcome_options`. `index` is a criterion, `INDEX_TABLE`, or None for periods and
    landmarks.
    """

    outcome: list[str]
    min_interactions: int | None
    min_age: float
    period: str
    lookback: str | None
    landmark: str | float | None
    end: str | float | None
    horizon: str | None
    time_unit: str
    competing_death: bool
    weights: str | None
    splits: list[float]
    min_count: int
    random_state: int
    transform_version: int = TRANSFORM_VERSION
    outcome_options: Options = field(default_factory=dict)
    index: Options | str | None = None
    washout: str | None = None
    include: list[Options] = field(default_factory=list)
    exclude: list[Options] = field(default_factory=list)
    competing: list[Options] = field(default_factory=list)
    split_dates: list[str | float] | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, object]) -> CohortSettings:
        """Read stored settings. Raise `InputError` unless they have exactly the keys of `SETTING_KEYS`."""
        values: Options = {"transform_version": 1, **stored}  # cohorts of format 1 lack this key
        if "index" not in stored:  # formats 1 and 2
            values = {"outcome_options": {}, "include": [], "exclude": [], "competing": []} | values
            values = dict.fromkeys(("index", "washout", "split_dates")) | values
        if invalid_keys := values.keys() ^ set(SETTING_KEYS):
            raise InputError(f"The cohort settings have missing or unknown keys {sorted(invalid_keys)}; rebuild it.")
        return cls(*(values[key] for key in SETTING_KEYS))

    def to_dict(self) -> Options:
        return dict(zip(SETTING_KEYS, astuple(self), strict=True))

    @property
    def has_fixed_landmark(self) -> bool:
        return self.landmark not in (None, "first")

    @property
    def has_fixed_index(self) -> bool:
        """Whether rows start at an index or a fixed landmark, rather than at the end of a period with a record."""
        return self.index is not None or self.has_fixed_landmark

    @property
    def has_index_table(self) -> bool:
        return self.index == INDEX_TABLE

    @property
    def has_row_per_period(self) -> bool:
        return self.index is None and self.landmark is None

    @property
    def outcome_criterion(self) -> Options:
        return {"codes": self.outcome, **self.outcome_options}

    @property
    def is_death_outcome(self) -> bool:
        return "death" in map(str.lower, self.outcome)

    @property
    def eligibility_criteria(self) -> list[tuple[str, Options]]:
        """The option, "include" or "exclude", and the criterion, in the order of the attrition table."""
        return [*(("include", item) for item in self.include), *(("exclude", item) for item in self.exclude)]

    @property
    def cause_names(self) -> tuple[str, ...]:
        """The names of the events 1, 2, ..."""
        names = [criterion.get("name") or " or ".join(criterion["codes"]) for criterion in self.competing]
        return ("outcome", "death", *names) if self.competing_death else ("outcome", *names)

    @property
    def required_interactions(self) -> int:
        """The minimum number of days with a record."""
        default = 0 if self.has_fixed_index else 5
        return default if self.min_interactions is None else self.min_interactions

    @property
    def has_history(self) -> bool:
        """Whether a row summarises all earlier records, which are stored once. Otherwise it holds its `lookback`."""
        return self.transform_version >= 3 and self.lookback is None

    @property
    def effective_lookback(self) -> str:
        """A duration, "all" or "history"."""
        if self.has_history:
            return "history"
        default = self.period if self.landmark is None else "all"
        return default if self.lookback is None else self.lookback

    @property
    def split_thresholds(self) -> list[str]:
        """The exclusive upper bounds of a hexadecimal digest for "train" and "tuning". "g" exceeds every digest."""
        fractions = (self.splits[0], self.splits[0] + self.splits[1])
        return ["g" if fraction > 1 - 1e-9 else f"{round(fraction * 16**8):08x}" for fraction in fractions]

    def assign_split(self, subject_id: str) -> str:
        """Return the split that the engine derives from `subject_id` when the records have no splits."""
        digest = hashlib.md5(f"{self.random_state}:{subject_id}".encode(), usedforsecurity=False).hexdigest()
        train, tuning = self.split_thresholds
        return "train" if digest < train else "tuning" if digest < tuning else "held_out"
