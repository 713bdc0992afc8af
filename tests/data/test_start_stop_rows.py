"""`build_start_stop_rows` against R's `tmerge`, a direct reading of its definition, and hand values."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TABLE_A, assert_close, evaluate_in_r, get_data_file

import outlast as ol

SUBJECTS = pd.DataFrame({"id": ["a", "b"], "time": [30, 20], "status": [1, 0], "age": [61, 47]})
VISITS = pd.DataFrame({"id": ["a", "a", "b"], "day": [0, 10, 5], "albumin": [3.9, 3.1, 4.2]})
EVENTS = pd.DataFrame({"id": ["a", "a", "b"], "day": [4, 12, 8], "event": ["infection", "infection", "relapse"]})
POSITIONS = ["before_entry", "at_entry", "within", "at_end", "after_end"]


def run_tmerge(directory, script):
    """Run `script`, and return the data frames that it passes to `export`."""
    setup = f'export <- function(x, name) write.csv(x, file.path(r"({directory})", name), row.names = FALSE)\n{script}'
    evaluate_in_r(TABLE_A, setup)
    return {file.name: pd.read_csv(file) for file in directory.iterdir()}


def assert_equal_rows(rows, expected, names):
    assert_close(rows[["id", "start", "stop", "event", *names]], expected[["id", "tstart", "tstop", "event", *names]])


def list_rows(rows, *names):
    return rows[list(names)].astype(object).where(rows[list(names)].notna(), None).to_numpy().tolist()


@pytest.mark.parametrize("lag", [0, 30])
def test_pbcseq_equals_tmerge(lag, tmp_path):
    data = run_tmerge(
        tmp_path,
        f"""
        base <- subset(pbcseq, !duplicated(id), c(id, futime, status, trt, age))
        rows <- tmerge(base, base, id = id, event = event(futime, status))
        rows <- tmerge(rows, pbcseq, id = id, bili = tdc(day, bili), chol = tdc(day, chol), stage = tdc(day, stage),
                       options = list(delay = {lag}))
        export(base, "base"); export(pbcseq, "visits"); export(rows, "rows"); export(tail(attr(rows, "tcount"), 3), "n")
        export(coef(summary(coxph(Surv(tstart, tstop, event == 2) ~ age + log(bili) + stage, rows))), "fit")
        """,
    )
    visits = data["visits"][["id", "futime", "status", "day", "bili", "chol", "stage"]]
    rows = ol.build_start_stop_rows(data["base"], visits, lag=lag, lag_baseline=False)
    assert list(rows) == ["id", "start", "stop", "event", "trt", "age", "bili", "chol", "stage"]
    assert_equal_rows(rows, data["rows"], ["trt", "age", "bili", "chol", "stage"])
    counts = data["n"].assign(within=data["n"]["within"] + data["n"]["boundary"])
    assert_close(rows.record_counts[POSITIONS], counts[["early", "leading", "within", "trailing", "late"]])
    model = ol.Cox(correction=None, formula="age + log(bili) + stage").fit(*rows.split_outcome(2))
    assert_close(model.summary()[["coef", "se"]], data["fit"][["coef", "se(coef)"]])


def test_cgd_and_jasa_equal_tmerge(tmp_path):
    data = run_tmerge(
        tmp_path,
        """
        rows <- tmerge(cgd0[, 1:13], cgd0, id = id, tstop = futime)
        for (name in paste0("etime", 1:7)) rows <- tmerge(rows, data.frame(id = cgd0$id, t = cgd0[[name]]), id = id,
                                                          event = event(t), infection_count = cumtdc(t))
        export(cgd0, "cgd0"); export(rows, "cgd")
        jasa$id <- seq_len(nrow(jasa)); jasa <- subset(jasa, fu.date > accept.dt)
        rows <- tmerge(jasa[c("id", "age")], jasa, id = id, event = event(as.numeric(fu.date - accept.dt), fustat),
                       transplant = tdc(as.numeric(tx.date - accept.dt)))
        export(jasa[c("id", "accept.dt", "tx.date", "fu.date", "fustat")], "jasa"); export(rows, "heart")
        """,
    )
    events = {"infection": [f"etime{number}" for number in range(1, 8)]}
    rows = ol.build_start_stop_rows(data["cgd0"], events=events, outcomes="infection", counts="infection")
    assert_equal_rows(rows, data["cgd"], ["treat", "infection_count"])
    assert "etime1" not in rows
    events = {"transplant": "tx.date"}
    rows = ol.build_start_stop_rows(
        data["jasa"], None, events, start="accept.dt", end="fu.date", exposures="transplant"
    )
    assert list(rows)[4:] == ["transplant"]
    assert_equal_rows(rows, data["heart"], ["transplant"])


def test_nafld_equals_tmerge(tmp_path):
    files = [get_data_file(f"nafld/nafld{suffix}") for suffix in ("1.csv", "2.csv.gz", "3.csv")]
    subjects, tests, diagnoses = (pd.read_csv(file).query("id <= 1500") for file in files)
    data = run_tmerge(
        tmp_path,
        """
        base <- subset(nafld1, id <= 1500)
        rows <- tmerge(base, base, id = id, event = event(futime, status))
        for (name in unique(nafld2$test)) {
            rows <- tmerge(rows, subset(nafld2, test == name), id = id, x = tdc(days, value))
            names(rows)[names(rows) == "x"] <- name
        }
        rows <- tmerge(rows, subset(nafld3, event == "diabetes"), id = id, diabetes = tdc(days))
        export(tmerge(rows, subset(nafld3, event == "MI"), id = id, MI_count = cumtdc(days)), "rows")
        """,
    )
    rows = ol.build_start_stop_rows(subjects, tests, diagnoses, exposures="diabetes", counts="MI")
    assert_equal_rows(rows, data["rows"], [*tests["test"].unique(), "diabetes", "MI_count", "bmi"])
    assert rows.record_counts.loc["chol"].iloc[1:].sum() == (tests["test"] == "chol").sum()


@given(
    records=st.dictionaries(st.tuples(st.integers(0, 2), st.integers(-4, 14)), st.integers(1, 5), min_size=1),
    follow_up=st.lists(st.tuples(st.integers(0, 4), st.integers(5, 12)), min_size=3, max_size=3),
    lag=st.integers(0, 3),
    expiry=st.none() | st.integers(1, 5),
    scale=st.sampled_from([1, 0.1]),
)
def test_no_record_affects_a_row_that_starts_before_it(records, follow_up, lag, expiry, scale):
    """At every instant of a row, each covariate equals its definition from the records up to the row's start."""
    subjects = (scale * pd.DataFrame(follow_up, columns=["entry", "time"])).assign(id=[0, 1, 2], status=[1, 0, 1])
    table = pd.DataFrame([(i, scale * t, x) for (i, t), x in records.items()], columns=["id", "time", "x"])
    options = {"lag": scale * lag, "expiry": expiry and scale * expiry, "exposures": "dose", "counts": "dose"}
    with warnings.catch_warnings(action="ignore", category=ol.OutlastWarning):
        rows = ol.build_start_stop_rows(subjects, table, {"dose": table}, **options)
    rows.split_outcome()
    instants = []
    for row in rows.itertuples():
        start, stop = round(row.start / scale), round(row.stop / scale)
        assert row.event == (row.id != 1 and stop == follow_up[row.id][1])
        earlier = sorted(t for i, t in records if i == row.id and t + lag <= start)
        for instant in range(start, stop):
            assert earlier == sorted(t for i, t in records if i == row.id and t + lag <= instant)
            current = [t for t in earlier if instant < t + lag + (expiry or np.inf)]
            expected = [records[row.id, current[-1]] if current else np.nan, bool(current), len(current)]
            assert_close([row.x, row.dose, row.dose_count], expected)
            instants.append((row.id, instant))
    assert instants == [(i, t) for i, bounds in enumerate(follow_up) for t in range(*bounds)]


