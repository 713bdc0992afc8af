"""Every estimator, prediction, metric and command beside its fastest peer, at three sizes. The jobs are in `jobs/`."""

import warnings

import numpy as np

from .comparison import find_fastest_peer
from .jobs import SECTIONS
from .reporting import format_duration, format_size, format_speedup, print_header, print_row
from .timing import time_fastest

PEER_COLUMNS = ("Fastest peer", "Its time", "Times faster", "Target", "Difference")
MIN_PEER_TIMEOUT = 20.0  # seconds
MAX_TIME_GROWTH = 13  # for ten times the rows
MAX_MEMORY_GROWTH = 10


def run(options, checker):
    """--only is matched against "section: job"."""
    warnings.simplefilter("ignore")
    for section, jobs in SECTIONS.items():
        selected_jobs = [job for job in jobs if options.is_selected(f"{section}: {job.title}")]
        if selected_jobs:
            print(f"\n### {section}\n")
            print_header("Job", "Size", "Time", "Memory", *PEER_COLUMNS, "Growth")
        for job in selected_jobs:
            run_job(job, checker)


def run_job(job, checker):
    targets = job.targets if isinstance(job.targets, tuple) else (job.targets,) * len(job.sizes)
    costs = []
    for index, (size, target) in enumerate(zip(job.sizes, targets, strict=True)):
        shape = size if isinstance(size, tuple) else (size,)
        comparison = job.build_comparison(*shape)
        if index == 0:
            comparison.run_outlast()  # compiles and imports
        peak = comparison.measure_peak_bytes(comparison.run_outlast)
        timing = time_fastest(comparison.run_outlast)
        costs.append((timing.seconds, peak))
        cells = job.title if index == 0 else "", format_size(shape), format_duration(timing.seconds), format_bytes(peak)
        print_row(*cells, *compare_with_peer(comparison, timing, target, checker), check_growth(job, costs, checker))


def compare_with_peer(comparison, timing, target, checker):
    fastest = find_fastest_peer(comparison, max(MIN_PEER_TIMEOUT, 1.1 * (target or 0) * timing.seconds))
    if fastest is None:
        return [""] * len(PEER_COLUMNS)
    name, peer = fastest
    ratio = peer.seconds / timing.seconds
    prefix = "over " if peer.result is None else ""
    speed_up = checker.check(prefix + format_speedup(ratio), ratio >= (target or 0))
    agreement = ""
    if peer.result is not None and comparison.tolerance is not None:
        actual, expected = (np.ravel(np.asarray(result, dtype=float)) for result in (timing.result, peer.result))
        difference = np.abs(actual - expected).max() / np.abs(expected).max()
        agreement = checker.check(f"{difference:.0e}" if difference else "0", difference <= comparison.tolerance)
    return name, prefix + format_duration(peer.seconds), speed_up, target or "", agreement


def check_growth(job, costs, checker):
    """Return the ratios of time and of memory between the third size and the second."""
    if len(costs) < 3:
        return ""
    if job.complexity != "linear":
        return job.complexity
    time, memory = np.divide(costs[2], np.maximum(costs[1], 1e-9)).round(1)
    return f"{checker.check(time, time <= MAX_TIME_GROWTH)}, {checker.check(memory, memory <= MAX_MEMORY_GROWTH)}"


def format_bytes(size):
    return f"{size / 1e9:.2g} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.2g} MB"
