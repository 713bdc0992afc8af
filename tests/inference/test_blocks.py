"""The option `blocks`, and the options that go with a spike-and-slab prior."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import outlast as ol
from outlast.cli.estimators import EstimatorOptions
from outlast.cli.options import FileOptions
from outlast.inference.config import FitConfig
from outlast.inference.penalty_mask import PenaltyMask


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(90, 5)), columns=["age", "rna_a", "rna_b", "cna_a", "cna[1]"])
    X = X.assign(stage=np.resize(["I", "II", "III"], 90), constant=1.0)
    return X, ol.Outcome(rng.exponential(np.exp(-X["age"])), np.ones(90, bool))


def fit_columns(study, **options):
    with pytest.warns(ol.OutlastWarning, match="constant"):
        return ol.Cox(correction=None, **options).fit(*study).model_.columns


def list_blocks(columns, blocks):
    mask = PenaltyMask.from_config(FitConfig(penalty="auto", blocks=blocks), columns)
    names = np.array(columns.fitted_names)
    return {name: names[mask.blocks == code].tolist() for code, name in enumerate(mask.block_names)}


def test_blocks_select_by_name_position_term_and_pattern(study):
    columns = fit_columns(study)
    assert list_blocks(columns, None) == {"all": columns.fitted_names}
    assert list_blocks(columns, {"clinical": [0, "Stage"], "rna": "rna_*", "unfitted": "constant", "x": "cna[1]"}) == {
        "clinical": ["age", "stage=II", "stage=III"],
        "rna": ["rna_a", "rna_b"],
        "x": ["cna[1]"],
        "other": ["cna_a"],
    }
    assert list(list_blocks(columns, {"other": "age"})) == ["other", "other 2"]
    assert list(list_blocks(columns, {"every": "*"})) == ["every"]


def test_a_term_with_periods_is_in_one_block(study):
    blocks = list_blocks(fit_columns(study, periods={"rna_a": [0.5]}), {"rna": ["rna_a"]})
    assert len(blocks["rna"]) == 2
    assert all(name.startswith("rna_a") for name in blocks["rna"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": {"rna": []}}, "Block 'rna' names no column"),
        ({"blocks": {"rna": ["rna_a", "TP53", "age", "MYC"]}}, "block 'rna', no covariate matches 'TP53', 'MYC';"),
        ({"blocks": {"rna": "ENSG*"}}, r"block 'rna', no covariate matches 'ENSG\*'"),
        ({"blocks": {"a": "*_a", "b": "age", "rna": "rna_*"}}, "Blocks 'a' and 'rna' overlap in 'rna_a';"),
        ({"blocks": {"a": "stage", "b": "stage=II"}}, "overlap in 'stage=II'"),
        ({"blocks": {"a": [True, False]}}, "not a mask"),
        ({"blocks": ["age"]}, "blocks must map"),
        ({"blocks": {"a": "age"}, "penalty": "lasso"}, "blocks needs penalty="),
        ({"blocks": {"a": "age"}, "alpha": 0.1}, "blocks needs penalty="),
        ({"penalty": "spike-slab", "alpha": 0.1}, "go with ridge"),
        ({"penalty": "spike-slab", "covariance": np.eye(2)}, "go with ridge"),
    ],
)
def test_invalid_options_are_named(study, options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.Cox(**options).fit(*study)


def test_alpha_and_covariance_select_ridge():
    config = FitConfig(penalty="auto")
    assert config.allows_spike_slab
    assert replace(config, penalty="spike-slab").allows_spike_slab
    for options in ({"alpha": 0.1}, {"covariance": np.eye(2)}, {"penalty": "ridge"}, {"penalty": None}):
        assert not replace(config, **options).allows_spike_slab


def test_models_with_a_joint_likelihood_reject_the_prior(study):
    X, y = study[0][["age"]], study[1]
    for estimator in (ol.FrailtyCox(penalty="spike-slab"), ol.CureCox(penalty="spike-slab")):
        with pytest.raises(ol.InputError, match="does not take penalty='spike-slab'"):
            estimator.fit(X, y, cluster=np.arange(90) // 3)
    for options in ({"penalty": "spike-slab"}, {"blocks": {"a": "age"}}):
        with pytest.raises(ol.InputError, match="interval-censored"):
            ol.Cox(**options).fit(X, ol.Outcome.interval(y.time / 2, y.time))


def test_blocks_survive_cloning_cross_validation_and_saving(study, tmp_path):
    X, y = study[0].drop(columns="constant"), study[1]
    blocks = {"rna": X.columns[1:3], "clinical": np.array([0, 5])}
    model = clone(ol.Linear(penalty="spike-slab", blocks=blocks)).fit(X, np.log(y.time))
    assert np.isfinite(model.cross_validated_scores(X, np.log(y.time), folds=2).iloc[0])
    model.save(tmp_path / "model")
    assert ol.load(tmp_path / "model").blocks_[["age", "rna_b", "cna_a"]].tolist() == ["clinical", "rna", "other"]
    assert ol.load(tmp_path / "model").blocks == {"rna": ["rna_a", "rna_b"], "clinical": [0, 5]}


def test_block_option_joins_patterns_by_name():
    parameters = EstimatorOptions(block=["rna=a*, b", "c=age", "rna=d?"]).parse_parameters(FileOptions())
    assert parameters["blocks"] == {"rna": ["a*", "b", "d?"], "c": ["age"]}
