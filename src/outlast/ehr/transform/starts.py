"""Queries for the candidate rows: a subject's columns, with `period`, `start` and `interactions`.

`interactions` counts the days with a contact up to `start`. Within a subject, `period` increases with `start`.
"""

from outlast.ehr.transform.context import BuildContext
from outlast.ehr.transform.time_grid import INFINITY


def select_starts(context: BuildContext, record_counts: str, subjects: str, index_times: str | None) -> str:
    """Return a query for each of `index_times`, a view of (subject_id, time), or else for each landmark or period."""
    grid = context.grid
    contacts = f"(SELECT subject_id, time FROM {record_counts} WHERE is_contact)"
    if not context.settings.has_fixed_index:
        periods = f"""
            SELECT subject_id, period, max(interactions) AS interactions FROM (
                SELECT subject_id, {grid.to_period("time")} AS period,
                    dense_rank() OVER (PARTITION BY subject_id ORDER BY {grid.to_day("time")}) AS interactions
                FROM {contacts} JOIN {subjects} USING (subject_id)
            ) GROUP BY 1, 2"""
        return f"SELECT *, {grid.to_period_end('period')} AS start FROM ({periods}) JOIN {subjects} USING (subject_id)"
    index_times = index_times or f"(SELECT subject_id, anchor AS time FROM {subjects} WHERE anchor IS NOT NULL)"
    starts = f"(SELECT DISTINCT subject_id, {grid.round_down('time')} AS start FROM {index_times})"
    if context.settings.required_interactions:
        starts = f"""(
            SELECT subject_id, start, count(DISTINCT CASE WHEN time <= start THEN {grid.to_day("time")} END)
                AS interactions
            FROM {starts} LEFT JOIN {contacts} USING (subject_id) GROUP BY 1, 2)"""
    else:
        starts = f"(SELECT *, 0 AS interactions FROM {starts})"
    period = "CAST(row_number() OVER (PARTITION BY subject_id ORDER BY start) - 1 AS BIGINT)"
    return f"SELECT *, {period} AS period FROM {starts} JOIN {subjects} USING (subject_id)"


def join_longest_gaps(starts: str, record_counts: str) -> str:
    """Add `longest_gap`, the longest time between a subject's consecutive contacts. It is null with only one."""
    return f"""
        SELECT * FROM ({starts}) LEFT JOIN (
            SELECT subject_id, max(gap) AS longest_gap FROM (
                SELECT subject_id, time - lag(time) OVER (PARTITION BY subject_id ORDER BY time) AS gap
                FROM {record_counts} WHERE is_contact
            ) GROUP BY 1
        ) USING (subject_id)"""


def join_criteria(context: BuildContext, starts: str, intervals: str | None) -> str:
    """Add a column `holds_KEY` for each criterion in `intervals`, which is 1 if it holds at `start`, or else null."""
    if intervals is None:
        return starts
    keys = dict.fromkeys(match.key for match in context.eligibility)
    flags = ", ".join(f"max(CASE WHEN criterion = {key} THEN 1 END) AS holds_{key}" for key in keys)
    return f"""
        SELECT * FROM ({starts}) LEFT JOIN (
            SELECT subject_id, period, {flags} FROM ({starts}) JOIN {intervals} USING (subject_id)
            WHERE start BETWEEN holds_from AND holds_until GROUP BY 1, 2
        ) USING (subject_id, period)"""


def join_spans(starts: str, spans: str | None) -> str:
    """Join each row to the last span that begins by its `start`. A subject without spans gets an unbounded one."""
    if spans is None:
        return f"SELECT *, {-INFINITY} AS span_start, {INFINITY} AS span_end FROM ({starts})"
    return f"""
        SELECT r.*, coalesce(span_end, {INFINITY}) AS span_end,
            CASE WHEN observed_id IS NULL THEN {-INFINITY} ELSE coalesce(span_start, {INFINITY}) END AS span_start
        FROM ({starts}) r
        LEFT JOIN (SELECT DISTINCT subject_id AS observed_id FROM {spans}) o ON r.subject_id = observed_id
        LEFT JOIN (
            SELECT *, lead(span_start, 1, {INFINITY}) OVER (PARTITION BY subject_id ORDER BY span_start) AS next_start
            FROM {spans}
        ) s ON r.subject_id = s.subject_id AND span_start <= start AND start < next_start"""
