"""Both sides of each row in the manual's tables for users of other libraries give the same numbers."""

import json
import os
import re
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest
from support import ROOT, evaluate_in_r

INTRODUCTION, *SECTIONS = (ROOT / "docs" / "coming-from.md").read_text().split("\n## ")
SECTIONS_BY_TITLE = {text.partition("\n")[0]: text for text in SECTIONS}

# Reads tables, arrays and code as JSON, and prints the value of each expression.
PEER_SCRIPT = """
import json, sys, numpy, pandas
tables, arrays, setup, expressions = json.load(sys.stdin)
names = {name: pandas.DataFrame(columns) for name, columns in tables.items()}
names |= {name: numpy.array(values) for name, values in arrays.items()}
exec(setup, names)
json.dump([numpy.ravel(eval(code, names)).tolist() for code in expressions], sys.stdout)
"""


def extract_code(text):
    return re.search(r"^```\w+\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


def extract_rows(text):
    rows = re.findall(r"^\| `(.*)` \| `(.*)` \|$", text, re.MULTILINE)
    assert len(rows) == text.count("\n| ") - 1
    return dict(rows)


def evaluate_flat(code, namespace):
    return np.ravel(np.asarray(eval(code, namespace), float))


@pytest.fixture
def namespace():
    exec(extract_code(INTRODUCTION), variables := {})
    return variables


def test_r_table_matches(namespace, tmp_path):
    namespace["d"].to_csv(tmp_path / "d.csv", index=False)
    rows = extract_rows(SECTIONS_BY_TITLE["R"])
    for peer_code, expected in evaluate_in_r(
        tmp_path / "d.csv", extract_code(SECTIONS_BY_TITLE["R"]), **{code: code for code in rows}
    ).items():
        np.testing.assert_allclose(evaluate_flat(rows[peer_code], namespace), expected, rtol=1e-5, err_msg=peer_code)


def evaluate_outlast_column(peer, namespace):
    """The peers are not among the tests' dependencies. Without them, outlast's side must still run."""
    return {
        peer_code: evaluate_flat(code, namespace) for peer_code, code in extract_rows(SECTIONS_BY_TITLE[peer]).items()
    }


def test_lifelines_table_matches(namespace):
    results = evaluate_outlast_column("lifelines", namespace)
    if not find_spec("lifelines"):
        pytest.skip("lifelines is not installed")
    exec(extract_code(SECTIONS_BY_TITLE["lifelines"]), namespace)
    for peer_code, outlast_result in results.items():
        np.testing.assert_allclose(
            outlast_result, evaluate_flat(peer_code, namespace), rtol=1e-3, atol=1e-6, err_msg=peer_code
        )


def test_scikit_survival_table_matches(namespace):
    """It runs in the benchmarks' Python 3.14 environment. The set-up's last line, which uses outlast, runs here."""
    results = evaluate_outlast_column("scikit-survival", namespace)
    setup, predictions = extract_code(SECTIONS_BY_TITLE["scikit-survival"]).rstrip().rsplit("\n", 1)
    exec(predictions, namespace)
    if not (python := os.environ.get("PEER_PYTHON")):
        pytest.skip("PEER_PYTHON does not name an environment with scikit-survival")
    tables = {name: namespace[name].to_dict("list") for name in ("d", "X")}
    arrays = {name: np.asarray(namespace[name]).tolist() for name in ("times", "risk", "survival")}
    request = json.dumps([tables, arrays, setup, list(results)])
    output = subprocess.check_output([python, "-I", "-c", PEER_SCRIPT], input=request, text=True)
    for (peer_code, outlast_result), expected in zip(results.items(), json.loads(output), strict=True):
        np.testing.assert_allclose(outlast_result, expected, rtol=1e-3, atol=1e-6, err_msg=peer_code)
