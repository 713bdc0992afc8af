"""The option `by` of `evaluate`: each row's subgroup, from a column, a code, or a cohort's sex, age and dates."""

import difflib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from outlast.data.cohort import Cohort, Vocabulary
from outlast.data.cohort.distributions import get_covariate_names
from outlast.data.encoding import Frame
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns, dates
from outlast.numerics.arrays import Index, Vector

type By = str | Sequence[str] | ArrayLike | pd.DataFrame | None
type Groupings = dict[str, pd.Categorical]

COHORT_DEFAULTS = ("sex", "age", "period")
AGE_CUTS = (18, 50, 65, 80)
MISSING_LEVEL = "missing"
_MAX_LEVELS = 100
_MAX_NUMERIC_LEVELS = 10  # a number with more distinct values is cut at its quartiles
_MAX_PERIODS = 5
_EACH_VALUE = "each"


def read_table_groupings(by: By, X: TableLike) -> Groupings:
    frame = Frame(X)
    if (names := _list_names(by, frame.row_count)) is None:
        return _read_columns(by, frame.row_count)
    groupings = {}
    for text in names:
        name, cuts = (text, "") if columns.NameIndex(frame.names).find(text) is not None else _split_cuts(text)
        index = frame.get_index(name, " for by= (--by)")
        groupings[frame.names[index]] = _assign_levels(frame.get_column(index), frame.names[index], cuts)
    return groupings


def read_cohort_groupings(by: By, cohort: Cohort, vocabulary: Vocabulary | None = None) -> Groupings:
    """Group the rows of `cohort`. Codes are looked up in `vocabulary`, a model's, and then in the cohort's own."""
    if by is None:
        defaults = {name: _read_row_column(cohort, name) for name in COHORT_DEFAULTS}
        groupings = {name: _assign_levels(column, name) for name, column in defaults.items() if column is not None}
        return {name: levels for name, levels in groupings.items() if len(levels.categories) > 1}
    if isinstance(by, pd.DataFrame) and "subject_id" in by:
        by = _join_subjects(by, cohort)
    if (names := _list_names(by, len(cohort))) is None:
        return _read_columns(by, len(cohort))
    vocabularies = [*filter(None, [vocabulary]), cohort.vocabulary]
    groupings = {}
    for text in names:
        for name, cuts in dict.fromkeys([(text, ""), _split_cuts(text)]):
            if (column := _find_cohort_column(cohort, name, vocabularies)) is not None:
                groupings[column.name] = _assign_levels(column, column.name, cuts)
                break
        else:
            known = [*COHORT_DEFAULTS, *vocabularies[0].numbers, *vocabularies[0].codes]
            raise InputError(
                f"by= (--by) names {name!r}, which is not 'sex', 'age', 'period' or a code in the cohort's vocabulary. "
                f"The closest are {format_list(difflib.get_close_matches(name, known, 5, 0))}."
            )
    return groupings


def _list_names(by: By, row_count: int) -> list[str] | None:
    """Return the names in `by`, or None if it holds a value for each row."""
    if by is None or isinstance(by, str):
        return [] if by is None else [by]
    is_names = isinstance(by, list | tuple) and len(by) != row_count and all(isinstance(item, str) for item in by)
    return list(by) if is_names else None


def _read_columns(by: By, row_count: int) -> Groupings:
    if isinstance(by, pd.DataFrame):
        named = {str(name): column for name, column in by.items()}
    elif np.asarray(by, dtype=object).ndim == 1:
        named = {columns.get_name(by, "by"): by}
    else:
        raise InputError("by= takes a name, a list of names, a column with a value for each row, or a data frame.")
    for name, column in named.items():
        columns.to_1d_array(column, name, row_count)
    return {name: _assign_levels(column, name) for name, column in named.items()}


