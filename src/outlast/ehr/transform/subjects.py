"""Queries for what is known about each subject: birth, sex, death, outcome, split and observation periods."""

from outlast.ehr.records import INVALID_VALUE, NO_SUBJECT, Records
from outlast.ehr.sql import build_union, select_subject_columns
from outlast.ehr.transform.context import BuildContext
from outlast.ehr.transform.covariates import IS_VITAL_STATUS
from outlast.ehr.transform.criteria import EFFECTIVE_TIME, MatchedCriterion, select_competing_events, select_onsets
from outlast.ehr.transform.data_end import DataEnd
from outlast.ehr.transform.time_grid import INFINITY, TimeGrid
from outlast.io.parsing.dates import SECONDS_PER_DAY

_INTEGER_FACTS = ("birth", "male", "death", "outcome", "history", "fatal", "first_contact", "last_contact", "part")


def select_role_records(records: Records, roles: str, matches: list[MatchedCriterion]) -> str:
    """Return a query for the few records that have a role: births, deaths, demographics and matches of a criterion.

    A record whose time cannot be read counts only as an earlier outcome or competing event.
    """
    is_valid = "true"
    is_usable = f"defect < {NO_SUBJECT}"
    for match in matches:
        for condition in match.iter_value_conditions():
            is_valid += f" AND (NOT {match.has_role('match')} OR {condition})"
        if not match.is_event:
            is_usable += f" AND (NOT {match.has_role()} OR defect <= {INVALID_VALUE})"
    queries = [
        f"SELECT subject_id, time, role, code, source, value FROM {view} JOIN {roles} USING (code, source) "
        f"WHERE {is_usable} AND {is_valid}"
        for view in records.coded_views
    ]
    is_eligibility = " OR ".join(match.has_role() for match in matches if match.is_eligibility)
    if records.facts is not None and is_eligibility:
        queries.append(
            f"SELECT subject_id, CAST(NULL AS BIGINT), role, code, source, value FROM {records.facts} "
            f"JOIN {roles} USING (code) WHERE ({is_eligibility}) AND {is_valid}"
        )
    return build_union(queries)


def select_births(records: Records, role_records: str) -> str:
    """Return a query for (subject_id, exact_birth), which is not rounded."""
    births = [f"SELECT subject_id, time FROM {role_records} WHERE role = 'birth'"]
    if records.people is not None and records.unit is None:
        births.append(f"SELECT subject_id, birth FROM {records.people}")
    return f"SELECT subject_id, min(time) AS exact_birth FROM ({build_union(births)}) WHERE time IS NOT NULL GROUP BY 1"


def select_deaths(records: Records, role_records: str) -> str:
    """Return a query for (subject_id, time) of every recorded death."""
    deaths = [f"SELECT subject_id, {EFFECTIVE_TIME} AS time FROM {role_records} WHERE role = 'death'"]
    if records.people is not None:
        deaths.append(f"SELECT subject_id, death FROM {records.people} WHERE death IS NOT NULL")
    return build_union(deaths)


def select_record_counts(records: Records, grid: TimeGrid, births: str) -> str:
    """Return a query for (subject_id, time, defect, is_contact, record_count, part), with rounded times.

    ETLs date static facts at birth, so at that time only an encounter or a measured value is a contact.
    """
    is_contact = f"""
        time IS NOT NULL AND defect <= {INVALID_VALUE} AND NOT {IS_VITAL_STATUS}
        AND CASE WHEN time = exact_birth THEN regexp_like(upper(code), 'ADMISSION|ENCOUNTER|VISIT')
            OR (value IS NOT NULL AND NOT regexp_like(upper(code), 'GENDER|SEX|RACE|ETHNIC')) ELSE true END"""
    return build_union([
        f"SELECT subject_id, {grid.round_down('time')} AS time, defect, {is_contact} AS is_contact, count(*) "
        f"AS record_count, {index} AS part FROM {part} LEFT JOIN {births} USING (subject_id) GROUP BY 1, 2, 3, 4"
        for index, part in enumerate(records.parts)
    ])  # fmt: skip


