"""Predictions for new patients, directly from their records."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from outlast.data.cohort import Cohort, CohortSettings, CohortSpecification
from outlast.data.cohort.transfer import Transfer
from outlast.ehr.builder import build_prediction_cohort
from outlast.ehr.engines import open_engine
from outlast.ehr.readers.detection import detect_format, read_records
from outlast.ehr.readers.subject_table import OUTCOME_OPTIONS
from outlast.ehr.records import Records
from outlast.errors import InputError, format_count
from outlast.io.input_types import ArrayLike
from outlast.io.notes import NoteTemplate, emit_warnings
from outlast.io.parsing.columns import format_label, normalize_name

_UNREAD_COVARIATES = NoteTemplate(
    "unread_covariates",
    "The training records had the covariates {names}, which were not read from these. Use read_new_records.",
    is_warning=True,
)


class PredictionRows(NamedTuple):
    """The rows to score. `exclusions` has the `reason` of each subject without one, and is None for a stored cohort."""

    cohort: Cohort
    exclusions: pd.DataFrame | None
    notes: list[str]

    def find_row(self, subject_id: object, index_time: object = None) -> int:
        """Return the position of a subject's row: the one at `index_time`, or else their last."""
        rows, label = self.cohort.rows, format_label(subject_id)
        is_match = rows["subject_id"].astype(str) == label
        if pd.notna(index_time):
            is_match &= rows["index_time"] == index_time
        if is_match.any():
            return int(np.flatnonzero(is_match)[-1])
        others = self.cohort.subjects if self.exclusions is None else self.exclusions
        reasons = others["reason"][others["subject_id"].astype(str) == label].dropna()
        reason = reasons.iloc[-1] if len(reasons) else "there is no such subject_id"
        raise InputError(f"Subject {label} has no prediction to explain: {reason}.")


class Predictor(Protocol):
    """A fitted estimator. `predict` also requires its `recipe_` to be a `CohortSpecification`."""

    def prediction_table(self, X: Cohort, times: ArrayLike, /) -> pd.DataFrame: ...

    def explanation_table(self, X: Cohort, /) -> pd.DataFrame: ...

    def compare_with_training(self, cohort: Cohort, /) -> Transfer: ...


def read_new_records(model: Predictor, path: object, engine: object = "duckdb", **options: Any) -> Records:
    """Read new patients' records with the options that read the model's training records, if the format is the same.

    The table of subjects needs no outcome columns. Any that it has are used, so a patient who has died gets no score.

    Parameters
    ----------
    model : estimator
        A model that was fitted on a cohort.
    path, engine, **options
        As in `read_records`. `options`, such as `subjects`, take precedence over the model's.
    """
    specification = _get_specification(model)
    saved = dict(specification.reading)
    backend = open_engine(engine)
    source = path[0] if isinstance(path, list | tuple) and len(path) == 1 else path
    if (options.get("format") or detect_format(backend, source, "tables" in options)) != saved["format"]:
        return read_records(source, backend, **options)
    if saved["format"] == "events":
        saved["require_outcomes"] = not options.keys().isdisjoint(OUTCOME_OPTIONS)
        if options.get("subjects") is None and not specification.vocabulary.row_columns:
            saved = {name: value for name, value in saved.items() if name not in OUTCOME_OPTIONS}
        if "covariates" in saved:
            saved["covariates"] = _list_covariate_names(specification)
    return read_records(source, backend, **saved | options)


def build_rows(model: object, records: Records | Cohort, at: object = None) -> PredictionRows:
    """Build the rows that `predict` scores. A cohort has them already."""
    specification = _get_specification(model)
    if isinstance(records, Cohort):
        if at is not None:
            raise InputError("at= (--at) needs records, since a cohort has its index times; remove it.")
        return PredictionRows(records, None, [])
    if not isinstance(records, Records):
        raise InputError("records must be a cohort, or the result of read_new_records or of another reader.")
    settings = CohortSettings.from_dict(specification.settings)
    cohort, exclusions = build_prediction_cohort(records, settings, at, specification.vocabulary.numbers)
    notes: list[str] = list(cohort.notes)
    _require_ages(model, settings, cohort)
    expected, actual = _list_covariate_names(specification), records.reading.get("covariates", ())
    if records.reading["format"] == "events" and (unread := [name for name in expected if name not in actual]):
        emit_warnings([note := _UNREAD_COVARIATES(names=unread)])
        notes.append(str(note))
    return PredictionRows(cohort, exclusions, notes)


