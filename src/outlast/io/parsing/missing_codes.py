"""Missing-value codes, such as an age of 999: the user's declaration, and the detection of undeclared codes."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.input_types import ArrayLike, TableLike
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask, Matrix, Vector

NO_CODES = "none"  # declares that every remaining value is real
CHECKED = "<checked>"  # among a column's codes: it is from a matrix that was checked for undeclared codes as a whole
DIRECTIVES = frozenset({NO_CODES, CHECKED})  # entries that match no cell, and exempt a column from detection
ATTRS_KEY = "missing_values"  # the key in `DataFrame.attrs` that carries a declaration from the reader to the fit
type MissingValues = str | float | Collection[str | float] | Mapping[str, MissingValues] | None

_MIN_ORDINARY_ROWS = 8
_MIN_GAP_IN_SPACINGS = 5
_MIN_SPIKE_ROWS, _MIN_SPIKE_RATIO, _SPIKE_NEIGHBOURS = 10, 5, 20
_SPIKE_CODES = (77.7, 88.8, 99.9, 777, 888, 999, 999.9, 7777, 8888, 9999, 99999, -99, -999, -9999)
_UNKNOWN_WORDS = re.compile(r"unk(nown)?|missing|not (known|reported|recorded|stated)|[-?]+", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"[-?]+|(\[[A-Za-z ]+\]\|?)+")


def _build_conventional_codes() -> Vector:
    """Return 99, 998, 888, 77.7, -9, -1 and similar codes, in double and in single precision."""
    repeated = [digit * width for digit in "789" for width in range(1, 10)]
    codes = [float(text) for text in repeated]
    codes += [float("9" * width + digit) for digit in "678" for width in range(1, 9)]
    codes += [float(f"{text}.{text[0] * decimals}") for text in repeated for decimals in (1, 2, 3) if len(text) < 5]
    signed = np.array([*codes, *(-code for code in codes), -1.0])
    return np.union1d(signed, signed.astype(np.float32))


_CONVENTIONAL_CODES = _build_conventional_codes()


class SharedStrings(tuple[str, ...]):
    """A long list for `DataFrame.attrs`, which pandas would otherwise deep-copy in every operation."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


