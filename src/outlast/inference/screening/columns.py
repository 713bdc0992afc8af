"""A block of columns, as PLINK's 2-bit codes or as numbers, and the two ways in which the score kernels read it.

`decode_rows` gives a few rows of all the columns. `list_carriers` gives the rows in which one column differs from its
baseline, which for a rare variant are few. In both, a missing value is replaced by the column's mean.
"""

from typing import NamedTuple

import numpy as np

from outlast.numerics.arrays import Index, Matrix, Vector, compiled

SAMPLES_PER_WORD = 32
# The codes 0 to 3 stand for two copies of the first allele, a missing genotype, one copy and none.
_ALLELE_COUNTS = np.array([2.0, 1.0, 0.0])
_LOW_BITS = np.uint64(0x5555_5555_5555_5555)
_BIT_PAIRS = np.uint64(0x3333_3333_3333_3333)
_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)
_BYTE_ONES = np.uint64(0x0101_0101_0101_0101)
_ONE = np.uint64(1)


class SampleMap(NamedTuple):
    """The relation of the null model's rows to a block's samples, each of which may have any number of rows.

    Attributes:
        samples: The sample of each row.
        rows: Sample s has the rows rows[row_starts[s] : row_starts[s + 1]].
        masks: In masks[b], the low bit of each sample's code is bit b of its number of rows.
    """

    samples: Index
    rows: Index
    row_starts: Index
    masks: Matrix


class Moments(NamedTuple):
    """Each column's number of observed rows, and its mean and central moments over those."""

    row_count: Vector
    mean: Vector
    variance: Vector
    third_moment: Vector
    fourth_moment: Vector


class ColumnBlock(NamedTuple):
    """Has a row for each column: of packed codes in `words`, or of numbers in `values`. The other array is empty.

    Attributes:
        mean: Each column's mean, which replaces its missing values.
        baseline: The value that carriers do not have: 2 if the first allele is the major one, and otherwise 0.
    """

    words: Matrix
    values: Matrix
    mean: Vector
    baseline: Vector
    sample_map: SampleMap


class TransposedBlock(NamedTuple):
    """Columns of a `ColumnBlock`, with a row for each four samples in `codes`, or for each sample in `values`."""

    codes: Matrix
    values: Matrix
    mean: Vector
    samples: Index


