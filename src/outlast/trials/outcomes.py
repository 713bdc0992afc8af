"""Each arm's observed outcome: counts, medians, and the test that the arms are alike."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from outlast.data.outcome import Outcome, has_intervals
from outlast.errors import InputError, format_count, format_list
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.io.journal_numbers import format_p_statement
from outlast.io.noted_frame import attach_notes
from outlast.io.parsing import columns
from outlast.models.nonparametric import KaplanMeier, gray_test, logrank
from outlast.numerics.arrays import Index, Vector
from outlast.trials.refitting import TrialFit

_MIN_SHARE_AT_RISK = 0.1  # of each arm, at a default horizon
_ROUND_MULTIPLES = np.array([1, 1.5, 2, 3, 4, 5, 6, 8])


@dataclass(frozen=True)
class Patients:
    """One row for each patient. `y` runs to the first event, and is None if the outcome is not a time.

    Attributes:
        rows: The index of each patient's first row in the fit's table.
        roles: The fit's strata, weights, clusters and offset in those rows.
        robust: Whether the weights are sampling weights. None leaves that to each estimator.
    """

    rows: Index
    arms: pd.Series
    y: Outcome | None
    roles: dict[str, pd.Series]
    robust: bool | None

    @classmethod
    def from_fit(cls, fit: TrialFit) -> Self:
        """Every row of `fit` must be used by its model."""
        arms, robust = fit.arms.to_series(), ("sample_weight" in fit.roles and fit.model.model_.robust) or None
        if not isinstance(fit.y, Outcome):
            weights = {"sample_weight": pd.Series(fit.weights)} if "sample_weight" in fit.roles else {}
            return cls(np.arange(len(arms)), arms, None, weights, robust)
        data = EvaluationSet.from_table(fit.X, fit.y, **fit.roles)
        rows, y = data.subjects
        if data.has_start_stop_rows:
            has_changed = fit.arms.codes != pd.Series(fit.arms.codes).groupby(fit.y.subject).transform("first")
            remedy = "a trial compares the arms to which patients were assigned, so use that column"
            columns.reject_rows(has_changed.to_numpy(), fit.arms.name, "changes within a subject", remedy)
        return cls(rows, arms.iloc[rows], y, {role: column.iloc[rows] for role, column in data.roles.items()}, robust)

    @property
    def has_exact_times(self) -> bool:
        return self.y is not None and not has_intervals(self.y)

    @property
    def weights(self) -> Vector:
        column = self.roles.get("sample_weight")
        return np.ones(len(self.rows)) if column is None else columns.read_weights(column, len(self.rows))

    def choose_horizon(self) -> float:
        """Return a round time that at least a tenth of each arm's patients reach."""
        assert self.y is not None
        times = pd.Series(self.y.time).replace(np.inf, np.nan).groupby(self.arms.to_numpy())
        limit = float(times.quantile(1 - _MIN_SHARE_AT_RISK, "lower").min()) or float(times.max().min())
        if not limit > 0:
            raise InputError(f"An arm of {self.arms.name!r} has no follow-up after time zero.")
        candidates = _ROUND_MULTIPLES * 10.0 ** math.floor(math.log10(limit))
        return float(f"{candidates[candidates <= limit * (1 + 1e-12)].max():.3g}")


def tabulate_arms(fit: TrialFit, patients: Patients, incomplete_row_count: int) -> pd.DataFrame:
    """Return each arm's patients, events and medians. The notes have the tests, and the rows that were dropped."""
    y, weights, frequencies = patients.y, patients.weights, fit.frequencies[patients.rows]
    records = []
    for label in fit.arms.labels:
        rows = (patients.arms == label).to_numpy()
        record: dict[str, object] = {"Patients": round(frequencies[rows].sum())}
        if y is None:
            if (events := fit.count_row_events(None)) is not None:
                record["Events"] = round(events[rows].sum())
        else:
            masks = {f"Events, cause {cause}": y.cause == code for code, cause in enumerate(y.causes, 1)}
            name = "First events" if fit.y.is_recurrent else "Events"
            for header, mask in (masks or {name: y.event}).items():
                count = frequencies[rows & mask].sum()
                record[header] = f"{count:,.0f} ({count / frequencies[rows].sum():.1%})"
        if y is not None and patients.has_exact_times:
            record |= _describe_medians(y.any_cause()[rows], weights[rows], patients.robust, bool(y.causes))
        records.append(record)
    table = pd.DataFrame(records, pd.Index(fit.arms.labels, name=fit.arms.name))
    tests, notes = _test_arms(patients) if patients.has_exact_times else ({}, [])
    strata = format_list(fit.model.model_.roles.strata_columns, quote=False)
    stratified = strata and f", stratified by {strata}"
    notes += [
        f"{name}{stratified}: chi-square {statistic:.2f} on {df} df, {format_p_statement(p)}."
        for name, (statistic, df, p) in tests.items()
    ]
    if incomplete_row_count:
        notes.append(f"Every table leaves out {format_count(incomplete_row_count, 'row')} with a missing covariate.")
    table = attach_notes(table, notes)
    table.attrs |= {"labels": {fit.arms.name: fit.arms.name}, "tests": tests}
    return table


def _describe_medians(y: Outcome, weights: Vector, robust: bool | None, has_causes: bool) -> dict[str, str]:
    def format_time(time: float) -> str:
        return "not reached" if math.isinf(time) else f"{time:.0f}" if time >= 100 else f"{time:.3g}"

    curve = KaplanMeier("log-log", robust=robust).fit(y, sample_weight=weights)
    median, lower, upper = map(format_time, (curve.median_, *curve.quantile_interval()))
    reversed_y = y.replace(time=y.time - (0.0 if y.entry is None else y.entry), event=~y.event, entry=None)
    return {
        f"Median {'time to any cause' if has_causes else 'survival'} (95% CI)": (
            median if lower == median == upper else f"{median} ({lower} to {upper})"
        ),
        "Median follow-up": format_time(KaplanMeier().fit(reversed_y, sample_weight=weights).median_),
    }


def _test_arms(patients: Patients) -> tuple[dict[str, tuple[float, int, float]], list[str]]:
    """Return the statistic, df and p-value of each test by name, or else a note with the reason that there is none."""
    y, roles = patients.y, patients.roles
    assert y is not None
    strata, name = roles.get("strata"), "Gray's test" if y.causes else "The log-rank test"
    if y.causes and ("sample_weight" in roles or ("cluster" in roles and y.subject is None)):
        return {}, [f"{name} takes no weights or clusters, and is omitted."]
    try:
        if y.causes:
            rows = gray_test(y, patients.arms, strata=strata)[["statistic", "df", "p"]].itertuples(name=None)
            return {f"{name} for cause {cause}": (statistic, df, p) for cause, statistic, df, p in rows}, []
        weights, cluster = roles.get("sample_weight"), roles.get("cluster")
        robust = patients.robust if cluster is None else None
        test = logrank(y, patients.arms, strata, sample_weight=weights, cluster=cluster, robust=robust)
    except InputError as error:
        return {}, [f"{name} is omitted. {error}"]
    return {"Robust log-rank test" if test.robust else "Log-rank test": (test.statistic, test.df, test.p)}, []
