"""outlast predict"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import pandas as pd

import outlast as ol
from outlast.cli import estimators, options
from outlast.cli.options import Text, option
from outlast.cli.outputs import check_outputs, check_plot_format, describe_outputs, write_plot
from outlast.cli.printing import print_json, print_to_stderr
from outlast.cli.states import StatePredictionOptions
from outlast.errors import InputError, format_count
lazy from outlast.cli.joined_files import join_files, list_joined_paths
lazy from outlast.data.cohort import Cohort
lazy from outlast.data.cohort.storage import MANIFEST_NAME
lazy from outlast.ehr import Records
lazy from outlast.ehr.prediction import PredictionRows, build_rows, predict_rows
lazy from outlast.io.parsing.columns import NameIndex
lazy from outlast.io.parsing.missing_codes import exempt_identifiers
lazy from outlast.io.tables.reading import load_table
lazy from outlast.io.tables.writing import format_csv, write_table


@options.expand_option_groups
def predict(
    model: options.ModelPath,
    locations: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA", help="A table or, for a model fitted on a cohort, health records or a cohort."),
    ] = None,
    *,
    times: options.Times = "",
    explain: Annotated[bool, typer.Option("--explain", help="Add each covariate's contribution.")] = False,
    plot: Annotated[
        Path | None, option("FILE.png", "Draw one row's contributions or states, as PNG, SVG or PDF.")
    ] = None,
    row: Annotated[int | None, option("N", "The row of the output for --plot, counted from 1.")] = None,
    states: StatePredictionOptions,
    joins: options.JoinOptions,
    out: Annotated[Path | None, option("TABLE", "Write to a file, not to standard output.")] = None,
    as_json: options.Json = False,
    file: options.FileOptions,
    subjects: options.SubjectsPath = None,
    subjects_sheet: options.SubjectsSheet = None,
    at: Annotated[Text, option("WHEN|TABLE", "Another landmark or date, or a table of index times.")] = None,
    day_first: options.DayFirst = None,
    database: options.DatabaseOptions,
    engine: options.Engine = "duckdb",
) -> None:
    """Predict each row's risk, median time and survival, or its response.

    A median of inf was not reached. From health records, each patient gets one row, as of their latest month.
    """
    horizons = options.parse_times(times)
    locations = locations or []
    tables = list(map(Path, locations))
    if not (tables or joins.has_files):
        raise InputError("Missing argument 'DATA', the table of patients. See --help.")
    check_outputs([model, *tables, Path(subjects) if subjects else None, *list_joined_paths(joins)], out, plot)
    check_plot_format(plot)
    if row is not None and plot is None:
        raise InputError("--row selects the patient for --plot; add --plot FILE.png, or remove it.")
    fitted = estimators.load_estimator(model)
    states.check(fitted, horizons)
    if getattr(fitted, "recipe_", None) is not None:
        options.reject_table_options(joins)
        arguments = file.build_record_arguments(
            **vars(database), subjects=subjects, subjects_sheet=subjects_sheet, day_first=day_first
        )
        rows = build_rows(fitted, _read_records(fitted, locations, engine, arguments), at)
        predictions = predict_rows(fitted, rows, horizons, explain)
        if plot is not None:
            _plot_cohort_row(fitted, rows, predictions, row, plot)
    elif len(tables) > 1 or any(map(Path.is_dir, tables)) or subjects or at or any(vars(database).values()):
        raise InputError("This model was fitted on a table, not on a cohort; give it one table of the same columns.")
    else:
        table = _read_table(fitted, tables[0] if tables else None, joins, file)
        predictions = _predict_table(fitted, table, horizons, joins, explain, states)
        if plot is not None and hasattr(fitted, "transitions_"):
            patient = table.iloc[[_get_row_index(row, len(table))]]
            write_plot(partial(ol.plots.predicted_states, fitted, patient, stacked=True, **states.start), plot, 6.4, 4)
        elif plot is not None:
            write_plot(partial(ol.plots.explanation, fitted, table, _get_row_index(row, len(table))), plot, 6.4, 4.6)
    print_to_stderr([*predictions.attrs["notes"], *describe_outputs(plot=plot)])
    if out is not None:
        write_table(predictions, out)
    if as_json:
        print_json(predictions.astype(object).where(predictions.notna(), None).to_dict("records"))
    elif out is None:
        sys.stdout.write(format_csv(predictions))


def _read_table(
    model: estimators.Model, path: Path | None, joins: options.JoinOptions, file: options.FileOptions
) -> pd.DataFrame:
    identifiers = [joins.id] if joins.id else []
    text = [*model.label_columns_, *identifiers]
    table = None
    if path is not None:
        table = load_table(
            path,
            exempt_identifiers(file.missing_value, identifiers),
            expect=[*model.columns_used_, *identifiers],
            text=text,
            codes=estimators.get_numeric_columns(model),
            keep_empty=not (joins.id or joins.has_files),  # only row order then links predictions to patients
            sheet=file.sheet,
            decimal=file.decimal,
            encoding=file.encoding,
            is_joined=joins.has_files,
        )
    if joins.has_files:
        role_names = model.model_.roles.names.values()
        table = join_files(table, path.name if path else "", joins, file, [], text, role_names, allow_repeats=False)
    assert table is not None
    return table


def _predict_table(
    model: estimators.Model,
    table: pd.DataFrame,
    times: list[float],
    joins: options.JoinOptions,
    explain: bool,
    states: StatePredictionOptions,
) -> pd.DataFrame:
    predictions = model.prediction_table(table, times, **states.arguments)
    notes = [*table.attrs["notes"], *predictions.attrs.get("notes", ()), *model.prediction_notes(table, times)]
    if explain:
        predictions = predictions.join(model.explanation_table(table))
    if joins.id or joins.has_files:
        if joins.has_files:
            ids = table.index.to_series(name=joins.id or "sample")
        else:
            ids = table.iloc[:, NameIndex(list(table.columns)).require(str(joins.id), " for --id")]
        if ids.name in predictions:
            raise InputError(f"--id cannot be {ids.name!r}, which is a column of the output; rename it.")
        predictions.insert(0, ids.name, ids.astype(object).where(ids.notna(), None).to_numpy())
    predictions.attrs["notes"] = notes
    return predictions


def _get_row_index(row: int | None, row_count: int) -> int:
    """Convert the one-based `row`, which a table of one row does not need."""
    row = 1 if row is None and row_count == 1 else row
    if row is None or not 1 <= row <= row_count:
        raise InputError(f"--plot draws one of {format_count(row_count, 'row')}; give --row a number from 1 to that.")
    return row - 1


def _read_records(
    model: estimators.Model, locations: list[str], engine: str, arguments: dict[str, Any]
) -> Cohort | Records:
    if len(locations) == 1 and Path(locations[0], MANIFEST_NAME).exists():
        return ol.ehr.open_cohort(locations[0])
    return ol.ehr.read_new_records(model, locations, engine, **arguments)


def _plot_cohort_row(
    model: estimators.Model, rows: PredictionRows, predictions: pd.DataFrame, row: int | None, path: Path
) -> None:
    """`predictions` also has a line for each subject without a row, so `row` is not a position in the cohort."""
    position = _get_row_index(row, len(predictions))
    index = rows.find_row(predictions["subject_id"].iloc[position], predictions["index_time"].iloc[position])
    write_plot(partial(ol.plots.explanation, model, rows.cohort, index), path, 8.4, 5.2)
