"""The spellings of a set of codes, normalised to patterns such as "icd9:410", "icd10:I20-I25" or a code's name."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from outlast.errors import InputError, format_list

PATTERN_TYPES = ("icd9", "icd10", "snomed", "concept", "prefix", "name")
_RANGE_BOUNDS = frozendict(icd9=r"\d{3,5}|V\d{2,4}|E\d{3,4}", icd10=r"[A-Z]\d[0-9A-Z]{1,5}")
_BY_NAME = "Several outcomes need a name each, as in {'stroke': Criterion(...)}, or [outcome.stroke] in TOML."
_DASH = re.compile(r"\s*[-\N{EN DASH}]\s*")


def parse_patterns(codes: object) -> list[str]:
    """Normalise any spelling of `codes` to a list of distinct patterns."""
    patterns = list(dict.fromkeys(_iter_patterns(codes)))
    if not patterns or not all(pattern.rpartition(":")[2].strip(". ") for pattern in patterns):
        raise InputError(
            f"The outcome must be a name such as 'chd', or codes such as 'icd10:I21,I22', and so must any other "
            f"criterion, not {codes!r}."
        )
    return patterns


def is_pattern_type(key: object) -> bool:
    return _normalize_type(str(key)) in PATTERN_TYPES


def parse_code_range(pattern: str) -> tuple[str, str]:
    """Return the first and last undotted prefix of an ICD or SNOMED pattern. They are equal unless it is a range."""
    vocabulary, _, target = pattern.partition(":")
    undotted = target.replace(".", "").upper().rstrip("-")  # I21.- means all of I21
    bounds = [bound.rstrip("*%") for bound in _DASH.split(undotted)]
    if len(bounds) == 1:
        return bounds[0], bounds[0]
    if vocabulary not in _RANGE_BOUNDS:
        raise InputError(f"{pattern!r} is a range, and only ICD codes are ordered; list the codes with commas.")
    first, last = bounds[0], bounds[-1]
    is_well_formed = len(bounds) == 2 and all(re.fullmatch(_RANGE_BOUNDS[vocabulary], bound) for bound in bounds)
    if not is_well_formed or first[: len(last)] > last:
        raise InputError(f"{pattern!r} must be a range of two whole codes in increasing order, as in 'icd10:I20-I25'.")
    return first, last


def _iter_patterns(codes: object) -> Iterator[str]:
    if isinstance(codes, Mapping):
        for key, targets in codes.items():
            if not is_pattern_type(key):
                raise InputError(
                    f"A criterion's vocabulary must be one of {format_list(PATTERN_TYPES)}, not {key!r}. {_BY_NAME}"
                )
            yield from (f"{_normalize_type(str(key))}:{target}" for target in np.atleast_1d(targets))
    elif isinstance(codes, int | np.integer):
        yield f"concept:{codes}"
    elif isinstance(codes, str):
        prefix, colon, text = codes.partition(":")
        pattern_type = _normalize_type(prefix)
        if not colon or pattern_type not in PATTERN_TYPES:
            yield codes.strip()
        else:
            targets = [text] if pattern_type in ("prefix", "name") else text.split(",")
            yield from (f"{pattern_type}:{target.strip()}" for target in targets)
    elif isinstance(codes, Iterable):
        for item in codes:
            yield from _iter_patterns(item)
    elif codes is not None:
        raise InputError(f"A code is text or a whole number, not {codes!r}. {_BY_NAME}")


def _normalize_type(text: str) -> str:
    return re.sub(r"[\W_]|c[mt]$|s$", "", text.lower())
