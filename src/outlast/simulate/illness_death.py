"""A simulated illness-death study."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from outlast.data.outcome import Outcome
from outlast.errors import InputError, check_option
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Matrix
from outlast.simulate.studies import Seed


def illness_death_study(
    subjects: int | Matrix,
    coef: ArrayLike,
    *,
    rates: Sequence[float] = (1.0, 0.5, 1.0),
    shapes: Sequence[float] = (1.0, 1.0, 1.0),
    clock: Literal["forward", "reset"] = "forward",
    follow_up: float = 5.0,
    random_state: Seed = 0,
) -> tuple[Matrix, Outcome]:
    """Return the covariates and the outcome, with a row for each stay in the states "entry" and "ill".

    Transition k has the cumulative hazard (rates[k] * t) ** shapes[k] * exp(x @ coef[k]). The transitions are
    entry -> ill, entry -> dead and ill -> dead. The rows in "entry" come first, in the order of the subjects.

    Parameters
    ----------
    subjects : int or ndarray
        The number of subjects, whose covariates are then independent and standard normal; or their covariates.
    coef : array-like of shape (3, n_covariates)
        The log hazard ratios.
    rates, shapes : sequence of float
        The Weibull baseline hazards.
    clock : {"forward", "reset"}, default="forward"
        Whether t in ill -> dead is the time since the origin, or since falling ill.
    follow_up : float, default=5.0
        Censoring times are uniform from 0 to this time.
    random_state : int or Generator, default=0
        The seed.
    """
    check_option("clock", clock, ("forward", "reset"))
    rng, coef = np.random.default_rng(random_state), np.asarray(coef, dtype=float)
    if coef.ndim != 2 or len(coef) != 3:
        raise InputError(f"coef must have a row for each of the 3 transitions, but has the shape {coef.shape}.")
    X = rng.standard_normal((subjects, coef.shape[1])) if isinstance(subjects, int) else np.asarray(subjects)
    hazards = rng.exponential(np.exp(-X @ coef.T))  # the baseline hazard that each transition waits for
    illness, death, stay = (hazards ** (1 / np.asarray(shapes)) / rates).T
    censoring = rng.uniform(0, follow_up, len(X))
    ill = np.flatnonzero(illness < np.minimum(death, censoring))
    later_death = illness + stay
    if clock == "forward":
        later_death = ((rates[2] * illness) ** shapes[2] + hazards[:, 2]) ** (1 / shapes[2]) / rates[2]
    later_death = np.maximum(later_death, illness * (1 + 1e-6))[ill]  # a shorter stay would count as a tie
    first_states = np.where(death < censoring, "dead", "censored")
    first_states[ill] = "ill"
    rows = np.append(np.arange(len(X)), ill)
    return X[rows], Outcome.from_transitions(
        rows,
        np.append(np.zeros(len(X)), illness[ill]),
        np.append(
            np.minimum.reduce([illness, death, censoring]),
            np.minimum(later_death, np.maximum(censoring, illness * (1 + 1e-6))[ill]),
        ),
        np.append(first_states, np.where(later_death < censoring[ill], "dead", "censored")),
        states=["entry", "ill", "dead"],
    )
