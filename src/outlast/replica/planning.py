"""The sample size of a planned study, and the plan in words."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.optimize import brentq

from outlast.errors import InputError, check_number, format_count
from outlast.replica.schedule import Schedule
from outlast.replica.study_design import MAX_PATIENTS, ExpectedResults, StudyDesign

_MIN_SIGNAL = 0.01  # the equations need a signal, which a non-inferiority trial of equal arms lacks
_TARGET_DESCRIPTIONS = frozendict(
    power="a power of {:.0%}", calibration="a maximum-likelihood fit whose calibration slope is {:g}"
)


@dataclass(frozen=True)
class Plan:
    """The result of `plan`.

    Attributes
    ----------
    patients : int
        The sample size that meets every target, or the one that was specified.
    expected : ExpectedResults
        The `events`, `power`, `se`, `kappa`, `calibration` and `concordance` at that size.
    targets : dict of str to float
        The requested `power` and `calibration`.
    needed : dict of str to int
        The sample size that each target requires.
    best_concordance : float
        The C-index of the true model.
    """

    patients: int
    expected: ExpectedResults
    targets: dict[str, float]
    needed: dict[str, int]
    best_concordance: float
    study: StudyDesign = field(repr=False)

    def table(self, patients: Sequence[int] | None = None) -> pd.DataFrame:
        """Return the expected results at the sample sizes `patients`; by default, at 0.5 to 4 times this one."""
        if patients is None:
            sizes = (round(self.patients * factor) for factor in (0.5, 0.75, 1, 1.5, 2, 4))
            patients = sorted({max(size, self.study.min_patients) for size in sizes})
        rows = [self.study.compute_results(self.study.check_patients(size)) for size in patients]
        return pd.DataFrame(rows).set_index("patients")

    @property
    def describes_predictions(self) -> bool:
        """Whether concordance and calibration are reported. They are not for a plain comparison of two arms."""
        return "calibration" in self.targets or not self.study.is_unadjusted_trial

    @property
    def notes(self) -> list[str]:
        """The plan as sentences."""
        study, expected = self.study, self.expected
        notes = [
            f"For {_TARGET_DESCRIPTIONS[name].format(target)}: {format_count(self.needed[name], 'patient')}."
            for name, target in self.targets.items()
        ]
        prefix = f"With {format_count(self.patients, 'patient')}"
        if study.family == "cox":
            events = format_count(expected.events, "event")
            per_covariate = f", {expected.events / study.covariates:.3g} per covariate" if study.covariates > 1 else ""
            prefix += f" ({events}{per_covariate})"
        if study.effect is not None:
            notes.append(f"{prefix}, {_describe_test(study)} with a power of {expected.power:.0%}.")
            notes.append(_describe_effect_unit(study))
            prefix = "At that size"
        notes += _describe_schedule(study, expected)
        if not self.describes_predictions:
            return notes
        if np.isinf(expected.kappa):
            notes.append(f"{prefix}, the likelihood has no maximum, or nearly none; the corrected fit exists.")
        else:
            bias = "is unbiased" if study.family == "linear" else f"overstates effects by {expected.kappa - 1:.0%}"
            notes.append(
                f"{prefix}, a maximum-likelihood fit {bias}, and its calibration slope is {expected.calibration:.2f}."
            )
        notes.append(
            f"Concordance on new patients will be about {expected.concordance:.3f}, against "
            f"{self.best_concordance:.3f} for the true model. This assumes "
            f"{format_count(study.covariates, 'normal covariate')} and a signal of {study.signal:g}."
        )
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Return the plan, its assumptions and its notes as JSON-compatible values."""
        values = {name: value for name, value in vars(self).items() if name not in ("expected", "study")}
        return values | {"expected": self.expected._asdict(), "assumed": asdict(self.study), "notes": self.notes}

    def __repr__(self) -> str:
        return "\n".join(self.notes)


