"""Fit `Cox` to interval-censored times."""

from dataclasses import replace

import numpy as np

from outlast.data.step_function import EventTimes
from outlast.errors import InputError
from outlast.inference.baseline import Baseline
from outlast.inference.config import FitConfig
from outlast.inference.dataset import Dataset
from outlast.inference.parameters import Parameters
from outlast.inference.pipeline import fit_regression
from outlast.inference.results import RegressionResult
from outlast.io.notes import NoteTemplate
from outlast.models.cox.interval_likelihood import IntervalLikelihood
from outlast.models.nonparametric.intervals import InnermostIntervals

GRID_RESOLUTION = 2000  # steps over the whole follow-up, if the baseline increased throughout

INTERVAL_CENSORING = NoteTemplate(
    "interval_censoring",
    "Times are interval-censored. The likelihood is the full one, with a nonparametric baseline, and standard errors "
    "come from its curvature with that baseline profiled out.",
)


def fit_interval_censored(dataset: Dataset, config: FitConfig) -> RegressionResult:
    if config.periods:
        raise InputError("Effects by period need exact or right-censored times; leave out periods.")
    if config.penalty == "spike-slab" or config.blocks is not None:
        raise InputError(
            "With interval-censored times, Cox takes neither penalty='spike-slab' nor blocks. Use penalty='ridge' "
            "without blocks, or Parametric('spline')."
        )
    likelihood = IntervalLikelihood(dataset.sample, dataset.covariates)
    intervals = likelihood.intervals
    result = _refine_grid(fit_regression([likelihood], dataset, config), intervals)
    return replace(result, notes=(INTERVAL_CENSORING(), *result.notes))


def _refine_grid(result: RegressionResult, intervals: InnermostIntervals) -> RegressionResult:
    """Divide each step into several across its innermost interval, so that the hazard is about linear there."""
    models = filter(None, (result.parameters, result.predictor, result.score_model))
    indices = np.flatnonzero(np.any([model.baselines[0].steps > 0 for model in models], axis=0))
    left, right = intervals.left[indices], intervals.right[indices]
    counts = np.maximum(np.ceil(GRID_RESOLUTION * (right - left) / (right.max() or 1.0) - 1e-6), 1)
    counts = np.where(intervals.is_free[indices], counts, 1).astype(np.intp)
    owners = np.repeat(np.arange(len(indices)), counts)
    sources, shares = indices[owners], 1 / counts[owners]
    remaining = (np.cumsum(counts)[owners] - 1 - np.arange(len(owners))) / counts[owners]
    times = right[owners] - (right - left)[owners] * remaining
    grid = EventTimes(times, np.searchsorted(sources, intervals.starts), result.parameters.grids[0].tolerance)

    def refine_baseline(parameters: Parameters) -> Parameters:
        coarse = parameters.baselines[0]
        baseline = Baseline.from_steps(coarse.steps[sources] * shares)
        if len(coarse.variance):
            used_blocks, blocks = np.unique(coarse.block_indices[sources], return_inverse=True)
            variance, means = coarse.variance[sources] * shares, coarse.means[used_blocks]
            baseline = Baseline(baseline.steps, variance, means, blocks, np.ones(len(sources), np.intp))
        return replace(parameters, grids=(grid,), baselines=(baseline,))

    return replace(
        result,
        parameters=refine_baseline(result.parameters),
        predictor=refine_baseline(result.predictor),
        score_model=result.score_model and refine_baseline(result.score_model),
    )
