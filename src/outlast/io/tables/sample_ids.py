"""Sample ids: where a table has them, and why those of two tables may differ."""

import re
from collections.abc import Callable, Iterable, Sequence

import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.input_types import TableLike
from outlast.io.parsing.columns import format_label

_BARCODE_SEPARATOR = re.compile(r"[-._]")


def get_sample_index(data: TableLike) -> pd.Index | None:
    """Return the index of a table, column or outcome if it holds sample ids: it has a name, or its labels are text."""
    index = getattr(data, "index", getattr(data, "sample_ids", None))
    if not isinstance(index, pd.Index) or index.nlevels > 1:
        return None
    return index if index.name is not None or index.inferred_type in ("string", "categorical") else None


def format_ids(values: Iterable[object]) -> pd.Index:
    """Return ids as text, which is the same for 7, 7.0 and "7". A missing id is ""."""
    return pd.Index(["" if pd.isna(value) else format_label(value) for value in values], dtype=str)


def reject_repeated_ids(ids: pd.Index, source: str, remedy: str) -> None:
    if len(repeated := ids[ids.duplicated()].unique()):
        raise InputError(
            f"{source} has {format_count(len(repeated), 'repeated sample id')}: {format_list(repeated)}. {remedy}"
        )


def require_same_samples(expected: pd.Index | None, actual: pd.Index | None, name: str) -> None:
    """Raise if X, indexed by `expected`, and the argument `name`, indexed by `actual`, differ in any row's id."""
    if expected is None or actual is None or len(expected) != len(actual) or expected.equals(actual):
        return
    expected, actual = format_ids(expected), format_ids(actual)
    if not (differs := expected != actual).any():
        return
    row = int(differs.argmax())
    cause = "They have the same ids in another order."
    if len(unmatched := expected.difference(actual, sort=False)):
        cause = f"Only X has {format_count(len(unmatched), 'id')}: {format_list(unmatched, 3)}."
    raise InputError(
        f"X and {name} are indexed by different sample ids in {format_count(differs.sum(), 'row')}: row {row + 1} is "
        f"{expected[row]!r} in X and {actual[row]!r} in {name}. {cause} Join the tables with outlast.join_samples or, "
        "if the rows do correspond, pass X.reset_index(drop=True)."
    )


def _mangle_as_r(sample_id: str) -> str:
    """Apply R's `make.names`, as `read.table` does to a header."""
    return re.sub(r"[^\w.]", ".", sample_id if re.match(r"[^\W\d_]|\.(?!\d)", sample_id) else f"X{sample_id}")


# Each function gives equal results for two spellings of one id.
_ALTERATIONS: tuple[tuple[Callable[[str], str], str], ...] = (
    (_mangle_as_r, "R has rewritten the ids as column names; read the matrix in R with check.names = FALSE"),
    (
        lambda sample_id: sample_id.lstrip("0") if sample_id.isdecimal() else sample_id,
        "they differ in leading zeros, which are lost when ids are read as numbers; read them as text, with text=[...]",
    ),
    (
        lambda sample_id: re.sub(r"[-._\s]", "-", sample_id.casefold()),
        "they differ in letter case or punctuation; spell them alike",
    ),
)


def describe_altered_ids(first: Sequence[str], second: Sequence[str]) -> str | None:
    """Given the unmatched ids of two tables, return a sentence on those that are one id in two spellings, if any."""
    for normalize_id, cause in _ALTERATIONS:
        by_key = {normalize_id(sample_id): sample_id for sample_id in second}
        if pairs := [(sample_id, by_key[key]) for sample_id in first if (key := normalize_id(sample_id)) in by_key]:
            example = f"{pairs[0][0]!r} and {pairs[0][1]!r}"
            return f"{format_count(len(pairs), 'id')} would match but for the spelling, such as {example}: {cause}."
    return None


def describe_extended_ids(first: Sequence[str], second: Sequence[str]) -> str | None:
    """Return a sentence if ids of one table begin with those of the other, as samples' barcodes do with patients'."""
    for short_ids, long_ids in ((first, second), (second, first)):
        by_key = {_BARCODE_SEPARATOR.sub("-", sample_id): sample_id for sample_id in short_ids}
        for long_id in long_ids:
            parts = _BARCODE_SEPARATOR.split(long_id)
            for count in range(1, len(parts)):
                if (short_id := by_key.get("-".join(parts[:count]))) is not None:
                    return (
                        f"{long_id!r} extends {short_id!r}, as a sample's barcode extends its patient's. Join on a "
                        "column of sample ids, or keep one sample for each patient and shorten its id."
                    )
    return None
