"""Runs the transform on one partition of the records at a time, and writes a cohort for each outcome."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from outlast import progress
from outlast.data.cohort import Cohort, CohortSettings, storage
from outlast.data.cohort.question import describe_criterion
from outlast.data.cohort.settings import INDEX_TABLE
from outlast.ehr.engines import Engine
from outlast.ehr.readers.index_table import IndexTable, is_index_table, read_index_table
from outlast.ehr.records import Records
from outlast.ehr.transform import covariates, criteria, features, rows, starts, subjects
from outlast.ehr.transform.attrition import Attrition, Stage
from outlast.ehr.transform.context import BuildContext
from outlast.ehr.transform.data_end import DataEnd, find_data_end
from outlast.ehr.transform.matching import CriterionMatcher
from outlast.ehr.transform.settings import check_settings
from outlast.ehr.transform.time_grid import TimeGrid
from outlast.ehr.transform.writers import CovariateWriter, create_writer
from outlast.errors import InputError, format_count, format_list
from outlast.io.files import PathLike
from outlast.io.notes import Note, NoteTemplate, emit_warnings
from outlast.io.parsing.dates import SECONDS_PER_DAY

_ACTIVITY = "Building the cohort"
_SUBJECT_FLAGS = ("ends_at_last_record", "has_event", "has_late_outcome")
_SEVERAL_DEATHS = NoteTemplate(
    "several_deaths", "For {count:count subject} with several death dates, the {rule} is used."
)
_OPEN_PERIODS = NoteTemplate(
    "open_periods",
    "For {count:count observation period} with an open or future end, follow-up ends with the data, on {date}. Give "
    "another date as end= (--end).",
)
_NO_AGES = NoteTemplate("no_ages", "The records give no birth date or age, so min_age is not applied.", is_warning=True)
_REPEATED_INDEX = NoteTemplate("repeated_index", "Dropped {count:count row} of the index table as duplicates.")


@dataclass
class _Output:
    """The state of one outcome's cohort during a build."""

    context: BuildContext
    name: str  # of its subdirectory, or empty
    subjects: str  # the view from `select_subjects`
    reasons: str  # the view from `register_reasons`
    writer: CovariateWriter
    min_age: float
    attrition: Attrition
    notes: list[Note]
    exclusions: list[pd.DataFrame] = field(default_factory=list)  # only for prediction


def write_cohort(
    records: Records, settings: CohortSettings, out: PathLike | None, index_table: IndexTable | None = None
) -> Cohort:
    """Build a cohort in `out`, or in a temporary directory."""
    return write_cohorts(records, {"": settings}, out, index_table)[""]


def write_cohorts(
    records: Records, definitions: Mapping[str, CohortSettings], out: PathLike | None, index_table: IndexTable | None
) -> dict[str, Cohort]:
    """Build each cohort in its named subdirectory. `definitions` differ only in their outcomes and competing events."""
    return {output.name: cohort for cohort, output in _run_build(records, definitions, out, index_table)}


def build_prediction_cohort(
    records: Records, settings: CohortSettings, at: object, model_codes: Collection[str]
) -> tuple[Cohort, pd.DataFrame]:
    """Build rows by a model's `settings` and numeric `model_codes`, at the landmark or index table `at` if given.

    Also return the `subject_id`, `index_time` and `reason` of each subject, or each time in `at`, that has no row.
    """
    has_table = at is not None and is_index_table(at, records)
    settings = _move_index(replace(settings, split_dates=None), at, has_table)
    with records.engine.open_scope():
        index_table = read_index_table(records, at) if has_table else None
        [(cohort, output)] = _run_build(records, {"": settings}, None, index_table, model_codes)
    exclusions = pd.concat(output.exclusions, ignore_index=True)
    return cohort, exclusions.dropna(subset="index_time") if has_table else exclusions


def to_json_scalar(value: object) -> Any:
    """Convert a NumPy number to a Python one, and a date or any other object to text."""
    value = value.item() if isinstance(value, np.integer | np.floating) else value
    return value if value is None or isinstance(value, Real) else str(value)


