"""Every example in a docstring runs and prints what it shows."""

import doctest
from importlib import import_module

import pytest
from support import ROOT

from outlast.models.registry import MODELS

SOURCE_DIRECTORY = ROOT / "src"
MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCE_DIRECTORY.rglob("*.py")
    if ">>> " in path.read_text()
)


@pytest.mark.parametrize("module_name", MODULES_WITH_EXAMPLES)
def test_doctests(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(module_name), verbose=False)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("spec", MODELS.values(), ids=lambda spec: spec.name)
def test_estimator_documents_attributes_and_an_example(spec):
    estimator_type = spec.import_class()
    lines = [line.strip() for line in estimator_type.__doc__.splitlines()]
    assert {"Attributes", "Examples"} <= set(lines)
    assert "Parameters" in lines or not estimator_type().get_params()
    assert any(line.startswith(">>> ") for line in lines)
