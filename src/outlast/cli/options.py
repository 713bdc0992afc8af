"""Options that several commands share, and parsers of option values.

A dataclass of options is an option group: `expand_option_groups` turns each of its fields into an option.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer

from outlast.errors import InputError
lazy from outlast.numerics.parallel import limit_workers


def option(metavar: str, help: str, *flags: str) -> object:
    """Declare an option whose help does not show its default. Without `flags`, the parameter's name is the flag."""
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


Text = str | None
Texts = list[str] | None

_TABLE_HELP = "A CSV, TSV, Excel, Parquet, SAS, Stata or SPSS file"
TablePath = Annotated[Path, typer.Argument(metavar="TABLE", help=f"{_TABLE_HELP}.")]
TableOrCohortPath = Annotated[Path, typer.Argument(metavar="TABLE", help=f"{_TABLE_HELP}, or a cohort's directory.")]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A file saved by `outlast fit --out`.")]
SummaryPath = Annotated[Path | None, option("TABLE", "Write the result table to a file.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
KeepPrivate = Annotated[
    bool, typer.Option("--keep-private", help="Keep levels and strata of under five subjects in what is written.")
]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="The random seed.")]
Times = Annotated[str, option("T1,T2", "The times to report on.")]
Encoding = Annotated[str, option("NAME", "The encoding of a text file, if not UTF-8.")]
DayFirst = Annotated[
    bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2020.", show_default=False)
]

Engine = Annotated[str, typer.Option(metavar="duckdb|spark|URL", help="The query engine, or a Spark master's URL.")]
SubjectsPath = Annotated[Text, option("TABLE", "For long tables of records: a table with one row per subject.")]
SubjectsSheet = Annotated[Text, option("NAME", "The sheet of --subjects, if that is a workbook.")]

Competing = Annotated[bool, typer.Option("--competing", help="--event holds competing causes, with 0 for censoring.")]
CensoredValue = Annotated[Texts, option("V", "Among causes, the value that means censoring. Repeatable.")]
ScoredCause = Annotated[Text, option("V", "Among competing causes, the one to score; by default the first.")]
OutcomeColumn = Annotated[Text, option("COL", "The response, for a model whose outcome is not a time to an event.")]
Strata = Annotated[Texts, option("COL", "Groups with a baseline hazard each. Repeat it for combinations of columns.")]
Formula = Annotated[Text, option("F", "Such as 'sex * arm + ns(age, 3)'. By default, every other column.")]
Reference = Annotated[Texts, option("COL=LEVEL", "A categorical covariate's reference level. Repeatable.")]
Levels = Annotated[Text, option("A,B,C", "The classes of an ordered outcome, from the lowest.")]
Missing = Annotated[
    Text,
    option("impute|indicator|drop", "For missing covariates; by default impute. drop also drops missing outcomes."),
]


@dataclass(frozen=True)
class FollowUpOptions:
    """The columns and coding of a right-censored outcome."""

    time: Annotated[Text, option("COL", "Time to the event or to censoring.")] = None
    event: Annotated[Text, option("COL", "1, true or yes for an event; 0, false or no for censoring.")] = None
    event_value: Annotated[Texts, option("V", "The value that means an event, in another coding. Repeatable.")] = None
    entry: Annotated[Text, option("COL", "When each row comes under observation; with --start, a date.")] = None
    subject: Annotated[Text, option("COL", "The patient, for start-stop rows.")] = None
    start: Annotated[Text, option("COL", "Instead of --time: the date of time zero.")] = None
    end: Annotated[Text, option("COL", "With --start: the date of the event or of censoring.")] = None
    time_unit: Annotated[Text, option("UNIT", "With --start: days (the default), weeks, months or years.")] = None
    day_first: DayFirst = None


@dataclass(frozen=True)
class RoleOptions:
    """The columns that are passed to `fit` by keyword."""

    strata: Strata = None
    cluster: Annotated[Text, option("COL", "Groups of correlated rows.")] = None
    weights: Annotated[Text, option("COL", "Row weights; integers are counts of patients.")] = None
    offset: Annotated[Text, option("COL", "A term whose coefficient is fixed at 1.")] = None


@dataclass(frozen=True)
class CovariateOptions:
    """Which of the other columns are covariates, and their types."""

    drop: Annotated[Texts, option("COL", "A column to leave out. Repeatable.")] = None
    categorical: Annotated[Texts, option("COL", "A numeric column to treat as categorical. Repeatable.")] = None
    codes: Annotated[Texts, option("COL", "Stata and SPSS: read its numbers, not their labels. Repeatable.")] = None


