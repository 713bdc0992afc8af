"""The validity bands on the designs of real studies, for each regression, beside maximum likelihood."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import expit, ndtr

from . import simulation
from .covariates import draw_log_normal, draw_normal, draw_zero_inflated
from .outcome_families import FAMILIES
from .reporting import print_header, print_row

BANDS = {metric: simulation.BANDS[metric] for metric in ("slope", "false 5%", "coverage", "calibration")}
TEST_EVENT_COUNT = 100


def draw_biomarker(rng, row_count, width):
    """The first covariate is exp(1.5 z), and the others are normal."""
    X = draw_normal(rng, row_count, width)
    X[:, 0] = np.exp(1.5 * X[:, 0])
    return X


def sample_all(rng, X, is_case):
    """Like each function below, return the observed row indices, the covariates, and keyword arguments of `fit`."""
    return np.arange(len(X)), X, {}


def sample_case_cohort(rng, X, is_case):
    """All cases, and 3% of the other rows."""
    rows = np.flatnonzero(is_case | (rng.random(len(X)) < 0.03))
    return rows, X, {"sample_weight": np.where(is_case[rows], 1, 1 / 0.03)}


def sample_with_known_probability(rng, X, is_case):
    """Inclusion depends on a covariate and on the outcome."""
    probability = 0.1 + 0.8 * expit(X[:, 0] + is_case - 1)
    rows = np.flatnonzero(rng.random(len(X)) < probability)
    return rows, X, {"sample_weight": 1 / probability[rows]}


def mask_at_random(rng, X, is_case, probability=0.4):
    """The first covariate is missing with `probability`."""
    X = X.copy()
    X[rng.random(len(X)) < probability, 0] = np.nan
    return np.arange(len(X)), X, {}


def mask_by_outcome(rng, X, is_case):
    return mask_at_random(rng, X, is_case, np.where(is_case, 0.55, 0.15))


@dataclass(frozen=True)
class Design:
    """`effects` are the first coefficients; the others are zero. Clusters share half of each variance."""

    row_count: int
    width: int
    effects: tuple
    event_rate: float = 0.6
    draw_covariates: Callable = draw_normal
    observe: Callable = sample_all
    cluster_size: int = 1
    study_count: int = 200
    excluded: tuple = ()

    def draw_study(self, family, rng):
        """Return the true coefficients, the arguments of `fit`, and the test rows' covariates and outcome."""
        total_count = self.row_count + int(TEST_EVENT_COUNT / self.event_rate)
        coef = np.r_[self.effects, np.zeros(self.width - len(self.effects))]
        X = self.draw_covariates(rng, total_count, self.width)
        noise = rng.standard_normal(total_count)
        cluster = np.arange(total_count) // self.cluster_size
        if self.cluster_size > 1:
            X = (X + rng.standard_normal(X.shape)[cluster]) / np.sqrt(2)
            noise = (noise + rng.standard_normal(total_count)[cluster]) / np.sqrt(2)
        y, is_case, calibration_y = family.draw_outcome(X @ coef, ndtr(noise), self.event_rate, rng)
        rows, observed, roles = self.observe(rng, X, is_case)
        is_training = rows < self.row_count
        roles = {name: values[is_training] for name, values in roles.items()}
        rows = rows[is_training]
        if self.cluster_size > 1:
            roles["cluster"] = cluster[rows]
        return coef, (observed[rows], y[rows], roles), (X[self.row_count :], calibration_y[self.row_count :])


def split_signal(signal, count):
    """Return `count` effects of equal size that give the predictor the standard deviation abs(`signal`)."""
    return (signal / count**0.5,) * count


DESIGNS = {
    "log-normal, positive effects": Design(400, 10, split_signal(1, 5), draw_covariates=draw_log_normal),
    "log-normal, negative effects": Design(400, 10, split_signal(-1, 5), draw_covariates=draw_log_normal),
    "zero-inflated, positive effects": Design(400, 10, split_signal(1, 5), draw_covariates=draw_zero_inflated),
    "zero-inflated, negative effects": Design(400, 10, split_signal(-1, 5), draw_covariates=draw_zero_inflated),
    "skewed biomarker, 30 events": Design(2000, 5, (-1.0,), 0.015, draw_biomarker, excluded=("Linear",)),
    "1% events": Design(4000, 10, split_signal(1, 5), 0.01, excluded=("Linear",)),
    "case-cohort": Design(10_000, 20, (0.4,) * 5, 0.015, observe=sample_case_cohort, excluded=("Linear",)),
    "inverse-probability weights": Design(900, 20, split_signal(1, 5), observe=sample_with_known_probability),
    "signal 10": Design(1000, 6, split_signal(10, 3)),
    "signal 25": Design(1000, 6, split_signal(25, 3)),
    "dependent clusters": Design(400, 30, split_signal(1, 15), cluster_size=4),
    "one of two covariates missing": Design(400, 2, (1.0,), observe=mask_at_random, study_count=100),
    "missing by outcome": Design(400, 4, (1.0, 0.3), 0.4, observe=mask_by_outcome, study_count=100),
}


def run_study(design_name, family_name, index, seed):
    """Return the metrics of the default fit and of ML (None if infinite), and the test risk scores and outcome."""
    family = FAMILIES[family_name]
    rng = np.random.default_rng([seed, zlib.crc32(design_name.encode()), index])
    coef, (X, y, roles), (test_X, test_y) = DESIGNS[design_name].draw_study(family, rng)
    model = family.estimator().fit(X, y, **roles)
    if family_name == "Cause-specific":
        summary = model.summary().iloc[: len(coef)]
        risk = test_X @ model.model_.predictor.coef[0]  # no public score is on the scale of the cause's log hazard
    else:
        summary = model.summary().iloc[-len(coef) :]
        risk = model.predict(test_X) if family.is_survival else model.prediction_table(test_X).iloc[:, 0].to_numpy()
    if family_name == "Linear":
        limits = summary["ci_lower"], summary["ci_upper"]
    else:
        limits = simulation.compute_log_limits(summary)
    metrics = simulation.compute_metrics(family.sign * coef, summary["coef"], summary["p"], *limits)
    return metrics, simulation.compute_mle_metrics(family.sign * coef, summary), risk, test_y


def run(options, checker):
    """--only is matched against "design: family"."""
    print_header("design", "model", "studies", *BANDS, "ML slope", "ML coverage")
    for (design_name, design), (family_name, family) in product(DESIGNS.items(), FAMILIES.items()):
        if family_name in design.excluded or not options.is_selected(f"{design_name}: {family_name}"):
            continue
        study_count = options.study_count or min(design.study_count, family.max_studies)
        studies = simulation.run_studies(run_study, study_count, options.seed, design_name, family_name)
        metrics, mle_metrics, risks, outcomes = zip(*studies, strict=True)
        estimates = simulation.summarize_metrics(metrics) | {"calibration": family.compute_slope(risks, outcomes)}
        mle = dict.fromkeys(BANDS, (np.nan, np.nan)) | simulation.summarize_metrics(mle_metrics)
        coverage, error = estimates["coverage"]
        is_no_worse = abs(coverage - 0.95) <= abs(mle["coverage"][0] - 0.95) + 2 * error
        cells = simulation.check_estimates(estimates, BANDS, checker)
        cells.append(simulation.format_estimate("slope", *mle["slope"]))
        cells.append(checker.check(simulation.format_estimate("coverage", *mle["coverage"]), is_no_worse))
        print_row(design_name, family_name, study_count, *cells)
