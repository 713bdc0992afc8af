"""Type aliases for user input. Use them only in the functions that receive it, and convert at once.

Both are `Any` to the type checker, because the accepted containers come from optional libraries and share no protocol.
"""

from typing import Any

type ArrayLike = Any
"""One column or a scalar: a list, or an array or series of NumPy, pandas, Polars or Arrow."""

type TableLike = Any
"""Rows by columns: a data frame of pandas, Polars or Arrow, a dense or sparse array, or a dictionary of columns."""
