"""A treatment's relative and absolute effects, without and with adjustment for the covariates."""

import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from outlast.data.time_spline import TimeSpline
from outlast.errors import InputError, OutlastWarning, format_list
from outlast.io.formatting import capitalize_first
from outlast.io.journal_numbers import format_estimate
from outlast.io.noted_frame import attach_notes
from outlast.models.missing_outcomes import take_rows
from outlast.models.nonparametric import compare_groups
from outlast.models.regression.survival import SurvivalRegression
from outlast.trials.contrasts import estimate_arm_contrast, list_effect_modifiers
from outlast.trials.groupings import quote_name
from outlast.trials.outcomes import Patients
from outlast.trials.refitting import TrialFit

UNADJUSTED = "Unadjusted"
ADJUSTED = "Adjusted"
_COLUMNS = (
    "arm",
    "measure",
    "analysis",
    "unit",
    "reference_value",
    "arm_value",
    "estimate",
    "ci_lower",
    "ci_upper",
    "p",
)
_MEASURES = frozendict(
    survival="Survival at {time}", rmst="Restricted mean survival to {time}",
    incidence="Incidence of cause {cause} at {time}", time_lost="Time lost to cause {cause} up to {time}",
)  # fmt: skip
_TIME_UNIT = re.compile(r"(?<![a-z])(hours|days|weeks|months|years)(?![a-z])", re.IGNORECASE)  # in a column's name
_MAX_LISTED_COVARIATES = 20
_COVARIATE_OPTIONS = (
    "auxiliary",
    "periods",
    "time_splines",
    "time_knots",
    "randomized",
    "unpenalized",
    "blocks",
    "covariance",
)

type _Record = dict[str, object]


def estimate_effects(fit: TrialFit, patients: Patients, times: Sequence[float], horizon: float | None) -> pd.DataFrame:
    """Return a row for each arm, measure and analysis, whose `unit` is "ratio", "probability" or "difference"."""
    covariates = [name for name in fit.model.columns_used_ if name != fit.arms.name]
    is_adjusted = bool(covariates)
    notes = [f"Adjusted for {format_list(covariates, _MAX_LISTED_COVARIATES, quote=False)}."] if is_adjusted else []
    fits = {UNADJUSTED: _fit_treatment_alone(fit), ADJUSTED: fit} if is_adjusted else {UNADJUSTED: fit}
    records = [record for analysis, item in fits.items() for record in _iterate_ratios(item, analysis, notes)]
    if modifiers := list_effect_modifiers(fit.model, fit.arms.name):
        notes.append(f"The effect depends on {format_list(modifiers)}; the adjusted one is averaged over the patients.")
    if isinstance(fit.model, SurvivalRegression):
        for cause in getattr(fit.model, "causes_", [None]):
            if patients.has_exact_times:
                weights, cluster = patients.roles.get("sample_weight"), patients.roles.get("cluster")
                robust = patients.robust if cluster is None else None
                table = compare_groups(
                    patients.y,
                    patients.arms,
                    times,
                    horizon,
                    cause=cause,
                    sample_weight=weights,
                    cluster=cluster,
                    robust=robust,
                )
                records += _iterate_differences(table, UNADJUSTED, cause, fit.y.source.time)
            if is_adjusted or not patients.has_exact_times:
                records += _standardize(fit, patients, times, horizon, cause, notes)
    table = pd.DataFrame(records, columns=_COLUMNS)
    order = np.lexsort((pd.factorize(table["measure"])[0], table["unit"] != "ratio", pd.factorize(table["arm"])[0]))
    return attach_notes(table.iloc[order].reset_index(drop=True), dict.fromkeys(notes))


def format_effects(rows: pd.DataFrame, arm: str, reference: str) -> pd.DataFrame:
    """Return one arm's rows of `estimate_effects` as text. `arm` and `reference` are the arms' titles."""
    cells = [
        [_format_level(row["reference_value"], row), _format_level(row["arm_value"], row), format_effect(row), row["p"]]
        for _, row in rows.iterrows()
    ]
    names = ["reference_value", "arm_value", "effect", "p"]
    table = pd.DataFrame(cells, pd.MultiIndex.from_frame(rows[["measure", "analysis"]]), names)
    has_differences = rows["arm_value"].notna().any()
    notes = [f"Differences are {arm} minus {reference}."] if has_differences else []
    if (rows["unit"] == "probability").any():
        notes.append("Those between probabilities are in percentage points.")
    table = attach_notes(table, [*notes, *rows.attrs["notes"]])
    table.attrs["labels"] = dict(zip(names, [reference, arm, "Effect (95% CI)"], strict=False))
    return table


