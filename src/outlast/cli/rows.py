"""outlast rows"""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

import outlast as ol
from outlast.cli import options
from outlast.cli.options import Text, Texts, option
from outlast.cli.outputs import check_outputs, write_summary
from outlast.cli.printing import print_json, print_notes, print_table, print_to_stderr
from outlast.cli.results import serialize_table
from outlast.errors import InputError
lazy from outlast.cli.dataset import resolve_event_labels, split_column_names
lazy from outlast.data.start_stop.outcomes import CENSORED_LABEL
lazy from outlast.data.start_stop.result import INITIAL_STATE_COLUMN, StartStopRows
lazy from outlast.data.start_stop.tables import DEFAULT_NAMES, Table
lazy from outlast.io.parsing.columns import NameIndex
lazy from outlast.io.parsing.missing_codes import MissingDeclaration, exempt_identifiers
lazy from outlast.io.tables.reading import load_table
lazy from outlast.io.tables.writing import DOCUMENT_SUFFIXES, get_table_format


@options.expand_option_groups
def rows(
    subjects: Annotated[Path, typer.Argument(metavar="SUBJECTS", help="A table with one row per subject.")],
    measurements: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[MEASUREMENTS]...", help="Tables of a subject, a time and values.", show_default=False),
    ] = None,
    *,
    out: Annotated[Path, option("TABLE", "Write the start-stop rows to this file.")],
    events: Annotated[Texts, option("[NAME=]FILE", "A table of a subject, a time and an event. Repeatable.")] = None,
    event_column: Annotated[
        Texts, option("NAME=COL[,STATUS]", "An event's time in SUBJECTS, and any 0/1 column for it. Repeatable.")
    ] = None,
    follow_up: options.FollowUpOptions,
    censored_value: options.CensoredValue = None,
    measurement_time: Annotated[Texts, option("COL", "The time of a measurement. Repeat it if tables differ.")] = None,
    variable: Annotated[Text, option("COL", "In measurements that are name-value pairs: the name.")] = None,
    value: Annotated[Text, option("COL", "With --variable: the value.")] = None,
    event_time: Annotated[Texts, option("COL", "The time in --events. Repeat it if tables differ.")] = None,
    event_name: Annotated[Texts, option("COL", "The kind of event in --events. Repeat it if tables differ.")] = None,
    outcome: Annotated[Texts, option("NAME", "An event that ends a row, but not follow-up. Repeatable.")] = None,
    terminal: Annotated[Texts, option("NAME", "An event that ends follow-up. Repeatable.")] = None,
    exposure: Annotated[Texts, option("NAME", "An event that turns a covariate from 0 to 1. Repeatable.")] = None,
    count: Annotated[Texts, option("NAME", "An event whose number so far is a covariate. Repeatable.")] = None,
    lag: Annotated[Texts, option("[NAME=]T", "The delay before a record takes effect. Repeatable.")] = None,
    lag_baseline: Annotated[bool, typer.Option(help="Whether --lag delays records at or before entry.")] = True,
    expiry: Annotated[Texts, option("[NAME=]T", "How long a record holds. Repeatable.")] = None,
    fill_value: Annotated[Texts, option("[NAME=]V", "The value where no measurement applies. Repeatable.")] = None,
    conflicts: Annotated[
        Literal["error", "first", "last", "mean"], typer.Option(help="The value to use of several at one time.")
    ] = "error",
    tie_gap: Annotated[Text, option("T", "Separate a subject's outcomes at one time by this much.")] = None,
    drop: Annotated[Texts, option("COL", "A column to leave out, of any table. Repeatable.")] = None,
    summary: Annotated[Path | None, option("TABLE", "Write the counts of records to a file.")] = None,
    as_json: options.Json = False,
    file: options.FileOptions,
) -> None:
    """Build start-stop rows from subjects, measurements and events.

    A column with a usual name, such as id, time or status, needs no option.
    """
    event_paths = dict(map(_parse_event_file, events or ()))
    paths = list(dict.fromkeys([subjects, *(measurements or ()), *event_paths]))
    check_outputs(paths, out)
    check_outputs(paths, summary)
    if get_table_format(out) in DOCUMENT_SUFFIXES or (summary and summary.resolve() == out.resolve()):
        raise InputError("--out takes a CSV, TSV, Excel or Parquet file of its own.")
    tables = _load_tables(paths, follow_up, file, [*(measurement_time or ()), *(event_time or ())], drop or [])
    notes: list[str] = []
    table = tables[subjects]
    event_codes = table.frame.attrs["codes"].get(name := table.find_column("event", follow_up.event))
    if event_codes is not None:
        named_values = [*(follow_up.event_value or ()), *(censored_value or ())]
        table.frame[name] = resolve_event_labels(table.frame[name], event_codes, named_values, notes)

    sources: list[object] = [
        tables[path] if name is None else {name: tables[path]} for path, name in event_paths.items()
    ]
    for text in event_column or ():
        ((label, text),) = options.parse_assignments([text], "--event-column", "NAME=COL or NAME=COL,STATUS").items()
        sources.append({label: tuple(split_column_names([text], NameIndex(list(table.frame.columns))))})
    result = ol.build_start_stop_rows(
        table, [tables[path] for path in measurements or ()], sources, subject=follow_up.subject, time=follow_up.time,
        event=follow_up.event, event_value=follow_up.event_value, censored_value=censored_value, entry=follow_up.entry,
        start=follow_up.start, end=follow_up.end, unit=follow_up.time_unit, day_first=follow_up.day_first,
        measurement_time=measurement_time, variable=variable, value=value, event_time=event_time, event_name=event_name,
        outcomes=outcome or (), terminal=terminal or (), exposures=exposure or (), counts=count or (),
        lag=_parse_settings(lag, "--lag") or 0, expiry=_parse_settings(expiry, "--expiry"), lag_baseline=lag_baseline,
        fill_value=_parse_settings(fill_value, "--fill-value"), conflicts=conflicts, tie_gap=tie_gap,
    )  # fmt: skip
    ol.write_table(result, out)
    write_summary(result.record_counts, summary)
    notes = [*result.attrs["notes"], *notes]
    print_to_stderr(f"{item.title}: {note}" for item in tables.values() for note in item.frame.attrs["notes"])
    if as_json:
        print_json({"rows": len(result), "summary": serialize_table(result.record_counts), "notes": notes})
        return
    counts = result.record_counts.loc[:, result.record_counts.any()].reset_index()
    if len(counts):
        cells = ([cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in counts.to_numpy())
        print_table([name.replace("_", " ") for name in counts.columns], cells)
    print_notes([*notes, f"Saved the rows as {out}. To fit them:"])
    print(f"  {_format_fit_command(result, out)}")


def _load_tables(
    paths: list[Path], follow_up: options.FollowUpOptions, file: options.FileOptions, time_names: list[str],
    dropped_names: list[str],
) -> dict[Path, Table]:  # fmt: skip
    """Read the files, of which the first has the subjects. Ids are text, and no missing-value code applies to them."""
    id_names = [follow_up.subject] if follow_up.subject else list(DEFAULT_NAMES["subject"])
    numeric = [*time_names, *filter(None, [follow_up.time, follow_up.entry])]
    missing_values = exempt_identifiers(file.missing_value, id_names)
    frames = {
        path: load_table(
            path, missing_values, id_names if follow_up.subject else (), id_names, numeric,
            file.sheet if path == paths[0] else None, file.decimal, file.encoding, is_joined=True,
        )
        for path in paths
    }  # fmt: skip
    index = NameIndex(list(dict.fromkeys(name for frame in frames.values() for name in frame.columns)))
    MissingDeclaration.parse(file.missing_value).require_columns(index.names)
    dropped = [index.names[index.require(name, " to drop")] for name in split_column_names(dropped_names, index)]
    return {
        path: Table.from_input(frame.drop(columns=dropped, errors="ignore"), path.name)
        for path, frame in frames.items()
    }


def _parse_event_file(text: str) -> tuple[Path, str | None]:
    name, separator, path = text.partition("=")
    return (Path(path), name) if separator and not Path(text).exists() else (Path(text), None)


def _parse_settings(texts: Texts, flag: str) -> str | dict[str, str] | None:
    """Return the one value for every covariate, or the values by name."""
    if texts and len(texts) == 1 and "=" not in texts[0]:
        return texts[0]
    return options.parse_assignments(texts, flag, "one value for all covariates, or NAME=VALUE for each") or None


def _format_fit_command(result: StartStopRows, path: Path) -> str:
    """Return the command for the model that suits the outcome. Beside other kinds, a recurrent event is singled out."""
    subject = str(result.columns[0])
    outcome = ["--event", "event"]
    if result.outcome_type == "competing":
        outcome += ["--model", "cause-specific"]
        if result["event"].dtype == "category":
            outcome += ["--censored-value", CENSORED_LABEL]
    elif result.outcome_type == "states":
        events = result.loc[result["event"] != CENSORED_LABEL, [subject, "event"]]
        recurrent = events["event"][events.duplicated()]
        outcome += ["--event-value", str(recurrent.iloc[0])] if len(recurrent) else ["--model", "multi-state"]
        if INITIAL_STATE_COLUMN in result:
            outcome += ["--drop" if len(recurrent) else "--from-state", INITIAL_STATE_COLUMN]
    return shlex.join(
        ["outlast", "fit", str(path), "--subject", subject, "--entry", "start", "--time", "stop", *outcome]
    )