def build_sample_map(samples: Index, sample_count: int) -> SampleMap:
    word_count = -(-sample_count // SAMPLES_PER_WORD)
    counts = np.bincount(samples, minlength=word_count * SAMPLES_PER_WORD)
    bits = (counts >> np.arange(int(counts.max(initial=0)).bit_length())[:, None]) & 1
    shifts = 2 * np.arange(SAMPLES_PER_WORD, dtype=np.uint64)
    masks = (bits.astype(np.uint64).reshape(len(bits), word_count, SAMPLES_PER_WORD) << shifts).sum(axis=2)
    return SampleMap(samples.astype(np.intp), np.argsort(samples), np.append(0, np.cumsum(counts)), masks)


def wrap_genotypes(words: Matrix, sample_map: SampleMap) -> tuple[ColumnBlock, Moments]:
    two, one, missing = _count_codes(words, sample_map.masks).T
    row_count = len(sample_map.samples) - missing
    shares = np.column_stack([two, one, row_count - two - one]) / np.maximum(row_count, 1)[:, None]
    mean = shares @ _ALLELE_COUNTS
    central = (np.sum(shares * (_ALLELE_COUNTS - mean[:, None]) ** power, axis=1) for power in (2, 3, 4))
    block = ColumnBlock(words, np.empty((0, 0)), mean, 2.0 * (mean > 1), sample_map)
    return block, Moments(row_count, mean, *central)


def wrap_values(X: Matrix, sample_map: SampleMap) -> tuple[ColumnBlock, Moments]:
    values = np.require(X.T, float, ["C", "W"])
    moments = Moments(*_compute_moments(values))
    return ColumnBlock(np.empty((0, 0), np.uint64), values, moments.mean, np.zeros(len(values)), sample_map), moments


def transpose_block(block: ColumnBlock, columns: Index) -> TransposedBlock:
    codes, values = _transpose_rows(block.words.view(np.uint8), columns), _transpose_rows(block.values, columns)
    return TransposedBlock(codes, values, block.mean[columns], block.sample_map.samples)


@compiled
def decode_rows(block: TransposedBlock, rows: Index, start: int, tile: Matrix) -> None:
    """Fill `tile` with the `rows` from `start` on. Numbers are centred, since their mean may be large."""
    codes, values, mean, samples = block
    for t in range(min(len(tile), len(rows) - start)):
        sample = samples[rows[start + t]]
        if len(codes):
            byte_index, shift = sample >> 2, np.uint64(2 * (sample & 3))
            for j in range(tile.shape[1]):
                code, fill = (np.uint64(codes[byte_index, j]) >> shift) & np.uint64(3), mean[j]
                count = 2.0 if code == 0 else 0.0
                count = 1.0 if code == 2 else count
                tile[t, j] = fill if code == 1 else count
        else:
            for j in range(tile.shape[1]):
                value = values[sample, j] - mean[j]
                tile[t, j] = 0.0 if np.isnan(value) else value


@compiled
def list_carriers(block: ColumnBlock, column: int, rows: Index, values: Vector) -> int:
    """Write the carriers to `rows` and their differences from the baseline to `values`, and return their number."""
    count, mean, baseline = 0, block.mean[column], block.baseline[column]
    _, sample_rows, row_starts, _ = block.sample_map
    if len(block.values):
        for sample, value in enumerate(block.values[column]):
            rows[count], values[count] = sample_rows[sample], mean if np.isnan(value) else value
            count += values[count] != 0
        return count
    words = block.words[column]
    differences = np.array([2.0, mean, 1.0, 0.0]) - baseline
    baseline_word = np.uint64(0) if baseline else ~np.uint64(0)
    for index in range(len(words)):
        if words[index] == baseline_word:
            continue
        differing = words[index] ^ baseline_word
        differing = (differing | differing >> _ONE) & _LOW_BITS
        while differing:
            shift = _count_bits(~differing & (differing - _ONE))
            differing &= differing - _ONE
            sample = SAMPLES_PER_WORD * index + int(shift >> 1)
            for position in range(row_starts[sample], row_starts[sample + 1]):
                rows[count] = sample_rows[position]
                values[count] = differences[(words[index] >> np.uint64(shift)) & np.uint64(3)]
                count += 1
    return count


@compiled
def _count_bits(word: np.uint64) -> np.int64:
    """Return the population count. LLVM compiles this idiom to the processor's instruction."""
    word -= (word >> _ONE) & _LOW_BITS
    word = (word & _BIT_PAIRS) + ((word >> np.uint64(2)) & _BIT_PAIRS)
    return np.int64((((word + (word >> np.uint64(4))) & _NIBBLES) * _BYTE_ONES) >> np.uint64(56))


@compiled
def _count_codes(words: Matrix, masks: Matrix) -> Matrix:
    """Return each variant's numbers of rows with two copies of the first allele, with one, and with no genotype."""
    counts = np.zeros((len(words), 3))
    for variant in range(len(words)):
        for bit in range(len(masks)):
            two = one = missing = np.int64(0)
            for index in range(words.shape[1]):
                low, high, mask = words[variant, index], words[variant, index] >> _ONE, masks[bit, index]
                two += _count_bits(~(low | high) & mask)
                one += _count_bits(high & ~low & mask)
                missing += _count_bits(low & ~high & mask)
            counts[variant, 0] += two << bit
            counts[variant, 1] += one << bit
            counts[variant, 2] += missing << bit
    return counts


@compiled
def _compute_moments(values: Matrix) -> Matrix:
    """Return a row for each field of `Moments`."""
    moments = np.zeros((5, len(values)))
    for j in range(len(values)):
        count, total, squares, cubes, fourth_powers = 0.0, 0.0, 0.0, 0.0, 0.0
        for i in range(values.shape[1]):
            count += 0.0 if np.isnan(values[j, i]) else 1.0
            total += 0.0 if np.isnan(values[j, i]) else values[j, i]
        mean = total / max(count, 1.0)
        for i in range(values.shape[1]):
            deviation = 0.0 if np.isnan(values[j, i]) else values[j, i] - mean
            squares += deviation**2
            cubes += deviation**3
            fourth_powers += deviation**4
        moments[0, j], moments[1, j] = count, mean
        for index, power_sum in enumerate((squares, cubes, fourth_powers)):
            moments[2 + index, j] = power_sum / max(count, 1.0)
    return moments


@compiled
def _transpose_rows(matrix: Matrix, rows: Index) -> Matrix:
    """Return matrix[rows].T in row-major order, copied in strips that fit in the processor's cache."""
    result = np.empty((matrix.shape[1], len(rows)), matrix.dtype)
    for start in range(0, matrix.shape[1], 64):
        for j, row in enumerate(rows):
            for i in range(np.uintp(start), np.uintp(min(start + 64, matrix.shape[1]))):
                result[i, j] = matrix[row, i]
    return result
