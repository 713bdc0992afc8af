"""Tuned penalties, screening, the other families, and the coupling models."""

from functools import partial

import numpy as np

import outlast as ol

from ..comparison import AdeliePeer, Comparison, IsolatedPeer, Job, PythonPeer, RPeer
from ..isolated import survival_jobs
from .data import MEDIUM_SIZES, SIZES, simulate_alignment, simulate_study, to_frame

GENOMIC_SIZES = ((100, 500), (400, 5000), (3000, 600))


def build_tuned(row_count, width, penalty):
    """Each library tunes by its default method, so the fits differ. Paths are compared in `paths`."""
    study = ol.simulate.cox_study(row_count, width, effects=20, signal=1.5, random_state=row_count)
    X, y = study.X, study.y
    l1_ratio = int(penalty == "lasso")
    data = "d[:-2].T, adelie.glm.cox(np.zeros(d.shape[1]), d[-2], d[-1])"
    peers = {
        "adelie": AdeliePeer(f"adelie.cv_grpnet({data}, alpha={l1_ratio}, intercept=False, progress_bar=False)"),
        "glmnet": RPeer(f"cv.glmnet(X, survival::Surv(t, e), family = 'cox', alpha = {l1_ratio})$lambda.min", "glmnet"),
    }
    return Comparison(lambda: ol.Cox(penalty=penalty).fit(X, y).coef_, peers, to_frame(X, t=y.time, e=y.event), None)


def build_very_wide(row_count, width, penalty):
    study = ol.simulate.cox_study(row_count, width, effects=10, signal=1.5)
    return Comparison(lambda: ol.Cox(penalty=penalty).fit(study.X, study.y).summary())


def build_theory(family):
    options = {"cox": {"censoring": 0.5}, "logistic": {"signal": 5**0.5}}.get(family, {})
    return Comparison(lambda: ol.replica.solve(family, 0.2, **options))


def build_screen(row_count, width):
    """The R peer skips the formula interface, and calls the compiled fit directly."""
    study = simulate_study(row_count, width)
    fit = "coxph.fit(X[, j, drop = FALSE], y, NULL, NULL, NULL, control, NULL, 'efron', NULL, FALSE)$coefficients"
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_screen, *study),
        "R survival": RPeer(f"y <- Surv(t, e); control <- coxph.control(); sapply(1:ncol(X), function(j) {fit})"),
    }
    names = [f"x{j}" for j in range(width)]
    return Comparison(lambda: ol.screen(study.X, study.to_outcome())["coef"][names], peers, study.to_table())


def build_regression(family, correction, row_count):
    """With standard errors, which scikit-learn does not give."""
    study = ol.simulate.regression_study(family, row_count, 15, random_state=row_count)
    X, y = study.X, np.asarray(study.y, dtype=float)
    design = np.c_[np.ones(row_count), X]

    def fit_with_statsmodels(api):
        fit = api.Logit(y, design).fit(disp=0) if family == "logistic" else api.OLS(y, design).fit()
        return (fit.bse, fit.params[1:])[1]  # `bse` is computed on access

    estimator = partial(ol.Ordinal, link="logit") if family == "ordinal" else getattr(ol, family.title())
    peers = {} if family == "ordinal" else {"statsmodels": PythonPeer("statsmodels.api", fit_with_statsmodels)}
    peers |= {
        "logistic": {"R glm": RPeer("coef(summary(glm(y ~ X, binomial)))[-1, 1]", "stats")},
        "linear": {"R lm": RPeer("coef(summary(lm(y ~ X)))[-1, 1]", "stats")},
        "ordinal": {"R MASS": RPeer("coef(polr(factor(y) ~ X, Hess = TRUE))", "MASS")},
    }[family]
    table = to_frame(X, y=y)
    tolerance = None if correction else 1e-3
    return Comparison(lambda: estimator(correction=correction).fit(X, y).coef_[-15:], peers, table, tolerance)


def build_ising(row_count, correction=None):
    """50 spins. scikit-learn fits them one by one, with a penalty of its own."""
    rng = np.random.default_rng(0)
    J = np.triu(rng.normal(0, 0.25, (50, 50)) * (rng.random((50, 50)) < 0.1), 1)
    spins = ol.Ising.from_parameters(J + J.T).sample(row_count)

    def fit_each_site(peer):
        return [peer.LogisticRegression(C=4).fit(np.delete(spins, i, axis=1), spins[:, i]).coef_ for i in range(50)]

    peers = {"scikit-learn": PythonPeer("sklearn.linear_model", fit_each_site)}
    return Comparison(lambda: ol.Ising(correction=correction).fit(spins).couplings_, peers, tolerance=None)


def build_potts(row_count):
    """Its peers are timed to a given precision, in `couplings`."""
    sequences = simulate_alignment(row_count)
    return Comparison(lambda: ol.Potts().fit(sequences).contact_scores())


JOBS = [
    Job("Tuned ridge Cox", partial(build_tuned, penalty="ridge"), GENOMIC_SIZES, 10, "N p min(N, p)"),
    Job("Tuned lasso Cox", partial(build_tuned, penalty="lasso"), GENOMIC_SIZES, 2, "N p per step"),
    Job("Tuned ridge Cox, very wide", partial(build_very_wide, penalty="ridge"), ((500, 100_000),)),
    Job("Default Cox, very wide", partial(build_very_wide, penalty="auto"), ((400, 5000), (500, 100_000))),
    Job("Tuned lasso Cox, very wide", partial(build_very_wide, penalty="lasso"), ((500, 100_000),)),
    Job("`replica.solve`", build_theory, ("cox", "logistic", "ordinal"), complexity=""),
    Job("Screen, one covariate at a time", build_screen, ((200, 100), (400, 2000), (4000, 2000))),
    *(
        Job(family.title() + suffix, partial(build_regression, family, correction), sizes, target)
        for family, sizes in (("logistic", SIZES), ("linear", SIZES), ("ordinal", MEDIUM_SIZES))
        for suffix, correction, target in (("", None, 2), (", corrected", "auto", None))
    ),
    Job("Ising", build_ising, (300, 2000, 20_000), (5, 2, 2)),
    Job("Ising, corrected", partial(build_ising, correction="auto"), (300, 2000, 20_000), None),
    Job("Potts", build_potts, (300, 2000, 20_000), complexity="N² to weight the sequences"),
]
