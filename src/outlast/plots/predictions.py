"""A fitted model's predicted curves."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator

from outlast.data.step_function import check_times
from outlast.errors import InputError
from outlast.evaluation.estimators import unwrap_estimator
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing.columns import format_label
from outlast.numerics.arrays import Matrix, Vector
from outlast.plots import style

_MAX_AVERAGED_ROWS = 2000  # more would not visibly change a mean curve


def curves(
    model: BaseEstimator,
    X: TableLike,
    times: ArrayLike | None = None,
    *,
    labels: Sequence[str] | None = None,
    interval: bool = False,
    ordered: bool = False,
    ax: Axes | None = None,
    **roles: ArrayLike,
) -> Axes:
    """Plot the predicted survival curve of each row of `X`.

    Parameters
    ----------
    model
        A fitted survival estimator, or a pipeline or search that ends in one.
    times
        By default, a grid over the model's follow-up.
    labels
        One legend label per row.
    interval
        Shade the 95% confidence bands.
    ordered
        The rows are in order of increasing risk, so colour them from light blue to dark red.
    **roles
        `strata` and `offset`, as in `predict_survival_function`.
    """
    model, X = unwrap_estimator(model, X)
    grid = _build_time_grid(model, times)
    survival = model.predict_survival_function(X, grid, **roles)
    if labels is None:
        labels = [f"Row {index + 1}" for index in range(len(survival))]
    if len(labels) != len(survival):
        raise InputError(f"There are {len(labels)} labels for {len(survival)} curves.")
    ax = style.prepare_axes(ax)
    has_legend = 0 < len(survival) <= style.MAX_CURVES
    shared_style = {"color": style.COLOURS[0], "alpha": 0.25, "linewidth": 0.6}
    styles = [style.get_line_style(index) if has_legend else shared_style for index in range(len(survival))]
    if ordered:
        colours = style.list_risk_colours(len(survival))
        styles = [({} if has_legend else shared_style) | {"color": colour} for colour in colours]
    lines = [ax.step(grid, row, where="post", **options)[0] for row, options in zip(survival, styles, strict=True)]
    if interval:
        limits = np.nan_to_num(model.predict_survival_interval(X, grid, **roles))  # NaN once Kaplan-Meier reaches 0
        for line, lower, upper in zip(lines, *limits, strict=True):
            ax.fill_between(grid, lower, upper, step="post", color=line.get_color(), **style.BAND)
    if has_legend:
        style.add_legend(ax, lines, labels)
    ax.margins(x=0)
    return style.set_survival_labels(ax, style.get_outcome_columns(model))


def predicted_incidence(
    model: BaseEstimator, X: TableLike, times: ArrayLike | None = None, *, ax: Axes | None = None, **roles: ArrayLike
) -> Axes:
    """Plot the predicted cumulative incidence of each cause, averaged over the rows of `X`.

    Parameters
    ----------
    model
        A fitted model of competing risks.
    times, **roles
        As in `curves`.
    """
    grid = _build_time_grid(model, times)
    incidences = (model.predict_cumulative_incidence(X, grid, cause, **roles) for cause in model.causes_)
    ax = _draw_mean_curves(ax, grid, incidences, list(map(style.format_cause, model.causes_)))
    return style.set_incidence_labels(ax, style.get_outcome_columns(model))


def classes(
    model: BaseEstimator,
    X: TableLike,
    times: ArrayLike | None = None,
    *,
    cause: str | int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the survival in each latent class, averaged over the rows of `X`.

    Classes with opposite effects can have similar averages, so also plot a single row of high or low risk.

    Parameters
    ----------
    model
        A fitted model with latent classes.
    times
        As in `curves`.
    cause
        Plot this cause's cumulative incidence instead.
    """
    if not hasattr(model, "predict_class_survival"):
        raise InputError(f"Curves by class need a model with latent classes, not {type(model).__name__}.")
    grid = _build_time_grid(model, times)
    X = model.covariates(X)
    X = X[:: len(X) // _MAX_AVERAGED_ROWS + 1]
    labels = [f"Class {index + 1} ({proportion:.0%})" for index, proportion in enumerate(model.class_shares_)]
    if cause is None:
        ax = _draw_mean_curves(ax, grid, model.predict_class_survival(X, grid), labels)
        return style.set_survival_labels(ax, style.get_outcome_columns(model))
    ax = _draw_mean_curves(ax, grid, model.predict_class_incidence(X, grid, cause), labels)
    return style.set_incidence_labels(ax, style.get_outcome_columns(model), format_label(cause))


def _build_time_grid(model: BaseEstimator, times: ArrayLike | None) -> Vector:
    return np.linspace(0, model.last_time_, 400) if times is None else np.sort(check_times(times))


def _draw_mean_curves(ax: Axes | None, grid: Vector, tables: Iterable[Matrix], labels: list[str]) -> Axes:
    """Draw the mean over rows of each rows-by-times matrix in `tables`."""
    means = [table.mean(axis=0) for table in tables]
    ax = style.prepare_axes(ax)
    lines = [ax.step(grid, mean, where="post", **style.get_line_style(index))[0] for index, mean in enumerate(means)]
    style.add_legend(ax, lines, labels)
    ax.margins(x=0)
    return ax
