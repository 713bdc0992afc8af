"""The scores of absolute risk that a validation study reports, at one horizon or for a binary outcome."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from outlast import metrics
from outlast.data.outcome import Outcome
from outlast.errors import InputError, OutlastWarning
from outlast.evaluation.cross_validation import Validation
from outlast.evaluation.scores import UNSCORED, resample_metrics
from outlast.io.parsing.columns import format_label
from outlast.metrics.calibration_spline import INDEX_NAMES
from outlast.models.glm.scores import ScoredRows
from outlast.numerics.arrays import Index, Mask, Vector


@dataclass(frozen=True)
class RiskPredictions:
    """Out-of-sample predictions, with one row per subject. The first three fields are as in `metrics.net_benefit`.

    Attributes
    ----------
    groups
        Codes that join dependent rows.
    strata
        Codes within which ranks are compared.
    """

    y: Outcome | Vector
    predicted: Vector
    time: float | None
    cause: str | None
    weights: Vector
    groups: Index
    strata: Index

    @classmethod
    def from_validation(cls, validation: Validation, name: str) -> list[Self]:
        """Return the predictions of the model `name` at each horizon. There are none if curves cannot be scored."""
        data = validation.data
        first_rows, y = data.subjects
        if data.rank_only_note or y.lower is not None:
            return []
        is_scored = validation.folds[first_rows] != UNSCORED
        rows = first_rows[is_scored]
        strata = validation.folds[rows] * (data.strata.max() + 1) + data.strata[rows]
        y, curves = y[is_scored], validation.predictions[name].curves
        return [
            cls(y, curves[rows, column], time, data.cause, data.weights[rows], data.groups[rows], strata)
            for column, time in enumerate(validation.times.horizons.tolist())
        ]

    @classmethod
    def from_scored_rows(cls, rows: ScoredRows, groups: Index | None = None) -> list[Self]:
        """Return the predictions of a binary outcome. There are none for any other response."""
        if rows.predicted.shape[1:] != (2,):
            return []
        groups = np.arange(len(rows.y)) if groups is None else groups
        return [cls(rows.y, rows.predicted[:, 1], None, None, rows.weights, groups, np.zeros_like(groups))]

    @property
    def clusters(self) -> Index | None:
        """`groups`, or None if the rows are independent."""
        return self.groups if len(pd.unique(self.groups)) < len(self.groups) else None

    def apply[R](self, function: Callable[..., R], **options: object) -> R:
        """Call a metric or a plot that takes `y`, `predicted`, a time, `cause` and `sample_weight`."""
        return function(self.y, self.predicted, self.time, cause=self.cause, sample_weight=self.weights, **options)

    def select_rows(self, mask: Mask) -> Self:
        fields = ("y", "predicted", "weights", "groups", "strata")
        return replace(self, **{name: getattr(self, name)[mask] for name in fields})


def summarize_risks(
    horizons: Sequence[RiskPredictions], thresholds: Vector, level: float
) -> tuple[pd.DataFrame | None, list[str]]:
    """Return further rows for the table of `evaluate`, by metric and then by time, and notes on any that are NaN."""
    if len(thresholds) and not horizons:
        raise InputError(
            "Net benefit needs predicted risks of an event, by a time or of a binary outcome; leave out thresholds."
        )
    tables, notes = [], []
    for predictions in horizons:
        y = predictions.y
        event, key = (y.event, y.time) if isinstance(y, Outcome) else (y > 0, predictions.predicted)
        compute_metrics = partial(_compute_metrics, predictions, thresholds)
        table = resample_metrics(compute_metrics, predictions.groups, predictions.weights > 0, event, key).summarize(
            level
        )
        try:
            indices = predictions.apply(metrics.smooth_calibration, level=level, groups=predictions.clusters).indices
        except InputError as error:
            indices = pd.DataFrame(np.nan, pd.Index(INDEX_NAMES), table.columns)
            notes.append(str(error))
        position = table.index.get_loc("scaled_brier") + 1
        table = pd.concat([table[:position], indices, table[position:]]).rename_axis("metric")
        tables.append(table if predictions.time is None else table.add_suffix(f"_{format_label(predictions.time)}", 0))
    if not tables:
        return None, notes
    order = np.arange(len(tables) * len(tables[0])).reshape(len(tables), -1).T.ravel()
    return pd.concat(tables).iloc[order], notes


def _compute_metrics(predictions: RiskPredictions, thresholds: Vector, mask: Mask) -> dict[str, float]:
    """A metric that the rows in `mask` cannot estimate is NaN. The other scores of `evaluate` give the reason."""
    rows = predictions.select_rows(mask)
    benefit_names = [f"{name}_{format_label(value)}" for value in thresholds for name in ("net_benefit", "treat_all")]
    names = ["scaled_brier", *benefit_names]
    values = dict.fromkeys(names if rows.time is None else ["uno_concordance", *names], np.nan)
    with warnings.catch_warnings(action="ignore", category=OutlastWarning), suppress(InputError):
        values["scaled_brier"] = float(np.ravel(rows.apply(metrics.scaled_brier))[0])
        if np.isnan(values["scaled_brier"]):
            return values
        if len(thresholds):
            curve = rows.apply(metrics.net_benefit, thresholds=thresholds)
            values |= zip(benefit_names, curve[["net_benefit", "treat_all"]].to_numpy().ravel(), strict=True)
        if rows.time is not None:
            risk = -rows.predicted if rows.cause is None else rows.predicted
            values["uno_concordance"] = metrics.concordance(
                rows.y, risk, "uno", until=rows.time, cause=rows.cause, strata=rows.strata, sample_weight=rows.weights
            )
    return values
