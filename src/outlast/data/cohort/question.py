"""A cohort's definition in words: who, from when, and which outcome."""

from dataclasses import dataclass

from outlast.data.cohort.settings import CohortSettings, Options
from outlast.errors import format_count, format_list


@dataclass(frozen=True)
class Question:
    """Plain-text phrases, which may quote a user's codes and names. `str` joins them into a paragraph."""

    population: str
    index: str
    outcome: str
    follow_up: str
    split: str

    def __str__(self) -> str:
        return (
            f"Population: {self.population}. Time zero: {self.index}. Outcome: {self.outcome}. "
            f"Follow-up: {self.follow_up}. Split: {self.split}."
        )


def describe_question(settings: CohortSettings, has_ages: bool = True) -> Question:
    """Describe `settings`. Pass `has_ages=False` for records without ages, to which `min_age` does not apply."""
    outcome = describe_criterion(settings.outcome_criterion)
    if competing := settings.cause_names[1:]:
        outcome += f", with {' and '.join(competing)} competing"
    return Question(
        _describe_population(settings, has_ages),
        describe_index(settings),
        outcome,
        _describe_follow_up(settings),
        _describe_split(settings),
    )


def describe_criterion(criterion: Options, at_index: bool = False) -> str:
    """Describe a stored criterion. With `at_index`, its window ends at the index."""
    text = " or ".join(pattern.removeprefix("name:") for pattern in criterion["codes"][:8])
    if len(criterion["codes"]) > 8:
        text += f" or {len(criterion['codes']) - 8} more"
    bounds = [f"{side} {criterion[key]:.10g}" for side in ("above", "below") if (key := f"value_{side}") in criterion]
    if bounds:
        text += f" {' and '.join(bounds)}"
    if "min_count" in criterion:
        text = f"{criterion['min_count']} records of {text}"
        if "min_gap" in criterion:
            text += f" at least {criterion['min_gap']} apart"
    if "within" in criterion and at_index:
        text += f" in the {criterion['within']} up to the index"
    elif "within" in criterion and "min_count" in criterion:
        text += f" within {criterion['within']}"
    return f"{criterion['name']} ({text})" if criterion.get("name", text) != text else text


def describe_index(settings: CohortSettings) -> str:
    if settings.has_index_table:
        return "each time in the index table"
    if isinstance(settings.index, dict):
        subject = "first occurrence of" if "min_count" in settings.index else "first record of"
        return f"the {subject} {describe_criterion(settings.index)}"
    if settings.landmark is None:
        return f"the end of each {settings.period} with a record"
    if settings.landmark == "first":
        return f"the end of the first eligible {settings.period}"
    return f"the landmark {settings.landmark}"


def _describe_population(settings: CohortSettings, has_ages: bool) -> str:
    conditions = []
    if settings.min_age and has_ages:
        conditions.append(f"aged {settings.min_age:g} or more")
    if settings.required_interactions:
        conditions.append(f"seen on {format_count(settings.required_interactions, 'day')}")
    if settings.washout is not None:
        conditions.append(f"observed for at least {settings.washout}")
    conditions += [f"with {describe_criterion(criterion, at_index=True)}" for criterion in settings.include]
    conditions += [f"without {describe_criterion(criterion, at_index=True)}" for criterion in settings.exclude]
    is_death = [pattern.lower() for pattern in settings.outcome] == ["death"]
    status = "alive" if is_death else "alive and free of the outcome"
    if settings.competing:
        status += " and of competing events"
    return f"patients {', '.join([*conditions, status])}"


def _describe_follow_up(settings: CohortSettings) -> str:
    text = "until the end of observation"
    if settings.end is not None:
        text += f" or {settings.end}"
    if settings.horizon is not None:
        text += f", for at most {settings.horizon}"
    if not (settings.competing_death or settings.is_death_outcome):
        text += ", censored at death"
    return text


def _describe_split(settings: CohortSettings) -> str:
    if settings.split_dates is None:
        return "by patient"
    dates = format_list(settings.split_dates, quote=False).replace(", ", " and ")
    return f"by each patient's first index time, at {dates}, where the earlier patients' follow-up is censored"
