"""Models fitted on a cohort: which cohorts may score them, and how their events are counted."""

import numpy as np
import pandas as pd
import pytest
from support import ROOT, get_data_file

import outlast as ol
from outlast import ehr
from outlast.io.tables import parquet

PATIENT_COUNT = 240


def simulate_events(first_id=0):
    """Ten monthly visits with a blood pressure, a drug for some, and an infarction that depends on both."""
    rng = np.random.default_rng(0)
    ids = first_id + np.arange(PATIENT_COUNT)
    pressure = rng.normal(size=PATIENT_COUNT)
    is_treated = rng.random(PATIENT_COUNT) < 0.4
    visits = pd.DataFrame({"id": ids.repeat(10), "days": np.tile(30 * np.arange(10), PATIENT_COUNT)})
    onset = 400 + rng.exponential(4000 * np.exp(0.5 * is_treated - 0.7 * pressure)).round()
    return pd.concat([
        visits.assign(code="sbp", value=pressure.repeat(10)),
        visits[is_treated.repeat(10)].assign(code="statin"),
        pd.DataFrame({"id": ids, "days": onset, "code": "MI"}),
        pd.DataFrame({"id": ids, "days": onset[::-1], "code": "stroke"}),
    ])  # fmt: skip


def build_cohort(events, outcome="MI", **options):
    defaults = {"min_interactions": 1, "min_age": 0, "end": 2000, "landmark": 280}
    return ehr.patient_months(ehr.read_events(events), outcome, **defaults | options)


EVENTS = simulate_events()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    file = tmp_path_factory.mktemp("model") / "cox.outlast"
    ol.Cox(correction=None).fit(build_cohort(EVENTS)).save(file)
    return ol.load(file)


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (EVENTS, {"random_state": 1}, r"random_state=0 \(--seed\).*random_state=1"),
        (EVENTS[EVENTS["id"] > 20], {"splits": (0.5, 0.1, 0.4)}, r"splits=\(0.5, 0.1, 0.4\)"),
        (EVENTS, {"outcome": "stroke"}, "outcome 'MI'.*outcome 'stroke'"),
        (EVENTS.replace({"code": {"statin": "STATIN_RX"}}), {}, "no record of 1 code.*'statin'"),
    ],
)
def test_a_cohort_that_differs_is_rejected_by_name(model, events, options, message):
    cohort = build_cohort(events, **options)
    with pytest.raises(ol.InputError, match=message):
        ol.evaluate(model, cohort)
    with pytest.raises(ol.InputError, match=message):
        model.score(cohort.split("held_out"))
    part = cohort.split("held_out")
    assert 0 < ol.evaluate(model, model.covariates(part), part.y).at["concordance", "value"] < 1


def test_a_deep_model_rejects_renamed_codes():
    deep_model = ol.DeepSurvival(members=1, hidden=(4,), max_epochs=1, bins=4).fit(build_cohort(EVENTS))
    with pytest.raises(ol.InputError, match="no record of 1 code.*'statin'"):
        deep_model.score(build_cohort(EVENTS.replace({"code": {"statin": "STATIN_RX"}})))


def test_a_rebuilt_or_external_cohort_is_scored(model):
    rebuilt = build_cohort(EVENTS, outcome="mi")
    held_out = rebuilt.split("held_out")
    assert model.score(rebuilt) == model.score(held_out, held_out.y)
    external = build_cohort(simulate_events(first_id=1000), random_state=3)
    assert model.score(external.split("train", "tuning", "held_out")) > 0.6
    with pytest.raises(ol.InputError, match="fitted on this cohort's held_out split too"):
        ol.Cox(correction=None).fit(rebuilt.split("train", "tuning", "held_out")).score(rebuilt)


def test_a_model_from_before_text_results_keeps_its_covariates():
    """This file was fitted to `EVENTS`. It read "started" as a statin without a value, and gave this risk."""
    older_model = ol.load(ROOT / "tests" / "fixtures" / "cox-on-cohort-format-2.outlast")
    events = pd.DataFrame({"id": 1, "days": [0, 1], "code": ["sbp", "statin"], "value": ["1.5", "started"]})
    assert ehr.predict(older_model, ehr.read_events(events))["risk"].tolist() == pytest.approx([0.70152434])
    with pytest.raises(ol.InputError, match="rebuild it with lookback='all'"):
        older_model.score(build_cohort(EVENTS))
    assert older_model.score(build_cohort(EVENTS, lookback="all")) > 0.5
    with pytest.raises(ol.InputError, match="random_state=1"):
        older_model.score(build_cohort(EVENTS, lookback="all", random_state=1))


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
def test_events_per_covariate_counts_patients_where_rows_repeat_them(monkeypatch):
    cohort = build_cohort(EVENTS[EVENTS["code"] != "stroke"], landmark=None)
    rows = cohort.split("train", "tuning").rows.query("event == 1")
    assert len(rows) > 500  # over 100 for each of the two covariates, at which the correction is skipped
    assert rows["subject_id"].nunique() < 100
    for estimator in (ol.Cox(), ol.Parametric()):
        assert estimator.fit(cohort).overfitting_.method != "none"
        assert f"{rows['subject_id'].nunique()} events" in " ".join(estimator.notes_)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_CELLS", 10)
    assert ol.Cox().fit(cohort).overfitting_.method != "none"


def test_recurrent_events_still_count_as_events():
    cgd = pd.read_csv(get_data_file("r_survival/cgd.csv"))
    y = ol.Outcome(cgd["tstop"], cgd["status"], entry=cgd["tstart"], subject=cgd["id"])
    assert "76 events" in " ".join(ol.Cox().fit(cgd[["age", "weight"]], y).notes_)
