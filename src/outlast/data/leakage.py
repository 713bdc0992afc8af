"""Checks that the outcome is not among the covariates, as it is when the user passes the whole table as X."""

import numpy as np

from outlast.data.encoding import Encoder
from outlast.data.outcome import Outcome
from outlast.errors import InputError
from outlast.numerics.arrays import Mask, Matrix, Vector


def reject_outcome_as_covariate(encoder: Encoder, values: Matrix, y: Outcome) -> None:
    """Raise if a column of `values` has the name and the content of the time, event or subject of `y`."""
    for j, variable in enumerate(encoder.variables):
        if variable.name == y.source.time and (values[:, j] == y.time).all():
            raise InputError(f"{variable.name!r} is the follow-up time and cannot be a covariate; drop it from X.")
        if variable.name == y.source.event and _is_event_encoding(values[:, j], y.event):
            raise InputError(f"{variable.name!r} is the event itself and cannot be a covariate; drop it from X.")
        if variable.name == y.source.subject and y.subject is not None and _is_relabelling(values[:, j], y.subject):
            raise InputError(f"{variable.name!r} identifies the subjects and cannot be a covariate; drop it from X.")


def reject_target_as_covariate(encoder: Encoder, values: Matrix, name: str, y: Vector) -> None:
    """Raise if the column `name` of `values` encodes `y`. The name alone proves nothing: `X.a + noise` inherits it."""
    for j, variable in enumerate(encoder.variables):
        if variable.name == name and _is_target_encoding(values[:, j], y):
            raise InputError(
                f"{name!r} is the outcome itself and cannot be a covariate; drop it from X. If y only shares its "
                "name, rename y."
            )


def _is_event_encoding(column: Vector, event: Mask) -> bool:
    """Whether `column` determines `event`. A column of mostly distinct values must do so by a threshold."""
    with_event = column[event]
    censored = column[~event]
    if np.isin(with_event, censored).any():
        return False
    distinct_count = len(np.unique(column))
    if 2 * distinct_count <= len(column) or not len(censored):
        return 2 * distinct_count <= max(len(column), 2)
    return bool(with_event.min() > censored.max() or with_event.max() < censored.min())


def _is_relabelling(column: Vector, values: Vector) -> bool:
    """Whether the distinct elements of `column` and of `values` correspond one to one."""
    return len(np.unique(column + 1j * values)) == len(np.unique(column)) == len(np.unique(values))


def _is_target_encoding(column: Vector, y: Vector) -> bool:
    """Whether `y` relabels the few values of `column`, or is linear in it, its logarithm or its square root."""
    if not _is_relabelling(column, y):
        return False
    if 2 * len(np.unique(column)) <= len(y):
        return True
    with np.errstate(all="ignore"):
        transformed = [column, np.log(column), np.log1p(column), np.sqrt(column)]
        return any(1 - np.corrcoef(candidate, y)[0, 1] ** 2 < 1e-12 for candidate in transformed)
