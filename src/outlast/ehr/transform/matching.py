"""Matches each criterion of a definition to the records' codes, and reports what it matched."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from outlast.data.cohort.question import describe_criterion
from outlast.data.cohort.settings import Options
from outlast.ehr import diagnoses
from outlast.ehr.codes import assign_covariate_names
from outlast.ehr.criteria import Criterion
from outlast.ehr.records import Records
from outlast.ehr.sql import build_union
from outlast.ehr.transform.criteria import MatchedCriterion
from outlast.ehr.transform.outcomes import CodeMatcher, describe_spellings
from outlast.errors import InputError, format_list
from outlast.io.notes import Note, NoteTemplate

_NOUNS = frozendict(
    outcome="outcome", competing="competing event", index="index criterion", include="inclusion criterion",
    exclude="exclusion criterion",
)  # fmt: skip
_LIMIT = re.compile(r"//([<>])(=?)(-?[\d.]+(?:e[-+]\d+)?)$")  # in a covariate's name
_MATCHED_CODES = NoteTemplate("matched_codes", "The {subject} matched {count:count code}: {names}.")
_UNMATCHED_PATTERNS = NoteTemplate("unmatched_patterns", "No record matches {patterns}.", is_warning=True)
_UNCONFIRMED_RECORDS = NoteTemplate(
    "unconfirmed_records", "Not {noun}: {count:count record} of it as preliminary, ruled out or family history."
)
_HISTORY_RECORDS = NoteTemplate(
    "history_records",
    "Not outcomes: {count:count record} of a history of it. From such a record on, the subject is no longer at risk.",
)
_SEVERAL_UNITS = NoteTemplate(
    "threshold_units",
    "The {subject} applies one threshold to the units {units}. Unless they are equal, match only one of them.",
    is_warning=True,
)
_UNUSED_OPTION = NoteTemplate(
    "unused_criterion_option",
    "In the {subject}, {option} has no effect, since min_count is 1.{remedy}",
    is_warning=True,
)


@dataclass
class CriterionMatcher:
    """Matches criteria, each only once. `covariates` is the result of `list_covariates`.

    With `is_required`, a criterion that matches no record is an error.
    """

    records: Records
    covariates: pd.DataFrame
    is_required: bool
    _matches: dict[tuple[str, Criterion], MatchedCriterion] = field(default_factory=dict)

    @property
    def matches(self) -> list[MatchedCriterion]:
        """The results of `match_criterion` so far."""
        return list(self._matches.values())

    def match_criterion(self, stored: Options, option: str) -> MatchedCriterion:
        criterion = Criterion.from_dict(stored)
        if (option, criterion) not in self._matches:
            match = MatchedCriterion(len(self._matches), option, criterion, self.records.codes[:0].assign(role=""), [])
            self._matches[option, criterion] = match if match.sex is not None else self._find_codes(match)
        return self._matches[option, criterion]

    def check_thresholds(self, role_records: str, roles: str) -> None:
        """Raise `InputError` if no record passes a threshold. The arguments are the views of the same names."""
        engine = self.records.engine
        for match in self.matches:
            if not match.criterion.has_threshold or engine.count_rows(role_records, match.has_role()):
                continue
            sources = [f"{part} JOIN {roles} USING (code, source)" for part in self.records.parts]
            if self.records.facts is not None:
                sources.append(f"{self.records.facts} JOIN {roles} USING (code)")
            values = build_union([f"SELECT value FROM {source} WHERE {match.has_role()}" for source in sources])
            low, high = engine.fetch_row(f"SELECT min(value) AS low, max(value) AS high FROM ({values})").values()
            remedy = "Its codes have no numeric values; remove the threshold."
            if low is not None:
                remedy = f"Its values range from {low:.4g} to {high:.4g}; check the threshold and its unit."
            raise InputError(f"No record matches the {_describe_subject(match)}. {remedy}")

    @cached_property
    def _event_matcher(self) -> CodeMatcher:
        return CodeMatcher(self.records, self.records.codes)

    @cached_property
    def _fact_matcher(self) -> CodeMatcher:
        """Matches the static covariates of a table of subjects too."""
        if self.records.facts is None:
            return self._event_matcher
        return CodeMatcher(self.records, self.covariates[~self.covariates.index.duplicated()].sort_index())

    def _find_codes(self, match: MatchedCriterion) -> MatchedCriterion:
        criterion = match.criterion
        matcher = self._fact_matcher if match.is_eligibility else self._event_matcher
        matcher.notes.clear()
        is_direct, is_mentioned = np.zeros((2, len(matcher.codes)), dtype=bool)
        unmatched = []
        for pattern in criterion.patterns:
            direct, mentioned = matcher.match_pattern(pattern)
            is_direct |= direct
            is_mentioned |= mentioned
            if not (direct | mentioned).any() and pattern.lower() != "death":
                unmatched.append(pattern)
        is_match = is_direct | is_mentioned
        if self.is_required and not is_match.any() and not (criterion.includes_death and match.option == "outcome"):
            noun = _NOUNS[match.option]
            raise InputError(describe_spellings(self.records, f"{noun} {format_list(criterion.patterns)}"))
        status = matcher.statuses.where(is_direct, matcher.contexts)[is_match]
        codes = matcher.codes[is_match].assign(role=status.map({"": "match", diagnoses.HISTORY: "history"}))
        is_fatal = (status == "") & codes["code"].str.startswith(("CAUSE_OF_DEATH//", "MEDS_DEATH"))
        codes["role"] = codes["role"].mask(is_fatal, "fatal")
        notes = [*matcher.notes, *_describe_match(match, codes, status)]
        if unmatched:
            notes.append(_UNMATCHED_PATTERNS(patterns=unmatched))
        codes = codes.dropna(subset="role")
        if criterion.has_threshold:
            codes = _apply_threshold_to_text(criterion, codes[codes["role"] == "match"])
            notes += _describe_units(match, codes[codes["role"] == "match"])
        return MatchedCriterion(match.key, match.option, criterion, codes, notes)


def _apply_threshold_to_text(criterion: Criterion, codes: pd.DataFrame) -> pd.DataFrame:
    """Keep a text result only if it passes the threshold: a number, one of a pair, or all values past a limit."""
    results = assign_covariate_names(codes[codes["result"] != ""])
    is_second = any(pattern.lower().endswith("//second") for pattern in criterion.patterns)
    results = results[results["is_extra"].astype(bool) == is_second]
    low, high = criterion.value_bounds
    is_accepted = []
    for name, value in zip(results["name"], results["parsed_value"], strict=True):
        if (limit := _LIMIT.search(name)) is None:
            is_accepted.append(low < value < high)
            continue
        side, is_closed, bound = limit[1], bool(limit[2]), float(limit[3])
        near, far = (low, high) if side == ">" else (-high, -low)
        bound = bound if side == ">" else -bound
        is_accepted.append(far == math.inf and (bound > near if is_closed else bound >= near))
    accepted = codes.loc[results.index[np.array(is_accepted, dtype=bool)]]
    return pd.concat([codes[codes["result"] == ""], accepted.assign(role="accepted")])


def _describe_subject(match: MatchedCriterion) -> str:
    return f"{_NOUNS[match.option]} {describe_criterion(match.criterion.to_dict(), match.is_eligibility)!r}"


def _describe_match(match: MatchedCriterion, codes: pd.DataFrame, status: pd.Series) -> list[Note]:
    notes = []
    is_outcome = match.option == "outcome"
    subject = _describe_subject(match)
    if len(names := codes["source"].where(codes["source"] != "", codes["code"])[status == ""].unique()):
        notes.append(_MATCHED_CODES(subject="outcome" if is_outcome else subject, count=len(names), names=names))
    if count := codes["records"][codes["role"].isna()].sum():
        notes.append(_UNCONFIRMED_RECORDS(noun="outcomes" if is_outcome else f"matches of the {subject}", count=count))
    if is_outcome and (count := codes["records"][codes["role"] == "history"].sum()):
        notes.append(_HISTORY_RECORDS(count=count))
    if match.criterion.min_count == 1:
        if match.criterion.min_gap is not None:
            notes.append(_UNUSED_OPTION(subject=subject, option="min_gap", remedy=""))
        if match.criterion.within is not None and not match.is_eligibility:
            remedy = " To limit follow-up, use horizon." if match.is_event else ""
            notes.append(_UNUSED_OPTION(subject=subject, option="within", remedy=remedy))
    return notes


def _describe_units(match: MatchedCriterion, codes: pd.DataFrame) -> list[Note]:
    """The unit is a field of the packed code, or else follows the item, as in MEASUREMENT//3004501//8840."""
    code_units = codes["code"].str.extract(r"^[A-Z_]+//\d+//([^=].*)$", expand=False).fillna("")
    units = (codes["unit"] + codes["modifier"] + code_units).replace("", None).dropna().unique()
    return [_SEVERAL_UNITS(subject=_describe_subject(match), units=units)] if len(units) > 1 else []
