"""outlast compare"""

from typing import Annotated

import typer

import outlast as ol
from outlast.cli import estimators, options
from outlast.cli.outputs import check_outputs
from outlast.cli.printing import print_to_stderr
from outlast.cli.results import print_scores
from outlast.errors import InputError, check_option
lazy from outlast.cli.blocks import set_default_blocks
lazy from outlast.cli.dataset import CauseCoding, describe_likely_identifiers, read_dataset
lazy from outlast.cli.joined_files import list_joined_paths
lazy from outlast.data.cohort import open_cohort
lazy from outlast.report.tables import tabulate_comparison

# Parameters for the default model or, with --outcome, for the first model that is named.
_PRESETS = frozendict(textbook={"correction": "none"}, ridge={"penalty": "ridge"}, lasso={"penalty": "lasso"})
_DEFAULT_MODELS = ("cox", "textbook", "ridge")
_DEFAULT_COMPETING_MODELS = ("cause-specific", "fine-gray")


@options.expand_option_groups
def compare(
    table: options.TableOrCohortPath,
    *,
    model: Annotated[
        options.Texts,
        options.option("NAME", "cox, textbook, ridge (these three by default), lasso, or as in fit. Repeatable."),
    ] = None,
    follow_up: options.FollowUpOptions,
    competing: options.Competing = False,
    censored_value: options.CensoredValue = None,
    cause: options.ScoredCause = None,
    outcome: options.OutcomeColumn = None,
    levels: options.Levels = None,
    roles: options.RoleOptions,
    covariates: options.CovariateOptions,
    joins: options.JoinOptions,
    formula: options.Formula = None,
    missing: options.Missing = None,
    folds: Annotated[int, typer.Option(metavar="K", min=2, help="The number of folds.")] = 5,
    at: Annotated[
        float | None, typer.Option(metavar="T", min=0, help="The time at which to assess calibration.")
    ] = None,
    seed: options.Seed = 0,
    summary: options.SummaryPath = None,
    as_json: options.Json = False,
    file: options.FileOptions,
) -> None:
    """Cross-validate models against one without covariates.

    The rows of a subject or cluster stay in one fold.
    """
    check_outputs([table, *list_joined_paths(joins)], summary)
    cohort = open_cohort(table) if table.is_dir() else None
    if outcome is not None and all(name in _PRESETS for name in model or ()):
        raise InputError("--outcome needs a --model that takes it, as in `outlast fit`.")
    has_causes = competing or censored_value or (cohort is not None and bool(cohort.y.source.causes))
    names = model or (_DEFAULT_COMPETING_MODELS if has_causes else _DEFAULT_MODELS)
    base_name = _DEFAULT_MODELS[0] if outcome is None else next(name for name in names if name not in _PRESETS)
    parameters: dict[str, object] = {
        "formula": formula,
        "missing": missing,
        "categorical": covariates.categorical,
        "cause": cause,
        "classes": options.parse_levels(levels),
        "random_state": seed,
    }
    candidates = {name: _build_candidate(name, base_name, parameters) for name in names}
    for name, estimator in candidates.items():
        estimators.configure_outcome(estimator, name, outcome, follow_up)
        covariates = estimators.add_numeric_outcome(covariates, estimator, outcome)
        has_causes = has_causes or estimators.requires_competing_risks(estimator)
    notes = []
    if cohort is not None:
        options.reject_table_options(
            follow_up, roles, joins, outcome=outcome, drop=covariates.drop, missing_value=file.missing_value
        )
        scores = ol.compare(candidates, cohort, time=at, cause=cause)
    else:
        coding = CauseCoding(censored_value) if has_causes else None
        data = read_dataset(
            table, file, follow_up, roles, covariates, joins, outcome_columns={"outcome": outcome}, cause_coding=coding
        )
        for estimator in candidates.values():
            set_default_blocks(estimator, data.blocks)
        scores = ol.compare(
            candidates, data.X, data.y, folds=folds, time=at, cause=cause, random_state=seed, **data.role_columns
        )
        notes = data.notes
        if not formula:
            notes += describe_likely_identifiers(name for name in data.X.columns if name not in data.role_sources)
        print_to_stderr(data.reader_notes)
    print_scores(scores, tabulate_comparison(scores), notes, summary, as_json)


def _build_candidate(name: str, base_name: str, parameters: dict[str, object]) -> estimators.Model:
    check_option("--model", name, (*estimators.MODELS_BY_NAME, *_PRESETS))
    model_name = base_name if name in _PRESETS else name
    estimator = estimators.build_estimator(model_name, parameters | _PRESETS.get(name, {}), strict=False)
    if parameters["formula"] and "formula" not in estimator.get_params():  # it would use columns that the others omit
        raise InputError(f"--model {name} takes no --formula; choose every model's columns with --drop instead.")
    return estimator
