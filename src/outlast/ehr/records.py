"""Health records in one schema, whatever their original format. Times are whole seconds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from outlast.data.cohort.settings import Options
from outlast.ehr.codes import unpack_codes
from outlast.ehr.engines import Engine
from outlast.ehr.sql import build_union, select_subject_columns

# The values of a record's `defect`, which is otherwise 0. With INVALID_VALUE the record still counts as a code.
INVALID_VALUE, NO_TIME, NO_CODE, NO_SUBJECT = range(1, 5)
PLACEHOLDER_DATE = 253_402_214_400  # 9999-12-31


@dataclass(eq=False)
class Records:
    """Health records as named views in an SQL engine, as `read_meds`, `read_omop` and `read_events` return them.

    Attributes
    ----------
    engine : Engine
        The engine that holds the views.
    parts : list of str
        Partitions by subject of (subject_id, time, code, source, value, defect). A null time without a defect marks a
        static fact. `source` is the diagnosis as originally coded. It and `code` may have details packed into them.
    people : str or None
        (subject_id, birth, male, death, split), for the subjects that a table lists.
    spans : str or None
        (subject_id, span_start, span_end) of the observation periods.
    facts : str or None
        (subject_id, code, value) of the static covariates in a table of subjects.
    descriptions : str or None
        (code, description).
    parents : str or None
        (code, parent), where `parent` is the code's equivalent in a standard vocabulary.
    ancestors : str or None
        (ancestor, descendant) of OMOP concepts.
    unit : int or None
        The seconds in a unit of time, if times are numbers. None for dates, which count from 1970.
    reading : dict
        The arguments of `read_records` that read further records with this layout.
    notes : list of str
        Messages from the reader.
    death_causes : str or None
        Recorded causes of death, with the columns of `parts`. They can be outcomes but not covariates.
    concepts : str or None
        (concept, vocabulary, concept_code) of OMOP concepts.
    exposures : str or None
        (subject_id, time, code, source, end_time) of the records in `parts` that end after they start, such as drugs.
        An end without a time of day is the start of the last day.
    open_table : callable or None
        For OMOP, takes the name of a further table, such as "cohort", and a `Schema`. It returns the `Table` objects
        of that name in the same directory or database, or an empty list.
    """

    engine: Engine
    parts: list[str]
    people: str | None = None
    spans: str | None = None
    facts: str | None = None
    descriptions: str | None = None
    parents: str | None = None
    ancestors: str | None = None
    unit: int | None = None
    reading: Options = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    death_causes: str | None = None
    concepts: str | None = None
    exposures: str | None = None
    open_table: Callable[..., list[Any]] | None = None

    @property
    def is_omop(self) -> bool:
        return self.reading["format"] == "omop"

    @property
    def coded_views(self) -> list[str]:
        """Every view in which an outcome may be recorded."""
        return self.parts if self.death_causes is None else [*self.parts, self.death_causes]

    @cached_property
    def codes(self) -> pd.DataFrame:
        """Each distinct code and source, unpacked by `unpack_codes`, with its number of records."""
        counts = [f"SELECT code, source, count(*) AS n FROM {view} GROUP BY 1, 2" for view in self.coded_views]
        query = (
            "SELECT code AS packed_code, source AS packed_source, CAST(sum(n) AS BIGINT) AS records "
            f"FROM ({build_union(counts)}) WHERE code IS NOT NULL GROUP BY 1, 2"
        )
        with self.engine.translate_errors():
            table = self.engine.fetch_table(query).to_pandas()
        sort_keys = ["records", "packed_code", "packed_source"]
        return unpack_codes(table.sort_values(sort_keys, ascending=[False, True, True], ignore_index=True))

    def __repr__(self) -> str:
        return f"Records({self.reading['format']}, in {type(self.engine).__name__})"


def select_events(view: str, source: str = "''", has_invalid_time: str = "time IS NULL") -> str:
    """Return the query for `Records.parts`, from a view of (subject_id, time, code, value, value_unparsed)."""
    defect = (
        f"CASE WHEN subject_id IS NULL THEN {NO_SUBJECT} WHEN code IS NULL THEN {NO_CODE} "
        f"WHEN {has_invalid_time} THEN {NO_TIME} WHEN value_unparsed THEN {INVALID_VALUE} ELSE 0 END"
    )
    value = "CAST(value AS FLOAT)"  # a double-precision sum of 32-bit floats does not depend on their order
    return f"SELECT subject_id, time, code, {source} AS source, {value} AS value, {defect} AS defect FROM {view}"


def create_exposures(engine: Engine, views: Sequence[str], source: str = "''") -> str | None:
    """Return the table for `Records.exposures`, from views of (subject_id, time, code, end_time)."""
    queries = [
        f"SELECT subject_id, time, code, {source} AS source, end_time FROM {view} "
        "WHERE subject_id IS NOT NULL AND code IS NOT NULL AND end_time > time"
        for view in views
    ]
    return engine.create_table(build_union(queries)) if queries else None


def select_people(view: str, **expressions: str) -> str:
    """Return the query for `Records.people`, from SQL `expressions` for some of its columns."""
    types = {"birth": "BIGINT", "male": "INT", "death": "BIGINT", "split": "STRING"}
    return f"{select_subject_columns(view, types, expressions)} WHERE subject_id IS NOT NULL"


def select_spans(view: str, start: str, end: str, is_open: str) -> str:
    """Return the query for `Records.spans`. Where the condition `is_open` holds, the end is `PLACEHOLDER_DATE`."""
    end = f"CASE WHEN {is_open} THEN {PLACEHOLDER_DATE} ELSE {end} END"
    return f"SELECT subject_id, {start} AS span_start, {end} AS span_end FROM {view}"