def test_exposure_with_no_effect_has_no_immortal_time_bias():
    rng = np.random.default_rng(0)
    time, wait = rng.exponential(size=(2, 4000))
    subjects = pd.DataFrame({"id": range(4000), "time": time, "status": 1, "wait": np.where(wait < time, wait, np.nan)})
    rows = ol.build_start_stop_rows(subjects, events={"treated": "wait"}, exposures="treated")
    assert abs(ol.Cox().fit(*rows.split_outcome()).coef_[0]) < 0.1
    assert ol.Cox().fit(subjects[["wait"]].notna(), ol.Outcome(time, subjects["status"])).coef_[0] < -0.5


def test_subject_id_is_rejected_as_a_covariate():
    rows = ol.build_start_stop_rows(SUBJECTS, VISITS)
    with pytest.raises(ol.InputError, match="'id' identifies the subjects"):
        ol.Cox().fit(rows[["id", "albumin"]], rows.split_outcome()[1])


def test_copy_of_the_follow_up_time_is_reported():
    subjects = pd.DataFrame({"id": range(12), "time": np.arange(1, 13) ** 2, "status": 1})
    with pytest.warns(ol.OutlastWarning, match="'survival_years' gives the end of follow-up"):
        ol.build_start_stop_rows(subjects.assign(survival_years=subjects["time"] / 365.25))


