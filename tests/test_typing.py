"""A type checker sees the estimators' attributes, although their scikit-learn base class has no annotations."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

from outlast.models.registry import MODELS


def test_mypy_reports_misspelt_attribute(cache):
    """`--no-site-packages` skips the analysis of NumPy and JAX, and later runs reuse the cache."""
    pytest.importorskip("mypy")
    statements = ["import outlast as ol", "ol.Cox().coef_", *(f"ol.{spec.name}().coeff_" for spec in MODELS.values())]
    options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [
        sys.executable,
        "-m",
        "mypy",
        *options,
        f"--cache-dir={cache.mkdir('mypy')}",
        "-c",
        "\n".join(statements),
    ]
    output = subprocess.run(command, env=os.environ | {"MYPYPATH": str(ROOT / "src")}, capture_output=True, text=True)
    errors = re.findall(r'error: "(\w+)\S*" has no attribute "(\w+)"', output.stdout)
    assert errors == [(spec.name, "coeff_") for spec in MODELS.values()], output.stdout + output.stderr
