"""The time of large Cox fits, over a lower bound: the time of their matrix products and of one sort."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np

import outlast as ol
from outlast.numerics import linalg

from .jobs.data import simulate_study
from .reporting import format_duration, print_header, print_row
from .timing import time_fastest, time_once

PRODUCTS = ("matvec", "rmatvec", "compute_gram", "cholesky", "invert_cholesky")


def run(options, checker):
    print_header("ML Cox", "Time", "Products", "Their number", "One sort", "Time over the floor")
    for shape in ((500, 10), (500_000, 20), (3000, 600)):
        measure_fit(simulate_study(*shape))


def measure_fit(study):
    def fit():
        return ol.Cox(correction=None).fit(study.X, study.to_outcome())

    fit()  # compiles
    total, sort = (time_fastest(function).seconds for function in (fit, study.time.argsort))
    runs = [time_products(fit) for _ in range(7)]
    products = np.median(np.sum(runs, axis=1))
    cells = format_duration(total), format_duration(products), len(runs[0]), format_duration(sort)
    print_row(f"{len(study.X):,} x {study.X.shape[1]}", *cells, f"{total / (products + sort):.1f}")


def time_products(fit):
    """Return the seconds of each call that `fit` makes to one of `PRODUCTS`."""
    durations = []

    def record_call(function, *arguments, **keywords):
        seconds, result = time_once(lambda: function(*arguments, **keywords))
        durations.append(seconds)
        return result

    with ExitStack() as stack:
        for name in PRODUCTS:
            stack.enter_context(mock.patch.object(linalg, name, partial(record_call, getattr(linalg, name))))
        fit()
    return durations
