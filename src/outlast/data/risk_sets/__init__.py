"""The rows at risk at each event time, and sums over those sets."""

from outlast.data.risk_sets.sets import RiskSets

__all__ = ["RiskSets"]