def predict(
    model: Predictor, records: Records | Cohort, times: ArrayLike = (), at: object = None, *, explain: bool = False
) -> pd.DataFrame:
    """Predict for every subject in the records, or for every row of a cohort.

    Each subject's row is built as the training rows were: at their latest period, the landmark, or their index event.

    Parameters
    ----------
    model : estimator
        A model that was fitted on a cohort.
    records : Records or Cohort
        `read_new_records` reads them as the training records were read.
    times : array-like
        The times of the predicted probabilities, in the cohort's unit, measured from each row's `index_time`.
    at : str, number, date or table, optional
        A landmark, or a table of index times, that replaces the model's. A model fitted on an index table needs it.
    explain : bool, default=False
        Add the covariates' contributions to each risk score, as `outlast predict --explain` does.

    Returns
    -------
    pandas.DataFrame
        `subject_id`, `index_time` and the predictions. An ineligible subject has a `reason` and no prediction.
        `attrs["notes"]` says how many codes the model knows, and names values whose distribution has shifted.
    """
    return predict_rows(model, build_rows(model, records, at), times, explain)


def predict_rows(model: Predictor, rows: PredictionRows, times: ArrayLike, explain: bool) -> pd.DataFrame:
    cohort, exclusions, notes = rows
    notes = [f"Times are in {_get_specification(model).settings['time_unit']} from index_time.", *notes]
    transfer = model.compare_with_training(cohort)
    if len(transfer.codes) and not transfer.codes["is_known"].any():
        raise InputError("The model knows none of these records' codes; write them as in its training records.")
    emit_warnings(transfer.notes)
    notes += map(str, transfer.notes)
    result = cohort.rows[["subject_id", "index_time"]].join(model.prediction_table(cohort, times))
    if explain:
        result = result.join(model.explanation_table(cohort))
    if exclusions is not None:
        result = pd.concat([result, exclusions]).sort_values(["subject_id", "index_time"], ignore_index=True)
        reason_counts = result["reason"].value_counts().items()
        noun = "index time" if result["subject_id"].duplicated().any() else "subject"
        notes += [f"No prediction for {format_count(count, noun)}: {reason}." for reason, count in reason_counts]
    result.attrs["notes"] = notes
    return result


def _list_covariate_names(specification: CohortSpecification) -> list[str]:
    """Return the option `covariates` in the vocabulary's spelling, which before 0.7.0 was that of the headers."""
    vocabulary = specification.vocabulary
    names = {code.partition("//")[0] for code in (*vocabulary.numbers, *vocabulary.codes)}
    spellings = {normalize_name(name): name for name in sorted(names)}
    return [
        name if name in names else spellings.get(normalize_name(name), name)
        for name in specification.reading.get("covariates", ())
    ]


def _require_ages(model: object, settings: CohortSettings, cohort: Cohort) -> None:
    """`min_age` excludes a subject without an age, but is not applied if none has one, as with a single patient."""
    ages = cohort.rows["age"]
    if settings.min_age and "age" in getattr(model, "columns_used_", ()) and len(ages) and ages.isna().all():
        raise InputError(
            "The model reads age, and these records give no birth date or age. Add either; for long tables, in the "
            "table of subjects (subjects=, --subjects)."
        )


def _get_specification(model: object) -> CohortSpecification:
    if (specification := getattr(model, "recipe_", None)) is None:
        raise InputError("This model was fitted on a table, not on a cohort, so it cannot read records.")
    return specification
