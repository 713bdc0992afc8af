"""Curves without covariates, competing risks, parametric, interval, frailty, cure and latent-class models.

The regressions are maximum-likelihood fits, with standard errors.
"""

from functools import partial

import numpy as np

import outlast as ol
from outlast.simulate import extended as simulate

from ..comparison import Comparison, IsolatedPeer, Job, PythonPeer, RPeer
from ..isolated import jobs as peer_jobs
from ..isolated import survival_jobs
from .data import COEF, MEDIUM_SIZES, SIZES, SMALL_SIZES, simulate_study, to_frame

QUERY_TIME = 0.3  # at which curves are compared


def build_kaplan_meier(row_count):
    _, time, event = simulate_study(row_count, 1)
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_kaplan_meier, time, event, QUERY_TIME),
        "scikit-survival": IsolatedPeer("sksurv", peer_jobs.prepare_sksurv_kaplan_meier, time, event, QUERY_TIME),
        "R survival": RPeer(f"k <- survfit(Surv(t, e) ~ 1); k$surv[findInterval({QUERY_TIME}, k$time)]"),
    }
    table = to_frame([], t=time, e=event)
    return Comparison(lambda: ol.KaplanMeier().fit(ol.Outcome(time, event)).survival([QUERY_TIME]), peers, table)


def build_log_rank(row_count):
    study = simulate_study(row_count, 1)
    group = np.digitize(study.X[:, 0], [-0.5, 0.5]).astype(np.int32)
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_log_rank, study.time, study.event, group),
        "R survival": RPeer("survdiff(Surv(t, e) ~ g)$chisq"),
    }
    return Comparison(lambda: ol.logrank(study.to_outcome(), group).statistic, peers, study.to_table(g=group))


def simulate_competing(row_count, coef=COEF):
    X, y = simulate.competing_study(row_count, [coef, -coef])
    return X, y.time, y.cause, to_frame(X, t=y.time, e=y.cause)


def build_aalen_johansen(row_count):
    _, time, cause, table = simulate_competing(row_count, COEF[:1])
    peers = {
        "comprisk": IsolatedPeer("comprisk", peer_jobs.prepare_comprisk_incidence, time, cause, QUERY_TIME),
        "scikit-survival": IsolatedPeer("sksurv", peer_jobs.prepare_sksurv_incidence, time, cause, QUERY_TIME),
        "R cmprsk": RPeer(f"timepoints(cuminc(t, e), {QUERY_TIME})$est[1]", "cmprsk"),
    }

    def estimate_incidence():
        return ol.AalenJohansen().fit(ol.Outcome.competing(time, cause)).cumulative_incidence([QUERY_TIME], 1)

    return Comparison(estimate_incidence, peers, table)


def build_gray_test(row_count):
    X, time, cause, table = simulate_competing(row_count, COEF[:1])
    group = X[:, 0] > 0
    peers = {
        "R cmprsk": RPeer("cuminc(t, e, X > 0)$Tests[, 1]", "cmprsk"),
        "comprisk": IsolatedPeer("comprisk", peer_jobs.prepare_comprisk_gray_test, time, cause, group),
    }
    return Comparison(lambda: ol.gray_test(ol.Outcome.competing(time, cause), group)["statistic"], peers, table)


def build_fit(model, X, get_outcome, peers, table=None, tolerance=1e-4, **roles):
    tolerance = None if model.correction else tolerance
    return Comparison(lambda: model.fit(X, get_outcome(), **roles).coef_, peers, table, tolerance)


def build_cause_specific(row_count, correction=None):
    X, time, cause, table = simulate_competing(row_count)
    events = [(cause == k).astype(np.int32) for k in (1, 2)]
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_cause_specific_fit, X, time, events),
        "R survival": RPeer("sapply(1:2, function(k) coef(coxph(Surv(t, e == k) ~ X)))"),
    }
    model = ol.CauseSpecificCox(correction=correction)
    return build_fit(model, X, partial(ol.Outcome.competing, time, cause), peers, table)


def build_fine_gray(row_count, correction=None):
    X, y = simulate.subdistribution_study(row_count, COEF)
    peers = {
        "R mets": RPeer("coef(cifreg(Event(t, e) ~ X, d, cause = 1, propodds = NULL))", "mets"),
        "comprisk": IsolatedPeer("comprisk", peer_jobs.prepare_comprisk_fine_gray, X, y.time, y.cause),
        "R cmprsk": RPeer("crr(t, e, X)$coef", "cmprsk"),
    }
    get_outcome = partial(ol.Outcome.competing, y.time, y.cause)
    return build_fit(ol.FineGray(correction=correction), X, get_outcome, peers, to_frame(X, t=y.time, e=y.cause), 1e-3)


