"""Checks that a cohort can score a fitted model: same outcome, same codes, and no training patient held out."""

from collections.abc import Collection

import pandas as pd

from outlast.data.cohort.cohort import Cohort
from outlast.data.cohort.question import describe_criterion, describe_question
from outlast.data.cohort.settings import CohortSettings, Options
from outlast.data.cohort.specification import CohortSpecification, SplitIdentity
from outlast.errors import InputError, format_count, format_list
from outlast.io.notes import NoteTemplate, emit_warnings

MIN_EXPECTED_PATIENTS = 8  # a code with this expected count is absent by chance once in 3,000 cohorts
MAX_ABSENT_FRACTION = 0.1
_OVERRIDE_HINT = "To score it regardless, pass model.covariates(part) and part.y for a part from cohort.split."
_ABSENT_CODES = NoteTemplate("absent_codes", "{problem} They are scored as never recorded.", is_warning=True)
_OTHER_DEFINITION = NoteTemplate(
    "other_definition",
    "This cohort differs from the model's in {options}: it has {actual}. The model was fitted on {expected}.",
    is_warning=True,
)


def check_compatibility(specification: CohortSpecification, cohort: Cohort, used_names: Collection[str]) -> None:
    """Raise `InputError` if a model with this `specification` cannot be validly scored on `cohort`.

    `cohort` is a whole cohort, meaning its held-out patients, or some of its splits. `used_names` are the covariates
    that the model reads.
    """
    specification.check_row_settings(cohort.settings)
    fitted, scored = (CohortSettings.from_dict(source.settings) for source in (specification, cohort))
    _check_outcome(fitted, scored)
    if "train" not in cohort.for_scoring.split_names:  # with "train", the caller does not claim a held-out score
        _check_split(fitted, scored, specification.split, cohort)
    _check_codes(specification, cohort, set(used_names))
    _warn_of_other_definition(fitted, scored)


def _check_outcome(fitted: CohortSettings, scored: CohortSettings) -> None:
    if _normalize_criterion(fitted.outcome_criterion) != _normalize_criterion(scored.outcome_criterion):
        expected, actual = (describe_criterion(settings.outcome_criterion) for settings in (fitted, scored))
        raise InputError(
            f"The model was fitted with outcome {expected!r}, and this cohort has outcome {actual!r}; rebuild it. "
            f"{_OVERRIDE_HINT}"
        )
    if list(map(_normalize_criterion, fitted.competing)) != list(map(_normalize_criterion, scored.competing)):
        expected, actual = (format_list(map(describe_criterion, item.competing)) or "none" for item in (fitted, scored))
        raise InputError(
            f"The model was fitted with the competing events {expected}, and this cohort has {actual}; rebuild it. "
            f"{_OVERRIDE_HINT}"
        )
    if fitted.competing_death != scored.competing_death:
        raise InputError(
            f"The model was fitted with competing_death={fitted.competing_death}, and this cohort's outcome has "
            f"competing_death={scored.competing_death}; rebuild it. {_OVERRIDE_HINT}"
        )


def _warn_of_other_definition(fitted: CohortSettings, scored: CohortSettings) -> None:
    """Another index or population may be intended, so it is not an error. An index table cannot be compared."""
    if fitted.has_index_table or scored.has_index_table:
        return
    expected, actual = map(_normalize_definition, (fitted, scored))
    if options := [name for name in expected if expected[name] != actual[name]]:
        questions = (describe_question(settings, has_ages=False) for settings in (fitted, scored))
        fitted_text, scored_text = (f"{question.population}, from {question.index}" for question in questions)
        emit_warnings([_OTHER_DEFINITION(options=options, expected=fitted_text, actual=scored_text)])


def _normalize_definition(settings: CohortSettings) -> Options:
    return {
        "index": _normalize_criterion(settings.index) if isinstance(settings.index, dict) else None,
        "washout": settings.washout,
        "include": list(map(_normalize_criterion, settings.include)),
        "exclude": list(map(_normalize_criterion, settings.exclude)),
    }


def _normalize_criterion(criterion: Options) -> Options:
    patterns = {pattern.casefold().replace(".", "").removeprefix("name:") for pattern in criterion["codes"]}
    return criterion | {"codes": patterns, "name": None}


def _check_split(
    fitted: CohortSettings, scored: CohortSettings, expected: SplitIdentity | None, cohort: Cohort
) -> None:
    actual = cohort.split_identity
    if expected is None:  # an older model file has only the settings
        may_leak = actual.is_hashed and (fitted.random_state, fitted.splits) != (scored.random_state, scored.splits)
    elif expected.subjects == actual.subjects and expected.includes_held_out and cohort.for_scoring is not cohort:
        raise InputError("The model was fitted on this cohort's held_out split too; fit it on the other splits.")
    elif (expected.subjects, expected.assignment) == (actual.subjects, actual.assignment):
        return
    elif expected.is_hashed:
        held_out_ids = cohort.rows["subject_id"][cohort.rows["split"] == "held_out"].unique().astype(str)
        may_leak = any(fitted.assign_split(subject_id) != "held_out" for subject_id in held_out_ids)
    else:
        has_other_rule = actual.is_hashed or fitted.split_dates != scored.split_dates
        may_leak = expected.subjects == actual.subjects or has_other_rule
    if may_leak:
        raise InputError(
            f"The model's patients were split by {_describe_split(fitted, expected)}, and this cohort's differently, "
            f"by {_describe_split(scored, actual)}, so its held_out split may contain training patients. Rebuild it "
            "with the model's split. If these are other patients, score cohort.split('train', 'tuning', 'held_out')."
        )


def _describe_split(settings: CohortSettings, split: SplitIdentity | None) -> str:
    if settings.split_dates is not None:
        return f"split_dates={tuple(settings.split_dates)}"
    if split is not None and not split.is_hashed:
        return "the records' own splits"
    return f"random_state={settings.random_state} (--seed) and splits={tuple(settings.splits)}"


def _check_codes(specification: CohortSpecification, cohort: Cohort, used_names: set[str]) -> None:
    vocabulary = specification.vocabulary
    pairs = zip(vocabulary.names, vocabulary.sources, strict=True)
    codes = list(dict.fromkeys(code for name, code in pairs if code is not None and name in used_names))
    frequencies = pd.Series([specification.code_frequencies.get(code, 0.0) for code in codes], codes, dtype=float)
    frequent = frequencies[frequencies * cohort.counts["subjects"] >= MIN_EXPECTED_PATIENTS]
    absent = cohort.find_absent_codes(list(frequent.index) or codes)
    # With few patients or an older model file no code is known to be frequent, and only the absence of all is evidence.
    if not absent or (frequent.empty and absent != codes):
        return
    count = format_count(len(absent), "code")
    message = f"This cohort has no record of {count} in the model's vocabulary: {format_list(absent)}."
    if (
        frequent.empty
        or max(len(absent) / len(frequent), frequent[absent].sum() / frequent.sum()) > MAX_ABSENT_FRACTION
    ):
        raise InputError(f"{message} Spell the codes as in the training records, and rebuild it. {_OVERRIDE_HINT}")
    emit_warnings([_ABSENT_CODES(problem=message)])
