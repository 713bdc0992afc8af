"""The resolution of "auto" options, against the values in the manual."""

import pytest

import outlast as ol
from outlast.models.deep import devices, fitting, latent_survival
from outlast.models.deep.config import resolve_config, validate_options


@pytest.mark.parametrize(
    ("estimator", "row_count", "is_cohort", "expected"),
    [
        (ol.DeepSurvival(), 4000, False, (8, 128, 0.7, 0.3, 8)),
        (ol.DeepSurvival(), 100_000, True, (8, 256, 0.7, 0.3, 8)),
        (ol.DeepSurvival(), 100_001, False, (2, 1024, 0.7, 0.3, 8)),
        (ol.DeepSurvival(), 100_001, True, (2, 4096, 0.1, 0.1, 5)),
        (ol.DeepSurvival(members=3, dropout=0.5), 100_001, True, (3, 4096, 0.1, 0.5, 5)),
        (ol.DeepSurvival(preset="paper"), 100_001, True, (1, 1000, 0.0, 0.0, 8)),
        (ol.LatentSurvival(), 100_001, True, (2, 4096, 0.05, 0.0, 5)),
    ],
)
def test_auto_depends_on_estimator_preset_and_data_size(monkeypatch, estimator, row_count, is_cohort, expected):
    monkeypatch.setattr(devices, "has_accelerator", lambda: False)
    config = resolve_config(estimator.get_params(), estimator._defaults, row_count, is_cohort)
    assert (config.members, config.batch_size, config.weight_decay, config.dropout, config.patience) == expected


@pytest.mark.parametrize(
    ("options", "row_count", "is_cohort", "expected"),
    [
        ({}, 300, False, 128),
        ({}, 32_767, False, 256),
        ({}, 32_768, False, 512),
        ({}, 100_000, False, 1024),
        ({}, 10**7, False, 4096),
        ({}, 200_000, True, 4096),
        ({}, 10**7, True, 8192),
        ({"batch_size": 100}, 10**7, True, 100),
        ({"preset": "paper"}, 10**7, True, 1000),
    ],
)
def test_auto_batch_size_grows_on_an_accelerator(monkeypatch, options, row_count, is_cohort, expected):
    monkeypatch.setattr(devices, "has_accelerator", lambda: True)
    estimator = ol.DeepSurvival(**options)
    assert resolve_config(estimator.get_params(), estimator._defaults, row_count, is_cohort).batch_size == expected


@pytest.mark.parametrize("name", ["latent_size", "latent_depth", "max_epochs", "smoothness"])
def test_option_without_an_automatic_value_rejects_auto(name):
    with pytest.raises(ol.InputError, match=name):
        validate_options(ol.LatentSurvival(**{name: "auto"}).get_params())


@pytest.mark.parametrize(("max_epoch_rows", "expected"), [(1000, 3), (999, 30)])
def test_very_large_data_skip_the_smaller_outcome_weight(monkeypatch, max_epoch_rows, expected):
    """The candidates are 1 and 10 times the number of observed covariates, in that order."""

    def raise_outcome_weight(trainer, stage, architecture, hyperparameters):
        raise StopIteration(1 / hyperparameters.covariate_weight)

    monkeypatch.setattr(latent_survival, "MAX_EPOCH_ROWS", max_epoch_rows)
    monkeypatch.setattr(fitting.Trainer, "train_ensemble", raise_outcome_weight)
    study = ol.simulate.cox_study(1000, 3)
    with pytest.raises(StopIteration) as raised:
        ol.LatentSurvival(preset="paper").fit(study.X, study.y)
    assert raised.value.value == pytest.approx(expected)
