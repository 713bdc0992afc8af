"""PyPI's `survival` on event histories. Each `prepare_` function sets up off the clock, and returns the timed call."""

import numpy as np

from .jobs import read_step_function


def prepare_tmerge(subjects, visits, names):
    """Return the number of rows, and the sum of each of the variables `names` over them."""
    from survival import event, tdc, tmerge

    subjects, visits = ({name: values.tolist() for name, values in table.items()} for table in (subjects, visits))

    def merge_tables():
        rows = tmerge(subjects, subjects, id="id", died=event("futime", "status"))
        rows = tmerge(rows, visits, id="id", **{name: tdc("day", name) for name in names}).columns
        return [len(rows["id"]), *(sum(rows[name]) for name in names)]

    return merge_tables


def prepare_mean_count(subject, start, stop, status, query_time):
    from survival.surv_analysis import survfitkm

    subject = subject.tolist()

    def estimate_count():
        fit = survfitkm(stop, status, start, id=subject, robust=True)
        return [read_step_function(np.asarray(fit.time), values, query_time) for values in (fit.cumhaz, fit.std_chaz)]

    return estimate_count


def prepare_robust_score_test(columns):
    import pandas as pd
    from survival import coxph

    table = pd.DataFrame(columns)
    formula = "Surv(start, stop, status) ~ arm + cluster(id)"
    return lambda: coxph(formula, data=table, ties="breslow", iter_max=0).rscore