def _join_subjects(table: pd.DataFrame, cohort: Cohort) -> pd.DataFrame:
    """Return the other columns of `table` for each row of `cohort`, matched by `subject_id`."""
    ids = table["subject_id"].map(columns.format_label)
    if ids.duplicated().any():
        raise InputError(f"by= has several rows for subject {ids[ids.duplicated()].iloc[0]}; keep one for each.")
    row_ids = cohort.rows["subject_id"].astype(str)
    if not row_ids.isin(ids).any():
        raise InputError("No subject_id in by= is among the scored patients; write the ids as in the records.")
    return table.drop(columns="subject_id").set_axis(ids).reindex(row_ids)


def _split_cuts(text: str) -> tuple[str, str]:
    """Split "age=40,60" into the name and the cut points."""
    name, separator, cuts = text.rpartition("=")
    return (name, cuts.strip()) if separator and not name.endswith("//") else (text, "")


def _read_row_column(cohort: Cohort, name: str) -> pd.Series | None:
    """Return one of `COHORT_DEFAULTS`, or None if the records lack it."""
    rows = cohort.rows
    if name == "sex":
        column = rows["male"].map({0: "female", 1: "male"})
    else:
        column = rows["age" if name == "age" else "index_time"]
    is_available = column.notna().any() and (name != "period" or column.dtype.kind == "M")
    return column.rename(name) if is_available else None


def _find_cohort_column(cohort: Cohort, name: str, vocabularies: Sequence[Vocabulary]) -> pd.Series | None:
    """Find a default by name, a covariate by name, code or description, or the codes NAME//LEVEL as one column."""
    key = columns.normalize_name(name)
    if key in COHORT_DEFAULTS and (column := _read_row_column(cohort, key)) is not None:
        return column
    for vocabulary in vocabularies:
        name_by_code = get_covariate_names(vocabulary)
        aliases = [*vocabulary.names, *name_by_code, *vocabulary.descriptions.values()]
        targets = [*vocabulary.names, *name_by_code.values(), *map(name_by_code.get, vocabulary.descriptions)]
        matches = [target for alias, target in zip(aliases, targets, strict=True) if alias == name] or [
            target for alias, target in zip(aliases, targets, strict=True) if alias.casefold() == name.casefold()
        ]
        if len(covariates := list(dict.fromkeys(filter(None, matches)))) > 1:
            raise InputError(f"by= (--by) names {name!r}, which describes {format_list(covariates)}; name one code.")
        if covariates:
            X = cohort.covariates(vocabulary)
            column = X.to_frame(covariates)[covariates[0]]
            is_code = X.get_indices(covariates)[0] >= vocabulary.dense_count and column.isin((0, 1)).all()
            return column.map({0: "no", 1: "yes"}) if is_code else column
        if codes := [code for code in vocabulary.codes if code.casefold().startswith(f"{name.casefold()}//")]:
            _check_level_count(name, len(codes))
            is_present = cohort.covariates(vocabulary).to_frame([name_by_code[code] for code in codes]).to_numpy() > 0
            labels = np.array([vocabulary.descriptions.get(code, code[len(name) + 2 :].lstrip("=")) for code in codes])
            column = pd.Series(labels[is_present.argmax(axis=1)], name=name)
            return column.where(is_present.sum(axis=1) == 1, "several").where(is_present.any(axis=1))
    if key in COHORT_DEFAULTS:
        raise InputError(f"by= (--by) names {name!r}, but these records have no {'dates' if key == 'period' else key}.")
    return None


def _assign_levels(column: ArrayLike, name: str, cuts: str = "") -> pd.Categorical:
    """Return the occupied levels of `column`: its values, bands of a number, or calendar periods of a date."""
    series = pd.Series(column, name=name).reset_index(drop=True).infer_objects()
    if dates.starts_with_date(series.dropna()):
        codes, labels = _assign_periods(series, cuts)
    elif cuts != _EACH_VALUE and (cuts or (series.dtype.kind in "iuf" and series.nunique() > _MAX_NUMERIC_LEVELS)):
        values, is_text = columns.parse_numbers(series.to_numpy())
        columns.reject_rows(is_text, name, "is not a number", "leave out the cut points of by= (--by)")
        codes, labels = _assign_bands(values, _parse_cuts(cuts, name) if cuts else _choose_cuts(values, name))
    else:
        codes, labels = columns.encode_levels(series, name)
    labels = list(labels)
    if MISSING_LEVEL not in labels:
        labels.append(MISSING_LEVEL)
    levels = pd.Categorical.from_codes(np.where(codes < 0, labels.index(MISSING_LEVEL), codes), labels)
    levels = levels.remove_unused_categories()
    _check_level_count(name, len(levels.categories))
    return levels


