"""What the migration of a regression recovers from format 3, beyond the stored answers."""

import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_close

import outlast as ol
from outlast.models.regression.estimator import Regression
from tests.io.stored_answers import NEW_ROWS

FIXTURES = ROOT / "tests" / "fixtures"


def load_fixture(name, format_version=3):
    return ol.load(FIXTURES / f"format-{format_version}" / f"{name}.outlast")


def test_the_bootstrap_method_is_recovered_from_its_text():
    assert load_fixture("cox-clustered").overfitting_.is_subsampled
    assert not load_fixture("cox-interval").overfitting_.is_subsampled
    assert not load_fixture("cox").overfitting_.is_subsampled


@pytest.mark.parametrize(
    ("name", "format_version", "phrase"),
    [
        ("cox", 3, "Efron"),
        ("cox-uncorrected", 3, "Breslow"),
        ("cox-interval", 3, "interval-censored"),
        ("interval-cox", 2, "interval-censored"),
        ("fine-gray", 3, "Efron"),
        ("fine-gray", 2, "Breslow"),
    ],
)
def test_the_likelihood_is_recovered(name, format_version, phrase):
    assert phrase in load_fixture(name, format_version).describe_model()


def test_binary_columns_are_inferred_from_their_moments():
    units = load_fixture("lasso", 2).units_
    assert (units == 1).to_dict() == {"a": False, "b": False, "g=y": True}


def test_an_intercept_gets_its_covariance_with_the_coefficients():
    """At the covariates' means, a least-squares prediction has the variance of a mean."""
    model = load_fixture("linear")
    se = model.contrast(np.append(1.0, model.model_.columns.centre))["se"]
    assert_close(se, model.noise_ / np.sqrt(model.n_rows_), 1e-10)


def test_an_intercept_of_a_redacted_file_has_no_covariance():
    model = load_fixture("logistic-redacted")
    with pytest.raises(ol.InputError, match="keep_private=True"):
        model.contrast({"intercept": 1, "a": 1})
    assert_close(model.contrast({"a": 1, "b": 1}), load_fixture("logistic-private").contrast({"a": 1, "b": 1}), 1e-10)


@pytest.mark.filterwarnings("ignore::outlast.PrivacyWarning")
@pytest.mark.parametrize("name", ["cox", "logistic", "cause-specific"])
def test_a_private_file_is_redacted_like_the_default_file_of_its_release(name, tmp_path):
    load_fixture(f"{name}-private").save(tmp_path / "model")
    model, expected = ol.load(tmp_path / "model"), load_fixture(f"{name}-redacted")
    assert model.model_.roles.strata_levels == expected.model_.roles.strata_levels
    assert_close(model.predict(NEW_ROWS[:2]), expected.predict(NEW_ROWS[:2]), 1e-9)
    for part, expected_part in zip(model.model_.parts, expected.model_.parts, strict=True):
        assert_close(part.estimates.covariance, expected_part.estimates.covariance, 1e-9)


@pytest.mark.filterwarnings("ignore::outlast.PrivacyWarning")
@pytest.mark.parametrize(
    "path",
    [path for path in sorted(FIXTURES.glob("format-[23]/*.outlast")) if "deep" not in path.stem],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_an_older_model_can_be_saved_as_a_default_file(path, tmp_path):
    model = ol.load(path)
    model.save(tmp_path / "model")
    loaded = ol.load(tmp_path / "model")
    if isinstance(model, Regression):
        pd.testing.assert_frame_equal(loaded.summary(), model.summary())
