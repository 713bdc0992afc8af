"""Default files of Ising and deep models, and of regressions on large clusters, describe no small group."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import outlast as ol


@pytest.mark.filterwarnings("ignore::outlast.OutlastWarning")
def test_the_couplings_of_a_one_sample_site_do_not_give_that_samples_spins(tmp_path):
    spins = np.random.default_rng(0).choice([-1, 1], (400, 20))
    spins[:, 0] = -1
    spins[5, 0] = 1
    model = ol.Ising().fit(spins)
    model.save(tmp_path / "private", keep_private=True)
    np.testing.assert_array_equal(np.sign(ol.load(tmp_path / "private").couplings_[0, 1:]), spins[5, 1:])
    with pytest.warns(ol.PrivacyWarning, match="'x0'"):
        model.save(tmp_path / "default")
    loaded = ol.load(tmp_path / "default")
    assert not loaded.couplings_[0].any()
    assert not loaded.couplings_uncorrected_[0].any()
    assert "keep_private=True" in loaded.notes_[-1]
    np.testing.assert_array_equal(loaded.couplings_[1:, 1:], model.couplings_[1:, 1:])
    local_fields = [fit.fields_ + fit.couplings_ @ spins[0] for fit in (loaded, model)]
    np.testing.assert_allclose(local_fields[0][1:], local_fields[1][1:], atol=1e-12)


def test_a_deep_model_holds_no_value_of_a_number_that_three_subjects_have(tmp_path):
    study = ol.simulate.cox_study(120, 2)
    table = pd.DataFrame(study.X, columns=["a", "b"]).assign(assay=np.nan)
    table.loc[[3, 40, 90], "assay"] = [811.0, 823.0, 859.0]
    model = ol.DeepSurvival(max_epochs=2, members=1, preset="paper").fit(table, study.y)

    def has_assay_value(path):
        with zipfile.ZipFile(path) as archive:
            arrays = safetensors.numpy.load(archive.read("arrays.safetensors"))
        return any((np.abs(array - 831.0) < 30).any() for array in arrays.values())

    model.save(tmp_path / "private", keep_private=True)
    with pytest.warns(ol.PrivacyWarning, match="'assay'"):
        model.save(tmp_path / "default")
    assert has_assay_value(tmp_path / "private")
    assert not has_assay_value(tmp_path / "default")
    with pytest.warns(ol.OutlastWarning, match="'assay'.*keep_private=True"):
        risk = ol.load(tmp_path / "default").predict(table)
    np.testing.assert_array_equal(risk, model.predict(table.assign(assay=np.nan)))


def test_many_large_clusters_are_subjects_in_a_level_and_sites_in_a_stratum(tmp_path):
    study, cluster = ol.simulate.cox_study(750, 2), np.arange(750) // 30
    table = pd.DataFrame(study.X, columns=["a", "b"])
    with pytest.warns(ol.PrivacyWarning, match="'code'"):
        ol.Cox(correction=None).fit(table.assign(code=cluster < 2), study.y, cluster=cluster).save(tmp_path / "model")
    model = ol.Cox(correction=None).fit(table, study.y, cluster=cluster, strata=cluster)
    model.save(tmp_path / "model")
    expected = model.predict_survival_function(table, 0.5, strata=cluster)
    np.testing.assert_array_equal(
        ol.load(tmp_path / "model").predict_survival_function(table, 0.5, strata=cluster), expected
    )
