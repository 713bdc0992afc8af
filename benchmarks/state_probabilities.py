"""Aalen-Johansen state probabilities and pseudo-values: coverage in simulations, and speed beside R and PyPI.

--only selects among "coverage", "regression", and names such as "speed: pseudo-values, 30000".
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.linalg import expm

import outlast as ol
from outlast.simulate import illness_death_study

from .comparison import Comparison, IsolatedPeer, RPeer
from .isolated import state_jobs
from .reporting import format_duration, print_header, print_row
from .speed import MAX_TIME_GROWTH
from .timing import time_fastest

ROW_COUNTS, PEER_TIMEOUT, MIN_SPEEDUP = (30_000, 300_000), 5.0, 2
TIMES, START_TIME, COVERAGE_BAND = (0.5, 1.0, 2.0), 0.4, (0.93, 0.97)
GENERATOR = np.array([[-1.5, 1.0, 0.5], [0.0, -1.0, 1.0], [0.0, 0.0, 0.0]])  # of `illness_death_study`
NO_EFFECTS = np.zeros((3, 1))


def compute_truth(state, duration):
    """Return the state probabilities and the mean times after `duration` in a study that starts in `state`."""
    augmented = np.block([[GENERATOR, np.eye(3)], [np.zeros((3, 6))]])
    return np.split(expm(augmented * duration)[state], 2)


def truncate_left(y, rng):
    """Give half of the subjects a later entry, in whichever state they then are."""
    entry = (rng.uniform(0, 1, y.n_subjects) * (rng.random(y.n_subjects) < 0.5))[y.subject]
    return y.replace(entry=np.maximum(y.entry, entry))[y.time > entry * (1 + 1e-6)]


def report_coverage(options, checker):
    study_count, rng = options.study_count or 2000, np.random.default_rng(options.seed)
    later = {"start_time": START_TIME, "start_state": "ill"}
    settings = {"From entry": {}, "Delayed entry": {}, "Weights": {}, "Markov": later}
    settings["Landmark"] = later | {"landmark": True}
    print_header("400 subjects", "Probabilities: lowest, highest", "Mean times: lowest, highest")
    for name, keywords in settings.items():
        state, start = (1, START_TIME) if keywords else (0, 0.0)
        times = start + np.array(TIMES[:2])
        probabilities = np.column_stack([compute_truth(state, time - start)[0] for time in times]).ravel()
        truths, hits = (probabilities, compute_truth(state, times[-1] - start)[1]), [0, 0]
        for _ in range(study_count):
            y = illness_death_study(400, NO_EFFECTS, random_state=rng)[1]
            y = truncate_left(y, rng) if name == "Delayed entry" else y
            weight = rng.uniform(0.2, 3, 400)[y.subject] if name == "Weights" else None
            curve = ol.AalenJohansen(**keywords).fit(y, sample_weight=weight)
            for index, table in enumerate((curve.state_summary(times), curve.time_in_states_summary(times[-1]))):
                hits[index] += (table["ci_lower"].values <= truths[index]) & (truths[index] <= table["ci_upper"].values)
        shares = [count[truth > 1e-12] / study_count for count, truth in zip(hits, truths, strict=True)]
        cells = [", ".join(check_coverage(checker, end(share), study_count) for end in (min, max)) for share in shares]
        print_row(name, *cells)


def check_coverage(checker, share, study_count):
    return checker.check_band(f"{share:.1%}", share, np.sqrt(0.95 * 0.05 / study_count), COVERAGE_BAND)


def report_regression(options, checker):
    """The manual's recipe, for an arm that doubles the hazard of illness. The truth is the difference between arms."""
    study_count, rng = options.study_count or 1000, np.random.default_rng(options.seed)
    coef = [[np.log(2)], [0.0], [0.0]]

    def compute_ill(rate):
        """Return the probability of "ill" at time 1, and the mean time in it, for a hazard of illness of `rate`."""
        total, scale = rate + 0.5, rate / (rate - 0.5)
        return scale * np.array([np.exp(-1) - np.exp(-total), 1 - np.exp(-1) - (1 - np.exp(-total)) / total])

    print_header("400 subjects", "True difference", "Mean estimate", "Coverage")
    for estimand, truth in zip(("probability", "restricted_mean"), compute_ill(2.0) - compute_ill(1.0), strict=True):
        rows = []
        for _ in range(study_count):
            arm = 1.0 * (rng.random((400, 1)) < 0.3)
            y = illness_death_study(arm, coef, follow_up=2.0, random_state=rng)[1]
            pseudo = ol.compute_pseudo_values(y, [1], state="ill", estimand=estimand)[:, 0]
            summary = ol.Linear(correction=None, robust=True).fit(arm, pseudo).summary()
            rows.append(summary.loc["x0", ["coef", "ci_lower", "ci_upper"]].to_numpy(float))
        estimate, lower, upper = np.transpose(rows)
        error = estimate.std() / np.sqrt(study_count)
        mean = checker.check_band(f"{estimate.mean():.4f}", estimate.mean(), error, (truth, truth))
        coverage = check_coverage(checker, np.mean((lower <= truth) & (truth <= upper)), study_count)
        print_row(estimand, f"{truth:.4f}", mean, coverage)


