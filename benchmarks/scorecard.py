"""The manual's table on speed: each job that users choose outlast for, beside its fastest peer."""

import warnings
from functools import partial

from . import multistate_speed, state_probabilities
from .comparison import find_fastest_peer
from .jobs import commands, cox, deep, metrics, predictions, recurrent_events, regressions, splines, survival_models
from .reporting import format_duration, format_size, format_speedup, print_header, print_row
from .timing import time_fastest

MIN_SPEEDUP = 2
MIN_PEER_TIMEOUT = 10.0  # seconds
DEFAULT = {"correction": "auto"}

# A title, a function that builds the comparison, and its arguments. JAX comes last, since it is not fork-safe.
JOBS = (
    ("Cox", partial(cox.build_right_censored, **DEFAULT), (500, 10)),
    ("Cox", partial(cox.build_right_censored, **DEFAULT), (50_000, 20)),
    ("Cox", partial(cox.build_right_censored, **DEFAULT), (500_000, 20)),
    ("Cox", partial(cox.build_right_censored, **DEFAULT), (3000, 600)),
    ("Cox, `correction=None`", cox.build_right_censored, (500, 10)),
    ("Cox, `correction=None`", cox.build_right_censored, (3000, 600)),
    ("Cox, start-stop rows", partial(cox.build_start_stop, **DEFAULT), (30_000,)),
    ("Cox, weights and clusters", partial(cox.build_clusters, **DEFAULT), (30_000,)),
    ("Cox, 30% missing", partial(cox.build_missing, **DEFAULT), (5000,)),
    ("Tuned lasso Cox", partial(regressions.build_tuned, penalty="lasso"), (400, 5000)),
    ("Tuned ridge Cox", partial(regressions.build_tuned, penalty="ridge"), (400, 5000)),
    ("Logistic", partial(regressions.build_regression, "logistic", "auto"), (30_000,)),
    ("Weibull", partial(survival_models.build_weibull, **DEFAULT), (30_000,)),
    ("Fine-Gray", partial(survival_models.build_fine_gray, **DEFAULT), (50_000,)),
    ("Gamma frailty", partial(survival_models.build_frailty, **DEFAULT), (3000,)),
    ("Kaplan-Meier", survival_models.build_kaplan_meier, (30_000,)),
    ("Log-rank test", survival_models.build_log_rank, (30_000,)),
    ("Start-stop rows from long tables", recurrent_events.build_rows, (30_000, 8)),
    ("State probabilities with errors", state_probabilities.build_curves, (30_000,)),
    ("Multi-state Cox", partial(multistate_speed.build_fit, **DEFAULT), (30_000,)),
    ("Mean cumulative count", recurrent_events.build_mean_count, (30_000,)),
    ("Cox with a spline in time", splines.build_time_spline, (30_000, "tied")),
    ("Cox curves", predictions.build_curves, (100_000,)),
    ("Harrell's concordance", metrics.build_concordance, (30_000,)),
    ("`outlast fit`", commands.build_fit, (500,)),
    ("`outlast fit`", commands.build_fit, (20_000,)),
    ("`DeepSurvival`", partial(deep.build_fit, "DeepSurvival"), (30_000,)),
)


def run(options, checker):
    """--only is matched against the job."""
    warnings.simplefilter("ignore")
    print_header("Job", "Size", "outlast", "Fastest peer", "Its time", "Times faster")
    for title, build_comparison, size in JOBS:
        if not options.is_selected(title):
            continue
        comparison = build_comparison(*size)
        comparison.run_outlast()  # compiles and imports
        seconds = time_fastest(comparison.run_outlast).seconds
        cells = [""] * 3
        if fastest := find_fastest_peer(comparison, max(MIN_PEER_TIMEOUT, 1.1 * MIN_SPEEDUP * seconds)):
            name, peer = fastest
            prefix, ratio = "over " if peer.result is None else "", peer.seconds / seconds
            speedup = checker.check(prefix + format_speedup(ratio), ratio >= MIN_SPEEDUP)
            cells = name, prefix + format_duration(peer.seconds), speedup
        print_row(title, format_size(size), format_duration(seconds), *cells)
