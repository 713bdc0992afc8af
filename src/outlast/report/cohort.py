"""The question that a cohort poses, and the methods paragraph on how its rows were built."""

from outlast.data.cohort import Cohort, CohortSettings, describe_question
from outlast.data.cohort.question import Question

ROW_WEIGHTING = "Each row was weighted by one over its patient's number of rows."


def summarize_question(cohort: Cohort) -> list[str]:
    """Return the paragraphs that open the page."""
    question = _read_question(cohort)
    matches = [note for note in cohort.notes if note.startswith("The outcome matched")]
    follow_up = f"Follow-up is in {cohort.settings['time_unit']}, {question.follow_up}."
    return [
        f"Who: {question.population}. The cohort has {cohort.size}.",
        f"From when: {question.index}.",
        " ".join([f"Outcome: {question.outcome}.", *matches, follow_up]),
    ]


def describe_cohort(cohort: Cohort) -> str:
    settings = CohortSettings.from_dict(cohort.settings)
    if (history := cohort.vocabulary.history) is not None:
        content = f"summarised the codes and values of the whole record so far, and of the last {history.window}"
    else:
        windows = {settings.period: f"that {settings.period}", "all": "the whole record so far"}
        window = windows.get(settings.effective_lookback, f"the last {settings.effective_lookback}")
        content = f"held the codes and the latest mean values of {window}"
    weighting = [] if settings.weights is None else [ROW_WEIGHTING]
    return " ".join([str(_read_question(cohort)), f"A row {content}.", *weighting])


def _read_question(cohort: Cohort) -> Question:
    has_ages = bool(cohort.rows["age"].notna().all())  # `min_age` is not applied to records without ages
    return describe_question(CohortSettings.from_dict(cohort.settings), has_ages)
