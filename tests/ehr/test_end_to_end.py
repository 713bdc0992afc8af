"""From simulated records to a stored cohort, a fitted model and its predictions."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import outlast as ol
from outlast import ehr
from outlast.data.cohort import features

SMALL_NETWORK = {"members": 1, "hidden": (16,), "max_epochs": 2, "bins": 8}


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hospital")
    truth = ol.simulate.hospital(directory / "records", 4000)
    ehr.patient_months(ehr.read_meds(directory / "records"), out=directory / "cohort")
    return directory, truth


def test_a_deep_model_from_records_to_predictions(hospital, run_cli, monkeypatch):
    monkeypatch.setattr("outlast.models.deep.explanation.MAX_COHORT_ROWS", 300)
    directory, truth = hospital
    cohort = ehr.open_cohort(directory / "cohort")
    model = ol.DeepSurvival(**SMALL_NETWORK).fit(cohort)
    held_out = cohort.split("held_out")
    assert model.n_rows_ == len(cohort) - len(held_out)
    true_survival = truth.survival(held_out.rows["subject_id"], held_out.rows["index_time"], [60])[:, 0]
    assert np.corrcoef(model.predict_survival_function(held_out, [60])[:, 0], true_survival)[0, 1] > 0.4
    assert ol.evaluate(model, cohort).at["concordance", "value"] == model.score(cohort)

    model.save("chd.outlast")
    result = run_cli("predict", "chd.outlast", directory / "records", "--times", "12", "--explain")
    predictions = pd.read_csv(io.StringIO(result.out), parse_dates=["index_time"])
    assert predictions["subject_id"].tolist() == list(range(1, 4001))
    assert (predictions["risk"].isna() == predictions["reason"].notna()).all()
    assert predictions["risk"][truth.died | (truth.onset < truth.exit)].isna().all()
    merged = cohort.rows.assign(expected=model.predict_survival_function(cohort, [12])[:, 0]).merge(
        predictions.dropna(subset="risk")
    )
    assert len(merged) == predictions["risk"].count() > 1500
    np.testing.assert_allclose(merged["survival_12"], merged["expected"], rtol=1e-6)
    np.testing.assert_allclose(merged.filter(regex="^con(stant|tribution)").sum(axis=1), merged["risk"], rtol=1e-6)
    assert set(merged["covariate_1"]) <= set(cohort.vocabulary.names)
    records = held_out.covariates()[:50]
    explanation = model.explain_prediction(records)
    is_recorded = records.to_frame(list(explanation)).fillna(-1.0).to_numpy() > 0
    assert np.mean(is_recorded == (explanation.to_numpy() != 0)) > 0.99

    ol.write_report(model, cohort, "chd.html")
    page = Path("chd.html").read_text()
    assert all(part in page for part in ("already had the outcome", "Kaplan-Meier", "VITAL//", "held-out patients"))
    with pytest.raises(ol.InputError, match="fitted on a cohort"):
        model.predict(held_out.table())


def test_cox_on_a_landmark_cohort(hospital, run_cli):
    records = hospital[0] / "records"
    built = run_cli("cohort", records, "--outcome", "chd", "--landmark", "first", "--out", "first", "--json")
    cohort = ehr.open_cohort("first")
    assert json.loads(built.out)["rows"] == len(cohort) == cohort.rows["subject_id"].nunique()
    formula = "age + male + `Diabetes [DIAGNOSIS//ICD//9//25000]`"
    assert run_cli("fit", "first", "--formula", formula, "--out", "cox.outlast", "--report", "cox.html").status == 0
    fitted = cohort.split("train", "tuning")
    model = ol.load("cox.outlast")
    np.testing.assert_allclose(model.coef_, ol.Cox(formula=formula).fit(fitted.table(), fitted.y).coef_)
    assert (model.summary()["p"].iloc[[0, 2]] < 0.01).all()
    assert "held_out" in run_cli("evaluate", "cox.outlast", "first").out
    assert "Kaplan-Meier" in run_cli("compare", "first", "--formula", formula, "--model", "cox").out
    assert len(run_cli("predict", "cox.outlast", "first").out.splitlines()) == len(cohort) + 1
    run_cli("cohort", records, "--outcome", "chd", "--landmark", "first", "--lookback", "all", "--out", "window")
    assert "lookback 'history'" in run_cli("predict", "cox.outlast", "window").err
    assert "--time is for tables" in run_cli("fit", "first", "--time", "t").err
    with zipfile.ZipFile("cox.outlast") as archive:
        assert str(records) not in archive.read("model.json").decode()


def test_memory_mapped_matrices_are_equal(hospital, monkeypatch):
    in_memory = ehr.open_cohort(hospital[0] / "cohort").covariates()[::20]
    monkeypatch.setattr(features, "MIN_MAPPED_ENTRIES", 1)
    mapped = ehr.open_cohort(hospital[0] / "cohort").covariates()[::20]
    np.testing.assert_array_equal(in_memory.to_matrix(range(200)), mapped.to_matrix(range(200)))


def test_a_killed_build_leaves_no_cohort(hospital, tmp_path):
    script = (
        "import os, sys; from outlast import ehr; ehr.builder._finish_output = lambda *_: os._exit(9);"
        "ehr.patient_months(ehr.read_meds(sys.argv[1]), 'death', out=sys.argv[2])"
    )
    shutil.copytree(hospital[0] / "cohort", tmp_path / "old")
    assert subprocess.run([sys.executable, "-c", script, hospital[0] / "records", tmp_path / "old"]).returncode == 9
    assert ehr.open_cohort(tmp_path / "old").settings["outcome"] == ["chd"]
    [staging_directory] = tmp_path.glob(".old*")
    assert list(staging_directory.glob("rows/*"))
    with pytest.raises(ol.InputError, match="is not a cohort"):
        ehr.open_cohort(staging_directory)


def test_corruption_is_rejected_and_other_files_are_kept(hospital, tmp_path):
    cohort = ehr.open_cohort(hospital[0] / "cohort")
    for corrupt in (
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:-9]),
        lambda file: file.write_bytes(bytes(file.stat().st_size)),
    ):
        cohort.save(tmp_path / "copy")
        corrupt(next((tmp_path / "copy" / "history").iterdir()))
        with pytest.raises(ol.InputError, match="incomplete or has been changed"):
            ehr.open_cohort(tmp_path / "copy").covariates()
    (tmp_path / "copy" / "notes.txt").write_text("mine")
    with pytest.raises(ol.InputError, match="holds other files"):
        cohort.save(tmp_path / "copy")
    assert (tmp_path / "copy" / "notes.txt").read_text() == "mine"