@dataclass(frozen=True)
class JoinOptions:
    """Files of further covariates, which are joined to the table by sample id."""

    id: Annotated[Text, option("COL", "The column of sample ids, to join on. predict copies it to the output.")] = None
    matrix: Annotated[
        Texts, option("[NAME=]FILE", "Join a matrix with genes as rows and samples as columns. Repeatable.")
    ] = None
    join: Annotated[Texts, option("[NAME=]FILE", "Join a table with samples as rows. Repeatable.")] = None
    genotypes: Annotated[Texts, option("[NAME=]PREFIX", "Join PLINK .bed, .bim and .fam files. Repeatable.")] = None

    @property
    def has_files(self) -> bool:
        return bool(self.matrix or self.join or self.genotypes)


@dataclass(frozen=True)
class FileOptions:
    """How to parse a table file."""

    missing_value: Annotated[
        Texts, option("[COL=]V", "A missing-value code, such as 999 or age=999; 'none' if there is none. Repeatable.")
    ] = None
    sheet: Annotated[Text, option("NAME", "The sheet of a workbook.")] = None
    decimal: Annotated[Text, option(".|,", "The decimal mark, where 1,234 is ambiguous.")] = None
    encoding: Encoding = "utf-8"

    def build_record_arguments(self, **other_arguments: object) -> dict[str, object]:
        """Return the keyword arguments of `ehr.read_records`, without those that the user did not set."""
        arguments = {
            "missing_values": self.missing_value,
            "sheet": self.sheet,
            "decimal": self.decimal,
            "encoding": None if self.encoding == "utf-8" else self.encoding,
        }
        return drop_unset(arguments | other_arguments)


@dataclass(frozen=True)
class DatabaseOptions:
    """Where health records are in a database."""

    schema: Annotated[Text, option("NAME", "In a database: the schema with the records.")] = None
    vocabulary_schema: Annotated[Text, option("NAME", "In an OMOP database: the schema with concept.")] = None
    tables: Annotated[Texts, option("NAME", "In a database: a long table of events. Repeatable.", "--table")] = None


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that Typer sees the fields of each dataclass parameter as separate options."""
    groups: dict[str, type] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def wrapper(**arguments: object) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    # Keyword-only parameters may mix required and optional ones in any order.
    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    vars(wrapper)["__signature__"] = signature
    return wrapper


def add_jobs_option(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the option --jobs, which limits the workers of everything that it runs."""

    @wraps(command)
    def wrapper(jobs: int, **arguments: object) -> None:
        if not jobs:
            raise InputError("--jobs must be a number of cores, or -1 for all of them, not 0.")
        with limit_workers(jobs):
            command(**arguments)

    signature = inspect.signature(command)
    annotation = Annotated[int, option("N", "The number of cores; by default all. The result does not depend on it.")]
    parameter = inspect.Parameter("jobs", inspect.Parameter.KEYWORD_ONLY, default=-1, annotation=annotation)
    vars(wrapper)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), parameter])
    return wrapper


def drop_unset[Value](values: Mapping[str, Value | None]) -> dict[str, Value]:
    return {name: value for name, value in values.items() if value is not None}


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def reject_table_options(*groups: object, **values: object) -> None:
    """Raise InputError if any of the options was set, because the input is a cohort and not a table."""
    for group in groups:
        values |= vars(group)
    for name, value in values.items():
        if value:
            raise InputError(f"{format_flag(name)} is for tables, and does not go with a cohort; leave it out.")


def parse_assignments(texts: Iterable[str] | None, flag: str, syntax: str) -> dict[str, str]:
    """Parse values such as "stage=I". The text after the first "=" is the value."""
    pairs = [text.partition("=") for text in texts or ()]
    if not all(name and value for name, _, value in pairs):
        raise InputError(f"{flag} takes {syntax}.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def parse_references(texts: Iterable[str] | None) -> dict[str, str]:
    return parse_assignments(texts, "--reference", "COL=LEVEL")


def parse_levels(text: Text) -> Texts:
    return [level.strip() for level in text.split(",")] if text else None


def parse_times(text: str, flag: str = "--times") -> list[float]:
    """Parse comma-separated times, and drop duplicates."""
    try:
        times = [float(item) for item in text.split(",") if item.strip()]
    except ValueError:
        times = [math.nan]
    if not all(0 <= time < math.inf for time in times):
        raise InputError(f"{flag} takes non-negative times separated by commas, such as 12,24, not {text!r}.")
    return list(dict.fromkeys(times))
