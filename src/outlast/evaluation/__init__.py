"""Predictive performance of a model, on new patients or by cross-validation."""

from outlast.evaluation.api import compare, evaluate

__all__ = ["compare", "evaluate"]
