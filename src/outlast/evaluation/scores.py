"""The metrics of one set of predictions, with resampled replicates for standard errors and paired differences."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from outlast import metrics
from outlast.data.outcome import Outcome
from outlast.data.step_function import check_fraction, check_times
from outlast.errors import InputError, OutlastWarning
from outlast.evaluation.estimators import Predictions
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.io.input_types import ArrayLike
from outlast.io.noted_frame import attach_notes
from outlast.io.parsing.columns import format_label
from outlast.numerics.arrays import Index, Mask, Matrix, Vector
from outlast.numerics.tasks import map_tasks

UNSCORED = -1  # the fold of a row that is in every training set
_MAX_BLOCKS = 40
_MIN_BATCH_MEANS_EVENTS = 200 * _MAX_BLOCKS  # with fewer events, the jackknife is used
_UNBOUNDED = (-np.inf, np.inf)
# The range of each metric, by the first word of its name.
_RANGES = frozendict(
    dict.fromkeys(("concordance", "uno", "auc", "brier", "integrated", "accuracy"), (0.0, 1.0)),
    observed=(0.0, np.inf),
    rmse=(0.0, np.inf),
    r=(-np.inf, 1.0),
    scaled=(-np.inf, 1.0),
)


@dataclass(frozen=True)
class EvaluationTimes:
    """`horizons` are scored one by one. `span` holds quantiles of the event times, for the metrics of whole curves."""

    horizons: Vector
    span: Vector

    @classmethod
    def from_data(cls, data: EvaluationSet, horizons: ArrayLike | None = None) -> Self:
        """By default, `horizons` are the quartiles of the event times, rounded if that moves them little."""
        y = data.subjects.y
        if y.lower is not None and horizons is not None:
            raise InputError("Scores at a given time need exact or right-censored times; with intervals, leave it out.")
        event_times = y.time[y.event if data.cause is None else y.for_cause(data.cause).event]
        bin_count = int(np.clip(len(event_times) // (12 * (data.strata.max() + 1)), 3, 10))
        span = np.unique(np.quantile(event_times, np.arange(1, bin_count) / bin_count, method="inverted_cdf"))
        if y.lower is not None:
            span = np.unique(np.r_[span, y.time.max()])
        if horizons is not None:
            return cls(pd.unique(check_times(horizons)), span)
        quartiles = np.quantile(event_times, [0.25, 0.5, 0.75], method="inverted_cdf")
        rounded = np.array([float(f"{time:.2g}") for time in quartiles])
        is_close = (np.abs(rounded - quartiles) <= 0.1 * np.ptp(quartiles)).all() and rounded.max() < y.time.max()
        return cls(np.unique(rounded if is_close else quartiles), span)

    @property
    def grid(self) -> Vector:
        return np.r_[self.horizons, self.span]

    def select_middle_horizon(self) -> Self:
        return replace(self, horizons=self.horizons[[(len(self.horizons) - 1) // 2]])


@dataclass(frozen=True)
class Scores:
    """Metrics by name. The variance of `values` is `variance_factor` times that of the rows of `replicates`."""

    values: pd.Series
    replicates: pd.DataFrame
    variance_factor: float
    notes: tuple[str, ...] = ()

    @classmethod
    def build_empty(cls) -> Self:
        return cls(pd.Series(dtype=float, index=pd.Index([], dtype=str)), pd.DataFrame(dtype=float), 1.0)

    def __sub__(self, other: Scores) -> Scores:
        return Scores(self.values - other.values, self.replicates - other.replicates, self.variance_factor)

    def summarize(self, level: float, clip: bool = True) -> pd.DataFrame:
        """Return `value`, `se` and a t interval for each metric. `clip` limits the interval to the metric's range."""
        count = len(self.replicates)
        has_se = self.values.notna() & (self.replicates.count() >= max(0.9 * count, 2))
        se = np.sqrt(self.replicates.var() * self.variance_factor).where(has_se)
        margin = stdtrit(max(count - 1, 1), (1 + check_fraction(level, "level")) / 2) * se
        ranges = [_RANGES.get(name.split("_")[0], _UNBOUNDED) if clip else _UNBOUNDED for name in self.values.index]
        low, high = np.reshape(ranges, (-1, 2)).T
        limits = {"ci_lower": np.maximum(self.values - margin, low), "ci_upper": np.minimum(self.values + margin, high)}
        return pd.DataFrame({"value": self.values, "se": se} | limits).rename_axis("metric")


def build_comparison(
    scores: Mapping[str, Scores],
    reference: str,
    level: float,
    compared: Sequence[str],
    others: Mapping[str, str],
    notes: Sequence[str],
) -> pd.DataFrame:
    """Return the table of `compare`.

    Each metric in `compared` gets a standard error and a paired difference from `reference`. `others` maps further
    columns to the metrics whose values they hold.
    """
    rows = {}
    for name, model_scores in scores.items():
        summary = model_scores.summarize(level).reindex(compared)
        difference = (model_scores - scores[reference]).summarize(level, clip=False).reindex(compared)
        row = rows[name] = summary["value"].to_dict()
        row |= {column: model_scores.values.get(metric, np.nan) for column, metric in others.items()}
        for metric in compared:
            row[f"{metric}_se"] = summary.at[metric, "se"]
            for suffix, column in (("", "value"), ("_lower", "ci_lower"), ("_upper", "ci_upper")):
                row[f"{metric}_difference{suffix}"] = difference.at[metric, column]
    table = attach_notes(pd.DataFrame.from_dict(rows, orient="index").rename_axis("model"), notes, level)
    table.attrs["reference"] = reference
    return table


