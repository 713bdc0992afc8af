"""Validation of `CohortSettings`. Their values enter SQL, so they are checked even if they come from a model file."""

from outlast.data.cohort import CohortSettings
from outlast.ehr.criteria import MAX_CRITERIA
from outlast.ehr.durations import parse_duration, parse_window
from outlast.errors import InputError, check_integer, check_number, check_option
from outlast.io.parsing.dates import get_unit_seconds

MAX_INTEGER = 2**32 - 1
UNBOUNDED_LOOKBACK = 10**12  # periods


def check_settings(settings: CohortSettings) -> None:
    check_option("weights", settings.weights, (None, "paper"))
    check_option("competing_death", settings.competing_death, (False, True))
    check_integer("min_interactions", settings.required_interactions, 0, MAX_INTEGER)
    check_integer("min_count", settings.min_count, 0, MAX_INTEGER)
    check_integer("random_state", settings.random_state, 0, MAX_INTEGER)
    check_number("min_age", settings.min_age, 0, 200, include_low=True)
    splits = settings.splits
    if len(splits) != 3 or min(splits) < 0 or not splits[0] or not abs(sum(splits) - 1) < 1e-6:
        raise InputError(f"splits must be the fractions for train, tuning and held_out, with sum 1, not {splits}.")
    if settings.competing_death and settings.is_death_outcome:
        raise InputError("Death is the outcome, so it cannot also be a competing cause.")
    count_lookback_periods(settings)
    get_unit_seconds(settings.time_unit)
    if settings.horizon is not None:
        parse_duration(settings.horizon, "horizon")
    if settings.washout is not None:
        parse_window(settings.washout, "washout")
    if settings.split_dates is not None and len(settings.split_dates) not in (1, 2):
        raise InputError(
            "split_dates must be the first dates of tuning and of held_out, or only that of held_out, not "
            f"{settings.split_dates}."
        )
    check_integer("The number of criteria", len(settings.eligibility_criteria), 0, 2 * MAX_CRITERIA)
    if len(set(settings.cause_names)) < len(settings.cause_names):
        raise InputError(f"The outcome and competing events need distinct names, not {list(settings.cause_names)}.")


def count_lookback_periods(settings: CohortSettings) -> int:
    """Return the number of periods whose records enter a row, including the row's period."""
    period_seconds = parse_duration(settings.period, "period")
    if settings.effective_lookback in ("all", "history"):
        return UNBOUNDED_LOOKBACK
    period_count = parse_duration(settings.effective_lookback, "lookback") / period_seconds
    if abs(period_count - round(period_count)) > 0.02 * period_count:
        raise InputError(f"lookback must be a whole number of periods, and one period is {settings.period!r}.")
    return round(period_count)