def simulate_relapses():
    """The subjects without a relapse have their end of follow-up in `relapse_day`."""
    end, has_relapse = np.arange(100.0, 140.0), np.arange(40) % 2
    relapse_day = np.where(has_relapse, end // 3, end)
    return pd.DataFrame({"id": range(40), "time": end, "death": 1, "relapse_day": relapse_day, "relapsed": has_relapse})


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("no", "yes")])
def test_event_as_a_time_and_a_status(labels):
    subjects = simulate_relapses()
    blanked = subjects.assign(relapse_day=subjects["relapse_day"].where(subjects["relapsed"] == 1))
    expected = ol.build_start_stop_rows(
        blanked.drop(columns="relapsed"), events={"relapse": "relapse_day"}, outcomes="relapse"
    )
    subjects["relapsed"] = np.array(labels)[subjects["relapsed"]]
    rows = ol.build_start_stop_rows(subjects, events={"relapse": ("relapse_day", "relapsed")}, outcomes="relapse")
    assert len(rows) == 60
    assert rows.equals(expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("relapse_day", "20 equal the end of follow-up"),
        (["relapsed"], "a status and not a time"),
        (("relapsed", "relapse_day"), "must be 0/1"),
    ],
)
def test_censoring_times_and_statuses_are_not_read_as_event_times(source, message):
    with pytest.raises(ol.InputError, match=message):
        ol.build_start_stop_rows(simulate_relapses(), events={"relapse": source}, outcomes="relapse", tie_gap=0.5)


def test_copies_of_an_event_are_reported():
    subjects = simulate_relapses()
    events = subjects.query("relapsed == 1")[["id", "relapse_day"]]
    with pytest.warns(ol.OutlastWarning, match="'relapse' occurs can be read from 'relapse_day', 'relapsed'"):
        ol.build_start_stop_rows(subjects, events=events, event_time="relapse_day", exposures="relapse")


def test_empty_tables_and_dictionaries_of_columns():
    rows = ol.build_start_stop_rows(SUBJECTS, VISITS[:0], {"stroke": EVENTS[:0]}, counts="stroke", expiry=5)
    assert list_rows(rows, "stop", "albumin", "stroke_count") == [[30, None, 0], [20, None, 0]]
    rows = ol.build_start_stop_rows(SUBJECTS, events=EVENTS.to_dict("list"), exposures="relapse")
    assert rows["relapse"].tolist() == [0, 0, 1]


def test_both_forms_of_measurements_agree_in_any_order():
    wide = VISITS.assign(stage=["II", None, "I"])
    pairs = wide.melt(["id", "day"], var_name="test").iloc[::-1].assign(unit="g/l")
    rows = ol.build_start_stop_rows(SUBJECTS, wide)
    assert list_rows(rows, "albumin", "stage") == [[3.9, "II"], [3.1, "II"], [None, None], [4.2, "I"]]
    for measurements in (pairs, [VISITS, wide.drop(columns="albumin").set_index("id")]):
        pd.testing.assert_frame_equal(ol.build_start_stop_rows(SUBJECTS, measurements), rows)
    restored = pickle.loads(pickle.dumps(rows))
    assert restored.record_counts.equals(rows.record_counts)
    assert "albumin (10.00%)" in repr(restored)