def format_effect(row: pd.Series) -> str:
    """Return the estimate and interval in one row of `estimate_effects`."""
    values = row[["estimate", "ci_lower", "ci_upper"]].to_numpy(float)
    if row["unit"] == "probability":
        return format_estimate(*(100 * values), min_decimals=1)
    return format_estimate(*values, is_ratio=row["unit"] == "ratio")


def _format_level(value: float, row: pd.Series) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.1%}" if row["unit"] == "probability" else format_estimate(value)


def _fit_treatment_alone(fit: TrialFit) -> TrialFit:
    """The model keeps its strata, weights, clusters and offset, and its arms keep their order."""
    parameters, arms = fit.model.get_params(), fit.arms
    defaults = type(fit.model)().get_params()
    options = {name: defaults[name] for name in (*_COVARIATE_OPTIONS, "penalty", "alpha") if name in parameters}
    if arms.name in fit.model.label_columns_:  # the reference may have been set in the formula
        options["reference"] = {arms.name: arms.labels[0]}
    return fit.refit_model(formula=quote_name(arms.name), **options)


def _iterate_ratios(fit: TrialFit, analysis: str, notes: list[str]) -> Iterator[_Record]:
    """Yield the model's own measure of effect, and append to `notes` the reason for any that is missing."""
    model, arms = fit.model, fit.arms
    periods = model.model_.columns.periods
    for index, part in enumerate(model.parts_):
        ratio = model.get_ratio(index).name
        measure = capitalize_first(
            ", ".join(filter(None, [model.describe_ratio(index) if ratio else "difference", part]))
        )
        for arm in range(1, len(arms.labels)):
            labels = [analysis]
            if isinstance(periods, TimeSpline) and fit.treatment_periods:
                labels = [f"{analysis}, at {knot:g}" for knot in periods.knots]
            elif periods is not None and fit.treatment_periods:
                labels = [
                    f"{analysis}, after {start:g}" if stop == np.inf else f"{analysis}, {start:g} to {stop:g}"
                    for start, stop in pairwise([0.0, *periods.cuts, np.inf])
                ]
            for period, label in enumerate(labels):
                record: _Record = {"arm": arms.labels[arm], "measure": measure, "analysis": label}
                try:
                    fit.require_events(arm, part or None)
                    contrast = estimate_arm_contrast(model, fit.values, arms, arm, 0.95, part or None, period)
                    record |= contrast.to_dict() | {"estimate": contrast[ratio or "coef"]}
                except InputError as error:
                    notes.append(f"Not estimable: {error}")
                yield record | {"unit": "ratio" if ratio else "difference"}


def _standardize(
    fit: TrialFit,
    patients: Patients,
    times: Sequence[float],
    horizon: float | None,
    cause: str | None,
    notes: list[str],
) -> list[_Record]:
    """Return the adjusted differences or, where the model has none, append the reason to `notes`."""
    model = fit.model
    assert isinstance(model, SurvivalRegression)
    if fit.y.is_recurrent:
        notes.append("Absolute effects are for the first event, which a model of recurrent events does not describe.")
        return []
    try:
        with warnings.catch_warnings(record=True, action="always", category=OutlastWarning) as caught:
            table = model.standardize_survival(
                take_rows(fit.X, patients.rows), fit.arms.name, times, horizon, cause=cause, **patients.roles
            )
    except InputError as error:
        if not patients.has_exact_times:
            raise
        notes.append(f"There are no adjusted absolute effects: {error}")
        return []
    notes += [str(warning.message) for warning in caught if warning.category is OutlastWarning]
    return list(_iterate_differences(table, ADJUSTED, cause, fit.y.source.time))


def _iterate_differences(table: pd.DataFrame, analysis: str, cause: str | None, time_name: str) -> Iterator[_Record]:
    """`table` is from `compare_groups` or `standardize_survival`, where the reference arm comes first."""
    unit = _TIME_UNIT.search(time_name)
    levels = table.set_index(["estimand", "time", "level"])["estimate"].to_dict()
    for row in table[table["estimand"].str.endswith("_difference")].to_dict("records"):
        estimand, time = row["estimand"].removesuffix("_difference"), row["time"]
        yield {str(name): value for name, value in row.items()} | {
            "arm": row["level"],
            "measure": _MEASURES[estimand].format(
                time=f"{time:g} {unit[0].lower()}" if unit else f"{time:g}", cause=cause
            ),
            "analysis": analysis,
            "unit": "probability" if estimand in ("survival", "incidence") else "difference",
            "reference_value": levels[estimand, time, table["level"].iloc[0]],
            "arm_value": levels[estimand, time, row["level"]],
        }
