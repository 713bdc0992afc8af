"""Parse the columns of a survival outcome: times, event indicators and competing causes."""

import re

import numpy as np

from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns, dates, missing_codes
from outlast.numerics.arrays import Index, Mask, Vector

MAX_CAUSES = 100
# In a column with such a name, 1 means censoring by some conventions, such as CDISC ADaM's, and an event by others.
_CENSORING_NAME = re.compile(
    r"cnsr|(?<!un)(?<!not )(?<!non )censor|\b(os|[a-z]{1,2}[fs]s|ttp)cens\b"
    r"|\b(cens(fl)?|censur\w*|zensiert|alive|living|survived|survivor|event free)\b"
)
_MIN_RESIDUE_GAP = 1e4  # ratio between the smallest real time and the largest time that is rounded to zero


def format_labels(values: ArrayLike | None) -> tuple[str, ...]:
    """Return the labels of an option that is None, one value or a list of values."""
    return () if values is None else tuple(map(columns.format_label, np.atleast_1d(np.array(values, dtype=object))))


def read_times(
    column: ArrayLike, name: str, row_count: int | None, tolerance: float, allow_negative_infinity: bool = False
) -> Vector:
    """Return non-negative durations, with NaN for missing values and, if it is allowed, for negative infinity."""
    dates.reject_dates(column, name)
    times = columns.read_numbers(column, name, row_count)
    if allow_negative_infinity:
        times[times == -np.inf] = np.nan
    columns.reject_rows(np.isinf(times), name, "is infinite", "correct it or remove the row")
    missing_codes.reject_codes_in_column(column, times)
    _merge_times_near_zero(times, tolerance)
    columns.reject_rows(times < 0, name, "is negative", "times count from the start of follow-up, so correct it")
    return times


def read_events(
    column: ArrayLike, name: str, row_count: int, event_labels: tuple[str, ...]
) -> tuple[Mask, Mask, tuple[str, ...]]:
    """Return the event indicator, the mask of missing values, and the labels that `event_labels` leaves as censoring.

    Without `event_labels`, the column must be coded 0/1, true/false or yes/no.
    """
    values = columns.to_1d_array(column, name, row_count)
    if not event_labels:
        _reject_censoring_indicator(values, name, "event_value", "an event")
        if values.dtype.kind in "biuf":
            is_event = values == 1
            if values.dtype.kind == "b" or (is_event | (values == 0)).all():
                return is_event, np.zeros(row_count, dtype=bool), ()
    codes, levels = columns.encode_levels(values, name)
    is_missing = codes < 0
    if not levels:
        return ~is_missing, is_missing, ()
    if not event_labels:
        return _decode_indicator(values, name, codes, levels), is_missing, ()
    keys = [columns.normalize_name(level) for level in levels]
    for label in event_labels:
        if columns.normalize_name(label) not in keys:
            raise InputError(f"{name!r} holds no events: it has the values {format_list(levels)}, but not {label!r}.")
    is_event_level = np.isin(keys, [columns.normalize_name(label) for label in event_labels])
    missing_codes.reject_unknown_status(column, codes, levels, is_event_level)
    censored_labels = tuple(levels[code] for code in np.flatnonzero(~is_event_level))
    return is_event_level[codes] & ~is_missing, is_missing, censored_labels


