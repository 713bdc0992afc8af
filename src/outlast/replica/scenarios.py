"""Outcome distributions for a hypothetical study, built from the user's settings."""

from typing import Protocol

import numpy as np

from outlast.data.target import MAX_CLASSES
from outlast.errors import InputError, check_number, check_option
from outlast.families.links import LINKS
from outlast.io.input_types import ArrayLike
from outlast.numerics.arrays import Matrix, Vector
from outlast.replica.cox import CoxDistribution, FollowUpCells
from outlast.replica.equations import OutcomeDistribution, Solution
from outlast.replica.linear import LinearDistribution
from outlast.replica.order_parameters import MAX_SIGNAL
from outlast.replica.ordinal import OrdinalDistribution
from outlast.replica.power_baseline import PowerBaselineDistribution

_SETTING_NAMES = frozendict(
    cox=("censoring", "baseline"),
    logistic=("intercept", "prevalence"),
    linear=("noise", "assumed_noise"),
    ordinal=("classes", "link"),
)


class ScenarioDistribution(OutcomeDistribution, Protocol):
    """An outcome distribution with the additional members that `theory` and `planning` use."""

    @property
    def y(self) -> Vector:
        """A grid of the standardised true predictor."""

    @property
    def event_fraction(self) -> float:
        """The fraction of rows with an event or, for an ordinal outcome, outside the most frequent class."""

    def add_nuisance_fields(self, solution: Solution) -> Solution:
        """Return `solution` with its nuisance parameters in this family's named fields."""

    def compute_critical_zeta(self) -> float:
        """Return the zeta above which the maximum-likelihood estimate does not exist."""

    def compute_pair_masses(self) -> Matrix:
        """Return the mass of comparable pairs in which the row at y[i] has a worse outcome than the row at y[j]."""


def build_scenario(family: str, signal: float, bin_count: int, /, **settings: object) -> ScenarioDistribution:
    """Validate `settings`, the outcome keywords of `solve`, and return their distribution.

    A setting of None is treated as absent. `bin_count` is the number of pieces in a Cox baseline.
    """
    check_option("family", family, tuple(_SETTING_NAMES))
    settings = {name: value for name, value in settings.items() if value is not None}
    if np.isscalar(settings.get("censoring")) and settings["censoring"] == 0:
        del settings["censoring"]
    if unknown := settings.keys() - _SETTING_NAMES[family]:
        allowed = " and ".join(_SETTING_NAMES[family])
        raise InputError(f"{min(unknown)} does not apply to the {family} family, which takes {allowed}.")
    signal = check_number("signal", signal, 0, np.inf if family == "linear" else MAX_SIGNAL, include_high=True)
    if family == "linear":
        noise = check_number("noise", settings.get("noise", 1.0), 0)
        assumed = settings.get("assumed_noise")
        return LinearDistribution(signal, noise, None if assumed is None else check_number("assumed_noise", assumed, 0))
    if family == "cox":
        baseline = settings.get("baseline", "free")
        check_option("baseline", baseline, ("free", "power"))
        censoring = check_number("censoring", settings.get("censoring", 0.0), 0, 1, include_low=True)
        cells = FollowUpCells.from_censoring(censoring, bin_count)
        return (PowerBaselineDistribution if baseline == "power" else CoxDistribution)(cells, signal)
    if family == "ordinal":
        link = settings.get("link", "loglog")
        check_option("link", link, LINKS)
        return OrdinalDistribution.from_proportions(str(link), _parse_classes(settings.get("classes", 3)), signal)
    if "prevalence" not in settings:
        intercept = check_number("intercept", settings.get("intercept", 0.0), -20, 20)
        return OrdinalDistribution("logit", np.array([-intercept]), signal)
    if "intercept" in settings:
        raise InputError("The intercept sets the prevalence, so give one or the other.")
    prevalence = check_number("prevalence", settings["prevalence"], 0, 1)
    return OrdinalDistribution.from_proportions("logit", np.array([1 - prevalence, prevalence]), signal)


def _parse_classes(classes: ArrayLike) -> Vector:
    """Return class proportions from a class count or from relative frequencies."""
    if isinstance(classes, int | np.integer):
        classes = np.ones(classes if 0 <= classes <= MAX_CLASSES else 0)
    weights = np.asarray(classes, dtype=float)
    if not (weights.ndim == 1 and 2 <= len(weights) <= MAX_CLASSES and (np.isfinite(weights) & (weights > 0)).all()):
        raise InputError(f"classes must be a count from 2 to {MAX_CLASSES}, or that many proportions, each above zero.")
    return weights / weights.sum()
