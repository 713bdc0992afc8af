"""A model on other records: validation by subgroup, shifted values, new patients, explanations and the report."""

import base64
import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import outlast as ol
from outlast import ehr
from outlast.evaluation import baseline
from outlast.plots.style import list_risk_colours

READING = {"followed_from": "start", "followed_until": "stop", "died": "status", "covariates": ["site"]}
OUTCOME_COLUMNS = ["stop", "status"]


def simulate_site(patient_count=900, seed=0):
    """Return events and subjects. Each has two visits in their first 90 days; low HDL and diabetes cause infarction."""
    rng = np.random.default_rng(seed)
    ids = 10_000 * seed + np.arange(patient_count)
    start = pd.Timestamp("2010-01-01") + pd.to_timedelta(rng.integers(0, 3 * 365, patient_count), "D")
    hdl = np.round(50 * np.exp(0.25 * rng.normal(size=patient_count)))
    has_diabetes = rng.random(patient_count) < 0.3
    onset = 100 + np.ceil(rng.exponential(2500 * np.exp((hdl - 50) / 20 - has_diabetes)))

    def build_events(code, days, value=np.nan):
        return pd.DataFrame({"id": ids, "date": start + pd.to_timedelta(days, "D"), "code": code, "value": value})

    events = pd.concat([
        build_events("hdl", 0, hdl),
        build_events("sbp", 90, rng.normal(130, 15, patient_count).round()),
        build_events("E11", 0)[has_diabetes],
        build_events("MI", np.minimum(onset, 2000))[onset < 2000],
    ])  # fmt: skip
    subjects = pd.DataFrame({
        "id": ids, "age": rng.integers(30, 85, patient_count), "sex": rng.choice(["F", "M"], patient_count),
        "site": rng.choice(["north", "south"], patient_count), "start": start,
        "stop": start + pd.Timedelta(days=2000), "status": 0,
    })  # fmt: skip
    return events, subjects


def build_cohort(events, subjects, **options):
    records = ehr.read_events(events, subjects=subjects, **READING)
    return ehr.patient_months(records, "MI", landmark="90 days", time_unit="days", splits=(0.5, 0.1, 0.4), **options)


def convert_hdl(events):
    return events.assign(value=events["value"].where(events["code"] != "hdl", events["value"] / 38.67))


EVENTS, SUBJECTS = simulate_site()


@pytest.fixture(scope="module")
def cohort():
    return build_cohort(EVENTS, SUBJECTS)


