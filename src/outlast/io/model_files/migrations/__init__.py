"""Pure functions that take a model's content from each format to the next.

They work on dictionaries, lists, scalars and arrays, and import no model code, so later refactoring cannot alter them.
"""

import numpy as np

from outlast.io.model_files.migrations import cohort, deep, encoding, graphical, regression, splines, states
from outlast.io.model_files.migrations.format3 import add_defaults, transform_records
from outlast.io.model_files.records import Record

_FORMAT_3_RECORD_MIGRATIONS = frozendict(
    item for group in (cohort, deep, encoding, graphical, regression) for item in group.RECORD_MIGRATIONS.items()
)
_KINDS_WITH_BLOCKS = frozenset(
    {"CauseSpecificCox", "Cox", "FineGray", "Linear", "Logistic", "Ordinal", "Parametric", "Poisson"}
)
_FORMAT_4_REGRESSIONS = _KINDS_WITH_BLOCKS | {"CureCox", "FrailtyCox", "LatentClassCox"}


def migrate_model(kind: str, content: Record, format_version: int) -> Record:
    """Return `content`, of the file tag `kind` and in `format_version`, in the current format."""
    for migrate in _MIGRATIONS[format_version - 1 :]:
        content = migrate(kind, content)
    return content


def migrate_format_1(kind: str, content: Record) -> Record:
    """Format 2 added the specification of the cohort that a model was fitted on."""
    return content if kind == "Checkpoint" else {"recipe": None} | content


def migrate_format_2(kind: str, content: Record) -> Record:
    """Format 3 added keys, and renamed or removed none."""
    return transform_records(kind, content, add_defaults)


def migrate_format_3(kind: str, content: Record) -> Record:
    """Format 4 renamed and regrouped keys, and requires all of them. Those with defaults were optional in format 3."""

    def migrate_record(record_name: str, record: Record) -> Record:
        return _FORMAT_3_RECORD_MIGRATIONS.get(record_name, dict)(add_defaults(record_name, record))

    return transform_records(kind, content, migrate_record)


def migrate_format_4(kind: str, content: Record) -> Record:
    """Format 5 added the option `blocks`, and each part's spike-and-slab posterior and source of predictions.

    Deep models gained ramps, screening, trees, a latent model's calibration, and their usually missing variables.
    """
    if kind in ("DeepSurvival", "LatentSurvival"):
        return deep.add_format_5_keys(content)
    if kind not in _FORMAT_4_REGRESSIONS:
        return content
    options, fitted = content["options"], content["fitted"]
    if kind in _KINDS_WITH_BLOCKS:
        options = {"blocks": None} | options
    parts = []
    for part in fitted["parts"]:
        predicts_by_ridge = part["alpha"] is not None and part["estimates"]["sampling_covariance"].size > 0
        parts.append({"posterior": None, "predictor_kind": "ridge" if predicts_by_ridge else "fit"} | part)
    return content | {"options": options, "fitted": fitted | {"parts": parts}}


def migrate_format_5(kind: str, content: Record) -> Record:
    """Format 6 added keys to a cohort's specification, a regression's recalibration and its missing information."""
    if kind in _FORMAT_4_REGRESSIONS:
        parts = [{"missing_information": np.zeros(0)} | part for part in content["fitted"]["parts"]]
        content = content | {"fitted": {"recalibration": None} | content["fitted"] | {"parts": parts}}
    if (recipe := content.get("recipe")) is not None:
        vocabulary = {"history": None} | recipe["vocabulary"]
        content = content | {"recipe": {"value_summaries": {}} | recipe | {"vocabulary": vocabulary}}
    return content


def migrate_format_6(kind: str, content: Record) -> Record:
    """Format 7 added the estimators for event histories."""
    content = states.add_state_keys(content)
    if kind == "AalenJohansen":
        content = states.convert_incidence_table(content)
    if kind in _FORMAT_4_REGRESSIONS:
        content = splines.add_spline_keys(kind, content)
    return content


_MIGRATIONS = (
    migrate_format_1,
    migrate_format_2,
    migrate_format_3,
    migrate_format_4,
    migrate_format_5,
    migrate_format_6,
)
