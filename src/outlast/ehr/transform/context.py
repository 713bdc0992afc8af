"""The inputs that every query of one build shares."""

from dataclasses import dataclass

from outlast.data.cohort import CohortSettings
from outlast.ehr.records import Records
from outlast.ehr.transform.criteria import MatchedCriterion
from outlast.ehr.transform.time_grid import TimeGrid


@dataclass(frozen=True)
class BuildContext:
    records: Records
    settings: CohortSettings
    grid: TimeGrid
    codes: str  # the view from `register_covariates`; its integer ids group faster than text
    outcome: MatchedCriterion
    competing: list[MatchedCriterion]
    eligibility: list[MatchedCriterion]  # in the order of `CohortSettings.eligibility_criteria`
    is_prediction: bool  # whether to keep each subject's latest row, regardless of any follow-up after it
    has_text_results: bool

    @property
    def requires_full_history(self) -> bool:
        """Whether a subject whose records end before the landmark gets no prediction. Older models score them."""
        return self.is_prediction and self.grid.history_seconds > 0 and self.settings.transform_version >= 3
