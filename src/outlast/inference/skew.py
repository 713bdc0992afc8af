"""How far each coefficient's loss is from quadratic. `Estimates` turns this into p-values and confidence limits."""

import numpy as np

from outlast.families.penalties import PenalisedLoss
from outlast.inference.design import Design
from outlast.inference.estimates import solve_skew
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector
from outlast.numerics.solvers import Objective, evaluate_state

MAX_QUADRATIC_CHANGE = 0.15  # in any row's predictor per standard error, up to which the loss counts as quadratic
MAX_LINEAR_RATIO = 1.1  # of the increase in loss to the quadratic one, above which the other coefficients are refitted
MAX_PROFILE_STEPS = 20


def compute_loss_skew(design: Design, objective: PenalisedLoss, coef: Vector, inverse_hessian: Matrix) -> Vector:
    """Return each coefficient's skew, from the profile loss at zero over its quadratic approximation.

    The other coefficients follow linearly, which costs one evaluation of the loss and is exact to third order. That can
    only overstate the increase, so they are refitted where it is large.
    """
    skew = np.zeros(len(coef))
    se = np.sqrt(inverse_hessian.diagonal() * design.weight_unit)
    columns = np.flatnonzero(design.max_deviation * se > MAX_QUADRATIC_CHANGE)
    if not len(columns):
        return skew
    variances = inverse_hessian.diagonal()[columns]
    distances = -np.copysign(np.maximum(np.abs(coef), 0.1 * se), coef)[columns]
    steps = inverse_hessian[columns] * (distances / variances)[:, None]
    eta = linalg.matvec(objective.X, coef)
    min_loss = objective.compute_loss(coef, objective.family.evaluate(eta))
    quadratic = distances**2 / (2 * variances)
    ratios = np.empty(len(columns))
    for index, eta_step in enumerate(linalg.iterate_matvecs(objective.X, steps)):
        trial = coef + steps[index]
        loss = objective.compute_loss(trial, objective.family.evaluate(eta + eta_step))
        if MAX_LINEAR_RATIO * quadratic[index] < loss - min_loss < np.inf:
            loss = _minimize_profile(objective, trial, inverse_hessian, int(columns[index]), min_loss)
        ratios[index] = (loss - min_loss) / quadratic[index]
    skew[columns] = np.where(np.isfinite(ratios), solve_skew(distances, ratios), 0.0)
    return skew


def _minimize_profile(
    objective: Objective, coef: Vector, inverse_hessian: Matrix, column: int, min_loss: float
) -> float:
    """Minimise with the coefficient of `column` fixed, until a step gains under 0.2% of the excess over `min_loss`."""
    projection = inverse_hessian[column] / inverse_hessian[column, column]
    state = evaluate_state(objective, coef)
    step_size = 1.0
    for _ in range(MAX_PROFILE_STEPS):
        direction = linalg.matvec(inverse_hessian, state.gradient)
        direction -= projection * direction[column]
        expected_gain = step_size * linalg.dot(direction, state.gradient) / 2
        if expected_gain < 0.002 * (state.loss - min_loss):
            break
        trial = evaluate_state(objective, state.coef - step_size * direction)
        if trial.loss < state.loss - expected_gain / 2:
            state = trial
            step_size = min(2 * step_size, 1.0)
        else:
            step_size /= 4
    return state.loss
