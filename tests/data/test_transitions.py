"""Multi-state outcomes: their states, their transitions, and the errors for invalid histories."""

import warnings

import numpy as np
import pandas as pd
import pytest

import outlast as ol
from outlast.data.transitions import (
    as_multistate_outcome,
    compute_state_entry_times,
    extract_transition,
    list_transitions,
)

ROWS = pd.DataFrame(
    [
        ("Ann", 0, 2, "censored"), ("Ann", 2, 4, "relapse"), ("Ann", 4, 6, "censored"), ("Ann", 6, 9, "death"),
        ("Bob", 1, 6, "death"), ("Cy", 0, 3, "relapse"), ("Cy", 3, 8, "censored"), ("Di", 0, 7, "censored"),
    ],
    columns=["id", "start", "stop", "state"],
)  # fmt: skip


def build_outcome(rows=ROWS, **options):
    return ol.Outcome.from_transitions(rows["id"], rows["start"], rows["stop"], rows["state"], **options)


def replace_cells(row, **values):
    rows = ROWS.copy()
    for name, value in values.items():
        rows.loc[row, name] = value
    return rows


@pytest.mark.parametrize("seed", range(3))
def test_states_do_not_depend_on_the_order_of_rows(seed):
    order = np.random.default_rng(seed).permutation(len(ROWS))
    y = build_outcome(ROWS.iloc[order])
    assert (y.states, y.absorbing_states) == (("entry", "relapse", "death"), ("death",))
    assert y.from_state.tolist() == np.array([0, 0, 1, 1, 0, 0, 1, 0])[order].tolist()
    assert y.to_state.tolist() == np.array([-1, 1, -1, 2, 2, 1, -1, -1])[order].tolist()
    assert compute_state_entry_times(y).tolist() == np.array([0, 0, 4, 4, 1, 0, 3, 0])[order].tolist()
    assert y.count_transitions().to_dict("index") == {
        "entry": {"relapse": 2, "death": 1, "censored": 1},
        "relapse": {"relapse": 0, "death": 1, "censored": 1},
    }


def test_subset_keeps_the_states_and_extracts_a_transition():
    y = build_outcome()[2:5]
    assert (y.states, y.from_state.tolist()) == (("entry", "relapse", "death"), [1, 1, 0])
    assert np.array(list_transitions(y)).tolist() == [[0, 1], [2, 2]]
    rows, single = extract_transition(y, 1, 2)
    assert (rows.tolist(), single.event.tolist(), single.states) == ([0, 1], [False, True], ())
    assert ol.KaplanMeier().fit(single).survival([8, 9]).tolist() == [1, 0]


@pytest.mark.parametrize(
    "initial",
    [
        ["well", "well", "relapse", "relapse", "relapse", "well", "relapse", "well"],
        ["well", "well", "well", "well", "relapse", "well", "well", "well"],
        ["well", None, None, None, "relapse", "well", None, "well"],
    ],
)
def test_initial_column_holds_the_current_or_the_first_state(initial):
    y = build_outcome(initial_state=initial)
    expected = ["well", "well", "relapse", "relapse", "relapse", "well", "relapse", "well"]
    assert [y.states[code] for code in y.from_state] == expected


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (replace_cells(2, start=3), {}, r"overlapping intervals in rows 2 and 3 \(the subject's rows.*: 1, 2, 3, 4\)"),
        (replace_cells(6, start=4), {}, r"gap in its history in rows 6 and 7 \(the subject's rows, by time: 6, 7\)"),
        (replace_cells(6, stop=3, state="death"), {}, "two values at one time in rows 6 and 7"),
        (replace_cells(7, stop=0), {}, "start at or after its stop in row 8"),
        (replace_cells(0, state="death"), {}, "transition out of the absorbing state 'death' in rows 1 and 2"),
        (replace_cells(5, state="CV death"), {}, "follow-up in the absorbing state 'CV death' in rows 6 and 7"),
        (ROWS, {"absorbing_states": "relapse"}, "'relapse' in rows 2 and 3 .*, and in 1 other subject;"),
        (ROWS, {"absorbing_states": "dead"}, "absorbing_states has the unknown state 'dead'"),
        (ROWS, {"states": ["entry", "death"]}, "'state' has the unknown state 'relapse' in 2 rows"),
        (ROWS, {"censored_value": 0}, "none is '0'"),
        (ROWS, {"initial_state": "censored"}, "both an initial_state and the censored_value"),
        (ROWS, {"initial_state": "Relapse"}, "repeat a name"),
        (ROWS, {"initial_state": ["a", "b", *["a"] * 6]}, "differs from the state .* in rows 1 and 2"),
        (replace_cells(1, state=None), {}, "'state' is missing in row 2"),
        (replace_cells(1, stop=np.nan), {}, "'stop' is missing in row 2"),
    ],
)
def test_invalid_history_is_an_error_that_names_rows_and_no_subject(rows, options, message):
    with pytest.raises(ol.InputError, match=message) as error:
        build_outcome(rows, **options)
    assert not any(subject in str(error.value) for subject in ROWS["id"])


def test_rounding_error_is_neither_a_gap_nor_an_overlap():
    y = ol.Outcome.from_transitions([1, 1, 1], [0, 0.1 + 0.2, 0.6], [0.3, 0.2 + 0.4, 1], ["ill", "censored", "death"])
    assert y.from_state.tolist() == [0, 1, 1]


def test_declaration_overrides_a_name_that_means_death():
    assert build_outcome(replace_cells(5, state="graft death"), absorbing_states="death").absorbing_states == ("death",)


def test_follow_up_after_a_nearly_absorbing_state_warns_unless_declared():
    subject, start = np.r_[np.arange(100), 0], np.r_[np.zeros(100), 1]
    arguments = subject, start, start + 1, np.r_[np.full(100, 2), 0], 0
    with pytest.warns(ol.OutlastWarning, match="ends at 99 of 100 entries to the state '2', but continues in row 101"):
        ol.Outcome.from_transitions(*arguments)
    with warnings.catch_warnings(action="error"):
        ol.Outcome.from_transitions(*arguments, absorbing_states=[])


def test_repeated_state_is_not_a_transition():
    y = build_outcome(replace_cells(2, state="relapse"))
    assert y.to_state.tolist() == build_outcome().to_state.tolist()
    assert "repeats the current state in 1 row" in y.build_coding_notes()[0].text


def test_competing_risks_convert_to_states():
    y = as_multistate_outcome(ol.Outcome.competing([1, 2, 3], ["b", "0", "a"]))
    assert (y.states, y.to_state.tolist()) == (("entry", "a", "b"), [2, -1, 1])


@pytest.mark.parametrize("estimator", [ol.KaplanMeier, ol.Cox, ol.CauseSpecificCox, ol.FineGray, ol.Parametric])
def test_other_estimators_refer_to_multistate_cox(estimator):
    with pytest.raises(ol.InputError, match="Use MultiStateCox"):
        estimator().fit(np.arange(8.0)[:, None], build_outcome())
