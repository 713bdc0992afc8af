"""The part of an equation that leads from the linear predictors to a prediction. Each model supplies its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outlast.models.regression.distribution import RegressionDistribution
from outlast.models.regression.equation.design import Record
from outlast.numerics.arrays import Vector


@dataclass(frozen=True)
class ResponseFormulas:
    """Attributes:
    predictions: Code by name, in terms of the lists `lp` and `H`, which have an entry for each part, and the time `t`.
    intercepts, offset_coefficients: Of each part's linear predictor, whose columns and offset are centred.
    baselines: Each part's cumulative hazard in each stratum.
    incidence: What the cumulative incidences of competing causes need besides.
    """

    predictions: Mapping[str, str]
    intercepts: Vector | float = 0.0
    offset_coefficients: Vector | float = 1.0
    baselines: Sequence[Record] = ()
    incidence: Record | None = None
    notes: tuple[str, ...] = ()


def build_step_baselines(distribution: RegressionDistribution, strata: Sequence[str | None]) -> Iterator[Record]:
    """Yield the cumulative baseline hazard `H0` of each part in each of `strata`, as a step function."""
    grids = distribution.parameters.grids
    steps_by_part = [pair for steps in distribution.list_component_steps() for pair in zip(grids, steps, strict=True)]
    for code, stratum in enumerate(strata):
        for part, (grid, steps) in enumerate(steps_by_part):
            span = grid.stratum_slices[code]
            yield {
                "stratum": stratum,
                "part": part,
                "expression": "H0 * np.exp(lp)",
                "times": grid.times[span].tolist(),
                "cumulative_hazard": np.cumsum(steps[span]).tolist(),
            }


def write_sum(constant: float, terms: Sequence[tuple[float, str]]) -> str:
    """Return code for `constant` plus each coefficient times its code."""
    pieces = (f" {'-' if value < 0 else '+'} {abs(float(value))!r} * {code}" for value, code in terms)
    return repr(float(constant)) + "".join(pieces)
