"""All the tables of a trial, from one fitted model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from outlast.data.encoding import Frame
from outlast.data.step_function import check_times
from outlast.errors import InputError
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.io.tables.journal import format_journal_table
from outlast.models.effect_table import Horizons
from outlast.models.missing_outcomes import skip_missing_outcomes, take_rows
from outlast.models.regression.estimator import Regression
from outlast.trials.baseline import describe_covariates
from outlast.trials.effects import estimate_effects, format_effects
from outlast.trials.groupings import MAX_DISCRETE_VALUES, MAX_LEVELS, Subgroups, normalize_subgroups
from outlast.trials.outcomes import Patients, tabulate_arms
from outlast.trials.refitting import TrialFit, list_selection
from outlast.trials.subgroups import tabulate_subgroups

_MAX_BASELINE_COVARIATES = 60
_MAX_DEFAULT_SUBGROUPS = 10
_MAX_DEFAULT_LEVELS = 8
_CONTROL_ARM = re.compile(
    r"placebo|control|ctrl|sham|vehicle|obs(ervation)?|untreated|no[ _-]treatment|soc"
    r"|(standard|usual|routine|best[ _-]supportive)([ _-](of[ _-])?(care|therapy|treatment))?",
    re.IGNORECASE,
)


@dataclass(frozen=True, repr=False)
class TrialResults:
    """The result of `analyze_trial`.

    Attributes
    ----------
    baseline : DataFrame or None
        `describe_covariates` by arm, for the model's covariates and strata and the subgroup variables, if it has any.
    arms : DataFrame
        Each arm's patients, events, median survival and median follow-up. Its notes have the log-rank or Gray's test.
    effects : DataFrame
        A row for each `arm`, `measure` and `analysis`, with its `estimate`, `ci_lower`, `ci_upper` and `p`.
    subgroups : dict of str to DataFrame
        `estimate_subgroup_effects` for each of the model's `parts_`.
    notes : tuple of str
        The choices that were made by default.
    """

    baseline: pd.DataFrame | None
    arms: pd.DataFrame
    effects: pd.DataFrame
    subgroups: dict[str, pd.DataFrame]
    notes: tuple[str, ...]
    fit: TrialFit = field(compare=False)
    patients: Patients = field(compare=False)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables by caption, for `write_table`. The last also has the `notes`."""
        baseline = {} if self.baseline is None else {"Baseline characteristics": self.baseline}
        subgroups = {f"Subgroups{part and f', {part}'}": table for part, table in self.subgroups.items()}
        tables = baseline | {"Outcome by arm": self.arms} | self.effect_tables | subgroups
        caption, last = tables.popitem()
        last = last.copy()
        last.attrs["notes"] = (*last.attrs.get("notes", ()), *self.notes)
        return tables | {caption: last}

    @property
    def effect_tables(self) -> dict[str, pd.DataFrame]:
        """`effects` as text, with one table for each arm, by caption."""
        (_, reference), *others = self.fit.arms.titles.items()
        return {
            f"Effect of {title} vs {reference}": format_effects(
                self.effects[self.effects["arm"] == arm], title, reference
            )
            for arm, title in others
        }

    def __repr__(self) -> str:
        return "\n\n".join(str(format_journal_table(table, caption)) for caption, table in self.tables.items())


@skip_missing_outcomes
def analyze_trial(
    model: Regression,
    X: TableLike,
    y: ArrayLike,
    treatment: str,
    subgroups: Subgroups | None = None,
    *,
    times: ArrayLike = None,
    rmst_horizon: float | None = None,
    strata: ArrayLike = None,
    sample_weight: ArrayLike = None,
    cluster: ArrayLike = None,
    offset: ArrayLike = None,
) -> TrialResults:
    """Compute the tables of a trial's report: baseline, outcome by arm, treatment effects and subgroups.

    Parameters
    ----------
    model : regression
        The adjusted model. A copy is fitted, unless it is already fitted on `X` and `y`.
    X, y
        As in `fit`.
    treatment : str
        The column of arms. Each is compared with the model's reference level.
    subgroups : list of str, or dict, optional
        As in `estimate_subgroup_effects`. By default, the model's strata and covariates, if there are at most ten.
    times : array-like, optional
        The times at which survival is compared. By default, `rmst_horizon`.
    rmst_horizon : float, optional
        The upper limit of the restricted mean. By default, the last of `times` or, without them, a round time that a
        tenth of each arm reaches.
    strata, sample_weight, cluster, offset
        As in `fit`. A fitted model finds them in `X` by name.

    Returns
    -------
    TrialResults
    """
    roles = {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset}
    fit = TrialFit.from_estimator(model, X, y, treatment, **roles)
    notes = _describe_reference(fit)
    incomplete_row_count = int(np.sum((fit.weights > 0) & ~fit.is_used))
    fit = fit.select_rows(fit.is_used).exempt_treatment()
    patients = Patients.from_fit(fit)
    horizons = _resolve_horizons(patients, times, rmst_horizon, notes)
    effects = estimate_effects(fit, patients, horizons.times.tolist(), horizons.rmst)
    covariates = _list_covariates(fit, notes)
    cuts_by_name = normalize_subgroups(_choose_subgroups(fit, covariates, notes) if subgroups is None else subgroups)
    tables = {
        part: tabulate_subgroups(fit, cuts_by_name, 0.95, part or None) for part in fit.model.parts_ if cuts_by_name
    }
    baseline = _tabulate_baseline(fit, patients, [*covariates, *cuts_by_name])
    arms = tabulate_arms(fit, patients, incomplete_row_count)
    return TrialResults(baseline, arms, effects, tables, tuple(notes), fit, patients)


