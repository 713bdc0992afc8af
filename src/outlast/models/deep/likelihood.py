"""The likelihood under censoring and left truncation, derived from a head's log survival function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from outlast.models.deep.heads import Baseline, CategoricalHead, Head


class Targets(NamedTuple):
    """The event lies in (lower, upper], or at `lower` where `is_exact`. The row is left-truncated at `entry`.

    A field is None if no row needs it; otherwise an infinite `upper` is -1. `cause` counts from 1; 0 is censoring.
    """

    lower: Array
    is_exact: Array | None = None
    upper: Array | None = None
    entry: Array | None = None
    cause: Array | None = None


def compute_log_terms(head: Head, draws: Array, targets: Targets | None, baseline: Baseline) -> tuple[Array, Array]:
    """Return the log probability or density of the outcome, and the log survival to entry, each as draws by rows."""
    assert targets is not None

    def compute_row_terms(parameters: Array, target: Targets) -> tuple[Array, Array]:
        def compute_log_survival(time: Array) -> Array:
            return head.compute_log_survival(parameters, time, baseline)

        if target.is_exact is None:
            total = at_lower = compute_log_survival(target.lower)
        else:
            at_lower, slope = jax.jvp(compute_log_survival, (target.lower,), (jnp.ones_like(target.lower),))
            hazard = jnp.where(target.is_exact > 0, jnp.maximum(-slope, 1e-30), 1.0)
            total = at_lower + target.is_exact * jnp.log(hazard)
        if target.upper is not None:
            increment = jnp.where(target.upper > 0, at_lower - compute_log_survival(jnp.abs(target.upper)), 1.0)
            total += jnp.where(target.upper > 0, jnp.log(-jnp.expm1(-jnp.maximum(increment, 1e-30))), 0.0)
        if target.cause is not None and isinstance(head, CategoricalHead):
            upper = target.lower if target.upper is None else jnp.maximum(target.upper, target.lower)
            probability = head.compute_cause_probability(parameters, target.cause - 1, target.lower, upper, baseline)
            total += jnp.log(jnp.where(target.cause > 0, probability, 1.0))
        return total, jnp.zeros(()) if target.entry is None else compute_log_survival(target.entry)

    return jax.vmap(jax.vmap(compute_row_terms), (0, None))(draws, targets)


def compute_log_likelihood(head: Head, draws: Array, targets: Targets | None, baseline: Baseline) -> Array:
    """Return each row's log-likelihood under the mixture of the parameter `draws`, given survival to its entry."""
    outcome, entry = compute_log_terms(head, draws, targets, baseline)
    if len(outcome) == 1:
        return outcome[0] - entry[0]
    return jax.nn.logsumexp(outcome, axis=0) - jax.nn.logsumexp(entry, axis=0)
