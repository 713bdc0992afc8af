"""Saving and loading estimators, and refusing files that were damaged or edited."""

import copy
import hashlib
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from support import NEW_SUBJECT, NEW_SUBJECT_SURVIVAL, NEW_SUBJECT_TIMES, ROOT, assert_close, fit_table_a

import outlast as ol
from outlast.io.model_files import FORMAT_VERSION
from outlast.io.model_files.migrations import migrate_model
from outlast.io.model_files.migrations.format3 import resolve_references

FIXTURES = ROOT / "tests" / "fixtures"


def simulate_study():
    study = ol.simulate.cox_study(150, 3, signal=1.5, effects=3)
    X = pd.DataFrame(study.X, columns=list("uvw")).assign(g=np.resize(list("abc"), 150), site=["s", "t"] * 75)
    return X.assign(u=X["u"].mask(X.index % 9 == 0)), study.y


def read_entries(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("model.json")), archive.read("arrays.safetensors")


def edit_document(path, edit):
    """Apply `edit` to model.json and renew the checksum, so that only the checks after it can refuse the file."""
    document, array_bytes = read_entries(path)
    edit(document)
    if "sha256" in document:
        text = json.dumps(document["model"], sort_keys=True)
        document["sha256"] = hashlib.sha256(text.encode() + array_bytes).hexdigest()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", json.dumps(document))
        archive.writestr("arrays.safetensors", array_bytes)


def find_record(value, key):
    """Return the first object within the JSON `value` that has `key`."""
    if isinstance(value, dict) and key in value:
        return value
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, (find_record(item, key) for item in items)), None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"formula": "ns(u, 2) + v * g + log(w + 9)", "missing": "indicator"},
        {"periods": {"v": [0.4]}, "correction": None},
        {"penalty": "ridge"},
    ],
)
def test_loaded_pickled_and_copied_models_equal_the_original(options, tmp_path):
    X, y = simulate_study()
    model = ol.Cox(**options).fit(X, y, strata="site")
    model.save(tmp_path / "model")
    for restored in (ol.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert restored.get_params() == model.get_params()
        assert repr(restored.summary()) == repr(model.summary())
        assert (restored.predict_survival_function(X, [0.2, 1]) == model.predict_survival_function(X, [0.2, 1])).all()
        if "penalty" not in options:
            assert_close(restored.predict_survival_interval(X, 0.5), model.predict_survival_interval(X, 0.5), 1e-12)


def test_subclass_without_a_file_tag_is_refused_on_saving(tmp_path):
    class Curve(ol.KaplanMeier): ...

    with pytest.raises(ol.ModelFileError, match="Curve has no file tag"):
        Curve().fit(simulate_study()[1]).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{}, {"correction": None}, {"penalty": "ridge"}])
def test_no_array_is_long_enough_to_hold_the_rows(options, tmp_path):
    """This includes the risk sets' means, from whose differences every row could be recovered."""
    study = ol.simulate.cox_study(2000, 12, censoring=0)
    model = ol.Cox(**options).fit(study.X, study.y)
    model.save(tmp_path / "model")
    arrays = safetensors.numpy.load(read_entries(tmp_path / "model")[1]).values()
    assert max(len(array) for array in arrays if array.ndim == 2) <= 200
    assert not any(np.isin(array, study.X).any() for array in arrays)
    if "penalty" not in options:
        interval = ol.load(tmp_path / "model").predict_survival_interval(study.X[:20], 0.5)
        np.testing.assert_allclose(interval, model.predict_survival_interval(study.X[:20], 0.5), atol=1e-4)


def test_default_baseline_reveals_no_risk_score():
    """With exact steps, the decrease in 1 / step at a death is the relative risk of the subject who died."""
    study = ol.simulate.cox_study(3000, 2, censoring=0)
    risk_scores = (study.X @ study.coef)[study.y.time.argsort()][:-1]

    def compute_recovered_share(**options):
        hazard = ol.Cox(**options).fit(study.X, study.y).baseline_cumulative_hazard(np.sort(study.y.time))
        decreases = -np.diff(1 / np.diff(hazard, prepend=0))
        return np.mean(np.abs(np.log(np.abs(decreases)) - risk_scores) < 0.1)

    assert compute_recovered_share() < 0.15
    assert compute_recovered_share(correction=None) > 0.9


