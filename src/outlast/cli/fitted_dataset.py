"""Read a table of new patients as a saved model's training table was read."""

from dataclasses import replace
from pathlib import Path

from outlast.cli import estimators, options
from outlast.cli.dataset import CauseCoding, TableDataset, read_dataset
from outlast.cli.options import FileOptions, FollowUpOptions, RoleOptions
from outlast.data.outcome import OutcomeColumns
from outlast.errors import InputError
from outlast.io.parsing.dates import get_unit_seconds
from outlast.models.glm.base import GlmRegression


def read_as_fitted(
    model: estimators.Model,
    baseline: estimators.Model | None,
    path: Path,
    file: FileOptions,
    follow_up: FollowUpOptions,
    roles: RoleOptions,
    joins: options.JoinOptions,
    outcome: str | None,
) -> TableDataset:
    """Read the table, taking each option that the user did not set from `model`."""
    models = [model] if baseline is None else [model, baseline]
    if any(hasattr(other, "transitions_") for other in models):
        raise InputError("A multi-state model cannot be evaluated or recalibrated. In Python, score gives its C-index.")
    covariates = options.CovariateOptions(codes=[name for m in models for name in estimators.get_numeric_columns(m)])
    outcome_columns = {"outcome": outcome}
    coding = None
    day_first = None
    if isinstance(model, GlmRegression):
        outcome_columns["outcome"] = outcome = outcome or model.outcome_name_
        missing_values = [f"{outcome}={code}" for code in model.target_.missing_values]
        covariates = estimators.add_numeric_outcome(covariates, model, outcome)
    else:
        saved = model.outcome_columns_
        follow_up = _apply_saved_follow_up(follow_up, saved)
        if saved.interval and not (follow_up.time or follow_up.start or follow_up.end):
            outcome_columns |= {"lower": saved.time, "upper": follow_up.event}
            follow_up = replace(follow_up, event=None)
        names = [*vars(follow_up).values(), *vars(roles).values(), *outcome_columns.values()]
        missing_values = [entry for entry in saved.missing_values if entry.rpartition("=")[0] in names]
        coding = CauseCoding(saved.censored_values, saved.causes) if saved.causes else None
        day_first = saved.calendar.day_first if saved.calendar else None
    return read_dataset(
        path,
        replace(file, missing_value=[*missing_values, *(file.missing_value or ())]),
        follow_up,
        roles,
        covariates,
        joins,
        outcome_columns=outcome_columns,
        text_columns=[name for m in models for name in m.label_columns_],
        cause_coding=coding,
        fitted_day_first=day_first,
    )


def _apply_saved_follow_up(follow_up: FollowUpOptions, saved: OutcomeColumns) -> FollowUpOptions:
    follow_up = replace(
        follow_up,
        event=follow_up.event or saved.event,
        event_value=follow_up.event_value or list(saved.event_values or ()),
        entry=follow_up.entry or saved.entry,
        subject=follow_up.subject or saved.subject,
    )
    calendar = saved.calendar
    if calendar and not follow_up.time:
        unit = follow_up.time_unit or calendar.unit
        if get_unit_seconds(unit) != get_unit_seconds(calendar.unit):
            raise InputError(f"The model counts time in {calendar.unit}; leave out --time-unit.")
        start = follow_up.start or calendar.start
        return replace(follow_up, start=start, end=follow_up.end or calendar.end, time_unit=unit)
    if follow_up.start and not (calendar or follow_up.time_unit):
        raise InputError(f"Pass --time-unit with the unit of the model's times in {saved.time!r}, such as days.")
    if saved.interval or follow_up.time or follow_up.start or follow_up.end:
        return follow_up
    return replace(follow_up, time=saved.time)
