"""Replica theory of overfitting: the inflation and the noise of fitted coefficients, and study planning."""

from outlast.replica.equations import Solution
from outlast.replica.planning import Plan, plan
from outlast.replica.theory import critical_sample_size, critical_zeta, solve, unbiased_eta

__all__ = ["Plan", "Solution", "critical_sample_size", "critical_zeta", "plan", "solve", "unbiased_eta"]