def build_weibull(row_count, correction=None):
    study = simulate_study(row_count, 10)
    peers = {
        "survival": IsolatedPeer("survival", survival_jobs.prepare_weibull_fit, *study),
        "R survival": RPeer("coef(survreg(Surv(t, e) ~ X))[-1]"),
    }
    return build_fit(ol.Parametric(correction=correction), study.X, study.to_outcome, peers, study.to_table())


def simulate_visits(row_count):
    X, y = simulate.visited_study(row_count, COEF)
    codes = np.where(y.event, np.where(y.lower > 0, 2, -1), 1)
    return X, y, np.c_[np.where(codes == 2, y.lower, y.time), y.time], codes


def build_turnbull(row_count):
    """The peer's EM stops before it converges."""
    _, y, ends, codes = simulate_visits(row_count)
    peer = PythonPeer("surpyval", lambda api: api.Turnbull.fit(ends, codes, turnbull_estimator="Kaplan-Meier").sf(1))
    return Comparison(lambda: ol.Turnbull().fit(y).survival([1.0]), {"surpyval": peer}, tolerance=0.05)


def build_interval_cox(row_count, correction=None):
    X, y, ends, codes = simulate_visits(row_count)

    def fit_with_surpyval(api):
        fit = api.IntervalCoxPH.fit(ends, X, codes)
        fit.standard_errors()
        return fit.beta

    peers = {"surpyval": PythonPeer("surpyval", fit_with_surpyval)}
    return build_fit(ol.Cox(correction=correction), X, lambda: y, peers, tolerance=0.02)


def build_frailty(row_count, correction=None):
    X, y, cluster = simulate.frailty_study(row_count // 5, 5, COEF)
    peers = {
        "R survival": RPeer("coef(coxph(Surv(t, e) ~ X + frailty(g)))"),
        "surpyval": PythonPeer("surpyval", lambda api: api.CoxFrailty.fit(y.time, X, 1 - y.event, groups=cluster).beta),
    }
    table = to_frame(X, t=y.time, e=y.event, g=cluster)
    return build_fit(ol.FrailtyCox(correction=correction), X, lambda: y, peers, table, 0.02, cluster=cluster)


def build_cure(row_count, correction=None):
    """No semiparametric peer installs, so the nearest is a cure model with a Weibull baseline."""
    X, y = simulate.cure_study(row_count, COEF, COEF, follow_up=100)
    peer = PythonPeer("surpyval", lambda api: api.WeibullMixtureCure.fit(y.time, X, 1 - y.event).params)
    return build_fit(ol.CureCox(correction=correction), X, lambda: y, {"surpyval, Weibull": peer}, tolerance=None)


def build_two_classes(row_count, correction=None):
    X, y, _ = simulate.class_study(row_count, [COEF, -COEF])
    return build_fit(ol.LatentClassCox(2, correction=correction), X, lambda: y, {})


REGRESSIONS = {
    "Cause-specific Cox": (build_cause_specific, SIZES),
    "Fine-Gray": (build_fine_gray, MEDIUM_SIZES),
    "Weibull": (build_weibull, SIZES),
    "Interval Cox": (build_interval_cox, SMALL_SIZES),
    "Gamma frailty": (build_frailty, SMALL_SIZES),
    "Cure": (build_cure, SMALL_SIZES),
    "Two latent classes": (build_two_classes, SMALL_SIZES),
}
JOBS = [
    Job("Kaplan-Meier", build_kaplan_meier, SIZES),
    Job("Log-rank test", build_log_rank, SIZES),
    Job("Aalen-Johansen", build_aalen_johansen, SIZES),
    Job("Gray's test", build_gray_test, SIZES),
    Job("Turnbull", build_turnbull, (300, 3000, 30_000)),
    *(Job(title, build, sizes) for title, (build, sizes) in REGRESSIONS.items()),
    *(
        Job(f"{title}, corrected", partial(build, correction="auto"), (1000,), None)
        for title, (build, _) in REGRESSIONS.items()
    ),
]
