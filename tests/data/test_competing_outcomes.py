"""Competing outcomes: follow-up ends at the first event, and a cohort's risk score ranks its outcome."""

import io

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import outlast as ol


@pytest.mark.parametrize(
    "analyse",
    [
        lambda y: ol.AalenJohansen().fit(y),
        lambda y: ol.CauseSpecificCox().fit(np.arange(6.0)[:, None], y),
        lambda y: ol.DeepSurvival().fit(np.arange(6.0)[:, None], y),
        lambda y: ol.plots.incidence(y),
        lambda y: ol.metrics.concordance(y, np.arange(6.0), cause=1),
    ],
)
def test_follow_up_after_a_competing_event_is_rejected(analyse):
    y = ol.Outcome.competing(
        [2, 5, 3, 6, 4, 7], [1, 2, 1, 0, 2, 0], entry=[0, 2, 0, 3, 0, 0], subject=[1, 1, 2, 2, 3, 4]
    )
    with pytest.raises(ol.InputError, match=r"'subject' has follow-up after an event in 2 rows \(first: row 2\)"):
        analyse(y)
    assert_close(ol.KaplanMeier().fit(y.for_cause(1)).survival(3), 9 / 16)


@pytest.fixture(scope="module")
def records():
    """A marker raises the hazard of an infarction, and lowers the much greater one of death."""
    rng = np.random.default_rng(0)
    marker = rng.standard_normal(600)
    onset = np.ceil(rng.exponential(3000 * np.exp(-marker))) + 1
    death = np.ceil(rng.exponential(800 * np.exp(marker))) + 1
    end = np.minimum(death, 2000)
    subjects = pd.DataFrame({"id": np.arange(600), "age": 60, "end": end, "died": death <= end})
    measurements = pd.DataFrame({"id": subjects.id, "days": 0, "code": "marker", "value": marker})
    infarctions = measurements.assign(days=onset, code="MI", value=np.nan)[onset < end]
    events = pd.concat([measurements, infarctions])
    return ol.ehr.read_events(events, subjects=subjects, followed_until="end", died="died")


@pytest.mark.parametrize(
    "model",
    [
        ol.CauseSpecificCox(correction=None, formula="marker"),
        ol.DeepSurvival(members=1, hidden=(8,), bins=4, max_epochs=20),
    ],
    ids=["regression", "deep"],
)
def test_a_cohorts_risk_ranks_its_outcome_and_not_death(records, model, tmp_path, run_cli):
    cohort = ol.ehr.patient_months(
        records, outcome="MI", landmark="first", competing_death=True, min_interactions=0, out=tmp_path / "cohort"
    )
    model.fit(cohort).save("model")
    table = ol.ehr.predict(model, cohort, [24])
    assert table["risk"].corr(table["incidence_outcome_24"], method="spearman") > 0.9
    assert table["risk"].corr(table["incidence_death_24"], method="spearman") < -0.8
    assert_close(model.predict(cohort), model.predict(cohort, cause="outcome"))
    assert model.score(cohort) == model.score(cohort, cause="outcome") > 0.65
    assert_close(pd.read_csv(io.StringIO(run_cli("predict", "model", "cohort").out))["risk"], table["risk"])
