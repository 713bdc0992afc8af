"""Queries for the times at which a criterion holds. They read the records that `select_role_records` selects."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from outlast.ehr.criteria import Criterion
from outlast.ehr.sql import build_union
from outlast.ehr.transform.time_grid import INFINITY, TimeGrid
from outlast.io.notes import Note

EFFECTIVE_TIME = f"coalesce(time, {-INFINITY})"  # an undated record precedes all times


@dataclass(frozen=True)
class MatchedCriterion:
    """A criterion, with the rows of `Records.codes` that relate to it.

    Attributes
    ----------
    key : int
        Identifies the criterion in one build.
    option : str
        "outcome", "competing", "index", "include" or "exclude".
    codes : pandas.DataFrame
        The `role` of a row is "match" if its records count once their value passes the threshold; "accepted" for a
        text result that passes it; "fatal" for a cause of death; or "history" if it shows an earlier occurrence.
    """

    key: int
    option: str
    criterion: Criterion
    codes: pd.DataFrame
    notes: list[Note]

    @property
    def is_event(self) -> bool:
        """Whether it ends follow-up."""
        return self.option in ("outcome", "competing")

    @property
    def is_eligibility(self) -> bool:
        return self.option in ("include", "exclude")

    @property
    def sex(self) -> int | None:
        """The value of the column `male` that the criterion "male" or "female" requires, or None for any other."""
        codes = [pattern.lower() for pattern in self.criterion.patterns]
        is_plain = self.is_eligibility and len(self.criterion.to_dict()) == len(codes) == 1
        return {"female": 0, "male": 1}.get(codes[0]) if is_plain else None

    def list_roles(self) -> pd.DataFrame:
        """Return `codes` with roles that are unique to this criterion, for `register_roles`."""
        return self.codes.assign(role=self.codes["role"].astype(str) + f":{self.key}")

    def has_role(self, *roles: str) -> str:
        """Return an SQL condition on the column `role`. Without `roles`, any role of this criterion satisfies it."""
        names = (f"'{role}:{self.key}'" for role in roles or ("match", "accepted", "fatal", "history"))
        return f"role IN ({', '.join(names)})"

    def iter_value_conditions(self) -> Iterator[str]:
        """Yield SQL for each threshold. Both sides are 32-bit floats, so that a value of 7.1 is not above 7.1."""
        for operator, bound in ((">", self.criterion.value_above), ("<", self.criterion.value_below)):
            if bound is not None:
                yield f"CAST(value AS DOUBLE) {operator} {float(np.float32(bound)):.17e}"


def select_onsets(match: MatchedCriterion, role_records: str) -> str:
    """Return a query for (subject_id, time): the first record at which the criterion holds. It is not rounded."""
    query = f"SELECT subject_id, time FROM ({_select_occurrences(match, role_records)})"
    if match.option == "competing":  # a cause of death needs no second record
        query += f" UNION ALL SELECT subject_id, {EFFECTIVE_TIME} FROM {role_records} WHERE {match.has_role('fatal')}"
    return f"SELECT subject_id, min(time) AS time FROM ({query}) GROUP BY 1"


def select_competing_events(matches: list[MatchedCriterion], role_records: str, first_cause: int) -> str:
    """Return a query for each subject's first (exact_competing, competing_cause). The lower cause wins a tie."""
    onsets = build_union([
        f"SELECT subject_id, time, {cause} AS cause FROM ({select_onsets(match, role_records)})"
        for cause, match in enumerate(matches, first_cause)
    ])  # fmt: skip
    return f"""
        SELECT subject_id, time AS exact_competing, cause AS competing_cause FROM (
            SELECT *, row_number() OVER (PARTITION BY subject_id ORDER BY time, cause) AS position FROM ({onsets})
        ) WHERE position = 1"""


def select_intervals(matches: list[MatchedCriterion], role_records: str, grid: TimeGrid) -> str:
    """Return a query for (subject_id, criterion, holds_from, holds_until): closed intervals in which each one holds."""
    queries = []
    for match in matches:
        source = select_onsets(match, role_records)
        until = str(INFINITY)
        if (window := match.criterion.window_seconds) is not None:
            source = _select_occurrences(match, role_records)
            until = f"CASE WHEN time = {-INFINITY} THEN {INFINITY} ELSE {grid.round_down('first_time')} + {window} END"
        queries.append(
            f"SELECT DISTINCT subject_id, {match.key} AS criterion, {grid.round_down('time')} AS holds_from, "
            f"{until} AS holds_until FROM ({source})"
        )
    return build_union(queries)


def _select_occurrences(match: MatchedCriterion, role_records: str) -> str:
    """Return a query for (subject_id, time, first_time) of each record at which the criterion holds.

    `first_time` is the latest time at which a sequence of `min_count` records that ends at `time` can begin.
    """
    criterion = match.criterion
    roles = ["match", "accepted"]
    if match.is_eligibility and criterion.within is None:  # a history does not date the occurrence
        roles.append("history")
    is_dated = " AND time IS NOT NULL" if match.option == "index" else ""
    query = (
        f"SELECT DISTINCT subject_id, {EFFECTIVE_TIME} AS time, {EFFECTIVE_TIME} AS first_time FROM {role_records} "
        f"WHERE {match.has_role(*roles)}{is_dated}"
    )
    window = "PARTITION BY subject_id ORDER BY time"
    if criterion.gap_seconds:
        frame = f"RANGE BETWEEN UNBOUNDED PRECEDING AND {criterion.gap_seconds} PRECEDING"
        steps = [f"max(first_time) OVER ({window} {frame})"] * (criterion.min_count - 1)
    else:
        steps = [f"lag(time, {criterion.min_count - 1}) OVER ({window})"] if criterion.min_count > 1 else []
    for step in steps:
        query = f"SELECT subject_id, time, {step} AS first_time FROM ({query})"
    in_window = "" if criterion.within is None else f" AND time - first_time <= {criterion.window_seconds}"
    return f"SELECT * FROM ({query}) WHERE first_time IS NOT NULL{in_window}"