def select_subjects(
    context: BuildContext, record_counts: str, role_records: str, births: str, data_end: DataEnd | None
) -> str:
    """Return a query with one row per subject. `part` is the index of the partition that has their records."""
    round_down = context.grid.round_down
    train, tuning = context.settings.split_thresholds
    digest = f"md5('{context.settings.random_state}:' || CAST(subject_id AS STRING))"
    split = f"CASE WHEN {digest} < '{train}' THEN 'train' WHEN {digest} < '{tuning}' THEN 'tuning' ELSE 'held_out' END"
    # Of several death dates in OMOP, OHDSI's Themis convention takes the latest.
    aggregated = f"""
        SELECT subject_id, {round_down("min(birth)")} AS birth,
            CASE WHEN min(male) = max(male) THEN min(male) END AS male,
            {"max" if context.records.is_omop else "min"}(death) AS exact_death,
            max(death) - min(nullif(death, {-INFINITY})) >= {SECONDS_PER_DAY} AS has_several_deaths,
            min(outcome) AS exact_onset, {round_down("min(history)")} AS history,
            {context.settings.is_death_outcome} OR count(fatal) > 0 AS is_fatal,
            coalesce(min(split), {split}) AS split, min(split) <> max(split) AS has_several_splits,
            min(first_contact) AS first_record, max(last_contact) AS last_record, coalesce(min(part), 0) AS part
        FROM ({_select_subject_facts(context, record_counts, role_records, births, data_end)}) GROUP BY subject_id"""
    death, onset = round_down("exact_death"), round_down("exact_onset")
    same_day_join = ""
    if context.grid.has_time_of_day:
        # A death without a time of day follows that day's records, and one with a time includes later diagnoses.
        same_day_join = f"""LEFT JOIN (
            SELECT subject_id, CAST(floor(time / {SECONDS_PER_DAY}) AS BIGINT) * {SECONDS_PER_DAY} AS exact_death,
                max(time) AS last_contact FROM {record_counts} WHERE is_contact GROUP BY 1, 2
        ) USING (subject_id, exact_death)"""
        death = "coalesce(last_contact, exact_death)"
        is_same_day = f"floor(exact_onset / {SECONDS_PER_DAY}) = floor(exact_death / {SECONDS_PER_DAY})"
        onset = f"CASE WHEN {is_same_day} THEN least(exact_onset, {death}) ELSE exact_onset END"
    competing = "CAST(NULL AS BIGINT) AS competing, 0 AS competing_cause"
    competing_join = ""
    if context.competing:
        first_cause = len(context.settings.cause_names) - len(context.competing) + 1
        events = select_competing_events(context.competing, role_records, first_cause)
        competing = f"{round_down('exact_competing')} AS competing"
        competing_join = f"LEFT JOIN ({events}) USING (subject_id)"
    return f"""
        SELECT *, CAST({context.grid.anchor} AS BIGINT) AS anchor, {death} AS death,
            least({onset}, CASE WHEN is_fatal THEN {death} END) AS outcome,
            least(exact_onset, CASE WHEN is_fatal THEN exact_death END) AS exact_outcome, {competing}
        FROM ({aggregated}) {same_day_join} {competing_join}"""


def select_merged_spans(context: BuildContext, data_end: DataEnd | None) -> str:
    """Return a query that merges overlapping or adjacent observation periods. An unknown end is `INFINITY`.

    A placeholder end becomes the end of the data, unless the user has stated an end.
    """
    grid = context.grid
    window = "PARTITION BY subject_id ORDER BY span_start, span_end"
    tolerance = SECONDS_PER_DAY if grid.unit is None else 0
    end = "span_end"
    if data_end is not None and grid.end is None:
        end = f"CASE WHEN span_end > {data_end.limit} THEN {data_end.last} ELSE span_end END"
    return f"""
        SELECT subject_id, min(span_start) AS span_start, {grid.extend_to_day_end("max(span_end)")} AS span_end FROM (
            SELECT *, count(CASE WHEN span_start > previous_end + {tolerance} THEN 1 END) OVER ({window}) AS span_index
            FROM (
                SELECT *, max(span_end) OVER ({window} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS previous_end
                FROM (
                    SELECT DISTINCT subject_id, coalesce({grid.round_down("span_start")}, {-INFINITY}) AS span_start,
                        coalesce({grid.round_down(end)}, {INFINITY}) AS span_end
                    FROM {context.records.spans} WHERE subject_id IS NOT NULL))
        ) GROUP BY subject_id, span_index"""


def _select_subject_facts(
    context: BuildContext, record_counts: str, role_records: str, births: str, data_end: DataEnd | None
) -> str:
    """Return a query with several rows per subject, each of which has some of the facts and is otherwise null."""
    contacts = f"""(
        SELECT subject_id, min(CASE WHEN is_contact THEN time END) AS first_contact,
            max(CASE WHEN is_contact THEN time END) AS last_contact, min(part) AS part
        FROM {record_counts} WHERE subject_id IS NOT NULL GROUP BY subject_id)"""
    sex = "CASE role WHEN 'male' THEN 1 WHEN 'female' THEN 0 END"
    sources = {
        contacts: {name: name for name in ("first_contact", "last_contact", "part")},
        f"{role_records} LEFT JOIN {births} USING (subject_id)": {
            "birth": "CASE role WHEN 'birth' THEN time END",
            "male": f"CASE WHEN time IS NULL OR time = exact_birth THEN {sex} END",  # a later record would leak
            "history": f"CASE WHEN {context.outcome.has_role('history')} THEN {EFFECTIVE_TIME} END",
            "fatal": f"CASE WHEN {context.outcome.has_role('fatal')} THEN 1 END",
        },
        f"({select_onsets(context.outcome, role_records)})": {"outcome": "time"},
        f"({select_deaths(context.records, role_records)})": {
            "death": "time" if data_end is None else f"CASE WHEN time <= {data_end.limit} THEN time END"
        },
    }
    if context.records.people is not None:
        sources[context.records.people] = {name: name for name in ("birth", "male", "split")}
    types = dict.fromkeys(_INTEGER_FACTS, "BIGINT") | {"split": "STRING"}
    return build_union([select_subject_columns(source, types, columns) for source, columns in sources.items()])
