import os
import sys
from types import SimpleNamespace

import matplotlib
import pandas as pd
import pytest
from hypothesis import settings
from support import TABLE_A

from outlast.cli import main

# Workers start after this, and have a core each.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # also the default of n_jobs
matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def close_figures():
    """pyplot keeps every figure, and warns of more than 20."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def table_a():
    """Table A: 16 synthetic rows with 10 events, some of them tied."""
    return pd.read_csv(TABLE_A)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run the command line in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    return run_command
