"""The rotterdam and gbsg cohorts of R's survival package, with the same columns and time in years."""

import tempfile
from functools import cache
from pathlib import Path

import pandas as pd
from support import TABLE_A, evaluate_in_r

# Defines `r` and `g`. In rotterdam, cause 1 is recurrence and cause 2 is death without it.
R_SETUP = """
r <- with(rotterdam, data.frame(time = ifelse(recur == 1, rtime, dtime) / 365.25, event = pmax(recur, death),
    cause = ifelse(recur == 1, 1, 2 * death), age, size = c("a", "b", "c")[size], grade, nodes, pgr, hormon))
g <- with(gbsg, data.frame(time = rfstime / 365.25, event = status, age,
    size = c("a", "b", "c")[cut(size, c(0, 20, 50, Inf))], grade, nodes, pgr, hormon))
"""
FORMULA = "age + size + grade + log(nodes + 1) + hormon"


@cache
def load_cohorts():
    """Return rotterdam and gbsg. Callers must not modify them."""
    with tempfile.TemporaryDirectory() as directory:
        paths = {name: Path(directory, f"{name}.csv") for name in "rg"}
        writes = [f'write.csv({name}, r"({path})", row.names = FALSE)' for name, path in paths.items()]
        evaluate_in_r(TABLE_A, "\n".join([R_SETUP, *writes]))
        return tuple(pd.read_csv(path) for path in paths.values())


def evaluate_on_cohorts(setup, **expressions):
    return evaluate_in_r(TABLE_A, R_SETUP + setup, **expressions)