def test_damaged_file_is_refused_by_name(table_a, tmp_path):
    path = tmp_path / "trial.outlast"
    fit_table_a(table_a).save(path)
    original = path.read_bytes()
    refusal_count = 0
    for offset in np.random.default_rng(0).integers(len(original), size=300):
        flipped = original[:offset] + bytes([original[offset] ^ 0x55]) + original[offset + 1 :]
        for content in (original[:offset], flipped):
            path.write_bytes(content)
            try:
                assert_close(
                    ol.load(path).predict_survival_function(NEW_SUBJECT, NEW_SUBJECT_TIMES)[0], NEW_SUBJECT_SURVIVAL
                )  # the byte was unused zip metadata
            except ol.ModelFileError as error:
                refusal_count += "trial.outlast" in str(error)
    assert refusal_count > 570


@pytest.mark.parametrize("format_version", [3, FORMAT_VERSION])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document: document.update(format_version=FORMAT_VERSION + 1), "newer release"),
        (lambda document: document.update(kind="load"), "unknown here"),
        (lambda document: document.pop("sha256"), "lacks the key 'sha256'"),
        (lambda document: document["model"].update(extra=1), "unknown key 'extra'"),
        (lambda document: document["model"]["options"].update(extra=1), "unknown key 'extra'"),
        (lambda document: find_record(document, "factors").update(extra=1), "unknown key 'extra'"),
        (lambda document: find_record(document, "factors").pop("factors"), "lacks the key 'factors'"),
        (lambda document: find_record(document, "coef").update(coef="array999"), "damaged"),
        (lambda document: find_record(document, "expression").update(expression="open('marker', 'w')"), "damaged"),
    ],
)
def test_edited_file_is_refused(table_a, tmp_path, monkeypatch, format_version, edit, message):
    monkeypatch.chdir(tmp_path)
    if format_version == FORMAT_VERSION:
        fit_table_a(table_a, formula="exp(x)").save("model")
    else:
        shutil.copy(FIXTURES / "format-3" / "cox-imputed.outlast", "model")
    edit_document("model", lambda document: None)
    ol.load("model")
    edit_document("model", edit)
    with pytest.raises(ol.ModelFileError, match=message):
        ol.load("model")
    assert os.listdir() == ["model"]


def test_missing_option_is_refused(table_a, tmp_path):
    fit_table_a(table_a, ties="breslow").save(tmp_path / "model")
    edit_document(tmp_path / "model", lambda document: document["model"]["options"].pop("ties"))
    with pytest.raises(ol.ModelFileError, match="'options' lacks the key 'ties'"):
        ol.load(tmp_path / "model")


def test_array_of_the_wrong_shape_is_refused(tmp_path):
    path = shutil.copy(FIXTURES / "format-3" / "cox.outlast", tmp_path)
    edit_document(path, lambda document: document["model"]["fitted"]["predictor"].update(steps="array0"))
    with pytest.raises(ol.ModelFileError, match="damaged"):
        ol.load(path)


def test_old_column_named_like_an_array_stays_text(tmp_path):
    path = shutil.copy(FIXTURES / "format-3" / "kaplan-meier.outlast", tmp_path)
    edit_document(path, lambda document: document["model"]["fitted"]["outcome"].update(time="array0", event="nan"))
    outcome_columns = ol.load(path).outcome_columns_
    assert (outcome_columns.time, outcome_columns.event) == ("array0", "nan")


def test_migrations_do_not_modify_their_input():
    paths = list(FIXTURES.glob("format-[23]/*.outlast"))
    assert paths
    for path in paths:
        document, array_bytes = read_entries(path)
        content = resolve_references(document["kind"], document["model"], safetensors.numpy.load(array_bytes))
        original = copy.deepcopy(content)
        migrate_model(document["kind"], content, document["format_version"])
        np.testing.assert_equal(content, original, err_msg=path.name)


def test_failed_write_leaves_the_old_file(table_a, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fit_table_a(table_a).save(tmp_path / "model")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model", "old")]
