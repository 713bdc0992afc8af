"""Queries for the eligibility, the split and the follow-up of the candidate rows."""

import pyarrow as pa

from outlast.ehr.durations import parse_duration, parse_window
from outlast.ehr.transform.attrition import Stage, describe_exclusions
from outlast.ehr.transform.context import BuildContext
from outlast.ehr.transform.time_grid import INFINITY
from outlast.io.parsing.dates import SECONDS_PER_DAY, SECONDS_PER_YEAR, get_unit_seconds

FINAL_GAP_FRACTION = 0.1  # of the time to the landmark
_BY_SUBJECT = "OVER (PARTITION BY subject_id)"
_IS_ELIGIBLE = f"eligibility = {Stage.INCLUDED}"


def select_candidates(context: BuildContext, starts: str, min_age: float) -> str:
    """Return a query for each of `starts`, with its `Stage`, its split, and its follow-up from `start` to `stop`."""
    settings, grid = context.settings, context.grid
    end = f"least(span_end, {INFINITY if grid.end is None else grid.extend_to_day_end(str(grid.end))})"
    tests = " ".join(f"WHEN {test} THEN {stage}" for stage, test in _list_exclusions(context, end, min_age).items())
    eligibility = f"""
        SELECT *, {end} = {INFINITY} AS is_open_ended, CASE {tests} ELSE {Stage.INCLUDED} END AS eligibility
        FROM ({starts})"""
    stage = "eligibility"
    if context.is_prediction and not settings.has_fixed_index:
        stage = f"CASE WHEN period = max(period) {_BY_SUBJECT} THEN eligibility ELSE {Stage.NO_RECORDS} END"
    elif settings.landmark == "first":
        is_later = f"period > min(CASE WHEN {_IS_ELIGIBLE} THEN period END) {_BY_SUBJECT}"
        stage = f"CASE WHEN {_IS_ELIGIBLE} AND {is_later} THEN {Stage.AFTER_LANDMARK} ELSE eligibility END"
    split, split_end = _build_split(context)
    stops = (
        f"CASE WHEN is_open_ended THEN coalesce(death, last_record, start) ELSE {end} END, death, history, competing"
    )
    if settings.horizon is not None:
        stops += f", start + {parse_duration(settings.horizon, 'horizon')}"
    # An event on a split date belongs to the next split's calendar time.
    last_time = "least(stop, split_end - 1)"
    death_case = f"WHEN death <= {last_time} THEN 2" if settings.competing_death else ""
    return f"""
        SELECT subject_id, period, start, birth, male, split, ends_at_last_record,
            CASE WHEN stage = {Stage.INCLUDED} AND start >= split_end THEN {Stage.AFTER_SPLIT} ELSE stage END AS stage,
            least(stop, outcome, split_end) AS stop,
            CASE WHEN outcome <= {last_time} THEN 1 WHEN competing <= {last_time} THEN competing_cause {death_case}
                ELSE 0 END AS event
        FROM (
            SELECT subject_id, period, start, birth, male, outcome, death, competing, competing_cause, {stage} AS stage,
                {split} AS split, {split_end} AS split_end, is_open_ended AND death IS NULL AS ends_at_last_record,
                greatest(least({stops}), start) AS stop
            FROM ({eligibility}))"""


def select_rows(context: BuildContext, candidates: str) -> str:
    """Return the query for the stored table `rows`. `cutoff` is the last second whose records a row knows."""
    settings = context.settings
    weight = f"1 / count(*) {_BY_SUBJECT}" if settings.weights == "paper" else "1"
    return f"""
        SELECT subject_id, period, {_to_record_time(context, "start")} AS index_time, split,
            CAST((start - birth) / {SECONDS_PER_YEAR} AS FLOAT) AS age, CAST(male AS TINYINT) AS male,
            (stop - start) / {get_unit_seconds(settings.time_unit)} AS time, CAST(event AS TINYINT) AS event,
            CAST({weight} AS DOUBLE) AS weight, start + {context.grid.resolution - 1} AS cutoff
        FROM {candidates} WHERE stage = {Stage.INCLUDED}"""


def select_subject_summaries(subjects: str, candidates: str) -> str:
    """Return a query for each subject's split, furthest stage, row count, and the flags that `Attrition` counts."""
    if_included = f"CASE WHEN stage = {Stage.INCLUDED} THEN"
    return f"""
        SELECT subject_id, exact_outcome, exact_death, coalesce(row_split, split) AS split,
            coalesce(stage, {Stage.NO_RECORDS}) AS stage, coalesce(row_count, 0) AS row_count, ends_at_last_record,
            has_event, outcome IS NOT NULL AND NOT has_event AS has_late_outcome
        FROM {subjects} LEFT JOIN (
            SELECT subject_id, max(stage) AS stage, count({if_included} 1 END) AS row_count, min(split) AS row_split,
                max({if_included} event = 1 END) AS has_event,
                max({if_included} ends_at_last_record END) AS ends_at_last_record
            FROM {candidates} GROUP BY subject_id
        ) USING (subject_id)"""