def plan(
    covariates: int = 1,
    effect: float | None = None,
    *,
    hazard_ratio: float | None = None,
    margin: float | None = None,
    censoring: float = 0.0,
    median_survival: float | None = None,
    accrual: float | None = None,
    follow_up: float | None = None,
    dropout: float | None = None,
    signal: float | None = None,
    power: float | None = None,
    calibration: float | None = None,
    patients: int | None = None,
    level: float = 0.05,
    exposed: float | None = None,
    explained: float = 0.0,
    family: str = "cox",
    **outcome: object,
) -> Plan:
    """Compute the sample size for a target power or calibration slope, or the expected results at a given size.

    With neither a target nor a size, the target is a power of 0.8 if there is an `effect`, and otherwise a calibration
    slope of 0.9.

    Parameters
    ----------
    covariates : int
        The number of coefficients to be fitted, including the tested one.
    effect : float, optional
        The smallest coefficient of interest, such as a log hazard ratio, per standard deviation.
    hazard_ratio : float, optional
        Instead of `effect`: the true hazard ratio between two arms, which are of equal size unless `exposed` is set.
    margin : float, optional
        For a non-inferiority trial, the hazard ratio, odds ratio or linear difference between two arms that the
        confidence interval must exclude. The true effect is then zero by default.
    censoring : float
        The fraction of patients who are censored, if there is no `follow_up`.
    median_survival : float, optional
        The median time to the event in the control arm or, without arms, in all patients. It is exponential.
    accrual, follow_up : float, optional
        The duration of uniform recruitment, and the time from the last entry to the analysis, in the same unit.
    dropout : float, optional
        The fraction of the remaining patients who are lost to follow-up in each unit of time.
    signal : float, optional
        The standard deviation of the true linear predictor, including the tested covariate's contribution. By default
        1 or, if the only covariate is binary, its own contribution.
    power : float, optional
        The target power of the corrected test.
    calibration : float, optional
        The target calibration slope of a maximum-likelihood fit on new patients.
    patients : int, optional
        A sample size to evaluate.
    level : float
        The significance level of the two-sided test. A non-inferiority test is one-sided, at half this level.
    exposed : float, optional
        For a binary covariate, the fraction exposed. `effect` then compares exposed with unexposed patients.
    explained : float
        The fraction of the tested covariate's variance that the other covariates explain.
    family, **outcome
        As in `solve`.

    Returns
    -------
    Plan

    Examples
    --------
    >>> import outlast as ol
    >>> ol.replica.plan(covariates=100, effect=0.3, censoring=0.4).expected.power >= 0.8
    True
    >>> trial = ol.replica.plan(hazard_ratio=0.7, median_survival=12, accrual=24, follow_up=12)
    >>> round(trial.expected.events, -1)
    250.0
    """
    if check_number("covariates", covariates, 1, MAX_PATIENTS // 10, include_low=True, include_high=True) % 1:
        raise InputError(f"covariates must be a whole number, not {covariates!r}.")
    if exposed is None and (hazard_ratio is not None or margin is not None):
        exposed = 0.5
    effect = _resolve_effect(effect, hazard_ratio, margin, family)
    schedule = Schedule.from_options(median_survival, accrual, follow_up, dropout)
    if schedule is not None and (family != "cox" or censoring or outcome.get("baseline") not in (None, "free")):
        raise InputError("follow_up determines the censoring of a Cox model; leave out censoring, family and baseline.")
    spread = 1.0 if exposed is None else math.sqrt(check_number("exposed", exposed, 0, 1) * (1 - exposed))
    if signal is None:
        is_only_effect = covariates == 1 and exposed is not None
        signal = max(abs(effect) * spread, _MIN_SIGNAL) if effect is not None and is_only_effect else 1.0
    if effect is not None and abs(effect) * spread > check_number("signal", signal, 0):
        raise InputError(
            f"An effect of {effect:g} alone gives a signal of {abs(effect) * spread:.3g}, but signal is {signal:g}. "
            "Raise signal or, if the effect is a ratio, give its logarithm or use hazard_ratio (--hazard-ratio)."
        )
    if (effect == 0 and margin is None) or (effect is None and power is not None):
        raise InputError(
            "A target power needs an effect other than zero; give effect, a hazard_ratio other than 1, or a margin."
        )
    spread *= math.sqrt(1 - check_number("explained", explained, 0, 1, include_low=True))
    settings = {name: value for name, value in (outcome | {"censoring": censoring}).items() if value is not None}
    level = check_number("level", level, 0, 1)
    study = StudyDesign(family, int(covariates), signal, effect, spread, level, settings, exposed, margin, schedule)
    if power is None and calibration is None and patients is None:
        power, calibration = (None, 0.9) if effect is None else (0.8, None)
    targets = {}
    if power is not None:
        targets["power"] = check_number("power", power, level, 1)
    if calibration is not None:
        targets["calibration"] = check_number("calibration", calibration, 0, 1)
    measures = {"power": study.compute_power, "calibration": study.compute_calibration}
    needed = {name: _solve_size(name, measures[name], target, study.min_patients) for name, target in targets.items()}
    size = max(needed.values()) if patients is None else study.check_patients(patients)
    return Plan(size, study.compute_results(size), targets, needed, study.compute_concordance(0.0), study)


def _resolve_effect(
    effect: float | None, hazard_ratio: float | None, margin: float | None, family: str
) -> float | None:
    """Return the true coefficient, which must be on the favourable side of any `margin`."""
    if hazard_ratio is not None:
        if effect is not None:
            raise InputError("effect is the logarithm of hazard_ratio; give one or the other.")
        if family != "cox":
            raise InputError(f"hazard_ratio is for the cox family, not {family!r}; give effect instead.")
        effect = math.log(check_number("hazard_ratio", hazard_ratio, 0))
    effect = None if effect is None else check_number("effect", effect, -np.inf)
    if margin is None:
        return effect
    is_ratio = family != "linear"
    bound = math.log(check_number("margin", margin, 0)) if is_ratio else check_number("margin", margin, -np.inf)
    if bound == 0:
        raise InputError(f"A margin of {margin:g} is a test of superiority; leave out margin.")
    effect = effect or 0.0
    if effect / bound >= 1:
        true_value = f"ratio of {math.exp(effect):.3g}" if is_ratio else f"effect of {effect:g}"
        raise InputError(f"The true {true_value} is not within the margin of {margin:g}, so no size can exclude it.")
    return effect


def _is_log_ratio(study: StudyDesign) -> bool:
    """Whether exp(effect) is the ratio that a fit would report. Under the cloglog link, that is exp(-effect)."""
    return study.family != "linear" and study.outcome.get("link") != "cloglog"


def _describe_effect(study: StudyDesign, coefficient: float) -> str:
    if not _is_log_ratio(study):
        return f"an effect of {coefficient:g}"
    has_odds = study.family == "logistic" or study.outcome.get("link") == "logit"
    return f"{'an odds' if has_odds else 'a hazard'} ratio of {math.exp(coefficient):.3g}"


def _describe_test(study: StudyDesign) -> str:
    assert study.effect is not None
    effect = _describe_effect(study, study.effect)
    if study.margin is None:
        return f"the corrected test at level {study.level:g} finds {effect}"
    return (
        f"given {effect}, the {100 * (1 - study.level):g}% confidence interval excludes the non-inferiority margin of "
        f"{study.margin:g} (a one-sided test at level {study.level / 2:g})"
    )


def _describe_effect_unit(study: StudyDesign) -> str:
    unit = "is per standard deviation of the covariate"
    if study.exposed is not None:
        unit = f"compares the {study.exposed:.0%} of patients who are treated or exposed with the others"
    if not _is_log_ratio(study):
        return f"The effect {unit}."
    return f"The ratio {unit}. Its logarithm, the effect, is {study.effect:.3g}."


def _describe_schedule(study: StudyDesign, expected: ExpectedResults) -> list[str]:
    schedule, follow_up = study.schedule, study.follow_up
    if schedule is None or follow_up is None:
        is_uncensored = study.family == "cox" and not study.outcome["censoring"]
        return ["Every patient is assumed to be followed until the event."] if is_uncensored else []
    accrual = "Patients enter together"
    if schedule.accrual:
        rate = expected.patients / schedule.accrual
        accrual = f"Patients enter over {schedule.accrual:g} units of time, {rate:,.1f} a unit"
    arm = "" if study.exposed is None else " in the control arm"
    outcomes = f"{expected.events / expected.patients:.0%} have an observed event"
    if schedule.dropout:
        outcomes += f" and, at {100 * schedule.dropout:g}% a unit, {follow_up.dropout_fraction:.0%} drop out"
    return [
        f"{accrual}, and the analysis is at time {schedule.duration:g}. With a median survival of "
        f"{schedule.median_survival:g}{arm}, {outcomes}."
    ]


def _solve_size(name: str, measure: Callable[[float], float], target: float, min_patients: int) -> int:
    """Return the smallest size whose `measure` reaches `target`. Bracket from above: small sizes converge slowest."""
    high = float(min(20 * min_patients, MAX_PATIENTS))
    while measure(high) < target:
        if high >= MAX_PATIENTS:
            raise InputError(f"A {name} of {target:g} needs more than {MAX_PATIENTS:,} patients, the limit.")
        high = min(4 * high, MAX_PATIENTS)
    low = high
    while measure(low) >= target:
        if low <= min_patients:
            return min_patients
        high, low = low, max(low / 2, min_patients)
    return math.ceil(brentq(lambda size: measure(size) - target, low, high, xtol=0.05, rtol=1e-6))
