"""Each column's score and information under the null model, exactly, from its carriers or from all its rows."""

from typing import NamedTuple

import numpy as np

from outlast.inference.screening.columns import (
    ColumnBlock,
    Moments,
    TransposedBlock,
    decode_rows,
    list_carriers,
    transpose_block,
)
from outlast.inference.screening.null_model import NullModel
from outlast.numerics.arrays import Index, Matrix, Vector, compiled

MAX_CARRIER_SHARE = 0.02  # of the rows; with more carriers, it is faster to read every row
TILE_WIDTH = 128  # the columns that are processed together, in vector instructions
TILE_HEIGHT = 8
MIN_INFORMATION_SHARE = 1e-9  # of a column's weighted sum of squares, below which it is collinear with the adjusters


class Scores(NamedTuple):
    """One entry per column. `projection` is g'HA. `information` is NaN if the column cannot be tested."""

    score: Vector
    information: Vector
    projection: Matrix


def compute_scores(null: NullModel, block: ColumnBlock, moments: Moments) -> Scores:
    row_count, width = null.loadings.shape
    products, squares = np.zeros((len(block.mean), width)), np.zeros((len(block.mean), 2))
    is_varying = moments.variance > (1e-13 * moments.mean) ** 2
    carrier_share = np.abs(block.mean - block.baseline) + 1 - moments.row_count / row_count
    is_rare = (carrier_share < MAX_CARRIER_SHARE) & (block.words.size > 0)
    if len(rare := np.flatnonzero(is_varying & is_rare)):
        products[rare], squares[rare] = _sum_over_carriers(null, block, rare)
    common = np.flatnonzero(is_varying & ~is_rare)
    for start in range(0, len(common), TILE_WIDTH):
        columns = common[start : start + TILE_WIDTH]
        products[columns], squares[columns] = _sum_over_rows(null, transpose_block(block, columns))
    projection = products[:, 1:].copy()
    information = squares[:, 0] - squares[:, 1] - np.sum(projection**2, axis=1)
    min_information = MIN_INFORMATION_SHARE * np.maximum(squares[:, 0], moments.variance)
    return Scores(products[:, 0], np.where(information > min_information, information, np.nan), projection)


@compiled
def _compute_set_term(weights: tuple[float, float, float], total: float, tied: float) -> float:
    return (weights[0] * total - 2 * weights[1] * tied) * total + weights[2] * tied * tied


@compiled
def _sum_over_carriers(null: NullModel, block: ColumnBlock, columns: Index) -> tuple[Matrix, Matrix]:
    """Return each column's products with the loadings, and its weighted sum of squares beside the risk sets' term."""
    loadings, weight = null.loadings, null.weight
    risk, event, first, last, is_stratum_start, set_weights = null.risk_terms[:6]
    products, squares = np.zeros((len(columns), loadings.shape[1])), np.zeros((len(columns), 2))
    rows, values = np.empty(len(weight), np.intp), np.empty(len(weight))
    changes = np.zeros((len(set_weights) + 1, 2))  # in `total` and `tied`. Set k is stored at k + 1
    for j, column in enumerate(columns):
        count = list_carriers(block, column, rows, values)
        for a in range(loadings.shape[1]):
            product = 0.0
            for c in range(count):
                product += values[c] * loadings[rows[c], a]
            products[j, a] = product
        for c in range(count):
            squares[j, 0] += weight[rows[c]] * values[c] ** 2
            values[c] *= risk[rows[c]]
        for c in range(count):
            changes[last[rows[c]], 0] += values[c]
            changes[last[rows[c]], 1] += values[c] * event[rows[c]]
        for c in range(count if len(null.risk_terms.entry_rows) else 0):
            if not is_stratum_start[first[rows[c]]]:
                changes[first[rows[c]], 0] -= values[c]
        total, set_term = 0.0, 0.0
        for k in range(len(set_weights) - 1, -1, -1):
            total += changes[k + 1, 0]
            weights = set_weights[k, 0], set_weights[k, 1], set_weights[k, 2]
            set_term += _compute_set_term(weights, total, changes[k + 1, 1])
            changes[k + 1, 0], changes[k + 1, 1] = 0.0, 0.0
            if is_stratum_start[k]:
                total = 0.0
        squares[j, 1] = set_term
    return products, squares


@compiled
def _sum_over_rows(null: NullModel, block: TransposedBlock) -> tuple[Matrix, Matrix]:
    """Return what `_sum_over_carriers` does, in one pass over the rows for all the columns together."""
    loadings, weight, terms = null.loadings, null.weight, null.risk_terms
    risk, event, _, last, is_stratum_start, set_weights, entry_rows, entry_stops = terms
    (row_count, size), width = loadings.shape, len(block.mean)
    tile, entry_tile = np.zeros((TILE_HEIGHT, width)), np.zeros((TILE_HEIGHT, width))
    products, squares, total, tied = np.zeros((size, width)), np.zeros((2, width)), np.zeros(width), np.zeros(width)
    rows, factors, entry = np.arange(row_count), np.zeros((size + 1, TILE_HEIGHT)), 0
    for row in range(row_count):
        t, k, row_risk = row % TILE_HEIGHT, last[row] - 1, risk[row]
        if t == 0:
            decode_rows(block, rows, row, tile)
        for a in range(size):
            factors[a, t] = loadings[row, a]
        factors[size, t] = weight[row]
        if t == TILE_HEIGHT - 1 or row == row_count - 1:
            factors[:, t + 1 :] = 0.0
            _add_tile(factors, tile, products, squares)
        if k < 0:
            continue
        for j in range(width):
            total[j] += row_risk * tile[t, j]
        if event[row]:
            for j in range(width):
                tied[j] += row_risk * tile[t, j]
        if row + 1 < row_count and last[row + 1] == last[row]:
            continue
        while entry < entry_stops[k]:  # set k is complete without the rows that enter after it
            if entry % TILE_HEIGHT == 0:
                decode_rows(block, entry_rows, entry, entry_tile)
            entry_risk = risk[entry_rows[entry]]
            for j in range(width):
                total[j] -= entry_risk * entry_tile[entry % TILE_HEIGHT, j]
            entry += 1
        weights, carried = (set_weights[k, 0], set_weights[k, 1], set_weights[k, 2]), 1.0 - is_stratum_start[k]
        for j in range(width):
            squares[1, j] += _compute_set_term(weights, total[j], tied[j])
            total[j], tied[j] = carried * total[j], 0.0
    return products.T, squares.T


@compiled
def _add_tile(factors: Matrix, tile: Matrix, products: Matrix, squares: Matrix) -> None:
    """Add factors[:-1] @ tile to `products`, and factors[-1] @ tile^2 to squares[0]."""
    size, width = products.shape
    for a in range(size):
        for j in range(width):
            total = products[a, j]
            for t in range(TILE_HEIGHT):
                total += factors[a, t] * tile[t, j]
            products[a, j] = total
    for j in range(width):
        total = squares[0, j]
        for t in range(TILE_HEIGHT):
            total += factors[size, t] * tile[t, j] * tile[t, j]
        squares[0, j] = total