def _move_index(settings: CohortSettings, at: object, has_table: bool) -> CohortSettings:
    """Replace the index or landmark with `at`. A subject must have met an index criterion by then."""
    if at is None:
        if settings.has_index_table:
            raise InputError(
                "This model's index times came from a table, which a model does not store. Give the new patients' "
                "with at= (--at): a table of subject_id and prediction_time, or one date."
            )
        return settings
    if not settings.has_fixed_index:
        raise InputError("at= (--at) needs a model that was fitted at a fixed landmark or an index; remove it.")
    if isinstance(settings.index, dict):
        criterion = {key: value for key, value in settings.index.items() if key != "within"}
        settings = replace(settings, include=[criterion, *settings.include])
    if has_table:
        if not settings.has_history:
            raise InputError("This model's rows have a lookback, so at= (--at) must be one landmark, not a table.")
        return replace(settings, index=INDEX_TABLE, landmark=None)
    settings = replace(settings, index=None, landmark=to_json_scalar(at))
    if not settings.has_fixed_landmark:
        raise InputError(f"at= (--at) must be a date, a number, a length of time or a table, not {at!r}.")
    return settings


def _run_build(
    records: Records,
    definitions: Mapping[str, CohortSettings],
    out: PathLike | None,
    index_table: IndexTable | None,
    model_codes: Collection[str] | None = None,
) -> list[tuple[Cohort, _Output]]:
    for settings in definitions.values():
        check_settings(settings)
    temporary = storage.TemporaryLocation() if out is None else None
    target = temporary.path if temporary else Path(out or "")
    with storage.write_atomically(target) as directory, records.engine.open_scope(), progress.track_task(_ACTIVITY):
        build = _Build(records, definitions, index_table, model_codes)
        outputs = [build.open_output(name, directory / name) for name in definitions]
        build.write_parts(outputs)
        for output in outputs:
            _finish_output(output)
        if "" not in definitions:
            (directory / storage.OUTCOMES_NAME).write_text("\n".join(definitions), "utf-8")
        emit_warnings(dict.fromkeys(note for output in outputs for note in output.notes))
    return [(Cohort(target / output.name, owner=temporary), output) for output in outputs]


