"""`Criterion`, and the conversion of any spelling of a criterion to the dictionary that `CohortSettings` stores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

from outlast.data.cohort.settings import Options
from outlast.ehr.durations import parse_duration, parse_window
from outlast.ehr.patterns import is_pattern_type, parse_patterns
from outlast.errors import InputError, check_integer, check_number, format_list

MAX_COUNT = 1_000_000
MAX_SPACED_COUNT = 50  # with `min_gap`, each counted record is a nested query
MAX_CRITERIA = 100  # in one option
_MAX_VALUE = 1e38  # values are 32-bit floats


@dataclass(frozen=True)
class Criterion:
    """A condition on a subject's records, for `index`, `include`, `exclude`, `outcome` or `competing`.

    It holds at a time if the records up to then, or those in the last `within`, include `min_count` matching ones.
    As an index, an outcome or a competing event, it happens at the first record at which it holds.

    Parameters
    ----------
    codes : str, int, list or dict
        A code or its description, "chd", "icd10:I21", "icd10:I20-I25", "snomed:53741008", "prefix:DX//", an OMOP
        concept id, or a list of these, any of which matches.
    min_count : int
        The minimum number of matching records. Those with the same time count once.
    min_gap : str, optional
        The minimum time between one counted record and the next, such as "30 days".
    value_above, value_below : float, optional
        Exclusive bounds on a matching record's value, in the records' unit.
    within : str, optional
        The length of the window that must contain the counted records, such as "1 year". For `include` and `exclude`
        the window ends at the index, and otherwise at the last counted record. It includes both of its ends.

    Examples
    --------
    >>> import outlast as ol
    >>> ol.ehr.Criterion("eGFR", value_below=60, min_count=2, min_gap="90 days")
    Criterion(codes=['eGFR'], min_count=2, min_gap='90 days', value_below=60.0)
    """

    codes: object
    min_count: int = 1
    min_gap: str | None = None
    value_above: float | None = None
    value_below: float | None = None
    within: str | None = None

    def __post_init__(self) -> None:
        max_count = MAX_COUNT if self.min_gap is None else MAX_SPACED_COUNT
        normalized: Options = {
            "codes": tuple(parse_patterns(self.codes)),
            "min_count": check_integer("A criterion's min_count", self.min_count, 1, max_count),
        }
        for name in ("value_above", "value_below"):
            if (value := getattr(self, name)) is not None:
                normalized[name] = min(max(check_number(name, value, -math.inf), -_MAX_VALUE), _MAX_VALUE)
        vars(self).update(normalized)
        low, high = self.value_bounds
        if low >= high:
            raise InputError(f"No value is both above {low:g} and below {high:g}; swap value_above and value_below.")
        gap_seconds, window_seconds = self.gap_seconds, self.window_seconds
        if window_seconds is not None and (self.min_count - 1) * gap_seconds > window_seconds:
            raise InputError(
                f"{self.min_count} records with min_gap={self.min_gap!r} cannot lie within {self.within!r}; "
                "lengthen within."
            )
        if self.includes_death and self.to_dict().keys() != {"codes"}:
            raise InputError("A criterion with 'death' takes no count, gap, value or window; remove them.")

    def __repr__(self) -> str:
        return f"Criterion({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    @classmethod
    def from_dict(cls, stored: Mapping[str, object]) -> Criterion:
        """Read the result of `to_dict`, or a table of a TOML file. A stored `name` is ignored."""
        options: Options = {key: value for key, value in stored.items() if key != "name"}
        if unknown_keys := [key for key in options if key not in _KEYS]:
            raise InputError(f"A criterion has the unknown key {format_list(unknown_keys)}; use {format_list(_KEYS)}.")
        if "codes" not in options:
            raise InputError(f"The criterion {options} lacks the key 'codes'; add it.")
        return cls(**options)

    def to_dict(self) -> Options:
        """Return `codes`, and the options that differ from their defaults, as JSON stores them."""
        options = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        return options | {"codes": self.patterns}

    @property
    def patterns(self) -> list[str]:
        assert isinstance(self.codes, tuple)
        return list(self.codes)

    @property
    def includes_death(self) -> bool:
        return "death" in map(str.lower, self.patterns)

    @property
    def has_threshold(self) -> bool:
        return self.value_above is not None or self.value_below is not None

    @property
    def value_bounds(self) -> tuple[float, float]:
        return (
            -math.inf if self.value_above is None else self.value_above,
            math.inf if self.value_below is None else self.value_below,
        )

    @property
    def gap_seconds(self) -> int:
        return 0 if self.min_gap is None else parse_duration(self.min_gap, "min_gap", allow_zero=True)

    @property
    def window_seconds(self) -> int | None:
        return None if self.within is None else parse_window(self.within, "within")


_KEYS = tuple(field.name for field in fields(Criterion))


def parse_criterion(value: object) -> Criterion:
    """Accept a `Criterion`, a dictionary of its arguments, or any spelling of its `codes`."""
    if isinstance(value, Criterion):
        return value
    if isinstance(value, Mapping) and _has_criterion_keys(value):
        return Criterion.from_dict(value)
    return Criterion(value)


def to_stored_criterion(value: object) -> Options:
    """Return the stored form of one criterion. A dictionary of its arguments may also have a `name`."""
    stored = parse_criterion(value).to_dict()
    if isinstance(value, Mapping) and "codes" in value and "name" in value:
        return {"name": str(value["name"]), **stored}
    return stored


def parse_named_criteria(value: object) -> dict[str, Criterion] | None:
    """Parse a dictionary from names to criteria. Return None for any other value, such as {"icd10": ["I21"]}."""
    if not isinstance(value, Mapping) or not value:
        return None
    if not any(isinstance(item, Criterion | Mapping) for item in value.values()):
        if _has_criterion_keys(value) or any(map(is_pattern_type, value)):
            return None
    elif "codes" in value and not isinstance(value["codes"], Criterion):
        return None
    return {str(name): parse_criterion(item) for name, item in value.items()}


def parse_criteria(value: object, option: str) -> list[Options]:
    """Return the stored form of one criterion, a list of criteria, or a dictionary of named criteria."""
    if (named := parse_named_criteria(value)) is not None:
        criteria = [{"name": name, **criterion.to_dict()} for name, criterion in named.items()]
    else:
        items = value if isinstance(value, list | tuple) else [] if value is None or value == {} else [value]
        criteria = [to_stored_criterion(item) for item in items]
    if len(criteria) > MAX_CRITERIA:
        raise InputError(f"{option} has over {MAX_CRITERIA} criteria. Put alternative codes in one Criterion.")
    return criteria


def _has_criterion_keys(value: Mapping[object, object]) -> bool:
    return any(key in (*_KEYS, "code") for key in value)
