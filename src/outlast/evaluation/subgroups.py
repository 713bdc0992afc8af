"""Scores within subgroups of the scored rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from outlast import progress
from outlast.evaluation.cross_validation import Validation
from outlast.evaluation.estimators import Predictions
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.evaluation.groupings import MISSING_LEVEL, Groupings
from outlast.evaluation.scores import UNSCORED, Scores, score_survival
from outlast.io.parsing.columns import format_label
from outlast.numerics.arrays import Index, Mask

MIN_EVENTS = 10  # patients with the outcome; with fewer, intervals are unreliable
OVERALL = "all"
TOO_FEW_EVENTS = f"under {MIN_EVENTS} events"
SHORT_FOLLOW_UP = "follow-up too short"
UNDEFINED = "undefined"
HORIZON_METRICS = ("auc", "brier", "observed_expected", "calibration_slope")


class Subgroup(NamedTuple):
    """`scores` has the model's and then any baseline's. `reasons` has every metric, with "" if it can be estimated."""

    counts: dict[str, int]
    scores: Mapping[str, Scores]
    reasons: dict[str, str]


def tabulate_subgroups(
    groupings: Groupings, row_count: int, score: Callable[[Mask], Subgroup], level: float
) -> pd.DataFrame:
    """Return the table `subgroups` of `evaluate`. `score` scores the rows of a mask."""
    masks = {(OVERALL, OVERALL): np.ones(row_count, dtype=bool)}
    for name, levels in groupings.items():
        masks |= {(name, label): levels.codes == code for code, label in enumerate(levels.categories)}
    items = progress.track_items(masks.items(), "Scoring subgroups")
    tables = {key: _tabulate_subgroup(score(mask), level) for key, mask in items}
    table = pd.concat(tables, names=["by", "level"])
    # With labels numbered in order of appearance, the index is sorted, so `loc` takes partial keys without a warning.
    keys = [table.index.get_level_values(name) for name in table.index.names]
    labels = [pd.Index(sorted(key.unique(), key=lambda label: label == MISSING_LEVEL)) for key in keys]
    codes = [label.get_indexer(key) for label, key in zip(labels, keys, strict=True)]
    table.index = pd.MultiIndex(labels, codes, names=table.index.names)
    table.attrs["level"] = level
    return table


def score_survival_subgroups(validation: Validation, groupings: Groupings, level: float) -> pd.DataFrame:
    """Score the models in `validation` within each subgroup. Start-stop rows take their subject's first subgroup."""
    data = validation.data
    patients = _get_patient_codes(data)
    if data.has_start_stop_rows:
        groupings = {
            name: levels[data.subjects.first_rows[patients]].remove_unused_categories()
            for name, levels in groupings.items()
        }
    is_scored = (validation.folds != UNSCORED) & (data.weights > 0)
    is_case = (data.y if data.cause is None else data.y.for_cause(data.cause)).event
    outcomes = replace(data, X=np.empty((len(patients), 0)))  # scoring does not read the covariates

    def score(mask: Mask) -> Subgroup:
        rows = np.flatnonzero(mask & is_scored)
        cases = rows[is_case[rows]]
        counts = {
            "rows": len(rows),
            "patients": len(np.unique(patients[rows])),
            "events": len(np.unique(patients[cases])),
        }
        reasons = dict(_iter_reasons(validation, patients, rows, cases))
        if counts["events"] < MIN_EVENTS:
            return Subgroup(counts, dict.fromkeys(validation.predictions, Scores.build_empty()), reasons)
        subset = outcomes.select_rows(rows)
        if not subset.groups.any():  # within one centre, the patients are resampled
            subset = replace(subset, groups=np.unique(patients[rows], return_inverse=True)[1])
        scores = {
            name: score_survival(
                subset, Predictions(predictions.risk[rows], predictions.curves[rows]), validation.times,
                validation.folds[rows], is_brief=True,
            )
            for name, predictions in validation.predictions.items()
        }  # fmt: skip
        return Subgroup(counts, scores, reasons)

    table = tabulate_subgroups(groupings, len(patients), score, level)
    if len(validation.predictions) > 1:
        table.attrs["baseline"] = list(validation.predictions)[1]
    return table


def _get_patient_codes(data: EvaluationSet) -> Index:
    """Number the patients from zero. `data.groups` may instead be centres."""
    if data.y.subject is not None:
        return np.unique(data.y.subject, return_inverse=True)[1]
    return data.groups if data.y.source.repeats_patients else np.arange(len(data.y))


def _iter_reasons(validation: Validation, patients: Index, rows: Index, cases: Index) -> Iterator[tuple[str, str]]:
    """Yield each metric of a subgroup, with the reason why its `rows`, and those of `cases`, cannot estimate it."""
    y = validation.data.y
    yield "concordance", TOO_FEW_EVENTS if len(np.unique(patients[cases])) < MIN_EVENTS else ""
    if validation.data.rank_only_note or y.lower is not None:
        return
    for horizon in validation.times.horizons:
        reason = ""
        if len(np.unique(patients[cases[y.time[cases] <= horizon * (1 + y.tolerance)]])) < MIN_EVENTS:
            reason = f"{TOO_FEW_EVENTS} by then"
        elif len(np.unique(patients[rows[y.time[rows] >= horizon * (1 - y.tolerance)]])) < MIN_EVENTS:
            reason = SHORT_FOLLOW_UP
        for metric in HORIZON_METRICS:
            yield f"{metric}_{format_label(horizon)}", reason


def _tabulate_subgroup(subgroup: Subgroup, level: float) -> pd.DataFrame:
    reasons = pd.Series(subgroup.reasons, dtype=str).rename_axis("metric")
    scores, *baselines = subgroup.scores.values()
    table = scores.summarize(level)
    for baseline in baselines:
        limits = {"value": "", "ci_lower": "_lower", "ci_upper": "_upper"}
        summaries = {
            "baseline": baseline.summarize(level),
            "difference": (scores - baseline).summarize(level, clip=False),
        }
        for prefix, summary in summaries.items():
            table = table.assign(**{prefix + suffix: summary[column] for column, suffix in limits.items()})
    table = table.reindex(reasons.index).where(reasons == "", axis=0)
    table["reason"] = reasons.where((reasons != "") | table["value"].notna(), UNDEFINED)
    return pd.DataFrame(subgroup.counts, reasons.index).join(table)
