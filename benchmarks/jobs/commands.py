"""Whole processes, from the shell. Memory is the process's peak resident size, and a peer is a script."""

import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..comparison import Comparison, Job
from ..timing import Timing, time_fastest
from .data import SMALL_SIZES, simulate_alignment, simulate_study

SIZES = (500, 20_000, 200_000)
FIT = "fit {table} --time t --event e"
PREDICT = "predict model.outlast {table} --times 0.5,1 --out p.csv"
COMPARE = "compare {table} --time t --event e --model cox --model textbook"
SCREEN = "screen {table} --time t --event e"
LIFELINES_READ = "import pandas as pd; from lifelines import CoxPHFitter; d = pd.read_csv('{table}'); "
LIFELINES_FIT = LIFELINES_READ + "f = CoxPHFitter().fit(d, 't', 'e'); "
LIFELINES_SUMMARY = LIFELINES_FIT + "f.print_summary()"
LIFELINES_PREDICT = f"""{LIFELINES_READ}f = pd.read_pickle('lifelines.pickle')
parts = f.predict_log_partial_hazard(d), f.predict_median(d), f.predict_survival_function(d, [0.5, 1]).T
pd.concat(parts, axis=1).to_csv('p.csv')"""
# A forked process inherits its parent's peak memory, so a small intermediate process starts the measured one.
PRINT_PEAK = (
    "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
)
REPEAT_COUNT = 3


@cache
def get_working_directory():
    return tempfile.TemporaryDirectory()


def run_python(*arguments, is_first_run=False):
    """With `is_first_run`, numba's cache is empty. The argument {new} is replaced by a path that does not exist."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *(Path(directory, "new") if value == "{new}" else value for value in arguments)]
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
        if is_first_run:
            environment["NUMBA_CACHE_DIR"] = directory
        working_directory = get_working_directory().name
        return subprocess.check_output(command, cwd=working_directory, env=environment, stderr=subprocess.PIPE)


class ScriptPeer(NamedTuple):
    source: str
    package: str = "lifelines"

    def time(self, table, timeout):
        if not find_spec(self.package):
            return None
        run_script = partial(run_python, "-c", self.source)
        seconds = [time_fastest(run_script).seconds]
        if seconds[0] < timeout / 4:
            seconds += [time_fastest(run_script).seconds for _ in range(REPEAT_COUNT - 1)]
        return Timing(min(seconds), ())


def build_process(arguments, peers=frozendict(), is_first_run=False):
    run = partial(run_python, is_first_run=is_first_run)

    def measure_peak_bytes(_):
        return 1024 * int(run("-c", PRINT_PEAK, sys.executable, *arguments).split()[-1])

    return Comparison(partial(run, *arguments), peers, tolerance=None, measure_peak_bytes=measure_peak_bytes)


def split_command(line):
    return ["-m", "outlast", *line.split()]


@cache
def write_table(row_count, width=10):
    name = f"{row_count}-{width}.csv"
    simulate_study(row_count, width).to_table().to_csv(Path(get_working_directory().name, name), index=False)
    return name


@cache
def write_models():
    run_python(*split_command(FIT.format(table=write_table(500))), "--out", "model.outlast")
    if find_spec("lifelines"):
        run_python("-c", LIFELINES_FIT.format(table=write_table(500)) + "pd.to_pickle(f, 'lifelines.pickle')")


def build_table_command(line, *shape, script=None, is_first_run=False):
    write_models()
    table = write_table(*shape)
    peers = {"lifelines script": ScriptPeer(script.format(table=table))} if script else {}
    return build_process(split_command(line.format(table=table)), peers, is_first_run)


def build_startup(arguments, _):
    return build_process(arguments, {"`import pandas`": ScriptPeer("import pandas", "pandas")})


def build_command(line, size):
    return build_process(split_command(line.format(size=size)))


def build_cohort(patient_count):
    run_python(*split_command(f"simulate hospital --patients {patient_count} --out records{patient_count}"))
    return build_command("cohort records{size} --outcome chd --out {{new}}", patient_count)


def build_contacts(row_count):
    records = (f">s{index}\n{sequence}\n" for index, sequence in enumerate(simulate_alignment(row_count)))
    Path(get_working_directory().name, "family.fasta").write_text("".join(records))
    return build_process(split_command("contacts family.fasta"))


build_fit = partial(build_table_command, FIT, script=LIFELINES_SUMMARY)
build_hospital = partial(build_command, "simulate hospital --patients {size} --out {{new}}")
JOBS = [
    Job("`import outlast`", partial(build_startup, ["-c", "import outlast"]), ("",), 1),
    Job("`outlast --help`", partial(build_startup, split_command("--help")), ("",), 1),
    Job("`fit`", build_fit, SIZES, (1, 2, 2)),
    Job("`fit`, first run after installing", partial(build_fit, is_first_run=True), (500,), 0.2),
    Job("`fit --report`", partial(build_table_command, FIT + " --report page.html"), (500, 5000, 50_000)),
    Job("`predict`", partial(build_table_command, PREDICT, script=LIFELINES_PREDICT), SIZES, (1, 2, 2)),
    Job("`fit --model deep`", partial(build_table_command, FIT + " --model deep"), SMALL_SIZES, 2, "N per epoch"),
    Job("`evaluate`", partial(build_table_command, "evaluate model.outlast {table}"), SIZES),
    Job("`compare`", partial(build_table_command, COMPARE), (500, 5000, 50_000)),
    Job("`screen`", partial(build_table_command, SCREEN), ((200, 100), (400, 1000), (4000, 1000))),
    Job("`plan`", partial(build_command, "plan --covariates 100 --censoring 0.4 --effect 0.3"), ("",)),
    Job("`demo`", partial(build_command, "demo"), ("",)),
    Job("`simulate hospital`", build_hospital, (500, 3000, 30_000)),
    Job("`cohort`", build_cohort, (500, 3000, 30_000)),
    Job("`contacts`", build_contacts, (300, 1000, 10_000), complexity="N² to weight the sequences"),
]
