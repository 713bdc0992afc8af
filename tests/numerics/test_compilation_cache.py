"""After an upgrade, results come from the new code, even where the caller's own source file is unchanged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import outlast as ol

SCRIPT = "import outlast as ol; print(ol.KaplanMeier().fit(ol.Outcome([1, 2], [1, 0])).survival(1)[0])"


def test_changed_helper_is_recompiled_and_unrelated_functions_are_not(tmp_path):
    package = shutil.copytree(Path(ol.__file__).parent, tmp_path / "outlast")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    environment.pop("NUMBA_CACHE_DIR", None)

    def run_script():
        result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        *log_lines, survival = result.stdout.splitlines()
        return float(survival), *(sum(f"data {verb}" in line for line in log_lines) for verb in ("saved", "loaded"))

    assert run_script()[0] == pytest.approx(0.5)
    (helper_path,) = (path for path in package.rglob("*.py") if "def log1p(" in path.read_text())
    helper_path.write_text(helper_path.read_text() + "\n_LOG_2 *= 2\n")  # log1p(1) is now log(4)
    survival, saved_count, loaded_count = run_script()
    assert survival == pytest.approx(0.25)
    assert saved_count > 0
    assert loaded_count > 0
    assert run_script()[:2] == (pytest.approx(0.25), 0)
