"""Predictions must not depend on the device."""

import re

import jax

import outlast as ol
from outlast.models.deep import devices


def test_cpu_has_no_device_memory():
    with jax.default_device(jax.devices("cpu")[0]):
        assert not devices.has_accelerator()
        assert devices.get_free_bytes() == 0


def test_every_matrix_product_of_a_prediction_has_full_precision(tmp_path):
    """A GPU would use TF32 for any other. The unusual layer size makes each prediction function compile again."""
    study = ol.simulate.cox_study(60, 2)
    X, y = study.X, study.y
    model = ol.LatentSurvival(hidden=(7,), latent_size=3, members=1, bins=3, max_epochs=1, outcome_weight=1.0).fit(X, y)
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        for method in model.predict, model.transform, model.impute, model.explain_prediction:
            method(X)
        model.log_likelihood(X, y)
        model.evidence_bound(X, y)
    finally:
        jax.config.update("jax_dump_ir_to", "")
    products = [re.findall(r"stablehlo\.dot_general.*", path.read_text()) for path in tmp_path.iterdir()]
    assert sum(map(bool, products)) >= 6
    assert all("[HIGHEST, HIGHEST]" in product for program in products for product in program)