class _Build:
    """The tables that all outcomes share. Each scan of the records serves every outcome."""

    def __init__(
        self,
        records: Records,
        definitions: Mapping[str, CohortSettings],
        index_table: IndexTable | None,
        model_codes: Collection[str] | None,
    ) -> None:
        self.records = records
        self.engine = engine = records.engine
        self.index_table = index_table
        settings = next(iter(definitions.values()))
        grid = TimeGrid.from_settings(settings, records.unit, index_table is not None and index_table.has_dates)
        grid.parse_split_dates(settings)
        is_prediction = model_codes is not None
        self.covariates = covariates.list_covariates(records, settings.transform_version, model_codes or ())
        matcher = CriterionMatcher(records, self.covariates, is_required=not is_prediction)
        match = matcher.match_criterion
        events = {
            name: (match(item.outcome_criterion, "outcome"), [match(cause, "competing") for cause in item.competing])
            for name, item in definitions.items()
        }
        self.index = match(settings.index, "index") if isinstance(settings.index, dict) else None
        eligibility = [match(criterion, option) for option, criterion in settings.eligibility_criteria]
        codes = covariates.register_covariates(records, self.covariates)
        roles = pd.concat([item.list_roles() for item in matcher.matches])
        roles = covariates.register_roles(records, self.covariates, roles)
        self.role_records = engine.create_checkpoint(subjects.select_role_records(records, roles, matcher.matches))
        if not is_prediction:
            matcher.check_thresholds(self.role_records, roles)
        self.births = engine.create_table(subjects.select_births(records, self.role_records))
        self.record_counts = engine.create_checkpoint(subjects.select_record_counts(records, grid, self.births))
        grid = replace(grid, is_date_only=settings.index is not None and self._is_date_only())
        has_text_results = self.covariates["has_text"].any()
        self.contexts = {
            name: BuildContext(records, item, grid, codes, *events[name], eligibility, is_prediction, has_text_results)
            for name, item in definitions.items()
        }
        self.context = context = next(iter(self.contexts.values()))
        deaths = subjects.select_deaths(records, self.role_records)
        self.data_end = find_data_end(records, self.record_counts, deaths)
        self.spans = records.spans and engine.create_table(subjects.select_merged_spans(context, self.data_end))
        self.birth_facts = features.create_birth_facts(context, self.role_records, self.births)
        self.record_defects = _count_by(engine, self.record_counts, "defect", "sum(record_count)")

    def open_output(self, name: str, directory: Path) -> _Output:
        context = self.contexts[name]
        query = subjects.select_subjects(context, self.record_counts, self.role_records, self.births, self.data_end)
        all_subjects = self.engine.create_checkpoint(query)
        notes = []
        if not context.is_prediction:
            matches = filter(None, (self.index, *context.eligibility, context.outcome, *context.competing))
            notes += covariates.describe_details(self.covariates)
            notes += dict.fromkeys(note for match in matches for note in match.notes)
            notes += _describe_corrected_dates(context, all_subjects, self.data_end)
        if self.index_table is not None and self.index_table.duplicate_count:
            notes.append(_REPEATED_INDEX(count=self.index_table.duplicate_count))
        min_age = _check_subjects(context, all_subjects, notes)
        directory.mkdir(exist_ok=True)
        writer = create_writer(context, directory, self.covariates, self.birth_facts)
        attrition = Attrition(min_age > 0, self.record_defects)
        return _Output(context, name, all_subjects, rows.register_reasons(context), writer, min_age, attrition, notes)

    def write_parts(self, outputs: list[_Output]) -> None:
        """Write `rows`, `subjects` and the covariates of each output."""
        engine, context = self.engine, self.context
        index_times = self._create_index_times(outputs[0].subjects)
        intervals = None
        if context.eligibility:
            intervals = engine.create_checkpoint(
                criteria.select_intervals(context.eligibility, self.role_records, context.grid)
            )
        for index, part in enumerate(progress.track_items(self.records.parts, _ACTIVITY)):
            with engine.open_scope():
                counts = f"(SELECT subject_id, time, is_contact FROM {self.record_counts} WHERE part = {index})"
                subject_tables = [
                    engine.create_table(f"SELECT * FROM {output.subjects} WHERE part = {index}") for output in outputs
                ]
                part_records, duplicate_count = outputs[0].writer.read_part(part, subject_tables[0])
                for output, part_subjects in zip(outputs, subject_tables, strict=True):
                    query = starts.select_starts(context, counts, part_subjects, index_times)
                    query = starts.join_spans(starts.join_criteria(context, query, intervals), self.spans)
                    if context.requires_full_history:
                        query = starts.join_longest_gaps(query, counts)
                    _write_part(output, part_records, part_subjects, query)
                    output.attrition.duplicates += duplicate_count

    def _is_date_only(self) -> bool:
        if self.index_table is not None and self.index_table.has_time_of_day:
            return False
        return not self.engine.count_rows(self.record_counts, f"is_contact AND time % {SECONDS_PER_DAY} <> 0")

    def _create_index_times(self, all_subjects: str) -> str | None:
        """Return a table of (subject_id, time), or None for periods and landmarks."""
        engine = self.engine
        if self.index is not None:
            times = engine.create_checkpoint(criteria.select_onsets(self.index, self.role_records))
            if not (self.context.is_prediction or engine.count_rows(times)):
                description = describe_criterion(self.index.criterion.to_dict())
                raise InputError(f"No subject has dated records that meet the index criterion {description!r}.")
            return times
        if self.index_table is None:
            return None
        times = engine.create_checkpoint(f"""
            SELECT subject_id, subject_key, time FROM {self.index_table.view}
            LEFT JOIN (SELECT subject_id, CAST(subject_id AS STRING) AS subject_key FROM {all_subjects})
            USING (subject_key)""")
        unknown = f"(SELECT DISTINCT subject_key FROM {times} WHERE subject_id IS NULL)"
        if count := engine.count_rows(unknown):
            examples = engine.fetch_column(f"SELECT subject_key FROM {unknown} ORDER BY 1 LIMIT 3")
            raise InputError(
                f"The index table {self.index_table.name!r} has {format_count(count, 'unknown subject')}, such as "
                f"{format_list(examples)}. Write the ids as the records do, or remove those rows."
            )
        return times


