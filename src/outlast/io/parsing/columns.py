"""Convert users' columns to checked arrays. Errors name the column and the first invalid row, counted from 1."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from unicodedata import normalize

import numpy as np
import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Index, Mask, Vector
from outlast.numerics.grouping import factorize_integers

MISSING_WORDS = frozenset({"", ".", "na", "n/a", "#n/a", "nan", "null"})
# The bracketed markers are those of TCGA and cBioPortal, and "'--" is the Genomic Data Commons'.
MISSING_MARKERS = MISSING_WORDS | {
    "[not available]", "[not applicable]", "[not evaluated]", "[not reported]", "[unknown]", "[discrepancy]",
    "[pending]", "not available", "n.a.", "<na>", "'--",
}  # fmt: skip
TRUE_LABELS = ("yes", "y", "true", "t")
FALSE_LABELS = ("no", "n", "false", "f")
FORMATTED_NUMBER = re.compile(r"\(?[-+]?\d[\d.,' ]*[-)%]?")  # 1,5 or 1 200 or (3.2) or 40%
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")
JOIN_SEPARATOR = " & "  # between the names, and between the labels, of grouping columns that are joined into one
FILL_REMEDY = "fill it in or remove the row"
DECLARE_MISSING_REMEDY = (
    "correct it or, if it marks a missing value, declare it in read_table's missing_values= (--missing-value)"
)
unseen_levels_allowed = ContextVar("unseen_levels_allowed", default=False)


def get_name(column: ArrayLike, default: str) -> str:
    """Return the name of a series, or `default` if it has none."""
    name = getattr(column, "name", None)
    return name if isinstance(name, str) and name else default


def is_missing_marker(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() in MISSING_MARKERS


def are_boolean_labels(labels: Iterable[str]) -> bool:
    return all(label.casefold() in TRUE_LABELS + FALSE_LABELS for label in labels)


def is_categorical(column: ArrayLike) -> bool:
    return isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)


def normalize_column(column: ArrayLike) -> ArrayLike:
    """Convert a one-column data frame, or a categorical column of Polars or Arrow, to a Series. Others pass through."""
    if isinstance(column, pd.DataFrame) and column.shape[1] == 1:
        column = column.iloc[:, 0]
    if isinstance(getattr(column, "dtype", None), pd.ArrowDtype):
        converted = column.array.__arrow_array__().to_pandas().rename(column.name)
    elif type(column).__module__.partition(".")[0] in ("polars", "pyarrow") and hasattr(column, "to_pandas"):
        converted = column.to_pandas()
    else:
        return column
    converted = converted.squeeze(axis=1) if isinstance(converted, pd.DataFrame) else converted
    return sort_unordered_categories(converted) if is_categorical(converted) else column


def sort_unordered_categories(column: pd.Series) -> pd.Series:
    """Sort the categories, which Polars and Arrow list by first appearance, unless they are declared ordered."""
    if column.cat.ordered:
        return column
    return column.cat.reorder_categories(sorted(column.cat.categories, key=lambda v: _get_sort_key(format_label(v))))


def reject_rows(is_invalid: np.ndarray, name: str, problem: str, remedy: str) -> None:
    """Raise "`name` `problem` in row i; `remedy`." if any element of `is_invalid` is true."""
    if is_invalid.any():
        raise InputError(f"{name!r} {problem} in {format_rows(is_invalid)}; {remedy}.")


def format_rows(mask: np.ndarray) -> str:
    """Describe the true elements of `mask`, as in "3 rows (first: row 17)"."""
    first_row = f"row {int(mask.argmax()) + 1}"
    return first_row if mask.sum() == 1 else f"{format_count(mask.sum(), 'row')} (first: {first_row})"


def to_1d_array(column: ArrayLike, name: str, row_count: int | None = None) -> np.ndarray:
    """Convert `column` to a one-dimensional array, which must have `row_count` elements if that is not None."""
    values = np.asarray(column)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(f"{name!r} must be one column of values, but has shape {values.shape}.")
    if row_count is not None and len(values) != row_count:
        expected = format_count(row_count, "row")
        raise InputError(f"{name!r} has {format_count(len(values), 'value')}, but there are {expected}.")
    return values


def parse_numbers(values: ArrayLike) -> tuple[Vector, Mask]:
    """Parse mixed or text values. Return floats, with NaN for missing values and text, and the mask of that text."""
    codes, distinct = pd.factorize(np.asarray(values, dtype=object))
    text = pd.Series([str(int(v) if isinstance(v, bool | np.bool_) else v) for v in distinct], dtype=object)
    text = text.str.strip().str.replace("\N{MINUS SIGN}", "-")
    is_number = pd.to_numeric(text, errors="coerce").notna().to_numpy()
    numbers = np.full(len(text) + 1, np.nan)
    numbers[:-1][is_number] = text.to_numpy()[is_number].astype(float)  # to_numeric alone misrounds the last digit
    is_text = np.append(~is_number & ~text.str.lower().isin(MISSING_MARKERS).to_numpy(), False)
    return numbers[codes], is_text[codes]


def read_numbers(
    column: ArrayLike, name: str, row_count: int | None = None, remedy: str = DECLARE_MISSING_REMEDY
) -> Vector:
    """Return `column` as floats, with NaN for missing values. `remedy` ends the error for non-numeric text."""
    values = to_1d_array(column, name, row_count)
    if values.dtype.kind in "fiub":
        return values.astype(float)
    if values.dtype.kind in "mMc":
        raise InputError(f"{name!r} holds {values.dtype} values; convert it to plain numbers, such as days.")
    numbers, is_text = parse_numbers(values)
    if is_text.any():
        example = str(values[is_text.argmax()])
        if "," in example and FORMATTED_NUMBER.fullmatch(example):
            remedy = "use one decimal mark throughout, and say which with decimal= (--decimal , or --decimal .)"
        reject_rows(is_text, name, f"should hold numbers but has text such as {example[:40]!r}", remedy)
    return numbers


def read_finite_numbers(column: ArrayLike, name: str, row_count: int | None = None) -> Vector:
    """Return `column` as floats, none of which may be missing or infinite."""
    values = read_numbers(column, name, row_count)
    if not np.isfinite(values).all():
        reject_rows(np.isnan(values), name, "is missing", FILL_REMEDY)
        reject_rows(np.isinf(values), name, "is infinite", "correct it or remove the row")
    return values


def read_offsets(column: ArrayLike, name: str, row_count: int) -> Vector:
    """Return `column` as finite offsets."""
    values = read_numbers(column, name, row_count)
    remedy = "an offset must be finite, so remove the rows with zero person-time, whose logarithm is -inf"
    reject_rows(np.isneginf(values), name, "is infinite", remedy)
    return read_finite_numbers(values, name)


def read_weights(column: ArrayLike, row_count: int) -> Vector:
    """Return `column` as finite, non-negative row weights."""
    name = get_name(column, "sample_weight")
    weights = read_finite_numbers(column, name, row_count)
    reject_rows(weights < 0, name, "is negative", "a weight must be zero or more")
    return weights


def format_label(value: object) -> str:
    """Return the label of a level, which is the same for 2, 2.0 and "2"."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return normalize("NFC", str(value)).strip()


