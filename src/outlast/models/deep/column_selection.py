"""Select which of a cohort's many summaries a network reads, since its time and memory grow with their number.

Those with a clear effect come first, by forward selection on one row for each subject. The threshold admits almost no
noise, so held-out scores stay honest. The rest of the budget goes to the main summaries of the most frequent codes.
"""

from collections.abc import Callable, Iterator

import numpy as np

from outlast.data.encoding.sparse_records import RecordMatrix, densify_numbers, select_columns
from outlast.data.outcome import Outcome
from outlast.data.privacy.small_groups import MIN_SUBJECTS
from outlast.numerics import linalg
from outlast.numerics.arrays import Index, Matrix, Vector

CELL_BUDGET = 16_000_000  # rows times selected columns
COLUMN_COUNT_RANGE = (160, 640)
MAX_SAMPLED_SUBJECTS = 100_000
MAX_CANDIDATE_COLUMNS = 400  # of forward selection, by their marginal association
CHUNK_CELLS = 4_000_000
QUANTILE_COUNT = 32
MIN_UNEXPLAINED_VARIANCE = 0.02  # of a term, given those already selected


def select_numbers(numbers: RecordMatrix, order: Index, y: Outcome, subject: Index, rows: Index) -> Index:
    """Return sorted column indices. `order` ranks the columns a priori, and `rows` are the training rows."""
    shuffled = np.random.default_rng(0).permutation(rows)
    sample = shuffled[np.unique(subject[shuffled], return_index=True)[1]]
    sample = np.sort(sample[:: -(-len(sample) // MAX_SAMPLED_SUBJECTS)])
    first_values = densify_numbers(numbers[sample[:: 1 + len(sample) * numbers.shape[1] // (4 * CHUNK_CELLS)]])
    is_varying = np.fmin.reduce(first_values, axis=0) < np.fmax.reduce(first_values, axis=0)
    observed_counts = np.count_nonzero(~np.isnan(first_values), axis=0)
    is_usable = (observed_counts >= MIN_SUBJECTS) & (is_varying | (observed_counts < len(first_values)))
    order = order[is_usable[order]] if is_usable.any() else order[:1]
    budget = int(np.clip(CELL_BUDGET // numbers.shape[0], *COLUMN_COUNT_RANGE))
    if len(order) > budget:
        levels = np.linspace(0, 1, QUANTILE_COUNT + 1)[1:-1]
        knots = np.nanquantile(first_values[:, order], levels, axis=0, method="nearest").T

        def iterate_terms(indices: Index) -> Iterator[Matrix]:
            matrix, size = select_columns(numbers, order[indices]), max(CHUNK_CELLS // len(indices), 1)
            for start in range(0, len(sample), size):
                yield _compute_terms(densify_numbers(matrix[sample[start : start + size]]), knots[indices])

        selected = _select_forward(iterate_terms, len(order), _compute_residuals(y[sample]))
        order = order[list(dict.fromkeys([*selected, *range(len(order))]))]
    return np.sort(order[:budget])


def _compute_terms(values: Matrix, knots: Matrix) -> Matrix:
    """Return each column's centred rank and then a U shape of it, both zero where the value is missing."""
    ranks = np.empty(values.shape[::-1])
    for row, column, column_knots in zip(ranks, values.T, knots, strict=True):
        row[:] = sum(np.searchsorted(column_knots, column, side) for side in ("left", "right")) / knots.shape[1] - 1
    ranks[np.isnan(values.T)] = np.nan
    return np.nan_to_num(np.vstack([ranks, ranks**2 - 1 / 3]), copy=False).T


def _compute_residuals(y: Outcome) -> Matrix:
    """Return the standardised residuals of a constant hazard, as causes by rows."""
    events = np.array(y.list_event_masks(), float)
    residuals = events - np.outer(events.sum(axis=1), y.time / max(y.time.sum(), 1e-300))
    return residuals / np.maximum(residuals.std(axis=1, keepdims=True), 1e-12)


def _select_forward(
    iterate_terms: Callable[[Index], Iterator[Matrix]], column_count: int, residuals: Matrix
) -> list[int]:
    """Return the columns whose score statistic, given the earlier ones, exceeds the largest that noise would give."""
    row_count = residuals.shape[1]
    scores, sums, squares = np.zeros((len(residuals), 2 * column_count)), *np.zeros((2, 2 * column_count))
    start = 0
    for terms in iterate_terms(np.arange(column_count)):
        scores += linalg.matmul(residuals[:, start : start + len(terms)], terms)
        sums, squares, start = sums + terms.sum(axis=0), squares + (terms**2).sum(axis=0), start + len(terms)
    statistics = _compute_statistics(scores, squares - sums**2 / row_count).reshape(2, -1).max(axis=0)
    candidates = np.argsort(-statistics, kind="stable")[:MAX_CANDIDATE_COLUMNS]
    indices = np.r_[candidates, column_count + candidates]
    scores, sums = scores[:, indices], sums[indices]
    gram = sum(map(linalg.compute_gram, iterate_terms(candidates))) - np.outer(sums, sums) / row_count
    min_variances = MIN_UNEXPLAINED_VARIANCE * np.diag(gram)
    selected: list[int] = []
    while True:
        statistics = _compute_statistics(scores, np.diag(gram)) * (np.diag(gram) > min_variances)
        best = int(statistics.argmax())
        if statistics[best] < 2 * np.log(scores.shape[0] * 2 * column_count):
            return selected
        selected.append(int(indices[best] % column_count))
        projection = gram[best] / gram[best, best]
        scores, gram = scores - np.outer(scores[:, best], projection), gram - np.outer(gram[best], projection)


def _compute_statistics(scores: Matrix, variances: Vector) -> Vector:
    return np.where(variances > 1e-6, (scores**2).max(axis=0) / np.maximum(variances, 1e-6), 0.0)