@pytest.fixture(scope="module")
def model_path(cohort, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "cox.outlast"
    ol.Cox(formula="age + hdl + E11").fit(cohort).save(path)
    return path


@pytest.fixture(scope="module")
def model(model_path):
    return ol.load(model_path)


@pytest.fixture(scope="module")
def result(model, cohort):
    with warnings.catch_warnings(action="error", category=ol.OutlastWarning):
        return ol.evaluate(model, cohort, times=[1000])


def test_a_cohort_is_scored_by_sex_age_and_period_beside_cox(model, cohort, result):
    table, held_out = result.subgroups, cohort.split("held_out")
    assert list(table.index.unique("by")) == ["all", "sex", "age", "period"]
    assert list(table.loc["period"].index.unique("level")) == ["2010", "2011", "2012", "2013"]
    with pytest.warns(ol.OutlastWarning, match="site//"):  # the two sites' indicators are collinear
        cox = ol.Cox(missing="indicator").fit(cohort)
    mask = (held_out.rows["index_time"].dt.year == 2011).to_numpy()
    row = table.loc["period", "2011", "concordance"]
    assert (row["patients"], row["events"]) == (mask.sum(), held_out.y.event[mask].sum())
    for column, fitted in (("value", model), ("baseline", cox)):
        assert row[column] == pytest.approx(ol.metrics.concordance(held_out.y[mask], fitted.predict(held_out)[mask]))
    assert row["difference"] == pytest.approx(row["value"] - row["baseline"])
    overall = table.loc["all", "all"]
    np.testing.assert_allclose(overall[list(result)], result.loc[overall.index])
    assert result.shifts.empty
    assert "gain over Cox" in repr(result)


def test_a_cohort_is_grouped_by_codes_covariates_and_a_table_of_subjects(model, cohort):
    held_out = cohort.split("held_out")
    options = {"times": [1000], "baseline": None}
    table = ol.evaluate(model, held_out, by=["e11", "site", "hdl=50"], **options).subgroups
    counts = table.xs("concordance", level="metric")["patients"]
    ids = held_out.rows["subject_id"]
    records = EVENTS[EVENTS["id"].isin(ids)]
    assert counts["E11", "yes"] == (records["code"] == "E11").sum()
    assert counts["hdl", "<50"] == (records.query("code == 'hdl'")["value"] < 50).sum()
    sites = SUBJECTS[["id", "site"]].rename(columns={"id": "subject_id"})[::-1]
    joined = ol.evaluate(model, held_out, by=sites, **options).subgroups
    pd.testing.assert_frame_equal(joined.loc["site"], table.loc["site"])
    assert ol.evaluate(model, cohort, by=[], **options).subgroups is None
    with pytest.raises(ol.InputError, match="'hld'.*closest are 'hdl'"):
        ol.evaluate(model, cohort, by="hld")


def test_the_baseline_of_a_split_never_sees_the_scored_patients(model, cohort, result, monkeypatch):
    def evaluate_split(*names):
        return ol.evaluate(model, cohort.split(*names), times=[1000], by=[])

    key = "all", "all", "concordance"
    assert evaluate_split("held_out").subgroups.loc[key, "baseline"] == result.subgroups.loc[key, "baseline"]
    assert "this cohort's train patients" in repr(evaluate_split("tuning"))
    assert "cross-validated on these patients" in repr(evaluate_split("train", "tuning", "held_out"))
    monkeypatch.setattr(baseline, "MAX_FITTED_ROWS", 400)
    sampled = evaluate_split("held_out")
    assert "400 random rows" in repr(sampled)
    assert sampled.subgroups.loc[key, "baseline"] == pytest.approx(result.subgroups.loc[key, "baseline"], abs=0.03)


def test_another_site_is_told_its_unknown_codes_and_shifted_values(model):
    events, subjects = simulate_site(300, seed=1)
    events = pd.concat([convert_hdl(events), events.query("code == 'sbp'").assign(code="pulse")])
    external = build_cohort(events, subjects).split("train", "tuning", "held_out")
    with pytest.warns(ol.OutlastWarning) as caught:
        scores = ol.evaluate(model, external, by=[], baseline=None)
    assert any(re.search(r"'hdl' have shifted: median 1\.\d+ .* against median [45]\d", str(w.message)) for w in caught)
    assert list(scores.shifts.index) == ["hdl"]
    assert list(scores.codes.query("not is_known").index) == ["pulse"]
    assert re.search("knows 5 of the 6 distinct codes.*unknown ones are 'pulse'", repr(scores))


def test_a_new_code_is_known_through_its_parent():
    def write_codes(*codes):
        is_diabetes = EVENTS["code"] == "E11"
        return EVENTS.assign(code=np.where(is_diabetes, np.resize(codes, len(EVENTS)), EVENTS["code"]))

    model = ol.Cox(formula="age + hdl").fit(build_cohort(write_codes("ICD10CM//E11.9", "ICD10CM//E11.2"), SUBJECTS))
    codes = model.compare_with_training(build_cohort(write_codes("ICD10CM//E11.65"), SUBJECTS)).codes
    assert codes.at["ICD10CM//E11.65", "is_known"]


def test_one_new_patient_needs_no_outcome_columns(model):
    events, subjects = simulate_site(1, seed=2)
    events = events.query("code != 'MI'")
    expected = ehr.predict(model, ehr.read_events(events, subjects=subjects, **READING), [365])
    assert expected["risk"].notna().all()
    for table in (
        subjects.drop(columns=OUTCOME_COLUMNS),
        subjects.drop(columns="stop"),
        subjects.assign(stop=None, status=None),
    ):
        with warnings.catch_warnings(action="error", category=ol.OutlastWarning):
            actual = ehr.predict(model, ehr.read_new_records(model, events, subjects=table), [365])
        pd.testing.assert_frame_equal(actual, expected)
    with pytest.warns(ol.OutlastWarning) as caught:
        ehr.predict(model, ehr.read_new_records(model, convert_hdl(events), subjects=subjects))
    assert any("'hdl' have shifted: they are far lower in 1 patient" in str(w.message) for w in caught)
    with pytest.warns(ol.OutlastWarning, match="covariates 'site', which were not read"):
        ehr.predict(model, ehr.read_events(events, subjects=subjects, followed_from="start"))
    with pytest.raises(ol.InputError, match="no column 'end'"):
        ehr.read_new_records(model, events, subjects=subjects, followed_until="end")


def test_a_lone_patient_with_less_history_than_the_landmark_gets_a_reason(model):
    events, subjects = simulate_site(1, seed=2)
    records = ehr.read_new_records(
        model, events.query("code == 'hdl'"), subjects=subjects.drop(columns=OUTCOME_COLUMNS)
    )
    line = ehr.predict(model, records, [365], explain=True).iloc[0]
    assert np.isnan(line["risk"])
    assert "landmark" in line["reason"]


def test_the_command_line_scores_new_patients_and_explains_one(model_path, run_cli, tmp_path):
    events, subjects = simulate_site(3, seed=3)
    first_id = subjects["id"][0]
    events.query("code != 'MI' and not (id == @first_id and code == 'sbp')").to_csv(tmp_path / "new.csv", index=False)
    subjects.drop(columns=OUTCOME_COLUMNS).to_csv(tmp_path / "people.csv", index=False)
    command = ["predict", model_path, "new.csv", "--subjects", "people.csv"]
    run = run_cli(*command, "--json", "--plot", "why.svg", "--row", "2")
    lines = json.loads(run.out)
    assert run.status == 0
    assert [line["risk"] is None for line in lines] == [True, False, False]
    assert "landmark" in lines[0]["reason"]
    assert (tmp_path / "why.svg").exists()
    run = run_cli(*command, "--plot", "why.svg", "--row", "1")
    assert run.status == 2
    assert f"Subject {first_id} has no prediction to explain" in run.err


def test_the_command_line_writes_subgroups(model_path, cohort, result, run_cli, tmp_path):
    arguments = "--times", "1000", "--by", "sex", "--subgroups", "subgroups.csv"
    run = run_cli("evaluate", model_path, cohort.path, *arguments)
    assert run.status == 0
    assert "sex: female" in run.out
    table = pd.read_csv(tmp_path / "subgroups.csv", index_col=["by", "level", "metric"])
    np.testing.assert_allclose(table["baseline"], result.subgroups.loc[table.index, "baseline"])


def test_explanations_use_descriptions():
    events = EVENTS.assign(label=EVENTS["code"].map({"E11": "Type 2 diabetes"}))
    events.iloc[0, -1] = "A note on one patient"
    records = ehr.read_events(events, subjects=SUBJECTS, description="label", **READING)
    cohort = ehr.patient_months(records, "MI", landmark="90 days")
    assert cohort.vocabulary.descriptions == {"E11": "Type 2 diabetes"}
    name = "Type 2 diabetes [E11]"
    model = ol.Cox(formula=f"age + `{name}`").fit(cohort)
    table = ehr.predict(model, records, explain=True).dropna(subset="risk")
    subject_id = table["subject_id"][table[f"contribution_{name}"].abs().idxmax()]
    ax = ol.plots.explanation(model, records, subject_id=subject_id, ax=Figure().subplots())
    assert "Type 2 diabetes = yes" in [label.get_text() for label in ax.get_yticklabels()]


def test_the_report_opens_with_the_question_and_the_performance(model, cohort, tmp_path):
    ol.write_report(model, cohort, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    lead = re.findall("<p>(.*?)</p>", re.search('<div class="lead">(.*?)</div>', page)[1])
    assert [text.split(":")[0] for text in lead] == ["Who", "From when", "Outcome", "Performance"]
    assert f"{model.score(cohort):.3f}" in lead[-1]
    assert re.findall("<h2>(.*?)</h2>", page)[:2] == ["Performance on left-out patients", "Cohort"]
    assert "period: 2011" in page
    images = [base64.b64decode(data).decode() for data in re.findall('base64,(.*?)"', page)]
    assert not any(">time<" in image for image in images)
    assert sum("Time (days)" in image for image in images) >= 2
    curves = next(image for image in images if "High risk" in image)
    assert list_risk_colours(3)[-1] in curves
    assert "#009e73" not in curves


def test_risk_colours_darken_and_are_never_green():
    colours = np.array([to_rgb(colour) for colour in list_risk_colours(7)])
    assert (np.diff(colours**2.2 @ [0.2126, 0.7152, 0.0722]) < 0).all()
    assert (colours.argmax(axis=1) != 1).all()


def test_scoring_warns_of_another_index_or_population():
    records = ehr.read_events(EVENTS, subjects=SUBJECTS, **READING)
    model = ol.Cox(formula="age + hdl").fit(ehr.build_cohort(records, "MI", "sbp"))
    with warnings.catch_warnings(action="error"):
        model.score(ehr.build_cohort(records, "MI", "SBP"))
    with pytest.warns(ol.OutlastWarning, match="'index', 'exclude': .*without E11.*record of hdl.*record of sbp"):
        model.score(ehr.build_cohort(records, "MI", "hdl", exclude=["E11"]))


def test_the_report_labels_the_scores_of_a_competing_cause(tmp_path):
    cohort = build_cohort(EVENTS, SUBJECTS.assign(status=SUBJECTS["id"] % 2), competing_death=True)
    ol.write_report(ol.CauseSpecificCox(formula="hdl").fit(cohort), cohort, tmp_path / "page.html")
    assert re.findall(r"are for the competing cause \W+39;(\w+)", (tmp_path / "page.html").read_text()) == ["death"]


def test_a_single_patient_without_an_age_is_not_scored(model):
    events, subjects = simulate_site(1, seed=2)
    records = ehr.read_new_records(model, events, subjects=subjects.assign(age=np.nan))
    with pytest.warns(ol.OutlastWarning), pytest.raises(ol.InputError, match="The model reads age"):
        ehr.predict(model, records, [365])


def test_the_header_of_a_covariate_may_differ_in_letter_case(cohort):
    model = ol.Cox(formula="hdl + `site//north`").fit(cohort)
    events, subjects = simulate_site(5, seed=2)
    expected, actual = (
        ehr.predict(model, ehr.read_new_records(model, events, subjects=table.assign(**{name: "north"})), [365])
        for name in ("site", "SITE")
        for table in [subjects.drop(columns="site")]
    )
    pd.testing.assert_frame_equal(actual, expected)
    assert actual.attrs["notes"] == expected.attrs["notes"]
