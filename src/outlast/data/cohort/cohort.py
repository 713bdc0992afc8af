"""`Cohort`: a stored cohort, or some of its splits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from outlast.data.cohort import storage
from outlast.data.cohort.features import BATCH_ROWS, read_features
from outlast.data.cohort.history import RowHistories, read_history
from outlast.data.cohort.history_matrices import build_covariates, tabulate_latest_values
from outlast.data.cohort.history_selection import MAX_SAMPLED_SUBJECTS, add_history
from outlast.data.cohort.settings import CohortSettings, Options
from outlast.data.cohort.specification import CohortSpecification, SplitIdentity
from outlast.data.cohort.vocabulary import Vocabulary
from outlast.data.encoding.sparse_records import SparseRecords
from outlast.data.outcome import Outcome
from outlast.errors import InputError, check_option, format_count
from outlast.io.files import PathLike, reject_password
from outlast.io.parsing.dates import get_unit_seconds
from outlast.numerics.arrays import Index, Vector

SPLITS = ("train", "tuning", "held_out")
MAX_TRACKED_CODES = 500  # whose frequency a model file stores


def open_cohort(path: PathLike) -> Cohort:
    """Open a stored cohort, and verify its checksum.

    Parameters
    ----------
    path : path-like
        A directory written by `outlast cohort`, `patient_months(out=...)` or `Cohort.save`.
    """
    reject_password(path)
    return Cohort(Path(path))


class Cohort:
    """Rows sorted by subject and time. Their covariates stay on disk until a model reads them.

    `build_cohort`, `patient_months` and `open_cohort` create one. `fit` uses its splits "train" and "tuning", and
    `score`, `evaluate` and `compare` use "held_out". On the result of `split`, they all use the selected splits.

    Attributes
    ----------
    path : pathlib.Path
        The cohort's directory.
    """

    def __init__(
        self, path: Path, owner: object = None, splits: tuple[str, ...] = (), manifest: storage.Manifest | None = None
    ) -> None:
        self.path = path.resolve()
        self._owner = owner  # a reference to the `TemporaryLocation`, if any, keeps the directory from being deleted
        self._manifest = manifest or storage.read_manifest(path)  # a split does not verify the files again
        self._selected_splits = splits
        self._cached_covariates: tuple[Vocabulary, SparseRecords] | None = None
        self._vocabularies: list[Vocabulary] = []  # empty until first use, and shared with the splits

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Cohort({self.size})"

    @property
    def size(self) -> str:
        """The numbers of rows, patients and patients with the outcome, as text."""
        ids = self.rows["subject_id"]
        case_count = ids[self.rows["event"] == 1].nunique()
        patients = format_count(ids.nunique(), "patient")
        return f"{format_count(len(self), 'row')} of {patients}, {case_count:,} with the outcome"

    def save(self, path: PathLike) -> None:
        """Copy the whole cohort to the directory `path`, atomically."""
        storage.copy_cohort(self.path, path)

    def split(self, *names: str) -> Cohort:
        """Return the rows in the splits `names`, each of which is "train", "tuning" or "held_out"."""
        for name in names or [""]:
            check_option("A split", name, self.split_names)
        part = Cohort(self.path, self._owner, names, self._manifest)
        part._vocabularies = self._vocabularies
        return part

    @cached_property
    def for_fitting(self) -> Cohort:
        """The rows that `fit` uses."""
        return self if self._selected_splits else self.split("train", "tuning")

    @cached_property
    def for_scoring(self) -> Cohort:
        """The rows that `score` uses."""
        return self if self._selected_splits else self.split("held_out")

    @property
    def split_names(self) -> tuple[str, ...]:
        return self._selected_splits or SPLITS

    @cached_property
    def split_identity(self) -> SplitIdentity:
        with self._detect_corruption():
            table = pq.read_table(self._list_files("subjects"), columns=["subject_id", "split"], partitioning=None)
            table = table.sort_by("subject_id").to_pandas()
        return SplitIdentity.from_subjects(table, self._parsed_settings, self.for_fitting.split_names)

    @property
    def settings(self) -> Options:
        """The options with which the cohort was built."""
        return dict(self._manifest["settings"])

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages from the build, such as which codes matched the outcome."""
        return tuple(self._manifest["notes"])

    @property
    def counts(self) -> dict[str, int]:
        """The whole cohort's "subjects", "rows" and "events", which counts the subjects with the outcome."""
        return dict(self._manifest["counts"])

    @property
    def attrition(self) -> pd.DataFrame:
        """The subjects and rows that remain after each step, and the records, values or rows that it excluded."""
        with self._detect_corruption():
            return pd.DataFrame(self._manifest["attrition"], columns=["step", "subjects", "rows", "set_aside"])

    @cached_property
    def subjects(self) -> pd.DataFrame:
        """Every subject that was read, with the reason for exclusion if they have no row."""
        return self._read_selected_splits("subjects", ["subject_id"])

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The subject, index time, split, age, sex, follow-up time, event and weight of each row."""
        return self._stored_rows.drop(columns="cutoff", errors="ignore")

    @property
    def features(self) -> pd.DataFrame:
        """Every row's codes and last values as one long table, in memory."""
        if self.has_history:
            return tabulate_latest_values(self._read_records(), self._stored_rows)
        with self._detect_corruption():
            table = self._read_table("features", ["subject_id", "period", "code", "value"]).to_pandas()
        return table[table["subject_id"].isin(self.rows["subject_id"])].reset_index(drop=True)

    @property
    def has_history(self) -> bool:
        """Whether a row summarises all earlier records. Otherwise it holds those of its `lookback`."""
        return self._parsed_settings.has_history

    @property
    def vocabulary(self) -> Vocabulary:
        """The covariates, selected from the training rows."""
        if not self._vocabularies:
            with self._detect_corruption():
                self._vocabularies.append(self._select_vocabulary())
        return self._vocabularies[0]

    @property
    def specification(self) -> CohortSpecification:
        with self._detect_corruption():
            counts = self._read_code_counts().set_index("code").iloc[:, 0]
            counts = counts[counts.index.isin([*self.vocabulary.numbers, *self.vocabulary.codes])]
            ids = self._read_training_rows(["subject_id"])["subject_id"]
            fractions = counts.nlargest(MAX_TRACKED_CODES) / max(len(ids.unique() if self.has_history else ids), 1)
        rounded = {code: round(fraction, 2) for code, fraction in fractions.items() if fraction >= 0.01}
        reading = self._manifest["reading"]
        return CohortSpecification(reading, self.settings, self.vocabulary, self.split_identity, rounded)

    def find_absent_codes(self, codes: Sequence[str]) -> list[str]:
        """Return those of `codes` that occur in no row of the whole cohort."""
        with self._detect_corruption():
            absent = set(codes).difference(self._read_code_counts()["code"])
            absent.difference_update(self.read_parents()["parent"])
            for file in self.list_code_files():
                if not absent:
                    break
                with pq.ParquetFile(file, read_dictionary=["code"]) as stream:
                    for batch in stream.iter_batches(BATCH_ROWS, columns=["code"]):
                        absent.difference_update(batch["code"].dictionary.to_pylist())
        return [code for code in codes if code in absent]

    @cached_property
    def y(self) -> Outcome:
        """The outcome of each row. With competing events, its causes are "outcome" and their names."""
        causes = self._parsed_settings.cause_names
        if len(causes) > 1:
            y = Outcome.competing(self.rows["time"], self.rows["event"], causes=list(range(1, len(causes) + 1)))
            y = y.replace(source=y.source._replace(causes=causes))
        else:
            y = Outcome(self.rows["time"], self.rows["event"])
        return y.replace(source=y.source._replace(repeats_patients=self._repeats_patients))

    @property
    def _repeats_patients(self) -> bool:
        return self._parsed_settings.has_row_per_period or self.counts["rows"] > self.counts["subjects"]

    @cached_property
    def groups(self) -> Index:
        """Each row's subject, numbered from zero."""
        return pd.factorize(self.rows["subject_id"])[0]

    @property
    def roles(self) -> dict[str, Vector | Index | None]:
        """The arguments `sample_weight` and `cluster` for a regression on these rows."""
        cluster = self.groups if self._repeats_patients else None
        return {"sample_weight": self.sample_weight, "cluster": cluster}

    @property
    def sample_weight(self) -> Vector | None:
        """Each row's weight, or None if the rows are unweighted."""
        return None if self.settings["weights"] is None else self.rows["weight"].to_numpy()

    def covariates(self, vocabulary: Vocabulary | None = None) -> SparseRecords:
        """Return the numbers and codes in `vocabulary`, by default the cohort's, as sparse or lazy matrices."""
        vocabulary = vocabulary or self.vocabulary
        if self._cached_covariates is None or self._cached_covariates[0] != vocabulary:
            with self._detect_corruption():
                self._cached_covariates = vocabulary, self._read_covariates(vocabulary)
        return self._cached_covariates[1]

    def table(self) -> pd.DataFrame:
        """Return the covariates that a regression is fitted on by default, as a data frame."""
        X = self.select_covariates()
        return X.to_frame(X.names)

    def select_covariates(self, is_lasso: bool = False) -> SparseRecords:
        """Return the covariates that are frequent enough for a regression. A lasso can take more of them."""
        X = self.covariates()
        return X.select_names(X.select_frequent_names(*self.count_patients_and_cases(), is_lasso))

    def count_patients_and_cases(self) -> tuple[int, int]:
        """Return the number of patients, and of those who have an event of any cause."""
        return int(self.groups.max()) + 1, len(np.unique(self.groups[self.y.event]))

    def read_parents(self) -> pd.DataFrame:
        """Return the pairs of `code` and `parent` in the hierarchy of the records' codes."""
        if not self.has_history:
            return pd.DataFrame({"code": [], "parent": []}, dtype=str)
        return pq.read_table(self.path / storage.PARENTS_NAME).to_pandas()

    def list_code_files(self) -> list[Path]:
        """Return the Parquet files that have the columns `subject_id`, `code` and `value`."""
        return self._list_files("history" if self.has_history else "features")

    def _select_vocabulary(self) -> Vocabulary:
        min_count = self.settings["min_count"]
        rows = self._read_training_rows(["subject_id", "age", "male", *(["cutoff"] if self.has_history else [])])
        row_columns = tuple(name for name in ("age", "male") if rows[name].null_count < len(rows))
        vocabulary = Vocabulary.from_counts(self._read_code_counts(), row_columns, min_count)
        if not self.has_history:
            return vocabulary
        ids = rows["subject_id"].unique().sort()
        is_sampled = pc.is_in(rows["subject_id"], ids[:: 1 + len(ids) // MAX_SAMPLED_SUBJECTS])
        sample = self._read_history(rows.select(["subject_id", "cutoff"]).filter(is_sampled).to_pandas(), vocabulary)
        return add_history(vocabulary, sample, self.read_parents(), min_count)

    def _read_covariates(self, vocabulary: Vocabulary) -> SparseRecords:
        if self.has_history != (vocabulary.history is not None):
            raise InputError("The vocabulary and the cohort differ in lookback; use a cohort that is built alike.")
        if not self.has_history:
            return read_features(self.list_code_files(), self.rows, vocabulary)
        return build_covariates(self._read_history(self._stored_rows, vocabulary), self.rows, vocabulary)

    def _read_history(self, rows: pd.DataFrame, vocabulary: Vocabulary) -> RowHistories:
        unit = get_unit_seconds(self.settings["time_unit"])
        return read_history(self.list_code_files(), rows, vocabulary, self.read_parents(), unit)

    def _read_records(self) -> pd.DataFrame:
        with self._detect_corruption():
            return self._read_table("history", ["subject_id", "code", "time", "value"]).to_pandas()

    @cached_property
    def _parsed_settings(self) -> CohortSettings:
        return CohortSettings.from_dict(self.settings)

    @cached_property
    def _stored_rows(self) -> pd.DataFrame:
        return self._read_selected_splits("rows", ["subject_id", "period"])

    def _list_files(self, table_name: str) -> list[Path]:
        return [self.path / file for file in self._manifest["files"] if file.startswith(f"{table_name}/")]

    def _read_code_counts(self) -> pd.DataFrame:
        return pq.read_table(self.path / storage.VOCABULARY_NAME).to_pandas()

    def _read_training_rows(self, columns: list[str]) -> pa.Table:
        return pq.read_table(self._list_files("rows"), columns=columns, filters=[("split", "=", "train")])

    def _read_table(self, name: str, sort_keys: list[str], splits: Sequence[str] = ()) -> pa.Table:
        filters = [("split", "in", list(splits))] if splits else None
        table = pq.read_table(self._list_files(name), filters=filters, partitioning=None)
        return table.sort_by([(key, "ascending") for key in sort_keys])

    def _read_selected_splits(self, name: str, sort_keys: list[str]) -> pd.DataFrame:
        with self._detect_corruption():
            table = self._read_table(name, sort_keys, self._selected_splits).to_pandas(categories=["split"])
            return table.assign(split=table["split"].cat.set_categories(SPLITS))

    @contextmanager
    def _detect_corruption(self) -> Iterator[None]:
        """Report an error that a file's content causes as corruption. System errors propagate."""
        try:
            with np.errstate(all="ignore"):
                yield
        except (pa.ArrowException, LookupError, OSError, TypeError, ValueError) as error:
            if getattr(error, "errno", None) or isinstance(error, InputError | MemoryError):
                raise
            raise storage.build_corruption_error(self.path) from error