def read_causes(
    column: ArrayLike, name: str, row_count: int, censored_labels: tuple[str, ...], declared_causes: tuple[str, ...]
) -> tuple[Index, tuple[str, ...]]:
    """Return each row's cause number (from 1, with 0 for censoring and -1 for missing), and the causes' labels."""
    values = columns.to_1d_array(column, name, row_count)
    if not (censored_labels or declared_causes):
        _reject_censoring_indicator(values, name, "censored_value", "censoring")
    codes, levels = columns.encode_levels(values.astype(int) if values.dtype.kind == "b" else column, name)
    columns.reject_spelling_variants(codes, levels, name, "spell each cause in one way")
    censored_keys = {columns.normalize_name(label) for label in censored_labels or ("0",)}
    observed = tuple(level for level in levels if columns.normalize_name(level) not in censored_keys)
    expects_censoring = censored_labels or not all(map(str.isdecimal, levels))
    if expects_censoring and len(observed) == len(levels) and not declared_causes:
        raise InputError(
            f"{name!r} has the values {format_list(levels)}, and none is {format_list(censored_labels or ('0',))}. "
            "Say which means censoring with censored_value=; if no row is censored, list them all in causes=."
        )
    is_negative = [level[0] == "-" and level in observed and level not in declared_causes for level in levels]
    remedy = "code censoring as 0, or name it with censored_value="
    columns.reject_rows(np.array([*is_negative, False])[codes], name, "is negative", remedy)
    if not declared_causes:
        missing_codes.reject_unknown_status(column, codes, levels, ~np.isin(levels, observed), "another cause")
    causes = declared_causes or observed
    if len(causes) > MAX_CAUSES:
        raise InputError(f"{name!r} has {len(causes):,} causes, and the limit is {MAX_CAUSES}. Is it the right column?")
    cause_numbers = np.zeros(len(levels), dtype=np.intp)
    lookup = columns.NameIndex(causes)
    for level in observed:
        code = levels.index(level)
        if (index := lookup.find(level)) is None:
            remedy = f"the causes are {format_list(causes)}"
            columns.reject_rows(codes == code, name, f"has the unknown cause {level!r}", remedy)
        else:
            cause_numbers[code] = index + 1
    return np.append(cause_numbers, -1)[codes], causes


def _decode_indicator(values: np.ndarray, name: str, codes: Index, levels: list[str]) -> Mask:
    """Decode a column of yes/no labels, or of 0 and 1 with missing values. A missing value is false."""
    is_missing = codes < 0
    is_boolean_level = np.array([columns.are_boolean_labels([level]) for level in levels])
    if is_boolean_level.all():
        return np.array([level.casefold() in columns.TRUE_LABELS for level in levels])[codes] & ~is_missing
    values = np.where(is_missing, 0, values.astype(object))
    if is_boolean_level[0] or is_boolean_level[-1]:  # so that the error points to the level that is not yes or no
        is_valid = is_boolean_level[codes]
    else:
        is_valid = np.array([not isinstance(value, str) and value in (0, 1) for value in values])
    remedy = (
        f"its values are {format_list(levels)}. Say which means an event, as in event_value={levels[-1]!r} "
        f"(on the command line, --event-value {levels[-1]}); every other value then counts as censored"
    )
    columns.reject_rows(~is_valid & ~is_missing, name, "is not coded 0/1, true/false or yes/no", remedy)
    return values.astype(bool)


def _reject_censoring_indicator(values: np.ndarray, name: str, option: str, meaning: str) -> None:
    """Raise if `name` suggests a censoring indicator, and ask for `option`, the value that stands for `meaning`."""
    words = re.sub(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    if _CENSORING_NAME.search(words):
        levels = columns.encode_levels(values, name)[1] or ["0"]
        examples = " or ".join(f"{option}={level!r}" for level in levels[:2])
        raise InputError(
            f"The name {name!r} suggests that the column marks censoring, and not events; its values are "
            f"{format_list(levels)}. Check which stands for {meaning}, and say so, as in {examples} "
            f"(--{option.replace('_', '-')} on the command line)."
        )


def _merge_times_near_zero(times: Vector, tolerance: float) -> None:
    """Tie, in place, the times that are zero up to rounding error, which a relative `tolerance` cannot do.

    They must be negligible beside the median time, and separated from the other times by _MIN_RESIDUE_GAP. Times that
    span many orders of magnitude without such a gap are real.
    """
    smallest = times[times <= tolerance * np.fmax.reduce(times, initial=0.0)]
    if not tolerance or not smallest.any() or not (times > 0).any():
        return
    median = np.quantile(times[times > 0], 0.5, method="higher")
    is_residue = np.abs(times) <= tolerance * median
    residues = times[is_residue]
    if not residues.size or _MIN_RESIDUE_GAP * np.abs(residues).max() > times[times > tolerance * median].min():
        return
    epsilon = np.finfo(float).eps * median
    if residues.min() <= 0 or (residues.min() > epsilon / 1000 and residues.max() < 100 * epsilon):
        times[is_residue] = max(residues.min(), 0.0)
