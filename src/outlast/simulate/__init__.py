"""Data with known truth, for the demo, the tests and the benchmarks."""

from outlast.simulate.illness_death import illness_death_study
from outlast.simulate.patients import Patients
from outlast.simulate.records import hospital
from outlast.simulate.studies import (
    RegressionStudy,
    SimulatedStudy,
    TwoPeakedStudy,
    cox_outcome,
    cox_study,
    informative_gaps,
    regression_outcome,
    regression_study,
)

__all__ = [
    "Patients",
    "RegressionStudy",
    "SimulatedStudy",
    "TwoPeakedStudy",
    "cox_outcome",
    "cox_study",
    "hospital",
    "illness_death_study",
    "informative_gaps",
    "regression_outcome",
    "regression_study",
]
