"""A new user's first commands, for .ci/installs to run in an empty directory. It touches every dependency."""

import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, assert_type

import pandas as pd  # type: ignore[import-untyped]

import outlast as ol

STUDY = "--time months --event died"
COMMANDS = [
    "demo",
    f"fit outlast-demo.csv {STUDY} --formula 'ns(x1, 3) + x2 * x3' --out cox.outlast --summary summary.xlsx",
    f"fit stata.dta {STUDY} --summary summary.docx",
    f"fit outlast-demo.csv {STUDY} --model deep --out deep.outlast",
    "predict deep.outlast outlast-demo.csv --times 12,24 --out risks.parquet",
    "simulate hospital --patients 600 --out records",
    "cohort records --outcome chd --landmark first --out cohort",
    "fit cohort --formula 'age + male'",
    "contacts family.fasta --separation 1",
]

Path("family.fasta").write_text("".join(f">{n}\n{row}\n" for n, row in enumerate(["ACDEFG", "CDEFGA", "AEDGFC"] * 9)))
pd.DataFrame({"months": [5, 8, 2, 9, 4, 7], "died": 1, "x": [1, 3, 2, 5, 6, 0]}).to_stata(
    "stata.dta", write_index=False
)
for command in COMMANDS:
    print("outlast", command, flush=True)
    program = Path(sys.executable).with_name("outlast")
    done = subprocess.run([program, *shlex.split(command)], capture_output=True, text=True)
    if done.returncode or not all(line.startswith("Note") for line in done.stderr.splitlines()):
        sys.exit(done.stderr or f"Exit status {done.returncode}")

assert "hazard_ratio" in ol.read_table("summary.xlsx")
assert ol.read_table("risks.parquet")["survival_12"].between(0, 1).all()
assert ol.load("cox.outlast").__class__ is ol.Cox
ol.write_table(ol.load("cox.outlast").summary(), "summary.md")
study = ol.simulate.cox_study(200, 5)
ol.Cox(correction="bootstrap", n_jobs=2).fit(study.X, study.y)
for name in ("adbc_driver_postgresql.dbapi", "bed_reader", "lightgbm"):  # their compiled libraries must load
    import_module(name)

# These fail under mypy if the types do not reach a user's program through the lazy imports.
y = assert_type(ol.Outcome([5, 8, 2], [1, 0, 1]), ol.Outcome)
assert_type(ol.KaplanMeier().fit(y), ol.KaplanMeier)
assert_type(ol.Cox(), ol.Cox)
assert_type(ol.metrics.concordance(y, [2, 1, 3]), float)
if TYPE_CHECKING:
    assert ol.Coks  # type: ignore[attr-defined]