def _write_part(output: _Output, part_records: str, part_subjects: str, part_starts: str) -> None:
    context, directory, attrition = output.context, output.writer.directory, output.attrition
    engine = context.records.engine
    candidates = engine.create_table(rows.select_candidates(context, part_starts, output.min_age))
    summaries = engine.create_table(rows.select_subject_summaries(part_subjects, candidates))
    engine.write_parquet(rows.select_rows(context, candidates), directory / "rows")
    engine.write_parquet(rows.select_stored_subjects(context, summaries, output.reasons), directory / "subjects")
    attrition.rows.update(_count_by(engine, candidates, "stage"))
    attrition.subjects.update(_count_by(engine, summaries, "stage"))
    flag_counts = ", ".join(f"count(CASE WHEN {flag} THEN 1 END) AS {flag}" for flag in _SUBJECT_FLAGS)
    attrition.flags.update(engine.fetch_row(f"SELECT {flag_counts} FROM {summaries}"))
    if context.settings.split_dates is not None:
        query = f"SELECT DISTINCT split FROM {summaries} WHERE stage = {Stage.INCLUDED}"
        attrition.splits.update(engine.fetch_column(query))
    output.writer.write_part(part_records, summaries, candidates)
    if context.is_prediction:
        query = rows.select_exclusions(context, candidates, summaries, output.reasons)
        output.exclusions.append(engine.fetch_table(query).to_pandas())


def _finish_output(output: _Output) -> None:
    """Write the vocabulary and the manifest."""
    context, directory, attrition = output.context, output.writer.directory, output.attrition
    records = context.records
    steps = attrition.build_table(context.settings)
    row_count = attrition.rows[Stage.INCLUDED]
    if not context.is_prediction:
        if not row_count:
            exclusions = "; ".join(f"{step} ({count:,})" for step, _, _, count in steps if count) or "none has a date"
            suffix = f" for the outcome {output.name!r}" if output.name else ""
            raise InputError(f"No row is left of the {steps[0][2]:,} records{suffix}: {exclusions}.")
        output.notes += attrition.build_notes(context.settings)
    output.writer.write_vocabulary()
    counts = {"subjects": attrition.subjects[Stage.INCLUDED], "rows": row_count, "events": attrition.flags["has_event"]}
    manifest = storage.Manifest(
        settings=context.settings.to_dict(),
        reading=records.reading,
        counts=counts,
        attrition=steps,
        notes=(*records.notes, *map(str, output.notes)),
    )
    storage.write_manifest(directory, manifest)


def _count_by(engine: Engine, view: str, key: str, aggregate: str = "count(*)") -> Counter[int]:
    keys, counts = engine.fetch_table(f"SELECT {key}, CAST({aggregate} AS BIGINT) FROM {view} GROUP BY 1").columns
    return Counter(dict(zip(keys.to_pylist(), counts.to_pylist(), strict=True)))


def _describe_corrected_dates(context: BuildContext, all_subjects: str, data_end: DataEnd | None) -> list[Note]:
    records = context.records
    notes = []
    if count := records.engine.count_rows(all_subjects, "has_several_deaths"):
        notes.append(_SEVERAL_DEATHS(count=count, rule="latest" if records.is_omop else "earliest"))
    if data_end is None or records.spans is None or context.settings.end is not None:
        return notes
    if count := records.engine.count_rows(records.spans, f"span_end > {data_end.limit}"):
        notes.append(_OPEN_PERIODS(count=count, date=str(np.datetime64(data_end.last, "s").astype("datetime64[D]"))))
    return notes


def _check_subjects(context: BuildContext, all_subjects: str, notes: list[Note]) -> float:
    """Validate splits and deaths, and return the age limit to apply, which is 0 if no subject has an age."""
    birth_count, outcome_count, conflicting_id = context.records.engine.fetch_row(
        "SELECT count(birth), count(outcome), min(CASE WHEN has_several_splits THEN subject_id END) "
        f"FROM {all_subjects}"
    ).values()
    if conflicting_id is not None:
        raise InputError(f"Subject {conflicting_id} is listed in two splits; keep one.")
    if context.settings.is_death_outcome and not (outcome_count or context.is_prediction):
        raise InputError("The records hold no deaths. For a long table, name their column with death= or died=.")
    if context.settings.min_age and not birth_count:
        notes.append(_NO_AGES())
        return 0.0
    return float(context.settings.min_age)
