"""PyPI's `survival` on an effect that is a spline in time."""

import numpy as np


def prepare_time_transform(formula, columns, times, basis):
    """`basis` has the spline's columns at each of the sorted `times`."""
    import pandas as pd
    from survival import coxph

    def multiply_by_basis(x, t, *_):
        return np.asarray(x)[:, None] * basis[np.searchsorted(times, np.asarray(t) * (1 - 1e-7))]

    table = pd.DataFrame(columns)
    return lambda: coxph(formula, data=table, tt=multiply_by_basis).coefficients
