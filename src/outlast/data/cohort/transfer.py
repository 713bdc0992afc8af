"""How the records that a model is applied to differ from its training records, in their codes and their values."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from outlast.data.cohort.cohort import Cohort
from outlast.data.cohort.distributions import get_covariate_names, read_last_values, summarize_values, tabulate_shifts
from outlast.data.cohort.specification import CohortSpecification
from outlast.errors import format_count, format_list
from outlast.io.notes import Note, NoteTemplate

_MIN_DESCRIBED_PATIENTS = 5  # a note, which may be logged, gives no value or unknown code of fewer patients
_MAX_SHIFT_NOTES = 10
_MIN_COVERAGE = 0.5
_MIN_USUAL_FRACTION = 0.5
_KNOWN_CODES = (
    "The model knows {known_count:,} of the {code_count:count distinct code} of these patients, and "
    "{coverage:.0%} of their occurrences.{unknown}"
)
_COVERAGE = NoteTemplate("coverage", _KNOWN_CODES)
_LOW_COVERAGE = NoteTemplate("low_coverage", _KNOWN_CODES, is_warning=True)
_SHIFTED_VALUES = NoteTemplate(
    "shifted_values",
    "The values of {name!r} have shifted: {current}, against {training} in training. Check their unit.",
    is_warning=True,
)
_ABSENT_VALUES = NoteTemplate(
    "absent_values", "No value is recorded of {names}, which the model reads and most of its training patients had."
)
_MORE_SHIFTS = NoteTemplate("more_shifts", "The values of {names:20} have shifted too.", is_warning=True)


class Transfer(NamedTuple):
    """`codes` has each code's `occurrences` and `is_known`. `shifts` is the table of `tabulate_shifts`."""

    codes: pd.DataFrame
    shifts: pd.DataFrame
    notes: list[Note]


def build_specification(cohort: Cohort) -> CohortSpecification:
    """Return what a model that is fitted on `cohort` stores, with the summaries of the fitted patients' values."""
    rows = cohort.for_fitting
    values = read_last_values(rows.covariates(), rows.groups, rows.vocabulary)
    return replace(cohort.specification, value_summaries=summarize_values(values))


def assess_transfer(specification: CohortSpecification, cohort: Cohort, used_names: Collection[str]) -> Transfer:
    """Compare the rows of `cohort` with the training rows of a model that reads the covariates `used_names`."""
    vocabulary = specification.vocabulary
    codes = _count_codes(cohort)
    parents = cohort.read_parents()
    children = parents["code"][parents["parent"].isin(vocabulary.codes)]  # these count as their parents
    codes["is_known"] = codes.index.isin([*vocabulary.numbers, *vocabulary.codes, *children])
    # The model ignores implausible values, which those in another unit may all be.
    values = read_last_values(cohort.covariates(vocabulary.without_limits()), cohort.groups, vocabulary)
    used_codes = set(map(dict(zip(vocabulary.names, vocabulary.sources, strict=True)).get, used_names))
    shifts = tabulate_shifts(
        specification.value_summaries, {code: values[code] for code in values if code in used_codes}
    )
    names = get_covariate_names(vocabulary)
    notes = [_describe_coverage(codes)] if len(codes) else []
    notes += [_describe_shift(names[code], row) for code, row in shifts[:_MAX_SHIFT_NOTES].iterrows()]
    frequent = (code for code, fraction in specification.code_frequencies.items() if fraction >= _MIN_USUAL_FRACTION)
    if absent := [names[code] for code in frequent if code in used_codes and code in values and not len(values[code])]:
        notes.append(_ABSENT_VALUES(names=absent))
    if len(shifts) > _MAX_SHIFT_NOTES:
        notes.append(_MORE_SHIFTS(names=[names[code] for code in shifts.index[_MAX_SHIFT_NOTES:]]))
    return Transfer(codes, shifts, notes)


def _count_codes(cohort: Cohort) -> pd.DataFrame:
    """Return each code's `occurrences` and `patients` in the stored records or rows of the selected patients."""
    dataset = ds.dataset(cohort.list_code_files(), format="parquet")
    ids = pa.array(
        cohort.rows["subject_id"].unique(), dataset.schema.field("subject_id").type if dataset.files else None
    )
    counts = [pd.DataFrame({"occurrences": [], "patients": []}, pd.Index([], dtype=str), dtype=int)]
    for fragment in dataset.get_fragments():  # one at a time, to bound memory
        table = fragment.to_table(columns=["subject_id", "code"], filter=pc.field("subject_id").isin(ids))
        table = table.group_by("code").aggregate([("subject_id", "count"), ("subject_id", "count_distinct")])
        counts.append(table.to_pandas().set_index("code").set_axis(["occurrences", "patients"], axis=1))
    totals = pd.concat(counts).groupby(level=0).sum().rename_axis("code")
    return totals.sort_values("occurrences", ascending=False, kind="stable")


def _describe_coverage(codes: pd.DataFrame) -> Note:
    is_known = codes["is_known"]
    coverage = codes["occurrences"][is_known].sum() / codes["occurrences"].sum()
    is_common = (codes["patients"] >= _MIN_DESCRIBED_PATIENTS) & (
        codes["occurrences"] >= 0.005 * codes["occurrences"].sum()
    )
    unknown = list(codes.index[~is_known & is_common][:5])
    return (_COVERAGE if coverage >= _MIN_COVERAGE else _LOW_COVERAGE)(
        known_count=is_known.sum(),
        code_count=len(codes),
        coverage=coverage if is_known.all() else min(coverage, 0.99),  # never rounded up to 100%
        unknown=f" The most frequent unknown ones are {format_list(unknown)}." if unknown else "",
    )


def _describe_shift(name: str, row: pd.Series) -> Note:
    patients = format_count(row["patients"], "patient")
    if row["patients"] < _MIN_DESCRIBED_PATIENTS:
        current = f"they are far {'lower' if row['median'] < row['training_median'] else 'higher'} in {patients}"
    else:
        current = f"{_format_quantiles(row, '')} in {patients}"
    return _SHIFTED_VALUES(name=name, current=current, training=_format_quantiles(row, "training_"))


def _format_quantiles(row: pd.Series, prefix: str) -> str:
    low, median, high = (row[prefix + name] for name in ("p10", "median", "p90"))
    return f"median {median:g} (10th to 90th percentile {low:g} to {high:g})"