def score_survival(
    data: EvaluationSet,
    predictions: Predictions,
    times: EvaluationTimes,
    folds: Index,
    with_auc: bool = True,
    is_brief: bool = False,
) -> Scores:
    """Score `predictions`. Ranks are compared only within a fold, since each fold has its own fit.

    With `is_brief`, only the metrics that subgroups report are computed.
    """

    def compute_metrics(mask: Mask) -> dict[str, float]:
        return dict(_iter_metrics(data, predictions, times, folds, mask, with_auc, is_brief))

    return resample_metrics(compute_metrics, data.groups, folds != UNSCORED, data.y.event, data.y.time)


def resample_metrics(
    compute_metrics: Callable[[Mask], dict[str, float]], groups: Index, is_scored: Mask, event: Mask, key: Vector
) -> Scores:
    """Call `compute_metrics` on the scored rows, and on subsets of whole `groups`, which `event` and `key` order."""
    blocks, block_count = assign_blocks(groups, is_scored, event, key)
    use_batch_means = min(event.sum(), groups.max() + 1) >= _MIN_BATCH_MEANS_EVENTS
    masks = [is_scored & ((blocks == block) == use_batch_means) for block in range(block_count) if block_count > 1]
    with warnings.catch_warnings(record=True, action="always", category=OutlastWarning) as caught:
        values = pd.Series(compute_metrics(is_scored), dtype=float)
        notes = tuple(dict.fromkeys(str(warning.message) for warning in caught if warning.category is OutlastWarning))
        replicates = map_tasks(compute_metrics, masks, "Scoring")
    factor = 1 / block_count if use_batch_means else (block_count - 1) ** 2 / block_count
    return Scores(values, pd.DataFrame(replicates, columns=values.index, dtype=float), factor, notes)


def assign_blocks(groups: Index, is_scored: Mask, *keys: Vector | Mask) -> tuple[Index, int]:
    """Return each row's resampling block, and the block count. Groups are ordered by `keys`, not by row order."""
    groups = np.unique(groups, return_inverse=True)[1]
    count = min(_MAX_BLOCKS, len(np.unique(groups[is_scored])))
    ranks = np.lexsort([np.bincount(groups, key) for key in keys]).argsort()
    return (np.random.default_rng(0).permutation(len(ranks)) % count)[ranks][groups], count


def _iter_metrics(
    data: EvaluationSet,
    predictions: Predictions,
    times: EvaluationTimes,
    folds: Index,
    mask: Mask,
    with_auc: bool,
    is_brief: bool,
) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each metric, on the rows in `mask`."""
    strata = folds * (data.strata.max() + 1) + data.strata
    y, risk, weights = data.y[mask], predictions.risk[mask], data.weights[mask]
    at_horizons, over_span = np.hsplit(predictions.curves, [len(times.horizons)])
    options = {"strata": strata[mask], "sample_weight": weights, "cause": data.cause}
    yield "concordance", _try_metric(metrics.concordance, y, risk, **options)
    if y.lower is None and not is_brief:
        yield "uno_concordance", _try_metric(metrics.concordance, y, risk, "uno", until=times.span[-1], **options)
    if data.rank_only_note:
        return
    if y.lower is not None:
        yield (
            "log_likelihood",
            _try_metric(metrics.log_likelihood, y, over_span[mask], times.span, sample_weight=weights),
        )
        return

    is_selected = mask[data.subjects.first_rows]
    rows = data.subjects.first_rows[is_selected]
    y = data.subjects.y[is_selected]
    at_horizons, over_span, weights, folds = (values[rows] for values in (at_horizons, over_span, data.weights, folds))
    options = {"sample_weight": weights, "cause": data.cause}
    if not is_brief:
        yield "integrated_brier", _try_metric(metrics.integrated_brier, y, over_span, times.span, **options)
    if data.cause is None and not is_brief:
        yield "log_likelihood", _try_metric(metrics.log_likelihood, y, over_span, times.span, sample_weight=weights)
    if not len(times.horizons) or not weights.any():
        return
    calibration = metrics.calibration(
        y, at_horizons, times.horizons, strata=strata[rows], sample_weight=weights, cause=data.cause
    )
    if all(np.ptp(at_horizons[folds == fold], axis=0).max() == 0 for fold in np.unique(folds)):
        calibration["slope"] = np.nan  # the predictions vary only between folds
    by_horizon = {"brier": metrics.brier(y, at_horizons, times.horizons, sample_weight=weights, cause=data.cause)}
    if with_auc:
        by_horizon["auc"] = _compute_mean_auc(y, at_horizons, times.horizons, weights, folds, data.cause)
    by_horizon |= {"calibration_slope": calibration["slope"], "observed_expected": calibration["observed_expected"]}
    for name, values in by_horizon.items():
        yield from zip((f"{name}_{format_label(time)}" for time in times.horizons), values, strict=True)


def _compute_mean_auc(
    y: Outcome, curves: Matrix, times: Vector, weights: Vector, folds: Index, cause: str | None
) -> Vector:
    """Average the AUC at `times` over the folds in which it is defined."""
    risk = 1 - curves if cause is None else curves
    masks = (folds == fold for fold in np.unique(folds[weights > 0]))
    areas = [metrics.auc(y[mask], risk[mask], times, cause=cause, sample_weight=weights[mask]) for mask in masks]
    return pd.DataFrame(areas).mean().to_numpy()


def _try_metric(metric: Callable[..., float], *arguments: object, **options: object) -> float:
    """Call `metric`. If it is undefined, as with too few events, warn and return NaN."""
    try:
        return metric(*arguments, **options)
    except InputError as error:
        warnings.warn(str(error), OutlastWarning, stacklevel=1)
        return np.nan
