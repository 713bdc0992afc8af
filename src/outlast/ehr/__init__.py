"""From health records to a cohort that the estimators can fit."""

from outlast.data.cohort import Cohort, open_cohort
from outlast.ehr.criteria import Criterion
from outlast.ehr.definition_files import read_definition
from outlast.ehr.definitions import build_cohort, patient_months
from outlast.ehr.prediction import predict, read_new_records
from outlast.ehr.readers.detection import read_records
from outlast.ehr.readers.long_table import read_events
from outlast.ehr.readers.meds import read_meds
from outlast.ehr.readers.omop import read_omop
from outlast.ehr.records import Records

__all__ = [
    "Cohort", "Criterion", "Records", "build_cohort", "open_cohort", "patient_months", "predict", "read_definition",
    "read_events", "read_meds", "read_new_records", "read_omop", "read_records",
]  # fmt: skip
