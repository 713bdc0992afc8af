"""A treatment's effect within subgroups, from one model with an interaction for each subgroup variable.

Each model is the estimator's own fit, so its correction, imputation and standard errors apply. The subgroups are terms
of its formula, and so a patient whose subgroup is missing is imputed compatibly with the interaction.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from outlast.data.encoding import Frame
from outlast.data.step_function import check_fraction
from outlast.errors import InputError, OutlastError, format_count, format_list
from outlast.inference.notes import NOT_ESTIMABLE
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.noted_frame import attach_notes
from outlast.io.notes import Note
from outlast.models.glm.classifiers import Logistic
from outlast.models.missing_outcomes import skip_missing_outcomes
from outlast.models.regression.estimator import Regression
from outlast.numerics.arrays import Mask, Vector
from outlast.numerics.parallel import Jobs, apply_n_jobs, limit_workers
from outlast.numerics.tasks import map_tasks
from outlast.trials.contrasts import estimate_arm_contrast, list_effect_modifiers
from outlast.trials.groupings import Grouping, Subgroups, quote_name, read_groupings
from outlast.trials.refitting import TrialFit, list_selection

OVERALL = "All patients"
_COUNT_COLUMNS = ("events", "patients", "reference_events", "reference_patients")


@apply_n_jobs
@skip_missing_outcomes
def estimate_subgroup_effects(
    estimator: Regression,
    X: TableLike,
    y: ArrayLike,
    treatment: str,
    subgroups: Subgroups,
    *,
    level: float = 0.95,
    part: str | int | None = None,
    strata: ArrayLike = None,
    sample_weight: ArrayLike = None,
    cluster: ArrayLike = None,
    offset: ArrayLike = None,
    n_jobs: Jobs = -1,
) -> pd.DataFrame:
    """Estimate a treatment's effect overall and in each level of each subgroup variable, and test for interaction.

    For each variable, a copy of `estimator` is fitted with that variable and its interaction with the treatment added
    to its formula. So the effects are adjusted for its other covariates, corrected and imputed as in its own fit.

    Parameters
    ----------
    estimator : regression
        Fitted or not. For unadjusted effects, use one such as `Cox(formula="arm")`.
    X, y
        As in `fit`.
    n_jobs : int or None, default=-1
        The number of cores to use; -1 is all. The result does not depend on it.
    treatment : str
        The column of arms. Each is compared with the reference level.
    subgroups : list of str, or dict
        Columns of `X`. A number with more than five values is cut at its median, or at the points that a dictionary
        gives, as in `{"sex": None, "age": [50, 65]}`.
    level : float, default=0.95
        The confidence level.
    part : str, optional
        The linear predictor, such as a cause, of a model that has several.
    strata, sample_weight, cluster, offset
        As in `fit`.

    Returns
    -------
    DataFrame
        Indexed by `subgroup` and `level`, with a row for each `arm` but the reference: its `events` and `patients`,
        the `reference_events` and `reference_patients`, and `coef`, `se`, the ratio, `ci_lower`, `ci_upper` and `p` as
        in `summary`. These are NaN where an arm has no events, and the notes say so. `p_interaction` is Wald's test
        of equal effects in the estimable levels. For a number that was cut, `p_trend` tests its linear interaction.

    Examples
    --------
    >>> import outlast as ol
    >>> study = ol.simulate.cox_study(400, 3)
    >>> X = {"arm": study.X[:, 0] > 0, "sex": study.X[:, 1] > 0, "age": 60 + 10 * study.X[:, 2]}
    >>> table = ol.estimate_subgroup_effects(ol.Cox(), X, study.y, "arm", {"age": [65]})
    >>> table.index.get_level_values("level").tolist()
    ['', '< 65', '\u2265 65']
    """
    roles = {"strata": strata, "sample_weight": sample_weight, "cluster": cluster, "offset": offset}
    return tabulate_subgroups(TrialFit.from_estimator(estimator, X, y, treatment, **roles), subgroups, level, part)


def tabulate_subgroups(fit: TrialFit, subgroups: Subgroups, level: float, part: object) -> pd.DataFrame:
    """Return the table of `estimate_subgroup_effects`."""
    check_fraction(level, "level")
    arms, part_index = fit.arms, fit.model.get_part_index(part)
    groupings = read_groupings(fit.model, Frame(fit.X), subgroups, fit.is_used)
    if any(grouping.name == arms.name for grouping in groupings):
        raise InputError(f"The treatment {arms.name!r} cannot also be a subgroup variable.")
    notes = [f"Each arm is compared with {arms.name} = {arms.labels[0]}."]
    if len(arms.labels) > 2:
        notes.append("Each test of interaction covers all the arms.")
    analysis = _SubgroupAnalysis(_prepare_fit(fit, notes), level, part, notes)
    overall = Grouping(OVERALL, [""], np.zeros(len(arms.codes), np.intp))
    records = list(analysis.estimate_effects(overall, analysis.fit))
    with limit_workers(fit.model.n_jobs):
        results = map_tasks(partial(_analyze_grouping, analysis), groupings, "Fitting the subgroups")
    for grouping_records, grouping_notes in results:
        records += grouping_records
        notes += grouping_notes
    ratio = fit.model.get_ratio(part_index).name
    counts = [name for name in _COUNT_COLUMNS if analysis.events is not None or name.endswith("patients")]
    statistics = ["coef", "se", *filter(None, [ratio]), "ci_lower", "ci_upper", "p", "p_interaction", "p_trend"]
    table = pd.DataFrame(records, columns=["subgroup", "level", "arm", *counts, *statistics])
    table = attach_notes(table.set_index(["subgroup", "level"]).astype(dict.fromkeys(counts, int)), notes, level)
    reference, *others = arms.titles.values()
    table.attrs |= {
        "reference": arms.labels[0],
        "titles": arms.titles,
        "labels": {
            ratio or "coef": fit.model.describe_ratio(part_index).capitalize(),
            counts[0]: f"{others[0] if len(others) == 1 else 'Arm'}, {counts[0]}",
            f"reference_{counts[0]}": f"{reference}, {counts[0]}",
        },
    }
    return table


def _analyze_grouping(analysis: _SubgroupAnalysis, grouping: Grouping) -> tuple[list[dict[str, object]], list[str]]:
    """Return the records and the notes of `grouping`, without a change to `analysis`."""
    notes: list[str] = []
    return replace(analysis, notes=notes).analyze_grouping(grouping), notes


def _prepare_fit(fit: TrialFit, notes: list[str]) -> TrialFit:
    """Return a fit in which the treatment has one effect over all of follow-up, and no penalty."""
    model, name = fit.model, fit.arms.name
    if modifiers := list_effect_modifiers(model, name):
        notes.append(f"The effect depends on {format_list(modifiers)}, and is averaged over each row's patients.")
    if not fit.treatment_periods:
        return fit.exempt_treatment()
    notes.append("The treatment's effect is here one average over all periods of follow-up.")
    if splines := list_selection(model.get_params().get("time_splines")):
        others = [term for term in splines if term not in fit.treatment_periods]
        return (
            fit.add_terms([], time_splines=others) if others else fit.add_terms([], time_splines=None, time_knots=None)
        )
    periods = {
        term: times for term, times in model.get_params()["periods"].items() if term not in fit.treatment_periods
    }
    return fit.add_terms([], periods=periods or None)


@dataclass(frozen=True)
class _SubgroupAnalysis:
    """Its methods append to `notes`."""

    fit: TrialFit
    level: float
    part: object
    notes: list[str] = field(default_factory=list)

    @cached_property
    def events(self) -> Vector | None:
        return self.fit.count_row_events(self.part)

    def analyze_grouping(self, grouping: Grouping) -> list[dict[str, object]]:
        fit, arms, name = self.fit, self.fit.arms, grouping.name
        is_missing = fit.is_used & (grouping.codes < 0)
        is_kept = fit.is_used & (~is_missing | (fit.model.missing == "impute"))
        if is_missing.any():
            handling = "imputed for the estimates, and not counted" if is_kept[is_missing].any() else "left out"
            patients = format_count(fit.count_patients(is_missing), "patient")
            self.notes.append(f"{name} is missing for {patients}, who are {handling}.")
        # The likelihood is largest where a cell without events has no risk, which is the same as omitting its rows.
        is_estimable = np.ones((len(grouping.labels), len(arms.labels)), dtype=bool)
        for code, arm in np.ndindex(is_estimable.shape):
            rows = (grouping.codes == code) & (arms.codes == arm)
            if self._find_problem(rows):
                is_estimable[code, arm] = False
                is_kept &= ~rows
        is_compared = is_estimable[:, 1:] & is_estimable[:, :1]
        refitted, tests = None, {}
        if is_compared.any():
            refitted, p = self._fit_interaction(fit.select_rows(is_kept), grouping, grouping.factors)
            tests["p_interaction"] = p if (is_compared.sum(axis=0) > 1).any() else np.nan
        if grouping.cuts:
            is_known = fit.is_used & (~is_missing | (fit.model.missing == "impute"))
            tests["p_trend"] = self._fit_interaction(fit.select_rows(is_known), grouping, [quote_name(name)])[1]
        return [record | tests for record in self.estimate_effects(grouping, refitted, is_kept)]

    def estimate_effects(
        self, grouping: Grouping, refitted: TrialFit | None, is_kept: Mask | None = None
    ) -> Iterator[dict[str, object]]:
        """Yield a record for each level and arm. `refitted` has the rows that `is_kept` marks."""
        arms = self.fit.arms
        for code, label in enumerate(grouping.labels):
            in_level = (grouping.codes == code) & self.fit.is_used
            cells = [in_level & (arms.codes == arm) for arm in range(len(arms.labels))]
            problems = list(map(self._find_problem, cells))
            where = f"{grouping.name} {'' if grouping.cuts else '= '}{label}" if label else OVERALL.lower()
            self.notes.extend(
                f"Not estimable for {where}: {arms.name} = {arm_label} has {problem}."
                for arm_label, problem in zip(arms.labels, problems, strict=True)
                if problem
            )
            for arm in range(1, len(arms.labels)):
                record: dict[str, object] = {"subgroup": grouping.name, "level": label, "arm": arms.labels[arm]}
                record |= zip(_COUNT_COLUMNS, (*self._count(cells[arm]), *self._count(cells[0])), strict=True)
                if refitted is not None and not (problems[0] or problems[arm]):
                    values = refitted.values[in_level if is_kept is None else in_level[is_kept]]
                    try:
                        contrast = estimate_arm_contrast(refitted.model, values, arms, arm, self.level, self.part)
                        record |= contrast.to_dict()
                    except InputError as error:
                        self.notes.append(f"Not estimable for {where}. {error}")
                yield record

    def _fit_interaction(self, fit: TrialFit, grouping: Grouping, factors: list[str]) -> tuple[TrialFit | None, float]:
        """Return the fit with the interactions of the treatment and `factors`, and their joint p-value."""
        treatment = quote_name(self.fit.arms.name)
        interactions = [f"{treatment}:{factor}" for factor in factors]
        categorical = list_selection(fit.model.categorical) + ([grouping.name] if grouping.is_categorical else [])
        auxiliary = [name for name in list_selection(fit.model.auxiliary) if name != grouping.name]
        try:
            refitted = fit.add_terms(
                [treatment, *factors, *interactions], categorical=categorical or None, auxiliary=auxiliary or None
            )
        except OutlastError as error:
            self.notes.append(f"Not estimable for {grouping.name}: {error}")
            return None, np.nan
        known_codes = {NOT_ESTIMABLE.code, *(note.code for note in self._list_warnings(fit))}
        new_warnings = [note for note in self._list_warnings(refitted) if note.code not in known_codes]
        self.notes.extend(f"For {grouping.name}: {note}" for note in new_warnings)
        try:
            return refitted, refitted.model.test(interactions, self.part)["p"]
        except InputError:  # no coefficient of the interaction could be estimated
            return refitted, np.nan

    def _list_warnings(self, fit: TrialFit) -> list[Note]:
        """Return the warnings of `fit`, except those on a linear predictor other than `part`."""
        label = fit.model.parts_[fit.model.get_part_index(self.part)]
        return [note for note in fit.model.model_.notes if note.is_warning and note.values.get("part", label) == label]

    def _count(self, rows: Mask) -> tuple[float, float]:
        return 0.0 if self.events is None else round(self.events[rows].sum()), self.fit.count_patients(rows)

    def _find_problem(self, rows: Mask) -> str:
        """Return why the rows of one arm in one level have no finite estimate, or "" if they have one."""
        events, patients = self._count(rows)
        if not patients:
            return "no patients"
        if self.events is not None and not self.events[rows].any():
            return "no events"
        return "only events" if isinstance(self.fit.model, Logistic) and events == patients else ""
