"""Gibbs sampling, and the ratio of two models' partition functions."""

import numpy as np
from scipy.special import logsumexp

from outlast import progress
from outlast.graphical.parameters import MAX_AUTO_EXACT_STATES, Codes, Parameters
from outlast.numerics.arrays import Matrix, Vector, compiled
from outlast.numerics.parallel import map_in_parallel

DEFAULT_SWEEPS = 100
BLOCK_CHAINS = 64
ANNEALING_RUNS = 128
MIN_ANNEALING_STEPS = 100
MAX_ANNEALING_STEPS = 6400
MAX_LOG_WEIGHT_SD = 1.0  # beyond it, a few runs dominate the mean, and its standard error is underestimated


def sample_gibbs(parameters: Parameters, count: int, sweeps: int, rng: np.random.Generator) -> Codes:
    """Return the final states of `count` independent chains with random initial states."""
    codes = rng.integers(parameters.letter_count, size=(count, parameters.site_count), dtype=np.uint8)
    _run_chains(parameters.fields, parameters.to_matrix(), codes, sweeps, rng)
    return codes


def draw_samples(parameters: Parameters, count: int, rng: np.random.Generator) -> Codes:
    """Sample exactly if the states can be enumerated, and by Gibbs sampling otherwise."""
    if parameters.state_count > MAX_AUTO_EXACT_STATES:
        return sample_gibbs(parameters, count, DEFAULT_SWEEPS, rng)
    states, probability, _ = parameters.enumerate_distribution()
    return states[rng.choice(len(states), count, p=probability)]


def estimate_log_partition_ratio(start: Parameters, end: Parameters, rng: np.random.Generator) -> tuple[float, float]:
    """Return log(Z_end / Z_start) and its standard error, by enumeration or by annealed importance sampling."""
    if start.state_count <= MAX_AUTO_EXACT_STATES:
        return end.enumerate_distribution()[2] - start.enumerate_distribution()[2], 0.0
    step_count = MIN_ANNEALING_STEPS
    log_weights = _run_annealing(start, end, step_count, rng)
    while (sd := log_weights.std()) > MAX_LOG_WEIGHT_SD and step_count < MAX_ANNEALING_STEPS:
        step_count = min(int(step_count * max(2 * sd**2, 2)), MAX_ANNEALING_STEPS)  # the variance is O(1 / step_count)
        log_weights = _run_annealing(start, end, step_count, rng)
    ratio = float(logsumexp(log_weights) - np.log(ANNEALING_RUNS))
    # If the schedule is still too short, the error can be as large as the distance from the mean log weight.
    min_error = ratio - log_weights.mean() if sd > 2 * MAX_LOG_WEIGHT_SD else 0.0
    return ratio, float(max(np.exp(log_weights - ratio).std(ddof=1) / np.sqrt(ANNEALING_RUNS), min_error))


def _run_annealing(start: Parameters, end: Parameters, step_count: int, rng: np.random.Generator) -> Vector:
    """Return the log importance weights of runs that interpolate from `start` to `end`, with one sweep per step."""
    codes = sample_gibbs(start, ANNEALING_RUNS, DEFAULT_SWEEPS, rng)
    difference = Parameters(end.fields - start.fields, end.pairs - start.pairs)
    matrix, increment = start.to_matrix().astype(float), difference.to_matrix() / step_count
    log_weights = np.zeros(ANNEALING_RUNS)
    for step in progress.track_items(range(1, step_count + 1), "Annealing"):
        log_weights += difference.compute_exponent(codes) / step_count
        matrix += increment
        _run_chains(start.fields + difference.fields * step / step_count, matrix, codes, 1, rng)
    return log_weights


def _run_chains(fields: Matrix, matrix: Matrix, codes: Codes, sweeps: int, rng: np.random.Generator) -> None:
    """Update `codes` in place. The blocks and their seeds, and so the result, do not depend on the thread count."""
    blocks = np.array_split(codes, min(-(-len(codes) // BLOCK_CHAINS), 64))
    jobs = zip(blocks, rng.integers(2**63, size=len(blocks)), strict=True)
    map_in_parallel(lambda job: _run_sweeps(fields, matrix, job[0], sweeps, np.random.default_rng(job[1])), jobs)


@compiled
def _run_sweeps(fields: Matrix, matrix: Matrix, codes: Codes, sweeps: int, rng: np.random.Generator) -> None:
    """All logits are updated incrementally, so only a site that changes costs O(site_count)."""
    site_count, letter_count = fields.shape
    logits = np.empty(site_count * letter_count)
    cumulative = np.empty(letter_count)
    for chain in codes:
        logits[:] = fields.ravel()
        for i in range(site_count):
            row = matrix[i * letter_count + chain[i]]
            for c in range(len(logits)):
                logits[c] += row[c]
        for _ in range(sweeps):
            for i in range(site_count):
                maximum = logits[i * letter_count]
                for a in range(1, letter_count):
                    maximum = max(maximum, logits[i * letter_count + a])
                total = 0.0
                for a in range(letter_count):
                    total += np.exp(logits[i * letter_count + a] - maximum)
                    cumulative[a] = total
                threshold = rng.random() * total
                letter = 0
                while letter < letter_count - 1 and cumulative[letter] <= threshold:
                    letter += 1
                if letter != chain[i]:
                    new, old = matrix[i * letter_count + letter], matrix[i * letter_count + chain[i]]
                    chain[i] = letter
                    for c in range(len(logits)):
                        logits[c] += new[c] - old[c]