def test_baseline_values_expiry_and_fill_values():
    visits = VISITS.assign(stage=pd.Categorical(["II", "III", "II"], ["III", "II"]))
    options = {"expiry": {"Albumin": 3}, "fill_value": {"stage": "none"}}
    rows = ol.build_start_stop_rows(SUBJECTS.assign(albumin=[9.0, 4.0]), visits, **options)
    assert list_rows(rows, "start", "albumin") == [
        *([0, 3.9], [3, None], [10, 3.1], [13, None]),
        *([0, 4.0], [3, None], [5, 4.2], [8, None]),
    ]
    assert rows["stage"].tolist() == ["II", "II", "III", "III", "none", "none", "II", "II"]
    assert list(rows["stage"].cat.categories) == ["none", "III", "II"]


def test_dates_in_any_table_settle_the_order_of_day_and_month():
    subjects = {"id": [7], "start": ["01/02/2020"], "entry": ["03/02/2020"], "end": ["07/03/2020"], "died": ["yes"]}
    visits = {"id": ["7", "7"], "date": ["25/01/2020", "08/02/2020"], "x": [1, 2]}
    rows = ol.build_start_stop_rows(subjects, visits, unit="weeks", lag="7 days")
    assert list_rows(rows, "start", "stop", "event", "x") == [[2 / 7, 2, 0, 1], [2, 5, 1, 2]]
    with pytest.raises(ol.InputError, match="serial dates"):
        ol.build_start_stop_rows(subjects, visits | {"date": [43855, 43869]}, day_first=True)
    with pytest.raises(ol.InputError, match="no date settles"):
        ol.build_start_stop_rows(subjects)


def test_events_as_states_competing_causes_and_recurrences():
    rows = ol.build_start_stop_rows(SUBJECTS, events=EVENTS, outcomes=["infection", "relapse"])
    assert rows["event"].tolist() == ["infection", "infection", "status", "relapse", "censored"]
    X, y = rows.split_outcome()
    assert list(X) == ["age"]
    assert y.count_transitions().loc["entry", ["infection", "relapse"]].tolist() == [1, 1]
    assert rows.split_outcome("infection")[1].event.tolist() == [True, True, False, False, False]

    rows = ol.build_start_stop_rows(SUBJECTS, events=EVENTS, terminal="relapse")
    assert list_rows(rows, "stop", "event") == [[30, "status"], [8, "relapse"]]
    assert rows.split_outcome()[1].causes == ("relapse", "status")
    rows = ol.build_start_stop_rows(SUBJECTS.drop(columns="status"), events=EVENTS[["id", "day"]])
    assert rows["event"].tolist() == [1, 1, 0, 1, 0]


def test_outcomes_before_entry_set_the_state_or_exclude_the_subject():
    subjects = SUBJECTS.assign(entry=[0, 8])
    y = ol.build_start_stop_rows(subjects, events=EVENTS, outcomes="relapse").split_outcome()[1]
    assert [y.states[code] for code in y.from_state] == ["entry", "relapse"]
    with pytest.warns(ol.OutlastWarning, match="terminal event at or before entry: row 2"):
        assert ol.build_start_stop_rows(subjects, events=EVENTS, terminal="relapse")["id"].tolist() == ["a"]


def test_tied_outcomes_are_an_error_unless_separated():
    events = pd.DataFrame({"id": "a", "day": 30, "event": ["relapse", "infection"]})
    options = {"events": events, "outcomes": ["infection", "relapse"]}
    with pytest.raises(ol.InputError, match="'infection' in row 2 of events and 'relapse' in row 1 of events"):
        ol.build_start_stop_rows(SUBJECTS, **options)
    rows = ol.build_start_stop_rows(SUBJECTS, **options, tie_gap=0.25)
    assert list_rows(rows, "stop", "event")[:3] == [[29.5, "infection"], [29.75, "relapse"], [30, "status"]]
    with pytest.raises(ol.InputError, match="smaller tie_gap"):
        ol.build_start_stop_rows(SUBJECTS, **options, tie_gap=15)