@dataclass(frozen=True)
class MissingDeclaration:
    """A parsed `missing_values`. Each entry is "VALUE" for every column, or "COLUMN=VALUE" for one.

    `from_reader` marks a table that is unprocessed since export, in which weaker evidence of a code is enough.
    """

    entries: tuple[str, ...] = ()
    from_reader: bool = True

    @classmethod
    def parse(cls, missing_values: ArrayLike) -> MissingDeclaration:
        if missing_values is None:
            return cls()
        if isinstance(missing_values, Mapping):
            pairs = [(name, code) for name, codes in missing_values.items() for code in cls.parse(codes).entries]
            return cls(tuple(f"{name}={code}" for name, code in pairs))
        values = list(missing_values) if pd.api.types.is_list_like(missing_values) else [missing_values]
        if not all(pd.api.types.is_scalar(value) for value in values):
            raise InputError(
                f"missing_values must be a list such as ['999'], a dictionary such as {{'age': [999]}}, or 'none', not "
                f"{missing_values!r}."
            )
        return cls(tuple(map(columns.format_label, values)) or (NO_CODES,))

    @classmethod
    def from_attrs(cls, data: TableLike) -> MissingDeclaration:
        """Return the declaration that a reader attached to `data`. pandas copies it to columns and subsets."""
        attrs = getattr(data, "attrs", None)
        if isinstance(attrs, dict) and ATTRS_KEY in attrs:
            return cls(tuple(attrs[ATTRS_KEY]))
        return cls(from_reader=False)

    def get_codes(self, name: str) -> tuple[str, ...]:
        """Return the codes of the column `name`, which may include NO_CODES. That exempts it from global codes."""
        if not self.entries:
            return ()
        codes = self._codes_by_column
        if name in codes or len(codes) == 1:
            return codes.get(name, codes[""])
        return codes.get(columns.normalize_name(name), codes[""])

    @cached_property
    def _codes_by_column(self) -> dict[str, tuple[str, ...]]:
        return _index_codes(self.entries)

    @cached_property
    def declared_numbers(self) -> Vector:
        """The numeric codes of any column."""
        numbers = columns.parse_numbers([entry.rpartition("=")[2] for entry in self.entries])[0]
        return np.union1d(numbers, numbers.astype(np.float32))

    def require_columns(self, names: Sequence[str]) -> None:
        """Raise if an entry refers to a column that is not in `names`."""
        lookup = columns.NameIndex(names)
        for entry in self.entries:
            if column := entry.rpartition("=")[0]:
                lookup.require(column, " for missing_values (--missing-value)")

    def apply(self, table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
        """Return `table` with the declared codes replaced by missing values, and append their counts to `notes`."""
        if all(entry.rpartition("=")[2] in DIRECTIVES for entry in self.entries):
            return table
        result = table.copy(deep=False)
        counts = []
        for index, (name, column) in enumerate(table.items()):
            mask = match_codes(column, self.get_codes(str(name)))
            if mask.any():
                column = column.mask(mask)
                if columns.is_categorical(column):
                    column = column.cat.remove_unused_categories()
                result.isetitem(index, column)
                counts.append(f"{name} ({mask.sum():,})")
        if counts:
            notes.append(f"Cells read as missing, by column: {format_list(counts, max_items=20)}.")
        return result


@lru_cache(maxsize=4)
def _index_codes(entries: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Return the codes by column name, both as declared and normalized. The key "" holds the global codes."""
    keys: dict[str, str] = {}
    declared: dict[str, list[str]] = {"": []}
    for entry in entries:
        column, _, code = entry.rpartition("=")
        keys[column] = columns.normalize_name(column)
        declared.setdefault(keys[column], []).append(code.strip())
    codes = {
        key: tuple(dict.fromkeys(specific if NO_CODES in specific else specific + declared[""]))
        for key, specific in declared.items()
    }
    return codes | {column: codes[key] for column, key in keys.items()}


def exempt_identifiers(missing_values: Sequence[str] | None, identifiers: Iterable[str]) -> list[str] | None:
    """Exclude the columns `identifiers` from table-wide missing-value codes, since 999 can be a patient's number."""
    return [*missing_values, *(f"{name}={NO_CODES}" for name in identifiers)] if missing_values else None


def get_declared_codes(column: ArrayLike) -> tuple[str, ...]:
    return MissingDeclaration.from_attrs(column).get_codes(columns.get_name(column, ""))


def match_codes(column: ArrayLike, codes: Collection[str]) -> Mask:
    """Mark the cells that equal one of `codes`: numbers by value, and text in any letter case."""
    values = np.asarray(column)
    texts = [code for code in codes if code not in DIRECTIVES]
    if not texts or values.dtype.kind in "bmM":
        return np.zeros(values.shape, dtype=bool)
    numbers = columns.parse_numbers(texts)[0]
    if values.dtype.kind in "iu":
        return np.isin(values, numbers)
    if values.dtype.kind == "f":
        return np.isin(values, np.r_[numbers, numbers.astype(np.float32)])
    indices, distinct = pd.factorize(values)
    folded = {text.casefold() for text in texts}
    matches = np.array([columns.format_label(value).casefold() in folded for value in distinct], dtype=bool)
    return np.append(matches | np.isin(columns.parse_numbers(distinct)[0], numbers), False)[indices]


def reject_undeclared_codes(
    values: Matrix, names: Sequence[str], exempt: Collection[int], declaration: MissingDeclaration
) -> None:
    """Raise if a column of `values`, other than those at the indices `exempt`, appears to contain a code.

    A code lies far from the other values or, in a table from a reader, is far more frequent than its neighbours.
    """
    if len(values) < _MIN_ORDINARY_ROWS + 2:
        return
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    candidates = np.isin(minimum, _CONVENTIONAL_CODES) | np.isin(maximum, _CONVENTIONAL_CODES)
    if declaration.from_reader:
        candidates |= (maximum > 77) | (minimum <= -99)
    candidates[list(exempt)] = False
    for index in np.flatnonzero(candidates).tolist():
        column = values[:, index]
        if codes := _detect_codes(column, minimum[index], maximum[index], declaration):
            mask = np.isin(column, codes)
            ordinary = column[~mask]
            labels = [columns.format_label(code) if code.is_integer() else f"{code:.7g}" for code in codes]
            raise InputError(
                f"{names[index]!r} is {' or '.join(labels)} in {columns.format_rows(mask)}, which looks like a code "
                f"for a missing value: its other values run from {np.nanmin(ordinary):g} to {np.nanmax(ordinary):g}. "
                f"{_format_remedy(names[index], labels)}"
            )


def reject_codes_in_matrix(table: pd.DataFrame, source: str, declaration: MissingDeclaration) -> None:
    """Raise if the values of the numeric `table`, taken together, appear to contain a code."""
    values = table.to_numpy(float).ravel(order="K")
    if len(values) < _MIN_ORDINARY_ROWS + 2:
        return
    if codes := _detect_codes(values, np.fmin.reduce(values), np.fmax.reduce(values), declaration):
        mask = table.isin(codes).to_numpy()
        row, column = np.argwhere(mask)[0]
        label = f"{table.iat[row, column]:.9g}"
        raise InputError(
            f"{source} has {label} for {table.columns[column]!r} in sample {table.index[row]!r}, and such values in "
            f"{format_count(mask.sum(), 'cell')}. That looks like a code for a missing value. If it is one, pass "
            f"missing_values=[{label!r}] (--missing-value NAME={label}, with the matrix's name). If it is real, pass "
            "missing_values='none' (--missing-value none)."
        )


def reject_codes_in_column(column: ArrayLike, values: Vector) -> None:
    """Apply `reject_undeclared_codes` to `values`, parsed from `column`, if it has a name and so is from a table."""
    name = columns.get_name(column, "")
    if name and DIRECTIVES.isdisjoint(get_declared_codes(column)):
        reject_undeclared_codes(values[:, None], [name], (), MissingDeclaration.from_attrs(column))


def reject_unknown_status(
    column: ArrayLike, codes: Index, levels: Sequence[str], is_named: Mask, default: str = "no event"
) -> None:
    """Raise if a level such as "Unknown" or 9 may mean missing. Levels that are not `is_named` mean `default`."""
    name = columns.get_name(column, "")
    if not name or NO_CODES in get_declared_codes(column) or np.count_nonzero(~is_named) < 2:
        return
    numbers = columns.parse_numbers(levels)[0]
    is_code = np.isin(numbers, _CONVENTIONAL_CODES) & ((numbers < -1) | (numbers >= 9)) & (len(levels) < 9)
    for index in np.flatnonzero(~is_named).tolist():
        if is_code[index] or is_unknown_word(levels[index]):
            raise InputError(
                f"{name!r} is {levels[index]!r} in {columns.format_rows(codes == index)}, which may mean that the "
                f"outcome is missing, or that there was {default}. {_format_remedy(name, [levels[index]])}"
            )


def mark_values_as_real(table: TableLike) -> TableLike:
    """Declare NO_CODES on a table or column that outlast derived, to which a user could not attach a declaration."""
    table.attrs[ATTRS_KEY] = [NO_CODES]
    return table


def is_unknown_word(text: str) -> bool:
    """Whether `text` may be either a category or a missing value."""
    return bool(_UNKNOWN_WORDS.fullmatch(text))


def reject_placeholder_levels(name: str, codes: Index, levels: Sequence[str]) -> None:
    """Raise for a level such as "?" or "[Not Submitted]" among ordinary ones. It would sort first, as the reference."""
    is_placeholder = [bool(_PLACEHOLDER.fullmatch(level)) for level in levels]
    has_signs = "-" in levels and any("+" in level for level in levels)  # "-" is then a negative test result
    if any(is_placeholder) and not all(is_placeholder) and not has_signs:
        index = is_placeholder.index(True)
        raise InputError(
            f"{name!r} is {levels[index]!r} in {columns.format_rows(codes == index)}, which may be a level or a "
            f"missing value. {_format_remedy(name, [levels[index]])}"
        )


def _format_remedy(name: str, codes: Sequence[str]) -> str:
    flags = " ".join(f"--missing-value {f'{name}={code}'!r}" for code in codes)
    return (
        f"If it is missing, use table = outlast.read_table(table, missing_values={ {name: list(codes)}!r}), "
        f"which takes a path or a data frame ({flags}). If it is real, pass missing_values='none' there "
        "(--missing-value none)."
    )


def _detect_codes(column: Vector, minimum: float, maximum: float, declaration: MissingDeclaration) -> list[float]:
    has_extreme_code = np.isin([minimum, maximum], _CONVENTIONAL_CODES).any()
    in_range = [code for code in _SPIKE_CODES if declaration.from_reader and minimum <= code <= maximum]
    spikes = [float(code) for code in in_range if np.count_nonzero(column == code) >= _MIN_SPIKE_ROWS]
    if not (has_extreme_code or spikes):
        return []
    distinct, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    codes = {code for code in spikes if _is_spike(distinct, counts, code)}
    is_repeated = (counts > 1) | np.isin(distinct, declaration.declared_numbers)
    stop = len(distinct) - _count_isolated_codes(distinct[::-1], counts[::-1], is_repeated[::-1])
    start = _count_isolated_codes(distinct[:stop], counts[:stop], is_repeated[:stop])
    return sorted(codes.union(distinct[:start].tolist(), distinct[stop:].tolist()))


def _count_isolated_codes(distinct: Vector, counts: Index, is_repeated: Mask) -> int:
    """Count the leading values of `distinct`, sorted from the most extreme, that are isolated conventional codes.

    A code must be repeated, in this column or as another's declared code, since one extreme value is an outlier. Its
    distance from the ordinary values must exceed their usual spacing several times, and also their range and size,
    unless it is the only negative value. Half of that is enough from 100 up and from -99 down, where a real value is
    less likely to equal a code.
    """
    is_code = np.isin(distinct[:-2], _CONVENTIONAL_CODES)
    for count in range(int(np.argmin(np.append(is_code, False))), 0, -1):
        code = distinct[count - 1]
        ordinary = distinct[count:]
        if not is_repeated[:count].any() or counts[count:].sum() < _MIN_ORDINARY_ROWS:
            continue
        gap = abs(code - ordinary[0])
        if gap <= _MIN_GAP_IN_SPACINGS * np.median(np.abs(np.diff(ordinary))):
            continue
        scale = max(np.ptp(ordinary), abs(ordinary[0])) * (1 if -99 < code < 100 else 0.5)
        if code < 0 <= ordinary.min() or (gap > scale and abs(code) > abs(ordinary[0])):
            return count
    return 0


def _is_spike(distinct: Vector, counts: Index, code: float) -> bool:
    """Whether `code` is far more frequent than any neighbouring value of a continuous column."""
    is_ordinary = ~np.isin(distinct, _SPIKE_CODES)
    neighbours = counts[is_ordinary][np.argsort(np.abs(distinct[is_ordinary] - code))[:_SPIKE_NEIGHBOURS]]
    return len(neighbours) == _SPIKE_NEIGHBOURS and counts[distinct == code][0] > _MIN_SPIKE_RATIO * neighbours.max()
