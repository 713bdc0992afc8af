"""A category whose reference level has no events."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close

import outlast as ol


@pytest.mark.parametrize("estimator", [ol.Cox, ol.Logistic])
def test_a_reference_level_without_events_is_named(estimator):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=400), "site": rng.choice(list("abcdefgh"), 400)})
    event = (rng.random(400) < 0.4) & (X["site"] != "a")
    y = ol.Outcome(rng.exponential(size=400), event) if estimator is ol.Cox else event
    with pytest.warns(ol.OutlastWarning, match="'a', the reference level of 'site'.*--reference"):
        model = estimator().fit(X, y)
    assert "separate" not in " ".join(model.notes_)
    with pytest.warns(ol.OutlastWarning, match="'site=a' separates the outcomes"):
        estimator(reference={"site": "b"}).fit(X, y)


def test_a_fit_in_chunks_keeps_the_other_coefficients_finite(tmp_path):
    rng = np.random.default_rng(0)
    site = rng.choice(list("abcdefgh"), 400)
    X = pd.DataFrame({"age": rng.normal(size=400), "site": site})
    X.to_parquet(tmp_path / "sites.parquet")
    y = ol.Outcome(rng.exponential(size=400), site != "a")
    with pytest.warns(ol.OutlastWarning, match="separate the outcomes"):
        chunked = ol.Cox(correction=None).fit(ol.scan_parquet(tmp_path / "sites.parquet", chunk_rows=100), y)
    expected = ol.Cox(correction=None).fit(X[site != "a"], y[site != "a"])
    assert_close(chunked.summary().loc["age", ["coef", "se"]], expected.summary().loc["age", ["coef", "se"]], 1e-6)
