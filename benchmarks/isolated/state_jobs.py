"""Multi-state curves in PyPI's `survival`. Each `prepare_` function returns the timed call."""

from functools import partial

import numpy as np


def prepare_fit(columns, **options):
    import pandas as pd
    from survival import survfit

    table = pd.DataFrame(columns).astype({"to": "category"})
    return partial(survfit, "Surv(start, stop, to) ~ 1", data=table, id=table["id"], **options)


def prepare_curves(columns, times):
    fit = prepare_fit(columns)

    def estimate_curves():
        curves = fit()
        index = np.searchsorted(curves.time, times[1], side="right") - 1
        return [curves.pstate[index], curves.std_err[index]]

    return estimate_curves


def prepare_pseudo_values(columns, times):
    from survival import pseudo

    fit = prepare_fit(columns, se_fit=False)
    return lambda: np.asarray(pseudo(fit(), list(times))[:10])[:, 1].T


def prepare_cox_fit(columns, formula):
    import pandas as pd
    from survival import coxph

    table = pd.DataFrame(columns).astype({"to": "category"})
    return partial(coxph, formula, data=table, id=table["id"], ties="breslow")


def prepare_cox_coefficients(columns, formula):
    fit = prepare_cox_fit(columns, formula)
    return lambda: np.asarray(fit().coefficients)


def prepare_cox_prediction(columns, formula, row_count, times):
    import pandas as pd
    from survival import survfit

    model, rows = prepare_cox_fit(columns, formula)(), pd.DataFrame(columns)[:row_count]

    def predict_states():
        curves = survfit(model, newdata=rows)
        return curves.pstate[np.searchsorted(curves.time, times, side="right") - 1].swapaxes(0, 1)

    return predict_states