def _check_level_count(name: str, count: int) -> None:
    if count > _MAX_LEVELS:
        raise InputError(f"{name!r} in by= (--by) has {count:,} levels; merge them into at most {_MAX_LEVELS}.")


def _parse_cuts(text: str, name: str) -> Vector:
    cuts = pd.to_numeric(pd.Series(text.split(",")), errors="coerce").to_numpy(float)
    if not np.isfinite(cuts).all():
        raise InputError(f"The cut points of {name!r} in by= (--by) must be numbers, as in 'age=40,60', not {text!r}.")
    return np.unique(cuts)


def _choose_cuts(values: Vector, name: str) -> Vector:
    """Return `AGE_CUTS` for an age in years, and otherwise the rounded quartiles."""
    low, *quartiles, high = np.quantile(values[np.isfinite(values)], [0, 0.25, 0.5, 0.75, 1], method="inverted_cdf")
    if columns.normalize_name(name) == "age" and low >= 0 and AGE_CUTS[1] <= high < 130:
        return np.array(AGE_CUTS, dtype=float)
    spread = (quartiles[2] - quartiles[0]) or (high - low)
    cuts = np.unique(np.round(quartiles, 1 - int(np.floor(np.log10(spread)))))
    # If most values equal the minimum, they form the first band.
    return cuts[cuts > low] if cuts.max() > low else np.array([values[values > low].min()])


def _assign_bands(values: Vector, cuts: Vector) -> tuple[Index, list[str]]:
    texts = [f"{cut:.7g}" for cut in cuts]
    labels = [f"<{texts[0]}", *(f"{low} to <{high}" for low, high in pairwise(texts)), f"{texts[-1]} or more"]
    # A cohort's values have single precision, in which 0.7 is below the cut point 0.7.
    codes = np.searchsorted(cuts.astype(np.float32), values.astype(np.float32), side="right")
    return np.where(np.isnan(values), -1, codes), labels


def _assign_periods(column: pd.Series, cuts: str) -> tuple[Index, list[str]]:
    """Return up to `_MAX_PERIODS` ranges of whole years or, for dates within one year, its quarters."""
    times = dates.parse_timestamps(column)
    years = times.dt.year.to_numpy(float)
    if np.isnan(years).all():
        return np.full(len(years), -1), []
    first, last = int(np.nanmin(years)), int(np.nanmax(years))
    if first == last and not cuts:
        return times.dt.quarter.fillna(0).to_numpy(np.intp) - 1, [f"{first} Q{quarter}" for quarter in range(1, 5)]
    if cuts and cuts != _EACH_VALUE:
        starts = _parse_cuts(cuts, str(column.name))
        if (starts % 1).any():
            raise InputError(f"The cut points of {column.name!r} in by= (--by) must be whole years, not {cuts!r}.")
    else:  # ranges have similar row counts, so sparse early years share one
        fractions = np.arange(1, _MAX_PERIODS) / _MAX_PERIODS
        is_yearly = cuts or last - first < _MAX_PERIODS
        starts = np.arange(first, last + 1) if is_yearly else np.nanquantile(years, fractions, method="inverted_cdf")
    starts = np.unique([first, *starts[(starts > first) & (starts <= last)]]).astype(int)
    ranges = zip(starts, [*(starts[1:] - 1), last], strict=True)
    labels = [str(start) if start == end else f"{start} to {end}" for start, end in ranges]
    return np.where(np.isnan(years), -1, np.searchsorted(starts, years, side="right") - 1), labels
