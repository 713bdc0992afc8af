"""Regression families: a loss of the linear predictor, with its derivatives."""

from outlast.families.base import Family, Point
from outlast.families.cox import CoxFamily, CoxPoint
from outlast.families.intercept import InterceptFamily, InterceptPoint, LinearFamily, LogisticFamily
from outlast.families.ordinal import OrdinalFamily

__all__ = [
    "CoxFamily",
    "CoxPoint",
    "Family",
    "InterceptFamily",
    "InterceptPoint",
    "LinearFamily",
    "LogisticFamily",
    "OrdinalFamily",
    "Point",
]
