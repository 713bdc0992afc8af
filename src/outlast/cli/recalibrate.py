"""outlast recalibrate"""

from pathlib import Path
from typing import Annotated

import typer

from outlast.cli import estimators, options
from outlast.cli.outputs import check_outputs, collect_privacy_warnings, describe_outputs
from outlast.cli.printing import print_json, print_notes, print_to_stderr
from outlast.cli.results import serialize_table
lazy from outlast.cli.fitted_dataset import read_as_fitted
lazy from outlast.cli.joined_files import list_joined_paths
lazy from outlast.data.cohort import open_cohort


@options.expand_option_groups
def recalibrate(
    model: options.ModelPath,
    table: options.TableOrCohortPath,
    *,
    out: Annotated[Path, options.option("MODEL", "Save the recalibrated model here.")],
    slope: Annotated[bool, typer.Option("--slope", help="Refit the slope of the linear predictor too.")] = False,
    follow_up: options.FollowUpOptions,
    outcome: options.OutcomeColumn = None,
    roles: options.RoleOptions,
    joins: options.JoinOptions,
    keep_private: options.KeepPrivate = False,
    as_json: options.Json = False,
    file: options.FileOptions,
) -> None:
    """Refit a saved model's baseline to a new population.

    By default, the outcome and role columns are those that the model was fitted with.
    """
    check_outputs([model, table, *list_joined_paths(joins)], None, out)
    fitted = estimators.load_estimator(model)
    data_notes: list[str] = []
    if table.is_dir():
        options.reject_table_options(follow_up, roles, joins, outcome=outcome, missing_value=file.missing_value)
        recalibrated = fitted.recalibrate(open_cohort(table), slope=slope)
    else:
        data = read_as_fitted(fitted, None, table, file, follow_up, roles, joins, outcome)
        recalibrated = fitted.recalibrate(data.X, data.y, slope, **data.role_columns)
        data_notes = [*data.notes, *fitted.prediction_notes(data.X)]
        print_to_stderr(data.reader_notes)
    with collect_privacy_warnings() as messages:
        recalibrated.save(out, keep_private=keep_private)
    notes = [*recalibrated.notes_[len(fitted.notes_) :], *data_notes, *messages]
    if as_json:
        print_json({"summary": serialize_table(recalibrated.recalibration_), "notes": notes})
        return
    print(f"{recalibrated.title}, recalibrated")
    print_notes([*notes, *describe_outputs(model=out)])
