"""Groups of columns that hold one effect between them, and that the data cannot tell apart."""

import numpy as np

from outlast.inference.spike_slab.posterior import Posterior
from outlast.numerics.arrays import Index

COVERAGE = 0.95  # the posterior probability that a set holds an effect
MIN_CORRELATION = 0.5  # of each member with the most probable one; a diffuse set would say nothing
MIN_LEAD_PROBABILITY = 0.01
TIE_RATIO = 0.9  # a column that is this probable, relative to the last member, joins it


def find_credible_sets(posterior: Posterior) -> list[Index]:
    """Return each set as indices of penalised columns, with its most probable member first.

    A set grows from its lead by the columns to which the chain passes the lead's effect.
    """
    samples, gram = posterior.samples, posterior.gram
    probability, has_effect = posterior.inclusion_probability[posterior.candidates], samples.states > 0
    scale = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    swaps = samples.swaps + samples.swaps.T
    is_free = np.ones(len(probability), dtype=bool)
    sets = []
    for lead in np.argsort(-probability, kind="stable"):
        if not is_free[lead] or probability[lead] < MIN_LEAD_PROBABILITY:
            continue
        is_similar = np.abs(gram[lead]) >= MIN_CORRELATION * scale * scale[lead]
        others = np.flatnonzero(is_free & is_similar & (swaps[lead] > 0) & (np.arange(len(scale)) != lead))
        members = np.append(lead, others[np.argsort(-swaps[lead, others], kind="stable")])
        coverage = np.logical_or.accumulate(has_effect[:, members], axis=1).mean(axis=0)
        coverage = np.minimum(coverage, np.cumsum(probability[members]))
        if coverage[-1] >= COVERAGE:
            last = int(np.argmax(coverage >= COVERAGE))
            is_tied = swaps[lead, members] >= TIE_RATIO * swaps[lead, members[last]]
            members = members[(np.arange(len(members)) <= last) | is_tied]
            is_free[members] = False
            sets.append(posterior.candidates[members])
    return sets
