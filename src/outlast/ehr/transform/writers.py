"""Writes a cohort's codes and values, one partition at a time, and then their frequencies in the training split.

The frequencies omit codes that could identify a patient: those of a single patient, and text results that few share.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from outlast.data.cohort.storage import PARENTS_NAME, VOCABULARY_NAME
from outlast.ehr.transform import features
from outlast.ehr.transform.context import BuildContext
from outlast.ehr.transform.covariates import is_text_category
from outlast.ehr.transform.hierarchy import list_parents
from outlast.ehr.transform.outcomes import get_descriptions

MIN_TEXT_PATIENTS = 5


@dataclass
class CovariateWriter(ABC):
    """`covariates` is the result of `list_covariates`, and `birth_facts` that of `create_birth_facts`."""

    context: BuildContext
    directory: Path
    covariates: pd.DataFrame
    birth_facts: str | None

    @abstractmethod
    def read_part(self, part: str, subjects: str) -> tuple[str, int]:
        """Return a table of one of `Records.parts`, which several outcomes can share, and its number of duplicates."""

    @abstractmethod
    def write_part(self, records: str, subjects: str, candidates: str) -> None:
        """Write the covariates in `records`, the table from `read_part`. `subjects` has each one's `split`."""

    @abstractmethod
    def write_vocabulary(self) -> None:
        """Write the frequencies, after every partition's tables."""

    def _count_duplicates(self, view: str) -> int:
        return int(self.context.records.engine.fetch_column(f"SELECT sum(duplicates) FROM {view}")[0] or 0)

    def _write_counts(self, counts: pd.DataFrame) -> None:
        """Write `code`, its integer counts, and its description, in decreasing order of the first count."""
        code, *count_names = counts.columns
        counts = counts.sort_values([count_names[0], code], ascending=[False, True], ignore_index=True)
        base_codes = counts[code].map(self.covariates.drop_duplicates("name").set_index("name")["code"])
        parent_codes = counts[code].str.removeprefix("parent:").str.replace(r"^concept:", "CONDITION//", regex=True)
        counts["description"] = get_descriptions(self.context.records, base_codes.fillna(parent_codes).astype(str))
        schema = pa.schema({code: pa.string(), **dict.fromkeys(count_names, pa.int64()), "description": pa.string()})
        pq.write_table(pa.Table.from_pandas(counts, schema, preserve_index=False), self.directory / VOCABULARY_NAME)


class LookbackWriter(CovariateWriter):
    """Writes `features`, which has each row's own codes and values. The vocabulary counts rows."""

    def read_part(self, part: str, subjects: str) -> tuple[str, int]:
        means = self.context.records.engine.create_table(features.select_period_means(self.context, part, subjects))
        return means, self._count_duplicates(means)

    def write_part(self, records: str, subjects: str, candidates: str) -> None:
        query = features.select_features(self.context, records, candidates, self.birth_facts)
        self.context.records.engine.write_parquet(query, self.directory / "features")

    def write_vocabulary(self) -> None:
        engine = self.context.records.engine
        min_count = self.context.settings.min_count
        # Reading the stored features is much cheaper than repeating the lookback join.
        stored, subjects = (
            engine.read_parquet(sorted((self.directory / name).glob("*.parquet"))) for name in ("features", "subjects")
        )
        split = f"c{subjects.names.index('split')}"
        training = f"""(SELECT c0 AS subject_id, c2 AS code, c3 AS value FROM {stored.view})
            JOIN (SELECT c0 AS subject_id FROM {subjects.view} WHERE {split} = 'train') USING (subject_id)"""
        counts = engine.fetch_table(f"""
            SELECT code, count(*) AS rows, count(value) AS with_value FROM {training}
            GROUP BY 1 HAVING count(*) >= {min_count} AND min(subject_id) <> max(subject_id)""").to_pandas()
        if (is_text := counts["code"].isin(self.covariates["name"][is_text_category(self.covariates)])).any():
            rare_codes = engine.fetch_column(f"""
                SELECT code FROM {training} JOIN {engine.create_lookup(counts[is_text], code=pa.string())} USING (code)
                GROUP BY 1 HAVING count(DISTINCT subject_id) < {min(MIN_TEXT_PATIENTS, min_count)}""")
            counts = counts[~counts["code"].isin(rare_codes)]
        self._write_counts(counts)


@dataclass
class HistoryWriter(CovariateWriter):
    """Writes `history`, which has each record once, and the parents of the codes. The vocabulary counts subjects."""

    _counts: list[pd.DataFrame] = field(default_factory=list)

    def read_part(self, part: str, subjects: str) -> tuple[str, int]:
        records = self.context.records.engine.create_table(features.select_distinct_records(self.context, part))
        return records, self._count_duplicates(records)

    def write_part(self, records: str, subjects: str, candidates: str) -> None:
        context, engine = self.context, self.context.records.engine
        history = features.select_history(context, records, candidates, self.birth_facts)
        names = features.select_names(context)
        engine.write_parquet(
            f"SELECT subject_id, time, code, value, end_time FROM ({history}) JOIN {names} USING (id)",
            self.directory / "history",
        )
        pairs = engine.create_table(f"""
            SELECT subject_id, id, count(value) > 0 AS has_value, count(value) < count(*) AS has_no_value
            FROM ({history}) JOIN (SELECT subject_id FROM {subjects} WHERE split = 'train') USING (subject_id)
            GROUP BY 1, 2""")
        query = f"""
            SELECT code, count(*) AS subjects, count(CASE WHEN has_value THEN 1 END) AS with_value,
                count(CASE WHEN has_no_value THEN 1 END) AS without_value
            FROM {pairs} JOIN {names} USING (id) GROUP BY 1"""
        if len(self._parents):
            links = engine.create_lookup(self._parents, code=pa.string(), parent=pa.string())
            query += f"""
                UNION ALL SELECT parent, count(*), 0, count(*) FROM (
                    SELECT DISTINCT subject_id, parent FROM {pairs}
                    JOIN (SELECT id, parent FROM {names} JOIN {links} USING (code)) USING (id) WHERE has_no_value
                ) GROUP BY 1"""
        self._counts.append(engine.fetch_table(query).to_pandas())

    def write_vocabulary(self) -> None:
        counts = pd.concat(self._counts).groupby("code", as_index=False).sum().astype({"code": str})
        parents = self._parents.sort_values(["code", "parent"])
        children = parents[parents["code"].isin(counts["code"])].groupby("parent")["code"].agg(frozenset)
        redundant = children.index[(children.map(len) < 2) | children.duplicated()].difference(self.covariates["name"])
        counts = counts[~counts["code"].isin(redundant)]
        self._write_counts(counts[counts["subjects"] >= max(self.context.settings.min_count, 2)])
        schema = pa.schema({"code": pa.string(), "parent": pa.string()})
        pq.write_table(pa.Table.from_pandas(parents, schema, preserve_index=False), self.directory / PARENTS_NAME)

    @cached_property
    def _parents(self) -> pd.DataFrame:
        return list_parents(self.context.records, self.covariates)


def create_writer(
    context: BuildContext, directory: Path, covariates: pd.DataFrame, birth_facts: str | None
) -> CovariateWriter:
    writer_type = HistoryWriter if context.settings.has_history else LookbackWriter
    return writer_type(context, directory, covariates, birth_facts)
