"""General-purpose optimisers and a fixed-point solver."""

from outlast.numerics.solvers.anderson import find_fixed_point
from outlast.numerics.solvers.newton import (
    Minimum,
    Objective,
    SolverState,
    evaluate_state,
    minimize_newton,
    take_lbfgs_steps,
)

__all__ = [
    "Minimum",
    "Objective",
    "SolverState",
    "evaluate_state",
    "find_fixed_point",
    "minimize_newton",
    "take_lbfgs_steps",
]
