"""Formats 3 to 5: the records of the deep models."""

from outlast.io.model_files.migrations.format3 import RecordMigrations, migrate_notes, rename_keys
from outlast.io.model_files.records import Record

_rename_weights = rename_keys(**{".line": ".linear_weights"})

RECORD_MIGRATIONS: RecordMigrations = frozendict(
    Architecture=rename_keys(
        law="distribution", sizes="hidden", line="has_linear_path", waves="cosine_count", causes="cause_count"
    ),
    DeepModel=migrate_notes(rename_keys(reader="preprocessor", rows="row_count", events="event_count")),
    Ensemble=lambda record: record | {"weights": _rename_weights(record["weights"])},
    Layout=rename_keys(binary="is_binary", levels="level_counts", codes="code_count"),
    Reader=rename_keys(two_values="binary_values"),
)


def add_format_5_keys(content: Record) -> Record:
    fitted = content["fitted"]
    added = {"has_ramps": False, "is_screened": False, "is_calibrated": False, "tree_count": 0}
    ensembles = [ensemble | {"architecture": added | ensemble["architecture"]} for ensemble in fitted["ensembles"]]
    preprocessor = {"usually_missing": None} | fitted["preprocessor"]
    return content | {"fitted": fitted | {"ensembles": ensembles, "preprocessor": preprocessor}}
