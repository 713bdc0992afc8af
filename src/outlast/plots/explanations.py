"""The contributions of one patient's covariates to their prediction."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator

from outlast.data.cohort import Cohort, Vocabulary
from outlast.data.cohort.distributions import get_covariate_names
from outlast.data.encoding import Frame
from outlast.errors import InputError, check_integer, format_count
from outlast.evaluation.estimators import unwrap_estimator
from outlast.io.input_types import ArrayLike, TableLike
from outlast.models.covariate_estimator import CovariateEstimator, ModelWithRoles, format_value
from outlast.plots import style
lazy from outlast.ehr.prediction import build_rows
lazy from outlast.ehr.records import Records

_MAX_LABEL_LENGTH = 60
_QUANTITY_LABELS = frozendict(risk="risk score", log_odds="log odds", prediction="prediction")


def explanation(
    model: BaseEstimator,
    X: TableLike,
    row: int = 0,
    *,
    subject_id: object = None,
    most: int = 12,
    ax: Axes | None = None,
    **arguments: ArrayLike,
) -> Axes:
    """Plot each covariate's contribution to one patient's prediction, beside the patient's value of it.

    Parameters
    ----------
    model
        A fitted regression or deep model, or a pipeline or search that ends in one.
    X
        A table or, for a model fitted on a cohort, a cohort or records.
    row
        The patient's zero-based position in `X`.
    subject_id
        In a cohort or records, the patient whose last row is drawn, instead of `row`. Records of several need it.
    most
        The number of covariates with a bar of their own. The smaller contributions are summed in a last bar.
    **arguments
        `cause`, `strata` and `offset`, as in `explain_prediction`.
    """
    model, X = unwrap_estimator(model, X)
    if not isinstance(model, CovariateEstimator):
        raise InputError(f"An explanation needs a regression or a deep model, not {type(model).__name__}.")
    if subject_id is not None or isinstance(X, Records):
        X, row = _find_subject(model, X, subject_id)
    frame = Frame(model.covariates(X))
    if not frame.row_count:
        raise InputError("X has no rows, so there is no prediction to explain.")
    rows = slice(check_integer("row", row, 0, frame.row_count - 1), row + 1)
    most = check_integer("most", most, 1, 200)
    patient = _select_rows(frame.drop_columns(()), rows)
    arguments = {name: _select_rows(value, rows) if np.ndim(value) else value for name, value in arguments.items()}
    table = model.explain_prediction(patient, **arguments)
    contributions = pd.Series(table.to_numpy()[0], table.columns)
    contributions = contributions.sort_values(key=np.abs, ascending=False, kind="stable")
    if len(contributions) > most + 1:  # most zeros are codes that the patient does not have
        contributions = contributions.iloc[: max(np.count_nonzero(contributions), 1)]
    shown = contributions if len(contributions) <= most + 1 else contributions.iloc[:most]
    values, labels = list(shown), list(_format_labels(model, patient, list(shown.index)))
    colours = [style.COLOURS[int(value > 0)] for value in values]
    if other_count := len(contributions) - len(shown):
        values.append(contributions.iloc[most:].sum())
        labels.append(format_count(other_count, "other covariate"))
        colours.append(style.GREY)

    ax = style.prepare_axes(ax, 6.4 if model.recipe_ is None else 8.4, 1.3 + 0.27 * len(values))
    bars = ax.barh(range(len(values)), values, 0.66, color=colours)
    ax.bar_label(
        bars,
        [_format_number(value, 2, "+") for value in values],
        padding=3,
        fontsize="small",
    )
    ax.axvline(0, color=style.GREY, linewidth=0.8)
    style.set_row_labels(ax, labels)
    ax.use_sticky_edges = False
    ax.margins(x=0.2)
    ax.locator_params(axis="x", nbins=6)
    quantity, constant = _QUANTITY_LABELS[table.attrs["quantity"]], table.attrs["constant"]
    prediction, reference = (_format_number(value, 3) for value in (constant + contributions.sum(), constant))
    ax.set_xlabel(f"Contribution to the {quantity}")
    ax.set_title(
        f"{quantity.capitalize()} {prediction}, against {reference} for the reference patient", fontsize="medium"
    )
    return ax


def _find_subject(
    model: CovariateEstimator[ModelWithRoles], X: Cohort | Records, subject_id: object
) -> tuple[Cohort, int]:
    rows = build_rows(model, X)
    if subject_id is None:
        ids = rows.cohort.subjects["subject_id"]
        if len(ids) != 1:
            raise InputError(f"The records have {format_count(len(ids), 'subject')}; choose one with subject_id=.")
        subject_id = ids.iloc[0]
    return rows.cohort, rows.find_row(subject_id)


def _select_rows(table: TableLike, rows: slice) -> TableLike:
    return table.iloc[rows] if isinstance(table, pd.DataFrame | pd.Series) else table[rows]


def _format_labels(model: CovariateEstimator[ModelWithRoles], patient: TableLike, names: list[str]) -> Iterator[str]:
    """Yield "NAME = VALUE". Codes, offsets and strata are not variables, so their values come from `patient`."""
    values, frame = model.format_values(patient), Frame(patient)
    labels = {}
    if model.recipe_ is not None:
        vocabulary = model.recipe_.vocabulary
        labels = _describe_covariates(vocabulary, names)
        for name in set(names).intersection(get_covariate_names(vocabulary).values(), frame.names):
            if (index := frame.get_index(name)) >= vocabulary.dense_count:
                values[name] = "yes" if frame.get_column(index)[0] else "no"
    for name in names:
        if name not in values and name in frame.names:
            values[name] = format_value(np.asarray(frame.get_column(frame.get_index(name)))[0])
        label = labels.get(name) or style.escape_label(name)
        yield f"{label} = {style.escape_label(values[name], 20)}" if name in values else label


def _describe_covariates(vocabulary: Vocabulary, names: list[str]) -> dict[str, str]:
    """Return labels with descriptions in place of codes. Labels that would be equal also have the code."""
    sources = dict(zip(vocabulary.names, vocabulary.sources, strict=True))
    labels = [style.escape_label(name.replace(f" [{sources.get(name)}]", "", 1), _MAX_LABEL_LENGTH) for name in names]
    return {
        name: label if labels.count(label) == 1 else f"{label} [{style.escape_label(sources.get(name) or name)}]"
        for name, label in zip(names, labels, strict=True)
    }


def _format_number(value: float, digits: int, sign: str = "") -> str:
    text = format(value, f"{sign}.{digits}g" if abs(value) < 10 ** (digits - 1) else f"{sign},.0f")
    return text.replace("-", "\N{MINUS SIGN}") if value else "0"