def simulate_rows(row_count, has_ties):
    """Return about `row_count` rows, in which `to` is 0 for censoring. With ties, times are whole days."""
    y = illness_death_study(int(row_count / 1.58), NO_EFFECTS)[1]
    start, stop = y.entry, y.time
    if has_ties:
        start = np.ceil(365 * start)
        stop = np.maximum(np.ceil(365 * stop), start + 1)
    unit = 365.0 if has_ties else 1.0
    table = pd.DataFrame({"id": y.subject, "start": start / unit, "stop": stop / unit, "to": np.maximum(y.to_state, 0)})
    return table.sort_values(["id", "start"], ignore_index=True)


def build_outcome(table):
    return ol.Outcome.from_transitions(table["id"], table["start"], table["stop"], table["to"], censored_value=0)


def estimate_curves(table):
    return ol.AalenJohansen().fit(build_outcome(table)).state_summary(TIMES[1])[["probability", "se"]].to_numpy().T


def estimate_pseudo_values(table):
    """The peers compute those of every state, so this does too."""
    y = build_outcome(table)
    return [ol.compute_pseudo_values(y, TIMES, state=state) for state in y.states][1][:10].T


R_FIT = "survfit(Surv(start, stop, factor(to)) ~ 1, d, id = id"
SPEED_JOBS = {
    "curves": (
        estimate_curves,
        f"f <- {R_FIT}); k <- findInterval({TIMES[1]}, f$time); c(f$pstate[k, ], f$std.err[k, ])",
        state_jobs.prepare_curves,
    ),
    "pseudo-values": (
        estimate_pseudo_values,
        f"pseudo({R_FIT}, se.fit = FALSE, model = TRUE), c{TIMES})[1:10, 2, ]",
        state_jobs.prepare_pseudo_values,
    ),
}


def build_comparison(job, table):
    function, r_call, prepare_peer = SPEED_JOBS[job]
    columns = {name: column.to_numpy() for name, column in table.items()}
    peers = {"R survival": RPeer(r_call), "survival": IsolatedPeer("survival", prepare_peer, columns, TIMES)}
    return Comparison(partial(function, table), peers, table)


def build_curves(row_count):
    """On whole days, where the peers are fastest."""
    return build_comparison(next(iter(SPEED_JOBS)), simulate_rows(row_count, has_ties=True))


def report_speed(options, checker):
    """Each time includes validating the histories."""
    print_header("Job", "Rows", "Time", "R survival", "PyPI survival", "Times faster", "Difference", "Growth")
    for job in SPEED_JOBS:
        for has_ties in (False, True):
            title, seconds = f"{job}{' on days' if has_ties else ''}", []
            for row_count in (count for count in ROW_COUNTS if options.is_selected(f"speed: {title}, {count}")):
                table = simulate_rows(row_count, has_ties)
                comparison = build_comparison(job, table)
                comparison.run_outlast()
                timing = time_fastest(comparison.run_outlast)
                seconds.append(timing.seconds)
                timings = [peer.time(table, PEER_TIMEOUT) for peer in comparison.peers.values()]
                growth = seconds[-1] / seconds[0]
                growth_cell = checker.check(f"{growth:.1f}", growth <= MAX_TIME_GROWTH) if len(seconds) > 1 else ""
                cells = compare_timings(timing, timings, checker)
                print_row(title, f"{len(table):,}", format_duration(timing.seconds), *cells, growth_cell)


def compare_timings(timing, peer_timings, checker):
    """Return each peer's time, the speed-up over the fastest, and the largest difference from a peer's results."""
    cells = [
        ("" if p is None else f"{'over ' if p.result is None else ''}{format_duration(p.seconds)}")
        for p in peer_timings
    ]
    if not (peers := [peer for peer in peer_timings if peer is not None]):
        return *cells, "", ""
    fastest = min(peers, key=lambda peer: peer.seconds)
    speedup, prefix = fastest.seconds / timing.seconds, "over " if fastest.result is None else ""
    differences = [np.abs(timing.result.ravel() - peer.result).max() for peer in peers if peer.result is not None]
    return (
        *cells,
        checker.check(f"{prefix}{speedup:.0f}", speedup >= MIN_SPEEDUP),
        f"{max(differences):.0e}" if differences else "",
    )


def run(options, checker):
    warnings.simplefilter("ignore")
    for name, report in (("coverage", report_coverage), ("regression", report_regression)):
        if options.is_selected(name):
            report(options, checker)
            print()
    report_speed(options, checker)
