"""A small job imports no slow library that it does not use."""

import subprocess
import sys

import numpy as np

import outlast as ol

SLOW_PACKAGES = ("sklearn", "scipy.stats", "scipy.optimize", "clevercsv", "jax", "matplotlib", "duckdb", "formulaic")


def list_imported_modules(*arguments, directory):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return {line.split("|")[-1].strip() for line in log.splitlines()}


def test_small_fit_imports_no_slow_package_but_the_estimator_base_class(tmp_path):
    study = ol.simulate.cox_study(80, 3)
    values = np.c_[study.X, study.y.time, study.y.event]
    np.savetxt(tmp_path / "a.csv", values, "%g", ",", header="a,b,c,t,e", comments="")
    modules = list_imported_modules("-m", "outlast", "fit", "a.csv", "--time", "t", "--event", "e", directory=tmp_path)
    base_modules = list_imported_modules("-c", "import sklearn.base", directory=tmp_path)
    allowed = {name for name in base_modules if name.startswith("sklearn")}
    assert "numba" in modules
    assert not [name for name in modules - allowed if name.startswith(SLOW_PACKAGES)]
