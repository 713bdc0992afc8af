"""The sections of a page on a multi-state model."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from outlast import plots
from outlast.data.encoding import Frame
from outlast.data.imputation.subjects import fill_subject_constants
from outlast.data.outcome import Outcome
from outlast.data.state_parsing import link_histories
from outlast.data.transitions import as_multistate_outcome, extract_transition
from outlast.errors import InputError, OutlastError, format_count
from outlast.evaluation.evaluation_set import EvaluationSet
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.models.cox.estimator import Cox
from outlast.models.missing_outcomes import skip_missing_outcomes, take_rows
from outlast.models.multistate.estimator import MultiStateCox
from outlast.models.multistate.fitting import MIN_RELIABLE_EVENTS
from outlast.models.multistate.rows import convert_to_durations
from outlast.models.multistate.structure import RESTRICTED_TERM, SHARED_TERMS
from outlast.numerics.arrays import Index
from outlast.plots.style import MAX_CURVES
from outlast.report import overview
from outlast.report.assumptions import build_assumptions_section
from outlast.report.blocks import Block, Section, render_image
from outlast.report.methods import build_methods_paragraph
from outlast.report.results import build_results_sections
from outlast.report.tables import TextTable, tabulate_transition_counts

_MAX_AVERAGED_SUBJECTS = 200
_CURVE_POINT_COUNT = 120
_TIME_REMEDY = "to let it change, fit this transition alone with Cox and time_splines= (--time-spline)"


@skip_missing_outcomes
def build_multistate_sections(
    model: MultiStateCox, X: TableLike, y: ArrayLike, roles: dict[str, ArrayLike], notes: Sequence[str], rows_read: int
) -> list[Section]:
    """`X` and `y` are the training data. `rows_read` includes the rows that the decorator removes."""
    frame, outcome = Frame(X), as_multistate_outcome(y)
    if outcome.subject is None:
        outcome = outcome.replace(subject=np.arange(len(outcome)))
    role_columns = {}
    for role, name in model.model_.roles.names.items():
        if (column := (model.get_role_columns(X) | roles).get(role)) is None:
            raise InputError(f"The model was fitted with {name!r}: include that column, or pass {role}=.")
        role_columns[role] = pd.Series(columns.to_1d_array(frame.resolve_column(column, role), name), name=name)
    if model.missing != "drop":
        frame = fill_subject_constants(frame, outcome)[0]
    table = model.select_training_columns(frame.drop_columns(()))
    assert outcome.subject is not None
    first_rows = np.flatnonzero(link_histories(outcome.subject, outcome.time).is_first)
    results, *appendix = build_results_sections(model, table, None, has_predictions=False)
    size = f"{format_count(model.n_events_, 'transition')} were observed."
    structure = [str(note) for note in model.model_.notes if note.code in (SHARED_TERMS.code, RESTRICTED_TERM.code)]
    methods = [build_methods_paragraph(model, None, rows_read, 0), " ".join([f"In all, {size}", *structure])]
    return [
        _build_data_section(model, outcome, role_columns, notes, rows_read),
        results,
        _build_prediction_section(model, table, role_columns, first_rows),
        *_build_checks(model, table, outcome, role_columns),
        Section("Methods", methods),
        overview.build_covariates_section(model, take_rows(table, first_rows), are_first_rows=True),
        *appendix,
    ]


def _build_data_section(
    model: MultiStateCox, y: Outcome, roles: Mapping[str, pd.Series], notes: Sequence[str], rows_read: int
) -> Section:
    sizes = {"rows read": rows_read, "rows used": model.n_rows_, "subjects read": y.n_subjects}
    draw = partial(plots.state_probabilities, y, states=y.states[:MAX_CURVES], sample_weight=roles.get("sample_weight"))
    blocks: list[Block] = [
        TextTable(list(sizes), [[f"{size:,}" for size in sizes.values()]]),
        tabulate_transition_counts(y),
        *overview.collect_data_notes(model, notes),
        [render_image(draw, "Aalen-Johansen estimates of each state's probability, with 95% bands.", is_wide=True)],
    ]
    return Section("Data", blocks)


def _build_prediction_section(
    model: MultiStateCox, X: TableLike, roles: Mapping[str, pd.Series], first_rows: Index
) -> Section:
    if "sample_weight" in roles:  # a level or a stratum may occur only in rows of weight zero
        first_rows = first_rows[roles["sample_weight"].to_numpy(float)[first_rows] > 0]
    rows = first_rows[:: len(first_rows) // _MAX_AVERAGED_SUBJECTS + 1]
    arguments = {role: roles[role].iloc[rows] for role in ("strata", "offset") if role in roles}
    times, states = np.linspace(0, model.last_time_, _CURVE_POINT_COUNT), model.states_[:MAX_CURVES]
    draw = partial(plots.predicted_states, model, take_rows(X, rows), times, states=states, stacked=True, **arguments)
    caption = f"Predicted state probabilities, averaged over the first rows of {format_count(len(rows), 'subject')}."
    remark = "These predictions have not been cross-validated."
    return Section("Predictions", [[render_image(draw, caption, is_wide=True)], remark])


def _build_checks(model: MultiStateCox, X: TableLike, y: Outcome, roles: Mapping[str, pd.Series]) -> list[Section]:
    """Return a section for each transition that has enough events, from a `Cox` fit of all the covariates."""
    if model.penalty_ is not None or not model.columns_used_:
        return []
    options = {name: value for name, value in model.get_params().items() if name in Cox().get_params()}
    y = convert_to_durations(y).replace(subject=None) if model.clock == "reset" else y
    sections = []
    for (source, target), part in zip(model.transitions_, model.model_.parts, strict=True):
        if part.event_count < MIN_RELIABLE_EVENTS or not len(part.indices):
            continue
        rows, outcome = extract_transition(y, y.states.index(source), y.states.index(target))
        row_roles = {role: column.iloc[rows].reset_index(drop=True) for role, column in roles.items()}
        try:
            data = EvaluationSet.from_table(take_rows(X, rows), outcome, **row_roles)
            cox = Cox(**options).fit(data.X, data.y, **data.roles)
            blocks = build_assumptions_section(cox, data, time_remedy=_TIME_REMEDY).blocks
        except OutlastError as error:
            blocks = [f"This transition could not be fitted alone: {error}"]
        sections.append(Section(f"Checks of the assumptions, {source} -> {target}", blocks))
    return sections
