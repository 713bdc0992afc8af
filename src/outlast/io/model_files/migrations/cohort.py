"""Format 3 to 4: the records of a cohort's specification."""

from outlast.io.model_files.migrations.format3 import RecordMigrations, rename_keys

RECORD_MIGRATIONS: RecordMigrations = frozendict(
    {
        "Recipe": rename_keys(code_shares="code_frequencies"),
        "Vocabulary": rename_keys(own="row_columns"),
    }
)