def encode_levels(
    column: ArrayLike, name: str, row_count: int | None = None, known_levels: Collection[str] = ()
) -> tuple[Index, list[str]]:
    """Return the codes and levels of a categorical column, in its declared order or else sorted.

    A missing value has code -1, and so has a marker such as "[Not Available]" that is not in `known_levels`.
    """
    column = normalize_column(column)
    values = to_1d_array(column, name, row_count)
    if values.dtype.kind in "iu" and not is_categorical(column):
        codes, distinct = factorize_integers(values)
        return codes, list(map(str, distinct.tolist()))
    codes, distinct = pd.factorize(values)
    labels = [format_label(value) for value in distinct]
    observed = {label for label in labels if label.lower() not in MISSING_MARKERS or label in known_levels}
    if is_categorical(column):
        levels = [level for level in dict.fromkeys(map(format_label, column.dtype.categories)) if level in observed]
    else:
        levels = sorted(observed, key=_get_sort_key)
    code_by_level = {level: code for code, level in enumerate(levels)}
    return np.array([*(code_by_level.get(label, -1) for label in labels), -1], dtype=np.intp)[codes], levels


def encode_groups(column: ArrayLike, name: str, row_count: int) -> tuple[Index, list[str]]:
    """Return the codes and labels of strata, clusters or subjects, none of which may be missing."""
    codes, levels = encode_levels(column, name, row_count)
    reject_rows(codes < 0, name, "is missing", FILL_REMEDY)
    return codes, levels


def read_group_codes(column: ArrayLike, default_name: str, row_count: int) -> Index:
    """Return only the codes of `encode_groups`, which for integers avoids formatting a label for each group."""
    column = join_groupings(column)
    name = get_name(column, default_name)
    values = to_1d_array(column, name, row_count)
    return factorize_integers(values)[0] if values.dtype.kind in "iu" else encode_groups(column, name, row_count)[0]