def find_control_arm(labels: Sequence[str]) -> str | None:
    """Return the one label that names a control, such as "placebo", or None."""
    controls = list(filter(_CONTROL_ARM.fullmatch, labels))
    return controls[0] if len(controls) == 1 else None


def _describe_reference(fit: TrialFit) -> list[str]:
    name, labels = fit.arms.name, fit.arms.labels
    control = find_control_arm(labels)
    if control in (None, labels[0]) or name in (fit.model.reference or {}):
        return []
    return [f"The reference arm is {labels[0]}. To compare with {control}, fit with reference={ {name: control}!r}."]


def _resolve_horizons(patients: Patients, times: ArrayLike, rmst_horizon: float | None, notes: list[str]) -> Horizons:
    times = np.unique(check_times(() if times is None else times))
    if patients.y is None:
        if len(times) or rmst_horizon is not None:
            raise InputError("times and rmst_horizon apply only to a time to an event; leave them out.")
        return Horizons(times, None)
    if rmst_horizon is None and not len(times):
        rmst_horizon = patients.choose_horizon()
        notes.append(
            f"The time {rmst_horizon:g} was chosen from the data, as a round time that a tenth of each arm reaches. "
            "Give the protocol's as times= (--times) and rmst_horizon= (--rmst-horizon)."
        )
    return Horizons.from_arguments(
        times if len(times) else rmst_horizon, times[-1] if rmst_horizon is None else rmst_horizon
    )


def _list_covariates(fit: TrialFit, notes: list[str]) -> list[str]:
    """Return the model's covariates and its strata of few levels. Of a wide model, only unpenalised covariates."""
    model, frame = fit.model, Frame(fit.X)
    names = list(model.columns_used_)
    if len(names) > _MAX_BASELINE_COVARIATES:
        notes.append(f"Of the {len(names):,} covariates, only those in unpenalized= or subgroups= are tabulated.")
        unpenalised = list_selection(model.get_params().get("unpenalized"))
        names = [name for name in names if name in unpenalised]
    strata = [
        name
        for name in model.model_.roles.strata_columns
        if name in frame.names and len(_list_levels(frame, name)) <= MAX_LEVELS
    ]
    return [name for name in dict.fromkeys([*names, *strata]) if name != fit.arms.name]


def _choose_subgroups(fit: TrialFit, covariates: list[str], notes: list[str]) -> list[str]:
    """Return the `covariates` that vary, except for categories with many levels."""
    frame, variables = Frame(fit.X), fit.model.model_.columns.encoder.variables
    numeric = {variable.name for variable in variables if variable.levels is None}
    level_counts = {name: len(_list_levels(frame, name)) for name in covariates}
    names = [
        name for name, count in level_counts.items() if count > 1 and (name in numeric or count <= _MAX_DEFAULT_LEVELS)
    ]
    if len(names) > _MAX_DEFAULT_SUBGROUPS:
        notes.append(
            f"There are {len(names)} covariates, so no subgroups are shown; name some in subgroups= (--subgroup)."
        )
        return []
    if names:
        notes.append("The subgroups were not prespecified, and are exploratory. Name yours in subgroups= (--subgroup).")
    return names


def _list_levels(frame: Frame, name: str) -> list[str]:
    return columns.encode_levels(frame.get_column(frame.get_index(name)), name)[1]


def _tabulate_baseline(fit: TrialFit, patients: Patients, names: list[str]) -> pd.DataFrame | None:
    if not names:
        return None
    model, frame = fit.model, Frame(take_rows(fit.X, patients.rows))
    indices = {frame.get_index(name) for name in names}
    table = frame.drop_columns(set(range(len(frame.names))) - indices)
    shown = {frame.names[index] for index in indices}
    variables = model.model_.columns.encoder.variables
    reference = {name: levels[0] for name, levels, _ in variables if levels and name in shown}
    strata = set(model.model_.roles.strata_columns) - set(model.columns_used_)
    categorical = [name for name in (*strata, *map(str, list_selection(model.categorical))) if name in shown]
    # As in the subgroup table, a number with few values, such as a stage, has a row for each.
    categorical += [name for name in shown if 2 < len(_list_levels(frame, name)) <= MAX_DISCRETE_VALUES]
    weights = patients.weights if "sample_weight" in patients.roles else None
    return describe_covariates(
        table, patients.arms.reset_index(drop=True), categorical=categorical, reference=reference, sample_weight=weights
    )
