"""Queries for the codes and values that are stored: each subject's history, or each row's lookback."""

from outlast.ehr.records import INVALID_VALUE
from outlast.ehr.sql import build_union
from outlast.ehr.transform.attrition import Stage
from outlast.ehr.transform.context import BuildContext
from outlast.ehr.transform.covariates import IS_VITAL_STATUS
from outlast.ehr.transform.settings import count_lookback_periods

_NO_TIME = "CAST(NULL AS BIGINT)"


def create_birth_facts(context: BuildContext, role_records: str, births: str) -> str | None:
    """Create a table of the demographics that are dated at birth, and so apply to every row.

    Return None if there are none, or for transform version 1, which treats them as dated records.
    """
    if context.settings.transform_version == 1:
        return None
    table = context.records.engine.create_table(f"""
        SELECT subject_id, id, max(value) AS value
        FROM {role_records} JOIN {births} USING (subject_id) JOIN {context.codes} USING (code, source)
        WHERE role = 'demographic' AND time = exact_birth GROUP BY 1, 2""")
    return table if context.records.engine.count_rows(table) else None


def select_distinct_records(context: BuildContext, part: str) -> str:
    """Return a query for (subject_id, time, id, value, duplicates), in which exact duplicates are one row."""
    value = "value"
    duplicates = "count(*) - 1"
    keys = "subject_id, time, id, variant, value"
    if context.has_text_results:
        value = "CASE WHEN has_text THEN parsed_value ELSE value END"
        duplicates = f"CASE WHEN is_extra THEN 0 ELSE {duplicates} END"
        keys += ", has_text, parsed_value, is_extra"
    return f"""
        SELECT subject_id, time, id, result AS value, duplicates FROM (
            SELECT subject_id, time, id, {value} AS result, CAST({duplicates} AS INT) AS duplicates
            FROM {part} JOIN {context.codes} USING (code, source) WHERE defect <= {INVALID_VALUE} GROUP BY {keys})"""


def select_history(context: BuildContext, distinct_records: str, candidates: str, birth_facts: str | None) -> str:
    """Return a query for (subject_id, time, id, value, end_time) up to each subject's last row.

    A static fact has no time. The end of an exposure is a further row, without a value.
    """
    queries = [
        f"SELECT subject_id, time, id, value, {_NO_TIME} AS end_time "
        f"FROM {_omit_birth_facts(distinct_records, birth_facts)} WHERE time IS NOT NULL OR {_is_not_sex(context)}",
        *(
            f"SELECT subject_id, {_NO_TIME}, id, value, {_NO_TIME} FROM ({query})"
            for query in _list_static_facts(context, birth_facts)
        ),
    ]
    if (exposures := context.records.exposures) is not None:
        queries.append(
            "SELECT subject_id, time, id, CAST(NULL AS FLOAT), max(end_time) "
            f"FROM {exposures} JOIN {context.codes} USING (code, source) GROUP BY 1, 2, 3"
        )
    return f"""
        SELECT subject_id, time, id, CAST(value AS FLOAT) AS value, end_time FROM ({build_union(queries)}) JOIN (
            SELECT subject_id, max(start) + {context.grid.resolution - 1} AS cutoff FROM {candidates}
            WHERE stage = {Stage.INCLUDED} GROUP BY 1
        ) USING (subject_id) WHERE time IS NULL OR time <= cutoff"""


def select_period_means(context: BuildContext, part: str, subjects: str) -> str:
    """Return a query for each covariate's mean in each period."""
    grid = context.grid
    anchor_join = "" if grid.period_months else f"JOIN (SELECT subject_id, anchor FROM {subjects}) USING (subject_id)"
    return f"""
        SELECT subject_id, {grid.to_period(grid.round_down("time"))} AS period, id,
            CAST(avg(value) AS FLOAT) AS value, CAST(sum(duplicates) AS INT) AS duplicates
        FROM ({select_distinct_records(context, part)}) {anchor_join} GROUP BY 1, 2, 3"""


def select_features(context: BuildContext, means: str, candidates: str, birth_facts: str | None) -> str:
    """Return the query for the stored table `features`. A value is the latest period's mean within the lookback."""
    rows = f"(SELECT subject_id, period FROM {candidates} WHERE stage = {Stage.INCLUDED})"
    means = _omit_birth_facts(means, birth_facts)
    if (period_count := count_lookback_periods(context.settings)) == 1:
        dated = f"SELECT subject_id, period, id, value FROM {means} JOIN {rows} USING (subject_id, period)"
    else:
        dated = f"""
            SELECT r.subject_id, r.period, id, max_by(value, CASE WHEN value IS NOT NULL THEN m.period END) AS value
            FROM {rows} r JOIN {means} m
                ON r.subject_id = m.subject_id AND m.period <= r.period AND m.period > r.period - {period_count}
            GROUP BY 1, 2, 3"""
    static = [
        f"SELECT subject_id, id, value FROM {means} WHERE period IS NULL AND {_is_not_sex(context)}",
        *_list_static_facts(context, birth_facts),
    ]
    repeated = f"SELECT subject_id, period, id, value FROM ({build_union(static)}) JOIN {rows} USING (subject_id)"
    return f"""
        SELECT subject_id, period, code, value FROM ({dated} UNION ALL {repeated})
        JOIN {select_names(context)} USING (id)"""


def select_names(context: BuildContext) -> str:
    """Return a subquery for the (id, code) of each covariate."""
    return f"(SELECT DISTINCT id, name AS code FROM {context.codes} WHERE NOT {IS_VITAL_STATUS})"


def _list_static_facts(context: BuildContext, birth_facts: str | None) -> list[str]:
    """Return queries for the (subject_id, id, value) that do not come from undated records."""
    queries = []
    if birth_facts is not None:
        queries.append(f"SELECT subject_id, id, value FROM {birth_facts} WHERE {_is_not_sex(context)}")
    if (facts := context.records.facts) is not None:
        queries.append(f"SELECT subject_id, id, value FROM {facts} JOIN {select_names(context)} USING (code)")
    return queries


def _omit_birth_facts(view: str, birth_facts: str | None) -> str:
    return view if birth_facts is None else f"(SELECT * FROM {view} ANTI JOIN {birth_facts} USING (subject_id, id))"


def _is_not_sex(context: BuildContext) -> str:
    """Sex is a column of the rows."""
    return f"id NOT IN (SELECT id FROM {context.codes} WHERE is_sex)"
