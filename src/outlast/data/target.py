"""An outcome that is one column: two classes, ordered classes, or a number."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from outlast.data.outcome import Outcome
from outlast.errors import InputError, format_list
from outlast.io.input_types import ArrayLike
from outlast.io.parsing import columns, missing_codes
from outlast.io.parsing.columns import TRUE_LABELS, are_boolean_labels
from outlast.numerics.arrays import Vector

MAX_CLASSES = 100
MAX_VALUE = 1e50


@dataclass(frozen=True)
class Target:
    """How the outcome is coded. A number has no `labels`. `dtype_kind` is NumPy's: b, i, f, or O for text."""

    name: str
    labels: tuple[str, ...] = ()
    dtype_kind: str = "f"
    missing_values: tuple[str, ...] = ()  # the codes that were declared for the column at fitting

    @property
    def classes(self) -> NDArray[np.generic]:
        if self.dtype_kind == "b":
            return np.array(self.labels) == "True"
        return np.array(self.labels, dtype={"i": np.int64, "f": float}.get(self.dtype_kind, object))

    def read_values(self, y: ArrayLike, row_count: int) -> Vector:
        """Return the values of `y`, or its class codes."""
        _check_shape(y, self.name, row_count)
        is_coded = missing_codes.match_codes(y, self.missing_values).ravel()
        columns.reject_rows(is_coded, self.name, "has a code that was declared missing at fitting", "remove the row")
        if not self.labels:
            values = columns.read_finite_numbers(y, self.name, row_count)
            if missing_codes.NO_CODES not in self.missing_values:
                missing_codes.reject_codes_in_column(y, values)
            problem = f"is past the limit of {MAX_VALUE:g}"
            columns.reject_rows(np.abs(values) > MAX_VALUE, self.name, problem, "rescale it")
            return values
        codes, labels = columns.encode_groups(y, self.name, row_count)
        positions = [columns.NameIndex(self.labels).find(label) for label in labels]
        if None in positions:
            unknown = positions.index(None)
            problem = f"has the unknown class {labels[unknown]!r}"
            columns.reject_rows(codes == unknown, self.name, problem, f"the classes are {format_list(self.labels)}")
        return np.array(positions, dtype=np.intp)[codes]

    def require_variation(self, y: Vector) -> None:
        """Raise InputError if the rows to fit, with the values `y`, lack a class or are all equal."""
        if self.labels and not (counts := np.bincount(y, minlength=len(self.labels))).all():
            raise InputError(
                f"The class {self.labels[counts.argmin()]!r} of {self.name!r} occurs only in rows that are left out; "
                "remove those rows, or merge it with another class."
            )
        if y.min() == y.max():
            raise InputError(f"{self.name!r} is {y[0]:g} in every row, so it cannot be modelled; check the column.")


def compute_response_fingerprint(y: Vector) -> tuple[float, ...]:
    """Return totals that identify the same rows in any order."""
    return len(y), float(y.sum()), float(np.square(y).sum())


def build_numeric_target(y: ArrayLike) -> Target:
    return Target(columns.get_name(y, "y"), missing_values=missing_codes.get_declared_codes(y))


def build_binary_target(y: ArrayLike, row_count: int, event_value: object) -> Target:
    target = _build_class_target(y, row_count)
    if len(target.labels) > 2:
        raise InputError(
            f"{target.name!r} has {len(target.labels):,} classes ({format_list(target.labels)}), and Logistic takes "
            "two. Only binary classification is supported. Merge them, or use Ordinal, or Linear for a continuous y."
        )
    if event_value is None and are_boolean_labels(target.labels) and target.labels[0].casefold() in TRUE_LABELS:
        event_value = target.labels[0]  # a declared order, such as 1 = yes and 2 = no, must not invert the odds
    if event_value is None:
        return target
    position = columns.NameIndex(target.labels).find(columns.format_label(event_value))
    if position is None:
        raise InputError(f"event_value is {event_value!r}, but {target.name!r} has only {format_list(target.labels)}.")
    return target if position == 1 else replace(target, labels=target.labels[::-1])


def build_ordinal_target(y: ArrayLike, row_count: int, order: ArrayLike | None) -> Target:
    target = _build_class_target(y, row_count)
    if len(target.labels) > MAX_CLASSES:
        raise InputError(
            f"{target.name!r} has {len(target.labels):,} classes, and the limit is {MAX_CLASSES}; group them, or "
            "use Linear for a continuous outcome."
        )
    if order is None:
        y = columns.normalize_column(y)
        is_numeric = not columns.parse_numbers(target.labels)[1].any()
        if not (is_numeric or target.dtype_kind == "b" or getattr(getattr(y, "dtype", None), "ordered", False)):
            raise InputError(
                f"The order of {format_list(target.labels)} in {target.name!r} cannot be guessed; list them from "
                "lowest to highest in classes=, or pass an ordered Categorical."
            )
        if is_numeric:
            missing_codes.reject_codes_in_column(y, columns.read_numbers(y, target.name))
        return target
    declared_values = np.atleast_1d(np.array(order, dtype=object))
    declared = columns.NameIndex([columns.format_label(value) for value in declared_values])
    if unknown := [label for label in target.labels if declared.find(label) is None]:
        raise InputError(f"{target.name!r} has {format_list(unknown)}, which classes does not list.")
    return replace(target, labels=tuple(sorted(target.labels, key=lambda label: declared.find(label) or 0)))


def _build_class_target(y: ArrayLike, row_count: int) -> Target:
    name = columns.get_name(y, "y")
    _check_shape(y, name, row_count)
    codes, labels = columns.encode_groups(y, name, row_count)
    columns.reject_spelling_variants(codes, labels, name, "spell each class in one way")
    if len(labels) < 2:
        raise InputError(f"{name!r} has only one class, {labels[0]!r}, and at least two are needed; check the column.")
    inferred_type = pd.api.types.infer_dtype(np.asarray(y).ravel())
    dtype_kind = {"boolean": "b", "integer": "i", "floating": "f"}.get(inferred_type, "O")
    return Target(name, tuple(labels), dtype_kind, missing_codes.get_declared_codes(y))


def _check_shape(y: ArrayLike, name: str, row_count: int) -> None:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None; pass a column, as table['died'].")
    if isinstance(y, Outcome | str) or getattr(getattr(y, "dtype", None), "names", None):
        raise InputError("y must be one column of values, such as table['died']. For times to an event, use Cox.")
    columns.to_1d_array(y, name, row_count)
