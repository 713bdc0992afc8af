"""`patient_months` and `build_cohort`, which turn their arguments into `CohortSettings` and run the builder."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from outlast.data.cohort import Cohort, CohortSettings
from outlast.data.cohort.settings import INDEX_TABLE, Options
from outlast.data.cohort.storage import OUTCOMES_NAME
from outlast.ehr.builder import to_json_scalar, write_cohort, write_cohorts
from outlast.ehr.criteria import Criterion, parse_criteria, parse_named_criteria, to_stored_criterion
from outlast.ehr.durations import get_duration_unit
from outlast.ehr.readers.index_table import IndexTable, is_index_table, read_index_table
from outlast.ehr.records import Records
from outlast.errors import InputError
from outlast.io.files import PathLike

_DIRECTORY_NAME = re.compile(r"\w(?:[\w .+-]{0,60}[\w+-])?")


def patient_months(
    records: Records,
    outcome: object = "chd",
    min_interactions: int | None = None,
    min_age: float = 18,
    *,
    period: str = "month",
    lookback: str | None = None,
    landmark: object = None,
    washout: str | None = None,
    include: object = (),
    exclude: object = (),
    end: object = None,
    horizon: str | None = None,
    time_unit: str | None = None,
    competing: object = (),
    competing_death: bool = False,
    weights: str | None = None,
    splits: Sequence[float] = (0.8, 0.1, 0.1),
    split_dates: object = None,
    min_count: int = 5,
    random_state: int = 0,
    out: PathLike | None = None,
) -> Any:
    """Build a cohort with a row for each month in which a patient has a record. Follow-up starts at the month's end.

    Parameters
    ----------
    records : Records
        From `read_meds`, `read_omop` or `read_events`.
    outcome : str, int, list, dict or Criterion
        "chd", "death", a code or its description, "icd9:410,411", "icd10:I21", "snomed:53741008", "prefix:DX//", an
        OMOP concept id, or a list of these. A dictionary from names to outcomes builds a cohort for each.
    min_interactions : int, optional
        The minimum number of days with a record so far. By default 5, or 0 at a fixed landmark.
    min_age : float
        The minimum age, in years.
    period : str
        The interval between rows, such as "week", "quarter" or "6 hours".
    lookback : str, optional
        By default a row summarises its whole history. With a window such as "month", "12 months" or "all", it holds
        only each code's presence in that window, and each value's mean in the last period that has one.
    landmark : str, number or date, optional
        Build one row per patient: at their "first" eligible period, or at a date, a number, or a time such as
        "48 hours" after their first record.
    washout, include, exclude, competing, split_dates : optional
        As in `build_cohort`. Each row's time is its index.
    end : str, number or date, optional
        The time of administrative censoring.
    horizon : str, optional
        The maximum follow-up of a row, such as "5 years".
    time_unit : str, optional
        The unit of the follow-up time. By default that of `period`.
    competing_death : bool
        Store death as the competing event 2 rather than as censoring.
    weights : {None, "paper"}
        "paper" weights a row by the inverse of its patient's number of rows, which biases the hazard upwards.
    splits : sequence of float
        The fractions of patients in "train", "tuning" and "held_out", unless the records assign splits.
    min_count : int
        The minimum number of training patients, or with `lookback` of rows, for a code to enter the vocabulary.
    random_state : int
        The seed of the split.
    out : path-like, optional
        The output directory. By default a temporary one, which `Cohort.save` can copy.

    Returns
    -------
    Cohort or dict
        With named outcomes, a dictionary from each name to its cohort, which is stored in that subdirectory of `out`.

    Examples
    --------
    >>> import pandas as pd
    >>> import outlast as ol
    >>> events = pd.DataFrame({"id": [1, 1, 2], "days": [-20, 700, -5], "code": ["sbp", "MI", "sbp"]})
    >>> ol.ehr.patient_months(ol.ehr.read_events(events), "MI", min_age=0, landmark=0, end=900)
    Cohort(2 rows of 2 patients, 1 with the outcome)
    """
    _check_records(records)
    if isinstance(landmark, bool):
        landmark = "first" if landmark else None
    settings = CohortSettings(
        [], to_json_scalar(min_interactions), to_json_scalar(min_age or 0), period, lookback, to_json_scalar(landmark),
        to_json_scalar(end), horizon, time_unit or get_duration_unit(str(period)), competing_death, weights,
        _parse_splits(splits), to_json_scalar(min_count), to_json_scalar(random_state),
    )  # fmt: skip
    settings = _add_criteria(settings, washout, include, exclude, competing, split_dates)
    return _write_outcomes(records, settings, outcome, out)


def build_cohort(
    records: Records,
    outcome: object,
    index: object = None,
    washout: str | None = None,
    include: object = (),
    exclude: object = (),
    horizon: str | None = None,
    split_dates: object = None,
    *,
    cohort_definition_id: int | None = None,
    day_first: bool | None = None,
    min_age: float = 18,
    min_interactions: int = 0,
    end: object = None,
    time_unit: str = "days",
    competing: object = (),
    competing_death: bool = False,
    splits: Sequence[float] = (0.8, 0.1, 0.1),
    min_count: int = 5,
    random_state: int = 0,
    out: PathLike | None = None,
) -> Any:
    """Build a cohort whose follow-up starts at an index event, or at the times in a table.

    A row knows the records up to and including its index time. Wherever a criterion is expected, give a `Criterion`
    or just its codes.

    Parameters
    ----------
    records : Records
        From `read_meds`, `read_omop` or `read_events`.
    outcome : criterion or dict
        A subject who has had it by the index is excluded. A dictionary from names to criteria builds a cohort for each.
    index : criterion, data frame or path-like
        A criterion, for the first time at which it holds. Or a table of `subject_id` and `prediction_time`, such as
        MEDS label files, or an OMOP `cohort` table. A subject may have several times in a table.
    washout : str, optional
        The continuous observation that is required before the index, such as "365 days".
    include, exclude : list or dict of criteria
        At the index, every criterion of `include` must hold, and none of `exclude`. A dictionary names them.
    horizon : str, optional
        The maximum follow-up of a row, such as "5 years".
    split_dates : pair of dates, optional
        The first index dates of "tuning" and of "held_out", or only the latter. A patient's first row decides their
        split, and their follow-up is censored where that split ends.
    cohort_definition_id : int, optional
        Selects rows of an OMOP `cohort` table. Without `index`, the table is the one among the OMOP `records`. With
        it, `index` may also name another of their tables, such as "results.cohort".
    day_first : bool, optional
        Whether 01/02/2020 in the index table is in February. By default it is inferred from its other dates.
    min_age : float
        The minimum age at the index, in years.
    min_interactions : int
        The minimum number of days with a record up to the index.
    end : str, number or date, optional
        The time of administrative censoring.
    time_unit : str
        The unit of the follow-up time.
    competing : list or dict of criteria
        Events that end follow-up as causes of their own, such as ["death", "icd10:Z94"]. A dictionary names them.
    competing_death : bool
        The same as "death" in `competing`. Otherwise death is censoring.
    splits : sequence of float
        The fractions of patients in "train", "tuning" and "held_out", unless `split_dates` or the records assign them.
    min_count : int
        The minimum number of training patients for a code to enter the vocabulary.
    random_state : int
        The seed of the split.
    out : path-like, optional
        The output directory. By default a temporary one, which `Cohort.save` can copy.

    Returns
    -------
    Cohort or dict
        With named outcomes, a dictionary from each name to its cohort, which is stored in that subdirectory of `out`.

    Examples
    --------
    >>> import pandas as pd
    >>> import outlast as ol
    >>> events = pd.DataFrame({"id": [1, 1, 2, 3], "days": [5, 700, 30, 9], "code": ["statin", "MI", "statin", "MI"]})
    >>> ol.ehr.build_cohort(ol.ehr.read_events(events), "MI", index="statin", min_age=0, end=900)
    Cohort(2 rows of 2 patients, 1 with the outcome)
    """
    _check_records(records)
    if index is None and cohort_definition_id is None:
        raise InputError(
            "build_cohort needs index=: a criterion such as 'icd10:E11', or a table of subject_id and prediction_time. "
            "For a row in every month, or at a landmark, use patient_months."
        )
    has_table = is_index_table(index, records) or (cohort_definition_id is not None and isinstance(index, str | None))
    if cohort_definition_id is not None and not has_table:
        raise InputError(f"cohort_definition_id selects rows of an index table, and index={index!r} is a criterion.")
    settings = CohortSettings(
        [], to_json_scalar(min_interactions), to_json_scalar(min_age or 0), "month", None, None, to_json_scalar(end),
        horizon, time_unit, competing_death, None, _parse_splits(splits), to_json_scalar(min_count),
        to_json_scalar(random_state), index=INDEX_TABLE if has_table else to_stored_criterion(index),
    )  # fmt: skip
    settings = _add_criteria(settings, washout, include, exclude, competing, split_dates)
    with records.engine.open_scope():
        index_table = read_index_table(records, index, cohort_definition_id, day_first) if has_table else None
        return _write_outcomes(records, settings, outcome, out, index_table)


def _check_records(records: object) -> None:
    if not isinstance(records, Records):
        raise InputError("records must be the result of read_meds, read_omop or read_events.")


def _parse_splits(splits: Sequence[float]) -> list[float]:
    try:
        return list(map(float, splits))
    except TypeError, ValueError:
        raise InputError(f"splits must be three fractions, such as [0.8, 0.1, 0.1], not {splits!r}.") from None


def _add_criteria(
    settings: CohortSettings, washout: str | None, include: object, exclude: object, competing: object, dates: object
) -> CohortSettings:
    causes = parse_criteria(competing, "competing")
    other_causes = [cause for cause in causes if not Criterion.from_dict(cause).includes_death]
    if any(len(cause["codes"]) > 1 for cause in causes if cause not in other_causes):
        raise InputError("In competing, 'death' must be a cause of its own, as in ['death', 'icd10:Z94'].")
    date_list = list(dates) if isinstance(dates, Iterable) and not isinstance(dates, str) else [dates]
    return replace(
        settings,
        washout=washout,
        include=parse_criteria(include, "include"),
        exclude=parse_criteria(exclude, "exclude"),
        competing=other_causes,
        competing_death=settings.competing_death or len(other_causes) < len(causes),
        split_dates=None if dates is None else list(map(to_json_scalar, date_list)),
    )


def _write_outcomes(
    records: Records, settings: CohortSettings, outcome: object, out: PathLike | None, table: IndexTable | None = None
) -> Cohort | dict[str, Cohort]:
    if (named := parse_named_criteria(outcome)) is None:
        settings = _set_outcome(settings, to_stored_criterion(outcome))
        if any(_is_outcome(cause, settings) for cause in settings.competing):
            raise InputError("The outcome cannot also be a competing event; remove it from competing.")
        return write_cohort(records, settings, out, table)
    directory_names = [name.casefold() for name in (*named, OUTCOMES_NAME)]
    definitions = {}
    for name, criterion in named.items():
        if not _DIRECTORY_NAME.fullmatch(name) or directory_names.count(name.casefold()) > 1:
            raise InputError(
                f"The outcome's name {name!r} is that of a directory; use letters, digits, spaces, '_' and '-', and "
                "make the names differ in more than letter case."
            )
        definition = _set_outcome(settings, {"name": name, **criterion.to_dict()})
        definitions[name] = replace(  # an event competes only with the other outcomes
            definition,
            competing=[cause for cause in settings.competing if not _is_outcome(cause, definition)],
            competing_death=settings.competing_death and not definition.is_death_outcome,
        )
    return write_cohorts(records, definitions, out, table)


def _set_outcome(settings: CohortSettings, criterion: Options) -> CohortSettings:
    options = {key: value for key, value in criterion.items() if key != "codes"}
    return replace(settings, outcome=criterion["codes"], outcome_options=options)


def _is_outcome(criterion: Options, settings: CohortSettings) -> bool:
    return Criterion.from_dict(criterion) == Criterion.from_dict(settings.outcome_criterion)
