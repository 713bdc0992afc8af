"""The pseudo-likelihood: the sum of each site's loss given the others, halved because every coupling enters twice.

A sample is a sparse indicator row of the letters that differ from the consensus. The logits of a tile of sites are
then a sparse product, and the gradient is the transposed product. Both sum rows that stay in cache, and for a protein
take about a fortieth of the arithmetic of a dense product.
"""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

from outlast.graphical.parameters import Codes, Parameters, count_pairs
from outlast.graphical.samples import WeightedSamples
from outlast.numerics.arrays import Index, Matrix, Vector, compiled
from outlast.numerics.parallel import map_in_parallel

TILE_COLUMNS = 128  # each is one letter of one site
BLOCK_SAMPLES = 768
MIN_PARALLEL_LOGITS = 500_000


class PseudoLikelihood:
    """The fields are centred: they include the couplings' mean field."""

    dtype = np.float32

    def __init__(self, samples: WeightedSamples) -> None:
        site_count, letter_count = samples.frequencies.shape
        self._frequencies = samples.frequencies.astype(self.dtype)
        self._consensus = samples.frequencies.argmax(axis=1)
        self._tile_sites = max(TILE_COLUMNS // letter_count, 1)
        self._is_parallel = samples.codes.size * letter_count > MIN_PARALLEL_LOGITS
        self._lower_gradient = np.empty((count_pairs(site_count), letter_count, letter_count), self.dtype)
        self._blocks = []
        for start in range(0, len(samples.codes), BLOCK_SAMPLES):
            codes = samples.codes[start : start + BLOCK_SAMPLES]
            weight = (samples.weight[start : start + BLOCK_SAMPLES] / 2).astype(self.dtype)
            row, site = np.nonzero(codes != self._consensus)
            entries = np.ones(len(row), np.int8), (row, site * letter_count + codes[row, site])
            indicators = csr_array(entries, shape=(len(codes), site_count * letter_count))
            self._blocks.append((codes, weight, _get_pattern(indicators), _get_pattern(indicators.T.tocsr())))

    def compute_loss(self, point: Parameters, gradient: Parameters) -> float:
        """Return the loss at `point`, and write its gradient into `gradient`."""
        compute_tile = partial(self._compute_tile_loss, point, gradient)
        starts = range(0, point.site_count, self._tile_sites)
        loss = sum(map_in_parallel(compute_tile, starts) if self._is_parallel else map(compute_tile, starts))
        np.add(gradient.pairs, self._lower_gradient, out=gradient.pairs)
        return loss

    def _compute_tile_loss(self, point: Parameters, gradient: Parameters, start: int) -> float:
        """Handle the `count` sites from `start`."""
        count = min(self._tile_sites, point.site_count - start)
        width = count * point.letter_count
        effects, effect_gradient = np.zeros((2, point.fields.size, -(-width // 32) * 32), self.dtype)
        base = _unpack_effects(point.fields, point.pairs, self._frequencies, self._consensus, start, count, effects)
        buffer = np.empty((BLOCK_SAMPLES, len(base)), self.dtype)
        totals = np.zeros(len(base))
        loss = 0.0
        for codes, weight, pattern, transposed_pattern in self._blocks:
            logits = buffer[: len(codes)]
            logits[:] = base
            _add_rows(*pattern, effects, logits)
            loss += _subtract_observed_logits(logits, codes, weight, start, count, point.letter_count)
            np.exp(logits, out=logits)  # NumPy's is vectorised, and numba's is not
            loss += _compute_residuals(logits, codes, weight, start, count, point.letter_count, totals)
            _add_rows(*transposed_pattern, logits, effect_gradient)
        gradient.fields[start : start + count] = totals[:width].reshape(count, -1)
        outputs = gradient.pairs, self._lower_gradient
        _pack_gradient(effect_gradient, totals, self._frequencies, self._consensus, start, count, *outputs)
        return loss


def _get_pattern(matrix: csr_array) -> tuple[Index, Index]:
    return matrix.indptr.astype(np.intp), matrix.indices.astype(np.uint32)


@compiled
def _get_pair_index(i: int, j: int, site_count: int) -> int:
    return i * (2 * site_count - i - 1) // 2 + j - i - 1


@compiled
def _unpack_effects(
    fields: Matrix, pairs: Matrix, frequencies: Matrix, consensus: Index, start: int, count: int, effects: Matrix
) -> Vector:
    """Fill `effects` with each letter's effect on the tile's logits, relative to the consensus. Return its logits."""
    site_count, letter_count = fields.shape
    base = np.zeros(effects.shape[1], effects.dtype)
    base[: count * letter_count] = fields[start : start + count].ravel()
    for j in range(site_count):
        site_effects = effects[j * letter_count : (j + 1) * letter_count]
        for i in range(start, start + count):
            if i != j:
                coupling = pairs[_get_pair_index(min(i, j), max(i, j), site_count)]
                for b in range(letter_count):
                    row = site_effects[b, (i - start) * letter_count : (i - start + 1) * letter_count]
                    for a in range(letter_count):
                        row[a] = coupling[a, b] if i < j else coupling[b, a]
        reference = site_effects[consensus[j]].copy()
        for b in range(letter_count):
            row, frequency = site_effects[b], frequencies[j, b]
            for c in range(len(base)):
                row[c] -= reference[c]
                base[c] -= frequency * row[c]
    return base


@compiled
def _pack_gradient(
    effect_gradient: Matrix, totals: Vector, frequencies: Matrix, consensus: Index, start: int, count: int,
    upper: Matrix, lower: Matrix,
) -> None:  # fmt: skip
    """The adjoint of `_unpack_effects`. A pair's sites write to `upper` and `lower`, so tiles can run concurrently."""
    site_count, letter_count = frequencies.shape
    for j in range(site_count):
        site_gradient = effect_gradient[j * letter_count : (j + 1) * letter_count]
        consensus_gradient = np.zeros(len(totals), effect_gradient.dtype)
        for b in range(letter_count):
            if b != consensus[j]:
                row, frequency = site_gradient[b], frequencies[j, b]
                for c in range(len(totals)):
                    row[c] -= frequency * totals[c]
                    consensus_gradient[c] -= row[c]
        site_gradient[consensus[j]] = consensus_gradient
        for i in range(start, start + count):
            if i != j:
                block = site_gradient[:, (i - start) * letter_count : (i - start + 1) * letter_count]
                output = upper[_get_pair_index(i, j, site_count)] if i < j else lower[_get_pair_index(j, i, site_count)]
                for a in range(letter_count):
                    for b in range(letter_count):
                        output[a, b] = block[b, a] if i < j else block[a, b]


@compiled
def _add_rows(indptr: Index, indices: Index, rows: Matrix, sums: Matrix) -> None:
    """Add to `sums` the product of a CSR indicator matrix and `rows`, six rows at a time to reduce stores."""
    for m in range(len(sums)):
        k, stop = indptr[m], indptr[m + 1]
        while k + 6 <= stop:
            a, b, c = indices[k], indices[k + 1], indices[k + 2]
            d, e, f = indices[k + 3], indices[k + 4], indices[k + 5]
            for n in range(sums.shape[1]):
                sums[m, n] += rows[a, n] + rows[b, n] + rows[c, n] + rows[d, n] + rows[e, n] + rows[f, n]
            k += 6
        for position in range(k, stop):
            a = indices[position]
            for n in range(sums.shape[1]):
                sums[m, n] += rows[a, n]


@compiled
def _subtract_observed_logits(
    logits: Matrix, codes: Codes, weight: Vector, start: int, count: int, letter_count: int
) -> float:
    """Make `logits` relative to each site's observed letter, and clip them. Return the loss removed by clipping."""
    loss = 0.0
    limit = np.float32(80.0)
    for m in range(len(logits)):
        for t in range(count):
            row = logits[m, t * letter_count : (t + 1) * letter_count]
            observed = row[codes[m, start + t]]
            for a in range(letter_count):
                row[a] -= observed
        row = logits[m]
        excess = np.float32(0.0)
        for c in range(len(row)):
            excess += max(row[c] - limit, np.float32(0.0))
            row[c] = min(max(row[c], -limit / np.float32(2.0)), limit)  # smaller odds would be subnormal, and slow
        loss += weight[m] * excess
    return loss


@compiled
def _compute_residuals(
    odds: Matrix, codes: Codes, weight: Vector, start: int, count: int, letter_count: int, totals: Vector
) -> float:
    """Overwrite `odds` with the gradient in the logits, add its column sums to `totals`, and return the loss."""
    loss = 0.0
    for m in range(len(odds)):
        product = 1.0  # of the normalisers, which then need only one logarithm
        for t in range(count):
            row = odds[m, t * letter_count : (t + 1) * letter_count]
            normalizer = odds.dtype.type(0)
            for a in range(letter_count):
                normalizer += row[a]
            factor = weight[m] / normalizer
            for a in range(letter_count):
                row[a] *= factor
            row[codes[m, start + t]] -= weight[m]
            product *= normalizer
            if product > 1e250 or t == count - 1:
                loss += weight[m] * np.log(product)
                product = 1.0
        for c in range(len(totals)):
            totals[c] += odds[m, c]
    return loss
