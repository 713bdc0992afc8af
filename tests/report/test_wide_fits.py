"""The page of a fit with many covariates."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import outlast as ol
from outlast.inference.results import BlockPrior, SparsePosterior

WIDTH = 260


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(60, WIDTH - 1))).add_prefix("<g>").assign(sex=np.resize(["f", "m"], 60))
    return X, 2 * X["<g>7"].to_numpy() + rng.normal(size=60)


def render_page(model, study, tmp_path):
    ol.write_report(model, *study, tmp_path / "page.html")
    return (tmp_path / "page.html").read_text()


def test_page_leads_with_the_plots_and_the_top_covariates(study, tmp_path):
    model = ol.Linear(penalty="ridge").fit(*study)
    p, sets = np.linspace(0.3, 1, WIDTH), np.full(WIDTH, -1)
    p[-1], sets[[7, 8]] = 1e-9, 0
    priors = (BlockPrior("all", WIDTH, 0.1, 2.0),)
    posterior = SparsePosterior(np.ones(WIDTH), p, 1 - p, sets, np.array([1e-6]), np.inf, priors)
    model.model_ = replace(model.model_, parts=(replace(model.model_.parts[0], posterior=posterior),))
    page = render_page(model, study, tmp_path)
    assert re.findall("<h2>(\\w+)", page) == ["Results", "Data", "Performance", "Methods", "Covariates"]
    assert re.findall("<figcaption>(\\w+)", page)[:3] == ["Manhattan", "Volcano", "QQ"]
    assert "2 discoveries among 260 tested covariates" in page
    assert "&lt;g&gt;7, &lt;g&gt;8" in page
    assert "had a spike-and-slab prior" in page
    assert "f (reference): 30" in page
    assert page.count("<tr>") < 80


@pytest.mark.parametrize("options", [{"penalty": "ridge"}, {"penalty": "lasso", "alpha": 0.5}])
def test_page_without_p_values_has_only_the_largest_effects(study, tmp_path, options):
    page = render_page(ol.Linear(**options).fit(*study), study, tmp_path)
    assert "Manhattan" not in page
    assert page.count(">&lt;g&gt;7</td>") == 2
    assert page.count("<tr>") < 80
