"""Process a wide matrix a block of columns at a time, so that no temporary array is as large as the matrix."""

_BLOCK_CELLS = 1 << 18  # fits in the processor's cache
_MIN_BLOCK_WIDTH = 256  # so a narrow matrix is one block, however long


def split_columns(row_count: int, column_count: int) -> list[slice]:
    """Return consecutive slices that cover the columns. There is always at least one."""
    step = max(_BLOCK_CELLS // max(row_count, 1), _MIN_BLOCK_WIDTH)
    return [slice(start, min(start + step, column_count)) for start in range(0, max(column_count, 1), step)]