@pytest.mark.parametrize(("conflicts", "expected"), [("first", 3.1), ("last", 3.5), ("mean", 3.3)])
def test_two_values_at_one_time(conflicts, expected):
    visits = pd.concat([VISITS, VISITS.iloc[:2].assign(albumin=[3.9, 3.5])])
    with pytest.raises(ol.InputError, match="'albumin' has two values at one time .* rows 2, 5 of measurements"):
        ol.build_start_stop_rows(SUBJECTS, visits)
    rows = ol.build_start_stop_rows(SUBJECTS, visits, conflicts=conflicts)
    assert_close(rows["albumin"][:2], [3.9, expected])
    assert rows.record_counts.loc["albumin", ["duplicate", "conflicting"]].tolist() == [1, 1]


def test_records_and_subjects_that_are_left_out_are_reported_without_ids():
    subjects = pd.concat([SUBJECTS, SUBJECTS[1:].assign(id="c", time=0)])
    visits = pd.concat([VISITS, VISITS.assign(id=["secret", "a", "b"], day=[1, None, 25])])
    with pytest.warns(ol.OutlastWarning) as caught:
        rows = ol.build_start_stop_rows(subjects, visits)
    assert len(caught) == 3
    assert rows.record_counts.loc["albumin", ["unknown_subject", "missing_time", "after_end"]].tolist() == [1, 1, 1]
    assert "secret" not in " ".join(rows.attrs["notes"])


def test_missing_value_codes_are_checked_before_values_are_repeated():
    subjects = pd.DataFrame({"id": range(12), "time": np.arange(12) + 5.0, "status": 1})
    subjects["bmi"] = np.roll([*np.linspace(20, 30, 11), 99], 6)
    visits = pd.DataFrame({"id": np.repeat(range(12), 2), "day": [0, 2] * 12, "x": np.sin(np.arange(24))})
    ol.Cox(correction=None).fit(*ol.build_start_stop_rows(subjects, visits).split_outcome())
    visits.loc[[4, 9], "x"] = 999
    with pytest.raises(ol.InputError, match=r"'x' is 999 in 2 rows \(first: row 5\)"):
        ol.build_start_stop_rows(subjects, visits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"subjects": pd.concat([SUBJECTS, SUBJECTS])}, "one subject in rows 1, 3"),
        ({"subjects": SUBJECTS.assign(time=[30, None])}, "'subjects: time' is missing in row 2"),
        ({"subjects": SUBJECTS.assign(time=[0, 20])}, "has an event at entry in row 1"),
        ({"subjects": SUBJECTS.assign(entry=[0, 25])}, "is before 'entry' in row 2"),
        ({"subjects": SUBJECTS.assign(status=[2, 1])}, "event_value"),
        ({"subjects": SUBJECTS.assign(start=0)}, "name it in entry="),
        ({"subjects": SUBJECTS.drop(columns="status")}, "need an outcome"),
        ({"subjects": SUBJECTS.assign(futime=1)}, "say which is time="),
        ({"subjects": "subjects.csv"}, "must be a data frame"),
        ({"measurements": VISITS.assign(id=[1, 1, 2])}, "None matches"),
        ({"measurements": VISITS.assign(id=["A", "A", "b"])}, "letter case"),
        ({"measurements": VISITS.assign(id=["a", None, "b"])}, "'measurements: id' is missing in row 2"),
        ({"measurements": VISITS.assign(day="2020-01-31")}, "holds dates"),
        ({"measurements": VISITS.rename(columns={"day": "when"})}, "measurement_time="),
        ({"measurements": [VISITS, VISITS]}, "is in both"),
        ({"measurements": VISITS.assign(analyte="x", value=1)}, "measurements is variable="),
        ({"variable": "analyte"}, "No table of measurements"),
        ({"events": EVENTS}, "Say what the events"),
        ({"events": EVENTS, "exposures": "stroke"}, "exposures names 'stroke'"),
        ({"events": {"age": EVENTS}, "exposures": "age"}, "rename or remove one"),
        ({"lag": -1}, "lag must be a number of at least 0"),
        ({"lag": "3 days"}, "unit="),
        ({"expiry": 0}, "expiry must be a number above 0"),
        ({"expiry": {"age": 5}}, "expiry names 'age'"),
    ],
)
def test_invalid_input(arguments, message):
    with pytest.raises(ol.InputError, match=message):
        ol.build_start_stop_rows(**{"subjects": SUBJECTS, "measurements": VISITS} | arguments)
