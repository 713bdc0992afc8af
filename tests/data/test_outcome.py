"""Parsing and indexing of survival outcomes."""

import numpy as np
import pandas as pd
import pytest

import outlast as ol
from outlast.data.outcome import as_outcome


def test_indexing_selects_rows_of_every_array():
    y = ol.Outcome([3, 5, 4], [0, 1, 1], entry=[0, 3, 0], subject=["a", "a", "b"])
    assert (len(y), y.n_subjects, len(y[1]), len(y[y.event])) == (3, 2, 1, 2)
    assert (y[::-1].time.tolist(), y[[1, 0]].entry.tolist(), y[:2].n_subjects) == ([4, 5, 3], [3, 0], 1)


def test_several_values_can_mean_an_event():
    y = ol.Outcome([1, 2, 3, 4], ["Dead", "alive", "dead ", "transplant"], event_value=["dead", "transplant"])
    assert (y.event.tolist(), y.censored_values) == ([True, False, True, True], ("alive",))


@pytest.mark.parametrize("event", [["Yes", "no ", "YES"], ["y", "N", "y"], ["TRUE", "FALSE", "true"], ["T", "F", True]])
def test_yes_and_no_need_no_event_value(event):
    assert ol.Outcome([1, 2, 3], event).event.tolist() == [True, False, True]


def test_structured_array_is_converted():
    y = as_outcome(np.array([(True, 2.0), (False, 3.0)], dtype=[("status", bool), ("days", float)]))
    assert (y.time.tolist(), y.event.tolist()) == ([2, 3], [True, False])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"event": [1]}, "'event' has 1 value, but there are 2 rows"),
        ({"event": ["dead", "NA"], "event_value": "dead"}, "'event' is missing in row 2"),
        ({"event": [1, 2]}, "not coded 0/1, true/false or yes/no in row 2"),
        ({"event": ["yes", "unknown"]}, "not coded .* in row 2"),
        ({"event": ["0", "1"]}, "event_value='1'"),
        ({"event": ["alive", "dead"]}, "event_value='dead'"),
        ({"time": ["31/01/2020", "01/02/2020"]}, "holds dates.*--start and --end"),
        ({"event_value": 2}, "holds no events.*'0', '1', but not '2'"),
        ({"time": pd.Series(["3", "soon"], name="months")}, "'months' should hold numbers.*'soon' in row 2"),
        ({"time": pd.to_datetime(["2020-01-01", "2020-02-01"])}, "convert it to plain numbers"),
        ({"subject": [7, 7]}, "at risk twice at the same time in row 2"),
        ({"subject": [7, 7], "entry": [0, 0.5]}, "at risk twice at the same time in row 2"),
    ],
)
def test_invalid_outcome_is_rejected(arguments, message):
    with pytest.raises(ol.InputError, match=message):
        ol.KaplanMeier().fit(ol.Outcome(**{"time": [1, 2], "event": [0, 1]} | arguments))


def test_competing_causes_keep_their_labels_through_indexing():
    y = ol.Outcome.competing([1, 2, 3, 4], [3.0, 0.0, 1.0, 3.0])
    assert (y.causes, y.cause.tolist(), y.event.tolist()) == (("1", "3"), [2, 0, 1, 2], [True, False, True, True])
    assert (y[:2].causes, y[:2].cause.tolist()) == (("1", "3"), [2, 0])
    assert as_outcome(y.for_cause(3)).event.tolist() == [True, False, False, True]
    assert as_outcome(y.any_cause()).event.tolist() == y.event.tolist()


def test_declared_causes_keep_their_order():
    y = ol.Outcome.competing([1, 2], ["alive", "death"], censored_value="Alive", causes=["relapse", "death"])
    assert (y.causes, y.cause.tolist()) == (("relapse", "death"), [0, 2])
    with pytest.raises(ol.InputError, match="'relapse' in 'cause' has no events"):
        y.require_events()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ol.Outcome.competing([1, 2], ["alive", "dead"]), "censored_value="),
        (lambda: ol.AalenJohansen().fit(ol.Outcome.competing([1, 2], [0, None])), "'cause' is missing in row 2"),
        (lambda: ol.Outcome.competing([1, 2], [0, -1]), "is negative in row 2"),
        (lambda: ol.Outcome.competing([1, 2], [0, 3], causes=[1, 2]), "unknown cause '3' in row 2"),
        (lambda: ol.Outcome.competing(range(200), range(200)), "199 causes"),
        (lambda: ol.Outcome.competing([1, 2], [1, 3]).for_cause(2), "no events of the cause '2'; choose one of '1'"),
        (lambda: ol.KaplanMeier().fit(ol.Outcome.competing([1, 2], [1, 2])), "AalenJohansen.*for_cause"),
        (lambda: ol.Cox().fit([[1], [2]], ol.Outcome.competing([1, 2], [1, 2])), "CauseSpecificCox"),
        (lambda: ol.Outcome.interval([1, 5], [2, 4]), "'upper' is below 'lower' in row 2; swap"),
    ],
)
def test_invalid_competing_or_interval_outcome_is_rejected(action, message):
    with pytest.raises(ol.InputError, match=message):
        action()


def test_coding_note_has_a_code_and_names_the_censored_values():
    (note,) = ol.Outcome([1, 2, 3], ["dead", "alive", "lost"], event_value="dead").build_coding_notes()
    assert (note.code, str(note)) == ("censored_values", "Treated as censored: event = alive, lost.")