def join_groupings(groupings: ArrayLike) -> ArrayLike:
    """Return a table or list of grouping columns as one categorical column, with a level for each combination.

    Its name and labels join theirs with `JOIN_SEPARATOR`. A single column is returned unchanged.
    """
    if isinstance(groupings, dict):
        named = list(groupings.items())
    elif (
        isinstance(groupings, list | tuple)
        and groupings
        and all(hasattr(item, "shape") and item.shape for item in groupings)
    ):
        named = [(get_name(item, f"strata{index + 1}"), item) for index, item in enumerate(groupings)]
    elif len(shape := getattr(groupings, "shape", ())) != 2 or min(shape[1:]) < 2:
        return groupings
    elif isinstance(groupings, np.ndarray):
        return join_groupings(list(groupings.T))
    else:
        named = list((groupings.to_pandas() if hasattr(groupings, "to_pandas") else groupings).items())
    names, row_count = [str(name) for name, _ in named], len(named[0][1])
    codes = np.zeros(row_count, np.intp)
    combinations: list[tuple[str, ...]] = [()]
    for name, (_, column) in zip(names, named, strict=True):
        column_codes, levels = encode_groups(column, name, row_count)
        codes, pairs = factorize_integers(codes * len(levels) + column_codes)
        combinations = [(*combinations[pair // len(levels)], levels[pair % len(levels)]) for pair in pairs.tolist()]
    labels = [JOIN_SEPARATOR.join(combination) for combination in combinations]
    if len(set(labels)) < len(labels) or any(JOIN_SEPARATOR in name for name in names):
        raise InputError(
            f"{format_list(names)} cannot be combined; remove {JOIN_SEPARATOR!r} from their names and values."
        )
    index = named[0][1].index if isinstance(named[0][1], pd.Series) else None
    return pd.Series(pd.Categorical.from_codes(codes, labels), index, name=JOIN_SEPARATOR.join(names))


def reject_spelling_variants(codes: Index, levels: Sequence[str], name: str, remedy: str) -> None:
    """Raise if two levels differ only in case, spacing or a final full stop.

    They cannot be merged: "Male" and "male" are one level, but the genotypes "AA" and "Aa" are two.
    """
    if (joined := "".join(levels)).isdecimal() and joined.isascii():
        return
    first_spellings: dict[str, str] = {}
    for code, level in enumerate(levels):
        first = first_spellings.setdefault(" ".join(normalize("NFKC", level).casefold().split()).rstrip("."), level)
        if first != level:
            reject_rows(codes == code, name, f"has {first!r}, and also {level!r}", remedy)


@contextmanager
def allow_unseen_levels() -> Iterator[None]:
    """Treat a level that the training rows lack as missing, as a cross-validation fold must for a rare level."""
    with unseen_levels_allowed.set(True):
        yield


def encode_known_levels(
    column: ArrayLike, name: str, known_levels: Sequence[str], row_count: int | None = None
) -> Index:
    """Return each row's index in `known_levels`, or -1 if it is missing. Any other level is an error."""
    codes, levels = encode_levels(column, name, row_count, known_levels)
    lookup = NameIndex(known_levels)
    indices = [lookup.find(level) for level in levels]
    if None in indices and not unseen_levels_allowed.get():
        code = indices.index(None)
        remedy = f"the model was fitted with {format_list(known_levels)}"
        reject_rows(codes == code, name, f"has the unknown level {levels[code]!r}", remedy)
    return np.array([*(-1 if index is None else index for index in indices), -1], dtype=np.intp)[codes]


class NameIndex:
    """Looks up a name's index in `names`: by exact match or else, if that is unique, by `normalize_name`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._exact = {name: index for index, name in enumerate(names)}
        self._normalized: dict[str, list[int]] = {}

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        if not self._normalized:
            for index, candidate in enumerate(self.names):
                self._normalized.setdefault(normalize_name(candidate), []).append(index)
        matches = self._normalized.get(normalize_name(name), [])
        return matches[0] if len(matches) == 1 else None

    def require(self, name: str, purpose: str = "") -> int:
        """Return the index of the column `name`, or raise. `purpose` follows the name in the message."""
        index = self.find(name)
        if index is None:
            raise InputError(f"There is no column {name!r}{purpose}; the columns are {format_list(self.names, 12)}.")
        return index


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or spacing, and for equal numbers."""
    if _PLAIN_NUMBER.fullmatch(name):
        return str(Fraction(name))
    return " ".join(normalize("NFKC", name).casefold().replace("_", " ").split())


def _get_sort_key(level: str) -> tuple[bool, float, str, str]:
    """Sort numbers by value, and then text without regard to case."""
    try:
        number = float(level)
    except ValueError:
        number = math.nan
    return math.isnan(number), 0.0 if math.isnan(number) else number, level.casefold(), level
