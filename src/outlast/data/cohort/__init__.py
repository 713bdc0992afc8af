"""The stored cohort, and its rows as covariates."""

from outlast.data.cohort.cohort import SPLITS, Cohort, open_cohort
from outlast.data.cohort.compatibility import check_compatibility
from outlast.data.cohort.question import describe_question
from outlast.data.cohort.settings import CohortSettings
from outlast.data.cohort.specification import CohortSpecification
from outlast.data.cohort.vocabulary import Vocabulary

__all__ = [
    "SPLITS", "Cohort", "CohortSettings", "CohortSpecification", "Vocabulary", "check_compatibility",
    "describe_question", "open_cohort",
]  # fmt: skip
