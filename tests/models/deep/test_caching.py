"""The persistent compilation cache."""

import os
import warnings

import jax
import numpy as np
import pytest

import outlast as ol
from outlast.models.deep import caching, training


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Record the configuration updates instead of applying them."""
    updates = {}
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    with warnings.catch_warnings():
        yield updates


def test_cache_directory_is_private_and_pruned(settings, tmp_path):
    caching.enable_compilation_cache()
    (directory,) = (tmp_path / "cache").iterdir()
    assert settings.pop("jax_compilation_cache_dir") == str(directory)
    assert directory.stat().st_mode & 0o777 == 0o700
    for name in ("old-cache", "new-cache"):
        (directory / name).touch()
    os.utime(directory / "old-cache", (0, 0))
    caching.enable_compilation_cache()
    assert os.listdir(directory) == ["new-cache"]
    directory.chmod(0o777)
    settings.clear()
    caching.enable_compilation_cache()
    assert not settings


@pytest.mark.parametrize("reason", ["disabled", "unwritable", "user-configured"])
def test_cache_is_not_configured(settings, tmp_path, monkeypatch, reason):
    if reason == "disabled":
        monkeypatch.setenv("OUTLAST_CACHE", "")
    elif reason == "unwritable":
        (tmp_path / "cache").touch()
    else:
        user_settings = jax.config.values | {"jax_compilation_cache_dir": "elsewhere"}
        monkeypatch.setattr(type(jax.config), "values", user_settings)
    caching.enable_compilation_cache()
    assert not settings


def test_compiled_training_program_contains_no_data(monkeypatch):
    programs = []
    run_steps = training._run_steps

    def record_program(*arguments):
        programs.append(run_steps.lower(*arguments).as_text())
        raise StopIteration

    monkeypatch.setattr(training, "_run_steps", record_program)
    monkeypatch.setattr(training, "evaluate_held_out", lambda *_: np.zeros(200))
    for seed in (0, 1):
        study = ol.simulate.cox_study(200, 3, random_state=seed)
        with pytest.raises(StopIteration):
            ol.DeepSurvival(hidden=(4,), members=1, bins=4).fit(study.X, study.y)
    assert programs[0] == programs[1]