def register_reasons(context: BuildContext) -> str:
    """Return a view of (stage, reason). A reason may quote the user's text, so it enters the engine as data."""
    reasons = describe_exclusions(context.settings)
    table = {"stage": map(int, reasons), "reason": reasons.values()}
    return context.records.engine.create_lookup(table, stage=pa.int32(), reason=pa.string())


def select_stored_subjects(context: BuildContext, summaries: str, reasons: str) -> str:
    """Return the query for the stored table `subjects`."""
    outcome, death = (_to_record_time(context, f"nullif(exact_{name}, {-INFINITY})") for name in ("outcome", "death"))
    return f"""
        SELECT subject_id, {outcome} AS first_outcome_time, stage = {Stage.INCLUDED} AS included, reason, split,
            row_count AS rows, {death} AS death_time FROM {summaries} LEFT JOIN {reasons} USING (stage)"""


def select_exclusions(context: BuildContext, candidates: str, summaries: str, reasons: str) -> str:
    """Return a query for (subject_id, index_time, reason) of each subject or index time that gets no prediction."""
    return f"""
        SELECT subject_id, {_to_record_time(context, "start")} AS index_time, reason FROM (
            SELECT subject_id, start, stage FROM {candidates} WHERE stage <> {Stage.NO_RECORDS}
            UNION ALL SELECT subject_id, CAST(NULL AS BIGINT), stage FROM {summaries} WHERE stage = {Stage.NO_RECORDS}
        ) JOIN {reasons} USING (stage)"""


def _list_exclusions(context: BuildContext, end: str, min_age: float) -> dict[int, str]:
    """Return the SQL condition under which a row is excluded at each stage, in order."""
    settings = context.settings
    cutoff = INFINITY if context.is_prediction and not settings.has_fixed_index else "start"
    # A training row never depends on `last_record`: whether a later record exists is information from the future.
    observed_from = f"CASE span_start WHEN {-INFINITY} THEN coalesce(first_record, {INFINITY}) ELSE span_start END"
    tests: dict[int, str] = {
        Stage.NO_AGE: f"{min_age} > 0 AND birth IS NULL",
        Stage.UNDER_AGE: f"{min_age} > 0 AND start - birth < {min_age * SECONDS_PER_YEAR - SECONDS_PER_DAY // 2}",
        Stage.FEW_INTERACTIONS: f"interactions < {settings.required_interactions}",
        Stage.DEAD: f"death <= {cutoff} AND NOT coalesce(outcome < death, false)",
        Stage.PREVALENT: f"least(outcome, history) <= {cutoff}",
        Stage.PRIOR_COMPETING: f"competing <= {cutoff}",
        Stage.UNOBSERVED: f"{observed_from} > start" + ("" if context.is_prediction else f" OR start > {end}"),
    }
    if context.requires_full_history:
        # Records rarely fall on the landmark, so a final gap that is short, or usual for the subject, is tolerated.
        tolerance = f"greatest(longest_gap, {round(FINAL_GAP_FRACTION * context.grid.history_seconds)})"
        stated_end = f"coalesce(nullif(span_end, {INFINITY}), {-INFINITY})"
        tests[Stage.SHORT_HISTORY] = f"greatest(last_record + {tolerance}, death, {stated_end}) < start"
    if settings.washout is not None:
        tests[Stage.SHORT_WASHOUT] = f"start - {observed_from} < {parse_window(settings.washout, 'washout')}"
    for stage, match in enumerate(context.eligibility, Stage.FIRST_CRITERION):
        holds = f"holds_{match.key} IS NOT NULL" if match.sex is None else f"coalesce(male = {match.sex}, false)"
        tests[stage] = f"NOT ({holds})" if match.option == "include" else holds
    return tests


def _build_split(context: BuildContext) -> tuple[str, str]:
    """Return SQL for a row's split, and for the time at which that split's follow-up is censored."""
    times = context.grid.parse_split_dates(context.settings)
    if not times:
        return "split", str(INFINITY)
    entry = f"coalesce(min(CASE WHEN {_IS_ELIGIBLE} THEN start END) {_BY_SUBJECT}, min(start) {_BY_SUBJECT})"
    first, last = times[0], times[-1]
    return (
        f"CASE WHEN {entry} < {first} THEN 'train' WHEN {entry} < {last} THEN 'tuning' ELSE 'held_out' END",
        f"CASE WHEN {entry} < {first} THEN {first} WHEN {entry} < {last} THEN {last} ELSE {INFINITY} END",
    )


def _to_record_time(context: BuildContext, time: str) -> str:
    return context.grid.to_record_time(time, context.records.engine.timestamp_type)
