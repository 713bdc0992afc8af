"""A quick refit of a table that differs little from one that has been fitted."""

from dataclasses import replace

from outlast.inference.design import Design
from outlast.inference.stabilisation import StabilisedFit
from outlast.numerics import linalg
from outlast.numerics.solvers import Minimum, evaluate_state, take_lbfgs_steps

MAX_SQUARED_ERROR = 0.01  # in standard errors, summed over the coefficients
MAX_VARIANCE_RATIO = 4.0  # a larger increase can mean that the table is separated
MAX_STEPS = 20


def refit_nearby(fit: StabilisedFit, design: Design) -> StabilisedFit | None:
    """Return a fit of `design` with the penalties of `fit`, or None if it is not near enough to start from there."""
    X = design.X if fit.objective.predictor_penalty is None else design.family.centre_columns(design.X, fit.weight)
    objective, tolerance = replace(fit.objective, family=design.family, X=X), MAX_SQUARED_ERROR * design.event_weight
    state, factor = evaluate_state(objective, fit.coef), fit.minimum.cholesky_factor
    for _ in range(2):
        state = take_lbfgs_steps(objective, state, factor, MAX_STEPS, tolerance / 4)
        if (new_factor := linalg.cholesky(objective.compute_hessian(state.point))) is None:
            return None
        factor = new_factor
        if linalg.dot(linalg.solve_cholesky(factor, state.gradient), state.gradient) < tolerance:
            refit = replace(fit, design=design, objective=objective, minimum=Minimum(state.coef, state.point, factor))
            is_regular = refit.inverse_hessian.diagonal() < MAX_VARIANCE_RATIO * fit.inverse_hessian.diagonal()
            return refit if is_regular.all() else None
    return None
