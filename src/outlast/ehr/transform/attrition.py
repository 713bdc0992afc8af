"""The numbers of records, rows and subjects that each step excludes."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum

from outlast.data.cohort import SPLITS, CohortSettings
from outlast.data.cohort.question import describe_criterion, describe_index
from outlast.ehr.records import INVALID_VALUE, NO_CODE, NO_SUBJECT, NO_TIME
from outlast.errors import format_count
from outlast.io.notes import Note, NoteTemplate

type AttritionRow = tuple[str, int, int, int]  # the step, the remaining subjects and rows, and the excluded count

_FLAG_NOTES = (  # each code is a key of `Attrition.flags`
    NoteTemplate(
        "ends_at_last_record",
        "For {count:count subject} follow-up ends at the last record, as no end of observation is known. That "
        "overstates risk unless leaving is itself recorded. If outcomes are known up to some date, give it as end= "
        "(--end).",
    ),
    NoteTemplate(
        "has_late_outcome",
        "For {count:count subject} the outcome is recorded only after death or the end of follow-up, and is not "
        "counted.",
    ),
)
_NO_EVENTS = NoteTemplate(
    "no_events", "Nobody in the cohort has the outcome during follow-up, so nothing can be fitted.", is_warning=True
)
_EMPTY_SPLITS = NoteTemplate(
    "empty_splits", "With split_dates {dates}, no patient is in {names}; move the dates.", is_warning=True
)


class Stage(IntEnum):
    """The first eligibility test that a candidate row fails. A subject has the highest stage of their candidates."""

    NO_RECORDS, NO_AGE, UNDER_AGE, FEW_INTERACTIONS, DEAD, PREVALENT, PRIOR_COMPETING, UNOBSERVED = range(8)
    SHORT_HISTORY, SHORT_WASHOUT = range(8, 10)
    FIRST_CRITERION = 10  # plus the position in `CohortSettings.eligibility_criteria`
    AFTER_LANDMARK, AFTER_SPLIT, INCLUDED = range(1000, 1003)


def describe_exclusions(settings: CohortSettings) -> dict[int, str]:
    """Return the reason for each stage, in order. It may quote the user's codes and names."""
    no_index = "no dated record"
    if settings.index is not None:
        no_index = "not in the index table" if settings.has_index_table else "no index event"
    criteria = (
        f"{'without' if option == 'include' else 'with'} {describe_criterion(criterion, at_index=True)}"
        for option, criterion in settings.eligibility_criteria
    )
    return {
        Stage.NO_RECORDS: no_index,
        Stage.NO_AGE: "age unknown",
        Stage.UNDER_AGE: f"under {settings.min_age:g} years old",
        Stage.FEW_INTERACTIONS: f"fewer than {settings.required_interactions} interactions so far",
        Stage.DEAD: "already dead",
        Stage.PREVALENT: "already had the outcome",
        Stage.PRIOR_COMPETING: "already had a competing event",
        Stage.UNOBSERVED: "not under observation",
        Stage.SHORT_HISTORY: f"records end before the landmark of {settings.landmark}",
        Stage.SHORT_WASHOUT: f"observed for less than the washout of {settings.washout}",
        **dict(enumerate(criteria, Stage.FIRST_CRITERION)),
        Stage.AFTER_LANDMARK: "after the landmark",
        Stage.AFTER_SPLIT: "after the end of the patient's split",
    }


@dataclass
class Attrition:
    """Counts of records by defect, of candidate rows and subjects by `Stage`, and of subjects by flag."""

    has_age_limit: bool
    records: Counter[int]
    duplicates: int = 0
    rows: Counter[int] = field(default_factory=Counter)
    subjects: Counter[int] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    splits: set[str] = field(default_factory=set)  # those with a row; collected only with `split_dates`

    def build_table(self, settings: CohortSettings) -> list[AttritionRow]:
        subjects, remaining = self.subjects.total(), self.records.total()
        table = [("records read", subjects, remaining, 0)]
        for reason, count in (
            ("no subject id", self.records[NO_SUBJECT]),
            ("no code", self.records[NO_CODE]),
            ("no readable time", self.records[NO_TIME]),
            ("exact duplicates", self.duplicates),
        ):
            if count:
                remaining -= count
                table.append((f"records set aside: {reason}", subjects, remaining, count))
        if count := self.records[INVALID_VALUE]:
            table.append(("values set aside, codes kept: text, not a number", subjects, remaining, count))
        subjects -= self.subjects[Stage.NO_RECORDS]
        remaining = self.rows.total()
        index = "the landmark" if settings.has_fixed_landmark else f"each period ({settings.period}) with a record"
        if settings.index is not None:
            index = describe_index(settings)
        table.append((f"one row for {index}", subjects, remaining, 0))
        always_listed = {Stage.PREVALENT, *range(Stage.FIRST_CRITERION, Stage.AFTER_LANDMARK)}
        if self.has_age_limit:
            always_listed.add(Stage.UNDER_AGE)
        if settings.washout is not None:
            always_listed.add(Stage.SHORT_WASHOUT)
        for stage, reason in describe_exclusions(settings).items():
            if stage != Stage.NO_RECORDS and (self.rows[stage] or stage in always_listed):
                subjects -= self.subjects[stage]
                remaining -= self.rows[stage]
                table.append((f"rows left out: {reason}", subjects, remaining, self.rows[stage]))
        count = self.flags["ends_at_last_record"]
        suffix = f"; follow-up ends at the last record for {format_count(count, 'subject')}" if count else ""
        return [*table, (f"cohort{suffix}", subjects, remaining, 0)]

    def build_notes(self, settings: CohortSettings) -> list[Note]:
        notes = [template(count=count) for template in _FLAG_NOTES if (count := self.flags[template.code])]
        if (dates := settings.split_dates) is not None:
            expected = SPLITS if len(dates) > 1 else ("train", "held_out")
            if names := [name for name in expected if name not in self.splits]:
                notes.append(_EMPTY_SPLITS(dates=map(str, dates), names=names))
        return notes if self.flags["has_event"] else [*notes, _NO_EVENTS()]
