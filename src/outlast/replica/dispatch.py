"""Pair each regression family with its outcome distribution in the replica equations.

The module that defines a distribution registers it here when it is imported. `outlast.replica` imports those of Cox,
ordinal, logistic and linear regression; any other model imports its own.
"""

from functools import singledispatch

from outlast.families import Family
from outlast.replica.equations import DistributionFactory


@singledispatch
def build_distribution_factory(family: Family) -> DistributionFactory:
    """Return a function from a signal to the distribution that has the observed outcome of `family`."""
    raise TypeError(f"No outcome distribution is registered for {type(family).__name__}.")
