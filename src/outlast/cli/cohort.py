"""outlast cohort"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import outlast as ol
from outlast.cli import options
from outlast.cli.options import Text, Texts, option
from outlast.cli.outputs import check_output_directory
from outlast.cli.printing import print_json, print_notes, print_table
from outlast.errors import InputError, format_count
lazy from outlast.data.cohort import Cohort
lazy from outlast.ehr.definition_files import select_builder
lazy from outlast.report.tables import tabulate_attrition


@dataclass(frozen=True)
class CriterionOptions:
    """The keyword arguments of `ehr.build_cohort` that take codes. On OMOP records, digits are a concept."""

    outcome: Annotated[
        Texts, option("WHAT", "chd, death, a code's name, icd10:I21,I22, icd10:I20-I25, concept:317576. Repeatable.")
    ] = None
    index: Annotated[Texts, option("WHAT|TABLE", "Start at the first such record, or at the times in a table.")] = None
    include: Annotated[Texts, option("WHAT", "Require such a record by the index. Repeatable.")] = None
    exclude: Annotated[Texts, option("WHAT", "Exclude rows with such a record by the index. Repeatable.")] = None
    competing: Annotated[Texts, option("WHAT", "An event that ends follow-up as another cause. Repeatable.")] = None

    def build_arguments(self, is_omop: bool) -> dict[str, object]:
        arguments: dict[str, object] = {}
        for name, texts in options.drop_unset(vars(self)).items():
            items = [int(text) if is_omop and text.isdecimal() else text for text in texts]
            arguments[name] = items[0] if name == "index" and len(items) == 1 else items
        return arguments


@dataclass(frozen=True)
class RowOptions:
    """The keyword arguments of `ehr.build_cohort` and `ehr.patient_months` that need no parsing. None means unset."""

    cohort_definition_id: Annotated[int | None, option("N", "Start at these rows of an OMOP cohort table.")] = None
    washout: Annotated[Text, option("LENGTH", "The observation required before a row, such as '365 days'.")] = None
    min_interactions: Annotated[
        int | None, option("N", "Days with a record so far. 5, or 0 at a landmark or an index.")
    ] = None
    min_age: Annotated[float | None, option("YEARS", "The minimum age of a row. By default 18.")] = None
    period: Annotated[Text, option("LENGTH", "Such as week, year or '6 hours'. By default month.")] = None
    lookback: Annotated[Text, option("LENGTH", "The covariates' window, such as '12 months' or all.")] = None
    landmark: Annotated[Text, option("WHEN", "One row per patient: first, a date, a number, or '48 hours'.")] = None
    end: Annotated[Text, option("WHEN", "When follow-up ends for everyone.")] = None
    horizon: Annotated[Text, option("LENGTH", "The maximum follow-up of a row.")] = None
    time_unit: Annotated[Text, option("UNIT", "Of follow-up. By default the period's, or days from an index.")] = None
    competing_death: Annotated[bool | None, option("", "Store death as a second cause.", "--competing-death")] = None
    weights: Annotated[Text, option("paper", "Weight rows as the paper does, which biases the hazard.")] = None
    min_count: Annotated[int | None, option("N", "A code's minimum frequency in training. By default 5.")] = None
    random_state: Annotated[int | None, option("N", "The seed of the split. By default 0.", "--seed")] = None


@dataclass(frozen=True)
class LongTableOptions:
    """The keyword arguments of `ehr.read_events`."""

    subject: Annotated[Texts, option("COL", "Long tables: the patient.")] = None
    time: Annotated[Texts, option("COL", "Long tables: a date, or a number.")] = None
    code: Annotated[Texts, option("COL", "Long tables: what was recorded.")] = None
    value: Annotated[Texts, option("COL", "Long tables: its value.")] = None
    description: Annotated[Texts, option("COL", "Long tables: the code in words.")] = None
    unit: Annotated[Text, option("UNIT", "Long tables: the unit of numeric times, such as days.")] = None
    subjects: options.SubjectsPath = None
    birth: Annotated[Text, option("COL", "In --subjects: the date of birth.")] = None
    age: Annotated[Text, option("COL", "In --subjects: the age at the start of follow-up.")] = None
    sex: Annotated[Text, option("COL", "In --subjects: male or female.")] = None
    followed_from: Annotated[Text, option("COL", "In --subjects: when observation began.")] = None
    followed_until: Annotated[Text, option("COL", "In --subjects: when it ended.")] = None
    death: Annotated[Text, option("COL", "In --subjects: the time of death.")] = None
    died: Annotated[Text, option("COL", "In --subjects: whether follow-up ended by death.")] = None
    covariates: Annotated[Texts, option("COL", "In --subjects: a baseline covariate. Repeatable.", "--covariate")] = (
        None
    )
    subjects_unit: Annotated[Text, option("UNIT", "In --subjects: the unit of its times, if it differs.")] = None
    subjects_sheet: options.SubjectsSheet = None
    day_first: options.DayFirst = None


@options.expand_option_groups
def cohort(
    records: Annotated[
        list[str],
        typer.Argument(
            metavar="RECORDS",
            help="A MEDS or OMOP directory, long tables, a DuckDB file, or a URL such as postgresql://HOST/DATABASE.",
        ),
    ],
    *,
    out: Annotated[Path, option("DIRECTORY", "Where to write the cohort.")],
    spec: Annotated[Path | None, option("FILE.toml", "The cohort's definition. Other options override it.")] = None,
    criteria: CriterionOptions,
    rows: RowOptions,
    splits: Annotated[Text, option("A,B,C", "The proportions to train, tune and hold out: 0.8,0.1,0.1.")] = None,
    split_dates: Annotated[Text, option("DATE,DATE", "Instead, the first dates of tuning and of held_out.")] = None,
    engine: options.Engine = "duckdb",
    master: Annotated[Text, option("URL", "The Spark master, such as local[2].")] = None,
    record_format: Annotated[Text, option("meds|omop|events", "By default it is detected.", "--format")] = None,
    database: options.DatabaseOptions,
    long_tables: LongTableOptions,
    file: options.FileOptions,
    as_json: options.Json = False,
) -> None:
    """Turn health records into a cohort for `outlast fit`."""
    definition = {} if spec is None else ol.ehr.read_definition(spec)
    definition |= options.drop_unset(vars(rows)) | criteria.build_arguments(is_omop=False)
    if splits is not None:
        definition |= {"splits": _parse_splits(splits)}
    if split_dates is not None:
        definition |= {"split_dates": [date.strip() for date in split_dates.split(",")]}
    if "outcome" not in definition:
        raise InputError("Missing option '--outcome', or the key 'outcome' in --spec. See --help.")
    build = select_builder(definition)
    check_output_directory(map(Path, filter(None, [*records, long_tables.subjects, spec])), out)
    arguments = file.build_record_arguments(**vars(database), **vars(long_tables))
    source = ol.ehr.read_records(records, master or engine, record_format, **arguments)
    if build is ol.ehr.build_cohort and long_tables.day_first is not None:
        definition["day_first"] = long_tables.day_first
    result = build(source, out=out, **definition | criteria.build_arguments(source.is_omop))
    cohorts = result if isinstance(result, dict) else {"": result}
    if as_json:
        summaries = {name: _to_json(item) for name, item in cohorts.items()}
        print_json(summaries.get("", summaries))
        return
    for position, (name, item) in enumerate(cohorts.items()):
        if position:
            print()
        _print_cohort(item, out / name, f"Cohort for {name}" if name else "Cohort")


def _to_json(result: Cohort) -> dict[str, object]:
    return {**result.counts, "attrition": result.attrition.to_dict("records"), "notes": result.notes}


def _print_cohort(result: Cohort, directory: Path, title: str) -> None:
    counts = result.counts
    print(
        f"{title}: {format_count(counts['rows'], 'row')} of {format_count(counts['subjects'], 'subject')}, "
        f"{counts['events']:,} of whom have the outcome\n"
    )
    print_table(*tabulate_attrition(result.attrition))
    description = (
        f"The vocabulary has {format_count(len(result.vocabulary.numbers), 'number')} and "
        f"{format_count(len(result.vocabulary.codes), 'code')}. Time is in {result.settings['time_unit']}. "
        f"Saved the cohort as {directory}."
    )
    print_notes([*result.notes, description])


def _parse_splits(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise InputError(f"--splits takes three proportions, such as 0.8,0.1,0.1, not {text!r}.") from None
