"""Compiled loops over the arrays of CSR and CSC matrices: `pointers` (SciPy's `indptr`), `indices` and `data`."""

import numpy as np

from outlast.numerics.arrays import Index, Mask, Matrix, Vector, compiled


@compiled
def sum_columns(indices: Index, data: Vector, width: int) -> tuple[Index, Vector]:
    """Return the number and the sum of each column's nonzero entries, from CSR arrays."""
    counts, sums = np.zeros(width, np.intp), np.zeros(width)
    for k in range(len(indices)):
        counts[indices[k]] += data[k] != 0
        sums[indices[k]] += data[k]
    return counts, sums


@compiled
def transpose_rows(
    row_pointers: Index, row_indices: Index, row_data: Vector, order: Index, is_full: Mask, pointers: Index,
    indices: Index, data: Vector,
) -> None:  # fmt: skip
    """Fill the CSC `indices` and `data` with the CSR rows in `order`. A column that `is_full` stores its zeros too."""
    ends = pointers[:-1].copy()
    for i in range(len(order)):
        for k in range(row_pointers[order[i]], row_pointers[order[i] + 1]):
            if row_data[k] != 0:
                j = row_indices[k]
                target = pointers[j] + i if is_full[j] else ends[j]
                indices[target], data[target] = i, row_data[k]
                ends[j] += 1
    for j in range(len(is_full)):
        for i in range(len(order) if is_full[j] else 0):
            indices[pointers[j] + i] = i


@compiled
def centre_entries(
    pointers: Index, data: Vector, mean: Vector, is_centred: Mask, row_count: int
) -> tuple[Vector, Vector]:
    """Centre some CSC columns in place. Return every column's sum of squared deviations and maximum deviation."""
    squares, max_deviation = np.empty(len(mean)), np.empty(len(mean))
    for j in range(len(mean)):
        zero_count = row_count - (pointers[j + 1] - pointers[j])
        total, maximum = zero_count * mean[j] ** 2, abs(mean[j]) if zero_count else 0.0
        for k in range(pointers[j], pointers[j + 1]):
            deviation = data[k] - mean[j]
            total += deviation * deviation
            maximum = max(maximum, abs(deviation))
            if is_centred[j]:
                data[k] = deviation
        squares[j], max_deviation[j] = total, maximum
    return squares, max_deviation


@compiled
def sum_squares(pointers: Index, indices: Index, data: Vector, weights: Vector) -> Vector:
    """Return each CSC column's sum of squares, with a weight for each row."""
    squares = np.empty(len(pointers) - 1)
    for j in range(len(squares)):
        total = 0.0
        for k in range(pointers[j], pointers[j + 1]):
            total += weights[indices[k]] * data[k] * data[k]
        squares[j] = total
    return squares


@compiled
def add_upper_gram(pointers: Index, indices: Index, data: Vector, weights: Vector, gram: Matrix) -> None:
    """Add X' diag(weights) X to the upper triangle of `gram`, from CSR arrays with sorted indices."""
    for i in range(len(weights)):
        for k in range(pointers[i], pointers[i + 1]):
            target, value = gram[indices[k]], weights[i] * data[k]
            for m in range(k, pointers[i + 1]):
                target[indices[m]] += value * data[m]


@compiled
def compute_quadratic_forms(pointers: Index, indices: Index, data: Vector, matrix: Matrix) -> Vector:
    """Return x' matrix x for each CSR row x, for a symmetric `matrix`."""
    forms = np.zeros(len(pointers) - 1)
    for i in range(len(forms)):
        for k in range(pointers[i], pointers[i + 1]):
            source = matrix[indices[k]]
            total = source[indices[k]] * data[k] / 2
            for m in range(k + 1, pointers[i + 1]):
                total += source[indices[m]] * data[m]
            forms[i] += 2 * data[k] * total
    return forms


@compiled
def sample_products(
    pattern_pointers: Index, pattern_indices: Index, left: Matrix, pointers: Index, indices: Index, data: Vector
) -> Vector:
    """For each entry (i, j) of a CSR pattern, return the dot product of `left[i]` with row j of a CSR matrix."""
    products = np.zeros(len(pattern_indices))
    for i in range(len(left)):
        for entry in range(pattern_pointers[i], pattern_pointers[i + 1]):
            j = pattern_indices[entry]
            for k in range(pointers[j], pointers[j + 1]):
                products[entry] += left[i, indices[k]] * data[k]
    return products


@compiled
def add_product(pointers: Index, indices: Index, data: Vector, right: Matrix, product: Matrix) -> None:
    """Add X @ right to `product`, from CSR arrays."""
    for i in range(len(product)):
        target = product[i]
        for k in range(pointers[i], pointers[i + 1]):
            source, value = right[indices[k]], data[k]
            for j in range(len(target)):
                target[j] += value * source[j]


@compiled
def add_transposed_product(pointers: Index, indices: Index, data: Vector, right: Matrix, product: Matrix) -> None:
    """Add X.T @ right to `product`, from CSR arrays."""
    for i in range(len(right)):
        source = right[i]
        for k in range(pointers[i], pointers[i + 1]):
            target, value = product[indices[k]], data[k]
            for j in range(len(source)):
                target[j] += value * source[j]
