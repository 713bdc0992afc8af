"""Models of R's `veteran` data, for the tests of terms and partial effects."""

import numpy as np

import outlast as ol

VETERAN = "r_survival/veteran.csv"
AGE_SPLINE = "ns(age, knots=c(55, 64), Boundary.knots=c(40, 72))"
RMS_FORMULA = f"{AGE_SPLINE} * trt + ns(karno, knots=60, Boundary.knots=c(30, 90)) + celltype * prior"


def fit_veteran(table, formula, estimator=ol.Cox, fit=None, **options):
    model = estimator(formula=formula, **{"correction": None} | options)
    return model.fit(table, ol.Outcome(table["time"], table["status"]), **(fit or {}))


def remove_values(table, name, share=0.3):
    return table.assign(**{name: table[name].mask(np.random.default_rng(0).random(len(table)) < share)})
