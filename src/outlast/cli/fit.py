"""outlast fit"""

from pathlib import Path
from typing import Annotated

import typer

import outlast as ol
from outlast.cli import estimators, options, results
from outlast.cli.options import Text, option
from outlast.cli.outputs import check_outputs, collect_privacy_warnings, describe_outputs, write_summary
from outlast.cli.printing import print_json, print_notes, print_table, print_to_stderr
from outlast.cli.states import MULTI_STATE, StateOptions
from outlast.cli.trial import TrialOptions
from outlast.errors import InputError, format_count, format_list
lazy from outlast.cli.blocks import set_default_blocks
lazy from outlast.cli.dataset import CauseCoding, describe_likely_identifiers, read_dataset
lazy from outlast.cli.joined_files import list_joined_paths
lazy from outlast.data.cohort import open_cohort
lazy from outlast.data.cohort.storage import is_cohort
lazy from outlast.io.tables.writing import DOCUMENT_SUFFIXES, get_table_format
lazy from outlast.models.regression.estimator import Regression
lazy from outlast.report.page import write_trial_report
lazy from outlast.report.tables import tabulate_transition_counts

_MODEL_HELP = f"{', '.join(estimators.MODELS_BY_NAME)}. By default cox, or cause-specific for a competing-risks cohort."


@options.expand_option_groups
def fit(
    table: options.TableOrCohortPath,
    *,
    model: Annotated[Text, typer.Option(metavar="NAME", help=_MODEL_HELP)] = None,
    follow_up: options.FollowUpOptions,
    competing: options.Competing = False,
    censored_value: options.CensoredValue = None,
    lower: Annotated[Text, option("COL", "For interval censoring: the last time known to be before the event.")] = None,
    upper: Annotated[Text, option("COL", "The first time known to be after it; empty if there is none.")] = None,
    outcome: options.OutcomeColumn = None,
    roles: options.RoleOptions,
    covariates: options.CovariateOptions,
    joins: options.JoinOptions,
    settings: estimators.EstimatorOptions,
    states: StateOptions,
    trial: TrialOptions,
    out: Annotated[Path | None, option("MODEL", "Save the model, for `outlast predict`.")] = None,
    keep_private: options.KeepPrivate = False,
    report: Annotated[Path | None, option("PAGE.html", "Write a report, as one page.")] = None,
    summary: options.SummaryPath = None,
    as_json: options.Json = False,
    file: options.FileOptions,
) -> None:
    """Fit Cox regression, corrected for overfitting, or another model."""
    if keep_private and out is None:
        raise InputError("--keep-private applies to the model file, so it needs --out MODEL.")
    trial.check()
    inputs = [table, settings.covariance, *list_joined_paths(joins)]
    check_outputs(inputs, summary, out, report, settings.checkpoint, trial.tables)
    parameters = settings.parse_parameters(file) | {"categorical": covariates.categorical}
    cohort = open_cohort(table) if is_cohort(table) else None
    model = model or ("cause-specific" if cohort is not None and cohort.y.causes else "cox")
    states.check(model)
    if model == MULTI_STATE and trial.treatment is not None:
        raise InputError(f"--treatment does not go with --model {MULTI_STATE}; fit the treatment as a covariate.")
    estimator = estimators.build_estimator(model, parameters | states.parse_parameters())
    estimators.configure_outcome(estimator, model, outcome, follow_up)
    estimators.set_extra_parameters(estimator, model, settings.param)

    outcome_columns = {"lower": lower, "upper": upper, "outcome": outcome}
    has_outcome = any([follow_up.time, follow_up.start, follow_up.event, *outcome_columns.values()])
    report_notes = []
    analysis = None
    if table.is_dir() and (is_cohort(table) or not has_outcome):  # any other directory holds Parquet files
        options.reject_table_options(
            follow_up, roles, joins, trial, drop=covariates.drop, competing=competing,
            missing_value=file.missing_value, **outcome_columns,
        )  # fmt: skip
        cohort = open_cohort(table) if cohort is None else cohort  # raises for a directory that is no cohort
        data: tuple[object, object] = cohort, None
        estimator.fit(*data)
        size = cohort.for_fitting.size
        held_out = format_count(cohort.counts["rows"] - estimator.n_rows_, "row")
        unit = cohort.settings["time_unit"]
        data_notes = [f"Time is in {unit}. {held_out} of held-out patients are kept for `outlast evaluate`."]
        reader_notes = []
    else:
        has_causes = competing or censored_value or estimators.requires_competing_risks(estimator)
        dataset = read_dataset(
            table,
            file,
            follow_up,
            roles,
            estimators.add_numeric_outcome(covariates, estimator, outcome),
            joins,
            outcome_columns=outcome_columns,
            text_columns=options.parse_references(settings.reference),
            cause_coding=CauseCoding(censored_value) if has_causes else None,
            states=states if model == MULTI_STATE and not competing else None,
            allow_on_disk=report is None and trial.treatment is None and model != MULTI_STATE,
        )
        set_default_blocks(estimator, dataset.blocks)
        trial.configure_estimator(estimator, dataset)
        data = dataset.X, dataset.y
        estimator.fit(*data, **estimators.build_role_arguments(estimator, model, dataset.roles))
        analysis = trial.analyze(estimator, dataset)
        size = format_count(estimator.n_rows_, "row")
        if hasattr(estimator, "n_events_"):
            size += f", {format_count(estimator.n_events_, 'event')}"
        data_notes = [*dataset.notes, *describe_likely_identifiers(estimator.columns_used_)]
        reader_notes = dataset.reader_notes
        if dataset.dropped_columns:
            report_notes.append(f"Dropped on request: {format_list(dataset.dropped_columns, max_items=40)}.")

    notes = [*estimator.notes_, *data_notes]
    if out is not None:
        with collect_privacy_warnings() as messages:
            estimator.save(out, keep_private=keep_private)
        notes += messages
    is_document = summary is not None and get_table_format(summary) in DOCUMENT_SUFFIXES
    if is_document and isinstance(estimator, Regression):
        write_summary(estimator.summarize_effects(), summary)
    else:
        write_summary(estimator.summary(), summary)
    if analysis is not None and trial.tables is not None:
        ol.write_table(analysis.tables, trial.tables)
    if analysis is not None and report is not None:
        write_trial_report(analysis, report, f"Trial report: {table.name}", data_notes + report_notes, len(dataset.y))
    elif report is not None:
        title = f"{estimator.title}: {table.name}"
        ol.write_report(estimator, *data, report, title=title, notes=data_notes + report_notes)
    print_to_stderr(reader_notes)
    if as_json:
        print_json(results.serialize_model(model, estimator, notes) | results.serialize_trial(analysis))
        return
    print(f"{estimator.title}: {size}")
    if getattr(data[1], "states", ()):
        print()
        print_table(*tabulate_transition_counts(dataset.y))
    if isinstance(estimator, Regression):
        notes += results.print_estimates(estimator)
    elif report is None:
        notes.append("--report shows its performance on left-out patients, and which covariates drive the risk.")
    if analysis is not None:
        print(f"\n{analysis!r}")
    print_notes([*notes, *describe_outputs(model=out, report=report, tables=trial.tables)])
