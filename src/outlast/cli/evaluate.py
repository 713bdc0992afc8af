"""outlast evaluate"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import outlast as ol
from outlast.cli import estimators, options
from outlast.cli.options import FileOptions, FollowUpOptions, RoleOptions
from outlast.cli.outputs import check_outputs, check_plot_format, describe_outputs, write_plot, write_summary
from outlast.cli.printing import print_to_stderr
from outlast.cli.results import print_scores
from outlast.errors import InputError
lazy from outlast.cli.fitted_dataset import read_as_fitted
lazy from outlast.cli.joined_files import list_joined_paths
lazy from outlast.data.cohort import open_cohort
lazy from outlast.evaluation.risk_scores import RiskPredictions
lazy from outlast.report.tables import tabulate_evaluation, tabulate_subgroup_scores


@options.expand_option_groups
def evaluate(
    model: options.ModelPath,
    table: options.TableOrCohortPath,
    *,
    times: options.Times = "",
    thresholds: Annotated[
        str, options.option("P1,P2", "Give the net benefit of treating from these risks, as in 0.1,0.2.")
    ] = "",
    by: Annotated[
        options.Texts,
        options.option(
            "NAME[=CUTS]",
            "Report by this column or code, as in site or age=40,60. Repeatable. For a cohort the default is sex, age "
            "and period; none turns that off.",
        ),
    ] = None,
    baseline: Annotated[
        options.Text,
        options.option("cox|none|MODEL", "A second model to score on the same rows. For a cohort, by default cox."),
    ] = None,
    follow_up: FollowUpOptions,
    cause: options.ScoredCause = None,
    outcome: options.OutcomeColumn = None,
    roles: RoleOptions,
    joins: options.JoinOptions,
    split: Annotated[
        options.Texts, options.option("NAME", "Of a cohort: train, tuning or held_out (the default). Repeatable.")
    ] = None,
    summary: options.SummaryPath = None,
    subgroups: Annotated[Path | None, options.option("TABLE", "Write the scores by subgroup to a file.")] = None,
    calibration_plot: Annotated[
        Path | None, options.option("FILE.png", "Draw the smooth calibration curve, at the middle time.")
    ] = None,
    decision_plot: Annotated[Path | None, options.option("FILE.png", "Draw the decision curve, at that time.")] = None,
    as_json: options.Json = False,
    file: FileOptions,
) -> None:
    """Score a saved model on a table or a cohort of new patients.

    By default, the outcome and role columns are those that the model was fitted with.
    """
    horizons = options.parse_times(times) or None
    baseline_path = None if baseline in (None, "cox", "none") else Path(str(baseline))
    inputs = [model, table, baseline_path, *list_joined_paths(joins)]
    check_outputs(inputs, summary, calibration_plot, decision_plot)
    check_plot_format(calibration_plot, "--calibration-plot")
    check_plot_format(decision_plot, "--decision-plot")
    check_outputs([*inputs, summary], subgroups)
    fitted = estimators.load_estimator(model)
    other = None if baseline_path is None else estimators.load_estimator(baseline_path)
    arguments: dict[str, Any] = {
        "by": [] if by == ["none"] else by or None,
        "baseline": other if baseline_path else {None: "auto", "cox": "cox", "none": None}[baseline],
        "cause": cause,
        "thresholds": _parse_thresholds(thresholds),
    }
    notes = []
    if table.is_dir():
        options.reject_table_options(follow_up, roles, joins, outcome=outcome, missing_value=file.missing_value)
        cohort = open_cohort(table)
        scores = ol.evaluate(fitted, cohort.split(*split) if split else cohort, times=horizons, **arguments)
    elif split:
        raise InputError("--split is for a cohort, and does not go with a table; leave it out.")
    else:
        data = read_as_fitted(fitted, other, table, file, follow_up, roles, joins, outcome)
        scores = ol.evaluate(fitted, data.X, data.y, horizons, **arguments, **data.role_columns)
        notes = [*data.notes, *fitted.prediction_notes(data.X)]
        print_to_stderr(data.reader_notes)
    details = {"subgroups": scores.subgroups, "shifts": scores.shifts}
    if subgroups is not None:
        if scores.subgroups is None:
            raise InputError("--subgroups has nothing to write; name a column with --by, or a model with --baseline.")
        write_summary(scores.subgroups, subgroups)
    if calibration_plot or decision_plot:
        _write_plots(scores.predictions, calibration_plot, decision_plot)
        notes += describe_outputs(**{"calibration plot": calibration_plot, "decision curve": decision_plot})
    tables = [tabulate_evaluation(scores), *tabulate_subgroup_scores(scores.subgroups)]
    print_scores(scores, tables, notes, summary, as_json, details)


def _parse_thresholds(text: str) -> list[float] | None:
    try:
        return [float(item) for item in text.split(",")] if text else None
    except ValueError:
        raise InputError(f"--thresholds takes risks separated by commas, such as 0.1,0.2, not {text!r}.") from None


def _write_plots(horizons: Sequence[RiskPredictions], calibration: Path | None, decision: Path | None) -> None:
    """Draw the predictions at the middle horizon."""
    if not horizons:
        raise InputError("The plots need predicted risks of an event, by a time or of a binary outcome.")
    rows = horizons[(len(horizons) - 1) // 2]
    if calibration is not None:
        write_plot(partial(rows.apply, ol.plots.smooth_calibration, groups=rows.clusters), calibration, 4.6, 4.6)
    if decision is not None:
        write_plot(partial(rows.apply, ol.plots.decision_curve), decision, 5.4, 4.2)
